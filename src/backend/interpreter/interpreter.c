/* The interpreter: runs any kernel on the host with no compiler, and is the oracle for the other back ends.
 *
 * A kernel becomes a few routines (routine.h), and its kind says how they are swept over the axes. */
#include "backend/interpreter/interpreter.h"

#include "backend/interpreter/contraction.h"
#include "ir/evaluate.h"

#include <math.h>
#include <stdatomic.h>

enum {
  MOST_LANES = 256,
  FEWEST_LANES = 64,
  CACHED_BYTES = 96 << 10, /* of registers, so that they stay in cache */
  STACK_BYTES = 32 << 10,
};

/* One sweep over the inner axes: it finishes some reductions, or collects a row to sort. */
typedef struct row_pass {
  tn_routine routine;
  int n_targets;
  int *targets;
} row_pass;

/* A statement of a LOOPS kernel that is under way. */
typedef struct open_statement {
  int expr, next_part;
} open_statement;

typedef struct interpreted_program {
  const tin_kernel *kernel;
  tn_arena arena;
  tn_lane_shape lanes;
  int n_passes;
  row_pass *passes;
  tn_routine row_stores, point_stores; /* those that run at every point of a row, and once for each kept point */
  tn_routine *statements;              /* of a LOOPS kernel, by the number of the STORE */
  bool tiled;
  tn_tile_routines tiling;

  /* A launch's memory holds registers, totals, and whatever else the kind needs. */
  size_t register_bytes, total_bytes, extra_bytes;
  void *_Atomic spare_memory; /* reserved if that is too much for the stack */
} interpreted_program;

static size_t memory_bytes(const interpreted_program *code) {
  return code->register_bytes + code->total_bytes + code->extra_bytes;
}

/* Choosing the lanes. Costs are rough nanoseconds for one expression at one point. */

static const double dispatch_cost = 8, lane_cost = 0.4, strided_cost = 1, flattened_cost = 1.5;

static double cost_of_lanes(const tin_kernel *kernel, uint32_t axes, double per_lane) {
  double cost = per_lane + dispatch_cost / (double)TN_MAX(TN_MIN(tn_most_points(kernel, axes), MOST_LANES), 1);
  /* With lanes along the inner axes, every kept point starts its routines afresh. */
  uint32_t inner = tn_inner_axes(kernel);
  return axes & inner ? cost + 2 * dispatch_cost / (double)TN_MAX(tn_most_points(kernel, inner), 1) : cost;
}

/* For each axis, the share of the loads and stores that jump along it. */
static void measure_strides(const tin_kernel *kernel, double *shares) {
  int n_accesses = 0;
  for (int i = 0; i < kernel->n_exprs; i++) {
    if (kernel->exprs[i].op != TIN_OP_LOAD && kernel->exprs[i].op != TIN_OP_STORE) continue;
    tin_affine address = tin_kernel_affine(kernel, kernel->exprs[i].src[0]);
    for (int axis = 0; axis < kernel->n_axes; axis++)
      shares[axis] += address.irregular >> axis & 1 || (address.stride[axis] != 0 && address.stride[axis] != 1);
    n_accesses++;
  }
  for (int axis = 0; axis < kernel->n_axes; axis++) shares[axis] /= TN_MAX(n_accesses, 1);
}

static uint32_t choose_lane_axes(const tin_kernel *kernel, double *best_cost) {
  uint32_t kept = tn_kept_axes(kernel), inner = tn_inner_axes(kernel);
  bool in_order = kernel->kind == TIN_KERNEL_SCAN || kernel->kind == TIN_KERNEL_SORT;
  uint32_t best = kernel->kind == TIN_KERNEL_LOOPS ? 0 : in_order ? inner : kept | inner;
  *best_cost = cost_of_lanes(kernel, best, lane_cost);
  if (__builtin_popcount(best) <= 1) return best;

  double strided[TIN_MAX_AXES] = {0};
  measure_strides(kernel, strided);
  *best_cost = INFINITY;
  for (int option = 0; option < kernel->n_axes + 2; option++) {
    bool single = option < kernel->n_axes;
    uint32_t axes = single ? UINT32_C(1) << option : option == kernel->n_axes ? kept : inner;
    double cost = cost_of_lanes(kernel, axes, single ? lane_cost + strided_cost * strided[option] : flattened_cost);
    if (axes && cost <= *best_cost) {
      best = axes;
      *best_cost = cost;
    }
  }
  return best;
}

static tn_lane_shape choose_lanes(const tin_kernel *kernel) {
  double cost;
  uint32_t axes = choose_lane_axes(kernel, &cost);
  int64_t width = TN_MIN(TN_MAX(CACHED_BYTES / 4 / (kernel->n_exprs + 1), FEWEST_LANES), MOST_LANES);
  return (tn_lane_shape){axes, (int)TN_MAX(TN_MIN(width, tn_most_points(kernel, axes)), 1)};
}

