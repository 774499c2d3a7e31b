/* What each elementwise op computes on one element: the single definition, for constant folding and the interpreter.
 *
 * A value is a tin_scalar: a double that its float type holds exactly, or an integer extended to 64 bits. Floats are
 * computed in double and rounded once, which for +, -, *, / and sqrt gives the correctly rounded result. Everything is
 * inline, so a loop with a constant op and dtype compiles to that one operation. */
#ifndef TN_EVALUATE_H
#define TN_EVALUATE_H

#include "ir/floats.h"
#include "ir/op_table.h"

/* The low bits of `value` as the integer type `dtype`; for bool, whether it is nonzero. */
TN_INLINE int64_t tn_wrap(tin_dtype dtype, int64_t value) {
  switch (dtype) {
  case TIN_BOOL: return value != 0;
  case TIN_INT8: return (int8_t)value;
  case TIN_UINT8: return (uint8_t)value;
  case TIN_INT16: return (int16_t)value;
  case TIN_UINT16: return (uint16_t)value;
  case TIN_INT32: return (int32_t)value;
  case TIN_UINT32: return (uint32_t)value;
  default: return value;
  }
}

/* The value of the float type `dtype` that is nearest to `value`. */
TN_INLINE double tn_round_to(tin_dtype dtype, double value) {
  if (dtype == TIN_FLOAT32) return (float)value;
  if (!tn_is_narrow_float(dtype)) return value;
  return tn_float_decode(tn_format_of(dtype), tn_float_encode(tn_format_of(dtype), value));
}

/* The value that `bits` stand for in memory. This and its inverse keep every bit of a NaN. */
TN_INLINE tin_scalar tn_scalar_from_bits(tin_dtype dtype, uint64_t bits) {
  if (dtype == TIN_FLOAT32 || tn_is_narrow_float(dtype))
    return (tin_scalar){.f = tn_float_decode(tn_format_of(dtype), (uint32_t)bits)};
  return (tin_scalar){.i = tn_wrap(dtype, (int64_t)(dtype == TIN_BOOL ? bits & 0xff : bits))};
}

/* The bits of `value` in memory are the low ones of the result. */
TN_INLINE uint64_t tn_scalar_to_bits(tin_dtype dtype, tin_scalar value) {
  if (dtype == TIN_FLOAT32 || tn_is_narrow_float(dtype)) return tn_float_encode(tn_format_of(dtype), value.f);
  return (uint64_t)value.i;
}

/* Element `index` of an array of `dtype`, on a little-endian host. */
TN_INLINE tin_scalar tn_scalar_load(tin_dtype dtype, const void *array, int64_t index) {
  uint64_t bits = 0;
  memcpy(&bits, (const char *)array + index * tn_size_of(dtype), (size_t)tn_size_of(dtype));
  return tn_scalar_from_bits(dtype, bits);
}

TN_INLINE void tn_scalar_store(tin_dtype dtype, void *array, int64_t index, tin_scalar value) {
  uint64_t bits = tn_scalar_to_bits(dtype, value);
  memcpy((char *)array + index * tn_size_of(dtype), &bits, (size_t)tn_size_of(dtype));
}

TN_INLINE int64_t tn_truncate(double value) {
  if (value >= -0x1p63 && value < 0x1p63) return (int64_t)value;
  return value >= 0x1p63 && value < 0x1p64 ? (int64_t)(uint64_t)value : 0;
}

TN_INLINE tin_scalar tn_evaluate_cast(tin_dtype to, tin_dtype from, tin_scalar x) {
  if (tn_is_float(from)) {
    if (tn_is_float(to)) return (tin_scalar){.f = tn_round_to(to, x.f)};
    return (tin_scalar){.i = to == TIN_BOOL ? x.f != 0 : tn_wrap(to, tn_truncate(x.f))};
  }
  if (!tn_is_float(to)) return (tin_scalar){.i = tn_wrap(to, x.i)};
  if (tn_size_of(to) == 8) return (tin_scalar){.f = from == TIN_UINT64 ? (double)(uint64_t)x.i : (double)x.i};
  /* Straight to float32, since a stop at double would round twice. Narrower types go on from there. */
  return (tin_scalar){.f = tn_round_to(to, from == TIN_UINT64 ? (float)(uint64_t)x.i : (float)x.i)};
}

