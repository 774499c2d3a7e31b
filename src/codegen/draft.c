/* Kernels that schedules derive. See draft.h. */
#include "codegen/draft.h"

#include <string.h>

tn_draft tn_draft_like(tn_writer *w, const tin_kernel *kernel) {
  return (tn_draft){w, memcpy(NEW(tin_kernel, 1), kernel, sizeof *kernel)};
}

int tn_draft_buffer(tn_draft *d, tin_dtype dtype, int64_t size) {
  tn_writer *w = d->w;
  int slot = d->kernel->n_buffers++;
  tin_kernel_buffer *buffers = NEW(tin_kernel_buffer, slot + 1);
  d->kernel->buffers = memcpy(buffers, d->kernel->buffers, (size_t)slot * sizeof *buffers);
  buffers[slot] = (tin_kernel_buffer){dtype, size, .read = true};
  return slot;
}

int tn_draft_add(tn_draft *d, tin_expr expr) {
  int first = 0;
  expr.axes = expr.op == TIN_OP_AXIS ? 1u << expr.slot : 0;
  for (int s = 0; s < 3 && expr.src[s] >= 0; s++)
    expr.axes |= d->exprs.at[expr.src[s]].axes, first = TN_MAX(first, expr.src[s]);
  if (expr.op == TIN_OP_REDUCE) expr.axes &= tn_kept_axes(d->kernel);
  for (const tin_expr *e = d->exprs.at + first; d->exprs.count && e < d->exprs.at + d->exprs.count; e++)
    if (e->op == expr.op && e->combine == expr.combine && e->dtype == expr.dtype && e->slot == expr.slot &&
        e->value.i == expr.value.i && memcmp(e->src, expr.src, sizeof e->src) == 0)
      return (int)(e - d->exprs.at);
  if (!TN_ARENA_PUSH(&d->w->arena, &d->exprs, expr)) tn_give_up(d->w, TIN_ERR_MEMORY);
  return d->exprs.count - 1;
}

int tn_draft_constant(tn_draft *d, int64_t value) {
  return tn_draft_add(d, (tin_expr){TIN_OP_CONST, 0, TIN_INDEX, {-1, -1, -1}, .value.i = value, value, value});
}

int tn_draft_axis(tn_draft *d, int axis) {
  int64_t last = d->kernel->axes[axis].size - 1;
  if (last <= 0) return tn_draft_constant(d, 0);
  return tn_draft_add(d, (tin_expr){TIN_OP_AXIS, 0, TIN_INDEX, {-1, -1, -1}, axis, .hi = last});
}

int tn_draft_binary(tn_draft *d, tin_op op, tin_dtype dtype, int a, int b, int64_t lo, int64_t hi) {
  return tn_draft_add(d, (tin_expr){op, 0, dtype, {a, b, -1}, .lo = lo, hi});
}

int tn_draft_add_scaled(tn_draft *d, int sum, int index, int64_t scale) {
  int64_t first = d->exprs.at[index].lo * scale, last = d->exprs.at[index].hi * scale;
  int64_t lo = TN_MIN(first, last), hi = TN_MAX(first, last);
  int term = tn_draft_binary(d, TIN_OP_MUL, TIN_INDEX, index, tn_draft_constant(d, scale), lo, hi);
  return tn_draft_binary(d, TIN_OP_ADD, TIN_INDEX, sum, term, d->exprs.at[sum].lo + lo, d->exprs.at[sum].hi + hi);
}

int tn_draft_uniform(tn_draft *d, const tin_kernel *old, int expr) {
  tin_expr copy = old->exprs[expr];
  for (int s = 0; s < 3 && copy.src[s] >= 0; s++) copy.src[s] = tn_draft_uniform(d, old, copy.src[s]);
  return tn_draft_add(d, copy);
}

const tin_kernel *tn_draft_finish(tn_draft *d, const int *moved, const int *stores, int n_stores) {
  tin_kernel *kernel = d->kernel;
  for (tin_axis *axis = kernel->axes; axis < kernel->axes + kernel->n_axes; axis++)
    if (axis->extent >= 0) axis->extent = moved[axis->extent];
  kernel->exprs = d->exprs.at, kernel->n_exprs = d->exprs.count;
  kernel->stores = stores, kernel->n_stores = n_stores;
  return kernel;
}
