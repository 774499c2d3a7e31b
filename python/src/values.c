/* Python numbers, and nested lists of them, as tensors; and back. */
#include "private.h"

/* In the order of promotion. */
typedef enum number_kind { KIND_NONE, KIND_BOOL, KIND_INT, KIND_FLOAT, KIND_COMPLEX } number_kind;

typedef struct nest {
  py_call *call;
  int rank;
  tin_dim shape[TIN_MAX_RANK];
  number_kind kind;
  bool is_wide, is_huge; /* some integer does not fit in int32, or is above all of int64 */
  bool is_negative;
  tin_dtype dtype;
  char *next; /* where the next element goes */
} nest;

static PyObject *item_of(PyObject *sequence, Py_ssize_t i) {
  return PyList_Check(sequence) ? PyList_GetItem(sequence, i) : PyTuple_GetItem(sequence, i);
}

/* The shape that the first elements suggest. check_nest holds the rest to it. */
static bool guess_shape(nest *found, PyObject *data) {
  while (data && py_is_sequence(data)) {
    if (found->rank == TIN_MAX_RANK)
      return py_reject(found->call, TIN_ERR_VALUE, "the lists are nested more than %d deep", TIN_MAX_RANK);
    Py_ssize_t length = PySequence_Size(data);
    found->shape[found->rank++] = length;
    data = length ? item_of(data, 0) : NULL;
  }
  return true;
}

static void note_range(nest *found, PyObject *integer) {
  int overflow;
  long long value = PyLong_AsLongLongAndOverflow(integer, &overflow);
  found->is_wide |= overflow || value != (int32_t)value;
  found->is_huge |= overflow > 0;
  found->is_negative |= overflow <= 0 && value < 0;
}

static bool check_nest(nest *found, PyObject *data, int axis) {
  number_kind kind = PyFloat_Check(data)     ? KIND_FLOAT
                     : PyBool_Check(data)    ? KIND_BOOL
                     : PyLong_Check(data)    ? KIND_INT
                     : PyComplex_Check(data) ? KIND_COMPLEX
                                             : KIND_NONE;
  if (kind == KIND_NONE && !py_is_sequence(data))
    return py_reject(found->call, TIN_ERR_TYPE, "could not infer the dtype of %R", data);
  if (kind > found->kind) found->kind = kind;
  if (kind == KIND_INT) note_range(found, data);
  if (kind != KIND_NONE && axis == found->rank) return true;

  if (kind != KIND_NONE || axis == found->rank || PySequence_Size(data) != found->shape[axis])
    return py_reject(found->call, TIN_ERR_VALUE, "inhomogeneous shape: the lists differ in length at depth %d", axis);
  for (Py_ssize_t i = 0; i < found->shape[axis]; i++)
    if (!check_nest(found, item_of(data, i), axis + 1)) return false;
  return true;
}

/* One that fits in int32 may wrap, as -1 does in an unsigned type. */
static bool read_integer(py_call *call, PyObject *integer, tin_dtype dtype, int64_t *value) {
  int overflow;
  *value = PyLong_AsLongLongAndOverflow(integer, &overflow);
  bool is_64_bits = tin_dtype_size(dtype) == 8 || dtype == TIN_WEAKINT || dtype == TIN_INDEX;
  if (!overflow && *value == (int32_t)*value) return true;
  if (!overflow && (is_64_bits ? dtype != TIN_UINT64 || *value > 0 : dtype == TIN_UINT32 && *value == (uint32_t)*value))
    return true;
  if (overflow > 0 && dtype == TIN_UINT64) {
    *value = (int64_t)PyLong_AsUnsignedLongLong(integer);
    if (!PyErr_Occurred()) return true;
    PyErr_Clear();
  }
  return py_reject(call, TIN_ERR_VALUE, "%R does not fit in %s", integer, tin_dtype_name(dtype));
}

/* As an integer a float is truncated. */
static bool read_scalar(py_call *call, PyObject *number, tin_dtype dtype, tin_scalar *value) {
  if (tin_dtype_is_float(dtype)) {
    value->f = PyFloat_AsDouble(number);
    return value->f != -1 || !PyErr_Occurred();
  }
  if (dtype == TIN_BOOL) {
    value->i = PyObject_IsTrue(number);
    return value->i >= 0;
  }
  PyObject *integer = PyNumber_Long(number);
  bool ok = integer && read_integer(call, integer, dtype, &value->i);
  Py_XDECREF(integer);
  return ok;
}

static bool read_complex(PyObject *number, double parts[2]) {
  parts[0] = PyComplex_RealAsDouble(number);
  if (parts[0] == -1 && PyErr_Occurred()) return false;
  parts[1] = PyComplex_ImagAsDouble(number);
  return true;
}

static bool fill_complex(nest *found, PyObject *number) {
  double parts[2];
  if (!read_complex(number, parts)) return false;
  for (int i = 0; i < 2; i++)
    tin_scalar_store(found->dtype == TIN_COMPLEX64 ? TIN_FLOAT32 : TIN_FLOAT64, found->next, i,
                     (tin_scalar){.f = parts[i]});
  found->next += tin_dtype_size(found->dtype);
  return true;
}

