/* Chooses a contraction's tiling: which operand gives the columns, the order of the axes, the shape of the tile and
 * the blocks. Each of the few candidates is priced in cycles, at one vector multiply-add a cycle. */
#include <math.h>
#include <stdlib.h>

#include "codegen/vector/contraction.h"
#include "codegen/vector/fetch.h"

enum {
  WHOLE_DEPTH = 1280, /* the longest sum that is one block */
  DEPTH_BLOCK = 512,
  MIN_SPLIT_DEPTH = 256,
  FEW_ROWS = 192,
  WIDE_COLUMNS = 1024,
  STREAMED_DEPTH = 64,
  MOST_ZEROS = 1 << 22,
  PHASE_COST = 3000,
  TILE_COST = 30, /* of starting a tile and of its loop's end */
};

static const double MISS_COST = 0.6; /* of an element that is read from memory without having been fetched */

/* Chooses how a side is packed, and returns the cost of packing all of it once. */
static double packing_cost(tn_writer *writer, const tn_tiling *tiling, tn_side *side) {
  const tin_kernel *kernel = writer->printer->kernel;
  int64_t points = side->size * tn_count_points(kernel, kernel->contraction.batch | tn_inner_axes(kernel));
  return (double)points * tn_plan_packing(writer, side, &tiling->depth, tiling->dtype);
}

/* Blocks follow the column operand's layout, so that packing reads whole stretches of it. */
static void cut_depth(tn_writer *writer, tn_tiling *tiling, int64_t limit) {
  const tin_kernel *kernel = writer->printer->kernel;
  tin_affine address = tn_main_address(writer, tiling->columns.operand);
  tiling->depth = tn_nest_over(kernel, tn_inner_axes(kernel), -1);
  tn_sort_by_stride(&tiling->depth, &address);
  tn_cut_nest(kernel, &tiling->depth, limit);
  for (int i = 0; i < tiling->depth.count; i++) {
    tn_loop *loop = &tiling->depth.loops[i];
    int64_t size = kernel->axes[loop->axis].size;
    if (loop->block < size && loop->block >= 2 * (int64_t)tiling->lanes)
      loop->block = tn_even_block(size, loop->block + tiling->lanes - 1, tiling->lanes);
  }
}

/* Orders the depth so that it ends in the longest run along which the row operand steps evenly and its gate stays the
 * same. False if the operand cannot be read in place. */
static bool find_run(const tin_kernel *kernel, tn_tiling *tiling) {
  const tin_expr *load = &kernel->exprs[tiling->rows.operand];
  if (load->op != TIN_OP_LOAD || load->dtype != tiling->dtype) return false;
  tin_affine address = tin_kernel_affine(kernel, load->src[0]);
  if (load->src[1] >= 0) address.irregular |= kernel->exprs[load->src[1]].axes;
  tn_nest *depth = &tiling->depth;
  tn_sort_by_stride(depth, &address);
  if (address.irregular >> tn_last_axis(depth) & 1) return false;
  tiling->row_step = address.stride[tn_last_axis(depth)];
  /* A gated run needs as long a stretch of zeros to read. */
  if (load->src[1] >= 0 && llabs(tiling->row_step) * tn_block_points(depth, depth->count) > MOST_ZEROS) return false;
  int first = depth->count - 1;
  for (; first > 0 && tn_is_whole(kernel, &depth->loops[first]); first--) {
    int outer = depth->loops[first - 1].axis, inner = depth->loops[first].axis;
    if ((address.irregular >> outer & 1) || address.stride[outer] != address.stride[inner] * kernel->axes[inner].size)
      break;
  }
  tiling->n_run_axes = depth->count - first;
  return true;
}

/* The cycles of one step along the depth for all rows and columns. A small tile waits on its loads and its sums. */
static double sweep_cost(const tn_tiling *tiling) {
  int rows = tiling->tile_rows, vectors = tiling->tile_vectors;
  double step = TN_MAX(TN_MAX(rows * vectors, 8), 1.3 * (rows + vectors)) + 0.1 * (rows + vectors);
  return step * (double)(tn_ceil_div(tiling->rows.size, rows) *
                         tn_ceil_div(tiling->columns.size, (int64_t)vectors * tiling->lanes));
}

