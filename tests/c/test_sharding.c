/* Each device of a split tensor holds, and computes, only its own part. Values are tested from Python. */
#include "tinsmith.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

enum { BATCH = 4, WIDTH = 512, WEIGHT_BYTES = WIDTH * WIDTH * 4 };
static const char *const pair = "INTERP:1,INTERP:2", *const members[] = {"INTERP:1", "INTERP:2"};

static void each_device_has_half_the_weights_and_half_the_work(void **state) {
  (void)state;
  tin_scope scope = tin_scope_begin();
  tin_tensor *first = tin_shard(tin_ones(TIN_DIMS(WIDTH, WIDTH), TIN_FLOAT32, "CPU"), pair, 1);
  tin_tensor *second = tin_shard(tin_ones(TIN_DIMS(WIDTH, WIDTH), TIN_FLOAT32, "CPU"), pair, 0);
  assert_int_equal(tin_realize(TIN_TENSORS(first, second)), TIN_OK);
  tin_counters_reset();

  tin_tensor *x = tin_contiguous(tin_ones(TIN_DIMS(BATCH, WIDTH), TIN_FLOAT32, pair));
  tin_tensor *y = tin_matmul(tin_relu(tin_matmul(x, first)), second);
  double mean = 0;
  assert_int_equal(tin_item_float(tin_mean(y, TIN_ALL_AXES, TIN_DROP_DIMS), &mean), TIN_OK);
  assert_true(mean == (double)WIDTH * WIDTH);
  assert_string_equal(tin_device_of(y), pair);
  assert_int_equal(tin_shard_axis(y), TIN_NONE);

  int64_t all_ops = 2LL * 2 * BATCH * WIDTH * WIDTH;
  for (int i = 0; i < 2; i++) {
    tin_counters counters;
    assert_int_equal(tin_device_counters(members[i], &counters), TIN_OK);
    assert_in_range(counters.memory_peak, WEIGHT_BYTES, WEIGHT_BYTES * 1.3);
    assert_in_range(counters.ops, all_ops * 0.45, all_ops * 0.55);
  }
  tin_scope_end(scope);
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(each_device_has_half_the_weights_and_half_the_work)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
