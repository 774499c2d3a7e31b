/* What can be asked of a tensor without computing it, and the argument checks that ops share. */
#include "tensor/build.h"
#include "tensor/equal_sizes.h"
#include "tensor/storage.h"

#include <inttypes.h>

int tin_rank(const tin_tensor *x) { return x ? x->rank : 0; }

const tin_dim *tin_shape(const tin_tensor *x) { return x ? x->shape : NULL; }

tin_dim tin_size(const tin_tensor *x, int axis) {
  if (!x) return 0;
  if (axis >= -x->rank && axis < x->rank) return x->shape[tn_axis_of(x, axis)];
  tin_fail(TIN_ERR_INDEX, "size: axis %d is out of range for shape %s", axis, tn_shape_of(x).text);
  return TIN_DIM_INVALID;
}

tin_dim tin_numel(const tin_tensor *x) {
  if (!x) return 0;
  tin_dim elements = 1;
  for (int axis = 0; axis < x->rank; axis++)
    if (x->shape[axis] == 0) return 0;
  for (int axis = 0; axis < x->rank; axis++) elements = tin_dim_mul(elements, x->shape[axis]);
  return elements;
}

tin_dtype tin_dtype_of(const tin_tensor *x) { return x ? x->dtype : TIN_AUTO; }

const char *tin_device_of(const tin_tensor *x) {
  if (!x || !x->placement) return NULL;
  tn_entry entry = tn_enter();
  const char *name = tn_placement_name(x->placement);
  tn_leave(entry);
  return name;
}

bool tin_is_realized(const tin_tensor *x) {
  if (!x) return false;
  tn_entry entry = tn_enter();
  bool computed = tn_is_computed(tn_version_of(x->storage->node));
  tn_leave(entry);
  return computed;
}

bool tin_same_storage(const tin_tensor *a, const tin_tensor *b) { return a && b && a->storage == b->storage; }

bool tn_constant_of(const tin_tensor *x, tin_scalar *value) {
  if (!x || x->placement) return false;
  tn_entry entry = tn_enter();
  const tn_version *version = tn_version_of(x->storage->node);
  bool constant = tn_is_constant(version);
  if (constant) *value = version->value;
  tn_leave(entry);
  return constant;
}

tin_dtype tn_default_float(void) { return (tin_dtype)tn_option(TN_OPTION_DEFAULT_FLOAT); }

tin_dtype tn_default_int(void) { return (tin_dtype)tn_option(TN_OPTION_DEFAULT_INT); }

tin_dtype tn_strong_dtype(tin_dtype dtype) {
  if (!tn_is_weak(dtype)) return dtype;
  return dtype == TIN_WEAKINT ? tn_default_int() : tn_default_float();
}

tin_dtype tn_float_dtype(tin_dtype dtype) {
  if (tn_is_inexact(dtype)) return dtype;
  return dtype == TIN_WEAKINT ? TIN_WEAKFLOAT : tn_default_float();
}

tin_dtype tn_position_dtype(tin_dim size) { return tin_dim_hi(size) <= INT32_MAX ? TIN_INT32 : TIN_INT64; }

tin_tensor *tn_widen_positions(tin_tensor *positions) {
  return tn_default_int() == TIN_INT64 ? tin_cast(positions, TIN_INT64) : positions;
}

tin_dtype tn_sum_dtype(tin_dtype dtype) {
  dtype = tn_strong_dtype(dtype);
  if (tin_dtype_size(dtype) >= 4) return dtype;
  if (tin_dtype_is_float(dtype)) return TIN_FLOAT32;
  return tin_dtype_is_unsigned(dtype) ? TIN_UINT32 : TIN_INT32;
}

bool tn_check_node(const char *op, const tin_tensor *x) {
  if (!x) tn_failure(op);
  return x != NULL;
}

bool tn_check_tensor(const char *op, const tin_tensor *x) {
  return tn_check_node(op, x) &&
         (x->dtype != TIN_VOID || tn_fail(TIN_ERR_TYPE, "%s: this node is a statement, which has no value", op));
}

bool tn_check_list(const char *op, const void *list, int count) {
  if (count == 0 || (count > 0 && list)) return true;
  return tn_fail(TIN_ERR_VALUE, "%s: a list of %d entries is %s", op, count, count < 0 ? "impossible" : "NULL");
}

static bool check_each(bool (*check)(const char *, const tin_tensor *), const char *op, tin_tensor *const *list,
                       int count) {
  if (!tn_check_list(op, list, count)) return false;
  for (int i = 0; i < count; i++)
    if (!check(op, list[i])) return false;
  return true;
}

bool tn_check_nodes(const char *op, tin_tensor *const *nodes, int n_nodes) {
  return check_each(tn_check_node, op, nodes, n_nodes);
}

bool tn_check_tensors(const char *op, tin_tensor *const *tensors, int n_tensors) {
  return check_each(tn_check_tensor, op, tensors, n_tensors);
}

