/* Memory that another library can write: what tin_from_memory wraps, and what tin_expose lends. Nothing tells us of
 * such a write, so a copy of that memory cannot wait to be computed. */
#ifndef TN_SHARING_H
#define TN_SHARING_H

#include "tensor/storage.h"

/* Call this on wrapping somebody else's memory. */
void tn_note_sharing(void);
/* Computes the lazy tensors that read the computed BUFFER node `base`, and then shares its memory for as long as the
 * result lives, which is in the current scope. */
void *tn_lend(const char *op, tn_node *base);
/* Whether this process can compute `nodes` now, with no help from other ranks. */
bool tn_can_compute_alone(tn_node *const *nodes, int n_nodes);

#endif
