/* See siblings.h. */
#include "schedule/siblings.h"

#include <stdio.h>
#include <string.h>

enum {
  MAX_SIBLINGS = 4, /* as kernel.h promises */
  FARTHEST = 16,    /* steps from the first sibling to the last */
};

typedef struct siblings {
  int count, places[MAX_SIBLINGS];
  int earliest, latest; /* all of them could run just before any step in that range */
} siblings;

/* Finding them. */

static bool has_windows(const tin_kernel *kernel, const tin_expr *load) {
  double points = 1;
  for (int i = 0; i < kernel->n_axes; i++) points *= load->axes >> i & 1 ? (double)kernel->axes[i].size : 1;
  return points > 2 * (double)kernel->buffers[load->slot].size;
}

static bool is_short_product(const tn_scheduler *s, const tn_step *step) {
  const tin_kernel *kernel = step->kernel;
  if (!kernel || !kernel->contraction.sum || kernel->has_siblings || kernel->n_axes == TIN_MAX_AXES) return false;
  const tin_target *target = tn_target(s, step->device);
  const tin_expr *a = &kernel->exprs[kernel->contraction.a], *b = &kernel->exprs[kernel->contraction.b];
  bool is_narrow = tin_dtype_size(a->dtype) == 2 || tin_dtype_size(b->dtype) == 2;
  if (kernel->flops >= (is_narrow ? target->narrow_sibling_flops : target->sibling_flops)) return false;
  for (const tin_expr *e = kernel->exprs; e < kernel->exprs + kernel->n_exprs; e++)
    if (e->op == TIN_OP_LOAD && has_windows(kernel, e)) return false;
  return true;
}

static bool differs_in_slot(const tn_step *steps, const siblings *all, int slot) {
  for (int i = 1; i < all->count; i++)
    if (steps[all->places[i]].buffers[slot] != steps[all->places[0]].buffers[slot]) return true;
  return false;
}

static bool share_a_factor(tn_scheduler *s, const siblings *all) {
  const tn_step *steps = s->schedule->steps;
  const tin_kernel *kernel = steps[all->places[0]].kernel;
  bool *differs = TN_ARENA_NEW(&s->arena, bool, kernel->contraction.sum);
  if (!differs) return s->failed = true, false;
  for (int i = 0; i < kernel->contraction.sum; i++) {
    const tin_expr *e = &kernel->exprs[i];
    differs[i] = e->op == TIN_OP_LOAD && differs_in_slot(steps, all, e->slot);
    for (int j = 0; j < 3 && e->src[j] >= 0; j++) differs[i] |= differs[e->src[j]];
  }
  return !differs[kernel->contraction.a] || !differs[kernel->contraction.b];
}

static bool do_the_same(const tn_step *a, const tn_step *b) {
  bool same = a->device == b->device && memcmp(a->kernel->digest, b->kernel->digest, sizeof a->kernel->digest) == 0;
  for (int i = 0; same && i < a->n_scalars; i++) same = a->scalars[i] == b->scalars[i];
  return same;
}

/* No kernel moves past a copy or a call. */
static bool must_keep_order(const tn_step *product, const tn_step *other) {
  if (!other->kernel) return true;
  for (int i = 0; i < product->n_buffers; i++)
    for (int j = 0; j < other->n_buffers; j++)
      if (product->buffers[i] == other->buffers[j] &&
          (product->kernel->buffers[i].written || other->kernel->buffers[j].written))
        return true;
  return false;
}

/* Those siblings and the step at `place`, which may move as far as `first` and `end`. */
static siblings with_step(const tn_step *steps, siblings all, int place, int first, int end) {
  int earliest = place, latest = place + 1;
  while (earliest > first && !must_keep_order(&steps[place], &steps[earliest - 1])) earliest--;
  while (latest < end && !must_keep_order(&steps[place], &steps[latest])) latest++;
  all.earliest = TN_MAX(all.earliest, earliest), all.latest = TN_MIN(all.latest, latest);
  for (int i = 0; i < all.count; i++)
    if (must_keep_order(&steps[place], &steps[all.places[i]])) all.latest = -1;
  all.places[all.count++] = place;
  return all;
}

static siblings find_siblings(tn_scheduler *s, int first, int end) {
  const tn_step *steps = s->schedule->steps;
  int most = TN_MIN(tn_target(s, steps[first].device)->max_buffers / steps[first].n_buffers, MAX_SIBLINGS);
  siblings found = with_step(steps, (siblings){.latest = end}, first, first, end);
  for (int place = first + 1; place < end && found.count < most; place++) {
    if (!steps[place].kernel || !do_the_same(&steps[first], &steps[place])) continue;
    siblings more = with_step(steps, found, place, first, end);
    if (more.earliest <= more.latest && share_a_factor(s, &more)) found = more;
  }
  return found;
}

