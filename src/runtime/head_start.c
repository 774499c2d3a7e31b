/* A launch that writes only temporaries and new buffers needs no undoing. For one that updates a small buffer in place,
 * as the count of an optimizer's steps is, the old values are kept on the host. Anything else ends the head start. */
#include "runtime/head_start.h"

#include "runtime/uses.h"

enum { MOST_KEPT_BYTES = 1 << 20 };

typedef struct tn_early_code {
  const tin_backend *runner; /* NULL where the head start ends */
  void *program;
  int job; /* its place in the batch, or -1 if it has its program */
} early_code;

typedef struct tn_old_values {
  struct tn_old_values *earlier;
  tin_memory memory;
  size_t bytes;
  char *copy;
} old_values;

static const tn_device *device_of(const tn_plan *plan) { return plan->programs.at[0]->device; }

bool tn_has_head_start(const tn_binding *binding) {
  const tn_plan *plan = binding->plan;
  if (!binding->may_start_early || plan->all_compiled || plan->brief || plan != binding->whole) return false;
  for (int i = 0; i < plan->programs.count; i++)
    if (plan->programs.at[i]->device != device_of(plan)) return false;
  return plan->actions.count > 0 && plan->programs.count > 1 && device_of(plan)->compile_in_order;
}

tin_status tn_head_start_begin(tn_head_start *head, tn_program *const *batch, int size) {
  const tn_plan *plan = head->binding->plan;
  if (!(head->code = TN_ARENA_NEW(&head->arena, early_code, plan->actions.count))) return TIN_ERR_MEMORY;
  for (int i = 0; i < plan->actions.count && plan->actions.at[i].program; i++) {
    const tn_program *program = plan->actions.at[i].program;
    if (program->site.source) break;
    int job = size - 1;
    while (job >= 0 && batch[job] != program) job--;
    head->code[i] = job >= 0 || program->compiled ? (early_code){program->device->backend, program->compiled, job}
                                                  : (early_code){&tn_interpreter_backend, program->interpreted, job};
  }
  return TIN_OK;
}

/* Keeping old values. Copies go by the device's own stream, which is not ordered with a lent one. */

/* No bytes if the slot has no values yet. */
static old_values values_of(const tn_binding *binding, int slot) {
  const tn_loan *loan = binding->loan;
  if (slot < 0 || slot >= (loan ? loan->n_inputs : binding->plan->n_slots - binding->n_new_slots))
    return (old_values){0};
  return loan ? (old_values){.memory = loan->slots[slot], .bytes = loan->input_bytes[slot]}
              : (old_values){.memory = binding->slots[slot]->memory, .bytes = binding->slots[slot]->bytes};
}

static bool keep(tn_head_start *head, old_values values) {
  const tn_device *device = device_of(head->binding->plan);
  if (values.bytes > MOST_KEPT_BYTES - head->kept_bytes) return false;
  old_values *old = TN_ARENA_NEW(&head->arena, old_values, 1);
  if (!old || !(values.copy = TN_ARENA_NEW(&head->arena, char, values.bytes)) ||
      tn_device_wait_for_streams(device) != TIN_OK ||
      device->backend->download(device->handle, values.copy, values.memory, values.bytes) != TIN_OK)
    return false;
  values.earlier = head->latest;
  *old = values;
  head->latest = old;
  head->kept_bytes += values.bytes;
  return true;
}

static bool keep_overwritten(tn_head_start *head, int action) {
  const tn_plan *plan = head->binding->plan;
  for (int i = 0; i < tn_count_locations(plan, action); i++) {
    if (!(tn_use_of(plan->actions.at[action].step, i) & TN_WRITTEN)) continue;
    old_values values = values_of(head->binding, tn_locations_of(plan, action)[i].slot);
    if (values.bytes > 0 && !keep(head, values)) return false;
  }
  return true;
}

void tn_head_start_undo(tn_head_start *head) {
  const tn_device *device = device_of(head->binding->plan);
  bool was_muted = tn_mute_errors(true), is_undone = !head->latest || tn_device_wait_for_streams(device) == TIN_OK;
  for (const old_values *old = head->latest; is_undone && old; old = old->earlier)
    is_undone = device->backend->upload(device->handle, old->memory, old->copy, old->bytes) == TIN_OK;
  head->has_lost_values |= !is_undone || (head->latest && tn_device_wait_for_streams(device) != TIN_OK);
  tn_mute_errors(was_muted);
  head->latest = NULL;
  head->n_done = 0;
  if (head->code) head->code[0].runner = NULL;
}

/* Launching. */

static tin_status start(const tn_binding *binding, const tin_backend *runner, const tin_launch *launch) {
  const tn_device *device = device_of(binding->plan);
  if (binding->loan && device->streams) return device->streams->launch(device->handle, &binding->loan->stream, launch);
  return runner->launch(device->handle, launch);
}

/* A launch that fails, as for lack of memory, is left to the run, which reports it. */
bool tn_head_start_launch(void *context, void *const *code_of_batch) {
  tn_head_start *head = context;
  int next = head->n_done;
  if (next == head->binding->plan->actions.count || !head->code[next].runner) return false;
  early_code *code = &head->code[next];
  tin_launch launch = head->launches[next];
  if (!(launch.program = code->job >= 0 ? code_of_batch[code->job] : code->program)) return false;

  bool was_muted = tn_mute_errors(true);
  if (!keep_overwritten(head, next))
    code->runner = NULL;
  else if (start(head->binding, code->runner, &launch) == TIN_OK)
    head->n_done++;
  else
    tn_head_start_undo(head);
  tn_mute_errors(was_muted);
  return head->n_done > next;
}
