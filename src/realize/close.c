/* From a job to a graph that the scheduler takes. The job is *closed*: built again with a PARAM for each computed
 * version and a SCALAR for each variable, so that it names nothing outside itself. Then it is lowered. */
#include "ir/inspect.h"
#include "realize/realize.h"
#include "transform/checks.h"
#include "transform/generalize.h"
#include "transform/lower.h"
#include "transform/shard.h"

typedef struct closing {
  const tn_job *job;
  tn_generalizer *generalizer; /* or NULL */
  tn_node **closed;            /* for each node of the trace */
  int n_slots, n_variables, n_constants, n_varying;
} closing;

static tn_node *closed_form(const closing *state, const tn_node *node) {
  return state->closed[tn_order_find(&state->job->trace.order, node)];
}

static tn_node *with_edges(const closing *state, tn_node *node, tn_node **edges) {
  return state->generalizer ? tn_general_node(state->generalizer, node, edges) : tn_with_edges(node, edges);
}

static tn_node *close_number(closing *state, const tn_node *number) {
  if (state->job->varies && state->job->varies[state->n_constants++]) {
    int slot = state->job->trace.variables.count + state->n_varying++;
    return tn_cast(tn_scalar_slot(tn_strong_dtype(number->dtype), slot, 0, 0), number->dtype);
  }
  if (state->generalizer && tn_may_vary(number->dtype)) return tn_general_constant(state->generalizer, number->dtype);
  return tn_const(number->dtype, tn_number_value(number));
}

static tn_node *close_version(closing *state, const tn_node *node, const tn_version *version) {
  if (!tn_is_computed(version)) return tn_version_body(version, closed_form(state, version->expression));
  tin_dim shape[TIN_MAX_RANK];
  const tn_placement *placement = node->placement ? node->placement : tn_place(&version->buffers[0]->device, 1, -1);
  if (!placement || !tn_order_shape(&state->job->trace.order, state->closed, node, shape)) return NULL;
  tn_node *parameter = tn_leaf(TIN_OP_PARAM, state->n_slots, shape, node->rank, version->stored, placement);
  state->n_slots += version->n_buffers;
  if (parameter && state->generalizer) parameter = tn_general_node(state->generalizer, parameter, NULL);
  return tn_cast(parameter, node->dtype);
}

/* A tensor with no device, such as an arange, may meet a tensor on any. If it has been computed, its values lie on the
 * default device, and are copied to that of the other operands. */
static tn_node *close_op(const closing *state, tn_node *node) {
  tn_node *few[8], **edges = node->n_edges <= TN_COUNT(few) ? few : TN_SCRATCH(tn_node *, node->n_edges);
  if (!edges) return NULL;
  const tn_placement *destination = NULL;
  bool needs_copies = false;
  for (int i = 0; i < node->n_edges; i++) {
    bool is_body = node->op == TIN_OP_CALL && i == 0;
    edges[i] = is_body ? node->src[0] : closed_form(state, node->src[i]);
    if (is_body || i >= node->n_src) continue;
    if (node->src[i]->placement || !destination) destination = edges[i]->placement;
    needs_copies |= edges[i]->placement && !node->src[i]->placement;
  }
  if (needs_copies && !(destination = tn_with_axis(destination, -1))) return NULL;
  for (int i = 0; needs_copies && i < node->n_edges; i++)
    if (edges[i] != node->src[i] && edges[i]->placement && !node->src[i]->placement)
      edges[i] = tn_placed(edges[i], destination);
  return with_edges(state, node, edges);
}

static tn_node *close_node(closing *state, tn_node *node) {
  if (tn_is_number(node)) return close_number(state, node);
  if (node->op == TIN_OP_BUFFER) return close_version(state, node, tn_version_of(node));
  if (node->op == TIN_OP_VARIABLE) return tn_scalar_slot(TIN_INDEX, state->n_variables++, node->args[0], node->args[1]);
  return close_op(state, node);
}

bool tn_lower_job(const tn_job *job, tn_generalizer *generalizer, tn_graph *graph, tn_arena *arena) {
  const tn_nodes *nodes = &job->trace.order.nodes;
  int n_results = job->results.count, n_roots = n_results + job->effects.count;
  closing state = {job, generalizer, TN_SCRATCH(tn_node *, nodes->count)};
  tn_node **roots = TN_SCRATCH(tn_node *, n_roots);
  int *slots = TN_SCRATCH(int, n_results), *devices = TN_SCRATCH(int, n_results);
  if (!state.closed || !roots || !slots || !devices) return false;
  for (int i = 0; i < nodes->count; i++)
    if (!(state.closed[i] = close_node(&state, nodes->at[i]))) return false;

  for (int i = 0; i < n_results; i++) {
    const tn_node *node = job->results.at[i];
    devices[i] = node->placement ? node->placement->devices[0] : job->default_device;
    const tn_placement *placement = node->placement ? node->placement : tn_place(&devices[i], 1, -1);
    if (!placement || !(roots[i] = tn_placed(closed_form(&state, node), placement))) return false;
    slots[i] = state.n_slots;
    state.n_slots += tn_version_of(node)->n_buffers;
  }
  for (int i = 0; i < job->effects.count; i++) roots[n_results + i] = closed_form(&state, job->effects.at[i]);
  if (generalizer && !tn_is_generalized(generalizer, roots, n_roots)) return false;

  tn_thread_option no_grad = tn_suspend_no_grad();
  bool lowered = tn_lower(roots, n_roots);
  tn_resume_no_grad(no_grad);
  *graph = (tn_graph){.n_params = state.n_slots,
                      .n_results = n_results,
                      .results = roots,
                      .result_slots = slots,
                      .result_devices = devices,
                      .n_effects = job->effects.count,
                      .effects = roots + n_results,
                      .target_of = tn_device_target};
  return lowered && tn_lower_checks(graph, arena) && tn_shard_graph(graph, arena);
}
