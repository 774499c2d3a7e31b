/* The gradient of each primitive. `g` is the gradient of the result `y`, and has its shape and dtype. Where a function
 * has a corner, the choice is PyTorch's. */
#include "ir/evaluate.h"
#include "tensor/build.h"
#include "tensor/tensor.h"
#include "transform/gradient.h"

tn_node tn_no_flow;

static tn_node *number(const tn_node *like, double value) { return like ? tn_const_float(like->dtype, value) : NULL; }
static tn_node *add(tn_node *a, tn_node *b) { return tn_binary(TIN_OP_ADD, a, b); }
static tn_node *sub(tn_node *a, tn_node *b) { return tn_binary(TIN_OP_SUB, a, b); }
static tn_node *mul(tn_node *a, tn_node *b) { return tn_binary(TIN_OP_MUL, a, b); }
static tn_node *divide(tn_node *a, tn_node *b) { return tn_binary(TIN_OP_DIV, a, b); }
static tn_node *negated(tn_node *x) { return tn_unary(TIN_OP_NEG, x); }
static tn_node *scaled(tn_node *x, double factor) { return mul(x, number(x, factor)); }
static tn_node *less(tn_node *a, tn_node *b) { return tn_binary(TIN_OP_LT, a, b); }
static tn_node *equal(tn_node *a, tn_node *b) { return tn_binary(TIN_OP_EQ, a, b); }
static tn_node *both(tn_node *a, tn_node *b) { return tn_binary(TIN_OP_AND, a, b); }
static tn_node *is_zero(tn_node *x) { return equal(x, number(x, 0)); }
static tn_node *only_where(tn_node *condition, tn_node *x) { return tn_where(condition, x, number(x, 0)); }
static tn_node *except_where(tn_node *condition, tn_node *x) { return tn_where(condition, number(x, 0), x); }
static tn_node *without_zeros(tn_node *x) { return tn_where(is_zero(x), number(x, 1), x); }

/* Whether `x` is the extreme `y`, which is NaN if any element is. */
static tn_node *attains(tn_node *x, tn_node *y) {
  return tn_binary(TIN_OP_OR, equal(x, y), tn_binary(TIN_OP_NE, x, x));
}

/* Counts must not round, so narrow floats count in float32. */
static tin_dtype counting_dtype(const tn_node *x) { return tn_is_narrow_float(x->dtype) ? TIN_FLOAT32 : x->dtype; }

static tn_node *shared_among(tn_node *g, tn_node *count) {
  return g && count ? tn_cast(divide(tn_cast(g, count->dtype), count), g->dtype) : NULL;
}

static tn_node *unary_gradient(const tn_node *node, tn_node *x, tn_node *y, tn_node *g) {
  tn_node *zero = number(g, 0), *one = number(g, 1);
  switch (node->op) {
  case TIN_OP_CAST: return tn_cast(g, x->dtype);
  case TIN_OP_REAL: return tn_binary(TIN_OP_COMPLEX, g, zero);
  case TIN_OP_IMAG: return tn_binary(TIN_OP_COMPLEX, zero, g);
  case TIN_OP_NEG: return negated(g);
  case TIN_OP_ABS: return tn_where(less(zero, x), g, only_where(less(x, zero), negated(g)));
  case TIN_OP_SQRT: return divide(g, scaled(y, 2));
  case TIN_OP_EXP: return mul(g, y);
  case TIN_OP_EXP2: return mul(g, scaled(y, M_LN2));
  case TIN_OP_EXPM1: return mul(g, add(y, one));
  case TIN_OP_LOG: return divide(g, x);
  case TIN_OP_LOG2: return divide(g, scaled(x, M_LN2));
  case TIN_OP_LOG1P: return divide(g, add(x, one));
  case TIN_OP_SIN: return mul(g, tn_unary(TIN_OP_COS, x));
  case TIN_OP_COS: return mul(g, negated(tn_unary(TIN_OP_SIN, x)));
  case TIN_OP_TANH: return mul(g, sub(one, mul(y, y)));
  case TIN_OP_ERF: return mul(g, scaled(tn_unary(TIN_OP_EXP, negated(mul(x, x))), M_2_SQRTPI));
  case TIN_OP_RELU: return except_where(tn_binary(TIN_OP_LE, y, zero), g);
  case TIN_OP_SIGMOID: return mul(g, mul(y, sub(one, y)));
  default: return TN_NO_FLOW; /* BITCAST, and the roundings, which are flat */
  }
}

