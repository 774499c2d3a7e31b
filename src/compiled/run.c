/* One run of a compiled model. */
#include <string.h>

#include "compiled/model.h"
#include "runtime/fault_message.h"

typedef struct outputs {
  tn_object object;
  tin_compiled *model; /* which has their names */
  tin_array arrays[];  /* and after those, room for their shapes */
} outputs;

static void destroy_outputs(tn_object *object) {
  outputs *made = (outputs *)object;
  for (int i = 0; i < made->model->outputs.count; i++) tn_free((void *)made->arrays[i].data);
  tn_unref(made->model);
  tn_free(made);
}

static outputs *new_outputs(tin_compiled *model) {
  static const tn_class outputs_class = {"outputs", destroy_outputs};
  size_t each = sizeof(tin_array) + TIN_MAX_RANK * sizeof(int64_t);
  tn_entry entry = tn_enter();
  outputs *made = tn_object_new(&outputs_class, sizeof *made + (size_t)model->outputs.count * each);
  if (made) made->model = tn_ref(model);
  made = tn_to_scope(made);
  tn_leave(entry);
  return made;
}

int tn_compiled_position(const tin_compiled *model, const char *name, int position) {
  if (name && (position = tin_compiled_find_input(model, name)) < 0)
    tin_fail(TIN_ERR_VALUE, "the model has no input %s", name);
  if (position < model->inputs.count) return position;
  tin_fail(TIN_ERR_VALUE, "got more inputs than the model's %d", model->inputs.count);
  return -1;
}

static tin_status check_input(const tin_compiled_port *port, const tin_array *input) {
  if (input->dtype != port->dtype)
    return tin_fail(TIN_ERR_TYPE, "the input %s must hold %s, not %s", port->name, tin_dtype_name(port->dtype),
                    tin_dtype_name(input->dtype));
  if (input->rank != port->rank || (input->rank && !input->shape))
    return tin_fail(TIN_ERR_VALUE, "the input %s must have %d axes, not %d", port->name, port->rank,
                    input->shape ? input->rank : 0);
  bool is_empty = false;
  for (int i = 0; i < port->rank; i++) {
    long long size = input->shape[i], least = port->least[i], most = port->most[i];
    is_empty |= size == 0;
    if (size >= least && size <= most) continue;
    if (least == most)
      return tin_fail(TIN_ERR_VALUE, "axis %d of the input %s must have the size %lld, not %lld", i, port->name, least,
                      size);
    return tin_fail(TIN_ERR_VALUE,
                    "axis %d of the input %s has the size %lld, and the model was compiled for %s from %lld to %lld", i,
                    port->name, size, *port->axis_names[i] ? port->axis_names[i] : "sizes", least, most);
  }
  int alignment = tin_dtype_size(port->dtype) / (tin_dtype_is_complex(port->dtype) ? 2 : 1);
  if (!is_empty && (!input->data || (uintptr_t)input->data % (uintptr_t)alignment))
    return tin_fail(TIN_ERR_VALUE, "the data of the input %s is %s", port->name, input->data ? "misaligned" : "NULL");
  return TIN_OK;
}

static tin_status feed(tn_session *session, const tin_array *inputs, int n_inputs) {
  static const int64_t no_axes[1];
  const tin_compiled *model = session->model;
  tn_code_context *context = &session->context;
  for (int i = 0; i < model->inputs.count; i++) context->input_shapes[i] = NULL;
  for (int i = 0; i < n_inputs; i++) {
    int position = tn_compiled_position(model, inputs[i].name, i);
    if (position < 0) return TIN_ERR_VALUE;
    const tin_compiled_port *port = &model->inputs.at[position];
    if (context->input_shapes[position]) return tin_fail(TIN_ERR_VALUE, "the input %s is given twice", port->name);
    TN_TRY(check_input(port, &inputs[i]));
    context->inputs[position] = inputs[i].data;
    context->input_shapes[position] = port->rank ? inputs[i].shape : no_axes;
  }
  for (int i = 0; i < model->inputs.count; i++)
    if (!context->input_shapes[i]) return tin_fail(TIN_ERR_VALUE, "the input %s is missing", model->inputs.at[i].name);
  return TIN_OK;
}

static tin_status refuse_sizes(const tn_session *session, const char *verdict) {
  tn_text text = {0};
  tn_text_add(&text, "%s:", verdict);
  for (int i = 0; i < session->model->inputs.count; i++) {
    const tin_compiled_port *port = &session->model->inputs.at[i];
    tn_text_add(&text, "%s %s (", i ? "," : "", port->name);
    for (int axis = 0; axis < port->rank; axis++)
      tn_text_add(&text, "%s%lld", axis ? ", " : "", (long long)session->context.input_shapes[i][axis]);
    tn_text_add(&text, ")");
  }
  tin_status status = text.failed ? TIN_ERR_MEMORY : tin_fail(TIN_ERR_VALUE, "%s", text.at);
  tn_text_free(&text);
  return status;
}

static tin_status explain(const tn_session *session, tn_outcome outcome) {
  const tin_compiled *model = session->model;
  const int64_t *fault = session->context.fault;
  if (outcome == TN_RAN) return TIN_OK;
  if (outcome == TN_SIZES_NOT_COMPILED)
    return refuse_sizes(session, "the model was not compiled for these sizes together");
  if (outcome == TN_BAD_SIZE)
    return refuse_sizes(session, "the model cannot take these sizes, as its shapes would not fit together");
  if (!fault[0]) return tn_failure("compiled_run");
  const char *text = "a check of the model";
  for (int i = 0; i < model->checks.count; i++)
    if (model->check_numbers[i] == fault[0]) text = model->checks.at[i];
  return tn_fail_check(text, fault[0], fault[1], fault[2]);
}

static tin_status run(tn_session *session, outputs *made) {
  tin_compiled *model = session->model;
  int count = model->outputs.count;
  int64_t *shapes = (int64_t *)&made->arrays[count];
  for (int i = 0; i < count; i++) session->context.output_shapes[i] = shapes + (size_t)i * TIN_MAX_RANK;
  memset(session->context.fault, 0, sizeof session->context.fault);
  if (model->has_state) pthread_mutex_lock(&model->turn);
  int outcome = model->code->run(&session->context);
  if (model->has_state) pthread_mutex_unlock(&model->turn);
  for (int i = 0; i < count; i++) {
    const tin_compiled_port *port = &model->outputs.at[i];
    made->arrays[i] =
        (tin_array){port->name, session->blocks[i].at, port->dtype, session->context.output_shapes[i], port->rank};
    session->blocks[i].at = NULL;
  }
  return explain(session, (tn_outcome)outcome);
}

const tin_array *tin_compiled_run(tin_compiled *model, const tin_array *inputs, int n_inputs) {
  if (!model || (!inputs && n_inputs > 0)) return tn_failure("compiled_run"), NULL;
  if (!model->code) return tn_fail(TIN_ERR_STATE, "the model was only inspected; load it to run it");
  tn_session *session = tn_session_take(model);
  if (!session) return NULL;
  outputs *made = feed(session, inputs, n_inputs) == TIN_OK ? new_outputs(model) : NULL;
  bool ok = made && run(session, made) == TIN_OK;
  tn_session_give_back(session);
  return ok ? made->arrays : NULL;
}
