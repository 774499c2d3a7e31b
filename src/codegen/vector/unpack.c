/* Reads quantized columns where they lie, a column to each lane, whatever the layout of their bits.
 *
 * The innermost stretch of the depth, such as one block of 256 weights, is written out point by point, so each load's
 * place in it is a constant. Loads then come from chunks: 16 bytes of every column, transposed into four words. The
 * factor's own expression unpacks those, four codes at a time where its ops allow. */
#include <stdlib.h>

#include "codegen/vector/quantized.h"

enum { STRETCH = 256, CHUNK_BYTES = 16, ROWS_AHEAD = 48 };

typedef struct chunk {
  struct chunk *earlier;
  uint64_t base; /* tells the buffer and the part of the address that is not constant */
  int64_t start; /* in bytes from there */
  tn_formula *words;
} chunk;

struct tn_column_reader {
  const tn_quantized_gemm *gemm;
  const tn_column_visitor *visitor;
  tn_simd at;
  tn_type type;          /* of a vector of words */
  tn_formula *last_lane; /* that is a real column */
  tn_formula *table;     /* of the codes for each key, or NULL */

  int64_t stretch;                                   /* the most points that are written out */
  tn_iteration origin;                               /* the first point of the stretch, */
  int64_t spans[TIN_MAX_AXES], shifts[TIN_MAX_AXES]; /* its size, and the current point's place in it */
  chunk *chunks;
  tn_formula *word; /* the current one, once it is read */
};

static const tin_expr *expr_at(const tn_column_reader *r, int expr) { return &r->at.first.kernel->exprs[expr]; }
static int word_axis(const tn_column_reader *r) { return tn_last_axis(&r->gemm->depth); }

/* Loads. */

/* Where the current element of a LOAD is, in bytes from a base that is the same for the whole stretch. */
typedef struct place {
  const tin_expr *load;
  tin_affine address;
  int size;
  int64_t offset, last_start; /* the latter is that of the last chunk within the buffer */
} place;

/* False if the load is not one to take from chunks. */
static bool find_place(const tn_column_reader *r, int expr, place *p) {
  const tin_kernel *kernel = r->at.first.kernel;
  const tin_expr *load = expr_at(r, expr);
  if (load->op != TIN_OP_LOAD || !tn_simd_varies(&r->at, expr) || load->dtype == TIN_BOOL) return false;
  const tin_expr *index = expr_at(r, load->src[0]);
  *p = (place){load, tin_kernel_affine(kernel, load->src[0]), tin_dtype_size(load->dtype)};
  uint32_t axes = r->gemm->depth.axes | 1u << r->at.axis;
  if (p->size > 4 || (p->address.irregular & axes) || llabs(p->address.stride[r->at.axis]) <= 1) return false;
  if (load->src[1] >= 0 && (expr_at(r, load->src[1])->axes & axes)) return false;
  int64_t offset = p->address.offset, lowest = index->lo - offset, highest = index->hi - offset;
  for (int axis = kernel->n_kept; axis < kernel->n_axes; axis++) {
    int64_t stride = p->address.stride[axis], reach = stride * TN_MAX(r->spans[axis] - 1, 0);
    offset += stride * r->shifts[axis];
    *(stride < 0 ? &lowest : &highest) -= reach;
  }
  p->offset = offset * p->size;
  p->last_start = (kernel->buffers[load->slot].size - highest) * p->size - CHUNK_BYTES;
  return lowest >= 0 && p->offset >= 0 && p->last_start >= 0 && index->hi < kernel->buffers[load->slot].size;
}

/* Equal for addresses that differ only by constants and along the axes that the stretch covers whole. */
static uint64_t identify_base(const tn_column_reader *r, int index) {
  const tin_expr *term = expr_at(r, index);
  if (term->op == TIN_OP_ADD) return identify_base(r, term->src[0]) + identify_base(r, term->src[1]);
  int axis = term->axes ? __builtin_ctz(term->axes) : -1;
  bool is_covered = axis >= 0 && term->axes == 1u << axis && r->spans[axis] == r->at.first.kernel->axes[axis].size;
  return term->op == TIN_OP_CONST || is_covered ? 0 : tn_mix(1, (uint64_t)index);
}

