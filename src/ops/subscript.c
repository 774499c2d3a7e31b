/* Subscripts: x[items], read and written.
 *
 * Integers, slices and new axes make a view. If there are tensor items, the axes that they pick from are then brought
 * together and merged into one, their positions are merged likewise, and a single GATHER or SCATTER does the rest. */
#include "ops/ops.h"

typedef struct selection {
  const char *op;
  tin_tensor *view;
  int n_picks;
  int axes[TIN_MAX_RANK]; /* of the view, rising */
  tin_tensor *picks[TIN_MAX_RANK];
} selection;

static bool is_mask(const tin_index *item) {
  return item->kind == TIN_INDEX_TENSOR && tin_dtype_of(item->tensor) == TIN_BOOL;
}

static int axes_taken(const tin_index *item) {
  if (item->kind == TIN_INDEX_NEW_AXIS || item->kind == TIN_INDEX_ELLIPSIS) return 0;
  return is_mask(item) ? tin_rank(item->tensor) : 1;
}

/* How many axes the ellipsis stands for, or -1 after a failure. */
static int count_free_axes(tin_tensor *x, const tin_index *items, int n_items) {
  int taken = 0, n_ellipses = 0;
  for (int i = 0; i < n_items; i++) {
    if (items[i].kind == TIN_INDEX_TENSOR && !tn_check_tensor("index", items[i].tensor)) return -1;
    taken += axes_taken(&items[i]);
    n_ellipses += items[i].kind == TIN_INDEX_ELLIPSIS;
  }
  if (n_ellipses > 1) tn_fail(TIN_ERR_INDEX, "index: there can be only a single ellipsis");
  if (taken > tin_rank(x))
    tn_fail(TIN_ERR_INDEX, "index: too many indices (%d) for shape %s", taken, tn_shape_of(x).text);
  return n_ellipses > 1 || taken > tin_rank(x) ? -1 : tin_rank(x) - taken;
}

static tin_dim from_front(tin_dim position, tin_dim size) {
  if (!tin_dim_is_symbolic(position)) return position < 0 ? tin_dim_add(position, size) : position;
  tin_dim is_negative = tin_dim_min(tin_dim_max(tin_dim_sub(0, position), 0), 1);
  return tin_dim_add(position, tin_dim_mul(is_negative, size));
}

static tin_tensor *take_position(tin_tensor *x, int axis, tin_dim position) {
  tin_dim size = tin_size(x, axis);
  if (!tin_dim_is_symbolic(position) && (position >= tin_dim_hi(size) || position < -tin_dim_hi(size)))
    return tn_fail(TIN_ERR_INDEX, "index %lld is out of bounds for an axis of size %lld", (long long)position,
                   (long long)tin_dim_hi(size));
  return tin_squeeze(tin_narrow(x, axis, from_front(position, size), 1), axis);
}

/* A bound of a slice, counted from the front and kept between `least` and `most`. */
static int64_t clip_bound(int64_t bound, int64_t size, int64_t least, int64_t most) {
  return TN_MAX(least, TN_MIN(bound < 0 ? bound + size : bound, most));
}

static tin_tensor *take_plain_slice(tin_tensor *x, int axis, int64_t start, int64_t stop, int64_t step) {
  int64_t size = tin_size(x, axis);
  if (step > 0) {
    start = start == TIN_NONE ? 0 : clip_bound(start, size, 0, size);
    stop = stop == TIN_NONE ? size : clip_bound(stop, size, 0, size);
    return tn_every_nth(x, axis, start, start < stop ? (stop - start - 1) / step + 1 : 0, step);
  }
  start = start == TIN_NONE ? size - 1 : clip_bound(start, size, -1, size - 1);
  stop = stop == TIN_NONE ? -1 : clip_bound(stop, size, -1, size - 1);
  int64_t count = start > stop ? (start - stop - 1) / -step + 1 : 0;
  return tn_every_nth(tin_flip(x, TIN_INTS(axis)), axis, size - 1 - start, count, -step);
}

/* A plain bound on a symbolic axis is taken at its word, so that x[:5] and x[-5:] have a plain size again. */
static tin_dim symbolic_bound(tin_dim bound, tin_dim size, tin_dim if_absent) {
  if (bound == TIN_NONE) return if_absent;
  if (!tin_dim_is_symbolic(bound) && bound > tin_dim_hi(size)) return size;
  if (!tin_dim_is_symbolic(bound) && bound < -tin_dim_hi(size)) return 0;
  return from_front(bound, size);
}

