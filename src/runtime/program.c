/* When a kernel is compiled.
 *
 * On the CPU a compile takes milliseconds and most kernels take microseconds, so a kernel is interpreted until the work
 * counted for it would have paid for one. Starting the compiler costs more than a further kernel does, so the kernels
 * of the same plan that are on their way there go along. Other devices compile everything at once. */
#include "runtime/program.h"

#include "backend/interpreter/interpreter.h"
#include "runtime/call.h"
#include "runtime/head_start.h"
#include "runtime/report.h"
#include "tinsmith/hooks.h"

#include <string.h>

enum {
  WORTH_JOINING = TN_WORTH_A_COMPILE / 16,
  LONGEST_BACKOFF = 500 * TN_WORTH_A_COMPILE,
};

static tn_map programs_by_key; /* holds no references */

static const tn_option_id code_options[] = {
    TN_OPTION_NOOPT,
    TN_OPTION_BEAM,
    TN_OPTION_ALLOW_TF32,
    TN_OPTION_CUBLAS,
    TN_OPTION_CUDA_CAPABILITY,
    TN_OPTION_GPU_TILING,
    TN_OPTION_NUM_CPU_THREADS,
    TN_OPTION_CPU_VECTOR_BITS,
    TN_OPTION_WINO,
    TN_OPTION_INTERPRET,
};
_Static_assert(TN_COUNT(code_options) == TN_N_CODE_OPTIONS, "a program keeps each");

void tn_digest_options(tn_digest *digest) {
  for (int i = 0; i < TN_N_CODE_OPTIONS; i++) tn_digest_int(digest, (uint64_t)tn_option(code_options[i]));
}

/* These bracket a call of a program's back end, which runs under the program's options and without the lock. */
typedef struct backend_call {
  tn_thread_option callers[TN_N_CODE_OPTIONS];
  int depth;
} backend_call;

static backend_call enter_backend(const tn_program *program) {
  backend_call call;
  for (int i = 0; i < TN_N_CODE_OPTIONS; i++)
    call.callers[i] = tn_swap_option(code_options[i], (tn_thread_option){.is_set = true, .value = program->options[i]});
  call.depth = tn_unlock();
  return call;
}

static void leave_backend(const backend_call *call) {
  tn_relock(call->depth);
  for (int i = 0; i < TN_N_CODE_OPTIONS; i++) tn_swap_option(code_options[i], call->callers[i]);
}

/* Sharing. */

static void destroy_program(tn_object *object) {
  tn_program *program = (tn_program *)object;
  if (tn_map_get(&programs_by_key, tn_digest_word(program->key)) == program)
    tn_map_remove(&programs_by_key, tn_digest_word(program->key));
  if (program->compiled) program->device->backend->discard(program->device->handle, program->compiled);
  if (program->interpreted) tn_interpreter_backend.discard(NULL, program->interpreted);
  tn_unref(program->owner);
  tn_free(program);
}

static const tn_class program_class = {"program", destroy_program};

static tin_call_site site_of(const tn_step *step, const char *source) {
  const tn_runtime_call *call = (const tn_runtime_call *)step->call->payload;
  return (tin_call_site){.name = call->call.name,
                         .source = source,
                         .n_attributes = call->n_attributes,
                         .attributes = call->attributes,
                         .n_operands = step->n_buffers,
                         .operands = step->operands,
                         .n_scalars = step->n_scalars,
                         .at_launch = step->at_launch};
}

void tn_digest_call_site(tn_digest *key, const tin_call_site *site) {
  tn_digest_bytes(key, site->name, strlen(site->name) + 1);
  if (site->source) tn_digest_bytes(key, site->source, strlen(site->source) + 1);
  tn_digest_int(key, (uint64_t)site->n_attributes << 32 | (uint64_t)site->n_scalars);
  for (int i = 0; i < site->n_attributes; i++) tn_digest_int(key, (uint64_t)site->attributes[i].i);
  for (int i = 0; i < site->n_operands; i++) {
    const tin_operand *operand = &site->operands[i];
    int64_t header[] = {operand->dtype, operand->rank, operand->offset, operand->written};
    tn_digest_bytes(key, header, sizeof(header));
    tn_digest_bytes(key, operand->shape, (size_t)operand->rank * sizeof(int64_t));
    tn_digest_bytes(key, operand->strides, (size_t)operand->rank * sizeof(int64_t));
    if (site->at_launch) tn_digest_bytes(key, &site->at_launch[i], sizeof *site->at_launch);
  }
}

static tn_digest key_of(const tn_step *step, const char *source) {
  tn_digest key = {0};
  if (step->kernel) {
    tn_digest_bytes(&key, step->kernel->digest, sizeof(step->kernel->digest));
  } else {
    tin_call_site site = site_of(step, source);
    tn_digest_call_site(&key, &site);
  }
  tn_digest_int(&key, (uint64_t)step->device);
  tn_digest_options(&key);
  return key;
}

