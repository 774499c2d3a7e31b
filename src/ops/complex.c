/* Functions of complex numbers, as formulas in their real and imaginary parts. The gradients of those formulas are the
 * conjugate gradients that optimizers need. */
#include "ops/ops.h"

static bool is_complex(const tin_tensor *x) { return tin_dtype_is_complex(tin_dtype_of(x)); }

tin_tensor *tin_polar(tin_tensor *magnitude, tin_tensor *angle) {
  tin_scope scope = tin_scope_begin();
  angle = tin_cast(angle, tn_wide_dtype(tn_promoted_dtype(magnitude, angle)));
  return tin_scope_return(scope, tin_complex(tin_mul(magnitude, tin_cos(angle)), tin_mul(magnitude, tin_sin(angle))));
}

tin_tensor *tin_conj(tin_tensor *x) {
  if (!is_complex(x)) return tin_real(x);
  tin_scope scope = tin_scope_begin();
  return tin_scope_return(scope, tin_complex(tin_real(x), tin_neg(tin_imag(x))));
}

tin_tensor *tin_angle(tin_tensor *x) {
  tin_scope scope = tin_scope_begin();
  return tin_scope_return(scope, tin_atan2(tin_imag(x), tin_real(x)));
}

tin_tensor *tin_as_real(tin_tensor *x) {
  tin_scope scope = tin_scope_begin();
  return tin_scope_return(scope, tin_stack(TIN_TENSORS(tin_real(x), tin_imag(x)), -1));
}

tin_tensor *tin_as_complex(tin_tensor *x) {
  if (!tn_check_rank("as_complex", x, 1)) return NULL;
  if (tin_size(x, -1) != 2)
    return tn_fail(TIN_ERR_VALUE, "as_complex: the last axis of shape %s must have size 2", tn_shape_of(x).text);
  tin_scope scope = tin_scope_begin();
  tin_tensor *real = tin_squeeze(tin_narrow(x, -1, 0, 1), -1), *imag = tin_squeeze(tin_narrow(x, -1, 1, 1), -1);
  return tin_scope_return(scope, tin_complex(real, imag));
}

static tin_tensor *times_i(tin_tensor *z) { return tin_complex(tin_neg(tin_imag(z)), tin_real(z)); }

/* 0 where `factor` is, even if `large` has overflowed. The gradient is that of the product. */
static tin_tensor *scaled_by(tin_tensor *large, tin_tensor *factor) {
  tin_tensor *lost = tin_bitwise_and(tin_eq(factor, tin_int(0)), tin_isinf(large, true, true));
  return tin_mul(tn_avoiding(lost, large, 0), factor);
}

static tin_tensor *product(tin_tensor *a, tin_tensor *b) {
  if (!is_complex(b)) return tin_complex(tin_mul(tin_real(a), b), tin_mul(tin_imag(a), b));
  if (!is_complex(a)) return product(b, a);
  tin_tensor *x = tin_real(a), *y = tin_imag(a), *u = tin_real(b), *v = tin_imag(b);
  return tin_complex(tin_sub(tin_mul(x, u), tin_mul(y, v)), tin_add(tin_mul(x, v), tin_mul(y, u)));
}

/* The divisor is scaled to about 1 first, so that its square stays in range. */
static tin_tensor *quotient(tin_tensor *a, tin_tensor *b) {
  if (!is_complex(b)) return tin_complex(tin_div(tin_real(a), b), tin_div(tin_imag(a), b));
  tin_tensor *scale = tin_detach(tin_maximum(tin_abs(tin_real(b)), tin_abs(tin_imag(b))));
  tin_tensor *extreme = tin_bitwise_or(tin_eq(scale, tin_int(0)), tin_isinf(scale, true, false));
  tin_tensor *unit = tin_where(extreme, tin_int(1), quotient(b, tn_avoiding(extreme, scale, 1)));
  tin_tensor *square = tin_add(tin_square(tin_real(unit)), tin_square(tin_imag(unit)));
  return quotient(product(a, quotient(tin_conj(unit), square)), scale);
}

/* The larger part comes from a sum that cannot cancel, and the smaller from it. */
static tin_tensor *square_root(tin_tensor *x, tin_tensor *y) {
  tin_tensor *larger = tin_sqrt(tin_add(tn_times(tin_hypot(x, y), 0.5), tn_times(tin_mul(x, tn_side_of(x)), 0.5)));
  tin_tensor *smaller = tin_div(y, tn_times(tn_avoiding(tin_eq(larger, tin_int(0)), larger, 1), 2));
  tin_tensor *left = tin_lt(x, tin_int(0)), *side = tn_side_of(y);
  return tin_complex(tin_where(left, tin_mul(smaller, side), larger), tin_where(left, tin_mul(larger, side), smaller));
}

/* With t = tanh x, in which nothing overflows. */
static tin_tensor *hyperbolic_tangent(tin_tensor *x, tin_tensor *y) {
  tin_tensor *t = tin_tanh(x), *c = tin_cos(y), *s = tin_sin(y);
  return quotient(tin_complex(tin_mul(t, c), s), tin_complex(c, tin_mul(t, s)));
}

