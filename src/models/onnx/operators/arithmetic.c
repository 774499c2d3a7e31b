/* Casts, elementwise math, activations and products. */
#include "models/onnx/operator.h"

#include <float.h>
#include <math.h>
#include <string.h>
#include <strings.h>

/* Casts. */

/* The library's cast saturates at an fp8 type's limits, but leaves infinities alone. */
tin_tensor *tn_onnx_saturated(tin_tensor *x, tin_dtype dtype) {
  static const double largest[TIN_DTYPE_COUNT] = {
      [TIN_FP8E4M3] = 448, [TIN_FP8E4M3FNUZ] = 240, [TIN_FP8E5M2] = 57344, [TIN_FP8E5M2FNUZ] = 57344};
  if (largest[dtype] > 0)
    x = tin_clamp(tin_cast(x, TIN_FLOAT32), tin_float(-largest[dtype]), tin_float(largest[dtype]));
  return tin_cast(x, dtype);
}

static tin_tensor *cast_to(tn_onnx_call *c, tin_dtype dtype) {
  return (tn_onnx_int(c, "saturate", 1) ? tn_onnx_saturated : tin_cast_unsaturated)(tn_onnx_input(c, 0), dtype);
}

static tin_tensor *cast(tn_onnx_call *c) { return cast_to(c, tn_onnx_dtype_attribute(c, "to", TIN_AUTO, NULL)); }

static tin_tensor *cast_like(tn_onnx_call *c) {
  const tn_onnx_value *like = tn_onnx_input_value(c, 1);
  return like->bits ? tn_onnx_refuse(c, TIN_ERR_UNSUPPORTED, "a cast to %d bits is not supported", like->bits)
                    : cast_to(c, like->dtype);
}

static tin_tensor *bit_cast(tn_onnx_call *c) {
  return tin_bitcast(tn_onnx_input(c, 0), tn_onnx_dtype_attribute(c, "to", TIN_AUTO, NULL));
}

/* Elementwise math. */

/* For a function that takes integers to floats. */
static tin_tensor *in_own_dtype(tn_onnx_call *c) {
  tin_tensor *x = tn_onnx_input(c, 0);
  return tin_cast(c->node->op->unary(x), tin_dtype_of(x));
}

static tin_tensor *divide(tin_tensor *a, tin_tensor *b) {
  return tin_div_rounded(a, b, tin_dtype_is_float(tin_dtype_of(a)) ? TIN_ROUND_NONE : TIN_ROUND_TRUNC);
}

static tin_tensor *modulo(tn_onnx_call *c) {
  return (tn_onnx_int(c, "fmod", 0) ? tin_fmod : tin_mod)(tn_onnx_input(c, 0), tn_onnx_input(c, 1));
}

/* As a plain number, an exponent such as 2 or 0.5 becomes a product or a root. */
static tin_tensor *power(tn_onnx_call *c) {
  tin_tensor *base = tn_onnx_input(c, 0);
  const tn_onnx_value *exponent = tn_onnx_input_value(c, 1);
  bool is_number = exponent->numbers && !exponent->is_symbolic && exponent->count == 1 &&
                   exponent->rank <= tin_rank(base) && tin_dtype_is_float(tin_dtype_of(base));
  return tin_cast(tin_pow(base, is_number ? tin_float(tn_onnx_float_at(exponent, 0)) : tn_onnx_input(c, 1)),
                  tin_dtype_of(base));
}

static tin_tensor *mean(tn_onnx_call *c) {
  tin_tensor *first = tn_onnx_input(c, 0), *total = tn_onnx_widen(first);
  for (int i = 1; i < c->n_inputs; i++) total = tin_add(total, tn_onnx_input(c, i));
  return tin_cast(tin_div(total, tin_int(c->n_inputs)), tin_dtype_of(first));
}

static tin_tensor *bit_shift(tn_onnx_call *c) {
  return (tn_onnx_choice(c, "direction", "LEFT RIGHT") ? tin_rshift : tin_lshift)(tn_onnx_input(c, 0),
                                                                                  tn_onnx_input(c, 1));
}

