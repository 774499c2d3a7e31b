/* A storage keeps its address, so a write destroys the old version, which lazy tensors outside the plan may still
 * read. As a rule they get a copy of it. A version that was differentiated is a weight in training: it is never
 * copied, and its readers are computed first instead, in the same plan, where they share the forward pass. */
#include "realize/capture.h"
#include "realize/realize.h"

enum {
  /* What a node leads to. */
  REACHES_COPYABLE = 1,
  REACHES_WEIGHT = 2,
  REACHES_LOST = 4,
  REACHES_UNKNOWN = 8, /* a parameter or an unbound variable */
  REACHES_KEPT = 16,
  REACHES_UNCOPIED = 32,
  /* What leads to a node. */
  FROM_READER = 64,
  FROM_HANDLE = 128,
};

typedef struct survey {
  tn_order order;
  uint8_t *marks;
  int64_t oldest; /* the lowest serial that is overwritten */
  uint64_t bits;  /* of all that are */
  bool has_kept, has_weights;
  tn_nodes sources;
} survey;

static tn_node *survey_edge(void *context, tn_node *node, int i) {
  const survey *around = context;
  const tn_version *version = tn_version_of(node);
  if (version && (version->role & (TN_ROLE_OVERWRITTEN | TN_ROLE_STORED) || version->serial < around->oldest))
    return NULL;
  return tn_value_edge(NULL, node, i);
}

static bool is_overwritten(const tn_node *node) {
  const tn_version *version = tn_version_of(node);
  return version && (version->role & (TN_ROLE_OVERWRITTEN | TN_ROLE_STORED)) == TN_ROLE_OVERWRITTEN;
}

static uint8_t *mark_of(const survey *around, const tn_node *node) {
  return &around->marks[tn_order_find(&around->order, node)];
}

/* Passes the bits of `mask` from operands to their users. */
static void spread_up(survey *around, uint8_t mask) {
  for (int i = 0; i < around->order.nodes.count; i++) {
    tn_node *node = around->order.nodes.at[i], *edge;
    for (int e = 0; (edge = survey_edge(around, node, e)); e++) around->marks[i] |= *mark_of(around, edge) & mask;
  }
}

static void spread_down(survey *around, uint8_t mask) {
  for (int i = around->order.nodes.count - 1; i >= 0; i--) {
    tn_node *node = around->order.nodes.at[i], *edge;
    for (int e = 0; (edge = survey_edge(around, node, e)); e++) *mark_of(around, edge) |= around->marks[i] & mask;
  }
}

/* A pending write, such as batch norm's to its statistics, must run even if only a scope holds its target. */
static bool is_reader(const tn_storage *storage) {
  if (tn_storage_is_retained(storage)) return true;
  return storage->is_gradient ? storage->is_awaited : tn_version_of(storage->node)->written;
}

/* A step of training also carries out the writes to counts that nothing reads, such as that of batches, lest they pile
 * up. Other writes may be half of an update that is still being built. */
static bool is_own_count(const tn_node *node) {
  const tn_version *version = tn_version_of(node);
  return version->written && tin_dtype_is_int(node->dtype) && tn_is_own_since(version, 0);
}

/* A quick test, which spares a write the walk over most lazy tensors that have nothing to do with it. */
static bool may_be_concerned(const survey *around, const tn_storage *storage) {
  return storage->node->buffers & around->bits || storage->is_gradient ||
         (around->has_weights && is_own_count(storage->node));
}

static bool walk_lazy_storages(survey *around, int64_t before) {
  for (tn_storage *storage = tn_lazy_storages(); tn_is_listed_since(storage, around->oldest);
       storage = storage->older) {
    if (!may_be_concerned(around, storage)) continue;
    const tn_version *version = tn_version_of(storage->node);
    if (tn_is_computed(version) || version->role & TN_ROLE_STORED) continue;
    if (version->serial < around->oldest || version->serial >= before) continue;
    if (!around->has_kept && !storage->is_gradient && !is_reader(storage)) continue;
    if (!TN_PUSH(&around->sources, storage->node)) return false;
    if (!tn_order_add(&around->order, storage->node, survey_edge, around)) return false;
  }
  return true;
}

static void mark_ends(survey *around) {
  for (int i = 0; i < around->order.nodes.count; i++) {
    const tn_node *node = around->order.nodes.at[i];
    const tn_version *version = tn_version_of(node);
    if (is_overwritten(node))
      around->marks[i] = version->kept ? REACHES_KEPT : version->differentiated ? REACHES_WEIGHT : REACHES_COPYABLE;
    else if (tn_is_obstacle(node))
      around->marks[i] = version ? REACHES_LOST : REACHES_UNKNOWN;
  }
  spread_up(around, UINT8_MAX);
}

