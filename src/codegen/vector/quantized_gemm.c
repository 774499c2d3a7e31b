/* Writes a quantized contraction. A first phase packs the rows, unless each tile of them is used just once. Then a task
 * is one point of the batch, a block of columns and a block of rows, and it runs:
 *
 *   unpack the columns into panels, unless this thread has them from its last task or the rows are few
 *   for each tile of rows
 *     multiply it by each panel, or by each vector of columns as that is unpacked
 *     run the epilogue on these rows */
#include <math.h>

#include "codegen/vector/quantized.h"

enum {
  FEW_GROUPS = 8, /* too few to spread prefetches over */
  FLOAT_BLOCK = 1024,
};

/* The variables of a task. */
typedef struct quantized_task {
  const tn_quantized_gemm *gemm;
  tn_simd at;
  tn_type type; /* of a vector of words */
  tn_interval rows, columns;
  int64_t group_words, row_words; /* of a packed row, with their terms */
  tn_formula *tile;               /* the first of the current packed rows */
  tn_formula *panels;
  tn_formula *panel, *terms;     /* of the vector of columns that is being unpacked, in the first group */
  tn_formula *ahead, *ahead_end; /* the bytes of the next task's columns that are still to be prefetched, or NULL */

  tn_formula *totals[TN_FEW_ROWS], *sums[TN_FEW_ROWS][TN_WORD_CODES], *column_sum, *group;
} quantized_task;

/* Columns. */

static tn_formula *zeros(tn_writer *w, tn_type type) { return F("splat<$>(0)", type); }

static void add_products(tn_writer *w, const quantized_task *t, tn_formula *sum, tn_formula *row, tn_formula *word) {
  DO("$ = $<$>($, splat<$>($), $)", sum, t->gemm->word_instruction->helper, t->type, sum, t->type, row, word);
}

static void note_group(tn_writer *w, void *context, tn_formula *group) {
  (void)w;
  ((quantized_task *)context)->group = group;
}

static void start_column_sum(tn_writer *w, void *context, tn_formula *group) {
  quantized_task *t = context;
  t->group = group;
  if (t->gemm->flags & TN_HAS_ROW_ZERO) t->column_sum = tn_mutable(w, "column_sum", t->type, zeros(w, t->type));
}

static tn_formula *read_word(tn_writer *w, const quantized_task *t, tn_column_reader *reader) {
  tn_formula *word = tn_read_word(w, reader);
  if (t->column_sum) add_products(w, t, t->column_sum, F("0x01010101"), word);
  return word;
}

static tn_formula *column_scale(tn_writer *w, const quantized_task *t, tn_column_reader *reader, int expr) {
  tn_type type = {TIN_FLOAT32, t->type.lanes};
  tn_formula *scale = expr < 0 ? F("splat<$>(1)", type) : tn_read_term(w, reader, expr, TIN_FLOAT32);
  tn_iteration at = tn_iteration_copy(w, &t->at.first);
  return F("$ ? ($)$ : $", tn_value_at(w, &at, t->gemm->columns.factor.predicate), t->type, scale, zeros(w, t->type));
}

static void write_column_terms(tn_writer *w, const quantized_task *t, tn_column_reader *reader, tn_formula *terms) {
  const tn_coded_side *columns = &t->gemm->columns;
  int flags = t->gemm->flags;
  if (flags & TN_HAS_COLUMN_ZERO)
    DO("$[0] = ($)$ + (u32)$", terms, t->type, tn_read_term(w, reader, columns->factor.zero, TIN_INT32), columns->bias);
  if (flags & TN_HAS_ROW_ZERO) DO("$[1] = $", terms, t->column_sum);
  if (flags & TN_HAS_SCALES) DO("$[2] = $", terms, column_scale(w, t, reader, columns->factor.scale));
  if (flags & TN_HAS_OFFSET) DO("$[3] = $", terms, column_scale(w, t, reader, columns->factor.offset));
}

