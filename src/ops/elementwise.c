/* Elementwise math. Each formula is chosen to avoid cancellation and early overflow, so that it stays within a few
 * units in the last place on its whole range, and to have a finite gradient wherever the function has one. */
#include "ops/ops.h"

#include <stdio.h>

tin_tensor *tin_sign(tin_tensor *x) {
  tin_scope scope = tin_scope_begin();
  tin_tensor *zero = tin_cast(tin_int(0), tin_dtype_of(x)), *one = tin_cast(tin_int(1), tin_dtype_of(x));
  tin_tensor *not_positive = tin_where(tin_lt(x, zero), tin_neg(one), tin_detach(x));
  return tin_scope_return(scope, tin_where(tin_gt(x, zero), one, not_positive));
}

tin_tensor *tin_ceil(tin_tensor *x) {
  if (!tin_dtype_is_float(tin_dtype_of(x))) return tin_floor(x);
  tin_scope scope = tin_scope_begin();
  return tin_scope_return(scope, tin_neg(tin_floor(tin_neg(x))));
}

tin_tensor *tin_square(tin_tensor *x) { return tin_mul(x, x); }

tin_tensor *tin_reciprocal(tin_tensor *x) {
  tin_scope scope = tin_scope_begin();
  return tin_scope_return(scope, tin_div(tin_int(1), x));
}

tin_tensor *tin_rsqrt(tin_tensor *x) {
  tin_scope scope = tin_scope_begin();
  return tn_return_float(scope, tin_reciprocal(tin_sqrt(tn_widen_any(x))), tin_dtype_of(x));
}

tin_tensor *tin_div_rounded(tin_tensor *a, tin_tensor *b, tin_rounding rounding) {
  if (rounding == TIN_ROUND_NONE) return tin_div(a, b);
  if (rounding == TIN_ROUND_FLOOR) return tin_floordiv(a, b);
  tin_scope scope = tin_scope_begin();
  if (!tin_dtype_is_int(tn_promoted_dtype(a, b))) return tin_scope_return(scope, tin_trunc(tin_div(a, b)));
  return tin_scope_return(scope, tin_floordiv(tin_sub(a, tin_fmod(a, b)), b));
}

/* x to a power of at least 1, by repeated squaring. */
static tin_tensor *multiply_out(tin_tensor *x, uint64_t power) {
  tin_tensor *product = NULL;
  for (bool started = false; power > 0; power >>= 1) {
    if (power & 1) product = started ? tin_mul(product, x) : x;
    started |= power & 1;
    if (power > 1) x = tin_square(x);
  }
  return product;
}

static tin_tensor *integer_pow(tin_tensor *base, tin_tensor *exponent, tin_dtype dtype) {
  if (dtype == TIN_BOOL) return tin_bitwise_or(base, tin_logical_not(exponent));
  tin_dtype exponent_dtype = tin_dtype_of(exponent);
  tin_scalar power;
  if (tin_rank(exponent) == 0 && tn_constant_of(exponent, &power)) {
    if (power.i < 0 && !tin_dtype_is_unsigned(exponent_dtype))
      return tn_fail(TIN_ERR_VALUE, "pow: integers cannot be raised to %lld; cast them to a float", (long long)power.i);
    if (power.i > 1) return multiply_out(tin_cast(base, dtype), (uint64_t)power.i);
  }

  tin_tensor *one = tin_cast(tin_int(1), dtype), *product = one, *squared = tin_cast(base, dtype);
  for (int bit = 0; bit < 8 * tin_dtype_size(tn_strong_dtype(exponent_dtype)); bit++) {
    tin_tensor *is_set = tin_bitwise_and(tin_rshift(exponent, tin_int(bit)), tin_int(1));
    product = tin_mul(product, tin_where(tin_cast(is_set, TIN_BOOL), squared, one));
    squared = tin_square(squared);
  }
  /* Only 1 and -1 have an integer inverse, and the loop has got those right. */
  tin_tensor *vanishes = tin_bitwise_and(tin_lt(exponent, tin_int(0)), tin_ne(tin_abs(base), one));
  return tin_where(vanishes, tin_int(0), product);
}

