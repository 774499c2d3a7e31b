/* `tinsmith chat` takes each line of standard input for a turn. A line that ends in a backslash goes on in the next. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "speaker.h"

typedef struct conversation {
  tin_message *messages; /* they own their contents */
  int count;
} conversation;

static tin_status out_of_memory(void) { return tin_fail(TIN_ERR_MEMORY, "out of memory"); }

/* Takes over `content`, which is NULL if it could not be allocated. */
static tin_status add_message(conversation *c, const char *role, char *content) {
  tin_message *larger = content ? realloc(c->messages, (size_t)(c->count + 1) * sizeof *larger) : NULL;
  if (!larger) return free(content), out_of_memory();
  c->messages = larger;
  c->messages[c->count++] = (tin_message){role, content};
  return TIN_OK;
}

static void remove_messages(conversation *c, int start, int count) {
  if (!count) return;
  for (int i = start; i < start + count; i++) free((char *)c->messages[i].content);
  c->count -= count;
  memmove(c->messages + start, c->messages + start + count, (size_t)(c->count - start) * sizeof *c->messages);
}

/* The conversation's tokens. The oldest turns give way until the answer has room: all it may need, up to a quarter of
 * the context. */
static const int64_t *fit(const speaker *s, conversation *c, int *count) {
  int64_t room = s->max_tokens < (s->context + 3) / 4 ? s->max_tokens : (s->context + 3) / 4;
  for (int oldest = s->system ? 1 : 0;; remove_messages(c, oldest, 2)) {
    const int64_t *tokens = tin_tokenizer_encode_chat(s->tokenizer, c->messages, c->count, count);
    if (!tokens || *count + room <= s->context || c->count - oldest < 3) return tokens;
    fputs("the context is full, so the oldest turn is forgotten\n", stderr);
  }
}

/* Takes over `question`. A turn that fails leaves no message. */
static tin_status take_turn(speaker *s, conversation *c, char *question) {
  if (add_message(c, "user", question) != TIN_OK) return TIN_ERR_MEMORY;
  tin_scope scope = tin_scope_begin();
  char *answer = NULL;
  size_t length;
  int count;
  /* By itself first, so that a message that is too long costs no earlier turn. */
  const int64_t *prompt = tin_tokenizer_encode(s->tokenizer, question, strlen(question), TIN_ENCODE_PLAIN, &count);
  if (prompt && count < s->context) prompt = fit(s, c, &count);
  FILE *copy = prompt ? open_memstream(&answer, &length) : NULL;
  tin_status status = copy ? speak(s, prompt, count, copy) : prompt ? out_of_memory() : tin_error_kind();
  if (copy) fclose(copy);
  tin_scope_end(scope);
  if (status == TIN_OK) return add_message(c, "assistant", answer);
  free(answer);
  remove_messages(c, c->count - 1, 1);
  return status;
}

/* The next message that is not empty; NULL at the end of the input. Free it with free. */
static char *read_message(bool is_terminal) {
  char *message = NULL, *line = NULL;
  size_t length = 0, capacity = 0;
  FILE *text = open_memstream(&message, &length);
  for (bool goes_on = true; text && (goes_on || !length);) {
    if (is_terminal) fputs(length ? ". " : "> ", stderr);
    if (getline(&line, &capacity, stdin) < 0) break;
    size_t end = strlen(line);
    while (end && strchr("\r\n", line[end - 1])) end--;
    if ((goes_on = end && line[end - 1] == '\\')) line[end - 1] = '\n';
    fwrite(line, 1, end, text);
    fflush(text);
  }
  if (text) fclose(text);
  free(line);
  if (length) return message;
  free(message);
  return NULL;
}

static tin_status converse(speaker *s, const char *path, conversation *c) {
  if (!(s->tokenizer = tin_tokenizer_load(path))) return tin_error_kind();
  if (!tin_tokenizer_chat_template(s->tokenizer))
    return tin_fail(TIN_ERR_VALUE, "%s has no chat template; `tinsmith generate` continues a text", path);
  /* A template that cannot be run, or takes no system message, says so before anything is typed. */
  const tin_message trial[] = {{"system", s->system}, {"user", "Hello"}};
  if (!tin_tokenizer_encode_chat(s->tokenizer, trial + !s->system, s->system ? 2 : 1, &(int){0}))
    return tin_error_kind();
  if (load_speaker(s, path) != TIN_OK) return tin_error_kind();
  if (s->system && add_message(c, "system", strdup(s->system)) != TIN_OK) return TIN_ERR_MEMORY;

  char *first = s->file ? read_prompt(NULL, s->file) : NULL;
  if (s->file && (!first || take_turn(s, c, first) != TIN_OK)) return tin_error_kind();
  bool is_terminal = isatty(STDIN_FILENO);
  for (char *question; (question = read_message(is_terminal));) {
    tin_status status = take_turn(s, c, question);
    if (status == TIN_ERR_VALUE && is_terminal)
      report_failure(); /* the user can try another message */
    else if (status != TIN_OK)
      return status;
  }
  if (is_terminal) fputc('\n', stderr);
  return ferror(stdin) ? tin_fail(TIN_ERR_IO, "standard input: %s", strerror(errno)) : TIN_OK;
}

static int chat(int argc, char **argv) {
  speaker s = {.max_tokens = INT64_MAX};
  const char *path = parse_speaker_options(&chat_verb, &s, NULL, argc, argv)[0];
  conversation c = {0};
  tin_status status = converse(&s, path, &c);
  remove_messages(&c, 0, c.count);
  free(c.messages);
  return status == TIN_OK ? 0 : report_failure();
}

const verb chat_verb = {"chat", "MODEL", "talk with the language model in a GGUF file or a folder", chat, 1, 1};
