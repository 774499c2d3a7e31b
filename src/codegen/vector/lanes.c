/* The spelling of each elementwise op on a vector. An op with no vector form loops over the lanes with the scalar
 * printer's form, so every op works on every dtype. */
#include <math.h>

#include "codegen/vector/point.h"

static const char *const operators[TIN_OP_COUNT] = {
    [TIN_OP_ADD] = "+", [TIN_OP_SUB] = "-", [TIN_OP_MUL] = "*", [TIN_OP_DIV] = "/",
    [TIN_OP_AND] = "&", [TIN_OP_OR] = "|",  [TIN_OP_XOR] = "^",
};

/* Ops that are helpers of the library, for every type and for float32 alone. */
static const char *const helpers[TIN_OP_COUNT] = {
    [TIN_OP_LT] = "lt",       [TIN_OP_LE] = "le",       [TIN_OP_EQ] = "eq",       [TIN_OP_NE] = "ne",
    [TIN_OP_MAX] = "max",     [TIN_OP_MIN] = "min",     [TIN_OP_ABS] = "abs",     [TIN_OP_SQRT] = "sqrt",
    [TIN_OP_FLOOR] = "floor", [TIN_OP_TRUNC] = "trunc", [TIN_OP_ROUND] = "round",
};
static const char *const float32_helpers[TIN_OP_COUNT] = {
    [TIN_OP_EXP] = "exp",   [TIN_OP_EXP2] = "exp2",   [TIN_OP_EXPM1] = "expm1", [TIN_OP_LOG] = "log",
    [TIN_OP_LOG2] = "log2", [TIN_OP_LOG1P] = "log1p", [TIN_OP_SIN] = "sin",     [TIN_OP_COS] = "cos",
    [TIN_OP_TANH] = "tanh", [TIN_OP_ERF] = "erf",     [TIN_OP_POW] = "pow",     [TIN_OP_ATAN2] = "atan2",
};

static bool is_comparison(tin_op op) { return op >= TIN_OP_LT && op <= TIN_OP_NE; }
static bool is_narrow_float(tin_dtype dtype) { return tin_dtype_is_float(dtype) && tin_dtype_size(dtype) < 4; }

const char *tn_lanes_type(const tn_point *point, tin_dtype dtype) {
  if (point->axis < 0) return tn_type_name(dtype);
  const char *element = dtype == TIN_BOOL ? "mask" : tin_dtype_size(dtype) < 4 ? "i32" : tn_type_name(dtype);
  return tn_format(point->printer, "%sx%d", element, point->lanes);
}

tin_dtype tn_lanes_dtype(const tin_expr *expr) {
  if (expr->dtype != TIN_INDEX) return expr->dtype;
  return expr->lo > INT32_MIN && expr->hi <= INT32_MAX ? TIN_INT32 : TIN_INT64;
}

const char *tn_lanes_splat(const tn_point *point, tin_dtype dtype, const char *scalar) {
  return point->axis < 0 ? scalar : tn_format(point->printer, "splat_%s(%s)", tn_lanes_type(point, dtype), scalar);
}

const char *tn_lanes_select(const tn_point *point, tin_dtype dtype, const char *mask, const char *yes, const char *no) {
  if (point->axis < 0) return tn_format(point->printer, "(%s ? %s : %s)", mask, yes, no);
  if (dtype == TIN_BOOL) return tn_format(point->printer, "((%s & %s) | (~%s & %s))", mask, yes, mask, no);
  return tn_format(point->printer, "select_%s(%s, %s, %s)", tn_lanes_type(point, dtype), mask, yes, no);
}

/* Brings the lanes of a narrow type back into its range. */
static const char *wrap(const tn_point *point, tin_dtype dtype, const char *x) {
  int spare = 32 - 8 * tin_dtype_size(dtype), lanes = point->lanes;
  if (spare <= 0) return x;
  if (dtype != TIN_INT8 && dtype != TIN_INT16) return tn_format(point->printer, "(%s & %u)", x, UINT32_MAX >> spare);
  return tn_format(point->printer, "((i32x%d)((u32x%d)%s << %d) >> %d)", lanes, lanes, x, spare, spare);
}

