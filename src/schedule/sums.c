/* Finds contractions by their structure, and the sums that can share one loop.
 *
 * A contraction is a sum of a * b in which some kept axis moves only `a` and another only `b`, so that both are reused.
 * The input gradient of a convolution is the FOLD of one; merging the two loops makes it a contraction itself. */
#include "schedule/scheduler.h"

/* Longer chains of views are left alone, which keeps these walks linear in the graph. */
enum { MAX_VIEWS = 16 };
/* A CPU convolves with its vectors along the pixels if a group has no more output channels than this. */
enum { FEW_OUTPUTS = 16 };
/* With so few, a GPU does not use its tensor cores, and reads any layout. */
enum { THIN_OUTPUTS = 8 };

static int64_t points_along(const tn_node *node, uint32_t axes) {
  int64_t points = 1;
  for (int i = 0; i < node->rank; i++) points *= axes >> i & 1 ? tn_dim_hi(node->shape[i]) : 1;
  return points;
}

static uint32_t long_axes(const tn_node *node) {
  uint32_t mask = 0;
  for (int i = 0; i < node->rank; i++)
    if (node->shape[i] != 1) mask |= TN_BIT(i);
  return mask;
}

/* An axis of the result is marked if the row-major range that it spans meets that of a marked axis. */
static uint32_t through_reshape(const tn_node *x, const tn_node *view, uint32_t mask) {
  uint32_t result = 0;
  int64_t x_start = 1;
  for (int i = 0; i < x->rank; x_start *= tn_dim_hi(x->shape[i++])) {
    if (!(mask & TN_BIT(i))) continue;
    int64_t x_end = x_start * tn_dim_hi(x->shape[i]), start = 1;
    for (int j = 0; j < view->rank; start *= tn_dim_hi(view->shape[j++]))
      if (start < x_end && x_start < start * tn_dim_hi(view->shape[j])) result |= TN_BIT(j);
  }
  return result;
}

/* The axes of `node` that come from the axes `mask` of its operand. */
static uint32_t carry_axes(const tn_node *node, uint32_t mask) {
  const tn_node *x = node->src[0];
  uint32_t result = 0;
  switch (node->op) {
  case TIN_OP_RESHAPE: result = through_reshape(x, node, mask); break;
  case TIN_OP_EXPAND: result = mask << (node->rank - x->rank); break;
  case TIN_OP_PERMUTE:
    for (int i = 0; i < node->rank; i++) result |= (mask >> node->args[i] & 1) << i;
    break;
  case TIN_OP_PAD:
    result = mask;
    for (int i = 0; i < node->rank; i++) result |= (uint32_t)(node->shape[i] != x->shape[i]) << i;
    break;
  case TIN_OP_WINDOW: result = mask | (mask >> node->args[0] & 1) << x->rank; break;
  case TIN_OP_STRIDED: result = ~(uint32_t)0; break;
  default: result = mask;
  }
  return result & long_axes(node);
}

uint32_t tn_source_axes(const tn_node *view, uint32_t mask) {
  const tn_node *x = view->src[0];
  uint32_t result = 0;
  switch (view->op) {
  case TIN_OP_RESHAPE: result = through_reshape(view, x, mask); break;
  case TIN_OP_EXPAND: result = mask >> (view->rank - x->rank); break;
  case TIN_OP_PERMUTE:
    for (int i = 0; i < view->rank; i++) result |= (mask >> i & 1) << view->args[i];
    break;
  case TIN_OP_STRIDED: break;
  default: result = mask;
  }
  return result & long_axes(x);
}

void tn_find_varying_axes(tn_value *v) {
  if (tn_is_movement(v->op)) {
    v->varies = carry_axes(v->node, v->src[0]->varies);
  } else if (tn_is_elementwise(v->op)) {
    for (int i = 0; i < v->n_src; i++) v->varies |= v->src[i]->varies;
  } else {
    v->varies = long_axes(v->node);
  }
}

