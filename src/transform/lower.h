/* From a graph as the user built it to one that the scheduler takes. */
#ifndef TN_LOWER_H
#define TN_LOWER_H

#include "ir/node.h"

/* Rewrites the roots of a graph that has no BUFFER: inlines each call that is neither claimed by its device nor
 * precompiled, fuses spelled-out attention, drops the ops that only gradients need, and gives every weak value a width.
 */
bool tn_lower(tn_node **roots, int n_roots);
/* The last of those steps. */
bool tn_strengthen(tn_node **roots, int n_roots);

#endif
