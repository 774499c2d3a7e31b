/* Records a function as the JIT does, and decides where each of its buffers lies in the exported program: with the
 * caller, in the weights or in the workspace. */
#include "export/model.h"
#include "export/state.h"
#include "realize/capture.h"
#include "tensor/build.h"
#include "tensor/equal_sizes.h"

enum { MAX_RECORDINGS = 2 };

typedef struct wrapped {
  tin_function function;
  void *context;
  tn_export_state state;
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
  wrapped *user = context;
  tin_tuple *results = tn_run_saving_state(&user->state, user->function, user->context, arguments, n_arguments);
  tn_entry entry = tn_enter();
  tin_tensor **copies = results ? own_copies(results->at, results->count, false) : NULL;
  return tn_leave_with(entry, copies ? tin_tuple_of(copies, results->count) : NULL);
}

static tin_status settle(tin_tensor *const *arguments, int count) {
  for (int i = 0; i < count; i++)
    if (!tn_index_of(arguments[i])) TN_TRY(tin_realize(&arguments[i], 1));
  return TIN_OK;
}

/* Sets `*is_steady` if the function's inputs have the forms now that it was recorded with. */
static tin_status find_inputs(tn_model *model, tin_tensor ***inputs, bool *is_steady) {
  if (!(*inputs = TN_SCRATCH(tin_tensor *, model->recording->inputs.count))) return TIN_ERR_MEMORY;
  tn_trace_clear(&model->trace);
  TN_TRY(tn_find_inputs(model->recording, model->arguments, *inputs, &model->trace));
  *is_steady = tn_digest_equal(tn_trace_key(&model->trace), model->recording->guard);
  return TIN_OK;
}

static tin_status refuse_closures(void) {
  return tin_fail(TIN_ERR_STATE, "export: the tensors that the function reaches by closure change their form in every "
                                 "call; update them with assign");
}

/* Records until the function finds its state as it leaves it, since the exported code repeats one recording. */
static tin_status record(tn_model *model, wrapped *user) {
  TN_TRY(settle(model->arguments, model->n_arguments));
  if (!tn_capture_call(call_for_copies, user, model->arguments, model->n_arguments, NULL)) return tn_failure("export");
  for (int i = 0; i < MAX_RECORDINGS; i++) {
    tn_recording *recording = NULL;
    if (!tn_capture_call(call_for_copies, user, model->arguments, model->n_arguments, &recording))
      return tn_failure("export");
    if (!(model->recording = recording))
      return tin_fail(TIN_ERR_STATE,
                      "export: the function cannot be replayed, as when it reads a size that depends on values");
    tin_tensor **inputs;
    bool is_steady;
    TN_TRY(find_inputs(model, &inputs, &is_steady));
    if (is_steady) return TIN_OK;
  }
  return refuse_closures();
}

/* Sizes stay as they are declared, and packing weights for these few runs would only cost time. */
tin_status tn_model_record(tn_model *model, tin_function function, void *context, tin_tensor *const *examples,
                           int count) {
  if (!tn_check_tensors("export", examples, count)) return tn_failure("export");
  if (tn_current_observer) return tin_fail(TIN_ERR_STATE, "export: cannot run inside a JIT function");
  if (!(model->arguments = own_copies(examples, count, true))) return tn_failure("export");
  model->n_arguments = count;
  tn_thread_option off = {.is_set = true, .value = 0};
  tn_thread_option dynamic = tn_swap_option(TN_OPTION_DYNAMIC, off), kept = tn_swap_option(TN_OPTION_CONSTANTS_MB, off);
  tn_assumes_equal_sizes = true;
  wrapped user = {function, context};
  tin_status status = record(model, &user);
  tn_assumes_equal_sizes = false;
  bool was_muted = tn_mute_errors(status != TIN_OK); /* the first failure is the one to report */
  tin_status restored = tn_restore_state(&user.state);
  tn_mute_errors(was_muted);
  if (status == TIN_OK) status = restored;
  tn_swap_option(TN_OPTION_DYNAMIC, dynamic);
  tn_swap_option(TN_OPTION_CONSTANTS_MB, kept);
  return status;
}

int tn_allocation_of(const tn_model *model, const tin_tensor *x) {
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

static tin_status add_carry(tn_model *model, const tn_storage_record *from, const tin_tensor *to) {
  if (!from->form || from->allocation < 0)
    return tin_fail(TIN_ERR_UNSUPPORTED,
                    "export: the function replaces a tensor with another of its inputs; use assign");
  tn_carry carry = {from->allocation, tn_allocation_of(model, to), tn_stored_bytes(from->form, from->stored)};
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

static tin_status find_ports(tn_model *model) {
  const tn_recording *recording = model->recording;
  tin_tensor *const *arguments = model->arguments;
  for (int i = 0; i < model->n_arguments; i++) {
    if (tn_index_of(arguments[i])) continue;
    tn_port port = {arguments[i]->storage->node, model->inputs.count, tn_allocation_of(model, arguments[i])};
    port.written = is_written(model, port.allocation);
    port.argument = i;
    if (!TN_PUSH(&model->inputs, port)) return TIN_ERR_MEMORY;
    if (port.allocation >= 0)
      model->sites.at[port.allocation] = (tn_site){TN_SITE_INPUT, (size_t)port.number, NULL, port.written};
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

static tin_status place_the_rest(tn_model *model) {
  for (int i = 0; i < model->recording->allocations.count; i++) {
    const tn_allocation_record *allocation = &model->recording->allocations.at[i];
    tn_buffer *buffer = allocation->leaf < 0
                            ? allocation->fixed
                            : tn_version_of(model->trace.leaves.at[allocation->leaf])->buffers[allocation->part];
    if (model->sites.at[i].kind != TN_SITE_NONE) continue;
    if (buffer && !tn_device_target(buffer->device)->host_memory)
      return tin_fail(TIN_ERR_UNSUPPORTED, "export: a tensor is on %s, not on the CPU", tn_device_name(buffer->device));
    model->sites.at[i] =
        (tn_site){buffer ? TN_SITE_WEIGHTS : TN_SITE_WORKSPACE, 0, buffer, buffer && is_written(model, i)};
    model->writes_weights |= model->sites.at[i].is_written;
  }
  return TIN_OK;
}

tin_status tn_model_place(tn_model *model) {
  tin_tensor **inputs;
  bool is_steady;
  TN_TRY(find_inputs(model, &inputs, &is_steady));
  if (!is_steady) return refuse_closures();
  while (model->sites.count < model->recording->allocations.count)
    if (!TN_PUSH(&model->sites, (tn_site){0})) return TIN_ERR_MEMORY;
  TN_TRY(find_carries(model, inputs));
  TN_TRY(find_ports(model));
  TN_TRY(check_closures(model));
  return place_the_rest(model);
}

const void *tn_weight_bytes(tn_buffer *buffer) {
  if (buffer->bytes == 0) return "";
  return tn_buffer_restore(buffer) == TIN_OK ? (const char *)buffer->memory.base + buffer->memory.offset : NULL;
}

void tn_model_free(tn_model *model) {
  tn_trace_free(&model->trace);
  tn_free(model->sites.at);
  tn_free(model->inputs.at);
  tn_free(model->outputs.at);
  tn_free(model->carries.at);
}
