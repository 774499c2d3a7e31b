/* See streams.h. */
#include "codegen/gpu/streams.h"

#include <string.h>

enum { CHUNK = TN_GPU_VECTOR_BYTES, LONGEST_STEP = 256, STEP_BYTES = 300, MOST_ROW_BYTES = 640 };

/* Finding them. */

/* An address as by_row + stride * the first axis of K + along_k + constant. */
typedef struct split_address {
  tn_addends by_row, along_k;
  int64_t stride, constant;
} split_address;

static bool split(const tn_streams *s, int expr, int64_t times, split_address *to) {
  const tin_expr *e = &s->kernel->exprs[expr];
  int first_axis = s->k.loops[0].axis;
  if (e->op == TIN_OP_ADD) return split(s, e->src[0], times, to) && split(s, e->src[1], times, to);
  if (e->op == TIN_OP_MUL && s->kernel->exprs[e->src[1]].op == TIN_OP_CONST)
    return split(s, e->src[0], times * s->kernel->exprs[e->src[1]].value.i, to);
  if (e->op == TIN_OP_CONST) return to->constant += times * e->value.i, true;
  if (e->op == TIN_OP_AXIS && e->slot == first_axis) return to->stride += times, true;
  tn_addends *part = e->axes & s->k.axes ? &to->along_k : &to->by_row;
  if (part->count == TN_MAX_ADDENDS || e->axes >> first_axis & 1 || (part == &to->along_k && e->axes & ~s->k.axes))
    return false;
  part->at[part->count].expr = expr;
  part->at[part->count++].times = times;
  return true;
}

static bool are_same(const tn_addends *a, const tn_addends *b) {
  return a->count == b->count && memcmp(a->at, b->at, (size_t)a->count * sizeof *a->at) == 0;
}

static void add_load(tn_streams *s, int expr) {
  const tin_expr *exprs = s->kernel->exprs, *load = &exprs[expr];
  split_address address = {0};
  if (!(load->axes & s->rows.axes) || (load->src[1] >= 0 && exprs[load->src[1]].axes & s->k.axes)) return;
  if (!split(s, load->src[0], 1, &address) || address.stride <= 0) return;
  int64_t size = tin_dtype_size(load->dtype), first = address.constant, last = first;
  for (int i = 0; i < address.along_k.count; i++) {
    const tin_expr *term = &exprs[address.along_k.at[i].expr];
    int64_t times = address.along_k.at[i].times;
    first += times * (times > 0 ? term->lo : term->hi), last += times * (times > 0 ? term->hi : term->lo);
  }
  if (first < 0 || TN_MAX(last - first, address.stride) * size > MOST_ROW_BYTES) return;
  tn_row_stream found = {load, address.by_row, address.stride * size, first * size, (last + 1) * size}, *same = s->at;
  for (; same < s->at + s->count; same++)
    if (same->load->slot == load->slot && same->load->src[1] == load->src[1] && same->stride == found.stride &&
        are_same(&same->by_row, &found.by_row) &&
        TN_MAX(same->end, found.end) - TN_MIN(same->first, found.first) <= MOST_ROW_BYTES)
      break;
  if (same == s->at + TN_MAX_STREAMS) return;
  if (same == s->at + s->count) s->at[s->count++] = found;
  same->first = TN_MIN(same->first, found.first), same->end = TN_MAX(same->end, found.end);
  s->of_load[expr] = (int8_t)(same - s->at + 1);
}

bool tn_find_streams(tn_writer *w, tn_streams *s, int factor, int unit) {
  const bool *needed = tn_reach(w, s->kernel, TN_ROOT(factor), NULL);
  s->of_load = NEW(int8_t, s->kernel->n_exprs);
  for (int i = 0; i <= factor; i++)
    if (needed[i] && s->kernel->exprs[i].op == TIN_OP_LOAD) add_load(s, i);
  int64_t stride = 0, length = s->kernel->axes[s->k.loops[0].axis].size, per_trip = s->k.size / length;
  for (int i = 0; i < s->count; i++) stride += s->at[i].stride;
  for (int trips = 1; trips * per_trip <= LONGEST_STEP && (!s->trips || trips * stride <= STEP_BYTES); trips++)
    if (length % trips == 0 && trips * per_trip % unit == 0) s->trips = trips;
  s->step = (int)(s->trips * per_trip);
  return s->count > 0 && s->trips > 0 && s->trips * stride <= MOST_ROW_BYTES;
}

