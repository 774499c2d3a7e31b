/* Running a plan.
 *
 * All that a run changes is in its state, which it takes from the plan and fills under the lock. So several threads can
 * run one plan at once, and a program can be compiled by one while another interprets it. */
#include "ir/index.h"
#include "runtime/call.h"
#include "runtime/custom.h"
#include "runtime/fault.h"
#include "runtime/head_start.h"
#include "runtime/overlap.h"
#include "runtime/repeat.h"
#include "runtime/report.h"

#include <stdatomic.h>

enum {
  RUNS_BEFORE_BATCHING = 1, /* a plan that runs once needs no batch */
  SCRATCH_ALIGNMENT = 256,
  SPARE_SCRATCH_BYTES = 16 << 20, /* so that the launches of a batch need not wait for each other's scratch memory */
};

typedef struct tn_run_state {
  tn_arena arena;
  tn_block **workspaces;
  size_t *workspace_bytes;
  tin_memory *memories; /* for each location of the plan */
  size_t *offsets;      /* likewise */
  tin_scalar *scalars;
  /* For each action: */
  tin_launch *launches;
  const tin_backend **runners; /* the device's back end, or the interpreter */
  void **batches;              /* the batch that starts there */
  tn_trips *trips;             /* of the loop that starts there */
  tn_unrolled unrolled;        /* the latest loop that was launched as a batch */
  tn_waves waves;              /* found when the plan is first batched */
} tn_run_state;

void tn_run_state_free(const tn_plan *plan, tn_run_state *state) {
  if (!state) return;
  for (int i = 0; state->batches && i < plan->actions.count; i++) {
    const tn_device *device = plan->actions.at[i].device;
    if (state->batches[i]) device->backend->discard_batch(device->handle, state->batches[i]);
  }
  tn_free(state->unrolled.launches.at);
  tn_free(state->unrolled.scalars.at);
  tn_arena_free(&state->arena);
  tn_free(state);
}

static tin_status reserve_state(tn_plan *plan) {
  if (plan->idle_state) return TIN_OK;
  tn_run_state *state = TN_NEW(tn_run_state, 1);
  if (!state) return TIN_ERR_MEMORY;
  state->workspaces = TN_ARENA_NEW(&state->arena, tn_block *, plan->workspaces.count);
  state->memories = TN_ARENA_NEW(&state->arena, tin_memory, plan->locations.count);
  state->offsets = TN_ARENA_NEW(&state->arena, size_t, plan->locations.count);
  state->workspace_bytes = TN_ARENA_NEW(&state->arena, size_t, plan->workspaces.count + 1);
  state->scalars = TN_ARENA_NEW(&state->arena, tin_scalar, plan->scalars.count);
  state->launches = TN_ARENA_NEW(&state->arena, tin_launch, plan->actions.count);
  state->runners = TN_ARENA_NEW(&state->arena, const tin_backend *, plan->actions.count);
  state->batches = TN_ARENA_NEW(&state->arena, void *, plan->actions.count);
  state->trips = TN_ARENA_NEW(&state->arena, tn_trips, plan->actions.count);
  state->waves.order = TN_ARENA_NEW(&state->arena, int, plan->actions.count);
  state->waves.lengths = TN_ARENA_NEW(&state->arena, int, plan->actions.count);
  if (!state->waves.order || !state->waves.lengths || !state->workspaces || !state->memories || !state->scalars ||
      !state->launches || !state->runners || !state->batches || !state->trips || !state->offsets ||
      !state->workspace_bytes) {
    tn_run_state_free(plan, state);
    return TIN_ERR_MEMORY;
  }
  for (int i = 0; i < plan->actions.count; i++) {
    state->launches[i].buffers = state->memories + plan->actions.at[i].first_location;
    state->launches[i].scalars = state->scalars + plan->actions.at[i].first_scalar;
  }
  plan->idle_state = state;
  return plan->by_start ? TIN_OK : tn_fit_temporaries(plan, NULL, state->offsets, state->workspace_bytes);
}

