/* Walks the syntax tree. Each pass of a loop, each call of a macro and each captured block has a scope of its own. */
#include "models/text/jinja/jinja.h"

typedef tn_jinja_node node;
typedef tn_jinja_value value;
typedef tn_jinja_table scope;

typedef enum outcome { GOES_ON, BREAKS, CONTINUES } outcome;

static value evaluate(tn_jinja *j, const node *x, scope *variables);
static outcome execute(tn_jinja *j, const node *x, scope *variables, tn_jinja_text *output);

static scope *inner_scope(tn_jinja *j, scope *outer) {
  scope *inner = tn_jinja_alloc(j, 1, sizeof *inner);
  inner->outer = outer;
  return inner;
}

static value look_up(tn_jinja *j, const scope *variables, tn_str name) {
  for (; variables; variables = variables->outer) {
    const value *found = tn_jinja_find(j, variables, tn_jinja_string(name));
    if (found) return *found;
  }
  return tn_jinja_is_function(name) ? (value){TN_JINJA_FUNCTION, .text = name} : tn_jinja_undefined(name);
}

static value capture(tn_jinja *j, const node *body, scope *variables) {
  tn_jinja_text output = {0};
  if (execute(j, body, variables, &output) != GOES_ON)
    tn_jinja_refuse(j, "break or continue ", tn_str_of("that is not directly in a loop"));
  return tn_jinja_written(output);
}

/* Expressions. */

static value collect(tn_jinja *j, const node *x, scope *variables) {
  value list = {x->value.type, .items = {0}};
  for (int i = 0; i < x->items.count; i++) TN_JINJA_PUSH(j, &list.items, evaluate(j, x->items.at[i], variables));
  if (list.type != TN_JINJA_DICT) return list;
  value dict = tn_jinja_table_new(j, TN_JINJA_DICT);
  for (int i = 0; i < list.items.count; i += 2) tn_jinja_set(j, dict.table, list.items.at[i], list.items.at[i + 1]);
  return dict;
}

static value call_macro(tn_jinja_call *call) {
  tn_jinja *j = call->jinja;
  const node *macro = call->self.macro.definition;
  scope *variables = inner_scope(j, call->self.macro.scope);
  for (int i = 0; i < macro->items.count; i++) {
    const node *parameter = macro->items.at[i];
    const value *given = tn_jinja_argument(call, i, parameter->keyword);
    value x = given          ? *given
              : parameter->a ? evaluate(j, parameter->a, variables)
                             : tn_jinja_undefined(parameter->keyword);
    tn_jinja_set(j, variables, tn_jinja_string(parameter->keyword), x);
  }
  tn_jinja_check_taken(call);
  return capture(j, macro->a, variables);
}

/* A filter, a test, a method, a function or a macro. Not inlined, since its arguments would be in every frame. */
static __attribute__((noinline)) value apply(tn_jinja *j, const node *x, scope *variables) {
  bool is_method = x->kind == TN_JINJA_CALL && x->a->kind == TN_JINJA_ATTRIBUTE;
  tn_jinja_call call = {j, x->kind == TN_JINJA_CALL ? x->a->name : x->name,
                        evaluate(j, is_method ? x->a->a : x->a, variables)};
  if (x->items.count > TN_JINJA_MOST_ARGUMENTS) tn_jinja_refuse(j, "too many arguments for ", call.name);
  for (; call.count < x->items.count; call.count++) {
    call.arguments[call.count] = evaluate(j, x->items.at[call.count], variables);
    call.keywords[call.count] = x->items.at[call.count]->keyword;
  }
  if (x->kind == TN_JINJA_FILTER) return tn_jinja_filter(&call);
  if (x->kind == TN_JINJA_TEST) return tn_jinja_test(&call);
  if (is_method) return tn_jinja_method(&call);
  if (call.self.type != TN_JINJA_MACRO && call.self.type != TN_JINJA_FUNCTION) tn_jinja_misuse(j, call.self, "called");
  call.name = call.self.type == TN_JINJA_MACRO ? call.self.macro.definition->name : call.self.text;
  return call.self.type == TN_JINJA_MACRO ? call_macro(&call) : tn_jinja_function(&call);
}

