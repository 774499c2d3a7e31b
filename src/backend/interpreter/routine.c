/* Building routines from a kernel's expressions, and running them. */
#include "backend/interpreter/routine.h"

#include "backend/builtin.h"
#include "ir/evaluate.h"

#define AT_THE_START (UINT64_C(1) << TIN_MAX_AXES) /* a bit that only TN_EVERYTHING has */

enum { REGISTER_ALIGNMENT = 16 };

typedef struct tn_instruction {
  const tin_expr *expr;
  uint64_t depends_on; /* it runs when any of these has moved */
  size_t out, in[3];   /* places in the registers */
  tin_dtype operand_dtype;
  int size;
  bool is_target;
  bool wide;   /* evaluated for every lane, and not just the first */
  bool spread; /* the same in all lanes, so the first is copied to the rest */
  /* Of a load or store: */
  bool linear, wide_predicate;
  int64_t stride;
  /* Of a REDUCE or SCAN: */
  int first_total;
  bool total_per_lane;
} tn_instruction;

static bool is_single_axis(uint32_t axes) { return (axes & (axes - 1)) == 0; }
static int last_axis(uint32_t axes) { return 31 - __builtin_clz(axes); }

int tn_totals_before(const tin_kernel *kernel, int expr) {
  int count = 0;
  for (int i = 0; i < expr; i++) count += kernel->exprs[i].op == TIN_OP_REDUCE || kernel->exprs[i].op == TIN_OP_SCAN;
  return count;
}

/* Building. */

typedef enum need { NOT_NEEDED, FIRST_LANE, ALL_LANES } need;

typedef struct pending_instruction {
  need needed;
  uint32_t axes;
  tn_instruction instruction;
} pending_instruction;

static bool is_finished(const tn_instruction *instruction) {
  tin_op op = instruction->expr->op;
  return !instruction->is_target && (op == TIN_OP_REDUCE || op == TIN_OP_ARGSORT);
}

/* Worked out afresh, not taken from the kernel, so that a wrong mask there shows as a difference from the back ends. */
static uint32_t axes_of(const tin_kernel *kernel, const pending_instruction *drafts, const tin_expr *expr,
                        bool is_target) {
  if (expr->op == TIN_OP_AXIS) return UINT32_C(1) << expr->slot;
  if (expr->op == TIN_OP_REDUCE && !is_target) return tn_kept_axes(kernel);
  if (expr->op == TIN_OP_REDUCE || expr->op == TIN_OP_SCAN || expr->op == TIN_OP_ARGSORT || expr->op == TIN_OP_STORE)
    return UINT32_MAX;
  uint32_t axes = 0;
  for (int i = 0; i < TN_COUNT(expr->src); i++)
    if (expr->src[i] >= 0) axes |= drafts[expr->src[i]].axes;
  return axes;
}

static void require(pending_instruction *drafts, int expr, bool all_lanes) {
  if (expr >= 0) drafts[expr].needed = TN_MAX(drafts[expr].needed, all_lanes ? ALL_LANES : FIRST_LANE);
}

/* An address that steps evenly from lane to lane is evaluated for the first alone. */
static void plan_access(const tin_kernel *kernel, tn_lane_shape lanes, pending_instruction *drafts,
                        tn_instruction *access) {
  const tin_expr *expr = access->expr;
  int address = expr->src[0], predicate = expr->src[expr->op == TIN_OP_LOAD ? 1 : 2];
  access->linear = !access->wide || !(drafts[address].axes & lanes.axes);
  if (!access->linear && is_single_axis(lanes.axes)) {
    tin_affine affine = tin_kernel_affine(kernel, address);
    access->linear = !(affine.irregular & lanes.axes);
    access->stride = affine.stride[last_axis(lanes.axes)];
  }
  access->wide_predicate = access->wide && predicate >= 0 && drafts[predicate].axes & lanes.axes;
  require(drafts, address, !access->linear);
  require(drafts, predicate, access->wide_predicate);
  if (expr->op == TIN_OP_STORE) require(drafts, expr->src[1], true);
}