static void choose_tile(const tn_cpu *cpu, tn_tiling *tiling) {
  tn_tiling best = *tiling;
  for (int vectors = 1; vectors <= cpu->vector_registers / 8 + 1; vectors++) {
    /* Each row takes a pointer, and registers must be left for one step's vectors and a broadcast. */
    int most = TN_MIN(8, (cpu->vector_registers - 1 - vectors) / vectors);
    tiling->tile_vectors = vectors;
    tiling->tile_rows = tiling->rows.size < 8 * most ? (int)tn_even_block(tiling->rows.size, most, 1) : most;
    if (vectors == 1 || sweep_cost(tiling) < sweep_cost(&best)) best = *tiling;
  }
  *tiling = best;
  tiling->columns.panel = (int64_t)tiling->tile_vectors * tiling->lanes;
}

/* The fewest rows that are whole tiles and whole vectors. */
static int64_t strip_rows(const tn_tiling *tiling) {
  int64_t rows = tiling->tile_rows;
  while (rows % tiling->lanes != 0) rows += tiling->tile_rows;
  return rows;
}

static int64_t count_blocks(const tn_side *side) { return tn_ceil_div(side->size, side->block); }

/* Cuts a side into about `count` blocks, each a multiple of `unit`. */
static void cut_side(tn_side *side, int64_t count, int64_t unit) {
  side->block = tn_round_up(tn_ceil_div(side->size, TN_MAX(count, 1)), unit);
}

static void choose_blocks(tn_writer *writer, tn_tiling *tiling, double work) {
  const tin_kernel *kernel = writer->printer->kernel;
  tn_side *rows = &tiling->rows, *columns = &tiling->columns;
  int64_t budget = writer->cpu->cache_bytes / 2 / tin_dtype_size(tiling->dtype);
  int64_t depth = tn_block_points(&tiling->depth, tiling->depth.count),
          depth_blocks = tn_count_blocks(kernel, &tiling->depth);
  int64_t batch = tn_count_points(kernel, kernel->contraction.batch),
          unit = rows->panel ? rows->panel : tiling->tile_rows;
  int64_t threads = (int64_t)TN_MAX(TN_MIN(work / (2 * TN_TASK_COST), writer->cpu->threads), 1);

  /* Few rows make little use of a packed block, so it is kept small. That also leaves room to fetch the next one. */
  if (tiling->streams_columns) {
    columns->block =
        tn_even_block(columns->size, TN_MIN(budget / 4 / depth, TN_MIN(512, columns->size / threads)), columns->panel);
    cut_side(rows, 1, unit);
    tiling->n_splits = 1;
    return;
  }

  /* Threads that share out the columns each pack their own. Those that share out the rows all pack the same. */
  int64_t room = rows->size <= FEW_ROWS && depth_blocks == 1 && !rows->panel ? budget / 4 : budget;
  int64_t column_blocks =
      tn_ceil_div(columns->size, tn_even_block(columns->size, TN_MIN(room / depth, 1024), columns->panel));
  if (rows->size < 2 * columns->size && batch < 4 * threads) column_blocks = tn_round_up(column_blocks, threads);
  cut_side(columns, column_blocks, columns->panel);
  int64_t tasks = batch * count_blocks(columns);
  tiling->n_splits = 1;
  if (depth_blocks == 1) {
    int64_t wanted = (int64_t)TN_MIN(work / TN_TASK_COST, 32.0 * (double)threads);
    cut_side(rows, tn_ceil_div(wanted, tasks), unit);
    return;
  }

  /* With several depth blocks a task keeps its sums in cache and packs each block anew, so it wants many rows. */
  rows->block = tn_even_block(rows->size, 2 * budget / columns->block, unit);
  tasks *= count_blocks(rows);
  int64_t whole_depth = tn_count_points(kernel, tn_inner_axes(kernel));
  if (threads > 1 && tasks < 4 * threads && whole_depth > 4 * TN_MAX(rows->size, columns->size)) {
    int64_t most = TN_MIN(depth_blocks, whole_depth / MIN_SPLIT_DEPTH);
    tiling->n_splits = TN_MAX(TN_MIN(tn_ceil_div(8 * threads, tasks), most), 1);
    tiling->n_splits = tn_ceil_div(depth_blocks, tn_ceil_div(depth_blocks, tiling->n_splits));
  } else if (tasks < 4 * threads && tasks % threads != 0) {
    cut_side(rows, count_blocks(rows) * tn_ceil_div(threads, batch * count_blocks(columns)), unit);
  }
}