bool tn_widens(const tn_value *v) {
  return v->op == TIN_OP_CAST && v->node->dtype == TIN_FLOAT32 && tn_is_narrow_float(v->src[0]->node->dtype);
}

static bool is_sum(const tn_value *v) {
  return v->op == TIN_OP_FOLD || (v->op == TIN_OP_REDUCE && v->node->args[0] == TIN_OP_ADD);
}

static bool only_reorders(tin_op op) { return op == TIN_OP_RESHAPE || op == TIN_OP_PERMUTE; }

/* The axes of `v` that move only one factor of the product under it. */
typedef struct factor_axes {
  tn_value *product;
  uint32_t only[2];
} factor_axes;

static factor_axes find_factors(tn_value *v, int views_left) {
  if (v->op == TIN_OP_MUL) {
    uint32_t a = v->src[0]->varies, b = v->src[1]->varies;
    return (factor_axes){v, {a & ~b, b & ~a}};
  }
  if (views_left == 0 || !(tn_widens(v) || only_reorders(v->op))) return (factor_axes){0};
  factor_axes found = find_factors(v->src[0], views_left - 1);
  for (int i = 0; i < 2; i++) found.only[i] = carry_axes(v->node, found.only[i]);
  return found;
}

/* The first value above `v` that is not a view, if nothing else uses `v`. Sets `slice` to the last SHRINK on the way.
 */
static tn_value *sole_user(tn_value *v, tn_value **slice) {
  for (int i = 0; i < MAX_VIEWS && v->uses == 1 && !v->is_sink; i++) {
    v = v->user;
    if (v->op == TIN_OP_SHRINK) *slice = v;
    if (!only_reorders(v->op) && v->op != TIN_OP_SHRINK && v->op != TIN_OP_FLIP) return v;
  }
  return NULL;
}

/* The axes that `found` for `inner` has become in `outer`, a later one of its sole users. */
static factor_axes carry_factors(const tn_value *inner, const tn_value *outer, factor_axes found) {
  for (const tn_value *v = inner; v != outer;) {
    v = v->user;
    for (int i = 0; i < 2; i++) found.only[i] = carry_axes(v->node, found.only[i]);
  }
  return found;
}

/* Whether `v` folds windows that meet without gap or overlap, as the gradient of a convolution over patches does. */
static bool only_moves(const tn_value *v) {
  const tn_node *windows = v->src[0]->node;
  return v->op == TIN_OP_FOLD && v->terms == 1 && windows->shape[windows->rank - 1] == v->node->args[2];
}

/* On a GPU such a gradient is worth the loop too: it then stores its elements in their places, channels innermost. */
static bool can_share_loop(const tn_scheduler *s, const tn_value *inner, const tn_value *outer, factor_axes found) {
  if (!is_sum(outer)) return false;
  bool places = only_moves(outer) && tn_is_gpu(tn_target(s, inner->device));
  if (!inner->contracts) return outer->terms > 1 || (places && inner->op == TIN_OP_FOLD);
  found = carry_factors(inner, outer, found);
  return (outer->terms > 1 || places) && found.only[0] && found.only[1];
}

/* Whether a reshape on the way to `slice` gives one axis a part of each side, so that no operand would be reused. */
static bool mixes_sides(const tn_value *sum, const tn_value *slice, factor_axes found) {
  found = carry_factors(sum, slice, found);
  return found.only[0] & found.only[1];
}

static void merge_into(tn_value *inner, tn_value *outer) {
  for (tn_value *v = inner; v != outer; v = v->user) v->merged = true;
  tn_value *top = outer;
  while (top->merged) top = top->user;
  top->reduces = true;
  top->contracts |= inner->contracts;
  top->is_quantized |= inner->is_quantized;
  if (__builtin_mul_overflow(TN_MAX(top->terms, 1), inner->terms, &top->terms)) top->terms = INT64_MAX;
  inner->reduces = false;
}

