/* Layers and optimizers from C. tests/python holds their values against PyTorch's. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <string.h>

#include <cmocka.h>

#include "tinsmith.h"

static tin_scope test_scope;

static int open_scope(void **state) {
  (void)state;
  tin_error_clear();
  test_scope = tin_scope_begin();
  return tin_manual_seed(1);
}

static int close_scope(void **state) {
  (void)state;
  tin_scope_end(test_scope);
  return 0;
}

static double value_of(tin_tensor *x) {
  double value = NAN;
  if (tin_item_float(x, &value) != TIN_OK) fail_msg("%s", tin_error_message());
  return value;
}

static double largest_gap(tin_tensor *a, tin_tensor *b) {
  return value_of(tin_max(tin_abs(tin_sub(a, b)), TIN_ALL_AXES, TIN_DROP_DIMS));
}

static tin_tensor *squared_error(tin_tensor *guess, tin_tensor *truth) {
  return tin_mean(tin_square(tin_sub(guess, truth)), TIN_ALL_AXES, TIN_DROP_DIMS);
}

/* A linear layer, batch norm, and the data that they should fit. */
typedef struct problem {
  tin_tensor *x, *y, *weight, *bias, *shift, *mean, *variance;
  tin_optim *optim;
} problem;

typedef tin_optim *(*optim_maker)(tin_tensor *const *parameters, int n_parameters, double rate);

static problem new_problem(optim_maker make, double rate) {
  problem p;
  tin_manual_seed(1);
  p.x = tin_randn(TIN_DIMS(16, 3), TIN_AUTO, NULL);
  p.y = tin_add(tin_narrow(p.x, 1, 0, 2), tin_int(1));
  assert_int_equal(tin_nn_init_linear(3, 2, true, &p.weight, &p.bias), TIN_OK);
  p.shift = tin_zeros(TIN_DIMS(2), TIN_AUTO, NULL);
  p.mean = tin_zeros(TIN_DIMS(2), TIN_AUTO, NULL);
  p.variance = tin_ones(TIN_DIMS(2), TIN_AUTO, NULL);
  assert_int_equal(tin_realize(TIN_TENSORS(p.x, p.y, p.weight, p.bias)), TIN_OK);
  p.optim = make(TIN_TENSORS(p.weight, p.shift), rate);
  assert_non_null(p.optim);
  return p;
}

static tin_tuple *step(void *context, tin_tensor *const *arguments, int n_arguments) {
  (void)arguments, (void)n_arguments;
  problem *p = context;
  tin_tensor *hidden = tin_nn_linear(p->x, p->weight, p->bias);
  tin_tensor *loss =
      squared_error(tin_nn_batch_norm(hidden, NULL, p->shift, p->mean, p->variance, true, 0.1, 1e-5), p->y);
  return tin_minimize(p->optim, loss) == TIN_OK ? tin_tuple_of(TIN_TENSORS(loss)) : NULL;
}

static double run_step(problem *p, tin_jit *jit) {
  tin_scope scope = tin_scope_begin();
  double loss = value_of(tin_tuple_get(jit ? tin_jit_call(jit, NULL, 0) : step(p, NULL, 0), 0));
  tin_scope_end(scope);
  return loss;
}

static const optim_maker makers[] = {tin_sgd, tin_lars, tin_muon, tin_adam, tin_adamw, tin_lamb};
enum { N_MAKERS = sizeof makers / sizeof makers[0] };

static void sgd_takes_the_step_worked_out_by_hand(void **state) {
  (void)state;
  tin_tensor *w = tin_full(NULL, 0, tin_float(3), TIN_FLOAT32, NULL);
  tin_optim *sgd = tin_sgd(TIN_TENSORS(w, w), 0.25); /* listed twice, stepped once */
  assert_int_equal(tin_optim_set(sgd, "momentum", 0.5), TIN_OK);
  tin_tensor *loss = tin_square(w);
  assert_int_equal(tin_minimize(sgd, loss), TIN_OK);
  assert_true(value_of(loss) == 9 && value_of(w) == 3 - 0.25 * 6);
  tin_tensor *gradient = tin_ones(NULL, 0, TIN_FLOAT32, NULL);
  assert_int_equal(tin_optim_step(sgd, TIN_TENSORS(gradient, gradient)), TIN_OK);
  assert_true(value_of(w) == 1.5 - 0.25 * (0.5 * 6 + 1));
}

