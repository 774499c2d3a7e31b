/* REDUCE and ROWS kernels, which are both made of passes over the inner axes.
 *
 * Vectors lie along an inner axis, and their lanes are combined at the end of the pass, or along a kept axis, where
 * each lane has a result of its own. A pass keeps several accumulators going at once to hide their latency, and sums
 * in blocks, so that the error of a long sum grows slowly.
 *
 * A REDUCE kernel is one pass, which may serve several kept points that share loads, and is split among tasks if there
 * are too few kept points. A ROWS kernel has one pass for each depth of REDUCE and one for its stores. */
#include "codegen/vector/phase.h"

enum {
  BLOCK_TRIPS = 256,   /* terms that one accumulator takes before it is added to the total */
  SPLIT_BLOCKS = 1024, /* blocks that one total takes */
  MAX_COPIES = 8,
  SHORT_ROW = 128,
  LONG_ROW = 4096,
  PREFETCH_AHEAD = 1024, /* elements */
  ROWS_AHEAD = 8,
  PAGE_BYTES = 4096,
  FEW_RESULTS = 1024,
};

/* The body of a pass is repeated for `copies` points along `axis`, which are `step` apart. */
typedef struct unrolling {
  int axis, copies;
  int64_t step;
} unrolling;

/* Values of a row that are computed in one pass and kept in scratch memory for later ones. */
typedef struct row_cache {
  int *first_pass;     /* for each expression, the pass that first needs it, from 1 */
  tn_formula **arrays; /* for each expression, where it is kept, or NULL */
} row_cache;

/* The variables of one REDUCE, for each copy. */
typedef tn_formula *accumulators[MAX_COPIES];

typedef struct inner_pass {
  tn_roots reduces, stores;
  tn_roots roots; /* what it computes at each point: the operands of the former, or the latter */
  tn_nest nest;
  unrolling unroll;
  const row_cache *cache; /* or NULL */
  int number;
  bool prefetches_next_row, is_direct;
  bool takes_one_block; /* each task does, of a nest that has several */
  accumulators *totals; /* for each of `reduces`, once the pass is written */
} inner_pass;

static bool is_inner(const tin_kernel *kernel, int axis) { return axis >= kernel->n_kept; }

/* Copies along the vectors' own axis must divide it evenly. */
static unrolling unroll_vectors(const tin_kernel *kernel, tn_vector_choice vectors, int limit) {
  unrolling unroll = {vectors.axis, 1, vectors.lanes};
  if (vectors.axis < 0 || kernel->axes[vectors.axis].extent >= 0) return unroll;
  int64_t count = tn_ceil_div(kernel->axes[vectors.axis].size, vectors.lanes);
  for (int copies = 2; copies <= limit; copies++)
    if (count % copies == 0) unroll.copies = copies;
  return unroll;
}

static tn_nest nest_with_steps(const tin_kernel *kernel, uint32_t axes, tn_vector_choice vectors, unrolling unroll) {
  tn_nest nest = tn_nest_over(kernel, axes, vectors.axis);
  if (tn_loop_of(&nest, vectors.axis)) tn_loop_of(&nest, vectors.axis)->step = vectors.lanes;
  if (tn_loop_of(&nest, unroll.axis)) tn_loop_of(&nest, unroll.axis)->step = unroll.step * unroll.copies;
  return nest;
}

/* The point of copy number `copy`. Past the end of a kept axis it repeats the last point, whose result is dropped. */
static tn_simd move_to_copy(tn_writer *w, const tn_simd *at, const unrolling *unroll, int copy) {
  tn_simd moved = tn_simd_copy(w, at);
  const tin_axis *axis = &at->first.kernel->axes[unroll->axis];
  tn_formula *counter = F("$ + $", at->first.counters[unroll->axis], copy * unroll->step);
  if (unroll->axis != at->axis && (axis->extent >= 0 || axis->size % unroll->copies != 0))
    counter = F("min($, $ - 1)", counter, tn_extent(w, &moved.first, unroll->axis));
  tn_simd_move(w, &moved, unroll->axis, counter);
  return moved;
}

static const tin_expr *reduce_of(const tn_simd *at, const inner_pass *pass, int r) {
  return &at->first.kernel->exprs[pass->reduces.at[r]];
}

