/* The module tinsmith._core. Its state is global, like the library's own. */
#include "private.h"

py_package py;

void py_configure(PyObject *tensor_type, PyObject *node_type, PyObject *dtypes, PyObject *dtype_codes,
                  PyObject *to_dtype, PyObject *to_operand, PyObject *to_device) {
  py.tensor_type = (PyTypeObject *)Py_NewRef(tensor_type);
  py.node_type = (PyTypeObject *)Py_NewRef(node_type);
  py.dtypes = Py_NewRef(dtypes);
  py.dtype_codes = Py_NewRef(dtype_codes);
  py.to_dtype = Py_NewRef(to_dtype);
  py.to_operand = Py_NewRef(to_operand);
  py.to_device = Py_NewRef(to_device);
  tin_set_interrupt_check(py_wants_to_stop);
}

PyObject *py_dtype_names(void) {
  PyObject *names = PyTuple_New(TIN_DTYPE_COUNT);
  for (int code = 0; names && code < TIN_DTYPE_COUNT; code++) {
    PyObject *name = PyUnicode_FromString(tin_dtype_name((tin_dtype)code));
    if (name)
      PyTuple_SetItem(names, code, name);
    else
      Py_CLEAR(names);
  }
  return names;
}

PyObject *py_counters(py_call *call, const char *device) {
  tin_counters c;
  if ((device ? tin_device_counters(device, &c) : tin_counters_total(&c)) != TIN_OK) return py_raise(call);
#define COUNT(field) #field, (long long)c.field
  return Py_BuildValue("{sLsLsLsLsLsLsLsLsd}", COUNT(kernels), COUNT(compiles), COUNT(schedules), COUNT(ops),
                       COUNT(bytes), COUNT(memory_used), COUNT(memory_peak), COUNT(memory_kept), "seconds", c.seconds);
#undef COUNT
}

static PyTypeObject *add_type(PyObject *module, PyObject *type) {
  return type && PyModule_AddType(module, (PyTypeObject *)type) == 0 ? (PyTypeObject *)type : NULL;
}

static bool intern_names(void) {
  return (py.start = PyUnicode_InternFromString("start")) && (py.stop = PyUnicode_InternFromString("stop")) &&
         (py.step = PyUnicode_InternFromString("step")) &&
         (py.array_struct = PyUnicode_InternFromString("__array_struct__"));
}

PyMODINIT_FUNC PyInit__core(void) {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "tinsmith._core", "The C library, as Python sees it.", -1,
                                   py_functions};
  PyObject *module = PyModule_Create(&definition);
  bool ready = module && intern_names() && py_add_errors(module) &&
               PyModule_AddStringConstant(module, "version", TIN_VERSION) == 0 &&
               (py.handle_type = add_type(module, py_new_handle_type())) &&
               (py.object_type = add_type(module, py_new_object_type()));
  if (!ready) Py_CLEAR(module);
  return module;
}
