/* Writes a contraction as a GEMM. A task is one point of the batch, a block of columns, a share of the depth and a
 * block of rows, and it runs:
 *
 *   for each block of its depth
 *     pack the columns, unless this thread has them from its last task
 *     for each tile of rows
 *       list the segments of the row operand
 *       call the microkernel on each panel of columns
 *       after the last block of depth, run the epilogue on these rows */
#include <math.h>
#include <stdlib.h>

#include "codegen/vector/winograd.h"

enum {
  WINOGRAD_SAVING = 300000, /* cycles */
  MIN_PAUSED_SEGMENT = 64,  /* the steps of a segment that is worth pausing to prefetch for the stores */
  PACKED_AT_ONCE = 256,     /* columns, where a phase packs them by rows */
};

/* The variables of a task. */
typedef struct gemm_task {
  const tn_gemm *gemm;
  tn_simd at;
  tn_type element; /* that is multiplied; unsigned for integers, which wrap */
  tn_interval rows, columns, blocks;
  tn_formula *segments, *panels, *strip, *sums; /* arrays */
  tn_formula *dense_rows;                       /* a copy of a tile's rows, for an instruction on whole tiles */
  int64_t sums_stride, dense_stride;
  tn_formula *packed, *next_panels; /* all the columns, if they are packed before the task, and the block after this */
  tn_prefetch_queue queue;
  tn_formula *n_blocks;               /* of depth that are in use */
  tn_formula *block, *segment_length; /* of the current depth */
  tn_formula *is_last_block;          /* or NULL, if the task has only one */
  tn_depth_block depth;
} gemm_task;

static tn_formula *side_extent(tn_writer *w, gemm_task *t, const tn_gemm_side *side) {
  return tn_nest_extent(w, &t->at.first, &side->nest, I64);
}

static void fill_panels(tn_writer *w, const gemm_task *t) {
  const tn_gemm_side *columns = &t->gemm->columns;
  /* Columns past the end are multiplied and dropped. Left as they were, they might be slow subnormals. */
  tn_formula *width = F("$ - $", t->columns.end, t->columns.start);
  int64_t size = columns->panel * t->depth.steps;
  if (columns->nest.size % columns->panel != 0 || columns->nest.is_symbolic)
    IF ("$ % $", width, columns->panel) {
      DO("memset($ + $ / $ * $, 0, $)", t->panels, width, columns->panel, size, size * tin_dtype_size(t->gemm->dtype));
    }
  tn_pack(w, &t->at, columns, &t->depth, t->panels, t->columns);
}

/* Points `panels` at the task's block among the packed columns. */
static void find_panels(tn_writer *w, gemm_task *t, tn_formula *batch) {
  const tn_gemm_side *columns = &t->gemm->columns;
  int64_t depth_blocks = tn_count_blocks(t->at.first.kernel, &t->gemm->depth);
  t->panels = tn_constant(w, "panels", tn_pointer_to(t->element),
                          F("$ + (($ * $ + $) * $ + $) * $", t->packed, batch, depth_blocks, t->block,
                            tn_round_up(columns->nest.size, columns->panel), t->columns.start, t->depth.steps));
}

/* What a thread needs next is the next block of depth or, after the last, the first of the next columns. */
static void find_next_panels(tn_writer *w, gemm_task *t) {
  const tn_gemm_side *columns = &t->gemm->columns;
  int64_t slab = tn_round_up(columns->nest.size, columns->panel) * t->depth.steps;
  tn_formula *step = tn_number(w, columns->block * t->depth.steps);
  if (t->is_last_block)
    step = F("$ ? $ - ($ - $) * $ : $", t->is_last_block, step, t->block, t->blocks.start, slab, slab);
  t->next_panels = tn_constant(w, "next_panels", t->panels->type, F("$ + $", t->panels, step));
}

/* Queues the share of the next panels that goes with `count` rows from `first`. All the rows that use these panels in a
 * row take part: with one block of depth those of the next tasks too. */
