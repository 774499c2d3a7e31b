/* Transforms of functions. Each runs the function once, to build its graph, and gives lazy results. They nest: the
 * function may itself use any of them. */
#ifndef TINSMITH_TRANSFORMS_H
#define TINSMITH_TRANSFORMS_H

#include "tensor.h"

/** The function's results, and then the gradient of the first, which must have rank 0, for each argument. The gradient
 *  for an argument that is not a float is zeros. */
TIN_API tin_tuple *tin_value_and_grad(tin_function function, void *context, tin_tensor *const *arguments,
                                      int n_arguments);
/** The function's results, and then how fast each changes as argument i moves along tangents[i], which has its shape.
 *  An argument whose tangent is NULL stays as it is. */
TIN_API tin_tuple *tin_jvp(tin_function function, void *context, tin_tensor *const *arguments,
                           tin_tensor *const *tangents, int n_arguments);
/** The function's results for each position along axis axes[i] of argument i, stacked along a new first axis. An
 *  argument whose axis is TIN_NONE is the same for all. Each position draws random numbers of its own.
 *  Fails if the function writes something that varies to a tensor from outside, or passes it to a custom kernel. */
TIN_API tin_tuple *tin_vmap(tin_function function, void *context, tin_tensor *const *arguments, const int64_t *axes,
                            int n_arguments);

#endif
