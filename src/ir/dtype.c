/* Element types: their names, ranges and promotion. */
#include "base/base.h"
#include "ir/evaluate.h"

#define NAME(id, name, ...) [TIN_##id] = (name),
static const char *const names[TIN_DTYPE_COUNT] = {TN_DTYPES(NAME)};

static bool is_valid(tin_dtype dtype) { return (unsigned)dtype < TIN_DTYPE_COUNT; }

const char *tin_dtype_name(tin_dtype dtype) { return is_valid(dtype) ? names[dtype] : "invalid"; }

int tin_dtype_size(tin_dtype dtype) { return tn_size_of(dtype); }

bool tin_dtype_is_float(tin_dtype dtype) { return tn_is_float(dtype); }

bool tin_dtype_is_complex(tin_dtype dtype) { return tn_is_complex(dtype); }

bool tin_dtype_is_int(tin_dtype dtype) {
  return tn_dtype_row(dtype)->kind == TN_KIND_SIGNED || tin_dtype_is_unsigned(dtype);
}

bool tin_dtype_is_unsigned(tin_dtype dtype) { return tn_dtype_row(dtype)->kind == TN_KIND_UNSIGNED; }

tin_scalar tin_scalar_load(tin_dtype dtype, const void *array, int64_t index) {
  if (array) return tn_scalar_load(dtype, array, index);
  tn_failure("scalar_load");
  return (tin_scalar){0};
}

void tin_scalar_store(tin_dtype dtype, void *array, int64_t index, tin_scalar value) {
  if (array)
    tn_scalar_store(dtype, array, index, value);
  else
    tn_failure("scalar_store");
}

static tin_dtype wider(tin_dtype a, tin_dtype b) { return tn_size_of(a) > tn_size_of(b) ? a : b; }

static tin_dtype promote_ints(tin_dtype a, tin_dtype b) {
  if (tin_dtype_is_unsigned(a) == tin_dtype_is_unsigned(b)) return wider(a, b);
  tin_dtype without_sign = tin_dtype_is_unsigned(a) ? a : b, with_sign = tin_dtype_is_unsigned(a) ? b : a;
  return wider(with_sign, tn_dtype_row(without_sign)->as_signed);
}

tin_dtype tin_dtype_promote(tin_dtype a, tin_dtype b) {
  if (!is_valid(a) || !is_valid(b) || a == TIN_VOID || b == TIN_VOID) return TIN_VOID;
  if (a == b) return a;
  if ((a == TIN_COMPLEX64 && b == TIN_FLOAT64) || (a == TIN_FLOAT64 && b == TIN_COMPLEX64)) return TIN_COMPLEX128;
  int gap = tn_dtype_row(a)->tier - tn_dtype_row(b)->tier;
  if (gap != 0) return gap > 0 ? a : b;
  if (tin_dtype_is_int(a)) return promote_ints(a, b);
  return tn_size_of(a) == 1 ? TIN_FLOAT16 : TIN_FLOAT32;
}

tin_scalar tn_dtype_highest(tin_dtype dtype) {
  if (!tn_has_values(dtype)) return (tin_scalar){0};
  if (dtype == TIN_FP8E4M3FNUZ || dtype == TIN_FP8E5M2FNUZ) return tn_scalar_from_bits(dtype, 0x7f);
  if (dtype == TIN_FP8E4M3) return tn_scalar_from_bits(dtype, 0x7e);
  if (tn_is_float(dtype)) return (tin_scalar){.f = INFINITY};
  if (dtype == TIN_BOOL || tin_dtype_is_unsigned(dtype)) return (tin_scalar){.i = tn_wrap(dtype, -1)};
  return (tin_scalar){.i = INT64_MAX >> (64 - 8 * tn_size_of(dtype))};
}

tin_scalar tn_dtype_lowest(tin_dtype dtype) {
  if (tn_is_float(dtype)) return (tin_scalar){.f = -tn_dtype_highest(dtype).f};
  if (dtype == TIN_BOOL || tin_dtype_is_unsigned(dtype)) return (tin_scalar){.i = 0};
  return (tin_scalar){.i = -tn_dtype_highest(dtype).i - 1};
}

tin_scalar tn_identity(tin_op combine, tin_dtype dtype) {
  if (combine == TIN_OP_MAX) return tn_dtype_lowest(dtype);
  if (combine == TIN_OP_MIN) return tn_dtype_highest(dtype);
  int64_t value = combine == TIN_OP_AND ? -1 : combine == TIN_OP_MUL;
  return tn_evaluate_cast(dtype, TIN_INT64, (tin_scalar){.i = value});
}
