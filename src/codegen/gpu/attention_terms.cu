/* Operands of attention on tensor cores, and the terms that vary along both queries and keys, such as a bias.
 *
 * The threads of a warp want such a term from 8 rows at once, which would be slow from global memory. So each warp copies
 * the part for its own sums ahead, to a stage of its own: 16 queries by 64 keys, or BY_KEY 64 queries by 16 keys.
 *
 * The text after this defines STAGED_TERMS, and copy_terms<BY_KEY>(Place), which copies each. */

/* An operand of shape (batch, head, row, column). IN_CHUNKS says that its rows can be read 16 bytes at a time. */
template <class T, bool IN_CHUNKS> struct Operand {
  static constexpr bool in_chunks = IN_CHUNKS;
  T *data;
  i64 by_batch, by_head, by_row, by_column;
  __device__ i64 offset(i32 batch, i32 head) const { return batch * by_batch + head * by_head; }
  __device__ Operand of(i32 batch, i32 head) const { return {data + offset(batch, head), 0, 0, by_row, by_column}; }
  __device__ T *at(i32 row, i32 column) const { return data + row * by_row + column * by_column; }
};

/* The stage of a term of type T, which starts at OFFSET. The padding keeps a warp's reads in different banks.
 *
 * Rows that are not IN_CHUNKS, as with an odd number of keys, are copied as the aligned chunks that cover them. Each then
 * starts some bytes into its place in the stage: its *skew*. */
template <class T, bool IN_CHUNKS, i32 OFFSET, bool BY_KEY> struct Staged {
  typedef Operand<T, IN_CHUNKS> Term;
  static constexpr i32 ROWS = BY_KEY ? 64 : 16, ROW_BYTES = (BY_KEY ? 16 : 64) * sizeof(T);
  static constexpr i32 PADDING = BY_KEY ? (sizeof(T) == 1 && IN_CHUNKS ? 0 : 16) : (sizeof(T) == 4 ? 32 : 16);
  static constexpr i32 STRIDE = ROW_BYTES + PADDING, PER_ROW = ROW_BYTES / 16 + !IN_CHUNKS;

  /* A stage starts at multiples of 16 queries and keys, which change no skew. */
  __device__ static u32 skew(Place at, Term term, i32 row) {
    return IN_CHUNKS ? 0 : (u32)(u64)term.of(at.batch, at.head).at(row, 0) % 16;
  }

  __device__ static T read(Place at, Term term) {
    return *(const T *)(at.stage + OFFSET + at.row * STRIDE + skew(at, term, at.row) + at.column * sizeof(T));
  }

  /* `at` is the first score of the group's tile. What lies past the last query or key becomes zeros. */
  __device__ static void copy(Place at, Term term) {
    const i32 query = at.query + (BY_KEY ? 0 : warp_row()), key = at.key + (BY_KEY ? warp_row() : 0);
    EACH (i, TILES_OF(ROWS * PER_ROW, 32)) {
      const i32 row = (u32)(lane() + 32 * i) / PER_ROW, within = (u32)(lane() + 32 * i) % PER_ROW * 16;
      if (row >= ROWS) break;
      const i32 byte = within - skew(at, term, row), left = min(KEYS - key, 64) * (i32)sizeof(T) - byte;
      const i32 bytes = RAGGED_QUERIES && query + row >= QUERIES ? 0 : IN_CHUNKS && !RAGGED_KEYS ? 16 : max(min(left, 16), 0);
      asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                   ::"r"(shared_address(at.stage + OFFSET + row * STRIDE + within)),
                   "l"((const u8 *)term.of(at.batch, at.head).at(query + row, key) + byte), "r"(bytes));
    }
  }
};
