/* The parts of the CUDA back end: the device and its memory (device.c), programs (program.c), graphs (graph.c), other
 * people's streams (streams.c) and products that cuBLASLt takes (cublas.c). */
#ifndef TN_CUDA_H
#define TN_CUDA_H

#include <pthread.h>

#include "backend/cuda/api.h"
#include "backend/streams.h"
#include "codegen/gpu/gpu.h"

extern struct tn_cuda_driver {
  TN_CUDA_FUNCTIONS(TN_FUNCTION_FIELD)
  int (*cuFuncGetParamInfo)(void *, size_t, size_t *, size_t *); /* NULL before CUDA 12.4 */
} tn_cuda;

typedef struct tn_cuda_device {
  int id, driver_major;
  tn_gpu gpu;
  void *context;
  tn_stream stream;     /* takes all work but that of executables; it is ordered with CUDA's default stream */
  void *capture_stream; /* only records graphs */
  void *events[2];

  pthread_mutex_t lock;    /* held from tn_cuda_enter to tn_cuda_leave */
  tn_cuda_address scratch; /* of its own stream */
  size_t scratch_bytes;
  void *assertion; /* the kernel of tn_cuda_assert_clear, once it is needed */
  void *cublas;
  bool lacks_cublas;
} tn_cuda_device;

/* TIN_OK for 0; else records what the driver says went wrong. */
tin_status tn_cuda_check(int result, const char *action);
/* Bracket all use of a device: they take its lock and make its context current. tn_cuda_leave returns `status`. */
void tn_cuda_enter(tn_cuda_device *device);
tin_status tn_cuda_leave(tn_cuda_device *device, tin_status status);
/* For the device's own stream. */
tin_status tn_cuda_reserve_scratch(tn_cuda_device *device, size_t bytes);

static inline tn_cuda_address tn_cuda_address_of(tin_memory memory) { return (uintptr_t)memory.base + memory.offset; }

typedef struct tn_cublas_product tn_cublas_product;

/* One way to run a job: a product by cuBLASLt, if there is one, and then some kernels. */
typedef struct tn_cuda_routine {
  bool is_ready;
  bool overlaps; /* its kernels wait for earlier ones themselves */
  tn_cublas_product *product;
  tn_gpu_code code;
  void *module;
  TN_LIST(tn_cuda_kernel_call) kernels;
} tn_cuda_routine;

/* A launch's parameters are 8-byte words: its buffers, the scratch memory, its scalars. Tensor maps follow. */
enum { TN_CUDA_MAX_PARAMETERS = 512 };
typedef struct tn_cuda_arguments {
  const tin_job *job;
  const tn_cuda_routine *routine;
  const tin_scalar *scalars;
  tn_cuda_address scratch;
  int count;
  uint64_t words[TN_CUDA_MAX_PARAMETERS];
  tn_cuda_tensor_map maps[TN_GPU_MAX_MAPS];
  void *pointers[TN_CUDA_MAX_PARAMETERS + TN_GPU_MAX_MAPS];
} tn_cuda_arguments;

/* Picks the routine that suits a launch's buffers, building it if need be, and lays out its parameters. On the
 * device's own stream, its scratch memory starts at `*cursor` if it fits there, else at 0, and the cursor moves past
 * it. */
tin_status tn_cuda_bind(tn_cuda_device *device, const tn_stream *stream, const tin_launch *launch, size_t *cursor,
                        tn_cuda_arguments *arguments);
/* Completes the parameters, which is needed only if they are to reach the driver. */
tin_status tn_cuda_encode_maps(tn_cuda_arguments *arguments);
/* One of the routine's kernels, with these arguments and the grid that they need. */
tin_status tn_cuda_kernel_for(tn_cuda_arguments *arguments, int number, tn_cuda_kernel_call *kernel);
tin_status tn_cuda_launch_kernel(tn_cuda_arguments *arguments, int number, void *stream);
/* Binds and launches. */
tin_status tn_cuda_start(tn_cuda_device *device, const tn_stream *stream, const tin_launch *launch);
size_t tn_cuda_scratch_bytes(const void *program);

/* Entries of the back end's tables, which enter the device themselves. */
tin_status tn_cuda_measure_scratch(void *handle, const tin_job *job, size_t *bytes);
void tn_cuda_discard(void *handle, void *program);
tin_status tn_cuda_launch_batch(void *handle, tn_stream *stream, void **batch, const tin_launch *launches,
                                int n_launches, bool may_shift);
void tn_cuda_discard_batch(void *handle, void *batch);
tin_status tn_cuda_is_capturing(void *device, void *stream, bool *is_capturing);
tin_status tn_cuda_is_idle(void *device, void *stream, bool *is_idle);
tin_status tn_cuda_assert_clear(void *handle, void *stream, tin_memory record);

/* Sets `routine->product` if cuBLASLt is to take the kernel, and then `routine->code` to whatever must follow it. */
tin_status tn_cublas_offer(tn_cuda_device *device, const tn_gpu *gpu, const tin_kernel *kernel,
                           tn_cuda_routine *routine);
tin_status tn_cublas_launch(const tn_cuda_device *device, const tn_cuda_arguments *arguments, void *stream);
void tn_cublas_free(tn_cublas_product *product);

#endif
