/* Writes a group out as a tin_kernel: plain data in which equal work has equal numbers, and so one digest. */
#include "ir/rewrite.h"
#include "schedule/scheduler.h"

#include <stdio.h>
#include <string.h>

typedef struct writer {
  tn_scheduler *s;
  tn_group *group;
  tn_array *const *arrays; /* by the number that a LOAD or STORE has */
  tin_kernel *kernel;
  tin_expr *exprs;
  tin_kernel_buffer *buffers;
  tn_node **scalars;
  tn_map expr_of; /* from a node to its tin_expr */
} writer;

static tn_node *store_node(tn_scheduler *s, const tn_output *output) {
  tn_node *predicate = output->predicate, *address = tn_address(s, output->array, output->point, NULL);
  tn_node *src[] = {address, output->expr, predicate};
  int64_t args[] = {output->array->id, output->combine};
  int n_src = tn_is_const(predicate, 1) ? 2 : 3;
  return tn_node_make(&(tn_node_spec){TIN_OP_STORE, TIN_VOID, .n_src = n_src, .src = src, .n_args = 2, .args = args});
}

static int number_of(const writer *w, const tn_node *node) {
  return (int)((const tin_expr *)tn_map_get(&w->expr_of, node) - w->exprs);
}

static int buffer_number(writer *w, const tn_node *access) {
  tn_array *array = w->arrays[access->args[0]];
  int number = 0;
  while (number < w->kernel->n_buffers && w->group->arguments.at[number] != array) number++;
  if (number == w->kernel->n_buffers && !TN_APPEND(w->s, &w->group->arguments, array))
    w->buffers[w->kernel->n_buffers++] = (tin_kernel_buffer){array->like->dtype, tn_max_elements(array->like),
                                                             .is_symbolic = tn_has_symbolic_size(array->like)};
  bool is_store = access->op == TIN_OP_STORE;
  w->buffers[number].written |= is_store;
  w->buffers[number].read |= !is_store || access->args[1] != TIN_OP_NONE;
  return number;
}

static tin_expr describe(writer *w, tn_node *node) {
  tin_expr e = {.op = node->op, .dtype = node->dtype, .src = {-1, -1, -1}};
  for (int i = 0; i < node->n_src; i++) {
    e.src[i] = number_of(w, node->src[i]);
    e.axes |= w->exprs[e.src[i]].axes;
  }
  if (node->dtype == TIN_INDEX) {
    e.lo = node->lo;
    e.hi = node->hi;
  }
  switch (node->op) {
  case TIN_OP_CONST: e.value = tn_const_value(node); break;
  case TIN_OP_AXIS:
    e.slot = (int)node->args[0];
    e.axes = TN_BIT(e.slot);
    break;
  case TIN_OP_SCALAR:
    e.slot = w->kernel->n_scalars++;
    w->scalars[e.slot] = node;
    break;
  case TIN_OP_STORE: e.combine = (tin_op)node->args[1]; /* fall through */
  case TIN_OP_LOAD: e.slot = buffer_number(w, node); break;
  case TIN_OP_REDUCE:
    e.combine = (tin_op)node->args[0];
    e.axes &= ~w->group->loops.inner;
    break;
  case TIN_OP_SCAN:
    e.combine = (tin_op)node->args[0];
    e.axes |= w->group->loops.inner;
    break;
  case TIN_OP_ARGSORT:
    e.value.i = node->args[0];
    e.axes |= w->group->loops.inner;
    break;
  case TIN_OP_END:
    e.slot = node->src[1]->op == TIN_OP_AXIS ? (int)node->src[1]->args[0] : -1;
    if (e.slot >= 0) e.src[1] = -1;
    break;
  default: break;
  }
  return e;
}

static int unwidened(const tin_kernel *k, int factor) {
  const tin_expr *e = &k->exprs[factor];
  return e->op == TIN_OP_CAST && e->dtype == TIN_FLOAT32 && tn_is_narrow_float(k->exprs[e->src[0]].dtype) ? e->src[0]
                                                                                                          : factor;
}

static bool find_contraction(tin_kernel *k, int sum) {
  const tin_expr *product = &k->exprs[k->exprs[sum].src[0]];
  if (k->exprs[sum].combine != TIN_OP_ADD || product->op != TIN_OP_MUL || k->n_kept < 1) return false;
  uint32_t kept = ~(uint32_t)0 >> (32 - k->n_kept);
  int a = unwidened(k, product->src[0]), b = unwidened(k, product->src[1]);
  uint32_t m = kept & k->exprs[a].axes & ~k->exprs[b].axes, n = kept & k->exprs[b].axes & ~k->exprs[a].axes;
  if (!m && !n) return false;
  /* Of the two, the one with the higher bit has the axis of the smaller stride. */
  k->contraction =
      m > n ? (tin_contraction){b, a, sum, kept & ~(m | n), n, m} : (tin_contraction){a, b, sum, kept & ~(m | n), m, n};
  return m && n;
}