static void take_kernel(tn_program *program, const tin_kernel *kernel) {
  int64_t interpret = program->device->can_interpret && !kernel->constant_operands ? tn_option(TN_OPTION_INTERPRET) : 0;
  program->name = kernel->name;
  program->job.kernel = kernel;
  program->flops = kernel->flops;
  program->bytes = kernel->bytes;
  program->may_interpret = interpret != 0;
  program->may_compile = interpret != 1;
  program->cost = tn_interpreter_cost(kernel);
  if (tn_option(TN_OPTION_DEBUG) >= 3) tn_report_kernel(kernel);
}

static void take_call(tn_program *program, tin_call_site site) {
  program->name = site.name;
  program->site = site;
  program->job.call = &program->site;
  program->may_compile = true;
  for (int i = 0; i < site.n_operands; i++) program->bytes += (int64_t)tn_operand_bytes(&site.operands[i]);
}

static tin_status check_dtype(const tn_device *device, tin_dtype dtype) {
  if (!tn_is_storable(dtype) || device->target.dtypes >> dtype & 1) return TIN_OK;
  return tin_fail(TIN_ERR_UNSUPPORTED, "%s (%s) cannot compute with %s", device->name, device->target.description,
                  tin_dtype_name(dtype));
}

tn_program *tn_program_for(void *owner, const tn_step *step, const char *source) {
  tn_digest key = key_of(step, source);
  tn_program *program = tn_map_get(&programs_by_key, tn_digest_word(key));
  /* One with no references is waiting for its turn to be freed. */
  if (program && program->object.references > 0 && tn_digest_equal(program->key, key)) return tn_ref(program);
  for (int i = 0; step->kernel && i < step->kernel->n_exprs; i++)
    if (check_dtype(tn_devices[step->device], step->kernel->exprs[i].dtype) != TIN_OK) return NULL;

  program = tn_object_new(&program_class, sizeof(tn_program));
  if (!program) return NULL;
  program->key = key;
  program->device = tn_devices[step->device];
  program->owner = tn_ref(owner);
  program->promised_scratch = SIZE_MAX;
  for (int i = 0; i < TN_N_CODE_OPTIONS; i++) program->options[i] = tn_option(code_options[i]);
  if (step->kernel)
    take_kernel(program, step->kernel);
  else
    take_call(program, site_of(step, source));
  if (tn_map_set(&programs_by_key, tn_digest_word(key), program)) return program;
  tn_unref(program);
  return NULL;
}

/* Compiling. */

tin_status tn_program_scratch(tn_program *program, size_t *bytes) {
  const tn_device *device = program->device;
  *bytes = program->compiled ? device->streams->scratch_bytes(program->compiled) : program->promised_scratch;
  if (*bytes != SIZE_MAX) return TIN_OK;
  backend_call call = enter_backend(program);
  tin_status status = device->streams->measure_scratch(device->handle, &program->job, bytes);
  leave_backend(&call);
  if (status == TIN_OK) program->promised_scratch = *bytes;
  return status;
}

static bool is_due(const tn_program *program, int uses, int64_t threshold) {
  if (program->compiled || !program->may_compile || program->work < program->retry_at) return false;
  return !program->may_interpret || (double)program->work + (double)program->cost * uses >= (double)threshold;
}

/* Another thread may have compiled the same programs while the lock was free. A vendor's library that took a kernel
 * when it was measured may since have failed to, and left it to code that needs more scratch memory. */
static tin_status adopt(tn_program *program, void *code) {
  tn_device *device = program->device;
  bool fits = !device->streams || device->streams->scratch_bytes(code) <= program->promised_scratch;
  if (program->compiled || !fits) {
    device->backend->discard(device->handle, code);
    return fits ? TIN_OK : tin_fail(TIN_ERR_MEMORY, "%s needs more scratch memory than was planned", program->name);
  }
  program->compiled = code;
  device->counters.compiles++;
  return TIN_OK;
}

static tin_status compile_batch(tn_device *device, tn_program *const *batch, int count, tn_head_start *head) {
  tin_job *jobs = TN_NEW(tin_job, count);
  void **code = TN_NEW(void *, count);
  tin_status status = jobs && code ? TIN_OK : TIN_ERR_MEMORY;
  if (status == TIN_OK) {
    for (int i = 0; i < count; i++) jobs[i] = batch[i]->job;
    double start = tn_span_begin();
    backend_call call = enter_backend(batch[0]);
    status =
        head ? device->compile_in_order(device->handle, jobs, count, &(tn_meanwhile){tn_head_start_launch, head}, code)
             : device->backend->compile(device->handle, jobs, count, code);
    leave_backend(&call);
    tn_span_end(start, device, "compile", "kernels", count);
  }
  for (int i = 0, n_built = status == TIN_OK ? count : 0; i < n_built; i++)
    if (adopt(batch[i], code[i]) != TIN_OK) status = TIN_ERR_MEMORY;
  tn_free(jobs);
  tn_free(code);
  return status;
}

