/* Attention on tensor cores, forward and backward. Scores live only in registers.
 *
 * A block keeps OWN queries (or keys) and streams tiles of OTHER keys (or queries) past them, copying the next tile
 * while it works on one. The backward pass does that twice, once for d_q and once for d_k and d_v: computing the scores
 * again is the price of needing no atomics. In the second, which goes BY_KEY, the rows of a group's sums are keys.
 *
 * The text before this has tiles.cu, attention_common.cu and attention_terms.cu. It defines the widths as tiles pad them
 * (KEY_SPAN, VALUE_SPAN), `Element`, `widen`, `narrow_one`, and PLAIN, which says that the score is the product. */

constexpr f32 LOG2_E = 1.4426950408889634f;

struct Rows {
  i32 count;
  bool are_ragged;
};
HELPER Rows queries_of(Place at) { return {QUERIES, RAGGED_QUERIES}; }
HELPER Rows keys_of(Place at) { return {KEYS, RAGGED_KEYS}; }

/* Starts to fill a tile with the rows from `first` on, and with zeros beyond the `rows` by WIDTH that there are. */
template <i32 THREADS, i32 WIDTH, i32 LINES, class From>
HELPER void copy_tile(Tile<LINES, true> tile, From from, i32 first, Rows rows) {
  constexpr i32 SPAN = WIDTH == KEY_WIDTH ? KEY_SPAN : VALUE_SPAN, PER_LINE = SPAN / CHUNK;
  if constexpr (From::in_chunks) {
    EACH (i, LINES * PER_LINE / THREADS) {
      const i32 line = threadIdx.x / PER_LINE + i * (THREADS / PER_LINE), column = threadIdx.x % PER_LINE * CHUNK;
      const bool valid = (!rows.are_ragged || first + line < rows.count) && (WIDTH == SPAN || column < WIDTH);
      copy_chunk(tile.at(line, column), from.at(first + line, column), valid);
    }
  } else {
    for (i32 i = threadIdx.x; i < LINES * SPAN; i += THREADS) {
      const i32 line = i / SPAN, column = i % SPAN;
      *(Element *)__cvta_shared_to_generic(tile.at(line, column)) =
          first + line < rows.count && column < WIDTH ? *from.at(first + line, column) : 0;
    }
  }
}

/* Sums are laid out so that, once narrowed, they are the left operand of the next product. */
template <i32 N> HELPER void narrow(u32 (&parts)[2 * N / STEP][4], const f32 (&sums)[N]) {
  if constexpr (ELEMENT_BYTES == 2)
    EACH (i, N / 2) parts[i / 4][i % 4] = narrow_pair(sums[2 * i], sums[2 * i + 1]);
  else
    EACH (i, N) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(parts[i / 4][i % 2 * 2 + i / 2 % 2]) : "f"(sums[i]));
}

/* Transposes the square of words that the four threads of a row have. */
HELPER void transpose_in_row(u32 (&words)[4]) {
  EACH (i, 4) {
    const i32 bit = 1 + i / 2, low = bit == 1 ? i * 2 : i % 2, high = low + bit;
    const u32 got = __shfl_xor_sync(~0u, lane() & bit ? words[low] : words[high], bit);
    words[low] = lane() & bit ? got : words[low], words[high] = lane() & bit ? words[high] : got;
  }
}