/* Simplifying may have removed a reduction or a product, so the kind is read off the finished expressions. */
static bool classify(tin_kernel *k, uint32_t inner) {
  if (tn_is_ordered(k->kind)) return true;
  bool *after_reduce = TN_NEW(bool, k->n_exprs), is_rows = false;
  if (!after_reduce) return false;
  int n_reduces = 0, last_reduce = -1;
  for (int i = 0; i < k->n_exprs; i++) {
    const tin_expr *e = &k->exprs[i];
    for (int j = 0; j < 3 && e->src[j] >= 0; j++) after_reduce[i] |= after_reduce[e->src[j]];
    is_rows |= e->op == TIN_OP_STORE && (e->axes & inner);
    if (e->op != TIN_OP_REDUCE) continue;
    is_rows |= after_reduce[i];
    after_reduce[i] = true;
    n_reduces++;
    last_reduce = i;
  }
  tn_free(after_reduce);

  if (is_rows) {
    k->kind = TIN_KERNEL_ROWS;
  } else if (n_reduces == 0) {
    k->kind = TIN_KERNEL_MAP;
    k->n_axes = k->n_kept;
  } else {
    k->kind = n_reduces == 1 && find_contraction(k, last_reduce) ? TIN_KERNEL_CONTRACTION : TIN_KERNEL_REDUCE;
  }
  return true;
}

static double points_of(const tin_kernel *k, uint32_t axes) {
  double points = 1;
  for (int i = 0; i < k->n_axes; i++)
    if (axes & TN_BIT(i)) points *= (double)k->axes[i].size;
  return points;
}

static void estimate_work(tin_kernel *k, uint32_t inner) {
  double flops = 0, bytes = 0;
  for (int i = 0; i < k->n_exprs; i++) {
    const tin_expr *e = &k->exprs[i];
    if (e->op == TIN_OP_LOAD || e->op == TIN_OP_STORE) {
      const tin_kernel_buffer *buffer = &k->buffers[e->slot];
      bytes += TN_MIN(points_of(k, e->axes), (double)buffer->size) * tin_dtype_size(buffer->dtype);
    } else if (e->op == TIN_OP_REDUCE || e->op == TIN_OP_SCAN || e->op == TIN_OP_ARGSORT) {
      flops += points_of(k, e->axes | inner);
    } else if (e->src[0] >= 0 && e->dtype != TIN_INDEX && k->exprs[e->src[0]].dtype != TIN_INDEX &&
               e->op != TIN_OP_CAST && !(e->op == TIN_OP_AND && e->dtype == TIN_BOOL)) {
      flops += points_of(k, e->axes);
    }
  }
  k->flops = (int64_t)TN_MIN(flops, 0x1p62);
  k->bytes = (int64_t)TN_MIN(bytes, 0x1p62);
}

static bool name_kernel(tin_kernel *k, tn_arena *arena) {
  static const char *const kinds[] = {"map", "reduce", "rows", "contraction", "scan", "sort", "scatter", "loops"};
  tn_text text = {0};
  tn_text_add(&text, "%s", kinds[k->kind]);
  for (int i = 0; i < k->n_axes; i++)
    tn_text_add(&text, "%s%lld", i == k->n_kept ? "_over_" : "_", (long long)k->axes[i].size);
  char *name = text.failed ? NULL : TN_ARENA_NEW(arena, char, text.length + 1);
  if (name) memcpy(name, text.at, text.length);
  tn_text_free(&text);
  k->name = name;
  return name != NULL;
}

