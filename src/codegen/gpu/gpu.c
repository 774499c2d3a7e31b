/* Picks a job's schedule, and wraps the passes that it writes into one source text. */
#include <stdio.h>

#include "codegen/gpu/contraction.h"

static const char *const dialect_macros[] = {
    [TN_DIALECT_CUDA] = "#define GLOBAL\n#define LOCAL\n#define BARRIER() __syncthreads()\n",
    /* A helper that is not inlined would keep its arrays out of registers, and hide its barriers from some drivers. */
    [TN_DIALECT_OPENCL] = "#undef HELPER\n#define HELPER static inline __attribute__((always_inline))\n"
                          "#define GLOBAL __global\n#define LOCAL __local\n"
                          "#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)\n"
                          "#define make_uint2 (uint2)\n#define make_uint4 (uint4)\n",
};

tin_target tn_gpu_target(const tn_gpu *gpu, int max_buffers) {
  return (tin_target){.dtypes = gpu->has_float64 ? ~0u : ~(1u << TIN_FLOAT64),
                      .plain_operands = gpu->architecture >= 80,
                      .max_buffers = max_buffers,
                      .max_row = 65536,
                      .min_rows = TN_MAX(gpu->multiprocessors / 4, 2)};
}

int tn_power_of_two(int64_t wanted, int least, int most) {
  int power = least;
  while (power < wanted && power < most) power *= 2;
  return TN_MIN(power, most);
}

void *tn_gpu_allocate(tn_writer *writer, size_t count, size_t size) {
  void *block = tn_arena_alloc(&writer->printer->arena, count, size);
  if (!block) writer->printer->text.failed = true;
  return block;
}

const char *tn_gpu_number(tn_writer *writer, int64_t value) {
  return tn_literal(writer->printer, TIN_INDEX, (tin_scalar){.i = value});
}

int tn_gpu_block_size(const tn_writer *writer) { return TN_MIN(256, writer->gpu->max_threads); }

int64_t tn_gpu_full_load(const tn_writer *writer) { return (int64_t)writer->gpu->multiprocessors * 1024; }

const char *tn_gpu_scratch(tn_writer *writer, tin_dtype dtype, int64_t count) {
  size_t offset = writer->code->scratch_bytes;
  writer->code->scratch_bytes += (size_t)tn_round_up(count * tin_dtype_size(dtype), 256);
  return TEXT("((GLOBAL %s *)(scratch + %zu))", tn_type_name(dtype), offset);
}

bool tn_gpu_scalar_is_float(const tin_job *job, int slot) {
  for (int i = 0; job->kernel && i < job->kernel->n_exprs; i++) {
    const tin_expr *expr = &job->kernel->exprs[i];
    if (expr->op == TIN_OP_SCALAR && expr->slot == slot) return tin_dtype_is_float(expr->dtype);
  }
  return false;
}

static const char *pointer_type(tn_writer *writer, int slot) {
  const tin_kernel *kernel = writer->kernel;
  tin_dtype dtype = kernel ? kernel->buffers[slot].dtype : writer->job->call->operands[slot].dtype;
  bool written = kernel ? kernel->buffers[slot].written : writer->job->call->operands[slot].written;
  return TEXT("GLOBAL %s%s *", written ? "" : "const ", tn_type_name(dtype));
}

static void print_parameters(tn_writer *writer) {
  bool is_cuda = writer->gpu->dialect == TN_DIALECT_CUDA;
  for (int i = 0; i < writer->code->n_buffers; i++) {
    if (is_cuda)
      LINE("    %s__restrict__ b%d,", pointer_type(writer, i), i);
    else
      LINE("    GLOBAL u8 *memory%d, u64 offset%d,", i, i);
  }
  const char *scalars = "", *real = writer->gpu->has_float64 ? "f64" : "f32";
  for (int i = 0; i < writer->code->n_scalars; i++)
    scalars = TEXT("%s, %s s%d", scalars, tn_gpu_scalar_is_float(writer->job, i) ? real : "i64", i);
  LINE("    GLOBAL u8 *%sscratch%s) {", is_cuda ? "__restrict__ " : "", scalars);
}

