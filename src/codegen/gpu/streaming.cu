/* The helpers of streaming.c. The text before this has tiles.cu, for 16-bit elements. */

/* Starts to copy `bytes` of a chunk, and zeros for the rest. */
HELPER void copy_bytes(const void *to, const void *from, i32 bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(bytes)
               : "memory");
}

/* Likewise for a whole chunk that other warps will want too, and may find in the multiprocessor's cache. */
HELPER void copy_common_chunk(const void *to, const void *from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

HELPER void meet_warp() { __syncwarp(); }

/* Waits until the warp's copies have arrived, but for the latest PENDING lots. */
template <i32 PENDING> HELPER void await_own_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
  __syncwarp();
}

/* Four unsigned bytes up to HIGHEST, less ZERO, as two pairs of elements. A byte that is set into the low bits of a large
 * power of two is added to it exactly. */
template <i32 HIGHEST, i32 ZERO> HELPER uint2 widen_codes(u32 codes) {
  constexpr bool is_float16 = ELEMENT[0] == 'f';
  u32 pairs[2];
  EACH (i, 2) {
    if constexpr (is_float16 || (HIGHEST < 128 && ZERO <= 128)) {
      constexpr f32 bias = (is_float16 ? 1024 : 128) + ZERO;
      const u32 biased = __byte_perm(codes, is_float16 ? 0x64 : 0x43, i ? 0x4342 : 0x4140);
      pairs[i] = biased;
      if constexpr (bias != 0) asm("fma.rn." ELEMENT "x2 %0, %1, %2, %3;" : "=r"(pairs[i]) : "r"(biased), "r"(narrow_pair(1, 1)), "r"(narrow_pair(-bias, -bias)));
    } else {
      const auto exact = [&](i32 byte) {
        return __float_as_uint(__uint_as_float(__byte_perm(codes, 0x4b000000, 0x7440 + byte)) - (0x800000 + ZERO));
      };
      pairs[i] = __byte_perm(exact(2 * i), exact(2 * i + 1), 0x7632);
    }
  }
  return {pairs[0], pairs[1]};
}

/* The sums of 16 rows by 8 columns. A thread has two columns of the rows lane() / 4, the upper, and 8 below, the lower. */
struct Fragment {
  f32 at[4];

  /* Each thread gives the same four positions along K of its two rows, and of column lane() / 4. */
  __device__ void add(uint2 upper, uint2 lower, uint2 column) {
    mma(at, {upper.x, lower.x, upper.y, lower.y}, column.x, column.y);
  }

  __device__ void add_ones(uint2 column) {
    const u32 ones = narrow_pair(1, 1);
    add({ones, ones}, {ones, ones}, column);
  }

  __device__ void add_scaled(Fragment other, f32 upper, f32 lower) {
    EACH (i, 4) at[i] += other.at[i] * (i < 2 ? upper : lower);
  }

  /* Of the thread's column `i` alone, into its first. */
  __device__ void add_column(Fragment other, i32 i, f32 upper, f32 lower) {
    at[0] += other.at[i] * upper, at[2] += other.at[2 + i] * lower;
  }

  __device__ void join_columns() {
    EACH (i, 4) at[i % 2 * 2] += __shfl_xor_sync(~0u, at[i % 2 * 2], 1 + i / 2);
  }

  __device__ void write(f32 *to, i32 column_stride) const {
    EACH (i, 4) to[sum_column(i) * column_stride + lane() / 4 + i / 2 * 8] = at[i];
  }
};

/* The value of one of the four threads that share a row. */
HELPER f32 from_neighbour(f32 x, i32 which) { return __shfl_sync(~0u, x, which, 4); }

/* A float32 is the sum of three bfloat16. */
HELPER u16 term_of(f32 x, i32 which) {
  EACH (i, which) {
    const f32 high = __uint_as_float(__float_as_uint(x) & 0xffff0000);
    x = x == high ? 0 : x - high;
  }
  return __float_as_uint(x) >> 16;
}
