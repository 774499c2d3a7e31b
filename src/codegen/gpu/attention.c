/* Takes the passes of attention, and chooses the template, the tiles and the launches for each. */
#include "codegen/gpu/attention.h"
#include "ir/paged_attention.h"

extern const char tn_embedded_attention_terms[], tn_embedded_attention_tensor[], tn_embedded_attention_fma[],
    tn_embedded_attention_decode[], tn_embedded_attention_persistent[], tn_embedded_copy_engine[];

enum {
  WIDEST = 128,
  WIDEST_ON_HOPPER = 256,
  FEWEST_QUERIES = 8,
  FEW_QUERIES = 16,
  MAX_SPLITS = 32,
  PERSISTENT_ROWS = 128,
  BAND_BYTES = 16 << 20,
  MAX_STAGE_BYTES = 10 << 10
};

/* The operands of the templates' functions, after q, k and v. Each list ends in TN_Q. */
typedef struct pass {
  const char *function;
  tn_attention_role operands[8];
} pass;
static const pass attend = {"attend", {TN_OUT, TN_PEAK, TN_LOG_TOTAL}};
static const pass by_split = {"attend_to_split", {TN_OUT, TN_PEAK, TN_LOG_TOTAL}};
static const pass joining = {"join_splits", {TN_OUT, TN_PEAK, TN_LOG_TOTAL}};
static const pass by_query = {"differentiate_queries", {TN_OUT, TN_PEAK, TN_LOG_TOTAL, TN_DOT, TN_D_OUT, TN_D_Q}};
static const pass by_key = {"differentiate_keys", {TN_PEAK, TN_LOG_TOTAL, TN_DOT, TN_D_OUT, TN_D_K, TN_D_V}};
static const pass by_key_with_notes = {"differentiate_keys", {TN_D_OUT, TN_D_K, TN_D_V}};
static const pass joining_keys = {"join_key_splits", {TN_D_K, TN_D_V}};
static const pass by_tile = {"differentiate_term", {TN_PEAK, TN_LOG_TOTAL, TN_DOT, TN_D_OUT, TN_D_TERM}};

static bool is_forward(const tn_attention_site *site) { return site->form->pass == TN_ATTEND; }

static bool is_decoding(const tn_attention_site *site) {
  return is_forward(site) && tin_dtype_size(site->operands[TN_Q].dtype) == 2 &&
         site->at_launch[TN_Q].shape[TN_ROW] < 0 &&
         (site->queries < FEW_QUERIES || (site->queries <= 2 * FEW_QUERIES && site->keys >= 512));
}

static bool may_be_causal(const tn_attention_site *site) {
  return site->last_diagonal < site->keys || site->operands[TN_SEEN].strides[TN_ROW] != 0;
}

static int64_t widest(const tn_attention_site *site) { return TN_MAX(site->key_width, site->value_width); }

/* How attention_fma.cu cuts up the work. */
typedef struct fma_shape {
  int side, tile, span;
} fma_shape;

/* Three tiles forward, and four tiles and their scores backward. */
static int fma_shared_bytes(fma_shape shape, bool forward) {
  return 4 * shape.tile * (forward ? 3 * (shape.span + 4) : 4 * (shape.span + 4) + shape.tile + 4);
}

/* The largest tiles that fit in shared memory; a tile of 0 if none do. */
static fma_shape choose_fma_shape(const tn_gpu *gpu, const tn_attention_site *site, bool forward) {
  for (int tile = gpu->max_threads >= 256 ? 64 : 32; tile >= 16; tile /= 2) {
    int side = tile == 64 ? 16 : 8;
    fma_shape shape = {side, tile, (int)tn_round_up(widest(site), 4 * side)};
    if (fma_shared_bytes(shape, forward) <= gpu->shared_bytes) return shape;
  }
  return (fma_shape){0};
}

/* How attention_tensor.cu does. A block owns `own` queries or keys. */
typedef struct tensor_shape {
  int key_span, value_span, own, tile_bytes;
} tensor_shape;

