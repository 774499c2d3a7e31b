/* Shapes, views, slices and padding, and tensors made from a shape. */
#include "models/onnx/operator.h"

#include <math.h>

static tn_onnx_dims input_shape(tn_onnx_call *c) {
  const tn_onnx_value *x = tn_onnx_input_value(c, 0);
  return tn_onnx_dims_of(x->shape, x->rank);
}

static bool give_reshaped(tn_onnx_call *c, tn_onnx_dims shape) {
  return tn_onnx_give_value(c, 0, tn_onnx_reshape(c, tn_onnx_input_value(c, 0), shape));
}

static bool identity(tn_onnx_call *c) {
  return tn_onnx_give_value(c, 0, tn_onnx_has(c, 0) ? c->inputs[0] : tn_onnx_input_value(c, 0));
}

/* Shapes. */

static int clamped_axis(int64_t axis, int rank) { return (int)TN_MAX(0, TN_MIN(axis < 0 ? axis + rank : axis, rank)); }

static bool shape_of(tn_onnx_call *c) {
  tn_onnx_dims shape = input_shape(c);
  int start = clamped_axis(tn_onnx_int(c, "start", 0), shape.count),
      end = clamped_axis(tn_onnx_int(c, "end", shape.count), shape.count);
  return tn_onnx_give_value(c, 0, tn_onnx_of_dims(c->arena, shape.at + start, TN_MAX(end - start, 0), 1));
}

static bool size_of(tn_onnx_call *c) {
  tn_onnx_dims shape = input_shape(c);
  return tn_onnx_give_value(c, 0, tn_onnx_of_dims(c->arena, &(tin_dim){tn_onnx_product(&shape, 0, shape.count)}, 1, 0));
}

static bool reshape(tn_onnx_call *c) {
  tn_onnx_dims own = input_shape(c), shape = tn_onnx_sizes(c, 1, "shape");
  if (!tn_onnx_has(c, 1) && !tn_onnx_find_attribute(c, "shape"))
    return tn_onnx_refuse(c, TIN_ERR_VALUE, "the shape is missing");
  for (int i = 0; i < shape.count; i++) {
    if (shape.at[i] == 0 && !tn_onnx_int(c, "allowzero", 0)) shape.at[i] = own.at[i];
    if (tin_dim_hi(shape.at[i]) < -1)
      return tn_onnx_refuse(c, TIN_ERR_VALUE, "a size cannot be %lld", (long long)shape.at[i]);
  }
  return give_reshaped(c, shape);
}

static bool flatten(tn_onnx_call *c) {
  tn_onnx_dims own = input_shape(c);
  int64_t given = tn_onnx_int(c, "axis", 1);
  int axis = given == own.count ? own.count : tn_onnx_axis(c, given, own.count);
  return give_reshaped(c, (tn_onnx_dims){2, {tn_onnx_product(&own, 0, axis), tn_onnx_product(&own, axis, own.count)}});
}

static uint64_t axis_mask(tn_onnx_call *c, const tn_onnx_dims *axes, int rank) {
  uint64_t mask = 0;
  for (int i = 0; i < axes->count; i++) mask |= (uint64_t)1 << tn_onnx_axis(c, axes->at[i], rank);
  return mask;
}

static bool squeeze(tn_onnx_call *c) {
  tn_onnx_dims own = input_shape(c), axes = tn_onnx_ints(c, 1, "axes"), shape = {0};
  uint64_t dropped = axis_mask(c, &axes, own.count);
  for (int axis = 0; axis < own.count; axis++)
    if (axes.count ? !(dropped >> axis & 1) : own.at[axis] != 1) tn_onnx_append(&shape, own.at[axis]);
  return give_reshaped(c, shape);
}

static bool unsqueeze(tn_onnx_call *c) {
  tn_onnx_dims own = input_shape(c), axes = tn_onnx_ints(c, 1, "axes"), shape = {0};
  int rank = own.count + axes.count;
  if (rank > TIN_MAX_RANK) return tn_onnx_refuse(c, TIN_ERR_VALUE, "a rank of %d is too high", rank);
  uint64_t added = axis_mask(c, &axes, rank);
  if (__builtin_popcountll(added) != axes.count) return tn_onnx_refuse(c, TIN_ERR_VALUE, "an axis is named twice");
  for (int axis = 0, next = 0; axis < rank; axis++) tn_onnx_append(&shape, added >> axis & 1 ? 1 : own.at[next++]);
  return give_reshaped(c, shape);
}

