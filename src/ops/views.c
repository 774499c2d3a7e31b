/* Movement ops whose results share the storage of their input. */
#include "ops/ops.h"
#include "tensor/observer.h"

#include <string.h>

tin_tensor *tin_transpose(tin_tensor *x, int first, int second) {
  if (!tn_check_axis("transpose", x, first) || !tn_check_axis("transpose", x, second)) return NULL;
  tn_dims order = {0};
  tn_dims_range(&order, 0, tin_rank(x));
  order.at[tn_axis_of(x, first)] = tn_axis_of(x, second);
  order.at[tn_axis_of(x, second)] = tn_axis_of(x, first);
  return tin_permute(x, TN_DIMS(order));
}

/* Reshapes the axes from `first` to `end` - 1 into `sizes`. */
static tin_tensor *reshape_axes(tin_tensor *x, int first, int end, const tin_dim *sizes, int n_sizes) {
  tn_dims shape = {0};
  tn_dims_of_axes(&shape, x, 0, first);
  tn_dims_extend(&shape, sizes, n_sizes);
  tn_dims_of_axes(&shape, x, end, tin_rank(x));
  return tin_reshape(x, TN_DIMS(shape));
}

/* The rank then follows from a size that depends on values, so that size is read, as by code that branches on it. */
static tin_status read_found_size(tin_dim *size) {
  if (!tn_is_found_size(*size) || tn_dim_lo(*size) > 1) return TIN_OK;
  TN_TRY(tn_report_read("squeeze"));
  return tin_dim_value(*size, size);
}

tin_tensor *tin_squeeze(tin_tensor *x, int axis) {
  if (!tn_check_axis("squeeze", x, axis == TIN_NONE ? 0 : axis)) return NULL;
  tn_dims cut = {0}, shape = {0};
  for (int i = 0; i < tin_rank(x); i++) {
    tin_dim size = tin_shape(x)[i];
    bool is_chosen = axis == TIN_NONE || i == tn_axis_of(x, axis);
    if (is_chosen && read_found_size(&size) != TIN_OK) return NULL;
    tn_dims_push(&cut, size == 1 ? 1 : tin_shape(x)[i]);
    if (size != 1 || !is_chosen) tn_dims_push(&shape, tin_shape(x)[i]);
  }
  if (memcmp(cut.at, tin_shape(x), (size_t)cut.count * sizeof(tin_dim)) == 0) return tin_reshape(x, TN_DIMS(shape));
  tin_scope scope = tin_scope_begin();
  return tin_scope_return(scope, tin_reshape(tin_shrink_to(x, TN_DIMS(cut)), TN_DIMS(shape)));
}

tin_tensor *tin_unsqueeze(tin_tensor *x, int axis) {
  if (!tn_check_tensor("unsqueeze", x)) return NULL;
  int rank = tin_rank(x) + 1;
  if (axis < -rank || axis >= rank)
    return tn_fail(TIN_ERR_INDEX, "unsqueeze: axis %d is out of range for shape %s", axis, tn_shape_of(x).text);
  if (axis < 0) axis += rank;
  return reshape_axes(x, axis, axis, TIN_DIMS(1));
}

tin_tensor *tin_flatten(tin_tensor *x, int first, int last) {
  if (!tn_check_axis("flatten", x, first) || !tn_check_axis("flatten", x, last)) return NULL;
  int start = tn_axis_of(x, first), end = tn_axis_of(x, last) + 1;
  if (start > end) return tn_fail(TIN_ERR_VALUE, "flatten: axis %d comes after axis %d", first, last);
  tin_scope scope = tin_scope_begin();
  tin_dim merged = tn_reduced_count(x, tn_axes_between(start, end));
  return tin_scope_return(scope, reshape_axes(x, start, end, &merged, 1));
}

tin_tensor *tin_unflatten(tin_tensor *x, int axis, const tin_dim *sizes, int n_sizes) {
  if (!tn_check_axis("unflatten", x, axis) || !tn_check_list("unflatten", sizes, n_sizes)) return NULL;
  axis = tn_axis_of(x, axis);
  return reshape_axes(x, axis, axis + 1, sizes, n_sizes);
}

