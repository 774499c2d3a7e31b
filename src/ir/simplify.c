/* Constant folding and identities on scalar expressions.
 *
 * Each rule keeps every value, NaN and the sign of zero included: so x + 0.0 and x * 0.0 stay, as do sums of floats in
 * the order written. INDEX arithmetic needs no rules, because its constructors keep it canonical. */
#include "ir/internal.h"
#include "ir/rewrite.h"

static tn_node *fold_constants(const tn_match *m) {
  tn_node *node = tn_matched(m);
  if (!tn_is_elementwise(node->op)) return TN_NO_MATCH;
  tin_scalar values[3] = {0};
  for (int i = 0; i < node->n_src; i++) {
    if (node->src[i]->op != TIN_OP_CONST) return TN_NO_MATCH;
    values[i] = tn_const_value(node->src[i]);
  }
  tin_scalar value = tn_evaluate(node->op, node->dtype, node->src[0]->dtype, values[0], values[1], values[2]);
  /* A kernel has one literal for all NaNs, but an integer that is stored among floats must keep its bits. */
  if (node->op == TIN_OP_BITCAST && tn_is_float(node->dtype) && isnan(value.f)) return TN_NO_MATCH;
  return tn_const(node->dtype, value);
}

static tn_node *zero(const tn_match *m) { return tn_const_int(tn_matched(m)->dtype, 0); }

static tn_node *one(const tn_match *m) { return tn_const_int(tn_matched(m)->dtype, 1); }

static tn_node *negate(const tn_match *m) { return tn_unary(TIN_OP_NEG, tn_capture(m, "x")); }

static tn_node *subtract(const tn_match *m) { return tn_binary(TIN_OP_SUB, tn_capture(m, "x"), tn_capture(m, "y")); }

static tn_node *square(const tn_match *m) { return tn_binary(TIN_OP_MUL, tn_capture(m, "x"), tn_capture(m, "x")); }

/* The reciprocal of a power of two is exact, as long as the dtype holds it. */
static tn_node *multiply_by_reciprocal(const tn_match *m) {
  tn_node *divisor = tn_capture(m, "c");
  int exponent;
  double value = tn_const_value(divisor).f, reciprocal = tn_round_to(divisor->dtype, 1 / value);
  if (fabs(frexp(value, &exponent)) != 0.5 || reciprocal * value != 1) return TN_NO_MATCH;
  return tn_binary(TIN_OP_MUL, tn_capture(m, "x"), tn_const_float(divisor->dtype, reciprocal));
}

/* Integers wrap, so their ops are associative: (x + a) + b is x + (a + b). */
static tn_node *merge_constants(const tn_match *m) {
  tin_op op = tn_matched(m)->op;
  if (tn_capture(m, "inner")->op != op) return TN_NO_MATCH;
  tin_dtype dtype = tn_matched(m)->dtype;
  tn_node *merged = tn_const_int(dtype, tn_evaluate_int(op, dtype, tn_int(m, "a"), tn_int(m, "b")));
  return tn_binary(op, tn_capture(m, "x"), merged);
}

/* The other operand, where the constant leaves every value unchanged. */
static tn_node *drop_identity(const tn_match *m) {
  tn_node *node = tn_matched(m);
  return tn_int(m, "c") == tn_identity(node->op, node->dtype).i ? tn_capture(m, "x") : TN_NO_MATCH;
}

static tn_node *conjoin(const tn_match *m) {
  return tn_matched(m)->rank == 0 ? tn_both(tn_capture(m, "x"), tn_capture(m, "y")) : TN_NO_MATCH;
}

static tn_node *choose_again(const tn_match *m) {
  return tn_where(tn_capture(m, "c"), tn_capture(m, "x"), tn_capture(m, "y"));
}

/* Whether every value that `x` can have is also one of `dtype`. */
static bool holds_exactly(tin_dtype dtype, const tn_node *x) {
  if (x->dtype == TIN_BOOL) return true;
  if (tn_is_float(x->dtype))
    return tn_is_float(dtype) && tn_size_of(dtype) >= 4 && tn_size_of(dtype) > tn_size_of(x->dtype);
  if (x->dtype == TIN_UINT64 || tn_is_float(dtype) || dtype == TIN_BOOL) return false;
  if (dtype == TIN_INDEX || dtype == TIN_INT64) return true;
  return x->lo >= tn_dtype_lowest(dtype).i && x->hi <= tn_dtype_highest(dtype).i;
}

/* A cast that loses nothing need not come before another. A narrow float is cast only to and from wider floats. */
static tn_node *skip_exact_cast(const tn_match *m) {
  tn_node *x = tn_capture(m, "x");
  tin_dtype dtype = tn_matched(m)->dtype;
  bool meets_narrow_float = x->dtype != dtype && (tn_is_narrow_float(x->dtype) || tn_is_narrow_float(dtype));
  return holds_exactly(tn_capture(m, "step")->dtype, x) && !meets_narrow_float ? tn_cast(x, dtype) : TN_NO_MATCH;
}

