/* The matrix product on NVIDIA's tensor cores, built from tiles.cu.
 *
 * Tiles come from memory in chunks of 16 bytes that bypass the registers, several turns ahead of the products. A
 * chunk's address and gate are the operand's own, so a convolution is a product like any other. An operand that cannot
 * be read in such chunks is first packed into scratch memory. */
#include "codegen/gpu/contraction.h"

extern const char tn_embedded_tiles[];

enum { LINE_BYTES = 128, SECTOR_BYTES = 32, GROUP_ROWS = 64, GROUP_THREADS = 128 };
static const int64_t most_packed_bytes = INT64_C(1) << 30;

typedef struct pipeline {
  tn_side *tall, *wide; /* the groups share out the rows of one operand, and each reads all of the other */
  tin_dtype dtype;
  int chunk;
  int stages;
  int overlap; /* the products that may still run when the next ones start */
} pipeline;

static bool has_wgmma(const tn_writer *writer) { return writer->gpu->architecture == 90; }

static const char *element_name(tin_dtype dtype) {
  return dtype == TIN_FLOAT32 ? "tf32" : dtype == TIN_FLOAT16 ? "f16" : "bf16";
}

/* The instruction names each register of its sums, so there is one function for each number of columns. */
static void print_wgmma(tn_writer *writer, tin_dtype dtype, int columns, bool a_in_registers) {
  int n = columns / 2, b = n + (a_in_registers ? 4 : 1);
  const char *registers = "%0", *outputs = "\"+f\"(d[0])";
  for (int i = 1; i < n; i++) {
    registers = TEXT("%s,%%%d", registers, i);
    outputs = TEXT("%s,\"+f\"(d[%d])", outputs, i);
  }
  const char *a = a_in_registers ? TEXT("{%%%d, %%%d, %%%d, %%%d}", n, n + 1, n + 2, n + 3) : TEXT("%%%d", n);
  const char *transposes = a_in_registers ? TEXT(", %%%d", b + 2) : TEXT(", %%%d, %%%d", b + 3, b + 2);
  LINE("template <%si32 TB> HELPER void wgmma(f32 (&d)[%d], %s, u64 b, i32 add) {", a_in_registers ? "" : "i32 TA, ", n,
       a_in_registers ? "const u32 (&a)[4]" : "u64 a");
  LINE("asm volatile(\"{ .reg .pred p; setp.ne.b32 p, %%%d, 0; wgmma.mma_async.sync.aligned.m64n%dk%d.f32.%s.%s \"",
       b + 1, columns, 32 / tin_dtype_size(dtype), element_name(dtype), element_name(dtype));
  LINE("    \"{%s}, %s, %%%d, p, 1, 1%s; }\"", registers, a, b, dtype == TIN_FLOAT32 ? "" : transposes);
  LINE("    : %s", outputs);
  LINE("    : %s, \"l\"(b), \"r\"(add), \"n\"(TB)%s);",
       a_in_registers ? "\"r\"(a[0]), \"r\"(a[1]), \"r\"(a[2]), \"r\"(a[3])" : "\"l\"(a)",
       a_in_registers ? "" : ", \"n\"(TA)");
  LINE("}");
}

void tn_gpu_print_tile_library(tn_writer *writer, tin_dtype dtype) {
  LINE("#define ELEMENT \"%s\"", element_name(dtype));
  LINE("#define ELEMENT_BYTES %d", tin_dtype_size(dtype));
  LINE("#define HAS_WGMMA %d", has_wgmma(writer));
  if (!has_wgmma(writer)) LINE("template <i32...> __device__ void wgmma();");
  for (int columns = 32; has_wgmma(writer) && columns <= 256; columns *= 2) {
    print_wgmma(writer, dtype, columns, false);
    print_wgmma(writer, dtype, columns, true);
  }
  tn_text_add(&writer->printer->text, "%s", tn_embedded_tiles);
}

