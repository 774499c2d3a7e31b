/* The spelling of each constant and elementwise op on scalars, with the meaning that op.h gives it.
 *
 * C leaves signed overflow, wide shifts and out-of-range conversions undefined, so integers are computed as unsigned
 * and the rest goes through the helpers of scalars.inc. */
#include <inttypes.h>
#include <math.h>

#include "codegen/iteration.h"
#include "ir/evaluate.h"

/* clang-format off */
const tn_spelling tn_spellings[TIN_OP_COUNT] = {
    [TIN_OP_ADD] = {"+"}, [TIN_OP_SUB] = {"-"}, [TIN_OP_MUL] = {"*"}, [TIN_OP_DIV] = {"/"},
    [TIN_OP_AND] = {"&"}, [TIN_OP_OR] = {"|"},  [TIN_OP_XOR] = {"^"},
    [TIN_OP_LT] = {"<", NULL, "lt"},               [TIN_OP_LE] = {"<=", NULL, "le"},
    [TIN_OP_EQ] = {"==", NULL, "eq"},              [TIN_OP_NE] = {"!=", NULL, "ne"},
    [TIN_OP_MAX] = {NULL, NULL, "max"},            [TIN_OP_MIN] = {NULL, NULL, "min"},
    [TIN_OP_ABS] = {NULL, "fabs", "abs"},          [TIN_OP_SQRT] = {NULL, "sqrt", "sqrt"},
    [TIN_OP_FLOOR] = {NULL, "floor", "floor"},     [TIN_OP_TRUNC] = {NULL, "trunc", "trunc"},
    [TIN_OP_ROUND] = {NULL, "rint", "round"},      [TIN_OP_FMOD] = {NULL, "fmod"},
    [TIN_OP_EXP] = {NULL, "exp", "exp", true},     [TIN_OP_EXP2] = {NULL, "exp2", "exp2", true},
    [TIN_OP_LOG] = {NULL, "log", "log", true},     [TIN_OP_EXPM1] = {NULL, "expm1", "expm1", true},
    [TIN_OP_LOG2] = {NULL, "log2", "log2", true},  [TIN_OP_LOG1P] = {NULL, "log1p", "log1p", true},
    [TIN_OP_SIN] = {NULL, "sin", "sin", true},     [TIN_OP_COS] = {NULL, "cos", "cos", true},
    [TIN_OP_TANH] = {NULL, "tanh", "tanh", true},  [TIN_OP_ERF] = {NULL, "erf", "erf", true},
    [TIN_OP_POW] = {NULL, "pow", "pow", true},     [TIN_OP_ATAN2] = {NULL, "atan2", "atan2", true},
};
/* clang-format on */

/* How the helpers that convert them call the floats narrower than f32. */
static const char *const narrow_names[TIN_DTYPE_COUNT] = {
    [TIN_FP8E4M3] = "e4m3",         [TIN_FP8E5M2] = "e5m2", [TIN_FP8E4M3FNUZ] = "e4m3fnuz",
    [TIN_FP8E5M2FNUZ] = "e5m2fnuz", [TIN_FLOAT16] = "f16",  [TIN_BFLOAT16] = "bf16",
};

tin_dtype tn_held_dtype(const tin_expr *expr) {
  if (expr->dtype != TIN_INDEX) return expr->dtype;
  return expr->lo > INT32_MIN && expr->hi <= INT32_MAX ? TIN_INT32 : TIN_INT64;
}

static tn_formula *from_bits(tn_writer *w, tin_dtype dtype, tn_formula *bits) {
  return F("$($)", dtype == TIN_FLOAT32 ? "f32_from_bits" : "f64_from_bits", bits);
}

