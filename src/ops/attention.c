/* Scaled dot-product attention, as two named calls that a back end may take whole (docs/backends.md).
 *
 * Inside the calls, heads are split into (groups, heads in a group), so that keys and values broadcast over the heads
 * that share them. */
#include "ops/ops.h"

enum { CAUSAL, SCALE, MASKED, N_ATTRIBUTES };
enum { QUERY, KEY, VALUE, MASK };

/* From here down, neighbouring values of float32 are 8 or more apart. */
#define SWALLOWING_MASK (-0x1p26)

/* The operands of either call, as (batch, groups, heads in a group or 1, length, features). */
typedef struct attention {
  tin_tensor *query, *key, *value, *mask;
  tin_dim groups;
  bool masked, causal;
  double scale;
  tin_dtype dtype, wide;
} attention;

static tin_tensor *split_heads(tin_tensor *x, tin_dim groups) {
  if (!x) return NULL;
  tin_dim heads = tin_size(x, 1);
  return heads == 1 ? tin_unsqueeze(x, 1) : tin_unflatten(x, 1, TIN_DIMS(groups, tin_dim_floordiv(heads, groups)));
}

static tin_tensor *merge_heads(tin_tensor *x) { return tin_flatten(x, 1, 2); }

static attention read_operands(const tin_scalar *attributes, tin_tensor *const *inputs) {
  attention read = {.groups = tin_size(inputs[KEY], 1), .dtype = tin_dtype_of(inputs[QUERY])};
  read.wide = tn_wide_dtype(read.dtype);
  read.causal = attributes[CAUSAL].i;
  read.scale = attributes[SCALE].f;
  read.masked = attributes[MASKED].i;
  read.query = split_heads(inputs[QUERY], read.groups);
  read.key = split_heads(inputs[KEY], read.groups);
  read.value = split_heads(inputs[VALUE], read.groups);
  if (read.masked) read.mask = split_heads(inputs[MASK], read.groups);
  return read;
}

static tin_tensor *masked_scores(const attention *a) {
  tin_tensor *scores = tn_times(tin_matmul_as(a->query, tin_transpose(a->key, -1, -2), a->wide), a->scale);
  if (!scores) return NULL;
  if (a->causal) {
    tin_tensor *visible = tin_le(tn_positions(tin_size(scores, -1), 0), tn_positions(tin_size(scores, -2), 1));
    return tin_where(visible, scores, tin_float(-INFINITY));
  }
  if (!a->masked) return scores;
  return tin_dtype_of(a->mask) == TIN_BOOL ? tin_where(a->mask, scores, tin_float(-INFINITY))
                                           : tin_add(scores, a->mask);
}

/* The softmax of the scores, and their logsumexp. Both are 0 for a query that sees no key. */
static tin_tensor *attention_weights(const attention *a, tin_tensor **logsumexp) {
  tin_tensor *scores = masked_scores(a);
  tin_tensor *peak = tin_detach(tin_max(scores, TIN_INTS(-1), TIN_KEEP_DIMS));
  tin_tensor *blind = tin_eq(peak, tin_float(-INFINITY)), *shift = tn_avoiding(blind, peak, 0);
  tin_tensor *weight = tin_exp(tin_sub(scores, shift));
  tin_tensor *total = tn_avoiding(blind, tin_sum(weight, TIN_INTS(-1), TIN_KEEP_DIMS), 1);
  *logsumexp = tin_squeeze(tin_add(shift, tin_log(total)), -1);
  return tin_mul(weight, tin_reciprocal(total));
}

static tin_tensor *weighted_values(const attention *a, tin_tensor *weights) {
  return merge_heads(tin_matmul(tin_cast(weights, a->dtype), a->value));
}

static void attention_body(tn_named_operands *call) {
  attention a = read_operands(call->attributes, call->inputs);
  tin_tensor *logsumexp;
  call->outputs[0] = weighted_values(&a, attention_weights(&a, &logsumexp));
  call->outputs[1] = merge_heads(logsumexp);
}

/* factor.T @ x, summed over the heads of each group too: (batch, groups, keys, features). */
static tin_tensor *sum_over_queries(tin_tensor *factor, tin_tensor *x, tin_dtype dtype) {
  return tn_contract(tin_unsqueeze(factor, -1), tin_unsqueeze(x, -2), tn_axes_between(2, 4), dtype);
}

/* Sets the gradients of the query, the key and the value, and gives that of the scores. `saved` holds the output, the
 * logsumexp and the output's gradient. The logsumexp's gradient may be NULL. */
