/* Phases, scratch memory and loops over blocks, and the choice of a schedule for each kind of kernel. */
#include "codegen/vector/phase.h"

#include "ir/paged_attention.h"

enum {
  FEW_ITERATIONS = 4,     /* a loop that is not worth compiling twice */
  SHARES_PER_THREAD = 32, /* of tasks that are counted at launch */
};

static void declare_arguments(tn_writer *w, const tin_kernel *kernel) {
  const tn_phase *phase = w->phase;
  w->buffers = NEW(tn_formula *, kernel->n_buffers);
  w->scalars = NEW(tn_formula *, kernel->n_scalars);
  for (int slot = 0; slot < kernel->n_buffers; slot++) {
    tn_type type = tn_pointer_to(tn_type_of(kernel->buffers[slot].dtype));
    w->buffers[slot] = tn_constant(w, "buffer", type,
                                   slot < phase->n_given ? F("$[$]", phase->buffers, slot)
                                                         : F("($)$", type, phase->temporaries[slot - phase->n_given]));
  }
  for (int slot = 0; slot < kernel->n_scalars; slot++) {
    bool is_float = tn_scalar_is_float(kernel, slot);
    w->scalars[slot] = tn_constant(w, "scalar", tn_type_of(is_float ? TIN_FLOAT64 : TIN_INT64),
                                   F("$[$].$", phase->scalars, slot, is_float ? "f" : "i"));
  }
}

tn_simd tn_begin_phase(tn_writer *w, const tin_kernel *kernel) {
  static const tin_kernel nothing;
  tn_phase *phase = w->phase;
  if (!kernel) kernel = &nothing;
  const char *effort = kernel->kind == TIN_KERNEL_CONTRACTION ? "MORE_QUICKLY" : "QUICKLY"; /* see preamble.inc */
  tn_open_function(w, tn_format(w, "%s %s", effort, w->syntax->entry),
                   tn_format(w, "%s_%d", phase->name, phase->code->n_phases),
                   SERIES(phase->buffers, phase->scalars, phase->shared, phase->local, phase->first, phase->last));
  phase->local_bytes = TN_CACHE_LINE;
  declare_arguments(w, kernel);
  tn_simd at = {tn_iteration_new(w, kernel), NEW(tn_formula *, kernel->n_exprs), -1, 1};
  for (int axis = 0; axis < kernel->n_axes; axis++) {
    if (kernel->kind != TIN_KERNEL_LOOPS) tn_extent(w, &at.first, axis);
    if (kernel->axes[axis].extent < 0 && kernel->axes[axis].size == 1) tn_move(&at.first, axis, F("0"));
  }
  return at;
}

/* The launcher deals out a constant number of shares, and the phase finds which of its tasks are in them. */
void tn_open_tasks(tn_writer *w, int64_t most, tn_formula *count) {
  tn_phase *phase = w->phase;
  tn_formula *ends[] = {phase->first, phase->last};
  int64_t shares = count->number;
  if (count->kind != TN_NUMBER) {
    shares = TN_MAX(TN_MIN(most, (int64_t)SHARES_PER_THREAD * w->cpu->threads), 1);
    for (int i = 0; i < 2; i++) ends[i] = tn_let(w, I64, F("($ * $ + $) / $", ends[i], count, shares - 1, shares));
  }
  phase->code->n_tasks[phase->code->n_phases++] = shares;
  phase->task = tn_open_for(w, "task", I64, ends[0], ends[1], F("1"));
}

tn_simd tn_open_phase(tn_writer *w, const tin_kernel *kernel, int64_t n_tasks) {
  tn_simd at = tn_begin_phase(w, kernel);
  tn_open_tasks(w, n_tasks, tn_number(w, n_tasks));
  return at;
}

tn_simd tn_open_phase_by_blocks(tn_writer *w, const tin_kernel *kernel, tn_nest *nest) {
  tn_simd at = tn_begin_phase(w, kernel);
  tn_open_tasks(w, tn_count_blocks(kernel, nest), tn_count_blocks_in_use(w, &at, nest));
  return at;
}

