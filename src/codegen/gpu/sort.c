/* Sorting, with the merges of merges.inc.
 *
 * Each element becomes an unsigned key and its position. A block sorts a run of them in shared memory. Longer rows then
 * merge runs in pairs, with one pass for each doubling. */
#include "codegen/gpu/sort.h"

/* The slots that a thread owns. A small sort waits on each thread's steps, so it spreads over more threads. */
enum { LARGE_SHARE = 8, SMALL_SHARE = 4 };
enum { MAX_SLOTS = 2048, MIN_THREADS = 64 };

typedef struct sorting_block {
  int threads, share, slots;
  tn_iteration at;
  tn_formula *keys, *positions, *bounds; /* in shared memory; there are two bounds */
  tn_formula *slot, *row, *rank;         /* in the loop of open_slots */
} sorting_block;

static void reserve_output(tn_writer *w, tn_sorter *s) {
  s->keys = tn_take_scratch(w, s->key_type.dtype, s->rows.size * s->inner.size);
  s->positions = tn_take_scratch(w, TIN_INT32, s->rows.size * s->inner.size);
}

static tn_formula *in_slot(tn_writer *w, tn_formula *array, tn_formula *slot) {
  return F("$[padded<i32>($)]", array, slot);
}

static void begin_pass(tn_writer *w, tn_sorter *s, sorting_block *b, int64_t blocks) {
  tin_dtype dtype = s->key_type.dtype;
  tn_type integers = tn_pointer_in(TN_LOCAL, TIN_INT32);
  int room = b->slots + b->slots / 32 + 2;
  tn_begin_pass(w, blocks, b->threads, room * (tin_dtype_size(dtype) + 4) + 8);
  b->at = tn_iteration_new(w, s->kernel);
  tn_measure(w, &b->at, &s->rows, true);
  tn_measure(w, &b->at, &s->inner, true);
  b->keys = tn_constant(w, "keys", tn_pointer_in(TN_LOCAL, dtype), tn_shared_as(w, dtype, 0));
  b->positions = tn_constant(w, "positions", integers, F("($)($ + $)", integers, b->keys, room));
  b->bounds = tn_constant(w, "bounds", integers, F("$ + $", b->positions, room));
}

/* Opens a loop over the block's slots, each of which stands for a rank in a row. Rows are padded to whole runs. Gives
 * the condition that the slot is not padding. */
static tn_formula *open_slots(tn_writer *w, const tn_sorter *s, sorting_block *b, int run) {
  int64_t padded = tn_round_up(s->inner.size, run);
  tn_type type = tn_counter_type(s->rows.size * padded);
  OPEN_FOR(i, I32, 0, b->share, 1);
  w->block->unroll = 4;
  b->slot = tn_constant(w, "slot", I32, F("$ * $ + $", i, b->threads, w->grid->thread));
  LET(number, type, "($)$ * $ + $", type, w->grid->block, b->slots, b->slot);
  b->row = tn_constant(w, "row", type, F("$ / $", number, padded));
  b->rank = tn_constant(w, "rank", I32, F("$ % $", number, padded));
  return F("$ < $ && $ < $", b->row, s->rows.points, b->rank, s->inner.points);
}

static tn_iteration locate_slot(tn_writer *w, const tn_sorter *s, const sorting_block *b) {
  tn_iteration at = tn_iteration_copy(w, &b->at);
  for (int axis = 0; axis < s->kernel->n_kept; axis++) at.counters[axis] = F("0");
  tn_locate(w, &at, &s->rows, b->row);
  tn_locate(w, &at, &s->inner, b->rank);
  return at;
}

static void write_slots(tn_writer *w, const tn_sorter *s, sorting_block *b, int run, bool is_last) {
  tn_open_if(w, open_slots(w, s, b, run));
  if (is_last && s->kernel->kind == TIN_KERNEL_SORT) {
    tn_iteration at = locate_slot(w, s, b);
    at.values[tn_find_op(s->kernel, TIN_OP_ARGSORT)] = in_slot(w, b->positions, b->slot);
    tn_store_at(w, &at, tn_stores_of(s->kernel));
  } else {
    DO("$[$ * $ + $] = $", s->keys, b->row, s->inner.size, b->rank, in_slot(w, b->keys, b->slot));
    DO("$[$ * $ + $] = $", s->positions, b->row, s->inner.size, b->rank, in_slot(w, b->positions, b->slot));
  }
}

