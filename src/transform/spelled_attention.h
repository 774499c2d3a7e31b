/* Attention that a program spells out, as softmax(f(query @ key.T)) @ value, where f is a chain of elementwise ops such
 * as a factor, a cap and a mask.
 *
 * Lowering puts the named call in its place, and the reverse pass takes that call's gradient. Both build the very same
 * node, so a training step runs it once. */
#ifndef TN_SPELLED_ATTENTION_H
#define TN_SPELLED_ATTENTION_H

#include "ir/attention.h"
#include "ir/node.h"

enum { TN_SPELLED_TERM = TN_V + 1, TN_SPELLED_OPERANDS = TN_SPELLED_TERM + TN_MAX_TERMS };

enum { TN_MAX_LINKS = 16 };

typedef struct tn_chain_link {
  const tn_node *node;
  int main;    /* the operand that comes from the product */
  double fill; /* the other branch of a `where`, or NaN if that is a term */
} tn_chain_link;

typedef struct tn_spelled_attention {
  /* The caller sets these. May the call go around `node`, which attention itself reads up to `n_readers` times? */
  bool (*may_skip)(void *context, const tn_node *node, int n_readers);
  void *context;

  tn_node *operands[TN_SPELLED_OPERANDS]; /* q, k, v and the terms, before they are broadcast; then NULL */
  const tn_node *users[TN_MAX_TERMS];     /* the step of the chain that takes each term */
  int n_terms;
  tn_node *first_products, *second_products;
  tn_chain_link links[TN_MAX_LINKS];
  int n_links;
  tin_op scaling; /* MUL or DIV, if the chain is only that with its one term, which is a single number */
} tn_spelled_attention;

/* Whether `sum` is the REDUCE that ends an attention. Looks through pending versions. */
bool tn_find_attention(tn_node *sum, tn_spelled_attention *found);
/* Sets `*fused` to the values of that sum by way of the named call, or to NULL if its device does not take the call.
 * The operands may have been replaced by others like them. */
bool tn_fuse_attention(const tn_spelled_attention *found, tn_node **fused);

#endif
