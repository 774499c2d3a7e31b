/* The passes of attention. Their code is library/attend.inc; this describes the operands to it, writes the expressions,
 * and chooses its tile, tasks and scratch memory. */
#include "ir/attention.h"

#include "codegen/vector/gemm.h"
#include "ir/paged_attention.h"

enum {
  MIN_QUERIES = 8, /* with fewer, most lanes would idle, and the scores are small enough to be a tensor */
  BLOCK_KEYS = 64,
  SPARE_ROWS = 16, /* that each array in scratch memory has at its end */
};

typedef struct cpu_attention {
  tn_attention_site site;
  const tn_score_kernel *expressions;
  const tn_matrix_instruction *instruction;
  int lanes, vectors;       /* in a block of queries */
  int staged[TN_MAX_TERMS]; /* the numbers of those terms */
  int n_staged;
  tn_formula *functions[3]; /* the score, the factor and the gradient */
} cpu_attention;

/* A size of an operand, and one of its strides or its offset. `scalar` is the launch scalar that it depends on. */
static tn_formula *size_at_launch(tn_writer *w, const cpu_attention *a, tn_attention_role role, int axis) {
  int scalar = a->site.at_launch[role].shape[axis];
  return scalar < 0 ? tn_number(w, a->site.operands[role].shape[axis]) : F("$[$].i", w->phase->scalars, scalar);
}

static tn_formula *step_at_launch(tn_writer *w, int64_t step, int scalar) {
  return scalar < 0 ? tn_number(w, step) : F("$[$].i * $", w->phase->scalars, scalar, step);
}

const char *tn_stored_name(tin_dtype dtype) {
  static const char *const names[TIN_DTYPE_COUNT] = {[TIN_FLOAT32] = "STORED_F32",
                                                     [TIN_BFLOAT16] = "STORED_BF16",
                                                     [TIN_FLOAT16] = "STORED_F16",
                                                     [TIN_BOOL] = "STORED_BOOL"};
  return names[dtype];
}

bool tn_can_generate_call(const tin_call_site *call) {
  if (tn_is_paged_attention(call)) return tn_can_generate_paged_attention(call);
  tn_attention_site site;
  if (!tn_read_attention(call, &site)) return false;
  return tn_stored_name(site.operands[TN_Q].dtype) && site.queries >= MIN_QUERIES;
}

static void choose_staged_terms(cpu_attention *a) {
  for (int i = 0; i < a->site.form->n_terms; i++) {
    const tin_operand *term = &a->site.operands[TN_TERM + i];
    bool is_read = a->expressions->leaves[TN_LEAF_TERM + i] >= 0;
    if (is_read && tn_stored_name(term->dtype) && term->strides[TN_ROW] && term->strides[TN_COLUMN])
      a->staged[a->n_staged++] = i;
  }
}

/* Half a vector's floats, if some values have 64 bits. */
static int expression_lanes(tn_writer *w, const cpu_attention *a) {
  const tin_kernel *kernel = &a->expressions->kernel;
  bool *reached = NEW(bool, kernel->n_exprs);
  for (int i = 0; i < kernel->n_exprs; i++) reached[i] = true;
  for (int i = 0; i < kernel->n_exprs; i++) {
    int term = kernel->exprs[i].op == TIN_OP_LOAD ? kernel->exprs[i].slot - a->site.slots[TN_TERM] : -1;
    for (int s = 0; s < a->n_staged; s++) reached[i] &= a->staged[s] != term;
  }
  return tn_price(w->cpu, kernel, reached, 0, TN_SCORE_QUERY).lanes;
}

/* Takes the value of a leaf from a vector of floats. */
static void load_leaf(tn_writer *w, const cpu_attention *a, tn_simd *at, int leaf, tn_formula *from) {
  int expr = a->expressions->leaves[leaf];
  if (expr < 0) return;
  tin_dtype dtype = a->expressions->kernel.exprs[expr].dtype;
  tn_formula *value = tn_simd_convert(w, at, dtype, TIN_FLOAT32, F("load<$>($)", tn_simd_type(at, TIN_FLOAT32), from));
  tn_simd_set(at, expr, tn_let(w, tn_simd_type(at, dtype), value));
}

