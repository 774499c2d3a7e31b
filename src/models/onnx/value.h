/* What flows along a graph's edges.
 *
 * Shapes, axes and small constants are *host values*: arrays of numbers that the importer works out as it builds the
 * graph, so that a Reshape can read its shape with no kernel and a JIT can record the model. All else is a tensor, or a
 * sequence of values. A value never changes once it is made. */
#ifndef TN_ONNX_VALUE_H
#define TN_ONNX_VALUE_H

#include "base/containers.h"
#include "tinsmith.h"

enum { TN_ONNX_HOST_LIMIT = 64 }; /* elements */

typedef struct tn_onnx_value {
  tin_dtype dtype;
  int rank;
  const tin_dim *shape;
  tin_tensor *tensor;
  const tin_scalar *numbers;                /* of a host value */
  const struct tn_onnx_value *const *items; /* of a sequence */
  int count;                                /* of the numbers or the items */
  bool is_symbolic;                         /* the numbers are dims, and some are not plain */
  int bits; /* 2 or 4 for stored integers of that width, which `tensor` holds packed; or 0 */
} tn_onnx_value;

/* A shape, or any other short list of integers. Entries past `count` are 0. */
typedef struct tn_onnx_dims {
  int count;
  tin_dim at[2 * TIN_MAX_RANK];
} tn_onnx_dims;
#define TN_ONNX_DIMS(dims) (dims).at, (dims).count

/* What does not fit is dropped: such a list is still too long for a shape, so it is refused where it is used. */
static inline void tn_onnx_append(tn_onnx_dims *dims, tin_dim dim) {
  if (dims->count < TN_COUNT(dims->at)) dims->at[dims->count++] = dim;
}
tn_onnx_dims tn_onnx_dims_of(const tin_dim *at, int count);
static inline tn_onnx_dims tn_onnx_shape_of(const tin_tensor *x) { return tn_onnx_dims_of(tin_shape(x), tin_rank(x)); }
/* The product of the entries from `first` up to but without `end`. */
tin_dim tn_onnx_product(const tn_onnx_dims *dims, int first, int end);

/* These make values in `arena`. NULL in gives NULL out. */

const tn_onnx_value *tn_onnx_of_tensor(tn_arena *arena, tin_tensor *tensor);
/* A host value, whose `*numbers` the caller fills in. Its shape is plain and small. */
tn_onnx_value *tn_onnx_new_host(tn_arena *arena, tin_dtype dtype, const tin_dim *shape, int rank, tin_scalar **numbers);
/* An int64 host value of rank 0 or 1. */
const tn_onnx_value *tn_onnx_of_dims(tn_arena *arena, const tin_dim *dims, int count, int rank);
/* A sequence, whose `*items` the caller fills in. */
const tn_onnx_value *tn_onnx_new_sequence(tn_arena *arena, int count, const tn_onnx_value ***items);

/* Whether `shape` is plain, and has at most `limit` elements. */
bool tn_onnx_is_small(const tin_dim *shape, int rank, int64_t limit);
/* Number `index` of a host value. As a dim, a huge one such as a slice's INT64_MAX is brought within +-2^60. */
tin_dim tn_onnx_dim_at(const tn_onnx_value *x, int index);
double tn_onnx_float_at(const tn_onnx_value *x, int index);
/* Sets `is_symbolic` for a host value whose numbers are dims. */
const tn_onnx_value *tn_onnx_note_symbols(tn_onnx_value *x);

/* The value as a tensor of the current scope. */
tin_tensor *tn_onnx_to_tensor(const tn_onnx_value *x, const char *device);
/* Computes a tensor, and gives it as a host value. */
const tn_onnx_value *tn_onnx_read(tn_arena *arena, const tn_onnx_value *x);

/* Values laid out flat, to cross a JIT or the end of a scope: their tensors, and words that say all the rest. */
typedef struct tn_onnx_packed {
  TN_LIST(int64_t) words;
  TN_LIST(tin_tensor *) tensors;
} tn_onnx_packed;
/* Where the next value starts. */
typedef struct tn_onnx_cursor {
  const int64_t *word;
  tin_tensor *const *tensor;
} tn_onnx_cursor;

bool tn_onnx_pack(tn_arena *arena, tn_onnx_packed *packed, const tn_onnx_value *x);
const tn_onnx_value *tn_onnx_unpack(tn_arena *arena, tn_onnx_cursor *at);
/* Ends `scope`, and hands the tensors to the one around it. */
bool tn_onnx_outlive(tin_scope scope, tn_onnx_packed *packed);

#endif
