/* From graphs that differ only in their sizes, offsets and constants to one graph in which those are symbolic.
 *
 * The formulas are guessed from a few samples. They are never trusted: a graph takes the general one's place only if
 * every formula gives the very number that it has there. */
#ifndef TN_GENERALIZE_H
#define TN_GENERALIZE_H

#include "schedule/schedule.h"

typedef TN_LIST(int64_t) tn_numbers;

/* A graph taken apart. Starts as {0}. */
typedef struct tn_outline {
  tn_digest structure; /* of all but the numbers. It covers which sizes are 1 */
  tn_numbers numbers;  /* the sizes, the offsets, and the bits of the constants */
  double work;         /* the elements of all that is no view */
  bool is_plain;       /* no size is 0 or symbolic and nothing is sharded, so it can be generalized */
  tn_nodes order;
} tn_outline;
bool tn_outline_graph(const tn_graph *graph, tn_outline *outline);
void tn_outline_free(tn_outline *outline);

/* A variable of a general graph, or an expression in those, which stands for some of the numbers. */
typedef struct tn_size_formula {
  tn_node *node;
  int first;  /* of those numbers */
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

/* Rewrites `graph`, whose outline this is, so that it serves all the `samples` of its numbers, the last of which are
 * its own. New SCALARs start at `pattern->first_scalar`. Gives false, with or without an error, where that cannot be
 * done. */
bool tn_generalize(tn_graph *graph, const tn_outline *outline, int64_t *const *samples, int n_samples,
                   tn_pattern *pattern);
/* Whether `numbers` fit. Sets the pattern's own among `scalars`. */
bool tn_pattern_matches(const tn_pattern *pattern, const tn_numbers *numbers, tin_scalar *scalars);

#endif