static const char *lane_of(const tn_point *point, tin_dtype dtype, const char *x) {
  return x ? tn_format(point->printer, "((%s)%s[lane])", tn_type_name(dtype), x) : NULL;
}

static const char *loop_over_lanes(const tn_point *point, tin_dtype dtype, const char *value) {
  const char *name = tn_format(point->printer, "v%d", point->printer->n_variables++);
  tn_line(point->printer, "%s %s;", tn_lanes_type(point, dtype), name);
  tn_line(point->printer, "for (int lane = 0; lane < %d; lane++) %s[lane] = %s;", point->lanes, name, value);
  return name;
}

const char *tn_lanes_cast(const tn_point *point, tin_dtype to, tin_dtype from, const char *x) {
  tn_printer *printer = point->printer;
  if (point->axis < 0 || to == from) return tn_cast_text(printer, to, from, x);
  if (from == TIN_BOOL)
    return tn_lanes_select(point, to, x, tn_lanes_splat(point, to, "1"), tn_lanes_splat(point, to, "0"));
  if (to == TIN_BOOL) return tn_lanes_apply(point, TIN_OP_NE, from, x, tn_lanes_splat(point, from, "0"));
  if (to == TIN_FLOAT32 && (from == TIN_FLOAT16 || from == TIN_BFLOAT16))
    return tn_format(printer, "from_%s_f32x%d(%s)", from == TIN_FLOAT16 ? "f16" : "bf16", point->lanes, x);
  if (from == TIN_FLOAT32 && (to == TIN_FLOAT16 || to == TIN_BFLOAT16))
    return tn_format(printer, "to_%s_f32x%d(%s)", to == TIN_FLOAT16 ? "f16" : "bf16", point->lanes, x);

  bool truncates = tin_dtype_is_float(from) && !tin_dtype_is_float(to);
  if (is_narrow_float(from) || is_narrow_float(to) || (truncates && tin_dtype_size(to) == 8))
    return loop_over_lanes(point, to, tn_cast_text(printer, to, from, lane_of(point, from, x)));
  if (truncates) x = tn_format(printer, "integers_from_%s(%s)", tn_lanes_type(point, from), x);
  return wrap(point, to, tn_format(printer, "__builtin_convertvector(%s, %s)", x, tn_lanes_type(point, to)));
}

bool tn_lanes_are_looped(tin_op op, tin_dtype dtype) {
  if (float32_helpers[op]) return dtype != TIN_FLOAT32;
  return op == TIN_OP_FLOORDIV || op == TIN_OP_MOD || op == TIN_OP_FMOD;
}

static const char *apply_to_masks(const tn_point *point, tin_op op, const char *a, const char *b) {
  switch (op) {
  case TIN_OP_AND:
  case TIN_OP_MUL:
  case TIN_OP_MIN: return tn_format(point->printer, "(%s & %s)", a, b);
  case TIN_OP_XOR:
  case TIN_OP_NE: return tn_format(point->printer, "(%s ^ %s)", a, b);
  case TIN_OP_EQ: return tn_format(point->printer, "(~(%s ^ %s))", a, b);
  case TIN_OP_LT: return tn_format(point->printer, "(~%s & %s)", a, b);
  case TIN_OP_LE: return tn_format(point->printer, "(~%s | %s)", a, b);
  default: return b ? tn_format(point->printer, "(%s | %s)", a, b) : a;
  }
}

/* A count out of range shifts every bit out, which C leaves undefined. */
static const char *shift(const tn_point *point, tin_op op, tin_dtype dtype, const char *a, const char *b) {
  tn_printer *printer = point->printer;
  int width = 8 * tin_dtype_size(dtype);
  tin_dtype word = width == 64 ? TIN_UINT64 : TIN_UINT32;
  const char *type = tn_lanes_type(point, dtype), *words = tn_lanes_type(point, word);
  const char *limit = tn_lanes_splat(point, word, tn_format(printer, "%d", width - 1));
  const char *count = tn_format(printer, "lesser_%s((%s)%s, %s)", words, words, b, limit);
  if (op == TIN_OP_SHR && !tin_dtype_is_unsigned(dtype)) return tn_format(printer, "(%s >> (%s)%s)", a, type, count);
  const char *moved = tn_format(printer, "(%s)((%s)%s %s %s)", type, words, a, op == TIN_OP_SHL ? "<<" : ">>", count);
  const char *fits = tn_format(printer, "le_%s((%s)%s, %s)", words, words, b, limit);
  return wrap(point, dtype, tn_lanes_select(point, dtype, fits, moved, tn_lanes_splat(point, dtype, "0")));
}

