/* Numbers that are equal in every sample get one formula, so shapes that must agree do so as symbols too. A number with
 * no formula yet becomes a variable, unless it follows from the shape of an operand. */
#include "transform/generalize.h"

#include "ir/inspect.h"
#include "tensor/build.h"
#include "transform/callee.h"

enum { MOST_IN_A_BATCH = 64 };

/* Where the numbers of a node are: first its operands that are constants, then args, then sizes that follow. */

static bool is_loop(const tn_node *node) {
  return node->op == TIN_OP_CALL && tn_callee_of(node)->runtime.repetition.repeats;
}

/* A loop's are its trips. */
static bool is_number(const tn_node *user, int operand) {
  const tn_node *x = user->src[operand];
  if (is_loop(user)) return x->op == TIN_OP_CONST && x->dtype == TIN_INDEX;
  return x->op == TIN_OP_CONST && x->dtype != TIN_INDEX && !tn_is_complex(x->dtype) && user->op != TIN_OP_CALL;
}

static bool is_dim_arg(const tn_node *node, int i) {
  if (node->op == TIN_OP_FOLD) return i == 1;
  int8_t first = tn_op_row(node->op)->first_dim;
  return node->op != TIN_OP_WINDOW && first >= 0 && i >= first;
}

static bool is_size_arg(const tn_node *node, int i) {
  return node->op != TIN_OP_PAD && ((node->op != TIN_OP_SHRINK && node->op != TIN_OP_STRIDED) || i % 2 == 1);
}

static bool derives_shape(const tn_node *node) { return node->op == TIN_OP_PAD || node->op == TIN_OP_WINDOW; }

/* The outline. */

/* The body of a named call has its shapes, and is of no further use once the call is claimed. */
static void digest_callee(tn_digest *digest, const tn_callee *callee) {
  if (!callee->named) {
    tn_digest_bytes(digest, &callee->key, sizeof callee->key);
    return;
  }
  tn_digest_int(digest, (uintptr_t)callee->named);
  tn_digest_bytes(digest, callee->runtime.attributes, (size_t)callee->runtime.n_attributes * sizeof(tin_scalar));
}

/* `places` numbers the nodes but for the constants, which are one node wherever two happen to be equal. */
static void digest_operand(tn_digest *digest, const tn_node *x, const int *places) {
  tn_digest_int(digest, x->op == TIN_OP_CONST ? x->hash : (uint64_t)places[x->position]);
}

static bool outline_node(tn_outline *outline, const tn_node *node, const int *places) {
  tn_digest *digest = &outline->structure;
  uint64_t ones = 0;
  for (int i = 0; i < node->rank; i++) {
    ones |= (uint64_t)(node->shape[i] == 1) << i;
    outline->is_plain &= node->shape[i] > 0;
  }
  outline->is_plain &= node->n_edges == node->n_src && tn_n_parts(node->placement) == 1;
  if (node->op != TIN_OP_PARAM && !tn_is_movement(node->op)) outline->work += (double)tn_max_elements(node);
  tn_digest_int(digest,
                node->op | (uint64_t)node->dtype << 8 | (uint64_t)node->n_args << 16 | (uint64_t)node->n_src << 32);
  tn_digest_int(digest, (uintptr_t)node->placement ^ ones << 48);
  if (node->op == TIN_OP_CALL) digest_callee(digest, tn_callee_of(node));

  bool ok = true;
  for (int i = node->op == TIN_OP_CALL; i < node->n_src; i++) {
    if (!is_number(node, i)) {
      digest_operand(digest, node->src[i], places);
      continue;
    }
    tn_digest_int(digest, ~(uint64_t)node->src[i]->dtype);
    ok = ok && TN_PUSH(&outline->numbers, node->src[i]->args[0]);
  }
  for (int i = node->op == TIN_OP_EMPTY; i < node->n_args; i++) {
    if (is_dim_arg(node, i))
      ok = ok && TN_PUSH(&outline->numbers, node->args[i]);
    else
      tn_digest_int(digest, (uint64_t)node->args[i]);
  }
  for (int i = 0; derives_shape(node) && i < node->rank; i++) ok = ok && TN_PUSH(&outline->numbers, node->shape[i]);
  return ok;
}

static int count_roots(const tn_graph *graph) { return graph->n_results + graph->n_effects + graph->n_rounded; }

