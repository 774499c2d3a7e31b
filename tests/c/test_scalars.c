/* Dtypes, float formats, and what each op does at the edges of its domain. */
#include "ir_fixture.h"

static const tin_dtype narrow_floats[] = {TIN_FP8E4M3,     TIN_FP8E5M2, TIN_FP8E4M3FNUZ,
                                          TIN_FP8E5M2FNUZ, TIN_FLOAT16, TIN_BFLOAT16};

static void promotion_is_the_least_upper_bound(void **state) {
  (void)state;
  static const tin_dtype cases[][3] = {
      {TIN_BOOL, TIN_WEAKINT, TIN_WEAKINT},     {TIN_INT8, TIN_WEAKINT, TIN_INT8},
      {TIN_INT8, TIN_UINT8, TIN_INT16},         {TIN_UINT32, TIN_INT16, TIN_INT64},
      {TIN_UINT8, TIN_INT32, TIN_INT32},        {TIN_INT64, TIN_UINT64, TIN_WEAKFLOAT},
      {TIN_INT8, TIN_WEAKFLOAT, TIN_WEAKFLOAT}, {TIN_INT64, TIN_FP8E4M3, TIN_FP8E4M3},
      {TIN_FP8E4M3, TIN_FP8E5M2, TIN_FLOAT16},  {TIN_FLOAT16, TIN_BFLOAT16, TIN_FLOAT32},
      {TIN_INDEX, TIN_FLOAT16, TIN_FLOAT16},    {TIN_INDEX, TIN_WEAKINT, TIN_INDEX},
  };
  for (int i = 0; i < TN_COUNT(cases); i++) {
    assert_int_equal(tin_dtype_promote(cases[i][0], cases[i][1]), cases[i][2]);
    assert_int_equal(tin_dtype_promote(cases[i][1], cases[i][0]), cases[i][2]);
  }
  assert_string_equal(tin_dtype_name((tin_dtype)99), "invalid");
  for (tin_op op = 0; op < TIN_OP_COUNT; op++) assert_non_null(tin_op_name(op));
}

static double value_of(tin_dtype dtype, uint64_t bits) { return tn_scalar_from_bits(dtype, bits).f; }
static uint64_t bits_of(tin_dtype dtype, double value) { return tn_scalar_to_bits(dtype, (tin_scalar){.f = value}); }

static void every_narrow_float_round_trips_and_ties_go_to_even(void **state) {
  (void)state;
  for (int i = 0; i < TN_COUNT(narrow_floats); i++) {
    tin_dtype dtype = narrow_floats[i];
    uint64_t count = (uint64_t)1 << 8 * tin_dtype_size(dtype);
    for (uint64_t bits = 0; bits < count; bits++) {
      double value = value_of(dtype, bits), next = value_of(dtype, bits + 1), middle = (value + next) / 2;
      assert_int_equal(bits_of(dtype, value), bits);
      if (bits + 1 >= count / 2 || !isfinite(next)) continue;
      assert_int_equal(bits_of(dtype, nextafter(middle, 0)), bits);
      assert_int_equal(bits_of(dtype, middle), bits + bits % 2);
      assert_int_equal(bits_of(dtype, nextafter(middle, INFINITY)), bits + 1);
    }
  }
}

static void float32_agrees_with_the_hardware(void **state) {
  (void)state;
  for (int i = 0; i < 200000; i++) {
    double value = ldexp((double)pick(-(1LL << 53), 1LL << 53), (int)pick(-210, 80));
    float rounded = (float)value;
    assert_true(tn_scalar_load(TIN_FLOAT32, &rounded, 0).f == rounded);
    assert_true(value_of(TIN_FLOAT32, bits_of(TIN_FLOAT32, value)) == rounded);
  }
  assert_int_equal(bits_of(TIN_FLOAT32, value_of(TIN_FLOAT32, 0x7f800001)), 0x7f800001);
}

static void each_format_has_its_own_top(void **state) {
  (void)state;
  static const double largest[] = {448, 57344, 240, 57344, 65504, 0x1.fep127};
  static const uint64_t top_bits[] = {0x7e, 0x7b, 0x7f, 0x7f, 0x7bff, 0x7f7f};
  static const uint64_t overflow_bits[] = {0x7e, 0x7b, 0x7f, 0x7f, 0x7c00, 0x7f80};
  static const uint64_t infinity_bits[] = {0x7f, 0x7c, 0x80, 0x80, 0x7c00, 0x7f80};
  for (int i = 0; i < TN_COUNT(narrow_floats); i++) {
    assert_true(value_of(narrow_floats[i], top_bits[i]) == largest[i]);
    assert_int_equal(bits_of(narrow_floats[i], 1e300), overflow_bits[i]);
    assert_int_equal(bits_of(narrow_floats[i], INFINITY), infinity_bits[i]);
    assert_true(isnan(tn_round_to(narrow_floats[i], NAN)));
  }
  assert_int_equal(bits_of(TIN_FP8E4M3FNUZ, -1e-20), 0);
}

