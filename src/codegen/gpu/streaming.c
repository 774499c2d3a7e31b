/* A few vectors times a matrix of weights, quantized or not, as when a language model decodes. Reading the weights is
 * all that should take time, so tensor cores do the sums even for one vector.
 *
 * A block takes 16 or 32 rows of weights, and its warps share out the steps along K. Codes are widened exactly, and
 * multiplied a *group* at a time: 16 or 32 positions with one scale and offset, which are applied to the group's sums.
 * The vectors are the instruction's columns. One of float32 is split into three of bfloat16 first.
 *
 * A lone vector is *spread* instead: each of eight columns has one group of it, and zeros. A thread then gives the
 * weights of the two groups whose sums it gets, so threads need not pass scales to each other, and scale an eighth as
 * many sums. A lone vector is also copied to the stage beside the weights: a load from memory would come back only
 * after the copies that were started before it, which are those of later steps.
 *
 * Two sums with the same rows, as in silu(gate) * up, take their steps in turn in one loop. */
#include "codegen/gpu/contraction.h"
#include "codegen/gpu/streams.h"
#include "codegen/quantized.h"

extern const char tn_embedded_streaming[];

enum {
  TILE_ROWS = 16,
  TILE_COLUMNS = 8,
  MAX_ROW_TILES = TN_MAX_STREAMED_ROWS / TILE_ROWS,
  MAX_COLUMN_TILES = 4,
  MOST_PLAIN_VECTORS = 32,
  MOST_VECTORS = 64,
  FEWEST_WEIGHTS = 1 << 16,
  QUAD = 4, /* the threads that share a row */
  MAX_WORDS = 4,
  MAX_SUMS = 2,
};

typedef struct streamed_product {
  const tin_kernel *kernel;
  int sum, weights, x; /* expressions */
  tn_quantized q;      /* its codes are -1 for plain weights */
  tn_streams streams;
  tn_nest batch, vectors;
  tin_dtype element;
  int group, terms; /* the columns that a vector takes */
  bool packs, spreads, stages_vector;
  int vector_offset; /* in a stage */
  int row_tiles, column_tiles;
  int pending; /* the lots of copies that may be in flight behind the one that it needs */

  /* Of the whole kernel. Its sums follow each other in an array, and only the first has these. */
  int n_sums, warps, stages, stage_bytes;

  /* Set while the pass is written. */
  tn_formula *packed, *batch_position, *first_row, *first_vector, *columns[MAX_COLUMN_TILES];
  tn_formula *sums[MAX_ROW_TILES][MAX_COLUMN_TILES];
  tn_streamed_row rows[2 * MAX_ROW_TILES], *copied;
} streamed_product;

static int vectors_in_block(const streamed_product *p) { return p->column_tiles * TILE_COLUMNS / p->terms; }

/* Matching. */

static int unwidened(const tin_kernel *kernel, int expr) {
  const tin_expr *e = &kernel->exprs[expr];
  return e->op == TIN_OP_CAST && tin_dtype_is_float(kernel->exprs[e->src[0]].dtype) &&
                 tin_dtype_size(kernel->exprs[e->src[0]].dtype) == 2
             ? e->src[0]
             : expr;
}

/* K in the order in which the vectors lie in memory. */
static bool order_depth(tn_writer *w, streamed_product *p) {
  const tin_kernel *kernel = p->kernel;
  const bool *needed = tn_reach(w, kernel, TN_ROOT(p->x), NULL);
  uint32_t left = tn_inner_axes(kernel);
  int lead = p->x;
  while (lead >= 0 &&
         !(needed[lead] && kernel->exprs[lead].op == TIN_OP_LOAD && (kernel->exprs[lead].axes & left) == left))
    lead--;
  if (lead < 0) return false;
  tin_affine address = tin_kernel_affine(kernel, kernel->exprs[lead].src[0]);
  for (p->streams.k = (tn_nest){0}; left; left &= ~p->streams.k.axes) {
    int widest = __builtin_ctz(left);
    for (int axis = widest; axis < kernel->n_axes; axis++)
      if (left >> axis & 1 && address.stride[axis] > address.stride[widest]) widest = axis;
    tn_add_loop(kernel, &p->streams.k, widest);
  }
  return !p->streams.k.is_symbolic;
}