static tn_node *pow_gradient(int i, tn_node *base, tn_node *exponent, tn_node *y, tn_node *g) {
  if (i == 0) {
    tn_node *slope = mul(exponent, tn_binary(TIN_OP_POW, base, sub(exponent, number(g, 1))));
    return mul(g, except_where(is_zero(exponent), slope));
  }
  tn_node *flat = both(is_zero(base), tn_binary(TIN_OP_LE, number(g, 0), exponent));
  return mul(g, except_where(flat, mul(y, tn_unary(TIN_OP_LOG, base))));
}

static tn_node *binary_gradient(const tn_node *node, int i, tn_node *y, tn_node *g) {
  tn_node *a = node->src[0], *b = node->src[1], *own = node->src[i], *other = node->src[1 - i];
  switch (node->op) {
  case TIN_OP_COMPLEX: return tn_unary(i == 0 ? TIN_OP_REAL : TIN_OP_IMAG, g);
  case TIN_OP_ADD: return g;
  case TIN_OP_SUB: return i == 0 ? g : negated(g);
  case TIN_OP_MUL: return mul(g, other);
  case TIN_OP_DIV: return i == 0 ? divide(g, b) : mul(negated(g), divide(y, b));
  case TIN_OP_FMOD: return i == 0 ? g : mul(negated(g), tn_unary(TIN_OP_TRUNC, divide(a, b)));
  case TIN_OP_POW: return pow_gradient(i, a, b, y, g);
  case TIN_OP_ATAN2: return mul(g, divide(i == 0 ? b : negated(a), without_zeros(add(mul(a, a), mul(b, b)))));
  case TIN_OP_MAX: return tn_where(equal(a, b), scaled(g, 0.5), except_where(less(own, other), g));
  case TIN_OP_MIN: return tn_where(equal(a, b), scaled(g, 0.5), except_where(less(other, own), g));
  default: return TN_NO_FLOW;
  }
}

tn_node *tn_logistic_gradient(const tn_node *power, tn_node *y, tn_node *g) {
  tn_node *u = power->op == TIN_OP_EXP2 ? scaled(power->src[0], M_LN2) : power->src[0];
  tn_node *slope = mul(tn_unary(TIN_OP_SIGMOID, u), y ? negated(y) : tn_unary(TIN_OP_SIGMOID, negated(u)));
  return mul(g, power->op == TIN_OP_EXP2 ? scaled(slope, M_LN2) : slope);
}

/* A sum of products that were widened first stays wide until it is done. */
static tn_node *summed_to(tn_node *g, const tn_node *x) {
  if (!g || g == TN_NO_FLOW || tn_has_shape(g, x->shape, x->rank)) return g;
  bool was_narrowed = g->op == TIN_OP_CAST && tn_is_narrow_float(g->dtype) && g->src[0]->dtype == TIN_FLOAT32;
  return tn_cast(tn_summed_to(was_narrowed ? g->src[0] : g, x->shape, x->rank), g->dtype);
}

static tn_node *elementwise_gradient(tn_node *node, int i, tn_node *y, tn_node *g) {
  tn_node *x = node->src[i];
  if (node->op == TIN_OP_WHERE)
    return summed_to(i == 1 ? only_where(node->src[0], g) : except_where(node->src[0], g), x);
  return node->n_src == 1 ? unary_gradient(node, x, y, g) : summed_to(binary_gradient(node, i, y, g), x);
}