static tn_formula *identity(tn_writer *w, const tn_simd *at, const tin_expr *reduce) {
  return tn_simd_splat(w, at, reduce->dtype, tn_identity_literal(w, reduce->combine, reduce->dtype));
}

static accumulators *declare_accumulators(tn_writer *w, const tn_simd *at, const inner_pass *pass, const char *name) {
  accumulators *all = NEW(accumulators, pass->reduces.count);
  for (int r = 0; r < pass->reduces.count; r++) {
    const tin_expr *reduce = reduce_of(at, pass, r);
    for (int copy = 0; copy < pass->unroll.copies; copy++)
      all[r][copy] = tn_mutable(w, name, tn_simd_type(at, reduce->dtype), identity(w, at, reduce));
  }
  return all;
}

static void accumulate(tn_writer *w, const tn_simd *at, const tin_expr *reduce, tn_formula *sum, tn_formula *value) {
  DO("$ = $", sum, tn_simd_operate(w, at, reduce->combine, reduce->dtype, sum, value));
}

/* The number of a vector within its row. */
static tn_formula *position_in_row(tn_writer *w, const tn_simd *at) {
  const tin_kernel *kernel = at->first.kernel;
  tn_formula *position = F("0");
  for (int axis = kernel->n_kept; axis < kernel->n_axes; axis++) {
    int lanes = axis == at->axis ? at->lanes : 1;
    position =
        F("$ * $ + (u64)$ / $", position, tn_ceil_div(kernel->axes[axis].size, lanes), at->first.counters[axis], lanes);
  }
  return position;
}

/* The busiest pass prefetches the next row's loads, and the first row that is still to be stored. */
static void prefetch_next_row(tn_writer *w, tn_simd *at, const inner_pass *pass) {
  const tin_kernel *kernel = at->first.kernel;
  for (int i = 0; kernel->n_kept > 0 && is_inner(kernel, at->axis) && i < kernel->n_exprs; i++) {
    const tin_expr *access = &kernel->exprs[i];
    if (!tn_is_access(access)) continue;
    tin_affine address = tin_kernel_affine(kernel, access->src[0]);
    int64_t next_row = address.stride[kernel->n_kept - 1];
    if (address.irregular || address.stride[at->axis] != 1 || next_row == 0) continue;
    bool is_this_row = access->op == TIN_OP_STORE && pass->stores.count == 0;
    DO("prefetch($ + $, 0, 2)", tn_address_at(w, &at->first, access), is_this_row ? 0 : next_row);
  }
}

/* Whether the processor's own prefetcher follows rows of this length in the kernel's largest buffer. */
static bool is_followed(const tn_cpu *cpu, const tin_kernel *kernel, int64_t length) {
  const tin_kernel_buffer *largest = kernel->buffers;
  for (int i = 1; i < kernel->n_buffers; i++)
    if (kernel->buffers[i].size > largest->size) largest = &kernel->buffers[i];
  return cpu->follows_long_rows && length * tin_dtype_size(largest->dtype) >= PAGE_BYTES;
}

/* A matrix that is read once, a few rows side by side, hides its order from the processor's own prefetcher. So each
 * load of it prefetches the same column some rows on or, in long rows, a column further along. */
static void prefetch_stream(tn_writer *w, tn_simd *at, const inner_pass *pass) {
  const tin_kernel *kernel = at->first.kernel;
  bool walks_columns = !is_inner(kernel, at->axis) && pass->nest.count == 1;
  if (walks_columns && at->axis >= 0 && !is_followed(w->cpu, kernel, kernel->axes[at->axis].size))
    tn_prefetch_ahead(w, at, pass->reduces, tn_last_axis(&pass->nest), ROWS_AHEAD);
  int64_t row = TN_MAX(pass->nest.size, 1);
  if (kernel->n_kept == 0 || !is_inner(kernel, at->axis) || is_followed(w->cpu, kernel, row)) return;
  bool has_rows = !is_inner(kernel, pass->unroll.axis);
  int64_t rows_on = tn_round_up(tn_ceil_div(PREFETCH_AHEAD, row), has_rows ? pass->unroll.copies : 1);
  if (row > LONG_ROW)
    tn_prefetch_ahead(w, at, pass->reduces, at->axis, PREFETCH_AHEAD);
  else
    tn_prefetch_ahead(w, at, pass->reduces, has_rows ? pass->unroll.axis : kernel->n_kept - 1, rows_on);
}

