/* Cherry: its answers against the interpreter's, what it leaves to the host, and how many instructions it takes. */
#include "backend/cherry/machine.h"
#include "base/base.h"
#include "tinsmith.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

static const char *device;
static uint32_t noise;
static tin_tensor *inputs[8];
static int n_inputs;

/* Values from 0.25 to 1.25, the same on each device. */
static tin_tensor *input(const tin_dim *shape, int rank) {
  size_t count = 1;
  for (int i = 0; i < rank; i++) count *= (size_t)shape[i];
  float *values = malloc(count * sizeof *values);
  for (size_t i = 0; i < count; i++)
    values[i] = 0.25f + (float)((noise = noise * 1664525 + 1013904223) >> 8) / (1 << 24);
  inputs[n_inputs] = tin_from_data(values, shape, rank, TIN_FLOAT32, device);
  free(values);
  return inputs[n_inputs++];
}

static tin_tensor *centered(const tin_dim *shape, int rank) { return tin_sub(input(shape, rank), tin_float(0.75)); }

static tin_tensor *sum_of(tin_tensor *x) { return tin_sum(x, TIN_ALL_AXES, TIN_DROP_DIMS); }

typedef tin_tensor *formula(const void *details);

/* The result and, if asked, the gradients of all the inputs, in one flat array. */
static float *run_on(const char *name, formula *compute, const void *details, bool backward, int64_t *count) {
  tin_scope scope = tin_scope_begin();
  device = name;
  noise = 1;
  n_inputs = 0;
  tin_tensor *results[TN_COUNT(inputs) + 1] = {compute(details)};
  int n_results = 1 + (backward ? n_inputs : 0);
  if (backward) tin_gradient(sum_of(tin_square(results[0])), NULL, inputs, n_inputs, results + 1);
  if (tin_realize(results, n_results) != TIN_OK) fail_msg("%s", tin_error_message());
  float *values = NULL;
  *count = 0;
  for (int i = 0; i < n_results; *count += tin_numel(results[i++])) {
    size_t size = (size_t)tin_numel(results[i]);
    values = realloc(values, ((size_t)*count + size) * sizeof *values);
    assert_int_equal(tin_read(results[i], values + *count, size * sizeof *values), TIN_OK);
  }
  tin_scope_end(scope);
  return values;
}

static tin_cherry_counters check(formula *compute, const void *details, bool backward) {
  tin_cherry_counters counters;
  int64_t count;
  float *expected = run_on("INTERP", compute, details, backward, &count);
  tin_cherry_take_counters(&counters);
  float *actual = run_on("CHERRY", compute, details, backward, &count);
  tin_cherry_take_counters(&counters);
  for (int64_t i = 0; i < count; i++)
    if (!(fabsf(actual[i] - expected[i]) <= 2e-4f * (1 + fabsf(expected[i]))))
      fail_msg("element %lld of %lld is %g, not %g", (long long)i, (long long)count, actual[i], expected[i]);
  free(expected);
  free(actual);
  assert_int_equal(counters.host_float_ops, 0);
  return counters;
}

enum { N_BASIC_OPS = 15 };

static tin_tensor *basic_op(const void *details) {
  int number = *(const int *)details;
  tin_tensor *x = input(TIN_DIMS(3, 37, 45));
  switch (number) {
  case 0: return tin_relu(tin_sub(x, tin_float(0.75)));
  case 1: return tin_log(x);
  case 2: return tin_exp(x);
  case 3: return tin_div(tin_sum(x, TIN_INTS(0, 2), TIN_DROP_DIMS), tin_int(100));
  case 4: return tin_mean(x, TIN_ALL_AXES, TIN_DROP_DIMS);
  case 5: return tin_max(tin_neg(x), TIN_INTS(1), TIN_KEEP_DIMS);
  case 6: return tin_add(x, input(TIN_DIMS(37, 1)));
  case 7: return tin_sub(input(TIN_DIMS(3, 1, 45)), x);
  case 8: return tin_mul(x, input(TIN_DIMS(1)));
  case 9: return tin_pow(x, input(TIN_DIMS(3, 37, 45)));
  case 10: return tin_div(x, tin_sqrt(input(TIN_DIMS(45))));
  case 11: return tin_softmax(x, TIN_INTS(1), TIN_AUTO);
  case 12: return tin_layernorm(x, TIN_INTS(-1), 1e-5);
  case 13: return tin_max_pool(x, TIN_INTS(2, 2), TIN_INTS(2), TIN_INTS(1), TIN_INTS(0), false);
  default: return tin_matmul(tin_transpose(x, 1, 2), centered(TIN_DIMS(37, 70)));
  }
}

