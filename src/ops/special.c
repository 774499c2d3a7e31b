/* Special functions, from their series and recurrences, with as many terms as the dtype needs. As in elementwise.c, a
 * formula never sees an input outside its own range. */
#include "ops/ops.h"

static bool is_double(const tin_tensor *x) { return tin_dtype_of(x) == TIN_FLOAT64; }
static tin_tensor *below(tin_tensor *x, double limit) { return tin_lt(x, tin_float(limit)); }
static tin_tensor *equals(tin_tensor *x, double value) { return tin_eq(x, tin_float(value)); }
static tin_tensor *from(double value, tin_tensor *x) { return tin_sub(tin_float(value), x); }
static tin_tensor *only_where(tin_tensor *safe, tin_tensor *x, double stand_in) {
  return tin_where(safe, x, tin_float(stand_in));
}

static tin_tensor *in_working_dtype(tin_tensor *x, tin_dtype dtype) {
  return tin_cast(x, tn_strong_dtype(dtype) == TIN_FLOAT64 ? TIN_FLOAT64 : TIN_FLOAT32);
}

static tin_tensor *evaluate(const char *op, tin_tensor *(*formula)(tin_tensor *), tin_tensor *x) {
  if (!tn_check_tensor(op, x)) return NULL;
  tin_scope scope = tin_scope_begin();
  return tn_return_float(scope, formula(in_working_dtype(x, tin_dtype_of(x))), tn_strong_dtype(tin_dtype_of(x)));
}

tin_tensor *tin_hypot(tin_tensor *a, tin_tensor *b) {
  tin_scope scope = tin_scope_begin();
  tin_dtype dtype = tn_promoted_dtype(a, b);
  a = tin_cast(a, tn_wide_dtype(dtype));
  b = tin_cast(b, tn_wide_dtype(dtype));
  /* Powers of two scale exactly. */
  double far = is_double(a) ? 0x1p500 : 0x1p60, shift = is_double(a) ? 0x1p600 : 0x1p90;
  tin_tensor *size = tin_add(tin_abs(a), tin_abs(b));
  tin_tensor *scale =
      tin_where(below(size, 1 / far), tin_float(shift), only_where(below(size, far), tin_int(1), 1 / shift));
  tin_tensor *root = tn_norm_root(tin_add(tin_square(tin_mul(a, scale)), tin_square(tin_mul(b, scale))));
  tin_tensor *infinite = tin_bitwise_or(tin_isinf(a, true, true), tin_isinf(b, true, true));
  return tn_return_float(scope, tn_avoiding(infinite, tin_div(root, scale), INFINITY), dtype);
}

/* The error function's family. */

/* For x >= 0, erfcx is the integral of exp(-t^2) x / (pi (t^2 + x^2)) over all t. The midpoint rule misses it only by
 * the residues of the poles, and by exp(-pi^2 / step^2). */
static tin_tensor *scaled_tail(tin_tensor *x) {
  double step = is_double(x) ? 0.5 : 0.75;
  tin_tensor *far = tin_gt(x, tin_float(1e9)), *near = tn_avoiding(far, x, 1), *sum = tin_int(0);
  for (int k = is_double(x) ? 12 : 5; k >= 0; k--) {
    double t = (k + 0.5) * step;
    sum = tin_add(sum, tin_div(tin_float(exp(-t * t) * 2 * step / M_PI), tn_plus(tin_square(near), t * t)));
  }
  tin_tensor *has_poles = below(x, M_PI / step), *small = only_where(has_poles, x, 0);
  tin_tensor *poles = tin_mul(tn_times(tin_exp(tin_square(small)), 2), tin_sigmoid(tn_times(small, -2 * M_PI / step)));
  tin_tensor *limit = tin_div(tin_float(M_2_SQRTPI / 2), only_where(far, x, 1));
  return tin_where(far, limit, tin_add(tin_mul(near, sum), only_where(has_poles, poles, 0)));
}

