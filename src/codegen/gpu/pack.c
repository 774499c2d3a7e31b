/* Copies an operand that tensor cores cannot read where it lies to scratch memory, as (batch, row, K) with K padded by
 * zeros to whole lines. A thread fills one vector. Its neighbours take those that lie next to it in the source. */
#include "codegen/gpu/contraction.h"

enum { MOST_PACKED_BYTES = 1 << 30 };

int64_t tn_packed_depth(const tn_product *product) { return tn_round_up(product->k.size, product->depth); }

bool tn_can_pack(const tn_product *product, const tn_side *side) {
  int size = tin_dtype_size(product->instruction->operands);
  return product->batch.size * side->rows.size * tn_packed_depth(product) * size <= MOST_PACKED_BYTES;
}

void tn_pack_side(tn_writer *w, tn_product *product, tn_side *side) {
  tin_dtype dtype = product->instruction->operands;
  int chunk = TN_GPU_VECTOR_BYTES / tin_dtype_size(dtype);
  int64_t depth = tn_packed_depth(product), chunks = depth / chunk, near = side->along_k ? chunks : 4;
  int64_t n_rows = side->rows.size, total = product->batch.size * n_rows * chunks;
  tn_type type = tn_counter_type(total * chunk);
  side->packed_at = w->grid->code->scratch_bytes;
  side->packed = tn_take_scratch(w, dtype, total * chunk);

  tn_begin_pass(w, tn_ceil_div(total, tn_block_size(w)), tn_block_size(w), 0);
  NOTE("packing");
  tn_iteration at = tn_iteration_new(w, product->kernel);
  tn_measure(w, &at, &product->batch, true);
  tn_measure(w, &at, &side->rows, true);
  tn_measure(w, &at, &product->k, true);
  tn_nest lines = tn_nest_over(product->kernel, product->batch.axes | side->rows.axes, -1);
  tn_cut_grid(w, product->kernel, &lines, chunks, tn_block_size(w));
  LET(number, type, "($)$ * $ + $", type, w->grid->block, tn_block_size(w), w->grid->thread);
  LET(row, type, "$ / $ % $", number, near, side->rows.points);
  LET(rest, type, "$ / $ / $", number, near, side->rows.points);
  LET(k, type, "($ % $ * $ + $ % $) * $", rest, chunks / near, near, number, near, chunk);
  LET(batch, type, "$ / $", rest, chunks / near);
  IF ("$ >= $", batch, product->batch.points) ADD(TN_RETURN);
  tn_locate(w, &at, &product->batch, batch);
  tn_locate(w, &at, &side->rows, row);
  tn_formula *values[TN_GPU_VECTOR_BYTES];
  for (int first = 0, width = side->along_k ? TN_MIN(side->width, chunk) : 1; first < chunk; first += width) {
    tn_packet packet = tn_packet_at(w, &at, &product->k, F("$ + $", k, first), width, true);
    tn_packet_load(w, &packet, TN_ROOT(side->expr));
    for (int lane = 0; lane < width; lane++)
      values[first + lane] = tn_let(w, tn_type_of(dtype),
                                    F("$ ? $ : 0", packet.valid,
                                      tn_convert(w, dtype, product->kernel->exprs[side->expr].dtype,
                                                 tn_value_at(w, &packet.lanes[lane], side->expr))));
  }
  tn_write_vector(w, TN_GLOBAL, F("$ + ($ * $ + $) * $ + $", side->packed, batch, n_rows, row, depth, k), dtype, chunk,
                  values);
  side->along_k = true;
  side->width = chunk;
}
