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
#include <math.h>
#include <stdlib.h>

#include "codegen/vector/fetch.h"
#include "codegen/vector/winograd.h"

enum {
  WINOGRAD_SAVING = 300000, /* cycles */
  MIN_PAUSED_RUN = 64,      /* the steps of a run that is worth pausing to fetch for the stores */
};

typedef struct contraction {
  tn_writer *writer;
  tn_printer *printer;
  tn_tiling tiling;
  const char *element;  /* the type that is multiplied; unsigned for integers, which wrap */
  tn_depth_block depth; /* the current one */
  const char *run_length;
  int64_t sums_stride;
} contraction;

static const char *side_extent(tn_point *point, const tn_side *side) {
  const char *product = "(i64)1";
  for (int i = 0; i < side->nest.count; i++)
    product = tn_format(point->printer, "%s * %s", product,
                        tn_print_extent(point->printer, &point->scalars, side->nest.loops[i].axis));
  return product;
}

static bool has_symbolic_axis(const tin_kernel *kernel, const tn_nest *nest) {
  for (int i = 0; i < nest->count; i++)
    if (kernel->axes[nest->loops[i].axis].extent >= 0) return true;
  return false;
}

static void pack_side(const contraction *c, const tn_point *task, const tn_side *side, const char *array,
                      const char *first, const char *end) {
  tn_pack(c->writer, task, side, &c->depth, array, first, end);
  if (!c->tiling.pairs_steps) return;
  tn_line(c->printer, "pair_steps_f32x%d((void *)%s, (%s - %s - 1) / %" PRId64 " + 1, %" PRId64 ", %s, %" PRId64 ");",
          c->tiling.lanes, array, end, first, side->panel, c->depth.steps, c->run_length,
          side->panel / c->tiling.lanes);
}

static void pack_columns(const contraction *c, const tn_point *task, int64_t row_blocks, int64_t depth_blocks) {
  tn_printer *printer = c->printer;
  const tn_side *columns = &c->tiling.columns;
  tn_line(printer, "const i64 wanted = task / %" PRId64 " * %" PRId64 " + block + 1;", row_blocks, depth_blocks);
  tn_line(printer, "if (*(i64 *)local != wanted) {");
  tn_line(printer, "*(i64 *)local = wanted;");
  /* Columns past the end are multiplied and dropped. Left as they were, they might be slow subnormals. */
  if (columns->size % columns->panel != 0 || has_symbolic_axis(printer->kernel, &columns->nest)) {
    int64_t size = columns->panel * c->depth.steps;
    tn_line(printer,
            "if ((n1 - n0) %% %" PRId64 ") __builtin_memset(panels + (n1 - n0) / %" PRId64 " * %" PRId64 ", 0, %" PRId64
            ");",
            columns->panel, columns->panel, size, size * tin_dtype_size(c->tiling.dtype));
  }
  pack_side(c, task, columns, "panels", "n0", "n1");
  tn_line(printer, "}");
}