static tin_tensor *float_pow(tin_tensor *base, tin_tensor *exponent, tin_dtype dtype) {
  tin_scalar constant;
  if (tin_rank(exponent) > 0 || !tn_constant_of(exponent, &constant)) return tn_float_pow(base, exponent);

  /* The common powers are far cheaper spelled out, and as accurate. */
  double power = tin_dtype_is_float(tin_dtype_of(exponent)) ? constant.f : (double)constant.i;
  tin_tensor *x = tin_cast(base, tn_is_complex(dtype) ? dtype : tn_wide_dtype(dtype));
  if (power == 1) return tn_times(x, 1);
  if (power == 2 || power == 3 || power == 4) return multiply_out(x, (uint64_t)power);
  if (power == -1 || power == -2) return multiply_out(tin_reciprocal(x), (uint64_t)-power);
  if (power == 0.5) return tin_sqrt(x);
  if (power == -0.5) return tin_rsqrt(x);
  return tn_float_pow(x, exponent);
}

tin_tensor *tin_pow(tin_tensor *base, tin_tensor *exponent) {
  if (!tn_check_tensor("pow", base) || !tn_check_tensor("pow", exponent)) return NULL;
  tin_scope scope = tin_scope_begin();
  tin_dtype dtype = tn_promoted_dtype(base, exponent);
  tin_tensor *power = tn_is_inexact(dtype) ? float_pow(base, exponent, dtype) : integer_pow(base, exponent, dtype);
  return tin_scope_return(scope, tin_cast(power, dtype));
}

/* True for -0.0 too. */
static tin_tensor *sign_bit(tin_tensor *x) {
  if (!tin_dtype_is_float(tin_dtype_of(x))) return tin_lt(x, tin_int(0));
  bool is_double = tin_dtype_of(x) == TIN_FLOAT64;
  tin_tensor *real = tin_cast(tin_detach(x), is_double ? TIN_FLOAT64 : TIN_FLOAT32);
  return tin_lt(tin_bitcast(real, is_double ? TIN_INT64 : TIN_INT32), tin_int(0));
}

tin_tensor *tin_copysign(tin_tensor *a, tin_tensor *b) {
  tin_scope scope = tin_scope_begin();
  tin_tensor *magnitude = tin_abs(tin_cast(a, tn_promoted_dtype(a, b)));
  return tin_scope_return(scope, tin_where(sign_bit(b), tin_neg(magnitude), magnitude));
}

tin_tensor *tin_cast_unsaturated(tin_tensor *x, tin_dtype dtype) {
  if (!x || dtype == tin_dtype_of(x) || !tin_dtype_is_float(dtype) || tin_dtype_size(dtype) != 1)
    return tin_cast(x, dtype);
  tin_scope scope = tin_scope_begin();
  /* A quarter of a value near the top is in range, and rounds to a quarter of what the value would. */
  tin_tensor *wide = tn_widen(x), *quarter = tn_widen(tin_cast(tn_times(tin_abs(wide), 0.25), dtype));
  tin_tensor *overflows = tin_gt(tn_times(quarter, 4), tn_widen(tin_cast(tin_float(1e9), dtype)));
  tin_tensor *infinity = tn_times(tin_cast(tn_side_of(wide), tin_dtype_of(wide)), INFINITY);
  return tin_scope_return(scope, tin_cast(tin_where(overflows, infinity, wide), dtype));
}

