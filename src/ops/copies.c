/* Movement ops whose results are new tensors: joining, padding, rolling, repeating and masking. They choose between
 * elements with `where`, never by adding zeros, so that every value arrives unchanged, -0.0 too. */
#include "ops/ops.h"
#include "tensor/equal_sizes.h"

/* A kernel can read only so many arrays, so more pieces than this are joined in levels, through memory. */
#define PIECES_PER_JOIN 64

/* A binary search for the piece that has each `position`. The first piece begins at `*start`, which moves past them. */
static tin_tensor *choose_piece(tin_tensor *const *pieces, int count, int axis, tin_tensor *position, tin_dim *start) {
  if (count == 1) {
    tin_dim before = *start;
    *start = tin_dim_add(before, tin_size(pieces[0], axis));
    return tn_pad_axis(pieces[0], axis, before, tin_dim_sub(tin_size(position, 0), *start));
  }
  tin_tensor *lower = choose_piece(pieces, count / 2, axis, position, start);
  tin_tensor *is_lower = tin_lt(position, tin_from_dim(*start));
  return tin_where(is_lower, lower, choose_piece(pieces + count / 2, count - count / 2, axis, position, start));
}

static tin_tensor *join(tin_tensor *const *pieces, int n_pieces, int axis) {
  if (n_pieces == 1) return tn_fresh(pieces[0]);
  tin_dim total = 0, start = 0;
  for (int i = 0; i < n_pieces; i++) {
    if (!pieces[i]) return NULL;
    total = tin_dim_add(total, tin_size(pieces[i], axis));
  }
  tin_tensor *position = tn_positions(total, tin_rank(pieces[0]) - 1 - axis);
  return position ? choose_piece(pieces, n_pieces, axis, position, &start) : NULL;
}

static bool check_pieces(const char *op, tin_tensor *const *tensors, int n_tensors, int free_axis) {
  for (int i = 0; i < n_tensors; i++) {
    bool fits = tin_rank(tensors[i]) == tin_rank(tensors[0]);
    for (int axis = 0; fits && axis < tin_rank(tensors[0]); axis++)
      fits = axis == free_axis || tn_sizes_agree(tin_shape(tensors[i])[axis], tin_shape(tensors[0])[axis]);
    if (!fits)
      return tn_fail(TIN_ERR_VALUE, "%s: tensor %d has shape %s, which does not fit %s", op, i,
                     tn_shape_of(tensors[i]).text, tn_shape_of(tensors[0]).text);
  }
  return true;
}

/* Where sizes are only assumed to agree, the pieces take the simplest of them. */
static void give_one_shape(tin_tensor **pieces, int count, int free_axis) {
  for (int i = 0; i < count; i++)
    if (!pieces[i]) return;
  tn_dims shape = {0};
  tn_dims_of_axes(&shape, pieces[0], 0, tin_rank(pieces[0]));
  for (int i = 1; i < count; i++)
    for (int axis = 0; axis < shape.count; axis++)
      shape.at[axis] = tn_simpler_size(shape.at[axis], tin_size(pieces[i], axis));
  for (int i = 0; i < count; i++) {
    shape.at[free_axis] = tin_size(pieces[i], free_axis);
    pieces[i] = tn_with_equal_sizes(pieces[i], TN_DIMS(shape));
  }
}

tin_tensor *tin_cat(tin_tensor *const *tensors, int n_tensors, int axis) {
  if (!tn_check_tensors("cat", tensors, n_tensors)) return NULL;
  if (n_tensors < 1) return tn_fail(TIN_ERR_VALUE, "cat: there are no tensors to join");
  if (!tn_check_rank("cat", tensors[0], 1) || !tn_check_axis("cat", tensors[0], axis)) return NULL;
  axis = tn_axis_of(tensors[0], axis);
  if (!check_pieces("cat", tensors, n_tensors, axis)) return NULL;
  tin_dtype dtype = tin_dtype_of(tensors[0]);
  for (int i = 1; i < n_tensors; i++) dtype = tin_dtype_promote(dtype, tin_dtype_of(tensors[i]));

  tin_scope scope = tin_scope_begin();
  tin_tensor **level = tn_tensor_array(n_tensors);
  if (!level) return tin_scope_return(scope, NULL);
  int count = 0;
  for (int i = 0; i < n_tensors; i++)
    if (tin_size(tensors[i], axis) != 0 || i == 0) level[count++] = tin_cast(tensors[i], dtype);
  if (tn_assumes_equal_sizes) give_one_shape(level, count, axis);

  while (count > PIECES_PER_JOIN) {
    int n_joined = 0;
    for (int i = 0; i < count; i += PIECES_PER_JOIN)
      level[n_joined++] = tin_contiguous(join(level + i, TN_MIN(PIECES_PER_JOIN, count - i), axis));
    count = n_joined;
  }
  return tin_scope_return(scope, join(level, count, axis));
}

