/* Calls and transforms of Python functions. The library lets go of its lock around each callback. */
#include "private_calls.h"

tin_tuple *py_call_lent(void *loan, tin_tensor *const *arguments, int n_arguments) {
  return py_call_back(((py_loan *)loan)->owner, arguments, n_arguments);
}

static void drop_object(void *object) { Py_DECREF((PyObject *)object); }

py_loan *py_lend(PyObject *object) {
  py_loan *loan = PyMem_Malloc(sizeof *loan);
  if (loan)
    *loan = (py_loan){drop_object, Py_NewRef(object)};
  else
    PyErr_NoMemory();
  return loan;
}

static bool set_rule(tin_call_options *options, PyObject *gradient) {
  if (gradient == Py_None) return true;
  py_loan *loan = py_lend(gradient);
  if (!loan) return false;
  options->gradient = py_call_lent;
  options->gradient_context = loan;
  options->release = py_release_later;
  return true;
}

tin_tuple *py_call_function(py_call *call, PyObject *function, tin_tensor *const *arguments, int n_arguments,
                            const char *name, bool precompile, bool checkpoint, bool allow_implicit,
                            PyObject *gradient) {
  tin_call_options options = {name, precompile, checkpoint, allow_implicit};
  call->saw_tensor = true;
  return set_rule(&options, gradient) ? tin_call(py_call_back, function, arguments, n_arguments, &options) : NULL;
}

tin_tuple *py_call_graph(py_call *call, tin_tensor *const *values, int n_values, tin_tensor *const *inputs,
                         int n_inputs, const int64_t *positions, int n_positions, const char *name, bool precompile,
                         bool checkpoint, PyObject *gradient) {
  if (n_positions >= 0 && n_positions != n_values)
    return py_reject(call, TIN_ERR_VALUE, "%d values need as many positions, not %d", n_values, n_positions);
  tin_call_options options = {name, precompile, checkpoint};
  return set_rule(&options, gradient) ? tin_call_graph(values, n_values, inputs, n_inputs, positions, &options) : NULL;
}

tin_tuple *py_value_and_grad(PyObject *function, tin_tensor *const *arguments, int n_arguments) {
  return tin_value_and_grad(py_call_back, function, arguments, n_arguments);
}

tin_tuple *py_jvp(PyObject *function, tin_tensor *const *arguments, int n_arguments, tin_tensor *const *tangents,
                  int n_tangents) {
  if (n_tangents == n_arguments) return tin_jvp(py_call_back, function, arguments, tangents, n_arguments);
  tin_fail(TIN_ERR_VALUE, "jvp: %d primals need as many tangents, not %d", n_arguments, n_tangents);
  return NULL;
}

tin_tuple *py_vmap(PyObject *function, tin_tensor *const *arguments, int n_arguments, const tin_dim *axes, int n_axes) {
  if (n_axes == n_arguments) return tin_vmap(py_call_back, function, arguments, axes, n_arguments);
  tin_fail(TIN_ERR_VALUE, "vmap: %d arguments need as many axes, not %d", n_arguments, n_axes);
  return NULL;
}

tin_tuple *py_scan_loop(PyObject *body, tin_tensor *const *carries, int n_carries, tin_tensor *const *sequences,
                        int n_sequences, tin_dim n_trips, bool reverse) {
  return tin_scan_loop(py_call_back, body, carries, n_carries, sequences, n_sequences, n_trips, reverse);
}

static tin_tuple *call_first(void *pair, tin_tensor *const *arguments, int n_arguments) {
  return py_call_back(((PyObject **)pair)[0], arguments, n_arguments);
}

static tin_tuple *call_second(void *pair, tin_tensor *const *arguments, int n_arguments) {
  return py_call_back(((PyObject **)pair)[1], arguments, n_arguments);
}

tin_tuple *py_while_loop(PyObject *condition, PyObject *body, tin_tensor *const *carries, int n_carries,
                         tin_dim max_trips) {
  return tin_while_loop(call_first, call_second, (PyObject *[]){condition, body}, carries, n_carries, max_trips);
}

tin_tuple *py_cond(tin_tensor *predicate, PyObject *if_true, PyObject *if_false, tin_tensor *const *operands,
                   int n_operands) {
  return tin_cond(predicate, call_first, call_second, (PyObject *[]){if_true, if_false}, operands, n_operands);
}

const char *py_node_op(tin_tensor *node) { return tin_op_name(tin_node_op(node)); }

PyObject *py_op_names(void) {
  PyObject *names = PyTuple_New(TIN_OP_COUNT);
  for (int op = 0; names && op < TIN_OP_COUNT; op++) {
    PyObject *name = PyUnicode_FromString(tin_op_name((tin_op)op));
    if (name)
      PyTuple_SetItem(names, op, name);
    else
      Py_CLEAR(names);
  }
  return names;
}