void tn_lay_out_stage(tn_streams *s, int n_rows) {
  s->n_rows = n_rows;
  for (tn_row_stream *stream = s->at; stream < s->at + s->count; stream++) {
    int size = tin_dtype_size(stream->load->dtype);
    stream->is_skewed = stream->stride * s->trips % CHUNK != 0;
    for (int i = 0; i < stream->by_row.count; i++) stream->is_skewed |= stream->by_row.at[i].times * size % CHUNK != 0;
    if (!stream->is_skewed) stream->first -= stream->first % CHUNK;
    int64_t bytes = stream->end - stream->first + stream->stride * (s->trips - 1);
    stream->chunks = (int)tn_ceil_div(bytes + (stream->is_skewed ? CHUNK - 1 : 0), CHUNK);
    /* Rows that are read together start in different banks: two rows of 16-bit elements, and eight of bytes. */
    stream->pitch = CHUNK * (size == 2 && stream->chunks % 8 == 0 ? stream->chunks + 4 : stream->chunks | 1);
    stream->offset = s->stage_bytes;
    s->stage_bytes += n_rows * stream->pitch;
  }
}

/* Copying. */

static int64_t buffer_bytes(const tn_streams *s, const tn_row_stream *stream, int choice) {
  return s->kernel->buffers[stream->load->slot + choice].size * tin_dtype_size(stream->load->dtype);
}

/* Of the chunk at byte `from`, which may be the last of its buffer. */
static tn_formula *bytes_in_chunk(tn_writer *w, const tn_streams *s, const tn_row_stream *stream,
                                  const tn_iteration *at, tn_formula *from) {
  tn_formula *ends[TIN_MAX_SIBLINGS];
  bool may_be_short = stream->is_skewed;
  for (int i = 0; i < tn_count_choices(s->kernel, stream->load); i++) {
    ends[i] = F("$", buffer_bytes(s, stream, i));
    may_be_short |= buffer_bytes(s, stream, i) % CHUNK != 0;
  }
  if (!may_be_short) return F("$", CHUNK);
  return F("(i32)max(min($ - $, ($)$), ($)0)", tn_pick(w, at, stream->load, ends), from, from->type, CHUNK, from->type);
}

static tn_formula *byte_at(tn_writer *w, const tn_iteration *at, const tn_row_stream *stream, tn_formula *offset) {
  return F("($)$ + $", tn_pointer_to_const(tn_type_of(TIN_UINT8)), tn_buffer_at(w, at, stream->load), offset);
}

static tn_formula *total_of(tn_writer *w, tn_iteration *at, const tn_addends *addends, tn_type type) {
  tn_formula *total = F("0");
  for (int i = 0; i < addends->count; i++)
    total = F("$ + ($)$ * $", total, type, tn_value_at(w, at, (int)addends->at[i].expr), addends->at[i].times);
  return total;
}

tn_streamed_row tn_streamed_row_at(tn_writer *w, const tn_streams *s, const tn_iteration *outer, tn_formula *first,
                                   tn_formula *number) {
  tn_streamed_row row = {tn_iteration_copy(w, outer), tn_let(w, I32, number)};
  tn_locate(w, &row.at, &s->rows, F("min($ + $, $)", first, row.number, s->rows.size - 1));
  for (int i = 0; i < s->count; i++) {
    const tn_row_stream *stream = &s->at[i];
    tn_type type = tn_counter_type(buffer_bytes(s, stream, 0));
    row.starts[i] = tn_constant(w, "start", type,
                                F("$ * $ + $", total_of(w, &row.at, &stream->by_row, type),
                                  tin_dtype_size(stream->load->dtype), stream->first));
  }
  return row;
}

static int count_copies(const tn_streams *s, const tn_row_stream *stream) {
  return (int)tn_ceil_div((int64_t)s->n_rows * stream->chunks, 32);
}

/* Among the stage's chunks of a stream. */
static tn_formula *chunk_number(tn_writer *w, int copy) { return F("(u32)$() + $", NAME("lane"), 32 * copy); }

tn_streamed_row *tn_rows_to_copy(tn_writer *w, const tn_streams *s, const tn_iteration *outer, tn_formula *first) {
  int count = 0;
  for (int i = 0; i < s->count; i++) count += count_copies(s, &s->at[i]);
  tn_streamed_row *rows = NEW(tn_streamed_row, count), *row = rows;
  for (int i = 0; i < s->count; i++)
    for (int copy = 0; copy < count_copies(s, &s->at[i]); copy++)
      *row++ = tn_streamed_row_at(w, s, outer, first, F("$ / $", chunk_number(w, copy), s->at[i].chunks));
  return rows;
}

