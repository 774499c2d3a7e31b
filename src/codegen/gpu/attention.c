/* Takes the passes of attention, and fits attention_tensor.cu or attention_fma.cu to their shapes and expressions. */
#include "ir/attention.h"

#include "codegen/gpu/contraction.h"

extern const char tn_embedded_attention_common[], tn_embedded_attention_terms[], tn_embedded_attention_tensor[],
    tn_embedded_attention_fma[];

enum { WIDEST = 128, WIDEST_ON_HOPPER = 256, FEWEST_QUERIES = 16, BAND_BYTES = 16 << 20, MAX_STAGE_BYTES = 10 << 10 };

/* The operands of the templates' functions, after q, k and v. Each list ends in TN_Q. */
typedef struct pass {
  const char *function;
  tn_attention_role operands[8];
} pass;
static const pass attend = {"attend", {TN_OUT, TN_PEAK, TN_LOG_TOTAL}};
static const pass by_query = {"differentiate_queries", {TN_OUT, TN_PEAK, TN_LOG_TOTAL, TN_DOT, TN_D_OUT, TN_D_Q}};
static const pass by_key = {"differentiate_keys", {TN_PEAK, TN_LOG_TOTAL, TN_DOT, TN_D_OUT, TN_D_K, TN_D_V}};
static const pass by_key_with_notes = {"differentiate_keys", {TN_D_OUT, TN_D_K, TN_D_V}};
static const pass by_tile = {"differentiate_term", {TN_PEAK, TN_LOG_TOTAL, TN_DOT, TN_D_OUT, TN_D_TERM}};

static bool is_forward(const tn_attention_site *site) { return site->form->pass == TN_ATTEND; }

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
  shape.own = is_forward(site) && widest(site) > 64 ? 128 : 64;
  int pair_bytes = 2 * (shape.key_span + shape.value_span);
  int own_bytes = is_forward(site) ? shape.own * 2 * shape.key_span : shape.own * pair_bytes;
  shape.tile_bytes = 2 * 64 * pair_bytes + own_bytes * (site->form->pass == TN_ATTEND_TERM_GRADIENT ? 2 : 1);
  if (site->form->pass == TN_ATTEND_BACKWARD) shape.tile_bytes += 2048; /* the notes */
  return shape;
}

static bool uses_tensor_cores(const tn_gpu *gpu, const tn_attention_site *site) {
  tin_dtype dtype = site->operands[TN_Q].dtype;
  return gpu->architecture >= 80 && (dtype == TIN_FLOAT16 || dtype == TIN_BFLOAT16) &&
         choose_tensor_shape(site).tile_bytes <= gpu->shared_bytes;
}

/* Wider heads fit only Hopper's shared memory, and their gradients do not fit its registers. */
static bool has_room(const tn_gpu *gpu, const tn_attention_site *site) {
  int64_t width = widest(site);
  if (width <= WIDEST) return choose_fma_shape(gpu, site, false).tile;
  return width <= WIDEST_ON_HOPPER && gpu->architecture == 90 && uses_tensor_cores(gpu, site) && is_forward(site);
}

bool tn_gpu_claims(const tn_gpu *gpu, const tin_call_site *call) {
  tn_attention_site site;
  if (!tn_read_attention(call, &site) || site.operands[TN_Q].dtype == TIN_FLOAT64 || !has_room(gpu, &site))
    return false;
  /* A few queries would leave the tiles empty, and their scores are small enough to store. */
  return site.queries >= FEWEST_QUERIES && TN_MAX(site.queries, site.keys) < 1 << 29;
}

/* One call that is being written. */
typedef struct attention {
  tn_writer *writer;
  tn_attention_site site;
  const tn_score_kernel *expressions;
  bool on_tensor_cores;
  const char *staged[TN_MAX_TERMS]; /* the type of a term's stage, or NULL */
  int stage_bytes;                  /* of each warp */
} attention;

static const char *strides_text(tn_writer *writer, const tin_operand *operand) {
  const char *text = "";
  for (int axis = TN_BATCH; axis <= TN_COLUMN; axis++)
    text = TEXT("%s, %s", text, tn_gpu_number(writer, operand->strides[axis]));
  return text;
}

