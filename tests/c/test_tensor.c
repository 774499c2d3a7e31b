/* What a program means: storages, views, writes and their readers, numbers, and gradients. */
#include "ir/node.h"
#include "tensor/storage.h"
#include "tensor_checks.h"

#include <math.h>
#include <string.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"

static tin_tensor *twice(tin_tensor *x) { return tin_mul(x, tin_int(2)); }

static void *address_of(tin_tensor *x) {
  tin_layout layout;
  assert_ok(tin_expose(x, &layout));
  return (float *)layout.base + layout.offset;
}

static void equal_expressions_are_different_tensors(void **state) {
  tin_tensor *a = VECTOR(1, 2), *p = twice(a), *q = twice(a);
  tin_tensor *y = tin_add(p, tin_mul(q, tin_int(5)));
  assert_values(gradient_for(y, p), 1, 1);
  assert_values(gradient_for(y, q), 5, 5);
  assert_values(tin_assign(p, tin_int(0)), 0, 0);
  assert_values(q, 2, 4);
}

static void a_write_shows_through_every_view(void **state) {
  tin_tensor *a = VECTOR(1, 2, 3, 4), *square = tin_reshape(a, TIN_DIMS(2, 2));
  tin_tensor *column = tin_narrow(square, 1, 1, 1), *reversed = tin_flip(a, TIN_INTS(0));
  void *address = address_of(a);
  tin_assign(column, tin_int(0));
  assert_values(reversed, 0, 3, 0, 1);
  assert_values(a, 1, 0, 3, 0);
  assert_ptr_equal(address_of(a), address);
}

static void realizing_a_view_copies_nothing(void **state) {
  tin_tensor *a = VECTOR(1, 2, 3, 4), *tail = tin_narrow(a, 0, 2, 2);
  int64_t kernels = counters_now().kernels;
  assert_ok(tin_realize(&tail, 1));
  assert_values(tail, 3, 4);
  assert_ptr_equal(address_of(tail), (float *)address_of(a) + 2);
  assert_int_equal(counters_now().kernels, kernels);
}

static void contiguous_shares_only_a_whole_storage(void **state) {
  tin_tensor *a = tin_reshape(twice(VECTOR(1, 2, 3, 4)), TIN_DIMS(2, 2));
  assert_true(tin_same_storage(a, tin_contiguous(a)));
  assert_false(tin_same_storage(a, tin_contiguous(tin_permute(a, TIN_INTS(1, 0)))));
  assert_false(tin_same_storage(a, tin_clone(a, NULL)));
}

static void a_retained_reader_keeps_the_old_values(void **state) {
  tin_tensor *a = VECTOR(1, 2), *kept = tin_retain(twice(a));
  assert_ok(tin_realize(TIN_TENSORS(tin_assign(a, tin_int(7)))));
  assert_values(kept, 2, 4);
  tin_release(kept);
}

static void a_temporary_that_lost_its_input_says_so(void **state) {
  tin_tensor *a = VECTOR(1, 2), *temporary = twice(a);
  assert_ok(tin_realize(TIN_TENSORS(tin_assign(a, tin_int(7)))));
  assert_failure(tin_realize(&temporary, 1), TIN_ERR_STATE, "tin_retain");
}

static void readers_of_a_weight_run_first_and_it_is_not_copied(void **state) {
  tin_tensor *weight = tin_full(TIN_DIMS(1 << 16), tin_float(1), TIN_FLOAT32, NULL);
  assert_ok(tin_realize(&weight, 1));
  tin_tensor *loss = tin_retain(total_of(tin_mul(weight, weight)));
  tin_assign(weight, tin_sub(weight, gradient_for(loss, weight)));
  int64_t memory = counters_now().memory_used;
  assert_ok(tin_realize(&weight, 1));
  assert_true(tin_is_realized(loss));
  assert_in_range(counters_now().memory_used, 0, memory + (1 << 16));
  assert_values(loss, 1 << 16);
  tin_release(loss);
}

static void memory_that_is_not_writable_is_left_alone(void **state) {
  static float values[] = {1, 2, 3};
  tin_tensor *a = tin_from_memory(values, TIN_DIMS(3), TIN_FLOAT32, "CPU", false, NULL, NULL);
  tin_assign(tin_narrow(a, 0, 0, 1), tin_int(9));
  assert_values(a, 9, 2, 3);
  assert_true(values[0] == 1);
}

