/* Records a function as the JIT does, and decides where each of its buffers lies in the exported program: with the
 * caller, in the weights or in the workspace. */
#include "tinsmith/export.h"

#include <string.h>

#include "backend/cpu/host.h"
#include "export/model.h"
#include "realize/capture.h"
#include "runtime/constants.h"
#include "tensor/build.h"

enum { MAX_NAME = 40, MAX_THREADS = 1024, MAX_RECORDINGS = 2 };

typedef struct wrapped {
  tin_function function;
  void *context;
} wrapped;

/* Dense copies on the CPU. Dims stay as they are if `keep_dims`. */
static tin_tensor **own_copies(tin_tensor *const *tensors, int count, bool keep_dims) {
  tin_tensor **copies = TN_SCRATCH(tin_tensor *, count);
  for (int i = 0; copies && i < count; i++) {
    const tn_node *index = keep_dims ? tn_index_of(tensors[i]) : NULL;
    copies[i] = index && index->op != TIN_OP_CONST ? tensors[i] : tin_clone(tensors[i], "CPU");
    if (!copies[i]) return NULL;
  }
  return copies;
}

/* Each result gets memory of its own, which the caller of the exported function will provide. */
static tin_tuple *call_for_copies(void *context, tin_tensor *const *arguments, int n_arguments) {
  const wrapped *user = context;
  tin_tuple *results = user->function(user->context, arguments, n_arguments);
  tn_entry entry = tn_enter();
  tin_tensor **copies = results ? own_copies(results->at, results->count, false) : NULL;
  return tn_leave_with(entry, copies ? tin_tuple_of(copies, results->count) : NULL);
}

static tin_status settle(tin_tensor *const *arguments, int count) {
  for (int i = 0; i < count; i++)
    if (!tn_index_of(arguments[i])) TN_TRY(tin_realize(&arguments[i], 1));
  return TIN_OK;
}

/* Records until the function finds its state as it leaves it, since the exported code repeats one recording. */
static tin_status record(tn_model *model, wrapped *user, tin_tensor *const *arguments, int count,
                         tin_tensor ***inputs) {
  TN_TRY(settle(arguments, count));
  if (!tn_capture_call(call_for_copies, user, arguments, count, NULL)) return tn_failure("export");
  for (int i = 0; i < MAX_RECORDINGS; i++) {
    tn_recording *recording = NULL;
    if (!tn_capture_call(call_for_copies, user, arguments, count, &recording)) return tn_failure("export");
    if (!recording)
      return tin_fail(TIN_ERR_STATE,
                      "export: the function cannot be replayed, as when it reads a size that depends on values");
    if (!(*inputs = TN_SCRATCH(tin_tensor *, recording->inputs.count))) return tn_failure("export");
    model->recording = recording;
    tn_trace_clear(&model->trace);
    TN_TRY(tn_find_inputs(recording, arguments, *inputs, &model->trace));
    if (tn_digest_equal(tn_trace_key(&model->trace), recording->guard)) return TIN_OK;
  }
  return tin_fail(TIN_ERR_STATE, "export: the tensors that the function reaches by closure change their form in every "
                                 "call; update them with assign");
}

static int allocation_of(const tn_model *model, const tin_tensor *x) {
  const tn_recording *recording = model->recording;
  for (int i = 0; i < recording->allocations.count; i++) {
    int leaf = recording->allocations.at[i].leaf;
    if (leaf >= 0 && model->trace.leaves.at[leaf] == x->storage->node) return i;
  }
  return -1;
}

static bool is_written(const tn_model *model, int allocation) {
  const tn_recording *recording = model->recording;
  for (int i = 0; allocation >= 0 && i < recording->written_leaves.count; i++)
    if (recording->written_leaves.at[i] == recording->allocations.at[allocation].leaf) return true;
  for (int i = 0; i < model->carries.count; i++)
    if (model->carries.at[i].to == allocation) return true;
  return false;
}

static bool is_written_by_a_step(const tn_model *model, int allocation) {
  const tn_recording *recording = model->recording;
  for (const tn_step_record *step = recording->steps.at; step < recording->steps.at + recording->steps.count; step++)
    for (int i = 0; i < step->n_slots; i++)
      if (step->slots[i] == allocation && tn_plan_writes(step->plan, i)) return true;
  return false;
}

static tin_status add_carry(tn_model *model, const tn_storage_record *from, const tin_tensor *to) {
  if (!from->form || from->allocation < 0)
    return tin_fail(TIN_ERR_UNSUPPORTED,
                    "export: the function replaces a tensor with another of its inputs; use assign");
  tn_carry carry = {from->allocation, allocation_of(model, to), tn_stored_bytes(from->form, from->stored)};
  return carry.to < 0 || carry.to == carry.from || TN_PUSH(&model->carries, carry) ? TIN_OK : TIN_ERR_MEMORY;
}

