/* What all contractions share: the order of their axes, the tile that a block takes, and the epilogue. */
#include "codegen/gpu/contraction.h"

enum { BAND = 8 };

/* The axes of the batch, then M, then N. */
static tn_nest output_nest(const tn_product *product) {
  tn_nest nest = product->batch;
  for (int i = 0; i < product->m.rows.count; i++) tn_add_loop(product->kernel, &nest, product->m.rows.loops[i].axis);
  for (int i = 0; i < product->n.rows.count; i++) tn_add_loop(product->kernel, &nest, product->n.rows.loops[i].axis);
  return nest;
}

int64_t tn_product_tiles(const tn_product *product) {
  return product->batch.size * tn_ceil_div(product->m.rows.size, product->m.tile) *
         tn_ceil_div(product->n.rows.size, product->n.tile);
}

/* Whether batches share cache lines of the result, as narrow groups of channels do. */
static bool batches_interleave(const tn_product *product) {
  const tin_kernel *kernel = product->kernel;
  const tin_expr *store = &kernel->exprs[kernel->stores[0]];
  int64_t stride =
      product->batch.count ? tin_kernel_affine(kernel, store->src[0]).stride[tn_last_axis(&product->batch)] : 0;
  return stride > 0 && stride * tin_dtype_size(kernel->buffers[store->slot].dtype) < TN_LINE_BYTES;
}

/* Blocks that run together go down a band of tiles before they go across, so they share both operands in the cache. */
static void locate_tile(tn_writer *w, tn_product *product) {
  tn_side *m = &product->m, *n = &product->n;
  if (output_nest(product).is_symbolic)
    IF ("$ <= 0 || $ <= 0 || $ <= 0", product->batch.points, m->rows.points, n->rows.points) ADD(TN_RETURN);
  tn_formula *down = tn_count_spans(w, product->kernel, &m->rows, m->tile);
  tn_formula *across = tn_count_spans(w, product->kernel, &n->rows, n->tile);
  tn_formula *batches = tn_count_spans(w, product->kernel, &product->batch, 1);
  tn_type m_type = tn_counter_type(m->rows.size), n_type = tn_counter_type(n->rows.size);
  bool interleaves = batches_interleave(product);
  LET(tile, I32, "$ / $ % ($ * $)", w->grid->block, interleaves ? batches : F("1"), down, across);
  LET(band, I32, "$ / ($ * $) * $", tile, BAND, across, BAND);
  LET(height, I32, "min($, $ - $)", BAND, down, band);
  LET(within, U32, "$ % ($ * $)", tile, BAND, across);
  m->first = tn_constant(w, "first_m", m_type, F("($)($ + $ % $) * $", m_type, band, within, height, m->tile));
  n->first = tn_constant(w, "first_n", n_type, F("($)($ / $) * $", n_type, within, height, n->tile));
  LET(batch, I32, "$ / $ % $", w->grid->block, interleaves ? F("1") : F("$ * $", down, across), batches);
  product->batch_position = batch;
  product->part = tn_constant(w, "part", I32, F("$ / ($ * $ * $)", w->grid->block, down, across, batches));
  tn_locate(w, &product->at, &product->batch, batch);
}

/* Sets scratch memory aside for the sums, in the form that tn_finish_partials takes. */
static tn_formula **take_partials(tn_writer *w, const tn_product *product) {
  tn_formula **partials = NEW(tn_formula *, product->kernel->n_exprs);
  partials[product->kernel->contraction.sum] =
      tn_take_scratch(w, product->sum_type.dtype, output_nest(product).size * product->n_parts);
  return partials;
}

static int64_t tiles_in_part(const tn_product *product, int64_t parts) {
  return TN_MAX(tn_ceil_div(tn_ceil_div(product->k.size, product->depth), parts), 1);
}

void tn_split_product(tn_writer *w, tn_product *product, int64_t parts) {
  const tin_kernel *kernel = product->kernel;
  const tn_nest *columns = &product->n.rows;
  product->n_parts = (int)TN_MAX(tn_ceil_div(product->k.size, tiles_in_part(product, parts) * product->depth), 1);
  /* A second pass pays also where the stores would be scattered, if the sums are deep and so few beside the work. */
  tin_affine address = tin_kernel_affine(kernel, kernel->exprs[kernel->stores[0]].src[0]);
  bool is_scattered = address.stride[tn_last_axis(columns)] > 1 && kernel->n_stores > 1;
  if (product->n_parts > 1 || (is_scattered && product->k.size >= 512 && !output_nest(product).is_symbolic)) {
    product->partials = take_partials(w, product);
    product->store_width = !columns->is_symbolic && columns->size % 4 == 0 ? 4 : 1;
  } else {
    product->store_width = tn_widest_access(w, kernel, kernel->stores[0], tn_last_axis(columns));
  }
}

