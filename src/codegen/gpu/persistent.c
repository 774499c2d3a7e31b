/* The matrix product on Hopper, for operands that its copy engine (TMA) can read. ring.cu has the pipeline, and
 * tasks.h the order of the work.
 *
 * One block stays on each multiprocessor and takes task after task, each a tile of the result over a part of K. Its
 * warps are specialised: one thread, the producer, starts the copies, and runs ahead into the next task; two
 * warpgroups, the consumers, multiply. They either share each tile, or *alternate*: one runs the epilogue of a tile
 * while the other multiplies the next. The two blocks of a cluster take tiles above each other, and share the copies of
 * N's operand. */
#include "codegen/gpu/pieces.h"
#include "codegen/gpu/tasks.h"

extern const char tn_embedded_copy_engine[], tn_embedded_ring[], tn_embedded_fix_up[];

enum {
  GROUP_THREADS = 128,
  SLAB = 64, /* the rows of one instruction */
  BARRIER_BYTES = 256,
  MAX_STAGES = 8,
};

static int count_slabs(tn_gpu_tiling t) { return t.tall / SLAB / (t.alternates ? 1 : 2); }
/* Across K, the copies are whole panels. */
static int wide_lines(const tn_product *product, tn_gpu_tiling t) {
  return product->n.along_k ? t.wide : (int)tn_round_up(t.wide, product->depth);
}

static int stage_bytes(const tn_product *product, tn_gpu_tiling t) {
  return (t.tall + wide_lines(product, t)) * TN_LINE_BYTES;
}