static void count_release(void *count) { ++*(int *)count; }

static void foreign_memory_is_written_in_place_and_released_once(void **state) {
  float values[] = {1, 2};
  int releases = 0;
  tin_scope scope = tin_scope_begin();
  tin_tensor *a = tin_from_memory(values, TIN_DIMS(2), TIN_FLOAT32, "CPU", true, count_release, &releases);
  assert_ok(tin_realize(TIN_TENSORS(tin_assign(a, twice(a)))));
  assert_true(values[1] == 4 && releases == 0);
  tin_scope_end(scope);
  assert_int_equal(releases, 1);
}

static void a_view_that_repeats_elements_cannot_be_written(void **state) {
  tin_tensor *repeated = tin_expand(VECTOR(1, 2), TIN_DIMS(3, 2));
  assert_failure(!tin_assign(repeated, tin_int(0)), TIN_ERR_VALUE, "repeats");
  assert_failure(!tin_assign(tin_window(VECTOR(1, 2, 3), 0, 2, 1, 1), tin_int(0)), TIN_ERR_VALUE, "repeats");
}

static void weak_numbers_take_the_width_they_meet(void **state) {
  tin_tensor *small = tin_cast(VECTOR(1, 2), TIN_INT8), *wide = tin_cast(VECTOR(0), TIN_FLOAT64);
  assert_int_equal(tin_dtype_of(tin_add(small, tin_int(1))), TIN_INT8);
  assert_int_equal(tin_dtype_of(tin_add(small, tin_float(1.5))), TIN_WEAKFLOAT);
  assert_values(tin_lt(small, tin_int(256)), 1, 1);
  assert_values(tin_mul(tin_cast(VECTOR(0x1p-10f), TIN_FLOAT16), tin_int(1 << 17)), 128);

  for (int i = 1; i < 5; i++) {
    double value;
    tin_tensor *chosen = tin_where(tin_eq(wide, tin_int(0)), tin_float(0.1 * i), tin_float(0.2));
    assert_ok(tin_item_float(tin_add(wide, chosen), &value));
    assert_true(value == 0.1 * i);
  }
}

static void a_number_that_changes_stops_making_new_plans(void **state) {
  tin_tensor *a = VECTOR(1, 2);
  int64_t schedules = counters_now().schedules;
  for (int i = 0; i < 50; i++) {
    float shift = (float)i + 0.5f;
    assert_values(tin_add(twice(a), tin_float(shift)), 2 + shift, 4 + shift);
  }
  assert_in_range(counters_now().schedules - schedules, 1, 2);
}

static void one_plan_serves_every_bound_value(void **state) {
  tin_tensor *a = VECTOR(1, 2, 3, 4);
  tin_dim length = tin_variable("length", 0, 6);
  int64_t schedules = counters_now().schedules;
  for (int n = 0; n <= 4; n++)
    assert_values(total_of(tin_narrow(a, 0, 0, tin_bind(length, n))), (float)(n * (n + 1)) / 2);
  assert_int_equal(counters_now().schedules - schedules, 1);
  assert_failure(!tin_narrow(a, 0, 0, tin_bind(length, 5)), TIN_ERR_VALUE, "outside axis 0");
  assert_failure(tin_bind(length, 7) == TIN_DIM_INVALID, TIN_ERR_VALUE, "length");
  assert_failure(tin_realize(TIN_TENSORS(total_of(tin_narrow(a, 0, 0, length)))), TIN_ERR_STATE, "bind it");
}

static void a_computed_tensor_without_a_device_still_meets_any(void **state) {
  tin_tensor *counting = tin_iota(2, TIN_FLOAT32);
  assert_ok(tin_realize(&counting, 1));
  assert_null(tin_device_of(counting));
  assert_values(tin_add(tin_to(VECTOR(5, 5), "CPU:1"), counting), 5, 6);
}

static void bitcast_splits_and_joins_bytes(void **state) {
  tin_tensor *bytes = tin_bitcast(VECTOR(1, -2), TIN_UINT8);
  assert_values(bytes, 0, 0, 128, 63, 0, 0, 0, 192);
  assert_values(tin_bitcast(bytes, TIN_FLOAT32), 1, -2);
  assert_failure(!tin_bitcast(VECTOR(1), TIN_FLOAT64), TIN_ERR_VALUE, "whole number");
}

