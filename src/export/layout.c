/* Where everything lies in the weights file and the workspace of exported C. Work on weights alone is done here, and
 * its results are stored in their place. */
#include "export/model.h"
#include "runtime/constants.h"

static bool is_written_by_a_step(const tn_model *model, int allocation) {
  const tn_recording *recording = model->recording;
  for (const tn_step_record *step = recording->steps.at; step < recording->steps.at + recording->steps.count; step++)
    for (int i = 0; i < step->n_slots; i++)
      if (step->slots[i] == allocation && tn_plan_writes(step->plan, i)) return true;
  return false;
}

static tin_status fold_step(tn_model *model, const tn_cpu *cpu, tn_step_record *step) {
  int most = step->n_slots + step->plan->actions.count;
  tn_buffer **buffers = TN_SCRATCH(tn_buffer *, most);
  int *slots = TN_SCRATCH(int, most);
  tin_scalar *scalars = TN_SCRATCH(tin_scalar, step->n_scalars);
  if (!buffers || !slots || !scalars) return TIN_ERR_MEMORY;
  for (int i = 0; i < step->n_scalars; i++) /* no setup depends on a size */
    scalars[i] = step->scalars[i].variable < 0 ? step->scalars[i].value : (tin_scalar){.i = 1};
  for (int i = 0; i < step->n_slots; i++) {
    const tn_site *site = &model->sites.at[slots[i] = step->slots[i]];
    if (!site->is_written && !is_written_by_a_step(model, slots[i])) buffers[i] = site->buffer;
  }
  step->plan = tn_plan_fold(step->plan, cpu, buffers, scalars);
  step->slots = slots;
  for (; step->n_slots < step->plan->n_slots; step->n_slots++) {
    slots[step->n_slots] = model->sites.count;
    if (!TN_PUSH(&model->sites, (tn_site){TN_SITE_WEIGHTS, .buffer = buffers[step->n_slots]})) return TIN_ERR_MEMORY;
  }
  return TIN_OK;
}

/* For each site, whether the exported code names it. */
static bool *find_used_sites(const tn_model *model) {
  bool *used = TN_SCRATCH(bool, model->sites.count);
  if (!used) return NULL;
  for (const tn_step_record *step = model->steps; step < model->steps + model->recording->steps.count; step++) {
    uint8_t *uses = TN_SCRATCH(uint8_t, step->n_slots);
    if (!uses) return NULL;
    tn_find_slot_uses(step->plan, uses);
    for (int i = 0; i < step->n_slots; i++) used[step->slots[i]] |= uses[i] != 0;
  }
  for (int i = 0; i < model->carries.count; i++) used[model->carries.at[i].from] = used[model->carries.at[i].to] = true;
  for (int i = 0; i < model->recording->found_sizes.count; i++)
    used[model->recording->found_sizes.at[i].allocation] = true;
  return used;
}

tin_status tn_model_lay_out(tn_model *model, const tn_cpu *cpu) {
  int n_steps = model->recording->steps.count;
  if (!(model->steps = TN_SCRATCH(tn_step_record, n_steps))) return TIN_ERR_MEMORY;
  for (int i = 0; i < n_steps; i++) {
    model->steps[i] = model->recording->steps.at[i];
    if (tn_option(TN_OPTION_CONSTANTS_MB) > 0) TN_TRY(fold_step(model, cpu, &model->steps[i]));
  }
  const bool *is_used = find_used_sites(model);
  if (!is_used) return TIN_ERR_MEMORY;
  model->weights_bytes = TN_EXPORT_ALIGNMENT; /* the file's header */
  for (int i = 0; i < model->sites.count; i++) {
    tn_site *site = &model->sites.at[i];
    if (!is_used[i]) site->buffer = NULL;
    if (!site->buffer && site->kind != TN_SITE_WORKSPACE) continue;
    size_t *used = site->buffer ? &model->weights_bytes : &model->workspace_bytes;
    site->at = *used;
    *used += tn_export_aligned(site->buffer ? site->buffer->bytes : model->recording->allocations.at[i].bytes);
  }
  return TIN_OK;
}