/* An input moves to new memory when its handle or its gradient is replaced, or when its storage cannot be written. */
static tin_status find_carries(tn_model *model, tin_tensor *const *inputs) {
  const tn_recording *recording = model->recording;
  for (int i = 0; i < recording->inputs.count; i++) {
    const tn_input *input = &recording->inputs.at[i];
    int handle =
        input->kind == TN_INPUT_GRADIENT ? recording->inputs.at[input->number].gradient_becomes : input->becomes;
    if (handle >= 0 && inputs[i])
      TN_TRY(add_carry(model, &recording->storages.at[recording->handles.at[handle].storage], inputs[i]));
  }
  for (int i = 0; i < recording->storages.count; i++) {
    const tn_storage_record *record = &recording->storages.at[i];
    if (record->input >= 0 && record->form && record->allocation >= 0)
      TN_TRY(add_carry(model, record, inputs[record->input]));
  }
  return TIN_OK;
}

static tin_status find_ports(tn_model *model, tin_tensor *const *arguments, int count) {
  const tn_recording *recording = model->recording;
  for (int i = 0; i < count; i++) {
    if (tn_index_of(arguments[i])) continue;
    tn_port port = {arguments[i]->storage->node, model->inputs.count, allocation_of(model, arguments[i])};
    port.written = is_written(model, port.allocation);
    if (!TN_PUSH(&model->inputs, port)) return TIN_ERR_MEMORY;
    if (port.allocation >= 0) model->sites.at[port.allocation] = (tn_site){TN_SITE_INPUT, (size_t)port.number};
  }
  for (int i = 0; i < recording->results.count; i++) {
    const tn_storage_record *result = &recording->storages.at[recording->handles.at[recording->results.at[i]].storage];
    if (!TN_PUSH(&model->outputs, (tn_port){result->form, i, result->allocation, true})) return TIN_ERR_MEMORY;
    model->sites.at[result->allocation] = (tn_site){TN_SITE_OUTPUT, (size_t)i};
  }
  return TIN_OK;
}

/* The weights file has room only for the values that such a tensor has now. */
static tin_status check_closures(const tn_model *model) {
  for (int i = 0; i < model->recording->allocations.count; i++) {
    int leaf = model->recording->allocations.at[i].leaf;
    if (leaf >= 0 && model->sites.at[i].kind == TN_SITE_NONE && tn_has_symbolic_size(model->trace.leaves.at[leaf]))
      return tin_fail(TIN_ERR_UNSUPPORTED, "export: a tensor of symbolic shape must be an argument, not a closure");
  }
  return TIN_OK;
}

/* What the weights file would hold for an allocation, or NULL. */
static tn_buffer *stored_values(const tn_model *model, int number) {
  const tn_allocation_record *allocation = &model->recording->allocations.at[number];
  if (model->sites.at[number].kind != TN_SITE_NONE) return NULL;
  return allocation->leaf < 0 ? allocation->fixed
                              : tn_version_of(model->trace.leaves.at[allocation->leaf])->buffers[allocation->part];
}

/* Does the work of a step that depends on weights alone. Its results become weights. */
static tin_status fold_step(tn_model *model, tn_step_record *step) {
  int most = step->n_slots + step->plan->actions.count;
  tn_buffer **buffers = TN_SCRATCH(tn_buffer *, most);
  int *slots = TN_SCRATCH(int, most);
  tin_scalar *scalars = TN_SCRATCH(tin_scalar, step->n_scalars);
  if (!buffers || !slots || !scalars) return TIN_ERR_MEMORY;
  for (int i = 0; i < step->n_scalars; i++) /* no setup depends on a size */
    scalars[i] = step->scalars[i].variable < 0 ? step->scalars[i].value : (tin_scalar){.i = 1};
  for (int i = 0; i < step->n_slots; i++) {
    slots[i] = step->slots[i];
    if (!is_written(model, slots[i]) && !is_written_by_a_step(model, slots[i]))
      buffers[i] = stored_values(model, slots[i]);
  }
  step->plan = tn_plan_fold(step->plan, &model->cpu, buffers, scalars);
  step->slots = slots;
  for (; step->n_slots < step->plan->n_slots; step->n_slots++) {
    slots[step->n_slots] = model->sites.count;
    if (!TN_PUSH(&model->sites, (tn_site){.buffer = buffers[step->n_slots]})) return TIN_ERR_MEMORY;
  }
  return TIN_OK;
}

