/* SCAN, SORT and SCATTER kernels, which walk their one inner axis in order. Tasks share out the kept points, and
 * vectors, where there are any, lie along a kept axis or along a scan's own. */
#include <inttypes.h>

#include "codegen/vector/writer.h"

enum { SHARED_CACHE_BYTES = 8 << 20, WRITES_AHEAD = 8 };

static int find_op(const tin_kernel *kernel, tin_op op) {
  int expr = 0;
  while (kernel->exprs[expr].op != op) expr++;
  return expr;
}

static void open_inner_loop(tn_point *point) {
  const tin_kernel *kernel = point->printer->kernel;
  tn_nest inner = tn_nest_over(kernel, tn_inner_axes(kernel), -1);
  if (point->axis == kernel->n_kept) inner.loops[0].step = point->lanes;
  tn_open_block(point, &inner, "0");
}

/* Opens the phase, and gives a point with `vectors` and the nest of the kept axes. Along the vectors, a task takes at
 * least `least_share` points. */
static tn_point open_tasks(tn_writer *writer, tn_vector_choice vectors, int64_t least_share, tn_nest *kept) {
  const tin_kernel *kernel = writer->printer->kernel;
  *kept = tn_nest_over(kernel, tn_kept_axes(kernel), vectors.axis);
  tn_loop *loop = tn_loop_of(kept, vectors.axis);
  if (loop) loop->step = vectors.lanes;
  tn_cut_tasks(kernel, kept, vectors.cost);
  if (loop) {
    int64_t share = tn_ceil_div(kernel->axes[vectors.axis].size, writer->cpu->threads);
    loop->block = TN_MAX(loop->block, tn_round_up(TN_MAX(TN_MIN(share, 16 * loop->step), least_share), loop->step));
  }
  tn_point phase = tn_open_phase(writer, tn_count_blocks(kernel, kept));
  phase.walks_in_order = true;
  return tn_point_along(&phase, vectors.axis, vectors.lanes);
}

/* Scanning within a vector regroups the terms, which may only change how they round in float64. */
static bool can_regroup(const tin_expr *scan) {
  bool is_exact = !tin_dtype_is_float(scan->dtype) && scan->dtype != TIN_BOOL;
  return is_exact || (scan->dtype == TIN_FLOAT32 && scan->combine == TIN_OP_ADD);
}

/* Gives each lane of `x` the total of the lanes up to it. */
static const char *scan_lanes(const tn_point *point, tin_op combine, tin_dtype dtype, const char *x) {
  tn_printer *printer = point->printer;
  const char *type = tn_lanes_type(point, dtype);
  const char *identity = tn_lanes_splat(point, dtype, tn_identity_text(printer, combine, dtype));
  x = tn_let(printer, type, "%s", x);
  for (int distance = 1; distance < point->lanes; distance *= 2) {
    const char *earlier = tn_format(printer, "shift_%d_%s(%s, %s)", distance, type, x, identity);
    x = tn_let(printer, type, "%s", tn_lanes_apply(point, combine, dtype, earlier, x));
  }
  return x;
}

void tn_write_scan(tn_writer *writer) {
  tn_printer *printer = writer->printer;
  const tin_kernel *kernel = printer->kernel;
  int number = find_op(kernel, TIN_OP_SCAN);
  const tin_expr *scan = &kernel->exprs[number];
  /* A running sum cannot be blocked, so it is kept in float64 instead. */
  tin_dtype wide = scan->dtype == TIN_FLOAT32 && scan->combine == TIN_OP_ADD ? TIN_FLOAT64 : scan->dtype;
  tn_vector_choice vectors =
      tn_choose_vectors(writer, scan->axes & (can_regroup(scan) ? UINT32_MAX : tn_kept_axes(kernel)));
  if (wide == TIN_FLOAT64 && vectors.axis >= 0) vectors.lanes = writer->cpu->vector_bytes / 8;

  tn_nest kept;
  tn_point point = open_tasks(writer, vectors, 1, &kept);
  tn_open_block(&point, &kept, "task");
  tn_line(printer, "%s running = %s;", tn_lanes_type(&point, wide),
          tn_lanes_splat(&point, wide, tn_identity_text(printer, scan->combine, wide)));
  open_inner_loop(&point);
  const char *next = tn_lanes_cast(&point, wide, scan->dtype, tn_point_value(&point, scan->src[0]));
  if (point.axis == kernel->n_kept) {
    next = scan_lanes(&point, scan->combine, wide, next);
    tn_line(printer, "running = %s;", tn_lanes_splat(&point, wide, tn_format(printer, "running[%d]", point.lanes - 1)));
  }
  tn_line(printer, "running = %s;", tn_lanes_apply(&point, scan->combine, wide, "running", next));
  const char *type = tn_lanes_type(&point, scan->dtype);
  tn_point_name(&point, number, tn_let(printer, type, "%s", tn_lanes_cast(&point, scan->dtype, wide, "running")));
  tn_point_store(&point, kernel->stores, kernel->n_stores);
  tn_close_to(writer, 0);
}

