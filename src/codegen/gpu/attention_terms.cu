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

/* The stage of a term of type T, which starts at OFFSET. The padding keeps a warp's reads in different banks. */
template <class T, i32 OFFSET, bool BY_KEY> struct Staged {
  static constexpr i32 ROWS = BY_KEY ? 64 : 16, ROW_BYTES = (BY_KEY ? 16 : 64) * sizeof(T);
  static constexpr i32 STRIDE = ROW_BYTES + (BY_KEY ? (sizeof(T) == 1 ? 0 : 16) : (sizeof(T) == 4 ? 32 : 16));

  __device__ static T read(Place at) { return *(const T *)(at.stage + OFFSET + at.row * STRIDE + at.column * sizeof(T)); }

  /* `at` is the first score of the group's tile. */
  template <class From> __device__ static void copy(Place at, From term) {
    constexpr i32 BYTES = From::in_chunks ? 16 : sizeof(T), PER_ROW = ROW_BYTES / BYTES;
    EACH (i, ROWS * PER_ROW / 32) {
      const i32 row = (lane() + 32 * i) / PER_ROW, column = (lane() + 32 * i) % PER_ROW * (BYTES / (i32)sizeof(T));
      const i32 query = at.query + (BY_KEY ? 0 : warp_row()) + row, key = at.key + (BY_KEY ? warp_row() : 0) + column;
      const bool valid = (!RAGGED_QUERIES || query < QUERIES) && (!RAGGED_KEYS || key < KEYS);
      T *to = (T *)(at.stage + OFFSET + row * STRIDE) + column;
      const T *from = term.of(at.batch, at.head).at(query, key);
      if constexpr (BYTES >= 4)
        copy_chunk<BYTES>(shared_address(to), from, valid);
      else
        *to = valid ? __ldg(from) : 0;
    }
  }
};
