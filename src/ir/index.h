/* Symbolic integers: sizes, offsets and addresses.
 *
 * These constructors give INDEX nodes in a canonical form, so that equal expressions are, as a rule, the same node. A
 * sum is a chain of ADDs over terms in a fixed order, each an atom or MUL(atom, CONST), with any constant last. Bounds
 * remove what they can: (a * 8 + b) / 8 is a and (a * 8 + b) % 8 is b for b in 0..7, and x / 8 * 8 + x % 8 is x.
 * A symbolic divisor is taken to be nonzero, since a tensor with a size of 0 has no addresses to get wrong. */
#ifndef TN_INDEX_H
#define TN_INDEX_H

#include "ir/node.h"

tn_node *tn_index(tin_dim value);                 /* a constant, or the node behind a symbolic dim */
tn_node *tn_axis(int64_t number, tin_dim extent); /* the constant 0 for an extent of 1 */
/* A VARIABLE with no value. Equal names and bounds give the same node. */
tn_node *tn_variable(const char *name, int64_t lo, int64_t hi);
/* `variable` with this value. Fails if the value is outside its bounds. */
tn_node *tn_variable_bind(tn_node *variable, int64_t value);
/* The upper bound that kernels are made for where a size of `value` has none. */
int64_t tn_size_class(int64_t value);
const char *tn_variable_name(const tn_node *variable);
tn_node *tn_add(tn_node *a, tn_node *b);
tn_node *tn_sub(tn_node *a, tn_node *b);
tn_node *tn_mul(tn_node *a, tn_node *b);
tn_node *tn_floordiv(tn_node *a, tn_node *b);
tn_node *tn_mod(tn_node *a, tn_node *b);
tn_node *tn_max(tn_node *a, tn_node *b);
tn_node *tn_min(tn_node *a, tn_node *b);
static inline tn_node *tn_add_int(tn_node *a, tin_dim b) { return tn_add(a, tn_index(b)); }
static inline tn_node *tn_mul_int(tn_node *a, tin_dim b) { return tn_mul(a, tn_index(b)); }

/* Conditions, as bool nodes; a CONST where bounds decide. An axis is known to be below its own symbolic extent. */
tn_node *tn_less(tn_node *a, tn_node *b);
/* A chain of ANDs in a fixed order, with no repeats and no constant inside. */
tn_node *tn_both(tn_node *a, tn_node *b);
/* 0 <= x < size */
tn_node *tn_within(tn_node *x, tin_dim size);
static inline bool tn_is_const(const tn_node *node, int64_t bits) {
  return node && node->op == TIN_OP_CONST && node->args[0] == bits;
}

/* A symbolic dim is a handle from the lowest part of the int64 range, valid while its node lives. */
#define TN_DIM_INVALID INT64_MIN /* what dim arithmetic gives when it fails, and for an invalid operand */
static inline bool tn_dim_is_symbolic(tin_dim dim) { return dim < INT64_MIN / 2; }
tin_dim tn_dim(tn_node *index);
/* The live node behind a symbolic dim, borrowed; NULL, with no failure recorded, for any other number. */
tn_node *tn_dim_node(tin_dim dim);
tin_dim tn_dim_add(tin_dim a, tin_dim b);
tin_dim tn_dim_sub(tin_dim a, tin_dim b);
tin_dim tn_dim_mul(tin_dim a, tin_dim b);
tin_dim tn_dim_floordiv(tin_dim a, tin_dim b);
tin_dim tn_dim_product(const tin_dim *dims, int count);
int64_t tn_dim_lo(tin_dim dim);
int64_t tn_dim_hi(tin_dim dim);

/* The value of an expression in SCALARs, which index `scalars`, and in bound VARIABLEs. Fails for an unbound one. */
tin_status tn_index_evaluate(const tn_node *index, const tin_scalar *scalars, int64_t *value);

/* The elements of `node` at the values of its variables; at their upper bounds if one has none. */
int64_t tn_elements_in_use(const tn_node *node);
/* The bytes that each of its devices holds of `node` in `dtype`. */
tn_node *tn_size_in_bytes(const tn_node *node, tin_dtype dtype);

/* Lists expressions that are all at least 0 wherever the sizes and views that `roots` reach are in range. */
bool tn_find_requirements(tn_node *const *roots, int n_roots, tn_nodes *requirements);

/* "(32, 10)", for messages: tn_fail(kind, "... %s", tn_shape_text(shape, rank).text). */
typedef struct tn_label {
  char text[200];
} tn_label;
tn_label tn_shape_text(const tin_dim *shape, int rank);

/* What multiplies `atom` in the sum `x`: 3 * n + 1 for i in 3 * i * n + i + j. */
tn_node *tn_cofactor(tn_node *x, tn_node *atom);
/* The greatest common divisor of the coefficients of the sum `x`. */
int64_t tn_common_factor(tn_node *x);
int64_t tn_gcd(int64_t a, int64_t b);

#endif
