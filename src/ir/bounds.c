/* Inclusive bounds of integer values, by interval arithmetic.
 *
 * An upper bound of TN_UNBOUNDED, or a lower one of its negative, stands for no limit and stays so through every op.
 * That makes the bounds of an index that comes from data, which may be any int64, both true and safe to compute with.
 */
#include "ir/internal.h"

static const tn_range anything = {-TN_UNBOUNDED, TN_UNBOUNDED}, either = {0, 1};

static bool has_floor(tn_range range) { return range.lo > -TN_UNBOUNDED; }
static bool has_ceiling(tn_range range) { return range.hi < TN_UNBOUNDED; }

tn_range tn_range_add(tn_range a, tn_range b) {
  return (tn_range){has_floor(a) && has_floor(b) ? tn_clip(a.lo + b.lo) : -TN_UNBOUNDED,
                    has_ceiling(a) && has_ceiling(b) ? tn_clip(a.hi + b.hi) : TN_UNBOUNDED};
}

static tn_range hull(tn_range a, tn_range b) { return (tn_range){TN_MIN(a.lo, b.lo), TN_MAX(a.hi, b.hi)}; }

static tn_range scaled(tn_range range, int64_t factor) {
  return hull(tn_range_at(tn_clip((__int128)range.lo * factor)), tn_range_at(tn_clip((__int128)range.hi * factor)));
}

/* No limit times anything but 0 clips to no limit again. */
tn_range tn_range_mul(tn_range a, tn_range b) { return hull(scaled(a, b.lo), scaled(a, b.hi)); }

static tn_range quotient_range(tn_range a, tn_range b) {
  if (b.lo < 0) {
    int64_t magnitude = TN_MAX(-a.lo, a.hi);
    return (tn_range){-magnitude, magnitude};
  }
  int64_t least = TN_MAX(b.lo, 1), greatest = has_ceiling(b) ? TN_MAX(b.hi, 1) : INT64_MAX;
  tn_range range = {has_floor(a) ? tn_floor_divide(a.lo, a.lo < 0 ? least : greatest) : a.lo,
                    has_ceiling(a) ? tn_floor_divide(a.hi, a.hi < 0 ? greatest : least) : a.hi};
  return b.lo == 0 ? hull(range, tn_range_at(0)) : range;
}

static tn_range remainder_range(tn_range a, tn_range b) {
  tn_range range = {has_floor(b) ? TN_MIN(b.lo + 1, 0) : b.lo, has_ceiling(b) ? TN_MAX(b.hi - 1, 0) : b.hi};
  if (a.lo >= 0 && b.lo >= 0) range.hi = TN_MIN(range.hi, a.hi);
  return range;
}

static tn_range dtype_range(tin_dtype dtype) {
  if (dtype == TIN_UINT64) return anything; /* by its bits */
  return (tn_range){tn_clip(tn_dtype_lowest(dtype).i), tn_clip(tn_dtype_highest(dtype).i)};
}

static tn_range cast_range(const tn_node *x, tin_dtype dtype) {
  tn_range whole = dtype_range(dtype);
  return x->lo >= whole.lo && x->hi <= whole.hi ? tn_range_of(x) : whole;
}

static tn_range comparison_range(tin_op op, tn_range a, tn_range b) {
  bool below = a.hi<b.lo, above = a.lo> b.hi;
  if (op == TIN_OP_LT || op == TIN_OP_LE) return below || above ? tn_range_at(below) : either;
  return below || above ? tn_range_at(op == TIN_OP_NE) : either;
}

static tn_range condition_range(const tn_node *node) {
  if (node->n_src != 2) return either;
  tn_range a = tn_range_of(node->src[0]), b = tn_range_of(node->src[1]);
  if (node->op == TIN_OP_AND) return (tn_range){a.lo & b.lo, a.hi & b.hi};
  if (node->op == TIN_OP_OR) return (tn_range){a.lo | b.lo, a.hi | b.hi};
  return tn_is_comparison(node->op) && node->src[0]->dtype == TIN_INDEX ? comparison_range(node->op, a, b) : either;
}

static tn_range arithmetic_range(tin_op op, tn_range a, tn_range b) {
  switch (op) {
  case TIN_OP_ADD: return tn_range_add(a, b);
  case TIN_OP_SUB: return tn_range_add(a, scaled(b, -1));
  case TIN_OP_MUL: return tn_range_mul(a, b);
  case TIN_OP_FLOORDIV: return quotient_range(a, b);
  case TIN_OP_MOD: return remainder_range(a, b);
  case TIN_OP_MAX: return (tn_range){TN_MAX(a.lo, b.lo), TN_MAX(a.hi, b.hi)};
  case TIN_OP_MIN: return (tn_range){TN_MIN(a.lo, b.lo), TN_MIN(a.hi, b.hi)};
  default: return anything;
  }
}

static tn_range index_range(const tn_node *node) {
  const int64_t *args = node->args;
  switch (node->op) {
  case TIN_OP_VARIABLE: return (tn_range){tn_clip(args[0]), tn_clip(args[1])};
  case TIN_OP_SCALAR: return (tn_range){tn_clip(args[1]), tn_clip(args[2])};
  case TIN_OP_AXIS: return (tn_range){0, tn_clip(TN_MAX(tn_dim_hi(args[1]), 1) - 1)};
  case TIN_OP_WHERE: return hull(tn_range_of(node->src[1]), tn_range_of(node->src[2]));
  default:
    return node->n_src == 2 ? arithmetic_range(node->op, tn_range_of(node->src[0]), tn_range_of(node->src[1]))
                            : anything;
  }
}

static tn_range range_for(const tn_node *node) {
  if (tn_is_float(node->dtype) || !tn_has_values(node->dtype)) return anything;
  if (node->op == TIN_OP_CONST) return tn_range_at(node->args[0]);
  if (node->dtype == TIN_BOOL) return condition_range(node);
  if (node->op == TIN_OP_CAST) return cast_range(node->src[0], node->dtype);
  return node->dtype == TIN_INDEX ? index_range(node) : dtype_range(node->dtype);
}

void tn_infer_bounds(tn_node *node) {
  tn_range range = range_for(node);
  node->lo = range.lo;
  node->hi = range.hi;
}
