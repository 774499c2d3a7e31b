/* Parses the notation of formulas by precedence climbing, and folds the arithmetic that is known as it goes. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "codegen/tree.h"

enum { ASSIGNMENT = 1, CONDITIONAL };

/* With C's precedence. Of two that start alike, the longer is first. */
static const struct infix {
  char sign[3];
  int precedence;
} infixes[] = {{"+=", 1}, {"+", 11}, {"*", 12},  {"-", 11}, {"/", 12}, {"%", 12},  {"==", 8},
               {"=", 1},  {"!=", 8}, {"<<", 10}, {"<=", 9}, {"<", 9},  {">>", 10}, {">=", 9},
               {">", 9},  {"&&", 4}, {"&", 7},   {"||", 3}, {"|", 5},  {"^", 6}};

typedef struct parser {
  tn_writer *w;
  const char *text, *at;
  tn_formula *const *operand; /* for the next `$` */
} parser;

tn_formula tn_no_more;

static tn_formula *make(tn_writer *w, tn_formula head, tn_formula *const *operands) {
  tn_formula *made = tn_writer_alloc(w, 1, sizeof head + (size_t)head.count * sizeof(tn_formula *));
  *made = head;
  for (int i = 0; i < head.count; i++) made->operands[i] = operands[i];
  return made;
}

tn_formula *tn_number(tn_writer *w, int64_t value) { return make(w, (tn_formula){TN_NUMBER, .number = value}, NULL); }
tn_formula *tn_word(tn_writer *w, const char *text) { return make(w, (tn_formula){TN_WORD, .text = text}, NULL); }
tn_formula *tn_symbol(tn_writer *w, const char *text) { return make(w, (tn_formula){TN_SYMBOL, .text = text}, NULL); }
tn_formula *tn_type_operand(tn_writer *w, tn_type type) { return make(w, (tn_formula){TN_TYPE, .type = type}, NULL); }

tn_formula *tn_series(tn_writer *w, tn_formula *const *items, int count) {
  return make(w, (tn_formula){TN_SERIES, count}, items);
}

tn_formula *tn_new_variable(tn_writer *w, const char *name, tn_type type) {
  return make(w, (tn_formula){TN_VARIABLE, 0, name, w->n_variables++, type}, NULL);
}

static void require(const parser *p, bool holds, const char *wanted) {
  if (holds) return;
  tn_give_up(p->w, tin_fail(TIN_ERR_COMPILE, "the formula \"%s\" needs %s before \"%s\"", p->text, wanted, p->at));
}

static char peek(parser *p) {
  while (*p->at == ' ') p->at++;
  return *p->at;
}

static bool skip(parser *p, char c) { return peek(p) == c && p->at++; }
static void expect(parser *p, const char *c) { require(p, skip(p, *c), c); }
static bool is_next(parser *p, tn_formula_kind kind) {
  return peek(p) == '$' && *p->operand && (*p->operand)->kind == kind;
}

static tn_formula *take_operand(parser *p) {
  require(p, *p->operand != &tn_no_more && skip(p, '$'), "an operand");
  return *p->operand++;
}

static const char *take_name(parser *p) {
  if (is_next(p, TN_SYMBOL)) return take_operand(p)->text;
  size_t length = tn_word_length(p->at);
  require(p, length > 0, "a name");
  p->at += length;
  return memcpy(tn_writer_alloc(p->w, 1, length + 1), p->at - length, length);
}

static bool take_type(parser *p, tn_type *type) {
  static const tin_dtype named[] = {TIN_INT8,   TIN_UINT8, TIN_INT16,  TIN_UINT16,  TIN_INT32,
                                    TIN_UINT32, TIN_INT64, TIN_UINT64, TIN_FLOAT32, TIN_FLOAT64};
  *type = is_next(p, TN_TYPE) ? take_operand(p)->type : (tn_type){TIN_AUTO};
  size_t length = tn_word_length(p->at);
  for (int i = 0; length > 0 && !type->dtype && i < TN_COUNT(named); i++) {
    const char *name = tn_type_text(p->w, tn_type_of(named[i]));
    if (strncmp(name, p->at, length) == 0 && !name[length]) *type = tn_type_of(named[i]), p->at += length;
  }
  if (!type->dtype && !type->name) return false;
  while (skip(p, '*')) type->pointers++;
  return true;
}

static bool is_number(const tn_formula *x, int64_t value) { return x->kind == TN_NUMBER && x->number == value; }

static tn_formula *join(parser *p, tn_formula *a, const struct infix *op, tn_formula *b) {
  if (op->sign[0] == '&' && (!a || !b)) return a ? a : b;
  require(p, a && b, "operands that are not NULL");
  int sign = op->sign[1] ? 0 : op->sign[0], neutral = sign == '*' || sign == '/';
  if (a->kind == TN_NUMBER && b->kind == TN_NUMBER && (sign == '+' || sign == '-' || sign == '*')) {
    uint64_t x = (uint64_t)a->number, y = (uint64_t)b->number;
    return tn_number(p->w, (int64_t)(sign == '+' ? x + y : sign == '-' ? x - y : x * y));
  }
  if (a->kind == TN_NUMBER && b->kind == TN_NUMBER && sign == '/' && b->number > 0)
    return tn_number(p->w, a->number / b->number);
  if ((sign == '+' || sign == '-' || neutral) && is_number(b, neutral)) return a;
  if ((sign == '+' || sign == '*') && is_number(a, neutral)) return b;
  return make(p->w, (tn_formula){TN_INFIX, 2, op->sign, op->precedence}, (tn_formula *[]){a, b});
}

