/* Products and factorizations. A matrix is the last two axes of a tensor; the axes before them are a batch. Narrow
 * floats add up in float32. A product has `dtype`, or the promoted type of its operands for TIN_AUTO. */
#ifndef TINSMITH_LINALG_H
#define TINSMITH_LINALG_H

#include "tensor.h"

/** The matrix product. Batches broadcast. A vector counts as a row on the left and as a column on the right.
 *  Below 64 bits, an integer result that does not fit is a fault (see tin_require). */
TIN_API tin_tensor *tin_matmul(tin_tensor *a, tin_tensor *b);
/** The matrix product, as `dtype`, where integers wrap. For TIN_AUTO they fault instead.
 *  @python dot(self, w, dtype=None)
 *  @python matmul(self, x, reverse=False, dtype=None) */
TIN_API tin_tensor *tin_matmul_as(tin_tensor *a, tin_tensor *b, tin_dtype dtype);
/** A product for each group of one axis, as in a mixture of experts. Group g runs from ends[g - 1], or 0, up to
 *  ends[g]; the ends do not fall. For `b` of shape (groups, inner, columns), each group of the rows of `a` meets its
 *  own matrix; for `a` of shape (groups, rows, inner), each group of the columns of `b` does. What is in no group gives
 *  0. For two matrices, the groups split the inner axis, and the result is (groups, rows, columns).
 *  @python grouped_matmul(self, x, ends, dtype=None) */
TIN_API tin_tensor *tin_grouped_matmul(tin_tensor *a, tin_tensor *b, tin_tensor *ends, tin_dtype dtype);
/** A sum of products in Einstein's notation, such as "...ij,jk->...ik". Without "->", the result has the letters that
 *  occur once, in alphabetical order. Operands are multiplied from left to right. Narrow integers give 32 bits.
 *  @python einsum(formula, *operands, dtype=None) */
TIN_API tin_tensor *tin_einsum(const char *formula, tin_tensor *const *operands, int n_operands, tin_dtype dtype);

/* With `check`, a matrix that these cannot take is a fault (see tin_require). Without, it spoils only its own result.
 */

/** The x with a @ x = b, by Gaussian elimination with partial pivoting. Batches broadcast, and a `b` of rank 1 is a
 *  column. A matrix counts as singular if a pivot is lost in its own rounding error.
 *  @python solve(self, b, check=True) */
TIN_API tin_tensor *tin_solve(tin_tensor *a, tin_tensor *b, bool check);
/** Likewise for one triangle of `a`; the other is not read, nor the diagonal if it is taken to be ones.
 *  @python solve_triangular(self, b, upper=False, unitriangular=False, check=True) */
TIN_API tin_tensor *tin_solve_triangular(tin_tensor *a, tin_tensor *b, bool upper, bool unit_diagonal, bool check);
/** The inverse of each matrix.
 *  @python inv(self, check=True)
 *  @python inverse(self, check=True) */
TIN_API tin_tensor *tin_inv(tin_tensor *x, bool check);
/** The lower triangular l with x = l @ l.T, or with `upper` its transpose. `x` is symmetric and positive definite, and
 *  only that triangle of it is read. Its gradient is symmetric.
 *  @python cholesky(self, upper=False, check=True) */
TIN_API tin_tensor *tin_cholesky(tin_tensor *x, bool upper, bool check);

/** The determinant of each matrix.
 *  @python det(self) */
TIN_API tin_tensor *tin_det(tin_tensor *x);
/** The determinant as its sign and the logarithm of its magnitude, which do not overflow.
 *  @python slogdet(self) */
TIN_API tin_status tin_slogdet(tin_tensor *x, tin_tensor **sign, tin_tensor **log_magnitude);
/** Swaps each row i in turn with row pivots[i], and factors the result as l @ u. `lu` holds u, and below the diagonal
 *  l, whose own diagonal is ones. Any matrix has these factors.
 *  @python lu_factor(self) */
TIN_API tin_status tin_lu_factor(tin_tensor *x, tin_tensor **lu, tin_tensor **pivots);
/** Which of `rows` rows lies at each position after the swaps of tin_lu_factor.
 *  @python pivots_to_order(self, rows) */
TIN_API tin_tensor *tin_pivots_to_order(tin_tensor *pivots, int64_t rows);
/** The eigenvalues of each symmetric matrix, in rising order, and its eigenvectors, as orthonormal columns. Only the
 *  lower triangle is read, or the `upper`. A matrix that is not finite is a fault.
 *  @python eigh(self, upper=False) */
TIN_API tin_status tin_eigh(tin_tensor *x, bool upper, tin_tensor **values, tin_tensor **vectors);
/** The sum of x^k / k! for each matrix. A norm beyond 2^32 is a fault.
 *  @python matrix_exp(self) */
TIN_API tin_tensor *tin_matrix_exp(tin_tensor *x);

/** Factors x = q @ r, with `q` square and orthogonal and `r` upper triangular.
 *  @python qr(self) */
TIN_API tin_status tin_qr(tin_tensor *x, tin_tensor **q, tin_tensor **r);
/** Factors x = u @ diag(s) @ vt, with `s` in falling order. The columns of `u` and the rows of `vt` are orthonormal;
 *  with `full_matrices` both are square. A matrix on which the method does not converge is a fault.
 *  @python svd(self, full_matrices=True) */
TIN_API tin_status tin_svd(tin_tensor *x, bool full_matrices, tin_tensor **u, tin_tensor **s, tin_tensor **vt);
/** Moves a matrix towards an orthogonal one. Divides it by its norm plus `eps`, then `steps` times replaces it by
 *  the sum of coefficients[i] * (x @ x.T)^i @ x.
 *  @python newton_schulz(self, steps, params, eps=1e-07) */
TIN_API tin_tensor *tin_newton_schulz(tin_tensor *x, int steps, const double *coefficients, int n_coefficients,
                                      double eps);

#endif