static tin_tensor *is_inf(tn_onnx_call *c) {
  return tin_isinf(tn_onnx_input(c, 0), tn_onnx_int(c, "detect_positive", 1), tn_onnx_int(c, "detect_negative", 1));
}

static tin_tensor *where(tn_onnx_call *c) {
  return tin_where(tn_onnx_input(c, 0), tn_onnx_input(c, 1), tn_onnx_input(c, 2));
}

static tin_tensor *clip_bound(tn_onnx_call *c, int position, const char *name) {
  if (tn_onnx_find_attribute(c, name)) return tin_float(tn_onnx_float(c, name, 0));
  tin_tensor *bound = tn_onnx_optional(c, position);
  return bound && tin_numel(bound) == 1 ? tn_onnx_checked(c, tin_reshape(bound, NULL, 0)) : bound;
}

static tin_tensor *clip(tn_onnx_call *c) {
  tin_tensor *x = tn_onnx_input(c, 0), *low = clip_bound(c, 1, "min"), *high = clip_bound(c, 2, "max");
  double largest = tin_dtype_of(x) == TIN_FLOAT32 ? FLT_MAX : tin_dtype_of(x) == TIN_FLOAT64 ? DBL_MAX : 0;
  if (largest > 0) { /* a bound that is left out is finite */
    if (!low) low = tin_float(-largest);
    if (!high) high = tin_float(largest);
  }
  return low || high ? tin_clamp(x, low, high) : x;
}

/* Activations with parameters. Recurrent layers and fused operators name these too. */

static tin_tensor *affine(tin_tensor *x, double alpha, double beta) {
  return tin_add(tin_mul(x, tin_float(alpha)), tin_float(beta));
}

static tin_tensor *leaky_relu(tin_tensor *x, double alpha) { return tin_leaky_relu(x, tin_float(alpha)); }

static tin_tensor *thresholded_relu(tin_tensor *x, double alpha) {
  return tin_where(tin_gt(x, tin_float(alpha)), x, tin_int(0));
}

static tin_tensor *scaled_tanh(tin_tensor *x, double alpha, double beta) {
  return tin_mul(tin_tanh(tin_mul(x, tin_float(beta))), tin_float(alpha));
}

static tin_tensor *softplus(tin_tensor *x) { return tin_softplus(x, 1); }

static tin_tensor *swish(tin_tensor *x, double alpha) {
  return alpha == 1 ? tin_silu(x) : tin_mul(x, tin_sigmoid(tin_mul(x, tin_float(alpha))));
}

static tin_tensor *clamp(tin_tensor *x, double low, double high) {
  return tin_clamp(x, tin_float(low), tin_float(high));
}

static const struct tn_onnx_activation_kind {
  const char *name;
  tin_tensor *(*plain)(tin_tensor *x);
  tin_tensor *(*with_alpha)(tin_tensor *x, double alpha);
  tin_tensor *(*with_both)(tin_tensor *x, double alpha, double beta);
  double alpha, beta; /* by default */
} activations[] = {
    {"Relu", tin_relu},
    {"Tanh", tin_tanh},
    {"Sigmoid", tin_sigmoid},
    {"Softsign", tin_softsign},
    {"Softplus", softplus},
    {"HardSwish", tin_hardswish},
    {"LeakyRelu", .with_alpha = leaky_relu, .alpha = 0.01f},
    {"ThresholdedRelu", .with_alpha = thresholded_relu, .alpha = 1},
    {"Elu", .with_alpha = tin_elu, .alpha = 1},
    {"Celu", .with_alpha = tin_celu, .alpha = 1},
    {"Swish", .with_alpha = swish, .alpha = 1},
    {"com.microsoft.QuickGelu", .with_alpha = swish, .alpha = 1.702f},
    {"Affine", .with_both = affine, .alpha = 1},
    {"ScaledTanh", .with_both = scaled_tanh, .alpha = 1, .beta = 1},
    {"HardSigmoid", .with_both = tin_hardsigmoid, .alpha = 0.2f, .beta = 0.5},
    {"Selu", .with_both = tin_selu, .alpha = 1.67326319217681884765625, .beta = 1.05070102214813232421875},
    {"Clip", .with_both = clamp, .alpha = -INFINITY, .beta = INFINITY},
};

