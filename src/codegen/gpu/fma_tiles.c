/* The matrix product for any dtype and any GPU. Threads form a square, and each keeps a small block of sums in
 * registers. While they multiply one pair of tiles from shared memory, they prefetch the next through the operands' own
 * expressions, so padding, casts and dequantizing cost no pass. */
#include "codegen/gpu/contraction.h"

enum { DEPTH = 16, PADDING = 4 };

typedef struct staged_side {
  const tn_product *product;
  const tn_side *side;
  int vectors, per_thread; /* to prefetch for one tile */
  int held;                /* the rows of a thread's block, taken in groups of up to four */
  tn_formula *tiles;       /* in shared memory, as (stage, K, row) */
  tn_formula *next;        /* the thread's part of the next tile */
  tn_formula *coordinate;  /* of the thread in the square */
} staged_side;

static int square_side(const tn_product *product) { return product->threads == 256 ? 16 : 8; }

/* Opens a block for the thread's vector number `i`, and gives its row and its position along K in the tile. */
static void open_vector(tn_writer *w, const staged_side *s, int i, tn_formula **row, tn_formula **k) {
  const tn_side *side = s->side;
  tn_formula *vector = F("$ + $", w->grid->thread, i * s->product->threads);
  int per_line = (side->along_k ? DEPTH : side->tile) / side->width;
  if ((i + 1) * s->product->threads > s->vectors) tn_open_if(w, F("$ < $", vector, s->vectors));
  *(side->along_k ? k : row) = tn_constant(w, "element", I32, F("$ % $ * $", vector, per_line, side->width));
  *(side->along_k ? row : k) = tn_constant(w, "line", I32, F("$ / $", vector, per_line));
}

static void prefetch(tn_writer *w, const staged_side *s, int i, tn_formula *tile) {
  tn_formula *row, *k;
  open_vector(w, s, i, &row, &k);
  k = F("($)$ * $ + $", tn_counter_type(s->product->k.size), tile, DEPTH, k);
  tn_packet packet = tn_product_packet(w, s->product, s->side, row, k);
  tn_packet_load(w, &packet, TN_ROOT(s->side->expr));
  for (int lane = 0; lane < packet.width; lane++)
    DO("$[$] = $ ? $ : 0", s->next, i * packet.width + lane, packet.valid,
       tn_product_operand(w, s->product, s->side, &packet.lanes[lane]));
}

static void stage(tn_writer *w, const staged_side *s, int i, tn_formula *tile) {
  int stride = s->side->tile + PADDING;
  tn_formula *row, *k;
  open_vector(w, s, i, &row, &k);
  for (int lane = 0; lane < s->side->width; lane++)
    DO("$[(($ & 1) * $ + $) * $ + $ + $] = $[$]", s->tiles, tile, DEPTH, k, stride, row,
       s->side->along_k ? lane * stride : lane, s->next, i * s->side->width + lane);
}

/* The row of the tile for row `i` of the thread's block. */
static tn_formula *held_row(tn_writer *w, const staged_side *s, tn_formula *i) {
  int group = TN_MIN(s->held, 4);
  return F("$ / $ * $ + $ * $ + $ % $", i, group, group * square_side(s->product), s->coordinate, group, i, group);
}

/* Opens loops over the thread's block, and gives the sum there. */
static tn_formula *open_block(tn_writer *w, const staged_side *sides, tn_formula *sums, tn_formula **counters) {
  for (int i = 0; i < 2; i++) {
    counters[i] = tn_open_for(w, i ? "j" : "i", I32, F("0"), F("$", sides[i].held), F("1"));
    w->block->unroll = TN_UNROLL_ALL;
  }
  return F("$[$ * $ + $]", sums, counters[0], sides[1].held, counters[1]);
}

static void multiply(tn_writer *w, const staged_side *sides, tn_formula *sums, tn_formula *tile) {
  tn_type type = sides->product->sum_type;
  tn_formula *factors[2], *counters[2], *values[4];
  OPEN_FOR(k, I32, 0, DEPTH, 1);
  w->block->unroll = w->gpu->dialect == TN_DIALECT_CUDA ? DEPTH : 2;
  for (const staged_side *s = sides; s < sides + 2; s++) {
    factors[s - sides] = tn_declare_array(w, "factors", type, s->held, NULL);
    for (int i = 0, group = TN_MIN(s->held, 4); i < s->held; i += group) {
      tn_formula *line = F("$ + (($ & 1) * $ + $) * $", s->tiles, tile, DEPTH, k, s->side->tile + PADDING);
      tn_read_vector(w, TN_LOCAL, F("$ + $", line, held_row(w, s, F("$", i))), type.dtype, group, NULL, values);
      for (int lane = 0; lane < group; lane++) DO("$[$] = $", factors[s - sides], i + lane, values[lane]);
    }
  }
  tn_formula *sum = open_block(w, sides, sums, counters);
  tn_multiply_add(w, sides->product, sum, F("$[$]", factors[0], counters[0]), F("$[$]", factors[1], counters[1]));
}

