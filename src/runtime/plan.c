/* Making plans from schedules, and the cache that finds them again.
 *
 * The body of a precompiled call gets a plan of its own, whose actions are copied in wherever it is called. So a plan
 * is always one flat list, and a body is scheduled and compiled once however often it appears. */
#include "runtime/plan.h"

#include "ir/inspect.h"
#include "runtime/call.h"
#include "runtime/constants.h"
#include "runtime/custom.h"
#include "runtime/repeat.h"
#include "runtime/report.h"

enum {
  MAX_CACHED_PLANS = 1024,
  MAX_CACHED_ACTIONS = 1 << 16,
  MAX_CALL_DEPTH = 200,
  BRIEF_COST = 20000, /* in the nanoseconds of tn_interpreter_cost */
  WORKSPACE_ALIGNMENT = 256,
};

/* The cache, which holds a reference to each plan and drops the least recently used. */

static struct {
  tn_map by_key;
  tn_plan *newest, *oldest;
  int64_t n_plans, n_actions;
} cache;

static void link_as_newest(tn_plan *plan) {
  plan->newer = NULL;
  plan->older = cache.newest;
  *(cache.newest ? &cache.newest->newer : &cache.oldest) = plan;
  cache.newest = plan;
}

static void unlink_plan(tn_plan *plan) {
  *(plan->newer ? &plan->newer->older : &cache.newest) = plan->older;
  *(plan->older ? &plan->older->newer : &cache.oldest) = plan->newer;
}

static void evict(tn_plan *plan) {
  tn_map_remove(&cache.by_key, tn_digest_word(plan->key));
  unlink_plan(plan);
  cache.n_plans--;
  cache.n_actions -= plan->actions.count;
  tn_unref(plan);
}

static bool add_to_cache(tn_plan *plan) {
  tn_plan *rival = tn_map_get(&cache.by_key, tn_digest_word(plan->key));
  if (rival) evict(rival);
  if (!tn_map_set(&cache.by_key, tn_digest_word(plan->key), plan)) return false;
  link_as_newest(tn_ref(plan));
  cache.n_plans++;
  cache.n_actions += plan->actions.count;
  while (cache.n_plans > MAX_CACHED_PLANS || (cache.n_actions > MAX_CACHED_ACTIONS && cache.n_plans > 1))
    evict(cache.oldest);
  return true;
}

/* PROFILE and VIZ need plans of their own: to know where kernels come from, and to see the schedule being made. */
static tn_digest with_options(tn_digest key) {
  tn_digest_options(&key);
  tn_digest_int(&key, (uint64_t)tn_option(TN_OPTION_BUCKET_KB));
  if (tn_option(TN_OPTION_PROFILE) || tn_option(TN_OPTION_VIZ)) tn_digest_int(&key, (uint64_t)tn_option(TN_OPTION_VIZ));
  return key;
}

static tn_plan *find_cached(tn_digest key) {
  key = with_options(key);
  tn_plan *plan = tn_map_get(&cache.by_key, tn_digest_word(key));
  if (!plan || !tn_digest_equal(plan->key, key)) return NULL;
  unlink_plan(plan);
  link_as_newest(plan);
  return plan;
}

tn_plan *tn_plan_find(tn_digest key) {
  tn_plan *plan = find_cached(key);
  return plan ? tn_to_pool(tn_ref(plan)) : NULL;
}

void tn_plans_forget(void) {
  while (cache.oldest) evict(cache.oldest);
}

/* Making a plan. */

static void destroy_plan(tn_object *object) {
  tn_plan *plan = (tn_plan *)object;
  tn_run_state_free(plan, plan->idle_state);
  tn_plan_forget_bindings(plan);
  for (int i = 0; i < plan->held.count; i++) tn_unref(plan->held.at[i]);
  tn_free(plan->actions.at);
  tn_free(plan->locations.at);
  tn_free(plan->scalars.at);
  tn_free(plan->workspaces.at);
  tn_free(plan->programs.at);
  tn_free(plan->uses.at);
  tn_free(plan->held.at);
  tn_free(plan->outputs.at);
  tn_free(plan->by_start);
  tn_free(plan->by_end);
  tn_free(plan);
}

tn_plan *tn_plan_new(void) {
  static const tn_class plan_class = {"plan", destroy_plan};
  static int64_t n_made;
  tn_plan *plan = tn_object_new(&plan_class, sizeof(tn_plan));
  if (plan) plan->serial = ++n_made;
  return plan;
}

