/* Convolutions and pools. */
#include "models/onnx/operator.h"

#include <math.h>

/* The attributes that they share, with an entry for each spatial axis. */
typedef struct window {
  int rank;
  tn_onnx_dims kernel, stride, dilation;
  tn_onnx_dims pads; /* all that go before, and then all that go after */
  enum { NOTSET, VALID, SAME_UPPER, SAME_LOWER } auto_pad;
} window;

static tn_onnx_dims window_list(tn_onnx_call *c, int position, const char *name, int count, int64_t otherwise) {
  tn_onnx_dims list = tn_onnx_ints(c, position, name);
  bool fits = list.count == count;
  for (int i = 0; i < list.count; i++) fits &= list.at[i] <= INT32_MAX && list.at[i] >= (otherwise ? 1 : -INT32_MAX);
  if (fits) return list;
  if (list.count) tn_onnx_refuse(c, TIN_ERR_VALUE, "%s must be %d numbers that are in range", name, count);
  for (list.count = 0; list.count < count;) tn_onnx_append(&list, otherwise);
  return list;
}

static window window_of_rank(tn_onnx_call *c, int rank) {
  window w = {rank, .auto_pad = tn_onnx_choice(c, "auto_pad", "NOTSET VALID SAME_UPPER SAME_LOWER")};
  w.kernel = window_list(c, TN_ONNX_NO_INPUT, "kernel_shape", rank, 1);
  w.stride = window_list(c, TN_ONNX_NO_INPUT, "strides", rank, 1);
  w.dilation = window_list(c, TN_ONNX_NO_INPUT, "dilations", rank, 1);
  w.pads = w.auto_pad == NOTSET ? window_list(c, TN_ONNX_NO_INPUT, "pads", 2 * rank, 0) : (tn_onnx_dims){2 * rank};
  return w;
}

/* The kernel is that of `weight`, unless that is NULL. */
static window read_window(tn_onnx_call *c, const tin_tensor *x, const tin_tensor *weight) {
  window w = window_of_rank(c, tn_onnx_has_rank(c, x, 3, TIN_MAX_RANK) ? tin_rank(x) - 2 : 0);
  if (weight && tn_onnx_has_rank(c, weight, tin_rank(x), tin_rank(x)))
    w.kernel = tn_onnx_dims_of(tin_shape(weight) + 2, w.rank);
  if (!weight && !tn_onnx_find_attribute(c, "kernel_shape"))
    tn_onnx_refuse(c, TIN_ERR_VALUE, "kernel_shape is missing");
  return w;
}

static tin_dim span_of(const window *w, int axis) {
  return tin_dim_add(tin_dim_mul(tin_dim_sub(w->kernel.at[axis], 1), w->dilation.at[axis]), 1);
}

/* How far `count` windows reach. */
static tin_dim reach_of(const window *w, int axis, tin_dim count) {
  return tin_dim_add(tin_dim_mul(tin_dim_sub(count, 1), w->stride.at[axis]), span_of(w, axis));
}

static tin_dim padded_size(const window *w, int axis, tin_dim size) {
  return tin_dim_add(size, w->pads.at[axis] + w->pads.at[w->rank + axis]);
}

static void split_padding(tn_onnx_call *c, window *w, int axis, tin_dim total) {
  if (tin_dim_is_symbolic(total)) tn_onnx_refuse(c, TIN_ERR_UNSUPPORTED, "padding cannot depend on a symbolic size");
  if (c->failure != TIN_OK) return;
  int64_t half = total >= 0 ? total / 2 : -((1 - total) / 2);
  w->pads.at[axis] = w->auto_pad == SAME_UPPER ? half : total - half;
  w->pads.at[w->rank + axis] = total - w->pads.at[axis];
}

/* The same, with the pads that "auto_pad" gives for `x`. As in ONNX Runtime, windows that leave much of the input over
 * start inside it. That pads pools as if they had no dilation, which the standard's tests forbid for AveragePool. */
