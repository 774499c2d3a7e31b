/* Reductions, and rows of dependent reductions such as softmax.
 *
 * A team of threads shares each kept point: its members stride through the inner axes and then combine what they have.
 * Threads lie side by side along whichever axis memory is dense in. A row short enough stays in registers from one
 * reduction to the next, so it is read once. Where kept points are too few to fill the device, several teams take a
 * part each and a second pass finishes. */
#include "codegen/gpu/writer.h"

enum { WARP = 32, MAX_HELD = 32, EXCHANGE_BYTES = 16384, LONGEST_CHAIN = 2048 };

typedef struct team {
  tn_space kept, inner;
  int kept_width, inner_width; /* one of them is 1 */
  int size, threads, n_parts;
  bool is_adjacent; /* the members are neighbouring threads; else neighbours belong to different teams */
  int n_values;     /* the most that the members combine at once */
  int shared_bytes;

  /* Set while a pass is written. */
  const char *member, *part, *position;
  tn_run point;
  tn_run *held; /* the member's share of the row, if it stays in registers */
  int n_held;
} team;

/* One REDUCE being accumulated, with a variable for each lane of the kept point. */
typedef struct total {
  int reduce;
  const char *lanes[TN_MAX_LANES];
} total;

static void begin_pass(tn_writer *writer, team *t) {
  int n_teams = t->threads / t->size, stride = t->is_adjacent ? 1 : n_teams;
  int64_t groups = tn_ceil_div(t->kept.size / t->kept_width, n_teams);
  bool shuffles_suffice = writer->gpu->dialect == TN_DIALECT_CUDA && t->size * stride <= WARP;
  int wanted = t->threads * 8 * t->n_values * t->kept_width;
  t->shared_bytes = t->size == 1 || shuffles_suffice ? 0 : TN_MIN(wanted, EXCHANGE_BYTES);
  tn_gpu_begin_pass(writer, groups * t->n_parts, t->threads, t->shared_bytes);

  tn_frame frame = tn_frame_new(writer->printer);
  tn_gpu_measure(writer, &frame, &t->kept, true);
  tn_gpu_measure(writer, &frame, &t->inner, false);
  const char *type = tn_counter_type(t->kept.size), *n_groups = tn_gpu_number(writer, groups);
  const char *first = LET(type, "(%s)(block %% %s) * %d", type, n_groups, n_teams * t->kept_width);
  if (t->kept.symbolic) LINE("if (%s >= %s) return;", first, t->kept.count);
  t->part = LET("i32", "block / %s", n_groups);
  t->member = LET("i32", "thread / %d %% %d", stride, t->size);
  t->position = LET(type, "%s + thread / %d %% %d * %d", first, t->is_adjacent ? t->size : 1, n_teams, t->kept_width);
  t->point =
      tn_gpu_run(writer, &frame, &t->kept, t->position, t->kept_width, t->kept.size / t->kept_width % n_teams != 0);
}

static total declare_total(tn_writer *writer, const team *t, int reduce) {
  const tin_expr *expr = &writer->kernel->exprs[reduce];
  total sum = {.reduce = reduce};
  for (int lane = 0; lane < t->kept_width; lane++) {
    sum.lanes[lane] = TEXT("total%d_%d", reduce, lane);
    LINE("%s %s = %s;", tn_type_name(expr->dtype), sum.lanes[lane],
         tn_identity_text(writer->printer, expr->combine, expr->dtype));
  }
  return sum;
}

static void add_to(tn_writer *writer, const total *sum, int lane, const char *value, const char *condition) {
  const tin_expr *expr = &writer->kernel->exprs[sum->reduce];
  const char *combined = tn_apply_text(writer->printer, expr->combine, expr->dtype, sum->lanes[lane], value);
  LINE("%s%s = %s;", condition ? TEXT("if (%s) ", condition) : "", sum->lanes[lane], combined);
}