void tn_measure_product(tn_writer *w, tn_product *product) {
  product->at = tn_iteration_new(w, product->kernel);
  tn_nest *nests[] = {&product->batch, &product->m.rows, &product->n.rows, &product->k};
  for (int i = 0; i < TN_COUNT(nests); i++) tn_measure(w, &product->at, nests[i], false);
}

void tn_locate_part(tn_writer *w, tn_product *product) {
  LET(k_tiles, I32, "($ + $) / $", product->k.points, product->depth - 1, product->depth);
  LET(per_part, I32, "($ + $) / $", k_tiles, product->n_parts - 1, product->n_parts);
  LET(first_tile, I32, "$ * $", product->n_parts > 1 ? product->part : F("0"), per_part);
  LET(end_tile, I32, "min($ + $, $)", first_tile, per_part, k_tiles);
  product->first_tile = first_tile, product->end_tile = end_tile;
}

void tn_product_begin(tn_writer *w, tn_product *product, int64_t parts) {
  tn_split_product(w, product, parts);
  int sums_bytes = product->m.tile * product->stride * tin_dtype_size(product->sum_type.dtype);
  tn_begin_pass(w, tn_product_tiles(product) * product->n_parts, product->threads,
                TN_MAX(product->shared_bytes, sums_bytes));
  if (product->n_parts > 1) NOTE("split-K, %d parts", product->n_parts);
  tn_measure_product(w, product);
  locate_tile(w, product);
  tn_locate_part(w, product);
}

tn_packet tn_product_packet(tn_writer *w, const tn_product *product, const tn_side *side, tn_formula *row,
                            tn_formula *k) {
  bool rows_overrun = side->rows.size % side->tile != 0, k_overruns = product->k.size % product->depth != 0;
  row = F("$ + $", side->first, row);
  if (side->along_k) {
    tn_packet at_row = tn_packet_at(w, &product->at, &side->rows, row, 1, rows_overrun);
    return tn_packet_at(w, &at_row.lanes[0], &product->k, k, side->width, k_overruns);
  }
  tn_packet at_k = tn_packet_at(w, &product->at, &product->k, k, 1, k_overruns);
  tn_packet packet = tn_packet_at(w, &at_k.lanes[0], &side->rows, row, side->width, rows_overrun);
  packet.valid = at_k.valid;
  return packet;
}

tn_formula *tn_product_operand(tn_writer *w, const tn_product *product, const tn_side *side, tn_iteration *at) {
  return tn_convert(w, product->sum_type.dtype, at->kernel->exprs[side->expr].dtype, tn_value_at(w, at, side->expr));
}

void tn_multiply_add(tn_writer *w, const tn_product *product, tn_formula *sum, tn_formula *a, tn_formula *b) {
  tin_dtype dtype = product->sum_type.dtype;
  DO("$ = $", sum, tn_operate(w, TIN_OP_ADD, dtype, sum, tn_operate(w, TIN_OP_MUL, dtype, a, b)));
}

void tn_store_partials(tn_writer *w, const tn_product *product, tn_formula *m, tn_formula *n, tn_formula *const *sums) {
  tn_formula *pointer =
      F("$ + (i64)$ * $ + ((i64)$ * $ + $) * $ + $", product->partials[product->kernel->contraction.sum], product->part,
        output_nest(product).size, product->batch_position, product->m.rows.points, m, product->n.rows.points, n);
  tn_write_vector(w, TN_GLOBAL, pointer, product->sum_type.dtype, product->store_width, sums);
}

void tn_finish_product(tn_writer *w, const tn_product *product) {
  tn_nest outputs = output_nest(product);
  if (product->partials) tn_finish_partials(w, product->kernel, &outputs, product->partials, product->n_parts);
}

int64_t tn_columns_before_next_row(const tn_product *product) {
  const tin_kernel *kernel = product->kernel;
  int column = tn_last_axis(&product->n.rows);
  tin_affine address = tin_kernel_affine(kernel, kernel->exprs[kernel->stores[0]].src[0]);
  int64_t run = kernel->axes[column].size;
  return address.stride[column] == 1 && address.stride[tn_last_axis(&product->m.rows)] == run ? run : INT32_MAX;
}

/* The neighbouring threads that take one row of the epilogue. */
static int count_threads_across(const tn_product *product) {
  int most = TN_MIN(product->n.tile / product->store_width, product->threads);
  if (product->partials) return most;
  return tn_power_of_two(tn_columns_before_next_row(product) / product->store_width, 1, most);
}

