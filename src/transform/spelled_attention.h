/* Attention that a program spells out, as softmax(query @ key.T * factor + mask) @ value.
 *
 * Lowering puts the named call in its place, and the reverse pass takes that call's gradient. Both build the very same
 * node, so a training step runs it once. */
#ifndef TN_SPELLED_ATTENTION_H
#define TN_SPELLED_ATTENTION_H

#include "ir/node.h"

enum { TN_QUERY, TN_KEY, TN_VALUE, TN_MASK, TN_FACTOR, TN_SPELLED_OPERANDS };

typedef struct tn_spelled_attention {
  /* The caller sets these. May the call go around `node`, which attention itself reads up to `n_readers` times? */
  bool (*may_skip)(void *context, const tn_node *node, int n_readers);
  void *context;

  tn_node *operands[TN_SPELLED_OPERANDS]; /* before they are broadcast; the mask and the factor may be NULL */
  tn_node *first_products, *second_products;
  tn_node *masked;  /* the ADD or WHERE that takes the mask */
  bool mask_hides;  /* for a WHERE: the key is hidden, not visible, where the mask is true */
  bool fill_finite; /* and what it puts there is not -inf */
  tin_op scaling;   /* MUL or DIV */
} tn_spelled_attention;

/* Whether `sum` is the REDUCE that ends an attention. Looks through pending versions. */
bool tn_find_attention(tn_node *sum, tn_spelled_attention *found);
/* Sets `*fused` to the values of that sum by way of the named call, or to NULL if its device does not take the call.
 * The operands may have been replaced by others like them. */
bool tn_fuse_attention(const tn_spelled_attention *found, tn_node **fused);

#endif
