/* Microkernels for AMX, whose instructions work on tile registers of 16 rows by 16 words.
 *
 * They are named in assembly, after Intel's Software Developer's Manual. Each statement clobbers memory, since no operand
 * can tell the compiler which bytes a tile covers. Without AMX the registers are arrays, and all else is the same. */

/* A thread must configure its tile registers before it uses them, and should release them so that it is cheap to switch. */
HELPER void configure_tiles(void) {
#if AMX
  static const struct __attribute__((aligned(64))) {
    u8 palette, first_row, reserved[14];
    u16 row_bytes[16];
    u8 rows[16];
  } configuration = {1, 0, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  __asm__ volatile("ldtilecfg %0" : : "m"(configuration) : "memory");
#endif
}

HELPER void release_tiles(void) {
#if AMX
  __asm__ volatile("tilerelease" : : : "memory");
#endif
}

/* What each instruction does to one row of a tile at one step. */
HELPER $V tdpbf16ps_$V($V sum, $V a, $V b) { return vdpbf16ps_$V(sum, a, b); }
HELPER $V tdpbsud_$V($V sum, $V a, $V b) { return vpdpbusd_$V(sum, a, b); }

/* A tile of $1 rows, 16 or 32, by $2 vectors, 1 or 2, summed by the instruction $3 over `steps` words. The rows are
 * dense, and readable up to a multiple of 16 words; floats must be finite there. The other arguments are those of tile(). */
SHARED const char *whole_tile_$1_$2_$3_$V(const $E *rows, i64 row_stride, const $E *panel, i64 steps, $E *sums,
                                          i64 stride, int add, const char *ahead, const char *queued, i64 rate) {
#if AMX && $N == 16
#define ZERO(tile) __asm__ volatile("tilezero %%tmm" #tile : : : "memory")
#define LOAD(tile, from, words, stride)                                                                                \
  __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #tile : : "r"(from), "r"((i64)(stride) * 4) : "memory")
#define STORE(tile, to, stride)                                                                                        \
  __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)" : : "r"(to), "r"((i64)(stride) * 4) : "memory")
#define MULTIPLY(sum, a, b) __asm__ volatile("$3 %%tmm" #b ", %%tmm" #a ", %%tmm" #sum : : : "memory")
#else
  $E tiles[8][16][16];
#define ZERO(tile) __builtin_memset(tiles[tile], 0, sizeof tiles[tile])
#define LOAD(tile, from, words, stride)                                                                                \
  for (int i = 0; i < 16; i++) __builtin_memcpy(tiles[tile][i], (from) + i * (stride), 4 * (words))
#define STORE(tile, to, stride)                                                                                        \
  for (int i = 0; i < 16; i++) __builtin_memcpy((to) + i * (stride), tiles[tile][i], $B)
#define MULTIPLY(sum, a, b)                                                                                            \
  for (int i = 0; i < 16; i++)                                                                                         \
    for (int k = 0; k < 16; k++)                                                                                       \
  store_$V(tiles[sum][i], $3_$V(load_$V(tiles[sum][i]), splat_$V(tiles[a][i][k]), load_$V(tiles[b][k])))
#endif
/* Registers 0 to 3 hold the sums, 4 and 5 the rows, and 6 and 7 the columns. */
#define EACH_SUM(act)                                                                                                  \
  act(0, sums);                                                                                                        \
  if ($2 > 1) act(1, sums + $N);                                                                                       \
  if ($1 > 16) act(2, sums + 16 * stride);                                                                             \
  if ($1 > 16 && $2 > 1) act(3, sums + 16 * stride + $N)
#define START(tile, at) ({ if (add) LOAD(tile, at, $N, stride); else ZERO(tile); })
#define FINISH(tile, at) STORE(tile, at, stride)
  EACH_SUM(START);
  $V last[16 * $2];
  for (; steps > 0; steps -= 16, rows += 16, panel += 16 * $2 * $N) {
    if (steps < 16) {
      for (int i = 0; i < 16 * $2; i++) last[i] = i < steps * $2 ? load_$V(panel + i * $N) : ($V){0};
      panel = (const $E *)last;
    }
    LOAD(4, rows, 16, row_stride);
    LOAD(6, panel, $N, $2 * $N);
    MULTIPLY(0, 4, 6);
    if ($2 > 1) LOAD(7, panel + $N, $N, $2 * $N);
    if ($2 > 1) MULTIPLY(1, 4, 7);
    if ($1 > 16) LOAD(5, rows + 16 * row_stride, 16, row_stride);
    if ($1 > 16) MULTIPLY(2, 5, 6);
    if ($1 > 16 && $2 > 1) MULTIPLY(3, 5, 7);
    for (i64 left = least(16 * rate, queued - ahead); left > 0; left -= 8, ahead += 8)
      __builtin_prefetch(*(const void **)ahead, 0, 2);
  }
  EACH_SUM(FINISH);
  return ahead;
#undef ZERO
#undef LOAD
#undef STORE
#undef MULTIPLY
#undef EACH_SUM
#undef START
#undef FINISH
}

/* Copies the segments of $1 rows, which tile() explains, to dense rows that end in zeros, and returns their length.
 * Either the steps of a row are neighbours in memory, or the rows are. */
SHARED i64 gather_rows_$1_$V($E *to, i64 stride, const $E *const *segments, const $E *const *end, i64 length,
                             i64 row_step) {
  i64 steps = 0;
  for (; segments != end; segments += $1 + 1, steps += length)
    for (i64 k = 0; k < length; k += $N) {
      if (row_step == 1) {
        const $M mask = first_$M(length - k);
        for (int i = 0; i < $1; i++) store_$V(to + i * stride + steps + k, load_where_$V(segments[i] + k, mask));
        continue;
      }
      for (int first = 0; first < $1; first += $N) {
        $V square[$N];
        for (int i = 0; i < $N; i++) square[i] = load_$V(segments[0] + least(k + i, length - 1) * row_step + first);
        transpose_$V(square);
        for (int i = 0; i < $N; i++) store_$V(to + (first + i) * stride + steps + k, square[i]);
      }
    }
  for (int i = 0; i < $1; i++) __builtin_memset(to + i * stride + steps, 0, 64);
  return steps;
}

/* grouped_tile() for these instructions. */
SHARED void grouped_whole_tile_$1_$2_$3_$4_$V(const u32 *rows, i64 row_stride, const $V *panel, i64 groups, i64 steps,
                                              u32 *totals, i64 stride, const char *ahead, i64 lines) {
  for (i64 group = 0; group < groups; group++, rows += steps + 4, panel += (steps + 4) * $2) {
    $V sums[$1][$2];
    for (const char *end = ahead + lines * 64; ahead != end; ahead += 64) __builtin_prefetch(ahead, 0, 2);
    whole_tile_$1_$2_$3_$V(rows, row_stride, (const u32 *)panel, steps, (u32 *)sums, $2 * $N, 0, 0, 0, 0);
    for (int i = 0; i < $1; i++) UNROLL for (int j = 0; j < $2; j++) {
        const u32 *terms = rows + i * row_stride + steps;
        $V *total = ($V *)(totals + i * stride) + j;
        *total = end_group_$4_$V(group ? *total : ($V){0}, sums[i][j] + start_group_$4_$V(terms), terms,
                                 panel + steps * $2 + 4 * j);
      }
  }
}
