/* Nodes: deduplication, inference, walks, the verifier, the printer and digests. */
#include "ir_fixture.h"

#include <pthread.h>

#define assert_shape(node, expected) assert_string_equal(tn_shape_text((node)->shape, (node)->rank).text, expected)

/* The args are the slot and then the shape. */
static tn_node *placed_param(const tn_placement *placement, const int64_t *args, int n_args) {
  return tn_node_make(&(tn_node_spec){
      .op = TIN_OP_PARAM, .dtype = TIN_FLOAT32, .n_args = n_args, .args = args, .placement = placement});
}

static tn_node *param(const int64_t *args, int n_args) { return placed_param(NULL, args, n_args); }

static tn_node *replaced(tn_node *root, tn_node *old, tn_node *new) {
  tn_map replacements = {0};
  bool done = old && new &&tn_map_set(&replacements, old, new) && tn_substitute(&root, 1, &replacements);
  tn_map_free(&replacements);
  return done ? root : NULL;
}

static void equal_nodes_are_one(void **state) {
  (void)state;
  tn_node *x = param(TIN_INTS(0, 3));
  assert_ptr_equal(tn_unary(TIN_OP_EXP, x), tn_unary(TIN_OP_EXP, param(TIN_INTS(0, 3))));
  assert_ptr_not_equal(tn_const_float(TIN_FLOAT32, 0.0), tn_const_float(TIN_FLOAT32, -0.0));
  assert_ptr_equal(tn_const_float(TIN_FLOAT16, 1.0001), tn_const_int(TIN_FLOAT16, 1));
  assert_null(tn_binary(TIN_OP_ADD, x, NULL));
}

static tn_node *slice_at(tn_node *x, int64_t start) { return tn_apply(TIN_OP_SHRINK, x, TIN_INTS(start, 1)); }

static void a_node_is_found_after_its_elder_siblings_are_gone(void **state) {
  (void)state;
  enum { SIBLINGS = 20 };
  tn_node *x = param(TIN_INTS(0, SIBLINGS + 1));
  tn_entry inner = tn_enter();
  for (int i = 0; i < SIBLINGS; i++) assert_non_null(slice_at(x, i));
  tn_node *youngest = tn_ref(slice_at(x, SIBLINGS));
  tn_leave(inner);
  tn_to_pool(youngest);
  assert_ptr_equal(slice_at(x, SIBLINGS), youngest);
  for (int i = 0; i < SIBLINGS; i++) {
    tn_node *again = slice_at(x, i);
    assert_int_equal(again->args[0], i);
    assert_ptr_equal(slice_at(x, i), again);
  }
}

static void shapes_follow_from_args(void **state) {
  (void)state;
  tn_node *x = param(TIN_INTS(0, 2, 10)), *windows = tn_apply(TIN_OP_WINDOW, x, TIN_INTS(1, 3, 2, 2));
  assert_shape(windows, "(2, 3, 3)");
  assert_shape(tn_apply(TIN_OP_FOLD, windows, TIN_INTS(1, 10, 2, 2)), "(2, 10)");
  assert_shape(tn_apply(TIN_OP_PERMUTE, x, TIN_INTS(1, 0)), "(10, 2)");
  assert_shape(tn_apply(TIN_OP_PAD, x, TIN_INTS(1, 0, 2, 3)), "(3, 15)");
  assert_shape(tn_apply(TIN_OP_SHRINK, x, TIN_INTS(1, 1, 2, 3)), "(1, 3)");
  assert_shape(tn_apply(TIN_OP_REDUCE, x, TIN_INTS(TIN_OP_ADD, 2)), "(2, 1)");
  assert_shape(tn_apply(TIN_OP_STRIDED, param(TIN_INTS(0, 99)), TIN_INTS(7, 4, 1, 5, 2)), "(4, 5)");
  assert_shape(tn_binary(TIN_OP_LT, tn_const_int(TIN_FLOAT32, 0), x), "(2, 10)");
  assert_null(tn_apply(TIN_OP_EXPAND, x, TIN_INTS(1LL << 40, 1LL << 40, 2, 10)));
  assert_null(param(TIN_INTS(0, -3)));
  assert_null(param(TIN_INTS(0, INT64_MIN + 77)));
}

