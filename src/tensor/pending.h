/* What it takes to compute the values of a tensor. */
#ifndef TN_PENDING_H
#define TN_PENDING_H

#include "tensor/storage.h"

/* The tn_edge_function of all that the values of a node need: into pending expressions, and not into numbers or the
 * bodies of calls. */
tn_node *tn_value_edge(void *unused, tn_node *node, int i);
/* Whether `node` cannot be computed: a lost version, a placeholder or an unbound variable. */
bool tn_is_obstacle(const tn_node *node);
/* Records why, and returns the status. */
tin_status tn_explain_obstacle(const char *op, const tn_node *obstacle);
/* Fails if the values of `node` need a lost version. */
tin_status tn_check_not_lost(const char *op, tn_node *node);
/* Whether `node` is more than elementwise work and movement, so that computing it twice is a loss. */
bool tn_is_costly(const tn_node *node);

/* Whether `node` is a number from the user's program: a constant version, or a cast of one. */
static inline bool tn_is_number(const tn_node *node) {
  const tn_version *version = tn_version_of(node->op == TIN_OP_CAST ? node->src[0] : node);
  return version && tn_is_constant(version);
}
tin_scalar tn_number_value(const tn_node *number);
static inline bool tn_is_bound(const tn_node *variable) { return variable->n_args > 2; }
static inline int64_t tn_bound_value(const tn_node *variable) { return variable->args[2]; }

#endif
