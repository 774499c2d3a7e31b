/* Capture and replay from C: arguments, closures, variables, and what is refused. */
#include "tensor_checks.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

typedef struct world {
  tin_tensor *state;
  int calls;
} world;

static tin_tensor *first_result(tin_jit *jit, tin_tensor *const *arguments, int count) {
  return tin_tuple_get(tin_jit_call(jit, arguments, count), 0);
}

static tin_tuple *add_state(void *context, tin_tensor *const *arguments, int count) {
  world *w = context;
  w->calls++;
  return tin_tuple_of(TIN_TENSORS(tin_add(arguments[0], w->state)));
}

static void the_third_call_replays_and_results_survive(void **state) {
  world w = {VECTOR(10, 20)};
  tin_jit *jit = tin_jit_new(add_state, &w);
  tin_tensor *results[6];
  for (int i = 0; i < 6; i++) results[i] = first_result(jit, TIN_TENSORS(VECTOR((float)i, 0)));
  for (int i = 0; i < 6; i++) assert_values(results[i], (float)(10 + i), 20);
  assert_int_equal(w.calls, 2);
  assert_int_equal(tin_jit_replays(jit), 4);
}

static void closures_are_bound_by_handle(void **state) {
  world w = {VECTOR(1, 1)};
  tin_jit *jit = tin_jit_new(add_state, &w);
  for (int i = 0; i < 3; i++) assert_values(first_result(jit, TIN_TENSORS(VECTOR(0, 0))), 1, 1);
  tin_assign(w.state, tin_int(5));
  assert_values(first_result(jit, TIN_TENSORS(VECTOR(0, 0))), 5, 5);
  tin_replace(w.state, VECTOR(7, 8));
  assert_values(first_result(jit, TIN_TENSORS(VECTOR(0, 0))), 7, 8);
  assert_int_equal(w.calls, 2);
  tin_replace(w.state, tin_flip(VECTOR(7, 8), TIN_INTS(0)));
  assert_values(first_result(jit, TIN_TENSORS(VECTOR(0, 0))), 8, 7);
}

static void an_argument_that_was_also_a_closure_is_told_apart(void **state) {
  world w = {VECTOR(1, 2)};
  tin_jit *jit = tin_jit_new(add_state, &w);
  for (int i = 0; i < 3; i++) assert_values(first_result(jit, &w.state, 1), 2, 4);
  assert_values(first_result(jit, TIN_TENSORS(VECTOR(10, 10))), 11, 12);
}

static void views_and_shapes_are_part_of_the_key(void **state) {
  world w = {VECTOR(0)};
  tin_jit *jit = tin_jit_new(add_state, &w);
  for (int i = 0; i < 4; i++) {
    assert_values(first_result(jit, TIN_TENSORS(VECTOR(1, 2))), 1, 2);
    assert_values(first_result(jit, TIN_TENSORS(tin_flip(VECTOR(1, 2), TIN_INTS(0)))), 2, 1);
    assert_values(first_result(jit, TIN_TENSORS(VECTOR(1, 2, 3))), 1, 2, 3);
    assert_values(first_result(jit, TIN_TENSORS(tin_float(i))), (float)i);
  }
  assert_int_equal(w.calls, 8);
}

/* Leaves its write pending, and starts from host data that it then changes. */
static tin_tuple *accumulate(void *context, tin_tensor *const *arguments, int count) {
  world *w = context;
  tin_tensor *step = VECTOR(1, 1);
  tin_assign(tin_narrow(step, 0, 0, 1), tin_add(tin_narrow(step, 0, 0, 1), tin_int(1)));
  return tin_assign(w->state, tin_add(w->state, step)) ? tin_tuple_of(NULL, 0) : NULL;
}

static void writes_belong_to_the_plan_and_readers_keep_their_values(void **state) {
  world w = {tin_zeros(TIN_DIMS(2), TIN_FLOAT32, NULL)};
  tin_jit *jit = tin_jit_new(accumulate, &w);
  tin_tensor *before[5];
  for (int i = 0; i < 5; i++) {
    before[i] = tin_retain(tin_neg(w.state));
    assert_non_null(tin_jit_call(jit, NULL, 0));
  }
  assert_values(w.state, 10, 5);
  for (int i = 0; i < 5; i++) {
    assert_values(before[i], (float)(-2 * i), (float)-i);
    tin_release(before[i]);
  }
  assert_true(tin_jit_replays(jit) >= 2);
}

static tin_tuple *increment(void *context, tin_tensor *const *arguments, int count) {
  return tin_assign(arguments[0], tin_add(arguments[0], tin_int(1))) ? tin_tuple_of(NULL, 0) : NULL;
}

