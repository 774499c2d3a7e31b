/* Lazy tensors that read memory which others can write. Nothing tells us of the write in
 *
 *   y = from_dlpack(a) + 1;  a[...] = 0;
 *
 * so before the program goes on, y is *settled*: it stops depending on that memory. Either the operand is copied, and y
 * stays lazy and fuses, or y is computed, which copies nothing. The first suits operands that are small beside their
 * results or that a gradient would read, and the second a lookup in a large table. */
#include "realize/capture.h"
#include "realize/realize.h"
#include "realize/sharing.h"
#include "tensor/build.h"

enum { SMALL_OPERAND_BYTES = 256 << 10 };

typedef struct settlement {
  tn_order order;    /* of all that the new lazy tensors need, and that is not settled */
  tn_nodes lazy;     /* the BUFFER nodes of those tensors; once they are sorted out, of those that read shared memory */
  bool *reads;       /* for each node of the order, whether it does */
  tn_nodes operands; /* the views of shared memory that ops were given */
} settlement;

static _Thread_local int64_t settled_before; /* the next serial when this thread last left no tensor unsettled */

static bool may_change(const tn_node *node) {
  const tn_version *version = tn_version_of(node);
  return version && tn_is_computed(version) && !version->is_mapped && tn_buffer_is_shared(version->buffers[0]);
}

static tn_node *unsettled_edge(void *unused, tn_node *node, int i) {
  const tn_version *version = tn_version_of(node);
  return version && version->is_settled ? NULL : tn_value_edge(unused, node, i);
}

static bool reads(const settlement *s, const tn_node *node) { return s->reads[tn_order_find(&s->order, node)]; }

/* Nodes are no tensors, and a write that one proposes is none yet. */
static bool is_new_tensor(const tn_version *version) {
  return (version->state == TN_STATE_LAZY || version->state == TN_STATE_IN_PLACE) &&
         version->maker != TN_MADE_AS_ALIAS && version->node->dtype != TIN_VOID &&
         tn_is_own_since(version, settled_before);
}

static bool find_readers(settlement *s) {
  for (tn_storage *storage = tn_lazy_storages(); tn_is_listed_since(storage, settled_before); storage = storage->older)
    if (is_new_tensor(tn_version_of(storage->node)) &&
        !(TN_PUSH(&s->lazy, storage->node) && tn_order_add(&s->order, storage->node, unsettled_edge, NULL)))
      return false;
  if (s->lazy.count == 0) return true;
  if (!(s->reads = TN_SCRATCH(bool, s->order.nodes.count))) return false;
  for (int i = 0; i < s->order.nodes.count; i++) {
    tn_node *node = s->order.nodes.at[i], *edge;
    s->reads[i] = may_change(node);
    for (int e = 0; (edge = unsettled_edge(NULL, node, e)); e++) s->reads[i] |= reads(s, edge);
    if (tn_version_of(node) && tn_is_pending(tn_version_of(node))) tn_version_of(node)->is_settled = !s->reads[i];
  }
  int count = 0;
  for (int i = 0; i < s->lazy.count; i++)
    if (reads(s, s->lazy.at[i])) s->lazy.at[count++] = s->lazy.at[i];
  s->lazy.count = count;
  return true;
}

/* An op may broadcast its operand. A view that the program holds is copied as it is, so that it gets its gradient. */
static bool is_operand(tn_node *node) {
  const tn_node *base = tn_view_base(node);
  if (!may_change(base)) return false;
  const tn_storage *storage = tn_version_of(base)->storage;
  for (const tin_tensor *x = storage ? storage->handles : NULL; x; x = x->next)
    if (x->view == node) return true;
  return node == base || node->op == TIN_OP_SHRINK || node->op == TIN_OP_STRIDED;
}

static tn_node *edge_above_operands(void *unused, tn_node *node, int i) {
  return is_operand(node) ? NULL : unsettled_edge(unused, node, i);
}

static bool find_operands(settlement *s) {
  tn_order above = {0};
  bool ok = true;
  for (int i = 0; ok && i < s->lazy.count; i++) ok = tn_order_add(&above, s->lazy.at[i], edge_above_operands, NULL);
  for (int i = 0; ok && i < above.nodes.count; i++)
    if (is_operand(above.nodes.at[i])) ok = TN_PUSH(&s->operands, above.nodes.at[i]);
  tn_order_free(&above);
  return ok;
}

static size_t bytes_of(const tn_nodes *nodes) {
  size_t bytes = 0;
  for (int i = 0; i < nodes->count; i++) bytes += tn_stored_bytes(nodes->at[i], tn_strong_dtype(nodes->at[i]->dtype));
  return bytes;
}

