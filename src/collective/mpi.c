/* Joining a job, and exchanges over MPI.
 *
 * MPI itself hangs, or mixes up data, when ranks disagree. So each exchange starts by comparing a digest of what it is,
 * and a process that exits takes part in one last comparison. */
#include "collective/exchange.h"

#include "base/containers.h"
#include "collective/mpi_library.h"
#include "ir/index.h"
#include "tinsmith/distributed.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum {
  NAP_NANOSECONDS = 100000,
  PARCEL_BYTES = 256 << 10,
  SMALL_ARRAY_BYTES = PARCEL_BYTES / 4,
  PIECE_BYTES = 1 << 30
};

static tn_mpi mpi;

static struct {
  pthread_mutex_t lock; /* for joining */
  void *group;          /* our own copy of the world, so that the program's other messages never meet ours */
  atomic_int rank, size;
  pid_t process;
  bool started_mpi, allows_threads, lost_a_rank;
} job = {PTHREAD_MUTEX_INITIALIZER, .size = 1};

int tin_world_rank(void) { return job.rank; }

int tin_world_size(void) { return job.size; }

const char *tn_exchange_name(tn_exchange_kind kind) {
  static const char *const names[TN_N_EXCHANGES] = {"exit", "all_reduce", "all_gather", "reduce_scatter", "broadcast"};
  return names[kind];
}

static tin_status check(int code, const char *action) {
  if (code == 0) return TIN_OK;
  char text[TN_MPI_MAX_ERROR_STRING] = "";
  int length;
  mpi.MPI_Error_string(code, text, &length);
  return tin_fail(TIN_ERR_DEVICE, "%s: MPI failed: %s", action, text);
}

static int64_t digest_of(const tn_exchange *exchange) {
  tn_digest digest = {0};
  tn_digest_int(&digest, (uint64_t)exchange->kind << 32 | (uint64_t)exchange->root);
  tn_digest_int(&digest, (uint64_t)exchange->request);
  tn_digest_int(&digest, (uint64_t)exchange->serial << 1 | (exchange->gpu != NULL));
  for (const tin_host_array *input = exchange->inputs; input != exchange->inputs + exchange->count; input++) {
    tn_digest_int(&digest, input->dtype);
    tn_digest_bytes(&digest, input->shape, (size_t)input->rank * sizeof *input->shape);
  }
  return (int64_t)(digest.word[0] >> 1);
}

/* MPI spins while it waits for the slowest rank, which in the background would take a core from the kernels. */
static int find_maxima(const int64_t *own, int64_t *most, int count) {
  void *request = NULL;
  int64_t status[TN_MPI_STATUS_WORDS];
  int done = false, code = mpi.MPI_Iallreduce(own, most, count, mpi.handles[TN_MPI_INT64_T], mpi.handles[TN_MPI_MAX],
                                              job.group, &request);
  while (code == 0 && (code = mpi.MPI_Test(&request, &done, status)) == 0 && !done)
    if (!tn_exchange_outlasts_update()) nanosleep(&(struct timespec){.tv_nsec = NAP_NANOSECONDS}, NULL);
  return code;
}

/* Numbers are all equal if their maximum is also their minimum. */
static tin_status agree(const tn_exchange *exchange) {
  const char *name = tn_exchange_name(exchange->kind);
  int64_t digest = digest_of(exchange), own[] = {digest, -digest, exchange->kind == TN_EXCHANGE_LEAVE}, most[3];
  if (!job.lost_a_rank) {
    TN_TRY(check(find_maxima(own, most, TN_COUNT(own)), name));
    job.lost_a_rank = most[2];
  }
  if (job.lost_a_rank) return tin_fail(TIN_ERR_STATE, "%s: another rank has exited", name);
  if (most[0] == -most[1]) return TIN_OK;
  const tin_host_array *first = exchange->inputs;
  if (exchange->serial == TN_INSERTED_BY_SHARDING)
    return tin_fail(TIN_ERR_STATE,
                    "%s: the ranks disagree. Rank %d is computing a tensor that lies on all ranks, and sends %s of "
                    "shape %s; all ranks must compute and read such tensors together",
                    name, job.rank, tin_dtype_name(first->dtype), tn_shape_text(first->shape, first->rank).text);
  return tin_fail(
      TIN_ERR_STATE,
      "%s: the ranks disagree. Rank %d is at its collective number %lld, and sends %s of shape %s; all ranks "
      "must build and compute the same ones, with the same shapes, dtypes and options",
      name, job.rank, (long long)exchange->serial, tin_dtype_name(first->dtype),
      tn_shape_text(first->shape, first->rank).text);
}

