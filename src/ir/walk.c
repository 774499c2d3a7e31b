/* Walks over graphs. None recurses, and each takes time linear in the graph. */
#include "ir/walk.h"

#include "ir/internal.h"

static int first_edge(const tn_node *node, bool enter_calls) { return node->op == TIN_OP_CALL && !enter_calls; }

/* The stack is threaded through the nodes. While a node is on it, `position` is the next edge to follow. */
bool tn_toposort(tn_node *const *roots, int n_roots, bool enter_calls, tn_nodes *order) {
  static uint64_t latest_walk;
  uint64_t walk = ++latest_walk;
  for (int i = 0; i < n_roots; i++) {
    if (!roots[i]) return false;
    tn_node *top = NULL, *next = roots[i];
    for (;;) {
      if (next && next->walk != walk) {
        next->walk = walk;
        next->walked_from = top;
        next->position = first_edge(next, enter_calls);
        top = next;
      }
      if (!top) break;
      next = top->position < top->n_edges ? top->src[top->position++] : NULL;
      if (next) continue;
      top->position = order->count;
      if (!TN_PUSH(order, top)) return false;
      top = top->walked_from;
    }
  }
  return true;
}

/* No sound set of rules replaces one node this many times over. */
enum { MAX_REPLACEMENTS = 1000 };

typedef struct frame {
  tn_node *original; /* whose result this frame finds */
  tn_node *node;     /* what it has become so far */
  int next_edge, replacements;
} frame;

typedef struct rebuilder {
  tn_map *rebuilt;
  tn_replacer *replace;
  void *context;
  TN_LIST(frame) stack;
  tn_nodes edges;
} rebuilder;

static tn_node *with_rebuilt_edges(rebuilder *walk, tn_node *node) {
  walk->edges.count = 0;
  for (int i = 0; i < node->n_edges; i++) {
    tn_node *edge = i < first_edge(node, false) ? node->src[i] : tn_map_get(walk->rebuilt, node->src[i]);
    if (!TN_PUSH(&walk->edges, edge)) return NULL;
  }
  return tn_with_edges(node, walk->edges.at);
}

static bool settle(rebuilder *walk, tn_node *result) {
  frame done = walk->stack.at[--walk->stack.count];
  return tn_map_set(walk->rebuilt, done.original, result) &&
         (done.node == done.original || tn_map_set(walk->rebuilt, done.node, result));
}

/* All edges of the top frame's node are done. */
static bool finish_top(rebuilder *walk) {
  frame *top = &walk->stack.at[walk->stack.count - 1];
  tn_node *node = with_rebuilt_edges(walk, top->node);
  if (!node) return false;
  if (!walk->replace) return settle(walk, node);

  /* Canonical forms may have new nodes inside, so a changed node is walked again before any rule sees it. */
  if (node == top->node) node = walk->replace(node, walk->context);
  if (!node) return false;
  tn_node *known = node == top->node ? node : tn_map_get(walk->rebuilt, node);
  if (known) return settle(walk, known);
  *top = (frame){top->original, node, first_edge(node, false), top->replacements + 1};
  if (top->replacements < MAX_REPLACEMENTS) return true;
  tin_fail(TIN_ERR_STATE, "internal error: the rewrite rules never settle on a %s", tin_op_name(node->op));
  return false;
}

static bool visit(rebuilder *walk, tn_node *node, int replacements) {
  if (tn_map_get(walk->rebuilt, node)) return true;
  return TN_PUSH(&walk->stack, (frame){node, node, first_edge(node, false), replacements});
}

bool tn_rebuild(tn_node **roots, int n_roots, tn_map *rebuilt, tn_replacer *replace, void *context) {
  rebuilder walk = {rebuilt, replace, context};
  bool ok = true;
  for (int i = 0; ok && i < n_roots; i++) {
    ok = roots[i] && visit(&walk, roots[i], 0);
    while (ok && walk.stack.count > 0) {
      frame *top = &walk.stack.at[walk.stack.count - 1];
      bool edges_done = top->next_edge >= top->node->n_edges;
      ok = edges_done ? finish_top(&walk) : visit(&walk, top->node->src[top->next_edge++], top->replacements);
    }
  }
  for (int i = 0; ok && i < n_roots; i++) roots[i] = tn_map_get(rebuilt, roots[i]);
  tn_free(walk.stack.at);
  tn_free(walk.edges.at);
  return ok;
}

bool tn_substitute(tn_node **roots, int n_roots, tn_map *replacements) {
  return tn_rebuild(roots, n_roots, replacements, NULL, NULL);
}

static tin_status evaluate_leaf(const tn_node *leaf, const tin_scalar *scalars, tin_scalar *value) {
  if (leaf->op == TIN_OP_CONST)
    *value = tn_const_value(leaf);
  else if (tn_is_fixed_scalar(leaf))
    value->i = -1 - leaf->args[0];
  else if (leaf->op == TIN_OP_SCALAR && scalars)
    *value = scalars[leaf->args[0]];
  else if (leaf->op == TIN_OP_VARIABLE && leaf->n_args > 2)
    value->i = leaf->args[2];
  else if (leaf->op == TIN_OP_VARIABLE)
    return tin_fail(TIN_ERR_STATE, "the variable \"%s\" has no value; bind it first", tn_variable_name(leaf));
  else
    return tin_fail(TIN_ERR_STATE, "a size that depends on a %s has no value yet", tin_op_name(leaf->op));
  return TIN_OK;
}

static tin_status evaluate_in_order(const tn_nodes *order, const tin_scalar *scalars, tin_scalar *values) {
  for (int i = 0; i < order->count; i++) {
    const tn_node *node = order->at[i];
    if (!tn_is_elementwise(node->op)) {
      TN_TRY(evaluate_leaf(node, scalars, &values[i]));
      continue;
    }
    tin_scalar operands[3] = {0};
    for (int j = 0; j < node->n_src; j++) operands[j] = values[node->src[j]->position];
    values[i] = tn_evaluate(node->op, node->dtype, node->src[0]->dtype, operands[0], operands[1], operands[2]);
  }
  return TIN_OK;
}

static tin_status evaluate_graph(const tn_node *root, const tin_scalar *scalars, tin_scalar *value) {
  tn_entry entry = tn_enter();
  tn_nodes order = {0};
  bool sorted = tn_toposort((tn_node *[]){(tn_node *)root}, 1, false, &order);
  tin_scalar *values = sorted ? TN_NEW(tin_scalar, order.count) : NULL;
  tin_status status = values ? evaluate_in_order(&order, scalars, values) : TIN_ERR_MEMORY;
  if (status == TIN_OK) *value = values[order.count - 1];
  tn_free(values);
  tn_free(order.at);
  tn_leave(entry);
  return status;
}

tin_status tn_index_evaluate(const tn_node *index, const tin_scalar *scalars, int64_t *value) {
  if (!index) return tn_failure("evaluate");
  tin_scalar result = {0};
  TN_TRY(index->n_src == 0 ? evaluate_leaf(index, scalars, &result) : evaluate_graph(index, scalars, &result));
  *value = result.i;
  return TIN_OK;
}