/* exp(sign * x^2), for x >= 0. The square of the leading bits is exact, so that exp has no error to magnify. */
static tin_tensor *exp_of_square(tin_tensor *x, double sign) {
  x = tn_avoiding(tin_gt(x, tin_int(30)), x, 30);
  tin_tensor *high = tn_times(tin_floor(tn_times(x, 64)), 1.0 / 64);
  tin_tensor *rest = tin_mul(tin_sub(x, high), tin_add(x, high));
  return tin_mul(tin_exp(tn_times(tin_square(high), sign)), tin_exp(tn_times(rest, sign)));
}

static tin_tensor *erfc_formula(tin_tensor *x) {
  tin_tensor *near = below(x, 0.5), *far = tn_avoiding(near, x, 1);
  return tin_where(near, from(1, tin_erf(x)), tin_mul(exp_of_square(far, -1), scaled_tail(far)));
}

static tin_tensor *erfcx_formula(tin_tensor *x) {
  tin_tensor *negative = below(x, 0), *tail = scaled_tail(tin_mul(x, tn_side_of(x)));
  return tin_where(negative, tin_sub(tn_times(exp_of_square(only_where(negative, tin_neg(x), 0), 1), 2), tail), tail);
}

static tin_tensor *log_ndtr_formula(tin_tensor *x) {
  tin_tensor *negative = below(x, 0), *t = tn_times(tin_mul(x, tn_side_of(x)), M_SQRT1_2);
  tin_tensor *half_tail = tn_times(scaled_tail(t), 0.5);
  return tin_where(negative, tin_sub(tin_log(half_tail), tin_square(t)),
                   tin_log1p(tin_neg(tin_mul(half_tail, exp_of_square(t, -1)))));
}

/* The x >= 0 with erf(x) = y and erfc(x) = q, of which the smaller is the more exact. Newton's method, on the logarithm
 * in the tail, starts from a guess that has both limits of erf(x)^2 = 1 - exp(-c x^2): c = 4 / pi, and then 1. */
static tin_tensor *inverse_error(tin_tensor *y, tin_tensor *q) {
  tin_tensor *at_end = equals(q, 0), *central = below(y, 0.5);
  tin_tensor *log_q = tin_log(tn_avoiding(at_end, q, 0.25)), *w = tin_neg(tin_add(log_q, tin_log1p(y)));
  tin_tensor *c = tn_plus(tin_div(tin_float(4 / M_PI - 1), tn_plus(tn_times(w, 0.11), 1)), 1);
  tin_tensor *x = tin_detach(tin_where(central, tn_times(y, 1.04 / M_2_SQRTPI), tin_sqrt(tin_div(w, c))));
  for (int step = 0; step < (is_double(y) ? 4 : 3); step++) {
    tin_tensor *inner = only_where(central, x, 0), *tail = scaled_tail(x);
    tin_tensor *inner_step = tin_mul(tin_sub(y, tin_erf(inner)), tin_exp(tin_square(inner)));
    tin_tensor *outer_step = tin_mul(tin_sub(tin_sub(tin_log(tail), tin_square(x)), log_q), tail);
    x = tin_add(x, tn_times(tin_where(central, inner_step, outer_step), 1 / M_2_SQRTPI));
  }
  return tn_avoiding(at_end, x, INFINITY);
}

static tin_tensor *erfinv_formula(tin_tensor *y) {
  tin_tensor *size = tin_mul(y, tn_side_of(y));
  return tin_mul(inverse_error(size, from(1, size)), tn_side_of(y));
}

static tin_tensor *ndtri_formula(tin_tensor *p) {
  tin_tensor *y = tn_plus(tn_times(p, 2), -1), *q = tn_times(tin_where(below(y, 0), p, from(1, p)), 2);
  return tn_times(tin_mul(inverse_error(tin_mul(y, tn_side_of(y)), q), tn_side_of(y)), M_SQRT2);
}

