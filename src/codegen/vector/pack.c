/* Packing, by vectors along the places or, where the operand lies the other way, by transposed squares. */
#include "codegen/vector/pack.h"

#include <inttypes.h>
#include <stdlib.h>

enum {
  FETCH_AHEAD = 4,      /* steps, or vectors along the depth */
  FETCH_FAR_AHEAD = 16, /* steps, where tiles fetch little */
};

tin_affine tn_main_address(tn_writer *writer, int operand) {
  const tin_kernel *kernel = writer->printer->kernel;
  const bool *reached = tn_reach(writer->printer, &operand, 1, true);
  const tin_expr *best = NULL;
  for (int i = 0; reached && i <= operand; i++) {
    const tin_expr *load = &kernel->exprs[i];
    if (reached[i] && load->op == TIN_OP_LOAD &&
        (!best || tn_count_points(kernel, load->axes) > tn_count_points(kernel, best->axes)))
      best = load;
  }
  return best ? tin_kernel_affine(kernel, best->src[0]) : (tin_affine){0};
}

static int64_t distance(const tin_affine *address, int axis) {
  return (address->irregular >> axis & 1) || address->stride[axis] == 0 ? INT64_MAX : llabs(address->stride[axis]);
}

void tn_sort_by_stride(tn_nest *nest, const tin_affine *address) {
  for (int i = 1; i < nest->count; i++)
    for (int j = i; j > 0 && distance(address, nest->loops[j - 1].axis) < distance(address, nest->loops[j].axis); j--) {
      tn_loop moved = nest->loops[j];
      nest->loops[j] = nest->loops[j - 1];
      nest->loops[j - 1] = moved;
    }
}

double tn_plan_packing(tn_writer *writer, tn_side *side, const tn_nest *steps, tin_dtype dtype) {
  tn_printer *printer = writer->printer;
  const tin_kernel *kernel = printer->kernel;
  const bool *reached = tn_reach(printer, &side->operand, 1, true);
  uint32_t axes = tn_axes_of(&side->nest) | tn_axes_of(steps) | kernel->exprs[side->operand].axes;
  double points = (double)tn_count_points(kernel, axes);

  printer->kernel = tn_merge_axes(printer, reached, &side->nest);
  tn_vector_choice straight = tn_price(writer, reached, axes, tn_last_axis(&side->nest));
  int64_t run = printer->kernel->axes[straight.axis].size;
  bool is_ragged = run < side->size && run % straight.lanes != 0; /* its stores are masked and straddle lines */
  straight.cost += (is_ragged ? 8 : 1.5) * points / (double)TN_MIN(straight.lanes, run);
  printer->kernel = kernel;

  tn_nest depth = *steps;
  tin_affine address = tn_main_address(writer, side->operand);
  tn_sort_by_stride(&depth, &address);
  int first = depth.count - 1;
  tin_kernel merged = *kernel;
  while (reached && first > 0 && tn_is_whole(kernel, &depth.loops[first]) &&
         tn_merge_pair(&merged, reached, depth.loops[first - 1].axis, tn_last_axis(&depth)))
    first--;
  printer->kernel = &merged;
  tn_vector_choice turned = tn_price(writer, reached, axes, tn_last_axis(&depth));
  turned.cost += 6 * points / (double)TN_MAX(TN_MIN(turned.lanes, merged.axes[turned.axis].size), 1);
  printer->kernel = kernel;

  bool turns = turned.cost < straight.cost;
  side->lanes = TN_MIN(turns ? turned.lanes : straight.lanes, writer->cpu->vector_bytes / tin_dtype_size(dtype));
  side->turned.count = 0;
  for (int i = first; turns && i < depth.count; i++) side->turned.loops[side->turned.count++] = depth.loops[i];
  return TN_MIN(turned.cost, straight.cost) / points;
}

