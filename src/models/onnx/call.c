/* How an operator reads its node's inputs and attributes, and gives its outputs. */
#include "models/onnx/operator.h"

#include <inttypes.h>
#include <stdarg.h>
#include <string.h>

const tn_onnx_operator *tn_onnx_find_operator(const char *name) {
  static const tn_onnx_operator *const tables[] = {
      tn_onnx_arithmetic_operators, tn_onnx_movement_operators,   tn_onnx_indexing_operators,
      tn_onnx_reduction_operators,  tn_onnx_window_operators,     tn_onnx_normalization_operators,
      tn_onnx_recurrent_operators,  tn_onnx_resampling_operators, tn_onnx_attention_operators,
      tn_onnx_quantized_operators,  tn_onnx_control_operators,    tn_onnx_sequence_operators,
      tn_onnx_random_operators,     tn_onnx_signal_operators,     tn_onnx_detection_operators,
  };
  for (int i = 0; i < TN_COUNT(tables); i++)
    for (const tn_onnx_operator *row = tables[i]; row->name; row++)
      if (strcmp(row->name, name) == 0) return row;
  return NULL;
}

bool tin_onnx_has_operator(const char *name) {
  return name && (strcmp(name, "Constant") == 0 || tn_onnx_find_operator(name));
}

void *tn_onnx_refuse(tn_onnx_call *c, tin_status kind, const char *format, ...) {
  if (c->failure != TIN_OK) return NULL;
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(c->cause, sizeof c->cause, format, arguments);
  va_end(arguments);
  c->failure = kind;
  return NULL;
}

void *tn_onnx_checked(tn_onnx_call *c, const void *result) {
  if (result) return (void *)result;
  tin_status kind = tn_failure("onnx");
  return tn_onnx_refuse(c, kind, "%s", tin_error_message());
}

/* Inputs and outputs. */

const tn_onnx_value *tn_onnx_input_value(tn_onnx_call *c, int position) {
  static const tin_scalar zero;
  static const tn_onnx_value stand_in = {TIN_INT64, .shape = &zero.i, .numbers = &zero, .count = 1};
  if (tn_onnx_has(c, position) && !c->inputs[position]->items) return c->inputs[position];
  tn_onnx_refuse(c, TIN_ERR_VALUE, "input %d is %s", position, tn_onnx_has(c, position) ? "a sequence" : "missing");
  return &stand_in;
}

tin_tensor *tn_onnx_tensor(tn_onnx_call *c, const tn_onnx_value *x) {
  return tn_onnx_checked(c, tn_onnx_to_tensor(x, c->run->model->device));
}

tin_tensor *tn_onnx_input(tn_onnx_call *c, int position) {
  const tn_onnx_value *x = tn_onnx_input_value(c, position);
  return c->failure == TIN_OK ? tn_onnx_tensor(c, x) : NULL;
}

tin_tensor *tn_onnx_optional(tn_onnx_call *c, int position) {
  return tn_onnx_has(c, position) ? tn_onnx_input(c, position) : NULL;
}

bool tn_onnx_give_value(tn_onnx_call *c, int output, const tn_onnx_value *x) {
  if (x && output < c->n_outputs) c->outputs[output] = x;
  return tn_onnx_checked(c, x);
}

bool tn_onnx_give(tn_onnx_call *c, int output, tin_tensor *x) {
  return tn_onnx_give_value(c, output, tn_onnx_of_tensor(c->arena, x));
}

/* Values on the host. */

bool tn_onnx_may_read(tn_onnx_call *c) {
  if (c->failure != TIN_OK) return false;
  if (c->run->may_read) return true;
  c->run->is_blocked = true;
  c->run->wanted = NULL;
  return tn_onnx_refuse(c, TIN_ERR_STATE, "it needs the values of a tensor");
}