static void a_write_to_a_number_that_was_passed_is_kept(void **state) {
  tin_jit *jit = tin_jit_new(increment, NULL);
  for (int i = 0; i < 4; i++) {
    tin_tensor *number = tin_float(i);
    assert_non_null(tin_jit_call(jit, &number, 1));
    assert_values(number, (float)(i + 1));
  }
  assert_int_equal(tin_jit_replays(jit), 2);
}

static tin_tuple *double_by_replacing(void *context, tin_tensor *const *arguments, int count) {
  world *w = context;
  return tin_replace(w->state, tin_add(w->state, w->state)) ? tin_tuple_of(NULL, 0) : NULL;
}

static void replace_inside_the_function_is_replayed(void **state) {
  world w = {VECTOR(1)};
  tin_jit *jit = tin_jit_new(double_by_replacing, &w);
  for (int i = 0; i < 5; i++) assert_non_null(tin_jit_call(jit, NULL, 0));
  assert_values(w.state, 32);
  assert_int_equal(tin_jit_replays(jit), 3);
}

static tin_tuple *add_gradient(void *context, tin_tensor *const *arguments, int count) {
  const world *w = context;
  return tin_backward(total_of(tin_mul(w->state, arguments[0])), NULL) == TIN_OK ? tin_tuple_of(NULL, 0) : NULL;
}

static void gradients_add_up_across_replays(void **state) {
  world w = {VECTOR(1, 1)};
  assert_ok(tin_set_requires_grad(w.state, true));
  tin_jit *jit = tin_jit_new(add_gradient, &w);
  for (int round = 1; round <= 3; round++) {
    assert_ok(tin_set_grad(w.state, NULL));
    for (int i = 1; i <= 3; i++) assert_non_null(tin_jit_call(jit, TIN_TENSORS(VECTOR((float)i, (float)round))));
    assert_values(tin_grad(w.state), 6, (float)(3 * round));
  }
  assert_true(tin_jit_replays(jit) >= 5);
}

/* Writes the second argument at the position that the first gives, and returns the cache up to there. */
static tin_tuple *append(void *context, tin_tensor *const *arguments, int count) {
  world *w = context;
  w->calls++;
  tin_dim position = tin_as_dim(arguments[0]);
  tin_assign(tin_narrow(w->state, 0, position, 1), arguments[1]);
  return tin_tuple_of(TIN_TENSORS(tin_neg(tin_narrow(w->state, 0, 0, tin_dim_add(position, 1)))));
}

static void variables_are_arguments_and_are_checked_at_each_replay(void **state) {
  world w = {VECTOR(0, 0, 0, 0)};
  tin_jit *jit = tin_jit_new(append, &w);
  tin_dim position = tin_variable("position", 0, 9);
  for (int i = 0; i < 4; i++) {
    tin_tensor *so_far = first_result(jit, TIN_TENSORS(tin_from_dim(tin_bind(position, i)), VECTOR(2)));
    assert_true(tin_size(so_far, 0) == tin_dim_add(tin_bind(position, i), 1));
    assert_values(total_of(so_far), (float)(-2 * (i + 1)));
  }
  assert_failure(!tin_jit_call(jit, TIN_TENSORS(tin_from_dim(tin_bind(position, 4)), VECTOR(9))), TIN_ERR_VALUE,
                 "position = 4");
  assert_values(w.state, 2, 2, 2, 2);
  assert_int_equal(w.calls, 2);
}

static tin_tuple *peek(void *context, tin_tensor *const *arguments, int count) {
  double value;
  return tin_item_float(arguments[0], &value) == TIN_OK ? tin_tuple_of(TIN_TENSORS(tin_float(value))) : NULL;
}

static void reading_while_capturing_is_refused(void **state) {
  tin_jit *jit = tin_jit_new(peek, NULL);
  assert_values(first_result(jit, TIN_TENSORS(VECTOR(3))), 3);
  assert_failure(!tin_jit_call(jit, TIN_TENSORS(VECTOR(4))), TIN_ERR_STATE, "capturing");
}

static tin_tuple *draw(void *context, tin_tensor *const *arguments, int count) {
  return tin_tuple_of(TIN_TENSORS(tin_rand(TIN_DIMS(3), TIN_FLOAT32, NULL)));
}

static void replays_continue_the_random_stream(void **state) {
  float plain[5][3];
  assert_ok(tin_manual_seed(3));
  for (int i = 0; i < 5; i++) assert_ok(tin_read(tin_tuple_get(draw(NULL, NULL, 0), 0), plain[i], sizeof plain[i]));
  assert_ok(tin_manual_seed(3));
  tin_jit *jit = tin_jit_new(draw, NULL);
  for (int i = 0; i < 5; i++) assert_values(first_result(jit, NULL, 0), plain[i][0], plain[i][1], plain[i][2]);
  assert_true(tin_jit_replays(jit) >= 2);
}

typedef struct learner {
  tin_tensor *weight;
  tin_optim *optim;
} learner;

