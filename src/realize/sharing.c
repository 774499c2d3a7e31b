#include "realize/sharing.h"

#include "realize/capture.h"
#include "realize/realize.h"
#include "tinsmith/distributed.h"

static tn_map n_loans; /* of each buffer that has any */

static bool lies_in_shared_memory(const tn_node *node) {
  const tn_buffer *buffer = tn_version_of(node)->buffers[0];
  return buffer && (!buffer->block || tn_map_get(&n_loans, buffer));
}

static bool is_shared(const tin_tensor *x) { return lies_in_shared_memory(x->storage->node); }

/* A jitted function's copies are all made before it returns, so they stay in its plan. */
static tin_tensor *snapshot(const char *op, tin_tensor *copy) {
  if (tn_current_observer) return copy;
  tn_node *node = tn_to_pool(tn_ref(copy->storage->node));
  tn_trace trace = {0};
  bool traced = node && tn_trace_add(&trace, node), is_due = false;
  for (int i = 0; i < trace.leaves.count && !trace.obstacle; i++) is_due |= lies_in_shared_memory(trace.leaves.at[i]);
  /* An exchange needs all ranks, and the others may share nothing. */
  for (int i = 0; is_due && tin_world_size() > 1 && i < trace.order.nodes.count; i++) {
    const tn_node *part = trace.order.nodes.at[i];
    is_due = part->op != TIN_OP_CALL && !(part->placement && part->placement->n_ranks);
  }
  tn_trace_free(&trace);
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

static bool count_loan(const tn_buffer *buffer, int change) {
  intptr_t count = (intptr_t)tn_map_get(&n_loans, buffer) + change;
  tn_map_remove(&n_loans, buffer); /* so that lowering a count never needs memory */
  return count <= 0 || tn_map_set(&n_loans, buffer, (void *)count);
}

static void end_loan(tn_object *object) {
  tn_buffer *buffer = ((loan *)object)->buffer;
  if (buffer) count_loan(buffer, -1);
  if (n_loans.count == 0) tn_map_free(&n_loans);
  tn_unref(buffer);
  tn_free(object);
}

void *tn_lend(const char *op, tn_node *base) {
  static const tn_class loan_class = {"loan", end_loan};
  tn_buffer *buffer = tn_version_of(base)->buffers[0];
  loan *lent = tn_to_scope(tn_object_new(&loan_class, sizeof(loan)));
  if (!lent || !count_loan(buffer, 1)) return NULL;
  lent->buffer = tn_ref(buffer);
  tn_note_sharing();
  bool computed;
  tn_nodes leaves = {.at = &base, .count = !tn_is_read_only(tn_version_of(base)) && !tn_is_kept(tn_version_of(base))};
  return tn_run_readers(op, &leaves, INT64_MAX, &computed) == TIN_OK ? lent : NULL;
}
