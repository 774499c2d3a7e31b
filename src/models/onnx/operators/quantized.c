/* Quantized operators. They keep their weights as codes and dequantize them lazily, which the library runs as
 * quantized contractions: see tinsmith/quantization.h. */
#include "models/onnx/operator.h"

#include <string.h>

/* The input at `position`, by the scale and the zero point that follow it. */
static tin_tensor *dequantized(tn_onnx_call *c, int position, int axis) {
  return tin_dequantize_linear(tn_onnx_input(c, position), tn_onnx_input(c, position + 1),
                               tn_onnx_optional(c, position + 2), axis, 0);
}

/* `x` by the scale at `position` and the zero point after it, as codes of the type of the input `like`. */
static tin_tensor *quantized(tn_onnx_call *c, tin_tensor *x, int position, int like) {
  tin_tensor *zero = tn_onnx_optional(c, position + 1);
  return tin_quantize_linear(x, tn_onnx_input(c, position), zero, 0, 0,
                             zero ? TIN_AUTO : tn_onnx_input_value(c, like)->dtype);
}

/* QuantizeLinear and DequantizeLinear. */

typedef struct granularity {
  int axis;
  int64_t block_size;
} granularity;

static granularity read_granularity(tn_onnx_call *c) {
  const tn_onnx_value *x = tn_onnx_input_value(c, 0);
  if (tin_numel(tn_onnx_input(c, 1)) == 1) return (granularity){0};
  return (granularity){tn_onnx_axis(c, tn_onnx_int(c, "axis", 1), x->rank), tn_onnx_int(c, "block_size", 0)};
}

/* A float scale or zero point, for each element of `x`. */
static tin_tensor *spread(tin_tensor *parameter, tin_tensor *x, granularity g) {
  if (!parameter) return NULL;
  return tin_dequantize_linear(tin_const_like(x, tin_int(1), TIN_INT8), tn_onnx_widen(parameter), NULL, g.axis,
                               g.block_size);
}

static tin_tensor *quantize_linear(tn_onnx_call *c) {
  tin_tensor *x = tn_onnx_input(c, 0), *scale = tn_onnx_input(c, 1), *zero = tn_onnx_optional(c, 2);
  granularity g = read_granularity(c);
  int bits = zero ? c->inputs[2]->bits : 0;
  tin_dtype dtype = zero ? tin_dtype_of(zero) : tn_onnx_dtype_attribute(c, "output_dtype", TIN_UINT8, &bits);
  if (tn_onnx_int(c, "precision", 0)) {
    x = tin_cast(x, tn_onnx_dtype_attribute(c, "precision", TIN_AUTO, NULL));
    scale = tin_cast(scale, tin_dtype_of(x));
  }
  if (tin_dtype_is_float(dtype)) {
    tin_tensor *steps = tin_div(tn_onnx_widen(x), spread(scale, x, g));
    if (zero) steps = tin_add(steps, spread(zero, x, g));
    return (tn_onnx_int(c, "saturate", 1) ? tn_onnx_saturated : tin_cast_unsaturated)(steps, dtype);
  }
  tin_tensor *codes = tin_quantize_linear(x, scale, zero, g.axis, g.block_size, dtype);
  int least = dtype == TIN_INT8 ? -(1 << bits) / 2 : 0;
  return bits ? tin_clamp(codes, tin_int(least), tin_int(least + (1 << bits) - 1)) : codes;
}

static tin_tensor *dequantize_linear(tn_onnx_call *c) {
  tin_tensor *x = tn_onnx_input(c, 0), *scale = tn_onnx_input(c, 1), *zero = tn_onnx_optional(c, 2);
  granularity g = read_granularity(c);
  tin_dtype dtype = tn_onnx_dtype_attribute(c, "output_dtype", tn_onnx_input_value(c, 1)->dtype, NULL);
  if (c->failure != TIN_OK) return NULL;
  if (!tin_dtype_is_float(tin_dtype_of(x)))
    return tin_cast(tin_dequantize_linear(x, scale, zero, g.axis, g.block_size), dtype);
  return tin_cast(tin_mul(zero ? tin_sub(tn_onnx_widen(x), spread(zero, x, g)) : tn_onnx_widen(x), spread(scale, x, g)),
                  dtype);
}

