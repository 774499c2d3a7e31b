/* Calls: a function kept whole in the graph, so that it can be scheduled once or have a gradient of its own. Whatever
 * the options, a call gives the values that the function would have given if it had been called directly. */
#ifndef TINSMITH_CALL_H
#define TINSMITH_CALL_H

#include "tensor.h"

/** All zero, or NULL, means a call that is inlined and is differentiated through its body. */
typedef struct tin_call_options {
  const char *name;
  bool precompile;     /* schedule the body once, as a unit of its own, for all calls that have the same one */
  bool checkpoint;     /* likewise the gradient, which computes again what it needs instead of keeping it */
  bool allow_implicit; /* the function may use tensors with a device that are not among its arguments */
  /* A gradient rule. It gets the gradient of each result, then each input, then each result. It returns one gradient
   * for each input; one of rank 0, such as tin_int(0), is broadcast. */
  tin_function gradient;
  void *gradient_context;
  void (*release)(void *gradient_context); /* runs once, when the rule is no longer needed or the call has failed */
} tin_call_options;

/** Runs `function`, which only builds a graph, and wraps what it built in one call. The results are lazy, and new
 *  tensors. Writes that it made to tensors from outside are part of the call. */
TIN_API tin_tuple *tin_call(tin_function function, void *context, tin_tensor *const *arguments, int n_arguments,
                            const tin_call_options *options);

/** A placeholder for argument number `slot` of tin_call_graph. With NULL for `device`, it is where the argument is.
 *  @python _core.param(slot, shape, dtype, device=None) */
TIN_API tin_tensor *tin_param(int slot, const tin_dim *shape, int rank, tin_dtype dtype, const char *device);
/** A placeholder with the shape, dtype and devices of `x`, and no link to its values.
 *  @python as_param(self, slot) */
TIN_API tin_tensor *tin_as_param(tin_tensor *x, int slot);
/** Calls a body that is built already: `values` are its results, in terms of placeholders. Results count as arguments
 *  too: result i has the slot positions[i], and the inputs take the other slots in order. With NULL for `positions`
 *  the inputs come first. */
TIN_API tin_tuple *tin_call_graph(tin_tensor *const *values, int n_values, tin_tensor *const *inputs, int n_inputs,
                                  const int64_t *positions, const tin_call_options *options);

#endif
