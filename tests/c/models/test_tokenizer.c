/* A tokenizer from C: a conversation and its answer, bad arguments, and each allocation failing in turn. The Python
 * tests hold its tokens to other libraries'. */
#include "base/base.h"
#include "tinsmith/models/tokenizer.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

static char folder[] = "/tmp/test_tokenizer_XXXXXX";
static const char *const seeds[] = {"bpe", "unigram", "wordpiece"};

static const char *in_folder(const char *name) {
  static char path[128];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  return path;
}

/* The small files that the fuzzer starts from. */
static void use_tokenizer(const char *seed) {
  char path[4096];
  snprintf(path, sizeof path, TESTS_FOLDER "/fuzz/seeds/tokenizer/%s", seed);
  unlink(in_folder("tokenizer.json"));
  assert_int_equal(symlink(path, in_folder("tokenizer.json")), 0);
}

static int make_folder(void **state) {
  (void)state;
  FILE *file = mkdtemp(folder) ? fopen(in_folder("tokenizer_config.json"), "w") : NULL;
  if (!file) return -1;
  fputs("{\"eos_token\": \"</s>\", \"chat_template\": "
        "\"{% for m in messages %}{{ m.content | trim + eos_token }}{% endfor %}\"}",
        file);
  return fclose(file);
}

static int remove_folder(void **state) {
  (void)state;
  return unlink(in_folder("tokenizer.json")) || unlink(in_folder("tokenizer_config.json")) || rmdir(folder);
}

static void a_conversation_and_an_answer(void **state) {
  (void)state;
  use_tokenizer("bpe");
  tin_scope scope = tin_scope_begin();
  tin_tokenizer *tokenizer = tin_tokenizer_load(folder);
  int count;
  const int64_t *tokens = tin_tokenizer_encode_chat(tokenizer, &(tin_message){"user", " TIN é</s>"}, 1, &count);
  const int64_t expected[] = {1, 6, 1, 7, 8, 1, 0, 1, 0, 1, 0, 1, 0, 10};
  assert_int_equal(count, TN_COUNT(expected));
  assert_memory_equal(tokens, expected, sizeof expected);
  assert_string_equal(tin_tokenizer_decode(tokenizer, tokens, count, false, NULL), "tin é ? ? ? ?</s>");

  tin_text_stream *stream = tin_text_stream_new(tokenizer, tokens, count, (const char *[]){"tit"}, 1);
  const char *texts[] = {" ", "tin", "", "é", "", ""};
  const int64_t answer[] = {1, 6, 7, 8, 5, 2};
  for (int i = 0; i < TN_COUNT(answer); i++) {
    assert_false(tin_text_stream_stopped(stream));
    assert_string_equal(tin_text_stream_add(stream, answer[i], NULL), texts[i]);
  }
  assert_true(tin_text_stream_stopped(stream));
  tin_scope_end(scope);
}

static void bad_arguments_fail(void **state) {
  (void)state;
  use_tokenizer("bpe");
  tin_scope scope = tin_scope_begin();
  tin_tokenizer *tokenizer = tin_tokenizer_load(folder);
  int count;
  assert_null(tin_tokenizer_encode(tokenizer, "tin\xff", 4, 0, &count));
  assert_string_equal(tin_error_message(), "the text is not UTF-8, at byte 3");
  assert_null(tin_tokenizer_encode_chat(tokenizer, &(tin_message){"user", "\xff"}, 1, &count));
  assert_null(tin_tokenizer_encode_chat(tokenizer, &(tin_message){"user", NULL}, 1, &count));
  assert_null(tin_tokenizer_decode(tokenizer, TIN_INTS(-1), false, NULL));
  assert_int_equal(tin_error_kind(), TIN_ERR_INDEX);
  assert_null(tin_tokenizer_encode(tin_tokenizer_load(in_folder("absent")), "tin", 3, 0, &count));
  assert_int_equal(tin_error_kind(), TIN_ERR_IO);
  tin_scope_end(scope);
}

/* Gives the text that comes back, and then that of a stream. */
static bool round_trip(char result[256]) {
  tin_scope scope = tin_scope_begin();
  tin_tokenizer *tokenizer = tin_tokenizer_load(folder);
  int count = 0;
  const int64_t *tokens =
      tin_tokenizer_encode_chat(tokenizer, &(tin_message){"user", "Tin <s> q\u0307\u0323 é"}, 1, &count);
  const char *text = tokens ? tin_tokenizer_decode(tokenizer, tokens, count, false, NULL) : NULL;
  tin_text_stream *stream = text ? tin_text_stream_new(tokenizer, NULL, 0, (const char *[]){"never"}, 1) : NULL;
  int length = snprintf(result, 256, "%s", stream ? text : "");
  for (int i = 0; stream && text && i < count; i++)
    if ((text = tin_text_stream_add(stream, tokens[i], NULL)))
      length += snprintf(result + length, 256 - length, "%s", text);
  tin_scope_end(scope);
  return stream && text;
}

static void each_allocation_may_fail(void **state) {
  (void)state;
  for (int i = 0; i < TN_COUNT(seeds); i++) {
    use_tokenizer(seeds[i]);
    char expected[256], result[256];
    assert_true(round_trip(expected));
    for (int countdown = 0, is_reached = true; is_reached; countdown++) {
      int64_t blocks = tn_alloc_balance();
      tin_error_clear();
      tn_alloc_fail_after(countdown);
      bool has_worked = round_trip(result);
      is_reached = tn_alloc_fail_after(-1) < 0;
      if (has_worked)
        assert_string_equal(result, expected);
      else
        assert_int_equal(tin_error_kind(), TIN_ERR_MEMORY);
      assert_int_equal(tn_alloc_balance(), blocks);
    }
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_conversation_and_an_answer),
      cmocka_unit_test(bad_arguments_fail),
      cmocka_unit_test(each_allocation_may_fail),
  };
  return cmocka_run_group_tests(tests, make_folder, remove_folder);
}
