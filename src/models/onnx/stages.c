/* Runs a model under the JIT, even if it takes shapes or branches from the values of tensors.
 *
 * A *stage* is the nodes from some position up to the first that is blocked, because it needs such values. Most models
 * are one stage. Between two, the wanted tensor is read and becomes a host value; or, where that would not help, as
 * with NonZero, the blocked node runs by itself. A stage is a JIT function from one *state* to the next: the values
 * that later nodes need. The state's tensors are the function's arguments, and its host values join the key.
 *
 * What depends on stored tensors alone is no part of a state. Each stage builds it again, so that dequantized weights
 * are never stored. */
#include "models/onnx/operator.h"

#include <string.h>

enum { RUNS_ALONE = 0 }; /* in place of the slot that a blocked node wants */

/* In a state, each value comes after the number of its slot. */
static bool pack(tn_onnx_run *run, const tn_onnx_slots *slots, tn_onnx_packed *state) {
  for (int i = 0; i < slots->count; i++)
    if (!TN_ARENA_PUSH(&run->arena, &state->words, slots->at[i]) ||
        !tn_onnx_pack(&run->arena, state, run->values[slots->at[i]]))
      return false;
  return true;
}

/* Fills in the slots, and adds them to `filled`. */
static bool unpack(tn_onnx_run *run, const int64_t *words, size_t n_words, tin_tensor *const *tensors,
                   tn_onnx_slots *filled) {
  for (tn_onnx_cursor at = {words, tensors}; n_words && at.word < words + n_words;) {
    int slot = (int)*at.word++;
    if (!(run->values[slot] = tn_onnx_unpack(&run->arena, &at)) || !TN_ARENA_PUSH(&run->arena, filled, slot))
      return false;
  }
  return true;
}

/* Inside a stage. */

typedef struct stage_call {
  tin_onnx *model;
  int start;
  const tn_onnx_packed *given;
  tin_jit_request *request; /* whose tag is set to where the stage ends */
  bool has_run;
} stage_call;

static bool is_needed_from(const tin_onnx *model, int slot, int position) {
  return slot && model->slots.at[slot].last_use >= position;
}

/* Whether a node from before the stage is to be built again in it. */
static bool is_rebuilt(const tn_onnx_run *run, const tn_onnx_node *node, int start) {
  for (int i = 0; node->is_constant && i < node->outputs.count; i++)
    if (is_needed_from(run->model, node->outputs.at[i], start) && !run->values[node->outputs.at[i]]) return true;
  return false;
}

/* Runs a node again, and keeps those of its outputs that the state has as host values. */
static bool rebuild(tn_onnx_run *run, const tn_onnx_node *node) {
  const tn_onnx_value **known = TN_ARENA_NEW(&run->arena, const tn_onnx_value *, node->outputs.count);
  for (int i = 0; known && i < node->outputs.count; i++) known[i] = run->values[node->outputs.at[i]];
  if (!known || !tn_onnx_run_node(run, node)) return false;
  for (int i = 0; i < node->outputs.count; i++)
    if (known[i]) run->values[node->outputs.at[i]] = known[i];
  return true;
}

static bool add_outputs(tn_onnx_run *run, const tn_onnx_node *node, int end, tn_onnx_slots *slots) {
  for (int i = 0; i < node->outputs.count; i++)
    if (is_needed_from(run->model, node->outputs.at[i], end) && !TN_ARENA_PUSH(&run->arena, slots, node->outputs.at[i]))
      return false;
  return true;
}

/* The tensors that the stage adds to the state; then the wanted one, if any; and last the words, as one more tensor,
 * after the wanted slot. */
