/* Checking a JIT's guards, which happens before every replay. engine/guards.py says what they are. */
#include "private_jit.h"

/* The numbers of one guard, and the kinds of its load and its test, as in engine/guards.py. */
typedef struct guard {
  int load, parent, test, alias;
} guard;
enum { LOAD_ROOT, LOAD_CONSTANT, LOAD_ITEM, LOAD_ATTRIBUTE, LOAD_CALL };
enum { TEST_NOTHING, TEST_IDENTITY, TEST_VALUE, TEST_ALIAS, TEST_TYPE };

PyObject *py_missing(void) {
  static PyObject *missing;
  if (!missing) missing = PyObject_CallNoArgs((PyObject *)&PyBaseObject_Type);
  return Py_XNewRef(missing);
}

static PyObject *load_item(PyObject *container, PyObject *key) {
  /* This runs no __missing__, which could add the key. */
  return PyDict_CheckExact(container) || PyDict_Check(container) ? Py_XNewRef(PyDict_GetItemWithError(container, key))
                                                                 : PyObject_GetItem(container, key);
}

PyObject *py_load_guarded(int load, PyObject *parent, PyObject *key) {
  PyObject *value;
  switch (load) {
  case LOAD_CONSTANT: return Py_NewRef(key);
  case LOAD_ATTRIBUTE: value = PyObject_GetAttr(parent, key); break;
  case LOAD_CALL: value = PyObject_CallFunctionObjArgs(key, parent, NULL); break;
  default: value = load_item(parent, key);
  }
  if (value) return value;
  if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return NULL; /* such as Ctrl-C */
  PyErr_Clear();
  return py_missing();
}

static bool have_same_items(PyObject *a, PyObject *b) {
  Py_ssize_t size = PyTuple_Size(a);
  if (size != PyTuple_Size(b)) return false;
  for (Py_ssize_t i = 0; i < size; i++)
    if (!py_is_same_value(PyTuple_GetItem(a, i), PyTuple_GetItem(b, i))) return false;
  return true;
}

bool py_is_same_value(PyObject *a, PyObject *b) {
  if (a == b) return true;
  if (Py_TYPE(a) != Py_TYPE(b) || py_is_handle(a)) return false;
  if (PyTuple_Check(a)) return have_same_items(a, b);
  if (PyFloat_Check(a)) {
    tin_scalar x = {.f = PyFloat_AsDouble(a)}, y = {.f = PyFloat_AsDouble(b)};
    return x.i == y.i;
  }
  PyObject *answer = PyObject_RichCompare(a, b, Py_EQ);
  bool is_equal = answer == Py_True;
  Py_XDECREF(answer);
  PyErr_Clear();
  return is_equal;
}

/* `expected` is the type, and the set of the ids of the objects that other guards stand for. */
static bool is_another_of_type(PyObject *value, PyObject *expected) {
  if ((PyObject *)Py_TYPE(value) != PyTuple_GetItem(expected, 0)) return false;
  PyObject *id = PyLong_FromVoidPtr(value);
  bool is_another = id && PySet_Contains(PyTuple_GetItem(expected, 1), id) == 0;
  Py_XDECREF(id);
  PyErr_Clear();
  return is_another;
}

static bool passes(int test, PyObject *value, PyObject *expected) {
  if (test == TEST_TYPE) return is_another_of_type(value, expected);
  return value == expected || (test == TEST_VALUE && py_is_same_value(value, expected));
}

PyObject *py_check_guards(PyObject *packed, PyObject *roots) {
  const guard *guards = (const guard *)PyBytes_AsString(PyTuple_GetItem(packed, 0));
  PyObject *keys = PyTuple_GetItem(packed, 1), *expectations = PyTuple_GetItem(packed, 2);
  Py_ssize_t count = PyTuple_Size(keys);
  PyObject *values = PyList_New(count);
  for (Py_ssize_t i = 0; values && i < count; i++) {
    guard g = guards[i];
    PyObject *parent = g.load <= LOAD_CONSTANT ? roots : PyList_GetItem(values, g.parent);
    PyObject *value = py_load_guarded(g.load, parent, PyTuple_GetItem(keys, i));
    PyList_SetItem(values, i, value);
    if (value && g.test == TEST_NOTHING) continue;
    PyObject *expected = g.test == TEST_ALIAS ? PyList_GetItem(values, g.alias) : PyTuple_GetItem(expectations, i);
    if (value && passes(g.test, value, expected)) continue;
    Py_DECREF(values);
    return value ? Py_NewRef(Py_None) : NULL;
  }
  return values;
}

PyObject *py_reload_guards(PyObject *packed, PyObject *values) {
  const guard *guards = (const guard *)PyBytes_AsString(PyTuple_GetItem(packed, 0));
  PyObject *keys = PyTuple_GetItem(packed, 1), *pairs = PyList_New(0);
  for (Py_ssize_t i = 0; pairs && i < PyTuple_Size(keys); i++) {
    if (guards[i].load <= LOAD_CONSTANT) continue;
    PyObject *now = py_load_guarded(guards[i].load, PyList_GetItem(values, guards[i].parent), PyTuple_GetItem(keys, i));
    PyObject *pair = now && now != PyList_GetItem(values, i) ? Py_BuildValue("nO", i, now) : NULL;
    if (PyErr_Occurred() || (pair && PyList_Append(pairs, pair) < 0)) Py_CLEAR(pairs);
    Py_XDECREF(pair);
    Py_XDECREF(now);
  }
  return pairs;
}
