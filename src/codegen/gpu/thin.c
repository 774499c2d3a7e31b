/* A convolution with few output channels in a group, whose tiles would be mostly padding.
 *
 * A block keeps the whole thin operand in shared memory. Each thread takes a few rows of the other, reads them where
 * they lie, and holds their sums with every thin row in registers. Neighbouring threads' windows overlap, so most of
 * those reads hit the cache. */
#include "codegen/gpu/contraction.h"

enum { THREADS = 128, MAX_THIN_ROWS = 16, MAX_HELD = 4, GROUP = 4, MAX_UNROLLED = 16, MAX_SHARED_BYTES = 32768 };

typedef struct thin_product {
  tn_product *product;
  tn_side *thin, *tall;
  int pitch; /* of the thin operand, which lies in shared memory as (K, row) */
  int n_held;
  tn_run held[MAX_HELD]; /* the thread's rows of the tall operand */
} thin_product;

static thin_product describe(tn_product *product) {
  bool is_upright = product->m.rows.size >= product->n.rows.size;
  tn_side *thin = is_upright ? &product->n : &product->m;
  return (thin_product){.product = product,
                        .thin = thin,
                        .tall = is_upright ? &product->m : &product->n,
                        .pitch = (int)tn_round_up(TN_MIN(thin->rows.size, MAX_THIN_ROWS), GROUP)};
}

static int64_t shared_bytes(const thin_product *t) {
  return t->product->k.size * t->pitch * tin_dtype_size(t->product->sum_dtype);
}

bool tn_gpu_is_thin(const tn_writer *writer, tn_product *product) {
  thin_product t = describe(product);
  const tin_expr *tall = &writer->kernel->exprs[t.tall->expr];
  if (t.thin->rows.size > MAX_THIN_ROWS || t.thin->rows.symbolic || product->k.symbolic) return false;
  if (t.tall->along_k || tall->op != TIN_OP_LOAD || !tn_has_windows(writer->kernel, tall)) return false;
  /* K is never split, so the rows alone must keep the device busy. */
  return shared_bytes(&t) <= MAX_SHARED_BYTES && t.tall->rows.size >= (int64_t)THREADS * MAX_HELD &&
         product->batch.size * t.tall->rows.size >= tn_gpu_full_load(writer) / 4;
}

static void stage_thin_operand(tn_writer *writer, const thin_product *t, int threads) {
  const tn_product *product = t->product;
  const char *type = tn_type_name(product->sum_dtype);
  int depth = (int)product->k.size;
  tn_frame frame = tn_frame_copy(writer->printer, &product->frame);
  LINE("LOCAL %s *thin = (LOCAL %s *)shared;", type, type);
  LINE("for (i32 at = thread; at < %d; at += %d) {", depth * (int)t->thin->rows.size, threads);
  LINE("const i32 row = at / %d, k = at %% %d;", depth, depth);
  tn_gpu_place(writer, &frame, &t->thin->rows, "row");
  tn_gpu_place(writer, &frame, &product->k, "k");
  LINE("thin[k * %d + row] = %s;", t->pitch, tn_product_operand(writer, product, t->thin, &frame));
  LINE("}");
  LINE("BARRIER();");
}

/* One loop for each axis of K. The last ones are the window's, and unrolling them makes its offsets constants. */
static void open_depth_loops(tn_writer *writer, const tn_space *k, tn_frame *frames, int n_frames) {
  int64_t remaining = k->size;
  for (int i = 0; i < k->n_axes; i++) {
    int size = (int)writer->kernel->axes[k->axes[i]].size;
    LINE("#pragma unroll %d", remaining <= MAX_UNROLLED || i == k->n_axes - 1 ? TN_MIN(size, MAX_UNROLLED) : 1);
    LINE("for (i32 k%d = 0; k%d < %d; k%d++) {", i, i, size, i);
    for (int j = 0; j < n_frames; j++) tn_frame_set_axis(writer->printer, &frames[j], k->axes[i], TEXT("k%d", i));
    remaining /= size;
  }
}

