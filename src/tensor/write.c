/* Writes, and the ops that decide whether two handles share a storage. A write only advances a storage to a new,
 * pending version; realize carries it out. */
#include "tensor/write.h"

#include "tensor/build.h"
#include "tensor/history.h"
#include "tensor/journal.h"
#include "tensor/observer.h"
#include "tensor/pending.h"

void tn_link_write(tn_version *version, tn_version *previous) {
  version->maker = TN_MADE_BY_WRITE;
  version->previous = previous;
  if (tn_has_writable_memory(previous)) tn_version_become(version, TN_STATE_IN_PLACE);
  previous->is_contiguous = true;
}

tn_node *tn_version_written(tn_node *old, tn_node *after) {
  tn_node *node = tn_version_pending(after);
  if (!node) return NULL;
  tn_link_write(tn_version_of(node), tn_version_of(old));
  tn_version_of(node)->history.no_grad = tn_is_no_grad();
  return node;
}

bool tn_make_writable(tn_storage *storage, const tn_placement *placement) {
  tn_node *node = storage->node;
  if (node->placement && !tn_is_weak(node->dtype)) return true;
  if (node->placement) placement = node->placement;
  if (!placement) placement = tn_placement_named(NULL);
  if (placement && placement != node->placement) placement = tn_with_axis(placement, -1);
  node = placement ? tn_version_pending(tn_placed(tn_cast(node, tn_strong_dtype(node->dtype)), placement)) : NULL;
  tn_journal *journal = tn_current_journal; /* the values stay the same */
  tn_journal_note_placing(journal, storage);
  tn_current_journal = NULL;
  if (node) tn_storage_advance(storage, node);
  tn_current_journal = journal;
  return node != NULL;
}

bool tn_write(tn_storage *storage, tn_node *view, tn_node *value) {
  if (!view || !value || !tn_make_writable(storage, value->placement)) return false;
  tn_node *old = storage->node, *node;
  const tn_version *previous = tn_version_of(old);
  value = tn_cast(tn_view_as_stored(view, value), old->dtype);
  bool no_grad = tn_is_no_grad() && tn_is_inexact(old->dtype);
  if (no_grad) value = tn_detached(value);
  if (!tn_view_is_whole(view)) {
    node = tn_version_written(old, tn_stored(old, tn_view_over(view, old, true), value));
  } else {
    /* A storage that has no memory yet has no address to keep, so the new values simply take over, unless a
     * gradient must pass them by: see tn_history_of. */
    value = tn_placed(tn_reshaped(value, old->shape, old->rank), old->placement);
    bool in_place =
        tn_has_writable_memory(previous) || (no_grad && (tn_history_of(previous) || previous->history.ancestors));
    node = in_place ? tn_version_written(old, tn_stored(old, old, value)) : tn_version_pending(value);
  }
  if (!node) return false;
  tn_version_of(node)->maker = TN_MADE_BY_WRITE;
  tn_version_of(node)->history.no_grad = no_grad;
  tn_storage_advance(storage, node);
  return true;
}

/* Gives the handle `x` a storage of its own. */
static bool move_to_new_storage(tin_tensor *x, tn_node *expression) {
  tin_tensor *other = tn_tensor_new(expression);
  if (other) tn_tensor_rebind(x, other->storage, NULL);
  return other != NULL;
}

static bool is_too_shuffled(const tn_node *view) {
  int64_t copies = 1;
  for (; tn_is_view_op(view->op) && copies <= TN_MAX_INDEX_COPIES; view = view->src[0]) copies *= tn_index_copies(view);
  return copies > TN_MAX_INDEX_COPIES;
}

/* Computes the positions that `view` shows as a tensor, where one formula for them would be too large. */
static bool write_by_scatter(tn_storage *storage, tn_node *view, tn_node *value) {
  tin_scope scope = tin_scope_begin();
  tin_tensor *old = tn_tensor_new(storage->node), *flat = tin_reshape(old, TIN_DIMS(-1));
  tin_tensor *numbers = flat ? tin_reshape(tin_iota(flat->shape[0], TIN_INT64), old->shape, old->rank) : NULL;
  tin_tensor *positions = tin_reshape(tn_tensor_new(tn_view_over(view, tn_node_of(numbers), true)), TIN_DIMS(-1));
  tin_tensor *values = tin_reshape(tn_tensor_new(tn_view_as_stored(view, tn_cast(value, view->dtype))), TIN_DIMS(-1));
  bool written = tn_write(storage, storage->node, tn_node_of(tn_scatter(flat, 0, positions, values, TIN_OP_NONE)));
  tin_scope_end(scope);
  return written;
}

static bool assign(tin_tensor *x, tin_tensor *value) {
  tn_node *view = tn_node_of(x), *source = tn_node_of(tin_expand(value, x->shape, x->rank));
  if (!view || !source) return false;
  if (view == source) return true;
  /* The write could never run, and `x` would have lost its values. A `grad` fails when it is used, if ever. */
  if (!x->storage->is_gradient && tn_check_not_lost("assign", source) != TIN_OK) return false;
  if (!tn_view_repeats(view)) return (is_too_shuffled(view) ? write_by_scatter : tn_write)(x->storage, view, source);
  if (x->placement)
    return tn_fail(TIN_ERR_VALUE, "assign: this view of shape %s repeats elements of its storage; clone it first",
                   tn_shape_of(x).text);

  /* A broadcast number is nobody's memory. To a loop's body the tensor is still as old as it was. */
  int64_t lineage = tn_version_of(x->storage->node)->lineage;
  if (!move_to_new_storage(x, view)) return false;
  if (tn_current_journal) tn_version_of(x->storage->node)->lineage = lineage;
  return tn_write(x->storage, tn_peek(x), source);
}