tin_tensor *tin_shrink_to(tin_tensor *x, const tin_dim *shape, int rank) {
  if (!tn_check_tensor("shrink_to", x) || !tn_check_list("shrink_to", shape, rank)) return NULL;
  if (rank != tin_rank(x))
    return tn_fail(TIN_ERR_VALUE, "shrink_to: %d sizes were given for shape %s", rank, tn_shape_of(x).text);
  tn_dims bounds = {.count = 2 * rank};
  for (int axis = 0; axis < rank; axis++)
    bounds.at[2 * axis + 1] = shape[axis] == TIN_NONE ? tin_shape(x)[axis] : shape[axis];
  return tin_shrink(x, TN_DIMS(bounds));
}

tin_tensor *tin_unfold(tin_tensor *x, int axis, tin_dim size, int64_t step) {
  if (!tn_check_axis("unfold", x, axis)) return NULL;
  tin_dim length = tin_rank(x) == 0 ? 1 : tin_size(x, axis);
  if (step < 1 || tin_dim_lo(size) < 0 || tin_dim_lo(size) > tin_dim_hi(length))
    return tn_fail(TIN_ERR_VALUE, "unfold: windows of %lld in steps of %lld do not fit axis %d of shape %s",
                   (long long)tin_dim_lo(size), (long long)step, axis, tn_shape_of(x).text);
  tin_scope scope = tin_scope_begin();
  if (tin_rank(x) == 0) return tin_scope_return(scope, tin_narrow(tin_unsqueeze(x, 0), 0, 0, size));
  if (size != 0) return tin_scope_return(scope, tin_window(x, axis, size, step, 1));

  tn_dims empty = tn_dims_of(x);
  empty.at[tn_axis_of(x, axis)] = tin_dim_add(tin_dim_floordiv(length, step), 1);
  tn_dims_push(&empty, 0);
  return tin_scope_return(scope, tin_reshape(tin_narrow(x, axis, 0, 0), TN_DIMS(empty)));
}

tin_tensor *tin_diagonal(tin_tensor *x, int64_t offset, int first, int second) {
  if (!tn_check_axis("diagonal", x, first) || !tn_check_axis("diagonal", x, second)) return NULL;
  first = tn_axis_of(x, first);
  second = tn_axis_of(x, second);
  if (first == second) return tn_fail(TIN_ERR_VALUE, "diagonal: both axes are axis %d", first);
  if (!tn_check_concrete("diagonal", x, 1u << first | 1u << second)) return NULL;
  tin_scope scope = tin_scope_begin();

  int last = tin_rank(x) - 1;
  int64_t rows = tin_size(x, first), columns = tin_size(x, second);
  offset = TN_MAX(-rows, TN_MIN(offset, columns));
  int64_t row = TN_MAX(-offset, 0), column = TN_MAX(offset, 0), count = TN_MIN(rows - row, columns - column);
  tin_tensor *matrices = tn_move_axis(tn_move_axis(x, first, last), second > first ? second - 1 : second, last);
  tin_tensor *flat = tin_flatten(matrices, -2, -1);
  return tin_scope_return(scope, tn_every_nth(flat, last - 1, row * columns + column, count, columns + 1));
}

static bool clear_count(const char *op, int *count) {
  if (!count) return tn_fail(TIN_ERR_VALUE, "%s: the place for the count is NULL", op);
  *count = 0;
  return true;
}

