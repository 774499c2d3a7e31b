/* What the runtime needs to know of a CALL that is left in a graph for tn_plan_make.
 *
 * A CALL has no results of its own: an output is an argument that it writes, as a rule an EMPTY, read through AFTER. */
#ifndef TN_RUNTIME_CALL_H
#define TN_RUNTIME_CALL_H

#include "ir/node.h"
#include "tinsmith/backend.h"

typedef enum tn_call_kind {
  /* The back end has claimed the name, and gets the attributes and operands. The body is not used. */
  TN_CALL_NAMED,
  /* The body is scheduled once, by itself, and its steps are spliced in wherever it is called. It is a SINK of the
   * `effects` of a tn_graph in which argument i is the PARAM, or for an INDEX argument the SCALAR, of slot i. */
  TN_CALL_PRECOMPILED,
  /* The body is a SINK of a user's statement (a STORE or END, as in a kernel), in which buffer i is the i-th tensor
   * argument and SCALAR i the i-th INDEX argument. */
  TN_CALL_LOOPS,
  /* `custom` has source text or a host function for the device. The body is not used. */
  TN_CALL_CUSTOM,
} tn_call_kind;

/* How the body of a precompiled call repeats, if it does. Its first INDEX argument is then the most trips, and the
 * SCALAR of that slot is the number of the row that a trip works on. */
typedef struct tn_repetition {
  bool repeats;
  bool is_reversed; /* the rows count down */
  bool is_tested;   /* a trip runs only if the first tensor argument, a bool, is true, */
  bool is_negated;  /* or with this, false */
} tn_repetition;

/* Every CALL's payload starts with this. A structural key must cover all of it, `custom` by its address. */
typedef struct tn_runtime_call {
  tn_call call;
  tn_call_kind kind;
  tn_repetition repetition;
  int n_attributes;
  const tin_scalar *attributes;
  struct tin_custom *custom; /* a tn_object, which the payload holds */
} tn_runtime_call;

/* Whether `device` takes this named call whole. Shapes must be constant; strides do not matter yet. */
bool tn_device_claims(int device, const tin_call_site *call);
/* Adds all that a call site says to `key`. */
void tn_digest_call_site(tn_digest *key, const tin_call_site *site);

#endif
