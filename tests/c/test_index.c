/* The index algebra: the forms that it promises, and random expressions held against brute-force evaluation. */
#include "ir_fixture.h"

#define assert_formula(node, expected) assert_string_equal(tn_formula_text(node).text, expected)
#define assert_same(a, b)                                                                                              \
  do {                                                                                                                 \
    assert_non_null(a);                                                                                                \
    assert_formula(a, tn_formula_text(b).text);                                                                        \
    assert_ptr_equal(a, b);                                                                                            \
  } while (0)

static tn_node *over(tn_node *x, tin_dim divisor) { return tn_floordiv(x, tn_index(divisor)); }
static tn_node *modulo(tn_node *x, tin_dim divisor) { return tn_mod(x, tn_index(divisor)); }
static tn_node *below(tn_node *x, tin_dim limit) { return tn_less(x, tn_index(limit)); }
static tn_node *digits(tn_node *high, tin_dim base, tn_node *low) { return tn_add(tn_mul_int(high, base), low); }

static void sums_are_canonical(void **state) {
  (void)state;
  tn_node *a = tn_axis(0, 10), *b = tn_axis(1, 8), *n = launch_scalar(TIN_INDEX, 0, 1, 9);
  assert_formula(tn_add(tn_add_int(b, 3), tn_mul_int(tn_add_int(a, 1), 8)), "a0 * 8 + a1 + 11");
  assert_same(tn_sub(tn_add(a, b), b), a);
  assert_same(tn_mul(tn_add(a, b), tn_add_int(n, 2)), tn_add(tn_mul(tn_add_int(n, 2), b), digits(a, 2, tn_mul(a, n))));
  assert_true(tn_is_const(tn_mul_int(a, 0), 0));
  assert_true(tn_is_const(tn_axis(3, 1), 0));
}

static void division_uses_multiples_bounds_and_factors(void **state) {
  (void)state;
  tn_node *a = tn_axis(0, 10), *b = tn_axis(1, 8), *x = digits(a, 8, b);
  assert_same(over(x, 8), a);
  assert_same(modulo(x, 8), b);
  assert_formula(over(x, 16), "a0 // 2");
  assert_formula(modulo(x, 16), "a1 + a0 % 2 * 8");
  assert_formula(over(x, 4), "a0 * 2 + a1 // 4");
  assert_formula(over(tn_add_int(a, -1), 2), "(a0 + 1) // 2 + -1");
  assert_formula(over(tn_sub(tn_index(7), b), 4), "(a1 * -1 + 7) // 4");
}

static void nested_divisions_have_one_form(void **state) {
  (void)state;
  tn_node *x = tn_axis(0, 1000);
  assert_same(over(over(x, 4), 6), over(x, 24));
  assert_same(over(modulo(x, 24), 4), modulo(over(x, 4), 6));
  assert_same(modulo(modulo(x, 24), 4), modulo(x, 4));
  assert_same(over(tn_add_int(over(x, 4), 1), 6), over(tn_add_int(x, 4), 24));
}

static void digits_recombine(void **state) {
  (void)state;
  tn_node *x = tn_axis(0, 1000), *high = over(x, 48), *middle = modulo(over(x, 8), 6), *low = modulo(x, 8);
  assert_same(digits(over(x, 8), 8, low), x);
  assert_same(digits(over(x, 8), 24, tn_mul_int(low, 3)), tn_mul_int(x, 3));
  assert_same(digits(middle, 8, low), modulo(x, 48));
  assert_same(digits(high, 48, digits(middle, 8, low)), x);
  assert_same(digits(middle, 8, digits(high, 48, low)), x);
}

static void symbolic_divisors_cancel(void **state) {
  (void)state;
  tin_dim n = tn_dim(launch_scalar(TIN_INDEX, 0, 0, 100)), padded = tn_dim_add(n, 2);
  tn_node *i = tn_axis(0, 12), *j = tn_axis(1, n), *k = tn_axis(2, padded);
  assert_same(over(digits(i, n, j), n), i);
  assert_same(modulo(digits(i, n, j), n), j);
  assert_same(over(digits(i, padded, k), padded), i);
  assert_same(over(digits(i, n, tn_sub(tn_index(tn_dim_sub(n, 1)), j)), n), i);
  assert_same(over(digits(i, n, j), tn_dim_mul(n, 4)), over(i, 4));
  assert_int_equal(tn_dim_floordiv(tn_dim_mul(n, 8), n), 8);
  assert_true(tn_dim_floordiv(tn_dim_mul(n, 8), 4) == tn_dim_mul(n, 2));

  tn_node *flat = tn_axis(3, tn_dim_mul(n, 4));
  assert_same(modulo(over(flat, n), 4), over(flat, n));
  assert_same(digits(over(flat, n), n, modulo(flat, n)), flat);
}