static void basic_ops_run_forward_and_backward_on_the_unit(void **state) {
  (void)state;
  for (int number = 0; number < N_BASIC_OPS; number++) assert_true(check(basic_op, &number, true).instructions > 0);
}

typedef struct convolution {
  int batch, groups, inputs, outputs; /* channels in each group */
  int height, width, kernel, stride, padding;
} convolution;

static tin_tensor *convolve(const void *details) {
  const convolution *c = details;
  tin_tensor *x = input(TIN_DIMS(c->batch, c->groups * c->inputs, c->height, c->width));
  tin_tensor *filter = input(TIN_DIMS(c->groups * c->outputs, c->inputs, c->kernel, c->kernel));
  return tin_conv(x, filter, NULL, c->groups, TIN_INTS(c->stride), TIN_INTS(1), TIN_INTS(c->padding), TIN_AUTO);
}

static int64_t tiles(int64_t length) { return (length + CHERRY_SIDE - 1) / CHERRY_SIDE; }

/* What loops written by hand for each kind of convolution issue: for each tile of the output a move and a store, and
 * for each step of its sum two loads and a product. */
static int64_t instructions_by_hand(convolution c) {
  int64_t rows = (c.height + 2 * c.padding - c.kernel) / c.stride + 1;
  int64_t columns = (c.width + 2 * c.padding - c.kernel) / c.stride + 1, taps = (int64_t)c.kernel * c.kernel;
  if (c.inputs == 1 && c.outputs == 1 && c.groups > 1)
    return c.batch * tiles(c.groups) * rows * tiles(columns) * (2 + 3 * taps);
  int64_t pixel_tiles = c.kernel == 1 && c.stride == 1 ? tiles(rows * columns) : rows * tiles(columns);
  return (int64_t)c.batch * c.groups * tiles(c.outputs) * pixel_tiles * (2 + 3 * tiles(c.inputs) * taps);
}

static void convolutions_take_no_more_instructions_than_by_hand(void **state) {
  (void)state;
  static const convolution cases[] = {
      {1, 144, 1, 1, 20, 58, 3, 1, 0}, {2, 32, 1, 1, 9, 34, 3, 1, 0},   {2, 40, 1, 1, 17, 17, 5, 2, 0},
      {1, 8, 1, 1, 12, 12, 3, 1, 1},   {1, 1, 64, 96, 14, 14, 1, 1, 0}, {3, 1, 24, 144, 8, 8, 1, 1, 0},
      {2, 2, 33, 20, 7, 7, 1, 1, 0},   {1, 1, 3, 32, 33, 65, 3, 2, 0},  {2, 1, 32, 32, 6, 34, 3, 1, 0},
      {2, 3, 5, 7, 11, 13, 5, 1, 0},   {2, 1, 40, 36, 9, 9, 3, 1, 1},   {1, 1, 16, 8, 10, 10, 1, 2, 0},
      {1, 1, 3, 1, 4, 8, 1, 1, 0},     {2, 3, 9, 1, 8, 33, 1, 1, 0},    {1, 1, 3, 1, 1, 1, 1, 1, 0},
  };
  for (int i = 0; i < TN_COUNT(cases); i++) {
    tin_cherry_counters counters = check(convolve, &cases[i], false);
    assert_in_range(counters.instructions, 1, instructions_by_hand(cases[i]));
    if (cases[i].inputs == 1) assert_true(counters.multiply_accumulates > 0);
    if (cases[i].outputs > 1) assert_true(counters.matmuls > 0);
    check(convolve, &cases[i], true);
  }
}

