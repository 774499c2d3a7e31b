/* Making values, and turning host values and tensors into each other. */
#include "models/onnx/value.h"

#include <string.h>

enum { READ_LIMIT = 1 << 16 }; /* elements */

tn_onnx_dims tn_onnx_dims_of(const tin_dim *at, int count) {
  tn_onnx_dims dims = {0};
  for (int i = 0; i < count; i++) tn_onnx_append(&dims, at[i]);
  return dims;
}

tin_dim tn_onnx_product(const tn_onnx_dims *dims, int first, int end) {
  tin_dim product = 1;
  for (int i = first; i < end; i++) product = tin_dim_mul(product, dims->at[i]);
  return product;
}

const tn_onnx_value *tn_onnx_of_tensor(tn_arena *arena, tin_tensor *tensor) {
  tn_onnx_value *x = tensor ? TN_ARENA_NEW(arena, tn_onnx_value, 1) : NULL;
  if (x) *x = (tn_onnx_value){tin_dtype_of(tensor), tin_rank(tensor), tin_shape(tensor), tensor};
  return x;
}

tn_onnx_value *tn_onnx_new_host(tn_arena *arena, tin_dtype dtype, const tin_dim *shape, int rank,
                                tin_scalar **numbers) {
  uint64_t count = 1;
  for (int i = 0; i < rank; i++) count *= (uint64_t)shape[i];
  tn_onnx_value *x = tn_arena_alloc(arena, 1, sizeof *x + ((size_t)rank + count) * sizeof(tin_scalar));
  if (!x) return NULL;
  tin_dim *own_shape = (tin_dim *)(x + 1);
  for (int i = 0; i < rank; i++) own_shape[i] = shape[i];
  *numbers = (tin_scalar *)(own_shape + rank);
  *x = (tn_onnx_value){dtype, rank, own_shape, .numbers = *numbers, .count = (int)count};
  return x;
}

const tn_onnx_value *tn_onnx_of_dims(tn_arena *arena, const tin_dim *dims, int count, int rank) {
  tin_scalar *numbers;
  tn_onnx_value *x = tn_onnx_new_host(arena, TIN_INT64, &(tin_dim){count}, rank, &numbers);
  for (int i = 0; x && i < count; i++) numbers[i].i = dims[i];
  return tn_onnx_note_symbols(x);
}

const tn_onnx_value *tn_onnx_new_sequence(tn_arena *arena, int count, const tn_onnx_value ***items) {
  tn_onnx_value *x = TN_ARENA_NEW(arena, tn_onnx_value, 1);
  if (!x || !(*items = TN_ARENA_NEW(arena, const tn_onnx_value *, count))) return NULL;
  *x = (tn_onnx_value){.items = *items, .count = count};
  return x;
}

bool tn_onnx_is_small(const tin_dim *shape, int rank, int64_t limit) {
  int64_t count = 1;
  for (int i = 0; i < rank; i++)
    if (shape[i] < 0 || shape[i] > limit || (count *= TN_MAX(shape[i], 1)) > limit) return false;
  return rank <= TIN_MAX_RANK;
}

tin_dim tn_onnx_dim_at(const tn_onnx_value *x, int index) {
  const int64_t most = (int64_t)1 << 60;
  tin_scalar number = x->numbers[index];
  if (tin_dtype_is_float(x->dtype)) number = tin_op_evaluate(TIN_OP_CAST, TIN_INT64, x->dtype, &number);
  return x->is_symbolic ? number.i : TN_MAX(-most, TN_MIN(number.i, most));
}

double tn_onnx_float_at(const tn_onnx_value *x, int index) {
  return tin_dtype_is_float(x->dtype) ? x->numbers[index].f : (double)x->numbers[index].i;
}

const tn_onnx_value *tn_onnx_note_symbols(tn_onnx_value *x) {
  for (int i = 0; x && i < x->count; i++) {
    if (x->numbers[i].i == TIN_DIM_INVALID) return NULL;
    x->is_symbolic |= tin_dim_is_symbolic(x->numbers[i].i);
  }
  return x;
}

static tin_tensor *stack_dims(const tn_onnx_value *x) {
  tin_tensor **each = TN_NEW(tin_tensor *, x->count);
  for (int i = 0; each && i < x->count; i++) each[i] = tin_cast(tin_from_dim(x->numbers[i].i), x->dtype);
  tin_tensor *stacked = !each ? NULL : x->count == 1 ? each[0] : tin_stack(each, x->count, 0);
  tn_free(each);
  return tin_reshape(stacked, x->shape, x->rank);
}

static bool is_uniform(const tn_onnx_value *x) {
  for (int i = 1; i < x->count; i++)
    if (x->numbers[i].i != x->numbers[0].i) return false;
  return x->count > 0;
}