static tn_node *strided_gradient(const tn_node *node, tn_node *g) {
  const tn_node *x = node->src[0];
  tin_dim count = tn_dim_product(node->shape, node->rank);
  tn_node *positions = tn_iota_along(x->shape, 1, 0, tn_position_dtype(x->shape[0]));
  tn_node *index = tn_reshaped(tn_apply(TIN_OP_STRIDED, positions, node->args, node->n_args), &count, 1);
  return tn_scattered(tn_filled_like(x, 0), index, tn_reshaped(g, &count, 1), 0, TIN_OP_ADD);
}

static tn_node *movement_gradient(const tn_node *node, tn_node *g) {
  const tn_node *x = node->src[0];
  const int64_t *args = node->args;
  int64_t inverse[2 * TIN_MAX_RANK];
  switch (node->op) {
  case TIN_OP_RESHAPE: return tn_reshaped(g, x->shape, x->rank);
  case TIN_OP_EXPAND: return summed_to(g, x);
  case TIN_OP_FLIP: return tn_apply(TIN_OP_FLIP, g, args, 1);
  case TIN_OP_WINDOW: return tn_apply(TIN_OP_FOLD, g, TIN_INTS(args[0], x->shape[args[0]], args[2], args[3]));
  case TIN_OP_STRIDED: return strided_gradient(node, g);
  case TIN_OP_PERMUTE:
    for (int axis = 0; axis < x->rank; axis++) inverse[args[axis]] = axis;
    return tn_apply(TIN_OP_PERMUTE, g, inverse, x->rank);
  default: /* SHRINK and PAD undo each other */
    for (int axis = 0; axis < x->rank; axis++) {
      tin_dim start = inverse[2 * axis] = args[2 * axis], size = x->shape[axis];
      inverse[2 * axis + 1] = node->op == TIN_OP_PAD ? size : tn_dim_sub(size, tn_dim_add(start, args[2 * axis + 1]));
    }
    return tn_apply(node->op == TIN_OP_PAD ? TIN_OP_SHRINK : TIN_OP_PAD, g, inverse, 2 * x->rank);
  }
}

/* What a group of factors has in common, spread back over its members. */
typedef struct factors {
  tn_node *product;  /* of those that are not zero */
  tn_node *zeros;    /* how many are zero */
  tn_node *zero_sum; /* the sum of those, which is 0 but has a gradient of its own */
} factors;

static tn_node *zero_count(tn_node *x) { return tn_cast(is_zero(x), TIN_INT32); }

/* For each element of `x`, the product of the others in its group, with no division by zero. */
static tn_node *product_of_others(tn_node *x, factors group) {
  tn_node *other_zeros = sub(group.zeros, zero_count(x));
  tn_node *lone_zero =
      only_where(equal(other_zeros, number(other_zeros, 1)), sub(group.zero_sum, only_where(is_zero(x), x)));
  return mul(divide(group.product, without_zeros(x)), tn_where(is_zero(other_zeros), number(x, 1), lone_zero));
}

static tn_node *reduce_gradient(const tn_node *node, tn_node *y, tn_node *g) {
  tn_node *x = node->src[0];
  uint32_t mask = (uint32_t)node->args[1];
  if (node->args[0] == TIN_OP_ADD) return tn_expanded(g, x->shape, x->rank);
  if (node->args[0] == TIN_OP_MUL) {
    factors group = {tn_expanded(tn_reduced(without_zeros(x), TIN_OP_MUL, mask), x->shape, x->rank),
                     tn_expanded(tn_reduced(zero_count(x), TIN_OP_ADD, mask), x->shape, x->rank),
                     tn_expanded(tn_reduced(only_where(is_zero(x), x), TIN_OP_ADD, mask), x->shape, x->rank)};
    return mul(tn_expanded(g, x->shape, x->rank), product_of_others(x, group));
  }
  tn_node *ties = attains(x, tn_expanded(y, x->shape, x->rank));
  tn_node *share = shared_among(g, tn_reduced(tn_cast(ties, counting_dtype(x)), TIN_OP_ADD, mask));
  return only_where(ties, tn_expanded(share, x->shape, x->rank));
}

static tn_node *scanned(tn_node *x, int axis, tin_op combine) {
  return tn_apply(TIN_OP_SCAN, x, TIN_INTS(axis, combine));
}

