/* Compiling and launching on CUDA.
 *
 * A program is built for buffers that start at multiples of 16 bytes, as all do but some views that came through
 * DLPack. A launch that has such a view builds a second routine, which uses no vector accesses. */
#include "backend/cuda/cuda.h"
#include "backend/cuda/nvrtc.h"

typedef struct cuda_program {
  tin_job job;
  tn_gpu gpu;
  tn_cuda_routine aligned, unaligned;
} cuda_program;

static const tin_call_site *custom_kernel(const cuda_program *p) {
  return p->job.call && p->job.call->source ? p->job.call : NULL;
}

/* Decides what a routine will run, and gives the source to compile for it; none if cuBLASLt does it all. */
static tin_status write_routine(tn_cuda_device *device, cuda_program *p, tn_cuda_routine *routine,
                                tn_cuda_source *source) {
  const tin_call_site *custom = custom_kernel(p);
  tn_gpu gpu = p->gpu;
  gpu.aligned = routine == &p->aligned;
  if (custom) {
    routine->code = (tn_gpu_code){.n_buffers = custom->n_operands, .n_scalars = custom->n_scalars};
  } else {
    routine->overlaps = gpu.overlaps;
    if (p->job.kernel && gpu.aligned) TN_TRY(tn_cublas_offer(device, &gpu, p->job.kernel, routine));
    if (!routine->product) TN_TRY(tn_gpu_generate(&gpu, &p->job, &routine->code));
  }
  *source = (tn_cuda_source){p->job.kernel ? p->job.kernel->name : p->job.call->name,
                             custom ? custom->source : routine->code.source.at};
  if (routine->code.n_buffers + routine->code.n_scalars >= TN_CUDA_MAX_PARAMETERS)
    return tin_fail(TIN_ERR_UNSUPPORTED, "%s has more than the %d arguments that CUDA allows", source->name,
                    TN_CUDA_MAX_PARAMETERS - 1);
  return TIN_OK;
}

static tin_status add_kernel(tn_cuda_routine *routine, const char *entry, tn_cuda_kernel_call kernel) {
  if (tn_cuda.cuModuleGetFunction(&kernel.function, routine->module, entry) != 0)
    return tin_fail(TIN_ERR_COMPILE, "the CUDA source has no extern \"C\" __global__ function named %s", entry);
  if (kernel.shared_bytes) {
    int result = tn_cuda.cuFuncSetAttribute(kernel.function, TN_CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                            (int)kernel.shared_bytes);
    TN_TRY(tn_cuda_check(result, "give a kernel its shared memory"));
  }
  return TN_PUSH(&routine->kernels, kernel) ? TIN_OK : TIN_ERR_MEMORY;
}

/* A launch reads as many arguments as the kernel declares, however many it is given. */
static tin_status check_parameters(const tin_call_site *call, void *function) {
  if (!tn_cuda.cuFuncGetParamInfo) return TIN_OK;
  size_t count = 0, offset, size;
  while (tn_cuda.cuFuncGetParamInfo(function, count, &offset, &size) == 0) count++;
  if ((int)count == call->n_operands + call->n_scalars) return TIN_OK;
  return tin_fail(TIN_ERR_COMPILE, "custom kernel %s has %zu parameters, but is given %d tensors and %d integers",
                  call->name, count, call->n_operands, call->n_scalars);
}

static tin_status add_custom_kernel(const cuda_program *p, tn_cuda_routine *routine) {
  tn_call_grid grid;
  tn_cuda_kernel_call kernel = {0};
  TN_TRY(tn_call_grid_within(p->job.call, p->gpu.max_threads, UINT16_MAX, &grid));
  for (int axis = 0; axis < 3; axis++) {
    kernel.grid[axis] = (unsigned)(grid.total[axis] / grid.block[axis]);
    kernel.block[axis] = (unsigned)grid.block[axis];
  }
  if (tn_call_grid_is_empty(&grid)) return TIN_OK;
  TN_TRY(add_kernel(routine, p->job.call->name, kernel));
  return check_parameters(p->job.call, routine->kernels.at[0].function);
}

