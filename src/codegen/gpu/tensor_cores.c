/* The matrix product on NVIDIA's tensor cores, built from tiles.cu.
 *
 * Tiles come from memory by async copies of 16-byte chunks, several stages ahead of the products. A chunk's address and
 * predicate are the operand's own, so a convolution is a product like any other. An operand that cannot be read in such
 * chunks is first packed into scratch memory. */
#include "codegen/gpu/costs.h"

enum { SECTOR_BYTES = 32, GROUP_ROWS = 64, GROUP_THREADS = 128 };

typedef struct pipeline {
  tn_product *product;
  tn_side *tall, *wide; /* the warpgroups share out the rows of one operand, and each reads all of the other */
  int size, chunk;      /* of an element in bytes, and of a chunk in elements */
  int stages;
  int overlap; /* the products that may still run when the next ones start */
} pipeline;

static bool needs_packing(tn_writer *w, const pipeline *p, const tn_side *side) {
  const tin_kernel *kernel = p->product->kernel;
  const tin_expr *load = &kernel->exprs[side->expr];
  if (load->dtype != p->product->instruction->operands || (p->size == 1 && !side->along_k)) return true;
  if (side->expr == p->product->masked) return true;
  if (tn_is_contiguous(w, kernel, side->expr, tn_last_axis(side->along_k ? &p->product->k : &side->rows), p->chunk))
    return false;
  /* Copies of 4 or 8 bytes are slower, but packing would write out every window of a convolution. */
  return load->op != TIN_OP_LOAD || side->width * p->size < 4 ||
         (!tn_has_windows(kernel, load) && tn_can_pack(p->product, side));
}

/* Whether an operand that could be read where it lies is read often enough to repay a better layout: the instruction's
 * own, or one whose lines start at memory sectors, since others take twice as long to copy. */
static bool is_worth_packing(const pipeline *p, const tn_side *side) {
  const tin_kernel *kernel = p->product->kernel;
  const tin_expr *load = &kernel->exprs[side->expr];
  int64_t readers = (side == p->tall ? p->wide : p->tall)->rows.size;
  if (readers < 256 || !tn_can_pack(p->product, side)) return false;
  if (side == p->wide && p->product->instruction->layout && !side->along_k) return true;
  tin_affine address = tin_kernel_affine(kernel, load->src[0]);
  int64_t between_lines = address.stride[tn_last_axis(side->along_k ? &side->rows : &p->product->k)];
  return readers >= 1024 && !tn_has_windows(kernel, load) && between_lines * p->size % SECTOR_BYTES != 0;
}

static void copy_chunk(tn_writer *w, const pipeline *p, const tn_side *side, tn_formula *tile, tn_formula *to,
                       tn_formula *row, tn_formula *k) {
  tn_formula *first_k = F("($)$ * $", tn_counter_type(p->product->k.size), tile, p->product->depth), *from,
             *valid = NULL;
  /* Rows past the end are not copied, or every block would wait on the one that they stand on. */
  tn_formula *exists = side->rows.is_symbolic || side->rows.size % side->tile
                           ? F("$ + $ < $", side->first, row, side->rows.points)
                           : NULL;
  if (side->packed) {
    row = F("min($ + $, ($)$ - 1)", side->first, row, tn_counter_type(side->rows.size), side->rows.points);
    from = F("$ + ((i64)$ * $ + $) * $ + $ + $", side->packed, p->product->batch_position, side->rows.size, row,
             tn_packed_depth(p->product), first_k, k);
  } else {
    const tin_expr *load = &p->product->kernel->exprs[side->expr];
    tn_packet packet = tn_product_packet(w, p->product, side, row, F("$ + $", first_k, k));
    from = tn_address_at(w, &packet.lanes[0], load);
    valid = F("$ && $", packet.valid, tn_value_at(w, &packet.lanes[0], load->src[1]));
  }
  valid = F("$ && $", valid, exists);
  DO("$($, $, $)", NAME("copy_chunk<%d>", side->width * p->size), to, from, valid ? valid : F("1"));
}

/* Where `side` lies in the stage for tile number `tile` along K. */
static tn_formula *staged_tile(tn_writer *w, const pipeline *p, const tn_side *side, tn_formula *tile) {
  LET(stage, U32, "$($) + (u32)($ - $) % $ * $", NAME("shared_address"), w->grid->shared, tile, p->product->first_tile,
      p->stages, (p->tall->tile + p->wide->tile) * TN_LINE_BYTES);
  return tn_let(w, NAMED_TYPE("Tile<%d, %d>", side->along_k ? side->tile : p->product->depth, side->along_k),
                F("{$ + $}", stage, side == p->tall ? 0 : p->tall->tile * TN_LINE_BYTES));
}