static size_t aligned(size_t bytes) { return (bytes + SCRATCH_ALIGNMENT - 1) / SCRATCH_ALIGNMENT * SCRATCH_ALIGNMENT; }

static size_t scratch_needed(const tn_plan *plan) {
  size_t most = 0, total = 0;
  for (int i = 0; i < plan->programs.count; i++) {
    const tn_program *program = plan->programs.at[i];
    size_t bytes = program->device->streams ? aligned(program->device->streams->scratch_bytes(program->compiled)) : 0;
    most = TN_MAX(most, bytes);
    total += bytes * (size_t)plan->uses.at[i];
  }
  return TN_MIN(total, most + SPARE_SCRATCH_BYTES);
}

static tin_status compile(tn_plan *plan, bool compile_all, tn_head_start *head) {
  if (plan->all_compiled) return TIN_OK;
  TN_TRY(tn_programs_prepare(plan->programs.at, plan->uses.at, plan->programs.count, compile_all, head));
  if (plan->record_device >= 0) TN_TRY(tn_faults_prepare(plan->record_device));
  plan->all_compiled = true;
  for (int i = 0; i < plan->programs.count; i++) {
    const tn_program *program = plan->programs.at[i];
    plan->all_compiled &= program->compiled != NULL;
    if (program->compiled && program->device->backend == &tn_cpu_backend)
      plan->is_parallel |= tn_cpu_width(program->compiled) > 1;
  }
  plan->scratch_bytes = scratch_needed(plan);
  return TIN_OK;
}

tin_status tn_plan_compile(tn_plan *plan, bool compile_all) { return compile(plan, compile_all, NULL); }

bool tn_can_compile_for_host(void) { return tn_cpu_has_compiler(); }

bool tn_plan_lacks_call(const tn_plan *plan) {
  return !plan->all_compiled && tn_programs_lack_call(plan->programs.at, plan->programs.count);
}

static tin_status reserve_scratch(const tn_plan *plan) {
  const tn_device *latest = NULL;
  for (int i = 0; plan->scratch_bytes > 0 && i < plan->programs.count; i++) {
    const tn_device *device = plan->programs.at[i]->device;
    if (device->streams && device != latest)
      TN_TRY(device->streams->reserve_scratch(device->handle, plan->scratch_bytes));
    latest = device;
  }
  return TIN_OK;
}

static tin_status fit(const tn_plan *plan, tn_run_state *state, const tin_scalar *scalars) {
  return plan->by_start ? tn_fit_temporaries(plan, scalars, state->offsets, state->workspace_bytes) : TIN_OK;
}

tin_status tn_plan_measure(tn_plan *plan, const tin_scalar *scalars, size_t *workspace_bytes, size_t *saved_bytes) {
  TN_TRY(reserve_state(plan));
  TN_TRY(fit(plan, plan->idle_state, scalars));
  *workspace_bytes = plan->workspaces.count > 0 ? plan->idle_state->workspace_bytes[0] : 0;
  if (plan->by_start) *saved_bytes = plan->idle_state->workspace_bytes[plan->workspaces.count];
  return TIN_OK;
}

tin_status tn_binding_prepare(const tn_binding *binding) {
  tn_plan *plan = binding->plan;
  if (!tn_has_head_start(binding))
    TN_TRY(tn_plan_compile(plan, binding->compiles_all));
  else if (plan->record_device >= 0)
    TN_TRY(tn_faults_prepare(plan->record_device));
  if (binding->loan) return TIN_OK;
  TN_TRY(reserve_state(plan));
  TN_TRY(reserve_scratch(plan));
  TN_TRY(fit(plan, plan->idle_state, binding->scalars));
  for (int i = 0; i < plan->workspaces.count; i++)
    TN_TRY(tn_workspace_reserve(tn_devices[plan->workspaces.at[i].device], plan->idle_state->workspace_bytes[i]));
  return TIN_OK;
}

