/* Computing pending versions. A *job* is one request for that: it traces what is wanted, gives each version a role,
 * finds or makes a plan, runs it, and fills the versions in.
 *
 *   realize.c          the job: what to store, and what a run changes
 *   readers.c          lazy tensors outside the job that read what it overwrites
 *   plan.c             the plan for a job, from the cache if it has been seen
 *   close.c            the graph for a new plan, by the passes of src/transform
 *   families.c         one plan for graphs that differ only in their sizes
 *   buffer_lock.c      keeps threads from using memory that another is writing
 *   retention.c        how much gradient history computed versions keep
 *   backlog.c          computes the lazy tensors that hold on to too much data
 *   read.c, upload.c   values to the host and from it
 *   sharing.c          memory that others can write; shared_reads.c, the lazy tensors that read it
 *   size.c             sizes that depend on values
 *   jit.c              the JIT's cache; capture.c and record.c record a run; replay.c and replay_history.c repeat it */
#ifndef TN_REALIZE_H
#define TN_REALIZE_H

#include "realize/families.h"
#include "transform/trace.h"

#include <pthread.h>

/* Computes those of the BUFFER nodes `nodes` that are pending, in one plan. Each is the latest version of a storage.
 * They keep their gradient history. */
tin_status tn_materialize(const char *op, tn_node *const *nodes, int n_nodes);
/* The same for a read, of any versions. The user may differentiate them afterwards, so what that needs is kept. */
tin_status tn_materialize_for_read(const char *op, tn_node *const *nodes, int n_nodes);

/* For each node of an order of tn_value_edge, whether it takes costly work. It lies in the pool. */
bool *tn_find_costly(const tn_order *order);
/* Whether a tensor may be stored merely because it is needed a second time. */
bool tn_is_small_enough_to_keep(const tn_node *node);

/* What a job does with a version: any of these bits. */
enum {
  TN_ROLE_WANTED = 1,
  TN_ROLE_IN_PLACE = 2,    /* a write that happens in the memory of a computed version */
  TN_ROLE_OVERWRITTEN = 4, /* such a write follows it */
  TN_ROLE_SUPERSEDED = 8,  /* a write follows it that has no memory to go to */
  TN_ROLE_STORED = 16,     /* it is computed when the job ends */
  TN_ROLE_READ = 32,       /* it is overwritten, and the job uses its values too */
};

/* The role of each node of an order. */
typedef struct tn_roles {
  const tn_order *order;
  TN_LIST(uint8_t) bits;
} tn_roles;
/* `node` must be in the order. */
static inline uint8_t *tn_role_at(const tn_roles *roles, const tn_node *node) {
  return &roles->bits.at[tn_order_find(roles->order, node)];
}
/* 0 for a node that is not. */
static inline uint8_t tn_role_of(const tn_roles *roles, const tn_node *node) {
  int position = tn_order_find(roles->order, node);
  return position < 0 ? 0 : roles->bits.at[position];
}

typedef TN_LIST(tn_buffer *) tn_buffers;

typedef enum tn_purpose { TN_TO_COMPUTE, TN_TO_READ, TN_TO_REALIZE } tn_purpose;

/* Its lists of nodes hold BUFFER nodes. */
typedef struct tn_job {
  const char *op;
  tn_purpose purpose;
  tn_node *const *wanted;
  int n_wanted;
  tn_trace trace;
  tn_roles roles;     /* for the trace */
  tn_nodes effects;   /* for each memory that the job writes in place, the last of those writes */
  tn_nodes targets;   /* for each effect, the computed version that has the memory now */
  tn_nodes results;   /* what gets new memory */
  tn_nodes discarded; /* unread gradients to discard, which could not be computed afterwards; each has a reference */
  int default_device; /* for results that have none */
  tn_buffers slots;   /* of the leaves, then of the results, each with a reference */
  tn_buffers written;
  bool *varies;       /* NULL, or for each constant of the trace whether it is a scalar. It lies in the pool */
  tn_scalars scalars; /* the variables, the constants that vary, and the numbers of a general plan */
  tn_member *member;  /* if it has one of those */
} tn_job;

/* plan.c: the plan for a job, a temporary of the pool. Fills job->scalars. */
tn_plan *tn_job_plan(tn_job *job);

/* close.c: the job as a graph that is ready to schedule. `generalizer` is NULL, or has the numbers of its trace. */
struct tn_generalizer;
bool tn_lower_job(const tn_job *job, struct tn_generalizer *generalizer, tn_graph *graph, tn_arena *arena);

/* readers.c */

/* Who outside a job reads the versions that have TN_ROLE_OVERWRITTEN, and what to do about each. */
typedef struct tn_readers {
  tn_nodes run_first; /* lazy tensors to compute now */
  tn_nodes copies;    /* overwritten versions to keep a copy of */
  tn_nodes discarded; /* unread gradients to discard */
} tn_readers;
/* Looks only at lazy storages whose version is older than `before`. With `may_copy` false, readers run first if
 * they can, except those of a kept version. */
bool tn_find_readers(const tn_nodes *overwritten, const tn_roles *roles, int64_t before, bool may_copy,
                     tn_readers *readers);
void tn_readers_free(tn_readers *readers);
/* Computes the lazy tensors older than `before` that read one of the BUFFER nodes `leaves`, ahead of a write to those.
 * A kept leaf that has readers moves to a copy instead. Sets `*computed` if it did either. */
tin_status tn_run_readers(const char *op, const tn_nodes *leaves, int64_t before, bool *computed);

/* retention.c */

/* Gives TN_ROLE_STORED to the overwritten versions that the job's gradient history may need. */
void tn_keep_for_history(const tn_job *job);
/* Once the job's outputs are computed, cuts the histories that are of no use or hold too much. */
void tn_trim_histories(const tn_job *job, bool overwrote_weights);
/* What realize does to the histories of the BUFFER nodes `nodes`, once they are computed. */
void tn_trim_realized(tn_node *const *nodes, int n_nodes);
/* What a JIT does to them. */
bool tn_cut_at_jit(tn_node *const *nodes, int n_nodes);
static inline size_t tn_history_limit(void) { return (size_t)tn_option(TN_OPTION_HISTORY_MB) << 20; }

/* backlog.c: call it when a tensor with `bytes` of new data is made, and no graph is half built. It may run a plan. */
tin_status tn_limit_backlog(const char *op, size_t bytes);

/* buffer_lock.c */

typedef struct tn_buffer_lock {
  const tn_buffers *used, *written; /* entries may be NULL */
  pthread_t thread;
  struct tn_buffer_lock *next;
} tn_buffer_lock;
/* Sets `*acquired` if no lock that is held conflicts with this one. Otherwise waits a moment with the library's lock
 * released, after which the caller must plan afresh. */
tin_status tn_try_lock_buffers(const char *op, tn_buffer_lock *lock, bool *acquired);
void tn_unlock_buffers(tn_buffer_lock *lock);

#endif