static value slice(tn_jinja *j, const node *x, scope *variables) {
  value whole = evaluate(j, x->a, variables), bounds[3] = {{TN_JINJA_NONE}, {TN_JINJA_NONE}, {TN_JINJA_NONE}};
  for (int i = 0; i < x->items.count; i++)
    if (x->items.at[i]) bounds[i] = evaluate(j, x->items.at[i], variables);
  return tn_jinja_slice(j, whole, bounds);
}

/* For the kinds that start with the value of `x->a`. */
static value evaluate_with(tn_jinja *j, const node *x, value a, scope *variables) {
  switch (x->kind) {
  case TN_JINJA_ATTRIBUTE: return tn_jinja_item(j, a, tn_jinja_string(x->name), true);
  case TN_JINJA_ITEM: return tn_jinja_item(j, a, evaluate(j, x->b, variables), false);
  case TN_JINJA_NOT: return tn_jinja_bool(!tn_jinja_truth(a));
  case TN_JINJA_AND: return tn_jinja_truth(a) ? evaluate(j, x->b, variables) : a;
  case TN_JINJA_OR: return tn_jinja_truth(a) ? a : evaluate(j, x->b, variables);
  case TN_JINJA_CHOICE:
    if (!tn_jinja_truth(a) && !x->c) return tn_jinja_undefined(tn_str_of("an if with no else"));
    return evaluate(j, tn_jinja_truth(a) ? x->b : x->c, variables);
  default: return tn_jinja_operate(j, x->name, a, evaluate(j, x->b, variables));
  }
}

static value evaluate_kind(tn_jinja *j, const node *x, scope *variables) {
  switch (x->kind) {
  case TN_JINJA_CONSTANT: return x->value;
  case TN_JINJA_VARIABLE: return look_up(j, variables, x->name);
  case TN_JINJA_COLLECTION: return collect(j, x, variables);
  case TN_JINJA_SLICE: return slice(j, x, variables);
  case TN_JINJA_CALL:
  case TN_JINJA_FILTER:
  case TN_JINJA_TEST: return apply(j, x, variables);
  case TN_JINJA_CAPTURE: return capture(j, x->a, inner_scope(j, variables));
  case TN_JINJA_UNSUPPORTED: tn_jinja_refuse(j, "", x->name);
  default: return evaluate_with(j, x, evaluate(j, x->a, variables), variables);
  }
}

static value evaluate(tn_jinja *j, const node *x, scope *variables) {
  tn_jinja_descend(j);
  value result = evaluate_kind(j, x, variables);
  j->depth--;
  return result;
}

/* Statements. */

static void assign(tn_jinja *j, const node *target, value x, scope *variables) {
  if (target->kind == TN_JINJA_VARIABLE) {
    tn_jinja_set(j, variables, tn_jinja_string(target->name), x);
  } else if (target->kind == TN_JINJA_ATTRIBUTE) {
    value owner = evaluate(j, target->a, variables);
    if (owner.type != TN_JINJA_NAMESPACE) tn_jinja_misuse(j, owner, "changed");
    tn_jinja_set(j, owner.table, tn_jinja_string(target->name), x);
  } else {
    value parts = tn_jinja_iterate(j, x);
    if (target->kind != TN_JINJA_COLLECTION || parts.items.count != target->items.count)
      tn_jinja_fail(j, "it unpacks %d values into %d names", parts.items.count, target->items.count);
    for (int i = 0; i < parts.items.count; i++) assign(j, target->items.at[i], parts.items.at[i], variables);
  }
}

