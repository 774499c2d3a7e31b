/* The life of storages and handles. */
#include "tensor/storage.h"

#include "tensor/build.h"
#include "tensor/history.h"
#include "tensor/journal.h"
#include "tensor/observer.h"

_Thread_local tn_observer *tn_current_observer;
const tn_sharing_methods *_Atomic tn_sharing;

static tn_storage *lazy_storages;

tn_storage *tn_lazy_storages(void) { return lazy_storages; }

static void set_listed(tn_storage *storage, bool listed) {
  if (storage->listed == listed) return;
  storage->listed = listed;
  if (listed) {
    storage->listed_at = tn_next_serial();
    storage->newer = NULL;
    storage->older = lazy_storages;
    if (lazy_storages) lazy_storages->newer = storage;
    lazy_storages = storage;
    return;
  }
  *(storage->newer ? &storage->newer->older : &lazy_storages) = storage->older;
  if (storage->older) storage->older->newer = storage->newer;
}

void tn_storage_unlist(tn_storage *storage) { set_listed(storage, false); }

void tn_storage_unref_weak(tn_storage *storage) {
  if (--storage->weak_references == 0 && !storage->node) tn_free(storage);
}

static void destroy_storage(tn_object *object) {
  tn_storage *storage = (tn_storage *)object;
  set_listed(storage, false);
  tn_version_of(storage->node)->storage = NULL;
  tn_storage_ref_weak(storage);
  tn_unref(storage->node);
  storage->node = NULL;
  tn_storage_unref_weak(storage);
}

static const tn_class storage_class = {"storage", destroy_storage};

void tn_storage_advance(tn_storage *storage, tn_node *node) {
  tn_node *old = storage->node;
  tn_version *version = tn_version_of(node);
  if (old) tn_report_write(storage);
  if (old && tn_current_journal) tn_journal_note(tn_current_journal, storage);
  storage->node = tn_ref(node);
  version->storage = storage;
  set_listed(storage, false);
  set_listed(storage, version->expression && node->placement);
  if (!old) return;

  tn_version_of(old)->storage = NULL;
  tn_version_of(old)->former = storage;
  tn_storage_ref_weak(storage);
  version->lineage = tn_version_of(old)->lineage;
  if (node->dtype != old->dtype || node->placement != old->placement) {
    for (tin_tensor *x = storage->handles; x; x = x->next) {
      if (tn_is_weak(x->dtype)) x->dtype = node->dtype;
      x->placement = node->placement;
    }
  }
  tn_unref(old);
}

void tn_storage_rewind(tn_storage *storage, tn_node *earlier) {
  tn_node *latest = storage->node;
  tn_version *version = tn_version_of(earlier);
  tn_version_of(latest)->storage = NULL;
  storage->node = tn_ref(earlier);
  version->storage = storage;
  version->former = NULL;
  tn_storage_unref_weak(storage);
  set_listed(storage, false);
  set_listed(storage, version->expression && earlier->placement);
  tn_unref(latest);
}

tn_storage *tn_storage_new(tn_node *node) {
  tn_storage *storage = node ? tn_object_new(&storage_class, sizeof *storage) : NULL;
  if (storage) tn_storage_advance(storage, node);
  return storage;
}

bool tn_storage_is_retained(const tn_storage *storage) {
  for (const tin_tensor *x = storage->handles; x; x = x->next)
    if (x->object.retains > 0) return true;
  return false;
}

static void unbind(tin_tensor *x) {
  if (!x->storage) return;
  *(x->before ? &x->before->next : &x->storage->handles) = x->next;
  if (x->next) x->next->before = x->before;
  tn_unref(x->view);
  tn_unref(x->storage);
}

static tin_tensor *replaced_tensors;

tin_tensor *tn_replaced_tensors(void) { return replaced_tensors; }

static void note_replaced(tin_tensor *x) {
  if (!x->replaced_at) {
    x->next_replaced = replaced_tensors;
    if (replaced_tensors) replaced_tensors->previous_replaced = x;
    replaced_tensors = x;
  }
  tn_version_of(x->storage->node)->history.left_by = x->number;
  x->replaced_lineage = tn_version_of(x->storage->node)->lineage;
  x->replaced_at = tn_next_serial();
}