static double take_parameter(tn_onnx_parameters *list, double otherwise) {
  return list && list->count > 0 ? (list->count--, list->at++)->f : otherwise;
}

tn_onnx_activation tn_onnx_find_activation(tn_onnx_call *c, const char *name, tn_onnx_parameters *alphas,
                                           tn_onnx_parameters *betas) {
  for (const struct tn_onnx_activation_kind *kind = activations; kind < activations + TN_COUNT(activations); kind++) {
    if (strcasecmp(kind->name, name) != 0) continue;
    double alpha = kind->plain ? 0 : take_parameter(alphas, kind->alpha);
    return (tn_onnx_activation){kind, alpha, kind->with_both ? take_parameter(betas, kind->beta) : 0};
  }
  tn_onnx_refuse(c, TIN_ERR_UNSUPPORTED, "the activation %s is not supported", name);
  return (tn_onnx_activation){activations};
}

tin_tensor *tn_onnx_activate(tn_onnx_activation a, tin_tensor *x) {
  if (a.kind->plain) return a.kind->plain(x);
  return a.kind->with_alpha ? a.kind->with_alpha(x, a.alpha) : a.kind->with_both(x, a.alpha, a.beta);
}

static tin_tensor *activation(tn_onnx_call *c) {
  tn_onnx_activation a = tn_onnx_find_activation(c, c->node->op->name, NULL, NULL);
  a.alpha = tn_onnx_float(c, "alpha", a.alpha);
  a.beta = tn_onnx_float(c, "gamma", tn_onnx_float(c, "beta", a.beta));
  return tn_onnx_activate(a, tn_onnx_input(c, 0));
}

static tin_tensor *parametric_relu(tin_tensor *x, tin_tensor *slope) {
  if (tin_dtype_is_float(tin_dtype_of(x))) return tin_leaky_relu(x, slope);
  return tin_where(tin_lt(x, tin_int(0)), tin_mul(x, slope), x);
}

static tin_tensor *shrink(tn_onnx_call *c) {
  tin_tensor *x = tn_onnx_input(c, 0), *bias = tin_float(tn_onnx_float(c, "bias", 0));
  double limit = tn_onnx_float(c, "lambd", 0.5);
  tin_tensor *upper = tin_where(tin_gt(x, tin_float(limit)), tin_sub(x, bias), tin_int(0));
  return tin_cast(tin_where(tin_lt(x, tin_float(-limit)), tin_add(x, bias), upper), tin_dtype_of(x));
}

static tin_tensor *gelu(tn_onnx_call *c) {
  tin_gelu_form form = tn_onnx_choice(c, "approximate", "none tanh") ? TIN_GELU_TANH : TIN_GELU_NONE;
  return tin_gelu(tn_onnx_add_optional(tn_onnx_input(c, 0), tn_onnx_optional(c, 1)), form);
}

static tin_tensor *fast_gelu(tn_onnx_call *c) {
  return tin_gelu(tn_onnx_add_optional(tn_onnx_input(c, 0), tn_onnx_optional(c, 1)), TIN_GELU_TANH);
}

static tin_tensor *bias_split_gelu(tn_onnx_call *c) {
  tin_tensor *x = tin_add(tn_onnx_input(c, 0), tn_onnx_input(c, 1));
  tin_dim half = tin_dim_floordiv(tin_size(x, -1), 2);
  return tin_mul(tin_narrow(x, -1, 0, half), tin_gelu(tin_narrow(x, -1, half, half), TIN_GELU_NONE));
}

/* Products. */

static tin_tensor *scaled(tin_tensor *x, double factor) { return factor == 1 ? x : tin_mul(x, tin_float(factor)); }

tin_tensor *tn_onnx_transposed_if(tn_onnx_call *c, const char *name, tin_tensor *x) {
  return tn_onnx_int(c, name, 0) && tin_rank(x) > 1 ? tin_transpose(x, -1, -2) : x;
}

static tin_tensor *matmul(tin_tensor *a, tin_tensor *b) {
  return tin_matmul_as(a, b, tin_dtype_is_int(tin_dtype_of(a)) ? tin_dtype_of(a) : TIN_AUTO);
}

