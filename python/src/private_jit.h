/* What engine/jit.py calls. */
#ifndef PY_PRIVATE_JIT_H
#define PY_PRIVATE_JIT_H

#include "binding.h"

/* private_jit.c */

/** A JIT whose function is given with each call.
 *  @python _core.jit_new() */
tin_jit *py_jit_new(void);
/** Runs or replays `function(*arguments)`, which returns its results and a tag. Returns the same pair.
 *  @python _core.jit_call({call}, jit, arguments, function, key, variant, n_reached) */
PyObject *py_jit_call(py_call *call, tin_jit *jit, tin_tensor *const *arguments, int n_arguments, PyObject *function,
                      int64_t key, int64_t variant, int n_reached);

/* guards.c */

/** What a guard loads if the attribute or the item is not there.
 *  @python _core.missing() */
PyObject *py_missing(void);
/** The list of the values that some guards load, or None if one fails. `packed` is from `pack` in engine/guards.py.
 *  @python _core.check_guards(packed, roots) */
PyObject *py_check_guards(PyObject *packed, PyObject *roots);
/** A pair for each guard that no longer loads the very object that it has among `values`: its number, and what it
 * loads.
 *  @python _core.reload_guards(packed, values) */
PyObject *py_reload_guards(PyObject *packed, PyObject *values);
/** What one guard loads from `parent`.
 *  @python _core.load_guarded(load, parent, key) */
PyObject *py_load_guarded(int load, PyObject *parent, PyObject *key);
/** Whether `a` and `b` are equal and of one type, as are the items of tuples. Floats are equal if their bits are.
 *  @python _core.is_same_value(a, b) */
bool py_is_same_value(PyObject *a, PyObject *b);

/* The library. */

/** @python _core.jit_reset(jit) */
TIN_API void tin_jit_reset(tin_jit *jit);
/** @python _core.jit_replays(jit) */
TIN_API int64_t tin_jit_replays(const tin_jit *jit);

#endif
