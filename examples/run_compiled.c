/* Runs a compiled model on inputs of ones, at its least sizes, and prints the first value of each output. It needs only
 * the runtime library:
 *
 *   tinsmith compile model.onnx
 *   cc run_compiled.c $(pkg-config --cflags --libs tinsmith-runtime) && ./a.out model.tin */
#include <stdio.h>
#include <stdlib.h>
#include <tinsmith/compiled.h>

static int64_t count_elements(const int64_t *shape, int rank) {
  int64_t count = 1;
  for (int i = 0; i < rank; i++) count *= shape[i];
  return count;
}

static tin_array ones_for(const tin_compiled_port *port) {
  int64_t count = count_elements(port->least, port->rank);
  void *data = calloc((size_t)count + 1, (size_t)tin_dtype_size(port->dtype));
  tin_scalar one = tin_dtype_is_float(port->dtype) ? (tin_scalar){.f = 1} : (tin_scalar){.i = 1};
  for (int64_t i = 0; i < count; i++) tin_scalar_store(port->dtype, data, i, one);
  return (tin_array){port->name, data, port->dtype, port->least, port->rank};
}

int main(int argc, char **argv) {
  if (argc != 2) return fprintf(stderr, "usage: %s MODEL.tin\n", argv[0]), 2;
  tin_scope scope = tin_scope_begin();
  tin_compiled *model = tin_compiled_load(argv[1]);
  int n_inputs = tin_compiled_input_count(model);
  tin_array *inputs = calloc((size_t)n_inputs + 1, sizeof *inputs);
  for (int i = 0; inputs && i < n_inputs; i++) inputs[i] = ones_for(tin_compiled_input(model, i));

  const tin_array *outputs = tin_compiled_run(model, inputs, n_inputs);
  if (!outputs) fprintf(stderr, "%s\n", tin_error_message());
  for (int i = 0; outputs && i < tin_compiled_output_count(model); i++) {
    if (count_elements(outputs[i].shape, outputs[i].rank) == 0) continue;
    tin_scalar first = tin_scalar_load(outputs[i].dtype, outputs[i].data, 0);
    printf("%s %g\n", outputs[i].name, tin_dtype_is_float(outputs[i].dtype) ? first.f : (double)first.i);
  }
  for (int i = 0; inputs && i < n_inputs; i++) free((void *)inputs[i].data);
  free(inputs);
  tin_scope_end(scope);
  return !outputs;
}
