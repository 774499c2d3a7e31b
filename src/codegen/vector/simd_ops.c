/* The spelling of each elementwise op on a vector. An op with no vector form loops over the lanes with its scalar form,
 * so every op works on every dtype. */
#include <math.h>

#include "codegen/vector/simd.h"
#include "ir/dtype_table.h"

tn_type tn_simd_type(const tn_simd *at, tin_dtype dtype) {
  if (at->axis < 0) return tn_type_of(dtype);
  return (tn_type){dtype != TIN_BOOL && tin_dtype_size(dtype) < 4 ? TIN_INT32 : dtype, at->lanes};
}

static tn_type words_type(const tn_simd *at, tin_dtype dtype) {
  return tn_simd_type(at, tin_dtype_size(dtype) == 8 ? TIN_UINT64 : TIN_UINT32);
}

tn_formula *tn_simd_splat(tn_writer *w, const tn_simd *at, tin_dtype dtype, tn_formula *scalar) {
  return at->axis < 0 ? scalar : F("splat<$>($)", tn_simd_type(at, dtype), scalar);
}

tn_formula *tn_simd_select(tn_writer *w, const tn_simd *at, tin_dtype dtype, tn_formula *mask, tn_formula *yes,
                           tn_formula *no) {
  if (at->axis < 0) return F("$ ? $ : $", mask, yes, no);
  if (dtype == TIN_BOOL) return F("$ & $ | ~$ & $", mask, yes, mask, no);
  return F("select<$>($, $, $)", tn_simd_type(at, dtype), mask, yes, no);
}

/* Brings the lanes of a narrow type back into its range. */
static tn_formula *wrap(tn_writer *w, const tn_simd *at, tin_dtype dtype, tn_formula *x) {
  int spare = 32 - 8 * tin_dtype_size(dtype);
  if (spare <= 0) return x;
  if (dtype != TIN_INT8 && dtype != TIN_INT16) return F("$ & $", x, UINT32_MAX >> spare);
  return F("($)(($)$ << $) >> $", tn_simd_type(at, dtype), words_type(at, dtype), x, spare, spare);
}

/* Does a scalar op, or a CAST, on each lane in turn. */
static tn_formula *loop_over_lanes(tn_writer *w, const tn_simd *at, tin_op op, tin_dtype to, tin_dtype from,
                                   tn_formula *a, tn_formula *b) {
  tn_formula *result = tn_mutable(w, "v", tn_simd_type(at, to), NULL);
  FOR (lane, I32, 0, at->lanes, 1) {
    tn_formula *x = F("($)$[$]", tn_type_of(from), a, lane), *y = b ? F("($)$[$]", tn_type_of(from), b, lane) : NULL;
    DO("$[$] = $", result, lane, op == TIN_OP_CAST ? tn_convert(w, to, from, x) : tn_operate(w, op, from, x, y));
  }
  return result;
}

tn_formula *tn_simd_convert(tn_writer *w, const tn_simd *at, tin_dtype to, tin_dtype from, tn_formula *x) {
  if (at->axis < 0 || to == from) return tn_convert(w, to, from, x);
  if (from == TIN_BOOL)
    return tn_simd_select(w, at, to, x, tn_simd_splat(w, at, to, F("1")), tn_simd_splat(w, at, to, F("0")));
  if (to == TIN_BOOL) return tn_simd_operate(w, at, TIN_OP_NE, from, x, tn_simd_splat(w, at, from, F("0")));
  if (to == TIN_FLOAT32 && (from == TIN_FLOAT16 || from == TIN_BFLOAT16))
    return F("$<$>($)", from == TIN_FLOAT16 ? "from_f16" : "from_bf16", tn_simd_type(at, to), x);
  if (from == TIN_FLOAT32 && (to == TIN_FLOAT16 || to == TIN_BFLOAT16))
    return F("$<$>($)", to == TIN_FLOAT16 ? "to_f16" : "to_bf16", tn_simd_type(at, from), x);

  bool truncates = tin_dtype_is_float(from) && !tin_dtype_is_float(to);
  if (tn_is_narrow_float(from) || tn_is_narrow_float(to)) return loop_over_lanes(w, at, TIN_OP_CAST, to, from, x, NULL);
  if (truncates)
    x = F("$<$>($)", tin_dtype_size(to) == 8 ? "wide_integers_from" : "integers_from", tn_simd_type(at, from), x);
  return wrap(w, at, to, F("convert($, $)", x, tn_simd_type(at, to)));
}

