/* What the factorizations share. They read no values while they are built, so they are lazy like any op.
 *
 * Elimination is one step of whole-matrix ops for each column. Every step has the same shapes, and its number is a
 * tensor, so a few kernels serve them all. */
#ifndef TN_LINALG_H
#define TN_LINALG_H

#include "ops/ops.h"

static inline tin_tensor *tn_transposed(tin_tensor *x) { return tin_transpose(x, -1, -2); }
static inline tin_tensor *tn_diagonal(tin_tensor *x) { return tin_diagonal(x, 0, -2, -1); }
static inline tin_tensor *tn_sum_along(tin_tensor *x, int axis) { return tin_sum(x, TIN_INTS(axis), TIN_KEEP_DIMS); }
/* The dtype of the factors of `x`. */
static inline tin_dtype tn_factor_dtype(const tin_tensor *x) {
  return tn_strong_dtype(tn_float_dtype(tin_dtype_of(x)));
}
static inline double tn_epsilon(const tin_tensor *x) { return tin_dtype_of(x) == TIN_FLOAT64 ? 0x1p-52 : 0x1p-23; }

/* Real matrices of plain sizes. */
bool tn_check_matrices(const char *op, tin_tensor *x);
/* `x` in the dtype to compute in, if it holds such matrices and they are square. */
tin_tensor *tn_square_matrices(const char *op, tin_tensor *x);
/* An identity matrix of `size` for each matrix of `x`. */
tin_tensor *tn_identities(tin_tensor *x, int64_t size);
/* A power of two near the largest magnitude in each matrix. Dividing by it is exact, and keeps squares in range. */
tin_tensor *tn_matrix_scale(tin_tensor *x);
/* The symmetric matrices with the lower triangles of `x`. */
tin_tensor *tn_from_lower_triangle(tin_tensor *x);
static inline tin_tensor *tn_symmetric_part(tin_tensor *x) { return tn_times(tin_add(x, tn_transposed(x)), 0.5); }

/* A *stack* is a batch of matrices as (outer, rows, columns, inner). A large batch lies along `inner`, so that each
 * lane of a vector, or thread of a GPU, has a matrix of its own. A small one lies along `outer`. */
enum { TN_ROWS = 1, TN_COLUMNS = 2 };
tin_tensor *tn_to_stack(tin_tensor *x);
/* The matrices of `stack`, with the batch of `like`. */
tin_tensor *tn_from_stack(tin_tensor *stack, const tin_tensor *like);
/* The row or column of each matrix at `position`, which has rank 0 or is a stack of 1 x 1 matrices. */
tin_tensor *tn_line_at(tin_tensor *stack, int axis, tin_tensor *position);
/* The number of the step after `step`, which is NULL before the first. */
tin_tensor *tn_next_step(tin_tensor *step, const tin_tensor *stack);
/* After how many of `n` steps to set the finished part aside, so that the other steps move less memory. */
static inline int64_t tn_first_half(int64_t n) { return n < 12 ? n : n / 2; }

/* Solves with one triangle of each matrix of a stack. */
tin_tensor *tn_substitute_stack(tin_tensor *a, tin_tensor *b, bool upper, bool unit_diagonal);
/* tin_solve_triangular with no checks, for equal batches. */
tin_tensor *tn_solve_triangular(tin_tensor *a, tin_tensor *b, bool upper, bool unit_diagonal);
/* Gives `a` and `b` one batch and dtype, and a vector `b` one column. */
bool tn_align_system(const char *op, tin_tensor **a, tin_tensor **b);
/* Ends `scope` with the solution `x` in the rank and dtype that the arguments `a` and `b` call for. */
tin_tensor *tn_return_solution(tin_scope scope, tin_tensor *x, const tin_tensor *a, const tin_tensor *b);

/* tin_qr with no checks. */
void tn_reflect_to_triangle(tin_tensor *x, tin_tensor **q, tin_tensor **r);

/* Who meets whom, as (n, 1), in `round` of a tournament in which all pairs meet once in tn_n_rounds(n). If `n` is odd,
 * one sits out and meets itself. */
tin_tensor *tn_partners(int64_t n, tin_tensor *round);
static inline int64_t tn_n_rounds(int64_t n) { return n % 2 ? n : n - 1; }

#endif
