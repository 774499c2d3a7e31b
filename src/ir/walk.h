/* The loop behind tn_substitute and tn_rewrite: rebuild a graph from its leaves up, with no recursion. */
#ifndef TN_WALK_H
#define TN_WALK_H

#include "ir/node.h"

/* Gives `node`, whose edges are final, to keep it; or a replacement, which is rebuilt in turn; or NULL to fail. */
typedef tn_node *tn_replacer(tn_node *node, void *context);

/* `rebuilt` maps each node that is done to its result. `replace` may be NULL. */
bool tn_rebuild(tn_node **roots, int n_roots, tn_map *rebuilt, tn_replacer *replace, void *context);

#endif