/* Views. */

static bool transpose(tn_onnx_call *c) {
  const tn_onnx_value *x = tn_onnx_input_value(c, 0);
  tn_onnx_dims order = tn_onnx_ints(c, TN_ONNX_NO_INPUT, "perm");
  if (order.count == 0)
    for (int axis = x->rank - 1; axis >= 0; axis--) tn_onnx_append(&order, axis);
  return tn_onnx_give_value(c, 0, tn_onnx_permute(c, x, &order));
}

static bool expand(tn_onnx_call *c) {
  tn_onnx_dims shape = tn_onnx_sizes(c, 1, NULL);
  return tn_onnx_give_value(c, 0, tn_onnx_broadcast(c, tn_onnx_input_value(c, 0), &shape));
}

static tin_tensor *tile(tn_onnx_call *c) {
  tn_onnx_dims repeats = tn_onnx_sizes(c, 1, NULL);
  return tin_repeat(tn_onnx_input(c, 0), TN_ONNX_DIMS(repeats));
}

static bool concat(tn_onnx_call *c) {
  int rank = tn_onnx_input_value(c, 0)->rank;
  for (int i = 1; i < c->n_inputs; i++) tn_onnx_input_value(c, i);
  return tn_onnx_give_value(
      c, 0, tn_onnx_concat(c, c->inputs, c->n_inputs, tn_onnx_axis(c, tn_onnx_int(c, "axis", 0), rank)));
}

static bool split(tn_onnx_call *c) {
  const tn_onnx_value *x = tn_onnx_input_value(c, 0), *lengths = tn_onnx_setting(c, 1, "split");
  int axis = tn_onnx_axis(c, tn_onnx_int(c, "axis", 0), x->rank);
  if (lengths && lengths->count == 0) lengths = NULL;
  if (c->failure != TIN_OK) return false;
  if (lengths && lengths->count != c->n_outputs)
    return tn_onnx_refuse(c, TIN_ERR_VALUE, "got %d lengths for %d outputs", lengths->count, c->n_outputs);
  tin_dim size = x->shape[axis], start = 0, even = tin_dim_floordiv(tin_dim_add(size, c->n_outputs - 1), c->n_outputs);
  for (int i = 0; i < c->n_outputs; i++) {
    tin_dim length = lengths ? tn_onnx_dim_at(lengths, i) : tin_dim_min(even, tin_dim_sub(size, start));
    if (!tn_onnx_give_value(c, i, tn_onnx_slice(c, x, axis, start, length, 1))) return false;
    start = tin_dim_add(start, length);
  }
  bool falls_short = tin_dim_lo(tin_dim_sub(size, start)) > 0;
  return !falls_short || tn_onnx_refuse(c, TIN_ERR_VALUE, "the lengths do not add up to that of the axis");
}

/* A bound of a slice, counted from the front and kept from `least` to `most`. */
static tin_dim slice_bound(tin_dim bound, tin_dim size, tin_dim least, tin_dim most) {
  if (tin_dim_lo(bound) >= tin_dim_hi(size)) return most;
  if (tin_dim_hi(bound) < -tin_dim_hi(size)) return least;
  tin_dim is_negative = tin_dim_min(tin_dim_max(tin_dim_sub(0, bound), 0), 1);
  return tin_dim_min(tin_dim_max(tin_dim_add(bound, tin_dim_mul(is_negative, size)), least), most);
}