static bool is_in_chunks(const tn_gpu *gpu, const tin_operand *operand) {
  int chunk = 16 / tin_dtype_size(operand->dtype);
  bool in_chunks = gpu->aligned && operand->strides[TN_COLUMN] == 1 && operand->shape[TN_COLUMN] % chunk == 0 &&
                   operand->offset % chunk == 0;
  for (int axis = TN_BATCH; axis < TN_COLUMN; axis++) in_chunks &= operand->strides[axis] % chunk == 0;
  return in_chunks;
}

static const char *tensor_operand(tn_writer *writer, const tin_operand *operand, const char *buffer) {
  const char *type = tn_type_name(operand->dtype);
  return TEXT("Operand<%s%s, %d>{(%s *)%s + %s}", type, strides_text(writer, operand),
              is_in_chunks(writer->gpu, operand), type, buffer, tn_gpu_number(writer, operand->offset));
}

static const char *operand_text(const attention *a, tn_attention_role role) {
  tn_writer *writer = a->writer;
  const tin_operand *operand = &a->site.operands[role];
  const char *buffer = TEXT("b%d", a->site.slots[role]);
  if (a->on_tensor_cores) return tensor_operand(writer, operand, buffer);
  return LET("Operand", "{%s, %s%s}", buffer, tn_gpu_number(writer, operand->offset), strides_text(writer, operand));
}

static void print_sizes(const attention *a) {
  tn_writer *writer = a->writer;
  const tn_attention_site *site = &a->site;
  const tn_attention *form = site->form;
  const int64_t *seen = site->operands[TN_SEEN].strides;
  const struct {
    const char *name;
    int64_t value;
  } sizes[] = {{"BATCH", site->batch},
               {"HEADS", site->heads},
               {"KEY_HEADS", site->key_heads},
               {"QUERIES", site->queries},
               {"KEYS", site->keys},
               {"KEY_WIDTH", site->key_width},
               {"VALUE_WIDTH", site->value_width},
               {"FIRST_DIAGONAL", site->first_diagonal},
               {"LAST_DIAGONAL", site->last_diagonal},
               {"BLIND_IS_NAN", form->blind_is_nan},
               {"PARTS", TN_MAX(form->parts, 1)},
               {"SUMS_HEADS", form->sums_heads},
               {"N_TERMS", form->n_terms},
               {"HAS_SEEN", form->has_seen},
               {"SEEN_BY_BATCH", seen[TN_BATCH]},
               {"SEEN_BY_HEAD", seen[TN_HEAD]},
               {"SEEN_BY_QUERY", seen[TN_ROW]},
               {"SEEN_BY_KEY", seen[TN_COLUMN]},
               {"PLAIN", tn_is_leaf(form, form->score, TN_LEAF_PRODUCT)},
               {"ALIGNED", writer->gpu->aligned}};
  for (int i = 0; i < TN_COUNT(sizes); i++) LINE("#define %s %s", sizes[i].name, tn_gpu_number(writer, sizes[i].value));
  tin_dtype dtype = site->operands[TN_Q].dtype;
  LINE("#define SCALE %s", tn_literal(writer->printer, TIN_FLOAT32, (tin_scalar){.f = form->scale}));
  LINE("typedef %s element;", tn_type_name(dtype));
  LINE("HELPER f32 widen(element x) { return %s; }", tn_cast_text(writer->printer, TIN_FLOAT32, dtype, "x"));
  tn_text_add(&writer->printer->text, "%s", tn_embedded_attention_common);
}

/* The LOAD of a term, or -1. */
static int load_of(const attention *a, int term) {
  int leaf = a->expressions->leaves[TN_LEAF_TERM + term];
  const tin_expr *exprs = a->expressions->kernel.exprs;
  return leaf >= 0 && exprs[leaf].op == TIN_OP_CAST ? exprs[leaf].src[0] : leaf;
}

/* Prints an expression as a function. One that the pass lacks is 1. */
static void print_expression(const attention *a, const char *name, int root) {
  static const char *const axes[TN_SCORE_AXES] = {"at.batch", "at.head", "at.key", "at.query"};
  tn_writer *writer = a->writer;
  const int *leaves = a->expressions->leaves;
  LINE("%sHELPER f32 %s(Place at, f32 product, f32 d_score) {", a->on_tensor_cores ? "template <bool BY_KEY> " : "",
       name);
  tn_frame frame = tn_frame_new(writer->printer);
  for (int axis = 0; axis < TN_SCORE_AXES; axis++) frame.axes[axis] = axes[axis];
  if (leaves[TN_LEAF_PRODUCT] >= 0) tn_frame_name(&frame, leaves[TN_LEAF_PRODUCT], "product");
  if (leaves[TN_LEAF_D_SCORE] >= 0) tn_frame_name(&frame, leaves[TN_LEAF_D_SCORE], "d_score");
  for (int i = 0; i < a->site.form->n_terms; i++) {
    const char *type = tn_type_name(a->site.operands[TN_TERM + i].dtype);
    if (a->staged[i])
      tn_frame_name(&frame, load_of(a, i), TEXT("%s::read(at)", a->staged[i]));
    else
      LINE("GLOBAL const %s *b%d = (GLOBAL const %s *)at.terms[%d];", type, a->site.slots[TN_TERM + i], type, i);
  }
  LINE("return %s;", root < 0 ? "1" : tn_print_value(writer->printer, &frame, root));
  LINE("}");
}

