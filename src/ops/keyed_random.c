/* Random tensors that depend on a key and on nothing else. Number n of a key is the hash of n under it. */
#include "ops/ops.h"
#include "ops/random.h"

static tin_tensor *word64(uint64_t value) { return tin_const((tin_scalar){.i = (int64_t)value}, TIN_UINT64); }

tin_tensor *tin_keyed_bits(tin_tensor *key, tin_dim start, const tin_dim *shape, int rank) {
  if (!tn_check_tensor("keyed_bits", key) || !tn_check_shape("keyed_bits", shape, rank)) return NULL;
  if (tin_dtype_of(key) != TIN_UINT64 || tin_numel(key) != 1)
    return tn_fail(TIN_ERR_TYPE, "a key is one uint64, not %s of shape %s", tin_dtype_name(tin_dtype_of(key)),
                   tn_shape_of(key).text);
  tin_scope scope = tin_scope_begin();
  tin_tensor *numbers = tin_cast(tin_from_dim(start), TIN_UINT64);
  tin_dim stride = 1;
  for (int axis = rank - 1; axis >= 0; stride = tin_dim_mul(stride, shape[axis--])) {
    tin_tensor *along = tin_cast(tn_positions(shape[axis], rank - 1 - axis), TIN_UINT64);
    numbers = tin_add(numbers, tin_mul(along, tin_cast(tin_from_dim(stride), TIN_UINT64)));
  }
  return tin_scope_return(scope, tin_threefry(numbers, tin_reshape(key, NULL, 0)));
}

static bool settle_float(const char *op, tin_dtype *dtype) {
  *dtype = *dtype == TIN_AUTO ? tn_default_float() : tn_strong_dtype(*dtype);
  return tin_dtype_is_float(*dtype) || tn_fail(TIN_ERR_VALUE, "%s: %s is no float type", op, tin_dtype_name(*dtype));
}

/* Multiples of the spacing that `dtype` has just below 1, so that none rounds up to 1. */
tin_tensor *tin_keyed_rand(tin_tensor *key, tin_dim start, const tin_dim *shape, int rank, tin_dtype dtype) {
  if (!settle_float("keyed_rand", &dtype)) return NULL;
  tin_scope scope = tin_scope_begin();
  int digits = tn_mantissa_bits(dtype) + 1;
  tin_tensor *top = tin_rshift(tin_keyed_bits(key, start, shape, rank), tin_int(64 - digits));
  top = tin_cast(top, dtype == TIN_FLOAT64 ? TIN_INT64 : TIN_INT32);
  return tn_return_float(scope, tn_times(tin_cast(top, tn_wide_dtype(dtype)), ldexp(1, -digits)), dtype);
}

tin_tensor *tin_keyed_randn(tin_tensor *key, tin_dim start, const tin_dim *shape, int rank, tin_dtype dtype) {
  if (!settle_float("keyed_randn", &dtype) || !tn_check_shape("keyed_randn", shape, rank)) return NULL;
  tin_scope scope = tin_scope_begin();
  tin_dim middle = tin_dim_add(start, tn_dims_product(shape, rank));
  tin_tensor *tail = tin_keyed_rand(key, start, shape, rank, tn_wide_dtype(dtype));
  tin_tensor *turn = tin_keyed_rand(key, middle, shape, rank, tn_wide_dtype(dtype));
  return tn_return_float(scope, tn_box_muller(turn, tail), dtype);
}

tin_tensor *tin_keyed_exponential(tin_tensor *key, tin_dim start, const tin_dim *shape, int rank, double rate,
                                  tin_dtype dtype) {
  if (!settle_float("keyed_exponential", &dtype)) return NULL;
  if (!(rate > 0)) return tn_fail(TIN_ERR_VALUE, "keyed_exponential: the rate is %g, and must be above 0", rate);
  tin_scope scope = tin_scope_begin();
  tin_tensor *unit = tin_keyed_rand(key, start, shape, rank, tn_wide_dtype(dtype));
  return tn_return_float(scope, tn_times(tin_log1p(tin_neg(unit)), -1 / rate), dtype);
}

tin_tensor *tin_keyed_randint(tin_tensor *key, tin_dim start, const tin_dim *shape, int rank, int64_t least,
                              int64_t most, tin_dtype dtype) {
  if (least > most)
    return tn_fail(TIN_ERR_VALUE, "keyed_randint: there is no integer from %lld to %lld", (long long)least,
                   (long long)most);
  tin_scope scope = tin_scope_begin();
  uint64_t span = (uint64_t)most - (uint64_t)least + 1; /* 0 for all of them */
  tin_tensor *offset = tin_keyed_bits(key, start, shape, rank);
  if (span != 0) offset = tin_mod(offset, word64(span));
  tin_tensor *value = tin_bitcast(tin_add(offset, word64((uint64_t)least)), TIN_INT64);
  return tin_scope_return(scope, tin_cast(value, dtype == TIN_AUTO ? tn_int_dtype_between(least, most) : dtype));
}
