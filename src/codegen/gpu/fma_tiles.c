/* The matrix product for any dtype and any GPU. Threads form a square, and each keeps a small block of sums in
 * registers. While they multiply one pair of tiles from shared memory, they fetch the next through the operands' own
 * expressions, so padding, casts and dequantizing cost no pass. */
#include "codegen/gpu/contraction.h"

enum { DEPTH = 16, PADDING = 4 };

/* An operand's tile lies in shared memory as (stage, K, row). */
typedef struct staged_side {
  const tn_side *side;
  char letter;
  int vectors, per_thread; /* to fetch for one tile */
  int held;                /* the rows of a thread's block, taken in groups of up to four */
} staged_side;

static int square_side(const tn_product *product) { return product->threads == 256 ? 16 : 8; }

/* Declares `row` and `k`, where a thread's vector number `i` starts in the tile. */
static void open_vector(tn_writer *writer, const tn_product *product, const staged_side *s, int i) {
  const tn_side *side = s->side;
  const char *vector = TEXT("(thread + %d)", i * product->threads);
  int per_line = (side->along_k ? DEPTH : side->tile) / side->width;
  if ((i + 1) * product->threads > s->vectors)
    LINE("if (%s < %d) {", vector, s->vectors);
  else
    LINE("{");
  LINE("const i32 %s = %s %% %d * %d, %s = %s / %d;", side->along_k ? "k" : "row", vector, per_line, side->width,
       side->along_k ? "row" : "k", vector, per_line);
}

static void fetch(tn_writer *writer, const tn_product *product, const staged_side *s) {
  const tn_side *side = s->side;
  for (int i = 0; i < s->per_thread; i++) {
    open_vector(writer, product, s, i);
    const char *k = TEXT("(%s)(turn + 1) * %d + k", tn_counter_type(product->k.size), DEPTH);
    tn_run run = tn_product_run(writer, product, side, "row", k);
    tn_gpu_load(writer, &run, &side->expr, 1);
    for (int lane = 0; lane < run.width; lane++) {
      const char *value = tn_product_operand(writer, product, side, &run.lanes[lane]);
      LINE("next_%c[%d] = %s;", s->letter, i * side->width + lane,
           run.valid ? TEXT("%s ? %s : 0", run.valid, value) : value);
    }
    LINE("}");
  }
}

static void stage(tn_writer *writer, const tn_product *product, const staged_side *s) {
  const tn_side *side = s->side;
  int pitch = side->tile + PADDING;
  for (int i = 0; i < s->per_thread; i++) {
    open_vector(writer, product, s, i);
    for (int lane = 0; lane < side->width; lane++)
      LINE("tile_%c[(((turn + 1) & 1) * %d + k) * %d + row + %d] = next_%c[%d];", s->letter, DEPTH, pitch,
           side->along_k ? lane * pitch : lane, s->letter, i * side->width + lane);
    LINE("}");
  }
}

/* The row of the tile for row `i` of the thread's block. */
static const char *held_row(tn_writer *writer, const tn_product *product, const staged_side *s, const char *i) {
  int group = TN_MIN(s->held, 4);
  return TEXT("%s / %d * %d + place_%c * %d + %s %% %d", i, group, group * square_side(product), s->letter, group, i,
              group);
}

static void open_block_loops(tn_writer *writer, const staged_side *sides) {
  LINE("#pragma unroll");
  LINE("for (i32 i = 0; i < %d; i++) {", sides[0].held);
  LINE("#pragma unroll");
  LINE("for (i32 j = 0; j < %d; j++) {", sides[1].held);
}

static void close_block_loops(tn_writer *writer) {
  LINE("}");
  LINE("}");
}

