/* The rest of what the generator binds: library functions that only the package's own Python calls, declared again to
 * give them a @python line, and the extension's functions that deal with Python objects. */
#ifndef PY_PRIVATE_H
#define PY_PRIVATE_H

#include "binding.h"

/* module.c */

/** Tells the extension about the Python side. `dtypes` is in the order of tin_dtype.
 *  @python _core.configure(tensor_type, node_type, dtypes, dtype_codes, to_dtype, to_operand, to_device) */
void py_configure(PyObject *tensor_type, PyObject *node_type, PyObject *dtypes, PyObject *dtype_codes,
                  PyObject *to_dtype, PyObject *to_operand, PyObject *to_device);
/** The names of the dtypes, in the order of tin_dtype.
 *  @python _core.dtype_names() */
PyObject *py_dtype_names(void);
/** The counters of `device`, or for None their sums over all devices, as a dict.
 *  @python _core.counters({call}, device=None) */
PyObject *py_counters(py_call *call, const char *device);

/* call.c */

/** Has each entry label what it builds with the bytes that `function()` gives, or stops that for None.
 *  @python _core.set_locator(function) */
void py_set_locator(PyObject *function);

/* handle.c */

/** The size of each axis.
 *  @python shape(self, {call}) property */
PyObject *py_shape(tin_tensor *x, py_call *call);
/** The name of the device, or None for a constant that has none.
 *  @python device(self, {call}) property */
PyObject *py_device(tin_tensor *x, py_call *call);
/** Computes these tensors in one plan, and returns the first.
 *  @python realize(self+*lst, do_update_stats=True) returns self waits */
tin_status py_realize(tin_tensor *const *tensors, int n_tensors, bool counts);
/** Makes the Python object `target` hold the handle of `source`.
 *  @python _core.adopt({call}, target, source) */
PyObject *py_adopt(py_call *call, PyObject *target, tin_tensor *source);
/** A number that is equal for two objects if they hold the same handle.
 *  @python _core.handle_id(x) */
uint64_t py_handle_id(tin_tensor *x);
/** The gradient that backward has added up for `x`, or None.
 *  @python _core.grad({call}, x) */
PyObject *py_grad(py_call *call, tin_tensor *x);
/** The gradients of `y` with respect to `targets`.
 *  @python _core.gradient({call}, y, seed?, targets) */
PyObject *py_gradient(py_call *call, tin_tensor *y, tin_tensor *seed, tin_tensor *const *targets, int n_targets);

/* values.c */

/** Computes the only element, and returns it as a Python number.
 *  @python item(self, {call}) */
PyObject *py_item(tin_tensor *x, py_call *call);
/** A tensor of the numbers in nested lists and tuples.
 *  @python _core.from_nested({call}, data, dtype=None, device=None) */
tin_tensor *py_from_nested(py_call *call, PyObject *data, tin_dtype dtype, const char *device);
/** A Python number as a tensor of rank 0 with no device. Without a `dtype`, an int or a float is weak.
 *  @python _core.from_number({call}, value, dtype=None) */
tin_tensor *py_from_number(py_call *call, PyObject *value, tin_dtype dtype);
/** A tensor over the dense elements at `address`, which keeps `owner` alive.
 *  @python _core.from_memory({call}, address, shape, dtype, device, writable, owner) */
tin_tensor *py_from_memory(py_call *call, void *address, const tin_dim *shape, int rank, tin_dtype dtype,
                           const char *device, bool writable, PyObject *owner);

/* indexing.c */

/** Adds `value` to x[key], once for each time that a position occurs.
 *  @python _core.add_item({call}, x, key, value) */
tin_status py_add_item(py_call *call, tin_tensor *x, PyObject *key, tin_tensor *value);

/* dlpack.c */

/** A DLPack capsule that shares the memory of `x`.
 *  @python _core.to_dlpack({call}, x, device_type, device_id, versioned, copied, may_copy) */
PyObject *py_to_dlpack(py_call *call, tin_tensor *x, int device_type, int device_id, bool versioned, bool copied,
                       bool may_copy);
/** Consumes a DLPack capsule.
 *  @python _core.from_dlpack({call}, capsule) */
tin_tensor *py_from_dlpack(py_call *call, PyObject *capsule);

/* The library. */

/** The number of axes.
 *  @python ndim(self) property */
TIN_API int tin_rank(const tin_tensor *x);
/** The type of the elements.
 *  @python dtype(self) property */
TIN_API tin_dtype tin_dtype_of(const tin_tensor *x);
/** The number of elements.
 *  @python numel(self) */
TIN_API tin_dim tin_numel(const tin_tensor *x);
/** The same elements in another shape.
 *  @python view(self, shape, *args) */
TIN_API tin_tensor *tin_reshape(tin_tensor *x, const tin_dim *shape, int rank);
/** Converts to the type that the method is named after.
 *  @python float(self, {TIN_FLOAT32})
 *  @python half(self, {TIN_FLOAT16})
 *  @python bfloat16(self, {TIN_BFLOAT16})
 *  @python double(self, {TIN_FLOAT64})
 *  @python int(self, {TIN_INT32})
 *  @python long(self, {TIN_INT64})
 *  @python short(self, {TIN_INT16})
 *  @python bool(self, {TIN_BOOL}) */
TIN_API tin_tensor *tin_cast(tin_tensor *x, tin_dtype dtype);

