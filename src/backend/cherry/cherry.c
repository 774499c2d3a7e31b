/* The CHERRY back end. Its main memory is the host's, and a kernel with no float32 in it goes to the interpreter. */
#include "program.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "tinsmith/hooks.h"

enum { LISTED_INSTRUCTIONS = 48, DEBUG_COUNTS = 2, DEBUG_LISTING = 4 };

/* One launch runs at a time, so all Cherry devices share one machine. Nothing stays in it between launches. */
static struct {
  pthread_mutex_t lock;
  cherry_machine *machine;
  tin_cherry_counters totals;
  tin_cherry_observer observer;
  void *context;
  bool warned;
} simulator = {PTHREAD_MUTEX_INITIALIZER};

void tin_cherry_observe(tin_cherry_observer observer, void *context) {
  pthread_mutex_lock(&simulator.lock);
  simulator.observer = observer;
  simulator.context = context;
  pthread_mutex_unlock(&simulator.lock);
}

tin_status tin_cherry_take_counters(tin_cherry_counters *counters) {
  if (!counters) return tin_fail(TIN_ERR_VALUE, "cherry_take_counters: the place for the counters is NULL");
  pthread_mutex_lock(&simulator.lock);
  *counters = simulator.totals;
  simulator.totals = (tin_cherry_counters){0};
  pthread_mutex_unlock(&simulator.lock);
  return TIN_OK;
}

static tin_status open_device(int ordinal, void **device, tin_target *target) {
  tin_status status = tin_backend_interpreter()->open(ordinal, device, target);
  snprintf(target->description, sizeof target->description, "Cherry, a simulated 32 x 32 matrix unit at 1 GHz");
  target->host_memory = false; /* so that it is treated as the separate device that it stands for */
  target->plain_operands = true;
  target->any_strides = true;
  target->loops_products = true;
  target->max_buffers = 64;
  target->min_rows = CHERRY_SIDE;

  pthread_mutex_lock(&simulator.lock);
  if (!simulator.machine) simulator.machine = calloc(1, sizeof *simulator.machine);
  if (!simulator.machine) status = tin_fail(TIN_ERR_MEMORY, "CHERRY: out of memory for the simulator's SRAM");
  pthread_mutex_unlock(&simulator.lock);
  return status;
}

static tin_status allocate(void *device, size_t bytes, void **base) {
  return tin_backend_interpreter()->allocate(device, bytes, base);
}

static void release(void *device, void *base, size_t bytes) { tin_backend_interpreter()->free(device, base, bytes); }

static tin_status upload(void *device, tin_memory to, const void *from, size_t bytes) {
  return tin_backend_interpreter()->upload(device, to, from, bytes);
}

static tin_status download(void *device, void *to, tin_memory from, size_t bytes) {
  return tin_backend_interpreter()->download(device, to, from, bytes);
}

static void discard(void *device, void *handle) {
  cherry_program *program = handle;
  if (program->interpreted) tin_backend_interpreter()->discard(device, program->interpreted);
  free(program->steps);
  free(program->reductions);
  free(program->residences);
  free(program->lanes);
  free(program);
}

static tin_status compile_one(void *device, const tin_job *job, void **handle) {
  if (!job->kernel) return tin_fail(TIN_ERR_UNSUPPORTED, "CHERRY cannot run %s, which is source text", job->call->name);
  cherry_program *program = *handle = calloc(1, sizeof *program);
  if (!program) return tin_fail(TIN_ERR_MEMORY, "CHERRY: out of memory compiling %s", job->kernel->name);
  program->kernel = job->kernel;
  tin_status status = tn_cherry_compile(program);
  if (status == TIN_ERR_UNSUPPORTED) status = tin_backend_interpreter()->compile(device, job, 1, &program->interpreted);
  if (status == TIN_OK) return TIN_OK;
  program->interpreted = NULL;
  discard(device, program);
  return status;
}

static tin_status compile(void *device, const tin_job *jobs, int n_jobs, void **programs) {
  for (int i = 0; i < n_jobs; i++) {
    tin_status status = compile_one(device, &jobs[i], &programs[i]);
    if (status == TIN_OK) continue;
    while (i-- > 0) discard(device, programs[i]);
    return status;
  }
  return TIN_OK;
}

