/* The normalizers, pre-tokenizers and decoders of tokenizer.json, as steps. */
#ifndef TN_TEXT_JSON_STEPS_H
#define TN_TEXT_JSON_STEPS_H

#include "models/text/tokenizer.h"

/* How GPT-2 cuts text into words. */
#define TN_GPT2_WORDS "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"

/* Reads the "normalizer", "pre_tokenizer" and "decoder" of `description`. */
tin_status tn_tokenizer_read_steps(tin_tokenizer *tokenizer, const json_t *description);

#endif
