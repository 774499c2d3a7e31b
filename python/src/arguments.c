/* Python objects as C arguments. docs/bindings.md has the table. What is common is handled here, and what is rare is
 * handed to a function of the Python side. */
#include "binding.h"

#include <math.h>

static bool is_node(PyObject *object) {
  return Py_TYPE(object) != py.tensor_type && PyType_IsSubtype(Py_TYPE(object), py.node_type);
}

static PyObject *ask_python(py_call *call, PyObject *function, PyObject *object) {
  return py_keep(call, PyObject_CallFunctionObjArgs(function, object, NULL));
}

/* Beyond int64 a number is a uint64 if it fits one, and otherwise only a float can hold it. */
static tin_tensor *integer_tensor(PyObject *number) {
  int overflow;
  int64_t value = PyLong_AsLongLongAndOverflow(number, &overflow);
  if (!overflow) return tin_int(value);
  uint64_t bits = PyLong_AsUnsignedLongLong(number);
  if (!PyErr_Occurred()) return tin_const((tin_scalar){.i = (int64_t)bits}, TIN_UINT64);
  PyErr_Clear();
  double rounded = PyLong_AsDouble(number);
  return PyErr_Occurred() ? NULL : tin_float(rounded);
}

tin_tensor *py_to_tensor(py_call *call, PyObject *object) {
  if (call->failed) return NULL;
  if (py_is_handle(object)) {
    *(is_node(object) ? &call->saw_node : &call->saw_tensor) = true;
    /* A tensor that stands for part of a file gets its handle when its values are first needed. */
    if (!((py_handle *)object)->tensor && PyObject_HasAttrString(object, "_load") &&
        !py_keep(call, PyObject_CallMethod(object, "_load", NULL)))
      return NULL;
    tin_tensor *tensor = ((py_handle *)object)->tensor;
    return tensor ? tensor : py_reject(call, TIN_ERR_STATE, "this tensor's __init__ has not run");
  }

  tin_tensor *number;
  if (PyBool_Check(object)) {
    number = tin_bool(object == Py_True);
  } else if (PyLong_Check(object)) {
    number = integer_tensor(object);
  } else if (PyFloat_Check(object)) {
    number = tin_float(PyFloat_AsDouble(object));
  } else if (PyComplex_Check(object)) {
    number = tin_complex(tin_float(PyComplex_RealAsDouble(object)), tin_float(PyComplex_ImagAsDouble(object)));
  } else {
    PyObject *operand = ask_python(call, py.to_operand, object);
    if (operand == Py_NotImplemented)
      return py_reject(call, TIN_ERR_TYPE, "expected a tensor or a number, but got %R", object);
    return py_to_tensor(call, operand);
  }
  if (!number) py_raise(call);
  return number;
}

bool py_to_bool(py_call *call, PyObject *object) {
  if (call->failed) return false;
  int truth = PyObject_IsTrue(object);
  call->failed = truth < 0;
  return truth > 0;
}

int64_t py_to_int64(py_call *call, PyObject *object) {
  if (call->failed) return 0;
  if (!PyLong_Check(object) && PyObject_TypeCheck(object, py.tensor_type))
    return py_reject(call, TIN_ERR_TYPE, "expected an integer, but got a Tensor; pass its item()"), 0;
  int64_t value = PyLong_AsLongLong(object);
  if (value != -1 || !PyErr_Occurred()) return value;
  if (PyErr_ExceptionMatches(PyExc_OverflowError))
    py_reject(call, TIN_ERR_VALUE, "%R is too large", object);
  else
    py_reject(call, TIN_ERR_TYPE, "expected an integer, but got %R", object);
  return 0;
}

int py_to_int(py_call *call, PyObject *object) {
  int64_t value = py_to_int64(call, object);
  if (value <= INT32_MIN || value > INT32_MAX) py_reject(call, TIN_ERR_INDEX, "%R is out of range", object);
  return (int)value;
}

uint64_t py_to_uint64(py_call *call, PyObject *object) {
  if (call->failed) return 0;
  uint64_t value = PyLong_AsUnsignedLongLongMask(object);
  if (PyErr_Occurred()) py_reject(call, TIN_ERR_TYPE, "expected an integer, but got %R", object);
  return value;
}

tin_dim py_to_dim(py_call *call, PyObject *object) {
  if (call->failed) return 0;
  if (PyLong_Check(object) || !is_node(object)) {
    tin_dim plain = py_to_int64(call, object);
    if (plain == TIN_DIM_INVALID || tin_dim_is_symbolic(plain))
      py_reject(call, TIN_ERR_VALUE, "%R is too large for a size", object);
    return plain;
  }
  tin_dim dim = tin_as_dim(((py_handle *)object)->tensor);
  if (dim == TIN_DIM_INVALID) py_raise(call);
  return dim;
}