/* Writes a group's sums, times a factor for each of the thread's two rows, to a `rows` by WIDTH matrix. */
template <i32 WIDTH, i32 N, class To>
HELPER void write(To to, i32 rows, i32 first, const f32 (&sums)[N], f32 upper, f32 lower) {
  EACH (half, 2) {
    const i32 row = first + sum_row(2 * half);
    const f32 factor = half ? lower : upper;
    if constexpr (To::in_chunks && ELEMENT_BYTES == 2) {
      EACH (square, TILES_OF(WIDTH, 32)) {
        const f32 *own = sums + 16 * square + 2 * half;
        const i32 column = 32 * square + lane() % 4 * 8;
        u32 pairs[4];
        EACH (i, 4) pairs[i] = narrow_pair(own[4 * i] * factor, own[4 * i + 1] * factor);
        transpose_in_row(pairs);
        if (row < rows && column < WIDTH) *(uint4 *)to.at(row, column) = {pairs[0], pairs[1], pairs[2], pairs[3]};
      }
    } else {
      EACH (j, N / 2) {
        const i32 i = j / 2 * 4 + 2 * half + j % 2;
        if (row < rows && sum_column(i) < WIDTH) *to.at(row, sum_column(i)) = narrow_one(sums[i] * factor);
      }
    }
  }
}

/* Where it can, the scale waits to be folded into the exponential: a score is then a `level` times UNIT. */
constexpr bool SCALES_LATE = PLAIN && SCALE > 0;
constexpr f32 UNIT = SCALES_LATE ? SCALE : 1;

template <bool BY_KEY> HELPER f32 level_of(Place at, f32 sum) {
  return SCALES_LATE ? sum : score_of<BY_KEY>(at, sum * SCALE, 0);
}