/* The positions in a row that have the same scale, offset and predicate. */
static int64_t count_alike(const streamed_product *p) {
  uint32_t varying = p->q.group_axes | (p->q.predicate < 0 ? 0 : p->kernel->exprs[p->q.predicate].axes);
  int64_t alike = 1;
  for (int i = p->streams.k.count - 1; i >= 0 && !(varying >> p->streams.k.loops[i].axis & 1); i--)
    alike *= p->kernel->axes[p->streams.k.loops[i].axis].size;
  return alike;
}

static bool can_read_in_place(tn_writer *w, const streamed_product *p) {
  const tin_expr *load = &p->kernel->exprs[p->x];
  if (load->op != TIN_OP_LOAD || load->src[1] >= 0 || p->terms > 1) return false;
  tin_affine address = tin_kernel_affine(p->kernel, load->src[0]);
  if (tn_even_stride(p->kernel, &address, &p->streams.k) != 1) return false;
  /* The last axes of K may be shorter than a vector. */
  int64_t others = address.offset;
  for (int axis = 0; axis < p->kernel->n_kept; axis++) others |= address.stride[axis];
  return (address.exact && others % 8 == 0) || tn_is_aligned(w, p->kernel, p->x, tn_last_axis(&p->streams.k), 8);
}

static bool match_factors(tn_writer *w, streamed_product *p, int weights, int x) {
  const tin_kernel *kernel = p->kernel;
  uint32_t kept = tn_kept_axes(kernel), of_weights = kernel->exprs[weights].axes, of_x = kernel->exprs[x].axes;
  p->weights = unwidened(kernel, weights), p->x = unwidened(kernel, x);
  p->streams = (tn_streams){kernel, tn_nest_over(kernel, kept & of_weights & ~of_x, -1)};
  p->batch = tn_nest_over(kernel, kept & of_weights & of_x, -1);
  p->vectors = tn_nest_over(kernel, kept & ~of_weights, -1);
  const tn_nest *rows = &p->streams.rows;
  if (rows->is_symbolic || rows->size < TN_MAX(p->vectors.size, TILE_ROWS) || rows->size > INT32_MAX / 2 ||
      p->vectors.size > MOST_VECTORS || !order_depth(w, p))
    return false;
  if (rows->size * p->streams.k.size < FEWEST_WEIGHTS || p->streams.k.size > INT32_MAX / 2) return false;

  p->terms = kernel->exprs[p->x].dtype == TIN_FLOAT32 ? 3 : 1;
  p->element = p->terms > 1 ? TIN_BFLOAT16 : kernel->exprs[p->x].dtype;
  if (!tn_read_quantized(kernel, weights, &p->q)) {
    p->q = (tn_quantized){-1, -1, -1, -1, -1};
    const tin_expr *load = &kernel->exprs[p->weights];
    if (load->op != TIN_OP_LOAD || load->dtype != kernel->exprs[p->x].dtype || p->terms > 1 || p->vectors.size < 2 ||
        p->vectors.size > MOST_PLAIN_VECTORS)
      return false;
  }
  /* A product that is asked to round its weights may skip that only if it rounds its vectors too. */
  if (p->q.rounded_to && (p->terms > 1 || tin_dtype_size(p->q.rounded_to) < 2)) return false;
  p->group = count_alike(p) % 32 == 0 ? 32 : 16;
  if (count_alike(p) % p->group || !tn_find_streams(w, &p->streams, weights, p->group)) return false;
  p->packs = !can_read_in_place(w, p);
  return p->q.codes >= 0 || (!p->packs && p->streams.at[0].stride * p->streams.trips == 2 * (int64_t)p->streams.step);
}

static bool match_sum(tn_writer *w, streamed_product *p) {
  const tin_kernel *kernel = p->kernel;
  const tin_expr *sum = &kernel->exprs[p->sum], *product = &kernel->exprs[sum->src[0]];
  return sum->combine == TIN_OP_ADD && sum->dtype == TIN_FLOAT32 && product->op == TIN_OP_MUL &&
         (match_factors(w, p, product->src[0], product->src[1]) ||
          match_factors(w, p, product->src[1], product->src[0]));
}

