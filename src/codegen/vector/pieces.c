/* A map that joins tensors along its innermost loop, as `cat`, `roll` and the padding from edges do, would load every
 * part for every vector. Instead the loop is cut where its choices change, and each piece loads only its own part. */
#include <inttypes.h>

#include "codegen/vector/writer.h"

enum {
  MAX_PIECES = 64,
  MAX_LENGTH = 8192, /* of a loop that one task takes whole */
  MAX_TEXT = 256,    /* the values that all pieces may print together */
};

/* The first place along `axis` past which `test` has its other answer, or 0 if it is no such comparison. */
static int64_t find_cut(const tin_kernel *kernel, const tin_expr *test, int axis) {
  if (test->op != TIN_OP_LT) return 0;
  bool is_above = kernel->exprs[test->src[0]].op == TIN_OP_CONST;
  const tin_expr *place = &kernel->exprs[test->src[is_above]], *bound = &kernel->exprs[test->src[!is_above]];
  if (place->op != TIN_OP_AXIS || place->slot != axis || bound->op != TIN_OP_CONST) return 0;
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

/* The printer's kernel as it is in the piece from `start`. Its expressions keep their numbers. */
static const tin_kernel *within_piece(tn_printer *printer, int axis, int64_t start) {
  const tin_kernel *kernel = printer->kernel;
  tin_kernel *piece = tn_printer_alloc(printer, 1, sizeof *piece);
  tin_expr *exprs = tn_printer_alloc(printer, kernel->n_exprs, sizeof *exprs);
  int *stands_for = tn_printer_alloc(printer, kernel->n_exprs, sizeof(int));
  if (!stands_for) return kernel;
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

/* The values that the stores need at each place along `axis`, and the loads among them. */
typedef struct tally {
  int values, loads;
} tally;

static tally count_work(tn_printer *printer, const tin_kernel *kernel, int axis) {
  const tin_kernel *whole = printer->kernel;
  printer->kernel = kernel;
  const bool *reached = tn_reach(printer, kernel->stores, kernel->n_stores, true);
  printer->kernel = whole;
  tally work = {0};
  for (int i = 0; reached && i < kernel->n_exprs; i++) {
    const tin_expr *expr = &kernel->exprs[i];
    if (!reached[i] || !(expr->axes >> axis & 1) || expr->dtype == TIN_INDEX) continue;
    work.values += tn_is_slow_op(expr) ? 8 : 1;
    work.loads += expr->op == TIN_OP_LOAD;
  }
  return work;
}

bool tn_is_better_in_pieces(tn_writer *writer, tn_vector_choice vectors) {
  tn_printer *printer = writer->printer;
  const tin_kernel *kernel = printer->kernel;
  const tin_axis *axis = &kernel->axes[vectors.axis];
  int64_t rows = tn_count_points(kernel, ~(1u << vectors.axis));
  if (axis->extent >= 0 || axis->size > MAX_LENGTH || rows < writer->cpu->threads) return false;
  int64_t loads = 0, values = 0, pieces = 0;
  for (int64_t start = 0, end; start < axis->size; start = end) {
    end = end_of_piece(kernel, vectors.axis, start);
    if (end - start == axis->size || ++pieces > MAX_PIECES) return false;
    tally work = count_work(printer, within_piece(printer, vectors.axis, start), vectors.axis);
    values += work.values;
    loads += work.loads * tn_ceil_div(end - start, vectors.lanes);
  }
  int64_t joined_loads = count_work(printer, kernel, vectors.axis).loads * tn_ceil_div(axis->size, vectors.lanes);
  return values <= MAX_TEXT && 3 * loads <= 2 * joined_loads;
}

static void store_vectors(const tn_point *row, int64_t start, int64_t end) {
  tn_printer *printer = row->printer;
  if (start == end) return;
  tn_point point = tn_point_copy(row);
  tn_line(printer, "for (i32 place = %" PRId64 "; place < %" PRId64 "; place += %d) {", start, end, row->lanes);
  tn_point_move_lanes(&point, "place", end - start < row->lanes ? tn_format(printer, "%" PRId64, end - start) : NULL);
  tn_point_store(&point, printer->kernel->stores, printer->kernel->n_stores);
  tn_line(printer, "}");
}

void tn_store_in_pieces(const tn_point *row) {
  tn_printer *printer = row->printer;
  const tin_kernel *kernel = printer->kernel;
  for (int64_t start = 0, end; start < kernel->axes[row->axis].size; start = end) {
    end = end_of_piece(kernel, row->axis, start);
    printer->kernel = within_piece(printer, row->axis, start);
    tn_point point = tn_point_copy(row);
    for (int i = 0; i < kernel->n_stores; i++) tn_point_hoist(&point, kernel->stores[i], 1u << row->axis);
    int64_t last = end - (end - start) % row->lanes;
    store_vectors(&point, start, last);
    store_vectors(&point, last, end);
    printer->kernel = kernel;
  }
}
