/* Recursive descent, straight from the text. */
#include "models/text/jinja/jinja.h"

#include <errno.h>
#include <stdlib.h>
#include <utf8proc.h>

typedef tn_jinja_node node;

typedef struct parser {
  tn_jinja *j;
  const char *source, *at; /* ends in a zero byte */
} parser;

static _Noreturn void expected(const parser *p, const char *what) {
  int line = 1;
  for (const char *c = p->source; c < p->at; c++) line += *c == '\n';
  tin_fail(TIN_ERR_UNSUPPORTED,
           "the chat template has syntax that is not supported in C: on line %d, %s must come before \"%.*s\"", line,
           what, (int)tn_utf8_valid((tn_str){p->at, strnlen(p->at, 30)}), p->at);
  longjmp(p->j->failure, 1);
}

static node *make(parser *p, node contents) {
  node *made = tn_jinja_alloc(p->j, 1, sizeof *made);
  *made = contents;
  return made;
}

static node *constant(parser *p, tn_jinja_value value) { return make(p, (node){TN_JINJA_CONSTANT, .value = value}); }
static node *unsupported(parser *p, const char *what) { return make(p, (node){TN_JINJA_UNSUPPORTED, tn_str_of(what)}); }
static node *collection(parser *p, tn_jinja_type type) { return make(p, (node){TN_JINJA_COLLECTION, .value = {type}}); }
static void add_item(parser *p, node *list, node *item) { TN_JINJA_PUSH(p->j, &list->items, item); }

/* Words and signs within a tag. */

static bool starts(const char *text, const char *start) { return strncmp(text, start, strlen(start)) == 0; }

static bool is_at_tag_end(parser *p) {
  p->at += strspn(p->at, " \t\n\v\f");
  return starts(p->at, "%}") || starts(p->at, "-%}") || starts(p->at, "+%}") || starts(p->at, "-}}");
}

static bool is_next(parser *p, const char *token) {
  if (is_at_tag_end(p) || !starts(p->at, token)) return false;
  return !tn_is_word_character(*token) || tn_word_length(p->at) == strlen(token);
}

static bool accept(parser *p, const char *token) {
  bool is_there = is_next(p, token);
  if (is_there) p->at += strlen(token);
  return is_there;
}

static void expect(parser *p, const char *token) {
  if (!accept(p, token)) expected(p, token);
}

static bool is_digit(char c) { return c >= '0' && c <= '9'; }

static tn_str word(parser *p) {
  if (is_at_tag_end(p) || is_digit(*p->at) || !tn_word_length(p->at)) expected(p, "a name");
  tn_str found = {p->at, tn_word_length(p->at)};
  p->at += found.length;
  return found;
}

/* Whether a list that `closer` ends has another item. It may end in a comma. */
static bool has_item(parser *p, const node *list, const char *closer) {
  if (list->items.count && !is_next(p, closer)) expect(p, ",");
  return !accept(p, closer);
}

/* Expressions, from the tightest binding to the loosest. */

static node *expression(parser *p);

static void escape_sequence(parser *p, tn_jinja_text *text) {
  static const char letters[] = "\\'\"abfnrtv", meanings[] = "\\'\"\a\b\f\n\r\t\v";
  char letter = *p->at, digits[9] = {0};
  if (!letter || is_digit(letter) || letter == 'N' || letter & 0x80) expected(p, "a plain escape");
  size_t n_digits = letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
  p->at++;
  if (n_digits) {
    if (strspn(p->at, "0123456789abcdefABCDEF") < n_digits) expected(p, "hexadecimal digits");
    unsigned long code = strtoul(memcpy(digits, p->at, n_digits), NULL, 16);
    if (code > 0x10ffff || !utf8proc_codepoint_valid((int32_t)code)) expected(p, "a character's number");
    tn_jinja_write(p->j, text, (tn_str){digits, (size_t)utf8proc_encode_char((int32_t)code, (uint8_t *)digits)});
    p->at += n_digits;
  } else if (strchr(letters, letter)) {
    tn_jinja_write(p->j, text, (tn_str){meanings + (strchr(letters, letter) - letters), 1});
  } else if (letter != '\n') {
    tn_jinja_write(p->j, text, (tn_str){p->at - 2, 2});
  }
}

static node *strings(parser *p) {
  tn_jinja_text text = {0};
  while (is_next(p, "'") || is_next(p, "\"")) {
    for (char quote = *p->at++; *p->at++ != quote;) {
      if (!p->at[-1]) p->at--, expected(p, "a closing quote");
      if (p->at[-1] == '\\')
        escape_sequence(p, &text);
      else
        tn_jinja_write(p->j, &text, (tn_str){p->at - 1, 1});
    }
  }
  return constant(p, tn_jinja_written(text));
}

