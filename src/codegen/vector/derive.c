/* Kernels made from kernels: with fewer axes, or to finish the sums that an earlier phase began. */
#include <string.h>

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

/* A kernel being built, with room for all that it will get. */
typedef struct draft {
  tin_kernel *kernel;
  tin_expr *exprs;
} draft;

static int add_expr(draft *new, tin_expr expr) {
  new->exprs[new->kernel->n_exprs] = expr;
  return new->kernel->n_exprs++;
}

static int add_constant(draft *new, int64_t value) {
  return add_expr(new, (tin_expr){TIN_OP_CONST, .dtype = TIN_INDEX, {-1, -1, -1}, .value.i = value, value, value});
}

/* Adds the sum of `strides` times the axes in `axes`. */
static int add_address(draft *new, const int64_t *strides, uint32_t axes) {
  int sum = add_constant(new, 0);
  for (int axis = 0; axis < new->kernel->n_axes; axis++) {
    if (!(axes >> axis & 1)) continue;
    tin_expr term = {TIN_OP_AXIS, .dtype = TIN_INDEX, {-1, -1, -1},
                     axis,        1u << axis,         .hi = new->kernel->axes[axis].size - 1};
    term.src[0] = add_expr(new, term);
    term.src[1] = add_constant(new, strides[axis]);
    term.op = TIN_OP_MUL;
    term.hi *= strides[axis];
    term.src[1] = add_expr(new, term);
    term.src[0] = sum;
    term.op = TIN_OP_ADD;
    term.axes |= new->exprs[sum].axes;
    term.hi += new->exprs[sum].hi;
    sum = add_expr(new, term);
  }
  return sum;
}

/* Adds what takes the place of a REDUCE: its parts, loaded from buffer `slot` and combined. */
static int add_total(draft *new, const tin_expr *reduce, const tn_partials *partials, int slot) {
  int64_t strides[TIN_MAX_AXES];
  memcpy(strides, partials->strides, sizeof strides);
  strides[new->kernel->n_kept] = partials->split_stride;
  uint32_t axes = reduce->axes | tn_inner_axes(new->kernel);
  int address = add_address(new, strides, axes);
  int part = add_expr(new, (tin_expr){TIN_OP_LOAD, .dtype = reduce->dtype, {address, -1, -1}, slot, axes});
  if (partials->n_splits == 1) return part;
  tin_expr total = *reduce;
  total.src[0] = part;
  return add_expr(new, total);
}

/* The kernel's stores and what they need, with each REDUCE read from the partial results. */
static tin_kernel *make_finish(tn_writer *w, const tin_kernel *old, const tn_partials *partials) {
  const bool *reached = tn_reach_epilogue(w, old);
  draft new = {NEW(tin_kernel, 1), NEW(tin_expr, old->n_exprs + partials->count * (4 * old->n_axes + 3))};
  tin_kernel_buffer *buffers = NEW(tin_kernel_buffer, old->n_buffers + partials->count);
  int *stores = NEW(int, old->n_stores), *moved = NEW(int, old->n_exprs);

  tin_kernel *kernel = new.kernel;
  *kernel = *old;
  kernel->kind = partials->n_splits > 1 ? TIN_KERNEL_REDUCE : TIN_KERNEL_MAP;
  kernel->n_axes = old->n_kept + (partials->n_splits > 1);
  kernel->axes[old->n_kept] = (tin_axis){partials->n_splits, -1};
  kernel->n_exprs = 0;
  kernel->exprs = new.exprs;
  kernel->stores = stores;
  kernel->buffers = memcpy(buffers, old->buffers, (size_t)old->n_buffers * sizeof *buffers);
  for (int i = 0, next = 0; i < old->n_exprs; i++) {
    tin_expr expr = old->exprs[i];
    if (next < partials->count && partials->reduces[next] == i) {
      buffers[kernel->n_buffers] = (tin_kernel_buffer){expr.dtype, partials->n_splits * partials->split_stride, true};
      w->phase->temporaries[kernel->n_buffers - w->phase->n_given] = partials->arrays[next++];
      moved[i] = add_total(&new, &expr, partials, kernel->n_buffers++);
    } else if (reached[i] || (expr.axes == 0 && expr.dtype == TIN_INDEX)) { /* extents are among the latter */
      for (int s = 0; s < 3; s++) expr.src[s] = expr.src[s] < 0 ? -1 : moved[expr.src[s]];
      moved[i] = add_expr(&new, expr);
    }
  }
  for (int i = 0; i < old->n_stores; i++) stores[i] = moved[old->stores[i]];
  for (int axis = 0; axis < old->n_kept; axis++)
    if (old->axes[axis].extent >= 0) kernel->axes[axis].extent = moved[old->axes[axis].extent];
  return kernel;
}

void tn_write_finish(tn_writer *w, const tin_kernel *kernel, const tn_partials *partials) {
  const tin_kernel *finish = make_finish(w, kernel, partials);
  tn_nest kept = tn_nest_over(finish, tn_kept_axes(finish), -1);
  finish = tn_merge_axes(w, finish, tn_reach(w, finish, tn_stores_of(finish), NULL), &kept);
  (finish->kind == TIN_KERNEL_MAP ? tn_write_map : tn_write_reduce)(w, finish);
}
