/* The spelling of each type, constant and elementwise op, with the meaning that op.h gives it.
 *
 * C leaves signed overflow, wide shifts and out-of-range conversions undefined, so integers are computed as unsigned
 * and the rest goes through the helpers of prelude.c. */
#include "codegen/scalar_ops.h"

#include <inttypes.h>
#include <math.h>

static const char *const type_names[TIN_DTYPE_COUNT] = {
    [TIN_BOOL] = "u8",     [TIN_INT8] = "i8",      [TIN_UINT8] = "u8",       [TIN_INT16] = "i16",
    [TIN_UINT16] = "u16",  [TIN_INT32] = "i32",    [TIN_UINT32] = "u32",     [TIN_INT64] = "i64",
    [TIN_UINT64] = "u64",  [TIN_FP8E4M3] = "u8",   [TIN_FP8E5M2] = "u8",     [TIN_FP8E4M3FNUZ] = "u8",
    [TIN_FLOAT16] = "u16", [TIN_BFLOAT16] = "u16", [TIN_FP8E5M2FNUZ] = "u8", [TIN_FLOAT32] = "f32",
    [TIN_FLOAT64] = "f64", [TIN_INDEX] = "i64",
};

/* How the helpers that convert them call the floats narrower than f32. */
static const char *const narrow_names[TIN_DTYPE_COUNT] = {
    [TIN_FP8E4M3] = "e4m3",         [TIN_FP8E5M2] = "e5m2", [TIN_FP8E4M3FNUZ] = "e4m3fnuz",
    [TIN_FP8E5M2FNUZ] = "e5m2fnuz", [TIN_FLOAT16] = "f16",  [TIN_BFLOAT16] = "bf16",
};

static const char *const math_functions[TIN_OP_COUNT] = {
    [TIN_OP_ABS] = "fabs",    [TIN_OP_SQRT] = "sqrt",   [TIN_OP_EXP] = "exp",     [TIN_OP_EXP2] = "exp2",
    [TIN_OP_EXPM1] = "expm1", [TIN_OP_LOG] = "log",     [TIN_OP_LOG2] = "log2",   [TIN_OP_LOG1P] = "log1p",
    [TIN_OP_SIN] = "sin",     [TIN_OP_COS] = "cos",     [TIN_OP_TANH] = "tanh",   [TIN_OP_ERF] = "erf",
    [TIN_OP_FLOOR] = "floor", [TIN_OP_ROUND] = "rint",  [TIN_OP_TRUNC] = "trunc", [TIN_OP_FMOD] = "fmod",
    [TIN_OP_POW] = "pow",     [TIN_OP_ATAN2] = "atan2",
};

static const char *const operators[TIN_OP_COUNT] = {
    [TIN_OP_ADD] = "+", [TIN_OP_SUB] = "-", [TIN_OP_MUL] = "*", [TIN_OP_DIV] = "/",
    [TIN_OP_LT] = "<",  [TIN_OP_LE] = "<=", [TIN_OP_EQ] = "==", [TIN_OP_NE] = "!=",
    [TIN_OP_AND] = "&", [TIN_OP_OR] = "|",  [TIN_OP_XOR] = "^",
};

const char *tn_type_name(tin_dtype dtype) { return type_names[dtype]; }

static bool is_small_index(const tin_expr *expr) { return expr->lo > INT32_MIN && expr->hi <= INT32_MAX; }

const char *tn_expr_type(const tin_expr *expr) {
  return expr->dtype == TIN_INDEX && is_small_index(expr) ? "i32" : type_names[expr->dtype];
}

const char *tn_counter_type(int64_t bound) { return bound <= INT32_MAX / 2 ? "i32" : "i64"; }

static const char *integer_literal(tn_printer *printer, int64_t value) {
  if (value > INT32_MIN && value <= INT32_MAX) return tn_format(printer, value < 0 ? "(%d)" : "%d", (int)value);
  return tn_format(printer, "((i64)0x%" PRIx64 "u)", (uint64_t)value);
}

/* Digits and a binary exponent are exact, and do not depend on the locale as printf's floats do. */
static const char *float_literal(tn_printer *printer, double value, bool is_single) {
  const char *sign = signbit(value) ? "-" : "", *suffix = is_single ? "f" : "";
  if (isnan(value)) return is_single ? "f32_from_bits(0x7fc00000u)" : "f64_from_bits(0x7ff8000000000000u)";
  if (isinf(value))
    return tn_format(printer, is_single ? "(%sf32_from_bits(0x7f800000u))" : "(%sf64_from_bits(0x7ff0000000000000u))",
                     sign);
  double size = fabs(value);
  if (size < 0x1p24 && size == floor(size)) return tn_format(printer, "(%s%d.0%s)", sign, (int)size, suffix);
  int exponent;
  uint64_t digits = (uint64_t)ldexp(frexp(size, &exponent), 53);
  int zeros = __builtin_ctzll(digits);
  return tn_format(printer, "(%s0x%" PRIx64 "p%d%s)", sign, digits >> zeros, exponent - 53 + zeros, suffix);
}

