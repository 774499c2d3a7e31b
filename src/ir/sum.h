/* INDEX expressions taken apart as polynomials, which is how src/ir computes with them.
 *
 * An atom is any node but a constant, a sum or a product. A monomial is a chain of MULs over atoms in a fixed order. */
#ifndef TN_SUM_H
#define TN_SUM_H

#include "ir/internal.h"

enum { TN_MAX_TERMS = 64, TN_MAX_FACTORS = 32 };

typedef struct tn_term {
  int64_t coefficient; /* never 0 */
  tn_node *monomial;
} tn_term;

/* Once `failed` is set the failure is recorded, and the sum builds to NULL. */
typedef struct tn_sum {
  bool failed;
  int count;
  int64_t constant;
  tn_term terms[TN_MAX_TERMS]; /* in the order of their monomials */
} tn_sum;

/* A total order that depends on structure and not on addresses. Axes come in the order of their numbers. */
bool tn_node_precedes(const tn_node *a, const tn_node *b);

/* Starts `sum` as a constant. */
void tn_sum_start(tn_sum *sum, int64_t constant);
/* Starts `sum` as the terms of `node`. */
void tn_sum_read(tn_sum *sum, tn_node *node);
/* Adds `scale` times `node`. */
void tn_sum_add(tn_sum *sum, tn_node *node, int64_t scale);
/* The node for exactly these terms. */
tn_node *tn_sum_node(const tn_sum *sum);
/* The canonical node, in which a quotient and its remainder have become what was divided. Changes `sum`. */
tn_node *tn_sum_finish(tn_sum *sum);
tn_range tn_sum_range(const tn_sum *sum);

/* Lists the atoms of `monomial` in order, and returns their count. */
int tn_factors(tn_node *monomial, tn_node **factors);
/* `monomial` over `divisor`, as a monomial or the constant 1. Gives false if it does not divide. */
bool tn_monomial_divide(tn_node *monomial, tn_node *divisor, tn_node **quotient);
/* What multiplies `atom` in `sum`: 3 * n + 1 for i in 3 * i * n + i + j. */
tn_node *tn_sum_cofactor(const tn_sum *sum, tn_node *atom);

/* Writes `sum` as factor * large + small, where 0 <= small < factor, for the largest factor above 1 that it can find
 * among the divisors of `multiple` (any, for 0). Returns the factor, or 1 if there is none. */
int64_t tn_sum_split(const tn_sum *sum, int64_t multiple, tn_sum *large, tn_sum *small);

/* Whether `x` is negative for certain, given that each axis is below its extent. Sets `*failed` on failure. */
bool tn_is_negative(tn_node *x, bool *failed);

/* Rules that look inside atoms call each other. They run only between these two, which cap the depth. */
bool tn_descend(void);
void tn_ascend(void);

#endif