/* Sums of one kernel take their steps together, so they must have the same rows and steps, and vectors of one type. */
static bool match(tn_writer *w, const tin_kernel *kernel, streamed_product *all) {
  for (int i = 0; i < kernel->n_exprs; i++) {
    if (kernel->exprs[i].op != TIN_OP_REDUCE) continue;
    if (all->n_sums == MAX_SUMS) return false;
    streamed_product *p = &all[all->n_sums++];
    p->kernel = kernel, p->sum = i;
    if (!match_sum(w, p) || p->element != all->element || p->terms != all->terms ||
        p->streams.rows.axes != all->streams.rows.axes || p->batch.axes != all->batch.axes ||
        p->streams.step != all->streams.step || (p != all && p->q.codes < 0))
      return false;
  }
  return all->n_sums > 0;
}

/* The passes. */

/* Writes the vectors as (batch, vector, term, K). */
static void pack_vectors(tn_writer *w, streamed_product *p) {
  tn_nest *k = &p->streams.k;
  int64_t total = p->batch.size * p->vectors.size * k->size;
  p->packed = tn_take_scratch(w, p->element, total * p->terms);
  tn_begin_pass(w, tn_ceil_div(total, tn_block_size(w)), tn_block_size(w), 0);
  NOTE("packing of vectors");
  tn_iteration at = tn_iteration_new(w, p->kernel);
  tn_measure(w, &at, &p->batch, true);
  tn_measure(w, &at, &p->vectors, true);
  LET(number, I64, "(i64)$ * $ + $", w->grid->block, tn_block_size(w), w->grid->thread);
  LET(line, I64, "$ / $", number, k->size);
  IF ("$ / $ >= $ || $ % $ >= $", line, p->vectors.size, p->batch.points, line, p->vectors.size, p->vectors.points)
    ADD(TN_RETURN);
  tn_locate(w, &at, &p->batch, F("$ / $", line, p->vectors.size));
  tn_locate(w, &at, &p->vectors, F("$ % $", line, p->vectors.size));
  tn_locate(w, &at, k, F("$ % $", number, k->size));
  tn_formula *value = tn_value_at(w, &at, p->x);
  for (int term = 0; term < p->terms; term++)
    DO("$[($ * $ + $) * $ + $ % $] = $", p->packed, line, p->terms, term, k->size, number, k->size,
       p->terms > 1 ? F("$($, $)", NAME("term_of"), value, term) : value);
}

/* The start of the thread's column in a tile. Columns past the last stand on it. */
static tn_formula *locate_column(tn_writer *w, const streamed_product *p, const tn_iteration *outer, int tile) {
  LET(column, I32, "$() / $ + $", NAME("lane"), QUAD, tile * TILE_COLUMNS);
  LET(vector, I32, "min($ + $ / $, (i32)$ - 1)", p->first_vector, column, p->terms, p->vectors.points);
  tn_formula *start;
  if (p->packs) {
    start = F("$ + (((i64)$ * $ + $) * $ + $ % $) * $", p->packed, p->batch_position, p->vectors.size, vector, p->terms,
              column, p->terms, p->streams.k.size);
  } else {
    tn_iteration at = tn_iteration_copy(w, outer);
    tn_locate(w, &at, &p->vectors, vector);
    tn_locate(w, &at, &p->streams.k, F("0"));
    start = tn_address_at(w, &at, &p->kernel->exprs[p->x]);
  }
  return tn_constant(w, "column", tn_pointer_to_const(tn_type_of(p->element)), start);
}

/* Starts the copies of one step. */
static void copy_step(tn_writer *w, const streamed_product *p, tn_formula *stage, tn_formula *step) {
  enum { CHUNK = TN_GPU_VECTOR_BYTES / 2 };
  tn_copy_step(w, &p->streams, p->copied, stage, step);
  if (!p->stages_vector) return;
  LET(first, I32, "$() * $", NAME("lane"), CHUNK);
  IF ("$ < $", first, p->streams.step)
    DO("$($ + $ + 2 * $, $ + $ * $ + $)", NAME("copy_common_chunk"), stage, p->vector_offset, first, p->columns[0],
       step, p->streams.step, first);
}