static void write_body(tn_writer *w, tn_simd *at, const inner_pass *pass, accumulators *sums, int copy) {
  const tin_kernel *kernel = at->first.kernel;
  const row_cache *cache = pass->cache;
  if (!cache) prefetch_stream(w, at, pass);
  for (int i = 0; cache && i < kernel->n_exprs; i++)
    if (cache->arrays[i] && cache->first_pass[i] < pass->number)
      tn_simd_set(at, i, F("$[$]", cache->arrays[i], position_in_row(w, at)));
  for (int r = 0; r < pass->reduces.count; r++) {
    const tin_expr *reduce = reduce_of(at, pass, r);
    tn_formula *value = tn_simd_value(w, at, reduce->src[0]);
    if (at->mask && is_inner(kernel, at->axis))
      value = tn_simd_select(w, at, reduce->dtype, at->mask, value, identity(w, at, reduce));
    accumulate(w, at, reduce, sums[r][copy], value);
  }
  for (int i = 0; cache && i < kernel->n_exprs; i++)
    if (cache->arrays[i] && cache->first_pass[i] == pass->number)
      DO("$[$] = $", cache->arrays[i], position_in_row(w, at), tn_simd_value(w, at, i));
  if (pass->prefetches_next_row) prefetch_next_row(w, at, pass);
  tn_simd_store(w, at, pass->stores);
}

static void borrow_from_first(tn_simd *copies, int copy, const unrolling *unroll) {
  tn_borrow(copies->first.kernel, copies[copy].vectors, copies->vectors, 1u << unroll->axis);
  tn_borrow(copies->first.kernel, copies[copy].first.values, copies->first.values, 1u << unroll->axis);
}

/* Each copy computes what it can before the innermost loop, and takes what it can from the first copy. */
static void write_block(tn_writer *w, const tn_simd *row, const inner_pass *pass, tn_formula *block,
                        accumulators *sums) {
  const tn_nest *nest = &pass->nest;
  const unrolling *unroll = &pass->unroll;
  tn_simd copies[MAX_COPIES] = {tn_simd_copy(w, row)};
  tn_box box = tn_find_block(w, copies, nest, block);
  bool hoists = nest->count > 1 && !pass->cache && (unroll->copies == 1 || tn_last_axis(nest) != unroll->axis);
  for (int i = 0; i < nest->count - hoists; i++) tn_open_loop(w, copies, &nest->loops[i], &box);
  for (int copy = 1; copy < unroll->copies; copy++) copies[copy] = move_to_copy(w, copies, unroll, copy);
  if (hoists) {
    for (int copy = 0; copy < unroll->copies; copy++) {
      if (copy > 0) borrow_from_first(copies, copy, unroll);
      tn_simd_hoist(w, &copies[copy], pass->roots, 1u << tn_last_axis(nest));
    }
    if (pass->is_direct) tn_open_if(w, tn_direct_has_tap(w, copies, 1u << tn_last_axis(nest) | 1u << unroll->axis));
    tn_formula *counter = tn_open_loop(w, copies, &nest->loops[nest->count - 1], &box);
    for (int copy = 1; copy < unroll->copies; copy++) tn_simd_move(w, &copies[copy], tn_last_axis(nest), counter);
  }
  write_body(w, copies, pass, sums, 0);
  for (int copy = 1; copy < unroll->copies; copy++) {
    borrow_from_first(copies, copy, unroll);
    write_body(w, &copies[copy], pass, sums, copy);
  }
}

/* Runs the pass on some `blocks` of its nest, and sets its totals. */
static void write_pass(tn_writer *w, tn_simd *row, inner_pass *pass, tn_interval blocks) {
  if (pass->cache) tn_simd_hoist(w, row, pass->roots, pass->nest.axes);
  pass->totals = declare_accumulators(w, row, pass, "total");
  bool has_blocks = tn_count_blocks(row->first.kernel, &pass->nest) > 1 && !pass->takes_one_block;
  SCOPE {
    tn_formula *block = has_blocks ? tn_open_for(w, "block", I64, blocks.start, blocks.end, F("1")) : blocks.start;
    accumulators *sums = has_blocks ? declare_accumulators(w, row, pass, "sum") : pass->totals;
    SCOPE
      write_block(w, row, pass, block, sums);
    for (int r = 0; has_blocks && r < pass->reduces.count; r++)
      for (int copy = 0; copy < pass->unroll.copies; copy++)
        accumulate(w, row, reduce_of(row, pass, r), pass->totals[r][copy], sums[r][copy]);
  }
}