static bool has_constant_strides(const tin_kernel *kernel, const tn_side *side) {
  for (int i = 1; i < side->nest.count; i++)
    if (kernel->axes[side->nest.loops[i].axis].extent >= 0) return false;
  return true;
}

static double price_stores(tn_writer *writer, const tn_nest *nest) {
  tn_printer *printer = writer->printer;
  const tin_kernel *kernel = printer->kernel;
  const bool *reached = tn_reach(printer, kernel->stores, kernel->n_stores, false);
  printer->kernel = tn_merge_axes(printer, reached, nest);
  double cost = tn_price(writer, reached, tn_kept_axes(kernel), tn_last_axis(nest)).cost;
  printer->kernel = kernel;
  return cost;
}

/* The cycles that the stores wait for what they load, where no tile has fetched it. */
static double waiting_cost(tn_writer *writer) {
  const tin_kernel *kernel = writer->printer->kernel;
  const bool *reached = tn_reach(writer->printer, kernel->stores, kernel->n_stores, false);
  double cost = 0;
  for (int i = 0; reached && i < kernel->n_exprs; i++)
    if (reached[i] && kernel->exprs[i].op == TIN_OP_LOAD && tn_is_large(writer, kernel->exprs[i].slot))
      cost += MISS_COST * (double)tn_count_points(kernel, kernel->exprs[i].axes);
  return cost;
}

static double plan_stores(tn_writer *writer, tn_tiling *tiling) {
  const tin_kernel *kernel = writer->printer->kernel;
  tn_nest all = tn_nest_over(kernel, tn_kept_axes(kernel), -1);
  double points = (double)tn_count_points(kernel, tn_kept_axes(kernel));
  double costs[] = {
      [TN_STORE_TILES] = price_stores(writer, &tiling->columns.nest),
      [TN_STORE_TURNED] = price_stores(writer, &tiling->rows.nest) + 6 * points / tiling->lanes + waiting_cost(writer),
      [TN_STORE_LATER] = price_stores(writer, &all) + points * (0.8 + 0.1 * (double)tiling->n_splits) + PHASE_COST,
  };
  /* A later phase finds its sums by constant strides, which places numbered by symbolic sizes lack. */
  if (!has_constant_strides(kernel, &tiling->rows) || !has_constant_strides(kernel, &tiling->columns))
    costs[TN_STORE_LATER] = INFINITY;
  tiling->storing = TN_STORE_LATER;
  for (tn_storing way = TN_STORE_TILES; way < TN_STORE_LATER && tiling->n_splits == 1; way++)
    if (costs[way] < costs[tiling->storing]) tiling->storing = way;
  if (tiling->storing == TN_STORE_TURNED) {
    /* The sums of all a task's rows wait in cache, and its vectors start at whole multiples. */
    int64_t most = writer->cpu->cache_bytes / 4 / tin_dtype_size(tiling->dtype) / tiling->columns.block;
    if (tn_count_blocks(kernel, &tiling->depth) == 1) tiling->rows.block = TN_MIN(tiling->rows.block, TN_MAX(most, 1));
    tiling->rows.block = tn_round_up(tiling->rows.block, strip_rows(tiling));
    tiling->streams_columns = false;
  }
  return costs[tiling->storing];
}

