/* What attention_tensor.cu and attention_fma.cu share, in the C of both CUDA and OpenCL. ir/attention.h has the formulas.
 *
 * The text before this defines the sizes (BATCH, HEADS, KEY_HEADS, QUERIES, KEYS, KEY_WIDTH, VALUE_WIDTH), the band
 * (FIRST_DIAGONAL, LAST_DIAGONAL), SCALE, MASKED_IS_NAN, PARTS, SUMS_HEADS, N_TERMS, N_SCALARS, HAS_SEEN and the strides
 * of the tiles that are seen (SEEN_BY_BATCH, SEEN_BY_HEAD, SEEN_BY_QUERY, SEEN_BY_KEY). Those strides, BATCH, QUERIES and
 * KEYS may be symbolic, and then read the scalars of a Place named `at`. MOST_QUERIES and MOST_KEYS are constant bounds.
 * RAGGED_QUERIES and RAGGED_KEYS say that a tile may pass their end.
 *
 * The text after it defines the expressions, as score_of, factor_of and gradient_of, which each take a Place, the product
 * and d_score. */

#define SHARING (HEADS / KEY_HEADS)
#define HIDDEN (-$f32_from_bits(0x7f800000u))
#define MASKED_FACTOR (MASKED_IS_NAN ? $f32_from_bits(0x7fc00000u) : 0.0f)
#define MASKED_LOG_TOTAL (MASKED_IS_NAN ? $f32_from_bits(0x7fc00000u) : -HIDDEN)
#define TILES_OF(size, tile) (((size) + (tile)-1) / (tile))

/* One score, which is within the operands, and the memory that its expressions read. */
typedef struct Place {
  GLOBAL const void *terms[N_TERMS + 1];
  GLOBAL const u8 *seen;
  i32 batch, head, query, key;
  LOCAL const u8 *stage; /* of the terms that the tensor cores' kernels copy ahead, */
  i32 row, column;       /* and the query and key there */
  i64 scalars[N_SCALARS + 1];
} Place;

HELPER bool is_hidden(Place at, i32 query, i32 key) {
  return (RAGGED_QUERIES && query >= QUERIES) || (RAGGED_KEYS && key >= KEYS) ||
         (FIRST_DIAGONAL > -MOST_QUERIES && key - query < FIRST_DIAGONAL) ||
         (LAST_DIAGONAL < MOST_KEYS && key - query > LAST_DIAGONAL);
}

HELPER bool is_seen(Place at, i32 head, i32 query_tile, i32 key_tile) {
  return !HAS_SEEN ||
         at.seen[at.batch * SEEN_BY_BATCH + head * SEEN_BY_HEAD + query_tile * SEEN_BY_QUERY + key_tile * SEEN_BY_KEY];
}

/* The positions from `first` to `end` - 1. */
typedef struct Range {
  i32 first, end;
} Range;

/* The part of `range` that lies between the outermost tiles that are seen together with some of `own`, in any of `heads`
 * heads. It starts at a multiple of `step`. */
HELPER Range trimmed(Range range, i32 step, Place at, i32 heads, Range own, bool own_are_keys) {
  if (HAS_SEEN) {
    Range seen = {range.end, range.first};
    for (i32 head = at.head; head < at.head + (SEEN_BY_HEAD ? heads : 1); head++)
      for (i32 mine = own.first / 64; mine < TILES_OF(own.end, 64); mine++) {
#pragma unroll 8
        for (i32 tile = range.first / 64; tile < TILES_OF(range.end, 64); tile++) {
          const bool sees = own_are_keys ? is_seen(at, head, tile, mine) : is_seen(at, head, mine, tile);
          seen.first = sees ? min(seen.first, tile * 64) : seen.first;
          seen.end = sees ? max(seen.end, tile * 64 + 64) : seen.end;
        }
      }
    range.first = max(range.first, seen.first), range.end = min(range.end, seen.end);
  }
  if (range.first >= range.end) range.first = range.end = 0;
  range.first = range.first / step * step;
  return range;
}

/* The keys that `count` queries from `first` on may see: by the band alone, and by all that is known. */
HELPER Range keys_in_band(Place at, i32 first, i32 count) {
  const Range band = {FIRST_DIAGONAL > -MOST_QUERIES ? max(first + FIRST_DIAGONAL, 0) : 0,
                      LAST_DIAGONAL < MOST_KEYS ? min(min(first + count, QUERIES) + LAST_DIAGONAL, KEYS) : KEYS};
  return band;
}

HELPER Range keys_in_sight(Place at, i32 first, i32 count, i32 step) {
  const Range own = {first, min(first + count, QUERIES)};
  return trimmed(keys_in_band(at, first, count), step, at, 1, own, false);
}

/* The reverse, for the heads from that of `at` on which share their keys. */
HELPER Range queries_in_sight(Place at, i32 first, i32 count, i32 step) {
  const Range own = {first, min(first + count, KEYS)};
  const Range band = {LAST_DIAGONAL < MOST_KEYS ? max(first - LAST_DIAGONAL, 0) : 0,
                      FIRST_DIAGONAL > -MOST_QUERIES ? min(own.end - FIRST_DIAGONAL, QUERIES) : QUERIES};
  return trimmed(band, step, at, SHARING, own, true);
}

/* A task of a term's gradient is one tile of one matrix of the result, and sums over TERM_TRIPS heads of the batch. */
#define TERM_HEADS (SUMS_HEADS ? 1 : HEADS)
#define TERM_TRIPS (BATCH / PARTS * (HEADS / TERM_HEADS))

HELPER Place at_term_trip(Place at, i32 matrix, i32 trip) {
  at.batch = matrix / TERM_HEADS + trip / (HEADS / TERM_HEADS) * PARTS;
  at.head = SUMS_HEADS ? trip % HEADS : matrix % HEADS;
  return at;
}
