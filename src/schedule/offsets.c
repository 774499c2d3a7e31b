/* Makes one kernel of those that differ only in their offsets, as the steps of an unrolled loop over x[t] do.
 *
 * An offset is a constant that an index is added to or compared with, or that is an address by itself. Those that
 * differ among the kernels become launch scalars. */
#include "schedule/scheduler.h"

/* Fewer, such as the three parts of a fused projection, are worth code of their own. */
enum { MIN_VARIANTS = 4 };

/* A step, and its place among the expressions as all the steps of a family go through theirs together. */
typedef struct member {
  tn_step *step;
  int cursor;
  tn_nodes scalars;
} member;
typedef TN_LIST(member) family;

static bool is_offset(const tin_kernel *kernel, const tin_expr *user, int operand) {
  const tin_expr *e = user->src[operand] < 0 ? NULL : &kernel->exprs[user->src[operand]];
  if (!e || e->op != TIN_OP_CONST || e->dtype != TIN_INDEX) return false;
  return user->op == TIN_OP_ADD || user->op == TIN_OP_LT || user->op == TIN_OP_LOAD || user->op == TIN_OP_STORE;
}

/* Equal constants are one expression, so constants are digested where they are used, and the rest are numbered anew. */
static bool digest_without_offsets(const tn_step *step, tn_digest *digest) {
  const tin_kernel *kernel = step->kernel;
  tin_kernel outline = *kernel;
  tin_expr *exprs = TN_NEW(tin_expr, kernel->n_exprs);
  int *numbers = exprs ? TN_NEW(int, kernel->n_exprs) : NULL;
  outline.exprs = exprs;
  outline.n_exprs = outline.n_stores = 0;
  for (int i = 0; numbers && i < kernel->n_exprs; i++) {
    tin_expr e = kernel->exprs[i];
    if (e.op == TIN_OP_CONST) continue;
    for (int s = 0; s < 3 && e.src[s] >= 0; s++) {
      const tin_expr *operand = &kernel->exprs[e.src[s]];
      bool is_fixed = operand->op == TIN_OP_CONST && !is_offset(kernel, &e, s);
      tn_digest_int(digest, (uint64_t)operand->dtype << 1 | is_fixed);
      if (is_fixed) tn_digest_int(digest, (uint64_t)operand->value.i);
      e.src[s] = numbers[e.src[s]];
    }
    e.lo = e.hi = 0;
    exprs[outline.n_exprs++] = e;
    numbers[i] = outline.n_exprs;
  }
  for (int i = 0; numbers && i < kernel->n_axes; i++)
    if (kernel->axes[i].extent >= 0) outline.axes[i].extent = numbers[kernel->axes[i].extent];
  for (int i = 0; numbers && i < kernel->n_stores; i++) tn_digest_int(digest, (uint64_t)numbers[kernel->stores[i]]);
  tn_digest_kernel(&outline);
  tn_digest_bytes(digest, outline.digest, sizeof outline.digest);
  tn_digest_int(digest, (uint64_t)step->device);
  tn_free(exprs);
  tn_free(numbers);
  return numbers != NULL;
}

static bool has_many_variants(const family *members) {
  const uint64_t *seen[MIN_VARIANTS];
  int count = 0;
  for (int i = 0; i < members->count && count < MIN_VARIANTS; i++) {
    const uint64_t *digest = members->at[i].step->kernel->digest;
    int known = 0;
    while (known < count && seen[known][0] != digest[0]) known++;
    if (known == count) seen[count++] = digest;
  }
  return count == MIN_VARIANTS;
}

/* The kernel for a whole family, as it is being written. */
typedef struct merger {
  tn_scheduler *s;
  family *members;
  tin_kernel *kernel;
  tin_expr *exprs;
} merger;

static int add_expr(merger *m, tin_expr e) {
  m->exprs[m->kernel->n_exprs] = e;
  return m->kernel->n_exprs++;
}

static const tin_expr *current(const member *each) { return &each->step->kernel->exprs[each->cursor]; }

static int64_t offset_of(const member *each, int operand) {
  return each->step->kernel->exprs[current(each)->src[operand]].value.i;
}

/* Gives the expression for an offset that differs, or -1. A common factor stays a constant, to show the alignment. */
static int add_offset(merger *m, int operand) {
  int64_t lo = INT64_MAX, hi = INT64_MIN, factor = 0;
  for (int i = 0; i < m->members->count; i++) {
    int64_t offset = offset_of(&m->members->at[i], operand);
    lo = TN_MIN(lo, offset);
    hi = TN_MAX(hi, offset);
    factor = tn_gcd(factor, offset);
  }
  if (lo == hi) return -1;
  for (member *each = m->members->at; each < m->members->at + m->members->count; each++) {
    tn_node *value = tn_const_int(TIN_INDEX, offset_of(each, operand) / factor);
    m->s->failed |=
        !tn_schedule_hold(m->s->schedule, value) || !TN_ARENA_PUSH(&m->s->schedule->arena, &each->scalars, value);
  }
  tin_expr e = {TIN_OP_SCALAR,          .dtype = TIN_INDEX, {-1, -1, -1},
                m->kernel->n_scalars++, .lo = lo / factor,  hi / factor};
  int scalar = add_expr(m, e);
  if (factor == 1) return scalar;
  int scale =
      add_expr(m, (tin_expr){TIN_OP_CONST, .dtype = TIN_INDEX, {-1, -1, -1}, .value.i = factor, factor, factor});
  return add_expr(m, (tin_expr){TIN_OP_MUL, .dtype = TIN_INDEX, {scalar, scale, -1}, .lo = lo, hi});
}

