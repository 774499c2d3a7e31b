/* What a CALL node carries.
 *
 * The body of a function is a SINK with one value for each argument that the call writes, in the order of the
 * arguments. It reads argument i as the PARAM, or for an INDEX argument the SCALAR, of slot i, and holds no BUFFER. An
 * output is an EMPTY argument, which takes its value; for any other written argument the value is a chain of AFTERs on
 * its PARAM. Kernels (LOOPS and CUSTOM) have bodies that only the runtime reads. */
#ifndef TN_CALLEE_H
#define TN_CALLEE_H

#include "runtime/call.h"
#include "tensor/storage.h"

/* A user's gradient: see tin_call_options. */
typedef struct tn_user_rule {
  tn_object object;
  tin_function function;
  void *context;
  void (*release)(void *context);
} tn_user_rule;

typedef struct tn_callee {
  tn_runtime_call runtime;
  tn_digest key; /* of all that changes what the call computes, its body included */
  int n_arguments;
  bool *written, *is_output; /* for each argument */
  bool *is_unused;           /* likewise, once a precompiled function is lowered */
  bool precompile;           /* a function that is not inlined */
  bool separate_backward;    /* its gradient is a precompiled call, which computes again what it needs */
  bool widens;               /* its body uses a weak value in 64 bits */
  bool gives_verdict;        /* its last arguments are outputs for the words of tn_lower_body_checks */
  const tn_named_op *named;
  const struct tn_loop *loop; /* if it is one that has not been lowered: see control.h */
  tn_node *held;              /* a node that it keeps alive, or NULL */
  tn_user_rule *rule;
  int n_explicit_slots; /* the user's inputs and outputs come first, then what the body reached in other ways */
  tn_arena arena;
} tn_callee;

static inline tn_callee *tn_callee_of(const tn_node *call) { return (tn_callee *)call->payload; }
static inline bool tn_is_kernel(const tn_callee *callee) {
  return callee->runtime.kind == TN_CALL_LOOPS || callee->runtime.kind == TN_CALL_CUSTOM;
}

/* A callee to fill in and then seal, a temporary of the pool. It will drop its `rule` and its `runtime.custom`. */
tn_callee *tn_callee_new(tn_call_kind kind, const char *name, int n_arguments);
bool tn_callee_seal(tn_callee *callee, tn_node *body);
/* A temporary of the pool, which calls `release` when it dies, or at once after a failure. */
tn_user_rule *tn_user_rule_new(tin_function function, void *context, void (*release)(void *context));

/* The argument for output number `slot`. Equal calls share these until they are lowered. */
tn_node *tn_output_placeholder(int slot, const tin_dim *shape, int rank, tin_dtype dtype,
                               const tn_placement *placement);
tn_node *tn_call_node(tn_callee *callee, tn_node *body, tn_node *const *arguments);
/* The base of argument `slot` once the call is done. */
tn_node *tn_call_result(tn_node *call, int slot);
/* The position in the body of the value for the written argument `slot`. */
int tn_body_position(const tn_callee *callee, int slot);
/* The body of a function, or a part of one, with `arguments` put in. */
tn_node *tn_instantiate_body(tn_node *body, tn_node *const *arguments);
static inline tn_node *tn_instantiate(tn_node *call, tn_node *const *arguments) {
  return tn_instantiate_body(call->src[0], arguments);
}

/* Whether each device of a named call, which must have some, takes it whole. */
bool tn_is_claimed(const tn_node *call);

/* A small cache of callees with their bodies, as CALL nodes. The node that it gives is a temporary of the pool. */
tn_node *tn_recall_call(tn_digest key);
void tn_remember_call(tn_digest key, tn_node *call);

#endif
