/* The rewrite engine: parses patterns once, matches them with backtracking, and applies rules until none is left. */
#include "ir/rewrite.h"

#include "ir/internal.h"
#include "ir/walk.h"

#include <ctype.h>

enum { MAX_RULES = 64, MAX_PATTERN_NODES = 16, MAX_OPERANDS = 3, ANY_OPERANDS = -1, ALL_KINDS = ~0 };
enum { KIND_INDEX = 1, KIND_INT = 2, KIND_FLOAT = 4, KIND_BOOL = 8, KIND_OTHER = 16 };

/* A stretch of a pattern's text. */
typedef struct word {
  const char *at;
  size_t length;
} word;

typedef struct pattern {
  __uint128_t ops; /* bit i is set if op i matches; none is set for any op */
  int kinds;
  word name;       /* of the capture, if any */
  int first_named; /* the first pattern with that name, which may be this one */
  bool is_number;
  double number;
  int n_operands;
  int operands[MAX_OPERANDS];
} pattern;
_Static_assert(TIN_OP_COUNT <= 128, "a set of ops has one bit for each");

/* The patterns of one rule, each before its operands. */
typedef struct parsed_rule {
  int count;
  pattern patterns[MAX_PATTERN_NODES];
} parsed_rule;

struct tn_parsed_rules {
  uint64_t rules_for[TIN_OP_COUNT]; /* bit i is set if rule i can match a node with that op */
  parsed_rule rules[];
};

struct tn_match {
  const parsed_rule *rule;
  tn_node *nodes[MAX_PATTERN_NODES]; /* what each pattern stands for */
};

tn_node tn_no_match;

static __uint128_t op_bit(tin_op op) { return (__uint128_t)1 << op; }

static bool word_is(word text, const char *expected, size_t length) {
  return text.length == length && length > 0 && memcmp(text.at, expected, length) == 0;
}

/* Parsing. */

static bool accept(const char **cursor, char wanted) {
  while (**cursor == ' ') ++*cursor;
  return **cursor == wanted && ++*cursor;
}

static word read_word(const char **cursor) {
  word text = {*cursor, (int)tn_word_length(*cursor)};
  *cursor += text.length;
  return text;
}

static bool parse_ops(const char **cursor, pattern *into) {
  do {
    word name = read_word(cursor);
    tin_op op = 0;
    while (op < TIN_OP_COUNT && !word_is(name, tin_op_name(op), strlen(tin_op_name(op)))) op++;
    if (op == TIN_OP_COUNT) return false;
    into->ops |= op_bit(op);
  } while (accept(cursor, '|'));
  return true;
}

static bool parse_kind(const char **cursor, pattern *into) {
  static const char *const kinds[] = {"index", "int", "float", "bool"};
  if (!accept(cursor, ':')) return true;
  word name = read_word(cursor);
  into->kinds = 0;
  for (int i = 0; i < TN_COUNT(kinds); i++)
    if (word_is(name, kinds[i], strlen(kinds[i]))) into->kinds = 1 << i;
  return into->kinds != 0;
}

/* Digits with at most one point. The C library's conversion would depend on the host program's locale. */
static void parse_number(const char **cursor, pattern *into) {
  double sign = accept(cursor, '-') ? -1 : 1, digits = 0, scale = 1;
  for (; isdigit((unsigned char)**cursor); ++*cursor) digits = digits * 10 + (**cursor - '0');
  for (bool point = accept(cursor, '.'); point && isdigit((unsigned char)**cursor); ++*cursor) {
    digits = digits * 10 + (**cursor - '0');
    scale *= 10;
  }
  into->ops = op_bit(TIN_OP_CONST);
  into->is_number = true;
  into->number = sign * digits / scale;
}

static bool parse_pattern(const char **cursor, parsed_rule *rule) {
  if (rule->count == MAX_PATTERN_NODES) return false;
  pattern *into = &rule->patterns[rule->count++];
  *into = (pattern){.kinds = ALL_KINDS, .first_named = rule->count - 1, .n_operands = ANY_OPERANDS};
  if (accept(cursor, '#')) into->ops = op_bit(TIN_OP_CONST);
  if (**cursor == '-' || isdigit((unsigned char)**cursor)) {
    parse_number(cursor, into);
    return parse_kind(cursor, into);
  }
  if (islower((unsigned char)**cursor)) {
    into->name = read_word(cursor);
    for (into->first_named = 0; !word_is(rule->patterns[into->first_named].name, into->name.at, into->name.length);)
      into->first_named++;
    if (!parse_kind(cursor, into)) return false;
    if (!accept(cursor, '@')) return true;
  }
  if (!parse_ops(cursor, into) || !parse_kind(cursor, into)) return false;
  if (!accept(cursor, '(')) return true;
  into->n_operands = 0;
  do {
    if (into->n_operands == MAX_OPERANDS) return false;
    into->operands[into->n_operands++] = rule->count;
    if (!parse_pattern(cursor, rule)) return false;
  } while (accept(cursor, ','));
  return accept(cursor, ')');
}

