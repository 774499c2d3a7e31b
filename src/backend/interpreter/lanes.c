/* The interpreter's inner loops.
 *
 * Each loop is written once, for any op and dtype, on top of ir/evaluate.h. The switches call it with constants for the
 * common cases, which the compiler turns into tight loops; the rest take the same loop with its choices left in. */
#include "backend/interpreter/lanes.h"

#include "ir/evaluate.h"

#include <stdlib.h>

/* Plain conversions suit float32 here: moves, which must keep every bit of a NaN, do not come this way. */
TN_INLINE tin_scalar get(tin_dtype dtype, const void *lanes, int64_t lane) {
  if (dtype == TIN_FLOAT32) return (tin_scalar){.f = ((const float *)lanes)[lane]};
  if (dtype == TIN_FLOAT64) return (tin_scalar){.f = ((const double *)lanes)[lane]};
  return tn_scalar_load(dtype, lanes, lane);
}

TN_INLINE void set(tin_dtype dtype, void *lanes, int64_t lane, tin_scalar value) {
  if (dtype == TIN_FLOAT32)
    ((float *)lanes)[lane] = (float)value.f;
  else if (dtype == TIN_FLOAT64)
    ((double *)lanes)[lane] = value.f;
  else
    tn_scalar_store(dtype, lanes, lane, value);
}

/* Elementwise ops. */

TN_INLINE void apply(tin_op op, tin_dtype dtype, tin_dtype from, void *restrict out, const void *a, const void *b,
                     int count) {
  for (int i = 0; i < count; i++) {
    tin_scalar left = get(from, a, i), right = tn_arity(op) > 1 ? get(from, b, i) : left;
    set(dtype, out, i, tn_evaluate(op, dtype, from, left, right, right));
  }
}

TN_INLINE void apply_float(tin_op op, tin_dtype dtype, void *out, const void *a, const void *b, int count) {
  switch (op) {
  case TIN_OP_NEG: apply(TIN_OP_NEG, dtype, dtype, out, a, b, count); break;
  case TIN_OP_ADD: apply(TIN_OP_ADD, dtype, dtype, out, a, b, count); break;
  case TIN_OP_SUB: apply(TIN_OP_SUB, dtype, dtype, out, a, b, count); break;
  case TIN_OP_MUL: apply(TIN_OP_MUL, dtype, dtype, out, a, b, count); break;
  case TIN_OP_DIV: apply(TIN_OP_DIV, dtype, dtype, out, a, b, count); break;
  case TIN_OP_MAX: apply(TIN_OP_MAX, dtype, dtype, out, a, b, count); break;
  case TIN_OP_LT: apply(TIN_OP_LT, TIN_BOOL, dtype, out, a, b, count); break;
  case TIN_OP_EQ: apply(TIN_OP_EQ, TIN_BOOL, dtype, out, a, b, count); break;
  default:
    if (tn_is_comparison(op))
      apply(op, TIN_BOOL, dtype, out, a, b, count);
    else
      apply(op, dtype, dtype, out, a, b, count);
  }
}

TN_INLINE void apply_int(tin_op op, tin_dtype dtype, void *out, const void *a, const void *b, int count) {
  switch (op) {
  case TIN_OP_ADD: apply(TIN_OP_ADD, dtype, dtype, out, a, b, count); break;
  case TIN_OP_MUL: apply(TIN_OP_MUL, dtype, dtype, out, a, b, count); break;
  case TIN_OP_AND: apply(TIN_OP_AND, dtype, dtype, out, a, b, count); break;
  case TIN_OP_OR: apply(TIN_OP_OR, dtype, dtype, out, a, b, count); break;
  case TIN_OP_XOR: apply(TIN_OP_XOR, dtype, dtype, out, a, b, count); break;
  case TIN_OP_SHL: apply(TIN_OP_SHL, dtype, dtype, out, a, b, count); break;
  case TIN_OP_SHR: apply(TIN_OP_SHR, dtype, dtype, out, a, b, count); break;
  case TIN_OP_LT: apply(TIN_OP_LT, TIN_BOOL, dtype, out, a, b, count); break;
  default:
    if (tn_is_comparison(op))
      apply(op, TIN_BOOL, dtype, out, a, b, count);
    else
      apply(op, dtype, dtype, out, a, b, count);
  }
}

