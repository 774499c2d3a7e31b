/* Whether a kernel is a quantized contraction that the CPU has a schedule for, and how that is cut up. */
#include <math.h>
#include <stdlib.h>

#include "codegen/vector/quantized.h"

enum {
  FEW_FLOAT_ROWS = 8,           /* that are quicker without panels, though they take several passes */
  SHORT_ROWS = 32,              /* for which a tile's padding matters */
  TYPICAL_ROWS = 512,           /* at most, where their number is symbolic */
  MOST_PACKED_BYTES = 64 << 20, /* of all the rows */
  MOST_COLUMNS = 512,           /* of a task */
};

/* The product under the kernel's only REDUCE, or NULL. */
static const tin_expr *find_product(const tin_kernel *kernel) {
  const tin_expr *sum = NULL;
  if (kernel->kind != TIN_KERNEL_CONTRACTION && kernel->kind != TIN_KERNEL_REDUCE) return NULL;
  for (int i = 0; i < kernel->n_exprs; i++) {
    if (kernel->exprs[i].op != TIN_OP_REDUCE) continue;
    if (sum) return NULL;
    sum = &kernel->exprs[i];
  }
  if (!sum || sum->combine != TIN_OP_ADD || sum->dtype == TIN_FLOAT64) return NULL;
  return kernel->exprs[sum->src[0]].op == TIN_OP_MUL ? &kernel->exprs[sum->src[0]] : NULL;
}

static uint32_t axes_of(const tin_kernel *kernel, int expr) { return expr < 0 ? 0 : kernel->exprs[expr].axes; }

/* Vectors lie along one axis, into which all those of the columns must merge. */
static bool has_one_axis(tn_writer *w, const tin_kernel *kernel, const tn_gemm_side *columns) {
  const tn_nest *nest = &columns->nest;
  const tin_kernel *merged = tn_merge_axes(w, kernel, tn_reach(w, kernel, TN_ROOT(columns->operand), NULL), nest);
  return nest->count > 0 && merged->axes[tn_last_axis(nest)].size == nest->size &&
         !(nest->count > 1 && nest->is_symbolic);
}

/* A table pays where it replaces more than a mask, as with levels that are unevenly spaced. */
static bool is_key(tn_writer *w, const tin_kernel *kernel, int codes, int key) {
  if (kernel->exprs[key].dtype != TIN_UINT8 || !kernel->exprs[key].axes) return false;
  tn_formula **known = NEW(tn_formula *, kernel->n_exprs);
  known[key] = F("0");
  const bool *rest = tn_reach(w, kernel, TN_ROOT(codes), known);
  bool is_small = tn_range_of_codes(kernel, key).hi == TN_KEYS - 1;
  int n_ops = 0;
  for (int i = 0; i <= codes; i++) {
    const tin_expr *e = &kernel->exprs[i];
    if (!rest[i] || !e->axes) continue;
    bool masks = e->op == TIN_OP_AND && tn_range_of_codes(kernel, e->src[1]).hi < TN_KEYS;
    bool sees_high_bits = (e->src[0] == key && !masks) || e->src[1] == key || e->src[2] == key;
    if (e->op == TIN_OP_AXIS || (sees_high_bits && !is_small)) return false;
    n_ops++;
  }
  return n_ops > 1;
}

/* Whether nothing that `root` needs is wider than a word along `axis`. */
static bool fills_lanes(tn_writer *w, const tin_kernel *kernel, int root, int axis) {
  tn_vector_choice vectors = tn_price(w->cpu, kernel, tn_reach(w, kernel, TN_ROOT(root), NULL), 1u << axis, axis);
  return vectors.lanes == w->cpu->vector_bytes / 4 && vectors.cost < INFINITY;
}

