/* Subscripts: turns Python's key into the library's list of items. */
#include "private.h"

#define MAX_ITEMS (2 * TIN_MAX_RANK + 1)

static tin_dim position(py_call *call, PyObject *item) {
  int overflow = 0;
  if (PyLong_Check(item)) PyLong_AsLongLongAndOverflow(item, &overflow);
  return overflow ? (py_reject(call, TIN_ERR_INDEX, "the index %R is out of range", item), 0) : py_to_dim(call, item);
}

/* A bound far past either end means that end, so it is brought into a range that cannot pass for a symbolic dim. */
static tin_dim slice_part(py_call *call, PyObject *slice, PyObject *name) {
  PyObject *part = call->failed ? NULL : py_keep(call, PyObject_GetAttr(slice, name));
  if (!part || part == Py_None) return TIN_NONE;
  if (!PyLong_Check(part)) return py_to_dim(call, part);

  const int64_t far = INT64_MAX / 4;
  int overflow;
  int64_t bound = PyLong_AsLongLongAndOverflow(part, &overflow);
  if (overflow) return overflow * far;
  return bound > far ? far : bound < -far ? -far : bound == TIN_NONE ? bound - 1 : bound;
}

static tin_tensor *positions_of(py_call *call, PyObject *item) {
  PyObject *positions =
      py_is_handle(item) ? item : py_keep(call, PyObject_CallFunctionObjArgs(py.to_operand, item, NULL));
  if (positions == Py_NotImplemented || (positions && !py_is_handle(positions)))
    return py_reject(call, TIN_ERR_INDEX, "%R is not an index", item);
  tin_tensor *tensor = py_to_tensor(call, positions);
  /* An empty list has no integers to give it their type. */
  return py_is_sequence(item) && tensor && tin_numel(tensor) == 0 ? tin_cast(tensor, TIN_INT32) : tensor;
}

static bool is_symbolic_integer(PyObject *item) {
  if (!PyObject_TypeCheck(item, py.node_type)) return false;
  tin_tensor *x = ((py_handle *)item)->tensor;
  return tin_rank(x) == 0 && tin_dtype_of(x) == TIN_WEAKINT;
}

static bool is_integer(PyObject *item) {
  if (py_is_handle(item)) return is_symbolic_integer(item);
  return !PyBool_Check(item) && PyIndex_Check(item) && !PySequence_Check(item);
}

static tin_index read_item(py_call *call, PyObject *item) {
  if (item == Py_None) return (tin_index){TIN_INDEX_NEW_AXIS};
  if (item == Py_Ellipsis) return (tin_index){TIN_INDEX_ELLIPSIS};
  if (is_integer(item)) return (tin_index){TIN_INDEX_INT, position(call, item)};
  if (PyBool_Check(item)) return (tin_index){TIN_INDEX_TENSOR, .tensor = py_to_tensor(call, item)};
  if (!PySlice_Check(item)) return (tin_index){TIN_INDEX_TENSOR, .tensor = positions_of(call, item)};

  tin_index slice = {TIN_INDEX_SLICE};
  slice.start = slice_part(call, item, py.start);
  slice.stop = slice_part(call, item, py.stop);
  slice.step = slice_part(call, item, py.step);
  if (slice.step == TIN_NONE) slice.step = 1;
  return slice;
}

/* As in tinygrad, a list stands for a tuple if it holds anything that could not be an array of positions. */
static bool lists_items(PyObject *key) {
  for (Py_ssize_t i = 0, count = PyList_Check(key) ? PyList_Size(key) : 0; i < count; i++) {
    PyObject *item = PyList_GetItem(key, i);
    if (!PyIndex_Check(item) && !PyFloat_Check(item)) return true;
  }
  return PyTuple_Check(key);
}

static int read_key(py_call *call, PyObject *key, tin_index *items) {
  if (!lists_items(key)) {
    items[0] = read_item(call, key);
    return 1;
  }
  PyObject *tuple = PyTuple_Check(key) ? key : py_keep(call, PyList_AsTuple(key));
  Py_ssize_t count = tuple ? PyTuple_Size(tuple) : 0;
  if (count > MAX_ITEMS) py_reject(call, TIN_ERR_INDEX, "too many indices (%zd)", count);
  for (Py_ssize_t i = 0; i < count && !call->failed; i++) items[i] = read_item(call, PyTuple_GetItem(tuple, i));
  return (int)count;
}

PyObject *py_get_item(PyObject *self, PyObject *key) {
  py_call call;
  py_begin(&call, "getitem", self);
  tin_index items[MAX_ITEMS];
  tin_tensor *x = py_to_tensor(&call, self);
  int count = x ? read_key(&call, key, items) : 0;
  return py_end(&call, call.failed ? NULL : py_from_tensor(&call, tin_getitem(x, items, count)));
}

/* Lists and arrays have no dtype of their own to insist on. */
static tin_tensor *value_for(py_call *call, tin_tensor *x, PyObject *value) {
  if (py_is_handle(value) || PyFloat_Check(value) || PyLong_Check(value) || PyComplex_Check(value))
    return py_to_tensor(call, value);
  PyObject *dtype = py_keep(call, py_from_dtype(tin_dtype_of(x)));
  PyObject *device = py_keep(call, py_from_string(call, tin_device_of(x)));
  if (call->failed) return NULL;
  return py_to_tensor(
      call, py_keep(call, PyObject_CallFunctionObjArgs((PyObject *)py.tensor_type, value, device, dtype, NULL)));
}

int py_set_item(PyObject *self, PyObject *key, PyObject *value) {
  py_call call;
  py_begin(&call, "setitem", self);
  if (!value)
    py_reject(&call, TIN_ERR_TYPE, "a tensor does not support deleting items");
  else if (!PyObject_TypeCheck(self, py.tensor_type))
    py_reject(&call, TIN_ERR_TYPE, "a UOp is read-only");

  tin_index items[MAX_ITEMS];
  tin_tensor *x = py_to_tensor(&call, self);
  int count = x ? read_key(&call, key, items) : 0;
  tin_tensor *values = call.failed ? NULL : value_for(&call, x, value);
  if (!call.failed && tin_setitem(x, items, count, values) != TIN_OK) py_raise(&call);
  if (!call.failed) py_write_back(&call, self);
  py_end(&call, NULL);
  return call.failed ? -1 : 0;
}

tin_status py_add_item(py_call *call, tin_tensor *x, PyObject *key, tin_tensor *value) {
  tin_index items[MAX_ITEMS];
  int count = read_key(call, key, items);
  return call->failed ? TIN_ERR_INDEX : tin_additem(x, items, count, value);
}