/* The finished value of a REDUCE at one kept point: a vector if it varies along the lanes, else a scalar. */
static tn_formula *result(tn_writer *w, const tn_simd *at, const inner_pass *pass, int r, int copy) {
  const tin_kernel *kernel = at->first.kernel;
  const tin_expr *reduce = reduce_of(at, pass, r);
  tn_formula *total = pass->totals[r][copy];
  for (int other = 1; is_inner(kernel, pass->unroll.axis) && other < pass->unroll.copies; other++)
    accumulate(w, at, reduce, total, pass->totals[r][other]);
  if (tn_simd_varies(at, pass->reduces.at[r])) return total;
  return tn_simd_reduce(w, at, is_inner(kernel, at->axis) ? reduce->combine : TIN_OP_NONE, reduce->dtype, total);
}

static void set_results(tn_writer *w, tn_simd *at, const inner_pass *pass) {
  for (int r = 0; r < pass->reduces.count; r++) tn_simd_set(at, pass->reduces.at[r], result(w, at, pass, r, 0));
}

/* Opens a loop over the kept points that a pass served, and sets their results in it. */
static void open_results(tn_writer *w, tn_simd *at, const inner_pass *pass) {
  const unrolling *unroll = &pass->unroll;
  tn_formula **arrays = NEW(tn_formula *, pass->reduces.count), *results[MAX_COPIES];
  for (int r = 0; r < pass->reduces.count; r++) {
    tin_dtype dtype = reduce_of(at, pass, r)->dtype;
    for (int copy = 0; copy < unroll->copies; copy++) results[copy] = result(w, at, pass, r, copy);
    tn_type type = tn_simd_varies(at, pass->reduces.at[r]) ? tn_simd_type(at, dtype) : tn_type_of(dtype);
    arrays[r] = tn_declare_array(w, "results", type, unroll->copies, tn_series(w, results, unroll->copies));
  }
  tn_formula *extent = tn_extent(w, &at->first, unroll->axis);
  OPEN_FOR(copy, I32, 0, unroll->copies, 1);
  tn_formula *counter = F("$ + $ * $", at->first.counters[unroll->axis], copy, unroll->step);
  w->block->condition = F("$ && $ < $", w->block->condition, counter, extent);
  tn_simd_move(w, at, unroll->axis, counter);
  for (int r = 0; r < pass->reduces.count; r++) tn_simd_set(at, pass->reduces.at[r], F("$[$]", arrays[r], copy));
}

/* The kept axis along which the most vector loads stay the same, or -1. */
static int find_shared_axis(const tin_kernel *kernel, int vector_axis) {
  int best = -1, most = 0;
  for (int axis = kernel->n_kept - 1; vector_axis >= 0 && axis >= 0; axis--) {
    int shared = 0;
    for (int i = 0; i < kernel->n_exprs; i++) {
      uint32_t axes = kernel->exprs[i].axes;
      shared += kernel->exprs[i].op == TIN_OP_LOAD && (axes & tn_inner_axes(kernel)) && (axes >> vector_axis & 1) &&
                !(axes >> axis & 1);
    }
    if (shared > most && kernel->axes[axis].size > 1) {
      best = axis;
      most = shared;
    }
  }
  return best;
}

/* For a window: the kept axis of more than `least_size` points along which the most work on each tap stays the same,
 * such as its mask and its weight, or -1. */
static int find_invariant_axis(const tin_kernel *kernel, int vector_axis, int least_size) {
  int best = -1, most = 0;
  for (int axis = kernel->n_kept - 1; vector_axis >= 0 && axis >= 0; axis--) {
    int same = 0;
    for (int i = 0; i < kernel->n_exprs; i++) {
      const tin_expr *expr = &kernel->exprs[i];
      same += expr->dtype != TIN_INDEX && (expr->axes & tn_inner_axes(kernel)) && !(expr->axes >> axis & 1);
    }
    if (axis != vector_axis && same > most && kernel->axes[axis].size > TN_MAX(least_size, 3)) {
      best = axis;
      most = same;
    }
  }
  return best;
}