tin_tensor *tin_stack(tin_tensor *const *tensors, int n_tensors, int axis) {
  if (!tn_check_tensors("stack", tensors, n_tensors)) return NULL;
  if (n_tensors < 1) return tn_fail(TIN_ERR_VALUE, "stack: there are no tensors to join");
  if (!check_pieces("stack", tensors, n_tensors, -1)) return NULL;
  tin_scope scope = tin_scope_begin();
  tin_tensor **layers = tn_tensor_array(n_tensors);
  if (!layers) return tin_scope_return(scope, NULL);
  for (int i = 0; i < n_tensors; i++) layers[i] = tin_unsqueeze(tensors[i], axis);
  return tin_scope_return(scope, tin_cat(layers, n_tensors, axis));
}

/* Removes what the negative `widths` ask for. */
static tin_tensor *crop(tin_tensor *x, const tn_dims *widths) {
  tn_dims bounds = {0};
  for (int axis = 0; axis < tin_rank(x); axis++) {
    tn_dims_push(&bounds, tin_dim_max(tin_dim_sub(0, widths->at[2 * axis]), 0));
    tn_dims_push(&bounds, tin_dim_add(tin_size(x, axis), tin_dim_min(widths->at[2 * axis + 1], 0)));
  }
  return tin_shrink(x, TN_DIMS(bounds));
}

static bool is_plain_zero(const tin_tensor *value) {
  tin_scalar constant;
  return !value || (tn_constant_of(value, &constant) && constant.i == 0);
}

static tin_tensor *pad_constant(tin_tensor *x, const tn_dims *widths, tin_tensor *value) {
  tn_dims added = {0};
  for (int i = 0; i < widths->count; i++) tn_dims_push(&added, tin_dim_max(widths->at[i], 0));
  tin_tensor *kept = crop(x, widths), *padded = tin_zero_pad(kept, TN_DIMS(added));
  if (is_plain_zero(value)) return padded;
  return tin_where(tin_zero_pad(tin_const_like(kept, tin_bool(true), TIN_BOOL), TN_DIMS(added)), padded, value);
}

/* The `width` elements that go before `axis`, or after it. */
static tin_tensor *border(tin_tensor *x, int axis, int64_t width, bool before, tin_pad_mode mode) {
  tin_dim size = tin_size(x, axis), last = tin_dim_sub(size, 1);
  int64_t most = tin_dim_hi(size);
  if (most == 0 || (mode == TIN_PAD_REFLECT && width >= most) || (mode == TIN_PAD_CIRCULAR && width > most))
    return tn_fail(TIN_ERR_VALUE, "pad: axis %d has %lld elements, too few to fill a border of %lld", axis,
                   (long long)most, (long long)width);
  if (mode == TIN_PAD_CIRCULAR) return tin_narrow(x, axis, before ? tin_dim_sub(size, width) : 0, width);
  if (mode == TIN_PAD_REFLECT)
    return tin_flip(tin_narrow(x, axis, before ? 1 : tin_dim_sub(last, width), width), TIN_INTS(axis));
  tn_dims shape = tn_dims_of(x);
  shape.at[axis] = width;
  return tin_expand(tin_narrow(x, axis, before ? 0 : last, 1), TN_DIMS(shape));
}

