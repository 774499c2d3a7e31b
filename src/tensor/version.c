/* The life of a version. */
#include "tensor/version.h"

#include "tensor/storage.h"

static const char *const state_names[TN_N_STATES] = {
    [TN_STATE_BLANK] = "blank",
    [TN_STATE_NUMBER] = "a number",
    [TN_STATE_LAZY] = "lazy",
    [TN_STATE_IN_PLACE] = "a write in place",
    [TN_STATE_PROPOSED] = "proposed",
    [TN_STATE_RECOMPUTABLE] = "recomputable",
    [TN_STATE_COMPUTED] = "computed",
    [TN_STATE_READ_ONLY] = "read-only",
    [TN_STATE_OVERWRITTEN] = "overwritten",
    [TN_STATE_DISCARDED] = "discarded",
    [TN_STATE_INCOMPLETE] = "incomplete",
    [TN_STATE_FAILED] = "failed",
};

typedef struct transition {
  tn_state from, to;
} transition;

static const transition transitions[] = {
    {TN_STATE_BLANK, TN_STATE_NUMBER},     /* a constant, or an op on constants */
    {TN_STATE_BLANK, TN_STATE_LAZY},       /* any other op */
    {TN_STATE_BLANK, TN_STATE_COMPUTED},   /* an upload, or what a replay computed */
    {TN_STATE_BLANK, TN_STATE_INCOMPLETE}, /* backward missed a path; or a replay repeats that, */
    {TN_STATE_BLANK, TN_STATE_DISCARDED},  /* or the discarding of a gradient */
    {TN_STATE_BLANK, TN_STATE_FAILED},     /* or of a tensor that a failed launch left */

    {TN_STATE_NUMBER, TN_STATE_COMPUTED}, /* it is passed to a JIT, whose arguments need memory */

    {TN_STATE_LAZY, TN_STATE_IN_PLACE},  /* it is linked to the version that it overwrites */
    {TN_STATE_LAZY, TN_STATE_PROPOSED},  /* tin_node_after */
    {TN_STATE_LAZY, TN_STATE_COMPUTED},  /* a plan stored it */
    {TN_STATE_LAZY, TN_STATE_DISCARDED}, /* an update of the weights */
    {TN_STATE_LAZY,
     TN_STATE_RECOMPUTABLE},          /* these two are as for a write in place: the version before it got memory */
    {TN_STATE_LAZY, TN_STATE_FAILED}, /* only after the write was made */

    {TN_STATE_IN_PLACE, TN_STATE_LAZY},         /* a call took the write into its body */
    {TN_STATE_IN_PLACE, TN_STATE_COMPUTED},     /* a plan ran it */
    {TN_STATE_IN_PLACE, TN_STATE_RECOMPUTABLE}, /* a plan ran it and the next write too */
    {TN_STATE_IN_PLACE, TN_STATE_DISCARDED},    /* it adds to a gradient, and the weights are updated */
    {TN_STATE_IN_PLACE, TN_STATE_FAILED},

    {TN_STATE_PROPOSED, TN_STATE_LAZY},     /* tin_from_node */
    {TN_STATE_PROPOSED, TN_STATE_COMPUTED}, /* it was read first */

    {TN_STATE_COMPUTED, TN_STATE_READ_ONLY},    /* at once, for memory that was wrapped so */
    {TN_STATE_COMPUTED, TN_STATE_RECOMPUTABLE}, /* a write ran, and this has a history, */
    {TN_STATE_COMPUTED, TN_STATE_OVERWRITTEN},  /* or has none */
    {TN_STATE_COMPUTED, TN_STATE_FAILED},

    {TN_STATE_RECOMPUTABLE, TN_STATE_COMPUTED},    /* the plan that overwrote it made a copy for its readers */
    {TN_STATE_RECOMPUTABLE, TN_STATE_OVERWRITTEN}, /* its history was cut */
    {TN_STATE_OVERWRITTEN, TN_STATE_COMPUTED},     /* such a copy */
    {TN_STATE_DISCARDED, TN_STATE_COMPUTED},       /* another thread was computing it meanwhile */
};

static transition forbidden; /* the first that was made; from blank to blank while there is none */
static int64_t next_serial = 1, n_losses = 1, n_lost;
static tn_version *kept_histories;
static _Thread_local char this_thread;

int64_t tn_next_serial(void) { return next_serial; }

bool tn_is_own_since(const tn_version *version, int64_t start) {
  return version->serial >= start && version->thread == &this_thread;
}

int64_t tn_losses(void) { return n_losses; }

bool tn_any_is_lost(void) { return n_lost > 0; }

static bool has_lost_values(const tn_version *version) {
  return version->state != TN_STATE_BLANK && tn_is_lost(version);
}

static bool is_allowed(tn_state from, tn_state to) {
  for (int i = 0; i < TN_COUNT(transitions); i++)
    if (transitions[i].from == from && transitions[i].to == to) return true;
  return from == to;
}

void tn_version_become(tn_version *version, tn_state state) {
  if (tn_option(TN_OPTION_VERIFY) && forbidden.from == forbidden.to && !is_allowed(version->state, state))
    forbidden = (transition){version->state, state};
  n_lost -= has_lost_values(version);
  version->state = state;
  n_lost += has_lost_values(version);
  n_losses += has_lost_values(version);
}

