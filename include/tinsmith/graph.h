/* Looking at the graph behind a tensor. A node is a tensor that later writes do not change, so every op works on it. */
#ifndef TINSMITH_GRAPH_H
#define TINSMITH_GRAPH_H

#include "op.h"
#include "tensor.h"

/** The node for what `x` holds now.
 *  @python _core.node_of(x) */
TIN_API tin_tensor *tin_node_of(tin_tensor *x);
/** A tensor with the values of `node`. For a node from tin_node_of or tin_node_after that is still up to date, it
 *  shares the storage that the node came from. The writes that `node` depends on now land on their storages.
 *  @python _core.from_node(node) */
TIN_API tin_tensor *tin_from_node(tin_tensor *node);

/** TIN_OP_BUFFER for a tensor that is computed, or else the op that gives it. */
TIN_API tin_op tin_node_op(tin_tensor *node);
/** The operands. Those of a CALL are its body and then its arguments.
 *  @python _core.node_sources(node) */
TIN_API tin_tuple *tin_node_sources(tin_tensor *node);
/** The CALL that gave `result`, even if that is computed, for as long as it has its gradient history.
 *  @python _core.node_call(result) */
TIN_API tin_tensor *tin_node_call(tin_tensor *result);
/** Every node that `node` reaches, once, operands first.
 *  @python _core.node_toposort(node, enter_calls) */
TIN_API tin_tuple *tin_node_toposort(tin_tensor *node, bool enter_calls);
/** A number that two live nodes share if they are the same node.
 *  @python _core.node_id(node) */
TIN_API uint64_t tin_node_id(tin_tensor *node);
/** A number that stands for the storage that `node` is a view of.
 *  @python _core.node_storage(node) */
TIN_API int64_t tin_node_storage(tin_tensor *node);
/** A digest of the graph's ops, dtypes, shapes and constants. Which memory it reads does not count, nor the names and
 *  values of its variables. It is for comparing within one process.
 *  @python _core.node_key(node) */
TIN_API tin_status tin_node_key(tin_tensor *node, uint64_t *low, uint64_t *high);
/** The name of a variable or a call; NULL, with no failure recorded, for any other node.
 *  @python _core.node_name(node) */
TIN_API const char *tin_node_name(tin_tensor *node);

/** A node with no value that reaches each of `nodes`.
 *  @python _core.node_sink(nodes) */
TIN_API tin_tensor *tin_node_sink(tin_tensor *const *nodes, int n_nodes);
/** One CALL for all that `node` has left to compute, with the memory and the variables it reads as arguments.
 *  @python _core.node_as_call(node) */
TIN_API tin_tensor *tin_node_as_call(tin_tensor *node);
/** A write of `value` to `target`, a node of a tensor or of a view of one. By itself it changes nothing.
 *  @python _core.node_store(target, value) */
TIN_API tin_tensor *tin_node_store(tin_tensor *target, tin_tensor *value);
/** `base` once `store`, a write to its storage, is done.
 *  @python _core.node_after(base, store) */
TIN_API tin_tensor *tin_node_after(tin_tensor *base, tin_tensor *store);

#endif
