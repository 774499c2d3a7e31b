/* Picks a job's schedule, and wraps the passes that it writes into one source text. */
#include <stdio.h>
#include <string.h>

#include "codegen/gpu/contraction.h"
#include "ir/paged_attention.h"

tin_target tn_gpu_target(const tn_gpu *gpu, int max_buffers) {
  return (tin_target){.dtypes = gpu->has_float64 ? ~0u : ~(1u << TIN_FLOAT64),
                      .plain_operands = tn_gpu_instruction(gpu, TIN_FLOAT16, TIN_FLOAT16, TIN_FLOAT32) != NULL,
                      .loops_products = true,
                      .symbolic_calls = true,
                      .max_buffers = max_buffers,
                      /* Joined products are lost to cuBLASLt, which takes those from 2^27 operations on. */
                      .sibling_flops = INT64_C(1) << 27,
                      .narrow_sibling_flops = INT64_C(1) << (gpu->architecture == 90 ? 32 : 27),
                      .max_row = 65536,
                      .min_rows = TN_MAX(gpu->multiprocessors / 4, 2)};
}

int tn_power_of_two(int64_t wanted, int least, int most) {
  int power = least;
  while (power < wanted && power < most) power *= 2;
  return TN_MIN(power, most);
}

void tn_include(tn_writer *w, const char *text) {
  ADD(TN_INCLUDE, .text = text);
  if (!TN_ARENA_PUSH(&w->arena, &w->grid->included, text)) tn_give_up(w, TIN_ERR_MEMORY);
}

const char *tn_included_name(tn_writer *w, const char *name) {
  size_t length = tn_word_length(name);
  const char *word = tn_format(w, " %.*s", (int)length, name);
  for (int i = 0; i < w->grid->included.count; i++)
    for (const char *at = w->grid->included.at[i]; (at = strstr(at, word)); at++)
      if (!tn_is_word_character(at[length + 1])) return name;
  tn_give_up(w, tin_fail(TIN_ERR_COMPILE, "the included code has no name%s", word));
}

tn_formula *tn_take_scratch(tn_writer *w, tin_dtype dtype, int64_t count) {
  size_t offset = w->grid->code->scratch_bytes;
  w->grid->code->scratch_bytes += (size_t)tn_round_up(count * tin_dtype_size(dtype), 256);
  return F("($)($ + $)", tn_pointer_in(TN_GLOBAL, dtype), w->grid->scratch, offset);
}

