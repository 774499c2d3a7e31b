/* Runs a contraction's epilogue on sums that wait in the thread's scratch. */
#include "codegen/vector/pack.h"

/* Whether the epilogue takes two rows at a time, so that the core overlaps their slow ops. An odd row is then stored
 * twice, which a store that combines cannot bear. */
static bool pairs_rows(const tin_kernel *kernel, const bool *reached) {
  bool is_slow = false;
  for (int i = 0; i < kernel->n_exprs; i++) {
    if (kernel->exprs[i].op == TIN_OP_STORE && kernel->exprs[i].combine) return false;
    is_slow |= reached[i] && tn_is_slow_op(&kernel->exprs[i]);
  }
  return is_slow;
}

static void set_sum(tn_writer *w, tn_simd *at, const tn_sums *sums, tn_formula *value) {
  int sum = tn_find_op(at->first.kernel, TIN_OP_REDUCE);
  tin_dtype dtype = at->first.kernel->exprs[sum].dtype;
  tn_simd_set(at, sum,
              tn_constant(w, "sum", tn_simd_type(at, dtype), tn_simd_convert(w, at, dtype, sums->dtype, value)));
}

void tn_store_by_rows(tn_writer *w, const tn_simd *task, const tn_sums *sums) {
  const tin_kernel *kernel = task->first.kernel;
  const bool *reached = tn_reach_epilogue(w, kernel);
  int n_rows = 1 + (sums->rows->nest.size > 1 && pairs_rows(kernel, reached));
  int lanes = tn_price(w->cpu, kernel, reached, tn_kept_axes(kernel), tn_last_axis(&sums->columns->nest)).lanes;
  tn_nest nest;
  tn_simd at[2] = {tn_along_side(w, task, sums->columns, reached, lanes, &nest)};
  NOTE("epilogue");
  OPEN_FOR(row, I64, sums->row_range.start, sums->row_range.end, n_rows);
  tn_simd_locate(w, at, &sums->rows->nest, row);
  tn_formula *column = tn_open_positions(w, at, &nest, sums->column_range, 0);
  for (int i = 0; i < n_rows; i++) {
    if (i > 0) {
      at[i] = tn_simd_copy(w, at);
      row = tn_constant(w, "row", I64, F("min($ + 1, $ - 1)", row, sums->row_range.end));
      tn_simd_locate(w, &at[i], &sums->rows->nest, row);
    }
    set_sum(w, &at[i], sums,
            F("load<$>($ + ($ - $) * $ + $ - $)", tn_simd_type(at, sums->dtype), sums->array, row,
              sums->row_range.start, sums->stride, column, sums->column_range.start));
  }
  /* The values of two rows are computed in turn, and all of them before any write. */
  for (int e = 0; n_rows > 1 && e < kernel->n_exprs; e++)
    if (reached[e] && (tin_dtype_is_float(kernel->exprs[e].dtype) || kernel->exprs[e].op == TIN_OP_STORE))
      for (int i = 0; i < n_rows; i++) tn_simd_hoist(w, &at[i], TN_ROOT(e), 0);
  for (int i = n_rows - 1; i >= 0; i--) tn_simd_store(w, &at[i], tn_stores_of(kernel));
}

void tn_store_transposed(tn_writer *w, const tn_simd *task, const tn_sums *sums) {
  const tin_kernel *kernel = task->first.kernel;
  const bool *reached = tn_reach_epilogue(w, kernel);
  int lanes = tn_price(w->cpu, kernel, reached, tn_kept_axes(kernel), tn_last_axis(&sums->rows->nest)).lanes;
  tn_interval rows = sums->row_range, columns = sums->column_range;
  tn_nest nest;
  tn_simd at = tn_along_side(w, task, sums->rows, reached, lanes, &nest);
  OPEN_FOR(n, I64, columns.start, columns.end, lanes);
  tn_formula *row = tn_open_positions(w, &at, &nest, rows, 0);
  tn_formula *corner = F("$ + ($ - $) * $ + $ - $", sums->array, row, rows.start, sums->stride, n, columns.start);
  tn_formula *square = tn_simd_load_transposed(w, tn_simd_type(&at, sums->dtype), corner, sums->stride);
  OPEN_FOR(column, I64, n, F("min($ + $, $)", n, lanes, columns.end), 1);
  tn_simd_locate(w, &at, &sums->columns->nest, column);
  set_sum(w, &at, sums, F("$[$ - $]", square, column, n));
  tn_simd_store(w, &at, tn_stores_of(kernel));
}

double tn_price_stores(tn_writer *w, const tin_kernel *kernel, const tn_nest *nest) {
  const bool *reached = tn_reach_epilogue(w, kernel);
  const tin_kernel *merged = tn_merge_axes(w, kernel, reached, nest);
  return tn_price(w->cpu, merged, reached, tn_kept_axes(kernel), tn_last_axis(nest)).cost;
}
