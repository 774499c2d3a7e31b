/* The standard's Attention and RotaryEmbedding, and those of ONNX Runtime. They differ in how their operands come, and
 * all end in `attend`. */
#include "models/onnx/operator.h"

#include <math.h>

typedef enum score_stage { NO_SCORES = -1, SCALED, CAPPED, MASKED, NORMALIZED } score_stage;

typedef struct attention {
  tin_tensor *query, *key, *value; /* (batch, heads, length, features) */
  tin_tensor *bias, *is_seen;      /* broadcast to (batch, heads, queries, keys); or NULL */
  tin_tensor *sinks;               /* one more score for each head, which has no value; or NULL */
  bool is_causal;                  /* query i sees keys 0 to i */
  double scale, softcap;           /* NaN and 0 by default */
  score_stage wanted;              /* which scores go to output 3 */
} attention;

static tin_tensor *split_heads(tin_tensor *x, int64_t n_heads) {
  if (tin_rank(x) != 3) return x;
  return tin_transpose(tin_unflatten(x, 2, TIN_DIMS(n_heads, tin_dim_floordiv(tin_size(x, 2), n_heads))), 1, 2);
}

static tin_tensor *merge_heads(tin_tensor *x) { return tin_flatten(tin_transpose(x, 1, 2), 2, 3); }

static tin_tensor *after_past(tin_tensor *past, tin_tensor *x) {
  return past && tin_numel(past) != 0 ? tin_cat(TIN_TENSORS(past, x), 2) : x;
}

static tin_tensor *per_sample(tin_tensor *x) { return tin_reshape(tin_cast(x, TIN_INT32), TIN_DIMS(-1, 1, 1, 1)); }

static tin_tensor *key_places(const attention *a) { return tin_iota(tin_size(a->key, 2), TIN_INT32); }

static tin_tensor *query_places(const attention *a, tin_tensor *offset) {
  return tin_add(tin_unsqueeze(tin_iota(tin_size(a->query, 2), TIN_INT32), 1), offset);
}

static void see_only(tn_onnx_call *c, attention *a, tin_tensor *is_seen) {
  a->is_seen = tn_onnx_checked(c, a->is_seen ? tin_bitwise_and(a->is_seen, is_seen) : is_seen);
}

static void add_bias(tn_onnx_call *c, attention *a, tin_tensor *bias) {
  a->bias = tn_onnx_checked(c, tn_onnx_add_optional(bias, a->bias));
}

/* For queries that follow `n_past` keys. */
static void see_no_later_keys(tn_onnx_call *c, attention *a, tin_dim n_past) {
  if (n_past == 0)
    a->is_causal = true;
  else if (tin_dim_add(n_past, 1) != tin_size(a->key, 2))
    see_only(c, a, tin_le(key_places(a), query_places(a, tin_from_dim(n_past))));
}

static tin_tensor *masked(const attention *a, tin_tensor *scores) {
  return a->is_seen ? tin_where(a->is_seen, scores, tin_float(-INFINITY)) : scores;
}

/* The formula in full, for what tin_attention does not take. */
static tin_tensor *attend_in_steps(tn_onnx_call *c, attention *a) {
  tin_dim group = tin_dim_floordiv(tin_size(a->query, 1), tin_size(a->key, 1));
  tin_tensor *stages[4], *key = tin_repeat_interleave(tn_onnx_widen(a->key), group, 1), *cap = tin_float(a->softcap);
  double scale = isnan(a->scale) ? 1 / sqrt((double)tin_size(a->query, 3)) : a->scale;
  stages[SCALED] = tin_mul(tin_matmul(tn_onnx_widen(a->query), tin_transpose(key, 2, 3)), tin_float(scale));
  stages[CAPPED] = a->softcap > 0 ? tin_mul(tin_tanh(tin_div(stages[SCALED], cap)), cap) : stages[SCALED];
  tin_tensor *scores = stages[MASKED] = masked(a, tn_onnx_add_optional(stages[CAPPED], a->bias));
  tin_tensor *log_total = tin_logsumexp(scores, TIN_INTS(-1), TIN_KEEP_DIMS);
  if (a->sinks) log_total = tin_logaddexp(log_total, tn_onnx_with_trailing_axes(a->sinks, 2));
  stages[NORMALIZED] = tin_where(tin_eq(scores, tin_float(-INFINITY)), tin_int(0), tin_exp(tin_sub(scores, log_total)));
  if (a->wanted != NO_SCORES) tn_onnx_give(c, 3, tin_cast(stages[a->wanted], tin_dtype_of(a->query)));
  return tin_cast(tin_matmul(stages[NORMALIZED], tin_repeat_interleave(a->value, group, 1)), tin_dtype_of(a->query));
}

