/* Chooses a contraction's tiling: which operand gives the columns, the order of the axes, the shape of the tile and
 * the blocks. Each of the few candidates is priced in cycles. */
#include <math.h>
#include <stdlib.h>

#include "codegen/vector/gemm.h"

enum {
  WHOLE_DEPTH = 1280, /* the longest sum that is one block */
  DEPTH_BLOCK = 512,
  MIN_SPLIT_DEPTH = 256,
  FEW_ROWS = 192,
  MANY_ROWS = 4096,
  WIDE_COLUMNS = 1024,
  STREAMED_DEPTH = 64,
  MOST_ZEROS = 1 << 22,
  FEWEST_TYPICAL = 64, /* points of a symbolic side */
  MOST_TYPICAL = 512,
  PHASE_COST = 3000,
  TILE_COST = 30, /* of starting a tile and of its loop's end */
};

static const double MISS_COST = 0.6; /* of an element that is read from memory without having been prefetched */

/* Chooses how a side is packed, and returns the cost of packing all of it once. */
static double packing_cost(tn_writer *w, const tin_kernel *kernel, const tn_gemm *gemm, tn_gemm_side *side) {
  int64_t points = side->nest.size * tn_count_points(kernel, kernel->contraction.batch | tn_inner_axes(kernel));
  return (double)points * tn_plan_packing(w, kernel, side, &gemm->depth, gemm->dtype);
}

/* Blocks follow the column operand's layout, so that packing reads whole stretches of it. */
static void cut_depth(tn_writer *w, const tin_kernel *kernel, tn_gemm *gemm, int64_t limit) {
  tin_affine address = tn_main_address(w, kernel, gemm->columns.operand);
  gemm->depth = tn_nest_over(kernel, tn_inner_axes(kernel), -1);
  tn_sort_by_stride(&gemm->depth, &address);
  tn_cut_nest(kernel, &gemm->depth, limit);
  for (int i = 0; i < gemm->depth.count; i++) {
    tn_loop *loop = &gemm->depth.loops[i];
    int64_t size = kernel->axes[loop->axis].size;
    if (loop->block < size && loop->block >= 2 * (int64_t)gemm->lanes)
      loop->block = tn_even_block(size, loop->block + gemm->lanes - 1, gemm->lanes);
  }
}

/* Orders the depth so that it ends in the longest segment along which the row operand steps evenly and its predicate
 * stays the same. False if the operand cannot be read in place. */
static bool find_segment(const tin_kernel *kernel, tn_gemm *gemm) {
  const tin_expr *load = &kernel->exprs[gemm->rows.operand];
  if (load->op != TIN_OP_LOAD || load->dtype != gemm->dtype) return false;
  tin_affine address = tin_kernel_affine(kernel, load->src[0]);
  if (tn_predicate_of(load) >= 0) address.irregular |= kernel->exprs[tn_predicate_of(load)].axes;
  tn_nest *depth = &gemm->depth;
  tn_sort_by_stride(depth, &address);
  if (address.irregular >> tn_last_axis(depth) & 1) return false;
  gemm->row_step = address.stride[tn_last_axis(depth)];
  /* A masked segment needs as long a stretch of zeros to read. */
  if (tn_predicate_of(load) >= 0 && llabs(gemm->row_step) * tn_block_points(depth, depth->count) > MOST_ZEROS)
    return false;
  int first = depth->count - 1;
  for (; first > 0 && tn_is_whole(kernel, &depth->loops[first]); first--) {
    int outer = depth->loops[first - 1].axis, inner = depth->loops[first].axis;
    if ((address.irregular >> outer & 1) || address.stride[outer] != address.stride[inner] * kernel->axes[inner].size)
      break;
  }
  gemm->n_segment_axes = depth->count - first;
  return true;
}

/* The cycles of one step for all rows and columns. A small tile waits on its loads and its sums. */
static double sweep_cost(const tn_gemm *gemm) {
  const tn_matrix_instruction *instruction = gemm->instruction;
  int rows = gemm->tile_rows, vectors = gemm->tile_vectors;
  double issuing = instruction->cycles * rows * vectors;
  double step = TN_MAX(TN_MAX(issuing, 8), 1.3 * (rows + vectors)) + 0.1 * (rows + vectors);
  /* Whole tiles wait for the cache about as long as they multiply. */
  if (tn_takes_whole_tiles(instruction)) step = 2 * issuing / instruction->m / (instruction->k / 2.0);
  return step * (double)(tn_ceil_div(gemm->rows.nest.size, rows) *
                         tn_ceil_div(gemm->columns.nest.size, (int64_t)vectors * gemm->lanes));
}

