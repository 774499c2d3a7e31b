/* Handles, storages and versions: how immutable nodes come to behave as tensors that can be written.
 *
 *   tin_tensor  ->  tn_storage  ->  BUFFER node  ->  tn_version  ->  buffers, or an expression to compute them
 *
 * Each op reads its operands through their BUFFER nodes, so an expression captures the versions of its time, and two
 * equal expressions stay two tensors. A handle sees the latest version of its storage, through a view.
 * Call all of this between tn_enter and tn_leave. Functions that take nodes or tensors give NULL for NULL. */
#ifndef TN_STORAGE_H
#define TN_STORAGE_H

#include "tensor/tensor.h"
#include "tensor/version.h"

struct tn_storage {
  tn_object object;
  tn_node *node;       /* the BUFFER node of the latest version */
  tin_tensor *handles; /* every handle on it */
  int weak_references; /* they keep this struct, with a NULL `node`, but nothing that it held */

  bool is_gradient; /* it is a `grad` that tin_backward made */
  /* Such a `grad` is computed before an update of the weights, and not discarded, though nobody holds it. That is for
   * weights that are trained by hand: their `grad` was cleared before, or backward met no requires_grad at all. */
  bool outlasts_update;
  bool has_had_gradient; /* backward or gradient gave it one, so a write to it may be a step of descent */
  bool keeps_versions;   /* see tn_keep_versions */

  bool listed;       /* it is among tn_lazy_storages */
  int64_t listed_at; /* the next serial when it last advanced */
  tn_storage *newer, *older;
};

struct tin_tensor {
  tn_object object;
  int64_t number; /* unlike its address, never another handle's */
  tn_storage *storage;
  tin_tensor *next, *before; /* the storage's other handles */
  tn_node *view;             /* view ops over `base`, or NULL for the storage as it is */
  tn_node *base;             /* the BUFFER node that was the latest when `view` was last used */
  tin_tensor *grad;
  int requires_grad; /* -1 until it is set */
  /* A view that was made under NO_GRAD. It gets its DETACH only if it is used outside, so that inference has the very
   * graphs that it has otherwise. */
  bool needs_detach;
  int64_t replaced_lineage, replaced_at;         /* of the storage that it had before, and the next serial then; or 0 */
  tin_tensor *next_replaced, *previous_replaced; /* among tn_replaced_tensors */
  bool is_optimized;                             /* see tin_mark_optimized */
  bool grad_cleared;                             /* which shows that somebody wants the next one */
  int64_t observer; /* the number of the last one that saw it made or used; negated if it has a stand-in there */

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
/* Takes it off that list, once its latest version has no expression. */
void tn_storage_unlist(tn_storage *storage);
/* Whether the storage that `version` is or was a version of keeps its versions. */
static inline bool tn_is_kept(const tn_version *version) {
  return tn_owner_of(version) && tn_owner_of(version)->keeps_versions;
}
/* Makes `node`, a BUFFER node of the same shape, the latest version. */
void tn_storage_advance(tn_storage *storage, tn_node *node);
/* Makes `earlier`, one of its versions, the latest again. */
void tn_storage_rewind(tn_storage *storage, tn_node *earlier);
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
/* Returns the new handle `x`, after noting that it stops gradients if it is a view that NO_GRAD saw made. */
tin_tensor *tn_note_view(tin_tensor *x);
/* `x` itself. */
static inline tin_tensor *tn_tensor_same(tin_tensor *x) { return tn_to_scope(tn_ref(x)); }
/* Makes `x` a handle on `storage`, seen through `view`, which has the shape of `x`. */
void tn_tensor_rebind(tin_tensor *x, tn_storage *storage, tn_node *view);
/* The first of the handles that have ever moved to another storage. Follow `next_replaced` for the rest. */
tin_tensor *tn_replaced_tensors(void);
/* What `x` holds now, for use in an expression. It reports the use to the observer. */
tn_node *tn_node_of(tin_tensor *x);
/* The same, with no report. */
tn_node *tn_peek(tin_tensor *x);
/* The INDEX node that `x` equals, if it is made of integers and variables alone; else NULL, with no failure. */
tn_node *tn_index_of(const tin_tensor *x);
/* Checks what every new storage needs, settles its dtype, and gives its devices. */
const tn_placement *tn_check_storage(const char *op, const tin_dim *shape, int rank, tin_dtype *dtype,
                                     const char *device);
/* Sets x->grad, with no report. */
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