/* The points of a side's operand, and the elements behind them: fewer, if it is read through windows. */
static int64_t count_points(const tin_kernel *kernel, const tn_side *side) {
  return tn_count_points(kernel, kernel->exprs[side->operand].axes);
}

static int64_t count_elements(const tin_kernel *kernel, const tn_side *side) {
  const tin_expr *operand = &kernel->exprs[side->operand];
  return TN_MIN(count_points(kernel, side),
                operand->op == TIN_OP_LOAD ? kernel->buffers[operand->slot].size : INT64_MAX);
}

/* Whether a side's operand is too large for the cores' own caches. */
static bool is_far(const tn_writer *writer, const tn_side *side) {
  const tin_kernel *kernel = writer->printer->kernel;
  int64_t bytes = count_elements(kernel, side) * tin_dtype_size(kernel->exprs[side->operand].dtype);
  return bytes > writer->cpu->threads * writer->cpu->cache_bytes;
}

/* The cost of reading the row operand in place, once for each block of columns. */
static double in_place_cost(const tn_writer *writer, const tn_tiling *tiling) {
  const tin_kernel *kernel = writer->printer->kernel;
  int64_t runs = tn_block_points(&tiling->depth, tiling->depth.count - tiling->n_run_axes) *
                 tn_count_blocks(kernel, &tiling->depth);
  double batch = (double)tn_count_points(kernel, kernel->contraction.batch), rows = batch * (double)tiling->rows.size;
  double panels = (double)tn_ceil_div(tiling->columns.size, tiling->columns.panel);
  double each = kernel->exprs[tiling->rows.operand].src[1] >= 0 ? 4 : 1;
  double cost = rows * (double)runs * (each * (double)count_blocks(&tiling->columns) + panels);
  /* Long steps defeat the prefetchers, which an operand in far memory misses most. They crowd into few sets of the
   * cache, as do any that span it. */
  int64_t step = llabs(tiling->row_step) * tin_dtype_size(tiling->dtype);
  if (step > (is_far(writer, &tiling->rows) ? 128 : 1024) ||
      step * tn_block_points(&tiling->depth, tiling->depth.count) >= writer->cpu->cache_bytes)
    cost += rows * (double)tn_count_points(kernel, tn_inner_axes(kernel)) * panels / 2;
  return cost;
}

static bool can_stream(tn_writer *writer, const tn_side *side) {
  const tin_kernel *kernel = writer->printer->kernel;
  return is_far(writer, side) && count_points(kernel, side) < 2 * count_elements(kernel, side) &&
         tn_main_address(writer, side->operand).stride[tn_last_axis(&side->nest)] == 1;
}

/* Whether the row operand comes from memory in runs that no prefetcher follows and few other rows share, as the input
 * of a strided convolution does. */
static bool has_scattered_runs(const tn_writer *writer, const tn_tiling *tiling) {
  const tin_kernel *kernel = writer->printer->kernel;
  return tiling->row_step == 1 && tiling->n_run_axes < tiling->depth.count && is_far(writer, &tiling->rows) &&
         count_points(kernel, &tiling->rows) < 3 * count_elements(kernel, &tiling->rows);
}