static tin_status load_routine(const cuda_program *p, tn_cuda_routine *routine, const void *image) {
  if (image) TN_TRY(tn_cuda_check(tn_cuda.cuModuleLoadData(&routine->module, image), "load a kernel"));
  if (custom_kernel(p)) TN_TRY(add_custom_kernel(p, routine));
  for (int i = 0; i < routine->code.passes.count; i++) {
    const tn_gpu_pass *pass = &routine->code.passes.at[i];
    tn_cuda_kernel_call kernel = {
        .grid = {1, 1, 1}, .block = {(unsigned)pass->threads, 1, 1}, .shared_bytes = (unsigned)pass->shared_bytes};
    TN_TRY(add_kernel(routine, pass->entry, kernel));
  }
  tn_text_free(&routine->code.source);
  routine->is_ready = true;
  return TIN_OK;
}

static void free_routine(tn_cuda_routine *routine) {
  if (routine->module) {
    tn_cuda.cuCtxSynchronize();
    tn_cuda.cuModuleUnload(routine->module);
  }
  tn_cublas_free(routine->product);
  tn_gpu_code_free(&routine->code);
  tn_free(routine->kernels.at);
  *routine = (tn_cuda_routine){0};
}

void tn_cuda_discard(void *handle, void *compiled) {
  cuda_program *p = compiled;
  if (!p) return;
  tn_cuda_enter(handle);
  free_routine(&p->aligned);
  free_routine(&p->unaligned);
  tn_cuda_leave(handle, TIN_OK);
  tn_free(p);
}

/* Sets `*made` even if it then fails. */
static tin_status write_program(tn_cuda_device *device, const tin_job *job, cuda_program **made,
                                tn_cuda_source *source) {
  cuda_program *p = *made = TN_NEW(cuda_program, 1);
  if (!p) return TIN_ERR_MEMORY;
  *p = (cuda_program){.job = *job, .gpu = device->gpu};
  p->gpu.allow_tf32 = tn_option(TN_OPTION_ALLOW_TF32) || (p->job.kernel && p->job.kernel->allows_tf32);
  p->gpu.tiling = (int)tn_option(TN_OPTION_GPU_TILING);
  int capability = (int)tn_option(TN_OPTION_CUDA_CAPABILITY);
  if (capability >= 80 && capability < p->gpu.architecture) {
    p->gpu.architecture = capability;
    p->gpu.overlaps &= capability >= 90;
  }
  tn_cuda_enter(device);
  return tn_cuda_leave(device, write_routine(device, p, &p->aligned, source));
}

tin_status tn_cuda_measure_scratch(void *handle, const tin_job *job, size_t *bytes) {
  cuda_program *p;
  tin_status status = write_program(handle, job, &p, &(tn_cuda_source){0});
  if (status == TIN_OK) *bytes = tn_cuda_scratch_bytes(p);
  tn_cuda_discard(handle, p);
  return status;
}

/* Each source goes to the compilers once it is written, and each program is loaded while the later ones compile. */
static tin_status compile_all(tn_cuda_device *device, const tin_job *jobs, int n_jobs, const tn_meanwhile *meanwhile,
                              tn_nvrtc_queue *queue, cuda_program **programs, void **loaded) {
  for (int i = 0; i < n_jobs; i++) {
    tn_cuda_source source;
    loaded[i] = NULL;
    TN_TRY(write_program(device, &jobs[i], &programs[i], &source));
    TN_TRY(tn_nvrtc_add(queue, source));
  }
  for (int i = 0; i < n_jobs; i++) {
    while (meanwhile && meanwhile->step(meanwhile->context, loaded)) continue;
    const void *image;
    TN_TRY(tn_nvrtc_await(queue, i, &image));
    tn_cuda_enter(device);
    TN_TRY(tn_cuda_leave(device, load_routine(programs[i], &programs[i]->aligned, image)));
    loaded[i] = programs[i];
  }
  return TIN_OK;
}