/* Addresses are left out, as they are mostly worked out once for a block. */
static double weight_of(const tin_expr *expr) {
  if (expr->dtype == TIN_INDEX) return expr->op == TIN_OP_FLOORDIV || expr->op == TIN_OP_MOD ? 4 : 0;
  return expr->op == TIN_OP_CAST && tn_is_narrow_float(expr->dtype) ? 40 : tn_op_row(expr->op)->interpreted_cost;
}

/* Such as an optimizer's zeros. It waits for memory, compiled or not, so only a share of its time counts. */
static bool is_fill(const tin_kernel *kernel) {
  for (const tin_expr *expr = kernel->exprs; expr < kernel->exprs + kernel->n_exprs; expr++)
    if (expr->dtype != TIN_INDEX && expr->op != TIN_OP_CONST && expr->op != TIN_OP_STORE) return false;
  return true;
}

int64_t tn_interpreter_cost(const tin_kernel *kernel) {
  const double launch_cost = 30, product_cost = 0.25, sort_cost = 100, fill_share = 0.25;
  double per_expression, cost = launch_cost + dispatch_cost * kernel->n_exprs;
  choose_lane_axes(kernel, &per_expression);
  double points = (double)tn_most_points(kernel, tn_axes_below(kernel->n_axes));
  double kept_points = (double)tn_most_points(kernel, tn_kept_axes(kernel));
  bool tiled = tn_is_tiled(kernel);
  for (int i = 0; i < kernel->n_exprs; i++) {
    const tin_expr *expr = &kernel->exprs[i];
    bool inner = (expr->axes & tn_inner_axes(kernel)) || expr->op == TIN_OP_REDUCE;
    double evaluations = !inner ? kept_points : tiled ? (double)tn_most_points(kernel, expr->axes) : points;
    cost += per_expression * weight_of(expr) * evaluations;
  }
  if (is_fill(kernel)) cost *= fill_share;
  if (tiled) cost += product_cost * points;
  if (kernel->kind == TIN_KERNEL_SORT) cost += sort_cost * points;
  return (int64_t)TN_MIN(cost, 0x1p60);
}

/* Building. */

static bool build_routine(interpreted_program *code, const int *targets, int n_targets, tn_routine *routine) {
  if (n_targets == 0) return true;
  if (!tn_routine_build(&code->arena, code->kernel, code->lanes, targets, n_targets, routine)) return false;
  code->register_bytes = TN_MAX(code->register_bytes, routine->register_bytes);
  return true;
}

static bool needs_a_pass(const tin_expr *expr) { return expr->op == TIN_OP_REDUCE || expr->op == TIN_OP_ARGSORT; }

/* A reduction goes in the first pass after those of all the reductions that feed it. */
static bool build_passes(interpreted_program *code) {
  const tin_kernel *kernel = code->kernel;
  int *passes_needed = TN_ARENA_NEW(&code->arena, int, kernel->n_exprs), n_targets = 0;
  if (!passes_needed) return false;
  for (int i = 0; i < kernel->n_exprs; i++) {
    const tin_expr *expr = &kernel->exprs[i];
    for (int j = 0; j < TN_COUNT(expr->src); j++)
      if (expr->src[j] >= 0) passes_needed[i] = TN_MAX(passes_needed[i], passes_needed[expr->src[j]]);
    passes_needed[i] += needs_a_pass(expr);
    n_targets += needs_a_pass(expr);
    code->n_passes = TN_MAX(code->n_passes, passes_needed[i]);
  }

  code->passes = TN_ARENA_NEW(&code->arena, row_pass, code->n_passes);
  int *targets = TN_ARENA_NEW(&code->arena, int, n_targets);
  if (!code->passes || !targets) return false;
  for (int number = 0; number < code->n_passes; number++) {
    row_pass *sweep = &code->passes[number];
    sweep->targets = targets;
    for (int i = 0; i < kernel->n_exprs; i++)
      if (needs_a_pass(&kernel->exprs[i]) && passes_needed[i] == number + 1) targets[sweep->n_targets++] = i;
    if (!build_routine(code, targets, sweep->n_targets, &sweep->routine)) return false;
    targets += sweep->n_targets;
  }
  return true;
}

static bool runs_along_the_row(const tin_kernel *kernel, int store) {
  if (kernel->kind == TIN_KERNEL_ROWS) return kernel->exprs[kernel->exprs[store].src[0]].axes & tn_inner_axes(kernel);
  return kernel->kind != TIN_KERNEL_REDUCE && kernel->kind != TIN_KERNEL_CONTRACTION;
}

