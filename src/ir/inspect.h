/* Looking at a whole graph: checking it, showing a formula, and naming it by its structure. */
#ifndef TN_INSPECT_H
#define TN_INSPECT_H

#include "ir/index.h"

/* Checks a tensor graph against the table in node.h, without entering call bodies. The message names `stage` and the
 * node. */
tin_status tn_verify(const char *stage, tn_node *const *roots, int n_roots);

/* A scalar expression as a formula, "a0 * 8 + a1 % 4", cut short where it does not fit. */
tn_label tn_formula_text(const tn_node *node);

/* Adds the graph to `digest`: ops, dtypes, args, placements, the names of variables and calls, and which nodes are
 * shared. Which memory a BUFFER stands for, and the serials of EMPTY and DETACH, do not count. */
bool tn_graph_digest(tn_digest *digest, tn_node *const *roots, int n_roots);

#endif
