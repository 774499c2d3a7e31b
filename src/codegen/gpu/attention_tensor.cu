/* Attention on tensor cores, forward and backward, as docs/backends.md defines it. Scores live only in registers.
 *
 * A block keeps OWN queries (or keys) and streams tiles of OTHER keys (or queries) past them, fetching the next tile
 * while it works on one. The backward pass does that twice, once for d_q and once for d_k and d_v: computing the scores
 * again is the price of needing no atomics.
 *
 * The text before this has tiles.cu, and defines the sizes (HEADS, KEY_HEADS, QUERIES, KEYS, KEY_WIDTH,
 * VALUE_WIDTH), the widths as tiles pad them (KEY_SPAN, VALUE_SPAN), CAUSAL, MASKED, SCALE, ALIGNED and `widen`. */

constexpr i32 SHARING = HEADS / KEY_HEADS;
constexpr f32 LOG2_E = 1.4426950408889634f;
#define HIDDEN (-f32_from_bits(0x7f800000u))

/* An operand of shape (batch, head, row, column). IN_CHUNKS says that its rows can be read 16 bytes at a time. */
template <class T, i64 BY_BATCH, i64 BY_HEAD, i64 BY_ROW, i64 BY_COLUMN, bool IN_CHUNKS> struct Operand {
  static constexpr bool in_chunks = IN_CHUNKS;
  const T *data;
  __device__ Operand of(i32 batch, i32 head) const { return {data + batch * BY_BATCH + head * BY_HEAD}; }
  __device__ const T *at(i32 row, i32 column) const { return data + row * BY_ROW + column * BY_COLUMN; }
};

/* Starts to fill a tile with the rows from `first` on, and with zeros beyond the ROWS by WIDTH that there are. */
template <i32 THREADS, i32 ROWS, i32 WIDTH, i32 LINES, class From>
HELPER void fetch(Tile<LINES, true> tile, From from, i32 first) {
  constexpr i32 SPAN = WIDTH == KEY_WIDTH ? KEY_SPAN : VALUE_SPAN, PER_LINE = SPAN / CHUNK;
  if constexpr (From::in_chunks) {
#pragma unroll
    for (i32 i = 0; i < LINES * PER_LINE / THREADS; i++) {
      const i32 line = threadIdx.x / PER_LINE + i * (THREADS / PER_LINE), column = threadIdx.x % PER_LINE * CHUNK;
      const bool valid = (ROWS % LINES == 0 || first + line < ROWS) && (WIDTH == SPAN || column < WIDTH);
      copy_chunk(tile.at(line, column), from.at(first + line, column), valid);
    }
  } else {
    for (i32 i = threadIdx.x; i < LINES * SPAN; i += THREADS) {
      const i32 line = i / SPAN, column = i % SPAN;
      const u16 value = first + line < ROWS && column < WIDTH ? *from.at(first + line, column) : 0;
      asm volatile("st.shared.b16 [%0], %1;" ::"r"(tile.at(line, column)), "h"(value) : "memory");
    }
  }
}