/* `length` elements of the thread's column, from `position` in a step on, as words. */
static void read_elements(tn_writer *w, const streamed_product *p, int tile, tn_formula *stage, tn_formula *step,
                          tn_formula *position, int length, tn_formula *predicate, tn_formula **words) {
  tn_formula *start = p->stages_vector ? F("$ + $ + 2 * $", stage, p->vector_offset, position)
                                       : F("$ + $ * $ + $", p->columns[tile], step, p->streams.step, position);
  tn_read_vector(w, p->stages_vector ? TN_LOCAL : TN_GLOBAL, start, TIN_UINT32, length / 2, predicate, words);
}

/* A zero point that is a constant is subtracted from each code, if the differences are exact. Others join the offset.
 */
static bool subtracts_zero(const streamed_product *p) {
  if (p->q.zero < 0 || p->kernel->exprs[p->q.zero].op != TIN_OP_CONST) return false;
  tn_code_range codes = tn_range_of_codes(p->kernel, p->q.codes), zero = tn_range_of_codes(p->kernel, p->q.zero);
  return codes.lo <= zero.lo && zero.lo <= codes.hi;
}

static bool has_offset(const streamed_product *p) { return p->q.offset >= 0 || (p->q.zero >= 0 && !subtracts_zero(p)); }

/* Widening leaves this added to each code. The offset takes it away again, at the cost of bits that 16-bit vectors
 * lack. */
static int bias_of_codes(const streamed_product *p) {
  tn_code_range range = tn_range_of_codes(p->kernel, p->q.codes);
  if (!has_offset(p) || subtracts_zero(p) || p->terms > 1 || range.lo < 0 || range.hi >= 128) return 0;
  return p->element == TIN_FLOAT16 ? 1024 : 128;
}

/* Of a row, for one group. */
typedef struct group_terms {
  tn_formula *scale, *offset;
} group_terms;

static group_terms compute_terms(tn_writer *w, const streamed_product *p, int row, tn_formula *stage, tn_formula *step,
                                 tn_formula *group) {
  const tn_streams *s = &p->streams;
  const tn_quantized *q = &p->q;
  tn_staged_point point = tn_staged_point_at(w, s, &p->rows[row], stage, step, F("$ * $", group, p->group));
  tn_formula *scale = q->scale < 0 ? F("1") : tn_staged_value(w, s, &point, q->scale);
  tn_formula *offset = q->offset < 0 ? F("0") : tn_staged_value(w, s, &point, q->offset);
  if (q->offset >= 0 && q->subtracts_offset) offset = F("-$", offset);
  if (q->zero >= 0 && !subtracts_zero(p))
    offset = F("$ - $ * (f32)$", offset, scale, tn_staged_value(w, s, &point, q->zero));
  if (bias_of_codes(p)) offset = F("$ - $ * $", offset, scale, bias_of_codes(p));
  tn_formula *holds = tn_staged_value(w, s, &point, q->predicate);
  return (group_terms){tn_constant(w, "scale", F32, F("$ ? $ : 0", holds, scale)),
                       tn_constant(w, "offset", F32, F("$ ? $ : 0", holds, offset))};
}