static void bad_arguments_name_the_op_and_the_values(void **state) {
  tin_tensor *a = VECTOR(1, 2);
  assert_failure(!tin_relu(tin_add(a, VECTOR(1, 2, 3))), TIN_ERR_INDEX, "add: shapes (2");
  assert_failure(!tin_reshape(a, TIN_DIMS(3)), TIN_ERR_VALUE, "reshape: cannot reshape (2");
  assert_failure(!tin_sum(a, TIN_INTS(1), false), TIN_ERR_INDEX, "sum: axis 1");
  assert_failure(!tin_empty(TIN_DIMS(1LL << 40, 1LL << 40), TIN_AUTO, NULL), TIN_ERR_VALUE, "too many elements");
  assert_failure(!tin_as_strided(a, TIN_DIMS(2), TIN_INTS(2), 0), TIN_ERR_VALUE, "outside shape");
  assert_failure(!tin_assign(a, tin_cast(a, TIN_INT32)), TIN_ERR_TYPE, "float32");
  assert_failure(!tin_add(a, tin_to(a, "CPU:1")), TIN_ERR_VALUE, "CPU:1");
  assert_failure(!tin_exp(NULL), TIN_ERR_VALUE, "exp");
}

static void realize_keeps_only_the_history_of_parameters(void **state) {
  tin_tensor *a = VECTOR(1, 2), *square = tin_mul(a, a);
  assert_values(square, 1, 4);
  assert_values(gradient_for(square, a), 2, 4);
  assert_ok(tin_realize(&square, 1));
  assert_null(gradient_for(square, a));
  assert_int_equal(tin_error_kind(), TIN_ERR_STATE);
  tin_error_clear();

  assert_ok(tin_set_requires_grad(a, true));
  square = tin_mul(a, a);
  assert_ok(tin_realize(&square, 1));
  assert_values(gradient_for(square, a), 2, 4);
}

static void verify_checks_the_states_of_versions(void **state) {
  assert_ok(tin_option_set_for_thread("VERIFY", 1));
  tin_tensor *a = VECTOR(1, 2);
  tn_version *version = tn_version_of(a->storage->node);
  assert_values(twice(a), 2, 4);
  tn_version_become(version, TN_STATE_LAZY);
  assert_int_equal(tn_verify_version(version), TIN_ERR_STATE);
  assert_non_null(strstr(tin_error_message(), "was computed became lazy"));
  tin_error_clear();
  assert_int_equal(tin_realize(TIN_TENSORS(twice(a))), TIN_ERR_STATE);
  assert_non_null(strstr(tin_error_message(), "is lazy, but its fields"));
  tin_error_clear();
  tn_version_become(version, TN_STATE_COMPUTED);
  assert_values(twice(a), 2, 4);
  assert_ok(tin_option_unset_for_thread("VERIFY"));
}

static void no_grad_stops_gradients(void **state) {
  tin_tensor *a = VECTOR(1, 2);
  assert_ok(tin_option_set_for_thread("NO_GRAD", 1));
  tin_tensor *target = twice(a);
  assert_ok(tin_option_unset_for_thread("NO_GRAD"));
  assert_values(gradient_for(tin_mul(a, target), a), 2, 4);
}

static void gradients_flow_through_writes(void **state) {
  tin_tensor *a = VECTOR(1, 2, 3), *b = VECTOR(5), *mixed = twice(a);
  tin_assign(tin_narrow(mixed, 0, 1, 1), tin_mul(b, b));
  tin_tensor *y = tin_mul(mixed, VECTOR(1, 10, 100));
  assert_values(y, 2, 250, 600);
  assert_values(gradient_for(y, a), 2, 0, 200);
  assert_values(gradient_for(y, b), 100);
}

static void products_with_zeros_have_exact_gradients(void **state) {
  tin_tensor *x = VECTOR(2, 0, 3), *pair = VECTOR(2, 0, 3, 0);
  tin_tensor *slopes = gradient_for(tin_prod(x, TIN_ALL_AXES, false), x);
  assert_values(slopes, 0, 6, 0);
  assert_values(gradient_for(slopes, x), 3, 5, 2);
  slopes = gradient_for(tin_scan(pair, 0, TIN_OP_MUL), pair);
  assert_values(slopes, 1, 8, 0, 0);
  assert_values(gradient_for(slopes, pair), 4, 12, 2, 6);
}

