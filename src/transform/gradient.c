/* The reverse pass: one walk forward to find what leads to a target, and one backward that applies the rules there. */
#include "transform/gradient.h"

#include "tensor/build.h"
#include "tensor/history.h"
#include "tensor/order.h"
#include "transform/callee.h"
#include "transform/missing.h"
#include "transform/spelled_attention.h"

/* One of the gradients that add up to a node's. */
typedef struct term {
  tn_node *gradient;
  struct term *next;
} term;

typedef struct record {
  bool is_target, leads_to_target;
  bool is_broadcast; /* an EXPAND, or a view, cast or version of one */
  term *first, *last;
  tn_node *holder; /* a version with this node's values */
  tn_node *total;
  tn_node **results, **seeds; /* of a CALL, for each argument */
} record;

typedef struct tape {
  tn_order order;
  tn_arena arena;
  tn_map ends;           /* the targets, if nothing flows on from them */
  bool sees_all;         /* the walk also enters what no gradient flows through */
  int64_t oldest_target; /* no version with a lower serial leads to a target, or to an earlier version of one */
  record *records;
} tape;

static bool passes_gradient(const tape *t, const tn_node *node) {
  return tn_carries_gradient(node) && node->op != TIN_OP_DETACH && !tn_map_get(&t->ends, node);
}

static tn_node *history_of(const tape *t, const tn_version *version) {
  return version->serial < t->oldest_target || tn_is_jit_input(version) ? NULL : tn_history_of(version);
}

static tn_node *operand(const tape *t, const tn_node *node, int i) {
  const tn_version *version = tn_version_of(node);
  if (version) return i == 0 ? history_of(t, version) : NULL;
  i += node->op == TIN_OP_CALL;
  return i < node->n_src ? node->src[i] : NULL;
}

static tn_node *tape_edge(void *context, tn_node *node, int i) {
  const tape *t = context;
  return t->sees_all || passes_gradient(t, node) ? operand(t, node, i) : NULL;
}

static record *record_of(const tape *t, const tn_node *node) { return &t->records[tn_order_find(&t->order, node)]; }

static bool is_pass_through(const tn_node *node) {
  return node->op == TIN_OP_BUFFER || node->op == TIN_OP_CAST || tn_is_movement(node->op);
}

static void mark_paths(tape *t) {
  for (int i = 0; i < t->order.nodes.count; i++) {
    const tn_node *node = t->order.nodes.at[i], *x;
    record *r = &t->records[i];
    r->leads_to_target = r->is_target;
    if (!passes_gradient(t, node)) continue;
    for (int e = 0; (x = operand(t, node, e)); e++) r->leads_to_target |= record_of(t, x)->leads_to_target;
    x = is_pass_through(node) ? operand(t, node, 0) : NULL;
    r->is_broadcast = x && (node->op == TIN_OP_EXPAND || record_of(t, x)->is_broadcast);
  }
}

static bool contribute(tape *t, const tn_node *node, tn_node *gradient) {
  if (!gradient) return false;
  record *r = record_of(t, node);
  if (gradient == TN_NO_FLOW || !r->leads_to_target) return true;
  term *added = TN_ARENA_NEW(&t->arena, term, 1);
  if (!added) return false;
  added->gradient = gradient;
  *(r->last ? &r->last->next : &r->first) = added;
  r->last = added;
  return true;
}

/* A tensor without a device can get gradients from several. */
static tn_node *sum_of_terms(const term *terms) {
  tn_node *sum = terms->gradient;
  for (terms = terms->next; terms && sum; terms = terms->next) {
    tn_node *next = terms->gradient;
    bool apart = sum->placement && next->placement && sum->placement->devices[0] != next->placement->devices[0];
    sum = tn_binary(TIN_OP_ADD, sum, apart ? tn_placed(next, sum->placement) : next);
  }
  return sum;
}