/* Neighbouring threads copy one line of one panel, so that each has few positions along K to work out. */
static void copy_tile(tn_writer *w, const pipeline *p, const tn_side *side, tn_formula *tile) {
  int depth = p->product->depth, per_line = depth / side->width;
  int n_lines = side->along_k ? side->tile : depth, length = side->along_k ? depth : side->tile;
  tn_formula *staged = staged_tile(w, p, side, tile);
  for (int first_line = 0; first_line < n_lines; first_line += p->product->threads / per_line)
    for (int first = 0; first < length; first += depth) {
      LET(line, I32, "(u32)$ / $ + $", w->grid->thread, per_line, first_line);
      LET(element, I32, "(u32)$ % $ * $ + $", w->grid->thread, per_line, side->width, first);
      copy_chunk(w, p, side, tile, F("$.at($, $)", staged, line, element), side->along_k ? line : element,
                 side->along_k ? element : line);
    }
}

static void start_copies(tn_writer *w, const pipeline *p, tn_formula *tile) {
  IF ("$ < $", tile, p->product->end_tile) {
    copy_tile(w, p, p->tall, tile);
    copy_tile(w, p, p->wide, tile);
  }
  DO("$()", NAME("end_copies"));
}

static void write_main_loop(tn_writer *w, const pipeline *p, tn_formula *sums) {
  const tn_product *product = p->product;
  int ahead = p->stages - 1 - p->overlap;
  FOR (tile, I32, product->first_tile, F("$ + $", product->first_tile, ahead), 1) {
    w->block->unroll = 1;
    start_copies(w, p, tile);
  }
  FOR (tile, I32, product->first_tile, product->end_tile, 1) {
    w->block->unroll = 1;
    DO("$()", NAME("await_copies<%d>", ahead - 1));
    tn_formula *tall = staged_tile(w, p, p->tall, tile), *wide = staged_tile(w, p, p->wide, tile);
    if (!tn_is_async(p->product->instruction)) start_copies(w, p, F("$ + $", tile, ahead));
    DO("$($, $, $() * $, $, 1)", NAME("multiply<%d>", product->depth), sums, tall, NAME("group"), GROUP_ROWS, wide);
    if (tn_is_async(p->product->instruction)) start_copies(w, p, F("$ + $", tile, ahead));
    DO("$()", NAME("await_products<%d>", p->overlap));
  }
  DO("$()", NAME("await_products<0>"));
  DO("$()", NAME("await_copies<0>"));
}

static void lay_out_sums(tn_writer *w, const pipeline *p, tn_formula *sums) {
  bool is_upright = p->tall == &p->product->m;
  DO("$($)", NAME("pin"), sums);
  FOR (i, I32, 0, p->wide->tile / 2, 1) {
    w->block->unroll = TN_UNROLL_ALL;
    tn_formula *row = F("$() * $ + $($)", NAME("group"), GROUP_ROWS, NAME("sum_row"), i);
    tn_formula *column = F("$($)", NAME("sum_column"), i);
    DO("$[$ * $ + $] = $[$]", tn_shared_as(w, p->product->sum_type.dtype, 0), is_upright ? row : column,
       p->product->stride, is_upright ? column : row, sums, i);
  }
}

static int64_t count_tiles(const pipeline *p, tn_gpu_tiling t) {
  return p->product->batch.size * tn_ceil_div(p->tall->rows.size, t.tall) * tn_ceil_div(p->wide->rows.size, t.wide);
}

/* Whether a block has its multiprocessor to itself, and so must overlap its own products. */
static bool runs_alone(const tn_writer *w, const pipeline *p, tn_gpu_tiling t) {
  return tn_is_async(p->product->instruction) &&
         (t.wide == 256 || count_tiles(p, t) * t.parts <= w->gpu->multiprocessors);
}

static int stages_for(const tn_writer *w, const pipeline *p, tn_gpu_tiling t) {
  int room = w->gpu->shared_bytes / ((t.tall + t.wide) * TN_LINE_BYTES);
  return runs_alone(w, p, t) ? TN_MIN(room, 6) : room >= 4 && t.tall + t.wide != 256 ? 4 : 3;
}

/* A block waits at each tile along K, at its start and in its stores, and only other blocks can make use of that time.
 */
