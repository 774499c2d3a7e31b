#include "tensor/equal_sizes.h"

#include "ir/index.h"
#include "tinsmith/movement.h"

_Thread_local bool tn_assumes_equal_sizes;

bool tn_is_assumed_equal(tin_dim a, tin_dim b) {
  if (!tn_assumes_equal_sizes || !(tn_dim_is_symbolic(a) || tn_dim_is_symbolic(b))) return false;
  int64_t difference;
  tn_entry entry = tn_enter();
  bool was_muted = tn_mute_errors(true);
  bool agree = tn_index_evaluate(tn_sub(tn_index(a), tn_index(b)), NULL, &difference) == TIN_OK && difference == 0;
  tn_mute_errors(was_muted);
  tn_leave(entry);
  return agree && tn_require_at_most("export", a, b) && tn_require_at_most("export", b, a);
}

tin_tensor *tn_with_equal_sizes(tin_tensor *x, const tin_dim *shape, int rank) {
  if (!x || !tn_assumes_equal_sizes || tin_rank(x) > rank) return x;
  tin_dim sizes[TIN_MAX_RANK];
  bool changes = false;
  for (int axis = 0; axis < tin_rank(x); axis++) {
    tin_dim own = tin_size(x, axis), other = shape[rank - tin_rank(x) + axis];
    sizes[axis] = own != other && own != 1 && tn_is_assumed_equal(own, other) ? other : own;
    changes |= sizes[axis] != own;
  }
  return changes ? tin_shrink_to(x, sizes, tin_rank(x)) : x;
}

tin_dim tn_simpler_size(tin_dim a, tin_dim b) {
  if (!tn_dim_is_symbolic(a) || !tn_dim_is_symbolic(b)) return tn_dim_is_symbolic(a) ? b : a;
  return tn_dim_node(b)->n_src < tn_dim_node(a)->n_src ? b : a;
}