/* A panel is laid out as (group, step, vector), and a group's terms as (vector, term). */
static tn_formula *panel_word(tn_writer *w, const quantized_task *t, tn_formula *step) {
  return F("$[($ * $ + $) * $]", t->panel, t->group, t->group_words, step, t->gemm->tile_vectors);
}

static void store_word(tn_writer *w, void *context, tn_column_reader *reader, tn_formula *step, int count) {
  (void)count;
  DO("$ = $", panel_word(w, context, step), read_word(w, context, reader));
}

static void store_terms(tn_writer *w, void *context, tn_column_reader *reader, tn_formula *group) {
  const quantized_task *t = context;
  write_column_terms(w, t, reader,
                     F("$ + ($ * $ + $) * $", t->terms, group, t->group_words, t->gemm->steps, t->gemm->tile_vectors));
}

static void store_floats(tn_writer *w, void *context, tn_column_reader *reader, tn_formula *step, int count) {
  const quantized_task *t = context;
  for (int i = 0; i < TN_WORD_CODES; i++)
    DO("$ = ($)$", panel_word(w, t, F("$ * $ + $", step, TN_WORD_CODES, i)), t->type,
       i < count ? tn_read_dequantized(w, reader, i) : zeros(w, t->type));
}

/* Opens a loop over the vectors of the task's panels, and gives the first column of each. One that is past the last
 * column repeats the last vector. */
static tn_formula *open_vectors(tn_writer *w, quantized_task *t) {
  int64_t vectors = t->gemm->tile_vectors, lanes = t->gemm->lanes;
  LET(last, I64, "($ - $ - 1) / $", t->columns.end, t->columns.start, lanes);
  OPEN_FOR(vector, U64, 0, F("($ / $ + 1) * $", last, vectors, vectors), 1);
  LET(panel, t->panels->type, "$ + $ / $ * $", t->panels, vector, vectors, tn_panel_vectors(t->gemm));
  t->panel = tn_let(w, panel->type, F("$ + $ % $", panel, vector, vectors));
  t->terms = tn_let(w, panel->type, F("$ + $ % $ * $", panel, vector, vectors, TN_GROUP_TERMS));
  return tn_constant(w, "first", I64, F("$ + min($, $) * $", t->columns.start, vector, last, lanes));
}

/* Dense columns are read a row of memory at a time, and summed once they are in the panels. */

static void store_all_words(tn_writer *w, void *context, tn_column_reader *reader, tn_formula *step, int count) {
  quantized_task *t = context;
  t->column_sum = NULL;
  SCOPE
    store_word(w, t, tn_reader_beside(w, reader, open_vectors(w, t)), step, count);
}

static void store_all_terms(tn_writer *w, void *context, tn_column_reader *reader, tn_formula *group) {
  quantized_task *t = context;
  SCOPE {
    reader = tn_reader_beside(w, reader, open_vectors(w, t));
    start_column_sum(w, t, group);
    if (t->column_sum)
      FOR (step, I64, 0, t->gemm->steps, 1) add_products(w, t, t->column_sum, F("0x01010101"), panel_word(w, t, step));
    store_terms(w, t, reader, group);
  }
}

static void unpack_panels(tn_writer *w, quantized_task *t) {
  const tn_column_visitor codes = {t, start_column_sum, store_word, store_terms};
  const tn_column_visitor dense = {t, note_group, store_all_words, store_all_terms};
  const tn_column_visitor floats = {t, note_group, store_floats};
  NOTE("unpack columns");
  SCOPE {
    const tn_quantized_gemm *gemm = t->gemm;
    tn_formula *first = gemm->is_dense ? t->columns.start : open_vectors(w, t);
    tn_read_columns(w, &t->at, gemm, first, gemm->is_dense ? &dense : gemm->instruction ? &codes : &floats);
  }
}

/* Columns that lie one after another are prefetched for the next task while this one multiplies, a few lines with each
 * group. Returns that number of lines. */