/* Filling the state. */

static tin_status take_workspaces(const tn_plan *plan, tn_run_state *state) {
  for (int i = 0; i < plan->workspaces.count; i++) {
    state->workspaces[i] = tn_workspace_take(tn_devices[plan->workspaces.at[i].device], state->workspace_bytes[i]);
    if (!state->workspaces[i]) return tn_failure("run");
  }
  return TIN_OK;
}

/* The words of the fault record are the slots after the last. */
static tin_memory record_word(const tn_plan *plan, tin_memory record, int slot) {
  return (tin_memory){record.base, record.offset + (size_t)(slot - plan->n_slots) * sizeof(int64_t)};
}

static tin_status bind_memory(const tn_plan *plan, tn_run_state *state, tn_buffer *const *slots, tin_memory record) {
  TN_TRY(take_workspaces(plan, state));
  for (int i = 0; i < plan->locations.count; i++) {
    tn_location location = plan->locations.at[i];
    if (location.slot < 0)
      state->memories[i] = (tin_memory){state->workspaces[location.workspace]->base};
    else if (location.slot < plan->n_slots)
      state->memories[i] = slots[location.slot]->memory;
    else
      state->memories[i] = record_word(plan, record, location.slot);
    state->memories[i].offset += state->offsets[i];
  }
  return TIN_OK;
}

static tin_status bind_scalars(const tn_plan *plan, tn_run_state *state, const tin_scalar *scalars) {
  for (int i = 0; i < plan->scalars.count; i++) {
    const tn_node *node = plan->scalars.at[i];
    if (node->op == TIN_OP_SCALAR && !tn_is_fixed_scalar(node))
      state->scalars[i] = scalars[node->args[0]];
    else if (node->op != TIN_OP_AXIS)
      TN_TRY(tn_index_evaluate(node, scalars, &state->scalars[i].i));
  }
  return TIN_OK;
}

/* Estimates at the upper bounds of symbolic sizes can be huge. */
static void add_saturating(int64_t *count, int64_t each, int64_t times) {
  if (__builtin_mul_overflow(each, times, &each) || __builtin_add_overflow(*count, each, count)) *count = INT64_MAX;
}

/* The part of a kernel's estimates that a launch does. */
static double share_in_use(const tin_kernel *kernel, const tin_scalar *scalars) {
  double share = 1;
  for (int i = 0; kernel && kernel->kind != TIN_KERNEL_LOOPS && i < kernel->n_axes; i++)
    if (kernel->axes[i].extent >= 0 && kernel->axes[i].size > 0)
      share *= (double)tin_kernel_evaluate(kernel, kernel->axes[i].extent, scalars) / (double)kernel->axes[i].size;
  return share;
}

static int64_t copied_bytes(const tn_action *action, const tin_launch *launch) {
  return action->kind == TN_ACTION_COPY && action->step->n_scalars ? launch->scalars[0].i : (int64_t)action->bytes;
}

/* Counts the actions from `first` up to `end`, which a run has carried out `times`. */
static void count_work(const tn_plan *plan, const tn_run_state *state, int first, int end, int64_t times) {
  for (int i = first; i < end; i++) {
    const tn_action *action = &plan->actions.at[i];
    if (action->kind == TN_ACTION_LOOP) {
      count_work(plan, state, i + 1, action->partner, state->trips[i].total);
      i = action->partner;
      continue;
    }
    tn_program *program = action->program;
    tin_counters *counters = &action->device->counters;
    counters->kernels += times;
    double share = program ? share_in_use(program->job.kernel, state->launches[i].scalars) : 0;
    add_saturating(&counters->bytes,
                   program ? (int64_t)(share * (double)program->bytes) : copied_bytes(action, &state->launches[i]),
                   times);
    if (!program) continue;
    add_saturating(&counters->ops, (int64_t)(share * (double)program->flops), times);
    if (state->runners[i] == &tn_interpreter_backend) add_saturating(&program->work, program->cost, times);
  }
}

