/* Pools: a reduction over the inside of sliding windows. */
#include "ops/windows.h"

typedef struct pool {
  const char *op;
  tn_windows given;
  tn_windows reached; /* with the padding that an overhanging last window adds */
} pool;

/* An only window that overhangs ends with the input instead, which may be far shorter than it. */
static void shorten_only_window(const tn_window_axis *given, tin_dim length, tn_window_axis *reached) {
  if (tin_dim_is_symbolic(length) || given->dilation != 1) return;
  int64_t padded = length + given->before + given->after, overhang = given->size - padded;
  if (padded <= 0 || overhang <= 0 || overhang > reached->after - given->after) return;
  reached->size = padded;
  reached->after = given->after;
}

static bool read_pool(const char *op, tin_tensor *x, const tn_window_lists *lists, bool ceil_mode, pool *read) {
  read->op = op;
  if (!tn_check_tensor(op, x) || !tn_read_windows(op, lists, &read->given)) return false;
  int rank = read->given.rank;
  if (tin_rank(x) < rank)
    return tn_fail(TIN_ERR_VALUE, "%s: cannot pool %d axes of shape %s", op, rank, tn_shape_of(x).text);
  read->reached = read->given;
  /* A last window may overhang by less than a stride, but not start in the padding. */
  for (int i = 0; ceil_mode && i < rank; i++) {
    tn_window_axis *axis = &read->reached.axes[i];
    axis->after += TN_MAX(TN_MIN(axis->stride, tn_window_span(axis) - axis->after) - 1, 0);
    shorten_only_window(&read->given.axes[i], tin_size(x, i - rank), axis);
  }
  return true;
}

static bool is_global(const tin_tensor *x, const tn_windows *windows) {
  for (int i = 0; i < windows->rank; i++) {
    const tn_window_axis *axis = &windows->axes[i];
    if (axis->size != tin_size(x, i - windows->rank) || axis->dilation != 1 || axis->before || axis->after)
      return false;
  }
  return true;
}

/* Padding leaves the reduction `combine` unchanged. */
static tin_tensor *windows_of(tin_tensor *x, const pool *read, tin_op combine) {
  tin_tensor *padding = tn_neutral(combine, tin_dtype_of(x));
  if (!padding) return NULL;
  if (is_global(x, &read->reached)) { /* as a reshape, it is one graph for all sizes */
    for (int i = 0; i < read->reached.rank; i++) x = tin_unsqueeze(x, -1 - read->reached.rank);
    return x;
  }
  return tn_slide_windows(read->op, tn_pad_for_windows(x, &read->reached, padding), &read->reached);
}

/* How many elements each window averages. */
static tin_tensor *window_counts(tin_tensor *x, pool read, bool count_padding) {
  int rank = read.given.rank;
  tn_dims shape = {0};
  tin_dim whole = 1;
  bool all_whole = true;
  for (int i = 0; i < rank; i++) {
    tn_window_axis *axis = &read.reached.axes[i];
    tin_dim size = tin_size(x, i - rank);
    if (count_padding) {
      size = tin_dim_add(size, axis->before + read.given.axes[i].after);
      axis->before = 0;
      axis->after -= read.given.axes[i].after;
    }
    tn_dims_push(&shape, size);
    whole = tin_dim_mul(whole, axis->size);
    all_whole &= axis->before <= 0 && axis->after <= 0;
  }
  if (all_whole) return tin_from_dim(whole);
  tin_tensor *counted = windows_of(tin_expand(tin_cast(tin_int(1), TIN_INT32), TN_DIMS(shape)), &read, TIN_OP_ADD);
  return tn_reduce(counted, TIN_OP_ADD, tn_last_axes(counted, rank), TIN_DROP_DIMS);
}

tin_tensor *tin_avg_pool(tin_tensor *x, const int64_t *kernel, int n_kernel, const int64_t *stride, int n_stride,
                         const int64_t *dilation, int n_dilation, const int64_t *padding, int n_padding, bool ceil_mode,
                         bool count_padding) {
  tn_window_lists lists = {kernel, n_kernel, stride, n_stride, dilation, n_dilation, padding, n_padding};
  pool read;
  if (!read_pool("avg_pool", x, &lists, ceil_mode, &read)) return NULL;
  tin_scope scope = tin_scope_begin();
  tin_tensor *windows = windows_of(tn_widen(x), &read, TIN_OP_ADD);
  tin_tensor *sums = tn_reduce(windows, TIN_OP_ADD, tn_last_axes(windows, n_kernel), TIN_DROP_DIMS);
  return tn_return_float(scope, tin_div(sums, window_counts(x, read, count_padding)), tin_dtype_of(x));
}

/* 0, 1, 2, ... in the shape of the last `rank` axes of `x`. */
static tin_tensor *flat_positions(tin_tensor *x, int rank) {
  tn_dims shape = {0};
  tn_dims_of_axes(&shape, x, tin_rank(x) - rank, tin_rank(x));
  return tin_reshape(tn_positions(tn_dims_product(TN_DIMS(shape)), 0), TN_DIMS(shape));
}

