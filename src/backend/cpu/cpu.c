/* The CPU back end's table, and launches: a program's phases run in turn on the pool, with scratch memory. */
#include <pthread.h>
#include <stdio.h>

#include "backend/builtin.h"
#include "backend/cpu/compiler.h"
#include "backend/cpu/host.h"
#include "backend/cpu/peaks.h"
#include "backend/cpu/pool.h"
#include "backend/cpu/program.h"
#include "backend/cpu/search.h"
#include "backend/cpu/task_times.h"

enum { MAX_BUFFERS = 256, SCRATCH_HEADER = 64, PAGE = 4096 };

/* A block that one launch at a time uses. There are as many as launches have run at once. */
typedef struct scratch {
  struct scratch *next;
  size_t bytes;
} scratch;

static pthread_mutex_t scratch_lock = PTHREAD_MUTEX_INITIALIZER;
static scratch *spare_scratch;

static void lock_scratch(void) { pthread_mutex_lock(&scratch_lock); }
static void unlock_scratch(void) { pthread_mutex_unlock(&scratch_lock); }
static void watch_forks(void) { pthread_atfork(lock_scratch, unlock_scratch, unlock_scratch); }

static void put_scratch_back(scratch *block) {
  lock_scratch();
  block->next = spare_scratch;
  spare_scratch = block;
  unlock_scratch();
}

static scratch *take_scratch(size_t bytes) {
  lock_scratch();
  scratch *block = spare_scratch;
  if (block) spare_scratch = block->next;
  unlock_scratch();
  if (block && block->bytes >= bytes) return block;

  void *larger;
  if (tn_host_allocate(NULL, SCRATCH_HEADER + bytes, &larger) != TIN_OK) {
    if (block) put_scratch_back(block);
    return NULL;
  }
  if (block) tn_host_free(NULL, block, SCRATCH_HEADER + block->bytes);
  block = larger;
  block->bytes = bytes;
  return block;
}

/* A page apart, so that one thread's prefetches do not take lines from the next. */
static size_t local_stride(const tn_cpu_program *program) {
  return program->code.local_bytes ? program->code.local_bytes + PAGE : 0;
}

static size_t scratch_bytes(const tn_cpu_program *program) {
  return program->code.shared_bytes + (size_t)program->threads * local_stride(program);
}

static tin_status open_device(int ordinal, void **device, tin_target *target) {
  (void)ordinal;
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, watch_forks);
  const tn_instruction_set *set = tn_host_instruction_set();
  int threads = tn_host_cpu(set).threads;
  *device = NULL;
  *target = (tin_target){.dtypes = UINT32_MAX,
                         .host_memory = true,
                         .max_buffers = MAX_BUFFERS,
                         .max_row = 1 << 16,
                         .min_rows = 2 * (int64_t)threads,
                         .symbolic_calls = true};
  snprintf(target->description, sizeof target->description, "%s, %d thread%s", set->name, threads,
           threads > 1 ? "s" : "");
  return TIN_OK;
}

static void discard(void *device, void *program) {
  (void)device;
  tn_cpu_program_free(program);
}

tin_status tn_cpu_compile(void *device, const tin_job *jobs, int n_jobs, const tn_meanwhile *meanwhile,
                          void **programs) {
  (void)device;
  for (int i = 0; i < n_jobs; i++)
    if (jobs[i].call && jobs[i].call->n_operands > MAX_BUFFERS)
      return tin_fail(TIN_ERR_VALUE, "kernel %s has %d tensors, and the CPU takes %d", jobs[i].call->name,
                      jobs[i].call->n_operands, MAX_BUFFERS);
  TN_TRY(tn_option(TN_OPTION_BEAM) > 0 ? tn_cpu_build_searching(jobs, n_jobs, (tn_cpu_program **)programs)
                                       : tn_cpu_build(jobs, NULL, n_jobs, meanwhile, (tn_cpu_program **)programs));
  size_t bytes = 0;
  for (int i = 0; i < n_jobs; i++) bytes = TN_MAX(bytes, scratch_bytes(programs[i]));
  if (bytes == 0) return TIN_OK;
  scratch *reserved = take_scratch(bytes);
  if (reserved) {
    put_scratch_back(reserved);
    return TIN_OK;
  }
  for (int i = 0; i < n_jobs; i++) tn_cpu_program_free(programs[i]);
  return TIN_ERR_MEMORY;
}

static tin_status compile(void *device, const tin_job *jobs, int n_jobs, void **programs) {
  return tn_cpu_compile(device, jobs, n_jobs, NULL, programs);
}

/* Launching. */

