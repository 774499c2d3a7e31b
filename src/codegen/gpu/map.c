/* Elementwise kernels. Neighbouring threads take neighbouring vectors of the output. Where an input runs along another
 * axis, each thread takes a small square instead, reads its columns and writes its rows. */
#include "codegen/gpu/writer.h"

enum { MAX_RUNS = 4, SQUARE_SIDE = 4 };

static void map_in_order(tn_writer *writer, int axis) {
  const tin_kernel *kernel = writer->kernel;
  tn_space space = tn_space_of(kernel, tn_kept_axes(kernel), axis);
  int width = tn_gpu_vector_width(writer, kernel->stores, kernel->n_stores, axis);
  /* Narrow accesses need several in flight to fill the memory bus. */
  int n_runs = space.size / MAX_RUNS >= tn_gpu_full_load(writer) ? TN_MAX(MAX_RUNS / width, 1) : 1;
  int threads = tn_power_of_two(space.size / width, 32, tn_gpu_block_size(writer));
  int per_block = threads * width * n_runs;

  tn_gpu_begin_pass(writer, tn_ceil_div(space.size, per_block), threads, 0);
  tn_frame frame = tn_frame_new(writer->printer);
  tn_gpu_measure(writer, &frame, &space, true);
  const char *type = tn_counter_type(space.size);
  const char *first = LET(type, "(%s)block * %d + thread * %d", type, per_block, width);
  if (space.symbolic) LINE("if (%s >= %s) return;", first, space.count);
  tn_run runs[MAX_RUNS];
  for (int i = 0; i < n_runs; i++) {
    const char *position = TEXT("%s + %d", first, i * threads * width);
    runs[i] = tn_gpu_run(writer, &frame, &space, position, width, space.size % per_block != 0);
    tn_gpu_compute(writer, &runs[i], kernel->stores, kernel->n_stores);
  }
  for (int i = 0; i < n_runs; i++) tn_gpu_store(writer, &runs[i], kernel->stores, kernel->n_stores);
  tn_gpu_end_pass(writer);
}

/* Column number `lane` of a square that is kept as rows. */
static tn_run column_of(const tn_run *rows, int height, int axis, int lane) {
  tn_run column = {.axis = axis, .width = height};
  for (int row = 0; row < height; row++) column.lanes[row] = rows[row].lanes[lane];
  return column;
}

static void map_in_squares(tn_writer *writer, int along, int across) {
  const tin_kernel *kernel = writer->kernel;
  tn_space columns = tn_space_of(kernel, 1u << along, along);
  tn_space rows = tn_space_of(kernel, tn_kept_axes(kernel) & ~columns.mask, across);
  int width = tn_gpu_vector_width(writer, kernel->stores, kernel->n_stores, along);
  int height = TN_MIN(tn_gpu_vector_width(writer, kernel->stores, kernel->n_stores, across), SQUARE_SIDE);
  int threads = tn_gpu_block_size(writer), threads_along = tn_power_of_two(columns.size / width, 1, 8);
  int64_t blocks_along = tn_ceil_div(columns.size / width, threads_along);

  tn_gpu_begin_pass(writer, blocks_along * tn_ceil_div(rows.size / height, threads / threads_along), threads, 0);
  tn_frame frame = tn_frame_new(writer->printer);
  tn_gpu_measure(writer, &frame, &columns, true);
  tn_gpu_measure(writer, &frame, &rows, true);
  const char *type = tn_counter_type(TN_MAX(rows.size, columns.size)), *per_row = tn_gpu_number(writer, blocks_along);
  const char *x =
      LET(type, "((%s)block %% %s * %d + thread %% %d) * %d", type, per_row, threads_along, threads_along, width);
  const char *y = LET(type, "((%s)block / %s * %d + thread / %d) * %d", type, per_row, threads / threads_along,
                      threads_along, height);
  LINE("if (%s >= %s || %s >= %s) return;", x, columns.count, y, rows.count);

  tn_run edge = tn_gpu_run(writer, &frame, &rows, y, height, false), square[SQUARE_SIDE];
  for (int row = 0; row < height; row++) square[row] = tn_gpu_run(writer, &edge.lanes[row], &columns, x, width, false);
  for (int lane = 0; lane < width; lane++) {
    tn_run column = column_of(square, height, across, lane);
    tn_gpu_load(writer, &column, kernel->stores, kernel->n_stores);
  }
  for (int row = 0; row < height; row++) tn_gpu_compute(writer, &square[row], kernel->stores, kernel->n_stores);
  for (int row = 0; row < height; row++) tn_gpu_store(writer, &square[row], kernel->stores, kernel->n_stores);
  tn_gpu_end_pass(writer);
}

/* The axis along which some full-size load is dense though `along` is not, or -1. */
static int find_crossing_axis(tn_writer *writer, int along) {
  const tin_kernel *kernel = writer->kernel;
  int64_t points = tn_space_of(kernel, tn_kept_axes(kernel), -1).size;
  for (int i = 0; i < kernel->n_exprs && points >= 4096; i++) {
    const tin_expr *load = &kernel->exprs[i];
    if (load->op != TIN_OP_LOAD || load->axes != tn_kept_axes(kernel)) continue;
    tin_affine address = tin_kernel_affine(kernel, load->src[0]);
    for (int axis = 0; axis < kernel->n_kept && address.stride[along] >= 8; axis++)
      if (address.stride[axis] == 1 && kernel->axes[axis].size >= 4) return axis;
  }
  return -1;
}

void tn_gpu_map(tn_writer *writer) {
  int along = writer->kernel->n_kept - 1;
  int across = along < 0 ? -1 : find_crossing_axis(writer, along);
  if (across >= 0)
    map_in_squares(writer, along, across);
  else
    map_in_order(writer, along);
}
