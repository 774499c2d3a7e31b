/* A host function works on copies, because Python may keep what it is given, if only in a traceback. */
#include "private_custom.h"

#include <string.h>

static PyObject *tuple_of(const int64_t *numbers, int count) {
  PyObject *tuple = PyTuple_New(count);
  for (int i = 0; tuple && i < count; i++) {
    PyObject *number = PyLong_FromLongLong(numbers[i]);
    if (!number || PyTuple_SetItem(tuple, i, number) < 0) Py_CLEAR(tuple);
  }
  return tuple;
}

static Py_ssize_t bytes_of(const tin_host_array *array) {
  Py_ssize_t bytes = tin_dtype_size(array->dtype);
  for (int axis = 0; axis < array->rank; axis++) bytes *= array->shape[axis];
  return bytes;
}

static PyObject *copies_of(const tin_host_array *arrays, int count) {
  PyObject *copies = PyTuple_New(count);
  for (int i = 0; copies && i < count; i++) {
    PyObject *copy = Py_BuildValue("(NNN)", PyByteArray_FromStringAndSize(arrays[i].data, bytes_of(&arrays[i])),
                                   py_from_dtype(arrays[i].dtype), tuple_of(arrays[i].shape, arrays[i].rank));
    if (!copy || PyTuple_SetItem(copies, i, copy) < 0) Py_CLEAR(copies);
  }
  return copies;
}

static tin_status run_host(void *loan, const tin_host_array *arrays, int n_arrays, const int64_t *integers,
                           int n_integers) {
  PyGILState_STATE gil = PyGILState_Ensure();
  PyObject *copies = copies_of(arrays, n_arrays), *function = ((py_loan *)loan)->owner;
  PyObject *returned = copies ? PyObject_CallFunction(function, "ON", copies, tuple_of(integers, n_integers)) : NULL;
  for (int i = 0; returned && i < n_arrays; i++) {
    PyObject *copy = PyTuple_GetItem(PyTuple_GetItem(copies, i), 0);
    if (arrays[i].written && PyByteArray_Size(copy) == bytes_of(&arrays[i]))
      memcpy(arrays[i].data, PyByteArray_AsString(copy), (size_t)bytes_of(&arrays[i]));
  }
  bool failed = !returned;
  Py_XDECREF(returned);
  Py_XDECREF(copies);
  PyGILState_Release(gil);
  return failed ? tin_fail(TIN_ERR_CALLBACK, "a Python function raised an exception") : TIN_OK;
}

tin_status py_custom_set_host(tin_custom *kernel, PyObject *function) {
  py_loan *loan = py_lend(function);
  return loan ? tin_custom_set_host(kernel, run_host, loan, py_release_later) : TIN_ERR_MEMORY;
}

tin_status py_custom_set_gradient(tin_custom *kernel, PyObject *rule) {
  py_loan *loan = py_lend(rule);
  return loan ? tin_custom_set_gradient(kernel, py_call_lent, loan, py_release_later) : TIN_ERR_MEMORY;
}
