/* Picks the values to store. Any other is recomputed inside each kernel that needs it.
 *
 * Storing costs memory traffic only where another kernel reads the value: fuse.c may still compute a stored value and
 * its readers in one kernel, and then it never reaches memory. */
#include "schedule/scheduler.h"

enum {
  MAX_UNROLLED = 9,    /* terms of a reduction that is written out, as for a 3x3 pool */
  CHEAP = 2,           /* ops that are not worth a kernel to hoist out of a broadcast */
  CHEAP_PATTERN = 16,  /* likewise for a value that reads no memory, such as a triangular mask */
  MAX_JOINED = 8,      /* ops that join bytes into a wider value */
  PREDICATE_COST = 6,  /* of the conditions on one term of a FOLD */
  MAX_RECOMPUTED = 40, /* ops that cost less than a trip to memory */
  MAX_COST = 400,      /* these two bound the size of one expression and the recursion that lowers it */
  MAX_DEPTH = 64,
  MIN_PICKED = 1 << 14, /* elements for each index */
};

/* Ops that are computed one element at a time from elements of their operands. */
static bool can_inline(const tn_value *v) {
  if (v->array) return false;
  return tn_is_elementwise(v->op) || tn_is_movement(v->op) || v->op == TIN_OP_GATHER || v->n_src == 0 ||
         v->op == TIN_OP_REDUCE || v->op == TIN_OP_FOLD;
}

static bool repeats_operand(const tn_value *v, const tn_value *operand) {
  bool copies = v->op == TIN_OP_EXPAND || v->op == TIN_OP_WINDOW || v->op == TIN_OP_STRIDED || v->op == TIN_OP_GATHER;
  return (copies || tn_is_elementwise(v->op)) && v->elements > operand->elements;
}

static void note_use(tn_value *v, tn_value *operand) {
  bool is_view = tn_is_movement(v->op) && !v->reduces;
  bool is_see_through = is_view || (tn_widens(v) && !v->is_sink);
  bool in_step = tn_is_elementwise(v->op) || v->op == TIN_OP_RESHAPE || v->op == TIN_OP_PERMUTE;
  operand->uses += is_see_through ? v->uses : 1;
  operand->user = v;
  operand->repeated |= repeats_operand(v, operand) || (is_see_through && v->repeated);
  bool decodes = v->in_quantized && v->coding == TN_DECODED && tn_is_elementwise(v->op) && operand->coding &&
                 operand->base->elements == v->elements;
  if (tn_widens(v) || decodes) operand->windowed |= v->windowed;
  if (is_view && v->windowed) operand->windowed |= tn_source_axes(v->node, v->windowed);
  if (v->op == TIN_OP_WINDOW) operand->windowed |= TN_BIT(v->node->args[0]);
  if (is_view || decodes || v->op == TIN_OP_CAST) operand->feeds |= v->feeds;
  operand->in_quantized |= v->in_quantized && v->coding != TN_COMPUTED_CODES && can_inline(v) && !v->reduces;
  if (v->op == TIN_OP_CALL) operand->n_calls += ((const tn_call *)v->node->payload)->takes_strides;
  if (is_view) operand->n_calls += v->n_calls;
  operand->ends_chain |= !in_step || (is_see_through && v->ends_chain);

  bool is_kernel = v->reduces || v->is_sink || !can_inline(v) || (v->repeated && !is_see_through);
  tn_value *owner = is_kernel ? v : v->owner;
  operand->shared |= (v->shared && !is_kernel) || (operand->owner && operand->owner != owner);
  operand->owner = owner;
  const tn_value *junction = is_kernel || v->forks ? v : v->junction;
  operand->forks |= (is_see_through && v->forks) || (operand->junction && operand->junction != junction);
  operand->junction = junction;

  /* What belongs to no device is computed on that of its first user. */
  if (operand->device < 0) operand->device = v->device;
}

static bool is_live(const tn_value *v) { return v->uses > 0 || v->is_sink; }

static void note_uses(tn_scheduler *s) {
  for (int i = s->values.count - 1; i >= 0; i--) {
    tn_value *v = s->values.at[i];
    if (!is_live(v)) continue;
    if (v->op == TIN_OP_REDUCE || v->op == TIN_OP_FOLD) tn_classify_sum(s, v);
    for (int j = 0; j < v->n_src; j++) note_use(v, v->src[j]);
  }
}

