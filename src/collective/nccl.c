/* Exchanges between GPUs, on NCCL, loaded at run time. They join the device's stream, and the host does not wait. */
#include "collective/exchange.h"

#include "backend/builtin.h"
#include "backend/cuda/cuda.h"
#include "backend/cuda/libraries.h"
#include "tinsmith/distributed.h"

#include <string.h>

typedef struct nccl_id {
  char bytes[128];
} nccl_id;

#define NCCL_FUNCTIONS(X)                                                                                              \
  X(const char *, ncclGetErrorString, int result)                                                                      \
  X(int, ncclGetUniqueId, nccl_id *id)                                                                                 \
  X(int, ncclCommInitRank, void **group, int size, nccl_id id, int rank)                                               \
  X(int, ncclGroupStart, void)                                                                                         \
  X(int, ncclGroupEnd, void)                                                                                           \
  X(int, ncclAllReduce, const void *from, void *to, size_t count, int type, int op, void *group, void *stream)         \
  X(int, ncclReduceScatter, const void *from, void *to, size_t count, int type, int op, void *group, void *stream)     \
  X(int, ncclAllGather, const void *from, void *to, size_t count, int type, void *group, void *stream)                 \
  X(int, ncclBroadcast, const void *from, void *to, size_t count, int type, int root, void *group, void *stream)

enum { NCCL_SUM = 0 };
static const int nccl_types[] = {[TN_WIRE_BYTE] = 1, [TN_WIRE_INT64] = 4, [TN_WIRE_FLOAT32] = 7, [TN_WIRE_FLOAT64] = 8};

static struct { NCCL_FUNCTIONS(TN_FUNCTION_FIELD) } nccl;

/* A rank has one GPU. Exchanges run one at a time, which guards these. */
static void *group;
static const tn_cuda_device *group_device;
static bool ranks_share_a_gpu; /* which NCCL refuses */

tin_status tn_nccl_load(void) {
  static const char *const names[] = {NCCL_FUNCTIONS(TN_FUNCTION_NAME)};
  static bool loaded;
  if (loaded) return TIN_OK;
  void *library = tn_cuda_find_library("libnccl.so.2", NULL, NULL);
  if (!library)
    return tin_fail(TIN_ERR_UNSUPPORTED,
                    "collectives on CUDA need NCCL; install it, or set NCCL=0 to go through the host");
  const char *missing = tn_find_functions(library, names, TN_COUNT(names), &nccl);
  loaded = !missing;
  return missing ? tin_fail(TIN_ERR_UNSUPPORTED, "libnccl.so.2 lacks %s", missing) : TIN_OK;
}

static tin_status check(int result, const char *action) {
  return result == 0 ? TIN_OK
                     : tin_fail(TIN_ERR_DEVICE, "%s: NCCL failed: %s", action, nccl.ncclGetErrorString(result));
}

/* What each rank tells the others. Rank 0 gives the group's id, or its failure to make one, so none is left waiting. */
typedef struct greeting {
  char gpu[16];
  int result;
  nccl_id id;
} greeting;

static tin_status join_group(tn_cuda_device *device, const char *action) {
  greeting own = {0};
  TN_TRY(tn_cuda_check(tn_cuda.cuDeviceGetUuid_v2(own.gpu, device->id), action));
  if (tin_world_rank() == 0) own.result = nccl.ncclGetUniqueId(&own.id);
  greeting *all = TN_NEW(greeting, tin_world_size());
  tin_status status = all ? tn_mpi_tell_all(&own, all, sizeof own) : TIN_ERR_MEMORY;
  if (status == TIN_OK) status = check(all[0].result, action);
  for (int i = 0; i < tin_world_size() && status == TIN_OK; i++)
    for (int j = 0; j < i; j++) ranks_share_a_gpu |= memcmp(all[i].gpu, all[j].gpu, sizeof own.gpu) == 0;
  if (status == TIN_OK && !ranks_share_a_gpu) {
    tn_cuda_enter(device);
    int result = nccl.ncclCommInitRank(&group, tin_world_size(), all[0].id, tin_world_rank());
    status = tn_cuda_leave(device, check(result, action));
  }
  if (status == TIN_OK) group_device = device;
  tn_free(all);
  return status;
}

static int start_transfer(const tn_exchange *exchange, int position, void *stream) {
  const void *from = exchange->inputs[position].data;
  void *to = exchange->outputs[position].data;
  tn_wire_format wire = tn_exchange_format(exchange, position);
  size_t count = (size_t)wire.count;
  int type = nccl_types[wire.type];
  if (count == 0) return 0;
  switch (exchange->kind) {
  case TN_EXCHANGE_ALL_REDUCE: return nccl.ncclAllReduce(from, to, count, type, NCCL_SUM, group, stream);
  case TN_EXCHANGE_REDUCE_SCATTER: return nccl.ncclReduceScatter(from, to, count, type, NCCL_SUM, group, stream);
  case TN_EXCHANGE_ALL_GATHER: return nccl.ncclAllGather(from, to, count, type, group, stream);
  default: return nccl.ncclBroadcast(from, to, count, type, exchange->root, group, stream);
  }
}

static tin_status start_transfers(const tn_exchange *exchange, const tn_cuda_device *device, const char *action) {
  TN_TRY(check(nccl.ncclGroupStart(), action));
  int result = 0;
  for (int i = 0; i < exchange->count && result == 0; i++) result = start_transfer(exchange, i, device->stream.handle);
  int ended = nccl.ncclGroupEnd();
  return check(result ? result : ended, action);
}

static size_t bytes_of(const tin_host_array *array) {
  size_t bytes = (size_t)tin_dtype_size(array->dtype);
  for (int i = 0; i < array->rank; i++) bytes *= (size_t)array->shape[i];
  return bytes;
}

/* Exchanges copies of one of the arrays in host memory. */
static tin_status transfer_through_host(const tn_exchange *exchange, int position) {
  tin_host_array in = exchange->inputs[position], out = exchange->outputs[position];
  if (bytes_of(&in) == 0) return TIN_OK;
  tin_memory from = {in.data}, to = {out.data};
  in.data = tn_alloc_aligned(bytes_of(&in));
  out.data = tn_alloc_aligned(bytes_of(&out));
  tn_exchange staged = {exchange->kind, exchange->serial, exchange->root, exchange->request, 1, &in, &out};
  tin_status status =
      in.data && out.data ? tn_cuda_backend.download(exchange->gpu, in.data, from, bytes_of(&in)) : TIN_ERR_MEMORY;
  if (status == TIN_OK) status = tn_mpi_exchange(&staged);
  if (status == TIN_OK) status = tn_cuda_backend.upload(exchange->gpu, to, out.data, bytes_of(&out));
  tn_free(in.data);
  tn_free(out.data);
  return status;
}

tin_status tn_nccl_transfer(const tn_exchange *exchange) {
  const char *action = tn_exchange_name(exchange->kind);
  tn_cuda_device *device = exchange->gpu;
  if (!group_device) TN_TRY(join_group(device, action));
  if (group_device != device)
    return tin_fail(TIN_ERR_UNSUPPORTED, "%s: a rank's collectives must all be on one GPU", action);
  if (ranks_share_a_gpu) {
    for (int i = 0; i < exchange->count; i++) TN_TRY(transfer_through_host(exchange, i));
    return TIN_OK;
  }
  tn_cuda_enter(device);
  return tn_cuda_leave(device, start_transfers(exchange, device, action));
}