HELPER u32 narrow_pair(f32 low, f32 high) {
  u32 pair;
  asm("cvt.rn." ELEMENT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

/* Sums are laid out so that, once narrowed, they are the left operand of the next product. */
template <i32 N> HELPER void narrow(u32 (&parts)[N / 8][4], const f32 (&sums)[N]) {
#pragma unroll
  for (i32 i = 0; i < N; i += 2) parts[i / 8][i / 2 % 4] = narrow_pair(sums[i], sums[i + 1]);
}

/* Writes a group's sums, times a factor for each of the thread's two rows, to a dense ROWS by WIDTH matrix. */
template <i32 ROWS, i32 WIDTH, i32 N>
HELPER void write(u16 *to, i32 first, const f32 (&sums)[N], f32 upper, f32 lower) {
#pragma unroll
  for (i32 i = 0; i < N; i += 2) {
    const i32 row = first + sum_row(i), column = sum_column(i);
    const f32 factor = i / 2 % 2 ? lower : upper;
    const u32 pair = narrow_pair(sums[i] * factor, sums[i + 1] * factor);
    u16 *place = to + (i64)row * WIDTH + column;
    if (row >= ROWS || column >= WIDTH) continue;
    if (WIDTH % 2 == 0 && ALIGNED) {
      *(u32 *)place = pair;
    } else {
      place[0] = pair;
      if (column + 1 < WIDTH) place[1] = pair >> 16;
    }
  }
}

/* Where it can, the scale waits to be folded into the exponential: a score is then a `level` times UNIT. */
constexpr bool SCALES_LATE = !MASKED && SCALE > 0;
constexpr f32 UNIT = SCALES_LATE ? SCALE : 1;

HELPER f32 weight(f32 level, f32 reference) {
  f32 power = SCALES_LATE ? level * (UNIT * LOG2_E) - reference * LOG2_E : (level - reference) * LOG2_E;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(power));
  return power;
}

HELPER f32 with_mask(f32 score, u8 visible) { return visible ? score : HIDDEN; }
HELPER f32 with_mask(f32 score, f32 bias) { return score + bias; }

/* Turns a group's products into levels. Its rows are queries, or if BY_KEY keys. */
template <bool BY_KEY, i32 N, class Mask>
HELPER void to_levels(f32 (&sums)[N], Mask mask, i32 first_query, i32 first_key) {
  const i32 last_query = first_query + (BY_KEY ? 2 * N : 64) - 1, last_key = first_key + (BY_KEY ? 64 : 2 * N) - 1;
#pragma unroll
  for (i32 i = 0; i < N; i++) sums[i] *= SCALES_LATE ? 1 : SCALE;
  if (!MASKED && last_query < QUERIES && last_key < KEYS && !(CAUSAL && last_key > first_query)) return;
#pragma unroll
  for (i32 i = 0; i < N; i++) {
    const i32 query = first_query + (BY_KEY ? sum_column(i) : sum_row(i));
    const i32 key = first_key + (BY_KEY ? sum_row(i) : sum_column(i));
    if ((QUERIES % 128 && query >= QUERIES) || (KEYS % 128 && key >= KEYS) || (CAUSAL && key > query))
      sums[i] = HIDDEN;
    else if (MASKED)
      sums[i] = with_mask(sums[i], *mask.at(query, key));
  }
}

/* The four threads that share a row. */
HELPER f32 row_sum(f32 x) {
  x += __shfl_xor_sync(~0u, x, 1);
  return x + __shfl_xor_sync(~0u, x, 2);
}

HELPER f32 row_max(f32 x) {
  x = fmaxf(x, __shfl_xor_sync(~0u, x, 1));
  return fmaxf(x, __shfl_xor_sync(~0u, x, 2));
}

/* The queries of a block, and the two stages in which keys and values pass them. */
template <i32 OWN, i32 OTHER> struct QueryBlock {
  static constexpr i32 TILES = (QUERIES + OWN - 1) / OWN, STAGE_BYTES = OTHER * (KEY_SPAN + VALUE_SPAN) * 2;
  u32 task, stages;
  /* Causal blocks further down have more to do, so they go first. */
  i32 first = (TILES - 1 - task % TILES) * OWN, batch = task / TILES / HEADS,
      head = task / TILES % HEADS;
  i32 mine = first + group() * 64, end = CAUSAL ? min(KEYS, first + OWN) : KEYS;
  i64 rows_before = (i64)(task / TILES) * QUERIES;

  __device__ Tile<OTHER, true> keys(i32 key) const { return {stages + key / OTHER % 2 * STAGE_BYTES}; }
  __device__ Tile<OTHER, true> values(i32 key) const { return {keys(key).base + OTHER * KEY_SPAN * 2}; }

  template <class K, class V> __device__ void fetch_stage(K k, V v, i32 key) const {
    if (key < end) {
      fetch<2 * OWN, KEYS, KEY_WIDTH>(keys(key), k.of(batch, head / SHARING), key);
      fetch<2 * OWN, KEYS, VALUE_WIDTH>(values(key), v.of(batch, head / SHARING), key);
    }
    end_copies();
  }
};

/* Turns levels into weights against the highest level so far, and rescales what was summed against a lower one. */
template <i32 N, i32 M> HELPER void soften(f32 (&levels)[N], f32 (&peaks)[2], f32 (&totals)[2], f32 (&outputs)[M]) {
#pragma unroll
  for (i32 half = 0; half < 2; half++) {
    f32 peak = peaks[half];
#pragma unroll
    for (i32 i = 2 * half; i < N; i += 4) peak = fmaxf(peak, fmaxf(levels[i], levels[i + 1]));
    peak = row_max(peak);
    const f32 reference = peak == HIDDEN ? 0 : peak * UNIT;
    const f32 shrink = weight(peaks[half] == peak ? 0 : peaks[half] - peak, 0);
    peaks[half] = peak;
    f32 total = 0;
#pragma unroll
    for (i32 i = 2 * half; i < N; i += 4) {
      levels[i] = weight(levels[i], reference);
      levels[i + 1] = weight(levels[i + 1], reference);
      total += levels[i] + levels[i + 1];
    }
    totals[half] = totals[half] * shrink + total;
#pragma unroll
    for (i32 i = 2 * half; i < M; i += 4) outputs[i] *= shrink, outputs[i + 1] *= shrink;
  }
}

template <i32 OWN, i32 OTHER, class Q, class K, class V, class Mask>
HELPER void attend(u32 task, u8 *shared, Q q, K k, V v, Mask mask, u16 *out, f32 *lse) {
  const Tile<OWN, true> queries{shared_address(shared)};
  const QueryBlock<OWN, OTHER> block{task, queries.base + OWN * KEY_SPAN * 2};
  fetch<2 * OWN, QUERIES, KEY_WIDTH>(queries, q.of(block.batch, block.head), block.first);
  block.fetch_stage(k, v, 0);

  f32 outputs[VALUE_SPAN / 2] = {}, peaks[2] = {HIDDEN, HIDDEN}, totals[2] = {};
#pragma unroll 1
  for (i32 key = 0; key < block.end; key += OTHER) {
    f32 levels[OTHER / 2];
    u32 weights[OTHER / 16][4];
    await_copies<0>();
    multiply<KEY_SPAN>(levels, queries, group() * 64, block.keys(key), false);
    block.fetch_stage(k, v, key + OTHER);
    await_products<0>(), pin(levels);
    to_levels<false>(levels, mask.of(block.batch, block.head), block.mine, key);
    soften(levels, peaks, totals, outputs);
    narrow(weights, levels);
    multiply(outputs, weights, block.values(key).transposed(), true);
    await_products<0>(), pin(outputs);
  }

  f32 factors[2];
#pragma unroll
  for (i32 half = 0; half < 2; half++) {
    const f32 total = row_sum(totals[half]);
    const i32 row = block.mine + sum_row(2 * half);
    factors[half] = total == 0 ? 0 : 1 / total;
    if (lane() % 4 == 0 && row < QUERIES)
      lse[block.rows_before + row] = total == 0 ? 0 : peaks[half] * UNIT + logf(total);
  }
  write<QUERIES, VALUE_WIDTH>(out + block.rows_before * VALUE_WIDTH, block.mine, outputs, factors[0], factors[1]);
}

/* sum(d_out * out) along one row, shared among the four threads that have it. */
template <class Out, class Gradient> HELPER f32 row_dot(Out out, Gradient d_out, i32 row) {
  f32 sum = 0;
  if constexpr (Out::in_chunks && Gradient::in_chunks) {
#pragma unroll
    for (i32 first = 0; first < VALUE_WIDTH; first += 4 * CHUNK) {
      const i32 column = first + lane() % 4 * CHUNK;
      if (column >= VALUE_WIDTH) break;
      const uint4 a = *(const uint4 *)out.at(row, column), b = *(const uint4 *)d_out.at(row, column);
#pragma unroll
      for (i32 i = 0; i < CHUNK; i++) sum += widen((&a.x)[i / 2] >> i % 2 * 16) * widen((&b.x)[i / 2] >> i % 2 * 16);
    }
  } else {
    for (i32 column = lane() % 4; column < VALUE_WIDTH; column += 4)
      sum += widen(*out.at(row, column)) * widen(*d_out.at(row, column));
  }
  return row_sum(sum);
}

/* Each query's lse and sum(d_out * out), which the pass for d_q leaves for the next. A head has NOTED of them. */
struct __align__(8) Note {
  f32 lse, dot;
};
constexpr i32 NOTED = (QUERIES + 127) / 128 * 128;

template <i32 OWN, i32 OTHER, class Q, class K, class V, class Mask, class Out, class Lse, class Gradient>
HELPER void differentiate_queries(u32 task, u8 *shared, Q q, K k, V v, Mask mask, Out out, Lse lse, Gradient d_out,
                                  u16 *d_q, Note *notes) {
  const Tile<OWN, true> queries{shared_address(shared)}, gradients{queries.base + OWN * KEY_SPAN * 2};
  const QueryBlock<OWN, OTHER> block{task, gradients.base + OWN * VALUE_SPAN * 2};
  const i32 batch = block.batch, head = block.head;
  fetch<2 * OWN, QUERIES, KEY_WIDTH>(queries, q.of(batch, head), block.first);
  fetch<2 * OWN, QUERIES, VALUE_WIDTH>(gradients, d_out.of(batch, head), block.first);
  block.fetch_stage(k, v, 0);
  Note mine[2];
#pragma unroll
  for (i32 half = 0; half < 2; half++) {
    const i32 row = block.mine + sum_row(2 * half), safe_row = min(row, QUERIES - 1);
    mine[half] = {*lse.of(batch, head).at(safe_row, 0), row_dot(out.of(batch, head), d_out.of(batch, head), safe_row)};
    if (lane() % 4 == 0) notes[(i64)(batch * HEADS + head) * NOTED + row] = mine[half];
  }

  f32 sums[KEY_SPAN / 2] = {};
#pragma unroll 1
  for (i32 key = 0; key < block.end; key += OTHER) {
    f32 levels[OTHER / 2], d_weights[OTHER / 2];
    u32 d_scores[OTHER / 16][4];
    await_copies<0>();
    multiply<KEY_SPAN>(levels, queries, group() * 64, block.keys(key), false);
    multiply<VALUE_SPAN>(d_weights, gradients, group() * 64, block.values(key), false);
    block.fetch_stage(k, v, key + OTHER);
    await_products<0>(), pin(levels), pin(d_weights);
    to_levels<false>(levels, mask.of(batch, head), block.mine, key);
#pragma unroll
    for (i32 i = 0; i < OTHER / 2; i++)
      levels[i] = weight(levels[i], mine[i / 2 % 2].lse) * (d_weights[i] - mine[i / 2 % 2].dot);
    narrow(d_scores, levels);
    multiply(sums, d_scores, block.keys(key).transposed(), true);
    await_products<0>(), pin(sums);
  }
  write<QUERIES, KEY_WIDTH>(d_q + block.rows_before * KEY_WIDTH, block.mine, sums, SCALE, SCALE);
}

/* The keys of a block, and the two stages in which the queries of all heads that share them pass, a tile each turn. */
template <i32 OWN, i32 OTHER> struct KeyBlock {
  static constexpr i32 TILES = (KEYS + OWN - 1) / OWN, STAGE_BYTES = OTHER * (KEY_SPAN + VALUE_SPAN) * 2 + 1024;
  u32 task, stages;
  i32 first = task % TILES * OWN, batch = task / TILES / KEY_HEADS,
      key_head = task / TILES % KEY_HEADS;
  i32 mine = first + group() * 64, first_tile = CAUSAL ? first / OTHER : 0;
  i32 turns = max((QUERIES + OTHER - 1) / OTHER - first_tile, 0) * SHARING;
  i64 rows_before = (i64)(task / TILES) * KEYS;

  __device__ i32 head(i32 turn) const { return key_head * SHARING + turn % SHARING; }
  __device__ i32 query(i32 turn) const { return (first_tile + turn / SHARING) * OTHER; }
  __device__ Tile<OTHER, true> queries(i32 turn) const { return {stages + turn % 2 * STAGE_BYTES}; }
  __device__ Tile<OTHER, true> gradients(i32 turn) const { return {queries(turn).base + OTHER * KEY_SPAN * 2}; }
  __device__ u32 notes(i32 turn) const { return gradients(turn).base + OTHER * VALUE_SPAN * 2; }

  template <class Q, class Gradient>
  __device__ void fetch_stage(Q q, Gradient d_out, const Note *all_notes, i32 turn) const {
    if (turn < turns) {
      fetch<2 * OWN, QUERIES, KEY_WIDTH>(queries(turn), q.of(batch, head(turn)), query(turn));
      fetch<2 * OWN, QUERIES, VALUE_WIDTH>(gradients(turn), d_out.of(batch, head(turn)), query(turn));
      const Note *from = all_notes + (i64)(batch * HEADS + head(turn)) * NOTED + query(turn);
      if (threadIdx.x < OTHER / 2) copy_chunk(notes(turn) + 16 * threadIdx.x, from + 2 * threadIdx.x, true);
    }
    end_copies();
  }
};

template <i32 OWN, i32 OTHER, class Q, class K, class V, class Mask, class Gradient>
HELPER void differentiate_keys(u32 task, u8 *shared, Q q, K k, V v, Mask mask, Gradient d_out, u16 *d_k, u16 *d_v,
                               const Note *notes) {
  const Tile<OWN, true> keys{shared_address(shared)}, values{keys.base + OWN * KEY_SPAN * 2};
  const KeyBlock<OWN, OTHER> block{task, values.base + OWN * VALUE_SPAN * 2};
  fetch<2 * OWN, KEYS, KEY_WIDTH>(keys, k.of(block.batch, block.key_head), block.first);
  fetch<2 * OWN, KEYS, VALUE_WIDTH>(values, v.of(block.batch, block.key_head), block.first);
  block.fetch_stage(q, d_out, notes, 0);

  f32 key_sums[KEY_SPAN / 2] = {}, value_sums[VALUE_SPAN / 2] = {};
#pragma unroll 1
  for (i32 turn = 0; turn < block.turns; turn++) {
    f32 levels[OTHER / 2], d_weights[OTHER / 2];
    u32 weights[OTHER / 16][4], d_scores[OTHER / 16][4];
    await_copies<0>();
    multiply<KEY_SPAN>(levels, keys, group() * 64, block.queries(turn), false);
    multiply<VALUE_SPAN>(d_weights, values, group() * 64, block.gradients(turn), false);
    block.fetch_stage(q, d_out, notes, turn + 1);
    await_products<0>(), pin(levels), pin(d_weights);
    to_levels<true>(levels, mask.of(block.batch, block.head(turn)), block.query(turn), block.mine);
    const Note *staged = (const Note *)(shared + (block.notes(turn) - keys.base));
#pragma unroll
    for (i32 i = 0; i < OTHER / 2; i++) {
      const Note note = staged[sum_column(i)];
      levels[i] = weight(levels[i], note.lse);
      d_weights[i] = levels[i] * (d_weights[i] - note.dot);
    }
    narrow(weights, levels), narrow(d_scores, d_weights);
    multiply(value_sums, weights, block.gradients(turn).transposed(), true);
    multiply(key_sums, d_scores, block.queries(turn).transposed(), true);
    await_products<0>(), pin(value_sums), pin(key_sums);
  }
  await_copies<0>();
  write<KEYS, KEY_WIDTH>(d_k + block.rows_before * KEY_WIDTH, block.mine, key_sums, SCALE, SCALE);
  write<KEYS, VALUE_WIDTH>(d_v + block.rows_before * VALUE_WIDTH, block.mine, value_sums, 1, 1);
}
