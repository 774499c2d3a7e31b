/* Exchanges in a graph. Each is a call of a host function, whose arguments are the inputs, as many outputs, a serial,
 * a root and a request (see tn_exchange). */
#ifndef TN_COLLECTIVE_GRAPH_H
#define TN_COLLECTIVE_GRAPH_H

#include "collective/exchange.h"
#include "schedule/schedule.h"
#include "transform/callee.h"

enum { TN_EXCHANGE_INTEGERS = 3 };

/* Whether an exchange of tensors on `placement` goes through NCCL. */
bool tn_uses_nccl(const tn_placement *placement);
/* What MPI adds up in place of `dtype`. Integers wrap, so the low bits of a wider sum are right. */
tin_dtype tn_summable_dtype(tin_dtype dtype);
/* The sealed callee that exchanges `count` arrays, a temporary of the pool. Its body is an empty SINK. */
tn_callee *tn_exchange_callee(tn_exchange_kind kind, const tn_placement *placement, int count, tn_call_timing timing);
/* Whether a bucket that holds `bytes` is to be sent. */
static inline bool tn_is_full_bucket(size_t bytes) { return (int64_t)(bytes >> 10) >= tn_option(TN_OPTION_BUCKET_KB); }

/* For sharding: an all-reduce, an all-gather or a broadcast from rank 0 of `x`, which is on one device. */
tn_node *tn_exchanged(tn_exchange_kind kind, tn_node *x);
/* Joins such exchanges into buckets, and has every exchange of host memory go on in the background. `graph` is as the
 * scheduler takes it, and its new lists are in `arena`. */
bool tn_arrange_exchanges(tn_graph *graph, tn_arena *arena);

#endif
