/* Spells a tree in the writer's dialect. All that differs between dialects is in their table. */
#include <inttypes.h>
#include <stdarg.h>
#include <string.h>

#include "codegen/tree.h"

enum { CONDITIONAL = 2, AND = 4, SHIFT = 10, UNARY = 13, POSTFIX = 14 }; /* precedences, as in formula.c */

const char *tn_type_text(tn_writer *w, tn_type type) {
  static const char *const names[TIN_DTYPE_COUNT] = {
      [TIN_VOID] = "void", [TIN_INT8] = "i8",     [TIN_INT16] = "i16",   [TIN_INT32] = "i32",
      [TIN_INT64] = "i64", [TIN_FLOAT32] = "f32", [TIN_FLOAT64] = "f64", [TIN_INDEX] = "i64"};
  static const char *const bits[] = {[1] = "u8", [2] = "u16", [4] = "u32", [8] = "u64"};
  const char *element = type.name           ? type.name
                        : names[type.dtype] ? names[type.dtype]
                                            : bits[tin_dtype_size(type.dtype)];
  return type.lanes ? tn_format(w, "%sx%d", type.dtype == TIN_BOOL ? "mask" : element, type.lanes) : element;
}

static void print_formula(tn_writer *w, const tn_formula *x);
static void print_type(tn_writer *w, tn_type type);

static int precedence_of(const tn_formula *x) {
  if (x->kind == TN_INFIX) return (int)x->number;
  if (x->kind == TN_SELECT) return CONDITIONAL;
  bool has_prefix = x->kind == TN_NUMBER && (x->number < 0 || x->number > INT32_MAX);
  return x->kind == TN_PREFIX || x->kind == TN_CONVERT || has_prefix ? UNARY : POSTFIX;
}

static void print_number(tn_text *out, int64_t value) {
  if (value < 0) tn_text_add_bytes(out, "-", 1);
  if (imaxabs(value) >= 10) print_number(out, imaxabs(value) / 10);
  tn_text_add_bytes(out, &"0123456789"[imaxabs(value) % 10], 1);
}

/* Like printf, with %s for text, %n for an int64_t, %t for a type and %f for a formula. %p takes a formula and a
 * precedence, and puts it in parentheses if its own is less. */
static void put(tn_writer *w, const char *format, ...) {
  tn_text *out = &w->unit->text;
  va_list rest;
  va_start(rest, format);
  for (const char *mark; (mark = strchr(format, '%')); format = mark + 2) {
    tn_text_add_bytes(out, format, (size_t)(mark - format));
    if (mark[1] == 's') {
      const char *text = va_arg(rest, const char *);
      tn_text_add_bytes(out, text, strlen(text));
    } else if (mark[1] == 'n') {
      print_number(out, va_arg(rest, int64_t));
    } else if (mark[1] == 't') {
      print_type(w, va_arg(rest, tn_type));
    } else {
      const tn_formula *x = va_arg(rest, const tn_formula *);
      if (mark[1] == 'p' && precedence_of(x) < va_arg(rest, int))
        put(w, "(%f)", x);
      else
        print_formula(w, x);
    }
  }
  tn_text_add_bytes(out, format, strlen(format));
  va_end(rest);
}

static void print_type(tn_writer *w, tn_type type) {
  const char *name = tn_type_text(w, type);
  if (type.lanes) tn_request(w, name);
  put(w, type.is_const ? "%sconst %s" : "%s%s", w->syntax->spaces[type.space], name);
  for (int i = 0; i < type.pointers; i++) put(w, i ? "*" : " *");
  if (type.is_restrict) put(w, "%s", w->syntax->restricted);
}

/* Compilers warn unless what is mixed with shifts, bitwise operators and || has parentheses. */
static void print_infix(tn_writer *w, const tn_formula *x, int own) {
  bool is_unclear = own == SHIFT || (own != AND && strchr("&|^", *x->text));
  bool repeats = x->operands[0]->kind == TN_INFIX && x->operands[0]->text == x->text;
  put(w, "%p %s %p", x->operands[0], is_unclear && !repeats ? UNARY : own, x->text, x->operands[1],
      is_unclear ? UNARY : own + 1);
}

