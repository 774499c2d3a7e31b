/* The products of attention's blocks: sums (n_rows, stride) = left (n_rows, depth) times right (depth, stride), or += if
 * `add`. There is one for each instruction, and $1 by $2 is the tile for floats. */

/* `left` is float32, and the caller has put `scale` into an operand. It writes whole tiles of rows. */
HELPER void fma_product_$1_$2_$V(void *sums, matrix left, const void *right, i64 n_rows, i64 depth, i64 stride, int add,
                                 f32 scale) {
  product_$1_$2_$V(sums, left, right, n_rows, depth, stride, add);
}

HELPER void vdpbf16ps_product_$1_$2_$V(void *sums, matrix left, const void *right, i64 n_rows, i64 depth, i64 stride,
                                       int add, f32 scale) {
  paired_product_8_vdpbf16ps_$V(sums, left, right, n_rows, depth, stride, add, scale);
}

HELPER void bfdot_product_$1_$2_$V(void *sums, matrix left, const void *right, i64 n_rows, i64 depth, i64 stride, int add,
                                   f32 scale) {
  paired_product_8_bfdot_$V(sums, left, right, n_rows, depth, stride, add, scale);
}

HELPER void tdpbf16ps_product_$1_$2_$V(void *sums, matrix left, const void *right, i64 n_rows, i64 depth, i64 stride,
                                       int add, f32 scale) {
  paired_product_32_tdpbf16ps_$V(sums, left, right, n_rows, depth, stride, add, scale);
}

/* The lanes of `first` and then those of `second`, rounded to bfloat16. */
HELPER u16x$H round_both_f32x$N(f32x$N first, f32x$N second) {
#if BF16_DOT
  u16x$H both;
  __asm__("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(first), "v"(second));
  return both;
#else
  const u16x$H a = (u16x$H)to_bf16_$V(first), b = (u16x$H)to_bf16_$V(second);
  return SHUFFLE(u16x$H, a, b, $L{2 * $#}, $L{2 * ($N + $#)});
#endif
}

HELPER $V round_pairs_$V($V first, $V second) {
  const u16x$H both = round_both_$V(first, second);
  return ($V)SHUFFLE(u16x$H, both, both, $L{$#, $N + $#});
}

/* Sets 32 rows of 32 pairs from up to as many rows of up to 64 steps, and zeros. */
SHARED void pair_rows_$V($V *to, matrix from, i64 n_rows, i64 depth) {
  enum { WIDE = 32 / $N };
  const matrix across = transposed_$V(from);
  if (from.column_step == 1 || from.row_step != 1) {
    for (i64 row = 0; row < 32; row++)
      for (i64 k = 0; k < 64; k += 2 * $N) {
        const i64 at = least(row, n_rows - 1);
        *to++ = ($V)round_both_$V(read_vector_$V(&from, at, k, depth), read_vector_$V(&from, at, k + $N, depth));
      }
    return;
  }
  for (i64 row = 0; row < 32; row += $N)
    for (int j = 0; j < WIDE; j++) {
      $V square[$N];
      for (i64 i = 0, k = 2 * $N * j; i < $N; i++, k += 2)
        square[i] = round_pairs_$V(k < depth ? read_vector_$V(&across, k, row, n_rows) : ($V){0},
                                   k + 1 < depth ? read_vector_$V(&across, k + 1, row, n_rows) : ($V){0});
      transpose_$V(square);
      for (int i = 0; i < $N; i++) to[(row + i) * WIDE + j] = square[i];
    }
}

/* Each sets a tile of two vectors by $1 of those rows. */
HELPER void pairs_tile_$1_$2_$V($V *tile, const f32 *rows, const $V *panel, i64 steps) {
  const f32 *segment[$1 + 1];
  UNROLL for (int i = 0; i < $1; i++) segment[i] = rows + 32 * i;
  segment[$1] = (const f32 *)panel;
  tile_$1_2_$2_1_$V(segment, segment + $1 + 1, steps, 1, 0, 2 * $N, (f32 *)tile, 2 * $N, 0, 0, 0, 0);
}
HELPER void vdpbf16ps_tile_$1_$V($V *tile, const f32 *rows, const $V *panel, i64 steps) {
  pairs_tile_$1_vdpbf16ps_$V(tile, rows, panel, steps);
}
HELPER void bfdot_tile_$1_$V($V *tile, const f32 *rows, const $V *panel, i64 steps) {
  pairs_tile_$1_bfdot_$V(tile, rows, panel, steps);
}
HELPER void tdpbf16ps_tile_$1_$V($V *tile, const f32 *rows, const $V *panel, i64 steps) {
  whole_tile_$1_2_tdpbf16ps_$V(rows, 32, (const f32 *)panel, steps, (f32 *)tile, 2 * $N, 0, 0, 0, 0);
}

/* Rounds both operands to bfloat16, which leaves queries, keys and values as they are, and multiplies pairs by the
 * instruction $2 on tiles of $1 rows. `left` may have any dtype. Each sum is multiplied by `scale`. */
SHARED void paired_product_$1_$2_$V($V *sums, matrix left, const $V *right, i64 n_rows, i64 depth, i64 stride, int add,
                                    f32 scale) {
  enum { MOST_VECTORS = 8 };
  const i64 wide = stride / $N;
  $V rows[32 * 32 / $N], panels[MOST_VECTORS / 2][32][2], tile[$1][2];
  for (i64 k = 0; k < depth; k += 64, add = 1)
    for (i64 column = 0; column < wide; column += MOST_VECTORS) {
      const i64 length = least(depth - k, 64), steps = (length + 1) / 2, vectors = least(wide - column, MOST_VECTORS);
      for (i64 step = 0; step < steps; step++)
        for (i64 j = 0; j < vectors + vectors % 2; j++) {
          const $V *first = right + (k + 2 * step) * wide + column + least(j, vectors - 1);
          panels[j / 2][step][j % 2] = round_pairs_$V(*first, 2 * step + 1 < length ? first[wide] : ($V){0});
        }
      for (i64 row = 0; row < n_rows; row += $1) {
        matrix part = left;
        part.offset += row * left.row_step + k * left.column_step;
        if (row % 32 == 0) pair_rows_$V(rows, part, least(n_rows - row, 32), length);
        for (i64 j = 0; j < vectors; j += 2) {
          $2_tile_$1_$V(tile[0], (const f32 *)rows + row % 32 * 32, panels[j / 2][0], steps);
          $V *to = sums + row * wide + column + j;
          for (int i = 0; i < least(n_rows - row, $1); i++, to += wide) {
            to[0] = add ? to[0] + tile[i][0] * scale : tile[i][0] * scale;
            if (j + 1 < vectors) to[1] = add ? to[1] + tile[i][1] * scale : tile[i][1] * scale;
          }
        }
      }
    }
}