HELPER f32 power_of_two(f32 x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

HELPER f32 weight(f32 level, f32 reference) {
  return power_of_two(SCALES_LATE ? level * (UNIT * LOG2_E) - reference * LOG2_E : (level - reference) * LOG2_E);
}

/* The tile of a group's sums, whose first query and key are those of `at`. */
template <bool BY_KEY> struct Scores {
  Place at;

  __device__ i32 query(i32 i) const { return at.query + (BY_KEY ? sum_column(i) : sum_row(i)); }
  __device__ i32 key(i32 i) const { return at.key + (BY_KEY ? sum_row(i) : sum_column(i)); }
  __device__ bool hides(i32 i) const { return is_hidden(at, query(i), key(i)); }
  __device__ bool hides_any(i32 columns) const {
    return is_hidden(at, at.query + (BY_KEY ? columns : 64) - 1, at.key) ||
           is_hidden(at, at.query, at.key + (BY_KEY ? 64 : columns) - 1);
  }

  __device__ Place place(i32 i) const {
    Place one = at;
    one.query = RAGGED_QUERIES ? min(query(i), QUERIES - 1) : query(i);
    one.key = RAGGED_KEYS ? min(key(i), KEYS - 1) : key(i);
    one.row = BY_KEY ? sum_column(i) : sum_row(i) - warp_row();
    one.column = BY_KEY ? sum_row(i) - warp_row() : sum_column(i);
    return one;
  }
};

/* Starts to copy a tile's terms, once the warp is done with those of the tile before. */
template <bool BY_KEY> HELPER void copy_terms_if(bool wanted, Place at) {
  if constexpr (STAGED_TERMS > 0) {
    __syncwarp();
    if (wanted) copy_terms<BY_KEY>(at);
    end_copies();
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
  static constexpr i32 STAGE_BYTES = OTHER * (KEY_SPAN + VALUE_SPAN) * ELEMENT_BYTES;
  Place at; /* of the group's first query */
  u32 stages;
  i32 first;
  Range sight;

  __device__ QueryBlock(Place at, u32 stages) : at(at), stages(stages) {}

  __device__ QueryBlock(u32 task, Place memory, u32 stages) : at(memory), stages(stages) {
    const u32 tiles = TILES_OF(QUERIES, OWN);
    first = (tiles - 1 - task % tiles) * OWN; /* causal blocks further down have more to do, so they go first */
    at.batch = task / tiles / HEADS, at.head = task / tiles % HEADS, at.query = first + group() * 64;
  }

  __device__ Tile<OTHER, true> keys(i32 key) const { return {stages + key / OTHER % 2 * STAGE_BYTES}; }
  __device__ Tile<OTHER, true> values(i32 key) const { return {keys(key).base + OTHER * KEY_SPAN * ELEMENT_BYTES}; }

  __device__ Scores<false> scores(i32 key) const {
    Scores<false> tile{at};
    tile.at.key = key;
    return tile;
  }

  template <class K, class V> __device__ void copy_stage(K k, V v, i32 key) const {
    if (key < sight.end) {
      copy_tile<2 * OWN, KEY_WIDTH>(keys(key), k.of(at.batch, at.head / SHARING), key, keys_of(at));
      copy_tile<2 * OWN, VALUE_WIDTH>(values(key), v.of(at.batch, at.head / SHARING), key, keys_of(at));
    }
    end_copies();
  }

  __device__ void copy_terms(i32 key) const { copy_terms_if<false>(key < sight.end, scores(key).at); }

  template <class K, class V> __device__ void start(K k, V v) {
    sight = keys_in_sight(at, first, OWN, OTHER);
    copy_stage(k, v, sight.first);
    copy_terms(sight.first);
  }
};

/* The factor that takes what was summed against one peak to a higher. */
HELPER f32 shrinking(f32 from, f32 to) { return weight(from == to ? 0 : from - to, 0); }
HELPER f32 normalizing(f32 total) { return total == 0 ? MASKED_FACTOR : 1 / total; }

template <class Peak, class LogTotal> HELPER void save_row(Peak peak, LogTotal log_total, i32 row, f32 level, f32 total) {
  *peak.at(row, 0) = total == 0 ? 0 : level * UNIT;
  *log_total.at(row, 0) = total == 0 ? MASKED_LOG_TOTAL : logf(total);
}

/* The online softmax of a thread's two rows. */
struct Softmax {
  f32 peaks[2] = {HIDDEN, HIDDEN}, totals[2] = {}, shrinks[2];

  /* Turns levels into weights against the highest level so far. */
  template <i32 N> __device__ void soften(f32 (&levels)[N]) {
    EACH (half, 2) {
      f32 peak = peaks[half];
#pragma unroll
      for (i32 i = 2 * half; i < N; i += 4) peak = fmaxf(peak, fmaxf(levels[i], levels[i + 1]));
      peak = row_max(peak);
      const f32 reference = peak == HIDDEN ? 0 : peak * UNIT;
      shrinks[half] = shrinking(peaks[half], peak);
      peaks[half] = peak;
      f32 total = 0;
#pragma unroll
      for (i32 i = 2 * half; i < N; i += 4) {
        levels[i] = weight(levels[i], reference);
        levels[i + 1] = weight(levels[i + 1], reference);
        total += levels[i] + levels[i + 1];
      }
      totals[half] = totals[half] * shrinks[half] + total;
    }
  }

  /* Turns a tile's sums of q . k into weights times their factors. `then` runs once the terms have been read. */
  template <i32 N, class Then> __device__ void weigh(Scores<false> tile, f32 (&sums)[N], Then then) {
    EACH (i, N) sums[i] = level_of<false>(tile.place(i), sums[i]);
    then();
    if (tile.hides_any(2 * N))
      EACH (i, N) sums[i] = tile.hides(i) ? HIDDEN : sums[i];
    soften(sums);
    EACH (i, N) sums[i] *= factor_of<false>(tile.place(i), 0, 0);
  }

  template <i32 N> __device__ void weigh(Scores<false> tile, f32 (&sums)[N]) { weigh(tile, sums, [] {}); }

  /* Brings what was summed before the last tile to its peak. */
  template <i32 M> __device__ void rescale(f32 (&outputs)[M]) const { EACH (i, M) outputs[i] *= shrinks[i / 2 % 2]; }

  template <i32 M, class Out, class Peak, class LogTotal>
  __device__ void finish(const f32 (&outputs)[M], i32 rows, i32 first, Out out, Peak peak, LogTotal log_total) const {
    const f32 whole[2] = {row_sum(totals[0]), row_sum(totals[1])};
    write<VALUE_WIDTH>(out, rows, first, outputs, normalizing(whole[0]), normalizing(whole[1]));
    const i32 half = lane() % 2, row = first + sum_row(2 * half);
    if (lane() % 4 < 2 && row < rows)
      save_row(peak, log_total, row, half ? peaks[1] : peaks[0], half ? whole[1] : whole[0]);
  }
};

template <i32 OWN, i32 OTHER, class Q, class K, class V, class Out, class Peak, class LogTotal>
HELPER void attend(u32 task, u8 *shared, Place at, Q q, K k, V v, Out out, Peak peak, LogTotal log_total) {
  const Tile<OWN, true> queries{shared_address(shared)};
  QueryBlock<OWN, OTHER> block(task, at, queries.base + OWN * KEY_SPAN * ELEMENT_BYTES);
  const i32 batch = block.at.batch, head = block.at.head;
  copy_tile<2 * OWN, KEY_WIDTH>(queries, q.of(batch, head), block.first, queries_of(at));
  block.start(k, v);

  f32 outputs[VALUE_SPAN / 2] = {};
  Softmax softmax;
#pragma unroll 1
  for (i32 key = block.sight.first; key < block.sight.end; key += OTHER) {
    f32 levels[OTHER / 2];
    u32 weights[OTHER / STEP][4];
    await_copies<0>();
    multiply<KEY_SPAN>(levels, queries, group() * 64, block.keys(key), false);
    block.copy_stage(k, v, key + OTHER);
    await_products<0>(), pin(levels);
    softmax.weigh(block.scores(key), levels, [&] { block.copy_terms(key + OTHER); });
    softmax.rescale(outputs);
    narrow(weights, levels);
    multiply(outputs, weights, block.values(key).transposed(), true);
    await_products<0>(), pin(outputs);
  }
  if (block.sight.end == 0) await_copies<0>();
  softmax.finish(outputs, QUERIES, block.at.query, out.of(batch, head), peak.of(batch, head), log_total.of(batch, head));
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
      EACH (i, CHUNK) sum += widen(((const Element *)&a)[i]) * widen(((const Element *)&b)[i]);
    }
  } else {
    for (i32 column = lane() % 4; column < VALUE_WIDTH; column += 4)
      sum += widen(*out.at(row, column)) * widen(*d_out.at(row, column));
  }
  return row_sum(sum);
}

