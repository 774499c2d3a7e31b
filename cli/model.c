#include "model.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef TINSMITH_MODELS
#include "tinsmith/models/onnx.h"

static bool open_onnx(model *m, const char *path) {
  m->onnx = tin_onnx_load(path, NULL);
  m->n_inputs = tin_onnx_input_count(m->onnx);
  m->n_outputs = tin_onnx_output_count(m->onnx);
  return m->onnx;
}

static model_port onnx_port(const model *m, bool is_output, int position) {
  const tin_onnx_port *declared = (is_output ? tin_onnx_output : tin_onnx_input)(m->onnx, position);
  model_port port = {declared->name, declared->dtype, declared->rank <= TIN_MAX_RANK ? declared->rank : -1};
  for (int i = 0; i < port.rank; i++) {
    const char *name = is_output ? declared->axis_names[i] : tin_onnx_axis_name(m->onnx, position, i);
    port.most[i] = declared->shape[i];
    port.least[i] = declared->shape[i] < 0 ? 0 : declared->shape[i];
    port.axis_names[i] = name ? name : "";
  }
  return port;
}
#endif

bool open_model(model *m, const char *path, bool will_run) {
  *m = (model){0};
#ifdef TINSMITH_MODELS
  if (!tin_is_compiled_file(path)) return open_onnx(m, path) || !report_failure();
#endif
  m->compiled = (will_run ? tin_compiled_load : tin_compiled_inspect)(path);
  m->n_inputs = tin_compiled_input_count(m->compiled);
  m->n_outputs = tin_compiled_output_count(m->compiled);
  return m->compiled || !report_failure();
}

model_port port_of(const model *m, bool is_output, int position) {
#ifdef TINSMITH_MODELS
  if (m->onnx) return onnx_port(m, is_output, position);
#endif
  const tin_compiled_port *declared = (is_output ? tin_compiled_output : tin_compiled_input)(m->compiled, position);
  model_port port = {declared->name, declared->dtype, declared->rank};
  for (int i = 0; i < port.rank; i++) {
    port.least[i] = declared->least[i];
    port.most[i] = declared->most[i];
    port.axis_names[i] = declared->axis_names[i];
  }
  return port;
}

tin_tuple *call_model(const model *m, const char *const *names, tin_tensor *const *inputs, int n_inputs) {
#ifdef TINSMITH_MODELS
  if (m->onnx) return tin_onnx_run(m->onnx, names, n_inputs, inputs, n_inputs);
#endif
  return tin_compiled_call(m->compiled, names, n_inputs, inputs, n_inputs);
}

/* Inputs. */

/* A number stands for one element, with as many axes as the input has. */
static tin_tensor *read_value(const char *text, int rank) {
  char *integer_end, *real_end;
  int64_t integer = strtoll(text, &integer_end, 10);
  double real = strtod(text, &real_end);
  if (!*text || *real_end || access(text, F_OK) == 0) return tin_npy_load(text);
  tin_dim ones[TIN_MAX_RANK];
  for (int i = 0; i < rank; i++) ones[i] = 1;
  rank = rank < 0 ? 0 : rank;
  return *integer_end ? tin_from_data(&real, ones, rank, TIN_FLOAT64, "CPU")
                      : tin_from_data(&integer, ones, rank, TIN_INT64, "CPU");
}

static int find_named_input(const model *m, const char *operand) {
  for (int i = 0; i < m->n_inputs; i++) {
    const char *name = port_of(m, false, i).name;
    if (strncmp(operand, name, strlen(name)) == 0 && operand[strlen(name)] == '=') return i;
  }
  return -1;
}

bool read_inputs(const verb *v, const model *m, char **operands, model_inputs *inputs) {
  for (int next = 0; *operands; operands++) {
    if (inputs->count == COUNT(inputs->names)) usage_error(v, "there are over %d inputs", inputs->count);
    char *operand = *operands, *equals = strchr(operand, '=');
    int position = find_named_input(m, operand), rank = 0;
    const char *name = operand, *value = operand;
    if (position < 0 && equals && access(operand, F_OK) != 0) {
      *equals = '\0'; /* an input with a default, or else a mistake that the model will name */
      value = equals + 1;
    } else {
      if (position < 0 && next == m->n_inputs) usage_error(v, "\"%s\" is one input too many", operand);
      model_port port = port_of(m, false, position < 0 ? next++ : position);
      name = port.name;
      rank = port.rank;
      if (position >= 0) value += strlen(name) + 1;
    }
    for (int i = 0; i < inputs->count; i++)
      if (strcmp(inputs->names[i], name) == 0) usage_error(v, "the input %s is given twice", name);
    inputs->names[inputs->count] = name;
    if (!(inputs->tensors[inputs->count++] = read_value(value, rank))) return !report_failure();
  }
  return true;
}

/* Printing. */

int print_safely(const char *text, int most_bytes) {
  int width = 0;
  const unsigned char *at = (const unsigned char *)text;
  for (; *at && (at - (const unsigned char *)text < most_bytes || (*at & 0xc0) == 0x80); at++) {
    bool is_control = *at < ' ' || *at == 0x7f || (*at == 0xc2 && at[1] >= 0x80 && at[1] < 0xa0);
    if (is_control)
      width += printf("\\u%04x", *at == 0xc2 ? *++at : *at);
    else
      width += (putchar(*at) & 0xc0) != 0x80;
  }
  return width + (*at ? printf("...") : 0);
}

static void print_port(const model_port *port) {
  enum { NAME_COLUMN = 32, LONGEST_NAME = 200 };
  printf("  ");
  int width = print_safely(port->name, LONGEST_NAME);
  printf("%*s %-8s %s", width < NAME_COLUMN ? NAME_COLUMN - width : 0, "",
         port->dtype == TIN_AUTO ? "?" : tin_dtype_name(port->dtype), port->rank < 0 ? "any shape" : "(");
  for (int i = 0; i < port->rank; i++) {
    bool is_fixed = port->least[i] == port->most[i], is_named = !is_fixed && *port->axis_names[i];
    printf("%s", i ? ", " : "");
    if (is_named) print_safely(port->axis_names[i], LONGEST_NAME);
    if (port->most[i] < 0)
      printf("%s", is_named ? "" : "?");
    else if (is_fixed)
      printf("%lld", (long long)port->most[i]);
    else
      printf("%s%lld:%lld", is_named ? "=" : "", (long long)port->least[i], (long long)port->most[i]);
  }
  printf("%s\n", port->rank < 0 ? "" : ")");
}

void print_ports(const model *m) {
  for (int is_output = 0; is_output < 2; is_output++) {
    printf("%s\n", is_output ? "outputs" : "inputs");
    for (int i = 0; i < (is_output ? m->n_outputs : m->n_inputs); i++) {
      model_port port = port_of(m, is_output, i);
      print_port(&port);
    }
  }
}