static tin_tensor *attend(tn_onnx_call *c, attention *a) {
  if (!tn_onnx_has_rank(c, a->query, 4, 4) || !tn_onnx_has_rank(c, a->key, 4, 4) ||
      !tn_onnx_has_rank(c, a->value, 4, 4))
    return NULL;
  if (!tn_onnx_wants(c, 3)) a->wanted = NO_SCORES;
  if (a->softcap > 0 || a->sinks || a->wanted != NO_SCORES) {
    if (a->is_causal) see_only(c, a, tin_le(key_places(a), query_places(a, tin_int(0))));
    return attend_in_steps(c, a);
  }
  tin_tensor *mask = a->bias ? tn_onnx_checked(c, tin_cast(masked(a, a->bias), tin_dtype_of(a->query))) : a->is_seen;
  bool is_grouped = tin_size(a->key, 1) != tin_size(a->query, 1);
  return tin_cast(tin_attention(a->query, a->key, a->value, mask, 0, a->is_causal, is_grouped, a->scale),
                  tin_dtype_of(a->query));
}

static attention attention_of(tn_onnx_call *c, tin_tensor *query, tin_tensor *key, tin_tensor *value) {
  double scale = tn_onnx_float(c, "scale", 0);
  return (attention){query,
                     key,
                     value,
                     .scale = scale == 0 ? NAN : scale,
                     .softcap = tn_onnx_float(c, "softcap", 0),
                     .wanted = NO_SCORES};
}

/* The standard's. */

static void apply_standard_mask(tn_onnx_call *c, attention *a, tin_tensor *mask) {
  bool is_bool = tin_dtype_of(mask) == TIN_BOOL;
  tin_dim missing = tin_rank(mask) ? tin_dim_sub(tin_size(a->key, 2), tin_size(mask, -1)) : 0;
  if (missing != 0 && (c->node->opset >= 24 || tin_size(mask, -1) != 1))
    mask =
        tin_pad(mask, TIN_DIMS(0, missing), false, TIN_PAD_CONSTANT, is_bool ? tin_bool(false) : tin_float(-INFINITY));
  (is_bool ? see_only : add_bias)(c, a, mask);
}

static tin_tensor *standard_attention(tn_onnx_call *c) {
  tin_tensor *query = tn_onnx_input(c, 0), *past = tn_onnx_optional(c, 4);
  int64_t n_heads = tn_onnx_count(c, TN_ONNX_NO_INPUT, "q_num_heads", 1),
          n_key_heads = tn_onnx_count(c, TN_ONNX_NO_INPUT, "kv_num_heads", 1);
  attention a =
      attention_of(c, split_heads(query, n_heads), after_past(past, split_heads(tn_onnx_input(c, 1), n_key_heads)),
                   after_past(tn_onnx_optional(c, 5), split_heads(tn_onnx_input(c, 2), n_key_heads)));
  if (!tn_onnx_give(c, 1, a.key) || !tn_onnx_give(c, 2, a.value)) return NULL;
  a.wanted = (score_stage)(tn_onnx_int(c, "qk_matmul_output_mode", 0) & 3);
  if (tn_onnx_has(c, 3)) apply_standard_mask(c, &a, tn_onnx_input(c, 3));

  tin_dim n_past = past ? tin_size(past, 2) : 0;
  tin_tensor *lengths = tn_onnx_has(c, 6) ? tn_onnx_checked(c, per_sample(tn_onnx_input(c, 6))) : NULL;
  tin_tensor *places =
      query_places(&a, lengths && !past ? tin_sub(lengths, tin_from_dim(tin_size(a.query, 2))) : tin_from_dim(n_past));
  int64_t left = tn_onnx_int(c, "left_window_size", -1), right = tn_onnx_int(c, "right_window_size", -1);
  if (lengths) see_only(c, &a, tin_lt(key_places(&a), lengths));
  if (tn_onnx_int(c, "is_causal", 0) && lengths) right = 0;
  if (tn_onnx_int(c, "is_causal", 0) && !lengths) see_no_later_keys(c, &a, n_past);
  if (left >= 0) see_only(c, &a, tin_le(tin_sub(places, key_places(&a)), tin_int(left)));
  if (right >= 0) see_only(c, &a, tin_le(tin_sub(key_places(&a), places), tin_int(right)));
  return tin_rank(query) == 3 ? merge_heads(attend(c, &a)) : attend(c, &a);
}