/* A plain number is converted, but `t += 0.5` must not truncate an integer tensor unnoticed. */
static bool can_assign(const tin_tensor *x, const tin_tensor *value) {
  tin_dtype dtype = tn_strong_dtype(x->dtype);
  tin_scalar number;
  bool is_number = x->placement && tn_is_weak(value->dtype) && tn_constant_of(value, &number);
  return is_number || value->dtype == dtype ||
         ((tn_is_weak(value->dtype) || value->dtype == TIN_BOOL) && tin_dtype_promote(value->dtype, dtype) == dtype);
}

tin_tensor *tin_assign(tin_tensor *x, tin_tensor *value) {
  if (!tn_check_tensors("assign", TIN_TENSORS(x, value)) || !tn_check_devices("assign", TIN_TENSORS(x, value)))
    return NULL;
  if (value->dtype == TIN_INT64 && tn_is_plain_int(value) &&
      !(value = tn_stored_as("assign", value, tn_strong_dtype(x->dtype))))
    return NULL;
  if (tn_is_plain_complex(value) && !(value = tin_cast(value, x->dtype))) return NULL;
  if (!can_assign(x, value))
    return tn_fail(TIN_ERR_TYPE, "assign: dtype mismatch: the tensor is %s and the value %s; cast the value",
                   tin_dtype_name(x->dtype), tin_dtype_name(value->dtype));
  tn_entry entry = tn_enter();
  if (value->storage != x->storage && tn_is_shared(value)) value = tin_clone(value, NULL);
  tin_tensor *result = value ? tn_tensor_same(x) : NULL;
  return tn_leave_with(entry, result && assign(x, value) ? result : NULL);
}

tin_tensor *tin_replace(tin_tensor *x, tin_tensor *other) {
  if (!tn_check_tensors("replace", TIN_TENSORS(x, other))) return NULL;
  tn_entry entry = tn_enter();
  tn_node *view = tn_node_of(other);
  if (view && !tn_has_shape(view, x->shape, x->rank))
    view = tn_fail(TIN_ERR_VALUE, "replace: shapes %s and %s differ", tn_shape_of(x).text, tn_shape_of(other).text);
  if (view && tn_current_journal && tn_journal_is_outside(tn_current_journal, x->storage) &&
      (x->placement || other->placement))
    view = tn_fail(TIN_ERR_STATE, "replace: in the body of a loop or branch this would happen once; use assign");
  tin_tensor *result = view && tn_report_use(x) ? tn_tensor_same(x) : NULL;
  if (result) tn_tensor_rebind(x, other->storage, view);
  return tn_leave_with(entry, result);
}

tin_tensor *tin_move_to(tin_tensor *x, const char *device) {
  tin_tensor *moved = tin_to(x, device), *gradient = x ? x->grad : NULL;
  if (moved && gradient && !tin_move_to(gradient, device)) return NULL;
  return tin_replace(x, moved);
}

tin_tensor *tin_clone(tin_tensor *x, const char *device) {
  if (!tn_check_tensor("clone", x)) return NULL;
  tn_entry entry = tn_enter();
  tn_node *node = tn_cast(tn_node_of(x), tn_strong_dtype(x->dtype));
  if (node && (device || !node->placement)) {
    const tn_placement *placement = tn_placement_named(device);
    node = placement ? tn_placed(node, placement) : NULL;
  }
  return tn_leave_with(entry, tn_snapshot("clone", tn_tensor_new(node)));
}

tin_tensor *tin_to(tin_tensor *x, const char *device) {
  if (!tn_check_tensor("to", x)) return NULL;
  tn_entry entry = tn_enter();
  const tn_placement *placement = tn_placement_named(device);
  if (!placement) return tn_leave_with(entry, NULL);
  if (placement == x->placement) return tn_leave_with(entry, tn_tensor_same(x));
  return tn_leave_with(entry, tn_snapshot("to", tn_tensor_new(tn_placed(tn_node_of(x), placement))));
}

tin_tensor *tin_detach(tin_tensor *x) {
  if (!tn_check_tensor("detach", x)) return NULL;
  tn_entry entry = tn_enter();
  return tn_leave_with(entry, tn_tensor_view(x, tn_detached(tn_node_of(x))));
}

tin_tensor *tin_contiguous(tin_tensor *x) {
  if (!tn_check_tensor("contiguous", x)) return NULL;
  tn_entry entry = tn_enter();
  tn_node *view = tn_node_of(x);
  tin_tensor *result = view && tn_view_is_whole(view) ? tn_tensor_same(x) : tn_tensor_new(view);
  if (result && result->placement) tn_version_of(result->storage->node)->is_contiguous = true;
  return tn_leave_with(entry, result != x && tn_is_shared(x) ? tn_snapshot("contiguous", result) : result);
}

tin_tensor *tin_contiguous_backward(tin_tensor *x) {
  if (!tn_check_tensor("contiguous_backward", x)) return NULL;
  tn_entry entry = tn_enter();
  return tn_leave_with(entry, tn_tensor_view(x, tn_unary(TIN_OP_CONTIGUOUS_BACKWARD, tn_node_of(x))));
}

void tn_keep_versions(tin_tensor *x) {
  if (!x) return;
  tn_entry entry = tn_enter();
  x->storage->keeps_versions = true;
  tn_leave(entry);
}

void tn_mark_mapped(tin_tensor *x) {
  if (!x) return;
  tn_entry entry = tn_enter();
  tn_version_of(x->storage->node)->is_mapped = true;
  tn_leave(entry);
}
