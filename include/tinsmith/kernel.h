/* A scheduled kernel as a back end sees it: loop axes, buffers, and a list of scalar expressions.
 *
 * The kernel says what to compute and leaves tiling, vectors and threads to the back end. It is plain, immutable data,
 * safe to read from any thread. */
#ifndef TINSMITH_KERNEL_H
#define TINSMITH_KERNEL_H

#include "dtype.h"
#include "op.h"

#define TIN_MAX_AXES 32
#define TIN_MAX_SIBLINGS 4

/* A kernel has kept axes, whose points are independent, and then inner axes. */
typedef enum tin_kernel_kind {
  /* No inner axes. */
  TIN_KERNEL_MAP,
  /* One or more REDUCEs, none of which feeds another. Stores run once for each kept point. */
  TIN_KERNEL_REDUCE,
  /* REDUCEs that may feed each other, over a row small enough to stay in cache. A store whose address varies along
   * the inner axes runs at every point of the row. */
  TIN_KERNEL_ROWS,
  /* One REDUCE, the sum of `contraction.a` times `contraction.b`, with at least one M and one N axis. */
  TIN_KERNEL_CONTRACTION,
  /* One inner axis and one SCAN (inclusive) along it. Stores run at every point. */
  TIN_KERNEL_SCAN,
  /* One inner axis and one ARGSORT along it, which is the only value stored. */
  TIN_KERNEL_SORT,
  /* One inner axis and one store, at an address that comes from data. Different kept points never share an address;
   * points along the inner axis may, and act in order. */
  TIN_KERNEL_SCATTER,
  /* A user's loop nest, run in order on one thread. `stores` lists statements: STORE, or END, which runs the
   * statement src[0], then src[1] if there is one, for each value of axis `slot` (once, if `slot` is -1). */
  TIN_KERNEL_LOOPS,
} tin_kernel_kind;

/* One value. Operands are numbers of earlier expressions, or -1.
 *
 *   CONST                 `value`
 *   AXIS, SCALAR          axis or launch scalar number `slot`
 *   LOAD                  element src[0] of buffer `slot`; zero, with no access, where the predicate src[1] is false
 *   STORE                 sets element src[0] of buffer `slot` to src[1] where the predicate src[2] is true; with a
 *                         `combine`, to combine(old, src[1])
 *   REDUCE, SCAN          `combine` (ADD, MUL, MAX, MIN; AND, OR on bool) of src[0] over all the inner axes
 *   ARGSORT               the position of the element of src[0] that sorts here; descending if `value.i`
 *
 * An address is in range wherever its predicate holds. That is an AND of comparisons, as a rule `LT` of INDEX values.
 * Floats narrower than float32 meet only CONST, LOAD, STORE, CAST, BITCAST and WHERE, and are cast only to and from
 * float32 and float64. INDEX values have only ADD, MUL, FLOORDIV, MOD, MAX, MIN, WHERE, CAST and comparisons. */
typedef struct tin_expr {
  tin_op op, combine;
  tin_dtype dtype;
  int src[3];
  int slot;
  uint32_t axes; /* bit i is set if the value varies along axis i */
  tin_scalar value;
  int64_t lo, hi; /* inclusive bounds of an INDEX value */
} tin_expr;

typedef struct tin_axis {
  int64_t size; /* the trip count, or its upper bound if `extent` is set; an inner axis may be empty */
  int extent;   /* the expression, in scalars alone, for a trip count known only at launch; else -1 */
} tin_axis;

/* Buffers do not overlap, and are aligned to their element size at least. A buffer that is read and written is read
 * only where that point writes (LOOPS aside), and a point does all its loads before its first store. */
typedef struct tin_kernel_buffer {
  tin_dtype dtype;
  int64_t size; /* in elements */
  bool read, written;
  bool is_symbolic; /* `size` is an upper bound, and only the elements in use at a launch have memory */
  bool is_picked;   /* see `n_siblings` */
} tin_kernel_buffer;

/* The sum over the inner (K) axes of a * b, both widened to the dtype of `sum` first. The masks split the kept axes:
 * only `a` varies along `m`, only `b` along `n`. `n` holds the innermost axis of the first store if either does.
 * A REDUCE kernel that is one matrix times a vector has this too, with no `m`; in any other kernel it is all 0. */
typedef struct tin_contraction {
  int a, b, sum;
  uint32_t batch, m, n;
} tin_contraction;

typedef struct tin_kernel {
  tin_kernel_kind kind;
  const char *name;   /* a C identifier that tells what it does; not unique */
  uint64_t digest[2]; /* equal for kernels that do the same */
  int n_axes, n_kept; /* kept axes come first; within each group, the last has the smallest strides */
  tin_axis axes[TIN_MAX_AXES];
  int n_buffers;
  const tin_kernel_buffer *buffers;
  int n_scalars;
  int n_exprs;
  const tin_expr *exprs;
  int n_stores;
  const int *stores;
  tin_contraction contraction;
  int64_t flops, bytes; /* estimates of the work, at the upper bounds of the axes */
  bool allows_tf32;     /* the contraction may round float32 operands to TF32, even without the option ALLOW_TF32 */
  /* Only the CPU's own back end is given these. Bit 0 marks a contraction's `a` as constant, and bit 1 its `b`. The
   * last buffer then holds one of those packed: the kernel reads it there, or with `only_packs` puts it there.
   * Both are planned for `packing_cpu`, so that they agree on its layout. */
  int constant_operands;
  const struct tn_cpu *packing_cpu;
  bool only_packs;
  /* Only a back end whose target has `sibling_flops` is given siblings: products that share a factor. Axis 0 is then a
   * batch of equally wide strips of them, in which sibling i starts at `first_strips[i]`. Every access varies along it,
   * and one of a buffer that `is_picked` goes to buffer `slot` + i, of which none is larger than the first. */
  int n_siblings, first_strips[TIN_MAX_SIBLINGS];
} tin_kernel;

/** An INDEX expression as offset + sum(stride[i] * axis i) + a remainder. */
typedef struct tin_affine {
  int64_t offset;
  int64_t stride[TIN_MAX_AXES];
  bool exact;         /* there is no remainder */
  uint32_t irregular; /* the axes along which the remainder varies */
} tin_affine;

/** Splits the INDEX expression number `expr` into its linear part and the rest.
 *  If there is no such expression, sets the error and gives one that is irregular along every axis. */
TIN_API tin_affine tin_kernel_affine(const tin_kernel *kernel, int expr);
/** The value of an INDEX expression that depends on the launch scalars alone, such as an extent.
 *  For any other, sets the error and gives 0. */
TIN_API int64_t tin_kernel_evaluate(const tin_kernel *kernel, int expr, const tin_scalar *scalars);

#endif