/* Signed lanes may not overflow either, so arithmetic is done on unsigned ones. */
static const char *integer_arithmetic(const tn_point *point, const char *sign, tin_dtype dtype, const char *a,
                                      const char *b) {
  const char *words = tn_lanes_type(point, tin_dtype_size(dtype) == 8 ? TIN_UINT64 : TIN_UINT32);
  const char *type = tn_lanes_type(point, dtype);
  return wrap(point, dtype, tn_format(point->printer, "((%s)((%s)%s %s (%s)%s))", type, words, a, sign, words, b));
}

const char *tn_lanes_apply(const tn_point *point, tin_op op, tin_dtype dtype, const char *a, const char *b) {
  tn_printer *printer = point->printer;
  if (point->axis < 0) return tn_apply_text(printer, op, dtype, a, b);
  if (dtype == TIN_BOOL) return apply_to_masks(point, op, a, b);
  if (tn_lanes_are_looped(op, dtype))
    return loop_over_lanes(point, dtype,
                           tn_apply_text(printer, op, dtype, lane_of(point, dtype, a), lane_of(point, dtype, b)));
  if (op == TIN_OP_SHL || op == TIN_OP_SHR) return shift(point, op, dtype, a, b);

  if (!tin_dtype_is_float(dtype)) {
    if (op == TIN_OP_NEG) return integer_arithmetic(point, "-", dtype, tn_lanes_splat(point, dtype, "0"), a);
    if (op >= TIN_OP_ADD && op <= TIN_OP_MUL) return integer_arithmetic(point, operators[op], dtype, a, b);
    if (op == TIN_OP_ABS) return wrap(point, dtype, tn_format(printer, "abs_%s(%s)", tn_lanes_type(point, dtype), a));
    if (!b) return a; /* rounding leaves integers alone */
  }
  if (op == TIN_OP_NEG) return tn_format(printer, "(-%s)", a);
  if (operators[op]) return tn_format(printer, "(%s %s %s)", a, operators[op], b);
  const char *helper = helpers[op] ? helpers[op] : float32_helpers[op];
  return tn_format(printer, "%s_%s(%s%s%s)", helper, tn_lanes_type(point, dtype), a, b ? ", " : "", b ? b : "");
}

static const char *bitcast(const tn_point *point, tin_dtype to, tin_dtype from, const char *x) {
  if (from == TIN_BOOL) return tn_lanes_cast(point, TIN_UINT8, from, x);
  if (to == TIN_BOOL) return tn_lanes_cast(point, to, TIN_UINT8, x);
  return wrap(point, to, tn_format(point->printer, "((%s)%s)", tn_lanes_type(point, to), x));
}

static bool is_power_of_two(int64_t value) { return value > 0 && (value & (value - 1)) == 0; }

