/* Kept results while memory runs out, and while threads read, write and multiply by one weight. */
#include "runtime/runtime.h"
#include "tensor_checks.h"

#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

enum { ROWS = 24, WIDTH = 192, N_THREADS = 3 };

static tin_tensor *filled(int64_t rows, double value) {
  tin_tensor *x = tin_clone(tin_full(TIN_DIMS(rows, WIDTH), tin_float(value), TIN_FLOAT32, NULL), "CPU");
  return tin_realize(&x, 1) == TIN_OK ? x : NULL;
}

/* Gives WIDTH * (w + v * v), where each weight has one value throughout. */
static tin_status apply(tin_tensor *w, tin_tensor *v, double *result) {
  tin_scope scope = tin_scope_begin();
  tin_tensor *x = filled(ROWS, 1), *y = tin_add(tin_matmul(x, w), tin_matmul(x, tin_square(v)));
  tin_status status = tin_item_float(tin_max(y, TIN_ALL_AXES, TIN_DROP_DIMS), result);
  tin_scope_end(scope);
  return status;
}

/* A run that fails must leave the weights whole for the next. */
static void failed_allocations_lose_no_weight(void **state) {
  (void)state;
  int64_t used = counters_now().memory_used;
  for (int countdown = -1, left = -1; countdown <= 0 || left < 0; countdown += 1 + countdown / 64) {
    tin_scope scope = tin_scope_begin();
    tin_tensor *w = filled(WIDTH, 2), *v = filled(WIDTH, 3);
    double result = 0;
    assert_ok(apply(w, v, &result));
    tn_alloc_fail_after(countdown);
    tin_status status = apply(w, v, &result);
    if (status == TIN_OK) status = tin_item_float(tin_max(w, TIN_ALL_AXES, TIN_DROP_DIMS), &(double){0});
    left = (int)tn_alloc_fail_after(-1);
    assert_true(status == TIN_OK ? result == WIDTH * 11 : status == TIN_ERR_MEMORY);
    tin_error_clear();
    assert_ok(apply(w, v, &result));
    assert_true(result == WIDTH * 11);
    tin_scope_end(scope);
    assert_int_equal(counters_now().memory_used, used);
  }
}

static struct {
  tin_tensor *w, *v;
  atomic_int written; /* the least value that `w` can have now */
  atomic_bool failed;
} shared;

static void *multiply(void *writes) {
  for (int i = 1; i <= 120; i++) {
    tin_scope scope = tin_scope_begin();
    int least = shared.written;
    double result = 0;
    /* A product that only a scope holds is refused if the write overtakes it, and is then built again. */
    tin_status status = apply(shared.w, shared.v, &result);
    while (status == TIN_ERR_STATE && !writes && strstr(tin_error_message(), "a write has since replaced"))
      status = apply(shared.w, shared.v, &result);
    if (status != TIN_OK || result < WIDTH * (least + 9)) shared.failed = true;
    if (writes && i % 30 == 0) {
      tin_tensor *w = tin_assign(shared.w, filled(WIDTH, i));
      if (tin_realize(&w, 1) != TIN_OK) shared.failed = true;
      shared.written = i;
    }
    tin_scope_end(scope);
  }
  return NULL;
}

static void no_thread_sees_a_weight_from_before_a_write(void **state) {
  (void)state;
  shared.w = filled(WIDTH, 0);
  shared.v = filled(WIDTH, 3);
  pthread_t threads[N_THREADS];
  for (int i = 0; i < N_THREADS; i++)
    assert_int_equal(pthread_create(&threads[i], NULL, multiply, i ? NULL : &shared), 0);
  for (int i = 0; i < N_THREADS; i++) pthread_join(threads[i], NULL);
  assert_false(shared.failed);
}

int main(void) {
  if (tin_device_set_default("CPU") != TIN_OK || tin_option_set("NO_GRAD", 1) != TIN_OK) return 1;
  const struct CMUnitTest tests[] = {
      SCOPED_TEST(failed_allocations_lose_no_weight),
      SCOPED_TEST(no_thread_sees_a_weight_from_before_a_write),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
