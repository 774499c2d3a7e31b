/* ONNX models: loading, running, training and saving them. docs/onnx.md lists the operators.
 *
 *   tin_onnx *model = tin_onnx_load("model.onnx", NULL);
 *   tin_tuple *outputs = tin_onnx_run(model, TIN_NAMES("pixels"), TIN_TENSORS(image));
 *   tin_read(tin_tuple_get(outputs, tin_onnx_find_output(model, "logits")), scores, sizeof scores);
 *
 * A model belongs to the current scope, like a tensor, and text that it gives out is valid for as long as it lives.
 * Several threads may run one model at once. */
#ifndef TINSMITH_MODELS_ONNX_H
#define TINSMITH_MODELS_ONNX_H

#include "../tensor.h"

#define TIN_NAMES(...) TIN_LIST(const char *const, __VA_ARGS__)

typedef struct tin_onnx tin_onnx;

/* Loading. */

/** Reads a model, and puts its weights on `device`. External data must lie inside the model's folder. Fails with
 *  TIN_ERR_FORMAT for a file that is damaged or over a limit, and with TIN_ERR_UNSUPPORTED, naming them all, for
 *  operators, attributes and types that cannot run.
 *  @python _core.onnx_load(path, device=None) waits */
TIN_API tin_onnx *tin_onnx_load(const char *path, const char *device);
/** The same for a file's bytes. External data is looked for in `folder`, and is refused if that is NULL.
 *  @python _core.onnx_parse(bytes, size, folder=None, device=None) waits */
TIN_API tin_onnx *tin_onnx_parse(const void *bytes, size_t size, const char *folder, const char *device);
/** Moves the weights, and all later work, to `device`. No other thread may be using the model.
 *  @python _core.onnx_move_to(model, device?) waits */
TIN_API tin_status tin_onnx_move_to(tin_onnx *model, const char *device);
/** Whether there is an operator `name`, such as "Conv" or "com.microsoft.Gelu".
 *  @python _core.onnx_has_operator(name) */
TIN_API bool tin_onnx_has_operator(const char *name);

/* What a model declares. */

/** An input or an output. */
typedef struct tin_onnx_port {
  const char *name;
  tin_dtype dtype;               /* TIN_AUTO if the model does not say */
  int rank;                      /* -1 if the model does not say */
  const int64_t *shape;          /* -1 for a dynamic axis */
  const char *const *axis_names; /* "" for an axis that has none */
} tin_onnx_port;

/** How many inputs must be given. That leaves out those for which the model stores a default.
 *  @python _core.onnx_input_count(model) */
TIN_API int tin_onnx_input_count(const tin_onnx *model);
/** How many outputs there are.
 *  @python _core.onnx_output_count(model) */
TIN_API int tin_onnx_output_count(const tin_onnx *model);
/** Input or output number `position`. Fails with TIN_ERR_INDEX if there is none. */
TIN_API const tin_onnx_port *tin_onnx_input(const tin_onnx *model, int position);
TIN_API const tin_onnx_port *tin_onnx_output(const tin_onnx *model, int position);
/** The position of the input or output `name`; -1, with no failure recorded, if there is none. Inputs with a default
 *  come after the others.
 *  @python _core.onnx_find_input(model, name) */
TIN_API int tin_onnx_find_input(const tin_onnx *model, const char *name);
TIN_API int tin_onnx_find_output(const tin_onnx *model, const char *name);
/** The model's metadata under `key`; NULL, with no failure recorded, if there is none.
 *  @python _core.onnx_metadata(model, key) */
TIN_API const char *tin_onnx_metadata(const tin_onnx *model, const char *key);
/** Key number `position` of the metadata; NULL past the last. */
TIN_API const char *tin_onnx_metadata_key(const tin_onnx *model, int position);

/* Running. `names` has a name for each of `inputs`, or is empty if they are in the model's order. An input must have
 * the declared shape, where a dynamic axis takes any size, and is converted to the declared dtype unless that would
 * make integers of floats, or an integer does not fit. The outputs come in the model's order. */