/* The columns of the next vector follow these in memory. Each chunk prefetches its share of them, in order. */
static void prefetch_share(tn_writer *w, tn_column_reader *r, const place *p, tn_formula *from) {
  const tin_kernel_buffer *buffer = &r->at.first.kernel->buffers[p->load->slot];
  if (buffer->size * p->size < TN_MIN_PREFETCHED_BYTES) return;
  int64_t stride = p->address.stride[r->at.axis] * p->size;
  tn_formula *along = F("0");
  for (int i = 0; i < r->gemm->depth.count; i++) {
    int axis = r->gemm->depth.loops[i].axis;
    if (p->address.stride[axis]) along = F("$ + (i64)$ * $", along, r->origin.counters[axis], p->address.stride[axis]);
  }
  int lanes = r->at.lanes;
  LET(ahead, from->type, "$ + $ + $ * $", from, lanes * (stride + p->offset / CHUNK_BYTES * CHUNK_BYTES), along,
      (lanes - 1) * p->size);
  for (int byte = 0; byte < lanes * CHUNK_BYTES; byte += TN_CACHE_LINE) DO("prefetch($ + $, 0, 2)", ahead, byte);
}

static const chunk *find_chunk(tn_writer *w, tn_column_reader *r, const place *p) {
  uint64_t base = tn_mix(identify_base(r, p->load->src[0]), (uint64_t)p->load->slot);
  int64_t start = TN_MIN(p->offset / CHUNK_BYTES * CHUNK_BYTES, p->last_start);
  for (const chunk *known = r->chunks; known; known = known->earlier)
    if (known->base == base && known->start <= p->offset && p->offset < known->start + CHUNK_BYTES) return known;
  chunk *added = NEW(chunk, 1);
  *added = (chunk){r->chunks, base, start, tn_declare_array(w, "chunk", r->type, CHUNK_BYTES / 4, NULL)};
  LET(from, tn_pointer_to_const(CHAR), "($ *)($ - $)", CHAR, tn_address_at(w, &r->origin, p->load), p->address.offset);
  prefetch_share(w, r, p, from);
  DO("load_rows<$>($, $ + $, $, $)", r->type, added->words, from, start, p->address.stride[r->at.axis] * p->size,
     r->last_lane);
  return r->chunks = added;
}

/* Each lane starts with `count` bytes from the place, and may go on with others. */
static tn_formula *read_bytes(tn_writer *w, tn_column_reader *r, place p, int count) {
  const chunk *source = find_chunk(w, r, &p);
  int64_t within = p.offset - source->start, skipped = within % 4;
  tn_formula *bytes = F("$[$]", source->words, within / 4);
  if (skipped) bytes = F("$ >> $", bytes, 8 * skipped);
  p.offset += 4 - skipped;
  if (count <= 4 - skipped) return bytes;
  return F("$ | $ << $", bytes, read_bytes(w, r, p, count - (int)(4 - skipped)), 32 - 8 * skipped);
}

static tn_formula *where_loaded(tn_writer *w, tn_column_reader *r, const place *p, tn_formula *value) {
  if (p->load->src[1] < 0) return value;
  return F("$ ? $ : splat<$>(0)", tn_value_at(w, &r->at.first, p->load->src[1]), value, r->type);
}

static tn_formula *read_element(tn_writer *w, tn_column_reader *r, const place *p, tin_dtype dtype) {
  tn_formula *bits = where_loaded(w, r, p, read_bytes(w, r, *p, p->size));
  tn_type type = tn_simd_type(&r->at, dtype);
  int spare = 32 - 8 * p->size;
  if (spare && (dtype == TIN_INT8 || dtype == TIN_INT16)) return F("($)($ << $) >> $", type, bits, spare, spare);
  return F("($)$", type, spare ? F("$ & $", bits, UINT32_MAX >> spare) : bits);
}

/* Values, one to a lane. */

/* What the compiler can fold once the stretch is written out, and would not in a vector. */
static bool is_known(const tn_column_reader *r, int expr) {
  for (int axis = 0; axis < r->at.first.kernel->n_axes; axis++)
    if ((expr_at(r, expr)->axes >> axis & 1) && r->spans[axis] != r->at.first.kernel->axes[axis].size) return false;
  return true;
}

static bool shifts_evenly(const tn_column_reader *r, const tin_expr *e) {
  bool shifts = e->op == TIN_OP_SHL || e->op == TIN_OP_SHR;
  return shifts && e->dtype == TIN_UINT8 && !tn_simd_varies(&r->at, e->src[1]);
}

static tn_formula *shift_bytes(tn_writer *w, tn_column_reader *r, const tin_expr *e, tn_formula *x) {
  return F("$<$>(($)$, $)", e->op == TIN_OP_SHL ? "bytes_left" : "bytes_right", r->type, r->type, x,
           tn_value_at(w, &r->at.first, e->src[1]));
}