static void queue_next_panels(tn_writer *w, gemm_task *t, tn_formula *first, int64_t count) {
  const tn_gemm *gemm = t->gemm;
  if (!t->packed) return;
  bool is_deep = tn_count_blocks(t->at.first.kernel, &gemm->depth) > 1;
  tn_formula *rows = side_extent(w, t, &gemm->rows);
  if (is_deep) rows = F("min($, $)", rows, gemm->rows.block);
  tn_formula *parts = F("($ + $) / $", rows, count - 1, count);
  LET(share, I64, "($ / $ / $ + 1) * $", gemm->columns.block * t->depth.steps - 1, parts, gemm->lanes, gemm->lanes);
  tn_formula *part = F("(u64)($ - $) / $", first, is_deep ? t->rows.start : F("0"), count);
  tn_queue_segment(w, &t->queue, F("$ + $ * $", t->next_panels, part, share), share, gemm->dtype);
}

/* The first word of the thread's scratch tells which panels it holds. */
static void pack_columns(tn_writer *w, const gemm_task *t, tn_formula *row_blocks, int64_t depth_blocks) {
  tn_formula *held = F("*(i64 *)$", w->phase->local);
  LET(wanted, I64, "$ / $ * $ + $ + 1", w->phase->task, row_blocks, depth_blocks, t->block);
  IF ("$ != $", held, wanted) {
    DO("$ = $", held, wanted);
    fill_panels(w, t);
  }
}

/* Declares the bounds of the current block of depth, and the strides and length that follow from them. */
static void find_depth_block(tn_writer *w, gemm_task *t) {
  const tn_nest *depth = &t->depth.nest;
  t->depth.box = tn_find_block(w, &t->at, depth, t->block);
  tn_formula *stride = F("1");
  for (int i = depth->count - 1; i >= 0; i--) {
    int axis = depth->loops[i].axis;
    tn_interval *along = &t->depth.box.along[axis];
    t->depth.strides[axis] = stride;
    if (t->at.first.kernel->axes[axis].extent >= 0)
      along->end = tn_constant(w, "end", I64, F("$ < $ ? $ : $", t->block, t->n_blocks, along->end, along->start));
    stride = tn_constant(w, "steps", I32, F("$ * ($ - $)", stride, along->end, along->start));
    if (i == depth->count - t->gemm->n_segment_axes) t->segment_length = stride;
  }
}

/* Lists the segments of a row operand that is read in place, for the tile from row `m`, and moves `segment` past them.
 * A masked row reads zeros, and a segment in which all rows are masked is left out. */
static void list_segments(tn_writer *w, const gemm_task *t, tn_formula *m, tn_formula *segment) {
  const tn_gemm *gemm = t->gemm;
  const tin_kernel *kernel = t->at.first.kernel;
  const tin_expr *load = &kernel->exprs[gemm->rows.operand];
  int n_outer = gemm->depth.count - gemm->n_segment_axes;
  tn_formula *zeros = NULL;
  if (tn_predicate_of(load) >= 0) {
    int64_t reach = llabs(gemm->row_step) * (t->depth.steps / tn_count_segments(gemm)) + 1;
    zeros = F("$ + $", tn_declare_array(w, "zeros", t->element, reach, NULL), gemm->row_step < 0 ? reach - 1 : 0);
    w->block->last->is_static = true;
  }

  tn_simd at = tn_simd_copy(w, &t->at);
  for (int i = n_outer; i < gemm->depth.count; i++)
    tn_move(&at.first, gemm->depth.loops[i].axis, t->depth.box.along[gemm->depth.loops[i].axis].start);
  FOR (row, I32, 0, gemm->tile_rows, 1) {
    tn_simd_locate(w, &at, &gemm->rows.nest, tn_let(w, I64, F("min($ + $, $ - 1)", m, row, t->rows.end)));
    DO("$ = $", segment, t->segments);
    for (int i = 0; i < n_outer; i++) tn_open_loop(w, &at, &gemm->depth.loops[i], &t->depth.box);
    tn_formula *from = F("($ *)$ + $", t->element, w->buffers[load->slot], tn_value_at(w, &at.first, load->src[0]));
    int64_t next_tile =
        gemm->tile_rows * tin_kernel_affine(kernel, load->src[0]).stride[tn_last_axis(&gemm->rows.nest)];
    if (gemm->prefetches_rows)
      tn_queue_segment(w, &t->queue, F("$ + $", from, next_tile), t->segment_length, gemm->dtype);
    DO("$[$] = $ ? $ : $", segment, row, tn_value_at(w, &at.first, tn_predicate_of(load)), from, zeros);
    DO("$[$] = $ + $ * $", segment, gemm->tile_rows, t->panels, tn_depth_position(w, &t->depth, &at, n_outer, F("0")),
       gemm->columns.panel);
    DO("$ += $", segment, gemm->tile_rows + 1);
  }
  if (zeros && !t->dense_rows)
    DO("$ = drop_masked_segments<$, $>($, $, $)", segment, gemm->tile_rows, t->element, t->segments, segment, zeros);
}