static struct tn_parsed_rules *parse_pass(const tn_pass *pass) {
  if (pass->n_rules > MAX_RULES)
    return tn_fail(TIN_ERR_STATE, "internal error: %s has more than %d rules", pass->name, MAX_RULES);
  struct tn_parsed_rules *parsed = tn_alloc(1, sizeof *parsed + (size_t)pass->n_rules * sizeof(parsed_rule));
  for (int i = 0; parsed && i < pass->n_rules; i++) {
    const char *cursor = pass->rules[i].pattern;
    if (!parse_pattern(&cursor, &parsed->rules[i]) || *cursor != '\0') {
      tn_free(parsed);
      return tn_fail(TIN_ERR_STATE, "internal error: the pattern of rule \"%s\" in %s is malformed before \"%s\"",
                     pass->rules[i].name, pass->name, cursor);
    }
    __uint128_t ops = parsed->rules[i].patterns[0].ops;
    for (tin_op op = 0; op < TIN_OP_COUNT; op++)
      if (!ops || (ops & op_bit(op))) parsed->rules_for[op] |= (uint64_t)1 << i;
  }
  return parsed;
}

/* Matching. */

static int kind_of(tin_dtype dtype) {
  if (dtype == TIN_INDEX) return KIND_INDEX;
  if (dtype == TIN_BOOL) return KIND_BOOL;
  return tn_is_float(dtype) ? KIND_FLOAT : tin_dtype_is_int(dtype) ? KIND_INT : KIND_OTHER;
}

static bool is_number(const tn_node *node, double number) {
  tin_scalar value = tn_const_value(node);
  if (tn_is_float(node->dtype)) return value.i == (tin_scalar){.f = number}.i;
  return (double)value.i == number && !(node->dtype == TIN_UINT64 && value.i < 0);
}

/* Whether the node that pattern `index` stands for fits it, operands aside. */
static bool fits(const tn_match *match, int index) {
  const pattern *wanted = &match->rule->patterns[index];
  const tn_node *node = match->nodes[index];
  if (wanted->ops && !(wanted->ops & op_bit(node->op))) return false;
  if (wanted->kinds != ALL_KINDS && !(wanted->kinds & kind_of(node->dtype))) return false;
  if (wanted->n_operands != ANY_OPERANDS && wanted->n_operands != node->n_src) return false;
  if (match->nodes[wanted->first_named] != node) return false;
  return !wanted->is_number || is_number(node, wanted->number);
}

/* Matches the patterns from `index` on and applies the rule. An action that declines sends the search on to the other
 * orders of commutative operands. The depth is that of the pattern, not of the graph. */
static tn_node *match_from(tn_match *match, int index, const tn_rule *rule) {
  if (index == match->rule->count) return rule->action ? rule->action(match) : tn_capture(match, rule->result);
  if (!fits(match, index)) return TN_NO_MATCH;

  const pattern *wanted = &match->rule->patterns[index];
  const tn_node *node = match->nodes[index];
  for (int i = 0; i < wanted->n_operands; i++) match->nodes[wanted->operands[i]] = node->src[i];
  tn_node *result = match_from(match, index + 1, rule);
  if (result != TN_NO_MATCH || wanted->n_operands != 2 || !tn_is_commutative(node->op)) return result;
  match->nodes[wanted->operands[0]] = node->src[1];
  match->nodes[wanted->operands[1]] = node->src[0];
  return match_from(match, index + 1, rule);
}

tn_node *tn_matched(const tn_match *match) { return match->nodes[0]; }

tn_node *tn_capture(const tn_match *match, const char *name) {
  for (int i = 0; i < match->rule->count; i++)
    if (word_is(match->rule->patterns[i].name, name, strlen(name))) return match->nodes[i];
  return tn_fail(TIN_ERR_STATE, "internal error: a rewrite rule has no capture \"%s\"", name);
}

int64_t tn_int(const tn_match *match, const char *name) {
  const tn_node *node = tn_capture(match, name);
  return node ? node->args[0] : 0;
}

static tn_node *apply_first_rule(tn_node *node, void *state) {
  const tn_pass *pass = state;
  const struct tn_parsed_rules *parsed = pass->parsed;
  tn_match match = {.nodes = {node}};
  for (uint64_t candidates = parsed->rules_for[node->op]; candidates; candidates &= candidates - 1) {
    int i = __builtin_ctzll(candidates);
    match.rule = &parsed->rules[i];
    tn_node *result = match_from(&match, 0, &pass->rules[i]);
    if (result != TN_NO_MATCH && result != node) return result;
  }
  return node;
}

bool tn_rewrite(tn_pass *pass, tn_node **roots, int n_roots) {
  if (!pass->parsed && !(pass->parsed = parse_pass(pass))) return false;
  tn_map rebuilt = {0};
  bool ok = tn_rebuild(roots, n_roots, &rebuilt, apply_first_rule, pass);
  tn_map_free(&rebuilt);
  return ok;
}