tin_tensor *tin_erfc(tin_tensor *x) { return evaluate("erfc", erfc_formula, x); }
tin_tensor *tin_erfcx(tin_tensor *x) { return evaluate("erfcx", erfcx_formula, x); }
tin_tensor *tin_erfinv(tin_tensor *x) { return evaluate("erfinv", erfinv_formula, x); }
tin_tensor *tin_log_ndtr(tin_tensor *x) { return evaluate("log_ndtr", log_ndtr_formula, x); }
tin_tensor *tin_ndtri(tin_tensor *p) { return evaluate("ndtri", ndtri_formula, p); }

/* The gamma function's family. Each steps its argument up by a recurrence, to where Stirling's series is exact. */

/* Bernoulli's numbers B(2), B(4), ... */
static const double bernoulli[] = {1.0 / 6,  -1.0 / 30,     1.0 / 42, -1.0 / 30,
                                   5.0 / 66, -691.0 / 2730, 7.0 / 6,  -3617.0 / 510};

static int n_steps(const tin_tensor *x) { return is_double(x) ? 10 : 3; }
static int n_terms(const tin_tensor *x) { return is_double(x) ? 8 : 5; }

/* The sum of B(2k) / (2k z^2k), or for its integral of B(2k) / (2k (2k - 1) z^(2k - 1)). */
static tin_tensor *stirling_series(tin_tensor *z, bool integral) {
  tin_tensor *inverse = tin_reciprocal(z), *sum = tin_int(0);
  for (int k = n_terms(z); k > 0; k--)
    sum = tn_plus(tin_mul(sum, tin_square(inverse)), bernoulli[k - 1] / (2 * k) / (integral ? 2 * k - 1 : 1));
  return tin_mul(sum, integral ? inverse : tin_square(inverse));
}

/* pi times the distance from the nearest whole number. */
static tin_tensor *reduced_angle(tin_tensor *x) { return tn_times(tin_sub(x, tin_round(x)), M_PI); }

static tin_tensor *lgamma_formula(tin_tensor *x) {
  tin_tensor *negative = below(x, 0), *a = tin_where(negative, from(1, x), x), *z = tn_plus(a, n_steps(x));
  tin_tensor *small = below(a, 1), *ratio = tin_div(tn_avoiding(small, a, 1), z);
  for (int k = 1; k < n_steps(x); k++) ratio = tin_mul(ratio, tin_div(tn_plus(a, k), z));
  tin_tensor *y = tin_mul(tn_plus(a, -0.5), tn_plus(tin_log(z), -1));
  y = tin_add(y, tin_sub(stirling_series(z, true), tn_plus(tin_log(ratio), n_steps(x) + 0.5 - log(2 * M_PI) / 2)));
  y = tin_sub(y, tin_log(only_where(small, a, 1)));
  y = tin_where(tin_bitwise_or(equals(x, 1), equals(x, 2)), tin_sub(y, tin_detach(y)), y);

  tin_tensor *sine = tin_abs(tin_sin(reduced_angle(only_where(negative, x, 0.5))));
  y = tin_where(negative, tin_sub(from(log(M_PI), tin_log(sine)), y), y);
  return tn_avoiding(tin_isinf(x, true, true), y, INFINITY);
}

static tin_tensor *digamma_formula(tin_tensor *x) {
  tin_tensor *negative = below(x, 0), *a = tin_where(negative, from(1, x), x), *z = tn_plus(a, n_steps(x));
  tin_tensor *sum = tin_add(stirling_series(z, false), tin_div(tin_float(0.5), z));
  for (int k = n_steps(x) - 1; k >= 0; k--) sum = tin_add(sum, tin_reciprocal(k ? tn_plus(a, k) : a));
  tin_tensor *angle = reduced_angle(only_where(negative, x, 0.25));
  tin_tensor *reflection = tn_avoiding(equals(angle, 0), tin_div(tin_float(M_PI), tin_tan(angle)), NAN);
  return tin_sub(tin_sub(tin_log(z), sum), only_where(negative, reflection, 0));
}