static node *number(parser *p) {
  char *end;
  errno = 0;
  int64_t value = strtoll(p->at, &end, 10);
  bool is_plain = !errno && !tn_is_word_character(*end) && !(*end == '.' && is_digit(end[1]));
  p->at = is_plain ? end : end + strspn(end, "0123456789._eE");
  return is_plain ? constant(p, tn_jinja_int(value)) : unsupported(p, "a number that is no 64-bit integer");
}

/* An item, or with commas a tuple of them. */
static node *items_of(parser *p, node *(*item)(parser *p)) {
  node *first = item(p);
  if (!is_next(p, ",")) return first;
  node *tuple = collection(p, TN_JINJA_TUPLE);
  add_item(p, tuple, first);
  while (accept(p, ",") && !is_next(p, ")")) add_item(p, tuple, item(p));
  return tuple;
}

static node *primary(parser *p) {
  if (is_next(p, "'") || is_next(p, "\"")) return strings(p);
  if (is_digit(*p->at)) return number(p);
  if (accept(p, "(")) {
    node *inner = is_next(p, ")") ? collection(p, TN_JINJA_TUPLE) : items_of(p, expression);
    expect(p, ")");
    return inner;
  }
  if (accept(p, "[")) {
    node *list = collection(p, TN_JINJA_LIST);
    while (has_item(p, list, "]")) add_item(p, list, expression(p));
    return list;
  }
  if (accept(p, "{")) {
    node *dict = collection(p, TN_JINJA_DICT);
    while (has_item(p, dict, "}")) {
      add_item(p, dict, expression(p));
      expect(p, ":");
      add_item(p, dict, expression(p));
    }
    return dict;
  }
  if (accept(p, "true") || accept(p, "True")) return constant(p, tn_jinja_bool(true));
  if (accept(p, "false") || accept(p, "False")) return constant(p, tn_jinja_bool(false));
  if (accept(p, "none") || accept(p, "None")) return constant(p, (tn_jinja_value){TN_JINJA_NONE});
  return make(p, (node){TN_JINJA_VARIABLE, word(p)});
}

/* Reads the arguments of `call`, if it has any in parentheses. */
static node *with_arguments(parser *p, node *call) {
  if (!accept(p, "(")) return call;
  while (has_item(p, call, ")")) {
    node *argument = accept(p, "**") || accept(p, "*") ? (expression(p), unsupported(p, "* in a call")) : expression(p);
    if (argument->kind == TN_JINJA_VARIABLE && accept(p, "=")) {
      tn_str keyword = argument->name;
      argument = expression(p);
      argument->keyword = keyword;
    }
    add_item(p, call, argument);
  }
  return call;
}

static node *subscript(parser *p, node *x) {
  node *slice = make(p, (node){TN_JINJA_SLICE, .a = x});
  do add_item(p, slice, is_next(p, ":") || is_next(p, "]") ? NULL : expression(p));
  while (slice->items.count < 3 && accept(p, ":"));
  if (slice->items.count == 1 && !slice->items.at[0]) expected(p, "an index");
  expect(p, "]");
  return slice->items.count > 1 ? slice : make(p, (node){TN_JINJA_ITEM, .a = x, .b = slice->items.at[0]});
}

static node *postfix(parser *p, node *x) {
  for (;;) {
    if (is_next(p, "("))
      x = with_arguments(p, make(p, (node){TN_JINJA_CALL, .a = x}));
    else if (accept(p, "["))
      x = subscript(p, x);
    else if (!accept(p, "."))
      return x;
    else if (is_digit(*p->at))
      x = make(p, (node){TN_JINJA_ITEM, .a = x, .b = number(p)});
    else
      x = make(p, (node){TN_JINJA_ATTRIBUTE, word(p), .a = x});
  }
}

static node *negated(parser *p, node *x) { return make(p, (node){TN_JINJA_NOT, .a = x}); }

/* A test's one argument needs no parentheses: `x is divisibleby 3`. */
static node *test(parser *p, node *x) {
  bool is_negated = accept(p, "not");
  node *applied = make(p, (node){TN_JINJA_TEST, word(p), .a = x});
  if (is_next(p, "("))
    with_arguments(p, applied);
  else if (*p->at && (tn_word_length(p->at) || strchr("'\"[{", *p->at)) && !is_next(p, "else") && !is_next(p, "or") &&
           !is_next(p, "and"))
    add_item(p, applied, postfix(p, primary(p)));
  return is_negated ? negated(p, applied) : applied;
}

