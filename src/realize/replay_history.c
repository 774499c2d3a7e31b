/* Gradients at the edges of a recorded function. A replay builds no graph, yet it must leave what a run would:
 *
 *   - each result, and each storage that it wrote, has the ancestors that it would have had;
 *   - where a backward inside came to an input, the tensors behind that input have incomplete gradients.
 *
 * Those tensors differ from call to call, so the recording names only its inputs and its storages. */
#include "realize/recording.h"

#include "tensor/build.h"
#include "transform/missing.h"

/* Recording. */

static tn_ancestor_record describe(tn_ancestor ancestor, const tn_boundary *boundary) {
  tn_ancestor_record record = {.input = -1, .storage = -1, .is_current = tn_is_current(ancestor)};
  for (int i = 0; record.input < 0 && i < boundary->n_inputs; i++)
    if (boundary->inputs[i].storage == ancestor.storage && boundary->inputs[i].detach == ancestor.detach)
      record.input = i;
  if (record.input >= 0) return record;
  for (int i = 0; record.storage < 0 && i < boundary->n_storages; i++)
    if (boundary->storages[i] == ancestor.storage) record.storage = i;
  record.detach = ancestor.detach; /* the views that a replay makes have the same number */
  return record;
}

static bool are_equal(const tn_ancestor_records *a, const tn_ancestor_records *b) {
  for (int i = 0; a->count == b->count && i < a->count; i++) {
    const tn_ancestor_record *x = &a->at[i], *y = &b->at[i];
    if (x->input != y->input || x->storage != y->storage || x->detach != y->detach || x->is_current != y->is_current)
      return false;
  }
  return a->count == b->count;
}

static bool record_set(tn_recording *recording, tn_ancestors *set, const tn_boundary *boundary, int *position) {
  tn_ancestor_list ancestors = {0};
  tn_ancestor_records records = {0};
  bool ok = tn_list_ancestors(set, &ancestors);
  for (int i = 0; ok && i < ancestors.count; i++) {
    tn_ancestor_record record = describe(ancestors.at[i], boundary);
    if (record.input >= 0 || record.storage >= 0) ok = TN_ARENA_PUSH(&recording->arena, &records, record);
  }
  tn_free(ancestors.at);
  *position = -1;
  if (!ok || records.count == 0) return ok;
  for (*position = 0; *position < recording->ancestor_sets.count; ++*position)
    if (are_equal(&recording->ancestor_sets.at[*position], &records)) return true;
  return TN_ARENA_PUSH(&recording->arena, &recording->ancestor_sets, records);
}

bool tn_record_ancestors(tn_recording *recording, const tn_boundary *boundary) {
  const tn_ancestors *last_set = NULL;
  for (int i = 0, last = -1; i < boundary->n_storages; i++) {
    tn_storage_record *record = &recording->storages.at[i];
    const tn_version *version = tn_version_of(boundary->storages[i]->node);
    record->ancestors = -1;
    record->cut = version->history.cut;
    record->uses_gradient = version->history.uses_gradient;
    record->no_grad = version->history.no_grad && !tn_is_write(version);
    if (!record->form || !version->history.ancestors) continue;
    if (version->history.ancestors != last_set && !record_set(recording, version->history.ancestors, boundary, &last))
      return false;
    last_set = version->history.ancestors;
    record->ancestors = last;
  }
  return true;
}

/* Replaying. */

static bool find_input_ancestors(tn_replay_history *history, const tn_recording *recording, tin_tensor *const *inputs) {
  history->inputs = TN_SCRATCH(tn_ancestor, recording->inputs.count);
  history->behind_inputs = TN_SCRATCH(tn_ancestors *, recording->inputs.count);
  if (!history->inputs || !history->behind_inputs) return false;
  for (int i = 0; i < recording->inputs.count; i++) {
    if (!inputs[i]) continue;
    tn_node *root = tn_gradient_root(tn_peek(inputs[i]));
    if (!root) return false;
    history->inputs[i] = tn_as_ancestor(root);
    /* The function may point the handle elsewhere. */
    if (recording->inputs.at[i].becomes != TN_UNCHANGED && !tn_to_pool(tn_ref(inputs[i]->storage))) return false;
    const tn_version *version = tn_version_of(root);
    if (!version || (!version->expression && !version->history.ancestors)) continue;
    if (!tn_find_ancestors(&root, 1)) return false;
    if (version->history.ancestors && !(history->behind_inputs[i] = tn_to_pool(tn_ref(version->history.ancestors))))
      return false;
  }
  return true;
}