/* `cos` and `sin` are (batch, length, angles). */
static tin_tensor *rotate(tin_tensor *x, tin_tensor *cos, tin_tensor *sin, bool interleaved) {
  return tin_cast(tin_rotary(x, tin_unsqueeze(cos, 1), tin_unsqueeze(sin, 1), interleaved), tin_dtype_of(x));
}

static tin_tensor *rotary_embedding_of(tn_onnx_call *c, tin_tensor *cos, tin_tensor *sin, int64_t n_heads) {
  tin_tensor *x = tn_onnx_input(c, 0);
  int64_t n_angles = tn_onnx_int(c, "rotary_embedding_dim", 0) / 2;
  if (n_angles) cos = tin_narrow(cos, -1, 0, n_angles), sin = tin_narrow(sin, -1, 0, n_angles);
  tin_tensor *y = rotate(split_heads(x, n_heads), cos, sin, tn_onnx_int(c, "interleaved", 0));
  return tin_rank(x) == 3 ? merge_heads(y) : y;
}

static tin_tensor *standard_rotary_embedding(tn_onnx_call *c) {
  tin_tensor *cos = tn_onnx_input(c, 1), *sin = tn_onnx_input(c, 2), *positions = tn_onnx_optional(c, 3);
  if (positions) cos = tin_embedding(cos, positions), sin = tin_embedding(sin, positions);
  return rotary_embedding_of(c, cos, sin, TN_MAX(tn_onnx_int(c, "num_heads", 0), 1));
}

/* ONNX Runtime's. */

/* A single position is that of the first token. */
static tin_tensor *rotary_embedding(tn_onnx_call *c) {
  tin_tensor *x = tn_onnx_input(c, 0), *positions = tn_onnx_input(c, 1), *cos = tn_onnx_input(c, 2);
  if (!tn_onnx_has_rank(c, x, 3, 4) || !tn_onnx_has_rank(c, cos, 2, 2)) return NULL;
  if (tin_rank(positions) < 2) positions = tin_add(tin_unsqueeze(tin_iota(tin_size(x, -2), TIN_INT64), 0), positions);
  int64_t n_heads = tn_onnx_int(c, "num_heads", 0);
  if (n_heads <= 0) n_heads = TN_MAX(tin_dim_floordiv(tin_size(x, -1), tin_dim_mul(2, tin_size(cos, 1))), 1);
  return rotary_embedding_of(c, tin_embedding(cos, positions), tin_embedding(tn_onnx_input(c, 3), positions), n_heads);
}

/* A mask has a flag for each key or each pair; or it has the ends of the samples' keys, and then perhaps their starts.
 */
static void apply_key_mask(tn_onnx_call *c, attention *a, tin_tensor *mask) {
  tin_dim batch = tin_size(a->query, 0);
  tin_tensor *is_kept;
  if (!tn_onnx_has_rank(c, mask, 1, 3)) return;
  if (tin_rank(mask) == 1) {
    is_kept = tin_lt(key_places(a), per_sample(tin_narrow(mask, 0, 0, batch)));
    if (tin_size(mask, 0) == tin_dim_mul(2, batch))
      is_kept = tin_bitwise_and(is_kept, tin_ge(key_places(a), per_sample(tin_narrow(mask, 0, batch, batch))));
    else if (tin_size(mask, 0) != batch)
      tn_onnx_refuse(c, TIN_ERR_UNSUPPORTED, "a mask of cumulative lengths is not supported");
  } else {
    is_kept = tin_unsqueeze(tin_gt(tin_rank(mask) == 2 ? tin_unsqueeze(mask, 1) : mask, tin_int(0)), 1);
  }
  tin_tensor *penalty = tin_const((tin_scalar){.f = tn_onnx_float(c, "mask_filter_value", -10000)}, TIN_FLOAT32);
  add_bias(c, a, tin_where(is_kept, tin_int(0), penalty));
}