static node *filtered(parser *p, node *x) {
  for (;;) {
    if (accept(p, "|"))
      x = with_arguments(p, make(p, (node){TN_JINJA_FILTER, word(p), .a = x}));
    else if (accept(p, "is"))
      x = test(p, x);
    else
      return x;
  }
}

static node *operation(parser *p, const char *sign, node *a, node *b) {
  return make(p, (node){TN_JINJA_OPERATOR, tn_str_of(sign), .a = a, .b = b});
}

static node *unary(parser *p) {
  const char *sign = accept(p, "-") ? "-" : accept(p, "+") ? "+" : NULL;
  node *x = postfix(p, primary(p));
  return filtered(p, sign ? operation(p, sign, constant(p, tn_jinja_int(0)), x) : x);
}

/* A sign comes before any that it starts with. */
static const char *const precedence[][5] = {{"+", "-"}, {"~"}, {"*", "//", "/", "%"}, {"**"}};

static const char *accept_any(parser *p, const char *const *signs) {
  while (*signs && !accept(p, *signs)) signs++;
  return *signs;
}

static node *arithmetic(parser *p, int level) {
  if (level == TN_COUNT(precedence)) return unary(p);
  node *x = arithmetic(p, level + 1);
  for (const char *sign; (sign = accept_any(p, precedence[level]));)
    x = operation(p, sign, x, arithmetic(p, level + 1));
  return x;
}

static node *comparison(parser *p) {
  static const char *const signs[] = {"==", "!=", "<=", ">=", "<", ">", "in", "not", NULL};
  node *left = arithmetic(p, 0), *chain = NULL; /* a < b < c is a < b and b < c */
  for (const char *sign; (sign = accept_any(p, signs));) {
    bool is_negated = strcmp(sign, "not") == 0;
    if (is_negated) expect(p, sign = "in");
    node *right = arithmetic(p, 0), *link = operation(p, sign, left, right);
    if (is_negated) link = negated(p, link);
    chain = chain ? make(p, (node){TN_JINJA_AND, .a = chain, .b = link}) : link;
    left = right;
  }
  return chain ? chain : left;
}

static node *negation(parser *p) {
  tn_jinja_descend(p->j);
  node *x = accept(p, "not") ? negated(p, negation(p)) : comparison(p);
  p->j->depth--;
  return x;
}

static node *conjunction(parser *p) {
  node *x = negation(p);
  while (accept(p, "and")) x = make(p, (node){TN_JINJA_AND, .a = x, .b = negation(p)});
  return x;
}

static node *disjunction(parser *p) {
  node *x = conjunction(p);
  while (accept(p, "or")) x = make(p, (node){TN_JINJA_OR, .a = x, .b = conjunction(p)});
  return x;
}

static node *expression(parser *p) {
  tn_jinja_descend(p->j);
  node *x = disjunction(p);
  while (accept(p, "if")) {
    x = make(p, (node){TN_JINJA_CHOICE, .a = disjunction(p), .b = x});
    if (accept(p, "else")) x->c = expression(p);
  }
  p->j->depth--;
  return x;
}

/* Text and tags. A minus inside a tag's braces removes the spaces beside it. Unless it has a plus there, a statement
 * or a comment removes its line's indent and the newline after it. */

static void close_tag(parser *p, const char *closer) {
  is_at_tag_end(p);
  char mark = *p->at == '-' || *p->at == '+' ? *p->at++ : 0;
  if (!starts(p->at, closer)) expected(p, closer);
  p->at += 2;
  if (mark == '-')
    p->at = tn_jinja_strip(tn_str_of(p->at), NULL, true, false).at;
  else if (!mark && *closer != '}' && *p->at == '\n')
    p->at++;
}

/* Adds the text up to the next tag, opens that, and returns its second character; 0 at the end. */
static char open_tag(parser *p, node *statements) {
  const char *tag = p->at;
  while (*tag && !(tag[0] == '{' && tag[1] && strchr("{%#", tag[1]))) tag++;
  char kind = *tag ? tag[1] : 0, mark = kind && (tag[2] == '-' || tag[2] == '+') ? tag[2] : 0;

  tn_str text = {p->at, (size_t)(tag - p->at)}, stripped = tn_jinja_strip(text, NULL, false, true);
  const char *line = tag;
  while (line > stripped.at + stripped.length && line[-1] != '\n') line--;
  if (mark == '-')
    text = stripped;
  else if (!mark && kind && kind != '{' && (line == p->source || line[-1] == '\n'))
    text.length = (size_t)(line - text.at);
  if (text.length) add_item(p, statements, make(p, (node){TN_JINJA_PRINT, .a = constant(p, tn_jinja_string(text))}));
  p->at = tag + (kind ? 2 : 0) + (mark ? 1 : 0);
  return kind;
}

