/* From CHECK nodes to ordinary kernels that write a fault record. */
#ifndef TN_CHECKS_H
#define TN_CHECKS_H

#include "schedule/schedule.h"

/* The evidence of a CHECK wherever its data is good. */
#define TN_NO_EVIDENCE INT64_MIN

/* Takes the CHECKs out of a graph that tn_lower has made, and fills in its outputs and its fault record. The graph's
 * new lists lie in `arena`. */
bool tn_lower_checks(tn_graph *graph, tn_arena *arena);

#endif
