/* From CHECK nodes to ordinary kernels that write a fault record. */
#ifndef TN_CHECKS_H
#define TN_CHECKS_H

#include "ir/registry.h"
#include "schedule/schedule.h"

/* Takes the CHECKs out of a graph that tn_lower has made, and fills in its outputs and its fault record. The graph's
 * new lists lie in `arena`. */
bool tn_lower_checks(tn_graph *graph, tn_arena *arena);
/* The same for the body of a precompiled function, which hands its verdict to its caller. Sets `words`, all on `home`,
 * to the values of a fault record whose `value` is TN_NO_EVIDENCE if all is well; or to NULL if it has no checks. */
bool tn_lower_body_checks(tn_node **effects, int n_effects, const tn_placement *home, tn_node *words[TN_FAULT_WORDS]);

#endif