/* Runs the epilogue on the `sums` of some `rows`. */
static void store_sums(tn_writer *w, const gemm_task *t, tn_formula *sums, tn_interval rows) {
  const tn_gemm *gemm = t->gemm;
  tn_sums all = {&gemm->rows, &gemm->columns, rows, t->columns, gemm->dtype, sums, t->sums_stride};
  (gemm->storing == TN_STORE_TILES ? tn_store_by_rows : tn_store_transposed)(w, &t->at, &all);
}

/* Starts the queue with what the epilogue will need for some `rows`. */
static void queue_stores(tn_writer *w, gemm_task *t, tn_interval rows) {
  const tn_gemm *gemm = t->gemm;
  tn_empty_queue(w, &t->queue);
  bool has_time = tn_prefetches_each_step(w->cpu) || t->depth.steps >= MIN_PAUSED_SEGMENT * tn_count_segments(gemm);
  if (gemm->storing == TN_STORE_TILES && has_time)
    tn_queue_stores(w, &t->queue, &t->at, (const tn_gemm_side *[]){&gemm->rows, &gemm->columns},
                    (tn_interval[]){rows, t->columns}, gemm->dtype, t->is_last_block);
}

/* Queues the next block of depth or, if there is just one, the next task's columns. */
static void queue_next_columns(tn_writer *w, gemm_task *t) {
  const tn_gemm_side *columns = &t->gemm->columns;
  tn_depth_block depth = t->depth;
  tn_interval range = t->columns;
  if (tn_count_blocks(t->at.first.kernel, &depth.nest) > 1)
    depth.box = tn_find_block(w, &t->at, &depth.nest, F("$ + 1", t->block));
  else
    range = tn_declare_interval(w, "next", range.end, columns->block, side_extent(w, t, columns));
  tn_queue_block(w, &t->queue, &t->at, columns, &depth, range);
}

/* Spreads the queue over the tiles of `rows` rows. */
static void start_prefetching(tn_writer *w, gemm_task *t, int64_t rows) {
  const tn_gemm *gemm = t->gemm;
  int64_t tiles = tn_ceil_div(rows, gemm->tile_rows) * (gemm->columns.block / gemm->columns.panel);
  tn_start_prefetching(w, &t->queue, tiles * t->depth.steps);
}

/* Opens the loop over strips of rows if they are packed, and fills the queue if it serves many tiles. Returns the rows
 * that the tiles are to cover. */
