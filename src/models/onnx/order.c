/* The order of a graph's nodes, and how long their values are needed. */
#include "models/onnx/operator.h"

enum { UNSEEN, ENTERED, PLACED };

typedef struct visit {
  tn_onnx_node *node;
  int next_use;
} visit;

typedef struct sorter {
  const tin_onnx *model;
  int first_slot;
  char *states; /* of each node, at its first output */
  visit *stack;
  tn_onnx_node **placed;
  int n_placed;
} sorter;

/* NULL for a node with no outputs. */
static char *state_of(const sorter *s, const tn_onnx_node *node) {
  for (int i = 0; i < node->outputs.count; i++)
    if (node->outputs.at[i]) return &s->states[node->outputs.at[i] - s->first_slot];
  return NULL;
}

/* Places `root` after all that it needs, so nodes that are in order stay as they are. */
static bool place(sorter *s, tn_onnx_node *root) {
  char *state = state_of(s, root);
  if (!state || *state == PLACED) return true;
  *state = ENTERED;
  s->stack[0] = (visit){root};
  for (int depth = 0; depth >= 0;) {
    visit *top = &s->stack[depth];
    if (top->next_use == top->node->uses.count) {
      *state_of(s, top->node) = PLACED;
      s->placed[s->n_placed++] = s->stack[depth--].node;
      continue;
    }
    int slot = top->node->uses.at[top->next_use++];
    tn_onnx_node *producer = slot >= s->first_slot ? s->model->slots.at[slot].producer : NULL;
    if (!producer || *(state = state_of(s, producer)) == PLACED) continue;
    if (*state == ENTERED)
      return tn_fail(TIN_ERR_FORMAT, "the graph has a cycle through %s", s->model->slots.at[slot].name);
    *state = ENTERED;
    s->stack[++depth] = (visit){producer};
  }
  return true;
}

static void mark_used(const tn_onnx_slots *slots, int first_slot, bool *is_used) {
  for (int i = 0; i < slots->count; i++)
    if (slots->at[i] >= first_slot) is_used[slots->at[i] - first_slot] = true;
}

static void keep_needed(const sorter *s, tn_onnx_graph *graph, bool *is_used) {
  mark_used(&graph->outputs, s->first_slot, is_used);
  int first_kept = s->n_placed;
  for (int i = s->n_placed - 1; i >= 0; i--) {
    tn_onnx_node *node = s->placed[i];
    bool is_needed = false;
    for (int j = 0; j < node->outputs.count; j++) {
      int *output = &node->outputs.at[j];
      if (*output && !is_used[*output - s->first_slot]) *output = 0;
      is_needed |= *output != 0;
    }
    if (!is_needed) continue;
    mark_used(&node->uses, s->first_slot, is_used);
    s->placed[--first_kept] = node;
  }
  graph->nodes.count = s->n_placed - first_kept;
  for (int i = 0; i < graph->nodes.count; i++) graph->nodes.at[i] = s->placed[first_kept + i];
}

bool tn_onnx_order(tin_onnx *model, tn_onnx_graph *graph, int first_slot) {
  int n_slots = model->slots.count - first_slot, n_nodes = graph->nodes.count;
  sorter s = {model, first_slot, TN_NEW(char, n_slots), TN_NEW(visit, n_nodes), TN_NEW(tn_onnx_node *, n_nodes)};
  bool *is_used = TN_NEW(bool, n_slots);
  bool ok = s.states && s.stack && s.placed && is_used;
  for (int i = 0; ok && i < n_nodes; i++) ok = place(&s, graph->nodes.at[i]);
  if (ok) keep_needed(&s, graph, is_used);
  tn_free(s.states);
  tn_free(s.stack);
  tn_free(s.placed);
  tn_free(is_used);
  return ok;
}

static bool is_constant(const tin_onnx *model, const tn_onnx_node *node) {
  for (int i = 0; i < node->attributes.count; i++)
    if (node->attributes.at[i].graph) return false;
  for (int i = 0; i < node->uses.count; i++) {
    const tn_onnx_slot *slot = &model->slots.at[node->uses.at[i]];
    if (!slot->stored && !(slot->producer && slot->producer->is_constant)) return false;
  }
  return !node->op->is_random;
}

void tn_onnx_find_lifetimes(tin_onnx *model) {
  const tn_onnx_graph *graph = &model->graph;
  tn_onnx_slot *slots = model->slots.at;
  for (int i = 0; i < graph->nodes.count; i++) graph->nodes.at[i]->is_constant = is_constant(model, graph->nodes.at[i]);
  for (int i = 0; i < graph->outputs.count; i++) slots[graph->outputs.at[i]].last_use = graph->nodes.count;
  for (int i = graph->nodes.count - 1; i >= 0; i--) {
    const tn_onnx_node *node = graph->nodes.at[i];
    int last = i;
    for (int j = 0; node->is_constant && j < node->outputs.count; j++)
      if (node->outputs.at[j]) last = TN_MAX(last, slots[node->outputs.at[j]].last_use);
    for (int j = 0; j < node->uses.count; j++)
      slots[node->uses.at[j]].last_use = TN_MAX(slots[node->uses.at[j]].last_use, last);
  }
}
