/* From a job to its plan. A graph seen before finds the plan by its key. A new one is *closed*: built again with a
 * PARAM for each computed version and a SCALAR for each variable, so that it names nothing outside itself. Then it is
 * lowered and scheduled.
 *
 * Constants are part of the code until the same graph comes with other values. Those that differ are SCALARs from then
 * on, so a number that changes at every step compiles twice, not forever. */
#include "ir/evaluate.h"
#include "realize/realize.h"
#include "tensor/build.h"
#include "tensor/observer.h"
#include "transform/checks.h"
#include "transform/lower.h"
#include "transform/shard.h"

enum { N_REMEMBERED_GRAPHS = 1024, N_PROBES = 4 };

typedef struct constant_record {
  int64_t first_value;
  bool varies;
} constant_record;

typedef struct graph_record {
  tn_digest structure;
  int64_t last_used;
  constant_record *constants;
} graph_record;

static graph_record remembered[N_REMEMBERED_GRAPHS];

/* The record for a structure, or else the one to replace. */
static graph_record *find_record(tn_digest structure) {
  graph_record *oldest = NULL;
  for (uint64_t probe = 0; probe < N_PROBES; probe++) {
    graph_record *record = &remembered[(structure.word[0] + probe) % N_REMEMBERED_GRAPHS];
    if (record->constants && tn_digest_equal(record->structure, structure)) return record;
    if (!oldest || record->last_used < oldest->last_used) oldest = record;
  }
  return oldest;
}

/* Notes the constants of a trace, and returns what is known of each, valid while the lock is held. */
static const constant_record *observe_constants(const tn_trace *trace) {
  static int64_t clock;
  graph_record *record = find_record(trace->structure);
  bool is_new = !record->constants || !tn_digest_equal(record->structure, trace->structure);
  if (is_new) {
    constant_record *constants = TN_NEW(constant_record, trace->constants.count);
    if (!constants) return NULL;
    tn_free(record->constants);
    *record = (graph_record){.structure = trace->structure, .constants = constants};
  }
  record->last_used = ++clock;
  for (int i = 0; i < trace->constants.count; i++) {
    const tn_node *number = trace->constants.at[i];
    constant_record *constant = &record->constants[i];
    int64_t value = tn_number_value(number).i;
    if (is_new) constant->first_value = value;
    /* A SCALAR has one width, but a weak number may be needed in two. */
    if (value != constant->first_value && !(trace->widens && tn_is_weak(number->dtype))) constant->varies = true;
  }
  return record->constants;
}

typedef struct closing {
  const tn_job *job;
  const constant_record *constants; /* NULL if none varies */
  tn_node **closed;                 /* for each node of the trace */
  int n_slots, n_variables, n_constants, n_varying;
} closing;

static tn_node *close_number(closing *state, const tn_node *number) {
  int position = state->n_constants++;
  if (!state->constants || !state->constants[position].varies) return tn_const(number->dtype, tn_number_value(number));
  int slot = state->job->trace.variables.count + state->n_varying++;
  return tn_cast(tn_scalar_slot(tn_strong_dtype(number->dtype), slot, 0, 0), number->dtype);
}

static tn_node *closed_form(const closing *state, const tn_node *node) {
  return state->closed[tn_order_find(&state->job->trace.order, node)];
}

static tn_node *close_version(closing *state, const tn_node *node, const tn_version *version) {
  if (!tn_is_computed(version)) return tn_version_body(version, closed_form(state, version->expression));
  tin_dim shape[TIN_MAX_RANK];
  const tn_placement *placement = node->placement ? node->placement : tn_place(&version->buffers[0]->device, 1, -1);
  if (!placement || !tn_order_shape(&state->job->trace.order, state->closed, node, shape)) return NULL;
  int slot = state->n_slots;
  state->n_slots += version->n_buffers;
  return tn_cast(tn_leaf(TIN_OP_PARAM, slot, shape, node->rank, version->stored, placement), node->dtype);
}

/* A tensor with no device, such as an arange, may meet a tensor on any. If it has been computed, its values lie on the
 * default device, and are copied to that of the other operands. */
static tn_node *close_op(const closing *state, tn_node *node) {
  const tn_placement *destination = NULL;
  bool needs_copies = false;
  for (int i = node->op == TIN_OP_CALL; i < node->n_src; i++) {
    const tn_placement *placement = closed_form(state, node->src[i])->placement;
    if (node->src[i]->placement || !destination) destination = placement;
    needs_copies |= placement && !node->src[i]->placement;
  }
  if (!needs_copies) return tn_order_rebuild(&state->job->trace.order, state->closed, node);

  tn_node **edges = TN_SCRATCH(tn_node *, node->n_edges);
  if (!edges || !(destination = tn_with_axis(destination, -1))) return NULL;
  for (int i = 0; i < node->n_edges; i++) {
    edges[i] = node->op == TIN_OP_CALL && i == 0 ? node->src[0] : closed_form(state, node->src[i]);
    if (edges[i] != node->src[i] && edges[i]->placement && !node->src[i]->placement)
      edges[i] = tn_placed(edges[i], destination);
  }
  return tn_with_edges(node, edges);
}