static tin_status fold_steps(tn_model *model) {
  int count = model->recording->steps.count;
  if (!(model->steps = TN_SCRATCH(tn_step_record, count))) return TIN_ERR_MEMORY;
  for (int i = 0; i < count; i++) {
    model->steps[i] = model->recording->steps.at[i];
    if (tn_option(TN_OPTION_CONSTANTS_MB) > 0) TN_TRY(fold_step(model, &model->steps[i]));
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

static tin_status place_the_rest(tn_model *model) {
  const bool *is_used = find_used_sites(model);
  if (!is_used) return TIN_ERR_MEMORY;
  model->weights_bytes = TN_EXPORT_ALIGNMENT; /* the file's header */
  for (int i = 0; i < model->sites.count; i++) {
    if (model->sites.at[i].kind != TN_SITE_NONE) continue;
    bool is_recorded = i < model->recording->allocations.count;
    tn_buffer *buffer = is_recorded ? stored_values(model, i) : model->sites.at[i].buffer;
    if (buffer && !is_used[i]) {
      model->sites.at[i] = (tn_site){TN_SITE_WEIGHTS};
      continue;
    }
    size_t *used = buffer ? &model->weights_bytes : &model->workspace_bytes;
    model->sites.at[i] = (tn_site){buffer ? TN_SITE_WEIGHTS : TN_SITE_WORKSPACE, *used, buffer};
    model->writes_weights |= buffer && is_recorded && is_written(model, i);
    *used += tn_export_aligned(buffer ? buffer->bytes : model->recording->allocations.at[i].bytes);
  }
  return TIN_OK;
}

static tin_status choose_cpu(tn_model *model, const char *name, int threads) {
  static const struct {
    const char *name;
    tn_cpu cpu;
  } known[] = {{"avx512", {64, 32, 1 << 20}},
               {"avx2", {32, 16, 256 << 10}},
               {"neon", {16, 32, 512 << 10}},
               {"portable", {16, 16, 256 << 10}}};
  if (threads < 0 || threads > MAX_THREADS)
    return tin_fail(TIN_ERR_VALUE, "export: %d threads are not between 0 and %d", threads, MAX_THREADS);
  tn_cpu host = tn_host_cpu(tn_host_instruction_set());
  int i = 0;
  while (name && i < TN_COUNT(known) && strcmp(name, known[i].name) != 0) i++;
  if (i == TN_COUNT(known))
    return tin_fail(TIN_ERR_VALUE, "export: the CPU \"%s\" is none of avx512, avx2, neon and portable", name);
  model->cpu = name ? known[i].cpu : host;
  model->cpu.features = 0; /* no flag tells the source that it may use them */
  model->cpu.threads = threads ? threads : host.threads;
  return TIN_OK;
}

static tin_status check_name(const char *name) {
  if (tn_is_identifier(name) && strlen(name) <= MAX_NAME) return TIN_OK;
  return tin_fail(TIN_ERR_VALUE, "export: the name \"%s\" is not a C identifier of at most %d characters", name,
                  MAX_NAME);
}

static tin_status export_model(tn_model *model, wrapped *user, tin_tensor *const *examples, int count,
                               tn_text *source) {
  tin_tensor **arguments = own_copies(examples, count, true), **inputs = NULL;
  if (!arguments) return tn_failure("export");
  TN_TRY(record(model, user, arguments, count, &inputs));
  while (model->sites.count < model->recording->allocations.count)
    if (!TN_PUSH(&model->sites, (tn_site){0})) return TIN_ERR_MEMORY;
  TN_TRY(find_carries(model, inputs));
  TN_TRY(find_ports(model, arguments, count));
  TN_TRY(check_closures(model));
  TN_TRY(fold_steps(model));
  TN_TRY(place_the_rest(model));
  return tn_model_source(model, source);
}

tin_status tin_export(tin_function function, void *context, tin_tensor *const *arguments, int n_arguments,
                      const char *folder, const char *name, const char *cpu, int threads) {
  if (!function || !folder || !name || !tn_check_tensors("export", arguments, n_arguments)) return tn_failure("export");
  if (tn_current_observer) return tin_fail(TIN_ERR_STATE, "export: cannot run inside a JIT function");
  tn_model model = {.name = name};
  TN_TRY(check_name(name));
  TN_TRY(choose_cpu(&model, cpu, threads));

  tn_entry entry = tn_enter();
  tin_scope scope = tin_scope_begin();
  tn_text source = {0};
  tn_thread_option dynamic = tn_swap_option(TN_OPTION_DYNAMIC, (tn_thread_option){.is_set = true, .value = 0});
  tin_status status = export_model(&model, &(wrapped){function, context}, arguments, n_arguments, &source);
  tn_swap_option(TN_OPTION_DYNAMIC, dynamic);
  if (status == TIN_OK) status = tn_model_save(&model, &source, folder);
  tn_text_free(&source);
  tn_trace_free(&model.trace);
  tn_free(model.sites.at);
  tn_free(model.inputs.at);
  tn_free(model.outputs.at);
  tn_free(model.carries.at);
  tin_scope_end(scope);
  return tn_leave_status(entry, status);
}
