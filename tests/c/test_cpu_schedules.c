/* Forces each of the CPU's schedules in turn, checks by the note in its code that it ran, and compares its results with
 * the interpreter's. The kernels are planned for a small, fixed CPU, so the same ones run on every host. */
#include <math.h>
#include <string.h>

#include "backend/builtin.h"
#include "backend/cpu/host.h"
#include "backend/cpu/program.h"
#include "codegen/vector/gemm.h"
#include "runtime/runtime.h"
#include "tensor_checks.h"

enum { MAX_JOBS = 16, N_RANKS = TN_GEMM_CHOICES + 2 };

static const char *wanted;
static int n_forced;

static bool has_wanted_note(const tn_cpu *cpu, const tin_job *job) {
  tn_cpu_code code;
  assert_ok(tn_cpu_generate(cpu, job, "kernel", &code));
  bool found = strstr(code.unit.text.at, wanted);
  tn_unit_free(&code.unit);
  return found;
}

static tin_status compile_as_wanted(void *device, const tin_job *jobs, int n_jobs, void **programs) {
  (void)device;
  const tn_instruction_set *set = tn_host_instruction_set();
  tn_cpu cpus[MAX_JOBS];
  assert_in_range(n_jobs, 1, MAX_JOBS);
  for (int i = 0; i < n_jobs; i++) {
    /* Where the host lacks an instruction, its helper stands in for it. */
    cpus[i] = (tn_cpu){set->vector_bytes, set->vector_registers, 64 << 10, .threads = 3, .features = UINT32_MAX};
    while (cpus[i].rank < N_RANKS && !has_wanted_note(&cpus[i], &jobs[i])) cpus[i].rank++;
    n_forced += cpus[i].rank < N_RANKS;
    cpus[i].rank %= N_RANKS;
  }
  return tn_cpu_build(jobs, cpus, n_jobs, (tn_cpu_program **)programs);
}

/* Small integers, whose sums are exact in any order. */
static tin_tensor *draw(const tin_dim *shape, int rank) {
  int64_t count = 1;
  for (int i = 0; i < rank; i++) count *= shape[i];
  float *values = TN_NEW(float, count);
  for (int64_t i = 0; i < count; i++) values[i] = (float)(tn_mix((uint64_t)count, (uint64_t)i) % 7) - 3;
  tin_tensor *x = tin_from_data(values, shape, rank, TIN_FLOAT32, NULL);
  tn_free(values);
  return x;
}

static tin_tensor *transposed(tin_tensor *x) { return tin_permute(x, TIN_INTS(1, 0)); }

static tin_tensor *convolve(tin_tensor *x, tin_tensor *weight) {
  return tin_conv(x, weight, NULL, 1, TIN_INTS(1), TIN_INTS(1), TIN_INTS(1), TIN_AUTO);
}

static tin_tensor *product(void) { return tin_matmul(draw(TIN_DIMS(67, 129)), draw(TIN_DIMS(129, 83))); }
static tin_tensor *by_transpose(void) { return tin_matmul(draw(TIN_DIMS(67, 45)), transposed(draw(TIN_DIMS(83, 45)))); }
static tin_tensor *deep_product(void) { return tin_matmul(draw(TIN_DIMS(20, 3001)), draw(TIN_DIMS(3001, 37))); }
static tin_tensor *thin_product(void) { return tin_matmul(draw(TIN_DIMS(9, 300)), draw(TIN_DIMS(300, 1100))); }
static tin_tensor *long_sum(void) { return tin_sum(draw(TIN_DIMS(3, 70001)), TIN_INTS(1), TIN_DROP_DIMS); }
static tin_tensor *crossed_map(void) { return tin_add(transposed(draw(TIN_DIMS(67, 131))), draw(TIN_DIMS(131, 67))); }
static tin_tensor *rolled(void) { return tin_contiguous(tin_roll(draw(TIN_DIMS(7, 150)), TIN_INTS(19), TIN_INTS(1))); }
static tin_tensor *running_sum(void) { return tin_cumsum(draw(TIN_DIMS(301)), 0); }
static tin_tensor *convolution(void) { return convolve(draw(TIN_DIMS(3, 17, 23, 21)), draw(TIN_DIMS(20, 17, 3, 3))); }
static tin_tensor *few_pixels(void) { return convolve(draw(TIN_DIMS(1, 43, 9, 10)), draw(TIN_DIMS(37, 43, 3, 3))); }

static tin_tensor *weights_gradient(void) {
  tin_tensor *weight = draw(TIN_DIMS(20, 17, 5, 5)), *y = convolve(draw(TIN_DIMS(2, 17, 13, 15)), weight);
  return gradient_for(tin_mul(y, draw(TIN_DIMS(2, 20, 11, 13))), weight);
}

static tin_tensor *bfloat16_product(void) {
  tin_tensor *a = tin_contiguous(tin_cast(draw(TIN_DIMS(33, 51)), TIN_BFLOAT16));
  return tin_linear(a, tin_contiguous(tin_cast(draw(TIN_DIMS(51, 41)), TIN_BFLOAT16)), NULL, TIN_FLOAT32);
}

typedef struct schedule {
  const char *note;
  tin_tensor *(*program)(void);
  double tolerance;
} schedule;

static schedule schedules[] = {
    {"transposed loads", crossed_map},
    {"map in pieces", rolled},
    {"scan within a vector", running_sum},
    {"reduction, split among tasks", long_sum},
    {"reduction, whole in each task", product},
    {"rows in place, stores by tiles", product},
    {"rows in place, stores by tiles", convolution},
    {"rows packed, stores by tiles", product},
    {"pack by transposed squares", by_transpose},
    {"transposed stores", product},
    {"transposed stores", convolution},
    {"split-K", deep_product},
    {"streaming", thin_product},
    {"GEMM by vdpbf16ps", bfloat16_product},
    {"Winograd convolution, weights transformed first", convolution, 2e-3},
    {"Winograd convolution, weights streamed", few_pixels, 2e-3},
    {"Winograd gradient of the weights", weights_gradient, 2e-2},
};

/* The caller frees the values. */
static float *run_on(const char *device, const schedule *chosen, int64_t *count) {
  tin_scope scope = tin_scope_begin();
  assert_ok(tin_device_set_default(device));
  tin_tensor *result = chosen->program();
  *count = tin_numel(result);
  float *values = TN_NEW(float, *count);
  assert_ok(tin_read(result, values, (size_t)*count * sizeof(float)));
  tin_scope_end(scope);
  return values;
}

static void agrees_with_the_interpreter(void **state) {
  const schedule *chosen = *state;
  wanted = chosen->note;
  n_forced = 0;
  int64_t count;
  float *expected = run_on("INTERP", chosen, &count), *values = run_on("FORCED", chosen, &count);
  tn_plans_forget();
  assert_true(n_forced > 0);
  for (int64_t i = 0; i < count; i++)
    if (!(fabsf(values[i] - expected[i]) <= chosen->tolerance))
      fail_msg("element %d is %g, not %g", (int)i, values[i], expected[i]);
  tn_free(values);
  tn_free(expected);
}

int main(void) {
  static tin_backend backend;
  backend = tn_cpu_backend;
  backend.name = "FORCED";
  backend.compile = compile_as_wanted;
  if (tin_backend_register(&backend) != TIN_OK || tin_option_set("WINO", 1) != TIN_OK) return 1;
  struct CMUnitTest tests[TN_COUNT(schedules)];
  for (int i = 0; i < TN_COUNT(schedules); i++)
    tests[i] = (struct CMUnitTest){schedules[i].note, agrees_with_the_interpreter, .initial_state = &schedules[i]};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
