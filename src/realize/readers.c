/* A storage keeps its address, so a write destroys the old version. After
 *
 *   y = x * 2;  x.assign(0).realize();
 *
 * the lazy y still needs it, and is a *reader*. As a rule readers get a copy of the old version. A version that was
 * differentiated is a weight in training: it is never copied, and its readers are computed first instead, in the same
 * plan, where they share the forward pass.
 *
 * Two kinds of lazy tensor are no readers, or each step would compute or copy for nothing: a `grad` that nobody asked
 * for, which is discarded, and in C a temporary that only a scope holds. But all get a copy of a *kept* version, such
 * as the random counter's: see tn_keep_versions. */
#include "realize/capture.h"
#include "realize/realize.h"

enum {
  /* What a node needs. The first three are versions that the job overwrites. */
  REACHES_COPYABLE = 1,
  REACHES_WEIGHT = 2,
  REACHES_KEPT = 4,
  REACHES_LOST = 8,
  REACHES_UNKNOWN = 16,  /* a placeholder or an unbound variable */
  REACHES_UNCOPIED = 32, /* an overwritten version of which no copy is made */
  /* What needs a node: a lazy tensor that stays lazy, and is a reader or is not. */
  FROM_READER = 64,
  FROM_NON_READER = 128,
};

typedef struct reader_search {
  const tn_roles *roles;
  tn_order order;
  uint8_t *marks;
  int64_t oldest; /* the lowest serial that is overwritten */
  uint64_t bits;  /* the tn_version_bit of each that is */
  bool has_kept, has_weights;
  tn_nodes lazy; /* the BUFFER nodes of the lazy tensors that the walk starts from */
} reader_search;

static tn_node *search_edge(void *context, tn_node *node, int i) {
  const reader_search *s = context;
  const tn_version *version = tn_version_of(node);
  if (version && version->serial < s->oldest) return NULL;
  if (version && i == 0 && tn_role_of(s->roles, node) & (TN_ROLE_OVERWRITTEN | TN_ROLE_STORED)) return NULL;
  return tn_value_edge(NULL, node, i);
}

static bool is_overwritten(const reader_search *s, const tn_node *node) {
  return node->op == TIN_OP_BUFFER &&
         (tn_role_of(s->roles, node) & (TN_ROLE_OVERWRITTEN | TN_ROLE_STORED)) == TN_ROLE_OVERWRITTEN;
}

static uint8_t *mark_of(const reader_search *s, const tn_node *node) {
  return &s->marks[tn_order_find(&s->order, node)];
}

/* Passes the bits of `mask` from operands to their users. */
static void spread_up(reader_search *s, uint8_t mask) {
  for (int i = 0; i < s->order.nodes.count; i++) {
    tn_node *node = s->order.nodes.at[i], *edge;
    for (int e = 0; (edge = search_edge(s, node, e)); e++) s->marks[i] |= *mark_of(s, edge) & mask;
  }
}

static void spread_down(reader_search *s, uint8_t mask) {
  for (int i = s->order.nodes.count - 1; i >= 0; i--) {
    tn_node *node = s->order.nodes.at[i], *edge;
    for (int e = 0; (edge = search_edge(s, node, e)); e++) *mark_of(s, edge) |= s->marks[i] & mask;
  }
}

/* A pending write, such as batch norm's to its statistics, must run even if only a scope holds its target. */
static bool is_reader(const tn_storage *storage) {
  if (tn_storage_is_retained(storage)) return true;
  return storage->is_gradient ? storage->outlasts_update : tn_is_write(tn_version_of(storage->node));
}

/* A step of training also carries out the writes to counts that nothing reads, such as that of batches, lest they pile
 * up. Other writes may be half of an update that is still being built. */
static bool is_pending_count(const tn_node *node) {
  const tn_version *version = tn_version_of(node);
  return tn_is_write(version) && tin_dtype_is_int(node->dtype) && tn_is_own_since(version, 0);
}