const char *tn_literal(tn_printer *printer, tin_dtype dtype, tin_scalar value) {
  if (dtype == TIN_FLOAT64) return float_literal(printer, value.f, false);
  if (dtype == TIN_FLOAT32) return float_literal(printer, (float)value.f, true);
  if (narrow_names[dtype])
    return tn_cast_text(printer, dtype, TIN_FLOAT32, float_literal(printer, (float)value.f, true));
  const char *digits = integer_literal(printer, value.i);
  return dtype == TIN_INDEX || dtype == TIN_BOOL ? digits : tn_format(printer, "((%s)%s)", type_names[dtype], digits);
}

const char *tn_identity_text(tn_printer *printer, tin_op combine, tin_dtype dtype) {
  if (tin_dtype_is_float(dtype)) {
    double extreme = combine == TIN_OP_MAX ? -INFINITY : INFINITY;
    double value = combine == TIN_OP_ADD ? 0 : combine == TIN_OP_MUL ? 1 : extreme;
    return tn_literal(printer, dtype, (tin_scalar){.f = value});
  }
  if (dtype == TIN_BOOL) return combine == TIN_OP_AND || combine == TIN_OP_MUL || combine == TIN_OP_MIN ? "1" : "0";
  bool is_unsigned = tin_dtype_is_unsigned(dtype);
  int64_t highest = is_unsigned ? -1 : INT64_MAX >> (64 - 8 * tin_dtype_size(dtype));
  int64_t value = combine == TIN_OP_MUL;
  if (combine == TIN_OP_AND) value = -1;
  if (combine == TIN_OP_MIN) value = highest;
  if (combine == TIN_OP_MAX) value = ~highest;
  return tn_literal(printer, dtype, (tin_scalar){.i = value});
}

const char *tn_cast_text(tn_printer *printer, tin_dtype to, tin_dtype from, const char *x) {
  if (to == from) return x;
  if (narrow_names[from]) {
    x = tn_format(printer, "f32_from_%s(%s)", narrow_names[from], x);
    from = TIN_FLOAT32;
  }
  if (narrow_names[to]) {
    if (from == TIN_FLOAT64) x = tn_format(printer, "f32_rounded_to_odd(%s)", x);
    return tn_format(printer, "%s_from_f32(%s)", narrow_names[to], x);
  }
  if (to == from) return x;
  if (to == TIN_BOOL) return tn_format(printer, "(%s != 0)", x);
  if (tin_dtype_is_float(from) && !tin_dtype_is_float(to))
    x = tn_format(printer, "integer_from_%s(%s)", type_names[from], x);
  return tn_format(printer, "((%s)%s)", type_names[to], x);
}

static const char *bitcast(tn_printer *printer, tin_dtype to, tin_dtype from, const char *x) {
  if (from == TIN_FLOAT32 || from == TIN_FLOAT64) x = tn_format(printer, "bits_from_%s(%s)", type_names[from], x);
  if (to == TIN_FLOAT32 || to == TIN_FLOAT64) return tn_format(printer, "%s_from_bits(%s)", type_names[to], x);
  return to == TIN_BOOL ? tn_format(printer, "%s != 0", x) : tn_format(printer, "(%s)%s", type_names[to], x);
}

static const char *apply_to_floats(tn_printer *printer, tin_op op, tin_dtype dtype, const char *a, const char *b) {
  if (op == TIN_OP_NEG) return tn_format(printer, "(-%s)", a);
  if (op == TIN_OP_MAX || op == TIN_OP_MIN)
    return tn_format(printer, "%s_%s(%s, %s)", op == TIN_OP_MAX ? "max" : "min", type_names[dtype], a, b);
  if (operators[op]) return tn_format(printer, "(%s %s %s)", a, operators[op], b);
  const char *prefix = printer->dialect == TN_DIALECT_C ? "__builtin_" : "";
  const char *suffix = dtype == TIN_FLOAT32 && printer->dialect != TN_DIALECT_OPENCL ? "f" : "";
  return tn_format(printer, "%s%s%s(%s%s%s)", prefix, math_functions[op], suffix, a, b ? ", " : "", b ? b : "");
}

static const char *divide_integers(tn_printer *printer, tin_op op, tin_dtype dtype, const char *a, const char *b) {
  const char *type = type_names[dtype];
  if (tin_dtype_is_unsigned(dtype))
    return tn_format(printer, "((%s)(%s ? %s %s %s : 0))", type, b, a, op == TIN_OP_MOD ? "%" : "/", b);
  return tn_format(printer, "((%s)%s_i%d(%s, %s))", type, op == TIN_OP_MOD ? "floor_mod" : "floor_div",
                   tin_dtype_size(dtype) == 8 ? 64 : 32, a, b);
}

