/* Loops on a device that takes launches in batches. */
#include "tinsmith.h"
#include "tinsmith/backend.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

static int longest_batch;

static tin_status launch_batch(void *device, void **batch, const tin_launch *launches, int n_launches) {
  (void)batch;
  if (n_launches > longest_batch) longest_batch = n_launches;
  tin_status status = TIN_OK;
  for (int i = 0; i < n_launches && status == TIN_OK; i++)
    status = tin_backend_interpreter()->launch(device, &launches[i]);
  return status;
}

static void discard_batch(void *device, void *batch) { (void)device, (void)batch; }

/* Appends a digit to a number, and collects the number. */
static tin_tuple *append(void *unused, tin_tensor *const *x, int count) {
  (void)unused, (void)count;
  tin_tensor *number = tin_add(tin_mul(x[0], tin_int(10)), x[1]);
  return tin_tuple_of(TIN_TENSORS(number, number));
}

static void all_trips_are_one_batch(void **state) {
  (void)state;
  static tin_backend backend;
  backend = *tin_backend_interpreter();
  backend.name = "BATCHES";
  backend.launch_batch = launch_batch;
  backend.discard_batch = discard_batch;
  assert_int_equal(tin_backend_register(&backend), TIN_OK);
  for (int run = 0; run < 4; run++) {
    tin_scope scope = tin_scope_begin();
    bool reverse = run >= 2;
    int32_t found[5], forwards[] = {1, 12, 123, 1234, 12345}, backwards[] = {54321, 5432, 543, 54, 5};
    tin_tensor *digits = tin_from_data((const int32_t[]){1, 2, 3, 4, 5}, TIN_DIMS(5), TIN_INT32, backend.name);
    tin_tuple *results = tin_scan_loop(append, NULL, TIN_TENSORS(tin_int(0)), &digits, 1, TIN_NONE, reverse);
    longest_batch = 0;
    assert_int_equal(tin_read(tin_tuple_get(results, 1), found, sizeof found), TIN_OK);
    assert_memory_equal(found, reverse ? backwards : forwards, sizeof found);
    assert_true(run % 2 == 0 || longest_batch >= 5);
    tin_scope_end(scope);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(all_trips_are_one_batch)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
