/* Calls and transforms of Python functions. */
#ifndef PY_PRIVATE_CALLS_H
#define PY_PRIVATE_CALLS_H

#include "binding.h"

/** Wraps `function(*arguments)` in a call. `gradient` is a rule, or None.
 *  @python _core.call({call}, function, arguments, name, precompile, checkpoint, allow_implicit, gradient) */
tin_tuple *py_call_function(py_call *call, PyObject *function, tin_tensor *const *arguments, int n_arguments,
                            const char *name, bool precompile, bool checkpoint, bool allow_implicit,
                            PyObject *gradient);
/** Calls the body `values` on `inputs`.
 *  @python _core.call_graph({call}, values, inputs, positions?, name?, precompile, checkpoint, gradient) */
tin_tuple *py_call_graph(py_call *call, tin_tensor *const *values, int n_values, tin_tensor *const *inputs,
                         int n_inputs, const int64_t *positions, int n_positions, const char *name, bool precompile,
                         bool checkpoint, PyObject *gradient);
/** @python _core.value_and_grad(function, arguments) waits */
tin_tuple *py_value_and_grad(PyObject *function, tin_tensor *const *arguments, int n_arguments);
/** @python _core.jvp(function, arguments, tangents) waits */
tin_tuple *py_jvp(PyObject *function, tin_tensor *const *arguments, int n_arguments, tin_tensor *const *tangents,
                  int n_tangents);
/** @python _core.vmap(function, arguments, axes) waits */
tin_tuple *py_vmap(PyObject *function, tin_tensor *const *arguments, int n_arguments, const tin_dim *axes, int n_axes);

/** @python _core.scan_loop(body, carries, sequences, length?, reverse) waits */
tin_tuple *py_scan_loop(PyObject *body, tin_tensor *const *carries, int n_carries, tin_tensor *const *sequences,
                        int n_sequences, tin_dim n_trips, bool reverse);
/** @python _core.while_loop(condition, body, carries, max_trips?) waits */
tin_tuple *py_while_loop(PyObject *condition, PyObject *body, tin_tensor *const *carries, int n_carries,
                         tin_dim max_trips);
/** @python _core.cond(predicate, if_true, if_false, operands) waits */
tin_tuple *py_cond(tin_tensor *predicate, PyObject *if_true, PyObject *if_false, tin_tensor *const *operands,
                   int n_operands);

/** The name of the op of `node`.
 *  @python _core.node_op(node) */
const char *py_node_op(tin_tensor *node);
/** The names of the ops.
 *  @python _core.op_names() */
PyObject *py_op_names(void);

#endif