static void bind_programs(const tn_plan *plan, tn_run_state *state) {
  for (int i = 0; i < plan->actions.count; i++) {
    const tn_action *action = &plan->actions.at[i];
    const tn_program *program = action->program;
    state->trips[i].total = 0;
    if (!program) continue;
    state->launches[i].program = program->compiled ? program->compiled : program->interpreted;
    state->runners[i] = program->compiled ? action->device->backend : &tn_interpreter_backend;
  }
}

static tn_run_state *take_state(tn_plan *plan) {
  if (reserve_state(plan) != TIN_OK) return NULL;
  tn_run_state *state = plan->idle_state;
  plan->idle_state = NULL;
  tn_ref(plan);
  return state;
}

static void return_state(tn_plan *plan, tn_run_state *state) {
  for (int i = 0; i < plan->workspaces.count && state->workspaces[i]; i++) {
    tn_workspace_give_back(tn_devices[plan->workspaces.at[i].device], state->workspaces[i], state->workspace_bytes[i]);
    state->workspaces[i] = NULL;
  }
  tn_run_state_free(plan, plan->idle_state);
  plan->idle_state = state;
  tn_unref(plan);
}

/* Acting, which needs no lock. */

static tin_status act(const tn_plan *plan, const tn_run_state *state, int index) {
  const tn_action *action = &plan->actions.at[index];
  const tin_launch *launch = &state->launches[index];
  if (action->kind == TN_ACTION_LAUNCH) return state->runners[index]->launch(action->device->handle, launch);
  if (action->kind == TN_ACTION_COPY)
    return tn_device_copy(action->device, launch->buffers[0], action->source, launch->buffers[1],
                          (size_t)copied_bytes(action, launch));
  return tn_custom_call_host(action->device, action->step, launch);
}

static tin_status jump(const tn_plan *plan, const tn_run_state *state, int *position) {
  return tn_jump(plan, state->launches, state->scalars, state->trips, position);
}

static bool unroll(const tn_plan *plan, tn_run_state *state, int position) {
  return tn_is_jump(&plan->actions.at[position]) &&
         tn_unroll(plan, state->launches, state->trips, position, &state->unrolled);
}

/* How many actions from `first` on are launches that one device can take as a batch. */
static int batch_length(const tn_plan *plan, int first) {
  const tn_device *device = plan->actions.at[first].device;
  if (plan->actions.at[first].weight > 1) return 1; /* to change a batch for each trip costs more than it saves */
  int end = first;
  while (device->backend->launch_batch && end < plan->actions.count && plan->actions.at[end].program &&
         plan->actions.at[end].device == device)
    end++;
  return end - first;
}

/* The batch that starts at action `first`. `stream` is NULL for the device's own. */
static tin_status launch_batch(const tn_plan *plan, tn_run_state *state, int first, tn_stream *stream,
                               const tin_launch *launches, int count) {
  const tn_device *device = plan->actions.at[first].device;
  void **batch = &state->batches[first];
  if (!device->streams) return device->backend->launch_batch(device->handle, batch, launches, count);
  return device->streams->launch_batch(device->handle, stream, batch, launches, count, plan->by_start != NULL);
}

typedef bool interrupt_check(void);
static interrupt_check *_Atomic users_check;

void tin_set_interrupt_check(bool (*wants_to_stop)(void)) { users_check = wants_to_stop; }

