/* What a tin_custom holds beyond what the runtime reads. */
#ifndef TN_CUSTOM_KERNEL_H
#define TN_CUSTOM_KERNEL_H

#include "runtime/custom.h"
#include "transform/callee.h"

typedef struct tn_custom_kernel {
  tin_custom custom;
  tn_arena arena;
  void (*release)(void *context); /* of the host function's context */
  tn_user_rule *rule;
  bool has_run;
  int n_written; /* for source and host functions */
  /* For loops: */
  tn_node *statement;    /* whose buffers are argument positions, and which has the user's variables still */
  tn_node *placeholders; /* a SINK of the flat PARAMs that it uses */
} tn_custom_kernel;

/* In the user's scope. */
tn_custom_kernel *tn_custom_kernel_new(const char *op, const char *name);

typedef TN_LIST(tin_tensor *) tn_arguments;

/* Checks `arguments` against the loops of `kernel`, appends the values of their variables, and gives the body of a
 * TN_CALL_LOOPS on them. */
tn_node *tn_loops_body(const tn_custom_kernel *kernel, tn_arguments *arguments);
/* Sets written[i] for each argument whose elements `body` sets. */
bool tn_loops_mark_written(tn_node *body, bool *written);

#endif