/* Writes a score_function, and gives it, or 0 if the expression is missing or is just the leaf `plain`. */
static tn_formula *write_expression(tn_writer *w, const cpu_attention *a, const char *suffix, int root, int plain) {
  if (root < 0 || root == a->expressions->leaves[plain]) return F("0");
  const char *name = tn_format(w, "%s_%s", w->phase->name, suffix);
  tn_type block_type = {.name = "score_block"};
  tn_formula *given = tn_new_variable(w, "given", tn_pointer_to_const(block_type));
  tn_formula *to = tn_new_variable(w, "to", tn_pointer_to(F32));
  tn_formula *products = tn_new_variable(w, "products", tn_pointer_to_const(F32));
  tn_formula *d_scores = tn_new_variable(w, "d_scores", tn_pointer_to_const(F32));
  tn_open_function(w, "static void", name, SERIES(w->phase->buffers, given, to, products, d_scores));
  w->buffers = NEW(tn_formula *, TN_N_ROLES);
  for (int role = TN_TERM; role < TN_TERM + a->site.form->n_terms; role++) {
    tn_type type = tn_pointer_to_const(tn_type_of(a->site.operands[role].dtype));
    w->buffers[a->site.slots[role]] = tn_constant(w, "term", type, F("$[$]", w->phase->buffers, a->site.slots[role]));
  }
  tn_simd scalars = {tn_iteration_new(w, &a->expressions->kernel)};
  tn_simd at = tn_simd_along(w, &scalars, TN_SCORE_QUERY, expression_lanes(w, a));
  LET(block, block_type, "*$", given);
  w->scalars = NEW(tn_formula *, a->site.n_scalars);
  for (int i = 0; i < a->site.n_scalars; i++)
    w->scalars[i] = tn_constant(w, "scalar", I64, F("$.scalars[$].i", block, i));
  tn_simd_move(w, &at, TN_SCORE_BATCH, F("$.batch", block));
  tn_simd_move(w, &at, TN_SCORE_HEAD, F("$.head", block));
  OPEN_FOR(query, I64, F("$.query", block), F("$.query + $.n_queries", block, block), at.lanes);
  tn_simd_move(w, &at, TN_SCORE_QUERY, query);
  tn_simd_hoist(w, &at, TN_ROOT(root), 1 << TN_SCORE_KEY);
  OPEN_FOR(key, I64, 0, F("$.n_keys", block), 1);
  int width = a->vectors * a->lanes;
  LET(offset, I64, "$ * $ + $ - $.query", key, width, query, block);
  tn_simd_move(w, &at, TN_SCORE_KEY, F("$.key + $", block, key));
  if (root != a->expressions->factor) load_leaf(w, a, &at, TN_LEAF_PRODUCT, F("$ + $", products, offset));
  if (root == a->expressions->gradient) load_leaf(w, a, &at, TN_LEAF_D_SCORE, F("$ + $", d_scores, offset));
  for (int i = 0; i < a->n_staged; i++)
    load_leaf(w, a, &at, TN_LEAF_TERM + a->staged[i], F("$.terms + $ + $", block, i * BLOCK_KEYS * width, offset));
  DO("store<$>($ + $, $)", tn_simd_type(&at, TIN_FLOAT32), to, offset, tn_simd_value(w, &at, root));
  return tn_word(w, name);
}

static tn_formula *describe_operand(tn_writer *w, const cpu_attention *a, tn_attention_role role) {
  const tin_operand *operand = &a->site.operands[role];
  const tin_operand_scalars *scalars = &a->site.at_launch[role];
  tn_formula *strides[4];
  for (int i = 0; i < TN_COUNT(strides); i++) strides[i] = step_at_launch(w, operand->strides[i], scalars->strides[i]);
  return F("{$, $, $, {$}}", a->site.slots[role], tn_word(w, tn_stored_name(operand->dtype)),
           step_at_launch(w, operand->offset, scalars->offset), tn_series(w, strides, TN_COUNT(strides)));
}