bool tn_check_dims(const char *op, const tin_dim *dims, int n_dims) {
  if (!tn_check_list(op, dims, n_dims)) return false;
  for (int i = 0; i < n_dims; i++) {
    if (!tn_dim_is_symbolic(dims[i])) continue;
    if (dims[i] == TIN_DIM_INVALID) return tn_failure(op) == TIN_OK;
    tn_entry entry = tn_enter();
    if (!tn_leave_with(entry, tn_index(dims[i]))) return false;
  }
  return true;
}

bool tn_check_shape(const char *op, const tin_dim *shape, int rank) {
  if (rank > TIN_MAX_RANK) return tn_fail(TIN_ERR_VALUE, "%s: %d axes are more than %d", op, rank, TIN_MAX_RANK);
  if (!tn_check_dims(op, shape, rank)) return false;
  int64_t bytes = sizeof(tin_scalar);
  for (int axis = 0; axis < rank; axis++) {
    if (!tn_dim_is_symbolic(shape[axis]) && shape[axis] < 0)
      return tn_fail(TIN_ERR_VALUE, "%s: shape %s has a negative size", op, tn_shape_text(shape, rank).text);
    if (!tn_require_at_most(op, 0, shape[axis])) return false;
    if (__builtin_mul_overflow(bytes, TN_MAX(tin_dim_hi(shape[axis]), 1), &bytes))
      return tn_fail(TIN_ERR_VALUE, "%s: shape %s has too many elements", op, tn_shape_text(shape, rank).text);
  }
  return true;
}

bool tn_check_dtype(const char *op, tin_dtype dtype) {
  if (tn_is_storable(dtype) || tn_is_weak(dtype)) return true;
  return tn_fail(TIN_ERR_TYPE, "%s: a tensor cannot have the dtype %s", op, tin_dtype_name(dtype));
}

bool tn_check_axis(const char *op, const tin_tensor *x, int64_t axis) {
  if (!tn_check_tensor(op, x)) return false;
  int axes = TN_MAX(x->rank, 1);
  if (axis >= -axes && axis < axes) return true;
  return tn_fail(TIN_ERR_INDEX, "%s: axis %" PRId64 " is out of range for shape %s", op, axis, tn_shape_of(x).text);
}

bool tn_axes_mask(const char *op, const tin_tensor *x, const int64_t *axes, int n_axes, uint32_t *mask) {
  if (!tn_check_tensor(op, x) || !tn_check_list(op, axes, TN_MAX(n_axes, 0))) return false;
  uint32_t all = (1u << x->rank) - 1, listed = 0;
  for (int i = 0; i < n_axes; i++) {
    if (!tn_check_axis(op, x, axes[i])) return false;
    uint32_t bit = 1u << tn_axis_of(x, axes[i]);
    if (listed & bit) return tn_fail(TIN_ERR_VALUE, "%s: axis %" PRId64 " is listed twice", op, axes[i]);
    listed |= bit;
  }
  *mask = n_axes < 0 ? all : listed & all;
  return true;
}

bool tn_broadcast_shape(const char *op, tin_tensor *const *tensors, int n_tensors, tin_dim *shape, int *rank) {
  if (!tn_check_tensors(op, tensors, n_tensors)) return false;
  *rank = 0;
  for (int i = 0; i < n_tensors; i++) *rank = TN_MAX(*rank, tensors[i]->rank);
  for (int axis = 0; axis < *rank; axis++) {
    const tin_tensor *decider = NULL;
    shape[axis] = 1;
    for (int i = 0; i < n_tensors; i++) {
      int own_axis = axis - (*rank - tensors[i]->rank);
      tin_dim size = own_axis < 0 ? 1 : tensors[i]->shape[own_axis];
      if (size == 1 || size == shape[axis]) continue;
      if (decider && tn_is_assumed_equal(size, shape[axis])) {
        shape[axis] = tn_simpler_size(shape[axis], size);
        continue;
      }
      if (decider)
        return tn_fail(TIN_ERR_INDEX, "%s: shapes %s and %s do not broadcast", op, tn_shape_of(decider).text,
                       tn_shape_of(tensors[i]).text);
      decider = tensors[i];
      shape[axis] = size;
    }
  }
  return true;
}

bool tn_check_devices(const char *op, tin_tensor *const *tensors, int n_tensors) {
  const tin_tensor *first = NULL;
  for (int i = 0; i < n_tensors; i++) {
    const tin_tensor *x = tensors[i];
    if (!x->placement) continue;
    if (!first) first = x;
    if (tn_same_devices(x->placement, first->placement)) continue;
    return tn_fail(TIN_ERR_VALUE, "%s: the operands are on different devices, %s and %s; move one with to()", op,
                   tin_device_of(first), tin_device_of(x));
  }
  return true;
}
