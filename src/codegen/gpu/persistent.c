/* The matrix product on Hopper, for operands that its copy engine (TMA) can read. ring.cu has the pipeline.
 *
 * One block stays on each multiprocessor and takes task after task, each a tile of the result over a part of K. Its
 * warps are specialised: one thread, the producer, starts the copies, and runs ahead into the next task; two
 * warpgroups, the consumers, multiply. They either share each tile, or *alternate*: one runs the epilogue of a tile
 * while the other multiplies the next. The two blocks of a cluster take tiles above each other, and share the copies of
 * N's operand. */
#include "codegen/gpu/contraction.h"

extern const char tn_embedded_copy_engine[], tn_embedded_ring[];

enum {
  GROUP_THREADS = 128,
  SLAB = 64, /* the rows of one instruction */
  PIECE_ROWS = 16,
  PIECE_COLUMNS = 64,
  PIECES_BYTES = 8 * PIECE_ROWS * PIECE_COLUMNS * 4,
  BARRIER_BYTES = 256,
  MAX_STAGES = 8,
  MAX_HELD = 8, /* packets in the epilogue */
  BAND = 16,
};

/* A way to cut up a product. */
typedef struct ring_shape {
  int tall, wide, parts, cluster;
  bool alternates;
} ring_shape;

static int count_slabs(ring_shape t) { return t.tall / SLAB / (t.alternates ? 1 : 2); }
static int stage_bytes(ring_shape t) { return (t.tall + t.wide) * TN_LINE_BYTES; }

static int count_stages(const tn_writer *w, ring_shape t) {
  return TN_MIN((w->gpu->shared_bytes - PIECES_BYTES - BARRIER_BYTES) / stage_bytes(t), MAX_STAGES);
}

/* Operands. */

static const tn_nest *elements_of(const tn_product *product, const tn_side *side) {
  return side->along_k ? &product->k : &side->rows;
}

static const tn_nest *lines_of(const tn_product *product, const tn_side *side) {
  return side->along_k ? &side->rows : &product->k;
}

/* Whether each batch of an operand is an aligned matrix. Where that starts may come from data, as an expert's does. */
static bool is_matrix(tn_writer *w, const tn_product *product, const tn_side *side) {
  const tin_kernel *kernel = product->kernel;
  const tin_expr *load = &kernel->exprs[side->expr];
  if (load->op != TIN_OP_LOAD || load->dtype != product->instruction->operands ||
      (product->instruction->layout && !side->along_k))
    return false;
  if (load->src[1] >= 0 && kernel->exprs[load->src[1]].axes & ~product->batch.axes) return false;
  int chunk = TN_GPU_VECTOR_BYTES / tin_dtype_size(load->dtype);
  tin_affine address = tin_kernel_affine(kernel, load->src[0]);
  return tn_even_stride(kernel, &address, elements_of(product, side)) == 1 &&
         tn_even_stride(kernel, &address, lines_of(product, side)) > 0 &&
         tn_is_aligned(w, kernel, side->expr, tn_last_axis(elements_of(product, side)), chunk) &&
         kernel->buffers[load->slot].size / chunk < INT32_MAX;
}

/* Packing would write out every window of a convolution, and a transposition is repaid only by many readers. */
static bool is_worth_packing(tn_writer *w, const tn_product *product, const tn_side *side) {
  const tin_kernel *kernel = product->kernel;
  const tin_expr *load = &kernel->exprs[side->expr];
  if (!tn_can_pack(product, side) || (load->op == TIN_OP_LOAD && tn_has_windows(kernel, load))) return false;
  int size = tin_dtype_size(load->dtype), axis = tn_last_axis(elements_of(product, side));
  int64_t readers = (side == &product->m ? product->n : product->m).rows.size;
  return size == 1 || !tn_is_contiguous(w, kernel, side->expr, axis, TN_GPU_VECTOR_BYTES / size) ||
         (size == 4 && readers >= 1024);
}

static tn_formula *map_side(tn_writer *w, const tn_product *product, const tn_side *side, int sharers) {
  const tin_kernel *kernel = product->kernel;
  int size = tin_dtype_size(product->instruction->operands);
  tn_gpu_tensor_map map = {.element_bytes = size,
                           .box = {product->depth, (side->along_k ? side->tile : product->depth) / sharers}};
  if (side->packed) {
    map.slot = kernel->n_buffers;
    map.offset = side->packed_at;
    map.dimensions[0] = (tin_axis){tn_packed_depth(product), -1};
    map.dimensions[1] = (tin_axis){side->rows.size, -1};
    map.line_bytes = tn_packed_depth(product) * size;
    map.bytes = product->batch.size * side->rows.size * map.line_bytes;
    return tn_take_tensor_map(w, map);
  }
  const tin_expr *load = &kernel->exprs[side->expr];
  tin_affine address = tin_kernel_affine(kernel, load->src[0]);
  const tn_nest *nests[] = {elements_of(product, side), lines_of(product, side)};
  for (int i = 0; i < 2; i++) {
    const tin_axis *first = &kernel->axes[nests[i]->loops[0].axis];
    map.dimensions[i] = (tin_axis){nests[i]->size / (first->extent < 0 ? 1 : first->size), first->extent};
  }
  map.slot = load->slot;
  map.line_bytes = tn_even_stride(kernel, &address, nests[1]) * size;
  map.bytes = kernel->buffers[load->slot].size * size;
  return tn_take_tensor_map(w, map);
}

