/* Products of bytes: the helpers of their rows in instructions.c, and those of the quantized schedule.
 *
 * A word is four codes in one 32-bit lane. Each instruction adds the four products of a's and b's bytes to the lane of
 * `sum`. The bytes of `a` are signed. */

/* The even or the odd bytes, each widened to 16 bits. */
HELPER i16x$H even_bytes_u32x$N(u32x$N x, int is_signed) {
  return is_signed ? (i16x$H)((u16x$H)x << 8) >> 8 : (i16x$H)x & 255;
}
HELPER i16x$H odd_bytes_u32x$N(u32x$N x, int is_signed) { return is_signed ? (i16x$H)x >> 8 : (i16x$H)((u16x$H)x >> 8); }

/* The sum of the two products of 16-bit halves in each lane. */
HELPER u32x$N multiply_halves_u32x$N(i16x$H a, i16x$H b) {
  u32x$N sum;
#if AVX512 || AVX2 && $B <= 32
  __asm__("vpmaddwd %2, %1, %0" : "=v"(sum) : "v"(a), "v"(b));
#elif defined(__SSE2__) && $B == 16
  __asm__("pmaddwd %2, %0" : "=x"(sum) : "0"((u32x$N)a), "x"(b));
#else
  const u32x$N products = (u32x$N)(a * b); /* each fits, since one factor is a byte or 1 */
  sum = (u32x$N)(((i32x$N)(products << 16) >> 16) + ((i32x$N)products >> 16));
#endif
  return sum;
}

HELPER $V add_byte_products_$V($V sum, $V a, $V b, int is_b_signed) {
  return sum + multiply_halves_$V(even_bytes_$V(a, 1), even_bytes_$V(b, is_b_signed)) +
         multiply_halves_$V(odd_bytes_$V(a, 1), odd_bytes_$V(b, is_b_signed));
}

/* The bytes of `b` are unsigned in these. */
HELPER $V pmaddwd_$V($V sum, $V a, $V b) { return add_byte_products_$V(sum, a, b, 0); }

/* It saturates at 16 bits, which two products cannot reach while the bytes of `b` are under 128. */
HELPER $V vpmaddubsw_$V($V sum, $V a, $V b) {
#if AVX512 || AVX2 && $B <= 32
  i16x$H pairs;
  __asm__("vpmaddubsw %2, %1, %0" : "=v"(pairs) : "v"(b), "v"(a));
  sum += multiply_halves_$V(pairs, splat_i16x$H(1));
  __asm__("" : "+v"(sum)); /* or the compiler gathers the terms of many steps, and runs out of registers */
  return sum;
#else
  return add_byte_products_$V(sum, a, b, 0);
#endif
}

HELPER $V vpdpbusd_$V($V sum, $V a, $V b) {
#if VNNI && AVX512
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(b), "v"(a));
#elif VNNI && AVX2 && $B <= 32
  __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(b), "x"(a));
#else
  sum = add_byte_products_$V(sum, a, b, 0);
#endif
  return sum;
}

/* And signed in this. */
HELPER $V sdot_$V($V sum, $V a, $V b) {
#if defined(__ARM_FEATURE_DOTPROD) && $B == 16
  __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
  return sum;
#else
  return add_byte_products_$V(sum, a, b, 1);
#endif
}

