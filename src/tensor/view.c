/* What a chain of view ops does to its base: moving it to another base, and reading it as strides. */
#include "tensor/build.h"

#include <stdlib.h>

tn_node *tn_view_base(tn_node *view) {
  while (view && tn_is_view_op(view->op)) view = view->src[0];
  return view;
}

/* Outermost first. */
static bool list_ops(tn_node *view, tn_nodes *ops) {
  for (; tn_is_view_op(view->op); view = view->src[0])
    if (!TN_PUSH(ops, view)) return false;
  return true;
}

tn_node *tn_view_over(tn_node *view, tn_node *base, bool movement_only) {
  tn_nodes ops = {0};
  if (!view || !list_ops(view, &ops)) base = NULL;
  for (int i = ops.count - 1; i >= 0 && base; i--) {
    const tn_node *op = ops.at[i];
    if (movement_only && !tn_is_movement(op->op)) continue;
    base = op->op == TIN_OP_BITCAST ? tn_bitcast(base, op->dtype) : tn_apply(op->op, base, op->args, op->n_args);
  }
  tn_free(ops.at);
  return base;
}

tn_node *tn_view_as_stored(tn_node *view, tn_node *value) {
  tin_dtype stored = tn_view_base(view)->dtype;
  return view->dtype == stored ? value : tn_bitcast(tn_cast(value, view->dtype), stored);
}

/* A permutation that only moves axes of size 1 is a reshape. */
static bool keeps_order(const tn_node *permute) {
  int64_t last = -1;
  for (int axis = 0; axis < permute->rank; axis++) {
    if (permute->shape[axis] == 1) continue;
    if (permute->args[axis] < last) return false;
    last = permute->args[axis];
  }
  return true;
}

bool tn_view_is_whole(const tn_node *view) {
  for (; tn_is_view_op(view->op); view = view->src[0]) {
    bool in_order = view->op == TIN_OP_RESHAPE || (view->op == TIN_OP_PERMUTE && keeps_order(view));
    if (tn_is_movement(view->op) && !in_order) return false;
  }
  return true;
}

typedef struct strided {
  int64_t offset, strides[TIN_MAX_RANK];
} strided;

static strided dense_layout(const tn_node *node) {
  strided layout = {0};
  int64_t stride = 1;
  for (int axis = node->rank - 1; axis >= 0; axis--) {
    layout.strides[axis] = stride;
    stride *= TN_MAX(tn_dim_hi(node->shape[axis]), 1);
  }
  return layout;
}

/* From the innermost axis out, each new axis takes its elements from a run of old axes that are evenly spaced. */
static bool reshape_layout(const tn_node *reshape, const strided *old, strided *layout) {
  const tn_node *x = reshape->src[0];
  if (tn_max_elements(x) == 0) {
    *layout = dense_layout(reshape);
    return true;
  }
  int old_axis = x->rank - 1;
  int64_t left = 1, stride = 1; /* the elements of the run that no new axis has taken, and their spacing */
  for (int axis = reshape->rank - 1; axis >= 0; axis--) {
    int64_t size = reshape->shape[axis];
    for (; left % size != 0; old_axis--) {
      if (x->shape[old_axis] == 1) continue;
      if (left == 1) stride = old->strides[old_axis];
      if (old->strides[old_axis] != left * stride) return false;
      left *= x->shape[old_axis];
    }
    layout->strides[axis] = stride;
    left /= size;
    stride *= size;
  }
  return true;
}

static bool is_symbolic(const tn_node *node) { return tn_has_symbolic_size(node) || node->n_edges > node->n_src; }

