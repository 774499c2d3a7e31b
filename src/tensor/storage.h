/* Handles, storages and versions: how immutable nodes come to behave as tensors that can be written.
 *
 *   tin_tensor  ->  tn_storage  ->  BUFFER node  ->  tn_version  ->  buffers, or an expression to compute them
 *
 * Each op reads its operands through their BUFFER nodes, so an expression captures the versions of its time, and two
 * equal expressions stay two tensors. Computing a version fills it in, and every graph that names it then reads memory.
 * Call all of this between tn_enter and tn_leave. Functions that take nodes or tensors give NULL for NULL. */
#ifndef TN_STORAGE_H
#define TN_STORAGE_H

#include "runtime/runtime.h"
#include "tensor/tensor.h"

typedef struct tn_storage tn_storage;
typedef struct tn_version tn_version;
typedef struct tn_ancestors tn_ancestors; /* see history.h */

/* Why a gradient cannot follow a path. */
typedef enum tn_cut {
  TN_NOT_CUT,
  TN_CUT_BY_REALIZE,
  TN_CUT_BY_JIT,
  TN_CUT_AT_JIT_INPUT,
  TN_CUT_BY_UPDATE, /* of weights */
  TN_CUT_BY_WRITE,  /* to the tensor that the path leads to */
  TN_CUT_BY_LIMIT,  /* on memory */
  TN_CUT_BY_COPY,
} tn_cut;

/* The values of a storage between two writes. It is pending (an expression and no buffers), computed (buffers, and
 * perhaps the expression still, as gradient history), or lost (neither). */
struct tn_version {
  tn_object object;
  int64_t serial;       /* an expression names only versions with lower ones */
  int64_t lineage;      /* the serial of its storage's first version */
  const void *thread;   /* stands for the thread that made it */
  tn_node *node;        /* the BUFFER node that owns this */
  tn_storage *storage;  /* while this is the latest version of a live storage */
  tn_storage *former;   /* afterwards, a weak reference to that storage */
  tn_node *expression;  /* over the BUFFER nodes of other versions */
  tn_version *previous; /* for a pending write: the version whose memory it changes, which `expression` holds */
  tn_version *sibling;  /* a ring of the pending versions that one call produces, if it must run only once */

  bool constant; /* of rank 0, with no device, and known to be `value` */
  tin_scalar value;
  bool wide_number;    /* such a constant, made from a plain number past 32 bits: see integers.h */
  bool written;        /* a write made it */
  bool dense;          /* it ends fusion, and is stored */
  bool in_memory;      /* it has buffers, or is a write to a version that is in memory */
  bool read_only;      /* its buffers must not be written */
  bool kept;           /* see tn_keep_versions */
  bool differentiated; /* a gradient has reached it */
  bool evaluated;      /* a plan has used it without storing it */
  bool overwritten;    /* a later version took its buffers */
  bool has_successor;  /* its storage has moved on */
  bool is_alias;       /* it stands for its expression: see graph.c */
  bool is_proposal;    /* a store that has not landed yet: likewise */
  bool failed;         /* a launch failed while writing it */
  bool incomplete;     /* it stands for a gradient that lacks a path, for the reason in `cut` */
  bool counted;        /* its memory is in the estimate of what histories hold */
  bool no_grad;        /* it was made under NO_GRAD */
  bool uses_gradient;  /* it is a gradient, or is known to be computed from one */

  tn_ancestors *ancestors;   /* NULL until its history is about to go, and for a leaf */
  tn_cut cut;                /* why its history went; TN_CUT_BY_REALIZE too if it outlasted a realize */
  int64_t plan;              /* counts the plans that left a history */
  tn_version *newer, *older; /* among tn_kept_histories */

  uint8_t role;     /* scratch for the one realize that is being planned */
  tin_dtype stored; /* the dtype in the buffers, which is never weak */
  int n_buffers;    /* one for each device */
  tn_buffer *buffers[];
};