/* A product may outgrow a half before "alpha" brings it back, so then it is float32. */
static tin_tensor *scaled_product(tn_onnx_call *c, tin_tensor *a, tin_tensor *b) {
  double alpha = tn_onnx_float(c, "alpha", 1);
  bool is_half = tin_dtype_of(a) == TIN_FLOAT16;
  return scaled(is_half && alpha != 1 ? tin_matmul_as(a, b, TIN_FLOAT32) : matmul(a, b), alpha);
}

static tin_tensor *gemm(tn_onnx_call *c) {
  tin_tensor *a = tn_onnx_input(c, 0), *term = tn_onnx_optional(c, 2);
  double beta = tn_onnx_float(c, "beta", 1);
  tin_tensor *y =
      scaled_product(c, tn_onnx_transposed_if(c, "transA", a), tn_onnx_transposed_if(c, "transB", tn_onnx_input(c, 1)));
  return tin_cast(term && beta != 0 ? tin_add(y, scaled(term, beta)) : y, tin_dtype_of(a));
}

static tin_tensor *fused_gemm(tn_onnx_call *c) {
  tn_onnx_activation a = tn_onnx_find_activation(c, tn_onnx_string(c, "activation", ""), NULL, NULL);
  a.alpha = tn_onnx_float(c, "activation_alpha", a.alpha);
  a.beta = tn_onnx_float(c, "activation_gamma", tn_onnx_float(c, "activation_beta", a.beta));
  return tn_onnx_activate(a, gemm(c));
}

static tin_tensor *fused_factor(tn_onnx_call *c, int position, const char *batch_last, const char *transposed) {
  tin_tensor *x = tn_onnx_input(c, position);
  return tn_onnx_transposed_if(
      c, transposed, tn_onnx_int(c, batch_last, 0) && tin_rank(x) > 2 ? tn_onnx_move_axis(x, 0, tin_rank(x) - 2) : x);
}

static tin_tensor *fused_matmul(tn_onnx_call *c) {
  tin_tensor *a = fused_factor(c, 0, "transBatchA", "transA");
  return tin_cast(scaled_product(c, a, fused_factor(c, 1, "transBatchB", "transB")), tin_dtype_of(a));
}

static tin_tensor *einsum(tn_onnx_call *c) {
  tin_tensor **operands = TN_ARENA_NEW(c->arena, tin_tensor *, c->n_inputs);
  for (int i = 0; operands && i < c->n_inputs; i++) operands[i] = tn_onnx_input(c, i);
  if (!operands) return NULL;
  return tin_cast(tin_einsum(tn_onnx_string(c, "equation", ""), operands, c->n_inputs, TIN_AUTO),
                  tn_onnx_input_value(c, 0)->dtype);
}

