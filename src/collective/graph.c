/* Making the calls that exchange arrays, and arranging those of a graph so that they overlap its kernels. */
#include "collective/graph.h"

#include "backend/builtin.h"
#include "runtime/custom.h"
#include "tensor/build.h"
#include "tensor/order.h"
#include "tensor/tensor.h"
#include "tinsmith/distributed.h"

#include <stdlib.h>

/* The host functions. */

typedef struct exchange_kernel {
  tin_custom custom;
  tn_exchange_kind kind;
  tn_call_timing timing;
} exchange_kernel;

static const tn_class kernel_class = {"collective"};

static tin_status run_on_gpu(void *context, void *gpu, const tin_host_array *arrays, int n_arrays,
                             const int64_t *integers) {
  const exchange_kernel *kernel = context;
  int count = n_arrays / 2;
  tn_exchange exchange = {kernel->kind, integers[0], (int)integers[1], (int)integers[2],
                          count,        arrays,      arrays + count,   gpu};
  if (kernel->timing == TN_CALL_IN_TURN) return tn_exchange_run(&exchange);
  return kernel->timing == TN_CALL_STARTS ? tn_exchange_start(&exchange) : tn_exchange_finish(&exchange);
}

static tin_status run_on_host(void *context, const tin_host_array *arrays, int n_arrays, const int64_t *integers,
                              int n_integers) {
  (void)n_integers;
  return run_on_gpu(context, NULL, arrays, n_arrays, integers);
}

/* A plan knows a kernel by its address, so these last for good. */
static tin_custom *kernel_for(tn_exchange_kind kind, tn_call_timing timing, bool with_nccl) {
  static exchange_kernel kernels[TN_N_EXCHANGES][TN_CALL_WAITS + 1][2];
  exchange_kernel *kernel = &kernels[kind][timing][with_nccl];
  tin_custom custom = {{&kernel_class, 1},
                       timing == TN_CALL_WAITS ? "wait" : tn_exchange_name(kind),
                       .function = run_on_host,
                       .context = kernel,
                       .on_device = with_nccl ? run_on_gpu : NULL};
  if (!kernel->custom.function) *kernel = (exchange_kernel){custom, kind, timing};
  return &kernel->custom;
}

/* The calls. */

bool tn_uses_nccl(const tn_placement *placement) {
  return placement && tn_devices[placement->devices[0]]->backend == &tn_cuda_backend &&
         tn_option(TN_OPTION_NCCL) > (tin_world_size() == 1);
}

tin_dtype tn_summable_dtype(tin_dtype dtype) {
  return !tin_dtype_is_float(dtype) ? TIN_INT64 : dtype == TIN_FLOAT64 ? TIN_FLOAT64 : TIN_FLOAT32;
}

/* In the background both calls write the inputs too, which keeps their memory from any other use in between. */
tn_callee *tn_exchange_callee(tn_exchange_kind kind, const tn_placement *placement, int count, tn_call_timing timing) {
  bool with_nccl = tn_uses_nccl(placement);
  if (with_nccl && tn_nccl_load() != TIN_OK) return NULL;
  tin_custom *kernel = kernel_for(kind, timing, with_nccl);
  tn_callee *callee = tn_callee_new(TN_CALL_CUSTOM, kernel->name, 2 * count + TN_EXCHANGE_INTEGERS);
  if (!callee) return NULL;
  for (int i = timing == TN_CALL_IN_TURN ? count : 0; i < 2 * count; i++) callee->written[i] = true;
  callee->runtime.custom = tn_ref(kernel);
  callee->runtime.call.timing = timing;
  return tn_callee_seal(callee, tn_sink(NULL, 0)) ? callee : NULL;
}

static tn_node *exchange_call(tn_exchange_kind kind, tn_node *const *arguments, int count, tn_call_timing timing) {
  if (!arguments[0]) return NULL;
  return tn_call_node(tn_exchange_callee(kind, arguments[0]->placement, count, timing), tn_sink(NULL, 0), arguments);
}