tin_tensor *tin_cast_checked(tin_tensor *x, tin_dtype dtype, const char *what) {
  if (!what) return tn_fail(TIN_ERR_VALUE, "cast_checked: the text for its message is NULL");
  tin_dtype given = tn_strong_dtype(tin_dtype_of(x));
  if (!tin_dtype_is_int(given) || !tin_dtype_is_int(dtype) || tin_dtype_promote(given, dtype) == dtype)
    return tin_cast(x, dtype);
  tin_scope scope = tin_scope_begin();
  tin_tensor *wide = tin_cast(x, given), *narrow = tin_cast(wide, dtype);
  tin_tensor *keeps_sign = tin_eq(tin_lt(narrow, tin_int(0)), tin_lt(wide, tin_int(0)));
  tin_tensor *fits = tin_bitwise_and(keeps_sign, tin_eq(tin_cast(narrow, given), wide));
  char message[160];
  snprintf(message, sizeof message, "%.120s does not fit in %s", what, tin_dtype_name(dtype));
  return tin_scope_return(scope, tin_require(narrow, fits, wide, message));
}

tin_tensor *tin_lerp(tin_tensor *start, tin_tensor *end, tin_tensor *weight) {
  if (!tn_check_tensor("lerp", weight)) return NULL;
  tin_scope scope = tin_scope_begin();
  tin_dtype dtype = tin_dtype_promote(tn_promoted_dtype(start, end), tin_dtype_of(weight));
  tin_dtype working = tin_dtype_is_float(dtype) ? tn_wide_dtype(dtype) : dtype;
  tin_tensor *from = tin_cast(start, working), *distance = tin_sub(tin_cast(end, working), from);
  tin_tensor *between = tin_add(from, tin_mul(distance, weight));
  if (tin_dtype_of(start) == TIN_UINT8 && tin_dtype_of(end) == TIN_UINT8 && dtype == tn_strong_dtype(dtype))
    return tin_scope_return(scope, tin_cast(tin_round(between), TIN_UINT8));
  return tin_scope_return(scope, tin_cast(between, dtype));
}

/* `bound` where `x` is beyond it or it is NaN. Unlike with maximum, `x` keeps its whole gradient at the bound. */
static tin_tensor *bounded(tin_tensor *x, tin_tensor *beyond, tin_tensor *bound) {
  return tin_where(tin_bitwise_or(beyond, tin_isnan(bound)), bound, x);
}

tin_tensor *tin_clamp(tin_tensor *x, tin_tensor *low, tin_tensor *high) {
  if (!tn_check_tensor("clamp", x)) return NULL;
  if (!low && !high) return tn_fail(TIN_ERR_VALUE, "clamp: give a lower bound, an upper bound or both");
  tin_scope scope = tin_scope_begin();
  if (low) x = bounded(x, tin_lt(x, low), low);
  if (high) x = bounded(x, tin_gt(x, high), high);
  return tin_scope_return(scope, x);
}

tin_tensor *tin_logaddexp(tin_tensor *a, tin_tensor *b) {
  tin_scope scope = tin_scope_begin();
  tin_dtype dtype = tn_promoted_dtype(a, b);
  a = tin_cast(a, tn_wide_dtype(dtype));
  b = tin_cast(b, tn_wide_dtype(dtype));
  tin_tensor *a_leads = tin_gt(a, b), *high = tin_where(a_leads, a, b), *low = tin_where(a_leads, b, a);
  tin_tensor *same_infinity = tin_bitwise_and(tin_eq(a, b), tin_isinf(a, true, true));
  tin_tensor *gap = tn_avoiding(same_infinity, tin_sub(low, high), 0);
  return tn_return_float(scope, tin_add(high, tin_log1p(tin_exp(gap))), dtype);
}

tin_tensor *tin_log10(tin_tensor *x) {
  tin_scope scope = tin_scope_begin();
  return tn_return_float(scope, tin_div(tin_log(tn_widen_any(x)), tin_float(M_LN10)), tin_dtype_of(x));
}

tin_tensor *tin_tan(tin_tensor *x) {
  tin_scope scope = tin_scope_begin();
  if (tn_is_complex(tin_dtype_of(x))) return tin_scope_return(scope, tn_complex_tan(x));
  tin_tensor *angle = tn_widen(x);
  return tn_return_float(scope, tin_div(tin_sin(angle), tin_cos(angle)), tin_dtype_of(x));
}

