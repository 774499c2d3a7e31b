/* Attention of one query over listed rows. Its code is library/attend_paged.inc. A task takes a share of one sequence's
 * keys, with all their heads, so that it reads whole rows. A second phase joins the shares. */
#include "ir/paged_attention.h"

#include "codegen/call_site.h"
#include "codegen/vector/phase.h"

enum { WIDEST = 512, FEWEST_KEYS = 64 /* that are worth a task */ };

bool tn_can_generate_paged_attention(const tin_call_site *call) {
  const tin_operand *query = &call->operands[TN_PAGED_QUERY], *values = &call->operands[TN_PAGED_VALUES];
  return tn_stored_name(query->dtype) && tn_stored_name(values->dtype) &&
         TN_MAX(query->shape[2], values->shape[2]) <= WIDEST;
}

/* As the library's struct operand, with the axes (sequence or row, head, -, column). */
static tn_formula *describe_operand(tn_writer *w, const tin_call_site *call, int slot) {
  const tin_operand *operand = &call->operands[slot];
  bool has_heads = slot != TN_PAGED_ROWS;
  return F("{$, $, $, {$, $, 0, $}}", slot, has_heads ? tn_word(w, tn_stored_name(operand->dtype)) : F("0"),
           tn_operand_step(w, call, slot, -1), tn_operand_step(w, call, slot, 0),
           has_heads ? tn_operand_step(w, call, slot, 1) : F("0"), tn_operand_step(w, call, slot, operand->rank - 1));
}

/* Opens a phase with `per_sequence` tasks for each sequence, and gives the address of the call's description. */
static tn_formula *open_phase(tn_writer *w, const tin_call_site *call, int64_t n_splits, int64_t per_sequence) {
  const int64_t *query = call->operands[TN_PAGED_QUERY].shape, *values = call->operands[TN_PAGED_VALUES].shape;
  tn_begin_phase(w, NULL);
  w->scalars = NEW(tn_formula *, call->n_scalars);
  for (int i = 0; i < call->n_scalars; i++) w->scalars[i] = F("$[$].i", w->phase->scalars, i);
  tn_formula *operands[TN_N_PAGED_OPERANDS];
  for (int slot = 0; slot < TN_COUNT(operands); slot++) operands[slot] = describe_operand(w, call, slot);
  LET(description, (tn_type){.name = "paged_attention"}, "{$, $, $, $, $, $, $, $, $, $}", query[1], values[1],
      values[0], tn_operand_size(w, call, TN_PAGED_ROWS, 1), query[2], values[2], n_splits,
      tn_literal(w, TIN_FLOAT32, call->attributes[TN_PAGED_SCALE]),
      tn_literal(w, TIN_FLOAT32, call->attributes[TN_PAGED_CAP]), tn_series(w, operands, TN_COUNT(operands)));
  tn_open_tasks(w, query[0] * per_sequence, F("$ * $", tn_operand_size(w, call, TN_PAGED_QUERY, 0), per_sequence));
  return F("&$", description);
}

void tn_write_paged_attention(tn_writer *w, const tin_call_site *call) {
  const tn_phase *phase = w->phase;
  const int64_t *query = call->operands[TN_PAGED_QUERY].shape;
  tn_type type = {TIN_FLOAT32, w->cpu->vector_bytes / 4};
  int64_t key_vectors = tn_ceil_div(query[2], type.lanes);
  int64_t value_vectors = tn_ceil_div(call->operands[TN_PAGED_VALUES].shape[2], type.lanes);
  int64_t n_splits = TN_MIN(2 * w->cpu->threads, tn_ceil_div(call->operands[TN_PAGED_ROWS].shape[1], FEWEST_KEYS));
  tn_formula *shares = tn_take_shared(w, F32, query[0] * n_splits * query[1] * (2 + value_vectors) * type.lanes);

  tn_formula *description = open_phase(w, call, n_splits, n_splits);
  tn_formula *queries = tn_take_local(w, "queries", F32, query[1] * key_vectors * w->cpu->vector_bytes);
  DO("attend_to_rows<$, $, $>($, $, $, $, $)", key_vectors, value_vectors, type, description, phase->buffers, shares,
     queries, phase->task);
  description = open_phase(w, call, n_splits, 1);
  DO("join_shares<$, $>($, $, $, $)", value_vectors, type, description, phase->buffers, shares, phase->task);
}
