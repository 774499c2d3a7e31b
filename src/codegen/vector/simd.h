/* Computes a kernel's expressions for one vector of neighbouring points, whose lanes lie along one axis.
 *
 * What does not vary along that axis stays a scalar, and so does a regular address, which is that of the first lane.
 * With no such axis everything is a scalar, so a schedule that goes through these functions works either way.
 *
 * In a vector a bool is a mask, and anything else narrower than 32 bits sits in an i32 lane. */
#ifndef TN_VECTOR_SIMD_H
#define TN_VECTOR_SIMD_H

#include "codegen/iteration.h"

typedef struct tn_simd {
  tn_iteration first;   /* lane */
  tn_formula **vectors; /* for each expression, or NULL */
  int axis, lanes;      /* -1 and 1 for no vectors */
  tn_formula *mask;     /* the lanes that are real points, or NULL for all */
  tn_formula *is_tail;  /* false while the loop along the lanes needs no mask, or NULL */
  bool walks_in_order;  /* the loops around it go through memory more or less from start to end */
} tn_simd;

enum {
  TN_CACHE_LINE = 64,
  TN_MIN_PREFETCHED_BYTES = 1 << 16, /* a smaller buffer is taken to be in cache */
};

/* A copy for an inner block, whose new values do not reach `outer`. */
tn_simd tn_simd_copy(tn_writer *w, const tn_simd *outer);
/* Likewise, in a kernel derived from its own whose expressions have the same numbers. */
tn_simd tn_simd_within(tn_writer *w, const tn_simd *outer, const tin_kernel *derived);
/* Likewise, with `lanes` along another axis. */
tn_simd tn_simd_along(tn_writer *w, const tn_simd *outer, int axis, int lanes);
/* Moves to `counter` along `axis`. Along the lanes' own axis, masks off those past its end. */
void tn_simd_move(tn_writer *w, tn_simd *at, int axis, tn_formula *counter);
/* Masks off all but the first `count` lanes, or none if that is NULL. */
void tn_simd_mask(tn_writer *w, tn_simd *at, tn_formula *count);
/* Moves to `position` in the nest. If that has the lanes' own axis, the caller must mask them anew. */
void tn_simd_locate(tn_writer *w, tn_simd *at, const tn_nest *nest, tn_formula *position);
bool tn_simd_varies(const tn_simd *at, int expr);
/* Sets a value that the schedule computed itself: a vector if it varies along the lanes, else a scalar. */
void tn_simd_set(tn_simd *at, int expr, tn_formula *value);

/* The value of `expr` in every lane. */
tn_formula *tn_simd_value(tn_writer *w, tn_simd *at, int expr);
/* Computes what `roots` need that varies along none of `axes`. Call it before opening loops over them. */
void tn_simd_hoist(tn_writer *w, tn_simd *at, tn_roots roots, uint32_t axes);
/* Computes the operands of all the STOREs, and then writes. */
void tn_simd_store(tn_writer *w, tn_simd *at, tn_roots stores);
/* Writes the lanes of `value` to consecutive elements from the pointer `to`. */
void tn_simd_write(tn_writer *w, const tn_simd *at, tin_dtype dtype, tn_formula *to, tn_formula *value);

/* simd_ops.c: single operations on all lanes. Operands should be variables, since some are used twice. */

tn_type tn_simd_type(const tn_simd *at, tin_dtype dtype);
tn_formula *tn_simd_splat(tn_writer *w, const tn_simd *at, tin_dtype dtype, tn_formula *scalar);
tn_formula *tn_simd_select(tn_writer *w, const tn_simd *at, tin_dtype dtype, tn_formula *mask, tn_formula *yes,
                           tn_formula *no);
tn_formula *tn_simd_convert(tn_writer *w, const tn_simd *at, tin_dtype to, tin_dtype from, tn_formula *x);
tn_formula *tn_simd_operate(tn_writer *w, const tn_simd *at, tin_op op, tin_dtype dtype, tn_formula *a, tn_formula *b);
/* An elementwise expression, given the vectors of its operands. */
tn_formula *tn_simd_elementwise(tn_writer *w, const tn_simd *at, const tin_expr *expr, tn_formula **operands);
/* The scalar that `combine` makes of all the lanes of `x`, or the first lane for TIN_OP_NONE. */
tn_formula *tn_simd_reduce(tn_writer *w, const tn_simd *at, tin_op combine, tin_dtype dtype, tn_formula *x);
/* The transpose of the square whose rows are the vectors at `pointer`, `stride` elements apart, as an array. */
tn_formula *tn_simd_load_transposed(tn_writer *w, tn_type type, tn_formula *pointer, int64_t stride);
/* Whether `op` on vectors of `dtype` falls back on a loop over the lanes. */
bool tn_simd_is_looped(tin_op op, tin_dtype dtype);

#endif
