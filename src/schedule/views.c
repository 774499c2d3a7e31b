/* Movement ops as index arithmetic: given an element of a view, which element of its operand is that? */
#include "schedule/scheduler.h"

static tn_node *flatten_range(tn_node *const *at, const tin_dim *shape, int count) {
  tn_node *flat = tn_index(0);
  for (int i = 0; i < count; i++) flat = tn_add(tn_mul_int(flat, shape[i]), at[i]);
  return flat;
}

/* The first index takes what is left, so a position outside the shape stays outside. */
static void unflatten_range(tn_node *flat, const tin_dim *shape, int count, tn_node **at) {
  int first = 0;
  while (first < count - 1 && shape[first] == 1) at[first++] = tn_index(0);
  for (int i = count - 1; i > first; i--) {
    at[i] = tn_mod(flat, tn_index(shape[i]));
    flat = tn_floordiv(flat, tn_index(shape[i]));
  }
  if (count > 0) at[first] = shape[first] == 1 ? tn_index(0) : flat;
}

tn_node *tn_flatten(const tn_point *point, const tin_dim *shape, int rank) {
  return flatten_range(point->at, shape, rank);
}

tn_point tn_unflatten(tn_node *flat, const tin_dim *shape, int rank) {
  tn_point point = {0};
  unflatten_range(flat, shape, rank, point.at);
  return point;
}

/* Runs of axes with equal products are converted one by one, so an axis that a reshape leaves alone keeps its index. */
tn_point tn_reshape_point(const tn_point *point, const tn_node *from, const tn_node *to) {
  tn_point result = {0};
  int i = 0, j = 0;
  while (j < to->rank) {
    if (to->shape[j] == 1) {
      result.at[j++] = tn_index(0);
      continue;
    }
    while (i < from->rank && from->shape[i] == 1) i++;
    int i_end = i, j_end = j + 1;
    tin_dim have = 1, want = to->shape[j];
    while (have != want && (i_end < from->rank || j_end < to->rank)) {
      bool take = j_end == to->rank || (i_end < from->rank && tn_dim_hi(have) <= tn_dim_hi(want));
      if (take) have = tn_dim_mul(have, from->shape[i_end++]);
      if (!take) want = tn_dim_mul(want, to->shape[j_end++]);
    }
    unflatten_range(flatten_range(point->at + i, from->shape + i, i_end - i), to->shape + j, j_end - j, result.at + j);
    i = i_end;
    j = j_end;
  }
  return result;
}

static tn_node *strided_source(const tn_node *view, const tn_point *point) {
  tn_node *flat = tn_index(view->args[0]);
  for (int i = 0; i < view->rank; i++) flat = tn_add(flat, tn_mul_int(point->at[i], view->args[2 + 2 * i]));
  return flat;
}

tn_point tn_view_source(const tn_node *view, const tn_point *point, tn_node **predicate) {
  const tn_node *x = view->src[0];
  const int64_t *args = view->args;
  tn_node *const *at = point->at;
  if (view->op == TIN_OP_RESHAPE) return tn_reshape_point(point, view, x);
  if (view->op == TIN_OP_STRIDED) return (tn_point){{strided_source(view, point)}};

  tn_point source = *point;
  for (int i = 0; i < x->rank; i++) {
    switch (view->op) {
    case TIN_OP_EXPAND: source.at[i] = x->shape[i] == 1 ? tn_index(0) : at[i + view->rank - x->rank]; break;
    case TIN_OP_PERMUTE: source.at[args[i]] = at[i]; break;
    case TIN_OP_FLIP:
      if (args[0] >> i & 1) source.at[i] = tn_sub(tn_add_int(tn_index(x->shape[i]), -1), at[i]);
      break;
    case TIN_OP_SHRINK: source.at[i] = tn_add_int(at[i], args[2 * (size_t)i]); break;
    case TIN_OP_PAD:
      if (view->shape[i] == x->shape[i]) break;
      source.at[i] = tn_sub(at[i], tn_index(args[2 * (size_t)i]));
      *predicate = tn_both(*predicate, tn_within(source.at[i], x->shape[i]));
      break;
    default: /* WINDOW */
      if (i == args[0]) source.at[i] = tn_add(tn_mul_int(at[i], args[2]), tn_mul_int(at[x->rank], args[3]));
    }
  }
  return source;
}

int tn_term_extents(const tn_node *sum, tin_dim *extents) {
  const tn_node *x = sum->src[0];
  int count = 0;
  if (sum->op == TIN_OP_FOLD) {
    tin_dim size = x->shape[x->rank - 1], step = sum->args[2];
    extents[count++] = sum->args[3] == 1 ? tn_dim_floordiv(tn_dim_add(size, tn_dim_sub(step, 1)), step) : size;
    return count;
  }
  for (int i = 0; i < x->rank; i++)
    if (sum->args[1] >> i & 1) extents[count++] = x->shape[i];
  return count;
}

/* Position p gets element `tap` of window number `window` wherever window * step + tap * dilation == p. */
static tn_point fold_source(const tn_node *fold, const tn_point *point, tn_node *counter, tn_node **predicate) {
  const tn_node *x = fold->src[0];
  int64_t axis = fold->args[0];
  tn_node *position = point->at[axis], *step = tn_index(fold->args[2]), *tap, *window;
  if (fold->args[3] == 1) {
    /* Only every step-th tap can match, so count just those. */
    tap = tn_add(tn_mod(position, step), tn_mul(counter, step));
    window = tn_sub(tn_floordiv(position, step), counter);
    *predicate = tn_both(*predicate, tn_within(tap, x->shape[x->rank - 1]));
  } else {
    tap = counter;
    tn_node *start = tn_sub(position, tn_mul_int(tap, fold->args[3]));
    window = tn_floordiv(start, step);
    *predicate = tn_both(*predicate, tn_less(tn_mod(start, step), tn_index(1)));
  }
  *predicate = tn_both(*predicate, tn_within(window, x->shape[axis]));

  tn_point source = *point;
  source.at[axis] = window;
  source.at[x->rank - 1] = tap;
  return source;
}

tn_point tn_term_source(const tn_node *sum, const tn_point *point, tn_node *const *counters, tn_node **predicate) {
  if (sum->op == TIN_OP_FOLD) return fold_source(sum, point, counters[0], predicate);
  tn_point source = *point;
  for (int i = 0; i < sum->rank; i++)
    if (sum->args[1] >> i & 1) source.at[i] = *counters++;
  return source;
}