static void write_main_loop(tn_writer *w, const tn_product *product, const staged_side *sides, tn_formula *sums) {
  OPEN_FOR(tile, I32, F("$ - 1", product->first_tile), product->end_tile, 1);
  tn_formula *next = F("$ + 1", tile);
  IF ("$ < $", next, product->end_tile)
    for (const staged_side *s = sides; s < sides + 2; s++)
      for (int i = 0; i < s->per_thread; i++)
        SCOPE
          prefetch(w, s, i, next);
  IF ("$ >= $", tile, product->first_tile) multiply(w, sides, sums, tile);
  IF ("$ < $", next, product->end_tile)
    for (const staged_side *s = sides; s < sides + 2; s++)
      for (int i = 0; i < s->per_thread; i++)
        SCOPE
          stage(w, s, i, next);
  ADD(TN_BARRIER);
}

/* Takes the largest tiles that fit in shared memory and still give every multiprocessor some. */
static void choose_tiles(const tn_writer *w, tn_product *product) {
  int size = tin_dtype_size(product->sum_type.dtype), most = product->threads == 256 && size <= 4 ? 128 : 64;
  product->m.tile = tn_power_of_two(product->m.rows.size, 16, most);
  product->n.tile = tn_power_of_two(product->n.rows.size, 16, most);
  for (;;) {
    product->stride = product->n.tile + 2 * PADDING;
    product->shared_bytes = 2 * DEPTH * (product->m.tile + product->n.tile + 2 * PADDING) * size;
    bool fits = TN_MAX(product->shared_bytes, product->m.tile * product->stride * size) <= w->gpu->shared_bytes;
    tn_side *larger = product->m.tile >= product->n.tile ? &product->m : &product->n;
    int64_t blocks = tn_product_tiles(product) * TN_MAX(product->k.size / 1024, 1);
    if (fits && (blocks >= w->gpu->multiprocessors || larger->tile <= 32)) return;
    larger->tile /= 2;
  }
}

void tn_multiply_with_fma(tn_writer *w, tn_product *product) {
  tn_type type = product->sum_type;
  product->depth = DEPTH;
  product->threads = w->gpu->max_threads >= 256 ? 256 : 64;
  choose_tiles(w, product);
  int64_t parts =
      TN_MIN(2 * (int64_t)w->gpu->multiprocessors / tn_product_tiles(product), product->k.size / (4 * DEPTH));
  tn_product_begin(w, product, TN_MAX(parts, 1));
  NOTE("GEMM with fma, tiles of %d x %d", product->m.tile, product->n.tile);
  staged_side sides[] = {{product, &product->m}, {product, &product->n}};
  tn_formula *memory = tn_shared_as(w, type.dtype, 0), *counters[2];
  for (staged_side *s = sides; s < sides + 2; s++) {
    s->vectors = s->side->tile * DEPTH / s->side->width;
    s->per_thread = (int)tn_ceil_div(s->vectors, product->threads);
    s->held = s->side->tile / square_side(product);
    s->next = tn_declare_array(w, "next", type, (int64_t)s->per_thread * s->side->width, NULL);
    s->coordinate = tn_let(w, I32, F("$ $ $", w->grid->thread, s == sides ? "/" : "%", square_side(product)));
    s->tiles = tn_constant(w, "tiles", tn_pointer_in(TN_LOCAL, type.dtype), memory);
    memory = F("$ + $", s->tiles, 2 * DEPTH * (s->side->tile + PADDING));
  }
  tn_formula *sums = tn_declare_array(w, "sums", type, (int64_t)sides[0].held * sides[1].held, F("0"));
  if (product->k.size > 0)
    SCOPE
      write_main_loop(w, product, sides, sums);
  SCOPE {
    tn_formula *sum = open_block(w, sides, sums, counters);
    DO("$[$ * $ + $] = $", tn_shared_as(w, type.dtype, 0), held_row(w, &sides[0], counters[0]), product->stride,
       held_row(w, &sides[1], counters[1]), sum);
  }
  tn_product_end(w, product);
}