static void accumulate(tn_writer *writer, const thin_product *t) {
  const tn_product *product = t->product;
  tin_dtype dtype = product->sum_dtype;
  tn_frame frames[MAX_HELD] = {0};
  for (int i = 0; i < t->n_held; i++) frames[i] = tn_frame_copy(writer->printer, &t->held[i].lanes[0]);
  open_depth_loops(writer, &product->k, frames, t->n_held);
  const char *line = TEXT("thin + %s * %d", tn_gpu_position(writer, &frames[0], &product->k), t->pitch);
  const char *factors[MAX_THIN_ROWS] = {0};
  for (int j = 0; j < t->pitch; j += GROUP)
    tn_gpu_read_vector(writer, "LOCAL", TEXT("%s + %d", line, j), dtype, GROUP, NULL, factors + j);
  for (int i = 0; i < t->n_held; i++) {
    const char *value = LET(tn_type_name(dtype), "%s", tn_product_operand(writer, product, t->tall, &frames[i]));
    for (int j = 0; j < t->thin->rows.size; j++) {
      const char *sum = TEXT("sums[%d][%d]", i, j);
      const char *term = tn_apply_text(writer->printer, TIN_OP_MUL, dtype, value, factors[j]);
      LINE("%s = %s;", sum, tn_apply_text(writer->printer, TIN_OP_ADD, dtype, sum, term));
    }
  }
  for (int i = 0; i < product->k.n_axes; i++) LINE("}");
}

static void store_sums(tn_writer *writer, const thin_product *t) {
  const tin_kernel *kernel = writer->kernel;
  for (int i = 0; i < t->n_held; i++) {
    tn_frame frame = tn_frame_copy(writer->printer, &t->held[i].lanes[0]);
    LINE("if (%s) {", t->held[i].valid);
    LINE("#pragma unroll");
    LINE("for (i32 row = 0; row < %d; row++) {", (int)t->thin->rows.size);
    tn_gpu_place(writer, &frame, &t->thin->rows, "row");
    tn_frame_name(&frame, kernel->contraction.sum, TEXT("sums[%d][row]", i));
    tn_print_stores(writer->printer, &frame, kernel->stores, kernel->n_stores);
    LINE("}");
    LINE("}");
  }
}

void tn_gpu_multiply_thin(tn_writer *writer, tn_product *product) {
  thin_product t = describe(product);
  tn_space *rows = &t.tall->rows;
  int threads = TN_MIN(THREADS, writer->gpu->max_threads);
  t.n_held = tn_power_of_two(product->batch.size * rows->size / tn_gpu_full_load(writer), 1, MAX_HELD);
  int tile = threads * t.n_held;
  tn_gpu_begin_pass(writer, product->batch.size * tn_ceil_div(rows->size, tile), threads, (int)shared_bytes(&t));

  product->frame = tn_frame_new(writer->printer);
  tn_gpu_measure(writer, &product->frame, &product->batch, true);
  tn_gpu_measure(writer, &product->frame, rows, true);
  /* The phases of a transposed convolution are batches that read the same memory, so batches run side by side. */
  const char *type = tn_counter_type(rows->size), *n_batches = tn_gpu_number(writer, product->batch.size);
  LINE("const %s batch = block %% %s, first = (%s)(block / %s) * %d;", type, n_batches, type, n_batches, tile);
  LINE("if (batch >= %s || first >= %s) return;", product->batch.count, rows->count);
  tn_gpu_place(writer, &product->frame, &product->batch, "batch");
  stage_thin_operand(writer, &t, threads);
  for (int i = 0; i < t.n_held; i++)
    t.held[i] = tn_gpu_run(writer, &product->frame, rows, TEXT("first + thread + %d", i * threads), 1, true);
  LINE("%s sums[%d][%d] = {{0}};", tn_type_name(product->sum_dtype), t.n_held, (int)t.thin->rows.size);
  accumulate(writer, &t);
  store_sums(writer, &t);
  tn_gpu_end_pass(writer);
}
