#include "codegen/nest.h"

int64_t tn_count_points(const tin_kernel *kernel, uint32_t axes) {
  int64_t count = 1;
  for (int axis = 0; axis < kernel->n_axes; axis++)
    if (axes >> axis & 1) count *= kernel->axes[axis].size;
  return count;
}

void tn_add_loop(const tin_kernel *kernel, tn_nest *nest, int axis) {
  nest->loops[nest->count++] = (tn_loop){axis, 1, TN_MAX(kernel->axes[axis].size, 1)};
  nest->axes |= 1u << axis;
  nest->size = tn_count_points(kernel, nest->axes);
  nest->is_symbolic |= kernel->axes[axis].extent >= 0;
}

tn_nest tn_nest_over(const tin_kernel *kernel, uint32_t axes, int last) {
  tn_nest nest = {.size = 1};
  for (int axis = 0; axis < kernel->n_axes; axis++)
    if ((axes >> axis & 1) && axis != last) tn_add_loop(kernel, &nest, axis);
  if (last >= 0 && (axes >> last & 1)) tn_add_loop(kernel, &nest, last);
  return nest;
}

int tn_find_op(const tin_kernel *kernel, tin_op op) {
  int expr = 0;
  while (kernel->exprs[expr].op != op) expr++;
  return expr;
}

bool tn_scalar_is_float(const tin_kernel *kernel, int slot) {
  for (int i = 0; kernel && i < kernel->n_exprs; i++)
    if (kernel->exprs[i].op == TIN_OP_SCALAR && kernel->exprs[i].slot == slot)
      return tin_dtype_is_float(kernel->exprs[i].dtype);
  return false;
}

tn_roots tn_select_stores(tn_writer *w, const tin_kernel *kernel, bool along_row) {
  int *stores = NEW(int, kernel->n_stores), count = 0;
  for (int i = 0; i < kernel->n_stores; i++)
    if (((kernel->exprs[kernel->stores[i]].axes & tn_inner_axes(kernel)) != 0) == along_row)
      stores[count++] = kernel->stores[i];
  return (tn_roots){stores, count};
}

static bool *reach(tn_writer *w, const tin_kernel *kernel, tn_roots roots, tn_formula *const *known, bool is_epilogue) {
  bool *reached = NEW(bool, kernel->n_exprs);
  int last = -1;
  for (int i = 0; i < roots.count; i++) reached[roots.at[i]] = true, last = TN_MAX(last, roots.at[i]);
  for (int i = last; i >= 0; i--) {
    const tin_expr *expr = &kernel->exprs[i];
    if (known && known[i]) reached[i] = false;
    if (!reached[i] || (is_epilogue && tn_spans_inner_axes(expr->op))) continue;
    for (int s = 0; s < 3; s++)
      if (expr->src[s] >= 0) reached[expr->src[s]] = true;
  }
  return reached;
}

bool *tn_reach(tn_writer *w, const tin_kernel *kernel, tn_roots roots, tn_formula *const *known) {
  return reach(w, kernel, roots, known, false);
}

bool *tn_reach_epilogue(tn_writer *w, const tin_kernel *kernel) {
  return reach(w, kernel, tn_stores_of(kernel), NULL, true);
}