/* Dynamic quantization. */

static tin_tensor *quantize_dynamically(tin_tensor *x, tin_tensor **scale, tin_tensor **zero) {
  tin_tensor *least = tin_minimum(tin_min(x, TIN_ALL_AXES, TIN_DROP_DIMS), tin_int(0));
  tin_tensor *range = tin_sub(tin_maximum(tin_max(x, TIN_ALL_AXES, TIN_DROP_DIMS), tin_int(0)), least);
  *scale = tin_where(tin_eq(range, tin_int(0)), tin_int(1), tin_div(range, tin_int(255)));
  *zero = tin_quantize_linear(tin_neg(least), *scale, NULL, 0, 0, TIN_UINT8);
  return *zero ? tin_quantize_linear(x, *scale, *zero, 0, 0, TIN_UINT8) : NULL;
}

static tin_tensor *dynamic_quantize_linear(tn_onnx_call *c) {
  tin_tensor *scale, *zero, *codes = quantize_dynamically(tn_onnx_input(c, 0), &scale, &zero);
  return tn_onnx_give(c, 1, scale) && tn_onnx_give(c, 2, zero) ? codes : NULL;
}

/* Products of integers. */

/* The int32 difference from a zero point for the whole, for each position of `axis`, or for each of each matrix. */
static tin_tensor *centered(tin_tensor *codes, tin_tensor *zero, int axis) {
  if (tin_rank(zero) > 1 && tin_numel(zero) != 1) return tin_sub(tin_cast(codes, TIN_INT32), tin_cast(zero, TIN_INT32));
  return tin_dequantize_linear(codes, NULL, zero, tin_numel(zero) == 1 || !zero ? 0 : axis, 0);
}

static tin_tensor *integer_product(tin_tensor *a, tin_tensor *a_zero, tin_tensor *b, tin_tensor *b_zero) {
  return tin_matmul_as(centered(a, a_zero, -2), centered(b, b_zero, -1), TIN_INT32);
}

tin_tensor *tn_onnx_integer_matmul(tin_tensor *a, tin_tensor *a_zero, tin_tensor *b, tin_tensor *b_zero,
                                   tin_tensor *scale) {
  return tin_cast(tin_mul(tin_cast(integer_product(a, a_zero, b, b_zero), TIN_FLOAT32), scale), tin_dtype_of(scale));
}

tin_tensor *tn_onnx_dynamic_matmul(tin_tensor *x, tin_tensor *codes, tin_tensor *scale, tin_tensor *zero) {
  tin_tensor *x_scale, *x_zero, *x_codes = quantize_dynamically(x, &x_scale, &x_zero);
  return tn_onnx_integer_matmul(x_codes, x_zero, codes, zero, tin_mul(x_scale, scale));
}

static tin_tensor *matmul_integer(tn_onnx_call *c) {
  return integer_product(tn_onnx_input(c, 0), tn_onnx_optional(c, 2), tn_onnx_input(c, 1), tn_onnx_optional(c, 3));
}

static tin_tensor *matmul_integer_to_float(tn_onnx_call *c) {
  tin_tensor *scale = tin_mul(tn_onnx_input(c, 2), tn_onnx_input(c, 3));
  return tn_onnx_add_optional(tn_onnx_integer_matmul(tn_onnx_input(c, 0), tn_onnx_optional(c, 4), tn_onnx_input(c, 1),
                                                     tn_onnx_optional(c, 5), scale),
                              tn_onnx_optional(c, 6));
}

