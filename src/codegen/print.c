/* Spells a tree in the writer's dialect. All that differs between dialects is in their table. */
#include <inttypes.h>
#include <string.h>

#include "codegen/tree.h"

enum { ANY = 1, CONDITIONAL = 2, SHIFT = 10, UNARY = 13, POSTFIX = 14 }; /* precedences, as in formula.c */

static void put(tn_writer *w, const char *text) { tn_text_add_bytes(&w->unit->text, text, strlen(text)); }

/* printf would take a third of the time that writing a kernel takes. */
static void put_digits(tn_writer *w, int64_t value) {
  if (value >= 10) put_digits(w, value / 10);
  put(w, (char[]){(char)('0' + value % 10), 0});
}

const char *tn_element_name(tn_type type) {
  static const char *const names[TIN_DTYPE_COUNT] = {
      [TIN_VOID] = "void", [TIN_INT8] = "i8",     [TIN_INT16] = "i16",   [TIN_INT32] = "i32",
      [TIN_INT64] = "i64", [TIN_FLOAT32] = "f32", [TIN_FLOAT64] = "f64", [TIN_INDEX] = "i64"};
  static const char *const bits[] = {[1] = "u8", [2] = "u16", [4] = "u32", [8] = "u64"};
  if (type.name) return type.name;
  if (type.dtype == TIN_BOOL && type.lanes) return "mask";
  return names[type.dtype] ? names[type.dtype] : bits[tin_dtype_size(type.dtype)];
}

static void print_type(tn_writer *w, tn_type type) {
  put(w, w->syntax->spaces[type.space]);
  if (type.is_const) put(w, "const ");
  tn_instance vector = {.lanes = type.lanes};
  if (type.lanes) strncpy(vector.element, tn_element_name(type), sizeof vector.element - 1);
  put(w, type.lanes ? tn_request(w, &vector)->name : tn_element_name(type));
  for (int i = 0; i < type.pointers; i++) put(w, i ? "*" : " *");
  if (type.is_restrict) put(w, w->syntax->restricted);
}

static int precedence_of(const tn_formula *x) {
  if (x->kind == TN_INFIX) return (int)x->number;
  if (x->kind == TN_SELECT) return CONDITIONAL;
  bool is_signed = x->kind == TN_NUMBER && (x->number < 0 || x->number > INT32_MAX);
  return x->kind == TN_PREFIX || x->kind == TN_CONVERT || is_signed ? UNARY : POSTFIX;
}

static void print_formula(tn_writer *w, const char *before, const tn_formula *x, int least, const char *after);

/* Compilers warn unless what is mixed with shifts, bitwise operators and || has parentheses. */
static void print_infix(tn_writer *w, const tn_formula *x) {
  bool is_unclear = x->number == SHIFT || (x->number > CONDITIONAL && strchr("&|^", *x->text) && x->number != 4);
  bool repeats = x->operands[0]->kind == TN_INFIX && x->operands[0]->text == x->text;
  print_formula(w, "", x->operands[0], is_unclear && !repeats ? UNARY : (int)x->number, " ");
  put(w, x->text);
  print_formula(w, " ", x->operands[1], is_unclear ? UNARY : (int)x->number + 1, "");
}

static void print_number(tn_writer *w, int64_t value) {
  if (value <= INT32_MIN || value > INT32_MAX)
    tn_text_add(&w->unit->text, "(i64)0x%" PRIx64 "u", (uint64_t)value);
  else
    put(w, value < 0 ? "-" : ""), put_digits(w, value < 0 ? -value : value);
}

/* Prints `x` between two texts, in parentheses if its precedence is less than `least`. */
static void print_formula(tn_writer *w, const char *before, const tn_formula *x, int least, const char *after) {
  tn_formula *const *operands = x->operands;
  put(w, before);
  if (precedence_of(x) < least) put(w, "(");
  switch (x->kind) {
  case TN_NUMBER: print_number(w, x->number); break;
  case TN_VARIABLE: put(w, x->text), put(w, "_"), put_digits(w, x->number); break;
  case TN_WORD:
  case TN_SYMBOL: put(w, x->text); break;
  case TN_TYPE: print_type(w, x->type); break;
  case TN_PREFIX: print_formula(w, (char[]){*x->text, 0}, operands[0], *x->text == '-' ? POSTFIX : UNARY, ""); break;
  case TN_INFIX: print_infix(w, x); break;
  case TN_SELECT:
    print_formula(w, "", operands[0], CONDITIONAL + 1, " ? ");
    print_formula(w, "", operands[1], CONDITIONAL + 1, " : ");
    print_formula(w, "", operands[2], CONDITIONAL, "");
    break;
  case TN_CONVERT: put(w, "("), print_type(w, x->type), print_formula(w, ")", operands[0], UNARY, ""); break;
  case TN_ELEMENT: print_formula(w, "", operands[0], POSTFIX, ""), print_formula(w, "[", operands[1], ANY, "]"); break;
  case TN_MEMBER: print_formula(w, "", operands[0], POSTFIX, "."), put(w, x->text); break;
  case TN_CALL: print_formula(w, "", operands[0], POSTFIX, ""), print_formula(w, "(", operands[1], ANY, ")"); break;
  case TN_SERIES:
    for (int i = 0; i < x->count; i++) print_formula(w, i ? ", " : "", operands[i], ANY, "");
    break;
  case TN_BRACES: print_formula(w, "{", operands[0], ANY, "}"); break;
  }
  if (precedence_of(x) < least) put(w, ")");
  put(w, after);
}