/* sqrt(1 - x^2), factored so that it is accurate near 1 and -1. */
static tin_tensor *other_leg(tin_tensor *x) { return tin_sqrt(tin_mul(tin_sub(tin_int(1), x), tn_plus(x, 1))); }

tin_tensor *tin_asin(tin_tensor *x) {
  tin_scope scope = tin_scope_begin();
  tin_tensor *sine = tn_widen(x);
  return tn_return_float(scope, tin_atan2(sine, other_leg(sine)), tin_dtype_of(x));
}

tin_tensor *tin_acos(tin_tensor *x) {
  tin_scope scope = tin_scope_begin();
  tin_tensor *cosine = tn_widen(x);
  return tn_return_float(scope, tin_atan2(other_leg(cosine), cosine), tin_dtype_of(x));
}

tin_tensor *tin_atan(tin_tensor *x) {
  tin_scope scope = tin_scope_begin();
  return tn_return_float(scope, tin_atan2(tn_widen(x), tin_int(1)), tin_dtype_of(x));
}

/* exp(|x|) / 2 where `far`. exp(|x|) overflows a little sooner than that, so 64 is taken out, which is exact. */
static tin_tensor *half_exp(tin_tensor *x, tin_tensor *far) {
  return tn_times(tin_exp(tn_plus(tin_abs(tin_where(far, x, tin_int(0))), -64)), exp(64) / 2);
}

#define NEGLIGIBLE_EXPONENT 80 /* beyond it, exp(-x) is nothing beside exp(x) in any float type */

tin_tensor *tin_sinh(tin_tensor *x) {
  tin_scope scope = tin_scope_begin();
  if (tn_is_complex(tin_dtype_of(x))) return tin_scope_return(scope, tn_complex_sinh(x));
  tin_tensor *wide = tn_widen(x), *far = tin_gt(tin_abs(wide), tin_int(NEGLIGIBLE_EXPONENT));
  tin_tensor *near = tn_avoiding(far, wide, 0);
  tin_tensor *sinh_near = tn_times(tin_sub(tin_expm1(near), tin_expm1(tin_neg(near))), 0.5);
  return tn_return_float(scope, tin_where(far, tin_mul(half_exp(wide, far), tn_side_of(wide)), sinh_near),
                         tin_dtype_of(x));
}

tin_tensor *tin_cosh(tin_tensor *x) {
  tin_scope scope = tin_scope_begin();
  if (tn_is_complex(tin_dtype_of(x))) return tin_scope_return(scope, tn_complex_cosh(x));
  tin_tensor *wide = tn_widen(x), *far = tin_gt(tin_abs(wide), tin_int(NEGLIGIBLE_EXPONENT));
  tin_tensor *near = tn_avoiding(far, wide, 0);
  tin_tensor *cosh_near = tn_times(tin_add(tin_exp(near), tin_exp(tin_neg(near))), 0.5);
  return tn_return_float(scope, tin_where(far, half_exp(wide, far), cosh_near), tin_dtype_of(x));
}

#define NEGLIGIBLE_ONE 1e8 /* beyond it, 1 is nothing beside x^2 in any float type */

/* log(2 * x) where `far`: the limit of both asinh and acosh. */
static tin_tensor *log_of_twice(tin_tensor *x, tin_tensor *far) {
  return tn_plus(tin_log(tin_where(far, x, tin_int(1))), M_LN2);
}

tin_tensor *tin_asinh(tin_tensor *x) {
  tin_scope scope = tin_scope_begin();
  tin_tensor *wide = tn_widen(x), *side = tn_side_of(wide), *size = tin_mul(wide, side);
  tin_tensor *far = tin_gt(size, tin_float(NEGLIGIBLE_ONE)), *near = tn_avoiding(far, size, 0);
  /* sqrt(x^2 + 1) - 1, without the cancellation */
  tin_tensor *excess = tin_div(tin_square(near), tn_plus(tin_sqrt(tn_plus(tin_square(near), 1)), 1));
  tin_tensor *magnitude = tin_where(far, log_of_twice(size, far), tin_log1p(tin_add(near, excess)));
  return tn_return_float(scope, tin_mul(magnitude, side), tin_dtype_of(x));
}