static tn_interval open_rows(tn_writer *w, gemm_task *t) {
  const tn_gemm *gemm = t->gemm;
  int64_t panel = gemm->rows.panel;
  if (!panel && gemm->streams_columns) {
    queue_stores(w, t, t->rows);
    if (tn_prefetches_each_step(w->cpu)) queue_next_columns(w, t);
    start_prefetching(w, t, TN_MIN(gemm->rows.nest.size, gemm->rows.block));
  }
  if (!panel) return t->rows;
  OPEN_FOR(first_in_strip, I64, t->rows.start, t->rows.end, panel);
  tn_interval strip = tn_declare_interval(w, "in_strip", first_in_strip, panel, t->rows.end);
  tn_pack(w, &t->at, &gemm->rows, &t->depth, t->strip, strip);
  queue_stores(w, t, strip);
  tn_interval next = tn_declare_interval(w, "next", strip.end, panel, side_extent(w, t, &gemm->rows));
  tn_queue_block(w, &t->queue, &t->at, &gemm->rows, &t->depth, next);
  queue_next_panels(w, t, strip.start, panel);
  start_prefetching(w, t, panel);
  return strip;
}

/* Multiplies the tile from row `m` of `rows` by all the panels. */
static void multiply_tile(tn_writer *w, gemm_task *t, tn_interval rows, tn_formula *m, tn_formula *tile) {
  const tn_gemm *gemm = t->gemm;
  bool has_own_queue = !gemm->rows.panel && !gemm->streams_columns;
  if (has_own_queue) queue_stores(w, t, (tn_interval){m, F("min($ + $, $)", m, gemm->tile_rows, rows.end)});
  VAR(segment, t->segments->type, "$", t->segments);
  if (gemm->rows.panel) {
    FOR (row, I32, 0, gemm->tile_rows, 1) {
      DO("$[$] = $ + min($ + $, $ - 1) - $", segment, row, t->strip, m, row, rows.end, rows.start);
    }
    DO("$[$] = $", segment, gemm->tile_rows, t->panels);
    DO("$ += $", segment, gemm->tile_rows + 1);
  } else {
    list_segments(w, t, m, segment);
  }
  if (has_own_queue) queue_next_panels(w, t, m, gemm->tile_rows);
  if (has_own_queue) start_prefetching(w, t, gemm->tile_rows); /* it is complete only once the segments are listed */
  tn_type type = {t->element.dtype, gemm->lanes};
  tn_formula *segments = SERIES(t->segments, segment, t->segment_length, gemm->row_step), *steps = NULL;
  if (t->dense_rows)
    steps = tn_let(w, I64,
                   F("gather_rows<$, $>($, $, $)", gemm->tile_rows, type, t->dense_rows, t->dense_stride, segments));
  FOR (n, I64, 0, F("$ - $", t->columns.end, t->columns.start), gemm->columns.panel) {
    tn_formula *offset = F("$ * $", n, t->depth.steps), *sums = F("$ + $", tile, n);
    tn_formula *adds = t->is_last_block ? F("$ > $", t->block, t->blocks.start) : F("0");
    tn_formula *arguments =
        steps ? SERIES(t->dense_rows, t->dense_stride, F("$ + $", t->panels, offset), steps, sums, t->sums_stride, adds)
              : SERIES(t->segments, segment, t->segment_length, gemm->row_step, offset, sums, t->sums_stride, adds);
    tn_call_microkernel(w, gemm->instruction, gemm->tile_rows, gemm->tile_vectors, type, arguments, &t->queue);
  }
}

/* Sums that wait for a later phase are laid out as (split, batch, row, column), padded to whole tiles. */
static tn_partials lay_out_sums(tn_writer *w, const tin_kernel *kernel, gemm_task *t, const tn_nest *batch) {
  const tn_gemm *gemm = t->gemm;
  tn_partials partials = {1, {kernel->contraction.sum}, .n_splits = gemm->n_splits};
  t->sums_stride = tn_round_up(gemm->columns.nest.size, gemm->columns.panel);
  tn_lay_out(kernel, &partials, &gemm->columns.nest, 1);
  tn_lay_out(kernel, &partials, &gemm->rows.nest, t->sums_stride);
  partials.split_stride =
      tn_lay_out(kernel, &partials, batch, tn_round_up(gemm->rows.nest.size, gemm->tile_rows) * t->sums_stride);
  partials.arrays[0] = tn_take_shared(w, t->element, partials.n_splits * partials.split_stride);
  return partials;
}