static tn_node *close_node(closing *state, tn_node *node) {
  if (tn_is_number(node)) return close_number(state, node);
  if (node->op == TIN_OP_BUFFER) return close_version(state, node, tn_version_of(node));
  if (node->op == TIN_OP_VARIABLE) return tn_scalar_slot(TIN_INDEX, state->n_variables++, node->args[0], node->args[1]);
  return close_op(state, node);
}

static tn_plan *make_plan(tn_job *job, tn_digest key, const constant_record *constants) {
  const tn_nodes *nodes = &job->trace.order.nodes;
  int n_results = job->results.count, n_roots = n_results + job->effects.count;
  closing state = {.job = job, .constants = constants, .closed = TN_SCRATCH(tn_node *, nodes->count)};
  tn_node **roots = TN_SCRATCH(tn_node *, n_roots);
  int *slots = TN_SCRATCH(int, n_results), *devices = TN_SCRATCH(int, n_results);
  if (!state.closed || !roots || !slots || !devices) return NULL;
  for (int i = 0; i < nodes->count; i++)
    if (!(state.closed[i] = close_node(&state, nodes->at[i]))) return NULL;

  for (int i = 0; i < n_results; i++) {
    const tn_node *node = job->results.at[i];
    devices[i] = node->placement ? node->placement->devices[0] : job->default_device;
    const tn_placement *placement = node->placement ? node->placement : tn_place(&devices[i], 1, -1);
    if (!placement || !(roots[i] = tn_placed(closed_form(&state, node), placement))) return NULL;
    slots[i] = state.n_slots;
    state.n_slots += tn_version_of(node)->n_buffers;
  }
  for (int i = 0; i < job->effects.count; i++) roots[n_results + i] = closed_form(&state, job->effects.at[i]);
  tn_thread_option no_grad = tn_suspend_no_grad();
  bool lowered = tn_lower(roots, n_roots);
  tn_resume_no_grad(no_grad);
  if (!lowered) return NULL;

  tn_graph graph = {.n_params = state.n_slots,
                    .n_results = n_results,
                    .results = roots,
                    .result_slots = slots,
                    .result_devices = devices,
                    .n_effects = job->effects.count,
                    .effects = roots + n_results,
                    .target_of = tn_device_target};
  tn_arena arena = {0};
  bool is_ready = tn_lower_checks(&graph, &arena) && tn_shard_graph(&graph, &arena);
  tn_plan *plan = is_ready ? tn_family_plan(key, &graph, tn_current_observer, &job->scalars, &job->member) : NULL;
  tn_arena_free(&arena);
  return plan;
}

static void digest_positions(tn_trace *trace, const tn_nodes *nodes) {
  tn_digest_int(&trace->structure, (uint64_t)nodes->count);
  for (int i = 0; i < nodes->count; i++)
    tn_digest_int(&trace->structure, (uint64_t)tn_order_find(&trace->order, nodes->at[i]));
}

/* The key when some constants vary, whose values join the job's scalars. */
static bool key_without_varying(tn_job *job, const constant_record *constants, tn_digest *key) {
  *key = job->trace.structure;
  int n_varying = 0;
  for (int i = 0; i < job->trace.constants.count; i++) {
    const tn_node *number = job->trace.constants.at[i];
    tin_scalar value = tn_number_value(number);
    tn_digest_int(key, constants[i].varies ? 0 : (uint64_t)value.i);
    if (!constants[i].varies) continue;
    n_varying++;
    if (!TN_PUSH(&job->scalars, tn_evaluate_cast(tn_strong_dtype(number->dtype), number->dtype, value))) return false;
  }
  for (int i = 0; n_varying > 0 && i < job->trace.constants.count; i++) tn_digest_int(key, constants[i].varies);
  return true;
}

static tn_plan *find_plan(tn_job *job, tn_digest key) {
  tn_plan *plan = tn_plan_find(key);
  return plan ? plan : tn_family_find(key, &job->scalars, &job->member);
}

tn_plan *tn_job_plan(tn_job *job) {
  job->member = NULL;
  tn_trace *trace = &job->trace;
  digest_positions(trace, &job->results);
  digest_positions(trace, &job->effects);
  tn_digest_int(&trace->structure, (uint64_t)job->default_device << 16 | tn_default_float() << 8 | tn_default_int());
  for (int i = 0; i < trace->variables.count; i++)
    if (!TN_PUSH(&job->scalars, (tin_scalar){.i = tn_bound_value(trace->variables.at[i])})) return NULL;

  tn_digest key = tn_trace_key(trace);
  tn_plan *plan = find_plan(job, key);
  if (plan) return plan;
  if (trace->constants.count == 0) return make_plan(job, key, NULL);

  const constant_record *constants = observe_constants(trace);
  if (!constants || !key_without_varying(job, constants, &key)) return NULL;
  plan = find_plan(job, key);
  return plan ? plan : make_plan(job, key, constants);
}