/* Declares the library's struct attention, and gives its address. */
static tn_formula *describe(tn_writer *w, const cpu_attention *a, int64_t n_splits) {
  static const char *const fields[TN_TERM] = {
      [TN_Q] = "q",
      [TN_K] = "k",
      [TN_V] = "v",
      [TN_SEEN] = "seen",
      [TN_OUT] = "out",
      [TN_PEAK] = "peak",
      [TN_LOG_TOTAL] = "log_total",
      [TN_DOT] = "dot",
      [TN_D_OUT] = "d_out",
      [TN_D_Q] = "d_q",
      [TN_D_K] = "d_k",
      [TN_D_V] = "d_v",
      [TN_D_TERM] = "d_term",
  };
  const tn_attention_site *site = &a->site;
  const tn_attention *form = site->form;
  int64_t numbers[] = {site->batch,         site->heads,
                       site->key_heads,     site->queries,
                       site->keys,          site->key_width,
                       site->value_width,   site->first_diagonal,
                       site->last_diagonal, form->masked_is_nan,
                       form->has_seen,      form->parts,
                       form->sums_heads,    n_splits,
                       a->n_staged,         a->instruction->k > 1};
  tn_formula *items[TN_COUNT(numbers) + 5 + TN_N_ROLES];
  int count = 0;
  for (int i = 0; i < TN_COUNT(numbers); i++) items[count++] = tn_number(w, numbers[i]);
  items[0] = size_at_launch(w, a, TN_Q, TN_BATCH);
  items[3] = size_at_launch(w, a, TN_Q, TN_ROW);
  items[4] = size_at_launch(w, a, TN_V, TN_ROW);
  items[count++] = tn_literal(w, TIN_FLOAT32, (tin_scalar){.f = form->scale});
  for (int i = 0; i < TN_COUNT(a->functions); i++) items[count++] = a->functions[i];
  items[count++] = site->is_symbolic ? w->phase->scalars : F("0");
  for (int role = 0; role < TN_TERM; role++)
    if (site->slots[role] >= 0) items[count++] = F(".$ = $", fields[role], describe_operand(w, a, role));
  for (int i = 0; i < a->n_staged; i++)
    items[count++] = F(".staged[$] = $", i, describe_operand(w, a, TN_TERM + a->staged[i]));
  LET(description, (tn_type){.name = "attention"}, "{$}", tn_series(w, items, count));
  w->block->last->is_static = !site->is_symbolic;
  return F("&$", description);
}

/* Opens a phase with `per_batch` tasks for each of the batch of `role`, and gives the call's description. */
static tn_formula *open_phase(tn_writer *w, const cpu_attention *a, int64_t n_splits, tn_attention_role role,
                              tn_formula *per_batch) {
  tn_begin_phase(w, NULL);
  tn_formula *description = describe(w, a, n_splits),
             *count = F("$ * $", size_at_launch(w, a, role, TN_BATCH), per_batch);
  tn_open_tasks(w, INT64_MAX, count);
  return description;
}

static void run_pass(tn_writer *w, const cpu_attention *a, tn_formula *call) {
  NOTE("attention by %s", a->instruction->helper);
  bool has_tiles = tn_takes_whole_tiles(a->instruction);
  if (has_tiles) DO("configure_tiles()");
  DO("$", call);
  if (has_tiles) DO("release_tiles()");
}

static int most_vectors(const tn_cpu *cpu) { return cpu->vector_registers / 8; }

static int tile_rows(const tn_cpu *cpu, int vectors, int across) {
  return most_vectors(cpu) <= 2 ? 6 : TN_MAX(vectors, across) <= 2 ? 8 : 4;
}

void tn_request_attention_helpers(tn_writer *w) {
  int lanes = w->cpu->vector_bytes / 4, most = most_vectors(w->cpu);
  for (int vectors = 1; vectors <= most; vectors++)
    for (int across = 1; across <= most; across++) {
      int rows = tile_rows(w->cpu, vectors, across);
      tn_request(w, tn_format(w, "attend_%d_%d_fma_f32x%d", rows, vectors, lanes));
      tn_request(w, tn_format(w, "attend_back_%d_%d_%d_fma_f32x%d", rows, vectors, across, lanes));
      tn_request(w, tn_format(w, "write_sums_%d_f32x%d", across, lanes));
    }
}

