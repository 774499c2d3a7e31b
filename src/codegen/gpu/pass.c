/* Picks a job's schedule, and wraps the passes that it writes into one source text. */
#include "codegen/gpu/pass.h"

#include <stdio.h>

tn_formula *tn_take_scratch(tn_writer *w, tin_dtype dtype, int64_t count) {
  size_t offset = w->grid->code->scratch_bytes;
  w->grid->code->scratch_bytes += (size_t)tn_round_up(count * tin_dtype_size(dtype), 256);
  return F("($)($ + $)", tn_pointer_in(TN_GLOBAL, dtype), w->grid->scratch, offset);
}

static tn_type buffer_type(const tin_job *job, int slot) {
  const tin_kernel *kernel = job->kernel;
  tn_type type = tn_pointer_in(TN_GLOBAL, kernel ? kernel->buffers[slot].dtype : job->call->operands[slot].dtype);
  type.is_const = !(kernel ? kernel->buffers[slot].written : job->call->operands[slot].written);
  return type;
}

/* Every pass has the same variables for the job's arguments, so a formula that has only those is good in all. */
static void make_arguments(tn_writer *w) {
  tn_grid *grid = w->grid;
  w->buffers = NEW(tn_formula *, grid->code->n_buffers);
  w->scalars = NEW(tn_formula *, grid->code->n_scalars);
  for (int i = 0; i < grid->code->n_buffers; i++) {
    w->buffers[i] = tn_new_variable(w, "buffer", buffer_type(grid->job, i));
    w->buffers[i]->type.is_restrict = true;
  }
  tn_type real = tn_type_of(w->gpu->has_float64 ? TIN_FLOAT64 : TIN_FLOAT32);
  for (int i = 0; i < grid->code->n_scalars; i++)
    w->scalars[i] = tn_new_variable(w, "scalar", tn_scalar_is_float(grid->job->kernel, i) ? real : I64);
  grid->scratch = tn_new_variable(w, "scratch", tn_pointer_in(TN_GLOBAL, TIN_UINT8));
  grid->scratch->type.is_restrict = w->syntax->has_pointers;
}

void tn_begin_pass(tn_writer *w, int64_t blocks, int threads, int shared_bytes) {
  tn_grid *grid = w->grid;
  tn_gpu_code *code = grid->code;
  tn_gpu_pass pass = {.blocks = blocks, .threads = threads, .shared_bytes = shared_bytes};
  const char *job = grid->job->kernel ? grid->job->kernel->name : grid->job->call->name;
  const char *entry = tn_format(w, "%.60s_pass%d", job, code->passes.count);
  snprintf(pass.entry, sizeof pass.entry, "%s", entry);
  if (blocks > INT32_MAX)
    tn_give_up(w, tin_fail(TIN_ERR_UNSUPPORTED, "%s needs more blocks than a grid can hold", entry));
  if (!TN_PUSH(&code->passes, pass)) tn_give_up(w, TIN_ERR_MEMORY);

  tn_formula **parameters = NEW(tn_formula *, 2 * code->n_buffers + 1 + code->n_scalars);
  int count = 0;
  for (int i = 0; i < code->n_buffers; i++) {
    parameters[count++] = w->syntax->has_pointers ? w->buffers[i] : tn_new_variable(w, "memory", grid->scratch->type);
    if (!w->syntax->has_pointers) parameters[count++] = tn_new_variable(w, "offset", U64);
  }
  parameters[count++] = grid->scratch;
  for (int i = 0; i < code->n_scalars; i++) parameters[count++] = w->scalars[i];
  /* Where shared memory has room for a second block, leave it registers too. */
  bool wants_two = shared_bytes > 48 * 1024 && 2 * shared_bytes < w->gpu->shared_bytes;
  tn_open_function(w, tn_format(w, w->syntax->entry, threads, wants_two ? ", 2" : ""), entry,
                   tn_series(w, parameters, count));

  tn_type bytes = {TIN_UINT8, .space = TN_LOCAL};
  grid->shared = shared_bytes ? tn_declare_array(w, "shared", bytes, shared_bytes, NULL) : NULL;
  for (int i = 0; !w->syntax->has_pointers && i < code->n_buffers; i++)
    ADD(TN_DECLARE, w->buffers[i],
        F("($)($ + $)", buffer_type(grid->job, i), parameters[2 * i], parameters[2 * i + 1]));
  grid->thread = tn_constant(w, "thread", I32, tn_word(w, w->syntax->thread));
  grid->block = tn_constant(w, "block", I32, tn_word(w, w->syntax->block));
}

void tn_end_pass(tn_writer *w) {
  while (w->block->kind != TN_FUNCTION) w->block = w->block->parent;
  if (w->syntax->ends_in_barrier && w->grid->shared) ADD(TN_BARRIER);
  tn_close_function(w);
}

static void write_loops(tn_writer *w, const tin_kernel *kernel) {
  tn_begin_pass(w, 1, 1, 0);
  tn_write_loops(w, kernel);
  tn_end_pass(w);
}

static void (*const schedules[])(tn_writer *, const tin_kernel *) = {
    [TIN_KERNEL_MAP] = tn_gpu_map,
    [TIN_KERNEL_LOOPS] = write_loops,
};

static void write_job(tn_writer *w, const void *subject) {
  const tin_kernel *kernel = subject;
  make_arguments(w);
  bool has_work = kernel->kind == TIN_KERNEL_LOOPS || tn_count_points(kernel, tn_kept_axes(kernel)) > 0;
  if (has_work) schedules[kernel->kind](w, kernel);
}

tin_status tn_gpu_generate(const tn_gpu *gpu, const tin_job *job, tn_gpu_code *code) {
  const tin_kernel *kernel = job->kernel;
  if (!kernel || !schedules[kernel->kind]) return tn_gpu_generate_text(gpu, job, code);
  code->n_buffers = kernel ? kernel->n_buffers : job->call->n_operands;
  code->n_scalars = kernel ? kernel->n_scalars : job->call->n_scalars;
  tn_writer w = {&tn_syntaxes[gpu->dialect], .gpu = gpu, .grid = &(tn_grid){job, code}};
  tn_unit unit = {0};
  TN_TRY(tn_write_unit(&w, write_job, kernel, &unit));
  tin_status status = tn_write_file(&code->source, gpu->dialect, &unit, true);
  tn_unit_free(&unit);
  return status;
}
