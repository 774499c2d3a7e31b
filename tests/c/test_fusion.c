/* What the scheduler fuses and stores, seen through the counters. Values are checked by the random-graph tests. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "tinsmith.h"

static int open_scope(void **state) {
  static tin_scope scope;
  scope = tin_scope_begin();
  *state = &scope;
  return 0;
}

static int close_scope(void **state) {
  tin_scope_end(*(tin_scope *)*state);
  return 0;
}

static tin_tensor *input(const tin_dim *shape, int rank) {
  tin_tensor *x = tin_rand(shape, rank, TIN_FLOAT32, "CPU");
  assert_int_equal(tin_realize(TIN_TENSORS(x)), TIN_OK);
  return x;
}

/* The counters of one realize, with the peak counted from the memory in use before it. */
static tin_counters work_of(tin_tensor *const *tensors, int n_tensors) {
  tin_counters before, after;
  tin_device_trim();
  tin_counters_reset();
  assert_int_equal(tin_device_counters("CPU", &before), TIN_OK);
  if (tin_realize(tensors, n_tensors) != TIN_OK) fail_msg("%s", tin_error_message());
  assert_int_equal(tin_device_counters("CPU", &after), TIN_OK);
  after.memory_peak -= before.memory_used;
  return after;
}

static void gradients_of(tin_tensor *y, tin_tensor *const *targets, int n_targets, tin_tensor **gradients) {
  tin_tensor *seed = input(tin_shape(y), tin_rank(y));
  assert_int_equal(tin_gradient(y, seed, targets, n_targets, gradients), TIN_OK);
}

static void test_elementwise_results_share_a_kernel(void **state) {
  (void)state;
  tin_tensor *a = input(TIN_INTS(30, 40)), *b = input(TIN_INTS(40, 30));
  tin_tensor *sum = tin_add(a, tin_transpose(b, 0, 1));
  assert_int_equal(work_of(TIN_TENSORS(tin_relu(sum), tin_exp(sum), tin_neg(a))).kernels, 1);
}

/* The activation reads its input twice, and two kernels read the activation. */
static void test_an_epilogue_runs_on_to_where_its_readers_part(void **state) {
  (void)state;
  tin_tensor *x = input(TIN_INTS(30, 40)), *w = input(TIN_INTS(40, 50)), *bias = input(TIN_INTS(50));
  int64_t work[2];
  for (int is_forced = 0; is_forced < 2; is_forced++) {
    tin_tensor *y = tin_add(tin_matmul(x, w), bias);
    y = tin_mul(y, tin_erf(y));
    if (is_forced) y = tin_contiguous(y);
    work[is_forced] = (int64_t)work_of(TIN_TENSORS(tin_div(y, tin_max(y, TIN_INTS(0), TIN_KEEP_DIMS)))).ops;
  }
  assert_int_equal(work[0], work[1]);
}

static void test_a_reshaped_scan_or_scatter_is_not_copied(void **state) {
  (void)state;
  tin_tensor *table = input(TIN_INTS(30, 40)), *gradient;
  assert_int_equal(work_of(TIN_TENSORS(tin_contiguous(tin_flatten(tin_cumsum(table, 0), 0, -1)))).kernels, 1);

  tin_tensor *positions = tin_cast(input(TIN_INTS(5, 40)), TIN_INT32);
  gradients_of(tin_gather_ex(table, 0, positions, TIN_OUT_OF_RANGE_IGNORE), TIN_TENSORS(table), &gradient);
  assert_int_equal(work_of(TIN_TENSORS(tin_contiguous(tin_flatten(gradient, 0, -1)))).kernels, 2);
}

static void test_softmax_and_layernorm_are_one_kernel_each_way(void **state) {
  (void)state;
  tin_tensor *x = input(TIN_INTS(4, 16, 100)), *residual = input(TIN_INTS(4, 16, 100)), *gradient;
  assert_int_equal(work_of(TIN_TENSORS(tin_softmax(x, TIN_INTS(-1), TIN_AUTO))).kernels, 1);

  tin_tensor *normal = tin_layernorm(tin_add(x, residual), TIN_INTS(-1), 1e-5);
  gradients_of(normal, TIN_TENSORS(x), &gradient);
  assert_int_equal(work_of(TIN_TENSORS(gradient)).kernels, 1);
  assert_int_equal(work_of(TIN_TENSORS(tin_tanh(normal))).kernels, 1);
}