static window sliding_window(tn_onnx_call *c, const tin_tensor *x, const tin_tensor *weight, bool pads_dilation) {
  window w = read_window(c, x, weight);
  for (int axis = 0; w.auto_pad >= SAME_UPPER && axis < w.rank; axis++) {
    tin_dim covered = tin_dim_add(tin_dim_mod(tin_dim_sub(tin_size(x, 2 + axis), 1), w.stride.at[axis]), 1);
    tin_dim total = tin_dim_sub(pads_dilation ? span_of(&w, axis) : w.kernel.at[axis], covered);
    int64_t lead = (weight != NULL) + (w.auto_pad == SAME_LOWER);
    bool starts_inside = tin_dim_lo(total) + lead < -1;
    split_padding(c, &w, axis, starts_inside ? total : tin_dim_max(total, 0));
    if (!starts_inside || c->failure != TIN_OK) continue;
    w.pads.at[axis] = (total + lead) / 2;
    w.pads.at[w.rank + axis] = 0;
  }
  return w;
}

/* In the library's order: a pair for each axis, from the last. */
static tn_onnx_dims paired_pads(const window *w) {
  tn_onnx_dims pairs = {0};
  for (int axis = w->rank - 1; axis >= 0; axis--) {
    tn_onnx_append(&pairs, w->pads.at[axis]);
    tn_onnx_append(&pairs, w->pads.at[w->rank + axis]);
  }
  return pairs;
}

/* Convolutions. */

/* Leaves out the taps of the kernel that meet only padding, as they do where the input is shorter than the kernel. */
static tin_tensor *drop_idle_taps(window *w, const tin_tensor *x, tin_tensor *weight) {
  tin_tensor *kept = weight;
  for (int axis = 0; axis < w->rank; axis++) {
    tin_dim size = tin_size(x, 2 + axis), *before = &w->pads.at[axis], *after = &w->pads.at[w->rank + axis];
    tin_dim n_taps = w->kernel.at[axis], dilation = w->dilation.at[axis],
            slack = tin_dim_sub(padded_size(w, axis, size), span_of(w, axis));
    if (size < 1 || n_taps < 1 || slack < 0) continue; /* symbolic, or an error */
    int64_t last_start = slack - slack % w->stride.at[axis];
    int64_t first = TN_MAX((*before - last_start + dilation - 1) / dilation, 0),
            end = TN_MIN((*before + size + dilation - 1) / dilation, n_taps);
    int64_t new_before = *before - first * dilation, new_after = *after - (n_taps - end) * dilation;
    if (first >= end || end - first == n_taps || new_before < 0 || new_after < 0) continue;
    kept = tin_narrow(kept, 2 + axis, first, end - first);
    *before = new_before;
    *after = new_after;
  }
  return kept == weight || !tin_is_realized(weight) ? kept : tin_contiguous(kept);
}

tin_tensor *tn_onnx_convolve(tn_onnx_call *c, tin_tensor *x, tin_tensor *weight, tin_tensor *bias, tin_dtype dtype) {
  window w = sliding_window(c, x, weight, true);
  if (c->failure != TIN_OK || !weight) return NULL;
  weight = drop_idle_taps(&w, x, weight);
  tn_onnx_dims pads = paired_pads(&w);
  return tin_conv(x, weight, bias, tn_onnx_count(c, TN_ONNX_NO_INPUT, "group", 1), TN_ONNX_DIMS(w.stride),
                  TN_ONNX_DIMS(w.dilation), TN_ONNX_DIMS(pads), dtype);
}

static tin_tensor *conv(tn_onnx_call *c) {
  return tn_onnx_convolve(c, tn_onnx_input(c, 0), tn_onnx_input(c, 1), tn_onnx_optional(c, 2), TIN_AUTO);
}

