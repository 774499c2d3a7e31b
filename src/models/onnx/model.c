/* Loading a model, and what it declares. */
#include "models/onnx/operator.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

void *tn_onnx_explain(const char *prefix) {
  char cause[2048];
  tin_status kind = tn_failure("onnx");
  snprintf(cause, sizeof cause, "%s", tin_error_message());
  return tn_fail(kind, "%s: %s", prefix, cause);
}

static void destroy_model(void *object) {
  tin_onnx *model = object;
  for (int i = 0; model->stages && i <= model->graph.nodes.count; i++) tin_release(model->stages[i].jit);
  for (int i = 0; i < model->seeded_nodes.count; i++) tin_release(model->seeded_nodes.at[i]->draws);
  pthread_mutex_destroy(&model->lock);
  tn_onnx_free_file(&model->file);
}

static tin_onnx_port make_port(const tn_onnx_file_port *declared) {
  int bits;
  return (tin_onnx_port){declared->name->text, tn_onnx_dtype(declared->type, &bits),
                         declared->has_shape ? declared->shape.count : -1, declared->shape.at, declared->axis_names.at};
}

static bool add_inputs(tin_onnx *model, bool with_defaults) {
  for (int i = 0; i < model->graph.inputs.count; i++) {
    int slot = model->graph.inputs.at[i];
    if (model->slots.at[slot].is_initializer != with_defaults) continue;
    if (!TN_ONNX_PUSH(&model->file, &model->inputs, make_port(&model->file.graph.inputs.at[i])) ||
        !TN_ONNX_PUSH(&model->file, &model->input_slots, slot))
      return false;
    model->n_required += !with_defaults;
  }
  return true;
}

static bool prepare(tin_onnx *model) {
  tn_onnx_file *file = &model->file;
  if (!add_inputs(model, false) || !add_inputs(model, true)) return false;
  for (int i = 0; i < file->graph.outputs.count; i++)
    if (!TN_ONNX_PUSH(file, &model->outputs, make_port(&file->graph.outputs.at[i]))) return false;
  for (int i = 0; i < model->seeded_nodes.count; i++) {
    tn_onnx_node *node = model->seeded_nodes.at[i];
    if (!(node->draws = tin_retain(tin_from_data(&(uint64_t){0}, NULL, 0, TIN_UINT64, model->device)))) return false;
  }
  model->stages = TN_ONNX_NEW(file, tn_onnx_stage, model->graph.nodes.count + 1);
  model->stored_values = TN_ONNX_NEW(file, const tn_onnx_value *, model->slots.count);
  if (!model->stages || !model->stored_values) return false;
  for (int i = 0; i < model->slots.count; i++)
    if (model->slots.at[i].stored) model->stored_values[i] = &model->slots.at[i].stored->value;
  tn_onnx_find_lifetimes(model);
  return tn_onnx_find_weights(model);
}

/* Closes the source's stream. */
static tin_onnx *load(tn_onnx_source *source, const char *device) {
  tin_scope scope = tin_scope_begin();
  tin_onnx *model = (source->device = tin_device_name(device)) ? tin_object_new(sizeof *model, destroy_model) : NULL;
  if (model) {
    pthread_mutex_init(&model->lock, NULL);
    model->device = source->device;
  }
  bool ok = model && tn_onnx_read_file(&model->file, source) && tn_onnx_link(model) && prepare(model);
  fclose(source->stream);
  return tin_scope_return(scope, ok ? model : tn_onnx_explain("ONNX"));
}

