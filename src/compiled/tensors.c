/* A compiled model as a function of tensors. */
#include "compiled/model.h"
#include "tinsmith.h"

/* Reads `x` into memory of the pool, after its shape. */
static bool read_input(const tin_compiled *model, tin_array *array, int position, tin_tensor *x) {
  if (!x) return tn_failure("compiled_call"), false;
  if ((position = tn_compiled_position(model, array->name, position)) < 0) return false;
  tin_dtype dtype = model->inputs.at[position].dtype;
  if (tin_dtype_is_float(tin_dtype_of(x)) && !tin_dtype_is_float(dtype) && !tin_dtype_is_complex(dtype))
    dtype = tin_dtype_of(x); /* which the run refuses */
  int64_t shape[TIN_MAX_RANK];
  size_t bytes = (size_t)tin_dtype_size(dtype);
  for (int i = 0; i < tin_rank(x); bytes *= (size_t)shape[i++])
    if (tin_dim_value(tin_size(x, i), &shape[i]) != TIN_OK) return false;
  int64_t *memory = tn_scratch(1, sizeof shape + bytes);
  if (!memory) return false;
  for (int i = 0; i < tin_rank(x); i++) memory[i] = shape[i];
  *array = (tin_array){array->name, memory + TIN_MAX_RANK, dtype, memory, tin_rank(x)};
  return tin_read(tin_cast_checked(x, dtype, "compiled_call: an input"), memory + TIN_MAX_RANK, bytes) == TIN_OK;
}

static tin_tuple *call(tin_compiled *model, const char *const *names, tin_tensor *const *inputs, int n_inputs) {
  tin_array *arrays = TN_SCRATCH(tin_array, n_inputs);
  tin_tensor **results = TN_SCRATCH(tin_tensor *, model->outputs.count);
  if (!arrays || !results) return NULL;
  for (int i = 0; i < n_inputs; i++) {
    arrays[i].name = names ? names[i] : NULL;
    if (!read_input(model, &arrays[i], i, inputs[i])) return NULL;
  }
  int depth = tn_unlock();
  const tin_array *outputs = tin_compiled_run(model, arrays, n_inputs);
  tn_relock(depth);
  for (int i = 0; outputs && i < model->outputs.count; i++)
    results[i] = tin_from_data(outputs[i].data, outputs[i].shape, outputs[i].rank, outputs[i].dtype, "CPU");
  return outputs ? tin_tuple_of(results, model->outputs.count) : NULL;
}

tin_tuple *tin_compiled_call(tin_compiled *model, const char *const *names, int n_names, tin_tensor *const *inputs,
                             int n_inputs) {
  if (!model || n_inputs < 0 || (n_inputs && !inputs) || (n_names && !names)) return tn_failure("compiled_call"), NULL;
  if (n_names && n_names != n_inputs) return tn_fail(TIN_ERR_VALUE, "got %d names for %d inputs", n_names, n_inputs);
  if (tin_is_tracing()) return tn_fail(TIN_ERR_STATE, "a compiled model cannot run inside a JIT or a transform");
  tin_scope scope = tin_scope_begin();
  tn_entry entry = tn_enter();
  tin_tuple *results = call(model, n_names ? names : NULL, inputs, n_inputs);
  tn_leave(entry);
  return tin_scope_return(scope, results);
}