static tin_tensor *fused_conv(tn_onnx_call *c) {
  tin_tensor *y = tn_onnx_add_optional(conv(c), tn_onnx_optional(c, 3));
  const char *name = tn_onnx_string(c, "activation", "");
  tn_onnx_parameters parameters = tn_onnx_parameters_of(c, "activation_params");
  return *name ? tn_onnx_activate(tn_onnx_find_activation(c, name, &parameters, &parameters), y) : y;
}

static tin_tensor *conv_transpose(tn_onnx_call *c) {
  tin_tensor *x = tn_onnx_input(c, 0), *weight = tn_onnx_input(c, 1);
  window w = read_window(c, x, weight);
  tn_onnx_dims extra = window_list(c, TN_ONNX_NO_INPUT, "output_padding", w.rank, 0),
               wanted = tn_onnx_ints(c, TN_ONNX_NO_INPUT, "output_shape");
  if (wanted.count && wanted.count < w.rank) return tn_onnx_refuse(c, TIN_ERR_VALUE, "output_shape is too short");
  for (int axis = 0; (wanted.count || w.auto_pad >= SAME_UPPER) && axis < w.rank; axis++) {
    tin_dim size = tin_size(x, 2 + axis);
    tin_dim target = wanted.count ? wanted.at[wanted.count - w.rank + axis] : tin_dim_mul(size, w.stride.at[axis]);
    split_padding(c, &w, axis, tin_dim_sub(tin_dim_add(reach_of(&w, axis, size), extra.at[axis]), target));
  }
  tn_onnx_dims pads = paired_pads(&w);
  return tin_conv_transpose(x, weight, tn_onnx_optional(c, 2), tn_onnx_count(c, TN_ONNX_NO_INPUT, "group", 1),
                            TN_ONNX_DIMS(w.stride), TN_ONNX_DIMS(w.dilation), TN_ONNX_DIMS(pads), TN_ONNX_DIMS(extra));
}

/* Where each tap of each window lies along `axis`, before its offset, as (taps, positions...). */
static tin_tensor *tap_places(const window *w, int axis, const tin_tensor *offsets) {
  tin_tensor *tap = tin_floordiv(tin_iota(tn_onnx_product(&w->kernel, 0, w->rank), TIN_INT32),
                                 tin_from_dim(tn_onnx_product(&w->kernel, axis + 1, w->rank)));
  tap = tin_mul(tin_mod(tap, tin_from_dim(w->kernel.at[axis])), tin_int(w->dilation.at[axis]));
  tin_tensor *start = tin_sub(tin_mul(tin_iota(tin_size(offsets, 2 + axis), TIN_INT32), tin_int(w->stride.at[axis])),
                              tin_int(w->pads.at[axis]));
  return tin_add(tn_onnx_with_trailing_axes(tap, w->rank), tn_onnx_with_trailing_axes(start, w->rank - 1 - axis));
}

/* Samples the input at each tap, and then convolves the samples with a kernel of one element. */
static tin_tensor *deformable_conv(tn_onnx_call *c) {
  tin_tensor *x = tn_onnx_input(c, 0), *weight = tn_onnx_input(c, 1), *offsets = tn_onnx_input(c, 2),
             *mask = tn_onnx_optional(c, 4), *grid[2];
  if (!tn_onnx_has_rank(c, x, 4, 4) || !tn_onnx_has_rank(c, offsets, 4, 4)) return NULL;
  window w = read_window(c, x, weight);
  tin_dim batch = tin_size(x, 0), rows = tin_size(offsets, 2), columns = tin_size(offsets, 3),
          n_taps = tn_onnx_product(&w.kernel, 0, w.rank);
  tin_dim n_images = tin_dim_mul(batch, tn_onnx_count(c, TN_ONNX_NO_INPUT, "offset_group", 1));
  if (c->failure != TIN_OK) return NULL;
  for (int axis = 0; axis < 2; axis++) {
    tin_tensor *shift =
        tn_onnx_select(tin_reshape(tn_onnx_widen(offsets), TIN_DIMS(n_images, n_taps, 2, rows, columns)), 2, axis);
    tin_tensor *center = tin_add(tin_add(shift, tap_places(&w, axis, offsets)), tin_float(0.5));
    grid[1 - axis] = tin_sub(tin_div(tin_add(center, center), tin_from_dim(tin_size(x, 2 + axis))), tin_int(1));
  }
  tin_tensor *images = tin_reshape(x, TIN_DIMS(n_images, -1, tin_size(x, 2), tin_size(x, 3)));
  tin_tensor *samples =
      tin_grid_sample(images, tin_flatten(tin_stack(grid, 2, -1), 1, 2), TIN_SAMPLING_LINEAR, TIN_BORDER_ZEROS, false);
  if (mask) samples = tin_mul(samples, tin_reshape(mask, TIN_DIMS(n_images, 1, -1, columns)));
  samples = tin_reshape(tin_cast(samples, tin_dtype_of(x)), TIN_DIMS(batch, -1, rows, columns));
  return tin_conv(samples, tn_onnx_with_trailing_axes(tin_flatten(weight, 1, 3), 2), tn_onnx_optional(c, 3),
                  tn_onnx_count(c, TN_ONNX_NO_INPUT, "group", 1), TIN_INTS(1), TIN_INTS(1), TIN_INTS(0), TIN_AUTO);
}