static int count_stages(const tn_writer *w, const tn_product *product, tn_gpu_tiling t) {
  return TN_MIN((w->gpu->shared_bytes - TN_PIECES_BYTES - BARRIER_BYTES) / stage_bytes(product, t), MAX_STAGES);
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

static int count_maps(const tn_product *product, const tn_side *side) {
  return side->packed ? 1 : tn_count_choices(product->kernel, &product->kernel->exprs[side->expr]);
}

/* Gives a pointer to the map. */
static tn_formula *map_side(tn_writer *w, const tn_product *product, const tn_side *side, int choice, int sharers) {
  const tin_kernel *kernel = product->kernel;
  int size = tin_dtype_size(product->instruction->operands);
  tn_gpu_tensor_map map = {.offset = {0, -1},
                           .element_bytes = size,
                           .box = {product->depth, (side->along_k ? side->tile : product->depth) / sharers}};
  if (side->packed) {
    map.slot = kernel->n_buffers;
    map.offset.times = (int64_t)side->packed_at;
    map.dimensions[0] = (tn_gpu_multiple){tn_packed_depth(product), -1};
    map.dimensions[1] = (tn_gpu_multiple){side->rows.size, -1};
    map.line_bytes = tn_packed_depth(product) * size;
    return F("&$", tn_take_tensor_map(w, map));
  }
  const tin_expr *load = &kernel->exprs[side->expr];
  tin_affine address = tin_kernel_affine(kernel, load->src[0]);
  const tn_nest *nests[] = {elements_of(product, side), lines_of(product, side)};
  for (int i = 0; i < 2; i++) {
    const tin_axis *first = &kernel->axes[nests[i]->loops[0].axis];
    map.dimensions[i] = (tn_gpu_multiple){nests[i]->size / (first->extent < 0 ? 1 : first->size), first->extent};
  }
  map.slot = load->slot + choice;
  map.line_bytes = tn_even_stride(kernel, &address, nests[1]) * size;
  return F("&$", tn_take_tensor_map(w, map));
}

static tn_formula *pick_map(tn_writer *w, const tn_product *task, const tn_side *side, tn_formula *const *maps) {
  return side->packed ? maps[0] : tn_pick(w, &task->at, &task->kernel->exprs[side->expr], maps);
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

/* The pass. */

/* See Ring. */
static int last_depth(const tn_product *product, tn_gpu_tiling t) {
  if (product->k.is_symbolic || t.parts > 1 || t.has_tails || product->k.size < product->depth) return product->depth;
  return (int)tn_round_up((product->k.size - 1) % product->depth + 1, product->instruction->k);
}

static void write_pass(tn_writer *w, tn_product *product, tn_gpu_tiling t) {
  tn_side *sides[] = {&product->m, &product->n};
  tn_formula *maps[2][TN_GPU_MAX_MAPS];
  const char *sources[2];
  product->m.tile = t.tall, product->n.tile = t.wide;
  tn_split_product(w, product, t.parts);
  t.parts = product->n_parts;
  for (int i = 0; i < 2; i++) {
    for (int j = 0; j < count_maps(product, sides[i]); j++)
      maps[i][j] = map_side(w, product, sides[i], j, i ? t.cluster : 1);
    sources[i] =
        tn_format(w, "Source<%d, %d, %d>", i ? wide_lines(product, t) : t.tall, sides[i]->along_k, i ? t.cluster : 1);
  }
  int stages = count_stages(w, product, t);
  tn_open_pass(w, (tn_gpu_pass){.blocks = tn_count_clusters(w, product, t) * t.cluster,
                                .threads = 3 * GROUP_THREADS,
                                .shared_bytes = stages * stage_bytes(product, t) + BARRIER_BYTES + TN_PIECES_BYTES,
                                .cluster = t.cluster,
                                .resident_blocks = 1});
  NOTE("persistent GEMM with %s, %s tiles of %d x %d in %d stages, %d parts, clusters of %d%s",
       product->instruction->helper, t.alternates ? "alternating" : "shared", t.tall, t.wide, stages, t.parts,
       t.cluster, t.has_tails ? ", with tails" : "");
  VAR(ring,
      NAMED_TYPE("Ring<%s, %s, %d, %d, %d, %d>", sources[0], sources[1], stages, t.cluster, t.alternates,
                 last_depth(product, t)),
      "{$}", w->grid->shared);
  IF ("$ == $", w->grid->thread, 2 * GROUP_THREADS)
    for (int i = 0; i < 2; i++)
      for (int j = 0; j < count_maps(product, sides[i]); j++) DO("$($)", NAME("prefetch_map"), maps[i][j]);
  DO("$.set_up()", ring);
  tn_await_earlier_passes(w);
  tn_measure_product(w, product);

  IF ("$.group == 2", ring) {
    DO("$()", NAME("become_producer"));
    IF ("$ == $", w->grid->thread, 2 * GROUP_THREADS) {
      SCOPE {
        tn_product task = *product;
        task.at = tn_iteration_copy(w, &product->at);
        tn_gpu_open_tasks(w, &task, t);
        tn_formula *tall = offset_of(w, &task, &task.m), *wide = offset_of(w, &task, &task.n);
        DO("$.produce({$, $, $}, {$, $, $}, $, $)", ring, pick_map(w, &task, &task.m, maps[0]), task.m.first, tall,
           pick_map(w, &task, &task.n, maps[1]), task.n.first, wide, task.first_tile, task.end_tile);
      }
      DO("$.drain()", ring);
    }
    ADD(TN_RETURN);
  }
  DO("$()", NAME("become_consumer"));
  tn_gpu_task own = tn_gpu_open_tasks(w, product, t);
  tn_formula *tiles = F("$ - $", product->end_tile, product->first_tile);
  if (t.alternates)
    IF ("$ % 2 != $.group", own.round, ring) {
      DO("$.skip($)", ring, tiles);
      ADD(TN_CONTINUE);
    }
  tn_formula *sums = tn_declare_array(w, "sums", NAMED_TYPE("Sums<%d>", t.wide / 2), count_slabs(t), NULL);
  tn_pieces *pieces = tn_begin_pieces(w, product, t.alternates);
  DO("$.consume($, $, $)", ring, sums, tiles, own.round);
  if (t.has_tails) tn_fix_up(w, product, t, own.number, sums);
  tn_store_pieces(w, pieces, sums, stages * stage_bytes(product, t) + BARRIER_BYTES);
  tn_finish_product(w, product);
}

/* The choice of a tiling. */

static tn_costs count_costs(const tn_writer *w, const tn_tilings *all, tn_gpu_tiling t) {
  enum { BYTES_PER_CYCLE = 44, LANES = 128 }; /* from the cache, for each multiprocessor when all are busy */
  const tn_product *product = all->product;
  double tasks = (double)tn_count_tasks(product, t), mean_tasks = tasks * t.cluster / w->gpu->multiprocessors;
  double rounds = (double)tn_ceil_div(tn_count_tasks(product, t), tn_count_clusters(w, product, t));
  double k_tiles = (double)tn_ceil_div(tn_ceil_div(product->k.size, product->depth), t.parts);
  double products = t.tall * t.wide / 32.0, wide = (double)wide_lines(product, t) / t.cluster, lines = t.tall + wide;
  double steps = rounds * k_tiles - (double)tn_tail_length(w, product, t);
  double straddling = t.tall * tn_straddles(product, &product->m) +
                      wide * (tn_straddles(product, &product->n) || (!product->n.along_k && t.wide % product->depth));
  double copying = (lines + straddling / 2) * TN_LINE_BYTES / BYTES_PER_CYCLE * TN_MAX(TN_MIN(mean_tasks, 1), 0.7);
  double sums = (double)t.tall * (double)tn_round_up(t.wide, tn_piece_columns(t.wide));
  double bytes = t.parts > 1 ? 4 : all->epilogue_bytes, ops = 4 + (t.parts > 1 ? 0 : all->epilogue_ops);
  double exposed = t.alternates ? 1.5 : rounds, overlapped = t.alternates ? rounds - 1 : 0;
  double epilogue = sums * (ops * 2 / LANES + bytes / 20);
  return (tn_costs){.products = steps * products,
                    .mean_products = mean_tasks * k_tiles * products,
                    .stages = steps,
                    .paired_stages = t.cluster > 1 ? steps : 0,
                    .lines = steps * lines,
                    .mean_lines = mean_tasks * k_tiles * lines,
                    .straddling = mean_tasks * k_tiles * straddling,
                    .read_lines = steps * (SLAB + t.wide) * t.tall / SLAB,
                    .tasks = rounds,
                    .stored_bytes = exposed * sums * bytes,
                    .stored_ops = exposed * sums * ops,
                    .overlapped_ops = overlapped * sums * ops,
                    .overrun = overlapped * TN_MAX(epilogue - k_tiles * TN_MAX(products, copying), 0) / 2,
                    .ragged_stores = t.wide % 64 ? mean_tasks * t.tall * t.wide * bytes : 0,
                    .fixed_up = t.has_tails * t.tall * t.wide};
}

static tn_gpu_tiling choose_tiling(tn_writer *w, const tn_product *product) {
  tn_tilings all = {TN_PERSISTENT_COSTS, product, count_costs};
  int most_sums[] = {tn_most_sums(w, product, false), tn_most_sums(w, product, true)};
  for (int wide = 32; wide <= product->instruction->n && wide < TN_MAX(product->n.rows.size, 32) + 16; wide += 16)
    for (int i = 0; i < 16; i++) {
      tn_gpu_tiling t = {.wide = wide, .parts = 1, .cluster = 1 + i % 2, .alternates = i / 2 % 2, .has_tails = i / 8};
      t.tall = (1 + i / 4 % 2) * (t.alternates ? SLAB : 2 * SLAB);
      if (t.has_tails && !tn_tail_length(w, product, t)) continue;
      bool has_pairs = product->m.rows.size > t.tall && w->gpu->multiprocessors > 1;
      if (count_slabs(t) * wide / 2 <= most_sums[t.alternates] && (t.cluster == 1 || has_pairs))
        tn_offer_tiling(w, &all, t, tn_count_tasks(product, t) * t.cluster);
    }
  return tn_cheapest_tiling(w, &all);
}

/* Rows that lie in long runs, as the pixels of row-major images do, are a batch of matrices. */
static void batch_outer_rows(tn_writer *w, tn_product *product, bool of_n) {
  tn_product batched = *product;
  tn_nest *rows = &(of_n ? &batched.n : &batched.m)->rows;
  int last = tn_last_axis(rows);
  if (product->kernel->axes[last].size < 512 || is_matrix(w, product, of_n ? &product->n : &product->m)) return;
  for (int i = 0; i < rows->count - 1; i++) tn_add_loop(product->kernel, &batched.batch, rows->loops[i].axis);
  *rows = tn_nest_over(product->kernel, 1u << last, last);
  if (is_matrix(w, &batched, &batched.m) && is_matrix(w, &batched, &batched.n)) *product = batched;
}

bool tn_multiply_persistently(tn_writer *w, tn_product *product) {
  tn_side *sides[] = {&product->m, &product->n};
  if (!tn_is_async(product->instruction) || product->k.size > INT32_MAX / 2 ||
      tn_count_tasks(product, (tn_gpu_tiling){SLAB, 32, 1, 1}) > INT32_MAX / 256)
    return false;
  for (int i = 0; i < 2; i++) batch_outer_rows(w, product, i);
  for (int i = 0; i < 2; i++)
    if (sides[i]->rows.size > INT32_MAX / 2 ||
        !(is_matrix(w, product, sides[i]) || is_worth_packing(w, product, sides[i])))
      return false;
  for (int i = 0; i < 2; i++)
    if (!is_matrix(w, product, sides[i])) tn_pack_side(w, product, sides[i]);
  tn_gpu_tiling tiling = choose_tiling(w, product);
  tn_include_tiles(w, product->instruction, tiling.wide, tiling.wide);
  tn_include(w, tn_embedded_copy_engine);
  tn_include(w, tn_embedded_ring);
  if (tiling.has_tails) tn_include(w, tn_embedded_fix_up);
  write_pass(w, product, tiling);
  return true;
}