static bool list_missed(tn_replay_history *history, const tn_recording *recording, const tn_nodes *leaves) {
  for (int i = 0; i < recording->differentiated_leaves.count; i++) {
    tn_node *leaf = leaves->at[recording->differentiated_leaves.at[i]];
    const tn_version *version = tn_version_of(leaf);
    if (!version->expression && !version->history.ancestors) continue;
    if (!tn_find_ancestors(&leaf, 1)) return false;
    if (!version->history.ancestors) continue;
    int first = history->missed.count, count = first;
    if (!tn_to_pool(tn_ref(version->history.ancestors)) ||
        !tn_list_ancestors(version->history.ancestors, &history->missed))
      return false;
    for (int j = first; j < history->missed.count; j++)
      if (tn_is_current(history->missed.at[j])) history->missed.at[count++] = history->missed.at[j];
    history->missed.count = count;
  }
  return true;
}

static bool check_fit(const tn_replay_history *history, const tn_recording *recording, tin_tensor *const *inputs,
                      bool *fits) {
  tn_map missed = {0};
  bool ok = true;
  for (int i = 0; ok && i < history->missed.count; i++) {
    tn_storage *storage = history->missed.at[i].storage;
    ok = tn_map_set(&missed, storage, storage);
  }
  for (int i = 0; ok && missed.count > 0 && i < recording->inputs.count; i++)
    *fits &= !recording->inputs.at[i].gradient_is_used || !tn_map_get(&missed, inputs[i]->storage);
  tn_map_free(&missed);
  return ok;
}

bool tn_replay_history_begin(tn_replay_history *history, const tn_recording *recording, tin_tensor *const *inputs,
                             const tn_nodes *leaves, bool *fits) {
  *fits = true;
  return (recording->ancestor_sets.count == 0 || find_input_ancestors(history, recording, inputs)) &&
         list_missed(history, recording, leaves) && check_fit(history, recording, inputs, fits);
}

static tn_ancestors *make_set(const tn_replay_history *history, const tn_ancestor_records *records,
                              tn_storage *const *storages) {
  tn_ancestor *entries = TN_SCRATCH(tn_ancestor, records->count);
  tn_ancestors **parents = TN_SCRATCH(tn_ancestors *, records->count);
  if (!entries || !parents) return NULL;
  int n_entries = 0, n_parents = 0;
  for (const tn_ancestor_record *record = records->at; record < records->at + records->count; record++) {
    tn_ancestor ancestor = record->input >= 0 ? history->inputs[record->input]
                                              : (tn_ancestor){storages[record->storage], 0, record->detach};
    if (!ancestor.storage) continue;
    ancestor.serial = record->is_current ? tn_version_of(ancestor.storage->node)->serial : 0;
    entries[n_entries++] = ancestor;
    if (record->input >= 0 && history->behind_inputs[record->input])
      parents[n_parents++] = history->behind_inputs[record->input];
  }
  return tn_ancestors_new(entries, n_entries, parents, n_parents);
}

bool tn_replay_history_end(const tn_replay_history *history, const tn_recording *recording, tn_storage *const *storages,
                           tn_node *const *versions) {
  tn_ancestors **sets = TN_SCRATCH(tn_ancestors *, recording->ancestor_sets.count);
  for (int i = 0; sets && i < recording->storages.count; i++) {
    const tn_storage_record *record = &recording->storages.at[i];
    if (!versions[i]) continue;
    tn_version *version = tn_version_of(versions[i]);
    version->history.cut = record->cut;
    version->history.uses_gradient = record->uses_gradient;
    version->history.no_grad = record->no_grad;
    if (record->ancestors < 0) continue;
    tn_ancestors **set = &sets[record->ancestors];
    if (!*set && !(*set = make_set(history, &recording->ancestor_sets.at[record->ancestors], storages))) return false;
    version->history.ancestors = tn_ref(*set);
  }
  for (int i = 0; sets && recording->runs_backward && i < history->missed.count; i++)
    if (!tn_mark_views_incomplete(history->missed.at[i], TN_CUT_AT_JIT_INPUT)) return false;
  return sets != NULL;
}
