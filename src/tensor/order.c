/* A topological order that can grow. */
#include "tensor/order.h"

#include "ir/index.h"

static bool append(tn_order *order, tn_node *node) {
  bool is_taken = node->order_place > 0;
  if (!TN_PUSH(&order->nodes, node)) return false;
  if (is_taken && !tn_map_set(&order->positions, node, (void *)(intptr_t)order->nodes.count))
    return order->nodes.count--, false;
  if (!is_taken) node->order_place = order->nodes.count;
  node->n_order_maps += is_taken;
  tn_ref(node);
  return true;
}

bool tn_order_add(tn_order *order, tn_node *root, tn_edge_function edge, void *context) {
  if (!root) return false;
  if (tn_order_find(order, root) >= 0) return true;
  order->stack.count = 0;
  if (!TN_PUSH(&order->stack, (tn_order_frame){root, 0})) return false;
  while (order->stack.count > 0) {
    tn_order_frame *top = &order->stack.at[order->stack.count - 1];
    tn_node *next = edge(context, top->node, top->next_edge++);
    if (!next) {
      order->stack.count--;
      if (!append(order, top->node)) return false;
    } else if (tn_order_find(order, next) < 0 && !TN_PUSH(&order->stack, (tn_order_frame){next, 0})) {
      return false;
    }
  }
  return true;
}

void tn_order_yield(tn_order *order) {
  for (int i = 0; !order->has_yielded && i < order->nodes.count; i++) {
    tn_node *node = order->nodes.at[i];
    size_t n_mapped = order->positions.count;
    if (node->n_order_maps) tn_map_remove(&order->positions, node);
    if (order->positions.count == n_mapped)
      node->order_place = 0;
    else
      node->n_order_maps--;
  }
  order->has_yielded = true;
}

void tn_order_clear(tn_order *order) {
  tn_order_yield(order);
  while (order->nodes.count > 0) tn_unref(order->nodes.at[--order->nodes.count]);
  order->has_yielded = false;
}

void tn_order_free(tn_order *order) {
  tn_order_clear(order);
  tn_free(order->nodes.at);
  tn_free(order->stack.at);
  tn_map_free(&order->positions);
  *order = (tn_order){0};
}

tn_node *tn_plain_edges(void *unused, tn_node *node, int i) {
  (void)unused;
  return tn_plain_edge(node, i);
}

static tn_node *counterpart(const tn_order *order, tn_node *const *built, tn_node *node) {
  int position = tn_order_find(order, node);
  return position < 0 ? node : built[position];
}

tn_node *tn_order_rebuild(const tn_order *order, tn_node *const *built, tn_node *node) {
  tn_node *few[8];
  tn_node **edges = node->n_edges <= TN_COUNT(few) ? few : TN_SCRATCH(tn_node *, node->n_edges);
  if (!edges) return NULL;
  for (int i = 0; i < node->n_edges; i++)
    edges[i] = node->op == TIN_OP_CALL && i == 0 ? node->src[0] : counterpart(order, built, node->src[i]);
  return tn_with_edges(node, edges);
}

bool tn_order_shape(const tn_order *order, tn_node *const *built, const tn_node *node, tin_dim *shape) {
  for (int axis = 0; axis < node->rank; axis++) {
    tin_dim size = node->shape[axis];
    shape[axis] = tn_dim_is_symbolic(size) ? tn_dim(counterpart(order, built, tn_index(size))) : size;
    if (shape[axis] == TN_DIM_INVALID) return false;
  }
  return true;
}