tn_wire_format tn_exchange_format(const tn_exchange *exchange, int position) {
  bool sums = exchange->kind == TN_EXCHANGE_ALL_REDUCE || exchange->kind == TN_EXCHANGE_REDUCE_SCATTER;
  const tin_host_array *share = sums ? &exchange->outputs[position] : &exchange->inputs[position];
  int64_t count = 1;
  for (int i = 0; i < share->rank; i++) count *= share->shape[i];
  if (!sums) return (tn_wire_format){TN_WIRE_BYTE, count * tin_dtype_size(share->dtype)};
  if (share->dtype == TIN_INT64) return (tn_wire_format){TN_WIRE_INT64, count};
  return (tn_wire_format){share->dtype == TIN_FLOAT32 ? TN_WIRE_FLOAT32 : TN_WIRE_FLOAT64, count};
}

tin_status tn_mpi_tell_all(const void *own, void *all, int bytes) {
  if (job.group)
    return check(
        mpi.MPI_Allgather(own, bytes, mpi.handles[TN_MPI_BYTE], all, bytes, mpi.handles[TN_MPI_BYTE], job.group),
        "all_gather");
  memcpy(all, own, (size_t)bytes);
  return TIN_OK;
}

/* One rank's share of an array. */
typedef struct share {
  const char *in;
  char *out;
  void *type;
  int64_t count;
} share;

static int move_whole(const tn_exchange *exchange, share s) {
  int count = (int)s.count;
  switch (exchange->kind) {
  case TN_EXCHANGE_ALL_REDUCE: return mpi.MPI_Allreduce(s.in, s.out, count, s.type, mpi.handles[TN_MPI_SUM], job.group);
  case TN_EXCHANGE_REDUCE_SCATTER:
    return mpi.MPI_Reduce_scatter_block(s.in, s.out, count, s.type, mpi.handles[TN_MPI_SUM], job.group);
  case TN_EXCHANGE_ALL_GATHER: return mpi.MPI_Allgather(s.in, count, s.type, s.out, count, s.type, job.group);
  default:
    if (job.rank == exchange->root) memcpy(s.out, s.in, (size_t)count);
    return mpi.MPI_Bcast(s.out, count, s.type, exchange->root, job.group);
  }
}

/* A piece of each rank's share. The pieces of a gather or a scatter lie `stride` bytes apart, so each goes alone. */
static int move_piece(const tn_exchange *exchange, share piece, int64_t stride) {
  bool gathers = exchange->kind == TN_EXCHANGE_ALL_GATHER;
  if (!gathers && exchange->kind != TN_EXCHANGE_REDUCE_SCATTER) return move_whole(exchange, piece);
  int code = 0, count = (int)piece.count;
  if (gathers) memcpy(piece.out + job.rank * stride, piece.in, (size_t)count);
  for (int rank = 0; rank < job.size && code == 0; rank++)
    code = gathers ? mpi.MPI_Bcast(piece.out + rank * stride, count, piece.type, rank, job.group)
                   : mpi.MPI_Reduce(piece.in + rank * stride, piece.out, count, piece.type, mpi.handles[TN_MPI_SUM],
                                    rank, job.group);
  return code;
}

/* MPI counts in ints, so a large array goes in pieces. */
static tin_status move_array(const tn_exchange *exchange, int position) {
  const char *name = tn_exchange_name(exchange->kind);
  tn_wire_format wire = tn_exchange_format(exchange, position);
  int64_t size = wire.type == TN_WIRE_BYTE ? 1 : wire.type == TN_WIRE_FLOAT32 ? 4 : 8, most = PIECE_BYTES / size;
  const char *in = exchange->inputs[position].data;
  char *out = exchange->outputs[position].data;
  void *type = mpi.handles[TN_MPI_BYTE + wire.type];
  if (wire.count > 0 && wire.count <= most / job.size)
    return check(move_whole(exchange, (share){in, out, type, wire.count}), name);
  for (int64_t done = 0; done < wire.count; done += most) {
    share piece = {in + done * size, out + done * size, type, TN_MIN(most, wire.count - done)};
    TN_TRY(check(move_piece(exchange, piece, wire.count * size), name));
  }
  return TIN_OK;
}

/* The bytes of an array that is summed as part of a parcel, which saves a round trip for each bias; else 0. */
static size_t bytes_in_parcel(const tn_exchange *exchange, int position) {
  if (exchange->kind != TN_EXCHANGE_ALL_REDUCE || exchange->count == 1) return 0;
  tn_wire_format wire = tn_exchange_format(exchange, position);
  size_t bytes = (size_t)wire.count * sizeof(float);
  return wire.type == TN_WIRE_FLOAT32 && bytes <= SMALL_ARRAY_BYTES ? bytes : 0;
}

