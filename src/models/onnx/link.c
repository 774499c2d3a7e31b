/* Turns a file's names into slots, finds each node's operator, and inlines functions.
 *
 * A name holds what it stands for now. Entering a graph or a function saves the bindings that it hides, and leaving it
 * puts them back. */
#include "models/onnx/operator.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_NAMED = 40, MOST_COMPARISONS = 1 << 24 };

typedef struct hidden_binding {
  tn_onnx_name *name;
  struct tn_onnx_binding binding;
} hidden_binding;

typedef struct linker {
  tin_onnx *model;
  tn_onnx_file *file;
  TN_LIST(hidden_binding) hidden;
  TN_LIST(int) uses;                 /* each slot that a name has been resolved to, for the nodes being linked */
  TN_LIST(const char *) unsupported; /* to name them all in one failure */
  tn_map operators;                  /* of the standard domain, by name */
  int n_scopes, depth;
  int64_t comparisons; /* in the lists that are searched: a file could make those long, and search them often */
} linker;

/* Where nodes are written: in a graph, or in the body of a function for one call. */
typedef struct scope {
  tn_onnx_graph *graph; /* that they join */
  int number;
  int call; /* the number of the function's scope, outside which no name is seen; 0 if there is none */
  const tn_onnx_function *function;
  tn_onnx_attributes arguments; /* the attributes of that call */
} scope;

static bool same_text(linker *l, const char *a, const char *b) { return l->comparisons++, strcmp(a, b) == 0; }

static bool note_unsupported(linker *l, const char *format, const char *first, const char *second) {
  char text[200];
  snprintf(text, sizeof text, format, first, second);
  for (int i = 0; i < l->unsupported.count; i++)
    if (strcmp(l->unsupported.at[i], text) == 0) return true;
  if (l->unsupported.count == MOST_NAMED) return true;
  char *copy = TN_ONNX_NEW(l->file, char, strlen(text) + 1);
  return copy && TN_PUSH(&l->unsupported, memcpy(copy, text, strlen(text)));
}

static bool note_type(linker *l, int64_t type, const char *name) {
  char number[24];
  snprintf(number, sizeof number, "%lld", (long long)type);
  return note_unsupported(l, "the element type %s of %s", number, name);
}

/* Names. */

static bool bind(linker *l, const scope *s, tn_onnx_name *name, int slot) {
  if (!TN_PUSH(&l->hidden, (hidden_binding){name, name->binding})) return false;
  name->binding = (struct tn_onnx_binding){slot, s->number, s->call};
  return true;
}

static void unbind(linker *l, int n_kept) {
  for (; l->hidden.count > n_kept; l->hidden.count--)
    l->hidden.at[l->hidden.count - 1].name->binding = l->hidden.at[l->hidden.count - 1].binding;
}

static bool declare(linker *l, const scope *s, tn_onnx_name *name) {
  if (name->binding.graph == s->number) return tn_fail(TIN_ERR_FORMAT, "the value %s is given twice", name->text);
  return bind(l, s, name, l->model->slots.count) && TN_ONNX_PUSH(l->file, &l->model->slots, (tn_onnx_slot){name->text});
}

static bool add_use(linker *l, int slot, tn_onnx_slots *slots) {
  return TN_ONNX_PUSH(l->file, slots, slot) && (slot == 0 || TN_PUSH(&l->uses, slot));
}

static bool resolve(linker *l, const scope *s, const tn_onnx_name *name, const char *user, tn_onnx_slots *slots) {
  if (name && (name->binding.graph == 0 || name->binding.call != s->call))
    return tn_fail(TIN_ERR_FORMAT, "%s: no node gives the input %s", user, name->text);
  return add_use(l, name ? name->binding.slot : 0, slots);
}

static bool store(linker *l, int slot, tn_onnx_stored *stored) {
  l->model->slots.at[slot].stored = stored;
  return stored->value.dtype != TIN_AUTO || note_type(l, stored->type, l->model->slots.at[slot].name);
}

/* Nodes. */

static bool link_graph(linker *l, const scope *outer, const tn_onnx_file_graph *declared, tn_onnx_graph *graph);
static bool link_nodes(linker *l, const scope *s, const tn_onnx_file_nodes *nodes);

static const char *plain_domain(const char *domain) { return strcmp(domain, "ai.onnx") == 0 ? "" : domain; }

static int64_t find_opset(linker *l, const tn_onnx_entries *opsets, const char *domain, int64_t otherwise) {
  for (int i = 0; i < opsets->count; i++)
    if (same_text(l, plain_domain(opsets->at[i].key), domain)) return opsets->at[i].number;
  return otherwise;
}