static tensor_shape choose_tensor_shape(const tn_attention_site *site) {
  tensor_shape shape = {.value_span = tn_power_of_two(site->value_width, 64, WIDEST_ON_HOPPER)};
  /* Narrower keys would leave room for a second block, which would take registers that the widest values need. */
  shape.key_span = tn_power_of_two(site->key_width, shape.value_span > WIDEST ? WIDEST : 64, WIDEST_ON_HOPPER);
  shape.own = is_forward(site) && !is_decoding(site) && widest(site) > 64 ? 128 : 64;
  int size = tin_dtype_size(site->operands[TN_Q].dtype), pair_bytes = size * (shape.key_span + shape.value_span);
  int own_bytes = is_forward(site) ? shape.own * size * shape.key_span : shape.own * pair_bytes;
  shape.tile_bytes = 2 * 64 * pair_bytes + own_bytes * (site->form->pass == TN_ATTEND_TERM_GRADIENT ? 2 : 1);
  if (site->form->pass == TN_ATTEND_BACKWARD) shape.tile_bytes += 2048; /* the notes */
  return shape;
}

/* See differentiate_keys. */
static int groups_with_the_same_keys(const tn_attention_site *site) {
  return site->form->pass == TN_ATTEND_BACKWARD && widest(site) > WIDEST ? 2 : 1;
}

/* NULL if the call is not for tensor cores. */
static const tn_matrix_instruction *instruction_for(const tn_gpu *gpu, const tn_attention_site *site) {
  tin_dtype dtype = site->operands[TN_Q].dtype;
  bool fits = tin_dtype_size(dtype) >= 2 && choose_tensor_shape(site).tile_bytes <= gpu->shared_bytes;
  return fits ? tn_gpu_instruction(gpu, dtype, dtype, TIN_FLOAT32) : NULL;
}

/* Wider heads need tensor cores, and fit only the largest shared memories. */
static bool has_room(const tn_gpu *gpu, const tn_attention_site *site) {
  if (widest(site) <= WIDEST) return choose_fma_shape(gpu, site, false).tile;
  return widest(site) <= WIDEST_ON_HOPPER && instruction_for(gpu, site);
}

bool tn_gpu_claims(const tn_gpu *gpu, const tin_call_site *call) {
  if (tn_is_paged_attention(call)) return tn_gpu_claims_paged_attention(gpu, call);
  tn_attention_site site;
  if (!tn_read_attention(call, &site) || site.operands[TN_Q].dtype == TIN_FLOAT64 || !has_room(gpu, &site))
    return false;
  /* A few queries would leave the other schedules' tiles empty, and their scores are small enough to store. */
  bool decodes = is_decoding(&site) && instruction_for(gpu, &site) && site.keys >= 16;
  return (site.queries >= FEWEST_QUERIES || decodes) && TN_MAX(site.queries, site.keys) < 1 << 29;
}

/* The block's task, which counts through `heads` times `tiles`, with a head's longest tiles first.
 *
 * Causal tiles differ in length, and a long one that starts late keeps the device waiting. So the tiles of a band of
 * heads, as many as the cache holds, go longest first together. Bands are counted from the end, to keep the last whole.
 */
static tn_formula *find_task(tn_writer *w, const tn_attention_site *site, tn_formula *number, tn_formula *heads,
                             tn_formula *tiles) {
  if (!may_be_causal(site) || site->form->pass == TN_ATTEND_TERM_GRADIENT) return number;
  int64_t head_bytes = 2 * site->keys * widest(site) * tin_dtype_size(site->operands[TN_K].dtype);
  LET(per_band, I32, "min($, $)", TN_MAX(BAND_BYTES / head_bytes, 1), heads);
  LET(last, I32, "$ * $ - 1", heads, tiles);
  LET(band, I32, "($ - $) / ($ * $) * $", last, number, per_band, tiles, per_band);
  LET(within, I32, "($ - $) % ($ * $)", last, number, per_band, tiles);
  LET(height, I32, "min($, $ - $)", per_band, heads, band);
  return tn_constant(w, "task", I32,
                     F("$ - ($ + $ % $) * $ - $ / $", last, band, within, height, tiles, within, height));
}

/* The shape of a launch, the parameters of its function's template, and its further arguments. */
typedef struct launch {
  int own, threads, tile_bytes;
  const char *parameters;
  tn_formula *notes;
  int resident_blocks;
  int64_t per_batch; /* the tasks, if they are not one for each tile */
  int64_t blocks;    /* if they find their own tasks */
} launch;

