/* The CPU's thread pool: every task runs once, whoever calls and however many threads there are. */
#include "backend/cpu/pool.h"

#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmocka.h>

#include "tinsmith.h"
#include "tinsmith/hooks.h"

enum { MOST_THREADS = 11, WIDEST = 150, CALLERS = 4 };

/* The counts are plain, so that ThreadSanitizer checks that the pool orders them. */
typedef struct tally {
  unsigned char *runs;
  int64_t by_thread[WIDEST];
} tally;

static void count_runs(void *context, int thread, int64_t first, int64_t end) {
  tally *counts = context;
  counts->by_thread[thread] += end - first;
  for (int64_t task = first; task < end; task++) counts->runs[task]++;
}

static bool runs_each_once(int64_t n_tasks, int threads) {
  tally counts = {calloc((size_t)n_tasks + 1, 1)};
  tn_pool_run(count_runs, &counts, n_tasks, threads);
  bool right = counts.runs[n_tasks] == 0;
  for (int64_t task = 0; task < n_tasks; task++) right &= counts.runs[task] == 1;
  for (int thread = threads; thread < WIDEST; thread++) right &= counts.by_thread[thread] == 0;
  free(counts.runs);
  return right;
}

static void *run_many_jobs(void *failed) {
  for (int job = 0; job < 1500; job++)
    if (!runs_each_once(job * 37 % 301, 1 + job * 5 % MOST_THREADS)) *(atomic_bool *)failed = true;
  return NULL;
}

static void test_jobs_of_every_width(void **state) {
  (void)state;
  atomic_bool failed = false;
  run_many_jobs(&failed);
  assert_false(failed);
  assert_true(runs_each_once(3 * (1 << 20) + 1, 3));
}

static void test_several_callers(void **state) {
  (void)state;
  atomic_bool failed = false;
  pthread_t callers[CALLERS];
  for (int i = 0; i < CALLERS; i++) assert_int_equal(pthread_create(&callers[i], NULL, run_many_jobs, &failed), 0);
  for (int i = 0; i < CALLERS; i++) pthread_join(callers[i], NULL);
  assert_false(failed);
}

static void wait_for_the_other(void *context, int thread, int64_t first, int64_t end) {
  (void)thread;
  atomic_long *arrived = context;
  for (*arrived += end - first; *arrived < 2;) usleep(100);
}

/* Ends only if two threads run at once. */
static void meet(void) {
  atomic_long arrived = 0;
  tn_pool_run(wait_for_the_other, &arrived, 2, 2);
}

static void test_sleeping_workers_wake(void **state) {
  (void)state;
  alarm(60);
  meet();
  usleep(50000);
  meet();
  assert_true(alarm(0) > 0);
}

static void wait_for_all(void *context, int thread, int64_t first, int64_t end) {
  (void)thread;
  atomic_long *arrived = context;
  for (*arrived += end - first; *arrived < WIDEST;) usleep(1000);
}

static void test_a_wide_job_wakes_every_thread(void **state) {
  (void)state;
  alarm(60);
  atomic_long arrived = 0;
  tn_pool_run(wait_for_all, &arrived, WIDEST, WIDEST);
  assert_true(alarm(0) > 0);
  for (int threads = 60; threads <= WIDEST; threads += 4) assert_true(runs_each_once(1000, threads));
}

/* A host's pool, which starts a thread for each call but the last. */
typedef struct host_call {
  void (*work)(void *job, int i);
  void *job;
  int i;
} host_call;

static void *make_call(void *context) {
  const host_call *call = context;
  call->work(call->job, call->i);
  return NULL;
}

static void run_on_new_threads(void *n_runs, void (*work)(void *, int), void *job, int count) {
  pthread_t threads[WIDEST];
  host_call calls[WIDEST];
  ++*(atomic_int *)n_runs;
  for (int i = 0; i < count - 1; i++) {
    calls[i] = (host_call){work, job, i};
    pthread_create(&threads[i], NULL, make_call, &calls[i]);
  }
  work(job, count - 1);
  for (int i = 0; i < count - 1; i++) pthread_join(threads[i], NULL);
}

static void test_a_hosts_pool_comes_and_goes_while_others_compute(void **state) {
  (void)state;
  atomic_bool failed = false;
  atomic_int n_runs = 0;
  pthread_t caller;
  assert_int_equal(pthread_create(&caller, NULL, run_many_jobs, &failed), 0);
  for (int i = 0; i < 20; i++) {
    assert_int_equal(tin_set_thread_pool(&(tin_thread_pool){1 + i % 3, run_on_new_threads, &n_runs}), TIN_OK);
    assert_true(runs_each_once(500, 4));
    assert_int_equal(tin_set_thread_pool(NULL), TIN_OK);
    assert_true(atomic_exchange(&n_runs, 0) > 0);
    assert_true(runs_each_once(500, 4));
    assert_int_equal(n_runs, 0);
  }
  pthread_join(caller, NULL);
  assert_false(failed);
  assert_int_equal(tin_set_thread_pool(&(tin_thread_pool){0, run_on_new_threads}), TIN_ERR_VALUE);
  assert_int_equal(tin_set_thread_pool(&(tin_thread_pool){2}), TIN_ERR_VALUE);
}

static void test_kernels_run_on_a_hosts_pool(void **state) {
  (void)state;
#ifdef EMULATED
  skip(); /* it has no compiler for kernels */
#endif
  atomic_int n_runs = 0;
  assert_int_equal(tin_set_thread_pool(&(tin_thread_pool){3, run_on_new_threads, &n_runs}), TIN_OK);
  tin_scope scope = tin_scope_begin();
  tin_option_set_for_thread("INTERPRET", 0);
  int64_t sum = 0;
  tin_tensor *numbers = tin_clone(tin_iota(1 << 20, TIN_INT64), "CPU");
  assert_int_equal(tin_item_int(tin_sum(numbers, TIN_ALL_AXES, TIN_DROP_DIMS), &sum), TIN_OK);
  tin_scope_end(scope);
  tin_set_thread_pool(NULL);
  assert_int_equal(sum, ((int64_t)1 << 19) * ((1 << 20) - 1));
  assert_true(n_runs > 0);
}

static void test_a_forked_child_gets_threads_of_its_own(void **state) {
  (void)state;
#if defined(__SANITIZE_THREAD__) || defined(EMULATED)
  skip(); /* neither ThreadSanitizer nor qemu can follow threads that start after a fork */
#endif
  meet();
  pid_t child = fork();
  if (child == 0) {
    alarm(60);
    meet();
    _exit(!runs_each_once(1000, 4));
  }
  int status = -1;
  waitpid(child, &status, 0);
  assert_int_equal(status, 0);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(test_jobs_of_every_width),
      cmocka_unit_test(test_several_callers),
      cmocka_unit_test(test_sleeping_workers_wake),
      cmocka_unit_test(test_a_forked_child_gets_threads_of_its_own),
      cmocka_unit_test(test_a_hosts_pool_comes_and_goes_while_others_compute),
      cmocka_unit_test(test_kernels_run_on_a_hosts_pool),
      cmocka_unit_test(test_a_wide_job_wakes_every_thread),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
