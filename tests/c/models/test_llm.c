/* Sessions of a language model on several threads, and when memory runs out. Its scores are tested from Python. */
#include <math.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

#include "base/base.h"
#include "tinsmith.h"
#include "tinsmith/models/llm.h"

enum { VOCABULARY = 16, WIDTH = 8, PROMPT = 40, ANSWER = 4, N_THREADS = 3 };

static const char config[] = "{\"model_type\": \"mixtral\", \"num_hidden_layers\": 1, \"hidden_size\": 8,"
                             " \"num_attention_heads\": 2, \"num_key_value_heads\": 1, \"sliding_window\": 20,"
                             " \"num_local_experts\": 2, \"num_experts_per_tok\": 1, \"eos_token_id\": [3, 5]}";

static const struct {
  const char *name;
  int rank;
  tin_dim shape[3];
} weights[] = {
    {"embed_tokens.weight", 2, {VOCABULARY, WIDTH}},
    {"lm_head.weight", 2, {VOCABULARY, WIDTH}},
    {"norm.weight", 1, {WIDTH}},
    {"layers.0.input_layernorm.weight", 1, {WIDTH}},
    {"layers.0.self_attn.qkv_proj.weight", 2, {16, WIDTH}},
    {"layers.0.self_attn.o_proj.weight", 2, {WIDTH, WIDTH}},
    {"layers.0.post_attention_layernorm.weight", 1, {WIDTH}},
    {"layers.0.mlp.gate.weight", 2, {2, WIDTH}},
    {"layers.0.mlp.experts.gate_up_proj", 3, {2, 8, WIDTH}},
    {"layers.0.mlp.experts.0.down_proj.weight", 2, {WIDTH, 4}},
    {"layers.0.mlp.experts.1.down_proj.weight", 2, {WIDTH, 4}},
};
enum { N_WEIGHTS = TN_COUNT(weights) };

static tin_llm *small_model(void) {
  const char *names[N_WEIGHTS], *types[N_WEIGHTS];
  tin_tensor *tensors[N_WEIGHTS];
  for (int i = 0; i < N_WEIGHTS; i++) {
    float values[128];
    for (int j = 0; j < TN_COUNT(values); j++) values[j] = sinf((float)(j * j + 7 * i));
    names[i] = weights[i].name;
    types[i] = "";
    tensors[i] = tin_from_data(values, weights[i].shape, weights[i].rank, TIN_FLOAT32, "INTERP");
  }
  return tin_llm_from_tensors(config, names, N_WEIGHTS, tensors, N_WEIGHTS, types, N_WEIGHTS, TIN_AUTO, "INTERP");
}

static tin_tensor *feed_prompt(tin_llm_session *session) {
  int64_t tokens[PROMPT];
  for (int i = 0; i < PROMPT; i++) tokens[i] = i * i % VOCABULARY;
  return tin_llm_feed(session, tokens, PROMPT);
}

typedef struct chat {
  tin_llm *model;
  int64_t answer[ANSWER];
  tin_status status;
} chat;

static void *run_chat(void *context) {
  chat *c = context;
  tin_scope scope = tin_scope_begin();
  tin_llm_session *session = tin_llm_session_new(c->model, TIN_NONE);
  tin_llm_sampler *sampler = tin_llm_sampler_new(0.9, 5, 0.9, 0.01, 1.2, 7);
  tin_tensor *scores = feed_prompt(session);
  for (int i = 0; i < ANSWER && c->status == TIN_OK; i++) {
    c->status = tin_llm_sample(sampler, scores, session, &c->answer[i]);
    scores = tin_llm_feed(session, &c->answer[i], 1);
  }
  tin_scope_end(scope);
  return NULL;
}

static void threads_get_what_one_gets_alone(void **state) {
  (void)state;
  tin_scope scope = tin_scope_begin();
  chat alone = {small_model()}, chats[N_THREADS] = {{small_model()}};
  run_chat(&alone);
  assert_int_equal(alone.status, TIN_OK);
  assert_true(tin_llm_ends_turn(alone.model, 5) && !tin_llm_ends_turn(alone.model, 4));

  pthread_t threads[N_THREADS];
  for (int i = 1; i < N_THREADS; i++) chats[i] = chats[0];
  for (int i = 0; i < N_THREADS; i++) assert_int_equal(pthread_create(&threads[i], NULL, run_chat, &chats[i]), 0);
  for (int i = 0; i < N_THREADS; i++) {
    pthread_join(threads[i], NULL);
    assert_int_equal(chats[i].status, TIN_OK);
    assert_memory_equal(chats[i].answer, alone.answer, sizeof alone.answer);
  }
  tin_scope_end(scope);
}

static void loading_fails_cleanly_without_memory(void **state) {
  (void)state;
  bool reached = true;
  for (int countdown = 0; reached; countdown++) {
    tin_scope scope = tin_scope_begin();
    tin_error_clear();
    tn_alloc_fail_after(countdown);
    tin_llm *model = small_model();
    reached = tn_alloc_fail_after(-1) < 0;
    assert_true(model || tin_error_kind() == TIN_ERR_MEMORY);
    tin_scope_end(scope);
  }
}

static double first_score(tin_tensor *scores) {
  float values[2][VOCABULARY];
  assert_int_equal(tin_read(scores, values, sizeof values), TIN_OK);
  return values[0][0] + values[1][0];
}

/* A failure may cost the cache, which all sessions then fill again. */
static void sessions_go_on_after_a_feed_that_had_no_memory(void **state) {
  (void)state;
  tin_scope scope = tin_scope_begin();
  tin_llm *model = small_model();
  tin_llm_session *both[] = {tin_llm_session_new(model, TIN_NONE), tin_llm_session_new(model, TIN_NONE)};
  assert_true(feed_prompt(both[0]) && feed_prompt(both[1]));
  double expected = first_score(tin_llm_feed_batch(both, 2, TIN_INTS(1, 2, 3), TIN_INTS(1, 2)));

  int n_failures = 0;
  for (int countdown = 0; countdown < 40000; countdown += 1 + countdown / 4) {
    tin_scope attempt = tin_scope_begin();
    for (int i = 0; i < 2; i++) assert_int_equal(tin_llm_rewind(both[i], PROMPT), TIN_OK);
    tn_alloc_fail_after(countdown);
    tin_tensor *scores = tin_llm_feed_batch(both, 2, TIN_INTS(1, 2, 3), TIN_INTS(1, 2));
    tn_alloc_fail_after(-1);
    if (!scores) {
      n_failures++;
      assert_int_equal(tin_error_kind(), TIN_ERR_MEMORY);
      assert_int_equal(tin_llm_session_length(both[0]) + tin_llm_session_length(both[1]), 2 * PROMPT);
      scores = tin_llm_feed_batch(both, 2, TIN_INTS(1, 2, 3), TIN_INTS(1, 2));
    }
    assert_true(fabs(first_score(scores) - expected) < 1e-4);
    tin_scope_end(attempt);
  }
  assert_true(n_failures > 10);
  tin_scope_end(scope);
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(threads_get_what_one_gets_alone),
                                     cmocka_unit_test(loading_fails_cleanly_without_memory),
                                     cmocka_unit_test(sessions_go_on_after_a_feed_that_had_no_memory)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
