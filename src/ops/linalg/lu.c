/* Gaussian elimination with partial pivoting, and what follows from it: solutions, inverses and determinants. */
#include "ops/linalg/linalg.h"

/* Stacks, part of the way through. What nobody reads is never computed. */
typedef struct elimination {
  tin_tensor *lu;    /* the multipliers below the diagonal, and the upper factor */
  tin_tensor *swaps; /* a column: the row with which each was swapped in its turn */
} elimination;

/* Step `k`, on a stack that has only the rows from `first`. */
static elimination eliminate_column(elimination from, tin_tensor *k, int64_t first) {
  tin_tensor *a = from.lu, *top = tin_sub(k, tin_int(first));
  tin_tensor *row = tn_positions(tin_size(a, TN_ROWS), 2), *column = tn_positions(tin_size(a, TN_COLUMNS), 1);
  tin_tensor *line = tn_line_at(a, TN_COLUMNS, k);
  tin_tensor *sizes = tin_contiguous(tin_where(tin_ge(row, top), tin_abs(line), tin_int(-1)));
  tin_tensor *best = tin_contiguous(tin_argmax(sizes, TN_ROWS, TIN_KEEP_DIMS)), *is_best = tin_eq(row, best);
  tin_tensor *pivot_row = tin_contiguous(tn_line_at(a, TN_ROWS, best)), *pivot = tn_line_at(pivot_row, TN_COLUMNS, k);
  line = tin_where(is_best, tn_line_at(line, TN_ROWS, top), line);
  tin_tensor *factors = tin_contiguous(tin_div(line, tn_avoiding(tin_eq(pivot, tin_int(0)), pivot, 1)));

  a = tin_where(tin_eq(row, top), pivot_row, tin_where(is_best, tn_line_at(a, TN_ROWS, top), a));
  tin_tensor *reduced = tin_where(tin_gt(column, k), tin_sub(a, tin_mul(factors, pivot_row)), factors);
  tin_tensor *is_due = tin_eq(tn_positions(tin_size(from.swaps, TN_ROWS), 2), k);
  return (elimination){tin_contiguous(tin_where(tin_bitwise_and(tin_gt(row, top), tin_ge(column, k)), reduced, a)),
                       tin_contiguous(tin_where(is_due, tin_add(best, tin_int(first)), from.swaps))};
}

static elimination eliminate(tin_tensor *a, int64_t n_steps) {
  int64_t rows = tin_size(a, TN_ROWS), half = tn_first_half(n_steps);
  elimination state = {a, tin_expand(tn_positions(n_steps, 2), TIN_DIMS(tin_size(a, 0), n_steps, 1, tin_size(a, 3)))};
  tin_tensor *k = NULL, *finished = NULL;
  for (int64_t i = 0; i < TN_MIN(n_steps, rows - 1) && state.lu; i++) {
    if (i == half) {
      finished = tin_narrow(state.lu, TN_ROWS, 0, half);
      state.lu = tin_narrow(state.lu, TN_ROWS, half, rows - half);
    }
    k = tn_next_step(k, a);
    state = eliminate_column(state, k, i < half ? 0 : half);
  }
  if (half < n_steps) state.lu = tin_contiguous(tin_cat(TIN_TENSORS(finished, state.lu), TN_ROWS));
  return state;
}

tin_tensor *tin_pivots_to_order(tin_tensor *pivots, int64_t rows) {
  const char *op = "pivots_to_order";
  if (!tn_check_rank(op, pivots, 1) || !tn_check_integers(op, "pivots", pivots) ||
      !tn_check_concrete(op, pivots, tn_last_axes(pivots, 1)))
    return NULL;
  if (rows < tin_size(pivots, -1))
    return tn_fail(TIN_ERR_VALUE, "%s: shape %s has more pivots than %lld rows", op, tn_shape_of(pivots).text,
                   (long long)rows);
  tin_scope scope = tin_scope_begin();
  tin_tensor *like = tin_unsqueeze(tin_cast(tin_require_positions(pivots, rows, false, op), TIN_INT32), -1);
  tin_tensor *swaps = tn_to_stack(like), *row = tn_positions(rows, 2), *k = NULL;
  tin_tensor *order = tin_expand(row, TIN_DIMS(tin_size(swaps, 0), rows, 1, tin_size(swaps, 3)));
  for (int64_t i = 0; i < tin_size(pivots, -1) && order; i++) {
    k = tn_next_step(k, swaps);
    tin_tensor *other = tn_line_at(swaps, TN_ROWS, k);
    order = tin_contiguous(
        tn_gather(order, TN_ROWS, tin_where(tin_eq(row, k), other, tin_where(tin_eq(row, other), k, row))));
  }
  return tin_scope_return(scope, tn_fresh(tin_squeeze(tn_from_stack(order, like), -1)));
}

/* The factorization. */

