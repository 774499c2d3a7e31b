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
  TN_LIST(int64_t) reads;              /* the lineages of the storages whose values the body has read on the host */
  TN_LIST(const tin_tensor *) cleared; /* the tensors from outside whose `grad` it has cleared */
  bool repeats, is_branch, failed;
  bool read_a_number; /* the body may have taken one of those storages for the constant that it was */
  struct tn_journal *outer;
} tn_journal;

/* This thread's innermost, or NULL. A change that is no write, and is to stay, hides it for the moment. */
extern _Thread_local tn_journal *tn_current_journal;

void tn_journal_begin(tn_journal *journal, int64_t start, bool repeats);
/* Notes that `storage` is about to advance. */
void tn_journal_note(tn_journal *journal, tn_storage *storage);
/* Notes, in this journal and those around it, that `storage` had no memory and is about to get some. */
void tn_journal_note_placing(tn_journal *journal, const tn_storage *storage);
/* Notes likewise that `nodes` are computed now, once. Fails if that would carry out one of the body's writes. */
bool tn_journal_note_read(tn_journal *journal, const char *op, tn_node *const *nodes, int n_nodes);
/* Notes likewise that `x` gets another `grad`, or none. That is no write, so this fails if the body depends on it. */
bool tn_journal_note_grad(tn_journal *journal, const tin_tensor *x, const tin_tensor *gradient);
/* Whether the storage was there before the body. */
bool tn_journal_is_outside(const tn_journal *journal, const tn_storage *storage);
/* Gives each storage its old version back. Fails if the body repeats, and has read what it writes. The caller frees
 * `entries.at`, after a failure too. */
bool tn_journal_end(tn_journal *journal, const char *op);

#endif