static bool can_read(tn_writer *w, const tin_kernel *kernel, tn_quantized_gemm *gemm) {
  const tn_coded_side *rows = &gemm->rows, *columns = &gemm->columns;
  int codes = columns->factor.codes, axis = tn_last_axis(&columns->side.nest);
  for (gemm->key = codes - 1; gemm->key >= 0 && !is_key(w, kernel, codes, gemm->key);) gemm->key--;
  const int roots[] = {gemm->key < 0 ? codes : gemm->key, columns->factor.zero, columns->factor.scale,
                       columns->factor.offset, columns->factor.predicate};
  for (int i = 0; i < TN_COUNT(roots); i++)
    if (roots[i] >= 0 && !fills_lanes(w, kernel, roots[i], axis)) return false;
  return fills_lanes(w, kernel, gemm->instruction ? rows->factor.codes : rows->side.operand,
                     tn_last_axis(&gemm->depth));
}

/* Rows may be masked anywhere, and then hold their zero point. Columns are masked by their scale. */
static bool can_multiply_codes(const tin_kernel *kernel, const tn_quantized_gemm *gemm, tin_dtype sum) {
  const tn_quantized *row = &gemm->rows.factor, *column = &gemm->columns.factor;
  if (row->rounded_to || column->rounded_to || row->offset >= 0) return false;
  if (axes_of(kernel, row->predicate) & axes_of(kernel, row->scale)) return false;
  return column->predicate < 0 || (sum == TIN_FLOAT32 && !(axes_of(kernel, column->predicate) & ~gemm->batch));
}

/* Words lie along a long axis, at best one that is dense in the columns' memory, or else in the rows'. */
static int choose_word_axis(const tin_kernel *kernel, uint32_t candidates, const tin_affine *rows,
                            const tin_affine *columns) {
  int best = -1;
  int64_t most = 0;
  for (int axis = kernel->n_kept; axis < kernel->n_axes; axis++) {
    int64_t size = kernel->axes[axis].size, merit = size;
    if (columns->stride[axis] == 1 && size >= 2 * (int64_t)TN_WORD_CODES) merit *= 16;
    if (rows->stride[axis] == 1 && size >= TN_WORD_CODES - 1) merit *= 4;
    if ((candidates >> axis & 1) && merit > most) best = axis, most = merit;
  }
  return best;
}

/* Apart from the groups and the words, the depth is in the order of the rows' memory. */
static bool order_depth(tn_writer *w, const tin_kernel *kernel, tn_quantized_gemm *gemm) {
  uint32_t inner = tn_inner_axes(kernel), grouped = inner & gemm->columns.factor.group_axes;
  if (gemm->instruction) grouped |= inner & gemm->rows.factor.group_axes;
  tin_affine rows = tn_main_address(w, kernel, gemm->rows.side.operand);
  tin_affine columns = tn_main_address(w, kernel, gemm->columns.factor.codes);
  int word_axis = choose_word_axis(kernel, inner & ~grouped, &rows, &columns);
  tn_nest outer = tn_nest_over(kernel, grouped, -1), within = tn_nest_over(kernel, inner & ~grouped, -1);
  if (word_axis < 0 || outer.is_symbolic || within.is_symbolic) return false;
  tn_sort_by_stride(&outer, &rows);
  tn_sort_by_stride(&within, &rows);
  gemm->depth = outer;
  for (int i = 0; i < within.count; i++)
    if (within.loops[i].axis != word_axis) tn_add_loop(kernel, &gemm->depth, within.loops[i].axis);
  tn_add_loop(kernel, &gemm->depth, word_axis);
  int64_t length = kernel->axes[word_axis].size;
  gemm->n_group_axes = outer.count;
  gemm->n_groups = outer.size;
  gemm->steps = within.size / length * tn_ceil_div(length, TN_WORD_CODES);
  return length >= TN_WORD_CODES - 1;
}