static void print_formula(tn_writer *w, const tn_formula *x) {
  tn_formula *const *of = x->operands;
  switch (x->kind) {
  case TN_NUMBER:
    if (x->number > INT32_MIN && x->number <= INT32_MAX)
      put(w, "%n", x->number);
    else
      tn_text_add(&w->unit->text, "(i64)0x%" PRIx64 "u", (uint64_t)x->number);
    break;
  case TN_VARIABLE: put(w, "%s_%n", x->text, x->number); break;
  case TN_WORD:
  case TN_SYMBOL: put(w, "%s", x->text); break;
  case TN_TYPE: put(w, "%t", x->type); break;
  case TN_PREFIX: put(w, "%s%p", (char[]){*x->text, 0}, of[0], *x->text == '-' ? POSTFIX : UNARY); break;
  case TN_INFIX: print_infix(w, x, (int)x->number); break;
  case TN_SELECT: put(w, "%p ? %p : %f", of[0], CONDITIONAL + 1, of[1], CONDITIONAL + 1, of[2]); break;
  case TN_CONVERT: put(w, "(%t)%p", x->type, of[0], UNARY); break;
  case TN_ELEMENT: put(w, "%p[%f]", of[0], POSTFIX, of[1]); break;
  case TN_MEMBER: put(w, "%p.%s", of[0], POSTFIX, x->text); break;
  case TN_CALL: put(w, "%p(%f)", of[0], POSTFIX, of[1]); break;
  case TN_BRACES: put(w, "{%f}", of[0]); break;
  case TN_SERIES:
    for (int i = 0; i < x->count; i++) put(w, i ? ", %f" : "%f", of[i]);
  }
}

static void print_declaration(tn_writer *w, const tn_statement *s) {
  const tn_formula *variable = s->variable;
  tn_type type = variable->type;
  if (s->length && type.space == TN_LOCAL && !type.pointers) {
    const char *name = tn_format(w, "%s_%d", variable->text, (int)variable->number);
    tn_text_add(&w->unit->text, w->syntax->shared_array, name, (int)(s->length * tin_dtype_size(type.dtype) + 15) / 16);
    return;
  }
  const char *form = type.pointers ? "%s%t%s%f" : "%s%t %s%f", *constant = s->is_constant ? "const " : "";
  if (s->is_static) put(w, "static ");
  put(w, form, type.pointers ? "" : constant, type, type.pointers ? constant : "", variable);
  if (s->length) put(w, "[%n]", s->length);
  if (s->value) put(w, " = %f", s->value);
}

static void start_line(tn_writer *w, int depth) {
  put(w, "\n");
  for (int i = 0; i < depth; i++) put(w, "  ");
}

static void print_statement(tn_writer *w, const tn_statement *s, int depth);

static void print_body(tn_writer *w, const tn_statement *s, int depth) {
  const tn_statement *only = s->first == s->last && s->kind != TN_FUNCTION ? s->first : NULL;
  if (only && only->kind >= TN_EFFECT && only->kind <= TN_CONTINUE) {
    put(w, " ");
    print_statement(w, only, depth);
    return;
  }
  put(w, " {");
  for (const tn_statement *inner = s->first; inner; inner = inner->next) {
    start_line(w, depth + 1);
    print_statement(w, inner, depth + 1);
  }
  start_line(w, depth);
  put(w, "}");
}

static void print_statement(tn_writer *w, const tn_statement *s, int depth) {
  if (s->unroll) {
    tn_text_add(&w->unit->text, w->syntax->unroll[s->unroll == TN_UNROLL_ALL], s->unroll);
    start_line(w, depth);
  }
  switch (s->kind) {
  case TN_FUNCTION:
    put(w, "%s %f(", s->text, s->variable);
    for (int i = 0; i < s->value->count; i++) {
      const tn_formula *parameter = s->value->operands[i];
      put(w, "%s%t%s%f", i ? ", " : "", parameter->type, parameter->type.pointers ? "" : " ", parameter);
    }
    put(w, ")");
    break;
  case TN_LOOP:
    put(w, "for (");
    if (s->value) print_declaration(w, s);
    put(w, "; %f; %f += %f)", s->condition, s->variable, s->step);
    break;
  case TN_BRANCH: put(w, "if (%f)", s->condition); break;
  case TN_DECLARE: print_declaration(w, s), put(w, ";"); return;
  case TN_EFFECT: put(w, "%f;", s->value); return;
  case TN_BARRIER: put(w, "%s;", w->syntax->barrier); return;
  case TN_RETURN: put(w, s->value ? "return %f;" : "return;", s->value); return;
  case TN_BREAK: put(w, "break;"); return;
  case TN_CONTINUE: put(w, "continue;"); return;
  case TN_COMMENT: put(w, "/* %s */", s->text); return;
  case TN_DEFINE: put(w, "#define %s %p", s->text, s->value, POSTFIX); return;
  case TN_INCLUDE: tn_expand(w, s->text); return;
  }
  print_body(w, s, depth);
}

void tn_print(tn_writer *w, const tn_statement *root) {
  for (const tn_statement *s = root->first; s; s = s->next) {
    print_statement(w, s, 0);
    put(w, "\n");
  }
}