typedef struct plan_builder {
  tn_plan *plan;
  tn_schedule *schedule;
  int depth;    /* of precompiled calls around this plan */
  int position; /* of the step that is being added */
} plan_builder;

static tn_plan *make_plan(tn_digest key, const tn_graph *graph, tn_node *body, int depth);

bool tn_plan_hold(tn_plan *plan, void *object) {
  if (object && TN_PUSH(&plan->held, object)) return true;
  tn_unref(object);
  return false;
}

/* The position of the device's workspace in the plan, enlarged to at least `bytes`; -1 on failure. */
static int claim_workspace(tn_plan *plan, int device, size_t bytes) {
  for (int i = 0; i < plan->workspaces.count; i++) {
    if (plan->workspaces.at[i].device != device) continue;
    plan->workspaces.at[i].bytes = TN_MAX(plan->workspaces.at[i].bytes, bytes);
    return i;
  }
  return TN_PUSH(&plan->workspaces, (tn_workspace){device, bytes}) ? plan->workspaces.count - 1 : -1;
}

static bool locate(plan_builder *build, int number, tn_location *location) {
  const tn_schedule_buffer *buffer = &build->schedule->buffers[number];
  *location = (tn_location){.slot = buffer->slot, .offset = buffer->offset};
  if (buffer->is_temporary) {
    location->temporary = number + 1;
    location->start = buffer->offset;
    location->bytes = buffer->bytes;
    location->size = buffer->size;
  }
  if (buffer->slot >= 0) return true;
  location->workspace = claim_workspace(build->plan, buffer->device, buffer->offset + buffer->bytes);
  return location->workspace >= 0;
}

bool tn_plan_begin_action(tn_plan *plan, tn_action action) {
  plan->calls_host |= action.kind == TN_ACTION_HOST_CALL;
  action.first_location = plan->locations.count;
  action.first_scalar = plan->scalars.count;
  return TN_PUSH(&plan->actions, action);
}

static bool add_action(plan_builder *build, const tn_step *step, tn_action action) {
  tn_plan *plan = build->plan;
  action.step = step;
  action.device = tn_devices[step->device];
  action.position = build->position;
  if (!tn_plan_begin_action(plan, action)) return false;
  for (int i = 0; i < step->n_buffers + (step->scratch >= 0); i++) {
    tn_location location;
    int number = i < step->n_buffers ? step->buffers[i] : step->scratch;
    if (!locate(build, number, &location) || !TN_PUSH(&plan->locations, location)) return false;
  }
  for (int i = 0; i < step->n_scalars; i++)
    if (!TN_PUSH(&plan->scalars, step->scalars[i])) return false;
  return true;
}

static bool add_launch(plan_builder *build, const tn_step *step, const char *source) {
  tn_program *program = tn_program_for(build->schedule, step, source);
  return tn_plan_hold(build->plan, program) &&
         add_action(build, step, (tn_action){TN_ACTION_LAUNCH, .program = program});
}

static bool add_copy(plan_builder *build, const tn_step *step) {
  const tn_schedule_buffer *to = &build->schedule->buffers[step->buffers[0]];
  const tn_schedule_buffer *from = &build->schedule->buffers[step->buffers[1]];
  tn_action copy = {TN_ACTION_COPY, .source = tn_devices[from->device], .bytes = TN_MIN(from->bytes, to->bytes)};
  if (!add_action(build, step, copy)) return false;
  build->plan->actions.at[build->plan->actions.count - 1].device = tn_devices[to->device];
  return true;
}

static bool add_custom(plan_builder *build, const tn_step *step, const struct tin_custom *custom) {
  const char *source;
  if (tn_custom_choose(custom, tn_devices[step->device], &source) != TIN_OK) return false;
  return source ? add_launch(build, step, source) : add_action(build, step, (tn_action){TN_ACTION_HOST_CALL});
}

/* Precompiled calls. */

/* A call's view of its body's plan. */
typedef struct splice {
  const tn_plan *body;
  const tn_step *step;
  int *positions;       /* of each argument, among the step's buffers or among its scalars */
  tn_map scalar_values; /* from the body's SCALARs to the caller's expressions */
  int first_temporary;  /* of the body's, among the caller's */
} splice;