tin_status tn_cuda_compile(void *handle, const tin_job *jobs, int n_jobs, const tn_meanwhile *meanwhile,
                           void **compiled) {
  tn_cuda_device *device = handle;
  tn_nvrtc_queue *queue = tn_nvrtc_queue_new(device->gpu.architecture, n_jobs);
  cuda_program **programs = TN_NEW(cuda_program *, n_jobs);
  tin_status status =
      queue && programs ? compile_all(device, jobs, n_jobs, meanwhile, queue, programs, compiled) : TIN_ERR_MEMORY;
  tn_nvrtc_queue_free(queue);
  for (int i = 0; status != TIN_OK && programs && i < n_jobs; i++) tn_cuda_discard(handle, programs[i]);
  tn_free(programs);
  return status;
}

static tin_status build_unaligned(tn_cuda_device *device, cuda_program *p) {
  tn_cuda_source source;
  void *image = NULL;
  tin_status status = write_routine(device, p, &p->unaligned, &source);
  if (status == TIN_OK) status = tn_nvrtc_compile(device->gpu.architecture, source, &image);
  if (status == TIN_OK) status = load_routine(p, &p->unaligned, image);
  if (status != TIN_OK) free_routine(&p->unaligned);
  tn_free(image);
  return status;
}

size_t tn_cuda_scratch_bytes(const void *compiled) {
  return ((const cuda_program *)compiled)->aligned.code.scratch_bytes;
}

/* Such as a word of a fault record. */
static bool is_one_element(const tin_job *job, int buffer) {
  return job->kernel && job->kernel->buffers[buffer].size == 1;
}

tin_status tn_cuda_bind(tn_cuda_device *device, const tn_stream *stream, const tin_launch *launch, size_t *cursor,
                        tn_cuda_arguments *arguments) {
  cuda_program *p = launch->program;
  const tin_call_site *custom = custom_kernel(p);
  int count = 0;
  arguments->routine = &p->aligned;
  for (; count < p->aligned.code.n_buffers; count++) {
    tn_cuda_address address = tn_cuda_address_of(launch->buffers[count]);
    if (custom) address += (uint64_t)(custom->operands[count].offset * tin_dtype_size(custom->operands[count].dtype));
    if (!custom && address % TN_GPU_VECTOR_BYTES && !is_one_element(&p->job, count)) arguments->routine = &p->unaligned;
    arguments->words[count] = address;
  }
  if (!arguments->routine->is_ready) TN_TRY(build_unaligned(device, p));
  size_t bytes = (arguments->routine->code.scratch_bytes + 255) / 256 * 256;
  arguments->job = &p->job;
  arguments->scalars = launch->scalars;
  arguments->scratch = 0;
  if (bytes && stream != &device->stream) {
    arguments->scratch = tn_cuda_address_of(launch->buffers[count]);
  } else if (bytes) {
    TN_TRY(tn_cuda_reserve_scratch(device, bytes));
    if (*cursor + bytes > device->scratch_bytes) *cursor = 0;
    arguments->scratch = device->scratch + *cursor;
    *cursor += bytes;
  }
  if (!custom) arguments->words[count++] = arguments->scratch;
  for (int i = 0; i < p->aligned.code.n_scalars; i++) arguments->words[count++] = (uint64_t)launch->scalars[i].i;
  for (int i = 0; i < count; i++) arguments->pointers[i] = &arguments->words[i];
  arguments->count = count;
  return TIN_OK;
}

static int64_t at_launch(const tn_cuda_arguments *arguments, tn_gpu_multiple number) {
  const tin_kernel *kernel = arguments->job->kernel;
  if (number.of < 0) return number.times;
  return number.times *
         (kernel ? tin_kernel_evaluate(kernel, number.of, arguments->scalars) : arguments->scalars[number.of].i);
}