double py_to_double(py_call *call, PyObject *object) {
  if (call->failed) return 0;
  /* Reading a tensor here would cut its gradient unnoticed. */
  if (PyObject_TypeCheck(object, py.tensor_type))
    return py_reject(call, TIN_ERR_TYPE, "expected a number, but got a Tensor; pass its item()"), 0;
  double value = PyFloat_AsDouble(object);
  if (value == -1 && PyErr_Occurred()) py_reject(call, TIN_ERR_TYPE, "expected a number, but got %R", object);
  return value;
}

tin_dtype py_to_dtype(py_call *call, PyObject *object) {
  if (call->failed || object == Py_None) return TIN_AUTO;
  PyObject *code = PyDict_GetItem(py.dtype_codes, object);
  if (!code) {
    PyObject *dtype = ask_python(call, py.to_dtype, object);
    if (!dtype) return TIN_AUTO;
    code = PyDict_GetItem(py.dtype_codes, dtype);
  }
  return code ? (tin_dtype)PyLong_AsLong(code) : TIN_AUTO;
}

const char *py_to_string(py_call *call, PyObject *object) {
  if (call->failed || object == Py_None) return NULL;
  PyObject *encoded = NULL;
  if (!PyUnicode_FSConverter(object, &encoded)) encoded = NULL;
  return py_keep(call, encoded) ? PyBytes_AsString(encoded) : NULL;
}

const char *py_to_device(py_call *call, PyObject *object) {
  if (call->failed || object == Py_None) return NULL;
  return py_to_string(call, ask_python(call, py.to_device, object));
}

static bool spells(const char *text, const char *name) {
  for (; *text && *name; text++, name++)
    if (*text != *name && !(*text == '-' && *name == '_')) return false;
  return *text == *name;
}

int py_to_choice(py_call *call, PyObject *object, const char *const *names) {
  if (call->failed) return 0;
  const char *text = object == Py_None ? "none" : PyUnicode_Check(object) ? PyUnicode_AsUTF8AndSize(object, NULL) : "";
  for (int i = 0; text && names[i]; i++)
    if (spells(text, names[i])) return i;

  char choices[256] = "";
  for (size_t i = 0, used = 0; names[i] && used < sizeof choices; i++)
    used += (size_t)snprintf(choices + used, sizeof choices - used, "%s'%s'", i ? ", " : "", names[i]);
  PyErr_Format(py.choice_error, "%s: %R is not one of %s", call->name, object, choices);
  call->failed = true;
  return 0;
}

/* NumPy's PyArrayInterface. The buffer protocol is not in the stable ABI of Python 3.10. */
typedef struct array_interface {
  int two, rank;
  char kind;
  int item_size, flags;
  Py_ssize_t *shape, *strides;
  void *data;
} array_interface;

void *py_to_memory(py_call *call, PyObject *object) {
  if (call->failed) return NULL;
  if (PyBytes_Check(object)) return PyBytes_AsString(object);
  if (PyByteArray_Check(object)) return PyByteArray_AsString(object);
  if (PyLong_Check(object)) return (void *)(uintptr_t)py_to_uint64(call, object);
  PyObject *capsule = py_keep(call, PyObject_GetAttr(object, py.array_struct));
  array_interface *array = capsule ? PyCapsule_GetPointer(capsule, NULL) : NULL;
  call->failed = !array;
  return array ? array->data : NULL;
}

/* Lists. */

PyObject *py_gather(py_call *call, PyObject *first, PyObject *rest) {
  if (call->failed) return NULL;
  Py_ssize_t n_rest = PyTuple_Size(rest);
  if (first && first != Py_None && n_rest == 0) return first;
  PyObject *head = first ? first : n_rest ? PyTuple_GetItem(rest, 0) : NULL;
  if (head && py_is_sequence(head)) {
    if (!first && n_rest == 1) return head;
    return py_reject(call, TIN_ERR_VALUE, "give either one sequence or its items, but %R is followed by more", head);
  }
  if (!first) return rest;

  PyObject *all = py_keep(call, PyTuple_New(n_rest + 1));
  for (Py_ssize_t i = 0; all && i <= n_rest; i++)
    PyTuple_SetItem(all, i, Py_NewRef(i ? PyTuple_GetItem(rest, i - 1) : first));
  return all;
}

