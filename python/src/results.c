/* C results as Python objects. A Python object retains what it wraps. */
#include "binding.h"

PyObject *py_wrap(PyTypeObject *type, tin_tensor *tensor) {
  py_handle *handle = (py_handle *)PyType_GenericAlloc(type, 0);
  if (handle) handle->tensor = tin_retain(tensor);
  return (PyObject *)handle;
}

static PyObject *apply_older_keywords(py_call *call, tin_tensor *tensor) {
  const char *device = call->device ? py_to_device(call, call->device) : NULL;
  if (call->failed) return NULL;
  /* A gradient needs a device to live on. */
  if (!tin_device_of(tensor))
    tensor = tin_clone(tensor, device);
  else if (device)
    tensor = tin_to(tensor, device);
  PyObject *result = tensor ? py_wrap(py.tensor_type, tensor) : py_raise(call);
  if (result && call->requires_grad && PyObject_SetAttrString(result, "requires_grad", call->requires_grad) < 0)
    Py_CLEAR(result);
  return result;
}

PyObject *py_from_tensor(py_call *call, tin_tensor *tensor) {
  if (!tensor) return py_raise(call);
  if (call->requires_grad || call->device) return apply_older_keywords(call, tensor);
  if (call->self && ((py_handle *)call->self)->tensor == tensor) return Py_NewRef(call->self);
  return py_wrap(call->saw_node && !call->saw_tensor ? py.node_type : py.tensor_type, tensor);
}

PyObject *py_from_tensors(py_call *call, tin_tensor *const *tensors, int count) {
  if (!tensors) return py_raise(call);
  PyObject *tuple = PyTuple_New(count);
  for (int i = 0; tuple && i < count; i++) {
    PyObject *item = tensors[i] ? py_from_tensor(call, tensors[i]) : Py_NewRef(Py_None);
    if (item)
      PyTuple_SetItem(tuple, i, item);
    else
      Py_CLEAR(tuple);
  }
  return tuple;
}

PyObject *py_from_tuple(py_call *call, tin_tuple *tuple) {
  if (!tuple) return py_raise(call);
  int count = tin_tuple_count(tuple);
  tin_tensor **tensors = py_scratch(call, (size_t)count);
  if (!tensors) return NULL;
  for (int i = 0; i < count; i++)
    if (!(tensors[i] = tin_tuple_get(tuple, i))) return py_raise(call);
  return py_from_tensors(call, tensors, count);
}

PyObject *py_as_list(PyObject *tuple) {
  PyObject *list = tuple ? PySequence_List(tuple) : NULL;
  Py_XDECREF(tuple);
  return list;
}

PyObject *py_from_dim(py_call *call, tin_dim dim) {
  if (dim == TIN_DIM_INVALID) return py_raise(call);
  if (!tin_dim_is_symbolic(dim)) return PyLong_FromLongLong(dim);
  tin_tensor *tensor = tin_from_dim(dim);
  return tensor ? py_wrap(py.node_type, tensor) : py_raise(call);
}

PyObject *py_from_dtype(tin_dtype dtype) { return Py_XNewRef(PyTuple_GetItem(py.dtypes, dtype)); }

PyObject *py_from_string(py_call *call, const char *text) {
  if (text) return PyUnicode_DecodeFSDefault(text);
  return tin_error_kind() == TIN_OK ? Py_NewRef(Py_None) : py_raise(call);
}

/* _core.Object holds any other object of the library, such as a JIT. */

typedef struct py_object {
  PyObject base;
  void *object;
  const char *kind; /* the name of its C type */
} py_object;

PyObject *py_from_object(py_call *call, void *object, const char *kind) {
  if (!object) return py_raise(call);
  py_object *holder = (py_object *)PyType_GenericAlloc(py.object_type, 0);
  if (!holder) return NULL;
  holder->object = tin_retain(object);
  holder->kind = kind;
  return (PyObject *)holder;
}

void *py_to_object(py_call *call, PyObject *object, const char *kind) {
  if (call->failed) return NULL;
  py_object *holder = (py_object *)object;
  if (Py_TYPE(object) == py.object_type && strcmp(holder->kind, kind) == 0) return holder->object;
  return py_reject(call, TIN_ERR_TYPE, "expected a %s, but got %R", kind, object);
}

static void free_object(PyObject *self) {
  PyTypeObject *type = Py_TYPE(self);
  tin_release(((py_object *)self)->object);
  PyObject_Free(self);
  Py_DECREF(type);
  py_run_releases();
}

PyObject *py_new_object_type(void) {
  PyType_Slot slots[] = {{Py_tp_dealloc, free_object}, {0}};
  PyType_Spec spec = {"tinsmith._core.Object", sizeof(py_object), 0,
                      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  return PyType_FromSpec(&spec);
}
