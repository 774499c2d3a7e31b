/* The primitives that make complex tensors and take them apart. */
#include "tensor/build.h"
#include "tensor/equal_sizes.h"
#include "tensor/storage.h"
#include "tinsmith/complex_numbers.h"

void *tn_refuse_complex(const char *op, tin_dtype dtype) {
  return tn_fail(TIN_ERR_TYPE, "%s: is not defined for %s; take real, imag or abs first", op, tin_dtype_name(dtype));
}

bool tn_is_plain_complex(const tin_tensor *x) {
  if (tin_dtype_of(x) != TIN_COMPLEX128) return false;
  tn_entry entry = tn_enter();
  bool is_plain = tn_version_of(x->storage->node)->wide_number;
  tn_leave(entry);
  return is_plain;
}

tin_tensor *tin_complex(tin_tensor *real, tin_tensor *imag) {
  tin_dim shape[TIN_MAX_RANK];
  int rank;
  if (!tn_broadcast_shape("complex", TIN_TENSORS(real, imag), shape, &rank) ||
      !tn_check_devices("complex", TIN_TENSORS(real, imag)))
    return NULL;
  tin_dtype given = tn_promoted_dtype(real, imag);
  if (tn_is_complex(given)) return tn_refuse_complex("complex", given);
  bool is_plain = tn_is_weak(given) && rank == 0 && !real->placement && !imag->placement;
  tin_dtype part = is_plain || tn_strong_dtype(given) == TIN_FLOAT64 ? TIN_FLOAT64 : TIN_FLOAT32;

  tn_entry entry = tn_enter();
  tn_node *x = tn_expanded(tn_cast(tn_node_of(tn_with_equal_sizes(real, shape, rank)), part), shape, rank);
  tn_node *y = tn_expanded(tn_cast(tn_node_of(tn_with_equal_sizes(imag, shape, rank)), part), shape, rank);
  tin_tensor *z = tn_tensor_new(tn_binary(TIN_OP_COMPLEX, x, y));
  if (z) tn_version_of(z->storage->node)->wide_number = is_plain;
  return tn_leave_with(entry, z);
}

static tin_tensor *part_of(const char *name, tin_op op, tin_tensor *x) {
  if (!tn_check_tensor(name, x)) return NULL;
  tn_entry entry = tn_enter();
  tn_node *node = tn_node_of(x);
  if (tn_is_complex(x->dtype))
    node = tn_unary(op, node);
  else if (op == TIN_OP_IMAG)
    node = tn_placed(tn_filled_like(node, 0), x->placement);
  return tn_leave_with(entry, tn_tensor_new(node));
}

tin_tensor *tin_real(tin_tensor *x) { return part_of("real", TIN_OP_REAL, x); }

tin_tensor *tin_imag(tin_tensor *x) { return part_of("imag", TIN_OP_IMAG, x); }