static tin_status act_on_all(const tn_plan *plan, tn_run_state *state, int first, bool batched,
                             interrupt_check *wants_to_stop) {
  for (int i = first; i < plan->actions.count;) {
    if (i > 0 && wants_to_stop && wants_to_stop()) return tin_fail(TIN_ERR_CALLBACK, "the computation was interrupted");
    if (batched && unroll(plan, state, i)) {
      TN_TRY(launch_batch(plan, state, i, NULL, state->unrolled.launches.at, state->unrolled.launches.count));
      i = plan->actions.at[i].partner + 1;
      continue;
    }
    if (tn_is_jump(&plan->actions.at[i])) {
      TN_TRY(jump(plan, state, &i));
      continue;
    }
    const tn_waves *waves = &state->waves;
    if (batched && waves->lengths[i]) {
      TN_TRY(tn_cpu_launch_together(state->launches, &waves->order[i], waves->lengths[i], waves->threads));
      i += waves->lengths[i];
      continue;
    }
    int length = batched ? batch_length(plan, i) : 0;
    TN_TRY(length > 1 ? launch_batch(plan, state, i, NULL, &state->launches[i], length)
                      : act(plan, state, batched ? waves->order[i] : i));
    i += TN_MAX(length, 1);
  }
  return TIN_OK;
}

static tin_status act_timed(const tn_plan *plan, const tn_run_state *state, int index, double *seconds) {
  const tn_action *action = &plan->actions.at[index];
  TN_TRY(tn_device_wait(action->device));
  if (action->program && state->runners[index]->launch_timed)
    return state->runners[index]->launch_timed(action->device->handle, &state->launches[index], seconds);
  double start = tn_seconds();
  TN_TRY(act(plan, state, index));
  TN_TRY(tn_device_wait(action->device));
  *seconds = tn_seconds() - start;
  return TIN_OK;
}

/* The whole run. */

static tn_timing describe(const tn_action *action, const tin_backend *runner, const tin_launch *launch) {
  tn_timing timing = {
      .device = action->device, .bytes = copied_bytes(action, launch), .name = "copy", .origin = action->step->origin};
  if (action->step->call) timing.name = ((const tn_call *)action->step->call->payload)->name;
  if (action->program) {
    if (!action->step->call) timing.name = action->program->name;
    timing.kernel = action->program->job.kernel;
    double share = share_in_use(timing.kernel, launch->scalars);
    timing.flops = (int64_t)(share * (double)action->program->flops);
    timing.bytes = (int64_t)(share * (double)action->program->bytes);
    timing.interpreted = runner == &tn_interpreter_backend;
  }
  return timing;
}

static tin_status run_timed(const tn_plan *plan, const tn_run_state *state) {
  for (int i = 0; i < plan->actions.count;) {
    if (tn_is_jump(&plan->actions.at[i])) {
      TN_TRY(jump(plan, state, &i));
      continue;
    }
    tn_timing timing = describe(&plan->actions.at[i], state->runners[i], &state->launches[i]);
    int depth = tn_unlock();
    tin_status status = act_timed(plan, state, i, &timing.seconds);
    timing.end = tn_seconds();
    tn_relock(depth);
    if (status != TIN_OK) return status;
    plan->actions.at[i++].device->counters.seconds += timing.seconds;
    tn_report_timing(&timing);
  }
  return TIN_OK;
}

/* After a failure, work in the background may still be using the state's memory. */
static void outlast_background(const tn_plan *plan, const tn_run_state *state) {
  bool was_muted = tn_mute_errors(true);
  int depth = tn_unlock();
  for (int i = 0; i < plan->actions.count; i++) {
    const tn_node *call = plan->actions.at[i].step->call;
    if (call && ((const tn_call *)call->payload)->timing == TN_CALL_WAITS) act(plan, state, i);
  }
  tn_relock(depth);
  tn_mute_errors(was_muted);
}

static tin_status run_bound(tn_plan *plan, tn_run_state *state, int first, bool may_stop) {
  bool batched = plan->runs++ >= RUNS_BEFORE_BATCHING && plan->all_compiled && first == 0;
  if (tn_report_wants_timings()) return run_timed(plan, state);
  if (plan->brief) return act_on_all(plan, state, first, false, NULL);
  if (batched && !state->waves.threads) tn_find_waves(plan, &state->waves);
  int depth = tn_unlock();
  tin_status status = act_on_all(plan, state, first, batched, may_stop && !plan->calls_host ? users_check : NULL);
  tn_relock(depth);
  return status;
}

