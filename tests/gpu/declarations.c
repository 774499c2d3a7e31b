/* Compiles only if the drivers' constants, structs and function names, as the back ends declare them, agree with the
 * vendors' own headers. Define CHECK_CUDA or CHECK_OPENCL. */
#include <stddef.h>

#define SAME_VALUE(name, value) _Static_assert((long long)name == (value), #name);
#define IS_DECLARED(result, name, ...) _Static_assert(sizeof &name, #name);
#define SAME_PLACE(ours, our_field, theirs, their_field)                                                               \
  _Static_assert(sizeof(ours) == sizeof(theirs) && offsetof(ours, our_field) == offsetof(theirs, their_field),         \
                 #our_field);

#ifdef CHECK_CUDA
#include "backend/cuda/api.h"

#include <cublasLt.h>
#include <cuda.h>
#include <nvrtc.h>

TN_CUDA_CONSTANTS(SAME_VALUE)
TN_NVRTC_FUNCTIONS(IS_DECLARED)
TN_CUBLAS_FUNCTIONS(IS_DECLARED)
SAME_PLACE(tn_cuda_kernel_call, block, CUDA_KERNEL_NODE_PARAMS_v2, blockDimX)
SAME_PLACE(tn_cuda_kernel_call, shared_bytes, CUDA_KERNEL_NODE_PARAMS_v2, sharedMemBytes)
SAME_PLACE(tn_cuda_kernel_call, parameters, CUDA_KERNEL_NODE_PARAMS_v2, kernelParams)
SAME_PLACE(tn_cuda_launch, stream, CUlaunchConfig, hStream)
SAME_PLACE(tn_cuda_launch, n_attributes, CUlaunchConfig, numAttrs)
SAME_PLACE(tn_cuda_launch_attribute, value, CUlaunchAttribute, value)
SAME_PLACE(tn_cuda_tensor_map, opaque, CUtensorMap, opaque)
SAME_PLACE(tn_cublas_choice, workspace_bytes, cublasLtMatmulHeuristicResult_t, workspaceSize)
SAME_PLACE(tn_cublas_choice, state, cublasLtMatmulHeuristicResult_t, state)
#endif

#ifdef CHECK_OPENCL
#include "backend/opencl/api.h"

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>

TN_OPENCL_CONSTANTS(SAME_VALUE)
TN_OPENCL_FUNCTIONS(IS_DECLARED)
#endif