/* Value number `slot` of every thread, in shared memory. */
static const char *exchange_slot(tn_writer *writer, const team *t, const total *sum, int slot) {
  return TEXT("((LOCAL %s *)(shared + %d))", tn_type_name(writer->kernel->exprs[sum->reduce].dtype),
              slot * t->threads * 8);
}

/* Combines each value over the `count` threads that lie `stride` apart. */
static void exchange(tn_writer *writer, const team *t, const total *totals, int n_totals, int stride, int count) {
  int n_values = n_totals * t->kept_width, room = t->shared_bytes / (t->threads * 8), width = t->kept_width;
  const char *leader = LET("i32", "thread & ~%d", (count - 1) * stride);
  for (int first = 0; first < n_values; first += room) {
    int end = TN_MIN(first + room, n_values);
    LINE("BARRIER();");
    for (int i = first; i < end; i++)
      LINE("%s[thread] = %s;", exchange_slot(writer, t, &totals[i / width], i - first),
           totals[i / width].lanes[i % width]);
    LINE("BARRIER();");
    for (int i = first; i < end; i++) {
      const total *sum = &totals[i / width];
      const char *slot = exchange_slot(writer, t, sum, i - first);
      LINE("%s = %s[%s];", sum->lanes[i % width], slot, leader);
      LINE("for (i32 other = 1; other < %d; other++) {", count);
      add_to(writer, sum, i % width, TEXT("%s[%s + other * %d]", slot, leader, stride), NULL);
      LINE("}");
    }
  }
}

/* Leaves every member with the whole team's totals, and names them. */
static void combine(tn_writer *writer, team *t, const total *totals, int n_totals) {
  int stride = t->is_adjacent ? 1 : t->threads / t->size, end = stride * t->size;
  for (; writer->gpu->dialect == TN_DIALECT_CUDA && stride < TN_MIN(end, WARP); stride *= 2)
    for (int i = 0; i < n_totals; i++)
      for (int lane = 0; lane < t->kept_width; lane++) {
        const char *type = tn_type_name(writer->kernel->exprs[totals[i].reduce].dtype);
        add_to(writer, &totals[i], lane, LET(type, "__shfl_xor_sync(~0u, %s, %d)", totals[i].lanes[lane], stride),
               NULL);
      }
  for (; stride < end; stride *= 16) exchange(writer, t, totals, n_totals, stride, TN_MIN(end / stride, 16));
  for (int i = 0; i < n_totals; i++)
    for (int lane = 0; lane < t->kept_width; lane++)
      tn_frame_name(&t->point.lanes[lane], totals[i].reduce, totals[i].lanes[lane]);
}

/* Opens a loop over the member's share of the inner axes, and gives the points of one turn. */
static tn_run open_sweep(tn_writer *writer, const team *t) {
  const char *type = tn_counter_type(t->inner.size);
  int step = t->size * t->inner_width;
  LINE("#pragma unroll %d", writer->kernel->n_exprs > 100 ? 2 : 4);
  LINE("for (%s at = %s * %d + %s * %d; at < %s; at += %d) {", type, t->part, step, t->member, t->inner_width,
       t->inner.count, step * t->n_parts);
  if (t->kept_width > 1) return tn_gpu_move_run(writer, &t->point, &t->inner, "at");
  return tn_gpu_run(writer, &t->point.lanes[0], &t->inner, "at", t->inner_width, false);
}

static void hold_row(tn_writer *writer, team *t) {
  int step = t->size * t->inner_width, count = (int)tn_ceil_div(t->inner.size, step);
  t->held = tn_gpu_allocate(writer, (size_t)count, sizeof(tn_run));
  t->n_held = t->held ? count : 0;
  for (int i = 0; i < t->n_held; i++) {
    const char *position = TEXT("%s * %d + %d", t->member, t->inner_width, i * step);
    t->held[i] =
        tn_gpu_run(writer, &t->point.lanes[0], &t->inner, position, t->inner_width, (i + 1) * step > t->inner.size);
  }
}

/* Prints what is the same along the whole row and can be known by now. This comes before the members next wait for
 * each other, so none reads a value that another has already overwritten in place. */
