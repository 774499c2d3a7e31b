/* Takes each stretch of narrow launches, and gives each the earliest level at which it follows all that it conflicts
 * with. A level becomes a wave if that is quicker. Other actions stay where they are. */
#include "runtime/overlap.h"

#include "backend/builtin.h"
#include "runtime/uses.h"

enum {
  LONGEST_STRETCH = 128,
  BARRIER_CYCLES = 5000, /* with the cache misses of a thread that joins in */
};

/* Nothing is known of the time that a symbolic size takes, or of what a user's source may share. */
static bool is_narrow(const tn_action *action, int threads) {
  const tin_kernel *kernel = action->step->kernel;
  if (!kernel || !action->program || action->device->backend != &tn_cpu_backend) return false;
  for (int i = 0; i < kernel->n_axes; i++)
    if (kernel->axes[i].extent >= 0) return false;
  return tn_cpu_width(action->program->compiled) < threads;
}

static bool overlap(const tn_location *a, const tn_location *b) {
  if (a->slot != b->slot || (a->slot < 0 && a->workspace != b->workspace)) return false;
  return !a->temporary || !b->temporary || (a->start < b->start + b->bytes && b->start < a->start + a->bytes);
}

static bool conflict(const tn_plan *plan, int a, int b) {
  const tn_step *first = plan->actions.at[a].step, *second = plan->actions.at[b].step;
  for (int i = 0; i < first->n_buffers; i++)
    for (int j = 0; j < second->n_buffers; j++)
      if (overlap(&tn_locations_of(plan, a)[i], &tn_locations_of(plan, b)[j]) &&
          (tn_use_of(first, i) | tn_use_of(second, j)) & TN_WRITTEN)
        return true;
  return false;
}

static double estimate_cycles(const tn_program *program) {
  tin_kernel_kind kind = program->job.kernel->kind;
  double each = kind == TIN_KERNEL_SORT ? 0.5 : kind >= TIN_KERNEL_SCAN ? 0.1 : 1.0 / 32;
  return 50 + (double)program->flops / 32 + each * (double)program->bytes;
}

static bool gains(const tn_plan *plan, const int *actions, int count, int threads) {
  double in_turn = 0, total = 0, longest = 0;
  for (int i = 0; i < count; i++) {
    const tn_program *program = plan->actions.at[actions[i]].program;
    double cycles = estimate_cycles(program);
    int width = tn_cpu_width(program->compiled);
    in_turn += cycles / width + (width > 1 ? BARRIER_CYCLES : 0);
    total += cycles;
    longest = TN_MAX(longest, cycles);
  }
  return count > 1 && TN_MAX(longest, total / threads) + BARRIER_CYCLES < in_turn;
}

/* Leaves the order alone where no wave comes of it, since the schedule's keeps values in cache. */
static void arrange(const tn_plan *plan, int first, int count, tn_waves *waves) {
  int levels[LONGEST_STRETCH] = {0}, order[LONGEST_STRETCH];
  for (int i = 0; i < count; i++)
    for (int j = i - 1; j >= 0; j--)
      if (levels[j] >= levels[i] && conflict(plan, first + j, first + i)) levels[i] = levels[j] + 1;
  bool has_wave = false;
  for (int level = 0, placed = 0; placed < count; level++) {
    int start = placed;
    for (int i = 0; i < count; i++)
      if (levels[i] == level) order[placed++] = first + i;
    if (!gains(plan, order + start, placed - start, waves->threads)) continue;
    waves->lengths[first + start] = placed - start;
    has_wave = true;
  }
  for (int i = 0; has_wave && i < count; i++) waves->order[first + i] = order[i];
}

void tn_find_waves(const tn_plan *plan, tn_waves *waves) {
  waves->threads = tn_cpu_threads();
  for (int i = 0; i < plan->actions.count; i++) waves->order[i] = i;
  for (int first = 0, count; first < plan->actions.count; first += TN_MAX(count, 1)) {
    int most = TN_MIN(plan->actions.count - first, LONGEST_STRETCH);
    for (count = 0; count < most && is_narrow(&plan->actions.at[first + count], waves->threads);) count++;
    arrange(plan, first, count, waves);
  }
}