static tin_tensor *col2im(tn_onnx_call *c) {
  tin_tensor *x = tn_onnx_input(c, 0);
  tn_onnx_dims image = tn_onnx_sizes(c, 1, NULL);
  if (!tn_onnx_has_rank(c, x, 3, 3) || image.count > TIN_MAX_RANK / 2)
    return tn_onnx_refuse(c, TIN_ERR_VALUE, "it has too many axes");
  window w = window_of_rank(c, image.count);
  w.kernel = tn_onnx_ints(c, 2, NULL);

  /* (batch, channels, kernel..., positions...), with the kernel's axes then moved to the end. */
  tn_onnx_dims shape = {2, {tin_size(x, 0), -1}};
  for (int axis = 0; axis < w.rank; axis++) tn_onnx_append(&shape, w.kernel.at[axis]);
  for (int axis = 0; axis < w.rank; axis++)
    tn_onnx_append(&shape,
                   tin_dim_add(tin_dim_floordiv(tin_dim_sub(padded_size(&w, axis, image.at[axis]), span_of(&w, axis)),
                                                w.stride.at[axis]),
                               1));
  x = tin_reshape(x, TN_ONNX_DIMS(shape));
  for (int axis = 0; axis < w.rank; axis++) x = tn_onnx_move_axis(x, 2, shape.count - 1);
  for (int axis = w.rank - 1; axis >= 0; axis--) {
    x = tin_fold(x, 2 + axis, padded_size(&w, axis, image.at[axis]), w.stride.at[axis], w.dilation.at[axis]);
    x = tin_narrow(x, 2 + axis, w.pads.at[axis], image.at[axis]);
  }
  return x;
}

/* Pools. */

/* A kernel that overhangs the padded input by less than a stride still has one window, as in ONNX Runtime. */
static window pool_window(tn_onnx_call *c, const tin_tensor *x, bool pads_dilation) {
  window w = sliding_window(c, x, NULL, pads_dilation);
  for (int axis = 0; c->failure == TIN_OK && axis < w.rank; axis++) {
    tin_dim overhang = tin_dim_sub(span_of(&w, axis), padded_size(&w, axis, tin_size(x, 2 + axis)));
    if (!tin_dim_is_symbolic(overhang) && overhang > 0 && overhang < w.stride.at[axis])
      w.pads.at[w.rank + axis] += overhang;
  }
  return w;
}

static tin_tensor *mean_of_windows(tin_tensor *x, const window *w, bool ceil_mode, bool count_padding) {
  tn_onnx_dims pads = paired_pads(w);
  return tin_avg_pool(x, TN_ONNX_DIMS(w->kernel), TN_ONNX_DIMS(w->stride), TN_ONNX_DIMS(w->dilation),
                      TN_ONNX_DIMS(pads), ceil_mode, count_padding);
}