static tn_formula *make_place(tn_writer *w, const tn_gpu_attention_call *a, tn_formula *stage) {
  const tn_attention_site *site = &a->site;
  tn_formula *terms[TN_MAX_TERMS];
  for (int i = 0; i < site->form->n_terms; i++) terms[i] = w->buffers[site->slots[TN_TERM + i]];
  VAR(at, NAMED_TYPE("Place"), "{{$, 0}, 0, 0, 0, 0, 0, $, 0, 0, {$, 0}}", tn_series(w, terms, site->form->n_terms),
      stage, tn_series(w, w->scalars, site->n_scalars));
  if (site->form->has_seen)
    DO("$.seen = $ + $", at, w->buffers[site->slots[TN_SEEN]], tn_attention_offset(w, at, site, TN_SEEN));
  return at;
}

/* A pass with a task for every `own` rows of each head of `output`, or for every tile of a term's gradient. A block
 * takes one, unless their number is symbolic. */
static void write_pass(tn_writer *w, const tn_gpu_attention_call *a, const pass *which, tn_attention_role output,
                       launch how) {
  const tn_attention_site *site = &a->site;
  const int64_t *shape = site->operands[output].shape;
  int64_t per_batch = shape[TN_HEAD] * tn_ceil_div(shape[TN_ROW], how.own) *
                      (output == TN_D_TERM ? tn_ceil_div(site->keys, how.own) : 1);
  int64_t blocks = how.blocks ? how.blocks : shape[TN_BATCH] * (how.per_batch ? how.per_batch : per_batch);
  if (site->is_symbolic) blocks = TN_MIN(blocks, (int64_t)w->gpu->multiprocessors * 24);
  tn_open_pass(w, (tn_gpu_pass){.blocks = blocks,
                                .threads = how.threads,
                                .shared_bytes = how.tile_bytes + how.threads / 32 * a->stage_bytes,
                                .resident_blocks = how.resident_blocks});
  tn_await_earlier_passes(w);
  NOTE("attention with %s", a->instruction ? a->instruction->helper : "fma");
  tn_formula *shared = w->grid->shared ? w->grid->shared : F("(u8 *)0"), *task = w->grid->block, *operands[11];
  tn_formula *at = make_place(
      w, a, F("$ + $ + $ / 32 * $", shared, a->stage_bytes ? how.tile_bytes : 0, w->grid->thread, a->stage_bytes));
  LET(heads, I32, "$ * $", tn_attention_size(w, at, site, output, TN_BATCH),
      how.per_batch ? how.per_batch : shape[TN_HEAD]);
  tn_formula *tiles =
      how.per_batch ? F("1") : F("($ + $) / $", tn_attention_size(w, at, site, output, TN_ROW), how.own - 1, how.own);
  if (output == TN_D_TERM)
    tiles = F("$ * (($ + $) / $)", tiles, tn_attention_size(w, at, site, TN_V, TN_ROW), how.own - 1, how.own);
  if (site->is_symbolic && !how.blocks) {
    task = tn_open_for(w, "number", I32, task, F("$ * $", heads, tiles), F("$", blocks));
    w->block->unroll = 1;
    ADD(TN_BARRIER);
  }
  if (!how.blocks && !how.per_batch) task = find_task(w, site, task, heads, tiles);
  int count = 0;
  for (int role = TN_Q; role <= TN_V; role++)
    operands[count++] = tn_attention_operand(w, a, at, role, w->buffers[site->slots[role]]);
  for (int i = 0; which->operands[i] != TN_Q; i++)
    operands[count++] = tn_attention_operand(w, a, at, which->operands[i], w->buffers[site->slots[which->operands[i]]]);
  tn_formula *first =
      a->instruction ? SERIES(task, shared) : SERIES(w->grid->thread, task, tn_shared_as(w, TIN_FLOAT32, 0));
  DO("$($, $, $, $)", NAME("%s%s", which->function, how.parameters), first, at, tn_series(w, operands, count),
     how.notes);
}

static bool gains_by_stage(const tn_gpu_attention_call *a, int i) {
  const tin_operand *term = &a->site.operands[TN_TERM + i];
  return tn_load_of_term(a, i) >= 0 && term->strides[TN_ROW] != 0 && term->strides[TN_COLUMN] == 1 &&
         a->site.at_launch[TN_TERM + i].strides[TN_COLUMN] < 0 && tin_dtype_size(term->dtype) <= 4 &&
         !is_decoding(&a->site);
}

