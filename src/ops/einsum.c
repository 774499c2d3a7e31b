/* Einstein summation. Each axis has a label: a letter, or its place in the ellipsis. Operands are multiplied a pair at
 * a time, and a label is summed as soon as nothing later needs it, so no product of three is ever formed. */
#include "ops/ops.h"

#include <string.h>

#define N_LETTERS 52
#define N_LABELS (TIN_MAX_RANK + N_LETTERS) /* first the ellipsis, ending at TIN_MAX_RANK, then A to Z and a to z */

typedef struct labelled {
  tin_tensor *tensor;
  tn_dims labels;
} labelled;

typedef struct equation {
  const char *formula;
  labelled *terms;
  tn_dims result;
  int ellipsis_rank;
  int uses[N_LABELS]; /* by the terms that are still to be multiplied, and by the result */
  tin_dim sizes[N_LABELS];
} equation;

static bool reject(const equation *sum, const char *problem) {
  return tn_fail(TIN_ERR_VALUE, "einsum: \"%s\" %s", sum->formula, problem);
}

static int place_of(const tn_dims *labels, tin_dim label) {
  for (int i = 0; i < labels->count; i++)
    if (labels->at[i] == label) return i;
  return -1;
}

/* Reads labels up to a comma, an arrow or the end. Sets `*ellipsis` to where "..." stood, or to -1. */
static bool read_letters(const equation *sum, const char **cursor, tn_dims *letters, int *ellipsis) {
  *ellipsis = -1;
  const char *at = *cursor;
  for (; *at && *at != ',' && strncmp(at, "->", 2) != 0; at++) {
    if (*at >= 'A' && *at <= 'Z') {
      tn_dims_push(letters, TIN_MAX_RANK + (*at - 'A'));
    } else if (*at >= 'a' && *at <= 'z') {
      tn_dims_push(letters, TIN_MAX_RANK + N_LETTERS / 2 + (*at - 'a'));
    } else if (strncmp(at, "...", 3) == 0 && *ellipsis < 0) {
      *ellipsis = letters->count;
      at += 2;
    } else if (*at != ' ') {
      return reject(sum, "may hold only letters, commas, one \"->\" and one \"...\" in each term");
    }
  }
  *cursor = at;
  return true;
}

static tn_dims with_ellipsis(const tn_dims *letters, int ellipsis, int ellipsis_rank) {
  if (ellipsis < 0) return *letters;
  tn_dims labels = {0};
  tn_dims_extend(&labels, letters->at, ellipsis);
  tn_dims_range(&labels, TIN_MAX_RANK - ellipsis_rank, TIN_MAX_RANK);
  tn_dims_extend(&labels, letters->at + ellipsis, letters->count - ellipsis);
  return labels;
}

static bool read_term(equation *sum, const char **cursor, labelled *operand) {
  tn_dims letters = {0};
  int ellipsis;
  if (!read_letters(sum, cursor, &letters, &ellipsis)) return false;
  int unnamed = tin_rank(operand->tensor) - letters.count;
  if (unnamed < 0 || (unnamed > 0 && ellipsis < 0))
    return tn_fail(TIN_ERR_INDEX, "einsum: \"%s\" names %d axes for shape %s", sum->formula, letters.count,
                   tn_shape_of(operand->tensor).text);
  operand->labels = with_ellipsis(&letters, ellipsis, unnamed);
  sum->ellipsis_rank = TN_MAX(sum->ellipsis_rank, unnamed);

  for (int axis = 0; axis < operand->labels.count; axis++) {
    tin_dim label = operand->labels.at[axis], size = tin_size(operand->tensor, axis);
    if (sum->uses[label]++ == 0 || sum->sizes[label] == 1) sum->sizes[label] = size;
    bool broadcasts = size == 1 && place_of(&operand->labels, label) == axis;
    if (size != sum->sizes[label] && !broadcasts)
      return tn_fail(TIN_ERR_VALUE, "einsum: in \"%s\", axis %d of shape %s differs from another with its label",
                     sum->formula, axis, tn_shape_of(operand->tensor).text);
  }
  return true;
}

static bool read_result(equation *sum, const char *cursor) {
  tn_dims letters = {0};
  int ellipsis = 0;
  if (*cursor == '\0') {
    for (int label = TIN_MAX_RANK; label < N_LABELS; label++)
      if (sum->uses[label] == 1) tn_dims_push(&letters, label);
  } else {
    cursor += strlen("->");
    if (!read_letters(sum, &cursor, &letters, &ellipsis)) return false;
    if (*cursor != '\0') return reject(sum, "has more than one result");
  }
  sum->result = with_ellipsis(&letters, ellipsis, sum->ellipsis_rank);
  for (int i = 0; i < sum->result.count; i++)
    if (sum->uses[sum->result.at[i]]++ == 0 || place_of(&sum->result, sum->result.at[i]) != i)
      return tn_fail(TIN_ERR_INDEX, "einsum: the result of \"%s\" repeats a letter or has a new one", sum->formula);
  return true;
}