static int64_t packed_depth(const tn_product *product, int size) {
  return tn_round_up(product->k.size, LINE_BYTES / size);
}

static bool reads_in_chunks(tn_writer *writer, const tn_product *product, const tn_side *side) {
  const tin_expr *operand = &writer->kernel->exprs[side->expr];
  int axis = tn_space_last(side->along_k ? &product->k : &side->rows);
  return tn_gpu_is_contiguous(writer, side->expr, axis, TN_GPU_VECTOR_BYTES / tin_dtype_size(operand->dtype));
}

static int64_t packed_bytes(const tn_writer *writer, const tn_product *product, const tn_side *side) {
  int size = tin_dtype_size(writer->kernel->exprs[side->expr].dtype);
  return product->batch.size * side->rows.size * packed_depth(product, size) * size;
}

/* Copies of 4 or 8 bytes are slower, but packing would write out every window of a convolution. */
static bool reads_in_pieces(tn_writer *writer, const tn_product *product, const tn_side *side) {
  const tin_expr *load = &writer->kernel->exprs[side->expr];
  int size = tin_dtype_size(load->dtype);
  if (load->op != TIN_OP_LOAD || side->width * size < 4) return false;
  return tn_has_windows(writer->kernel, load) || packed_bytes(writer, product, side) > most_packed_bytes;
}

static bool needs_packing(tn_writer *writer, const tn_product *product, const tn_side *side) {
  return !reads_in_chunks(writer, product, side) && !reads_in_pieces(writer, product, side);
}

static bool can_be_read(tn_writer *writer, const tn_product *product, const tn_side *side) {
  return !needs_packing(writer, product, side) || packed_bytes(writer, product, side) <= most_packed_bytes;
}

bool tn_gpu_suits_tensor_cores(tn_writer *writer, const tn_product *product) {
  tin_dtype dtype = writer->kernel->exprs[product->m.expr].dtype;
  bool has_instruction =
      dtype == TIN_FLOAT16 || dtype == TIN_BFLOAT16 || (dtype == TIN_FLOAT32 && writer->gpu->allow_tf32);
  return writer->gpu->architecture >= 80 && has_instruction && product->sum_dtype == TIN_FLOAT32 &&
         writer->kernel->exprs[product->n.expr].dtype == dtype && product->k.size >= 16 &&
         can_be_read(writer, product, &product->m) && can_be_read(writer, product, &product->n);
}

/* Whether an operand that could be read where it lies is read often enough to repay a better layout. Lines that start
 * inside a memory sector take twice as long to copy, and wgmma takes 32-bit elements only along K. */
static bool is_worth_packing(const tn_writer *writer, const tn_product *product, const pipeline *p,
                             const tn_side *side) {
  const tin_expr *load = &writer->kernel->exprs[side->expr];
  int64_t readers = (side == p->tall ? p->wide : p->tall)->rows.size;
  if (readers < 256 || packed_bytes(writer, product, side) > most_packed_bytes) return false;
  if (side == p->wide && p->dtype == TIN_FLOAT32 && !side->along_k && has_wgmma(writer)) return true;
  tin_affine address = tin_kernel_affine(writer->kernel, load->src[0]);
  int64_t between_lines = address.stride[tn_space_last(side->along_k ? &side->rows : &product->k)];
  return readers >= 1024 && !tn_has_windows(writer->kernel, load) &&
         between_lines * tin_dtype_size(p->dtype) % SECTOR_BYTES != 0;
}

/* Copies an operand to scratch memory as (batch, row, K), with K padded by zeros to whole tiles. A thread fills one
 * chunk. Its neighbours take the chunks that lie next to it in the source. */