static unrolling choose_unrolling(tn_writer *w, const tin_kernel *kernel, tn_vector_choice vectors, int n_reduces) {
  int outputs = tn_direct_copy_axis(kernel, vectors.axis);
  if (outputs >= 0) return (unrolling){outputs, (int)tn_even_block(kernel->axes[outputs].size, MAX_COPIES, 1), 1};
  const bool *reached = tn_reach(w, kernel, tn_stores_of(kernel), NULL);
  int size = TN_MAX(tn_count_work(kernel, reached, tn_inner_axes(kernel)), 1);
  int limit = TN_MIN(MAX_COPIES, TN_MIN(48 / size, w->cpu->vector_registers / 2 / TN_MAX(n_reduces, 1)));
  int shared = find_shared_axis(kernel, vectors.axis);
  if (shared >= 0 && limit > 1) {
    int64_t count = kernel->axes[shared].size;
    return (unrolling){shared, (int)tn_even_block(count, count <= limit ? limit : TN_MIN(limit, 4), 1), 1};
  }
  if (is_inner(kernel, vectors.axis)) return unroll_vectors(kernel, vectors, TN_MIN(limit, 4));
  unrolling along = unroll_vectors(kernel, vectors, limit);
  int across = along.copies < limit ? find_invariant_axis(kernel, vectors.axis, along.copies) : -1;
  return across < 0 ? along : (unrolling){across, (int)tn_even_block(kernel->axes[across].size, limit, 1), 1};
}

/* Most of what a padded window costs is its masks, which the copies along a kept axis share. */
double tn_reduce_cost(tn_writer *w, const tin_kernel *kernel) {
  tn_vector_choice vectors = tn_choose_vectors(w, kernel, UINT32_MAX);
  int outputs = tn_direct_copy_axis(kernel, vectors.axis);
  if (outputs >= 0) return tn_direct_cost(w, kernel, vectors, outputs, choose_unrolling(w, kernel, vectors, 1).copies);
  int shared = find_shared_axis(kernel, vectors.axis);
  bool shares_masks = false;
  for (int i = 0; shared >= 0 && i < kernel->n_exprs; i++) {
    const tin_expr *load = &kernel->exprs[i];
    uint32_t masking = load->op == TIN_OP_LOAD && load->src[1] >= 0 ? kernel->exprs[load->src[1]].axes : 0;
    shares_masks |= (masking & tn_inner_axes(kernel)) && !(masking >> shared & 1);
  }
  return vectors.cost / (shares_masks ? (double)TN_MIN(kernel->axes[shared].size, 4) : 1);
}

/* Lays out partial results with the vectors' axis innermost. */
static void lay_out_partials(tn_writer *w, const tin_kernel *kernel, const tn_nest *kept, tn_roots reduces,
                             tn_partials *partials) {
  partials->split_stride = tn_lay_out(kernel, partials, kept, 1);
  partials->count = reduces.count;
  for (int r = 0; r < reduces.count; r++) {
    partials->reduces[r] = reduces.at[r];
    partials->arrays[r] =
        tn_take_shared(w, tn_type_of(kernel->exprs[reduces.at[r]].dtype), partials->n_splits * partials->split_stride);
  }
}

static void write_partials(tn_writer *w, tn_simd *at, const tn_partials *partials, tn_formula *split) {
  const tin_kernel *kernel = at->first.kernel;
  for (int r = 0; r < partials->count; r++) {
    const tin_expr *reduce = &kernel->exprs[partials->reduces[r]];
    tn_formula *to = F("$ + $ * $", partials->arrays[r], split, partials->split_stride);
    for (int axis = 0; axis < kernel->n_kept; axis++)
      if (reduce->axes >> axis & 1) to = F("$ + (i64)$ * $", to, at->first.counters[axis], partials->strides[axis]);
    tn_simd part = tn_simd_varies(at, partials->reduces[r]) ? *at : tn_simd_along(w, at, -1, 1);
    tn_simd_write(w, &part, reduce->dtype, to, tn_simd_value(w, &part, partials->reduces[r]));
  }
}

