/* The device "CL": generated OpenCL C on any driver that the system's loader finds. GPUs are numbered first.
 *
 * One in-order queue takes all work. Drivers keep their own caches of compiled programs, so there is none here. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

#include "backend/builtin.h"
#include "backend/opencl/api.h"
#include "codegen/gpu/gpu.h"
#include "codegen/nest.h"

enum { MAX_LISTED = 64, MAX_SCALARS = 24 };
#define NO_EVENTS 0, NULL, NULL

static struct { TN_OPENCL_FUNCTIONS(TN_FUNCTION_FIELD) } cl;

typedef struct cl_device {
  void *id, *context, *queue;
  tn_gpu gpu;
  const char *build_options;
  pthread_mutex_t lock; /* for the scratch memory, and for kernels' arguments until they are queued */
  void *scratch;
  size_t scratch_bytes;
} cl_device;

/* Source that has been built, with a kernel for each pass. */
typedef struct build {
  void *handle;
  tn_gpu_code code;
  TN_LIST(void *) kernels;
} build;

typedef struct cl_compiled {
  tin_job job;
  build aligned, unaligned; /* the second is built when a launch first needs it */
  tn_call_grid grid;        /* of a user's kernel */
} cl_compiled;

static tin_status check(int error, const char *action) {
  if (error == 0) return TIN_OK;
  if (error == TN_CL_MEM_OBJECT_ALLOCATION_FAILURE || error == TN_CL_OUT_OF_HOST_MEMORY ||
      error == TN_CL_INVALID_BUFFER_SIZE)
    return tin_fail(TIN_ERR_MEMORY, "OpenCL has too little memory to %s (error %d)", action, error);
  return tin_fail(TIN_ERR_DEVICE, "OpenCL could not %s (error %d)", action, error);
}

/* Opening. */

