/* A plan: a schedule flattened into actions over places in memory. plan.c makes and caches them; run.c runs them. */
#ifndef TN_PLAN_H
#define TN_PLAN_H

#include "runtime/program.h"

/* Where one buffer of an action lies. */
typedef struct tn_location {
  int slot;      /* or -1 for a workspace; from the plan's `n_slots` on, a word of its fault record */
  int workspace; /* a position in the plan's list */
  size_t offset; /* at the upper bounds of all sizes */
  /* Of the temporary that it lies in; no bytes for any other buffer. */
  int temporary; /* its number, from 1 on */
  size_t start, bytes;
  tn_node *size; /* as in tn_schedule_buffer */
} tn_location;

typedef enum tn_action_kind {
  TN_ACTION_LAUNCH,
  TN_ACTION_COPY,
  TN_ACTION_HOST_CALL,
  TN_ACTION_LOOP, /* these two bracket the actions of a loop or branch: see repeat.h */
  TN_ACTION_REPEAT,
} tn_action_kind;

typedef struct tn_action {
  tn_action_kind kind;
  tn_device *device;
  const tn_step *step;
  int first_location, first_scalar; /* in the plan's lists; the step has the counts */
  tn_program *program;              /* of a launch */
  tn_device *source;                /* of a copy, or of a loop's flag */
  size_t bytes;                     /* of a copy */
  int partner;                      /* the REPEAT of a LOOP, and the other way round */
  int weight;                       /* how often one run may come to it; a guess if that is very often */
  int position;                     /* in the plan's own schedule, of the step that it is part of */
} tn_action;

struct tn_plan {
  tn_object object;
  tn_digest key;
  tn_plan *newer, *older; /* in the cache */

  TN_LIST(tn_action) actions;
  TN_LIST(tn_location) locations;
  tn_nodes scalars;
  TN_LIST(tn_workspace) workspaces;
  TN_LIST(tn_program *) programs; /* each once; a forward pass has those of its backward pass too */
  TN_LIST(int) uses;              /* how often a run may launch each */
  TN_LIST(void *) held;           /* the objects that all of these point into */

  int *by_start, *by_end; /* the locations of temporaries, in two orders, if some have symbolic sizes */
  int n_temporaries;

  int n_slots;
  int last_temporary; /* no number of a temporary is greater */
  int record_device;  /* of its fault record, or -1 if it has no checks */
  TN_LIST(tn_graph_output) outputs;

  bool brief; /* so quick that letting go of the lock would cost more than it gains */
  bool calls_host;
  bool all_compiled;    /* no program will change again */
  size_t scratch_bytes; /* then, for the launches on a stream */
  bool is_parallel;     /* one of its kernels on the CPU is shared among threads */
  int64_t runs;
  struct tn_run_state *idle_state;

  /* See constants.h. */
  int64_t serial;
  bool forgoes_setup;
  struct tn_bindings *bindings;
};

/* Making a plan: these give an empty one with a reference, hand it the caller's reference to an object, start an action
 * whose locations and scalars come next, and complete it. */
tn_plan *tn_plan_new(void);
bool tn_plan_hold(tn_plan *plan, void *object);
bool tn_plan_begin_action(tn_plan *plan, tn_action action);
bool tn_plan_finish(tn_plan *plan);

/* temporaries.c */
bool tn_order_temporaries(tn_plan *plan);
/* Gives each location its offset at these sizes. `bytes` gets the size of each workspace, and then of the saved slot.
 */
tin_status tn_fit_temporaries(const tn_plan *plan, const tin_scalar *scalars, size_t *offsets, size_t *bytes);

/* The working state of one run. */
void tn_run_state_free(const tn_plan *plan, struct tn_run_state *state);

#endif