static tin_tensor *pad_from_edges(tin_tensor *x, const tn_dims *widths, tin_pad_mode mode) {
  /* A circle closes over what is kept; the other modes draw on the whole input. */
  if (mode == TIN_PAD_CIRCULAR) x = crop(x, widths);
  for (int axis = 0; axis < tin_rank(x); axis++) {
    tin_dim before = widths->at[2 * axis], after = widths->at[2 * axis + 1];
    if (before == 0 && after == 0) continue;
    if (tin_dim_is_symbolic(before) || tin_dim_is_symbolic(after))
      return tn_fail(TIN_ERR_VALUE, "pad: only the constant mode takes symbolic widths");
    tin_tensor *pieces[] = {before > 0 ? border(x, axis, before, true, mode) : NULL, x,
                            after > 0 ? border(x, axis, after, false, mode) : NULL};
    x = join(pieces + (before <= 0), 1 + (before > 0) + (after > 0), axis);
  }
  return tn_fresh(mode == TIN_PAD_CIRCULAR ? x : crop(x, widths));
}

tin_tensor *tin_pad(tin_tensor *x, const tin_dim *widths, int n_widths, bool every_axis, tin_pad_mode mode,
                    tin_tensor *value) {
  if (!tn_check_tensor("pad", x) || !tn_check_list("pad", widths, n_widths)) return NULL;
  int rank = tin_rank(x);
  if (n_widths % 2 != 0 || n_widths > 2 * rank || (every_axis && n_widths < 2 * rank))
    return tn_fail(TIN_ERR_VALUE, "pad: %d widths do not make pairs for shape %s", n_widths, tn_shape_of(x).text);
  tn_dims by_axis = {.count = 2 * rank};
  for (int i = 0; i < n_widths; i++) {
    int axis = every_axis ? i / 2 : rank - 1 - i / 2;
    by_axis.at[2 * axis + i % 2] = widths[i] == TIN_NONE ? 0 : widths[i];
  }
  tin_scope scope = tin_scope_begin();
  if (mode == TIN_PAD_CONSTANT) return tin_scope_return(scope, pad_constant(x, &by_axis, value));
  return tin_scope_return(scope, pad_from_edges(x, &by_axis, mode));
}

tin_tensor *tin_pad_to(tin_tensor *x, const tin_dim *shape, int rank, tin_tensor *value) {
  if (!tn_check_tensor("pad_to", x) || !tn_check_list("pad_to", shape, rank)) return NULL;
  if (rank != tin_rank(x))
    return tn_fail(TIN_ERR_VALUE, "pad_to: %d sizes were given for shape %s", rank, tn_shape_of(x).text);
  tin_scope scope = tin_scope_begin();
  tn_dims widths = {.count = 2 * rank};
  for (int axis = 0; axis < rank; axis++) {
    tin_dim missing = shape[axis] == TIN_NONE ? 0 : tin_dim_sub(shape[axis], tin_size(x, axis));
    if (missing != TIN_DIM_INVALID && tin_dim_hi(missing) < 0)
      return tin_scope_return(scope, tn_fail(TIN_ERR_VALUE, "pad_to: axis %d of shape %s is longer than %lld", axis,
                                             tn_shape_of(x).text, (long long)tin_dim_hi(shape[axis])));
    widths.at[2 * axis + 1] = missing;
  }
  return tin_scope_return(scope, pad_constant(x, &widths, value));
}

static tin_tensor *roll_axis(tin_tensor *x, int axis, int64_t shift) {
  if (tin_rank(x) == 0 || tin_size(x, axis) == 0) return x;
  tin_dim size = tin_size(x, axis), wrapped = tin_dim_mod(shift, size), rest = tin_dim_sub(size, wrapped);
  return join(TIN_TENSORS(tin_narrow(x, axis, rest, wrapped), tin_narrow(x, axis, 0, rest)), axis);
}

tin_tensor *tin_roll(tin_tensor *x, const int64_t *shifts, int n_shifts, const int64_t *axes, int n_axes) {
  if (!tn_check_tensor("roll", x) || !tn_check_list("roll", shifts, n_shifts) ||
      !tn_check_list("roll", axes, TN_MAX(n_axes, 0)))
    return NULL;
  if (n_shifts != (n_axes < 0 ? 1 : n_axes))
    return tn_fail(TIN_ERR_VALUE, "roll: got %d shifts for %d axes", n_shifts, n_axes < 0 ? 1 : n_axes);
  for (int i = 0; i < n_axes; i++)
    if (!tn_check_axis("roll", x, axes[i])) return NULL;

  tin_scope scope = tin_scope_begin();
  tin_tensor *rolled = n_axes < 0 ? roll_axis(tin_flatten(x, 0, -1), 0, shifts[0]) : x;
  for (int i = 0; i < n_axes; i++) rolled = roll_axis(rolled, tn_axis_of(x, axes[i]), shifts[i]);
  return tin_scope_return(scope, tn_fresh(tn_reshape_like(rolled, x)));
}