/* Where the task's matrix starts, in chunks. -1 is outside the map, and so gives zeros. */
static tn_formula *offset_of(tn_writer *w, const tn_product *product, const tn_side *side) {
  int chunk = TN_GPU_VECTOR_BYTES / tin_dtype_size(product->instruction->operands);
  if (side->packed) return F("$ * $", product->batch_position, side->rows.size * tn_packed_depth(product) / chunk);
  const tin_expr *load = &product->kernel->exprs[side->expr];
  tn_iteration at = tn_iteration_copy(w, &product->at);
  tn_locate(w, &at, &side->rows, F("0"));
  tn_locate(w, &at, &product->k, F("0"));
  tn_formula *offset = F("(i32)($ / $)", tn_value_at(w, &at, load->src[0]), chunk);
  return F("$ ? $ : -1", tn_value_at(w, &at, load->src[1]), offset);
}

/* Tasks. */

static int64_t count_tasks(const tn_product *product, ring_shape t) {
  return product->batch.size * tn_ceil_div(product->m.rows.size, (int64_t)t.tall * t.cluster) *
         tn_ceil_div(product->n.rows.size, t.wide) * t.parts;
}

static int64_t count_clusters(const tn_writer *w, const tn_product *product, ring_shape t) {
  return TN_MIN(count_tasks(product, t), w->gpu->multiprocessors / t.cluster);
}

/* Opens the loop over the block's tasks, and gives the number of the round. Tasks go down a band of tiles before they
 * go across, so that those which run together share both operands in the cache. */
static tn_formula *open_tasks(tn_writer *w, tn_product *product, ring_shape t) {
  tn_side *m = &product->m, *n = &product->n;
  int64_t clusters = count_clusters(w, product, t), band_height = BAND / t.cluster;
  LET(down, U32, "($ + $) / $", m->rows.points, t.tall * t.cluster - 1, t.tall * t.cluster);
  LET(across, U32, "($ + $) / $", n->rows.points, t.wide - 1, t.wide);
  OPEN_FOR(task, U32, F("$ / $", w->grid->block, t.cluster),
           F("$ * $ * (u32)$ * $", down, across, product->batch.points, product->n_parts), clusters);
  w->block->unroll = 1;
  LET(tile, U32, "$ % ($ * $)", task, down, across);
  LET(band, U32, "$ / ($ * $) * $", tile, band_height, across, band_height);
  LET(height, U32, "min((u32)$, $ - $)", band_height, down, band);
  LET(within, U32, "$ % ($ * $)", tile, band_height, across);
  m->first = tn_constant(
      w, "first_m", I32,
      F("(($ + $ % $) * $ + $ % $) * $", band, within, height, t.cluster, w->grid->block, t.cluster, t.tall));
  n->first = tn_constant(w, "first_n", I32, F("$ / $ * $", within, height, t.wide));
  LET(matrix, U32, "$ / ($ * $)", task, down, across);
  product->batch_position = tn_constant(w, "batch", I32, F("$ % (u32)$", matrix, product->batch.points));
  product->part = tn_constant(w, "part", I32, F("$ / (u32)$", matrix, product->batch.points));
  tn_locate(w, &product->at, &product->batch, product->batch_position);
  tn_locate_part(w, product);
  return tn_constant(w, "round", U32, F("$ / $", task, clusters));
}

/* The epilogue. */

/* Runs the stores of the piece that starts at `first_row` and `first_column`, several packets at a time so that their
 * loads are in flight together. */