tin_tensor *tn_onnx_average_pool(tn_onnx_call *c, tin_tensor *x) {
  bool ceil_mode = tn_onnx_int(c, "ceil_mode", 0), count_padding = tn_onnx_int(c, "count_include_pad", 0);
  /* An overhang must not count as padding. */
  window w = count_padding ? sliding_window(c, x, NULL, true) : pool_window(c, x, true);
  for (int axis = 0; axis < w.rank; axis++)
    if (ceil_mode && count_padding && w.dilation.at[axis] > 1)
      return tn_onnx_refuse(c, TIN_ERR_UNSUPPORTED,
                            "runtimes disagree on what a dilated window that overhangs its padding counts");
  return mean_of_windows(x, &w, ceil_mode, count_padding);
}

static tin_tensor *average_pool(tn_onnx_call *c) { return tn_onnx_average_pool(c, tn_onnx_input(c, 0)); }

static tin_tensor *lp_pool(tn_onnx_call *c) {
  tin_tensor *x = tn_onnx_input(c, 0);
  window w = pool_window(c, x, false);
  double p = tn_onnx_float(c, "p", 2);
  if (tn_onnx_int(c, "ceil_mode", 0)) { /* an overhanging window must not be averaged over fewer elements */
    tin_tensor *counted = mean_of_windows(x, &w, true, true);
    for (int axis = 0; counted && axis < w.rank; axis++)
      w.pads.at[w.rank + axis] = tin_dim_sub(reach_of(&w, axis, tin_size(counted, 2 + axis)),
                                             tin_dim_add(tin_size(x, 2 + axis), w.pads.at[axis]));
  }
  tin_tensor *mean = mean_of_windows(tin_pow(tin_abs(tn_onnx_widen(x)), tin_float(p)), &w, false, true);
  tin_tensor *total = tin_mul(mean, tin_from_dim(tn_onnx_product(&w.kernel, 0, w.rank)));
  return tin_cast(tin_pow(total, tin_float(1 / p)), tin_dtype_of(x));
}

/* The flat position at which each channel of each image starts. */
static tin_tensor *plane_starts(const tin_tensor *x, tin_dim plane) {
  tin_dim n_images = tin_size(x, 0), n_channels = tin_size(x, 1);
  tin_tensor *planes =
      tin_reshape(tin_iota(tin_dim_mul(n_images, n_channels), TIN_INT64), TIN_DIMS(n_images, n_channels));
  return tin_mul(tn_onnx_with_trailing_axes(planes, tin_rank(x) - 2), tin_from_dim(plane));
}

static tin_tensor *column_major(tin_tensor *positions, const tn_onnx_dims *shape) {
  tin_tensor *result = tin_int(0);
  for (int axis = shape->count - 1; axis >= 2; axis--) {
    tin_tensor *size = tin_from_dim(shape->at[axis]);
    result = tin_add(tin_mul(result, size), tin_mod(positions, size));
    positions = tin_floordiv(positions, size);
  }
  return result;
}

static tin_tensor *max_pool_of(tn_onnx_call *c, tin_tensor *x) {
  window w = pool_window(c, x, false);
  tn_onnx_dims pads = paired_pads(&w), shape = tn_onnx_shape_of(x);
  bool ceil_mode = tn_onnx_int(c, "ceil_mode", 0);
  if (tn_onnx_wants(c, 1)) {
    tin_tensor *positions = tin_argmax_pool(x, TN_ONNX_DIMS(w.kernel), TN_ONNX_DIMS(w.stride), TN_ONNX_DIMS(w.dilation),
                                            TN_ONNX_DIMS(pads), ceil_mode);
    if (tn_onnx_int(c, "storage_order", 0)) positions = column_major(positions, &shape);
    tn_onnx_give(c, 1, tin_add(positions, plane_starts(x, tn_onnx_product(&shape, 2, shape.count))));
  }
  return tin_max_pool(x, TN_ONNX_DIMS(w.kernel), TN_ONNX_DIMS(w.stride), TN_ONNX_DIMS(w.dilation), TN_ONNX_DIMS(pads),
                      ceil_mode);
}

