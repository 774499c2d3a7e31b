/* Elementwise math beyond the primitives. Operands broadcast and promote as they do there; narrow floats are computed
 * in float32 and rounded once. */
#ifndef TINSMITH_ELEMENTWISE_H
#define TINSMITH_ELEMENTWISE_H

#include "tensor.h"

typedef enum tin_rounding { TIN_ROUND_NONE, TIN_ROUND_TRUNC, TIN_ROUND_FLOOR } tin_rounding;

/* Arithmetic. */

/** -1, 0 or 1; NaN stays NaN.
 *  @python sign(self) */
TIN_API tin_tensor *tin_sign(tin_tensor *x);
/** Rounds up.
 *  @python ceil(self) */
TIN_API tin_tensor *tin_ceil(tin_tensor *x);
/** x * x.
 *  @python square(self) */
TIN_API tin_tensor *tin_square(tin_tensor *x);
/** 1 / x.
 *  @python reciprocal(self) */
TIN_API tin_tensor *tin_reciprocal(tin_tensor *x);
/** 1 / sqrt(x).
 *  @python rsqrt(self) */
TIN_API tin_tensor *tin_rsqrt(tin_tensor *x);
/** a / b: as floats, or rounded towards zero or down, which keeps integers integers.
 *  @python div(self, x, reverse=False, rounding_mode=None) */
TIN_API tin_tensor *tin_div_rounded(tin_tensor *a, tin_tensor *b, tin_rounding rounding);
/** `base` to the power `exponent`. Integers give integers, truncated where a tensor of exponents is negative; a
 *  negative number as their exponent fails with TIN_ERR_VALUE.
 *  @python pow(self, x, reverse=False) */
TIN_API tin_tensor *tin_pow(tin_tensor *base, tin_tensor *exponent);
/** The magnitude of `a` with the sign of `b`.
 *  @python copysign(self, other) */
TIN_API tin_tensor *tin_copysign(tin_tensor *a, tin_tensor *b);
/** As tin_cast, except that a value too large for an fp8 type overflows: to infinity, or to NaN if the type has none.
 *  @python _core.cast_unsaturated(x, dtype) */
TIN_API tin_tensor *tin_cast_unsaturated(tin_tensor *x, tin_dtype dtype);
/** As tin_cast, except that an integer which another integer type cannot hold is a fault (see tin_require). Its message
 *  starts with `what`.
 *  @python _core.cast_checked(x, dtype, what) */
TIN_API tin_tensor *tin_cast_checked(tin_tensor *x, tin_dtype dtype, const char *what);
/** start + (end - start) * weight. Between uint8 pixels, with weights of a float type that is not weak, it is uint8.
 *  @python lerp(self, end, weight) */
TIN_API tin_tensor *tin_lerp(tin_tensor *start, tin_tensor *end, tin_tensor *weight);
/** Raises `x` to at least `low`, then lowers it to at most `high`. One of the two may be NULL.
 *  @python clamp(self, min_=None, max_=None)
 *  @python clip(self, min_=None, max_=None) */
TIN_API tin_tensor *tin_clamp(tin_tensor *x, tin_tensor *low, tin_tensor *high);

/* Logarithms and trigonometry, with angles in radians. */

/** log(exp(a) + exp(b)), without overflow.
 *  @python logaddexp(self, other) */
TIN_API tin_tensor *tin_logaddexp(tin_tensor *a, tin_tensor *b);
/** The logarithm to base 10.
 *  @python log10(self) */
TIN_API tin_tensor *tin_log10(tin_tensor *x);
/** The tangent.
 *  @python tan(self) */
TIN_API tin_tensor *tin_tan(tin_tensor *x);
/** The inverse sine.
 *  @python asin(self) */
TIN_API tin_tensor *tin_asin(tin_tensor *x);
/** The inverse cosine.
 *  @python acos(self) */
TIN_API tin_tensor *tin_acos(tin_tensor *x);
/** The inverse tangent.
 *  @python atan(self) */
TIN_API tin_tensor *tin_atan(tin_tensor *x);
/** The hyperbolic sine.
 *  @python sinh(self) */
TIN_API tin_tensor *tin_sinh(tin_tensor *x);
/** The hyperbolic cosine.
 *  @python cosh(self) */
TIN_API tin_tensor *tin_cosh(tin_tensor *x);
/** The inverse hyperbolic sine.
 *  @python asinh(self) */
TIN_API tin_tensor *tin_asinh(tin_tensor *x);
/** The inverse hyperbolic cosine.
 *  @python acosh(self) */
TIN_API tin_tensor *tin_acosh(tin_tensor *x);
/** The inverse hyperbolic tangent.
 *  @python atanh(self) */
TIN_API tin_tensor *tin_atanh(tin_tensor *x);

/* Tests and logic. */

/** True where `x` is zero.
 *  @python logical_not(self) */
TIN_API tin_tensor *tin_logical_not(tin_tensor *x);
/** Flips every bit of an integer or bool.
 *  @python bitwise_not(self) */
TIN_API tin_tensor *tin_bitwise_not(tin_tensor *x);
/** True where `x` is NaN.
 *  @python isnan(self) */
TIN_API tin_tensor *tin_isnan(tin_tensor *x);
/** True where `x` is neither infinite nor NaN.
 *  @python isfinite(self) */
TIN_API tin_tensor *tin_isfinite(tin_tensor *x);
/** True where `x` is an infinity of one of the chosen signs.
 *  @python isinf(self, detect_positive=True, detect_negative=True) */
TIN_API tin_tensor *tin_isinf(tin_tensor *x, bool positive, bool negative);
/** True where a == b, or both are finite and |a - b| <= atol + rtol * |b|.
 *  @python isclose(self, other, rtol=1e-05, atol=1e-08, equal_nan=False) */
TIN_API tin_tensor *tin_isclose(tin_tensor *a, tin_tensor *b, double rtol, double atol, bool equal_nan);
/** One bool: whether every pair of elements is close.
 *  @python allclose(self, other, rtol=1e-05, atol=1e-08, equal_nan=False) */
TIN_API tin_tensor *tin_allclose(tin_tensor *a, tin_tensor *b, double rtol, double atol, bool equal_nan);

#endif
