/* Sizes that depend on values. The count is computed and read at once, which splits the work into two plans.
 *
 * While the JIT records, the size is then *found*: a variable of its own, which the recording sets after that step. */
#include "tinsmith/control.h"

#include <inttypes.h>
#include <stdio.h>

#include "realize/recorder.h"

/* Computing the count. */

static bool is_lazy_since(const tn_node *node, int64_t serial) {
  const tn_version *version = tn_version_of(node);
  return version && version->serial >= serial && version->state == TN_STATE_LAZY;
}

typedef struct sharing {
  tn_order needed; /* by the count */
  bool *is_shared; /* for each of those, whether some other tensor will need it too */
  int64_t oldest;  /* of their pending versions */
} sharing;

static tn_node *edge_of_others(void *context, tn_node *node, int i) {
  sharing *s = context;
  const tn_version *version = tn_version_of(node);
  int position = version ? tn_order_find(&s->needed, node) : -1;
  if (position >= 0) s->is_shared[position] = true;
  return position >= 0 || (version && version->serial < s->oldest) ? NULL : tn_value_edge(NULL, node, i);
}

static bool find_shared(sharing *s) {
  tn_order others = {0};
  bool ok = (s->is_shared = TN_SCRATCH(bool, s->needed.nodes.count)) != NULL;
  for (int i = 0; i < s->needed.nodes.count; i++)
    if (is_lazy_since(s->needed.nodes.at[i], 0))
      s->oldest = TN_MIN(s->oldest, tn_version_of(s->needed.nodes.at[i])->serial);
  for (tn_storage *each = tn_lazy_storages(); ok && tn_is_listed_since(each, s->oldest); each = each->older)
    if (tn_order_find(&s->needed, each->node) < 0 || tn_storage_is_retained(each))
      ok = tn_order_add(&others, each->node, edge_of_others, s);
  tn_order_free(&others);
  return ok;
}

/* Whatever costly work other tensors share with the count is stored along with it, or the next plan would repeat it. */
static tin_status compute_count(tn_node *count) {
  sharing s = {.oldest = INT64_MAX};
  tn_nodes wanted = {0};
  bool ok = tn_order_add(&s.needed, count, tn_value_edge, NULL) && find_shared(&s) && TN_PUSH(&wanted, count);
  for (int i = 0; ok && i < s.needed.nodes.count; i++)
    if (s.needed.nodes.at[i]->op == TIN_OP_PARAM)
      ok = tn_fail(TIN_ERR_STATE,
                   "a size, or the trips of a while loop that collects or has a gradient, cannot depend on "
                   "the arguments of a loop's body or of vmap; give a fixed `size`, or use scan and cond");
  const bool *costly = ok ? tn_find_costly(&s.needed) : NULL;
  for (int i = 0; (ok = ok && costly) && i < s.needed.nodes.count; i++) {
    tn_node *node = s.needed.nodes.at[i];
    if (s.is_shared[i] && costly[i] && is_lazy_since(node, 0) && node->placement && tn_is_small_enough_to_keep(node))
      ok = TN_PUSH(&wanted, node);
  }
  tin_status status = ok ? tn_materialize_for_read("size_from", wanted.at, wanted.count) : tn_failure("size_from");
  tn_free(wanted.at);
  tn_order_free(&s.needed);
  return status;
}

tin_status tn_read_size(tn_buffer *count, int64_t most, int64_t *size) {
  TN_TRY(tn_buffer_download(count, 0, size, sizeof *size));
  if (*size >= 0 && *size <= most) return TIN_OK;
  return tin_fail(TIN_ERR_VALUE, "a size that depends on values is %" PRId64 ", but must lie between 0 and %" PRId64,
                  *size, most);
}

/* Finding a size under the JIT. */

static tn_node *edge_to_spell(void *recorder, tn_node *node, int i) {
  return tn_map_get(&((tn_recorder *)recorder)->spellings, node) ? NULL : tn_value_edge(NULL, node, i);
}

/* `count` without its versions, each as it was when this first met it. Counts that are the same work on the same values
 * are then one node, so that a[mask] + b[mask] has one size. */
static tn_node *spelling_of(tn_recorder *r, tn_node *count) {
  tn_order order = {0};
  tn_node **spelled = tn_order_add(&order, count, edge_to_spell, r) ? TN_SCRATCH(tn_node *, order.nodes.count) : NULL;
  for (int i = 0; spelled && i < order.nodes.count; i++) {
    tn_node *node = order.nodes.at[i], *own = tn_map_get(&r->spellings, node);
    const tn_version *version = tn_version_of(node);
    if (!own && tn_is_number(node)) own = tn_const(node->dtype, tn_number_value(node));
    if (!own && version) own = tn_is_pending(version) ? spelled[tn_order_find(&order, version->expression)] : node;
    if (!own) own = tn_order_rebuild(&order, spelled, node);
    spelled[i] = own && own->op == TIN_OP_DETACH ? own->src[0] : own;
    if (!hold(r, spelled[i]) || !hold(r, node) || !tn_map_set(&r->spellings, node, spelled[i])) spelled = NULL;
  }
  count = spelled ? spelled[order.nodes.count - 1] : NULL;
  tn_order_free(&order);
  return count;
}