/* `length` weights of a row, by fours. */
static void read_weights(tn_writer *w, const streamed_product *p, int row, tn_formula *stage, tn_formula *step,
                         tn_formula *position, int length, tn_formula **fours) {
  tn_formula *words[MAX_WORDS];
  tn_staged_point point = tn_staged_point_at(w, &p->streams, &p->rows[row], stage, step, position);
  tn_staged_words(w, &p->streams, &point, position, p->q.codes < 0 ? p->weights : p->q.codes, length, words);
  for (int i = 0; i < length / 4 && p->q.codes < 0; i++)
    fours[i] = F("make_uint2($, $)", words[2 * i], words[2 * i + 1]);
  if (p->q.codes < 0) return;
  bool is_signed = p->kernel->exprs[p->q.codes].dtype == TIN_INT8;
  int zero = (subtracts_zero(p) ? (int)tn_range_of_codes(p->kernel, p->q.zero).lo : 0) + (is_signed ? 128 : 0) -
             bias_of_codes(p);
  int highest = is_signed ? 255 : (int)tn_range_of_codes(p->kernel, p->q.codes).hi;
  for (int i = 0; i < length / 4; i++)
    fours[i] = tn_let(w, (tn_type){.name = "uint2"},
                      F("$($)", NAME("widen_codes<%d, %d>", highest, zero),
                        is_signed ? F("$ ^ $", words[i], tn_word(w, "0x80808080u")) : words[i]));
}

static void read_column(tn_writer *w, const streamed_product *p, int tile, tn_formula *stage, tn_formula *step,
                        int group, tn_formula **fours) {
  tn_formula *words[MAX_WORDS], *position = F("$() % $ * $ + $", NAME("lane"), QUAD, p->group / QUAD, group * p->group);
  read_elements(w, p, tile, stage, step, position, p->group / QUAD, NULL, words);
  for (int i = 0; i < p->group / 16; i++) fours[i] = F("make_uint2($, $)", words[2 * i], words[2 * i + 1]);
}

static void multiply_group(tn_writer *w, const streamed_product *p, tn_formula *weights[][2], tn_formula *columns[][2],
                           const group_terms *terms) {
  for (int j = 0; j < p->column_tiles; j++) {
    VAR(of_ones, NAMED_TYPE("Fragment"), "{}");
    for (int four = 0; four < p->group / 16 && has_offset(p); four++) DO("$.add_ones($)", of_ones, columns[j][four]);
    for (int i = 0; i < p->row_tiles; i++) {
      const group_terms *upper = &terms[2 * i], *lower = upper + 1;
      tn_formula *sums = p->sums[i][j],
                 *of_codes = upper->scale ? tn_mutable(w, "of_codes", sums->type, F("{}")) : sums;
      for (int four = 0; four < p->group / 16; four++)
        DO("$.add($, $, $)", of_codes, weights[2 * i][four], weights[2 * i + 1][four], columns[j][four]);
      if (upper->scale) DO("$.add_scaled($, $, $)", sums, of_codes, upper->scale, lower->scale);
      if (has_offset(p)) DO("$.add_scaled($, $, $)", sums, of_ones, upper->offset, lower->offset);
    }
  }
}

static void multiply_step(tn_writer *w, const streamed_product *p, tn_formula *stage, tn_formula *step) {
  int n_groups = p->streams.step / p->group;
  tn_formula *(*columns)[MAX_COLUMN_TILES][2] = tn_writer_alloc(w, n_groups, sizeof *columns),
             *weights[2 * MAX_ROW_TILES][2];
  group_terms own[2 * MAX_ROW_TILES] = {0}, terms[2 * MAX_ROW_TILES] = {0};
  /* The first tiles of columns are read while the copies are still in flight. */
  int early = p->stages_vector ? 0 : TN_MIN(p->column_tiles, 2);
  tn_formula *quad_lane = F("$() % $", NAME("lane"), QUAD);
  for (int group = 0; group < n_groups; group++)
    for (int j = 0; j < early; j++) read_column(w, p, j, stage, step, group, columns[group][j]);
  DO("$()", NAME("await_own_copies<%d>", p->pending));
  for (int group = 0; group < n_groups; group++) {
    for (int j = early; j < p->column_tiles; j++) read_column(w, p, j, stage, step, group, columns[group][j]);
    for (int row = 0; row < 2 * p->row_tiles; row++) {
      read_weights(w, p, row, stage, step, F("$ * $ + $", quad_lane, p->group / QUAD, group * p->group),
                   p->group / QUAD, weights[row]);
      if (p->q.codes < 0) continue;
      /* The four threads of a row each work out the terms of one group. */
      if (group % QUAD == 0)
        own[row] = compute_terms(w, p, row, stage, step, F("min($ + $, $)", quad_lane, group, n_groups - 1));
      terms[row].scale = tn_let(w, F32, F("$($, $)", NAME("from_neighbour"), own[row].scale, group % QUAD));
      if (has_offset(p))
        terms[row].offset = tn_let(w, F32, F("$($, $)", NAME("from_neighbour"), own[row].offset, group % QUAD));
    }
    multiply_group(w, p, weights, columns[group], terms);
  }
}