/* By Euler's and Maclaurin's formula, for q > 0. */
static tin_tensor *zeta_series(tin_tensor *s, tin_tensor *q) {
  int steps = n_steps(q) + 2;
  tin_tensor *z = tn_plus(q, steps), *sum = tin_int(0), *inverse = tin_reciprocal(z);
  for (int k = n_terms(q); k > 0; k--) {
    tin_tensor *growth = tin_mul(tin_mul(tn_plus(s, 2 * k - 1), inverse), tin_mul(tn_plus(s, 2 * k), inverse));
    sum = tn_plus(tin_mul(sum, growth), bernoulli[k - 1] / tgamma(2 * k + 1));
  }
  tin_tensor *power = tn_float_pow(z, from(1, s));
  sum = tin_add(tin_mul(tn_plus(tin_mul(sum, tin_mul(s, inverse)), 0.5), inverse), tin_reciprocal(tn_plus(s, -1)));
  sum = tin_mul(power, tn_avoiding(equals(power, 0), sum, 0));
  for (int k = steps - 1; k >= 0; k--) sum = tin_add(sum, tn_float_pow(tn_plus(q, k), tin_neg(s)));
  return sum;
}

/* The terms below zero are, but for their sign, the difference of two more such sums. */
static tin_tensor *zeta_formula(tin_tensor *s, tin_tensor *q) {
  tin_tensor *negative = below(q, 0), *left = only_where(negative, q, -0.5);
  tin_tensor *sum = zeta_series(s, tin_where(negative, tin_sub(q, tin_floor(q)), q));
  tin_tensor *mirrored = tin_sub(zeta_series(s, tin_sub(tin_ceil(left), left)), zeta_series(s, from(1, left)));
  tin_tensor *sign = tn_float_pow(tin_int(-1), tin_detach(only_where(negative, s, 0)));
  sum = tin_add(sum, only_where(negative, tin_mul(sign, mirrored), 0));
  tin_tensor *at_pole = tin_bitwise_and(tin_le(q, tin_int(0)), tin_eq(q, tin_floor(q)));
  return tn_avoiding(below(s, 1), tn_avoiding(tin_bitwise_or(at_pole, equals(s, 1)), sum, INFINITY), NAN);
}

tin_tensor *tin_lgamma(tin_tensor *x) { return evaluate("lgamma", lgamma_formula, x); }

tin_tensor *tin_zeta(tin_tensor *s, tin_tensor *q) {
  tin_scope scope = tin_scope_begin();
  tin_dtype dtype = tn_strong_dtype(tn_promoted_dtype(s, q));
  return tn_return_float(scope, zeta_formula(in_working_dtype(s, dtype), in_working_dtype(q, dtype)), dtype);
}

tin_tensor *tin_polygamma(tin_tensor *x, int order) {
  if (order < 0) return tn_fail(TIN_ERR_VALUE, "polygamma: the order %d is negative", order);
  if (order == 0) return evaluate("digamma", digamma_formula, x);
  tin_scope scope = tin_scope_begin();
  tin_tensor *sum = tin_zeta(tin_float(order + 1.0), in_working_dtype(x, tin_dtype_of(x)));
  return tn_return_float(scope, tn_times(sum, (order % 2 ? 1 : -1) * tgamma(order + 1.0)),
                         tn_strong_dtype(tin_dtype_of(x)));
}