/* Adds the next expression that is no constant. `moved` has one more than the new number of the first kernel's. */
static int merge_next(merger *m, int *moved) {
  const member *first = m->members->at;
  tin_expr e = {.lo = INT64_MAX, .hi = INT64_MIN};
  for (member *each = m->members->at; each < m->members->at + m->members->count; each++) {
    for (each->cursor++; current(each)->op == TIN_OP_CONST;) each->cursor++;
    int64_t lo = TN_MIN(e.lo, current(each)->lo), hi = TN_MAX(e.hi, current(each)->hi);
    e = *current(first);
    e.lo = lo;
    e.hi = hi;
  }
  for (int s = 0; s < 3 && e.src[s] >= 0; s++) {
    int old = e.src[s], offset = is_offset(first->step->kernel, &e, s) ? add_offset(m, s) : -1;
    if (offset < 0 && !moved[old]) moved[old] = add_expr(m, first->step->kernel->exprs[old]) + 1;
    e.src[s] = offset < 0 ? moved[old] - 1 : offset;
  }
  return add_expr(m, e);
}

static bool merge(tn_scheduler *s, family *members) {
  const tin_kernel *old = members->at[0].step->kernel;
  tn_arena *arena = &s->schedule->arena;
  merger m = {s, members, TN_ARENA_NEW(arena, tin_kernel, 1), TN_ARENA_NEW(arena, tin_expr, 4 * old->n_exprs)};
  int *stores = TN_ARENA_NEW(arena, int, old->n_stores), *moved = TN_ARENA_NEW(&s->arena, int, old->n_exprs);
  if (!m.kernel || !m.exprs || !stores || !moved) return false;
  for (member *each = members->at; each < members->at + members->count; each++)
    for (int i = 0; i < old->n_scalars; i++) s->failed |= !TN_ARENA_PUSH(arena, &each->scalars, each->step->scalars[i]);

  tin_kernel *kernel = m.kernel;
  *kernel = *old;
  kernel->exprs = m.exprs;
  kernel->stores = stores;
  kernel->n_exprs = 0;
  for (int i = 0; i < old->n_exprs; i++)
    if (old->exprs[i].op != TIN_OP_CONST) moved[i] = merge_next(&m, moved) + 1;
  for (int i = 0; i < old->n_stores; i++) stores[i] = moved[old->stores[i]] - 1;
  for (int i = 0; i < old->n_axes; i++)
    if (old->axes[i].extent >= 0) kernel->axes[i].extent = moved[old->axes[i].extent] - 1;
  int *factors[] = {&kernel->contraction.a, &kernel->contraction.b, &kernel->contraction.sum};
  for (int i = 0; old->contraction.sum && i < TN_COUNT(factors); i++) *factors[i] = moved[*factors[i]] - 1;
  tn_digest_kernel(kernel);

  for (const member *each = members->at; each < members->at + members->count; each++) {
    each->step->kernel = kernel;
    each->step->scalars = each->scalars.at;
    each->step->n_scalars = each->scalars.count;
  }
  return !s->failed;
}

bool tn_merge_offsets(tn_scheduler *s) {
  tn_schedule *schedule = s->schedule;
  if (schedule->n_steps < MIN_VARIANTS) return true;
  family *families = TN_ARENA_NEW(&s->arena, family, schedule->n_steps); /* each at the place of its first step */
  tn_digest *digests = TN_ARENA_NEW(&s->arena, tn_digest, schedule->n_steps);
  tn_map by_digest = {0};
  bool ok = families && digests;
  for (int i = 0; ok && i < schedule->n_steps; i++) {
    tn_step *step = &schedule->steps[i];
    if (!step->kernel || step->kernel->kind == TIN_KERNEL_LOOPS) continue;
    ok = digest_without_offsets(step, &digests[i]);
    const void *key = (const void *)(uintptr_t)(digests[i].word[0] | 1);
    family *members = tn_map_get(&by_digest, key);
    if (!members || !tn_digest_equal(digests[members - families], digests[i])) members = &families[i];
    ok = ok && tn_map_set(&by_digest, key, members) && TN_ARENA_PUSH(&s->arena, members, (member){step, -1});
  }
  tn_map_free(&by_digest);
  for (int i = 0; ok && i < schedule->n_steps; i++) ok = !has_many_variants(&families[i]) || merge(s, &families[i]);
  return ok;
}