static void equal_conditions_are_one_node(void **state) {
  (void)state;
  tn_node *a = tn_axis(0, 10), *b = tn_axis(1, 2);
  assert_same(below(digits(a, 2, b), 6), below(a, 3));
  assert_same(below(tn_add_int(tn_mul_int(a, 4), 1), 12), below(a, 3));
  assert_same(below(over(a, 2), 2), below(a, 4));
  assert_same(tn_less(tn_index(1), over(a, 2)), tn_less(tn_index(3), a));
  assert_formula(tn_within(tn_add_int(a, -1), 10), "0 < a0");
  assert_same(tn_both(below(a, 7), tn_both(below(b, 1), below(a, 5))), tn_both(below(b, 1), below(a, 5)));
  assert_true(tn_is_const(tn_both(below(a, 3), tn_less(tn_index(2), a)), false));
}

static void an_axis_is_below_its_symbolic_extent(void **state) {
  (void)state;
  tin_dim n = tn_dim(launch_scalar(TIN_INDEX, 0, 1, 100));
  tn_node *i = tn_axis(0, n), *j = tn_axis(1, 4);
  assert_true(tn_is_const(tn_within(i, n), true));
  assert_true(tn_is_const(tn_within(digits(j, n, i), tn_dim_mul(n, 4)), true));
  assert_same(tn_min(i, tn_index(n)), i);
  assert_formula(below(tn_add_int(i, 1), n), "a0 < s0 + -1");
}

static void an_index_from_data_is_never_negated_or_assumed_small(void **state) {
  (void)state;
  tn_node *address = tn_axis(0, 4);
  tn_node_spec load = {.op = TIN_OP_LOAD, .dtype = TIN_INT64, .n_src = 1, .src = &address, .n_args = 1};
  load.args = (int64_t[]){0};
  tn_node *x = tn_cast(tn_node_make(&load), TIN_INDEX), *far = tn_add_int(tn_mul_int(x, 1 << 20), -5);
  assert_true(far->lo == -TN_UNBOUNDED && far->hi == TN_UNBOUNDED);
  assert_formula(tn_less(tn_index(-1), x), "-1 < CAST(LOAD(a0))");
  assert_int_equal(below(over(x, 1 << 30), INT64_MAX / 2)->op, TIN_OP_LT);

  load.dtype = TIN_UINT8;
  assert_true(tn_is_const(tn_within(tn_cast(tn_node_make(&load), TIN_INDEX), 256), true));
}

static void substitution_restores_the_canonical_form(void **state) {
  (void)state;
  tn_node *x = tn_axis(0, 48), *a = tn_axis(1, 6), *b = tn_axis(2, 8);
  tn_node *roots[] = {digits(modulo(x, 8), 6, over(x, 8)), tn_both(below(x, 16), below(modulo(x, 8), 8))};
  tn_map split = {0};
  assert_true(tn_map_set(&split, x, digits(a, 8, b)) && tn_substitute(roots, 2, &split));
  tn_map_free(&split);
  assert_same(roots[0], digits(b, 6, a));
  assert_same(roots[1], below(a, 2));
}

static void bad_dims_are_errors(void **state) {
  (void)state;
  tn_entry inner = tn_enter();
  tin_dim stale = tn_dim(tn_variable("n", 1, 9));
  tn_leave(inner);
  assert_true(tn_dim(tn_variable("m", 1, 9)) != stale);
  tin_dim garbage[] = {stale, TN_DIM_INVALID, INT64_MIN + 12345, INT64_MIN / 2 - 1};
  for (int i = 0; i < TN_COUNT(garbage); i++) {
    tin_error_clear();
    assert_true(tn_dim_add(garbage[i], 1) == TN_DIM_INVALID);
    assert_int_equal(tin_error_kind(), TIN_ERR_VALUE);
  }
  assert_true(tn_dim_mul(INT64_MAX / 2, 4) == TN_DIM_INVALID);
  assert_null(tn_variable_bind(tn_variable("n", 1, 9), 10));
  assert_string_equal(tin_error_message(), "bind: 10 is outside the bounds of \"n\", 1 to 9");
}

static void bound_variables_evaluate(void **state) {
  (void)state;
  tn_node *n = tn_variable("n", 1, 9);
  int64_t value = 0;
  assert_int_equal(tn_index_evaluate(over(tn_mul_int(tn_variable_bind(n, 7), 3), 2), NULL, &value), TIN_OK);
  assert_int_equal(value, 10);
  assert_int_equal(tn_index_evaluate(tn_add_int(n, 1), NULL, &value), TIN_ERR_STATE);
  assert_string_equal(tn_shape_text((tin_dim[]){2, tn_dim(tn_add_int(n, 1))}, 2).text, "(2, n + 1)");
}