/* The power series near zero, whose terms are all positive, and Hankel's expansion beyond. */
tin_tensor *tin_bessel_i(tin_tensor *x, int order, bool scaled) {
  if (order != 0 && order != 1) return tn_fail(TIN_ERR_VALUE, "bessel_i: the order must be 0 or 1, not %d", order);
  tin_scope scope = tin_scope_begin();
  tin_tensor *wide = in_working_dtype(x, tin_dtype_of(x)), *size = tin_abs(wide);
  tin_tensor *is_near = below(size, is_double(wide) ? 20 : 10);
  tin_tensor *near = only_where(is_near, wide, 0), *far = tn_avoiding(is_near, size, 20);

  tin_tensor *series = tin_int(1), *expansion = tin_int(1), *inverse = tin_reciprocal(far);
  for (int k = is_double(wide) ? 36 : 18; k > 0; k--)
    series = tn_plus(tin_mul(series, tn_times(tin_square(near), 0.25 / (k * (k + order)))), 1);
  for (int k = is_double(wide) ? 24 : 9; k > 0; k--)
    expansion = tn_plus(tin_mul(expansion, tn_times(inverse, ((2 * k - 1) * (2 * k - 1) - 4 * order) / (8.0 * k))), 1);
  expansion = tin_mul(expansion, tin_sqrt(tn_times(inverse, 1 / (2 * M_PI))));
  if (order == 1) {
    series = tin_mul(series, tn_times(near, 0.5));
    expansion = tin_mul(expansion, tn_side_of(wide));
  }
  tin_tensor *half = tin_exp(tn_times(far, 0.5));
  if (scaled) series = tin_mul(series, tin_exp(tin_neg(tin_abs(near))));
  if (!scaled)
    expansion = tin_where(equals(far, INFINITY), order ? wide : size, tin_mul(tin_mul(expansion, half), half));
  return tn_return_float(scope, tin_where(is_near, series, expansion), tn_strong_dtype(tin_dtype_of(x)));
}

/* With |x| = cos t, or cosh t beyond 1, T(n) is cos(n t), and U(n) is sin((n + 1) t) / sin t. */
static tin_tensor *chebyshev(tin_tensor *x, tin_tensor *n, bool second_kind) {
  tin_tensor *size = tin_mul(x, tn_side_of(x)), *inside = below(size, 1), *at_end = equals(size, 1);
  tin_tensor *angle = tin_acos(only_where(inside, size, 0));
  tin_tensor *area = tin_acosh(tn_avoiding(tin_le(size, tin_int(1)), size, 1.0001)), *m = tn_plus(n, second_kind), *y;
  if (second_kind)
    y = tin_where(inside, tin_div(tin_sin(tin_mul(m, angle)), tin_sin(angle)),
                  tin_div(tin_sinh(tin_mul(m, area)), tin_sinh(area)));
  else
    y = tin_where(inside, tin_cos(tin_mul(m, angle)), tin_cosh(tin_mul(m, area)));
  /* At the end, its tangent. */
  tin_tensor *slope = second_kind ? tn_times(tin_mul(n, tn_plus(n, 2)), 1.0 / 3) : tin_square(n);
  tin_tensor *tangent = tn_plus(tin_mul(slope, tn_plus(size, -1)), 1);
  y = tin_where(at_end, second_kind ? tin_mul(m, tangent) : tangent, y);
  return tin_mul(y, tn_float_pow(tn_side_of(x), n));
}

tin_tensor *tin_chebyshev(tin_tensor *x, tin_tensor *degree, tin_chebyshev_kind kind) {
  if (kind > TIN_CHEBYSHEV_W) return tn_fail(TIN_ERR_VALUE, "chebyshev: there is no kind %d", kind);
  tin_scope scope = tin_scope_begin();
  tin_dtype dtype = tn_strong_dtype(tn_promoted_dtype(x, degree));
  x = in_working_dtype(x, dtype);
  tin_tensor *n = tin_trunc(in_working_dtype(tin_detach(degree), dtype)), *y = chebyshev(x, n, kind != TIN_CHEBYSHEV_T);
  if (kind >= TIN_CHEBYSHEV_V) y = (kind == TIN_CHEBYSHEV_V ? tin_sub : tin_add)(y, chebyshev(x, tn_plus(n, -1), true));
  return tn_return_float(scope, tn_avoiding(below(n, 0), tn_avoiding(equals(n, 0), y, 1), 0), dtype);
}