/* Sums as many of the small arrays from `*next` on as fit in a parcel, and moves `*next` past them. */
static tin_status sum_parcel(const tn_exchange *exchange, int *next) {
  static _Alignas(64) char sent[PARCEL_BYTES], summed[PARCEL_BYTES];
  int first = *next;
  size_t filled = 0, bytes;
  for (; *next < exchange->count && filled + (bytes = bytes_in_parcel(exchange, *next)) <= PARCEL_BYTES; ++*next) {
    memcpy(sent + filled, exchange->inputs[*next].data, bytes);
    filled += bytes;
  }
  if (filled == 0) return TIN_OK;
  int count = (int)(filled / sizeof(float));
  TN_TRY(check(mpi.MPI_Allreduce(sent, summed, count, mpi.handles[TN_MPI_FLOAT], mpi.handles[TN_MPI_SUM], job.group),
               "all_reduce"));
  const char *from = summed;
  for (int i = first; i < *next; i++, from += bytes)
    memcpy(exchange->outputs[i].data, from, bytes = bytes_in_parcel(exchange, i));
  return TIN_OK;
}

tin_status tn_mpi_exchange(const tn_exchange *exchange) {
  if (job.group) TN_TRY(agree(exchange));
  if (exchange->gpu) return tn_nccl_transfer(exchange);
  for (int i = 0; i < exchange->count; i++)
    if (!bytes_in_parcel(exchange, i)) TN_TRY(move_array(exchange, i));
  for (int next = 0; next < exchange->count;) TN_TRY(sum_parcel(exchange, &next));
  return TIN_OK;
}

tin_status tn_mpi_check_process(tn_exchange_kind kind) {
  if (!job.group || getpid() == job.process) return TIN_OK;
  return tin_fail(TIN_ERR_STATE, "%s: a forked child is no rank", tn_exchange_name(kind));
}

bool tn_mpi_allows_threads(void) { return job.allows_threads; }

static void leave_job(void) {
  int finished = true;
  if (getpid() == job.process) mpi.MPI_Finalized(&finished);
  if (finished) return;
  tn_exchange_run(&(tn_exchange){TN_EXCHANGE_LEAVE});
  if (job.started_mpi) mpi.MPI_Finalize();
}

/* A library that does not speak its launcher's protocol makes each rank a job of its own, and reports no error. */
static tin_status check_single_rank(void) {
  const char *size = getenv(getenv("PMIX_RANK") ? "OMPI_COMM_WORLD_SIZE" : "PMI_SIZE");
  if (!size || strcmp(size, "1") == 0) return TIN_OK;
  return tin_fail(
      TIN_ERR_UNSUPPORTED,
      "distributed_init: %s ranks were started, but the MPI library sees one; use the mpirun that came with it", size);
}

static tin_status join_job(void) {
  const char *action = "distributed_init";
  int started, provided, rank, size;
  void *group = NULL;
  TN_TRY(tn_mpi_load(&mpi));
  TN_TRY(check(mpi.MPI_Initialized(&started), action));
  if (!started) TN_TRY(check(mpi.MPI_Init_thread(NULL, NULL, TN_MPI_THREAD_SERIALIZED, &provided), action));
  job.started_mpi |= !started;
  TN_TRY(check(mpi.MPI_Query_thread(&provided), action));
  job.allows_threads = provided >= TN_MPI_THREAD_SERIALIZED;
  TN_TRY(check(mpi.MPI_Comm_dup(mpi.handles[TN_MPI_COMM_WORLD], &group), action));
  TN_TRY(check(mpi.MPI_Comm_set_errhandler(group, mpi.handles[TN_MPI_ERRORS_RETURN]), action));
  TN_TRY(check(mpi.MPI_Comm_rank(group, &rank), action));
  TN_TRY(check(mpi.MPI_Comm_size(group, &size), action));
  if (size == 1) TN_TRY(check_single_rank());
  job.group = group;
  job.process = getpid();
  job.rank = rank;
  job.size = size;
  atexit(leave_job);
  return TIN_OK;
}

tin_status tin_distributed_init(void) {
  if (!tn_mpi_was_launched()) return tn_mpi_check_alone();
  pthread_mutex_lock(&job.lock);
  tin_status status = job.group ? TIN_OK : join_job();
  pthread_mutex_unlock(&job.lock);
  return status;
}
