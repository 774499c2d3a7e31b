/* The reference arrays, written for plainness alone. */
#include "reference.h"

#include "ir/evaluate.h"

#include <stdlib.h>

static const reference_cell unknown = {.slack = INFINITY};

static void *allocate(tn_arena *arena, int64_t count, size_t size) {
  void *memory = tn_arena_alloc(arena, (size_t)count, size);
  if (!memory) abort();
  return memory;
}

static reference *without_cells(tn_arena *arena, tin_dtype dtype, const int64_t *shape, int rank) {
  reference *x = allocate(arena, 1, sizeof(reference));
  *x = (reference){.arena = arena, .dtype = dtype, .rank = rank, .count = 1};
  for (int i = 0; i < rank; i++) x->count *= x->shape[i] = shape[i];
  x->cells = allocate(arena, x->count, sizeof(reference_cell *));
  return x;
}

/* What every cell is the start of. The cells that are one element of memory seen as several dtypes form a ring. */
typedef struct linked_cell {
  reference_cell cell;
  tin_dtype dtype;
  struct linked_cell *next;
} linked_cell;

reference *reference_zeros(tn_arena *arena, tin_dtype dtype, const int64_t *shape, int rank) {
  reference *x = without_cells(arena, dtype, shape, rank);
  linked_cell *cells = allocate(arena, x->count, sizeof(linked_cell));
  for (int64_t i = 0; i < x->count; i++) {
    cells[i] = (linked_cell){.dtype = dtype, .next = &cells[i]};
    x->cells[i] = &cells[i].cell;
  }
  return x;
}

static reference *zeros_like(const reference *x, tin_dtype dtype) {
  return reference_zeros(x->arena, dtype, x->shape, x->rank);
}

reference *reference_copy(const reference *x) {
  reference *copy = zeros_like(x, x->dtype);
  for (int64_t i = 0; i < x->count; i++) *copy->cells[i] = *x->cells[i];
  return copy;
}

bool reference_accepts(tin_dtype dtype, reference_cell cell, tin_scalar value) {
  if (isinf(cell.slack)) return true;
  if (!tn_is_float(dtype)) return value.i == cell.value.i;
  if (isnan(cell.value.f)) return isnan(value.f);
  return value.f == cell.value.f || fabs(value.f - cell.value.f) <= cell.slack;
}

/* Views. */

static int64_t stride_of(const reference *x, int axis) {
  int64_t stride = 1;
  for (int i = axis + 1; i < x->rank; i++) stride *= x->shape[i];
  return stride;
}

typedef struct layout {
  int64_t shape[TIN_MAX_RANK], strides[TIN_MAX_RANK];
} layout;

static layout layout_of(const reference *x) {
  layout dense = {0};
  for (int i = 0; i < x->rank; i++) {
    dense.shape[i] = x->shape[i];
    dense.strides[i] = stride_of(x, i);
  }
  return dense;
}

reference *reference_strided(const reference *x, const int64_t *shape, int rank, const int64_t *strides,
                             int64_t offset) {
  reference *view = without_cells(x->arena, x->dtype, shape, rank);
  int64_t position[TIN_MAX_RANK] = {0};
  for (int64_t i = 0; i < view->count; i++) {
    view->cells[i] = x->cells[offset];
    for (int axis = rank - 1; axis >= 0; axis--) {
      offset += strides[axis];
      if (++position[axis] < shape[axis]) break;
      offset -= strides[axis] * shape[axis];
      position[axis] = 0;
    }
  }
  return view;
}

reference *reference_reshape(const reference *x, const int64_t *shape, int rank) {
  reference *view = without_cells(x->arena, x->dtype, shape, rank);
  if (view->count != x->count) abort();
  view->cells = x->cells;
  return view;
}

reference *reference_expand(const reference *x, const int64_t *shape, int rank) {
  int64_t strides[TIN_MAX_RANK] = {0};
  for (int i = 0; i < x->rank; i++) strides[rank - x->rank + i] = x->shape[i] == 1 ? 0 : stride_of(x, i);
  return reference_strided(x, shape, rank, strides, 0);
}

