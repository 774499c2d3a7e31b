/* The helpers that composed ops of every topic use. */
#include "ops/ops.h"

#include "ir/evaluate.h"

#include <string.h>

void tn_dims_push(tn_dims *dims, tin_dim dim) {
  if (dims->count < TN_COUNT(dims->at)) dims->at[dims->count++] = dim;
}

void tn_dims_extend(tn_dims *dims, const tin_dim *more, int count) {
  for (int i = 0; i < count; i++) tn_dims_push(dims, more[i]);
}

void tn_dims_repeat(tn_dims *dims, tin_dim dim, int count) {
  for (int i = 0; i < count; i++) tn_dims_push(dims, dim);
}

void tn_dims_range(tn_dims *dims, int first, int end) {
  for (int i = first; i < end; i++) tn_dims_push(dims, i);
}

void tn_dims_of_axes(tn_dims *dims, const tin_tensor *x, int first, int end) {
  for (int axis = TN_MAX(first, 0); axis < TN_MIN(end, tin_rank(x)); axis++) tn_dims_push(dims, tin_shape(x)[axis]);
}

tn_dims tn_dims_of(const tin_tensor *x) {
  tn_dims shape = {0};
  tn_dims_extend(&shape, tin_shape(x), tin_rank(x));
  return shape;
}

tin_dim tn_dims_product(const tin_dim *dims, int count) {
  tin_dim product = 1;
  for (int i = 0; i < count; i++) product = tin_dim_mul(product, dims[i]);
  return product;
}

bool tn_same_shape(const tin_tensor *a, const tin_tensor *b) {
  int rank = tin_rank(a);
  return rank == tin_rank(b) && (rank == 0 || memcmp(tin_shape(a), tin_shape(b), rank * sizeof(tin_dim)) == 0);
}

tin_dim tn_reduced_count(const tin_tensor *x, uint32_t mask) {
  tin_dim count = 1;
  for (int axis = 0; axis < tin_rank(x); axis++)
    if (mask >> axis & 1) count = tin_dim_mul(count, tin_shape(x)[axis]);
  return count;
}

bool tn_check_rank(const char *op, const tin_tensor *x, int least) {
  if (!tn_check_tensor(op, x)) return false;
  if (tin_rank(x) >= least) return true;
  return tn_fail(TIN_ERR_INDEX, "%s: shape %s has too few axes; it takes %d", op, tn_shape_of(x).text, least);
}

bool tn_check_concrete(const char *op, const tin_tensor *x, uint32_t mask) {
  if (!tn_check_tensor(op, x)) return false;
  for (int axis = 0; axis < tin_rank(x); axis++)
    if (mask >> axis & 1 && tin_dim_is_symbolic(tin_shape(x)[axis]))
      return tn_fail(TIN_ERR_VALUE, "%s: axis %d of shape %s cannot be symbolic", op, axis, tn_shape_of(x).text);
  return true;
}

bool tn_check_integers(const char *op, const char *name, const tin_tensor *x) {
  if (!tn_check_tensor(op, x)) return false;
  if (tin_dtype_is_int(tin_dtype_of(x))) return true;
  return tn_fail(TIN_ERR_TYPE, "%s: %s must hold integers, not %s", op, name, tin_dtype_name(tin_dtype_of(x)));
}

tin_dtype tn_wide_dtype(tin_dtype dtype) {
  tin_dtype real = tn_float_dtype(dtype);
  return real == TIN_FLOAT64 || real == TIN_WEAKFLOAT ? real : TIN_FLOAT32;
}

static bool is_autocast(tin_dtype dtype) {
  return tn_option(TN_OPTION_AUTOCAST) && (dtype == TIN_FLOAT16 || dtype == TIN_BFLOAT16 || dtype == TIN_FLOAT32);
}

tin_tensor *tn_autocast(tin_tensor *x) {
  return is_autocast(tin_dtype_of(x)) ? tin_cast(x, (tin_dtype)tn_option(TN_OPTION_AUTOCAST)) : x;
}

tin_dtype tn_autocast_wide(tin_dtype dtype) { return is_autocast(dtype) ? TIN_FLOAT32 : dtype; }