static const tn_onnx_value *slice_axis(tn_onnx_call *c, const tn_onnx_value *x, int axis, tin_dim start, tin_dim end,
                                       int64_t step) {
  tin_dim size = x->shape[axis], most = step > 0 ? size : tin_dim_sub(size, 1);
  if (size == 0) return x;
  bool has_no_end = end == INT32_MAX || end >= (tin_dim)1 << 60; /* to ONNX Runtime, also when it goes backward */
  start = slice_bound(start, size, 0, most);
  end = step < 0 && has_no_end ? -1 : slice_bound(end, size, step > 0 ? 0 : -1, most);
  tin_dim span = tin_dim_max(step > 0 ? tin_dim_sub(end, start) : tin_dim_sub(start, end), 0);
  int64_t stride = step > 0 ? step : -step;
  return tn_onnx_slice(c, x, axis, start, stride == 1 ? span : tin_dim_floordiv(tin_dim_add(span, stride - 1), stride),
                       step);
}

static bool slice(tn_onnx_call *c) {
  const tn_onnx_value *x = tn_onnx_input_value(c, 0);
  tn_onnx_dims starts = tn_onnx_sizes(c, 1, "starts"), ends = tn_onnx_sizes(c, 2, "ends"),
               axes = tn_onnx_ints(c, 3, "axes"), steps = tn_onnx_ints(c, 4, NULL);
  if (ends.count != starts.count || (axes.count && axes.count != starts.count) ||
      (steps.count && steps.count != starts.count))
    return tn_onnx_refuse(c, TIN_ERR_VALUE, "its lists differ in length");
  for (int i = 0; x && i < starts.count; i++) {
    int axis = tn_onnx_axis(c, axes.count ? axes.at[i] : i, x->rank);
    if (steps.count && steps.at[i] == 0) tn_onnx_refuse(c, TIN_ERR_VALUE, "a step cannot be 0");
    x = c->failure == TIN_OK ? slice_axis(c, x, axis, starts.at[i], ends.at[i], steps.count ? steps.at[i] : 1) : NULL;
  }
  return tn_onnx_give_value(c, 0, x);
}

static tin_tensor *pad(tn_onnx_call *c) {
  static const tin_pad_mode modes[] = {TIN_PAD_CONSTANT, TIN_PAD_REFLECT, TIN_PAD_REPLICATE, TIN_PAD_CIRCULAR};
  tin_tensor *x = tn_onnx_input(c, 0);
  tin_pad_mode mode = modes[tn_onnx_choice(c, "mode", "constant reflect edge wrap")];
  tn_onnx_dims pads = tn_onnx_sizes(c, 1, "pads"),
               axes = tn_onnx_has(c, 3) ? tn_onnx_ints(c, 3, NULL) : tn_onnx_axes(0, tin_rank(x));
  if (pads.count != 2 * axes.count)
    return tn_onnx_refuse(c, TIN_ERR_VALUE, "got %d pads for %d axes", pads.count, axes.count);
  tn_onnx_dims widths = {2 * tin_rank(x)}, cuts = widths;
  for (int i = 0; i < pads.count; i++)
    widths.at[2 * tn_onnx_axis(c, axes.at[i % axes.count], tin_rank(x)) + i / axes.count] = pads.at[i];
  if (mode != TIN_PAD_CONSTANT) return tin_pad(x, TN_ONNX_DIMS(widths), true, mode, NULL);

  /* A negative width may reach into what the other end adds. */
  for (int i = 0; i < widths.count; i++) {
    cuts.at[i] = tin_dim_min(widths.at[i], 0);
    widths.at[i] = tin_dim_max(widths.at[i], 0);
  }
  tin_tensor *fill =
      tn_onnx_find_attribute(c, "value") ? tin_cast(tin_float(tn_onnx_float(c, "value", 0)), tin_dtype_of(x)) : NULL;
  if (tn_onnx_has(c, 2) && tin_numel(tn_onnx_input(c, 2)) != 0 && !(fill = tin_reshape(tn_onnx_input(c, 2), NULL, 0)))
    return NULL;
  return tin_pad(tin_pad(x, TN_ONNX_DIMS(widths), true, mode, fill), TN_ONNX_DIMS(cuts), true, mode, NULL);
}

static tin_tensor *trilu(tn_onnx_call *c) {
  tn_onnx_dims k = tn_onnx_sizes(c, 1, NULL);
  return (tn_onnx_int(c, "upper", 1) ? tin_triu : tin_tril)(tn_onnx_input(c, 0), k.at[0]);
}