static tin_tensor *differentiate(const attention *a, tin_tensor *const *saved, tin_tensor *d_logsumexp,
                                 tin_tensor **gradients) {
  tin_tensor *out = split_heads(saved[0], a->groups), *logsumexp = split_heads(saved[1], a->groups);
  tin_tensor *d_out = split_heads(saved[2], a->groups);
  tin_tensor *weights = tin_exp(tin_sub(masked_scores(a), tin_unsqueeze(logsumexp, -1)));

  tin_tensor *expected = tn_contract(d_out, out, tn_last_axes(out, 1), a->wide); /* the mean of d_weights */
  if (d_logsumexp) expected = tin_sub(expected, split_heads(d_logsumexp, a->groups));
  tin_tensor *d_weights = tin_matmul_as(d_out, tin_transpose(a->value, -1, -2), a->wide);
  tin_tensor *d_scores = tin_mul(weights, tin_sub(d_weights, tin_unsqueeze(expected, -1)));

  tin_tensor *d_products = tin_cast(tn_times(d_scores, a->scale), a->dtype);
  gradients[QUERY] = merge_heads(tin_matmul(d_products, a->key));
  gradients[KEY] = sum_over_queries(d_products, a->query, a->dtype);
  gradients[VALUE] = sum_over_queries(tin_cast(weights, a->dtype), d_out, a->dtype);
  return merge_heads(d_scores);
}

static void backward_body(tn_named_operands *call) {
  attention a = read_operands(call->attributes, call->inputs);
  differentiate(&a, call->inputs + MASK + a.masked, NULL, call->outputs);
}

enum { BATCH_AND_HEADS = 1 << 0 | 1 << 1 };

static const tn_named_op attention_backward = {"attention_backward", backward_body, NULL, BATCH_AND_HEADS};

/* Sums `gradient` over the axes along which `x` was broadcast. */
static tin_tensor *sum_to_shape(tin_tensor *gradient, tin_tensor *x) {
  uint32_t broadcast = 0;
  for (int axis = 0; axis < tin_rank(x); axis++) broadcast |= (uint32_t)(tin_size(x, axis) == 1) << axis;
  return tn_reduce(gradient, TIN_OP_ADD, broadcast, TIN_KEEP_DIMS);
}

/* What exp(score - logsumexp) sums to for each query, as (batch, heads, queries, 1). That is 1, unless a mask such as
 * -1e9 covers every key: it then swallows both the products and the logarithm, and each key at its peak weighs 1. */
static tin_tensor *total_weight(tin_tensor *mask, tin_tensor *logsumexp, tin_dim keys) {
  if (!mask) return NULL;
  mask = tin_expand(tin_detach(mask), TIN_DIMS(tin_size(mask, 0), tin_size(mask, 1), tin_size(mask, 2), keys));
  tin_tensor *peak = tin_max(mask, TIN_INTS(-1), TIN_KEEP_DIMS);
  tin_tensor *at_peak = tin_cast(tin_eq(mask, peak), tin_dtype_of(logsumexp));
  tin_tensor *count = tin_sum(at_peak, TIN_INTS(-1), TIN_KEEP_DIMS);
  tin_tensor *if_swallowed = tin_where(tin_le(peak, tin_float(SWALLOWING_MASK)), count, tin_float(1));
  return tin_where(tin_eq(tin_unsqueeze(logsumexp, -1), peak), if_swallowed, tin_float(1));
}

static void attention_gradient(const tn_named_operands *call, tin_tensor *const *output_gradients, const bool *wanted,
                               tin_tensor **input_gradients) {
  int n_inputs = call->n_inputs;
  tin_tensor *operands[MASK + 4], *gradients[MASK + 1] = {0};
  for (int i = 0; i < n_inputs; i++) operands[i] = call->inputs[i];
  operands[n_inputs] = call->outputs[0];
  operands[n_inputs + 1] = call->outputs[1];
  tin_tensor *d_out = output_gradients[0] ? output_gradients[0] : tin_zeros_like(call->outputs[0], TIN_AUTO, NULL);
  tin_tensor *d_logsumexp = output_gradients[1];
  if (n_inputs > MASK && tin_dtype_of(call->inputs[MASK]) != TIN_BOOL) {
    tin_tensor *total = total_weight(call->inputs[MASK], call->outputs[1], tin_size(call->inputs[KEY], 2));
    d_out = tin_cast(tin_div(d_out, total), tin_dtype_of(call->outputs[0]));
    if (d_logsumexp && !(d_logsumexp = tin_div(d_logsumexp, tin_squeeze(total, -1)))) d_out = NULL;
  }
  operands[n_inputs + 2] = d_out;

  bool mask_wanted = n_inputs > MASK && wanted[MASK];
  if (mask_wanted || output_gradients[1]) {
    attention a = read_operands(call->attributes, call->inputs);
    tin_tensor *d_scores = differentiate(&a, operands + n_inputs, d_logsumexp, gradients);
    if (mask_wanted) gradients[MASK] = sum_to_shape(d_scores, call->inputs[MASK]);
  }
  /* A mask's gradient is often never read, so it must not keep the others from the fast path. */
  if (!output_gradients[1])
    tn_named_call(&attention_backward, call->attributes, N_ATTRIBUTES, operands, n_inputs + 3, gradients, 3);
  for (int i = 0; i < n_inputs; i++)
    if (wanted[i]) input_gradients[i] = gradients[i];
}

