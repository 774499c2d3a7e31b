/* Attention over a cache whose rows are listed. Several queries gather their keys once and share them. A single query
 * would spend more on that copy than on the rest, so it is a named call, which reads the rows where they lie. */
#include "ir/paged_attention.h"
#include "ops/attention/attention.h"
#include "tensor/build.h"

/* (batch, heads, keys, features) */
static tin_tensor *gathered(tin_tensor *table, tin_tensor *rows, tin_dtype dtype) {
  return tin_contiguous(tin_cast(tin_transpose(tin_embedding_ex(table, rows, TIN_OUT_OF_RANGE_IGNORE), 1, 2), dtype));
}

static tin_tensor *attend_to_copies(tin_tensor *query, tin_tensor *keys, tin_tensor *values, tin_tensor *rows,
                                    tin_tensor *mask, double scale, double cap) {
  tin_dtype dtype = tin_dtype_of(query), wide = tn_wide_dtype(dtype);
  tin_tensor *exists = tin_bitwise_and(tin_ge(rows, tin_int(0)), tin_lt(rows, tin_from_dim(tin_size(keys, 0))));
  exists = tin_unsqueeze(exists, 1);
  tin_tensor *tensors[TN_N_ROLES] = {
      tin_transpose(query, 1, 2), gathered(keys, rows, dtype),
      gathered(values, rows, dtype), [TN_TERM] = tin_unsqueeze(mask ? tin_bitwise_and(exists, mask) : exists, 1)};
  if (!tensors[TN_Q] || !tensors[TN_K] || !tensors[TN_V] || !tensors[TN_TERM]) return NULL;

  tn_entry entry = tn_enter();
  tn_node *score = tn_score_leaf(TN_LEAF_PRODUCT, wide);
  if (cap) score = tn_binary(TIN_OP_MUL, tn_unary(TIN_OP_TANH, score), tn_const_float(wide, cap));
  score = tn_where(tn_score_leaf(TN_LEAF_TERM, TIN_BOOL), score, tn_const_float(wide, -INFINITY));
  tn_attention a;
  if (tn_describe_attention(&a, score, cap ? scale / cap : scale, 1, 0)) {
    a.heads_inner = tn_n_parts(tn_node_of(query)->placement) == 1;
    tn_attend(&a, tensors);
  }
  return tin_transpose(tn_leave_with(entry, tensors[TN_OUT]), 1, 2);
}

static void body(tn_named_operands *call) {
  tin_tensor *const *in = call->inputs;
  tin_tensor *out =
      attend_to_copies(tin_unsqueeze(in[TN_PAGED_QUERY], 1), in[TN_PAGED_KEYS], in[TN_PAGED_VALUES], in[TN_PAGED_ROWS],
                       NULL, call->attributes[TN_PAGED_SCALE].f, call->attributes[TN_PAGED_CAP].f);
  call->outputs[0] = tin_squeeze(out, 1);
}

static bool check_operands(tin_tensor *query, tin_tensor *keys, tin_tensor *values, tin_tensor *rows,
                           tin_tensor *mask) {
  const char *op = "paged_attention";
  if (!tn_check_tensors(op, TIN_TENSORS(query, keys, values)) || !tn_check_integers(op, "the rows", rows)) return false;
  if (!tin_dtype_is_float(tin_dtype_of(query)) || !tin_dtype_is_float(tin_dtype_of(keys)) ||
      tin_dtype_of(values) != tin_dtype_of(keys) || (mask && tin_dtype_of(mask) != TIN_BOOL))
    return tn_fail(TIN_ERR_TYPE, "%s: needs a query of floats, keys and values of one float type, and a mask of bools",
                   op);
  bool fits = tin_rank(query) == 4 && tin_rank(keys) == 3 && tin_rank(values) == 3 && tin_rank(rows) == 2;
  if (fits &&
      (!tn_check_concrete(op, query, tn_last_axes(query, 2)) || !tn_check_concrete(op, keys, tn_last_axes(keys, 3)) ||
       !tn_check_concrete(op, values, tn_last_axes(values, 3))))
    return false;
  if (!fits || tin_size(rows, 0) != tin_size(query, 0) || tin_size(keys, 2) != tin_size(query, 3) ||
      tin_size(values, 0) != tin_size(keys, 0) || tin_size(values, 1) != tin_size(keys, 1) || tin_size(keys, 1) == 0 ||
      tin_size(query, 2) % tin_size(keys, 1) != 0)
    return tn_fail(TIN_ERR_VALUE, "%s: query %s, keys %s, values %s and rows %s do not fit together", op,
                   tn_shape_of(query).text, tn_shape_of(keys).text, tn_shape_of(values).text, tn_shape_of(rows).text);
  return !mask || tin_expand(mask, TIN_DIMS(tin_size(query, 0), tin_size(query, 1), tin_size(rows, 1)));
}

tin_tensor *tin_paged_attention(tin_tensor *query, tin_tensor *keys, tin_tensor *values, tin_tensor *rows,
                                tin_tensor *mask, double scale, double cap, tin_out_of_range out_of_range) {
  static const tn_named_op op = {TN_PAGED_ATTENTION_NAME, body};
  tin_scope scope = tin_scope_begin();
  if (!check_operands(query, keys, values, rows, mask)) return tin_scope_return(scope, NULL);
  if (!(cap >= 0 && cap < INFINITY))
    return tin_scope_return(scope, tn_fail(TIN_ERR_VALUE, "paged_attention: the cap is %g", cap));
  if (out_of_range != TIN_OUT_OF_RANGE_IGNORE)
    rows = tin_require(rows, tin_lt(rows, tin_from_dim(tin_size(keys, 0))), rows,
                       "paged_attention: a row must be less than the length of the tables");
  if (!rows) return tin_scope_return(scope, NULL);
  if (isnan(scale)) scale = 1 / sqrt(fmax((double)tin_size(query, -1), 1));

  tin_tensor *inputs[] = {tin_size(query, 1) == 1 ? tin_squeeze(query, 1) : NULL, keys, values, rows}, *out;
  bool is_call = !mask && tin_dtype_of(rows) == TIN_INT32;
  for (int i = 0; i < TN_COUNT(inputs); i++) is_call = is_call && inputs[i] && tin_dim_lo(tin_numel(inputs[i])) > 0;
  if (!is_call) return tin_scope_return(scope, attend_to_copies(query, keys, values, rows, mask, scale, cap));
  tin_scalar attributes[TN_N_PAGED_ATTRIBUTES] = {[TN_PAGED_SCALE].f = scale, [TN_PAGED_CAP].f = cap};
  tn_named_call(&op, attributes, TN_COUNT(attributes), inputs, TN_COUNT(inputs), &out, 1);
  return tin_scope_return(scope, tin_unsqueeze(out, 1));
}