/* How many parts the inner axes are cut into. It may shrink the blocks of `inner` to get enough of them. */
static int64_t count_splits(tn_writer *w, const tin_kernel *kernel, tn_vector_choice vectors, const tn_nest *kept,
                            tn_nest *inner) {
  int64_t wanted = (int64_t)TN_MIN(vectors.cost / TN_TASK_COST, 8.0 * w->cpu->threads);
  int64_t splits = tn_ceil_div(TN_MAX(wanted, 1), tn_count_blocks(kernel, kept));
  /* Lanes along a kept axis walk down columns. Short stretches of rows keep that walk close to the order in memory. */
  bool walks_columns = vectors.axis >= 0 && !is_inner(kernel, vectors.axis) && wanted > 1 &&
                       kernel->axes[vectors.axis].size > kept->loops[kept->count - 1].step &&
                       inner->size >= BLOCK_TRIPS && tn_direct_copy_axis(kernel, vectors.axis) < 0;
  if (walks_columns) tn_cut_nest(kernel, inner, 32);
  int64_t blocks = tn_count_blocks(kernel, inner);
  if (walks_columns) splits = TN_MIN(blocks, (1 << 21) / kept->size);
  splits = TN_MAX(TN_MIN(splits, blocks), tn_ceil_div(blocks, SPLIT_BLOCKS));
  /* Each part costs the same however little of an upper bound is in use. */
  if (inner->is_symbolic) splits = TN_MIN(splits, 8 * (int64_t)w->cpu->threads);
  return tn_ceil_div(blocks, tn_ceil_div(blocks, splits));
}

/* The mask of a padded window may depend on just one inner loop: the tap along the lanes' axis, or the lanes' own loop.
 * With that loop outside the next, one mask serves a whole column of the window. */
static void put_masking_loop_outside(const tin_kernel *kernel, tn_nest *nest, int vector_axis) {
  if (nest->count < 2 || vector_axis < 0) return;
  if (is_inner(kernel, vector_axis) && kernel->axes[vector_axis].size > SHORT_ROW) return;
  uint32_t masking = 0;
  for (int i = 0; i < kernel->n_exprs; i++) {
    const tin_expr *test = &kernel->exprs[i];
    if (test->op == TIN_OP_LT && kernel->exprs[test->src[0]].dtype == TIN_INDEX && (test->axes >> vector_axis & 1))
      masking |= test->axes;
  }
  if ((masking & nest->axes) != 1u << tn_last_axis(nest)) return;
  tn_loop *pair = &nest->loops[nest->count - 2], outer = pair[0];
  pair[0] = pair[1];
  pair[1] = outer;
}

/* The pass for the REDUCEs whose depth is `number`, or for all if `depths` is NULL. */
static inner_pass gather_pass(tn_writer *w, const tin_kernel *kernel, const int *depths, int number) {
  int *reduces = NEW(int, kernel->n_exprs), *operands = NEW(int, kernel->n_exprs), count = 0;
  for (int i = 0; i < kernel->n_exprs; i++) {
    if (kernel->exprs[i].op != TIN_OP_REDUCE || (depths && depths[i] != number)) continue;
    operands[count] = kernel->exprs[i].src[0];
    reduces[count++] = i;
  }
  return (inner_pass){{reduces, count}, .roots = {operands, count}, .number = number};
}

