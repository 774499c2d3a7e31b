/* Calls and function transforms from C. tests/python/test_calls.py has the larger programs. */
#include "base/base.h"
#include "tensor_checks.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

static tin_tuple *cube(void *context, tin_tensor *const *x, int count) {
  return tin_tuple_of(TIN_TENSORS(tin_mul(x[0], tin_mul(x[0], x[0]))));
}

static tin_tuple *product(void *context, tin_tensor *const *x, int count) {
  return tin_tuple_of(TIN_TENSORS(tin_mul(x[0], x[1])));
}

static tin_tensor *call(tin_function function, void *context, tin_tensor *x, tin_call_options options) {
  return tin_tuple_get(tin_call(function, context, &x, 1, &options), 0);
}

static void no_option_changes_a_value_or_a_gradient(void **state) {
  for (int mode = 0; mode < 4; mode++) {
    tin_tensor *x = VECTOR(1, 2), *y = call(cube, NULL, x, (tin_call_options){"cube", mode & 1, mode & 2});
    tin_tensor *slope = gradient_for(y, x);
    assert_values(y, 1, 8);
    assert_values(slope, 3, 12);
    assert_values(gradient_for(slope, x), 6, 12);
  }
}

static void arguments_that_depend_on_each_other_are_told_apart(void **state) {
  tin_tensor *x = VECTOR(2, 3);
  assert_values(gradient_for(tin_tuple_get(tin_call(product, NULL, TIN_TENSORS(x, x), NULL), 0), x), 4, 6);
  assert_values(gradient_for(tin_tuple_get(tin_call(product, NULL, TIN_TENSORS(x, tin_neg(x)), NULL), 0), x), -4, -6);
}

/* Claims that the gradient is the result. */
static tin_tuple *odd_rule(void *context, tin_tensor *const *given, int count) {
  return tin_tuple_of(TIN_TENSORS(tin_mul(given[0], given[2])));
}

static void count_release(void *count) { ++*(int *)count; }

static void a_rule_replaces_the_gradient_and_is_released_once(void **state) {
  int releases = 0;
  tin_call_options options = {.precompile = true, .gradient = odd_rule, &releases, count_release};
  tin_scope scope = tin_scope_begin();
  tin_tensor *x = VECTOR(1, 2);
  assert_values(gradient_for(call(cube, NULL, x, options), x), 1, 8);
  tin_scope_end(scope);
  assert_int_equal(releases, 1);
  assert_failure(!call(cube, NULL, NULL, options), TIN_ERR_VALUE, "NULL");
  assert_int_equal(releases, 2);
}

static tin_tuple *count_and_add(void *counter, tin_tensor *const *x, int count) {
  return tin_tuple_of(TIN_TENSORS(tin_add(x[0], tin_assign(counter, tin_add(counter, tin_int(1))))));
}

static void a_write_to_a_closure_happens_once(void **state) {
  for (int precompile = 0; precompile < 2; precompile++) {
    tin_tensor *counter = VECTOR(0), *y = VECTOR(0);
    tin_call_options options = {.precompile = precompile, .allow_implicit = true};
    for (int i = 0; i < 3; i++) y = call(count_and_add, counter, y, options);
    assert_values(y, 6);
    assert_true(tin_is_realized(counter));
    assert_values(counter, 3);
  }
  assert_failure(!call(count_and_add, VECTOR(0), VECTOR(0), (tin_call_options){0}), TIN_ERR_STATE, "allow_implicit");
}

static void results_may_take_any_slot_of_a_built_body(void **state) {
  tin_tensor *a = VECTOR(5, 7), *b = VECTOR(1, 2), *outside = VECTOR(10, 100);
  tin_tensor *first = tin_as_param(a, 1), *second = tin_param(3, TIN_DIMS(2), TIN_FLOAT32, NULL);
  tin_tensor *values[] = {tin_sub(first, second), tin_mul(second, outside)};
  tin_tuple *results = tin_call_graph(values, 2, TIN_TENSORS(a, b), (int64_t[]){2, 0}, NULL);
  assert_values(tin_tuple_get(results, 0), 4, 5);
  assert_values(gradient_for(tin_tuple_get(results, 1), outside), 1, 2);
  assert_failure(!tin_call_graph(values, 2, TIN_TENSORS(a, b), NULL, NULL), TIN_ERR_INDEX, "parameter 3");
  assert_failure(tin_realize(values, 1), TIN_ERR_STATE, "outside a call");
}

