/* A call of a JIT whose function is written in Python. */
#include "private_jit.h"

typedef struct python_callback {
  PyObject *function;
  tin_jit_request request;
} python_callback;

static tin_tuple *run_function(void *context, tin_tensor *const *arguments, int n_arguments) {
  python_callback *call = context;
  return py_call_back_tagged(call->function, arguments, n_arguments, &call->request.tag);
}

tin_jit *py_jit_new(void) { return tin_jit_new(run_function, NULL); }

PyObject *py_jit_call(py_call *call, tin_jit *jit, tin_tensor *const *arguments, int n_arguments, PyObject *function,
                      int64_t key, int64_t variant, int n_reached) {
  python_callback own = {function, {.context = &own, .key = key, .variant = variant, .n_reached = n_reached}};
  PyThreadState *thread = PyEval_SaveThread();
  tin_tuple *results = tin_jit_call_with(jit, arguments, n_arguments, &own.request);
  PyEval_RestoreThread(thread);
  call->saw_tensor = true;
  PyObject *tensors = py_from_tuple(call, results);
  return tensors ? Py_BuildValue("(NL)", tensors, (long long)own.request.tag) : NULL;
}
