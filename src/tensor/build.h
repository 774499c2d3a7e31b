/* Tensor-level nodes by shape, with no checks of their arguments. Each gives NULL for NULL, and its operand itself
 * where there is nothing to do. */
#ifndef TN_BUILD_H
#define TN_BUILD_H

#include "ir/index.h"

static inline bool tn_is_weak(tin_dtype dtype) { return dtype == TIN_WEAKINT || dtype == TIN_WEAKFLOAT; }
/* Whether `node` takes a weak value to a 64-bit type. */
static inline bool tn_widens_weak(const tn_node *node) {
  return node->op == TIN_OP_CAST && tn_is_weak(node->src[0]->dtype) && !tn_is_weak(node->dtype) &&
         tin_dtype_size(node->dtype) == 8;
}
bool tn_has_shape(const tn_node *x, const tin_dim *shape, int rank);

tn_node *tn_reshaped(tn_node *x, const tin_dim *shape, int rank);
tn_node *tn_expanded(tn_node *x, const tin_dim *shape, int rank);
/* Positions start to start + size - 1 of one axis. */
tn_node *tn_narrowed(tn_node *x, int axis, tin_dim start, tin_dim size);
tn_node *tn_padded(tn_node *x, int axis, tin_dim before, tin_dim after);
/* Keeps the reduced axes, with size 1. */
tn_node *tn_reduced(tn_node *x, tin_op combine, uint32_t mask);
/* The adjoint of tn_expanded: sums `x` down to `shape`. */
tn_node *tn_summed_to(tn_node *x, const tin_dim *shape, int rank);
/* `value` in the shape and dtype of `like`, with no device. */
tn_node *tn_filled_like(const tn_node *like, double value);
/* `x` on `placement`; NULL leaves it where it is. */
tn_node *tn_placed(tn_node *x, const tn_placement *placement);
/* A DETACH unlike any other, so that two detached views of one tensor each have a gradient of their own. */
tn_node *tn_detached(tn_node *x);
/* Fresh memory, unlike any other. */
tn_node *tn_fresh_empty(const tin_dim *shape, int rank, tin_dtype dtype, const tn_placement *placement);
/* A PARAM or an EMPTY with the given first arg. */
tn_node *tn_leaf(tin_op op, int64_t number, const tin_dim *shape, int rank, tin_dtype dtype,
                 const tn_placement *placement);
tn_node *tn_scalar_slot(tin_dtype dtype, int slot, int64_t lo, int64_t hi);
/* 0, 1, 2, ... along `axis` of `shape`. */
tn_node *tn_iota_along(const tin_dim *shape, int rank, int axis, tin_dtype dtype);
tn_node *tn_gathered(tn_node *x, tn_node *index, int axis);
/* The node of tin_require_positions. */
tn_node *tn_required_positions(const char *op, tn_node *positions, tin_dim size, bool from_either_end);
tn_node *tn_scattered(tn_node *base, tn_node *index, tn_node *values, int axis, tin_op combine);
/* `base` once `value` is stored to `view`, which is movement ops over it. */
tn_node *tn_stored(tn_node *base, tn_node *view, tn_node *value);
tn_node *tn_sink(tn_node *const *nodes, int n_nodes);
/* The device called `name`, or a whole copy on each of a list such as "CPU:0,CPU:1". */
const tn_placement *tn_placement_named(const char *name);
const char *tn_placement_name(const tn_placement *placement);

/* Views: chains of movement ops, BITCAST, DETACH and CONTIGUOUS_BACKWARD. */

static inline bool tn_is_view_op(tin_op op) {
  return tn_is_movement(op) || op == TIN_OP_BITCAST || op == TIN_OP_DETACH || op == TIN_OP_CONTIGUOUS_BACKWARD;
}
tn_node *tn_view_base(tn_node *view);
/* The chain of `view` over another base of the same shape. With `movement_only`, less the ops that move nothing,
 * so that it has the dtype of `base`. */
tn_node *tn_view_over(tn_node *view, tn_node *base, bool movement_only);
/* What the base of `view` must hold for `view` to show `value`. */
tn_node *tn_view_as_stored(tn_node *view, tn_node *value);
/* Whether `view` is all of its base, in order. */
bool tn_view_is_whole(const tn_node *view);
/* Whether `view` may show one element of its base at several places. */
bool tn_view_repeats(tn_node *view);
/* The place of each element of `view` in its dense base. False, with no failure, if strides cannot express it. */
bool tn_view_strides(tn_node *view, int64_t *strides, int64_t *offset);

#endif
