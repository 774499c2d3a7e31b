/* A libcuda.so.1 that accepts everything and runs nothing, so that a machine with NVRTC and no GPU can still generate,
 * compile and record CUDA kernels. Build it with -DARCHITECTURE=90 or the like. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define ACCEPT(name)                                                                                                   \
  int name(void) { return 0; }
#define GIVE_HANDLE(name)                                                                                              \
  int name(void **handle) {                                                                                            \
    *handle = &handles;                                                                                                \
    return 0;                                                                                                          \
  }

static void *handles;
_Atomic int idle_launches; /* for a test to look at */

/* clang-format off */
ACCEPT(cuInit) ACCEPT(cuGetErrorString) ACCEPT(cuDeviceGet) ACCEPT(cuDevicePrimaryCtxRelease_v2)
ACCEPT(cuCtxPushCurrent_v2) ACCEPT(cuCtxPopCurrent_v2) ACCEPT(cuStreamDestroy_v2) ACCEPT(cuStreamSynchronize)
ACCEPT(cuStreamWaitEvent) ACCEPT(cuEventDestroy_v2) ACCEPT(cuEventRecord) ACCEPT(cuEventElapsedTime)
ACCEPT(cuMemFree_v2) ACCEPT(cuMemGetInfo_v2) ACCEPT(cuPointerGetAttributes) ACCEPT(cuMemcpyHtoDAsync_v2)
ACCEPT(cuMemcpyPeerAsync) ACCEPT(cuModuleUnload) ACCEPT(cuStreamBeginCapture_v2)
ACCEPT(cuStreamEndCapture) ACCEPT(cuGraphExecKernelNodeSetParams_v2) ACCEPT(cuGraphLaunch) ACCEPT(cuGraphExecDestroy)
ACCEPT(cuGraphDestroy) ACCEPT(cuDeviceGetUuid_v2) ACCEPT(cuStreamUpdateCaptureDependencies) ACCEPT(cuCtxSynchronize)
ACCEPT(cuStreamQuery)
ACCEPT(cuTensorMapEncodeTiled)
GIVE_HANDLE(cuDevicePrimaryCtxRetain) GIVE_HANDLE(cuStreamCreate) GIVE_HANDLE(cuEventCreate)
GIVE_HANDLE(cuModuleLoadData) GIVE_HANDLE(cuModuleGetFunction) GIVE_HANDLE(cuGraphInstantiateWithFlags)
    /* clang-format on */

    static int shared_bytes(void) {
  return 1024 * (ARCHITECTURE < 80                          ? 64
                 : ARCHITECTURE % 10 || ARCHITECTURE == 120 ? 99
                 : ARCHITECTURE == 80                       ? 163
                                                            : 227);
}

int cuLaunchKernelEx(void) {
  idle_launches++;
  return 0;
}

int cuDriverGetVersion(int *version) {
  *version = 13000;
  return 0;
}

int cuDeviceGetCount(int *count) {
  *count = 1;
  return 0;
}

int cuDeviceGetName(char *name, int size) { return snprintf(name, (size_t)size, "Idle") < 0; }

int cuDeviceGetAttribute(int *value, int attribute) {
  enum { MULTIPROCESSORS = 16, MAJOR = 75, MINOR = 76, SHARED_BYTES = 97 };
  const int values[] = {[MULTIPROCESSORS] = 132,
                        [MAJOR] = ARCHITECTURE / 10,
                        [MINOR] = ARCHITECTURE % 10,
                        [SHARED_BYTES] = shared_bytes()};
  *value = attribute <= SHARED_BYTES ? values[attribute] : 0;
  return 0;
}

int cuFuncSetAttribute(void *function, int attribute, int bytes) {
  (void)function, (void)attribute;
  return bytes > shared_bytes();
}

int cuMemAlloc_v2(uint64_t *address, size_t bytes) {
  enum { OUT_OF_MEMORY = 2 };
  static uint64_t next = 1 << 20;
  *address = next;
  next += (bytes + 511) / 512 * 512;
  return bytes > UINT64_C(80) << 30 ? OUT_OF_MEMORY : 0;
}

int cuMemHostAlloc(void **address, size_t bytes) { return !(*address = malloc(bytes)); }

int cuMemHostGetDevicePointer_v2(uint64_t *on_device, void *address) {
  *on_device = (uintptr_t)address;
  return 0;
}

int cuMemcpyDtoHAsync_v2(void *to, uint64_t from, size_t bytes) {
  (void)from;
  memset(to, 0, bytes);
  return 0;
}

int cuStreamGetCaptureInfo_v2(void *stream, int *state, uint64_t *id, void **graph, void ***nodes, size_t *count) {
  (void)stream, (void)id, (void)graph;
  *state = 0;
  if (!nodes) return 0;
  *nodes = &handles;
  *count = 1;
  return 0;
}
