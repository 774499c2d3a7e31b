/* Attention of one query over listed rows: fits attention_paged_tensor.cu or attention_paged.cu to a call. */
#include "ir/paged_attention.h"

#include "codegen/call_site.h"
#include "codegen/gpu/contraction.h"

extern const char tn_embedded_attention_paged[], tn_embedded_attention_paged_tensor[];

enum { THREADS = 256, CHUNK = 8, WIDEST = 256, MOST_HEADS = 4, MOST_SPLITS = 32, MMA_COLUMNS = 8, LARGEST_CLUSTER = 8 };

bool tn_gpu_claims_paged_attention(const tn_gpu *gpu, const tin_call_site *call) {
  const tin_operand *query = &call->operands[TN_PAGED_QUERY], *values = &call->operands[TN_PAGED_VALUES];
  return gpu->max_threads >= THREADS && query->dtype != TIN_FLOAT64 && values->dtype != TIN_FLOAT64 &&
         TN_MAX(query->shape[2], values->shape[2]) <= WIDEST &&
         TN_MAX(values->shape[0], call->operands[TN_PAGED_ROWS].shape[1]) < 1 << 30;
}

static bool is_in_chunks(const tn_writer *w, const tin_call_site *call, int slot) {
  const tin_operand *x = &call->operands[slot];
  return w->gpu->aligned && x->strides[2] == 1 && x->shape[2] % CHUNK == 0 && x->offset % CHUNK == 0 &&
         x->strides[0] % CHUNK == 0 && x->strides[1] % CHUNK == 0 &&
         (!call->at_launch || call->at_launch[slot].strides[2] < 0);
}

/* Defines a function that reads CHUNK features as floats, with zeros past the head's width. */
static void define_reader(tn_writer *w, const tin_call_site *call, int slot, const char *name) {
  const tin_operand *x = &call->operands[slot];
  bool is_dense = is_in_chunks(w, call, slot);
  tn_type source = tn_pointer_in(TN_GLOBAL, x->dtype);
  source.is_const = true;
  tn_formula *to = tn_new_variable(w, "to", tn_pointer_to(F32)), *of = tn_new_variable(w, "of", NAMED_TYPE("Heads"));
  tn_formula *row = tn_new_variable(w, "row", I32), *head = tn_new_variable(w, "head", I32);
  tn_formula *column = tn_new_variable(w, "column", I32), *values[CHUNK];
  tn_open_function(w, "HELPER void", name, SERIES(to, of, row, head, column));
  LET(from, source, "($)$.data + $ * $.by_row + $ * $.by_head", source, of, row, of, head, of);
  if (is_dense)
    tn_read_vector(w, TN_GLOBAL, F("$ + $", from, column), x->dtype, CHUNK, F("$ < $", column, x->shape[2]), values);
  for (int i = 0; i < CHUNK && !is_dense; i++)
    tn_read_vector(w, TN_GLOBAL, F("$ + ($ + $) * $.by_column", from, column, i, of), x->dtype, 1,
                   F("$ + $ < $", column, i, x->shape[2]), &values[i]);
  for (int i = 0; i < CHUNK; i++) DO("$[$] = $", to, i, tn_convert(w, TIN_FLOAT32, x->dtype, values[i]));
  tn_close_function(w);
}

static tn_formula *heads_of(tn_writer *w, const tin_call_site *call, int slot) {
  return tn_let(w, NAMED_TYPE("Heads"),
                F("{$ + $, $, $, $}", w->buffers[slot], tn_operand_step(w, call, slot, -1),
                  tn_operand_step(w, call, slot, 0), tn_operand_step(w, call, slot, 1),
                  tn_operand_step(w, call, slot, 2)));
}

static tn_formula *inputs_of(tn_writer *w, const tin_call_site *call) {
  tn_formula *heads[] = {heads_of(w, call, TN_PAGED_QUERY), heads_of(w, call, TN_PAGED_KEYS),
                         heads_of(w, call, TN_PAGED_VALUES)};
  return SERIES(heads[0], heads[1], heads[2],
                F("$ + $", w->buffers[TN_PAGED_ROWS], tn_operand_step(w, call, TN_PAGED_ROWS, -1)),
                tn_operand_step(w, call, TN_PAGED_ROWS, 0), tn_operand_step(w, call, TN_PAGED_ROWS, 1),
                tn_operand_size(w, call, TN_PAGED_ROWS, 1));
}

static bool suits_clusters(const tn_writer *w, const tin_call_site *call) {
  const tin_operand *query = &call->operands[TN_PAGED_QUERY], *values = &call->operands[TN_PAGED_VALUES];
  bool suits = w->gpu->architecture == 90 && tin_dtype_size(query->dtype) == 2 && values->dtype == query->dtype &&
               query->shape[2] == values->shape[2] && query->shape[2] % 32 == 0;
  for (int slot = TN_PAGED_QUERY; slot <= TN_PAGED_VALUES; slot++) suits &= is_in_chunks(w, call, slot);
  return suits;
}