static void backward_adds_up_for_those_who_want_it(void **state) {
  tin_tensor *wanted = VECTOR(1, 2), *retained = tin_retain(VECTOR(3, 4)), *other = VECTOR(1, 1);
  assert_ok(tin_set_requires_grad(wanted, true));
  for (int i = 0; i < 2; i++) assert_ok(tin_backward(total_of(tin_mul(tin_mul(wanted, retained), other)), NULL));
  assert_null(tin_grad(other));

  /* Only the gradient that was required counts as a reader of what is overwritten. */
  assert_ok(tin_realize(TIN_TENSORS(tin_assign(retained, tin_int(0)), tin_assign(wanted, tin_int(0)))));
  assert_values(tin_grad(wanted), 6, 8);
  tin_release(retained);
}

static void products_that_share_an_operand_stay_contractions(void **state) {
  tin_tensor *x = tin_ones(TIN_DIMS(64, 64), TIN_FLOAT32, NULL), *u = twice(tin_detach(x)), *v = twice(tin_detach(x));
  assert_ok(tin_realize(TIN_TENSORS(x, u, v)));
  tin_tensor *gradient = gradient_for(tin_mul(tin_matmul(x, u), tin_matmul(x, v)), x);
  tin_counters_reset();
  int64_t memory = counters_now().memory_used;
  assert_values(tin_max(gradient, TIN_ALL_AXES, false), 2 * 64 * 2 * 128);
  assert_in_range(counters_now().memory_peak, 0, memory + 64 * 64 * 64);
}

static void a_very_long_chain_needs_no_deep_stack(void **state) {
  tin_tensor *x = VECTOR(1), *y = x;
  for (int i = 0; i < 100000; i++) y = tin_neg(y);
  assert_non_null(gradient_for(y, x));
}

static void unread_gradients_do_not_pile_up(void **state) {
  tin_tensor *data = tin_retain(VECTOR(1, 2)), *weight = tin_retain(VECTOR(1, 1));
  size_t nodes = 0;
  for (int step = 0; step < 30; step++) {
    tin_scope scope = tin_scope_begin();
    assert_ok(tin_backward(total_of(tin_mul(data, weight)), NULL));
    tin_assign(weight, tin_sub(weight, tin_grad(weight)));
    assert_ok(tin_set_grad(weight, NULL));
    assert_ok(tin_realize(&weight, 1));
    tin_scope_end(scope);
    if (step == 9) nodes = tn_node_count();
  }
  assert_int_equal(tn_node_count(), nodes);
  assert_values(weight, -29, -59);
  tin_release(data);
  tin_release(weight);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      SCOPED_TEST(equal_expressions_are_different_tensors),
      SCOPED_TEST(a_write_shows_through_every_view),
      SCOPED_TEST(realizing_a_view_copies_nothing),
      SCOPED_TEST(contiguous_shares_only_a_whole_storage),
      SCOPED_TEST(a_retained_reader_keeps_the_old_values),
      SCOPED_TEST(a_temporary_that_lost_its_input_says_so),
      SCOPED_TEST(readers_of_a_weight_run_first_and_it_is_not_copied),
      SCOPED_TEST(memory_that_is_not_writable_is_left_alone),
      SCOPED_TEST(foreign_memory_is_written_in_place_and_released_once),
      SCOPED_TEST(a_view_that_repeats_elements_cannot_be_written),
      SCOPED_TEST(weak_numbers_take_the_width_they_meet),
      SCOPED_TEST(a_number_that_changes_stops_making_new_plans),
      SCOPED_TEST(one_plan_serves_every_bound_value),
      SCOPED_TEST(a_computed_tensor_without_a_device_still_meets_any),
      SCOPED_TEST(bitcast_splits_and_joins_bytes),
      SCOPED_TEST(bad_arguments_name_the_op_and_the_values),
      SCOPED_TEST(realize_keeps_only_the_history_of_parameters),
      SCOPED_TEST(no_grad_stops_gradients),
      SCOPED_TEST(verify_checks_the_states_of_versions),
      SCOPED_TEST(gradients_flow_through_writes),
      SCOPED_TEST(products_with_zeros_have_exact_gradients),
      SCOPED_TEST(backward_adds_up_for_those_who_want_it),
      SCOPED_TEST(products_that_share_an_operand_stay_contractions),
      SCOPED_TEST(a_very_long_chain_needs_no_deep_stack),
      SCOPED_TEST(unread_gradients_do_not_pile_up),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