static void write_reduce(tn_writer *w, const tin_kernel *kernel, bool may_unroll) {
  tn_vector_choice vectors = tn_choose_vectors(w, kernel, UINT32_MAX);
  inner_pass pass = gather_pass(w, kernel, NULL, 0);
  pass.unroll =
      may_unroll ? choose_unrolling(w, kernel, vectors, pass.reduces.count) : unroll_vectors(kernel, vectors, 1);
  pass.is_direct = tn_direct_copy_axis(kernel, vectors.axis) >= 0;
  if (pass.is_direct) {
    pass.nest = tn_direct_nest(kernel, vectors.axis, BLOCK_TRIPS);
  } else {
    pass.nest = nest_with_steps(kernel, tn_inner_axes(kernel), vectors, pass.unroll);
    put_masking_loop_outside(kernel, &pass.nest, vectors.axis);
    tn_cut_nest(kernel, &pass.nest, BLOCK_TRIPS);
  }
  tn_nest kept = nest_with_steps(kernel, tn_kept_axes(kernel), vectors, pass.unroll);
  tn_cut_tasks(kernel, &kept, vectors.cost);

  bool may_split = kernel->n_buffers == w->phase->n_given && pass.reduces.count <= TN_MAX_TEMPORARIES;
  tn_partials partials = {.n_splits = may_split ? count_splits(w, kernel, vectors, &kept, &pass.nest) : 1};
  bool splits = partials.n_splits > 1;
  if (splits) {
    lay_out_partials(w, kernel, &kept, pass.reduces, &partials);
    tn_cut_tasks(kernel, &kept, vectors.cost / (double)partials.n_splits);
    pass.takes_one_block = !pass.nest.is_symbolic && partials.n_splits == tn_count_blocks(kernel, &pass.nest);
  }

  tn_simd task = tn_begin_phase(w, kernel);
  tn_formula *n_kept = tn_count_blocks_in_use(w, &task, &kept), *blocks = tn_count_blocks_in_use(w, &task, &pass.nest);
  tn_formula *share = F("($ + $) / $", blocks, partials.n_splits - 1, partials.n_splits);
  tn_open_tasks(w, partials.n_splits * tn_count_blocks(kernel, &kept), F("$ * $", n_kept, partials.n_splits));
  NOTE("%s, %s", pass.is_direct ? "direct convolution" : "reduction",
       splits ? "split among tasks" : "whole in each task");
  LET(split, I64, "$", splits ? F("$ / $", w->phase->task, n_kept) : F("0"));
  tn_simd at = tn_simd_along(w, &task, vectors.axis, vectors.lanes);
  at.walks_in_order = true;
  tn_open_block(w, &at, &kept, w->phase->task);
  write_pass(w, &at, &pass, (tn_interval){F("$ * $", split, share), F("min(($ + 1) * $, $)", split, share, blocks)});
  (pass.unroll.copies > 1 && !is_inner(kernel, pass.unroll.axis) ? open_results : set_results)(w, &at, &pass);
  if (!splits) {
    tn_simd_store(w, &at, tn_stores_of(kernel));
    return;
  }
  write_partials(w, &at, &partials, split);
  tn_write_finish(w, kernel, &partials);
}

void tn_write_reduce(tn_writer *w, const tin_kernel *kernel) { write_reduce(w, kernel, true); }

/* For a few results this is a small part of the work, so unrolling it would only make it slow to compile. */
void tn_write_sum_of_parts(tn_writer *w, const tin_kernel *kernel) {
  write_reduce(w, kernel, tn_count_points(kernel, tn_kept_axes(kernel)) > FEW_RESULTS);
}

/* For each expression, how many passes must be over before it is known. */
static int *find_depths(tn_writer *w, const tin_kernel *kernel) {
  int *depths = NEW(int, kernel->n_exprs);
  for (int i = 0; i < kernel->n_exprs; i++) {
    const tin_expr *expr = &kernel->exprs[i];
    for (int s = 0; s < 3; s++)
      if (expr->src[s] >= 0) depths[i] = TN_MAX(depths[i], depths[expr->src[s]]);
    depths[i] += expr->op == TIN_OP_REDUCE;
  }
  return depths;
}

/* For each expression, whether computing it at a point of the row takes a costly op. */
static bool *find_costly(tn_writer *w, const tin_kernel *kernel) {
  bool *costly = NEW(bool, kernel->n_exprs);
  for (int i = 0; i < kernel->n_exprs; i++) {
    const tin_expr *expr = &kernel->exprs[i];
    if (!(expr->axes & tn_inner_axes(kernel))) continue;
    costly[i] = tn_is_slow_op(expr);
    for (int s = 0; s < 3; s++) costly[i] |= expr->src[s] >= 0 && costly[expr->src[s]];
  }
  return costly;
}

/* Notes what `pass` computes, and declares arrays for the costly values that it can take from earlier passes. Returns
 * a measure of the work that is left to it. */