reference *reference_permute(const reference *x, const int64_t *order) {
  layout permuted = {0};
  for (int i = 0; i < x->rank; i++) {
    permuted.shape[i] = x->shape[order[i]];
    permuted.strides[i] = stride_of(x, (int)order[i]);
  }
  return reference_strided(x, permuted.shape, x->rank, permuted.strides, 0);
}

reference *reference_slice(const reference *x, int axis, int64_t start, int64_t size, int64_t step) {
  layout slice = layout_of(x);
  slice.shape[axis] = size;
  slice.strides[axis] *= step;
  return reference_strided(x, slice.shape, x->rank, slice.strides, start * stride_of(x, axis));
}

reference *reference_window(const reference *x, int axis, int64_t size, int64_t step, int64_t dilation) {
  layout windows = layout_of(x);
  windows.shape[axis] = (x->shape[axis] - (size - 1) * dilation - 1) / step + 1;
  windows.shape[x->rank] = size;
  windows.strides[x->rank] = windows.strides[axis] * dilation;
  windows.strides[axis] *= step;
  return reference_strided(x, windows.shape, x->rank + 1, windows.strides, 0);
}

/* Elementwise ops. */

static double largest_finite(tin_dtype dtype) {
  static const double largest[TIN_DTYPE_COUNT] = {
      [TIN_FP8E4M3] = 448,   [TIN_FP8E5M2] = 57344,    [TIN_FP8E4M3FNUZ] = 240, [TIN_FP8E5M2FNUZ] = 57344,
      [TIN_FLOAT16] = 65504, [TIN_BFLOAT16] = 3.38e38, [TIN_FLOAT32] = 3.4e38,  [TIN_FLOAT64] = 1.79e308};
  return largest[dtype];
}

/* At least the gap between neighbouring values of `dtype` near `value`. */
static double gap_at(tin_dtype dtype, double value) {
  static const struct {
    double relative, least;
  } gaps[TIN_DTYPE_COUNT] = {
      [TIN_FP8E4M3] = {0x1p-3, 0x1p-9},      [TIN_FP8E5M2] = {0x1p-2, 0x1p-16},   [TIN_FP8E4M3FNUZ] = {0x1p-3, 0x1p-10},
      [TIN_FP8E5M2FNUZ] = {0x1p-2, 0x1p-17}, [TIN_FLOAT16] = {0x1p-10, 0x1p-24},  [TIN_BFLOAT16] = {0x1p-7, 0x1p-133},
      [TIN_FLOAT32] = {0x1p-23, 0x1p-149},   [TIN_FLOAT64] = {0x1p-52, 0x1p-1074}};
  return fmax(fabs(value) * gaps[dtype].relative, gaps[dtype].least);
}

static reference_cell inexact(tin_dtype dtype, double value, double slack) {
  bool may_overflow = !(fabs(value) + slack < largest_finite(dtype));
  return may_overflow ? unknown : (reference_cell){{.f = value}, slack};
}

static bool is_approximated(tin_op op) {
  return (op >= TIN_OP_EXP && op <= TIN_OP_ERF) || op == TIN_OP_SIGMOID || op == TIN_OP_POW || op == TIN_OP_ATAN2;
}

/* The sign of a zero and the bits of a NaN are not promised. */
static bool shows_hidden_bits(tin_op op, double a, double b) {
  if (op == TIN_OP_BITCAST) return a == 0 || isnan(a);
  if (op == TIN_OP_DIV) return b == 0 && a != 0;
  return (op == TIN_OP_POW && a == 0 && b < 0) || (op == TIN_OP_ATAN2 && a == 0);
}

