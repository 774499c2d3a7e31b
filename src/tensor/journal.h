/* The body of a loop or branch runs once, to build its graph, and writes to tensors as any code does. Those writes must
 * happen on each trip instead, or never. So while it runs a journal notes them, and they are then undone. */
#ifndef TN_JOURNAL_H
#define TN_JOURNAL_H

#include "tensor/storage.h"

/* A storage from outside that the body wrote. Each field is a temporary of the pool once the journal has ended. */
typedef struct tn_journal_entry {
  tn_storage *storage;
  tn_node *before, *after; /* its BUFFER nodes */
} tn_journal_entry;

typedef struct tn_journal {
  int64_t start; /* storages from this serial on are the body's own */
  TN_LIST(tn_journal_entry) entries;
  bool failed;
  bool read_a_number; /* the body may have taken one of those storages for the constant that it was */
  struct tn_journal *outer;
} tn_journal;

/* This thread's innermost, or NULL. A change that is no write, and is to stay, hides it for the moment. */
extern _Thread_local tn_journal *tn_current_journal;

void tn_journal_begin(tn_journal *journal, int64_t start);
/* Notes that `storage` is about to advance. */
void tn_journal_note(tn_journal *journal, tn_storage *storage);
/* Notes, in this journal and those around it, that `storage` had no memory and is about to get some. */
void tn_journal_note_placing(tn_journal *journal, const tn_storage *storage);
/* Gives each storage its old version back. The caller frees `entries.at`, after a failure too. */
bool tn_journal_end(tn_journal *journal);

#endif
