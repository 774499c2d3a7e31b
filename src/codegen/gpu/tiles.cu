/* Tiles in shared memory and their products on NVIDIA's tensor cores, for generated contractions and attention.
 *
 * Four warps, a warpgroup, multiply 64 rows together. Hopper does that with wgmma, which reads shared memory itself and
 * runs in the background; earlier and later GPUs do it a warp at a time with mma. Both leave the sums in the same
 * registers: a thread's sum number i is that of row sum_row(i) and column sum_column(i).
 *
 * The text before this defines ELEMENT (the operands' type, as PTX spells it), ELEMENT_BYTES, IS_INTEGER, STEP (along K,
 * in one instruction), SUMS_IN_STEPS and HAS_WGMMA. WGMMA_SHAPES has a DEFINE_WGMMA for each width that is needed, and
 * UP_TO_N(X) is X(1) ... X(N - 1) for each of their numbers of sums. */

#if IS_INTEGER
typedef i32 Sum;
#define SUM "s32"
#define SUM_REGISTER "r"
#define SCALES
#else
typedef f32 Sum;
#define SUM "f32"
#define SUM_REGISTER "f"
#define SCALES ", 1, 1"
#endif
template <i32 N> using Sums = Sum[N];

constexpr i32 CHUNK = 16 / ELEMENT_BYTES; /* the elements in one copy */
constexpr i32 PANEL = 128 / ELEMENT_BYTES;

HELPER i32 lane() { return threadIdx.x % 32; }
HELPER i32 group() { return threadIdx.x / 128; }
HELPER i32 warp_row() { return threadIdx.x / 32 % 4 * 16; }
HELPER i32 sum_row(i32 i) { return warp_row() + lane() / 4 + i / 2 % 2 * 8; }
HELPER i32 sum_column(i32 i) { return i / 4 * 8 + lane() % 4 * 2 + i % 2; }
HELPER u32 shared_address(const void *pointer) { return (u32)__cvta_generic_to_shared(pointer); }

/* Shows the compiler that the warp agrees on a value, which can then live in a uniform register. */
HELPER u32 uniform(u32 value) { return __shfl_sync(~0u, value, 0); }
HELPER u32 own_group() { return uniform(group()); }

/* For 16-bit elements. */
HELPER u32 narrow_pair(f32 low, f32 high) {
  u32 pair;
  asm("cvt.rn." ELEMENT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

/* A transposed tile of 32-bit elements, for a left operand that was a product's sums. A thread has neighbouring columns
 * of those where mma expects them four apart, so each step takes its lines in the order 0 2 4 6 1 3 5 7. */
template <class T> struct Interleaved {
  static constexpr bool along_k = false;
  T tile;

  __device__ void read(u32 (&part)[4], u32 row, u32 k) const {
    EACH (i, 4)
      asm volatile("ld.shared.b32 %0, [%1];" : "=r"(part[i]) : "r"(tile.at(k + lane() % 4 * 2 + i / 2, row + lane() / 4 + i % 2 * 8)));
  }
};

/* A tile is LINES lines, each dense in memory: its rows if ALONG_K, else its positions along K. Lines are cut into
 * panels of 128 bytes, and the chunks of a line are shuffled so that eight lines never meet in one memory bank. The
 * base is a multiple of 1024. */
template <i32 LINES, bool ALONG_K> struct Tile {
  static constexpr bool along_k = ALONG_K;
  u32 base;

  __device__ u32 at(u32 line, u32 element) const {
    /* 32-bit elements across K are read one by one, from four lines at a time. */
    const u32 shuffle = ALONG_K || ELEMENT_BYTES == 2 ? line % 8 * 16 : line % 4 * 32;
    return base + element / PANEL * (LINES * 128) + line * 128 + (element % PANEL * ELEMENT_BYTES ^ shuffle);
  }

  __device__ auto transposed() const {
    if constexpr (ELEMENT_BYTES == 2)
      return Tile<LINES, !ALONG_K>{base};
    else
      return Interleaved<Tile>{*this};
  }

  /* How wgmma is told of the part that starts at `row` and `k`. An address's high bits name a block of a cluster. */
  __device__ u64 descriptor(u32 row, u32 k) const {
    const u64 between_panels = ALONG_K ? 1 : LINES * 128 / 16, between_eight_lines = 1024 / 16, swizzle = 1;
    const u32 start =
        (base % (1 << 18) / 16 | between_panels << 16) + (ALONG_K ? Tile{0}.at(row, k) : Tile{0}.at(k, row)) / 16;
    return start | between_eight_lines << 32 | swizzle << 62;
  }

  /* A warp's registers for 16 rows and one step along K. */
  __device__ void read(u32 (&part)[4], u32 row, u32 k) const {
    if constexpr (ALONG_K) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(part[0]), "=r"(part[1]), "=r"(part[2]), "=r"(part[3])
                   : "r"(at(row + lane() % 16, k + lane() / 16 * CHUNK)));
    } else if constexpr (ELEMENT_BYTES == 2) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(part[0]), "=r"(part[1]), "=r"(part[2]), "=r"(part[3])
                   : "r"(at(k + lane() / 16 * 8 + lane() % 8, row + lane() / 8 % 2 * 8)));
    } else {
      EACH (i, 4)
        asm volatile("ld.shared.b32 %0, [%1];"
                     : "=r"(part[i])
                     : "r"(at(k + lane() % 4 + i / 2 * 4, row + lane() / 4 + i % 2 * 8)));
    }
  }
};