/* Prints the bounds of the depth block numbered `block`, and the pitches and length that follow from them. */
static void find_depth_block(contraction *c, tn_point *task) {
  const tn_nest *depth = &c->tiling.depth;
  c->depth.box = tn_find_block(task, depth, "block");
  const char *pitch = "1";
  for (int i = depth->count - 1; i >= 0; i--) {
    int axis = depth->loops[i].axis;
    c->depth.pitches[axis] = pitch;
    if (c->printer->kernel->axes[axis].extent >= 0)
      c->depth.box.end[axis] = tn_let(c->printer, "i64", "%s < %s ? %s : %s", c->depth.box.end[axis],
                                      c->depth.box.start[axis], c->depth.box.start[axis], c->depth.box.end[axis]);
    pitch = tn_let(c->printer, "i32", "%s * (%s - %s)", pitch, c->depth.box.end[axis], c->depth.box.start[axis]);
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

/* In a whole block of depth. */
static int64_t count_runs(const tn_tiling *tiling) {
  return tn_block_points(&tiling->depth, tiling->depth.count - tiling->n_run_axes);
}

/* Lists the runs of a row operand that is read in place. A row whose gate is shut reads zeros, and a run in which all
 * are shut is left out. */
static void list_runs(const contraction *c, const tn_point *task) {
  tn_printer *printer = c->printer;
  const tn_tiling *tiling = &c->tiling;
  const tin_expr *load = &printer->kernel->exprs[tiling->rows.operand];
  int n_outer = tiling->depth.count - tiling->n_run_axes, width = tiling->tile_rows + 1, depth = printer->depth;
  int64_t reach = llabs(tiling->row_step) * (c->depth.steps / count_runs(tiling)) + 1;
  if (load->src[1] >= 0) tn_line(printer, "static %s zeros[%" PRId64 "];", c->element, reach);

  tn_point point = tn_point_copy(task);
  for (int i = n_outer; i < tiling->depth.count; i++)
    tn_point_move(&point, tiling->depth.loops[i].axis, c->depth.box.start[tiling->depth.loops[i].axis]);
  tn_line(printer, "for (i32 row = 0; row < %d; row++) {", tiling->tile_rows);
  tn_move_to_place(&point, &tiling->rows.nest, tn_let(printer, "i64", "least(m + row, m1 - 1)"));
  tn_line(printer, "run = runs;");
  for (int i = 0; i < n_outer; i++) tn_open_loop(&point, &tiling->depth.loops[i], &c->depth.box);
  const char *from = tn_format(printer, "(%s *)b%d + %s", c->element, load->slot, tn_point_value(&point, load->src[0]));
  if (tiling->fetches_rows) {
    int64_t next_row = tin_kernel_affine(printer->kernel, load->src[0]).stride[tn_last_axis(&tiling->rows.nest)];
    tn_queue_run(c->writer, tn_format(printer, "%s + %" PRId64, from, tiling->tile_rows * next_row), c->run_length,
                 tiling->dtype);
  }
  const char *zeros = tn_format(printer, "zeros + %" PRId64, tiling->row_step < 0 ? reach - 1 : 0);
  if (load->src[1] >= 0) from = tn_format(printer, "%s ? %s : %s", tn_point_value(&point, load->src[1]), from, zeros);
  tn_line(printer, "run[row] = %s;", from);
  tn_line(printer, "run[%d] = panels + (%s) * %" PRId64 ";", width - 1, tn_depth_position(&c->depth, &point, n_outer),
          tiling->columns.panel);
  tn_line(printer, "run += %d;", width);
  tn_close_to(c->writer, depth);
  if (load->src[1] >= 0)
    tn_line(printer, "run = drop_empty_runs_%d_%sx1(runs, run, %s);", tiling->tile_rows, c->element, zeros);
}

/* Whether the stores take two rows at a time, so that the core overlaps their slow ops. An odd row is then stored
 * twice, which a store that combines cannot bear. */
static bool pairs_rows(const tin_kernel *kernel, const bool *reached) {
  bool is_slow = false;
  for (int i = 0; reached && i < kernel->n_exprs; i++) is_slow |= reached[i] && tn_is_slow_op(&kernel->exprs[i]);
  for (int i = 0; i < kernel->n_stores; i++)
    if (kernel->exprs[kernel->stores[i]].combine != TIN_OP_NONE) return false;
  return is_slow;
}

static void load_sum(const contraction *c, tn_point *point, const char *row) {
  const char *type = tn_lanes_type(point, c->tiling.dtype);
  tn_point_name(
      point, c->printer->kernel->contraction.sum,
      tn_let(c->printer, type, "load_%s(tile + (%s - m) * %" PRId64 " + place - n0)", type, row, c->sums_stride));
}

/* Stores `row` beside the point's own. Their values are printed in turn, and all of them before any write. */
static void store_beside(const contraction *c, tn_point *point, const char *row, const bool *reached) {
  const tin_kernel *kernel = c->printer->kernel;
  tn_point other = tn_point_copy(point);
  tn_move_to_place(&other, &c->tiling.rows.nest, row);
  load_sum(c, &other, row);
  for (int i = 0; i < kernel->n_exprs; i++) {
    if (!reached[i] || !(tin_dtype_is_float(kernel->exprs[i].dtype) || kernel->exprs[i].op == TIN_OP_STORE)) continue;
    tn_point_hoist(point, i, 0);
    tn_point_hoist(&other, i, 0);
  }
  tn_point_store(&other, kernel->stores, kernel->n_stores);
}

static void write_stores(const contraction *c, const tn_point *task) {
  tn_printer *printer = c->printer;
  const tin_kernel *kernel = printer->kernel;
  const tn_side *columns = &c->tiling.columns;
  int axis = tn_last_axis(&columns->nest);
  const bool *reached = tn_reach(printer, kernel->stores, kernel->n_stores, false);
  bool pairs = pairs_rows(kernel, reached);
  tn_point point = tn_point_along(task, axis, tn_price(c->writer, reached, tn_kept_axes(kernel), axis).lanes);
  const char *end = tn_let(printer, "i64", "least(m + %d, m1)", c->tiling.tile_rows);
  tn_line(printer, "for (i64 row = m; row < %s; row += %d) {", end, 1 + pairs);
  tn_move_to_place(&point, &c->tiling.rows.nest, "row");
  tn_nest nest = tn_merge_side(&point, columns, kernel->stores, kernel->n_stores);
  tn_open_places(&point, &nest, "n0", "n1", 0);
  load_sum(c, &point, "row");
  if (pairs) store_beside(c, &point, tn_let(printer, "i64", "least(row + 1, %s - 1)", end), reached);
  tn_point_store(&point, kernel->stores, kernel->n_stores);
  printer->kernel = kernel;
}

/* Runs the stores on all the task's rows, a transposed square of sums at a time. */
static void write_turned_stores(const contraction *c, const tn_point *task) {
  tn_printer *printer = c->printer;
  const tin_kernel *kernel = printer->kernel;
  int axis = tn_last_axis(&c->tiling.rows.nest);
  const bool *reached = tn_reach(printer, kernel->stores, kernel->n_stores, false);
  int lanes = tn_price(c->writer, reached, tn_kept_axes(kernel), axis).lanes;
  tn_point point = tn_point_along(task, axis, lanes);
  const char *type = tn_lanes_type(&point, c->tiling.dtype);
  tn_line(printer, "for (i64 n = n0; n < n1; n += %d) {", lanes);
  tn_nest nest = tn_merge_side(&point, &c->tiling.rows, kernel->stores, kernel->n_stores);
  tn_open_places(&point, &nest, "m0", "m1", 0);
  tn_line(printer, "%s square[%d];", type, lanes);
  tn_line(printer, "for (i32 i = 0; i < %d; i++) square[i] = load_%s(sums + (place - m0 + i) * %" PRId64 " + n - n0);",
          lanes, type, c->sums_stride);
  tn_line(printer, "transpose_%s(square);", type);
  tn_line(printer, "for (i64 column = n; column < least(n + %d, n1); column++) {", lanes);
  tn_move_to_place(&point, &c->tiling.columns.nest, "column");
  tn_point_name(&point, kernel->contraction.sum, "square[column - n]");
  tn_point_store(&point, kernel->stores, kernel->n_stores);
  printer->kernel = kernel;
}

/* Starts the queue with what the stores will need for the rows from `first` to `end`. */
static void queue_stores(const contraction *c, const tn_point *task, const char *first, const char *end) {
  tn_printer *printer = c->printer;
  tn_line(printer, "const void **queued = queue;");
  bool has_time = tn_fetches_each_step(c->writer->cpu) || c->depth.steps >= MIN_PAUSED_RUN * count_runs(&c->tiling);
  if (c->tiling.storing != TN_STORE_TILES || !has_time) return;
  const char *rows = tn_format(printer, "for (i64 row = %s; row < %s && block + 1 == end_block; row++)", first, end);
  tn_queue_stores(c->writer, task, &c->tiling.rows, rows, &c->tiling.columns, c->tiling.dtype);
}

/* Queues the next block of depth or, if there is just one, the next task's columns. */
static void queue_next_columns(const contraction *c, tn_point *task) {
  const tn_side *columns = &c->tiling.columns;
  if (tn_count_blocks(c->printer->kernel, &c->tiling.depth) > 1) {
    tn_depth_block next = c->depth;
    next.box = tn_find_block(task, &c->tiling.depth, "(block + 1)");
    tn_queue_block(c->writer, task, columns, &next, "n0", "n1");
    return;
  }
  const char *end =
      tn_let(c->printer, "i64", "least(n1 + %" PRId64 ", %s)", columns->block, side_extent(task, columns));
  tn_queue_block(c->writer, task, columns, &c->depth, "n1", end);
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
  int64_t size = tin_dtype_size(tiling->dtype);
  tn_local_array(c->writer, tn_format(c->printer, "const %s *", c->element), "runs",
                 count_runs(tiling) * (tiling->tile_rows + 1) * 8);
  tn_declare_queue(c->writer);
  tn_local_array(c->writer, c->element, "panels", tiling->columns.block * c->depth.steps * size);
  if (tiling->rows.panel) tn_local_array(c->writer, c->element, "strip", tiling->rows.panel * c->depth.steps * size);
  if (tiling->storing == TN_STORE_LATER) return;
  c->sums_stride =
      tiling->columns.block + tiling->lanes; /* the spare vector also keeps rows out of each other's cache sets */
  bool keeps_block = depth_blocks > 1 || tiling->storing == TN_STORE_TURNED;
  int64_t rows = keeps_block ? tiling->rows.block + tiling->lanes : tiling->tile_rows;
  tn_local_array(c->writer, c->element, "sums", rows * c->sums_stride * size);
}

static void print_range(tn_point *task, const tn_side *side, char name, int64_t tasks_inside) {
  tn_line(task->printer,
          "const i64 %c0 = (u64)task / %" PRId64 " %% %" PRId64 " * %" PRId64 ", %c1 = least(%c0 + %" PRId64 ", %s);",
          name, tasks_inside, tn_ceil_div(side->size, side->block), side->block, name, name, side->block,
          side_extent(task, side));
  tn_line(task->printer, "if (%c0 >= %c1) continue;", name, name);
}

/* Spreads the queue over the tiles of `rows` rows. */
static void start_fetching(const contraction *c, int64_t rows) {
  const tn_tiling *tiling = &c->tiling;
  int64_t tiles = tn_ceil_div(rows, tiling->tile_rows) * (tiling->columns.block / tiling->columns.panel);
  tn_start_fetching(c->writer, tiles * TN_MAX(c->depth.steps >> tiling->pairs_steps, 1));
}

/* Opens the loop over tiles of rows, and multiplies each by all the panels into `tile`. */
static void open_tiles(const contraction *c, tn_point *task, const char *tile) {
  tn_printer *printer = c->printer;
  const tn_tiling *tiling = &c->tiling;
  if (tiling->rows.panel) {
    tn_line(printer, "for (i64 strip_start = m0; strip_start < m1; strip_start += %" PRId64 ") {", tiling->rows.panel);
    tn_line(printer, "const i64 strip_end = least(strip_start + %" PRId64 ", m1);", tiling->rows.panel);
    pack_side(c, task, &tiling->rows, "strip", "strip_start", "strip_end");
    queue_stores(c, task, "strip_start", "strip_end");
    const char *next_end = tn_let(printer, "i64", "least(strip_end + %" PRId64 ", %s)", tiling->rows.panel,
                                  side_extent(task, &tiling->rows));
    tn_queue_block(c->writer, task, &tiling->rows, &c->depth, "strip_end", next_end);
    start_fetching(c, tiling->rows.panel);
    tn_line(printer, "for (i64 m = strip_start; m < strip_end; m += %d) {", tiling->tile_rows);
  } else if (tiling->streams_columns) {
    queue_stores(c, task, "m0", "m1");
    if (tn_fetches_each_step(c->writer->cpu)) queue_next_columns(c, task);
    start_fetching(c, tiling->rows.size);
    tn_line(printer, "for (i64 m = m0; m < m1; m += %d) {", tiling->tile_rows);
  } else {
    tn_line(printer, "for (i64 m = m0; m < m1; m += %d) {", tiling->tile_rows);
    queue_stores(c, task, "m", tn_format(printer, "least(m + %d, m1)", tiling->tile_rows));
  }
  tn_line(printer, "%s *const tile = %s;", c->element, tile);
  tn_line(printer, "const %s **run = runs;", c->element);
  if (tiling->rows.panel)
    list_packed_run(c);
  else
    list_runs(c, task);
  /* The queue of a single tile is complete only once its runs are listed. */
  if (!tiling->rows.panel && !tiling->streams_columns) start_fetching(c, tiling->tile_rows);
  tn_line(printer, "for (i64 n = 0; n < n1 - n0; n += %" PRId64 ")", tiling->columns.panel);
  const char *length = tiling->pairs_steps ? tn_format(printer, "(%s + 1) / 2", c->run_length) : c->run_length;
  const char *multiply = tn_format(printer, "multiply_%d_%d_%d_%sx%d", tiling->tile_rows, tiling->tile_vectors,
                                   tiling->pairs_steps, c->element, tiling->lanes);
  tn_line(printer, "  ahead = %s(runs, run, %s, %" PRId64 ", n * %" PRId64 ", tile + n, %" PRId64 ", %s);", multiply,
          length, tiling->row_step, c->depth.steps, c->sums_stride, "block > first_block, " TN_FETCHING);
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
  if (tiling->storing == TN_STORE_LATER) partials = place_sums(c, &batch, &batch_stride);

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
  int in_task = printer->depth;
  tn_line(printer, "for (i64 block = first_block; block < end_block; block++) {");
  find_depth_block(c, &task);
  pack_columns(c, &task, row_blocks, depth_blocks);
  if (tiling->storing == TN_STORE_LATER) {
    open_tiles(c, &task,
               tn_format(printer,
                         "(%s *)(shared + %zu) + split * %" PRId64 " + batch * %" PRId64 " + m * %" PRId64 " + n0",
                         c->element, partials.places[0], partials.split_stride, batch_stride, c->sums_stride));
  } else if (tiling->storing == TN_STORE_TURNED) {
    open_tiles(c, &task, tn_format(printer, "sums + (m - m0) * %" PRId64, c->sums_stride));
    tn_close_to(c->writer, in_task);
    write_turned_stores(c, &task);
  } else {
    open_tiles(c, &task, depth_blocks > 1 ? tn_format(printer, "sums + (m - m0) * %" PRId64, c->sums_stride) : "sums");
    tn_line(printer, "if (block + 1 < end_block) continue;");
    write_stores(c, &task);
  }
  tn_close_to(c->writer, 0);
  if (tiling->storing == TN_STORE_LATER) tn_write_finish(c->writer, &partials);
}

/* The first of `costs` that has `rank` different ones below it, or the dearest finite one if there are too few. */
static int pick(const double *costs, int count, int rank) {
  int picked = 0;
  for (int i = 1; i < count; i++)
    if (costs[i] < costs[picked]) picked = i;
  for (; rank > 0; rank--) {
    int next = -1;
    for (int i = 0; i < count; i++)
      if (costs[i] > costs[picked] && costs[i] < (next < 0 ? INFINITY : costs[next])) next = i;
    if (next >= 0) picked = next;
  }
  return picked;
}

void tn_write_contraction(tn_writer *writer) {
  enum { PLAIN_SUMS, WINOGRAD, TILED };
  tn_winograd winograd = tn_plan_winograd(writer);
  /* Plain sums suit products too small or thin to fill a tile. Winograd's method rounds more than the others do, so it
   * has to save a good deal. */
  double costs[TILED + TN_TILINGS] = {tn_reduce_cost(writer), 1.25 * winograd.cost + WINOGRAD_SAVING};
  for (int i = 0; i < TN_TILINGS; i++) costs[TILED + i] = tn_tile_contraction(writer, i).cost;
  int way = pick(costs, TN_COUNT(costs), writer->cpu->rank);
  if (way == PLAIN_SUMS) tn_write_reduce(writer);
  if (way == WINOGRAD) tn_write_winograd(writer, &winograd);
  if (way < TILED) return;

  contraction c = {writer, writer->printer, tn_tile_contraction(writer, way - TILED)};
  int size = tin_dtype_size(c.tiling.dtype);
  c.element = tin_dtype_is_float(c.tiling.dtype) ? tn_type_name(c.tiling.dtype) : size == 8 ? "u64" : "u32";
  c.depth =
      (tn_depth_block){c.tiling.dtype, c.tiling.depth, .steps = tn_block_points(&c.tiling.depth, c.tiling.depth.count)};
  write_tiled(&c);
}