const tn_onnx_value *tn_onnx_host(tn_onnx_call *c, const tn_onnx_value *x) {
  if (!tn_onnx_checked(c, x) || c->failure != TIN_OK) return NULL;
  if (x->numbers) return x;
  if (tn_onnx_may_read(c)) return tn_onnx_checked(c, tn_onnx_read(c->arena, x));
  c->run->wanted = x;
  return NULL;
}

const tn_onnx_attribute *tn_onnx_find_attribute(const tn_onnx_call *c, const char *name) {
  for (int i = 0; name && i < c->node->attributes.count; i++)
    if (strcmp(c->node->attributes.at[i].name, name) == 0) return &c->node->attributes.at[i];
  return NULL;
}

const tn_onnx_value *tn_onnx_setting(tn_onnx_call *c, int position, const char *name) {
  if (tn_onnx_has(c, position)) return tn_onnx_host(c, tn_onnx_input_value(c, position));
  const tn_onnx_attribute *attribute = tn_onnx_find_attribute(c, name);
  if (!attribute) return NULL;
  tin_scalar *numbers;
  int count = attribute->numbers.count;
  const tn_onnx_value *x =
      tn_onnx_new_host(c->arena, attribute->is_float ? TIN_FLOAT32 : TIN_INT64, TIN_DIMS(count), &numbers);
  for (int i = 0; x && i < count; i++) numbers[i] = attribute->numbers.at[i];
  return tn_onnx_checked(c, x);
}

static const tn_onnx_value *refuse_setting(tn_onnx_call *c, tin_status kind, int position, const char *name,
                                           const char *fault) {
  return name ? tn_onnx_refuse(c, kind, "%s %s", name, fault) : tn_onnx_refuse(c, kind, "input %d %s", position, fault);
}

static const tn_onnx_value *plain_setting(tn_onnx_call *c, int position, const char *name) {
  const tn_onnx_value *x = tn_onnx_setting(c, position, name);
  return x && x->is_symbolic ? refuse_setting(c, TIN_ERR_UNSUPPORTED, position, name, "cannot be a symbolic size") : x;
}

static const tn_onnx_value *single_setting(tn_onnx_call *c, int position, const char *name) {
  const tn_onnx_value *x = plain_setting(c, position, name);
  return x && x->count != 1 ? refuse_setting(c, TIN_ERR_VALUE, position, name, "must be one number") : x;
}

int64_t tn_onnx_int_at(tn_onnx_call *c, int position, const char *name, int64_t otherwise) {
  const tn_onnx_value *x = single_setting(c, position, name);
  return x ? tn_onnx_dim_at(x, 0) : otherwise;
}

double tn_onnx_float_setting(tn_onnx_call *c, int position, const char *name, double otherwise) {
  const tn_onnx_value *x = single_setting(c, position, name);
  return x ? tn_onnx_float_at(x, 0) : otherwise;
}

int64_t tn_onnx_count(tn_onnx_call *c, int position, const char *name, int64_t otherwise) {
  int64_t count = tn_onnx_int_at(c, position, name, otherwise);
  if (count >= 1 && count <= INT32_MAX) return count;
  refuse_setting(c, TIN_ERR_VALUE, position, name, "is missing or out of range");
  return 1;
}

static tn_onnx_dims list_of(tn_onnx_call *c, const tn_onnx_value *x, int position, const char *name) {
  tn_onnx_dims dims = {0};
  if (x && x->count > TN_COUNT(dims.at)) x = refuse_setting(c, TIN_ERR_VALUE, position, name, "is too long");
  for (int i = 0; x && i < x->count; i++) tn_onnx_append(&dims, tn_onnx_dim_at(x, i));
  return dims;
}

tn_onnx_dims tn_onnx_ints(tn_onnx_call *c, int position, const char *name) {
  return list_of(c, plain_setting(c, position, name), position, name);
}

tn_onnx_dims tn_onnx_sizes(tn_onnx_call *c, int position, const char *name) {
  return list_of(c, tn_onnx_setting(c, position, name), position, name);
}

