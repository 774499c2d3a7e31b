/* Writes a contraction by its tiling. A task is one point of the batch, a block of columns, a share of the depth and a
 * block of rows, and it runs:
 *
 *   for each block of its depth
 *     pack the columns, unless this thread has them from its last task
 *     for each tile of rows
 *       list the runs of the row operand
 *       multiply by each panel of columns
 *       after the last block of depth, run the stores on these rows */
#include "codegen/vector/contraction.h"

#include <inttypes.h>
#include <stdlib.h>

typedef struct contraction {
  tn_writer *writer;
  tn_printer *printer;
  tn_tiling tiling;
  const char *element;               /* the type that is multiplied; unsigned for integers, which wrap */
  int64_t block_depth;               /* the points in a whole block of depth */
  tn_box box;                        /* the current block of depth */
  const char *pitches[TIN_MAX_AXES]; /* of each summed axis in that block's panels */
  const char *run_length;
  int64_t sums_stride;
} contraction;

static const char *extent_of(tn_point *point, int axis) {
  return tn_print_extent(point->printer, &point->scalars, axis);
}

static const char *side_extent(tn_point *point, const tn_side *side) {
  const char *product = "(i64)1";
  for (int i = 0; i < side->nest.count; i++)
    product = tn_format(point->printer, "%s * %s", product, extent_of(point, side->nest.loops[i].axis));
  return product;
}

/* Sets the axes of `nest` to the place that is numbered `index`. Along the lanes' axis it returns the counter instead.
 */
static const char *move_to_place(tn_point *point, const tn_nest *nest, const char *index) {
  tn_printer *printer = point->printer;
  int64_t bound = 1;
  for (int i = 0; i < nest->count; i++) bound *= printer->kernel->axes[nest->loops[i].axis].size;
  const char *type = tn_counter_type(bound), *word = type[1] == '3' ? "u32" : "u64", *along_lanes = NULL;
  for (int i = nest->count - 1; i >= 0; i--) {
    int axis = nest->loops[i].axis;
    const char *extent = extent_of(point, axis);
    const char *counter = i == 0 ? index : tn_let(printer, type, "(%s)%s %% (%s)%s", word, index, word, extent);
    if (i > 0) index = tn_let(printer, type, "(%s)%s / (%s)%s", word, index, word, extent);
    if (axis == point->axis)
      along_lanes = counter;
    else
      tn_point_move(point, axis, counter);
  }
  return along_lanes;
}

/* The axes of a side that are left once those that `roots` cannot tell apart are merged. The printer gets the kernel
 * with those axes, and the point's other axes of the side are set to zero. */