/* In each 128 bits, interleaves the words, or the pairs of words, of half number $1 of a and of b. */
HELPER $V zip_words_$1_$V($V a, $V b) { return SHUFFLE($I, a, b, $L{$# / 4 * 4 + 2 * $1 + $# % 4 / 2 + $# % 2 * $N}); }
HELPER $V zip_pairs_$1_$V($V a, $V b) { return SHUFFLE($I, a, b, $L{$# / 4 * 4 + 2 * $1 + $# % 2 + $# % 4 / 2 * $N}); }

/* Sets four words of each lane to 16 bytes of a row of its own. Lanes after the `last` repeat that one's row. */
HELPER void load_rows_$V($V *words, const char *from, i64 stride, i64 last) {
#define ROW(lane) (*(const loose_u32x4 *)(from + least(lane, last) * stride))
  typedef u32 __attribute__((vector_size(16), aligned(1), may_alias)) loose_u32x4;
  $V x[4];
  UNROLL for (int i = 0; i < 4; i++) {
#if AVX512 && $N == 16
    __asm__("vmovdqu32 %1, %x0\n\t"
            "vinserti32x4 $$1, %2, %0, %0\n\t"
            "vinserti32x4 $$2, %3, %0, %0\n\t"
            "vinserti32x4 $$3, %4, %0, %0"
            : "=v"(x[i])
            : "m"(ROW(i)), "m"(ROW(i + 4)), "m"(ROW(i + 8)), "m"(ROW(i + 12)));
#elif AVX2 && $N == 8
    __asm__("vmovdqu %1, %x0\n\tvinserti128 $$1, %2, %0, %0" : "=x"(x[i]) : "m"(ROW(i)), "m"(ROW(i + 4)));
#else
    UNROLL for (int part = 0; part < $N / 4; part++) ((loose_u32x4 *)&x[i])[part] = ROW(i + 4 * part);
#endif
  }
  /* A square of four words is transposed in each 128 bits. */
  const $V low01 = zip_words_0_$V(x[0], x[1]), high01 = zip_words_1_$V(x[0], x[1]);
  const $V low23 = zip_words_0_$V(x[2], x[3]), high23 = zip_words_1_$V(x[2], x[3]);
  words[0] = zip_pairs_0_$V(low01, low23);
  words[1] = zip_pairs_1_$V(low01, low23);
  words[2] = zip_pairs_0_$V(high01, high23);
  words[3] = zip_pairs_1_$V(high01, high23);
#undef ROW
}

/* Ops on each byte of a word. */
HELPER $V bytes_left_$V($V x, u8 count) { return count > 7 ? ($V){0} : x << count & (u8)(255 << count) * 0x01010101u; }
HELPER $V bytes_right_$V($V x, u8 count) { return count > 7 ? ($V){0} : x >> count & (255 >> count) * 0x01010101u; }
HELPER $V add_bytes_$V($V a, $V b) { return ($V)((u8x$B)a + (u8x$B)b); }
HELPER $V subtract_bytes_$V($V a, $V b) { return ($V)((u8x$B)a - (u8x$B)b); }

/* `table` holds the same 16 bytes over and over, and each byte of `keys` is under 16. */
HELPER $V look_up_$V($V table, $V keys) {
#if AVX512 || AVX2 && $B <= 32
  __asm__("vpshufb %2, %1, %0" : "=v"(keys) : "v"(table), "v"(keys));
#elif NEON && $B == 16
  __asm__("tbl %0.16b, {%1.16b}, %2.16b" : "=w"(keys) : "w"(table), "w"(keys));
#else
  for (int i = 0; i < $B; i++) ((u8 *)&keys)[i] = ((const u8 *)&table)[((u8 *)&keys)[i]];
#endif
  return keys;
}

/* What a group's sums start from, and what they add to the total. quantized.h explains the flags $1 and the terms. */
HELPER $V start_group_$1_$V(const u32 *row_terms) { return $1 & HAS_COLUMN_ZERO ? ($V){0} : splat_$V(row_terms[0]); }

HELPER $V end_group_$1_$V($V total, $V sums, const u32 *row_terms, const $V *column_terms) {
  if ($1 & HAS_COLUMN_ZERO) sums += column_terms[0] * row_terms[0];
  if ($1 & HAS_ROW_ZERO) sums -= column_terms[1] * row_terms[1];
  if (!($1 & HAS_SCALES)) return total + sums;
  const f32x$N scale = (f32x$N)column_terms[2] * ((const f32 *)row_terms)[2];
  f32x$N result = (f32x$N)total + __builtin_convertvector(($I)sums, f32x$N) * scale;
  if ($1 & HAS_OFFSET) result += (f32x$N)column_terms[3] * ((const f32 *)row_terms)[3];
  return ($V)result;
}

/* The microkernel of a quantized contraction: a tile of $1 rows by $2 vectors, by the instruction $3, with the flags $4.
 * For each group, a row and the panel have `steps` words and then their four terms. Each group also prefetches so many
 * `lines` from `ahead`. */
SHARED void grouped_tile_$1_$2_$3_$4_$V(const u32 *rows, i64 row_stride, const $V *panel, i64 groups, i64 steps,
                                        u32 *totals, i64 stride, const char *ahead, i64 lines) {
  UNROLL for (int i = 0; i < $1; i++) UNROLL for (int j = 0; j < $2; j++) (($V *)(totals + i * stride))[j] = ($V){0};
  for (; groups > 0; groups--, rows += 4, panel += 4 * $2) {
    const u32 *terms = rows + steps;
    for (const char *end = ahead + lines * 64; ahead != end; ahead += 64) __builtin_prefetch(ahead, 0, 2);
    $V sums[$1][$2];
    UNROLL for (int i = 0; i < $1; i++) UNROLL for (int j = 0; j < $2; j++) {
      sums[i][j] = start_group_$4_$V(terms + i * row_stride);
    }
    do {
      UNROLL for (int i = 0; i < $1; i++) UNROLL for (int j = 0; j < $2; j++) {
        sums[i][j] = $3_$V(sums[i][j], splat_$V(rows[i * row_stride]), panel[j]);
      }
      panel += $2;
    } while (++rows != terms);
    UNROLL for (int j = 0; j < $2; j++) UNROLL for (int i = 0; i < $1; i++) {
      $V *total = ($V *)(totals + i * stride) + j;
      *total = end_group_$4_$V(*total, sums[i][j], terms + i * row_stride, panel + 4 * j);
    }
  }
}

/* Each of a and b is two rows of eight signed bytes. The lanes of the sum are the products of a's first with each of
 * b's, and then those of a's second. A wider vector does so in each 128 bits. */
HELPER $V smmla_$V($V sum, $V a, $V b) {
#if defined(__ARM_FEATURE_MATMUL_INT8) && $B == 16
  __asm__("smmla %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
  return sum;
#else
  sum = sdot_$V(sum, SHUFFLE($I, a, a, $L{$# / 2 * 2}), SHUFFLE($I, b, b, $L{$# / 4 * 4 + $# % 2 * 2}));
  return sdot_$V(sum, SHUFFLE($I, a, a, $L{$# / 2 * 2 + 1}), SHUFFLE($I, b, b, $L{$# / 4 * 4 + $# % 2 * 2 + 1}));
#endif
}

/* grouped_tile() for that instruction, which takes two steps of two rows. $1 and `steps` are even. */
SHARED void grouped_paired_tile_$1_$2_$3_$4_$V(const u32 *rows, i64 row_stride, const $V *panel, i64 groups, i64 steps,
                                               u32 *totals, i64 stride, const char *ahead, i64 lines) {
  UNROLL for (int i = 0; i < $1; i++) UNROLL for (int j = 0; j < $2; j++) (($V *)(totals + i * stride))[j] = ($V){0};
  for (; groups > 0; groups--, rows += 4, panel += 4 * $2) {
    const u32 *terms = rows + steps;
    for (const char *end = ahead + lines * 64; ahead != end; ahead += 64) __builtin_prefetch(ahead, 0, 2);
    $V sums[$1 / 2][2 * $2];
    UNROLL for (int i = 0; i < $1 / 2; i++) UNROLL for (int j = 0; j < 2 * $2; j++) sums[i][j] = ($V){0};
    for (; rows != terms; rows += 2, panel += 2 * $2) {
      $V columns[2 * $2];
      UNROLL for (int j = 0; j < $2; j++) {
        columns[2 * j] = zip_words_0_$V(panel[j], panel[$2 + j]);
        columns[2 * j + 1] = zip_words_1_$V(panel[j], panel[$2 + j]);
      }
      UNROLL for (int i = 0; i < $1 / 2; i++) {
        u64 both[2];
        __builtin_memcpy(both, rows + 2 * i * row_stride, 8);
        __builtin_memcpy(both + 1, rows + (2 * i + 1) * row_stride, 8);
        u64 __attribute__((vector_size($B))) pair;
        UNROLL for (int half = 0; half < $N / 2; half++) pair[half] = both[half % 2];
        UNROLL for (int j = 0; j < 2 * $2; j++) sums[i][j] = $3_$V(sums[i][j], ($V)pair, columns[j]);
      }
    }
    UNROLL for (int i = 0; i < $1; i++) UNROLL for (int j = 0; j < $2; j++) {
      const $V *both = &sums[i / 2][2 * j];
      const $V sum = i % 2 ? zip_pairs_1_$V(both[0], both[1]) : zip_pairs_0_$V(both[0], both[1]);
      const u32 *own = terms + i * row_stride;
      $V *total = ($V *)(totals + i * stride) + j;
      *total = end_group_$4_$V(*total, sum + start_group_$4_$V(own), own, panel + 4 * j);
    }
  }
}