static void test_sibling_reductions_read_their_input_once(void **state) {
  (void)state;
  tin_tensor *x = input(TIN_INTS(500, 24));
  tin_tensor *total = tin_sum(x, TIN_INTS(0), TIN_DROP_DIMS), *peak = tin_max(x, TIN_INTS(0), TIN_DROP_DIMS);
  assert_int_equal(work_of(TIN_TENSORS(total, peak)).kernels, 1);
}

static void test_long_rows_that_lie_across_an_operand_are_not_walked_twice(void **state) {
  (void)state;
  tin_tensor *x = input(TIN_INTS(128, 8192));
  tin_tensor *others[] = {input(TIN_INTS(128, 8192)), tin_transpose(input(TIN_INTS(8192, 128)), 0, 1)};
  for (int i = 0; i < 2; i++) {
    tin_tensor *total = tin_sum(tin_mul(x, others[i]), TIN_INTS(1), TIN_KEEP_DIMS);
    assert_int_equal(work_of(TIN_TENSORS(tin_sub(x, total))).kernels, 1 + i);
  }
}

static void test_one_write_in_each_row_of_zeros_fuses_with_its_reader(void **state) {
  (void)state;
  tin_tensor *x = input(TIN_INTS(50, 24)), *columns = tin_argmax(x, 1, TIN_KEEP_DIMS);
  assert_int_equal(tin_realize(TIN_TENSORS(columns)), TIN_OK);
  tin_tensor *zeros = tin_expand(tin_cast(tin_int(0), TIN_FLOAT32), TIN_INTS(50, 24));
  tin_tensor *peaks = tin_mul(tin_scatter_ex(zeros, 1, columns, tin_float(1), TIN_OUT_OF_RANGE_IGNORE), x);
  assert_int_equal(work_of(TIN_TENSORS(peaks)).kernels, 1);
}

static void test_spelled_out_matmul_is_the_same_kernel(void **state) {
  (void)state;
  tin_tensor *a = input(TIN_INTS(23, 37)), *b = input(TIN_INTS(37, 19));
  assert_int_equal(tin_option_set("INTERPRET", 0), TIN_OK);
  assert_int_equal(work_of(TIN_TENSORS(tin_matmul(a, b))).compiles, 1);

  tin_tensor *products = tin_mul(tin_reshape(a, TIN_INTS(23, 37, 1)), tin_reshape(b, TIN_INTS(1, 37, 19)));
  tin_counters spelled = work_of(TIN_TENSORS(tin_sum(products, TIN_INTS(1), TIN_DROP_DIMS)));
  assert_int_equal(tin_option_set("INTERPRET", -1), TIN_OK);
  assert_int_equal(spelled.kernels, 1);
  assert_int_equal(spelled.compiles, 0);
}

static void test_bias_and_activation_are_an_epilogue(void **state) {
  (void)state;
  tin_tensor *y = tin_linear(input(TIN_INTS(3, 20, 30)), input(TIN_INTS(30, 40)), input(TIN_INTS(40)), TIN_AUTO);
  assert_int_equal(work_of(TIN_TENSORS(tin_tanh(y))).kernels, 1);
}

static void test_a_slice_of_a_product_computes_only_the_slice(void **state) {
  (void)state;
  tin_tensor *y = tin_matmul(input(TIN_INTS(100, 30)), input(TIN_INTS(30, 40)));
  assert_int_equal(work_of(TIN_TENSORS(tin_add(tin_narrow(y, 0, 98, 2), tin_float(1)))).ops, 2 * 40 * (2 * 30 + 1));
}

