/* The parts of the CUDA driver, NVRTC and cuBLASLt that the back end calls, as of CUDA 12.0. Every handle is a pointer,
 * and every enum an int. Where the driver exports several versions of a function, the name says which. */
#ifndef TN_CUDA_API_H
#define TN_CUDA_API_H

#include "backend/drivers.h"

#define TN_CUDA_CONSTANTS(X)                                                                                           \
  X(CUDA_ERROR_OUT_OF_MEMORY, 2)                                                                                       \
  X(CUDA_ERROR_NOT_READY, 600)                                                                                         \
  X(CU_DEVICE_ATTRIBUTE_CLOCK_RATE, 13)                                                                                \
  X(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, 36)                                                                         \
  X(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, 37)                                                                   \
  X(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 16)                                                                      \
  X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)                                                                  \
  X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)                                                                  \
  X(CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS, 88)                                                                    \
  X(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 97)                                                         \
  X(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 8)                                                                \
  X(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 2)                                                                               \
  X(CU_MEMHOSTALLOC_DEVICEMAP, 2)                                                                                      \
  X(CU_STREAM_NON_BLOCKING, 1)                                                                                         \
  X(CU_STREAM_CAPTURE_MODE_RELAXED, 2)                                                                                 \
  X(CU_STREAM_SET_CAPTURE_DEPENDENCIES, 1)                                                                             \
  X(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 6)                                                          \
  X(CU_TENSOR_MAP_DATA_TYPE_UINT8, 0)                                                                                  \
  X(CU_TENSOR_MAP_DATA_TYPE_UINT16, 1)                                                                                 \
  X(CU_TENSOR_MAP_DATA_TYPE_UINT32, 2)                                                                                 \
  X(CU_TENSOR_MAP_INTERLEAVE_NONE, 0)                                                                                  \
  X(CU_TENSOR_MAP_SWIZZLE_128B, 3)                                                                                     \
  X(CU_TENSOR_MAP_L2_PROMOTION_L2_128B, 2)                                                                             \
  X(CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE, 0)                                                                              \
  X(CUDA_R_32F, 0)                                                                                                     \
  X(CUDA_R_64F, 1)                                                                                                     \
  X(CUDA_R_16F, 2)                                                                                                     \
  X(CUDA_R_16BF, 14)                                                                                                   \
  X(CUBLAS_COMPUTE_32F, 68)                                                                                            \
  X(CUBLAS_COMPUTE_64F, 70)                                                                                            \
  X(CUBLAS_COMPUTE_32F_FAST_TF32, 77)                                                                                  \
  X(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 5)                                                                             \
  X(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, 6)                                                                    \
  X(CUBLASLT_MATMUL_DESC_TRANSA, 3)                                                                                    \
  X(CUBLASLT_MATMUL_DESC_TRANSB, 4)                                                                                    \
  X(CUBLASLT_MATMUL_DESC_EPILOGUE, 7)                                                                                  \
  X(CUBLASLT_MATMUL_DESC_BIAS_POINTER, 8)                                                                              \
  X(CUBLASLT_EPILOGUE_BIAS, 4)                                                                                         \
  X(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, 1)                                                                       \
  X(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, 3)                                                                     \
  X(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, 5)                                                                     \
  X(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, 8)                                                                     \
  X(CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE, 2)

#define TN_CUDA_CONSTANT(name, value) TN_##name = (value),
enum { TN_CUDA_CONSTANTS(TN_CUDA_CONSTANT) };

typedef uint64_t tn_cuda_address;

/* CUDA_KERNEL_NODE_PARAMS_v2 */
typedef struct tn_cuda_kernel_call {
  void *function;
  unsigned grid[3], block[3], shared_bytes;
  void **parameters, **extra;
  void *kernel, *context;
} tn_cuda_kernel_call;

/* CUlaunchAttribute */
typedef struct tn_cuda_launch_attribute {
  int id;
  _Alignas(8) int value[16];
} tn_cuda_launch_attribute;

/* CUlaunchConfig */
typedef struct tn_cuda_launch {
  unsigned grid[3], block[3], shared_bytes;
  void *stream;
  tn_cuda_launch_attribute *attributes;
  unsigned n_attributes;
} tn_cuda_launch;

/* CUtensorMap */
typedef struct tn_cuda_tensor_map {
  _Alignas(64) uint64_t opaque[16];
} tn_cuda_tensor_map;

/* cublasLtMatmulHeuristicResult_t */
typedef struct tn_cublas_choice {
  uint64_t algorithm[8];
  size_t workspace_bytes;
  int state;
  float waves;
  int reserved[4];
} tn_cublas_choice;

