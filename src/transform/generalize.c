/* Numbers that are equal in every sample get one formula, so shapes that must agree do so as symbols too. A number with
 * no formula yet becomes a variable, unless it follows from the shape of an operand. */
#include "transform/generalize.h"

#include "ir/inspect.h"

enum { MOST_IN_A_BATCH = 64 };

static bool is_size_arg(const tn_node *node, int i) {
  return node->op != TIN_OP_PAD && ((node->op != TIN_OP_SHRINK && node->op != TIN_OP_STRIDED) || i % 2 == 1);
}

static int64_t value_of(const tn_generalizer *g, int number) { return g->samples[g->n_samples - 1][number]; }

/* NULL if the number never changes. */
static const void *history_of(const tn_generalizer *g, int number, tin_dtype dtype) {
  uint64_t hash = dtype;
  bool varies = false;
  for (int i = 0; i < g->n_samples; i++) {
    hash = tn_mix(hash, (uint64_t)g->samples[i][number]);
    varies |= g->samples[i][number] != value_of(g, number);
  }
  return varies ? (const void *)(uintptr_t)(hash | 1) : NULL;
}

/* NULL for a number that changes and has no formula yet. */
static tn_node *known_formula(const tn_generalizer *g, int number, tin_dtype dtype) {
  const void *history = history_of(g, number, dtype);
  if (!history) return tn_const(dtype, (tin_scalar){.i = value_of(g, number)});
  intptr_t found = (intptr_t)tn_map_get(&g->by_history, history);
  return found ? g->pattern->formulas.at[found - 1].node : NULL;
}

