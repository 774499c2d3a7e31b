/* SORT kernels. A long row takes a sample sort: its keys are dealt into buckets, in their order, and each bucket is
 * sorted by itself. See library/sort.inc. */
#include "codegen/vector/ordered.h"

enum {
  COST_OF_A_KEY = 30,
  MOST_BUCKETS = 256,
  SMALL_BUCKET = 1 << 12, /* keys */
  CACHED_BUCKET = 1 << 15,
  LONG_ROW = 1 << 21,
};

static const tn_vector_choice scalars = {-1, 1};

static tn_type word_of(const tin_kernel *kernel) {
  const tin_expr *sort = &kernel->exprs[tn_find_op(kernel, TIN_OP_ARGSORT)];
  return tin_dtype_size(kernel->exprs[sort->src[0]].dtype) == 8 ? U64 : U32;
}

static void write_keys(tn_writer *w, const tn_row_task *task, int64_t n_parts, tn_formula *keys) {
  SCOPE {
    tn_simd at = tn_simd_copy(w, &task->at);
    tn_formula *position = tn_open_row(w, &at, task->part, n_parts);
    DO("$[$] = $", keys, position, tn_sort_key(w, &at.first));
  }
}

static void store_position(tn_writer *w, tn_simd *at, tn_formula *position) {
  tn_simd_set(at, tn_find_op(at->first.kernel, TIN_OP_ARGSORT), position);
  tn_simd_store(w, at, tn_stores_of(at->first.kernel));
}

static void sort_whole_rows(tn_writer *w, const tin_kernel *kernel, tn_nest *kept) {
  tn_type word = word_of(kernel);
  int64_t length = kernel->axes[kernel->n_kept].size;
  tn_row_task task = tn_open_row_tasks(w, kernel, scalars, kept, 1);
  tn_formula *keys = tn_take_local(w, "keys", word, 2 * length * tin_dtype_size(word.dtype));
  tn_formula *order = tn_take_local(w, "order", I32, 2 * length * 4);
  tn_open_block(w, &task.at, kept, task.block);
  write_keys(w, &task, 1, keys);
  LET(sorted, tn_pointer_to_const(I32), "sort<$>($, $, $)", word, keys, order,
      tn_extent(w, &task.at.first, kernel->n_kept));
  store_position(w, &task.at, F("$[$]", sorted, tn_open_row(w, &task.at, task.part, 1)));
}

/* A row has as many parts as buckets. */
typedef struct sample_sort {
  const tin_kernel *kernel;
  tn_nest *kept;
  int64_t length, n_buckets;
  tn_formula *keys, *dealt, *order, *positions, *bounds, *counts, *buckets; /* each with a stretch for each row */
} sample_sort;

/* Opens a phase, and gives the library's struct for the task's row. */
static tn_formula *open_row(tn_writer *w, const sample_sort *s, int64_t n_parts, tn_row_task *task) {
  *task = tn_open_row_tasks(w, s->kernel, scalars, s->kept, n_parts);
  tn_open_block(w, &task->at, s->kept, task->block);
  int64_t n = s->length, b = s->n_buckets;
  tn_formula *arrays[] = {s->keys, s->dealt, s->order, s->positions, s->bounds, s->counts, s->buckets};
  int64_t sizes[] = {n, 2 * n, 2 * n, n, MOST_BUCKETS, b * b, n};
  for (int i = 0; i < TN_COUNT(arrays); i++) arrays[i] = F("$ + $ * $", arrays[i], task->block, sizes[i]);
  return tn_constant(w, "row", (tn_type){.name = "sorted_row"},
                     F("{$, $, $}", n, b, tn_series(w, arrays, TN_COUNT(arrays))));
}

static void sort_in_buckets(tn_writer *w, const tin_kernel *kernel, tn_nest *kept, int64_t n_buckets) {
  tn_type word = word_of(kernel);
  int64_t length = kernel->axes[kernel->n_kept].size, all = kept->size * length;
  sample_sort s = {kernel, kept, length, n_buckets};
  s.keys = tn_take_shared(w, word, all);
  s.dealt = tn_take_shared(w, word, 2 * all);
  s.order = tn_take_shared(w, I32, 2 * all);
  s.positions = tn_take_shared(w, I32, all);
  s.bounds = tn_take_shared(w, I32, kept->size * MOST_BUCKETS);
  s.counts = tn_take_shared(w, I32, kept->size * n_buckets * n_buckets);
  s.buckets = tn_take_shared(w, tn_type_of(TIN_UINT8), all);

  tn_row_task task;
  tn_formula *row = open_row(w, &s, n_buckets, &task);
  NOTE("sort in buckets");
  write_keys(w, &task, n_buckets, F("($ *)$.keys", word, row));
  row = open_row(w, &s, 1, &task);
  DO("choose_bounds<$>(&$)", word, row);
  row = open_row(w, &s, n_buckets, &task);
  DO("count_buckets<$>(&$, $)", word, row, task.part);
  row = open_row(w, &s, n_buckets, &task);
  DO("deal_keys<$>(&$, $)", word, row, task.part);

  row = open_row(w, &s, n_buckets, &task);
  LET(first, I64, "start_of_bucket<$>(&$, $)", word, row, task.part);
  LET(end, I64, "start_of_bucket<$>(&$, $ + 1)", word, row, task.part);
  LET(sorted, tn_pointer_to_const(I32), "sort<$>(($ *)$.dealt + 2 * $, $.order + 2 * $, $ - $)", word, word, row, first,
      row, first, end, first);
  OPEN_FOR(place, tn_counter_type(length), first, end, 1);
  tn_simd_move(w, &task.at, kernel->n_kept, place);
  store_position(w, &task.at, tn_let(w, I32, F("$.positions[$ + $[$ - $]]", row, first, sorted, place, first)));
}

void tn_write_sort(tn_writer *w, const tin_kernel *kernel) {
  double cost = COST_OF_A_KEY * (double)tn_count_points(kernel, UINT32_MAX);
  tn_nest kept = tn_cut_kept(w, kernel, (tn_vector_choice){-1, 1, cost}, 1), rows = kept;
  tn_cut_nest(kernel, &rows, 1);
  int64_t length = kernel->axes[kernel->n_kept].size, n_parts = tn_count_row_parts(w, kernel, &rows, cost);
  int64_t most = TN_MIN(length / SMALL_BUCKET, MOST_BUCKETS), n_buckets = 1;
  bool pays = n_parts >= (length < LONG_ROW ? 4 : 2); /* dealing the keys costs half as much as sorting them */
  while (pays && 2 * n_buckets <= most && (n_buckets < 2 * n_parts || n_buckets * CACHED_BUCKET < length))
    n_buckets *= 2;
  if (n_buckets >= 4)
    sort_in_buckets(w, kernel, &rows, n_buckets);
  else
    sort_whole_rows(w, kernel, &kept);
}
