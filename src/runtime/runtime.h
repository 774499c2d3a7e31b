/* Devices, their memory, and plans that run on them. Call these between tn_enter and tn_leave. */
#ifndef TN_RUNTIME_H
#define TN_RUNTIME_H

#include "backend/streams.h"
#include "ir/registry.h"
#include "schedule/schedule.h"

const tin_target *tn_device_target(int device);
/* Waits, and raises a fault that this thread's work has met there. */
tin_status tn_device_synchronize(int device);

/* What is known of how a buffer's values are used: see constants.c. Times count runs of plans. */
typedef struct tn_constancy {
  uint64_t stamp;                    /* stands for its values once they count as constant, and is 0 before */
  int64_t reads, first_read;         /* since it was written, and when */
  int64_t reader, repeats;           /* the serial of one plan among those, and how often that came again */
  int64_t patience;                  /* the repeats that do not yet make it a constant */
  TN_LIST(struct tn_kept *) derived; /* the kept results that it is a source of */
  struct tn_kept *stand_in;          /* the one that has its values while it has no memory */
  int64_t needed_until;              /* it keeps its memory until then, */
  int pins, restores;                /* while runs or copies use it, and for longer each time that it needed it back */
  int loans;                         /* of its memory to other libraries */
  bool was_lent, is_on_stream;       /* they know its address, or their streams read it */
} tn_constancy;

/* A block of one device's memory. Functions that make one give the caller one reference. */
typedef struct tn_buffer {
  tn_object object;
  int device;
  size_t bytes;
  tin_memory memory;
  struct tn_block *block;       /* NULL for memory that somebody else allocated, and while it has a stand-in */
  void (*release)(void *owner); /* gives such memory back */
  void *owner;
  tn_constancy constancy;

  /* See fault.h. */
  tn_fault fault;    /* that its values follow from */
  uint64_t suspects; /* the unsettled runs that they follow from */
  struct tn_buffer *next_suspect, *previous_suspect;
} tn_buffer;

tn_buffer *tn_buffer_new(int device, size_t bytes);
/* Calls release(owner) when the buffer dies, but not if this fails. */
tn_buffer *tn_buffer_wrap(int device, void *base, size_t bytes, void (*release)(void *owner), void *owner);
tin_status tn_buffer_upload(tn_buffer *to, size_t offset, const void *from, size_t bytes);
tin_status tn_buffer_download(tn_buffer *from, size_t offset, void *to, size_t bytes);
/* Raises a fault that this thread's work has met, or that the buffer's values follow from. A download does too. */
tin_status tn_buffer_verify(const tn_buffer *buffer);
/* Whether others can write its memory unseen. */
static inline bool tn_buffer_is_shared(const tn_buffer *buffer) {
  return buffer->constancy.loans > 0 || (!buffer->block && !buffer->constancy.stand_in);
}
/* Gives the buffer its memory back, if a packed copy stands in for it. Call it before using `memory`. */
tin_status tn_buffer_restore(tn_buffer *buffer);
/* Does that, and forgets what was computed from its values. Call it before they change. */
tin_status tn_buffer_changes(tn_buffer *buffer);
/* Says that the reads so far do not make it a constant, as for a function's argument. */
void tn_buffer_varies(tn_buffer *buffer);

struct tn_device;

/* A schedule with its programs. */
typedef struct tn_plan tn_plan;

/* The cached plan for a graph's structural key, or NULL. Options that change code are added to the key here. A plan
 * that these two return is a temporary of the pool. */
tn_plan *tn_plan_find(tn_digest key);
/* Schedules `graph` and caches the plan under `key`. */
tn_plan *tn_plan_make(tn_digest key, const tn_graph *graph);
/* Empties the cache. */
void tn_plans_forget(void);
/* Compiles what is due. With `compile_all`, leaves nothing to the interpreter that a compiler could take. */
tin_status tn_plan_compile(tn_plan *plan, bool compile_all);
/* See tn_programs_lack_call. */
bool tn_plan_lacks_call(const tn_plan *plan);
/* Whether the CPU can compile, and does not depend on the disk cache alone. */
bool tn_can_compile_for_host(void);
/* Raises the fault that one of the plan's inputs follows from, if any is known. */
tin_status tn_plan_admit(const tn_plan *plan, tn_buffer *const *slots);
/* Raises the fault that this thread's latest run met on the host. That run did not fail: the slots that it could not
 * give good values are marked. */
tin_status tn_plan_verdict(void);

/* Plans that run on memory which their caller lends them. */

/* Schedules a graph as a plan for each pass, which are not cached and have their scratch memory among
 * their buffers. The caller gets a reference to each that is set. Fails unless they only launch kernels, on `device`.
 */
bool tn_plan_make_passes(const tn_graph *graph, const struct tn_device *device, tn_plan *passes[2],
                         size_t *saved_bytes);
/* Sets `uses[slot]` for each slot that such a plan touches, and gives the size of its workspace. */
size_t tn_plan_needs(const tn_plan *plan, bool *uses);
/* Its workspace at these sizes. Sets `*saved_bytes` too, if that depends on them. */
tin_status tn_plan_measure(tn_plan *plan, const tin_scalar *scalars, size_t *workspace_bytes, size_t *saved_bytes);
bool tn_plan_writes(const tn_plan *plan, int slot);

typedef struct tn_loan {
  const tin_memory *slots;
  void *workspace;  /* NULL for the device's own */
  tn_stream stream; /* if the device has streams. The caller sets its handle */
  int n_inputs;     /* the first slots, and the only ones with values before a forward pass */
  const size_t *input_bytes;
} tn_loan;

/* One run of a plan, with its setup done: see constants.h. All runs on buffers go through this. */
typedef struct tn_binding {
  tn_plan *whole;
  tn_buffer *const *given; /* for each of its slots; with a loan, a promised constant or else NULL */
  const tin_scalar *scalars;
  tn_loan *loan; /* or NULL */
  bool compiles_all, forgoes_setup;
  bool may_start_early; /* while its kernels compile: see head_start.h */
  int n_new_slots;      /* then, with no loan, the last so many are buffers with no values yet */

  /* What to run in its place, which lasts as long as the pool's temporaries do. */
  tn_plan *plan;
  tn_buffer *const *slots;
  uint8_t *uses;

  bool has_written; /* whether the run came so far that, if it failed, the slots that it writes hold no valid values */
} tn_binding;
/* Sets what to run, and prepares that plan. Call tn_plan_unbind after the run, or after a failure. */
tin_status tn_plan_bind(tn_binding *binding);
void tn_plan_unbind(const tn_binding *binding);
/* Does all that can fail before a launch: reserving the workspace, and compiling, unless that is left to the run. */
tin_status tn_binding_prepare(const tn_binding *binding);
/* Runs a prepared plan, with the lock released unless the work is tiny. With `may_stop` it heeds
 * tin_set_interrupt_check, unless it calls a host function. */
tin_status tn_binding_run(tn_binding *binding, bool may_stop);
tin_status tn_binding_run_lent(tn_binding *binding);
/* For a plan that trains: it keeps nothing between runs. */
void tn_plan_forgo_setup(tn_plan *plan);

#endif