static void plan_instruction(const tin_kernel *kernel, tn_lane_shape lanes, pending_instruction *drafts, int number) {
  tn_instruction *instruction = &drafts[number].instruction;
  const tin_expr *expr = instruction->expr;
  bool varies = drafts[number].axes & lanes.axes;
  instruction->depends_on = drafts[number].axes | AT_THE_START;
  instruction->wide = drafts[number].needed == ALL_LANES && varies;
  instruction->spread = drafts[number].needed == ALL_LANES && !varies && expr->op != TIN_OP_STORE;
  instruction->size = tn_size_of(expr->dtype);
  int operand = expr->src[expr->op == TIN_OP_STORE ? 1 : 0];
  if (operand >= 0) instruction->operand_dtype = kernel->exprs[operand].dtype;

  if (expr->op == TIN_OP_REDUCE || expr->op == TIN_OP_SCAN) {
    instruction->first_total = tn_totals_before(kernel, number) * lanes.width;
    instruction->total_per_lane = lanes.axes & tn_kept_axes(kernel);
  }
  if (expr->op == TIN_OP_SCAN) instruction->wide = true;
  if (expr->op == TIN_OP_LOAD || expr->op == TIN_OP_STORE)
    plan_access(kernel, lanes, drafts, instruction);
  else if (!is_finished(instruction))
    for (int i = 0; i < TN_COUNT(expr->src); i++) require(drafts, expr->src[i], instruction->wide);
}

static void emit(pending_instruction *drafts, int number, tn_instruction *instructions, tn_routine *routine) {
  tn_instruction *instruction = &drafts[number].instruction;
  size_t bytes = (size_t)instruction->size * (instruction->wide || instruction->spread ? routine->lanes.width : 1);
  instruction->out = routine->register_bytes;
  routine->register_bytes += (bytes + REGISTER_ALIGNMENT - 1) / REGISTER_ALIGNMENT * REGISTER_ALIGNMENT;
  for (int i = 0; i < TN_COUNT(instruction->in); i++)
    if (instruction->expr->src[i] >= 0) instruction->in[i] = drafts[instruction->expr->src[i]].instruction.out;
  instructions[routine->n_instructions++] = *instruction;
}

bool tn_routine_build(tn_arena *arena, const tin_kernel *kernel, tn_lane_shape lanes, const int *targets, int n_targets,
                      tn_routine *routine) {
  pending_instruction *drafts = TN_NEW(pending_instruction, kernel->n_exprs);
  if (!drafts) return false;
  for (int i = 0; i < n_targets; i++) {
    drafts[targets[i]].needed = ALL_LANES;
    drafts[targets[i]].instruction.is_target = true;
  }
  for (int i = 0; i < kernel->n_exprs; i++) {
    drafts[i].instruction.expr = &kernel->exprs[i];
    drafts[i].axes = axes_of(kernel, drafts, &kernel->exprs[i], drafts[i].instruction.is_target);
  }
  int count = 0;
  for (int i = kernel->n_exprs - 1; i >= 0; i--) {
    if (drafts[i].needed == NOT_NEEDED) continue;
    plan_instruction(kernel, lanes, drafts, i);
    count++;
  }

  /* Stores come last, so that a point does all its loads first. */
  tn_instruction *instructions = TN_ARENA_NEW(arena, tn_instruction, count);
  *routine = (tn_routine){.lanes = lanes, .instructions = instructions};
  for (int i = 0; instructions && i < kernel->n_exprs; i++)
    if (drafts[i].needed != NOT_NEEDED && kernel->exprs[i].op != TIN_OP_STORE) emit(drafts, i, instructions, routine);
  for (int i = 0; instructions && i < n_targets; i++) {
    if (kernel->exprs[targets[i]].op == TIN_OP_STORE) emit(drafts, targets[i], instructions, routine);
    routine->result = drafts[targets[i]].instruction.out;
  }
  tn_free(drafts);
  return instructions != NULL;
}