static tin_tensor *dynamic_quantize_matmul(tn_onnx_call *c) {
  return tn_onnx_add_optional(
      tn_onnx_dynamic_matmul(tn_onnx_input(c, 0), tn_onnx_input(c, 1), tn_onnx_input(c, 2), tn_onnx_optional(c, 3)),
      tn_onnx_optional(c, 4));
}

static tin_tensor *conv_integer(tn_onnx_call *c) {
  return tn_onnx_convolve(c, centered(tn_onnx_input(c, 0), tn_onnx_optional(c, 2), 1),
                          centered(tn_onnx_input(c, 1), tn_onnx_optional(c, 3), 0), NULL, TIN_INT32);
}

/* The QLinear family. Its products round as ONNX Runtime's do: the integer sums, times one factor. */

static tin_tensor *requantize(tn_onnx_call *c, tin_tensor *sums, tin_tensor *scale, int position) {
  tin_tensor *steps = tin_mul(tin_cast(sums, TIN_FLOAT32), tin_div(scale, tn_onnx_input(c, position)));
  return tin_quantize_linear(steps, tin_const((tin_scalar){.f = 1}, TIN_FLOAT32), tn_onnx_input(c, position + 1), 0, 0,
                             TIN_AUTO);
}

static tin_tensor *linear_matmul(tn_onnx_call *c) {
  tin_tensor *a_scale = tn_onnx_input(c, 1);
  if (tin_rank(a_scale) == 1 && tin_numel(a_scale) != 1) a_scale = tin_unsqueeze(a_scale, 1);
  tin_tensor *sums =
      integer_product(tn_onnx_input(c, 0), tn_onnx_optional(c, 2), tn_onnx_input(c, 3), tn_onnx_optional(c, 5));
  return requantize(c, sums, tin_mul(a_scale, tn_onnx_input(c, 4)), 6);
}

static tin_tensor *linear_gemm(tn_onnx_call *c) {
  tin_tensor *a = tn_onnx_transposed_if(c, "transA", tn_onnx_input(c, 0)),
             *b = tn_onnx_transposed_if(c, "transB", tn_onnx_input(c, 3));
  tin_tensor *sums = tn_onnx_add_optional(integer_product(a, tn_onnx_optional(c, 2), b, tn_onnx_optional(c, 5)),
                                          tn_onnx_optional(c, 6));
  tin_tensor *scale =
      tin_mul(tin_mul(tn_onnx_input(c, 1), tin_float(tn_onnx_float(c, "alpha", 1))), tn_onnx_input(c, 4));
  return tn_onnx_has(c, 7) ? requantize(c, sums, scale, 7) : tin_mul(tin_cast(sums, TIN_FLOAT32), scale);
}

static int channel_axis(tn_onnx_call *c) {
  return tn_onnx_int(c, "channels_last", 0) ? tn_onnx_input_value(c, 0)->rank - 1 : 1;
}

static tin_tensor *linear_conv(tn_onnx_call *c) {
  tin_tensor *x = centered(tn_onnx_move_axis(tn_onnx_input(c, 0), channel_axis(c), 1), tn_onnx_optional(c, 2), 1);
  tin_tensor *sums = tn_onnx_convolve(c, x, centered(tn_onnx_input(c, 3), tn_onnx_optional(c, 5), 0),
                                      tn_onnx_optional(c, 8), TIN_INT32);
  tin_tensor *scale = tn_onnx_with_trailing_axes(tin_mul(tn_onnx_input(c, 1), tn_onnx_input(c, 4)), tin_rank(x) - 2);
  return tn_onnx_move_axis(requantize(c, sums, scale, 6), 1, channel_axis(c));
}

static tin_tensor *linear_binary(tn_onnx_call *c) {
  return quantized(c, c->node->op->binary(dequantized(c, 0, 0), dequantized(c, 3, 0)), 6, 0);
}

static tin_tensor *linear_sigmoid(tn_onnx_call *c) { return quantized(c, tin_sigmoid(dequantized(c, 0, 0)), 3, 0); }

