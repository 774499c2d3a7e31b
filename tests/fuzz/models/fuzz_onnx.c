/* The ONNX reader on any bytes, and the operators on whatever graph it accepts. */
#include <tinsmith.h>
#include <tinsmith/models/onnx.h>

enum { MOST_INPUTS = 8 };

/* A valid model may take any time and memory to run. So its graph is only built: under vmap, where its inputs cannot
 * be read. */
static tin_tuple *build(void *model, tin_tensor *const *arguments, int n_arguments) {
  tin_tensor *inputs[MOST_INPUTS];
  int count = tin_onnx_input_count(model) < MOST_INPUTS ? tin_onnx_input_count(model) : MOST_INPUTS;
  for (int i = 0; i < count; i++) {
    const tin_onnx_port *port = tin_onnx_input(model, i);
    tin_dim shape[TIN_MAX_RANK];
    int rank = port->rank < 0 || port->rank > TIN_MAX_RANK ? 1 : port->rank;
    for (int axis = 0; axis < rank; axis++)
      shape[axis] = rank == port->rank && port->shape[axis] >= 0 ? port->shape[axis] : 2;
    inputs[i] = tin_expand(tin_cast(arguments[0], port->dtype), shape, rank);
  }
  tin_onnx_apply(model, NULL, 0, inputs, count);
  return tin_tuple_of(arguments, n_arguments);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  tin_scope scope = tin_scope_begin();
  tin_option_set("INTERPRET", 1);
  tin_onnx *model = tin_onnx_parse(data, size, NULL, "CPU");
  tin_tensor *numbers = tin_ones(TIN_DIMS(2), TIN_FLOAT32, "CPU");
  if (model) tin_vmap(build, model, &numbers, (int64_t[]){0}, 1);
  tin_error_clear();
  tin_scope_end(scope);
  return 0;
}
