/* A convolution with few output channels in a group, or another product whose tiles would be mostly padding.
 *
 * A block keeps the whole thin operand in shared memory. Each thread takes a few rows of the other, reads them where
 * they lie, and holds their sums with every thin row in registers. Neighbouring threads' windows overlap, so most of
 * those reads hit the cache. */
#include "codegen/gpu/contraction.h"

enum { THREADS = 128, MAX_THIN_ROWS = 16, MAX_HELD = 4, GROUP = 4, MAX_UNROLLED = 16, MAX_SHARED_BYTES = 32768 };
enum { SHALLOW = 64, MAX_REDUCED_ROWS = 8 };

typedef struct thin_product {
  tn_product *product;
  tn_side *thin, *tall;
  int stride, n_held;
  tn_packet held[MAX_HELD]; /* the thread's rows of the tall operand */
  tn_formula *staged;       /* the thin operand, in shared memory as (K, row) with that `stride` */
  tn_formula *sums;         /* (held row, thin row) */
} thin_product;

static void stage_thin_operand(tn_writer *w, thin_product *t, int threads) {
  const tn_product *product = t->product;
  tin_dtype dtype = product->sum_type.dtype;
  tn_iteration at = tn_iteration_copy(w, &product->at);
  t->staged = tn_constant(w, "thin", tn_pointer_in(TN_LOCAL, dtype), tn_shared_as(w, dtype, 0));
  FOR (i, I32, w->grid->thread, product->k.size * t->thin->rows.size, threads) {
    LET(row, I32, "$ / $", i, product->k.size);
    LET(k, I32, "$ % $", i, product->k.size);
    tn_locate(w, &at, &t->thin->rows, row);
    tn_locate(w, &at, &product->k, k);
    DO("$[$ * $ + $] = $", t->staged, k, t->stride, row, tn_product_operand(w, product, t->thin, &at));
  }
  ADD(TN_BARRIER);
}

/* One loop for each axis of K. The last ones are the window's, and unrolling them makes its offsets constants. */
static void open_depth_loops(tn_writer *w, const tn_nest *depth, tn_iteration *rows, int n_rows) {
  int64_t remaining = depth->size;
  for (int i = 0; i < depth->count; i++) {
    int axis = depth->loops[i].axis, size = (int)rows->kernel->axes[axis].size;
    OPEN_FOR(k, I32, 0, size, 1);
    w->block->unroll = remaining <= MAX_UNROLLED || i == depth->count - 1 ? TN_MIN(size, MAX_UNROLLED) : 1;
    for (int j = 0; j < n_rows; j++) tn_move(&rows[j], axis, k);
    remaining /= size;
  }
}

static void accumulate(tn_writer *w, const thin_product *t) {
  const tn_product *product = t->product;
  tn_iteration rows[MAX_HELD] = {0};
  for (int i = 0; i < t->n_held; i++) rows[i] = tn_iteration_copy(w, &t->held[i].lanes[0]);
  open_depth_loops(w, &product->k, rows, t->n_held);
  tn_formula *factors[MAX_THIN_ROWS] = {0}, *k = tn_position_in(w, rows, &product->k);
  for (int j = 0; j < t->stride; j += GROUP)
    tn_read_vector(w, TN_LOCAL, F("$ + $ * $ + $", t->staged, k, t->stride, j), product->sum_type.dtype, GROUP, NULL,
                   factors + j);
  for (int i = 0; i < t->n_held; i++) {
    tn_formula *value = tn_let(w, product->sum_type, tn_product_operand(w, product, t->tall, &rows[i]));
    for (int j = 0; j < t->thin->rows.size; j++)
      tn_multiply_add(w, product, F("$[$]", t->sums, i * t->thin->rows.size + j), value, factors[j]);
  }
}

