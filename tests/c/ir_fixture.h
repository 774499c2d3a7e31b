/* For tests that work on nodes: each runs inside tn_enter, and must leave no node alive. */
#ifndef TN_TESTS_IR_FIXTURE_H
#define TN_TESTS_IR_FIXTURE_H

#include "ir/evaluate.h"
#include "ir/inspect.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

static inline int enter_library(void **state) {
  (void)state;
  tin_error_clear();
  return (int)tn_enter();
}

static inline int leave_library(void **state) {
  (void)state;
  tn_leave(0);
  return tn_node_count() != 0;
}

#define IR_TEST(function) cmocka_unit_test_setup_teardown(function, enter_library, leave_library)

/* The next number from `lo` to `hi` of a fixed stream. */
static inline int64_t pick(int64_t lo, int64_t hi) {
  static uint64_t count;
  return lo + (int64_t)(tn_mix(tn_mix(++count, 0), 0) % (uint64_t)(hi - lo + 1));
}

/* FUZZ_FACTOR=100 makes the random tests run a hundred times as long. */
static inline int rounds(int usual) {
  const char *factor = getenv("FUZZ_FACTOR");
  return usual * (factor ? (int)strtol(factor, NULL, 10) : 1);
}

static inline tn_node *launch_scalar(tin_dtype dtype, int64_t slot, int64_t lo, int64_t hi) {
  return tn_node_make(
      &(tn_node_spec){.op = TIN_OP_SCALAR, .dtype = dtype, .n_args = 3, .args = (int64_t[]){slot, lo, hi}});
}

#endif