/* Random expressions. Each is built beside its values at some sample points, computed with plain integers. */

enum { N_POINTS = 24, N_SCALARS = 2, N_AXES = 4, MAX_EXPRESSIONS = 20 };

typedef struct sampled {
  tn_node *node;
  int64_t at[N_POINTS];
} sampled;

static sampled leaves[N_SCALARS + N_AXES];

static int64_t value_at(const tn_node *node, int point) {
  if (node->op == TIN_OP_CONST) return node->args[0];
  if (node->op == TIN_OP_SCALAR) return leaves[node->args[0]].at[point];
  if (node->op == TIN_OP_AXIS) return leaves[N_SCALARS + node->args[0]].at[point];
  int64_t a = value_at(node->src[0], point), b = value_at(node->src[1], point);
  return node->op == TIN_OP_LT ? a < b : tn_evaluate_int(node->op, TIN_INDEX, a, b);
}

static sampled constant(int64_t value) {
  sampled result = {tn_index(value)};
  for (int p = 0; p < N_POINTS; p++) result.at[p] = value;
  return result;
}

static sampled combine(tin_op op, sampled a, sampled b) {
  sampled result = {op == TIN_OP_AND ? tn_both(a.node, b.node) : tn_binary(op, a.node, b.node)};
  if (!result.node) fail_msg("%s", tin_error_message());
  for (int p = 0; p < N_POINTS; p++) {
    int64_t expected = op == TIN_OP_LT ? a.at[p] < b.at[p] : tn_evaluate_int(op, TIN_INDEX, a.at[p], b.at[p]);
    if (value_at(result.node, p) != expected || expected < result.node->lo || expected > result.node->hi)
      fail_msg("%s of %s and %s is not %s", tin_op_name(op), tn_formula_text(a.node).text, tn_formula_text(b.node).text,
               tn_formula_text(result.node).text);
    result.at[p] = expected;
  }
  return result;
}

static int64_t often_extreme(int64_t lo, int64_t hi) { return pick(0, 1) ? pick(lo, hi) : pick(0, 1) ? lo : hi; }

static sampled random_size(bool symbolic) {
  static const int64_t sizes[] = {2, 2, 3, 4, 4, 5, 6, 8, 12, 16};
  sampled size = constant(sizes[pick(0, TN_COUNT(sizes) - 1)]);
  if (!symbolic || pick(0, 1)) return size;
  sampled variable = leaves[pick(0, N_SCALARS - 1)];
  return pick(0, 1) ? variable : combine(pick(0, 1) ? TIN_OP_ADD : TIN_OP_MUL, variable, size);
}

static void sample_scalars(int64_t least) {
  for (int i = 0; i < N_SCALARS; i++) {
    leaves[i].node = launch_scalar(TIN_INDEX, i, pick(least, 2), pick(3, 12));
    for (int p = 0; p < N_POINTS; p++)
      leaves[i].at[p] = often_extreme(TN_MAX(leaves[i].node->lo, 1), leaves[i].node->hi);
  }
}

static sampled sample_axis(int number, sampled extent) {
  sampled *axis = &leaves[N_SCALARS + number];
  axis->node = tn_axis(number, tn_dim(extent.node));
  for (int p = 0; p < N_POINTS; p++) axis->at[p] = often_extreme(0, extent.at[p] - 1);
  return *axis;
}

static sampled random_step(sampled a, sampled b, bool symbolic) {
  bool small = a.node->lo > -1000 && a.node->hi < 1000;
  switch (pick(0, 9)) {
  case 0: return combine(TIN_OP_ADD, a, constant(pick(-9, 9)));
  case 1: return combine(pick(0, 1) ? TIN_OP_ADD : TIN_OP_SUB, a, b);
  case 2:
  case 3: return small ? combine(TIN_OP_ADD, combine(TIN_OP_MUL, a, random_size(symbolic)), b) : a;
  case 4:
  case 5: return combine(TIN_OP_FLOORDIV, a, pick(0, 9) ? random_size(symbolic) : constant(pick(-4, 0)));
  case 6:
  case 7: return combine(TIN_OP_MOD, a, pick(0, 9) ? random_size(symbolic) : constant(pick(-4, 0)));
  case 8: return combine(pick(0, 1) ? TIN_OP_MAX : TIN_OP_MIN, a, pick(0, 1) ? b : constant(pick(-3, 9)));
  default: return small ? combine(TIN_OP_MUL, a, constant(pick(-3, 3))) : a;
  }
}