static void pack(tn_writer *writer, tn_product *product, const pipeline *p, tn_side *side) {
  int64_t depth = packed_depth(product, tin_dtype_size(p->dtype)), chunks = depth / p->chunk;
  int64_t side_by_side = side->along_k ? chunks : 4, total = product->batch.size * side->rows.size * chunks;
  int threads = tn_gpu_block_size(writer);
  const char *type = tn_counter_type(total * p->chunk), *n_rows = tn_gpu_number(writer, side->rows.size);
  const char *near = tn_gpu_number(writer, side_by_side), *far = tn_gpu_number(writer, chunks / side_by_side);
  side->packed = tn_gpu_scratch(writer, p->dtype, total * p->chunk);

  tn_gpu_begin_pass(writer, tn_ceil_div(total, threads), threads, 0);
  tn_frame frame = tn_frame_new(writer->printer);
  tn_gpu_measure(writer, &frame, &product->batch, true);
  tn_gpu_measure(writer, &frame, &side->rows, true);
  tn_gpu_measure(writer, &frame, &product->k, true);
  LINE("const %s number = (%s)block * %d + thread, row = number / %s %% %s, rest = number / %s / %s;", type, type,
       threads, near, n_rows, near, n_rows);
  LINE("const %s k = (rest %% %s * %s + number %% %s) * %d, batch = rest / %s;", type, far, near, near, p->chunk, far);
  LINE("if (batch >= %s || row >= %s) return;", product->batch.count, side->rows.count);
  tn_gpu_place(writer, &frame, &product->batch, "batch");
  tn_gpu_place(writer, &frame, &side->rows, "row");
  const char *values[TN_MAX_LANES];
  for (int first = 0, width = side->along_k ? TN_MIN(side->width, p->chunk) : 1; first < p->chunk; first += width) {
    tn_run run = tn_gpu_run(writer, &frame, &product->k, TEXT("k + %d", first), width, true);
    tn_gpu_load(writer, &run, &side->expr, 1);
    for (int lane = 0; lane < width; lane++) {
      const char *value = tn_print_value(writer->printer, &run.lanes[lane], side->expr);
      values[first + lane] = LET(tn_type_name(p->dtype), "%s ? %s : 0", run.valid, value);
    }
  }
  const char *pointer = TEXT("%s + (batch * %s + row) * %s + k", side->packed, n_rows, tn_gpu_number(writer, depth));
  tn_gpu_write_vector(writer, "GLOBAL", pointer, p->dtype, p->chunk, values);
  tn_gpu_end_pass(writer);
  side->along_k = true;
  side->width = p->chunk;
}

static void copy_chunk(tn_writer *writer, const tn_product *product, const tn_side *side, const char *to,
                       const char *row, const char *k) {
  const tin_kernel *kernel = writer->kernel;
  const tin_expr *load = &kernel->exprs[side->expr];
  if (side->packed) {
    const char *type = tn_counter_type(side->rows.size);
    LINE("copy_chunk(%s, %s + ((i64)batch * %s + min(%s + %s, (%s)%s - 1)) * %s + %s, true);", to, side->packed,
         tn_gpu_number(writer, side->rows.size), side->first, row, type, side->rows.count,
         tn_gpu_number(writer, packed_depth(product, tin_dtype_size(load->dtype))), k);
    return;
  }
  tn_run run = tn_product_run(writer, product, side, row, k);
  const char *address = tn_print_value(writer->printer, &run.lanes[0], load->src[0]);
  const char *gate = load->src[1] < 0 ? NULL : tn_print_value(writer->printer, &run.lanes[0], load->src[1]);
  const char *valid = tn_gpu_both(writer, run.valid, gate);
  LINE("copy_chunk<%d>(%s, b%d + %s, %s);", side->width * tin_dtype_size(load->dtype), to, load->slot, address,
       valid ? valid : "true");
}

/* The tile of `side` in the stage that starts at the address `stage`. */
static const char *tile_of(tn_writer *writer, const tn_product *product, const pipeline *p, const tn_side *side) {
  return TEXT("Tile<%d, %d>{stage + %d}", side->along_k ? side->tile : product->depth, side->along_k,
              side == p->tall ? 0 : p->tall->tile * LINE_BYTES);
}

