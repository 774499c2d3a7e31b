/* REDUCE and ROWS kernels, which are both made of passes over the inner axes.
 *
 * Vectors lie along an inner axis, and their lanes are combined at the end of the pass, or along a kept axis, where
 * each lane has a result of its own. A pass keeps several accumulators going at once to hide their latency, and sums
 * in blocks, so that the error of a long sum grows slowly.
 *
 * A REDUCE kernel is one pass, which may serve several kept points that share loads, and is split among tasks if there
 * are too few kept points. A ROWS kernel has one pass for each depth of REDUCE and one for its stores. */
#include <inttypes.h>

#include "codegen/vector/writer.h"

enum {
  BLOCK_TRIPS = 256,   /* terms that one accumulator takes before it is added to the total */
  SPLIT_BLOCKS = 1024, /* blocks that one total takes */
  MAX_COPIES = 8,
  SHORT_ROW = 128,
  LONG_ROW = 4096,
  FETCH_AHEAD = 1024, /* elements */
  ROWS_AHEAD = 8,
  PAGE_BYTES = 4096,
};

/* The body of a pass is repeated for `copies` places along `axis`, which are `step` apart. */
typedef struct unrolling {
  int axis, copies;
  int64_t step;
} unrolling;

/* Values of a row that are computed in one pass and kept in scratch memory for later ones. */
typedef struct row_cache {
  int *first_pass;     /* for each expression, the pass that first needs it, from 1 */
  const char **arrays; /* for each expression, where it is kept, or NULL */
} row_cache;

typedef struct inner_pass {
  int n_reduces, n_stores;
  const int *reduces, *stores;
  tn_nest nest;
  unrolling unroll;
  const char *first_block, *end_block;
  const row_cache *cache; /* or NULL */
  int number;
  bool fetches_next_row;
} inner_pass;

static bool is_inner(const tin_kernel *kernel, int axis) { return axis >= kernel->n_kept; }

static int count_reached(const tin_kernel *kernel, const bool *reached, uint32_t along) {
  int count = 0;
  for (int i = 0; reached && i < kernel->n_exprs; i++) {
    const tin_expr *expr = &kernel->exprs[i];
    if (reached[i] && (expr->axes & along) && expr->dtype != TIN_INDEX) count += tn_is_slow_op(expr) ? 8 : 1;
  }
  return count;
}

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

/* The place of copy number `copy`. Past the end of a kept axis it repeats the last point, whose result is dropped. */
static tn_point move_to_copy(tn_point *point, const unrolling *unroll, int copy) {
  tn_printer *printer = point->printer;
  tn_point moved = tn_point_copy(point);
  if (copy == 0) return moved;
  const tin_axis *axis = &printer->kernel->axes[unroll->axis];
  const char *counter =
      tn_format(printer, "(%s + %" PRId64 ")", point->scalars.axes[unroll->axis], copy * unroll->step);
  if (unroll->axis != point->axis && (axis->extent >= 0 || axis->size % unroll->copies != 0))
    counter = tn_format(printer, "least(%s, %s - 1)", counter, tn_print_extent(printer, &moved.scalars, unroll->axis));
  tn_point_move(&moved, unroll->axis, counter);
  return moved;
}

static const char *identity(const tn_point *point, const tin_expr *reduce) {
  return tn_lanes_splat(point, reduce->dtype, tn_identity_text(point->printer, reduce->combine, reduce->dtype));
}

static const char *accumulator(tn_printer *printer, const char *level, int reduce, int copy) {
  return tn_format(printer, "%s%d_%d", level, reduce, copy);
}

static void declare_accumulators(tn_point *point, const inner_pass *pass, const char *level) {
  for (int r = 0; r < pass->n_reduces; r++) {
    const tin_expr *reduce = &point->printer->kernel->exprs[pass->reduces[r]];
    for (int copy = 0; copy < pass->unroll.copies; copy++)
      tn_line(point->printer, "%s %s = %s;", tn_lanes_type(point, reduce->dtype),
              accumulator(point->printer, level, pass->reduces[r], copy), identity(point, reduce));
  }
}

