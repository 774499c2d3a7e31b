/* Where values live, and where the result of each op does.
 *
 * A result stays split across devices whenever each device can compute its own part. Where it cannot, as after a
 * reduction along the split axis, the result is whole on every device; src/transform/shard.c adds the copies. */
#include "ir/internal.h"

enum { WHOLE = -1 };

typedef struct interned_placement {
  tn_placement placement;
  struct interned_placement *next;
} interned_placement;

/* A process uses few placements, and keeps them all. Single devices, by far the commonest, need no memory. */
static tn_placement single_devices[256];
static interned_placement *interned;

static const tn_placement *intern(const tn_placement *wanted) {
  int first = wanted->devices[0];
  if (tn_n_parts(wanted) == 1 && first >= 0 && first < TN_COUNT(single_devices)) {
    if (!single_devices[first].n_devices) single_devices[first] = *wanted;
    return &single_devices[first];
  }
  for (interned_placement *known = interned; known; known = known->next)
    if (memcmp(&known->placement, wanted, sizeof *wanted) == 0) return &known->placement;
  interned_placement *added = TN_NEW(interned_placement, 1);
  if (!added) return NULL;
  *added = (interned_placement){*wanted, interned};
  interned = added;
  return &added->placement;
}

static const tn_placement *intern_with_lock(const tn_placement *wanted) {
  tn_entry entry = tn_enter();
  const tn_placement *placement = intern(wanted);
  tn_leave(entry);
  return placement;
}

const tn_placement *tn_place(const int *devices, int n_devices, int axis) {
  if (n_devices < 1 || n_devices > TN_MAX_DEVICES)
    return tn_fail(TIN_ERR_VALUE, "a tensor lives on 1 to %d devices, not %d", TN_MAX_DEVICES, n_devices);
  tn_placement wanted = {.n_devices = n_devices, .axis = n_devices > 1 && axis >= 0 ? axis : WHOLE};
  memcpy(wanted.devices, devices, (size_t)n_devices * sizeof *devices);
  return intern_with_lock(&wanted);
}

const tn_placement *tn_place_on_ranks(int device, int n_ranks) {
  return intern_with_lock(&(tn_placement){1, {device}, WHOLE, n_ranks > 1 ? n_ranks : 0});
}

const tn_placement *tn_with_axis(const tn_placement *placement, int axis) {
  tn_placement wanted = *placement;
  wanted.axis = tn_n_parts(placement) > 1 && axis >= 0 ? axis : WHOLE;
  return wanted.axis == placement->axis ? placement : intern_with_lock(&wanted);
}

bool tn_same_devices(const tn_placement *a, const tn_placement *b) {
  return a == b || (a->n_devices == b->n_devices && a->n_ranks == b->n_ranks &&
                    memcmp(a->devices, b->devices, sizeof a->devices) == 0);
}

static int split_axis(const tn_node *node) { return node->placement ? node->placement->axis : WHOLE; }

/* The parts stay as they are if some new axis has as many elements before it, and divides evenly. */
static bool axis_after_reshape(const tn_node_spec *spec, int *axis) {
  const tn_node *x = spec->src[0];
  tin_dim outer = tn_dim_product(x->shape, split_axis(x)), before = 1;
  for (*axis = 0; *axis < spec->n_args; ++*axis) {
    tin_dim size = spec->args[*axis];
    if (outer == TN_DIM_INVALID || before == TN_DIM_INVALID) return false;
    if (before == outer && !tn_dim_is_symbolic(size) && size % tn_n_parts(x->placement) == 0) return true;
    before = tn_dim_mul(before, size);
  }
  *axis = WHOLE;
  return true;
}

/* For an op on one tensor, which is split along `axis`. */
static int axis_after_unary(const tn_node_spec *spec, int axis) {
  const tn_node *x = spec->src[0];
  const int64_t *args = spec->args;
  switch (spec->op) {
  case TIN_OP_EXPAND: return axis + spec->n_args - x->rank;
  case TIN_OP_PERMUTE:
    for (int i = 0; i < x->rank; i++)
      if (args[i] == axis) return i;
    return WHOLE;
  case TIN_OP_FLIP: return args[0] >> axis & 1 ? WHOLE : axis;
  case TIN_OP_REDUCE: return args[1] >> axis & 1 ? WHOLE : axis;
  case TIN_OP_SHRINK: return args[2 * axis + 1] == x->shape[axis] ? axis : WHOLE;
  case TIN_OP_PAD: return args[2 * axis] == 0 && args[2 * axis + 1] == 0 ? axis : WHOLE;
  case TIN_OP_FOLD: return args[0] == axis || axis == x->rank - 1 ? WHOLE : axis;
  case TIN_OP_WINDOW:
  case TIN_OP_SCAN:
  case TIN_OP_ARGSORT: return args[0] == axis ? WHOLE : axis;
  case TIN_OP_STRIDED: return WHOLE;
  default: return axis;
  }
}

/* The axis of the first operand that is split along any but `barred`. */
static int first_split_axis(const tn_node_spec *spec, int64_t barred) {
  for (int i = 0; i < spec->n_src; i++)
    if (split_axis(spec->src[i]) != WHOLE && split_axis(spec->src[i]) != barred) return split_axis(spec->src[i]);
  return WHOLE;
}

static bool infer_axis(const tn_node_spec *spec, int *axis) {
  *axis = split_axis(spec->src[0]);
  if (tn_is_elementwise(spec->op))
    *axis = first_split_axis(spec, WHOLE);
  else if (spec->op == TIN_OP_GATHER && split_axis(spec->src[1]) != WHOLE)
    *axis = split_axis(spec->src[1]);
  else if (spec->op == TIN_OP_GATHER || spec->op == TIN_OP_SCATTER)
    *axis = first_split_axis(spec, spec->args[0]);
  else if (*axis != WHOLE && spec->op == TIN_OP_RESHAPE)
    return axis_after_reshape(spec, axis);
  else if (*axis != WHOLE)
    *axis = axis_after_unary(spec, *axis);
  return true;
}

/* The arguments of a call may be anywhere. It runs where the first one that has a place is. */
static bool infer_call_placement(const tn_node_spec *spec, const tn_placement **placement) {
  for (int i = 1; i < spec->n_src && !*placement; i++) *placement = spec->src[i]->placement;
  return true;
}

bool tn_infer_placement(const tn_node_spec *spec, const tn_placement **placement) {
  *placement = NULL;
  if (spec->op == TIN_OP_SINK) return true;
  if (spec->op == TIN_OP_CALL) return infer_call_placement(spec, placement);
  bool only_follows = spec->op == TIN_OP_AFTER || (spec->op == TIN_OP_CHECK && spec->n_args == 0);
  if (only_follows && (*placement = spec->src[0]->placement)) return true;

  for (int i = 0; i < spec->n_src; i++) {
    const tn_placement *operand = spec->src[i]->placement;
    if (!*placement) *placement = operand;
    if (!operand || tn_same_devices(operand, *placement)) continue;
    tin_fail(TIN_ERR_VALUE, "%s: the operands are on different devices; move one with `to` or `shard`",
             tin_op_name(spec->op));
    return false;
  }
  if (tn_n_parts(*placement) == 1) return true;

  int axis;
  if (!infer_axis(spec, &axis)) return false;
  return (*placement = tn_with_axis(*placement, axis)) != NULL;
}