static void every_optimizer_descends_and_replays(void **state) {
  (void)state;
  for (int i = 0; i < N_MAKERS; i++) {
    problem plain = new_problem(makers[i], 0.05), replayed = new_problem(makers[i], 0.05);
    tin_jit *jit = tin_jit_new(step, &replayed);
    double first = 0, last = 0;
    for (int n = 0; n < 6; n++) {
      if (n == 4) {
        tin_assign(tin_optim_rate(plain.optim), tin_float(0.01));
        tin_assign(tin_optim_rate(replayed.optim), tin_float(0.01));
      }
      last = run_step(&plain, NULL);
      assert_float_equal(run_step(&replayed, jit), last, 1e-4);
      if (n == 0) first = last;
    }
    assert_true(last < first);
    assert_true(tin_jit_replays(jit) > 0);
    assert_true(largest_gap(plain.weight, replayed.weight) < 1e-4);
    assert_true(largest_gap(plain.mean, replayed.mean) < 1e-4);
    assert_true(largest_gap(plain.variance, tin_int(1)) > 0.01);
  }
}

static void training_resumes_from_the_state(void **state) {
  (void)state;
  for (int i = 0; i < N_MAKERS; i++) {
    problem old = new_problem(makers[i], 0.05), resumed = new_problem(makers[i], 1);
    run_step(&old, NULL);
    tin_tuple *from = tin_optim_state(old.optim), *to = tin_optim_state(resumed.optim);
    for (int n = 0; n < tin_tuple_count(from); n++) tin_assign(tin_tuple_get(to, n), tin_tuple_get(from, n));
    tin_assign(resumed.weight, old.weight);
    tin_assign(resumed.shift, old.shift);
    for (int n = 0; n < 3; n++) {
      double loss = run_step(&resumed, NULL);
      assert_float_equal(run_step(&old, NULL), loss, 1e-5);
    }
  }
}

static void expect_error(bool failed, const char *words) {
  assert_true(failed);
  if (!strstr(tin_error_message(), words)) fail_msg("'%s' does not say '%s'", tin_error_message(), words);
  tin_error_clear();
}

static void bad_input_is_named_and_changes_nothing(void **state) {
  (void)state;
  tin_tensor *w = tin_ones(TIN_DIMS(2, 3), TIN_AUTO, NULL), *v = tin_ones(TIN_DIMS(4), TIN_AUTO, NULL), *unused;
  tin_optim *adam = tin_adam(TIN_TENSORS(w, v), 0.1);
  expect_error(tin_optim_step(adam, TIN_TENSORS(w, w)), "shape (4");
  expect_error(tin_optim_step(adam, TIN_TENSORS(w)), "1 gradients for 2 parameters");
  expect_error(tin_minimize(adam, tin_matmul(w, w)), "(2, 3)");
  expect_error(tin_optim_set(adam, "momentum", 0.9), "adam has no setting 'momentum'");
  expect_error(tin_optim_set(adam, "b1", 1), "below 1");
  assert_true(largest_gap(w, tin_int(1)) == 0);

  expect_error(!tin_sgd(NULL, 0, 0.1), "no parameters");
  expect_error(!tin_sgd(TIN_TENSORS(w), -1), "learning rate");
  expect_error(!tin_sgd(TIN_TENSORS(tin_cast(w, TIN_INT32)), 0.1), "int32");
  expect_error(tin_nn_init_conv(4, 6, TIN_INTS(3, 3), 4, false, false, &unused, NULL), "4 groups");
  expect_error(!tin_nn_group_norm(w, 2, NULL, NULL, 1e-5), "(2, 3)");
  expect_error(!tin_nn_layer_norm(w, TIN_DIMS(2), NULL, NULL, 1e-5), "does not end in (2");
  expect_error(!tin_nn_batch_norm(v, NULL, NULL, NULL, NULL, true, 0.1, 1e-5), "channels");
}

