/* What each pass of attention computes, in primitives.
 *
 * Heads are split into (groups, heads in a group), so that keys and values broadcast over the heads that share them. */
#include "ops/attention/attention.h"

typedef struct formula {
  const tn_attention *form;
  tin_tensor *const *tensors;
  tin_dim groups;
  tin_dtype dtype, wide;
  tn_node *leaves[TN_N_LEAVES];
  tin_tensor *in_band; /* NULL if there is no band */
  tin_tensor *scores;  /* NULL after any failure so far */
} formula;

static tin_tensor *split_heads(tin_tensor *x, tin_dim groups) {
  if (!x) return NULL;
  tin_dim heads = tin_size(x, 1);
  return heads == 1 ? tin_unsqueeze(x, 1) : tin_unflatten(x, 1, TIN_DIMS(groups, tin_dim_floordiv(heads, groups)));
}

static tin_tensor *merge_heads(tin_tensor *x) { return tin_flatten(x, 1, 2); }

static tin_tensor *operand(const formula *f, tn_attention_role role) {
  tin_tensor *x = split_heads(f->tensors[role], f->groups);
  return role == TN_PEAK || role == TN_LOG_TOTAL || role == TN_DOT ? tin_unsqueeze(x, -1) : x;
}

static bool find_band(formula *f) {
  int64_t first = f->form->first_diagonal, last = f->form->last_diagonal;
  tin_tensor *query = tn_tensor_new(f->leaves[TN_LEAF_QUERY]), *key = tn_tensor_new(f->leaves[TN_LEAF_KEY]);
  if (last < TN_NO_DIAGONAL && !(f->in_band = tin_le(key, last ? tin_add(query, tin_int(last)) : query))) return false;
  if (first == -TN_NO_DIAGONAL) return true;
  tin_tensor *recent = tin_ge(key, tin_add(query, tin_int(first)));
  return (f->in_band = f->in_band ? tin_bitwise_and(f->in_band, recent) : recent) != NULL;
}

/* The values of a step for each pair of a query and a key, or `fill` outside the band. */
static tin_tensor *evaluate(const formula *f, int step, double fill) {
  const tn_node *products = f->leaves[TN_LEAF_PRODUCT];
  tin_tensor *x =
      tin_expand(tn_tensor_new(tn_evaluate_score(f->form, step, f->leaves)), products->shape, products->rank);
  return f->in_band ? tin_where(f->in_band, x, tin_float(fill)) : x;
}

static formula start(const tn_attention *a, tin_tensor *const *tensors) {
  formula f = {a, tensors, tin_size(tensors[TN_K], TN_HEAD), tin_dtype_of(tensors[TN_Q])};
  f.wide = tn_wide_dtype(f.dtype);
  tin_tensor *products = tin_matmul_as(operand(&f, TN_Q), tin_transpose(operand(&f, TN_K), -1, -2), f.wide);
  bool ok = (f.leaves[TN_LEAF_PRODUCT] = tn_node_of(tn_times(products, a->scale))) != NULL;
  for (int i = 0; ok && i < a->n_terms; i++)
    ok = (f.leaves[TN_LEAF_TERM + i] = tn_node_of(operand(&f, TN_TERM + i))) != NULL;
  ok = ok && tn_set_positions(f.leaves, tin_size(products, -2), tin_size(products, -1), tin_rank(products));
  if (ok && find_band(&f)) f.scores = evaluate(&f, a->score, -INFINITY);
  return f;
}

static tin_tensor *times_factor(const formula *f, tin_tensor *x) {
  if (!x || f->form->factor < 0) return x;
  return tin_mul(x, tn_tensor_new(tn_evaluate_score(f->form, f->form->factor, f->leaves)));
}

