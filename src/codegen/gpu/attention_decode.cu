/* Attention for a few queries, as in decoding. The text before this has attention_tensor.cu, and defines SPLITS.
 * The queries are not symbolic.
 *
 * The queries of all the heads that share their keys are the rows of one tile, so keys and values are read once. Those
 * are split among SPLITS blocks, and a second pass weighs the blocks' results by their peaks. */

constexpr i32 FEW_ROWS = SHARING * MOST_QUERIES, ROW_TILES = TILES_OF(FEW_ROWS, 64);

/* What a split leaves of one query. */
struct __align__(8) Share {
  f32 peak, total, outputs[VALUE_SPAN];
};

/* The rows from `first` on of an operand's matrices for the heads from `head` on. */
template <class T> struct Stacked {
  static constexpr bool in_chunks = T::in_chunks;
  T operand;
  i32 batch, head;
  __device__ auto at(i32 row, i32 column) const {
    return operand.of(batch, head + row / MOST_QUERIES).at(row % MOST_QUERIES, column);
  }
};

template <class Q, class K, class V, class Out, class Peak, class LogTotal>
HELPER void attend_to_split(u32 task, u8 *shared, Place at, Q q, K k, V v, Out out, Peak peak, LogTotal log_total,
                            void *shares) {
  const i32 first = task % ROW_TILES * 64, split = task / ROW_TILES % SPLITS, matrix = task / ROW_TILES / SPLITS;
  const i32 per_split = TILES_OF(TILES_OF(KEYS, 64), SPLITS) * 64;
  const Tile<64, true> queries{shared_address(shared)};
  at.batch = matrix / KEY_HEADS, at.head = matrix % KEY_HEADS * SHARING;
  copy_tile<128, KEY_WIDTH>(queries, Stacked<Q>{q, at.batch, at.head}, first, Rows{FEW_ROWS, true});
  QueryBlock<64, 64> block(at, queries.base + 64 * KEY_SPAN * ELEMENT_BYTES);
  const Range band = keys_in_band(at, 0, MOST_QUERIES),
              own = {max(band.first, split * per_split), min(band.end, (split + 1) * per_split)};
  block.sight = trimmed(own, 64, at, SHARING, {0, MOST_QUERIES}, false);
  block.copy_stage(k, v, block.sight.first);

  Place rows[2] = {at, at};
  EACH (half, 2) {
    const i32 row = min(first + sum_row(2 * half), FEW_ROWS - 1);
    rows[half].head += row / MOST_QUERIES, rows[half].query = row % MOST_QUERIES;
  }
  f32 outputs[VALUE_SPAN / 2] = {};
  Softmax softmax;
#pragma unroll 1
  for (i32 key = block.sight.first; key < block.sight.end; key += 64) {
    f32 levels[32];
    u32 weights[64 / STEP][4];
    const auto place = [&](i32 i) {
      Place one = rows[i / 2 % 2];
      one.key = min(key + sum_column(i), KEYS - 1);
      return one;
    };
    await_copies<0>();
    multiply<KEY_SPAN>(levels, queries, 0, block.keys(key), false);
    block.copy_stage(k, v, key + 64);
    await_products<0>(), pin(levels);
    if (first + warp_row() < FEW_ROWS) {
      EACH (i, 32) {
        const f32 level = level_of<false>(place(i), levels[i]);
        levels[i] = is_hidden(at, place(i).query, key + sum_column(i)) ? HIDDEN : level;
      }
      softmax.soften(levels);
      softmax.rescale(outputs);
      EACH (i, 32) levels[i] *= factor_of<false>(place(i), 0, 0);
    }
    narrow(weights, levels);
    multiply(outputs, weights, block.values(key).transposed(), true);
    await_products<0>(), pin(outputs);
  }
  await_copies<0>();

  if constexpr (SPLITS == 1)
    return softmax.finish(outputs, FEW_ROWS, first, Stacked<Out>{out, at.batch, at.head},
                          Stacked<Peak>{peak, at.batch, at.head}, Stacked<LogTotal>{log_total, at.batch, at.head});
  EACH (half, 2) {
    const i32 row = first + sum_row(2 * half);
    const f32 total = row_sum(softmax.totals[half]);
    if (row >= FEW_ROWS) continue;
    Share &share = ((Share *)shares)[((i64)matrix * FEW_ROWS + row) * SPLITS + split];
    if (lane() % 4 == 0) share.peak = softmax.peaks[half], share.total = total;
#pragma unroll
    for (i32 i = 2 * half; i < VALUE_SPAN / 2; i += 4)
      *(float2 *)&share.outputs[sum_column(i)] = {outputs[i], outputs[i + 1]};
  }
}

/* A block takes one query and a thread one column. Each lane of a warp weighs one split. */
template <class Q, class K, class V, class Out, class Peak, class LogTotal>
HELPER void join_splits(u32 task, u8 *, Place, Q, K, V, Out out, Peak peak, LogTotal log_total, const void *all_shares) {
  const Share *shares = (const Share *)all_shares + (i64)task * SPLITS;
  const i32 query = task % MOST_QUERIES, head = task / MOST_QUERIES % HEADS, batch = task / MOST_QUERIES / HEADS;
  f32 outputs[SPLITS];
  EACH (i, SPLITS) outputs[i] = shares[i].outputs[threadIdx.x];
  const f32 own_peak = lane() < SPLITS ? shares[lane()].peak : HIDDEN,
            own_total = lane() < SPLITS ? shares[lane()].total : 0;
  f32 highest = own_peak;
  EACH (i, 5) highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, 1 << i));
  const f32 shrink = shrinking(own_peak, highest);
  f32 total = own_total * shrink, sum = 0;
  EACH (i, 5) total += __shfl_xor_sync(~0u, total, 1 << i);
  EACH (i, SPLITS) sum += outputs[i] * __shfl_sync(~0u, shrink, i);
  if (threadIdx.x < VALUE_WIDTH) *out.of(batch, head).at(query, threadIdx.x) = narrow_one(sum * normalizing(total));
  if (threadIdx.x == 0) save_row(peak.of(batch, head), log_total.of(batch, head), query, highest, total);
}