static void a_node_keeps_its_symbolic_shape_alive(void **state) {
  (void)state;
  tn_entry inner = tn_enter();
  tn_node *padded = tn_ref(tn_apply(TIN_OP_PAD, param(TIN_INTS(0, tn_dim(tn_variable("n", 1, 9)))), TIN_INTS(1, 1)));
  tn_leave(inner);
  tn_to_pool(padded);
  assert_shape(padded, "(n + 2,)");
  assert_int_equal(tn_max_elements(padded), 11);
  assert_shape(replaced(padded, tn_variable("n", 1, 9), tn_index(4)), "(6,)");
}

static void a_split_survives_where_each_device_can_go_on_alone(void **state) {
  (void)state;
  int devices[] = {0, 1};
  tin_dim n = tn_dim(tn_variable("n", 1, 9));
  tn_node *x = placed_param(tn_place(devices, 2, 2), TIN_INTS(0, 1, n, 8));
  assert_int_equal(tn_apply(TIN_OP_RESHAPE, x, TIN_INTS(1, n, 2, 4))->placement->axis, 2);
  assert_int_equal(tn_apply(TIN_OP_RESHAPE, x, TIN_INTS(n, 1, 1, 8))->placement->axis, 3);
  assert_int_equal(tn_apply(TIN_OP_RESHAPE, x, TIN_INTS(tn_dim_mul(n, 8)))->placement->axis, -1);
  assert_int_equal(tn_apply(TIN_OP_PERMUTE, x, TIN_INTS(2, 0, 1))->placement->axis, 0);
  assert_int_equal(tn_apply(TIN_OP_EXPAND, x, TIN_INTS(5, 3, n, 8))->placement->axis, 3);
  assert_int_equal(tn_apply(TIN_OP_REDUCE, x, TIN_INTS(TIN_OP_ADD, 2))->placement->axis, 2);
  assert_int_equal(tn_apply(TIN_OP_REDUCE, x, TIN_INTS(TIN_OP_ADD, 4))->placement->axis, -1);
  tn_node *whole = placed_param(tn_place(devices, 2, -1), TIN_INTS(1, 1, n, 8));
  assert_ptr_equal(tn_binary(TIN_OP_ADD, whole, x)->placement, x->placement);
  assert_null(tn_binary(TIN_OP_ADD, x, placed_param(tn_place(devices, 1, -1), TIN_INTS(1, 1, n, 8))));
}

static void *walk_a_long_chain(void *succeeded) {
  tn_entry entry = tn_enter();
  tn_node *x = param(TIN_INTS(0, 3)), *chain = x;
  for (int i = 0; i < 100000; i++) chain = tn_binary(TIN_OP_ADD, chain, chain);
  tn_node *other = replaced(chain, x, param(TIN_INTS(1, 4)));
  *(bool *)succeeded = other && other->shape[0] == 4 && tn_verify("test", &other, 1) == TIN_OK;
  tn_leave(entry);
  return NULL;
}

static void long_chains_need_no_deep_stack(void **state) {
  (void)state;
  bool succeeded = false;
  pthread_t thread;
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, (size_t)512 * 1024);
  assert_int_equal(pthread_create(&thread, &attributes, walk_a_long_chain, &succeeded), 0);
  pthread_join(thread, NULL);
  pthread_attr_destroy(&attributes);
  assert_true(succeeded);
  assert_int_equal(tn_node_count(), 0);
}