static tn_formula *start_prefetching(tn_writer *w, quantized_task *t) {
  const tn_quantized_gemm *gemm = t->gemm;
  const tn_gemm_side *columns = &gemm->columns.side;
  const tin_kernel *kernel = t->at.first.kernel;
  const tin_expr *load = tn_main_load(w, kernel, gemm->columns.factor.codes);
  if (!load || gemm->n_groups < FEW_GROUPS || !tn_is_large(w->cpu, &kernel->buffers[load->slot])) return NULL;
  int64_t stride = tin_kernel_affine(kernel, load->src[0]).stride[tn_last_axis(&columns->nest)];
  if (stride <= 1 || stride > 2 * gemm->depth.size) return NULL;
  int64_t bytes = columns->block * stride * tin_dtype_size(load->dtype);
  tn_simd at = tn_simd_copy(w, &t->at);
  tn_simd_locate(w, &at, &columns->nest, t->columns.start);
  for (int i = 0; i < gemm->depth.count; i++) tn_move(&at.first, gemm->depth.loops[i].axis, F("0"));
  t->ahead = tn_mutable(w, "ahead", tn_pointer_to_const(CHAR),
                        F("($ *)($) + $", CHAR, tn_address_at(w, &at.first, load), bytes));
  t->ahead_end = tn_constant(w, "ahead_end", t->ahead->type, F("$ + $", t->ahead, bytes));
  int64_t per_tile = tn_ceil_div(bytes, TN_CACHE_LINE * gemm->n_groups * (columns->block / columns->panel));
  return tn_constant(
      w, "lines", I64,
      F("$ / (($ - $ + $) / $) + 1", per_tile - 1, t->rows.end, t->rows.start, gemm->tile_rows - 1, gemm->tile_rows));
}

static void multiply_panels(tn_writer *w, const quantized_task *t, tn_formula *panels, tn_formula *lines,
                            const tn_sums *sums) {
  const tn_quantized_gemm *gemm = t->gemm;
  int64_t width = gemm->columns.side.panel;
  const char *layout = gemm->instruction->layout;
  FOR (n, I64, 0, F("$ - $", t->columns.end, t->columns.start), width) {
    tn_formula *prefetching =
        lines ? SERIES(t->ahead, F("$ < $ ? $ : 0", t->ahead, t->ahead_end, lines)) : SERIES(0, 0);
    tn_formula *arguments = SERIES(t->tile, t->row_words, F("$ + $ / $ * $", panels, n, width, tn_panel_vectors(gemm)),
                                   gemm->n_groups, gemm->steps, F("$ + $", sums->array, n), sums->stride);
    DO("$<$, $, $, $, $>($, $)", layout ? tn_format(w, "grouped_%s_tile", layout) : "grouped_tile", gemm->tile_rows,
       gemm->tile_vectors, gemm->instruction->helper, gemm->flags, t->type, arguments, prefetching);
    if (lines) DO("$ += $ * $", t->ahead, lines, TN_CACHE_LINE * gemm->n_groups);
  }
}

/* By the GEMM's microkernel, in blocks that keep a long sum accurate. */
static void multiply_float_panels(tn_writer *w, const quantized_task *t, tn_formula *panels, const tn_sums *sums) {
  const tn_quantized_gemm *gemm = t->gemm;
  int rows = gemm->tile_rows;
  int64_t width = gemm->columns.side.panel, depth = tn_packed_words(gemm), block = tn_even_block(depth, FLOAT_BLOCK, 1);
  tn_formula *segment = tn_declare_array(w, "segment", tn_pointer_to_const(F32), rows + 1, NULL);
  FOR (n, I64, 0, F("$ - $", t->columns.end, t->columns.start), width)
    FOR (k, I64, 0, depth, block) {
      for (int row = 0; row < rows; row++) DO("$[$] = (f32 *)$ + $ + $", segment, row, t->tile, row * t->row_words, k);
      DO("$[$] = (f32 *)$ + $ * $ + $ * $", segment, rows, panels, n, depth, k, width);
      tn_formula *arguments = SERIES(segment, F("$ + $", segment, rows + 1), F("min($, $ - $)", block, depth, k), 1, 0,
                                     F("(f32 *)$ + $", sums->array, n), sums->stride, F("$ > 0", k));
      tn_call_microkernel(w, tn_choose_instruction(w->cpu, TIN_FLOAT32, rows, block), rows, gemm->tile_vectors,
                          (tn_type){TIN_FLOAT32, gemm->lanes}, arguments, NULL);
    }
}

