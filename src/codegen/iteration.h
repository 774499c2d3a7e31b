/* Computes a kernel's expressions inside the loops that a schedule has opened.
 *
 * An iteration is one point of a kernel: the counter of each axis, and the values that are in scope there. Asking for a
 * value declares a constant for it, and first for each operand that has none. To compute a value in its own way (a
 * REDUCE, a vector load), a schedule sets it in `values`. An INDEX is an i32 where its bounds allow. */
#ifndef TN_ITERATION_H
#define TN_ITERATION_H

#include "codegen/nest.h"

typedef struct tn_iteration {
  const tin_kernel *kernel;
  tn_formula *counters[TIN_MAX_AXES];
  tn_formula **values; /* for each expression, or NULL */
} tn_iteration;

/* One with no counters and no values. */
tn_iteration tn_iteration_new(tn_writer *w, const tin_kernel *kernel);
/* A copy for an inner block or another lane, whose new values do not reach `outer`. */
tn_iteration tn_iteration_copy(tn_writer *w, const tn_iteration *outer);
/* Moves to another point along `axis`, and forgets the values that vary along it. */
void tn_move(tn_iteration *at, int axis, tn_formula *counter);
/* Takes those of the `values` of another iteration, which is elsewhere along `axes`, that vary along none of them. */
void tn_borrow(const tin_kernel *kernel, tn_formula **to, tn_formula *const *values, uint32_t axes);

/* NULL for an `expr` of -1. Any REDUCE, SCAN or ARGSORT on the way must have a value. */
tn_formula *tn_value_at(tn_writer *w, tn_iteration *at, int expr);
/* The pointer to the buffer of a LOAD or STORE, and the one of `choices` that goes with it, if its buffer is picked. */
tn_formula *tn_buffer_at(tn_writer *w, const tn_iteration *at, const tin_expr *access);
tn_formula *tn_pick(tn_writer *w, const tn_iteration *at, const tin_expr *access, tn_formula *const *choices);
/* The pointer to the element of a LOAD or STORE. */
tn_formula *tn_address_at(tn_writer *w, tn_iteration *at, const tin_expr *access);
/* Computes what `expr` needs that varies along none of `axes` and waits for no REDUCE, SCAN or ARGSORT. Call it before
 * opening loops over `axes`, which must not be empty, to keep that work out of them. */
void tn_hoist(tn_writer *w, tn_iteration *at, int expr, uint32_t axes);
/* Computes the operands of all the STOREs, and then writes. */
void tn_store_at(tn_writer *w, tn_iteration *at, tn_roots stores);
/* Writes the whole body of a LOOPS kernel. */
void tn_write_loops(tn_writer *w, const tin_kernel *kernel);

/* The trip count of `axis`, and the product of those of a nest. */
tn_formula *tn_extent(tn_writer *w, tn_iteration *at, int axis);
tn_formula *tn_nest_extent(tn_writer *w, tn_iteration *at, const tn_nest *nest, tn_type type);
/* Moves to `position` in `nest`, with counters of `type`. */
void tn_move_to_position(tn_writer *w, tn_iteration *at, const tn_nest *nest, tn_formula *position, tn_type type);

/* scalar.c. These only make formulas, whose operands should be variables, since some are used twice. */

/* The dtype that holds an expression: an INDEX is an int32 or an int64. */
tin_dtype tn_held_dtype(const tin_expr *expr);
/* The narrower of i32 and i64 that counts to `bound`, with room to step past it. */
static inline tn_type tn_counter_type(int64_t bound) { return bound <= INT32_MAX / 2 ? I32 : I64; }
tn_formula *tn_literal(tn_writer *w, tin_dtype dtype, tin_scalar value);
/* The value that leaves the other operand of ADD, MUL, MAX, MIN, AND or OR as it is. */
tn_formula *tn_identity_literal(tn_writer *w, tin_op combine, tin_dtype dtype);
tn_formula *tn_convert(tn_writer *w, tin_dtype to, tin_dtype from, tn_formula *x);
tn_formula *tn_reinterpret(tn_writer *w, tin_dtype to, tin_dtype from, tn_formula *x);
/* An elementwise op on one or two operands of `dtype`, but not CAST or BITCAST. `b` is NULL if there is one. */
tn_formula *tn_operate(tn_writer *w, tin_op op, tin_dtype dtype, tn_formula *a, tn_formula *b);
/* combine(old, value) for any dtype that a buffer can hold, narrow floats too. */
tn_formula *tn_combine_stored(tn_writer *w, tin_op combine, tin_dtype dtype, tn_formula *old, tn_formula *value);
/* An elementwise expression whose operands have values. */
tn_formula *tn_elementwise_at(tn_writer *w, const tn_iteration *at, const tin_expr *expr);
/* A u32, or a u64 for a dtype of that width, that sorts as the operand of the kernel's ARGSORT should. */
tn_formula *tn_sort_key(tn_writer *w, tn_iteration *at);

/* How generated code spells an op: as a sign, or by a function of <math.h>, and by which helper on vectors. */
typedef struct tn_spelling {
  const char *sign, *function, *vector;
  bool is_float32_only; /* the helper */
} tn_spelling;
extern const tn_spelling tn_spellings[TIN_OP_COUNT];

#endif
