/* Fine-tunes GPT-2 on a text, and saves a checkpoint from which a later run resumes with the same losses.
 *
 * Usage: finetune_gpt2 MODEL.safetensors TOKENS.idx CHECKPOINT.safetensors STEPS
 *
 * MODEL is a GPT-2 of any size from Hugging Face, and tokenize_text.py writes TOKENS. If CHECKPOINT exists, training
 * goes on from there. It keeps the model's names, so it can also stand in for MODEL. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tinsmith.h>
#include <unistd.h>

enum { BATCH = 4, LENGTH = 64, HEAD_WIDTH = 64, SAVE_EVERY = 100, MAX_TENSORS = 2048, NAME_SIZE = 64 };

/* Everything that training changes, by name: first the parameters, then the optimizer's state and the step. */
typedef struct trainer {
  char names[MAX_TENSORS][NAME_SIZE];
  tin_tensor *tensors[MAX_TENSORS], *step;
  int count, layers;
  tin_optim *optimizer;
} trainer;

static bool keep(trainer *t, const char *name, tin_tensor *x) {
  if (t->count == MAX_TENSORS) tin_fail(TIN_ERR_VALUE, "the model has too many tensors");
  if (t->count == MAX_TENSORS || !x) return false;
  snprintf(t->names[t->count], NAME_SIZE, "%s", name);
  t->tensors[t->count++] = x;
  return true;
}

/* The tensor "h.LAYER.part.kind", or "part.kind" for layer -1. */
static tin_tensor *find(const trainer *t, int layer, const char *part, const char *kind) {
  char name[NAME_SIZE];
  int start = layer < 0 ? 0 : snprintf(name, sizeof name, "h.%d.", layer);
  snprintf(name + start, sizeof name - (size_t)start, "%s.%s", part, kind);
  for (int i = 0; i < t->count; i++)
    if (strcmp(t->names[i], name) == 0) return t->tensors[i];
  tin_fail(TIN_ERR_FORMAT, "the model has no tensor %s", name);
  return NULL;
}

static tin_tensor *linear(const trainer *t, tin_tensor *x, int layer, const char *part) {
  return tin_add(tin_matmul(x, find(t, layer, part, "weight")), find(t, layer, part, "bias"));
}

static tin_tensor *norm(const trainer *t, tin_tensor *x, int layer, const char *part) {
  x = tin_layernorm(x, TIN_INTS(-1), 1e-5);
  return tin_add(tin_mul(x, find(t, layer, part, "weight")), find(t, layer, part, "bias"));
}

static tin_tensor *attend(const trainer *t, tin_tensor *x, int layer) {
  tin_tensor *all = tin_reshape(linear(t, x, layer, "attn.c_attn"), TIN_DIMS(BATCH, LENGTH, 3, -1, HEAD_WIDTH));
  tin_tensor *qkv[3]; /* each (batch, heads, length, head width) */
  for (int i = 0; i < 3; i++) qkv[i] = tin_transpose(tin_squeeze(tin_narrow(all, 2, i, 1), 2), 1, 2);
  tin_tensor *mixed = tin_attention(qkv[0], qkv[1], qkv[2], NULL, 0, true, false, NAN);
  return linear(t, tin_flatten(tin_transpose(mixed, 1, 2), 2, 3), layer, "attn.c_proj");
}

/* (batch, length) tokens -> (batch, length, vocabulary) scores for the next ones */
static tin_tensor *predict(const trainer *t, tin_tensor *tokens) {
  tin_tensor *table = find(t, -1, "wte", "weight");
  tin_tensor *x = tin_add(tin_embedding(table, tokens), tin_narrow(find(t, -1, "wpe", "weight"), 0, 0, LENGTH));
  for (int layer = 0; layer < t->layers; layer++) {
    x = tin_add(x, attend(t, norm(t, x, layer, "ln_1"), layer));
    tin_tensor *hidden = tin_gelu(linear(t, norm(t, x, layer, "ln_2"), layer, "mlp.c_fc"), TIN_GELU_TANH);
    x = tin_add(x, linear(t, hidden, layer, "mlp.c_proj"));
  }
  return tin_nn_linear(norm(t, x, -1, "ln_f"), table, NULL);
}

/* Random bits are a function of a counter, so the step's number is all the random state that there is to save. */
static tin_tensor *draw_batch(tin_tensor *text, tin_tensor *step) {
  tin_tensor *bits = tin_random_bits(step, tin_const((tin_scalar){.i = 0}, TIN_UINT64), BATCH);
  tin_tensor *starts = tin_cast(tin_mod(bits, tin_int(tin_size(text, 0) - LENGTH)), TIN_INT32);
  return tin_embedding(text, tin_add(tin_unsqueeze(starts, 1), tin_iota(LENGTH + 1, TIN_INT32)));
}

