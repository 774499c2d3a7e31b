/* Rewrites of MAP and REDUCE kernels that read through sliding windows, such as depthwise convolutions. */
#include "codegen/jam.h"
#include "codegen/vector/phase.h"

enum {
  LEAST_REUSE = 8,        /* of each element of a buffer that is worth transposing */
  LEAST_POINTS = 1 << 17, /* of a kernel that is worth the longer compile of a tile */
  MAX_TAPS = 9,
};

/* Transposing weights. */

/* The length of the rows of a small buffer, if it has one for each point along `axis` and every load reads just that
 * point's row, as with the taps of each channel. Else 0. */
static int64_t row_length(const tin_kernel *kernel, int slot, int axis) {
  const tin_kernel_buffer *buffer = &kernel->buffers[slot];
  int64_t rows = kernel->axes[axis].size, length = buffer->size / rows;
  if (buffer->written || buffer->is_symbolic || length < 2 || length * rows != buffer->size) return 0;
  if (buffer->size > tn_count_points(kernel, UINT32_MAX) / LEAST_REUSE) return 0;
  for (const tin_expr *load = kernel->exprs; load < kernel->exprs + kernel->n_exprs; load++) {
    if (load->op != TIN_OP_LOAD || load->slot != slot) continue;
    tin_affine address = tin_kernel_affine(kernel, load->src[0]);
    uint32_t masked = load->src[1] >= 0 ? kernel->exprs[load->src[1]].axes : 0;
    if (address.stride[axis] != length || (address.irregular | masked) >> axis & 1) return 0;
  }
  return length;
}

/* The kernel with its loads of `slot` made from one more buffer, which is the transpose of that. */
static const tin_kernel *read_transposed(tn_writer *w, const tin_kernel *old, int slot, int axis, int64_t length) {
  tn_draft new = tn_draft_like(w, old);
  int copy = tn_draft_buffer(&new, old->buffers[slot].dtype, old->buffers[slot].size);
  int *moved = NEW(int, old->n_exprs), *stores = NEW(int, old->n_stores);
  for (int i = 0; i < old->n_exprs; i++) {
    tin_expr expr = old->exprs[i];
    for (int s = 0; s < 3 && expr.src[s] >= 0; s++) expr.src[s] = moved[expr.src[s]];
    if (expr.op == TIN_OP_LOAD && expr.slot == slot) {
      int row = tn_draft_axis(&new, axis), column = tn_draft_add_scaled(&new, expr.src[0], row, -length);
      expr.src[0] = tn_draft_add_scaled(&new, row, column, old->axes[axis].size);
      expr.slot = copy;
    }
    moved[i] = tn_draft_add(&new, expr);
  }
  for (int i = 0; i < old->n_stores; i++) stores[i] = moved[old->stores[i]];
  return tn_draft_finish(&new, moved, stores, old->n_stores);
}

/* Writes the phase that fills the last buffer of `kernel`. */
static void write_transpose(tn_writer *w, const tin_kernel *kernel, int slot, int64_t rows) {
  int copy = kernel->n_buffers - 1;
  const tin_kernel_buffer *buffer = &kernel->buffers[slot];
  w->phase->temporaries[copy - w->phase->n_given] = tn_take_shared(w, tn_type_of(buffer->dtype), buffer->size);

  tn_draft map = tn_draft_like(w, kernel);
  map.kernel->kind = TIN_KERNEL_MAP;
  map.kernel->n_axes = map.kernel->n_kept = 2;
  map.kernel->n_scalars = 0;
  map.kernel->axes[0] = (tin_axis){buffer->size / rows, -1};
  map.kernel->axes[1] = (tin_axis){rows, -1};
  int column = tn_draft_axis(&map, 0), row = tn_draft_axis(&map, 1), *store = NEW(int, 1);
  int from = tn_draft_add_scaled(&map, column, row, buffer->size / rows),
      to = tn_draft_add_scaled(&map, row, column, rows);
  int value = tn_draft_add(&map, (tin_expr){TIN_OP_LOAD, 0, buffer->dtype, {from, -1, -1}, slot});
  *store = tn_draft_add(&map, (tin_expr){TIN_OP_STORE, .src = {to, value, -1}, copy});
  tn_write_map(w, tn_draft_finish(&map, NULL, store, 1));
}

const tin_kernel *tn_transpose_weights(tn_writer *w, const tin_kernel *kernel) {
  const tin_kernel *best = kernel;
  double least = tn_choose_vectors(w, kernel, UINT32_MAX).cost - TN_TASK_COST;
  int best_slot = 0, best_axis = 0;
  for (int axis = 0; least > 0 && axis < kernel->n_kept; axis++) {
    if (kernel->axes[axis].extent >= 0 || kernel->axes[axis].size < 2) continue;
    for (int slot = 0; slot < kernel->n_buffers; slot++) {
      int64_t length = row_length(kernel, slot, axis);
      if (!length) continue;
      const tin_kernel *other = read_transposed(w, kernel, slot, axis, length);
      double cost = tn_choose_vectors(w, other, 1u << axis).cost + (double)kernel->buffers[slot].size;
      if (cost < least) best = other, least = cost, best_slot = slot, best_axis = axis;
    }
  }
  if (best != kernel) write_transpose(w, best, best_slot, kernel->axes[best_axis].size);
  return best;
}

/* Tiles. */

const tin_kernel *tn_tile_sliding_windows(tn_writer *w, const tin_kernel *kernel) {
  if (tn_count_points(kernel, UINT32_MAX) < LEAST_POINTS || kernel->n_exprs > TN_MOST_JAMMED_EXPRS) return kernel;
  int dense = tn_choose_vectors(w, kernel, UINT32_MAX).axis;
  uint32_t sliding = dense < 0 ? 0 : tn_find_sliding_axes(kernel, dense);
  if (!sliding) return kernel;
  tn_jam j = tn_jam_begin(w, kernel);
  int limit = w->cpu->vector_registers / 4 + 1;
  int n_kept = tn_choose_tile(&j, sliding & tn_kept_axes(kernel), limit);
  int last = 31 - __builtin_clz(sliding & tn_kept_axes(kernel));
  bool is_symbolic = n_kept == 1 && kernel->axes[last].extent >= 0 && kernel->axes[last].size > 2 * limit;
  if (is_symbolic) tn_tile_symbolic_axis(&j, last, n_kept = limit - 1);
  int n_inner = tn_choose_tile(&j, 1u << (31 - __builtin_clz(sliding)), MAX_TAPS);
  if (n_kept * n_inner <= 3 * limit) return kernel; /* three taps wait on memory either way */
  if (is_symbolic) tn_write_reduce(w, tn_kernel_for_short_axis(&j, last));
  return tn_unroll_and_jam(&j, n_kept, n_inner);
}