static tn_formula *read_value(tn_writer *w, tn_column_reader *r, int root) {
  const bool *needed = tn_reach(w, r->at.first.kernel, TN_ROOT(root), r->at.vectors);
  for (int i = 0; i <= root; i++) {
    const tin_expr *e = expr_at(r, i);
    if (!needed[i] || !tn_simd_varies(&r->at, i) || e->dtype == TIN_INDEX) continue;
    tn_type type = tn_simd_type(&r->at, e->dtype);
    tn_formula *value = NULL;
    place p;
    if (find_place(r, i, &p)) {
      value = read_element(w, r, &p, e->dtype);
    } else if (e->op == TIN_OP_BITCAST && e->dtype == TIN_INT8 && find_place(r, e->src[0], &p)) {
      value = read_element(w, r, &p, e->dtype);
    } else if (e->op == TIN_OP_WHERE && is_known(r, e->src[0])) {
      tn_formula *yes = tn_simd_value(w, &r->at, e->src[1]), *no = tn_simd_value(w, &r->at, e->src[2]);
      value = F("$ ? $ : $", tn_value_at(w, &r->at.first, e->src[0]), yes, no);
    } else if (shifts_evenly(r, e) && expr_at(r, e->src[1])->op != TIN_OP_CONST) {
      value = F("($)$ & 255", type, shift_bytes(w, r, e, tn_simd_value(w, &r->at, e->src[0])));
    }
    if (value) tn_simd_set(&r->at, i, tn_let(w, type, value));
  }
  return tn_simd_value(w, &r->at, root);
}

tn_formula *tn_read_term(tn_writer *w, tn_column_reader *r, int expr, tin_dtype dtype) {
  tn_formula *value = tn_simd_convert(w, &r->at, dtype, expr_at(r, expr)->dtype, read_value(w, r, expr));
  return tn_let(w, tn_simd_type(&r->at, dtype), value);
}

/* Words, four values to a lane. */

static void shift_to(tn_writer *w, tn_column_reader *r, int axis, int64_t shift) {
  r->shifts[axis] = shift;
  tn_simd_move(w, &r->at, axis, F("$ + $", r->origin.counters[axis], shift));
}

static int count_codes(const tn_column_reader *r) {
  return (int)TN_MIN(r->spans[word_axis(r)] - r->shifts[word_axis(r)], TN_WORD_CODES);
}

/* Joins the values that `expr` has at each code of the word, one by one. */
static tn_formula *join_bytes(tn_writer *w, tn_column_reader *r, int expr) {
  int64_t first = r->shifts[word_axis(r)];
  tn_formula *word = NULL;
  for (int i = 0, count = count_codes(r); i < count; i++) {
    shift_to(w, r, word_axis(r), first + i);
    if (expr_at(r, expr)->op == TIN_OP_LOAD) tn_prefetch_ahead(w, &r->at, TN_ROOT(expr), word_axis(r), ROWS_AHEAD);
    tn_formula *byte = F("($)$ & 255", r->type, read_value(w, r, expr));
    word = i == 0 ? byte : F("$ | $ << $", word, byte, 8 * i);
  }
  shift_to(w, r, word_axis(r), first);
  return word;
}

static bool varies_in_word(const tn_column_reader *r, int expr) { return expr_at(r, expr)->axes >> word_axis(r) & 1; }

static tn_formula *read_word(tn_writer *w, tn_column_reader *r, int expr);

/* An op on all four bytes at once, or NULL if there is none. */
static tn_formula *operate_on_bytes(tn_writer *w, tn_column_reader *r, int expr) {
  const tin_expr *e = expr_at(r, expr);
  place p;
  if (!varies_in_word(r, expr)) {
    if (!tn_simd_varies(&r->at, expr))
      return F("splat<$>((u32)(u8)$ * 0x01010101)", r->type, tn_value_at(w, &r->at.first, expr));
    return F("(($)$ & 255) * 0x01010101", r->type, read_value(w, r, expr));
  }
  if (find_place(r, expr, &p) && p.address.stride[word_axis(r)] == 1)
    return where_loaded(w, r, &p, read_bytes(w, r, p, count_codes(r)));
  if (shifts_evenly(r, e) && !varies_in_word(r, e->src[1])) return shift_bytes(w, r, e, read_word(w, r, e->src[0]));
  tin_dtype from = e->src[0] < 0 ? TIN_AUTO : expr_at(r, e->src[0])->dtype;
  if (from != TIN_INT8 && from != TIN_UINT8) return NULL;
  if (e->op == TIN_OP_CAST || e->op == TIN_OP_BITCAST) return read_word(w, r, e->src[0]);
  bool is_bitwise = e->op == TIN_OP_AND || e->op == TIN_OP_OR || e->op == TIN_OP_XOR;
  if (!is_bitwise && e->op != TIN_OP_ADD && e->op != TIN_OP_SUB) return NULL;
  tn_formula *a = read_word(w, r, e->src[0]), *b = read_word(w, r, e->src[1]);
  return is_bitwise ? F("$ $ $", a, tn_spellings[e->op].sign, b)
                    : F("$<$>($, $)", e->op == TIN_OP_ADD ? "add_bytes" : "subtract_bytes", r->type, a, b);
}