static bool read_equation(equation *sum, tin_tensor *const *operands, int n_operands) {
  const char *cursor = sum->formula;
  for (int i = 0; i < n_operands; i++) {
    if (i > 0 && *cursor++ != ',') return reject(sum, "has fewer terms than there are operands");
    sum->terms[i].tensor = operands[i];
    if (!read_term(sum, &cursor, &sum->terms[i])) return false;
  }
  if (*cursor == ',') return reject(sum, "has more terms than there are operands");
  return read_result(sum, cursor);
}

/* Takes the diagonal of the axes that share a label. */
static labelled without_repeats(labelled operand) {
  for (int axis = 0; axis < operand.labels.count; axis++) {
    tin_dim label = operand.labels.at[axis];
    int first = place_of(&operand.labels, label);
    if (first == axis) continue;
    labelled diagonal = {tin_diagonal(operand.tensor, 0, first, axis)};
    for (int i = 0; i < operand.labels.count; i++)
      if (i != first && i != axis) tn_dims_push(&diagonal.labels, operand.labels.at[i]);
    tn_dims_push(&diagonal.labels, label);
    operand = diagonal;
    axis = 0;
  }
  return operand;
}

/* A view with one axis for each of `labels`, of size 1 where the operand has none. */
static tin_tensor *aligned(const labelled *operand, const tn_dims *labels) {
  if (!operand->tensor) return NULL;
  tn_dims order = {0}, shape = {0};
  for (int i = 0; i < labels->count; i++) {
    int axis = place_of(&operand->labels, labels->at[i]);
    if (axis >= 0) tn_dims_push(&order, axis);
    tn_dims_push(&shape, axis >= 0 ? tin_size(operand->tensor, axis) : 1);
  }
  return tin_reshape(tin_permute(operand->tensor, TN_DIMS(order)), TN_DIMS(shape));
}

/* Sets `kept` to the labels of `a` or `b` that are needed later, and gives those followed by the ones to sum. */
static tn_dims sort_labels(const equation *sum, const labelled *a, const labelled *b, tn_dims *kept) {
  tn_dims summed = {0};
  for (int i = 0; i < sum->result.count + N_LABELS; i++) {
    tin_dim label = i < sum->result.count ? sum->result.at[i] : i - sum->result.count;
    bool present = place_of(&a->labels, label) >= 0 || place_of(&b->labels, label) >= 0;
    if (present && place_of(kept, label) < 0) tn_dims_push(sum->uses[label] > 0 ? kept : &summed, label);
  }
  tn_dims all = *kept;
  tn_dims_extend(&all, TN_DIMS(summed));
  return all;
}

static labelled take_term(equation *sum, int number) {
  const labelled *operand = &sum->terms[number];
  for (int axis = 0; axis < operand->labels.count; axis++) sum->uses[operand->labels.at[axis]]--;
  return without_repeats(*operand);
}

static tin_tensor *evaluate(equation *sum, int n_terms, tin_dtype dtype) {
  labelled total = take_term(sum, 0);
  for (int i = TN_MIN(1, n_terms - 1); i < n_terms; i++) {
    labelled next = i > 0 ? take_term(sum, i) : (labelled){0}, product = {0};
    tn_dims labels = sort_labels(sum, &total, &next, &product.labels);
    tin_tensor *left = aligned(&total, &labels);
    uint32_t mask = tn_last_axes(left, labels.count - product.labels.count);
    product.tensor = i > 0 ? tn_contract(left, aligned(&next, &labels), mask, dtype)
                           : tn_reduce(tin_cast(left, dtype), TIN_OP_ADD, mask, TIN_DROP_DIMS);
    total = product;
  }
  return total.tensor;
}

tin_tensor *tin_einsum(const char *formula, tin_tensor *const *operands, int n_operands, tin_dtype dtype) {
  if (!tn_check_tensors("einsum", operands, n_operands)) return NULL;
  if (!formula || n_operands < 1) return tn_fail(TIN_ERR_VALUE, "einsum: needs a formula and at least one operand");
  equation sum = {.formula = formula, .terms = TN_NEW(labelled, n_operands)};
  tin_scope scope = tin_scope_begin();
  tin_tensor *result = NULL;
  tin_tensor **factors = tn_tensor_array(n_operands);
  for (int i = 0; factors && i < n_operands; i++)
    factors[i] = dtype == TIN_AUTO && n_operands > 1 ? tn_autocast(operands[i]) : operands[i];
  if (sum.terms && factors && tn_check_tensors("einsum", factors, n_operands) &&
      read_equation(&sum, factors, n_operands)) {
    tin_dtype promoted = TIN_BOOL;
    double bound = 1;
    for (int i = 0; i < n_operands; i++) {
      promoted = tin_dtype_promote(promoted, tin_dtype_of(factors[i]));
      bound *= tn_magnitude(tin_dtype_of(operands[i])) * (double)tin_dim_hi(tin_numel(operands[i]));
    }
    tin_dtype working = dtype;
    if (dtype == TIN_AUTO) working = tn_exact_dtype(dtype = tn_total_dtype(promoted), bound);
    result = tn_exact_total("einsum", evaluate(&sum, n_operands, working), dtype);
  }
  tn_free(sum.terms);
  return tin_scope_return(scope, result);
}
