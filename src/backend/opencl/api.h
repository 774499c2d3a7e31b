/* The part of OpenCL 1.2 that the back end calls. Every handle is a pointer. */
#ifndef TN_OPENCL_API_H
#define TN_OPENCL_API_H

#include "backend/drivers.h"

#define TN_OPENCL_CONSTANTS(X)                                                                                         \
  X(CL_DEVICE_TYPE_GPU, 4)                                                                                             \
  X(CL_DEVICE_TYPE_ALL, 0xFFFFFFFF)                                                                                    \
  X(CL_DEVICE_TYPE, 0x1000)                                                                                            \
  X(CL_DEVICE_MAX_COMPUTE_UNITS, 0x1002)                                                                               \
  X(CL_DEVICE_MAX_WORK_GROUP_SIZE, 0x1004)                                                                             \
  X(CL_DEVICE_MAX_PARAMETER_SIZE, 0x1017)                                                                              \
  X(CL_DEVICE_SINGLE_FP_CONFIG, 0x101B)                                                                                \
  X(CL_DEVICE_LOCAL_MEM_SIZE, 0x1023)                                                                                  \
  X(CL_DEVICE_NAME, 0x102B)                                                                                            \
  X(CL_DEVICE_DOUBLE_FP_CONFIG, 0x1032)                                                                                \
  X(CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT, 128)                                                                          \
  X(CL_MEM_READ_WRITE, 1)                                                                                              \
  X(CL_MIGRATE_MEM_OBJECT_CONTENT_UNDEFINED, 2)                                                                        \
  X(CL_PROGRAM_BUILD_LOG, 0x1183)                                                                                      \
  X(CL_KERNEL_NUM_ARGS, 0x1191)                                                                                        \
  X(CL_MEM_OBJECT_ALLOCATION_FAILURE, -4)                                                                              \
  X(CL_OUT_OF_HOST_MEMORY, -6)                                                                                         \
  X(CL_INVALID_BUFFER_SIZE, -61)

#define TN_OPENCL_CONSTANT(name, value) static const int64_t TN_##name = (value);
TN_OPENCL_CONSTANTS(TN_OPENCL_CONSTANT)

/* The last three parameters of a command: the events that it waits for, and its own. */
#define TN_EVENTS uint32_t, void *const *, void **

#define TN_OPENCL_FUNCTIONS(X)                                                                                         \
  X(int, clGetPlatformIDs, uint32_t, void **, uint32_t *)                                                              \
  X(int, clGetDeviceIDs, void *, uint64_t, uint32_t, void **, uint32_t *)                                              \
  X(int, clGetDeviceInfo, void *, uint32_t, size_t, void *, size_t *)                                                  \
  X(void *, clCreateContext, const intptr_t *, uint32_t, void *const *, void *, void *, int *)                         \
  X(int, clReleaseContext, void *)                                                                                     \
  X(void *, clCreateCommandQueue, void *, void *, uint64_t, int *)                                                     \
  X(void *, clCreateBuffer, void *, uint64_t, size_t, void *, int *)                                                   \
  X(int, clReleaseMemObject, void *)                                                                                   \
  X(int, clEnqueueMigrateMemObjects, void *, uint32_t, void *const *, uint64_t, TN_EVENTS)                             \
  X(int, clEnqueueWriteBuffer, void *, void *, uint32_t, size_t, size_t, const void *, TN_EVENTS)                      \
  X(int, clEnqueueReadBuffer, void *, void *, uint32_t, size_t, size_t, void *, TN_EVENTS)                             \
  X(int, clEnqueueCopyBuffer, void *, void *, void *, size_t, size_t, size_t, TN_EVENTS)                               \
  X(void *, clCreateProgramWithSource, void *, uint32_t, const char **, const size_t *, int *)                         \
  X(int, clBuildProgram, void *, uint32_t, void *const *, const char *, void *, void *)                                \
  X(int, clGetProgramBuildInfo, void *, void *, uint32_t, size_t, void *, size_t *)                                    \
  X(int, clReleaseProgram, void *)                                                                                     \
  X(void *, clCreateKernel, void *, const char *, int *)                                                               \
  X(int, clGetKernelInfo, void *, uint32_t, size_t, void *, size_t *)                                                  \
  X(int, clSetKernelArg, void *, uint32_t, size_t, const void *)                                                       \
  X(int, clReleaseKernel, void *)                                                                                      \
  X(int, clEnqueueNDRangeKernel, void *, void *, uint32_t, const size_t *, const size_t *, const size_t *, TN_EVENTS)  \
  X(int, clFlush, void *)                                                                                              \
  X(int, clFinish, void *)

#endif