/* With `keeps_block`, the task has sums for all its rows, and else for one tile. */
static void declare_arrays(tn_writer *w, gemm_task *t, bool keeps_block) {
  const tn_gemm *gemm = t->gemm;
  int64_t size = tin_dtype_size(gemm->dtype), entries = tn_count_segments(gemm) * (gemm->tile_rows + 1);
  t->segments = tn_take_local(w, "segments", tn_pointer_to_const(t->element), entries * 8);
  t->queue = tn_declare_queue(w);
  if (!t->packed) t->panels = tn_take_local(w, "panels", t->element, gemm->columns.block * t->depth.steps * size);
  if (gemm->rows.panel) t->strip = tn_take_local(w, "strip", t->element, gemm->rows.panel * t->depth.steps * size);
  if (tn_takes_whole_tiles(gemm->instruction)) {
    t->dense_stride = tn_spread_stride(t->depth.steps + TN_CACHE_LINE / size);
    t->dense_rows = tn_take_local(w, "dense_rows", t->element, gemm->tile_rows * t->dense_stride * size);
  }
  if (gemm->storing == TN_STORE_LATER) return;
  t->sums_stride = gemm->columns.block + gemm->lanes; /* the spare vector also keeps rows in different cache sets */
  int64_t rows = keeps_block ? gemm->rows.block + gemm->lanes : gemm->tile_rows;
  t->sums = tn_take_local(w, "sums", t->element, rows * t->sums_stride * size);
}

/* The blocks of depth of one split. One that a symbolic depth leaves with none sums an empty block. */
static tn_interval find_depth_range(tn_writer *w, gemm_task *t, tn_formula *split) {
  int64_t n_splits = t->gemm->n_splits;
  t->n_blocks = tn_count_blocks_in_use(w, &t->at, &t->depth.nest);
  tn_formula *share = F("($ + $) / $", t->n_blocks, n_splits - 1, n_splits);
  LET(first_block, I64, "$ * $", split, share);
  LET(end_block, I64, "min($ + $, $)", first_block, share, t->n_blocks);
  if (t->depth.nest.is_symbolic)
    end_block = tn_let(w, I64, F("$ > $ ? $ : $ + 1", end_block, first_block, end_block, first_block));
  return (tn_interval){first_block, end_block};
}

/* A loop that always runs once would only take time to compile. */
static void open_blocks(tn_writer *w, gemm_task *t) {
  bool runs_once =
      !t->depth.nest.is_symbolic && tn_count_blocks(t->at.first.kernel, &t->depth.nest) == t->gemm->n_splits;
  t->block = runs_once ? t->blocks.start : tn_open_for(w, "block", I64, t->blocks.start, t->blocks.end, F("1"));
  t->is_last_block = runs_once ? NULL : F("$ + 1 == $", t->block, t->blocks.end);
}

static gemm_task begin_task(const tn_gemm *gemm) {
  tn_type word = tin_dtype_size(gemm->dtype) == 8 ? U64 : U32;
  return (gemm_task){gemm, .element = tin_dtype_is_float(gemm->dtype) ? tn_type_of(gemm->dtype) : word,
                     .depth = {gemm->dtype, gemm->depth, .steps = tn_block_points(&gemm->depth, gemm->depth.count)}};
}

/* The columns that are packed before the tasks: in the `shared` array, or else in the last buffer. */
static tn_formula *packed_columns(tn_writer *w, const gemm_task *t, tn_formula *shared) {
  return shared ? shared : F("($ *)$", t->element, w->buffers[w->phase->n_given - 1]);
}