static bool pass_to_call(tape *t, tn_node *after, tn_node *y, tn_node *g) {
  const tn_node *call = after->src[1];
  record *r = record_of(t, call);
  if (!r->seeds) {
    r->results = TN_ARENA_NEW(&t->arena, tn_node *, call->n_src - 1);
    r->seeds = TN_ARENA_NEW(&t->arena, tn_node *, call->n_src - 1);
    if (!r->results || !r->seeds) return false;
  }
  r->results[after->args[0]] = y;
  r->seeds[after->args[0]] = g;
  return true;
}

static bool pass_back(tape *t, tn_node *node, tn_node *y, tn_node *g) {
  tn_version *version = tn_version_of(node);
  if (version) {
    tn_node *history = history_of(t, version);
    if (history != version->expression || !history) return !history || contribute(t, history, g);
    record *defining = record_of(t, version->expression);
    if (!defining->holder || tn_is_computed(version)) defining->holder = y;
    return contribute(t, version->expression, g);
  }
  if (node->op == TIN_OP_AFTER && node->src[1]->op == TIN_OP_CALL) return pass_to_call(t, node, y, g);
  if (node->op == TIN_OP_AFTER) {
    const tn_node *value = node->src[1]->src[1];
    if (record_of(t, value)->leads_to_target && !contribute(t, value, tn_stored_gradient(node, g))) return false;
  }
  /* A reduction that drops its axes is a RESHAPE of a REDUCE, and a version of the former holds the latter too. */
  if (node->op == TIN_OP_RESHAPE && node->src[0]->op == TIN_OP_REDUCE && y != node)
    record_of(t, node->src[0])->holder = tn_reshaped(y, node->src[0]->shape, node->src[0]->rank);
  for (int i = 0; i < node->n_src; i++) {
    const tn_node *x = node->src[i];
    if (!tn_is_inexact(x->dtype) || !record_of(t, x)->leads_to_target) continue;
    if (!contribute(t, x, tn_operand_gradient(node, i, y, g))) return false;
  }
  return true;
}

static bool pass_through_call(tape *t, tn_node *call, const record *r) {
  const tn_callee *callee = tn_callee_of(call);
  bool *wanted = TN_ARENA_NEW(&t->arena, bool, callee->n_arguments);
  tn_node **gradients = TN_ARENA_NEW(&t->arena, tn_node *, callee->n_arguments);
  if (!wanted || !gradients) return false;
  for (int slot = 0; slot < callee->n_arguments; slot++) {
    const tn_node *argument = call->src[1 + slot];
    wanted[slot] = tn_is_inexact(argument->dtype) && record_of(t, argument)->leads_to_target;
    if (callee->written[slot] && !r->results[slot] && !(r->results[slot] = tn_call_result(call, slot))) return false;
  }
  if (!tn_call_gradients(call, r->results, r->seeds, wanted, gradients)) return false;
  for (int slot = 0; slot < callee->n_arguments; slot++)
    if (gradients[slot] && !contribute(t, call->src[1 + slot], gradients[slot])) return false;
  return true;
}

static bool may_skip(void *context, const tn_node *node, int n_readers) {
  (void)n_readers;
  const tape *t = context;
  if (tn_version_of(node) && tn_version_of(node)->history.no_grad) return false;
  return tn_order_find(&t->order, node) < 0 || !record_of(t, node)->is_target;
}

/* Sets `*passed` if `sum` ends an attention, and its gradient went straight to the operands by way of the named call.
 */
static bool pass_around_attention(tape *t, tn_node *sum, tn_node *g, bool *passed) {
  tn_spelled_attention found = {may_skip, t};
  if (!tn_find_attention(sum, &found)) return true;
  tn_node *operands[TN_SPELLED_OPERANDS], *targets[TN_SPELLED_OPERANDS], *gradients[TN_SPELLED_OPERANDS], *fused;
  int count = 0;
  for (int i = 0; i < TN_SPELLED_OPERANDS; i++) {
    tn_node *x = found.operands[i];
    if (!x) continue;
    /* A version of its own tells each operand from the others, which may be equal to it or depend on it. */
    if (tn_is_inexact(x->dtype) && !(found.operands[i] = tn_version_pending(x))) return false;
    if (!tn_is_inexact(x->dtype) || !record_of(t, x)->leads_to_target) continue;
    operands[count] = x;
    targets[count++] = found.operands[i];
  }
  if (!tn_fuse_attention(&found, &fused)) return false;
  if (!(*passed = fused != NULL)) return true;
  if (!tn_differentiate(&fused, &g, 1, targets, count, true, gradients)) return false;
  for (int i = 0; i < count; i++)
    if (gradients[i] && !contribute(t, operands[i], gradients[i])) return false;
  return true;
}