/* Notes that `node` stands for the number, and returns it. */
static tn_node *assign(tn_generalizer *g, int number, tn_node *node) {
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

static tn_node *new_variable(tn_generalizer *g, tin_dtype dtype, int64_t lo, int64_t hi) {
  return tn_scalar_slot(dtype, g->pattern->first_scalar + g->pattern->n_scalars, lo, hi);
}

tn_node *tn_general_constant(tn_generalizer *g, tin_dtype dtype) {
  int number = g->next++;
  tn_node *known = known_formula(g, number, dtype);
  int64_t hi = dtype == TIN_INDEX ? tn_size_class(value_of(g, number)) : 0;
  return assign(g, number, known ? known : new_variable(g, dtype, 0, hi));
}

/* The first of several sizes that change in an input. Scratch memory and counters suit the product of all bounds, so
 * one that stays small is better kept from a large class. */
static bool is_batch(const tn_generalizer *g, const tn_node *node, int arg, int number) {
  bool others_change = false;
  for (int i = 1; node->op == TIN_OP_PARAM && arg == 1 && i < node->rank; i++)
    others_change |= history_of(g, number + i, TIN_INDEX) != NULL;
  return others_change && value_of(g, number) <= MOST_IN_A_BATCH;
}

static tin_dim general_dim(tn_generalizer *g, const tn_node *node, int arg, int number) {
  tn_node *formula = known_formula(g, number, TIN_INDEX);
  int64_t hi = is_batch(g, node, arg, number) ? MOST_IN_A_BATCH : tn_size_class(value_of(g, number));
  if (!formula) formula = new_variable(g, TIN_INDEX, is_size_arg(node, arg) ? 2 : 0, hi);
  return tn_dim(assign(g, number, formula));
}

/* Notes that `node` must give the number too, whichever formula stands for it. For -1 it must give 0. */
static void require(tn_generalizer *g, int number, tn_node *node) {
  if (node && TN_PUSH(&g->pattern->formulas, (tn_size_formula){node, number, -1}))
    tn_ref(node);
  else
    g->failed = true;
}

/* Whether `size` has been the product of `count` numbers from `first` on in every sample. */
static bool has_been_product(const tn_generalizer *g, tin_dim size, int first, int count) {
  const tn_pattern *pattern = g->pattern;
  tin_scalar *scalars = TN_SCRATCH(tin_scalar, pattern->first_scalar + pattern->n_scalars);
  const tn_node *formula = scalars ? tn_index(size) : NULL;
  for (int i = 0; formula && i < g->n_samples; i++) {
    for (const tn_size_formula *each = pattern->formulas.at; each < pattern->formulas.at + pattern->formulas.count;
         each++)
      if (each->scalar >= 0) scalars[pattern->first_scalar + each->scalar].i = g->samples[i][each->first];
    int64_t value;
    if (tn_index_evaluate(formula, scalars, &value) != TIN_OK || value != tn_dim_product(g->samples[i] + first, count))
      return false;
  }
  return formula != NULL;
}

/* Some axes of a reshape, and those of its operand that they are made of: from (h, 2, w, 2), the height and the width
 * are a run each. */
typedef struct axis_run {
  int start, end;        /* among the new axes */
  tin_dim before, after; /* its elements, by the operand's formulas and by the new ones */
} axis_run;

/* Lists the shortest that fit all samples, and gives their count, or -1. The new sizes are the numbers from `first`. */
static int find_runs(const tn_generalizer *g, const tn_node *reshape, int first, const tn_node *x, axis_run *runs) {
  const tin_dim *old = reshape->src[0]->shape;
  axis_run run = {.before = 1};
  int count = 0;
  for (int axis = 0; axis < x->rank || run.end < reshape->rank;) {
    bool is_behind = axis < x->rank && tn_dim_product(old, axis) <= tn_dim_product(reshape->shape, run.end);
    if (is_behind || run.end == reshape->rank)
      run.before = tn_dim_mul(run.before, x->shape[axis++]);
    else
      run.end++;
    if (run.before == 1 || !has_been_product(g, run.before, first + run.start, run.end - run.start)) continue;
    runs[count++] = run;
    run = (axis_run){run.end, run.end, .before = 1};
  }
  return run.before == 1 ? count : -1;
}

/* The last new size of a run is what the others leave. */
static void find_sizes(tn_generalizer *g, const tn_node *reshape, int first, axis_run *run, tin_dim *shape) {
  int unknown = -1;
  for (int i = run->start; i < run->end; i++)
    if (!known_formula(g, first + i, TIN_INDEX)) unknown = i;
  for (int i = run->start; i < run->end; i++) shape[i] = i == unknown ? 1 : general_dim(g, reshape, i, first + i);
  run->after = tn_dim_product(shape + run->start, run->end - run->start);
  if (unknown < 0) return;
  tin_dim rest = tn_dim_floordiv(run->before, run->after);
  bool follows = !known_formula(g, first + unknown, TIN_INDEX) && tn_dim_mul(rest, run->after) == run->before;
  shape[unknown] =
      follows ? tn_dim(assign(g, first + unknown, tn_index(rest))) : general_dim(g, reshape, unknown, first + unknown);
  run->after = tn_dim_mul(run->after, shape[unknown]);
}

/* Where the formulas do not show that a run keeps its count, the pattern requires that, and a slice, which so changes
 * nothing in fact, gives it the new formula. One slice of all the elements would mix up every index. */
static tn_node *with_new_counts(tn_generalizer *g, tn_node *x, const axis_run *runs, int n_runs) {
  tin_dim before[TIN_MAX_RANK];
  for (int i = 0; i < n_runs; i++) before[i] = runs[i].before;
  x = tn_reshaped(x, before, n_runs);
  for (int i = 0; i < n_runs; i++) {
    if (runs[i].before != runs[i].after) require(g, -1, tn_index(tn_dim_sub(runs[i].before, runs[i].after)));
    x = tn_narrowed(x, i, 0, runs[i].after);
  }
  return x;
}

static tn_node *general_reshape(tn_generalizer *g, const tn_node *node, tn_node *x) {
  axis_run runs[TIN_MAX_RANK];
  int first = g->next, n_runs = find_runs(g, node, first, x, runs);
  if (n_runs < 0) return NULL;
  g->next += node->rank;
  tin_dim shape[TIN_MAX_RANK];
  for (int i = 0; i < n_runs; i++) find_sizes(g, node, first, &runs[i], shape);
  for (int i = n_runs ? runs[n_runs - 1].end : 0; i < node->rank; i++) shape[i] = general_dim(g, node, i, first + i);
  if (g->failed) return NULL;
  if (tn_dim_product(shape, node->rank) != tn_dim_product(x->shape, x->rank)) x = with_new_counts(g, x, runs, n_runs);
  return x ? tn_apply(TIN_OP_RESHAPE, x, shape, node->rank) : NULL;
}

/* Likewise, a slice gives a size that follows from an operand the formula that equal sizes have. They may have been
 * equal by chance, so the number is held to both. */
static tn_node *with_known_sizes(tn_generalizer *g, tn_node *x) {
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
  return !is_symbolic || tn_is_loop(call) || (tn_callee_of(before)->named && tn_is_claimed(call));
}

/* The general form of each node of `order`, in the pool. In the body of a call, `arguments` replace the PARAMs. */
static tn_node **general_forms(tn_generalizer *g, const tn_order *order, tn_node *const *arguments) {
  tn_node **forms = TN_SCRATCH(tn_node *, order->nodes.count);
  for (int i = 0; forms && i < order->nodes.count; i++) {
    tn_node *node = order->nodes.at[i], **src = TN_SCRATCH(tn_node *, node->n_src);
    for (int s = 0; src && s < node->n_src; s++)
      src[s] = node->op == TIN_OP_CALL && s == 0 ? node->src[0] : forms[tn_order_find(order, node->src[s])];
    if (!src || !(forms[i] = tn_general_node(g, node, src))) return NULL;
    if (!arguments || node->op != TIN_OP_PARAM) continue;
    if (!tn_has_shape(arguments[node->args[0]], forms[i]->shape, node->rank)) return NULL;
    forms[i] = arguments[node->args[0]];
  }
  return forms;
}

static tn_node *general_body(tn_generalizer *g, const tn_node *call, tn_node *const *arguments) {
  tn_order order = {0};
  tn_node **forms =
      tn_order_add(&order, call->src[0], tn_plain_edges, NULL) ? general_forms(g, &order, arguments) : NULL;
  tn_node *values = forms ? forms[order.nodes.count - 1] : NULL;
  tn_order_free(&order);
  return values;
}

static tn_node *general_op(tn_generalizer *g, tn_node *node, tn_node **src) {
  for (int i = 0; i < node->n_src; i++) {
    if (tn_is_number_operand(node, i)) src[i] = tn_general_constant(g, node->src[i]->dtype);
    if (!src[i]) return NULL;
  }
  if (node->op == TIN_OP_RESHAPE) return general_reshape(g, node, src[0]);
  if (node->op == TIN_OP_CALL && tn_is_inlined(node)) return general_body(g, node, src + 1);
  if (node->op == TIN_OP_AFTER && src[1]->op == TIN_OP_SINK)
    return tn_placed(src[1]->src[tn_body_position(tn_callee_of(node->src[1]), (int)node->args[0])], node->placement);

  int64_t *args = TN_SCRATCH(int64_t, node->n_args);
  for (int i = 0; args && i < node->n_args; i++)
    args[i] = tn_is_number_arg(node, i) ? general_dim(g, node, i, g->next++) : node->args[i];
  tn_node_spec spec = {node->op, node->dtype, node->n_src, node->n_args, src, args, node->placement, node->payload};
  tn_node *made = !args || g->failed ? NULL : tn_node_make(&spec);
  if (made && node->op == TIN_OP_CALL && !can_call(made, node)) return NULL;
  return tn_derives_shape(node) ? with_known_sizes(g, made) : made;
}

/* The nodes of a body have no origin, and so take their call's. */
tn_node *tn_general_node(tn_generalizer *g, tn_node *node, tn_node **src) {
  if (node->op == TIN_OP_CONST) return node;
  const char *origin = node->origin ? tn_use_origin(node->origin) : NULL;
  tn_node *general = general_op(g, node, src);
  if (node->origin) tn_use_origin(origin);
  return g->failed ? NULL : general;
}

bool tn_is_generalized(const tn_generalizer *g, tn_node *const *roots, int n_roots) {
  return !g->failed && g->next == g->n_numbers && tn_verify("generalizing", roots, n_roots) == TIN_OK;
}

bool tn_generalize(tn_generalizer *g, tn_graph *graph) {
  tn_order order = {0};
  tn_node **roots = tn_order_graph(graph, &order), **forms = roots ? general_forms(g, &order, NULL) : NULL;
  for (int i = 0; forms && i < tn_count_roots(graph); i++) roots[i] = forms[tn_order_find(&order, roots[i])];
  tn_order_free(&order);
  if (!forms) return false;
  graph->results = roots;
  graph->effects = roots + graph->n_results;
  graph->rounded = graph->effects + graph->n_effects;
  return tn_is_generalized(g, roots, tn_count_roots(graph));
}

bool tn_generalizer_start(tn_generalizer *g) {
  tn_pattern *pattern = g->pattern;
  if (!(pattern->formula_of = TN_NEW(int, g->n_numbers)) || !(pattern->fixed = TN_NEW(int64_t, g->n_numbers)))
    return false;
  for (int i = 0; i < g->n_numbers; i++) pattern->formula_of[i] = -1;
  return true;
}

void tn_generalizer_free(tn_generalizer *g) {
  tn_map_free(&g->by_history);
  tn_map_free(&g->by_node);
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
    int64_t number = each->first < 0 ? 0 : numbers->at[each->first], value;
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