/* Before rounding. Ops of one operand ignore `b`. */
TN_INLINE double tn_evaluate_float(tin_op op, double a, double b) {
  switch (op) {
  case TIN_OP_NEG: return -a;
  case TIN_OP_ABS: return fabs(a);
  case TIN_OP_SQRT: return sqrt(a);
  case TIN_OP_EXP: return exp(a);
  case TIN_OP_EXP2: return exp2(a);
  case TIN_OP_EXPM1: return expm1(a);
  case TIN_OP_LOG: return log(a);
  case TIN_OP_LOG2: return log2(a);
  case TIN_OP_LOG1P: return log1p(a);
  case TIN_OP_SIN: return sin(a);
  case TIN_OP_COS: return cos(a);
  case TIN_OP_TANH: return tanh(a);
  case TIN_OP_ERF: return erf(a);
  case TIN_OP_FLOOR: return floor(a);
  case TIN_OP_TRUNC: return trunc(a);
  case TIN_OP_ROUND: return nearbyint(a);
  case TIN_OP_RELU: return a <= 0 ? 0 : a;
  case TIN_OP_SIGMOID: return 1 / (1 + exp(-a));
  case TIN_OP_ADD: return a + b;
  case TIN_OP_SUB: return a - b;
  case TIN_OP_MUL: return a * b;
  case TIN_OP_DIV: return a / b;
  case TIN_OP_FMOD: return fmod(a, b);
  case TIN_OP_POW: return pow(a, b);
  case TIN_OP_ATAN2: return atan2(a, b);
  case TIN_OP_MAX: return a > b || isnan(a) ? a : b;
  case TIN_OP_MIN: return a < b || isnan(a) ? a : b;
  default: return NAN;
  }
}