static tin_tensor *rearrange_blocks(tn_onnx_call *c, const char *depth_first, const char *channels_first) {
  int64_t size = tn_onnx_count(c, TN_ONNX_NO_INPUT, "blocksize", 0);
  return tin_rearrange(tn_onnx_input(c, 0), tn_onnx_choice(c, "mode", "DCR CRD") ? channels_first : depth_first,
                       TIN_NAMES("i", "j"), TIN_DIMS(size, size));
}

static tin_tensor *depth_to_space(tn_onnx_call *c) {
  return rearrange_blocks(c, "b (i j c) h w -> b c (h i) (w j)", "b (c i j) h w -> b c (h i) (w j)");
}

static tin_tensor *space_to_depth(tn_onnx_call *c) {
  return rearrange_blocks(c, "b c (h i) (w j) -> b (i j c) h w", "b c (h i) (w j) -> b (c i j) h w");
}

/* Tensors from a shape. */

static bool constant_of_shape(tn_onnx_call *c) {
  static const tin_scalar zero;
  static const tn_onnx_value float_zero = {TIN_FLOAT32, .numbers = &zero, .count = 1};
  const tn_onnx_attribute *given = tn_onnx_find_attribute(c, "value");
  const tn_onnx_value *number =
      tn_onnx_reshape(c, given && given->stored ? &given->stored->value : &float_zero, (tn_onnx_dims){0});
  tn_onnx_dims shape = tn_onnx_sizes(c, 0, NULL);
  return tn_onnx_give_value(c, 0, tn_onnx_broadcast(c, number, &shape));
}

static tin_dim range_length(tn_onnx_call *c, const tn_onnx_value *start, const tn_onnx_value *limit,
                            const tn_onnx_value *delta) {
  if (delta->is_symbolic || tn_onnx_float_at(delta, 0) == 0)
    return tn_onnx_refuse(c, TIN_ERR_VALUE, "delta cannot be 0 or symbolic"), 0;
  if (tin_dtype_is_float(start->dtype)) {
    double count = ceil((tn_onnx_float_at(limit, 0) - tn_onnx_float_at(start, 0)) / tn_onnx_float_at(delta, 0));
    return count > 0 ? (tin_dim)fmin(count, 0x1p62) : 0;
  }
  int64_t step = tn_onnx_dim_at(delta, 0);
  tin_dim span = tin_dim_mul(tin_dim_sub(tn_onnx_dim_at(limit, 0), tn_onnx_dim_at(start, 0)), step > 0 ? 1 : -1);
  step = step > 0 ? step : -step;
  return tin_dim_max(tin_dim_floordiv(tin_dim_add(span, step - 1), step), 0);
}

static tin_tensor *number_of(tn_onnx_call *c, const tn_onnx_value *x) {
  return tn_onnx_widen(tin_reshape(tn_onnx_tensor(c, x), NULL, 0));
}

static bool give_range(tn_onnx_call *c, const tn_onnx_value *start, const tn_onnx_value *delta, tin_dim length) {
  tin_tensor *first = number_of(c, start);
  return tn_onnx_give(
      c, 0,
      tin_cast(tin_add(tin_mul(tin_iota(length, tin_dtype_of(first)), number_of(c, delta)), first), start->dtype));
}

/* The delta, which com.microsoft.Range may leave out, is then 1. */
static const tn_onnx_value *range_input(tn_onnx_call *c, int position) {
  static const tin_scalar number = {.i = 1};
  static const tn_onnx_value one = {TIN_INT64, .numbers = &number, .count = 1};
  return position == 2 && !tn_onnx_has(c, 2) ? &one : tn_onnx_input_value(c, position);
}

/* A JIT of the caller's can replay a length that is found this way. */
static bool range_of_tensors(tn_onnx_call *c) {
  const tn_onnx_value *start = tn_onnx_input_value(c, 0), *delta = range_input(c, 2);
  tin_tensor *span = tin_sub(number_of(c, start), number_of(c, tn_onnx_input_value(c, 1)));
  tin_tensor *count = tin_cast(tin_neg(tin_floordiv(span, number_of(c, delta))), TIN_INT64);
  return tn_onnx_may_read(c) && give_range(c, start, delta, tin_size_from(tin_maximum(count, tin_int(0)), TIN_NONE));
}

