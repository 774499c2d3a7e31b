/* Exchanges of arrays between the job's processes: of host memory on MPI, and of a GPU's on NCCL. */
#ifndef TN_COLLECTIVE_EXCHANGE_H
#define TN_COLLECTIVE_EXCHANGE_H

#include "tinsmith/custom.h"

typedef enum tn_exchange_kind {
  TN_EXCHANGE_LEAVE, /* what a process says as it exits */
  TN_EXCHANGE_ALL_REDUCE,
  TN_EXCHANGE_ALL_GATHER,     /* the output has one more axis in front, for the ranks */
  TN_EXCHANGE_REDUCE_SCATTER, /* the input has */
  TN_EXCHANGE_BROADCAST,
  TN_N_EXCHANGES
} tn_exchange_kind;

enum { TN_INSERTED_BY_SHARDING = -1 };

typedef struct tn_exchange {
  tn_exchange_kind kind;
  int64_t serial; /* how many collectives this rank built before this one, or TN_INSERTED_BY_SHARDING */
  int root;
  int request; /* stands for what the caller asked that the arrays do not show: narrow dtypes, an axis, a mean */
  int count;
  const tin_host_array *inputs, *outputs; /* those of a sum are float32, float64 or int64 */
  void *gpu;                              /* the CUDA device whose memory the arrays are, or NULL for the host's */
} tn_exchange;

/* A sum sends numbers, and anything else bytes. The count is that of one rank's share. */
typedef struct tn_wire_format {
  enum { TN_WIRE_BYTE, TN_WIRE_INT64, TN_WIRE_FLOAT32, TN_WIRE_FLOAT64 } type;
  int64_t count;
} tn_wire_format;
tn_wire_format tn_exchange_format(const tn_exchange *exchange, int position);

const char *tn_exchange_name(tn_exchange_kind kind);

/* courier.c. None of these needs the library's lock. */

tin_status tn_exchange_run(const tn_exchange *exchange);
/* The same in the background. The arrays' memory is in use until tn_exchange_finish, which takes the same exchange and
 * gives its status. That does nothing if it was not started. */
tin_status tn_exchange_start(const tn_exchange *exchange);
tin_status tn_exchange_finish(const tn_exchange *exchange);
/* Whether a thread has nothing to do until an exchange ends. */
bool tn_exchange_outlasts_update(void);

/* mpi.c and nccl.c. */

/* Checks that all ranks ask for the same, then does it. For one thread at a time. */
tin_status tn_mpi_exchange(const tn_exchange *exchange);
/* Fails in a forked child. */
tin_status tn_mpi_check_process(tn_exchange_kind kind);
/* Whether a thread of our own may call MPI. */
bool tn_mpi_allows_threads(void);
/* Call this under the library's lock, before building an exchange with a `gpu`. */
tin_status tn_nccl_load(void);
/* For tn_mpi_exchange, once the ranks agree. */
tin_status tn_nccl_transfer(const tn_exchange *exchange);
/* For that in turn: fills `all` with each rank's `own` bytes. */
tin_status tn_mpi_tell_all(const void *own, void *all, int bytes);

#endif
