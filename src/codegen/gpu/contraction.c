/* What all contractions share: the order of their axes, the tile that a block takes, and the stores at the end. */
#include "codegen/gpu/contraction.h"

enum { BAND = 8 };

/* The axes of `a`, then those of `b`. */
static tn_space join_spaces(tn_space a, const tn_space *b) {
  for (int i = 0; i < b->n_axes; i++) a.axes[a.n_axes++] = b->axes[i];
  a.mask |= b->mask;
  a.size *= b->size;
  a.symbolic |= b->symbolic;
  return a;
}

static tn_space output_space(const tn_product *product) {
  return join_spaces(join_spaces(product->batch, &product->m.rows), &product->n.rows);
}

bool tn_has_windows(const tin_kernel *kernel, const tin_expr *load) {
  return tn_space_of(kernel, load->axes, -1).size > 2 * kernel->buffers[load->slot].size;
}

int64_t tn_product_tiles(const tn_product *product) {
  return product->batch.size * tn_ceil_div(product->m.rows.size, product->m.tile) *
         tn_ceil_div(product->n.rows.size, product->n.tile);
}

/* Blocks that run together go down a band of tiles before they go across, so they share both operands in the cache. */
static void place_tile(tn_writer *writer, tn_product *product) {
  int down = (int)tn_ceil_div(product->m.rows.size, product->m.tile);
  int across = (int)tn_ceil_div(product->n.rows.size, product->n.tile);
  LINE("const i32 tile = block %% %d, band = tile / %d * %d, height = min(%d, %d - band);", down * across,
       BAND * across, BAND, BAND, down);
  const char *within = LET("u32", "tile %% %d", BAND * across);
  const char *m_type = tn_counter_type(product->m.rows.size), *n_type = tn_counter_type(product->n.rows.size);
  product->m.first = LET(m_type, "(%s)(band + %s %% height) * %d", m_type, within, product->m.tile);
  product->n.first = LET(n_type, "(%s)(%s / height) * %d", n_type, within, product->n.tile);
  LINE("const i32 batch = block / %d %% %d, part = block / %d;", down * across, (int)product->batch.size,
       (int)tn_product_tiles(product));
  if (output_space(product).symbolic)
    LINE("if (batch >= %s || %s >= %s || %s >= %s) return;", product->batch.count, product->m.first,
         product->m.rows.count, product->n.first, product->n.rows.count);
  tn_gpu_place(writer, &product->frame, &product->batch, "batch");
}

void tn_product_begin(tn_writer *writer, tn_product *product, int64_t parts) {
  int64_t tiles = tn_product_tiles(product), turns = tn_ceil_div(product->k.size, product->depth);
  int turns_per_part = (int)TN_MAX(tn_ceil_div(turns, parts), 1);
  product->n_parts = (int)TN_MAX(tn_ceil_div(turns, turns_per_part), 1);
  int sums_bytes = product->m.tile * product->pitch * tin_dtype_size(product->sum_dtype);
  tn_gpu_begin_pass(writer, tiles * product->n_parts, product->threads, TN_MAX(product->shared_bytes, sums_bytes));

  product->frame = tn_frame_new(writer->printer);
  tn_space *spaces[] = {&product->batch, &product->m.rows, &product->n.rows, &product->k};
  for (int i = 0; i < TN_COUNT(spaces); i++) tn_gpu_measure(writer, &product->frame, spaces[i], false);
  place_tile(writer, product);
  LINE("const i32 first_turn = %s * %d;", product->n_parts > 1 ? "part" : "0", turns_per_part);
  LINE("const i32 end_turn = min(first_turn + %d, (i32)((%s + %d) / %d));", turns_per_part, product->k.count,
       product->depth - 1, product->depth);
}

