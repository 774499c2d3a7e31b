/* Symbolic sizes as the public API has them: handles that belong to a scope. */
#include "tensor/build.h"
#include "tensor/observer.h"
#include "tensor/storage.h"

#include <inttypes.h>
#include <string.h>

/* Ends a public entry, and hands the node behind a symbolic result to the user's scope. */
static tin_dim leave_with_dim(const char *op, tn_entry entry, tn_node *index) {
  tin_dim dim = index ? tn_dim(index) : TIN_DIM_INVALID;
  if (dim != TIN_DIM_INVALID && tn_dim_is_symbolic(dim) && !tn_to_scope(tn_ref(index))) dim = TIN_DIM_INVALID;
  tn_leave(entry);
  if (dim == TIN_DIM_INVALID) tn_failure(op);
  return dim;
}

tin_dim tin_variable(const char *name, int64_t lo, int64_t hi) {
  tn_entry entry = tn_enter();
  return leave_with_dim("variable", entry, name ? tn_variable(name, lo, hi) : NULL);
}

tin_dim tin_bind(tin_dim variable, int64_t value) {
  tn_entry entry = tn_enter();
  tn_node *bound = tn_variable_bind(tn_index(variable), value);
  return leave_with_dim("bind", entry, bound && tn_report_binding(bound) ? bound : NULL);
}

bool tin_dim_is_symbolic(tin_dim dim) { return tn_dim_is_symbolic(dim); }

static int64_t bound_of(int64_t (*bound)(tin_dim), tin_dim dim) {
  if (!tn_dim_is_symbolic(dim)) return dim;
  tn_entry entry = tn_enter();
  int64_t value = bound(dim);
  tn_leave(entry);
  return value;
}

int64_t tin_dim_lo(tin_dim dim) { return bound_of(tn_dim_lo, dim); }

int64_t tin_dim_hi(tin_dim dim) { return bound_of(tn_dim_hi, dim); }

tin_status tin_dim_value(tin_dim dim, int64_t *value) {
  if (!value) return tn_failure("dim_value");
  if (tn_dim_is_symbolic(dim)) TN_TRY(tn_report_read("dim_value"));
  tn_entry entry = tn_enter();
  tn_node *index = tn_index(dim);
  return tn_leave_status(entry, index ? tn_index_evaluate(index, NULL, value) : tn_failure("dim_value"));
}

static tin_dim compute(const char *op, tn_node *(*build)(tn_node *, tn_node *), tin_dim a, tin_dim b) {
  tn_entry entry = tn_enter();
  return leave_with_dim(op, entry, build(tn_index(a), tn_index(b)));
}

/* Plain integers, which nearly all dims are, need neither nodes nor the lock. */
static bool are_plain(tin_dim a, tin_dim b) { return !tn_dim_is_symbolic(a) && !tn_dim_is_symbolic(b); }

tin_dim tin_dim_add(tin_dim a, tin_dim b) {
  return are_plain(a, b) ? tn_dim_add(a, b) : compute("dim_add", tn_add, a, b);
}

tin_dim tin_dim_sub(tin_dim a, tin_dim b) {
  return are_plain(a, b) ? tn_dim_sub(a, b) : compute("dim_sub", tn_sub, a, b);
}

tin_dim tin_dim_mul(tin_dim a, tin_dim b) {
  return are_plain(a, b) ? tn_dim_mul(a, b) : compute("dim_mul", tn_mul, a, b);
}

tin_dim tin_dim_floordiv(tin_dim a, tin_dim b) { return compute("dim_floordiv", tn_floordiv, a, b); }

tin_dim tin_dim_mod(tin_dim a, tin_dim b) { return compute("dim_mod", tn_mod, a, b); }

tin_dim tin_dim_max(tin_dim a, tin_dim b) { return are_plain(a, b) ? TN_MAX(a, b) : compute("dim_max", tn_max, a, b); }

tin_dim tin_dim_min(tin_dim a, tin_dim b) { return are_plain(a, b) ? TN_MIN(a, b) : compute("dim_min", tn_min, a, b); }

tin_tensor *tin_from_dim(tin_dim dim) {
  if (!tn_dim_is_symbolic(dim)) return tin_int(dim);
  if (!tn_check_dims("from_dim", &dim, 1)) return NULL;
  tn_entry entry = tn_enter();
  return tn_leave_with(entry, tn_tensor_new(tn_cast(tn_index(dim), TIN_WEAKINT)));
}

tn_node *tn_index_of(const tin_tensor *x) {
  const tn_version *version = tn_version_of(x->storage->node);
  if (x->rank > 0 || x->placement || !tin_dtype_is_int(x->dtype)) return NULL;
  if (tn_is_constant(version)) return tn_dim_is_symbolic(version->value.i) ? NULL : tn_index(version->value.i);
  const tn_node *cast = version->expression;
  return cast && cast->op == TIN_OP_CAST && cast->src[0]->dtype == TIN_INDEX ? cast->src[0] : NULL;
}

tin_dim tin_as_dim(tin_tensor *x) {
  tn_entry entry = tn_enter();
  tn_node *index = x ? tn_index_of(x) : NULL;
  if (x && !index)
    tin_fail(TIN_ERR_TYPE, "as_dim: this %s tensor of shape %s is not made of integers and variables alone",
             tin_dtype_name(x->dtype), tn_shape_of(x).text);
  return leave_with_dim("as_dim", entry, index);
}

/* A size is a small expression. */
static bool has_found_size(const tn_node *index) {
  if (index->op == TIN_OP_VARIABLE) return strncmp(tn_variable_name(index), TN_FOUND_SIZE, strlen(TN_FOUND_SIZE)) == 0;
  for (int i = 0; i < index->n_src; i++)
    if (index->src[i]->symbolic && has_found_size(index->src[i])) return true;
  return false;
}

bool tn_is_found_size(tin_dim dim) {
  if (!tn_dim_is_symbolic(dim)) return false;
  tn_entry entry = tn_enter();
  bool is_found = tn_dim_node(dim) && has_found_size(tn_dim_node(dim));
  tn_leave(entry);
  return is_found;
}

static bool require_at_most(const char *op, tin_dim a, tin_dim b) {
  tn_node *room = tn_sub(tn_index(b), tn_index(a));
  if (!room) return false;
  if (room->lo >= 0) return true;

  /* Nothing can be computed with a variable that has no value, so it needs no check. */
  int64_t value = room->hi;
  bool was_muted = tn_mute_errors(true);
  bool is_bound = tn_index_evaluate(room, NULL, &value) == TIN_OK;
  tn_mute_errors(was_muted);
  if (TN_MIN(value, room->hi) < 0)
    return tn_fail(TIN_ERR_VALUE, "%s: a size or a position is out of range by %" PRId64 ": %s must be in order", op,
                   -TN_MIN(value, room->hi), tn_shape_text(TIN_DIMS(a, b)).text);
  return !is_bound || tn_report_requirement(room);
}

bool tn_require_at_most(const char *op, tin_dim a, tin_dim b) {
  if (are_plain(a, b) && a <= b) return true;
  tn_entry entry = tn_enter();
  bool holds = require_at_most(op, a, b);
  tn_leave(entry);
  return holds;
}
