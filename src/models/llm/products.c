/* Products with weights, and the half of a layer that consists of them: one network, or a mixture of experts. */
#include "models/llm/model.h"

static tin_tensor *take(tin_tensor *x, tin_tensor *picks) {
  return tin_embedding_ex(x, picks, TIN_OUT_OF_RANGE_IGNORE);
}

tin_tensor *tn_values_of(const tn_weight *weight, tin_tensor *picks) {
  tin_tensor *stored = picks ? take(weight->stored, picks) : weight->stored;
  return *weight->quantization ? tin_dequantize(stored, weight->quantization) : stored;
}

tin_tensor *tn_project(const tin_llm *model, tin_tensor *x, const tn_weight *weight, tin_tensor *picks,
                       tin_dtype dtype) {
  tin_tensor *matrix = tin_transpose(tn_values_of(weight, picks), -1, -2);
  bool in_int8 = model->rounds_to_int8 && *weight->quantization;
  x = in_int8 ? tin_quantize_activations(x, 32) : tin_cast(x, model->dtype);
  tin_tensor *y = tin_matmul_as(x, tin_cast(matrix, tin_dtype_of(x)), TIN_FLOAT32);
  y = tin_cast(weight->bias ? tin_add(y, tin_cast(weight->bias, TIN_FLOAT32)) : y, dtype);
  return weight->count ? tin_narrow(y, -1, weight->first, weight->count) : y; /* equal products are computed once */
}

/* With `experts`, x is (blocks, rows, width), and each block goes through its own expert. */
static tin_tensor *network(const tin_llm *model, const tn_layer *layer, tin_tensor *x, tin_tensor *experts) {
  bool has_gelu = tn_has_trait(&model->settings, TN_LEARNED_POSITIONS | TN_OUTER_NORMS);
  tin_tensor *hidden = tn_project(model, x, layer->gate.stored ? &layer->gate : &layer->up, experts, model->dtype);
  hidden = has_gelu ? tin_gelu(hidden, TIN_GELU_TANH) : tin_silu(hidden);
  if (layer->gate.stored) hidden = tin_mul(hidden, tn_project(model, x, &layer->up, experts, model->dtype));
  return tn_project(model, hidden, &layer->down, experts, TIN_FLOAT32);
}

/* Mixtures. A *task* is one token's visit to one of its experts. Only the experts that have tasks are read. */

static tin_tensor *count_up(tin_dim count) { return tin_iota(count, TIN_INT32); }

/* Deals the tasks into blocks of `size`, each with one expert, so that its matrices serve many rows. The number of
 * blocks has a bound that follows from the shapes, so the host need not know who chose what. */
static tin_tensor *run_in_blocks(const tin_llm *model, const tn_layer *layer, tin_tensor *x, tin_tensor *chosen,
                                 int64_t size) {
  int64_t n_experts = model->settings.experts;
  tin_dim n_tasks = tin_size(chosen, 0);
  tin_dim n_blocks = tin_dim_floordiv(tin_dim_add(n_tasks, n_experts * (size - 1)), size);
  tin_tensor *visits =
      tin_cast(tin_eq(tin_unsqueeze(chosen, 1), count_up(n_experts)), TIN_INT32); /* (tasks, experts) */
  tin_tensor *so_far = tin_scan(visits, 0, TIN_OP_ADD);
  tin_tensor *blocks =
      tin_floordiv(tin_add(tin_max(so_far, TIN_INTS(0), TIN_DROP_DIMS), tin_int(size - 1)), tin_int(size));
  tin_tensor *ends = tin_scan(blocks, 0, TIN_OP_ADD);

  tin_tensor *rows = tin_add(tin_mul(tin_sub(ends, blocks), tin_int(size)), tin_sub(so_far, tin_int(1)));
  rows = tin_max(tin_mul(rows, visits), TIN_INTS(1), TIN_DROP_DIMS); /* (tasks): where each is dealt to */
  tin_tensor *nobody = tin_full(TIN_DIMS(tin_dim_hi(n_blocks) * size), tin_int(-1), TIN_INT32, model->device);
  tin_tensor *tokens = tin_floordiv(count_up(n_tasks), tin_int(model->settings.chosen_experts));
  tokens = tin_scatter_ex(nobody, 0, rows, tokens, TIN_OUT_OF_RANGE_IGNORE);
  tokens = tin_narrow(tin_reshape(tokens, TIN_DIMS(-1, size)), 0, 0, n_blocks);

  tin_tensor *has_ended = tin_cast(tin_ge(tin_unsqueeze(count_up(n_blocks), 1), ends), TIN_INT32);
  tin_tensor *experts = tin_sum_as(has_ended, TIN_INTS(1), TIN_DROP_DIMS, TIN_INT32);
  return experts ? take(tin_flatten(network(model, layer, take(x, tokens), experts), 0, 1), rows) : NULL;
}

static tin_tensor *mixture(const tin_llm *model, const tn_layer *layer, tin_tensor *x) {
  enum { FEWEST_TASKS = 4 }; /* of an expert, on average, that are worth dealing into blocks */
  const tn_llm_settings *settings = &model->settings;
  tin_dim n_tokens = tin_size(x, 0), n_chosen = settings->chosen_experts;
  tin_tensor *liking = tn_project(model, x, &layer->router, NULL, TIN_FLOAT32);
  tin_tensor *chosen = tin_cast(tin_narrow(tin_argsort(liking, 1, true), 1, 0, n_chosen), TIN_INT32);
  tin_tensor *shares = tin_gather_ex(tin_softmax(liking, TIN_INTS(1), TIN_AUTO), 1, chosen, TIN_OUT_OF_RANGE_IGNORE);
  if (settings->normalizes_shares) shares = tin_div(shares, tin_sum(shares, TIN_INTS(1), TIN_KEEP_DIMS));
  if (!shares) return NULL;

  /* Each block pays for reading its matrices, as much as for some rows, and each expert has a block that is not full.
   */
  int64_t tasks_each = tin_dim_hi(n_tokens) * n_chosen / settings->experts, rows_for_reading = model->on_gpu ? 64 : 16;
  int64_t size = 1;
  while (2 * size * size <= rows_for_reading * tasks_each) size *= 2;
  tin_tensor *results = tasks_each < FEWEST_TASKS
                            ? network(model, layer, tin_reshape(x, TIN_DIMS(n_tokens, 1, 1, model->width)), chosen)
                            : run_in_blocks(model, layer, x, tin_flatten(chosen, 0, 1), size);
  results = tin_reshape(results, TIN_DIMS(n_tokens, n_chosen, model->width));
  return tin_sum(tin_mul(results, tin_unsqueeze(shares, 2)), TIN_INTS(1), TIN_DROP_DIMS);
}

tin_tensor *tn_feed_forward(const tin_llm *model, const tn_layer *layer, tin_tensor *x) {
  return x && layer->router.stored ? mixture(model, layer, x) : network(model, layer, x, NULL);
}