/* False if the codes, and the zero point where it stands in for `masked` ones, do not fit one `wanted` byte. */
static bool choose_bias(const tin_kernel *kernel, tn_coded_side *side, tin_dtype wanted, bool masked) {
  tn_code_range range = tn_range_of_codes(kernel, side->factor.codes);
  if (masked && side->factor.zero >= 0) {
    tn_code_range zero = tn_range_of_codes(kernel, side->factor.zero);
    range = (tn_code_range){TN_MIN(range.lo, zero.lo), TN_MAX(range.hi, zero.hi)};
  }
  side->bias = wanted == TIN_INT8 && range.hi > INT8_MAX ? -128 : wanted == TIN_UINT8 && range.lo < 0 ? 128 : 0;
  int least = wanted == TIN_INT8 ? INT8_MIN : 0;
  return range.lo + side->bias >= least && range.hi + side->bias <= least + UINT8_MAX;
}

/* Of a code less its zero point. */
static double largest_difference(const tin_kernel *kernel, const tn_quantized *factor) {
  tn_code_range codes = tn_range_of_codes(kernel, factor->codes);
  tn_code_range zero = factor->zero < 0 ? (tn_code_range){0} : tn_range_of_codes(kernel, factor->zero);
  return TN_MAX((double)codes.hi - (double)zero.lo, (double)zero.hi - (double)codes.lo);
}

/* False if the rows do not fit bytes, or a sum that must not wrap around could. */
static bool choose_terms(const tin_kernel *kernel, tn_quantized_gemm *gemm, tin_dtype sum) {
  const tn_quantized *row = &gemm->rows.factor, *column = &gemm->columns.factor;
  if (!choose_bias(kernel, &gemm->rows, gemm->instruction->operands, row->predicate >= 0)) return false;
  choose_bias(kernel, &gemm->columns, gemm->instruction->columns, false);
  /* A kernel whose columns are packed ahead reads none of their buffers. */
  bool is_packed = kernel->constant_operands && column->zero >= 0 && kernel->exprs[column->zero].op != TIN_OP_CONST;
  if (is_packed || (axes_of(kernel, column->zero) & gemm->columns.side.nest.axes)) gemm->flags |= TN_HAS_COLUMN_ZERO;
  if (row->zero >= 0 || gemm->rows.bias) gemm->flags |= TN_HAS_ROW_ZERO;
  if (sum == TIN_FLOAT32) gemm->flags |= TN_HAS_SCALES;
  if (column->offset >= 0) gemm->flags |= TN_HAS_OFFSET;
  int64_t terms = gemm->depth.size / (sum == TIN_FLOAT32 ? gemm->n_groups : 1);
  return (sum != TIN_FLOAT32 && tin_dtype_size(sum) <= 4) ||
         largest_difference(kernel, row) * largest_difference(kernel, column) * (double)terms <= INT32_MAX;
}

static void choose_tile(const tn_cpu *cpu, tn_quantized_gemm *gemm) {
  int64_t m = gemm->rows.side.nest.size, vectors = tn_ceil_div(gemm->columns.side.nest.size, gemm->lanes);
  const tn_matrix_instruction *instruction = gemm->instruction;
  int unit = instruction ? instruction->m : 1, most_rows = TN_FEW_ROWS;
  int most_vectors = !gemm->has_panels ? 1 : unit > 1 ? 2 : cpu->vector_registers / 8;
  bool is_deep = 4 * tn_packed_words(gemm) * most_vectors * gemm->lanes > cpu->cache_bytes * 2 / 3;
  if (is_deep) most_vectors = TN_MIN(most_vectors, 2);
  gemm->tile_vectors = (int)tn_even_block(vectors, most_vectors, 1);
  if (gemm->has_panels && instruction && tn_takes_whole_tiles(instruction)) {
    most_rows = 2 * unit;
  } else if (gemm->has_panels) {
    /* What stands in for a dot instruction needs registers for its parts. */
    tn_cpu left = *cpu;
    if (instruction) left.vector_registers -= (int)(instruction->cycles - 1) * gemm->tile_vectors;
    most_rows = tn_most_tile_rows(&left, gemm->tile_vectors);
  }
  gemm->tile_rows = (int)tn_even_block(m, most_rows, unit);
  /* Few rows come in fours as a rule, and a taller tile would multiply padding. */
  bool is_ragged = gemm->rows.side.nest.is_symbolic || (m % gemm->tile_rows != 0 && m % 4 == 0);
  if (is_ragged && m <= SHORT_ROWS && unit <= 4) gemm->tile_rows = TN_MIN(gemm->tile_rows, 4);
  gemm->columns.side.panel = (int64_t)gemm->tile_vectors * gemm->lanes;
}

