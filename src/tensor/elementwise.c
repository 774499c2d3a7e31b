/* The elementwise primitives: promotion, broadcasting, and arithmetic on numbers that are known already. */
#include "ir/evaluate.h"
#include "tensor/build.h"
#include "tensor/equal_sizes.h"
#include "tensor/storage.h"
#include "tinsmith/complex_numbers.h"
#include "tinsmith/movement.h"

static const tn_version *latest(const tin_tensor *x) { return tn_version_of(x->storage->node); }

/* Finds the value of `x` as `dtype`, if `x` is one known number. */
static bool known_value(const tin_tensor *x, tin_dtype dtype, tin_scalar *value) {
  if (x->rank > 0 || tn_is_complex(dtype) || !tn_is_constant(latest(x))) return false;
  *value = tn_evaluate_cast(dtype, x->dtype, latest(x)->value);
  return true;
}

/* A float keeps the expression that made it, for gradients. */
static tin_tensor *known_number(tn_node *expression, tin_scalar value) {
  if (expression && !tn_is_float(expression->dtype)) expression = tn_const(expression->dtype, value);
  return tn_tensor_over(tn_version_number(expression, value));
}

/* Converts the operands to `dtype` (the condition of WHERE to bool), broadcasts them and applies `op`. */
static tin_tensor *apply(const char *name, tin_op op, tin_dtype dtype, tin_tensor *const *operands, int count) {
  tin_dim shape[TIN_MAX_RANK];
  int rank;
  if (!tn_broadcast_shape(name, operands, count, shape, &rank) || !tn_check_devices(name, operands, count)) return NULL;
  if (tn_is_complex(dtype) && op != TIN_OP_WHERE)
    return tn_complex_formula(name, op, dtype, operands[0], count > 1 ? operands[1] : NULL);

  tn_entry entry = tn_enter();
  tn_node *src[3];
  tin_scalar values[3] = {0};
  bool known = true, plain = true;
  for (int i = 0; i < count; i++) {
    tin_dtype wanted = op == TIN_OP_WHERE && i == 0 ? TIN_BOOL : dtype;
    src[i] = tn_cast(tn_node_of(tn_with_equal_sizes(operands[i], shape, rank)), wanted);
    if (operands[i]->rank > 0) src[i] = tn_expanded(src[i], shape, rank);
    known = known && known_value(operands[i], wanted, &values[i]);
    plain = plain && known && (wanted == TIN_BOOL || tn_is_plain_int(operands[i]));
  }
  tn_node *node = tn_node_make(&(tn_node_spec){.op = op, .n_src = count, .src = src});
  if (!node || !known) return tn_leave_with(entry, tn_tensor_new(node));
  tin_scalar value = tn_evaluate(op, node->dtype, dtype, values[0], values[1], values[2]);
  bool is_int = node->dtype == TIN_WEAKINT || (plain && node->dtype == TIN_INT64);
  return tn_leave_with(entry, is_int ? tin_int(value.i) : known_number(node, value));
}

tin_tensor *tin_cast(tin_tensor *x, tin_dtype dtype) {
  if (!tn_check_tensor("cast", x) || (dtype != TIN_AUTO && !tn_check_dtype("cast", dtype))) return NULL;
  if (tn_is_complex(x->dtype) && !tn_is_complex(dtype) && dtype != TIN_AUTO && dtype != TIN_BOOL)
    return tn_fail(TIN_ERR_TYPE,
                   "this op needs %s, and would drop the imaginary part of %s; take real, imag or abs first",
                   tin_dtype_name(dtype), tin_dtype_name(x->dtype));
  tn_entry entry = tn_enter();
  if (dtype == TIN_AUTO || (dtype == x->dtype && !latest(x)->wide_number))
    return tn_leave_with(entry, tn_tensor_same(x));
  tin_scalar value;
  tn_node *node = tn_cast(tn_node_of(x), dtype);
  return tn_leave_with(entry, known_value(x, dtype, &value) ? known_number(node, value) : tn_tensor_new(node));
}

