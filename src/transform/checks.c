/* Lowering checks. A CHECK is the identity, so no kernel that uses the data changes. Its evidence is reduced on the
 * side, all of it, however little of the result is wanted, and the plan gains writes to its fault record.
 *
 * A write in place that follows from a failed check stores the old values again. So one bad batch costs a model
 * nothing, on a device that cannot stop half way too. */
#include "transform/checks.h"

#include "tensor/build.h"
#include "tensor/order.h"
#include "transform/callee.h"

enum { N_BITS = 64, NO_SLOT = -1, SEVERAL_SLOTS = -2 };

/* What a value follows from. Checks and slots are bits, by their numbers modulo 64. */
typedef struct lineage {
  uint64_t checks, slots;
  int only_slot;
} lineage;

/* The words of a tn_fault. */
enum { CHECK_WORD, VALUE_WORD, BOUND_WORD };

typedef struct verdict {
  tn_node *words[TN_FAULT_WORDS], *failed;
} verdict;

typedef struct checker {
  tn_graph *graph;
  tn_arena *arena;
  tn_order order;
  tn_node **built; /* for each node, */
  lineage *from;   /* likewise, */
  bool *in_place;  /* and whether it is the AFTER of an effect */
  bool changed;    /* some node is not its own counterpart */
  TN_LIST(verdict) verdicts;
  TN_LIST(tn_graph_output) outputs;
} checker;

static uint64_t bit(int64_t number) { return (uint64_t)1 << number % N_BITS; }
static int position_of(const checker *c, const tn_node *node) { return tn_order_find(&c->order, node); }
static int count_parts(const tn_node *node) { return node->placement ? node->placement->n_devices : 1; }
static bool is_on_ranks(const tn_node *node) { return node->placement && node->placement->n_ranks; }

static lineage lineage_of(const checker *c, tn_node *node) {
  lineage own = {.only_slot = node->op == TIN_OP_PARAM ? (int)node->args[0] : NO_SLOT};
  for (int i = 0; node->op == TIN_OP_PARAM && i < count_parts(node); i++) own.slots |= bit(node->args[0] + i);
  const tn_node *edge;
  for (int i = 0; (edge = tn_plain_edge(node, i)); i++) {
    const lineage *other = &c->from[position_of(c, edge)];
    own.checks |= other->checks;
    own.slots |= other->slots;
    if (other->only_slot != NO_SLOT && other->only_slot != own.only_slot)
      own.only_slot = own.only_slot == NO_SLOT ? other->only_slot : SEVERAL_SLOTS;
  }
  return own;
}

static tn_node *shows_fault(tn_node *evidence) {
  return tn_binary(TIN_OP_NE, evidence, tn_const_int(TIN_INT64, TN_NO_EVIDENCE));
}

static bool add_verdict(checker *c, verdict added, lineage *from) {
  from->checks |= bit(c->verdicts.count);
  added.failed = shows_fault(added.words[VALUE_WORD]);
  return added.failed && added.words[CHECK_WORD] && added.words[BOUND_WORD] &&
         TN_ARENA_PUSH(c->arena, &c->verdicts, added);
}

static bool add_verdict_of_call(checker *c, tn_node *call, lineage *from) {
  verdict given;
  for (int word = 0; word < TN_FAULT_WORDS; word++)
    given.words[word] = tn_call_result(call, call->n_src - 1 - TN_FAULT_WORDS + word);
  return add_verdict(c, given, from);
}

static tn_node *remove_check(checker *c, tn_node *check, lineage *from) {
  if (check->n_args == 0) return check->src[0];
  tn_node *evidence = check->src[1];
  evidence = tn_reshaped(tn_reduced(evidence, TIN_OP_MAX, (1u << evidence->rank) - 1), NULL, 0);
  verdict own = {{tn_const_int(TIN_INT64, check->args[0]), evidence, tn_cast(tn_index(check->args[1]), TIN_INT64)}};
  if (!add_verdict(c, own, from)) return NULL;
  return check->src[0]->placement ? check->src[0] : tn_placed(check->src[0], check->placement);
}

/* Skipping writes. */

/* What only one rank knows cannot steer a write that all of them make. */
static bool can_skip(const checker *c, const tn_node *after, uint64_t checks) {
  for (int i = 0; is_on_ranks(after) && i < c->verdicts.count; i++)
    if (checks & bit(i) && c->verdicts.at[i].failed->placement && !is_on_ranks(c->verdicts.at[i].failed)) return false;
  return after->src[1]->op == TIN_OP_STORE;
}