static tn_costs count_costs(const tn_writer *w, const tn_tilings *all, tn_gpu_tiling t) {
  const pipeline *p = all->context;
  double mean_blocks = (double)count_tiles(p, t) * t.parts / w->gpu->multiprocessors;
  double blocks = (double)tn_ceil_div(count_tiles(p, t) * t.parts, w->gpu->multiprocessors);
  double k_tiles = (double)tn_ceil_div(tn_ceil_div(p->product->k.size, p->product->depth), t.parts);
  double lines = p->chunk * ((double)t.tall / p->tall->width + (double)t.wide / p->wide->width);
  int room = w->gpu->shared_bytes / (stages_for(w, p, t) * (t.tall + t.wide) * TN_LINE_BYTES);
  double waits = blocks / TN_MIN(blocks, room > 1 ? 4 : 1), sums = (double)t.tall * t.wide;
  return (tn_costs){.products = blocks * k_tiles * sums / 32,
                    .mean_products = mean_blocks * k_tiles * sums / 32,
                    .stages = runs_alone(w, p, t) ? 0 : waits * k_tiles,
                    .lone_stages = runs_alone(w, p, t) ? blocks * k_tiles : 0,
                    .lines = blocks * k_tiles * lines,
                    .mean_lines = mean_blocks * k_tiles * lines,
                    .read_lines = blocks * k_tiles * (t.tall + sums / GROUP_ROWS),
                    .tasks = waits,
                    .stored_bytes = waits * sums * (t.parts > 1 ? 1 : all->epilogue_bytes),
                    .stored_ops = t.parts > 1 ? 0 : waits * sums * all->epilogue_ops};
}

static tn_gpu_tiling choose_tiling(tn_writer *w, const pipeline *p) {
  const tn_matrix_instruction *instruction = p->product->instruction;
  tn_tilings all = {tn_is_async(instruction) ? TN_WGMMA_COSTS : TN_MMA_COSTS, p->product, count_costs, p};
  int narrowest = p->wide->along_k ? 32 : p->product->depth;
  int widest = !instruction->layout || (p->tall->along_k && p->wide->along_k) ? TN_MAX(instruction->n, 128) : 128;
  if (tn_sums_in_steps(instruction)) widest = 64;
  for (int tall = GROUP_ROWS; tall <= 2 * GROUP_ROWS; tall *= 2)
    for (int wide = narrowest; wide <= TN_MIN(widest, 2 * tall); wide *= 2) {
      tn_gpu_tiling t = {tall, wide, 1, 1};
      tn_offer_tiling(w, &all, t, count_tiles(p, t));
    }
  return tn_cheapest_tiling(w, &all);
}

bool tn_multiply_on_tensor_cores(tn_writer *w, tn_product *product) {
  bool is_upright = product->m.rows.size >= product->n.rows.size;
  tn_side *sides[] = {is_upright ? &product->m : &product->n, is_upright ? &product->n : &product->m};
  tin_dtype a = product->kernel->exprs[product->m.expr].dtype, b = product->kernel->exprs[product->n.expr].dtype;
  product->instruction = tn_gpu_instruction(w->gpu, a, b, product->sum_type.dtype);
  if (!product->instruction || product->k.size < 16) return false;
  int size = tin_dtype_size(product->instruction->operands);
  pipeline p = {product, sides[0], sides[1], size, TN_GPU_VECTOR_BYTES / size};
  product->depth = TN_LINE_BYTES / p.size;
  /* The epilogue of persistent blocks mends no sums, and its threads always lie along the columns. */
  bool is_scattered = product->n.rows.count > 1 && tn_columns_before_next_row(product) < 8;
  if (product->masked < 0 && !is_scattered && tn_multiply_persistently(w, product)) return true;
  for (int i = 0; i < 2; i++)
    if (needs_packing(w, &p, sides[i]) && !tn_can_pack(product, sides[i])) return false;

  for (int i = 0; i < 2; i++)
    if (needs_packing(w, &p, sides[i]) || is_worth_packing(&p, sides[i])) tn_pack_side(w, product, sides[i]);
  tn_gpu_tiling t = choose_tiling(w, &p);
  tn_include_tiles(w, product->instruction, t.wide, t.wide);
  p.tall->tile = t.tall;
  p.wide->tile = t.wide;
  p.stages = stages_for(w, &p, t);
  p.overlap = runs_alone(w, &p, t);
  product->threads = t.tall / GROUP_ROWS * GROUP_THREADS;
  /* A shallow product fills few stages, and leaves room for the further blocks that it needs to hide its latency. */
  int filled = (int)TN_MIN(p.stages, tn_ceil_div(product->k.size, product->depth));
  product->shared_bytes = filled * (t.tall + t.wide) * TN_LINE_BYTES;
  product->stride = product->n.tile + (is_upright ? 8 : 4);
  tn_product_begin(w, product, t.parts);
  NOTE("GEMM with %s, tiles of %d x %d in %d stages, %d parts", product->instruction->helper, t.tall, t.wide, p.stages,
       product->n_parts);
  tn_formula *sums = tn_declare_array(w, "sums", product->sum_type, t.wide / 2, F("0"));
  write_main_loop(w, &p, sums);
  lay_out_sums(w, &p, sums);
  tn_product_end(w, product);
  return true;
}
