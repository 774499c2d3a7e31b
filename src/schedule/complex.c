/* Lowers complex values to reals, so that no later stage and no back end knows of them.
 *
 * Arithmetic has been spelled out by now, so what is left only moves, picks or adds up values, and is done to each
 * part. Memory holds a complex tensor *interleaved*: as a real one with a last axis of size 2. */
#include "schedule/scheduler.h"

/* What stands for a node. Any but a complex one has only `whole`. */
typedef struct lowered {
  tn_node *parts[2];
  tn_node *whole; /* interleaved; NULL if that is made from the parts */
} lowered;

typedef struct complex_lowering {
  tn_arena *arena;
  tn_map position; /* of each node, from 1 */
  lowered *all;
} complex_lowering;

static const lowered *form_of(const complex_lowering *l, const tn_node *node) {
  return &l->all[(intptr_t)tn_map_get(&l->position, node) - 1];
}

/* `op` on `x`, with the shape of `like` and then `last` as its args. */
static tn_node *with_last_axis(tin_op op, tn_node *x, const tn_node *like, int64_t last) {
  int64_t shape[TIN_MAX_RANK + 1];
  for (int axis = 0; axis <= like->rank; axis++) shape[axis] = axis < like->rank ? like->shape[axis] : last;
  return tn_apply(op, x, shape, like->rank + 1);
}

static tn_node *plane(tn_node *whole, int part) {
  if (!whole) return NULL;
  int64_t bounds[2 * TIN_MAX_RANK] = {0};
  int last = whole->rank - 1;
  for (int axis = 0; axis <= last; axis++) bounds[2 * axis + 1] = axis < last ? whole->shape[axis] : 1;
  bounds[2 * last] = part;
  return tn_apply(TIN_OP_RESHAPE, tn_apply(TIN_OP_SHRINK, whole, bounds, 2 * whole->rank), whole->shape, last);
}

static lowered from_whole(tn_node *whole) { return (lowered){{plane(whole, 0), plane(whole, 1)}, whole}; }

static tn_node *whole_of(const lowered *z) {
  if (z->whole) return z->whole;
  tn_node *iota = tn_node_make(&(tn_node_spec){TIN_OP_IOTA, TIN_INT32, .n_args = 1, .args = (int64_t[]){2}});
  tn_node *src[] = {tn_binary(TIN_OP_LT, iota, tn_const_int(TIN_INT32, 1)), z->parts[0], z->parts[1]};
  for (int i = 0; i < 3; i++)
    src[i] =
        with_last_axis(TIN_OP_EXPAND, i ? with_last_axis(TIN_OP_RESHAPE, src[i], src[i], 1) : src[i], z->parts[0], 2);
  return tn_where(src[0], src[1], src[2]);
}

/* The parts may be the planes of one tensor, as they are after tin_as_complex. */
static lowered from_parts(tn_node *real, tn_node *imag) {
  lowered z = {{real, imag}};
  if (!real || real->op != TIN_OP_RESHAPE || real->src[0]->op != TIN_OP_SHRINK) return z;
  tn_node *whole = real->src[0]->src[0];
  if (whole->shape[whole->rank - 1] == 2 && plane(whole, 0) == real && plane(whole, 1) == imag) z.whole = whole;
  return z;
}

/* `node` on one part of each complex operand, or on the whole of it for -1. */
static tn_node *rebuild(const complex_lowering *l, tn_node *node, int part) {
  tn_node **edges = TN_ARENA_NEW(l->arena, tn_node *, node->n_edges + 1);
  for (int i = 0; edges && i < node->n_edges; i++) {
    /* A call's body is lowered when it is scheduled itself. */
    const lowered body = {.whole = node->src[0]};
    const lowered *operand = node->op == TIN_OP_CALL && i == 0 ? &body : form_of(l, node->src[i]);
    edges[i] = part >= 0 && operand->parts[0] ? operand->parts[part] : whole_of(operand);
  }
  if (!edges || !tn_is_complex(node->dtype)) return edges ? tn_with_edges(node, edges) : NULL;
  return tn_node_make(&(tn_node_spec){node->op, tn_part_dtype(node->dtype), node->n_src, node->n_args, edges,
                                      node->args, node->op == TIN_OP_COPY ? node->placement : NULL, node->payload});
}

static tn_node *leaf(const tn_node *node) {
  int64_t args[TIN_MAX_RANK + 2];
  for (int i = 0; i <= node->n_args; i++) args[i] = i < node->n_args ? node->args[i] : 2;
  return tn_node_make(&(tn_node_spec){node->op, tn_part_dtype(node->dtype), .n_args = node->n_args + 1, .args = args,
                                      .placement = node->placement});
}