/* Digits and a binary exponent are exact, and do not depend on the locale as printf's floats do. */
static tn_formula *float_literal(tn_writer *w, tin_dtype dtype, double value) {
  bool is_single = dtype == TIN_FLOAT32;
  const char *suffix = is_single ? "f" : "";
  if (isnan(value)) return from_bits(w, dtype, tn_word(w, is_single ? "0x7fc00000u" : "0x7ff8000000000000u"));
  if (signbit(value)) return F("-$", float_literal(w, dtype, -value));
  if (isinf(value)) return from_bits(w, dtype, tn_word(w, is_single ? "0x7f800000u" : "0x7ff0000000000000u"));
  if (value < 0x1p24 && value == floor(value)) return tn_word(w, tn_format(w, "%d.0%s", (int)value, suffix));
  int exponent;
  uint64_t digits = (uint64_t)ldexp(frexp(value, &exponent), 53);
  int zeros = __builtin_ctzll(digits);
  return tn_word(w, tn_format(w, "0x%" PRIx64 "p%d%s", digits >> zeros, exponent - 53 + zeros, suffix));
}

tn_formula *tn_literal(tn_writer *w, tin_dtype dtype, tin_scalar value) {
  if (dtype == TIN_FLOAT64) return float_literal(w, dtype, value.f);
  if (tin_dtype_is_float(dtype))
    return tn_convert(w, dtype, TIN_FLOAT32, float_literal(w, TIN_FLOAT32, (float)value.f));
  return dtype == TIN_INDEX || dtype == TIN_BOOL ? tn_number(w, value.i) : F("($)$", tn_type_of(dtype), value.i);
}

tn_formula *tn_identity_literal(tn_writer *w, tin_op combine, tin_dtype dtype) {
  return tn_literal(w, dtype, tn_identity(combine, dtype));
}

tn_formula *tn_convert(tn_writer *w, tin_dtype to, tin_dtype from, tn_formula *x) {
  if (to == from) return x;
  if (narrow_names[from])
    return tn_convert(w, to, TIN_FLOAT32, F("$($)", tn_format(w, "f32_from_%s", narrow_names[from]), x));
  if (narrow_names[to]) {
    if (from == TIN_FLOAT64) x = F("f32_rounded_to_odd($)", x);
    return F("$<f32>($)", tn_format(w, "%s_from", narrow_names[to]), x);
  }
  if (to == TIN_BOOL) return F("$ != 0", x);
  if (tin_dtype_is_float(from) && !tin_dtype_is_float(to)) x = F("integer_from<$>($)", tn_type_of(from), x);
  return F("($)$", tn_type_of(to), x);
}

tn_formula *tn_reinterpret(tn_writer *w, tin_dtype to, tin_dtype from, tn_formula *x) {
  if (from == TIN_FLOAT32 || from == TIN_FLOAT64) x = F("bits_from<$>($)", tn_type_of(from), x);
  if (to == TIN_FLOAT32 || to == TIN_FLOAT64) return from_bits(w, to, x);
  return to == TIN_BOOL ? F("$ != 0", x) : F("($)$", tn_type_of(to), x);
}

static tn_formula *operate_on_floats(tn_writer *w, tin_op op, tin_dtype dtype, tn_formula *a, tn_formula *b) {
  const tn_spelling *spelling = &tn_spellings[op];
  if (op == TIN_OP_NEG) return F("-$", a);
  if (spelling->sign) return F("$ $ $", a, spelling->sign, b);
  if (!spelling->function) return F("$<$>($, $)", spelling->vector, tn_type_of(dtype), a, b);
  return F("$($, $)", tn_word(w, tn_format(w, w->syntax->math[dtype == TIN_FLOAT64], spelling->function)), a, b);
}