static tn_node **list_roots(const tn_graph *graph) {
  tn_node **roots = TN_SCRATCH(tn_node *, count_roots(graph)), **next = roots;
  for (int i = 0; roots && i < graph->n_results; i++) *next++ = graph->results[i];
  for (int i = 0; roots && i < graph->n_effects; i++) *next++ = graph->effects[i];
  for (int i = 0; roots && i < graph->n_rounded; i++) *next++ = graph->rounded[i];
  return roots;
}

bool tn_outline_graph(const tn_graph *graph, tn_outline *outline) {
  int n_roots = count_roots(graph);
  tn_node **roots = list_roots(graph);
  if (!roots || !tn_toposort(roots, n_roots, false, &outline->order)) return false;
  int *places = TN_SCRATCH(int, outline->order.count);
  if (!places) return false;
  outline->is_plain = true;
  for (int i = 0, count = 0; i < outline->order.count; i++) {
    if (outline->order.at[i]->op == TIN_OP_CONST) continue;
    places[i] = count++;
    if (!outline_node(outline, outline->order.at[i], places)) return false;
  }
  tn_digest *digest = &outline->structure;
  for (int i = 0; i < n_roots; i++) digest_operand(digest, roots[i], places);
  int header[] = {graph->n_params,           graph->n_results,  graph->n_effects,  graph->has_passes,
                  graph->n_backward_results, graph->saved_slot, graph->has_record, graph->record_device};
  tn_digest_bytes(digest, header, sizeof header);
  tn_digest_bytes(digest, graph->result_slots, (size_t)graph->n_results * sizeof(int));
  tn_digest_bytes(digest, graph->result_devices, (size_t)graph->n_results * sizeof(int));
  return true;
}

void tn_outline_free(tn_outline *outline) {
  tn_free(outline->numbers.at);
  tn_free(outline->order.at);
}

/* The general graph. */

typedef struct generalizer {
  int64_t *const *samples;
  int n_samples;
  int next; /* number */
  tn_pattern *pattern;
  tn_map general;    /* from a node to its general form */
  tn_map by_history; /* from the values of a number in all samples to its first formula, plus 1 */
  tn_map by_node;    /* from a node to its formula, likewise */
  bool failed;
} generalizer;

static int64_t value_of(const generalizer *g, int number) { return g->samples[g->n_samples - 1][number]; }

/* NULL if the number never changes. */
static const void *history_of(const generalizer *g, int number, tin_dtype dtype) {
  uint64_t hash = dtype;
  bool varies = false;
  for (int i = 0; i < g->n_samples; i++) {
    hash = tn_mix(hash, (uint64_t)g->samples[i][number]);
    varies |= g->samples[i][number] != value_of(g, number);
  }
  return varies ? (const void *)(uintptr_t)(hash | 1) : NULL;
}

/* NULL for a number that changes and has no formula yet. */
static tn_node *known_formula(const generalizer *g, int number, tin_dtype dtype) {
  const void *history = history_of(g, number, dtype);
  if (!history) return tn_const(dtype, (tin_scalar){.i = value_of(g, number)});
  intptr_t found = (intptr_t)tn_map_get(&g->by_history, history);
  return found ? g->pattern->formulas.at[found - 1].node : NULL;
}

/* Notes that `node` stands for the number, and returns it. */
static tn_node *assign(generalizer *g, int number, tn_node *node) {
  tn_pattern *pattern = g->pattern;
  g->failed |= !node;
  if (!node || node->op == TIN_OP_CONST) {
    if (node) pattern->fixed[number] = node->args[0];
    return node;
  }
  void *found = tn_map_get(&g->by_node, node);
  if (!found) {
    int scalar = node->op == TIN_OP_SCALAR ? pattern->n_scalars++ : -1;
    if (!TN_PUSH(&pattern->formulas, (tn_size_formula){node, number, scalar})) return g->failed = true, NULL;
    tn_ref(node);
    found = (void *)(intptr_t)pattern->formulas.count;
    g->failed |= !tn_map_set(&g->by_node, node, found);
  }
  pattern->formula_of[number] = (int)(intptr_t)found - 1;
  const void *history = history_of(g, number, node->dtype);
  if (history && !tn_map_get(&g->by_history, history)) g->failed |= !tn_map_set(&g->by_history, history, found);
  return node;
}

