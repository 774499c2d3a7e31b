/* MAP kernels: one loop nest, with vectors along the axis where they cost least.
 *
 * A load that is contiguous along another axis would be a gather. Instead the nest walks square tiles of the two axes:
 * it loads each tile by whole vectors, and transposes it in registers. */
#include "codegen/vector/phase.h"

enum { MAX_TRANSPOSED = 4, TILES_ACROSS = 8 };

/* The loads that are transposed, and the axis along which they are contiguous. */
typedef struct transposed_loads {
  int axis, count;
  int loads[MAX_TRANSPOSED];
} transposed_loads;

static bool can_transpose(const tin_kernel *kernel, const tin_expr *load, int across, int along) {
  tin_affine address = tin_kernel_affine(kernel, load->src[0]);
  if (address.irregular >> across & 1 || address.stride[across] != 1) return false;
  bool is_gathered = (address.irregular >> along & 1) || (address.stride[along] != 0 && address.stride[along] != 1);
  return is_gathered && load->dtype != TIN_BOOL && kernel->axes[across].size >= 4;
}

static transposed_loads find_transposed_loads(const tin_kernel *kernel, tn_vector_choice vectors) {
  transposed_loads best = {.axis = -1};
  for (int axis = 0; vectors.axis >= 0 && axis < kernel->n_axes; axis++) {
    transposed_loads found = {axis};
    for (int i = 0; axis != vectors.axis && i < kernel->n_exprs && found.count < MAX_TRANSPOSED; i++)
      if (kernel->exprs[i].op == TIN_OP_LOAD && can_transpose(kernel, &kernel->exprs[i], axis, vectors.axis))
        found.loads[found.count++] = i;
    if (found.count > best.count) best = found;
  }
  return best;
}

/* Opens a loop over the lanes' worth of `axis` from the counter on it, and returns the count from there. */
static tn_formula *open_tile_side(tn_writer *w, tn_simd *at, int axis) {
  tn_formula *start = at->first.counters[axis];
  OPEN_FOR(row, I32, 0, F("min($, $ - $)", at->lanes, tn_extent(w, &at->first, axis), start), 1);
  tn_simd_move(w, at, axis, F("$ + $", start, row));
  return row;
}

static void load_tiles(tn_writer *w, tn_simd *at, const transposed_loads *transposed) {
  tn_formula *tiles[MAX_TRANSPOSED];
  NOTE("transposed loads");
  for (int i = 0; i < transposed->count; i++) {
    int load = transposed->loads[i];
    tn_type type = tn_simd_type(at, at->first.kernel->exprs[load].dtype);
    tiles[i] = tn_declare_array(w, "tile", type, at->lanes, NULL);
    tn_simd across = tn_simd_along(w, at, transposed->axis, at->lanes);
    tn_simd_move(w, &across, across.axis, at->first.counters[across.axis]);
    SCOPE {
      tn_formula *row = open_tile_side(w, &across, at->axis);
      tn_prefetch_ahead(w, &across, TN_ROOT(load), across.axis, 2 * (int64_t)at->lanes);
      DO("$[$] = $", tiles[i], row, tn_simd_value(w, &across, load));
    }
    DO("transpose<$>($)", type, tiles[i]);
  }
  tn_formula *row = open_tile_side(w, at, transposed->axis);
  for (int i = 0; i < transposed->count; i++) tn_simd_set(at, transposed->loads[i], F("$[$]", tiles[i], row));
}

/* The usual choice counts a gather for each load that can be transposed, so the stores' own axis is priced again. */
static tn_vector_choice choose_vectors(tn_writer *w, const tin_kernel *kernel) {
  tn_vector_choice usual = tn_choose_vectors(w, kernel, tn_kept_axes(kernel));
  if (kernel->n_kept < 2) return usual;
  const bool *reached = tn_reach(w, kernel, tn_stores_of(kernel), NULL);
  tn_vector_choice last = tn_price(w->cpu, kernel, reached, tn_kept_axes(kernel), kernel->n_kept - 1);
  transposed_loads transposed = find_transposed_loads(kernel, last);
  if (transposed.count == 0) return usual;
  double points = (double)tn_count_points(kernel, tn_kept_axes(kernel));
  int64_t height = TN_MIN(kernel->axes[transposed.axis].size, last.lanes);
  double in_tile = (double)(height * TN_MIN(kernel->axes[last.axis].size, last.lanes));
  last.cost -= transposed.count * points * (2 - 6 * last.lanes / in_tile);
  return last.cost < usual.cost ? last : usual;
}

void tn_write_map(tn_writer *w, const tin_kernel *kernel) {
  tn_vector_choice vectors = choose_vectors(w, kernel);
  transposed_loads transposed = find_transposed_loads(kernel, vectors);

  /* Short axes inside the vectors' own stay there, so that memory is still walked in order. */
  bool stays_in_place = vectors.axis >= 0 && tn_count_points(kernel, ~tn_first_axes(vectors.axis + 1)) <= 16;
  tn_nest nest = tn_nest_over(kernel, tn_kept_axes(kernel), stays_in_place ? -1 : vectors.axis);
  if (vectors.axis >= 0) tn_loop_of(&nest, vectors.axis)->step = vectors.lanes;
  if (transposed.count) tn_loop_of(&nest, transposed.axis)->step = vectors.lanes;
  int cut_axis = transposed.count ? -1 : tn_choose_cut_axis(w, kernel, &nest, vectors);
  tn_cut_tasks(kernel, &nest, vectors.cost);
  if (transposed.count) {
    tn_loop *across = tn_loop_of(&nest, transposed.axis);
    int64_t least = tn_even_block(kernel->axes[across->axis].size, TILES_ACROSS * across->step, across->step);
    across->block = TN_MAX(across->block, least);
  }

  tn_simd task = tn_open_phase_by_blocks(w, kernel, &nest);
  tn_simd at = tn_simd_along(w, &task, vectors.axis, vectors.lanes);
  at.walks_in_order = transposed.count == 0;
  tn_simd_hoist(w, &at, tn_stores_of(kernel), UINT32_MAX);
  if (cut_axis >= 0) {
    tn_store_in_pieces(w, &at, &nest, cut_axis);
    return;
  }
  tn_open_block(w, &at, &nest, w->phase->task);
  if (transposed.count) load_tiles(w, &at, &transposed);
  tn_simd_store(w, &at, tn_stores_of(kernel));
}