tn_onnx_parameters tn_onnx_parameters_of(const tn_onnx_call *c, const char *name) {
  const tn_onnx_attribute *attribute = tn_onnx_find_attribute(c, name);
  return attribute && attribute->is_float ? (tn_onnx_parameters){attribute->numbers.at, attribute->numbers.count}
                                          : (tn_onnx_parameters){0};
}

const char *tn_onnx_string(tn_onnx_call *c, const char *name, const char *otherwise) {
  const tn_onnx_attribute *attribute = tn_onnx_find_attribute(c, name);
  return attribute && attribute->strings.count ? attribute->strings.at[0] : otherwise;
}

int tn_onnx_choice(tn_onnx_call *c, const char *name, const char *choices) {
  const char *given = tn_onnx_string(c, name, "");
  for (int position = 0; *given && *choices; position++) {
    size_t length = strcspn(choices, " ");
    if (strlen(given) == length && strncmp(given, choices, length) == 0) return position;
    choices += length + (choices[length] == ' ');
  }
  if (*given) tn_onnx_refuse(c, TIN_ERR_UNSUPPORTED, "%s = \"%s\" is not supported", name, given);
  return 0;
}

tin_dtype tn_onnx_dtype_attribute(tn_onnx_call *c, const char *name, tin_dtype otherwise, int *bits) {
  int64_t type = tn_onnx_int(c, name, 0);
  if (type == 0 && otherwise != TIN_AUTO) return otherwise;
  int own_bits;
  tin_dtype dtype = tn_onnx_dtype(type, &own_bits);
  if (bits) *bits = own_bits;
  if (dtype != TIN_AUTO && (bits || !own_bits)) return dtype;
  tn_onnx_refuse(c, TIN_ERR_UNSUPPORTED, "the element type %" PRId64 " is not supported", type);
  return TIN_FLOAT32;
}

int tn_onnx_axis(tn_onnx_call *c, int64_t axis, int rank) {
  if (axis >= -rank && axis < rank) return (int)(axis < 0 ? axis + rank : axis);
  tn_onnx_refuse(c, TIN_ERR_INDEX, "axis %" PRId64 " is out of range for rank %d", axis, rank);
  return 0;
}

bool tn_onnx_has_rank(tn_onnx_call *c, const tin_tensor *x, int least, int most) {
  if (!tn_onnx_checked(c, x)) return false;
  if (tin_rank(x) < least || tin_rank(x) > most)
    tn_onnx_refuse(c, TIN_ERR_VALUE, "an input cannot have the rank %d", tin_rank(x));
  return c->failure == TIN_OK;
}

/* Shared formulas. */

tn_onnx_dims tn_onnx_axes(int first, int end) {
  tn_onnx_dims axes = {0};
  for (int axis = first; axis < end; axis++) tn_onnx_append(&axes, axis);
  return axes;
}

tin_tensor *tn_onnx_with_trailing_axes(tin_tensor *x, int count) {
  tn_onnx_dims shape = tn_onnx_shape_of(x);
  for (int i = 0; i < count; i++) tn_onnx_append(&shape, 1);
  return tin_reshape(x, TN_ONNX_DIMS(shape));
}

tin_tensor *tn_onnx_move_axis(tin_tensor *x, int from, int to) {
  tn_onnx_dims order = {0};
  for (int axis = 0, other = 0; axis < tin_rank(x); axis++) {
    other += other == from;
    tn_onnx_append(&order, axis == to ? from : other++);
  }
  return tin_permute(x, TN_ONNX_DIMS(order));
}

tin_tensor *tn_onnx_select(tin_tensor *x, int axis, tin_dim index) {
  return tin_squeeze(tin_narrow(x, axis, index, 1), axis);
}

tin_tensor *tn_onnx_widen(tin_tensor *x) {
  tin_dtype dtype = tin_dtype_of(x);
  return tin_dtype_is_float(dtype) && tin_dtype_size(dtype) < 4 ? tin_cast(x, TIN_FLOAT32) : x;
}
