/* The device "CUDA", through NVIDIA's driver API.
 *
 * It works in the primary context, which PyTorch and the CUDA runtime use too, and leaves each thread's current context
 * as it found it. Work goes to one stream, unless the caller brings its own, and only downloads wait for it. */
#include <dlfcn.h>
#include <stdio.h>

#include "backend/builtin.h"
#include "backend/cuda/cuda.h"
#include "backend/cuda/nvrtc.h"

enum { MAX_BUFFERS = 128 };

struct tn_cuda_driver tn_cuda;

tin_status tn_cuda_check(int result, const char *action) {
  if (result == 0) return TIN_OK;
  const char *reason = NULL;
  tn_cuda.cuGetErrorString(result, &reason);
  return tin_fail(result == TN_CUDA_ERROR_OUT_OF_MEMORY ? TIN_ERR_MEMORY : TIN_ERR_DEVICE,
                  "CUDA could not %s: %s (error %d)", action, reason ? reason : "unknown error", result);
}

/* If the context cannot be made current, the next call fails and says why. */
static void push_context(const tn_cuda_device *device) { tn_cuda.cuCtxPushCurrent_v2(device->context); }

static tin_status pop_context(tin_status status) {
  void *context;
  tn_cuda.cuCtxPopCurrent_v2(&context);
  return status;
}

void tn_cuda_enter(tn_cuda_device *device) {
  pthread_mutex_lock(&device->lock);
  push_context(device);
}

tin_status tn_cuda_leave(tn_cuda_device *device, tin_status status) {
  pthread_mutex_unlock(&device->lock);
  return pop_context(status);
}

/* Opening. */

static tin_status load_driver(void) {
  static const char *const names[] = {TN_CUDA_FUNCTIONS(TN_FUNCTION_NAME)};
  static bool loaded;
  if (loaded) return TIN_OK;
  void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library) return tin_fail(TIN_ERR_DEVICE, "CUDA needs NVIDIA's driver: %s", dlerror());
  const char *missing = tn_find_functions(library, names, TN_COUNT(names), &tn_cuda);
  if (missing)
    return tin_fail(TIN_ERR_DEVICE, "a driver for CUDA 12 or later is needed, and this one has no %s", missing);
  tn_find_functions(library, &(const char *){"cuFuncGetParamInfo"}, 1, &tn_cuda.cuFuncGetParamInfo);
  TN_TRY(tn_cuda_check(tn_cuda.cuInit(0), "start"));
  loaded = true;
  return TIN_OK;
}

static int attribute(const tn_cuda_device *device, int which) {
  int value = 0;
  tn_cuda.cuDeviceGetAttribute(&value, which, device->id);
  return value;
}

