/* A function over tensors as standalone C, which needs no Tinsmith and allocates nothing. */
#ifndef TINSMITH_EXPORT_H
#define TINSMITH_EXPORT_H

#include "tensor.h"

/** Writes `function` as NAME.c, NAME.h and NAME.weights in `folder`, which must exist. `name` is a C identifier.
 *
 *  The arguments are examples on the CPU, which give shapes and dtypes; bound variables among them or in their shapes
 *  become parameters. The function runs two or three times, as under a JIT, and the tensors that it reaches by closure
 *  are saved as they are after that. The code is tuned for `cpu` ("avx512", "avx2", "neon" or "portable"; NULL for this
 *  machine's) and split for `threads` threads (0 for as many as this machine uses), but any CPU can run it.
 *  Fails with TIN_ERR_UNSUPPORTED for other devices and for custom kernels given as source or callbacks. */
TIN_API tin_status tin_export(tin_function function, void *context, tin_tensor *const *arguments, int n_arguments,
                              const char *folder, const char *name, const char *cpu, int threads);

#endif
