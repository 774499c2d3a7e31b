/* A computed version keeps its expression, so that gradients flow through it whatever was computed when. No tensor has
 * to ask for that, so this file keeps histories from holding memory without end. One is cut
 *
 *   - by realize, unless it leads to a parameter and may yet be differentiated;
 *   - if it is a step of descent, when the parameters that it led to are gone;
 *   - by an update of the weights that it leads to;
 *   - when it is old, and newer ones hold HISTORY_MB already.
 *
 * A cut leaves the ancestors of tensor/history.h behind. It only frees memory, so it may fail unnoticed. */
#include "realize/realize.h"

#include "tensor/history.h"

/* The histories of this many plans stay, whatever they hold. Another thread may be anywhere in its step. */
enum { RECENT_PLANS = 8, RECENT_PLANS_IN_TRAINING = 32, RECENT_PLANS_OF_OTHER_THREADS = 256 };
enum { BYTES_FOR_A_NODE = 320 };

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
      if (tn_role_of(&job->roles, operand) & TN_ROLE_OVERWRITTEN) *tn_role_at(&job->roles, operand) |= TN_ROLE_READ;
  }
  for (int i = 0; i < trace->pending.count; i++) {
    const tn_version *write = tn_version_of(trace->pending.at[i]);
    tn_version *old = write->previous;
    if (!old || !tn_is_computed(old) || old->history.differentiated) continue;
    uint8_t *role = tn_role_at(&job->roles, old->node);
    if (*role & TN_ROLE_READ && tn_is_inexact(old->node->dtype) && replaces_everything(write)) *role |= TN_ROLE_STORED;
  }
}

void tn_keep_for_history(const tn_job *job) {
  /* The gradient of a dropout draws its mask again, from the counter as it was. */
  for (int i = 0; i < job->targets.count; i++)
    if (tn_is_kept(tn_version_of(job->targets.at[i]))) *tn_role_at(&job->roles, job->targets.at[i]) |= TN_ROLE_STORED;
  if (job->purpose == TN_TO_READ && job->targets.count > 0) keep_operands_of_writes(job);
}

/* Realize. */

static bool is_optimized(const tn_version *version) {
  for (const tin_tensor *x = version->storage ? version->storage->handles : NULL; x; x = x->next)
    if (x->is_optimized) return true;
  return false;
}

/* PyTorch frees a graph in backward. Realizing a loss or a `grad` afterwards says as much. */
static bool outlasts_realize(const tn_version *version) {
  if (version->history.differentiated || (version->storage && version->storage->is_gradient)) return false;
  return version->history.ancestors && version->history.ancestors->reaches_parameter;
}

static void make_parameters_leaves(tn_node *const *nodes, int n_nodes) {
  for (int i = 0; i < n_nodes; i++)
    if (is_optimized(tn_version_of(nodes[i]))) tn_make_leaf(tn_version_of(nodes[i]));
}

void tn_trim_realized(tn_node *const *nodes, int n_nodes) {
  make_parameters_leaves(nodes, n_nodes);
  bool was_muted = tn_mute_errors(true), found = tn_find_ancestors(nodes, n_nodes);
  for (int i = 0; found && i < n_nodes; i++) {
    tn_version *version = tn_version_of(nodes[i]);
    if (!tn_is_computed(version) || !version->expression) continue;
    version->history.cut = TN_CUT_BY_REALIZE;
    if (!outlasts_realize(version)) tn_version_forget(version);
  }
  tn_mute_errors(was_muted);
}

/* After `w = (w - rate * w.grad).realize()`, the new w leads to a parameter only until the old one is dropped. Without
 * this, each backward would go through all the steps so far. */
static void forget_earlier_steps(const tn_nodes *leaves) {
  for (int i = 0; i < leaves->count; i++) {
    tn_version *version = tn_version_of(leaves->at[i]);
    const tn_history *history = &version->history;
    bool is_step = version->expression && history->cut == TN_CUT_BY_REALIZE && history->uses_gradient;
    if (!is_step || !tn_is_computed(version)) continue;
    if (history->ancestors && !tn_has_live_parameter(history->ancestors)) tn_version_forget(version);
  }
}

bool tn_cut_at_jit(tn_node *const *nodes, int n_nodes) {
  make_parameters_leaves(nodes, n_nodes);
  return tn_cut_histories(nodes, n_nodes, TN_CUT_BY_JIT);
}

/* Updates. */

static bool is_replaced_weight(const tn_node *node) {
  const tn_version *version = tn_version_of(node);
  return version && tn_is_overwritten(version) && version->history.differentiated;
}

static tn_node *edge_to_weights(void *unused, tn_node *node, int i) {
  (void)unused;
  const tn_version *version = tn_version_of(node);
  if (!version) return tn_plain_edge(node, i);
  return i == 0 && !is_replaced_weight(node) ? version->expression : NULL;
}

/* Features that were realized once, say, need not be differentiated again at every step. */
static bool has_served(const tn_version *version) {
  return version->history.cut == TN_CUT_BY_REALIZE && version->history.differentiated && tn_is_own_since(version, 0);
}

static bool list_outdated(tn_order *order, tn_nodes *outdated) {
  for (const tn_version *version = tn_kept_histories(); version; version = version->history.older)
    if (!tn_order_add(order, version->node, edge_to_weights, NULL)) return false;
  bool *reaches = TN_SCRATCH(bool, order->nodes.count);
  for (int i = 0; reaches && i < order->nodes.count; i++) {
    tn_node *node = order->nodes.at[i], *edge;
    reaches[i] = is_replaced_weight(node);
    for (int e = 0; (edge = edge_to_weights(NULL, node, e)); e++) reaches[i] |= reaches[tn_order_find(order, edge)];
    const tn_version *version = tn_version_of(node);
    bool has_history = version && tn_is_computed(version) && version->expression;
    if (has_history && (reaches[i] || has_served(version)) && !TN_PUSH(outdated, node)) return false;
  }
  return reaches != NULL;
}

