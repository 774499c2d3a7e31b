/* The contract of the named call "paged_attention", which docs/backends.md describes: one query for each sequence,
 * whose keys and values are rows of tables. */
#ifndef TN_IR_PAGED_ATTENTION_H
#define TN_IR_PAGED_ATTENTION_H

#include <string.h>

#include "tinsmith/backend.h"

#define TN_PAGED_ATTENTION_NAME "paged_attention"

enum { TN_PAGED_SCALE, TN_PAGED_CAP, TN_N_PAGED_ATTRIBUTES };
enum {
  TN_PAGED_QUERY,  /* (B, H, D) */
  TN_PAGED_KEYS,   /* (R, G, D) */
  TN_PAGED_VALUES, /* (R, G, E), of the keys' dtype */
  TN_PAGED_ROWS,   /* (B, S), int32 */
  TN_PAGED_OUT,    /* (B, H, E), of the query's dtype */
  TN_N_PAGED_OPERANDS,
};

static inline bool tn_is_paged_attention(const tin_call_site *call) {
  return !call->source && strcmp(call->name, TN_PAGED_ATTENTION_NAME) == 0;
}

#endif
