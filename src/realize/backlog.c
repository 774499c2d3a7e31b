/* A lazy tensor holds the data that it is computed from. A loop that says `total += loss` and never reads `total` would
 * so hold every batch. Once lazy tensors alone hold HISTORY_MB of data, those that are much smaller than that data are
 * computed, which lets it go. Under TRAINING a backward is to be expected, which needs the data, so the limit is much
 * higher for all that was not made under NO_GRAD.
 *
 * An *orphan* is a computed version that no tensor holds any more. */
#include "realize/realize.h"

#include "tensor/history.h"

#include <stdlib.h>

enum {
  MIN_DATA_BYTES = 256, /* the library makes smaller tensors in the middle of other work */
  RECENT_ORPHANS = 8,   /* they may belong to a result that is still being built */
  TRAINING_FACTOR = 16, /* on the limit, and on RECENT_ORPHANS */
  MIN_SAVING = 4,       /* how many times smaller than its data a tensor must be */
};

typedef struct node_facts {
  int first, last; /* of the orphans that it reaches, in the order of their age, from 1; or 0 */
  bool is_blocked; /* it cannot be computed now, or not by this process alone */
  bool is_pinned;  /* a lazy tensor that stays lazy needs it */
  bool reaches_excess;
} node_facts;

typedef struct backlog {
  int factor;
  bool only_no_grad; /* within a step of training, whose own graph must stay */
  tn_order order;
  tn_nodes lazy, orphans, due;
  node_facts *facts;
  size_t *bytes_up_to; /* for each count of the oldest orphans */
} backlog;

static node_facts *facts_of(const backlog *b, const tn_node *node) { return &b->facts[tn_order_find(&b->order, node)]; }

static int compare_ages(const void *a, const void *b) {
  int64_t first = tn_version_of(*(tn_node *const *)a)->serial, second = tn_version_of(*(tn_node *const *)b)->serial;
  return (first > second) - (first < second);
}

static bool find_orphans(backlog *b) {
  for (tn_storage *storage = tn_lazy_storages(); storage; storage = storage->older) {
    if (!tn_is_pending(tn_version_of(storage->node)) || !tn_storage_is_retained(storage)) continue;
    if (!TN_PUSH(&b->lazy, storage->node) || !tn_order_add(&b->order, storage->node, tn_value_edge, NULL)) return false;
  }
  for (int i = 0; i < b->order.nodes.count; i++) {
    const tn_version *version = tn_version_of(b->order.nodes.at[i]);
    bool is_orphan = version && tn_is_computed(version) && !version->storage;
    if (is_orphan && !TN_PUSH(&b->orphans, version->node)) return false;
  }
  return true;
}

static bool measure(backlog *b) {
  b->facts = TN_SCRATCH(node_facts, b->order.nodes.count);
  b->bytes_up_to = TN_SCRATCH(size_t, b->orphans.count + 1);
  if (!b->facts || !b->bytes_up_to) return false;
  qsort(b->orphans.at, (size_t)b->orphans.count, sizeof(tn_node *), compare_ages);
  for (int i = 0; i < b->orphans.count; i++) {
    const tn_node *orphan = b->orphans.at[i];
    facts_of(b, orphan)->first = facts_of(b, orphan)->last = i + 1;
    b->bytes_up_to[i + 1] = b->bytes_up_to[i] + tn_stored_bytes(orphan, tn_version_of(orphan)->stored);
  }
  for (int i = 0; i < b->order.nodes.count; i++) {
    tn_node *node = b->order.nodes.at[i], *edge;
    node_facts *facts = &b->facts[i];
    const tn_version *version = tn_version_of(node);
    facts->is_blocked =
        tn_is_obstacle(node) || (node->placement && node->placement->n_ranks) || (version && version->sibling);
    for (int e = 0; (edge = tn_value_edge(NULL, node, e)); e++) {
      const node_facts *operand = facts_of(b, edge);
      if (operand->first && (!facts->first || operand->first < facts->first)) facts->first = operand->first;
      facts->last = TN_MAX(facts->last, operand->last);
      facts->is_blocked |= operand->is_blocked;
    }
  }
  return true;
}