static tin_status load_driver(void) {
  static const char *const names[] = {TN_OPENCL_FUNCTIONS(TN_FUNCTION_NAME)};
  static bool loaded;
  if (loaded) return TIN_OK;
  void *library = dlopen("libOpenCL.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library) return tin_fail(TIN_ERR_DEVICE, "OpenCL is not installed: %s", dlerror());
  const char *missing = tn_find_functions(library, names, TN_COUNT(names), &cl);
  if (missing) return tin_fail(TIN_ERR_DEVICE, "OpenCL 1.2 is needed, and libOpenCL.so.1 has no %s", missing);
  loaded = true;
  return TIN_OK;
}

/* A number of 4 or 8 bytes about a device; 0 if it does not tell. */
static uint64_t ask(void *id, int64_t what) {
  union {
    uint32_t narrow;
    uint64_t wide;
  } value = {.wide = 0};
  size_t size = 0;
  cl.clGetDeviceInfo(id, (uint32_t)what, sizeof value, &value, &size);
  return size == sizeof value.narrow ? value.narrow : value.wide;
}

static tin_status find_device(int ordinal, void **id) {
  void *platforms[MAX_LISTED], *devices[MAX_LISTED];
  uint32_t n_platforms = 0, n_devices;
  int seen = 0;
  if (cl.clGetPlatformIDs(MAX_LISTED, platforms, &n_platforms) != 0 || n_platforms == 0)
    return tin_fail(TIN_ERR_DEVICE, "no OpenCL driver is installed (pocl-opencl-icd is one for the CPU)");
  for (int wants_gpu = 1; wants_gpu >= 0; wants_gpu--)
    for (uint32_t p = 0; p < TN_MIN(n_platforms, MAX_LISTED); p++) {
      if (cl.clGetDeviceIDs(platforms[p], (uint64_t)TN_CL_DEVICE_TYPE_ALL, MAX_LISTED, devices, &n_devices) != 0)
        continue;
      for (uint32_t d = 0; d < TN_MIN(n_devices, MAX_LISTED); d++) {
        bool is_gpu = ask(devices[d], TN_CL_DEVICE_TYPE) & (uint64_t)TN_CL_DEVICE_TYPE_GPU;
        *id = devices[d];
        if (is_gpu == wants_gpu && seen++ == ordinal) return TIN_OK;
      }
    }
  return tin_fail(TIN_ERR_DEVICE, "there is no CL:%d: OpenCL has %d device%s", ordinal, seen, seen == 1 ? "" : "s");
}

static tin_status describe(cl_device *device, tin_target *target) {
  char name[1024] = "OpenCL device";
  cl.clGetDeviceInfo(device->id, (uint32_t)TN_CL_DEVICE_NAME, sizeof name, name, NULL);
  uint64_t threads = ask(device->id, TN_CL_DEVICE_MAX_WORK_GROUP_SIZE);
  if (threads < 64 || ask(device->id, TN_CL_DEVICE_LOCAL_MEM_SIZE) < 32768)
    return tin_fail(TIN_ERR_DEVICE, "%s lacks work-groups of 64 with 32 KiB of local memory", name);
  device->gpu = (tn_gpu){.dialect = TN_DIALECT_OPENCL,
                         .multiprocessors = (int)TN_MAX(ask(device->id, TN_CL_DEVICE_MAX_COMPUTE_UNITS), 1),
                         .max_threads = threads >= 256 ? 256 : 64,
                         .shared_bytes = ask(device->id, TN_CL_DEVICE_LOCAL_MEM_SIZE) >= 49152 ? 47104 : 32768,
                         .has_float64 = ask(device->id, TN_CL_DEVICE_DOUBLE_FP_CONFIG) != 0};
  bool divides_exactly =
      ask(device->id, TN_CL_DEVICE_SINGLE_FP_CONFIG) & (uint64_t)TN_CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT;
  device->build_options = divides_exactly ? "-w -cl-fp32-correctly-rounded-divide-sqrt" : "-w";
  int parameters = (int)(TN_MIN(ask(device->id, TN_CL_DEVICE_MAX_PARAMETER_SIZE), 2048) / 8);
  *target = tn_gpu_target(&device->gpu, (parameters - 1 - MAX_SCALARS) / 2);
  snprintf(target->description, sizeof target->description, "%.127s", name);
  return TIN_OK;
}

static tin_status connect_to(cl_device *device) {
  int error;
  device->context = cl.clCreateContext(NULL, 1, &device->id, NULL, NULL, &error);
  TN_TRY(check(error, "make a context"));
  device->queue = cl.clCreateCommandQueue(device->context, device->id, 0, &error);
  if (error) cl.clReleaseContext(device->context);
  return check(error, "make a queue");
}

static tin_status open_device(int ordinal, void **handle, tin_target *target) {
  cl_device found = {0};
  TN_TRY(load_driver());
  TN_TRY(find_device(ordinal, &found.id));
  TN_TRY(describe(&found, target));
  cl_device *device = TN_NEW(cl_device, 1);
  if (!device) return TIN_ERR_MEMORY;
  *device = found;
  pthread_mutex_init(&device->lock, NULL);
  tin_status status = connect_to(device);
  if (status == TIN_OK)
    *handle = device;
  else
    tn_free(device);
  return status;
}

/* Memory. */

static tin_status allocate(void *handle, size_t bytes, void **base) {
  cl_device *device = handle;
  int error;
  *base = cl.clCreateBuffer(device->context, (uint64_t)TN_CL_MEM_READ_WRITE, TN_MAX(bytes, 1), NULL, &error);
  /* A driver may wait for the first use to find that it has no room. Moving the buffer there is a use. */
  if (!error) {
    error = cl.clEnqueueMigrateMemObjects(device->queue, 1, base, (uint64_t)TN_CL_MIGRATE_MEM_OBJECT_CONTENT_UNDEFINED,
                                          NO_EVENTS);
    if (error) cl.clReleaseMemObject(*base);
  }
  char action[48];
  snprintf(action, sizeof action, "allocate %zu bytes", bytes);
  return check(error, action);
}

/* OpenCL keeps an object until the work that uses it is done. */
static void free_memory(void *handle, void *base, size_t bytes) {
  (void)handle, (void)bytes;
  cl.clReleaseMemObject(base);
}

static tin_status upload(void *handle, tin_memory to, const void *from, size_t bytes) {
  const cl_device *device = handle;
  if (bytes == 0) return TIN_OK;
  return check(cl.clEnqueueWriteBuffer(device->queue, to.base, true, to.offset, bytes, from, NO_EVENTS), "upload");
}

static tin_status download(void *handle, void *to, tin_memory from, size_t bytes) {
  const cl_device *device = handle;
  if (bytes == 0) return TIN_OK;
  return check(cl.clEnqueueReadBuffer(device->queue, from.base, true, from.offset, bytes, to, NO_EVENTS), "download");
}

static tin_status synchronize(void *handle) {
  return check(cl.clFinish(((cl_device *)handle)->queue), "finish its work");
}

/* Call with the device's lock. */
static tin_status reserve_scratch(cl_device *device, size_t bytes) {
  if (device->scratch && bytes <= device->scratch_bytes) return TIN_OK;
  void *larger;
  TN_TRY(allocate(device, bytes, &larger));
  if (device->scratch) cl.clReleaseMemObject(device->scratch);
  device->scratch = larger;
  device->scratch_bytes = bytes;
  return TIN_OK;
}

/* Compiling. */

static tin_status report_build_log(const cl_device *device, const build *b, const char *name) {
  size_t size = 0;
  cl.clGetProgramBuildInfo(b->handle, device->id, (uint32_t)TN_CL_PROGRAM_BUILD_LOG, 0, NULL, &size);
  char *log = TN_NEW(char, size + 1);
  if (!log) return TIN_ERR_MEMORY;
  cl.clGetProgramBuildInfo(b->handle, device->id, (uint32_t)TN_CL_PROGRAM_BUILD_LOG, size, log, NULL);
  tin_fail(TIN_ERR_COMPILE, "OpenCL could not compile %s:\n%s", name, log);
  tn_free(log);
  return TIN_ERR_COMPILE;
}

static tin_status build_source(const cl_device *device, build *b, const char *name, const char *source) {
  int error;
  if (tn_option(TN_OPTION_DEBUG) >= 4) tn_log("%s", source);
  b->handle = cl.clCreateProgramWithSource(device->context, 1, &source, NULL, &error);
  TN_TRY(check(error, "take a program"));
  error = cl.clBuildProgram(b->handle, 1, &device->id, device->build_options, NULL, NULL);
  return error ? report_build_log(device, b, name) : TIN_OK;
}

static tin_status find_kernel(build *b, const char *entry) {
  int error;
  void *kernel = cl.clCreateKernel(b->handle, entry, &error);
  if (error) return tin_fail(TIN_ERR_COMPILE, "the OpenCL source has no kernel named %s (error %d)", entry, error);
  if (TN_PUSH(&b->kernels, kernel)) return TIN_OK;
  cl.clReleaseKernel(kernel);
  return TIN_ERR_MEMORY;
}

static void free_build(build *b) {
  for (int i = 0; i < b->kernels.count; i++) cl.clReleaseKernel(b->kernels.at[i]);
  if (b->handle) cl.clReleaseProgram(b->handle);
  tn_free(b->kernels.at);
  tn_gpu_code_free(&b->code);
  *b = (build){0};
}

static tin_status build_generated(const cl_device *device, const tin_job *job, bool aligned, build *b) {
  tn_gpu gpu = device->gpu;
  gpu.aligned = aligned;
  TN_TRY(tn_gpu_generate(&gpu, job, &b->code));
  TN_TRY(build_source(device, b, job->kernel ? job->kernel->name : job->call->name, b->code.source.at));
  tn_text_free(&b->code.source);
  for (int i = 0; i < b->code.passes.count; i++) TN_TRY(find_kernel(b, b->code.passes.at[i].entry));
  return TIN_OK;
}

static tin_status build_custom(const cl_device *device, cl_compiled *p) {
  const tin_call_site *call = p->job.call;
  TN_TRY(tn_call_grid_of(call, device->gpu.max_threads, &p->grid));
  TN_TRY(build_source(device, &p->aligned, call->name, call->source));
  TN_TRY(find_kernel(&p->aligned, call->name));
  uint32_t count = 0;
  cl.clGetKernelInfo(p->aligned.kernels.at[0], (uint32_t)TN_CL_KERNEL_NUM_ARGS, sizeof count, &count, NULL);
  if ((int)count == call->n_operands + call->n_scalars) return TIN_OK;
  return tin_fail(TIN_ERR_COMPILE, "custom kernel %s has %u parameters, but is given %d tensors and %d integers",
                  call->name, count, call->n_operands, call->n_scalars);
}

static void discard(void *handle, void *compiled) {
  (void)handle;
  cl_compiled *p = compiled;
  if (!p) return;
  free_build(&p->aligned);
  free_build(&p->unaligned);
  tn_free(p);
}

static tin_status compile_one(cl_device *device, const tin_job *job, void **compiled) {
  cl_compiled *p = *compiled = TN_NEW(cl_compiled, 1);
  if (!p) return TIN_ERR_MEMORY;
  p->job = *job;
  if (job->call && job->call->source) return build_custom(device, p);
  TN_TRY(build_generated(device, job, true, &p->aligned));
  pthread_mutex_lock(&device->lock);
  tin_status status = reserve_scratch(device, p->aligned.code.scratch_bytes);
  pthread_mutex_unlock(&device->lock);
  return status;
}

tin_status tn_opencl_compile(void *handle, const tin_job *jobs, int n_jobs, const tn_meanwhile *meanwhile,
                             void **programs) {
  for (int i = 0; i < n_jobs; i++) programs[i] = NULL;
  for (int i = 0; i < n_jobs; i++) {
    while (meanwhile && meanwhile->step(meanwhile->context, programs)) cl.clFlush(((cl_device *)handle)->queue);
    tin_status status = compile_one(handle, &jobs[i], &programs[i]);
    if (status == TIN_OK) continue;
    for (; i >= 0; i--) discard(handle, programs[i]);
    return status;
  }
  return TIN_OK;
}

static tin_status compile(void *handle, const tin_job *jobs, int n_jobs, void **programs) {
  return tn_opencl_compile(handle, jobs, n_jobs, NULL, programs);
}

/* Launching, with the device's lock. */

static tin_status pass_argument(void *kernel, uint32_t *position, const void *value, size_t size) {
  return check(cl.clSetKernelArg(kernel, (*position)++, size, value), "pass an argument");
}

static tin_status launch_pass(const cl_device *device, const cl_compiled *p, const build *b, int pass,
                              const tin_launch *launch) {
  void *kernel = b->kernels.at[pass];
  uint32_t position = 0;
  for (int i = 0; i < b->code.n_buffers; i++) {
    uint64_t offset = launch->buffers[i].offset;
    TN_TRY(pass_argument(kernel, &position, &launch->buffers[i].base, sizeof(void *)));
    TN_TRY(pass_argument(kernel, &position, &offset, sizeof offset));
  }
  TN_TRY(pass_argument(kernel, &position, &device->scratch, sizeof(void *)));
  for (int i = 0; i < b->code.n_scalars; i++) {
    if (!device->gpu.has_float64 && tn_scalar_is_float(p->job.kernel, i))
      TN_TRY(pass_argument(kernel, &position, &(float){(float)launch->scalars[i].f}, sizeof(float)));
    else
      TN_TRY(pass_argument(kernel, &position, &launch->scalars[i], sizeof(tin_scalar)));
  }
  unsigned blocks;
  TN_TRY(tn_gpu_count_blocks(&b->code.passes.at[pass], p->job.kernel, launch->scalars, &blocks));
  size_t block = (size_t)b->code.passes.at[pass].threads, total = block * blocks;
  return check(cl.clEnqueueNDRangeKernel(device->queue, kernel, 1, NULL, &total, &block, NO_EVENTS), "launch a kernel");
}

static tin_status launch_generated(cl_device *device, cl_compiled *p, const tin_launch *launch) {
  build *b = &p->aligned;
  for (int i = 0; i < p->aligned.code.n_buffers; i++)
    if (launch->buffers[i].offset % TN_GPU_VECTOR_BYTES) b = &p->unaligned;
  if (!b->handle) {
    tin_status status = build_generated(device, &p->job, false, b);
    if (status != TIN_OK) free_build(b);
    TN_TRY(status);
  }
  TN_TRY(reserve_scratch(device, b->code.scratch_bytes));
  for (int pass = 0; pass < b->kernels.count; pass++) TN_TRY(launch_pass(device, p, b, pass, launch));
  return TIN_OK;
}

/* Moves an operand to or from a buffer of its own. */
static tin_status move_operand(cl_device *device, const tin_operand *operand, tin_memory memory, void **own,
                               bool back) {
  size_t size = (size_t)tin_dtype_size(operand->dtype), offset = memory.offset + (size_t)operand->offset * size;
  for (int axis = 0; axis < operand->rank; axis++) size *= (size_t)operand->shape[axis];
  if (offset == 0 || size == 0) return TIN_OK;
  if (back) return check(cl.clEnqueueCopyBuffer(device->queue, *own, memory.base, 0, offset, size, NO_EVENTS), "copy");
  void *buffer;
  TN_TRY(allocate(device, size, &buffer));
  *own = buffer;
  return check(cl.clEnqueueCopyBuffer(device->queue, memory.base, *own, offset, 0, size, NO_EVENTS), "copy");
}

/* A user's kernel takes plain pointers, which OpenCL gives only to the start of a buffer. */
static tin_status launch_with_copies(cl_device *device, const cl_compiled *p, const tin_launch *launch, void **copies) {
  const tin_call_site *call = p->job.call;
  void *kernel = p->aligned.kernels.at[0];
  uint32_t position = 0;
  for (int i = 0; i < call->n_operands; i++) {
    TN_TRY(move_operand(device, &call->operands[i], launch->buffers[i], &copies[i], false));
    TN_TRY(pass_argument(kernel, &position, copies[i] ? &copies[i] : &launch->buffers[i].base, sizeof(void *)));
  }
  for (int i = 0; i < call->n_scalars; i++)
    TN_TRY(pass_argument(kernel, &position, &launch->scalars[i], sizeof(tin_scalar)));
  TN_TRY(check(cl.clEnqueueNDRangeKernel(device->queue, kernel, 3, NULL, p->grid.total, p->grid.block, NO_EVENTS),
               "launch a custom kernel"));
  for (int i = 0; i < call->n_operands; i++)
    if (call->operands[i].written)
      TN_TRY(move_operand(device, &call->operands[i], launch->buffers[i], &copies[i], true));
  return TIN_OK;
}

static tin_status launch_custom(cl_device *device, const cl_compiled *p, const tin_launch *launch) {
  if (tn_call_grid_is_empty(&p->grid)) return TIN_OK;
  void **copies = TN_NEW(void *, p->job.call->n_operands);
  if (!copies) return TIN_ERR_MEMORY;
  tin_status status = launch_with_copies(device, p, launch, copies);
  for (int i = 0; i < p->job.call->n_operands; i++)
    if (copies[i]) cl.clReleaseMemObject(copies[i]);
  tn_free(copies);
  return status;
}

static tin_status launch_program(void *handle, const tin_launch *launch) {
  cl_device *device = handle;
  cl_compiled *p = launch->program;
  pthread_mutex_lock(&device->lock);
  tin_status status =
      p->job.call && p->job.call->source ? launch_custom(device, p, launch) : launch_generated(device, p, launch);
  pthread_mutex_unlock(&device->lock);
  return status;
}

static bool claims(void *handle, const tin_call_site *call) { return tn_gpu_claims(&((cl_device *)handle)->gpu, call); }

const tin_backend tn_opencl_backend = {
    .abi = TIN_BACKEND_ABI,
    .name = "CL",
    .open = open_device,
    .allocate = allocate,
    .free = free_memory,
    .upload = upload,
    .download = download,
    .compile = compile,
    .discard = discard,
    .launch = launch_program,
    .synchronize = synchronize,
    .claims = claims,
};
