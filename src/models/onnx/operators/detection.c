/* What detectors do with boxes: pooling regions of a feature map, and suppressing overlaps. */
#include "models/onnx/operator.h"

#include <math.h>

/* The samples of each region's bins along one axis of the map, as (regions, bins, samples, 2): each lies between two
 * pixels. A sample that does not count has weights of 0. */
typedef struct taps {
  tin_tensor *pixels, *weights;
  tin_tensor *is_used; /* (regions, 1, samples, 1) */
  tin_tensor *count;   /* of the samples in a bin: (regions, 1, 1, 1) */
} taps;

/* `coordinate` is 0 for x and 1 for y. */
static taps sample_axis(tn_onnx_call *c, int coordinate, int64_t n_bins, tin_dim size) {
  bool is_centered =
      c->node->opset >= 16 && tn_onnx_choice(c, "coordinate_transformation_mode", "half_pixel output_half_pixel") == 0;
  tin_tensor *boxes = tin_mul(tn_onnx_widen(tn_onnx_input(c, 1)), tin_float(tn_onnx_float(c, "spatial_scale", 1)));
  boxes = tn_onnx_with_trailing_axes(is_centered ? tin_sub(boxes, tin_float(0.5)) : boxes, 3);
  tin_tensor *start = tn_onnx_select(boxes, 1, coordinate),
             *extent = tin_sub(tn_onnx_select(boxes, 1, coordinate + 2), start);
  tin_tensor *width = tin_div(is_centered ? extent : tin_maximum(extent, tin_int(1)), tin_int(n_bins));

  /* Without a sampling ratio, a bin has a sample for each pixel. The largest region then decides the shape. */
  int64_t n_samples = tn_onnx_int(c, "sampling_ratio", 0);
  taps t = {.count = n_samples > 0 ? tin_const_like(width, tin_int(n_samples), TIN_AUTO) : tin_ceil(width)};
  if (n_samples <= 0) {
    double most = 1;
    if (tin_numel(width) != 0 &&
        (!tn_onnx_may_read(c) || tin_item_float(tin_max(t.count, TIN_ALL_AXES, TIN_DROP_DIMS), &most) != TIN_OK))
      return (taps){0};
    n_samples = most > 1 ? (int64_t)fmin(most, INT32_MAX) : 1;
  }
  tin_tensor *bin = tn_onnx_with_trailing_axes(tin_iota(n_bins, TIN_FLOAT32), 2),
             *sample = tin_unsqueeze(tin_iota(n_samples, TIN_FLOAT32), 1);
  tin_tensor *place =
      tin_add(tin_add(start, tin_mul(bin, width)), tin_div(tin_mul(tin_add(sample, tin_float(0.5)), width), t.count));
  t.is_used = tin_lt(sample, t.count);
  tin_tensor *counts =
      tin_bitwise_and(t.is_used, tin_bitwise_and(tin_ge(place, tin_int(-1)), tin_le(place, tin_from_dim(size))));
  tin_tensor *last = tin_from_dim(tin_dim_sub(size, 1));
  place = tin_where(counts, tin_clamp(place, tin_int(0), last), tin_int(0));
  tin_tensor *pixels = tin_add(tin_floor(place), tin_iota(2, TIN_FLOAT32));
  t.weights = tin_where(counts, tin_sub(tin_int(1), tin_abs(tin_sub(place, pixels))), tin_int(0));
  t.pixels = tin_cast(tin_minimum(pixels, last), TIN_INT32);
  return t;
}

/* Rows as (regions, bins, samples, 2, 1, 1, 1), and columns as (regions, 1, 1, 1, bins, samples, 2). */
static tin_tensor *cross(tin_tensor *(*combine)(tin_tensor *, tin_tensor *), tin_tensor *rows, tin_tensor *columns) {
  return combine(tn_onnx_with_trailing_axes(rows, 3),
                 tin_unflatten(columns, 0, TIN_DIMS(tin_size(columns, 0), 1, 1, 1)));
}

static tin_tensor *roi_align(tn_onnx_call *c) {
  tin_tensor *x = tn_onnx_input(c, 0);
  if (!tn_onnx_has_rank(c, x, 4, 4) || !tn_onnx_has_rank(c, tn_onnx_input(c, 1), 2, 2)) return NULL;
  tin_dim height = tin_size(x, 2), width = tin_size(x, 3);
  taps rows = sample_axis(c, 1, tn_onnx_count(c, TN_ONNX_NO_INPUT, "output_height", 1), height);
  taps columns = sample_axis(c, 0, tn_onnx_count(c, TN_ONNX_NO_INPUT, "output_width", 1), width);
  tin_tensor *images =
      tin_cast(tin_require_positions(tn_onnx_input(c, 2), tin_size(x, 0), false, "RoiAlign"), TIN_INT32);
  tin_tensor *lines = tin_add(tin_mul(tn_onnx_with_trailing_axes(images, 3), tin_from_dim(height)), rows.pixels);
  tin_tensor *pixels = cross(tin_add, tin_mul(lines, tin_from_dim(width)), columns.pixels);
  tin_tensor *features =
      tin_embedding_ex(tin_flatten(tn_onnx_move_axis(x, 1, 3), 0, 2), pixels, TIN_OUT_OF_RANGE_IGNORE);
  tin_tensor *terms =
                 tin_mul(tn_onnx_widen(features), tin_unsqueeze(cross(tin_mul, rows.weights, columns.weights), -1)),
             *y;

  tin_tensor *count = tin_mul(tin_relu(rows.count), tin_relu(columns.count));
  if (tn_onnx_choice(c, "mode", "avg max") == 0) {
    y = tin_div(tin_sum(terms, TIN_INTS(2, 3, 5, 6), TIN_DROP_DIMS), tin_maximum(count, tin_int(1)));
  } else { /* the greatest of the weighted pixels, not of the samples */
    terms = tin_where(tin_unsqueeze(cross(tin_bitwise_and, rows.is_used, columns.is_used), -1), terms,
                      tin_float(-INFINITY));
    y = tin_where(tin_gt(count, tin_int(0)), tin_max(terms, TIN_INTS(2, 3, 5, 6), TIN_DROP_DIMS), tin_int(0));
  }
  return tin_cast(tn_onnx_move_axis(y, 3, 1), tin_dtype_of(x));
}

