/* Sorting, and scatters, which sort their addresses.
 *
 * Each element becomes an unsigned key and its position, so no two compare equal and any method is stable. A block
 * sorts a stretch in shared memory with a bitonic network. Longer rows then merge stretches in pairs: each element
 * finds by bisection how many of the other stretch come before it.
 *
 * A scatter must apply the writes to one address in order, and without atomics. Sorting brings them together, and one
 * thread then applies each group. */
#include "codegen/gpu/writer.h"

enum { LONGEST_STRETCH = 2048, SHORT_SCATTER = 32 };

typedef struct sorter {
  tn_space rows, inner;
  tin_dtype key_dtype;
  const char *(*key)(tn_writer *writer, tn_frame *frame);
  bool stores_result;           /* the last pass runs the kernel's stores, and leaves nothing in scratch memory */
  const char *keys, *positions; /* in scratch memory, as (row, place) */
} sorter;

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

static const char *address_key(tn_writer *writer, tn_frame *frame) {
  return tn_print_value(writer->printer, frame, writer->kernel->exprs[writer->kernel->stores[0]].src[0]);
}

static tn_frame measure(tn_writer *writer, sorter *s) {
  tn_frame frame = tn_frame_new(writer->printer);
  tn_gpu_measure(writer, &frame, &s->rows, true);
  tn_gpu_measure(writer, &frame, &s->inner, true);
  return frame;
}

static void reserve_output(tn_writer *writer, sorter *s) {
  s->keys = tn_gpu_scratch(writer, s->key_dtype, s->rows.size * s->inner.size);
  s->positions = tn_gpu_scratch(writer, TIN_INT32, s->rows.size * s->inner.size);
}

