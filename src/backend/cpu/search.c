/* Runs a kernel's variants on buffers of zeros, and keeps the number of the quickest in the disk cache. */
#include "backend/cpu/search.h"

#include <math.h>
#include <string.h>

#include "backend/builtin.h"
#include "backend/cpu/host.h"
#include "runtime/disk_cache.h"

/* Variant 0 of a kernel is the cost model's choice. A contraction has others: for each schedule in order of price, its
 * blocks as cut for the whole cache, a half and a quarter. */
enum { BLOCK_VARIANTS = 3 };
enum { MAX_BEAM = 5, MAX_VARIANTS = 2 * MAX_BEAM * BLOCK_VARIANTS, MIN_FLOPS = 1 << 22, ROUNDS = 5 };

static const double hopeless = 1.5; /* times the best, after which a variant is not run again */
static const double margin = 0.97;  /* by which another must beat the model's choice, since timings are noisy */

static tn_cpu cpu_for(int variant) {
  tn_cpu cpu = tn_host_cpu(tn_host_instruction_set());
  cpu.rank = variant / BLOCK_VARIANTS;
  cpu.cache_bytes >>= variant % BLOCK_VARIANTS;
  return cpu;
}

/* Launch scalars have no values that are known to be safe. */
static bool is_worth_searching(const tin_kernel *kernel) {
  return kernel && kernel->kind == TIN_KERNEL_CONTRACTION && kernel->flops >= MIN_FLOPS && kernel->n_scalars == 0;
}

static size_t buffer_bytes(const tin_kernel_buffer *buffer) {
  return (size_t)TN_MAX(buffer->size, 1) * tin_dtype_size(buffer->dtype);
}

static tin_status race(const tin_kernel *kernel, tn_cpu_program *const *programs, int count, const tin_memory *buffers,
                       int *winner) {
  double seconds[MAX_VARIANTS];
  for (int i = 0; i < count; i++) seconds[i] = INFINITY;
  *winner = 0;
  for (int round = 0; round < ROUNDS; round++)
    for (int i = 0; i < count; i++) {
      if (round > 1 && seconds[i] > hopeless * seconds[*winner]) continue;
      double start = tn_seconds();
      TN_TRY(tn_cpu_backend.launch(NULL, &(tin_launch){.program = programs[i], .buffers = buffers}));
      seconds[i] = fmin(seconds[i], tn_seconds() - start);
      if (seconds[i] < seconds[*winner]) *winner = i;
    }
  if (seconds[*winner] > margin * seconds[0]) *winner = 0;
  if (tn_option(TN_OPTION_DEBUG) >= 1)
    tn_log("beam: %s takes %.1f us as variant %d of %d, and %.1f us as the first", kernel->name, 1e6 * seconds[*winner],
           *winner, count, 1e6 * seconds[0]);
  return TIN_OK;
}

static tin_status race_on_zeros(const tin_kernel *kernel, tn_cpu_program *const *programs, int count, int *winner) {
  tin_memory *buffers = TN_NEW(tin_memory, kernel->n_buffers);
  if (!buffers) return TIN_ERR_MEMORY;
  int made = 0;
  while (made < kernel->n_buffers &&
         tn_host_allocate(NULL, buffer_bytes(&kernel->buffers[made]), &buffers[made].base) == TIN_OK) {
    memset(buffers[made].base, 0, buffer_bytes(&kernel->buffers[made]));
    made++;
  }
  tin_status status = made == kernel->n_buffers ? race(kernel, programs, count, buffers, winner) : TIN_ERR_MEMORY;
  for (int i = 0; i < made; i++) tn_host_free(NULL, buffers[i].base, buffer_bytes(&kernel->buffers[i]));
  tn_free(buffers);
  return status;
}

static tin_status search(const tin_job *job, int count, int *winner) {
  tin_job jobs[MAX_VARIANTS];
  tn_cpu cpus[MAX_VARIANTS];
  tn_cpu_program *programs[MAX_VARIANTS];
  for (int i = 0; i < count; i++) {
    jobs[i] = *job;
    cpus[i] = cpu_for(i);
  }
  TN_TRY(tn_cpu_build(jobs, cpus, count, NULL, programs));
  tin_status status = race_on_zeros(job->kernel, programs, count, winner);
  for (int i = 0; i < count; i++) tn_cpu_program_free(programs[i]);
  return status;
}

static tn_digest key_of(const tin_kernel *kernel, int count) {
  const tn_instruction_set *set = tn_host_instruction_set();
  tn_cpu cpu = tn_host_cpu(set);
  int64_t numbers[] = {count, cpu.threads, cpu.cache_bytes, tn_option(TN_OPTION_WINO)};
  tn_digest key = {0};
  tn_digest_bytes(&key, "beam " TIN_VERSION, strlen("beam " TIN_VERSION));
  tn_digest_bytes(&key, set->name, strlen(set->name));
  tn_digest_bytes(&key, numbers, sizeof numbers);
  tn_digest_bytes(&key, kernel->digest, sizeof kernel->digest);
  return key;
}

static tin_status choose_variant(const tin_job *job, int *winner) {
  if (!is_worth_searching(job->kernel)) return TIN_OK;
  int count = 2 * (int)TN_MIN(tn_option(TN_OPTION_BEAM), MAX_BEAM) * BLOCK_VARIANTS;
  tn_digest key = key_of(job->kernel, count);
  size_t length;
  uint8_t *known = tn_cache_read(key, &length);
  *winner = known && length == 1 ? *known : -1;
  tn_free(known);
  if (*winner >= 0) return TIN_OK;
  TN_TRY(search(job, count, winner));
  tn_cache_write(key, &(uint8_t){(uint8_t)*winner}, 1);
  return TIN_OK;
}

tin_status tn_cpu_build_searching(const tin_job *jobs, int n_jobs, tn_cpu_program **programs) {
  tn_cpu *cpus = TN_NEW(tn_cpu, n_jobs);
  tin_status status = cpus ? TIN_OK : TIN_ERR_MEMORY;
  for (int i = 0; i < n_jobs && status == TIN_OK; i++) {
    int variant = 0;
    status = choose_variant(&jobs[i], &variant);
    cpus[i] = cpu_for(variant);
  }
  if (status == TIN_OK) status = tn_cpu_build(jobs, cpus, n_jobs, NULL, programs);
  tn_free(cpus);
  return status;
}
