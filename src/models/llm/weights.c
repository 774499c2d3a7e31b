/* Gives a file's tensors their places in a model. They go by GGUF's names, into which Hugging Face's are first put. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "models/llm/model.h"

typedef struct name {
  char text[160];
} name;

/* Names. */

static const struct renaming {
  const char *from, *to;
  unsigned trait; /* that the architecture must have */
} renamings[] = {
    {"embed_tokens.", "token_embd."},
    {"wte.", "token_embd."},
    {"wpe.", "position_embd."},
    {"norm.", "output_norm."},
    {"ln_f.", "output_norm."},
    {"lm_head.", "output."},

    {"input_layernorm.", "attn_norm."},
    {"ln_1.", "attn_norm."},
    {"self_attn.q_proj.", "attn_q."},
    {"self_attn.k_proj.", "attn_k."},
    {"self_attn.v_proj.", "attn_v."},
    {"self_attn.qkv_proj.", "attn_qkv."},
    {"attn.c_attn.", "attn_qkv."},
    {"self_attn.q_norm.", "attn_q_norm."},
    {"self_attn.k_norm.", "attn_k_norm."},
    {"self_attn.o_proj.", "attn_output."},
    {"attn.c_proj.", "attn_output."},
    {"post_attention_layernorm.", "post_attention_norm.", TN_OUTER_NORMS},

    {"post_attention_layernorm.", "ffn_norm."},
    {"pre_feedforward_layernorm.", "ffn_norm."},
    {"ln_2.", "ffn_norm."},
    {"mlp.gate_proj.", "ffn_gate."},
    {"mlp.up_proj.", "ffn_up."},
    {"mlp.gate_up_proj.", "ffn_up."},
    {"mlp.c_fc.", "ffn_up."},
    {"mlp.down_proj.", "ffn_down."},
    {"mlp.c_proj.", "ffn_down."},
    {"post_feedforward_layernorm.", "post_ffw_norm."},

    {"mlp.gate.", "ffn_gate_inp."},
    {"block_sparse_moe.gate.", "ffn_gate_inp."},
    {"mlp.experts.gate_up_proj", "ffn_up_exps.weight"},
    {"mlp.experts.down_proj", "ffn_down_exps.weight"},
    /* After "experts.7.", whose number goes to the end: ffn_gate.7.weight. */
    {"gate_proj.", "ffn_gate."},
    {"w1.", "ffn_gate."},
    {"up_proj.", "ffn_up."},
    {"w3.", "ffn_up."},
    {"down_proj.", "ffn_down."},
    {"w2.", "ffn_down."},
};

static bool skip(const char **text, const char *prefix) {
  bool has_it = strncmp(*text, prefix, strlen(prefix)) == 0;
  if (has_it) *text += strlen(prefix);
  return has_it;
}

/* Skips `prefix`, a number and a dot, and gives the number; -1 if they are not there. */
static long skip_numbered(const char **text, const char *prefix) {
  const char *digits = *text;
  char *end;
  if (!skip(&digits, prefix)) return -1;
  long number = strtol(digits, &end, 10);
  if (end == digits || *end != '.' || number < 0) return -1;
  *text = end + 1;
  return number;
}

static name in_gguf_words(const tn_llm_settings *settings, const char *rest) {
  while (skip(&rest, "model.") || skip(&rest, "transformer.") || skip(&rest, "language_model.")) continue;
  long layer = skip_numbered(&rest, "layers.");
  if (layer < 0) layer = skip_numbered(&rest, "h.");
  long expert = skip_numbered(&rest, "mlp.experts.");
  if (expert < 0) expert = skip_numbered(&rest, "block_sparse_moe.experts.");
  const char *stem = "";
  for (int i = 0; i < TN_COUNT(renamings) && !*stem; i++)
    if ((renamings[i].trait & ~settings->architecture->traits) == 0 && skip(&rest, renamings[i].from))
      stem = renamings[i].to;

  char block[32] = "", number[32] = "";
  if (layer >= 0) snprintf(block, sizeof block, "blk.%ld.", layer);
  if (expert >= 0) snprintf(number, sizeof number, "%ld.", expert);
  name result;
  snprintf(result.text, sizeof result.text, "%s%s%s%.64s", block, stem, number, rest);
  return result;
}

static bool ends_in(const char *text, const char *ending) {
  return strlen(text) >= strlen(ending) && strcmp(text + strlen(text) - strlen(ending), ending) == 0;
}

/* Tables that the settings cover, and Gemma 3's eyes. */
static bool is_beside_the_point(const tn_llm_settings *settings, const char *own) {
  static const char *const tables[] = {
      "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight", "rotary_emb.inv_freq",
      ".attn.bias",        ".attn.masked_bias"};
  for (int i = 0; i < TN_COUNT(tables); i++)
    if (ends_in(own, tables[i])) return true;
  return tn_has_trait(settings, TN_LOCAL_ROTARY) &&
         (skip(&own, "vision_tower.") || skip(&own, "multi_modal_projector."));
}