/* Whether a gradient through `node`, which may be asked for much later, would read the shared memory. */
static bool gradient_reads(const settlement *s, const tn_node *node) {
  if (!tn_is_float(node->dtype) && !tn_is_complex(node->dtype)) return false;
  switch (node->op) {
  case TIN_OP_BUFFER: return tn_version_of(node)->history.uses_gradient;
  case TIN_OP_REDUCE: return node->args[0] != TIN_OP_ADD;
  case TIN_OP_GATHER: return reads(s, node->src[1]);
  case TIN_OP_CAST:
  case TIN_OP_ADD:
  case TIN_OP_SUB:
  case TIN_OP_CONTIGUOUS:
  case TIN_OP_COPY: return false;
  default: return !tn_is_movement(node->op);
  }
}

typedef enum remedy { LEAVE_LAZY, COPY_OPERANDS, COMPUTE } remedy;

static remedy choose_remedy(const settlement *s) {
  bool writes = false, is_read_later = false;
  for (int i = 0; i < s->order.nodes.count; i++) {
    const tn_version *version = tn_version_of(s->order.nodes.at[i]);
    if (!s->reads[i]) continue;
    writes |= version && version->previous && may_change(version->previous->node);
    is_read_later |= !tn_is_no_grad() && gradient_reads(s, s->order.nodes.at[i]);
  }
  bool is_cheap = bytes_of(&s->operands) <= TN_MAX(SMALL_OPERAND_BYTES, 2 * bytes_of(&s->lazy));
  if (!writes && (is_cheap || is_read_later)) return COPY_OPERANDS;
  return tn_can_compute_alone(s->lazy.at, s->lazy.count) ? COMPUTE : writes ? LEAVE_LAZY : COPY_OPERANDS;
}

static bool read_copies(settlement *s, tn_map *copies) {
  for (int i = 0; i < s->order.nodes.count; i++) {
    tn_version *version = tn_version_of(s->order.nodes.at[i]);
    if (!version || !s->reads[i] || !tn_is_pending(version)) continue;
    tn_node *expression = version->expression;
    if (!tn_substitute(&expression, 1, copies)) return false;
    tn_ref(expression);
    tn_unref(version->expression);
    version->expression = expression;
    version->is_settled = true;
  }
  return true;
}

/* A copy keeps its operand as its history, so gradients pass through it. */
static tin_status copy_operands(const char *op, settlement *s) {
  tn_map copies = {0};
  tn_node **nodes = TN_SCRATCH(tn_node *, s->operands.count);
  int count = 0;
  bool ok = nodes != NULL;
  for (int i = 0; ok && i < s->operands.count; i++) {
    if (!tn_can_compute_alone(&s->operands.at[i], 1)) continue;
    nodes[count] = tn_version_pending(s->operands.at[i]);
    ok = nodes[count] && tn_map_set(&copies, s->operands.at[i], nodes[count]);
    count++;
  }
  tin_status status = ok ? tn_materialize_for_read(op, nodes, count) : tn_failure(op);
  if (status == TIN_OK && !read_copies(s, &copies)) status = tn_failure(op);
  tn_map_free(&copies);
  return status == TIN_OK ? tn_limit_backlog(op, bytes_of(&s->operands)) : status;
}

static tin_status settle(const char *op, settlement *s) {
  if (!find_readers(s) || !find_operands(s)) return tn_failure(op);
  if (s->lazy.count == 0) return TIN_OK;
  switch (choose_remedy(s)) {
  case COPY_OPERANDS: return copy_operands(op, s);
  case COMPUTE: return tn_materialize_for_read(op, s->lazy.at, s->lazy.count);
  default: return TIN_OK;
  }
}

static void free_settlement(settlement *s) {
  tn_order_free(&s->order);
  tn_free(s->lazy.at);
  tn_free(s->operands.at);
}

bool tin_has_shared_reads(void) {
  if (!tn_sharing || tn_is_in_function()) return false;
  tn_entry entry = tn_enter();
  settlement s = {0};
  bool found = !find_readers(&s) || s.lazy.count > 0;
  if (!found) settled_before = tn_next_serial();
  free_settlement(&s);
  tn_leave(entry);
  return found;
}

tin_status tin_settle_shared_reads(void) {
  if (tn_is_in_function()) return TIN_OK;
  tn_entry entry = tn_enter();
  settlement s = {0};
  tin_status status = settle("shared memory", &s);
  settled_before = tn_next_serial();
  free_settlement(&s);
  return tn_leave_status(entry, status);
}
