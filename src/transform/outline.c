/* The structure is a digest of each node in turn, which names its operands by their places in the order. */
#include "transform/outline.h"

#include "runtime/runtime.h"

typedef struct outliner {
  tn_outline *outline;
  const tn_order *order;
  bool is_lowered;
  const bool *varies; /* for the next of a trace's constants, or NULL */
  int *places;        /* number the nodes but for the CONSTs, which are one node wherever two happen to be equal */
} outliner;

static bool add_nodes(outliner *o);

static void digest(const outliner *o, uint64_t value) { tn_digest_int(&o->outline->structure, value); }

static bool add_number(const outliner *o, int64_t number) { return TN_PUSH(&o->outline->numbers, number); }

static void digest_operand(const outliner *o, const tn_node *x) {
  digest(o, x->op == TIN_OP_CONST ? x->hash : (uint64_t)o->places[tn_order_find(o->order, x)]);
}

static bool add_body(const outliner *o, tn_node *body) {
  tn_order order = {0};
  bool ok = tn_order_add(&order, body, tn_plain_edges, NULL) && add_nodes(&(outliner){o->outline, &order});
  tn_order_free(&order);
  return ok;
}

/* The body of a named call has its shapes, and is of no further use once the call is claimed. */
static bool add_callee(const outliner *o, const tn_node *call) {
  const tn_callee *callee = tn_callee_of(call);
  tn_digest *structure = &o->outline->structure;
  if (!callee->named) {
    o->outline->is_plain &= o->is_lowered;
    tn_digest_bytes(structure, &callee->key, sizeof callee->key);
    return true;
  }
  if (!o->is_lowered && tn_is_inlined(call)) return add_body(o, call->src[0]);
  digest(o, (uintptr_t)callee->named);
  tn_digest_bytes(structure, callee->runtime.attributes, (size_t)callee->runtime.n_attributes * sizeof(tin_scalar));
  return true;
}

static bool add_op(const outliner *o, const tn_node *node) {
  tn_outline *outline = o->outline;
  uint64_t ones = 0;
  for (int i = 0; i < node->rank; i++) {
    ones |= (uint64_t)(node->shape[i] == 1) << i;
    outline->is_plain &= node->shape[i] > 0;
  }
  outline->is_plain &= node->n_edges == node->n_src && tn_n_parts(node->placement) == 1;
  outline->is_plain &= o->is_lowered || node->dtype != TIN_INDEX;
  if (node->op != TIN_OP_PARAM && node->op != TIN_OP_BUFFER && !tn_is_movement(node->op))
    outline->work += (double)tn_max_elements(node);
  digest(o, node->op | (uint64_t)node->dtype << 8 | (uint64_t)node->n_args << 16 | (uint64_t)node->n_src << 32);
  digest(o, (uintptr_t)node->placement ^ ones << 48);

  bool ok = true;
  for (int i = node->op == TIN_OP_CALL; i < node->n_src; i++) {
    if (!tn_is_number_operand(node, i)) {
      digest_operand(o, node->src[i]);
      continue;
    }
    digest(o, ~(uint64_t)node->src[i]->dtype);
    ok = ok && add_number(o, node->src[i]->args[0]);
  }
  /* An EMPTY's serial and a DETACH's only tell nodes apart, which their places do as well. */
  for (int i = node->op == TIN_OP_EMPTY || node->op == TIN_OP_DETACH; i < node->n_args; i++) {
    if (tn_is_number_arg(node, i))
      ok = ok && add_number(o, node->args[i]);
    else
      digest(o, (uint64_t)node->args[i]);
  }
  for (int i = 0; tn_derives_shape(node) && i < node->rank; i++) ok = ok && add_number(o, node->shape[i]);
  return ok && (node->op != TIN_OP_CALL || !outline->is_plain || add_callee(o, node));
}

static bool add_constant(outliner *o, const tn_node *number) {
  bool is_argument = o->varies && *o->varies++;
  digest(o, TIN_OP_CONST | (uint64_t)number->dtype << 8 | (uint64_t)is_argument << 16);
  if (is_argument) return true;
  if (tn_may_vary(number->dtype)) return add_number(o, tn_number_value(number).i);
  digest(o, (uint64_t)tn_number_value(number).i);
  return true;
}

/* A computed version counts as the PARAM that it will be, and a pending one as its expression. */
static bool add_version(const outliner *o, const tn_node *node, const tn_version *version) {
  if (!tn_is_computed(version)) {
    digest(o, TIN_OP_BUFFER | (uint64_t)(version->is_contiguous && !version->previous) << 8);
    digest_operand(o, version->expression);
    return true;
  }
  digest(o, TIN_OP_PARAM | (uint64_t)version->stored << 8);
  if (!node->placement) digest(o, (uint64_t)version->buffers[0]->device);
  return add_op(o, node);
}

static bool add_nodes(outliner *o) {
  const tn_nodes *nodes = &o->order->nodes;
  bool ok = (o->places = TN_SCRATCH(int, nodes->count));
  for (int i = 0, count = 0; ok && o->outline->is_plain && i < nodes->count; i++) {
    const tn_node *node = nodes->at[i];
    if (node->op == TIN_OP_CONST) continue;
    o->places[i] = count++;
    const tn_version *version = tn_version_of(node);
    ok = tn_is_number(node) ? add_constant(o, node) : version ? add_version(o, node, version) : add_op(o, node);
  }
  return ok;
}

static void digest_roots(const outliner *o, tn_node *const *roots, int n_roots) {
  digest(o, (uint64_t)n_roots);
  for (int i = 0; i < n_roots; i++) digest_operand(o, roots[i]);
}

bool tn_outline_trace(const tn_trace *trace, const bool *varies, const tn_nodes *results, const tn_nodes *effects,
                      tn_outline *outline) {
  outliner o = {outline, &trace->order, .varies = varies};
  outline->is_plain = true;
  if (!add_nodes(&o)) return false;
  digest_roots(&o, results->at, results->count);
  digest_roots(&o, effects->at, effects->count);
  return true;
}

tn_node **tn_order_graph(const tn_graph *graph, tn_order *order) {
  tn_node **roots = TN_SCRATCH(tn_node *, tn_count_roots(graph)), **next = roots;
  for (int i = 0; roots && i < graph->n_results; i++) *next++ = graph->results[i];
  for (int i = 0; roots && i < graph->n_effects; i++) *next++ = graph->effects[i];
  for (int i = 0; roots && i < graph->n_rounded; i++) *next++ = graph->rounded[i];
  for (int i = 0; roots && i < tn_count_roots(graph); i++)
    if (!tn_order_add(order, roots[i], tn_plain_edges, NULL)) return NULL;
  return roots;
}

bool tn_outline_graph(const tn_graph *graph, tn_outline *outline) {
  tn_order order = {0};
  outliner o = {outline, &order, .is_lowered = true};
  outline->is_plain = true;
  tn_node **roots = tn_order_graph(graph, &order);
  bool ok = roots && add_nodes(&o);
  if (ok) digest_roots(&o, roots, tn_count_roots(graph));
  tn_order_free(&order);

  int header[] = {graph->n_params,           graph->n_results,  graph->n_effects,  graph->has_passes,
                  graph->n_backward_results, graph->saved_slot, graph->has_record, graph->record_device};
  tn_digest_bytes(&outline->structure, header, sizeof header);
  tn_digest_bytes(&outline->structure, graph->result_slots, (size_t)graph->n_results * sizeof(int));
  tn_digest_bytes(&outline->structure, graph->result_devices, (size_t)graph->n_results * sizeof(int));
  return ok;
}
