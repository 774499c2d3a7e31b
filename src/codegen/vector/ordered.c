#include "codegen/vector/ordered.h"

enum { PART_COST = 8 * TN_TASK_COST }; /* which pays for more phases */

tn_nest tn_cut_kept(tn_writer *w, const tin_kernel *kernel, tn_vector_choice vectors, int64_t least_share) {
  tn_nest kept = tn_nest_over(kernel, tn_kept_axes(kernel), vectors.axis);
  tn_loop *loop = tn_loop_of(&kept, vectors.axis);
  if (loop) loop->step = vectors.lanes;
  tn_cut_tasks(kernel, &kept, vectors.cost);
  if (loop) {
    int64_t share = tn_ceil_div(kernel->axes[vectors.axis].size, w->cpu->threads);
    loop->block = TN_MAX(loop->block, tn_round_up(TN_MAX(TN_MIN(share, 16 * loop->step), least_share), loop->step));
  }
  return kept;
}

/* An upper bound says little of how long a row is. */
int64_t tn_count_row_parts(tn_writer *w, const tin_kernel *kernel, const tn_nest *kept, double cost) {
  if (tn_nest_over(kernel, tn_first_axes(kernel->n_axes), -1).is_symbolic) return 1;
  int64_t blocks = tn_count_blocks(kernel, kept);
  return TN_MAX((int64_t)TN_MIN(cost / PART_COST, w->cpu->threads) / blocks, 1);
}

tn_row_task tn_open_row_tasks(tn_writer *w, const tin_kernel *kernel, tn_vector_choice vectors, tn_nest *kept,
                              int64_t n_parts) {
  int64_t blocks = tn_count_blocks(kernel, kept);
  tn_simd task = n_parts > 1 ? tn_open_phase(w, kernel, blocks * n_parts) : tn_open_phase_by_blocks(w, kernel, kept);
  task.walks_in_order = true;
  tn_row_task row = {tn_simd_along(w, &task, vectors.axis, vectors.lanes), w->phase->task, F("0")};
  if (n_parts == 1) return row;
  row.block = tn_constant(w, "block", I64, F("$ / $", w->phase->task, n_parts));
  row.part = tn_constant(w, "part", I64, F("$ % $", w->phase->task, n_parts));
  return row;
}

tn_formula *tn_open_row(tn_writer *w, tn_simd *at, tn_formula *part, int64_t n_parts) {
  const tin_kernel *kernel = at->first.kernel;
  tn_nest inner = tn_nest_over(kernel, tn_inner_axes(kernel), -1);
  tn_loop *loop = inner.loops;
  if (at->axis == kernel->n_kept) loop->step = at->lanes;
  if (n_parts > 1) loop->block = tn_round_up(tn_ceil_div(inner.size, n_parts), loop->step);
  if (tn_count_blocks(kernel, &inner) < n_parts) tn_open_if(w, F("$ < $", part, tn_count_blocks(kernel, &inner)));
  tn_open_block(w, at, &inner, part);
  return at->first.counters[kernel->n_kept];
}