/* Writes a phase that packs all the columns. A task is a point of the batch, a block of depth and some panels. */
static void write_packing(tn_writer *w, const tin_kernel *kernel, const tn_gemm *gemm, tn_formula *shared) {
  gemm_task t = begin_task(gemm);
  tn_gemm_side columns = gemm->columns;
  columns.block = columns.transposed.count ? columns.panel : tn_round_up(PACKED_AT_ONCE, columns.panel);
  tn_nest batches = tn_nest_over(kernel, kernel->contraction.batch, -1);
  tn_cut_nest(kernel, &batches, 1);
  int64_t depth_blocks = tn_count_blocks(kernel, &gemm->depth);
  if (batches.size * depth_blocks * columns.nest.size < 4 * columns.block * w->cpu->threads)
    columns.block = columns.panel;
  int64_t column_blocks = tn_ceil_div(columns.nest.size, columns.block);

  t.at = tn_open_phase(w, kernel, batches.size * depth_blocks * column_blocks);
  t.packed = packed_columns(w, &t, shared);
  LET(batch, I64, "(u64)$ / $", w->phase->task, depth_blocks * column_blocks);
  t.block = tn_constant(w, "block", I64, F("(u64)$ / $ % $", w->phase->task, column_blocks, depth_blocks));
  t.columns = tn_find_range(w, &t.at, &columns, "column", F("1"));
  tn_open_block(w, &t.at, &batches, batch);
  find_depth_block(w, &t);
  find_panels(w, &t, batch);
  fill_panels(w, &t);
}