static void the_verifier_finds_malformed_nodes(void **state) {
  (void)state;
  tn_node *x = param(TIN_INTS(0, 2, 3));
  tn_node *malformed[] = {
      tn_binary(TIN_OP_ADD, x, param(TIN_INTS(1, 3, 2))),
      tn_binary(TIN_OP_ADD, x, tn_const_int(TIN_INT32, 1)),
      tn_binary(TIN_OP_XOR, x, x),
      tn_bitcast(x, TIN_INT8),
      tn_apply(TIN_OP_RESHAPE, x, TIN_INTS(7)),
      tn_apply(TIN_OP_EXPAND, x, TIN_INTS(4, 3)),
      tn_apply(TIN_OP_PERMUTE, x, TIN_INTS(1, 1)),
      tn_apply(TIN_OP_SHRINK, x, TIN_INTS(0, 2, 1, 3)),
      tn_apply(TIN_OP_REDUCE, x, TIN_INTS(TIN_OP_SUB, 1)),
      tn_binary(TIN_OP_AFTER, param(TIN_INTS(1, 2, 3)), tn_binary(TIN_OP_STORE, x, x)),
  };
  for (int i = 0; i < TN_COUNT(malformed); i++) assert_int_equal(tn_verify("test", &malformed[i], 1), TIN_ERR_STATE);
  tn_node *sound = tn_binary(TIN_OP_AFTER, x, tn_binary(TIN_OP_STORE, tn_apply(TIN_OP_FLIP, x, TIN_INTS(1)), x));
  assert_int_equal(tn_verify("test", &sound, 1), TIN_OK);
}

static tn_digest digest_of_difference(int64_t first_serial, int64_t second_serial) {
  tn_node *operands[2];
  for (int i = 0; i < 2; i++) {
    int64_t args[] = {i ? second_serial : first_serial, 3};
    operands[i] = tn_node_make(&(tn_node_spec){.op = TIN_OP_EMPTY, .dtype = TIN_INT8, .n_args = 2, .args = args});
  }
  tn_digest digest = {0};
  assert_true(tn_graph_digest(&digest, (tn_node *[]){tn_binary(TIN_OP_SUB, operands[0], operands[1])}, 1));
  return digest;
}

static void digests_see_sharing_but_not_serials(void **state) {
  (void)state;
  assert_true(tn_digest_equal(digest_of_difference(1, 2), digest_of_difference(9, 4)));
  assert_false(tn_digest_equal(digest_of_difference(1, 2), digest_of_difference(1, 1)));
}

static tn_node *a_symbolic_address(void) {
  tn_node *n = tn_variable("n", 1, 9), *flat = tn_axis(0, tn_dim_mul(tn_dim(n), 12));
  tn_node *row = tn_floordiv(flat, n), *column = tn_mod(flat, n);
  tn_node *address =
      tn_add(tn_mul(tn_add(tn_mul_int(tn_floordiv(row, tn_index(4)), 4), tn_mod(row, tn_index(4))), n), column);
  tn_node *predicate = tn_within(tn_add_int(tn_max(column, row), -1), 7);
  return replaced(tn_where(predicate, address, tn_index(0)), n, tn_index(6));
}

static void each_allocation_may_fail(void **state) {
  (void)state;
  tn_label expected = {""};
  for (int64_t countdown = -1, left = -1; left < 0; countdown++) {
    tn_entry entry = tn_enter();
    tin_error_clear();
    tn_alloc_fail_after(countdown);
    tn_node *result = a_symbolic_address();
    left = tn_alloc_fail_after(-1);
    if (countdown < 0) expected = tn_formula_text(result);
    if (result)
      assert_string_equal(tn_formula_text(result).text, expected.text);
    else
      assert_int_equal(tin_error_kind(), TIN_ERR_MEMORY);
    tn_leave(entry);
    assert_int_equal(tn_node_count(), 0);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      IR_TEST(equal_nodes_are_one),
      IR_TEST(a_node_is_found_after_its_elder_siblings_are_gone),
      IR_TEST(shapes_follow_from_args),
      IR_TEST(a_node_keeps_its_symbolic_shape_alive),
      IR_TEST(a_split_survives_where_each_device_can_go_on_alone),
      IR_TEST(the_verifier_finds_malformed_nodes),
      IR_TEST(digests_see_sharing_but_not_serials),
      cmocka_unit_test(long_chains_need_no_deep_stack),
      cmocka_unit_test(each_allocation_may_fail),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