static bool build_stores(interpreted_program *code, bool along_the_row, tn_routine *routine) {
  const tin_kernel *kernel = code->kernel;
  int *stores = TN_ARENA_NEW(&code->arena, int, kernel->n_stores), count = 0;
  for (int i = 0; stores && i < kernel->n_stores; i++)
    if (runs_along_the_row(kernel, kernel->stores[i]) == along_the_row) stores[count++] = kernel->stores[i];
  return stores && build_routine(code, stores, count, routine);
}

static bool build_statements(interpreted_program *code) {
  const tin_kernel *kernel = code->kernel;
  code->extra_bytes = sizeof(open_statement) * kernel->n_exprs;
  code->statements = TN_ARENA_NEW(&code->arena, tn_routine, kernel->n_exprs);
  for (int i = 0; code->statements && i < kernel->n_exprs; i++)
    if (kernel->exprs[i].op == TIN_OP_STORE && !build_routine(code, &i, 1, &code->statements[i])) return false;
  return code->statements != NULL;
}

static bool build_tiles(interpreted_program *code) {
  const tn_tile_routines *tiling = &code->tiling;
  if (!tn_tiling_build(&code->arena, code->kernel, &code->tiling)) return false;
  code->lanes = tiling->finish.lanes;
  code->register_bytes = TN_MAX(tiling->a.register_bytes, tiling->b.register_bytes);
  code->register_bytes = TN_MAX(code->register_bytes, tiling->finish.register_bytes);
  code->extra_bytes = tiling->bytes;
  return true;
}

static bool build_routines(interpreted_program *code) {
  const tin_kernel *kernel = code->kernel;
  code->tiled = tn_is_tiled(kernel);
  if (code->tiled) return build_tiles(code);
  code->lanes = choose_lanes(kernel);
  if (kernel->kind == TIN_KERNEL_LOOPS) return build_statements(code);
  if (kernel->kind == TIN_KERNEL_SORT)
    code->extra_bytes = sizeof(tn_sort_item) * (size_t)tn_most_points(kernel, tn_inner_axes(kernel));
  return build_passes(code) && build_stores(code, true, &code->row_stores) &&
         build_stores(code, false, &code->point_stores);
}

static void discard(void *device, void *built) {
  (void)device;
  interpreted_program *code = built;
  tn_arena_free(&code->arena);
  tn_free(code->spare_memory);
  tn_free(code);
}

static interpreted_program *build(const tin_job *job) {
  if (!job->kernel)
    return tn_fail(TIN_ERR_UNSUPPORTED, "the interpreter cannot run the source text of kernel %s", job->call->name);
  interpreted_program *code = TN_NEW(interpreted_program, 1);
  if (!code) return NULL;
  code->kernel = job->kernel;
  bool ok = build_routines(code);
  code->total_bytes = sizeof(tn_total) * code->lanes.width * tn_totals_before(job->kernel, job->kernel->n_exprs);
  if (ok && memory_bytes(code) > STACK_BYTES) {
    code->spare_memory = tn_alloc_aligned(memory_bytes(code));
    ok = code->spare_memory != NULL;
  }
  if (ok) return code;
  discard(NULL, code);
  return NULL;
}

static tin_status compile(void *device, const tin_job *jobs, int n_jobs, void **programs) {
  for (int i = 0; i < n_jobs; i++) {
    programs[i] = build(&jobs[i]);
    if (programs[i]) continue;
    while (i > 0) discard(device, programs[--i]);
    return tn_failure("interpret");
  }
  return TIN_OK;
}

/* Running. */

static void sweep(const tn_routine *routine, tn_machine *machine, uint32_t axes) {
  if (routine->n_instructions == 0) return;
  tn_lane_shape lanes = routine->lanes;
  for (uint64_t moved = tn_sweep_start(machine, axes, lanes); moved; moved = tn_sweep_next(machine, axes, lanes))
    tn_routine_run(routine, machine, moved);
}

static void run_pass(const interpreted_program *code, const row_pass *step, tn_machine *machine) {
  const tin_kernel *kernel = code->kernel;
  int n_totals = code->lanes.axes & tn_kept_axes(kernel) ? machine->count : 1;
  for (int i = 0; kernel->kind != TIN_KERNEL_SORT && i < step->n_targets; i++) {
    tn_total *totals = machine->totals + (ptrdiff_t)tn_totals_before(kernel, step->targets[i]) * code->lanes.width;
    tn_totals_start(&kernel->exprs[step->targets[i]], totals, n_totals);
  }
  sweep(&step->routine, machine, tn_inner_axes(kernel));
  if (kernel->kind == TIN_KERNEL_SORT) tn_sort_row(machine->row, tn_points(machine, tn_inner_axes(kernel)));
}

