/* Exporting and compiling a Python function, whose results have names only once it has run. */
#include "private_export.h"

typedef struct named_function {
  PyObject *function, *outputs;
  tin_export_options options;
  const char **names; /* which point into the strings of `outputs` */
} named_function;

static tin_tuple *call_and_name(void *context, tin_tensor *const *arguments, int n_arguments) {
  named_function *f = context;
  f->options.n_output_names = 0;
  tin_tuple *results = py_call_back(f->function, arguments, n_arguments);
  if (!results) return NULL;
  PyGILState_STATE gil = PyGILState_Ensure();
  int count = (int)PyList_Size(f->outputs);
  const char **names = count >= 0 ? tin_reallocate(f->names, (size_t)count + 1, sizeof *names) : NULL;
  for (int i = 0; names && i < count; i++) names[i] = PyUnicode_AsUTF8AndSize(PyList_GetItem(f->outputs, i), NULL);
  PyErr_Clear(); /* a name that cannot be read is NULL, and so is numbered */
  PyGILState_Release(gil);
  if (!names) return NULL;
  f->options.output_names = f->names = names;
  f->options.n_output_names = count;
  return results;
}

tin_status py_export(PyObject *function, tin_tensor *const *arguments, int n_arguments, const char *folder,
                     const char *name, const char *cpu, int threads, const char *const *inputs, int n_inputs,
                     PyObject *outputs, tin_tensor *const *weights, int n_weights, const char *const *weight_names,
                     int n_weight_names) {
  named_function f = {function,
                      outputs,
                      {cpu, threads, inputs, n_inputs, .weights = weights, .weight_names = weight_names,
                       .n_weights = n_weights < n_weight_names ? n_weights : n_weight_names}};
  tin_status status = tin_export_with(call_and_name, &f, arguments, n_arguments, folder, name, &f.options);
  tin_free(f.names);
  return status;
}

tin_status py_compile(PyObject *function, tin_tensor *const *arguments, int n_arguments, int n_variants,
                      const char *path, const char *cpu, int threads, const char *const *inputs, int n_inputs,
                      PyObject *outputs, const char *const *metadata, int n_metadata) {
  if (n_variants < 1 || n_arguments != (int64_t)n_variants * n_inputs)
    return tin_fail(TIN_ERR_VALUE, "compile: all variants must have as many arguments");
  tin_tuple **examples = tin_allocate((size_t)n_variants, sizeof(tin_tuple *));
  if (!examples) return TIN_ERR_MEMORY;
  for (int i = 0; i < n_variants; i++) examples[i] = tin_tuple_of(arguments + (size_t)i * n_inputs, n_inputs);
  named_function f = {
      function, outputs, {cpu, threads, inputs, n_inputs, .metadata = metadata, .n_metadata = n_metadata}};
  tin_status status = tin_compile(call_and_name, &f, examples, n_variants, path, &f.options);
  tin_free(f.names);
  tin_free(examples);
  return status;
}

const char *py_compiled_port_name(tin_compiled *model, int position, bool is_output) {
  const tin_compiled_port *port = (is_output ? tin_compiled_output : tin_compiled_input)(model, position);
  return port ? port->name : "";
}