struct tn_storage {
  tn_object object;
  tn_node *node;       /* the BUFFER node of the latest version */
  tin_tensor *handles; /* every handle on it */
  bool is_gradient;    /* tin_backward made it */
  bool is_awaited;     /* it may be a weight's: its tensor's was cleared, or no tensor had requires_grad */
  bool has_had_gradient;
  int weak_references; /* they keep this struct, with a NULL `node`, but nothing that it held */
  bool listed;         /* it is among tn_lazy_storages */
  int64_t listed_at;   /* the next serial when it last advanced */
  tn_storage *newer, *older;
};

struct tin_tensor {
  tn_object object;
  tn_storage *storage;
  tin_tensor *next, *before; /* the storage's other handles */
  tn_node *view;             /* view ops over `base`, or NULL for the storage as it is */
  tn_node *base;             /* the BUFFER node that was the latest when `view` was last used */
  tin_tensor *grad;
  int requires_grad; /* -1 until it is set */
  bool is_optimized; /* see tin_mark_optimized */
  bool grad_cleared; /* which shows that somebody wants the next one */
  int64_t capture;   /* the recording that made it or has seen it */

  /* Copies of what the node says, for queries that take no lock. */
  tin_dtype dtype;
  const tn_placement *placement; /* of the storage */
  int rank;
  tin_dim shape[];
};

/* Ends a public entry: tn_leave(entry), then the result. */
static inline void *tn_leave_with(tn_entry entry, void *result) {
  tn_leave(entry);
  return result;
}
static inline tin_status tn_leave_status(tn_entry entry, tin_status status) {
  tn_leave(entry);
  return status;
}

/* Versions. */

static inline tn_version *tn_version_of(const tn_node *node) {
  return node->op == TIN_OP_BUFFER ? (tn_version *)node->payload : NULL;
}
static inline bool tn_is_computed(const tn_version *version) { return version->buffers[0] != NULL; }
static inline bool tn_is_pending(const tn_version *version) { return !tn_is_computed(version) && version->expression; }
static inline bool tn_is_lost(const tn_version *version) { return !tn_is_computed(version) && !version->expression; }
/* The storage that it is or was a version of, which may be dead, or NULL. */
static inline tn_storage *tn_owner_of(const tn_version *version) {
  return version->storage ? version->storage : version->former;
}
/* If it has a device, this bit is in the `buffers` of every node that reads it, directly or through other versions. */
static inline uint64_t tn_version_bit(const tn_version *version) {
  return (uint64_t)1 << tn_mix(0, (uint64_t)version->serial) % 64;
}

/* The BUFFER node of a new version that has neither values nor an expression yet. */
tn_node *tn_version_blank(const tin_dim *shape, int rank, tin_dtype dtype, const tn_placement *placement);
/* The BUFFER node of a new version that `expression` defines. */
tn_node *tn_version_pending(tn_node *expression);
/* Gives `version` a reference to each of `buffers`. */
void tn_version_fill(tn_version *version, tn_buffer *const *buffers, tin_dtype stored);
/* Takes its buffers away. */
void tn_version_vacate(tn_version *version);
/* Drops its expression. Unless its ancestors were found first, a gradient then takes it for a leaf: see history.h. */
void tn_version_forget(tn_version *version);
/* The last to be computed of the versions that kept their expression. Follow `older` for the rest. */
tn_version *tn_kept_histories(void);
/* Puts `version` into the ring of `sibling`, which may be itself. */
void tn_version_join(tn_version *version, tn_version *sibling);
void tn_version_leave_ring(tn_version *version);
/* What stands for a pending version in a graph without versions, given its `expression` in that graph. */
tn_node *tn_version_body(const tn_version *version, tn_node *expression);
/* The serial that the next version will get. */
int64_t tn_next_serial(void);
/* Whether this thread made `version`, with the serial `start` or a later one. */
bool tn_is_own_since(const tn_version *version, int64_t start);
/* The bytes that `node` takes on each of its devices when it is stored as `dtype`. */
size_t tn_stored_bytes(const tn_node *node, tin_dtype dtype);