tin_onnx *tin_onnx_load(const char *path, const char *device) {
  if (!path) return tn_failure("onnx_load"), NULL;
  char given[PATH_MAX], real[PATH_MAX];
  struct stat status;
  int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  bool is_open = descriptor >= 0 && fstat(descriptor, &status) == 0;
  FILE *stream = is_open && S_ISREG(status.st_mode) ? fdopen(descriptor, "rb") : NULL;
  if (!stream) {
    tn_fail(TIN_ERR_IO, "ONNX: cannot read %s: %s", path, is_open ? "it is no regular file" : strerror(errno));
    if (descriptor >= 0) close(descriptor);
    return NULL;
  }
  snprintf(given, sizeof given, "%s", path);
  return load(
      &(tn_onnx_source){stream, (size_t)status.st_size, dirname(given), realpath(path, real) ? dirname(real) : NULL},
      device);
}

tin_onnx *tin_onnx_parse(const void *bytes, size_t size, const char *folder, const char *device) {
  if (size == 0) return tn_fail(TIN_ERR_FORMAT, "ONNX: the model is empty");
  if (!bytes) return tn_failure("onnx_parse"), NULL;
  FILE *stream = fmemopen((void *)bytes, size, "rb");
  if (!stream) return tn_fail(TIN_ERR_MEMORY, "ONNX: cannot read the model: %s", strerror(errno));
  return load(&(tn_onnx_source){stream, size, folder}, device);
}

static tin_status move_tensor(tin_tensor *x, const char *device) {
  if (!x) return TIN_OK;
  return tin_move_to(x, device) ? tin_realize(&x, 1) : tn_failure("onnx_move_to");
}

tin_status tin_onnx_move_to(tin_onnx *model, const char *device) {
  if (!model || !(device = tin_device_name(device))) return tn_failure("onnx_move_to");
  tin_scope scope = tin_scope_begin();
  tin_status status = TIN_OK;
  for (int i = 0; i <= model->graph.nodes.count; i++) tin_jit_reset(model->stages[i].jit);
  for (int i = 0; status == TIN_OK && i < model->file.stored.count; i++)
    status = move_tensor(model->file.stored.at[i]->value.tensor, device);
  for (int i = 0; status == TIN_OK && i < model->seeded_nodes.count; i++)
    status = move_tensor(model->seeded_nodes.at[i]->draws, device);
  if (status == TIN_OK) model->device = device;
  tin_scope_end(scope);
  return status;
}

int tin_onnx_input_count(const tin_onnx *model) { return model ? model->n_required : 0; }

int tin_onnx_output_count(const tin_onnx *model) { return model ? model->outputs.count : 0; }

const tin_onnx_port *tin_onnx_input(const tin_onnx *model, int position) {
  if (!model) return tn_failure("onnx_input"), NULL;
  if (position >= 0 && position < model->inputs.count) return &model->inputs.at[position];
  return tn_fail(TIN_ERR_INDEX, "ONNX: position %d is out of range for %d inputs", position, model->n_required);
}

const tin_onnx_port *tin_onnx_output(const tin_onnx *model, int position) {
  if (!model) return tn_failure("onnx_output"), NULL;
  if (position >= 0 && position < model->outputs.count) return &model->outputs.at[position];
  return tn_fail(TIN_ERR_INDEX, "ONNX: position %d is out of range for %d outputs", position, model->outputs.count);
}

int tin_onnx_find_input(const tin_onnx *model, const char *name) {
  for (int i = 0; model && name && i < model->inputs.count; i++)
    if (strcmp(model->inputs.at[i].name, name) == 0) return i;
  return -1;
}

int tin_onnx_find_output(const tin_onnx *model, const char *name) {
  for (int i = 0; name && i < tin_onnx_output_count(model); i++)
    if (strcmp(model->outputs.at[i].name, name) == 0) return i;
  return -1;
}

const char *tin_onnx_metadata(const tin_onnx *model, const char *key) {
  for (int i = 0; model && key && i < model->file.metadata.count; i++)
    if (strcmp(model->file.metadata.at[i].key, key) == 0) return model->file.metadata.at[i].text;
  return NULL;
}

const char *tin_onnx_metadata_key(const tin_onnx *model, int position) {
  return model && position >= 0 && position < model->file.metadata.count ? model->file.metadata.at[position].key : NULL;
}