static void add_input(tn_scheduler *s, tn_value *v, tn_value *input) {
  if (input->stamp == s->stamp) return;
  input->stamp = s->stamp;
  TN_APPEND(s, &v->inputs, input);
}

/* Whether `v` only chooses among large stored arrays, such as the matrices of experts. */
static bool picks_matrices(const tn_value *v) {
  return v->op == TIN_OP_GATHER && !v->windowed && v->src[0]->base->stored &&
         v->src[1]->base->elements * MIN_PICKED <= v->elements;
}

void tn_collect_inputs(tn_scheduler *s, tn_value *v) {
  int64_t cost = 0;
  v->inputs.count = 0;
  v->depth = v->reach = v->index_copies = 1;
  s->stamp++;
  for (int i = 0; i < v->n_src; i++) {
    tn_value *operand = v->src[i];
    if (operand->stored) {
      add_input(s, v, operand);
      continue;
    }
    for (int j = 0; j < operand->inputs.count; j++) add_input(s, v, operand->inputs.at[j]);
    cost += operand->cost;
    v->depth = TN_MAX(v->depth, operand->depth + 1);
    v->reach = TN_MAX(v->reach, operand->reach);
    v->index_copies = TN_MAX(v->index_copies, operand->index_copies);
  }
  v->cost = cost + (picks_matrices(v) ? 0 : tn_op_row(v->op)->cost);
  if (v->op == v->node->op)
    v->index_copies = TN_MIN(v->index_copies * tn_index_copies(v->node), TN_MAX_INDEX_COPIES + 1);
}

static bool is_unrolled(const tn_scheduler *s, const tn_value *v) {
  if (v->terms > MAX_UNROLLED || v->contracts) return false;
  for (const tn_value *sum = v; sum == v || sum->merged; sum = sum->src[0]) {
    if (sum->sums_products && v->terms > 2 && tn_target(s, v->device)->loops_products) return false;
    tin_dim extents[TIN_MAX_RANK];
    int count = tn_is_movement(sum->op) ? 0 : tn_term_extents(sum->node, extents);
    for (int i = 0; i < count; i++)
      if (tn_dim_is_symbolic(extents[i])) return false;
  }
  return true;
}

/* The bytes read to compute all of `v`, over the bytes that it would take in memory. */
static double read_ratio(const tn_value *v) {
  double elements = (double)v->elements, bytes = 0;
  for (int i = 0; i < v->inputs.count; i++) {
    const tn_value *input = v->inputs.at[i];
    bytes += TN_MIN((double)input->elements, elements * (double)v->reach) * tin_dtype_size(input->node->dtype);
  }
  return bytes / TN_MAX(elements * tin_dtype_size(v->node->dtype), 1);
}

/* Whether `v` is a concatenation, or a part of one, of which each element reads a single piece. */
static bool joins_pieces(const tn_value *v) {
  return v->op == TIN_OP_PAD || (v->op == TIN_OP_WHERE && v->src[1]->is_join && v->src[2]->is_join);
}

static bool is_too_big(const tn_scheduler *s, const tn_value *v) {
  /* Three operands of this size still fit in one kernel. */
  int max_inputs = (tn_target(s, v->device)->max_buffers - 2) / 3;
  return v->cost > MAX_COST || v->depth > MAX_DEPTH || v->inputs.count > TN_MIN(max_inputs, v->is_join ? 32 : 16);
}

/* Storing a value that is read out of bytes, such as the scale of a quantized block, would take a pass of its own over
 * all of those bytes' cache lines. */
static bool reads_only_bytes(const tn_value *v) {
  int count = 0;
  for (int i = 0; i < v->inputs.count; i++) {
    const tn_value *input = v->inputs.at[i];
    bool may_pick =
        input->node->dtype != TIN_UINT8 && !tn_is_float(input->node->dtype) && input->elements * 64 <= v->elements;
    if (!may_pick && (input->node->dtype != TIN_UINT8 || count++)) return false;
  }
  return count == 1;
}

static bool joins_bytes(const tn_value *v) {
  while (!v->stored && (v->op == TIN_OP_CAST || v->op == TIN_OP_RESHAPE)) v = v->src[0];
  return !v->stored && v->op == TIN_OP_BITCAST && v->cost <= MAX_JOINED && reads_only_bytes(v);
}