/* Gives a stage to each term that gains by one, while there is room, and defines copy_terms. */
static void stage_terms(tn_writer *w, tn_gpu_attention_call *a, tensor_shape shape) {
  int warps = shape.own / 16 * groups_with_the_same_keys(&a->site);
  int room = TN_MIN((w->gpu->shared_bytes - shape.tile_bytes) / warps, MAX_STAGE_BYTES), count = 0;
  tn_formula *place = tn_new_variable(w, "at", NAMED_TYPE("Place"));
  tn_open_function(w, "template <bool BY_KEY> HELPER void", "copy_terms", SERIES(place));
  for (int i = 0; i < a->site.form->n_terms; i++) {
    const tin_operand *term = &a->site.operands[TN_TERM + i];
    bool in_chunks = tn_attention_in_chunks(w->gpu, &a->site, TN_TERM + i);
    int size = tin_dtype_size(term->dtype), bytes = 1024 * size + (size == 1 && in_chunks ? 256 : 1024);
    if (!gains_by_stage(a, i) || a->stage_bytes + bytes > room) continue;
    a->staged[i] =
        tn_format(w, "Staged<%s, %d, %d, BY_KEY>", tn_type_text(w, tn_type_of(term->dtype)), in_chunks, a->stage_bytes);
    a->stage_bytes += bytes;
    count++;
    DO("$($, $)", NAME("%s::copy", a->staged[i]), place,
       tn_attention_operand(w, a, place, TN_TERM + i, F("$.terms[$]", place, i)));
  }
  tn_close_function(w);
  DEFINE("STAGED_TERMS", "$", count);
}

static launch define_for_tensor_cores(tn_writer *w, tn_gpu_attention_call *a) {
  const tn_attention_site *site = &a->site;
  tensor_shape shape = choose_tensor_shape(site);
  DEFINE("KEY_SPAN", "$", shape.key_span);
  DEFINE("VALUE_SPAN", "$", shape.value_span);
  tn_include_tiles(w, a->instruction, 64, WIDEST_ON_HOPPER);
  tn_include(w, tn_embedded_attention_terms);
  stage_terms(w, a, shape);
  tn_define_attention_expressions(w, a);
  tn_include(w, tn_embedded_attention_tensor);

  launch how = {shape.own, 2 * shape.own, shape.tile_bytes, tn_format(w, "<%d, 64>", shape.own)};
  if (site->form->pass == TN_ATTEND_TERM_GRADIENT) how.parameters = "";
  if (site->form->pass != TN_ATTEND_BACKWARD) return how;
  /* The pass by keys takes just too many registers for a third block, unless it is held to them. */
  bool is_plain = tn_is_leaf(site->form, site->form->score, TN_LEAF_PRODUCT);
  if (w->gpu->architecture == 90 && widest(site) <= 64 && is_plain && tin_dtype_size(site->operands[TN_Q].dtype) == 2)
    how.resident_blocks = 3;
  how.notes = tn_take_scratch(w, TIN_FLOAT32, 4 * site->batch * site->heads * tn_round_up(site->queries, 128));
  return how;
}

static launch define_for_fma(tn_writer *w, const tn_gpu_attention_call *a) {
  const tn_attention_site *site = &a->site;
  fma_shape shape = choose_fma_shape(w->gpu, site, is_forward(site));
  DEFINE("SIDE", "$", shape.side);
  DEFINE("TILE", "$", shape.tile);
  DEFINE("SPAN", "$", shape.span);
  tn_define_attention_expressions(w, a);
  tn_include(w, tn_embedded_attention_fma);
  return (launch){shape.tile, shape.side * shape.side, fma_shared_bytes(shape, is_forward(site)), ""};
}

static void write_decoding(tn_writer *w, const tn_gpu_attention_call *a, launch how) {
  const tn_attention_site *site = &a->site;
  int64_t tiles = site->batch * site->key_heads * tn_ceil_div(site->heads / site->key_heads * site->queries, 64);
  int64_t key_tiles = tn_ceil_div(site->keys, 64), queries = site->batch * site->heads * site->queries;
  int64_t room = (int64_t)w->gpu->multiprocessors * TN_MIN(w->gpu->shared_bytes / how.tile_bytes, 3);
  /* The second pass costs as much as three tiles of keys. */
  int64_t per_split = tn_ceil_div(key_tiles, TN_MIN(TN_MAX(room / tiles, 1), MAX_SPLITS));
  int64_t splits = per_split + 3 < key_tiles ? tn_ceil_div(key_tiles, per_split) : 1;
  int value_span = choose_tensor_shape(site).value_span;
  DEFINE("SPLITS", "$", splits);
  tn_include(w, tn_embedded_attention_decode);
  how.notes = tn_take_scratch(w, TIN_FLOAT32, splits > 1 ? queries * splits * (2 + value_span) : 0);
  how.parameters = "";
  how.per_batch = tiles / site->batch * splits;
  write_pass(w, a, &by_split, TN_OUT, how);
  if (splits > 1)
    write_pass(w, a, &joining, TN_OUT, (launch){1, value_span, 0, "", how.notes, .per_batch = queries / site->batch});
}