static tin_status run_actions(tn_plan *plan, tn_run_state *state, int first, bool may_stop) {
  bind_programs(plan, state);
  tin_status status = run_bound(plan, state, first, may_stop);
  count_work(plan, state, 0, plan->actions.count, 1);
  return status;
}

/* Compiles what was left to the run, and sets `*n_done` to the number of actions that are launched by then. */
static tin_status compile_and_start(tn_binding *binding, const tn_run_state *state, bool may_launch, int *n_done) {
  *n_done = 0;
  if (!tn_has_head_start(binding)) return TIN_OK;
  tn_head_start head = {binding, state->launches};
  tin_status status =
      compile(binding->plan, binding->compiles_all, may_launch && !tn_report_wants_timings() ? &head : NULL);
  if (status == TIN_OK && !binding->loan) status = reserve_scratch(binding->plan);
  if (status != TIN_OK) tn_head_start_undo(&head);
  tn_arena_free(&head.arena);
  *n_done = head.n_done;
  binding->has_written = status == TIN_OK || head.has_lost_values;
  return head.has_lost_values ? tin_fail(TIN_ERR_DEVICE, "the device failed while kernels were compiled") : status;
}

static tin_status fill_and_run(tn_binding *binding, tn_run_state *state, tin_memory record, bool may_stop) {
  tn_plan *plan = binding->plan;
  int n_done;
  binding->has_written = true;
  TN_TRY(fit(plan, state, binding->scalars));
  TN_TRY(bind_memory(plan, state, binding->slots, record));
  TN_TRY(bind_scalars(plan, state, binding->scalars));
  TN_TRY(compile_and_start(binding, state, true, &n_done));
  tin_status status = run_actions(plan, state, n_done, may_stop);
  if (status != TIN_OK) outlast_background(plan, state);
  return status;
}

tin_status tn_binding_run(tn_binding *binding, bool may_stop) {
  tn_plan *plan = binding->plan;
  tn_checked_run run;
  tn_run_state *state = take_state(plan);
  if (!state) return TIN_ERR_MEMORY;
  tin_status status = tn_faults_begin_run(plan, &run);
  if (status == TIN_OK) {
    status = fill_and_run(binding, state, run.record, may_stop);
    if (binding->has_written)
      tn_faults_end_run(plan, binding->slots, &run);
    else
      tn_faults_abandon_run(&run);
  }
  return_state(plan, state);
  return status;
}

/* A run on lent memory. */

/* The host reads a flag once the stream's work is done, which it cannot be while the stream is being captured. */
static tin_status await_flag(const tn_device *device, const tn_loan *loan) {
  bool is_capturing;
  TN_TRY(device->streams->is_capturing(device->handle, loan->stream.handle, &is_capturing));
  if (is_capturing) return tin_fail(TIN_ERR_UNSUPPORTED, "a cond or a while loop cannot be captured in a CUDA graph");
  return device->streams->wait_for_all(device->handle);
}

static tin_status act_on_stream(const tn_plan *plan, tn_run_state *state, int first, tn_loan *loan) {
  const tn_device *device = plan->actions.at[0].device;
  for (int i = first; i < plan->actions.count;) {
    const tn_action *action = &plan->actions.at[i];
    if (unroll(plan, state, i)) {
      TN_TRY(launch_batch(plan, state, i, &loan->stream, state->unrolled.launches.at, state->unrolled.launches.count));
      i = action->partner + 1;
      continue;
    }
    if (tn_is_jump(action)) {
      if (tn_repetition_of(action)->is_tested) TN_TRY(await_flag(device, loan));
      TN_TRY(jump(plan, state, &i));
      continue;
    }
    int length = batch_length(plan, i);
    TN_TRY(launch_batch(plan, state, i, &loan->stream, &state->launches[i], length));
    i += length;
  }
  return TIN_OK;
}