tin_tensor **tin_split(tin_tensor *x, const tin_dim *sizes, int n_sizes, int axis, int *count) {
  if (!clear_count("split", count) || !tn_check_list("split", sizes, n_sizes)) return NULL;
  if (!tn_check_rank("split", x, 1) || !tn_check_axis("split", x, axis)) return NULL;
  tin_dim total = 0;
  for (int i = 0; i < n_sizes; i++) total = tin_dim_add(total, sizes[i]);
  if (total == TIN_DIM_INVALID) return NULL;
  if (total != tin_size(x, axis))
    return tn_fail(TIN_ERR_VALUE, "split: sizes %s do not add up to axis %d of shape %s",
                   tn_shape_text(sizes, n_sizes).text, axis, tn_shape_of(x).text);

  tin_tensor **pieces = tn_tensor_array(n_sizes);
  if (!pieces) return NULL;
  tin_dim start = 0;
  for (int i = 0; i < n_sizes; i++) {
    if (!(pieces[i] = tin_narrow(x, axis, start, sizes[i]))) return NULL;
    start = tin_dim_add(start, sizes[i]);
  }
  *count = n_sizes;
  return pieces;
}

static bool check_cut(const char *op, tin_tensor *x, int axis) {
  return tn_check_rank(op, x, 1) && tn_check_axis(op, x, axis) && tn_check_concrete(op, x, 1u << tn_axis_of(x, axis));
}

static int64_t divide_up(int64_t a, int64_t b) { return a / b + (a % b != 0); }

/* Pieces of `size`. An empty axis gives `n_if_empty` empty ones. */
static tin_tensor **cut(tin_tensor *x, int axis, int64_t size, int64_t n_if_empty, int *count) {
  int64_t length = tin_size(x, axis), n_pieces = length == 0 ? n_if_empty : divide_up(length, size);
  tin_tensor **pieces = tn_tensor_array(n_pieces);
  if (!pieces) return NULL;
  for (int64_t i = 0; i < n_pieces; i++)
    if (!(pieces[i] = tin_narrow(x, axis, i * size, TN_MIN(size, length - i * size)))) return NULL;
  *count = (int)n_pieces;
  return pieces;
}

tin_tensor **tin_split_every(tin_tensor *x, int64_t size, int axis, int *count) {
  if (!clear_count("split", count) || !check_cut("split", x, axis)) return NULL;
  if (size < 0 || (size == 0 && tin_size(x, axis) > 0))
    return tn_fail(TIN_ERR_VALUE, "split: cannot cut shape %s into pieces of %lld", tn_shape_of(x).text,
                   (long long)size);
  return cut(x, axis, size, 1, count);
}

tin_tensor **tin_chunk(tin_tensor *x, int64_t chunks, int axis, int *count) {
  if (!clear_count("chunk", count) || !check_cut("chunk", x, axis)) return NULL;
  if (chunks < 1) return tn_fail(TIN_ERR_VALUE, "chunk: the number of chunks is %lld", (long long)chunks);
  return cut(x, axis, divide_up(tin_size(x, axis), chunks), chunks, count);
}

tin_tensor **tin_meshgrid(tin_tensor *const *vectors, int n_vectors, tin_grid_order order, int *count) {
  if (!clear_count("meshgrid", count) || !tn_check_tensors("meshgrid", vectors, n_vectors)) return NULL;
  if (n_vectors < 1 || n_vectors > TIN_MAX_RANK) return tn_fail(TIN_ERR_VALUE, "meshgrid: got %d vectors", n_vectors);
  bool swapped = order == TIN_GRID_XY && n_vectors > 1;
  tn_dims grid = {.count = n_vectors};
  for (int i = 0; i < n_vectors; i++) grid.at[swapped && i < 2 ? 1 - i : i] = tin_numel(vectors[i]);

  tin_tensor **results = tn_tensor_array(n_vectors);
  if (!results) return NULL;
  for (int i = 0; i < n_vectors; i++) {
    int axis = swapped && i < 2 ? 1 - i : i;
    tn_dims along_axis = {1, {grid.at[axis]}};
    tn_dims_repeat(&along_axis, 1, n_vectors - 1 - axis);
    tin_scope scope = tin_scope_begin();
    results[i] = tin_scope_return(scope, tin_expand(tin_reshape(vectors[i], TN_DIMS(along_axis)), TN_DIMS(grid)));
    if (!results[i]) return NULL;
  }
  *count = n_vectors;
  return results;
}
