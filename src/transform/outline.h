/* Taking a graph apart into its structure and its numbers. Two graphs with the same of both compute the same. */
#ifndef TN_OUTLINE_H
#define TN_OUTLINE_H

#include "schedule/schedule.h"
#include "tensor/build.h"
#include "transform/callee.h"
#include "transform/trace.h"

typedef TN_LIST(int64_t) tn_numbers;

/* Starts as {0}. Free its numbers with tn_free. */
typedef struct tn_outline {
  tn_digest structure; /* of all but the numbers. It covers which sizes are 1 */
  tn_numbers numbers;  /* the sizes, the offsets, and the bits of the constants */
  double work;         /* the elements of all that is no view */
  bool is_plain;       /* no size is 0 or symbolic and nothing is sharded, so it can be generalized */
} tn_outline;

/* Of a lowered graph, in the order that tn_order_graph gives. */
bool tn_outline_graph(const tn_graph *graph, tn_outline *outline);
/* Of pending tensors, in the order of their trace, with the body of each inlined call in that call's place. It builds
 * no node. `varies` is NULL, or says which of the trace's constants are arguments already. With a variable, or a call
 * other than a named one, it is not plain. */
bool tn_outline_trace(const tn_trace *trace, const bool *varies, const tn_nodes *results, const tn_nodes *effects,
                      tn_outline *outline);

/* Adds what the roots of `graph` reach, and lists those in the pool. */
tn_node **tn_order_graph(const tn_graph *graph, tn_order *order);
static inline int tn_count_roots(const tn_graph *graph) {
  return graph->n_results + graph->n_effects + graph->n_rounded;
}

/* Where the numbers of a node are: first its operands that are constants, then args, then sizes that follow. */

static inline bool tn_is_loop(const tn_node *node) {
  return node->op == TIN_OP_CALL && tn_callee_of(node)->runtime.repetition.repeats;
}

/* Any other constant is part of the structure. A weak one may be needed in two widths, and a SCALAR has one. */
static inline bool tn_may_vary(tin_dtype dtype) {
  return dtype != TIN_INDEX && !tn_is_complex(dtype) && !tn_is_weak(dtype);
}

/* A loop's are its trips. */
static inline bool tn_is_number_operand(const tn_node *user, int operand) {
  const tn_node *x = user->src[operand];
  if (x->op != TIN_OP_CONST) return false;
  return tn_is_loop(user) ? x->dtype == TIN_INDEX : tn_may_vary(x->dtype) && user->op != TIN_OP_CALL;
}

static inline bool tn_is_number_arg(const tn_node *node, int i) {
  if (node->op == TIN_OP_FOLD) return i == 1;
  int8_t first = tn_op_row(node->op)->first_dim;
  return node->op != TIN_OP_WINDOW && first >= 0 && i >= first;
}

static inline bool tn_derives_shape(const tn_node *node) { return node->op == TIN_OP_PAD || node->op == TIN_OP_WINDOW; }

/* Whether lowering would put the body of a call in its place. A lowered graph has no such call. */
static inline bool tn_is_inlined(const tn_node *call) {
  return tn_callee_of(call)->named && !(call->placement && tn_is_claimed(call));
}

#endif