static void test_conv_and_its_gradients_need_no_im2col_buffer(void **state) {
  (void)state;
  for (int64_t stride = 1; stride <= 2; stride++) {
    tin_tensor *x = input(TIN_INTS(2, 4, 24, 24)), *weight = input(TIN_INTS(4, 4, 5, 5)), *gradients[2];
    tin_tensor *y = tin_conv(x, weight, NULL, 1, TIN_INTS(stride), TIN_INTS(1), TIN_INTS(2), TIN_AUTO);
    gradients_of(y, TIN_TENSORS(x, weight), gradients);
    tin_tensor *results[] = {gradients[0], gradients[1], y};
    for (int i = 0; i < 3; i++) {
      tin_counters work = work_of(&results[i], 1);
      assert_int_equal(work.kernels, 1);
      assert_in_range(work.memory_peak, 0, 2 * sizeof(float) * tin_numel(x));
    }
  }
}

static void count_contractions(void *count, tin_log_level level, const char *message) {
  (void)level;
  *(int *)count += strstr(message, "kernel contraction_8_31_2_over") != NULL;
}

/* With one image, only the positions reuse the weights, so no mask on positions may fall on the weights. */
static void test_a_strided_transposed_conv_of_one_image_is_a_contraction(void **state) {
  (void)state;
  int n_contractions = 0;
  tin_set_log_callback(count_contractions, &n_contractions);
  assert_int_equal(tin_option_set("DEBUG", 3), TIN_OK);
  tin_tensor *y = tin_conv_transpose(input(TIN_INTS(1, 16, 30)), input(TIN_INTS(16, 8, 5)), NULL, 1, TIN_INTS(2),
                                     TIN_INTS(1), TIN_INTS(1), TIN_INTS(0));
  work_of(&y, 1);
  assert_int_equal(tin_option_set("DEBUG", 0), TIN_OK);
  tin_set_log_callback(NULL, NULL);
  assert_int_equal(n_contractions, 1);
}

static void test_a_long_chain_reuses_its_memory(void **state) {
  (void)state;
  tin_tensor *x = input(TIN_INTS(256, 16)), *weight = input(TIN_INTS(16, 16));
  for (int i = 0; i < 40; i++) x = tin_tanh(tin_matmul(x, weight));
  tin_counters work = work_of(TIN_TENSORS(x));
  assert_int_equal(work.kernels, 40);
  assert_in_range(work.memory_peak, 0, 4 * sizeof(float) * tin_numel(x));
}

static void test_an_update_in_place_copies_nothing(void **state) {
  (void)state;
  tin_tensor *weight = input(TIN_INTS(64, 64)), *velocity = input(TIN_INTS(64, 64));
  tin_tensor *gradient = tin_matmul(input(TIN_INTS(64, 20)), input(TIN_INTS(20, 64)));
  tin_assign(velocity, tin_add(tin_mul(velocity, tin_float(0.9)), gradient));
  tin_assign(weight, tin_sub(weight, velocity));
  tin_counters work = work_of(TIN_TENSORS(weight, velocity));
  assert_int_equal(work.kernels, 1);
  assert_int_equal(work.memory_peak, 0);
}

#define SCOPED(test) cmocka_unit_test_setup_teardown(test, open_scope, close_scope)

int main(void) {
  const struct CMUnitTest tests[] = {
      SCOPED(test_elementwise_results_share_a_kernel),
      SCOPED(test_softmax_and_layernorm_are_one_kernel_each_way),
      SCOPED(test_an_epilogue_runs_on_to_where_its_readers_part),
      SCOPED(test_a_reshaped_scan_or_scatter_is_not_copied),
      SCOPED(test_a_strided_transposed_conv_of_one_image_is_a_contraction),
      SCOPED(test_sibling_reductions_read_their_input_once),
      SCOPED(test_long_rows_that_lie_across_an_operand_are_not_walked_twice),
      SCOPED(test_one_write_in_each_row_of_zeros_fuses_with_its_reader),
      SCOPED(test_spelled_out_matmul_is_the_same_kernel),
      SCOPED(test_bias_and_activation_are_an_epilogue),
      SCOPED(test_a_slice_of_a_product_computes_only_the_slice),
      SCOPED(test_conv_and_its_gradients_need_no_im2col_buffer),
      SCOPED(test_a_long_chain_reuses_its_memory),
      SCOPED(test_an_update_in_place_copies_nothing),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