TN_INLINE void cast_to(tin_dtype dtype, tin_dtype from, void *out, const void *a, int count) {
  switch (from) {
  case TIN_BOOL: apply(TIN_OP_CAST, dtype, TIN_BOOL, out, a, a, count); break;
  case TIN_UINT8: apply(TIN_OP_CAST, dtype, TIN_UINT8, out, a, a, count); break;
  case TIN_INT32: apply(TIN_OP_CAST, dtype, TIN_INT32, out, a, a, count); break;
  case TIN_UINT32: apply(TIN_OP_CAST, dtype, TIN_UINT32, out, a, a, count); break;
  case TIN_UINT64: apply(TIN_OP_CAST, dtype, TIN_UINT64, out, a, a, count); break;
  case TIN_INDEX: apply(TIN_OP_CAST, dtype, TIN_INDEX, out, a, a, count); break;
  default: apply(TIN_OP_CAST, dtype, from, out, a, a, count);
  }
}

static void cast(tin_dtype dtype, tin_dtype from, void *out, const void *a, int count) {
  if (dtype == TIN_FLOAT32 && from == TIN_FLOAT16)
    apply(TIN_OP_CAST, TIN_FLOAT32, TIN_FLOAT16, out, a, a, count);
  else if (dtype == TIN_FLOAT32 && from == TIN_BFLOAT16)
    apply(TIN_OP_CAST, TIN_FLOAT32, TIN_BFLOAT16, out, a, a, count);
  else if (dtype == TIN_FLOAT32)
    cast_to(TIN_FLOAT32, from, out, a, count);
  else if (dtype == TIN_UINT32)
    cast_to(TIN_UINT32, from, out, a, count);
  else if (dtype == TIN_INDEX)
    cast_to(TIN_INDEX, from, out, a, count);
  else
    cast_to(dtype, from, out, a, count);
}

TN_INLINE void choose_sized(size_t size, char *restrict out, const uint8_t *condition, const char *yes, const char *no,
                            int count) {
  for (int i = 0; i < count; i++) memcpy(out + i * size, (condition[i] ? yes : no) + i * size, size);
}

static void choose(int size, void *out, const void *condition, const void *yes, const void *no, int count) {
  switch (size) {
  case 1: choose_sized(1, out, condition, yes, no, count); break;
  case 2: choose_sized(2, out, condition, yes, no, count); break;
  case 4: choose_sized(4, out, condition, yes, no, count); break;
  default: choose_sized(8, out, condition, yes, no, count);
  }
}

static void compute_by_dtype(tin_op op, tin_dtype dtype, void *out, const void *a, const void *b, int count) {
  switch (dtype) {
  case TIN_FLOAT32: apply_float(op, TIN_FLOAT32, out, a, b, count); break;
  case TIN_FLOAT64: apply_float(op, TIN_FLOAT64, out, a, b, count); break;
  case TIN_BOOL: apply_int(op, TIN_BOOL, out, a, b, count); break;
  case TIN_INT32: apply_int(op, TIN_INT32, out, a, b, count); break;
  case TIN_UINT32: apply_int(op, TIN_UINT32, out, a, b, count); break;
  case TIN_INT64:
  case TIN_INDEX: apply_int(op, TIN_INT64, out, a, b, count); break;
  default: apply(op, tn_is_comparison(op) ? TIN_BOOL : dtype, dtype, out, a, b, count);
  }
}

void tn_lanes_compute(const tin_expr *expr, tin_dtype operand_dtype, void *out, const void *a, const void *b,
                      const void *c, int count) {
  bool same_bits = expr->op == TIN_OP_BITCAST && expr->dtype != TIN_BOOL;
  if (same_bits)
    memcpy(out, a, (size_t)count * (size_t)tn_size_of(expr->dtype));
  else if (expr->op == TIN_OP_CAST || expr->op == TIN_OP_BITCAST)
    cast(expr->dtype, expr->op == TIN_OP_CAST ? operand_dtype : TIN_UINT8, out, a, count);
  else if (expr->op == TIN_OP_WHERE)
    choose(tn_size_of(expr->dtype), out, a, b, c, count);
  else
    compute_by_dtype(expr->op, operand_dtype, out, a, b, count);
}

