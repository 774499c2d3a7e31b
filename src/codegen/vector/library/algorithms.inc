/* The inner loops that many kernels share. */

/* The helpers of the rows in instructions.c. */
HELPER $V fma_$V($V sum, $V a, $V b) { return sum + a * b; }

/* In these each lane of a and b is a pair of bfloat16s, and both products are added. */
HELPER $V add_pair_products_$V($V sum, $V a, $V b) {
  return sum + ($V)((u32x$N)a << 16) * ($V)((u32x$N)b << 16) + ($V)(($I)a & -65536) * ($V)(($I)b & -65536);
}

HELPER $V vdpbf16ps_$V($V sum, $V a, $V b) {
#if BF16_DOT
  __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return add_pair_products_$V(sum, a, b);
#endif
}

HELPER $V bfdot_$V($V sum, $V a, $V b) {
#if defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC) && $B == 16
  __asm__("bfdot %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(a), "w"(b));
  return sum;
#else
  return add_pair_products_$V(sum, a, b);
#endif
}

/* The heart of every contraction: a tile of $1 rows by $2 vectors, summed in registers by the instruction $3.
 *
 * The summed axes come as segments of `length` steps. A segment is $1 pointers to the rows' values, which are
 * `row_step` apart, and then one to the vectors, which start `offset` further on and are `step` apart. So a convolution
 * reads its windows where they lie. The tile is written to `sums`, or added to it.
 *
 * Meanwhile it prefetches the addresses that are listed from `ahead` to `queued`. Each step moves `rate` bytes along
 * that list, since many prefetches at once would stall the tile's own loads. If $4 is 0 it does not look in each step,
 * but pauses every 16 to catch up. Returns the place that it reached. */
HELPER const char *tile_$1_$2_$3_$4_$V(const $E *const *segments, const $E *const *segments_end, i64 length,
                                       i64 row_step, i64 offset, i64 step, $E *sums, i64 stride, int add,
                                       const char *ahead, const char *queued, i64 rate) {
  $V tile[$1][$2];
  UNROLL for (int i = 0; i < $1; i++) UNROLL for (int j = 0; j < $2; j++) tile[i][j] = ($V){0};
  for (; segments != segments_end; segments += $1 + 1) {
    const $E *rows[$1], *vectors = segments[$1] + offset, *end = vectors + length * step;
    UNROLL for (int i = 0; i < $1; i++) rows[i] = segments[i];
    for (i64 k = 0; vectors != end;) {
      const $E *pause = end;
      if (!$4 && ahead < queued) {
        for (i64 left = least(16 * rate, queued - ahead); left > 0; left -= 8, ahead += 8)
          __builtin_prefetch(*(const void **)ahead, 0, 2);
        pause = vectors + least(16 * step, end - vectors);
      }
      for (; vectors != pause; k += row_step, vectors += step) {
        $V columns[$2];
        if ($4 && __builtin_expect(ahead < queued, 0)) {
          __builtin_prefetch(*(const void **)((u64)ahead & -8), 0, 2);
          ahead += rate;
        }
        UNROLL for (int j = 0; j < $2; j++) columns[j] = ((const loose_$V *)vectors)[j];
        UNROLL for (int i = 0; i < $1; i++) UNROLL for (int j = 0; j < $2; j++) {
          tile[i][j] = $3_$V(tile[i][j], splat_$V(rows[i][k]), columns[j]);
        }
      }
    }
  }
  if (add) UNROLL for (int i = 0; i < $1; i++) UNROLL for (int j = 0; j < $2; j++) {
      tile[i][j] += ((loose_$V *)(sums + i * stride))[j];
    }
  UNROLL for (int i = 0; i < $1; i++) UNROLL for (int j = 0; j < $2; j++) {
    ((loose_$V *)(sums + i * stride))[j] = tile[i][j];
  }
  return ahead;
}

/* A tile over a packed panel. */
SHARED const char *microkernel_$1_$2_$3_$4_$V(const $E *const *segments, const $E *const *end, i64 length, i64 row_step,
                                              i64 offset, $E *sums, i64 stride, int add, const char *ahead,
                                              const char *queued, i64 rate) {
  /* Pauses take registers, so a tile with nothing to prefetch is a copy without them. */
  if (!$4 && ahead >= queued)
    return tile_$1_$2_$3_$4_$V(segments, end, length, row_step, offset, $2 * $N, sums, stride, add, ahead, ahead, 0);
  return tile_$1_$2_$3_$4_$V(segments, end, length, row_step, offset, $2 * $N, sums, stride, add, ahead, queued, rate);
}

/* sums (n_rows, stride) = left (n_rows, depth) times right (depth, stride), or += if `add`. */
SHARED void product_$1_$2_$V(void *sums, matrix left, const void *right, i64 n_rows, i64 depth, i64 stride, int add) {
  for (i64 first = 0; first < n_rows; first += $1) {
    const f32 *segment[$1 + 1];
    UNROLL for (int i = 0; i < $1; i++) segment[i] =
        (const f32 *)left.base + left.offset + least(first + i, n_rows - 1) * left.row_step;
    segment[$1] = right;
    for (i64 column = 0; column < stride; column += $2 * $N)
      tile_$1_$2_fma_1_$V(segment, segment + $1 + 1, depth, left.column_step, column, stride,
                          (f32 *)sums + first * stride + column, stride, add, 0, 0, 0);
  }
}

/* Removes the segments whose $1 rows all point to `zeros`, and returns the new end. */
SHARED const $E **drop_masked_segments_$1_$E(const $E **segments, const $E **end, const $E *zeros) {
  const $E **kept = segments;
  for (; segments != end; segments += $1 + 1) {
    int is_empty = 1;
    UNROLL for (int i = 0; i <= $1; i++) {
      kept[i] = segments[i];
      is_empty &= i == $1 || segments[i] == zeros;
    }
    kept += is_empty ? 0 : $1 + 1;
  }
  return kept;
}