static void window_max_body(tn_named_operands *call) {
  tin_tensor *windows = call->inputs[0];
  call->outputs[0] = tn_reduce(windows, TIN_OP_MAX, tn_last_axes(windows, (int)call->attributes[0].i), TIN_DROP_DIMS);
}

static void window_max_gradient(const tn_named_operands *call, tin_tensor *const *output_gradients, const bool *wanted,
                                tin_tensor **input_gradients) {
  if (!wanted[0]) return;
  int rank = (int)call->attributes[0].i;
  tin_tensor *windows = call->inputs[0], *places = flat_positions(windows, rank);
  tin_tensor *winner = tn_first_extreme(windows, TIN_OP_MAX, places, tn_last_axes(windows, rank), TIN_KEEP_DIMS);
  tin_tensor *gradient = tn_reshape_like(output_gradients[0], winner);
  input_gradients[0] = tin_where(tin_eq(places, winner), gradient, tin_int(0));
}

static const tn_named_op window_max = {"window_max", window_max_body, window_max_gradient};

static tin_tensor *windows_for_max(tin_tensor *x, const pool *read) {
  return windows_of(tin_cast(x, tn_strong_dtype(tin_dtype_of(x))), read, TIN_OP_MAX);
}

tin_tensor *tin_max_pool(tin_tensor *x, const int64_t *kernel, int n_kernel, const int64_t *stride, int n_stride,
                         const int64_t *dilation, int n_dilation, const int64_t *padding, int n_padding,
                         bool ceil_mode) {
  tn_window_lists lists = {kernel, n_kernel, stride, n_stride, dilation, n_dilation, padding, n_padding};
  pool read;
  if (!read_pool("max_pool", x, &lists, ceil_mode, &read)) return NULL;
  tin_scope scope = tin_scope_begin();
  tin_tensor *windows = windows_for_max(x, &read), *greatest;
  tn_named_call(&window_max, &(tin_scalar){.i = n_kernel}, 1, &windows, 1, &greatest, 1);
  return tin_scope_return(scope, greatest);
}

tin_tensor *tin_argmax_pool(tin_tensor *x, const int64_t *kernel, int n_kernel, const int64_t *stride, int n_stride,
                            const int64_t *dilation, int n_dilation, const int64_t *padding, int n_padding,
                            bool ceil_mode) {
  tn_window_lists lists = {kernel, n_kernel, stride, n_stride, dilation, n_dilation, padding, n_padding};
  pool read;
  if (!read_pool("max_pool", x, &lists, ceil_mode, &read)) return NULL;
  tin_scope scope = tin_scope_begin();
  tin_tensor *windows = windows_for_max(x, &read);
  tin_tensor *positions = windows_of(flat_positions(x, n_kernel), &read, TIN_OP_MIN);
  uint32_t inside = tn_last_axes(windows, n_kernel);
  tin_tensor *first = tn_first_extreme(windows, TIN_OP_MAX, positions, inside, TIN_DROP_DIMS);
  return tin_scope_return(scope, tn_widen_positions(first));
}

tin_tensor *tin_max_unpool(tin_tensor *x, tin_tensor *positions, const int64_t *kernel, int n_kernel,
                           const int64_t *stride, int n_stride, const int64_t *dilation, int n_dilation,
                           const int64_t *padding, int n_padding, const int64_t *size, int n_size) {
  tn_window_lists lists = {kernel, n_kernel, stride, n_stride, dilation, n_dilation, padding, n_padding};
  pool read;
  if (!read_pool("max_unpool", x, &lists, false, &read) || !tn_check_integers("max_unpool", "the positions", positions))
    return NULL;
  if (!tn_same_shape(x, positions) || (size && n_size < n_kernel))
    return tn_fail(TIN_ERR_VALUE, "max_unpool: values of shape %s need positions of that shape, and %d sizes",
                   tn_shape_of(x).text, n_kernel);
  tin_scope scope = tin_scope_begin();

  tn_dims shape = {0};
  tn_dims_of_axes(&shape, x, 0, tin_rank(x) - n_kernel);
  for (int i = 0; i < n_kernel; i++) {
    const tn_window_axis *axis = &read.given.axes[i];
    tin_dim last_start = tin_dim_mul(tin_dim_sub(tin_size(x, i - n_kernel), 1), axis->stride);
    tin_dim covered = tin_dim_add(last_start, tn_window_span(axis) - axis->before - axis->after);
    tn_dims_push(&shape, size ? size[n_size - n_kernel + i] : covered);
  }
  tin_tensor *zeros = tin_flatten(tin_expand(tin_cast(tin_int(0), tin_dtype_of(x)), TN_DIMS(shape)), -n_kernel, -1);
  tin_tensor *placed = tin_scatter(zeros, -1, tin_flatten(positions, -n_kernel, -1), tin_flatten(x, -n_kernel, -1));
  return tin_scope_return(scope, tin_reshape(placed, TN_DIMS(shape)));
}
