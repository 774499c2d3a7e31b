/* Export of a Python function. */
#include "private_export.h"

tin_status py_export(PyObject *function, tin_tensor *const *arguments, int n_arguments, const char *folder,
                     const char *name, const char *cpu, int threads) {
  return tin_export(py_call_back, function, arguments, n_arguments, folder, name, cpu, threads);
}