tn_run tn_product_run(tn_writer *writer, const tn_product *product, const tn_side *side, const char *row,
                      const char *k) {
  bool rows_overrun = side->rows.size % side->tile != 0, k_overruns = product->k.size % product->depth != 0;
  row = TEXT("%s + %s", side->first, row);
  if (side->along_k) {
    tn_run at_row = tn_gpu_run(writer, &product->frame, &side->rows, row, 1, rows_overrun);
    return tn_gpu_run(writer, &at_row.lanes[0], &product->k, k, side->width, k_overruns);
  }
  tn_run at_k = tn_gpu_run(writer, &product->frame, &product->k, k, 1, k_overruns);
  tn_run run = tn_gpu_run(writer, &at_k.lanes[0], &side->rows, row, side->width, rows_overrun);
  run.valid = at_k.valid;
  return run;
}

const char *tn_product_operand(tn_writer *writer, const tn_product *product, const tn_side *side, tn_frame *frame) {
  const char *value = tn_print_value(writer->printer, frame, side->expr);
  return tn_cast_text(writer->printer, product->sum_dtype, writer->kernel->exprs[side->expr].dtype, value);
}

/* Whether the sums go through scratch memory to a second pass. That pays also where the stores would be scattered, if
 * the sums are deep and so few beside the work. */
static bool finishes_later(const tn_writer *writer, const tn_product *product) {
  const tin_kernel *kernel = writer->kernel;
  tin_affine address = tin_kernel_affine(kernel, kernel->exprs[kernel->stores[0]].src[0]);
  return product->n_parts > 1 ||
         (address.stride[tn_space_last(&product->n.rows)] > 1 && kernel->n_stores > 1 && product->k.size >= 512);
}

static int store_width(tn_writer *writer, const tn_product *product) {
  const tin_kernel *kernel = writer->kernel;
  if (finishes_later(writer, product)) return !product->n.rows.symbolic && product->n.rows.size % 4 == 0 ? 4 : 1;
  int size = tin_dtype_size(kernel->buffers[kernel->exprs[kernel->stores[0]].slot].dtype);
  int width = TN_MIN(TN_MAX_LANES, TN_GPU_VECTOR_BYTES / size);
  while (width > 1 && !tn_gpu_is_contiguous(writer, kernel->stores[0], tn_space_last(&product->n.rows), width))
    width /= 2;
  return width;
}

static void store_sums(tn_writer *writer, const tn_product *product, const char *const *sums, int width) {
  const tin_kernel *kernel = writer->kernel;
  tn_frame frame = tn_frame_copy(writer->printer, &product->frame);
  tn_gpu_place(writer, &frame, &product->m.rows, "m");
  tn_run run = tn_gpu_run(writer, &frame, &product->n.rows, "n", width, false);
  for (int lane = 0; lane < width; lane++) tn_frame_name(&run.lanes[lane], kernel->contraction.sum, sums[lane]);
  tn_gpu_store(writer, &run, kernel->stores, kernel->n_stores);
}

/* Opens two loops over the thread's vectors of the tile, which start at (`row`, `column`) in it and at (`m`, `n`) in
 * the whole. */
static void open_tile_loops(tn_writer *writer, const tn_product *product, int width) {
  const tn_side *m = &product->m, *n = &product->n;
  const char *m_type = tn_counter_type(m->rows.size);
  int across = TN_MIN(n->tile / width, product->threads);
  LINE("for (i32 column = thread %% %d * %d; column < %d; column += %d) {", across, width, n->tile, across * width);
  LINE("const %s n = %s + column;", tn_counter_type(n->rows.size), n->first);
  LINE("if (n >= %s) break;", n->rows.count);
  LINE("#pragma unroll 2");
  LINE("for (i32 row = thread / %d; row < min((%s)%d, %s - %s); row += %d) {", across, m_type, m->tile, m->rows.count,
       m->first, product->threads / across);
  LINE("const %s m = %s + row;", m_type, m->first);
}

