/* Movement of values. Each function moves the numbers of a host value itself, and leaves tensors to the library. */
#include "models/onnx/operator.h"

#include <inttypes.h>

/* A constant that is repeated more often than this is better left to a kernel. */
enum { MOST_REPEATED = 16 };

static const tn_onnx_value *wrap(tn_onnx_call *c, tin_tensor *x) { return tn_onnx_of_tensor(c->arena, x); }

static tn_onnx_dims strides_of(const tn_onnx_value *x) {
  tn_onnx_dims strides = {x->rank};
  for (int64_t axis = x->rank - 1, stride = 1; axis >= 0; stride *= x->shape[axis--]) strides.at[axis] = stride;
  return strides;
}

/* Number (i, j, ...) of the result is number offset + i * strides[0] + ... of the host value `x`. */
static const tn_onnx_value *strided(tn_onnx_call *c, const tn_onnx_value *x, const tn_onnx_dims *shape,
                                    const tn_onnx_dims *strides, int64_t offset) {
  tin_scalar *numbers;
  tn_onnx_value *result = tn_onnx_new_host(c->arena, x->dtype, TN_ONNX_DIMS(*shape), &numbers);
  for (int i = 0; result && i < result->count; i++) {
    int64_t source = offset;
    for (int64_t axis = shape->count - 1, rest = i; axis >= 0; rest /= shape->at[axis--])
      source += rest % shape->at[axis] * strides->at[axis];
    numbers[i] = x->numbers[source];
  }
  return x->is_symbolic ? tn_onnx_note_symbols(result) : result;
}

const tn_onnx_value *tn_onnx_reshape(tn_onnx_call *c, const tn_onnx_value *x, tn_onnx_dims shape) {
  if (!x || c->failure != TIN_OK) return NULL;
  for (int i = 0; x->numbers && i < shape.count; i++) {
    if (shape.at[i] != -1) continue;
    shape.at[i] = 1;
    int64_t others = tn_onnx_is_small(TN_ONNX_DIMS(shape), INT32_MAX) ? tn_onnx_product(&shape, 0, shape.count) : 0;
    shape.at[i] = others ? x->count / others : -1;
  }
  if (!x->numbers || !tn_onnx_is_small(TN_ONNX_DIMS(shape), INT32_MAX) ||
      tn_onnx_product(&shape, 0, shape.count) != x->count)
    return wrap(c, tin_reshape(tn_onnx_tensor(c, x), TN_ONNX_DIMS(shape)));
  tn_onnx_dims strides = strides_of(&(tn_onnx_value){.rank = shape.count, .shape = shape.at});
  return strided(c, x, &shape, &strides, 0);
}

const tn_onnx_value *tn_onnx_permute(tn_onnx_call *c, const tn_onnx_value *x, const tn_onnx_dims *order) {
  uint32_t seen = 0;
  for (int i = 0; i < order->count; i++) seen |= order->at[i] >= 0 && order->at[i] < x->rank ? 1u << order->at[i] : 0;
  if (!x->numbers || order->count != x->rank || seen != (1u << x->rank) - 1)
    return wrap(c, tin_permute(tn_onnx_tensor(c, x), TN_ONNX_DIMS(*order)));
  tn_onnx_dims shape = {0}, strides = {0}, own = strides_of(x);
  for (int i = 0; i < x->rank; i++) {
    tn_onnx_append(&shape, x->shape[order->at[i]]);
    tn_onnx_append(&strides, own.at[order->at[i]]);
  }
  return strided(c, x, &shape, &strides, 0);
}