/* What computes the values of `node`, past the versions between. NULL if one of those needs a gradient. */
static tn_node *skip_to_op(tape *t, tn_node *node) {
  while (may_skip(t, node, 1)) {
    const tn_version *version = tn_version_of(node);
    if (!version) return node;
    if (!version->expression || history_of(t, version) != version->expression) break;
    node = version->expression;
  }
  return NULL;
}

static bool is_one(tape *t, tn_node *node) {
  while ((node = skip_to_op(t, node)) &&
         (node->op == TIN_OP_CAST || node->op == TIN_OP_EXPAND || node->op == TIN_OP_RESHAPE))
    node = node->src[0];
  if (!node || node->op != TIN_OP_CONST) return false;
  return tn_is_float(node->dtype) ? tn_const_value(node).f == 1 : tn_const_value(node).i == 1;
}

/* The EXP or EXP2 of a `divisor` that is 1 + exp(u). */
static tn_node *logistic_power(tape *t, tn_node *divisor) {
  tn_node *sum = skip_to_op(t, divisor);
  if (!sum || sum->op != TIN_OP_ADD) return NULL;
  for (int i = 0; i < 2; i++) {
    tn_node *power = skip_to_op(t, sum->src[i]);
    if (power && (power->op == TIN_OP_EXP || power->op == TIN_OP_EXP2) && is_one(t, sum->src[1 - i])) return power;
  }
  return NULL;
}

/* A spelled-out sigmoid, a / (1 + exp(u)), is smooth where exp overflows, but the separate rules would multiply 0 by
 * inf there. Sets `*passed` if `quotient` is one, and its gradient went straight to a and u. */
static bool pass_around_sigmoid(tape *t, tn_node *quotient, tn_node *y, tn_node *g, bool *passed) {
  tn_node *power =
      quotient->op == TIN_OP_DIV && tn_is_float(quotient->dtype) ? logistic_power(t, quotient->src[1]) : NULL;
  if (!power || !tn_has_shape(power, quotient->shape, quotient->rank)) return true;
  *passed = true;
  tn_node *a = quotient->src[0];
  bool is_numerator = skip_to_op(t, a) == power;
  if (!is_numerator && !contribute(t, a, tn_operand_gradient(quotient, 0, y, g))) return false;
  return contribute(t, power->src[0], tn_logistic_gradient(power, is_numerator ? NULL : y, g));
}

static bool visit(tape *t, tn_node *node, record *r) {
  if (r->seeds) return pass_through_call(t, node, r);
  if (!r->first) return true;
  if (node->op == TIN_OP_BUFFER) tn_version_of(node)->history.differentiated = true;
  if ((r->is_target || !r->is_broadcast) && !(r->total = sum_of_terms(r->first))) return false;
  if (!passes_gradient(t, node)) return true;
  bool passed = false;
  if (!pass_around_attention(t, node, r->total, &passed)) return false;
  if (passed) return true;
  tn_node *y = r->holder && node->op != TIN_OP_BUFFER ? r->holder : node;
  if (!pass_around_sigmoid(t, node, y, r->total, &passed)) return false;
  if (passed) return true;
  if (!r->is_broadcast) return pass_back(t, node, y, r->total);

  /* Two products with one broadcast operand stay two contractions if each is summed before they are added. */
  for (const term *each = r->first; each; each = each->next)
    if (!pass_back(t, node, y, each->gradient)) return false;
  return true;
}