static int most_tile_vectors(const tn_cpu *cpu) { return cpu->vector_registers / 8 + 1; }

void tn_request_microkernels(tn_writer *w) {
  for (int vectors = 1; vectors <= most_tile_vectors(w->cpu); vectors++)
    for (int rows = 1; rows <= tn_most_tile_rows(w->cpu, vectors); rows++)
      tn_request(w, tn_format(w, "microkernel_%d_%d_fma_%d_f32x%d", rows, vectors, tn_prefetches_each_step(w->cpu),
                              w->cpu->vector_bytes / 4));
  for (int rows = 1; rows <= tn_most_tile_rows(w->cpu, 1); rows++)
    tn_request(w, tn_format(w, "drop_masked_segments_%d_f32", rows));
}

/* Panels that are packed ahead have the width that suits many rows, so that plans for all sizes share them. */
static void choose_tile(const tn_cpu *cpu, tn_gemm *gemm) {
  int64_t rows = gemm->rows.nest.size;
  if (gemm->packing_time == TN_PACK_AHEAD) gemm->rows.nest.size = MANY_ROWS;
  tn_gemm best = *gemm;
  bool is_whole = tn_takes_whole_tiles(gemm->instruction);
  int m = gemm->instruction->m;
  for (int vectors = 1; vectors <= (is_whole ? 2 : most_tile_vectors(cpu)); vectors++) {
    int most = is_whole ? 2 * m : tn_most_tile_rows(cpu, vectors);
    gemm->tile_vectors = vectors;
    gemm->tile_rows = gemm->rows.nest.size < 8 * most ? (int)tn_even_block(gemm->rows.nest.size, most, m) : most;
    bool is_better =
        is_whole ? gemm->columns.nest.size > gemm->lanes : vectors > 1 && sweep_cost(gemm) < sweep_cost(&best);
    if (vectors == 1 || is_better) best = *gemm;
  }
  *gemm = best;
  gemm->rows.nest.size = rows;
  if (rows < 8 * (int64_t)gemm->tile_rows) gemm->tile_rows = (int)tn_even_block(rows, gemm->tile_rows, m);
  gemm->columns.panel = (int64_t)gemm->tile_vectors * gemm->lanes;
}

/* The fewest rows that are whole tiles and whole vectors. */
static int64_t strip_rows(const tn_gemm *gemm) {
  int64_t rows = gemm->tile_rows;
  while (rows % gemm->lanes != 0) rows += gemm->tile_rows;
  return rows;
}

static int64_t count_blocks(const tn_gemm_side *side) { return tn_ceil_div(side->nest.size, side->block); }

/* Cuts a side into about `count` blocks, each a multiple of `unit`. */
static void cut_side(tn_gemm_side *side, int64_t count, int64_t unit) {
  side->block = tn_round_up(tn_ceil_div(side->nest.size, TN_MAX(count, 1)), unit);
}

/* A later phase finds its sums by constant strides, which would need room for the upper bounds of symbolic sizes. */
static bool can_store_later(const tin_kernel *kernel) {
  return !tn_nest_over(kernel, tn_kept_axes(kernel), -1).is_symbolic;
}