/* Whether the op may jump or turn between the ends of its operands' ranges, so that those say nothing. */
static bool is_unsteady(tin_op op, tin_dtype dtype, reference_cell a, reference_cell b) {
  bool a_may_vanish = a.slack > fabs(a.value.f) / 4, b_may_vanish = b.slack > fabs(b.value.f) / 4;
  switch (op) {
  case TIN_OP_BITCAST:
  case TIN_OP_FMOD: return true;
  case TIN_OP_CAST: return dtype == TIN_BOOL ? a_may_vanish : !tn_is_float(dtype) && a.slack >= 0.5;
  case TIN_OP_EQ:
  case TIN_OP_NE: return fabs(a.value.f - b.value.f) <= a.slack + b.slack;
  case TIN_OP_SIN:
  case TIN_OP_COS: return a.slack > 0.01;
  case TIN_OP_DIV: return b_may_vanish;
  case TIN_OP_POW:
  case TIN_OP_ATAN2: return a_may_vanish || b_may_vanish;
  default: return false;
  }
}

static reference_cell from_exact_floats(tin_op op, tin_dtype dtype, tin_scalar result, double a, double b) {
  if (!tn_is_float(dtype) || !isfinite(a) || !isfinite(b) || (isnan(result.f) && !tn_is_narrow_float(dtype)))
    return (reference_cell){result, is_approximated(op) && isfinite(result.f) ? 5 * gap_at(dtype, result.f) : 0};
  double n_gaps = tn_is_narrow_float(dtype) ? 1 : 5;
  if (is_approximated(op)) return inexact(dtype, result.f, n_gaps * gap_at(dtype, result.f));
  /* An FMA or a contraction may skip the rounding of a product. */
  if (op == TIN_OP_MUL && fma(a, b, -result.f) != 0) return inexact(dtype, result.f, gap_at(dtype, result.f));
  return (reference_cell){result};
}

static reference_cell from_inexact_floats(tin_op op, tin_dtype dtype, tin_dtype from, tin_scalar result,
                                          reference_cell a, reference_cell b) {
  if (is_unsteady(op, dtype, a, b)) return unknown;
  double spread = 0;
  for (int corner = 0; corner < 4; corner++) {
    tin_scalar x = {.f = a.value.f + (corner & 1 ? a.slack : -a.slack)};
    tin_scalar y = {.f = b.value.f + (corner & 2 ? b.slack : -b.slack)};
    tin_scalar other = tn_evaluate(op, dtype, from, x, y, y);
    if (tn_is_float(dtype) ? !isfinite(other.f) : other.i != result.i) return unknown;
    if (tn_is_float(dtype)) spread = fmax(spread, fabs(other.f - result.f));
  }
  bool rounds = op == TIN_OP_FLOOR || op == TIN_OP_TRUNC || op == TIN_OP_ROUND;
  if (!tn_is_float(dtype) || (rounds && spread == 0)) return (reference_cell){result};
  double n_gaps = is_approximated(op) && !tn_is_narrow_float(dtype) ? 6 : 1;
  return inexact(dtype, result.f, 1.25 * spread + n_gaps * gap_at(dtype, fabs(result.f) + spread));
}

static reference_cell compute(tin_op op, tin_dtype dtype, tin_dtype from, reference_cell a, reference_cell b) {
  if (isinf(a.slack) || isinf(b.slack)) return unknown;
  tin_scalar result = tn_evaluate(op, dtype, from, a.value, b.value, b.value);
  if (!tn_is_float(from)) return (reference_cell){result};
  if (shows_hidden_bits(op, a.value.f, b.value.f)) return unknown;
  /* A contraction may skip its products with padding. */
  if (op == TIN_OP_MUL && (a.is_padding || b.is_padding) && isnan(result.f)) return unknown;
  /* As in PyTorch, a sigmoid that would be subnormal may be 0, since its exp overflows. */
  if (op == TIN_OP_SIGMOID && result.f < 1e-38 && a.slack < 1) return (reference_cell){result, 1e-37};
  if (a.slack == 0 && b.slack == 0) return from_exact_floats(op, dtype, result, a.value.f, b.value.f);
  return from_inexact_floats(op, dtype, from, result, a, b);
}