/* The eight groups from `first` on, with a vector that is spread. */
static void multiply_spread(tn_writer *w, const streamed_product *p, tn_formula *stage, tn_formula *step, int first) {
  enum { RUN = 16 };
  tn_formula *words[2 * RUN / 2], *column[2 * RUN / 4], *weights[2][RUN / 4], *sums = p->sums[0][0];
  tn_formula *quad_lane = F("$() % $", NAME("lane"), QUAD);
  if (first == 0) DO("$()", NAME("await_own_copies<%d>", p->pending));
  read_elements(w, p, 0, stage, step, F("($() / $ + $) * $", NAME("lane"), QUAD, first, p->group), p->group,
                F("$() / $ == $", NAME("lane"), 2 * QUAD, quad_lane), words);
  VAR(of_ones, NAMED_TYPE("Fragment"), "{}");
  for (int i = 0; i < p->group / 4; i++) {
    column[i] = F("make_uint2($, $)", words[2 * i], words[2 * i + 1]);
    if (has_offset(p)) DO("$.add_ones($)", of_ones, column[i]);
  }
  for (int own = 0; own < 2; own++) {
    tn_formula *group = F("2 * $ + $", quad_lane, first + own);
    VAR(of_codes, NAMED_TYPE("Fragment"), "{}");
    for (int run = 0; run < p->group; run += RUN) {
      for (int row = 0; row < 2; row++)
        read_weights(w, p, row, stage, step, F("$ * $ + $", group, p->group, run), RUN, weights[row]);
      for (int i = 0; i < RUN / 4; i++)
        DO("$.add($, $, $)", of_codes, weights[0][i], weights[1][i], column[run / 4 + i]);
    }
    group_terms upper = compute_terms(w, p, 0, stage, step, group), lower = compute_terms(w, p, 1, stage, step, group);
    DO("$.add_column($, $, $, $)", sums, of_codes, own, upper.scale, lower.scale);
    if (has_offset(p)) DO("$.add_column($, $, $, $)", sums, of_ones, own, upper.offset, lower.offset);
  }
}

static void write_main_loop(tn_writer *w, streamed_product *all, const tn_iteration *at) {
  int64_t n_steps = all->streams.k.size / all->streams.step;
  LET(warp, I32, "$ / 32", w->grid->thread);
  tn_formula *stages = F("$ + $ * $", w->grid->shared, warp, all->stages * all->stage_bytes);
  for (streamed_product *p = all; p < all + all->n_sums; p++) {
    p->copied = tn_rows_to_copy(w, &p->streams, at, all->first_row);
    for (int j = 0; j < p->column_tiles; j++) p->columns[j] = locate_column(w, p, at, j);
  }
  for (int i = 0; i < all->stages; i++) {
    tn_formula *step = F("$ + $", warp, i * all->warps);
    for (streamed_product *p = all; p < all + all->n_sums; p++) {
      IF ("$ < $", step, n_steps) copy_step(w, p, F("$ + $", stages, i * all->stage_bytes), step);
      DO("$()", NAME("end_copies"));
    }
  }
  for (streamed_product *p = all; p < all + all->n_sums; p++)
    for (int row = 0; row < 2 * p->row_tiles; row++)
      p->rows[row] =
          tn_streamed_row_at(w, &p->streams, at, all->first_row, F("$() / $ + $", NAME("lane"), QUAD, 8 * row));
  OPEN_FOR(step, I32, warp, n_steps, all->warps);
  w->block->unroll = 1;
  LET(stage, tn_pointer_in(TN_LOCAL, TIN_UINT8), "$ + (u32)$ / $ % $ * $", stages, step, all->warps, all->stages,
      all->stage_bytes);
  tn_formula *later = F("$ + $", step, all->stages * all->warps);
  for (streamed_product *p = all; p < all + all->n_sums; p++) {
    if (!p->spreads) multiply_step(w, p, stage, step);
    for (int group = 0; p->spreads && group < p->streams.step / p->group; group += TILE_COLUMNS)
      multiply_spread(w, p, stage, step, group);
    DO("$()", NAME("meet_warp"));
    if (all->stages * all->warps < n_steps)
      IF ("$ < $", later, n_steps) copy_step(w, p, stage, later);
    DO("$()", NAME("end_copies"));
  }
}