static tn_plan *plan_for_body(tn_node *call, int depth) {
  tn_node *body = call->src[0];
  tn_digest key = {0};
  tn_digest_int(&key, (uintptr_t)body); /* the plan holds the body, so the address stays its own */
  tn_plan *plan = find_cached(key);
  if (plan) return tn_ref(plan);
  if (depth > MAX_CALL_DEPTH)
    return tn_fail(TIN_ERR_UNSUPPORTED, "precompiled functions can be nested at most %d deep", MAX_CALL_DEPTH);
  tn_graph graph = {
      .n_params = call->n_src - 1, .n_effects = body->n_src, .effects = body->src, .target_of = tn_device_target};
  return make_plan(key, &graph, body, depth);
}

static bool repeats(const tn_step *step) { return ((const tn_runtime_call *)step->call->payload)->repetition.repeats; }

static bool bind_scalars(splice *call) {
  tn_nodes order = {0};
  bool ok = tn_toposort(call->body->scalars.at, call->body->scalars.count, false, &order);
  for (const tn_location *each = call->body->locations.at;
       each < call->body->locations.at + call->body->locations.count; each++)
    ok = ok && (!each->size || tn_toposort(&each->size, 1, false, &order));
  for (int i = 0; i < order.count && ok; i++) {
    tn_node *node = order.at[i];
    if (node->op != TIN_OP_SCALAR || tn_is_fixed_scalar(node)) continue;
    bool is_row = node->args[0] == 0 && repeats(call->step);
    tn_node *value = is_row ? tn_axis(0, TN_UNBOUNDED) : call->step->scalars[call->positions[node->args[0]]];
    ok = value && tn_map_set(&call->scalar_values, node, value);
  }
  tn_free(order.at);
  return ok;
}

/* Bodies run one at a time, so they all use the workspace that lies after the caller's own. */
static size_t end_of_own_workspace(const tn_schedule *schedule, int device) {
  for (int i = 0; i < schedule->n_workspaces; i++)
    if (schedule->workspaces[i].device == device)
      return (schedule->workspaces[i].bytes + WORKSPACE_ALIGNMENT - 1) / WORKSPACE_ALIGNMENT * WORKSPACE_ALIGNMENT;
  return 0;
}

static bool relocate(plan_builder *build, splice *call, tn_location inner, tn_location *outer) {
  if (inner.slot >= 0) {
    int position = call->positions[inner.slot];
    const tin_operand *operand = &call->step->operands[position];
    if (!locate(build, call->step->buffers[position], outer)) return false;
    outer->offset += inner.offset + (size_t)operand->offset * (size_t)tin_dtype_size(operand->dtype);
    return true;
  }
  tn_workspace needed = call->body->workspaces.at[inner.workspace];
  size_t start = end_of_own_workspace(build->schedule, needed.device);
  *outer = inner;
  outer->workspace = claim_workspace(build->plan, needed.device, start + needed.bytes);
  outer->offset += start;
  outer->temporary += call->first_temporary;
  outer->start += start;
  if (inner.size &&
      !(tn_substitute(&outer->size, 1, &call->scalar_values) && tn_plan_hold(build->plan, tn_ref(outer->size))))
    return false;
  return outer->workspace >= 0;
}

static bool splice_action(plan_builder *build, splice *call, const tn_action *action) {
  tn_plan *plan = build->plan;
  if (!tn_plan_begin_action(plan, *action)) return false;
  plan->actions.at[plan->actions.count - 1].position = build->position;
  for (int i = 0; i < action->step->n_buffers; i++) {
    tn_location location;
    if (!relocate(build, call, call->body->locations.at[action->first_location + i], &location)) return false;
    if (!TN_PUSH(&plan->locations, location)) return false;
  }
  tn_location scratch; /* the call's serves each of its launches in turn */
  if (call->step->scratch >= 0 && !(locate(build, call->step->scratch, &scratch) && TN_PUSH(&plan->locations, scratch)))
    return false;
  for (int i = 0; i < action->step->n_scalars; i++) {
    tn_node *scalar = call->body->scalars.at[action->first_scalar + i];
    if (!tn_substitute(&scalar, 1, &call->scalar_values)) return false;
    if (!tn_plan_hold(plan, tn_ref(scalar)) || !TN_PUSH(&plan->scalars, scalar)) return false;
  }
  return true;
}

static bool add_jump(plan_builder *build, const tn_step *step, tn_action_kind kind) {
  const tin_operand *flag = &step->operands[0];
  int first_location = build->plan->locations.count, device = build->schedule->buffers[step->buffers[0]].device;
  if (!add_action(build, step, (tn_action){kind, .source = tn_devices[device]})) return false;
  build->plan->locations.at[first_location].offset += (size_t)flag->offset * (size_t)tin_dtype_size(flag->dtype);
  return true;
}

