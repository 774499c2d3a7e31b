/* Puts the groups in their final order and numbers their buffers.
 *
 * Groups run in the order in which they were made, which is depth first from the results. One that takes no workspace,
 * such as a weight's gradient, runs as soon as it can: its inputs are then still in cache, and are freed sooner. */
#include "schedule/scheduler.h"

enum { NEGLIGIBLE = 2048 }; /* elements, as in a scalar or the statistics of a layer */

typedef struct emitter {
  tn_scheduler *s;
  tn_step *steps;
  tn_schedule_buffer *buffers;
} emitter;

static bool hold(tn_schedule *schedule, tn_node *node) {
  if (!TN_PUSH(&schedule->held, node)) return false;
  tn_ref(node);
  return true;
}

static int buffer_of(emitter *e, tn_array *array) {
  if (array->buffer < 0) {
    size_t bytes = (size_t)tn_max_elements(array->like) * (size_t)tin_dtype_size(array->like->dtype);
    array->buffer = e->s->schedule->n_buffers++;
    e->buffers[array->buffer] = (tn_schedule_buffer){.device = array->device, .slot = array->slot, .bytes = bytes};
  }
  return array->buffer;
}

static bool emit(emitter *e, tn_group *g) {
  tn_schedule *schedule = e->s->schedule;
  if (g->step.kind == TN_STEP_KERNEL) {
    if (!tn_build_kernel(e->s, g)) return false;
    if (!g->step.kernel) return true;
  } else if (g->step.call && ((const tn_call *)g->step.call->payload)->is_loops) {
    if (!tn_build_users_loops(e->s, g)) return false;
  }
  int *buffers = TN_ARENA_NEW(&schedule->arena, int, g->arguments.count);
  if (!buffers || (g->step.call && !hold(schedule, g->step.call))) return false;
  for (int i = 0; i < g->step.n_scalars; i++)
    if (!hold(schedule, g->step.scalars[i])) return false;
  for (int i = 0; i < g->arguments.count; i++) buffers[i] = buffer_of(e, g->arguments.at[i]);
  g->step.n_buffers = g->arguments.count;
  g->step.buffers = buffers;
  e->steps[schedule->n_steps++] = g->step;
  return true;
}

static bool takes_workspace(const tn_group *g) {
  for (int i = 0; i < g->outputs.count; i++) {
    const tn_array *array = g->outputs.at[i].array;
    if (array->needed && array->slot < 0 && tn_max_elements(array->like) > NEGLIGIBLE) return true;
  }
  return g->step.kind != TN_STEP_KERNEL;
}

/* Emits `first`, and then the groups that this frees to run and that are before `cursor` or take no workspace. */
static bool emit_and_release(emitter *e, tn_group *first, int cursor, tn_groups *queue) {
  queue->count = 0;
  TN_APPEND(e->s, queue, first);
  for (int i = 0; i < queue->count; i++) {
    tn_group *g = queue->at[i];
    g->done = true;
    tn_entry entry = tn_enter(); /* so that the nodes of one kernel are gone before the next */
    bool emitted = emit(e, g);
    tn_leave(entry);
    if (!emitted) return false;
    for (int j = 0; j < g->dependents.count; j++) {
      tn_group *next = g->dependents.at[j];
      if (--next->waiting == 0 && (next->id < cursor || !takes_workspace(next))) TN_APPEND(e->s, queue, next);
    }
  }
  return !e->s->failed;
}

bool tn_emit_steps(tn_scheduler *s) {
  tn_schedule *schedule = s->schedule;
  emitter e = {s, TN_ARENA_NEW(&schedule->arena, tn_step, s->groups.count),
               TN_ARENA_NEW(&schedule->arena, tn_schedule_buffer, s->arrays.count)};
  if (!e.steps || !e.buffers) return false;
  schedule->steps = e.steps;
  schedule->buffers = e.buffers;

  tn_groups queue = {0};
  for (int i = 0; i < s->groups.count; i++) {
    tn_group *g = s->groups.at[i];
    if (!g->done && g->waiting == 0 && !takes_workspace(g) && !emit_and_release(&e, g, 0, &queue)) return false;
  }
  for (int i = 0; i < s->groups.count; i++) {
    tn_group *g = s->groups.at[i];
    if (!g->done && g->waiting == 0 && !emit_and_release(&e, g, i, &queue)) return false;
  }
  return tn_plan_memory(s, e.buffers);
}
