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
static uint32_t features;
static int n_forced;

static bool has_wanted_note(const tn_cpu *cpu, const tin_job *job) {
  tn_cpu_code code;
  assert_ok(tn_cpu_generate(cpu, job, job->kernel ? job->kernel->name : "call", &code));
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
    cpus[i] = (tn_cpu){set->vector_bytes, set->vector_registers, 64 << 10, .threads = 3, .features = features};
    while (cpus[i].rank < N_RANKS && !has_wanted_note(&cpus[i], &jobs[i])) cpus[i].rank++;
    n_forced += cpus[i].rank < N_RANKS;
    cpus[i].rank %= N_RANKS;
  }
  return tn_cpu_build(jobs, cpus, n_jobs, NULL, (tn_cpu_program **)programs);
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
static tin_tensor *small_product(void) { return tin_matmul(draw(TIN_DIMS(45, 129)), draw(TIN_DIMS(129, 51))); }
static tin_tensor *by_transpose(void) { return tin_matmul(draw(TIN_DIMS(67, 45)), transposed(draw(TIN_DIMS(83, 45)))); }
static tin_tensor *deep_product(void) { return tin_matmul(draw(TIN_DIMS(20, 3001)), draw(TIN_DIMS(3001, 37))); }
static tin_tensor *thin_product(void) { return tin_matmul(draw(TIN_DIMS(9, 300)), draw(TIN_DIMS(300, 1100))); }
static tin_tensor *long_sum(void) { return tin_sum(draw(TIN_DIMS(3, 70001)), TIN_INTS(1), TIN_DROP_DIMS); }
static tin_tensor *crossed_map(void) { return tin_add(transposed(draw(TIN_DIMS(67, 131))), draw(TIN_DIMS(131, 67))); }
static tin_tensor *rolled(void) { return tin_contiguous(tin_roll(draw(TIN_DIMS(7, 150)), TIN_INTS(19), TIN_INTS(1))); }
static tin_tensor *running_sum(void) { return tin_cumsum(draw(TIN_DIMS(301)), 0); }
static tin_tensor *convolution(void) { return convolve(draw(TIN_DIMS(3, 17, 23, 21)), draw(TIN_DIMS(20, 17, 3, 3))); }
static tin_tensor *few_pixels(void) { return convolve(draw(TIN_DIMS(1, 43, 9, 10)), draw(TIN_DIMS(37, 43, 3, 3))); }

static tin_tensor *narrow_groups(void) {
  return tin_conv(draw(TIN_DIMS(2, 22, 9, 37)), draw(TIN_DIMS(10, 11, 3, 5)), NULL, 2, TIN_INTS(1, 2), TIN_INTS(2, 1),
                  TIN_INTS(2), TIN_AUTO);
}

static tin_tensor *narrow_transposed(void) {
  return tin_conv_transpose(draw(TIN_DIMS(2, 19, 7, 21)), draw(TIN_DIMS(19, 3, 5, 5)), NULL, 1, TIN_INTS(2),
                            TIN_INTS(1), TIN_INTS(1), TIN_INTS(0));
}

/* Its axes are no whole number of strides. */
static tin_tensor *odd_strided_gradient(void) {
  tin_tensor *x = draw(TIN_DIMS(3, 2, 11, 37));
  tin_tensor *y = tin_conv(x, draw(TIN_DIMS(2, 1, 3, 3)), NULL, 2, TIN_INTS(2, 3), TIN_INTS(1), TIN_INTS(0), TIN_AUTO);
  return gradient_for(tin_mul(y, draw(TIN_DIMS(3, 2, 5, 12))), x);
}

static tin_tensor *weights_gradient(void) {
  tin_tensor *weight = draw(TIN_DIMS(20, 17, 5, 5)), *y = convolve(draw(TIN_DIMS(2, 17, 13, 15)), weight);
  return gradient_for(tin_mul(y, draw(TIN_DIMS(2, 20, 11, 13))), weight);
}

static tin_tensor *stored_as(tin_dtype dtype, tin_tensor *x) { return tin_contiguous(tin_cast(x, dtype)); }
static tin_tensor *halves(const tin_dim *shape, int rank) { return stored_as(TIN_BFLOAT16, draw(shape, rank)); }

static tin_tensor *odd_halves(void) {
  return tin_matmul_as(transposed(halves(TIN_DIMS(151, 33))), halves(TIN_DIMS(151, 41)), TIN_FLOAT32);
}

static tin_tensor *deep_halves(void) {
  return tin_matmul_as(halves(TIN_DIMS(45, 1210)), transposed(halves(TIN_DIMS(37, 1210))), TIN_FLOAT32);
}

static tin_tensor *convolved_halves(void) {
  tin_tensor *x = tin_permute(halves(TIN_DIMS(2, 9, 11, 22)), TIN_INTS(0, 3, 1, 2));
  return tin_conv(x, halves(TIN_DIMS(20, 22, 3, 3)), NULL, 1, TIN_INTS(1), TIN_INTS(1), TIN_INTS(1), TIN_FLOAT32);
}