tn_node *tn_exchanged(tn_exchange_kind kind, tn_node *x) {
  if (!x) return NULL;
  tin_dim shape[1 + TIN_MAX_RANK] = {tin_world_size()};
  for (int i = 0; i < x->rank; i++) shape[1 + i] = x->shape[i];
  int first = kind != TN_EXCHANGE_ALL_GATHER;
  if (x->rank - first == TIN_MAX_RANK)
    return tn_fail(TIN_ERR_UNSUPPORTED, "a tensor with %d axes cannot be gathered from the ranks", TIN_MAX_RANK);
  tn_node *output = tn_fresh_empty(shape + first, 1 + x->rank - first, x->dtype, x->placement);
  if (tn_max_elements(x) == 0) return output;
  tn_node *arguments[] = {x, output, tn_index(TN_INSERTED_BY_SHARDING), tn_index(0), tn_index(0)};
  return tn_call_result(exchange_call(kind, arguments, 1, TN_CALL_IN_TURN), 1);
}

/* Arranging. */

/* How far into the graph a node lies, counted along the longest path to it. */
typedef struct progress {
  int round; /* in exchanges, so those of one round cannot need each other */
  int depth; /* in reductions and calls, which foretells the order in which they become ready */
} progress;

typedef struct pending_exchange {
  tn_node *call;
  tn_exchange_kind kind;
  bool may_join; /* the user's own exchanges stay as they were built, whatever else differs between the ranks */
  progress progress;
  int position;
} pending_exchange;

typedef TN_LIST(pending_exchange) pending_exchanges;

static const exchange_kernel *kernel_of(const tn_node *node) {
  const tin_custom *custom = node->op == TIN_OP_CALL ? tn_callee_of(node)->runtime.custom : NULL;
  return custom && custom->object.cls == &kernel_class ? (const exchange_kernel *)custom : NULL;
}

static int n_arrays_of(const tn_node *call) { return (call->n_src - 1 - TN_EXCHANGE_INTEGERS) / 2; }

static bool find_exchanges(const tn_nodes *order, tn_arena *arena, pending_exchanges *found) {
  progress *reached = TN_ARENA_NEW(arena, progress, order->count);
  for (int i = 0; reached && i < order->count; i++) {
    tn_node *node = order->at[i];
    for (int j = node->op == TIN_OP_CALL; j < node->n_src; j++) {
      reached[i].round = TN_MAX(reached[i].round, reached[node->src[j]->position].round);
      reached[i].depth = TN_MAX(reached[i].depth, reached[node->src[j]->position].depth);
    }
    reached[i].depth += node->op == TIN_OP_REDUCE || node->op == TIN_OP_CALL;
    const exchange_kernel *kernel = kernel_of(node);
    if (!kernel) continue;
    reached[i].round++;
    bool may_join = tn_is_const(node->src[node->n_src - TN_EXCHANGE_INTEGERS], TN_INSERTED_BY_SHARDING);
    if (!TN_ARENA_PUSH(arena, found, (pending_exchange){node, kernel->kind, may_join, reached[i], i})) return false;
  }
  return reached != NULL;
}

static int in_sending_order(const void *left, const void *right) {
  const pending_exchange *a = left, *b = right;
  if (a->progress.round != b->progress.round) return a->progress.round - b->progress.round;
  if (a->kind != b->kind) return (int)a->kind - (int)b->kind;
  return a->progress.depth != b->progress.depth ? a->progress.depth - b->progress.depth : a->position - b->position;
}

/* How many of the `count` exchanges from `first` on make the next bucket. */
static int bucket_length(const pending_exchange *first, int count) {
  size_t bytes = 0;
  for (int i = 0; i < count; i++) {
    const pending_exchange *next = &first[i];
    bool fits = next->may_join && next->kind == first->kind && next->progress.round == first->progress.round &&
                next->call->placement == first->call->placement;
    if (!fits) return TN_MAX(i, 1);
    bytes += tn_stored_bytes(next->call->src[2], next->call->src[2]->dtype);
    if (tn_is_full_bucket(bytes)) return i + 1;
  }
  return count;
}

