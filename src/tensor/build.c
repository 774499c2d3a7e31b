/* Tensor-level nodes by shape. */
#include "tensor/build.h"

#include <string.h>

bool tn_has_shape(const tn_node *x, const tin_dim *shape, int rank) {
  if (x->rank != rank) return false;
  for (int axis = 0; axis < rank; axis++)
    if (x->shape[axis] != shape[axis]) return false;
  return true;
}

tn_node *tn_reshaped(tn_node *x, const tin_dim *shape, int rank) {
  return !x || tn_has_shape(x, shape, rank) ? x : tn_apply(TIN_OP_RESHAPE, x, shape, rank);
}

tn_node *tn_expanded(tn_node *x, const tin_dim *shape, int rank) {
  return !x || tn_has_shape(x, shape, rank) ? x : tn_apply(TIN_OP_EXPAND, x, shape, rank);
}

tn_node *tn_narrowed(tn_node *x, int axis, tin_dim start, tin_dim size) {
  if (!x || (start == 0 && size == x->shape[axis])) return x;
  int64_t bounds[2 * TIN_MAX_RANK];
  for (int i = 0; i < x->rank; i++) {
    bounds[2 * i] = i == axis ? start : 0;
    bounds[2 * i + 1] = i == axis ? size : x->shape[i];
  }
  return tn_apply(TIN_OP_SHRINK, x, bounds, 2 * x->rank);
}

tn_node *tn_padded(tn_node *x, int axis, tin_dim before, tin_dim after) {
  if (!x || (before == 0 && after == 0)) return x;
  int64_t widths[2 * TIN_MAX_RANK] = {0};
  widths[2 * axis] = before;
  widths[2 * axis + 1] = after;
  return tn_apply(TIN_OP_PAD, x, widths, 2 * x->rank);
}

tn_node *tn_reduced(tn_node *x, tin_op combine, uint32_t mask) {
  if (!x) return NULL;
  for (int axis = 0; axis < x->rank; axis++)
    if (x->shape[axis] == 1) mask &= ~(1u << axis);
  return mask ? tn_apply(TIN_OP_REDUCE, x, TIN_INTS(combine, mask)) : x;
}

tn_node *tn_summed_to(tn_node *x, const tin_dim *shape, int rank) {
  if (!x) return NULL;
  int leading = x->rank - rank;
  uint32_t mask = 0;
  for (int axis = 0; axis < x->rank; axis++)
    if (axis < leading || shape[axis - leading] != x->shape[axis]) mask |= 1u << axis;
  return tn_reshaped(tn_reduced(x, TIN_OP_ADD, mask), shape, rank);
}

tn_node *tn_filled_like(const tn_node *like, double value) {
  return like ? tn_expanded(tn_const_float(like->dtype, value), like->shape, like->rank) : NULL;
}

tn_node *tn_placed(tn_node *x, const tn_placement *placement) {
  if (!x || !placement || x->placement == placement) return x;
  return tn_node_make(&(tn_node_spec){.op = TIN_OP_COPY, .n_src = 1, .src = &x, .placement = placement});
}

tn_node *tn_leaf(tin_op op, int64_t number, const tin_dim *shape, int rank, tin_dtype dtype,
                 const tn_placement *placement) {
  int64_t args[1 + TIN_MAX_RANK] = {number};
  if (rank > 0) memcpy(args + 1, shape, (size_t)rank * sizeof *shape);
  return tn_node_make(
      &(tn_node_spec){.op = op, .dtype = dtype, .n_args = 1 + rank, .args = args, .placement = placement});
}

tn_node *tn_scalar_slot(tin_dtype dtype, int slot, int64_t lo, int64_t hi) {
  return tn_node_make(
      &(tn_node_spec){.op = TIN_OP_SCALAR, .dtype = dtype, .n_args = 3, .args = (int64_t[]){slot, lo, hi}});
}

tn_node *tn_detached(tn_node *x) {
  static int64_t serial = 1;
  return tn_apply(TIN_OP_DETACH, x, TIN_INTS(serial++));
}

tn_node *tn_fresh_empty(const tin_dim *shape, int rank, tin_dtype dtype, const tn_placement *placement) {
  static int64_t serial;
  return tn_leaf(TIN_OP_EMPTY, serial++, shape, rank, dtype, placement);
}

tn_node *tn_iota_along(const tin_dim *shape, int rank, int axis, tin_dtype dtype) {
  tin_dim line[TIN_MAX_RANK];
  for (int i = 0; i < rank; i++) line[i] = i == axis ? shape[i] : 1;
  tn_node *iota = tn_node_make(&(tn_node_spec){.op = TIN_OP_IOTA, .dtype = dtype, .n_args = 1, .args = &shape[axis]});
  return tn_expanded(tn_reshaped(iota, line, rank), shape, rank);
}

tn_node *tn_gathered(tn_node *x, tn_node *index, int axis) {
  tn_node *src[] = {x, index};
  return tn_node_make(
      &(tn_node_spec){.op = TIN_OP_GATHER, .n_src = 2, .src = src, .n_args = 1, .args = (int64_t[]){axis}});
}

static bool is_one_number(const tn_node *x) {
  while (x->op == TIN_OP_EXPAND || x->op == TIN_OP_RESHAPE || x->op == TIN_OP_COPY || x->op == TIN_OP_CAST)
    x = x->src[0];
  return x->rank == 0;
}

/* One write in each row of a broadcast number, as the gradient of a maximum or a one-hot code has, is a choice at each
 * element. That needs no memory, so it fuses with its readers in whichever layout they have. */
static bool is_choice(const tn_node *base, const tn_node *index, int axis, tin_op combine) {
  bool holds_positions =
      index->dtype == TIN_INT64 || (index->dtype == TIN_INT32 && tn_dim_hi(base->shape[axis]) <= INT32_MAX);
  return index->shape[axis] == 1 && holds_positions && is_one_number(base) &&
         (combine == TIN_OP_NONE || (combine == TIN_OP_ADD && tin_dtype_is_float(base->dtype)));
}

tn_node *tn_scattered(tn_node *base, tn_node *index, tn_node *values, int axis, tin_op combine) {
  if (base && index && values && is_choice(base, index, axis, combine)) {
    tn_node *positions = tn_iota_along(base->shape, base->rank, axis, index->dtype);
    tn_node *is_written = tn_binary(TIN_OP_EQ, positions, tn_expanded(index, base->shape, base->rank));
    values = tn_expanded(values, base->shape, base->rank);
    return tn_where(is_written, combine ? tn_binary(combine, base, values) : values, base);
  }
  tn_node *src[] = {base, index, values};
  return tn_node_make(
      &(tn_node_spec){.op = TIN_OP_SCATTER, .n_src = 3, .src = src, .n_args = 2, .args = (int64_t[]){axis, combine}});
}

tn_node *tn_stored(tn_node *base, tn_node *view, tn_node *value) {
  tn_node *store = tn_node_make(&(tn_node_spec){.op = TIN_OP_STORE, .n_src = 2, .src = (tn_node *[]){view, value}});
  return tn_node_make(&(tn_node_spec){.op = TIN_OP_AFTER, .n_src = 2, .src = (tn_node *[]){base, store}});
}

tn_node *tn_sink(tn_node *const *nodes, int n_nodes) {
  return tn_node_make(&(tn_node_spec){.op = TIN_OP_SINK, .n_src = n_nodes, .src = nodes});
}