static tin_dtype unsigned_of_size(int size) {
  return size == 1 ? TIN_UINT8 : size == 2 ? TIN_UINT16 : size == 4 ? TIN_UINT32 : TIN_UINT64;
}

/* A bool holds only 0 or 1, so it is converted by value. */
static tn_node *same_size_bitcast(tn_node *x, tin_dtype dtype) {
  if (!x || x->dtype == dtype) return x;
  if (x->dtype == TIN_BOOL) return same_size_bitcast(tn_cast(x, TIN_UINT8), dtype);
  return dtype == TIN_BOOL ? tn_cast(same_size_bitcast(x, TIN_UINT8), TIN_BOOL) : tn_bitcast(x, dtype);
}

/* Little-endian: part i of a wide element is its bits from i * 8 * narrow_size up. */
static tn_node *resized_bitcast(tn_node *x, tin_dtype dtype) {
  int rank = x->rank, old_size = tn_size_of(x->dtype), new_size = tn_size_of(dtype);
  int narrow_size = TN_MIN(old_size, new_size), parts = TN_MAX(old_size, new_size) / narrow_size;
  tin_dtype wide = unsigned_of_size(narrow_size * parts);
  tin_dim shape[TIN_MAX_RANK], last = x->shape[rank - 1];
  memcpy(shape, x->shape, (size_t)rank * sizeof *shape);
  shape[rank - 1] = tn_dim_floordiv(tn_dim_mul(last, old_size), new_size);

  tin_dim split[] = {tn_dim_floordiv(tn_dim_product(x->shape, rank), old_size < new_size ? parts : 1), parts};
  tn_node *bits = same_size_bitcast(x, unsigned_of_size(old_size));
  if (old_size > new_size) {
    tn_node *shifts = tn_binary(TIN_OP_MUL, tn_iota_along(split, 2, 1, wide), tn_const_int(wide, 8 * narrow_size));
    bits = tn_binary(TIN_OP_SHR, tn_expanded(tn_reshaped(bits, TIN_DIMS(split[0], 1)), split, 2), shifts);
    return same_size_bitcast(tn_reshaped(tn_cast(bits, unsigned_of_size(new_size)), shape, rank), dtype);
  }
  tn_node *joined = NULL;
  for (int i = 0; i < parts; i++) {
    tn_node *part = tn_cast(tn_narrowed(tn_reshaped(bits, split, 2), 1, i, 1), wide);
    joined = i == 0
                 ? part
                 : tn_binary(TIN_OP_OR, joined, tn_binary(TIN_OP_SHL, part, tn_const_int(wide, 8 * narrow_size * i)));
  }
  return same_size_bitcast(tn_reshaped(joined, shape, rank), dtype);
}

/* A view shows each element of its storage unchanged, and a lone number is nobody's memory. */
static bool can_view_as(const tin_tensor *x, tin_dtype dtype) {
  bool is_number = !x->placement && x->storage->node->rank == 0;
  return tn_size_of(x->dtype) == tn_size_of(dtype) && x->dtype != TIN_BOOL && dtype != TIN_BOOL && !is_number;
}

/* By way of the parts, so it is never a view. */
static tin_tensor *complex_bitcast(tin_tensor *x, tin_dtype dtype) {
  bool drops_axis = x->rank == 0 && tn_size_of(x->dtype) == tn_size_of(dtype);
  tin_scope scope = tin_scope_begin();
  if (x->rank == 0) x = tin_unsqueeze(x, 0);
  if (tn_is_complex(tin_dtype_of(x))) x = tin_flatten(tin_as_real(tin_detach(x)), -2, -1);
  x = tin_bitcast(x, tn_part_dtype(dtype));
  if (tn_is_complex(dtype)) x = tin_as_complex(tin_unflatten(x, -1, TIN_DIMS(tin_size(x, -1) / 2, 2)));
  return tin_scope_return(scope, drops_axis ? tin_squeeze(x, 0) : x);
}