const tn_onnx_value *tn_onnx_broadcast(tn_onnx_call *c, const tn_onnx_value *x, const tn_onnx_dims *wanted) {
  if (!x || c->failure != TIN_OK) return NULL;
  tn_onnx_dims shape = {TN_MAX(x->rank, wanted->count)}, strides = {shape.count},
               own = x->numbers ? strides_of(x) : strides;
  bool fits = true;
  for (int back = 1; back <= shape.count; back++) {
    tin_dim size = back <= x->rank ? x->shape[x->rank - back] : 1;
    tin_dim other = back <= wanted->count ? wanted->at[wanted->count - back] : 1;
    shape.at[shape.count - back] = other == 1 ? size : other;
    strides.at[shape.count - back] = size == 1 ? 0 : own.at[x->rank - back];
    fits &= size == 1 || other == 1 || size == other;
  }
  if (x->numbers && fits && tn_onnx_is_small(TN_ONNX_DIMS(shape), MOST_REPEATED))
    return strided(c, x, &shape, &strides, 0);
  return wrap(c, tin_expand(tn_onnx_tensor(c, x), TN_ONNX_DIMS(shape)));
}

static tin_tensor *slice_tensor(tin_tensor *x, int axis, tin_dim start, tin_dim count, int64_t step) {
  if (count == 0) return tin_narrow(x, axis, 0, 0);
  if (step == 1 || count == 1) return tin_narrow(x, axis, start, count);
  if (step < 0)
    return slice_tensor(tin_flip(x, TIN_INTS(axis)), axis, tin_dim_sub(tin_dim_sub(tin_size(x, axis), 1), start), count,
                        -step);
  tin_dim span = tin_dim_max(tin_dim_add(tin_dim_mul(tin_dim_sub(count, 1), step), 1), 0);
  return tin_squeeze(tin_window(tin_narrow(x, axis, start, span), axis, 1, step, 1), -1);
}

const tn_onnx_value *tn_onnx_slice(tn_onnx_call *c, const tn_onnx_value *x, int axis, tin_dim start, tin_dim count,
                                   int64_t step) {
  if (!x || c->failure != TIN_OK) return NULL;
  if (start == 0 && step == 1 && count == x->shape[axis]) return x;
  int64_t size = x->shape[axis];
  bool is_inside = x->numbers && count >= 0 && count <= size && start >= -1 && start <= size &&
                   (count <= 1 || (step >= -size && step <= size));
  int64_t last = is_inside && count > 1 ? start + (count - 1) * step : start;
  if (!is_inside || (count > 0 && (TN_MIN(start, last) < 0 || TN_MAX(start, last) >= size)))
    return wrap(c, slice_tensor(tn_onnx_tensor(c, x), axis, start, count, step));
  tn_onnx_dims shape = tn_onnx_dims_of(x->shape, x->rank), strides = strides_of(x);
  int64_t offset = start * strides.at[axis];
  shape.at[axis] = count;
  strides.at[axis] *= count > 1 ? step : 1;
  return strided(c, x, &shape, &strides, offset);
}

/* The shape of `parts` joined, if they are host values that fit together. */
static bool joins_on_host(const tn_onnx_value *const *parts, int count, int axis, tn_onnx_dims *shape) {
  *shape = tn_onnx_dims_of(parts[0]->shape, parts[0]->rank);
  shape->at[axis] = 0;
  for (int i = 0; i < count; i++) {
    if (!parts[i]->numbers || parts[i]->rank != shape->count || parts[i]->dtype != parts[0]->dtype) return false;
    for (int other = 0; other < shape->count; other++)
      if (other != axis && parts[i]->shape[other] != shape->at[other]) return false;
    shape->at[axis] += parts[i]->shape[axis];
  }
  return tn_onnx_is_small(TN_ONNX_DIMS(*shape), TN_ONNX_HOST_LIMIT);
}

/* Empty parts are left out. Exporters write an empty past with any sizes on its other axes. */
static const tn_onnx_value *concat_tensors(tn_onnx_call *c, const tn_onnx_value *const *parts, int count, int axis) {
  tin_tensor **tensors = TN_ARENA_NEW(c->arena, tin_tensor *, count);
  int n_kept = 0;
  for (int i = 0; tensors && i < count; i++)
    if (axis >= parts[i]->rank || parts[i]->shape[axis] != 0 || (i == count - 1 && n_kept == 0))
      tensors[n_kept++] = tn_onnx_tensor(c, parts[i]);
  return tensors ? wrap(c, tin_cat(tensors, n_kept, axis)) : NULL;
}