static tin_tuple *train_step(void *context, tin_tensor *const *text, int count) {
  trainer *t = context;
  if (count != 1) return NULL;
  tin_tensor *batch = draw_batch(text[0], tin_assign(t->step, tin_add(t->step, tin_int(1))));
  tin_tensor *scores = predict(t, tin_narrow(batch, 1, 0, LENGTH));
  tin_tensor *loss =
      tin_sparse_categorical_crossentropy(scores, tin_narrow(batch, 1, 1, LENGTH), -1, 0, TIN_REDUCE_MEAN);
  return tin_minimize(t->optimizer, loss) == TIN_OK ? tin_tuple_of(TIN_TENSORS(loss)) : NULL;
}

static bool load_parameters(trainer *t, tin_archive *file) {
  for (int i = 0; i < tin_archive_count(file); i++) {
    const char *stored = tin_archive_name(file, i);
    const char *name = strncmp(stored, "transformer.", 12) == 0 ? stored + 12 : stored;
    bool is_mask = strstr(name, ".attn.bias") || strstr(name, ".attn.masked_bias");
    if (is_mask || strstr(name, "lm_head.") || strstr(name, "training.")) continue;
    if (!keep(t, name, tin_to(tin_cast(tin_archive_get(file, stored), TIN_FLOAT32), NULL))) return false;
    t->layers += strstr(name, ".ln_1.weight") != NULL;
  }
  return file && tin_realize(t->tensors, t->count) == TIN_OK;
}

static bool start_training(trainer *t, tin_archive *file, bool resume) {
  if (!load_parameters(t, file)) return false;
  int first = t->count;
  t->optimizer = tin_adamw(t->tensors, t->count, 1e-4);
  t->step = tin_zeros(NULL, 0, TIN_UINT64, NULL);
  tin_tuple *state = tin_optim_state(t->optimizer);
  bool sound = state && keep(t, "training.step", t->step);
  for (int i = 0; sound && i < tin_tuple_count(state); i++) {
    char name[NAME_SIZE];
    snprintf(name, sizeof name, "training.optimizer.%d", i);
    sound = keep(t, name, tin_tuple_get(state, i));
  }
  for (int i = first; sound && resume && i < t->count; i++)
    sound = tin_assign(t->tensors[i], tin_to(tin_archive_get(file, t->names[i]), NULL)) != NULL;
  return sound;
}

static tin_status save(trainer *t, const char *path) {
  const char *names[MAX_TENSORS];
  for (int i = 0; i < t->count; i++) names[i] = t->names[i];
  return tin_safetensors_save(path, names, t->count, t->tensors, t->count, TIN_LIST(const char *, "format", "pt"));
}

static tin_status train(trainer *t, tin_tensor *text, const char *checkpoint, int64_t last_step) {
  if (tin_rank(text) != 1 || tin_size(text, 0) <= LENGTH)
    return tin_fail(TIN_ERR_VALUE, "the text must be a list of over %d tokens", LENGTH);
  tin_jit *jit = tin_jit_new(train_step, t);
  int64_t done = 0;
  tin_status status = tin_item_int(t->step, &done);
  for (int64_t i = done + 1; i <= last_step && status == TIN_OK; i++) {
    tin_scope step = tin_scope_begin();
    double loss;
    status = tin_item_float(tin_tuple_get(tin_jit_call(jit, TIN_TENSORS(text)), 0), &loss);
    if (status == TIN_OK) printf("step %lld loss %.6f\n", (long long)i, loss);
    if (status == TIN_OK && (i % SAVE_EVERY == 0 || i == last_step)) status = save(t, checkpoint);
    tin_scope_end(step);
  }
  return status;
}

int main(int argc, char **argv) {
  if (argc != 5 || atoll(argv[4]) < 1) {
    fprintf(stderr, "usage: finetune_gpt2 MODEL.safetensors TOKENS.idx CHECKPOINT.safetensors STEPS\n");
    return 2;
  }
  static trainer t;
  tin_scope run = tin_scope_begin();
  bool resume = access(argv[3], F_OK) == 0;
  tin_tensor *text = tin_to(tin_idx_load(argv[2]), NULL);
  bool done = text && start_training(&t, tin_archive_load(argv[resume ? 3 : 1]), resume) &&
              train(&t, text, argv[3], atoll(argv[4])) == TIN_OK;
  if (!done) fprintf(stderr, "finetune_gpt2: %s\n", tin_error_message());
  tin_scope_end(run);
  return done ? 0 : 1;
}
