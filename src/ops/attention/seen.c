/* Which tiles of the scores a mask leaves in sight. A kernel skips the rest, so that a causal or padding mask that
 * comes as a tensor saves as much work as a band. Layers that share the mask share the answer. */
#include "ops/attention/attention.h"
#include "tensor/build.h"

static bool uses_product(const tn_attention *a, int step) {
  bool uses[TN_MAX_SCORE_STEPS] = {0};
  for (int i = 0; i <= step; i++) {
    uses[i] = tn_is_leaf(a, i, TN_LEAF_PRODUCT);
    for (int s = 0; s < 3; s++) uses[i] |= a->steps[i].src[s] >= 0 && uses[a->steps[i].src[s]];
  }
  return uses[step];
}

/* The step that hides keys, as the condition of a `where` or by being added; -1 if there is none that is plain to see.
 */
static int find_mask(const tn_attention *a) {
  const tn_score_step *step = &a->steps[a->score];
  while (step->op == TIN_OP_CAST && tin_dtype_is_float(step->dtype)) step = &a->steps[step->src[0]];
  if (step->op == TIN_OP_WHERE)
    return tn_is_hidden(a, step->src[2]) && !uses_product(a, step->src[0]) ? step->src[0] : -1;
  for (int s = 0; step->op == TIN_OP_ADD && s < 2; s++)
    if (!uses_product(a, step->src[s])) return step->src[s];
  return -1;
}

/* Whether each run of TN_SEEN_TILE along `axis` has a true. */
static tn_node *any_in_tiles(tn_node *x, int axis) {
  if (!x || x->shape[axis] == 1) return x;
  tin_dim tiles = tn_dim_floordiv(tn_dim_add(x->shape[axis], TN_SEEN_TILE - 1), TN_SEEN_TILE), split[5], shape[4],
          widths[8] = {0};
  /* Short rows have two tiles, and whole tiles have a pad, so that all lengths give one graph and can share a plan. */
  if (tiles == 1) tiles = 2;
  for (int i = 0; i < 4; i++) split[i + (i > axis)] = shape[i] = i == axis ? tiles : x->shape[i];
  split[axis + 1] = TN_SEEN_TILE;
  widths[2 * axis + 1] = tn_dim_sub(tn_dim_mul(tiles, TN_SEEN_TILE), x->shape[axis]);
  tn_node *padded = tn_apply(TIN_OP_PAD, x, widths, TN_COUNT(widths));
  return tn_reshaped(tn_reduced(tn_reshaped(padded, split, 5), TIN_OP_MAX, 1u << (axis + 1)), shape, 4);
}

bool tn_find_seen_tiles(tn_attention *a, tn_node **inputs) {
  int mask = find_mask(a);
  tin_dim keys = inputs[TN_K]->shape[TN_ROW];
  if (mask < 0) return true;
  tn_node *leaves[TN_N_LEAVES] = {0};
  for (int i = 0; i < a->n_terms; i++) leaves[TN_LEAF_TERM + i] = inputs[TN_TERM + i];
  if (!tn_set_positions(leaves, inputs[TN_Q]->shape[TN_ROW], keys, 4)) return false;
  tn_node *visible = tn_evaluate_score(a, mask, leaves);
  if (!visible) return false;
  if (visible->rank == 0 || visible->shape[TN_COLUMN] == 1) return true;
  if (visible->dtype != TIN_BOOL) {
    if (visible->shape[TN_HEAD] != 1) return true; /* a bias, which is not worth a search */
    visible = tn_binary(TIN_OP_NE, visible, tn_const_float(visible->dtype, -INFINITY));
  }
  if (visible && a->masked_is_nan) {
    /* The NaN of a fully masked query reaches the gradient of every value. */
    tn_node *masked_rows =
        tn_binary(TIN_OP_XOR, tn_reduced(visible, TIN_OP_MAX, 1 << TN_COLUMN), tn_const_int(TIN_BOOL, 1));
    visible = tn_binary(TIN_OP_OR, visible, tn_expanded(masked_rows, visible->shape, 4));
  }
  a->has_seen = true;
  return (inputs[TN_SEEN] = any_in_tiles(any_in_tiles(visible, TN_COLUMN), TN_ROW)) != NULL;
}