/* Starts to copy a chunk or a part of one, or zeros. */
template <i32 BYTES = 16> HELPER void copy_chunk(u32 to, const void *from, bool valid) {
  if constexpr (BYTES < 16)
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(BYTES),
                 "r"(valid ? BYTES : 0));
  else
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(valid ? 16 : 0));
}

HELPER void end_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/* Waits until the block's copies have arrived, but for the latest PENDING lots. */
template <i32 PENDING> HELPER void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
  if constexpr (HAS_WGMMA) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  BARRIER();
}

/* Keeps the compiler from moving work on these registers across this point, as it does not see wgmma use them late. */
template <i32 N> HELPER void pin(Sum (&values)[N]) {
  EACH (i, N) asm volatile("" : "+" SUM_REGISTER(values[i])::"memory");
}

template <i32 STEPS> HELPER void pin(u32 (&parts)[STEPS][4]) {
  EACH (i, 4 * STEPS) asm volatile("" : "+r"(parts[i / 4][i % 4])::"memory");
}

#define QUOTE(x) #x
#define SHAPE(m, n, k) "m" #m "n" #n "k" QUOTE(k)

HELPER void mma(Sum *sums, const u32 (&a)[4], u32 b_low, u32 b_high) {
  asm("mma.sync.aligned." SHAPE(16, 8, STEP) ".row.col." SUM "." ELEMENT "." ELEMENT "." SUM " "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+" SUM_REGISTER(sums[0]), "+" SUM_REGISTER(sums[1]), "+" SUM_REGISTER(sums[2]), "+" SUM_REGISTER(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));
}

/* wgmma names each register of its sums, so there is one function for each number N of them, whose further operands are
 * numbered from N on. `a` is a descriptor or four registers. Only 16-bit operands can be transposed (TA, TB). */
#define IN_TEXT(i) ", %" #i
#define AS_OUTPUT(i) , "+" SUM_REGISTER(d[i])
#if ELEMENT_BYTES == 2
#define TRANSPOSES(text) text
#else
#define TRANSPOSES(text)
#endif
#define WGMMA(COLUMNS, N, ADD, OPERANDS, FLAGS, ...)                                                                   \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #ADD ", 0; wgmma.mma_async.sync.aligned." SHAPE(64, COLUMNS, STEP)   \
               "." SUM "." ELEMENT "." ELEMENT " {%0" UP_TO_##N(IN_TEXT) "}" OPERANDS ", p" SCALES TRANSPOSES(FLAGS) "; }"  \
               : "+" SUM_REGISTER(d[0]) UP_TO_##N(AS_OUTPUT) : "l"(b), "r"(add), "n"(TB), __VA_ARGS__)
#define DEFINE_WGMMA(COLUMNS, N, ADD, TB_AT, A0, A1, A2, A3)                                                           \
  template <i32 TA, i32 TB> HELPER void wgmma(Sum (&d)[N], u64 a, u64 b, i32 add) {                                    \
    WGMMA(COLUMNS, N, ADD, IN_TEXT(A0) IN_TEXT(N), IN_TEXT(A1) IN_TEXT(TB_AT), "l"(a), "n"(TA));                       \
  }                                                                                                                    \
  template <i32 TB> HELPER void wgmma(Sum (&d)[N], const u32 (&a)[4], u64 b, i32 add) {                                \
    WGMMA(COLUMNS, N, ADD, ", {%" #A0 IN_TEXT(A1) IN_TEXT(A2) IN_TEXT(A3) "}" IN_TEXT(N), IN_TEXT(TB_AT), "r"(a[0]),   \
          "r"(a[1]), "r"(a[2]), "r"(a[3]));                                                                            \
  }
WGMMA_SHAPES

/* Waits for the group's products, but for the latest PENDING. Pin their sums before using them. */
template <i32 PENDING> HELPER void await_products() {
  if constexpr (HAS_WGMMA) asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

/* wgmma reads 32-bit operands only from tiles that run along K. */
template <class T> constexpr bool suits_wgmma = HAS_WGMMA && (T::along_k || ELEMENT_BYTES == 2);

/* Starts on sums = a * b^T, or with `add` on sums += a * b^T. The group's 64 rows of `a` are in registers. */
template <i32 N, i32 STEPS, class B> HELPER void multiply(Sum (&sums)[N], u32 (&a)[STEPS][4], B b, bool add) {
  if constexpr (suits_wgmma<B>) {
    pin(a), pin(sums);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    EACH (step, STEPS)
      wgmma<!B::along_k>(sums, a[step], b.descriptor(0, step * STEP), add || step);
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  } else {
    EACH (i, N) sums[i] = add ? sums[i] : 0;
    EACH (i, STEPS * N / 8) {
      const i32 step = i / (N / 8), first = i % (N / 8) * 8;
      u32 part[4];
      b.read(part, 2 * first, step * STEP);
      mma(sums + first, a[step], part[0], part[2]);
      mma(sums + first + 4, a[step], part[1], part[3]);
    }
  }
}

template <i32 DEPTH, i32 N, class A, class B> HELPER void multiply_tiles(Sum (&sums)[N], A a, u32 row, B b, bool add) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (i32 k = 0; k < DEPTH; k += STEP)
    wgmma<!A::along_k, !B::along_k>(sums, a.descriptor(row, k), b.descriptor(0, k), add || k);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* The same for the 64 rows from `row` on of a tile, over DEPTH positions along K. */
template <i32 DEPTH, i32 N, class A, class B> HELPER void multiply(Sum (&sums)[N], A a, u32 row, B b, bool add) {
  if constexpr (SUMS_IN_STEPS) {
    Sum step[N];
    multiply_tiles<DEPTH>(step, a, row, b, false);
    await_products<0>(), pin(step);
    EACH (i, N) sums[i] = add ? sums[i] + step[i] : step[i];
  } else if constexpr (suits_wgmma<A> && suits_wgmma<B>) {
    multiply_tiles<DEPTH>(sums, a, row, b, add);
  } else {
    u32 parts[DEPTH / STEP][4];
    EACH (step, DEPTH / STEP) a.read(parts[step], row + warp_row(), step * STEP);
    multiply(sums, parts, b, add);
  }
}