static bool fill_nest(nest *found, PyObject *data, int axis) {
  if (!data) return false;
  if (axis < found->rank) {
    for (Py_ssize_t i = 0; i < found->shape[axis]; i++)
      if (!fill_nest(found, item_of(data, i), axis + 1)) return false;
    return true;
  }

  if (tin_dtype_is_complex(found->dtype)) return fill_complex(found, data);
  tin_scalar value;
  if (!read_scalar(found->call, data, found->dtype, &value)) return false;
  int size = tin_dtype_size(found->dtype);
  if (found->dtype == TIN_FLOAT32)
    *(float *)found->next = (float)value.f;
  else
    memcpy(found->next, &value, (size_t)size); /* little-endian: the low bytes come first */
  found->next += size;
  return true;
}

static tin_dtype default_dtype(const nest *found) {
  if (found->kind == KIND_BOOL) return TIN_BOOL;
  int64_t dtype = TIN_AUTO;
  tin_option_get(found->kind == KIND_INT ? "DEFAULT_INT" : "DEFAULT_FLOAT", &dtype);
  if (found->kind == KIND_COMPLEX) return dtype == TIN_FLOAT64 ? TIN_COMPLEX128 : TIN_COMPLEX64;
  if (found->kind != KIND_INT || !found->is_wide) return (tin_dtype)dtype;
  return found->is_huge && !found->is_negative ? TIN_UINT64 : TIN_INT64;
}

tin_tensor *py_from_nested(py_call *call, PyObject *data, tin_dtype dtype, const char *device) {
  nest found = {.call = call};
  if (!guess_shape(&found, data) || !check_nest(&found, data, 0)) return NULL;
  if (dtype == TIN_AUTO) dtype = default_dtype(&found);

  /* C has no type for the narrow floats, so the library rounds to those. */
  bool is_narrow = tin_dtype_is_float(dtype) && tin_dtype_size(dtype) < 4;
  found.dtype = is_narrow ? TIN_FLOAT64 : dtype;
  size_t count = 1;
  for (int axis = 0; axis < found.rank; axis++) count *= (size_t)found.shape[axis];
  void *elements = found.next = py_scratch(call, dtype == TIN_COMPLEX128 ? 2 * count : count);
  if (!elements || !fill_nest(&found, data, 0)) return NULL;
  if (!is_narrow) return tin_from_data(elements, found.shape, found.rank, dtype, device);

  tin_tensor *rounded = tin_cast(tin_from_data(elements, found.shape, found.rank, TIN_FLOAT64, "INTERP"), dtype);
  if (tin_read(rounded, elements, count * (size_t)tin_dtype_size(dtype)) != TIN_OK) return NULL;
  return tin_from_data(elements, found.shape, found.rank, dtype, device);
}

tin_tensor *py_from_number(py_call *call, PyObject *value, tin_dtype dtype) {
  if (dtype == TIN_AUTO) return py_to_tensor(call, value);
  if (tin_dtype_is_complex(dtype)) return tin_cast(py_to_tensor(call, value), dtype);
  tin_scalar scalar;
  return read_scalar(call, value, dtype, &scalar) ? tin_const(scalar, dtype) : NULL;
}

static void drop_owner(void *owner) { Py_DECREF((PyObject *)owner); }

tin_tensor *py_from_memory(py_call *call, void *address, const tin_dim *shape, int rank, tin_dtype dtype,
                           const char *device, bool writable, PyObject *owner) {
  py_loan *loan = PyMem_Malloc(sizeof *loan);
  if (!loan) return py_reject(call, TIN_ERR_MEMORY, "out of memory");
  *loan = (py_loan){drop_owner, Py_NewRef(owner)};
  tin_tensor *tensor = tin_from_memory(address, shape, rank, dtype, device, writable, py_release_later, loan);
  if (!tensor) py_release_later(loan);
  return tensor;
}

static PyObject *complex_item(tin_tensor *x, py_call *call) {
  double parts[2];
  PyThreadState *thread = PyEval_SaveThread();
  tin_status status = tin_read(tin_cast(x, TIN_COMPLEX128), parts, sizeof parts);
  PyEval_RestoreThread(thread);
  return status == TIN_OK ? PyComplex_FromDoubles(parts[0], parts[1]) : py_raise(call);
}

PyObject *py_item(tin_tensor *x, py_call *call) {
  tin_dtype dtype = tin_dtype_of(x);
  if (tin_dtype_is_complex(dtype) && tin_numel(x) == 1) return complex_item(x, call);
  bool is_float = tin_dtype_is_float(dtype);
  tin_scalar value;
  PyThreadState *thread = PyEval_SaveThread();
  tin_status status = is_float ? tin_item_float(x, &value.f) : tin_item_int(x, &value.i);
  PyEval_RestoreThread(thread);

  if (status != TIN_OK) return py_raise(call);
  if (is_float) return PyFloat_FromDouble(value.f);
  if (dtype == TIN_BOOL) return PyBool_FromLong(value.i != 0);
  return dtype == TIN_UINT64 ? PyLong_FromUnsignedLongLong((uint64_t)value.i) : PyLong_FromLongLong(value.i);
}