static void describe_pass(tn_jinja *j, tn_jinja_table *loop, value list, int i) {
  int count = list.items.count;
  const struct {
    const char *name;
    value value;
  } fields[] = {
      {"index", tn_jinja_int(i + 1)},
      {"index0", tn_jinja_int(i)},
      {"first", tn_jinja_bool(i == 0)},
      {"last", tn_jinja_bool(i == count - 1)},
      {"length", tn_jinja_int(count)},
      {"revindex", tn_jinja_int(count - i)},
      {"revindex0", tn_jinja_int(count - i - 1)},
      {"depth", tn_jinja_int(1)},
      {"depth0", tn_jinja_int(0)},
      {"previtem", i > 0 ? list.items.at[i - 1] : tn_jinja_undefined(tn_str_of("previtem"))},
      {"nextitem", i < count - 1 ? list.items.at[i + 1] : tn_jinja_undefined(tn_str_of("nextitem"))},
  };
  loop->entries.count = 0;
  for (int k = 0; k < TN_COUNT(fields); k++)
    TN_JINJA_PUSH(j, &loop->entries, (tn_jinja_entry){tn_jinja_string(tn_str_of(fields[k].name)), fields[k].value});
}

/* The items of `all` that meet the loop's condition. */
static value chosen_items(tn_jinja *j, const node *x, value all, scope *variables) {
  if (!x->condition) return all;
  value chosen = {TN_JINJA_LIST, .items = {0}};
  scope *inner = inner_scope(j, variables);
  for (int i = 0; i < all.items.count; i++) {
    assign(j, x->target, all.items.at[i], inner);
    if (tn_jinja_truth(evaluate(j, x->condition, inner))) TN_JINJA_PUSH(j, &chosen.items, all.items.at[i]);
  }
  return chosen;
}

static outcome run_loop(tn_jinja *j, const node *x, scope *variables, tn_jinja_text *output) {
  value all = tn_jinja_iterate(j, evaluate(j, x->a, variables)), list = chosen_items(j, x, all, variables);
  value loop = tn_jinja_table_new(j, TN_JINJA_NAMESPACE);
  scope *inner = inner_scope(j, variables);
  bool has_finished_pass = false;
  outcome how = GOES_ON;
  for (int i = 0; i < list.items.count && how != BREAKS; i++) {
    inner->entries.count = 0;
    assign(j, x->target, list.items.at[i], inner);
    describe_pass(j, loop.table, list, i);
    tn_jinja_define(j, inner, "loop", loop);
    how = execute(j, x->b, inner, output);
    has_finished_pass |= how == GOES_ON;
  }
  /* Jinja chooses each item as it comes to it. */
  if (x->condition && !tn_jinja_equal(j, list, chosen_items(j, x, all, variables)))
    tn_jinja_refuse(j, "a loop ", tn_str_of("that changes its own condition"));
  return has_finished_pass || !x->c ? GOES_ON : execute(j, x->c, inner_scope(j, variables), output);
}

static outcome execute(tn_jinja *j, const node *x, scope *variables, tn_jinja_text *output) {
  tn_jinja_descend(j);
  outcome how = x->kind == TN_JINJA_BREAK ? BREAKS : x->kind == TN_JINJA_CONTINUE ? CONTINUES : GOES_ON;
  switch (x->kind) {
  case TN_JINJA_BLOCK:
    for (int i = 0; i < x->items.count && how == GOES_ON; i++) how = execute(j, x->items.at[i], variables, output);
    break;
  case TN_JINJA_PRINT: tn_jinja_write(j, output, tn_jinja_print(j, evaluate(j, x->a, variables))); break;
  case TN_JINJA_IF:
    if (tn_jinja_truth(evaluate(j, x->a, variables)))
      how = execute(j, x->b, variables, output);
    else if (x->c)
      how = execute(j, x->c, variables, output);
    break;
  case TN_JINJA_FOR: how = run_loop(j, x, variables, output); break;
  case TN_JINJA_SET: assign(j, x->target, evaluate(j, x->a, variables), variables); break;
  case TN_JINJA_DEFINE:
    tn_jinja_set(j, variables, tn_jinja_string(x->name), (value){TN_JINJA_MACRO, .macro = {x, variables}});
    break;
  default: break;
  }
  j->depth--;
  return how;
}

tn_str tn_jinja_render(tn_jinja *j, const tn_jinja_node *tree, tn_jinja_table *variables) {
  return capture(j, tree, variables).text;
}
