/* Custom kernels: your own code as a step of a program.
 *
 * A kernel is source text for some devices, a host function, or loops built from tensor ops. It gets its tensors as
 * dense, row-major arrays, with any symbolic size laid out at its upper bound, and writes some of them in place. Like
 * tin_assign it is lazy, runs exactly once, and can be replayed by a JIT. */
#ifndef TINSMITH_CUSTOM_H
#define TINSMITH_CUSTOM_H

#include "call.h"

/** A kernel. Set it up before its first tin_custom_run; after that it cannot change. */
typedef struct tin_custom tin_custom;

/** A kernel that writes its first `n_written` tensors and reads the rest. It needs source or a host function.
 *  @python _core.custom_new(name, n_written) */
TIN_API tin_custom *tin_custom_new(const char *name, int n_written);

/** Gives the kernel's text for one back end: C for "CPU", or "CUDA" or "CL". The text defines a function with the
 *  kernel's name, which must be an identifier. Its parameters are a pointer for each tensor and then a 64-bit value for
 *  each integer. If it does not compile, computing the result fails with TIN_ERR_COMPILE and the compiler's message.
 *  @python _core.custom_set_source(kernel, backend, text) */
TIN_API tin_status tin_custom_set_source(tin_custom *kernel, const char *backend, const char *text);

/** An argument of a host function, valid during the call. */
typedef struct tin_host_array {
  void *data;
  tin_dtype dtype;
  int rank;
  const int64_t *shape;
  bool written;
} tin_host_array;

/** Computes the written arrays. It may run on any thread, and may use the library. To fail, return tin_fail(...). */
typedef tin_status (*tin_host_function)(void *context, const tin_host_array *arrays, int n_arrays,
                                        const int64_t *integers, int n_integers);

/** Gives the function that runs on every device that has no source; arrays are copied to the host if need be. Calls
 *  release(context), if not NULL, once it is no longer needed, or at once after a failure. */
TIN_API tin_status tin_custom_set_host(tin_custom *kernel, tin_host_function function, void *context,
                                       void (*release)(void *context));

/** Makes the kernel differentiable. `rule` gets the gradient of each written tensor, then every argument as it was
 *  before the kernel, then each written tensor as it is after. It returns one gradient for each argument, of which
 *  those for integers and for values that were overwritten unread may be tin_int(0). `release` is as above. */
TIN_API tin_status tin_custom_set_gradient(tin_custom *kernel, tin_function rule, void *context,
                                           void (*release)(void *context));

/** Applies the kernel to `arguments`, which changes those that it writes. An argument made by tin_int or tin_from_dim
 *  is passed as an integer. `grid` is for source on a GPU: the threads along x, y and z, and then, if there are six
 *  numbers, the size of a block. With TIN_NO_INTS there is one thread for each element of the first tensor.
 *  @python _core.custom_run(kernel, arguments, grid=()) */
TIN_API tin_status tin_custom_run(tin_custom *kernel, tin_tensor *const *arguments, int n_arguments,
                                  const int64_t *grid, int n_grid);

/* Kernels as loops, which run in order on one thread of any device. Their values are tensors of rank 0, made with the
 * elementwise ops from numbers, counters and elements. A counter is a tin_variable from 0 up that has no value, and
 * tin_as_param(x, i) is the placeholder for argument i. */

typedef struct tin_statement tin_statement;

/** An element of a placeholder, or of a view of one: give an integer for each axis, or one that counts through all of
 *  them. It is read when the statement that uses it runs. Outside the argument's memory it is 0.
 *  @python _core.element(placeholder, indices) */
TIN_API tin_tensor *tin_element(tin_tensor *placeholder, tin_tensor *const *indices, int n_indices);
/** Sets a tin_element to `value`, cast to its dtype. Outside the argument's memory it does nothing.
 *  @python _core.set_element(element, value) */
TIN_API tin_statement *tin_set_element(tin_tensor *element, tin_tensor *value);
/** Runs `first` and then `second`.
 *  @python _core.then(first, second) */
TIN_API tin_statement *tin_then(tin_statement *first, tin_statement *second);
/** Runs `body` with `counter` at 0, 1, ..., `count` - 1. `count` may have bound variables, but no counters.
 *  @python _core.for_each(counter, count, body) */
TIN_API tin_statement *tin_for(tin_dim counter, tin_dim count, tin_statement *body);
/** A kernel that runs `body`, which has at most 32 loops. It writes the arguments whose elements it sets.
 *  @python _core.custom_from_loops(name, body) */
TIN_API tin_custom *tin_custom_from_loops(const char *name, tin_statement *body);

#endif
