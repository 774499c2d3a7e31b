/* What executables need to know of other people's streams, and to do on them, besides launching. */
#include "backend/cuda/cuda.h"
#include "backend/cuda/nvrtc.h"

tin_status tn_cuda_is_capturing(void *device, void *stream, bool *is_capturing) {
  int state = 0;
  tn_cuda_enter(device);
  int result = tn_cuda.cuStreamGetCaptureInfo_v2(stream, &state, NULL, NULL, NULL, NULL);
  *is_capturing = state != 0;
  return tn_cuda_leave(device, tn_cuda_check(result, "use a stream"));
}

tin_status tn_cuda_is_idle(void *device, void *stream, bool *is_idle) {
  tn_cuda_enter(device);
  int result = tn_cuda.cuStreamQuery(stream);
  *is_idle = result == 0;
  return tn_cuda_leave(device, result == TN_CUDA_ERROR_NOT_READY ? TIN_OK : tn_cuda_check(result, "run a kernel"));
}

static const char assertion_source[] =
    "extern \"C\" __global__ void tinsmith_check(const long long *record) {\n"
    "  if (!record[0]) return;\n"
    "  printf(\"Tinsmith: bad data in a captured graph (value %lld, bound %lld). \"\n"
    "         \"The same call outside a graph names the op.\\n\", record[1], record[2]);\n"
    "  assert(!\"bad data, such as an index out of range\");\n"
    "}\n";

static tin_status load_assertion(tn_cuda_device *device) {
  tn_cuda_source source = {"tinsmith_check", assertion_source};
  void *image = NULL, *module;
  tin_status status = tn_nvrtc_compile(device->gpu.architecture, source, &image);
  if (status == TIN_OK) status = tn_cuda_check(tn_cuda.cuModuleLoadData(&module, image), "load a kernel");
  tn_free(image);
  TN_TRY(status);
  return tn_cuda_check(tn_cuda.cuModuleGetFunction(&device->assertion, module, source.name), "load a kernel");
}

tin_status tn_cuda_assert_clear(void *handle, void *stream, tin_memory record) {
  tn_cuda_device *device = handle;
  tn_cuda_address address = tn_cuda_address_of(record);
  tn_cuda_enter(device);
  tin_status status = device->assertion ? TIN_OK : load_assertion(device);
  if (status == TIN_OK) {
    tn_cuda_launch one_thread = {{1, 1, 1}, {1, 1, 1}, .stream = stream};
    int result = tn_cuda.cuLaunchKernelEx(&one_thread, device->assertion, (void *[]){&address}, NULL);
    status = tn_cuda_check(result, "launch a kernel");
  }
  return tn_cuda_leave(device, status);
}
