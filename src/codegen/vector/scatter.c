/* SCATTER kernels. Many updates of a small table that combine go into a table for each part of the row, and a later
 * phase combines those. Otherwise each of several tasks owns some of the table: it looks at every update, and makes
 * those that fall to it, in their order. */
#include "codegen/vector/ordered.h"

enum {
  SHARED_CACHE_BYTES = 8 << 20,
  WRITES_AHEAD = 8,
  LISTED_AT_ONCE = 1024, /* updates that an owner looks at before it makes its own */
  COST_OF_A_LOOK = 7,
  COST_OF_A_MISS = 25, /* in a large table, with several in flight */
};

/* Opens the loop along one written row, and prefetches for a later write. */
static void open_prefetching_row(tn_writer *w, tn_simd *at, const tn_loop *loop, const tn_box *box) {
  const tin_kernel *kernel = at->first.kernel;
  const tin_expr *store = &kernel->exprs[kernel->stores[0]];
  int axis = kernel->n_kept;
  tn_simd later = tn_simd_along(w, at, -1, 1);
  tn_formula *extent = tn_extent(w, &at->first, axis);
  tn_simd_move(w, &later, axis, F("min((i64)$ + $, $ - 1)", at->first.counters[axis], WRITES_AHEAD, extent));
  tn_simd_hoist(w, &later, TN_ROOT(store->src[0]), 1u << loop->axis);
  tn_simd_move(w, &later, loop->axis, tn_open_loop(w, at, loop, box));
  DO("prefetch($, 0, 2)", tn_address_at(w, &later.first, store));
}

typedef struct scattering {
  const tin_kernel *kernel;
  const tin_expr *store;
  const tin_kernel_buffer *table;
  int64_t table_bytes;
  tn_vector_choice vectors;
  tn_nest kept;
} scattering;

/* The loop over vectors goes inside the ordered one, so that it runs along whole rows. This opens the others. */
static tn_box open_outer_loops(tn_writer *w, const scattering *s, tn_simd *at, tn_formula *block) {
  tn_box box = tn_find_block(w, at, &s->kept, block);
  for (int i = 0; i < s->kept.count - (at->axis >= 0); i++) tn_open_loop(w, at, &s->kept.loops[i], &box);
  return box;
}

static void write_update(tn_writer *w, const scattering *s, tn_simd *at, const tn_box *box, bool prefetches) {
  if (at->axis >= 0) {
    const tn_loop *loop = &s->kept.loops[s->kept.count - 1];
    tn_simd_hoist(w, at, tn_stores_of(s->kernel), 1u << at->axis);
    if (prefetches && s->table_bytes >= TN_MIN_PREFETCHED_BYTES)
      open_prefetching_row(w, at, loop, box);
    else
      tn_open_loop(w, at, loop, box);
    if (prefetches) tn_prefetch_ahead(w, at, tn_stores_of(s->kernel), s->kernel->n_kept, WRITES_AHEAD);
  }
  tn_simd_store(w, at, tn_stores_of(s->kernel));
}

/* Tables that are merged must be cheap beside the updates, and round no more than one does. */
static int64_t count_tables(tn_writer *w, const scattering *s, int64_t n_parts) {
  tin_op combine = s->store->combine;
  bool merges = combine && combine != TIN_OP_MUL && tin_dtype_size(s->table->dtype) >= 4 && s->kernel->n_scalars == 0;
  if (!merges || s->table_bytes > w->cpu->cache_bytes) return 1;
  return TN_MIN(n_parts, tn_count_points(s->kernel, UINT32_MAX) / (8 * TN_MAX(s->table->size, 1)));
}

static void scatter_to_tables(tn_writer *w, scattering *s, int64_t n_tables) {
  tin_dtype dtype = s->table->dtype;
  tin_op combine = s->store->combine;
  tn_type type = tn_type_of(dtype);
  int64_t size = s->table->size, stride = tn_round_up(size, TN_CACHE_LINE);
  tn_formula *tables = tn_take_shared(w, type, n_tables * stride);
  for (int i = 0; i < s->kept.count; i++)
    s->kept.loops[i].block = tn_round_up(s->kernel->axes[s->kept.loops[i].axis].size, s->kept.loops[i].step);

  tn_row_task task = tn_open_row_tasks(w, s->kernel, s->vectors, &s->kept, n_tables);
  NOTE("scatter into a table for each part");
  LET(own, tn_pointer_to(type), "$ + $ * $", tables, task.part, stride);
  w->buffers[s->store->slot] = own;
  bool adds_floats = combine == TIN_OP_ADD && tin_dtype_is_float(dtype); /* only -0 leaves every float as it is */
  FOR (i, I64, 0, size, 1) {
    DO("$[$] = $", own, i,
       adds_floats ? tn_literal(w, dtype, (tin_scalar){.f = -0.0}) : tn_identity_literal(w, combine, dtype));
  }
  tn_box box = open_outer_loops(w, s, &task.at, task.block);
  tn_open_row(w, &task.at, task.part, n_tables);
  write_update(w, s, &task.at, &box, true);

  int64_t share = tn_round_up(tn_ceil_div(TN_TASK_COST, n_tables), TN_CACHE_LINE);
  tn_simd at = tn_open_phase(w, s->kernel, tn_ceil_div(size, share));
  tn_interval range = tn_declare_interval(w, "element", F("$ * $", w->phase->task, share), share, tn_number(w, size));
  OPEN_FOR(part, I64, 0, n_tables, 1);
  OPEN_FOR(i, I64, range.start, range.end, 1);
  LET(old, type, "$[$]", w->buffers[s->store->slot], i);
  LET(next, type, "($)[$ * $ + $]", tables, part, stride, i);
  DO("$[$] = $", w->buffers[s->store->slot], i, tn_simd_operate(w, &at, combine, dtype, old, next));
}

