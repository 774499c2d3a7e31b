/* Triangular systems, and Cholesky's factorization. */
#include "ops/linalg/linalg.h"

tin_tensor *tn_substitute_stack(tin_tensor *a, tin_tensor *b, bool upper, bool unit_diagonal) {
  int64_t n = tin_size(a, TN_ROWS);
  tin_tensor *row = tn_positions(n, 2), *step = NULL;
  for (int64_t i = 0; i < n && b; i++) {
    step = tn_next_step(step, b);
    tin_tensor *k = upper ? tin_sub(tin_int(n - 1), step) : step, *column = tn_line_at(a, TN_COLUMNS, k);
    tin_tensor *solved = tn_line_at(b, TN_ROWS, k);
    if (!unit_diagonal) solved = tin_contiguous(tin_div(solved, tn_line_at(column, TN_ROWS, k)));
    tin_tensor *is_open = upper ? tin_lt(row, k) : tin_gt(row, k);
    b = tin_contiguous(tin_where(is_open, tin_sub(b, tin_mul(column, solved)), tin_where(tin_eq(row, k), solved, b)));
  }
  return b;
}

static void substitution_body(tn_named_operands *call) {
  tin_tensor *a = tn_to_stack(call->inputs[0]), *b = tn_to_stack(call->inputs[1]);
  call->outputs[0] =
      tn_from_stack(tn_substitute_stack(a, b, call->attributes[0].i, call->attributes[1].i), call->inputs[1]);
}

static void substitution_gradient(const tn_named_operands *call, tin_tensor *const *seeds, const bool *wanted,
                                  tin_tensor **gradients) {
  bool upper = call->attributes[0].i, unit = call->attributes[1].i;
  tin_tensor *of_b = tn_solve_triangular(tn_transposed(call->inputs[0]), seeds[0], !upper, unit);
  tin_tensor *of_a = tin_neg(tn_matmul(of_b, tn_transposed(call->outputs[0])));
  if (wanted[0]) gradients[0] = upper ? tin_triu(of_a, unit) : tin_tril(of_a, -unit);
  if (wanted[1]) gradients[1] = of_b;
}

tin_tensor *tn_solve_triangular(tin_tensor *a, tin_tensor *b, bool upper, bool unit_diagonal) {
  static const tn_named_op op = {"solve_triangular", substitution_body, substitution_gradient};
  tin_tensor *x;
  tn_named_call(&op, (tin_scalar[]){{upper}, {unit_diagonal}}, 2, TIN_TENSORS(a, b), &x, 1);
  return x;
}

tin_tensor *tin_solve_triangular(tin_tensor *a, tin_tensor *b, bool upper, bool unit_diagonal, bool check) {
  tin_scope scope = tin_scope_begin();
  tin_tensor *triangle = a, *sides = b;
  if (!tn_align_system("solve_triangular", &triangle, &sides)) return tin_scope_return(scope, NULL);
  tin_tensor *x = tn_solve_triangular(triangle, sides, upper, unit_diagonal);
  if (check && !unit_diagonal)
    x = tin_require(x, tin_ne(tn_diagonal(a), tin_int(0)), tn_positions(tin_size(a, -1), 0),
                    "solve_triangular: a matrix is singular, with a zero on its diagonal in this row");
  return tn_return_solution(scope, x, a, b);
}

/* Each step takes the outer product of a column from what lies to its right. */
static tin_tensor *eliminate_symmetric(tin_tensor *a, int64_t n_steps) {
  tin_tensor *column = tn_positions(tin_size(a, TN_COLUMNS), 1), *step = NULL;
  for (int64_t i = 0; i < TN_MIN(n_steps, tin_size(a, TN_ROWS) - 1); i++) {
    step = tn_next_step(step, a);
    tin_tensor *line = tn_line_at(a, TN_COLUMNS, step);
    tin_tensor *factors = tin_contiguous(tin_div(line, tn_line_at(line, TN_ROWS, step)));
    tin_tensor *reduced = tin_sub(a, tin_mul(factors, tin_transpose(line, TN_ROWS, TN_COLUMNS)));
    a = tin_contiguous(tin_where(tin_gt(column, step), reduced, a));
  }
  return a;
}

/* The columns are scaled at the end. The second output is the pivots: the squares of the diagonal, if all is well. */
static void cholesky_body(tn_named_operands *call) {
  int64_t n = tin_size(call->inputs[0], -1), half = tn_first_half(n);
  tin_tensor *row = tn_positions(n, 2), *column = tn_positions(n, 1);
  tin_tensor *a = eliminate_symmetric(tn_to_stack(call->inputs[0]), half);
  if (half < n) {
    tin_tensor *rest = tin_narrow(tin_narrow(a, TN_ROWS, half, n - half), TN_COLUMNS, half, n - half);
    rest = tn_pad_axis(eliminate_symmetric(rest, n - half), TN_ROWS, half, 0);
    a = tin_cat(TIN_TENSORS(tin_narrow(a, TN_COLUMNS, 0, half), rest), TN_COLUMNS);
  }
  tin_tensor *pivots = tin_unsqueeze(tin_transpose(tin_diagonal(a, 0, TN_ROWS, TN_COLUMNS), 1, 2), TN_ROWS);
  a = tin_where(tin_ge(row, column), tin_div(a, tin_contiguous(tin_sqrt(pivots))), tin_int(0));
  call->outputs[0] = tn_from_stack(tin_contiguous(a), call->inputs[0]);
  call->outputs[1] = tin_squeeze(tn_from_stack(pivots, call->inputs[0]), -2);
}

/* From dA = dL L' + L dL': the lower triangle of inv(L) dA inv(L'), with half its diagonal, is inv(L) dL. */
static void cholesky_gradient(const tn_named_operands *call, tin_tensor *const *seeds, const bool *wanted,
                              tin_tensor **gradients) {
  (void)wanted;
  tin_tensor *upper = tn_transposed(call->outputs[0]);
  tin_tensor *middle = tn_times(tn_from_lower_triangle(tn_matmul(upper, tin_tril(seeds[0], 0))), 0.5);
  gradients[0] =
      tn_solve_triangular(upper, tn_transposed(tn_solve_triangular(upper, middle, true, false)), true, false);
}

tin_tensor *tin_cholesky(tin_tensor *x, bool upper, bool check) {
  static const tn_named_op op = {"cholesky", cholesky_body, cholesky_gradient};
  tin_scope scope = tin_scope_begin();
  tin_tensor *a = tn_square_matrices("cholesky", x), *outputs[2];
  tn_named_call(&op, NULL, 0, TIN_TENSORS(upper ? tn_transposed(a) : a), outputs, 2);
  tin_tensor *factor = upper ? tn_transposed(outputs[0]) : outputs[0];
  if (check)
    factor = tin_require(factor, tin_gt(outputs[1], tin_int(0)), outputs[1],
                         "cholesky: a matrix is not positive definite, and has this pivot");
  return tn_return_float(scope, factor, tn_factor_dtype(x));
}