static bool record_tape(tape *t, tn_node *const *outputs, int n_outputs) {
  for (int i = 0; i < n_outputs; i++)
    if (!tn_order_add(&t->order, outputs[i], tape_edge, t)) return false;
  return (t->records = TN_ARENA_NEW(&t->arena, record, t->order.nodes.count)) != NULL;
}

/* A rule of the user's runs with the lock released, and another thread may end a history meanwhile. That only takes
 * edges away, and the order holds every node. */
static bool run_backward(tape *t, tn_node *const *outputs, tn_node *const *seeds, int n_outputs) {
  mark_paths(t);
  for (int i = 0; i < n_outputs; i++)
    if (seeds[i] && !contribute(t, outputs[i], seeds[i])) return false;
  tn_thread_option no_grad = tn_suspend_no_grad(); /* a rule may take gradients of its own */
  bool ok = true;
  for (int i = t->order.nodes.count - 1; ok && i >= 0; i--) {
    const char *origin = tn_use_origin(t->order.nodes.at[i]->origin);
    ok = visit(t, t->order.nodes.at[i], &t->records[i]);
    tn_use_origin(origin);
  }
  tn_resume_no_grad(no_grad);
  return ok;
}

static void free_tape(tape *t) {
  tn_order_free(&t->order);
  tn_arena_free(&t->arena);
  tn_map_free(&t->ends);
}

bool tn_differentiate(tn_node *const *outputs, tn_node *const *seeds, int n_outputs, tn_node *const *targets,
                      int n_targets, bool partial, tn_node **gradients) {
  tape t = {.oldest_target = INT64_MAX};
  bool ok = true, are_tensors = false;
  for (int i = 0; i < n_targets; i++) {
    const tn_version *version = tn_version_of(tn_view_base(targets[i]));
    t.oldest_target = TN_MIN(t.oldest_target, version ? version->lineage : 0);
    are_tensors |= version && tn_owner_of(version);
  }
  for (int i = 0; ok && partial && i < n_targets; i++) ok = tn_map_set(&t.ends, targets[i], targets[i]);
  ok = ok && record_tape(&t, outputs, n_outputs);
  for (int i = 0; ok && i < n_targets; i++)
    if (tn_order_find(&t.order, targets[i]) >= 0)
      record_of(&t, targets[i])->is_target = tn_is_inexact(targets[i]->dtype);
  ok = ok && run_backward(&t, outputs, seeds, n_outputs);
  for (int i = 0; ok && i < n_targets; i++)
    gradients[i] = tn_order_find(&t.order, targets[i]) < 0 ? NULL : record_of(&t, targets[i])->total;
  ok = ok && (!are_tensors || tn_check_complete(outputs, n_outputs, targets, n_targets, &t.ends, t.oldest_target));
  free_tape(&t);
  return ok;
}

static bool find_recipients(tape *t, tn_recipients *found) {
  for (int i = 0; i < t->order.nodes.count; i++) {
    const tn_version *version = tn_version_of(t->order.nodes.at[i]);
    if (!version || !version->storage) continue;
    for (tin_tensor *x = version->storage->handles; x; x = x->next) {
      if (!tn_wants_gradient(x)) continue;
      tn_node *node = tn_peek(x);
      if (!node) return false;
      if (tn_order_find(&t->order, node) < 0) continue;
      record_of(t, node)->is_target = true;
      if (!tn_to_pool(tn_ref(x)) || !tn_to_pool(tn_ref(node)) || !TN_PUSH(found, (tn_recipient){x, node})) return false;
    }
  }
  return true;
}

bool tn_differentiate_all(tn_node *output, tn_node *seed, tn_recipients *found) {
  tape t = {.sees_all = true};
  bool ok = record_tape(&t, &output, 1) && find_recipients(&t, found) && run_backward(&t, &output, &seed, 1);
  for (int i = 0; ok && i < found->count; i++) found->at[i].gradient = record_of(&t, found->at[i].node)->total;
  free_tape(&t);
  return ok;
}