static const tn_onnx_attribute *find_attribute(linker *l, const tn_onnx_attributes *attributes, const char *name) {
  for (int i = 0; i < attributes->count; i++)
    if (same_text(l, attributes->at[i].name, name)) return &attributes->at[i];
  return NULL;
}

/* The node's attributes, with those of the function's call put in where it refers to them. */
static bool bind_attributes(linker *l, const scope *s, const tn_onnx_file_node *source, tn_onnx_attributes *bound) {
  *bound = (tn_onnx_attributes){TN_ONNX_NEW(l->file, tn_onnx_attribute, source->attributes.count)};
  for (int i = 0; bound->at && i < source->attributes.count && l->comparisons < MOST_COMPARISONS; i++) {
    const tn_onnx_attribute *own = &source->attributes.at[i];
    const tn_onnx_attribute *given = *own->reference ? find_attribute(l, &s->arguments, own->reference) : own;
    if (!given && s->function) given = find_attribute(l, &s->function->defaults, own->reference);
    if (!given || strncmp(own->name, "__", 2) == 0) continue; /* such names are tools' notes */
    bound->at[bound->count] = *given;
    bound->at[bound->count++].name = own->name;
  }
  if (l->comparisons < MOST_COMPARISONS) return bound->at;
  return tn_fail(TIN_ERR_FORMAT, "the model is too large: it has too many attributes, opsets or overloads");
}

static bool link_constant(linker *l, const tn_onnx_file_node *source, const tn_onnx_attributes *attributes) {
  if (attributes->count != 1 || source->outputs.count != 1 || !source->outputs.at[0])
    return tn_fail(TIN_ERR_FORMAT, "Constant %s must have one attribute and one output", source->name);
  const tn_onnx_attribute *given = attributes->at;
  int slot = source->outputs.at[0]->binding.slot;
  if (given->stored) return store(l, slot, given->stored);
  if (!given->is_list && given->numbers.count != 1) return note_unsupported(l, "%s with %s", "Constant", given->name);

  tn_onnx_stored *stored = TN_ONNX_NEW(l->file, tn_onnx_stored, 1);
  tin_dim *length = TN_ONNX_NEW(l->file, tin_dim, 1);
  const tin_scalar *numbers = given->numbers.at ? given->numbers.at : TN_ONNX_NEW(l->file, tin_scalar, 1);
  if (!stored || !length || !numbers) return false;
  *length = given->numbers.count;
  stored->value = (tn_onnx_value){given->is_float ? TIN_FLOAT32 : TIN_INT64, given->is_list, length, .numbers = numbers,
                                  .count = given->numbers.count};
  stored->is_setting = true;
  return store(l, slot, stored);
}

static bool add_node(linker *l, const scope *s, tn_onnx_node *node) {
  for (int i = 0; i < node->outputs.count; i++)
    if (node->outputs.at[i]) l->model->slots.at[node->outputs.at[i]].producer = node;
  return TN_ONNX_PUSH(l->file, &s->graph->nodes, node);
}

static bool add_identity(linker *l, const scope *s, const tn_onnx_file_node *call, tn_onnx_name *from, int to) {
  tn_onnx_node *node = TN_ONNX_NEW(l->file, tn_onnx_node, 1);
  if (!node) return false;
  *node = (tn_onnx_node){tn_onnx_find_operator("Identity"), .name = call->name};
  if (!resolve(l, s, from, call->op->text, &node->inputs) || !TN_ONNX_PUSH(l->file, &node->outputs, to)) return false;
  if (node->inputs.at[0]) node->uses = node->inputs;
  return add_node(l, s, node);
}

static bool inline_call(linker *l, const scope *caller, const tn_onnx_file_node *call, const tn_onnx_function *function,
                        tn_onnx_attributes arguments) {
  if (call->inputs.count > function->inputs.count || call->outputs.count > function->outputs.count)
    return tn_fail(TIN_ERR_FORMAT, "the function %s has fewer inputs or outputs than its call", call->op->text);
  if (++l->depth > TN_ONNX_MAX_DEPTH)
    return tn_fail(TIN_ERR_FORMAT, "the function %s calls itself, or is nested over %d deep", call->op->text,
                   TN_ONNX_MAX_DEPTH);
  tn_onnx_slots inputs = {0}, outputs = {0};
  for (int i = 0; i < function->inputs.count; i++)
    if (!resolve(l, caller, i < call->inputs.count ? call->inputs.at[i] : NULL, call->op->text, &inputs)) return false;
  for (int i = 0; i < call->outputs.count; i++)
    if (!TN_ONNX_PUSH(l->file, &outputs, call->outputs.at[i] ? call->outputs.at[i]->binding.slot : 0)) return false;

  int n_hidden = l->hidden.count, number = ++l->n_scopes;
  scope body = {caller->graph, number, number, function, arguments};
  for (int i = 0; i < inputs.count; i++)
    if (function->inputs.at[i] && !bind(l, &body, function->inputs.at[i], inputs.at[i])) return false;
  if (!link_nodes(l, &body, &function->nodes)) return false;
  for (int i = 0; i < outputs.count; i++)
    if (outputs.at[i] && !add_identity(l, &body, call, function->outputs.at[i], outputs.at[i])) return false;
  unbind(l, n_hidden);
  l->depth--;
  return true;
}