static void skip_comment(parser *p) {
  const char *end = strstr(p->at, "#}");
  if (!end) expected(p, "#}");
  p->at = end - (end > p->at && (end[-1] == '-' || end[-1] == '+'));
  close_tag(p, "#}");
}

static node *statement(parser *p);

/* The statements up to the end of the source, or up to a tag that continues or ends an outer one, which is left open.
 */
static node *statements(parser *p) {
  tn_jinja_descend(p->j);
  node *list = make(p, (node){TN_JINJA_BLOCK});
  for (char kind; (kind = open_tag(p, list));) {
    if (kind == '#') {
      skip_comment(p);
    } else if (kind == '{') {
      add_item(p, list, make(p, (node){TN_JINJA_PRINT, .a = expression(p)}));
      close_tag(p, "}}");
    } else if (is_next(p, "else") || is_next(p, "elif") || starts(p->at, "end")) {
      break;
    } else {
      add_item(p, list, statement(p));
      close_tag(p, "%}");
    }
  }
  p->j->depth--;
  return list;
}

static node *body(parser *p) {
  accept(p, ":");
  close_tag(p, "%}");
  return statements(p);
}

static node *ended(parser *p, node *x, const char *end) {
  expect(p, end);
  return x;
}

static node *if_statement(parser *p) {
  tn_jinja_descend(p->j);
  node *x = make(p, (node){TN_JINJA_IF, .a = disjunction(p)});
  x->b = body(p);
  x->c = accept(p, "elif") ? if_statement(p) : accept(p, "else") ? body(p) : NULL;
  p->j->depth--;
  return x;
}

static node *target(parser *p) {
  node *x = primary(p);
  return accept(p, ".") ? make(p, (node){TN_JINJA_ATTRIBUTE, word(p), .a = x}) : x;
}

static node *for_statement(parser *p) {
  node *x = make(p, (node){TN_JINJA_FOR, .target = items_of(p, target)});
  expect(p, "in");
  x->a = disjunction(p);
  if (accept(p, "if")) x->condition = expression(p);
  x->b = body(p);
  if (accept(p, "else")) x->c = body(p);
  return x;
}

static node *captured(parser *p, node *filters, node *capture, const char *end) {
  capture->a = body(p);
  return ended(p, filters, end);
}

static node *set_statement(parser *p) {
  node *x = make(p, (node){TN_JINJA_SET, .target = items_of(p, target)}), *capture = make(p, (node){TN_JINJA_CAPTURE});
  x->a = accept(p, "=") ? items_of(p, expression) : captured(p, filtered(p, capture), capture, "endset");
  return x;
}

static node *macro_statement(parser *p) {
  node *x = make(p, (node){TN_JINJA_DEFINE, word(p)});
  expect(p, "(");
  while (has_item(p, x, ")")) {
    node *parameter = make(p, (node){.keyword = word(p)});
    if (accept(p, "=")) parameter->a = expression(p);
    add_item(p, x, parameter);
  }
  x->a = body(p);
  return x;
}

/* Leaves its last tag open. */
static node *statement(parser *p) {
  if (accept(p, "if")) return ended(p, if_statement(p), "endif");
  if (accept(p, "for")) return ended(p, for_statement(p), "endfor");
  if (accept(p, "set")) return set_statement(p);
  if (accept(p, "macro")) return ended(p, macro_statement(p), "endmacro");
  if (accept(p, "break")) return make(p, (node){TN_JINJA_BREAK});
  if (accept(p, "continue")) return make(p, (node){TN_JINJA_CONTINUE});
  if (!accept(p, "generation")) tn_jinja_refuse(p->j, "the tag ", word(p));
  /* transformers' mark of the model's own words, for training */
  node *capture = make(p, (node){TN_JINJA_CAPTURE});
  return make(p, (node){TN_JINJA_PRINT, .a = captured(p, capture, capture, "endgeneration")});
}

tn_jinja_node *tn_jinja_parse(tn_jinja *j, tn_str source) {
  if (tn_utf8_valid(source) < source.length) tn_jinja_fail(j, "it is not UTF-8");
  /* Jinja makes every line end in \n, and drops the last. */
  char *text = tn_jinja_alloc(j, source.length + 1, 1), *end = text;
  for (size_t i = 0; i < source.length; i++)
    if (!tn_str_starts(tn_str_from(source, i), tn_str_of("\r\n"))) *end++ = source.at[i] == '\r' ? '\n' : source.at[i];
  if (end > text && end[-1] == '\n') end[-1] = '\0';

  parser p = {j, text, text};
  node *tree = statements(&p);
  if (*p.at) expected(&p, "the start of a block");
  return tree;
}
