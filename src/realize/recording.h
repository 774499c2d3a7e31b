/* A recorded call of a function: its plans, and where each replay finds their memory and numbers.
 *
 * The function's inputs are its arguments, the handles it reached by closure, and the gradients of those that it read.
 * A trace of all inputs gives a guard, which a replay must match, and the leaves and variables to replay with. */
#ifndef TN_RECORDING_H
#define TN_RECORDING_H

#include "realize/realize.h"
#include "tensor/history.h"

typedef struct tn_input {
  enum { TN_INPUT_ARGUMENT, TN_INPUT_CLOSURE, TN_INPUT_GRADIENT } kind;
  int number;         /* of the argument, or of the input whose gradient this is */
  tin_tensor *handle; /* of a closure */
  /* What the function left in the handle and in its gradient: an entry of `handles`, or one of these two. */
  int becomes, gradient_becomes;
  bool gradient_is_used; /* the function asked for a gradient of its storage, which must then be whole */
} tn_input;
enum { TN_UNCHANGED = -1, TN_NO_GRADIENT = -2 };

/* One buffer, for the length of a replay. */
typedef struct tn_allocation_record {
  int leaf, part;   /* an input's, unless `leaf` is -1 */
  tn_buffer *fixed; /* the same in every replay, unless NULL */
  int device;       /* or else allocated when a step first writes it, */
  size_t bytes;     /* at most */
  tn_node *size;    /* the bytes in use if they are symbolic, else NULL */
  int last_step;    /* and freed after this one */
} tn_allocation_record;

typedef struct tn_scalar_record {
  int variable; /* of the inputs' trace and then of the found sizes, or -1 for `value` */
  tin_scalar value;
} tn_scalar_record;

typedef struct tn_step_record {
  tn_plan *plan;
  int n_slots, n_scalars;
  int *slots; /* entries of `allocations` */
  tn_scalar_record *scalars;
  tn_member *member; /* if the plan is a general one */
} tn_step_record;

/* A size that depends on values: a variable that a replay sets on its way. */
typedef struct tn_found_size {
  int step, allocation; /* which computes it, and where it then is */
  int64_t most;
  int first_requirement; /* those from here on may need it */
} tn_found_size;

/* An ancestor that is an input, or else one of the storage records. */
typedef struct tn_ancestor_record {
  int input, storage; /* the other is -1 */
  int64_t detach;     /* for a storage */
  bool is_current;    /* the function did not write to it afterwards */
} tn_ancestor_record;
typedef TN_LIST(tn_ancestor_record) tn_ancestor_records;

/* A storage as the function left it. Nodes here have a PARAM for the storage and a SCALAR for each input variable. */
typedef struct tn_storage_record {
  int input;      /* whose storage this was at the start, or -1 for a new one */
  tn_node *form;  /* a PARAM like the last version, or NULL if that is still the first */
  int allocation; /* of its first buffer, or -1 if it is lost */
  tin_dtype stored;
  tn_state state;
  bool is_gradient;
  int ancestors; /* an entry of `ancestor_sets`, or -1; this and the rest are as in tn_history */
  tn_cut cut;
  bool no_grad, uses_gradient;
} tn_storage_record;

typedef struct tn_handle_record {
  int storage;
  tn_node *view;
} tn_handle_record;

typedef struct tn_recording {
  tn_object object;
  tn_arena arena;
  TN_LIST(void *) held; /* a reference to each object named here */
  tn_digest guard;
  TN_LIST(tn_input) inputs;
  TN_LIST(tn_allocation_record) allocations;
  TN_LIST(tn_step_record) steps;
  TN_LIST(tn_found_size) found_sizes;
  TN_LIST(int) written_leaves;
  tn_nodes requirements; /* each must be at least 0 */
  TN_LIST(tn_storage_record) storages;
  TN_LIST(tn_handle_record) handles;
  TN_LIST(int) results; /* entries of `handles` */
  TN_LIST(tn_ancestor_records) ancestor_sets;
  TN_LIST(int) differentiated_leaves; /* at which a gradient inside the function stopped, */
  bool runs_backward;                 /* and whether one of those was backward's */
} tn_recording;

