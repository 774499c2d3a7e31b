/* Normalizations, alone and fused with the sums before them. */
#include "models/onnx/operator.h"

static double epsilon_of(tn_onnx_call *c) { return tn_onnx_float(c, "epsilon", 1e-5f); }

static tin_tensor *scale_and_shift(tin_tensor *x, tin_tensor *scale, tin_tensor *bias) {
  return tn_onnx_add_optional(tin_mul(x, scale), bias);
}

static tin_tensor *inverse_deviation(tin_tensor *variance, double epsilon) {
  return tin_rsqrt(tin_add(tn_onnx_widen(variance), tin_float(epsilon)));
}

static tin_tensor *batch_normalization(tn_onnx_call *c) {
  tin_tensor *x = tn_onnx_input(c, 0), *mean = tn_onnx_input(c, 3), *variance = tn_onnx_input(c, 4);
  if (c->node->opset >= 14 ? tn_onnx_int(c, "training_mode", 0) : tn_onnx_wants(c, 1) || tn_onnx_wants(c, 2)) {
    tin_tensor *running_mean = mean, *running_variance = variance;
    if (tin_nn_batch_stats(x, &mean, &variance) != TIN_OK ||
        tin_nn_running_stats(running_mean, running_variance, mean, variance, 1 - tn_onnx_float(c, "momentum", 0.9f),
                             TIN_NONE, &running_mean, &running_variance) != TIN_OK)
      return NULL;
    tn_onnx_give(c, 1, running_mean);
    tn_onnx_give(c, 2, running_variance);
    tn_onnx_give(c, 3, mean);
    tn_onnx_give(c, 4, inverse_deviation(variance, epsilon_of(c))); /* as ONNX Runtime saves it */
  }
  tn_onnx_dims axes = tn_onnx_axes(1, tn_onnx_int(c, "spatial", 1) ? 2 : 1 + tin_rank(mean));
  tin_tensor *y = tin_batchnorm(x, tn_onnx_input(c, 1), tn_onnx_input(c, 2), mean,
                                inverse_deviation(variance, epsilon_of(c)), TN_ONNX_DIMS(axes));
  return tin_cast(y, tin_dtype_of(x));
}

static tin_tensor *instance_normalization(tn_onnx_call *c) {
  tin_tensor *x = tn_onnx_input(c, 0);
  tn_onnx_dims axes = tn_onnx_axes(2, tin_rank(x));
  return scale_and_shift(tin_layernorm(x, TN_ONNX_DIMS(axes), epsilon_of(c)),
                         tn_onnx_with_trailing_axes(tn_onnx_input(c, 1), axes.count),
                         tn_onnx_with_trailing_axes(tn_onnx_input(c, 2), axes.count));
}

/* Before opset 21, the scale and the bias have an entry for each group. */
static tin_tensor *group_normalization(tn_onnx_call *c) {
  tin_tensor *x = tn_onnx_input(c, 0), *scale = tn_onnx_input(c, 1), *bias = tn_onnx_input(c, 2);
  int64_t groups = tn_onnx_count(c, TN_ONNX_NO_INPUT, "num_groups", 0);
  if (!tn_onnx_has_rank(c, x, 2, TIN_MAX_RANK)) return NULL;
  tin_dim repeats = tin_numel(scale) == groups ? tin_dim_floordiv(tin_size(x, 1), groups) : 1;
  if (!(scale = tin_repeat_interleave(scale, repeats, 0)) || !(bias = tin_repeat_interleave(bias, repeats, 0)))
    return NULL;
  return tin_nn_group_norm(x, groups, scale, bias, epsilon_of(c));
}

static tin_tensor *fused_group_norm(tn_onnx_call *c) {
  tin_tensor *x = tn_onnx_input(c, 0);
  int channels = tn_onnx_int(c, "channels_last", 1) ? tin_rank(x) - 1 : 1;
  tin_tensor *y = tin_nn_group_norm(tn_onnx_move_axis(x, channels, 1), tn_onnx_count(c, TN_ONNX_NO_INPUT, "groups", 0),
                                    tn_onnx_input(c, 1), tn_onnx_input(c, 2), epsilon_of(c));
  return tin_cast(tn_onnx_move_axis(tn_onnx_int(c, "activation", 0) ? tin_silu(y) : y, 1, channels), tin_dtype_of(x));
}

