/* Gradients. They are lazy tensors like any other, so they can be differentiated in turn. */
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

/** What tin_backward has added up for `x`. NULL, with no failure recorded, if there is nothing. */
TIN_API tin_tensor *tin_grad(tin_tensor *x);
/** Sets that gradient, or forgets it for NULL. Once one was forgotten, later ones outlast an update of the weights. */
TIN_API tin_status tin_set_grad(tin_tensor *x, tin_tensor *gradient);

/** With true, `x` always gets a gradient from tin_backward, and it stays readable whatever is overwritten later. With
 *  false, it gets none. */
TIN_API tin_status tin_set_requires_grad(tin_tensor *x, bool requires_grad);
/** 1 or 0 as last set, or -1 if it never was. */
TIN_API int tin_requires_grad(const tin_tensor *x);

#endif