/* Moving about. */

int64_t tn_most_points(const tin_kernel *kernel, uint32_t axes) {
  int64_t points = 1;
  for (; axes; axes &= axes - 1)
    if (__builtin_mul_overflow(points, kernel->axes[__builtin_ctz(axes)].size, &points)) points = INT64_MAX;
  return points;
}

int64_t tn_points(const tn_machine *machine, uint32_t axes) {
  int64_t points = 1;
  for (; axes; axes &= axes - 1) points *= machine->sizes[__builtin_ctz(axes)];
  return points;
}

static void set_block(tn_machine *machine, int64_t first_lane, tn_lane_shape lanes) {
  machine->first_lane = first_lane;
  machine->count = (int)TN_MIN(machine->all_lanes - first_lane, lanes.width);
}

uint64_t tn_sweep_start(tn_machine *machine, uint32_t axes, tn_lane_shape lanes) {
  for (uint32_t rest = axes; rest; rest &= rest - 1) {
    if (machine->sizes[__builtin_ctz(rest)] == 0) return 0;
    machine->positions[__builtin_ctz(rest)] = 0;
  }
  if (axes & lanes.axes) {
    machine->all_lanes = tn_points(machine, lanes.axes);
    set_block(machine, 0, lanes);
  }
  return TN_EVERYTHING;
}

uint64_t tn_sweep_next(tn_machine *machine, uint32_t axes, tn_lane_shape lanes) {
  uint64_t moved = 0;
  if (axes & lanes.axes && machine->all_lanes > lanes.width) {
    bool more = machine->first_lane + lanes.width < machine->all_lanes;
    set_block(machine, more ? machine->first_lane + lanes.width : 0, lanes);
    moved = lanes.axes;
    if (more) return moved;
  }
  for (uint32_t rest = axes & ~lanes.axes; rest; rest &= ~(UINT32_C(1) << last_axis(rest))) {
    int axis = last_axis(rest);
    moved |= UINT64_C(1) << axis;
    if (++machine->positions[axis] < machine->sizes[axis]) return moved;
    machine->positions[axis] = 0;
  }
  return 0;
}

uint64_t tn_seek(tn_machine *machine, uint32_t axes, int64_t position) {
  uint64_t moved = 0;
  for (; axes; axes &= ~(UINT32_C(1) << last_axis(axes))) {
    int axis = last_axis(axes);
    int64_t along = is_single_axis(axes) ? position : position % machine->sizes[axis];
    if (along != machine->positions[axis]) moved |= UINT64_C(1) << axis;
    machine->positions[axis] = along;
    if (!is_single_axis(axes)) position /= machine->sizes[axis];
  }
  return moved;
}

/* Running. */

static void count_along(const tn_machine *machine, uint32_t lane_axes, int axis, int64_t *out, int count) {
  if (!(lane_axes >> axis & 1)) {
    out[0] = machine->positions[axis];
  } else if (is_single_axis(lane_axes)) {
    for (int i = 0; i < count; i++) out[i] = machine->first_lane + i;
  } else {
    int64_t period = tn_points(machine, lane_axes & ~tn_axes_below(axis + 1)), size = machine->sizes[axis];
    int64_t phase = machine->first_lane % period, position = machine->first_lane / period % size;
    for (int i = 0; i < count; i++) {
      out[i] = position;
      if (++phase < period) continue;
      phase = 0;
      if (++position == size) position = 0;
    }
  }
}

/* False if a predicate that all lanes share is false. */
static bool find_access(const tn_instruction *instruction, const tn_machine *machine, int predicate,
                        tn_access *access) {
  const int64_t *addresses = (const int64_t *)(machine->registers + instruction->in[0]);
  const uint8_t *predicates = (const uint8_t *)machine->registers + instruction->in[predicate];
  *access = (tn_access){.buffer = tn_host_address(machine->launch->buffers[instruction->expr->slot]),
                        .addresses = instruction->linear ? NULL : addresses,
                        .first = addresses[0],
                        .stride = instruction->stride,
                        .predicates = instruction->wide_predicate ? predicates : NULL};
  return instruction->expr->src[predicate] < 0 || instruction->wide_predicate || predicates[0];
}

