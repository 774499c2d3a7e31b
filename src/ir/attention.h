/* The contract between the attention op and the code generators that fuse it.
 *
 *   product = scale * q @ k.T                       in the wide type: float32, or float64 for float64
 *   score   = an expression of the product, the positions of its query and key, and the terms; -inf outside the band
 *   weight  = exp(score - peak - log_total)         a softmax over the keys
 *   out     = (weight * factor) @ v                 the factor is an expression too, which does not use the product
 *
 * A term is a tensor that broadcasts to the scores, such as a mask or a bias. So a mask is where(term, product, -inf),
 * a soft cap is 30 * tanh(product / 30), and dropout is a factor that hashes the positions with a seed.
 *
 * `peak` is a query's highest score, and `log_total` is log(sum(exp(score - peak))). They are kept apart because their
 * sum would lose the second where a mask of -1e9 covers the whole row. A query whose scores are all -inf is fully
 * masked. Its peak is 0. Its result is 0 and its log_total is infinite, or with `masked_is_nan` both are NaN.
 *
 * The backward passes compute the weights again, and from them
 *
 *   dot     = sum(d_out * out)
 *   d_score = weight * (factor * (d_out @ v.T) - dot)
 *
 * The expression `gradient` takes d_score to the gradient of the product, or of one term. */
#ifndef TN_IR_ATTENTION_H
#define TN_IR_ATTENTION_H

#include "base/containers.h"
#include "tinsmith/backend.h"

enum { TN_MAX_TERMS = 8, TN_MAX_SCORE_STEPS = 512, TN_NO_DIAGONAL = 1 << 30, TN_SEEN_TILE = 64 };

/* Each is a named call. */
typedef enum tn_attention_pass { TN_ATTEND, TN_ATTEND_BACKWARD, TN_ATTEND_TERM_GRADIENT } tn_attention_pass;
#define TN_ATTEND_NAME "scored_attention"
#define TN_ATTEND_BACKWARD_NAME "scored_attention_backward"
#define TN_ATTEND_TERM_GRADIENT_NAME "scored_attention_term_gradient"

/* The operands. There are B batches, H heads, G heads of keys, T queries and S keys; no size is 0. */
typedef enum tn_attention_role {
  TN_Q,         /* (B, H, T, D), of one float type with k, v, out and their gradients */
  TN_K,         /* (B, G, S, D); head h reads the keys and values of head h / (H / G) */
  TN_V,         /* (B, G, S, E) */
  TN_SEEN,      /* bool, for each tile of TN_SEEN_TILE queries and keys: false if it may be skipped. It broadcasts */
  TN_OUT,       /* (B, H, T, E) */
  TN_PEAK,      /* (B, H, T), in the wide type */
  TN_LOG_TOTAL, /* likewise */
  TN_DOT,       /* likewise */
  TN_D_OUT,
  TN_D_Q,
  TN_D_K,
  TN_D_V,
  TN_D_TERM, /* (parts, H or 1, T, S), in the wide type. Batch b adds to part b % parts */
  TN_TERM,   /* and the others after it: (B or 1, H or 1, T or 1, S or 1), of any dtype */
  TN_N_ROLES = TN_TERM + TN_MAX_TERMS,
} tn_attention_role;
enum { TN_BATCH, TN_HEAD, TN_ROW, TN_COLUMN }; /* their axes */

/* What an expression starts from. Positions are int32. A term of a narrow float type arrives as float32. */
enum { TN_LEAF_PRODUCT, TN_LEAF_QUERY, TN_LEAF_KEY, TN_LEAF_D_SCORE, TN_LEAF_TERM };
enum { TN_N_LEAVES = TN_LEAF_TERM + TN_MAX_TERMS };

/* A CONST, a PARAM whose `value` is a leaf, or an elementwise op on earlier steps as kernel.h allows it. */
typedef struct tn_score_step {
  uint8_t op, dtype;
  int16_t src[3]; /* or -1 */
  tin_scalar value;
} tn_score_step;

/* The attributes of a call are the bytes of this, up to its last step. */
typedef struct __attribute__((may_alias)) tn_attention {
  double scale;
  int32_t pass;
  int32_t first_diagonal, last_diagonal; /* the band: the least and the greatest key - query, or -+TN_NO_DIAGONAL */
  int32_t n_terms, has_seen, masked_is_nan;
  int32_t heads_inner;             /* a pass writes out, d_q, d_k and d_v with the axes (batch, row, head, column) */
  int32_t parts, sums_heads;       /* the shape of TN_D_TERM */
  int32_t score, factor, gradient; /* steps; -1 for no factor, and for the gradient of a forward pass */
  int64_t n_steps;
  tn_score_step steps[TN_MAX_SCORE_STEPS];
} tn_attention;

static inline int tn_attention_words(const tn_attention *a) {
  return (int)((offsetof(tn_attention, steps) + (size_t)a->n_steps * sizeof(tn_score_step)) / sizeof(tin_scalar));
}
static inline bool tn_is_leaf(const tn_attention *a, int step, int leaf) {
  return a->steps[step].op == TIN_OP_PARAM && a->steps[step].value.i == leaf;
}
static inline bool tn_has_swapped_axes(const tn_attention *a, tn_attention_role output) {
  return a->heads_inner && (output == TN_OUT || (output >= TN_D_Q && output <= TN_D_V));
}

/* The roles of a call's operands, in their order. */
typedef struct tn_attention_roles {
  int n_inputs, count;
  tn_attention_role at[TN_N_ROLES];
} tn_attention_roles;
tn_attention_roles tn_roles_of(const tn_attention *a);

/* A call as a code generator reads it. */
typedef struct tn_attention_site {
  const tn_attention *form;
  int64_t batch, heads, key_heads, queries, keys, key_width, value_width;
  int64_t first_diagonal, last_diagonal; /* no further out than -queries and keys */
  int slots[TN_N_ROLES];                 /* the buffer of each role, or -1 */
  tin_operand operands[TN_N_ROLES];      /* with their axes as above, and a stride of 0 where the size is 1 */
  /* The batch, the queries and the keys may be symbolic. Their numbers above are then upper bounds. */
  bool is_symbolic;
  int n_scalars;
  tin_operand_scalars at_launch[TN_N_ROLES];
} tn_attention_site;
/* False if `call` is no pass of attention. */
bool tn_read_attention(const tin_call_site *call, tn_attention_site *site);

/* The expressions as a kernel with these axes, for the printers. It loads the terms from the call's buffers. */
enum { TN_SCORE_BATCH, TN_SCORE_HEAD, TN_SCORE_KEY, TN_SCORE_QUERY, TN_SCORE_AXES };
typedef struct tn_score_kernel {
  tin_kernel kernel;
  int leaves[TN_N_LEAVES];     /* expressions, or -1. The product and d_score have no value until they are named */
  int score, factor, gradient; /* likewise */
} tn_score_kernel;
/* NULL if memory ran out. */
const tn_score_kernel *tn_score_kernel_of(const tn_attention_site *site, tn_arena *arena);

#endif