/* Joining them. */

/* Puts the axis of siblings before the others. `slots` has the new number of each buffer. */
static void add_axis(tin_kernel *kernel, tin_expr *exprs, const int *slots, int count) {
  memmove(kernel->axes + 1, kernel->axes, (size_t)kernel->n_axes * sizeof *kernel->axes);
  kernel->axes[0] = (tin_axis){count, -1};
  kernel->n_axes++, kernel->n_kept++;
  for (tin_expr *e = exprs; e < exprs + kernel->n_exprs; e++) {
    bool is_access = e->op == TIN_OP_LOAD || e->op == TIN_OP_STORE;
    e->slot = is_access ? slots[e->slot] : e->slot + (e->op == TIN_OP_AXIS);
    e->axes = e->axes << 1 | is_access;
    for (int i = 0; i < 3 && e->src[i] >= 0; i++) e->axes |= exprs[e->src[i]].axes & 1;
  }
  tin_contraction *c = &kernel->contraction;
  c->batch = c->batch << 1 | 1, c->m <<= 1, c->n <<= 1;
  kernel->flops *= count, kernel->bytes *= count;
  kernel->has_siblings = true;
}

static bool join(tn_scheduler *s, const siblings *all, tn_step *joined) {
  tn_arena *arena = &s->schedule->arena;
  const tn_step *steps = s->schedule->steps;
  *joined = steps[all->places[0]];
  const tin_kernel *old = joined->kernel;
  size_t name_bytes = strlen(old->name) + sizeof "_0_siblings";
  tin_kernel *kernel = TN_ARENA_NEW(arena, tin_kernel, 1);
  tin_expr *exprs = TN_ARENA_NEW(arena, tin_expr, old->n_exprs);
  tin_kernel_buffer *buffers = TN_ARENA_NEW(arena, tin_kernel_buffer, all->count * old->n_buffers);
  int *arguments = TN_ARENA_NEW(arena, int, all->count * old->n_buffers);
  int *slots = TN_ARENA_NEW(&s->arena, int, old->n_buffers), count = 0;
  char *name = TN_ARENA_NEW(arena, char, name_bytes);
  if (!kernel || !exprs || !buffers || !arguments || !slots || !name) return false;

  for (int slot = 0; slot < old->n_buffers; slot++) {
    bool is_picked = differs_in_slot(steps, all, slot);
    slots[slot] = count;
    for (int i = 0; i < (is_picked ? all->count : 1); i++) {
      buffers[count] = old->buffers[slot];
      buffers[count].is_picked = is_picked;
      arguments[count++] = steps[all->places[i]].buffers[slot];
    }
  }
  snprintf(name, name_bytes, "%s_%d_siblings", old->name, all->count);
  *kernel = *old;
  kernel->name = name;
  kernel->exprs = memcpy(exprs, old->exprs, (size_t)old->n_exprs * sizeof *exprs);
  kernel->buffers = buffers;
  kernel->n_buffers = joined->n_buffers = count;
  add_axis(kernel, exprs, slots, all->count);
  tn_digest_kernel(kernel);
  joined->kernel = kernel;
  joined->buffers = arguments;
  return true;
}

/* The joined step goes as early as it can, and the steps that remain close up. */
static void replace(tn_schedule *schedule, const siblings *all, tn_step joined) {
  tn_step *steps = schedule->steps;
  int place = all->earliest;
  if (all->places[0] < schedule->n_forward_steps) schedule->n_forward_steps -= all->count - 1;
  for (int i = all->count - 1; i >= 0; i--) {
    int gone = all->places[i];
    memmove(steps + gone, steps + gone + 1, (size_t)(--schedule->n_steps - gone) * sizeof *steps);
    place -= gone < all->earliest;
  }
  memmove(steps + place + 1, steps + place, (size_t)(schedule->n_steps++ - place) * sizeof *steps);
  steps[place] = joined;
}

bool tn_join_siblings(tn_scheduler *s) {
  tn_schedule *schedule = s->schedule;
  for (int first = 0; s->fuses && first < schedule->n_steps && !s->failed; first++) {
    if (!is_short_product(s, &schedule->steps[first])) continue;
    int end_of_pass = first < schedule->n_forward_steps ? schedule->n_forward_steps : schedule->n_steps;
    siblings all = find_siblings(s, first, TN_MIN(first + FARTHEST, end_of_pass));
    if (all.count == 1) continue;
    tn_step joined;
    if (!join(s, &all, &joined)) return false;
    replace(schedule, &all, joined);
    first--; /* another step may have moved here */
  }
  return !s->failed;
}