static void choose_blocks(const tn_cpu *cpu, const tin_kernel *kernel, tn_gemm *gemm, double work) {
  tn_gemm_side *rows = &gemm->rows, *columns = &gemm->columns;
  int64_t m = rows->nest.size, n = columns->nest.size, k = gemm->depth.size;
  int64_t batch = tn_count_points(kernel, kernel->contraction.batch);
  int64_t budget = cpu->cache_bytes / 2 / tin_dtype_size(gemm->dtype), unit = TN_MAX(rows->panel, gemm->tile_rows);
  int64_t depth = tn_block_points(&gemm->depth, gemm->depth.count), k_blocks = tn_count_blocks(kernel, &gemm->depth);
  int64_t threads = (int64_t)TN_MAX(TN_MIN(work / (2 * TN_TASK_COST), cpu->threads), 1);
  gemm->n_splits = 1;

  /* Few rows make little use of a packed block, so it is kept small. That also leaves room to prefetch the next one. */
  if (gemm->streams_columns) {
    columns->block = tn_even_block(n, TN_MIN(budget / 4 / depth, TN_MIN(512, n / threads)), columns->panel);
    cut_side(rows, 1, unit);
    return;
  }

  /* Threads that share out the columns each pack their own. Those that share out the rows all pack the same. */
  int64_t room = m <= FEW_ROWS && k_blocks == 1 && !rows->panel ? budget / 4 : budget;
  int64_t column_blocks = tn_ceil_div(n, tn_even_block(n, TN_MIN(room / depth, 1024), columns->panel));
  if (m < 2 * n && batch < 4 * threads) column_blocks = tn_round_up(column_blocks, threads);
  cut_side(columns, column_blocks, columns->panel);
  int64_t tasks = batch * count_blocks(columns);
  if (k_blocks == 1) {
    cut_side(rows, tn_ceil_div((int64_t)TN_MIN(work / TN_TASK_COST, 32.0 * (double)threads), tasks), unit);
    return;
  }

  /* With several depth blocks a task keeps its sums in cache and packs each block anew, so it wants many rows. */
  rows->block = tn_even_block(m, 2 * budget / columns->block, unit);
  tasks *= count_blocks(rows);
  if (threads > 1 && tasks < 4 * threads && k > 4 * TN_MAX(m, n) && can_store_later(kernel)) {
    int64_t wanted = TN_MAX(TN_MIN(tn_ceil_div(8 * threads, tasks), TN_MIN(k_blocks, k / MIN_SPLIT_DEPTH)), 1);
    gemm->n_splits = tn_ceil_div(k_blocks, tn_ceil_div(k_blocks, wanted));
  } else if (tasks < 4 * threads && tasks % threads != 0) {
    cut_side(rows, count_blocks(rows) * tn_ceil_div(threads, batch * count_blocks(columns)), unit);
  }
}

/* Packed columns cost a task nothing to get ready, so blocks only have to fit the cache and keep the threads busy. With
 * few rows a block is small, since the next is on its way from memory meanwhile. */
static void choose_blocks_of_packed(const tn_cpu *cpu, const tin_kernel *kernel, tn_gemm *gemm, double work) {
  tn_gemm_side *rows = &gemm->rows, *columns = &gemm->columns;
  int64_t m = rows->nest.size, n = columns->nest.size, depth = tn_block_points(&gemm->depth, gemm->depth.count);
  int64_t budget = cpu->cache_bytes / 2 / tin_dtype_size(gemm->dtype), unit = TN_MAX(rows->panel, gemm->tile_rows);
  int64_t room = rows->panel ? budget : m * depth <= budget ? budget / 4 : budget / 2;
  int64_t others = tn_count_points(kernel, kernel->contraction.batch) * gemm->n_splits;
  int64_t wanted = (int64_t)TN_MAX(TN_MIN(work / TN_TASK_COST, 16.0 * cpu->threads), 1);
  columns->block = tn_even_block(n, TN_MIN(room / depth, 1024), columns->panel);
  if (!rows->panel && m <= FEW_ROWS)
    cut_side(columns, TN_MAX(count_blocks(columns), TN_MIN(wanted, 2 * (int64_t)cpu->threads) / others),
             columns->panel);
  cut_side(rows, tn_ceil_div(wanted, others * count_blocks(columns)), unit);
  if (tn_count_blocks(kernel, &gemm->depth) > 1) /* the sums wait in cache */
    rows->block = tn_even_block(m, TN_MIN(rows->block, budget / columns->block), unit);
}

/* The cycles that the stores wait for what they load, where no microkernel has prefetched it. */
static double waiting_cost(const tn_cpu *cpu, const tin_kernel *kernel, const bool *reached) {
  double cost = 0;
  for (int i = 0; i < kernel->n_exprs; i++)
    if (reached[i] && kernel->exprs[i].op == TIN_OP_LOAD && tn_is_large(cpu, &kernel->buffers[kernel->exprs[i].slot]))
      cost += MISS_COST * (double)tn_count_points(kernel, kernel->exprs[i].axes);
  return cost;
}

