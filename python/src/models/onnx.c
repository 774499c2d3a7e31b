/* A model's inputs and outputs as Python objects. */
#include "private_onnx.h"

static PyObject *shape_of(const tin_onnx_port *port) {
  if (port->rank < 0) Py_RETURN_NONE;
  PyObject *shape = PyTuple_New(port->rank);
  for (int i = 0; shape && i < port->rank; i++) {
    const char *name = port->axis_names[i];
    PyObject *axis =
        port->shape[i] >= 0 ? PyLong_FromLongLong(port->shape[i]) : Py_BuildValue("z", *name ? name : NULL);
    if (!axis || PyTuple_SetItem(shape, i, axis) < 0) Py_CLEAR(shape);
  }
  return shape;
}

PyObject *py_onnx_port(py_call *call, tin_onnx *model, int position, bool is_output) {
  const tin_onnx_port *port = (is_output ? tin_onnx_output : tin_onnx_input)(model, position);
  if (!port) return py_raise(call);
  return Py_BuildValue("sNN", port->name, port->dtype == TIN_AUTO ? Py_NewRef(Py_None) : py_from_dtype(port->dtype),
                       shape_of(port));
}