/* The first of the requirements that are checked once `n_found` sizes are found. */
static inline int tn_first_requirement(const tn_recording *recording, int n_found) {
  if (n_found > recording->found_sizes.count) return recording->requirements.count;
  return n_found ? recording->found_sizes.at[n_found - 1].first_requirement : 0;
}

/* capture.c */

typedef TN_LIST(uint64_t) tn_hashes;

/* What a run took from its caller's memory, and a replay would keep. The JIT compares it from run to run. */
typedef struct tn_footprint {
  tn_hashes literals; /* the numbers and arrays that became tensors, and the offsets of slices */
  tn_hashes closures; /* the numbers of their handles */
} tn_footprint;

static inline void tn_footprint_free(tn_footprint *footprint) {
  tn_free(footprint->literals.at);
  tn_free(footprint->closures.at);
}

/* One run of a function under capture. The arguments must be computed. */
typedef struct tn_captured_run {
  tin_function function;
  void *context;
  tin_tensor *const *arguments;
  int n_arguments, n_reached; /* as in tin_jit_request */
  bool records;

  /* What the run showed. */
  tn_recording *recording;  /* a temporary of the pool; NULL unless it was asked for and can be replayed */
  tn_footprint footprint;   /* which the caller frees */
  bool uses_outer_variable; /* one that was bound outside the function, and that no input has */
} tn_captured_run;

/* Runs the function, and realizes its results and writes. */
tin_tuple *tn_run_captured(tn_captured_run *run);
/* The same for a caller that wants only the recording, or with NULL not even that. */
tin_tuple *tn_capture_call(tin_function function, void *context, tin_tensor *const *arguments, int n_arguments,
                           tn_recording **recording);
/* Computes an input, which may be NULL, unless it is cheap enough to be part of the function's plans. */
tin_status tn_compute_if_costly(tin_tensor *x);
/* Adds an input, which may be NULL, to a trace. `view` is its node. */
bool tn_trace_input(tn_trace *trace, const tin_tensor *x, tn_node *view);

/* size.c */

/* Reads an int64, and fails unless it lies between 0 and `most`. */
tin_status tn_read_size(tn_buffer *count, int64_t most, int64_t *size);
/* The results of a recorded run with the values of its found sizes in their shapes, as any other call gives them. */
tin_tuple *tn_with_plain_sizes(const tin_tuple *results);

/* replay_history.c */

/* The inputs of a run that is being recorded, as ancestors, and the storage of each storage record. */
typedef struct tn_boundary {
  const tn_ancestor *inputs;
  tn_storage *const *storages;
  int n_inputs, n_storages;
} tn_boundary;
bool tn_record_ancestors(tn_recording *recording, const tn_boundary *boundary);

/* Starts as {0}. Free `missed.at` afterwards; the rest is in the pool. */
typedef struct tn_replay_history {
  tn_ancestor *inputs;
  tn_ancestors **behind_inputs; /* the ancestors of each, or NULL */
  tn_ancestor_list missed;      /* the tensors to which the function's gradients would have gone on */
} tn_replay_history;
/* Call this before the inputs change. Clears `*fits` if the function would use a gradient that these inputs make
 * incomplete. It must then run, to raise the error. */
bool tn_replay_history_begin(tn_replay_history *history, const tn_recording *recording, tin_tensor *const *inputs,
                             const tn_nodes *leaves, bool *fits);
/* `versions` has the new BUFFER node, or NULL, for each storage record. */
bool tn_replay_history_end(const tn_replay_history *history, const tn_recording *recording, tn_storage *const *storages,
                           tn_node *const *versions);

/* replay.c */

/* Fills `inputs` with what the recording's inputs are now, and traces them. */
tin_status tn_find_inputs(const tn_recording *recording, tin_tensor *const *arguments, tin_tensor **inputs,
                          tn_trace *trace);
/* Sets `*results`, or leaves it NULL if the inputs do not match the recording's guard. */
tin_status tn_replay(tn_recording *recording, tin_tensor *const *arguments, tin_tuple **results);

#endif
