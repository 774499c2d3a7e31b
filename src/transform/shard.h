/* From a graph whose values lie on several devices to one that the scheduler takes. */
#ifndef TN_SHARD_H
#define TN_SHARD_H

#include "schedule/schedule.h"

/* Rewrites `graph` so that each node is on one device, with COPY nodes between them. Its new lists are in `arena`.
 *
 * A PARAM or a result on n devices has n slots in a row, starting at the one it names, in the order of its devices.
 * A named call with an argument on several devices must be split along one of its separable axes. */
bool tn_shard_graph(tn_graph *graph, tn_arena *arena);

#endif