/* Whether NO_GRAD is set for this thread. */
static inline bool tn_is_no_grad(void) { return tn_option(TN_OPTION_NO_GRAD) != 0; }

/* These bracket the library's own graphs, which NO_GRAD must leave alone. */
static inline tn_thread_option tn_suspend_no_grad(void) {
  return tn_swap_option(TN_OPTION_NO_GRAD, (tn_thread_option){.is_set = true, .value = 0});
}
static inline void tn_resume_no_grad(tn_thread_option earlier) { tn_swap_option(TN_OPTION_NO_GRAD, earlier); }

/* Storages. */

/* A storage whose first version is the BUFFER node `node`. The caller gets one reference. */
tn_storage *tn_storage_new(tn_node *node);
static inline void tn_storage_ref_weak(tn_storage *storage) { storage->weak_references++; }
void tn_storage_unref_weak(tn_storage *storage);
/* The newest of the storages with a device whose latest version has an expression. Follow `older` for the rest. */
tn_storage *tn_lazy_storages(void);
/* Whether `storage`, or one after it in that list, may have a version with this serial or a later one. */
static inline bool tn_is_listed_since(const tn_storage *storage, int64_t serial) {
  return storage && storage->listed_at > serial;
}
/* Makes `node`, a BUFFER node of the same shape, the latest version. */
void tn_storage_advance(tn_storage *storage, tn_node *node);
/* Whether the user has retained one of its handles. */
bool tn_storage_is_retained(const tn_storage *storage);

/* Handles. Those that these return are in the user's scope. */

/* `view` is view ops over the latest version of `storage`. */
tin_tensor *tn_handle_new(tn_storage *storage, tn_node *view);
/* A handle on a new storage whose first version is the BUFFER node `node`. */
tin_tensor *tn_tensor_over(tn_node *node);
static inline tin_tensor *tn_tensor_new(tn_node *expression) { return tn_tensor_over(tn_version_pending(expression)); }
/* A handle on the storage of `x`. `view` is view ops over its latest version. */
tin_tensor *tn_tensor_view(tin_tensor *x, tn_node *view);
/* `x` itself. */
static inline tin_tensor *tn_tensor_same(tin_tensor *x) { return tn_to_scope(tn_ref(x)); }
/* Makes `x` a handle on `storage`, seen through `view`, which has the shape of `x`. */
void tn_tensor_rebind(tin_tensor *x, tn_storage *storage, tn_node *view);
/* What `x` holds now, for use in an expression. A recording notes the use. */
tn_node *tn_node_of(tin_tensor *x);
/* The same, unseen by any recording. */
tn_node *tn_peek(tin_tensor *x);
/* The INDEX node that `x` equals, if it is made of integers and variables alone; else NULL, with no failure. */
tn_node *tn_index_of(const tin_tensor *x);
/* Checks what every new storage needs, settles its dtype, and gives its devices. */
const tn_placement *tn_check_storage(const char *op, const tin_dim *shape, int rank, tin_dtype *dtype,
                                     const char *device);
/* Sets x->grad, unseen by any recording. */
void tn_store_grad(tin_tensor *x, tin_tensor *gradient);

struct tin_tuple {
  tn_object object;
  int count;
  tin_tensor *at[];
};

/* Calls a user's function, with the lock released, and gives its results to the current scope. */
tin_tuple *tn_run_function(const char *op, tin_function function, void *context, tin_tensor *const *arguments,
                           int n_arguments);
/* Whether this thread is inside such a function. */
bool tn_is_in_function(void);
/* tn_run_function for grad, jvp or vmap, which need all of the function's graph. Meanwhile tn_is_transforming holds on
 * this thread, so that neither a realize nor a JIT hides a part. */
tin_tuple *tn_run_transformed(const char *op, tin_function function, void *context, tin_tensor *const *arguments,
                              int n_arguments);
bool tn_is_transforming(void);

#endif