void tn_gpu_begin_pass(tn_writer *writer, int64_t blocks, int threads, int shared_bytes) {
  tn_gpu_pass pass = {.blocks = blocks, .threads = threads, .shared_bytes = shared_bytes};
  const char *name = writer->kernel ? writer->kernel->name : writer->job->call->name;
  snprintf(pass.entry, sizeof pass.entry, "%.60s_pass%d", name, writer->code->passes.count);
  if (!TN_PUSH(&writer->code->passes, pass)) writer->printer->text.failed = true;

  /* PoCL 3.1 gives wrong results if threads part ways just before an exit that whole blocks also reach early. */
  writer->ends_in_barrier = writer->gpu->dialect != TN_DIALECT_CUDA && shared_bytes > 0;
  if (writer->gpu->dialect == TN_DIALECT_CUDA) {
    /* Where shared memory has room for a second block, leave it registers too. */
    bool wants_two = shared_bytes > 48 * 1024 && 2 * shared_bytes < writer->gpu->shared_bytes;
    LINE("extern \"C\" __global__ void __launch_bounds__(%d%s) %s(", threads, wants_two ? ", 2" : "", pass.entry);
    print_parameters(writer);
    if (shared_bytes) LINE("extern __shared__ __align__(1024) u8 shared[];");
    LINE("const i32 thread = threadIdx.x, block = blockIdx.x;");
    return;
  }
  LINE("__kernel __attribute__((reqd_work_group_size(%d, 1, 1))) void %s(", threads, pass.entry);
  print_parameters(writer);
  if (shared_bytes) {
    LINE("LOCAL uint4 shared_words[%d];", (int)tn_ceil_div(shared_bytes, 16));
    LINE("LOCAL u8 *shared = (LOCAL u8 *)shared_words;");
  }
  for (int i = 0; i < writer->code->n_buffers; i++)
    LINE("%srestrict b%d = (%s)(memory%d + offset%d);", pointer_type(writer, i), i, pointer_type(writer, i), i, i);
  LINE("const i32 thread = get_local_id(0), block = get_group_id(0);");
}

void tn_gpu_end_pass(tn_writer *writer) {
  if (writer->ends_in_barrier) LINE("BARRIER();");
  LINE("}");
}

static void (*const schedules[])(tn_writer *writer) = {
    [TIN_KERNEL_REDUCE] = tn_gpu_reduce,
    [TIN_KERNEL_ROWS] = tn_gpu_reduce,
    [TIN_KERNEL_CONTRACTION] = tn_gpu_contraction,
    [TIN_KERNEL_SCAN] = tn_gpu_scan,
    [TIN_KERNEL_SORT] = tn_gpu_sort,
    [TIN_KERNEL_SCATTER] = tn_gpu_scatter,
};

static tin_status generate(const tn_gpu *gpu, const tin_job *job, void (*schedule)(tn_writer *), tn_gpu_code *code) {
  const tin_kernel *kernel = job->kernel;
  tn_printer printer = {.kernel = kernel, .dialect = gpu->dialect};
  tn_writer writer = {.printer = &printer, .gpu = gpu, .job = job, .kernel = kernel, .code = code};
  code->n_buffers = kernel ? kernel->n_buffers : job->call->n_operands;
  code->n_scalars = kernel ? kernel->n_scalars : job->call->n_scalars;
  bool has_work = !kernel || kernel->kind == TIN_KERNEL_LOOPS || tn_space_of(kernel, tn_kept_axes(kernel), -1).size > 0;
  if (has_work) schedule(&writer);

  tn_print_prelude(&code->source, gpu->dialect, NULL, 0, printer.text.at);
  tn_text_add(&code->source, "%s%s", dialect_macros[gpu->dialect], printer.text.at ? printer.text.at : "");
  bool failed = printer.text.failed || code->source.failed;
  tn_printer_free(&printer);
  if (failed) return tin_fail(TIN_ERR_MEMORY, "out of memory while writing a GPU kernel");
  for (int i = 0; i < code->passes.count; i++)
    if (code->passes.at[i].blocks > INT32_MAX)
      return tin_fail(TIN_ERR_UNSUPPORTED, "%s needs more blocks than a grid can hold", code->passes.at[i].entry);
  return TIN_OK;
}

tin_status tn_gpu_generate_text(const tn_gpu *gpu, const tin_job *job, tn_gpu_code *code) {
  return generate(gpu, job, job->kernel ? schedules[job->kernel->kind] : tn_gpu_attention, code);
}

tin_status tn_gpu_generate_epilogue(const tn_gpu *gpu, const tin_kernel *kernel, tn_gpu_code *code) {
  return generate(gpu, &(tin_job){.kernel = kernel}, tn_gpu_contraction_epilogue, code);
}

void tn_gpu_code_free(tn_gpu_code *code) {
  tn_text_free(&code->source);
  tn_free(code->passes.at);
  *code = (tn_gpu_code){0};
}