static tin_status run_on_stream(tn_plan *plan, tn_run_state *state, int first, tn_loan *loan) {
  const tn_device *device = plan->actions.at[0].device;
  /* Timed launches go to the device's own stream, and are waited for. */
  if (tn_report_wants_timings()) {
    TN_TRY(device->streams->wait_for_all(device->handle));
    return run_actions(plan, state, first, false);
  }
  bind_programs(plan, state);
  plan->runs++;
  int depth = tn_unlock();
  tin_status status = act_on_stream(plan, state, first, loan);
  tn_relock(depth);
  count_work(plan, state, 0, plan->actions.count, 1);
  return status;
}

static tin_status bind_lent_memory(const tn_binding *binding, tn_run_state *state, tin_memory record) {
  const tn_plan *plan = binding->plan;
  void *workspace = binding->loan->workspace;
  if (!workspace && !plan->actions.at[0].device->streams && plan->workspaces.count > 0) {
    TN_TRY(take_workspaces(plan, state));
    workspace = state->workspaces[0]->base;
  }
  for (int i = 0; i < plan->locations.count; i++) {
    int slot = plan->locations.at[i].slot;
    if (slot < 0)
      state->memories[i] = (tin_memory){workspace};
    else if (slot < plan->n_slots)
      state->memories[i] = binding->slots[slot] ? binding->slots[slot]->memory : binding->loan->slots[slot];
    else
      state->memories[i] = record_word(plan, record, slot);
    state->memories[i].offset += state->offsets[i];
  }
  return TIN_OK;
}

/* Launches that went into the caller's graph could not be undone. */
static tin_status run_lent(tn_binding *binding, tn_run_state *state, tin_memory record) {
  tn_plan *plan = binding->plan;
  const tn_device *device = plan->actions.at[0].device;
  bool is_capturing = false;
  int n_done;
  TN_TRY(fit(plan, state, binding->scalars));
  TN_TRY(bind_lent_memory(binding, state, record));
  TN_TRY(bind_scalars(plan, state, binding->scalars));
  if (device->streams && !plan->all_compiled)
    TN_TRY(device->streams->is_capturing(device->handle, binding->loan->stream.handle, &is_capturing));
  TN_TRY(compile_and_start(binding, state, !is_capturing, &n_done));
  return device->streams ? run_on_stream(plan, state, n_done, binding->loan) : run_actions(plan, state, n_done, false);
}

typedef struct lent_run {
  tn_binding *binding;
  tn_run_state *state;
  tin_status status;
} lent_run;

static void run_with_host_record(void *context) {
  lent_run *run = context;
  tn_fault fault = {0};
  run->status = run_lent(run->binding, run->state, (tin_memory){&fault});
  if (run->status == TIN_OK) run->status = tn_raise_fault(fault);
}

static tin_status run_lent_and_check(tn_binding *binding, tn_run_state *state) {
  const tn_plan *plan = binding->plan;
  tn_device *device = plan->actions.at[0].device;
  if (!device->streams || plan->record_device < 0) {
    lent_run run = {binding, state};
    bool needs_threads = plan->is_parallel || (!device->streams && !plan->brief && !plan->all_compiled);
    tn_pool_borrow_openmp(run_with_host_record, &run, needs_threads ? tn_cpu_threads() : 1);
    return run.status;
  }
  void *stream = binding->loan->stream.handle;
  tn_checked_run run;
  TN_TRY(tn_faults_begin_on_stream(device, stream, &run));
  return tn_faults_end_on_stream(device, stream, &run, run_lent(binding, state, run.record));
}

tin_status tn_binding_run_lent(tn_binding *binding) {
  tn_plan *plan = binding->plan;
  if (plan->actions.count == 0) return TIN_OK;
  tn_run_state *state = take_state(plan);
  if (!state) return TIN_ERR_MEMORY;
  tin_status status = run_lent_and_check(binding, state);
  return_state(plan, state);
  return status;
}