static int plan_cache(tn_writer *w, const tn_simd *row, const inner_pass *pass, const bool *costly, row_cache *cache) {
  const tin_kernel *kernel = row->first.kernel;
  bool *needed = NEW(bool, kernel->n_exprs);
  for (int i = 0; i < pass->roots.count; i++) needed[pass->roots.at[i]] = true;
  int64_t n_vectors = 1;
  for (int axis = kernel->n_kept; axis < kernel->n_axes; axis++)
    n_vectors *= tn_ceil_div(kernel->axes[axis].size, axis == row->axis ? row->lanes : 1);

  for (int i = kernel->n_exprs - 1; i >= 0; i--) {
    const tin_expr *expr = &kernel->exprs[i];
    if (!needed[i] || !(expr->axes & tn_inner_axes(kernel))) continue;
    if (cache->first_pass[i] && costly[i] && expr->dtype != TIN_INDEX && (row->axis < 0 || tn_simd_varies(row, i))) {
      int64_t bytes = n_vectors * row->lanes * TN_MAX(tin_dtype_size(expr->dtype), 4);
      if (!cache->arrays[i]) cache->arrays[i] = tn_take_local(w, "kept", tn_simd_type(row, expr->dtype), bytes);
      needed[i] = false;
      continue;
    }
    if (!cache->first_pass[i]) cache->first_pass[i] = pass->number;
    for (int s = 0; s < 3; s++)
      if (expr->src[s] >= 0) needed[expr->src[s]] = true;
  }
  return TN_MAX(tn_count_work(kernel, needed, tn_inner_axes(kernel)), 1);
}

void tn_write_rows(tn_writer *w, const tin_kernel *kernel) {
  const int *depths = find_depths(w, kernel);
  const bool *costly = find_costly(w, kernel);
  int n_passes = 1;
  for (int i = 0; i < kernel->n_exprs; i++) n_passes = TN_MAX(n_passes, depths[i] + 1);
  row_cache cache = {NEW(int, kernel->n_exprs), NEW(tn_formula *, kernel->n_exprs)};
  inner_pass *passes = NEW(inner_pass, n_passes), *busiest = passes;

  tn_vector_choice vectors = tn_choose_vectors(w, kernel, UINT32_MAX);
  tn_nest kept = nest_with_steps(kernel, tn_kept_axes(kernel), vectors, (unrolling){-1});
  tn_cut_tasks(kernel, &kept, vectors.cost);
  tn_simd task = tn_open_phase_by_blocks(w, kernel, &kept);
  tn_simd row = tn_simd_along(w, &task, vectors.axis, vectors.lanes);
  row.walks_in_order = true;
  for (int i = 0, most_work = 0; i < n_passes; i++) {
    inner_pass *pass = &passes[i];
    *pass = gather_pass(w, kernel, depths, i + 1);
    pass->cache = &cache;
    if (i == n_passes - 1) pass->roots = pass->stores = tn_select_stores(w, kernel, true);
    int work = plan_cache(w, &row, pass, costly, &cache);
    if (work > most_work) busiest = pass, most_work = work;
    bool waits_on_sums = pass->reduces.count > 0 && is_inner(kernel, vectors.axis);
    pass->unroll = unroll_vectors(kernel, vectors, waits_on_sums ? TN_MIN(4, 8 / work) : 1);
    pass->nest = nest_with_steps(kernel, tn_inner_axes(kernel), vectors, pass->unroll);
    if (pass->reduces.count > 0) tn_cut_nest(kernel, &pass->nest, BLOCK_TRIPS);
  }
  /* The processor's own prefetcher keeps up with long rows, unless a pass dwells on them. */
  busiest->prefetches_next_row = busiest->nest.size <= LONG_ROW;
  for (int i = 0; i < busiest->roots.count; i++) busiest->prefetches_next_row |= costly[busiest->roots.at[i]];

  tn_open_block(w, &row, &kept, w->phase->task);
  for (inner_pass *pass = passes; pass < passes + n_passes; pass++) {
    if (pass->roots.count == 0) continue;
    write_pass(w, &row, pass, (tn_interval){F("0"), tn_count_blocks_in_use(w, &row, &pass->nest)});
    set_results(w, &row, pass);
  }
  tn_simd_store(w, &row, tn_select_stores(w, kernel, false));
}
