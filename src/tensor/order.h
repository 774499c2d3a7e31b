/* A topological order that can grow, over whatever edges the caller follows: a walk of a tensor graph may pass from a
 * BUFFER node into its version's expression, or stop early. */
#ifndef TN_ORDER_H
#define TN_ORDER_H

#include "ir/node.h"

/* Edge number `i` of `node`, or NULL past the last. */
typedef tn_node *(*tn_edge_function)(void *context, tn_node *node, int i);

typedef struct tn_order_frame {
  tn_node *node;
  int next_edge;
} tn_order_frame;

/* Starts as {0}. It holds a reference to each node.
 *
 * A node is mostly in one order at a time. The first to take it notes its position, plus 1, in its `order_place`.
 * Any other order notes it in a map, and counts itself in its `n_order_maps`. */
typedef struct tn_order {
  tn_nodes nodes;   /* edges first */
  tn_map positions; /* likewise, of the nodes that another order had taken */
  TN_LIST(tn_order_frame) stack;
  bool has_yielded;
} tn_order;

/* Appends `root` and what it reaches, less what is there already. False for a NULL root. */
bool tn_order_add(tn_order *order, tn_node *root, tn_edge_function edge, void *context);
/* The position of `node`, or -1. */
static inline int tn_order_find(const tn_order *order, const tn_node *node) {
  if (!node) return -1;
  int place = node->order_place;
  if (place > 0 && place <= order->nodes.count && order->nodes.at[place - 1] == node) return place - 1;
  return node->n_order_maps ? (int)(intptr_t)tn_map_get(&order->positions, node) - 1 : -1;
}
/* Leaves the nodes' places to the next order. This one keeps its list, but can no longer find a node or grow. */
void tn_order_yield(tn_order *order);
/* Empties the order and keeps its memory. */
void tn_order_clear(tn_order *order);
void tn_order_free(tn_order *order);

/* The edges of a node, less the body of a call. */
static inline tn_node *tn_plain_edge(const tn_node *node, int i) {
  i += node->op == TIN_OP_CALL;
  return i < node->n_edges ? node->src[i] : NULL;
}
/* The same as a tn_edge_function. */
tn_node *tn_plain_edges(void *unused, tn_node *node, int i);
/* `node` with each edge that is in `order` replaced by its counterpart in `built`. */
tn_node *tn_order_rebuild(const tn_order *order, tn_node *const *built, tn_node *node);
/* Likewise the sizes of its shape. */
bool tn_order_shape(const tn_order *order, tn_node *const *built, const tn_node *node, tin_dim *shape);

#endif