static void forget_replaced(const tin_tensor *x) {
  *(x->previous_replaced ? &x->previous_replaced->next_replaced : &replaced_tensors) = x->next_replaced;
  if (x->next_replaced) x->next_replaced->previous_replaced = x->previous_replaced;
}

void tn_tensor_rebind(tin_tensor *x, tn_storage *storage, tn_node *view) {
  if (view == storage->node) view = NULL;
  tn_ref(storage);
  tn_ref(view);
  if (x->storage && x->storage != storage) note_replaced(x);
  x->needs_detach &= x->storage == storage && view;
  unbind(x);
  x->storage = storage;
  x->view = view;
  x->base = storage->node;
  x->dtype = (view ? view : storage->node)->dtype;
  x->placement = storage->node->placement;
  x->before = NULL;
  x->next = storage->handles;
  if (x->next) x->next->before = x;
  storage->handles = x;
}

/* The gradient of a tensor that requires one counts as retained, which makes it a reader. */
void tn_store_grad(tin_tensor *x, tin_tensor *gradient) {
  tin_tensor *old = x->grad;
  x->grad = tn_ref(gradient);
  if (x->requires_grad == 1 && gradient) gradient->object.retains++;
  if (x->requires_grad == 1 && old) old->object.retains--;
  tn_unref(old);
}

static void destroy_tensor(tn_object *object) {
  tin_tensor *x = (tin_tensor *)object;
  tn_store_grad(x, NULL);
  if (x->replaced_at) forget_replaced(x);
  unbind(x);
  tn_free(x);
}

static const tn_class tensor_class = {"tensor", destroy_tensor};

tin_tensor *tn_handle_new(tn_storage *storage, tn_node *view) {
  if (!storage || !view) return NULL;
  tin_tensor *x = tn_object_new(&tensor_class, sizeof *x + (size_t)view->rank * sizeof(tin_dim));
  if (!x) return NULL;
  static int64_t n_handles;
  x->number = ++n_handles;
  x->requires_grad = -1;
  x->observer = tn_current_observer ? tn_current_observer->number : 0;
  x->rank = view->rank;
  for (int axis = 0; axis < view->rank; axis++) x->shape[axis] = view->shape[axis];
  tn_tensor_rebind(x, storage, view);
  return tn_to_scope(x);
}

tin_tensor *tn_tensor_over(tn_node *node) {
  if (node) tn_version_of(node)->history.no_grad = tn_is_no_grad();
  tn_storage *storage = tn_storage_new(node);
  tin_tensor *x = tn_handle_new(storage, node);
  tn_unref(storage);
  return x;
}

tin_tensor *tn_tensor_view(tin_tensor *x, tn_node *view) {
  if (!view) return NULL;
  if (view == tn_peek(x)) return tn_tensor_same(x);
  return tn_note_view(tn_handle_new(x->storage, view));
}

tin_tensor *tn_note_view(tin_tensor *x) {
  if (x && x->view && tn_is_inexact(x->dtype) && tn_is_no_grad())
    x->needs_detach = tn_detach_number(x->view) == TN_NOT_DETACHED && !tn_is_constant(tn_version_of(x->base));
  return x;
}

tn_node *tn_peek(tin_tensor *x) {
  if (!x) return NULL;
  if (!x->view) return x->storage->node;
  bool detaches = x->needs_detach && !tn_is_no_grad();
  if (x->base == x->storage->node && !detaches) return x->view;

  tn_node *view = tn_view_over(x->view, x->storage->node, false);
  if (detaches) view = tn_detached(view);
  if (!view) return NULL;
  tn_unref(x->view);
  x->view = tn_ref(view);
  x->base = x->storage->node;
  x->needs_detach &= !detaches;
  return view;
}

/* An observer may release the lock to compute the next operand, so this one must outlast a write by another thread. */
tn_node *tn_node_of(tin_tensor *x) {
  if (!x || !tn_current_observer) return tn_peek(x);
  return tn_report_use(x) ? tn_to_pool(tn_ref(tn_peek(x))) : NULL;
}
