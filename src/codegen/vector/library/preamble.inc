#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ || defined(__ASSOCIATIVE_MATH__)
#error "These kernels count on exact rounding, NaN and infinity: build them without -ffast-math and -Ofast"
#endif

#if defined(__AVX512VL__) && defined(__AVX512BW__) && defined(__AVX512DQ__) && defined(__BMI2__)
#define AVX512 1
#else
#define AVX512 0
#endif
#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define AVX2 1
#endif
#if defined(__aarch64__)
#define NEON 1
#endif

#define SHARED static __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 32")

#if defined(__clang__)
#define SHUFFLE(indices, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(indices, a, b, ...) __builtin_shuffle(a, b, (indices){__VA_ARGS__})
#endif

/* These two follow AVX512 as it is where they are used, since exported source changes it from part to part. */
#define JOIN(a, b) a##b
#define JOIN_VALUE(a, b) JOIN(a, b)
#define MASK_OF(lanes) JOIN_VALUE(MASK_OF_, AVX512)(lanes)
#define COMPARE(...) JOIN_VALUE(COMPARE_, AVX512)(__VA_ARGS__)

#define MASK_OF_1(lanes) u16
#define COMPARE_PREFIX_0 "vpcmp"
#define COMPARE_PREFIX_1 "vcmp"
#define COMPARE_1(mask, is_float, relation, suffix, portable)                                                          \
  mask result;                                                                                                         \
  __asm__(COMPARE_PREFIX_##is_float relation suffix " %2, %1, %0" : "=k"(result) : "v"(a), "v"(b));                    \
  return result
#define MASK_OF_0(lanes) i32 __attribute__((vector_size(4 * lanes)))
#define COMPARE_0(mask, is_float, relation, suffix, portable) return __builtin_convertvector(portable, mask)

typedef union {
  i64 i;
  double f;
} scalar;

/* A kernel comes vectorized and unrolled, so gcc's -O2 would only take longer, and so would the passes of -O1 that are
 * left out here. The second flag fuses multiply-adds. A contraction spends its time in its microkernel, so its many
 * loops around that can do with less still. */
#if defined(__clang__) || __GNUC__ < 12
#define QUICKLY
#define MORE_QUICKLY
#else
#define FEW_PASSES                                                                                                     \
  "O1", "expensive-optimizations", "no-dse", "no-ssa-backprop", "no-tree-bit-ccp", "no-tree-dse",                      \
      "no-tree-loop-ivcanon", "no-tree-pta", "no-tree-scev-cprop", "no-tree-sink"
#define QUICKLY __attribute__((optimize(FEW_PASSES)))
#define MORE_QUICKLY                                                                                                   \
  __attribute__((optimize(FEW_PASSES, "ira-region=one", "no-shrink-wrap", "no-thread-jumps", "no-tree-dominator-opts", \
                          "no-tree-reassoc", "no-tree-slsr")))
#endif

HELPER i64 least(i64 a, i64 b) { return a < b ? a : b; }

/* The terms that the groups of a quantized contraction have: see quantized.h. */
enum { HAS_COLUMN_ZERO = 1, HAS_ROW_ZERO = 2, HAS_SCALES = 4, HAS_OFFSET = 8 };

/* An operand of attention: its element (batch, head, row, column) is at `offset` plus those times `strides`. */
enum { STORED_F32, STORED_BF16, STORED_F16, STORED_BOOL };
typedef struct {
  int buffer, stored;
  i64 offset, strides[4];
} operand;

/* A block of attention's scores, which are held as (key, query). */
typedef struct {
  i64 batch, head, query, key, n_queries, n_keys;
  f32 *terms;            /* a block for each staged term */
  const scalar *scalars; /* of the launch */
} score_block;

/* Sets a block to the values of an expression. */
typedef void score_function(void *const *buffers, const score_block *at, f32 *to, const f32 *products,
                            const f32 *d_scores);

/* See ir/attention.h. A function is NULL where the score is the product, or there is no factor. */
typedef struct {
  i64 batch, heads, groups, queries, keys, width, value_width, first_diagonal, last_diagonal;
  int masked_is_nan, has_seen, parts, sums_heads, n_splits, n_staged, is_paired;
  f32 scale;
  score_function *score, *factor, *gradient;
  const scalar *scalars;
  operand q, k, v, seen, out, peak, log_total, dot, d_out, d_q, d_k, d_v, d_term, staged[8];
} attention;

/* See ir/paged_attention.h. The first axis of `k` and `v` is the row. */
typedef struct {
  i64 heads, groups, n_rows, keys, width, value_width, n_splits;
  f32 scale, cap;
  operand q, k, v, rows, out;
} paged_attention;

typedef struct {
  void *base;
  int stored;
  i64 offset, row_step, column_step;
} matrix;

/* A row in a sample sort. It is cut into `n_buckets` parts, a power of two up to 256. */
typedef struct {
  i64 length, n_buckets;
  void *keys, *dealt; /* as they come, and by bucket. Each bucket has twice its room, in `order` too */
  i32 *order, *positions;
  i32 *bounds; /* the position of the first key of each bucket */
  i32 *counts; /* of the keys of each part in each bucket */
  u8 *buckets; /* of each key */
} sorted_row;