static tin_tensor *linear_leaky_relu(tn_onnx_call *c) {
  return quantized(c, tin_leaky_relu(dequantized(c, 0, 0), tin_float(tn_onnx_float(c, "alpha", 0.01f))), 3, 0);
}

static tin_tensor *linear_softmax(tn_onnx_call *c) {
  return quantized(c, tn_onnx_softmax(c, dequantized(c, 0, 0), tn_onnx_int(c, "opset", 13)), 3, 0);
}

static tin_tensor *linear_where(tn_onnx_call *c) {
  return quantized(c, tin_where(tn_onnx_input(c, 0), dequantized(c, 1, 0), dequantized(c, 4, 0)), 7, 1);
}

static tin_tensor *linear_average_pool(tn_onnx_call *c) {
  tin_tensor *y = tn_onnx_average_pool(c, tn_onnx_move_axis(dequantized(c, 0, 0), channel_axis(c), 1));
  return quantized(c, tn_onnx_move_axis(y, 1, channel_axis(c)), 3, 0);
}

static tin_tensor *linear_global_average_pool(tn_onnx_call *c) {
  tin_tensor *x = tn_onnx_move_axis(dequantized(c, 0, 0), channel_axis(c), 1);
  tn_onnx_dims axes = tn_onnx_axes(2, tin_rank(x));
  return quantized(c, tn_onnx_move_axis(tin_mean(x, TN_ONNX_DIMS(axes), TIN_KEEP_DIMS), 1, channel_axis(c)), 3, 0);
}

static tin_tensor *linear_concat(tn_onnx_call *c) {
  int count = c->n_inputs / 3;
  tin_tensor **parts = TN_ARENA_NEW(c->arena, tin_tensor *, count);
  for (int i = 0; parts && i < count; i++) parts[i] = quantized(c, dequantized(c, 2 + 3 * i, 0), 0, 2);
  return parts ? tin_cat(parts, count, tn_onnx_axis(c, tn_onnx_int(c, "axis", 0), tn_onnx_input_value(c, 2)->rank))
               : NULL;
}

/* Weights in blocks of a few bits. */

/* The first `length` fields of each row of bytes. */
static tin_tensor *unpacked(tn_onnx_call *c, tin_tensor *bytes, int64_t bits, tin_dim length) {
  if (bits != 2 && bits != 4 && bits != 8)
    return tn_onnx_refuse(c, TIN_ERR_UNSUPPORTED, "codes of %lld bits are not supported", (long long)bits);
  return tn_onnx_checked(c, tin_narrow(bits == 8 ? bytes : tin_unpack_bits(bytes, (int)bits), -1, 0, length));
}

static tin_tensor *middle_code(int64_t bits) { return tin_const((tin_scalar){.i = 1 << ((bits - 1) & 7)}, TIN_UINT8); }

static tin_tensor *matmul_n_bits(tn_onnx_call *c) {
  enum { INT8_ACCURACY = 4 };
  tin_tensor *x = tn_onnx_input(c, 0), *zero = tn_onnx_optional(c, 3), *weight;
  int64_t n = tn_onnx_count(c, TN_ONNX_NO_INPUT, "N", 0), k = tn_onnx_count(c, TN_ONNX_NO_INPUT, "K", 0),
          bits = tn_onnx_int(c, "bits", 4);
  int64_t block = tn_onnx_count(c, TN_ONNX_NO_INPUT, "block_size", 0), n_blocks = (k + block - 1) / block;
  if (tn_onnx_has(c, 4) || tn_onnx_int(c, "weight_prepacked", 0))
    return tn_onnx_refuse(c, TIN_ERR_UNSUPPORTED, "g_idx and prepacked weights are not supported");
  tin_tensor *codes = unpacked(c, tin_reshape(tn_onnx_input(c, 1), TIN_DIMS(n, -1)), bits, k);
  tin_tensor *scales = tn_onnx_checked(c, tin_reshape(tn_onnx_input(c, 2), TIN_DIMS(n, n_blocks)));
  if (zero && tin_dtype_is_float(tin_dtype_of(zero))) {
    granularity g = {1, block};
    tin_tensor *zeros = spread(tn_onnx_checked(c, tin_reshape(zero, TIN_DIMS(n, n_blocks))), codes, g);
    weight = tin_mul(tin_sub(tin_cast(codes, TIN_FLOAT32), zeros), spread(scales, codes, g));
  } else {
    zero = zero ? unpacked(c, tin_reshape(zero, TIN_DIMS(n, -1)), bits, n_blocks) : middle_code(bits);
    weight = tin_dequantize_linear(codes, tn_onnx_widen(scales), zero, 1, block);
  }
  bool rounds_input = tn_onnx_int(c, "accuracy_level", 0) == INT8_ACCURACY && k % block == 0;
  tin_tensor *y =
      tin_matmul(rounds_input ? tin_quantize_activations(x, block) : tn_onnx_widen(x), tin_transpose(weight, 0, 1));
  return tin_cast(tn_onnx_add_optional(y, tn_onnx_optional(c, 5)), tin_dtype_of(x));
}