reference *reference_elementwise(tin_op op, tin_dtype dtype, const reference *a, const reference *b) {
  reference *result = zeros_like(a, dtype);
  for (int64_t i = 0; i < a->count; i++)
    *result->cells[i] = compute(op, dtype, a->dtype, *a->cells[i], b ? *b->cells[i] : (reference_cell){0});
  return result;
}

static reference *cast(const reference *x, tin_dtype dtype) {
  return reference_elementwise(TIN_OP_CAST, dtype, x, NULL);
}

reference *reference_bitcast_view(const reference *x, tin_dtype dtype) {
  reference *view = reference_elementwise(TIN_OP_BITCAST, dtype, x, NULL);
  for (int64_t i = 0; i < x->count; i++) {
    linked_cell *source = (linked_cell *)x->cells[i], *added = (linked_cell *)view->cells[i];
    added->next = source->next;
    source->next = added;
  }
  return view;
}

/* Memory may hold any of the ring's dtypes, so bits that one of them hides are lost to all. */
static void write_ring(linked_cell *written, reference_cell value) {
  bool is_lost = false;
  written->cell = value;
  for (linked_cell *other = written->next; other != written; other = other->next) {
    bool is_same = other->dtype == written->dtype;
    other->cell = is_same ? value : compute(TIN_OP_BITCAST, other->dtype, written->dtype, value, (reference_cell){0});
    is_lost |= !is_same && tn_is_float(other->dtype) && shows_hidden_bits(TIN_OP_BITCAST, other->cell.value.f, 0);
  }
  for (linked_cell *other = written->next; is_lost && other != written; other = other->next) other->cell = unknown;
  if (is_lost) written->cell = unknown;
}

void reference_assign(reference *target, const reference *value) {
  const reference *before = reference_copy(value);
  for (int64_t i = 0; i < target->count; i++) write_ring((linked_cell *)target->cells[i], *before->cells[i]);
}

reference *reference_where(const reference *condition, const reference *yes, const reference *no) {
  reference *result = zeros_like(yes, yes->dtype);
  for (int64_t i = 0; i < yes->count; i++) {
    reference_cell choice = *condition->cells[i];
    *result->cells[i] = choice.slack > 0 ? unknown : choice.value.i ? *yes->cells[i] : *no->cells[i];
  }
  return result;
}

/* Reductions, whose terms may be taken in any order. */

typedef struct total {
  tin_op combine;
  tin_dtype dtype;
  tin_scalar value;
  long double precise;
  int64_t n_terms;
  double slack;
  double magnitude, least; /* bounds on what any part of the terms can come to */
  bool coarse;             /* every term is a multiple of 1/256 */
} total;

static total total_start(tin_op combine, tin_dtype dtype) {
  double start = combine == TIN_OP_MUL;
  return (total){combine, dtype, tn_identity(combine, dtype), start, .magnitude = start, .least = 1, .coarse = true};
}

static void total_add(total *sum, reference_cell term) {
  double x = term.value.f;
  sum->n_terms++;
  if (!tn_is_float(sum->dtype) || sum->combine == TIN_OP_MAX || sum->combine == TIN_OP_MIN) {
    sum->value = tn_evaluate(sum->combine, sum->dtype, sum->dtype, sum->value, term.value, term.value);
    sum->slack = fmax(sum->slack, term.slack);
  } else if (sum->combine == TIN_OP_ADD) {
    sum->precise += x;
    sum->slack += term.slack;
    sum->magnitude += isfinite(x) ? fabs(x) + term.slack : 0;
    sum->coarse &= x * 256 == floor(x * 256);
  } else {
    sum->slack = isfinite(x) ? sum->slack * (fabs(x) + term.slack) + fabs((double)sum->precise) * term.slack : INFINITY;
    sum->precise *= x;
    sum->magnitude *= fmax(fabs(x) + term.slack, 1);
    sum->least *= x == 0 ? 1 : fmin(fabs(x), 1);
  }
}

