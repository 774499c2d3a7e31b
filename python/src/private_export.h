/* What tinsmith.export calls. */
#include "binding.h"

/** Writes `function(*arguments)` as standalone C. The function puts the names of its results in the list `outputs`.
 *  @python _core.export(function, arguments, folder, name, cpu?, threads, inputs, outputs, weights, weight_names) waits
 */
tin_status py_export(PyObject *function, tin_tensor *const *arguments, int n_arguments, const char *folder,
                     const char *name, const char *cpu, int threads, const char *const *inputs, int n_inputs,
                     PyObject *outputs, tin_tensor *const *weights, int n_weights, const char *const *weight_names,
                     int n_weight_names);
/** Compiles it. `arguments` has those of each variant in turn, and `inputs` a name for each argument of one.
 *  @python _core.compile(function, arguments, n_variants, path, cpu?, threads, inputs, outputs, metadata) waits */
tin_status py_compile(PyObject *function, tin_tensor *const *arguments, int n_arguments, int n_variants,
                      const char *path, const char *cpu, int threads, const char *const *inputs, int n_inputs,
                      PyObject *outputs, const char *const *metadata, int n_metadata);
/** The name of an input or an output of a compiled model.
 *  @python _core.compiled_port_name(model, position, is_output) */
const char *py_compiled_port_name(tin_compiled *model, int position, bool is_output);
