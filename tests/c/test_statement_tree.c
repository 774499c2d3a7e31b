/* What the tree of generated code prints in each dialect, and what it refuses. */
#include <string.h>

#include "codegen/tree.h"
#include "tensor_checks.h"

typedef void builder(tn_writer *w, const void *subject);

static tin_status write_in(tn_dialect dialect, builder *build, const void *subject, tn_unit *unit) {
  *unit = (tn_unit){0};
  return tn_write_unit(&(tn_writer){&tn_syntaxes[dialect]}, build, subject, unit);
}

static void assert_prints(tn_dialect dialect, builder *build, const char *expected) {
  tn_unit unit;
  assert_ok(write_in(dialect, build, NULL, &unit));
  assert_string_equal(unit.text.at, expected);
  tn_unit_free(&unit);
}

static void build_formulas(tn_writer *w, const void *subject) {
  (void)subject;
  tn_formula *x = tn_new_variable(w, "x", I32), *sum = F("$ + 2", x), *always = NULL;
  DO("$ = $ * $ - ($ - $)", x, sum, sum, x, -3);
  DO("$ = -$ + (u64)$ + (i32)$", x, F("-$", x), sum, x);
  DO("$ = $ & $ $ 1", x, sum, x, "<<");
  DO("$ = (2 * $ + 0) * 1 + 1 * $ / 1", x, 3, x);
  DO("$ = $ ? $ && $ : 7", x, always, always, sum);
  DO("$ += $", x, INT64_MIN);
}

static void operands_keep_their_grouping_and_numbers_fold(void **state) {
  (void)state;
  assert_prints(TN_DIALECT_C, build_formulas,
                "x_0 = (x_0 + 2) * (x_0 + 2) - (x_0 - -3);\n"
                "x_0 = -(-x_0) + (u64)(x_0 + 2) + x_0;\n"
                "x_0 = (x_0 + 2) & (x_0 << 1);\n"
                "x_0 = 6 + x_0;\n"
                "x_0 = x_0 + 2;\n"
                "x_0 += (i64)0x8000000000000000u;\n");
}

static void build_blocks(tn_writer *w, const void *subject) {
  (void)subject;
  tn_formula *to = tn_new_variable(w, "to", (tn_type){TIN_FLOAT32, .pointers = 1, .space = TN_GLOBAL});
  tn_open_function(w, "void", "clear", SERIES(to));
  FOR (row, I32, 0, 8, 1) {
    w->block->unroll = 2;
    OPEN_FOR(column, I64, row, 9, 4);
    IF ("$ == $", row, column) ADD(TN_CONTINUE);
    DO("$[min($, 5)] = 0", to, column);
  }
  ADD(TN_BARRIER);
}

static void a_block_closes_those_in_it_and_each_dialect_has_its_words(void **state) {
  (void)state;
#define LOOPS                                                                                                          \
  "  #pragma unroll 2\n"                                                                                               \
  "  for (i32 row_1 = 0; row_1 < 8; row_1 += 1) {\n"                                                                   \
  "    for (i64 column_2 = row_1; column_2 < 9; column_2 += 4) {\n"                                                    \
  "      if (row_1 == column_2) continue;\n"                                                                           \
  "      to_0[min(column_2, 5)] = 0;\n"                                                                                \
  "    }\n"                                                                                                            \
  "  }\n"
  assert_prints(TN_DIALECT_CUDA, build_blocks, "void clear(f32 *to_0) {\n" LOOPS "  __syncthreads();\n}\n");
  assert_prints(TN_DIALECT_OPENCL, build_blocks,
                "void clear(__global f32 *to_0) {\n" LOOPS
                "  barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);\n}\n");
}

static void build_call(tn_writer *w, const void *text) { DO(text, ((tn_type){TIN_FLOAT32, 8})); }

static void a_call_brings_its_helper_after_those_that_it_calls(void **state) {
  (void)state;
  static const char *const names[] = {"f32x8", "i32x8", "swap_4_f32x8"};
  tn_unit unit;
  assert_ok(write_in(TN_DIALECT_C, build_call, "swap<4, $>(0)", &unit));
  assert_int_equal(unit.helpers.count, TN_COUNT(names));
  for (int i = 0; i < TN_COUNT(names); i++) assert_string_equal(unit.helpers.at[i].name, names[i]);
  tn_unit_free(&unit);
}

static void a_mistake_is_an_error_at_once(void **state) {
  (void)state;
  static const char *const mistakes[][2] = {
      {"no_such<$>(0)", "no helper no_such_f32x8"},
      {"swap<$>(0)", "no helper swap_f32x8"},
      {"splat<$>(0, 1)", "as many arguments"},
      {"splat<$>(stray)", "needs ("},
      {"splat<$>($)", "an operand"},
      {"f32_from_bits(0)", "all its operands"},
  };
  tn_unit unit;
  for (int i = 0; i < TN_COUNT(mistakes); i++)
    assert_failure(write_in(TN_DIALECT_C, build_call, mistakes[i][0], &unit) != TIN_OK, TIN_ERR_COMPILE,
                   mistakes[i][1]);
  assert_failure(write_in(TN_DIALECT_CUDA, build_call, "splat<$>(0)", &unit) != TIN_OK, TIN_ERR_COMPILE, "no helper");
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(operands_keep_their_grouping_and_numbers_fold),
      cmocka_unit_test(a_block_closes_those_in_it_and_each_dialect_has_its_words),
      cmocka_unit_test(a_call_brings_its_helper_after_those_that_it_calls),
      cmocka_unit_test(a_mistake_is_an_error_at_once),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
