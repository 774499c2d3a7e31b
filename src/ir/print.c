/* Shapes and formulas as text, for messages. */
#include "ir/inspect.h"
#include "ir/internal.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

static bool is_full(const tn_label *label) { return strlen(label->text) + 1 >= sizeof label->text; }

/* Text that does not fit ends in dots. */
__attribute__((format(printf, 2, 3))) static void append(tn_label *label, const char *format, ...) {
  size_t length = strlen(label->text);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(label->text + length, sizeof label->text - length, format, arguments);
  va_end(arguments);
  if (is_full(label)) memcpy(label->text + sizeof label->text - sizeof "...", "...", sizeof "...");
}

static void append_constant(tn_label *label, const tn_node *node) {
  tin_scalar value = tn_const_value(node);
  if (tn_is_float(node->dtype))
    append(label, "%.*g", tn_size_of(node->dtype) == 8 ? 17 : 9, value.f);
  else if (node->dtype == TIN_BOOL)
    append(label, "%s", value.i ? "true" : "false");
  else if (node->dtype == TIN_UINT64)
    append(label, "%" PRIu64, (uint64_t)value.i);
  else
    append(label, "%" PRId64, value.i);
}

typedef struct notation {
  const char *symbol;
  int precedence;
} notation;

static const notation notations[TIN_OP_COUNT] = {
    [TIN_OP_AND] = {"&", 1}, [TIN_OP_LT] = {"<", 2},  [TIN_OP_ADD] = {"+", 3},       [TIN_OP_SUB] = {"-", 3},
    [TIN_OP_MUL] = {"*", 4}, [TIN_OP_MOD] = {"%", 4}, [TIN_OP_FLOORDIV] = {"//", 4},
};

enum { MAX_FORMULA_DEPTH = 40 };

/* Brackets the formula if its operator binds less tightly than `needed`. */
static void append_formula(tn_label *label, const tn_node *node, int needed, int depth) {
  notation form = notations[node->op];
  if (is_full(label) || depth > MAX_FORMULA_DEPTH)
    append(label, "...");
  else if (node->op == TIN_OP_CONST)
    append_constant(label, node);
  else if (node->op == TIN_OP_VARIABLE)
    append(label, "%s", tn_variable_name(node));
  else if (node->op == TIN_OP_AXIS)
    append(label, "a%" PRId64, node->args[0]);
  else if (node->op == TIN_OP_SCALAR)
    append(label, "s%" PRId64, node->args[0]);
  else if (form.symbol) {
    if (form.precedence < needed) append(label, "(");
    append_formula(label, node->src[0], form.precedence, depth + 1);
    append(label, " %s ", form.symbol);
    append_formula(label, node->src[1], form.precedence + 1, depth + 1);
    if (form.precedence < needed) append(label, ")");
  } else {
    append(label, "%s(", tin_op_name(node->op));
    for (int i = 0; i < node->n_src; i++) {
      if (i > 0) append(label, ", ");
      append_formula(label, node->src[i], 0, depth + 1);
    }
    append(label, ")");
  }
}

tn_label tn_formula_text(const tn_node *node) {
  tn_label label = {""};
  if (node) append_formula(&label, node, 0, 0);
  return label;
}

tn_label tn_shape_text(const tin_dim *shape, int rank) {
  tn_label label = {"("};
  tn_entry entry = tn_enter();
  for (int i = 0; shape && i < rank && !is_full(&label); i++) {
    const tn_node *symbolic = tn_dim_node(shape[i]);
    if (i > 0) append(&label, ", ");
    if (symbolic)
      append_formula(&label, symbolic, 0, 0);
    else
      append(&label, "%" PRId64, shape[i]);
  }
  tn_leave(entry);
  append(&label, "%s", rank == 1 ? ",)" : ")");
  return label;
}