static bool add_precompiled(plan_builder *build, const tn_step *step) {
  tn_plan *body = plan_for_body(step->call, build->depth + 1);
  if (!tn_plan_hold(build->plan, body)) return false;
  int n_arguments = step->call->n_src - 1, n_buffers = 0, n_scalars = 0;
  splice call = {body, step, TN_NEW(int, n_arguments)};
  if (!call.positions) return false;
  call.first_temporary = build->plan->last_temporary;
  build->plan->last_temporary += body->last_temporary;
  for (int i = 0; i < n_arguments; i++)
    call.positions[i] = step->call->src[i + 1]->dtype == TIN_INDEX ? n_scalars++ : n_buffers++;

  bool ok = bind_scalars(&call) && (!repeats(step) || add_jump(build, step, TN_ACTION_LOOP));
  for (int i = 0; i < body->actions.count && ok; i++) ok = splice_action(build, &call, &body->actions.at[i]);
  ok = ok && (!repeats(step) || add_jump(build, step, TN_ACTION_REPEAT));
  tn_map_free(&call.scalar_values);
  tn_free(call.positions);
  return ok;
}

/* The whole. */

static bool add_step(plan_builder *build, const tn_step *step) {
  if (step->kind == TN_STEP_KERNEL) return add_launch(build, step, NULL);
  if (step->kind == TN_STEP_COPY) return add_copy(build, step);
  const tn_runtime_call *call = (const tn_runtime_call *)step->call->payload;
  if (call->kind == TN_CALL_PRECOMPILED) return add_precompiled(build, step);
  if (call->kind == TN_CALL_CUSTOM) return add_custom(build, step, call->custom);
  return add_launch(build, step, NULL);
}

static bool list_programs(tn_plan *plan) {
  tn_map positions = {0}; /* from a program to one more than its position */
  bool ok = true;
  for (int i = 0; i < plan->actions.count && ok; i++) {
    tn_program *program = plan->actions.at[i].program;
    intptr_t position = program ? (intptr_t)tn_map_get(&positions, program) : 0;
    int weight = plan->actions.at[i].weight;
    if (position)
      plan->uses.at[position - 1] = (int)TN_MIN((int64_t)plan->uses.at[position - 1] + weight, INT32_MAX);
    else if (program)
      ok = TN_PUSH(&plan->programs, program) && TN_PUSH(&plan->uses, weight) &&
           tn_map_set(&positions, program, (void *)(intptr_t)plan->programs.count);
  }
  tn_map_free(&positions);
  return ok;
}

static bool is_brief(const tn_plan *plan) {
  int64_t cost = 0;
  for (int i = 0; i < plan->actions.count; i++) {
    const tn_action *action = &plan->actions.at[i];
    if (!action->program || !action->program->job.kernel || !action->device->target.host_memory) return false;
    cost += action->program->cost;
    if (cost > BRIEF_COST) return false;
  }
  return true;
}

bool tn_plan_finish(tn_plan *plan) {
  tn_link_loops(plan);
  plan->brief = is_brief(plan);
  return list_programs(plan) && tn_order_temporaries(plan);
}

static tn_schedule *schedule_and_report(const tn_graph *graph) {
  if (tn_option(TN_OPTION_VERIFY) && (tn_verify("a graph to schedule", graph->results, graph->n_results) != TIN_OK ||
                                      tn_verify("a graph to schedule", graph->effects, graph->n_effects) != TIN_OK))
    return NULL;
  double start = tn_span_begin();
  tn_schedule *schedule = tn_schedule_graph(graph);
  if (!schedule) return NULL;
  tn_n_schedules++;
  tn_span_end(start, NULL, "schedule", "steps", schedule->n_steps);
  if (tn_option(TN_OPTION_VIZ)) tn_report_picture(schedule);
  return schedule;
}

