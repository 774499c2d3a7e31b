/* Short ways to make float32 vectors and to check them, for the tests of what programs mean. */
#ifndef TENSOR_CHECKS_H
#define TENSOR_CHECKS_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "tinsmith.h"

#define FLOATS(...) TIN_LIST(const float, __VA_ARGS__)
#define VECTOR(...) vector_of(FLOATS(__VA_ARGS__))
#define assert_values(x, ...) check_values(x, FLOATS(__VA_ARGS__), __FILE__, __LINE__)
#define assert_ok(status) check_ok(status, __FILE__, __LINE__)
/* `failed` is true, and the latest failure has this kind and contains `words`. Clears the failure. */
#define assert_failure(failed, kind, words) check_failure(failed, kind, words, __FILE__, __LINE__)
/* A test that runs in a scope of its own. */
#define SCOPED_TEST(name) cmocka_unit_test_setup_teardown(name, begin_test_scope, end_test_scope)

tin_tensor *vector_of(const float *values, int count);
tin_tensor *total_of(tin_tensor *x);
/* The gradient of the sum of `y`. */
tin_tensor *gradient_for(tin_tensor *y, tin_tensor *x);
tin_counters counters_now(void);

void check_values(tin_tensor *x, const float *expected, int count, const char *file, int line);
void check_ok(tin_status status, const char *file, int line);
void check_failure(bool failed, tin_status kind, const char *words, const char *file, int line);
int begin_test_scope(void **state);
int end_test_scope(void **state);

#endif