/* The items of `object` as a tuple, or NULL if it is a single value. */
static PyObject *items_of(py_call *call, PyObject *object) {
  if (PyTuple_Check(object)) return object;
  if (PyLong_Check(object) || py_is_handle(object) || PyUnicode_Check(object) || !PySequence_Check(object)) return NULL;
  return py_keep(call, PySequence_Tuple(object));
}

typedef void (*converter)(py_call *call, PyObject *item, void *place);

static py_list convert_list(py_call *call, PyObject *object, converter convert) {
  if (call->failed || object == Py_None) return (py_list){NULL, -1};
  PyObject *items = items_of(call, object);
  Py_ssize_t count = items ? PyTuple_Size(items) : 1;
  int64_t *words = call->failed ? NULL : py_scratch(call, (size_t)count);
  for (Py_ssize_t i = 0; i < count && !call->failed; i++)
    convert(call, items ? PyTuple_GetItem(items, i) : object, &words[i]);
  return (py_list){words, (int)count};
}

_Static_assert(sizeof(void *) == sizeof(int64_t), "lists hold pointers in 8-byte words");

static void store_tensor(py_call *call, PyObject *item, void *place) {
  *(tin_tensor **)place = item == Py_None ? NULL : py_to_tensor(call, item);
}
static void store_int64(py_call *call, PyObject *item, void *place) {
  *(int64_t *)place = item == Py_None ? TIN_NONE : py_to_int64(call, item);
}
static void store_dim(py_call *call, PyObject *item, void *place) {
  *(tin_dim *)place = item == Py_None ? TIN_NONE : py_to_dim(call, item);
}
static void store_double(py_call *call, PyObject *item, void *place) {
  *(double *)place = item == Py_None ? NAN : py_to_double(call, item);
}
static void store_string(py_call *call, PyObject *item, void *place) {
  *(const char **)place = py_to_string(call, item);
}

static bool has_pairs(PyObject *items) {
  for (Py_ssize_t i = 0, count = PyTuple_Size(items); i < count; i++)
    if (py_is_sequence(PyTuple_GetItem(items, i))) return true;
  return false;
}

static py_list convert_pairs(py_call *call, PyObject *pairs, converter convert) {
  Py_ssize_t count = PyTuple_Size(pairs);
  int64_t *words = py_scratch(call, 2 * (size_t)count);
  for (Py_ssize_t i = 0; i < count && !call->failed; i++) {
    PyObject *item = PyTuple_GetItem(pairs, i), *pair = items_of(call, item);
    if (item != Py_None && (!pair || PyTuple_Size(pair) != 2))
      py_reject(call, TIN_ERR_VALUE, "expected a pair or None, but got %R", item);
    for (int half = 0; half < 2 && !call->failed; half++)
      convert(call, pair ? PyTuple_GetItem(pair, half) : Py_None, &words[2 * i + half]);
  }
  return (py_list){words, 2 * (int)count, .paired = true};
}

static py_list convert_integers(py_call *call, PyObject *object, converter convert) {
  PyObject *items = call->failed || object == Py_None ? NULL : items_of(call, object);
  if (items && has_pairs(items)) return convert_pairs(call, items, convert);
  return convert_list(call, items ? items : object, convert);
}

py_list py_to_tensors(py_call *call, PyObject *object) { return convert_list(call, object, store_tensor); }
py_list py_to_int64s(py_call *call, PyObject *object) { return convert_integers(call, object, store_int64); }
py_list py_to_dims(py_call *call, PyObject *object) { return convert_integers(call, object, store_dim); }
py_list py_to_doubles(py_call *call, PyObject *object) { return convert_list(call, object, store_double); }
py_list py_to_strings(py_call *call, PyObject *object) { return convert_list(call, object, store_string); }

static void store_item(py_call *call, PyObject *item, void *place) { *(PyObject **)place = item; }

py_list py_to_objects(py_call *call, PyObject *object, const char *kind) {
  py_list list = convert_list(call, object, store_item);
  void **items = list.items;
  for (int i = 0; i < list.count && !call->failed; i++) items[i] = py_to_object(call, items[i], kind);
  return list;
}

py_list py_to_dim_pairs(py_call *call, PyObject *object) {
  PyObject *items = call->failed ? NULL : items_of(call, object);
  return items ? convert_pairs(call, items, store_dim) : py_to_dims(call, object);
}

tin_tuple *py_to_tuple(py_call *call, PyObject *object) {
  py_list tensors = py_to_tensors(call, object);
  if (call->failed) return NULL;
  tin_tuple *tuple = tin_tuple_of(tensors.items, tensors.count);
  if (!tuple) py_raise(call);
  return tuple;
}