void tn_attend_by_formula(const tn_attention *a, tin_tensor **tensors) {
  formula f = start(a, tensors);
  tin_tensor *highest = tin_detach(tin_max(f.scores, TIN_INTS(-1), TIN_KEEP_DIMS));
  tin_tensor *masked_rows = tin_eq(highest, tin_float(-INFINITY)), *peak = tn_avoiding(masked_rows, highest, 0);
  tin_tensor *powers = tin_exp(tin_sub(f.scores, peak));
  tin_tensor *total =
      tn_avoiding(masked_rows, tin_sum(powers, TIN_INTS(-1), TIN_KEEP_DIMS), a->masked_is_nan ? NAN : 1);
  tin_tensor *weights = times_factor(&f, tin_mul(powers, tin_reciprocal(total)));
  tin_tensor *log_total = tn_avoiding(masked_rows, tin_log(total), a->masked_is_nan ? NAN : INFINITY);
  tensors[TN_OUT] = merge_heads(tn_matmul(tin_cast(weights, f.dtype), operand(&f, TN_V)));
  tensors[TN_PEAK] = merge_heads(tin_squeeze(peak, -1));
  tensors[TN_LOG_TOTAL] = merge_heads(tin_squeeze(log_total, -1));
}

tin_tensor *tn_output_dot(tin_tensor *const *tensors) {
  tin_tensor *out = tensors[TN_OUT];
  return out ? tn_contract(tensors[TN_D_OUT], out, tn_last_axes(out, 1), tn_wide_dtype(tin_dtype_of(out))) : NULL;
}

/* The values of the expression `gradient`. A gradient of log_total takes the peak as fixed, so the peak passes none. */
static tin_tensor *gradient_of(formula *f, tin_tensor **weights) {
  *weights = tin_exp(tin_sub(tin_sub(f->scores, tin_detach(operand(f, TN_PEAK))), operand(f, TN_LOG_TOTAL)));
  tin_tensor *d_weights = tin_matmul_as(operand(f, TN_D_OUT), tin_transpose(operand(f, TN_V), -1, -2), f->wide);
  f->leaves[TN_LEAF_D_SCORE] = tn_node_of(tin_mul(*weights, tin_sub(times_factor(f, d_weights), operand(f, TN_DOT))));
  return f->leaves[TN_LEAF_D_SCORE] ? evaluate(f, f->form->gradient, 0) : NULL;
}

/* factor.T @ x, summed over the heads of each group too: (batch, groups, keys, features). */
static tin_tensor *sum_over_queries(tin_tensor *factor, tin_tensor *x, tin_dtype dtype) {
  return tn_contract(tin_unsqueeze(tin_cast(factor, dtype), -1), tin_unsqueeze(x, -2), tn_axes_between(2, 4), dtype);
}

void tn_differentiate_by_formula(const tn_attention *a, tin_tensor **tensors) {
  if (!tensors[TN_DOT]) tensors[TN_DOT] = tn_output_dot(tensors);
  formula f = start(a, tensors);
  tin_tensor *weights, *d_products = tin_cast(tn_times(gradient_of(&f, &weights), a->scale), f.dtype);
  tensors[TN_D_Q] = merge_heads(tn_matmul(d_products, operand(&f, TN_K)));
  tensors[TN_D_K] = sum_over_queries(d_products, operand(&f, TN_Q), f.dtype);
  tensors[TN_D_V] = sum_over_queries(times_factor(&f, weights), operand(&f, TN_D_OUT), f.dtype);
}

void tn_term_gradient_by_formula(const tn_attention *a, tin_tensor **tensors) {
  formula f = start(a, tensors);
  tin_tensor *weights, *all = merge_heads(gradient_of(&f, &weights));
  if (a->sums_heads) all = tin_sum(all, TIN_INTS(TN_HEAD), TIN_KEEP_DIMS);
  if (a->parts) all = tin_sum(tin_unflatten(all, TN_BATCH, TIN_DIMS(-1, a->parts)), TIN_INTS(0), TIN_DROP_DIMS);
  tensors[TN_D_TERM] = all;
}