bool tn_simd_is_looped(tin_op op, tin_dtype dtype) {
  if (tn_spellings[op].is_float32_only) return dtype != TIN_FLOAT32;
  return op == TIN_OP_FLOORDIV || op == TIN_OP_MOD || (tn_spellings[op].function && !tn_spellings[op].vector);
}

static tn_formula *operate_on_masks(tn_writer *w, tin_op op, tn_formula *a, tn_formula *b) {
  switch (op) {
  case TIN_OP_AND:
  case TIN_OP_MUL:
  case TIN_OP_MIN: return F("$ & $", a, b);
  case TIN_OP_XOR:
  case TIN_OP_NE: return F("$ ^ $", a, b);
  case TIN_OP_EQ: return F("~($ ^ $)", a, b);
  case TIN_OP_LT: return F("~$ & $", a, b);
  case TIN_OP_LE: return F("~$ | $", a, b);
  default: return b ? F("$ | $", a, b) : a;
  }
}

/* A count out of range shifts every bit out, which C leaves undefined. */
static tn_formula *shift(tn_writer *w, const tn_simd *at, tin_op op, tin_dtype dtype, tn_formula *a, tn_formula *b) {
  tn_type type = tn_simd_type(at, dtype), words = words_type(at, dtype);
  tn_formula *limit = F("splat<$>($)", words, 8 * tin_dtype_size(dtype) - 1);
  tn_formula *count = F("lesser<$>(($)$, $)", words, words, b, limit);
  if (op == TIN_OP_SHR && !tin_dtype_is_unsigned(dtype)) return F("$ >> ($)$", a, type, count);
  tn_formula *moved = F("($)(($)$ $ $)", type, words, a, op == TIN_OP_SHL ? "<<" : ">>", count);
  return wrap(w, at, dtype, F("select<$>(le<$>(($)$, $), $, splat<$>(0))", type, words, words, b, limit, moved, type));
}

/* Signed lanes may not overflow either, so arithmetic is done on unsigned ones. */
static tn_formula *arithmetic(tn_writer *w, const tn_simd *at, tin_dtype dtype, tn_formula *a, const char *sign,
                              tn_formula *b) {
  tn_type words = words_type(at, dtype);
  return wrap(w, at, dtype, F("($)(($)$ $ ($)$)", tn_simd_type(at, dtype), words, a, sign, words, b));
}

tn_formula *tn_simd_operate(tn_writer *w, const tn_simd *at, tin_op op, tin_dtype dtype, tn_formula *a, tn_formula *b) {
  const tn_spelling *spelling = &tn_spellings[op];
  if (at->axis < 0) return tn_operate(w, op, dtype, a, b);
  if (dtype == TIN_BOOL) return operate_on_masks(w, op, a, b);
  if (tn_simd_is_looped(op, dtype)) return loop_over_lanes(w, at, op, dtype, dtype, a, b);
  if (op == TIN_OP_SHL || op == TIN_OP_SHR) return shift(w, at, op, dtype, a, b);
  if (!tin_dtype_is_float(dtype)) {
    if (op == TIN_OP_NEG) return arithmetic(w, at, dtype, tn_simd_splat(w, at, dtype, F("0")), "-", a);
    if (op == TIN_OP_ADD || op == TIN_OP_SUB || op == TIN_OP_MUL) return arithmetic(w, at, dtype, a, spelling->sign, b);
    if (op == TIN_OP_ABS) return wrap(w, at, dtype, F("abs<$>($)", tn_simd_type(at, dtype), a));
    if (!b) return a; /* rounding leaves integers alone */
  }
  if (op == TIN_OP_NEG) return F("-$", a);
  return spelling->vector ? F("$<$>($, $)", spelling->vector, tn_simd_type(at, dtype), a, b)
                          : F("$ $ $", a, spelling->sign, b);
}