static bool choose_readers_to_run(survey *around, bool may_copy, tn_readers *readers) {
  for (int i = 0; i < around->sources.count; i++) {
    tn_node *source = around->sources.at[i];
    uint8_t *mark = mark_of(around, source);
    if (*mark & REACHES_LOST) continue;
    bool retained = is_reader(tn_version_of(source)->storage);
    uint8_t reasons = retained ? REACHES_WEIGHT : 0;
    if (!may_copy && retained) reasons |= REACHES_COPYABLE;
    bool is_due = may_copy && around->has_weights && is_own_count(source);
    if ((*mark & reasons || is_due) && !(*mark & REACHES_UNKNOWN)) {
      if (!TN_PUSH(&readers->run_first, source)) return false;
    } else {
      *mark |= retained ? FROM_READER : FROM_HANDLE;
    }
  }
  return true;
}

static bool choose_copies(survey *around, tn_readers *readers) {
  spread_down(around, FROM_READER | FROM_HANDLE);
  for (int i = 0; i < around->order.nodes.count; i++) {
    tn_node *node = around->order.nodes.at[i];
    if (!is_overwritten(node)) continue;
    uint8_t mark = around->marks[i];
    bool copied = mark & FROM_READER || (mark & FROM_HANDLE && mark & REACHES_KEPT);
    if (!copied)
      around->marks[i] |= REACHES_UNCOPIED;
    else if (!TN_PUSH(&readers->copies, node))
      return false;
  }
  return true;
}

/* Such a gradient would otherwise hold its step's graph for good, and add the next step's to it. */
static bool choose_gradients_to_drop(survey *around, tn_readers *readers) {
  spread_up(around, REACHES_UNCOPIED);
  for (int i = 0; i < around->sources.count; i++) {
    tn_node *source = around->sources.at[i];
    bool doomed = *mark_of(around, source) & (REACHES_UNCOPIED | REACHES_LOST);
    if (doomed && tn_version_of(source)->storage->is_gradient && !TN_PUSH(&readers->dropped, source)) return false;
  }
  return true;
}

static bool find_readers(survey *around, int64_t before, bool may_copy, tn_readers *readers) {
  if (!walk_lazy_storages(around, before)) return false;
  if (around->sources.count == 0) return true;
  around->marks = TN_SCRATCH(uint8_t, around->order.nodes.count);
  if (!around->marks) return false;
  mark_ends(around);
  if (!choose_readers_to_run(around, may_copy, readers)) return false;
  if (readers->run_first.count > 0) return true; /* the caller asks again once those are settled */
  return choose_copies(around, readers) && choose_gradients_to_drop(around, readers);
}

bool tn_find_readers(const tn_nodes *overwritten, int64_t before, bool may_copy, tn_readers *readers) {
  survey around = {.oldest = INT64_MAX};
  for (int i = 0; i < overwritten->count; i++) {
    const tn_version *version = tn_version_of(overwritten->at[i]);
    around.oldest = TN_MIN(around.oldest, version->serial);
    around.bits |= tn_version_bit(version);
    around.has_kept |= version->kept;
    around.has_weights |= version->differentiated;
  }
  bool found = find_readers(&around, before, may_copy, readers);
  tn_order_free(&around.order);
  tn_free(around.sources.at);
  return found;
}

void tn_readers_free(tn_readers *readers) {
  tn_free(readers->run_first.at);
  tn_free(readers->copies.at);
  tn_free(readers->dropped.at);
  *readers = (tn_readers){0};
}

/* Moves a storage to a copy, which leaves the old memory to its readers. Nobody relies on a kept storage's address. */
static tin_status move_to_copy(const char *op, tn_version *version) {
  tn_node *copy = tn_version_pending(version->node);
  if (!copy) return tn_failure(op);
  tn_version_of(copy)->written = true;
  tn_storage_advance(version->storage, copy);
  return tn_materialize_unrecorded(op, &copy, 1);
}

tin_status tn_run_readers(const char *op, const tn_nodes *leaves, int64_t before, bool *computed) {
  *computed = false;
  if (leaves->count == 0 || !tn_lazy_storages()) return TIN_OK;
  tn_readers readers = {0};
  for (int i = 0; i < leaves->count; i++) tn_version_of(leaves->at[i])->role = TN_ROLE_OVERWRITTEN;
  tin_status status = tn_find_readers(leaves, before, false, &readers) ? TIN_OK : tn_failure(op);
  for (int i = 0; i < leaves->count; i++) tn_version_of(leaves->at[i])->role = 0;

  *computed = readers.run_first.count > 0;
  if (status == TIN_OK && *computed)
    status = tn_materialize_unrecorded(op, readers.run_first.at, readers.run_first.count);
  for (int i = 0; status == TIN_OK && !*computed && i < readers.copies.count; i++) {
    tn_version *version = tn_version_of(readers.copies.at[i]);
    if ((*computed = version->kept && version->storage)) status = move_to_copy(op, version);
  }
  tn_readers_free(&readers);
  return status;
}