static reference_cell total_result(const total *sum) {
  if (!isfinite(sum->slack)) return unknown;
  if (!tn_is_float(sum->dtype) || sum->combine == TIN_OP_MAX || sum->combine == TIN_OP_MIN)
    return (reference_cell){sum->value, sum->slack};
  if (sum->magnitude > 1e36 || sum->least < 1e-36) return unknown;
  tin_scalar value = {.f = tn_round_to(sum->dtype, (double)sum->precise)};
  bool is_sum = sum->combine == TIN_OP_ADD;
  /* Two sums in a row may become one, and skip the rounding between them. */
  bool is_exact = sum->slack == 0 && sum->coarse && sum->magnitude < 0x1p15 && value.f == sum->precise;
  if (is_sum && (!isfinite(sum->precise) || is_exact)) return (reference_cell){value};

  tin_dtype working = sum->dtype == TIN_FLOAT64 ? TIN_FLOAT64 : TIN_FLOAT32;
  double rounding = is_sum ? fmin((double)sum->n_terms, 32) * gap_at(working, sum->magnitude)
                           : (double)sum->n_terms * gap_at(working, fabs((double)sum->precise) + sum->slack);
  double slack = sum->slack + rounding;
  return inexact(sum->dtype, value.f, slack + gap_at(sum->dtype, fabs(value.f) + slack));
}

/* Combines each cell of `terms` into the cell of `result` that the view `targets` has in the same place. */
static void accumulate(reference *result, const reference *targets, const reference *terms, tin_op combine) {
  total *totals = allocate(result->arena, result->count, sizeof(total));
  for (int64_t i = 0; i < result->count; i++) totals[i] = total_start(combine, result->dtype);
  for (int64_t i = 0; i < terms->count; i++)
    total_add(&totals[(linked_cell *)targets->cells[i] - (linked_cell *)result->cells[0]], *terms->cells[i]);
  for (int64_t i = 0; i < result->count; i++) *result->cells[i] = total_result(&totals[i]);
}

reference *reference_reduce(const reference *x, tin_op combine, uint32_t axes) {
  layout reduced = layout_of(x);
  for (int i = 0; i < x->rank; i++)
    if (axes >> i & 1) reduced.shape[i] = 1;
  reference *result = reference_zeros(x->arena, x->dtype, reduced.shape, x->rank);
  accumulate(result, reference_expand(result, x->shape, x->rank), x, combine);
  return result;
}

reference *reference_fold(const reference *x, int axis, int64_t length, int64_t step, int64_t dilation) {
  layout folded = layout_of(x);
  folded.shape[axis] = length;
  reference *result = reference_zeros(x->arena, x->dtype, folded.shape, x->rank - 1);
  accumulate(result, reference_window(result, axis, x->shape[x->rank - 1], step, dilation), x, TIN_OP_ADD);

  /* The fold of a contraction multiplies weights by the zeros around its other operand, as a padded convolution does.
   */
  bool all_finite = true;
  for (int64_t i = 0; tn_is_float(x->dtype) && i < x->count; i++)
    all_finite &= isfinite(x->cells[i]->value.f + x->cells[i]->slack);
  for (int64_t i = 0; !all_finite && i < result->count; i++) *result->cells[i] = unknown;
  return result;
}

/* Along one axis. A line is the cells that differ only in their position along it. */

static int64_t count_lines(const reference *x, int axis) {
  int64_t count = 1;
  for (int i = 0; i < x->rank; i++) count *= i == axis ? 1 : x->shape[i];
  return count;
}

static reference_cell *on_line(const reference *x, int axis, int64_t line, int64_t position) {
  int64_t stride = stride_of(x, axis);
  return x->cells[(line / stride * x->shape[axis] + position) * stride + line % stride];
}