/* Taking tensors. After the first failure nothing more is taken, so `status` is checked once. */

typedef struct source {
  tin_llm *model;
  const tn_named_tensor *tensors;
  json_t *left;  /* from GGUF's name to the place in `tensors`, for those not yet taken */
  int64_t layer; /* or -1 */
  tin_status status;
} source;

enum { ANY = -1, VECTOR = -2 };

static name name_in(const source *s, const char *stem, const char *ending) {
  name result;
  if (s->layer < 0)
    snprintf(result.text, sizeof result.text, "%.64s.%s", stem, ending);
  else
    snprintf(result.text, sizeof result.text, "blk.%lld.%.64s.%s", (long long)s->layer, stem, ending);
  return result;
}

static bool has(const source *s, const char *stem) { return json_object_get(s->left, name_in(s, stem, "weight").text); }

static const tn_named_tensor *take_named(source *s, const char *stem, const char *ending) {
  name wanted = name_in(s, stem, ending);
  const json_t *place = s->status == TIN_OK ? json_object_get(s->left, wanted.text) : NULL;
  if (!place) return NULL;
  const tn_named_tensor *found = &s->tensors[json_integer_value(place)];
  json_object_del(s->left, wanted.text);
  return found;
}

static void check_made(source *s, const void *made) {
  if (!made && s->status == TIN_OK) s->status = tin_error_kind();
}

/* Checks the shape of `x`, the values of the tensor `called`. A size may be ANY. */
static void check_shape(source *s, const char *called, const tin_tensor *x, const int64_t *sizes, int rank) {
  check_made(s, x);
  if (s->status == TIN_OK && (tin_rank(x) != rank || !tin_dtype_is_float(tin_dtype_of(x))))
    s->status = tin_fail(TIN_ERR_FORMAT, "the tensor %s is %s with %d axes, but must hold floats and have %d", called,
                         tin_dtype_name(tin_dtype_of(x)), tin_rank(x), rank);
  for (int axis = 0; axis < rank && s->status == TIN_OK; axis++)
    if (tin_size(x, axis) < 1 || (sizes[axis] != ANY && tin_size(x, axis) != sizes[axis]))
      s->status =
          tin_fail(TIN_ERR_FORMAT, "the tensor %s has the size %lld on axis %d, which does not fit the model's %lld",
                   called, (long long)tin_size(x, axis), axis, (long long)TN_MAX(sizes[axis], 1));
}

static tn_weight as_weight(source *s, const tn_named_tensor *found, const char *stem) {
  tn_weight weight = {found ? found->stored : NULL};
  if (found) snprintf(weight.quantization, sizeof weight.quantization, "%s", found->quantization);
  if (!found && s->status == TIN_OK)
    s->status = tin_fail(TIN_ERR_FORMAT, "the model has no tensor for %s", name_in(s, stem, "weight").text);
  return weight;
}

/* The weight `stem` of shape (outputs, inputs), or (outputs) for inputs of VECTOR, with its bias if it has one. */
static tn_weight take(source *s, const char *stem, int64_t outputs, int64_t inputs) {
  const tn_llm_settings *settings = &s->model->settings;
  const tn_named_tensor *found = take_named(s, stem, "weight");
  tn_weight weight = as_weight(s, found, stem);
  if (!found) return weight;
  if (tn_has_trait(settings, TN_LEARNED_POSITIONS) && !settings->from_gguf && s->layer >= 0 && inputs != VECTOR)
    weight.stored = tin_transpose(weight.stored, 0, -1);
  check_shape(s, found->name, tn_values_of(&weight, NULL), (int64_t[]){outputs, inputs}, inputs == VECTOR ? 1 : 2);

  const tn_named_tensor *bias = ends_in(stem, "_embd") ? NULL : take_named(s, stem, "bias");
  if (bias) check_shape(s, bias->name, weight.bias = bias->stored, TIN_INTS(tin_size(weight.stored, 0)));
  return weight;
}