/* The data that it reaches is taken to be all orphans from its first to its last. */
static bool is_worth_computing(const backlog *b, const tn_node *node) {
  const node_facts *facts = facts_of(b, node);
  if (!facts->first || facts->is_blocked || !tn_is_own_since(tn_version_of(node), 0)) return false;
  if (b->only_no_grad && !tn_version_of(node)->history.no_grad) return false;
  size_t data = b->bytes_up_to[facts->last] - b->bytes_up_to[facts->first - 1];
  return tn_stored_bytes(node, tn_strong_dtype(node->dtype)) <= data / MIN_SAVING;
}

/* Marks the orphans that computing could free, and returns their bytes. A lazy cast of a weight pins that weight. */
static size_t mark_excess(backlog *b) {
  for (int i = 0; i < b->lazy.count; i++) facts_of(b, b->lazy.at[i])->is_pinned = !is_worth_computing(b, b->lazy.at[i]);
  for (int i = b->order.nodes.count - 1; i >= 0; i--) {
    tn_node *edge;
    for (int e = 0; b->facts[i].is_pinned && (edge = tn_value_edge(NULL, b->order.nodes.at[i], e)); e++)
      facts_of(b, edge)->is_pinned = true;
  }
  size_t bytes = 0;
  for (int i = 0; i < b->orphans.count - RECENT_ORPHANS * b->factor; i++) {
    node_facts *facts = facts_of(b, b->orphans.at[i]);
    if ((facts->reaches_excess = !facts->is_pinned)) bytes += b->bytes_up_to[i + 1] - b->bytes_up_to[i];
  }
  return bytes;
}

static bool list_due(backlog *b) {
  if (!find_orphans(b)) return false;
  if (b->orphans.count <= RECENT_ORPHANS * b->factor) return true;
  if (!measure(b)) return false;
  if (mark_excess(b) <= tn_history_limit() * (size_t)b->factor) return true;
  for (int i = 0; i < b->order.nodes.count; i++) {
    tn_node *edge;
    for (int e = 0; (edge = tn_value_edge(NULL, b->order.nodes.at[i], e)); e++)
      b->facts[i].reaches_excess |= facts_of(b, edge)->reaches_excess;
  }
  for (int i = b->lazy.count - 1; i >= 0; i--)
    if (facts_of(b, b->lazy.at[i])->reaches_excess && !TN_PUSH(&b->due, b->lazy.at[i])) return false;
  return true;
}

tin_status tn_limit_backlog(const char *op, size_t bytes) {
  static _Thread_local size_t growth; /* since the last look */
  if (bytes < MIN_DATA_BYTES || tn_is_in_function()) return TIN_OK;
  bool trains = tn_option(TN_OPTION_TRAINING), no_grad = tn_is_no_grad();
  backlog b = {.factor = trains && !no_grad ? TRAINING_FACTOR : 1, .only_no_grad = trains && no_grad};
  if ((growth += bytes) <= tn_history_limit() * (size_t)b.factor / 4) return TIN_OK;
  growth = 0;

  tin_status status = list_due(&b) ? tn_materialize(op, b.due.at, b.due.count) : tn_failure(op);
  int n_computed = 0; /* another thread may have written to one meanwhile, which leaves it lazy */
  for (int i = 0; i < b.due.count; i++)
    if (tn_is_computed(tn_version_of(b.due.at[i]))) b.due.at[n_computed++] = b.due.at[i];
  if (status == TIN_OK && !tn_cut_histories(b.due.at, n_computed, TN_CUT_BY_LIMIT)) status = tn_failure(op);
  tn_order_free(&b.order);
  tn_free(b.lazy.at);
  tn_free(b.orphans.at);
  tn_free(b.due.at);
  return status;
}