/* Few rows of codes. */

static tn_formula *row_words(tn_writer *w, const quantized_task *t, int row, tn_formula *step) {
  return F("$ + ($ + $ * $ + $)", t->tile, row * t->row_words, t->group, t->group_words, step);
}

static void start_sums(tn_writer *w, void *context, tn_formula *group) {
  quantized_task *t = context;
  start_column_sum(w, t, group);
  for (int row = 0; row < t->gemm->tile_rows; row++) {
    tn_formula *terms = row_words(w, t, row, tn_number(w, t->gemm->steps));
    t->sums[row][0] = tn_mutable(w, "sum", t->type, F("start_group<$, $>($)", t->gemm->flags, t->type, terms));
  }
}

static void multiply_word(tn_writer *w, void *context, tn_column_reader *reader, tn_formula *step, int count) {
  const quantized_task *t = context;
  (void)count;
  tn_formula *word = read_word(w, t, reader);
  for (int row = 0; row < t->gemm->tile_rows; row++)
    add_products(w, t, t->sums[row][0], F("*$", row_words(w, t, row, step)), word);
}

static void scale_sums(tn_writer *w, void *context, tn_column_reader *reader, tn_formula *group) {
  const quantized_task *t = context;
  (void)group;
  tn_formula *terms = tn_declare_array(w, "terms", t->type, TN_GROUP_TERMS, NULL);
  write_column_terms(w, t, reader, terms);
  for (int row = 0; row < t->gemm->tile_rows; row++)
    DO("$ = end_group<$, $>($, $, $, $)", t->totals[row], t->gemm->flags, t->type, t->totals[row], t->sums[row][0],
       row_words(w, t, row, tn_number(w, t->gemm->steps)), terms);
}

/* Few rows of floats. Each code of a word has a sum of its own, so that none waits for another. */

static void start_float_sums(tn_writer *w, void *context, tn_formula *group) {
  quantized_task *t = context;
  tn_type type = {TIN_FLOAT32, t->type.lanes};
  t->group = group;
  for (int row = 0; row < t->gemm->tile_rows; row++)
    for (int i = 0; i < TN_WORD_CODES / t->gemm->tile_rows; i++)
      t->sums[row][i] = tn_mutable(w, "sum", type, zeros(w, type));
}

static void multiply_floats(tn_writer *w, void *context, tn_column_reader *reader, tn_formula *step, int count) {
  const quantized_task *t = context;
  for (int i = 0; i < count; i++) {
    tn_formula *value = tn_read_dequantized(w, reader, i), *position = F("$ * $ + $", step, TN_WORD_CODES, i);
    for (int row = 0; row < t->gemm->tile_rows; row++)
      DO("$ += $ * *(f32 *)$", t->sums[row][i % (TN_WORD_CODES / t->gemm->tile_rows)], value,
         row_words(w, t, row, position));
  }
}

static void add_float_sums(tn_writer *w, void *context, tn_column_reader *reader, tn_formula *group) {
  const quantized_task *t = context;
  (void)reader, (void)group;
  for (int row = 0; row < t->gemm->tile_rows; row++) {
    tn_formula *sum = t->sums[row][0];
    for (int i = 1; i < TN_WORD_CODES / t->gemm->tile_rows; i++) sum = F("$ + $", sum, t->sums[row][i]);
    DO("$ = ($)(($)$ + $)", t->totals[row], t->type, t->sums[row][0]->type, t->totals[row], sum);
  }
}

