/* The life of versions, storages and handles. */
#include "tensor/storage.h"

#include "realize/capture.h"
#include "tensor/build.h"
#include "tensor/history.h"

#include <string.h>

static int64_t next_serial = 1;
static tn_storage *lazy_storages;
static tn_version *kept_histories;
static _Thread_local char this_thread;

int64_t tn_next_serial(void) { return next_serial; }

bool tn_is_own_since(const tn_version *version, int64_t start) {
  return version->serial >= start && version->thread == &this_thread;
}

tn_storage *tn_lazy_storages(void) { return lazy_storages; }

static void set_listed(tn_storage *storage, bool listed) {
  if (storage->listed == listed) return;
  storage->listed = listed;
  if (listed) {
    storage->listed_at = next_serial;
    storage->newer = NULL;
    storage->older = lazy_storages;
    if (lazy_storages) lazy_storages->newer = storage;
    lazy_storages = storage;
    return;
  }
  *(storage->newer ? &storage->newer->older : &lazy_storages) = storage->older;
  if (storage->older) storage->older->newer = storage->newer;
}

tn_version *tn_kept_histories(void) { return kept_histories; }

static void set_history_listed(tn_version *version, bool listed) {
  if (listed == (version->newer || version == kept_histories)) return;
  if (listed) {
    version->older = kept_histories;
    if (kept_histories) kept_histories->newer = version;
    kept_histories = version;
    return;
  }
  *(version->newer ? &version->newer->older : &kept_histories) = version->older;
  if (version->older) version->older->newer = version->newer;
  version->newer = version->older = NULL;
}

void tn_version_leave_ring(tn_version *version) {
  if (!version->sibling) return;
  tn_version *before = version;
  while (before->sibling != version) before = before->sibling;
  before->sibling = version->sibling;
  version->sibling = NULL;
}

void tn_version_join(tn_version *version, tn_version *sibling) {
  version->sibling = sibling->sibling;
  sibling->sibling = version;
}

void tn_version_fill(tn_version *version, tn_buffer *const *buffers, tin_dtype stored) {
  for (int i = 0; i < version->n_buffers; i++) version->buffers[i] = tn_ref(buffers[i]);
  version->stored = stored;
  version->in_memory = true;
  version->previous = NULL;
  tn_version_leave_ring(version);
  set_history_listed(version, version->expression != NULL);
}

void tn_version_vacate(tn_version *version) {
  for (int i = 0; i < version->n_buffers; i++) {
    tn_unref(version->buffers[i]);
    version->buffers[i] = NULL;
  }
  version->in_memory = false;
}

void tn_version_forget(tn_version *version) {
  tn_node *expression = version->expression;
  version->expression = NULL;
  version->previous = NULL;
  version->in_memory = tn_is_computed(version);
  tn_version_leave_ring(version);
  set_history_listed(version, false);
  if (version->storage) set_listed(version->storage, false);
  tn_unref(expression);
}

static void destroy_version(tn_object *object) {
  tn_version *version = (tn_version *)object;
  tn_version_vacate(version);
  tn_version_forget(version);
  tn_unref(version->ancestors);
  if (version->former) tn_storage_unref_weak(version->former);
  tn_free(version);
}

static const tn_class version_class = {"version", destroy_version};

tn_node *tn_version_blank(const tin_dim *shape, int rank, tin_dtype dtype, const tn_placement *placement) {
  int n_buffers = placement ? placement->n_devices : 1;
  tn_version *version = tn_object_new(&version_class, sizeof *version + (size_t)n_buffers * sizeof(tn_buffer *));
  if (!version) return NULL;
  version->lineage = version->serial = next_serial++;
  version->thread = &this_thread;
  version->n_buffers = n_buffers;
  tn_node *node = tn_node_make(&(tn_node_spec){.op = TIN_OP_BUFFER,
                                               .dtype = dtype,
                                               .n_args = rank,
                                               .args = shape,
                                               .placement = placement,
                                               .payload = &version->object});
  version->node = node;
  if (node && placement) node->buffers = tn_version_bit(version);
  tn_unref(version);
  return node;
}

