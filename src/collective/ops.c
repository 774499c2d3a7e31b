/* Collectives as tensor ops. Each is linear, and its gradient is another collective. */
#include "collective/graph.h"
#include "tensor/build.h"
#include "tinsmith.h"
#include "transform/call.h"

/* The serial is a variable, so that one plan serves every step. */
enum { SERIALS = 1 << 30 };

static tin_tuple *exchange(tn_exchange_kind kind, tin_tensor *const *inputs, int count, int root, int request);

/* In a job of one rank a collective is a copy, unless it is to try NCCL out. */
static bool is_alone(const tin_tensor *x) { return tin_world_size() == 1 && !(x && tn_uses_nccl(x->placement)); }

static tin_tensor *exchange_one(tn_exchange_kind kind, tin_tensor *x, int root, int request) {
  return tin_tuple_get(exchange(kind, &x, 1, root, request), 0);
}

/* Arrays travel widened and transposed, so two calls that differ can send the same. This tells them apart. */
static int request_for(tin_tensor *const *tensors, int count, int axis, tin_collect op) {
  tn_digest digest = {0};
  tn_digest_int(&digest, (uint64_t)(axis < 0 ? axis + tin_rank(tensors[0]) : axis) << 32 | (uint32_t)op);
  for (int i = 0; i < count; i++) tn_digest_int(&digest, tn_strong_dtype(tin_dtype_of(tensors[i])));
  return (int)(digest.word[0] & INT32_MAX);
}

static tin_tensor *summable(tin_tensor *x) { return tin_cast(x, tn_summable_dtype(tn_strong_dtype(tin_dtype_of(x)))); }

static tin_tuple *adjoint(tn_exchange_kind kind, tin_tensor *const *gradients, int count, int root) {
  if (kind == TN_EXCHANGE_ALL_REDUCE) return exchange(kind, gradients, count, 0, 0);
  tin_tensor *gradient;
  if (kind == TN_EXCHANGE_REDUCE_SCATTER)
    gradient = exchange_one(TN_EXCHANGE_ALL_GATHER, gradients[0], 0, 0);
  else if (kind == TN_EXCHANGE_ALL_GATHER)
    gradient = exchange_one(TN_EXCHANGE_REDUCE_SCATTER, summable(gradients[0]), 0, 0);
  else {
    /* Ranks other than the root get 0, but must still take part in the sum. */
    tin_tensor *is_root = tin_full(NULL, 0, tin_bool(tin_world_rank() == root), TIN_BOOL, tin_device_of(gradients[0]));
    tin_tensor *total = exchange_one(TN_EXCHANGE_ALL_REDUCE, summable(gradients[0]), 0, 0);
    gradient = tin_where(tin_contiguous(is_root), total, tin_int(0));
  }
  return tin_tuple_of(TIN_TENSORS(tin_cast(gradient, tin_dtype_of(gradients[0]))));
}

/* `given` has the outputs' gradients, the call's arguments, and the outputs. `context` is the kind and the root. */
static tin_tuple *differentiate(void *context, tin_tensor *const *given, int n_given) {
  int count = (n_given - TN_EXCHANGE_INTEGERS) / 4, n_arguments = 2 * count + TN_EXCHANGE_INTEGERS;
  tin_tuple *of_inputs =
      adjoint((uintptr_t)context % TN_N_EXCHANGES, given, count, (int)((uintptr_t)context / TN_N_EXCHANGES));
  tin_tensor **gradients = of_inputs ? TN_NEW(tin_tensor *, n_arguments) : NULL;
  if (!gradients) return NULL;
  for (int i = 0; i < n_arguments; i++) gradients[i] = i < count ? tin_tuple_get(of_inputs, i) : tin_int(0);
  tin_tuple *result = tin_tuple_of(gradients, n_arguments);
  tn_free(gradients);
  return result;
}

static tin_tensor *new_output(tn_exchange_kind kind, tin_tensor *input) {
  tin_dim shape[1 + TIN_MAX_RANK] = {tin_world_size()};
  for (int i = 0; i < tin_rank(input); i++) shape[1 + i] = tin_shape(input)[i];
  int first = kind == TN_EXCHANGE_ALL_GATHER ? 0 : kind == TN_EXCHANGE_REDUCE_SCATTER ? 2 : 1;
  return input ? tin_empty(shape + first, 1 + tin_rank(input) - first, tin_dtype_of(input), tin_device_of(input))
               : NULL;
}

static bool call_exchange(tn_exchange_kind kind, tin_tensor **arguments, int count, int root, int request) {
  static int64_t serial;
  if (!tn_check_tensors(tn_exchange_name(kind), arguments, 2 * count)) return false;
  arguments[2 * count] = tin_from_dim(tin_bind(tin_variable("collective", 0, SERIALS - 1), serial++ % SERIALS));
  arguments[2 * count + 1] = tin_int(root);
  arguments[2 * count + 2] = tin_int(request);
  tn_callee *callee = tn_exchange_callee(kind, arguments[0]->placement, count, TN_CALL_IN_TURN);
  if (!callee) return false;
  callee->rule = tn_ref(tn_user_rule_new(differentiate, (void *)((uintptr_t)root * TN_N_EXCHANGES + kind), NULL));
  return callee->rule && tn_call_kernel(callee, tn_sink(NULL, 0), arguments);
}