typedef struct running_kernel {
  const tn_cpu_program *program;
  void **buffers;
  const tin_scalar *scalars;
  char *scratch;
  int phase;
} running_kernel;

static char *local_of(const running_kernel *kernel, int thread) {
  size_t stride = local_stride(kernel->program);
  return stride ? kernel->scratch + kernel->program->code.shared_bytes + (size_t)thread * stride : NULL;
}

/* Gives the count of its tasks. */
static int64_t begin_phase(running_kernel *kernel, int phase) {
  kernel->phase = phase;
  for (int i = 0; local_of(kernel, 0) && i < kernel->program->threads; i++) *(int64_t *)local_of(kernel, i) = 0;
  return kernel->program->code.n_tasks[phase];
}

static void run_tasks(void *context, int thread, int64_t first, int64_t end) {
  const running_kernel *kernel = context;
  kernel->program->phases[kernel->phase](kernel->buffers, kernel->scalars, kernel->scratch, local_of(kernel, thread),
                                         first, end);
}

/* Runs all the phases, with `memory` for scratch. */
static void run_kernel(const tin_launch *launch, char *memory, tn_pool_runner *run, int threads) {
  const tn_cpu_program *program = launch->program;
  void *buffers[MAX_BUFFERS];
  for (int i = 0; i < program->n_buffers; i++) buffers[i] = tn_host_address(launch->buffers[i]);
  running_kernel kernel = {program, buffers, launch->scalars, memory};
  for (int i = 0; i < program->code.n_phases; i++) run(run_tasks, &kernel, begin_phase(&kernel, i), threads);
}

static tin_status launch(void *device, const tin_launch *launch) {
  (void)device;
  const tn_cpu_program *program = launch->program;
  scratch *block = NULL;
  if (scratch_bytes(program) > 0 && !(block = take_scratch(scratch_bytes(program)))) return TIN_ERR_MEMORY;
  bool times_tasks = tn_option(TN_OPTION_DEBUG) >= 5;
  if (times_tasks) tn_log("scratch %zu", program->code.shared_bytes);
  run_kernel(launch, block ? (char *)block + SCRATCH_HEADER : NULL, times_tasks ? tn_time_tasks : tn_pool_run,
             program->threads);
  if (block) put_scratch_back(block);
  return TIN_OK;
}

bool tn_cpu_has_compiler(void) { return tn_compiler_exists(); }

int tn_cpu_width(const void *program) { return ((const tn_cpu_program *)program)->threads; }

int tn_cpu_threads(void) { return tn_host_cpu(tn_host_instruction_set()).threads; }

/* Kernels side by side: each is one task, and each thread has scratch memory for any of them. */
typedef struct side_by_side {
  const tin_launch *launches;
  const int *chosen;
  char *scratch;
  size_t stride;
} side_by_side;

static void run_whole_kernels(void *context, int thread, int64_t first, int64_t end) {
  const side_by_side *all = context;
  for (int64_t i = first; i < end; i++)
    run_kernel(&all->launches[all->chosen[i]], all->stride ? all->scratch + (size_t)thread * all->stride : NULL,
               tn_pool_run, 1);
}

tin_status tn_cpu_launch_together(const tin_launch *launches, const int *chosen, int count, int threads) {
  side_by_side all = {launches, chosen};
  threads = TN_MIN(threads, count);
  for (int i = 0; i < count; i++) all.stride = TN_MAX(all.stride, scratch_bytes(launches[chosen[i]].program));
  scratch *block = NULL;
  if (all.stride > 0 && !(block = take_scratch((size_t)threads * all.stride))) return TIN_ERR_MEMORY;
  if (block) all.scratch = (char *)block + SCRATCH_HEADER;
  tn_pool_run(run_whole_kernels, &all, count, threads);
  if (block) put_scratch_back(block);
  return TIN_OK;
}

static bool claims(void *device, const tin_call_site *call) {
  (void)device;
  return tn_option(TN_OPTION_INTERPRET) != 1 && tn_can_generate_call(call);
}

tin_status tn_host_plan_packing(const tn_cpu *cpu, const tin_kernel *kernel, tn_packing *packing) {
  tn_cpu host = tn_host_cpu(tn_host_instruction_set());
  return tn_cpu_plan_packing(cpu ? cpu : &host, kernel, packing);
}

const tin_backend tn_cpu_backend = {
    .abi = TIN_BACKEND_ABI,
    .name = "CPU",
    .open = open_device,
    .allocate = tn_host_allocate,
    .free = tn_host_free,
    .upload = tn_host_upload,
    .download = tn_host_download,
    .compile = compile,
    .discard = discard,
    .launch = launch,
    .claims = claims,
    .peaks = tn_cpu_peaks,
};