static void print_row_constants(tn_writer *writer, team *t) {
  const tin_kernel *kernel = writer->kernel;
  for (int lane = 0; lane < t->kept_width; lane++)
    for (int i = 0; i < kernel->n_stores; i++)
      tn_print_invariants(writer->printer, &t->point.lanes[lane], kernel->stores[i], t->inner.mask);
  for (int i = 0; i < t->n_held; i++)
    for (int lane = 0; lane < t->inner_width; lane++)
      tn_gpu_share_names(writer, &t->point.lanes[0], &t->held[i].lanes[lane], t->inner.mask);
}

static void accumulate(tn_writer *writer, const team *t, tn_run *run, const total *totals, int n_totals) {
  for (int i = 0; i < n_totals; i++) {
    int source = writer->kernel->exprs[totals[i].reduce].src[0];
    tn_gpu_load(writer, run, &source, 1);
    for (int lane = 0; lane < run->width; lane++) {
      const char *value = tn_print_value(writer->printer, &run->lanes[lane], source);
      add_to(writer, &totals[i], t->kept_width > 1 ? lane : 0, value, t->n_held ? run->valid : NULL);
    }
  }
}

/* Declares a total for each REDUCE that has no name yet and waits for no other. */
static int declare_ready_totals(tn_writer *writer, const team *t, total *totals) {
  const tin_kernel *kernel = writer->kernel;
  bool *waits = tn_gpu_allocate(writer, (size_t)kernel->n_exprs, sizeof(bool));
  int count = 0;
  for (int i = 0; waits && i < kernel->n_exprs; i++) {
    if (tn_frame_has(&t->point.lanes[0], i)) continue;
    for (int s = 0; s < 3; s++) waits[i] |= kernel->exprs[i].src[s] >= 0 && waits[kernel->exprs[i].src[s]];
    if (kernel->exprs[i].op != TIN_OP_REDUCE) continue;
    if (!waits[i]) totals[count++] = declare_total(writer, t, i);
    waits[i] = true;
  }
  return count;
}

static void reduce_row(tn_writer *writer, team *t, const total *totals, int n_totals) {
  for (int i = 0; i < t->n_held; i++) accumulate(writer, t, &t->held[i], totals, n_totals);
  if (!t->n_held && t->inner.size > 0) {
    tn_run run = open_sweep(writer, t);
    accumulate(writer, t, &run, totals, n_totals);
    LINE("}");
  }
  combine(writer, t, totals, n_totals);
}

/* The kernel's stores whose address does, or does not, vary along the row. */
static int select_stores(const tn_writer *writer, bool along_row, int *selected) {
  const tin_kernel *kernel = writer->kernel;
  int count = 0;
  for (int i = 0; selected && i < kernel->n_stores; i++) {
    const tin_expr *address = &kernel->exprs[kernel->exprs[kernel->stores[i]].src[0]];
    if (((address->axes & tn_inner_axes(kernel)) != 0) == along_row) selected[count++] = kernel->stores[i];
  }
  return count;
}

static void print_stores(tn_writer *writer, team *t) {
  int *stores = tn_gpu_allocate(writer, (size_t)writer->kernel->n_stores, sizeof(int));
  int count = select_stores(writer, true, stores);
  LINE("if (%s) {", count && t->point.valid ? t->point.valid : "true");
  for (int i = 0; count && i < t->n_held; i++) tn_gpu_compute(writer, &t->held[i], stores, count);
  for (int i = 0; count && i < t->n_held; i++) tn_gpu_store(writer, &t->held[i], stores, count);
  if (count && !t->n_held && t->inner.size > 0) {
    tn_run run = open_sweep(writer, t);
    tn_gpu_store(writer, &run, stores, count);
    LINE("}");
  }
  count = select_stores(writer, false, stores);
  if (count) {
    LINE("if (%s == 0) {", t->member);
    tn_gpu_store(writer, &t->point, stores, count);
    LINE("}");
  }
  LINE("}");
}