static const tn_named_op attention_forward = {"attention", attention_body, attention_gradient, BATCH_AND_HEADS};

tn_node *tn_unscaled_attention_call(tn_node *const *inputs, int n_inputs) {
  tin_scalar attributes[N_ATTRIBUTES] = {[SCALE].f = 1, [MASKED].i = n_inputs > MASK};
  return tn_named_call_node(&attention_forward, &(tn_named_operands){attributes, N_ATTRIBUTES, n_inputs, 2}, inputs);
}

/* `x` with at least one axis before its heads. */
static tin_tensor *with_batch(tin_tensor *x) {
  while (x && tin_rank(x) < 4) x = tin_unsqueeze(x, 0);
  return x;
}

/* `x` as (batch, heads, rows, columns), with its leading axes broadcast to `batch` and merged. */
static tin_tensor *as_rank_four(tin_tensor *x, const tn_dims *batch, tin_dim heads) {
  tn_dims shape = *batch;
  tn_dims_push(&shape, heads);
  tn_dims_of_axes(&shape, x, tin_rank(x) - 2, tin_rank(x));
  return tin_flatten(tin_expand(x, TN_DIMS(shape)), 0, -4);
}

/* Broadcasts the leading axes of `x` into `batch`, which is right-aligned in an array of TIN_MAX_RANK. */
static void widen_batch(tin_dim *batch, const tin_tensor *x) {
  for (int axis = 0, rank = tin_rank(x) - 3; axis < rank; axis++)
    if (tin_size(x, axis) != 1) batch[TIN_MAX_RANK - rank + axis] = tin_size(x, axis);
}

static bool check_sizes(tin_tensor *const *inputs, bool masked, bool grouped, tin_dim heads, tin_dim groups) {
  tin_tensor *query = inputs[QUERY], *key = inputs[KEY], *value = inputs[VALUE], *mask = inputs[MASK];
  if (tin_size(query, -1) != tin_size(key, -1) || tin_size(key, -2) != tin_size(value, -2))
    return tn_fail(TIN_ERR_VALUE, "attention: query %s, key %s and value %s do not fit together",
                   tn_shape_of(query).text, tn_shape_of(key).text, tn_shape_of(value).text);
  if (groups != heads && groups != 1 && !(grouped && groups != 0 && tin_dim_mod(heads, groups) == 0))
    return tn_fail(TIN_ERR_INDEX, "attention: the heads of query %s %s those of key %s", tn_shape_of(query).text,
                   grouped ? "are no multiple of" : "are not grouped, and differ from", tn_shape_of(key).text);
  tin_dim scores[] = {heads, tin_size(query, -2), tin_size(key, -2)};
  for (int i = 0; masked && i < 3; i++)
    if (tin_size(mask, i - 3) != 1 && tin_size(mask, i - 3) != scores[i])
      return tn_fail(TIN_ERR_INDEX, "attention: a mask of shape %s does not broadcast to scores of %s",
                     tn_shape_of(mask).text, tn_shape_text(scores, 3).text);
  return true;
}

static tin_dim broadcast_size(tin_dim a, tin_dim b) { return a == 1 ? b : a; }

/* Keys and values that are grouped differently are both spread over the query's heads. */
static bool share_groups(tin_tensor **inputs) {
  tin_dim heads = tin_size(inputs[QUERY], -3), keys = tin_size(inputs[KEY], -3), values = tin_size(inputs[VALUE], -3);
  if (keys == values || keys == 1 || values == 1) return true;
  inputs[KEY] = tin_repeat_interleave(inputs[KEY], tin_dim_floordiv(heads, keys), -3);
  inputs[VALUE] = tin_repeat_interleave(inputs[VALUE], tin_dim_floordiv(heads, values), -3);
  if (!inputs[KEY] || !inputs[VALUE]) return false;
  if (tin_size(inputs[KEY], -3) == heads && tin_size(inputs[VALUE], -3) == heads) return true;
  return tn_fail(TIN_ERR_INDEX, "attention: the heads of query %s are no multiple of those of the key and the value",
                 tn_shape_of(inputs[QUERY]).text);
}