/* Completes a tiling whose sides are set, and prices it. */
static void complete(tn_writer *writer, tn_tiling *tiling, bool packs_rows) {
  const tin_kernel *kernel = writer->printer->kernel;
  int64_t depth = tn_count_points(kernel, tn_inner_axes(kernel));
  double batch = (double)tn_count_points(kernel, kernel->contraction.batch);
  choose_tile(writer->cpu, tiling);
  int64_t longest =
      TN_MIN(WHOLE_DEPTH, writer->cpu->cache_bytes / 2 / tin_dtype_size(tiling->dtype) / tiling->columns.panel);
  int64_t depth_block = depth <= longest && !packs_rows ? depth : DEPTH_BLOCK;
  bool is_wide = tiling->columns.size >= TN_MAX(WIDE_COLUMNS, depth / 8);
  tiling->streams_columns = !packs_rows && tiling->rows.size <= FEW_ROWS && (is_wide || depth_block == depth) &&
                            can_stream(writer, &tiling->columns);
  cut_depth(writer, tiling,
            tiling->streams_columns && depth > 4 * (int64_t)STREAMED_DEPTH && is_wide ? STREAMED_DEPTH : depth_block);
  tiling->cost = INFINITY;
  if (packs_rows) {
    tiling->rows.panel = strip_rows(tiling);
    tiling->pairs_steps = writer->cpu->multiplies_bf16 && tiling->dtype == TIN_FLOAT32 &&
                          kernel->exprs[tiling->rows.operand].dtype == TIN_BFLOAT16 &&
                          kernel->exprs[tiling->columns.operand].dtype == TIN_BFLOAT16;
    tiling->n_run_axes = tiling->depth.count;
    tiling->row_step = tiling->rows.panel;
  } else if (!find_run(kernel, tiling)) {
    return;
  }
  int64_t depth_blocks = tn_count_blocks(kernel, &tiling->depth);
  double work = batch * sweep_cost(tiling) * (double)((depth >> tiling->pairs_steps) + depth_blocks * TILE_COST / 8);
  double column_packing = packing_cost(writer, tiling, &tiling->columns);
  /* Packing waits for memory with nothing else to do, unless it streams whole rows, which are fetched ahead. */
  if (kernel->exprs[tiling->columns.operand].op == TIN_OP_LOAD && !tiling->streams_columns &&
      is_far(writer, &tiling->columns))
    column_packing += MISS_COST * (double)count_elements(kernel, &tiling->columns);
  choose_blocks(writer, tiling, work + column_packing);

  int64_t sharers = tn_ceil_div(writer->cpu->threads, (int64_t)batch * count_blocks(&tiling->columns));
  int64_t repeats = depth_blocks > 1 ? count_blocks(&tiling->rows) : TN_MIN(count_blocks(&tiling->rows), sharers);
  tiling->cost = work + column_packing * (double)repeats + plan_stores(writer, tiling);
  tiling->fetches_rows = !packs_rows && !tiling->streams_columns && has_scattered_runs(writer, tiling);
  if (packs_rows)
    tiling->cost += 2 * packing_cost(writer, tiling, &tiling->rows) * (double)count_blocks(&tiling->columns);
  else
    tiling->cost += in_place_cost(writer, tiling);
}

static tn_side make_side(tn_writer *writer, int operand, uint32_t axes, bool follows_operand) {
  const tin_kernel *kernel = writer->printer->kernel;
  tn_side side = {operand, tn_nest_over(kernel, axes, -1), tn_count_points(kernel, axes)};
  tin_affine address = tn_main_address(writer, operand);
  if (follows_operand) tn_sort_by_stride(&side.nest, &address);
  return side;
}

tn_tiling tn_tile_contraction(tn_writer *writer, int choice) {
  const tin_kernel *kernel = writer->printer->kernel;
  const tin_contraction *about = &kernel->contraction;
  tin_dtype dtype = kernel->exprs[about->sum].dtype;
  if (tin_dtype_size(dtype) < 4 || tn_count_points(kernel, UINT32_MAX) == 0) return (tn_tiling){.cost = INFINITY};
  bool packs_rows = choice & 1, follows_operand = choice & 2, swaps = choice & 4;
  tn_tiling tiling = {.dtype = dtype, .lanes = writer->cpu->vector_bytes / tin_dtype_size(dtype)};
  tiling.rows = make_side(writer, swaps ? about->b : about->a, swaps ? about->n : about->m, packs_rows);
  tiling.columns = make_side(writer, swaps ? about->a : about->b, swaps ? about->m : about->n, follows_operand);
  complete(writer, &tiling, packs_rows);
  return tiling;
}
