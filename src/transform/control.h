/* Loops in the graph. One kind of CALL serves for scan, while and cond: it runs its body up to some number of times.
 *
 *   arguments   the most trips (INDEX), the first carries, the sequences, whatever else the body reads; then the
 *               outputs: the last carries, and a stack for each collected value
 *   body        a SINK of the next carries and the collected values. The PARAM of a sequence is one row of it.
 *
 * A loop that is *tested* also stops once its first carry, a bool, is false. A cond is two such loops of one trip, the
 * second with its test negated, whose other carries are the results.
 *
 *   control.c            the public functions, which trace their bodies
 *   control_call.c       making such a CALL
 *   control_gradient.c   its gradient, another loop
 *   control_lower.c      its form for the runtime: a precompiled function that writes in place, and repeats */
#ifndef TN_CONTROL_H
#define TN_CONTROL_H

#include "transform/callee.h"
#include "transform/enclose.h"

enum { TN_FLAG_CARRY, TN_COUNT_CARRY }; /* of a tested loop; one that may change its flag counts its trips */

typedef struct tn_loop {
  tn_repetition repetition;
  int n_carries, n_sequences;
  /* A loop that is not tested also collects what its gradient needs, after the `n_collected` that it was asked for: the
   * carries of each trip, and then its reductions. Those that nobody reads cost nothing. */
  int n_collected;
  /* What a gradient rule inside the body may have kept of it: the versions from `start` to `end`, and those in the SINK
   * `traced`, which stood for the carries and the rows. */
  int64_t start, end;
  tn_node *traced;
} tn_loop;

/* NULL for any other node. */
static inline const tn_loop *tn_loop_of(const tn_node *node) {
  return node->op == TIN_OP_CALL ? tn_callee_of(node)->loop : NULL;
}
static inline int tn_carry_slot(int carry) { return 1 + carry; }
static inline int tn_sequence_slot(const tn_loop *loop, int sequence) { return 1 + loop->n_carries + sequence; }
static inline int tn_n_loop_inputs(const tn_node *call) { return call->n_src - 1 - call->src[0]->n_src; }
/* The output for value number `position` of the body. */
static inline tn_node *tn_loop_output(tn_node *call, int position) {
  return call ? tn_call_result(call, tn_n_loop_inputs(call) + position) : NULL;
}
/* Whether the body gives `carry` back as it got it. */
bool tn_keeps_carry(const tn_node *call, int carry);
/* Given some slots, marks those that they need along the body's `edge`s. The two slots of a carry go together. */
bool tn_find_needed_slots(const tn_node *call, tn_edge_function edge, bool *needed);

/* Making one. */

typedef struct tn_loop_operand {
  tn_node *outside; /* the first value, or the whole sequence */
  tn_node *inside;  /* what stands for it while the body is built */
  tn_node *next;    /* of a carry, which the caller sets */
} tn_loop_operand;

/* The body is whatever is built between tn_loop_begin and tn_loop_call. Its nodes must outlive that. */
typedef struct tn_loop_maker {
  tn_enclosure enclosure;
  const char *name;
  tn_repetition repetition;
  tin_dim n_trips;
  TN_LIST(tn_loop_operand) carries, sequences;
  tn_nodes collected;
  const tn_loop *source; /* whose traced versions belong to the body too, or NULL */
} tn_loop_maker;

void tn_loop_begin(tn_loop_maker *maker, const char *name, tin_dim n_trips, tn_repetition repetition);
/* These add an operand and give a new version that stands for it, or else `inside` if that is not NULL. */
tn_node *tn_add_carry(tn_loop_maker *maker, tn_node *first, tn_node *inside);
tn_node *tn_add_sequence(tn_loop_maker *maker, tn_node *sequence, tn_node *inside);
/* Gives the value's position in the body once all the carries are known, less their number; or -1. */
int tn_collect(tn_loop_maker *maker, tn_node *value);
tn_node *tn_loop_call(tn_loop_maker *maker);
void tn_loop_maker_free(tn_loop_maker *maker);

/* The tested loop `call` as one that makes exactly `n_trips`. */
tn_node *tn_counted_loop(tn_node *call, tin_dim n_trips);
/* `placement` for the same values with `change` more leading axes. */
const tn_placement *tn_shifted_placement(const tn_placement *placement, int change);

/* control_gradient.c: as tn_call_gradients. */
bool tn_loop_gradients(tn_node *call, tn_node *const *results, tn_node *const *seeds, const bool *wanted,
                       tn_node **gradients);

/* control_lower.c */

/* Replaces each loop in a flat graph by what `keep` makes of a repeated function's call. */
bool tn_lower_loops(tn_node **roots, int n_roots, tn_node *(*keep)(void *context, tn_node *call), void *context);

/* vmap.c: `root` for each position along the first axis of `batches`, which replace the nodes `examples`. */
tn_node *tn_batched(tn_node *root, tn_node *const *examples, tn_node *const *batches, int count);

#endif