static void run_rows(const interpreted_program *code, tn_machine *machine) {
  uint32_t kept = tn_kept_axes(code->kernel), inner = tn_inner_axes(code->kernel);
  bool lanes_are_kept = code->lanes.axes & kept;
  for (uint64_t more = tn_sweep_start(machine, kept, code->lanes); more;
       more = tn_sweep_next(machine, kept, code->lanes)) {
    for (int i = 0; i < code->n_passes; i++) run_pass(code, &code->passes[i], machine);
    sweep(&code->row_stores, machine, inner);
    if (!lanes_are_kept) machine->count = 1;
    tn_routine_run(&code->point_stores, machine, TN_EVERYTHING);
  }
}

/* Moves an END on to its next part, and its loop on when the parts are done. Gives that part, or -1 at the end. */
static int next_part(const tin_expr *end, open_statement *open, tn_machine *machine) {
  if (open->next_part == 0 && end->slot >= 0) {
    machine->positions[end->slot] = 0;
    if (machine->sizes[end->slot] == 0) return -1;
  }
  if (open->next_part == (end->src[1] >= 0 ? 2 : 1)) {
    if (end->slot < 0 || ++machine->positions[end->slot] == machine->sizes[end->slot]) return -1;
    open->next_part = 0;
  }
  return end->src[open->next_part++];
}

static void run_statement(const interpreted_program *code, tn_machine *machine, int statement, open_statement *stack) {
  stack[0] = (open_statement){statement};
  for (int height = 1; height > 0;) {
    open_statement *open = &stack[height - 1];
    const tin_expr *expr = &code->kernel->exprs[open->expr];
    if (expr->op == TIN_OP_STORE) tn_routine_run(&code->statements[open->expr], machine, TN_EVERYTHING);
    int part = expr->op == TIN_OP_END ? next_part(expr, open, machine) : -1;
    if (part >= 0)
      stack[height++] = (open_statement){part};
    else
      height--;
  }
}

static void run(const interpreted_program *code, const tin_launch *launch, char *memory) {
  const tin_kernel *kernel = code->kernel;
  void *extra = memory + code->register_bytes + code->total_bytes;
  tn_machine machine; /* not cleared, which would take as long as a tiny kernel */
  machine.launch = launch;
  machine.registers = memory;
  machine.totals = (tn_total *)(memory + code->register_bytes);
  machine.row = extra;
  machine.first_lane = 0;
  machine.all_lanes = machine.count = 1;
  for (int i = 0; i < kernel->n_axes; i++) {
    tin_axis axis = kernel->axes[i];
    int64_t size = axis.extent < 0 ? axis.size : tin_kernel_evaluate(kernel, axis.extent, launch->scalars);
    machine.sizes[i] = TN_MAX(size, 0);
    machine.positions[i] = 0;
  }

  if (code->tiled)
    tn_tiling_run(&code->tiling, kernel, &machine, extra);
  else if (kernel->kind == TIN_KERNEL_LOOPS)
    for (int i = 0; i < kernel->n_stores; i++) run_statement(code, &machine, kernel->stores[i], extra);
  else if (kernel->kind == TIN_KERNEL_MAP || kernel->kind == TIN_KERNEL_SCATTER)
    sweep(&code->row_stores, &machine, tn_axes_below(kernel->n_axes));
  else
    run_rows(code, &machine);
}

static tin_status launch_kernel(void *device, const tin_launch *launch) {
  (void)device;
  interpreted_program *code = launch->program;
  if (memory_bytes(code) <= STACK_BYTES) {
    _Alignas(64) char memory[STACK_BYTES];
    run(code, launch, memory);
    return TIN_OK;
  }
  /* The reserve is missing only while another thread runs the same kernel. */
  char *memory = atomic_exchange(&code->spare_memory, NULL);
  if (!memory) memory = tn_alloc_aligned(memory_bytes(code));
  if (!memory) return TIN_ERR_MEMORY;
  run(code, launch, memory);
  tn_free(atomic_exchange(&code->spare_memory, memory));
  return TIN_OK;
}

static tin_status open_device(int ordinal, void **device, tin_target *target) {
  (void)ordinal;
  *device = NULL;
  *target = (tin_target){.description = "the interpreter, on one core of the host",
                         .dtypes = UINT32_MAX,
                         .host_memory = true,
                         .max_buffers = 256,
                         .max_row = 1 << 15,
                         .min_rows = 1};
  return TIN_OK;
}

const tin_backend tn_interpreter_backend = {
    .abi = TIN_BACKEND_ABI,
    .name = "INTERP",
    .open = open_device,
    .allocate = tn_host_allocate,
    .free = tn_host_free,
    .upload = tn_host_upload,
    .download = tn_host_download,
    .compile = compile,
    .discard = discard,
    .launch = launch_kernel,
};