tn_formula *tn_operate(tn_writer *w, tin_op op, tin_dtype dtype, tn_formula *a, tn_formula *b) {
  if (tin_dtype_is_float(dtype)) return operate_on_floats(w, op, dtype, a, b);
  if (dtype == TIN_BOOL && op == TIN_OP_ADD) op = TIN_OP_OR;
  int width = 8 * tin_dtype_size(dtype);
  bool is_unsigned = tin_dtype_is_unsigned(dtype);
  tn_type type = tn_type_of(dtype), word = width == 64 ? U64 : U32;
  switch (op) {
  case TIN_OP_NEG: return F("($)(0 - ($)$)", type, word, a);
  case TIN_OP_ABS:
    return is_unsigned || dtype == TIN_BOOL ? a : F("($)($ < 0 ? 0 - ($)$ : ($)$)", type, a, word, a, word, a);
  case TIN_OP_ADD:
  case TIN_OP_SUB:
  case TIN_OP_MUL: return F("($)(($)$ $ ($)$)", type, word, a, tn_spellings[op].sign, word, b);
  case TIN_OP_FLOORDIV:
  case TIN_OP_MOD:
    if (is_unsigned) return F("($)($ ? $ $ $ : 0)", type, b, a, op == TIN_OP_MOD ? "%" : "/", b);
    return F("($)$<$>($, $)", type, op == TIN_OP_MOD ? "floor_mod" : "floor_div", width == 64 ? I64 : I32, a, b);
  case TIN_OP_SHL:
  case TIN_OP_SHR:
    if (op == TIN_OP_SHR && !is_unsigned)
      return F("($)($ >> (($)$ < $ ? $ : $))", type, a, word, b, width, b, width - 1);
    return F("($)(($)$ < $ ? ($)$ $ $ : 0)", type, word, b, width, word, a, op == TIN_OP_SHL ? "<<" : ">>", b);
  case TIN_OP_MAX: return F("$ > $ ? $ : $", a, b, a, b);
  case TIN_OP_MIN: return F("$ < $ ? $ : $", a, b, a, b);
  default: return b ? F("$ $ $", a, tn_spellings[op].sign, b) : a; /* rounding leaves integers alone */
  }
}

tn_formula *tn_combine_stored(tn_writer *w, tin_op combine, tin_dtype dtype, tn_formula *old, tn_formula *value) {
  tin_dtype wide = narrow_names[dtype] ? TIN_FLOAT32 : dtype;
  return tn_convert(w, dtype, wide,
                    tn_operate(w, combine, wide, tn_convert(w, wide, dtype, old), tn_convert(w, wide, dtype, value)));
}

/* Indices never wrap, so the compiler may treat them as plain signed numbers; their bounds pick the cheapest form. */
static tn_formula *operate_on_indices(tn_writer *w, const tin_expr *exprs, const tin_expr *expr, tn_formula *a,
                                      tn_formula *b) {
  const tin_expr *left = &exprs[expr->src[0]], *right = &exprs[expr->src[1]];
  bool is_wide =
      tn_held_dtype(expr) == TIN_INT64 || tn_held_dtype(left) == TIN_INT64 || tn_held_dtype(right) == TIN_INT64;
  if (expr->op == TIN_OP_FLOORDIV || expr->op == TIN_OP_MOD) {
    if (left->lo < 0 || right->lo <= 0) return tn_operate(w, expr->op, is_wide ? TIN_INT64 : TIN_INT32, a, b);
    return F("($)$ $ ($)$", is_wide ? U64 : U32, a, expr->op == TIN_OP_MOD ? "%" : "/", is_wide ? U64 : U32, b);
  }
  if (!tn_spellings[expr->op].sign) return tn_operate(w, expr->op, TIN_INDEX, a, b);
  return F("$ $ $", is_wide ? F("(i64)$", a) : a, tn_spellings[expr->op].sign, b);
}

/* 1 / (exp(x) + 1), as in a sigmoid. It is inexact in any case, so a GPU need not round the quotient exactly. */
static bool is_logistic(const tin_expr *exprs, const tin_expr *expr) {
  if (expr->op != TIN_OP_DIV || expr->dtype != TIN_FLOAT32) return false;
  const tin_expr *top = &exprs[expr->src[0]], *bottom = &exprs[expr->src[1]];
  return top->op == TIN_OP_CONST && top->value.f == 1 && bottom->op == TIN_OP_ADD &&
         exprs[bottom->src[0]].op == TIN_OP_EXP && exprs[bottom->src[1]].op == TIN_OP_CONST &&
         exprs[bottom->src[1]].value.f == 1;
}