static void lu_body(tn_named_operands *call) {
  tin_tensor *x = call->inputs[0];
  elimination done = eliminate(tn_to_stack(x), TN_MIN(tin_size(x, -1), tin_size(x, -2)));
  call->outputs[0] = tn_from_stack(done.lu, x);
  call->outputs[1] = tin_squeeze(tn_from_stack(done.swaps, x), -1);
}

/* P inv(L') x, from the factors of a square A = P L U. */
static tin_tensor *undo_lower_factor(tin_tensor *lu, tin_tensor *pivots, tin_tensor *x) {
  tin_tensor *place = tin_argsort(tin_pivots_to_order(pivots, tin_size(lu, -1)), -1, false);
  x = tn_solve_triangular(tn_transposed(lu), x, true, true);
  return tn_gather(x, -2, tn_expand_like(tin_unsqueeze(place, -1), x));
}

/* From P' dA = dL U + L dU: inv(L) P' dA inv(U) is inv(L) dL below its diagonal, and dU inv(U) elsewhere. */
static void lu_gradient(const tn_named_operands *call, tin_tensor *const *seeds, const bool *wanted,
                        tin_tensor **gradients) {
  (void)wanted;
  tin_tensor *lu = call->outputs[0], *of_lower = tin_tril(seeds[0], -1);
  of_lower = tin_add(of_lower, tn_matmul(tn_transposed(tin_tril(lu, -1)), of_lower));
  tin_tensor *of_upper = tn_matmul(tin_triu(seeds[0], 0), tn_transposed(tin_triu(lu, 0)));
  tin_tensor *middle = tin_add(tin_tril(of_lower, -1), tin_triu(of_upper, 0));
  gradients[0] = undo_lower_factor(lu, call->outputs[1],
                                   tn_transposed(tn_solve_triangular(lu, tn_transposed(middle), true, false)));
}

tin_status tin_lu_factor(tin_tensor *x, tin_tensor **lu, tin_tensor **pivots) {
  static const tn_named_op square = {"lu_factor", lu_body, lu_gradient}, oblong = {"lu_factor", lu_body};
  TN_TRY(TN_CLEAR_RESULTS("lu_factor", lu, pivots));
  if (!tn_check_matrices("lu_factor", x)) return tn_failure("lu_factor");
  tin_scope scope = tin_scope_begin();
  tin_tensor *wide = tin_cast(x, tn_wide_dtype(tn_factor_dtype(x))), *outputs[2];
  tn_named_call(tin_size(x, -1) == tin_size(x, -2) ? &square : &oblong, NULL, 0, &wide, 1, outputs, 2);
  *lu = tin_cast(outputs[0], tn_factor_dtype(x));
  *pivots = outputs[1];
  return TN_RETURN_ALL(scope, lu, pivots);
}

/* Solutions. */

static tin_tensor *solve(const char *singular, tin_tensor *a, tin_tensor *b);

/* The right-hand sides go through the elimination as further columns. The second output is whether each pivot stands
 * out from the rounding errors of the products that were taken from it, which no scaling of rows or columns changes. */
static void solve_body(tn_named_operands *call) {
  tin_tensor *a = call->inputs[0], *b = call->inputs[1];
  int64_t n = tin_size(a, -1);
  tin_tensor *both = eliminate(tin_contiguous(tin_cat(TIN_TENSORS(tn_to_stack(a), tn_to_stack(b)), TN_COLUMNS)), n).lu;
  tin_tensor *lu = tin_narrow(both, TN_COLUMNS, 0, n), *sides = tin_narrow(both, TN_COLUMNS, n, tin_size(b, -1));
  call->outputs[0] = tn_from_stack(tn_substitute_stack(lu, sides, true, false), b);

  tin_tensor *row = tn_positions(n, 2), *column = tn_positions(n, 1);
  tin_tensor *taken = tn_times(tin_abs(tin_mul(lu, tin_transpose(lu, TN_ROWS, TN_COLUMNS))), -4 * tn_epsilon(a));
  tin_tensor *terms = tin_where(tin_eq(row, column), tin_abs(lu), tin_where(tin_gt(row, column), taken, tin_int(0)));
  tin_tensor *margin = tin_sum(terms, TIN_INTS(TN_COLUMNS), TIN_KEEP_DIMS);
  call->outputs[1] = tn_from_stack(tin_logical_not(tin_le(margin, tin_int(0))), a);
}

static void solve_gradient(const tn_named_operands *call, tin_tensor *const *seeds, const bool *wanted,
                           tin_tensor **gradients) {
  tin_tensor *of_b = solve(NULL, tn_transposed(call->inputs[0]), seeds[0]);
  if (wanted[0]) gradients[0] = tin_neg(tn_matmul(of_b, tn_transposed(call->outputs[0])));
  if (wanted[1]) gradients[1] = of_b;
}

/* `singular` is the message of the fault, or NULL for no check. */
static tin_tensor *solve(const char *singular, tin_tensor *a, tin_tensor *b) {
  static const tn_named_op op = {"solve", solve_body, solve_gradient};
  tin_tensor *outputs[2];
  tn_named_call(&op, NULL, 0, TIN_TENSORS(a, b), outputs, 2);
  return singular ? tin_require(outputs[0], outputs[1], tn_positions(tin_size(a, -1), 1), singular) : outputs[0];
}

