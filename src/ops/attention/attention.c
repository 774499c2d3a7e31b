/* Scaled dot-product attention: broadcasts its arguments to the operands of ir/attention.h, and writes its score. */
#include "ops/attention/attention.h"

#include "tensor/build.h"

enum { QUERY, KEY, VALUE, MASK };
enum { MAX_STEPS_BACK = 24 };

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
    tin_dtype own = tin_dtype_of(inputs[i]), wanted = i != MASK ? dtype : tn_is_weak(own) ? tn_wide_dtype(dtype) : own;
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

/* Whether `query` comes, by elementwise work such as a rotation, from heads that lay side by side. The next op will
 * then want the heads of the result side by side too. */
static bool was_transposed(const tn_node *query) {
  for (int i = 0; query && query->rank >= 4 && i < MAX_STEPS_BACK; i++) {
    if (query->op == TIN_OP_PERMUTE) return query->args[query->rank - 3] > query->args[query->rank - 2];
    const tn_version *version = tn_version_of(query);
    if (version)
      query = tn_is_pending(version) ? version->expression : NULL;
    else
      query = tn_is_elementwise(query->op) || tn_is_movement(query->op) ? query->src[query->op == TIN_OP_WHERE] : NULL;
  }
  return false;
}

static tin_tensor *attend(tin_tensor *const *inputs, tin_tensor *seeds, double dropout, bool causal, double scale) {
  tin_tensor *tensors[TN_N_ROLES] = {inputs[QUERY], inputs[KEY], inputs[VALUE]};
  tin_dtype wide = tn_wide_dtype(tin_dtype_of(inputs[QUERY]));
  tn_node *score = tn_score_leaf(TN_LEAF_PRODUCT, wide);
  int n_terms = 0;
  if (inputs[MASK]) {
    tn_node *mask = tn_score_leaf(TN_LEAF_TERM, tin_dtype_of(inputs[MASK]));
    score = tin_dtype_of(inputs[MASK]) == TIN_BOOL ? tn_where(mask, score, tn_const_float(wide, -INFINITY))
                                                   : tn_binary(TIN_OP_ADD, score, tn_cast(mask, wide));
    tensors[TN_TERM + n_terms++] = inputs[MASK];
  }
  if (seeds) tensors[TN_TERM + n_terms++] = seeds;

  tn_attention a;
  const tn_node *query = tn_node_of(inputs[QUERY]);
  if (!query || !tn_describe_attention(&a, score, scale, n_terms, dropout)) return NULL;
  if (causal) a.last_diagonal = 0;
  a.heads_inner = tn_n_parts(query->placement) == 1 && was_transposed(query);
  tn_attend(&a, tensors);
  return tensors[TN_OUT];
}

tin_tensor *tin_attention(tin_tensor *query, tin_tensor *key, tin_tensor *value, tin_tensor *mask, double dropout,
                          bool causal, bool grouped, double scale) {
  tin_tensor *inputs[] = {query, key, value, mask};
  for (int i = 0; i < MASK; i++)
    if (!tn_check_rank("attention", inputs[i], 2)) return NULL;
  if (!tn_check_concrete("attention", query, tn_last_axes(query, 1))) return NULL;
  if (!(dropout >= 0 && dropout <= 1)) return tn_fail(TIN_ERR_VALUE, "attention: the dropout is %g", dropout);
  if (isnan(scale)) scale = 1 / sqrt(fmax((double)tin_size(query, -1), 1));

  tin_scope scope = tin_scope_begin();
  int n_inputs = mask ? MASK + 1 : MASK;
  for (int i = 0; i < MASK; i++)
    if (!(inputs[i] = tn_autocast(inputs[i]))) return tin_scope_return(scope, NULL);
  tn_dims shape = {0};
  if (!standardize(inputs, n_inputs, grouped, &shape)) return tin_scope_return(scope, NULL);
  if (!tn_option(TN_OPTION_TRAINING)) dropout = 0;
  tin_tensor *seeds = NULL;
  if (dropout > 0) {
    tin_dim heads[] = {tin_size(inputs[QUERY], TN_BATCH), tin_size(inputs[QUERY], TN_HEAD), 1, 1};
    seeds = tin_randint(heads, TN_COUNT(heads), 0, INT64_MAX, TIN_INT64, tin_device_of(inputs[QUERY]));
    if (!seeds) return tin_scope_return(scope, NULL);
  }
  tn_entry entry = tn_enter();
  tin_tensor *out = tn_leave_with(entry, attend(inputs, seeds, dropout, causal, scale));
  return tin_scope_return(scope, tin_reshape(out, TN_DIMS(shape)));
}