/* Which pixels of one axis each bin of each region covers: (regions, bins, pixels). */
static tin_tensor *covered_pixels(tn_onnx_call *c, int coordinate, int64_t n_bins, tin_dim size) {
  tin_tensor *boxes = tin_mul(tn_onnx_widen(tn_onnx_input(c, 1)), tin_float(tn_onnx_float(c, "spatial_scale", 1)));
  boxes = tn_onnx_with_trailing_axes(tin_trunc(tin_add(boxes, tin_copysign(tin_float(0.5), boxes))), 2);
  tin_tensor *start = tn_onnx_select(boxes, 1, 1 + coordinate),
             *extent = tin_sub(tn_onnx_select(boxes, 1, 3 + coordinate), start);
  tin_tensor *width = tin_div(tin_add(tin_relu(extent), tin_int(1)), tin_int(n_bins));
  tin_tensor *bin = tin_unsqueeze(tin_iota(n_bins, TIN_FLOAT32), 1),
             *pixel = tin_sub(tin_iota(size, TIN_FLOAT32), start);
  return tin_bitwise_and(tin_ge(pixel, tin_floor(tin_mul(bin, width))),
                         tin_lt(pixel, tin_ceil(tin_mul(tin_add(bin, tin_int(1)), width))));
}

static tin_tensor *max_roi_pool(tn_onnx_call *c) {
  tin_tensor *x = tn_onnx_input(c, 0), *regions = tn_onnx_input(c, 1);
  tn_onnx_dims bins = tn_onnx_ints(c, TN_ONNX_NO_INPUT, "pooled_shape");
  if (!tn_onnx_has_rank(c, x, 4, 4) || !tn_onnx_has_rank(c, regions, 2, 2)) return NULL;
  tin_tensor *y = tin_embedding(x, tin_cast(tn_onnx_select(regions, 1, 0), TIN_INT64));
  for (int coordinate = 0; coordinate < 2; coordinate++) { /* pools the last axis, and swaps it with the one before */
    tin_tensor *covers = tin_unsqueeze(
        tin_unsqueeze(covered_pixels(c, coordinate, bins.at[1 - coordinate], tin_size(x, 3 - coordinate)), 1), 1);
    y = tin_transpose(tin_max(tin_where(covers, tin_unsqueeze(y, 3), tin_float(-INFINITY)), TIN_INTS(4), TIN_DROP_DIMS),
                      2, 3);
  }
  return tin_where(tin_eq(y, tin_float(-INFINITY)), tin_int(0), y);
}

static tin_tensor *non_max_suppression(tn_onnx_call *c) {
  tin_tensor *boxes = tn_onnx_input(c, 0), *scores = tn_onnx_input(c, 1);
  if (!tn_onnx_has_rank(c, boxes, 3, 3) || !tn_onnx_has_rank(c, scores, 3, 3) || !tn_onnx_may_read(c)) return NULL;
  if (tn_onnx_int(c, "center_point_box", 0)) {
    tin_tensor *center = tin_narrow(boxes, 2, 0, 2), *half = tin_mul(tin_narrow(boxes, 2, 2, 2), tin_float(0.5));
    boxes = tin_cat(TIN_TENSORS(tin_sub(center, half), tin_add(center, half)), 2);
  }
  tin_tensor *most = tn_onnx_has(c, 2) ? tn_onnx_input(c, 2) : tin_int(0),
             *overlap = tn_onnx_has(c, 3) ? tn_onnx_input(c, 3) : tin_float(0);
  return tin_cast(
      tin_non_max_suppression(tin_unsqueeze(boxes, 1), scores, overlap, tn_onnx_optional(c, 4), most, TIN_NONE),
      TIN_INT64);
}

const tn_onnx_operator tn_onnx_detection_operators[] = {
    {"RoiAlign", 3, "coordinate_transformation_mode mode output_height output_width sampling_ratio spatial_scale",
     roi_align},
    {"MaxRoiPool", 2, "pooled_shape spatial_scale", max_roi_pool},
    {"NonMaxSuppression", 5, "center_point_box", non_max_suppression, .settings = TN_ONNX_FROM(2)},
    {0},
};