static tn_formula *read_word(tn_writer *w, tn_column_reader *r, int expr) {
  tn_formula *word = operate_on_bytes(w, r, expr);
  return tn_let(w, r->type, word ? word : join_bytes(w, r, expr));
}

static tn_formula *read_codes(tn_writer *w, tn_column_reader *r) {
  if (r->word) return r->word;
  if (!r->table) return r->word = read_word(w, r, r->gemm->columns.factor.codes);
  return r->word =
             tn_let(w, r->type, F("look_up<$>($, $ & 0x0f0f0f0f)", r->type, r->table, read_word(w, r, r->gemm->key)));
}

tn_formula *tn_read_word(tn_writer *w, tn_column_reader *r) {
  tn_formula *word = read_codes(w, r);
  if (r->gemm->columns.bias) word = F("$ ^ (u32)0x80808080", word);
  if (count_codes(r) < TN_WORD_CODES) word = F("$ & $", word, (1 << 8 * count_codes(r)) - 1);
  return tn_constant(w, "word", r->type, word);
}

tn_formula *tn_read_dequantized(tn_writer *w, tn_column_reader *r, int position) {
  int codes = r->gemm->columns.factor.codes;
  int64_t first = r->shifts[word_axis(r)];
  tn_formula *word = read_codes(w, r);
  tn_type type = tn_simd_type(&r->at, TIN_INT32);
  tn_formula *code = expr_at(r, codes)->dtype == TIN_INT8 ? F("($)($ << $) >> 24", type, word, 24 - 8 * position)
                                                          : F("($)($ >> $ & 255)", type, word, 8 * position);
  shift_to(w, r, word_axis(r), first + position);
  tn_simd_set(&r->at, codes, tn_let(w, type, code));
  tn_formula *value = read_value(w, r, r->gemm->columns.side.operand);
  shift_to(w, r, word_axis(r), first);
  return value;
}

static void make_table(tn_writer *w, tn_column_reader *r) {
  int codes = r->gemm->columns.factor.codes;
  tn_formula *entries = tn_declare_array(w, "entries", tn_type_of(TIN_UINT8), 4 * (int64_t)r->at.lanes, NULL);
  FOR (key, I32, 0, TN_KEYS, 1) {
    w->block->unroll = TN_UNROLL_ALL;
    tn_iteration at = tn_iteration_copy(w, &r->at.first);
    at.values[r->gemm->key] = tn_let(w, tn_type_of(TIN_UINT8), key);
    tn_formula *entry = tn_value_at(w, &at, codes);
    for (int copy = 0; copy < 4 * r->at.lanes; copy += TN_KEYS) DO("$[$ + $] = $", entries, key, copy, entry);
  }
  r->table = tn_constant(w, "table", r->type, F("load<$>($)", r->type, entries));
}

/* The walk along the depth. */

/* How far the walk has got: to which loop of the depth, and to which group and which of its steps. */
typedef struct progress {
  int level;
  tn_formula *group, *step;
} progress;

static void walk(tn_writer *w, tn_column_reader *r, progress so_far);

/* Goes on inside the current loop, whose counter has been set. */
static void descend(tn_writer *w, tn_column_reader *r, progress so_far, tn_formula *position) {
  int axis = r->gemm->depth.loops[so_far.level].axis;
  int64_t size = r->at.first.kernel->axes[axis].size;
  tn_formula **number = so_far.level++ < r->gemm->n_group_axes ? &so_far.group : &so_far.step;
  *number = F("$ * $ + $", *number, axis == word_axis(r) ? tn_ceil_div(size, TN_WORD_CODES) : size, position);
  walk(w, r, so_far);
}

