/* Tensors made from a few numbers. Ranges and identity matrices are arithmetic on IOTA, so they take no memory. */
#include "ops/ops.h"

static tin_tensor *filled(const tin_dim *shape, int rank, int value, tin_dtype dtype, const char *device) {
  tin_scope scope = tin_scope_begin();
  if (dtype == TIN_AUTO) dtype = tn_default_float();
  return tin_scope_return(scope, tin_full(shape, rank, tin_int(value), dtype, device));
}

tin_tensor *tin_zeros(const tin_dim *shape, int rank, tin_dtype dtype, const char *device) {
  return filled(shape, rank, 0, dtype, device);
}

tin_tensor *tin_ones(const tin_dim *shape, int rank, tin_dtype dtype, const char *device) {
  return filled(shape, rank, 1, dtype, device);
}

static tin_dtype dtype_like(const tin_tensor *x, tin_dtype dtype) {
  return dtype == TIN_AUTO ? tn_strong_dtype(tin_dtype_of(x)) : dtype;
}

/* `made` was built for the devices of `x` unless `device` is given, and is then split as `x` is. */
static tin_tensor *split_like(tin_tensor *made, tin_tensor *x, const char *device) {
  return device || tin_shard_axis(x) == TIN_NONE ? made : tin_shard_like(made, x);
}

tin_tensor *tin_full_like(tin_tensor *x, tin_tensor *value, tin_dtype dtype, const char *device) {
  if (!tn_check_tensor("full_like", x)) return NULL;
  return split_like(
      tin_full(tin_shape(x), tin_rank(x), value, dtype_like(x, dtype), device ? device : tin_device_of(x)), x, device);
}

tin_tensor *tin_zeros_like(tin_tensor *x, tin_dtype dtype, const char *device) {
  tin_scope scope = tin_scope_begin();
  return tin_scope_return(scope, tin_full_like(x, tin_int(0), dtype, device));
}

tin_tensor *tin_ones_like(tin_tensor *x, tin_dtype dtype, const char *device) {
  tin_scope scope = tin_scope_begin();
  return tin_scope_return(scope, tin_full_like(x, tin_int(1), dtype, device));
}

tin_tensor *tin_empty_like(tin_tensor *x, tin_dtype dtype, const char *device) {
  if (!tn_check_tensor("empty_like", x)) return NULL;
  return split_like(tin_empty(tin_shape(x), tin_rank(x), dtype_like(x, dtype), device ? device : tin_device_of(x)), x,
                    device);
}

tin_tensor *tin_const_like(tin_tensor *x, tin_tensor *value, tin_dtype dtype) {
  if (!tn_check_tensor("const_like", x)) return NULL;
  tin_scope scope = tin_scope_begin();
  tin_tensor *number = tn_stored_as("const_like", value, dtype == TIN_AUTO ? tin_dtype_of(x) : dtype);
  return tin_scope_return(scope, tn_fresh(tn_expand_like(number, x)));
}

static bool integer_fits(int64_t value, tin_dtype dtype) {
  if (dtype == TIN_BOOL) return value == 0 || value == 1;
  if (tin_dtype_is_float(dtype)) return true;
  int unused_bits = 64 - 8 * tin_dtype_size(tn_strong_dtype(dtype));
  if (tin_dtype_is_unsigned(dtype)) return value >= 0 && (uint64_t)value <= UINT64_MAX >> unused_bits;
  return value <= INT64_MAX >> unused_bits && value >= -(INT64_MAX >> unused_bits) - 1;
}

/* start + step * (0, 1, ...), computed in `exact` and converted to `dtype`. */
static tin_tensor *progression(tin_tensor *start, tin_tensor *step, tin_dim count, tin_dtype exact, tin_dtype dtype) {
  tin_tensor *steps = tin_cast(tin_iota(count, tn_position_dtype(count)), exact);
  return tin_cast(tin_add(tin_mul(steps, tin_cast(step, exact)), tin_cast(start, exact)), dtype);
}

static tin_tensor *integer_range(int64_t start, int64_t stop, int64_t step, tin_dtype dtype) {
  /* Unsigned arithmetic holds the distance between any two int64 values. */
  uint64_t distance = step > 0 ? (uint64_t)stop - (uint64_t)start : (uint64_t)start - (uint64_t)stop;
  uint64_t stride = step > 0 ? (uint64_t)step : -(uint64_t)step;
  uint64_t count = (step > 0 ? start < stop : start > stop) ? (distance - 1) / stride + 1 : 0;
  if (count > INT64_MAX) return tn_fail(TIN_ERR_VALUE, "arange: the range is too long");

  int64_t last = (int64_t)((uint64_t)start + (count - 1) * (uint64_t)step);
  bool small = count == 0 || (integer_fits(start, TIN_INT32) && integer_fits(last, TIN_INT32));
  if (dtype == TIN_AUTO) dtype = small ? tn_default_int() : TIN_INT64;
  if (count > 0 && !(integer_fits(start, dtype) && integer_fits(last, dtype)))
    return tn_fail(TIN_ERR_INDEX, "arange: values from %lld to %lld do not fit in %s", (long long)start,
                   (long long)last, tin_dtype_name(dtype));
  return progression(tin_int(start), tin_int(step), (tin_dim)count, small ? TIN_INT32 : TIN_INT64, dtype);
}

