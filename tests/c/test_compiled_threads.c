/* Compiled models from C: from several threads at once, from bytes, and when memory runs out. */
#include "tensor_checks.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/base.h"

enum { WIDTH = 64, MOST_ROWS = 200 };

static char path[] = "/tmp/tinsmith-compiled-XXXXXX";

/* With weights of ones, each output is 2 * WIDTH times the number that fills its row. */
static tin_tuple *project(void *weight, tin_tensor *const *arguments, int n_arguments) {
  (void)n_arguments;
  return tin_tuple_of(TIN_TENSORS(tin_matmul(arguments[0], tin_add(weight, weight))));
}

static tin_status compile(const char *to) {
  tin_tensor *weight = tin_clone(tin_ones(TIN_DIMS(WIDTH, WIDTH), TIN_FLOAT32, "CPU"), NULL);
  tin_dim rows = tin_bind(tin_variable("rows", 0, MOST_ROWS), 2);
  tin_tuple *example = tin_tuple_of(TIN_TENSORS(tin_zeros(TIN_DIMS(rows, WIDTH), TIN_FLOAT32, "CPU")));
  const char *names[] = {"x"};
  tin_export_options options = {.cpu = "portable", .input_names = names, .n_input_names = 1};
  return tin_realize(&weight, 1) == TIN_OK ? tin_compile(project, weight, &example, 1, to, &options) : tin_error_kind();
}

static int make_file(void **state) {
  (void)state;
  close(mkstemp(path));
  tin_scope scope = tin_scope_begin();
  tin_status status = compile(path);
  tin_scope_end(scope);
  if (status != TIN_OK) print_error("%s\n", tin_error_message());
  return status;
}

static int remove_file(void **state) {
  (void)state;
  return unlink(path);
}

static bool runs_right(tin_compiled *model, int64_t rows) {
  float x[MOST_ROWS][WIDTH];
  for (int i = 0; i < rows * WIDTH; i++) x[i / WIDTH][i % WIDTH] = (float)(int)(i / WIDTH);
  tin_scope scope = tin_scope_begin();
  const tin_array *y = tin_compiled_run(model, TIN_ARRAYS({"x", x, TIN_FLOAT32, TIN_INTS(rows, WIDTH)}));
  bool is_right = y && y->rank == 2 && y->shape[0] == rows && strcmp(y->name, "output0") == 0;
  for (int i = 0; is_right && i < rows * WIDTH; i++)
    is_right = ((const float *)y->data)[i] == 2 * WIDTH * x[i / WIDTH][0];
  tin_scope_end(scope);
  return is_right;
}

static void *run_many_sizes(void *model) {
  bool are_right = true;
  for (int rows = 0; rows <= MOST_ROWS; rows += 25) are_right &= runs_right(model, rows);
  return are_right ? model : NULL;
}

static void threads_run_one_model(void **state) {
  (void)state;
  tin_compiled *model = tin_compiled_load(path);
  pthread_t threads[3];
  for (int i = 0; i < TN_COUNT(threads); i++)
    assert_int_equal(pthread_create(&threads[i], NULL, run_many_sizes, model), 0);
  for (int i = 0; i < TN_COUNT(threads); i++) {
    void *result;
    pthread_join(threads[i], &result);
    assert_non_null(result);
  }
}

static void a_model_loads_from_bytes_or_is_only_inspected(void **state) {
  (void)state;
  static char bytes[1 << 20];
  FILE *file = fopen(path, "rb");
  size_t size = fread(bytes, 1, sizeof bytes, file);
  fclose(file);
  assert_failure(!tin_compiled_parse(bytes, size - 1), TIN_ERR_FORMAT, "cut off");
  tin_compiled *model = tin_compiled_parse(bytes, size);
  memset(bytes, 0, size);
  assert_true(runs_right(model, 7));

  tin_compiled *inspected = tin_compiled_inspect(path);
  const tin_compiled_port *x = tin_compiled_input(inspected, 0);
  assert_true(x->rank == 2 && x->least[0] == 0 && x->most[0] == MOST_ROWS && x->least[1] == WIDTH);
  assert_string_equal(x->axis_names[0], "rows");
  assert_failure(!runs_right(inspected, 1), TIN_ERR_STATE, "only inspected");
}

static void each_allocation_may_fail(void **state) {
  (void)state;
  for (int64_t countdown = 0, left = -1; left < 0; countdown++) {
    tin_scope scope = tin_scope_begin();
    int64_t balance = tn_alloc_balance();
    tin_error_clear();
    tn_alloc_fail_after(countdown);
    bool ran = runs_right(tin_compiled_load(path), 3);
    left = tn_alloc_fail_after(-1);
    assert_true(ran || tin_error_kind() == TIN_ERR_MEMORY);
    tin_scope_end(scope);
    assert_int_equal(tn_alloc_balance(), balance);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      SCOPED_TEST(threads_run_one_model),
      SCOPED_TEST(a_model_loads_from_bytes_or_is_only_inspected),
      SCOPED_TEST(each_allocation_may_fail),
  };
  tin_device_set_default("CPU");
  return cmocka_run_group_tests(tests, make_file, remove_file);
}