/* Chooses how sums are stored if they are not split. */
static void plan_stores(tn_writer *w, const tin_kernel *kernel, tn_gemm *gemm, tn_gemm_prices *prices) {
  const bool *reached = tn_reach_epilogue(w, kernel);
  tn_nest all = tn_nest_over(kernel, tn_kept_axes(kernel), -1);
  double points = (double)all.size;
  double costs[] = {
      [TN_STORE_TILES] = tn_price_stores(w, kernel, &gemm->columns.nest),
      [TN_STORE_TRANSPOSED] = tn_price_stores(w, kernel, &gemm->rows.nest) + 6 * points / gemm->lanes +
                              waiting_cost(w->cpu, kernel, reached),
      [TN_STORE_LATER] = tn_price_stores(w, kernel, &all) + 0.9 * points + PHASE_COST,
  };
  if (!can_store_later(kernel)) costs[TN_STORE_LATER] = INFINITY;
  gemm->storing = TN_STORE_LATER;
  for (tn_storing way = TN_STORE_TILES; way < TN_STORE_LATER; way++)
    if (costs[way] < costs[gemm->storing]) gemm->storing = way;
  if (gemm->storing == TN_STORE_TRANSPOSED && gemm->n_splits == 1) {
    /* The sums of all a task's rows wait in cache, and its vectors start at whole multiples. */
    int64_t most = w->cpu->cache_bytes / 4 / tin_dtype_size(gemm->dtype) / gemm->columns.block;
    if (tn_count_blocks(kernel, &gemm->depth) == 1) gemm->rows.block = TN_MIN(gemm->rows.block, TN_MAX(most, 1));
    gemm->rows.block = tn_round_up(gemm->rows.block, strip_rows(gemm));
  }
  prices->stores = costs[gemm->storing];
  prices->later_stores = costs[TN_STORE_LATER];
}

/* The points of a side's operand, and the elements behind them: fewer, if it is read through windows. */
static int64_t count_points(const tin_kernel *kernel, const tn_gemm_side *side) {
  return tn_count_points(kernel, kernel->exprs[side->operand].axes);
}

static int64_t count_elements(const tin_kernel *kernel, const tn_gemm_side *side) {
  const tin_expr *operand = &kernel->exprs[side->operand];
  return TN_MIN(count_points(kernel, side),
                operand->op == TIN_OP_LOAD ? kernel->buffers[operand->slot].size : INT64_MAX);
}

/* Whether a side's operand is too large for a core's own cache. More cores do not help much, as most of it then lies in
 * the others'. */
static bool is_far(const tn_cpu *cpu, const tin_kernel *kernel, const tn_gemm_side *side) {
  int64_t bytes = count_elements(kernel, side) * tin_dtype_size(kernel->exprs[side->operand].dtype);
  return bytes > TN_MIN(cpu->threads, 2) * cpu->cache_bytes;
}

/* Prices reading the row operand in place. */
static void price_in_place(const tn_writer *w, const tin_kernel *kernel, const tn_gemm *gemm, tn_gemm_prices *prices) {
  int64_t segments = tn_count_segments(gemm) * tn_count_blocks(kernel, &gemm->depth);
  double rows = (double)tn_count_points(kernel, kernel->contraction.batch | gemm->rows.nest.axes);
  double panels = (double)tn_ceil_div(gemm->columns.nest.size, gemm->columns.panel);
  double each = kernel->exprs[gemm->rows.operand].src[1] >= 0 ? 4 : 1;
  prices->rows = rows * (double)segments * each;
  prices->sweep += rows * (double)segments * panels;
  /* Long steps defeat the prefetchers, which an operand in far memory misses most. They crowd into few sets of the
   * cache, as do any that span it. */
  int64_t step = llabs(gemm->row_step) * tin_dtype_size(gemm->dtype);
  if (step > (is_far(w->cpu, kernel, &gemm->rows) ? 128 : 1024) ||
      step * tn_block_points(&gemm->depth, gemm->depth.count) >= w->cpu->cache_bytes)
    prices->sweep += rows * (double)gemm->depth.size * panels / 2;
}

static bool can_stream(tn_writer *w, const tin_kernel *kernel, const tn_gemm_side *side) {
  return is_far(w->cpu, kernel, side) && count_points(kernel, side) < 2 * count_elements(kernel, side) &&
         tn_main_address(w, kernel, side->operand).stride[tn_last_axis(&side->nest)] == 1;
}

/* Whether the row operand comes from memory in segments that no prefetcher follows and few other rows share, as the
 * input of a strided convolution does. */
