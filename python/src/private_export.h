/* What tinsmith.export calls. */
#include "binding.h"

/** Writes `function(*arguments)` as standalone C.
 *  @python _core.export(function, arguments, folder, name, cpu?, threads) waits */
tin_status py_export(PyObject *function, tin_tensor *const *arguments, int n_arguments, const char *folder,
                     const char *name, const char *cpu, int threads);
