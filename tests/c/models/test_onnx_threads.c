/* ONNX models from C, and from several threads at once. The models are the fuzzer's seeds:
 *
 *   linear: y = x @ weight + bias, for x of shape (batch, 2), weight = (1, 2) and bias = 0.5
 *   stages: positive = x[x > 0], and numbers = range(sum(positive)) */
#include "../tensor_checks.h"
#include "tinsmith/models/onnx.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define MODEL(name) TESTS_FOLDER "/fuzz/seeds/onnx/" name

static tin_tensor *rows_of(tin_tensor *x) { return tin_reshape(x, TIN_DIMS(-1, 2)); }

static tin_tensor *predict(tin_onnx *model, tin_tensor *x) {
  return tin_tuple_get(tin_onnx_run(model, TIN_NAMES("x"), TIN_TENSORS(rows_of(x))), 0);
}

static void a_model_says_what_it_takes_and_gives(void **state) {
  (void)state;
  tin_onnx *model = tin_onnx_load(MODEL("linear"), NULL);
  assert_int_equal(tin_onnx_input_count(model), 1);
  const tin_onnx_port *x = tin_onnx_input(model, 0);
  assert_string_equal(x->name, "x");
  assert_true(x->dtype == TIN_FLOAT32 && x->rank == 2 && x->shape[0] == -1 && x->shape[1] == 2);
  assert_string_equal(x->axis_names[0], "batch");
  assert_string_equal(tin_onnx_output(model, tin_onnx_find_output(model, "y"))->name, "y");
  assert_int_equal(tin_onnx_find_output(model, "z"), -1);

  assert_values(predict(model, VECTOR(1, 1, 2, 3)), 3.5, 8.5);
  assert_failure(!tin_onnx_run(model, TIN_NAMES("z"), TIN_TENSORS(VECTOR(1))), TIN_ERR_VALUE, "no input z");
  assert_failure(!tin_onnx_run(model, NULL, 0, TIN_TENSORS(VECTOR(1))), TIN_ERR_VALUE, "(batch, 2), not (1)");
  assert_failure(!tin_onnx_load(MODEL("absent"), NULL), TIN_ERR_IO, "absent");
}

static void weights_are_trained_and_saved(void **state) {
  (void)state;
  tin_onnx *model = tin_onnx_load(MODEL("linear"), NULL);
  for (int i = 0; i < 4; i++) assert_values(predict(model, VECTOR(1, 1)), 3.5);

  assert_int_equal(tin_onnx_weight_count(model), 2);
  assert_string_equal(tin_onnx_weight_name(model, 1), "bias");
  tin_optim *sgd = tin_sgd(tin_onnx_weights(model), tin_onnx_weight_count(model), 0.5);
  tin_tensor *y = tin_tuple_get(tin_onnx_apply(model, NULL, 0, TIN_TENSORS(rows_of(VECTOR(2, 4)))), 0);
  assert_ok(tin_minimize(sgd, total_of(y)));
  assert_values(tin_onnx_weight(model, "weight"), 0, 0);
  assert_non_null(tin_assign(tin_onnx_weight(model, "bias"), VECTOR(7)));
  assert_values(predict(model, VECTOR(1, 1)), 7);

  char path[] = "/tmp/tinsmith-onnx-XXXXXX";
  close(mkstemp(path));
  assert_ok(tin_onnx_save(model, path));
  tin_onnx *saved = tin_onnx_load(path, NULL);
  unlink(path);
  assert_values(predict(saved, VECTOR(1, 1)), 7);
}

typedef struct worker {
  pthread_t thread;
  tin_onnx *model;
  int number, n_right;
} worker;

enum { N_THREADS = 4, N_RUNS = 24 };

static void *run_often(void *argument) {
  worker *self = argument;
  for (int i = 0; i < N_RUNS; i++) {
    tin_scope scope = tin_scope_begin();
    int first = 1 + self->number, second = i % 2 ? 3 : -3, total = first + (second > 0 ? second : 0);
    tin_tuple *outputs = tin_onnx_run(self->model, NULL, 0, TIN_TENSORS(VECTOR(first, -1, second)));
    double sum = 0;
    tin_item_float(total_of(tin_tuple_get(outputs, 0)), &sum);
    self->n_right += sum == total && tin_numel(tin_tuple_get(outputs, 1)) == total;
    tin_scope_end(scope);
  }
  return NULL;
}

static void threads_share_a_model_whose_shapes_depend_on_values(void **state) {
  (void)state;
  worker workers[N_THREADS];
  tin_onnx *model = tin_onnx_load(MODEL("stages"), NULL);
  for (int i = 0; i < N_THREADS; i++) {
    workers[i] = (worker){.model = model, .number = i};
    assert_int_equal(pthread_create(&workers[i].thread, NULL, run_often, &workers[i]), 0);
  }
  for (int i = 0; i < N_THREADS; i++) pthread_join(workers[i].thread, NULL);
  for (int i = 0; i < N_THREADS; i++) assert_int_equal(workers[i].n_right, N_RUNS);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      SCOPED_TEST(a_model_says_what_it_takes_and_gives),
      SCOPED_TEST(weights_are_trained_and_saved),
      SCOPED_TEST(threads_share_a_model_whose_shapes_depend_on_values),
  };
  tin_device_set_default("CPU");
  return cmocka_run_group_tests(tests, NULL, NULL);
}
