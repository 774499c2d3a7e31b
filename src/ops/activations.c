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

tin_tensor *tin_softplus(tin_tensor *x, double beta) {
  tin_scope scope = tin_scope_begin();
  return tn_return_float(scope, tn_times(smooth_relu(tn_times(tn_widen(x), beta)), 1 / beta), tin_dtype_of(x));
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
static tin_tensor *exponential_unit(tin_tensor *x, double alpha, double rate, double scale) {
  tin_scope scope = tin_scope_begin();
  tin_tensor *wide = tn_widen(x), *positive = tin_gt(wide, tin_int(0));
  tin_tensor *tail = tn_times(tin_expm1(tn_times(tn_avoiding(positive, wide, 0), rate)), alpha * scale);
  return tn_return_float(scope, tin_where(positive, tn_times(wide, scale), tail), tin_dtype_of(x));
}

tin_tensor *tin_elu(tin_tensor *x, double alpha) { return exponential_unit(x, alpha, 1, 1); }

tin_tensor *tin_celu(tin_tensor *x, double alpha) { return exponential_unit(x, alpha, 1 / alpha, 1); }

tin_tensor *tin_selu(tin_tensor *x, double alpha, double gamma) { return exponential_unit(x, alpha, 1, gamma); }

tin_tensor *tin_hardtanh(tin_tensor *x, tin_tensor *low, tin_tensor *high) {
  tin_scope scope = tin_scope_begin();
  tin_tensor *raised = tin_where(tin_le(x, low), low, x);
  return tin_scope_return(scope, tin_where(tin_ge(raised, high), high, raised));
}

tin_tensor *tin_relu6(tin_tensor *x) {
  tin_scope scope = tin_scope_begin();
  return tin_scope_return(scope, tin_hardtanh(x, tin_int(0), tin_int(6)));
}

tin_tensor *tin_hardsigmoid(tin_tensor *x, double alpha, double beta) {
  tin_scope scope = tin_scope_begin();
  /* Shifting first makes the usual corners, -3 and 3, exact even where a multiply and an add would be fused. */
  tin_tensor *wide = tn_widen(x);
  tin_tensor *line = alpha == 0 ? tn_plus(tn_times(wide, 0), beta) : tn_times(tn_plus(wide, beta / alpha), alpha);
  return tn_return_float(scope, tin_hardtanh(line, tin_int(0), tin_int(1)), tin_dtype_of(x));
}

tin_tensor *tin_hardswish(tin_tensor *x) {
  tin_scope scope = tin_scope_begin();
  tin_tensor *wide = tn_widen(x);
  return tn_return_float(scope, tin_mul(wide, tin_hardsigmoid(wide, 1.0 / 6, 0.5)), tin_dtype_of(x));
}
