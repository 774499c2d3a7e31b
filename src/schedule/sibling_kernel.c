/* The one kernel that does the work of several siblings; see siblings.h.
 *
 * It has the expressions of one of them, the *model*. Where the others have other constants, such as the stride of a
 * result's rows, the strip chooses among those. */
#include <stdio.h>
#include <string.h>

#include "ir/index.h"
#include "schedule/siblings.h"

enum { STRIP_MULTIPLE = 64 }; /* narrower strips would waste the tiles of tensor cores */

typedef struct family {
  const tn_step *const *steps;
  int count;
  int axis;      /* along which their widths differ, or -1 */
  int64_t strip; /* along that axis */
  const tin_kernel *model;
  /* For each of the model's expressions that is no constant, the one that stands in its place in each sibling. */
  const tin_expr **twins[TIN_MAX_SIBLINGS];
} family;

static bool is_picked(const family *f, int slot) {
  for (int i = 1; i < f->count; i++)
    if (f->steps[i]->buffers[slot] != f->steps[0]->buffers[slot]) return true;
  return false;
}

/* Comparing them. */

static bool have_the_same_outline(const tn_step *first, const tn_step *second) {
  const tin_kernel *a = first->kernel, *b = second->kernel;
  bool same = first->device == second->device && a->kind == b->kind && a->n_axes == b->n_axes &&
              a->n_kept == b->n_kept && a->n_buffers == b->n_buffers && a->n_scalars == b->n_scalars &&
              a->n_stores == b->n_stores && a->allows_tf32 == b->allows_tf32 && a->contraction.m == b->contraction.m &&
              a->contraction.n == b->contraction.n;
  for (int i = 0; same && i < a->n_scalars; i++) same = first->scalars[i] == second->scalars[i];
  for (int i = 0; same && i < a->n_buffers; i++)
    same = a->buffers[i].dtype == b->buffers[i].dtype && a->buffers[i].size >= b->buffers[i].size;
  return same;
}

static bool find_strip(family *f) {
  const tin_kernel *widest = f->steps[0]->kernel;
  for (int i = 1; i < f->count; i++)
    for (int axis = 0; axis < widest->n_axes; axis++) {
      if (f->steps[i]->kernel->axes[axis].size == widest->axes[axis].size) continue;
      if (f->axis >= 0 && f->axis != axis) return false;
      f->axis = axis;
    }
  if (f->axis < 0) return true;
  for (int i = 0; i < f->count; i++) f->strip = tn_gcd(f->strip, f->steps[i]->kernel->axes[f->axis].size);
  uint32_t side = widest->contraction.m >> f->axis & 1 ? widest->contraction.m : widest->contraction.n;
  int64_t points = f->strip;
  for (int axis = 0; axis < widest->n_kept; axis++)
    if (side >> axis & 1 && axis != f->axis) points *= widest->axes[axis].size;
  return side >> f->axis & 1 && widest->axes[f->axis].extent < 0 && points > 0 && points % STRIP_MULTIPLE == 0;
}

/* Records that expression `theirs` of a sibling stands where `ours` does in the model, unless that cannot be. */
static bool pair(const family *f, int sibling, int ours, int theirs, bool may_differ) {
  if (ours < 0 || theirs < 0) return ours == theirs;
  const tin_expr *a = &f->model->exprs[ours], *b = &f->steps[sibling]->kernel->exprs[theirs];
  if (a->op != b->op || a->combine != b->combine || a->dtype != b->dtype || a->slot != b->slot) return false;
  if (a->op == TIN_OP_CONST) return a->value.i == b->value.i || (may_differ && a->dtype == TIN_INDEX);
  const tin_expr **twin = &f->twins[sibling][ours];
  if (!*twin) *twin = b;
  return *twin == b && a->value.i == b->value.i;
}

