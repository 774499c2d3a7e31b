/* Sorting, with the merges of merges.cu.
 *
 * Each element becomes an unsigned key and its position. A block sorts a stretch in shared memory. Longer rows then
 * merge stretches in pairs, with one pass for each doubling. */
#include "codegen/gpu/sort.h"

extern const char tn_embedded_merges[];

/* The slots that a thread owns. A small sort waits on each thread's steps, so it spreads over more threads. */
enum { LARGE_SHARE = 8, SMALL_SHARE = 4 };
enum { MAX_SLOTS = 2048, MIN_THREADS = 64 };

typedef struct block_shape {
  int threads, slots;
} block_shape;

static const tin_expr *find_argsort(const tin_kernel *kernel) {
  const tin_expr *expr = kernel->exprs;
  while (expr->op != TIN_OP_ARGSORT) expr++;
  return expr;
}

static const char *value_key(tn_writer *writer, tn_frame *frame) {
  const tin_expr *sort = find_argsort(writer->kernel);
  tin_dtype dtype = writer->kernel->exprs[sort->src[0]].dtype;
  int bits = tin_dtype_size(dtype) == 8 ? 64 : 32;
  const char *x = tn_print_value(writer->printer, frame, sort->src[0]), *type = bits == 64 ? "u64" : "u32";
  const char *top = TEXT("((%s)1 << %d)", type, bits - 1), *key;
  if (tin_dtype_is_float(dtype)) {
    x = LET(TEXT("f%d", bits), "%s", tn_cast_text(writer->printer, bits == 64 ? TIN_FLOAT64 : TIN_FLOAT32, dtype, x));
    const char *raw = LET(type, "bits_from_f%d(%s)", bits, x);
    /* NaN is the largest, and the two zeros are equal. */
    key = LET(type, "%s != %s ? ~(%s)0 : %s < 0 ? ~%s : %s | %s", x, x, type, x, raw, raw, top);
  } else {
    key = LET(type, "(%s)%s ^ %s", type, x, tin_dtype_is_unsigned(dtype) ? "0" : top);
  }
  return sort->value.i ? TEXT("~%s", key) : key;
}

static void reserve_output(tn_writer *writer, tn_sorter *s) {
  s->keys = tn_gpu_scratch(writer, s->key_dtype, s->rows.size * s->inner.size);
  s->positions = tn_gpu_scratch(writer, TIN_INT32, s->rows.size * s->inner.size);
}

/* Puts an element at `place` in `row`. */
static void deliver(tn_writer *writer, const tn_sorter *s, const tn_frame *outer, bool is_last, const char *key,
                    const char *position) {
  const tin_kernel *kernel = writer->kernel;
  if (is_last && s->stores_result) {
    tn_frame frame = tn_frame_copy(writer->printer, outer);
    tn_gpu_place(writer, &frame, &s->rows, "row");
    tn_gpu_place(writer, &frame, &s->inner, "place");
    tn_frame_name(&frame, (int)(find_argsort(kernel) - kernel->exprs), position);
    tn_print_stores(writer->printer, &frame, kernel->stores, kernel->n_stores);
    return;
  }
  LINE("%s[row * %s + place] = %s;", s->keys, tn_gpu_number(writer, s->inner.size), key);
  LINE("%s[row * %s + place] = %s;", s->positions, tn_gpu_number(writer, s->inner.size), position);
}

/* Starts a pass whose blocks have `keys` and `positions` in shared memory, and two more integers at `bounds`. */
static tn_frame begin_pass(tn_writer *writer, tn_sorter *s, block_shape shape, int64_t blocks) {
  const char *type = tn_type_name(s->key_dtype);
  int room = shape.slots + shape.slots / 32 + 2;
  tn_gpu_begin_pass(writer, blocks, shape.threads, room * (tin_dtype_size(s->key_dtype) + 4) + 8);
  tn_frame frame = tn_frame_new(writer->printer);
  tn_gpu_measure(writer, &frame, &s->rows, true);
  tn_gpu_measure(writer, &frame, &s->inner, true);
  LINE("LOCAL %s *keys = (LOCAL %s *)shared;", type, type);
  LINE("LOCAL i32 *positions = (LOCAL i32 *)(keys + %d), *bounds = positions + %d;", room, room);
  return frame;
}

/* Opens a loop over the block's slots, each of which stands for a `place` in a `row`. Rows are padded to whole
 * stretches. Gives the condition that the slot is not padding. */
static const char *open_slots(tn_writer *writer, const tn_sorter *s, block_shape shape, int stretch) {
  int64_t padded = tn_round_up(s->inner.size, stretch);
  const char *per_row = tn_gpu_number(writer, padded), *type = tn_counter_type(s->rows.size * padded);
  LINE("#pragma unroll 4");
  LINE("for (i32 turn = 0; turn < %d; turn++) {", shape.slots / shape.threads);
  LINE("const i32 slot = turn * %d + thread;", shape.threads);
  LINE("const %s number = (%s)block * SLOTS + slot, row = number / %s;", type, type, per_row);
  LINE("const i32 place = number %% %s;", per_row);
  return TEXT("row < %s && place < %s", s->rows.count, s->inner.count);
}

static void end_pass(tn_writer *writer, const tn_sorter *s, const tn_frame *frame, block_shape shape, int stretch,
                     bool is_last) {
  LINE("if (%s) {", open_slots(writer, s, shape, stretch));
  deliver(writer, s, frame, is_last, "keys[SLOT(slot)]", "positions[SLOT(slot)]");
  LINE("}");
  LINE("}");
  tn_gpu_end_pass(writer);
}