static void write_passes(tn_writer *w, cpu_attention *a) {
  const tn_phase *phase = w->phase;
  const tn_attention_site *site = &a->site;
  int lanes = a->lanes = w->cpu->vector_bytes / 4, most = most_vectors(w->cpu);
  /* A narrow block wastes few lanes, however many queries there turn out to be. */
  int widest = site->at_launch[TN_Q].shape[TN_ROW] < 0 ? most : TN_MIN(most, 2);
  int vectors = a->vectors = (int)tn_even_block(tn_ceil_div(site->queries, lanes), widest, 1);
  int across = (int)tn_even_block(tn_ceil_div(TN_MAX(site->key_width, site->value_width), lanes), most, 1);
  int rows = tile_rows(w->cpu, vectors, across);
  int64_t blocks = tn_ceil_div(site->queries, (int64_t)vectors * lanes);
  tn_type type = {TIN_FLOAT32, lanes};
  a->instruction = tn_choose_instruction(w->cpu, site->operands[TN_Q].dtype, site->keys, BLOCK_KEYS);
  choose_staged_terms(a);
  a->functions[0] = write_expression(w, a, "score", a->expressions->score, TN_LEAF_PRODUCT);
  a->functions[1] = write_expression(w, a, "factor", a->expressions->factor, TN_LEAF_PRODUCT);
  a->functions[2] = write_expression(w, a, "gradient", a->expressions->gradient, TN_LEAF_D_SCORE);

  /* A bound on the arrays of one block: none is longer than these rows, or wider than a block or a head. */
  int64_t strides =
      tn_round_up(site->key_width, (int64_t)across * lanes) + tn_round_up(site->value_width, (int64_t)across * lanes);
  int64_t block_floats = (BLOCK_KEYS + SPARE_ROWS) * (4 * strides + (9 + a->n_staged) * (int64_t)BLOCK_KEYS);
  phase->code->local_bytes = (size_t)block_floats * 4;
  if (site->form->pass != TN_ATTEND_BACKWARD) {
    bool is_forward = site->form->pass == TN_ATTEND;
    tn_attention_role output = is_forward ? TN_OUT : TN_D_TERM;
    if (!is_forward) phase->code->local_bytes += (size_t)(site->keys + SPARE_ROWS) * BLOCK_KEYS * 4;
    tn_formula *per_head = F("($ + $) / $", size_at_launch(w, a, TN_Q, TN_ROW), vectors * lanes - 1, vectors * lanes);
    tn_formula *description = open_phase(w, a, 1, output, F("$ * $", per_head, site->operands[output].shape[TN_HEAD]));
    run_pass(w, a,
             F("$<$, $, $, $>($, $, $, $)", is_forward ? "attend" : "attend_back_to_term", rows, vectors,
               a->instruction->helper, type, description, phase->buffers, phase->local, phase->task));
    return;
  }

  int64_t groups = site->batch * site->key_heads, threads = w->cpu->threads, sums = (site->keys + SPARE_ROWS) * strides;
  int64_t n_splits = groups >= 4 * threads || groups % threads == 0 ? 1 : tn_ceil_div(2 * threads, groups);
  n_splits = TN_MIN(n_splits, blocks * (site->heads / site->key_heads));
  tn_formula *description = open_phase(w, a, n_splits, TN_Q, tn_number(w, site->key_heads * n_splits));
  run_pass(w, a,
           F("attend_back<$, $, $, $, $>($, $, $, $, $)", rows, vectors, across, a->instruction->helper, type,
             description, phase->buffers, phase->shared, phase->local, phase->task));
  if (n_splits == 1) {
    phase->code->local_bytes += (size_t)tn_round_up((sums + SPARE_ROWS) * 4, 64);
    return;
  }
  tn_formula *parts = tn_take_shared(w, F32, groups * n_splits * sums);
  description = open_phase(w, a, n_splits, TN_Q, tn_number(w, site->key_heads));
  DO("write_sums<$, $>($, $, $ + $ * ($ + $) * $, $)", across, type, description, phase->buffers, parts, phase->task,
     size_at_launch(w, a, TN_V, TN_ROW), SPARE_ROWS, n_splits * strides, phase->task);
}

void tn_write_attention(tn_writer *w, const tin_call_site *call) {
  cpu_attention a = {0};
  tn_read_attention(call, &a.site);
  if (!(a.expressions = tn_score_kernel_of(&a.site, &w->arena))) tn_give_up(w, TIN_ERR_MEMORY);
  write_passes(w, &a);
}