/* Constants may differ only in the epilogue, since the schedules need one stride for each operand. */
static bool find_twins(tn_scheduler *s, family *f, int sibling) {
  const tin_kernel *model = f->model, *kernel = f->steps[sibling]->kernel;
  bool *is_fixed = TN_ARENA_NEW(&s->arena, bool, model->n_exprs), same = true;
  f->twins[sibling] = TN_ARENA_NEW(&s->arena, const tin_expr *, model->n_exprs);
  if (!is_fixed || !f->twins[sibling]) return s->failed = true, false;
  for (int i = 0; i < model->n_stores; i++) same &= pair(f, sibling, model->stores[i], kernel->stores[i], false);
  for (int i = 0; i < model->n_axes; i++) {
    same &= pair(f, sibling, model->axes[i].extent, kernel->axes[i].extent, false);
    if (model->axes[i].extent >= 0) is_fixed[model->axes[i].extent] = true;
  }
  for (int i = model->n_exprs - 1; same && i >= 0; i--) {
    const tin_expr *e = &model->exprs[i], *twin = f->twins[sibling][i];
    if (!twin) same = e->op == TIN_OP_CONST;
    is_fixed[i] |= e->op == TIN_OP_REDUCE;
    for (int j = 0; twin && j < 3; j++) {
      same &= pair(f, sibling, e->src[j], twin->src[j], !is_fixed[i]);
      if (e->src[j] >= 0) is_fixed[e->src[j]] |= is_fixed[i];
    }
  }
  return same;
}

static bool share_a_factor(tn_scheduler *s, const family *f) {
  const tin_kernel *model = f->model;
  bool *differs = TN_ARENA_NEW(&s->arena, bool, model->contraction.sum);
  if (!differs) return s->failed = true, false;
  for (int i = 0; i < model->contraction.sum; i++) {
    const tin_expr *e = &model->exprs[i];
    differs[i] = e->op == TIN_OP_LOAD && is_picked(f, e->slot);
    for (int j = 0; j < 3 && e->src[j] >= 0; j++) differs[i] |= differs[e->src[j]];
  }
  return !differs[model->contraction.a] || !differs[model->contraction.b];
}

static int count_operations(const tin_kernel *kernel) {
  int count = 0;
  for (int i = 0; i < kernel->n_exprs; i++) count += kernel->exprs[i].op != TIN_OP_CONST;
  return count;
}

/* One expression may serve twice where sizes coincide, as in a square product. The model has the fewest such. */
static bool describe(tn_scheduler *s, const tn_step *const *steps, int count, family *f) {
  *f = (family){steps, count, .axis = -1, .model = steps[0]->kernel};
  for (int i = 1; i < count; i++) {
    if (!have_the_same_outline(steps[0], steps[i])) return false;
    if (count_operations(steps[i]->kernel) > count_operations(f->model)) f->model = steps[i]->kernel;
  }
  bool alike = find_strip(f) && share_a_factor(s, f);
  for (int i = 0; alike && i < count; i++) alike = find_twins(s, f, i);
  return alike;
}

bool tn_are_alike(tn_scheduler *s, const tn_step *const *steps, int count) {
  return describe(s, steps, count, &(family){0});
}

/* Joining them. */

typedef struct joiner {
  tn_scheduler *s;
  const family *f;
  tin_kernel *kernel;
  TN_LIST(tin_expr) exprs;
  int *slots, *numbers; /* in the joined kernel, of the model's buffers and expressions */
} joiner;

static int add(joiner *j, tin_expr e) {
  uint32_t kept = (uint32_t)((UINT64_C(1) << j->kernel->n_kept) - 1);
  for (int i = 0; !j->s->failed && i < 3 && e.src[i] >= 0; i++) e.axes |= j->exprs.at[e.src[i]].axes & kept;
  if (!TN_ARENA_PUSH(&j->s->arena, &j->exprs, e)) j->s->failed = true;
  return j->exprs.count - 1;
}

static int add_index(joiner *j, tin_op op, int a, int b, int c, int64_t lo, int64_t hi) {
  return add(j, (tin_expr){op, .dtype = TIN_INDEX, .src = {a, b, c}, .lo = lo, .hi = hi});
}

