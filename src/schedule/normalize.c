/* Removes from a tensor graph what has no meaning at run time, so that equal work becomes one node. */
#include "ir/rewrite.h"
#include "schedule/scheduler.h"

static tn_node *reshape_like(tn_node *x, const tn_node *like) {
  return tn_apply(TIN_OP_RESHAPE, x, like->shape, like->rank);
}

static tn_node *single_term(const tn_match *m) {
  tn_node *x = tn_capture(m, "x"), *sum = tn_matched(m);
  for (int i = 0; i < x->rank; i++)
    if (x->shape[i] != sum->shape[i]) return TN_NO_MATCH;
  return x;
}

/* Windows of one element, one step apart, only add an axis of size 1. This makes a 1x1 convolution a plain product. */
static tn_node *unit_window(const tn_match *m) {
  tn_node *window = tn_matched(m);
  if (window->args[1] != 1 || window->args[2] != 1) return TN_NO_MATCH;
  return reshape_like(window->src[0], window);
}

static tn_node *unit_fold(const tn_match *m) {
  tn_node *x = tn_capture(m, "x"), *fold = tn_matched(m);
  int64_t axis = fold->args[0];
  if (x->shape[x->rank - 1] != 1 || fold->args[2] != 1 || x->shape[axis] != fold->shape[axis]) return TN_NO_MATCH;
  return reshape_like(x, fold);
}

static tn_node *skip_inner_reshape(const tn_match *m) { return reshape_like(tn_capture(m, "x"), tn_matched(m)); }

static tn_node *merge_permutes(const tn_match *m) {
  const tn_node *outer = tn_matched(m), *inner = outer->src[0];
  int64_t order[TIN_MAX_RANK];
  bool moves = false;
  for (int i = 0; i < outer->rank; i++) moves |= (order[i] = inner->args[outer->args[i]]) != i;
  return moves ? tn_apply(TIN_OP_PERMUTE, inner->src[0], order, outer->rank) : inner->src[0];
}

static tn_node *undo_widening(const tn_match *m) {
  tn_node *x = tn_capture(m, "x"), *cast = tn_matched(m);
  bool is_exact = tn_is_narrow_float(x->dtype) && cast->src[0]->dtype == TIN_FLOAT32;
  return is_exact && cast->dtype == x->dtype ? x : TN_NO_MATCH;
}

/* These views change nothing if they keep the shape. */
static tn_node *same_shape(const tn_match *m) {
  tn_node *x = tn_capture(m, "x");
  return x->rank == tn_matched(m)->rank ? single_term(m) : TN_NO_MATCH;
}

/* A scatter combines in memory, so narrow floats must be wide there to add up in float32. */
static tn_node *widen_scatter(const tn_match *m) {
  tn_node *scatter = tn_matched(m);
  if (!tn_is_narrow_float(scatter->dtype) || scatter->args[1] == TIN_OP_NONE) return TN_NO_MATCH;
  tn_node *src[] = {tn_cast(scatter->src[0], TIN_FLOAT32), scatter->src[1], tn_cast(scatter->src[2], TIN_FLOAT32)};
  tn_node_spec wide = {.op = TIN_OP_SCATTER, .n_src = 3, .src = src, .n_args = 2, .args = scatter->args};
  return tn_cast(tn_node_make(&wide), scatter->dtype);
}

static const tn_rule rules[] = {
    {"a reduction of one term is that term", "REDUCE(x)", .action = single_term},
    {"unit window", "WINDOW", .action = unit_window},
    {"unit fold", "FOLD(x)", .action = unit_fold},
    {"view of the same shape", "RESHAPE|EXPAND|PAD(x)", .action = same_shape},
    {"reshape of a reshape", "RESHAPE(RESHAPE(x))", .action = skip_inner_reshape},
    {"permute of a permute", "PERMUTE(PERMUTE(x))", .action = merge_permutes},
    {"narrowing what was widened", "CAST(CAST(x))", .action = undo_widening},
    {"scatter adds up in float32", "SCATTER", .action = widen_scatter},
};

bool tn_normalize(tn_node **roots, int n_roots) {
  static tn_pass pass = TN_PASS("normalize", rules);
  return tn_rewrite(&pass, roots, n_roots);
}