static tin_tuple *exchange(tn_exchange_kind kind, tin_tensor *const *inputs, int count, int root, int request) {
  if (!tn_check_tensors(tn_exchange_name(kind), inputs, count)) return NULL;
  tin_tensor **arguments = TN_NEW(tin_tensor *, 2 * (size_t)count + TN_EXCHANGE_INTEGERS);
  if (!arguments) return NULL;
  for (int i = 0; i < count; i++) {
    arguments[i] = tin_device_of(inputs[i]) ? inputs[i] : tin_clone(inputs[i], NULL);
    arguments[count + i] = new_output(kind, arguments[i]);
  }
  tn_entry entry = tn_enter();
  bool called = call_exchange(kind, arguments, count, root, request);
  tn_leave(entry);
  tin_tuple *outputs = called ? tin_tuple_of(arguments + count, count) : NULL;
  tn_free(arguments);
  return outputs;
}

/* The sum of `original` over the ranks, as the caller asked for it. Dtypes are those that sum and mean give. */
static tin_tensor *finished(tin_tensor *total, tin_tensor *original, tin_collect op) {
  tin_dtype dtype = tn_strong_dtype(tin_dtype_of(original));
  if (op == TIN_COLLECT_MEAN) return tin_cast(tin_div(total, tin_int(tin_world_size())), tn_float_dtype(dtype));
  if (op != TIN_COLLECT_SUM) return tn_fail(TIN_ERR_VALUE, "a collective takes a sum or a mean, not op %d", (int)op);
  if (tin_dtype_is_float(dtype) || tin_dtype_size(dtype) == 8) return tin_cast(total, dtype);
  return tn_exact_total("a sum over ranks", total, tn_sum_dtype(dtype));
}

/* From the end of the list, since a backward pass reaches the last parameters first. */
static void sum_in_buckets(tin_tensor **tensors, int count, int request) {
  for (int end = count, start; end > 0; end = start) {
    size_t bytes = 0;
    for (start = end; start > 0 && (start == end || !tn_is_full_bucket(bytes));) {
      tin_tensor *x = tensors[--start];
      if (x) bytes += (size_t)tin_dim_hi(tin_numel(x)) * (size_t)tin_dtype_size(x->dtype);
    }
    tin_tuple *totals = exchange(TN_EXCHANGE_ALL_REDUCE, tensors + start, end - start, 0, request);
    for (int i = start; i < end; i++) tensors[i] = tin_tuple_get(totals, i - start);
  }
}

tin_tuple *tin_all_reduce_many(tin_tensor *const *tensors, int n_tensors, tin_collect op) {
  tin_tensor **work = tn_check_tensors("all_reduce", tensors, n_tensors) ? TN_NEW(tin_tensor *, n_tensors) : NULL;
  if (!work) return NULL;
  tin_scope scope = tin_scope_begin();
  for (int i = 0; i < n_tensors; i++) work[i] = summable(tensors[i]);
  if (n_tensors > 0 && !is_alone(work[0])) sum_in_buckets(work, n_tensors, request_for(tensors, n_tensors, 0, op));
  for (int i = 0; i < n_tensors; i++) work[i] = tin_clone(finished(work[i], tensors[i], op), NULL);
  tin_tuple *results = tin_tuple_of(work, n_tensors);
  tn_free(work);
  return tin_scope_return(scope, results);
}

tin_tensor *tin_all_reduce(tin_tensor *x, tin_collect op) {
  tin_scope scope = tin_scope_begin();
  return tin_scope_return(scope, tin_tuple_get(tin_all_reduce_many(&x, 1, op), 0));
}

static bool check_real_axis(const char *op, tin_tensor *x, int axis) {
  if (x && tin_rank(x) == 0) return tn_fail(TIN_ERR_INDEX, "%s: a tensor of shape () has no axis", op);
  return tn_check_axis(op, x, axis);
}

tin_tensor *tin_all_gather(tin_tensor *x, int axis) {
  if (!check_real_axis("all_gather", x, axis)) return NULL;
  if (is_alone(x)) return tin_clone(x, NULL);
  tin_scope scope = tin_scope_begin();
  int request = request_for(&x, 1, axis, TIN_COLLECT_SUM);
  tin_tensor *stacked = exchange_one(TN_EXCHANGE_ALL_GATHER, tin_transpose(x, 0, axis), 0, request);
  return tin_scope_return(scope, tin_transpose(tin_flatten(stacked, 0, 1), 0, axis));
}

tin_tensor *tin_reduce_scatter(tin_tensor *x, int axis, tin_collect op) {
  if (!check_real_axis("reduce_scatter", x, axis)) return NULL;
  int ranks = tin_world_size();
  if (is_alone(x)) return tin_all_reduce(x, op);
  tin_dim length = tin_size(x, axis);
  if (tn_dim_is_symbolic(length) || length % ranks != 0)
    return tn_fail(TIN_ERR_VALUE, "reduce_scatter: axis %d of shape %s does not split evenly across %d ranks", axis,
                   tn_shape_of(x).text, ranks);
  tin_scope scope = tin_scope_begin();
  tin_tensor *shares = tin_unflatten(tin_transpose(summable(x), 0, axis), 0, TIN_DIMS(ranks, length / ranks));
  tin_tensor *total = exchange_one(TN_EXCHANGE_REDUCE_SCATTER, shares, 0, request_for(&x, 1, axis, op));
  return tin_scope_return(scope, finished(tin_transpose(total, 0, axis), x, op));
}

tin_tensor *tin_broadcast(tin_tensor *x, int root) {
  if (!tn_check_tensor("broadcast", x)) return NULL;
  if (root < 0 || root >= tin_world_size())
    return tn_fail(TIN_ERR_INDEX, "broadcast: there is no rank %d among %d", root, tin_world_size());
  if (is_alone(x)) return tin_clone(x, NULL);
  tin_scope scope = tin_scope_begin();
  return tin_scope_return(scope, exchange_one(TN_EXCHANGE_BROADCAST, x, root, 0));
}
