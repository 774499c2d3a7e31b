/* The passes of attention. Their code is library/attend.inc; this describes the operands to it, prints the expressions,
 * and chooses its tile, tasks and scratch memory. */
#include "ir/attention.h"

#include <inttypes.h>

#include "codegen/vector/writer.h"

enum {
  MIN_QUERIES = 8, /* with fewer, most lanes would idle, and the scores are small enough to be a tensor */
  BLOCK_KEYS = 64,
  SPARE_ROWS = 16, /* that each array in scratch memory has at its end */
};

typedef struct attention {
  tn_writer *writer;
  tn_attention_site site;
  const tn_score_kernel *expressions;
  int lanes, vectors;       /* in a block of queries */
  int staged[TN_MAX_TERMS]; /* the numbers of those terms */
  int n_staged;
} attention;

static const char *stored_name(tin_dtype dtype) {
  static const char *const names[TIN_DTYPE_COUNT] = {[TIN_FLOAT32] = "STORED_F32",
                                                     [TIN_BFLOAT16] = "STORED_BF16",
                                                     [TIN_FLOAT16] = "STORED_F16",
                                                     [TIN_BOOL] = "STORED_BOOL"};
  return names[dtype];
}

bool tn_can_generate_call(const tin_call_site *call) {
  tn_attention_site site;
  if (!tn_read_attention(call, &site)) return false;
  return stored_name(site.operands[TN_Q].dtype) && site.queries >= MIN_QUERIES;
}

static void choose_staged_terms(attention *a) {
  for (int i = 0; i < a->site.form->n_terms; i++) {
    const tin_operand *term = &a->site.operands[TN_TERM + i];
    bool is_read = a->expressions->leaves[TN_LEAF_TERM + i] >= 0;
    if (is_read && stored_name(term->dtype) && term->strides[TN_ROW] && term->strides[TN_COLUMN])
      a->staged[a->n_staged++] = i;
  }
}

/* Half a vector's floats, if some values have 64 bits. */
static int expression_lanes(const attention *a) {
  const tin_kernel *kernel = &a->expressions->kernel;
  for (int i = 0; i < kernel->n_exprs; i++)
    if (kernel->exprs[i].axes >> TN_SCORE_QUERY & 1 && tin_dtype_size(tn_lanes_dtype(&kernel->exprs[i])) == 8)
      return a->lanes / 2;
  return a->lanes;
}

/* Takes the value of a leaf from its place in a block of floats. */
static void name_leaf(const attention *a, tn_point *point, int leaf, const char *block) {
  int expr = a->expressions->leaves[leaf];
  if (expr < 0) return;
  const char *value = tn_format(point->printer, "load_f32x%d(%s + place)", point->lanes, block);
  tin_dtype dtype = a->expressions->kernel.exprs[expr].dtype;
  tn_point_name(
      point, expr,
      tn_let(point->printer, tn_lanes_type(point, dtype), "%s", tn_lanes_cast(point, dtype, TIN_FLOAT32, value)));
}