static tin_status encode_map(const tn_cuda_arguments *arguments, const tn_gpu_tensor_map *map, tn_cuda_tensor_map *to) {
  static const int types[] = {[1] = TN_CU_TENSOR_MAP_DATA_TYPE_UINT8,
                              [2] = TN_CU_TENSOR_MAP_DATA_TYPE_UINT16,
                              [4] = TN_CU_TENSOR_MAP_DATA_TYPE_UINT32};
  uint64_t sizes[] = {0, 0, INT32_MAX};
  uint64_t strides[] = {(uint64_t)map->line_bytes, TN_GPU_VECTOR_BYTES};
  for (int i = 0; i < 2; i++) sizes[i] = (uint64_t)TN_MAX(at_launch(arguments, map->dimensions[i]), 1);
  tn_cuda_address start = arguments->words[map->slot] + (uint64_t)at_launch(arguments, map->offset);
  uint32_t box[] = {(uint32_t)map->box[0], (uint32_t)map->box[1], 1}, steps[] = {1, 1, 1};
  int result = tn_cuda.cuTensorMapEncodeTiled(
      to, types[map->element_bytes], 3, start, sizes, strides, box, steps, TN_CU_TENSOR_MAP_INTERLEAVE_NONE,
      TN_CU_TENSOR_MAP_SWIZZLE_128B, TN_CU_TENSOR_MAP_L2_PROMOTION_L2_128B, TN_CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return tn_cuda_check(result, "describe a matrix to the copy engine");
}

tin_status tn_cuda_encode_maps(tn_cuda_arguments *arguments) {
  const tn_gpu_code *code = &arguments->routine->code;
  for (int i = 0; i < code->n_maps; i++) {
    TN_TRY(encode_map(arguments, &code->maps[i], &arguments->maps[i]));
    arguments->pointers[arguments->count + i] = &arguments->maps[i];
  }
  return TIN_OK;
}

tin_status tn_cuda_kernel_for(tn_cuda_arguments *arguments, int number, tn_cuda_kernel_call *kernel) {
  const tn_cuda_routine *routine = arguments->routine;
  *kernel = routine->kernels.at[number];
  kernel->parameters = arguments->pointers;
  if (routine->code.passes.count == 0) return TIN_OK;
  return tn_gpu_count_blocks(&routine->code.passes.at[number], arguments->job->kernel, arguments->scalars,
                             kernel->grid);
}

tin_status tn_cuda_launch_kernel(tn_cuda_arguments *arguments, int number, void *stream) {
  tn_cuda_kernel_call kernel;
  TN_TRY(tn_cuda_kernel_for(arguments, number, &kernel));
  const unsigned *grid = kernel.grid, *block = kernel.block;
  tn_cuda_launch_attribute early = {TN_CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, {1}};
  tn_cuda_launch launch = {
      {grid[0], grid[1], grid[2]}, {block[0], block[1], block[2]}, kernel.shared_bytes, stream, &early,
      arguments->routine->overlaps};
  return tn_cuda_check(tn_cuda.cuLaunchKernelEx(&launch, kernel.function, kernel.parameters, NULL), "launch a kernel");
}

tin_status tn_cuda_start(tn_cuda_device *device, const tn_stream *stream, const tin_launch *launch) {
  tn_cuda_arguments arguments;
  TN_TRY(tn_cuda_bind(device, stream, launch, &(size_t){0}, &arguments));
  const tn_cuda_routine *routine = arguments.routine;
  TN_TRY(tn_cuda_encode_maps(&arguments));
  if (routine->product) TN_TRY(tn_cublas_launch(device, &arguments, stream->handle));
  for (int i = 0; i < routine->kernels.count; i++) TN_TRY(tn_cuda_launch_kernel(&arguments, i, stream->handle));
  return TIN_OK;
}
