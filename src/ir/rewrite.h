/* Graph rewriting by lists of named rules.
 *
 * A pattern is `OP(pattern, ...)`, with `A|B(...)` for a choice of ops; a name, which captures any node and must
 * capture the same one each time; `#name`, which captures a CONST; or a number, which matches a CONST of that value
 * (and sign, for a zero). `name@OP(...)` captures an inner node, `OP` with no list takes any operands, and `:index`,
 * `:int`, `:float` or `:bool` after a name or op limits the dtype. Commutative ops match in both orders. */
#ifndef TN_REWRITE_H
#define TN_REWRITE_H

#include "ir/node.h"

typedef struct tn_match tn_match;
tn_node *tn_matched(const tn_match *match); /* the root */
tn_node *tn_capture(const tn_match *match, const char *name);
int64_t tn_int(const tn_match *match, const char *name); /* of a `#name` */

/* What an action returns to decline. NULL is a failure, as everywhere. */
extern tn_node tn_no_match;
#define TN_NO_MATCH (&tn_no_match)

typedef struct tn_rule {
  const char *name, *pattern;
  const char *result;                        /* the capture that replaces the root, or */
  tn_node *(*action)(const tn_match *match); /* what builds the replacement */
} tn_rule;

/* Up to 64 rules, in order of priority. Patterns are parsed on first use, so a pass is a static, writable object. */
typedef struct tn_pass {
  const char *name;
  const tn_rule *rules;
  int n_rules;
  struct tn_parsed_rules *parsed;
} tn_pass;
#define TN_PASS(name, rules)                                                                                           \
  { name, rules, TN_COUNT(rules), NULL }

/* Rewrites the roots in place, operands first, until no rule applies. Does not enter call bodies. */
bool tn_rewrite(tn_pass *pass, tn_node **roots, int n_roots);

/* Constant folding and exact identities on scalar (rank 0) expressions, for kernel bodies. */
extern tn_pass tn_simplify_pass;

#endif