static bool write_kernel(writer *w, tn_node *const *roots, int n_stores, const tn_nodes *order) {
  tn_arena *arena = &w->s->schedule->arena;
  const tn_loops *loops = &w->group->loops;
  int n_accesses = 0, n_scalars = 0;
  for (int i = 0; i < order->count; i++) {
    n_accesses += order->at[i]->op == TIN_OP_LOAD || order->at[i]->op == TIN_OP_STORE;
    n_scalars += order->at[i]->op == TIN_OP_SCALAR;
  }
  tin_kernel *k = w->kernel = TN_ARENA_NEW(arena, tin_kernel, 1);
  int *stores = TN_ARENA_NEW(arena, int, n_stores);
  w->exprs = TN_ARENA_NEW(arena, tin_expr, order->count);
  w->buffers = TN_ARENA_NEW(arena, tin_kernel_buffer, n_accesses);
  w->scalars = TN_ARENA_NEW(arena, tn_node *, n_scalars);
  if (!k || !stores || !w->exprs || !w->buffers || !w->scalars) return false;
  *k = (tin_kernel){.kind = w->group->kind,
                    .n_axes = loops->count,
                    .buffers = w->buffers,
                    .n_exprs = order->count,
                    .exprs = w->exprs,
                    .n_stores = n_stores,
                    .stores = stores,
                    .allows_tf32 = w->group->first && w->group->first->allows_tf32};
  k->n_kept = loops->count - __builtin_popcount(loops->inner);

  for (int i = 0; i < order->count; i++) {
    w->exprs[i] = describe(w, order->at[i]);
    if (w->s->failed || !tn_map_set(&w->expr_of, order->at[i], &w->exprs[i])) return false;
  }
  for (int i = 0; i < n_stores; i++) stores[i] = number_of(w, roots[i]);
  tn_node *const *extent = roots + n_stores;
  for (int i = 0; i < loops->count; i++) {
    bool is_symbolic = tn_dim_is_symbolic(loops->extents[i]);
    k->axes[i] = (tin_axis){tn_dim_hi(loops->extents[i]), is_symbolic ? number_of(w, *extent++) : -1};
  }
  if (!classify(k, loops->inner) || !name_kernel(k, arena)) return false;
  estimate_work(k, loops->inner);
  tn_digest_kernel(k);

  w->group->step.kernel = k;
  w->group->step.scalars = w->scalars;
  w->group->step.n_scalars = k->n_scalars;
  return true;
}

/* `roots` has room for the extents after the stores. */
static bool write_group(tn_scheduler *s, tn_group *g, tn_array *const *arrays, tn_node **roots, int n_stores) {
  int n_roots = n_stores;
  for (int i = 0; i < g->loops.count; i++)
    if (tn_dim_is_symbolic(g->loops.extents[i]) && !(roots[n_roots++] = tn_index(g->loops.extents[i]))) return false;

  writer w = {.s = s, .group = g, .arrays = arrays};
  tn_nodes order = {0};
  bool ok = tn_toposort(roots, n_roots, false, &order) && write_kernel(&w, roots, n_stores, &order);
  tn_free(order.at);
  tn_map_free(&w.expr_of);
  return ok;
}

bool tn_build_kernel(tn_scheduler *s, tn_group *g) {
  tn_node **roots = TN_ARENA_NEW(&s->arena, tn_node *, g->outputs.count + TIN_MAX_AXES);
  if (!roots) return false;
  int n_stores = 0;
  for (int i = 0; i < g->outputs.count; i++) {
    const tn_array *array = g->outputs.at[i].array;
    if ((array->needed || array->slot >= 0) && !(roots[n_stores++] = store_node(s, &g->outputs.at[i]))) return false;
  }
  if (n_stores == 0) return true;
  if (!tn_rewrite(&tn_simplify_pass, roots, n_stores) ||
      !tn_arrange_axes(tn_target(s, g->step.device), g, roots, n_stores))
    return false;

  return write_group(s, g, s->arrays.at, roots, n_stores);
}

static bool find_loops(tn_node *statement, tn_loops *loops) {
  tn_nodes order = {0};
  bool ok = tn_toposort(&statement, 1, false, &order);
  for (int i = 0; ok && i < order.count; i++) {
    const tn_node *axis = order.at[i];
    if (axis->op != TIN_OP_AXIS) continue;
    loops->extents[axis->args[0]] = axis->args[1];
    loops->inner |= TN_BIT(axis->args[0]);
    loops->count++;
  }
  tn_free(order.at);
  return ok;
}

bool tn_build_users_loops(tn_scheduler *s, tn_group *g) {
  tn_node *roots[1 + TIN_MAX_AXES] = {g->step.call->src[0]->src[0]};
  tn_array *const *operands = g->arguments.at;
  tn_node *const *integers = g->step.scalars;
  memset(&g->arguments, 0, sizeof g->arguments);
  g->kind = TIN_KERNEL_LOOPS;
  g->step.kind = TN_STEP_KERNEL;
  if (!find_loops(roots[0], &g->loops) || !write_group(s, g, operands, roots, 1)) return false;

  tn_node **scalars = TN_ARENA_NEW(&s->schedule->arena, tn_node *, g->step.n_scalars);
  for (int i = 0; scalars && i < g->step.n_scalars; i++) scalars[i] = integers[g->step.scalars[i]->args[0]];
  g->step.scalars = scalars;
  return scalars != NULL;
}
