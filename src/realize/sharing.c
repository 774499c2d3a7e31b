#include "realize/sharing.h"

#include "realize/capture.h"
#include "realize/realize.h"
#include "tinsmith/distributed.h"

static bool lies_in_shared_memory(const tn_node *node) {
  const tn_buffer *buffer = tn_version_of(node)->buffers[0];
  return buffer && tn_buffer_is_shared(buffer);
}

static bool is_shared(const tin_tensor *x) { return lies_in_shared_memory(x->storage->node); }

/* An exchange needs all ranks, and the others may share nothing. */
bool tn_can_compute_alone(tn_node *const *nodes, int n_nodes) {
  tn_trace trace = {0};
  for (int i = 0; i < n_nodes; i++) tn_trace_add(&trace, nodes[i]); /* out of memory, computing them fails too */
  bool can = !trace.obstacle;
  for (int i = 0; can && tin_world_size() > 1 && i < trace.order.nodes.count; i++) {
    const tn_node *part = trace.order.nodes.at[i];
    can = part->op != TIN_OP_CALL && !(part->placement && part->placement->n_ranks);
  }
  tn_trace_free(&trace);
  return can;
}

/* A jitted function's copies are all made before it returns, so they stay in its plan. */
static tin_tensor *snapshot(const char *op, tin_tensor *copy) {
  if (tn_current_observer) return copy;
  tn_node *node = tn_to_pool(tn_ref(copy->storage->node));
  tn_trace trace = {0};
  bool traced = node && tn_trace_add(&trace, node), is_due = false;
  for (int i = 0; i < trace.leaves.count; i++) is_due |= lies_in_shared_memory(trace.leaves.at[i]);
  tn_trace_free(&trace);
  is_due = is_due && tn_can_compute_alone(&node, 1);
  return traced && (!is_due || tn_materialize_for_read(op, &node, 1) == TIN_OK) ? copy : NULL;
}

void tn_note_sharing(void) {
  static const tn_sharing_methods methods = {is_shared, snapshot};
  tn_sharing = &methods;
}

typedef struct loan {
  tn_object object;
  tn_buffer *buffer;
} loan;

static void end_loan(tn_object *object) {
  tn_buffer *buffer = ((loan *)object)->buffer;
  if (buffer) buffer->constancy.loans--;
  tn_unref(buffer);
  tn_free(object);
}

void *tn_lend(const char *op, tn_node *base) {
  static const tn_class loan_class = {"loan", end_loan};
  tn_buffer *buffer = tn_version_of(base)->buffers[0];
  loan *lent = tn_to_scope(tn_object_new(&loan_class, sizeof(loan)));
  if (!lent || tn_buffer_changes(buffer) != TIN_OK) return NULL;
  buffer->constancy.loans++;
  buffer->constancy.was_lent = true;
  lent->buffer = tn_ref(buffer);
  tn_note_sharing();
  bool computed;
  tn_nodes leaves = {.at = &base, .count = !tn_is_read_only(tn_version_of(base)) && !tn_is_kept(tn_version_of(base))};
  return tn_run_readers(op, &leaves, INT64_MAX, &computed) == TIN_OK ? lent : NULL;
}