static tn_node *new_variable(generalizer *g, tin_dtype dtype, int64_t lo, int64_t hi) {
  return tn_scalar_slot(dtype, g->pattern->first_scalar + g->pattern->n_scalars, lo, hi);
}

static tn_node *general_constant(generalizer *g, tin_dtype dtype) {
  int number = g->next++;
  tn_node *known = known_formula(g, number, dtype);
  int64_t hi = dtype == TIN_INDEX ? tn_size_class(value_of(g, number)) : 0;
  return assign(g, number, known ? known : new_variable(g, dtype, 0, hi));
}

/* The first of several sizes that change in an input. Scratch memory and counters suit the product of all bounds, so
 * one that stays small is better kept from a large class. */
static bool is_batch(const generalizer *g, const tn_node *node, int arg, int number) {
  bool others_change = false;
  for (int i = 1; node->op == TIN_OP_PARAM && arg == 1 && i < node->rank; i++)
    others_change |= history_of(g, number + i, TIN_INDEX) != NULL;
  return others_change && value_of(g, number) <= MOST_IN_A_BATCH;
}

static tin_dim general_dim(generalizer *g, const tn_node *node, int arg, int number) {
  tn_node *formula = known_formula(g, number, TIN_INDEX);
  int64_t hi = is_batch(g, node, arg, number) ? MOST_IN_A_BATCH : tn_size_class(value_of(g, number));
  if (!formula) formula = new_variable(g, TIN_INDEX, is_size_arg(node, arg) ? 2 : 0, hi);
  return tn_dim(assign(g, number, formula));
}

/* The last new size of a reshape is what the others leave. Where that does not show that the elements stay as many,
 * a slice of them all, which changes nothing in fact, gives them the new count. */
static tn_node *general_reshape(generalizer *g, const tn_node *node, tn_node *x) {
  int first = g->next, unknown = -1;
  g->next += node->rank;
  for (int i = 0; i < node->rank; i++)
    if (!known_formula(g, first + i, TIN_INDEX)) unknown = i;
  tin_dim shape[TIN_MAX_RANK], elements = tn_dim_product(x->shape, x->rank);
  for (int i = 0; i < node->rank; i++) shape[i] = i == unknown ? 1 : general_dim(g, node, i, first + i);
  if (unknown >= 0) {
    tin_dim others = tn_dim_product(shape, node->rank), rest = tn_dim_floordiv(elements, others);
    bool follows = !known_formula(g, first + unknown, TIN_INDEX) && tn_dim_mul(rest, others) == elements;
    shape[unknown] =
        follows ? tn_dim(assign(g, first + unknown, tn_index(rest))) : general_dim(g, node, unknown, first + unknown);
  }
  tin_dim count = tn_dim_product(shape, node->rank);
  if (count != elements) x = tn_narrowed(tn_reshaped(x, &elements, 1), 0, 0, count);
  return x ? tn_apply(TIN_OP_RESHAPE, x, shape, node->rank) : NULL;
}

/* Notes that `node` must give the number too, whichever formula stands for it. */
static void require(generalizer *g, int number, tn_node *node) {
  if (TN_PUSH(&g->pattern->formulas, (tn_size_formula){node, number, -1}))
    tn_ref(node);
  else
    g->failed = true;
}

/* Likewise, a slice gives a size that follows from an operand the formula that equal sizes have. They may have been
 * equal by chance, so the number is held to both. */
static tn_node *with_known_sizes(generalizer *g, tn_node *x) {
  for (int i = 0; x && i < x->rank; i++) {
    int number = g->next++;
    tn_node *own = assign(g, number, tn_index(x->shape[i])), *known = known_formula(g, number, TIN_INDEX);
    if (!own || !known) return NULL;
    if (known == own) continue;
    require(g, number, known);
    x = tn_narrowed(x, i, 0, tn_dim(known));
  }
  return x;
}

/* The body of a loop takes any number of rows. Other calls have bodies, or a user's code, for the shapes that they came
 * with. */
static bool can_call(const tn_node *call, const tn_node *before) {
  bool is_symbolic = false;
  for (int i = 1; i < call->n_src; i++) is_symbolic |= tn_has_symbolic_size(call->src[i]);
  return !is_symbolic || is_loop(call) || (tn_callee_of(before)->named && tn_is_claimed(call));
}