static bool apply_op(const tn_node *op, strided *layout) {
  if (is_symbolic(op) || is_symbolic(op->src[0])) return false;
  const strided old = *layout;
  const tn_node *x = op->src[0];
  const int64_t *args = op->args;
  switch (op->op) {
  case TIN_OP_RESHAPE: return reshape_layout(op, &old, layout);
  case TIN_OP_PAD: return false;
  case TIN_OP_EXPAND:
    for (int axis = 0, from = x->rank - op->rank; axis < op->rank; axis++, from++)
      layout->strides[axis] = from >= 0 && x->shape[from] == op->shape[axis] ? old.strides[from] : 0;
    return true;
  case TIN_OP_PERMUTE:
    for (int axis = 0; axis < op->rank; axis++) layout->strides[axis] = old.strides[args[axis]];
    return true;
  case TIN_OP_FLIP:
    for (int axis = 0; axis < op->rank; axis++) {
      if (!(args[0] >> axis & 1) || op->shape[axis] == 0) continue;
      layout->offset += (op->shape[axis] - 1) * old.strides[axis];
      layout->strides[axis] = -old.strides[axis];
    }
    return true;
  case TIN_OP_SHRINK:
    for (int axis = 0; axis < op->rank; axis++) layout->offset += args[2 * axis] * old.strides[axis];
    return true;
  case TIN_OP_WINDOW:
    layout->strides[args[0]] = old.strides[args[0]] * args[2];
    layout->strides[x->rank] = old.strides[args[0]] * args[3];
    return true;
  case TIN_OP_STRIDED:
    layout->offset += args[0] * old.strides[0];
    for (int axis = 0; axis < op->rank; axis++) layout->strides[axis] = args[2 + 2 * axis] * old.strides[0];
    return true;
  default: return true;
  }
}

bool tn_view_strides(tn_node *view, int64_t *strides, int64_t *offset) {
  tn_nodes ops = {0};
  bool was_muted = tn_mute_errors(true);
  bool expressible = list_ops(view, &ops) && !is_symbolic(view);
  tn_mute_errors(was_muted);

  strided layout = dense_layout(tn_view_base(view));
  for (int i = ops.count - 1; i >= 0 && expressible; i--) expressible = apply_op(ops.at[i], &layout);
  tn_free(ops.at);
  for (int axis = 0; axis < view->rank; axis++) strides[axis] = layout.strides[axis];
  *offset = layout.offset;
  return expressible;
}

/* No two elements meet if each axis steps over all that the axes with smaller strides span. */
static bool strides_overlap(const tn_node *view, const int64_t *strides) {
  for (int axis = 0; axis < view->rank; axis++) {
    int64_t span = 0;
    for (int other = 0; other < view->rank; other++)
      if (other != axis && llabs(strides[other]) <= llabs(strides[axis]))
        span += (tn_dim_hi(view->shape[other]) - 1) * llabs(strides[other]);
    if (tn_dim_hi(view->shape[axis]) > 1 && llabs(strides[axis]) <= span) return true;
  }
  return false;
}

static bool op_repeats(const tn_node *op) {
  int64_t strides[TIN_MAX_RANK];
  switch (op->op) {
  case TIN_OP_EXPAND: return tn_max_elements(op) > tn_max_elements(op->src[0]);
  case TIN_OP_WINDOW:
    return tn_dim_hi(op->shape[op->args[0]]) > 1 && op->args[2] <= (tn_dim_hi(op->args[1]) - 1) * op->args[3];
  case TIN_OP_STRIDED:
    for (int axis = 0; axis < op->rank; axis++) strides[axis] = op->args[2 + 2 * axis];
    return strides_overlap(op, strides);
  default: return false;
  }
}

bool tn_view_repeats(tn_node *view) {
  const tn_node *op = view;
  while (tn_is_view_op(op->op) && !op_repeats(op)) op = op->src[0];
  if (!tn_is_view_op(op->op) || tn_max_elements(view) == 0) return false;

  /* A later shrink may have cut the repeats away. */
  int64_t strides[TIN_MAX_RANK], offset;
  return !tn_view_strides(view, strides, &offset) || strides_overlap(view, strides);
}