/* Neighbouring threads copy one line of one panel, so that each has few positions along K to work out. */
static void fetch_tile(tn_writer *writer, const tn_product *product, const pipeline *p, const tn_side *side) {
  int panel = product->depth, per_line = panel / side->width;
  int n_lines = side->along_k ? side->tile : product->depth, length = side->along_k ? product->depth : side->tile;
  for (int first_line = 0; first_line < n_lines; first_line += product->threads / per_line)
    for (int first = 0; first < length; first += panel) {
      const char *line = LET("i32", "(u32)thread / %d + %d", per_line, first_line);
      const char *element = LET("i32", "(u32)thread %% %d * %d + %d", per_line, side->width, first);
      const char *k =
          TEXT("(%s)turn * %d + %s", tn_counter_type(product->k.size), product->depth, side->along_k ? element : line);
      const char *to = TEXT("%s.at(%s, %s)", tile_of(writer, product, p, side), line, element);
      copy_chunk(writer, product, side, to, side->along_k ? line : element, k);
    }
}

static void print_main_loop(tn_writer *writer, const tn_product *product, const pipeline *p) {
  int ahead = p->stages - 1 - p->overlap, stage_bytes = product->shared_bytes / p->stages;
  LINE("const auto stage_of = [&](i32 turn) { return shared_address(shared) + (u32)(turn - first_turn) %% %d * %d; };",
       p->stages, stage_bytes);
  LINE("const auto fetch = [&](i32 turn) {");
  LINE("if (turn < end_turn) {");
  LINE("const u32 stage = stage_of(turn);");
  fetch_tile(writer, product, p, p->tall);
  fetch_tile(writer, product, p, p->wide);
  LINE("}");
  LINE("end_copies();");
  LINE("};");

  LINE("#pragma unroll 1");
  LINE("for (i32 turn = first_turn; turn < first_turn + %d; turn++) fetch(turn);", ahead);
  LINE("#pragma unroll 1");
  LINE("for (i32 turn = first_turn; turn < end_turn; turn++) {");
  LINE("await_copies<%d>();", ahead - 1);
  LINE("const u32 stage = stage_of(turn);");
  if (!has_wgmma(writer)) LINE("fetch(turn + %d);", ahead);
  LINE("multiply<%d>(sums, %s, group() * %d, %s, true);", product->depth, tile_of(writer, product, p, p->tall),
       GROUP_ROWS, tile_of(writer, product, p, p->wide));
  if (has_wgmma(writer)) LINE("fetch(turn + %d);", ahead);
  LINE("await_products<%d>();", p->overlap);
  LINE("}");
  LINE("await_products<0>();");
  LINE("await_copies<0>();");
}

static void lay_out_sums(tn_writer *writer, const tn_product *product, const pipeline *p) {
  const char *row = TEXT("group() * %d + sum_row(i)", GROUP_ROWS), *column = "sum_column(i)";
  bool is_upright = p->tall == &product->m;
  LINE("pin(sums);");
  LINE("#pragma unroll");
  LINE("for (i32 i = 0; i < %d; i++) ((f32 *)shared)[(%s) * %d + %s] = sums[i];", p->wide->tile / 2,
       is_upright ? row : column, product->pitch, is_upright ? column : row);
}

/* A way to cut up a product. */
typedef struct tiling {
  int tall, wide, parts;
} tiling;

static int stages_for(const tn_writer *writer, tiling t) {
  int bytes = (t.tall + t.wide) * LINE_BYTES;
  return 4 * bytes <= writer->gpu->shared_bytes && t.tall + t.wide != 256 ? 4 : 3;
}

/* The cycles that the busiest multiprocessor takes, by a model fitted to an H100. Shared memory is what limits it: a
 * line costs two cycles to fill, and one for each group that reads it. */
