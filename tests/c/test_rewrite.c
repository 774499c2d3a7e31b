/* The rewrite engine, and each rule of the simplifier held against evaluation on random expressions. */
#include "ir/rewrite.h"
#include "ir_fixture.h"

static tn_node *rewritten(tn_pass *pass, tn_node *root) { return tn_rewrite(pass, &root, 1) ? root : NULL; }

static tn_node *swap_unless_zero(const tn_match *m) {
  return tn_int(m, "c") == 0 ? TN_NO_MATCH : tn_binary(TIN_OP_SUB, tn_capture(m, "c"), tn_capture(m, "x"));
}

static tn_node *wrap_again(const tn_match *m) { return tn_unary(TIN_OP_ABS, tn_matched(m)); }

static void patterns_match_in_either_order_and_to_a_fixed_point(void **state) {
  (void)state;
  static const tn_rule rules[] = {
      {"swap", "ADD|MUL(x:int, #c)", .action = swap_unless_zero},
      {"keep the first", "SUB(c@CONST, NEG(x))", .result = "c"},
  };
  static tn_pass pass = TN_PASS("test", rules);
  tn_node *zero = tn_const_int(TIN_INT8, 0), *two = tn_const_int(TIN_INT8, 2);
  tn_node *x = tn_unary(TIN_OP_NEG, launch_scalar(TIN_INT8, 0, 0, 0));
  assert_ptr_equal(rewritten(&pass, tn_unary(TIN_OP_ABS, tn_binary(TIN_OP_MUL, two, x))), tn_unary(TIN_OP_ABS, two));
  assert_ptr_equal(rewritten(&pass, tn_binary(TIN_OP_ADD, two, zero)), tn_binary(TIN_OP_SUB, two, zero));
  tn_node *of_floats = tn_binary(TIN_OP_ADD, tn_cast(x, TIN_FLOAT32), tn_cast(two, TIN_FLOAT32));
  assert_ptr_equal(rewritten(&pass, of_floats), of_floats);
}

static void faulty_rules_are_errors(void **state) {
  (void)state;
  static const tn_rule malformed[] = {{"unclosed", "NEG(x", .result = "x"}};
  static const tn_rule endless[] = {{"endless", "NEG", .action = wrap_again}};
  static tn_pass passes[] = {TN_PASS("test", malformed), TN_PASS("test", endless)};
  for (int i = 0; i < TN_COUNT(passes); i++) {
    assert_null(rewritten(&passes[i], tn_unary(TIN_OP_NEG, tn_const_int(TIN_INT8, 1))));
    assert_int_equal(tin_error_kind(), TIN_ERR_STATE);
  }
}

/* Random expressions. Each has one main dtype and few leaves, so that the rules' patterns come up often. */

enum { N_SLOTS = 2 * TIN_DTYPE_COUNT, INDEX_LIMIT = 300 };

static const tin_dtype dtypes[] = {TIN_BOOL,  TIN_INT8,    TIN_UINT8,   TIN_INT32,   TIN_UINT32, TIN_UINT64,
                                   TIN_INT64, TIN_FLOAT16, TIN_FLOAT32, TIN_FLOAT64, TIN_INDEX};

static tin_dtype random_dtype(void) { return dtypes[pick(0, TN_COUNT(dtypes) - 1)]; }

static tin_scalar random_value(tin_dtype dtype) {
  static const double values[] = {0, 0,    -0.0, 1,       1,      -1,       2,         0.5,
                                  3, -130, 255,  0x1p-24, 0x1p62, INFINITY, -INFINITY, NAN};
  if (dtype == TIN_INDEX) return (tin_scalar){.i = pick(0, 1) ? pick(0, 2) : pick(0, INDEX_LIMIT)};
  return tn_evaluate_cast(dtype, TIN_FLOAT64, (tin_scalar){.f = values[pick(0, TN_COUNT(values) - 1)]});
}

static tn_node *random_leaf(tin_dtype dtype) {
  if (pick(0, 1)) return tn_const(dtype, random_value(dtype));
  if (tin_dtype_is_int(dtype) && dtype != TIN_INDEX && pick(0, 3) == 0) return tn_cast(random_leaf(TIN_INDEX), dtype);
  return launch_scalar(dtype, 2 * (int64_t)dtype + pick(0, 1), 0, INDEX_LIMIT);
}

static tn_node *random_expression(tin_dtype dtype, int depth) {
  static const tin_op ops[] = {TIN_OP_NEG, TIN_OP_ADD, TIN_OP_SUB,  TIN_OP_MUL,     TIN_OP_DIV,   TIN_OP_FLOORDIV,
                               TIN_OP_POW, TIN_OP_MAX, TIN_OP_MIN,  TIN_OP_AND,     TIN_OP_OR,    TIN_OP_XOR,
                               TIN_OP_SHL, TIN_OP_SHR, TIN_OP_CAST, TIN_OP_BITCAST, TIN_OP_WHERE, TIN_OP_LT};
  tin_op op = ops[pick(0, TN_COUNT(ops) - 1)];
  tin_dtype other = random_dtype();
  if (depth == 0 || dtype == TIN_INDEX || !tn_op_takes(op, dtype)) return random_leaf(dtype);
  bool converts = op == TIN_OP_CAST || op == TIN_OP_BITCAST || op == TIN_OP_LT;
  if (op == TIN_OP_LT && dtype != TIN_BOOL) return random_leaf(dtype);
  if (op == TIN_OP_BITCAST && (tn_size_of(other) != tn_size_of(dtype) || other == TIN_INDEX)) return random_leaf(dtype);

  tn_node *a = random_expression(converts ? other : dtype, depth - 1);
  tn_node *b = random_expression(converts ? other : dtype, (int)pick(0, depth - 1));
  switch (op) {
  case TIN_OP_NEG: return tn_unary(op, a);
  case TIN_OP_CAST: return tn_cast(a, dtype);
  case TIN_OP_BITCAST: return tn_bitcast(a, dtype);
  case TIN_OP_WHERE: return tn_where(random_leaf(TIN_BOOL), a, b);
  case TIN_OP_LT: return tn_binary((tin_op)pick(TIN_OP_LT, TIN_OP_NE), a, b);
  default: return tn_binary(op, a, b);
  }
}

