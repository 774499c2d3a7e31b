/* The M, N and K axes are each taken as one flat axis. For a tile of the result, slabs of both operands are evaluated
 * into dense panels and multiplied in float32; the slabs' products add up in double, so long sums stay accurate. */
#include "backend/interpreter/contraction.h"

#include <string.h>

enum { MOST_ROWS = 64, MOST_COLUMNS = 96, MOST_DEPTH = 64, PATCH_ROWS = 4, PATCH_COLUMNS = 8 };

typedef float float4 __attribute__((vector_size(16)));

typedef struct tile {
  int64_t first_row, first_column;
  int rows, columns; /* in use */
  int height, width; /* of the arrays */
  double *sums;      /* [height][width] */
  float *a, *b;      /* [depth][height] and [depth][width] */
} tile;

bool tn_is_tiled(const tin_kernel *kernel) {
  if (kernel->kind != TIN_KERNEL_CONTRACTION) return false;
  tin_contraction product = kernel->contraction;
  return kernel->exprs[product.sum].dtype == TIN_FLOAT32 &&
         tn_most_points(kernel, product.m | product.n) >= PATCH_ROWS * PATCH_COLUMNS;
}

static tn_lane_shape lanes_along(const tin_kernel *kernel, uint32_t axes, int most, int multiple) {
  int64_t points = TN_MAX(TN_MIN(tn_most_points(kernel, axes), most), 1);
  return (tn_lane_shape){axes, (int)(points + multiple - 1) / multiple * multiple};
}

bool tn_tiling_build(tn_arena *arena, const tin_kernel *kernel, tn_tile_routines *tiling) {
  tin_contraction product = kernel->contraction;
  tn_lane_shape rows = lanes_along(kernel, product.m, MOST_ROWS, PATCH_ROWS);
  tn_lane_shape columns = lanes_along(kernel, product.n, MOST_COLUMNS, PATCH_COLUMNS);
  tiling->depth = lanes_along(kernel, tn_inner_axes(kernel), MOST_DEPTH, 1).width;
  tiling->bytes = sizeof(double) * rows.width * columns.width +
                  sizeof(float) * tiling->depth * ((size_t)rows.width + columns.width);
  return tn_routine_build(arena, kernel, rows, &product.a, 1, &tiling->a) &&
         tn_routine_build(arena, kernel, columns, &product.b, 1, &tiling->b) &&
         tn_routine_build(arena, kernel, columns, kernel->stores, kernel->n_stores, &tiling->finish);
}

/* Evaluates an operand for the machine's block of lanes, at `depth` points along K from `first`. */
static void pack(const tn_routine *operand, const tin_kernel *kernel, int expr, tn_machine *machine, int64_t first,
                 int depth, float *panel) {
  static const tin_expr widen = {.op = TIN_OP_CAST, .dtype = TIN_FLOAT32};
  tin_dtype dtype = kernel->exprs[expr].dtype;
  const void *values = machine->registers + operand->result;
  for (int k = 0; k < depth; k++, panel += operand->lanes.width) {
    uint64_t moved = tn_seek(machine, tn_inner_axes(kernel), first + k);
    tn_routine_run(operand, machine, k == 0 ? TN_EVERYTHING : moved);
    if (dtype == TIN_FLOAT32)
      memcpy(panel, values, sizeof(float) * machine->count);
    else
      tn_lanes_compute(&widen, dtype, panel, values, NULL, NULL, machine->count);
    for (int lane = machine->count; lane % PATCH_COLUMNS != 0 && lane < operand->lanes.width; lane++) panel[lane] = 0;
  }
}

static void multiply_patch(const tile *part, int row, int column, int depth) {
  float4 sums[PATCH_ROWS][2] = {0};
  const float *a = part->a + row, *b = part->b + column;
  for (int k = 0; k < depth; k++, a += part->height, b += part->width) {
    const float4 *across = (const float4 *)b;
#pragma GCC unroll 4
    for (int i = 0; i < PATCH_ROWS; i++) {
      sums[i][0] += a[i] * across[0];
      sums[i][1] += a[i] * across[1];
    }
  }
#pragma GCC unroll 4
  for (int i = 0; i < PATCH_ROWS; i++) {
    double *totals = part->sums + (ptrdiff_t)(row + i) * part->width + column;
    float4 left = sums[i][0], right = sums[i][1];
    for (int j = 0; j < 4; j++) {
      totals[j] += left[j];
      totals[j + 4] += right[j];
    }
  }
}

static void set_lanes(tn_machine *machine, int64_t first, int count) {
  machine->first_lane = first;
  machine->count = count;
}

static void add_slab(const tn_tile_routines *tiling, const tin_kernel *kernel, tn_machine *machine, const tile *part,
                     int64_t first, int depth) {
  set_lanes(machine, part->first_row, part->rows);
  pack(&tiling->a, kernel, kernel->contraction.a, machine, first, depth, part->a);
  set_lanes(machine, part->first_column, part->columns);
  pack(&tiling->b, kernel, kernel->contraction.b, machine, first, depth, part->b);
  for (int row = 0; row < part->rows; row += PATCH_ROWS)
    for (int column = 0; column < part->columns; column += PATCH_COLUMNS) multiply_patch(part, row, column, depth);
}

static void compute_tile(const tn_tile_routines *tiling, const tin_kernel *kernel, tn_machine *machine,
                         const tile *part) {
  memset(part->sums, 0, sizeof(double) * part->height * part->width);
  int64_t length = tn_points(machine, tn_inner_axes(kernel));
  for (int64_t first = 0; first < length; first += tiling->depth)
    add_slab(tiling, kernel, machine, part, first, (int)TN_MIN(length - first, tiling->depth));

  set_lanes(machine, part->first_column, part->columns);
  for (int row = 0; row < part->rows; row++) {
    for (int i = 0; i < part->columns; i++) machine->totals[i] = (tn_total){{.f = part->sums[row * part->width + i]}};
    uint64_t moved = tn_seek(machine, kernel->contraction.m, part->first_row + row);
    tn_routine_run(&tiling->finish, machine, row == 0 ? TN_EVERYTHING : moved);
  }
}

void tn_tiling_run(const tn_tile_routines *tiling, const tin_kernel *kernel, tn_machine *machine, void *memory) {
  tin_contraction product = kernel->contraction;
  tile part = {.height = tiling->a.lanes.width, .width = tiling->b.lanes.width, .sums = memory};
  part.a = (float *)(part.sums + (ptrdiff_t)part.height * part.width);
  part.b = part.a + (ptrdiff_t)tiling->depth * part.height;

  uint32_t batch = tn_kept_axes(kernel) & ~(product.m | product.n);
  int64_t n_rows = tn_points(machine, product.m), n_columns = tn_points(machine, product.n);
  for (int64_t item = 0; item < tn_points(machine, batch); item++) {
    tn_seek(machine, batch, item);
    for (part.first_row = 0; part.first_row < n_rows; part.first_row += part.height) {
      for (part.first_column = 0; part.first_column < n_columns; part.first_column += part.width) {
        part.rows = (int)TN_MIN(n_rows - part.first_row, part.height);
        part.columns = (int)TN_MIN(n_columns - part.first_column, part.width);
        compute_tile(tiling, kernel, machine, &part);
      }
    }
  }
}