/* Padding has the largest key and comes last, so a stable sort leaves it last. */
static void sort_runs(tn_writer *w, tn_sorter *s, sorting_block *b, int run) {
  bool is_last = run >= s->inner.size;
  if (!is_last || s->kernel->kind != TIN_KERNEL_SORT) reserve_output(w, s);
  begin_pass(w, s, b, tn_ceil_div(s->rows.size * tn_round_up(s->inner.size, run), b->slots));
  tn_cut_grid(w, s->kernel, &s->rows, tn_round_up(s->inner.size, run), b->slots);
  NOTE("sort of runs of %d", run);
  SCOPE {
    tn_formula *exists = open_slots(w, s, b, run);
    VAR(key, s->key_type, "~($)0", s->key_type);
    IF ("$", exists) {
      tn_iteration at = locate_slot(w, s, b);
      DO("$ = $", key, s->key(w, &at));
    }
    DO("$ = $", in_slot(w, b->keys, b->slot), key);
    DO("$ = $", in_slot(w, b->positions, b->slot), b->rank);
  }
  DO("sort_slots<$, $>($, $, $, $)", b->share, s->key_type, w->grid->thread, b->keys, b->positions, run);
  write_slots(w, s, b, run, is_last);
}

/* Merges sorted runs of `length` in pairs, from the scratch memory of `from` to that of `s`. A block finds the parts of
 * a pair that make up its slots of the result, and merges those in shared memory. */
static void merge_runs(tn_writer *w, tn_sorter *s, const tn_sorter *from, sorting_block *b, int64_t length) {
  int64_t per_row = tn_ceil_div(s->inner.size, b->slots);
  begin_pass(w, s, b, s->rows.size * per_row);
  tn_cut_grid(w, s->kernel, &s->rows, 1, 1);
  NOTE("merge of sorted runs");
  tn_formula *thread = w->grid->thread, *row = F("$ / $", w->grid->block, per_row);
  LET(first, I32, "$ % $ * $", w->grid->block, per_row, b->slots);
  LET(before, I32, "$ % (2 * (i64)$)", first, length);
  IF ("$ >= $ || $ >= $", row, s->rows.points, first, s->inner.points) ADD(TN_RETURN);
  LET(pair, I64, "(i64)$ * $ + $ - $", row, s->inner.size, first, before);
  LET(remaining, I32, "$ - ($ - $)", s->inner.points, first, before);
  LET(n_own, I32, "min($ - $, $)", remaining, before, b->slots);
  LET(n_left, I32, "min($, (i32)$)", remaining, length);
  LET(n_right, I32, "min($ - $, (i32)$)", remaining, n_left, length);
  IF ("$ < 2", thread)
    DO("$[$] = merge_path<0, GLOBAL, $>($ + $, 0, $, $, $ + $ * $)", b->bounds, thread, s->key_type, from->keys, pair,
       n_left, n_right, before, thread, n_own);
  ADD(TN_BARRIER);
  LET(taken, I32, "$[0]", b->bounds);
  LET(split, I32, "$[1] - $", b->bounds, taken);
  FOR (i, I32, 0, b->share, 1) {
    w->block->unroll = TN_UNROLL_ALL;
    LET(slot, I32, "$ * $ + $", i, b->threads, thread);
    LET(own, I32, "min($, $ - 1)", slot, n_own);
    LET(source, I64, "$ + ($ < $ ? $ + $ : $ + ($ - $) + ($ - $))", pair, own, split, taken, own, n_left, before, taken,
        own, split);
    DO("$ = $[$] | ($ < $ ? 0 : ~($)0)", in_slot(w, b->keys, slot), from->keys, source, slot, n_own, s->key_type);
    DO("$ = $[$]", in_slot(w, b->positions, slot), from->positions, source);
  }
  ADD(TN_BARRIER);
  DO("merge<$, $>($, $, $, 0, $, $)", b->share, s->key_type, thread, b->keys, b->positions, split, b->slots);
  write_slots(w, s, b, b->slots, 2 * length >= s->inner.size);
}

void tn_sort_rows(tn_writer *w, tn_sorter *s) {
  int share = s->rows.size * s->inner.size < tn_full_load(w) * SMALL_SHARE ? SMALL_SHARE : LARGE_SHARE;
  int run = tn_power_of_two(s->inner.size, 2, TN_MIN(MAX_SLOTS, w->gpu->max_threads * share));
  int threads = TN_MAX(run / share, MIN_THREADS);
  sorting_block b = {threads, share, threads * share};
  sort_runs(w, s, &b, run);
  if (run >= s->inner.size) return;
  tn_sorter spare = *s;
  reserve_output(w, &spare);
  for (int64_t length = run; length < s->inner.size; length *= 2) {
    tn_sorter from = *s;
    *s = spare;
    merge_runs(w, s, &from, &b, length);
    spare = from;
  }
}

void tn_gpu_sort(tn_writer *w, const tin_kernel *kernel) {
  int source = kernel->exprs[tn_find_op(kernel, TIN_OP_ARGSORT)].src[0];
  tn_sorter s = {kernel, tn_nest_over(kernel, tn_kept_axes(kernel), -1),
                 tn_nest_over(kernel, tn_inner_axes(kernel), -1),
                 tin_dtype_size(kernel->exprs[source].dtype) == 8 ? U64 : U32, tn_sort_key};
  if (s.inner.size > 0) tn_sort_rows(w, &s);
}