static bool has_narrow_results(const tin_kernel *kernel) {
  for (int i = 0; i < kernel->n_buffers; i++)
    if (kernel->buffers[i].written && !narrow_names[kernel->buffers[i].dtype]) return false;
  return true;
}

/* In a product's epilogue there is little to hide the work behind, and 16-bit results need few of its digits. */
static tn_formula *logistic(tn_writer *w, const tn_iteration *at, int bottom) {
  const tin_expr *exprs = at->kernel->exprs, *sum = &exprs[bottom];
  tn_formula *exponent = at->values[exprs[sum->src[0]].src[0]];
  if (at->kernel->kind == TIN_KERNEL_CONTRACTION && has_narrow_results(at->kernel) && exponent)
    return F("rough_logistic<f32>($)", exponent);
  return F("near_reciprocal<f32>($)", at->values[bottom]);
}

tn_formula *tn_elementwise_at(tn_writer *w, const tn_iteration *at, const tin_expr *expr) {
  tn_formula *a = at->values[expr->src[0]], *b = expr->src[1] < 0 ? NULL : at->values[expr->src[1]];
  tin_dtype operand = at->kernel->exprs[expr->src[0]].dtype;
  const tin_expr *exprs = at->kernel->exprs, *narrow = &exprs[expr->src[0]];
  if (expr->op == TIN_OP_CAST && expr->dtype == TIN_FLOAT32 && operand == TIN_BFLOAT16 && narrow->op == TIN_OP_CAST &&
      exprs[narrow->src[0]].dtype == TIN_FLOAT32 && at->values[narrow->src[0]])
    return F("round_to_bf16<f32>($)", at->values[narrow->src[0]]);
  if (w->gpu && is_logistic(exprs, expr)) return logistic(w, at, expr->src[1]);
  if (expr->op == TIN_OP_CAST) return tn_convert(w, expr->dtype, operand, a);
  if (expr->op == TIN_OP_BITCAST) return tn_reinterpret(w, expr->dtype, operand, a);
  if (expr->op == TIN_OP_WHERE) return F("$ ? $ : $", a, b, at->values[expr->src[2]]);
  if (expr->dtype == TIN_INDEX && b) return operate_on_indices(w, exprs, expr, a, b);
  return tn_operate(w, expr->op, operand, a, b);
}

tn_formula *tn_sort_key(tn_writer *w, tn_iteration *at) {
  const tin_expr *sort = &at->kernel->exprs[tn_find_op(at->kernel, TIN_OP_ARGSORT)];
  tin_dtype dtype = at->kernel->exprs[sort->src[0]].dtype;
  bool is_wide = tin_dtype_size(dtype) == 8;
  tn_type type = is_wide ? U64 : U32, real = tn_type_of(is_wide ? TIN_FLOAT64 : TIN_FLOAT32);
  tn_formula *x = tn_value_at(w, at, sort->src[0]), *top = F("($)1 << $", type, is_wide ? 63 : 31), *key;
  if (tin_dtype_is_float(dtype)) {
    x = tn_let(w, real, tn_convert(w, real.dtype, dtype, x));
    LET(bits, type, "bits_from<$>($)", real, x);
    /* NaN is the largest, and the two zeros are equal. */
    key = tn_let(w, type, F("$ != $ ? ~($)0 : $ < 0 ? ~$ : $ | $", x, x, type, x, bits, bits, top));
  } else {
    key = tn_let(w, type, F("($)$ ^ $", type, x, tin_dtype_is_unsigned(dtype) ? F("0") : top));
  }
  return sort->value.i ? F("~$", key) : key;
}