/* Padding has the largest key and comes last, so a stable sort leaves it last. */
static void sort_stretches(tn_writer *writer, tn_sorter *s, block_shape shape, int stretch) {
  bool is_last = stretch >= s->inner.size;
  if (!is_last || !s->stores_result) reserve_output(writer, s);
  int64_t total = s->rows.size * tn_round_up(s->inner.size, stretch);
  tn_frame frame = begin_pass(writer, s, shape, tn_ceil_div(total, shape.slots));

  const char *exists = open_slots(writer, s, shape, stretch);
  LINE("key_type key = ~(key_type)0;");
  LINE("if (%s) {", exists);
  tn_frame element = tn_frame_copy(writer->printer, &frame);
  tn_gpu_place(writer, &element, &s->rows, "row");
  tn_gpu_place(writer, &element, &s->inner, "place");
  for (int axis = 0; axis < writer->kernel->n_kept; axis++)
    if (!element.axes[axis]) element.axes[axis] = "0";
  LINE("key = %s;", s->key(writer, &element));
  LINE("}");
  LINE("keys[SLOT(slot)] = key, positions[SLOT(slot)] = place;");
  LINE("}");
  LINE("sort_slots(thread, keys, positions, %d);", stretch);
  end_pass(writer, s, &frame, shape, stretch, is_last);
}

/* Merges sorted stretches of `length` in pairs, from the scratch memory of `from` to that of `s`. A block finds the
 * parts of a pair that make up its slots of the result, and merges those in shared memory. */
static void merge_stretches(tn_writer *writer, tn_sorter *s, const tn_sorter *from, block_shape shape, int64_t length) {
  int per_row = (int)tn_ceil_div(s->inner.size, shape.slots);
  const char *stretch = tn_gpu_number(writer, length);
  tn_frame frame = begin_pass(writer, s, shape, s->rows.size * per_row);
  LINE("const i32 first = block %% %d * SLOTS, before = first %% (2 * (i64)%s);", per_row, stretch);
  LINE("if (block / %d >= %s || first >= %s) return;", per_row, s->rows.count, s->inner.count);
  LINE("const i64 pair = (i64)(block / %d) * %s + first - before;", per_row, tn_gpu_number(writer, s->inner.size));
  LINE("const i32 remaining = %s - (first - before), n_own = min(remaining - before, SLOTS);", s->inner.count);
  LINE("const i32 n_left = min(remaining, (i32)%s), n_right = min(remaining - n_left, (i32)%s);", stretch, stretch);
  LINE("if (thread < 2) bounds[thread] = taken_from_left(%s + pair, n_left, n_right, before + thread * n_own);",
       from->keys);
  LINE("BARRIER();");
  LINE("const i32 taken = bounds[0], split = bounds[1] - taken;");
  LINE("EACH(i) {");
  LINE("const i32 slot = i * %d + thread, own = min(slot, n_own - 1);", shape.threads);
  LINE("const i64 source = pair + (own < split ? taken + own : n_left + (before - taken) + (own - split));");
  LINE("keys[SLOT(slot)] = %s[source] | (slot < n_own ? 0 : ~(key_type)0);", from->keys);
  LINE("positions[SLOT(slot)] = %s[source];", from->positions);
  LINE("}");
  LINE("BARRIER();");
  LINE("merge(thread, keys, positions, 0, split, SLOTS);");
  end_pass(writer, s, &frame, shape, shape.slots, 2 * length >= s->inner.size);
}

void tn_gpu_sort_rows(tn_writer *writer, tn_sorter *s) {
  bool is_small = s->rows.size * s->inner.size < tn_gpu_full_load(writer) * SMALL_SHARE;
  int share = is_small ? SMALL_SHARE : LARGE_SHARE;
  int most_threads = TN_MIN(MAX_SLOTS / share, writer->gpu->max_threads);
  int stretch = tn_power_of_two(s->inner.size, 2, most_threads * share);
  block_shape shape = {.threads = TN_MAX(stretch / share, MIN_THREADS)};
  shape.slots = shape.threads * share;
  LINE("#define SLOTS %d", shape.slots);
  LINE("#define SHARE %d", share);
  LINE("typedef %s key_type;", tn_type_name(s->key_dtype));
  tn_text_add(&writer->printer->text, "%s", tn_embedded_merges);

  sort_stretches(writer, s, shape, stretch);
  if (stretch >= s->inner.size) return;
  tn_sorter spare = *s;
  reserve_output(writer, &spare);
  for (int64_t length = stretch; length < s->inner.size; length *= 2) {
    tn_sorter from = *s;
    *s = spare;
    merge_stretches(writer, s, &from, shape, length);
    spare = from;
  }
}

void tn_gpu_sort(tn_writer *writer) {
  const tin_kernel *kernel = writer->kernel;
  bool is_wide = tin_dtype_size(kernel->exprs[find_argsort(kernel)->src[0]].dtype) == 8;
  tn_sorter s = {.rows = tn_space_of(kernel, tn_kept_axes(kernel), -1),
                 .inner = tn_space_of(kernel, tn_inner_axes(kernel), -1),
                 .key_dtype = is_wide ? TIN_UINT64 : TIN_UINT32,
                 .key = value_key,
                 .stores_result = true};
  if (s.inner.size > 0) tn_gpu_sort_rows(writer, &s);
}
