/* Visits the stored values in an order that is safe for writes in place, and gives each a step.
 *
 * A write waits until all readers of the old values have had their turn. Where that is impossible, because a reader
 * needs the write too, the old values are copied first and the late readers use the copy. */
#include "schedule/recompute.h"

enum { SHORT_SUM = 8 * 3 * 3 };

static bool place(tn_scheduler *s, tn_value *v);

static tn_value *place_copy(tn_scheduler *s, tn_value *from, int device, bool dense) {
  tn_value *copy = tn_new_copy(s, from);
  if (!copy) return NULL;
  copy->stored = copy->placed = true;
  copy->device = copy->array->device = device;
  copy->array->dense = dense;
  copy->feeds = from->feeds;
  copy->windowed = from->windowed;
  tn_collect_inputs(s, copy);
  return place(s, copy) ? copy : NULL;
}

/* Makes operand `i` of `v` something that lies in an array on `device`, by a copy if need be. */
static tn_array *pass_operand(tn_scheduler *s, tn_value *v, int i, int device, tn_passing how, tn_view *view) {
  tn_array *array = tn_find_view(s, v->src[i], device, how, view);
  if (array || s->failed) return array;
  if (!(v->src[i] = place_copy(s, v->src[i], device, true))) return NULL;
  *view = tn_dense_view(v->src[i]->node);
  return v->src[i]->array;
}

static bool place_transfer(tn_scheduler *s, tn_value *v) {
  tn_view view;
  tn_group *g = tn_new_group(s, TN_STEP_COPY, v->device);
  tn_array *from = g ? pass_operand(s, v, 0, v->src[0]->device, TN_PASS_DENSE, &view) : NULL;
  if (!from) return false;
  if (tn_has_symbolic_size(v->node)) {
    tn_node **bytes = TN_ARENA_NEW(&s->schedule->arena, tn_node *, 1);
    if (!bytes || !(*bytes = tn_size_in_bytes(v->node, v->node->dtype))) return false;
    g->step.scalars = bytes;
    g->step.n_scalars = 1;
  }
  TN_APPEND(s, &g->arguments, v->array);
  TN_APPEND(s, &g->arguments, from);
  tn_collect_inputs(s, v);
  tn_link(s, g, v);
  return true;
}

static bool place_call(tn_scheduler *s, tn_value *v) {
  tn_group *g = tn_new_group(s, TN_STEP_CALL, v->device);
  tn_view *views = TN_ARENA_NEW(&s->arena, tn_view, v->n_src);
  if (!g || !views) return false;
  g->step.call = v->node;

  const tn_call *call = (const tn_call *)v->node->payload;
  tn_passing how = call->takes_strides ? TN_PASS_STRIDED : call->takes_offsets ? TN_PASS_AT_OFFSET : TN_PASS_DENSE;
  for (int i = 0; i < v->n_src; i++) {
    tn_node *argument = v->node->src[i + 1];
    if (argument->dtype == TIN_INDEX) continue;
    views[i] = tn_dense_view(argument);
    int device = argument->placement ? argument->placement->devices[0] : v->device;
    tn_array *array = tn_overwrites(v, i) ? v->src[i]->array : pass_operand(s, v, i, device, how, &views[i]);
    if (!array || TN_APPEND(s, &g->arguments, array)) return false;
  }
  if (!tn_describe_operands(s, &g->step, views)) return false;
  tn_collect_inputs(s, v);
  tn_link(s, g, v);
  return true;
}

/* A stored value that belongs to no device is computed on one and sent to the others that want it. */
static bool replicate_inputs(tn_scheduler *s, const tn_value *v) {
  for (int i = 0; i < v->inputs.count; i++) {
    tn_value *input = tn_current(v->inputs.at[i], v->device);
    /* The arguments of a function may be on several devices, and stay there. */
    if (input->device == v->device || !input->array || (v->op == TIN_OP_CALL && input->node->placement)) continue;
    tn_value *replica = tn_new_copy(s, input);
    if (!replica) return false;
    replica->op = TIN_OP_COPY;
    replica->stored = replica->placed = replica->array->dense = true;
    replica->device = replica->array->device = v->device;
    if (!place_transfer(s, replica)) return false;
    replica->replica = input->replica;
    input->replica = replica;
  }
  return true;
}

/* The input of a convolution is read many times, so one that must be row-major is worth a channels-last copy.
 * A short sum, as over a narrow group of channels, does better with its vectors along the pixels, and is worth the
 * opposite copy. */
static bool transpose_inputs(tn_scheduler *s, const tn_value *v) {
  for (int i = 0; v->contracts && !v->is_thin && !tn_target(s, v->device)->any_strides && i < v->inputs.count; i++) {
    tn_value *input = v->inputs.at[i];
    bool gains = tn_interleaves_groups(input) || (v->terms > SHORT_SUM && tn_channel_axis(input) >= 0);
    if (input->snapshot || !input->array->dense || !gains) continue;
    if (!(input->snapshot = place_copy(s, input, input->device, false))) return false;
  }
  return true;
}