/* Copies a matrix of each expert, stem.0, stem.1 and so on, into one stack. */
static tn_weight stack_experts(source *s, const char *stem, int64_t outputs, int64_t inputs) {
  int64_t count = s->model->settings.experts;
  tn_weight first = {0};
  char *stack = NULL;
  size_t bytes = 0;
  for (int64_t i = 0; i < count && s->status == TIN_OK; i++) {
    char numbered[48];
    snprintf(numbered, sizeof numbered, "%s.%lld", stem, (long long)i);
    tn_weight own = as_weight(s, take_named(s, numbered, "weight"), numbered);
    check_shape(s, name_in(s, numbered, "weight").text, own.stored ? tn_values_of(&own, NULL) : NULL,
                TIN_INTS(outputs, inputs));
    if (s->status != TIN_OK) break;
    if (i == 0) {
      first = own;
      bytes = (size_t)tin_numel(own.stored) * (size_t)tin_dtype_size(tin_dtype_of(own.stored));
      check_made(s, stack = tn_alloc((size_t)count, bytes));
    }
    if (strcmp(own.quantization, first.quantization) != 0 || tin_dtype_of(own.stored) != tin_dtype_of(first.stored))
      s->status = tin_fail(TIN_ERR_FORMAT, "the experts of %s differ in type", name_in(s, stem, "weight").text);
    if (s->status == TIN_OK) s->status = tin_read(own.stored, stack + (size_t)i * bytes, bytes);
  }
  if (s->status == TIN_OK)
    check_made(s, first.stored =
                      tin_from_memory(stack, TIN_DIMS(count, tin_size(first.stored, 0), tin_size(first.stored, 1)),
                                      tin_dtype_of(first.stored), "CPU", false, tin_free, stack));
  if (s->status != TIN_OK) tn_free(stack);
  return first;
}

/* Likewise for a layer's experts: (experts, outputs, inputs). */
static tn_weight take_stack(source *s, const char *stem, int64_t outputs, int64_t inputs) {
  char whole[32];
  snprintf(whole, sizeof whole, "%s_exps", stem);
  const tn_named_tensor *found = take_named(s, whole, "weight");
  if (!found) return stack_experts(s, stem, outputs, inputs);
  tn_weight weight = as_weight(s, found, whole);
  check_shape(s, found->name, tn_values_of(&weight, NULL), TIN_INTS(s->model->settings.experts, outputs, inputs));
  return weight;
}

tin_tensor *tn_keep(tin_llm *model, tin_tensor *x) { return x && TN_PUSH(&model->kept, x) ? tin_retain(x) : NULL; }

/* Moves a weight to the device. */
static tn_weight settle(source *s, tn_weight weight) {
  tin_tensor **parts[] = {&weight.stored, &weight.bias};
  for (int i = 0; i < 2 && *parts[i] && s->status == TIN_OK; i++) {
    *parts[i] = tn_keep(s->model, tin_to(*parts[i], s->model->device));
    s->status = tin_realize(parts[i], 1);
  }
  return weight;
}

/* Some outputs of a weight that holds several side by side. */
static tn_weight part(tn_weight weight, int64_t first, int64_t count) {
  weight.first = first;
  weight.count = count;
  return weight;
}

static bool are_alike(const tn_weight *a, const tn_weight *b) {
  return strcmp(a->quantization, b->quantization) == 0 && tin_dtype_of(a->stored) == tin_dtype_of(b->stored) &&
         tin_dtype_of(a->bias) == tin_dtype_of(b->bias);
}

/* Moves matrices that have the same input. A GPU needs copies anyway, and takes neighbours of one type as one. */
static void settle_siblings(source *s, tn_weight *const *weights, int count) {
  for (int first = 0, end = 1; first < count && s->status == TIN_OK; first = end++) {
    while (end < count && s->model->on_gpu && are_alike(weights[first], weights[end])) end++;
    tn_weight all = *weights[first];
    for (int i = first + 1; i < end; i++) {
      const char *device = s->model->device;
      all.stored = tin_cat(TIN_TENSORS(tin_to(all.stored, device), tin_to(weights[i]->stored, device)), 0);
      if (all.bias)
        check_made(s, all.bias = tin_cat(TIN_TENSORS(tin_to(all.bias, device), tin_to(weights[i]->bias, device)), 0));
    }
    check_made(s, all.stored);
    all = settle(s, all);
    for (int64_t i = first, row = 0; i < end; row += weights[i++]->count)
      *weights[i] = part(all, row, tin_size(weights[i]->stored, 0));
  }
}

/* The model. */

static tn_weight place(source *s, const char *stem, int64_t outputs, int64_t inputs) {
  return settle(s, take(s, stem, outputs, inputs));
}

static void place_attention(source *s, tn_layer *layer) {
  const tn_llm_settings *settings = &s->model->settings;
  int64_t width = s->model->width, queries = settings->heads * settings->head_width;
  int64_t keys = settings->kv_heads * settings->head_width;
  layer->attention_norm = place(s, "attn_norm", width, VECTOR);
  if (has(s, "attn_qkv")) {
    tn_weight all = place(s, "attn_qkv", queries + 2 * keys, width);
    layer->query = part(all, 0, queries);
    layer->key = part(all, queries, keys);
    layer->value = part(all, queries + keys, keys);
  } else {
    layer->query = take(s, "attn_q", queries, width);
    layer->key = take(s, "attn_k", keys, width);
    layer->value = take(s, "attn_v", keys, width);
    settle_siblings(s, TIN_LIST(tn_weight *const, &layer->query, &layer->key, &layer->value));
  }
  if (tn_has_trait(settings, TN_HEAD_NORMS)) {
    layer->query_norm = place(s, "attn_q_norm", settings->head_width, VECTOR);
    layer->key_norm = place(s, "attn_k_norm", settings->head_width, VECTOR);
  }
  layer->output = place(s, "attn_output", width, queries);
  if (tn_has_trait(settings, TN_OUTER_NORMS))
    layer->after_attention_norm = place(s, "post_attention_norm", width, VECTOR);
}