static void print_expressions(const attention *a) {
  print_expression(a, "score_of", a->expressions->score);
  print_expression(a, "factor_of", a->expressions->factor);
  print_expression(a, "gradient_of", a->expressions->gradient);
}

/* Declares `task`, which counts through `heads` times `tiles`, with a head's longest tiles first.
 *
 * Causal tiles differ in length, and a long one that starts late keeps the device waiting. So the tiles of a band of
 * heads, as many as the cache holds, go longest first together. Bands are counted from the end, to keep the last whole.
 */
static void print_task(const attention *a, int64_t heads, int64_t tiles) {
  tn_writer *writer = a->writer;
  const tn_attention_site *site = &a->site;
  bool may_be_causal = site->last_diagonal < site->keys || site->operands[TN_SEEN].strides[TN_ROW] != 0;
  if (!may_be_causal || site->form->pass == TN_ATTEND_TERM_GRADIENT) {
    LINE("const i32 task = block;");
    return;
  }
  int64_t head_bytes = 2 * site->keys * widest(site) * tin_dtype_size(site->operands[TN_K].dtype);
  int band = (int)TN_MIN(TN_MAX(BAND_BYTES / head_bytes, 1), heads), last = (int)(heads * tiles - 1);
  LINE("const i32 band = (%d - block) / %d * %d, within = (%d - block) %% %d;", last, band * (int)tiles, band, last,
       band * (int)tiles);
  LINE("const i32 height = min(%d, %d - band);", band, (int)heads);
  LINE("const i32 task = %d - (band + within %% height) * %d - within / height;", last, (int)tiles);
}

/* The shape of a launch, and the text around the arguments that all passes have. */
typedef struct launch {
  int own, threads, tile_bytes;
  const char *before, *after;
} launch;

/* A pass with a block for every `own` rows of each head of `output`, or for every tile of a term's gradient. */
static void write_pass(const attention *a, const pass *which, tn_attention_role output, launch how) {
  tn_writer *writer = a->writer;
  const tn_attention_site *site = &a->site;
  const int64_t *shape = site->operands[output].shape;
  int64_t heads = shape[TN_BATCH] * shape[TN_HEAD], tiles = tn_ceil_div(shape[TN_ROW], how.own);
  if (output == TN_D_TERM) tiles *= tn_ceil_div(site->keys, how.own);
  tn_gpu_begin_pass(writer, heads * tiles, how.threads, how.tile_bytes + how.threads / 32 * a->stage_bytes);
  print_task(a, heads, tiles);

  const char *terms = "", *seen = "0";
  for (int i = 0; i < site->form->n_terms; i++) terms = TEXT("%sb%d, ", terms, site->slots[TN_TERM + i]);
  if (site->form->has_seen)
    seen = TEXT("b%d + %s", site->slots[TN_SEEN], tn_gpu_number(writer, site->operands[TN_SEEN].offset));
  const char *arguments = LET("Place", "{{%s0}, %s, 0, 0, 0, 0, shared + %d + thread / 32 * %d, 0, 0}", terms, seen,
                              a->stage_bytes ? how.tile_bytes : 0, a->stage_bytes);
  for (int role = TN_Q; role <= TN_V; role++) arguments = TEXT("%s, %s", arguments, operand_text(a, role));
  for (int i = 0; which->operands[i] != TN_Q; i++)
    arguments = TEXT("%s, %s", arguments, operand_text(a, which->operands[i]));
  LINE("%s%s, %s%s);", which->function, how.before, arguments, how.after);
  tn_gpu_end_pass(writer);
}