/* Each has a name of its own, since a tensor of an earlier run may still have one in its shape. */
static tn_node *record_size(tn_recorder *r, const tn_version *count, int64_t value, int64_t most) {
  static int64_t n_found;
  char name[64];
  snprintf(name, sizeof name, TN_FOUND_SIZE "%" PRId64, n_found++);
  tn_recording *recording = r->recording;
  tn_found_size found = {recording->steps.count - 1, allocation_of(r, count), most, recording->requirements.count};
  tn_node *variable = hold(r, tn_variable_bind(tn_variable(name, 0, most), value));
  if (!variable || !TN_PUSH(&r->found, variable) || !RECORD(recording, found_sizes, found)) return NULL;
  recording->allocations.at[found.allocation].last_step = INT32_MAX;
  return variable;
}

static tn_node *find_size(tin_tensor *x, int64_t most) {
  tn_recorder *r = (tn_recorder *)tn_current_observer;
  tn_node *count = tn_version_pending(tn_reshaped(tn_cast(tn_node_of(x), TIN_INT64), NULL, 0)), *spelling = NULL;
  if (!count) return NULL;
  bool records = r && r->records && most > 0;
  if (records && !(spelling = spelling_of(r, count))) return NULL;
  if (records && tn_map_get(&r->size_of_spelling, spelling)) return tn_map_get(&r->size_of_spelling, spelling);

  const tn_version *version = tn_version_of(count);
  if (records) most = TN_MIN(most, TIN_UNBOUNDED - 1);
  int64_t value;
  if (compute_count(count) != TIN_OK || tn_read_size(version->buffers[0], most, &value) != TIN_OK) return NULL;
  tn_node *size = records ? record_size(r, version, value, most) : tn_index(value);
  return !records || (size && tn_map_set(&r->size_of_spelling, spelling, size)) ? size : NULL;
}

static tin_dim size_from(tin_tensor *count, tin_dim most) {
  if (!tn_check_tensor("size_from", count) || !tn_check_dims("size_from", &most, 1)) return TIN_DIM_INVALID;
  if (!tin_dtype_is_int(count->dtype) || tn_dim_product(count->shape, count->rank) != 1) {
    tin_fail(TIN_ERR_TYPE, "size_from: %s of shape %s is not one integer", tin_dtype_name(count->dtype),
             tn_shape_of(count).text);
    return TIN_DIM_INVALID;
  }
  tin_scalar known;
  tn_node *index = tn_constant_of(count, &known) ? tn_index(TN_MAX(known.i, -1))
                                                 : find_size(count, most == TIN_NONE ? TN_UNBOUNDED : tn_dim_hi(most));
  tin_dim size = index && tn_to_scope(tn_ref(index)) ? tn_dim(index) : TIN_DIM_INVALID;
  bool fits = size != TIN_DIM_INVALID && tn_require_at_most("size_from", 0, size) &&
              (most == TIN_NONE || tn_require_at_most("size_from", size, most));
  return fits ? size : TIN_DIM_INVALID;
}

tin_dim tin_size_from(tin_tensor *count, tin_dim most) {
  tn_entry entry = tn_enter();
  tin_dim size = size_from(count, most);
  tn_leave(entry);
  return size;
}

bool tin_jit_has_found_sizes(void) {
  const tn_recorder *r = (const tn_recorder *)tn_current_observer;
  return r && r->found.count > 0;
}

bool tin_is_found_size(tin_tensor *x) {
  if (!x || !tin_jit_has_found_sizes()) return false;
  tn_entry entry = tn_enter();
  tn_node *index = tn_index_of(x);
  bool is_found = index && tn_is_found_size(tn_dim(index));
  tn_leave(entry);
  return is_found;
}

tin_tuple *tn_with_plain_sizes(const tin_tuple *results) {
  tin_tensor **plain = TN_SCRATCH(tin_tensor *, results->count);
  for (int i = 0; plain && i < results->count; i++) {
    tin_tensor *x = plain[i] = results->at[i];
    tn_node *view = tn_peek(x);
    for (int64_t axis = 0, size; view && axis < x->rank; axis++)
      if (tn_is_found_size(x->shape[axis]))
        view = tn_index_evaluate(tn_index(x->shape[axis]), NULL, &size) == TIN_OK
                   ? tn_narrowed(view, (int)axis, 0, size)
                   : NULL;
    if (view != tn_peek(x)) plain[i] = tn_tensor_view(x, view);
  }
  return plain ? tin_tuple_of(plain, results->count) : NULL;
}