/** Computes the outputs. Sizes that come again replay a recorded plan.
 *  @python _core.onnx_run(model, names, inputs) waits */
TIN_API tin_tuple *tin_onnx_run(tin_onnx *model, const char *const *names, int n_names, tin_tensor *const *inputs,
                                int n_inputs);
/** The outputs as lazy tensors, to differentiate, export or build on. Sizes may be symbolic. Where the model takes a
 *  shape from the values of a tensor, that tensor is computed at once; docs/onnx.md says which a JIT records.
 *  @python _core.onnx_apply(model, names, inputs) waits */
TIN_API tin_tuple *tin_onnx_apply(tin_onnx *model, const char *const *names, int n_names, tin_tensor *const *inputs,
                                  int n_inputs);

/* Weights: the stored float tensors, but for scalars and for settings such as a normalization's running statistics and
 * the scales of quantization. They are the model's own handles, so it sees what tin_assign or an optimizer writes. */

/** How many there are.
 *  @python _core.onnx_weight_count(model) */
TIN_API int tin_onnx_weight_count(const tin_onnx *model);
/** All of them, in the order of the file, as an optimizer takes them. */
TIN_API tin_tensor *const *tin_onnx_weights(const tin_onnx *model);
/** The name of weight number `position`; NULL if there is none. Of several weights that share a name, as those of two
 *  branches may, each but the first has "#" and its position added.
 *  @python _core.onnx_weight_name(model, position) */
TIN_API const char *tin_onnx_weight_name(const tin_onnx *model, int position);
/** The weight `name`. Fails with TIN_ERR_VALUE if there is none.
 *  @python _core.onnx_weight(model, name) */
TIN_API tin_tensor *tin_onnx_weight(const tin_onnx *model, const char *name);
/** The initializer `name`, weight or not, as the model's own handle. Fails with TIN_ERR_VALUE if there is none, or
 *  if it is a setting so small that the model keeps it as plain numbers.
 *  @python _core.onnx_initializer(model, name) */
TIN_API tin_tensor *tin_onnx_initializer(const tin_onnx *model, const char *name);
/** Writes the model, with its weights as they are now, as an ONNX file. One of over 2 GB keeps its larger tensors in
 *  a second file beside it. `path` keeps its old contents until the new are whole on disk.
 *  @python _core.onnx_save(model, path) waits */
TIN_API tin_status tin_onnx_save(tin_onnx *model, const char *path);

/* Shipping a model that is on the CPU: see docs/shipping.md. Each of `axes` sets a dynamic axis, as in "batch=4",
 * "length=1:512" or "total=past+length", or fixes an input of one integer, as in "sr=16000". `cpu` and `threads` are as
 * in tin_export_options. */

/** What `axes` calls a dynamic axis of an input: its own name, or else one like "pixels.0". NULL, with no failure
 *  recorded, for any other axis. The text belongs to the current scope.
 *  @python _core.onnx_axis_name(model, input, axis) */
TIN_API const char *tin_onnx_axis_name(const tin_onnx *model, int input, int axis);
/** Makes the file `path` for tin_compiled_load. An axis goes from 1 to 1024 unless it is set, and may have several
 *  sizes or ranges, as in "batch=1,2:64", which each get kernels of their own. A batch that is not set gets
 *  such kernels for the size 1.
 *  @python _core.onnx_compile(model, path, axes, cpu?, threads) waits */
TIN_API tin_status tin_onnx_compile(tin_onnx *model, const char *path, const char *const *axes, int n_axes,
                                    const char *cpu, int threads);
/** Writes the model as tin_export does, with its own names. An axis that is not set has the size 1.
 *  @python _core.onnx_export(model, folder, name, axes, cpu?, threads) waits */
TIN_API tin_status tin_onnx_export(tin_onnx *model, const char *folder, const char *name, const char *const *axes,
                                   int n_axes, const char *cpu, int threads);

#endif