static tin_tensor *max_pool(tn_onnx_call *c) { return max_pool_of(c, tn_onnx_input(c, 0)); }

static tin_tensor *channels_last_max_pool(tn_onnx_call *c) {
  tin_tensor *x = tn_onnx_input(c, 0);
  return tn_onnx_move_axis(max_pool_of(c, tn_onnx_move_axis(x, tin_rank(x) - 1, 1)), 1, tin_rank(x) - 1);
}

static tin_tensor *max_unpool(tn_onnx_call *c) {
  tin_tensor *x = tn_onnx_input(c, 0);
  window w = read_window(c, x, NULL);
  tn_onnx_dims given = tn_onnx_ints(c, 2, NULL), plane = {0};
  for (int axis = 0; axis < w.rank; axis++)
    tn_onnx_append(&plane, given.count
                               ? given.at[2 + axis]
                               : tin_dim_sub(reach_of(&w, axis, tin_size(x, 2 + axis)), padded_size(&w, axis, 0)));
  tin_tensor *positions = tin_sub(tn_onnx_input(c, 1), plane_starts(x, tn_onnx_product(&plane, 0, w.rank)));
  return tin_max_unpool(x, positions, TN_ONNX_DIMS(w.kernel), TN_ONNX_DIMS(w.stride), TIN_INTS(1), TIN_INTS(0),
                        TN_ONNX_DIMS(plane));
}

static tin_tensor *global_average_pool(tin_tensor *x) {
  tn_onnx_dims axes = tn_onnx_axes(2, tin_rank(x));
  return tin_mean(x, TN_ONNX_DIMS(axes), TIN_KEEP_DIMS);
}

static tin_tensor *global_max_pool(tin_tensor *x) {
  tn_onnx_dims axes = tn_onnx_axes(2, tin_rank(x));
  return tin_max(x, TN_ONNX_DIMS(axes), TIN_KEEP_DIMS);
}

static tin_tensor *global_lp_pool(tn_onnx_call *c) {
  tin_tensor *x = tn_onnx_input(c, 0);
  tn_onnx_dims axes = tn_onnx_axes(2, tin_rank(x));
  double p = tn_onnx_float(c, "p", 2);
  tin_tensor *total = tin_sum(tin_pow(tin_abs(tn_onnx_widen(x)), tin_float(p)), TN_ONNX_DIMS(axes), TIN_KEEP_DIMS);
  return tin_cast(tin_pow(total, tin_float(1 / p)), tin_dtype_of(x));
}

const tn_onnx_operator tn_onnx_window_operators[] = {
    {"Conv", 3, TN_ONNX_WINDOW " group", conv},
    {"com.microsoft.FusedConv", 4, TN_ONNX_WINDOW " group activation activation_params", fused_conv},
    {"ConvTranspose", 3, TN_ONNX_WINDOW " group output_padding output_shape", conv_transpose},
    {"DeformConv", 5, "dilations group kernel_shape offset_group pads strides", deformable_conv},
    {"Col2Im", 3, "dilations pads strides", col2im},
    {"AveragePool", 1, TN_ONNX_WINDOW " ceil_mode count_include_pad", average_pool},
    {"LpPool", 1, TN_ONNX_WINDOW " ceil_mode p", lp_pool},
    {"MaxPool", 1, TN_ONNX_WINDOW " ceil_mode storage_order", max_pool},
    {"com.microsoft.NhwcMaxPool", 1, TN_ONNX_WINDOW " ceil_mode", channels_last_max_pool},
    {"MaxUnpool", 3, TN_ONNX_WINDOW, max_unpool},
    {"GlobalAveragePool", 1, .unary = global_average_pool},
    {"GlobalMaxPool", 1, .unary = global_max_pool},
    {"GlobalLpPool", 1, "p", global_lp_pool},
    {0},
};