static bool has_scattered_segments(const tn_writer *w, const tin_kernel *kernel, const tn_gemm *gemm) {
  return gemm->row_step == 1 && gemm->n_segment_axes < gemm->depth.count && is_far(w->cpu, kernel, &gemm->rows) &&
         count_points(kernel, &gemm->rows) < 3 * count_elements(kernel, &gemm->rows);
}

static bool sums_alike(const tn_gemm *a, const tn_gemm *b) {
  for (int i = 0; i < a->depth.count; i++)
    if (a->depth.loops[i].axis != b->depth.loops[i].axis) return false;
  return a->instruction == b->instruction;
}

/* Completes a tiling whose sides are set, and prices it. */
static void complete(tn_writer *w, const tin_kernel *kernel, tn_gemm *gemm, bool packs_rows, const tn_gemm *plain) {
  int64_t depth = tn_count_points(kernel, tn_inner_axes(kernel));
  double batch = (double)tn_count_points(kernel, kernel->contraction.batch);
  const tin_expr *b = &kernel->exprs[gemm->columns.operand];
  choose_tile(w->cpu, gemm);
  int64_t longest = TN_MIN(WHOLE_DEPTH, w->cpu->cache_bytes / 2 / tin_dtype_size(gemm->dtype) / gemm->columns.panel);
  int64_t depth_block = depth <= longest && !packs_rows ? depth : DEPTH_BLOCK;
  bool is_wide = gemm->columns.nest.size >= TN_MAX(WIDE_COLUMNS, depth / 8);
  gemm->streams_columns = !plain && !packs_rows && gemm->rows.nest.size <= FEW_ROWS &&
                          (is_wide || depth_block == depth) && can_stream(w, kernel, &gemm->columns);
  cut_depth(w, kernel, gemm,
            gemm->streams_columns && depth > 4 * (int64_t)STREAMED_DEPTH && is_wide ? STREAMED_DEPTH : depth_block);
  if (plain) gemm->depth = plain->depth;
  gemm->cost = INFINITY;
  if (packs_rows) {
    gemm->rows.panel = strip_rows(gemm);
    gemm->n_segment_axes = gemm->depth.count;
    gemm->row_step = gemm->rows.panel;
  } else if (!find_segment(kernel, gemm) || (tn_takes_whole_tiles(gemm->instruction) && gemm->row_step != 1)) {
    return;
  }
  if (plain && !sums_alike(gemm, plain)) return;
  int64_t depth_blocks = tn_count_blocks(kernel, &gemm->depth);
  double work = batch * sweep_cost(gemm) * (double)(depth + depth_blocks * TILE_COST / 8);
  double column_packing = packing_cost(w, kernel, gemm, &gemm->columns);
  /* Packing waits for memory with nothing else to do, unless it streams whole rows, which are prefetched. */
  if (b->op == TIN_OP_LOAD && !gemm->streams_columns && is_far(w->cpu, kernel, &gemm->columns))
    column_packing += MISS_COST * (double)count_elements(kernel, &gemm->columns);
  if (plain) {
    column_packing = 0;
    gemm->n_splits = plain->n_splits;
    choose_blocks_of_packed(w->cpu, kernel, gemm, work);
  } else {
    choose_blocks(w->cpu, kernel, gemm, work + column_packing);
  }

  tn_gemm_prices prices = {work, .columns = column_packing};
  plan_stores(w, kernel, gemm, &prices);
  if (packs_rows)
    prices.rows = 2 * packing_cost(w, kernel, gemm, &gemm->rows);
  else
    price_in_place(w, kernel, gemm, &prices);
  if (tn_takes_whole_tiles(gemm->instruction)) /* the rows are gathered for each block of columns */
    prices.rows += batch * (double)(gemm->rows.nest.size * depth) * (packs_rows ? 8 : 3) / gemm->lanes;
  bool has_strips = packs_rows || gemm->storing == TN_STORE_TRANSPOSED;
  gemm->cost = tn_balance(w->cpu, kernel, gemm, &prices, has_strips ? strip_rows(gemm) : gemm->tile_rows);
  if (gemm->storing == TN_STORE_TRANSPOSED) gemm->streams_columns = false;
  gemm->prefetches_rows = !packs_rows && !gemm->streams_columns && has_scattered_segments(w, kernel, gemm);
}

