/* Spells a call's sizes, operands and expressions for the templates of attention. */
#include "codegen/gpu/attention.h"

extern const char tn_embedded_attention_common[];

bool tn_attention_in_chunks(const tn_gpu *gpu, const tn_attention_site *site, int role) {
  const tin_operand *operand = &site->operands[role];
  const tin_operand_scalars *scalars = &site->at_launch[role];
  int chunk = 16 / tin_dtype_size(operand->dtype);
  bool in_chunks = gpu->aligned && operand->strides[TN_COLUMN] == 1 && operand->shape[TN_COLUMN] % chunk == 0 &&
                   operand->offset % chunk == 0 && scalars->strides[TN_COLUMN] < 0 && scalars->shape[TN_COLUMN] < 0;
  for (int axis = TN_BATCH; axis < TN_COLUMN; axis++) in_chunks &= operand->strides[axis] % chunk == 0;
  return in_chunks;
}

static tn_formula *step_of(tn_writer *w, tn_formula *at, int64_t step, int scalar) {
  return scalar < 0 ? tn_number(w, step) : F("$.scalars[$] * $", at, scalar, step);
}

static tn_formula *stride_of(tn_writer *w, tn_formula *at, const tn_attention_site *site, int role, int axis) {
  return step_of(w, at, site->operands[role].strides[axis], site->at_launch[role].strides[axis]);
}

tn_formula *tn_attention_offset(tn_writer *w, tn_formula *at, const tn_attention_site *site, int role) {
  return step_of(w, at, site->operands[role].offset, site->at_launch[role].offset);
}

tn_formula *tn_attention_size(tn_writer *w, tn_formula *at, const tn_attention_site *site, int role, int axis) {
  int scalar = site->at_launch[role].shape[axis];
  return scalar < 0 ? tn_number(w, site->operands[role].shape[axis]) : F("(i32)$.scalars[$]", at, scalar);
}

tn_formula *tn_attention_operand(tn_writer *w, const tn_gpu_attention_call *a, tn_formula *at, int role,
                                 tn_formula *buffer) {
  tn_type element = tn_type_of(a->site.operands[role].dtype);
  tn_formula *strides[TN_COLUMN + 1], *offset = tn_attention_offset(w, at, &a->site, role);
  for (int axis = TN_BATCH; axis <= TN_COLUMN; axis++) strides[axis] = stride_of(w, at, &a->site, role, axis);
  tn_formula *all = tn_series(w, strides, TN_COUNT(strides));
  if (!a->instruction) return tn_let(w, NAMED_TYPE("Strided"), F("{$, $, $}", buffer, offset, all));
  return tn_let(w,
                NAMED_TYPE("Operand<%s, %d>", tn_type_text(w, element), tn_attention_in_chunks(w->gpu, &a->site, role)),
                F("{($ *)$ + $, $}", element, buffer, offset, all));
}

static void define_conversion(tn_writer *w, const char *name, tin_dtype to, tin_dtype from) {
  tn_formula *x = tn_new_variable(w, "x", tn_type_of(from));
  tn_open_function(w, tn_format(w, "HELPER %s", tn_type_text(w, tn_type_of(to))), name, SERIES(x));
  ADD(TN_RETURN, .value = tn_convert(w, to, from, x));
  tn_close_function(w);
}