static tin_tensor *product_larger_than_the_sram(const void *details) {
  (void)details;
  return tin_matmul(input(TIN_DIMS(2 * CHERRY_SRAM / 4096 - 1000, 4096)), input(TIN_DIMS(4096, 3)));
}

static void large_tensors_come_through_dma(void **state) {
  (void)state;
  tin_cherry_counters counters = check(product_larger_than_the_sram, NULL, false);
  assert_true(counters.dma_bytes > CHERRY_SRAM * (int64_t)sizeof(float));
  assert_true(counters.cycles >= counters.instructions + counters.dma_bytes / CHERRY_DMA_BYTES_PER_CYCLE);
}

static void a_long_sum_keeps_its_accuracy(void **state) {
  (void)state;
  enum { COUNT = 20 << 20 };
  tin_scope scope = tin_scope_begin();
  tin_tensor *tenths = tin_contiguous(tin_full(TIN_DIMS(COUNT), tin_float(0.1), TIN_FLOAT32, "CHERRY"));
  double total = 0;
  assert_int_equal(tin_item_float(sum_of(tenths), &total), TIN_OK);
  assert_true(fabs(total / COUNT - 0.1) < 2e-6);
  tin_scope_end(scope);
}

static void work_on_the_host_is_counted(void **state) {
  (void)state;
  tin_scope scope = tin_scope_begin();
  tin_cherry_counters counters;
  tin_tensor *integers = tin_from_data((int32_t[]){1, 2, 3}, TIN_DIMS(3), TIN_INT32, "CHERRY");
  tin_cherry_take_counters(&counters);
  assert_int_equal(tin_realize(TIN_TENSORS(tin_mul(integers, integers))), TIN_OK);
  tin_cherry_take_counters(&counters);
  assert_true(counters.host_integer_ops > 0 && counters.host_float_ops == 0 && counters.instructions == 0);
  assert_int_equal(tin_realize(TIN_TENSORS(tin_exp(tin_sin(integers)))), TIN_OK);
  tin_cherry_take_counters(&counters);
  assert_true(counters.host_float_ops == 3 && counters.elementwise == 1);
  tin_scope_end(scope);
}

static void the_simulator_checks_every_address(void **state) {
  (void)state;
  float values[4] = {0};
  const cherry_instruction faulty[] = {
      {CHERRY_LOAD, CHERRY_INPUT, .rows = 2, .columns = 1, .sram = {CHERRY_SRAM - 1, 1, 0}},
      {CHERRY_STORE, CHERRY_OUTPUT, .rows = 1, .columns = 2, .sram = {0, 0, -1}},
      {CHERRY_LOAD, CHERRY_INPUT, .rows = CHERRY_SIDE + 1, .columns = 1},
      {CHERRY_MOVE, CHERRY_ZERO, CHERRY_OUTPUT},
      {CHERRY_DMA_OUT, .rows = 1, .columns = 5, .dram = {0, 0, 1}, .memory = {values, 4}},
  };
  cherry_machine *machine = calloc(1, sizeof *machine);
  for (int i = 0; i < TN_COUNT(faulty); i++) {
    machine->fault = TIN_OK;
    tn_cherry_execute(machine, &faulty[i]);
    assert_int_equal(machine->fault, TIN_ERR_DEVICE);
  }
  free(machine);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(basic_ops_run_forward_and_backward_on_the_unit),
      cmocka_unit_test(convolutions_take_no_more_instructions_than_by_hand),
      cmocka_unit_test(large_tensors_come_through_dma),
      cmocka_unit_test(a_long_sum_keeps_its_accuracy),
      cmocka_unit_test(work_on_the_host_is_counted),
      cmocka_unit_test(the_simulator_checks_every_address),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