static tin_tensor *log_of_one_plus(tin_tensor *x, tin_tensor *y) {
  tin_tensor *far = tin_gt(tin_hypot(x, y), tin_float(0.5)), *u = tn_avoiding(far, x, 0), *v = tn_avoiding(far, y, 0);
  tin_tensor *near = tn_times(tin_log1p(tin_add(tin_mul(u, tn_plus(u, 2)), tin_square(v))), 0.5);
  return tin_complex(tin_where(far, tin_log(tin_hypot(tn_plus(x, 1), y)), near), tin_atan2(y, tn_plus(x, 1)));
}

static tin_tensor *power(tin_tensor *base, tin_tensor *exponent) {
  tin_tensor *zero = tin_eq(base, tin_int(0));
  tin_tensor *at_zero = tin_detach(tn_float_pow(tin_int(0), tin_real(exponent)));
  return tin_where(zero, at_zero, tin_exp(product(tin_log(tn_avoiding(zero, base, 1)), exponent)));
}

static tin_tensor *formula(const char *name, tin_op op, tin_dtype dtype, tin_tensor *a, tin_tensor *b) {
  tin_tensor *x = tin_real(a), *y = tin_imag(a);
  switch (op) {
  case TIN_OP_NEG: return tin_complex(tin_neg(x), tin_neg(y));
  case TIN_OP_ABS: return tin_hypot(x, y);
  case TIN_OP_SQRT: return square_root(x, y);
  case TIN_OP_EXP: return tin_complex(tin_mul(tin_exp(x), tin_cos(y)), scaled_by(tin_exp(x), tin_sin(y)));
  case TIN_OP_EXP2: return tin_exp(tn_times(a, M_LN2));
  case TIN_OP_EXPM1:
    return tin_complex(tin_sub(tin_mul(tin_expm1(x), tin_cos(y)), tn_times(tin_square(tin_sin(tn_times(y, 0.5))), 2)),
                       tin_imag(tin_exp(a)));
  case TIN_OP_LOG: return tin_complex(tin_log(tin_hypot(x, y)), tin_atan2(y, x));
  case TIN_OP_LOG2: return tn_times(tin_log(a), M_LOG2E);
  case TIN_OP_LOG1P: return log_of_one_plus(x, y);
  case TIN_OP_SIN: return tin_complex(scaled_by(tin_cosh(y), tin_sin(x)), tin_mul(tin_sinh(y), tin_cos(x)));
  case TIN_OP_COS: return tin_complex(tin_mul(tin_cosh(y), tin_cos(x)), scaled_by(tin_sinh(y), tin_neg(tin_sin(x))));
  case TIN_OP_TANH: return hyperbolic_tangent(x, y);
  case TIN_OP_SIGMOID: return tin_reciprocal(tn_plus(tin_exp(tin_neg(a)), 1));
  case TIN_OP_ADD: return tin_complex(tin_add(x, tin_real(b)), tin_add(y, tin_imag(b)));
  case TIN_OP_SUB: return tin_complex(tin_sub(x, tin_real(b)), tin_sub(y, tin_imag(b)));
  case TIN_OP_MUL: return product(a, b);
  case TIN_OP_DIV: return quotient(a, b);
  case TIN_OP_POW: return power(tin_cast(a, dtype), b);
  case TIN_OP_EQ: return tin_bitwise_and(tin_eq(x, tin_real(b)), tin_eq(y, tin_imag(b)));
  case TIN_OP_NE: return tin_bitwise_or(tin_ne(x, tin_real(b)), tin_ne(y, tin_imag(b)));
  default: return tn_refuse_complex(name, dtype);
  }
}

tin_tensor *tn_complex_formula(const char *name, tin_op op, tin_dtype dtype, tin_tensor *a, tin_tensor *b) {
  tin_scope scope = tin_scope_begin();
  a = tin_cast(a, is_complex(a) ? dtype : tn_part_dtype(dtype));
  if (b) b = tin_cast(b, is_complex(b) ? dtype : tn_part_dtype(dtype));
  return tin_scope_return(scope, formula(name, op, dtype, a, b));
}

tin_tensor *tn_complex_tan(tin_tensor *z) { return tin_neg(times_i(tin_tanh(times_i(z)))); }
tin_tensor *tn_complex_sinh(tin_tensor *z) { return tin_neg(times_i(tin_sin(times_i(z)))); }
tin_tensor *tn_complex_cosh(tin_tensor *z) { return tin_cos(times_i(z)); }

tin_tensor *tn_complex_contract(tin_tensor *a, tin_tensor *b, uint32_t mask, tin_dtype dtype) {
  tin_dtype part = tn_part_dtype(dtype);
  if (!is_complex(a))
    return tin_complex(tn_contract(a, tin_real(b), mask, part), tn_contract(a, tin_imag(b), mask, part));
  tin_tensor *left = tn_contract(tin_real(a), b, mask, is_complex(b) ? dtype : part);
  tin_tensor *right = tn_contract(tin_imag(a), b, mask, is_complex(b) ? dtype : part);
  return tin_add(left, times_i(right));
}