const char *tn_move_to_place(tn_point *point, const tn_nest *nest, const char *index) {
  tn_printer *printer = point->printer;
  int64_t bound = 1;
  for (int i = 0; i < nest->count; i++) bound *= printer->kernel->axes[nest->loops[i].axis].size;
  const char *type = tn_counter_type(bound), *word = type[1] == '3' ? "u32" : "u64", *along_lanes = NULL;
  for (int i = nest->count - 1; i >= 0; i--) {
    int axis = nest->loops[i].axis;
    const char *extent = tn_print_extent(point->printer, &point->scalars, axis);
    const char *counter = i == 0 ? index : tn_let(printer, type, "(%s)%s %% (%s)%s", word, index, word, extent);
    if (i > 0) index = tn_let(printer, type, "(%s)%s / (%s)%s", word, index, word, extent);
    if (axis == point->axis)
      along_lanes = counter;
    else
      tn_point_move(point, axis, counter);
  }
  return along_lanes;
}

tn_nest tn_merge_side(tn_point *point, const tn_side *side, const int *roots, int n_roots) {
  tn_printer *printer = point->printer;
  printer->kernel = tn_merge_axes(printer, tn_reach(printer, roots, n_roots, false), &side->nest);
  tn_nest left = {0};
  for (int i = 0; i < side->nest.count; i++) {
    const tin_axis *axis = &printer->kernel->axes[side->nest.loops[i].axis];
    if (axis->size > 1 || axis->extent >= 0 || i == side->nest.count - 1)
      left.loops[left.count++] = side->nest.loops[i];
    else
      tn_point_move(point, side->nest.loops[i].axis, "0");
  }
  return left;
}

void tn_open_places(tn_point *point, const tn_nest *nest, const char *first, const char *end, int64_t panel) {
  tn_printer *printer = point->printer;
  const tin_axis *inner = &printer->kernel->axes[point->axis];
  bool is_even = inner->extent < 0 && inner->size % point->lanes == 0;
  if (is_even || nest->count == 1) {
    tn_line(printer, "for (i64 place = %s; place < %s; place += %d) {", first, end, point->lanes);
    tn_point_move_lanes(point, tn_move_to_place(point, nest, "place"),
                        is_even ? NULL : tn_format(printer, "%s - place", end));
    return;
  }
  tn_line(printer, "for (i64 place = %s, count; place < %s; place += count) {", first, end);
  const char *counter = tn_move_to_place(point, nest, "place");
  tn_line(printer, "count = least(least(%d, %s - place), %s - %s);", point->lanes, end,
          tn_print_extent(point->printer, &point->scalars, point->axis), counter);
  if (panel)
    tn_line(printer, "count = least(count, %" PRId64 " - (u64)(place - %s) %% %" PRId64 ");", panel, first, panel);
  tn_point_move_lanes(point, counter, "count");
}

const char *tn_depth_position(const tn_depth_block *depth, const tn_point *point, int n_loops) {
  const char *position = "0";
  for (int i = 0; i < n_loops; i++) {
    int axis = depth->nest.loops[i].axis;
    position = tn_format(point->printer, "%s + (%s - %s) * %s", position, point->scalars.axes[axis],
                         depth->box.start[axis], depth->pitches[axis]);
  }
  return position;
}

/* Where the element of `place` at the point's depth goes. */
static const char *packed_address(const tn_depth_block *depth, const tn_point *point, const tn_side *side,
                                  const char *array, const char *first) {
  const char *offset = tn_format(point->printer, "(u64)(place - %s)", first);
  return tn_format(point->printer, "%s + (%s / %" PRId64 " * %" PRId64 " + %s) * %" PRId64 " + %s %% %" PRId64, array,
                   offset, side->panel, depth->steps, tn_depth_position(depth, point, depth->nest.count), side->panel,
                   offset, side->panel);
}

static const char *widened_operand(const tn_depth_block *depth, tn_point *point, const tn_side *side) {
  return tn_lanes_cast(point, depth->dtype, point->printer->kernel->exprs[side->operand].dtype,
                       tn_point_value(point, side->operand));
}

static void open_depth_loops(const tn_depth_block *depth, tn_point *point, const tn_nest *except) {
  for (int i = 0; i < depth->nest.count; i++)
    if (!tn_loop_of((tn_nest *)except, depth->nest.loops[i].axis))
      tn_open_loop(point, &depth->nest.loops[i], &depth->box);
}