/* Prints a score_function and gives its name, or "0" if the expression is missing or is just the leaf `plain`. */
static const char *write_expression(const attention *a, const char *suffix, int root, int plain) {
  if (root < 0 || root == a->expressions->leaves[plain]) return "0";
  tn_printer *printer = a->writer->printer;
  const char *name = tn_format(printer, "%s_%s", a->writer->name, suffix);
  tn_line(printer,
          "static void %s(void *const *buffers, const score_block *at, f32 *to, const f32 *products, "
          "const f32 *d_scores) {",
          name);
  for (int role = TN_TERM; role < TN_TERM + a->site.form->n_terms; role++)
    tn_line(printer, "const %s *const b%d = buffers[%d];", tn_type_name(a->site.operands[role].dtype),
            a->site.slots[role], a->site.slots[role]);
  tn_point scalars = tn_point_new(printer), point = tn_point_along(&scalars, TN_SCORE_QUERY, expression_lanes(a));
  tn_line(printer, "const score_block block = *at;");
  tn_point_move(&point, TN_SCORE_BATCH, "block.batch");
  tn_point_move(&point, TN_SCORE_HEAD, "block.head");
  tn_line(printer, "for (i64 query = block.query; query < block.query + block.n_queries; query += %d) {", point.lanes);
  tn_point_move(&point, TN_SCORE_QUERY, "query");
  tn_point_hoist(&point, root, 1 << TN_SCORE_KEY);
  tn_line(printer, "for (i64 key = 0; key < block.n_keys; key++) {");
  tn_line(printer, "const i64 place = key * %d + query - block.query;", a->vectors * a->lanes);
  tn_point_move(&point, TN_SCORE_KEY, "(block.key + key)");
  if (root != a->expressions->factor) name_leaf(a, &point, TN_LEAF_PRODUCT, "products");
  if (root == a->expressions->gradient) name_leaf(a, &point, TN_LEAF_D_SCORE, "d_scores");
  for (int i = 0; i < a->n_staged; i++)
    name_leaf(a, &point, TN_LEAF_TERM + a->staged[i],
              tn_format(printer, "block.terms + %d", i * BLOCK_KEYS * a->vectors * a->lanes));
  tn_line(printer, "store_f32x%d(to + place, %s);", point.lanes, tn_point_value(&point, root));
  tn_close_to(a->writer, 0);
  return name;
}

static const char *operand_text(const attention *a, tn_attention_role role) {
  const tin_operand *operand = &a->site.operands[role];
  const int64_t *strides = operand->strides;
  return tn_format(a->writer->printer, "{%d, %s, %" PRId64 ", {%" PRId64 ", %" PRId64 ", %" PRId64 ", %" PRId64 "}}",
                   a->site.slots[role], stored_name(operand->dtype), operand->offset, strides[0], strides[1],
                   strides[2], strides[3]);
}

static void describe(const attention *a, int64_t n_splits) {
  static const char *const fields[TN_TERM] = {[TN_Q] = "q",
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
                                              [TN_D_TERM] = "d_term"};
  tn_printer *printer = a->writer->printer;
  const tn_attention_site *site = &a->site;
  const tn_attention *form = site->form;
  const char *score = write_expression(a, "score", a->expressions->score, TN_LEAF_PRODUCT);
  const char *factor = write_expression(a, "factor", a->expressions->factor, TN_LEAF_PRODUCT);
  const char *gradient = write_expression(a, "gradient", a->expressions->gradient, TN_LEAF_D_SCORE);
  int64_t numbers[] = {site->batch,         site->heads,        site->key_heads,   site->queries,
                       site->keys,          site->key_width,    site->value_width, site->first_diagonal,
                       site->last_diagonal, form->blind_is_nan, form->has_seen,    form->parts,
                       form->sums_heads,    n_splits,           a->n_staged};
  tn_line(printer, "static const attention %s = {", a->writer->name);
  for (int i = 0; i < TN_COUNT(numbers); i++) tn_line(printer, "%" PRId64 ",", numbers[i]);
  tn_line(printer, "%s, %s, %s, %s,", tn_literal(printer, TIN_FLOAT32, (tin_scalar){.f = form->scale}), score, factor,
          gradient);
  for (int role = 0; role < TN_TERM; role++)
    if (site->slots[role] >= 0) tn_line(printer, ".%s = %s,", fields[role], operand_text(a, role));
  for (int i = 0; i < a->n_staged; i++)
    tn_line(printer, ".staged[%d] = %s,", i, operand_text(a, TN_TERM + a->staged[i]));
  tn_line(printer, "};");
}

static void write_phase(tn_writer *writer, int64_t n_tasks, const char *statement) {
  tn_line(writer->printer, "PHASE(%s_%d) {", writer->name, writer->code->n_phases);
  tn_line(writer->printer, "for (i64 task = first; task < last; task++) %s;", statement);
  tn_line(writer->printer, "}");
  writer->code->n_tasks[writer->code->n_phases++] = n_tasks;
}

