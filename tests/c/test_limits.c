/* Long runs, deep graphs and huge tensors. */
#include "base/base.h"
#include "small_model.h"

#include <malloc.h>
#include <math.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <time.h>

#include <cmocka.h>

#if !__GLIBC_PREREQ(2, 33)
#define mallinfo2 mallinfo
#endif

static int64_t device_bytes(void) {
  tin_counters counters;
  tin_counters_total(&counters);
  return counters.memory_used + counters.memory_kept;
}

static void training_is_flat(bool replay) {
  tin_scope scope = tin_scope_begin();
  small_model model;
  double first_loss, loss;
  assert_int_equal(small_model_start(&model, replay), TIN_OK);
  for (int i = 0; i < 10; i++) assert_int_equal(small_model_step(&model, &first_loss), TIN_OK);
  int64_t blocks = tn_alloc_balance(), bytes = device_bytes();
  tin_counters_reset();

  for (int i = 0; i < 1000; i++) assert_int_equal(small_model_step(&model, &loss), TIN_OK);
  assert_true(loss < first_loss / 10);
  assert_int_equal(tn_alloc_balance(), blocks);
  assert_int_equal(device_bytes(), bytes);
  tin_counters counters;
  tin_counters_total(&counters);
  assert_int_equal(counters.schedules, 0);
  tin_scope_end(scope);
}

static void memory_is_flat_without_replay(void **state) {
  (void)state;
  tin_option_set("INTERPRET", 1); /* a kernel that moves to compiled code takes memory once */
  training_is_flat(false);
  tin_option_set("INTERPRET", -1);
}

static void memory_is_flat_with_replay(void **state) {
  (void)state;
  training_is_flat(true);
}

static void sum_with_a_new_shape_and_scalar(int step) {
  tin_scope scope = tin_scope_begin();
  int64_t rows = 1 + step % 53, columns = 1 + step % 59;
  tin_tensor *x = tin_contiguous(tin_full(TIN_DIMS(rows, columns), tin_int(step % 1000), TIN_INT32, NULL));
  int64_t sum = 0;
  assert_int_equal(tin_item_int(tin_sum(tin_add(x, tin_int(step)), TIN_ALL_AXES, TIN_DROP_DIMS), &sum), TIN_OK);
  assert_int_equal(sum, rows * columns * (step + step % 1000));
  tin_scope_end(scope);
}

/* A table that grows is one block, so a count of blocks misses it. */
static size_t heap_bytes(void) {
  struct mallinfo2 heap = mallinfo2();
  return heap.uordblks + heap.hblkhd;
}

static void memory_is_flat_with_changing_shapes(void **state) {
  (void)state;
  int step = 0;
  while (step < 10000) sum_with_a_new_shape_and_scalar(step++);
  int64_t blocks = tn_alloc_balance();
  size_t bytes = heap_bytes();
  while (step < 100000) sum_with_a_new_shape_and_scalar(step++);
  assert_in_range(heap_bytes(), 0, bytes + bytes / 10);
  assert_in_range(tn_alloc_balance(), 0, blocks + blocks / 10);
  assert_in_range(device_bytes(), 0, 1 << 20);
}

typedef struct chain {
  int length;
  double value, slope, seconds;
} chain;

/* y = x, then y = -y + x again and again, so after an even number of rounds y = x, and dy/dx = 1. */
static void *run_chain(void *argument) {
  chain *run = argument;
  tin_scope scope = tin_scope_begin();
  tin_tensor *x = tin_from_data(&(float){3}, NULL, 0, TIN_FLOAT32, NULL), *y = x, *slope = NULL;
  for (int i = 0; i < run->length / 2; i++) y = tin_add(tin_neg(y), x);
  tin_gradient(y, NULL, &x, 1, &slope);
  tin_item_float(y, &run->value);
  tin_item_float(slope, &run->slope);
  tin_scope_end(scope);
  struct timespec spent;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &spent);
  run->seconds = (double)spent.tv_sec + (double)spent.tv_nsec * 1e-9;
  return NULL;
}

static double seconds_on_a_small_stack(int length) {
  pthread_attr_t small_stack;
  pthread_t thread;
  chain run = {length};
  pthread_attr_init(&small_stack);
  pthread_attr_setstacksize(&small_stack, 512 << 10);
  assert_int_equal(pthread_create(&thread, &small_stack, run_chain, &run), 0);
  pthread_join(thread, NULL);
  pthread_attr_destroy(&small_stack);
  assert_true(run.value == 3 && run.slope == 1);
  return run.seconds;
}

/* A tenth of the length fits the caches better, but quadratic work would make a factor of 100. */
static void a_long_chain_needs_linear_time_and_no_deep_stack(void **state) {
  (void)state;
  double short_chain = seconds_on_a_small_stack(10000), long_chain = seconds_on_a_small_stack(100000);
  assert_in_range((int)(long_chain / short_chain), 0, 40);
}

static void tensors_pass_two_to_the_31(void **state) {
  (void)state;
  const int64_t rows = 3, columns = (INT64_C(1) << 31) / rows + 4096;
  tin_scope scope = tin_scope_begin();
  tin_tensor *row_numbers = tin_from_data((const uint8_t[]){1, 2, 3}, TIN_DIMS(rows, 1), TIN_UINT8, NULL);
  tin_tensor *x = tin_clone(tin_expand(row_numbers, TIN_DIMS(rows, columns)), NULL);
  tin_tensor *last = tin_narrow(tin_reshape(x, TIN_DIMS(-1)), 0, rows * columns - 1, 1);
  assert_int_equal(tin_realize(&x, 1), TIN_OK);
  int64_t sum = 0;
  tin_assign(last, tin_add(last, tin_int(100)));
  assert_int_equal(tin_item_int(tin_sum(tin_cast(x, TIN_INT64), TIN_ALL_AXES, TIN_DROP_DIMS), &sum), TIN_OK);
  assert_int_equal(sum, 6 * columns + 100);
  tin_scope_end(scope);
  tin_device_trim();
}

static void long_sums_are_accurate(void **state) {
  (void)state;
  static const char *const devices[] = {"INTERP", "CPU"};
  enum { LENGTH = 1 << 25 }; /* where adding 1 to a float32 total would long have stopped */
  for (int i = 0; i < TN_COUNT(devices); i++) {
    tin_scope scope = tin_scope_begin();
    tin_tensor *x = tin_contiguous(tin_full(TIN_DIMS(LENGTH), tin_float(0.1), TIN_FLOAT32, devices[i]));
    double sum = 0;
    assert_int_equal(tin_item_float(tin_sum(x, TIN_ALL_AXES, TIN_DROP_DIMS), &sum), TIN_OK);
    assert_true(fabs(sum / (LENGTH * (double)0.1f) - 1) < 1e-5);
    tin_scope_end(scope);
  }
  tin_device_trim();
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(memory_is_flat_without_replay),
      cmocka_unit_test(memory_is_flat_with_replay),
      cmocka_unit_test(memory_is_flat_with_changing_shapes),
      cmocka_unit_test(a_long_chain_needs_linear_time_and_no_deep_stack),
      cmocka_unit_test(long_sums_are_accurate),
      cmocka_unit_test(tensors_pass_two_to_the_31),
  };
  tin_device_set_default("CPU");
  return cmocka_run_group_tests(tests, NULL, NULL);
}