typedef struct scheduled {
  tin_tensor *a, *b, *step;
  tin_optim *optim;
} scheduled;

/* The loss is x * (3a + 4b), so its gradient has the norm 5x. */
static tin_tuple *scheduled_step(void *context, tin_tensor *const *arguments, int n_arguments) {
  (void)n_arguments;
  scheduled *s = context;
  tin_assign(tin_optim_rate(s->optim), tin_linear_schedule(s->step, tin_float(1), tin_float(0), 10));
  tin_assign(s->step, tin_add(s->step, tin_int(1)));
  tin_tensor *loss = tin_mul(arguments[0], tin_add(tin_mul(s->a, tin_int(3)), tin_mul(s->b, tin_int(4))));
  return tin_minimize(s->optim, loss) == TIN_OK ? tin_tuple_of(TIN_TENSORS(loss)) : NULL;
}

static void groups_schedule_clipping_and_loss_scale_replay(void **state) {
  (void)state;
  scheduled s = {tin_zeros(NULL, 0, TIN_AUTO, NULL), tin_zeros(NULL, 0, TIN_AUTO, NULL),
                 tin_zeros(NULL, 0, TIN_INT32, NULL)};
  s.optim = tin_sgd(TIN_TENSORS(s.a), 1);
  assert_int_equal(tin_optim_add_group(s.optim, tin_sgd(TIN_TENSORS(s.b), 0.5)), TIN_OK);
  assert_int_equal(tin_optim_add_group(s.optim, tin_sgd(TIN_TENSORS(s.b), 0.5)), TIN_ERR_VALUE);
  assert_int_equal(tin_optim_set(s.optim, "max_norm", 1), TIN_OK);
  assert_int_equal(tin_optim_scale_loss(s.optim, 1024, 2), TIN_OK);
  assert_int_equal(tin_realize(TIN_TENSORS(s.step)), TIN_OK);
  tin_jit *jit = tin_jit_new(scheduled_step, &s);
  const float inputs[] = {1, 2, 3, 1e36f, 0.1f};
  for (int i = 0; i < 5; i++)
    assert_non_null(tin_jit_call(jit, TIN_TENSORS(tin_from_data(&inputs[i], NULL, 0, TIN_FLOAT32, NULL))));

  /* Three clipped steps, one that overflows, and one that is too short to be clipped. */
  assert_true(fabs(value_of(s.a) + 0.6 * (1 + 0.9 + 0.8) + 0.3 * 0.6) < 1e-5);
  assert_true(fabs(value_of(s.b) + 0.8 * 0.5 * 3 + 0.4 * 0.5) < 1e-5);
  assert_int_equal(tin_jit_replays(jit), 3);
  tin_tuple *kept = tin_optim_state(s.optim);
  assert_int_equal(tin_tuple_count(kept), 4);
  assert_true(value_of(tin_tuple_get(kept, 2)) == 1024);

  double b = value_of(s.b);
  assert_int_equal(tin_optim_set(s.optim, "max_value", 0.25), TIN_OK);
  assert_int_equal(tin_optim_step(s.optim, TIN_TENSORS(tin_float(0), tin_float(8))), TIN_OK);
  assert_true(fabs(value_of(s.b) - (b - 0.125)) < 1e-6);
}

#define TEST(function) cmocka_unit_test_setup_teardown(function, open_scope, close_scope)

int main(void) {
  const struct CMUnitTest tests[] = {
      TEST(sgd_takes_the_step_worked_out_by_hand),  TEST(every_optimizer_descends_and_replays),
      TEST(training_resumes_from_the_state),        TEST(groups_schedule_clipping_and_loss_scale_replay),
      TEST(bad_input_is_named_and_changes_nothing),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