/* The axes of `v` along which the folds that it is merged into overlap. */
static uint32_t folded_axes(const tn_value *v) {
  if (!v->merged) return 0;
  const tn_node *user = v->user->node;
  bool overlaps = user->op == TIN_OP_FOLD && tn_dim_hi(v->node->shape[v->node->rank - 1]) > user->args[2];
  return tn_source_axes(user, folded_axes(v->user)) | (overlaps ? TN_BIT(user->args[0]) : 0);
}

/* Such a fold reads a factor through windows too. Tensor cores copy those in place only by pairs of channels. */
static void mark_folded_windows(const tn_value *sum, tn_value *product) {
  uint32_t axes = sum->terms % 2 == 0 ? folded_axes(sum) : 0;
  for (const tn_value *v = sum; v != product; v = v->src[0]) axes = tn_source_axes(v->node, axes);
  for (int i = 0; i < 2; i++) product->src[i]->windowed |= axes & product->src[i]->varies;
}

/* Tells the factors of a contraction, and the sum that it has become part of, which layout suits them. */
static void mark_operands(const tn_scheduler *s, tn_value *v, factor_axes found) {
  const tn_value *sum = v;
  bool is_folded = false, is_cpu = tn_target(s, v->device)->host_memory;
  while (v->merged) {
    v = v->user;
    is_folded |= v->op == TIN_OP_FOLD;
    for (int i = 0; i < 2; i++) found.only[i] = carry_axes(v->node, found.only[i]);
  }
  int64_t sides[] = {points_along(v->node, found.only[0]), points_along(v->node, found.only[1])};
  int64_t outputs = TN_MIN(sides[0], sides[1]), pixels = TN_MAX(sides[0], sides[1]);
  v->is_narrow = outputs <= FEW_OUTPUTS && !v->is_quantized && is_cpu;
  v->has_groups = v->is_narrow && pixels > v->terms && long_axes(v->node) & ~(found.only[0] | found.only[1]);
  v->is_thin = outputs <= THIN_OUTPUTS && !is_cpu;
  if (!is_cpu && !v->is_thin) mark_folded_windows(sum, found.product);
  uint8_t kind = !v->is_narrow ? TN_FEEDS_WIDE : is_folded ? TN_FEEDS_NARROW_FOLD : TN_FEEDS_NARROW;
  for (int i = 0; i < 2; i++) found.product->src[i]->feeds |= kind | (v->has_groups ? TN_FEEDS_GROUPS : 0);
}

/* Call this on users before their operands, once `uses` is known. */
void tn_classify_sum(const tn_scheduler *s, tn_value *v) {
  tin_dim extents[TIN_MAX_RANK];
  int n_extents = tn_term_extents(v->node, extents);
  v->reduces = true;
  v->terms = 1;
  for (int i = 0; i < n_extents; i++) v->terms *= tn_dim_hi(extents[i]);
  if (!is_sum(v) || v->terms == 0) return;

  factor_axes found = find_factors(v->src[0], MAX_VIEWS);
  for (int i = 0; i < 2; i++) found.only[i] &= v->op == TIN_OP_REDUCE ? long_axes(v->node) : 0;
  v->contracts = found.only[0] && found.only[1];
  v->sums_products = found.product != NULL;
  if (found.product) found.product->is_product = true;
  if (found.only[0] || found.only[1]) tn_find_quantized_factors(s, v, found.product);

  tn_value *slice = NULL, *outer = sole_user(v, &slice);
  if (outer && can_share_loop(s, v, outer, found)) {
    merge_into(v, outer);
  } else if (slice && !mixes_sides(v, slice, found)) {
    /* Only a part is wanted, as of the gradient of a padded convolution: compute just that. */
    merge_into(v, slice);
  }
  if (v->contracts) mark_operands(s, v, found);
}
