/* A map that joins tensors along its innermost loop, as `cat`, `roll` and the padding from edges do, would load every
 * part for every vector. Instead the loop is cut where its choices change, and each piece loads only its own part. */
#include "codegen/vector/phase.h"

enum {
  MAX_PIECES = 64,
  MAX_LENGTH = 8192, /* of a loop that one task takes whole */
  MAX_VALUES = 256,  /* that all pieces compute together */
};

/* The first point along `axis` past which `test` has its other answer, or 0 if it is no such comparison. */
static int64_t find_cut(const tin_kernel *kernel, const tin_expr *test, int axis) {
  if (test->op != TIN_OP_LT) return 0;
  bool is_above = kernel->exprs[test->src[0]].op == TIN_OP_CONST;
  const tin_expr *counter = &kernel->exprs[test->src[is_above]], *bound = &kernel->exprs[test->src[!is_above]];
  if (counter->op != TIN_OP_AXIS || counter->slot != axis || bound->op != TIN_OP_CONST) return 0;
  int64_t cut = bound->value.i + is_above;
  return cut > 0 && cut < kernel->axes[axis].size ? cut : 0;
}

static int64_t end_of_piece(const tin_kernel *kernel, int axis, int64_t start) {
  int64_t end = kernel->axes[axis].size;
  for (int i = 0; i < kernel->n_exprs; i++) {
    int64_t cut = find_cut(kernel, &kernel->exprs[i], axis);
    if (cut > start) end = TN_MIN(end, cut);
  }
  return end;
}

static bool is_constant(const tin_expr *exprs, int number) { return number >= 0 && exprs[number].op == TIN_OP_CONST; }

static tin_expr constant(tin_dtype dtype, bool is_one) {
  return (tin_expr){.op = TIN_OP_CONST, .dtype = dtype, .src = {-1, -1, -1}, .value.i = is_one};
}

/* Simplifies an expression whose condition has become a constant. Returns the one that stands for it. */
static int fold(tin_expr *exprs, int number) {
  tin_expr *expr = &exprs[number];
  const int *src = expr->src;
  if (expr->op == TIN_OP_WHERE && is_constant(exprs, src[0])) return src[exprs[src[0]].value.i ? 1 : 2];
  for (int s = 0; expr->op == TIN_OP_AND && expr->dtype == TIN_BOOL && s < 2; s++)
    if (is_constant(exprs, src[s])) return src[exprs[src[s]].value.i ? !s : s];
  if (expr->op == TIN_OP_LOAD && is_constant(exprs, src[1])) {
    if (!exprs[src[1]].value.i) *expr = constant(expr->dtype, false);
    expr->src[1] = -1;
  }
  return number;
}

/* The kernel as it is in the piece from `start`. Its expressions keep their numbers. */
static const tin_kernel *within_piece(tn_writer *w, const tin_kernel *kernel, int axis, int64_t start) {
  tin_kernel *piece = NEW(tin_kernel, 1);
  tin_expr *exprs = NEW(tin_expr, kernel->n_exprs);
  int *stands_for = NEW(int, kernel->n_exprs);
  for (int i = 0; i < kernel->n_exprs; i++) {
    tin_expr *expr = &exprs[i];
    *expr = kernel->exprs[i];
    int64_t cut = find_cut(kernel, expr, axis);
    if (cut) *expr = constant(TIN_BOOL, (start >= cut) == is_constant(exprs, expr->src[0]));
    if (expr->src[0] >= 0) expr->axes = 0;
    for (int s = 0; s < 3 && expr->src[s] >= 0; s++) {
      expr->src[s] = stands_for[expr->src[s]];
      expr->axes |= exprs[expr->src[s]].axes;
    }
    stands_for[i] = fold(exprs, i);
  }
  *piece = *kernel;
  piece->exprs = exprs;
  return piece;
}

/* The loads that the stores need at each point along `axis`. Adds all their work there to `values`. */
static int count_loads(tn_writer *w, const tin_kernel *kernel, int axis, int64_t *values) {
  const bool *reached = tn_reach(w, kernel, tn_stores_of(kernel), NULL);
  int loads = 0;
  for (int i = 0; i < kernel->n_exprs; i++)
    loads += reached[i] && kernel->exprs[i].op == TIN_OP_LOAD && (kernel->exprs[i].axes >> axis & 1);
  if (values) *values += tn_count_work(kernel, reached, 1u << axis);
  return loads;
}

bool tn_is_better_in_pieces(tn_writer *w, const tin_kernel *kernel, tn_vector_choice vectors) {
  const tin_axis *axis = &kernel->axes[vectors.axis];
  int64_t rows = tn_count_points(kernel, ~(1u << vectors.axis));
  if (axis->extent >= 0 || axis->size > MAX_LENGTH || rows < w->cpu->threads) return false;
  int64_t loads = 0, values = 0, pieces = 0;
  for (int64_t start = 0, end; start < axis->size; start = end) {
    end = end_of_piece(kernel, vectors.axis, start);
    if (end - start == axis->size || ++pieces > MAX_PIECES) return false;
    const tin_kernel *piece = within_piece(w, kernel, vectors.axis, start);
    loads += count_loads(w, piece, vectors.axis, &values) * tn_ceil_div(end - start, vectors.lanes);
  }
  int64_t joined_loads = count_loads(w, kernel, vectors.axis, NULL) * tn_ceil_div(axis->size, vectors.lanes);
  return values <= MAX_VALUES && 3 * loads <= 2 * joined_loads;
}

static void store_vectors(tn_writer *w, const tn_simd *row, int64_t start, int64_t end) {
  if (start == end) return;
  FOR (counter, I32, start, end, row->lanes) {
    tn_simd at = tn_simd_copy(w, row);
    tn_move(&at.first, at.axis, counter);
    tn_simd_mask(w, &at, end - start < at.lanes ? tn_number(w, end - start) : NULL);
    tn_simd_store(w, &at, tn_stores_of(at.first.kernel));
  }
}

void tn_store_in_pieces(tn_writer *w, const tn_simd *row) {
  const tin_kernel *kernel = row->first.kernel;
  NOTE("map in pieces");
  for (int64_t start = 0, end; start < kernel->axes[row->axis].size; start = end) {
    end = end_of_piece(kernel, row->axis, start);
    tn_simd at = tn_simd_within(w, row, within_piece(w, kernel, row->axis, start));
    tn_simd_hoist(w, &at, tn_stores_of(kernel), 1u << row->axis);
    int64_t tail = end - (end - start) % row->lanes;
    store_vectors(w, &at, start, tail);
    store_vectors(w, &at, tail, end);
  }
}