void tn_product_end(tn_writer *writer, tn_product *product) {
  tn_space outputs = output_space(product);
  tn_partial partial = {.reduce = writer->kernel->contraction.sum};
  int width = store_width(writer, product);
  LINE("BARRIER();");
  open_tile_loops(writer, product, width);
  const char *sums[TN_MAX_LANES];
  const char *pointer =
      TEXT("(LOCAL %s *)shared + row * %d + column", tn_type_name(product->sum_dtype), product->pitch);
  tn_gpu_read_vector(writer, "LOCAL", pointer, product->sum_dtype, width, NULL, sums);
  if (finishes_later(writer, product)) {
    partial.memory = tn_gpu_scratch(writer, product->sum_dtype, outputs.size * product->n_parts);
    pointer = TEXT("%s + (i64)part * %s + ((i64)batch * %s + m) * %s + n", partial.memory,
                   tn_gpu_number(writer, outputs.size), product->m.rows.count, product->n.rows.count);
    tn_gpu_write_vector(writer, "GLOBAL", pointer, product->sum_dtype, width, sums);
  } else {
    store_sums(writer, product, sums, width);
  }
  LINE("}");
  LINE("}");
  tn_gpu_end_pass(writer);
  if (partial.memory) tn_gpu_finish(writer, &outputs, &partial, 1, product->n_parts);
}

/* Puts last among an operand's rows the axis that it is dense along, if that is one of them. */
static tn_side describe_side(tn_writer *writer, int expr, uint32_t rows, const tn_space *k, int densest) {
  tn_side side = {.expr = expr, .rows = tn_space_of(writer->kernel, rows, densest)};
  side.along_k = densest < 0 || !(rows >> densest & 1);
  side.width = tn_gpu_vector_width(writer, &expr, 1, tn_space_last(side.along_k ? k : &side.rows));
  return side;
}

void tn_gpu_contraction(tn_writer *writer) {
  const tin_kernel *kernel = writer->kernel;
  const tin_contraction *c = &kernel->contraction;
  uint32_t inner = tn_inner_axes(kernel);
  int a_densest = tn_gpu_densest_axis(writer, &c->a, 1, c->m | inner);
  int b_densest = tn_gpu_densest_axis(writer, &c->b, 1, c->n | inner);
  /* K can end in only one axis, so the larger operand chooses. */
  bool a_may_choose = a_densest >= kernel->n_kept, b_may_choose = b_densest >= kernel->n_kept;
  bool a_is_larger = tn_space_of(kernel, c->m, -1).size >= tn_space_of(kernel, c->n, -1).size;
  int last_k = a_may_choose && (a_is_larger || !b_may_choose) ? a_densest : b_densest;

  tn_product product = {.batch = tn_space_of(kernel, c->batch, -1),
                        .k = tn_space_of(kernel, inner, last_k),
                        .sum_dtype = kernel->exprs[c->sum].dtype};
  product.m = describe_side(writer, c->a, c->m, &product.k, a_densest);
  product.n = describe_side(writer, c->b, c->n, &product.k, b_densest);
  if (tn_gpu_is_thin(writer, &product))
    tn_gpu_multiply_thin(writer, &product);
  else if (tn_gpu_suits_tensor_cores(writer, &product))
    tn_gpu_multiply_on_tensor_cores(writer, &product);
  else
    tn_gpu_multiply_with_fma(writer, &product);
}

void tn_gpu_contraction_epilogue(tn_writer *writer) {
  const tin_kernel *kernel = writer->kernel;
  const tin_contraction *c = &kernel->contraction;
  tn_product product = {.batch = tn_space_of(kernel, c->batch, -1),
                        .m.rows = tn_space_of(kernel, c->m, -1),
                        .n.rows = tn_space_of(kernel, c->n, -1)};
  tn_space outputs = output_space(&product);
  tn_partial sums = {c->sum, tn_gpu_scratch(writer, kernel->exprs[c->sum].dtype, outputs.size)};
  tn_gpu_finish(writer, &outputs, &sums, 1, 1);
}
