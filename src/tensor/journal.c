/* Noting the writes of a body, and undoing them. */
#include "tensor/journal.h"

_Thread_local tn_journal *tn_current_journal;

void tn_journal_begin(tn_journal *journal, int64_t start) {
  *journal = (tn_journal){.start = start, .outer = tn_current_journal};
  tn_current_journal = journal;
}

/* The random counter is outside even if the body's draw was the one that made it. */
static bool is_outside(const tn_journal *journal, const tn_storage *storage) {
  return tn_version_of(storage->node)->lineage < journal->start || storage->keeps_versions;
}

void tn_journal_note_placing(tn_journal *journal, const tn_storage *storage) {
  for (; journal; journal = journal->outer) journal->read_a_number |= is_outside(journal, storage);
}

void tn_journal_note(tn_journal *journal, tn_storage *storage) {
  if (!is_outside(journal, storage)) return;
  for (int i = 0; i < journal->entries.count; i++)
    if (journal->entries.at[i].storage == storage) return;
  if (!TN_PUSH(&journal->entries, (tn_journal_entry){storage, storage->node})) {
    journal->failed = true;
    return;
  }
  tn_ref(storage);
  tn_ref(storage->node);
}

bool tn_journal_end(tn_journal *journal) {
  tn_current_journal = journal->outer;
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