/* The result and the gradients, added up. The head size is odd, and longer than one block of pairs. */
static tin_tensor *attended_halves(void) {
  tin_tensor *q = halves(TIN_DIMS(1, 2, 45, 71)), *k = tin_mul(halves(TIN_DIMS(1, 2, 45, 71)), tin_float(0.125));
  tin_tensor *v = tin_flip(q, TIN_INTS(2)), *out = tin_attention(q, k, v, NULL, 0, true, false, NAN);
  tin_tensor *weighted = tin_mul(out, q), *all = tin_cast(out, TIN_FLOAT32);
  all = tin_add(all, tin_add(tin_cast(gradient_for(weighted, k), TIN_FLOAT32), gradient_for(weighted, v)));
  return tin_add(all, gradient_for(weighted, q));
}

/* Codes from -126 to 126, or up to 252 if they are unsigned. */
static tin_tensor *codes(tin_dtype dtype, const tin_dim *shape, int rank) {
  return stored_as(dtype, tin_mul(tin_add(draw(shape, rank), tin_int(dtype == TIN_UINT8 ? 3 : 0)), tin_int(42)));
}

static tin_tensor *bytes_with_zero_points(void) {
  tin_tensor *a =
      tin_dequantize_linear(codes(TIN_UINT8, TIN_DIMS(45, 168)), NULL, codes(TIN_UINT8, TIN_DIMS(45)), 0, 0);
  tin_tensor *b = tin_dequantize_linear(codes(TIN_INT8, TIN_DIMS(168, 53)), NULL, codes(TIN_INT8, TIN_DIMS(53)), 1, 0);
  return tin_cast(tin_matmul_as(a, b, TIN_INT32), TIN_FLOAT32);
}

static tin_tensor *nibbles_in_groups(tin_dim rows) {
  tin_tensor *a = tin_dequantize_linear(codes(TIN_INT8, TIN_DIMS(rows, 384)), draw(TIN_DIMS(rows, 3)), NULL, 1, 128);
  tin_tensor *fields = tin_unpack_bits(codes(TIN_UINT8, TIN_DIMS(53, 192)), 4);
  return tin_matmul(a, transposed(tin_dequantize_linear(fields, draw(TIN_DIMS(53, 3)), tin_int(8), 1, 128)));
}

static tin_tensor *few_rows_of_groups(void) { return nibbles_in_groups(2); }
static tin_tensor *many_rows_of_groups(void) { return nibbles_in_groups(19); }

typedef struct schedule {
  const char *note;
  tin_tensor *(*program)(void);
  double tolerance;
  uint32_t features;
} schedule;

static schedule schedules[] = {
    {"transposed loads", crossed_map},
    {"map in pieces", rolled},
    {"scan within a vector", running_sum},
    {"reduction, split among tasks", long_sum},
    {"reduction, whole in each task", product},
    {"direct convolution", narrow_groups},
    {"direct convolution", narrow_transposed},
    {"map_3_2_6_2_13_3", odd_strided_gradient},
    {"rows in place, stores by tiles", product},
    {"rows in place, stores by tiles", convolution},
    {"rows packed, stores by tiles", product},
    {"pack by transposed squares", by_transpose},
    {"transposed stores", small_product},
    {"transposed stores", few_pixels},
    {"split-K", deep_product},
    {"streaming", thin_product},
    {"GEMM by vdpbf16ps", odd_halves, .features = TN_CPU_BF16_DOT},
    {"rows in place", convolved_halves, .features = TN_CPU_BF16_DOT},
    {"GEMM by bfdot", deep_halves, .features = TN_CPU_NEON_BF16},
    {"GEMM by tdpbf16ps", odd_halves, .features = TN_CPU_AMX},
    {"GEMM by tdpbf16ps", deep_halves, .features = TN_CPU_AMX},
    {"rows in place", convolved_halves, .features = TN_CPU_AMX},
    {"attention by vdpbf16ps", attended_halves, 0.25, TN_CPU_BF16_DOT},
    {"attention by bfdot", attended_halves, 0.25, TN_CPU_NEON_BF16},
    {"attention by tdpbf16ps", attended_halves, 0.25, TN_CPU_AMX},
    {"GEMM by pmaddwd", bytes_with_zero_points},
    {"GEMM by vpmaddubsw", many_rows_of_groups, .features = TN_CPU_BYTE_PAIRS},
    {"GEMM by vpdpbusd", few_rows_of_groups, .features = TN_CPU_VNNI},
    {"GEMM by tdpbsud", bytes_with_zero_points, .features = TN_CPU_AMX},
    {"GEMM by tdpbsud", many_rows_of_groups, .features = TN_CPU_AMX},
    {"GEMM by sdot", few_rows_of_groups, .features = TN_CPU_NEON_DOT},
    {"GEMM by sdot", bytes_with_zero_points, .features = TN_CPU_NEON_DOT},
    {"GEMM by smmla", bytes_with_zero_points, .features = TN_CPU_NEON_DOT | TN_CPU_NEON_I8MM},
    {"GEMM by smmla", many_rows_of_groups, .features = TN_CPU_NEON_DOT | TN_CPU_NEON_I8MM},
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
  features = chosen->features;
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
  if (tin_option_set("DYNAMIC", 0) != TIN_OK) return 1; /* each schedule is meant for its program's own sizes */
  struct CMUnitTest tests[TN_COUNT(schedules)];
  for (int i = 0; i < TN_COUNT(schedules); i++)
    tests[i] = (struct CMUnitTest){schedules[i].note, agrees_with_the_interpreter, .initial_state = &schedules[i]};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
