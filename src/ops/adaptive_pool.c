/* Pools whose windows follow from the size of the result. Of `count` windows over `length` elements, number i runs from
 * floor(i * length / count) up to ceil((i + 1) * length / count). */
#include "ops/ops.h"

typedef struct adaptive_windows {
  tin_tensor *positions; /* (windows, widest window) in the flattened pooled axes; a short window repeats elements */
  tin_tensor *is_new;    /* false for those repeats */
  tin_tensor *elements;  /* (..., windows, widest window) */
} adaptive_windows;

static bool check_sizes(const char *op, tin_tensor *x, const int64_t *size, int n_size) {
  if (!tn_check_list(op, size, n_size) || !tn_check_tensor(op, x)) return false;
  bool fits = n_size >= 1 && n_size <= TN_MIN(tin_rank(x), TIN_MAX_RANK / 2);
  for (int i = 0; fits && i < n_size; i++)
    fits = size[i] >= 0 && size[i] <= INT32_MAX && tin_dim_hi(tin_size(x, i - n_size)) > 0;
  return fits || tn_fail(TIN_ERR_VALUE, "%s: cannot pool shape %s to %s", op, tn_shape_of(x).text,
                         tn_shape_text(size, n_size).text);
}

/* Whether these are the windows of an ordinary pool, and if so its kernel. */
static bool divides_evenly(const tin_tensor *x, const int64_t *size, int n_size, int64_t *kernel) {
  for (int i = 0; i < n_size; i++) {
    if (size[i] == 0 || tin_dim_is_symbolic(tin_size(x, i - n_size)) || tin_size(x, i - n_size) % size[i] != 0)
      return false;
    kernel[i] = tin_size(x, i - n_size) / size[i];
  }
  return true;
}

/* `index` is the same for all of the leading axes of `planes`. */
static tin_tensor *take(tin_tensor *planes, tin_tensor *index) {
  if (!planes || !index) return NULL;
  tn_dims shape = tn_dims_of(planes);
  shape.at[shape.count - 1] = tin_numel(index);
  tin_tensor *taken = tn_gather(planes, -1, tin_expand(tin_flatten(index, 0, -1), TN_DIMS(shape)));
  return tin_unflatten(taken, -1, tin_shape(index), tin_rank(index));
}

static adaptive_windows windows_of(tin_tensor *x, const int64_t *size, int n_size) {
  tin_tensor *positions = tin_int(0), *is_new = tin_bool(true);
  for (int i = 0; i < n_size; i++) {
    tin_dim length = tin_size(x, i - n_size), count = TN_MAX(size[i], 1);
    tin_dim widest = tin_dim_min(tin_dim_floordiv(tin_dim_add(length, 2 * count - 2), count), length);
    tin_tensor *edge = tin_mul(tin_cast(tn_positions(size[i], 2 * n_size - 1 - i), TIN_INT64), tin_from_dim(length));
    tin_tensor *last = tin_floordiv(tin_add(edge, tin_from_dim(tin_dim_sub(length, 1))), tin_int(count));
    tin_tensor *place = tin_add(tin_floordiv(edge, tin_int(count)), tn_positions(widest, n_size - 1 - i));
    is_new = tin_bitwise_and(is_new, tin_le(place, last));
    positions = tin_add(tin_mul(positions, tin_from_dim(length)), tin_minimum(place, last));
  }
  positions = tin_cast(positions, tn_position_dtype(tn_reduced_count(x, tn_last_axes(x, n_size))));
  positions = tin_flatten(tin_flatten(positions, n_size, -1), 0, n_size - 1);
  return (adaptive_windows){positions, tn_reshape_like(is_new, positions),
                            take(tin_flatten(x, -n_size, -1), positions)};
}

tin_tensor *tin_adaptive_avg_pool(tin_tensor *x, const int64_t *size, int n_size) {
  int64_t kernel[TIN_MAX_RANK];
  if (!check_sizes("adaptive_avg_pool", x, size, n_size)) return NULL;
  if (tn_dims_product(size, n_size) == 1) {
    for (int i = 0; i < n_size; i++) kernel[i] = i - n_size;
    return tin_mean(x, kernel, n_size, TIN_KEEP_DIMS);
  }
  if (divides_evenly(x, size, n_size, kernel))
    return tin_avg_pool(x, kernel, n_size, NULL, -1, TIN_INTS(1), TIN_INTS(0), false, true);
  tin_scope scope = tin_scope_begin();
  adaptive_windows all = windows_of(tn_widen(x), size, n_size);
  tin_tensor *sums = tin_sum(tin_where(all.is_new, all.elements, tin_int(0)), TIN_INTS(-1), TIN_DROP_DIMS);
  tin_tensor *means = tin_div(sums, tin_sum(all.is_new, TIN_INTS(-1), TIN_DROP_DIMS));
  return tn_return_float(scope, tin_unflatten(means, -1, size, n_size), tin_dtype_of(x));
}

tin_status tin_adaptive_max_pool(tin_tensor *x, const int64_t *size, int n_size, tin_tensor **values,
                                 tin_tensor **positions) {
  int64_t kernel[TIN_MAX_RANK];
  TN_TRY(TN_CLEAR_RESULTS("adaptive_max_pool", values, positions));
  if (!check_sizes("adaptive_max_pool", x, size, n_size)) return tn_failure("adaptive_max_pool");
  tin_scope scope = tin_scope_begin();
  if (divides_evenly(x, size, n_size, kernel)) {
    *values = tin_max_pool(x, kernel, n_size, NULL, -1, TIN_INTS(1), TIN_INTS(0), false);
    *positions = tin_argmax_pool(x, kernel, n_size, NULL, -1, TIN_INTS(1), TIN_INTS(0), false);
  } else {
    adaptive_windows all = windows_of(x, size, n_size);
    tin_tensor *best =
        tn_first_extreme(all.elements, TIN_OP_MAX, all.positions, tn_last_axes(all.elements, 1), TIN_DROP_DIMS);
    *values = tin_unflatten(tn_gather(tin_flatten(x, -n_size, -1), -1, best), -1, size, n_size);
    *positions = tin_unflatten(tn_widen_positions(best), -1, size, n_size);
  }
  return TN_RETURN_ALL(scope, values, positions);
}