static void warn_of_interpreting(void) {
  static bool warned;
  if (!warned)
    tin_log_message(TIN_LOG_WARNING, "kernels will be interpreted, which is slow, until they compile: %s",
                    tin_error_message());
  warned = true;
  tin_error_clear();
}

/* A compiler that is there may still be of no use: without the C library's files, say, or a folder to work in. Whoever
 * asked for compiled code with INTERPRET=0 hears of that as an error. The cause may pass, as a full disk does, so the
 * kernels are tried again once they have doubled their work. */
static tin_status go_on_interpreting(tin_status failure, tn_program *const *batch, int count) {
  if (failure == TIN_ERR_MEMORY) return failure;
  for (int i = 0; i < count; i++)
    if (!batch[i]->job.kernel || (!batch[i]->may_interpret && failure != TIN_ERR_UNSUPPORTED)) return failure;
  for (int i = 0; i < count; i++) {
    int64_t work = batch[i]->work, backoff = TN_MIN(TN_MAX(work, TN_WORTH_A_COMPILE), LONGEST_BACKOFF);
    batch[i]->retry_at = TN_MIN(work, INT64_MAX - backoff) + backoff;
  }
  warn_of_interpreting();
  return TIN_OK;
}

/* With no compiler, the cache may still have some of a batch. Leaves the others in it. */
static tin_status load_each(tn_device *device, tn_program **batch, int *count) {
  int n_missing = 0;
  for (int i = 0; i < *count; i++) {
    tin_status status = compile_batch(device, &batch[i], 1, NULL);
    if (status != TIN_OK && status != TIN_ERR_UNSUPPORTED) return status;
    if (status != TIN_OK) batch[n_missing++] = batch[i];
  }
  *count = n_missing;
  return n_missing ? TIN_ERR_UNSUPPORTED : TIN_OK;
}

static tin_status ready_interpreter(tn_program *program) {
  if (program->compiled || program->interpreted) return TIN_OK;
  return tn_interpreter_backend.compile(NULL, &program->job, 1, &program->interpreted);
}

/* The batch is in the order of `programs`. */
static tin_status begin_head_start(tn_head_start *head, tn_program *const *programs, int count, tn_program **batch,
                                   int size) {
  for (int i = 0, next = 0; i < count; i++)
    if (next < size && programs[i] == batch[next])
      next++;
    else
      TN_TRY(ready_interpreter(programs[i]));
  return tn_head_start_begin(head, batch, size);
}

static tin_status compile_due_on(tn_device *device, tn_program *const *programs, const int *uses, int count,
                                 int64_t threshold, tn_head_start *head) {
  tn_program **batch = TN_NEW(tn_program *, count);
  if (!batch) return TIN_ERR_MEMORY;
  int size = 0;
  for (int i = 0; i < count; i++)
    if (programs[i]->device == device && is_due(programs[i], uses[i], threshold)) batch[size++] = programs[i];

  tin_status status = head ? begin_head_start(head, programs, count, batch, size) : TIN_OK;
  if (status == TIN_OK) status = compile_batch(device, batch, size, head);
  if (status != TIN_OK && head) tn_head_start_undo(head);
  if (status == TIN_ERR_UNSUPPORTED && device->can_interpret && size > 1) status = load_each(device, batch, &size);
  if (status != TIN_OK && device->can_interpret) status = go_on_interpreting(status, batch, size);
  tn_free(batch);
  return status;
}

bool tn_programs_lack_call(tn_program *const *programs, int count) {
  for (int i = 0; i < count; i++) {
    const tin_call_site *call = programs[i]->job.call;
    if (programs[i]->compiled || !call || call->source || !programs[i]->device->can_interpret) continue;
    if (tn_cpu_has_compiler()) return false;
    if (compile_batch(programs[i]->device, &programs[i], 1, NULL) != TIN_ERR_UNSUPPORTED) continue;
    warn_of_interpreting();
    return true;
  }
  return false;
}

tin_status tn_programs_prepare(tn_program *const *programs, const int *uses, int count, bool compile_all,
                               tn_head_start *head) {
  for (int i = 0; i < count; i++)
    if (is_due(programs[i], uses[i], compile_all ? 0 : TN_WORTH_A_COMPILE))
      TN_TRY(compile_due_on(programs[i]->device, programs, uses, count, compile_all ? 0 : WORTH_JOINING, head));
  for (int i = 0; i < count; i++) TN_TRY(ready_interpreter(programs[i]));
  return TIN_OK;
}
