/* The primitive ops, from which all others are composed.
 *
 * Elementwise ops broadcast their operands and promote them to one dtype. Those that are defined on floats take
 * integers to the least float type. Negative axes count from the end; an axis out of range is a TIN_ERR_INDEX, and so
 * are shapes that do not broadcast. */
#ifndef TINSMITH_PRIMITIVES_H
#define TINSMITH_PRIMITIVES_H

#include "op.h"
#include "tensor.h"

/* Elementwise, one operand. */

/** Converts to `dtype`: floats round to nearest, or truncate to become integers, and integers wrap. Gives a view if
 *  `x` has that dtype already, or for TIN_AUTO.
 *  @python cast(self, dtype) */
TIN_API tin_tensor *tin_cast(tin_tensor *x, tin_dtype dtype);
/** Reads the bytes of `x` as `dtype`, as a view. If the sizes differ, the last axis grows or shrinks to hold the same
 *  bytes, and the result is a copy, as it is to or from bool.
 *  @python bitcast(self, dtype) */
TIN_API tin_tensor *tin_bitcast(tin_tensor *x, tin_dtype dtype);
/** -x; for bool, not x.
 *  @python neg(self) */
TIN_API tin_tensor *tin_neg(tin_tensor *x);
/** The absolute value.
 *  @python abs(self) */
TIN_API tin_tensor *tin_abs(tin_tensor *x);
/** The square root.
 *  @python sqrt(self) */
TIN_API tin_tensor *tin_sqrt(tin_tensor *x);
/** e to the power x.
 *  @python exp(self) */
TIN_API tin_tensor *tin_exp(tin_tensor *x);
/** 2 to the power x.
 *  @python exp2(self) */
TIN_API tin_tensor *tin_exp2(tin_tensor *x);
/** exp(x) - 1, accurate near 0.
 *  @python expm1(self) */
TIN_API tin_tensor *tin_expm1(tin_tensor *x);
/** The natural logarithm.
 *  @python log(self) */
TIN_API tin_tensor *tin_log(tin_tensor *x);
/** The logarithm to base 2.
 *  @python log2(self) */
TIN_API tin_tensor *tin_log2(tin_tensor *x);
/** log(1 + x), accurate near 0.
 *  @python log1p(self) */
TIN_API tin_tensor *tin_log1p(tin_tensor *x);
/** The sine of an angle in radians.
 *  @python sin(self) */
TIN_API tin_tensor *tin_sin(tin_tensor *x);
/** The cosine of an angle in radians.
 *  @python cos(self) */
TIN_API tin_tensor *tin_cos(tin_tensor *x);
/** The hyperbolic tangent.
 *  @python tanh(self) */
TIN_API tin_tensor *tin_tanh(tin_tensor *x);
/** The error function.
 *  @python erf(self) */
TIN_API tin_tensor *tin_erf(tin_tensor *x);
/** Rounds down.
 *  @python floor(self) */
TIN_API tin_tensor *tin_floor(tin_tensor *x);
/** Rounds towards zero.
 *  @python trunc(self) */
TIN_API tin_tensor *tin_trunc(tin_tensor *x);
/** Rounds to the nearest integer, and halves to the even one.
 *  @python round(self) */
TIN_API tin_tensor *tin_round(tin_tensor *x);
/** max(x, 0), with a gradient of 0 at 0.
 *  @python relu(self) */
TIN_API tin_tensor *tin_relu(tin_tensor *x);
/** 1 / (1 + exp(-x)).
 *  @python sigmoid(self) */
TIN_API tin_tensor *tin_sigmoid(tin_tensor *x);

/* Elementwise, two and three operands. */

/** a + b; for bool, a or b.
 *  @python add(self, x, reverse=False) */
TIN_API tin_tensor *tin_add(tin_tensor *a, tin_tensor *b);
/** a - b.
 *  @python sub(self, x, reverse=False) */
TIN_API tin_tensor *tin_sub(tin_tensor *a, tin_tensor *b);
/** a * b; for bool, a and b.
 *  @python mul(self, x, reverse=False) */
TIN_API tin_tensor *tin_mul(tin_tensor *a, tin_tensor *b);
/** a / b, as floats. */
TIN_API tin_tensor *tin_div(tin_tensor *a, tin_tensor *b);
/** a / b rounded down. An integer divided by 0 gives 0. */
TIN_API tin_tensor *tin_floordiv(tin_tensor *a, tin_tensor *b);
/** The remainder of tin_floordiv, which has the sign of `b`.
 *  @python mod(self, x, reverse=False) */
TIN_API tin_tensor *tin_mod(tin_tensor *a, tin_tensor *b);
/** The remainder of a / b rounded towards zero, which has the sign of `a`.
 *  @python fmod(self, x) */