static tn_gemm_side make_side(tn_writer *w, const tin_kernel *kernel, int operand, uint32_t axes,
                              bool follows_operand) {
  tn_gemm_side side = {operand, tn_nest_over(kernel, axes, -1)};
  tin_affine address = tn_main_address(w, kernel, operand);
  if (follows_operand) tn_sort_by_stride(&side.nest, &address);
  return side;
}

static tn_gemm plan_choice(tn_writer *w, const tin_kernel *kernel, tin_dtype operands, int choice,
                           const tn_gemm *plain) {
  const tin_contraction *about = &kernel->contraction;
  tin_dtype dtype = kernel->exprs[about->sum].dtype;
  if (tin_dtype_size(dtype) < 4 || tn_count_points(kernel, UINT32_MAX) == 0) return (tn_gemm){.cost = INFINITY};
  bool packs_rows = choice & 1, follows_operand = choice & 2, swaps = choice & 4;
  tn_gemm gemm = {.dtype = dtype, .lanes = w->cpu->vector_bytes / tin_dtype_size(dtype)};
  gemm.rows = make_side(w, kernel, swaps ? about->b : about->a, swaps ? about->n : about->m, packs_rows);
  gemm.columns = make_side(w, kernel, swaps ? about->a : about->b, swaps ? about->m : about->n, follows_operand);
  int64_t depth = tn_count_points(kernel, tn_inner_axes(kernel)) * (operands == TIN_BFLOAT16 ? 2 : 1);
  gemm.instruction = tn_choose_instruction(w->cpu, operands, gemm.rows.nest.size, depth);
  if (operands == TIN_BFLOAT16 && gemm.instruction->k == 1) return (tn_gemm){.cost = INFINITY};
  gemm.packing_time = plain ? TN_PACK_AHEAD : TN_PACK_IN_TASK;
  complete(w, kernel, &gemm, packs_rows, plain);
  return gemm;
}

/* Shrinks the symbolic ones among `axes` until their points are a likely number, which is seldom one of whole tiles. */
static void make_typical(tin_kernel *kernel, uint32_t axes, int64_t fewest, int64_t most) {
  int64_t typical = TN_MIN(TN_MAX(tn_count_points(kernel, axes) / 8, fewest), most);
  tin_axis *shrunk = NULL;
  while (tn_count_points(kernel, axes) > typical) {
    tin_axis *largest = NULL;
    for (tin_axis *axis = kernel->axes; axis < kernel->axes + kernel->n_kept; axis++)
      if (axes >> (axis - kernel->axes) & 1 && axis->extent >= 0 && axis->size > (largest ? largest->size : 3))
        largest = axis;
    if (!largest) break;
    (shrunk = largest)->size /= 2;
  }
  if (shrunk) shrunk->size -= shrunk->size * 3 / 16;
}

/* A launch counts its own blocks of rows and columns, so those are cut for a typical size, not for an upper bound. */
tn_gemm tn_plan_gemm(tn_writer *w, const tin_kernel *kernel, int choice, const tn_gemm *plain) {
  tin_dtype operands = kernel->exprs[kernel->contraction.a].dtype;
  if (operands != kernel->exprs[kernel->contraction.b].dtype) operands = TIN_AUTO;
  if (operands == TIN_BFLOAT16) {
    bool can_pair = tn_choose_instruction(w->cpu, operands, INT32_MAX, INT32_MAX)->k > 1;
    const tin_kernel *paired = can_pair ? tn_pair_operands(w, kernel) : NULL;
    kernel = paired ? paired : kernel;
    operands = paired ? operands : TIN_AUTO;
  }
  tin_kernel *typical = NEW(tin_kernel, 1);
  *typical = *kernel;
  make_typical(typical, kernel->contraction.m, FEWEST_TYPICAL, MOST_TYPICAL);
  make_typical(typical, kernel->contraction.n, FEWEST_TYPICAL, MOST_TYPICAL);
  make_typical(typical, kernel->contraction.batch, 1, 1);
  tn_gemm gemm = plan_choice(w, typical, operands, choice, plain);
  gemm.kernel = kernel;
  int64_t points = tn_count_points(kernel, tn_kept_axes(kernel)),
          planned = tn_count_points(typical, tn_kept_axes(kernel));
  if (points == planned) return gemm;
  gemm.rows.nest.size = tn_count_points(kernel, gemm.rows.nest.axes);
  gemm.columns.nest.size = tn_count_points(kernel, gemm.columns.nest.axes);
  gemm.cost *= (double)points / (double)planned;
  return gemm;
}