tn_formula *tn_take_local(tn_writer *w, const char *name, tn_type element, int64_t bytes) {
  tn_phase *phase = w->phase;
  tn_type type = tn_pointer_to(element);
  tn_formula *array = tn_constant(w, name, type, F("($)($ + $)", type, phase->local, phase->local_bytes));
  phase->local_bytes += (size_t)tn_round_up(bytes, TN_CACHE_LINE);
  phase->code->local_bytes = TN_MAX(phase->code->local_bytes, phase->local_bytes);
  return array;
}

tn_formula *tn_take_shared(tn_writer *w, tn_type element, int64_t count) {
  size_t offset = w->phase->code->shared_bytes;
  w->phase->code->shared_bytes += (size_t)tn_round_up(count * tin_dtype_size(element.dtype), TN_CACHE_LINE);
  return F("($ *)($ + $)", element, w->phase->shared, offset);
}

int64_t tn_even_block(int64_t size, int64_t limit, int64_t unit) {
  int64_t units = TN_MAX(tn_ceil_div(size, unit), 1);
  return tn_ceil_div(units, tn_ceil_div(units, TN_MAX(limit / unit, 1))) * unit;
}

tn_loop *tn_loop_of(tn_nest *nest, int axis) {
  for (int i = 0; i < nest->count; i++)
    if (nest->loops[i].axis == axis) return &nest->loops[i];
  return NULL;
}

void tn_cut_nest(const tin_kernel *kernel, tn_nest *nest, int64_t trips) {
  for (int i = nest->count - 1; i >= 0; i--) {
    tn_loop *loop = &nest->loops[i];
    int64_t steps = TN_MAX(tn_ceil_div(kernel->axes[loop->axis].size, loop->step), 1);
    loop->block = tn_even_block(steps, trips, 1) * loop->step;
    trips /= steps;
  }
}

void tn_cut_tasks(const tin_kernel *kernel, tn_nest *nest, double cost) {
  double trips = 1;
  for (int i = 0; i < nest->count; i++)
    trips *= (double)tn_ceil_div(kernel->axes[nest->loops[i].axis].size, nest->loops[i].step);
  tn_cut_nest(kernel, nest, (int64_t)(trips / TN_MAX(cost / TN_TASK_COST, 1)));
}

static int64_t blocks_along(const tin_kernel *kernel, const tn_loop *loop) {
  return TN_MAX(tn_ceil_div(kernel->axes[loop->axis].size, loop->block), 1);
}

int64_t tn_count_blocks(const tin_kernel *kernel, const tn_nest *nest) {
  int64_t count = 1;
  for (int i = 0; i < nest->count; i++) count *= blocks_along(kernel, &nest->loops[i]);
  return count;
}

static tn_formula *count_along(tn_writer *w, tn_simd *at, const tn_nest *nest, const tn_loop *loop) {
  const tin_kernel *kernel = at->first.kernel;
  int64_t most = blocks_along(kernel, loop);
  if (!nest->is_compact || kernel->axes[loop->axis].extent < 0 || most == 1) return tn_number(w, most);
  tn_formula *extent = tn_extent(w, &at->first, loop->axis);
  return F("((u64)$ + ($ == 0) + $) / $", extent, extent, loop->block - 1, loop->block);
}

/* The blocks of the loops from number `first` on. */
static tn_formula *count_inside(tn_writer *w, tn_simd *at, const tn_nest *nest, int first) {
  tn_formula *count = F("1");
  for (int i = first; i < nest->count; i++) count = F("$ * $", count, count_along(w, at, nest, &nest->loops[i]));
  return count;
}

tn_formula *tn_count_blocks_in_use(tn_writer *w, tn_simd *at, tn_nest *nest) {
  nest->is_compact = true;
  tn_formula *count = count_inside(w, at, nest, 0);
  return count->kind == TN_NUMBER ? count : tn_constant(w, "blocks", I64, count);
}