TIN_API tin_tensor *tin_fmod(tin_tensor *a, tin_tensor *b);
/** The angle of the point (b, a), from -pi to pi.
 *  @python atan2(self, x) */
TIN_API tin_tensor *tin_atan2(tin_tensor *a, tin_tensor *b);
/** The greater of the two, or NaN if either is.
 *  @python maximum(self, x) */
TIN_API tin_tensor *tin_maximum(tin_tensor *a, tin_tensor *b);
/** The lesser of the two, or NaN if either is.
 *  @python minimum(self, x) */
TIN_API tin_tensor *tin_minimum(tin_tensor *a, tin_tensor *b);
/** a < b.
 *  @python lt(self, x) */
TIN_API tin_tensor *tin_lt(tin_tensor *a, tin_tensor *b);
/** a <= b.
 *  @python le(self, x) */
TIN_API tin_tensor *tin_le(tin_tensor *a, tin_tensor *b);
/** a > b.
 *  @python gt(self, x) */
TIN_API tin_tensor *tin_gt(tin_tensor *a, tin_tensor *b);
/** a >= b.
 *  @python ge(self, x) */
TIN_API tin_tensor *tin_ge(tin_tensor *a, tin_tensor *b);
/** a == b.
 *  @python eq(self, x) */
TIN_API tin_tensor *tin_eq(tin_tensor *a, tin_tensor *b);
/** a != b.
 *  @python ne(self, x) */
TIN_API tin_tensor *tin_ne(tin_tensor *a, tin_tensor *b);
/** a & b, for integers and bool.
 *  @python bitwise_and(self, x, reverse=False) */
TIN_API tin_tensor *tin_bitwise_and(tin_tensor *a, tin_tensor *b);
/** a | b, for integers and bool.
 *  @python bitwise_or(self, x, reverse=False) */
TIN_API tin_tensor *tin_bitwise_or(tin_tensor *a, tin_tensor *b);
/** a ^ b, for integers and bool.
 *  @python bitwise_xor(self, x, reverse=False) */
TIN_API tin_tensor *tin_bitwise_xor(tin_tensor *a, tin_tensor *b);
/** a << b, for integers. A count that is negative or too large shifts every bit out.
 *  @python lshift(self, x, reverse=False) */
TIN_API tin_tensor *tin_lshift(tin_tensor *a, tin_tensor *b);
/** a >> b, for integers; signed ones keep their sign.
 *  @python rshift(self, x, reverse=False) */
TIN_API tin_tensor *tin_rshift(tin_tensor *a, tin_tensor *b);
/** The Threefry-2x32 hash of uint64 counters under a uint64 key.
 *  @python threefry(self, seed) */
TIN_API tin_tensor *tin_threefry(tin_tensor *counter, tin_tensor *key);
/** `yes` where `condition` is not zero, and `no` elsewhere.
 *  @python where(self, x, y) */
TIN_API tin_tensor *tin_where(tin_tensor *condition, tin_tensor *yes, tin_tensor *no);

/* Movement. All but tin_zero_pad and tin_fold give views, which share the storage of `x`. */

/** The same elements in another shape. One size may be -1, to be worked out; TIN_NONE keeps the size that is there.
 *  @python reshape(self, shape, *args) */
TIN_API tin_tensor *tin_reshape(tin_tensor *x, const tin_dim *shape, int rank);
/** Repeats axes of size 1, and adds leading axes, to reach `shape`. A size of -1 or TIN_NONE stays as it is.
 *  @python expand(self, shape, *args) */
TIN_API tin_tensor *tin_expand(tin_tensor *x, const tin_dim *shape, int rank);
/** Reorders the axes: axis i of the result is axis order[i] of `x`.
 *  @python permute(self, order, *args) */
TIN_API tin_tensor *tin_permute(tin_tensor *x, const int64_t *order, int n_order);
/** Reverses each of `axes`.
 *  @python flip(self, axis, *args) */
TIN_API tin_tensor *tin_flip(tin_tensor *x, const int64_t *axes, int n_axes);
/** Keeps positions start to end - 1 of each axis; `bounds` holds a start and an end for every axis.
 *  TIN_NONE is that end of the axis.
 *  @python shrink(self, arg) */
TIN_API tin_tensor *tin_shrink(tin_tensor *x, const tin_dim *bounds, int n_bounds);
/** Keeps `size` positions of one axis, from `start`. */
TIN_API tin_tensor *tin_narrow(tin_tensor *x, int axis, tin_dim start, tin_dim size);
/** Surrounds `x` with zeros; `widths` holds the counts before and after for every axis, none negative. */
TIN_API tin_tensor *tin_zero_pad(tin_tensor *x, const tin_dim *widths, int n_widths);
/** Slides a window of `size` elements, `dilation` apart, along `axis` in steps of `step`. In the result `axis` counts
 *  the windows, and a new last axis runs inside one. */