void tn_define_attention_sizes(tn_writer *w, const tn_gpu_attention_call *a) {
  const tn_attention_site *site = &a->site;
  const tn_attention *form = site->form;
  const struct {
    const char *name;
    int64_t value;
  } sizes[] = {{"HEADS", site->heads},
               {"KEY_HEADS", site->key_heads},
               {"MOST_QUERIES", site->queries},
               {"MOST_KEYS", site->keys},
               {"RAGGED_QUERIES", site->queries % 128 || site->at_launch[TN_Q].shape[TN_ROW] >= 0},
               {"RAGGED_KEYS", site->keys % a->key_tile || site->at_launch[TN_V].shape[TN_ROW] >= 0},
               {"KEY_WIDTH", site->key_width},
               {"VALUE_WIDTH", site->value_width},
               {"FIRST_DIAGONAL", site->first_diagonal},
               {"LAST_DIAGONAL", site->last_diagonal},
               {"MASKED_IS_NAN", form->masked_is_nan},
               {"PARTS", TN_MAX(form->parts, 1)},
               {"SUMS_HEADS", form->sums_heads},
               {"N_TERMS", form->n_terms},
               {"N_SCALARS", site->n_scalars},
               {"HAS_SEEN", form->has_seen},
               {"PLAIN", tn_is_leaf(form, form->score, TN_LEAF_PRODUCT)}};
  for (int i = 0; i < TN_COUNT(sizes); i++) DEFINE(sizes[i].name, "$", sizes[i].value);
  static const char *const seen[] = {"SEEN_BY_BATCH", "SEEN_BY_HEAD", "SEEN_BY_QUERY", "SEEN_BY_KEY"};
  tn_formula *at = tn_word(w, "at");
  for (int axis = TN_BATCH; axis <= TN_COLUMN; axis++) DEFINE(seen[axis], "$", stride_of(w, at, site, TN_SEEN, axis));
  DEFINE("BATCH", "$", tn_attention_size(w, at, site, TN_Q, TN_BATCH));
  DEFINE("QUERIES", "$", tn_attention_size(w, at, site, TN_Q, TN_ROW));
  DEFINE("KEYS", "$", tn_attention_size(w, at, site, TN_V, TN_ROW));
  DEFINE("SCALE", "$", tn_literal(w, TIN_FLOAT32, (tin_scalar){.f = form->scale}));
  DEFINE("Element", "$", tn_type_of(site->operands[TN_Q].dtype));
  define_conversion(w, "widen", TIN_FLOAT32, site->operands[TN_Q].dtype);
  define_conversion(w, "narrow_one", site->operands[TN_Q].dtype, TIN_FLOAT32);
  tn_include(w, tn_embedded_attention_common);
}

int tn_load_of_term(const tn_gpu_attention_call *a, int term) {
  int leaf = a->expressions->leaves[TN_LEAF_TERM + term];
  const tin_expr *exprs = a->expressions->kernel.exprs;
  return leaf >= 0 && exprs[leaf].op == TIN_OP_CAST ? exprs[leaf].src[0] : leaf;
}

/* Defines an expression as a function. One that the pass lacks is 1. */
static void define_expression(tn_writer *w, const tn_gpu_attention_call *a, const char *name, int root) {
  static const char *const axes[TN_SCORE_AXES] = {"batch", "head", "key", "query"};
  const int *leaves = a->expressions->leaves;
  tn_formula *place = tn_new_variable(w, "at", NAMED_TYPE("Place")), *product = tn_new_variable(w, "product", F32);
  tn_formula *d_score = tn_new_variable(w, "d_score", F32);
  tn_open_function(w, a->instruction ? "template <bool BY_KEY> HELPER f32" : "HELPER f32", name,
                   SERIES(place, product, d_score));
  tn_iteration at = tn_iteration_new(w, &a->expressions->kernel);
  for (int axis = 0; axis < TN_SCORE_AXES; axis++) at.counters[axis] = F("$.$", place, axes[axis]);
  for (int i = 0; i < a->site.n_scalars; i++) ADD(TN_DECLARE, w->scalars[i], F("$.scalars[$]", place, i));
  if (leaves[TN_LEAF_PRODUCT] >= 0) at.values[leaves[TN_LEAF_PRODUCT]] = product;
  if (leaves[TN_LEAF_D_SCORE] >= 0) at.values[leaves[TN_LEAF_D_SCORE]] = d_score;
  for (int i = 0; i < a->site.form->n_terms; i++) {
    tn_formula *buffer = w->buffers[a->site.slots[TN_TERM + i]];
    tn_type type = buffer->type;
    type.is_restrict = false;
    if (a->staged[i])
      at.values[tn_load_of_term(a, i)] = F("$($, $)", NAME("%s::read", a->staged[i]), place,
                                           tn_attention_operand(w, a, place, TN_TERM + i, F("$.terms[$]", place, i)));
    else
      ADD(TN_DECLARE, buffer, F("($)$.terms[$]", type, place, i));
  }
  ADD(TN_RETURN, .value = root < 0 ? F("1") : tn_value_at(w, &at, root));
  tn_close_function(w);
}

void tn_define_attention_expressions(tn_writer *w, const tn_gpu_attention_call *a) {
  define_expression(w, a, "score_of", a->expressions->score);
  define_expression(w, a, "factor_of", a->expressions->factor);
  define_expression(w, a, "gradient_of", a->expressions->gradient);
}