/* The blocks that share out the queries for one tile of keys, if those tiles alone would not fill the device. */
static int count_query_splits(const tn_gpu *gpu, const tn_attention_site *site) {
  enum { FEWEST_TRIPS = 8 }; /* which repay the second pass */
  if (groups_with_the_same_keys(site) > 1 || site->at_launch[TN_V].shape[TN_ROW] >= 0) return 1;
  int64_t tiles = TN_MAX(site->batch * site->key_heads * tn_ceil_div(site->keys, 64), 1);
  int64_t room = (int64_t)gpu->multiprocessors * TN_MIN(gpu->shared_bytes / choose_tensor_shape(site).tile_bytes, 3);
  int64_t trips = tn_ceil_div(site->queries, 64) * (site->heads / site->key_heads);
  return (int)TN_MAX(TN_MIN(TN_MIN(room / tiles, trips / FEWEST_TRIPS), MAX_SPLITS), 1);
}

static bool suits_copy_engine(const tn_gpu *gpu, const tn_attention_site *site, int role) {
  const tin_operand *operand = &site->operands[role];
  double reach = 0, elements = 1;
  for (int axis = TN_BATCH; axis <= TN_COLUMN; axis++) {
    if (operand->strides[axis] < 0) return false;
    reach += (double)operand->shape[axis] * (double)operand->strides[axis], elements *= (double)operand->shape[axis];
  }
  return tn_attention_in_chunks(gpu, site, role) && operand->strides[TN_ROW] > 0 &&
         site->at_launch[role].strides[TN_ROW] < 0 && TN_MAX(reach, elements) / 8 < INT32_MAX;
}

static bool runs_persistently(const tn_gpu *gpu, const tn_gpu_attention_call *a) {
  const tn_attention_site *site = &a->site;
  bool is_backward = site->form->pass == TN_ATTEND_BACKWARD;
  if (!a->instruction || !tn_is_async(a->instruction) || site->operands[TN_Q].dtype == TIN_FLOAT32 ||
      site->queries <= 64)
    return false;
  bool suits = is_backward ? widest(site) <= WIDEST && suits_copy_engine(gpu, site, TN_D_OUT) : is_forward(site);
  suits &= !is_backward || count_query_splits(gpu, site) < 4;
  /* Several small blocks on a multiprocessor hide more of a short task's start and end. */
  suits &=
      widest(site) > 64 || site->keys > 1024 || (site->keys == 1024 && !(site->is_symbolic && may_be_causal(site)));
  for (int role = TN_Q; role <= TN_V; role++) suits &= suits_copy_engine(gpu, site, role);
  for (int i = 0; i < site->form->n_terms; i++) suits &= !gains_by_stage(a, i);
  return suits;
}

static tn_formula *map_operand(tn_writer *w, const tn_attention_site *site, tn_attention_role role) {
  const tin_operand *operand = &site->operands[role];
  int size = tin_dtype_size(operand->dtype), rows = site->at_launch[role].shape[TN_ROW];
  tn_gpu_tensor_map map = {
      .slot = site->slots[role],
      .offset = {operand->offset * size, site->at_launch[role].offset},
      .element_bytes = size,
      .line_bytes = operand->strides[TN_ROW] * size,
      .dimensions = {{operand->shape[TN_COLUMN], -1}, {rows < 0 ? operand->shape[TN_ROW] : 1, rows}},
      .box = {TN_LINE_BYTES / size, 64}};
  return F("&$", tn_take_tensor_map(w, map));
}

