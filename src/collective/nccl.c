/* Exchanges between GPUs, on NCCL, loaded at run time. They join the device's stream, and the host does not wait. */
#include "collective/exchange.h"

#include "backend/cuda/cuda.h"
#include "tinsmith/distributed.h"

#include <dlfcn.h>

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

tin_status tn_nccl_load(void) {
  static const char *const names[] = {NCCL_FUNCTIONS(TN_FUNCTION_NAME)};
  static bool loaded;
  if (loaded) return TIN_OK;
  void *library = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
  if (!library)
    return tin_fail(TIN_ERR_UNSUPPORTED,
                    "collectives on CUDA need NCCL; install it, or set NCCL=0 to go through the host: %s", dlerror());
  const char *missing = tn_find_functions(library, names, TN_COUNT(names), &nccl);
  loaded = !missing;
  return missing ? tin_fail(TIN_ERR_UNSUPPORTED, "libnccl.so.2 lacks %s", missing) : TIN_OK;
}

static tin_status check(int result, const char *action) {
  return result == 0 ? TIN_OK
                     : tin_fail(TIN_ERR_DEVICE, "%s: NCCL failed: %s", action, nccl.ncclGetErrorString(result));
}

/* Rank 0 sends the others an id, or its failure to make one, so that none is left waiting. */
static tin_status join_group(const tn_cuda_device *device, const char *action) {
  struct {
    int result;
    nccl_id id;
  } invitation = {0};
  if (tin_world_rank() == 0) invitation.result = nccl.ncclGetUniqueId(&invitation.id);
  TN_TRY(tn_mpi_tell_all(&invitation, sizeof invitation));
  TN_TRY(check(invitation.result, action));
  TN_TRY(check(nccl.ncclCommInitRank(&group, tin_world_size(), invitation.id, tin_world_rank()), action));
  group_device = device;
  return TIN_OK;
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

static tin_status start_transfers(const tn_exchange *exchange, const tn_cuda_device *device) {
  const char *action = tn_exchange_name(exchange->kind);
  if (!group_device) TN_TRY(join_group(device, action));
  if (group_device != device)
    return tin_fail(TIN_ERR_UNSUPPORTED, "%s: a rank's collectives must all be on one GPU", action);
  TN_TRY(check(nccl.ncclGroupStart(), action));
  int result = 0;
  for (int i = 0; i < exchange->count && result == 0; i++) result = start_transfer(exchange, i, device->stream);
  int ended = nccl.ncclGroupEnd();
  return check(result ? result : ended, action);
}

tin_status tn_nccl_transfer(const tn_exchange *exchange) {
  tn_cuda_device *device = exchange->gpu;
  tn_cuda_enter(device);
  return tn_cuda_leave(device, start_transfers(exchange, device));
}