/* What the backward passes know of a query. The pass for d_q leaves NOTED of them for each head to the next. Where the
 * scale is late no mask has made the peak large, so it goes into the shift. */
template <bool LATE> struct NoteOf;

template <> struct __align__(8) NoteOf<true> {
  f32 shift, dot;
  __device__ static NoteOf of(f32 peak, f32 shift, f32 dot) { return {peak * LOG2_E + shift, dot}; }
  __device__ f32 weight(f32 level) const { return power_of_two(level * (UNIT * LOG2_E) - shift); }
};

template <> struct __align__(16) NoteOf<false> {
  f32 peak, shift, dot;
  __device__ static NoteOf of(f32 peak, f32 shift, f32 dot) { return {peak, shift, dot}; }
  __device__ f32 weight(f32 level) const { return power_of_two((level - peak) * LOG2_E - shift); }
};

typedef NoteOf<SCALES_LATE> Note;
#define NOTED (TILES_OF(QUERIES, 128) * 128)

template <class Peak, class LogTotal> HELPER Note note_of(Peak peak, LogTotal log_total, Place at, i32 query, f32 dot) {
  return Note::of(*peak.of(at.batch, at.head).at(query, 0), *log_total.of(at.batch, at.head).at(query, 0) * LOG2_E, dot);
}