static void accumulate(tn_point *point, const tin_expr *reduce, const char *sum, const char *value) {
  tn_line(point->printer, "%s = %s;", sum, tn_lanes_apply(point, reduce->combine, reduce->dtype, sum, value));
}

/* The number of the point's vector within its row. */
static const char *place_in_row(const tn_point *point) {
  const tin_kernel *kernel = point->printer->kernel;
  const char *place = "0";
  for (int axis = kernel->n_kept; axis < kernel->n_axes; axis++) {
    int lanes = axis == point->axis ? point->lanes : 1;
    place = tn_format(point->printer, "(%s) * %" PRId64 " + (u64)%s / %d", place,
                      tn_ceil_div(kernel->axes[axis].size, lanes), point->scalars.axes[axis], lanes);
  }
  return place;
}

static void name_cached(tn_point *point, const inner_pass *pass, const char *place) {
  for (int i = 0; pass->cache && i < point->printer->kernel->n_exprs; i++)
    if (pass->cache->arrays[i] && pass->cache->first_pass[i] < pass->number)
      tn_point_name(point, i, tn_format(point->printer, "%s[%s]", pass->cache->arrays[i], place));
}

/* The busiest pass fetches the next row's loads, and the first row that is still to be stored. */
static void fetch_next_row(tn_point *point, const inner_pass *pass) {
  tn_printer *printer = point->printer;
  const tin_kernel *kernel = printer->kernel;
  for (int i = 0; kernel->n_kept > 0 && is_inner(kernel, point->axis) && i < kernel->n_exprs; i++) {
    const tin_expr *access = &kernel->exprs[i];
    if (access->op != TIN_OP_LOAD && access->op != TIN_OP_STORE) continue;
    tin_affine address = tin_kernel_affine(kernel, access->src[0]);
    int64_t next_row = address.stride[kernel->n_kept - 1];
    if (!address.exact || address.stride[point->axis] != 1 || next_row == 0) continue;
    bool is_this_row = access->op == TIN_OP_STORE && pass->n_stores == 0;
    tn_line(printer, "__builtin_prefetch(b%d + %s + %" PRId64 ", 0, 2);", access->slot,
            tn_print_value(printer, &point->scalars, access->src[0]), is_this_row ? 0 : next_row);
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
 * load of it fetches the same place some rows on or, in long rows, a place further along. */
static void fetch_stream(const tn_cpu *cpu, tn_point *point, const inner_pass *pass) {
  const tin_kernel *kernel = point->printer->kernel;
  bool walks_columns = !is_inner(kernel, point->axis) && pass->nest.count == 1;
  if (walks_columns && point->axis >= 0 && !is_followed(cpu, kernel, kernel->axes[point->axis].size))
    tn_fetch_ahead(point, pass->reduces, pass->n_reduces, tn_last_axis(&pass->nest), ROWS_AHEAD);
  if (kernel->n_kept == 0 || !is_inner(kernel, point->axis)) return;
  bool has_rows = !is_inner(kernel, pass->unroll.axis);
  int64_t row = TN_MAX(tn_count_points(kernel, tn_inner_axes(kernel)), 1);
  if (is_followed(cpu, kernel, row)) return;
  int64_t rows_on = tn_round_up(tn_ceil_div(FETCH_AHEAD, row), has_rows ? pass->unroll.copies : 1);
  if (row > LONG_ROW)
    tn_fetch_ahead(point, pass->reduces, pass->n_reduces, point->axis, FETCH_AHEAD);
  else
    tn_fetch_ahead(point, pass->reduces, pass->n_reduces, has_rows ? pass->unroll.axis : kernel->n_kept - 1, rows_on);
}

static void write_body(const tn_cpu *cpu, tn_point *point, const inner_pass *pass, const char *level, int copy) {
  tn_printer *printer = point->printer;
  if (!pass->cache) fetch_stream(cpu, point, pass);
  const char *place = pass->cache ? place_in_row(point) : NULL;
  name_cached(point, pass, place);
  for (int r = 0; r < pass->n_reduces; r++) {
    const tin_expr *reduce = &printer->kernel->exprs[pass->reduces[r]];
    const char *value = tn_point_value(point, reduce->src[0]);
    if (point->mask && is_inner(printer->kernel, point->axis))
      value = tn_lanes_select(point, reduce->dtype, point->mask, value, identity(point, reduce));
    accumulate(point, reduce, accumulator(printer, level, pass->reduces[r], copy), value);
  }
  for (int i = 0; pass->cache && i < printer->kernel->n_exprs; i++) {
    if (!pass->cache->arrays[i] || pass->cache->first_pass[i] != pass->number) continue;
    tn_line(printer, "%s[%s] = %s;", pass->cache->arrays[i], place, tn_point_value(point, i));
  }
  if (pass->fetches_next_row) fetch_next_row(point, pass);
  tn_point_store(point, pass->stores, pass->n_stores);
}

static void hoist_roots(tn_point *point, const inner_pass *pass, uint32_t axes) {
  for (int r = 0; r < pass->n_reduces; r++)
    tn_point_hoist(point, point->printer->kernel->exprs[pass->reduces[r]].src[0], axes);
  for (int i = 0; i < pass->n_stores; i++) tn_point_hoist(point, pass->stores[i], axes);
}

/* Each copy computes what it can before the innermost loop, and in it takes what it can from the first copy. */
static void write_block(const tn_cpu *cpu, const tn_point *row, const inner_pass *pass, const char *level) {
  const tn_nest *nest = &pass->nest;
  const unrolling *unroll = &pass->unroll;
  tn_point copies[MAX_COPIES] = {tn_point_copy(row)};
  tn_box box = tn_find_block(&copies[0], nest, "block");
  bool hoists = nest->count > 1 && !pass->cache && (unroll->copies == 1 || tn_last_axis(nest) != unroll->axis);
  for (int i = 0; i < nest->count - hoists; i++) tn_open_loop(&copies[0], &nest->loops[i], &box);
  for (int copy = 1; copy < unroll->copies; copy++) copies[copy] = move_to_copy(&copies[0], unroll, copy);
  if (hoists) {
    for (int copy = 0; copy < unroll->copies; copy++) hoist_roots(&copies[copy], pass, 1u << tn_last_axis(nest));
    const char *counter = tn_open_loop(&copies[0], &nest->loops[nest->count - 1], &box);
    for (int copy = 1; copy < unroll->copies; copy++) tn_point_move(&copies[copy], tn_last_axis(nest), counter);
  }
  for (int copy = 0; copy < unroll->copies; copy++) {
    if (copy > 0) tn_point_borrow(&copies[copy], &copies[0], 1u << unroll->axis);
    write_body(cpu, &copies[copy], pass, level, copy);
  }
}

/* Leaves the results in the accumulators of level "total". */
static void write_pass(tn_writer *writer, tn_point *row, const inner_pass *pass) {
  tn_printer *printer = writer->printer;
  const tin_kernel *kernel = printer->kernel;
  const unrolling *unroll = &pass->unroll;
  if (pass->cache) hoist_roots(row, pass, tn_inner_axes(kernel));
  declare_accumulators(row, pass, "total");

  bool has_blocks = tn_count_blocks(kernel, &pass->nest) > 1;
  int outside = printer->depth;
  tn_line(printer, has_blocks ? "for (i64 block = %s; block < %s; block++) {" : "{", pass->first_block,
          pass->end_block);
  if (has_blocks) declare_accumulators(row, pass, "sum");
  write_block(writer->cpu, row, pass, has_blocks ? "sum" : "total");
  tn_close_to(writer, outside + 1);
  for (int r = 0; has_blocks && r < pass->n_reduces; r++)
    for (int copy = 0, reduce = pass->reduces[r]; copy < unroll->copies; copy++)
      accumulate(row, &kernel->exprs[reduce], accumulator(printer, "total", reduce, copy),
                 accumulator(printer, "sum", reduce, copy));
  tn_close_to(writer, outside);
}

/* The finished value of a REDUCE at one kept point: a vector if it varies along the lanes, else a scalar. */
static const char *result(tn_point *point, const inner_pass *pass, int number, int copy) {
  tn_printer *printer = point->printer;
  const tin_expr *reduce = &printer->kernel->exprs[number];
  const char *total = accumulator(printer, "total", number, copy);
  for (int other = 1; is_inner(printer->kernel, pass->unroll.axis) && other < pass->unroll.copies; other++)
    accumulate(point, reduce, total, accumulator(printer, "total", number, other));
  if (tn_point_varies(point, number)) return total;
  return tn_lanes_reduce(point, is_inner(printer->kernel, point->axis) ? reduce->combine : TIN_OP_NONE, reduce->dtype,
                         total);
}

static void name_results(tn_point *point, const inner_pass *pass) {
  for (int r = 0; r < pass->n_reduces; r++)
    tn_point_name(point, pass->reduces[r], result(point, pass, pass->reduces[r], 0));
}

/* Opens a loop over the kept points that a pass served, and names their results in it. */
static void open_results(tn_point *point, const inner_pass *pass) {
  tn_printer *printer = point->printer;
  const unrolling *unroll = &pass->unroll;
  for (int r = 0; r < pass->n_reduces; r++) {
    int number = pass->reduces[r];
    tin_dtype dtype = printer->kernel->exprs[number].dtype;
    const char *list = "";
    for (int copy = 0; copy < unroll->copies; copy++)
      list = tn_format(printer, "%s%s, ", list, result(point, pass, number, copy));
    const char *type = tn_point_varies(point, number) ? tn_lanes_type(point, dtype) : tn_type_name(dtype);
    tn_line(printer, "const %s results%d[] = {%s};", type, number, list);
  }
  const char *counter =
      tn_format(printer, "(%s + copy * %" PRId64 ")", point->scalars.axes[unroll->axis], unroll->step);
  tn_line(printer, "for (i32 copy = 0; copy < %d && %s < %s; copy++) {", unroll->copies, counter,
          tn_print_extent(printer, &point->scalars, unroll->axis));
  tn_point_move(point, unroll->axis, counter);
  for (int r = 0; r < pass->n_reduces; r++)
    tn_point_name(point, pass->reduces[r], tn_format(printer, "results%d[copy]", pass->reduces[r]));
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
static int find_likest_axis(const tin_kernel *kernel, int vector_axis, int least_size) {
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

static unrolling choose_unrolling(tn_writer *writer, tn_vector_choice vectors, int n_reduces) {
  const tin_kernel *kernel = writer->printer->kernel;
  const bool *reached = tn_reach(writer->printer, kernel->stores, kernel->n_stores, true);
  int size = TN_MAX(count_reached(kernel, reached, tn_inner_axes(kernel)), 1);
  int limit = TN_MIN(MAX_COPIES, TN_MIN(48 / size, writer->cpu->vector_registers / 2 / TN_MAX(n_reduces, 1)));
  int shared = find_shared_axis(kernel, vectors.axis);
  if (shared >= 0 && limit > 1) {
    int64_t count = kernel->axes[shared].size;
    return (unrolling){shared, (int)tn_even_block(count, count <= limit ? limit : TN_MIN(limit, 4), 1), 1};
  }
  if (is_inner(kernel, vectors.axis)) return unroll_vectors(kernel, vectors, TN_MIN(limit, 4));
  unrolling along = unroll_vectors(kernel, vectors, limit);
  int across = along.copies < limit ? find_likest_axis(kernel, vectors.axis, along.copies) : -1;
  return across < 0 ? along : (unrolling){across, (int)tn_even_block(kernel->axes[across].size, limit, 1), 1};
}

/* Most of what a padded window costs is its masks, which the copies along a kept axis share. */
double tn_reduce_cost(tn_writer *writer) {
  const tin_kernel *kernel = writer->printer->kernel;
  tn_vector_choice vectors = tn_choose_vectors(writer, UINT32_MAX);
  int shared = is_inner(kernel, vectors.axis) ? -1 : find_shared_axis(kernel, vectors.axis);
  bool is_padded = false;
  for (int i = 0; i < kernel->n_exprs; i++)
    is_padded |= kernel->exprs[i].op == TIN_OP_LOAD && kernel->exprs[i].src[1] >= 0 &&
                 (kernel->exprs[i].axes & tn_inner_axes(kernel));
  return vectors.cost / (shared >= 0 && is_padded ? (double)TN_MIN(kernel->axes[shared].size, 4) : 1);
}

/* Lays out partial results with the vectors' axis innermost. */
static void place_partials(tn_writer *writer, const tn_nest *kept, const inner_pass *pass, tn_partials *partials) {
  const tin_kernel *kernel = writer->printer->kernel;
  int64_t stride = 1;
  for (int i = kept->count - 1; i >= 0; i--) {
    partials->strides[kept->loops[i].axis] = stride;
    stride *= kernel->axes[kept->loops[i].axis].size;
  }
  partials->split_stride = stride;
  partials->count = pass->n_reduces;
  for (int r = 0; r < pass->n_reduces; r++) {
    partials->reduces[r] = pass->reduces[r];
    partials->places[r] =
        tn_take_shared(writer, partials->n_splits * stride * tin_dtype_size(kernel->exprs[pass->reduces[r]].dtype));
  }
}

static void write_partials(tn_point *point, const tn_partials *partials) {
  tn_printer *printer = point->printer;
  for (int r = 0; r < partials->count; r++) {
    const tin_expr *reduce = &printer->kernel->exprs[partials->reduces[r]];
    const char *to = tn_format(printer, "(%s *)(shared + %zu) + split * %" PRId64, tn_type_name(reduce->dtype),
                               partials->places[r], partials->split_stride);
    for (int axis = 0; axis < printer->kernel->n_kept; axis++)
      if (reduce->axes >> axis & 1)
        to = tn_format(printer, "%s + (i64)%s * %" PRId64, to, point->scalars.axes[axis], partials->strides[axis]);
    tn_point at = tn_point_varies(point, partials->reduces[r]) ? *point : tn_point_along(point, -1, 1);
    tn_point_write(&at, reduce->dtype, to, tn_point_value(&at, partials->reduces[r]));
  }
}

/* How many parts the inner axes are cut into. It may shrink the blocks of `inner` to get enough of them. */
static int64_t count_splits(tn_writer *writer, tn_vector_choice vectors, const tn_nest *kept, tn_nest *inner) {
  const tin_kernel *kernel = writer->printer->kernel;
  int64_t wanted = (int64_t)TN_MIN(vectors.cost / TN_TASK_COST, 8.0 * writer->cpu->threads);
  int64_t splits = tn_ceil_div(TN_MAX(wanted, 1), tn_count_blocks(kernel, kept));
  /* Lanes along a kept axis walk down columns. Short stretches of rows keep that walk close to the order in memory. */
  bool walks_columns = vectors.axis >= 0 && !is_inner(kernel, vectors.axis) && wanted > 1 &&
                       kernel->axes[vectors.axis].size > kept->loops[kept->count - 1].step &&
                       tn_count_points(kernel, tn_inner_axes(kernel)) >= BLOCK_TRIPS;
  if (walks_columns) tn_cut_nest(kernel, inner, 32);
  int64_t blocks = tn_count_blocks(kernel, inner);
  if (walks_columns) splits = TN_MIN(blocks, (1 << 21) / tn_count_points(kernel, tn_kept_axes(kernel)));
  splits = TN_MAX(TN_MIN(splits, blocks), tn_ceil_div(blocks, SPLIT_BLOCKS));
  return tn_ceil_div(blocks, tn_ceil_div(blocks, splits));
}

/* In a padded window, the tap across the lanes decides their mask, or else the place of the lanes themselves. With that
 * loop outside the next, a mask serves a column. */
static void put_masking_loop_outside(const tin_kernel *kernel, tn_nest *nest, int vector_axis) {
  if (nest->count < 2 || vector_axis < 0) return;
  if (is_inner(kernel, vector_axis) && kernel->axes[vector_axis].size > SHORT_ROW) return;
  uint32_t masking = 0;
  for (int i = 0; i < kernel->n_exprs; i++) {
    const tin_expr *test = &kernel->exprs[i];
    if (test->op == TIN_OP_LT && kernel->exprs[test->src[0]].dtype == TIN_INDEX && (test->axes >> vector_axis & 1))
      masking |= test->axes;
  }
  if ((masking & tn_axes_of(nest)) != 1u << tn_last_axis(nest)) return;
  tn_loop *pair = &nest->loops[nest->count - 2], outer = pair[0];
  pair[0] = pair[1];
  pair[1] = outer;
}

static int *list_reduces(tn_printer *printer, int *count) {
  int *reduces = tn_printer_alloc(printer, printer->kernel->n_exprs, sizeof(int));
  for (int i = 0; reduces && i < printer->kernel->n_exprs; i++)
    if (printer->kernel->exprs[i].op == TIN_OP_REDUCE) reduces[(*count)++] = i;
  return reduces;
}

void tn_write_reduce(tn_writer *writer) {
  tn_printer *printer = writer->printer;
  const tin_kernel *kernel = printer->kernel;
  tn_vector_choice vectors = tn_choose_vectors(writer, UINT32_MAX);
  inner_pass pass = {0};
  pass.reduces = list_reduces(printer, &pass.n_reduces);
  pass.unroll = choose_unrolling(writer, vectors, pass.n_reduces);
  pass.nest = nest_with_steps(kernel, tn_inner_axes(kernel), vectors, pass.unroll);
  put_masking_loop_outside(kernel, &pass.nest, vectors.axis);
  tn_cut_nest(kernel, &pass.nest, BLOCK_TRIPS);
  tn_nest kept = nest_with_steps(kernel, tn_kept_axes(kernel), vectors, pass.unroll);
  tn_cut_tasks(kernel, &kept, vectors.cost);

  bool may_split = kernel->n_buffers == writer->n_given && pass.n_reduces <= TN_MAX_TEMPORARIES;
  tn_partials partials = {.n_splits = may_split ? count_splits(writer, vectors, &kept, &pass.nest) : 1};
  if (partials.n_splits > 1) {
    place_partials(writer, &kept, &pass, &partials);
    tn_cut_tasks(kernel, &kept, vectors.cost / (double)partials.n_splits);
  }
  int64_t n_kept = tn_count_blocks(kernel, &kept), blocks = tn_count_blocks(kernel, &pass.nest);
  int64_t share = tn_ceil_div(blocks, partials.n_splits);
  pass.first_block = tn_format(printer, "split * %" PRId64, share);
  pass.end_block = tn_format(printer, "least((split + 1) * %" PRId64 ", %" PRId64 ")", share, blocks);

  tn_point phase = tn_open_phase(writer, partials.n_splits * n_kept);
  tn_line(printer, "const i64 split = %s;",
          partials.n_splits > 1 ? tn_format(printer, "task / %" PRId64, n_kept) : "0");
  tn_point point = tn_point_along(&phase, vectors.axis, vectors.lanes);
  point.walks_in_order = true;
  tn_open_block(&point, &kept, "task");
  write_pass(writer, &point, &pass);
  if (pass.unroll.copies > 1 && !is_inner(kernel, pass.unroll.axis))
    open_results(&point, &pass);
  else
    name_results(&point, &pass);
  if (partials.n_splits > 1)
    write_partials(&point, &partials);
  else
    tn_point_store(&point, kernel->stores, kernel->n_stores);
  tn_close_to(writer, 0);
  if (partials.n_splits > 1) tn_write_finish(writer, &partials);
}

/* For each expression, how many passes must be over before it is known. */
static int *find_depths(tn_printer *printer) {
  const tin_kernel *kernel = printer->kernel;
  int *depths = tn_printer_alloc(printer, kernel->n_exprs, sizeof(int));
  for (int i = 0; depths && i < kernel->n_exprs; i++) {
    const tin_expr *expr = &kernel->exprs[i];
    for (int s = 0; s < 3; s++)
      if (expr->src[s] >= 0) depths[i] = TN_MAX(depths[i], depths[expr->src[s]]);
    depths[i] += expr->op == TIN_OP_REDUCE;
  }
  return depths;
}

/* For each expression, whether computing it at a point of the row takes a costly op. */
static bool *find_costly(tn_printer *printer) {
  const tin_kernel *kernel = printer->kernel;
  bool *costly = tn_printer_alloc(printer, kernel->n_exprs, sizeof(bool));
  for (int i = 0; costly && i < kernel->n_exprs; i++) {
    const tin_expr *expr = &kernel->exprs[i];
    if (!(expr->axes & tn_inner_axes(kernel))) continue;
    costly[i] = tn_is_slow_op(expr);
    for (int s = 0; s < 3; s++) costly[i] |= expr->src[s] >= 0 && costly[expr->src[s]];
  }
  return costly;
}

/* Notes what `pass` computes, and declares arrays for the costly values that it can take from earlier passes. Returns
 * a measure of the work that is left to it. */
static int plan_cache(tn_writer *writer, const tn_point *row, const inner_pass *pass, const bool *costly,
                      row_cache *cache) {
  tn_printer *printer = writer->printer;
  const tin_kernel *kernel = printer->kernel;
  bool *needed = tn_printer_alloc(printer, kernel->n_exprs, sizeof(bool));
  if (!needed) return 1;
  for (int r = 0; r < pass->n_reduces; r++) needed[kernel->exprs[pass->reduces[r]].src[0]] = true;
  for (int i = 0; i < pass->n_stores; i++) needed[pass->stores[i]] = true;
  int64_t places = 1;
  for (int axis = kernel->n_kept; axis < kernel->n_axes; axis++)
    places *= tn_ceil_div(kernel->axes[axis].size, axis == row->axis ? row->lanes : 1);

  for (int i = kernel->n_exprs - 1; i >= 0; i--) {
    const tin_expr *expr = &kernel->exprs[i];
    if (!needed[i] || !(expr->axes & tn_inner_axes(kernel))) continue;
    if (cache->first_pass[i] && costly[i] && expr->dtype != TIN_INDEX && (row->axis < 0 || tn_point_varies(row, i))) {
      int64_t bytes = places * row->lanes * TN_MAX(tin_dtype_size(expr->dtype), 4);
      if (!cache->arrays[i])
        cache->arrays[i] =
            tn_local_array(writer, tn_lanes_type(row, expr->dtype), tn_format(printer, "kept%d", i), bytes);
      needed[i] = false;
      continue;
    }
    if (!cache->first_pass[i]) cache->first_pass[i] = pass->number;
    for (int s = 0; s < 3; s++)
      if (expr->src[s] >= 0) needed[expr->src[s]] = true;
  }
  return TN_MAX(count_reached(kernel, needed, tn_inner_axes(kernel)), 1);
}

/* The REDUCEs of one depth or, after the deepest, the stores that vary along the row. */
static inner_pass gather_pass(tn_printer *printer, const int *depths, int number, bool is_last) {
  const tin_kernel *kernel = printer->kernel;
  int *roots = tn_printer_alloc(printer, kernel->n_exprs, sizeof(int));
  inner_pass pass = {.reduces = roots, .stores = roots, .first_block = "0", .number = number};
  for (int i = 0; roots && !is_last && i < kernel->n_exprs; i++)
    if (kernel->exprs[i].op == TIN_OP_REDUCE && depths[i] == number) roots[pass.n_reduces++] = i;
  for (int i = 0; roots && is_last && i < kernel->n_stores; i++)
    if (kernel->exprs[kernel->stores[i]].axes & tn_inner_axes(kernel)) roots[pass.n_stores++] = kernel->stores[i];
  return pass;
}

static bool is_costly(const tin_kernel *kernel, const inner_pass *pass, const bool *costly) {
  bool found = false;
  for (int r = 0; r < pass->n_reduces; r++) found |= costly[kernel->exprs[pass->reduces[r]].src[0]];
  for (int i = 0; i < pass->n_stores; i++) found |= costly[pass->stores[i]];
  return found;
}

static void write_row_stores(tn_point *row) {
  const tin_kernel *kernel = row->printer->kernel;
  int *stores = tn_printer_alloc(row->printer, kernel->n_stores, sizeof(int)), count = 0;
  for (int i = 0; stores && i < kernel->n_stores; i++)
    if (!(kernel->exprs[kernel->stores[i]].axes & tn_inner_axes(kernel))) stores[count++] = kernel->stores[i];
  tn_point_store(row, stores, count);
}

void tn_write_rows(tn_writer *writer) {
  tn_printer *printer = writer->printer;
  const tin_kernel *kernel = printer->kernel;
  const int *depths = find_depths(printer);
  const bool *costly = find_costly(printer);
  int n_passes = 1;
  for (int i = 0; depths && i < kernel->n_exprs; i++) n_passes = TN_MAX(n_passes, depths[i] + 1);
  row_cache cache = {tn_printer_alloc(printer, kernel->n_exprs, sizeof(int)),
                     tn_printer_alloc(printer, kernel->n_exprs, sizeof(char *))};
  inner_pass *passes = tn_printer_alloc(printer, n_passes, sizeof(inner_pass));
  if (!passes) return;

  tn_vector_choice vectors = tn_choose_vectors(writer, UINT32_MAX);
  tn_nest kept = nest_with_steps(kernel, tn_kept_axes(kernel), vectors, (unrolling){-1});
  tn_cut_tasks(kernel, &kept, vectors.cost);
  tn_point phase = tn_open_phase(writer, tn_count_blocks(kernel, &kept));
  tn_point row = tn_point_along(&phase, vectors.axis, vectors.lanes);
  row.walks_in_order = true;
  int busiest = 0, most_work = 0;
  for (int i = 0; i < n_passes; i++) {
    inner_pass *pass = &passes[i];
    *pass = gather_pass(printer, depths, i + 1, i == n_passes - 1);
    pass->cache = &cache;
    int work = plan_cache(writer, &row, pass, costly, &cache);
    if (work > most_work) busiest = i;
    most_work = TN_MAX(most_work, work);
    bool waits_on_sums = pass->n_reduces > 0 && is_inner(kernel, vectors.axis);
    pass->unroll = unroll_vectors(kernel, vectors, waits_on_sums ? TN_MIN(4, 8 / work) : 1);
    pass->nest = nest_with_steps(kernel, tn_inner_axes(kernel), vectors, pass->unroll);
    if (pass->n_reduces > 0) tn_cut_nest(kernel, &pass->nest, BLOCK_TRIPS);
    pass->end_block = tn_format(printer, "%" PRId64, tn_count_blocks(kernel, &pass->nest));
  }
  /* The processor's own prefetcher keeps up with long rows, unless a pass dwells on them. */
  passes[busiest].fetches_next_row =
      tn_count_points(kernel, tn_inner_axes(kernel)) <= LONG_ROW || is_costly(kernel, &passes[busiest], costly);

  tn_open_block(&row, &kept, "task");
  for (int i = 0; i < n_passes; i++) {
    if (passes[i].n_reduces + passes[i].n_stores > 0) write_pass(writer, &row, &passes[i]);
    name_results(&row, &passes[i]);
  }
  write_row_stores(&row);
  tn_close_to(writer, 0);
}