static void store_piece(tn_writer *w, const tn_product *product, tn_formula *piece, int columns, tn_formula *first_row,
                        tn_formula *first_column) {
  const tn_nest *rows = &product->m.rows, *across = &product->n.rows;
  tn_roots stores = tn_stores_of(product->kernel);
  int width = product->store_width, per_row = columns / width, n_packets = PIECE_ROWS * per_row / 32;
  int held = TN_MIN(n_packets, product->kernel->n_exprs > 150 ? 2 : width >= 4 ? 4 : MAX_HELD);
  bool rows_overrun = rows->size % PIECE_ROWS != 0, columns_overrun = across->size % columns != 0;
  tn_packet packets[MAX_HELD];
  OPEN_FOR(first, I32, 0, n_packets, held);
  w->block->unroll = 1;
  for (int i = 0; i < held; i++) {
    LET(number, U32, "($ + $) * 32 + $()", first, i, NAME("lane"));
    LET(row, I32, "$ / $", number, per_row);
    LET(column, I32, "$ % $ * $", number, per_row, width);
    tn_formula *sums[TN_MAX_LANES], *m = F("$ + $", first_row, row), *n = F("$ + $", first_column, column);
    for (int lane = 0; lane < width; lane += 4)
      tn_read_vector(w, TN_LOCAL, F("$.at($, $ + $)", piece, row, column, lane), product->sum_type.dtype,
                     TN_MIN(width, 4), NULL, sums + lane);
    if (product->partials) {
      IF ("$ < $ && $ < $", m, rows->points, n, across->points) tn_store_partials(w, product, m, n, sums);
      continue;
    }
    tn_packet at_row = tn_packet_at(w, &product->at, rows, m, 1, rows_overrun);
    packets[i] = tn_packet_at(w, &at_row.lanes[0], across, n, width, columns_overrun);
    packets[i].valid = F("$ && $", at_row.valid, packets[i].valid);
    for (int lane = 0; lane < width; lane++)
      packets[i].lanes[lane].values[product->kernel->contraction.sum] = sums[lane];
    tn_packet_compute(w, &packets[i], stores);
  }
  for (int i = 0; i < held && !product->partials; i++) tn_packet_store(w, &packets[i], stores);
}

static void write_epilogue(tn_writer *w, const tn_product *product, ring_shape t, tn_formula *sums) {
  int columns = TN_MIN(t.wide, PIECE_COLUMNS), per_slab = t.wide / columns, slabs = count_slabs(t);
  tn_formula *memory = tn_shared_as(w, product->sum_type.dtype, count_stages(w, t) * stage_bytes(t) + BARRIER_BYTES);
  LET(piece, NAMED_TYPE("Piece<%d>", columns), "{$ + $ / 32 * $}", memory, w->grid->thread, PIECE_ROWS * columns);
  OPEN_FOR(number, I32, 0, slabs * per_slab, 1);
  w->block->unroll = 1;
  LET(row, I32, "$ + ($() * $ + $ / $) * $ + $()", product->m.first, NAME("group"), t.alternates ? 0 : slabs, number,
      per_slab, SLAB, NAME("warp_row"));
  LET(column, I32, "$ + $ % $ * $", product->n.first, number, per_slab, columns);
  IF ("$ >= $ || $ >= $", row, product->m.rows.points, column, product->n.rows.points) ADD(TN_CONTINUE);
  DO("$.fill($, $)", piece, sums, number);
  store_piece(w, product, piece, columns, row, column);
}

/* The pass. */

static void write_pass(tn_writer *w, tn_product *product, ring_shape t) {
  tn_side *sides[] = {&product->m, &product->n};
  tn_formula *maps[2];
  const char *sources[2];
  product->m.tile = t.tall, product->n.tile = t.wide;
  tn_split_product(w, product, t.parts);
  t.parts = product->n_parts;
  for (int i = 0; i < 2; i++) {
    maps[i] = map_side(w, product, sides[i], i ? t.cluster : 1);
    sources[i] = tn_format(w, "Source<%d, %d, %d>", sides[i]->tile, sides[i]->along_k, i ? t.cluster : 1);
  }
  int stages = count_stages(w, t);
  tn_open_pass(w, (tn_gpu_pass){.blocks = count_clusters(w, product, t) * t.cluster,
                                .threads = 3 * GROUP_THREADS,
                                .shared_bytes = stages * stage_bytes(t) + BARRIER_BYTES + PIECES_BYTES,
                                .cluster = t.cluster,
                                .resident_blocks = 1});
  NOTE("persistent GEMM with %s, %s tiles of %d x %d in %d stages, %d parts, clusters of %d",
       product->instruction->helper, t.alternates ? "alternating" : "shared", t.tall, t.wide, stages, t.parts,
       t.cluster);
  VAR(ring, NAMED_TYPE("Ring<%s, %s, %d, %d, %d>", sources[0], sources[1], stages, t.cluster, t.alternates), "{$}",
      w->grid->shared);
  IF ("$ == $", w->grid->thread, 2 * GROUP_THREADS)
    for (int i = 0; i < 2; i++) DO("$(&$)", NAME("prefetch_map"), maps[i]);
  DO("$.set_up()", ring);
  tn_await_earlier_passes(w);
  tn_measure_product(w, product);

  IF ("$.group == 2", ring) {
    DO("$()", NAME("become_producer"));
    IF ("$ == $", w->grid->thread, 2 * GROUP_THREADS) {
      SCOPE {
        tn_product task = *product;
        task.at = tn_iteration_copy(w, &product->at);
        open_tasks(w, &task, t);
        tn_formula *tall = offset_of(w, &task, &task.m), *wide = offset_of(w, &task, &task.n);
        DO("$.produce({&$, $, $}, {&$, $, $}, $, $)", ring, maps[0], task.m.first, tall, maps[1], task.n.first, wide,
           task.first_tile, task.end_tile);
      }
      DO("$.drain()", ring);
    }
    ADD(TN_RETURN);
  }
  DO("$()", NAME("become_consumer"));
  tn_formula *round = open_tasks(w, product, t), *tiles = F("$ - $", product->end_tile, product->first_tile);
  if (t.alternates)
    IF ("$ % 2 != $.group", round, ring) {
      DO("$.skip($)", ring, tiles);
      ADD(TN_CONTINUE);
    }
  tn_formula *sums = tn_declare_array(w, "sums", NAMED_TYPE("Sums<%d>", t.wide / 2), count_slabs(t), NULL);
  DO("$.consume($, $, $)", ring, sums, tiles, round);
  write_epilogue(w, product, t, sums);
  tn_finish_product(w, product);
}