/* An owner must be able to tell a whole row of vectors by the address of its first element. */
static bool gains_by_owners(const scattering *s, int64_t n_owners) {
  int axis = s->vectors.axis;
  if (n_owners < 2 || (axis >= 0 && tin_kernel_affine(s->kernel, s->store->src[0]).irregular >> axis & 1)) return false;
  int64_t width = axis < 0 ? 1 : TN_MIN(s->kept.loops[s->kept.count - 1].block, s->kernel->axes[axis].size);
  double each = s->vectors.cost * (double)width / (double)tn_count_points(s->kernel, UINT32_MAX);
  if (s->table_bytes > SHARED_CACHE_BYTES) each += COST_OF_A_MISS;
  return COST_OF_A_LOOK + 1.25 * each / (double)n_owners < 0.85 * each;
}

/* Cache lines are dealt to the owners by a hash, since the popular places of a table tend to be neighbours. */
static void scatter_by_owners(tn_writer *w, scattering *s, int64_t n_owners) {
  int axis = s->kernel->n_kept;
  int64_t length = s->kernel->axes[axis].size;
  tn_row_task task = tn_open_row_tasks(w, s->kernel, s->vectors, &s->kept, n_owners);
  NOTE("scatter by owners");
  tn_type counter = tn_counter_type(length);
  tn_formula *list = tn_take_local(w, "list", counter, (int64_t)LISTED_AT_ONCE * 8);
  tn_box box = open_outer_loops(w, s, &task.at, task.block);
  OPEN_FOR(first, I64, 0, length, LISTED_AT_ONCE);
  VAR(n_listed, I64, "0");
  FOR (update, counter, first, F("min($ + $, $)", first, LISTED_AT_ONCE, length), 1) {
    tn_simd look = tn_simd_along(w, &task.at, -1, 1);
    tn_simd_move(w, &look, axis, update);
    if (s->vectors.axis >= 0) tn_simd_move(w, &look, s->vectors.axis, box.along[s->vectors.axis].start);
    LET(line, U32, "(u64)$ / $", tn_value_at(w, &look.first, s->store->src[0]),
        TN_CACHE_LINE / tin_dtype_size(s->table->dtype));
    DO("$[$] = $", list, n_listed, update);
    DO("$ += (i64)((u64)(u32)($ * (u32)2654435761) * $ >> 32) == $", n_listed, line, n_owners, task.part);
  }
  OPEN_FOR(listed, I64, 0, n_listed, 1);
  tn_simd_move(w, &task.at, axis, tn_let(w, counter, F("$[$]", list, listed)));
  write_update(w, s, &task.at, &box, false);
}

void tn_write_scatter(tn_writer *w, const tin_kernel *kernel) {
  const tin_expr *store = &kernel->exprs[kernel->stores[0]];
  const tin_kernel_buffer *table = &kernel->buffers[store->slot];
  int size = tin_dtype_size(table->dtype);
  scattering s = {kernel, store, table, table->size * size, tn_choose_vectors(w, kernel, tn_kept_axes(kernel))};
  /* Threads that split the short rows of a table in cache would take its lines from each other. */
  s.kept = tn_cut_kept(w, kernel, s.vectors, s.table_bytes <= SHARED_CACHE_BYTES ? 8 * TN_CACHE_LINE / size : 1);
  int64_t n_parts = tn_count_row_parts(w, kernel, &s.kept, s.vectors.cost);
  int64_t n_tables = n_parts > 1 ? count_tables(w, &s, n_parts * tn_count_blocks(kernel, &s.kept)) : 1;
  if (n_tables > tn_count_blocks(kernel, &s.kept)) {
    scatter_to_tables(w, &s, n_tables);
  } else if (gains_by_owners(&s, n_parts)) {
    scatter_by_owners(w, &s, n_parts);
  } else {
    tn_row_task task = tn_open_row_tasks(w, kernel, s.vectors, &s.kept, 1);
    tn_box box = open_outer_loops(w, &s, &task.at, task.block);
    tn_open_row(w, &task.at, task.part, 1);
    write_update(w, &s, &task.at, &box, true);
  }
}