static const char *partial_pointer(tn_writer *writer, const team *t, const tn_partial *partial, const char *part,
                                   const char *position) {
  return TEXT("%s + (i64)%s * %s + %s", partial->memory, part, tn_gpu_number(writer, t->kept.size), position);
}

static void add_partial(tn_writer *writer, team *t, const tn_space *layout, const tn_partial *partial,
                        const total *sum) {
  int width = tn_space_last(layout) == tn_space_last(&t->kept) ? t->kept_width : 1;
  for (int first = 0; first < t->kept_width; first += width) {
    const char *values[TN_MAX_LANES], *position = tn_gpu_position(writer, &t->point.lanes[first], layout);
    tn_gpu_read_vector(writer, "GLOBAL", partial_pointer(writer, t, partial, "part", position),
                       writer->kernel->exprs[partial->reduce].dtype, width, NULL, values);
    for (int lane = 0; lane < width; lane++) add_to(writer, sum, first + lane, values[lane], NULL);
  }
}

void tn_gpu_finish(tn_writer *writer, const tn_space *layout, const tn_partial *partials, int n_partials, int n_parts) {
  const tin_kernel *kernel = writer->kernel;
  /* With many parts most of the traffic is theirs; with few, that of the stores. */
  tn_space kept = n_parts > 8 ? *layout : tn_space_of(kernel, tn_kept_axes(kernel), -1);
  team t = {.kept = kept, .inner_width = 1, .n_parts = 1, .n_values = n_partials, .threads = tn_gpu_block_size(writer)};
  bool is_large = kept.size >= tn_gpu_full_load(writer);
  t.kept_width = is_large ? tn_gpu_vector_width(writer, kernel->stores, kernel->n_stores, tn_space_last(&kept)) : 1;
  int64_t wanted = TN_MIN(tn_gpu_full_load(writer) / kept.size, n_parts / 4);
  t.size = tn_power_of_two(wanted, 1, t.threads / tn_power_of_two(kept.size, 1, 8));
  total *totals = tn_gpu_allocate(writer, (size_t)n_partials, sizeof(total));
  if (!totals) return;

  begin_pass(writer, &t);
  for (int i = 0; i < n_partials; i++) totals[i] = declare_total(writer, &t, partials[i].reduce);
  LINE("#pragma unroll 4");
  LINE("for (i32 part = %s; part < %d; part += %d) {", t.member, n_parts, t.size);
  for (int i = 0; i < n_partials; i++) add_partial(writer, &t, layout, &partials[i], &totals[i]);
  LINE("}");
  combine(writer, &t, totals, n_partials);
  print_stores(writer, &t);
  tn_gpu_end_pass(writer);
}

static void reduce_in_parts(tn_writer *writer, team *t, total *totals) {
  tn_partial *partials = tn_gpu_allocate(writer, (size_t)t->n_values, sizeof(tn_partial));
  if (!partials) return;
  begin_pass(writer, t);
  int count = declare_ready_totals(writer, t, totals);
  reduce_row(writer, t, totals, count);
  LINE("if (%s) {", tn_gpu_both(writer, TEXT("%s == 0", t->member), t->point.valid));
  for (int i = 0; i < count; i++) {
    tin_dtype dtype = writer->kernel->exprs[totals[i].reduce].dtype;
    partials[i] = (tn_partial){totals[i].reduce, tn_gpu_scratch(writer, dtype, t->kept.size * t->n_parts)};
    tn_gpu_write_vector(writer, "GLOBAL", partial_pointer(writer, t, &partials[i], t->part, t->position), dtype,
                        t->kept_width, totals[i].lanes);
  }
  LINE("}");
  tn_gpu_end_pass(writer);
  tn_gpu_finish(writer, &t->kept, partials, count, t->n_parts);
}