/* A quick test, which spares a write the walk over most lazy tensors that have nothing to do with it. */
static bool may_read(const reader_search *s, const tn_storage *storage) {
  return storage->node->buffers & s->bits || storage->is_gradient ||
         (s->has_weights && is_pending_count(storage->node));
}

static bool walk_lazy_storages(reader_search *s, int64_t before) {
  for (tn_storage *storage = tn_lazy_storages(); tn_is_listed_since(storage, s->oldest); storage = storage->older) {
    if (!may_read(s, storage)) continue;
    const tn_version *version = tn_version_of(storage->node);
    if (tn_is_computed(version) || tn_role_of(s->roles, storage->node) & TN_ROLE_STORED) continue;
    if (version->serial < s->oldest || version->serial >= before) continue;
    if (!s->has_kept && !storage->is_gradient && !is_reader(storage)) continue;
    if (!TN_PUSH(&s->lazy, storage->node)) return false;
    if (!tn_order_add(&s->order, storage->node, search_edge, s)) return false;
  }
  return true;
}

static void mark_ends(reader_search *s) {
  for (int i = 0; i < s->order.nodes.count; i++) {
    const tn_node *node = s->order.nodes.at[i];
    const tn_version *version = tn_version_of(node);
    if (is_overwritten(s, node))
      s->marks[i] = tn_is_kept(version)               ? REACHES_KEPT
                    : version->history.differentiated ? REACHES_WEIGHT
                                                      : REACHES_COPYABLE;
    else if (tn_is_obstacle(node))
      s->marks[i] = version ? REACHES_LOST : REACHES_UNKNOWN;
  }
  spread_up(s, UINT8_MAX);
}

static bool choose_readers_to_run(reader_search *s, bool may_copy, tn_readers *readers) {
  for (int i = 0; i < s->lazy.count; i++) {
    tn_node *tensor = s->lazy.at[i];
    uint8_t *mark = mark_of(s, tensor);
    if (*mark & REACHES_LOST) continue;
    bool reads = is_reader(tn_version_of(tensor)->storage);
    uint8_t reasons = reads ? REACHES_WEIGHT : 0;
    if (!may_copy && reads) reasons |= REACHES_COPYABLE;
    bool is_due = may_copy && s->has_weights && is_pending_count(tensor);
    if ((*mark & reasons || is_due) && !(*mark & REACHES_UNKNOWN)) {
      if (!TN_PUSH(&readers->run_first, tensor)) return false;
    } else {
      *mark |= reads ? FROM_READER : FROM_NON_READER;
    }
  }
  return true;
}

static bool choose_copies(reader_search *s, tn_readers *readers) {
  spread_down(s, FROM_READER | FROM_NON_READER);
  for (int i = 0; i < s->order.nodes.count; i++) {
    tn_node *node = s->order.nodes.at[i];
    if (!is_overwritten(s, node)) continue;
    uint8_t mark = s->marks[i];
    bool copied = mark & FROM_READER || (mark & FROM_NON_READER && mark & REACHES_KEPT);
    if (!copied)
      s->marks[i] |= REACHES_UNCOPIED;
    else if (!TN_PUSH(&readers->copies, node))
      return false;
  }
  return true;
}

/* Such a gradient would otherwise hold its step's graph for good, and add the next step's to it. */
static bool choose_gradients_to_discard(reader_search *s, tn_readers *readers) {
  spread_up(s, REACHES_UNCOPIED);
  for (int i = 0; i < s->lazy.count; i++) {
    tn_node *tensor = s->lazy.at[i];
    bool is_uncomputable = *mark_of(s, tensor) & (REACHES_UNCOPIED | REACHES_LOST);
    if (is_uncomputable && tn_version_of(tensor)->storage->is_gradient && !TN_PUSH(&readers->discarded, tensor))
      return false;
  }
  return true;
}

