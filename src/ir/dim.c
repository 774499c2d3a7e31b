/* Dims, and the variables that make them symbolic.
 *
 * A symbolic dim names a slot of a table, and the generation of that slot. So a handle whose node has died, or a
 * garbage negative size, is found out by a look-up and never followed as a pointer. */
#include "ir/internal.h"

#include "tinsmith/dim.h"

#include <inttypes.h>

enum { SLOT_BITS = 31, GENERATIONS = 1 << 30 };

typedef struct dim_slot {
  tn_node *node;
  int generation; /* from 1, so that no handle is TN_DIM_INVALID */
  int next_free;
} dim_slot;

static TN_LIST(dim_slot) slots;
static int first_free = -1;

static int slot_of(tin_dim dim) { return (int)(dim & (((int64_t)1 << SLOT_BITS) - 1)); }

tn_node *tn_dim_node(tin_dim dim) {
  if (!tn_dim_is_symbolic(dim) || slot_of(dim) >= slots.count) return NULL;
  tn_node *node = slots.at[slot_of(dim)].node;
  return node && node->as_dim == dim && node->object.references > 0 ? node : NULL;
}

void tn_dim_forget(tin_dim dim) {
  dim_slot *slot = &slots.at[slot_of(dim)];
  *slot = (dim_slot){NULL, slot->generation % GENERATIONS + 1, first_free};
  first_free = slot_of(dim);
}

static tin_dim constant_dim(__int128 value) {
  if (value >= INT64_MIN / 2 && value <= INT64_MAX) return (tin_dim)value;
  tin_fail(TIN_ERR_VALUE, "a size or offset of %.0f is too large: it overflows", (double)value);
  return TN_DIM_INVALID;
}

tin_dim tn_dim(tn_node *index) {
  if (!index) return TN_DIM_INVALID;
  if (index->op == TIN_OP_CONST) return constant_dim(index->args[0]);
  if (index->as_dim) return index->as_dim;

  if (first_free < 0) {
    if (!TN_PUSH(&slots, (dim_slot){NULL, 1, -1})) return TN_DIM_INVALID;
    first_free = slots.count - 1;
  }
  dim_slot *slot = &slots.at[first_free];
  index->as_dim = INT64_MIN + ((int64_t)slot->generation << SLOT_BITS) + first_free;
  slot->node = index;
  first_free = slot->next_free;
  return index->as_dim;
}

tn_node *tn_index(tin_dim value) {
  if (!tn_dim_is_symbolic(value)) return tn_const_int(TIN_INDEX, value);
  tn_node *node = tn_dim_node(value);
  if (node) return tn_to_pool(tn_ref(node));
  if (value == TN_DIM_INVALID && tin_error_kind() != TIN_OK) return NULL;
  return tn_fail(TIN_ERR_VALUE, "%" PRId64 " is neither a size nor a symbolic dim that is still alive", value);
}

static bool both_constant(tin_dim a, tin_dim b) { return !tn_dim_is_symbolic(a) && !tn_dim_is_symbolic(b); }

tin_dim tn_dim_add(tin_dim a, tin_dim b) {
  return both_constant(a, b) ? constant_dim((__int128)a + b) : tn_dim(tn_add(tn_index(a), tn_index(b)));
}

tin_dim tn_dim_sub(tin_dim a, tin_dim b) {
  return both_constant(a, b) ? constant_dim((__int128)a - b) : tn_dim(tn_sub(tn_index(a), tn_index(b)));
}

tin_dim tn_dim_mul(tin_dim a, tin_dim b) {
  return both_constant(a, b) ? constant_dim((__int128)a * b) : tn_dim(tn_mul(tn_index(a), tn_index(b)));
}

tin_dim tn_dim_floordiv(tin_dim a, tin_dim b) {
  return both_constant(a, b) ? constant_dim(tn_floor_divide(a, b)) : tn_dim(tn_floordiv(tn_index(a), tn_index(b)));
}