static tin_tensor *attend_with_masks(tn_onnx_call *c, attention *a, tin_dim n_past, int mask, int bias) {
  if (!a->query || !a->key) return NULL;
  if (tn_onnx_has(c, mask)) apply_key_mask(c, a, tn_onnx_input(c, mask));
  if (tn_onnx_has(c, bias)) add_bias(c, a, tn_onnx_input(c, bias));
  tin_dim last = tin_dim_sub(tin_size(a->query, 2), 1);
  bool is_causal = tn_onnx_int(c, "unidirectional", 0) && last != 0;
  if (is_causal && n_past == 0 && tin_size(a->key, 2) != tin_size(a->query, 2)) {
    tin_tensor *places = query_places(a, tin_int(0)); /* ONNX Runtime hides no key from the last query */
    see_only(c, a, tin_bitwise_or(tin_le(key_places(a), places), tin_eq(places, tin_from_dim(last))));
  } else if (is_causal) {
    see_no_later_keys(c, a, n_past);
  }
  return merge_heads(attend(c, a));
}

/* `x` has the queries, the keys and the values side by side. The past has the keys and the values, stacked. */
static tin_tensor *attend_to_projection(tn_onnx_call *c, tin_tensor *x, int mask, tin_tensor *past, int bias) {
  if (tn_onnx_int(c, "do_rotary", 0) || tn_onnx_int(c, "past_present_share_buffer", 0))
    return tn_onnx_refuse(c, TIN_ERR_UNSUPPORTED, "do_rotary and past_present_share_buffer are not supported");
  if (!tn_onnx_has_rank(c, x, 3, 3)) return NULL;
  tn_onnx_dims widths = tn_onnx_ints(c, TN_ONNX_NO_INPUT, "qkv_hidden_sizes");
  tin_dim third = tin_dim_floordiv(tin_size(x, 2), 3);
  if (widths.count != 3) widths = (tn_onnx_dims){3, {third, third, third}};
  tin_tensor **parts = tin_split(x, TN_ONNX_DIMS(widths), 2, &(int){0});
  if (!parts) return NULL;
  int64_t n_heads = tn_onnx_count(c, TN_ONNX_NO_INPUT, "num_heads", 0);
  attention a =
      attention_of(c, split_heads(parts[0], n_heads), split_heads(parts[1], n_heads), split_heads(parts[2], n_heads));
  if (past && tn_onnx_has_rank(c, past, 5, 5)) {
    a.key = after_past(tn_onnx_checked(c, tn_onnx_select(past, 0, 0)), a.key);
    a.value = after_past(tn_onnx_checked(c, tn_onnx_select(past, 0, 1)), a.value);
  }
  if (tn_onnx_wants(c, 1)) tn_onnx_give(c, 1, tin_stack(TIN_TENSORS(a.key, a.value), 0));
  return attend_with_masks(c, &a, past ? tin_size(past, 3) : 0, mask, bias);
}

static tin_tensor *fused_attention(tn_onnx_call *c) {
  return attend_to_projection(
      c, tn_onnx_add_optional(tin_matmul(tn_onnx_input(c, 0), tn_onnx_input(c, 1)), tn_onnx_optional(c, 2)), 3,
      tn_onnx_optional(c, 4), 5);
}

static tin_tensor *quantized_attention(tn_onnx_call *c) {
  tin_tensor *x = tn_onnx_integer_matmul(tn_onnx_input(c, 0), tn_onnx_optional(c, 6), tn_onnx_input(c, 1),
                                         tn_onnx_optional(c, 7), tin_mul(tn_onnx_input(c, 3), tn_onnx_input(c, 4)));
  return attend_to_projection(c, tin_add(x, tn_onnx_input(c, 2)), 5, tn_onnx_optional(c, 8), TN_ONNX_NO_INPUT);
}