/* Works out the notes of a thread's two queries, and saves them and their dots. */
template <class Out, class Peak, class LogTotal, class Dots, class Gradient>
HELPER void take_notes(Note (&mine)[2], Place at, Out out, Peak peak, LogTotal log_total, Dots dots, Gradient d_out,
                       void *notes) {
  EACH (half, 2) {
    const i32 row = min(at.query + sum_row(2 * half), QUERIES - 1);
    mine[half] = note_of(peak, log_total, at, row, row_dot(out.of(at.batch, at.head), d_out.of(at.batch, at.head), row));
  }
  EACH (half, 2) {
    const i32 row = at.query + sum_row(2 * half);
    if (lane() % 4 == 0 && row < NOTED) ((Note *)notes)[(i64)(at.batch * HEADS + at.head) * NOTED + row] = mine[half];
    if (lane() % 4 == 0 && row < QUERIES) *dots.of(at.batch, at.head).at(row, 0) = mine[half].dot;
  }
}

/* Turns the sums of q . k into weights times their factors, and those of d_out . v into the expression `gradient`.
 * `notes` are those of the tile's queries if BY_KEY, and else those of the thread's two. */
template <bool BY_KEY, i32 N>
HELPER void differentiate_scores(Scores<BY_KEY> tile, const Note *notes, f32 (&weights)[N], f32 (&gradients)[N]) {
  EACH (i, N) {
    const Place at = tile.place(i);
    const Note note = notes[BY_KEY ? sum_column(i) : i / 2 % 2];
    const f32 whole = note.weight(level_of<BY_KEY>(at, weights[i])), factor = factor_of<BY_KEY>(at, 0, 0);
    gradients[i] = gradient_of<BY_KEY>(at, weights[i] * SCALE, whole * (factor * gradients[i] - note.dot));
    weights[i] = whole * factor;
  }
  if (!tile.hides_any(2 * N)) return;
  EACH (i, N) weights[i] = tile.hides(i) ? 0 : weights[i], gradients[i] = tile.hides(i) ? 0 : gradients[i];
}

template <i32 OWN, i32 OTHER, class Q, class K, class V, class Out, class Peak, class LogTotal, class Dots,
          class Gradient, class DQ>
HELPER void differentiate_queries(u32 task, u8 *shared, Place at, Q q, K k, V v, Out out, Peak peak,
                                  LogTotal log_total, Dots dots, Gradient d_out, DQ d_q, void *notes) {
  const Tile<OWN, true> queries{shared_address(shared)}, gradients{queries.base + OWN * KEY_SPAN * ELEMENT_BYTES};
  QueryBlock<OWN, OTHER> block(task, at, gradients.base + OWN * VALUE_SPAN * ELEMENT_BYTES);
  const i32 batch = block.at.batch, head = block.at.head;
  copy_tile<2 * OWN, KEY_WIDTH>(queries, q.of(batch, head), block.first, queries_of(at));
  copy_tile<2 * OWN, VALUE_WIDTH>(gradients, d_out.of(batch, head), block.first, queries_of(at));
  block.start(k, v);
  Note mine[2];
  take_notes(mine, block.at, out, peak, log_total, dots, d_out, notes);

  f32 sums[KEY_SPAN / 2] = {};
#pragma unroll 1
  for (i32 key = block.sight.first; key < block.sight.end; key += OTHER) {
    f32 weights[OTHER / 2], d_products[OTHER / 2];
    u32 parts[OTHER / STEP][4];
    await_copies<0>();
    multiply<KEY_SPAN>(weights, queries, group() * 64, block.keys(key), false);
    multiply<VALUE_SPAN>(d_products, gradients, group() * 64, block.values(key), false);
    block.copy_stage(k, v, key + OTHER);
    await_products<0>(), pin(weights), pin(d_products);
    differentiate_scores(block.scores(key), mine, weights, d_products);
    block.copy_terms(key + OTHER);
    narrow(parts, d_products);
    multiply(sums, parts, block.keys(key).transposed(), true);
    await_products<0>(), pin(sums);
  }
  if (block.sight.end == 0) await_copies<0>();
  write<KEY_WIDTH>(d_q.of(batch, head), QUERIES, block.at.query, sums, SCALE, SCALE);
}