#define TN_CUDA_FUNCTIONS(X)                                                                                           \
  X(int, cuInit, unsigned)                                                                                             \
  X(int, cuDriverGetVersion, int *)                                                                                    \
  X(int, cuGetErrorString, int, const char **)                                                                         \
  X(int, cuDeviceGetCount, int *)                                                                                      \
  X(int, cuDeviceGet, int *, int)                                                                                      \
  X(int, cuDeviceGetName, char *, int, int)                                                                            \
  X(int, cuDeviceGetUuid_v2, void *, int)                                                                              \
  X(int, cuDeviceGetAttribute, int *, int, int)                                                                        \
  X(int, cuDevicePrimaryCtxRetain, void **, int)                                                                       \
  X(int, cuDevicePrimaryCtxRelease_v2, int)                                                                            \
  X(int, cuCtxPushCurrent_v2, void *)                                                                                  \
  X(int, cuCtxPopCurrent_v2, void **)                                                                                  \
  X(int, cuCtxSynchronize, void)                                                                                       \
  X(int, cuStreamCreate, void **, unsigned)                                                                            \
  X(int, cuStreamDestroy_v2, void *)                                                                                   \
  X(int, cuStreamQuery, void *)                                                                                        \
  X(int, cuStreamSynchronize, void *)                                                                                  \
  X(int, cuStreamWaitEvent, void *, void *, unsigned)                                                                  \
  X(int, cuEventCreate, void **, unsigned)                                                                             \
  X(int, cuEventDestroy_v2, void *)                                                                                    \
  X(int, cuEventRecord, void *, void *)                                                                                \
  X(int, cuEventElapsedTime, float *, void *, void *)                                                                  \
  X(int, cuMemAlloc_v2, tn_cuda_address *, size_t)                                                                     \
  X(int, cuMemFree_v2, tn_cuda_address)                                                                                \
  X(int, cuMemHostAlloc, void **, size_t, unsigned)                                                                    \
  X(int, cuMemHostGetDevicePointer_v2, tn_cuda_address *, void *, unsigned)                                            \
  X(int, cuMemGetInfo_v2, size_t *, size_t *)                                                                          \
  X(int, cuPointerGetAttributes, unsigned, int *, void **, tn_cuda_address)                                            \
  X(int, cuMemcpyHtoDAsync_v2, tn_cuda_address, const void *, size_t, void *)                                          \
  X(int, cuMemcpyDtoHAsync_v2, void *, tn_cuda_address, size_t, void *)                                                \
  X(int, cuMemcpyPeerAsync, tn_cuda_address, void *, tn_cuda_address, void *, size_t, void *)                          \
  X(int, cuModuleLoadData, void **, const void *)                                                                      \
  X(int, cuModuleUnload, void *)                                                                                       \
  X(int, cuModuleGetFunction, void **, void *, const char *)                                                           \
  X(int, cuFuncSetAttribute, void *, int, int)                                                                         \
  X(int, cuLaunchKernelEx, const tn_cuda_launch *, void *, void **, void **)                                           \
  X(int, cuTensorMapEncodeTiled, tn_cuda_tensor_map *, int, uint32_t, tn_cuda_address, const uint64_t *,               \
    const uint64_t *, const uint32_t *, const uint32_t *, int, int, int, int)                                          \
  X(int, cuStreamBeginCapture_v2, void *, int)                                                                         \
  X(int, cuStreamEndCapture, void *, void **)                                                                          \
  X(int, cuStreamGetCaptureInfo_v2, void *, int *, uint64_t *, void **, void *const **, size_t *)                      \
  X(int, cuStreamUpdateCaptureDependencies, void *, void **, size_t, unsigned)                                         \
  X(int, cuGraphInstantiateWithFlags, void **, void *, unsigned long long)                                             \
  X(int, cuGraphExecKernelNodeSetParams_v2, void *, void *, const tn_cuda_kernel_call *)                               \
  X(int, cuGraphLaunch, void *, void *)                                                                                \
  X(int, cuGraphExecDestroy, void *)                                                                                   \
  X(int, cuGraphDestroy, void *)

#define TN_NVRTC_FUNCTIONS(X)                                                                                          \
  X(int, nvrtcVersion, int *, int *)                                                                                   \
  X(const char *, nvrtcGetErrorString, int)                                                                            \
  X(int, nvrtcCreateProgram, void **, const char *, const char *, int, const char *const *, const char *const *)       \
  X(int, nvrtcDestroyProgram, void **)                                                                                 \
  X(int, nvrtcCompileProgram, void *, int, const char *const *)                                                        \
  X(int, nvrtcGetProgramLogSize, void *, size_t *)                                                                     \
  X(int, nvrtcGetProgramLog, void *, char *)                                                                           \
  X(int, nvrtcGetCUBINSize, void *, size_t *)                                                                          \
  X(int, nvrtcGetCUBIN, void *, char *)

#define TN_CUBLAS_FUNCTIONS(X)                                                                                         \
  X(int, cublasLtCreate, void **)                                                                                      \
  X(int, cublasLtMatmulDescCreate, void **, int, int)                                                                  \
  X(int, cublasLtMatmulDescDestroy, void *)                                                                            \
  X(int, cublasLtMatmulDescSetAttribute, void *, int, const void *, size_t)                                            \
  X(int, cublasLtMatrixLayoutCreate, void **, int, uint64_t, uint64_t, int64_t)                                        \
  X(int, cublasLtMatrixLayoutDestroy, void *)                                                                          \
  X(int, cublasLtMatrixLayoutSetAttribute, void *, int, const void *, size_t)                                          \
  X(int, cublasLtMatmulPreferenceCreate, void **)                                                                      \
  X(int, cublasLtMatmulPreferenceDestroy, void *)                                                                      \
  X(int, cublasLtMatmulPreferenceSetAttribute, void *, int, const void *, size_t)                                      \
  X(int, cublasLtMatmulAlgoGetHeuristic, void *, void *, void *, void *, void *, void *, void *, int,                  \
    tn_cublas_choice *, int *)                                                                                         \
  X(int, cublasLtMatmul, void *, void *, const void *, const void *, void *, const void *, void *, const void *,       \
    const void *, void *, void *, void *, const void *, void *, size_t, void *)

#endif
