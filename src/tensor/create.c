/* Tensors from nothing: numbers and filled storages; tuples of tensors, and functions over them. */
#include "tensor/build.h"
#include "tensor/observer.h"
#include "tensor/storage.h"

tin_tensor *tin_const(tin_scalar value, tin_dtype dtype) {
  if (dtype == TIN_AUTO) dtype = tn_default_float();
  if (!tn_check_dtype("const", dtype) || !tn_report_literal(&value, sizeof value)) return NULL;
  tn_entry entry = tn_enter();
  bool is_wide = dtype == TIN_WEAKINT && value.i != (int32_t)value.i;
  if (is_wide) dtype = TIN_INT64;
  tn_node *node =
      tn_version_pending(tn_is_inexact(dtype) ? tn_const_float(dtype, value.f) : tn_const_int(dtype, value.i));
  if (node) tn_version_of(node)->wide_number = is_wide;
  return tn_leave_with(entry, tn_tensor_over(node));
}

tin_tensor *tin_int(int64_t value) { return tin_const((tin_scalar){.i = value}, TIN_WEAKINT); }

tin_tensor *tin_float(double value) { return tin_const((tin_scalar){.f = value}, TIN_WEAKFLOAT); }

tin_tensor *tin_bool(bool value) { return tin_const((tin_scalar){.i = value}, TIN_BOOL); }

tin_tensor *tin_iota(tin_dim length, tin_dtype dtype) {
  if (dtype == TIN_AUTO) dtype = tn_default_int();
  if (!tn_check_shape("iota", &length, 1) || !tn_check_dtype("iota", dtype)) return NULL;
  tn_entry entry = tn_enter();
  return tn_leave_with(entry, tn_tensor_new(tn_iota_along(&length, 1, 0, dtype)));
}

const tn_placement *tn_check_storage(const char *op, const tin_dim *shape, int rank, tin_dtype *dtype,
                                     const char *device) {
  *dtype = *dtype == TIN_AUTO ? tn_default_float() : tn_strong_dtype(*dtype);
  return tn_check_shape(op, shape, rank) && tn_check_dtype(op, *dtype) ? tn_placement_named(device) : NULL;
}

tin_tensor *tin_empty(const tin_dim *shape, int rank, tin_dtype dtype, const char *device) {
  tn_entry entry = tn_enter();
  const tn_placement *placement = tn_check_storage("empty", shape, rank, &dtype, device);
  return tn_leave_with(entry, placement ? tn_tensor_new(tn_fresh_empty(shape, rank, dtype, placement)) : NULL);
}

tin_tensor *tin_full(const tin_dim *shape, int rank, tin_tensor *value, tin_dtype dtype, const char *device) {
  if (!tn_check_tensor("full", value)) return NULL;
  if (dtype == TIN_AUTO) dtype = value->dtype;
  if (!device) device = tin_device_of(value);
  tn_entry entry = tn_enter();
  const tn_placement *placement = tn_check_storage("full", shape, rank, &dtype, device);
  tin_scope scope = tin_scope_begin();
  tin_tensor *filled = placement ? tin_expand(tn_stored_as("full", value, dtype), shape, rank) : NULL;
  tin_tensor *result = tn_tensor_new(tn_placed(tn_node_of(filled), placement));
  return tn_leave_with(entry, tin_scope_return(scope, result));
}

static void destroy_tuple(tn_object *object) {
  tin_tuple *tuple = (tin_tuple *)object;
  for (int i = 0; i < tuple->count; i++) tin_release(tuple->at[i]);
  tn_free(tuple);
}

static const tn_class tuple_class = {"tuple", destroy_tuple};

tin_tuple *tin_tuple_of(tin_tensor *const *tensors, int n_tensors) {
  if (!tn_check_nodes("tuple_of", tensors, n_tensors)) return NULL;
  tn_entry entry = tn_enter();
  tin_tuple *tuple = tn_object_new(&tuple_class, sizeof *tuple + (size_t)n_tensors * sizeof(tin_tensor *));
  for (int i = 0; tuple && i < n_tensors; i++) tuple->at[tuple->count++] = tin_retain(tensors[i]);
  return tn_leave_with(entry, tn_to_scope(tuple));
}

int tin_tuple_count(const tin_tuple *tuple) { return tuple ? tuple->count : 0; }

tin_tensor *tin_tuple_get(const tin_tuple *tuple, int position) {
  if (!tuple) {
    tn_failure("tuple_get");
    return NULL;
  }
  if (position < 0 || position >= tuple->count)
    return tn_fail(TIN_ERR_INDEX, "tuple_get: position %d is out of range for %d tensors", position, tuple->count);
  tn_entry entry = tn_enter();
  return tn_leave_with(entry, tn_tensor_same(tuple->at[position]));
}

static _Thread_local int function_depth, transform_depth;

bool tn_is_in_function(void) { return function_depth > 0; }

tin_tuple *tn_run_function(const char *op, tin_function function, void *context, tin_tensor *const *arguments,
                           int n_arguments) {
  int depth = tn_unlock();
  tin_scope scope = tin_scope_begin();
  function_depth++;
  tin_tuple *results = function(context, arguments, n_arguments);
  function_depth--;
  if (!results && tin_error_kind() == TIN_OK) tin_fail(TIN_ERR_CALLBACK, "%s: the function returned NULL", op);
  if (results && !tn_check_tensors(op, results->at, results->count)) results = NULL;
  results = tin_scope_return(scope, results);
  tn_relock(depth);
  return results;
}

bool tn_is_transforming(void) { return transform_depth > 0; }

tin_tuple *tn_run_transformed(const char *op, tin_function function, void *context, tin_tensor *const *arguments,
                              int n_arguments) {
  transform_depth++;
  tin_tuple *results = tn_run_function(op, function, context, arguments, n_arguments);
  transform_depth--;
  return results;
}
