/* Noting the writes of a body, and undoing them. */
#include "tensor/journal.h"

#include "tensor/order.h"
#include "tensor/pending.h"

_Thread_local tn_journal *tn_current_journal;

void tn_journal_begin(tn_journal *journal, int64_t start, bool repeats) {
  *journal = (tn_journal){.start = start, .repeats = repeats, .outer = tn_current_journal};
  tn_current_journal = journal;
}

/* The random counter is outside even if the body's draw was the one that made it. */
bool tn_journal_is_outside(const tn_journal *journal, const tn_storage *storage) {
  return tn_version_of(storage->node)->lineage < journal->start || storage->keeps_versions;
}

void tn_journal_note_placing(tn_journal *journal, const tn_storage *storage) {
  for (; journal; journal = journal->outer) journal->read_a_number |= tn_journal_is_outside(journal, storage);
}

void tn_journal_note(tn_journal *journal, tn_storage *storage) {
  if (!tn_journal_is_outside(journal, storage)) return;
  for (int i = 0; i < journal->entries.count; i++)
    if (journal->entries.at[i].storage == storage) return;
  if (!TN_PUSH(&journal->entries, (tn_journal_entry){storage, storage->node})) {
    journal->failed = true;
    return;
  }
  tn_ref(storage);
  tn_ref(storage->node);
}

/* A branch may use its draws, since the counter's old versions stay. */
static bool check_reads(const tn_journal *journal, const char *op, int first) {
  for (const tn_journal_entry *entry = journal->entries.at; entry < journal->entries.at + journal->entries.count;
       entry++)
    for (int i = first; i < journal->reads.count && (journal->repeats || !entry->storage->keeps_versions); i++)
      if (journal->reads.at[i] == tn_version_of(entry->before)->lineage)
        return tn_fail(TIN_ERR_STATE,
                       "%s: the body of a loop or branch cannot read a value, or take a size, that comes from a tensor "
                       "which it writes or from its random numbers; return it instead",
                       op);
  return true;
}

static tn_node *edge_in_body(void *journal, tn_node *node, int i) {
  const tn_version *version = tn_version_of(node);
  return version && version->serial < ((tn_journal *)journal)->start ? NULL : tn_value_edge(NULL, node, i);
}

bool tn_journal_note_read(tn_journal *journal, const char *op, tn_node *const *nodes, int n_nodes) {
  bool ok = true;
  for (; ok && journal; journal = journal->outer) {
    tn_order order = {0};
    int first = journal->reads.count;
    for (int i = 0; ok && i < n_nodes; i++) ok = tn_order_add(&order, nodes[i], edge_in_body, journal);
    for (int i = 0; ok && i < order.nodes.count; i++) {
      const tn_version *version = tn_version_of(order.nodes.at[i]);
      ok = !version || TN_PUSH(&journal->reads, version->lineage);
    }
    tn_order_free(&order);
    ok = ok && check_reads(journal, op, first);
  }
  return ok;
}

static tn_journal_grad *grad_entry(tn_journal *journal, tin_tensor *x) {
  for (int i = 0; i < journal->grads.count; i++)
    if (journal->grads.at[i].x == x) return &journal->grads.at[i];
  if (!TN_PUSH(&journal->grads, (tn_journal_grad){x, x->grad})) return NULL;
  tn_ref(x);
  tn_ref(x->grad);
  return &journal->grads.at[journal->grads.count - 1];
}

/* Trips agree if each starts by clearing the gradients of the weights, as a training step does. */
static bool may_set_grad(const tn_journal *journal, const tn_journal_grad *entry, tn_grad_access access,
                         const tin_tensor *gradient) {
  const tin_tensor *x = entry->x;
  if (journal->is_branch) return gradient == x->grad;
  if (entry->is_replaced) return true;
  if (entry->is_read && journal->repeats) return false;
  bool has_old = entry->before && !tn_is_lost(tn_version_of(entry->before->storage->node));
  if (gradient)
    return journal->clears_grads && x->requires_grad != 1 && !x->is_optimized && !(access == TN_GRAD_START && has_old);
  for (int i = 0; x->grad && i < journal->entries.count; i++)
    if (journal->entries.at[i].storage == x->grad->storage) return false;
  return true;
}

bool tn_journal_note_grad(tn_journal *journal, tin_tensor *x, tn_grad_access access, const tin_tensor *gradient) {
  for (; journal && tn_journal_is_outside(journal, x->storage); journal = journal->outer) {
    tn_journal_grad *entry = grad_entry(journal, x);
    if (!entry) return false;
    bool is_partial = entry->is_started && !entry->is_replaced && journal->repeats;
    if (access == TN_GRAD_READ ? is_partial : !may_set_grad(journal, entry, access, gradient))
      return tn_fail(TIN_ERR_STATE,
                     "grad: in the body of a loop or branch, setting that of a tensor from outside would happen once; "
                     "use gradient, or in a loop start the body with zero_grad");
    if (journal->is_branch) continue;
    entry->is_read |= access == TN_GRAD_READ && x->grad;
    entry->is_replaced |= access == TN_GRAD_REPLACE;
    entry->is_started |= access == TN_GRAD_START;
    journal->clears_grads |= access == TN_GRAD_REPLACE && !gradient;
  }
  return true;
}

static bool rewind_grad(tn_journal_grad *entry) {
  entry->after = tn_ref(entry->x->grad);
  if (entry->is_replaced || entry->is_started) tn_store_grad(entry->x, entry->before);
  bool ok = tn_to_pool(entry->x);
  ok &= !entry->before || tn_to_pool(entry->before);
  return (!entry->after || tn_to_pool(entry->after)) && ok;
}

bool tn_journal_end(tn_journal *journal, const char *op) {
  tn_current_journal = journal->outer;
  journal->failed |= journal->repeats && !check_reads(journal, op, 0);
  tn_free(journal->reads.at);
  for (int i = 0; i < journal->grads.count; i++) journal->failed |= !rewind_grad(&journal->grads.at[i]);
  for (int i = 0; i < journal->entries.count; i++) {
    tn_journal_entry *entry = &journal->entries.at[i];
    entry->after = tn_ref(entry->storage->node);
    tn_storage_rewind(entry->storage, entry->before);
    journal->failed |= !tn_to_pool(entry->storage);
    journal->failed |= !tn_to_pool(entry->before);
    journal->failed |= !tn_to_pool(entry->after);
  }
  return !journal->failed;
}
