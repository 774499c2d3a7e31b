/* The parts of a custom kernel that are Python functions. */
#ifndef PY_PRIVATE_CUSTOM_H
#define PY_PRIVATE_CUSTOM_H

#include "binding.h"

/** `function` gets a list of (bytearray, dtype, shape) and a tuple of integers. What it writes is copied back.
 *  @python _core.custom_set_host(kernel, function) */
tin_status py_custom_set_host(tin_custom *kernel, PyObject *function);
/** @python _core.custom_set_gradient(kernel, rule) */
tin_status py_custom_set_gradient(tin_custom *kernel, PyObject *rule);

#endif
