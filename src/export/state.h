/* The state that a function keeps in tensors from outside, as it was before an export ran the function. */
#ifndef TN_EXPORT_STATE_H
#define TN_EXPORT_STATE_H

#include "tensor/observer.h"

typedef struct tn_saved_tensor {
  tin_tensor *handle;
  tn_storage *storage; /* that it had then */
  tin_tensor *copy;    /* of all of that */
  tn_node *view;       /* the handle's, over the copy */
  bool had_gradient;
} tn_saved_tensor;

/* A write to a storage that the first run created. */
typedef struct tn_saved_write {
  tn_storage *storage;
  int64_t run;        /* the serial at which the run started that made the write */
  tin_tensor *before; /* in the first run, a copy of what it overwrote */
  bool is_undone;
} tn_saved_write;

/* Starts as {0}. */
typedef struct tn_export_state {
  const tn_observer_methods *inner;          /* of the run's own observer */
  int64_t first_run, second_run, latest_run; /* the serials at which those started */
  bool failed;
  TN_LIST(tn_saved_write) writes;
  TN_LIST(tn_saved_tensor) saved;
  tn_map copies; /* by storage */
} tn_export_state;

/* Calls the function, under an observer. The first such call saves the tensors that it uses. */
tin_tuple *tn_run_saving_state(tn_export_state *state, tin_function function, void *context,
                               tin_tensor *const *arguments, int n_arguments);
/* Gives those that the latest call changed their saved values, and frees the state. */
tin_status tn_restore_state(tn_export_state *state);

#endif