TIN_API tin_tensor *tin_window(tin_tensor *x, int axis, tin_dim size, int64_t step, int64_t dilation);
/** The adjoint of tin_window: adds the windows back into an axis of `length`, and drops the last axis. A negative
 *  `axis` counts from the end of the result. */
TIN_API tin_tensor *tin_fold(tin_tensor *x, int axis, tin_dim length, int64_t step, int64_t dilation);
/** Element (i, j, ...) is element offset + i * strides[0] + ... of `x`, flattened. Fails if any lies outside `x`. */
TIN_API tin_tensor *tin_as_strided(tin_tensor *x, const tin_dim *shape, int rank, const int64_t *strides, int n_strides,
                                   tin_dim offset);

/* Across elements. TIN_ALL_AXES reduces every axis, and an empty list none. */

/** The sum over `axes`. Bool and integers narrower than 32 bits give 32 bits, or 64 if they are so many that those
 *  could overflow. A sum of 32-bit integers that does is a fault (see tin_require). Narrow floats add up in float32 and
 *  round once. */
TIN_API tin_tensor *tin_sum(tin_tensor *x, const int64_t *axes, int n_axes, bool keep_dims);
/** The product over `axes`, in the dtype of `x`. Below 64 bits, an integer result that does not fit is a fault. */
TIN_API tin_tensor *tin_prod(tin_tensor *x, const int64_t *axes, int n_axes, bool keep_dims);
/** The greatest element over `axes`, or NaN if there is one. Ties share the gradient.
 *  @python max(self, axis=None, keepdim=False) */
TIN_API tin_tensor *tin_max(tin_tensor *x, const int64_t *axes, int n_axes, bool keep_dims);
/** The least element over `axes`, or NaN if there is one. Ties share the gradient.
 *  @python min(self, axis=None, keepdim=False) */
TIN_API tin_tensor *tin_min(tin_tensor *x, const int64_t *axes, int n_axes, bool keep_dims);

/** The values of `x`, on the condition that all of the bool `condition` is true. Otherwise computing them is a fault:
 *  a TIN_ERR_VALUE with `message` and an offending element of `shown`, which is broadcast to `condition`. On the CPU a
 *  fault fails the call that computes, and on a GPU the thread's next read or wait. Whatever followed from the bad
 *  data fails again when it is used, but a write in place that did is left out.
 *  @python _core.require(x, condition, shown, message) */
TIN_API tin_tensor *tin_require(tin_tensor *x, tin_tensor *condition, tin_tensor *shown, const char *message);
/** The same for integers that must be from 0 to `size` - 1, or with `from_either_end` from -`size`. The fault is a
 *  TIN_ERR_INDEX that names `op`.
 *  @python _core.require_positions(positions, size, from_either_end, op) */
TIN_API tin_tensor *tin_require_positions(tin_tensor *positions, tin_dim size, bool from_either_end, const char *op);

/* What becomes of a position that is out of range. */
typedef enum tin_out_of_range {
  TIN_OUT_OF_RANGE_RAISE,  /* it is a fault: see tin_require */
  TIN_OUT_OF_RANGE_IGNORE, /* it reads 0 and writes nothing */
} tin_out_of_range;

/** result[i][j] = x[i][index[i][j]], for axis 1. `index` has the rank of `x` and is no larger on the other axes. An
 *  index out of range, a negative one too, is a fault. */
TIN_API tin_tensor *tin_gather(tin_tensor *x, int axis, tin_tensor *index);
/** result[i][j] = x[i][index[i][j]], for axis 1. `index` has the rank of `x` and is no larger on the other axes. An
 *  index out of range, a negative one too, is a fault, or gives 0 if `out_of_range` is to ignore it.
 *  @python gather(self, dim, index, out_of_range="raise") */
TIN_API tin_tensor *tin_gather_ex(tin_tensor *x, int axis, tin_tensor *index, tin_out_of_range out_of_range);
/** A copy of `x` with result[i][index[i][j]] = values[i][j], for axis 1, in the order of j. `index` matches `x` on the
 *  other axes, and `values` is broadcast to it. `combine` is TIN_OP_NONE to overwrite, or ADD, MUL, MAX or MIN. An
 *  index out of range, a negative one too, is a fault. */
TIN_API tin_tensor *tin_scatter_with(tin_tensor *x, int axis, tin_tensor *index, tin_tensor *values, tin_op combine);
/** The running ADD, MUL, MAX or MIN along `axis`, each element included, in the dtype of `x`. */
TIN_API tin_tensor *tin_scan(tin_tensor *x, int axis, tin_op combine);
/** The positions that sort `axis`: int32, or int64 if that is the default integer type. Equal elements keep their
 *  order, and NaN is the largest value.
 *  @python argsort(self, dim=-1, descending=False) */
TIN_API tin_tensor *tin_argsort(tin_tensor *x, int axis, bool descending);

#endif