static tn_formula *start_of_step(tn_writer *w, const tn_streams *s, const tn_streamed_row *row, int i,
                                 tn_formula *step) {
  return F("$ + ($)$ * $", row->starts[i], row->starts[i]->type, step, s->at[i].stride * s->trips);
}

void tn_copy_step(tn_writer *w, const tn_streams *s, tn_streamed_row *rows, tn_formula *stage, tn_formula *step) {
  for (int i = 0; i < s->count; i++)
    for (int copy = 0; copy < count_copies(s, &s->at[i]); copy++, rows++)
      IF ("$", 32 * (copy + 1) > s->n_rows * s->at[i].chunks ? F("$ < $", rows->number, s->n_rows) : NULL) {
        const tn_row_stream *stream = &s->at[i];
        tn_type type = rows->starts[i]->type;
        tn_iteration at = tn_iteration_copy(w, &rows->at);
        tn_formula *start = start_of_step(w, s, rows, i, step);
        LET(within, I32, "$ % $ * $", chunk_number(w, copy), stream->chunks, CHUNK);
        LET(from, type, "$ + $", stream->is_skewed ? F("$ & -$", start, CHUNK) : start, within);
        tn_formula *bytes = bytes_in_chunk(w, s, stream, &at, from);
        DO("$($ + $ + $ * $ + $, $, $ ? $ : 0)", NAME("copy_bytes"), stage, stream->offset, rows->number, stream->pitch,
           within, byte_at(w, &at, stream, from), tn_value_at(w, &at, stream->load->src[1]), bytes);
      }
}

/* Reading. */

tn_staged_point tn_staged_point_at(tn_writer *w, const tn_streams *s, const tn_streamed_row *row, tn_formula *stage,
                                   tn_formula *step, tn_formula *position) {
  tn_staged_point point = {row, stage, step, tn_let(w, U32, position), tn_iteration_copy(w, &row->at)};
  for (int i = s->k.count - 1; i > 0; i--) {
    int axis = s->k.loops[i].axis;
    tn_move(&point.at, axis, tn_let(w, U32, F("$ % $", point.trip, s->kernel->axes[axis].size)));
    point.trip = tn_let(w, U32, F("$ / $", point.trip, s->kernel->axes[axis].size));
  }
  tn_move(&point.at, s->k.loops[0].axis, F("$ * $ + $", step, s->trips, point.trip));
  return point;
}

static tn_formula *staged_pointer(tn_writer *w, const tn_streams *s, tn_staged_point *point, int expr,
                                  tin_dtype dtype) {
  int i = s->of_load[expr] - 1, size = tin_dtype_size(s->kernel->exprs[expr].dtype);
  const tn_row_stream *stream = &s->at[i];
  split_address address = {0};
  split(s, s->kernel->exprs[expr].src[0], 1, &address);
  tn_formula *skew =
      stream->is_skewed ? F("(i32)$ & $", start_of_step(w, s, point->row, i, point->step), CHUNK - 1) : F("0");
  tn_formula *row = F("$ + $ * $ + $", point->stage, point->row->number, stream->pitch, skew);
  return F("($)($ + ((i32)$ * $ + $ * $) + $)", tn_pointer_to_const(tn_type_of(dtype)), row, point->trip,
           stream->stride, total_of(w, &point->at, &address.along_k, I32), size,
           stream->offset + address.constant * size - stream->first);
}

tn_formula *tn_staged_value(tn_writer *w, const tn_streams *s, tn_staged_point *point, int expr) {
  if (expr < 0) return NULL;
  const bool *needed = tn_reach(w, s->kernel, TN_ROOT(expr), point->at.values);
  for (int i = 0; i <= expr; i++) {
    tin_dtype dtype = s->kernel->exprs[i].dtype;
    if (needed[i] && s->of_load[i])
      point->at.values[i] = tn_let(w, tn_type_of(dtype), F("*$", staged_pointer(w, s, point, i, dtype)));
  }
  return tn_value_at(w, &point->at, expr);
}