static int64_t cast_float(tin_dtype to, double value) {
  return tn_evaluate_cast(to, TIN_FLOAT64, (tin_scalar){.f = value}).i;
}

static void casts_truncate_and_wrap(void **state) {
  (void)state;
  assert_int_equal(cast_float(TIN_INT8, -1.9), -1);
  assert_int_equal(cast_float(TIN_UINT8, 300.5), 44);
  assert_int_equal(cast_float(TIN_INT32, NAN), 0);
  assert_int_equal(cast_float(TIN_INT64, 1e30), 0);
  assert_int_equal(cast_float(TIN_UINT64, 0x1.8p63), 0xc000000000000000);
  assert_int_equal(cast_float(TIN_BOOL, NAN), 1);
  tin_scalar above_a_tie = {.i = (1LL << 60) + (1LL << 36) + 1};
  assert_true(tn_evaluate_cast(TIN_FLOAT32, TIN_INT64, above_a_tie).f == 0x1p60 + 0x1p37);
}

static void no_integer_op_traps(void **state) {
  (void)state;
  static const struct {
    tin_op op;
    tin_dtype dtype;
    int64_t a, b, expected;
  } cases[] = {
      {TIN_OP_FLOORDIV, TIN_INT32, -7, 2, -4},
      {TIN_OP_FLOORDIV, TIN_INT64, INT64_MIN, -1, INT64_MIN},
      {TIN_OP_FLOORDIV, TIN_UINT64, -2, 2, INT64_MAX},
      {TIN_OP_FLOORDIV, TIN_UINT64, 5, 0, 0},
      {TIN_OP_MOD, TIN_INT32, 7, -2, -1},
      {TIN_OP_MOD, TIN_INT64, INT64_MIN, -1, 0},
      {TIN_OP_MOD, TIN_INT8, 7, 0, 0},
      {TIN_OP_ADD, TIN_INT8, 127, 1, -128},
      {TIN_OP_ADD, TIN_BOOL, 1, 1, 1},
      {TIN_OP_ABS, TIN_INT16, -32768, 0, -32768},
      {TIN_OP_SHL, TIN_INT32, 1, 32, 0},
      {TIN_OP_SHL, TIN_INT64, 1, -1, 0},
      {TIN_OP_SHR, TIN_INT32, -8, 99, -1},
      {TIN_OP_SHR, TIN_UINT64, -1, 63, 1},
      {TIN_OP_MAX, TIN_UINT64, -1, 1, -1},
  };
  for (int i = 0; i < TN_COUNT(cases); i++) {
    tin_scalar a = {.i = cases[i].a}, b = {.i = cases[i].b};
    assert_int_equal(tn_evaluate(cases[i].op, cases[i].dtype, cases[i].dtype, a, b, b).i, cases[i].expected);
  }
}

static void nan_propagates(void **state) {
  (void)state;
  for (tin_op op = TIN_OP_NEG; op <= TIN_OP_MIN; op++) {
    if (!tn_op_takes(op, TIN_FLOAT32)) continue;
    assert_true(isnan(tn_evaluate_float(op, NAN, 2)));
    assert_int_equal(isnan(tn_evaluate_float(op, 2, NAN)) != 0, tn_arity(op) == 2);
  }
}

/* The known answers that the authors of Threefry publish with Random123. */
static void threefry_gives_the_published_answers(void **state) {
  (void)state;
  assert_int_equal(tn_threefry(0, 0), 0x99ba4efe6b200159);
  assert_int_equal(tn_threefry(UINT64_MAX, UINT64_MAX), 0xbb002be71cb996fc);
  assert_int_equal(tn_threefry(0x85a308d3243f6a88, 0x0370734413198a2e), 0x483df7a0c4923a9c);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(promotion_is_the_least_upper_bound),
      cmocka_unit_test(every_narrow_float_round_trips_and_ties_go_to_even),
      cmocka_unit_test(float32_agrees_with_the_hardware),
      cmocka_unit_test(each_format_has_its_own_top),
      cmocka_unit_test(casts_truncate_and_wrap),
      cmocka_unit_test(no_integer_op_traps),
      cmocka_unit_test(nan_propagates),
      cmocka_unit_test(threefry_gives_the_published_answers),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