static tin_tensor *upload(const tn_onnx_value *x, const char *device) {
  void *data = tn_alloc((size_t)x->count, (size_t)tin_dtype_size(x->dtype));
  if (!data) return NULL;
  for (int i = 0; i < x->count; i++) tin_scalar_store(x->dtype, data, i, x->numbers[i]);
  tin_tensor *tensor = tin_from_data(data, x->shape, x->rank, x->dtype, device);
  tn_free(data);
  return tensor;
}

tin_tensor *tn_onnx_to_tensor(const tn_onnx_value *x, const char *device) {
  if (!x) return NULL;
  if (x->items) return tn_fail(TIN_ERR_TYPE, "a sequence is given where a tensor is wanted");
  if (x->tensor && !x->bits) return x->tensor;
  if (x->tensor) {
    tn_onnx_dims shape = tn_onnx_dims_of(x->shape, x->rank);
    tin_tensor *fields = tin_narrow(tin_unpack_bits(x->tensor, x->bits), 0, 0, tn_onnx_product(&shape, 0, x->rank));
    return tin_reshape(fields, x->shape, x->rank);
  }
  if (x->is_symbolic) return stack_dims(x);
  if (!is_uniform(x)) return upload(x, device);
  tin_tensor *number = tin_const(x->numbers[0], x->dtype);
  return x->rank ? tin_expand(number, x->shape, x->rank) : number;
}

const tn_onnx_value *tn_onnx_read(tn_arena *arena, const tn_onnx_value *x) {
  tin_tensor *tensor = tn_onnx_to_tensor(x, NULL);
  if (!tensor) return NULL;
  if (!tn_onnx_is_small(x->shape, x->rank, READ_LIMIT))
    return tn_fail(TIN_ERR_VALUE, "a list of sizes or settings must have a plain length of at most %d", READ_LIMIT);
  tin_scalar *numbers;
  tn_onnx_value *host = tn_onnx_new_host(arena, x->dtype, x->shape, x->rank, &numbers);
  size_t bytes = host ? (size_t)host->count * (size_t)tin_dtype_size(x->dtype) : 0;
  void *data = host ? tn_arena_alloc(arena, bytes, 1) : NULL;
  if (!data || tin_read(tensor, data, bytes) != TIN_OK) return NULL;
  for (int i = 0; i < host->count; i++) numbers[i] = tin_scalar_load(x->dtype, data, i);
  return host;
}

/* Packing. */

enum { TENSOR, HOST_VALUE, SEQUENCE };

static bool add_word(tn_arena *arena, tn_onnx_packed *s, int64_t word) { return TN_ARENA_PUSH(arena, &s->words, word); }

bool tn_onnx_pack(tn_arena *arena, tn_onnx_packed *s, const tn_onnx_value *x) {
  if (x->items) {
    bool ok = add_word(arena, s, SEQUENCE) && add_word(arena, s, x->count);
    for (int i = 0; ok && i < x->count; i++) ok = tn_onnx_pack(arena, s, x->items[i]);
    return ok;
  }
  if (!x->numbers || x->is_symbolic) {
    tin_tensor *tensor = tn_onnx_to_tensor(x, NULL);
    return tensor && add_word(arena, s, TENSOR) && TN_ARENA_PUSH(arena, &s->tensors, tensor);
  }
  bool ok = add_word(arena, s, HOST_VALUE) && add_word(arena, s, x->dtype) && add_word(arena, s, x->rank);
  for (int i = 0; ok && i < x->rank; i++) ok = add_word(arena, s, x->shape[i]);
  for (int i = 0; ok && i < x->count; i++) ok = add_word(arena, s, x->numbers[i].i);
  return ok;
}

const tn_onnx_value *tn_onnx_unpack(tn_arena *arena, tn_onnx_cursor *at) {
  int64_t kind = *at->word++;
  if (kind == TENSOR) return tn_onnx_of_tensor(arena, *at->tensor++);
  if (kind == SEQUENCE) {
    const tn_onnx_value **items, *sequence = tn_onnx_new_sequence(arena, (int)*at->word++, &items);
    for (int i = 0; sequence && i < sequence->count; i++)
      if (!(items[i] = tn_onnx_unpack(arena, at))) return NULL;
    return sequence;
  }
  tin_scalar *numbers;
  const tn_onnx_value *x = tn_onnx_new_host(arena, (tin_dtype)at->word[0], at->word + 2, (int)at->word[1], &numbers);
  at->word += 2 + at->word[1];
  for (int i = 0; x && i < x->count; i++) numbers[i].i = *at->word++;
  return x;
}

bool tn_onnx_outlive(tin_scope scope, tn_onnx_packed *packed) {
  tin_tuple *kept = tin_scope_return(scope, tin_tuple_of(packed->tensors.at, packed->tensors.count));
  for (int i = 0; kept && i < packed->tensors.count; i++) packed->tensors.at[i] = tin_tuple_get(kept, i);
  return kept;
}