static void multiply_directly(tn_writer *w, quantized_task *t, const tn_sums *sums) {
  const tn_quantized_gemm *gemm = t->gemm;
  const tn_column_visitor codes = {t, start_sums, multiply_word, scale_sums};
  const tn_column_visitor floats = {t, start_float_sums, multiply_floats, add_float_sums};
  FOR (n, I64, t->columns.start, t->columns.end, gemm->lanes) {
    for (int row = 0; row < gemm->tile_rows; row++) t->totals[row] = tn_mutable(w, "total", t->type, zeros(w, t->type));
    tn_read_columns(w, &t->at, gemm, n, gemm->instruction ? &codes : &floats);
    for (int row = 0; row < gemm->tile_rows; row++)
      DO("store<$>($ + $ + $ - $, $)", t->type, sums->array, row * sums->stride, n, t->columns.start, t->totals[row]);
  }
}

/* The task. */

/* The first word of the thread's scratch tells which panels it holds. */
static tn_formula *hold_panels(tn_writer *w, quantized_task *t, tn_formula *row_blocks) {
  const tn_gemm_side *columns = &t->gemm->columns.side;
  int64_t bytes = columns->block / columns->panel * tn_panel_vectors(t->gemm) * w->cpu->vector_bytes;
  tn_formula *panels = tn_take_local(w, "panels", t->type, bytes), *held = F("*(i64 *)$", w->phase->local);
  LET(wanted, I64, "$ / $ + 1", w->phase->task, row_blocks);
  IF ("$ != $", held, wanted) {
    DO("$ = $", held, wanted);
    t->panels = panels;
    unpack_panels(w, t);
  }
  return panels;
}

/* Constant columns are unpacked once, to the kernel's last buffer, as (batch, panel). */
static tn_formula *find_packed_panels(tn_writer *w, const quantized_task *t, tn_formula *batch) {
  const tn_gemm_side *columns = &t->gemm->columns.side;
  tn_formula *panel =
      F("$ * $ + $ / $", batch, tn_ceil_div(columns->nest.size, columns->panel), t->columns.start, columns->panel);
  return tn_constant(w, "panels", tn_pointer_to(t->type),
                     F("($ *)$ + $ * $", t->type, w->buffers[w->phase->n_given - 1], panel, tn_panel_vectors(t->gemm)));
}

static void write_packing(tn_writer *w, const tin_kernel *kernel, quantized_task *t) {
  tn_gemm_side columns = t->gemm->columns.side;
  columns.block = columns.panel;
  tn_nest batches = tn_nest_over(kernel, t->gemm->batch, -1);
  tn_cut_nest(kernel, &batches, 1);
  int64_t panels = tn_ceil_div(columns.nest.size, columns.panel);
  t->at = tn_open_phase(w, kernel, batches.size * panels);
  LET(batch, I64, "(u64)$ / $", w->phase->task, panels);
  t->columns = tn_find_range(w, &t->at, &columns, "column", F("1"));
  tn_open_block(w, &t->at, &batches, batch);
  t->panels = find_packed_panels(w, t, batch);
  unpack_panels(w, t);
}

static void note_schedule(tn_writer *w, const tn_quantized_gemm *gemm, bool is_constant) {
  NOTE("quantized GEMM by %s on tiles of %d x %d, %s, rows packed %s%s",
       gemm->instruction ? gemm->instruction->helper : "fma", gemm->tile_rows, (int)gemm->columns.side.panel,
       !gemm->has_panels ? "columns in place"
       : is_constant     ? "columns packed ahead"
                         : "columns in panels",
       gemm->packs_rows_first ? "first" : "by tiles", gemm->stores_transposed ? ", transposed stores" : "");
}