static tn_node *skip_bitcast(const tn_match *m) {
  if (tn_capture(m, "step")->dtype == TIN_BOOL) return TN_NO_MATCH;
  return tn_bitcast(tn_capture(m, "x"), tn_matched(m)->dtype);
}

/* Integers that count loop steps compare as INDEX values, where bounds can decide and a back end can see the mask. */
static tn_node *as_index(tn_node *x) {
  if (x->op == TIN_OP_CAST && x->src[0]->dtype == TIN_INDEX && holds_exactly(x->dtype, x->src[0])) return x->src[0];
  bool small_constant = x->op == TIN_OP_CONST && x->dtype != TIN_UINT64 && x->lo >= INT32_MIN && x->hi <= UINT32_MAX;
  return small_constant ? tn_cast(x, TIN_INDEX) : TN_NO_MATCH;
}

static tn_node *compare_as_indices(const tn_match *m) {
  tn_node *node = tn_matched(m), *a = as_index(node->src[0]), *b = as_index(node->src[1]);
  if (a == TN_NO_MATCH || b == TN_NO_MATCH) return TN_NO_MATCH;
  if (a && b && (!tn_range_is_finite(tn_range_of(a)) || !tn_range_is_finite(tn_range_of(b)))) return TN_NO_MATCH;
  return tn_binary(node->op, a, b);
}

/* Likewise their sums, as long as the result does not wrap. */
static tn_node *add_as_indices(const tn_match *m) {
  tn_node *node = tn_matched(m), *a = as_index(node->src[0]), *b = as_index(node->src[1]);
  if (a == TN_NO_MATCH || b == TN_NO_MATCH) return TN_NO_MATCH;
  if (!a || !b) return NULL;
  if (TN_MIN(a->lo, b->lo) < INT32_MIN || TN_MAX(a->hi, b->hi) > INT32_MAX) return TN_NO_MATCH;
  tn_node *exact = tn_binary(node->op, a, b);
  return !exact || holds_exactly(node->dtype, exact) ? tn_cast(exact, node->dtype) : TN_NO_MATCH;
}

static tn_node *drop_predicate(const tn_match *m) {
  tn_node_spec spec = tn_spec_of(tn_matched(m));
  spec.n_src--;
  return tn_node_make(&spec);
}

static const tn_rule rules[] = {
    {"fold constants", "x", .action = fold_constants},

    {"integer identity", "ADD|MUL|MAX|MIN|AND|OR|XOR:int(x, #c)", .action = drop_identity},
    {"logical identity", "AND|OR|XOR:bool(x, #c)", .action = drop_identity},
    {"float identity", "MUL|MAX|MIN:float(x, #c)", .action = drop_identity},
    {"add negative zero", "ADD:float(x, -0)", .result = "x"},
    {"subtract or shift by zero", "SUB|SHL|SHR(x, 0)", .result = "x"},
    {"divide or raise by one", "DIV|FLOORDIV|POW(x, 1)", .result = "x"},
    {"integer times zero", "MUL|AND:int(x, 0)", .action = zero},
    {"or true", "OR(x:bool, 1)", .action = one},
    {"idempotent", "MAX|MIN|AND|OR(x, x)", .result = "x"},
    {"integer cancels itself", "SUB|XOR(x:int, x)", .action = zero},
    {"xor cancels", "XOR(XOR(x, y), y)", .result = "x"},
    {"merge integer constants", "ADD|MUL|AND|OR|XOR:int(inner@ADD|MUL|AND|OR|XOR(x, #a), #b)",
     .action = merge_constants},
    {"conjunction", "AND(x:bool, y)", .action = conjoin},

    {"double negation", "NEG(NEG(x))", .result = "x"},
    {"times minus one", "MUL:float(x, -1)", .action = negate},
    {"add a negation", "ADD:float(x, NEG(y))", .action = subtract},
    {"divide by a power of two", "DIV(x, #c)", .action = multiply_by_reciprocal},
    {"square", "POW(x, 2)", .action = square},

    {"where true", "WHERE(1, x, y)", .result = "x"},
    {"where false", "WHERE(0, x, y)", .result = "y"},
    {"where either way", "WHERE(c, x, x)", .result = "x"},
    {"where is its condition", "WHERE:bool(c, 1, 0)", .result = "c"},
    {"where decided above", "WHERE(c, WHERE(c, x, z), y)", .action = choose_again},
    {"where excluded above", "WHERE(c, x, WHERE(c, z, y))", .action = choose_again},

    {"cast through an exact step", "CAST(step@CAST(x))", .action = skip_exact_cast},
    {"bitcast twice", "BITCAST(step@BITCAST(x))", .action = skip_bitcast},
    {"compare counters", "LT|LE|EQ|NE(x:int, y)", .action = compare_as_indices},
    {"add counters", "ADD|SUB|MUL:int(x, y)", .action = add_as_indices},

    {"load never", "LOAD(address, 0)", .action = zero},
    {"load always", "LOAD(address, 1)", .action = drop_predicate},
    {"store always", "STORE(address, value, 1)", .action = drop_predicate},
};

tn_pass tn_simplify_pass = TN_PASS("simplify", rules);