/* The plan for the steps from `first` up to `end`. This and the next give the caller a reference. */
static tn_plan *plan_steps(const tn_graph *graph, tn_schedule *schedule, int first, int end, int depth) {
  tn_plan *plan = tn_plan_new();
  if (!plan) return NULL;
  plan->n_slots = graph->n_params;
  plan->last_temporary = schedule->n_buffers;
  plan->record_device = graph->has_record && first == 0 ? graph->record_device : -1; /* a backward pass has none */

  plan_builder build = {plan, schedule, depth};
  bool ok = tn_plan_hold(plan, tn_ref(schedule));
  for (int i = 0; ok && i < graph->n_outputs; i++) ok = TN_PUSH(&plan->outputs, graph->outputs[i]);
  for (build.position = first; ok && build.position < end; build.position++)
    ok = add_step(&build, &schedule->steps[build.position]);
  if (ok && tn_plan_finish(plan)) return plan;
  tn_unref(plan);
  return NULL;
}

static tn_plan *make_plan(tn_digest key, const tn_graph *graph, tn_node *body, int depth) {
  tn_schedule *schedule = schedule_and_report(graph);
  tn_plan *plan = schedule ? plan_steps(graph, schedule, 0, schedule->n_steps, depth) : NULL;
  tn_unref(schedule);
  if (!plan) return NULL;
  plan->key = with_options(key);
  if ((!body || tn_plan_hold(plan, tn_ref(body))) && add_to_cache(plan)) return plan;
  tn_unref(plan);
  return NULL;
}

tn_plan *tn_plan_make(tn_digest key, const tn_graph *graph) {
  tn_plan *plan = make_plan(key, graph, NULL, 0);
  return plan ? tn_to_pool(plan) : NULL;
}

static bool check_launches(const tn_plan *plan, const tn_device *device) {
  for (int i = 0; i < plan->actions.count; i++) {
    const tn_action *action = &plan->actions.at[i];
    if (!(action->program || tn_is_jump(action)) || action->device != device)
      return tn_fail(TIN_ERR_UNSUPPORTED, "executable: some of the work is no kernel on %s", device->name);
  }
  return true;
}

/* Gives each step its scratch memory, on a device that cannot lend its own to another's stream. */
static bool add_scratch(const tn_plan *whole, tn_schedule *schedule, const tn_graph *graph) {
  size_t *bytes = TN_NEW(size_t, schedule->n_steps);
  bool ok = bytes != NULL;
  for (int i = 0; ok && i < whole->actions.count; i++) {
    const tn_action *action = &whole->actions.at[i];
    size_t own = 0;
    ok = !action->program || tn_program_scratch(action->program, &own) == TIN_OK;
    bytes[action->position] = TN_MAX(bytes[action->position], own);
  }
  ok = ok && tn_add_scratch(schedule, graph, bytes);
  tn_free(bytes);
  return ok;
}

/* So that the first run of `forward` compiles both passes in one batch. */
static bool take_all_programs(tn_plan *forward, tn_plan *whole) {
  forward->programs.count = forward->uses.count = 0;
  for (int i = 0; i < whole->programs.count; i++)
    if (!TN_PUSH(&forward->programs, whole->programs.at[i]) || !TN_PUSH(&forward->uses, whole->uses.at[i]) ||
        !tn_plan_hold(forward, tn_ref(whole->programs.at[i])))
      return false;
  return true;
}

bool tn_plan_make_passes(const tn_graph *graph, const tn_device *device, tn_plan *passes[2], size_t *saved_bytes) {
  tn_schedule *schedule = schedule_and_report(graph);
  if (!schedule) return false;
  int bounds[] = {0, schedule->n_forward_steps, schedule->n_steps};
  tn_plan *whole = plan_steps(graph, schedule, 0, schedule->n_steps, 0); /* the passes share its programs */
  bool ok = whole && check_launches(whole, device) && (!device->streams || add_scratch(whole, schedule, graph));
  for (int i = 0; ok && i < 2; i++) ok = (passes[i] = plan_steps(graph, schedule, bounds[i], bounds[i + 1], 0));
  ok = ok && take_all_programs(passes[0], whole);
  /* With no compiler, the caller learns now of a call that cannot run. */
  if (ok && !device->streams && !tn_can_compile_for_host()) ok = tn_plan_compile(passes[0], false) == TIN_OK;
  *saved_bytes = schedule->saved_bytes;
  tn_unref(whole);
  tn_unref(schedule);
  return ok;
}

size_t tn_plan_needs(const tn_plan *plan, bool *uses) {
  for (int i = 0; i < plan->locations.count; i++) {
    int slot = plan->locations.at[i].slot;
    if (slot >= 0 && slot < plan->n_slots) uses[slot] = true;
  }
  return plan->workspaces.count > 0 ? plan->workspaces.at[0].bytes : 0;
}
