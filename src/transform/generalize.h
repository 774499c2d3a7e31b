/* From graphs that differ only in their sizes, offsets and constants to one graph in which those are symbolic.
 *
 * The formulas are guessed from a few samples. They are never trusted: a graph takes the general one's place only if
 * every formula gives the very number that it has there. */
#ifndef TN_GENERALIZE_H
#define TN_GENERALIZE_H

#include "transform/outline.h"

/* A variable of a general graph, or an expression in those, which stands for some of the numbers. */
typedef struct tn_size_formula {
  tn_node *node;
  int first;  /* of those numbers; or -1, and it must be 0 */
  int scalar; /* for a variable, which of the added scalars it is; else -1 */
} tn_size_formula;

/* What the numbers must be for a general graph to serve. Starts as {0}. */
typedef struct tn_pattern {
  int first_scalar, n_scalars; /* that the general graph adds */
  TN_LIST(tn_size_formula) formulas;
  int *formula_of; /* for each number, or -1 where it is `fixed` */
  int64_t *fixed;
} tn_pattern;
void tn_pattern_free(tn_pattern *pattern);

/* Builds a graph again so that it serves all the `samples` of its numbers, the last of which are its own. It takes the
 * numbers in the order of their outline, and fills in the pattern, from whose `first_scalar` new SCALARs start. */
typedef struct tn_generalizer {
  int64_t *const *samples;
  int n_samples, n_numbers;
  tn_pattern *pattern;

  int next;          /* number */
  tn_map by_history; /* from the values of a number in all samples to its first formula, plus 1 */
  tn_map by_node;    /* from a node to its formula, likewise */
  bool failed;
} tn_generalizer;
/* Call this once the first four are set. Free it even if that fails. */
bool tn_generalizer_start(tn_generalizer *g);
void tn_generalizer_free(tn_generalizer *g);

/* These give false or NULL, with or without an error, where there is no general form. */

/* Rewrites a lowered graph. */
bool tn_generalize(tn_generalizer *g, tn_graph *graph);
/* Its steps, for a caller that walks a trace: a constant of that; any other node, given the general forms of its
 * operands, which this may change; and at the end, whether the graph is sound. An inlined call gives a SINK. */
tn_node *tn_general_constant(tn_generalizer *g, tin_dtype dtype);
tn_node *tn_general_node(tn_generalizer *g, tn_node *node, tn_node **src);
bool tn_is_generalized(const tn_generalizer *g, tn_node *const *roots, int n_roots);

/* Whether `numbers` fit. Sets the pattern's own among `scalars`. */
bool tn_pattern_matches(const tn_pattern *pattern, const tn_numbers *numbers, tin_scalar *scalars);

#endif
