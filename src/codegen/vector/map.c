/* MAP kernels: one loop nest, with vectors along the axis where they cost least.
 *
 * A load that is contiguous along another axis would be a gather. Instead the nest walks square tiles of the two axes:
 * it loads each tile by whole vectors, and transposes it in registers. */
#include "codegen/vector/writer.h"

enum { MAX_TURNED = 4, TILES_ACROSS = 8 };

/* The loads that are transposed, and the axis along which they are contiguous. */
typedef struct turned_loads {
  int axis, count;
  int loads[MAX_TURNED];
} turned_loads;

static bool can_turn(const tin_kernel *kernel, const tin_expr *load, int across, int along) {
  tin_affine address = tin_kernel_affine(kernel, load->src[0]);
  if (address.irregular >> across & 1 || address.stride[across] != 1) return false;
  bool is_gathered = (address.irregular >> along & 1) || (address.stride[along] != 0 && address.stride[along] != 1);
  return is_gathered && load->dtype != TIN_BOOL && kernel->axes[across].size >= 4;
}

static turned_loads find_turned_loads(const tin_kernel *kernel, tn_vector_choice vectors) {
  turned_loads best = {.axis = -1};
  for (int axis = 0; vectors.axis >= 0 && axis < kernel->n_axes; axis++) {
    turned_loads turned = {axis};
    for (int i = 0; axis != vectors.axis && i < kernel->n_exprs && turned.count < MAX_TURNED; i++)
      if (kernel->exprs[i].op == TIN_OP_LOAD && can_turn(kernel, &kernel->exprs[i], axis, vectors.axis))
        turned.loads[turned.count++] = i;
    if (turned.count > best.count) best = turned;
  }
  return best;
}

/* Opens a loop over the lanes' worth of `axis` from the point's place on it, and returns the count from there. */
static const char *open_tile_side(tn_point *point, int axis, int lanes) {
  tn_printer *printer = point->printer;
  const char *start = point->scalars.axes[axis], *extent = tn_print_extent(printer, &point->scalars, axis);
  tn_line(printer, "for (i32 side = 0; side < least(%d, %s - %s); side++) {", lanes, extent, start);
  tn_point_move(point, axis, tn_format(printer, "(%s + side)", start));
  return "side";
}

static void load_tiles(tn_point *point, const turned_loads *turned) {
  tn_printer *printer = point->printer;
  for (int i = 0; i < turned->count; i++) {
    const char *type = tn_lanes_type(point, printer->kernel->exprs[turned->loads[i]].dtype);
    tn_line(printer, "%s tile%d[%d];", type, i, point->lanes);
    tn_point across = tn_point_along(point, turned->axis, point->lanes);
    tn_point_move(&across, turned->axis, point->scalars.axes[turned->axis]);
    const char *row = open_tile_side(&across, point->axis, point->lanes);
    tn_fetch_ahead(&across, &turned->loads[i], 1, turned->axis, 2 * (int64_t)point->lanes);
    tn_line(printer, "tile%d[%s] = %s;", i, row, tn_point_value(&across, turned->loads[i]));
    tn_line(printer, "}");
    tn_line(printer, "transpose_%s(tile%d);", type, i);
  }
  const char *row = open_tile_side(point, turned->axis, point->lanes);
  for (int i = 0; i < turned->count; i++)
    tn_point_name(point, turned->loads[i], tn_format(printer, "tile%d[%s]", i, row));
}

/* The usual choice counts a gather for each load that can be transposed, so the stores' own axis is priced again. */
static tn_vector_choice choose_vectors(tn_writer *writer) {
  const tin_kernel *kernel = writer->printer->kernel;
  tn_vector_choice usual = tn_choose_vectors(writer, tn_kept_axes(kernel));
  if (kernel->n_kept < 2) return usual;
  const bool *reached = tn_reach(writer->printer, kernel->stores, kernel->n_stores, true);
  tn_vector_choice last = tn_price(writer, reached, tn_kept_axes(kernel), kernel->n_kept - 1);
  turned_loads turned = find_turned_loads(kernel, last);
  if (turned.count == 0) return usual;
  double points = (double)tn_count_points(kernel, tn_kept_axes(kernel));
  double in_tile =
      (double)(TN_MIN(kernel->axes[turned.axis].size, last.lanes) * TN_MIN(kernel->axes[last.axis].size, last.lanes));
  last.cost -= turned.count * points * (2 - 6 * last.lanes / in_tile);
  return last.cost < usual.cost ? last : usual;
}

void tn_write_map(tn_writer *writer) {
  const tin_kernel *kernel = writer->printer->kernel;
  tn_vector_choice vectors = choose_vectors(writer);
  turned_loads turned = find_turned_loads(kernel, vectors);

  /* Short axes inside the vectors' own stay there, so that memory is still walked in order. */
  bool stays_in_place = vectors.axis >= 0 && tn_count_points(kernel, ~tn_first_axes(vectors.axis + 1)) <= 16;
  tn_nest nest = tn_nest_over(kernel, tn_kept_axes(kernel), stays_in_place ? -1 : vectors.axis);
  if (vectors.axis >= 0) tn_loop_of(&nest, vectors.axis)->step = vectors.lanes;
  if (turned.count) tn_loop_of(&nest, turned.axis)->step = vectors.lanes;
  bool in_pieces = vectors.axis >= 0 && vectors.axis == tn_last_axis(&nest) && !turned.count &&
                   tn_is_better_in_pieces(writer, vectors);
  nest.count -= in_pieces;
  tn_cut_tasks(kernel, &nest, vectors.cost);
  if (turned.count) {
    tn_loop *across = tn_loop_of(&nest, turned.axis);
    across->block =
        TN_MAX(across->block, tn_even_block(kernel->axes[turned.axis].size, TILES_ACROSS * across->step, across->step));
  }

  tn_point phase = tn_open_phase(writer, tn_count_blocks(kernel, &nest));
  tn_point point = tn_point_along(&phase, vectors.axis, vectors.lanes);
  point.walks_in_order = turned.count == 0;
  for (int i = 0; i < kernel->n_stores; i++) tn_point_hoist(&point, kernel->stores[i], UINT32_MAX);
  tn_open_block(&point, &nest, "task");
  if (turned.count) load_tiles(&point, &turned);
  if (in_pieces)
    tn_store_in_pieces(&point);
  else
    tn_point_store(&point, kernel->stores, kernel->n_stores);
  tn_close_to(writer, 0);
}