static tin_status describe(tn_cuda_device *device, int ordinal, tin_target *target) {
  int count = 0, version = 0;
  char name[96] = "";
  TN_TRY(tn_cuda_check(tn_cuda.cuDeviceGetCount(&count), "count its devices"));
  if (ordinal >= count)
    return tin_fail(TIN_ERR_DEVICE, "there is no CUDA:%d: the driver has %d device%s", ordinal, count,
                    count == 1 ? "" : "s");
  TN_TRY(tn_cuda_check(tn_cuda.cuDeviceGet(&device->id, ordinal), "find the device"));
  tn_cuda.cuDriverGetVersion(&version);
  tn_cuda.cuDeviceGetName(name, sizeof name, device->id);
  device->driver_major = version / 1000;
  device->gpu = (tn_gpu){.dialect = TN_DIALECT_CUDA,
                         .architecture = 10 * attribute(device, TN_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                                         attribute(device, TN_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
                         .multiprocessors = attribute(device, TN_CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
                         .max_threads = 1024,
                         .shared_bytes = attribute(device, TN_CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
                         .has_float64 = true};
  /* A graph keeps the overlap of launches from CUDA 12.3 on. */
  device->gpu.overlaps = device->gpu.architecture >= 90 && version >= 12030;
  *target = tn_gpu_target(&device->gpu, MAX_BUFFERS);
  snprintf(target->description, sizeof target->description, "%s, sm_%d", name, device->gpu.architecture);
  return tn_nvrtc_load(device->driver_major, device->gpu.architecture, name);
}

static tin_status make_streams(tn_cuda_device *device) {
  int result = tn_cuda.cuStreamCreate(&device->stream.handle, 0);
  if (!result) result = tn_cuda.cuStreamCreate(&device->capture_stream, TN_CU_STREAM_NON_BLOCKING);
  for (int i = 0; !result && i < TN_COUNT(device->events); i++) result = tn_cuda.cuEventCreate(&device->events[i], 0);
  if (result && device->events[0]) tn_cuda.cuEventDestroy_v2(device->events[0]);
  if (result && device->capture_stream) tn_cuda.cuStreamDestroy_v2(device->capture_stream);
  if (result && device->stream.handle) tn_cuda.cuStreamDestroy_v2(device->stream.handle);
  return tn_cuda_check(result, "make a stream");
}

static tin_status connect_to(tn_cuda_device *device) {
  TN_TRY(tn_cuda_check(tn_cuda.cuDevicePrimaryCtxRetain(&device->context, device->id), "open the device"));
  pthread_mutex_init(&device->lock, NULL);
  push_context(device);
  tin_status status = pop_context(make_streams(device));
  if (status != TIN_OK) tn_cuda.cuDevicePrimaryCtxRelease_v2(device->id);
  return status;
}

static tin_status open_device(int ordinal, void **handle, tin_target *target) {
  TN_TRY(load_driver());
  tn_cuda_device *device = TN_NEW(tn_cuda_device, 1);
  tin_status status = device ? describe(device, ordinal, target) : TIN_ERR_MEMORY;
  if (status == TIN_OK) status = connect_to(device);
  if (status == TIN_OK)
    *handle = device;
  else
    tn_free(device);
  return status;
}

/* Memory. Waiting needs no lock, so one thread's download does not hold up another's launches. */

static tin_status wait_for(const tn_cuda_device *device) {
  return tn_cuda_check(tn_cuda.cuStreamSynchronize(device->stream.handle), "finish its work");
}

static tin_status synchronize(void *device) {
  push_context(device);
  return pop_context(wait_for(device));
}

static tin_status wait_for_all(void *device) {
  push_context(device);
  return pop_context(tn_cuda_check(tn_cuda.cuCtxSynchronize(), "finish its work"));
}

static tin_status take_memory(size_t bytes, tn_cuda_address *address) {
  int result = tn_cuda.cuMemAlloc_v2(address, TN_MAX(bytes, 1));
  if (result != TN_CUDA_ERROR_OUT_OF_MEMORY) return tn_cuda_check(result, "allocate memory");
  size_t available = 0, total = 0;
  tn_cuda.cuMemGetInfo_v2(&available, &total);
  return tin_fail(TIN_ERR_MEMORY, "CUDA is out of memory: %zu bytes are needed, and %zu of %zu are free", bytes,
                  available, total);
}

static void give_back(const tn_cuda_device *device, tn_cuda_address address) {
  tn_cuda.cuStreamSynchronize(device->stream.handle);
  tn_cuda.cuMemFree_v2(address);
}

static tin_status allocate(void *device, size_t bytes, void **base) {
  tn_cuda_address address = 0;
  push_context(device);
  tin_status status = pop_context(take_memory(bytes, &address));
  *base = (void *)(uintptr_t)address; /* NOLINT(performance-no-int-to-ptr): DLPack hands it on as a pointer */
  return status;
}

tin_status tn_cuda_allocate_mapped(void *device, size_t bytes, void **address, void **base) {
  tn_cuda_address on_device = 0;
  push_context(device);
  int result = tn_cuda.cuMemHostAlloc(address, bytes, TN_CU_MEMHOSTALLOC_DEVICEMAP);
  if (!result) result = tn_cuda.cuMemHostGetDevicePointer_v2(&on_device, *address, 0);
  *base = (void *)(uintptr_t)on_device; /* NOLINT(performance-no-int-to-ptr): as in allocate */
  return pop_context(tn_cuda_check(result, "map host memory"));
}

static void free_memory(void *device, void *base, size_t bytes) {
  (void)bytes;
  push_context(device);
  give_back(device, (uintptr_t)base);
  pop_context(TIN_OK);
}

tin_status tn_cuda_reserve_scratch(tn_cuda_device *device, size_t bytes) {
  if (bytes <= device->scratch_bytes) return TIN_OK;
  tn_cuda_address larger;
  TN_TRY(take_memory(bytes, &larger));
  if (device->scratch) give_back(device, device->scratch);
  device->scratch = larger;
  device->scratch_bytes = bytes;
  return TIN_OK;
}

static tin_status reserve_scratch(void *device, size_t bytes) {
  tn_cuda_enter(device);
  return tn_cuda_leave(device, tn_cuda_reserve_scratch(device, bytes));
}

/* Whether it is ordinary memory of the host, of which the driver knows nothing. */
static bool is_pageable(const void *address) {
  unsigned type = 0;
  int which = TN_CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
  return tn_cuda.cuPointerGetAttributes(1, &which, (void *[]){&type}, (uintptr_t)address) == 0 && type == 0;
}

static bool reaches(void *device, const void *address) {
  push_context(device);
  bool is_reached = !is_pageable(address) || attribute(device, TN_CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS);
  pop_context(TIN_OK);
  return is_reached;
}

static tin_status upload(void *handle, tin_memory to, const void *from, size_t bytes) {
  const tn_cuda_device *device = handle;
  push_context(device);
  tin_status status =
      tn_cuda_check(tn_cuda.cuMemcpyHtoDAsync_v2(tn_cuda_address_of(to), from, bytes, device->stream.handle), "upload");
  /* The driver has taken its own copy of ordinary memory by now, but reads pinned memory later. */
  return pop_context(status == TIN_OK && !is_pageable(from) ? wait_for(device) : status);
}

static tin_status download(void *handle, void *to, tin_memory from, size_t bytes) {
  const tn_cuda_device *device = handle;
  push_context(device);
  tin_status status = tn_cuda_check(
      tn_cuda.cuMemcpyDtoHAsync_v2(to, tn_cuda_address_of(from), bytes, device->stream.handle), "download");
  return pop_context(status == TIN_OK ? wait_for(device) : status);
}

/* Makes the later work of `waiter` wait for the work that `device` has been given. */
static tin_status order_after(const tn_cuda_device *waiter, tn_cuda_device *device) {
  tn_cuda_enter(device);
  int result = tn_cuda.cuEventRecord(device->events[0], device->stream.handle);
  if (!result) result = tn_cuda.cuStreamWaitEvent(waiter->stream.handle, device->events[0], 0);
  return tn_cuda_leave(device, tn_cuda_check(result, "order two devices"));
}

static tin_status copy(void *handle, tin_memory to, void *from_handle, tin_memory from, size_t bytes) {
  tn_cuda_device *device = handle, *source = from_handle;
  TN_TRY(order_after(device, source));
  push_context(device);
  int result = tn_cuda.cuMemcpyPeerAsync(tn_cuda_address_of(to), device->context, tn_cuda_address_of(from),
                                         source->context, bytes, device->stream.handle);
  TN_TRY(pop_context(tn_cuda_check(result, "copy between devices")));
  return order_after(source, device);
}

/* Compiling and launching. */

static tin_status compile(void *device, const tin_job *jobs, int n_jobs, void **programs) {
  return tn_cuda_compile(device, jobs, n_jobs, NULL, programs);
}

static tin_status launch_on(void *device, const tn_stream *stream, const tin_launch *launch) {
  tn_cuda_enter(device);
  return tn_cuda_leave(device, tn_cuda_start(device, stream, launch));
}

static tin_status launch_program(void *device, const tin_launch *launch) {
  return launch_on(device, &((tn_cuda_device *)device)->stream, launch);
}

static tin_status launch_batch(void *device, void **batch, const tin_launch *launches, int n_launches) {
  return tn_cuda_launch_batch(device, NULL, batch, launches, n_launches, true);
}

static tin_status time_launch(tn_cuda_device *device, const tin_launch *launch, double *seconds) {
  float milliseconds = 0;
  TN_TRY(tn_cuda_check(tn_cuda.cuEventRecord(device->events[0], device->stream.handle), "start a timer"));
  TN_TRY(tn_cuda_start(device, &device->stream, launch));
  TN_TRY(tn_cuda_check(tn_cuda.cuEventRecord(device->events[1], device->stream.handle), "stop a timer"));
  TN_TRY(wait_for(device));
  TN_TRY(
      tn_cuda_check(tn_cuda.cuEventElapsedTime(&milliseconds, device->events[0], device->events[1]), "read a timer"));
  *seconds = milliseconds / 1e3;
  return TIN_OK;
}

static tin_status launch_timed(void *device, const tin_launch *launch, double *seconds) {
  tn_cuda_enter(device);
  return tn_cuda_leave(device, time_launch(device, launch, seconds));
}

static bool claims(void *device, const tin_call_site *call) {
  return tn_gpu_claims(&((tn_cuda_device *)device)->gpu, call);
}

/* From the clocks, which the driver gives in kHz. Memory moves its bus's width twice a cycle. */
static void peaks(void *handle, double *flops, double *bytes) {
  const tn_cuda_device *device = handle;
  int lanes = device->gpu.architecture <= 80 ? 64 : 128;
  *flops = 2e3 * attribute(device, TN_CU_DEVICE_ATTRIBUTE_CLOCK_RATE) * lanes * device->gpu.multiprocessors;
  *bytes = 2e3 * attribute(device, TN_CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE) *
           attribute(device, TN_CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) / 8;
}

const tin_backend tn_cuda_backend = {
    .abi = TIN_BACKEND_ABI,
    .name = "CUDA",
    .open = open_device,
    .allocate = allocate,
    .free = free_memory,
    .upload = upload,
    .download = download,
    .compile = compile,
    .discard = tn_cuda_discard,
    .launch = launch_program,
    .synchronize = synchronize,
    .launch_timed = launch_timed,
    .claims = claims,
    .launch_batch = launch_batch,
    .discard_batch = tn_cuda_discard_batch,
    .copy = copy,
    .peaks = peaks,
};

const tn_stream_backend tn_cuda_streams = {
    .scratch_bytes = tn_cuda_scratch_bytes,
    .measure_scratch = tn_cuda_measure_scratch,
    .reserve_scratch = reserve_scratch,
    .launch = launch_on,
    .launch_batch = tn_cuda_launch_batch,
    .reaches = reaches,
    .wait_for_all = wait_for_all,
    .is_capturing = tn_cuda_is_capturing,
    .is_idle = tn_cuda_is_idle,
    .assert_clear = tn_cuda_assert_clear,
};