static tn_onnx_dims last_axes(tn_onnx_call *c, const tin_tensor *x) {
  return tn_onnx_axes(tn_onnx_axis(c, tn_onnx_int(c, "axis", -1), tin_rank(x)), tin_rank(x));
}

static tin_tensor *layer_normalization(tn_onnx_call *c) {
  tin_tensor *x = tn_onnx_input(c, 0), *mean, *variance;
  tn_onnx_dims axes = last_axes(c, x);
  if (tn_onnx_wants(c, 1) || tn_onnx_wants(c, 2)) {
    tin_tensor *stashed = tin_cast(x, tn_onnx_dtype_attribute(c, "stash_type", TIN_FLOAT32, NULL));
    if (tin_var_mean(stashed, TN_ONNX_DIMS(axes), TIN_KEEP_DIMS, 0, &variance, &mean) != TIN_OK) return NULL;
    tn_onnx_give(c, 1, mean);
    tn_onnx_give(c, 2, tin_cast(inverse_deviation(variance, epsilon_of(c)), tin_dtype_of(mean)));
  }
  return scale_and_shift(tin_layernorm(x, TN_ONNX_DIMS(axes), epsilon_of(c)), tn_onnx_input(c, 1),
                         tn_onnx_optional(c, 2));
}

static tin_tensor *rms_normalization(tn_onnx_call *c) {
  tin_tensor *x = tn_onnx_input(c, 0), *scale = tn_onnx_input(c, 1);
  tn_onnx_dims axes = last_axes(c, x);
  tin_tensor *factor =
      inverse_deviation(tin_mean(tin_square(tn_onnx_widen(x)), TN_ONNX_DIMS(axes), TIN_KEEP_DIMS), epsilon_of(c));
  tn_onnx_give(c, 1, factor);
  return tin_cast(tin_mul(tin_cast(tin_mul(tn_onnx_widen(x), factor), tin_dtype_of(x)), scale), tin_dtype_of(scale));
}

static tin_tensor *mean_variance_normalization(tn_onnx_call *c) {
  tin_tensor *x = tn_onnx_input(c, 0), *deviation, *mean;
  tn_onnx_dims axes =
      tn_onnx_find_attribute(c, "axes") ? tn_onnx_ints(c, TN_ONNX_NO_INPUT, "axes") : (tn_onnx_dims){3, {0, 2, 3}};
  if (tin_std_mean(tn_onnx_widen(x), TN_ONNX_DIMS(axes), TIN_KEEP_DIMS, 0, &deviation, &mean) != TIN_OK) return NULL;
  return tin_cast(tin_div(tin_sub(x, mean), tin_add(deviation, tin_float(tn_onnx_float(c, "epsilon", 1e-9)))),
                  tin_dtype_of(x));
}

static tin_tensor *lp_normalization(tn_onnx_call *c) {
  tin_tensor *x = tn_onnx_input(c, 0);
  return tin_where(
      tin_eq(x, tin_int(0)), x,
      tin_normalize(x, tn_onnx_float(c, "p", 2), tn_onnx_axis(c, tn_onnx_int(c, "axis", -1), tin_rank(x)), 0));
}

static tin_tensor *local_response_normalization(tn_onnx_call *c) {
  tin_tensor *x = tn_onnx_input(c, 0), *squares = tin_transpose(tin_square(tn_onnx_widen(x)), 1, -1);
  int64_t size = tn_onnx_count(c, TN_ONNX_NO_INPUT, "size", 0);
  tin_tensor *means =
      tin_avg_pool(squares, TIN_INTS(size), TIN_INTS(1), TIN_INTS(1), TIN_INTS((size - 1) / 2, size / 2), false, true);
  tin_tensor *base = scale_and_shift(tin_transpose(means, 1, -1), tin_float(tn_onnx_float(c, "alpha", 1e-4f)),
                                     tin_float(tn_onnx_float(c, "bias", 1)));
  return tin_cast(tin_div(x, tin_pow(base, tin_float(tn_onnx_float(c, "beta", 0.75)))), tin_dtype_of(x));
}

/* ONNX Runtime's fusions. */

static double fused_epsilon(tn_onnx_call *c) { return tn_onnx_float(c, "epsilon", 1e-12f); }

