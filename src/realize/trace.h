/* One walk over everything that some tensors still need, which builds no node. It gives the structural key that finds
 * a cached plan, and the memory and the numbers to run that plan with. */
#ifndef TN_TRACE_H
#define TN_TRACE_H

#include "tensor/order.h"
#include "tensor/storage.h"

/* Starts as {0}. Each list is in the order of the walk. */
typedef struct tn_trace {
  tn_order order;
  tn_digest structure; /* of all but which memory is read and the values of variables and constants */
  tn_nodes leaves;     /* the BUFFER nodes of computed versions */
  tn_nodes pending;    /* and of pending ones */
  tn_nodes variables;
  tn_nodes constants; /* see tn_is_number */
  tn_node *obstacle;  /* something that cannot be computed: a lost version, a PARAM or an unbound variable */
  bool widens;        /* a weak expression is used in 64 bits */
} tn_trace;

bool tn_trace_add(tn_trace *trace, tn_node *root);
/* Adds the values of the constants to the structure. */
tn_digest tn_trace_key(const tn_trace *trace);
/* Records why the obstacle is one, and returns the status. */
tin_status tn_trace_explain(const char *op, const tn_node *obstacle);
/* Empties the trace and keeps its memory. */
void tn_trace_clear(tn_trace *trace);
void tn_trace_free(tn_trace *trace);

/* The edges that a trace follows: into pending expressions, and not into numbers or the bodies of calls. */
tn_node *tn_value_edge(void *unused, tn_node *node, int i);
bool tn_is_obstacle(const tn_node *node);
/* Whether `node` is more than elementwise work and movement, so that computing it twice is a loss. */
bool tn_is_costly(const tn_node *node);

/* Whether `node` is a number from the user's program: a constant version, or a cast of one. */
static inline bool tn_is_number(const tn_node *node) {
  const tn_version *version = tn_version_of(node->op == TIN_OP_CAST ? node->src[0] : node);
  return version && version->constant;
}
tin_scalar tn_number_value(const tn_node *number);
static inline bool tn_is_bound(const tn_node *variable) { return variable->n_args > 2; }
static inline int64_t tn_bound_value(const tn_node *variable) { return variable->args[2]; }

#endif