static tn_node *view_over(const tn_node *view, tn_node *base) {
  return tn_is_movement(view->op) ? tn_apply(view->op, view_over(view->src[0], base), view->args, view->n_args) : base;
}

static tn_node *stored(tn_node *base, tn_node *view, tn_node *value) {
  tn_node *store = tn_node_make(&(tn_node_spec){TIN_OP_STORE, .n_src = 2, .src = (tn_node *[]){view, value}});
  return tn_node_make(&(tn_node_spec){TIN_OP_AFTER, .n_src = 2, .src = (tn_node *[]){base, store}});
}

static tn_node *write(const complex_lowering *l, const tn_node *after) {
  tn_node *base = form_of(l, after->src[0])->whole, *view = after->src[1]->src[0], *value = after->src[1]->src[1];
  if (view == after->src[0] && value->rank == view->rank) return stored(base, base, whole_of(form_of(l, value)));
  for (int part = 0; part < 2; part++)
    base = stored(base, view_over(view, plane(base, part)), form_of(l, value)->parts[part]);
  return base;
}

static lowered lower_complex(const complex_lowering *l, tn_node *node) {
  if (node->op == TIN_OP_PARAM || node->op == TIN_OP_EMPTY) return from_whole(leaf(node));
  const lowered *x = form_of(l, node->src[0]);
  switch (node->op) {
  case TIN_OP_COMPLEX: {
    tn_node *parts[2];
    for (int i = 0; i < 2; i++) {
      parts[i] = form_of(l, node->src[i])->whole;
      if (parts[i]->rank < node->rank) parts[i] = tn_apply(TIN_OP_EXPAND, parts[i], node->shape, node->rank);
    }
    return from_parts(parts[0], parts[1]);
  }
  case TIN_OP_AFTER: return from_whole(node->src[1]->op == TIN_OP_CALL ? rebuild(l, node, -1) : write(l, node));
  case TIN_OP_CONTIGUOUS:
  case TIN_OP_COPY: return from_whole(rebuild(l, node, -1));
  case TIN_OP_RESHAPE:
    if (x->whole) return from_whole(with_last_axis(TIN_OP_RESHAPE, x->whole, node, 2));
    break;
  default: break;
  }
  return (lowered){{rebuild(l, node, 0), rebuild(l, node, 1)}};
}

static bool lower_node(const complex_lowering *l, tn_node *node, lowered *form) {
  if (tn_is_complex(node->dtype)) {
    if (node->rank == TIN_MAX_RANK)
      return tn_fail(TIN_ERR_VALUE, "a complex tensor can have at most %d axes", TIN_MAX_RANK - 1);
    *form = lower_complex(l, node);
    return form->parts[0] && form->parts[1];
  }
  if (node->op == TIN_OP_REAL || node->op == TIN_OP_IMAG)
    form->whole = form_of(l, node->src[0])->parts[node->op == TIN_OP_IMAG];
  else
    form->whole = node->op == TIN_OP_STORE && tn_is_complex(node->src[0]->dtype) ? node : rebuild(l, node, -1);
  return form->whole != NULL;
}

static bool has_complex(const tn_nodes *nodes) {
  for (int i = 0; i < nodes->count; i++)
    if (tn_is_complex(nodes->at[i]->dtype)) return true;
  return false;
}

static bool lower_graph(complex_lowering *l, const tn_nodes *order, tn_node **roots, int n_roots) {
  if (!(l->all = TN_ARENA_NEW(l->arena, lowered, order->count))) return false;
  for (int i = 0; i < order->count; i++) {
    tn_node *node = order->at[i];
    if (!lower_node(l, node, &l->all[i]) || !tn_map_set(&l->position, node, (void *)(intptr_t)(i + 1))) return false;
  }
  for (int i = 0; i < n_roots; i++)
    if (!(roots[i] = whole_of(form_of(l, roots[i])))) return false;
  return true;
}

bool tn_lower_complex(tn_arena *arena, tn_node **roots, int n_roots) {
  tn_nodes order = {0};
  complex_lowering l = {arena};
  bool ok =
      tn_toposort(roots, n_roots, false, &order) && (!has_complex(&order) || lower_graph(&l, &order, roots, n_roots));
  tn_free(order.at);
  tn_map_free(&l.position);
  return ok;
}