static int add_constant(joiner *j, int64_t n) {
  return add(j, (tin_expr){TIN_OP_CONST, .dtype = TIN_INDEX, .src = {-1, -1, -1}, .value.i = n, .lo = n, .hi = n});
}

static int add_axis(joiner *j, int axis) {
  return add(j, (tin_expr){TIN_OP_AXIS, .dtype = TIN_INDEX, .src = {-1, -1, -1}, .slot = axis, .axes = 1u << axis,
                           .hi = j->kernel->axes[axis].size - 1});
}

/* That one of `values` which goes with the strip's sibling. */
static int add_choice(joiner *j, const int64_t *values) {
  int choice = add_constant(j, values[0]);
  int64_t lo = values[0], hi = values[0];
  for (int i = 1; i < j->f->count; i++) {
    if (values[i] == values[i - 1]) continue;
    int strip = add_axis(j, 0), first = add_constant(j, j->kernel->first_strips[i]);
    int is_earlier = add(j, (tin_expr){TIN_OP_LT, .dtype = TIN_BOOL, .src = {strip, first, -1}});
    lo = TN_MIN(lo, values[i]), hi = TN_MAX(hi, values[i]);
    choice = add_index(j, TIN_OP_WHERE, is_earlier, choice, add_constant(j, values[i]), lo, hi);
  }
  return choice;
}

/* The position within a sibling, along the axis that is cut into strips. */
static int add_position(joiner *j) {
  int64_t shifts[TIN_MAX_SIBLINGS] = {0}, strip = j->f->strip, width = j->f->steps[0]->kernel->axes[j->f->axis].size;
  for (int i = 0; i < j->f->count; i++) shifts[i] = -j->kernel->first_strips[i];
  int shift = add_choice(j, shifts), own = add_index(j, TIN_OP_ADD, add_axis(j, 0), shift, -1, 0, width / strip - 1);
  int start = add_index(j, TIN_OP_MUL, own, add_constant(j, strip), -1, 0, width - strip);
  return add_index(j, TIN_OP_ADD, start, add_axis(j, j->f->axis + 1), -1, 0, width - 1);
}

static int add_operand(joiner *j, int expr, int which) {
  const family *f = j->f;
  int operand = f->model->exprs[expr].src[which];
  const tin_expr *e = &f->model->exprs[operand];
  if (e->op != TIN_OP_CONST || e->dtype != TIN_INDEX) return j->numbers[operand];
  int64_t values[TIN_MAX_SIBLINGS] = {0};
  bool differs = false;
  for (int i = 0; i < f->count; i++) {
    values[i] = f->steps[i]->kernel->exprs[f->twins[i][expr]->src[which]].value.i;
    differs |= values[i] != e->value.i;
  }
  return differs ? add_choice(j, values) : j->numbers[operand];
}

static int add_model_expr(joiner *j, int expr) {
  const family *f = j->f;
  tin_expr e = f->model->exprs[expr];
  if (e.op == TIN_OP_AXIS) return e.slot == f->axis ? add_position(j) : add_axis(j, e.slot + 1);
  bool is_access = e.op == TIN_OP_LOAD || e.op == TIN_OP_STORE;
  if (is_access) e.slot = j->slots[e.slot];
  for (int i = 0; i < 3 && e.src[i] >= 0; i++) e.src[i] = add_operand(j, expr, i);
  for (int i = 0; e.op != TIN_OP_CONST && i < f->count; i++)
    e.lo = TN_MIN(e.lo, f->twins[i][expr]->lo), e.hi = TN_MAX(e.hi, f->twins[i][expr]->hi);
  e.axes = e.axes << 1 | is_access;
  return add(j, e);
}

