/* Times a loop of multiply-adds and a loop of reads, compiled as kernels are. */
#include "backend/cpu/peaks.h"

#include <string.h>

#include "backend/builtin.h"
#include "backend/cpu/host.h"
#include "backend/cpu/pool.h"
#include "backend/cpu/program.h"

enum { CHAINS = 12, ROUNDS = 1 << 18, TASKS_PER_THREAD = 8, TRIES = 3, MEMORY_BYTES = 256 << 20 };

static const char source[] =
    "typedef float vector __attribute__((vector_size(%d)));\n"
    "#define EACH _Pragma(\"GCC unroll 16\") for (int i = 0; i < %d; i++)\n"
    "void probe(vector *data, long long rounds, long long length) {\n"
    "  vector sums[16], factor = data[0];\n"
    "  EACH sums[i] = data[i];\n"
    "  for (long long round = 0; round < rounds; round++) { EACH sums[i] = sums[i] * factor + factor; }\n"
    "  for (long long at = 0; at < length; at++) { EACH if (i < 4) sums[i] += data[i * length + at]; }\n"
    "  EACH factor += sums[i];\n"
    "  data[15] = factor;\n"
    "}\n";

typedef struct trial {
  tn_phase_function *probe;
  char *data;
  size_t task_bytes;
  tin_scalar counts[2];
} trial;

static void run_probes(void *context, int thread, int64_t first, int64_t end) {
  (void)thread;
  const trial *run = context;
  for (int64_t task = first; task < end; task++)
    run->probe((void *[]){run->data + (size_t)task * run->task_bytes}, run->counts, NULL, NULL, 0, 1);
}

static double best_seconds(trial *run, int tasks, int threads) {
  double best = 1e9;
  for (int i = 0; i < TRIES; i++) {
    double start = tn_seconds();
    tn_pool_run(run_probes, run, tasks, threads);
    best = TN_MIN(best, tn_seconds() - start);
  }
  return best;
}

static void measure(const tn_cpu *cpu, tn_phase_function *probe, void *data, double *flops, double *bytes) {
  int tasks = cpu->threads * TASKS_PER_THREAD;
  int64_t length = MEMORY_BYTES / tasks / (4 * cpu->vector_bytes);
  memset(data, 0x3c, MEMORY_BYTES); /* floats near 0.01 */
  trial run = {probe, data, (size_t)(length * 4 * cpu->vector_bytes), {{.i = ROUNDS}, {.i = 0}}};
  *flops = 2.0 * tasks * ROUNDS * CHAINS * (cpu->vector_bytes / 4.0) / best_seconds(&run, tasks, cpu->threads);
  run.counts[0].i = 0;
  run.counts[1].i = length;
  *bytes = (double)run.task_bytes * tasks / best_seconds(&run, tasks, cpu->threads);
}

void tn_cpu_peaks(void *device, double *flops, double *bytes) {
  tn_cpu cpu = tn_host_cpu(tn_host_instruction_set());
  tn_text text = {0};
  tn_text_add(&text, source, cpu.vector_bytes, CHAINS);
  tin_operand operand = {.dtype = TIN_FLOAT32};
  tin_call_site call = {"probe", text.at, .n_operands = 1, .operands = &operand, .n_scalars = 2};
  tn_cpu_program *program = NULL;
  void *data;
  *flops = *bytes = 0;
  if (!text.failed && tn_cpu_build(&(tin_job){.call = &call}, NULL, 1, NULL, &program) == TIN_OK &&
      tn_host_allocate(device, MEMORY_BYTES, &data) == TIN_OK) {
    measure(&cpu, program->phases[0], data, flops, bytes);
    tn_host_free(device, data, MEMORY_BYTES);
  }
  tn_cpu_program_free(program);
  tn_text_free(&text);
}
