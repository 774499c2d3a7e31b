/* Batches of rows. They are gathered, not sliced, so every batch has the same graph and the same layout. */
#include "ops/ops.h"

tin_tuple *tin_batch(tin_tensor *const *tensors, int n_tensors, tin_tensor *order, tin_tensor *start, int64_t size) {
  if (!tn_check_tensors("batch", tensors, n_tensors) || !tn_check_rank("batch", order, 1)) return NULL;
  for (int i = 0; i < n_tensors; i++) {
    if (!tn_check_rank("batch", tensors[i], 1)) return NULL;
    if (tin_size(tensors[i], 0) != tin_size(tensors[0], 0))
      return tn_fail(TIN_ERR_VALUE, "batch: the shapes %s and %s differ in their number of rows",
                     tn_shape_of(tensors[0]).text, tn_shape_of(tensors[i]).text);
  }
  tin_scope scope = tin_scope_begin();
  tin_tensor **batches = tn_tensor_array(n_tensors);
  tin_tensor *rows = tin_gather(order, 0, tin_add(tin_iota(size, TIN_INT32), start));
  if (!batches || !rows) return tin_scope_return(scope, NULL);
  for (int i = 0; i < n_tensors; i++) {
    const char *device = tin_device_of(tensors[i]);
    batches[i] = tin_embedding(tensors[i], device ? tin_to(rows, device) : rows);
  }
  return tin_scope_return(scope, tin_tuple_of(batches, n_tensors));
}
