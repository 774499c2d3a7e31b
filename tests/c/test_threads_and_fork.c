/* Many threads at once, and children forked in the middle of their work. `make sanitize` runs this under TSan. */
#include "random_program.h"
#include "small_model.h"

#include <math.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmocka.h>

enum { N_THREADS = 8, SIDE = 160 };

typedef bool (*job)(int thread);

typedef struct worker {
  pthread_t thread;
  job run;
  int number;
  bool passed;
} worker;

static void *work(void *argument) {
  worker *self = argument;
  self->passed = self->run(self->number);
  if (!self->passed) fprintf(stderr, "thread %d failed: %s\n", self->number, tin_error_message());
  return NULL;
}

static void start_workers(worker *workers, int count, job run) {
  for (int i = 0; i < count; i++) {
    workers[i] = (worker){.run = run, .number = i};
    assert_int_equal(pthread_create(&workers[i].thread, NULL, work, &workers[i]), 0);
  }
}

static void join_workers(worker *workers, int count) {
  for (int i = 0; i < count; i++) pthread_join(workers[i].thread, NULL);
  for (int i = 0; i < count; i++) assert_true(workers[i].passed);
}

static void run_on_all_threads(job run) {
  worker workers[N_THREADS];
  start_workers(workers, N_THREADS, run);
  join_workers(workers, N_THREADS);
}

/* Pairs of threads run the same programs, and so the same plans. */
static bool run_random_programs(int thread) {
  for (int i = 0; i < 15; i++) {
    random_program program = random_program_from((uint64_t)(thread / 2 * 100 + i));
    program.size_tier = TN_MIN(program.size_tier, 2);
    if (!random_program_passes(&program, NULL)) return false;
  }
  return true;
}

static void different_graphs(void **state) {
  (void)state;
  run_on_all_threads(run_random_programs);
}

static tin_tensor *shared_ones;

/* Two products with a workspace between them. It starts on the interpreter and moves to compiled code on the way. */
static bool cube_is_right(int scale) {
  tin_scope scope = tin_scope_begin();
  tin_tensor *factor = tin_from_data(&(float){(float)scale}, NULL, 0, TIN_FLOAT32, NULL);
  tin_tensor *cube = tin_matmul(tin_matmul(tin_mul(shared_ones, factor), shared_ones), shared_ones);
  double least = 0, most = 0;
  tin_item_float(tin_min(cube, TIN_ALL_AXES, TIN_DROP_DIMS), &least);
  tin_item_float(tin_max(cube, TIN_ALL_AXES, TIN_DROP_DIMS), &most);
  tin_scope_end(scope);
  return least == most && most == (double)scale * SIDE * SIDE;
}

static bool compute_cubes(int thread) {
  for (int i = 0; i < 4; i++)
    if (!cube_is_right(thread + 1)) return false;
  return true;
}

static void one_plan_and_a_shared_tensor(void **state) {
  (void)state;
  run_on_all_threads(compute_cubes);
}

static double expected_loss;

static bool train(int thread) {
  double loss;
  return small_model_train(6, thread % 2, &loss) == TIN_OK && fabs(loss - expected_loss) < 1e-4;
}

static void training_with_and_without_replay(void **state) {
  (void)state;
  assert_int_equal(small_model_train(6, false, &expected_loss), TIN_OK);
  run_on_all_threads(train);
}

static atomic_bool stop;

static bool compute_until_stopped(int thread) {
  while (!stop)
    if (!cube_is_right(thread + 1)) return false;
  return true;
}

static bool child_computes(void) {
  pid_t child = fork();
  if (child == 0) {
    alarm(120);
    _exit(!cube_is_right(5));
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0;
}

static void a_forked_child_computes(void **state) {
  (void)state;
#ifdef __SANITIZE_THREAD__
  skip(); /* it cannot follow a child that starts threads */
#endif
  worker workers[2];
  start_workers(workers, TN_COUNT(workers), compute_until_stopped);
  int n_passed = 0;
  for (int i = 0; i < 5; i++) n_passed += cube_is_right(1) && child_computes();
  stop = true;
  join_workers(workers, TN_COUNT(workers));
  assert_int_equal(n_passed, 5);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(different_graphs),
      cmocka_unit_test(one_plan_and_a_shared_tensor),
      cmocka_unit_test(training_with_and_without_replay),
      cmocka_unit_test(a_forked_child_computes),
  };
  tin_device_set_default("CPU");
  shared_ones = tin_full(TIN_DIMS(SIDE, SIDE), tin_float(1), TIN_FLOAT32, NULL);
  if (tin_realize(&shared_ones, 1) != TIN_OK) return 1;
  return cmocka_run_group_tests(tests, NULL, NULL);
}