tin_status tn_verify_version(const tn_version *version) {
  transition made = forbidden;
  forbidden = (transition){0};
  if (made.from != made.to)
    return tin_fail(TIN_ERR_STATE, "verify: a version that was %s became %s", state_names[made.from],
                    state_names[made.to]);
  bool may_have_previous = version->state == TN_STATE_LAZY || version->state == TN_STATE_IN_PLACE;
  bool fits = (version->buffers[0] != NULL) == tn_is_computed(version) &&
              (tn_is_computed(version) || (version->expression != NULL) == tn_is_pending(version)) &&
              (version->previous ? may_have_previous : version->state != TN_STATE_IN_PLACE);
  return fits ? TIN_OK
              : tin_fail(TIN_ERR_STATE, "verify: a version is %s, but its fields say otherwise",
                         state_names[version->state]);
}

tn_version *tn_kept_histories(void) { return kept_histories; }

static void set_history_listed(tn_version *version, bool listed) {
  if (listed == (version->history.newer || version == kept_histories)) return;
  if (listed) {
    version->history.older = kept_histories;
    if (kept_histories) kept_histories->history.newer = version;
    kept_histories = version;
    return;
  }
  *(version->history.newer ? &version->history.newer->history.older : &kept_histories) = version->history.older;
  if (version->history.older) version->history.older->history.newer = version->history.newer;
  version->history.newer = version->history.older = NULL;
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

/* Whatever it was to do as a write or as part of a call is over. */
static void unlink_pending(tn_version *version) {
  version->previous = NULL;
  tn_version_leave_ring(version);
}

static void drop_buffers(tn_version *version) {
  for (int i = 0; i < version->n_buffers; i++) {
    tn_unref(version->buffers[i]);
    version->buffers[i] = NULL;
  }
}

static void drop_expression(tn_version *version) {
  tn_node *expression = version->expression;
  version->expression = NULL;
  unlink_pending(version);
  set_history_listed(version, false);
  if (version->storage) tn_storage_unlist(version->storage);
  tn_unref(expression);
}

void tn_version_fill(tn_version *version, tn_buffer *const *buffers, tin_dtype stored) {
  for (int i = 0; i < version->n_buffers; i++) version->buffers[i] = tn_ref(buffers[i]);
  version->stored = stored;
  unlink_pending(version);
  set_history_listed(version, version->expression != NULL);
  tn_version_become(version, TN_STATE_COMPUTED);
}

void tn_version_overwrite(tn_version *version) {
  version->previous = NULL;
  drop_buffers(version);
  tn_version_become(version, version->expression ? TN_STATE_RECOMPUTABLE : TN_STATE_OVERWRITTEN);
}

void tn_version_invalidate(tn_version *version) {
  drop_buffers(version);
  tn_version_become(version, TN_STATE_FAILED);
  drop_expression(version);
}

void tn_version_forget(tn_version *version) {
  if (tn_is_pending(version))
    tn_version_become(version, version->state == TN_STATE_RECOMPUTABLE ? TN_STATE_OVERWRITTEN : TN_STATE_DISCARDED);
  drop_expression(version);
}

static size_t version_bytes(int n_buffers) { return sizeof(tn_version) + (size_t)n_buffers * sizeof(tn_buffer *); }

static void destroy_version(tn_object *object) {
  tn_version *version = (tn_version *)object;
  n_lost -= has_lost_values(version);
  drop_buffers(version);
  drop_expression(version);
  tn_unref(version->history.ancestors);
  if (version->former) tn_storage_unref_weak(version->former);
  tn_recycle(version, version_bytes(version->n_buffers));
}

static const tn_class version_class = {"version", destroy_version};

tn_node *tn_version_blank(const tin_dim *shape, int rank, tin_dtype dtype, const tn_placement *placement) {
  int n_buffers = placement ? placement->n_devices : 1;
  tn_version *version = tn_object_recycled(&version_class, version_bytes(n_buffers));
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

static tn_node *define(tn_node *expression, tn_state state) {
  if (!expression) return NULL;
  tn_node *node = tn_version_blank(expression->shape, expression->rank, expression->dtype, expression->placement);
  if (!node) return NULL;
  tn_version_of(node)->expression = tn_ref(expression);
  node->buffers |= expression->buffers;
  tn_version_become(tn_version_of(node), state);
  return node;
}

tn_node *tn_version_number(tn_node *expression, tin_scalar value) {
  tn_node *node = define(expression, TN_STATE_NUMBER);
  if (node) tn_version_of(node)->value = value;
  return node;
}

tn_node *tn_version_pending(tn_node *expression) {
  if (expression && expression->op == TIN_OP_CONST) return tn_version_number(expression, tn_const_value(expression));
  return define(expression, TN_STATE_LAZY);
}

tn_node *tn_version_body(const tn_version *version, tn_node *expression) {
  if (!expression || !version->is_contiguous || version->previous) return expression;
  return expression->op == TIN_OP_EMPTY ? expression : tn_unary(TIN_OP_CONTIGUOUS, expression);
}

size_t tn_stored_bytes(const tn_node *node, tin_dtype dtype) {
  size_t elements = (size_t)tn_elements_in_use(node), bytes;
  if (node->placement && node->placement->axis >= 0) elements /= (size_t)tn_n_parts(node->placement);
  return __builtin_mul_overflow(elements, (size_t)tin_dtype_size(dtype), &bytes) ? SIZE_MAX : bytes;
}