static bool has_word(const char *words, const char *word) {
  size_t length = strlen(word);
  for (const char *at = words; at && length && (at = strstr(at, word)); at++)
    if ((at == words || at[-1] == ' ') && (at[length] == ' ' || !at[length])) return true;
  return false;
}

static bool check_support(linker *l, const tn_onnx_node *node) {
  const tn_onnx_operator *op = node->op;
  for (int i = 0; i < node->attributes.count; i++) {
    const tn_onnx_attribute *attribute = &node->attributes.at[i];
    if (!has_word(op->attributes, attribute->name) && !note_unsupported(l, "%s with %s", op->name, attribute->name))
      return false;
    if (attribute->stored && attribute->stored->value.dtype == TIN_AUTO &&
        !note_type(l, attribute->stored->type, op->name))
      return false;
  }
  for (int i = op->most_inputs; i < node->inputs.count; i++)
    if (node->inputs.at[i])
      return note_unsupported(l, "%s with the input %s", op->name, l->model->slots.at[node->inputs.at[i]].name);
  return true;
}

static bool link_operator(linker *l, const scope *s, const tn_onnx_file_node *source, tn_onnx_node *node) {
  int first_use = l->uses.count, first_inner_slot = l->model->slots.count;
  for (int i = 0; i < source->inputs.count; i++)
    if (!resolve(l, s, source->inputs.at[i], source->op->text, &node->inputs)) return false;
  for (int i = 0; i < source->outputs.count; i++)
    if (!TN_ONNX_PUSH(l->file, &node->outputs, source->outputs.at[i] ? source->outputs.at[i]->binding.slot : 0))
      return false;
  for (tn_onnx_attribute *a = node->attributes.at; a < node->attributes.at + node->attributes.count; a++)
    if (a->file_graph && !link_graph(l, s, a->file_graph, a->graph = TN_ONNX_NEW(l->file, tn_onnx_graph, 1)))
      return false;
  for (int i = first_use; i < l->uses.count; i++)
    if (l->uses.at[i] < first_inner_slot && !TN_ONNX_PUSH(l->file, &node->uses, l->uses.at[i])) return false;

  bool is_seeded = find_attribute(l, &node->attributes, "seed");
  if (is_seeded && !TN_ONNX_PUSH(l->file, &l->model->seeded_nodes, node)) return false;
  node->fold = tn_onnx_find_fold(node->op->name);
  return check_support(l, node) && add_node(l, s, node);
}

static const tn_onnx_operator *find_operator(linker *l, const char *domain, const tn_onnx_name *op) {
  const tn_onnx_operator *found = *domain ? NULL : tn_map_get(&l->operators, op);
  if (found) return found;
  char name[100];
  snprintf(name, sizeof name, "%s%s%s", domain, *domain ? "." : "", op->text);
  found = tn_onnx_find_operator(name);
  if (found && !*domain) tn_map_set(&l->operators, op, (void *)found);
  return found;
}

static bool link_node(linker *l, const scope *s, const tn_onnx_file_node *source) {
  const char *domain = plain_domain(source->domain);
  tn_onnx_node *node = TN_ONNX_NEW(l->file, tn_onnx_node, 1);
  if (!node || !bind_attributes(l, s, source, &node->attributes)) return false;
  for (const tn_onnx_function *function = source->op->functions; function; function = function->next)
    if (same_text(l, plain_domain(function->domain), domain) && same_text(l, function->overload, source->overload))
      return inline_call(l, s, source, function, node->attributes);
  if (!*domain && strcmp(source->op->text, "Constant") == 0) return link_constant(l, source, &node->attributes);

  node->op = find_operator(l, domain, source->op);
  if (!node->op) return note_unsupported(l, *domain ? "%s.%s" : "%s%s", domain, source->op->text);
  node->name = source->name;
  node->opset = find_opset(l, &l->file->opsets, domain, 1);
  if (s->function) node->opset = find_opset(l, &s->function->opsets, domain, node->opset);
  return link_operator(l, s, source, node);
}