/* Moves. */

TN_INLINE void spread_sized(size_t size, char *lanes, int count) {
  uint64_t value;
  memcpy(&value, lanes, size);
  for (int i = 1; i < count; i++) memcpy(lanes + i * size, &value, size);
}

void tn_lanes_spread(void *lanes, int size, int count) {
  switch (size) {
  case 1: spread_sized(1, lanes, count); break;
  case 2: spread_sized(2, lanes, count); break;
  case 4: spread_sized(4, lanes, count); break;
  default: spread_sized(8, lanes, count);
  }
}

TN_INLINE int64_t address_of(const tn_access *access, int lane) {
  return access->addresses ? access->addresses[lane] : access->first + lane * access->stride;
}

static bool is_dense(const tn_access *access) {
  return !access->addresses && !access->predicates && access->stride == 1;
}

TN_INLINE void load_sized(int64_t size, tn_access access, char *restrict out, int count) {
  for (int i = 0; i < count; i++) {
    if (access.predicates && !access.predicates[i])
      memset(out + i * size, 0, (size_t)size);
    else
      memcpy(out + i * size, access.buffer + address_of(&access, i) * size, (size_t)size);
  }
}

void tn_lanes_load(const tn_access *access, int size, void *out, int count) {
  if (is_dense(access)) {
    memcpy(out, access->buffer + access->first * size, (size_t)count * (size_t)size);
    return;
  }
  switch (size) {
  case 1: load_sized(1, *access, out, count); break;
  case 2: load_sized(2, *access, out, count); break;
  case 4: load_sized(4, *access, out, count); break;
  default: load_sized(8, *access, out, count);
  }
}

TN_INLINE void store_sized(int64_t size, tn_access access, const char *values, int count) {
  for (int i = 0; i < count; i++)
    if (!access.predicates || access.predicates[i])
      memcpy(access.buffer + address_of(&access, i) * size, values + i * size, (size_t)size);
}

TN_INLINE void store_combined(tin_op combine, tin_dtype dtype, tn_access access, const void *values, int count) {
  for (int i = 0; i < count; i++) {
    if (access.predicates && !access.predicates[i]) continue;
    tin_scalar old = get(dtype, access.buffer, address_of(&access, i)), value = get(dtype, values, i);
    set(dtype, access.buffer, address_of(&access, i), tn_evaluate(combine, dtype, dtype, old, value, value));
  }
}

static void store_plain(const tn_access *access, int size, const void *values, int count) {
  if (is_dense(access)) {
    memcpy(access->buffer + access->first * size, values, (size_t)count * (size_t)size);
    return;
  }
  switch (size) {
  case 1: store_sized(1, *access, values, count); break;
  case 2: store_sized(2, *access, values, count); break;
  case 4: store_sized(4, *access, values, count); break;
  default: store_sized(8, *access, values, count);
  }
}

void tn_lanes_store(const tn_access *access, tin_dtype dtype, tin_op combine, const void *values, int count) {
  if (combine == TIN_OP_NONE)
    store_plain(access, tn_size_of(dtype), values, count);
  else if (combine == TIN_OP_ADD && dtype == TIN_FLOAT32)
    store_combined(TIN_OP_ADD, TIN_FLOAT32, *access, values, count);
  else
    store_combined(combine, dtype, *access, values, count);
}

/* Reductions. */

TN_INLINE tn_total add_to(tin_op combine, tin_dtype dtype, tn_total total, tin_scalar value) {
  if (combine != TIN_OP_ADD || !tn_is_float(dtype))
    return (tn_total){tn_evaluate(combine, dtype, dtype, total.value, value, value)};
  double sum = total.value.f + value.f;
  if (dtype == TIN_FLOAT64) {
    /* Knuth's two-sum gives exactly what the addition dropped. */
    double taken = sum - total.value.f;
    total.error += (total.value.f - (sum - taken)) + (value.f - taken);
  }
  return (tn_total){{.f = sum}, total.error};
}