/* The interpreter counts nothing, so this takes each expression at every point along which it varies. */
static void count_interpreted(const tin_kernel *kernel, tin_cherry_counters *counters) {
  for (const tin_expr *expr = kernel->exprs; expr < kernel->exprs + kernel->n_exprs; expr++) {
    if (expr->src[0] < 0 || expr->dtype == TIN_INDEX || expr->op == TIN_OP_END) continue;
    uint32_t axes = expr->axes | (cherry_is_total(expr) ? cherry_inner_axes(kernel) : 0);
    int64_t points = 1;
    for (int axis = 0; axis < kernel->n_axes; axis++) points *= axes >> axis & 1 ? kernel->axes[axis].size : 1;
    *(tn_cherry_is_float_work(kernel, expr) ? &counters->host_float_ops : &counters->host_integer_ops) += points;
  }
}

static void add_counters(tin_cherry_counters *sum, const tin_cherry_counters *more) {
  sum->loads += more->loads;
  sum->stores += more->stores;
  sum->moves += more->moves;
  sum->matmuls += more->matmuls;
  sum->multiply_accumulates += more->multiply_accumulates;
  sum->elementwise += more->elementwise;
  sum->reductions += more->reductions;
  sum->extensions += more->extensions;
  sum->instructions += more->instructions;
  sum->dma_transfers += more->dma_transfers;
  sum->dma_bytes += more->dma_bytes;
  sum->cycles += more->cycles;
  sum->useful_products += more->useful_products;
  sum->possible_products += more->possible_products;
  sum->host_integer_ops += more->host_integer_ops;
  sum->host_float_ops += more->host_float_ops;
}

static void report(const char *kernel, const tin_cherry_counters *counters, int64_t debug) {
  add_counters(&simulator.totals, counters);
  if (simulator.observer) simulator.observer(simulator.context, kernel, counters);
  if (debug >= DEBUG_COUNTS)
    tin_log_message(TIN_LOG_INFO,
                    "CHERRY %s: %" PRId64 " instructions, %" PRId64 " DMA bytes; on the host %" PRId64
                    " integer and %" PRId64 " float ops",
                    kernel, counters->instructions, counters->dma_bytes, counters->host_integer_ops,
                    counters->host_float_ops);
  if (counters->host_float_ops == 0 || simulator.warned) return;
  simulator.warned = true;
  tin_log_message(TIN_LOG_WARNING,
                  "CHERRY has no instruction for some float arithmetic in %s, so the host does it. DEBUG=2 shows how "
                  "much, for each kernel.",
                  kernel);
}

static tin_status launch_timed(void *device, const tin_launch *launch, double *seconds) {
  cherry_program *program = launch->program;
  int64_t debug = 0;
  tin_option_get("DEBUG", &debug);

  pthread_mutex_lock(&simulator.lock);
  cherry_machine *machine = simulator.machine;
  machine->counters = (tin_cherry_counters){0};
  machine->fault = TIN_OK;
  machine->lines_to_list = debug >= DEBUG_LISTING && !program->listed ? LISTED_INSTRUCTIONS : 0;
  program->listed |= machine->lines_to_list > 0;
  if (program->interpreted) {
    machine->fault = tin_backend_interpreter()->launch(
        device, &(tin_launch){program->interpreted, launch->buffers, launch->scalars});
    count_interpreted(program->kernel, &machine->counters);
  } else {
    tn_cherry_run(machine, program, launch);
  }
  report(program->kernel->name, &machine->counters, debug);
  *seconds = (double)machine->counters.cycles * 1e-9;
  tin_status status = machine->fault;
  pthread_mutex_unlock(&simulator.lock);
  return status;
}

static tin_status launch(void *device, const tin_launch *details) {
  double seconds;
  return launch_timed(device, details, &seconds);
}

static void peaks(void *device, double *flops, double *bytes) {
  (void)device;
  *flops = 2e9 * CHERRY_TILE * CHERRY_SIDE;
  *bytes = 1e9 * CHERRY_DMA_BYTES_PER_CYCLE;
}

const tin_backend tn_cherry_backend = {
    .abi = TIN_BACKEND_ABI,
    .name = "CHERRY",
    .open = open_device,
    .allocate = allocate,
    .free = release,
    .upload = upload,
    .download = download,
    .compile = compile,
    .discard = discard,
    .launch = launch,
    .launch_timed = launch_timed,
    .peaks = peaks,
};