tin_tensor *tin_bitcast(tin_tensor *x, tin_dtype dtype) {
  if (!tn_check_tensor("bitcast", x) || !tn_check_dtype("bitcast", dtype)) return NULL;
  if (tn_is_weak(x->dtype) || tn_is_weak(dtype))
    return tn_fail(TIN_ERR_TYPE, "bitcast: from %s to %s, but a weak dtype has no bits; cast first",
                   tin_dtype_name(x->dtype), tin_dtype_name(dtype));
  if (x->dtype == dtype) return tin_cast(x, dtype);
  int old_size = tn_size_of(x->dtype), new_size = tn_size_of(dtype);
  if (old_size != new_size &&
      (x->rank == 0 || tn_dim_is_symbolic(tin_size(x, -1)) || tin_size(x, -1) * old_size % new_size != 0))
    return tn_fail(TIN_ERR_VALUE, "bitcast: the last axis of shape %s in %s does not hold a whole number of %s",
                   tn_shape_of(x).text, tin_dtype_name(x->dtype), tin_dtype_name(dtype));
  if (tn_is_complex(x->dtype) || tn_is_complex(dtype)) return complex_bitcast(x, dtype);

  tn_entry entry = tn_enter();
  tn_node *node = tn_node_of(x);
  if (node) node = old_size == new_size ? same_size_bitcast(node, dtype) : resized_bitcast(node, dtype);
  return tn_leave_with(entry, can_view_as(x, dtype) ? tn_tensor_view(x, node) : tn_tensor_new(node));
}

static tin_tensor *unary(const char *name, tin_op op, tin_tensor *x) { return apply(name, op, tin_dtype_of(x), &x, 1); }

static tin_tensor *float_unary(const char *name, tin_op op, tin_tensor *x) {
  return apply(name, op, tn_float_dtype(tin_dtype_of(x)), &x, 1);
}

/* For an op that changes only some dtypes. The result is a tensor of its own in either case. */
static tin_tensor *unary_if(bool changes, const char *name, tin_op op, tin_tensor *x) {
  if (changes || !x) return unary(name, op, x);
  tn_entry entry = tn_enter();
  return tn_leave_with(entry, tn_tensor_new(tn_node_of(x)));
}

static bool is_float(const tin_tensor *x) { return x && tn_is_inexact(x->dtype); }

static bool has_sign(const tin_tensor *x) { return x && x->dtype != TIN_BOOL && !tin_dtype_is_unsigned(x->dtype); }

tin_tensor *tin_neg(tin_tensor *x) {
  if (tin_dtype_of(x) == TIN_BOOL) return tin_ne(x, tin_bool(true));
  return tin_dtype_of(x) == TIN_WEAKINT ? tin_mul(x, tin_int(-1)) : unary("neg", TIN_OP_NEG, x);
}
tin_tensor *tin_abs(tin_tensor *x) { return unary_if(has_sign(x), "abs", TIN_OP_ABS, x); }
tin_tensor *tin_relu(tin_tensor *x) { return unary_if(has_sign(x), "relu", TIN_OP_RELU, x); }
tin_tensor *tin_floor(tin_tensor *x) { return unary_if(is_float(x), "floor", TIN_OP_FLOOR, x); }
tin_tensor *tin_trunc(tin_tensor *x) { return unary_if(is_float(x), "trunc", TIN_OP_TRUNC, x); }
tin_tensor *tin_round(tin_tensor *x) { return unary_if(is_float(x), "round", TIN_OP_ROUND, x); }
tin_tensor *tin_sqrt(tin_tensor *x) { return float_unary("sqrt", TIN_OP_SQRT, x); }
tin_tensor *tin_exp(tin_tensor *x) { return float_unary("exp", TIN_OP_EXP, x); }
tin_tensor *tin_exp2(tin_tensor *x) { return float_unary("exp2", TIN_OP_EXP2, x); }
tin_tensor *tin_expm1(tin_tensor *x) { return float_unary("expm1", TIN_OP_EXPM1, x); }
tin_tensor *tin_log(tin_tensor *x) { return float_unary("log", TIN_OP_LOG, x); }
tin_tensor *tin_log2(tin_tensor *x) { return float_unary("log2", TIN_OP_LOG2, x); }
tin_tensor *tin_log1p(tin_tensor *x) { return float_unary("log1p", TIN_OP_LOG1P, x); }
tin_tensor *tin_sin(tin_tensor *x) { return float_unary("sin", TIN_OP_SIN, x); }
tin_tensor *tin_cos(tin_tensor *x) { return float_unary("cos", TIN_OP_COS, x); }
tin_tensor *tin_tanh(tin_tensor *x) { return float_unary("tanh", TIN_OP_TANH, x); }
tin_tensor *tin_erf(tin_tensor *x) { return float_unary("erf", TIN_OP_ERF, x); }
tin_tensor *tin_sigmoid(tin_tensor *x) { return float_unary("sigmoid", TIN_OP_SIGMOID, x); }