static bool is_worth_storing(const tn_scheduler *s, const tn_value *v) {
  bool has_many_readers = v->uses > 1 && v->shared;
  bool is_broadcast = v->elements > 1 && !v->varies;
  if (is_broadcast || (v->is_product && v->src[0]->feeds && v->src[1]->feeds)) return false;
  if (v->n_calls > 1) return true;
  if (tn_widens(v) || (v->is_product && v->uses == 1)) return false;
  if (!s->fuses) return true;
  if (v->in_quantized && v->coding == TN_COMPUTED_CODES) return true;
  if (v->in_quantized && (v->coding == TN_DECODED || reads_only_bytes(v)) && !v->in_epilogue) return false;
  if (v->in_epilogue && ((has_many_readers && v->forks) || v->ends_chain)) return true;
  if (v->repeated && v->feeds) return !picks_matrices(v);
  if (v->repeated && joins_bytes(v)) return false;
  if (v->repeated && v->cost > (v->inputs.count ? CHEAP : CHEAP_PATTERN)) return true;
  /* A CPU loads each tap of a window by itself, which takes longer than reading the result from memory. */
  bool is_wide_window = v->reach >= MAX_UNROLLED && tn_target(s, v->device)->host_memory;
  return has_many_readers && (is_wide_window || v->cost > MAX_RECOMPUTED || read_ratio(v) >= 2);
}

static bool continues_epilogue(const tn_value *v) {
  if (!tn_is_elementwise(v->op) && v->op != TIN_OP_RESHAPE && v->op != TIN_OP_PERMUTE) return false;
  for (int i = 0; i < v->n_src; i++) {
    const tn_value *operand = v->src[i];
    bool starts = operand->reduces && !operand->is_sink && !(operand->uses > 1 && operand->shared && operand->forks);
    if (operand->node->rank > 0 && (operand->stored ? starts : operand->in_epilogue)) return true;
  }
  return false;
}

static bool must_store(const tn_scheduler *s, const tn_value *v) {
  if (v->reduces || !can_inline(v)) return true;
  if (v->merged || v->n_src == 0 || v->node->dtype == TIN_INDEX) return false;
  if (v->op == TIN_OP_RESHAPE && v->index_copies > TN_MAX_INDEX_COPIES) return true;
  if (is_too_big(s, v)) return !(v->is_product && v->uses == 1) && (!tn_is_movement(v->op) || v->depth > 2 * MAX_DEPTH);
  return !tn_is_movement(v->op) && is_worth_storing(s, v);
}

static void decide(tn_scheduler *s, tn_value *v) {
  tn_collect_inputs(s, v);
  if (v->reduces && is_unrolled(s, v)) {
    v->reduces = false;
    v->cost = (v->cost + (v->op == TIN_OP_FOLD && v->terms > 1 ? PREDICATE_COST : 0)) * v->terms;
    v->reach *= v->terms;
  }
  v->is_join = joins_pieces(v);
  v->in_epilogue = continues_epilogue(v);
  v->stored = must_store(s, v);
  if (v->stored && !v->array && v->op != TIN_OP_CALL) v->array = tn_new_array(s, v);
  if (v->array) {
    v->array->device = v->device;
    v->array->dense |= v->node->op == TIN_OP_CONTIGUOUS || v->op == TIN_OP_COPY;
  }
}

/* Finds the sum behind the result of a product or convolution: past views, casts, folds and a bias. */
static void allow_tf32(tn_value *v) {
  while (!v->contracts && v->n_src > 0) {
    bool has_bias = v->op == TIN_OP_ADD;
    if (!has_bias && !tn_is_movement(v->op) && v->op != TIN_OP_CAST && v->op != TIN_OP_FOLD) return;
    v = v->src[has_bias && __builtin_popcount(v->src[1]->varies) > __builtin_popcount(v->src[0]->varies)];
  }
  v->allows_tf32 = true;
}

bool tn_choose_roots(tn_scheduler *s) {
  note_uses(s);
  for (int i = 0; i < s->rounded.count; i++) allow_tf32(s->rounded.at[i]);
  for (int i = 0; i < s->values.count && !s->failed; i++)
    if (is_live(s->values.at[i])) decide(s, s->values.at[i]);
  return !s->failed;
}
