/* Keeping integers from wrapping where the user did not pick their width. See integers.h. */
#include "tensor/integers.h"

#include "ir/evaluate.h"
#include "tensor/storage.h"

#include <math.h>
#include <stdio.h>

static bool holds(tin_dtype dtype, int64_t value) {
  return tn_wrap(dtype, value) == value && (value >= 0 || dtype != TIN_UINT64);
}

static bool is_wide_number(const tin_tensor *x, int64_t *value) {
  if (tin_dtype_of(x) != TIN_INT64) return false;
  tn_entry entry = tn_enter();
  const tn_version *version = tn_version_of(x->storage->node);
  bool is_wide = version->wide_number;
  *value = version->value.i;
  tn_leave(entry);
  return is_wide;
}

bool tn_is_plain_int(const tin_tensor *x) { return tin_dtype_of(x) == TIN_WEAKINT || is_wide_number(x, &(int64_t){0}); }

/* Nothing is wider than uint64, so there even a negative number keeps the type, as its bits. */
static bool yields_to(const tin_tensor *x, tin_dtype dtype) {
  int64_t value;
  return tin_dtype_is_unsigned(dtype) && is_wide_number(x, &value) && (dtype == TIN_UINT64 || holds(dtype, value));
}

tin_dtype tn_promoted_dtype(const tin_tensor *a, const tin_tensor *b) {
  tin_dtype left = tn_is_plain_complex(a) ? TIN_COMPLEX64 : tin_dtype_of(a);
  tin_dtype right = tn_is_plain_complex(b) ? TIN_COMPLEX64 : tin_dtype_of(b);
  return yields_to(a, right) ? right : yields_to(b, left) ? left : tin_dtype_promote(left, right);
}

static bool would_wrap(const tin_tensor *x, tin_dtype dtype) {
  tin_scalar value;
  return tn_is_plain_int(x) && tn_constant_of(x, &value) && !holds(dtype, value.i);
}

tin_dtype tn_dtype_holding(const tin_tensor *a, const tin_tensor *b) {
  tin_dtype dtype = tn_promoted_dtype(a, b), strong = tn_strong_dtype(dtype);
  if (!tin_dtype_is_int(dtype) || !(would_wrap(a, strong) || would_wrap(b, strong))) return dtype;
  return strong == TIN_UINT64 ? strong : tin_dtype_promote(strong, TIN_INT32);
}

tin_tensor *tn_stored_as(const char *op, tin_tensor *value, tin_dtype dtype) {
  int64_t number;
  if (!tin_dtype_is_int(dtype) || !is_wide_number(value, &number)) return tin_cast(value, dtype);
  if (dtype == TIN_WEAKINT) return tin_int(number);
  if (holds(dtype, number)) return tin_cast(value, dtype);
  return tn_fail(TIN_ERR_VALUE, "%s: %lld does not fit in %s", op, (long long)number, tin_dtype_name(dtype));
}

/* Totals. */

double tn_magnitude(tin_dtype dtype) {
  dtype = tn_strong_dtype(dtype);
  int bits = 8 * tin_dtype_size(dtype);
  return dtype == TIN_BOOL ? 1 : tin_dtype_is_unsigned(dtype) ? ldexp(1, bits) - 1 : ldexp(1, bits - 1);
}

static tin_dtype widest(tin_dtype dtype) { return tin_dtype_is_unsigned(dtype) ? TIN_UINT64 : TIN_INT64; }

tin_dtype tn_exact_dtype(tin_dtype dtype, double bound) {
  tin_dtype strong = tn_strong_dtype(dtype);
  if (!tin_dtype_is_int(strong) || tin_dtype_size(strong) == 8 || bound < tn_magnitude(strong)) return dtype;
  return bound < tn_magnitude(TIN_INT32) ? TIN_INT32 : widest(strong);
}

static tin_tensor *required_to_fit(const char *op, tin_tensor *narrow, tin_tensor *fits, tin_tensor *shown) {
  char message[128];
  snprintf(message, sizeof message, "%s: a result does not fit in %s; use a wider dtype", op,
           tin_dtype_name(tin_dtype_of(narrow)));
  return tin_require(narrow, fits, shown, message);
}

static tin_tensor *survives_as(tin_tensor *total, tin_tensor *narrow) {
  return tin_eq(tin_cast(narrow, tin_dtype_of(total)), total);
}

tin_tensor *tn_exact_total(const char *op, tin_tensor *total, tin_dtype dtype) {
  if (!total || tn_strong_dtype(total->dtype) == tn_strong_dtype(dtype)) return total;
  tin_tensor *narrow = tin_cast(total, tn_strong_dtype(dtype));
  return required_to_fit(op, narrow, survives_as(total, narrow), total);
}

static tin_tensor *combined(tin_tensor *x, tin_dtype dtype, tin_op combine, uint32_t mask, bool running) {
  x = tin_cast(x, dtype);
  return running ? tin_scan(x, __builtin_ctz(mask), combine) : tn_reduce(x, combine, mask, TIN_KEEP_DIMS);
}

/* A product can pass 64 bits too, which its float shows. That is NaN only if a factor is 0. */
static tin_tensor *exact_product(const char *op, tin_tensor *x, tin_dtype dtype, uint32_t mask, bool running) {
  tin_tensor *product = combined(x, TIN_INT64, TIN_OP_MUL, mask, running), *narrow = tin_cast(product, dtype);
  tin_tensor *rough = combined(x, TIN_FLOAT32, TIN_OP_MUL, mask, running);
  tin_tensor *too_large = tin_gt(tin_abs(rough), tin_float(0x1p62));
  return required_to_fit(op, narrow, tin_where(too_large, tin_bool(false), survives_as(product, narrow)), rough);
}

tin_tensor *tn_integer_total(const char *op, tin_tensor *x, tin_op combine, uint32_t mask, bool running) {
  tin_dtype given = tn_strong_dtype(x->dtype), dtype = combine == TIN_OP_ADD ? tn_sum_dtype(given) : given;
  double count = 1;
  for (int axis = 0; axis < x->rank; axis++)
    if (mask >> axis & 1) count *= (double)tin_dim_hi(x->shape[axis]);
  double bound = combine == TIN_OP_ADD ? count * tn_magnitude(given) : pow(tn_magnitude(given), count);
  tin_dtype exact = count > 1 ? tn_exact_dtype(dtype, bound) : dtype;

  /* A sum of narrow integers has a wider dtype anyway, so where they are many it is wider still. */
  if (exact == dtype || dtype != given) return combined(x, exact, combine, mask, running);
  if (combine == TIN_OP_MUL) return exact_product(op, x, dtype, mask, running);
  return tn_exact_total(op, combined(x, exact, combine, mask, running), dtype);
}