/* The 64 keys of a block, and the two stages in which the queries of all heads that share them pass, a tile each trip.
 * Where keys are few, SPLITS blocks have the same ones, and share out the trips. */
template <i32 THREADS, i32 OTHER, i32 SPLITS> struct KeyBlock {
  static constexpr i32 STAGE_BYTES = OTHER * (KEY_SPAN + VALUE_SPAN) * ELEMENT_BYTES + 1024;
  Place at; /* of the first key, in the first of the heads */
  u32 stages;
  i32 key_head, split, first_query, first_trip, end_trip;

  __device__ KeyBlock(u32 task, Place memory, u32 stages) : at(memory), stages(stages) {
    const u32 tiles = TILES_OF(KEYS, 64);
    split = task % SPLITS, task /= SPLITS, key_head = task / tiles % KEY_HEADS;
    at.batch = task / tiles / KEY_HEADS, at.head = key_head * SHARING, at.key = task % tiles * 64;
  }

  __device__ Tile<OTHER, true> queries(i32 trip) const { return {stages + trip % 2 * STAGE_BYTES}; }
  __device__ Tile<OTHER, true> gradients(i32 trip) const {
    return {queries(trip).base + OTHER * KEY_SPAN * ELEMENT_BYTES};
  }
  __device__ u32 notes(i32 trip) const { return gradients(trip).base + OTHER * VALUE_SPAN * ELEMENT_BYTES; }

  __device__ Scores<true> scores(i32 trip) const {
    Scores<true> tile{at};
    tile.at.head += trip % SHARING, tile.at.query = first_query + trip / SHARING * OTHER;
    return tile;
  }

  template <class Q, class Gradient>
  __device__ void copy_stage(Q q, Gradient d_out, const void *all_notes, i32 trip) const {
    const i32 head = scores(trip).at.head, query = scores(trip).at.query;
    if (trip < end_trip) {
      copy_tile<THREADS, KEY_WIDTH>(queries(trip), q.of(at.batch, head), query, queries_of(at));
      copy_tile<THREADS, VALUE_WIDTH>(gradients(trip), d_out.of(at.batch, head), query, queries_of(at));
      const u8 *from = (const u8 *)((const Note *)all_notes + (i64)(at.batch * HEADS + head) * NOTED + query);
      if (16 * threadIdx.x < OTHER * sizeof(Note))
        copy_chunk(notes(trip) + 16 * threadIdx.x, from + 16 * threadIdx.x, true);
    }
    end_copies();
  }

  __device__ void copy_terms(i32 trip) const { copy_terms_if<true>(trip < end_trip, scores(trip).at); }

  template <class Q, class Gradient> __device__ void start(Q q, Gradient d_out, const void *all_notes) {
    const Range sight = queries_in_sight(at, at.key, 64, OTHER);
    const i32 trips = TILES_OF(sight.end - sight.first, OTHER) * SHARING, per_split = TILES_OF(trips, SPLITS);
    first_query = sight.first, first_trip = split * per_split, end_trip = min(first_trip + per_split, trips);
    copy_stage(q, d_out, all_notes, first_trip);
    copy_terms(first_trip);
  }
};

constexpr i32 KEY_SUMS = (KEY_SPAN + VALUE_SPAN) / 2;

/* A group's registers hold both gradients of heads up to 128 wide. Wider heads take two GROUPS with the same keys: the
 * first sums d_k, and the second d_v. A split leaves its sums in `partials`, as (task, sum, thread). */
