/* Takes a quantized factor apart, from the outside in. */
#include "codegen/quantized.h"

#include <math.h>

#include "ir/evaluate.h"

static bool is_byte(tin_dtype dtype) { return dtype == TIN_INT8 || dtype == TIN_UINT8; }

/* Looks through casts that keep every value of a byte. */
static int unwidened(const tin_kernel *kernel, int expr) {
  for (int under = expr; kernel->exprs[under].op == TIN_OP_CAST;) {
    tin_dtype dtype = kernel->exprs[under].dtype;
    if (dtype == TIN_BOOL || tn_is_narrow_float(dtype) || is_byte(dtype) || tin_dtype_is_unsigned(dtype)) break;
    under = kernel->exprs[under].src[0];
    if (is_byte(kernel->exprs[under].dtype)) return under;
  }
  return expr;
}

static double constant_value(const tin_expr *expr) {
  return tin_dtype_is_float(expr->dtype) ? expr->value.f : (double)expr->value.i;
}

static bool is_zero_point(const tin_kernel *kernel, int expr) {
  const tin_expr *zero = &kernel->exprs[unwidened(kernel, expr)];
  if (zero->op != TIN_OP_CONST) return is_byte(zero->dtype) || zero->dtype == TIN_INT32;
  return fabs(constant_value(zero)) <= 256 && constant_value(zero) == floor(constant_value(zero));
}

/* The operand of `expr` that varies along all the axes that the other does, and more; or -1. */
static int finer_operand(const tin_kernel *kernel, const tin_expr *expr) {
  uint32_t a = kernel->exprs[expr->src[0]].axes, b = kernel->exprs[expr->src[1]].axes;
  return a == b || ((a | b) != a && (a | b) != b) ? -1 : (a | b) == b;
}

static bool read_codes(const tin_kernel *kernel, int expr, tn_quantized *q) {
  const tin_expr *e = &kernel->exprs[expr];
  if (e->op == TIN_OP_CAST && kernel->exprs[e->src[0]].op == TIN_OP_SUB && e->dtype == TIN_FLOAT32)
    e = &kernel->exprs[e->src[0]];
  bool is_exact = e->dtype == TIN_FLOAT32 || e->dtype == TIN_INT16 || e->dtype == TIN_INT32 || e->dtype == TIN_INT64;
  bool has_zero = e->op == TIN_OP_SUB && is_exact && finer_operand(kernel, e) == 0 && is_zero_point(kernel, e->src[1]);
  q->zero = has_zero ? unwidened(kernel, e->src[1]) : -1;
  q->codes = unwidened(kernel, has_zero ? e->src[0] : expr);
  return is_byte(kernel->exprs[q->codes].dtype);
}

static bool read_scaled(const tin_kernel *kernel, int expr, tn_quantized *q) {
  const tin_expr *e = &kernel->exprs[expr];
  int codes = e->op == TIN_OP_MUL && e->dtype == TIN_FLOAT32 ? finer_operand(kernel, e) : -1;
  q->scale = codes < 0 ? -1 : e->src[!codes];
  return read_codes(kernel, codes < 0 ? expr : e->src[codes], q);
}

static bool read_shifted(const tin_kernel *kernel, int expr, tn_quantized *q) {
  if (read_scaled(kernel, expr, q)) return true;
  const tin_expr *e = &kernel->exprs[expr];
  int scaled = (e->op == TIN_OP_ADD || e->op == TIN_OP_SUB) && e->dtype == TIN_FLOAT32 ? finer_operand(kernel, e) : -1;
  q->subtracts_offset = e->op == TIN_OP_SUB;
  if (scaled < 0 || (scaled == 1 && q->subtracts_offset)) return false;
  q->offset = e->src[!scaled];
  return read_scaled(kernel, e->src[scaled], q);
}

static bool is_zero(const tin_expr *expr) { return expr->op == TIN_OP_CONST && constant_value(expr) == 0; }

bool tn_read_quantized(const tin_kernel *kernel, int factor, tn_quantized *q) {
  *q = (tn_quantized){-1, -1, -1, -1, -1};
  for (;;) {
    const tin_expr *e = &kernel->exprs[factor];
    if (tn_is_narrow_float(e->dtype) && !q->rounded_to) q->rounded_to = e->dtype;
    bool masks = e->op == TIN_OP_WHERE && q->predicate < 0 && is_zero(&kernel->exprs[e->src[2]]);
    if (masks) q->predicate = e->src[0];
    bool rounds = e->op == TIN_OP_CAST && tin_dtype_is_float(e->dtype) &&
                  (tn_is_narrow_float(e->dtype) || tn_is_narrow_float(kernel->exprs[e->src[0]].dtype));
    if (!masks && !rounds) break;
    factor = e->src[masks];
  }
  if (!read_shifted(kernel, factor, q)) return false;
  const int terms[] = {q->zero, q->scale, q->offset};
  for (int i = 0; i < TN_COUNT(terms); i++) q->group_axes |= terms[i] < 0 ? 0 : kernel->exprs[terms[i]].axes;
  return true;
}

/* All ones, up to the highest bit of `x`. */
static int64_t ones_to(int64_t x) { return x ? (int64_t)(UINT64_MAX >> __builtin_clzll((uint64_t)x)) : 0; }

static tn_code_range range_within(const tin_kernel *kernel, int expr, int depth) {
  const tin_expr *e = &kernel->exprs[expr];
  if (e->op == TIN_OP_CONST) return (tn_code_range){(int64_t)constant_value(e), (int64_t)constant_value(e)};
  tn_code_range whole = {tn_dtype_lowest(e->dtype).i, tn_dtype_highest(e->dtype).i};
  bool is_bitwise = e->op == TIN_OP_AND || e->op == TIN_OP_OR || e->op == TIN_OP_XOR;
  if (e->dtype != TIN_UINT8 || depth == 0 || !(is_bitwise || e->op == TIN_OP_SHL || e->op == TIN_OP_SHR)) return whole;
  tn_code_range a = range_within(kernel, e->src[0], depth - 1), b = range_within(kernel, e->src[1], depth - 1);
  int64_t hi = e->op == TIN_OP_AND   ? TN_MIN(a.hi, b.hi)
               : e->op == TIN_OP_SHR ? a.hi >> TN_MIN(b.lo, 8)
               : e->op == TIN_OP_SHL ? a.hi << TN_MIN(b.hi, 8)
                                     : ones_to(a.hi | b.hi);
  return (tn_code_range){0, TN_MIN(hi, whole.hi)};
}

tn_code_range tn_range_of_codes(const tin_kernel *kernel, int expr) { return range_within(kernel, expr, 6); }