/* Arithmetic on a symbolic dim gives another. Sets `*result` and returns true in that case. */
static bool dim_arithmetic(tn_node *(*build)(tn_node *, tn_node *), tin_tensor *a, tin_tensor *b, tin_tensor **result) {
  if (!tn_is_plain_int(a) || !tn_is_plain_int(b)) return false;
  tn_entry entry = tn_enter();
  tn_node *left = tn_index_of(a), *right = tn_index_of(b);
  bool symbolic = left && right && (left->op != TIN_OP_CONST || right->op != TIN_OP_CONST);
  if (symbolic) *result = tin_from_dim(tn_dim(build(left, right)));
  tn_leave(entry);
  return symbolic;
}

static tin_tensor *arithmetic(const char *name, tin_op op, tn_node *(*on_dims)(tn_node *, tn_node *), tin_tensor *a,
                              tin_tensor *b) {
  tin_tensor *dim;
  if (dim_arithmetic(on_dims, a, b, &dim)) return dim;
  /* A sum is right modulo the width even if a number wraps first. */
  bool modular = op == TIN_OP_ADD || op == TIN_OP_SUB;
  return apply(name, op, modular ? tn_promoted_dtype(a, b) : tn_dtype_holding(a, b), TIN_TENSORS(a, b));
}

static bool is_plain(const tin_tensor *x) { return tin_dtype_of(x) == TIN_WEAKFLOAT || tn_is_plain_int(x); }

/* A weak factor need not fit a narrow float for the result to: the op runs in float32 and rounds once. */
static tin_tensor *scale(const char *name, tin_op op, tin_dtype dtype, tin_tensor *a, tin_tensor *b) {
  bool widen = tn_is_narrow_float(dtype) && (is_plain(a) || is_plain(b));
  tin_tensor *result = apply(name, op, widen ? TIN_FLOAT32 : dtype, TIN_TENSORS(a, b));
  return widen ? tin_cast(result, dtype) : result;
}

tin_tensor *tin_add(tin_tensor *a, tin_tensor *b) { return arithmetic("add", TIN_OP_ADD, tn_add, a, b); }

tin_tensor *tin_sub(tin_tensor *a, tin_tensor *b) {
  return tn_promoted_dtype(a, b) == TIN_BOOL ? tin_add(a, tin_neg(b)) : arithmetic("sub", TIN_OP_SUB, tn_sub, a, b);
}

tin_tensor *tin_mul(tin_tensor *a, tin_tensor *b) {
  tin_tensor *dim;
  return dim_arithmetic(tn_mul, a, b, &dim) ? dim : scale("mul", TIN_OP_MUL, tn_promoted_dtype(a, b), a, b);
}