static void a_store_lands_when_a_tensor_wraps_it(void **state) {
  tin_tensor *cache = VECTOR(0, 0, 0);
  tin_tensor *store = tin_node_store(tin_node_of(tin_narrow(cache, 0, 1, 1)), VECTOR(4));
  tin_tensor *after = tin_node_after(tin_node_of(cache), store);
  assert_values(after, 0, 4, 0);
  assert_values(cache, 0, 0, 0);
  after = tin_node_after(tin_node_of(cache), store);
  assert_true(tin_same_storage(tin_from_node(after), cache));
  assert_values(cache, 0, 4, 0);
}

static tin_tuple *slope_of_cube(void *context, tin_tensor *const *x, int count) {
  return tin_tuple_of(TIN_TENSORS(tin_tuple_get(tin_value_and_grad(cube, NULL, x, 1), 1)));
}

static tin_tuple *slopes_of_cube(void *context, tin_tensor *const *x, int count) {
  return tin_vmap(slope_of_cube, NULL, x, TIN_INTS(0));
}

static void transforms_compose(void **state) {
  tin_tuple *results = tin_jvp(slopes_of_cube, NULL, (tin_tensor *[]){VECTOR(1, 2)}, TIN_TENSORS(VECTOR(1, 10)));
  assert_values(tin_tuple_get(results, 0), 3, 12);
  assert_values(tin_tuple_get(results, 1), 6, 120);
}

static tin_tuple *cube_with_odd_rule(void *context, tin_tensor *const *x, int count) {
  return tin_call(cube, NULL, x, count, &(tin_call_options){.gradient = odd_rule});
}

static tin_status everything_once(void) {
  tin_scope scope = tin_scope_begin();
  tin_tensor *x = VECTOR(1, 2), *counter = VECTOR(0);
  tin_tensor *y = call(count_and_add, counter, x, (tin_call_options){"step", true, true, true});
  tin_tensor *change = tin_tuple_get(tin_jvp(slopes_of_cube, NULL, &y, &x, 1), 1);
  tin_tensor *mapped = tin_tuple_get(tin_vmap(cube_with_odd_rule, NULL, &x, TIN_INTS(0)), 0);
  change = tin_add(change, gradient_for(mapped, x));
  float values[2];
  tin_status status = tin_read(tin_add(change, gradient_for(y, x)), values, sizeof values);
  tin_scope_end(scope);
  if (status == TIN_OK) assert_true(values[0] == 14 && values[1] == 45);
  return status;
}

static void any_allocation_may_fail(void **state) {
  assert_ok(everything_once());
  for (int64_t countdown = 0, left = -1; left < 0; countdown++) {
    tin_error_clear();
    tn_alloc_fail_after(countdown);
    tin_status status = everything_once();
    left = tn_alloc_fail_after(-1);
    if (status != TIN_OK) assert_int_equal(status, TIN_ERR_MEMORY);
  }
}

static void a_statement_is_no_operand(void **state) {
  (void)state;
  tin_tensor *store = tin_node_store(VECTOR(1, 2), VECTOR(3, 4));
  double value;
  assert_non_null(tin_node_sink(&store, 1));
  assert_failure(tin_realize(&store, 1) != TIN_OK, TIN_ERR_TYPE, "statement");
  assert_failure(tin_item_float(tin_node_sink(NULL, 0), &value) != TIN_OK, TIN_ERR_TYPE, "statement");
  assert_failure(!tin_cast(store, TIN_FLOAT32), TIN_ERR_TYPE, "statement");
}

int main(void) {
  const struct CMUnitTest tests[] = {
      SCOPED_TEST(no_option_changes_a_value_or_a_gradient),
      SCOPED_TEST(arguments_that_depend_on_each_other_are_told_apart),
      SCOPED_TEST(a_rule_replaces_the_gradient_and_is_released_once),
      SCOPED_TEST(a_write_to_a_closure_happens_once),
      SCOPED_TEST(results_may_take_any_slot_of_a_built_body),
      SCOPED_TEST(a_store_lands_when_a_tensor_wraps_it),
      SCOPED_TEST(a_statement_is_no_operand),
      SCOPED_TEST(transforms_compose),
      SCOPED_TEST(any_allocation_may_fail),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