TN_INLINE tin_scalar value_of(tn_total total) {
  if (total.error != 0 && isfinite(total.error)) total.value.f += total.error;
  return total.value;
}

static bool is_float32(const tin_expr *reduce, tin_op combine) {
  return reduce->dtype == TIN_FLOAT32 && reduce->combine == combine;
}

void tn_totals_start(const tin_expr *reduce, tn_total *totals, int count) {
  tn_total start = {tn_identity(reduce->combine, reduce->dtype)};
  for (int i = 0; i < count; i++) totals[i] = start;
}

TN_INLINE void add_each(tin_op combine, tin_dtype dtype, tn_total *restrict totals, const void *values, int count) {
  for (int i = 0; i < count; i++) totals[i] = add_to(combine, dtype, totals[i], get(dtype, values, i));
}

void tn_totals_add_each(const tin_expr *reduce, tn_total *totals, const void *values, int count) {
  if (is_float32(reduce, TIN_OP_ADD))
    add_each(TIN_OP_ADD, TIN_FLOAT32, totals, values, count);
  else if (is_float32(reduce, TIN_OP_MAX))
    add_each(TIN_OP_MAX, TIN_FLOAT32, totals, values, count);
  else
    add_each(reduce->combine, reduce->dtype, totals, values, count);
}

TN_INLINE tn_total add_all(tin_op combine, tin_dtype dtype, tn_total total, const void *values, int count) {
  for (int i = 0; i < count; i++) total = add_to(combine, dtype, total, get(dtype, values, i));
  return total;
}

/* Several sums at once, so that each addition need not wait for the one before. */
static double sum_of_floats(const float *values, int count) {
  enum { N_SUMS = 8 };
  double sums[N_SUMS] = {0}, sum = 0;
  int i = 0;
  for (; i + N_SUMS <= count; i += N_SUMS)
    for (int j = 0; j < N_SUMS; j++) sums[j] += values[i + j];
  for (; i < count; i++) sum += values[i];
  for (int j = 0; j < N_SUMS; j++) sum += sums[j];
  return sum;
}

void tn_totals_add_all(const tin_expr *reduce, tn_total *total, const void *values, int count) {
  if (is_float32(reduce, TIN_OP_ADD))
    total->value.f += sum_of_floats(values, count);
  else if (is_float32(reduce, TIN_OP_MAX))
    *total = add_all(TIN_OP_MAX, TIN_FLOAT32, *total, values, count);
  else
    *total = add_all(reduce->combine, reduce->dtype, *total, values, count);
}

void tn_totals_scan(const tin_expr *scan, tn_total *total, const void *values, void *out, int count) {
  for (int i = 0; i < count; i++) {
    *total = add_to(scan->combine, scan->dtype, *total, get(scan->dtype, values, i));
    set(scan->dtype, out, i, value_of(*total));
  }
}

void tn_totals_read(const tin_expr *reduce, const tn_total *totals, void *out, int count) {
  for (int i = 0; i < count; i++) set(reduce->dtype, out, i, value_of(totals[i]));
}

/* Sorting. */

static uint64_t sort_key(tin_dtype dtype, tin_scalar value) {
  const uint64_t sign = UINT64_C(1) << 63;
  if (!tn_is_float(dtype)) return dtype == TIN_UINT64 ? (uint64_t)value.i : (uint64_t)value.i ^ sign;
  if (isnan(value.f)) return UINT64_MAX;
  if (value.f == 0) return sign;
  return value.f < 0 ? ~(uint64_t)value.i : (uint64_t)value.i | sign;
}

void tn_sort_collect(tin_dtype dtype, bool descending, const void *values, tn_sort_item *row, int64_t first,
                     int count) {
  for (int i = 0; i < count; i++) {
    uint64_t key = sort_key(dtype, get(dtype, values, i));
    row[first + i] = (tn_sort_item){descending ? ~key : key, first + i};
  }
}

static int compare_items(const void *left, const void *right) {
  const tn_sort_item *a = left, *b = right;
  if (a->key != b->key) return a->key < b->key ? -1 : 1;
  return (a->position > b->position) - (a->position < b->position);
}

void tn_sort_row(tn_sort_item *row, int64_t length) { qsort(row, (size_t)length, sizeof(*row), compare_items); }