tn_node *tn_version_pending(tn_node *expression) {
  if (!expression) return NULL;
  tn_node *node = tn_version_blank(expression->shape, expression->rank, expression->dtype, expression->placement);
  if (!node) return NULL;
  tn_version *version = tn_version_of(node);
  version->expression = tn_ref(expression);
  node->buffers |= expression->buffers;
  version->constant = expression->op == TIN_OP_CONST;
  if (version->constant) version->value = tn_const_value(expression);
  return node;
}

tn_node *tn_version_body(const tn_version *version, tn_node *expression) {
  if (!expression || !version->dense || version->previous) return expression;
  return expression->op == TIN_OP_EMPTY ? expression : tn_unary(TIN_OP_CONTIGUOUS, expression);
}

size_t tn_stored_bytes(const tn_node *node, tin_dtype dtype) {
  size_t elements = (size_t)tn_max_elements(node), bytes;
  if (node->placement && node->placement->axis >= 0) elements /= (size_t)tn_n_parts(node->placement);
  return __builtin_mul_overflow(elements, (size_t)tin_dtype_size(dtype), &bytes) ? SIZE_MAX : bytes;
}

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
  storage->node = tn_ref(node);
  version->storage = storage;
  set_listed(storage, false);
  set_listed(storage, version->expression && node->placement);
  if (!old) return;

  tn_version_of(old)->storage = NULL;
  tn_version_of(old)->former = storage;
  tn_storage_ref_weak(storage);
  tn_version_of(old)->has_successor = true;
  version->lineage = tn_version_of(old)->lineage;
  version->kept = tn_version_of(old)->kept;
  if (node->dtype != old->dtype || node->placement != old->placement) {
    for (tin_tensor *x = storage->handles; x; x = x->next) {
      if (tn_is_weak(x->dtype)) x->dtype = node->dtype;
      x->placement = node->placement;
    }
  }
  tn_unref(old);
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

void tn_tensor_rebind(tin_tensor *x, tn_storage *storage, tn_node *view) {
  if (view == storage->node) view = NULL;
  tn_ref(storage);
  tn_ref(view);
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
  unbind(x);
  tn_free(x);
}

static const tn_class tensor_class = {"tensor", destroy_tensor};

tin_tensor *tn_handle_new(tn_storage *storage, tn_node *view) {
  if (!storage || !view) return NULL;
  tin_tensor *x = tn_object_new(&tensor_class, sizeof *x + (size_t)view->rank * sizeof(tin_dim));
  if (!x) return NULL;
  x->requires_grad = -1;
  x->capture = tn_capture_serial();
  x->rank = view->rank;
  for (int axis = 0; axis < view->rank; axis++) x->shape[axis] = view->shape[axis];
  tn_tensor_rebind(x, storage, view);
  return tn_to_scope(x);
}

tin_tensor *tn_tensor_over(tn_node *node) {
  if (node) tn_version_of(node)->no_grad = tn_is_no_grad();
  tn_storage *storage = tn_storage_new(node);
  tin_tensor *x = tn_handle_new(storage, node);
  tn_unref(storage);
  return x;
}

tin_tensor *tn_tensor_view(tin_tensor *x, tn_node *view) {
  if (!view) return NULL;
  if (view == tn_peek(x)) return tn_tensor_same(x);
  const tn_version *base = tn_version_of(x->storage->node);
  bool lets_gradients_in = tn_is_float(view->dtype) && !base->constant && (!base->no_grad || base->written);
  if (lets_gradients_in && tn_is_no_grad() && tn_gradient_root(view)->op != TIN_OP_DETACH) view = tn_detached(view);
  return tn_handle_new(x->storage, view);
}

tn_node *tn_peek(tin_tensor *x) {
  if (!x) return NULL;
  if (!x->view) return x->storage->node;
  if (x->base == x->storage->node) return x->view;

  tn_node *view = tn_view_over(x->view, x->storage->node, false);
  if (!view) return NULL;
  tn_unref(x->view);
  x->view = tn_ref(view);
  x->base = x->storage->node;
  return view;
}

/* A recording may release the lock to compute the next operand, so this one must outlast a write by another thread. */
tn_node *tn_node_of(tin_tensor *x) {
  if (!x || !tn_capture_serial()) return tn_peek(x);
  return tn_capture_touch(x) ? tn_to_pool(tn_ref(tn_peek(x))) : NULL;
}
