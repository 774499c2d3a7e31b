/* Activation functions. At a kink, each has the gradient that PyTorch gives it. */
#include "ops/ops.h"

static tin_tensor *gated(tin_tensor *x, tin_tensor *gate) { return tin_mul(x, tin_sigmoid(gate)); }

tin_tensor *tin_gelu(tin_tensor *x, tin_gelu_form approximation) {
  tin_scope scope = tin_scope_begin();
  tin_tensor *wide = tn_widen(x), *result;
  if (approximation == TIN_GELU_TANH) {
    /* (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel for negative u. */
    double slope = 2 * sqrt(2 / M_PI);
    result = gated(wide, tin_mul(wide, tn_plus(tn_times(tin_square(wide), 0.044715 * slope), slope)));
  } else {
    result = tin_mul(tn_times(wide, 0.5), tn_plus(tin_erf(tn_times(wide, M_SQRT1_2)), 1));
  }
  return tn_return_float(scope, result, tin_dtype_of(x));
}

tin_tensor *tin_silu(tin_tensor *x) {
  tin_scope scope = tin_scope_begin();
  tin_tensor *wide = tn_widen(x);
  return tn_return_float(scope, gated(wide, wide), tin_dtype_of(x));
}

tin_tensor *tin_quick_gelu(tin_tensor *x) {
  tin_scope scope = tin_scope_begin();
  tin_tensor *wide = tn_widen(x);
  return tn_return_float(scope, gated(wide, tn_times(wide, 1.702)), tin_dtype_of(x));
}

/* log(1 + exp(x)), with the exponent never positive. */
static tin_tensor *smooth_relu(tin_tensor *x) {
  tin_tensor *positive = tin_gt(x, tin_int(0));
  return tin_add(tin_relu(x), tin_log1p(tin_exp(tin_where(positive, tin_neg(x), x))));
}

/* The dtype of an activation of `x` with the parameters `a` and `b`. */
static tin_dtype activation_dtype(const tin_tensor *x, const tin_tensor *a, const tin_tensor *b) {
  return tin_dtype_promote(tn_float_dtype(tin_dtype_of(x)), tn_promoted_dtype(a, b));
}

/* A plain number stays weak, so that arithmetic between parameters is rounded only once. */
static tin_tensor *widened_for(tin_dtype result, tin_tensor *operand) {
  bool is_weak = tn_float_dtype(tin_dtype_of(operand)) == TIN_WEAKFLOAT;
  return tin_cast(operand, is_weak ? TIN_WEAKFLOAT : tn_wide_dtype(result));
}

tin_tensor *tin_softplus_with(tin_tensor *x, tin_tensor *beta) {
  tin_scope scope = tin_scope_begin();
  tin_dtype dtype = activation_dtype(x, beta, beta);
  beta = widened_for(dtype, beta);
  tin_tensor *scaled = tin_mul(widened_for(dtype, x), beta);
  return tn_return_float(scope, tin_mul(smooth_relu(scaled), tin_reciprocal(beta)), dtype);
}

tin_tensor *tin_softplus(tin_tensor *x, double beta) {
  tin_scope scope = tin_scope_begin();
  return tin_scope_return(scope, tin_softplus_with(x, tin_float(beta)));
}

tin_tensor *tin_mish(tin_tensor *x) {
  tin_scope scope = tin_scope_begin();
  tin_tensor *wide = tn_widen(x);
  return tn_return_float(scope, tin_mul(wide, tin_tanh(smooth_relu(wide))), tin_dtype_of(x));
}

tin_tensor *tin_logsigmoid(tin_tensor *x) {
  tin_scope scope = tin_scope_begin();
  return tn_return_float(scope, tin_neg(smooth_relu(tin_neg(tn_widen(x)))), tin_dtype_of(x));
}

tin_tensor *tin_softsign(tin_tensor *x) {
  tin_scope scope = tin_scope_begin();
  tin_tensor *wide = tn_widen(x);
  return tn_return_float(scope, tin_div(wide, tn_plus(tin_abs(wide), 1)), tin_dtype_of(x));
}

tin_tensor *tin_leaky_relu(tin_tensor *x, tin_tensor *slope) {
  tin_scope scope = tin_scope_begin();
  tin_tensor *wide = tn_widen(x);
  tin_tensor *result = tin_where(tin_gt(wide, tin_int(0)), wide, tin_mul(wide, slope));
  return tn_return_float(scope, result, tn_promoted_dtype(x, slope));
}

