/* See siblings.h. */
#include "schedule/siblings.h"

#include <string.h>

#include "ir/windows.h"

enum { FARTHEST = 16 }; /* steps from the first sibling to the last */

typedef struct siblings {
  int count, places[TIN_MAX_SIBLINGS];
  const tn_step *by_width[TIN_MAX_SIBLINGS];
  int earliest, latest; /* all of them could run just before any step in that range */
} siblings;

static bool is_short_product(const tn_scheduler *s, const tn_step *step) {
  const tin_kernel *kernel = step->kernel;
  if (!kernel || !kernel->contraction.sum || kernel->n_siblings || kernel->n_axes == TIN_MAX_AXES) return false;
  const tin_target *target = tn_target(s, step->device);
  const tin_expr *a = &kernel->exprs[kernel->contraction.a], *b = &kernel->exprs[kernel->contraction.b];
  bool is_narrow = tin_dtype_size(a->dtype) == 2 || tin_dtype_size(b->dtype) == 2;
  if (kernel->flops >= (is_narrow ? target->narrow_sibling_flops : target->sibling_flops)) return false;
  for (const tin_expr *e = kernel->exprs; e < kernel->exprs + kernel->n_exprs; e++)
    if (e->op == TIN_OP_LOAD && tn_has_windows(kernel, e)) return false;
  return true;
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
  int rank = all.count;
  for (; rank > 0 && all.by_width[rank - 1]->kernel->flops < steps[place].kernel->flops; rank--)
    all.by_width[rank] = all.by_width[rank - 1];
  all.by_width[rank] = &steps[place];
  all.places[all.count++] = place;
  return all;
}

static siblings find_siblings(tn_scheduler *s, int first, int end) {
  const tn_step *steps = s->schedule->steps;
  int most = TN_MIN(tn_target(s, steps[first].device)->max_buffers / steps[first].n_buffers, TIN_MAX_SIBLINGS);
  siblings found = with_step(steps, (siblings){.latest = end}, first, first, end);
  for (int place = first + 1; place < end && found.count < most; place++) {
    if (!is_short_product(s, &steps[place])) continue;
    siblings more = with_step(steps, found, place, first, end);
    if (more.earliest <= more.latest && tn_are_alike(s, more.by_width, more.count)) found = more;
  }
  return found;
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
    if (!tn_join_steps(s, all.by_width, all.count, &joined)) return false;
    replace(schedule, &all, joined);
    first--; /* another step may have moved here */
  }
  return !s->failed;
}
