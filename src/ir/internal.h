/* What the files of src/ir share: the steps of making a node. */
#ifndef TN_IR_INTERNAL_H
#define TN_IR_INTERNAL_H

#include "ir/evaluate.h"
#include "ir/index.h"

static inline bool tn_arg_is_symbolic(tin_op op, const int64_t *args, int i) {
  return tn_dim_is_symbolic(args[i]) && tn_op_row(op)->first_dim >= 0 && i >= tn_op_row(op)->first_dim;
}

/* A shape on its way into a node. It lies in `dims`, or is borrowed from an operand. */
typedef struct tn_shape {
  int rank;
  const tin_dim *borrowed;
  tin_dim dims[TIN_MAX_RANK];
} tn_shape;

bool tn_infer_shape(const tn_node_spec *spec, tn_shape *shape);
/* TIN_AUTO for an op whose dtype must be given. */
tin_dtype tn_infer_dtype(const tn_node_spec *spec);
bool tn_infer_placement(const tn_node_spec *spec, const tn_placement **placement);
void tn_infer_bounds(tn_node *node);

static inline tn_node_spec tn_spec_of(const tn_node *node) {
  return (tn_node_spec){node->op,  node->dtype, node->n_src,     node->n_args,
                        node->src, node->args,  node->placement, node->payload};
}

/* Exactly this elementwise node, with no canonical form. */
static inline tn_node *tn_raw_binary(tin_op op, tn_node *a, tn_node *b) {
  return tn_node_make(&(tn_node_spec){.op = op, .n_src = 2, .src = (tn_node *[]){a, b}});
}

/* Frees the handle of a node that is dying. */
void tn_dim_forget(tin_dim dim);

/* Inclusive bounds, within TN_UNBOUNDED. Their arithmetic saturates. */
typedef struct tn_range {
  int64_t lo, hi;
} tn_range;
static inline int64_t tn_clip(__int128 bound) { return (int64_t)TN_MAX(-TN_UNBOUNDED, TN_MIN(bound, TN_UNBOUNDED)); }
static inline tn_range tn_range_of(const tn_node *node) { return (tn_range){node->lo, node->hi}; }
static inline tn_range tn_range_at(int64_t value) { return (tn_range){tn_clip(value), tn_clip(value)}; }
static inline bool tn_range_is_finite(tn_range range) { return range.lo > -TN_UNBOUNDED && range.hi < TN_UNBOUNDED; }
tn_range tn_range_add(tn_range a, tn_range b);
tn_range tn_range_mul(tn_range a, tn_range b);

#endif