void tn_open_steps(tn_point *point, const tn_depth_block *depth, const tn_nest *turned, int stride) {
  int outer = turned->loops[0].axis;
  int64_t inside = tn_block_points(turned, turned->count) / turned->loops[0].block;
  open_depth_loops(depth, point, turned);
  tn_line(point->printer, "for (i64 step = %s * %" PRId64 ", steps = %s * %" PRId64 "; step < steps; step += %d) {",
          depth->box.start[outer], inside, depth->box.end[outer], inside, stride);
}

static void pack_straight(const tn_depth_block *depth, const tn_point *task, const tn_side *side, const char *array,
                          const char *first, const char *end, int steps_ahead) {
  tn_point point = tn_point_along(task, tn_last_axis(&side->nest), side->lanes);
  tn_nest nest = tn_merge_side(&point, side, &side->operand, 1), none = {0};
  /* One axis is read a row at a time, in the order of memory. With several, finding a place is worth doing once. */
  if (nest.count == 1) open_depth_loops(depth, &point, &none);
  tn_open_places(&point, &nest, first, end, side->panel);
  if (nest.count > 1) open_depth_loops(depth, &point, &none);
  tn_fetch_ahead(&point, &side->operand, 1, tn_last_axis(&depth->nest), steps_ahead);
  const char *value = widened_operand(depth, &point, side);
  tn_point_write(&point, depth->dtype, packed_address(depth, &point, side, array, first), value);
}

/* Reads squares by vectors along the depth, whose `turned` axes are contiguous together, and transposes them. */
static void pack_turned(const tn_depth_block *depth, const tn_point *task, const tn_side *side, const char *array,
                        const char *first, const char *end) {
  tn_printer *printer = task->printer;
  const tn_nest *turned = &side->turned;
  int lanes = side->lanes, outer = turned->loops[0].axis;
  int64_t inside = tn_block_points(turned, turned->count) / turned->loops[0].block;
  const tin_axis *axis = &printer->kernel->axes[outer];
  bool is_even = axis->extent < 0 && axis->size * inside % lanes == 0 && turned->loops[0].block * inside % lanes == 0;

  tn_point point = tn_point_copy(task);
  tn_line(printer, "for (i64 place = %s; place < %s; place += %d) {", first, end, lanes);
  tn_open_steps(&point, depth, turned, lanes);
  tn_point across = tn_point_along(&point, turned->loops[turned->count - 1].axis, lanes);
  const char *type = tn_lanes_type(&across, depth->dtype);
  for (int i = 0; i < turned->count - 1; i++) tn_point_move(&across, turned->loops[i].axis, "0");
  tn_point_move_lanes(&across, "step", is_even ? NULL : "steps - step");
  tn_line(printer, "%s square[%d];", type, lanes);
  tn_line(printer, "for (i32 side = 0; side < %d; side++) {", lanes);
  tn_move_to_place(&across, &side->nest, tn_let(printer, "i64", "least(place + side, %s - 1)", end));
  tn_fetch_ahead(&across, &side->operand, 1, across.axis, (int64_t)FETCH_AHEAD * lanes);
  tn_line(printer, "square[side] = %s;", widened_operand(depth, &across, side));
  tn_line(printer, "}");
  tn_line(printer, "transpose_%s(square);", type);
  tn_line(printer, "for (i32 side = 0; side < %s; side++) {",
          is_even ? tn_format(printer, "%d", lanes) : tn_format(printer, "least(%d, steps - step)", lanes));
  tn_move_to_place(&point, turned, "(step + side)");
  tn_line(printer, "store_%s(%s, square[side]);", type, packed_address(depth, &point, side, array, first));
}

void tn_pack(tn_writer *writer, const tn_point *task, const tn_side *side, const tn_depth_block *depth,
             const char *array, const char *first, const char *end) {
  const tin_kernel *kernel = writer->printer->kernel;
  int outside = writer->printer->depth;
  tn_line(writer->printer, "{");
  if (side->turned.count)
    pack_turned(depth, task, side, array, first, end);
  else
    pack_straight(depth, task, side, array, first, end,
                  tn_fetches_each_step(writer->cpu) ? FETCH_AHEAD : FETCH_FAR_AHEAD);
  tn_close_to(writer, outside);
  writer->printer->kernel = kernel;
}
