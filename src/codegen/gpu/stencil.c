/* Tiles for reductions over sliding windows, which reduce.c then schedules like any other kernel. */
#include <string.h>

#include "codegen/gpu/pass.h"
#include "codegen/jam.h"

enum { MAX_TILE = 9, MAX_SUMS = 36 };

/* A small operand's value, after its casts, if threads that are neighbours along `dense` would read it from different
 * cache lines, as they do weights whose taps lie together. Else -1. */
static int find_weights(const tin_kernel *kernel, int dense) {
  int value = -1;
  for (int i = 0; i < kernel->n_exprs; i++) {
    const tin_expr *expr = &kernel->exprs[i];
    if (value >= 0 && expr->op == TIN_OP_CAST && expr->src[0] == value && expr->dtype != TIN_INDEX) value = i;
    if (value >= 0 || expr->op != TIN_OP_LOAD || !(expr->axes & tn_inner_axes(kernel))) continue;
    tn_nest nest = tn_nest_over(kernel, expr->axes, -1);
    bool is_small = !nest.is_symbolic && nest.size * 16 <= tn_count_points(kernel, ~0u);
    if (is_small && tin_kernel_affine(kernel, expr->src[0]).stride[dense] > 1) value = i;
  }
  return value;
}

/* Writes a pass that copies the weights to scratch memory with `dense` last, as one more buffer of the new kernel. */
static void pack_weights(tn_writer *w, tn_jam *j, int dense) {
  const tin_expr *value = &j->old->exprs[j->weights];
  j->packed = tn_nest_over(j->old, value->axes, dense);
  int slot = tn_draft_buffer(&j->new, value->dtype, j->packed.size);
  w->buffers = memcpy(NEW(tn_formula *, slot + 1), w->buffers, (size_t)slot * sizeof(tn_formula *));
  w->buffers[slot] = tn_take_scratch(w, value->dtype, j->packed.size);

  tn_iteration at = tn_begin_pass_by_points(w, j->old, &j->packed, &(tn_nest){.size = 1}, tn_block_size(w));
  NOTE("packing of weights");
  DO("$[$] = $", w->buffers[slot], tn_position_in(w, &at, &j->packed), tn_value_at(w, &at, j->weights));
}

/* A contraction also reuses each window for the few rows of its other operand. Gives the results in the tile. */
static int widen_tile(tn_jam *j, int n_kept, int dense) {
  const tin_contraction *c = &j->old->contraction;
  uint32_t thin = tn_count_points(j->old, c->m) < tn_count_points(j->old, c->n) ? c->m : c->n;
  n_kept *= tn_choose_tile(j, (c->m | c->n) & ~(thin | j->tiled | 1u << dense), MAX_TILE / n_kept);
  return n_kept * tn_choose_tile(j, thin & ~(j->tiled | 1u << dense), MAX_SUMS / n_kept);
}

const tin_kernel *tn_tile_windows(tn_writer *w, const tin_kernel *kernel, int dense) {
  bool is_large = tn_count_points(kernel, ~0u) >= 8 * tn_full_load(w);
  if (!is_large || kernel->n_exprs > TN_MOST_JAMMED_EXPRS || dense < 0 || kernel->n_siblings) return kernel;
  bool contracts = kernel->kind == TIN_KERNEL_CONTRACTION;
  uint32_t sliding = tn_find_sliding_axes(kernel, dense);
  if (!sliding && !contracts) return kernel;
  tn_jam j = tn_jam_begin(w, kernel);
  j.weights = find_weights(kernel, dense);
  int n_kept = tn_choose_tile(&j, sliding & tn_kept_axes(kernel), MAX_TILE);
  if (contracts) n_kept = widen_tile(&j, n_kept, dense);
  /* More than one inner axis would not fit in registers. */
  int n_inner = sliding ? tn_choose_tile(&j, 1u << (31 - __builtin_clz(sliding)), MAX_TILE) : 1;
  NOTE("windows in tiles of %d results by %d terms", n_kept, n_inner);
  if (j.weights >= 0) pack_weights(w, &j, dense);
  memset(w->grid->zero_bits, 0, sizeof w->grid->zero_bits); /* they describe the old kernel */
  return tn_unroll_and_jam(&j, n_kept, n_inner);
}
