/* Short ways to make float32 vectors and to check them. */
#include "tensor_checks.h"

#include <math.h>
#include <string.h>

enum { MAX_VALUES = 64 };

static tin_scope test_scope;

tin_tensor *vector_of(const float *values, int count) {
  return tin_from_data(values, TIN_DIMS(count), TIN_FLOAT32, NULL);
}

tin_tensor *total_of(tin_tensor *x) { return tin_sum(x, TIN_ALL_AXES, TIN_DROP_DIMS); }

tin_tensor *gradient_for(tin_tensor *y, tin_tensor *x) {
  tin_tensor *gradient = NULL;
  tin_gradient(total_of(y), NULL, &x, 1, &gradient);
  return gradient;
}

tin_counters counters_now(void) {
  tin_counters counters = {0};
  assert_ok(tin_counters_total(&counters));
  return counters;
}

void check_ok(tin_status status, const char *file, int line) {
  if (status == TIN_OK) return;
  print_error("%s\n", tin_error_message());
  _fail(file, line);
}

void check_values(tin_tensor *x, const float *expected, int count, const char *file, int line) {
  float values[MAX_VALUES];
  assert_in_range(count, 0, MAX_VALUES);
  check_ok(tin_read(tin_cast(x, TIN_FLOAT32), values, (size_t)count * sizeof(float)), file, line);
  for (int i = 0; i < count; i++) {
    if (values[i] == expected[i] || fabsf(values[i] - expected[i]) <= 1e-5f * fabsf(expected[i])) continue;
    print_error("element %d is %g, not %g\n", i, values[i], expected[i]);
    _fail(file, line);
  }
}

void check_failure(bool failed, tin_status kind, const char *words, const char *file, int line) {
  if (!failed || tin_error_kind() != kind || !strstr(tin_error_message(), words)) {
    print_error("expected a failure of kind %d about \"%s\", but got kind %d: %s\n", kind, words, tin_error_kind(),
                tin_error_message());
    _fail(file, line);
  }
  tin_error_clear();
}

int begin_test_scope(void **state) {
  (void)state;
  tin_error_clear();
  test_scope = tin_scope_begin();
  return 0;
}

int end_test_scope(void **state) {
  (void)state;
  tin_scope_end(test_scope);
  return 0;
}