/* Writes out `span` points of the current loop. `first` counts words along their axis, and points along any other. */
static void write_out(tn_writer *w, tn_column_reader *r, progress so_far, tn_formula *first, int64_t span) {
  int axis = r->gemm->depth.loops[so_far.level].axis, unit = axis == word_axis(r) ? TN_WORD_CODES : 1;
  bool is_whole = r->spans[axis] == r->at.first.kernel->axes[axis].size;
  if (!is_whole) tn_move(&r->origin, axis, F("$ * $", first, unit));
  r->spans[axis] = span;
  for (int64_t i = 0; i * unit < span; i++) {
    shift_to(w, r, axis, i * unit);
    descend(w, r, so_far, F("$ + $", first, i));
  }
}

/* A copy for an inner block, whose values and chunks end with it. */
static tn_column_reader *enter(tn_writer *w, const tn_column_reader *outer) {
  tn_column_reader *r = NEW(tn_column_reader, 1);
  *r = *outer;
  r->at = tn_simd_copy(w, &outer->at);
  r->origin = tn_iteration_copy(w, &outer->origin);
  r->chunks = NULL;
  return r;
}

static void walk_loop(tn_writer *w, tn_column_reader *r, progress so_far) {
  const tn_nest *depth = &r->gemm->depth;
  int axis = depth->loops[so_far.level].axis, unit = axis == word_axis(r) ? TN_WORD_CODES : 1;
  int64_t size = r->at.first.kernel->axes[axis].size, inside = depth->size / tn_block_points(depth, so_far.level + 1);
  if (r->spans[axis] == size) {
    write_out(w, r, so_far, F("0"), size);
    return;
  }
  /* Equal stretches spare a second copy of it for the rest. */
  int64_t span = TN_MAX(r->stretch / inside, 1);
  for (int64_t fewer = span; fewer > span / 4 && size % span != 0; fewer -= unit)
    if (size % fewer == 0) span = fewer;
  FOR (counter, I32, 0, size / span * span / unit, span / unit) write_out(w, enter(w, r), so_far, counter, span);
  if (size % span) write_out(w, enter(w, r), so_far, tn_number(w, size / span * span / unit), size % span);
}

static void walk(tn_writer *w, tn_column_reader *r, progress so_far) {
  const tn_column_visitor *visitor = r->visitor;
  bool is_group = so_far.level == r->gemm->n_group_axes;
  if (is_group) visitor->start_group(w, visitor->context, so_far.group);
  r->word = NULL;
  if (so_far.level == r->gemm->depth.count)
    visitor->visit_word(w, visitor->context, r, so_far.step, count_codes(r));
  else
    walk_loop(w, r, so_far);
  if (is_group && visitor->end_group) visitor->end_group(w, visitor->context, r, so_far.group);
}

static void move_to_column(tn_writer *w, tn_column_reader *r, tn_formula *first) {
  tn_simd_move(w, &r->at, r->at.axis, first);
  tn_move(&r->origin, r->at.axis, first);
  if (r->at.mask) r->last_lane = tn_let(w, I64, F("$ - 1 - $", tn_extent(w, &r->at.first, r->at.axis), first));
}

tn_column_reader *tn_reader_beside(tn_writer *w, const tn_column_reader *reader, tn_formula *first) {
  tn_column_reader *r = enter(w, reader);
  move_to_column(w, r, first);
  return r;
}

void tn_read_columns(tn_writer *w, const tn_simd *task, const tn_quantized_gemm *gemm, tn_formula *first,
                     const tn_column_visitor *visitor) {
  const tn_gemm_side *side = &gemm->columns.side;
  tn_nest merged;
  const bool *reached = tn_reach(w, task->first.kernel, TN_ROOT(side->operand), NULL);
  tn_column_reader r = {gemm, visitor, tn_along_side(w, task, side, reached, gemm->lanes, &merged),
                        (tn_type){TIN_UINT32, gemm->lanes}, tn_number(w, gemm->lanes - 1)};
  r.origin = tn_iteration_copy(w, &r.at.first);
  move_to_column(w, &r, first);
  r.stretch = gemm->is_dense ? TN_WORD_CODES : STRETCH;
  int64_t points = 1;
  for (int i = gemm->depth.count - 1; i >= 0; i--) {
    const tn_loop *loop = &gemm->depth.loops[i];
    tn_move(&r.origin, loop->axis, F("0"));
    if ((points *= loop->block) <= r.stretch) r.spans[loop->axis] = loop->block;
  }
  if (gemm->key >= 0) make_table(w, &r);
  walk(w, &r, (progress){0, F("0"), F("0")});
}