tn_formula *tn_take_tensor_map(tn_writer *w, tn_gpu_tensor_map map) {
  int number = w->grid->code->n_maps++;
  w->grid->code->maps[number] = map;
  return w->grid->maps[number] = tn_new_variable(w, "map", (tn_type){.name = "const __grid_constant__ TensorMap"});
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

static void end_pass(tn_writer *w) {
  if (!w->syntax->ends_in_barrier || !w->grid->shared) return;
  while (w->block->kind != TN_FUNCTION) w->block = w->block->parent;
  ADD(TN_BARRIER);
}

/* A multiprocessor is to have registers for so many blocks, or 0 to leave that to the compiler. Where shared memory has
 * room for a second block, it gets registers too. And where a thread's loads alone could fill all of its registers,
 * NVIDIA's assembler would settle for 32 and spill the rest. */
static int count_resident_blocks(const tn_writer *w, const tn_gpu_pass *pass) {
  if (pass->resident_blocks) return pass->resident_blocks;
  if (pass->shared_bytes > 48 * 1024 && 2 * pass->shared_bytes < w->gpu->shared_bytes) return 2;
  const tin_kernel *kernel = w->grid->job->kernel;
  int n_loads = 0;
  for (int i = 0; kernel && i < kernel->n_exprs; i++) n_loads += kernel->exprs[i].op == TIN_OP_LOAD;
  return n_loads * TN_MAX_LANES > 256;
}

void tn_open_pass(tn_writer *w, tn_gpu_pass pass) {
  end_pass(w);
  tn_grid *grid = w->grid;
  tn_gpu_code *code = grid->code;
  const char *job = grid->job->kernel ? grid->job->kernel->name : grid->job->call->name;
  const char *entry = tn_format(w, "%.60s_pass%d", job, code->passes.count);
  snprintf(pass.entry, sizeof pass.entry, "%s", entry);
  if (!TN_PUSH(&code->passes, pass)) tn_give_up(w, TIN_ERR_MEMORY);

  tn_formula **parameters = NEW(tn_formula *, 2 * code->n_buffers + 1 + code->n_scalars + code->n_maps);
  int count = 0;
  for (int i = 0; i < code->n_buffers; i++) {
    parameters[count++] = w->syntax->has_pointers ? w->buffers[i] : tn_new_variable(w, "memory", grid->scratch->type);
    if (!w->syntax->has_pointers) parameters[count++] = tn_new_variable(w, "offset", U64);
  }
  parameters[count++] = grid->scratch;
  for (int i = 0; i < code->n_scalars; i++) parameters[count++] = w->scalars[i];
  for (int i = 0; i < code->n_maps; i++) parameters[count++] = grid->maps[i];
  int resident = count_resident_blocks(w, &pass);
  const char *qualifiers = tn_format(w, w->syntax->entry, pass.threads, resident ? tn_format(w, ", %d", resident) : "");
  if (pass.cluster > 1) qualifiers = tn_format(w, "%s __cluster_dims__(%d, 1, 1)", qualifiers, pass.cluster);
  tn_open_function(w, qualifiers, entry, tn_series(w, parameters, count));

  if (grid->job->kernel && grid->job->kernel->n_siblings) NOTE("%d siblings", grid->job->kernel->n_siblings);
  tn_type bytes = {TIN_UINT8, .space = TN_LOCAL};
  grid->shared = pass.shared_bytes ? tn_declare_array(w, "shared", bytes, pass.shared_bytes, NULL) : NULL;
  for (int i = 0; !w->syntax->has_pointers && i < code->n_buffers; i++)
    ADD(TN_DECLARE, w->buffers[i],
        F("($)($ + $)", buffer_type(grid->job, i), parameters[2 * i], parameters[2 * i + 1]));
  grid->thread = tn_constant(w, "thread", I32, tn_word(w, w->syntax->thread));
  grid->block = tn_constant(w, "block", I32, tn_word(w, w->syntax->block));
}

/* The next kernel's blocks start wherever there is room, so beside a large pass they would crowd onto the
 * multiprocessors that finish first. Only a small pass lets them start before it ends. */
void tn_await_earlier_passes(tn_writer *w) {
  const tn_gpu_pass *pass = &w->grid->code->passes.at[w->grid->code->passes.count - 1];
  bool is_small = pass->blocks <= w->gpu->multiprocessors && pass->shared_bytes <= 40000;
  if (w->gpu->overlaps)
    IF ("!follow_earlier<$, u32>()", is_small) ADD(TN_RETURN);
}

void tn_begin_pass(tn_writer *w, int64_t blocks, int threads, int shared_bytes) {
  tn_open_pass(w, (tn_gpu_pass){.blocks = blocks, .threads = threads, .shared_bytes = shared_bytes});
  tn_await_earlier_passes(w);
}

static void write_loops(tn_writer *w, const tin_kernel *kernel) {
  tn_begin_pass(w, 1, 1, 0);
  tn_write_loops(w, kernel);
}

static void (*const schedules[])(tn_writer *, const tin_kernel *) = {
    [TIN_KERNEL_MAP] = tn_gpu_map,     [TIN_KERNEL_REDUCE] = tn_gpu_reduce,
    [TIN_KERNEL_ROWS] = tn_gpu_reduce, [TIN_KERNEL_CONTRACTION] = tn_gpu_contraction,
    [TIN_KERNEL_SCAN] = tn_gpu_scan,   [TIN_KERNEL_SCATTER] = tn_gpu_scatter,
    [TIN_KERNEL_SORT] = tn_gpu_sort,   [TIN_KERNEL_LOOPS] = write_loops,
};

static void write_job(tn_writer *w, const void *only_epilogue) {
  const tin_kernel *kernel = w->grid->job->kernel;
  make_arguments(w);
  if (!kernel)
    (tn_is_paged_attention(w->grid->job->call) ? tn_gpu_paged_attention : tn_gpu_attention)(w, w->grid->job->call);
  else if (kernel->kind == TIN_KERNEL_LOOPS || tn_count_points(kernel, tn_kept_axes(kernel)) > 0)
    (*(const bool *)only_epilogue ? tn_gpu_contraction_epilogue : schedules[kernel->kind])(w, kernel);
  end_pass(w);
}

static tin_status generate(const tn_gpu *gpu, const tin_job *job, bool only_epilogue, tn_gpu_code *code) {
  code->n_buffers = job->kernel ? job->kernel->n_buffers : job->call->n_operands;
  code->n_scalars = job->kernel ? job->kernel->n_scalars : job->call->n_scalars;
  tn_writer w = {&tn_syntaxes[gpu->dialect], .gpu = gpu, .grid = &(tn_grid){job, code}};
  tn_unit unit = {0};
  TN_TRY(tn_write_unit(&w, write_job, &only_epilogue, &unit));
  tin_status status = tn_write_file(&code->source, gpu->dialect, &unit, true);
  tn_unit_free(&unit);
  return status;
}

tin_status tn_gpu_generate(const tn_gpu *gpu, const tin_job *job, tn_gpu_code *code) {
  return generate(gpu, job, false, code);
}

tin_status tn_gpu_generate_epilogue(const tn_gpu *gpu, const tin_kernel *kernel, tn_gpu_code *code) {
  return generate(gpu, &(tin_job){.kernel = kernel}, true, code);
}

void tn_gpu_code_free(tn_gpu_code *code) {
  tn_text_free(&code->source);
  tn_free(code->passes.at);
  *code = (tn_gpu_code){0};
}
