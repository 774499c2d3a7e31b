/* A computed version keeps its expression, so that reading a tensor does not stop gradients from flowing through it.
 * No tensor has to ask for that, so this file keeps it from holding memory without end. A history goes once the weights
 * that it leads to have been updated, and it is cut when it spans many plans and holds much memory. */
#include "realize/realize.h"

enum { MAX_HISTORY_PLANS = 32, BYTES_FOR_A_NODE = 320 };
#define MAX_HISTORY_BYTES ((size_t)128 << 20)

void tn_end_history(tn_version *version) {
  if (!tn_is_computed(version)) return;
  tn_version_forget(version);
  version->history_cut = false;
}

static bool replaces_everything(const tn_version *write) {
  const tn_node *store = write->expression->src[1];
  return store->op == TIN_OP_STORE && store->src[0] == write->previous->node;
}

/* After `x *= w`, the gradient of w is the old x. The copy costs no more than such a write does. */
static void keep_operands_of_writes(const tn_job *job) {
  const tn_trace *trace = &job->trace;
  for (int i = 0; i < trace->order.nodes.count; i++) {
    tn_node *node = trace->order.nodes.at[i], *operand;
    for (int e = node->op == TIN_OP_AFTER || node->op == TIN_OP_STORE; (operand = tn_value_edge(NULL, node, e)); e++)
      if (tn_version_of(operand) && tn_version_of(operand)->role & TN_ROLE_OVERWRITTEN)
        tn_version_of(operand)->role |= TN_ROLE_READ;
  }
  for (int i = 0; i < trace->pending.count; i++) {
    const tn_version *write = tn_version_of(trace->pending.at[i]);
    tn_version *old = write->previous;
    if (!old || !(old->role & TN_ROLE_READ) || !tn_is_computed(old) || old->differentiated) continue;
    if (tin_dtype_is_float(old->node->dtype) && replaces_everything(write)) old->role |= TN_ROLE_STORED;
  }
}

void tn_keep_for_history(const tn_job *job) {
  /* The gradient of a dropout draws its mask again, from the counter as it was. */
  for (int i = 0; i < job->targets.count; i++)
    if (tn_version_of(job->targets.at[i])->kept) tn_version_of(job->targets.at[i])->role |= TN_ROLE_STORED;
  if (job->purpose == TN_TO_READ && job->targets.count > 0) keep_operands_of_writes(job);
}

static bool is_spent(const tn_node *node) {
  const tn_version *version = tn_version_of(node);
  return version && version->overwritten && version->differentiated;
}

static tn_node *history_edge(void *unused, tn_node *node, int i) {
  (void)unused;
  const tn_version *version = tn_version_of(node);
  if (!version) return tn_plain_edge(node, i);
  return i == 0 && !is_spent(node) ? version->expression : NULL;
}

static void end_histories(tn_order *order) {
  for (tn_storage *storage = tn_lazy_storages(); storage; storage = storage->older)
    if (tn_is_computed(tn_version_of(storage->node)) && !tn_order_add(order, storage->node, history_edge, NULL)) return;
  bool *spent = order->nodes.count > 0 ? TN_SCRATCH(bool, order->nodes.count) : NULL;
  for (int i = 0; spent && i < order->nodes.count; i++) {
    tn_node *node = order->nodes.at[i], *edge;
    spent[i] = is_spent(node);
    for (int e = 0; (edge = history_edge(NULL, node, e)); e++) spent[i] |= spent[tn_order_find(order, edge)];
    tn_version *version = tn_version_of(node);
    if (spent[i] && version && tn_is_computed(version)) tn_version_forget(version);
  }
}

/* This only frees memory, so it may fail unnoticed: the next step tries again. */
static void end_spent_histories(void) {
  tn_order order = {0};
  bool was_muted = tn_mute_errors(true);
  end_histories(&order);
  tn_mute_errors(was_muted);
  tn_order_free(&order);
}

static void record_history(const tn_nodes *outputs, int depth, size_t bytes) {
  for (int i = 0; i < outputs->count; i++) {
    tn_version *version = tn_version_of(outputs->at[i]);
    if (!version->expression) continue;
    version->history_depth = depth;
    version->history_bytes = bytes;
    version->history_cut = depth > MAX_HISTORY_PLANS && bytes > MAX_HISTORY_BYTES;
    if (version->history_cut || !tin_dtype_is_float(version->node->dtype)) tn_version_forget(version);
  }
}

void tn_trim_histories(const tn_job *job, bool overwrote_weights) {
  int depth = 0;
  size_t bytes = 0;
  for (int i = 0; i < job->trace.leaves.count; i++) {
    const tn_version *leaf = tn_version_of(job->trace.leaves.at[i]);
    if (!leaf->expression) continue;
    depth = TN_MAX(depth, leaf->history_depth);
    bytes = TN_MAX(bytes, leaf->history_bytes);
  }
  bytes += (size_t)job->trace.order.nodes.count * BYTES_FOR_A_NODE;
  for (int i = 0; i < job->results.count; i++) bytes += tn_stored_bytes(job->results.at[i], job->results.at[i]->dtype);
  record_history(&job->effects, depth + 1, bytes);
  record_history(&job->results, depth + 1, bytes);
  if (overwrote_weights) end_spent_histories();
}