static void load(const tn_instruction *instruction, const tn_machine *machine, void *out, int count) {
  tn_access access;
  if (find_access(instruction, machine, 1, &access))
    tn_lanes_load(&access, instruction->size, out, count);
  else
    memset(out, 0, (size_t)count * (size_t)instruction->size);
}

static void store(const tn_instruction *instruction, const tn_machine *machine, int count) {
  tn_access access;
  if (find_access(instruction, machine, 2, &access))
    tn_lanes_store(&access, instruction->operand_dtype, instruction->expr->combine,
                   machine->registers + instruction->in[1], count);
}

static void reduce(const tn_instruction *instruction, const tn_machine *machine, void *out, int count) {
  tn_total *totals = machine->totals + instruction->first_total;
  const void *values = machine->registers + instruction->in[0];
  if (!instruction->is_target)
    tn_totals_read(instruction->expr, totals, out, count);
  else if (instruction->total_per_lane)
    tn_totals_add_each(instruction->expr, totals, values, count);
  else
    tn_totals_add_all(instruction->expr, totals, values, count);
}

static void scan(const tn_instruction *instruction, const tn_machine *machine, void *out, int count) {
  tn_total *total = machine->totals + instruction->first_total;
  if (machine->first_lane == 0) tn_totals_start(instruction->expr, total, 1);
  tn_totals_scan(instruction->expr, total, machine->registers + instruction->in[0], out, count);
}

static void argsort(const tn_instruction *instruction, const tn_machine *machine, int32_t *out, int count) {
  if (instruction->is_target)
    tn_sort_collect(instruction->operand_dtype, instruction->expr->value.i, machine->registers + instruction->in[0],
                    machine->row, machine->first_lane, count);
  else
    for (int i = 0; i < count; i++) out[i] = (int32_t)machine->row[machine->first_lane + i].position;
}

static void set_first_lane(tin_dtype dtype, void *out, tin_scalar value) {
  if (dtype == TIN_FLOAT32)
    tn_scalar_store(TIN_FLOAT32, out, 0, value);
  else if (dtype == TIN_INDEX)
    tn_scalar_store(TIN_INDEX, out, 0, value);
  else
    tn_scalar_store(dtype, out, 0, value);
}

void tn_routine_run(const tn_routine *routine, tn_machine *machine, uint64_t moved) {
  char *registers = machine->registers;
  for (int i = 0; i < routine->n_instructions; i++) {
    const tn_instruction *instruction = &routine->instructions[i];
    if (!(instruction->depends_on & moved)) continue;
    const tin_expr *expr = instruction->expr;
    void *out = registers + instruction->out;
    int count = instruction->wide && routine->lanes.axes ? machine->count : 1;
    switch (expr->op) {
    case TIN_OP_CONST: set_first_lane(expr->dtype, out, expr->value); break;
    case TIN_OP_SCALAR: set_first_lane(expr->dtype, out, machine->launch->scalars[expr->slot]); break;
    case TIN_OP_AXIS: count_along(machine, routine->lanes.axes, expr->slot, out, count); break;
    case TIN_OP_LOAD: load(instruction, machine, out, count); break;
    case TIN_OP_STORE: store(instruction, machine, count); break;
    case TIN_OP_REDUCE: reduce(instruction, machine, out, count); break;
    case TIN_OP_SCAN: scan(instruction, machine, out, count); break;
    case TIN_OP_ARGSORT: argsort(instruction, machine, out, count); break;
    default:
      tn_lanes_compute(expr, instruction->operand_dtype, out, registers + instruction->in[0],
                       registers + instruction->in[1], registers + instruction->in[2], count);
    }
    if (instruction->spread) tn_lanes_spread(out, instruction->size, routine->lanes.width);
  }
}
