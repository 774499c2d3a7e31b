/* The job's processes, and exchanges of host memory between them. */
#ifndef TN_COLLECTIVE_MPI_H
#define TN_COLLECTIVE_MPI_H

#include "tinsmith/custom.h"

typedef enum tn_exchange_kind {
  TN_EXCHANGE_LEAVE, /* what a process says as it exits */
  TN_EXCHANGE_ALL_REDUCE,
  TN_EXCHANGE_ALL_GATHER,     /* the output has one more axis in front, for the ranks */
  TN_EXCHANGE_REDUCE_SCATTER, /* the input has */
  TN_EXCHANGE_BROADCAST,
  TN_N_EXCHANGES
} tn_exchange_kind;

typedef struct tn_exchange {
  tn_exchange_kind kind;
  int64_t serial; /* how many collectives this rank built before this one */
  int root;
  int count;
  const tin_host_array *inputs, *outputs; /* those of a sum are float32, float64 or int64 */
} tn_exchange;

const char *tn_exchange_name(tn_exchange_kind kind);
/* Checks that all ranks ask for the same, then does it. */
tin_status tn_exchange_run(const tn_exchange *exchange);

#endif