static void random_expressions_keep_their_values(void **state) {
  (void)state;
  for (int round = 0; round < rounds(1500); round++) {
    tn_entry inner = tn_enter();
    bool symbolic = round % 2;
    sampled made[MAX_EXPRESSIONS], condition = combine(TIN_OP_LT, constant(0), constant(1));
    sample_scalars(0);
    for (int i = 0; i < N_AXES; i++) made[i] = sample_axis(i, random_size(symbolic));
    for (int i = N_AXES; i < MAX_EXPRESSIONS; i++) {
      sampled recent = made[pick(i - N_AXES, i - 1)], any = made[pick(0, i - 1)];
      made[i] = random_step(recent, any, symbolic);
      sampled limit = pick(0, 2) ? random_size(symbolic) : any;
      sampled less = pick(0, 1) ? combine(TIN_OP_LT, made[i], limit) : combine(TIN_OP_LT, limit, made[i]);
      condition = pick(0, 2) ? combine(TIN_OP_AND, condition, less) : less;
    }
    tn_leave(inner);
  }
}

/* Takes `flat` apart into `rank` digits and weighs them up again, in either of the two usual ways for each step. */
static sampled unflatten_and_flatten(sampled flat, const sampled *shape, int rank) {
  sampled digit[N_AXES], stride[N_AXES], rest = flat, result = constant(0);
  bool stepwise = pick(0, 1);
  for (int i = rank - 1; i >= 0; i--) {
    stride[i] = i == rank - 1 ? constant(1) : combine(TIN_OP_MUL, stride[i + 1], shape[i + 1]);
    sampled shifted = stepwise ? rest : combine(TIN_OP_FLOORDIV, flat, stride[i]);
    digit[i] = i == 0 ? shifted : combine(TIN_OP_MOD, shifted, shape[i]);
    rest = combine(TIN_OP_FLOORDIV, rest, shape[i]);
  }
  bool nested = pick(0, 1);
  for (int i = 0, first = (int)pick(0, rank - 1); i < rank; i++) {
    int at = (first + i) % rank;
    result = nested ? combine(TIN_OP_ADD, combine(TIN_OP_MUL, result, shape[i]), digit[i])
                    : combine(TIN_OP_ADD, result, combine(TIN_OP_MUL, digit[at], stride[at]));
  }
  return result;
}

/* How many of `n_rounds` flat indices come back as another node. The value is always checked. */
static int missed_round_trips(bool symbolic, int n_rounds) {
  int misses = 0;
  for (int round = 0; round < n_rounds; round++) {
    tn_entry inner = tn_enter();
    sample_scalars(1);
    sampled flat = constant(0), shape[N_AXES];
    for (int i = (int)pick(0, N_AXES - 1); i < N_AXES; i++) {
      sampled extent = random_size(symbolic);
      flat = combine(TIN_OP_ADD, combine(TIN_OP_MUL, flat, extent), sample_axis(i, extent));
    }
    if (pick(0, 3) == 0) flat = combine(TIN_OP_ADD, flat, constant(pick(0, 20)));
    int rank = (int)pick(2, N_AXES);
    for (int i = 0; i < rank; i++) shape[i] = random_size(symbolic);
    misses += unflatten_and_flatten(flat, shape, rank).node != flat.node;
    tn_leave(inner);
  }
  return misses;
}

static void a_flat_index_survives_any_shape(void **state) {
  (void)state;
  assert_int_equal(missed_round_trips(false, rounds(2000)), 0);
}

/* Division by a sum of symbolic sizes has no unique form, so now and then digits fail to recombine. */
static void a_flat_index_survives_nearly_any_symbolic_shape(void **state) {
  (void)state;
  assert_in_range(missed_round_trips(true, rounds(2000)), 0, rounds(2000) / 500);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      IR_TEST(sums_are_canonical),
      IR_TEST(division_uses_multiples_bounds_and_factors),
      IR_TEST(nested_divisions_have_one_form),
      IR_TEST(digits_recombine),
      IR_TEST(symbolic_divisors_cancel),
      IR_TEST(equal_conditions_are_one_node),
      IR_TEST(an_axis_is_below_its_symbolic_extent),
      IR_TEST(an_index_from_data_is_never_negated_or_assumed_small),
      IR_TEST(substitution_restores_the_canonical_form),
      IR_TEST(bad_dims_are_errors),
      IR_TEST(bound_variables_evaluate),
      IR_TEST(random_expressions_keep_their_values),
      IR_TEST(a_flat_index_survives_any_shape),
      IR_TEST(a_flat_index_survives_nearly_any_symbolic_shape),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
