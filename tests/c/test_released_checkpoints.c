/* Training resumes from the checkpoints in tests/released with the losses that the release went on to get.
 * Built against a release and run with --write, this program makes those files. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "tinsmith.h"

enum { WEIGHT, SCALE, SHIFT, HEAD, N_PARAMETERS, MEAN = N_PARAMETERS, VARIANCE, N_MODEL, MAX_TENSORS = 32 };
enum { STEPS = 4 };

typedef struct trainer {
  tin_tensor *tensors[MAX_TENSORS]; /* the model's, then the optimizer's */
  int count;
  tin_optim *optim;
  char path[512];
} trainer;

static trainer start(const char *optimizer, int64_t seed, double rate) {
  trainer t = {.count = N_MODEL};
  snprintf(t.path, sizeof t.path, "%s/released/c_%s.safetensors", TESTS_FOLDER, optimizer);
  tin_manual_seed(seed);
  t.tensors[WEIGHT] = tin_randn(TIN_DIMS(5, 3), TIN_FLOAT32, NULL);
  t.tensors[HEAD] = tin_randn(TIN_DIMS(1, 5), TIN_FLOAT32, NULL);
  for (int i = 0; i < N_MODEL; i++)
    if (!t.tensors[i]) t.tensors[i] = tin_full(TIN_DIMS(5), tin_float(i == SCALE || i == VARIANCE), TIN_FLOAT32, NULL);
  assert_int_equal(tin_realize(t.tensors, N_MODEL), TIN_OK);
  bool is_adam = strcmp(optimizer, "adam") == 0;
  t.optim = (is_adam ? tin_adam : tin_sgd)(t.tensors, N_PARAMETERS, rate);
  if (!is_adam) assert_int_equal(tin_optim_set(t.optim, "momentum", 0.9), TIN_OK);
  tin_tuple *state = tin_optim_state(t.optim);
  for (int i = 0; i < tin_tuple_count(state); i++) t.tensors[t.count++] = tin_tuple_get(state, i);
  return t;
}

static tin_tensor *loss_of(const trainer *t, bool training) {
  tin_tensor *const *p = t->tensors;
  tin_tensor *x = tin_sin(tin_reshape(tin_clone(tin_iota(24, TIN_FLOAT32), NULL), TIN_DIMS(8, 3)));
  tin_tensor *hidden = tin_nn_batch_norm(tin_nn_linear(x, p[WEIGHT], NULL), p[SCALE], p[SHIFT], p[MEAN], p[VARIANCE],
                                         training, 0.1, 1e-5);
  tin_tensor *error = tin_sub(tin_nn_linear(tin_tanh(hidden), p[HEAD], NULL), tin_narrow(x, 1, 0, 1));
  return tin_mean(tin_square(error), TIN_ALL_AXES, TIN_DROP_DIMS);
}

/* Each step's loss, and last the loss under the running statistics. */
static void train(const trainer *t, double losses[STEPS + 1]) {
  for (int i = 0; i <= STEPS; i++) {
    tin_scope step = tin_scope_begin();
    tin_tensor *loss = loss_of(t, i < STEPS);
    if (i < STEPS) assert_int_equal(tin_minimize(t->optim, loss), TIN_OK);
    assert_int_equal(tin_item_float(loss, &losses[i]), TIN_OK);
    tin_scope_end(step);
  }
}

static FILE *open_losses(const char *optimizer, const char *mode) {
  char path[512];
  snprintf(path, sizeof path, "%s/released/c_%s.losses", TESTS_FOLDER, optimizer);
  FILE *file = fopen(path, mode);
  assert_non_null(file);
  return file;
}

static void write_checkpoint(const char *optimizer) {
  double losses[STEPS + 1];
  trainer t = start(optimizer, 0, 0.05);
  train(&t, losses);
  assert_int_equal(tin_checkpoint_save(t.path, NULL, 0, t.tensors, t.count), TIN_OK);
  train(&t, losses);
  FILE *file = open_losses(optimizer, "w");
  for (int i = 0; i <= STEPS; i++) fprintf(file, "%.7g\n", losses[i]);
  fclose(file);
}

static void resumes(void **optimizer) {
  tin_scope scope = tin_scope_begin();
  double losses[STEPS + 1];
  trainer t = start(*optimizer, 1, 1); /* all of which the checkpoint must replace */
  assert_int_equal(tin_archive_count(tin_archive_load(t.path)), t.count);
  if (tin_checkpoint_load(t.path, NULL, 0, t.tensors, t.count) != TIN_OK) fail_msg("%s", tin_error_message());
  train(&t, losses);
  FILE *file = open_losses(*optimizer, "r");
  for (int i = 0; i <= STEPS; i++) {
    char line[64];
    assert_non_null(fgets(line, sizeof line, file));
    if (!(fabs(losses[i] / strtod(line, NULL) - 1) < 1e-4)) fail_msg("loss %d is %g, and was %s", i, losses[i], line);
  }
  fclose(file);
  tin_scope_end(scope);
}

int main(int argc, char **argv) {
  if (argc == 2 && strcmp(argv[1], "--write") == 0) {
    write_checkpoint("adam");
    write_checkpoint("sgd");
    return 0;
  }
  const struct CMUnitTest tests[] = {cmocka_unit_test_prestate(resumes, "adam"),
                                     cmocka_unit_test_prestate(resumes, "sgd")};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