static void write_tasks(tn_writer *w, const tin_kernel *kernel, quantized_task *t) {
  const tn_quantized_gemm *gemm = t->gemm;
  const tn_gemm_side *rows = &gemm->rows.side, *columns = &gemm->columns.side;
  tn_nest batches = tn_nest_over(kernel, gemm->batch, -1);
  tn_cut_nest(kernel, &batches, 1);
  tn_formula *packed = gemm->packs_rows_first ? tn_write_row_packing(w, kernel, gemm, &batches) : NULL;

  t->at = tn_begin_phase(w, kernel);
  tn_formula *row_blocks = tn_count_ranges(w, &t->at, rows);
  tn_formula *per_batch = F("$ * $", row_blocks, tn_count_ranges(w, &t->at, columns));
  tn_open_tasks(w, INT64_MAX, F("$ * $", tn_count_blocks_in_use(w, &t->at, &batches), per_batch));
  note_schedule(w, gemm, kernel->constant_operands);
  LET(batch, I64, "(u64)$ / $", w->phase->task, per_batch);
  t->rows = tn_find_range(w, &t->at, rows, "row", F("1"));
  t->columns = tn_find_range(w, &t->at, columns, "column", row_blocks);
  tn_open_block(w, &t->at, &batches, batch);
  tn_formula *panels = NULL, *lines = NULL;
  if (kernel->constant_operands) {
    panels = find_packed_panels(w, t, batch);
  } else if (gemm->has_panels) {
    panels = hold_panels(w, t, row_blocks);
    if (gemm->instruction) lines = start_prefetching(w, t);
  }
  tin_dtype dtype = gemm->instruction && !(gemm->flags & TN_HAS_SCALES) ? TIN_INT32 : TIN_FLOAT32;
  tn_sums all = {rows, columns, t->rows, t->columns, dtype, .stride = columns->block + gemm->lanes};
  int64_t kept_rows = gemm->stores_transposed ? rows->block + gemm->lanes : gemm->tile_rows;
  all.array = tn_take_local(w, "sums", U32, kept_rows * all.stride * 4);
  if (!packed) t->tile = tn_take_local(w, "tile", U32, gemm->tile_rows * t->row_words * 4);
  bool has_tiles = gemm->instruction && tn_takes_whole_tiles(gemm->instruction);
  if (has_tiles) DO("configure_tiles()");
  FOR (m, I64, t->rows.start, t->rows.end, gemm->tile_rows) {
    if (packed)
      t->tile = tn_constant(w, "tile", tn_pointer_to(U32), tn_find_tile(w, &t->at, gemm, packed, batch, m));
    else
      tn_pack_tile(w, &t->at, gemm, m, t->tile);
    tn_sums sums = all;
    sums.row_range = tn_declare_interval(w, "row", m, gemm->tile_rows, t->rows.end);
    if (gemm->stores_transposed) sums.array = F("$ + ($ - $) * $", all.array, m, t->rows.start, all.stride);
    if (panels && gemm->instruction)
      multiply_panels(w, t, panels, lines, &sums);
    else if (panels)
      multiply_float_panels(w, t, panels, &sums);
    else
      multiply_directly(w, t, &sums);
    if (!gemm->stores_transposed) tn_store_by_rows(w, &t->at, &sums);
  }
  if (has_tiles) DO("release_tiles()");
  if (gemm->stores_transposed) tn_store_transposed(w, &t->at, &all);
}

bool tn_write_quantized(tn_writer *w, const tin_kernel *kernel) {
  tn_quantized_gemm gemm = tn_plan_quantized(w, kernel);
  if (gemm.cost == INFINITY) return false;
  quantized_task t = {&gemm, .type = {TIN_UINT32, gemm.lanes}};
  t.group_words = tn_group_words(&gemm);
  t.row_words = tn_row_stride(&gemm);
  (kernel->only_packs ? write_packing : write_tasks)(w, kernel, &t);
  return true;
}