static tin_tuple *blocked_results(tn_onnx_run *run, int start, int end) {
  const tn_onnx_graph *graph = &run->model->graph;
  const tn_onnx_node *blocked = graph->nodes.at[end];
  int wanted = RUNS_ALONE;
  for (int i = 0; run->wanted && i < blocked->uses.count; i++)
    if (run->values[blocked->uses.at[i]] == run->wanted) wanted = blocked->uses.at[i];
  tn_onnx_slots made = {0};
  for (int i = start; i < end; i++)
    if (!graph->nodes.at[i]->is_constant && !add_outputs(run, graph->nodes.at[i], end, &made)) return NULL;

  tn_onnx_packed s = {0};
  if (!TN_ARENA_PUSH(&run->arena, &s.words, wanted) || !pack(run, &made, &s)) return NULL;
  tin_tensor *words = tin_from_data(s.words.at, TIN_DIMS(s.words.count), TIN_INT64, "CPU");
  if (wanted && !TN_ARENA_PUSH(&run->arena, &s.tensors, tn_onnx_to_tensor(run->wanted, NULL))) return NULL;
  return TN_ARENA_PUSH(&run->arena, &s.tensors, words) ? tin_tuple_of(s.tensors.at, s.tensors.count) : NULL;
}

static bool rebuild_constants(tn_onnx_run *run, int start) {
  const tn_onnx_graph *graph = &run->model->graph;
  for (int i = 0; i < start; i++)
    if (is_rebuilt(run, graph->nodes.at[i], start) && !rebuild(run, graph->nodes.at[i])) return false;
  return true;
}

static tin_tuple *build_stage(tn_onnx_run *run, stage_call *call) {
  const tn_onnx_graph *graph = &run->model->graph;
  if (!rebuild_constants(run, call->start)) return NULL;
  int end = call->start;
  while (end < graph->nodes.count && tn_onnx_run_node(run, graph->nodes.at[end])) end++;
  call->request->tag = end;
  if (end == graph->nodes.count) return tn_onnx_model_outputs(run);
  if (!run->is_blocked) return NULL;
  tin_error_clear();
  return blocked_results(run, call->start, end);
}

static tin_tuple *stage_function(void *context, tin_tensor *const *arguments, int n_arguments) {
  (void)n_arguments;
  stage_call *call = context;
  call->has_run = true;
  tn_onnx_run run;
  bool ok = tn_onnx_begin_run(&run, call->model, false) &&
            unpack(&run, call->given->words.at, (size_t)call->given->words.count, arguments, &(tn_onnx_slots){0});
  tin_tuple *results = ok ? build_stage(&run, call) : NULL;
  tn_onnx_end_run(&run);
  return results;
}

/* Between stages. */

static tin_jit *jit_of(tin_onnx *model, int start) {
  pthread_mutex_lock(&model->lock);
  tn_onnx_stage *stage = &model->stages[start];
  if (!stage->jit) stage->jit = tin_retain(tin_jit_new(stage_function, NULL));
  tin_jit *jit = stage->jit;
  pthread_mutex_unlock(&model->lock);
  return jit;
}

/* Sizes that never come again are no mistake here. So a JIT whose keys have all been replaced is reset, before it
 * would warn of that. */
static void count_call(tin_onnx *model, int start, bool replayed) {
  pthread_mutex_lock(&model->lock);
  tn_onnx_stage *stage = &model->stages[start];
  stage->misses = replayed ? 0 : (stage->misses + 1) % (TIN_JIT_CAPACITY - 1);
  if (!replayed && stage->misses == 0) tin_jit_reset(stage->jit);
  pthread_mutex_unlock(&model->lock);
}

/* Moves `*position` to the stage's end. */
static tin_tuple *call_stage(tn_onnx_run *run, const tn_onnx_slots *live, int *position) {
  tn_onnx_packed given = {0};
  if (!pack(run, live, &given)) return NULL;
  tn_digest digest = {0};
  for (int i = 0; i < given.words.count; i++) tn_digest_int(&digest, (uint64_t)given.words.at[i]);
  tin_jit_request request = {.key = (int64_t)digest.word[0], .variant = (int64_t)digest.word[1]};
  stage_call call = {run->model, *position, &given, &request};
  request.context = &call;
  tin_tuple *results =
      tin_jit_call_with(jit_of(run->model, call.start), given.tensors.at, given.tensors.count, &request);
  if (results) count_call(run->model, call.start, !call.has_run);
  *position = (int)request.tag;
  return results;
}

