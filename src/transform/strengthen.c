/* Giving weak values a width. A weak expression is computed in the default type, except for a user of a 64-bit type,
 * which gets it computed in 64 bits: where(c, 0.1, 0.2) + x must not round to float32 if x is float64. */
#include "tensor/build.h"
#include "tensor/order.h"
#include "tensor/tensor.h"
#include "transform/lower.h"

typedef struct widths {
  tn_order order;
  tn_node **narrow, **wide; /* for each node; the same node twice if it is not weak */
} widths;

static tin_dtype wide_dtype(tin_dtype weak) { return weak == TIN_WEAKINT ? TIN_INT64 : TIN_FLOAT64; }

static tn_node *form_of(const widths *all, tn_node *const *forms, const tn_node *node) {
  return forms[tn_order_find(&all->order, node)];
}

static tn_node *strong_cast(const widths *all, tn_node *cast, tin_dtype dtype) {
  tn_node *x = cast->src[0];
  if (x->op == TIN_OP_CONST) return tn_cast(x, dtype);
  if (x->op == TIN_OP_CAST && x->dtype == TIN_WEAKINT && x->src[0]->dtype == TIN_INDEX) x = x->src[0];
  return tn_cast(form_of(all, tin_dtype_size(dtype) == 8 ? all->wide : all->narrow, x), dtype);
}

/* `node` in `dtype`, with operands from `forms`. */
static tn_node *retyped(const widths *all, tn_node *const *forms, tn_node *node, tin_dtype dtype) {
  switch (node->op) {
  case TIN_OP_CAST: return strong_cast(all, node, dtype);
  case TIN_OP_CONST: return tn_cast(node, dtype);
  default: break;
  }
  if (node->dtype == dtype) return tn_order_rebuild(&all->order, forms, node);
  tn_node *src[3];
  for (int i = 0; i < node->n_src; i++) src[i] = form_of(all, forms, node->src[i]);
  return tn_node_make(&(tn_node_spec){.op = node->op,
                                      .dtype = dtype,
                                      .n_src = node->n_src,
                                      .src = src,
                                      .n_args = node->n_args,
                                      .args = node->args,
                                      .placement = node->placement});
}

static bool is_memory(tin_op op) {
  return op == TIN_OP_PARAM || op == TIN_OP_EMPTY || op == TIN_OP_AFTER || op == TIN_OP_SCALAR;
}

static bool strengthen_node(const widths *all, int position) {
  tn_node *node = all->order.nodes.at[position];
  tn_node *narrow = retyped(all, all->narrow, node, tn_strong_dtype(node->dtype)), *wide = narrow;
  if (tn_is_weak(node->dtype))
    wide = is_memory(node->op) ? tn_cast(narrow, wide_dtype(node->dtype))
                               : retyped(all, all->wide, node, wide_dtype(node->dtype));
  all->narrow[position] = narrow;
  all->wide[position] = wide;
  return narrow && wide;
}

bool tn_strengthen(tn_node **roots, int n_roots) {
  widths all = {0};
  bool ok = true;
  for (int i = 0; ok && i < n_roots; i++) ok = tn_order_add(&all.order, roots[i], tn_plain_edges, NULL);
  int count = all.order.nodes.count;
  ok = ok && (all.narrow = TN_SCRATCH(tn_node *, count)) && (all.wide = TN_SCRATCH(tn_node *, count));
  for (int i = 0; ok && i < count; i++) ok = strengthen_node(&all, i);
  for (int i = 0; ok && i < n_roots; i++) roots[i] = form_of(&all, all.narrow, roots[i]);
  tn_order_free(&all.order);
  return ok;
}