static void print_declaration(tn_writer *w, const tn_statement *s) {
  const tn_formula *variable = s->variable;
  tn_type type = variable->type;
  if (s->length && type.space == TN_LOCAL && !type.pointers) {
    const char *name = tn_format(w, "%s_%d", variable->text, (int)variable->number);
    tn_text_add(&w->unit->text, w->syntax->shared_array, name,
                (int)((s->length * tin_dtype_size(type.dtype) + 15) / 16));
    return;
  }
  if (s->is_static) put(w, "static ");
  if (s->is_constant && !type.pointers) put(w, "const ");
  print_type(w, type);
  print_formula(w, !type.pointers ? " " : s->is_constant ? "const " : "", variable, ANY, "");
  if (s->length) put(w, "["), print_number(w, s->length), put(w, "]");
  if (s->value) print_formula(w, " = ", s->value, ANY, "");
}

static void start_line(tn_writer *w, int depth) {
  put(w, "\n");
  for (int i = 0; i < depth; i++) put(w, "  ");
}

static void print_loop_head(tn_writer *w, const tn_statement *s, int depth) {
  if (s->unroll) {
    tn_text_add(&w->unit->text, w->syntax->unroll[s->unroll == TN_UNROLL_ALL], s->unroll);
    start_line(w, depth);
  }
  put(w, "for (");
  if (s->value) print_declaration(w, s);
  print_formula(w, "; ", s->condition, ANY, "; ");
  print_formula(w, "", s->variable, ANY, " += ");
  print_formula(w, "", s->step, ANY, ")");
}

static void print_statement(tn_writer *w, const tn_statement *s, int depth) {
  switch (s->kind) {
  case TN_FUNCTION:
    put(w, s->text), print_formula(w, " ", s->variable, ANY, "(");
    for (int i = 0; i < s->value->count; i++)
      put(w, i ? ", " : ""), print_declaration(w, &(tn_statement){.variable = s->value->operands[i]});
    put(w, ")");
    break;
  case TN_LOOP: print_loop_head(w, s, depth); break;
  case TN_BRANCH: print_formula(w, "if (", s->condition, ANY, ")"); break;
  case TN_DECLARE: print_declaration(w, s), put(w, ";"); return;
  case TN_EFFECT: print_formula(w, "", s->value, ANY, ";"); return;
  case TN_BARRIER: put(w, w->syntax->barrier), put(w, ";"); return;
  case TN_RETURN: s->value ? print_formula(w, "return ", s->value, ANY, ";") : put(w, "return;"); return;
  case TN_BREAK: put(w, "break;"); return;
  case TN_CONTINUE: put(w, "continue;"); return;
  case TN_COMMENT: put(w, "/* "), put(w, s->text), put(w, " */"); return;
  case TN_DEFINE: put(w, "#define "), put(w, s->text), print_formula(w, " ", s->value, POSTFIX, ""); return;
  case TN_INCLUDE: tn_expand(w, &w->unit->text, s->text); return;
  }
  if (s->kind != TN_FUNCTION && s->first && s->first == s->last && s->first->kind >= TN_EFFECT &&
      s->first->kind <= TN_CONTINUE) {
    put(w, " "), print_statement(w, s->first, depth);
    return;
  }
  put(w, " {");
  for (const tn_statement *inner = s->first; inner; inner = inner->next)
    start_line(w, depth + 1), print_statement(w, inner, depth + 1);
  start_line(w, depth), put(w, "}");
}

void tn_print(tn_writer *w, const tn_statement *root) {
  for (const tn_statement *s = root->first; s; s = s->next) print_statement(w, s, 0), put(w, "\n");
}