/* bitsandbytes' 4-bit floats: each code, the high half of a byte first, names an entry of a table. */
static tin_tensor *matmul_bnb4(tn_onnx_call *c) {
  static const float tables[2][16] = {{0, 1 / 192.f, 2 / 3.f, 1, 1 / 3.f, 0.5f, 1 / 6.f, 0.25f, -0.f, -1 / 192.f,
                                       -2 / 3.f, -1, -1 / 3.f, -0.5f, -1 / 6.f, -0.25f},
                                      {-1, -0.69619280f, -0.52507305f, -0.39491749f, -0.28444138f, -0.18477343f,
                                       -0.09105004f, 0, 0.07958030f, 0.16093020f, 0.24611230f, 0.33791524f, 0.44070983f,
                                       0.56261700f, 0.72295684f, 1}};
  tin_tensor *x = tn_onnx_input(c, 0), *pairs = tin_unpack_bits(tin_reshape(tn_onnx_input(c, 1), TIN_DIMS(-1, 1)), 4);
  int64_t n = tn_onnx_count(c, TN_ONNX_NO_INPUT, "N", 0), k = tn_onnx_count(c, TN_ONNX_NO_INPUT, "K", 0);
  tin_tensor *table =
      tin_from_data(tables[tn_onnx_int(c, "quant_type", 0) != 0], TIN_DIMS(16), TIN_FLOAT32, c->run->model->device);
  tin_tensor *codes = tin_narrow(tin_flatten(tin_flip(pairs, TIN_INTS(1)), 0, 1), 0, 0, n * k);
  tin_tensor *values = tin_gather_ex(table, 0, tin_cast(codes, TIN_INT32), TIN_OUT_OF_RANGE_IGNORE);
  tin_tensor *scales =
      spread(tn_onnx_input(c, 2), values, (granularity){0, tn_onnx_count(c, TN_ONNX_NO_INPUT, "block_size", 0)});
  tin_tensor *weight = tin_reshape(tin_mul(values, scales), TIN_DIMS(n, k));
  return tin_cast(tin_matmul(x, tn_onnx_int(c, "transB", 1) ? tin_transpose(weight, 0, 1) : weight), tin_dtype_of(x));
}