/* By the widest reads that are aligned. False unless the elements lie side by side. */
static bool read_words(tn_writer *w, const tn_streams *s, tn_staged_point *point, int expr, int length,
                       tn_formula **words) {
  const tin_expr *load = &s->kernel->exprs[expr];
  int axis = tn_last_axis(&s->k), size = tin_dtype_size(load->dtype), width = length, n_words = length * size / 4;
  if (!s->of_load[expr]) return false;
  tin_affine address = tin_kernel_affine(s->kernel, load->src[0]);
  while (width > 1 && !tn_is_aligned(w, s->kernel, expr, axis, width)) width /= 2;
  if (address.stride[axis] != 1 || address.irregular >> axis & 1 || width * size < 2) return false;
  bool by_halves = width * size == 2;
  tn_formula *pointer = staged_pointer(w, s, point, expr, by_halves ? TIN_UINT16 : TIN_UINT32);
  for (int i = 0; i < n_words; i += by_halves ? 1 : width * size / 4) {
    if (by_halves)
      words[i] = tn_let(w, U32, F("$[$] | (u32)$[$] << 16", pointer, 2 * i, pointer, 2 * i + 1));
    else
      tn_read_vector(w, TN_LOCAL, F("$ + $", pointer, i), TIN_UINT32, width * size / 4, NULL, words + i);
  }
  return true;
}

static bool is_byte(tin_dtype dtype) { return dtype == TIN_INT8 || dtype == TIN_UINT8; }

/* Bitwise ops work on four bytes at once. False for any other. */
static bool compute_words(tn_writer *w, const tn_streams *s, tn_staged_point *point, tn_formula *position, int expr,
                          int length, tn_formula **words) {
  const tin_expr *exprs = s->kernel->exprs, *e = &exprs[expr];
  int axis = tn_last_axis(&s->k);
  if (!is_byte(e->dtype)) return false;
  tn_formula *others[TN_GPU_VECTOR_BYTES / 4], *every_byte = tn_word(w, "0x01010101u");
  bool is_bitwise = e->op == TIN_OP_AND || e->op == TIN_OP_OR || e->op == TIN_OP_XOR;
  bool shifts =
      (e->op == TIN_OP_SHL || e->op == TIN_OP_SHR) && e->dtype == TIN_UINT8 && !(exprs[e->src[1]].axes >> axis & 1);
  bool keeps_bits = (e->op == TIN_OP_CAST || e->op == TIN_OP_BITCAST) && is_byte(exprs[e->src[0]].dtype);
  if (!(e->axes >> axis & 1)) {
    for (int i = 0; i < length / 4; i++) words[i] = F("(u8)$ * $", tn_staged_value(w, s, point, expr), every_byte);
    return true;
  }
  if (!is_bitwise && !shifts && !keeps_bits) return false;
  tn_staged_words(w, s, point, position, e->src[0], length, words);
  if (is_bitwise) tn_staged_words(w, s, point, position, e->src[1], length, others);
  tn_formula *by = shifts ? tn_let(w, U32, F("min((u32)$, (u32)8)", tn_staged_value(w, s, point, e->src[1]))) : NULL;
  const char *sign = is_bitwise ? tn_spellings[e->op].sign : e->op == TIN_OP_SHL ? "<<" : ">>";
  for (int i = 0; i < length / 4 && !keeps_bits; i++)
    words[i] = tn_let(w, U32,
                      is_bitwise ? F("$ $ $", words[i], sign, others[i])
                                 : F("($ $ $) & (u8)(255 $ $) * $", words[i], sign, by, sign, by, every_byte));
  return true;
}

void tn_staged_words(tn_writer *w, const tn_streams *s, tn_staged_point *point, tn_formula *position, int expr,
                     int length, tn_formula **words) {
  bool is_one_run = s->kernel->axes[tn_last_axis(&s->k)].size % length == 0;
  if (is_one_run &&
      (read_words(w, s, point, expr, length, words) || compute_words(w, s, point, position, expr, length, words)))
    return;
  int size = tin_dtype_size(s->kernel->exprs[expr].dtype);
  for (int i = 0; i < length; i++) {
    tn_staged_point one = tn_staged_point_at(w, s, point->row, point->stage, point->step, F("$ + $", position, i));
    tn_formula *bits = F("(u32)($)$ << $", tn_type_of(size == 1 ? TIN_UINT8 : TIN_UINT16),
                         tn_staged_value(w, s, &one, expr), i * size % 4 * 8);
    words[i * size / 4] = i * size % 4 ? F("$ | $", words[i * size / 4], bits) : bits;
  }
}
