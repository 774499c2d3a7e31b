/* How tensors report to the layers above, which they know nothing of.
 *
 * While a JIT runs its function, it *observes* the thread, and is told of all that the function takes from outside
 * itself. With no observer the reports do nothing. Those that give a bool give false after a failure. */
#ifndef TN_OBSERVER_H
#define TN_OBSERVER_H

#include "tensor/storage.h"

typedef struct tn_observer tn_observer;

/* The tn_report functions below say what each is for. */
typedef struct tn_observer_methods {
  bool (*use)(tn_observer *observer, tin_tensor *x);
  bool (*grad_access)(tn_observer *observer, tin_tensor *x, bool sets);
  void (*gradient_request)(tn_observer *observer, const tin_tensor *x);
  bool (*gradient_end)(tn_observer *observer, const tn_version *version, bool is_backward);
  bool (*requirement)(tn_observer *observer, tn_node *room);
  bool (*binding)(tn_observer *observer, tn_node *variable);
  bool (*literal)(tn_observer *observer, const void *data, size_t bytes);
  tin_status (*read)(tn_observer *observer, const char *op);
  void (*write)(tn_observer *observer, tn_storage *storage); /* may be NULL */
} tn_observer_methods;

struct tn_observer {
  const tn_observer_methods *methods;
  int64_t number; /* positive, and no other observer's */
  int64_t start;  /* the serial of the first version that was made under it */
};

/* This thread's, or NULL. */
extern _Thread_local tn_observer *tn_current_observer;

/* Whether the function made `x`, or has used it. */
static inline bool tn_is_observed(const tin_tensor *x) {
  return tn_current_observer && x->observer == tn_current_observer->number;
}
/* Whether `x` is an argument that the function knows only through a stand-in. */
static inline bool tn_has_stand_in(const tin_tensor *x) {
  return tn_current_observer && x->observer == -tn_current_observer->number;
}
/* Whether `version` is older than the function's run. */
static inline bool tn_predates_observer(const tn_version *version) {
  return tn_current_observer && version->serial < tn_current_observer->start;
}

/* The function uses the values of `x`. */
static inline bool tn_report_use(tin_tensor *x) {
  tn_observer *observer = tn_current_observer;
  return !observer || observer->methods->use(observer, x);
}
/* It is about to look at x->grad, or to set it. */
static inline bool tn_report_grad_access(tin_tensor *x, bool sets) {
  tn_observer *observer = tn_current_observer;
  return !observer || observer->methods->grad_access(observer, x, sets);
}
/* It asks for a gradient of `x`, which must be whole. */
static inline void tn_report_gradient_request(const tin_tensor *x) {
  tn_observer *observer = tn_current_observer;
  if (observer) observer->methods->gradient_request(observer, x);
}
/* A gradient came to `version` and can go no further, whatever that was computed from. */
static inline bool tn_report_gradient_end(const tn_version *version, bool is_backward) {
  tn_observer *observer = tn_current_observer;
  return !observer || observer->methods->gradient_end(observer, version, is_backward);
}
/* The function relies on the INDEX node `room` not being negative. */
static inline bool tn_report_requirement(tn_node *room) {
  tn_observer *observer = tn_current_observer;
  return !observer || observer->methods->requirement(observer, room);
}
/* It binds a variable itself. */
static inline bool tn_report_binding(tn_node *variable) {
  tn_observer *observer = tn_current_observer;
  return !observer || observer->methods->binding(observer, variable);
}
/* It makes a tensor of a number or an array, or slices at a plain offset. */
static inline bool tn_report_literal(const void *data, size_t bytes) {
  tn_observer *observer = tn_current_observer;
  return !observer || observer->methods->literal(observer, data, bytes);
}
/* It is about to read a value, which the observer may refuse. */
static inline tin_status tn_report_read(const char *op) {
  tn_observer *observer = tn_current_observer;
  return observer ? observer->methods->read(observer, op) : TIN_OK;
}

/* It is about to give `storage` a later version. */
static inline void tn_report_write(tn_storage *storage) {
  tn_observer *observer = tn_current_observer;
  if (observer && observer->methods->write) observer->methods->write(observer, storage);
}

/* Memory that another library can write at any time. A copy of it cannot wait to be computed. */
typedef struct tn_sharing_methods {
  bool (*is_shared)(const tin_tensor *x);
  tin_tensor *(*snapshot)(const char *op, tin_tensor *copy);
} tn_sharing_methods;

/* NULL until some memory is shared. Most programs share none, and their copies then need no walk. */
extern const tn_sharing_methods *_Atomic tn_sharing;

/* Whether the storage of `x` lies in shared memory. */
static inline bool tn_is_shared(const tin_tensor *x) { return tn_sharing && tn_sharing->is_shared(x); }
/* Computes the new tensor `copy` now if it reads shared memory. Returns it, or NULL after a failure. */
static inline tin_tensor *tn_snapshot(const char *op, tin_tensor *copy) {
  return copy && tn_sharing ? tn_sharing->snapshot(op, copy) : copy;
}

#endif
