/* The state of one run under the JIT, which capture.c and record.c share. */
#ifndef TN_RECORDER_H
#define TN_RECORDER_H

#include "realize/recording.h"
#include "tensor/build.h"
#include "tensor/observer.h"

/* An input as it was when the function first used it. */
typedef struct tn_first_use {
  tin_tensor *handle; /* NULL for a gradient that was not there */
  tn_storage *storage;
  tn_node *version; /* the storage's BUFFER node before the function wrote to it */
  tn_node *form;    /* the handle's view, over a PARAM; it may be NULL if the run is not recorded */
  bool gradient_seen, gradient_set;
} tn_first_use;

typedef struct tn_recorder {
  tn_observer observer;
  tn_captured_run *run;
  bool records; /* the first run of a key is only observed */
  bool broken;  /* a failure left the recording short of something */
  /* This run must not be replayed: another thread wrote or computed something that it uses, such as the random
   * counter, or it bound a variable to the very value that an input has. */
  bool is_unrepeatable;
  tn_nodes bound; /* the variables that the function bound */
  tn_nodes found; /* and the sizes that it found */
  tn_recording *recording;
  tn_trace inputs;
  int n_allocations_before_results; /* of the job that is running */
  TN_LIST(tn_first_use) uses;       /* one for each input */
  TN_LIST(tn_storage *) storages;   /* one for each storage record */
  TN_LIST(void *) held;
  tn_map input_of_handle, input_of_storage, record_of_storage; /* positions, plus 1 */
  tn_map allocation_of_version;       /* of its first buffer, plus 1, by the version's serial */
  tn_map placeholders;                /* from each input variable to its SCALAR */
  tn_map spellings, size_of_spelling; /* see size.c */
} tn_recorder;

#define RECORD(recording, list, ...) TN_ARENA_PUSH(&(recording)->arena, &(recording)->list, __VA_ARGS__)

static inline int position_in(const tn_map *map, const void *key) { return (int)(intptr_t)tn_map_get(map, key) - 1; }
static inline bool set_position(tn_map *map, const void *key, int position) {
  return tn_map_set(map, key, (void *)(intptr_t)(position + 1));
}

/* These keep `object` for as long as the run lasts, or the recording lives. */
static inline void *hold(tn_recorder *r, void *object) {
  return object && TN_PUSH(&r->held, object) ? tn_ref(object) : NULL;
}
static inline void *hold_for_replay(tn_recording *recording, void *object) {
  return object && RECORD(recording, held, object) ? tn_ref(object) : NULL;
}

/* A *form* is a view over a PARAM in place of a version, so that it fits any storage of that shape. */
static inline tn_node *form_of(const tn_node *base) {
  return tn_leaf(TIN_OP_PARAM, 0, base->shape, base->rank, base->dtype, base->placement);
}
static inline tn_node *view_form(tin_tensor *x) { return tn_view_over(tn_peek(x), form_of(x->storage->node), false); }

/* The entry of `allocations` for the first buffer of `version`, or -1. */
static inline int allocation_of(const tn_recorder *r, const tn_version *version) {
  return position_in(&r->allocation_of_version, (const void *)(intptr_t)version->serial);
}
/* For memory that is there before a replay starts: that of the input trace's `leaf`, or for -1 the same every time. */
bool tn_record_existing(tn_recorder *r, const tn_version *version, int leaf);
/* Computes the function's results and writes. */
bool tn_realize_outcomes(tn_recorder *r, const tin_tuple *results);
/* Then notes where they are. */
bool tn_record_outcomes(tn_recorder *r, const tin_tuple *results);

#endif