static void write_gemm(tn_writer *w, const tin_kernel *kernel, const tn_gemm *gemm) {
  static const char *const stores[] = {"stores by tiles", "transposed stores", "stores in a later phase"};
  static const char *const times[] = {"", "shared panels, ", "columns packed ahead, "};
  gemm_task t = begin_task(gemm);
  tn_nest batches = tn_nest_over(kernel, kernel->contraction.batch, -1);
  tn_cut_nest(kernel, &batches, 1);
  int64_t depth_blocks = tn_count_blocks(kernel, &gemm->depth);
  bool keeps_block = depth_blocks > 1 || gemm->storing == TN_STORE_TRANSPOSED,
       stores_later = gemm->storing == TN_STORE_LATER;
  tn_partials partials = stores_later ? lay_out_sums(w, kernel, &t, &batches) : (tn_partials){0};
  tn_formula *shared = NULL;
  if (gemm->packing_time == TN_PACK_FIRST)
    write_packing(w, kernel, gemm, shared = tn_take_shared(w, t.element, tn_packed_elements(kernel, gemm)));

  t.at = tn_begin_phase(w, kernel);
  tn_formula *row_blocks = tn_count_ranges(w, &t.at, &gemm->rows);
  tn_formula *per_batch = F("$ * $ * $", row_blocks, gemm->n_splits, tn_count_ranges(w, &t.at, &gemm->columns));
  tn_open_tasks(w, INT64_MAX, F("$ * $", tn_count_blocks_in_use(w, &t.at, &batches), per_batch));
  NOTE("GEMM by %s on tiles of %d x %d, rows %s, %s%s%s%s", gemm->instruction->helper, gemm->tile_rows,
       (int)gemm->columns.panel, gemm->rows.panel ? "packed" : "in place", gemm->streams_columns ? "streaming, " : "",
       times[gemm->packing_time], gemm->n_splits > 1 ? "split-K, " : "", stores[gemm->storing]);
  if (gemm->packing_time != TN_PACK_IN_TASK) t.packed = packed_columns(w, &t, shared);
  declare_arrays(w, &t, keeps_block);
  LET(batch, I64, "(u64)$ / $", w->phase->task, per_batch);
  LET(split, I64, "(u64)$ / $ % $", w->phase->task, row_blocks, gemm->n_splits);
  t.rows = tn_find_range(w, &t.at, &gemm->rows, "row", F("1"));
  t.columns = tn_find_range(w, &t.at, &gemm->columns, "column", F("$ * $", row_blocks, gemm->n_splits));
  tn_open_block(w, &t.at, &batches, batch);
  t.blocks = find_depth_range(w, &t, split);
  if (t.dense_rows) DO("configure_tiles()");
  SCOPE {
    open_blocks(w, &t);
    find_depth_block(w, &t);
    if (t.packed) {
      find_panels(w, &t, batch);
      find_next_panels(w, &t);
    } else {
      pack_columns(w, &t, row_blocks, depth_blocks);
    }
    tn_interval rows = open_rows(w, &t);
    OPEN_FOR(m, I64, rows.start, rows.end, gemm->tile_rows);
    tn_formula *sums = stores_later
                           ? F("$ + $ * $ + $ * $ + $ * $ + $", partials.arrays[0], split, partials.split_stride, batch,
                               partials.split_stride / batches.size, m, t.sums_stride, t.columns.start)
                       : keeps_block ? F("$ + ($ - $) * $", t.sums, m, t.rows.start, t.sums_stride)
                                     : t.sums;
    LET(tile, tn_pointer_to(t.element), "$", sums);
    multiply_tile(w, &t, rows, m, tile);
    if (gemm->storing == TN_STORE_TILES) {
      if (t.is_last_block)
        IF ("!$", t.is_last_block) ADD(TN_CONTINUE);
      store_sums(w, &t, tile, tn_declare_interval(w, "row", m, gemm->tile_rows, t.rows.end));
    }
  }
  if (t.dense_rows) DO("release_tiles()");
  if (gemm->storing == TN_STORE_TRANSPOSED) store_sums(w, &t, t.sums, t.rows);
  if (stores_later) tn_write_finish(w, kernel, &partials);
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

enum { PLAIN_SUMS, WINOGRAD, GEMM };

/* Gives one of those, and sets the plan that goes with it. */
static int choose_way(tn_writer *w, const tin_kernel *kernel, tn_winograd *winograd, tn_gemm *gemm) {
  *winograd = tn_plan_winograd(w, kernel);
  tn_gemm *gemms = NEW(tn_gemm, TN_GEMM_CHOICES);
  /* Plain sums suit products too small or thin to fill a tile. Winograd's method rounds more than the others do, so it
   * has to save a good deal. */
  double costs[GEMM + TN_GEMM_CHOICES] = {tn_reduce_cost(w, kernel), 1.25 * winograd->cost + WINOGRAD_SAVING};
  for (int i = 0; i < TN_GEMM_CHOICES; i++) costs[GEMM + i] = (gemms[i] = tn_plan_gemm(w, kernel, i, NULL)).cost;
  int way = pick(costs, TN_COUNT(costs), w->cpu->rank);
  *gemm = way >= GEMM ? gemms[way - GEMM] : (tn_gemm){.cost = INFINITY};
  return TN_MIN(way, GEMM);
}

tn_gemm tn_choose_gemm(tn_writer *w, const tin_kernel *kernel) {
  tn_winograd winograd;
  tn_gemm gemm;
  choose_way(w, kernel, &winograd, &gemm);
  return gemm;
}

void tn_write_contraction(tn_writer *w, const tin_kernel *kernel) {
  tn_winograd winograd;
  tn_gemm gemm;
  if (kernel->constant_operands) gemm = tn_plan_prepacked(w, kernel);
  int way = kernel->constant_operands ? GEMM : choose_way(w, kernel, &winograd, &gemm);
  if (way == PLAIN_SUMS) tn_write_reduce(w, kernel);
  if (way == WINOGRAD) tn_write_winograd(w, kernel, &winograd);
  if (way != GEMM) return;
  if (gemm.kernel != kernel) tn_name_pair_buffers(w, kernel);
  if (kernel->only_packs)
    write_packing(w, gemm.kernel, &gemm, NULL);
  else
    write_gemm(w, gemm.kernel, &gemm);
}