/* Repeats `axis` as a whole, or each of its elements if `in_place`. */
static tin_tensor *repeat_axis(tin_tensor *x, int axis, tin_dim repeats, bool in_place) {
  if (repeats == 1 || repeats == TIN_DIM_INVALID) return repeats == 1 ? x : NULL;
  if (tin_dim_lo(repeats) < 0)
    return tn_fail(TIN_ERR_VALUE, "repeat: got %lld repeats", (long long)tin_dim_lo(repeats));
  tin_tensor *single = tin_unsqueeze(x, axis + in_place);
  tn_dims shape = tn_dims_of(single);
  shape.at[axis + in_place] = repeats;
  return tin_flatten(tin_expand(single, TN_DIMS(shape)), axis, axis + 1);
}

tin_tensor *tin_repeat(tin_tensor *x, const tin_dim *repeats, int n_repeats) {
  if (!tn_check_tensor("repeat", x) || !tn_check_list("repeat", repeats, n_repeats)) return NULL;
  if (n_repeats < tin_rank(x))
    return tn_fail(TIN_ERR_VALUE, "repeat: %d counts are too few for shape %s", n_repeats, tn_shape_of(x).text);
  tin_scope scope = tin_scope_begin();
  while (x && tin_rank(x) < n_repeats) x = tin_unsqueeze(x, 0);
  for (int axis = 0; x && axis < n_repeats; axis++) x = repeat_axis(x, axis, repeats[axis], false);
  return tin_scope_return(scope, tn_fresh(x));
}

tin_tensor *tin_repeat_interleave(tin_tensor *x, tin_dim repeats, int axis) {
  if (!tn_check_axis("repeat_interleave", x, axis == TIN_NONE ? 0 : axis)) return NULL;
  tin_scope scope = tin_scope_begin();
  if (axis == TIN_NONE || tin_rank(x) == 0)
    return tin_scope_return(scope, tn_fresh(repeat_axis(tin_flatten(x, 0, -1), 0, repeats, true)));
  return tin_scope_return(scope, tn_fresh(repeat_axis(x, tn_axis_of(x, axis), repeats, true)));
}

static tin_tensor *only_where(tin_tensor *kept, tin_tensor *x) { return tin_where(kept, x, tin_bool(false)); }

tin_tensor *tin_diag(tin_tensor *x) {
  if (!tn_check_tensor("diag", x)) return NULL;
  if (tin_rank(x) != 1) return tn_fail(TIN_ERR_VALUE, "diag: shape %s is no vector", tn_shape_of(x).text);
  tin_scope scope = tin_scope_begin();
  return tin_scope_return(scope, only_where(tin_eye(tin_size(x, 0), TIN_NONE, TIN_BOOL), x));
}

static tin_tensor *triangle(const char *op, tin_tensor *x, tin_dim diagonal,
                            tin_tensor *(*is_kept)(tin_tensor *, tin_tensor *)) {
  if (!tn_check_rank(op, x, 2)) return NULL;
  tin_scope scope = tin_scope_begin();
  tin_dim rows = tin_size(x, -2), columns = tin_size(x, -1);
  if (!tin_dim_is_symbolic(diagonal)) diagonal = TN_MAX(-tin_dim_hi(rows), TN_MIN(diagonal, tin_dim_hi(columns)));
  tin_tensor *above_main = tin_sub(tn_positions(columns, 0), tn_positions(rows, 1));
  return tin_scope_return(scope, only_where(is_kept(above_main, tin_from_dim(diagonal)), x));
}

tin_tensor *tin_tril(tin_tensor *x, tin_dim diagonal) { return triangle("tril", x, diagonal, tin_le); }

tin_tensor *tin_triu(tin_tensor *x, tin_dim diagonal) { return triangle("triu", x, diagonal, tin_ge); }