/* An unsigned integer of `bits` bits that sorts as `x` does, with NaN last and the two zeros equal. */
static const char *sort_key(tn_printer *printer, tin_dtype dtype, int bits, const char *x) {
  const char *word = tn_format(printer, "u%d", bits), *top = tn_format(printer, "((%s)1 << %d)", word, bits - 1);
  if (dtype == TIN_BOOL || tin_dtype_is_unsigned(dtype)) return x;
  if (!tin_dtype_is_float(dtype)) return tn_format(printer, "((%s)%s ^ %s)", word, x, top);
  x = tn_cast_text(printer, bits == 64 ? TIN_FLOAT64 : TIN_FLOAT32, dtype, x);
  const char *pattern = tn_let(printer, word, "bits_from_f%d(%s)", bits, x);
  return tn_let(printer, word, "%s != %s ? -1 : %s < 0 ? ~%s : %s | %s", x, x, x, pattern, pattern, top);
}

void tn_write_sort(tn_writer *writer) {
  tn_printer *printer = writer->printer;
  const tin_kernel *kernel = printer->kernel;
  int number = find_op(kernel, TIN_OP_ARGSORT), axis = kernel->n_kept;
  const tin_expr *sort = &kernel->exprs[number], *value = &kernel->exprs[sort->src[0]];
  int bits = tin_dtype_size(value->dtype) == 8 ? 64 : 32;
  int64_t length = kernel->axes[axis].size;

  tn_nest kept;
  double cost = 30.0 * (double)tn_count_points(kernel, UINT32_MAX);
  tn_point row = open_tasks(writer, (tn_vector_choice){-1, 1, cost}, 1, &kept);
  tn_local_array(writer, tn_format(printer, "u%d", bits), "keys", 2 * length * (bits / 8));
  tn_local_array(writer, "i32", "order", 2 * length * 4);
  tn_open_block(&row, &kept, "task");
  int depth = printer->depth;

  tn_point point = tn_point_copy(&row);
  open_inner_loop(&point);
  const char *key = sort_key(printer, value->dtype, bits, tn_point_value(&point, sort->src[0]));
  tn_line(printer, "keys[%s] = %s(u%d)%s;", point.scalars.axes[axis], sort->value.i ? "~" : "", bits, key);
  tn_close_to(writer, depth);

  tn_line(printer, "const i32 *sorted = sort_u%dx1(keys, order, %s);", bits,
          tn_print_extent(printer, &row.scalars, axis));
  open_inner_loop(&row);
  tn_point_name(&row, number, tn_format(printer, "sorted[%s]", row.scalars.axes[axis]));
  tn_point_store(&row, kernel->stores, kernel->n_stores);
  tn_close_to(writer, 0);
}

/* Opens the loop along one written row, and fetches the place of a later write. */
static void open_fetching_row(tn_point *point, const tn_loop *loop, const tn_box *box) {
  tn_printer *printer = point->printer;
  const tin_kernel *kernel = printer->kernel;
  const tin_expr *store = &kernel->exprs[kernel->stores[0]];
  tn_point later = tn_point_along(point, -1, 1);
  const char *extent = tn_print_extent(printer, &point->scalars, kernel->n_kept);
  tn_point_move(
      &later, kernel->n_kept,
      tn_format(printer, "least((i64)%s + %d, %s - 1)", point->scalars.axes[kernel->n_kept], WRITES_AHEAD, extent));
  tn_point_hoist(&later, store->src[0], 1u << loop->axis);
  tn_point_move(&later, loop->axis, tn_open_loop(point, loop, box));
  tn_line(printer, "__builtin_prefetch(b%d + %s, 0, 2);", store->slot, tn_point_value(&later, store->src[0]));
}

void tn_write_scatter(tn_writer *writer) {
  const tin_kernel *kernel = writer->printer->kernel;
  tn_vector_choice vectors = tn_choose_vectors(writer, tn_kept_axes(kernel));
  /* Threads that split the short rows of a table in cache would take its lines from each other. */
  const tin_kernel_buffer *table = &kernel->buffers[kernel->exprs[kernel->stores[0]].slot];
  int size = tin_dtype_size(table->dtype);
  bool is_cached = table->size * size <= SHARED_CACHE_BYTES;
  tn_nest kept;
  tn_point point = open_tasks(writer, vectors, is_cached ? 8 * TN_CACHE_LINE / size : 1, &kept);
  tn_box box = tn_find_block(&point, &kept, "task");
  /* The loop over vectors goes inside the ordered one, so that it runs along whole rows. */
  int n_outside = kept.count - (vectors.axis >= 0);
  for (int i = 0; i < n_outside; i++) tn_open_loop(&point, &kept.loops[i], &box);
  open_inner_loop(&point);
  if (vectors.axis >= 0) {
    tn_point_hoist(&point, kernel->stores[0], 1u << vectors.axis);
    if (table->size * size < TN_MIN_FETCHED_BYTES)
      tn_open_loop(&point, &kept.loops[n_outside], &box);
    else
      open_fetching_row(&point, &kept.loops[n_outside], &box);
    tn_fetch_ahead(&point, kernel->stores, 1, kernel->n_kept, WRITES_AHEAD);
  }
  tn_point_store(&point, kernel->stores, kernel->n_stores);
  tn_close_to(writer, 0);
}