tin_tensor *tin_div(tin_tensor *a, tin_tensor *b) {
  tin_dtype dtype = tn_promoted_dtype(a, b);
  return scale("div", TIN_OP_DIV, tn_is_inexact(dtype) ? dtype : tn_default_float(), a, b);
}

tin_tensor *tin_maximum(tin_tensor *a, tin_tensor *b) { return arithmetic("maximum", TIN_OP_MAX, tn_max, a, b); }

tin_tensor *tin_minimum(tin_tensor *a, tin_tensor *b) { return arithmetic("minimum", TIN_OP_MIN, tn_min, a, b); }

/* Whether a remainder that is not zero has another sign than the divisor. */
static tin_tensor *signs_differ(tin_tensor *remainder, tin_tensor *b) {
  tin_tensor *zero = tin_int(0);
  return tin_bitwise_and(tin_ne(remainder, zero), tin_ne(tin_lt(remainder, zero), tin_lt(b, zero)));
}

tin_tensor *tin_fmod(tin_tensor *a, tin_tensor *b) {
  tin_dtype dtype = tn_dtype_holding(a, b);
  if (!tin_dtype_is_int(dtype)) return apply("fmod", TIN_OP_FMOD, tn_float_dtype(dtype), TIN_TENSORS(a, b));
  tin_tensor *floored = apply("fmod", TIN_OP_MOD, dtype, TIN_TENSORS(a, b));
  return tin_where(signs_differ(floored, a), tin_sub(floored, b), floored);
}

tin_tensor *tin_mod(tin_tensor *a, tin_tensor *b) {
  tin_dtype dtype = tn_promoted_dtype(a, b);
  if (tin_dtype_is_int(dtype)) return arithmetic("mod", TIN_OP_MOD, tn_mod, a, b);
  tin_tensor *truncated = apply("mod", TIN_OP_FMOD, tn_float_dtype(dtype), TIN_TENSORS(a, b));
  return tin_where(signs_differ(truncated, b), tin_add(truncated, b), truncated);
}

tin_tensor *tin_floordiv(tin_tensor *a, tin_tensor *b) {
  tin_dtype dtype = tn_promoted_dtype(a, b);
  if (tin_dtype_is_int(dtype)) return arithmetic("floordiv", TIN_OP_FLOORDIV, tn_floordiv, a, b);

  /* floor(a / b) is one too high where the quotient rounds up to an integer. Without the remainder it is exact. */
  tin_tensor *remainder = apply("floordiv", TIN_OP_FMOD, tn_float_dtype(dtype), TIN_TENSORS(a, b));
  tin_tensor *truncated = tin_round(tin_div(tin_sub(a, remainder), b));
  tin_tensor *floored = tin_sub(truncated, signs_differ(remainder, b));
  return tin_where(tin_eq(b, tin_int(0)), tin_floor(tin_div(a, b)), floored);
}

tin_tensor *tin_atan2(tin_tensor *a, tin_tensor *b) {
  return apply("atan2", TIN_OP_ATAN2, tn_float_dtype(tn_promoted_dtype(a, b)), TIN_TENSORS(a, b));
}

tin_tensor *tn_float_pow(tin_tensor *base, tin_tensor *exponent) {
  return apply("pow", TIN_OP_POW, tn_float_dtype(tn_promoted_dtype(base, exponent)), TIN_TENSORS(base, exponent));
}

/* Whether the bounds of two dims settle `op`, and how. */
static bool bounds_decide(tin_op op, const tin_tensor *a, const tin_tensor *b, bool *holds) {
  if (!tn_is_plain_int(a) || !tn_is_plain_int(b)) return false;
  tn_entry entry = tn_enter();
  tn_node *left = tn_index_of(a), *right = tn_index_of(b);
  const tn_node *gap = left && right && (left->symbolic || right->symbolic) ? tn_sub(right, left) : NULL;
  int64_t lo = gap ? gap->lo : -1, hi = gap ? gap->hi : 1;
  tn_leave(entry);
  tin_scalar zero = {0};
  *holds = tn_evaluate_comparison(op, TIN_INT64, zero, (tin_scalar){.i = lo});
  bool same_at_zero = lo > 0 || hi < 0 || *holds == tn_evaluate_comparison(op, TIN_INT64, zero, zero);
  return same_at_zero && *holds == tn_evaluate_comparison(op, TIN_INT64, zero, (tin_scalar){.i = hi});
}