static void reduce_whole(tn_writer *writer, team *t, total *totals) {
  begin_pass(writer, t);
  bool is_short = !t->inner.symbolic && t->inner.size <= (int64_t)t->size * MAX_HELD;
  if (writer->kernel->kind == TIN_KERNEL_ROWS && is_short) hold_row(writer, t);
  for (;;) {
    if (writer->kernel->kind == TIN_KERNEL_ROWS) print_row_constants(writer, t);
    int count = declare_ready_totals(writer, t, totals);
    if (count == 0) break;
    reduce_row(writer, t, totals, count);
  }
  print_stores(writer, t);
  tn_gpu_end_pass(writer);
}

/* Sizes a team whose members read neighbouring vectors of the row. */
static void size_adjacent_team(const tn_writer *writer, team *t) {
  bool is_rows = writer->kernel->kind == TIN_KERNEL_ROWS;
  int64_t vectors = t->inner.size / t->inner_width;
  int most = TN_MIN(is_rows ? 1024 : 256, writer->gpu->max_threads);
  int per_member = is_rows && t->inner_width > 1 ? 4 : 8;
  t->size = tn_power_of_two(tn_ceil_div(vectors, per_member), tn_power_of_two(vectors / 2, 1, 8), most);
  while (t->size < most && t->size < vectors && t->kept.size * t->size < tn_gpu_full_load(writer) / 2) t->size *= 2;
  t->threads = TN_MAX(t->size, TN_MIN(128, most));
}

/* Sizes a team whose members lie apart, because neighbouring threads read neighbouring kept points. */
static void size_spread_team(const tn_writer *writer, team *t) {
  int64_t vectors = t->kept.size / t->kept_width;
  int64_t wanted = TN_MAX(tn_gpu_full_load(writer) / vectors, t->inner.size / LONGEST_CHAIN);
  if (writer->kernel->kind == TIN_KERNEL_ROWS) wanted = TN_MAX(wanted, t->inner.size / 16);
  t->threads = tn_gpu_block_size(writer);
  int side_by_side = tn_power_of_two(vectors, 1, t->kept_width > 1 ? 8 : 16);
  t->size = tn_power_of_two(TN_MIN(wanted, t->inner.size / 4), 1, t->threads / side_by_side);
}

static int count_parts(const tn_writer *writer, const team *t) {
  int64_t turns = t->inner.size / ((int64_t)t->size * t->inner_width);
  int64_t busy = t->kept.size / t->kept_width * t->size;
  if (writer->kernel->kind == TIN_KERNEL_ROWS || turns < 32) return 1;
  int64_t wanted = TN_MAX(TN_MIN(tn_gpu_full_load(writer) / busy, turns / 8), turns / LONGEST_CHAIN);
  return (int)TN_MAX(TN_MIN(wanted, 4096), 1);
}

void tn_gpu_reduce(tn_writer *writer) {
  const tin_kernel *kernel = writer->kernel;
  uint32_t kept = tn_kept_axes(kernel), inner = tn_inner_axes(kernel);
  int axis = tn_gpu_densest_axis(writer, kernel->stores, kernel->n_stores, kept | inner);
  team t = {.kept = tn_space_of(kernel, kept, axis),
            .inner = tn_space_of(kernel, inner, axis),
            .kept_width = 1,
            .inner_width = 1};
  for (int i = 0; i < kernel->n_exprs; i++) t.n_values += kernel->exprs[i].op == TIN_OP_REDUCE;
  total *totals = tn_gpu_allocate(writer, (size_t)t.n_values, sizeof(total));
  if (!totals) return;

  int width = tn_gpu_vector_width(writer, kernel->stores, kernel->n_stores, axis);
  t.is_adjacent = axis < 0 || axis >= kernel->n_kept;
  if (t.is_adjacent) {
    t.inner_width = width;
    size_adjacent_team(writer, &t);
  } else {
    t.kept_width = kernel->kind == TIN_KERNEL_ROWS ? 1 : width;
    size_spread_team(writer, &t);
  }
  t.n_parts = count_parts(writer, &t);
  if (t.n_parts > 1)
    reduce_in_parts(writer, &t, totals);
  else
    reduce_whole(writer, &t, totals);
}