/* A value that is computed again waits for its first reader. */
static bool place_recomputed_inputs(tn_scheduler *s, const tn_value *v) {
  for (int i = 0; i < v->inputs.count; i++) {
    tn_value *again = v->inputs.at[i]->snapshot;
    if (!again || again->placed) continue;
    again->placed = true;
    if (!place(s, again)) return false;
  }
  return true;
}

static bool place(tn_scheduler *s, tn_value *v) {
  if (!place_recomputed_inputs(s, v)) return false;
  if (v->op == TIN_OP_PARAM || v->op == TIN_OP_EMPTY) return true;
  if (v->op == TIN_OP_AFTER && v->n_src == 1) {
    v->group = v->src[0]->group;
    return true;
  }
  if (v->op == TIN_OP_COPY && v->src[0]->device != v->device) return place_transfer(s, v);
  if (!transpose_inputs(s, v) || !replicate_inputs(s, v)) return false;
  if (v->op == TIN_OP_CALL) return place_call(s, v);
  if (tn_fuse(s, v)) return true;
  if (s->failed) return false;

  /* The write overlaps what it reads, so compute all its values first. */
  if (!(v->src[1] = place_copy(s, v->src[1], v->device, false))) return false;
  tn_collect_inputs(s, v);
  return tn_fuse(s, v);
}

static bool reads(const tn_value *operand, const tn_value *version) {
  if (operand->stored) return operand == version;
  for (int i = 0; i < operand->inputs.count; i++)
    if (operand->inputs.at[i] == version) return true;
  return false;
}

/* Scatters and calls write anywhere, so they may not read their target through another operand. */
static bool needs_snapshot(const tn_value *writer, const tn_value *target) {
  if (target->unread > 0) return true;
  for (int i = 0; writer->op != TIN_OP_AFTER && i < writer->n_src; i++)
    if (!tn_overwrites(writer, i) && reads(writer->src[i], target)) return true;
  return false;
}

static bool is_due(const tn_scheduler *s, const tn_value *v) {
  return v->stored && !v->placed && v->is_forward == s->is_forward && (v->is_awaited || !s->is_awaited);
}

static bool is_ready(const tn_scheduler *s, const tn_value *v) {
  for (int i = 0; v->waiting == 0 && i < v->n_src; i++)
    if (tn_overwrites(v, i) && v->src[i]->unread > 0) return false;
  return v->waiting == 0 && is_due(s, v);
}

/* Places `v`, and queues the values before `cursor` that were waiting for it. */
static bool visit(tn_scheduler *s, tn_value *v, int cursor, tn_values *queue) {
  v->placed = true;
  for (int i = 0; i < v->n_src; i++) {
    tn_value *target = v->src[i];
    if (!tn_overwrites(v, i) || target->snapshot || !needs_snapshot(v, target)) continue;
    if (!(target->snapshot = place_copy(s, target, target->device, false))) return false;
  }
  for (int i = 0; i < v->inputs.count; i++) {
    tn_value *input = v->inputs.at[i];
    if (input->overwriter == v || --input->unread > 0 || !input->overwriter) continue;
    if (input->overwriter->stored && input->overwriter->id < cursor) TN_APPEND(s, queue, input->overwriter);
  }
  for (int i = 0; i < v->dependents.count; i++) {
    tn_value *dependent = v->dependents.at[i];
    if (--dependent->waiting == 0 && dependent->id < cursor) TN_APPEND(s, queue, dependent);
  }
  return place(s, v) && !s->failed;
}

static bool visit_and_release(tn_scheduler *s, tn_value *v, int cursor, tn_values *queue) {
  queue->count = 0;
  if (!visit(s, v, cursor, queue)) return false;
  for (int i = 0; i < queue->count; i++)
    if (is_ready(s, queue->at[i]) && !visit(s, queue->at[i], cursor, queue)) return false;
  return true;
}

/* Places those of the first `count` values that belong to one pass. */
static bool place_pass(tn_scheduler *s, int count, bool is_forward) {
  tn_values queue = {0};
  s->is_forward = is_forward;
  for (int i = 0; i < count && !s->failed; i++)
    if (is_ready(s, s->values.at[i]) && !visit_and_release(s, s->values.at[i], i, &queue)) return false;
  /* What is left starts with a write whose old values are still wanted. */
  for (int i = 0; i < count && !s->failed; i++)
    if (is_due(s, s->values.at[i]) && !visit_and_release(s, s->values.at[i], count, &queue)) return false;
  return !s->failed;
}

bool tn_place_roots(tn_scheduler *s) {
  int count = s->values.count;
  for (int i = 0; i < count; i++) {
    tn_value *v = s->values.at[i];
    for (int j = 0; v->stored && j < v->inputs.count; j++) {
      tn_value *input = v->inputs.at[j];
      v->waiting++;
      input->unread += input->overwriter != v;
      TN_APPEND(s, &input->dependents, v);
    }
  }
  s->is_awaited = true;
  if (!place_pass(s, count, true)) return false;
  s->is_awaited = false;
  if (!place_pass(s, count, true)) return false;
  return s->graph->n_backward_results == 0 || (tn_choose_recomputed(s) && place_pass(s, count, false));
}
