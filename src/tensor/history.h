/* Gradient history: the graph that a gradient follows back from a version, and what is left when that graph is freed.
 *
 * A history holds memory, so it cannot stay for good; src/realize/retention.c decides when it goes. What stays is the
 * list of the version's *ancestors*: the live tensors that a gradient would have reached through it. After
 * `h = (w * 3).realize()`, h has the ancestor w. A gradient that comes to h then knows that w's would be incomplete,
 * and that no other tensor's would. An ancestor is a weak reference, which keeps no values alive. */
#ifndef TN_HISTORY_H
#define TN_HISTORY_H

#include "ir/evaluate.h"
#include "tensor/storage.h"

enum { TN_NOT_DETACHED = -1 };

typedef struct tn_ancestor {
  tn_storage *storage; /* weak */
  int64_t serial;      /* of the version that was read */
  int64_t detach;      /* the number of the DETACH at which the path ends, which tells a detached view from its base */
} tn_ancestor;
typedef TN_LIST(tn_ancestor) tn_ancestor_list;

/* An immutable set: its own entries and those of its parents, so that a long chain of results shares most of it. */
struct tn_ancestors {
  tn_object object;
  bool reaches_parameter; /* by a history that was whole when this was made */
  int n_entries, n_parents;
  int64_t size, merged_size; /* entries along the longest line of parents, and at the end of that line */
  tn_ancestors **parents;
  tn_ancestor entries[];
};

/* Where a gradient goes from `version`, or NULL. */
tn_node *tn_history_of(const tn_version *version);
/* `values`, which stand for `version` in a graph that is built anew, detached if it was made under NO_GRAD. */
tn_node *tn_keeping_no_grad(const tn_version *version, tn_node *values);
/* The tn_edge_function of all that a gradient flows to, and of the operands without one that stand beside those. */
tn_node *tn_gradient_edge(void *unused, tn_node *node, int i);
static inline bool tn_carries_gradient(const tn_node *node) {
  return tn_is_inexact(node->dtype) || node->dtype == TIN_VOID;
}
/* The outermost DETACH of `view`, or else its base: the last node of a path that leads to this view. */
tn_node *tn_gradient_root(tn_node *view);
/* The number of that DETACH, or TN_NOT_DETACHED. */
int64_t tn_detach_number(tn_node *view);
/* What `node` would be as an ancestor, if it is such a root. Its `storage` is NULL if there is none. */
tn_ancestor tn_as_ancestor(tn_node *node);
/* Whether `x` is a view of the tensor that `ancestor` stands for, at any version. */
bool tn_is_view_of(const tin_tensor *x, tn_ancestor ancestor);
/* Whether the storage of `ancestor` lives, and has not been written since. */
bool tn_is_current(tn_ancestor ancestor);

/* A new set, a temporary of the pool. */
tn_ancestors *tn_ancestors_new(const tn_ancestor *entries, int n_entries, tn_ancestors *const *parents, int n_parents);
/* Appends the ancestors in `set` that still live, each once. */
bool tn_list_ancestors(tn_ancestors *set, tn_ancestor_list *list);
/* Whether one of them is a parameter, with the values that were read. True after a failure. */
bool tn_has_live_parameter(tn_ancestors *set);

/* Sets `ancestors` of each version among the BUFFER nodes `nodes` that has an expression. Quickest oldest first. */
bool tn_find_ancestors(tn_node *const *nodes, int n_nodes);
/* Frees their expressions too. `why` is for the error that a gradient may meet later. */
bool tn_cut_histories(tn_node *const *nodes, int n_nodes, tn_cut why);
/* Makes a computed version a leaf, as if it had come from nowhere. */
void tn_make_leaf(tn_version *version);

/* Whether `x` has a gradient that lacks a path. */
bool tn_has_incomplete_grad(const tin_tensor *x);
/* Records why a gradient for a tensor like `node` is incomplete, and what to write instead. */
tin_status tn_explain_cut(const char *op, const tn_node *node, tn_cut why);

#endif