static tn_node *sum_from_the_end(tn_node *x, int axis) {
  tn_node *flipped = tn_apply(TIN_OP_FLIP, x, TIN_INTS(1 << axis));
  return tn_apply(TIN_OP_FLIP, scanned(flipped, axis, TIN_OP_ADD), TIN_INTS(1 << axis));
}

/* Each product is that of its nonzero factors times its zeros, and an element's gradient leaves the element out.
 * Products with more than two zeros are flat up to the second derivative, so only the first two zeros are kept as
 * factors. */
static tn_node *running_product_gradient(tn_node *x, int axis, tn_node *g) {
  tn_node *zeros = scanned(zero_count(x), axis, TIN_OP_ADD);
  tn_node *is_first = both(is_zero(x), equal(zeros, number(zeros, 1)));
  tn_node *is_second = both(is_zero(x), equal(zeros, number(zeros, 2)));
  tn_node *product = scanned(without_zeros(x), axis, TIN_OP_MUL), *weighted = mul(g, product);
  tn_node *first = tn_where(is_zero(zeros), number(x, 1), scanned(only_where(is_first, x), axis, TIN_OP_ADD));
  tn_node *second =
      tn_where(less(zeros, number(zeros, 2)), number(x, 1), scanned(only_where(is_second, x), axis, TIN_OP_ADD));
  weighted = only_where(less(zeros, number(zeros, 3)), weighted);

  tn_node *of_nonzero = divide(sum_from_the_end(mul(weighted, mul(first, second)), axis), without_zeros(x));
  tn_node *of_first = sum_from_the_end(mul(weighted, second), axis);
  tn_node *of_second = sum_from_the_end(mul(weighted, first), axis);
  return tn_where(is_first, of_first, tn_where(is_second, of_second, of_nonzero));
}

static tn_node *scan_gradient(const tn_node *node, tn_node *y, tn_node *g) {
  tn_node *x = node->src[0];
  int axis = (int)node->args[0];
  if (node->args[1] == TIN_OP_ADD) return sum_from_the_end(g, axis);
  if (node->args[1] == TIN_OP_MUL) return running_product_gradient(x, axis, g);
  tn_node *positions = tn_iota_along(x->shape, x->rank, axis, tn_position_dtype(x->shape[axis]));
  tn_node *source = scanned(only_where(attains(x, y), positions), axis, TIN_OP_MAX);
  return tn_scattered(tn_filled_like(x, 0), source, g, axis, TIN_OP_ADD);
}

/* Of several writes to one place, only the last has an effect. */
static tn_node *overwrite_gradient(const tn_node *node, int i, tn_node *g) {
  tn_node *index = node->src[1], *values = node->src[2];
  int axis = (int)node->args[0];
  if (i == 0) return tn_scattered(g, index, tn_filled_like(values, 0), axis, TIN_OP_NONE);
  tin_dtype dtype = tn_position_dtype(values->shape[axis]);
  tn_node *turns = tn_iota_along(values->shape, values->rank, axis, dtype);
  tn_node *no_turn = tn_expanded(tn_const_int(dtype, -1), node->shape, node->rank);
  tn_node *last_turn = tn_gathered(tn_scattered(no_turn, index, turns, axis, TIN_OP_NONE), index, axis);
  return only_where(equal(last_turn, turns), tn_gathered(g, index, axis));
}

/* With one position in each row, as for a label, a comparison serves. That joins the kernels around it, where a scatter
 * would fill a buffer first. */
static tn_node *gather_gradient(const tn_node *node, tn_node *g) {
  tn_node *x = node->src[0], *index = node->src[1];
  int axis = (int)node->args[0];
  bool picks_one = !tn_has_symbolic_size(x) && x->shape[axis] <= INT32_MAX;
  for (int i = 0; i < x->rank; i++) picks_one &= index->shape[i] == (i == axis ? 1 : x->shape[i]);
  if (!picks_one) return tn_scattered(tn_filled_like(x, 0), index, g, axis, TIN_OP_ADD);

  tn_node *wide = tn_cast(index, TIN_INT64), *narrow = tn_cast(wide, TIN_INT32);
  narrow = tn_where(equal(tn_cast(narrow, TIN_INT64), wide), narrow, tn_const_int(TIN_INT32, -1));
  tn_node *is_picked = equal(tn_iota_along(x->shape, x->rank, axis, TIN_INT32), tn_expanded(narrow, x->shape, x->rank));
  return only_where(is_picked, tn_expanded(g, x->shape, x->rank));
}

