/* What a sorted order tells: the k-th element, the median, and where a value belongs. */
#include "ops/ops.h"

static tin_tensor *at_least_vector(tin_tensor *x) { return tin_rank(x) == 0 ? tin_unsqueeze(x, 0) : x; }

/* `chosen` has size 1 on `axis`, and is a vector if `x` has rank 0. */
static tin_tensor *reduced(tin_tensor *chosen, const tin_tensor *x, int axis, bool keep_dims) {
  return keep_dims && tin_rank(x) > 0 ? chosen : tin_squeeze(chosen, axis);
}

tin_status tin_kthvalue(tin_tensor *x, int64_t k, int axis, bool keep_dims, tin_tensor **values,
                        tin_tensor **positions) {
  TN_TRY(TN_CLEAR_RESULTS("kthvalue", values, positions));
  if (!tn_check_axis("kthvalue", x, axis)) return tn_failure("kthvalue");
  if (k < 1 || k > (tin_rank(x) ? tin_dim_hi(tin_size(x, axis)) : 1))
    return tin_fail(TIN_ERR_VALUE, "kthvalue: k = %lld is out of range for axis %d of shape %s", (long long)k, axis,
                    tn_shape_of(x).text);
  tin_scope scope = tin_scope_begin();
  tin_tensor *place = tin_narrow(tin_argsort(at_least_vector(x), axis, false), axis, k - 1, 1);
  *values = reduced(tn_gather(at_least_vector(x), axis, place), x, axis, keep_dims);
  *positions = reduced(tn_widen_positions(place), x, axis, keep_dims);
  return TN_RETURN_ALL(scope, values, positions);
}

/* NaN sorts last, so the first one is found at the rank that counts the numbers. */
static tin_tensor *median_position(tin_tensor *x, int axis, bool skip_nan) {
  tin_tensor *order = tin_argsort(x, axis, false), *length = tin_from_dim(tin_size(x, axis));
  tin_tensor *is_number = tin_cast(tin_logical_not(tin_isnan(x)), tin_dtype_of(order));
  tin_tensor *numbers = tn_reduce(is_number, TIN_OP_ADD, 1u << tn_axis_of(x, axis), TIN_KEEP_DIMS);
  tin_tensor *middle = tin_floordiv(tin_relu(tin_sub(numbers, tin_int(1))), tin_int(2));
  return tn_gather(order, axis, skip_nan ? middle : tin_where(tin_lt(numbers, length), numbers, middle));
}

static tin_tensor *median(tin_tensor *x, int axis, bool keep_dims, bool skip_nan, bool wants_position) {
  if (!tn_check_axis("median", x, axis == TIN_NONE ? 0 : axis)) return NULL;
  bool is_flat = axis == TIN_NONE || tin_rank(x) == 0;
  if ((is_flat ? tin_numel(x) : tin_size(x, axis)) == 0)
    return tn_fail(TIN_ERR_INDEX, "median: shape %s has no elements to choose from", tn_shape_of(x).text);
  tin_scope scope = tin_scope_begin();
  tin_tensor *rows = is_flat ? tin_flatten(x, 0, -1) : x;
  axis = is_flat ? 0 : axis;
  tin_tensor *position = rows ? median_position(rows, axis, skip_nan) : NULL;
  tin_tensor *chosen = wants_position ? tn_widen_positions(position) : tn_gather(rows, axis, position);
  tn_dims ones = {0};
  tn_dims_repeat(&ones, 1, keep_dims ? tin_rank(x) : 0);
  return tin_scope_return(scope, is_flat ? tin_reshape(chosen, TN_DIMS(ones)) : reduced(chosen, x, axis, keep_dims));
}

tin_tensor *tin_median(tin_tensor *x, int axis, bool keep_dims, bool skip_nan) {
  return median(x, axis, keep_dims, skip_nan, false);
}

tin_tensor *tin_argmedian(tin_tensor *x, int axis, bool keep_dims, bool skip_nan) {
  return median(x, axis, keep_dims, skip_nan, true);
}

static bool check_searchsorted(const tin_tensor *sorted, const tin_tensor *x) {
  if (!tn_check_rank("searchsorted", sorted, 1) || !tn_check_tensor("searchsorted", x)) return false;
  bool fits = tin_rank(sorted) == 1 || tin_rank(sorted) == tin_rank(x);
  for (int axis = 0; fits && axis < tin_rank(sorted) - 1; axis++) fits = tin_size(sorted, axis) == tin_size(x, axis);
  return fits || tn_fail(TIN_ERR_VALUE, "searchsorted: shapes %s and %s differ before their last axes",
                         tn_shape_of(sorted).text, tn_shape_of(x).text);
}

/* A binary search, which finds the position one bit at a time. */
tin_tensor *tin_searchsorted(tin_tensor *sorted, tin_tensor *x, bool right) {
  if (!check_searchsorted(sorted, x)) return NULL;
  tin_scope scope = tin_scope_begin();
  tin_dim length = tin_size(sorted, -1);
  tin_tensor *wanted = tin_rank(sorted) == 1 ? tin_flatten(x, 0, -1) : x;
  tin_tensor *found = tin_const_like(wanted, tin_int(0), tn_position_dtype(tin_dim_mul(2, length)));
  int64_t step = 1;
  while (step <= tin_dim_hi(length)) step *= 2;
  while ((step /= 2) > 0) {
    tin_tensor *tried = tin_add(found, tin_int(step));
    tin_tensor *last = tn_gather(sorted, -1, tin_sub(tried, tin_int(1)));
    tin_tensor *is_after = (right ? tin_gt : tin_ge)(last, wanted);
    found = tin_where(tin_bitwise_or(is_after, tin_gt(tried, tin_from_dim(length))), found, tried);
  }
  return tin_scope_return(scope, tn_reshape_like(tn_widen_positions(found), x));
}