const tn_onnx_operator tn_onnx_arithmetic_operators[] = {
    {"Cast", 1, "to saturate round_mode", cast},
    {"CastLike", 2, "saturate round_mode", cast_like},
    {"BitCast", 1, "to", bit_cast},

    {"Abs", 1, .unary = tin_abs},
    {"Acos", 1, .unary = tin_acos},
    {"Acosh", 1, .unary = tin_acosh},
    {"Asin", 1, .unary = tin_asin},
    {"Asinh", 1, .unary = tin_asinh},
    {"Atan", 1, .unary = tin_atan},
    {"Atanh", 1, .unary = tin_atanh},
    {"BitwiseNot", 1, .unary = tin_bitwise_not},
    {"Ceil", 1, .unary = tin_ceil},
    {"Cos", 1, .unary = tin_cos},
    {"Cosh", 1, .unary = tin_cosh},
    {"Det", 1, .unary = tin_det},
    {"Erf", 1, NULL, in_own_dtype, .unary = tin_erf},
    {"Exp", 1, .unary = tin_exp},
    {"Expm1", 1, .unary = tin_expm1},
    {"Floor", 1, .unary = tin_floor},
    {"IsInf", 1, "detect_negative detect_positive", is_inf},
    {"IsNaN", 1, .unary = tin_isnan},
    {"Log", 1, .unary = tin_log},
    {"Log1p", 1, .unary = tin_log1p},
    {"Neg", 1, .unary = tin_neg},
    {"Not", 1, .unary = tin_logical_not},
    {"Reciprocal", 1, .unary = tin_reciprocal},
    {"Round", 1, .unary = tin_round},
    {"Sign", 1, .unary = tin_sign},
    {"Sin", 1, .unary = tin_sin},
    {"Sinh", 1, .unary = tin_sinh},
    {"Sqrt", 1, NULL, in_own_dtype, .unary = tin_sqrt},
    {"Tan", 1, .unary = tin_tan},

    {"Add", 2, .binary = tin_add},
    {"Sub", 2, .binary = tin_sub},
    {"Mul", 2, .binary = tin_mul},
    {"Div", 2, .binary = divide},
    {"Mod", 2, "fmod", modulo},
    {"Pow", 2, NULL, power},
    {"Sum", TN_ONNX_ANY_NUMBER, .binary = tin_add},
    {"Max", TN_ONNX_ANY_NUMBER, .binary = tin_maximum},
    {"Min", TN_ONNX_ANY_NUMBER, .binary = tin_minimum},
    {"Mean", TN_ONNX_ANY_NUMBER, NULL, mean},
    {"Equal", 2, .binary = tin_eq},
    {"Less", 2, .binary = tin_lt},
    {"LessOrEqual", 2, .binary = tin_le},
    {"Greater", 2, .binary = tin_gt},
    {"GreaterOrEqual", 2, .binary = tin_ge},
    {"And", 2, .binary = tin_bitwise_and},
    {"Or", 2, .binary = tin_bitwise_or},
    {"Xor", 2, .binary = tin_bitwise_xor},
    {"BitwiseAnd", 2, .binary = tin_bitwise_and},
    {"BitwiseOr", 2, .binary = tin_bitwise_or},
    {"BitwiseXor", 2, .binary = tin_bitwise_xor},
    {"BitShift", 2, "direction", bit_shift},
    {"Where", 3, NULL, where},
    {"Clip", 3, "min max", clip, .settings = TN_ONNX_FROM(1)},
    {"com.microsoft.BiasAdd", 3, .binary = tin_add},

    {"Relu", 1, .unary = tin_relu},
    {"Sigmoid", 1, .unary = tin_sigmoid},
    {"Tanh", 1, .unary = tin_tanh},
    {"HardSwish", 1, .unary = tin_hardswish},
    {"Mish", 1, .unary = tin_mish},
    {"Softplus", 1, .unary = softplus},
    {"Softsign", 1, .unary = tin_softsign},
    {"PRelu", 2, .binary = parametric_relu},
    {"LeakyRelu", 1, "alpha", activation},
    {"ThresholdedRelu", 1, "alpha", activation},
    {"Elu", 1, "alpha", activation},
    {"Celu", 1, "alpha", activation},
    {"Swish", 1, "alpha", activation},
    {"Selu", 1, "alpha gamma", activation},
    {"HardSigmoid", 1, "alpha beta", activation},
    {"Affine", 1, "alpha beta", activation},
    {"ScaledTanh", 1, "alpha beta", activation},
    {"Shrink", 1, "bias lambd", shrink},
    {"Gelu", 1, "approximate", gelu},
    {"com.microsoft.Gelu", 1, NULL, gelu},
    {"com.microsoft.BiasGelu", 2, NULL, gelu},
    {"com.microsoft.FastGelu", 2, NULL, fast_gelu},
    {"com.microsoft.QuickGelu", 1, "alpha", activation},
    {"com.microsoft.BiasSplitGelu", 2, NULL, bias_split_gelu},

    {"MatMul", 2, .binary = matmul},
    {"Gemm", 3, "alpha beta transA transB", gemm},
    {"Einsum", TN_ONNX_ANY_NUMBER, "equation", einsum},
    {"com.microsoft.FusedGemm", 3,
     "alpha beta transA transB activation activation_alpha activation_beta activation_gamma", fused_gemm},
    {"com.microsoft.FusedMatMul", 2, "alpha transA transB transBatchA transBatchB", fused_matmul},
    {"com.microsoft.TransposeMatMul", 2, "alpha transA transB", fused_matmul},
    {0},
};