TN_INLINE int64_t tn_floor_divide(int64_t a, int64_t b) {
  if (b == 0) return 0;
  if (b == -1) return (int64_t)(0 - (uint64_t)a);
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

TN_INLINE int64_t tn_floor_modulo(int64_t a, int64_t b) {
  if (b == 0 || b == -1) return 0;
  int64_t rest = a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

/* Threefry-2x32 with 20 rounds (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"). */
#define TN_THREEFRY_ROTATIONS                                                                                          \
  { 13, 15, 26, 6, 17, 29, 16, 24 }
#define TN_THREEFRY_PARITY 0x1bd11bdau
static inline uint64_t tn_threefry(uint64_t counter, uint64_t key) {
  static const int rotations[8] = TN_THREEFRY_ROTATIONS;
  uint32_t keys[3] = {(uint32_t)key, (uint32_t)(key >> 32), (uint32_t)key ^ (uint32_t)(key >> 32) ^ TN_THREEFRY_PARITY};
  uint32_t low = (uint32_t)counter + keys[0], high = (uint32_t)(counter >> 32) + keys[1];
  for (uint32_t step = 1; step <= 20; step++) {
    int rotation = rotations[(step - 1) % 8];
    low += high;
    high = (high << rotation | high >> (32 - rotation)) ^ low;
    if (step % 4 != 0) continue;
    low += keys[step / 4 % 3];
    high += keys[(step / 4 + 1) % 3] + step / 4;
  }
  return (uint64_t)high << 32 | low;
}

TN_INLINE bool tn_int_less(tin_dtype dtype, int64_t a, int64_t b) {
  return dtype == TIN_UINT64 ? (uint64_t)a < (uint64_t)b : a < b;
}

/* Before wrapping. Ops of one operand ignore `b`. */
TN_INLINE int64_t tn_evaluate_int(tin_op op, tin_dtype dtype, int64_t a, int64_t b) {
  uint64_t a_bits = (uint64_t)a, b_bits = (uint64_t)b;
  bool is_uint64 = dtype == TIN_UINT64; /* narrower unsigned values are non-negative as int64 */
  switch (op) {
  case TIN_OP_NEG: return (int64_t)(0 - a_bits);
  case TIN_OP_ABS: return tn_int_less(dtype, a, 0) ? (int64_t)(0 - a_bits) : a;
  case TIN_OP_RELU: return tn_int_less(dtype, a, 0) ? 0 : a;
  case TIN_OP_ADD: return (int64_t)(a_bits + b_bits);
  case TIN_OP_SUB: return (int64_t)(a_bits - b_bits);
  case TIN_OP_MUL: return (int64_t)(a_bits * b_bits);
  case TIN_OP_FLOORDIV: return is_uint64 && b ? (int64_t)(a_bits / b_bits) : tn_floor_divide(a, b);
  case TIN_OP_MOD: return is_uint64 && b ? (int64_t)(a_bits % b_bits) : tn_floor_modulo(a, b);
  case TIN_OP_MAX: return tn_int_less(dtype, a, b) ? b : a;
  case TIN_OP_MIN: return tn_int_less(dtype, a, b) ? a : b;
  case TIN_OP_AND: return a & b;
  case TIN_OP_OR: return a | b;
  case TIN_OP_XOR: return a ^ b;
  case TIN_OP_SHL: return b_bits < 64 ? (int64_t)(a_bits << b) : 0;
  case TIN_OP_SHR:
    if (is_uint64) return b_bits < 64 ? (int64_t)(a_bits >> b) : 0;
    return a >> (b_bits < 64 ? b : 63);
  case TIN_OP_THREEFRY: return (int64_t)tn_threefry(a_bits, b_bits);
  default: return a; /* FLOOR, TRUNC and ROUND */
  }
}

TN_INLINE bool tn_evaluate_comparison(tin_op op, tin_dtype dtype, tin_scalar a, tin_scalar b) {
  bool less = tn_is_float(dtype) ? a.f < b.f : tn_int_less(dtype, a.i, b.i);
  bool equal = tn_is_float(dtype) ? a.f == b.f : a.i == b.i;
  switch (op) {
  case TIN_OP_LT: return less;
  case TIN_OP_LE: return less || equal;
  case TIN_OP_EQ: return equal;
  default: return !equal;
  }
}

/* Any elementwise op. `dtype` is that of the result and `operand_dtype` that of `a`. Spare operands are ignored. */
TN_INLINE tin_scalar tn_evaluate(tin_op op, tin_dtype dtype, tin_dtype operand_dtype, tin_scalar a, tin_scalar b,
                                 tin_scalar c) {
  if (op == TIN_OP_CAST) return tn_evaluate_cast(dtype, operand_dtype, a);
  if (op == TIN_OP_BITCAST) return tn_scalar_from_bits(dtype, tn_scalar_to_bits(operand_dtype, a));
  if (op == TIN_OP_WHERE) return a.i ? b : c;
  if (tn_is_comparison(op)) return (tin_scalar){.i = tn_evaluate_comparison(op, operand_dtype, a, b)};
  if (tn_is_float(dtype)) return (tin_scalar){.f = tn_round_to(dtype, tn_evaluate_float(op, a.f, b.f))};
  return (tin_scalar){.i = tn_wrap(dtype, tn_evaluate_int(op, dtype, a.i, b.i))};
}

/* The value that leaves any other unchanged under `combine`: ADD, MUL, MAX, MIN, AND or OR. */
tin_scalar tn_identity(tin_op combine, tin_dtype dtype);
/* The least and greatest values of `dtype`: the infinities, where it has them. */
tin_scalar tn_dtype_lowest(tin_dtype dtype);
tin_scalar tn_dtype_highest(tin_dtype dtype);

#endif
