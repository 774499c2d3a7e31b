/* Element types: their names, ranges and promotion. */
#include "base/base.h"
#include "ir/evaluate.h"

static const char *const names[TIN_DTYPE_COUNT] = {
    [TIN_AUTO] = "auto",
    [TIN_VOID] = "void",
    [TIN_BOOL] = "bool",
    [TIN_INT8] = "int8",
    [TIN_UINT8] = "uint8",
    [TIN_INT16] = "int16",
    [TIN_UINT16] = "uint16",
    [TIN_INT32] = "int32",
    [TIN_UINT32] = "uint32",
    [TIN_INT64] = "int64",
    [TIN_UINT64] = "uint64",
    [TIN_FP8E4M3] = "fp8e4m3",
    [TIN_FP8E5M2] = "fp8e5m2",
    [TIN_FP8E4M3FNUZ] = "fp8e4m3fnuz",
    [TIN_FP8E5M2FNUZ] = "fp8e5m2fnuz",
    [TIN_FLOAT16] = "float16",
    [TIN_BFLOAT16] = "bfloat16",
    [TIN_FLOAT32] = "float32",
    [TIN_FLOAT64] = "float64",
    [TIN_WEAKINT] = "weakint",
    [TIN_WEAKFLOAT] = "weakfloat",
    [TIN_INDEX] = "index",
};

static bool is_valid(tin_dtype dtype) { return (unsigned)dtype < TIN_DTYPE_COUNT; }

static bool is_sized_int(tin_dtype dtype) { return dtype >= TIN_INT8 && dtype <= TIN_UINT64; }

const char *tin_dtype_name(tin_dtype dtype) { return is_valid(dtype) ? names[dtype] : "invalid"; }

int tin_dtype_size(tin_dtype dtype) { return is_valid(dtype) ? tn_size_of(dtype) : 0; }

bool tin_dtype_is_float(tin_dtype dtype) { return tn_is_float(dtype); }

bool tin_dtype_is_int(tin_dtype dtype) { return is_sized_int(dtype) || dtype == TIN_WEAKINT || dtype == TIN_INDEX; }

bool tin_dtype_is_unsigned(tin_dtype dtype) {
  return dtype == TIN_UINT8 || dtype == TIN_UINT16 || dtype == TIN_UINT32 || dtype == TIN_UINT64;
}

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

/* Of two types in different tiers, the higher one wins outright. */
static int tier(tin_dtype dtype) {
  switch (dtype) {
  case TIN_AUTO: return 0;
  case TIN_BOOL: return 1;
  case TIN_WEAKINT: return 2;
  case TIN_INDEX: return 3;
  case TIN_WEAKFLOAT: return 5;
  default: return is_sized_int(dtype) ? 4 : 5 + tn_size_of(dtype);
  }
}

static tin_dtype promote_ints(tin_dtype a, tin_dtype b) {
  if (tin_dtype_is_unsigned(a) == tin_dtype_is_unsigned(b)) return a > b ? a : b;
  tin_dtype without_sign = tin_dtype_is_unsigned(a) ? a : b, with_sign = tin_dtype_is_unsigned(a) ? b : a;
  if (without_sign == TIN_UINT64) return TIN_WEAKFLOAT;
  tin_dtype wide_enough = without_sign + 1; /* the signed type of twice the width */
  return with_sign > wide_enough ? with_sign : wide_enough;
}

tin_dtype tin_dtype_promote(tin_dtype a, tin_dtype b) {
  if (!is_valid(a) || !is_valid(b) || a == TIN_VOID || b == TIN_VOID) return TIN_VOID;
  if (a == b) return a;
  if (tier(a) != tier(b)) return tier(a) > tier(b) ? a : b;
  if (is_sized_int(a)) return promote_ints(a, b);
  return tn_size_of(a) == 1 ? TIN_FLOAT16 : TIN_FLOAT32;
}

tin_scalar tn_dtype_highest(tin_dtype dtype) {
  if (dtype <= TIN_VOID) return (tin_scalar){0};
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
