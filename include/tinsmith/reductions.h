/* Reductions and running totals beyond the primitives. TIN_ALL_AXES means every axis, and an empty list none. Narrow
 * floats are computed in float32 and rounded once. Positions are int32, or int64 where they need that. */
#ifndef TINSMITH_REDUCTIONS_H
#define TINSMITH_REDUCTIONS_H

#include "tensor.h"

/** The sum over `axes`, taken in `dtype`, where integers wrap. For TIN_AUTO, bool and narrow integers give 32 bits,
 *  or 64 if they are many, and a sum of 32-bit integers that does not fit is a fault.
 *  @python sum(self, axis=None, keepdim=False, dtype=None) */
TIN_API tin_tensor *tin_sum_as(tin_tensor *x, const int64_t *axes, int n_axes, bool keep_dims, tin_dtype dtype);
/** The product over `axes`, taken in `dtype`, where integers wrap. For TIN_AUTO it has the type of `x`, and below 64
 * bits an integer result that does not fit is a fault.
 *  @python prod(self, axis=None, keepdim=False, dtype=None) */
TIN_API tin_tensor *tin_prod_as(tin_tensor *x, const int64_t *axes, int n_axes, bool keep_dims, tin_dtype dtype);
/** Whether any element over `axes` is not zero.
 *  @python any(self, axis=None, keepdim=False) */
TIN_API tin_tensor *tin_any(tin_tensor *x, const int64_t *axes, int n_axes, bool keep_dims);
/** Whether no element over `axes` is zero.
 *  @python all(self, axis=None, keepdim=False) */
TIN_API tin_tensor *tin_all(tin_tensor *x, const int64_t *axes, int n_axes, bool keep_dims);
/** The position of the first greatest element along `axis`, or in the flattened tensor for TIN_NONE. NaN wins.
 *  @python argmax(self, axis=None, keepdim=False) */
TIN_API tin_tensor *tin_argmax(tin_tensor *x, int axis, bool keep_dims);
/** The position of the first least element along `axis`, or in the flattened tensor for TIN_NONE. NaN wins.
 *  @python argmin(self, axis=None, keepdim=False) */
TIN_API tin_tensor *tin_argmin(tin_tensor *x, int axis, bool keep_dims);

/* Statistics. */

/** The mean over `axes`.
 *  @python mean(self, axis=None, keepdim=False) */
TIN_API tin_tensor *tin_mean(tin_tensor *x, const int64_t *axes, int n_axes, bool keep_dims);
/** The variance over `axes`: the sum of squared distances from the mean, over their count less `correction`.
 *  @python var(self, axis=None, keepdim=False, correction=1) */
TIN_API tin_tensor *tin_var(tin_tensor *x, const int64_t *axes, int n_axes, bool keep_dims, double correction);
/** The square root of the variance.
 *  @python std(self, axis=None, keepdim=False, correction=1) */
TIN_API tin_tensor *tin_std(tin_tensor *x, const int64_t *axes, int n_axes, bool keep_dims, double correction);
/** The variance and the mean.
 *  @python var_mean(self, axis=None, keepdim=False, correction=1) */
TIN_API tin_status tin_var_mean(tin_tensor *x, const int64_t *axes, int n_axes, bool keep_dims, double correction,
                                tin_tensor **var, tin_tensor **mean);
/** The standard deviation and the mean.
 *  @python std_mean(self, axis=None, keepdim=False, correction=1) */
TIN_API tin_status tin_std_mean(tin_tensor *x, const int64_t *axes, int n_axes, bool keep_dims, double correction,
                                tin_tensor **std, tin_tensor **mean);
/** How many elements lie in each of `bins` equal bins from `low` to `high`, both included, in the dtype of `x`. If the
 *  two are equal, the bins span the elements, and one that is not finite is a fault (see tin_require).
 *  @python histc(self, bins=100, min=0.0, max=0.0) */
TIN_API tin_tensor *tin_histc(tin_tensor *x, int64_t bins, double low, double high);

/* Exponentials. The result has `dtype`, or the float type of `x` for TIN_AUTO. */

/** log(sum(exp(x))) over `axes`, without overflow.
 *  @python logsumexp(self, axis=None, keepdim=False) */
TIN_API tin_tensor *tin_logsumexp(tin_tensor *x, const int64_t *axes, int n_axes, bool keep_dims);
/** Turns scores into probabilities that sum to 1 over `axes`.
 *  @python softmax(self, axis?=-1, dtype=None) */
TIN_API tin_tensor *tin_softmax(tin_tensor *x, const int64_t *axes, int n_axes, tin_dtype dtype);
/** The softmax of -x.
 *  @python softmin(self, axis?=-1, dtype=None) */
TIN_API tin_tensor *tin_softmin(tin_tensor *x, const int64_t *axes, int n_axes, tin_dtype dtype);
/** The logarithm of the softmax, accurate where that is tiny.
 *  @python log_softmax(self, axis?=-1, dtype=None) */
TIN_API tin_tensor *tin_log_softmax(tin_tensor *x, const int64_t *axes, int n_axes, tin_dtype dtype);

/* Running totals, each element included. */

/** The running sum along `axis`. Integers widen, or fault, as in a sum.
 *  @python cumsum(self, axis=0) */
TIN_API tin_tensor *tin_cumsum(tin_tensor *x, int axis);
/** The running product along `axis`. Integers fault as in a product.
 *  @python cumprod(self, axis) */
TIN_API tin_tensor *tin_cumprod(tin_tensor *x, int axis);
/** The running maximum along `axis`, and the latest position that holds it.
 *  @python cummax(self, axis=0) */
TIN_API tin_status tin_cummax(tin_tensor *x, int axis, tin_tensor **values, tin_tensor **positions);
/** The running minimum along `axis`, and the latest position that holds it.
 *  @python cummin(self, axis=0) */
TIN_API tin_status tin_cummin(tin_tensor *x, int axis, tin_tensor **values, tin_tensor **positions);
/** log(cumsum(exp(x))) along `axis`, without overflow or underflow.
 *  @python logcumsumexp(self, axis=0) */
TIN_API tin_tensor *tin_logcumsumexp(tin_tensor *x, int axis);

#endif