static void store_sums(tn_writer *w, thin_product *t, int held) {
  tn_iteration *at = &t->held[held].lanes[0];
  OPEN_FOR(row, I32, 0, t->thin->rows.size, 1);
  w->block->unroll = TN_UNROLL_ALL;
  tn_locate(w, at, &t->thin->rows, row);
  at->values[at->kernel->contraction.sum] = F("$[$ + $]", t->sums, held * t->thin->rows.size, row);
  tn_store_at(w, at, tn_stores_of(at->kernel));
}

static void write_pass(tn_writer *w, thin_product *t, int shared_bytes) {
  tn_product *product = t->product;
  tn_nest *rows = &t->tall->rows;
  t->n_held = tn_power_of_two(product->batch.size * rows->size / tn_full_load(w), 1, MAX_HELD);
  int threads = TN_MIN(THREADS, w->gpu->max_threads), tile = threads * t->n_held;
  tn_begin_pass(w, product->batch.size * tn_ceil_div(rows->size, tile), threads, shared_bytes);
  NOTE("thin product, %d rows a thread", t->n_held);

  product->at = tn_iteration_new(w, product->kernel);
  tn_measure(w, &product->at, &product->batch, true);
  tn_measure(w, &product->at, rows, true);
  /* The phases of a transposed convolution are batches that read the same memory, so batches run side by side. */
  tn_type type = tn_counter_type(rows->size);
  tn_formula *batches = tn_count_spans(w, product->kernel, &product->batch, 1);
  tn_cut_grid(w, product->kernel, rows, 1, tile);
  LET(batch, type, "$ % $", w->grid->block, batches);
  LET(first, type, "($)($ / $) * $", type, w->grid->block, batches, tile);
  IF ("$ >= $ || $ >= $", batch, product->batch.points, first, rows->points) ADD(TN_RETURN);
  tn_locate(w, &product->at, &product->batch, batch);
  stage_thin_operand(w, t, threads);
  for (int i = 0; i < t->n_held; i++)
    t->held[i] = tn_packet_at(w, &product->at, rows, F("$ + $ + $", first, w->grid->thread, i * threads), 1, true);
  t->sums = tn_declare_array(w, "sums", product->sum_type, t->n_held * t->thin->rows.size, F("0"));
  SCOPE
    accumulate(w, t);
  for (int i = 0; i < t->n_held; i++)
    IF ("$", t->held[i].valid) store_sums(w, t, i);
}

/* Gives false if the thin operand does not fit in shared memory, or the rows are too few to keep the device busy. */
static bool multiply_by_rows(tn_writer *w, thin_product *t) {
  const tn_product *product = t->product;
  t->stride = (int)tn_round_up(t->thin->rows.size, GROUP);
  int64_t shared_bytes = product->k.size * t->stride * tin_dtype_size(product->sum_type.dtype);
  if (product->k.is_symbolic || shared_bytes > MAX_SHARED_BYTES || t->tall->rows.size < (int64_t)THREADS * MAX_HELD ||
      product->batch.size * t->tall->rows.size < tn_full_load(w) / 4)
    return false;
  write_pass(w, t, (int)shared_bytes);
  return true;
}

bool tn_multiply_thin(tn_writer *w, tn_product *product) {
  bool is_upright = product->m.rows.size >= product->n.rows.size;
  thin_product t = {product, is_upright ? &product->n : &product->m, is_upright ? &product->m : &product->n};
  const tin_expr *tall = &product->kernel->exprs[t.tall->expr];
  if (t.thin->rows.size > MAX_THIN_ROWS || t.thin->rows.is_symbolic || tall->op != TIN_OP_LOAD) return false;
  bool has_windows = tn_has_windows(product->kernel, tall);
  if (!t.tall->along_k && (has_windows || product->k.size <= SHALLOW) && multiply_by_rows(w, &t)) return true;

  /* Tensor cores would need the windows written out, or copied in small parts. Tiles in registers read them less often.
   */
  bool is_narrow = t.tall->width * tin_dtype_size(tall->dtype) < TN_GPU_VECTOR_BYTES;
  if (!has_windows || !is_narrow || t.thin->rows.size > MAX_REDUCED_ROWS) return false;
  tn_gpu_reduce(w, product->kernel);
  return true;
}
