/* A map that joins tensors along an axis, as `cat`, `roll` and the padding from edges do, would load every
 * part for every vector. Instead that loop is cut where its choices change, and each piece loads only its own part. */
#include "codegen/vector/phase.h"

enum {
  MAX_PIECES = 64,
  MAX_VALUES = 256, /* that all pieces compute together */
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

/* The vector loads for one line of points along `axis`, once it is cut into pieces; INT64_MAX if it should not be. */
static int64_t loads_in_pieces(tn_writer *w, const tin_kernel *kernel, int axis, int lanes) {
  int64_t loads = 0, values = 0, pieces = 0;
  for (int64_t start = 0, end; start < kernel->axes[axis].size; start = end) {
    end = end_of_piece(kernel, axis, start);
    if (end - start == kernel->axes[axis].size || ++pieces > MAX_PIECES) return INT64_MAX;
    loads += count_loads(w, within_piece(w, kernel, axis, start), axis, &values) * tn_ceil_div(end - start, lanes);
  }
  return values <= MAX_VALUES ? loads : INT64_MAX;
}

int tn_choose_cut_axis(tn_writer *w, const tin_kernel *kernel, const tn_nest *nest, tn_vector_choice vectors) {
  int best = -1;
  double most = 1.5; /* times fewer loads */
  for (int axis = 0; vectors.axis >= 0 && vectors.axis == tn_last_axis(nest) && axis < kernel->n_axes; axis++) {
    if (kernel->axes[axis].extent >= 0) continue;
    int lanes = axis == vectors.axis ? vectors.lanes : 1;
    int64_t loads = loads_in_pieces(w, kernel, axis, lanes);
    if (loads == INT64_MAX) continue;
    double gain = (double)(count_loads(w, kernel, axis, NULL) * tn_ceil_div(kernel->axes[axis].size, lanes)) /
                  (double)TN_MAX(loads, 1);
    if (gain >= most) best = axis, most = gain;
  }
  return best;
}

static void store_vector(tn_writer *w, const tn_simd *row, tn_formula *counter, tn_formula *count) {
  tn_simd at = tn_simd_copy(w, row);
  tn_move(&at.first, at.axis, counter);
  tn_simd_mask(w, &at, count);
  tn_simd_store(w, &at, tn_stores_of(at.first.kernel));
}

/* Runs the loops from `loop` on, that one over `piece`. */
static void store_piece(tn_writer *w, tn_simd *at, const tn_nest *nest, const tn_loop *loop, const tn_box *box,
                        tn_interval piece) {
  tn_roots stores = tn_stores_of(at->first.kernel);
  if (loop->axis != at->axis) {
    tn_simd_move(w, at, loop->axis, tn_open_for(w, "counter", piece.start->type, piece.start, piece.end, F("1")));
    while (++loop < nest->loops + nest->count) tn_open_loop(w, at, loop, box);
    tn_simd_store(w, at, stores);
    return;
  }
  tn_simd_hoist(w, at, stores, 1u << at->axis);
  LET(tail, piece.start->type, "$ - ($ - $) % $", piece.end, piece.end, piece.start, at->lanes);
  FOR (counter, tail->type, piece.start, tail, at->lanes) store_vector(w, at, counter, NULL);
  IF ("$ < $", tail, piece.end) store_vector(w, at, tail, F("$ - $", piece.end, tail));
}

void tn_store_in_pieces(tn_writer *w, tn_simd *task, const tn_nest *nest, int axis) {
  const tin_kernel *kernel = task->first.kernel;
  NOTE("map in pieces");
  tn_box box = tn_find_block(w, task, nest, w->phase->task);
  const tn_loop *loop = nest->loops;
  for (; loop->axis != axis; loop++) tn_open_loop(w, task, loop, &box);
  for (int64_t start = 0, stop; start < kernel->axes[axis].size; start = stop) {
    stop = end_of_piece(kernel, axis, start);
    tn_simd at = tn_simd_within(w, task, within_piece(w, kernel, axis, start));
    LET(first, tn_counter_type(stop), "$ < $ ? $ : min($, $)", box.along[axis].start, start, start,
        box.along[axis].start, stop);
    LET(end, first->type, "min($, $)", box.along[axis].end, stop);
    IF ("$ < $", first, end) store_piece(w, &at, nest, loop, &box, (tn_interval){first, end});
  }
}