static void write_persistent_pass(tn_writer *w, const tn_gpu_attention_call *a, pass which, tn_attention_role output,
                                  int other, bool in_pairs, tn_formula *arguments) {
  const int64_t *shape = a->site.operands[output].shape;
  int64_t tiles = tn_ceil_div(shape[TN_ROW], PERSISTENT_ROWS),
          tasks = shape[TN_BATCH] * shape[TN_HEAD] * (in_pairs ? tn_ceil_div(tiles, 2) : tiles);
  which.function = tn_format(w, "%s_persistently", which.function);
  write_pass(w, a, &which, output,
             (launch){PERSISTENT_ROWS, 3 * 128, w->gpu->shared_bytes, tn_format(w, "<%d>", other), arguments, 1,
                      .blocks = TN_MIN(tasks, w->gpu->multiprocessors)});
}

static void write_persistent(tn_writer *w, const tn_gpu_attention_call *a, tn_formula *notes) {
  const tn_attention_site *site = &a->site;
  int64_t tasks = site->batch * (notes ? site->key_heads : site->heads) * tn_ceil_div(site->queries, PERSISTENT_ROWS);
  bool in_pairs = may_be_causal(site) && tasks > w->gpu->multiprocessors;
  DEFINE("TURNS", "$", widest(site) > 64 && widest(site) <= WIDEST && !may_be_causal(site));
  DEFINE("IN_PAIRS", "$", in_pairs);
  DEFINE("SHARED_BYTES", "$", w->gpu->shared_bytes);
  tn_include(w, tn_embedded_copy_engine);
  tn_include(w, tn_embedded_attention_persistent);
  tn_formula *arguments[5];
  int count = 0;
  if (notes) arguments[count++] = notes;
  for (int role = TN_Q; role <= TN_V; role++) arguments[count++] = map_operand(w, site, role);
  if (notes) arguments[count++] = map_operand(w, site, TN_D_OUT);
  tn_formula *rest = tn_series(w, arguments, count);
  if (is_forward(site)) {
    write_persistent_pass(w, a, attend, TN_OUT, widest(site) <= WIDEST ? 128 : 64, in_pairs, rest);
    return;
  }
  int other = widest(site) <= 64 ? 128 : 64;
  write_persistent_pass(w, a, by_query, TN_D_Q, other, in_pairs, rest);
  write_persistent_pass(w, a, by_key_with_notes, TN_D_K, other, in_pairs, rest);
}

static void write_gradients(tn_writer *w, const tn_gpu_attention_call *a, launch how) {
  write_pass(w, a, &by_query, TN_D_Q, how);
  if (!a->instruction) {
    write_pass(w, a, &by_key, TN_D_K, how);
    return;
  }
  const tn_attention_site *site = &a->site;
  tensor_shape shape = choose_tensor_shape(site);
  int groups = groups_with_the_same_keys(site), splits = count_query_splits(w->gpu, site);
  how.per_batch = splits > 1 ? site->key_heads * tn_ceil_div(site->keys, 64) * splits : 0;
  tn_formula *partials =
      tn_take_scratch(w, TIN_FLOAT32, site->batch * how.per_batch * 64 * (shape.key_span + shape.value_span));
  how.threads *= groups;
  how.parameters = tn_format(w, "<%d, 64, %d>", groups, splits);
  how.notes = SERIES(how.notes, partials);
  write_pass(w, a, &by_key_with_notes, TN_D_K, how);
  if (splits > 1)
    write_pass(w, a, &joining_keys, TN_D_K,
               (launch){64, 128, 0, tn_format(w, "<%d>", splits), partials, .per_batch = how.per_batch / splits});
}

void tn_gpu_attention(tn_writer *w, const tin_call_site *call) {
  tn_gpu_attention_call a = {0};
  tn_read_attention(call, &a.site);
  if (!(a.expressions = tn_score_kernel_of(&a.site, &w->arena))) tn_give_up(w, TIN_ERR_MEMORY);
  a.instruction = instruction_for(w->gpu, &a.site);
  bool is_persistent = runs_persistently(w->gpu, &a);
  a.key_tile = is_persistent ? PERSISTENT_ROWS : 64;
  tn_define_attention_sizes(w, &a);
  launch how = a.instruction ? define_for_tensor_cores(w, &a) : define_for_fma(w, &a);
  if (is_persistent)
    write_persistent(w, &a, how.notes);
  else if (a.instruction && is_decoding(&a.site))
    write_decoding(w, &a, how);
  else if (is_forward(&a.site))
    write_pass(w, &a, &attend, TN_OUT, how);
  else if (a.site.form->pass == TN_ATTEND_TERM_GRADIENT)
    write_pass(w, &a, &by_tile, TN_D_TERM, how);
  else
    write_gradients(w, &a, how);
}