static tn_node *any_failed(const checker *c, uint64_t checks, const tn_placement *where) {
  tn_node *any = NULL;
  if (!(where = tn_with_axis(where, -1))) return NULL;
  for (int i = 0; i < c->verdicts.count; i++) {
    if (!(checks & bit(i))) continue;
    tn_node *failed = tn_placed(c->verdicts.at[i].failed, where);
    if (!(any = any ? tn_binary(TIN_OP_OR, any, failed) : failed)) return NULL;
  }
  return any;
}

static tn_node *skippable(const checker *c, tn_node *after, uint64_t checks) {
  tn_node *base = after->src[0], *view = after->src[1]->src[0], *value = after->src[1]->src[1];
  tn_node *failed = any_failed(c, checks, after->placement);
  if (view != base || value->op != TIN_OP_SCATTER || value->src[0] != base)
    return tn_stored(base, view, tn_where(failed, view, value));
  /* A scatter stays one, since it then touches only its own elements. */
  tn_node *index = tn_where(failed, tn_const_int(TIN_INT64, -1), tn_cast(value->src[1], TIN_INT64));
  return tn_stored(base, view, tn_scattered(base, index, value->src[2], (int)value->args[0], (tin_op)value->args[1]));
}

static bool rebuild(checker *c) {
  for (int i = 0; i < c->order.nodes.count; i++) {
    tn_node *node = c->order.nodes.at[i];
    c->from[i] = lineage_of(c, node);
    if (c->changed) node = tn_order_rebuild(&c->order, c->built, node);
    if (node && node->op == TIN_OP_CHECK)
      node = remove_check(c, node, &c->from[i]);
    else if (node && c->in_place[i] && c->from[i].checks && can_skip(c, node, c->from[i].checks))
      node = skippable(c, node, c->from[i].checks);
    if (!(c->built[i] = node)) return false;
    c->changed |= node != c->order.nodes.at[i];
    if (node->op == TIN_OP_CALL && tn_callee_of(node)->gives_verdict && !add_verdict_of_call(c, node, &c->from[i]))
      return false;
  }
  return true;
}

/* Outputs. */

static bool add_output(checker *c, const tn_node *root, tn_graph_output output) {
  const lineage *from = &c->from[position_of(c, root)];
  output.inputs = from->only_slot == output.slot ? 0 : from->slots;
  for (int i = 0; i < count_parts(root); i++, output.slot++)
    if (!TN_ARENA_PUSH(c->arena, &c->outputs, output)) return false;
  return true;
}

static bool add_effect(checker *c, tn_node *effect) {
  tn_graph_output output = {0};
  const tn_node *version = effect;
  for (; version->op == TIN_OP_AFTER; version = version->src[0]) {
    uint64_t checks = c->from[position_of(c, version)].checks;
    output.checked |= checks && !can_skip(c, version, checks);
    output.whole |= version->src[1]->op == TIN_OP_STORE && tn_view_is_whole(version->src[1]->src[0]);
  }
  output.slot = (int)version->args[0];
  return version->op != TIN_OP_PARAM || add_output(c, effect, output);
}

static bool list_outputs(checker *c) {
  tn_graph *graph = c->graph;
  for (int i = 0; i < graph->n_results; i++) {
    bool checked = c->from[position_of(c, graph->results[i])].checks != 0;
    if (!add_output(c, graph->results[i], (tn_graph_output){graph->result_slots[i], checked})) return false;
  }
  for (int i = 0; i < graph->n_effects; i++)
    if (!add_effect(c, graph->effects[i])) return false;
  graph->n_outputs = c->outputs.count;
  graph->outputs = c->outputs.at;
  return true;
}

/* The fault record. */

/* One that works in the background, if any check is there: a copy from it would make the host wait. */
static int device_for_record(const checker *c, const tn_node *root) {
  int chosen = -1;
  for (int i = 0; i < c->verdicts.count; i++) {
    const tn_placement *placement = c->verdicts.at[i].failed->placement;
    if (placement && (chosen < 0 || c->graph->target_of(chosen)->host_memory)) chosen = placement->devices[0];
  }
  return chosen >= 0 ? chosen : root->placement->devices[0];
}

