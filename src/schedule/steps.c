/* Puts the groups in their final order and numbers their buffers.
 *
 * Groups run in the order in which they were made, which is depth first from the results. One that takes no workspace,
 * such as a weight's gradient, runs as soon as it can: its inputs are then still in cache, and are freed sooner.
 * Work in the background starts as early, and is waited for as late, as can be. */
#include "schedule/siblings.h"

enum { NEGLIGIBLE = 2048 }; /* elements, as in a scalar or the statistics of a layer */

typedef struct emitter {
  tn_scheduler *s;
  tn_step *steps;
  tn_schedule_buffer *buffers;
  int first, end;  /* the groups of the pass that is being emitted */
  tn_groups waits; /* those that could run, in the order in which they could */
} emitter;

bool tn_schedule_hold(tn_schedule *schedule, tn_node *node) {
  if (!node || !TN_PUSH(&schedule->held, node)) return false;
  tn_ref(node);
  return true;
}

static int buffer_of(emitter *e, tn_array *array) {
  if (array->buffer < 0) {
    size_t bytes = (size_t)tn_max_elements(array->like) * (size_t)tin_dtype_size(array->like->dtype);
    array->buffer = e->s->schedule->n_buffers++;
    tn_schedule_buffer *buffer = &e->buffers[array->buffer];
    *buffer = (tn_schedule_buffer){.device = array->device, .slot = array->slot, .bytes = bytes};
    if (!tn_has_symbolic_size(array->like)) return array->buffer;
    buffer->size = tn_size_in_bytes(array->like, array->like->dtype);
    e->s->failed |= !tn_schedule_hold(e->s->schedule, buffer->size);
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
  if (!buffers || (g->step.call && !tn_schedule_hold(schedule, g->step.call))) return false;
  for (int i = 0; i < g->step.n_scalars; i++)
    if (!tn_schedule_hold(schedule, g->step.scalars[i])) return false;
  for (int i = 0; i < g->arguments.count; i++) buffers[i] = buffer_of(e, g->arguments.at[i]);
  g->step.n_buffers = g->arguments.count;
  g->step.buffers = buffers;
  g->step.scratch = -1;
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

static tn_call_timing timing_of(const tn_group *g) {
  return g->step.call ? ((const tn_call *)g->step.call->payload)->timing : TN_CALL_IN_TURN;
}

static void mark_urgent(const tn_groups *groups) {
  for (int i = groups->count - 1; i >= 0; i--) {
    tn_group *g = groups->at[i];
    bool feeds_one = g->dependents.count > 0 && g->dependents.at[0]->urgent;
    for (int j = 1; feeds_one && j < g->dependents.count; j++) feeds_one = g->dependents.at[j] == g->dependents.at[0];
    g->urgent = timing_of(g) == TN_CALL_STARTS || (feeds_one && timing_of(g) == TN_CALL_IN_TURN);
  }
}

static bool runs_early(const tn_group *g) { return g->urgent || !takes_workspace(g); }

/* Emits `first`, and then the groups that this frees to run and that are before `cursor` or run early. */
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
      if (--next->waiting > 0 || next->id >= e->end) continue;
      if (timing_of(next) == TN_CALL_WAITS)
        TN_APPEND(e->s, &e->waits, next);
      else if (next->id < cursor || runs_early(next))
        TN_APPEND(e->s, queue, next);
    }
  }
  return !e->s->failed;
}

static bool emit_all_but_waits(emitter *e, tn_groups *queue) {
  for (int i = e->first; i < e->end; i++) {
    tn_group *g = e->s->groups.at[i];
    if (!g->done && g->waiting == 0 && timing_of(g) != TN_CALL_WAITS && !emit_and_release(e, g, i, queue)) return false;
  }
  return true;
}

/* Emits the next groups, as long as they belong to this pass. */
static bool emit_pass(emitter *e, bool is_forward) {
  const tn_groups *groups = &e->s->groups;
  for (e->first = e->end; e->end < groups->count && groups->at[e->end]->is_forward == is_forward;) e->end++;
  tn_groups queue = {0};
  e->waits.count = 0;
  for (int i = e->first; i < e->end; i++) {
    tn_group *g = groups->at[i];
    if (!g->done && g->waiting == 0 && !takes_workspace(g) && !emit_and_release(e, g, 0, &queue)) return false;
  }
  if (!emit_all_but_waits(e, &queue)) return false;
  for (int i = 0; i < e->waits.count; i++)
    if (!emit_and_release(e, e->waits.at[i], 0, &queue) || !emit_all_but_waits(e, &queue)) return false;
  return true;
}

bool tn_emit_steps(tn_scheduler *s) {
  tn_schedule *schedule = s->schedule;
  emitter e = {s, TN_ARENA_NEW(&schedule->arena, tn_step, s->groups.count),
               TN_ARENA_NEW(&schedule->arena, tn_schedule_buffer, s->arrays.count)};
  if (!e.steps || !e.buffers) return false;
  schedule->steps = e.steps;
  schedule->buffers = e.buffers;

  mark_urgent(&s->groups);
  if (!emit_pass(&e, true)) return false;
  schedule->n_forward_steps = schedule->n_steps;
  return emit_pass(&e, false) && tn_merge_offsets(s) && tn_join_siblings(s) && tn_plan_memory(schedule, s->graph);
}
