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

/* A tensor from outside whose `grad` the body read or set. The tensors end as temporaries of the pool too. */
typedef struct tn_journal_grad {
  tin_tensor *x, *before, *after;
  bool is_read;     /* while it still had what an earlier trip would leave */
  bool is_replaced; /* or cleared, whatever it had */
  bool is_started;  /* by backward, where there was none. Unless it is replaced, the trips then add up */
} tn_journal_grad;

typedef enum tn_grad_access { TN_GRAD_READ, TN_GRAD_REPLACE, TN_GRAD_START } tn_grad_access;

typedef struct tn_journal {
  int64_t start; /* storages from this serial on are the body's own */
  TN_LIST(tn_journal_entry) entries;
  TN_LIST(int64_t) reads; /* the lineages of the storages whose values the body has read on the host */
  TN_LIST(tn_journal_grad) grads;
  bool clears_grads;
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
/* Notes likewise that the `grad` of `x` is read, or becomes `gradient`. That is no write, so this fails if the body
 * would depend on what an earlier trip left there. */
bool tn_journal_note_grad(tn_journal *journal, tin_tensor *x, tn_grad_access access, const tin_tensor *gradient);
/* Whether the storage was there before the body. */
bool tn_journal_is_outside(const tn_journal *journal, const tn_storage *storage);
/* Gives each storage its old version back, and each tensor its `grad`. Fails if the body repeats, and has read what it
 * writes. The caller frees `entries.at` and `grads.at`, after a failure too. */
bool tn_journal_end(tn_journal *journal, const char *op);

#endif