/* Gives a stage to each term that gains by one, while there is room, and prints fetch_terms. */
static void stage_terms(attention *a, tensor_shape shape) {
  tn_writer *writer = a->writer;
  int room = TN_MIN((writer->gpu->shared_bytes - shape.tile_bytes) / (shape.own / 16), MAX_STAGE_BYTES), count = 0;
  LINE("template <bool BY_KEY> HELPER void fetch_terms(Place at) {");
  for (int i = 0; i < a->site.form->n_terms; i++) {
    const tin_operand *term = &a->site.operands[TN_TERM + i];
    int size = tin_dtype_size(term->dtype), bytes = 1024 * size + (size == 1 ? 256 : 1024);
    bool gains = load_of(a, i) >= 0 && term->strides[TN_ROW] != 0 && size <= 4 && is_in_chunks(writer->gpu, term);
    if (!gains || a->stage_bytes + bytes > room) continue;
    a->staged[i] = TEXT("Staged<%s, %d, BY_KEY>", tn_type_name(term->dtype), a->stage_bytes);
    a->stage_bytes += bytes;
    count++;
    LINE("%s::fetch(at, %s);", a->staged[i], tensor_operand(writer, term, TEXT("at.terms[%d]", i)));
  }
  LINE("}");
  LINE("#define STAGED_TERMS %d", count);
}

static void attend_on_tensor_cores(attention *a) {
  tn_writer *writer = a->writer;
  const tn_attention_site *site = &a->site;
  tensor_shape shape = choose_tensor_shape(site);
  LINE("#define KEY_SPAN %d\n#define VALUE_SPAN %d", shape.key_span, shape.value_span);
  tn_gpu_print_tile_library(writer, site->operands[TN_Q].dtype);
  tn_text_add(&writer->printer->text, "%s", tn_embedded_attention_terms);
  stage_terms(a, shape);
  print_expressions(a);
  tn_text_add(&writer->printer->text, "%s", tn_embedded_attention_tensor);

  launch how = {shape.own, 2 * shape.own, shape.tile_bytes, TEXT("<%d, 64>(task, shared", shape.own), ""};
  if (is_forward(site)) {
    write_pass(a, &attend, TN_OUT, how);
  } else if (site->form->pass == TN_ATTEND_TERM_GRADIENT) {
    how.before = "(task, shared";
    write_pass(a, &by_tile, TN_D_TERM, how);
  } else {
    int64_t notes = site->batch * site->heads * tn_round_up(site->queries, 128);
    how.after = TEXT(", %s", tn_gpu_scratch(writer, TIN_FLOAT32, 4 * notes));
    write_pass(a, &by_query, TN_D_Q, how);
    write_pass(a, &by_key_with_notes, TN_D_K, how);
  }
}

static void attend_with_fma(const attention *a) {
  tn_writer *writer = a->writer;
  const tn_attention_site *site = &a->site;
  fma_shape shape = choose_fma_shape(writer->gpu, site, is_forward(site));
  LINE("#define SIDE %d\n#define TILE %d\n#define SPAN %d", shape.side, shape.tile, shape.span);
  LINE("HELPER element narrow(f32 x) { return %s; }",
       tn_cast_text(writer->printer, site->operands[TN_Q].dtype, TIN_FLOAT32, "x"));
  print_expressions(a);
  tn_text_add(&writer->printer->text, "%s", tn_embedded_attention_fma);

  launch how = {shape.tile, shape.side * shape.side, fma_shared_bytes(shape, is_forward(site)),
                "(thread, task, (LOCAL f32 *)shared", ""};
  if (is_forward(site)) {
    write_pass(a, &attend, TN_OUT, how);
  } else if (site->form->pass == TN_ATTEND_TERM_GRADIENT) {
    write_pass(a, &by_tile, TN_D_TERM, how);
  } else {
    write_pass(a, &by_query, TN_D_Q, how);
    write_pass(a, &by_key, TN_D_K, how);
  }
}

void tn_gpu_attention(tn_writer *writer) {
  attention a = {writer};
  tn_read_attention(writer->job->call, &a.site);
  if (!(a.expressions = tn_score_kernel_of(&a.site, &writer->printer->arena))) {
    writer->printer->text.failed = true;
    return;
  }
  writer->printer->kernel = &a.expressions->kernel;
  a.on_tensor_cores = uses_tensor_cores(writer->gpu, &a.site);
  print_sizes(&a);
  if (a.on_tensor_cores)
    attend_on_tensor_cores(&a);
  else
    attend_with_fma(&a);
}
