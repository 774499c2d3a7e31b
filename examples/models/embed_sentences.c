/* Embeds sentences with MiniLM, and prints how alike each is to the first.
 *
 *   hf download Xenova/all-MiniLM-L6-v2 onnx/model.onnx tokenizer.json --local-dir minilm
 *   embed_sentences minilm/onnx/model.onnx minilm/tokenizer.json "A cat naps." "The kitten sleeps." "Rates rose." */
#include <stdio.h>
#include <string.h>
#include <tinsmith.h>
#include <tinsmith/models/onnx.h>
#include <tinsmith/models/tokenizer.h>

enum { MOST_TOKENS = 256 }; /* that the model was made for */

/* A vector of length 1: the mean of the states of the sentence's tokens. */
static tin_tensor *embed(tin_onnx *model, const tin_tokenizer *tokenizer, const char *sentence) {
  tin_scope scope = tin_scope_begin();
  int count;
  const int64_t *tokens = tin_tokenizer_encode(tokenizer, sentence, strlen(sentence), TIN_ENCODE_PLAIN, &count);
  if (!tokens) return tin_scope_return(scope, NULL);

  tin_tensor *ids = tin_from_data(tokens, TIN_DIMS(1, count), TIN_INT64, NULL);
  if (count > MOST_TOKENS) /* cut short, but keep the last token, which ends a sentence */
    ids = tin_cat(TIN_TENSORS(tin_narrow(ids, 1, 0, MOST_TOKENS - 1), tin_narrow(ids, 1, count - 1, 1)), 1);
  tin_tensor *mask = tin_ones_like(ids, TIN_AUTO, NULL), *types = tin_zeros_like(ids, TIN_AUTO, NULL);
  tin_tuple *outputs =
      tin_onnx_run(model, TIN_NAMES("input_ids", "attention_mask", "token_type_ids"), TIN_TENSORS(ids, mask, types));

  tin_tensor *states = tin_tuple_get(outputs, tin_onnx_find_output(model, "last_hidden_state")); /* (1, tokens, 384) */
  return tin_scope_return(scope, tin_normalize(tin_mean(states, TIN_INTS(0, 1), TIN_DROP_DIMS), 2, 0, 1e-12));
}

static tin_status compare(const char *model_path, const char *tokenizer_path, char **sentences, int count) {
  tin_onnx *model = tin_onnx_load(model_path, NULL);
  tin_tokenizer *tokenizer = model ? tin_tokenizer_load(tokenizer_path) : NULL;
  if (!tokenizer) return tin_error_kind();

  tin_tensor *first = embed(model, tokenizer, sentences[0]);
  for (int i = 1; i < count; i++) {
    double cosine;
    tin_status status = tin_item_float(tin_matmul(first, embed(model, tokenizer, sentences[i])), &cosine);
    if (status != TIN_OK) return status;
    printf("%6.3f  %s\n", cosine, sentences[i]);
  }
  return TIN_OK;
}

int main(int argc, char **argv) {
  if (argc < 5) {
    fprintf(stderr, "usage: %s MODEL.onnx tokenizer.json SENTENCE SENTENCE...\n", argv[0]);
    return 2;
  }
  tin_scope scope = tin_scope_begin();
  tin_status status = compare(argv[1], argv[2], argv + 3, argc - 3);
  if (status != TIN_OK) fprintf(stderr, "%s\n", tin_error_message());
  tin_scope_end(scope);
  return status != TIN_OK;
}
