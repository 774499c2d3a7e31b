/* A model that is ready to run. Each value of each of its graphs has a number, its *slot*; functions are inlined; and
 * nodes stand in an order in which they can run. */
#ifndef TN_ONNX_MODEL_H
#define TN_ONNX_MODEL_H

#include "models/onnx/file.h"
#include "tinsmith/objects.h"

#include <pthread.h>

/* Slot 0 stands for an input that is left out, or an output that nothing uses. */
typedef TN_LIST(int) tn_onnx_slots;

typedef struct tn_onnx_node {
  const struct tn_onnx_operator *op;
  const struct tn_onnx_fold *fold; /* how to work it out on the host, if it is elementwise; or NULL */
  const char *name;
  int64_t opset;
  tn_onnx_slots inputs, outputs;
  tn_onnx_slots uses; /* the inputs, and what its subgraphs read from outside */
  tn_onnx_attributes attributes;
  bool is_constant;  /* it depends on stored tensors alone */
  tin_tensor *draws; /* how often it has run, if it draws random numbers from a seed of its own */
} tn_onnx_node;

typedef struct tn_onnx_graph {
  TN_LIST(tn_onnx_node *) nodes;
  tn_onnx_slots inputs, outputs;
  const tn_onnx_file_graph *declared;
} tn_onnx_graph;

typedef struct tn_onnx_slot {
  const char *name;
  tn_onnx_stored *stored;
  tn_onnx_node *producer;
  bool is_initializer;
  /* The position of the last node of the main graph that needs it, even if only through constant nodes. For an output
   * of the model, the count of those nodes. */
  int last_use;
} tn_onnx_slot;

/* The recordings of the stage that starts at one node: see stages.c. */
typedef struct tn_onnx_stage {
  tin_jit *jit;
  int misses; /* calls since the last replay */
} tn_onnx_stage;

struct tin_onnx {
  tin_object object;
  tn_onnx_file file;
  const char *device;
  tn_onnx_graph graph;
  TN_LIST(tn_onnx_slot) slots;
  const tn_onnx_value **stored_values; /* by slot */
  TN_LIST(tin_onnx_port) inputs, outputs;
  int n_required;            /* of the inputs, which come first */
  tn_onnx_slots input_slots; /* in that order */
  TN_LIST(tin_tensor *) weights;
  TN_LIST(const char *) weight_names;
  TN_LIST(tn_onnx_node *) seeded_nodes;
  tn_onnx_stage *stages; /* by position */
  pthread_mutex_t lock;  /* of the stages */
};

/* link.c: fills in `graph` and `slots` from the file. */
bool tn_onnx_link(tin_onnx *model);
/* order.c: sorts the nodes of `graph` and drops those that its outputs do not need. Its own slots start at
 * `first_slot`. */
bool tn_onnx_order(tin_onnx *model, tn_onnx_graph *graph, int first_slot);
/* order.c: sets `is_constant` and `last_use` for the main graph. */
void tn_onnx_find_lifetimes(tin_onnx *model);
/* weights.c: chooses the weights among the stored tensors. */
bool tn_onnx_find_weights(tin_onnx *model);

/* evaluate.c: one walk over the nodes, which builds their tensors. */
typedef struct tn_onnx_run {
  tin_onnx *model;
  tn_arena arena;
  const tn_onnx_value **values; /* by slot */
  bool may_read;                /* the values of tensors. If not, a node that needs some is *blocked* */
  bool is_blocked;
  bool is_in_body;             /* of a loop or a branch inside the plan, whose values are placeholders */
  bool is_traced;              /* by a JIT or a transform of the caller's */
  const tn_onnx_value *wanted; /* by the blocked node, if reading one value would let it go on */
} tn_onnx_run;

/* Starts with the stored values alone. End it whether or not this fails. */
bool tn_onnx_begin_run(tn_onnx_run *run, tin_onnx *model, bool may_read);
void tn_onnx_end_run(tn_onnx_run *run);
/* Checks the caller's inputs, and puts them in their slots. */
bool tn_onnx_feed(tn_onnx_run *run, const char *const *names, int n_names, tin_tensor *const *inputs, int n_inputs);
bool tn_onnx_run_node(tn_onnx_run *run, const tn_onnx_node *node);
/* Runs a subgraph, whose results are then in its output slots. An input that is NULL keeps its default. */
bool tn_onnx_run_graph(tn_onnx_run *run, const tn_onnx_graph *graph, const tn_onnx_value *const *inputs, int n_inputs);
tin_tuple *tn_onnx_model_outputs(tn_onnx_run *run);
/* Puts `prefix` and a colon before this thread's latest failure, and returns NULL. */
void *tn_onnx_explain(const char *prefix);

#endif