/* Puts an element at `place` in `row`. */
static void deliver(tn_writer *writer, const sorter *s, const tn_frame *outer, bool is_last, const char *key,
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

/* Sorts each `stretch` of the `slots` in shared memory. */
static void print_bitonic_network(tn_writer *writer, const char *type, int stretch, int slots, int threads) {
  LINE("for (i32 span = 2; span <= %d; span *= 2) {", stretch);
  LINE("for (i32 gap = span / 2; gap > 0; gap /= 2) {");
  LINE("BARRIER();");
  LINE("for (i32 pair = thread; pair < %d; pair += %d) {", slots / 2, threads);
  LINE("const i32 low = 2 * pair - (pair & (gap - 1)), high = low ^ (2 * gap == span ? span - 1 : gap);");
  LINE("const %s low_key = keys[low], high_key = keys[high];", type);
  LINE("const i32 low_position = positions[low], high_position = positions[high];");
  LINE("if (high_key < low_key || (high_key == low_key && high_position < low_position)) {");
  LINE("keys[low] = high_key, keys[high] = low_key;");
  LINE("positions[low] = high_position, positions[high] = low_position;");
  for (int i = 0; i < 4; i++) LINE("}");
  LINE("BARRIER();");
}

/* Opens a loop over the block's slots, each of which stands for a `place` in a `row`. */
static void open_slots(tn_writer *writer, const sorter *s, int stretch, int slots, int threads) {
  const char *per_row = tn_gpu_number(writer, tn_round_up(s->inner.size, stretch));
  LINE("for (i32 slot = thread; slot < %d; slot += %d) {", slots, threads);
  LINE("const i64 number = (i64)block * %d + slot, row = number / %s;", slots, per_row);
  LINE("const i32 place = number %% %s;", per_row);
}

static void sort_stretches(tn_writer *writer, sorter *s, int stretch) {
  const char *type = tn_type_name(s->key_dtype);
  bool is_last = stretch >= s->inner.size;
  int slots = TN_MAX(stretch, 256), threads = TN_MIN(slots / 2, writer->gpu->max_threads);
  int64_t total = s->rows.size * tn_round_up(s->inner.size, stretch);
  if (!is_last || !s->stores_result) reserve_output(writer, s);
  tn_gpu_begin_pass(writer, tn_ceil_div(total, slots), threads, slots * (4 + tin_dtype_size(s->key_dtype)));
  tn_frame frame = measure(writer, s);
  const char *exists = TEXT("row < %s && place < %s", s->rows.count, s->inner.count);
  LINE("LOCAL i32 *positions = (LOCAL i32 *)shared;");
  LINE("LOCAL %s *keys = (LOCAL %s *)(positions + %d);", type, type, slots);

  open_slots(writer, s, stretch, slots, threads);
  LINE("positions[slot] = place;");
  LINE("keys[slot] = ~(%s)0;", type);
  LINE("if (%s) {", exists);
  tn_frame element = tn_frame_copy(writer->printer, &frame);
  tn_gpu_place(writer, &element, &s->rows, "row");
  tn_gpu_place(writer, &element, &s->inner, "place");
  /* A scatter's key is its address with the axes that only shift it at zero. */
  for (int axis = 0; axis < writer->kernel->n_kept; axis++)
    if (!element.axes[axis]) element.axes[axis] = "0";
  LINE("keys[slot] = %s;", s->key(writer, &element));
  LINE("}");
  LINE("}");

  print_bitonic_network(writer, type, stretch, slots, threads);
  open_slots(writer, s, stretch, slots, threads);
  LINE("if (%s) {", exists);
  deliver(writer, s, &frame, is_last, "keys[slot]", "positions[slot]");
  LINE("}");
  LINE("}");
  tn_gpu_end_pass(writer);
}

/* Merges sorted stretches of `length` in pairs, from the scratch memory of `from` to that of `s`. */
static void merge_stretches(tn_writer *writer, sorter *s, const sorter *from, int64_t length) {
  const char *type = tn_type_name(s->key_dtype), *size = tn_gpu_number(writer, s->inner.size);
  const char *stretch = tn_gpu_number(writer, length);
  int threads = tn_gpu_block_size(writer);
  tn_gpu_begin_pass(writer, tn_ceil_div(s->rows.size * s->inner.size, threads), threads, 0);
  tn_frame frame = measure(writer, s);
  LINE("const i64 number = (i64)block * %d + thread, row = number / %s, mine = number %% %s;", threads, size, size);
  LINE("if (row >= %s || mine >= %s) return;", s->rows.count, s->inner.count);
  LINE("GLOBAL const %s *keys = %s + row * %s;", type, from->keys, size);
  LINE("const %s key = keys[mine];", type);
  LINE("const i64 other = (mine & -%s) ^ %s;", stretch, stretch);
  LINE("i64 low = other, high = min(other + %s, (i64)%s);", stretch, s->inner.count);
  LINE("while (low < high) {");
  LINE("const i64 middle = (low + high) >> 1;");
  LINE("if (keys[middle] < key || (keys[middle] == key && other < mine)) low = middle + 1; else high = middle;");
  LINE("}");
  LINE("const i64 place = (mine & ~(i64)%s) + low - other;", stretch);
  deliver(writer, s, &frame, 2 * length >= s->inner.size, "key", TEXT("%s[number]", from->positions));
  tn_gpu_end_pass(writer);
}

static void sort_rows(tn_writer *writer, sorter *s) {
  int stretch =
      tn_power_of_two(s->inner.size, 2, s->inner.size > LONGEST_STRETCH ? LONGEST_STRETCH / 2 : LONGEST_STRETCH);
  sort_stretches(writer, s, stretch);
  if (stretch >= s->inner.size) return;
  sorter spare = *s;
  reserve_output(writer, &spare);
  for (int64_t length = stretch; length < s->inner.size; length *= 2) {
    sorter from = *s;
    *s = spare;
    merge_stretches(writer, s, &from, length);
    spare = from;
  }
}

void tn_gpu_sort(tn_writer *writer) {
  const tin_kernel *kernel = writer->kernel;
  bool is_wide = tin_dtype_size(kernel->exprs[find_argsort(kernel)->src[0]].dtype) == 8;
  sorter s = {.rows = tn_space_of(kernel, tn_kept_axes(kernel), -1),
              .inner = tn_space_of(kernel, tn_inner_axes(kernel), -1),
              .key_dtype = is_wide ? TIN_UINT64 : TIN_UINT32,
              .key = value_key,
              .stores_result = true};
  if (s.inner.size > 0) sort_rows(writer, &s);
}

static void scatter_by_threads(tn_writer *writer, tn_space kept, tn_space inner) {
  int threads = tn_power_of_two(kept.size, 32, tn_gpu_block_size(writer));
  tn_gpu_begin_pass(writer, tn_ceil_div(kept.size, threads), threads, 0);
  tn_frame frame = tn_frame_new(writer->printer);
  tn_gpu_measure(writer, &frame, &kept, true);
  tn_gpu_measure(writer, &frame, &inner, true);
  const char *point = LET("i64", "(i64)block * %d + thread", threads);
  LINE("if (%s >= %s) return;", point, kept.count);
  tn_gpu_place(writer, &frame, &kept, point);
  LINE("for (%s at = 0; at < %s; at++) {", tn_counter_type(inner.size), inner.count);
  tn_gpu_place(writer, &frame, &inner, "at");
  tn_print_stores(writer->printer, &frame, writer->kernel->stores, 1);
  LINE("}");
  tn_gpu_end_pass(writer);
}

/* One thread for each sorted write and each point of `shifts`. The first of a group applies all of it. */
static void scatter_groups(tn_writer *writer, sorter *s, tn_space shifts) {
  int threads = tn_gpu_block_size(writer);
  int width = tn_gpu_vector_width(writer, writer->kernel->stores, 1, tn_space_last(&shifts));
  int64_t total = s->rows.size * s->inner.size * shifts.size / width;
  const char *size = tn_gpu_number(writer, s->inner.size), *n_shifts = tn_gpu_number(writer, shifts.size / width);
  const char *type = tn_counter_type(total * width);
  tn_gpu_begin_pass(writer, tn_ceil_div(total, threads), threads, 0);
  tn_frame frame = measure(writer, s);
  tn_gpu_measure(writer, &frame, &shifts, true);
  LINE("const %s number = (%s)block * %d + thread, shift = number %% %s * %d;", type, type, threads, n_shifts, width);
  LINE("const %s first = number / %s, row = first / %s, end = row * %s + %s;", type, n_shifts, size, size,
       s->inner.count);
  LINE("if (row >= %s || first >= end || shift >= %s) return;", s->rows.count, shifts.count);
  LINE("if (first %% %s != 0 && %s[first - 1] == %s[first]) return;", size, s->keys, s->keys);
  tn_gpu_place(writer, &frame, &s->rows, "row");
  tn_run points = tn_gpu_run(writer, &frame, &shifts, "shift", width, false);
  LINE("for (%s at = first; at < end && %s[at] == %s[first]; at++) {", type, s->keys, s->keys);
  tn_run run = tn_gpu_move_run(writer, &points, &s->inner, TEXT("%s[at]", s->positions));
  tn_gpu_store(writer, &run, writer->kernel->stores, 1);
  LINE("}");
  tn_gpu_end_pass(writer);
}

void tn_gpu_scatter(tn_writer *writer) {
  const tin_kernel *kernel = writer->kernel;
  const tin_expr *store = &kernel->exprs[kernel->stores[0]];
  uint32_t kept = tn_kept_axes(kernel), rows = tin_kernel_affine(kernel, store->src[0]).irregular & kept;
  sorter s = {.rows = tn_space_of(kernel, rows, -1),
              .inner = tn_space_of(kernel, tn_inner_axes(kernel), -1),
              .key_dtype = kernel->buffers[store->slot].size <= UINT32_MAX ? TIN_UINT32 : TIN_UINT64,
              .key = address_key};
  tn_space points = tn_space_of(kernel, kept, -1);
  if (s.inner.size == 0) return;
  if (s.inner.size <= SHORT_SCATTER || points.size >= tn_gpu_full_load(writer)) {
    scatter_by_threads(writer, points, s.inner);
    return;
  }
  sort_rows(writer, &s);
  scatter_groups(writer, &s, tn_space_of(kernel, kept & ~rows, -1));
}