static bool is_negative_number(const tin_tensor *x) {
  tin_scalar value;
  return tn_is_plain_int(x) && tn_constant_of(x, &value) && value.i < 0;
}

static tin_tensor *compare(const char *name, tin_op op, tin_tensor *a, tin_tensor *b) {
  bool holds;
  if (bounds_decide(op, a, b, &holds)) return tin_bool(holds);
  tin_dtype dtype = tn_dtype_holding(a, b);
  if (dtype == TIN_UINT64 && (is_negative_number(a) || is_negative_number(b))) dtype = TIN_FLOAT32;
  return apply(name, op, dtype, TIN_TENSORS(a, b));
}

tin_tensor *tin_lt(tin_tensor *a, tin_tensor *b) { return compare("lt", TIN_OP_LT, a, b); }
tin_tensor *tin_le(tin_tensor *a, tin_tensor *b) { return compare("le", TIN_OP_LE, a, b); }
tin_tensor *tin_gt(tin_tensor *a, tin_tensor *b) { return compare("gt", TIN_OP_LT, b, a); }
tin_tensor *tin_ge(tin_tensor *a, tin_tensor *b) { return compare("ge", TIN_OP_LE, b, a); }
tin_tensor *tin_eq(tin_tensor *a, tin_tensor *b) { return compare("eq", TIN_OP_EQ, a, b); }
tin_tensor *tin_ne(tin_tensor *a, tin_tensor *b) { return compare("ne", TIN_OP_NE, a, b); }

static tin_tensor *bitwise(const char *name, tin_op op, tin_tensor *a, tin_tensor *b) {
  tin_dtype dtype = tn_promoted_dtype(a, b);
  if (a && b && tn_is_float(dtype))
    return tn_fail(TIN_ERR_TYPE, "%s: needs integers of a common type, but has %s and %s", name,
                   tin_dtype_name(a->dtype), tin_dtype_name(b->dtype));
  if (dtype == TIN_BOOL && (op == TIN_OP_SHL || op == TIN_OP_SHR)) dtype = TIN_WEAKINT;
  return apply(name, op, dtype, TIN_TENSORS(a, b));
}

tin_tensor *tin_bitwise_and(tin_tensor *a, tin_tensor *b) { return bitwise("bitwise_and", TIN_OP_AND, a, b); }
tin_tensor *tin_bitwise_or(tin_tensor *a, tin_tensor *b) { return bitwise("bitwise_or", TIN_OP_OR, a, b); }
tin_tensor *tin_bitwise_xor(tin_tensor *a, tin_tensor *b) { return bitwise("bitwise_xor", TIN_OP_XOR, a, b); }
tin_tensor *tin_lshift(tin_tensor *a, tin_tensor *b) { return bitwise("lshift", TIN_OP_SHL, a, b); }
tin_tensor *tin_rshift(tin_tensor *a, tin_tensor *b) { return bitwise("rshift", TIN_OP_SHR, a, b); }

tin_tensor *tin_threefry(tin_tensor *counter, tin_tensor *key) {
  if (is_float(counter) || is_float(key)) return tn_fail(TIN_ERR_TYPE, "threefry: needs integers, not floats");
  return apply("threefry", TIN_OP_THREEFRY, TIN_UINT64, TIN_TENSORS(counter, key));
}

tin_tensor *tin_where(tin_tensor *condition, tin_tensor *yes, tin_tensor *no) {
  return apply("where", TIN_OP_WHERE, tn_promoted_dtype(yes, no), TIN_TENSORS(condition, yes, no));
}
