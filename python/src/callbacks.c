/* Python functions that the library calls. An exception stays set while the failure travels back through C, and
 * py_raise lets it go on. */
#include "private.h"

tin_tuple *py_call_back_tagged(PyObject *callable, tin_tensor *const *arguments, int n_arguments, int64_t *tag) {
  PyGILState_STATE gil = PyGILState_Ensure();
  py_call call;
  py_begin(&call, "callback", NULL);
  PyObject *given = py_keep(&call, n_arguments ? py_from_tensors(&call, arguments, n_arguments) : PyTuple_New(0));
  PyObject *returned = given ? py_keep(&call, PyObject_CallObject(callable, given)) : NULL;
  if (returned && tag) {
    *tag = py_to_int64(&call, PyTuple_GetItem(returned, 1));
    returned = PyTuple_GetItem(returned, 0);
  }
  tin_tuple *results = py_to_tuple(&call, returned);

  /* The results go to the scope around this one, which py_end then leaves open. */
  results = tin_scope_return(call.scope, results);
  call.scope = tin_scope_begin();
  py_end(&call, NULL);
  PyGILState_Release(gil);
  if (call.failed) tin_fail(TIN_ERR_CALLBACK, "a Python function raised an exception");
  return results;
}

tin_tuple *py_call_back(void *callable, tin_tensor *const *arguments, int n_arguments) {
  return py_call_back_tagged(callable, arguments, n_arguments, NULL);
}

/* Taking the GIL can mean waiting for another thread, so this asks only now and then. */
bool py_wants_to_stop(void) {
  static _Thread_local int64_t last_asked;
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  int64_t tenths = (int64_t)now.tv_sec * 10 + now.tv_nsec / 100000000;
  if (tenths == last_asked) return false;
  last_asked = tenths;

  PyGILState_STATE gil = PyGILState_Ensure();
  bool raised = PyErr_CheckSignals() < 0;
  PyGILState_Release(gil);
  return raised;
}