tin_tensor *tn_return_float(tin_scope scope, tin_tensor *result, tin_dtype dtype) {
  return tin_scope_return(scope, tin_cast(result, tn_float_dtype(dtype)));
}

tin_dtype tn_total_dtype(tin_dtype dtype) {
  return tn_strong_dtype(tin_dtype_is_float(dtype) ? dtype : tn_sum_dtype(dtype));
}

tin_tensor *tn_neutral(tin_op combine, tin_dtype dtype) {
  return dtype == TIN_AUTO ? NULL : tin_const(tn_identity(combine, tn_strong_dtype(dtype)), dtype);
}

tin_status tn_clear_results(const char *op, tin_tensor **const *results, int n_results) {
  for (int i = 0; i < n_results; i++) {
    if (!results[i]) return tin_fail(TIN_ERR_VALUE, "%s: the place for result %d is NULL", op, i);
    *results[i] = NULL;
  }
  return TIN_OK;
}

tin_status tn_return_all(tin_scope scope, tin_tensor **const *results, int n_results) {
  tn_entry entry = tn_enter();
  for (int i = 0; i < n_results; i++) tn_ref(*results[i]);
  tin_scope_end(scope);
  bool complete = true;
  for (int i = 0; i < n_results; i++) complete &= *results[i] && tn_to_scope(*results[i]);
  tn_leave(entry);
  if (complete) return TIN_OK;

  for (int i = 0; i < n_results; i++) *results[i] = NULL;
  return tn_failure("an op with several results");
}

typedef struct tensor_array {
  tn_object object;
  tin_tensor *at[];
} tensor_array;

static void destroy_array(tn_object *array) { tn_free(array); }

tin_tensor **tn_tensor_array(int64_t count) {
  static const tn_class array_class = {"tensor array", destroy_array};
  if (count > INT32_MAX) return tn_fail(TIN_ERR_VALUE, "a list of %lld tensors is too long", (long long)count);
  tn_entry entry = tn_enter();
  tensor_array *array = tn_object_new(&array_class, sizeof(tensor_array) + (size_t)count * sizeof(tin_tensor *));
  if (array) array = tn_to_scope(array);
  tn_leave(entry);
  return array ? array->at : NULL;
}

/* Padding by nothing, unlike a clone, leaves a tensor that has no device without one. */
tin_tensor *tn_fresh(tin_tensor *x) { return tn_pad_axis(x, 0, 0, 0); }

tin_tensor *tn_norm_root(tin_tensor *x) {
  tin_tensor *zero = tin_eq(x, tin_int(0));
  return tin_where(zero, tin_int(0), tin_sqrt(tn_avoiding(zero, x, 1)));
}

tin_tensor *tn_positions(tin_dim size, int trailing) {
  tn_dims shape = {1, {size}};
  tn_dims_repeat(&shape, 1, trailing);
  return tin_reshape(tin_iota(size, tn_position_dtype(size)), TN_DIMS(shape));
}

tin_tensor *tn_move_axis(tin_tensor *x, int from, int to) {
  tn_dims order = {0};
  for (int next = 0; order.count < tin_rank(x);) {
    if (next == from) next++;
    tn_dims_push(&order, order.count == to ? from : next++);
  }
  return tin_permute(x, TN_DIMS(order));
}

tin_tensor *tn_pad_axis(tin_tensor *x, int axis, tin_dim before, tin_dim after) {
  tn_dims widths = {.count = 2 * tin_rank(x)};
  widths.at[2 * axis] = before;
  widths.at[2 * axis + 1] = after;
  return tin_zero_pad(x, TN_DIMS(widths));
}

tin_tensor *tn_every_nth(tin_tensor *x, int axis, int64_t start, int64_t count, int64_t step) {
  if (count <= 1 || step == 1) return tin_narrow(x, axis, count == 0 ? 0 : start, count);
  tin_tensor *windows = tin_window(tin_narrow(x, axis, start, (count - 1) * step + 1), axis, 1, step, 1);
  return tin_squeeze(windows, -1);
}
