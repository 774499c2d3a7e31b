/* Holds the interpreter and the default device against the reference on random programs, and shrinks what fails.
 *
 *   PROGRAMS=100000 FIRST=1 test_random_programs   a longer run
 *   DEV=CUDA ONLY=device test_random_programs      one of: unfused, interpreter, device
 *   ISOLATE=1 test_random_programs                 each attempt in a child, so that crashes and hangs shrink too */
#include "base/base.h"
#include "random_program.h"
#include "tinsmith/backend.h"
#include "tinsmith/device.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmocka.h>

enum { MOST_FAILURES = 5, SECONDS_FOR_A_CHILD = 120 };

static int64_t setting(const char *name, int64_t otherwise) {
  const char *value = getenv(name);
  return value ? strtoll(value, NULL, 10) : otherwise;
}

static bool passes_here(const random_program *program, bool print) {
  tn_text transcript = {0};
  bool passes = random_program_passes(program, &transcript);
  if (print) fputs(transcript.at, stderr);
  tn_text_free(&transcript);
  return passes;
}

static bool passes(const random_program *program, bool print) {
  if (!setting("ISOLATE", 0)) return passes_here(program, print);
  pid_t child = fork();
  if (child == 0) {
    signal(SIGSEGV, SIG_DFL);
    signal(SIGFPE, SIG_DFL);
    alarm(SECONDS_FOR_A_CHILD);
    if (!print) close(STDERR_FILENO);
    _exit(!passes_here(program, print));
  }
  int status = 0;
  waitpid(child, &status, 0);
  if (print && WIFSIGNALED(status)) fprintf(stderr, "FAILED: killed by signal %d\n", WTERMSIG(status));
  return status == 0;
}

static bool adopt_if_failing(random_program *program, const random_program *simpler) {
  if (passes(simpler, false)) return false;
  *program = *simpler;
  return true;
}

static bool simplify_statement(random_program *program, int number) {
  random_program simpler = *program;
  statement *chosen = &simpler.statements[number];
  for (chosen->form = SKIPPED; chosen->form > program->statements[number].form; chosen->form--)
    if (adopt_if_failing(program, &simpler)) return true;
  if (!chosen->checked) return false;
  chosen->checked = false;
  return adopt_if_failing(program, &simpler);
}

/* Ends the program early, and checks the result that it then ends on. */
static void shorten(random_program *program) {
  for (int length = 1; length < program->n_statements; length++) {
    random_program shorter = *program;
    shorter.n_statements = length;
    shorter.statements[length - 1].checked = true;
    adopt_if_failing(program, &shorter);
  }
}

static void shrink(random_program *program) {
  shorten(program);
  for (bool progress = true; progress;) {
    random_program smaller = *program;
    progress = smaller.size_tier-- > 0 && adopt_if_failing(program, &smaller);
    for (int i = program->n_statements - 1; i >= 0; i--) progress |= simplify_statement(program, i);
  }
}

/* The second binding finds its plans in the cache. Plain sizes take more to get a general plan, and to refute it. */
static bool check_seed(uint64_t seed) {
  random_program program = random_program_from(seed);
  program.is_plain = seed % 8 == 4;
  for (; program.binding < (program.is_plain ? 8 : seed % 2 ? 2 : 1); program.binding++) {
    if (passes(&program, false)) continue;
    fprintf(stderr, "\nProgram %llu fails. Shrunk, it is:\n", (unsigned long long)seed);
    shrink(&program);
    passes(&program, true);
    return false;
  }
  return true;
}

static void check_programs(const char *device, bool fuse, int64_t default_count) {
  if (device) assert_int_equal(tin_device_set_default(device), TIN_OK);
  tin_option_set("NOOPT", !fuse);
  tin_option_set("INTERPRET", 0);
  tin_option_set("VERIFY", 1);
  int64_t first = setting("FIRST", 0), end = first + setting("PROGRAMS", default_count);
  int n_failures = 0;
  for (int64_t seed = first; seed < end && n_failures < MOST_FAILURES; seed++)
    n_failures += !check_seed((uint64_t)seed);
  if (device) tin_device_set_default(NULL);
  assert_int_equal(n_failures, 0);
}

static void unfused(void **state) {
  (void)state;
  check_programs("INTERP", false, 100);
}

static void interpreter(void **state) {
  (void)state;
  check_programs("INTERP", true, 500);
}

static void device(void **state) {
  (void)state;
  check_programs(NULL, true, 40);
}

static tin_status compile_all_but_sorts(void *device, const tin_job *jobs, int n_jobs, void **programs) {
  for (int i = 0; i < n_jobs; i++)
    if (jobs[i].kernel && jobs[i].kernel->kind == TIN_KERNEL_SORT) return tin_fail(TIN_ERR_COMPILE, "a planted fault");
  return tin_backend_interpreter()->compile(device, jobs, n_jobs, programs);
}

static int count_live_statements(const random_program *program) {
  int count = 0;
  for (int i = 0; i < program->n_statements; i++) count += program->statements[i].form != SKIPPED;
  return count;
}

static void a_planted_fault_is_found_and_shrunk(void **state) {
  (void)state;
  static tin_backend faulty;
  faulty = *tin_backend_interpreter();
  faulty.name = "FAULTY";
  faulty.compile = compile_all_but_sorts;
  assert_int_equal(tin_backend_register(&faulty), TIN_OK);
  assert_int_equal(tin_device_set_default(faulty.name), TIN_OK);

  int n_shrunk = 0;
  for (uint64_t seed = 0; seed < 200 && n_shrunk < 5; seed++) {
    random_program program = random_program_from(seed);
    if (program.n_statements < MOST_STATEMENTS / 2 || passes(&program, false)) continue;
    shrink(&program);
    assert_false(passes(&program, false));
    assert_in_range(count_live_statements(&program), 1, 3);
    n_shrunk++;
  }
  tin_device_set_default(NULL);
  assert_int_equal(n_shrunk, 5);
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(unfused), cmocka_unit_test(interpreter), cmocka_unit_test(device),
                                     cmocka_unit_test(a_planted_fault_is_found_and_shrunk)};
  if (getenv("ONLY")) cmocka_set_test_filter(getenv("ONLY"));
  return cmocka_run_group_tests(tests, NULL, NULL);
}