static tn_formula *parse(parser *p, int precedence);

static tn_formula *parse_series(parser *p, char end) {
  TN_LIST(tn_formula *) items = {0};
  for (bool is_first = true; !skip(p, end); is_first = false) {
    if (!is_first) expect(p, ",");
    tn_formula *item = parse(p, CONDITIONAL);
    for (int i = 0; item && i < (item->kind == TN_SERIES ? item->count : 1); i++)
      if (!TN_ARENA_PUSH(&p->w->arena, &items, item->kind == TN_SERIES ? item->operands[i] : item))
        tn_give_up(p->w, TIN_ERR_MEMORY);
  }
  return tn_series(p->w, items.at, items.count);
}

/* The parameters of a template are numbers and words, and then a type. */
static const char *parse_parameters(parser *p, const char *name) {
  tn_writer *w = p->w;
  tn_type type;
  for (; !take_type(p, &type); expect(p, ","))
    name = is_next(p, TN_NUMBER) ? tn_format(w, "%s_%d", name, (int)take_operand(p)->number)
                                 : tn_format(w, "%s_%s", name, take_name(p));
  expect(p, ">");
  return tn_format(w, "%s_%s", name, tn_type_text(w, type));
}

static tn_formula *parse_call(parser *p) {
  const char *name = take_name(p), *const(*intrinsic)[2] = p->w->syntax->intrinsics;
  if (skip(p, '<')) name = parse_parameters(p, name);
  expect(p, "(");
  tn_formula *arguments = parse_series(p, ')');
  while (**intrinsic && strcmp(**intrinsic, name) != 0) intrinsic++;
  require(p, **intrinsic || tn_request(p->w, name)->n_parameters == arguments->count,
          "as many arguments as its helper has");
  return make(p->w, (tn_formula){TN_CALL, 2},
              (tn_formula *[]){tn_word(p->w, **intrinsic ? (*intrinsic)[1] : name), arguments});
}

static tn_formula *parse_operand(parser *p) {
  tn_writer *w = p->w;
  char first = peek(p);
  tn_formula *x;
  tn_type type;
  if (first && strchr("-~!*&", first)) {
    const char *sign = strchr("-~!*&", *p->at++);
    return make(w, (tn_formula){TN_PREFIX, 1, sign}, (tn_formula *[]){parse_operand(p)});
  }
  if (skip(p, '{')) return make(w, (tn_formula){TN_BRACES, 1}, (tn_formula *[]){parse_series(p, '}')});
  if (skip(p, '(')) {
    x = take_type(p, &type) ? NULL : parse(p, ASSIGNMENT);
    expect(p, ")");
    if (type.dtype || type.name) {
      x = parse_operand(p);
      bool is_plain = x->kind == TN_VARIABLE && !x->type.pointers && !x->type.name && !type.pointers;
      if (is_plain && x->type.dtype == type.dtype && x->type.lanes == type.lanes) return x;
      return make(w, (tn_formula){TN_CONVERT, 1, .type = type}, &x);
    }
  } else if (first == '.') {
    x = tn_word(w, ""); /* a designator */
  } else if (isdigit((unsigned char)first)) {
    x = tn_number(w, strtoll(p->at, (char **)&p->at, 0));
  } else {
    x = first == '$' && !is_next(p, TN_SYMBOL) ? take_operand(p) : parse_call(p);
  }
  for (;;) {
    if (skip(p, '[')) {
      x = make(w, (tn_formula){TN_ELEMENT, 2}, (tn_formula *[]){x, parse(p, CONDITIONAL)});
      expect(p, "]");
    } else if (skip(p, '(')) {
      x = make(w, (tn_formula){TN_CALL, 2}, (tn_formula *[]){x, parse_series(p, ')')});
    } else if (skip(p, '.')) {
      x = make(w, (tn_formula){TN_MEMBER, 1, take_name(p)}, &x);
    } else {
      return x;
    }
  }
}

/* The operator that comes next, if it binds at least as tightly as `precedence`. */
static const struct infix *take_infix(parser *p, int precedence) {
  bool is_operand = is_next(p, TN_SYMBOL);
  const char *sign = is_operand ? (*p->operand)->text : p->at;
  for (const struct infix *op = infixes; *sign && op < infixes + TN_COUNT(infixes); op++) {
    if (op->sign[0] != sign[0] || (op->sign[1] && op->sign[1] != sign[1])) continue;
    if (op->precedence < precedence) return NULL;
    p->at += is_operand ? 1 : strlen(op->sign);
    p->operand += is_operand;
    return op;
  }
  return NULL;
}

static tn_formula *parse(parser *p, int precedence) {
  tn_formula *x = parse_operand(p);
  for (const struct infix *op; (op = take_infix(p, precedence));) x = join(p, x, op, parse(p, op->precedence + 1));
  if (precedence > CONDITIONAL || !skip(p, '?')) return x;
  tn_formula *yes = parse(p, CONDITIONAL);
  expect(p, ":");
  tn_formula *no = parse(p, CONDITIONAL);
  return x ? make(p->w, (tn_formula){TN_SELECT, 3}, (tn_formula *[]){x, yes, no}) : yes;
}

tn_formula *tn_parse(tn_writer *w, const char *text, tn_formula *const *operands) {
  parser p = {w, text, text, operands};
  while (!*text && *p.operand != &tn_no_more) p.operand++;
  if (!*text) return tn_series(w, operands, (int)(p.operand - operands));
  tn_formula *x = parse(&p, ASSIGNMENT);
  require(&p, !peek(&p) && *p.operand == &tn_no_more, "to end, with all its operands used,");
  return x;
}
