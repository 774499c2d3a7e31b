/* A function over tensors for machines with no compiler: as standalone C, which needs no Tinsmith and allocates
 * nothing, or as a compiled model for compiled.h. */
#ifndef TINSMITH_EXPORT_H
#define TINSMITH_EXPORT_H

#include "tensor.h"

/** Writes `function` as NAME.c, NAME.h and NAME.weights in `folder`, which must exist. `name` is a C identifier.
 *
 *  The arguments are examples on the CPU, which give shapes and dtypes; bound variables among them or in their shapes
 *  become parameters. The function runs two or three times, as under a JIT. The tensors that it reaches by closure
 *  are saved, and those that it updates in each run first get their earlier values back. The code is split for
 * `threads` threads (0 for as many as this machine uses). With a `cpu` of NULL it has kernels for each instruction set,
 * and picks one as it runs. With "avx512", "avx2", "neon" or "portable" it is tuned for that one alone, but any CPU can
 * run it. Fails with TIN_ERR_UNSUPPORTED for other devices and for custom kernels given as source or callbacks. */
TIN_API tin_status tin_export(tin_function function, void *context, tin_tensor *const *arguments, int n_arguments,
                              const char *folder, const char *name, const char *cpu, int threads);

/** Any of these may be left as zero. The names are read once the function has run, so it may fill them in. */
typedef struct tin_export_options {
  const char *cpu; /* one or more of "avx512", "avx2", "neon" and "portable", with commas between */
  int threads;
  const char *const *input_names; /* by argument. One that is missing, NULL or empty is "input" and its number */
  int n_input_names;
  const char *const *output_names;
  int n_output_names;
  tin_tensor *const *weights; /* closures whose places in NAME.weights the header lists, */
  const char *const *weight_names;
  int n_weights;
  const char *const *metadata; /* for a compiled model: a key, its value, the next key and so on */
  int n_metadata;
} tin_export_options;

/** tin_export with names for the parameters. Each is made a C identifier. `options` may be NULL. */
TIN_API tin_status tin_export_with(tin_function function, void *context, tin_tensor *const *arguments, int n_arguments,
                                   const char *folder, const char *name, const tin_export_options *options);

/** Compiles `function` into the file `path`, for tin_compiled_load. It is recorded as tin_export does, once for each
 *  of `examples`, and may not write its arguments. A run takes the first of those *variants* whose sizes it fits, so
 *  put plain sizes before symbolic ones. A variable that is an argument becomes an int64 input with no axes.
 *
 *  By default there is code for every instruction set of this machine's architecture. For another, name its sets in
 *  `options`, which may be NULL, and have a cross-compiler. `path` keeps its old contents until the new are whole
 *  on disk. */
TIN_API tin_status tin_compile(tin_function function, void *context, tin_tuple *const *examples, int n_examples,
                               const char *path, const tin_export_options *options);

#endif