static tin_tensor *skip_sum(tn_onnx_call *c, int bias) {
  tin_tensor *sum = tin_add(tn_onnx_add_optional(tn_onnx_input(c, 0), tn_onnx_optional(c, bias)), tn_onnx_input(c, 1));
  tn_onnx_give(c, 3, sum);
  return sum;
}

static tin_tensor *skip_layer_normalization(tn_onnx_call *c) {
  return scale_and_shift(tin_layernorm(skip_sum(c, 4), TIN_INTS(-1), fused_epsilon(c)), tn_onnx_input(c, 2),
                         tn_onnx_optional(c, 3));
}

static tin_tensor *skip_rms_normalization(tn_onnx_call *c) {
  return tin_nn_rms_norm(skip_sum(c, 3), tn_onnx_input(c, 2), fused_epsilon(c));
}

/* `parameters` are the tables of words, positions and segments, and then the scale and the bias. */
static tin_tensor *embed_and_normalize(tn_onnx_call *c, tin_tensor *const parameters[5], tin_tensor *positions) {
  tin_tensor *ids = tn_onnx_input(c, 0), *mask = tn_onnx_optional(c, 7);
  if (!tn_onnx_has_rank(c, ids, 2, 2)) return NULL;
  tin_tensor *sum =
      tin_add(tin_embedding(parameters[0], ids),
              positions ? tin_embedding(parameters[1], positions) : tin_narrow(parameters[1], 0, 0, tin_size(ids, 1)));
  if (tn_onnx_has(c, 1)) sum = tin_add(sum, tin_embedding(parameters[2], tn_onnx_input(c, 1)));
  tin_tensor *is_token = mask ? tin_eq(mask, tin_int(1)) : tin_const_like(ids, tin_bool(false), TIN_BOOL);
  tn_onnx_give(c, 1, tin_sum_as(is_token, TIN_INTS(1), TIN_DROP_DIMS, TIN_INT32));
  tn_onnx_give(c, 2, sum);
  return scale_and_shift(tin_layernorm(sum, TIN_INTS(-1), fused_epsilon(c)), parameters[3], parameters[4]);
}

static tin_tensor *embed_layer_normalization(tn_onnx_call *c) {
  tin_tensor *parameters[5];
  for (int i = 0; i < 5; i++) parameters[i] = tn_onnx_optional(c, 2 + i);
  return embed_and_normalize(c, parameters, tn_onnx_optional(c, 8));
}

static tin_tensor *quantized_embed_layer_normalization(tn_onnx_call *c) {
  tin_tensor *parameters[5] = {0};
  for (int i = 0; i < 5; i++)
    if (tn_onnx_has(c, 2 + i) &&
        !(parameters[i] = tin_dequantize_linear(tn_onnx_input(c, 2 + i), tn_onnx_input(c, 8 + i),
                                                tn_onnx_optional(c, 13 + i), 0, 0)))
      return NULL;
  return embed_and_normalize(c, parameters, NULL);
}

const tn_onnx_operator tn_onnx_normalization_operators[] = {
    {"BatchNormalization", 5, "epsilon momentum training_mode spatial", batch_normalization,
     .settings = TN_ONNX_FROM(3)},
    {"InstanceNormalization", 3, "epsilon", instance_normalization},
    {"GroupNormalization", 3, "epsilon num_groups stash_type", group_normalization},
    {"LayerNormalization", 3, "axis epsilon stash_type", layer_normalization},
    {"RMSNormalization", 2, "axis epsilon stash_type", rms_normalization},
    {"SimplifiedLayerNormalization", 2, "axis epsilon stash_type", rms_normalization},
    {"MeanVarianceNormalization", 1, "axes epsilon", mean_variance_normalization},
    {"LpNormalization", 1, "axis p", lp_normalization},
    {"LRN", 1, "alpha beta bias size", local_response_normalization},
    {"com.microsoft.GroupNorm", 3, "activation channels_last epsilon groups", fused_group_norm},
    {"com.microsoft.SkipLayerNormalization", 5, "epsilon", skip_layer_normalization},
    {"com.microsoft.SkipSimplifiedLayerNormalization", 4, "epsilon", skip_rms_normalization},
    {"com.microsoft.EmbedLayerNormalization", 9, "epsilon mask_index_type", embed_layer_normalization},
    {"com.microsoft.QEmbedLayerNormalization", 18, "epsilon", quantized_embed_layer_normalization,
     .settings = TN_ONNX_FROM(8)},
    {0},
};