/* A task's panels stay in the core's cache while the rows pass by. If those stay there too, it needs but one. */
static void choose_blocks(const tn_cpu *cpu, const tin_kernel *kernel, tn_quantized_gemm *gemm, double work) {
  tn_gemm_side *rows = &gemm->rows.side, *columns = &gemm->columns.side;
  int64_t m = rows->nest.size, n = columns->nest.size, batch = tn_count_points(kernel, gemm->batch);
  if (rows->nest.is_symbolic) m = TN_MIN(m, TYPICAL_ROWS);
  int64_t bytes = 4 * tn_packed_words(gemm);
  int64_t tasks = (int64_t)TN_MAX(TN_MIN(work / TN_TASK_COST, 32.0 * cpu->threads), 1);
  if (!tn_nest_over(kernel, gemm->batch, -1).is_symbolic) tasks = tn_ceil_div(tasks, batch);
  int64_t room = TN_MIN(cpu->cache_bytes / 2 / bytes, MOST_COLUMNS);
  bool is_tall = gemm->has_panels && n <= room && m >= 4 * n;
  /* Scratch memory is reserved for the upper bounds of symbolic sizes. */
  gemm->packs_rows_first = !is_tall && (double)batch * (double)rows->nest.size * (double)bytes <= MOST_PACKED_BYTES;
  bool rows_stay = gemm->packs_rows_first && m * bytes <= cpu->cache_bytes / 2;
  int64_t widest = !gemm->has_panels ? TN_MIN(n / tasks, MOST_COLUMNS)
                   : is_tall         ? n + columns->panel
                   : rows_stay       ? columns->panel
                                     : TN_MIN(room, n / cpu->threads);
  columns->block = tn_even_block(n, widest, columns->panel);

  /* Threads that share out the rows of a block each unpack its columns. */
  int64_t column_blocks = tn_ceil_div(n, columns->block), unit = gemm->tile_rows;
  int64_t row_blocks = gemm->has_panels && column_blocks < 4 * cpu->threads ? tn_ceil_div(tasks, column_blocks) : 1;
  rows->block = row_blocks > 1 ? tn_ceil_div(m, row_blocks) : rows->nest.size;
  if (gemm->stores_transposed) {
    while (unit % gemm->lanes != 0) unit += gemm->tile_rows;
    rows->block = TN_MIN(rows->block, TN_MAX(cpu->cache_bytes / 16 / columns->block, 1));
  }
  rows->block = tn_round_up(rows->block, unit);
}

/* The cost of computing `expr` at every point of its own axes, with vectors along `axis`. */
static double price_along(tn_writer *w, const tin_kernel *kernel, int expr, int axis) {
  return tn_price(w->cpu, kernel, tn_reach(w, kernel, TN_ROOT(expr), NULL), kernel->exprs[expr].axes, axis).cost;
}

static double plan_stores(tn_writer *w, const tin_kernel *kernel, tn_quantized_gemm *gemm) {
  double by_rows = tn_price_stores(w, kernel, &gemm->columns.side.nest);
  if (!gemm->has_panels || gemm->rows.side.nest.count == 0) return by_rows;
  double transposed = tn_price_stores(w, kernel, &gemm->rows.side.nest) +
                      6 * (double)tn_count_points(kernel, tn_kept_axes(kernel)) / gemm->lanes;
  gemm->stores_transposed = transposed < by_rows;
  return TN_MIN(by_rows, transposed);
}

/* Of one word of one row and one vector. */
static double step_cycles(const tn_matrix_instruction *instruction) {
  return instruction ? instruction->cycles * TN_WORD_CODES / (instruction->m * instruction->k) : TN_WORD_CODES;
}