static tin_tensor *multi_head_attention(tn_onnx_call *c) {
  tin_tensor *parts[3] = {tn_onnx_input(c, 0), tn_onnx_optional(c, 1), tn_onnx_optional(c, 2)},
             *bias = tn_onnx_optional(c, 3), *past = tn_onnx_optional(c, 6);
  int first_packed = tin_rank(parts[0]) == 5   ? 0
                     : tin_rank(parts[1]) == 5 ? 1
                                               : 3; /* as (batch, length, heads, parts, features) */
  for (int i = 2; i >= first_packed; i--)
    parts[i] = tin_flatten(tn_onnx_select(parts[first_packed], 3, i - first_packed), 2, 3);
  if (!tn_onnx_has_rank(c, parts[0], 3, 3)) return NULL;
  int64_t n_heads = tn_onnx_count(c, TN_ONNX_NO_INPUT, "num_heads", 0);
  tin_dim width = tin_size(parts[0], 2);
  for (int i = 0; i < 3; i++) {
    if (bias && tin_rank(parts[i]) == 3)
      parts[i] = tin_add(parts[i], tin_narrow(bias, 0, tin_dim_mul(i, width), tin_size(parts[i], 2)));
    parts[i] = split_heads(parts[i], n_heads);
  }
  attention a = attention_of(c, parts[0], after_past(past, parts[1]), after_past(tn_onnx_optional(c, 7), parts[2]));
  a.wanted = MASKED;
  if (!tn_onnx_give(c, 1, a.key) || !tn_onnx_give(c, 2, a.value)) return NULL;
  return attend_with_masks(c, &a, past ? tin_size(past, 2) : 0, 4, 5);
}

/* A cache of `capacity` positions, in which each sample's `fresh` ones follow its `n_past` old ones. */
static tin_tensor *updated_cache(tin_tensor *past, tin_tensor *fresh, tin_tensor *n_past, tin_dim capacity) {
  tn_onnx_dims shape = tn_onnx_shape_of(fresh);
  shape.at[2] = capacity;
  tin_tensor *place = tin_sub(tin_unsqueeze(tin_iota(capacity, TIN_INT32), 1), n_past);
  tin_tensor *written = tin_gather_ex(fresh, 2, tin_expand(place, TN_ONNX_DIMS(shape)), TIN_OUT_OF_RANGE_IGNORE);
  if (!past || tin_numel(past) == 0) return written;
  return tin_where(tin_lt(place, tin_int(0)), tin_pad_to(past, TN_ONNX_DIMS(shape), NULL), written);
}

static void rotate_group(tn_onnx_call *c, attention *a, tin_tensor *n_past) {
  tin_tensor *steps = tin_iota(tin_size(a->query, 2), TIN_INT32), *cos = tn_onnx_input(c, 7),
             *sin = tn_onnx_input(c, 8);
  tin_tensor *positions = tn_onnx_has(c, 9) ? tn_onnx_input(c, 9) : tin_add(tin_flatten(n_past, 1, 3), steps);
  cos = tin_embedding(cos, positions);
  sin = tin_embedding(sin, positions);
  a->query = rotate(a->query, cos, sin, tn_onnx_int(c, "rotary_interleaved", 0));
  a->key = rotate(a->key, cos, sin, tn_onnx_int(c, "rotary_interleaved", 0));
}