static tn_node *general_form(const generalizer *g, tn_node *node) {
  return node->op == TIN_OP_CONST ? node : tn_map_get(&g->general, node);
}

static tn_node *general_node(generalizer *g, tn_node *node) {
  tn_node **src = TN_SCRATCH(tn_node *, node->n_src);
  int64_t *args = TN_SCRATCH(int64_t, node->n_args);
  if (!src || !args) return NULL;
  for (int i = 0; i < node->n_src; i++) {
    bool is_body = node->op == TIN_OP_CALL && i == 0;
    src[i] = is_body              ? node->src[0]
             : is_number(node, i) ? general_constant(g, node->src[i]->dtype)
                                  : general_form(g, node->src[i]);
    if (!src[i]) return NULL;
  }
  if (node->op == TIN_OP_RESHAPE) return general_reshape(g, node, src[0]);
  for (int i = 0; i < node->n_args; i++)
    args[i] = is_dim_arg(node, i) ? general_dim(g, node, i, g->next++) : node->args[i];
  tn_node_spec spec = {node->op, node->dtype, node->n_src, node->n_args, src, args, node->placement, node->payload};
  const char *origin = tn_use_origin(node->origin);
  tn_node *made = g->failed ? NULL : tn_node_make(&spec);
  tn_use_origin(origin);
  if (made && node->op == TIN_OP_CALL && !can_call(made, node)) return NULL;
  return derives_shape(node) ? with_known_sizes(g, made) : made;
}

static bool rebuild(generalizer *g, tn_graph *graph, const tn_nodes *order) {
  for (int i = 0; i < order->count; i++) {
    if (order->at[i]->op == TIN_OP_CONST) continue;
    tn_node *general = general_node(g, order->at[i]);
    if (!general || g->failed || !tn_map_set(&g->general, order->at[i], general)) return false;
  }
  tn_node **roots = list_roots(graph);
  if (!roots) return false;
  for (int i = 0; i < count_roots(graph); i++) roots[i] = general_form(g, roots[i]);
  graph->results = roots;
  graph->effects = roots + graph->n_results;
  graph->rounded = graph->effects + graph->n_effects;
  return tn_verify("generalizing", roots, count_roots(graph)) == TIN_OK;
}

bool tn_generalize(tn_graph *graph, const tn_outline *outline, int64_t *const *samples, int n_samples,
                   tn_pattern *pattern) {
  int count = outline->numbers.count;
  if (!(pattern->formula_of = TN_NEW(int, count)) || !(pattern->fixed = TN_NEW(int64_t, count))) return false;
  for (int i = 0; i < count; i++) pattern->formula_of[i] = -1;
  generalizer g = {samples, n_samples, .pattern = pattern};
  bool ok = rebuild(&g, graph, &outline->order);
  tn_map_free(&g.general);
  tn_map_free(&g.by_history);
  tn_map_free(&g.by_node);
  return ok;
}

bool tn_pattern_matches(const tn_pattern *pattern, const tn_numbers *numbers, tin_scalar *scalars) {
  for (int i = 0; i < numbers->count; i++) {
    int formula = pattern->formula_of[i];
    if (numbers->at[i] != (formula < 0 ? pattern->fixed[i] : numbers->at[pattern->formulas.at[formula].first]))
      return false;
  }
  /* A variable comes before the formulas that use it. */
  for (const tn_size_formula *each = pattern->formulas.at; each < pattern->formulas.at + pattern->formulas.count;
       each++) {
    int64_t number = numbers->at[each->first], value;
    if (each->scalar >= 0) scalars[pattern->first_scalar + each->scalar].i = number;
    if (each->node->dtype != TIN_INDEX) continue;
    if (number < each->node->lo || number > each->node->hi) return false;
    if (tn_index_evaluate(each->node, scalars, &value) != TIN_OK || value != number) return false;
  }
  return true;
}

void tn_pattern_free(tn_pattern *pattern) {
  for (int i = 0; i < pattern->formulas.count; i++) tn_unref(pattern->formulas.at[i].node);
  tn_free(pattern->formulas.at);
  tn_free(pattern->formula_of);
  tn_free(pattern->fixed);
  *pattern = (tn_pattern){0};
}