/* Values near the end of a long range would be off by many units in the last place if the step were rounded first. */
static tin_dtype range_precision(tin_dtype dtype) {
  return dtype == TIN_FLOAT64 || tin_device_supports(NULL, TIN_FLOAT64) ? TIN_FLOAT64 : TIN_FLOAT32;
}

static tin_tensor *float_range(double start, double stop, double step, tin_dtype dtype) {
  double count = ceil((stop - start) / step);
  if (!(count < 0x1p62)) return tn_fail(TIN_ERR_VALUE, "arange: cannot go from %g to %g by %g", start, stop, step);
  if (dtype == TIN_AUTO) dtype = tn_default_float();
  return progression(tin_float(start), tin_float(step), (tin_dim)fmax(count, 0), range_precision(dtype), dtype);
}

static tin_tensor *symbolic_range(tin_tensor *start, tin_tensor *stop, tin_tensor *step, tin_dtype dtype) {
  tin_dim first = tin_as_dim(start), end = tin_as_dim(stop), stride = tin_as_dim(step);
  if (first == TIN_DIM_INVALID || end == TIN_DIM_INVALID || stride == TIN_DIM_INVALID) return NULL;
  tin_dim count = tin_dim_sub(0, tin_dim_floordiv(tin_dim_sub(first, end), stride));
  if (dtype == TIN_AUTO) dtype = tn_default_int();
  return progression(start, step, tin_dim_max(count, 0), dtype == TIN_INT32 ? TIN_INT32 : TIN_INT64, dtype);
}

static tin_tensor *range(tin_tensor *start, tin_tensor *stop, tin_tensor *step, tin_dtype dtype) {
  tin_tensor *bounds[] = {start, stop, step};
  tin_scalar exact[3];
  double real[3];
  bool integers = true;
  for (int i = 0; i < 3; i++) {
    if (!tn_check_tensor("arange", bounds[i])) return NULL;
    if (!tn_constant_of(bounds[i], &exact[i])) return symbolic_range(start, stop, step, dtype);
    bool is_float = tin_dtype_is_float(tin_dtype_of(bounds[i]));
    real[i] = is_float ? exact[i].f : (double)exact[i].i;
    integers &= !is_float;
  }
  if (real[2] == 0) return tn_fail(TIN_ERR_VALUE, "arange: the step is 0");
  if (integers) return integer_range(exact[0].i, exact[1].i, exact[2].i, dtype);
  return float_range(real[0], real[1], real[2], dtype);
}

tin_tensor *tin_arange(tin_tensor *start, tin_tensor *stop, tin_tensor *step, tin_dtype dtype) {
  tin_scope scope = tin_scope_begin();
  return tin_scope_return(scope, stop ? range(start, stop, step, dtype) : range(tin_int(0), start, step, dtype));
}

tin_tensor *tin_linspace(double start, double stop, int64_t steps, tin_dtype dtype) {
  if (steps < 0) return tn_fail(TIN_ERR_VALUE, "linspace: the number of steps is %lld", (long long)steps);
  if (dtype == TIN_BOOL) return tn_fail(TIN_ERR_VALUE, "linspace: the dtype cannot be bool");
  if (dtype == TIN_AUTO) dtype = tn_default_float();
  tin_scope scope = tin_scope_begin();

  /* Each half counts from its own end, so that both ends are exact. */
  tin_tensor *step = tin_float(steps > 1 ? (stop - start) / (double)(steps - 1) : 0);
  tin_tensor *rising = progression(tin_float(start), step, steps, range_precision(dtype), dtype);
  tin_tensor *falling = progression(tin_float(stop), tin_neg(step), steps, range_precision(dtype), dtype);
  tin_tensor *first_half = tin_lt(tn_positions(steps, 0), tin_int(TN_MAX(steps / 2, 1)));
  return tin_scope_return(scope, tin_where(first_half, rising, tin_flip(falling, TIN_INTS(0))));
}

tin_tensor *tin_eye(tin_dim rows, tin_dim columns, tin_dtype dtype) {
  if (columns == TIN_NONE) columns = rows;
  if (tin_dim_lo(rows) < 0 || tin_dim_lo(columns) < 0)
    return tn_fail(TIN_ERR_VALUE, "eye: shape %s has a negative size", tn_shape_text(TIN_DIMS(rows, columns)).text);
  tin_scope scope = tin_scope_begin();
  tin_tensor *on_diagonal = tin_eq(tn_positions(rows, 1), tn_positions(columns, 0));
  return tin_scope_return(scope, tin_cast(on_diagonal, dtype == TIN_AUTO ? tn_default_float() : dtype));
}