/* The warps' sums meet in shared memory as (sum, warp, column, row). */
static void write_epilogue(tn_writer *w, streamed_product *all, tn_iteration *at) {
  int rows = all->streams.n_rows, of_warp = all->column_tiles * TILE_COLUMNS * rows;
  tn_formula *memory[MAX_SUMS];
  for (streamed_product *p = all; p < all + all->n_sums; p++) {
    memory[p - all] = tn_shared_as(w, TIN_FLOAT32, 4 * (int)(p - all) * all->warps * of_warp);
    if (p->spreads) DO("$.join_columns()", p->sums[0][0]);
  }
  ADD(TN_BARRIER);
  for (streamed_product *p = all; p < all + all->n_sums; p++)
    for (int i = 0; i < p->row_tiles; i++)
      for (int j = 0; j < p->column_tiles; j++)
        DO("$.write($ + $ / 32 * $ + $, $)", p->sums[i][j], memory[p - all], w->grid->thread, of_warp,
           j * TILE_COLUMNS * rows + i * TILE_ROWS, rows);
  ADD(TN_BARRIER);
  OPEN_FOR(result, I32, w->grid->thread, rows * vectors_in_block(all), 32 * all->warps);
  w->block->unroll = 1;
  LET(row, I32, "$ + $ % $", all->first_row, result, rows);
  LET(vector, I32, "$ + $ / $", all->first_vector, result, rows);
  IF ("$ >= $ || $ >= $", row, all->streams.rows.size, vector, all->vectors.points) ADD(TN_CONTINUE);
  tn_locate(w, at, &all->streams.rows, row);
  tn_locate(w, at, &all->vectors, vector);
  for (streamed_product *p = all; p < all + all->n_sums; p++) {
    VAR(total, F32, "0");
    FOR (term, I32, 0, p->terms, 1)
      FOR (warp, I32, 0, all->warps, 1)
        DO("$ += $[$ * $ + ($ / $ * $ + $) * $ + $ % $]", total, memory[p - all], warp, of_warp, result, rows, p->terms,
           term, rows, result, rows);
    at->values[p->sum] = total;
  }
  tn_store_at(w, at, tn_stores_of(all->kernel));
}

static int count_shared_bytes(const streamed_product *p) {
  return p->warps *
         TN_MAX(p->stages * p->stage_bytes, 4 * p->n_sums * p->column_tiles * TILE_COLUMNS * p->streams.n_rows);
}