/* A size that depends on values is a plain integer outside the JIT, so its slices are cut short as those are. */
static tin_tensor *take_found_slice(tin_tensor *x, int axis, const tin_index *slice) {
  tin_dim size = tin_size(x, axis), bounds[] = {slice->start, slice->stop};
  for (int i = 0; i < 2; i++)
    bounds[i] = bounds[i] == TIN_NONE ? (i ? size : 0) : tin_dim_min(tin_dim_max(from_front(bounds[i], size), 0), size);
  return tin_narrow(x, axis, bounds[0], tin_dim_max(tin_dim_sub(bounds[1], bounds[0]), 0));
}

static tin_tensor *take_slice(tin_tensor *x, int axis, const tin_index *slice) {
  tin_dim size = tin_size(x, axis), step = slice->step == TIN_NONE ? 1 : slice->step;
  if (step == 0 || tin_dim_is_symbolic(step))
    return tn_fail(TIN_ERR_VALUE, "index: the step of a slice must be a plain integer other than 0");
  if (!tin_dim_is_symbolic(size) && !tin_dim_is_symbolic(slice->start) && !tin_dim_is_symbolic(slice->stop))
    return take_plain_slice(x, axis, slice->start, slice->stop, step);

  if (step == -1 && slice->start == TIN_NONE && slice->stop == TIN_NONE) return tin_flip(x, TIN_INTS(axis));
  if (step != 1) return tn_fail(TIN_ERR_TYPE, "index: a symbolic slice cannot have a step of %lld", (long long)step);
  if (slice->start == TIN_NONE && slice->stop == TIN_NONE) return x;
  if (tn_is_found_size(size) || tn_is_found_size(slice->start) || tn_is_found_size(slice->stop))
    return take_found_slice(x, axis, slice);
  tin_dim start = symbolic_bound(slice->start, size, 0), stop = symbolic_bound(slice->stop, size, size);
  return tin_narrow(x, axis, start, tin_dim_sub(stop, start));
}

static bool add_pick(selection *chosen, int axis, tin_tensor *positions) {
  chosen->axes[chosen->n_picks] = axis;
  chosen->picks[chosen->n_picks++] = positions;
  return positions != NULL;
}

static bool add_positions(selection *chosen, int axis, tin_tensor *positions) {
  if (!tin_dtype_is_int(tin_dtype_of(positions)))
    return tn_fail(TIN_ERR_INDEX, "index: a tensor of %s is not supported as an index",
                   tin_dtype_name(tin_dtype_of(positions)));
  return add_pick(chosen, axis, tin_require_positions(positions, tin_size(chosen->view, axis), true, chosen->op));
}

static bool check_mask(tin_tensor *x, int axis, tin_tensor *mask) {
  for (int i = 0; i < tin_rank(mask); i++)
    if (tin_size(mask, i) != tin_size(x, axis + i))
      return tn_fail(TIN_ERR_INDEX, "index: a mask of shape %s does not fit shape %s at axis %d",
                     tn_shape_of(mask).text, tn_shape_of(x).text, axis);
  return true;
}

/* A mask stands for the coordinates of its true elements. One of rank 0 picks from a new axis. */
static bool add_mask(selection *chosen, int axis, tin_tensor *mask) {
  if (tin_rank(mask) == 0) {
    chosen->view = tin_unsqueeze(chosen->view, axis);
    mask = tin_unsqueeze(mask, 0);
  }
  if (!chosen->view || !mask || !check_mask(chosen->view, axis, mask)) return false;
  tin_tensor *coordinates = tin_nonzero(mask, TIN_NONE, 0);
  for (int i = 0; i < tin_rank(mask); i++)
    if (!add_pick(chosen, axis + i, tin_squeeze(tin_narrow(coordinates, 1, i, 1), 1))) return false;
  return true;
}

static bool select_items(const char *op, tin_tensor *x, const tin_index *items, int n_items, selection *chosen) {
  if (!tn_check_tensor(op, x) || !tn_check_list(op, items, n_items)) return false;
  int free_axes = count_free_axes(x, items, n_items), axis = 0;
  if (free_axes < 0) return false;
  *chosen = (selection){.op = op, .view = tn_reshape_like(x, x)};
  for (const tin_index *item = items; item < items + n_items && chosen->view; item++) {
    switch (item->kind) {
    case TIN_INDEX_INT: chosen->view = take_position(chosen->view, axis, item->start); break;
    case TIN_INDEX_SLICE: chosen->view = take_slice(chosen->view, axis++, item); break;
    case TIN_INDEX_NEW_AXIS: chosen->view = tin_unsqueeze(chosen->view, axis++); break;
    case TIN_INDEX_ELLIPSIS: axis += free_axes; break;
    case TIN_INDEX_TENSOR:
      if (!(is_mask(item) ? add_mask : add_positions)(chosen, axis, item->tensor)) return false;
      axis += TN_MAX(axes_taken(item), 1);
      break;
    default: return tn_fail(TIN_ERR_VALUE, "%s: an item has the unknown kind %d", op, item->kind);
    }
  }
  return chosen->view != NULL;
}

