/* The walk that keys a graph. Nodes are hashed by their positions in the walk, so the key covers sharing too. */
#include "transform/trace.h"

#include "runtime/runtime.h"
#include "tensor/build.h"
#include "transform/callee.h"

static void digest_args(tn_trace *trace, const tn_node *node) {
  /* An EMPTY's serial and a DETACH's only tell nodes apart, which their positions do as well. */
  int first = node->op == TIN_OP_EMPTY || node->op == TIN_OP_DETACH;
  int end = node->op == TIN_OP_VARIABLE ? 2 : node->n_args;
  bool has_dims = node->n_edges > node->n_src;
  for (int i = first; i < end; i++) {
    int64_t arg = node->args[i];
    if (has_dims && tn_dim_is_symbolic(arg)) arg = INT64_MIN + tn_order_find(&trace->order, tn_index(arg));
    tn_digest_int(&trace->structure, (uint64_t)arg);
  }
}

static bool visit_version(tn_trace *trace, tn_node *node, const tn_version *version) {
  if (tn_is_computed(version)) {
    tn_digest_int(&trace->structure, (uint64_t)version->stored << 2 | (uint64_t)tn_is_read_only(version) << 1);
    if (!node->placement) tn_digest_int(&trace->structure, (uint64_t)version->buffers[0]->device);
    return TN_PUSH(&trace->leaves, node);
  }
  if (tn_is_lost(version)) {
    tn_digest_int(&trace->structure, (uint64_t)version->state << 2);
    return true;
  }
  uint64_t position = (uint64_t)tn_order_find(&trace->order, version->expression);
  tn_digest_int(&trace->structure, position << 2 | (uint64_t)(version->is_contiguous && !version->previous) << 1 | 1);
  return TN_PUSH(&trace->pending, node);
}

static bool visit(tn_trace *trace, tn_node *node) {
  tn_digest *structure = &trace->structure;
  if (tn_is_number(node)) {
    tn_digest_int(structure, (uint64_t)node->dtype << 8);
    return TN_PUSH(&trace->constants, node);
  }
  tn_digest_int(structure,
                node->op | (uint64_t)node->dtype << 8 | (uint64_t)node->n_args << 16 | (uint64_t)node->n_src << 32);
  tn_digest_int(structure, (uintptr_t)node->placement);
  digest_args(trace, node);
  for (int i = node->op == TIN_OP_CALL; i < node->n_src; i++)
    tn_digest_int(structure, (uint64_t)tn_order_find(&trace->order, node->src[i]));
  if (!trace->obstacle && tn_is_obstacle(node)) trace->obstacle = node;

  switch (node->op) {
  case TIN_OP_BUFFER: return visit_version(trace, node, tn_version_of(node));
  case TIN_OP_VARIABLE: return TN_PUSH(&trace->variables, node);
  case TIN_OP_CAST: trace->widens |= tn_widens_weak(node); return true;
  case TIN_OP_CALL:
    tn_digest_bytes(structure, &tn_callee_of(node)->key, sizeof(tn_digest));
    trace->widens |= tn_callee_of(node)->widens;
    return true;
  default: return true;
  }
}

bool tn_trace_add(tn_trace *trace, tn_node *root) {
  int visited = trace->order.nodes.count;
  if (!tn_order_add(&trace->order, root, tn_value_edge, NULL)) return false;
  for (; visited < trace->order.nodes.count; visited++)
    if (!visit(trace, trace->order.nodes.at[visited])) return false;
  tn_digest_int(&trace->structure, (uint64_t)tn_order_find(&trace->order, root));
  return true;
}

tn_digest tn_trace_key(const tn_trace *trace) {
  tn_digest key = trace->structure;
  for (int i = 0; i < trace->constants.count; i++)
    tn_digest_int(&key, (uint64_t)tn_number_value(trace->constants.at[i]).i);
  return key;
}

void tn_trace_clear(tn_trace *trace) {
  tn_order_clear(&trace->order);
  trace->structure = (tn_digest){0};
  trace->leaves.count = trace->pending.count = trace->variables.count = trace->constants.count = 0;
  trace->obstacle = NULL;
  trace->widens = false;
}

void tn_trace_free(tn_trace *trace) {
  tn_order_free(&trace->order);
  tn_free(trace->leaves.at);
  tn_free(trace->pending.at);
  tn_free(trace->variables.at);
  tn_free(trace->constants.at);
  *trace = (tn_trace){0};
}