static void place_feed_forward(source *s, tn_layer *layer) {
  const tn_llm_settings *settings = &s->model->settings;
  int64_t width = s->model->width;
  layer->feed_norm = place(s, "ffn_norm", width, VECTOR);
  if (tn_has_trait(settings, TN_OUTER_NORMS)) layer->after_feed_norm = place(s, "post_ffw_norm", width, VECTOR);
  if (settings->experts && !has(s, "ffn_down")) layer->router = place(s, "ffn_gate_inp", settings->experts, width);

  tn_weight (*take_matrix)(source *, const char *, int64_t, int64_t) = layer->router.stored ? take_stack : take;
  layer->down = settle(s, take_matrix(s, "ffn_down", width, ANY));
  if (s->status != TIN_OK) return;
  int64_t hidden = tin_size(tn_values_of(&layer->down, NULL), -1);
  bool has_gate = !tn_has_trait(settings, TN_LEARNED_POSITIONS);
  if (has_gate && !has(s, "ffn_gate") && !has(s, "ffn_gate_exps") && !has(s, "ffn_gate.0")) {
    tn_weight both = settle(s, take_matrix(s, "ffn_up", 2 * hidden, width));
    layer->gate = part(both, 0, hidden);
    layer->up = part(both, hidden, hidden);
    return;
  }
  if (has_gate) layer->gate = settle(s, take_matrix(s, "ffn_gate", hidden, width));
  layer->up = settle(s, take_matrix(s, "ffn_up", hidden, width));
}

static void place_ends(source *s) {
  tin_llm *model = s->model;
  const tn_llm_settings *settings = &model->settings;
  if (!settings->may_tie && !has(s, "output") && has(s, "token_embd"))
    s->status = tin_fail(TIN_ERR_FORMAT, "the model has no lm_head, so it cannot score tokens");
  model->embeddings =
      place(s, settings->may_tie && !has(s, "token_embd") && has(s, "output") ? "output" : "token_embd", ANY, ANY);
  if (s->status != TIN_OK) return;
  model->vocabulary_size = tin_size(model->embeddings.stored, 0);
  model->width = tin_size(tn_values_of(&model->embeddings, NULL), 1);
  model->scorer = has(s, "output") ? place(s, "output", model->vocabulary_size, model->width) : model->embeddings;
  model->final_norm = place(s, "output_norm", model->width, VECTOR);
  if (tn_has_trait(settings, TN_LEARNED_POSITIONS))
    model->position_embeddings = place(s, "position_embd", settings->context, model->width);
}

tin_status tn_place_weights(tin_llm *model, const tn_named_tensor *tensors, int n_tensors) {
  if (!(model->layers = TN_NEW(tn_layer, model->settings.layers))) return TIN_ERR_MEMORY;
  source s = {model, tensors, json_object(), -1};
  for (int i = 0; i < n_tensors && s.status == TIN_OK; i++) {
    name own = in_gguf_words(&model->settings, tensors[i].name);
    if (is_beside_the_point(&model->settings, own.text)) continue;
    if (json_object_get(s.left, own.text))
      s.status = tin_fail(TIN_ERR_FORMAT, "the tensor %s is the second for %s", tensors[i].name, own.text);
    else if (json_object_set_new_nocheck(s.left, own.text, json_integer(i)) != 0)
      s.status = tin_fail(TIN_ERR_MEMORY, "out of memory for JSON");
  }

  if (s.status == TIN_OK) place_ends(&s);
  for (s.layer = 0; s.layer < model->settings.layers && s.status == TIN_OK; s.layer++) {
    tin_scope scope = tin_scope_begin();
    place_attention(&s, &model->layers[s.layer]);
    place_feed_forward(&s, &model->layers[s.layer]);
    tin_scope_end(scope);
  }
  const json_t *unused = json_object_iter_value(json_object_iter(s.left));
  if (unused && s.status == TIN_OK)
    s.status = tin_fail(TIN_ERR_FORMAT, "the model has %zu tensors that its architecture lacks, such as %s",
                        json_object_size(s.left), tensors[json_integer_value(unused)].name);
  json_decref(s.left);
  return s.status;
}