/* The choice of a shape. */

/* The cycles that the busiest multiprocessor takes. */
static double estimate_cycles(const tn_writer *w, const tn_product *product, ring_shape t) {
  double rounds = (double)tn_ceil_div(count_tasks(product, t), count_clusters(w, product, t));
  double k_tiles = (double)tn_ceil_div(tn_ceil_div(product->k.size, product->depth), t.parts);
  double multiplying = t.tall * t.wide / 32.0, copying = (t.tall + (double)t.wide / t.cluster) * TN_LINE_BYTES / 42;
  double main_loop = k_tiles * TN_MAX(multiplying, copying);
  double epilogue = t.tall * t.wide * 0.12 * (t.alternates ? 1.5 : 1);
  double cycles = t.alternates ? main_loop + epilogue + (rounds - 1) * TN_MAX(main_loop, (main_loop + epilogue) / 2)
                               : rounds * (main_loop + epilogue);
  double partial_sums = (double)count_tasks(product, t) * t.cluster * t.tall * t.wide;
  cycles += t.cluster > 1 ? 800 : 0;
  return t.parts > 1 ? cycles + 4000 + partial_sums * 0.4 / w->gpu->multiprocessors : cycles;
}

static bool is_possible(const tn_writer *w, const tn_product *product, ring_shape t) {
  bool splits_panels = !product->n.along_k && t.wide % product->depth != 0;
  int most_sums = tn_sums_in_steps(product->instruction) ? 64 : 128;
  return !splits_panels && count_slabs(t) * t.wide / 2 <= most_sums && count_stages(w, t) >= 3 &&
         t.cluster <= w->gpu->multiprocessors;
}

static ring_shape choose_shape(const tn_writer *w, const tn_product *product) {
  static const int widths[] = {32, 64, 128, 192, 256};
  int64_t most_parts = TN_MIN(product->k.size / (4 * product->depth), w->gpu->multiprocessors);
  ring_shape best = {SLAB, SLAB, 1, 1, true};
  for (int i = 0; i < 8 * TN_COUNT(widths); i++) {
    ring_shape t = {.wide = widths[i / 8], .cluster = 1 + i % 2, .alternates = i / 2 % 2};
    t.tall = (1 + i / 4 % 2) * (t.alternates ? SLAB : 2 * SLAB);
    for (t.parts = 1; t.parts <= TN_MAX(most_parts, 1) && is_possible(w, product, t); t.parts++)
      if (estimate_cycles(w, product, t) < estimate_cycles(w, product, best)) best = t;
  }
  return best;
}

bool tn_multiply_persistently(tn_writer *w, tn_product *product) {
  tn_side *sides[] = {&product->m, &product->n};
  if (!tn_is_async(product->instruction) || product->k.size > INT32_MAX / 2 ||
      count_tasks(product, (ring_shape){SLAB, 32, 1, 1}) > INT32_MAX / 256)
    return false;
  for (int i = 0; i < 2; i++)
    if (sides[i]->rows.size > INT32_MAX / 2 ||
        !(is_matrix(w, product, sides[i]) || is_worth_packing(w, product, sides[i])))
      return false;
  tn_include_tiles(w, product->instruction);
  tn_include(w, tn_embedded_copy_engine);
  tn_include(w, tn_embedded_ring);
  for (int i = 0; i < 2; i++)
    if (!is_matrix(w, product, sides[i])) tn_pack_side(w, product, sides[i]);
  write_pass(w, product, choose_shape(w, product));
  return true;
}
