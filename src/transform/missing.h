/* Paths that a gradient cannot follow, because a history was cut. No gradient that lacks one is ever given out. */
#ifndef TN_MISSING_H
#define TN_MISSING_H

#include "tensor/history.h"

/* Whether backward gives `x` a gradient. */
bool tn_wants_gradient(const tin_tensor *x);
/* Whether the JIT's function found `version` computed. It then has no history, since a replay gets only its values. */
bool tn_is_jit_input(const tn_version *version);

/* Fails if a path from `outputs` to one of `targets` is cut. No path goes on from the nodes that are keys of `ends`, or
 * from a version with a serial below `oldest`. */
bool tn_check_complete(tn_node *const *outputs, int n_outputs, tn_node *const *targets, int n_targets,
                       const tn_map *ends, int64_t oldest);
/* For a target that `output` does not reach: fails if `output` may come from the storage that `x` had before
 * tin_replace or the like gave it another. */
bool tn_check_not_replaced(tn_node *output, const tin_tensor *x);
/* For backward, which cannot know whose gradient the user wants: gives each tensor with a cut path from `output` a
 * `grad` that is an error to ask for. */
bool tn_mark_incomplete(tn_node *output);
/* The same for the views of one ancestor. */
bool tn_mark_views_incomplete(tn_ancestor ancestor, tn_cut why);

#endif
