/* Eager arrays that say what the primitives must give. They share only the scalar ops with the library.
 *
 * Every element carries the distance by which a correct result may differ from it, through rounding, FMA or the order
 * of a sum. It is infinite where any value would do, as for the floor of something that may lie either side of 1. */
#ifndef TESTS_REFERENCE_H
#define TESTS_REFERENCE_H

#include "base/containers.h"
#include "tinsmith/dtype.h"
#include "tinsmith/op.h"

typedef struct reference_cell {
  tin_scalar value;
  double slack;
  bool is_padding;
} reference_cell;

/* A view shares the cells of its source. */
typedef struct reference {
  tn_arena *arena;
  tin_dtype dtype;
  int rank;
  int64_t shape[TIN_MAX_RANK], count;
  reference_cell **cells; /* in row-major order */
} reference;

reference *reference_zeros(tn_arena *arena, tin_dtype dtype, const int64_t *shape, int rank);
reference *reference_copy(const reference *x);
void reference_assign(reference *target, const reference *value);
bool reference_accepts(tin_dtype dtype, reference_cell cell, tin_scalar value);

/* Views. */
reference *reference_strided(const reference *x, const int64_t *shape, int rank, const int64_t *strides,
                             int64_t offset);
reference *reference_reshape(const reference *x, const int64_t *shape, int rank);
reference *reference_expand(const reference *x, const int64_t *shape, int rank);
reference *reference_permute(const reference *x, const int64_t *order);
reference *reference_slice(const reference *x, int axis, int64_t start, int64_t size, int64_t step);
reference *reference_window(const reference *x, int axis, int64_t size, int64_t step, int64_t dilation);
reference *reference_bitcast_view(const reference *x, tin_dtype dtype);

/* `b` may be NULL. Operands have one shape. */
reference *reference_elementwise(tin_op op, tin_dtype dtype, const reference *a, const reference *b);
reference *reference_where(const reference *condition, const reference *yes, const reference *no);
/* Reduced axes stay, with size 1. */
reference *reference_reduce(const reference *x, tin_op combine, uint32_t axes);
reference *reference_fold(const reference *x, int axis, int64_t length, int64_t step, int64_t dilation);
reference *reference_scan(const reference *x, int axis, tin_op combine);
reference *reference_gather(const reference *x, int axis, const reference *index);
reference *reference_scatter(const reference *x, int axis, const reference *index, const reference *values,
                             tin_op combine);
reference *reference_argsort(const reference *x, int axis, bool descending);

#endif
