/* A launch that writes only temporaries and new buffers needs no undoing. For one that updates a small buffer in place,
 * as the count of an optimizer's steps is, the old values are kept. Anything else ends the head start. */
#include "runtime/head_start.h"

#include "backend/builtin.h"
#include "runtime/uses.h"

#include <string.h>

enum { MOST_KEPT_BYTES = 1 << 20 };

typedef struct tn_early_code {
  const tin_backend *runner;
  void *program;
  int job; /* its place in the batch, or -1 if it has its program */
} early_code;

typedef struct tn_old_values {
  struct tn_old_values *earlier;
  const tn_buffer *buffer;
  char *bytes;
} old_values;

tin_status tn_head_start_begin(tn_head_start *head, tn_program *const *batch, int size) {
  const tn_plan *plan = head->binding->plan;
  if (!(head->code = TN_ARENA_NEW(&head->arena, early_code, plan->actions.count))) return TIN_ERR_MEMORY;
  for (int i = 0; i < plan->actions.count && plan->actions.at[i].program; i++) {
    const tn_program *program = plan->actions.at[i].program;
    int job = size - 1;
    while (job >= 0 && batch[job] != program) job--;
    head->code[i] = job >= 0 || program->compiled ? (early_code){&tn_cpu_backend, program->compiled, job}
                                                  : (early_code){&tn_interpreter_backend, program->interpreted, job};
  }
  return TIN_OK;
}

static bool keep(tn_head_start *head, const tn_buffer *buffer) {
  if ((head->kept_bytes += buffer->bytes) > MOST_KEPT_BYTES) return false;
  old_values *old = TN_ARENA_NEW(&head->arena, old_values, 1);
  char *bytes = TN_ARENA_NEW(&head->arena, char, buffer->bytes);
  if (!old || !bytes) return false;
  *old = (old_values){head->latest, buffer, memcpy(bytes, tn_host_address(buffer->memory), buffer->bytes)};
  head->latest = old;
  return true;
}

static bool keep_overwritten(tn_head_start *head, int action) {
  const tn_binding *binding = head->binding;
  const tn_plan *plan = binding->plan;
  for (int i = 0; i < tn_count_locations(plan, action); i++) {
    int slot = tn_locations_of(plan, action)[i].slot;
    if (slot < 0 || slot >= plan->n_slots - binding->n_new_slots) continue;
    bool is_written = tn_use_of(plan->actions.at[action].step, i) & TN_WRITTEN;
    if (is_written && binding->slots[slot]->bytes > 0 && !keep(head, binding->slots[slot])) return false;
  }
  return true;
}

bool tn_head_start_launch(void *context, void *const *code_of_batch) {
  tn_head_start *head = context;
  const tn_plan *plan = head->binding->plan;
  int next = head->n_done;
  if (next == plan->actions.count) return false;
  const tn_action *action = &plan->actions.at[next];
  early_code *code = &head->code[next];
  if (!code->runner || action->program->site.source) return false;
  tin_launch launch = head->launches[next];
  if (!(launch.program = code->job >= 0 ? code_of_batch[code->job] : code->program)) return false;

  /* A launch that fails for lack of memory has written nothing. It is left to the run, which reports it. */
  bool was_muted = tn_mute_errors(true);
  bool is_done = keep_overwritten(head, next) && code->runner->launch(action->device->handle, &launch) == TIN_OK;
  tn_mute_errors(was_muted);
  if (!is_done) code->runner = NULL;
  head->n_done += is_done;
  return is_done;
}

void tn_head_start_undo(tn_head_start *head) {
  for (const old_values *old = head->latest; old; old = old->earlier)
    memcpy(tn_host_address(old->buffer->memory), old->bytes, old->buffer->bytes);
  head->latest = NULL;
  head->n_done = 0;
}