tin_tensor *tin_solve(tin_tensor *a, tin_tensor *b, bool check) {
  tin_scope scope = tin_scope_begin();
  tin_tensor *matrices = a, *sides = b;
  if (!tn_align_system("solve", &matrices, &sides)) return tin_scope_return(scope, NULL);
  const char *singular = check ? "solve: a matrix is singular, with no pivot in this column" : NULL;
  return tn_return_solution(scope, solve(singular, matrices, sides), a, b);
}

static tin_tensor *inverse(const char *singular, tin_tensor *a) {
  return solve(singular, a, tn_identities(a, tin_size(a, -1)));
}

tin_tensor *tin_inv(tin_tensor *x, bool check) {
  tin_scope scope = tin_scope_begin();
  const char *singular = check ? "inv: a matrix is singular, with no pivot in this column" : NULL;
  return tn_return_float(scope, inverse(singular, tn_square_matrices("inv", x)), tn_factor_dtype(x));
}

/* Determinants. */

/* The numbers whose product is the determinant. */
static tin_tensor *signed_pivots(tin_tensor *lu, tin_tensor *pivots) {
  return tin_where(tin_eq(pivots, tn_positions(tin_size(lu, -1), 0)), tn_diagonal(lu), tin_neg(tn_diagonal(lu)));
}

static tin_tensor *determinant_factors(tin_tensor *a) {
  tin_tensor *lu, *pivots;
  tin_lu_factor(a, &lu, &pivots);
  return signed_pivots(lu, pivots);
}

static tin_tensor *product_of(tin_tensor *x) { return tin_prod(x, TIN_INTS(-1), TIN_DROP_DIMS); }

static tin_tensor *times_each(tin_tensor *matrices, tin_tensor *factors) {
  return tin_mul(matrices, tin_unsqueeze(tin_unsqueeze(factors, -1), -1));
}

static void det_body(tn_named_operands *call) { call->outputs[0] = product_of(determinant_factors(call->inputs[0])); }

/* The cofactors, det(A) inv(A'). They are continuous, so a singular matrix takes those of one a rounding error away. */
static void det_gradient(const tn_named_operands *call, tin_tensor *const *seeds, const bool *wanted,
                         tin_tensor **gradients) {
  (void)wanted;
  tin_tensor *a = call->inputs[0], *identity = tn_identities(a, tin_size(a, -1)), *lu, *pivots;
  tin_lu_factor(a, &lu, &pivots);
  tin_tensor *nudge = tin_mul(identity, tn_times(tn_matrix_scale(a), tn_epsilon(a)));
  lu = tin_where(tin_eq(lu, tin_int(0)), tin_add(lu, nudge), lu);
  tin_tensor *transposed_inverse =
      undo_lower_factor(lu, pivots, tn_solve_triangular(tn_transposed(lu), identity, false, false));
  gradients[0] = times_each(transposed_inverse, tin_mul(seeds[0], product_of(signed_pivots(lu, pivots))));
}

tin_tensor *tin_det(tin_tensor *x) {
  static const tn_named_op op = {"det", det_body, det_gradient};
  tin_scope scope = tin_scope_begin();
  tin_tensor *det;
  tn_named_call(&op, NULL, 0, TIN_TENSORS(tn_square_matrices("det", x)), &det, 1);
  return tn_return_float(scope, det, tn_factor_dtype(x));
}

static void slogdet_body(tn_named_operands *call) {
  tin_tensor *factors = determinant_factors(call->inputs[0]);
  call->outputs[0] = product_of(tin_sign(factors));
  call->outputs[1] = tin_sum(tin_log(tin_abs(factors)), TIN_INTS(-1), TIN_DROP_DIMS);
}

static void slogdet_gradient(const tn_named_operands *call, tin_tensor *const *seeds, const bool *wanted,
                             tin_tensor **gradients) {
  (void)wanted;
  tin_tensor *a = call->inputs[0];
  gradients[0] = seeds[1] ? times_each(inverse(NULL, tn_transposed(a)), seeds[1]) : tin_zeros_like(a, TIN_AUTO, NULL);
}

tin_status tin_slogdet(tin_tensor *x, tin_tensor **sign, tin_tensor **log_magnitude) {
  static const tn_named_op op = {"slogdet", slogdet_body, slogdet_gradient};
  TN_TRY(TN_CLEAR_RESULTS("slogdet", sign, log_magnitude));
  tin_scope scope = tin_scope_begin();
  tin_tensor *outputs[2];
  tn_named_call(&op, NULL, 0, TIN_TENSORS(tn_square_matrices("slogdet", x)), outputs, 2);
  *sign = tin_cast(outputs[0], tn_factor_dtype(x));
  *log_magnitude = tin_cast(outputs[1], tn_factor_dtype(x));
  return TN_RETURN_ALL(scope, sign, log_magnitude);
}