static bool find_readers(reader_search *s, int64_t before, bool may_copy, tn_readers *readers) {
  if (!walk_lazy_storages(s, before)) return false;
  if (s->lazy.count == 0) return true;
  s->marks = TN_SCRATCH(uint8_t, s->order.nodes.count);
  if (!s->marks) return false;
  mark_ends(s);
  if (!choose_readers_to_run(s, may_copy, readers)) return false;
  if (readers->run_first.count > 0) return true; /* the caller asks again once those are part of the job */
  return choose_copies(s, readers) && choose_gradients_to_discard(s, readers);
}

bool tn_find_readers(const tn_nodes *overwritten, const tn_roles *roles, int64_t before, bool may_copy,
                     tn_readers *readers) {
  reader_search s = {.roles = roles, .oldest = INT64_MAX};
  for (int i = 0; i < overwritten->count; i++) {
    const tn_version *version = tn_version_of(overwritten->at[i]);
    s.oldest = TN_MIN(s.oldest, version->serial);
    s.bits |= tn_version_bit(version);
    s.has_kept |= tn_is_kept(version);
    s.has_weights |= version->history.differentiated;
  }
  bool found = find_readers(&s, before, may_copy, readers);
  tn_order_free(&s.order);
  tn_free(s.lazy.at);
  return found;
}

void tn_readers_free(tn_readers *readers) {
  tn_free(readers->run_first.at);
  tn_free(readers->copies.at);
  tn_free(readers->discarded.at);
  *readers = (tn_readers){0};
}

/* Moves a storage to a copy, which leaves the old memory to its readers. Nobody relies on a kept storage's address. */
static tin_status move_to_copy(const char *op, tn_version *version) {
  tn_node *copy = tn_version_pending(version->node);
  if (!copy) return tn_failure(op);
  tn_version_of(copy)->maker = TN_MADE_BY_WRITE;
  tn_storage_advance(version->storage, copy);
  return tn_materialize_unobserved(op, &copy, 1);
}

/* Most replays of a step find nothing lazy that is as new as the weights, and need look no further. */
static bool may_have_readers(const tn_nodes *leaves) {
  int64_t oldest = INT64_MAX;
  for (int i = 0; i < leaves->count; i++) oldest = TN_MIN(oldest, tn_version_of(leaves->at[i])->serial);
  for (tn_storage *storage = tn_lazy_storages(); tn_is_listed_since(storage, oldest); storage = storage->older)
    if (tn_is_pending(tn_version_of(storage->node))) return true;
  return false;
}

static tn_node *no_edge(void *unused, tn_node *node, int i) {
  (void)unused, (void)node, (void)i;
  return NULL;
}

static bool find_readers_of(const tn_nodes *leaves, int64_t before, tn_readers *readers) {
  tn_order order = {0};
  tn_roles roles = {&order};
  bool ok = true;
  for (int i = 0; ok && i < leaves->count; i++)
    ok = tn_order_add(&order, leaves->at[i], no_edge, NULL) && TN_PUSH(&roles.bits, TN_ROLE_OVERWRITTEN);
  ok = ok && tn_find_readers(leaves, &roles, before, false, readers);
  tn_free(roles.bits.at);
  tn_order_free(&order);
  return ok;
}

tin_status tn_run_readers(const char *op, const tn_nodes *leaves, int64_t before, bool *computed) {
  *computed = false;
  if (!may_have_readers(leaves)) return TIN_OK;
  tn_readers readers = {0};
  tin_status status = find_readers_of(leaves, before, &readers) ? TIN_OK : tn_failure(op);

  *computed = readers.run_first.count > 0;
  if (status == TIN_OK && *computed)
    status = tn_materialize_unobserved(op, readers.run_first.at, readers.run_first.count);
  for (int i = 0; status == TIN_OK && !*computed && i < readers.copies.count; i++) {
    tn_version *version = tn_version_of(readers.copies.at[i]);
    if ((*computed = tn_is_kept(version) && version->storage)) status = move_to_copy(op, version);
  }
  tn_readers_free(&readers);
  return status;
}