static void write_for_clusters(tn_writer *w, const tin_call_site *call) {
  const int64_t *query = call->operands[TN_PAGED_QUERY].shape, *values = call->operands[TN_PAGED_VALUES].shape;
  tin_dtype dtype = call->operands[TN_PAGED_QUERY].dtype;
  int heads = MMA_COLUMNS, splits = 1;
  while (query[1] / values[1] % heads != 0) heads--;
  int64_t clusters = query[0] * query[1] / heads, per_block = THREADS / 32 * 16;
  while (splits < LARGEST_CLUSTER && 2 * clusters * splits <= w->gpu->multiprocessors &&
         splits * per_block < call->operands[TN_PAGED_ROWS].shape[1])
    splits *= 2;
  DEFINE("WIDTH", "$", query[2]);
  DEFINE("SPLITS", "$", splits);
  DEFINE("OWN_HEADS", "$", heads);
  tn_include_tiles(w, tn_gpu_instruction(w->gpu, dtype, dtype, TIN_FLOAT32), 16, 16);
  tn_include(w, tn_embedded_attention_paged_tensor);
  int share_bytes = 4 * heads * (2 + (int)query[2] + 4);
  tn_open_pass(w, (tn_gpu_pass){.blocks = clusters * splits,
                                .threads = THREADS,
                                .shared_bytes = (THREADS / 32 + splits) * share_bytes,
                                .cluster = splits,
                                .resident_blocks = 1});
  tn_await_earlier_passes(w);
  NOTE("paged attention in clusters of %d", splits);
  IF ("$ < $ * $", w->grid->block, tn_operand_size(w, call, TN_PAGED_QUERY, 0), query[1] / heads * splits)
    DO("$($, $, $)", NAME("attend_in_cluster"), w->grid->shared, inputs_of(w, call), w->buffers[TN_PAGED_OUT]);
}

static void write_for_any_gpu(tn_writer *w, const tin_call_site *call) {
  const int64_t *query = call->operands[TN_PAGED_QUERY].shape, *values = call->operands[TN_PAGED_VALUES].shape;
  int span = tn_power_of_two(TN_MAX(query[2], values[2]), 4 * CHUNK, WIDEST), heads = MOST_HEADS;
  while (query[1] / values[1] % heads != 0) heads--;
  int held = TN_MIN(span / 32, tin_dtype_size(call->operands[TN_PAGED_KEYS].dtype) > 2 ? 2 : 4);
  int tile = held * THREADS * CHUNK / span;
  int64_t blocks = query[0] * query[1] / heads, tiles = tn_ceil_div(call->operands[TN_PAGED_ROWS].shape[1], tile);
  int64_t splits = TN_MIN(TN_MAX(2 * w->gpu->multiprocessors / blocks, 1), TN_MIN(tiles, MOST_SPLITS));
  const struct {
    const char *name;
    int64_t value;
  } sizes[] = {{"CHUNK", CHUNK},   {"SPAN", span},       {"HELD", held},
               {"SPLITS", splits}, {"OWN_HEADS", heads}, {"VALUE_WIDTH", values[2]}};
  for (int i = 0; i < TN_COUNT(sizes); i++) DEFINE(sizes[i].name, "$", sizes[i].value);
  define_reader(w, call, TN_PAGED_QUERY, "read_query");
  define_reader(w, call, TN_PAGED_KEYS, "read_key");
  define_reader(w, call, TN_PAGED_VALUES, "read_value");
  tin_dtype dtype = call->operands[TN_PAGED_OUT].dtype;
  tn_formula *x = tn_new_variable(w, "x", F32);
  DEFINE("element", "$", tn_type_of(dtype));
  tn_open_function(w, "HELPER element", "narrow", SERIES(x));
  ADD(TN_RETURN, .value = tn_convert(w, dtype, TIN_FLOAT32, x));
  tn_close_function(w);
  tn_include(w, tn_embedded_attention_paged);

  tn_formula *shares = tn_take_scratch(w, TIN_FLOAT32, query[0] * query[1] * splits * (2 + span));
  tn_formula *out = w->buffers[TN_PAGED_OUT], *batch = tn_operand_size(w, call, TN_PAGED_QUERY, 0);
  int floats = heads * tile * (span / CHUNK + 2);
  tn_begin_pass(w, blocks * splits, THREADS,
                4 * (THREADS + 16 + TN_MAX(floats, 2 * THREADS * CHUNK + heads * 2 * THREADS * CHUNK / span)));
  NOTE("paged attention");
  IF ("$ < $ * $", w->grid->block, batch, query[1] / heads * splits)
    DO("$($, $, $, $)", NAME("attend_to_rows"),
       SERIES(w->grid->thread, w->grid->block, tn_shared_as(w, TIN_FLOAT32, 0)), inputs_of(w, call), shares, out);
  if (splits == 1) return;
  tn_begin_pass(w, query[0] * query[1], span, 0);
  IF ("$ < $ * $", w->grid->block, batch, query[1])
    DO("$($, $, $, $)", NAME("join_shares"), w->grid->thread, w->grid->block, shares, out);
}

void tn_gpu_paged_attention(tn_writer *w, const tin_call_site *call) {
  const int64_t *query = call->operands[TN_PAGED_QUERY].shape, *values = call->operands[TN_PAGED_VALUES].shape;
  DEFINE("THREADS", "$", THREADS);
  DEFINE("HEADS", "$", query[1]);
  DEFINE("SHARING", "$", query[1] / values[1]);
  DEFINE("N_ROWS", "$", values[0]);
  DEFINE("SCALE", "$", tn_literal(w, TIN_FLOAT32, call->attributes[TN_PAGED_SCALE]));
  DEFINE("CAP", "$", tn_literal(w, TIN_FLOAT32, call->attributes[TN_PAGED_CAP]));
  tn_include(w, "typedef struct Heads {\n  GLOBAL const void *data;\n  i64 by_row, by_head, by_column;\n} Heads;\n");
  (suits_clusters(w, call) ? write_for_clusters : write_for_any_gpu)(w, call);
}