static tn_node *scatter_gradient(const tn_node *node, int i, tn_node *y, tn_node *g) {
  tn_node *base = node->src[0], *index = node->src[1], *values = node->src[2];
  int axis = (int)node->args[0];
  tin_op combine = (tin_op)node->args[1];
  if (combine == TIN_OP_NONE) return overwrite_gradient(node, i, g);
  if (combine == TIN_OP_ADD) return i == 0 ? g : tn_gathered(g, index, axis);
  if (combine == TIN_OP_MUL) {
    factors group = {
        tn_scattered(without_zeros(base), index, without_zeros(values), axis, TIN_OP_MUL),
        tn_scattered(zero_count(base), index, zero_count(values), axis, TIN_OP_ADD),
        tn_scattered(only_where(is_zero(base), base), index, only_where(is_zero(values), values), axis, TIN_OP_ADD)};
    if (i == 0) return mul(g, product_of_others(base, group));
    group = (factors){tn_gathered(group.product, index, axis), tn_gathered(group.zeros, index, axis),
                      tn_gathered(group.zero_sum, index, axis)};
    return mul(tn_gathered(g, index, axis), product_of_others(values, group));
  }
  tn_node *base_ties = attains(base, y), *value_ties = attains(values, tn_gathered(y, index, axis));
  tin_dtype dtype = counting_dtype(base);
  tn_node *share =
      shared_among(g, tn_scattered(tn_cast(base_ties, dtype), index, tn_cast(value_ties, dtype), axis, TIN_OP_ADD));
  return i == 0 ? only_where(base_ties, share) : only_where(value_ties, tn_gathered(share, index, axis));
}

tn_node *tn_stored_gradient(tn_node *after, tn_node *g) {
  const tn_node *store = after->src[1];
  return summed_to(tn_view_over(store->src[0], g, true), store->src[1]);
}

/* What a write replaces has no effect afterwards. */
static tn_node *overwritten_gradient(const tn_node *after, tn_node *g) {
  tn_node *view = after->src[1]->src[0];
  if (tn_view_is_whole(view)) return TN_NO_FLOW;
  tn_node *copy = tn_unary(TIN_OP_CONTIGUOUS, tn_placed(g, after->placement));
  return tn_stored(copy, tn_view_over(view, copy, true), number(g, 0));
}

tn_node *tn_operand_gradient(tn_node *node, int i, tn_node *y, tn_node *g) {
  tn_node *x = node->src[i];
  const int64_t *args = node->args;
  if (tn_is_elementwise(node->op)) return elementwise_gradient(node, i, y, g);
  if (tn_is_movement(node->op)) return movement_gradient(node, g);
  switch (node->op) {
  case TIN_OP_REDUCE: return reduce_gradient(node, y, g);
  case TIN_OP_SCAN: return scan_gradient(node, y, g);
  case TIN_OP_SCATTER: return scatter_gradient(node, i, y, g);
  case TIN_OP_GATHER: return gather_gradient(node, g);
  case TIN_OP_FOLD: return tn_apply(TIN_OP_WINDOW, g, TIN_INTS(args[0], x->shape[x->rank - 1], args[2], args[3]));
  case TIN_OP_CHECK: return i == 0 ? g : TN_NO_FLOW;
  case TIN_OP_CONTIGUOUS: return g;
  case TIN_OP_CONTIGUOUS_BACKWARD: return x->placement ? tn_unary(TIN_OP_CONTIGUOUS, tn_placed(g, x->placement)) : g;
  case TIN_OP_COPY: return tn_placed(g, x->placement);
  case TIN_OP_AFTER: return overwritten_gradient(node, g);
  default: return TN_NO_FLOW;
  }
}