static void write_pass(tn_writer *w, streamed_product *p) {
  int64_t down = tn_ceil_div(p->streams.rows.size, p->streams.n_rows),
          across = tn_ceil_div(p->vectors.size, vectors_in_block(p));
  tn_open_pass(w,
               (tn_gpu_pass){.blocks = across * down * p->batch.size,
                             .threads = 32 * p->warps,
                             .shared_bytes = count_shared_bytes(p),
                             .resident_blocks = TN_MAX((p->row_tiles * p->column_tiles > 2 ? 8 : 16) / p->warps, 1)});
  NOTE("streamed weights%s, %d rows by %d warps in steps of %d, groups of %d", p->spreads ? " and a spread vector" : "",
       p->streams.n_rows, p->warps, p->streams.step, p->group);
  if (p->n_sums > 1) NOTE("%d sums in step", p->n_sums);
  tn_cut_grid(w, p->kernel, &p->batch, 1, 1);
  tn_iteration at = tn_iteration_new(w, p->kernel);
  tn_measure(w, &at, &p->batch, false);
  tn_measure(w, &at, &p->vectors, false);
  p->first_vector = tn_constant(w, "first_vector", I32, F("$ % $ * $", w->grid->block, across, vectors_in_block(p)));
  p->first_row = tn_constant(w, "first_row", I32, F("$ / $ % $ * $", w->grid->block, across, down, p->streams.n_rows));
  p->batch_position = tn_constant(w, "batch", I32, F("$ / $", w->grid->block, across * down));
  tn_await_earlier_passes(w);
  if (p->batch.is_symbolic || p->vectors.is_symbolic)
    IF ("$ >= $ || $ >= $", p->batch_position, p->batch.points, p->first_vector, p->vectors.points) ADD(TN_RETURN);
  tn_locate(w, &at, &p->batch, p->batch_position);
  for (streamed_product *each = p; each < p + p->n_sums; each++) {
    each->vectors = p->vectors;
    each->batch_position = p->batch_position, each->first_vector = p->first_vector;
    for (int i = 0; i < p->row_tiles; i++)
      for (int j = 0; j < p->column_tiles; j++)
        each->sums[i][j] = tn_mutable(w, "sums", NAMED_TYPE("Fragment"), F("{}"));
  }
  SCOPE
    write_main_loop(w, p, &at);
  write_epilogue(w, p, &at);
}

/* Enough warps to keep memory busy. Where the vectors are many, twice the rows halve the reads of them. */
static void choose_shape(const tn_writer *w, streamed_product *all) {
  int64_t tiles = all->batch.size * tn_ceil_div(all->streams.rows.size, TILE_ROWS),
          multiprocessors = w->gpu->multiprocessors, columns = all->vectors.size * all->terms;
  int64_t steps = all->streams.k.size / all->streams.step;
  for (streamed_product *p = all; p < all + all->n_sums; p++) {
    p->column_tiles = (int)TN_MIN(tn_ceil_div(columns, TILE_COLUMNS), MAX_COLUMN_TILES);
    p->row_tiles = columns > 4 && all->n_sums == 1 && tiles >= 1.8 * (double)multiprocessors ? 2 : 1;
    p->stages_vector = columns == 1;
    p->spreads = columns == 1 && p->q.codes >= 0 && p->streams.step % (TILE_COLUMNS * p->group) == 0 &&
                 p->streams.at[0].stride * p->streams.trips < p->streams.step &&
                 p->streams.at[0].stride % TN_GPU_VECTOR_BYTES == 0;
    p->streams.stage_bytes = all->stage_bytes;
    tn_lay_out_stage(&p->streams, p->row_tiles * TILE_ROWS);
    p->vector_offset = p->streams.stage_bytes;
    all->stage_bytes = p->vector_offset + (p->stages_vector ? 2 * p->streams.step : 0);
  }
  all->warps = tn_power_of_two(14 * multiprocessors / tiles, 2, 16 / all->row_tiles);
  all->warps = (int)tn_ceil_div(steps, tn_ceil_div(steps, all->warps));
  all->stages = (int)TN_MIN(tn_ceil_div(steps, all->warps), 2);
  while (all->warps > 1 && count_shared_bytes(all) > w->gpu->shared_bytes) all->warps /= 2;
  for (streamed_product *p = all; p < all + all->n_sums; p++) p->pending = all->stages * all->n_sums - 1;
}

bool tn_stream_weights(tn_writer *w, const tin_kernel *kernel) {
  streamed_product *p = NEW(streamed_product, MAX_SUMS);
  if (w->gpu->architecture < 80 || !w->gpu->aligned || !match(w, kernel, p)) return false;
  choose_shape(w, p);
  if (count_shared_bytes(p) > w->gpu->shared_bytes) return false;
  tn_include_tiles(w, tn_gpu_instruction(w->gpu, p->element, p->element, TIN_FLOAT32), 16, 16);
  tn_include(w, tn_embedded_streaming);
  for (streamed_product *each = p; each < p + p->n_sums; each++) {
    if (each->x == p->x) each->packed = p->packed;
    if (each->packs && !each->packed) pack_vectors(w, each);
  }
  write_pass(w, p);
  return true;
}