static double estimate_cycles(const tn_writer *writer, const tn_product *product, const pipeline *p, tiling t) {
  int multiprocessors = writer->gpu->multiprocessors;
  int64_t tiles =
      product->batch.size * tn_ceil_div(p->tall->rows.size, t.tall) * tn_ceil_div(p->wide->rows.size, t.wide);
  double blocks = (double)tn_ceil_div(tiles * t.parts, multiprocessors);
  double turns = (double)tn_ceil_div(tn_ceil_div(product->k.size, product->depth), t.parts);
  double filling = 2.0 * p->chunk * ((double)t.tall / p->tall->width + (double)t.wide / p->wide->width);
  double busy = turns * (filling + t.tall + (double)t.wide * t.tall / GROUP_ROWS);
  /* A block waits at each turn, at its start and in its stores, and only other blocks can make use of that time. */
  double waiting = 2500 + turns * (t.wide == 256 ? 0 : 300) + t.tall * t.wide * (t.parts > 1 ? 0.1 : 0.25);
  int room = writer->gpu->shared_bytes / (stages_for(writer, t) * (t.tall + t.wide) * LINE_BYTES);
  double cycles = blocks * busy + blocks * waiting / TN_MIN(blocks, room > 1 ? 4 : 1);
  double partial_sums = (double)tiles * t.tall * t.wide * t.parts;
  return t.parts > 1 ? cycles + 4000 + partial_sums * 0.4 / multiprocessors : cycles;
}

static tiling choose_tiling(const tn_writer *writer, const tn_product *product, const pipeline *p) {
  int64_t most_parts = TN_MIN(product->k.size / (2 * product->depth), 2 * (int64_t)writer->gpu->multiprocessors);
  int narrowest = p->wide->along_k ? 32 : product->depth;
  int widest = has_wgmma(writer) && (p->dtype != TIN_FLOAT32 || (p->tall->along_k && p->wide->along_k)) ? 256 : 128;
  tiling best = {GROUP_ROWS, narrowest, 1}, t;
  for (t.tall = GROUP_ROWS; t.tall <= 2 * GROUP_ROWS; t.tall *= 2)
    for (t.wide = narrowest; t.wide <= TN_MIN(widest, 2 * t.tall); t.wide *= 2)
      for (t.parts = 1; t.parts <= TN_MAX(most_parts, 1); t.parts++)
        if (estimate_cycles(writer, product, p, t) < estimate_cycles(writer, product, p, best)) best = t;
  return best;
}

void tn_gpu_multiply_on_tensor_cores(tn_writer *writer, tn_product *product) {
  bool is_upright = product->m.rows.size >= product->n.rows.size;
  pipeline p = {.tall = is_upright ? &product->m : &product->n,
                .wide = is_upright ? &product->n : &product->m,
                .dtype = writer->kernel->exprs[product->m.expr].dtype};
  p.chunk = TN_GPU_VECTOR_BYTES / tin_dtype_size(p.dtype);
  product->depth = LINE_BYTES / tin_dtype_size(p.dtype);
  tn_gpu_print_tile_library(writer, p.dtype);
  if (needs_packing(writer, product, p.tall) || is_worth_packing(writer, product, &p, p.tall))
    pack(writer, product, &p, p.tall);
  if (needs_packing(writer, product, p.wide) || is_worth_packing(writer, product, &p, p.wide))
    pack(writer, product, &p, p.wide);

  tiling t = choose_tiling(writer, product, &p);
  p.tall->tile = t.tall;
  p.wide->tile = t.wide;
  p.stages = stages_for(writer, t);
  p.overlap = t.wide == 256;
  product->threads = t.tall / GROUP_ROWS * GROUP_THREADS;
  product->shared_bytes = p.stages * (t.tall + t.wide) * LINE_BYTES;
  product->pitch = product->n.tile + (is_upright ? 8 : 4);
  tn_product_begin(writer, product, t.parts);
  LINE("f32 sums[%d] = {};", t.wide / 2);
  print_main_loop(writer, product, &p);
  lay_out_sums(writer, product, &p);
  tn_product_end(writer, product);
}