/* A selection in the form that GATHER and SCATTER take. */
typedef struct merged_picks {
  tin_tensor *source; /* the view, with the picked axes merged into `axis` */
  int axis;
  tin_tensor *index; /* has the shape of `source`, but for `axis` */
  tn_dims shape;     /* of x[items] */
} merged_picks;

static tin_tensor *pick_from_front(const selection *chosen, int pick, tin_dim merged_size) {
  tin_dtype given = tn_strong_dtype(tin_dtype_of(chosen->picks[pick]));
  bool needs_64_bits = tin_dtype_size(given) == 8 || given == TIN_UINT32;
  tin_tensor *position = tin_cast(chosen->picks[pick], needs_64_bits ? TIN_INT64 : tn_position_dtype(merged_size));
  if (tin_dtype_is_unsigned(given)) return position;
  tin_tensor *size = tin_from_dim(tin_size(chosen->view, chosen->axes[pick]));
  return tin_where(tin_lt(position, tin_int(0)), tin_add(position, size), position);
}

/* The picks' positions in the merged axis, or -1 where one is out of range on its own axis. */
static tin_tensor *merge_positions(const selection *chosen, tin_dim merged_size) {
  if (chosen->n_picks == 1) return pick_from_front(chosen, 0, merged_size);
  tin_tensor *merged = NULL, *valid = tin_bool(true);
  for (int i = 0; i < chosen->n_picks; i++) {
    tin_tensor *position = pick_from_front(chosen, i, merged_size);
    tin_tensor *size = tin_from_dim(tin_size(chosen->view, chosen->axes[i]));
    valid = tin_bitwise_and(valid, tn_is_within(position, size));
    merged = i == 0 ? position : tin_add(tin_mul(merged, size), position);
  }
  return tin_where(valid, merged, tin_int(-1));
}

/* `positions`, flattened along `axis` and broadcast to the other sizes of `source`. */
static tin_tensor *spread_positions(tin_tensor *positions, tin_tensor *source, int axis) {
  if (!positions || !source) return NULL;
  tn_dims along_axis = {1, {tin_numel(positions)}}, shape = tn_dims_of(source);
  tn_dims_repeat(&along_axis, 1, tin_rank(source) - 1 - axis);
  shape.at[axis] = along_axis.at[0];
  return tin_expand(tin_reshape(positions, TN_DIMS(along_axis)), TN_DIMS(shape));
}

static bool merge_picks(const selection *chosen, merged_picks *merged) {
  /* As in NumPy, the picks' shape takes the place of their axes if those are neighbours, and otherwise goes first. */
  int n_picks = chosen->n_picks;
  bool neighbours = chosen->axes[n_picks - 1] - chosen->axes[0] == n_picks - 1;
  tin_tensor *arranged = chosen->view;
  *merged = (merged_picks){.axis = neighbours ? chosen->axes[0] : 0};
  for (int i = 0; i < n_picks && !neighbours; i++) arranged = tn_move_axis(arranged, chosen->axes[i], i);
  merged->source = tin_flatten(arranged, merged->axis, merged->axis + n_picks - 1);
  tn_dims picked;
  if (!merged->source || !tn_broadcast_shape("index", chosen->picks, n_picks, picked.at, &picked.count)) return false;

  tin_tensor *positions = merge_positions(chosen, tin_size(merged->source, merged->axis));
  merged->index = spread_positions(positions, merged->source, merged->axis);
  tn_dims_of_axes(&merged->shape, merged->source, 0, merged->axis);
  tn_dims_extend(&merged->shape, TN_DIMS(picked));
  tn_dims_of_axes(&merged->shape, merged->source, merged->axis + 1, tin_rank(merged->source));
  return merged->index != NULL;
}

static tin_tensor *read_items(tin_tensor *x, const tin_index *items, int n_items) {
  selection chosen;
  if (!select_items("getitem", x, items, n_items, &chosen)) return NULL;
  if (chosen.n_picks == 0) return chosen.view;
  merged_picks merged;
  if (!merge_picks(&chosen, &merged)) return NULL;
  return tin_reshape(tn_gather_checked(merged.source, merged.axis, merged.index), TN_DIMS(merged.shape));
}

