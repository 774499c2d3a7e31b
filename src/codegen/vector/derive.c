/* Kernels made from kernels: with fewer axes, or to finish the sums that an earlier phase began. */
#include "codegen/draft.h"
#include "codegen/vector/phase.h"

/* Whether `inner` may run on past its end in place of `outer`: every index in use must step evenly across both. */
static bool can_merge(const tin_kernel *kernel, const bool *reached, int outer, int inner) {
  uint32_t both = 1u << outer | 1u << inner;
  if (kernel->axes[outer].extent >= 0 || kernel->axes[inner].extent >= 0) return false;
  if (tn_count_points(kernel, both) > INT32_MAX / 2) return false;
  for (int i = 0; i < kernel->n_exprs; i++) {
    const tin_expr *user = &kernel->exprs[i];
    for (int s = 0; reached[i] && user->dtype != TIN_INDEX && user->op != TIN_OP_REDUCE && s < 3; s++) {
      const tin_expr *index = user->src[s] < 0 ? NULL : &kernel->exprs[user->src[s]];
      if (!index || index->dtype != TIN_INDEX || !(index->axes & both)) continue;
      tin_affine form = tin_kernel_affine(kernel, user->src[s]);
      if ((form.irregular & both) || tn_held_dtype(index) != TIN_INT32) return false;
      if (form.stride[outer] != form.stride[inner] * kernel->axes[inner].size) return false;
    }
  }
  return true;
}

bool tn_merge_pair(tin_kernel *kernel, const bool *reached, int outer, int inner) {
  if (!can_merge(kernel, reached, outer, inner)) return false;
  kernel->axes[inner].size *= kernel->axes[outer].size;
  kernel->axes[outer].size = 1;
  return true;
}

const tin_kernel *tn_merge_axes(tn_writer *w, const tin_kernel *kernel, const bool *reached, const tn_nest *nest) {
  tin_kernel *merged = NEW(tin_kernel, 1);
  *merged = *kernel;
  for (int i = nest->count - 2, next = i + 1; i >= 0; i--)
    if (!tn_merge_pair(merged, reached, nest->loops[i].axis, nest->loops[next].axis)) next = i;
  return merged;
}

int64_t tn_lay_out(const tin_kernel *kernel, tn_partials *partials, const tn_nest *nest, int64_t stride) {
  for (int i = nest->count - 1; i >= 0; i--) {
    partials->strides[nest->loops[i].axis] = stride;
    stride *= kernel->axes[nest->loops[i].axis].size;
  }
  return stride;
}

/* Adds what takes the place of a REDUCE: its parts, loaded from one more buffer and combined. */
static int add_total(tn_draft *new, tin_expr reduce, const tn_partials *partials) {
  int address = tn_draft_constant(new, 0), n_kept = new->kernel->n_kept;
  for (int axis = 0; axis < new->kernel->n_axes; axis++)
    if (axis == n_kept || reduce.axes >> axis & 1)
      address = tn_draft_add_scaled(new, address, tn_draft_axis(new, axis),
                                    axis == n_kept ? partials->split_stride : partials->strides[axis]);
  int slot = tn_draft_buffer(new, reduce.dtype, partials->n_splits * partials->split_stride);
  reduce.src[0] = tn_draft_add(new, (tin_expr){TIN_OP_LOAD, 0, reduce.dtype, {address, -1, -1}, slot});
  return partials->n_splits == 1 ? reduce.src[0] : tn_draft_add(new, reduce);
}

/* The kernel's stores and what they need, with each REDUCE read from the partial results. */
static const tin_kernel *make_finish(tn_writer *w, const tin_kernel *old, const tn_partials *partials) {
  const bool *reached = tn_reach_epilogue(w, old);
  int *stores = NEW(int, old->n_stores), *moved = NEW(int, old->n_exprs);
  tn_draft new = tn_draft_like(w, old);
  tin_kernel *kernel = new.kernel;
  kernel->kind = partials->n_splits > 1 ? TIN_KERNEL_REDUCE : TIN_KERNEL_MAP;
  kernel->n_axes = old->n_kept + (partials->n_splits > 1);
  kernel->axes[old->n_kept] = (tin_axis){partials->n_splits, -1};
  for (int i = 0, next = 0; i < old->n_exprs; i++) {
    tin_expr expr = old->exprs[i];
    if (next < partials->count && partials->reduces[next] == i) {
      w->phase->temporaries[kernel->n_buffers - w->phase->n_given] = partials->arrays[next++];
      moved[i] = add_total(&new, expr, partials);
    } else if (reached[i] || (expr.axes == 0 && expr.dtype == TIN_INDEX)) { /* extents are among the latter */
      for (int s = 0; s < 3 && expr.src[s] >= 0; s++) expr.src[s] = moved[expr.src[s]];
      moved[i] = tn_draft_add(&new, expr);
    }
  }
  for (int i = 0; i < old->n_stores; i++) stores[i] = moved[old->stores[i]];
  return tn_draft_finish(&new, moved, stores, old->n_stores);
}

void tn_write_finish(tn_writer *w, const tin_kernel *kernel, const tn_partials *partials) {
  const tin_kernel *finish = make_finish(w, kernel, partials);
  tn_nest kept = tn_nest_over(finish, tn_kept_axes(finish), -1);
  finish = tn_merge_axes(w, finish, tn_reach(w, finish, tn_stores_of(finish), NULL), &kept);
  (finish->kind == TIN_KERNEL_MAP ? tn_write_map : tn_write_sum_of_parts)(w, finish);
}