/* Shorter forms of an op whose second operand is a constant. NULL if there is none. */
static const char *with_constant(const tn_point *point, tin_op op, tin_dtype dtype, const tin_expr *left, const char *a,
                                 tin_scalar constant, const char *b) {
  tn_printer *printer = point->printer;
  const char *type = tn_lanes_type(point, dtype);
  if (tin_dtype_is_float(dtype)) {
    if ((op != TIN_OP_MAX && op != TIN_OP_MIN) || isnan(constant.f)) return NULL;
    return tn_format(printer, "%s_%s(%s, %s)", op == TIN_OP_MAX ? "greater" : "lesser", type, b, a);
  }
  int64_t value = constant.i;
  if ((op == TIN_OP_SHL || op == TIN_OP_SHR) && value >= 0 && value < 8 * tin_dtype_size(dtype))
    return op == TIN_OP_SHL ? integer_arithmetic(point, "<<", dtype, a, b)
                            : tn_format(printer, "(%s >> %d)", a, (int)value);
  if ((op != TIN_OP_FLOORDIV && op != TIN_OP_MOD) || value <= 0) return NULL;
  if (is_power_of_two(value) && op == TIN_OP_MOD) return tn_format(printer, "(%s & (%s - 1))", a, b);
  if (is_power_of_two(value)) return tn_format(printer, "(%s >> %d)", a, __builtin_ctzll((uint64_t)value));
  if (left->dtype == TIN_INDEX ? left->lo < 0 : !tin_dtype_is_unsigned(dtype)) return NULL;
  return integer_arithmetic(point, op == TIN_OP_MOD ? "%" : "/", dtype, a, b);
}

/* The dtype in which an op is done. INDEX operands may differ in width, from each other and from the result. */
static tin_dtype working_dtype(const tin_expr *exprs, const tin_expr *expr) {
  const tin_expr *first = &exprs[expr->src[expr->op == TIN_OP_WHERE]];
  if (first->dtype != TIN_INDEX) return first->dtype;
  bool is_wide = expr->dtype == TIN_INDEX && tn_lanes_dtype(expr) == TIN_INT64;
  for (int s = 0; s < 3; s++) is_wide |= expr->src[s] >= 0 && tn_lanes_dtype(&exprs[expr->src[s]]) == TIN_INT64;
  return is_wide ? TIN_INT64 : TIN_INT32;
}

const char *tn_lanes_elementwise(const tn_point *point, const tin_expr *expr, const char *const *operands) {
  const tin_expr *exprs = point->printer->kernel->exprs, *left = &exprs[expr->src[0]];
  tin_dtype result = tn_lanes_dtype(expr);
  if (expr->op == TIN_OP_CAST) return tn_lanes_cast(point, result, tn_lanes_dtype(left), operands[0]);
  if (expr->op == TIN_OP_BITCAST) return bitcast(point, result, left->dtype, operands[0]);

  tin_dtype dtype = working_dtype(exprs, expr);
  const char *x[3] = {operands[0], operands[1], operands[2]};
  for (int s = 0; s < 3; s++)
    if (x[s] && exprs[expr->src[s]].dtype == TIN_INDEX && tn_lanes_dtype(&exprs[expr->src[s]]) != dtype)
      x[s] = tn_let(point->printer, tn_lanes_type(point, dtype), "%s", tn_lanes_cast(point, dtype, TIN_INT32, x[s]));

  const char *value = NULL;
  if (expr->op == TIN_OP_WHERE)
    value = tn_lanes_select(point, dtype, x[0], x[1], x[2]);
  else if (x[1] && exprs[expr->src[1]].op == TIN_OP_CONST && dtype != TIN_BOOL)
    value = with_constant(point, expr->op, dtype, left, x[0], exprs[expr->src[1]].value, x[1]);
  if (!value) value = tn_lanes_apply(point, expr->op, dtype, x[0], x[1]);
  return is_comparison(expr->op) ? value : tn_lanes_cast(point, result, dtype, value);
}

const char *tn_lanes_reduce(const tn_point *point, tin_op combine, tin_dtype dtype, const char *x) {
  tn_printer *printer = point->printer;
  if (point->axis < 0) return x;
  const char *type = tn_lanes_type(point, dtype);
  if (dtype == TIN_BOOL) {
    if (combine == TIN_OP_NONE) return tn_let(printer, "u8", "lane_%s(%s, 0)", type, x);
    return tn_let(printer, "u8", combine == TIN_OP_AND ? "!any_%s(~%s)" : "any_%s(%s)", type, x);
  }
  for (int distance = point->lanes / 2; combine != TIN_OP_NONE && distance > 0; distance /= 2) {
    const char *others = tn_format(printer, "swap_%d_%s(%s)", distance, type, x);
    x = tn_let(printer, type, "%s", tn_lanes_apply(point, combine, dtype, x, others));
  }
  return tn_let(printer, tn_type_name(dtype), "%s[0]", x);
}
