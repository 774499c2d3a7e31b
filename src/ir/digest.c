/* The structural digest of a graph. Edges count by their place in a walk, so sharing shows and addresses do not. */
#include "ir/inspect.h"
#include "ir/internal.h"

static void digest_string(tn_digest *digest, const char *text) {
  tn_digest_bytes(digest, text, text ? strlen(text) : 0);
}

static void digest_call(tn_digest *digest, const tn_node *node) {
  const tn_call *call = (const tn_call *)node->payload;
  digest_string(digest, call->name);
  tn_digest_bytes(digest, call->written, call->written ? (size_t)node->n_src - 1 : 0);
  tn_digest_int(digest, call->takes_strides);
  tn_digest_bytes(digest, &call->digest, sizeof call->digest);
}

static void digest_node(tn_digest *digest, const tn_node *node) {
  tn_digest_int(digest, (uint64_t)node->op << 56 | (uint64_t)node->dtype << 48 | (uint64_t)node->n_src << 16 |
                            (uint64_t)node->n_args);
  bool has_serial = node->op == TIN_OP_EMPTY || node->op == TIN_OP_DETACH;
  for (int i = has_serial; i < node->n_args; i++)
    tn_digest_int(digest, (uint64_t)(tn_arg_is_symbolic(node->op, node->args, i) ? TN_DIM_INVALID : node->args[i]));
  for (int i = 0; i < node->n_edges; i++) tn_digest_int(digest, (uint64_t)node->src[i]->position);

  const tn_placement *placement = node->placement;
  tn_digest_bytes(digest, placement ? placement->devices : NULL,
                  placement ? (size_t)placement->n_devices * sizeof(int) : 0);
  if (placement) tn_digest_int(digest, (uint64_t)placement->n_ranks << 32 | (uint32_t)placement->axis);
  if (node->op == TIN_OP_VARIABLE) digest_string(digest, tn_variable_name(node));
  if (node->op == TIN_OP_CALL && node->payload) digest_call(digest, node);
}

bool tn_graph_digest(tn_digest *digest, tn_node *const *roots, int n_roots) {
  tn_nodes order = {0};
  bool sorted = tn_toposort(roots, n_roots, true, &order);
  tn_digest_int(digest, (uint64_t)order.count);
  for (int i = 0; sorted && i < order.count; i++) digest_node(digest, order.at[i]);
  for (int i = 0; sorted && i < n_roots; i++) tn_digest_int(digest, (uint64_t)roots[i]->position);
  tn_free(order.at);
  return sorted;
}
