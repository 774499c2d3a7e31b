/* The reader of tokenizer.json on any bytes, and the tokenizers that it accepts. */
#include <tinsmith/models/tokenizer.h>

#include "../as_file.h"

static char folder[] = "/tmp/fuzz_tokenizer_XXXXXX", path[64];

static void remove_folder(void) {
  unlink(path);
  rmdir(folder);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  const char *file = as_file(data, size), *text = " Tin  <s> tin, café 日本 e\xcc\x81\n";
  if (!*path) {
    if (!mkdtemp(folder)) abort();
    snprintf(path, sizeof path, "%s/tokenizer.json", folder);
    if (symlink(file, path) != 0 || atexit(remove_folder) != 0) abort();
  }
  tin_scope scope = tin_scope_begin();
  tin_tokenizer *tokenizer = tin_tokenizer_load(folder);
  int count;
  const int64_t *tokens = tin_tokenizer_encode(tokenizer, text, strlen(text), 0, &count);
  tin_tokenizer_decode(tokenizer, tokens, count, false, NULL);
  tin_text_stream *stream = tin_text_stream_new(tokenizer, NULL, 0, (const char *[]){"n,"}, 1);
  for (int i = 0; i < count; i++) tin_text_stream_add(stream, tokens[i], NULL);
  size_t length = 0;
  const char *escaped = tin_tokenizer_escape(tokenizer, text, strlen(text), &length);
  tin_tokenizer_encode(tokenizer, escaped, length, TIN_ENCODE_ESCAPED, &count);
  tin_scope_end(scope);
  return 0;
}