void tn_product_end(tn_writer *w, tn_product *product) {
  const tn_side *m = &product->m, *n = &product->n;
  tn_type m_type = tn_counter_type(m->rows.size);
  tin_dtype dtype = product->sum_type.dtype;
  int sum = product->kernel->contraction.sum, width = product->store_width;
  int across = count_threads_across(product), down = TN_MIN(product->threads / across, m->tile);
  tn_formula *sums[TN_MAX_LANES];

  ADD(TN_BARRIER);
  tn_formula *thread = w->grid->thread;
  OPEN_FOR(column, I32, F("($ % $ + $ / $ * $) * $", thread, across, thread, across * down, across, width), n->tile,
           product->threads / down * width);
  LET(n_position, tn_counter_type(n->rows.size), "$ + $", n->first, column);
  IF ("$ >= $", n_position, n->rows.points) ADD(TN_BREAK);
  OPEN_FOR(row, I32, F("$ / $ % $", thread, across, down),
           F("min(($)$, $ - $)", m_type, m->tile, m->rows.points, m->first), down);
  w->block->unroll = 2;
  LET(m_position, m_type, "$ + $", m->first, row);
  tn_formula *pointer = F("$ + $ * $ + $", tn_shared_as(w, dtype, 0), row, product->stride, column);
  if (product->masked >= 0) tn_mend_sums(w, product, m_position, n_position, pointer);
  tn_read_vector(w, TN_LOCAL, pointer, dtype, width, NULL, sums);
  if (product->partials) {
    tn_store_partials(w, product, m_position, n_position, sums);
  } else {
    tn_locate(w, &product->at, &m->rows, m_position);
    tn_packet packet = tn_packet_at(w, &product->at, &n->rows, n_position, width, false);
    for (int lane = 0; lane < width; lane++) packet.lanes[lane].values[sum] = sums[lane];
    tn_packet_store(w, &packet, tn_stores_of(product->kernel));
  }
  tn_finish_product(w, product);
}

/* Looks through the cast of bytes to the sum's integers. */
static int unwidened(const tin_kernel *kernel, int expr) {
  const tin_expr *cast = &kernel->exprs[expr];
  if (cast->op != TIN_OP_CAST || cast->dtype != TIN_INT32) return expr;
  tin_dtype from = kernel->exprs[cast->src[0]].dtype;
  return from == TIN_INT8 || from == TIN_UINT8 ? cast->src[0] : expr;
}

/* Puts last among an operand's rows the axis that it is dense along, if that is one of them. */
static tn_side describe_side(tn_writer *w, const tn_product *product, int expr, uint32_t rows, int densest) {
  tn_side side = {expr, tn_nest_over(product->kernel, rows, densest), densest < 0 || !(rows >> densest & 1)};
  side.width =
      tn_vector_width(w, product->kernel, TN_ROOT(expr), tn_last_axis(side.along_k ? &product->k : &side.rows));
  return side;
}

static tn_product describe_product(tn_writer *w, const tin_kernel *kernel, int a_densest, int b_densest, int last_k) {
  const tin_contraction *c = &kernel->contraction;
  tn_product product = {kernel,
                        tn_nest_over(kernel, c->batch, -1),
                        tn_nest_over(kernel, tn_inner_axes(kernel), last_k),
                        .sum_type = tn_type_of(kernel->exprs[c->sum].dtype),
                        .masked = -1,
                        .n_parts = 1};
  product.m = describe_side(w, &product, unwidened(kernel, c->a), c->m, a_densest);
  product.n = describe_side(w, &product, unwidened(kernel, c->b), c->n, b_densest);
  return product;
}

void tn_gpu_contraction(tn_writer *w, const tin_kernel *kernel) {
  if (tn_stream_weights(w, kernel)) return;
  int masked;
  kernel = tn_bundle_groups(w, kernel, &masked);
  const tin_contraction *c = &kernel->contraction;
  int a_densest = tn_densest_axis(w, kernel, TN_ROOT(c->a), c->m | tn_inner_axes(kernel));
  int b_densest = tn_densest_axis(w, kernel, TN_ROOT(c->b), c->n | tn_inner_axes(kernel));
  /* K can end in only one axis, so the larger operand chooses. */
  bool a_is_larger = tn_count_points(kernel, c->m) >= tn_count_points(kernel, c->n);
  bool a_chooses = a_densest >= kernel->n_kept && (a_is_larger || b_densest < kernel->n_kept);
  tn_product product = describe_product(w, kernel, a_densest, b_densest, a_chooses ? a_densest : b_densest);
  product.masked = masked;
  if (masked < 0 && tn_multiply_thin(w, &product)) return;
  if (!tn_multiply_on_tensor_cores(w, &product)) tn_multiply_with_fma(w, &product);
}

void tn_gpu_contraction_epilogue(tn_writer *w, const tin_kernel *kernel) {
  tn_product product = describe_product(w, kernel, -1, -1, -1);
  tn_nest outputs = output_nest(&product);
  tn_finish_partials(w, kernel, &outputs, take_partials(w, &product), 1);
}