/** @python _core.is_realized(x) */
TIN_API bool tin_is_realized(const tin_tensor *x);
/** @python _core.same_storage(a, b) */
TIN_API bool tin_same_storage(const tin_tensor *a, const tin_tensor *b);
/** @python _core.realize(tensors) waits */
TIN_API tin_status tin_realize(tin_tensor *const *tensors, int n_tensors);
/** @python _core.from_data(data, shape, dtype, device=None) waits */
TIN_API tin_tensor *tin_from_data(const void *data, const tin_dim *shape, int rank, tin_dtype dtype,
                                  const char *device);
/** @python _core.read_into(x, data, size) waits */
TIN_API tin_status tin_read(tin_tensor *x, void *data, size_t bytes);
/** @python _core.iota(length, dtype=None) */
TIN_API tin_tensor *tin_iota(tin_dim length, tin_dtype dtype);
/** @python _core.narrow(x, axis, start, size) */
TIN_API tin_tensor *tin_narrow(tin_tensor *x, int axis, tin_dim start, tin_dim size);
/** @python _core.as_strided(x, shape, strides, offset) */
TIN_API tin_tensor *tin_as_strided(tin_tensor *x, const tin_dim *shape, int rank, const int64_t *strides, int n_strides,
                                   tin_dim offset);
/** @python _core.window(x, axis, size, step=1, dilation=1) */
TIN_API tin_tensor *tin_window(tin_tensor *x, int axis, tin_dim size, int64_t step, int64_t dilation);
/** @python _core.fold(x, axis, length, step=1, dilation=1) */
TIN_API tin_tensor *tin_fold(tin_tensor *x, int axis, tin_dim length, int64_t step, int64_t dilation);
/** @python _core.scatter_with(x, axis, index, values, combine=None) */
TIN_API tin_tensor *tin_scatter_with(tin_tensor *x, int axis, tin_tensor *index, tin_tensor *values, tin_op combine);

/** @python _core.backward(y, seed=None) */
TIN_API tin_status tin_backward(tin_tensor *y, tin_tensor *seed);
/** @python _core.set_grad(x, gradient?) */
TIN_API tin_status tin_set_grad(tin_tensor *x, tin_tensor *gradient);
/** @python _core.has_grad(x) */
TIN_API bool tin_has_grad(tin_tensor *x);
/** @python _core.mark_optimized(x) */
TIN_API tin_status tin_mark_optimized(tin_tensor *x);
/** @python _core.mark_copy(copy, original) waits */
TIN_API tin_status tin_mark_copy(tin_tensor *copy, tin_tensor *original);
/** @python _core.requires_grad(x) */
TIN_API int tin_requires_grad(const tin_tensor *x);
/** @python _core.set_requires_grad(x, requires_grad) */
TIN_API tin_status tin_set_requires_grad(tin_tensor *x, bool requires_grad);

/** @python _core.variable(name, lo, hi) */
TIN_API tin_dim tin_variable(const char *name, int64_t lo, int64_t hi);
/** @python _core.bind(variable, value) */
TIN_API tin_dim tin_bind(tin_dim variable, int64_t value);
/** @python _core.dim_lo(dim) */
TIN_API int64_t tin_dim_lo(tin_dim dim);
/** @python _core.dim_hi(dim) */
TIN_API int64_t tin_dim_hi(tin_dim dim);
/** @python _core.dim_max(a, b) */
TIN_API tin_dim tin_dim_max(tin_dim a, tin_dim b);
/** @python _core.dim_min(a, b) */
TIN_API tin_dim tin_dim_min(tin_dim a, tin_dim b);
/** @python _core.dim_value(dim) */
TIN_API tin_status tin_dim_value(tin_dim dim, int64_t *value);
/** @python _core.from_dim(dim) */
TIN_API tin_tensor *tin_from_dim(tin_dim dim);

/** @python _core.promote(a, b) */
TIN_API tin_dtype tin_dtype_promote(tin_dtype a, tin_dtype b);
/** @python _core.option_get(name) */
TIN_API tin_status tin_option_get(const char *name, int64_t *value);
/** @python _core.option_set(name, value) */
TIN_API tin_status tin_option_set(const char *name, int64_t value);
/** @python _core.option_set_for_thread(name, value) */
TIN_API tin_status tin_option_set_for_thread(const char *name, int64_t value);
/** @python _core.option_unset_for_thread(name) */
TIN_API tin_status tin_option_unset_for_thread(const char *name);
/** @python _core.option_name(index) */
TIN_API const char *tin_option_name(int index);

/** @python _core.backend_name(index) */
TIN_API const char *tin_backend_name(int index);
/** @python _core.device_name(device=None) waits */
TIN_API const char *tin_device_name(const char *device);
/** @python _core.device_description(device) */
TIN_API const char *tin_device_description(const char *device);
/** @python _core.device_supports(device, dtype) */
TIN_API bool tin_device_supports(const char *device, tin_dtype dtype);
/** @python _core.device_set_default(device?) */
TIN_API tin_status tin_device_set_default(const char *device);
/** @python _core.device_set_default_for_thread(device?) */
TIN_API tin_status tin_device_set_default_for_thread(const char *device);
/** @python _core.device_synchronize(device) waits */
TIN_API tin_status tin_device_synchronize(const char *device);
/** @python _core.device_trim() */
TIN_API void tin_device_trim(void);
/** @python _core.counters_reset() */
TIN_API void tin_counters_reset(void);

#endif