int64_t tn_block_points(const tn_nest *nest, int count) {
  int64_t points = 1;
  for (int i = 0; i < count; i++) points *= nest->loops[i].block;
  return points;
}

tn_interval tn_declare_interval(tn_writer *w, const char *name, tn_formula *start, int64_t length, tn_formula *limit) {
  if (start->kind != TN_VARIABLE) start = tn_constant(w, tn_format(w, "first_%s", name), I64, start);
  return (tn_interval){start,
                       tn_constant(w, tn_format(w, "end_%s", name), I64, F("min($ + $, $)", start, length, limit))};
}

tn_box tn_find_block(tn_writer *w, tn_simd *at, const tn_nest *nest, tn_formula *index) {
  const tin_kernel *kernel = at->first.kernel;
  tn_box box = {0};
  for (const tn_loop *loop = nest->loops; loop < nest->loops + nest->count; loop++) {
    const tin_axis *axis = &kernel->axes[loop->axis];
    tn_formula *extent = tn_extent(w, &at->first, loop->axis);
    box.along[loop->axis] = (tn_interval){F("0"), extent};
    if (blocks_along(kernel, loop) == 1) continue;
    tn_formula *count = count_along(w, at, nest, loop),
               *inside = count_inside(w, at, nest, (int)(loop - nest->loops) + 1);
    bool is_full = axis->extent < 0 && (axis->size % loop->block == 0 || loop->block == loop->step);
    LET(start, tn_counter_type(axis->size), "(u64)$ / $ % $ * $", index, inside, count, loop->block);
    LET(end, start->type, "$",
        is_full ? F("$ + $", start, loop->block) : F("min($ + $, $)", start, loop->block, extent));
    box.along[loop->axis] = (tn_interval){start, end};
  }
  return box;
}

/* Opens a loop along the lanes whose last iteration is masked. Where masks are costly the compiler makes two copies of
 * it: one for the whole vectors, and one for the tail. */
static tn_formula *open_ragged_loop(tn_writer *w, tn_simd *at, const tn_loop *loop, tn_interval bounds) {
  LET(whole_end, I64, "min($, $ - $)", bounds.end, tn_extent(w, &at->first, loop->axis), loop->step - 1);
  VAR(counter, tn_counter_type(at->first.kernel->axes[loop->axis].size), "$", bounds.start);
  bool has_mask_registers = w->cpu->vector_bytes == 64;
  at->is_tail = tn_open_for(w, "is_tail", I32, tn_number(w, has_mask_registers), F("2"), F("1"));
  w->block->unroll = has_mask_registers ? 0 : TN_UNROLL_ALL;
  w->block = ADD(TN_LOOP, counter, NULL, F("$ < ($ ? $ : $)", counter, at->is_tail, bounds.end, whole_end),
                 tn_number(w, loop->step));
  return counter;
}

tn_formula *tn_open_loop(tn_writer *w, tn_simd *at, const tn_loop *loop, const tn_box *box) {
  const tin_axis *axis = &at->first.kernel->axes[loop->axis];
  tn_interval bounds = box->along[loop->axis];
  tn_formula *counter = bounds.start;
  bool runs_once = axis->extent < 0 && axis->size > 0 && loop->block <= loop->step;
  bool is_ragged = loop->axis == at->axis && (axis->extent >= 0 || axis->size % at->lanes != 0);
  if (loop->axis == at->axis) at->is_tail = NULL;
  if (!runs_once && is_ragged && axis->size > FEW_ITERATIONS * loop->step)
    counter = open_ragged_loop(w, at, loop, bounds);
  else if (!runs_once)
    counter =
        tn_open_for(w, "counter", tn_counter_type(axis->size), bounds.start, bounds.end, tn_number(w, loop->step));
  tn_simd_move(w, at, loop->axis, counter);
  return counter;
}

void tn_open_block(tn_writer *w, tn_simd *at, const tn_nest *nest, tn_formula *index) {
  tn_box box = tn_find_block(w, at, nest, index);
  for (int i = 0; i < nest->count; i++) tn_open_loop(w, at, &nest->loops[i], &box);
}