/* The data has a 4-bit type, or is bytes that are packed along their last axis. */
static bool gather_block_quantized(tn_onnx_call *c) {
  const tn_onnx_value *data = tn_onnx_input_value(c, 0);
  tin_tensor *codes = tn_onnx_input(c, 0), *scales = tn_onnx_input(c, 2), *zero = tn_onnx_optional(c, 3);
  if (!tn_onnx_has_rank(c, codes, 1, TIN_MAX_RANK)) return false;
  if (!data->bits) {
    int64_t bits = tn_onnx_count(c, TN_ONNX_NO_INPUT, "bits", 4);
    codes = unpacked(c, codes, bits, tin_dim_mul(tin_size(codes, -1), 8 / bits));
    zero = zero ? unpacked(c, zero, bits, tin_size(scales, -1)) : middle_code(bits);
  }
  int axis = tn_onnx_axis(c, tn_onnx_int(c, "quantize_axis", 1), data->rank);
  const tn_onnx_value *table =
      tn_onnx_of_tensor(c->arena, tin_dequantize_linear(codes, scales, zero, axis,
                                                        tn_onnx_count(c, TN_ONNX_NO_INPUT, "block_size", 128)));
  return table &&
         tn_onnx_give_value(c, 0,
                            tn_onnx_take(c, table, tn_onnx_axis(c, tn_onnx_int(c, "gather_axis", 0), data->rank),
                                         tn_onnx_input_value(c, 1)));
}

#define SCALES .settings = TN_ONNX_FROM(1)

const tn_onnx_operator tn_onnx_quantized_operators[] = {
    {"QuantizeLinear", 3, "axis block_size output_dtype precision saturate", quantize_linear, SCALES},
    {"DequantizeLinear", 3, "axis block_size output_dtype", dequantize_linear, SCALES},
    {"com.microsoft.QuantizeLinear", 3, "axis", quantize_linear, SCALES},
    {"com.microsoft.DequantizeLinear", 3, "axis", dequantize_linear, SCALES},
    {"DynamicQuantizeLinear", 1, NULL, dynamic_quantize_linear},
    {"MatMulInteger", 4, NULL, matmul_integer},
    {"ConvInteger", 4, TN_ONNX_WINDOW " group", conv_integer},
    {"com.microsoft.MatMulIntegerToFloat", 7, NULL, matmul_integer_to_float, .settings = TN_ONNX_AT(2) | TN_ONNX_AT(3)},
    {"com.microsoft.DynamicQuantizeMatMul", 5, NULL, dynamic_quantize_matmul, .settings = TN_ONNX_AT(2)},
    {"QLinearMatMul", 8, NULL, linear_matmul, SCALES},
    {"QLinearConv", 9, TN_ONNX_WINDOW " group", linear_conv, SCALES},
    {"com.microsoft.QLinearConv", 9, TN_ONNX_WINDOW " group channels_last", linear_conv, SCALES},
    {"com.microsoft.QGemm", 9, "alpha transA transB", linear_gemm, SCALES},
    {"com.microsoft.QLinearAdd", 8, NULL, linear_binary, .binary = tin_add, SCALES},
    {"com.microsoft.QLinearMul", 8, NULL, linear_binary, .binary = tin_mul, SCALES},
    {"com.microsoft.QLinearSigmoid", 5, NULL, linear_sigmoid, SCALES},
    {"com.microsoft.QLinearLeakyRelu", 5, "alpha", linear_leaky_relu, SCALES},
    {"com.microsoft.QLinearSoftmax", 5, "axis opset", linear_softmax, SCALES},
    {"com.microsoft.QLinearWhere", 9, NULL, linear_where, SCALES},
    {"com.microsoft.QLinearAveragePool", 5, TN_ONNX_WINDOW " ceil_mode count_include_pad channels_last",
     linear_average_pool, SCALES},
    {"com.microsoft.QLinearGlobalAveragePool", 5, "channels_last", linear_global_average_pool, SCALES},
    {"com.microsoft.QLinearConcat", TN_ONNX_ANY_NUMBER, "axis", linear_concat, .settings = TN_ONNX_FROM(0)},
    {"com.microsoft.MatMulNBits", 6, "K N accuracy_level bits block_size weight_prepacked", matmul_n_bits,
     .settings = TN_ONNX_AT(2) | TN_ONNX_AT(3)},
    {"com.microsoft.MatMulBnb4", 3, "K N block_size quant_type training_mode transB", matmul_bnb4, SCALES},
    {"com.microsoft.GatherBlockQuantized", 4, "bits block_size gather_axis quantize_axis",
     .build = gather_block_quantized, SCALES},
    {0},
};
