/* Compiled models: one file of kernels and weights, which runs with no compiler and writes nothing. tin_compile makes
 * one, and so does `tinsmith compile`. docs/shipping.md describes the file.
 *
 *   tin_compiled *model = tin_compiled_load("model.tin");
 *   const tin_array *outputs = tin_compiled_run(model, TIN_ARRAYS({"ids", ids, TIN_INT64, TIN_INTS(1, length)}));
 *
 * The file holds machine code, so trust it as you would a shared library.
 *
 * A model belongs to the current scope, and what it gives out about itself is valid for as long as it lives. Several
 * threads may run it at once. All of this but tin_compiled_call is also in the small library tinsmith-runtime. */
#ifndef TINSMITH_COMPILED_H
#define TINSMITH_COMPILED_H

#include "tensor.h"

typedef struct tin_compiled tin_compiled;

/** Reads a model, and picks the quickest of its instruction sets that this machine has. The file is not needed
 *  afterwards. Fails with TIN_ERR_FORMAT if it is damaged or of another kind, and with TIN_ERR_UNSUPPORTED if it has a
 *  newer format or no code for this machine.
 *  @python _core.compiled_load(path) waits */
TIN_API tin_compiled *tin_compiled_load(const char *path);
/** The same for a file's bytes, which are not needed afterwards. */
TIN_API tin_compiled *tin_compiled_parse(const void *bytes, size_t size);
/** Only checks a file and reads what it declares. None of its code runs, and it may be for another machine. */
TIN_API tin_compiled *tin_compiled_inspect(const char *path);
/** Whether `path` is a file that starts as a compiled model does. Records no failure. */
TIN_API bool tin_is_compiled_file(const char *path);

/** An input or an output. */
typedef struct tin_compiled_port {
  const char *name;
  tin_dtype dtype;
  int rank;
  const int64_t *least, *most;   /* the sizes that each axis may have */
  const char *const *axis_names; /* "" for an axis that has none */
} tin_compiled_port;

/** How many inputs there are.
 *  @python _core.compiled_input_count(model) */
TIN_API int tin_compiled_input_count(const tin_compiled *model);
/** How many outputs there are.
 *  @python _core.compiled_output_count(model) */
TIN_API int tin_compiled_output_count(const tin_compiled *model);
/** Input or output number `position`. Fails with TIN_ERR_INDEX if there is none. */
TIN_API const tin_compiled_port *tin_compiled_input(const tin_compiled *model, int position);
TIN_API const tin_compiled_port *tin_compiled_output(const tin_compiled *model, int position);
/** The position of the input or output `name`; -1, with no failure recorded, if there is none. */
TIN_API int tin_compiled_find_input(const tin_compiled *model, const char *name);
TIN_API int tin_compiled_find_output(const tin_compiled *model, const char *name);
/** The model's metadata under `key`; NULL, with no failure recorded, if there is none.
 *  @python _core.compiled_metadata(model, key) */
TIN_API const char *tin_compiled_metadata(const tin_compiled *model, const char *key);
/** Key number `position` of the metadata; NULL past the last. */
TIN_API const char *tin_compiled_metadata_key(const tin_compiled *model, int position);
/** The name of the file's instruction set number `position`, such as "avx2"; NULL past the last. */
TIN_API const char *tin_compiled_instruction_set(const tin_compiled *model, int position);
/** The name of the one that runs on this machine; NULL if none can.
 *  @python _core.compiled_chosen_set(model) */
TIN_API const char *tin_compiled_chosen_set(const tin_compiled *model);

/** Dense, row-major elements in the host's memory, aligned to one element. */
typedef struct tin_array {
  const char *name; /* of the input, or NULL for the one at this position */
  const void *data;
  tin_dtype dtype;
  const int64_t *shape;
  int rank;
} tin_array;
#define TIN_ARRAYS(...) TIN_LIST(const tin_array, __VA_ARGS__)

/** Runs the model on the library's threads, and gives an array for each output, in order. They belong to the current
 *  scope. Fails with TIN_ERR_TYPE for an input of another dtype, with TIN_ERR_VALUE for sizes that the model was not
 *  compiled for, and as the ops do for bad data. */
TIN_API const tin_array *tin_compiled_run(tin_compiled *model, const tin_array *inputs, int n_inputs);
/** The same on tensors, which are converted to the declared dtypes unless that would make integers of floats, or
 *  an integer does not fit. `names`
 *  has a name for each input, or is empty if they are in order. The outputs lie on the CPU.
 *  @python _core.compiled_call(model, names, inputs) waits */
TIN_API tin_tuple *tin_compiled_call(tin_compiled *model, const char *const *names, int n_names,
                                     tin_tensor *const *inputs, int n_inputs);

#endif
