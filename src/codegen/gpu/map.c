/* Elementwise kernels. Neighbouring threads take neighbouring vectors of the output. Where an input runs along
 * another axis, each thread takes a small square instead, reads its columns and writes its rows. */
#include "codegen/gpu/pass.h"

enum { MAX_PACKETS = 4, SQUARE_SIDE = 4, CACHED_POINTS = 1 << 17 };

static void map_in_order(tn_writer *w, const tin_kernel *kernel, int axis) {
  tn_roots stores = tn_stores_of(kernel);
  tn_nest nest = tn_nest_over(kernel, tn_kept_axes(kernel), axis);
  int width = tn_vector_width(w, kernel, stores, axis);
  /* Narrow accesses need several in flight to fill the memory bus. */
  int n_packets = nest.size / MAX_PACKETS >= tn_full_load(w) ? TN_MAX(MAX_PACKETS / width, 1) : 1;
  int threads = tn_power_of_two(nest.size / width, 32, tn_block_size(w));
  int per_block = threads * width * n_packets;

  tn_begin_pass(w, tn_ceil_div(nest.size, per_block), threads, 0);
  tn_cut_grid(w, kernel, &nest, 1, per_block);
  NOTE("map in order, by vectors of %d", width);
  tn_iteration at = tn_iteration_new(w, kernel);
  tn_measure(w, &at, &nest, true);
  tn_type type = tn_counter_type(nest.size);
  LET(first, type, "($)$ * $ + $ * $", type, w->grid->block, per_block, w->grid->thread, width);
  if (nest.is_symbolic)
    IF ("$ >= $", first, nest.points) ADD(TN_RETURN);
  tn_packet packets[MAX_PACKETS];
  for (int i = 0; i < n_packets; i++) {
    packets[i] = tn_packet_at(w, &at, &nest, F("$ + $", first, i * threads * width), width, nest.size % per_block != 0);
    tn_packet_compute(w, &packets[i], stores);
  }
  for (int i = 0; i < n_packets; i++) tn_packet_store(w, &packets[i], stores);
}

/* Column number `lane` of a square that is kept as rows. */
static tn_packet column_of(const tn_packet *rows, int height, int axis, int lane) {
  tn_packet column = {.axis = axis, .width = height};
  for (int row = 0; row < height; row++) column.lanes[row] = rows[row].lanes[lane];
  return column;
}

static void map_in_squares(tn_writer *w, const tin_kernel *kernel, int along, int across) {
  tn_roots stores = tn_stores_of(kernel);
  tn_nest columns = tn_nest_over(kernel, 1u << along, along);
  tn_nest rows = tn_nest_over(kernel, tn_kept_axes(kernel) & ~columns.axes, across);
  int width = tn_vector_width(w, kernel, stores, along);
  int height = TN_MIN(tn_vector_width(w, kernel, stores, across), SQUARE_SIDE);
  int threads = tn_block_size(w), wide = tn_power_of_two(columns.size / width, 1, 8), tall = threads / wide;

  tn_begin_pass(w, tn_ceil_div(columns.size, wide * width) * tn_ceil_div(rows.size, tall * height), threads, 0);
  tn_cut_grid(w, kernel, &rows, 1, tall * height);
  NOTE("map by transposed squares of %d x %d", height, width);
  tn_iteration at = tn_iteration_new(w, kernel);
  tn_measure(w, &at, &columns, true);
  tn_measure(w, &at, &rows, true);
  tn_type type = tn_counter_type(TN_MAX(rows.size, columns.size));
  tn_formula *block = F("($)$", type, w->grid->block), *thread = w->grid->thread;
  tn_formula *blocks_along = tn_count_spans(w, kernel, &columns, wide * width);
  LET(x, type, "($ % $ * $ + $ % $) * $", block, blocks_along, wide, thread, wide, width);
  LET(y, type, "($ / $ * $ + $ / $) * $", block, blocks_along, tall, thread, wide, height);
  IF ("$ >= $ || $ >= $", x, columns.points, y, rows.points) ADD(TN_RETURN);

  tn_packet edge = tn_packet_at(w, &at, &rows, y, height, false), square[SQUARE_SIDE];
  for (int row = 0; row < height; row++) square[row] = tn_packet_at(w, &edge.lanes[row], &columns, x, width, false);
  for (int lane = 0; lane < width; lane++) {
    tn_packet column = column_of(square, height, across, lane);
    tn_packet_load(w, &column, stores);
  }
  for (int row = 0; row < height; row++) tn_packet_compute(w, &square[row], stores);
  for (int row = 0; row < height; row++) tn_packet_store(w, &square[row], stores);
}

/* The axis along which some load is dense though `along` is not, or -1. The load must be as large as the result, or
 * too large for a multiprocessor's cache. */
static int find_crossing_axis(const tin_kernel *kernel, int along) {
  int64_t points = tn_count_points(kernel, tn_kept_axes(kernel));
  for (int i = 0; i < kernel->n_exprs && points >= 4096; i++) {
    const tin_expr *load = &kernel->exprs[i];
    if (load->op != TIN_OP_LOAD || tn_count_points(kernel, load->axes) < TN_MIN(points, CACHED_POINTS)) continue;
    tin_affine address = tin_kernel_affine(kernel, load->src[0]);
    for (int axis = 0; axis < kernel->n_kept && address.stride[along] >= 8; axis++)
      if (address.stride[axis] == 1 && kernel->axes[axis].size >= 4) return axis;
  }
  return -1;
}

void tn_gpu_map(tn_writer *w, const tin_kernel *kernel) {
  int along = kernel->n_kept - 1;
  int across = along < 0 ? -1 : find_crossing_axis(kernel, along);
  if (across >= 0)
    map_in_squares(w, kernel, along, across);
  else
    map_in_order(w, kernel, along);
}