template <i32 GROUPS, i32 OTHER, i32 SPLITS, class Q, class K, class V, class Gradient, class DK, class DV>
HELPER void differentiate_keys(u32 task, u8 *shared, Place at, Q q, K k, V v, Gradient d_out, DK d_k, DV d_v,
                               const void *notes, f32 *partials) {
  const Tile<64, true> keys{shared_address(shared)}, values{keys.base + 64 * KEY_SPAN * ELEMENT_BYTES};
  KeyBlock<128 * GROUPS, OTHER, SPLITS> block(task, at, values.base + 64 * VALUE_SPAN * ELEMENT_BYTES);
  const i32 batch = block.at.batch;
  copy_tile<128 * GROUPS, KEY_WIDTH>(keys, k.of(batch, block.key_head), block.at.key, keys_of(at));
  copy_tile<128 * GROUPS, VALUE_WIDTH>(values, v.of(batch, block.key_head), block.at.key, keys_of(at));
  block.start(q, d_out, notes);

  const bool of_keys = GROUPS == 1 || own_group() == 0, of_values = GROUPS == 1 || !of_keys;
  f32 sums[KEY_SUMS] = {};
  auto &key_sums = *(Sums<KEY_SPAN / 2> *)sums;
  auto &value_sums = *(Sums<VALUE_SPAN / 2> *)(sums + (GROUPS == 1 ? KEY_SPAN / 2 : 0));
#pragma unroll 1
  for (i32 trip = block.first_trip; trip < block.end_trip; trip++) {
    f32 weights[OTHER / 2], d_products[OTHER / 2];
    u32 weight_parts[OTHER / STEP][4], gradient_parts[OTHER / STEP][4];
    await_copies<0>();
    multiply<KEY_SPAN>(weights, keys, 0, block.queries(trip), false);
    if (of_keys) multiply<VALUE_SPAN>(d_products, values, 0, block.gradients(trip), false);
    block.copy_stage(q, d_out, notes, trip + 1);
    await_products<0>(), pin(weights), pin(d_products);
    differentiate_scores(block.scores(trip), (const Note *)(shared + (block.notes(trip) - keys.base)), weights,
                         d_products);
    block.copy_terms(trip + 1);
    narrow(weight_parts, weights), narrow(gradient_parts, d_products);
    if (of_values) multiply(value_sums, weight_parts, block.gradients(trip).transposed(), true);
    if (of_keys) multiply(key_sums, gradient_parts, block.queries(trip).transposed(), true);
    await_products<0>(), pin(value_sums), pin(key_sums);
  }
  await_copies<0>();
  if constexpr (SPLITS > 1) {
    EACH (i, KEY_SUMS) partials[(task * KEY_SUMS + i) * 128 + threadIdx.x] = sums[i];
    return;
  }
  if (of_keys) write<KEY_WIDTH>(d_k.of(batch, block.key_head), KEYS, block.at.key, key_sums, SCALE, SCALE);
  if (of_values) write<VALUE_WIDTH>(d_v.of(batch, block.key_head), KEYS, block.at.key, value_sums, 1, 1);
}

/* Adds up the splits of a block's keys. */
template <i32 SPLITS, class Q, class K, class V, class DK, class DV>
HELPER void join_key_splits(u32 task, u8 *, Place at, Q, K, V, DK d_k, DV d_v, const f32 *partials) {
  const KeyBlock<128, 64, 1> block(task, at, 0);
  f32 key_sums[KEY_SPAN / 2] = {}, value_sums[VALUE_SPAN / 2] = {};
#pragma unroll 2
  for (i32 split = 0; split < SPLITS; split++) {
    const f32 *own = partials + (task * SPLITS + split) * KEY_SUMS * 128 + threadIdx.x;
    EACH (i, KEY_SPAN / 2) key_sums[i] += own[i * 128];
    EACH (i, VALUE_SPAN / 2) value_sums[i] += own[(KEY_SPAN / 2 + i) * 128];
  }
  write<KEY_WIDTH>(d_k.of(block.at.batch, block.key_head), KEYS, block.at.key, key_sums, SCALE, SCALE);
  write<VALUE_WIDTH>(d_v.of(block.at.batch, block.key_head), KEYS, block.at.key, value_sums, 1, 1);
}