/* scale * (x if it is positive, else alpha * (exp(rate * x) - 1)) */
static tin_tensor *exponential_unit(tin_tensor *wide, tin_tensor *alpha, tin_tensor *rate, tin_tensor *scale) {
  tin_tensor *positive = tin_gt(wide, tin_int(0));
  tin_tensor *tail = tin_mul(tin_expm1(tin_mul(tn_avoiding(positive, wide, 0), rate)), tin_mul(alpha, scale));
  return tin_where(positive, tin_mul(wide, scale), tail);
}

tin_tensor *tin_elu_with(tin_tensor *x, tin_tensor *alpha) {
  tin_scope scope = tin_scope_begin();
  return tin_scope_return(scope, tin_selu_with(x, alpha, tin_float(1)));
}

tin_tensor *tin_celu_with(tin_tensor *x, tin_tensor *alpha) {
  tin_scope scope = tin_scope_begin();
  tin_dtype dtype = activation_dtype(x, alpha, alpha);
  alpha = widened_for(dtype, alpha);
  tin_tensor *result = exponential_unit(widened_for(dtype, x), alpha, tin_reciprocal(alpha), tin_float(1));
  return tn_return_float(scope, result, dtype);
}

tin_tensor *tin_selu_with(tin_tensor *x, tin_tensor *alpha, tin_tensor *gamma) {
  tin_scope scope = tin_scope_begin();
  tin_dtype dtype = activation_dtype(x, alpha, gamma);
  tin_tensor *result =
      exponential_unit(widened_for(dtype, x), widened_for(dtype, alpha), tin_float(1), widened_for(dtype, gamma));
  return tn_return_float(scope, result, dtype);
}

tin_tensor *tin_elu(tin_tensor *x, double alpha) { return tin_selu(x, alpha, 1); }

tin_tensor *tin_celu(tin_tensor *x, double alpha) {
  tin_scope scope = tin_scope_begin();
  return tin_scope_return(scope, tin_celu_with(x, tin_float(alpha)));
}

tin_tensor *tin_selu(tin_tensor *x, double alpha, double gamma) {
  tin_scope scope = tin_scope_begin();
  return tin_scope_return(scope, tin_selu_with(x, tin_float(alpha), tin_float(gamma)));
}

tin_tensor *tin_hardtanh(tin_tensor *x, tin_tensor *low, tin_tensor *high) {
  tin_scope scope = tin_scope_begin();
  tin_tensor *raised = tin_where(tin_le(x, low), low, x);
  return tin_scope_return(scope, tin_where(tin_ge(raised, high), high, raised));
}

tin_tensor *tin_relu6(tin_tensor *x) {
  tin_scope scope = tin_scope_begin();
  return tin_scope_return(scope, tin_hardtanh(x, tin_int(0), tin_int(6)));
}

tin_tensor *tin_hardsigmoid_with(tin_tensor *x, tin_tensor *alpha, tin_tensor *beta) {
  tin_scope scope = tin_scope_begin();
  tin_dtype dtype = activation_dtype(x, alpha, beta);
  tin_tensor *wide = widened_for(dtype, x), *slope = widened_for(dtype, alpha), *offset = widened_for(dtype, beta);

  /* Shifting first makes the usual corners, -3 and 3, exact even where a multiply and an add would be fused. */
  tin_scalar known;
  bool can_shift = tn_constant_of(slope, &known) && known.f != 0;
  tin_tensor *line =
      can_shift ? tin_mul(tin_add(wide, tin_div(offset, slope)), slope) : tin_add(tin_mul(wide, slope), offset);
  return tn_return_float(scope, tin_hardtanh(line, tin_int(0), tin_int(1)), dtype);
}

tin_tensor *tin_hardsigmoid(tin_tensor *x, double alpha, double beta) {
  tin_scope scope = tin_scope_begin();
  return tin_scope_return(scope, tin_hardsigmoid_with(x, tin_float(alpha), tin_float(beta)));
}

tin_tensor *tin_hardswish(tin_tensor *x) {
  tin_scope scope = tin_scope_begin();
  tin_tensor *wide = tn_widen(x);
  return tn_return_float(scope, tin_mul(wide, tin_hardsigmoid(wide, 1.0 / 6, 0.5)), tin_dtype_of(x));
}