static void drop_slots(const tn_onnx_run *run, tn_onnx_slots *live, int position, int also) {
  int count = 0;
  for (int i = 0; i < live->count; i++)
    if (live->at[i] != also && is_needed_from(run->model, live->at[i], position)) live->at[count++] = live->at[i];
  live->count = count;
}

/* Takes in the results of a stage that was blocked at `*position`, and does what the node there needs. */
static bool unblock(tn_onnx_run *run, tin_tuple *results, tn_onnx_slots *live, int *position) {
  int count = tin_tuple_count(results);
  tin_tensor **tensors = TN_ARENA_NEW(&run->arena, tin_tensor *, count);
  for (int i = 0; tensors && i < count; i++) tensors[i] = tin_tuple_get(results, i);
  size_t n_words = tensors && tensors[count - 1] ? (size_t)tin_numel(tensors[count - 1]) : 0;
  int64_t *words = n_words ? TN_ARENA_NEW(&run->arena, int64_t, n_words) : NULL;
  if (!words || tin_read(tensors[count - 1], words, n_words * sizeof *words) != TIN_OK) return false;
  if (!unpack(run, words + 1, n_words - 1, tensors, live)) return false;

  int wanted = (int)words[0];
  if (wanted != RUNS_ALONE) {
    drop_slots(run, live, *position, wanted);
    run->values[wanted] = tn_onnx_read(&run->arena, tn_onnx_of_tensor(&run->arena, tensors[count - 2]));
    return run->values[wanted] && TN_ARENA_PUSH(&run->arena, live, wanted);
  }
  const tn_onnx_node *node = run->model->graph.nodes.at[*position];
  if (!rebuild_constants(run, *position) || !tn_onnx_run_node(run, node)) return false;
  drop_slots(run, live, ++*position, 0);
  return add_outputs(run, node, *position, live);
}

/* Ends `scope`, and with it the tensors of earlier stages, but for those of the live slots. */
static bool keep_live(tn_onnx_run *run, tn_onnx_slots *live, tin_scope scope) {
  tn_onnx_packed s = {0};
  if (!pack(run, live, &s) || !tn_onnx_outlive(scope, &s)) return false;
  memcpy(run->values, run->model->stored_values, (size_t)run->model->slots.count * sizeof *run->values);
  live->count = 0;
  return unpack(run, s.words.at, (size_t)s.words.count, s.tensors.at, live);
}

static tin_tuple *run_stages(tn_onnx_run *run) {
  const tin_onnx *model = run->model;
  tn_onnx_slots live = {0};
  for (int i = 0; i < model->input_slots.count; i++) {
    int slot = model->input_slots.at[i];
    if (run->values[slot] != model->stored_values[slot] && !TN_ARENA_PUSH(&run->arena, &live, slot)) return NULL;
  }
  tin_scope scope = tin_scope_begin();
  for (int position = 0;;) {
    tin_tuple *results = call_stage(run, &live, &position);
    if (!results || position == model->graph.nodes.count) return results;
    if (!unblock(run, results, &live, &position) || !keep_live(run, &live, scope)) return NULL;
  }
}

tin_tuple *tin_onnx_run(tin_onnx *model, const char *const *names, int n_names, tin_tensor *const *inputs,
                        int n_inputs) {
  if (!model) return tn_failure("onnx_run"), NULL;
  if (tin_is_tracing()) return tin_onnx_apply(model, names, n_names, inputs, n_inputs);
  tin_scope scope = tin_scope_begin();
  tn_onnx_run run;
  bool ok = tn_onnx_begin_run(&run, model, true) && tn_onnx_feed(&run, names, n_names, inputs, n_inputs);
  tin_tuple *outputs = ok ? run_stages(&run) : NULL;
  tn_onnx_end_run(&run);
  return tin_scope_return(scope, outputs ? outputs : tn_onnx_explain("ONNX"));
}