/* The four tiles of one trip of a term's gradient, in one of two stages. */
struct TermStage {
  Tile<64, true> queries, keys, gradients, values;

  __device__ TermStage(u8 *shared, i32 trip) {
    queries.base = shared_address(shared) + trip % 2 * 128 * (KEY_SPAN + VALUE_SPAN) * ELEMENT_BYTES;
    keys.base = queries.base + 64 * KEY_SPAN * ELEMENT_BYTES;
    gradients.base = keys.base + 64 * KEY_SPAN * ELEMENT_BYTES;
    values.base = gradients.base + 64 * VALUE_SPAN * ELEMENT_BYTES;
  }

  template <class Q, class K, class V, class Gradient>
  __device__ void copy_if(bool wanted, Place at, Q q, K k, V v, Gradient d_out) const {
    if (wanted) {
      copy_tile<128, KEY_WIDTH>(queries, q.of(at.batch, at.head), at.query, queries_of(at));
      copy_tile<128, KEY_WIDTH>(keys, k.of(at.batch, at.head / SHARING), at.key, keys_of(at));
      copy_tile<128, VALUE_WIDTH>(gradients, d_out.of(at.batch, at.head), at.query, queries_of(at));
      copy_tile<128, VALUE_WIDTH>(values, v.of(at.batch, at.head / SHARING), at.key, keys_of(at));
    }
    end_copies();
  }
};

/* One group keeps a tile of 64 queries and keys. */
template <class Q, class K, class V, class Peak, class LogTotal, class Dots, class Gradient, class DTerm>
HELPER void differentiate_term(u32 task, u8 *shared, Place at, Q q, K k, V v, Peak peak, LogTotal log_total, Dots dots,
                               Gradient d_out, DTerm d_term) {
  const i32 query_tiles = TILES_OF(QUERIES, 64), key_tiles = TILES_OF(KEYS, 64);
  const i32 matrix = task / key_tiles / query_tiles;
  at.key = task % key_tiles * 64, at.query = task / key_tiles % query_tiles * 64;
  TermStage(shared, 0).copy_if(true, at_term_trip(at, matrix, 0), q, k, v, d_out);
  copy_terms_if<false>(true, at_term_trip(at, matrix, 0));

  f32 sums[32] = {};
#pragma unroll 1
  for (i32 trip = 0; trip < TERM_TRIPS; trip++) {
    const Place now = at_term_trip(at, matrix, trip), next = at_term_trip(at, matrix, trip + 1);
    const TermStage stage(shared, trip);
    f32 weights[32], d_terms[32];
    Note mine[2];
    EACH (half, 2) {
      const i32 row = min(at.query + sum_row(2 * half), QUERIES - 1);
      mine[half] = note_of(peak, log_total, now, row, *dots.of(now.batch, now.head).at(row, 0));
    }
    await_copies<0>();
    multiply<KEY_SPAN>(weights, stage.queries, 0, stage.keys, false);
    multiply<VALUE_SPAN>(d_terms, stage.gradients, 0, stage.values, false);
    TermStage(shared, trip + 1).copy_if(trip + 1 < TERM_TRIPS, next, q, k, v, d_out);
    await_products<0>(), pin(weights), pin(d_terms);
    differentiate_scores(Scores<false>{now}, mine, weights, d_terms);
    copy_terms_if<false>(trip + 1 < TERM_TRIPS, next);
    EACH (i, 32) sums[i] += d_terms[i];
  }
  EACH (i, 32) {
    const i32 query = at.query + sum_row(i), key = at.key + sum_column(i);
    if (query < QUERIES && key < KEYS) *d_term.of(matrix / TERM_HEADS, matrix % TERM_HEADS).at(query, key) = sums[i];
  }
}
