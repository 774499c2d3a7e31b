/* Direct convolution: the REDUCE schedule on a contraction, with lanes along the pixels and a copy of the body for each
 * of several output channels. A step loads one vector of input and broadcasts a weight for each copy. Nothing is
 * packed, so this suits a convolution with too few output channels, or too short a sum, to repay a GEMM. */
#include <math.h>
#include <stdlib.h>

#include "codegen/vector/phase.h"

enum {
  CHANNEL_BLOCK = 8, /* planes that are read side by side, which may all fall in one set of the cache */
  STEP_COST = 3,     /* beside its products: it waits for the last step's sums */
  TAP_COST = 12,     /* of finding the masks and addresses of a tap */
  MISS_COST = 20,    /* of a step in a sum so long, as a weight's gradient has, that the next finds nothing in cache */
};

/* The load behind a factor, or NULL if it is computed. */
static const tin_expr *load_of(const tin_kernel *kernel, int factor) {
  const tin_expr *expr = &kernel->exprs[factor];
  if (expr->op == TIN_OP_CAST) expr = &kernel->exprs[expr->src[0]];
  return expr->op == TIN_OP_LOAD ? expr : NULL;
}

/* That of the factor which varies along the lanes. */
static const tin_expr *input_of(const tin_kernel *kernel, int vector_axis) {
  const tin_contraction *about = &kernel->contraction;
  return load_of(kernel, about->m >> vector_axis & 1 ? about->a : about->b);
}

int tn_direct_copy_axis(const tin_kernel *kernel, int vector_axis) {
  const tin_contraction *about = &kernel->contraction;
  if (kernel->kind != TIN_KERNEL_CONTRACTION || kernel->n_axes < kernel->n_kept + 2 || vector_axis < 0) return -1;
  uint32_t along = 1u << vector_axis, others = about->m & along ? about->n : about->n & along ? about->m : 0;
  if (!others || !load_of(kernel, about->a) || !load_of(kernel, about->b)) return -1;
  tin_affine address = tin_kernel_affine(kernel, input_of(kernel, vector_axis)->src[0]);
  if (address.irregular & along || llabs(address.stride[vector_axis]) > 2) return -1;
  int best = __builtin_ctz(others);
  for (int axis = best; axis < kernel->n_kept; axis++)
    if (others >> axis & 1 && kernel->axes[axis].size > kernel->axes[best].size) best = axis;
  return best;
}

/* The innermost loop is the longest that leaves the masks of the lanes as they are, and if it can be, all others. */
static int innermost_axis(const tin_kernel *kernel, int vector_axis) {
  uint32_t masks_lanes = 0, masks = 0;
  for (const tin_expr *test = kernel->exprs; test < kernel->exprs + kernel->n_exprs; test++) {
    if (test->op != TIN_OP_LT || kernel->exprs[test->src[0]].dtype != TIN_INDEX) continue;
    masks |= test->axes;
    masks_lanes |= test->axes >> vector_axis & 1 ? test->axes : 0;
  }
  int best = -1;
  int64_t most = -1;
  for (int axis = kernel->n_kept; axis < kernel->n_axes; axis++) {
    int64_t worth = masks_lanes >> axis & 1 ? 0 : kernel->axes[axis].size * (masks >> axis & 1 ? 1 : 2);
    if (worth > most) best = axis, most = worth;
  }
  return best;
}

tn_nest tn_direct_nest(const tin_kernel *kernel, int vector_axis, int64_t trips) {
  tn_nest nest = tn_nest_over(kernel, tn_inner_axes(kernel), innermost_axis(kernel, vector_axis));
  tn_loop *last = &nest.loops[--nest.count];
  last->block = tn_even_block(TN_MAX(kernel->axes[last->axis].size, 1), CHANNEL_BLOCK, 1);
  tn_cut_nest(kernel, &nest, 2 * trips / last->block);
  nest.count++;
  return nest;
}

/* By one sum. Those at short steps overlap. */
static int64_t count_vectors_read(const tin_kernel *kernel, const tin_affine *input, int lanes) {
  int64_t count = 1;
  for (int axis = kernel->n_kept; axis < kernel->n_axes; axis++)
    count *=
        tn_ceil_div(kernel->axes[axis].size * TN_MIN(llabs(input->stride[axis]), lanes) + !input->stride[axis], lanes);
  return count;
}

double tn_direct_cost(tn_writer *w, const tin_kernel *kernel, tn_vector_choice vectors, int copy_axis, int copies) {
  tin_affine input = tin_kernel_affine(kernel, input_of(kernel, vectors.axis)->src[0]);
  bool is_dense = input.stride[vectors.axis] == 1;
  double steps = (double)tn_count_points(kernel, ~(1u << vectors.axis | 1u << copy_axis)) *
                 (double)tn_ceil_div(kernel->axes[vectors.axis].size, vectors.lanes) *
                 (double)tn_ceil_div(kernel->axes[copy_axis].size, copies);
  double run = fmax(fmin((double)kernel->axes[innermost_axis(kernel, vectors.axis)].size, CHANNEL_BLOCK), 1);
  double stores = tn_price(w->cpu, kernel, tn_reach_epilogue(w, kernel), tn_kept_axes(kernel), vectors.axis).cost;
  bool leaves_cache = count_vectors_read(kernel, &input, vectors.lanes) > w->cpu->cache_bytes / TN_CACHE_LINE;
  return steps * (STEP_COST * (is_dense ? 1 : 1.5) + copies + TAP_COST / run + (leaves_cache ? MISS_COST : 0)) + stores;
}

static bool has_term(const tin_kernel *kernel, int predicate, int term) {
  if (predicate < 0 || predicate == term) return predicate >= 0;
  const tin_expr *both = &kernel->exprs[predicate];
  return both->op == TIN_OP_AND && (has_term(kernel, both->src[0], term) || has_term(kernel, both->src[1], term));
}

/* The terms of `predicate` that `other` has too, and that vary along none of `axes`. */
static tn_formula *common_terms(tn_writer *w, tn_simd *at, int predicate, int other, uint32_t axes) {
  if (predicate < 0) return NULL;
  const tin_expr *expr = &at->first.kernel->exprs[predicate];
  if (expr->op == TIN_OP_AND) {
    tn_formula *first = common_terms(w, at, expr->src[0], other, axes);
    return F("$ & $", first, common_terms(w, at, expr->src[1], other, axes));
  }
  bool is_common = !(expr->axes & axes) && has_term(at->first.kernel, other, predicate);
  return is_common ? tn_value_at(w, &at->first, predicate) : NULL;
}

tn_formula *tn_direct_has_tap(tn_writer *w, tn_simd *at, uint32_t axes) {
  const tin_kernel *kernel = at->first.kernel;
  return common_terms(w, at, tn_predicate_of(load_of(kernel, kernel->contraction.a)),
                      tn_predicate_of(load_of(kernel, kernel->contraction.b)), axes | 1u << at->axis);
}