/* Sets `*unspecified` where the result hangs on what no op promises: a NaN's bits, or which zero is the larger. */
static tin_scalar value_of(const tn_node *node, const tin_scalar *slots, bool *unspecified) {
  if (node->op == TIN_OP_CONST) return tn_const_value(node);
  if (node->op == TIN_OP_SCALAR) return slots[node->args[0]];
  tin_scalar in[3] = {0};
  for (int i = 0; i < node->n_src; i++) in[i] = value_of(node->src[i], slots, unspecified);
  if (tn_is_float(node->src[0]->dtype)) {
    *unspecified |= node->op == TIN_OP_BITCAST && isnan(in[0].f);
    *unspecified |= (node->op == TIN_OP_MAX || node->op == TIN_OP_MIN) && in[0].f == in[1].f && in[0].i != in[1].i;
  }
  return tn_evaluate(node->op, node->dtype, node->src[0]->dtype, in[0], in[1], in[2]);
}

static void assert_equivalent(const char *rule, const tn_node *before, const tn_node *after) {
  assert_non_null(after);
  assert_int_equal(before->dtype, after->dtype);
  for (int trial = 0; trial < 8; trial++) {
    tin_scalar slots[N_SLOTS] = {0};
    for (int i = 0; i < 2 * TN_COUNT(dtypes); i++) slots[2 * dtypes[i / 2] + i % 2] = random_value(dtypes[i / 2]);
    bool unspecified = false;
    tin_scalar a = value_of(before, slots, &unspecified), b = value_of(after, slots, &unspecified);
    if (unspecified || a.i == b.i || (tn_is_float(before->dtype) && isnan(a.f) && isnan(b.f))) continue;
    fail_msg("\"%s\" turned %s %s into %s", rule, tin_dtype_name(before->dtype), tn_formula_text(before).text,
             tn_formula_text(after).text);
  }
}

static bool is_about_memory(const tn_rule *rule) {
  return strncmp(rule->pattern, "LOAD", 4) == 0 || strncmp(rule->pattern, "STORE", 5) == 0;
}

static void each_rule_fires_and_keeps_values(void **state) {
  (void)state;
  for (int i = 0; i < tn_simplify_pass.n_rules; i++) {
    const tn_rule *rule = &tn_simplify_pass.rules[i];
    if (is_about_memory(rule)) continue;
    tn_pass alone = {"one rule", rule, 1, NULL};
    int fired = 0;
    for (int round = 0; round < rounds(2000) || (fired < 5 && round < 2000000); round++) {
      tn_entry entry = tn_enter();
      tn_node *before = random_expression(random_dtype(), 3), *after = rewritten(&alone, before);
      fired += after != before;
      if (after != before) assert_equivalent(rule->name, before, after);
      tn_leave(entry);
    }
    tn_free(alone.parsed);
    if (fired == 0) fail_msg("\"%s\" never fired", rule->name);
  }
}

static void all_rules_together_keep_values(void **state) {
  (void)state;
  for (int round = 0; round < rounds(20000); round++) {
    tn_entry entry = tn_enter();
    tn_node *before = random_expression(random_dtype(), 5), *after = rewritten(&tn_simplify_pass, before);
    assert_equivalent("simplify", before, after);
    assert_ptr_equal(rewritten(&tn_simplify_pass, after), after);
    tn_leave(entry);
  }
}

static tn_node *memory_access(tin_op op, tn_node *const *src, int n_src) {
  tn_node_spec spec = {.op = op, .n_src = n_src, .src = src, .n_args = 1 + (op == TIN_OP_STORE)};
  spec.args = (int64_t[]){0, TIN_OP_NONE};
  spec.dtype = op == TIN_OP_LOAD ? TIN_FLOAT32 : TIN_VOID;
  return tn_node_make(&spec);
}

static void constant_predicates_go(void **state) {
  (void)state;
  tn_node *address = tn_axis(0, 4), *yes = tn_const_int(TIN_BOOL, 1), *no = tn_const_int(TIN_BOOL, 0);
  tn_node *never = memory_access(TIN_OP_LOAD, TIN_LIST(tn_node *, address, no));
  tn_node *always = memory_access(TIN_OP_LOAD, TIN_LIST(tn_node *, address, yes));
  assert_ptr_equal(rewritten(&tn_simplify_pass, never), tn_const_int(TIN_FLOAT32, 0));
  assert_ptr_equal(rewritten(&tn_simplify_pass, memory_access(TIN_OP_STORE, TIN_LIST(tn_node *, address, always, yes))),
                   memory_access(TIN_OP_STORE, TIN_LIST(tn_node *, address, memory_access(TIN_OP_LOAD, &address, 1))));
}

int main(void) {
  const struct CMUnitTest tests[] = {
      IR_TEST(patterns_match_in_either_order_and_to_a_fixed_point),
      IR_TEST(faulty_rules_are_errors),
      IR_TEST(each_rule_fires_and_keeps_values),
      IR_TEST(all_rules_together_keep_values),
      IR_TEST(constant_predicates_go),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