/* A word of the first verdict that fails, which is the cause of any other; or else `otherwise`. */
static tn_node *first_fault(const checker *c, int word, const tn_placement *home, tn_node *otherwise) {
  for (int i = c->verdicts.count - 1; i >= 0; i--) {
    tn_node *const *words = c->verdicts.at[i].words;
    tn_node *wanted = words[word]->placement ? tn_placed(words[word], home) : words[word];
    otherwise = tn_where(shows_fault(tn_placed(words[VALUE_WORD], home)), wanted, otherwise);
  }
  return otherwise;
}

static tn_node *write_word(const checker *c, int word, const tn_placement *home) {
  tn_node *old = tn_leaf(TIN_OP_PARAM, c->graph->n_params + word, NULL, 0, TIN_INT64, home);
  tn_node *kept = old;
  if (c->graph->has_passes) {
    tn_node *is_set = tn_binary(TIN_OP_NE, old, tn_const_int(TIN_INT64, TN_FAULT_PENDING));
    kept = tn_where(is_set, old, tn_const_int(TIN_INT64, 0));
  }
  return tn_stored(old, old, first_fault(c, word, home, kept));
}

static bool replace_roots(checker *c) {
  tn_graph *graph = c->graph;
  int n_roots = graph->n_results + graph->n_effects;
  tn_node **roots = TN_ARENA_NEW(c->arena, tn_node *, n_roots + TN_FAULT_WORDS + graph->n_rounded);
  if (!roots) return false;
  for (int i = 0; i < n_roots; i++)
    roots[i] =
        c->built[position_of(c, i < graph->n_results ? graph->results[i] : graph->effects[i - graph->n_results])];

  tn_node **rounded = roots + n_roots + TN_FAULT_WORDS;
  for (int i = 0; i < graph->n_rounded; i++) rounded[i] = c->built[position_of(c, graph->rounded[i])];
  graph->rounded = rounded;
  graph->results = roots;
  graph->effects = roots + graph->n_results;
  if (c->verdicts.count == 0) return true;

  graph->record_device = device_for_record(c, roots[0]);
  const tn_placement *home = tn_place(&graph->record_device, 1, -1);
  for (int word = 0; word < TN_FAULT_WORDS; word++)
    if (!home || !(roots[n_roots + word] = write_word(c, word, home))) return false;
  graph->has_record = true;
  graph->n_effects += TN_FAULT_WORDS;
  return true;
}

static bool start(checker *c) {
  const tn_graph *graph = c->graph;
  for (int i = 0; i < graph->n_results; i++)
    if (!tn_order_add(&c->order, graph->results[i], tn_plain_edges, NULL)) return false;
  for (int i = 0; i < graph->n_effects; i++)
    if (!tn_order_add(&c->order, graph->effects[i], tn_plain_edges, NULL)) return false;
  for (int i = 0; i < graph->n_rounded; i++)
    if (!tn_order_add(&c->order, graph->rounded[i], tn_plain_edges, NULL)) return false;
  c->built = TN_ARENA_NEW(c->arena, tn_node *, c->order.nodes.count);
  c->from = TN_ARENA_NEW(c->arena, lineage, c->order.nodes.count);
  c->in_place = TN_ARENA_NEW(c->arena, bool, c->order.nodes.count);
  if (!c->built || !c->from || !c->in_place) return false;
  for (int i = 0; i < graph->n_effects; i++)
    for (const tn_node *after = graph->effects[i]; after->op == TIN_OP_AFTER; after = after->src[0])
      c->in_place[position_of(c, after)] = true;
  return true;
}

bool tn_lower_checks(tn_graph *graph, tn_arena *arena) {
  checker c = {graph, arena};
  bool ok = start(&c) && rebuild(&c) && list_outputs(&c) && replace_roots(&c);
  tn_order_free(&c.order);
  return ok;
}

bool tn_lower_body_checks(tn_node **effects, int n_effects, const tn_placement *home, tn_node *words[TN_FAULT_WORDS]) {
  /* Its writes count as results, since only the caller knows which of them have old values to keep. */
  tn_arena arena = {0};
  checker c = {&(tn_graph){.n_results = n_effects, .results = effects}, &arena};
  bool ok = start(&c) && rebuild(&c);
  for (int i = 0; ok && i < n_effects; i++) effects[i] = c.built[position_of(&c, effects[i])];
  for (int word = 0; word < TN_FAULT_WORDS; word++) {
    words[word] = NULL;
    if (ok && c.verdicts.count > 0)
      ok = (words[word] = first_fault(&c, word, home, tn_const_int(TIN_INT64, TN_NO_EVIDENCE)));
  }
  tn_order_free(&c.order);
  tn_arena_free(&arena);
  return ok;
}