/* Shorter forms of an op whose second operand is a constant. NULL if there is none. */
static tn_formula *with_constant(tn_writer *w, const tn_simd *at, const tin_expr *expr, tin_dtype dtype, tn_formula *a,
                                 tn_formula *b) {
  const tin_expr *left = &at->first.kernel->exprs[expr->src[0]], *right = &at->first.kernel->exprs[expr->src[1]];
  tin_op op = expr->op;
  if (right->op != TIN_OP_CONST || dtype == TIN_BOOL) return NULL;
  if (tin_dtype_is_float(dtype)) {
    if ((op != TIN_OP_MAX && op != TIN_OP_MIN) || isnan(right->value.f)) return NULL;
    return F("$<$>($, $)", op == TIN_OP_MAX ? "greater" : "lesser", tn_simd_type(at, dtype), b, a);
  }
  int64_t value = right->value.i;
  if ((op == TIN_OP_SHL || op == TIN_OP_SHR) && value >= 0 && value < 8 * tin_dtype_size(dtype))
    return op == TIN_OP_SHL ? arithmetic(w, at, dtype, a, "<<", b) : F("$ >> $", a, value);
  if ((op != TIN_OP_FLOORDIV && op != TIN_OP_MOD) || value <= 0) return NULL;
  if ((value & (value - 1)) == 0)
    return op == TIN_OP_MOD ? F("$ & $ - 1", a, b) : F("$ >> $", a, __builtin_ctzll((uint64_t)value));
  if (left->dtype == TIN_INDEX ? left->lo < 0 : !tin_dtype_is_unsigned(dtype)) return NULL;
  return arithmetic(w, at, dtype, a, op == TIN_OP_MOD ? "%" : "/", b);
}

/* The dtype in which an op is done. INDEX operands may differ in width, from each other and from the result. */
static tin_dtype working_dtype(const tin_expr *exprs, const tin_expr *expr) {
  const tin_expr *first = &exprs[expr->src[expr->op == TIN_OP_WHERE]];
  if (first->dtype != TIN_INDEX) return first->dtype;
  bool is_wide = expr->dtype == TIN_INDEX && tn_held_dtype(expr) == TIN_INT64;
  for (int s = 0; s < 3; s++) is_wide |= expr->src[s] >= 0 && tn_held_dtype(&exprs[expr->src[s]]) == TIN_INT64;
  return is_wide ? TIN_INT64 : TIN_INT32;
}

tn_formula *tn_simd_elementwise(tn_writer *w, const tn_simd *at, const tin_expr *expr, tn_formula **x) {
  const tin_expr *exprs = at->first.kernel->exprs;
  tin_dtype result = tn_held_dtype(expr), from = tn_held_dtype(&exprs[expr->src[0]]);
  if (expr->op == TIN_OP_CAST) return tn_simd_convert(w, at, result, from, x[0]);
  if (expr->op == TIN_OP_BITCAST && from == TIN_BOOL) return tn_simd_convert(w, at, TIN_UINT8, from, x[0]);
  if (expr->op == TIN_OP_BITCAST && result == TIN_BOOL) return tn_simd_convert(w, at, result, TIN_UINT8, x[0]);
  if (expr->op == TIN_OP_BITCAST) return wrap(w, at, result, F("($)$", tn_simd_type(at, result), x[0]));

  tin_dtype dtype = working_dtype(exprs, expr);
  for (int s = 0; s < 3; s++)
    if (x[s] && exprs[expr->src[s]].dtype == TIN_INDEX && tn_held_dtype(&exprs[expr->src[s]]) != dtype)
      x[s] = tn_let(w, tn_simd_type(at, dtype), tn_simd_convert(w, at, dtype, TIN_INT32, x[s]));
  tn_formula *value = expr->op == TIN_OP_WHERE ? tn_simd_select(w, at, dtype, x[0], x[1], x[2])
                      : x[1]                   ? with_constant(w, at, expr, dtype, x[0], x[1])
                                               : NULL;
  if (!value) value = tn_simd_operate(w, at, expr->op, dtype, x[0], x[1]);
  return result == TIN_BOOL ? value : tn_simd_convert(w, at, result, dtype, value);
}

tn_formula *tn_simd_reduce(tn_writer *w, const tn_simd *at, tin_op combine, tin_dtype dtype, tn_formula *x) {
  if (at->axis < 0) return x;
  tn_type type = tn_simd_type(at, dtype);
  if (dtype == TIN_BOOL)
    return tn_let(w, tn_type_of(dtype),
                  F(!combine                ? "lane<$>($, 0)"
                    : combine == TIN_OP_AND ? "!any<$>(~$)"
                                            : "any<$>($)",
                    type, x));
  for (int distance = at->lanes / 2; combine && distance > 0; distance /= 2)
    x = tn_let(w, type, tn_simd_operate(w, at, combine, dtype, x, F("swap<$, $>($)", distance, type, x)));
  return tn_let(w, tn_type_of(dtype), F("$[0]", x));
}

tn_formula *tn_simd_load_transposed(tn_writer *w, tn_type type, tn_formula *pointer, int64_t stride) {
  tn_formula *square = tn_declare_array(w, "square", type, type.lanes, NULL);
  FOR (row, I32, 0, type.lanes, 1) DO("$[$] = load<$>($ + $ * $)", square, row, type, pointer, row, stride);
  DO("transpose<$>($)", type, square);
  return square;
}