tin_tensor *tin_acosh(tin_tensor *x) {
  tin_scope scope = tin_scope_begin();
  tin_tensor *wide = tn_widen(x), *far = tin_gt(wide, tin_float(NEGLIGIBLE_ONE));
  tin_tensor *near = tn_avoiding(far, wide, 2), *excess = tn_plus(near, -1);
  tin_tensor *root = tin_mul(tin_sqrt(excess), tin_sqrt(tn_plus(near, 1)));
  return tn_return_float(scope, tin_where(far, log_of_twice(wide, far), tin_log1p(tin_add(excess, root))),
                         tin_dtype_of(x));
}

tin_tensor *tin_atanh(tin_tensor *x) {
  tin_scope scope = tin_scope_begin();
  tin_tensor *wide = tn_widen(x);
  return tn_return_float(scope, tn_times(tin_sub(tin_log1p(wide), tin_log1p(tin_neg(wide))), 0.5), tin_dtype_of(x));
}

tin_tensor *tin_logical_not(tin_tensor *x) {
  tin_scope scope = tin_scope_begin();
  return tin_scope_return(scope, tin_neg(tin_cast(x, TIN_BOOL)));
}

tin_tensor *tin_bitwise_not(tin_tensor *x) {
  if (tin_dtype_of(x) == TIN_BOOL) return tin_logical_not(x);
  if (!tn_check_integers("bitwise_not", "the operand", x)) return NULL;
  tin_scope scope = tin_scope_begin();
  return tin_scope_return(scope, tin_bitwise_xor(x, tin_cast(tin_int(-1), tin_dtype_of(x))));
}

tin_tensor *tin_isnan(tin_tensor *x) { return tin_ne(x, x); }

tin_tensor *tin_isfinite(tin_tensor *x) {
  tin_scope scope = tin_scope_begin();
  return tin_scope_return(scope, tin_lt(tin_abs(tn_widen_any(x)), tin_float(INFINITY)));
}

tin_tensor *tin_isinf(tin_tensor *x, bool positive, bool negative) {
  tin_scope scope = tin_scope_begin();
  tin_tensor *wide = positive && negative ? tn_widen_any(x) : tn_widen(x);
  if (positive && negative) wide = tin_abs(wide);
  double sought = positive ? INFINITY : negative ? -INFINITY : NAN; /* nothing equals NaN */
  return tin_scope_return(scope, tin_eq(wide, tin_float(sought)));
}

tin_tensor *tin_isclose(tin_tensor *a, tin_tensor *b, double rtol, double atol, bool equal_nan) {
  tin_scope scope = tin_scope_begin();
  tin_dtype wide = tn_promoted_dtype(a, b);
  if (!tn_is_complex(wide)) wide = tn_wide_dtype(wide);
  tin_tensor *reference = tin_cast(b, wide), *error = tin_abs(tin_sub(tin_cast(a, wide), reference));
  tin_tensor *within = tin_le(error, tn_plus(tn_times(tin_abs(reference), rtol), atol));
  tin_tensor *close = tin_bitwise_or(tin_eq(a, b), tin_bitwise_and(tin_isfinite(error), within));
  if (equal_nan) close = tin_bitwise_or(close, tin_bitwise_and(tin_isnan(a), tin_isnan(b)));
  return tin_scope_return(scope, close);
}

tin_tensor *tin_allclose(tin_tensor *a, tin_tensor *b, double rtol, double atol, bool equal_nan) {
  tin_scope scope = tin_scope_begin();
  return tin_scope_return(scope, tin_all(tin_isclose(a, b, rtol, atol, equal_nan), TIN_ALL_AXES, TIN_DROP_DIMS));
}