static tn_quantized_gemm plan(tn_writer *w, const tin_kernel *kernel, const tin_expr *product, int swaps) {
  int a = product->src[swaps], b = product->src[!swaps];
  uint32_t kept = tn_kept_axes(kernel), a_axes = kernel->exprs[a].axes, b_axes = kernel->exprs[b].axes;
  tn_quantized_gemm gemm = {.lanes = w->cpu->vector_bytes / 4, .cost = INFINITY};
  gemm.rows.side = (tn_gemm_side){a, tn_nest_over(kernel, kept & a_axes & ~b_axes, -1)};
  gemm.columns.side = (tn_gemm_side){b, tn_nest_over(kernel, kept & b_axes & ~a_axes, -1)};
  gemm.batch = kept & ~(a_axes ^ b_axes);
  tn_nest *rows = &gemm.rows.side.nest, *columns = &gemm.columns.side.nest;
  if (!tn_read_quantized(kernel, b, &gemm.columns.factor)) return gemm;
  tin_affine address = tn_main_address(w, kernel, gemm.columns.factor.codes);
  /* An axis that picks among matrices, such as experts, is a batch even where the rows are the same for all. */
  if (columns->axes & ~address.irregular) gemm.batch |= columns->axes & address.irregular;
  *columns = tn_nest_over(kernel, columns->axes & ~gemm.batch, -1);
  tn_sort_by_stride(columns, &address);
  if (columns->size < gemm.lanes / 2 || !has_one_axis(w, kernel, &gemm.columns.side)) return gemm;

  tn_code_range codes = tn_range_of_codes(kernel, gemm.columns.factor.codes);
  if (tn_read_quantized(kernel, a, &gemm.rows.factor) && can_multiply_codes(kernel, &gemm, product->dtype))
    gemm.instruction = gemm.word_instruction = tn_choose_byte_instruction(w->cpu, codes, 1, TN_WORD_CODES);
  /* Columns that are dense need no transposing, so the ordinary schedules suit floats. Codes want whole cache lines. */
  gemm.is_dense = address.stride[tn_last_axis(columns)] == 1;
  if (!gemm.instruction && (product->dtype != TIN_FLOAT32 || gemm.is_dense)) return gemm;
  if (!order_depth(w, kernel, &gemm) || !can_read(w, kernel, &gemm)) return gemm;
  if (gemm.instruction && !choose_terms(kernel, &gemm, product->dtype)) return gemm;
  gemm.has_panels = gemm.is_dense || rows->size > (gemm.instruction ? TN_FEW_ROWS : FEW_FLOAT_ROWS);
  if (gemm.has_panels && gemm.instruction) {
    const tn_matrix_instruction *wider =
        tn_choose_byte_instruction(w->cpu, codes, rows->size, gemm.steps * TN_WORD_CODES);
    if (wider->columns == gemm.instruction->columns) gemm.instruction = wider;
  }
  choose_tile(w->cpu, &gemm);

  double words = (double)(tn_count_points(kernel, gemm.batch) * tn_ceil_div(columns->size, gemm.lanes) * gemm.n_groups *
                          gemm.steps);
  double work = words * (6 + (double)rows->size * step_cycles(gemm.instruction));
  gemm.cost = work + 2 * price_along(w, kernel, a, tn_last_axis(&gemm.depth)) + plan_stores(w, kernel, &gemm);
  choose_blocks(w->cpu, kernel, &gemm, work);
  return gemm;
}

tn_quantized_gemm tn_plan_quantized(tn_writer *w, const tin_kernel *kernel) {
  const tin_expr *product = find_product(kernel);
  if (!product || tn_count_points(kernel, UINT32_MAX) == 0) return (tn_quantized_gemm){.cost = INFINITY};
  tn_quantized_gemm straight = plan(w, kernel, product, 0), swapped = plan(w, kernel, product, 1);
  return swapped.cost < straight.cost ? swapped : straight;
}