/* Brings the inputs to the shapes and dtypes of the named call, and sets `shape` to that of the result. */
static bool standardize(tin_tensor **inputs, int n_inputs, bool grouped, tn_dims *shape) {
  int rank = 0;
  tn_dims aligned = {0}, batch = {0};
  tn_dims_repeat(&aligned, 1, TIN_MAX_RANK);
  tin_dtype dtype = tin_dtype_promote(tn_promoted_dtype(inputs[QUERY], inputs[KEY]), tin_dtype_of(inputs[VALUE]));
  dtype = tn_strong_dtype(tn_float_dtype(dtype));
  for (int i = 0; i < n_inputs; i++) {
    rank = TN_MAX(rank, tin_rank(inputs[i]));
    tin_dtype wanted = i != MASK ? dtype : tin_dtype_of(inputs[i]) == TIN_BOOL ? TIN_BOOL : tn_wide_dtype(dtype);
    if (!(inputs[i] = with_batch(tin_cast(inputs[i], wanted)))) return false;
    widen_batch(aligned.at, inputs[i]);
  }
  int batch_rank = TN_MAX(rank - 3, 1);
  tn_dims_extend(&batch, aligned.at + TIN_MAX_RANK - batch_rank, batch_rank);

  if (grouped && !share_groups(inputs)) return false;
  bool masked = n_inputs > MASK;
  tin_dim groups = broadcast_size(tin_size(inputs[KEY], -3), tin_size(inputs[VALUE], -3));
  tin_dim heads = broadcast_size(tin_size(inputs[QUERY], -3), groups);
  if (masked) heads = broadcast_size(heads, tin_size(inputs[MASK], -3));
  if (!check_sizes(inputs, masked, grouped, heads, groups)) return false;

  tn_dims whole = batch;
  tn_dims_extend(&whole, TIN_DIMS(heads, tin_size(inputs[QUERY], -2), tin_size(inputs[VALUE], -1)));
  tn_dims_extend(shape, whole.at + whole.count - rank, rank);
  for (int i = 0; i < n_inputs; i++) {
    bool one_for_all = i == MASK && tn_reduced_count(inputs[i], tn_axes_between(0, tin_rank(inputs[i]) - 3)) == 1;
    tin_dim own_heads = i == QUERY ? heads : i == MASK ? tin_size(inputs[i], -3) : groups;
    inputs[i] = one_for_all ? tin_flatten(inputs[i], 0, -4) : as_rank_four(inputs[i], &batch, own_heads);
    if (!inputs[i]) return false;
  }
  return true;
}

static tin_tensor *attend(tin_tensor **inputs, int n_inputs, const tin_scalar *attributes, double dropout) {
  bool empty = tin_numel(inputs[QUERY]) == 0 || tin_numel(inputs[VALUE]) == 0;
  tin_tensor *outputs[2];
  if (empty || (dropout > 0 && tn_option(TN_OPTION_TRAINING))) {
    attention a = read_operands(attributes, inputs);
    return weighted_values(&a, tin_dropout(attention_weights(&a, &outputs[1]), dropout));
  }
  tn_named_call(&attention_forward, attributes, N_ATTRIBUTES, inputs, n_inputs, outputs, 2);
  return outputs[0];
}

tin_tensor *tin_attention(tin_tensor *query, tin_tensor *key, tin_tensor *value, tin_tensor *mask, double dropout,
                          bool causal, bool grouped, double scale) {
  tin_tensor *inputs[] = {query, key, value, mask};
  for (int i = 0; i < MASK; i++)
    if (!tn_check_rank("attention", inputs[i], 2)) return NULL;
  if (!tn_check_concrete("attention", query, tn_last_axes(query, 1))) return NULL;
  if (mask && causal) return tn_fail(TIN_ERR_VALUE, "attention: a mask cannot be given together with causal");
  if (!(dropout >= 0 && dropout <= 1)) return tn_fail(TIN_ERR_VALUE, "attention: the dropout is %g", dropout);
  if (isnan(scale)) scale = 1 / sqrt(fmax((double)tin_size(query, -1), 1));

  tin_scope scope = tin_scope_begin();
  int n_inputs = mask ? MASK + 1 : MASK;
  tn_dims shape = {0};
  if (!standardize(inputs, n_inputs, grouped, &shape)) return tin_scope_return(scope, NULL);
  tin_scalar attributes[N_ATTRIBUTES] = {[CAUSAL].i = causal, [SCALE].f = scale, [MASKED].i = mask != NULL};
  return tin_scope_return(scope, tin_reshape(attend(inputs, n_inputs, attributes, dropout), TN_DIMS(shape)));
}