void tn_prefetch_ahead(tn_writer *w, tn_simd *at, tn_roots roots, int axis, int64_t distance) {
  const tin_kernel *kernel = at->first.kernel;
  const bool *reached = tn_reach(w, kernel, roots, NULL);
  for (int i = 0; at->axis >= 0 && i < kernel->n_exprs; i++) {
    const tin_expr *load = &kernel->exprs[i];
    if (!reached[i] || load->op != TIN_OP_LOAD) continue;
    tin_affine address = tin_kernel_affine(kernel, load->src[0]);
    if (address.irregular >> at->axis & 1 || address.stride[at->axis] != 1 || address.stride[axis] == 0) continue;
    if (kernel->buffers[load->slot].size * tin_dtype_size(load->dtype) < TN_MIN_PREFETCHED_BYTES) continue;
    DO("prefetch($ + $, 0, 2)", tn_address_at(w, &at->first, load), distance * address.stride[axis]);
  }
}

static void write_loops(tn_writer *w, const tin_kernel *kernel) {
  tn_open_phase(w, kernel, 1);
  tn_write_loops(w, kernel);
}

static void write_map(tn_writer *w, const tin_kernel *kernel) { tn_write_map(w, tn_transpose_weights(w, kernel)); }

static void write_reduce(tn_writer *w, const tin_kernel *kernel) {
  tn_write_reduce(w, tn_tile_sliding_windows(w, tn_transpose_weights(w, kernel)));
}

static void write_job(tn_writer *w, const void *subject) {
  static void (*const schedules[])(tn_writer *, const tin_kernel *) = {
      [TIN_KERNEL_MAP] = write_map,
      [TIN_KERNEL_REDUCE] = write_reduce,
      [TIN_KERNEL_ROWS] = tn_write_rows,
      [TIN_KERNEL_CONTRACTION] = tn_write_contraction,
      [TIN_KERNEL_SCAN] = tn_write_scan,
      [TIN_KERNEL_SORT] = tn_write_sort,
      [TIN_KERNEL_SCATTER] = tn_write_scatter,
      [TIN_KERNEL_LOOPS] = write_loops,
  };
  const tin_job *job = subject;
  tn_phase *phase = w->phase;
  phase->buffers = tn_new_variable(w, "buffers", tn_pointer_to((tn_type){.name = "void *const"}));
  phase->scalars = tn_new_variable(w, "scalars", tn_pointer_to_const((tn_type){.name = "scalar"}));
  phase->shared = tn_new_variable(w, "shared", tn_pointer_to(CHAR));
  phase->local = tn_new_variable(w, "local", tn_pointer_to(CHAR));
  phase->first = tn_new_variable(w, "first", I64);
  phase->last = tn_new_variable(w, "last", I64);
  if (!job->kernel)
    (tn_is_paged_attention(job->call) ? tn_write_paged_attention : tn_write_attention)(w, job->call);
  else if (!tn_write_quantized(w, job->kernel))
    schedules[job->kernel->kind](w, job->kernel);
}

tin_status tn_cpu_generate(const tn_cpu *cpu, const tin_job *job, const char *name, tn_cpu_code *code) {
  *code = (tn_cpu_code){0};
  if (job->kernel && job->kernel->packing_cpu) cpu = job->kernel->packing_cpu;
  tn_phase phase = {name, code, .n_given = job->kernel ? job->kernel->n_buffers : 0};
  return tn_write_unit(&(tn_writer){&tn_syntaxes[TN_DIALECT_C], .cpu = cpu, .phase = &phase}, write_job, job,
                       &code->unit);
}

static void request_usual_helpers(tn_writer *w, const void *subject) {
  (void)subject;
  tn_request_microkernels(w);
  tn_request_attention_helpers(w);
}

tin_status tn_cpu_usual_helpers(const tn_cpu *cpu, tn_unit *unit) {
  return tn_write_unit(&(tn_writer){&tn_syntaxes[TN_DIALECT_C], .cpu = cpu, .defines_shared = true},
                       request_usual_helpers, NULL, unit);
}
