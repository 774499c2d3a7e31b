/* Between text and tokens: tokenizers, conversations, and the text of an answer as it comes.
 *
 * Text is UTF-8. The lists and strings that these functions make belong to the current scope, and cannot be retained.
 * A tokenizer never changes, so threads may share one. */
#ifndef TINSMITH_MODELS_TOKENIZER_H
#define TINSMITH_MODELS_TOKENIZER_H

#include "../core.h"

typedef struct tin_tokenizer tin_tokenizer;

/** Reads the tokenizer of a GGUF file, of a Hugging Face folder, or of a tokenizer.json by itself. It needs no
 *  weights. Fails with TIN_ERR_UNSUPPORTED, and names the part, if the tokenizer has one that is not implemented.
 *  @python _core.tokenizer_load(path) waits */
TIN_API tin_tokenizer *tin_tokenizer_load(const char *path);
/** One more than the greatest token.
 *  @python _core.tokenizer_size(tokenizer) */
TIN_API int tin_tokenizer_size(const tin_tokenizer *tokenizer);
/** The token that the vocabulary spells as `spelling`, such as "<|im_end|>"; -1 if there is none.
 *  @python _core.tokenizer_find(tokenizer, spelling) */
TIN_API int64_t tin_tokenizer_find(const tin_tokenizer *tokenizer, const char *spelling);
/** Whether the model ends its answer with `token`. Most chat models have several such tokens.
 *  @python _core.tokenizer_ends_turn(tokenizer, token) */
TIN_API bool tin_tokenizer_ends_turn(const tin_tokenizer *tokenizer, int64_t token);

typedef enum tin_encode_flags {
  TIN_ENCODE_BARE = 1,    /* adds nothing around the text, such as <s> or [CLS] and [SEP] */
  TIN_ENCODE_PLAIN = 2,   /* special tokens that the text spells stay text */
  TIN_ENCODE_ESCAPED = 4, /* the text has parts from tin_tokenizer_escape, and those stay text */
  TIN_ENCODE_SPECIAL = 8, /* special tokens count even where the folder sets split_special_tokens */
} tin_encode_flags;

/** The tokens of `length` bytes of `text`, and their `count`. `flags` is 0 or a sum of tin_encode_flags. Nothing is
 *  truncated or padded. Fails with TIN_ERR_VALUE if the text is not UTF-8. */
TIN_API const int64_t *tin_tokenizer_encode(const tin_tokenizer *tokenizer, const char *text, size_t length, int flags,
                                            int *count);
/** The text of `tokens`, which ends in a zero byte and may hold others; `length` may be NULL. Bytes that make no
 *  character become U+FFFD. A token past the vocabulary, as a model with padded scores may draw, has no text. */
TIN_API const char *tin_tokenizer_decode(const tin_tokenizer *tokenizer, const int64_t *tokens, int count,
                                         bool skip_special, size_t *length);

typedef struct tin_message {
  const char *role; /* "system", "user" or "assistant" */
  const char *content;
} tin_message;

/** The model's chat template, in Jinja; NULL, with no failure recorded, if it has none. */
TIN_API const char *tin_tokenizer_chat_template(const tin_tokenizer *tokenizer);
/** A JSON object of the special tokens that a template knows by name, such as {"eos_token": "</s>"}.
 *  @python _core.tokenizer_named_tokens(tokenizer) */
TIN_API const char *tin_tokenizer_named_tokens(const tin_tokenizer *tokenizer);
/** The tokens of a conversation as the model's chat template lays it out, ready for the model's turn, and their
 *  `count`. Special tokens that a message spells stay text. Fails with TIN_ERR_VALUE if there is no template or it
 *  rejects the messages, and with TIN_ERR_UNSUPPORTED, naming the construct, if it needs more of Jinja than there is.
 */
TIN_API const int64_t *tin_tokenizer_encode_chat(const tin_tokenizer *tokenizer, const tin_message *messages,
                                                 int n_messages, int *count);
/** For a program that lays out its own prompt: `text` with the byte 0xff, which UTF-8 never has, put into each special
 *  token that it spells. Join it with the rest, and encode that with TIN_ENCODE_ESCAPED. `escaped_length` may be NULL.
 */
TIN_API const char *tin_tokenizer_escape(const tin_tokenizer *tokenizer, const char *text, size_t length,
                                         size_t *escaped_length);

/** Turns an answer into text as its tokens come, and ends it. One thread uses it at a time. */
typedef struct tin_text_stream tin_text_stream;

/** A stream for the tokens that follow `prompt`, which decides whether the first word starts with a space. The text
 *  ends before the first of the strings `stops`, or at a token that ends the turn. Special tokens have no text.
 *  @python _core.text_stream(tokenizer, prompt, stops) */
TIN_API tin_text_stream *tin_text_stream_new(tin_tokenizer *tokenizer, const int64_t *prompt, int count,
                                             const char *const *stops, int n_stops);
/** The text that `token` adds, valid until the next call; `length` may be NULL. Part of a character waits until it is
 *  whole, and so does what may be the start of a stop string. */
TIN_API const char *tin_text_stream_add(tin_text_stream *stream, int64_t token, size_t *length);
/** The text that still waits, for an answer that is cut short. */
TIN_API const char *tin_text_stream_flush(tin_text_stream *stream, size_t *length);
/** Whether a stop string or the end of the turn has come. Later tokens add nothing.
 *  @python _core.text_stream_stopped(stream) */
TIN_API bool tin_text_stream_stopped(const tin_text_stream *stream);

#endif
