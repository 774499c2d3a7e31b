/* The scheduler's entry: runs the stages that scheduler.h lists. */
#include "schedule/scheduler.h"

static void destroy_schedule(tn_object *object) {
  tn_schedule *schedule = (tn_schedule *)object;
  for (int i = 0; i < schedule->held.count; i++) tn_unref(schedule->held.at[i]);
  tn_free(schedule->held.at);
  tn_arena_free(&schedule->arena);
  tn_free(schedule);
}

static const tn_class schedule_class = {"schedule", destroy_schedule};

static bool run_stages(tn_scheduler *s) {
  const tn_graph *graph = s->graph;
  int n_roots = tn_n_roots(graph);
  tn_node **roots = TN_ARENA_NEW(&s->arena, tn_node *, n_roots);
  if (!roots) return false;
  for (int i = 0; i < graph->n_results; i++) roots[i] = graph->results[i];
  for (int i = 0; i < graph->n_effects; i++) roots[graph->n_results + i] = graph->effects[i];
  for (int i = 0; i < graph->n_rounded; i++) roots[n_roots - graph->n_rounded + i] = graph->rounded[i];

  if (!tn_lower_complex(&s->arena, roots, n_roots) || !tn_normalize(roots, n_roots)) return false;
  /* A slot holds the same bytes for a tensor and its reshape. */
  for (int i = 0; i < graph->n_results; i++)
    if (roots[i]->op == TIN_OP_RESHAPE) roots[i] = roots[i]->src[0];
  return tn_build_values(s, roots) && tn_choose_roots(s) && tn_place_roots(s) && tn_emit_steps(s);
}

tn_schedule *tn_schedule_graph(const tn_graph *graph) {
  tn_schedule *schedule = tn_object_new(&schedule_class, sizeof *schedule);
  if (!schedule) return NULL;

  tn_entry entry = tn_enter();
  tn_scheduler s = {.graph = graph, .schedule = schedule, .fuses = !tn_option(TN_OPTION_NOOPT)};
  bool ok = run_stages(&s) && !s.failed;
  tn_arena_free(&s.arena);
  tn_leave(entry);

  if (ok) return schedule;
  tn_unref(schedule);
  return NULL;
}