static tin_tensor *group_query_attention(tn_onnx_call *c) {
  int64_t n_heads = tn_onnx_count(c, TN_ONNX_NO_INPUT, "num_heads", 0),
          n_key_heads = tn_onnx_count(c, TN_ONNX_NO_INPUT, "kv_num_heads", 0);
  tin_tensor *query = split_heads(tn_onnx_input(c, 0), tn_onnx_has(c, 1) ? n_heads : n_heads + 2 * n_key_heads),
             *past = tn_onnx_optional(c, 3);
  attention a = attention_of(c, tin_narrow(query, 1, 0, n_heads), NULL, NULL);
  a.key =
      tn_onnx_has(c, 1) ? split_heads(tn_onnx_input(c, 1), n_key_heads) : tin_narrow(query, 1, n_heads, n_key_heads);
  a.value = tn_onnx_has(c, 1) ? split_heads(tn_onnx_input(c, 2), n_key_heads)
                              : tin_narrow(query, 1, n_heads + n_key_heads, n_key_heads);
  tin_dim total = tn_onnx_sizes(c, 6, NULL).at[0], capacity = past ? tin_dim_max(total, tin_size(past, 2)) : total;
  if (!tn_onnx_has_rank(c, a.query, 4, 4)) return NULL;

  /* Input 5 has the last position of each sample. A first prompt may be padded at its end. */
  tin_tensor *lengths = tin_add(per_sample(tn_onnx_input(c, 5)), tin_int(1));
  tin_tensor *n_past = tin_maximum(tin_sub(lengths, tin_from_dim(tin_size(a.query, 2))), tin_int(0));
  if (tn_onnx_int(c, "do_rotary", 0)) rotate_group(c, &a, n_past);
  if (!tn_onnx_give(c, 1, a.key = updated_cache(past, a.key, n_past, capacity)) ||
      !tn_onnx_give(c, 2, a.value = updated_cache(tn_onnx_optional(c, 4), a.value, n_past, capacity)))
    return NULL;
  a.key = tin_narrow(a.key, 2, 0, total);
  a.value = tin_narrow(a.value, 2, 0, total);

  tin_tensor *distance = tin_sub(query_places(&a, n_past), key_places(&a));
  int64_t window = tn_onnx_int(c, "local_window_size", -1);
  see_only(c, &a, tin_lt(key_places(&a), lengths));
  if (tn_onnx_int(c, "causal", 1)) see_only(c, &a, tin_ge(distance, tin_int(0)));
  if (window >= 0) see_only(c, &a, tin_lt(distance, tin_int(window)));
  if (tn_onnx_has(c, 10)) add_bias(c, &a, tin_narrow(tn_onnx_input(c, 10), -1, 0, total));
  a.sinks = tn_onnx_has(c, 11) ? tn_onnx_input(c, 11) : tn_onnx_int(c, "smooth_softmax", 0) == 1 ? tin_float(0) : NULL;
  int64_t scores = tn_onnx_int(c, "qk_output", 0);
  a.wanted = scores == 1 ? MASKED : scores == 2 ? NORMALIZED : NO_SCORES;
  return merge_heads(attend(c, &a));
}

#define FUSED "do_rotary mask_filter_value num_heads past_present_share_buffer scale unidirectional"

const tn_onnx_operator tn_onnx_attention_operators[] = {
    {"Attention", 7,
     "is_causal kv_num_heads left_window_size q_num_heads qk_matmul_output_mode right_window_size scale "
     "softcap softmax_precision",
     standard_attention, .settings = TN_ONNX_AT(3)},
    {"RotaryEmbedding", 4, "interleaved num_heads rotary_embedding_dim", standard_rotary_embedding,
     .settings = TN_ONNX_FROM(1)},
    {"com.microsoft.RotaryEmbedding", 4, "interleaved num_heads rotary_embedding_dim scale is_packed_batching",
     rotary_embedding, .settings = TN_ONNX_FROM(1)},
    {"com.microsoft.Attention", 6, FUSED " qkv_hidden_sizes rotary_embedding_dim", fused_attention},
    {"com.microsoft.QAttention", 9, FUSED, quantized_attention, .settings = TN_ONNX_FROM(3)},
    {"com.microsoft.MultiHeadAttention", 8, "mask_filter_value num_heads scale unidirectional", multi_head_attention},
    {"com.microsoft.GroupQueryAttention", 12,
     "causal do_rotary kv_num_heads local_window_size num_heads qk_output rotary_interleaved scale "
     "smooth_softmax softcap",
     group_query_attention, .settings = TN_ONNX_AT(6) | TN_ONNX_AT(7) | TN_ONNX_AT(8)},
    {0},
};