const tn_onnx_value *tn_onnx_concat(tn_onnx_call *c, const tn_onnx_value *const *parts, int count, int axis) {
  tn_onnx_dims shape;
  if (c->failure != TIN_OK) return NULL;
  if (!joins_on_host(parts, count, axis, &shape)) return concat_tensors(c, parts, count, axis);
  bool is_symbolic = false;
  for (int i = 0; i < count; i++) is_symbolic |= parts[i]->is_symbolic;
  tin_scalar *numbers;
  tn_onnx_value *result = tn_onnx_new_host(c->arena, parts[0]->dtype, TN_ONNX_DIMS(shape), &numbers);
  int n_rows = (int)tn_onnx_product(&shape, 0, axis);
  for (int row = 0; result && row < n_rows; row++)
    for (int i = 0; i < count; i++)
      for (int length = parts[i]->count / n_rows, j = row * length; j < (row + 1) * length; j++)
        *numbers++ = is_symbolic ? (tin_scalar){tn_onnx_dim_at(parts[i], j)} : parts[i]->numbers[j];
  return is_symbolic ? tn_onnx_note_symbols(result) : result;
}

static const tn_onnx_value *take_on_host(tn_onnx_call *c, const tn_onnx_value *x, int axis,
                                         const tn_onnx_value *indices, const tn_onnx_dims *shape) {
  tin_scalar *numbers;
  tn_onnx_value *result = tn_onnx_new_host(c->arena, x->dtype, TN_ONNX_DIMS(*shape), &numbers);
  int64_t size = x->shape[axis], inner = strides_of(x).at[axis];
  for (int i = 0; result && i < result->count; i++) {
    int64_t index = tn_onnx_dim_at(indices, (int)(i / inner % indices->count)), row = i / inner / indices->count;
    if (index < -size || index >= size)
      return tn_onnx_refuse(c, TIN_ERR_INDEX, "index %" PRId64 " is out of bounds for an axis of size %" PRId64, index,
                            size);
    numbers[i] = x->numbers[(row * size + (index < 0 ? index + size : index)) * inner + i % inner];
  }
  return x->is_symbolic ? tn_onnx_note_symbols(result) : result;
}

const tn_onnx_value *tn_onnx_take(tn_onnx_call *c, const tn_onnx_value *x, int axis, const tn_onnx_value *indices) {
  if (!indices || c->failure != TIN_OK) return NULL;
  if (!tin_dtype_is_int(indices->dtype)) return tn_onnx_refuse(c, TIN_ERR_TYPE, "indices must be integers");
  tn_onnx_dims shape = tn_onnx_dims_of(x->shape, axis);
  for (int i = 0; i < indices->rank; i++) tn_onnx_append(&shape, indices->shape[i]);
  for (int i = axis + 1; i < x->rank; i++) tn_onnx_append(&shape, x->shape[i]);
  if (x->numbers && indices->numbers && !indices->is_symbolic &&
      tn_onnx_is_small(TN_ONNX_DIMS(shape), TN_ONNX_HOST_LIMIT))
    return take_on_host(c, x, axis, indices, &shape);

  tin_index items[TIN_MAX_RANK];
  for (int i = 0; i < axis; i++) items[i] = (tin_index)TIN_WHOLE;
  bool is_single = indices->numbers && indices->count == 1;
  items[axis] =
      is_single ? (tin_index)TIN_AT(tn_onnx_dim_at(indices, 0)) : (tin_index)TIN_PICK(tn_onnx_tensor(c, indices));
  return wrap(c, tin_reshape(tin_getitem(tn_onnx_tensor(c, x), items, axis + 1), TN_ONNX_DIMS(shape)));
}