/* All outputs are declared first, since files need not list their nodes in order. */
static bool link_nodes(linker *l, const scope *s, const tn_onnx_file_nodes *nodes) {
  for (int i = 0; i < nodes->count; i++)
    for (int j = 0; j < nodes->at[i]->outputs.count; j++) {
      tn_onnx_name *output = nodes->at[i]->outputs.at[j];
      if (output ? !declare(l, s, output) : !tn_onnx_spend(l->file, sizeof output)) return false;
    }
  for (int i = 0; i < nodes->count; i++)
    if (!link_node(l, s, nodes->at[i])) return false;
  return true;
}

/* Graphs. */

static bool link_initializer(linker *l, const scope *s, tn_onnx_stored *stored) {
  tn_onnx_name *name = stored->name;
  if (!name) return tn_fail(TIN_ERR_FORMAT, "an initializer has no name");
  if (name->binding.graph == s->number ? !tn_onnx_spend(l->file, sizeof name) : !declare(l, s, name)) return false;
  l->model->slots.at[name->binding.slot].is_initializer = true;
  return store(l, name->binding.slot, stored);
}

static bool link_graph(linker *l, const scope *outer, const tn_onnx_file_graph *declared, tn_onnx_graph *graph) {
  if (!graph) return false;
  if (++l->depth > TN_ONNX_MAX_DEPTH)
    return tn_fail(TIN_ERR_FORMAT, "its graphs are nested over %d deep", TN_ONNX_MAX_DEPTH);
  if (declared->has_sparse_initializers && !note_unsupported(l, "%s %s", "sparse", "initializers")) return false;
  int n_hidden = l->hidden.count, first_slot = l->model->slots.count;
  scope s = {graph, ++l->n_scopes, outer->call, outer->function, outer->arguments};
  graph->declared = declared;
  for (int i = 0; i < declared->inputs.count; i++) {
    tn_onnx_name *name = declared->inputs.at[i].name;
    if (!declare(l, &s, name) || !TN_ONNX_PUSH(l->file, &graph->inputs, name->binding.slot)) return false;
  }
  for (int i = 0; i < declared->initializers.count; i++)
    if (!link_initializer(l, &s, declared->initializers.at[i])) return false;
  if (!link_nodes(l, &s, &declared->nodes)) return false;
  for (int i = 0; i < declared->outputs.count; i++)
    if (!resolve(l, &s, declared->outputs.at[i].name, "the graph's outputs", &graph->outputs)) return false;
  unbind(l, n_hidden);
  l->depth--;
  return tn_onnx_order(l->model, graph, first_slot);
}

static bool check_ports(linker *l, const tn_onnx_file_ports *ports) {
  for (const tn_onnx_file_port *port = ports->at; port && port < ports->at + ports->count; port++) {
    int bits;
    if (port->is_other && !note_unsupported(l, "%s, which is no %s", port->name->text, "tensor")) return false;
    if (port->type && (tn_onnx_dtype(port->type, &bits) == TIN_AUTO || bits) &&
        !note_type(l, port->type, port->name->text))
      return false;
  }
  return true;
}

static int compare_texts(const void *a, const void *b) {
  return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static bool refuse_unsupported(linker *l) {
  if (l->unsupported.count == 0) return true;
  qsort(l->unsupported.at, (size_t)l->unsupported.count, sizeof *l->unsupported.at, compare_texts);
  tn_text list = {0};
  for (int i = 0; i < l->unsupported.count; i++) tn_text_add(&list, "%s%s", i ? ", " : "", l->unsupported.at[i]);
  if (!list.failed) tn_fail(TIN_ERR_UNSUPPORTED, "these are not supported: %s", list.at);
  tn_text_free(&list);
  return false;
}

bool tn_onnx_link(tin_onnx *model) {
  linker l = {model, &model->file};
  const tn_onnx_file_graph *declared = &model->file.graph;
  bool ok = TN_ONNX_PUSH(l.file, &model->slots, (tn_onnx_slot){""}) &&
            link_graph(&l, &(scope){0}, declared, &model->graph) && check_ports(&l, &declared->inputs) &&
            check_ports(&l, &declared->outputs) && refuse_unsupported(&l);
  tn_free(l.hidden.at);
  tn_free(l.uses.at);
  tn_free(l.unsupported.at);
  tn_map_free(&l.operators);
  return ok;
}
