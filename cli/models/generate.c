/* `tinsmith generate` answers one prompt, or continues it. */
#include <stdlib.h>
#include <string.h>

#include "speaker.h"

static tin_status answer(speaker *s, const char *path, const char *text, bool is_raw) {
  if (!text || !(s->tokenizer = tin_tokenizer_load(path))) return tin_error_kind();
  is_raw |= !tin_tokenizer_chat_template(s->tokenizer);
  if (is_raw && s->system) return tin_fail(TIN_ERR_VALUE, "--system needs a chat template");

  const tin_message messages[] = {{"system", s->system}, {"user", text}};
  int count;
  const int64_t *prompt =
      is_raw ? tin_tokenizer_encode(s->tokenizer, text, strlen(text), 0, &count)
             : tin_tokenizer_encode_chat(s->tokenizer, messages + !s->system, s->system ? 2 : 1, &count);
  if (!prompt || load_speaker(s, path) != TIN_OK) return tin_error_kind();
  return speak(s, prompt, count, NULL);
}

static int generate(int argc, char **argv) {
  speaker s = {.max_tokens = 256};
  bool is_raw = false;
  verb_option raw = {"raw", NULL, "continue the prompt as it is, though the model has a chat template",
                     .flag = &is_raw};
  char **operands = parse_speaker_options(&generate_verb, &s, &raw, argc, argv);
  const char *given = operands[1] && strcmp(operands[1], "-") != 0 ? operands[1] : NULL;
  bool reads = s.file || !given;

  char *read = reads ? read_prompt(given, s.file ? s.file : "-") : NULL;
  tin_status status = answer(&s, operands[0], reads ? read : given, is_raw);
  free(read);
  return status == TIN_OK ? 0 : report_failure();
}

const verb generate_verb = {
    "generate", "MODEL [PROMPT]", "answer a prompt, which may come from --file or standard input", generate, 1, 2};
