/* Gradients. They are lazy tensors like any other, so they can be differentiated in turn.
 *
 * No gradient flows back from what a thread computes while it has the option NO_GRAD:
 * tin_option_set_for_thread("NO_GRAD", 1). A gradient that would have to pass through a graph that has been freed is an
 * error, TIN_ERR_STATE, never a partial sum; docs/semantics.md says when graphs are freed. */
#ifndef TINSMITH_AUTOGRAD_H
#define TINSMITH_AUTOGRAD_H

#include "tensor.h"

/** Sets gradients[i] to the gradient of `y` with respect to targets[i], or to zeros if `y` does not depend on it.
 *  `seed` is the gradient of `y` itself; NULL means 1, and then `y` must have rank 0. */
TIN_API tin_status tin_gradient(tin_tensor *y, tin_tensor *seed, tin_tensor *const *targets, int n_targets,
                                tin_tensor **gradients);
/** Adds the gradient of `y` to tin_grad(x) for each float tensor x with a device that `y` depends on, if x is retained
 *  or has set tin_set_requires_grad(x, true). `seed` is as for tin_gradient. */
TIN_API tin_status tin_backward(tin_tensor *y, tin_tensor *seed);

/** What tin_backward has added up for `x`. NULL, with no failure recorded, if there is nothing. Fails with
 *  TIN_ERR_STATE if a path to `x` went through a graph that had been freed, until tin_set_grad clears it. */
TIN_API tin_tensor *tin_grad(tin_tensor *x);
/** Whether `x` has such a gradient, and it is neither incomplete nor discarded by an update of the weights. */
TIN_API bool tin_has_grad(tin_tensor *x);
/** Sets that gradient, or forgets it for NULL. Once one was forgotten, later ones outlast an update of the weights. */
TIN_API tin_status tin_set_grad(tin_tensor *x, tin_tensor *gradient);

/** With true, `x` always gets a gradient from tin_backward, which stays readable whatever is overwritten later, and
 *  tin_realize keeps the graphs that lead to `x`. With false, it gets none. */
TIN_API tin_status tin_set_requires_grad(tin_tensor *x, bool requires_grad);
/** 1 or 0 as last set, or -1 if it never was. */
TIN_API int tin_requires_grad(const tin_tensor *x);
/** Says that an optimizer trains `x`, as those of optim.h do for their parameters. tin_realize keeps the graphs that
 *  lead to it, and once it is realized itself it is a leaf: no gradient flows on to what it was computed from. */
TIN_API tin_status tin_mark_optimized(tin_tensor *x);
/** For bindings: says that `copy` was rebuilt from the values of `original`, and realizes it. A gradient that would
 * have gone on to what `original` was computed from is then an error, where it would have been left out. */
TIN_API tin_status tin_mark_copy(tin_tensor *copy, tin_tensor *original);

#endif