/* Puts the axis of strips before the others. */
static void join_axes(const family *f, tin_kernel *kernel) {
  int strips = 0;
  kernel->flops = kernel->bytes = 0;
  for (int i = 0; i < f->count; i++) {
    const tin_kernel *own = f->steps[i]->kernel;
    kernel->first_strips[i] = strips;
    strips += f->axis < 0 ? 1 : (int)(own->axes[f->axis].size / f->strip);
    kernel->flops += own->flops, kernel->bytes += own->bytes;
  }
  if (f->axis >= 0) kernel->axes[f->axis].size = f->strip;
  memmove(kernel->axes + 1, kernel->axes, (size_t)kernel->n_axes * sizeof *kernel->axes);
  kernel->axes[0] = (tin_axis){strips, -1};
  kernel->n_axes++, kernel->n_kept++;
  kernel->n_siblings = f->count;
}

static bool join_buffers(joiner *j, tn_step *joined) {
  const family *f = j->f;
  int most = f->count * f->model->n_buffers, count = 0;
  tin_kernel_buffer *buffers = TN_ARENA_NEW(&j->s->schedule->arena, tin_kernel_buffer, most);
  int *arguments = TN_ARENA_NEW(&j->s->schedule->arena, int, most);
  if (!buffers || !arguments) return false;
  for (int slot = 0; slot < f->model->n_buffers; slot++) {
    j->slots[slot] = count;
    for (int i = 0; i < (is_picked(f, slot) ? f->count : 1); i++) {
      buffers[count] = f->steps[i]->kernel->buffers[slot];
      buffers[count].is_picked = is_picked(f, slot);
      arguments[count++] = f->steps[i]->buffers[slot];
    }
  }
  j->kernel->buffers = buffers;
  j->kernel->n_buffers = joined->n_buffers = count;
  joined->buffers = arguments;
  return true;
}

static bool join_exprs(joiner *j) {
  tin_kernel *kernel = j->kernel;
  const int *numbers = j->numbers;
  for (int i = 0; i < kernel->n_exprs; i++) j->numbers[i] = add_model_expr(j, i);
  tin_expr *exprs = TN_ARENA_NEW(&j->s->schedule->arena, tin_expr, j->exprs.count);
  int *stores = TN_ARENA_NEW(&j->s->schedule->arena, int, kernel->n_stores);
  if (j->s->failed || !exprs || !stores) return false;
  for (int i = 0; i < kernel->n_stores; i++) stores[i] = numbers[kernel->stores[i]];
  for (tin_axis *axis = kernel->axes; axis < kernel->axes + kernel->n_axes; axis++)
    if (axis->extent >= 0) axis->extent = numbers[axis->extent];
  tin_contraction c = kernel->contraction;
  kernel->contraction =
      (tin_contraction){numbers[c.a], numbers[c.b], numbers[c.sum], c.batch << 1 | 1, c.m << 1, c.n << 1};
  kernel->exprs = memcpy(exprs, j->exprs.at, (size_t)j->exprs.count * sizeof *exprs);
  kernel->n_exprs = j->exprs.count;
  kernel->stores = stores;
  return true;
}

bool tn_join_steps(tn_scheduler *s, const tn_step *const *steps, int count, tn_step *joined) {
  family f;
  if (!describe(s, steps, count, &f)) return false;
  size_t name_bytes = strlen(steps[0]->kernel->name) + sizeof "_0_siblings";
  char *name = TN_ARENA_NEW(&s->schedule->arena, char, name_bytes);
  joiner j = {s, &f, TN_ARENA_NEW(&s->schedule->arena, tin_kernel, 1)};
  j.slots = TN_ARENA_NEW(&s->arena, int, f.model->n_buffers);
  j.numbers = TN_ARENA_NEW(&s->arena, int, f.model->n_exprs);
  if (!name || !j.kernel || !j.slots || !j.numbers) return false;

  snprintf(name, name_bytes, "%s_%d_siblings", steps[0]->kernel->name, count);
  *joined = *steps[0];
  joined->kernel = j.kernel;
  *j.kernel = *f.model;
  j.kernel->name = name;
  join_axes(&f, j.kernel);
  if (!join_buffers(&j, joined) || !join_exprs(&j)) return false;
  tn_digest_kernel(j.kernel);
  return true;
}