static const char *shift(tn_printer *printer, tin_op op, tin_dtype dtype, const char *a, const char *b) {
  int width = 8 * tin_dtype_size(dtype);
  const char *type = type_names[dtype], *word = width == 64 ? "u64" : "u32";
  const char *in_range = tn_format(printer, "(%s)%s < %d", word, b, width);
  if (op == TIN_OP_SHR && !tin_dtype_is_unsigned(dtype))
    return tn_format(printer, "((%s)(%s >> (%s ? %s : %d)))", type, a, in_range, b, width - 1);
  return tn_format(printer, "((%s)(%s ? (%s)%s %s %s : 0))", type, in_range, word, a, op == TIN_OP_SHL ? "<<" : ">>",
                   b);
}

static const char *apply_to_integers(tn_printer *printer, tin_op op, tin_dtype dtype, const char *a, const char *b) {
  const char *type = type_names[dtype], *word = tin_dtype_size(dtype) == 8 ? "u64" : "u32";
  switch (op) {
  case TIN_OP_NEG: return tn_format(printer, "((%s)(0 - (%s)%s))", type, word, a);
  case TIN_OP_ABS:
    if (tin_dtype_is_unsigned(dtype) || dtype == TIN_BOOL) return a;
    return tn_format(printer, "((%s)(%s < 0 ? 0 - (%s)%s : (%s)%s))", type, a, word, a, word, a);
  case TIN_OP_ADD:
  case TIN_OP_SUB:
  case TIN_OP_MUL: return tn_format(printer, "((%s)((%s)%s %s (%s)%s))", type, word, a, operators[op], word, b);
  case TIN_OP_FLOORDIV:
  case TIN_OP_MOD: return divide_integers(printer, op, dtype, a, b);
  case TIN_OP_SHL:
  case TIN_OP_SHR: return shift(printer, op, dtype, a, b);
  case TIN_OP_MAX: return tn_format(printer, "(%s > %s ? %s : %s)", a, b, a, b);
  case TIN_OP_MIN: return tn_format(printer, "(%s < %s ? %s : %s)", a, b, a, b);
  default: return b ? tn_format(printer, "(%s %s %s)", a, operators[op], b) : a; /* rounding leaves integers alone */
  }
}

const char *tn_apply_text(tn_printer *printer, tin_op op, tin_dtype dtype, const char *a, const char *b) {
  if (tin_dtype_is_float(dtype)) return apply_to_floats(printer, op, dtype, a, b);
  if (dtype == TIN_BOOL && op == TIN_OP_ADD) op = TIN_OP_OR;
  return apply_to_integers(printer, op, dtype, a, b);
}

const char *tn_combine_stored(tn_printer *printer, tin_op combine, tin_dtype dtype, const char *old,
                              const char *value) {
  tin_dtype wide = narrow_names[dtype] ? TIN_FLOAT32 : dtype;
  const char *combined = tn_apply_text(printer, combine, wide, tn_cast_text(printer, wide, dtype, old),
                                       tn_cast_text(printer, wide, dtype, value));
  return tn_cast_text(printer, dtype, wide, combined);
}

/* Indices never wrap, so the compiler may treat them as plain signed numbers; their bounds pick the cheapest form. */
static const char *index_text(tn_printer *printer, const tin_expr *expr, const char *a, const char *b) {
  const tin_expr *left = &printer->kernel->exprs[expr->src[0]], *right = &printer->kernel->exprs[expr->src[1]];
  int width = is_small_index(expr) && is_small_index(left) && is_small_index(right) ? 32 : 64;
  if (expr->op == TIN_OP_FLOORDIV || expr->op == TIN_OP_MOD) {
    if (left->lo < 0 || right->lo <= 0)
      return divide_integers(printer, expr->op, width == 32 ? TIN_INT32 : TIN_INT64, a, b);
    return tn_format(printer, "(u%d)%s %s (u%d)%s", width, a, expr->op == TIN_OP_MOD ? "%" : "/", width, b);
  }
  if (!operators[expr->op]) return tn_apply_text(printer, expr->op, TIN_INDEX, a, b);
  return tn_format(printer, "%s%s %s %s", width == 64 ? "(i64)" : "", a, operators[expr->op], b);
}

const char *tn_elementwise_text(tn_printer *printer, const tin_expr *expr, const char *const *names) {
  const char *a = names[expr->src[0]], *b = expr->src[1] < 0 ? NULL : names[expr->src[1]];
  tin_dtype operand = printer->kernel->exprs[expr->src[0]].dtype;
  if (expr->op == TIN_OP_CAST) return tn_cast_text(printer, expr->dtype, operand, a);
  if (expr->op == TIN_OP_BITCAST) return bitcast(printer, expr->dtype, operand, a);
  if (expr->op == TIN_OP_WHERE) return tn_format(printer, "%s ? %s : %s", a, b, names[expr->src[2]]);
  if (expr->dtype == TIN_INDEX && b) return index_text(printer, expr, a, b);
  return tn_apply_text(printer, expr->op, operand, a, b);
}