static tn_nest merge_side(tn_point *point, const tn_side *side, const int *roots, int n_roots) {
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

/* Opens a loop in which `place` runs from `first` to `end` a vector at a time. A vector stops short at the end of the
 * innermost axis, and at the end of a `panel` if that is not 0. */
static void open_vectors(tn_point *point, const tn_nest *nest, const char *first, const char *end, int64_t panel) {
  tn_printer *printer = point->printer;
  const tin_axis *inner = &printer->kernel->axes[point->axis];
  bool is_even = inner->extent < 0 && inner->size % point->lanes == 0;
  if (is_even || nest->count == 1) {
    tn_line(printer, "for (i64 place = %s; place < %s; place += %d) {", first, end, point->lanes);
    tn_point_move_lanes(point, move_to_place(point, nest, "place"),
                        is_even ? NULL : tn_format(printer, "%s - place", end));
    return;
  }
  tn_line(printer, "for (i64 place = %s, count; place < %s; place += count) {", first, end);
  const char *counter = move_to_place(point, nest, "place");
  tn_line(printer, "count = least(least(%d, %s - place), %s - %s);", point->lanes, end, extent_of(point, point->axis),
          counter);
  if (panel)
    tn_line(printer, "count = least(count, %" PRId64 " - (u64)(place - %s) %% %" PRId64 ");", panel, first, panel);
  tn_point_move_lanes(point, counter, "count");
}

/* The number of the point's step within the block of depth. */
static const char *depth_position(const contraction *c, const tn_point *point, int n_loops) {
  const char *position = "0";
  for (int i = 0; i < n_loops; i++) {
    int axis = c->tiling.depth.loops[i].axis;
    position = tn_format(c->printer, "%s + (%s - %s) * %s", position, point->scalars.axes[axis], c->box.start[axis],
                         c->pitches[axis]);
  }
  return position;
}

/* Where the element of `place` at the point's depth goes. */
static const char *packed_address(const contraction *c, const tn_point *point, const tn_side *side, const char *array,
                                  const char *first) {
  const char *offset = tn_format(c->printer, "(u64)(place - %s)", first);
  return tn_format(c->printer, "%s + (%s / %" PRId64 " * %" PRId64 " + %s) * %" PRId64 " + %s %% %" PRId64, array,
                   offset, side->panel, c->block_depth, depth_position(c, point, c->tiling.depth.count), side->panel,
                   offset, side->panel);
}

static const char *widened_operand(const contraction *c, tn_point *point, const tn_side *side) {
  return tn_lanes_cast(point, c->tiling.dtype, c->printer->kernel->exprs[side->operand].dtype,
                       tn_point_value(point, side->operand));
}

static void open_depth_loops(const contraction *c, tn_point *point, const tn_nest *except) {
  for (int i = 0; i < c->tiling.depth.count; i++)
    if (!tn_loop_of((tn_nest *)except, c->tiling.depth.loops[i].axis))
      tn_open_loop(point, &c->tiling.depth.loops[i], &c->box);
}

static void pack_straight(const contraction *c, const tn_point *task, const tn_side *side, const char *array,
                          const char *first, const char *end) {
  tn_point point = tn_point_along(task, side->nest.loops[side->nest.count - 1].axis, side->lanes);
  tn_nest nest = merge_side(&point, side, &side->operand, 1), none = {0};
  /* One axis is read a row at a time, in the order of memory. With several, finding a place is worth doing once. */
  if (nest.count == 1) open_depth_loops(c, &point, &none);
  open_vectors(&point, &nest, first, end, side->panel);
  if (nest.count > 1) open_depth_loops(c, &point, &none);
  const char *value = widened_operand(c, &point, side);
  tn_point_write(&point, c->tiling.dtype, packed_address(c, &point, side, array, first), value);
}

/* Reads squares by vectors along the depth, whose `turned` axes are contiguous together, and transposes them. */
static void pack_turned(const contraction *c, const tn_point *task, const tn_side *side, const char *array,
                        const char *first, const char *end) {
  tn_printer *printer = c->printer;
  const tn_nest *turned = &side->turned;
  int lanes = side->lanes, outer = turned->loops[0].axis;
  int64_t inside = tn_block_points(turned, turned->count) / turned->loops[0].block;
  const tin_axis *axis = &printer->kernel->axes[outer];
  bool is_even = axis->extent < 0 && axis->size * inside % lanes == 0 && turned->loops[0].block * inside % lanes == 0;

  tn_point point = tn_point_copy(task);
  tn_line(printer, "for (i64 place = %s; place < %s; place += %d) {", first, end, lanes);
  open_depth_loops(c, &point, turned);
  tn_line(printer, "for (i64 step = %s * %" PRId64 ", steps = %s * %" PRId64 "; step < steps; step += %d) {",
          c->box.start[outer], inside, c->box.end[outer], inside, lanes);
  tn_point across = tn_point_along(&point, turned->loops[turned->count - 1].axis, lanes);
  const char *type = tn_lanes_type(&across, c->tiling.dtype);
  for (int i = 0; i < turned->count - 1; i++) tn_point_move(&across, turned->loops[i].axis, "0");
  tn_point_move_lanes(&across, "step", is_even ? NULL : "steps - step");
  tn_line(printer, "%s square[%d];", type, lanes);
  tn_line(printer, "for (i32 side = 0; side < %d; side++) {", lanes);
  move_to_place(&across, &side->nest, tn_let(printer, "i64", "least(place + side, %s - 1)", end));
  tn_line(printer, "square[side] = %s;", widened_operand(c, &across, side));
  tn_line(printer, "}");
  tn_line(printer, "transpose_%s(square);", type);
  tn_line(printer, "for (i32 side = 0; side < %s; side++) {",
          is_even ? tn_format(printer, "%d", lanes) : tn_format(printer, "least(%d, steps - step)", lanes));
  move_to_place(&point, turned, "(step + side)");
  tn_line(printer, "store_%s(%s, square[side]);", type, packed_address(c, &point, side, array, first));
}

/* Packs the places from `first` to `end` of a side, over the current block of depth. */
static void pack(const contraction *c, const tn_point *task, const tn_side *side, const char *array, const char *first,
                 const char *end) {
  const tin_kernel *kernel = c->printer->kernel;
  int depth = c->printer->depth;
  tn_line(c->printer, "{");
  if (side->turned.count)
    pack_turned(c, task, side, array, first, end);
  else
    pack_straight(c, task, side, array, first, end);
  tn_close_to(c->writer, depth);
  c->printer->kernel = kernel;
}

static bool has_symbolic_axis(const tin_kernel *kernel, const tn_nest *nest) {
  for (int i = 0; i < nest->count; i++)
    if (kernel->axes[nest->loops[i].axis].extent >= 0) return true;
  return false;
}

static void pack_columns(const contraction *c, const tn_point *task, int64_t row_blocks, int64_t depth_blocks) {
  tn_printer *printer = c->printer;
  const tn_side *columns = &c->tiling.columns;
  tn_line(printer, "const i64 wanted = task / %" PRId64 " * %" PRId64 " + block + 1;", row_blocks, depth_blocks);
  tn_line(printer, "if (*(i64 *)local != wanted) {");
  tn_line(printer, "*(i64 *)local = wanted;");
  /* Columns past the end are multiplied and dropped. Left as they were, they might be slow subnormals. */
  if (columns->size % columns->panel != 0 || has_symbolic_axis(printer->kernel, &columns->nest)) {
    int64_t size = columns->panel * c->block_depth;
    tn_line(printer,
            "if ((n1 - n0) %% %" PRId64 ") __builtin_memset(panels + (n1 - n0) / %" PRId64 " * %" PRId64 ", 0, %" PRId64
            ");",
            columns->panel, columns->panel, size, size * tin_dtype_size(c->tiling.dtype));
  }
  pack(c, task, columns, "panels", "n0", "n1");
  tn_line(printer, "}");
}

/* Prints the bounds of the depth block numbered `block`, and the pitches and length that follow from them. */
static void find_depth_block(contraction *c, tn_point *task) {
  const tn_nest *depth = &c->tiling.depth;
  c->box = tn_find_block(task, depth, "block");
  const char *pitch = "1";
  for (int i = depth->count - 1; i >= 0; i--) {
    int axis = depth->loops[i].axis;
    c->pitches[axis] = pitch;
    if (c->printer->kernel->axes[axis].extent >= 0)
      c->box.end[axis] = tn_let(c->printer, "i64", "%s < %s ? %s : %s", c->box.end[axis], c->box.start[axis],
                                c->box.start[axis], c->box.end[axis]);
    pitch = tn_let(c->printer, "i32", "%s * (%s - %s)", pitch, c->box.end[axis], c->box.start[axis]);
    if (i == depth->count - c->tiling.n_run_axes) c->run_length = pitch;
  }
}

static void list_packed_run(const contraction *c) {
  tn_line(c->printer,
          "for (i32 row = 0; row < %d; row++) run[row] = strip + least(m + row, strip_end - 1) - strip_start;",
          c->tiling.tile_rows);
  tn_line(c->printer, "run[%d] = panels;", c->tiling.tile_rows);
  tn_line(c->printer, "run += %d;", c->tiling.tile_rows + 1);
}

/* Lists the runs of a row operand that is read in place. A row whose gate is shut reads zeros, and a run in which all
 * are shut is left out. */
static void list_runs(const contraction *c, const tn_point *task) {
  tn_printer *printer = c->printer;
  const tn_tiling *tiling = &c->tiling;
  const tin_expr *load = &printer->kernel->exprs[tiling->rows.operand];
  int n_outer = tiling->depth.count - tiling->n_run_axes, width = tiling->tile_rows + 1, depth = printer->depth;
  int64_t reach = llabs(tiling->row_step) * (c->block_depth / tn_block_points(&tiling->depth, n_outer)) + 1;
  if (load->src[1] >= 0) tn_line(printer, "static %s zeros[%" PRId64 "];", c->element, reach);

  tn_point point = tn_point_copy(task);
  for (int i = n_outer; i < tiling->depth.count; i++)
    tn_point_move(&point, tiling->depth.loops[i].axis, c->box.start[tiling->depth.loops[i].axis]);
  tn_line(printer, "for (i32 row = 0; row < %d; row++) {", tiling->tile_rows);
  move_to_place(&point, &tiling->rows.nest, tn_let(printer, "i64", "least(m + row, m1 - 1)"));
  tn_line(printer, "run = runs;");
  for (int i = 0; i < n_outer; i++) tn_open_loop(&point, &tiling->depth.loops[i], &c->box);
  const char *from = tn_format(printer, "(%s *)b%d + %s", c->element, load->slot, tn_point_value(&point, load->src[0]));
  const char *zeros = tn_format(printer, "zeros + %" PRId64, tiling->row_step < 0 ? reach - 1 : 0);
  if (load->src[1] >= 0) from = tn_format(printer, "%s ? %s : %s", tn_point_value(&point, load->src[1]), from, zeros);
  tn_line(printer, "run[row] = %s;", from);
  tn_line(printer, "run[%d] = panels + (%s) * %" PRId64 ";", width - 1, depth_position(c, &point, n_outer),
          tiling->columns.panel);
  tn_line(printer, "run += %d;", width);
  tn_close_to(c->writer, depth);
  if (load->src[1] >= 0)
    tn_line(printer, "run = drop_empty_runs_%d_%sx1(runs, run, %s);", tiling->tile_rows, c->element, zeros);
}

static void write_stores(const contraction *c, const tn_point *task) {
  tn_printer *printer = c->printer;
  const tin_kernel *kernel = printer->kernel;
  const tn_side *columns = &c->tiling.columns;
  int axis = columns->nest.loops[columns->nest.count - 1].axis;
  const bool *reached = tn_reach(printer, kernel->stores, kernel->n_stores, false);
  tn_point point = tn_point_along(task, axis, tn_price(c->writer, reached, tn_kept_axes(kernel), axis).lanes);
  tn_line(printer, "for (i64 row = m; row < least(m + %d, m1); row++) {", c->tiling.tile_rows);
  move_to_place(&point, &c->tiling.rows.nest, "row");
  tn_nest nest = merge_side(&point, columns, kernel->stores, kernel->n_stores);
  open_vectors(&point, &nest, "n0", "n1", 0);
  const char *type = tn_lanes_type(&point, c->tiling.dtype);
  tn_point_name(&point, kernel->contraction.sum,
                tn_let(printer, type, "load_%s(tile + (row - m) * %" PRId64 " + place - n0)", type, c->sums_stride));
  tn_point_store(&point, kernel->stores, kernel->n_stores);
  printer->kernel = kernel;
}

static int64_t set_strides(const tin_kernel *kernel, const tn_nest *nest, int64_t stride, int64_t *strides) {
  for (int i = nest->count - 1; i >= 0; i--) {
    strides[nest->loops[i].axis] = stride;
    stride *= kernel->axes[nest->loops[i].axis].size;
  }
  return stride;
}

/* Sums that wait for a later phase are laid out as (split, batch, row, column), padded to whole tiles. */
static tn_partials place_sums(contraction *c, const tn_nest *batch, int64_t *batch_stride) {
  const tin_kernel *kernel = c->printer->kernel;
  const tn_tiling *tiling = &c->tiling;
  tn_partials partials = {1, {kernel->contraction.sum}, .n_splits = tiling->n_splits};
  c->sums_stride = tn_round_up(tiling->columns.size, tiling->columns.panel);
  *batch_stride = tn_round_up(tiling->rows.size, tiling->tile_rows) * c->sums_stride;
  set_strides(kernel, &tiling->columns.nest, 1, partials.strides);
  set_strides(kernel, &tiling->rows.nest, c->sums_stride, partials.strides);
  partials.split_stride = set_strides(kernel, batch, *batch_stride, partials.strides);
  partials.places[0] =
      tn_take_shared(c->writer, partials.n_splits * partials.split_stride * tin_dtype_size(tiling->dtype));
  return partials;
}

static void declare_arrays(contraction *c, int64_t depth_blocks) {
  const tn_tiling *tiling = &c->tiling;
  int64_t size = tin_dtype_size(tiling->dtype),
          runs = tn_block_points(&tiling->depth, tiling->depth.count - tiling->n_run_axes);
  tn_local_array(c->writer, tn_format(c->printer, "const %s *", c->element), "runs",
                 runs * (tiling->tile_rows + 1) * 8);
  tn_local_array(c->writer, c->element, "panels", tiling->columns.block * c->block_depth * size);
  if (tiling->rows.panel) tn_local_array(c->writer, c->element, "strip", tiling->rows.panel * c->block_depth * size);
  if (tiling->finishes_later) return;
  c->sums_stride =
      tiling->columns.block + tiling->lanes; /* the spare vector also keeps rows out of each other's cache sets */
  int64_t rows = depth_blocks > 1 ? tiling->rows.block : tiling->tile_rows;
  tn_local_array(c->writer, c->element, "sums", rows * c->sums_stride * size);
}

static void print_range(tn_point *task, const tn_side *side, char name, int64_t tasks_inside) {
  tn_line(task->printer,
          "const i64 %c0 = (u64)task / %" PRId64 " %% %" PRId64 " * %" PRId64 ", %c1 = least(%c0 + %" PRId64 ", %s);",
          name, tasks_inside, tn_ceil_div(side->size, side->block), side->block, name, name, side->block,
          side_extent(task, side));
  tn_line(task->printer, "if (%c0 >= %c1) continue;", name, name);
}

/* Opens the loop over tiles of rows, and multiplies each by all the panels into `tile`. */
static void open_tiles(const contraction *c, const tn_point *task, const char *tile) {
  tn_printer *printer = c->printer;
  const tn_tiling *tiling = &c->tiling;
  if (tiling->rows.panel) {
    tn_line(printer, "for (i64 strip_start = m0; strip_start < m1; strip_start += %" PRId64 ") {", tiling->rows.panel);
    tn_line(printer, "const i64 strip_end = least(strip_start + %" PRId64 ", m1);", tiling->rows.panel);
    pack(c, task, &tiling->rows, "strip", "strip_start", "strip_end");
    tn_line(printer, "for (i64 m = strip_start; m < strip_end; m += %d) {", tiling->tile_rows);
  } else {
    tn_line(printer, "for (i64 m = m0; m < m1; m += %d) {", tiling->tile_rows);
  }
  tn_line(printer, "%s *const tile = %s;", c->element, tile);
  tn_line(printer, "const %s **run = runs;", c->element);
  if (tiling->rows.panel)
    list_packed_run(c);
  else
    list_runs(c, task);
  tn_line(printer, "for (i64 n = 0; n < n1 - n0; n += %" PRId64 ")", tiling->columns.panel);
  tn_line(printer,
          "  multiply_%d_%d_%sx%d(runs, run, %s, %" PRId64 ", n * %" PRId64 ", %" PRId64 ", tile + n, %" PRId64
          ", block > first_block);",
          tiling->tile_rows, tiling->tile_vectors, c->element, tiling->lanes, c->run_length, tiling->row_step,
          c->block_depth, tiling->columns.panel, c->sums_stride);
}

static void write_tiled(contraction *c) {
  tn_printer *printer = c->printer;
  const tin_kernel *kernel = printer->kernel;
  const tn_tiling *tiling = &c->tiling;
  tn_nest batch = tn_nest_over(kernel, kernel->contraction.batch, -1);
  tn_cut_nest(kernel, &batch, 1);
  int64_t row_blocks = tn_ceil_div(tiling->rows.size, tiling->rows.block),
          depth_blocks = tn_count_blocks(kernel, &tiling->depth);
  int64_t per_batch = row_blocks * tiling->n_splits * tn_ceil_div(tiling->columns.size, tiling->columns.block);
  int64_t share = tn_ceil_div(depth_blocks, tiling->n_splits), batch_stride = 0;
  tn_partials partials = {0};
  if (tiling->finishes_later) partials = place_sums(c, &batch, &batch_stride);

  tn_point task = tn_open_phase(c->writer, tn_count_blocks(kernel, &batch) * per_batch);
  declare_arrays(c, depth_blocks);
  tn_line(printer, "const i64 batch = (u64)task / %" PRId64 ", split = (u64)task / %" PRId64 " %% %" PRId64 ";",
          per_batch, row_blocks, tiling->n_splits);
  print_range(&task, &tiling->rows, 'm', 1);
  print_range(&task, &tiling->columns, 'n', row_blocks * tiling->n_splits);
  tn_open_block(&task, &batch, "batch");
  tn_line(printer,
          "const i64 first_block = split * %" PRId64 ", end_block = least(first_block + %" PRId64 ", %" PRId64 ");",
          share, share, depth_blocks);
  tn_line(printer, "for (i64 block = first_block; block < end_block; block++) {");
  find_depth_block(c, &task);
  pack_columns(c, &task, row_blocks, depth_blocks);
  if (tiling->finishes_later) {
    open_tiles(c, &task,
               tn_format(printer,
                         "(%s *)(shared + %zu) + split * %" PRId64 " + batch * %" PRId64 " + m * %" PRId64 " + n0",
                         c->element, partials.places[0], partials.split_stride, batch_stride, c->sums_stride));
  } else {
    open_tiles(c, &task, depth_blocks > 1 ? tn_format(printer, "sums + (m - m0) * %" PRId64, c->sums_stride) : "sums");
    tn_line(printer, "if (block + 1 < end_block) continue;");
    write_stores(c, &task);
  }
  tn_close_to(c->writer, 0);
  if (tiling->finishes_later) tn_write_finish(c->writer, &partials);
}

void tn_write_contraction(tn_writer *writer) {
  contraction c = {writer, writer->printer, tn_tile_contraction(writer)};
  /* Products too small or too thin to fill a tile are better off as plain sums. */
  if (!(c.tiling.cost < tn_choose_vectors(writer, UINT32_MAX).cost)) {
    tn_write_reduce(writer);
    return;
  }
  int size = tin_dtype_size(c.tiling.dtype);
  c.element = tin_dtype_is_float(c.tiling.dtype) ? tn_type_name(c.tiling.dtype) : size == 8 ? "u64" : "u32";
  c.block_depth = tn_block_points(&c.tiling.depth, c.tiling.depth.count);
  write_tiled(&c);
}
