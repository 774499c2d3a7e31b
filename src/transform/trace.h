/* One walk over everything that some tensors still need, which builds no node. It gives the structural key that finds
 * a cached plan, and the memory and the numbers to run that plan with. */
#ifndef TN_TRACE_H
#define TN_TRACE_H

#include "tensor/order.h"
#include "tensor/pending.h"

/* Starts as {0}. Each list is in the order of the walk. */
typedef struct tn_trace {
  tn_order order;
  tn_digest structure; /* of all but which memory is read and the values of variables and constants */
  tn_nodes leaves;     /* the BUFFER nodes of computed versions */
  tn_nodes pending;    /* and of pending ones */
  tn_nodes variables;
  tn_nodes constants; /* see tn_is_number */
  tn_node *obstacle;  /* the first, or NULL: see tn_is_obstacle */
  bool widens;        /* a weak expression is used in 64 bits */
} tn_trace;

bool tn_trace_add(tn_trace *trace, tn_node *root);
/* Adds the values of the constants to the structure. */
tn_digest tn_trace_key(const tn_trace *trace);
/* Empties the trace and keeps its memory. */
void tn_trace_clear(tn_trace *trace);
void tn_trace_free(tn_trace *trace);

#endif