static void multiply(tn_writer *writer, const tn_product *product, const staged_side *sides) {
  LINE("#pragma unroll %d", writer->gpu->dialect == TN_DIALECT_CUDA ? DEPTH : 2);
  LINE("for (i32 k = 0; k < %d; k++) {", DEPTH);
  for (const staged_side *s = sides; s < sides + 2; s++) {
    LINE("%s %c[%d];", tn_type_name(product->sum_dtype), s->letter, s->held);
    for (int i = 0, group = TN_MIN(s->held, 4); i < s->held; i += group) {
      const char *values[4];
      const char *pointer = TEXT("tile_%c + ((turn & 1) * %d + k) * %d + %s", s->letter, DEPTH, s->side->tile + PADDING,
                                 held_row(writer, product, s, TEXT("%d", i)));
      tn_gpu_read_vector(writer, "LOCAL", pointer, product->sum_dtype, group, NULL, values);
      for (int lane = 0; lane < group; lane++) LINE("%c[%d] = %s;", s->letter, i + lane, values[lane]);
    }
  }
  open_block_loops(writer, sides);
  const char *term = tn_apply_text(writer->printer, TIN_OP_MUL, product->sum_dtype, "a[i]", "b[j]");
  LINE("sums[i][j] = %s;", tn_apply_text(writer->printer, TIN_OP_ADD, product->sum_dtype, "sums[i][j]", term));
  close_block_loops(writer);
  LINE("}");
}

/* Takes the largest tiles that fit in shared memory and still give every multiprocessor some. */
static void choose_tiles(const tn_writer *writer, tn_product *product) {
  int size = tin_dtype_size(product->sum_dtype), most = product->threads == 256 && size <= 4 ? 128 : 64;
  product->m.tile = tn_power_of_two(product->m.rows.size, 16, most);
  product->n.tile = tn_power_of_two(product->n.rows.size, 16, most);
  for (;;) {
    product->pitch = product->n.tile + 2 * PADDING;
    product->shared_bytes = 2 * DEPTH * (product->m.tile + product->n.tile + 2 * PADDING) * size;
    bool fits = TN_MAX(product->shared_bytes, product->m.tile * product->pitch * size) <= writer->gpu->shared_bytes;
    tn_side *larger = product->m.tile >= product->n.tile ? &product->m : &product->n;
    int64_t blocks = tn_product_tiles(product) * TN_MAX(product->k.size / 1024, 1);
    if (fits && (blocks >= writer->gpu->multiprocessors || larger->tile <= 32)) return;
    larger->tile /= 2;
  }
}

void tn_gpu_multiply_with_fma(tn_writer *writer, tn_product *product) {
  const char *type = tn_type_name(product->sum_dtype);
  product->depth = DEPTH;
  product->threads = writer->gpu->max_threads >= 256 ? 256 : 64;
  choose_tiles(writer, product);
  staged_side sides[] = {{&product->m, 'a'}, {&product->n, 'b'}};
  int64_t parts =
      TN_MIN(2 * (int64_t)writer->gpu->multiprocessors / tn_product_tiles(product), product->k.size / (4 * DEPTH));
  tn_product_begin(writer, product, TN_MAX(parts, 1));
  for (staged_side *s = sides; s < sides + 2; s++) {
    s->vectors = s->side->tile * DEPTH / s->side->width;
    s->per_thread = (int)tn_ceil_div(s->vectors, product->threads);
    s->held = s->side->tile / square_side(product);
    LINE("%s next_%c[%d];", type, s->letter, s->per_thread * s->side->width);
  }
  LINE("const i32 place_a = thread / %d, place_b = thread %% %d;", square_side(product), square_side(product));
  LINE("LOCAL %s *tile_a = (LOCAL %s *)shared, *tile_b = tile_a + %d;", type, type,
       2 * DEPTH * (product->m.tile + PADDING));
  LINE("%s sums[%d][%d] = {{0}};", type, sides[0].held, sides[1].held);

  if (product->k.size > 0) {
    LINE("for (i32 turn = first_turn - 1; turn < end_turn; turn++) {");
    LINE("if (turn + 1 < end_turn) {");
    for (int i = 0; i < 2; i++) fetch(writer, product, &sides[i]);
    LINE("}");
    LINE("if (turn >= first_turn) {");
    multiply(writer, product, sides);
    LINE("}");
    LINE("if (turn + 1 < end_turn) {");
    for (int i = 0; i < 2; i++) stage(writer, product, &sides[i]);
    LINE("}");
    LINE("BARRIER();");
    LINE("}");
  }
  open_block_loops(writer, sides);
  LINE("((LOCAL %s *)shared)[(%s) * %d + %s] = sums[i][j];", type, held_row(writer, product, &sides[0], "i"),
       product->pitch, held_row(writer, product, &sides[1], "j"));
  close_block_loops(writer);
  tn_product_end(writer, product);
}