static void write_attention(attention *a) {
  tn_writer *writer = a->writer;
  tn_printer *printer = writer->printer;
  const char *name = writer->name;
  const tn_attention_site *site = &a->site;
  int lanes = a->lanes = writer->cpu->vector_bytes / 4, most = writer->cpu->vector_registers / 8;
  int vectors = a->vectors = (int)tn_even_block(tn_ceil_div(site->queries, lanes), most, 1);
  int across = (int)tn_even_block(tn_ceil_div(TN_MAX(site->key_width, site->value_width), lanes), most, 1);
  int rows = most <= 2 ? 6 : TN_MAX(vectors, across) <= 2 ? 8 : 4;
  int64_t blocks = tn_ceil_div(site->queries, (int64_t)vectors * lanes);
  choose_staged_terms(a);

  /* A bound on the arrays of one block: none is longer than these rows, or wider than a block or a head. */
  int64_t strides =
      tn_round_up(site->key_width, (int64_t)across * lanes) + tn_round_up(site->value_width, (int64_t)across * lanes);
  int64_t block_floats = (BLOCK_KEYS + SPARE_ROWS) * (4 * strides + (9 + a->n_staged) * (int64_t)BLOCK_KEYS);
  writer->code->local_bytes = (size_t)block_floats * 4;
  if (site->form->pass != TN_ATTEND_BACKWARD) {
    bool is_forward = site->form->pass == TN_ATTEND;
    const int64_t *shape = site->operands[is_forward ? TN_OUT : TN_D_TERM].shape;
    if (!is_forward) writer->code->local_bytes += (size_t)(site->keys + SPARE_ROWS) * BLOCK_KEYS * 4;
    describe(a, 1);
    write_phase(writer, shape[TN_BATCH] * shape[TN_HEAD] * blocks,
                tn_format(printer, "%s_%d_%d_f32x%d(&%s, buffers, local, task)",
                          is_forward ? "attend" : "attend_back_to_term", rows, vectors, lanes, name));
    return;
  }

  int64_t groups = site->batch * site->key_heads, threads = writer->cpu->threads,
          sums = (site->keys + SPARE_ROWS) * strides;
  int64_t n_splits = groups >= 4 * threads || groups % threads == 0 ? 1 : tn_ceil_div(2 * threads, groups);
  n_splits = TN_MIN(n_splits, blocks * (site->heads / site->key_heads));
  describe(a, n_splits);
  write_phase(writer, groups * n_splits,
              tn_format(printer, "attend_back_%d_%d_%d_f32x%d(&%s, buffers, shared, local, task)", rows, vectors,
                        across, lanes, name));
  if (n_splits == 1) {
    writer->code->local_bytes += (size_t)tn_round_up((sums + SPARE_ROWS) * 4, 64);
    return;
  }
  tn_take_shared(writer, groups * n_splits * sums * 4);
  write_phase(writer, groups,
              tn_format(printer, "write_sums_%d_f32x%d(&%s, buffers, (f32 *)shared + task * %" PRId64 ", task)", across,
                        lanes, name, n_splits * sums));
}

tin_status tn_generate_call(const tin_call_site *call, const tn_cpu *cpu, const char *name, tn_cpu_code *code) {
  *code = (tn_cpu_code){0};
  tn_printer printer = {.dialect = TN_DIALECT_C};
  tn_writer writer = {.printer = &printer, .cpu = cpu, .name = name, .code = code};
  attention a = {&writer};
  tn_read_attention(call, &a.site);
  if ((a.expressions = tn_score_kernel_of(&a.site, &printer.arena))) {
    printer.kernel = &a.expressions->kernel;
    write_attention(&a);
  } else {
    printer.text.failed = true;
  }
  return tn_finish_writing(&writer);
}