static void cut_outdated_histories(void) {
  tn_order order = {0};
  tn_nodes outdated = {0};
  if (list_outdated(&order, &outdated)) tn_cut_histories(outdated.at, outdated.count, TN_CUT_BY_UPDATE);
  tn_free(outdated.at);
  tn_order_free(&order);
}

/* The limit. */

/* A version that was ever computed with a history has a `plan`, and is counted in its turn. */
static tn_node *edge_within_plan(void *unused, tn_node *node, int i) {
  return node->op == TIN_OP_BUFFER && tn_version_of(node)->history.plan ? NULL : tn_value_edge(unused, node, i);
}

/* The memory of a tensor that the user still has is not the history's. */
static size_t bytes_held(const tn_node *node) {
  const tn_version *version = tn_version_of(node);
  bool holds_values = version && tn_is_computed(version) && !version->storage;
  return BYTES_FOR_A_NODE + (holds_values ? tn_stored_bytes(node, version->stored) : 0);
}

static int recent_plans(const tn_version *version) {
  if (!tn_is_own_since(version, 0)) return RECENT_PLANS_OF_OTHER_THREADS;
  return tn_option(TN_OPTION_TRAINING) ? RECENT_PLANS_IN_TRAINING : RECENT_PLANS;
}

/* Lists them newest first. */
static bool list_excess(tn_order *order, tn_nodes *excess) {
  size_t bytes = 0, limit = tn_history_limit();
  int age = 0;
  for (const tn_version *version = tn_kept_histories(); version; version = version->history.older) {
    age += !version->history.newer || version->history.newer->history.plan != version->history.plan;
    if (bytes > limit) {
      if (age > recent_plans(version) && !TN_PUSH(excess, version->node)) return false;
      continue;
    }
    int counted = order->nodes.count;
    if (!tn_order_add(order, version->expression, edge_within_plan, NULL)) return false;
    while (counted < order->nodes.count) bytes += bytes_held(order->nodes.at[counted++]);
  }
  return true;
}

static void cut_excess_histories(void) {
  tn_order order = {0};
  tn_nodes excess = {0};
  bool listed = list_excess(&order, &excess);
  for (int i = 0, j = excess.count - 1; i < j; i++, j--) {
    tn_node *newer = excess.at[i];
    excess.at[i] = excess.at[j];
    excess.at[j] = newer;
  }
  if (listed) tn_cut_histories(excess.at, excess.count, TN_CUT_BY_LIMIT);
  tn_free(excess.at);
  tn_order_free(&order);
}

/* At most what the job adds to the memory that histories hold. A weight counts only the first time. */
static size_t estimate_growth(const tn_job *job) {
  size_t bytes = (size_t)job->trace.order.nodes.count * BYTES_FOR_A_NODE;
  for (int i = 0; i < job->results.count; i++)
    bytes += tn_stored_bytes(job->results.at[i], tn_strong_dtype(job->results.at[i]->dtype));
  for (int i = 0; i < job->trace.leaves.count; i++) {
    const tn_version *leaf = tn_version_of(job->trace.leaves.at[i]);
    if (!leaf->was_used) bytes += tn_stored_bytes(leaf->node, leaf->stored);
  }
  return bytes;
}

static void forget_without_gradient(const tn_nodes *outputs) {
  for (int i = 0; i < outputs->count; i++)
    if (!tn_gradient_edge(NULL, outputs->at[i], 0)) tn_version_forget(tn_version_of(outputs->at[i]));
}

/* One search serves all the histories that a step of training is about to cut. */
static void find_ancestors_of_step(const tn_job *job) {
  const tn_nodes *lists[] = {&job->results, &job->discarded};
  tn_node **nodes = TN_SCRATCH(tn_node *, job->results.count + job->discarded.count);
  int count = 0;
  for (int list = 0; nodes && list < TN_COUNT(lists); list++)
    for (int i = 0; i < lists[list]->count; i++) nodes[count++] = lists[list]->at[i];
  tn_find_ancestors(nodes, count);
}

void tn_trim_histories(const tn_job *job, bool overwrote_weights) {
  static int64_t n_plans;
  static size_t growth; /* since the limit was last enforced */
  n_plans++;
  for (tn_version *version = tn_kept_histories(); version && !version->history.plan; version = version->history.older)
    version->history.plan = n_plans;
  forget_without_gradient(&job->effects);
  forget_without_gradient(&job->results);

  bool was_muted = tn_mute_errors(true);
  if (job->purpose == TN_TO_REALIZE) make_parameters_leaves(job->wanted, job->n_wanted);
  if (overwrote_weights) find_ancestors_of_step(job);
  tn_cut_histories(job->discarded.at, job->discarded.count, TN_CUT_BY_UPDATE);
  if (job->purpose == TN_TO_REALIZE) tn_trim_realized(job->wanted, job->n_wanted);
  forget_earlier_steps(&job->trace.leaves);
  if (overwrote_weights && tn_kept_histories()) cut_outdated_histories();
  if (tn_kept_histories()) growth += estimate_growth(job);
  if (growth > tn_history_limit() / 4) {
    growth = 0;
    cut_excess_histories();
  }
  tn_mute_errors(was_muted);
}