static bool range(tn_onnx_call *c) {
  const tn_onnx_value *bounds[3];
  for (int i = 0; c->run->is_traced && i < 3; i++)
    if (!range_input(c, i)->numbers) return range_of_tensors(c);
  for (int i = 0; i < 3; i++)
    if (!(bounds[i] = tn_onnx_host(c, range_input(c, i))) || bounds[i]->count != 1)
      return tn_onnx_refuse(c, TIN_ERR_VALUE, "input %d must be one number", i);
  tin_dim length = range_length(c, bounds[0], bounds[1], bounds[2]);
  if (bounds[0]->dtype == TIN_INT64 && !bounds[0]->is_symbolic && length >= 0 &&
      length <= 8) { /* such as a list of axes */
    tn_onnx_dims numbers = {0};
    for (int i = 0; i < length; i++)
      tn_onnx_append(&numbers, tn_onnx_dim_at(bounds[0], 0) + i * tn_onnx_dim_at(bounds[2], 0));
    return tn_onnx_give_value(c, 0, tn_onnx_of_dims(c->arena, TN_ONNX_DIMS(numbers), 1));
  }
  return give_range(c, bounds[0], bounds[2], length);
}

static tin_tensor *eye_like(tn_onnx_call *c) {
  tin_tensor *x = tn_onnx_input(c, 0);
  if (!tn_onnx_has_rank(c, x, 2, 2)) return NULL;
  tin_tensor *columns = tin_add(tin_unsqueeze(tin_iota(tin_size(x, 0), TIN_INT64), 1), tin_int(tn_onnx_int(c, "k", 0)));
  return tin_cast(tin_eq(columns, tin_iota(tin_size(x, 1), TIN_INT64)),
                  tn_onnx_dtype_attribute(c, "dtype", tin_dtype_of(x), NULL));
}

const tn_onnx_operator tn_onnx_movement_operators[] = {
    {"Identity", 1, .build = identity, .keeps_host_values = true},
    {"Shape", 1, "start end", .build = shape_of},
    {"Size", 1, .build = size_of},
    {"Reshape", 2, "shape allowzero", .build = reshape, .settings = TN_ONNX_AT(1), .keeps_host_values = true},
    {"Flatten", 1, "axis", .build = flatten, .keeps_host_values = true},
    {"Squeeze", 2, "axes", .build = squeeze, .keeps_host_values = true},
    {"Unsqueeze", 2, "axes", .build = unsqueeze, .keeps_host_values = true},
    {"Transpose", 1, "perm", .build = transpose, .keeps_host_values = true},
    {"Expand", 2, .build = expand, .settings = TN_ONNX_AT(1), .keeps_host_values = true},
    {"Tile", 2, NULL, tile, .settings = TN_ONNX_AT(1)},
    {"Concat", TN_ONNX_ANY_NUMBER, "axis", .build = concat, .keeps_host_values = true},
    {"Split", 2, "axis split num_outputs", .build = split, .settings = TN_ONNX_AT(1), .keeps_host_values = true},
    {"Slice", 5, "starts ends axes", .build = slice, .settings = TN_ONNX_FROM(1), .keeps_host_values = true},
    {"Pad", 4, "mode pads value", pad, .settings = TN_ONNX_FROM(1)},
    {"Trilu", 2, "upper", trilu},
    {"com.microsoft.Trilu", 2, "upper", trilu},
    {"DepthToSpace", 1, "blocksize mode", depth_to_space},
    {"SpaceToDepth", 1, "blocksize mode", space_to_depth},
    {"ConstantOfShape", 1, "value", .build = constant_of_shape, .settings = TN_ONNX_AT(0)},
    {"Range", 3, "stash_type", .build = range, .settings = TN_ONNX_FROM(0)},
    {"com.microsoft.Range", 3, .build = range, .settings = TN_ONNX_FROM(0)},
    {"EyeLike", 1, "dtype k", eye_like},
    {0},
};