tin_tensor *tin_getitem(tin_tensor *x, const tin_index *items, int n_items) {
  tin_scope scope = tin_scope_begin();
  return tin_scope_return(scope, read_items(x, items, n_items));
}

/* `value` in the dtype of `x`, which it must have already unless it is a number. */
static tin_tensor *value_for(tin_tensor *x, tin_tensor *value) {
  if (!tn_check_tensor("setitem", x) || !tn_check_tensor("setitem", value)) return NULL;
  tin_dtype given = tin_dtype_of(value), wanted = tin_dtype_of(x);
  tin_scalar constant;
  if (given != wanted && !tn_is_plain_int(value) && !tn_is_plain_complex(value) && given == tn_strong_dtype(given) &&
      !(given == TIN_BOOL && tn_constant_of(value, &constant)))
    return tn_fail(TIN_ERR_TYPE, "setitem: dtype mismatch: cannot write %s into %s; cast it first",
                   tin_dtype_name(given), tin_dtype_name(wanted));
  return tn_stored_as("setitem", value, wanted);
}

/* Broadcasts `value` to `shape`. As in NumPy, it may have extra leading axes of size 1. */
static tin_tensor *broadcast_value(tin_tensor *value, const tn_dims *shape) {
  while (tin_rank(value) > shape->count && tin_size(value, 0) == 1) value = tin_squeeze(value, 0);
  return tin_expand(value, TN_DIMS(*shape));
}

/* x[mask] = number needs no count of the mask, so it stays lazy and works under the JIT. */
static tin_tensor *write_under_mask(tin_tensor *x, tin_tensor *mask, tin_tensor *value, tin_op combine) {
  if (!check_mask(x, 0, mask)) return NULL;
  while (mask && tin_rank(mask) < tin_rank(x)) mask = tin_unsqueeze(mask, -1);
  return tin_assign(x, tin_where(mask, combine == TIN_OP_ADD ? tin_add(x, value) : value, x));
}

static tin_tensor *write_items(tin_tensor *x, const tin_index *items, int n_items, tin_tensor *value, tin_op combine) {
  if (!(value = value_for(x, value)) || !tn_check_list("setitem", items, n_items)) return NULL;
  if (n_items == 1 && is_mask(items) && tin_rank(items->tensor) <= tin_rank(x) && tin_rank(value) == 0)
    return write_under_mask(x, items->tensor, value, combine);

  selection chosen;
  if (!select_items("setitem", x, items, n_items, &chosen)) return NULL;
  if (chosen.n_picks == 0) {
    tn_dims shape = tn_dims_of(chosen.view);
    value = broadcast_value(value, &shape);
    return tin_assign(chosen.view, combine == TIN_OP_ADD ? tin_add(chosen.view, value) : value);
  }

  merged_picks merged;
  if (!merge_picks(&chosen, &merged)) return NULL;
  value = tn_reshape_like(broadcast_value(value, &merged.shape), merged.index);
  return tin_assign(merged.source, tn_scatter(merged.source, merged.axis, merged.index, value, combine));
}

tin_status tin_setitem(tin_tensor *x, const tin_index *items, int n_items, tin_tensor *value) {
  tin_scope scope = tin_scope_begin();
  bool written = write_items(x, items, n_items, value, TIN_OP_NONE);
  tin_scope_end(scope);
  return written ? TIN_OK : tn_failure("setitem");
}

tin_status tin_additem(tin_tensor *x, const tin_index *items, int n_items, tin_tensor *value) {
  tin_scope scope = tin_scope_begin();
  bool written = write_items(x, items, n_items, value, TIN_OP_ADD);
  tin_scope_end(scope);
  return written ? TIN_OK : tn_failure("additem");
}

tin_tensor *tin_embedding(tin_tensor *table, tin_tensor *ids) {
  return tin_embedding_ex(table, ids, TIN_OUT_OF_RANGE_RAISE);
}

tin_tensor *tin_embedding_ex(tin_tensor *table, tin_tensor *ids, tin_out_of_range out_of_range) {
  if (!tn_check_rank("embedding", table, 1) || !tn_check_integers("embedding", "the ids", ids)) return NULL;
  tin_scope scope = tin_scope_begin();
  tin_tensor *index = spread_positions(tn_positions_in("embedding", ids, tin_size(table, 0), out_of_range), table, 0);
  tin_tensor *rows = (out_of_range == TIN_OUT_OF_RANGE_RAISE ? tn_gather_checked : tn_gather)(table, 0, index);
  return tin_scope_return(scope, tin_unflatten(rows, 0, tin_shape(ids), tin_rank(ids)));
}
