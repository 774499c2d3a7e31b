/* Which stored tensors are weights, and access to them.
 *
 * A weight is always a tensor, so that what is written to it is seen. A small stored tensor that is no weight stays a
 * host value, which a Resize can take its scales from. */
#include "models/onnx/operator.h"

#include <string.h>

/* Goes from the last node to the first, so that a setting marks what it is worked out from on the host. */
static void mark_settings(tin_onnx *model, const tn_onnx_graph *graph, bool *is_setting) {
  for (int i = graph->nodes.count - 1; i >= 0; i--) {
    const tn_onnx_node *node = graph->nodes.at[i];
    for (int j = 0; j < node->attributes.count; j++)
      if (node->attributes.at[j].graph) mark_settings(model, node->attributes.at[j].graph, is_setting);
    bool gives_setting = false;
    for (int j = 0; j < node->outputs.count; j++)
      gives_setting |= node->outputs.at[j] && is_setting[node->outputs.at[j]];
    gives_setting &= node->fold || node->op->keeps_host_values;
    for (int j = 0; j < node->inputs.count; j++) {
      tn_onnx_stored *stored = model->slots.at[node->inputs.at[j]].stored;
      bool is_declared = j < 32 && node->op->settings >> j & 1;
      if (is_declared || gives_setting) is_setting[node->inputs.at[j]] = true;
      if (stored && (is_declared || (gives_setting && stored->value.numbers))) stored->is_setting = true;
    }
  }
}

/* Some converters write every weight as a Constant node. Where there are initializers, such nodes are fixed tables. */
static bool is_weight(const tin_onnx *model, const tn_onnx_slot *slot) {
  const tn_onnx_value *value = slot->stored ? &slot->stored->value : NULL;
  if (!value || slot->stored->is_setting || !tin_dtype_is_float(value->dtype) || tin_dtype_size(value->dtype) == 1)
    return false;
  if (value->rank == 0 || tn_onnx_stored_size(value) == 0) return false;
  return slot->is_initializer || (model->file.graph.initializers.count == 0 && (value->tensor || value->count > 1));
}

static const char *unique_name(tin_onnx *model, tn_map *taken, const char *name) {
  if (!tn_map_get(taken, name)) return tn_map_set(taken, name, model) ? name : NULL;
  size_t size = strlen(name) + 16;
  char *numbered = TN_ONNX_NEW(&model->file, char, size);
  if (numbered) snprintf(numbered, size, "%s#%d", name, model->weights.count);
  return numbered;
}

static bool add_weight(tin_onnx *model, const tn_onnx_slot *slot, tn_map *taken) {
  tn_onnx_value *value = &slot->stored->value;
  if (tn_map_get(taken, value)) return true; /* a function's, which is inlined more than once */
  if (!value->tensor) {
    value->tensor =
        tin_retain(tin_from_data(slot->stored->bytes, value->shape, value->rank, value->dtype, model->device));
    value->numbers = NULL;
  }
  const char *name = value->tensor && tn_map_set(taken, value, model) ? unique_name(model, taken, slot->name) : NULL;
  return name && TN_ONNX_PUSH(&model->file, &model->weight_names, name) &&
         TN_ONNX_PUSH(&model->file, &model->weights, value->tensor);
}

bool tn_onnx_find_weights(tin_onnx *model) {
  bool *is_setting = TN_NEW(bool, model->slots.count);
  if (!is_setting) return false;
  mark_settings(model, &model->graph, is_setting);
  tn_free(is_setting);
  tn_map taken = {0};
  bool ok = true;
  for (int i = 1; ok && i < model->slots.count; i++)
    if (is_weight(model, &model->slots.at[i])) ok = add_weight(model, &model->slots.at[i], &taken);
  tn_map_free(&taken);
  return ok;
}

int tin_onnx_weight_count(const tin_onnx *model) { return model ? model->weights.count : 0; }

tin_tensor *const *tin_onnx_weights(const tin_onnx *model) { return model ? model->weights.at : NULL; }

const char *tin_onnx_weight_name(const tin_onnx *model, int position) {
  return position >= 0 && position < tin_onnx_weight_count(model) ? model->weight_names.at[position] : NULL;
}

tin_tensor *tin_onnx_weight(const tin_onnx *model, const char *name) {
  if (!model || !name) return tn_failure("onnx_weight"), NULL;
  for (int i = 0; i < model->weights.count; i++)
    if (strcmp(model->weight_names.at[i], name) == 0) return model->weights.at[i];
  return tn_fail(TIN_ERR_VALUE, "ONNX: the model has no weight %s", name);
}

tin_tensor *tin_onnx_initializer(const tin_onnx *model, const char *name) {
  if (!model || !name) return tn_failure("onnx_initializer"), NULL;
  for (const tn_onnx_slot *slot = model->slots.at + 1; slot < model->slots.at + model->slots.count; slot++)
    if (slot->is_initializer && slot->stored->value.tensor && strcmp(slot->name, name) == 0)
      return slot->stored->value.tensor;
  return tn_fail(TIN_ERR_VALUE, "ONNX: the model holds no initializer %s as a tensor", name);
}
