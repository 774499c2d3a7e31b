/* Graphs that are compiled once, and run on the caller's memory in a forward and a backward pass. */
#include "tensor_checks.h"

enum { N = 4, SAVED_FLOATS = 256 };
enum { X, COUNT, GRADIENT, N_INPUTS, Y = N_INPUTS, D_X, SAVED, WORKSPACE, N_SLOTS };

static int64_t address(const void *memory) { return (int64_t)(intptr_t)memory; }

/* y = x * sum(x) * (1, 2, 3, 4), and count += 1. */
static tin_executable *scale_by_total(void) {
  tin_tensor *inputs[N_INPUTS];
  for (int i = 0; i < N_INPUTS; i++) inputs[i] = tin_param(i, TIN_DIMS(N), TIN_FLOAT32, "CPU");
  tin_tensor *weights = tin_from_data((const float[]){1, 2, 3, 4}, TIN_DIMS(N), TIN_FLOAT32, "CPU");
  tin_tensor *total = total_of(inputs[X]), *weighted = tin_mul(inputs[GRADIENT], weights);
  tin_tensor *y = tin_mul(tin_mul(inputs[X], total), weights);
  tin_tensor *d_x = tin_add(tin_mul(weighted, total), total_of(tin_mul(weighted, inputs[X])));
  assert_non_null(tin_assign(inputs[COUNT], tin_add(inputs[COUNT], tin_float(1))));
  return tin_executable_new("CPU", inputs, N_INPUTS, TIN_TENSORS(y, d_x), 1, NULL, 0);
}

static void two_passes_share_only_the_saved_memory(void **state) {
  (void)state;
  tin_executable *executable = scale_by_total();
  assert_non_null(executable);
  assert_in_range(tin_executable_saved_bytes(executable), sizeof(float), SAVED_FLOATS * sizeof(float));
  assert_false(tin_executable_uses(executable, false, GRADIENT) || tin_executable_uses(executable, true, COUNT));
  assert_true(tin_executable_uses(executable, true, X));

  float count[N] = {0};
  for (int call = 1; call <= 3; call++) {
    float x[N] = {1, 1, 2, (float)call}, gradient[N] = {1, 0, 0, 1};
    _Alignas(64) float y[N], d_x[N], saved[SAVED_FLOATS];
    int64_t forward[N_SLOTS] = {[X] = address(x), [COUNT] = address(count), [Y] = address(y), [SAVED] = address(saved)};
    int64_t backward[N_SLOTS] = {
        [X] = address(x), [GRADIENT] = address(gradient), [D_X] = address(d_x), [SAVED] = address(saved)};
    assert_ok(tin_executable_run(executable, false, forward, N_SLOTS, 0));
    assert_ok(tin_executable_run(executable, true, backward, N_SLOTS, 0));
    float total = 4 + (float)call, through_total = 1 + 4 * (float)call;
    assert_true(y[2] == 6 * total && count[0] == (float)call);
    assert_true(d_x[1] == through_total && d_x[3] == 4 * total + through_total);
  }
}

static void bad_addresses_and_graphs_are_errors(void **state) {
  (void)state;
  tin_executable *executable = scale_by_total();
  int64_t addresses[N_SLOTS] = {0};
  assert_failure(tin_executable_run(executable, false, addresses, 2, 0), TIN_ERR_VALUE, "7 addresses");
  assert_failure(tin_executable_run(executable, false, addresses, N_SLOTS, 0), TIN_ERR_VALUE, "is 0");
  for (int i = 0; i < N_SLOTS; i++) addresses[i] = 4;
  assert_failure(tin_executable_run(executable, false, addresses, N_SLOTS, 0), TIN_ERR_VALUE, "multiple of 64");

  tin_tensor *stranger = tin_exp(tin_param(3, TIN_DIMS(N), TIN_FLOAT32, "CPU"));
  assert_failure(!tin_executable_new("CPU", NULL, 0, &stranger, 1, 0, NULL, 0), TIN_ERR_UNSUPPORTED, "no input");
  assert_failure(!tin_executable_new("CPU", NULL, 0, &stranger, 1, 2, NULL, 0), TIN_ERR_VALUE, "backward");
  assert_failure(!tin_executable_new("CHERRY", NULL, 0, &stranger, 1, 0, NULL, 0), TIN_ERR_UNSUPPORTED, "CHERRY");
}

static void a_position_out_of_range_fails_only_its_own_run(void **state) {
  (void)state;
  tin_tensor *position = tin_param(0, TIN_DIMS(1), TIN_INT32, "CPU");
  tin_tensor *table = tin_from_data((const float[]){5, 6}, TIN_DIMS(2), TIN_FLOAT32, "CPU");
  tin_tensor *picked = tin_gather(table, 0, position);
  tin_executable *executable = tin_executable_new("CPU", &position, 1, &picked, 1, 0, NULL, 0);
  _Alignas(64) float result = 0;
  int32_t at = 2;
  int64_t addresses[] = {address(&at), address(&result), 0, 0};
  assert_failure(tin_executable_run(executable, false, addresses, 4, 0), TIN_ERR_INDEX, "index 2");
  at = 1;
  assert_ok(tin_executable_run(executable, false, addresses, 4, 0));
  assert_true(result == 6);
}

/* y = table[:n] * sum(x) */
static void one_executable_serves_every_size(void **state) {
  (void)state;
  tin_dim n = tin_variable("n", 0, 8);
  tin_tensor *inputs[] = {tin_param(0, TIN_DIMS(n), TIN_FLOAT32, "CPU"), tin_from_dim(n)};
  tin_tensor *table = tin_from_data((const float[]){1, 2, 3, 4, 5, 6}, TIN_DIMS(6), TIN_FLOAT32, "CPU");
  tin_tensor *y = tin_mul(tin_narrow(table, 0, 0, n), total_of(inputs[0]));
  tin_executable *general = tin_executable_new("CPU", inputs, 2, &y, 1, 0, NULL, 0);
  float x[6] = {1, 1, 1, 1, 1, 1};
  _Alignas(64) float result[7] = {0};
  int64_t addresses[] = {address(x), 0, address(result), 0, 0};
  assert_failure(tin_executable_run(general, false, addresses, 5, 0), TIN_ERR_STATE, "tin_executable_at");
  for (int64_t size = 0; size <= 6; size++) {
    assert_ok(tin_executable_run(tin_executable_at(general, &size, 1), false, addresses, 5, 0));
    assert_true(result[0] == (float)size && result[size] == 0);
    assert_true(size == 0 || result[size - 1] == (float)(size * size));
  }
  assert_failure(!tin_executable_at(general, (const int64_t[]){7}, 1), TIN_ERR_VALUE, "out of range");
  assert_failure(!tin_executable_at(general, (const int64_t[]){9}, 1), TIN_ERR_VALUE, "bounds");
}

int main(void) {
  const struct CMUnitTest tests[] = {
      SCOPED_TEST(two_passes_share_only_the_saved_memory), SCOPED_TEST(bad_addresses_and_graphs_are_errors),
      SCOPED_TEST(one_executable_serves_every_size), SCOPED_TEST(a_position_out_of_range_fails_only_its_own_run)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