tin_dim tn_dim_product(const tin_dim *dims, int count) {
  tin_dim product = 1;
  for (int i = 0; i < count; i++) product = tn_dim_mul(product, dims[i]);
  return product;
}

/* A number that is no live handle stands for itself, and so reads as a negative size. */
static tn_range range_of_handle(tin_dim dim) {
  tn_entry entry = tn_enter();
  const tn_node *node = tn_dim_node(dim);
  tn_range range = node ? tn_range_of(node) : (tn_range){dim, dim};
  tn_leave(entry);
  return range;
}

int64_t tn_dim_lo(tin_dim dim) { return tn_dim_is_symbolic(dim) ? range_of_handle(dim).lo : dim; }

int64_t tn_dim_hi(tin_dim dim) { return tn_dim_is_symbolic(dim) ? range_of_handle(dim).hi : dim; }

/* Variables. Their names are interned, since a node compares its payload by identity. */

typedef struct variable_name {
  tn_object object;
  struct variable_name *next;
  char text[];
} variable_name;

static variable_name *live_names;

static void destroy_name(tn_object *object) {
  variable_name **link = &live_names;
  while (&(*link)->object != object) link = &(*link)->next;
  *link = (*link)->next;
  tn_free(object);
}

static const tn_class name_class = {"variable name", destroy_name};

static tn_object *intern_name(const char *text) {
  for (variable_name *name = live_names; name; name = name->next)
    if (name->object.references > 0 && strcmp(name->text, text) == 0) return tn_to_pool(tn_ref(name));
  size_t size = strlen(text) + 1;
  variable_name *name = tn_object_new(&name_class, sizeof *name + size);
  if (!name) return NULL;
  memcpy(name->text, text, size);
  name->next = live_names;
  live_names = name;
  return tn_to_pool(name);
}

static tn_node *make_variable(tn_object *name, const int64_t *args, int n_args) {
  if (!name) return NULL;
  return tn_node_make(&(tn_node_spec){.op = TIN_OP_VARIABLE, .n_args = n_args, .args = args, .payload = name});
}

tn_node *tn_variable(const char *name, int64_t lo, int64_t hi) {
  if (!name) return tn_fail(TIN_ERR_VALUE, "variable: the name is NULL");
  if (lo > hi)
    return tn_fail(TIN_ERR_VALUE, "variable: the bounds of \"%s\", %" PRId64 " to %" PRId64 ", are empty", name, lo,
                   hi);
  return make_variable(intern_name(name), TIN_INTS(lo, hi));
}

int64_t tn_size_class(int64_t value) {
  int64_t bound = 1024;
  while (bound < value && bound < TN_UNBOUNDED / 16) bound *= 16;
  return TN_MAX(value > TIN_UNBOUNDED ? bound : TN_MIN(bound, TIN_UNBOUNDED - 1), value);
}

tn_node *tn_variable_bind(tn_node *variable, int64_t value) {
  if (!variable) return NULL;
  if (variable->op != TIN_OP_VARIABLE) return tn_fail(TIN_ERR_VALUE, "bind: only a variable can be given a value");
  int64_t lo = variable->args[0], hi = variable->args[1];
  if (value < lo || value > hi)
    return tn_fail(TIN_ERR_VALUE, "bind: %" PRId64 " is outside the bounds of \"%s\", %" PRId64 " to %" PRId64, value,
                   tn_variable_name(variable), lo, hi);
  if (hi == TIN_UNBOUNDED && lo >= 0) {
    lo = TN_MAX(lo, value > 0);
    hi = value > 0 ? tn_size_class(value) : 0;
  }
  return make_variable(variable->payload, TIN_INTS(lo, hi, value));
}

const char *tn_variable_name(const tn_node *variable) {
  const tn_object *name = variable->payload;
  return name && name->cls == &name_class ? ((const variable_name *)name)->text : "variable";
}