static tin_tuple *descend(void *context, tin_tensor *const *arguments, int count) {
  const learner *l = context;
  return tin_minimize(l->optim, total_of(l->weight)) == TIN_OK ? tin_tuple_of(NULL, 0) : NULL;
}

static void an_optimizers_settings_are_seen(void **state) {
  learner l = {VECTOR(8)};
  l.optim = tin_sgd(&l.weight, 1, 1);
  tin_jit *jit = tin_jit_new(descend, &l);
  for (int i = 0; i < 4; i++) assert_non_null(tin_jit_call(jit, NULL, 0));
  assert_ok(tin_optim_set(l.optim, "weight_decay", 0.5));
  for (int i = 0; i < 2; i++) assert_non_null(tin_jit_call(jit, NULL, 0));
  assert_values(l.weight, -0.5F);
  assert_int_equal(tin_jit_replays(jit), 3);
}

static tin_tuple *first_few(void *context, tin_tensor *const *arguments, int count) {
  return tin_tuple_of(TIN_TENSORS(total_of(tin_narrow(arguments[0], 0, 0, *(const tin_dim *)context))));
}

static tin_tuple *add_host_data(void *context, tin_tensor *const *arguments, int count) {
  return tin_tuple_of(TIN_TENSORS(tin_add(arguments[0], VECTOR(*(const float *)context))));
}

static void outer_variables_and_changing_data_are_not_frozen(void **state) {
  tin_dim length;
  float shift;
  tin_jit *sliced = tin_jit_new(first_few, &length), *shifted = tin_jit_new(add_host_data, &shift);
  for (int i = 1; i <= 4; i++) {
    length = tin_bind(tin_variable("length", 1, 4), i);
    shift = (float)i;
    assert_values(first_result(sliced, TIN_TENSORS(VECTOR(1, 1, 1, 1))), (float)i);
    assert_values(first_result(shifted, TIN_TENSORS(VECTOR(0))), (float)i);
  }
}

static tin_tuple *rebind_state(void *context, tin_tensor *const *arguments, int count) {
  world *w = context;
  tin_tensor *next = tin_retain(tin_add(w->state, arguments[0]));
  tin_release(w->state);
  w->state = next;
  return tin_tuple_of(&next, 1);
}

static void a_pointer_that_the_function_rebinds_is_not_frozen(void **state) {
  world w = {tin_retain(VECTOR(0))};
  tin_jit *jit = tin_jit_new(rebind_state, &w);
  for (int i = 1; i <= 5; i++) assert_values(first_result(jit, TIN_TENSORS(VECTOR(1))), (float)i);
  tin_release(w.state);
}

static void a_new_handle_at_an_old_address_is_another(void **state) {
  world w = {0};
  tin_jit *jit = tin_jit_new(add_state, &w);
  for (int i = 0; i < 7; i++) {
    tin_scope step = tin_scope_begin();
    w.state = VECTOR((float)i);
    assert_values(first_result(jit, TIN_TENSORS(VECTOR(10))), (float)(10 + i));
    tin_scope_end(step);
  }
}

static void a_reached_handle_may_be_another_in_each_call(void **state) {
  world w = {0};
  tin_jit *jit = tin_jit_new(add_state, NULL);
  for (int i = 0; i < 5; i++) {
    w.state = VECTOR((float)i);
    tin_jit_request request = {.context = &w, .n_reached = 1, .tag = i};
    assert_values(tin_tuple_get(tin_jit_call_with(jit, TIN_TENSORS(VECTOR(10), w.state), &request), 0),
                  (float)(10 + i));
    assert_int_equal(request.tag, i < 1 ? i : 1);
  }
  assert_int_equal(w.calls, 2);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      SCOPED_TEST(the_third_call_replays_and_results_survive),
      SCOPED_TEST(closures_are_bound_by_handle),
      SCOPED_TEST(an_argument_that_was_also_a_closure_is_told_apart),
      SCOPED_TEST(views_and_shapes_are_part_of_the_key),
      SCOPED_TEST(writes_belong_to_the_plan_and_readers_keep_their_values),
      SCOPED_TEST(a_write_to_a_number_that_was_passed_is_kept),
      SCOPED_TEST(replace_inside_the_function_is_replayed),
      SCOPED_TEST(gradients_add_up_across_replays),
      SCOPED_TEST(variables_are_arguments_and_are_checked_at_each_replay),
      SCOPED_TEST(reading_while_capturing_is_refused),
      SCOPED_TEST(replays_continue_the_random_stream),
      SCOPED_TEST(an_optimizers_settings_are_seen),
      SCOPED_TEST(outer_variables_and_changing_data_are_not_frozen),
      SCOPED_TEST(a_pointer_that_the_function_rebinds_is_not_frozen),
      SCOPED_TEST(a_new_handle_at_an_old_address_is_another),
      SCOPED_TEST(a_reached_handle_may_be_another_in_each_call),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