reference *reference_scan(const reference *x, int axis, tin_op combine) {
  reference *result = zeros_like(x, x->dtype);
  for (int64_t line = 0; line < count_lines(x, axis); line++) {
    total sum = total_start(combine, x->dtype);
    for (int64_t i = 0; i < x->shape[axis]; i++) {
      total_add(&sum, *on_line(x, axis, line, i));
      *on_line(result, axis, line, i) = total_result(&sum);
    }
  }
  return result;
}

reference *reference_gather(const reference *x, int axis, const reference *index) {
  reference *result = zeros_like(index, x->dtype);
  for (int64_t line = 0; line < count_lines(index, axis); line++) {
    for (int64_t i = 0; i < index->shape[axis]; i++) {
      reference_cell place = *on_line(index, axis, line, i);
      if (place.slack > 0)
        *on_line(result, axis, line, i) = unknown;
      else if (place.value.i >= 0 && place.value.i < x->shape[axis])
        *on_line(result, axis, line, i) = *on_line(x, axis, line, place.value.i);
    }
  }
  return result;
}

reference *reference_scatter(const reference *x, int axis, const reference *index, const reference *values,
                             tin_op combine) {
  if (tn_is_narrow_float(x->dtype) && combine != TIN_OP_NONE) {
    reference *wide = reference_scatter(cast(x, TIN_FLOAT32), axis, index, cast(values, TIN_FLOAT32), combine);
    return cast(wide, x->dtype);
  }
  reference *result = reference_copy(x);
  for (int64_t line = 0; line < count_lines(index, axis); line++) {
    for (int64_t i = 0; i < index->shape[axis]; i++) {
      reference_cell place = *on_line(index, axis, line, i), value = *on_line(values, axis, line, i);
      for (int64_t j = 0; place.slack > 0 && j < x->shape[axis]; j++) *on_line(result, axis, line, j) = unknown;
      if (place.slack > 0 || place.value.i < 0 || place.value.i >= x->shape[axis]) continue;
      reference_cell *cell = on_line(result, axis, line, place.value.i);
      *cell = combine == TIN_OP_NONE ? value : compute(combine, x->dtype, x->dtype, *cell, value);
    }
  }
  return result;
}

typedef struct ranked {
  reference_cell cell;
  int64_t position;
  tin_dtype dtype;
  bool descending;
} ranked;

static bool is_below(tin_dtype dtype, tin_scalar a, tin_scalar b) {
  if (tn_is_float(dtype) && isnan(b.f)) return !isnan(a.f);
  return tn_evaluate_comparison(TIN_OP_LT, dtype, a, b);
}

static int compare_ranked(const void *left, const void *right) {
  const ranked *a = left, *b = right;
  int order = is_below(a->dtype, b->cell.value, a->cell.value) - is_below(a->dtype, a->cell.value, b->cell.value);
  if (order == 0) return a->position < b->position ? -1 : 1;
  return a->descending ? -order : order;
}

static bool order_is_certain(const ranked *row, int64_t length) {
  for (int64_t i = 0; i < length; i++) {
    if (isinf(row[i].cell.slack)) return false;
    double slack = i > 0 ? row[i].cell.slack + row[i - 1].cell.slack : 0;
    if (slack > 0 && !(fabs(row[i].cell.value.f - row[i - 1].cell.value.f) > slack)) return false;
  }
  return true;
}

reference *reference_argsort(const reference *x, int axis, bool descending) {
  reference *result = zeros_like(x, TIN_INT32);
  int64_t length = x->shape[axis];
  ranked *row = allocate(x->arena, length, sizeof(ranked));
  for (int64_t line = 0; line < count_lines(x, axis); line++) {
    for (int64_t i = 0; i < length; i++) row[i] = (ranked){*on_line(x, axis, line, i), i, x->dtype, descending};
    qsort(row, (size_t)length, sizeof(ranked), compare_ranked);
    bool certain = order_is_certain(row, length);
    for (int64_t i = 0; i < length; i++)
      *on_line(result, axis, line, i) = certain ? (reference_cell){{.i = row[i].position}} : unknown;
  }
  return result;
}