/* Returns the call whose results are the outputs. Other devices have their arrays copied for the time of one call, or
 * have a stream that orders the exchange. */
static tn_node *send(tn_exchange_kind kind, tn_node **arguments, int count) {
  if (!tn_devices[arguments[0]->placement->devices[0]]->target.host_memory)
    return exchange_call(kind, arguments, count, TN_CALL_IN_TURN);
  for (int i = 0; i < count; i++) arguments[i] = tn_unary(TIN_OP_CONTIGUOUS, arguments[i]); /* no view is written */
  tn_node *start = exchange_call(kind, arguments, count, TN_CALL_STARTS);
  for (int i = 0; i < 2 * count; i++) arguments[i] = tn_call_result(start, i);
  return exchange_call(kind, arguments, count, TN_CALL_WAITS);
}

/* `replaced` already covers the earlier rounds, and gains the results of this bucket. */
static bool replace_bucket(const pending_exchange *members, int n_members, tn_map *replaced) {
  int count = 0;
  for (int i = 0; i < n_members; i++) count += n_arrays_of(members[i].call);
  int n_arguments = 2 * count + TN_EXCHANGE_INTEGERS;
  tn_node **arguments = TN_SCRATCH(tn_node *, n_arguments), **old_results = TN_SCRATCH(tn_node *, count);
  if (!arguments || !old_results) return false;
  for (int i = 0, next = 0; i < n_members; i++) {
    tn_node *call = members[i].call;
    for (int j = 0, n = n_arrays_of(call); j < n; j++, next++) {
      arguments[next] = call->src[1 + j];
      arguments[count + next] = call->src[1 + n + j];
      old_results[next] = tn_call_result(call, n + j);
    }
  }
  for (int i = 1; i <= TN_EXCHANGE_INTEGERS; i++)
    arguments[n_arguments - i] = members->call->src[members->call->n_src - i];
  tn_node *sent = tn_substitute(arguments, n_arguments, replaced) ? send(members->kind, arguments, count) : NULL;
  for (int i = 0; i < count; i++) {
    tn_node *result = tn_call_result(sent, count + i);
    if (!result || !old_results[i] || !tn_map_set(replaced, old_results[i], result)) return false;
  }
  return true;
}

static bool replace_all(pending_exchanges *found, tn_node **roots, int n_roots) {
  qsort(found->at, (size_t)found->count, sizeof *found->at, in_sending_order);
  tn_map replaced = {0};
  bool ok = true;
  for (int i = 0, length; ok && i < found->count; i += length) {
    length = bucket_length(&found->at[i], found->count - i);
    ok = replace_bucket(&found->at[i], length, &replaced);
  }
  ok = ok && tn_substitute(roots, n_roots, &replaced);
  tn_map_free(&replaced);
  return ok;
}

bool tn_arrange_exchanges(tn_graph *graph, tn_arena *arena) {
  if (tin_world_size() == 1) return true;
  int n_roots = graph->n_results + graph->n_effects;
  tn_node **roots = TN_ARENA_NEW(arena, tn_node *, n_roots);
  if (!roots) return false;
  for (int i = 0; i < graph->n_results; i++) roots[i] = graph->results[i];
  for (int i = 0; i < graph->n_effects; i++) roots[graph->n_results + i] = graph->effects[i];
  graph->results = roots;
  graph->effects = roots + graph->n_results;

  tn_nodes order = {0};
  pending_exchanges found = {0};
  bool ok = tn_toposort(roots, n_roots, false, &order) && find_exchanges(&order, arena, &found);
  tn_free(order.at);
  return ok && (found.count == 0 || replace_all(&found, roots, n_roots));
}
