/* A conversation as tokens: the messages are escaped, laid out by the model's template, and encoded. */
#include "models/text/jinja/jinja.h"
#include "models/text/tokenizer.h"

static tn_jinja_value escaped(tn_jinja *j, const tin_tokenizer *t, const char *given) {
  tn_str text = {0};
  text.at = tin_tokenizer_escape(t, given, given ? strlen(given) : 0, &text.length);
  if (!text.at) longjmp(j->failure, 1);
  return tn_jinja_string(text);
}

/* Those that transformers gives a template. */
static tn_jinja_table *variables(tn_jinja *j, const tin_tokenizer *t, const tin_message *messages, int n_messages) {
  tn_jinja_value list = {TN_JINJA_LIST, .items = {0}}, none = {TN_JINJA_NONE};
  for (int i = 0; i < n_messages; i++) {
    tn_jinja_value message = tn_jinja_table_new(j, TN_JINJA_DICT);
    /* A plain role stays as it is, for the template to compare. */
    const char *role = messages[i].role;
    tn_jinja_define(j, message.table, "role",
                    role && tn_is_identifier(role) ? tn_jinja_string(tn_str_of(role)) : escaped(j, t, role));
    tn_jinja_define(j, message.table, "content", escaped(j, t, messages[i].content));
    TN_JINJA_PUSH(j, &list.items, message);
  }

  tn_jinja_table *table = tn_jinja_table_new(j, TN_JINJA_DICT).table;
  const char *name;
  json_t *spelling;
  json_object_foreach(t->named, name, spelling)
      tn_jinja_define(j, table, name, tn_jinja_string(tn_str_of(json_string_value(spelling))));
  tn_jinja_define(j, table, "messages", list);
  tn_jinja_define(j, table, "add_generation_prompt", tn_jinja_bool(true));
  tn_jinja_define(j, table, "tools", none);
  tn_jinja_define(j, table, "documents", none);
  return table;
}

/* The text's `at` is NULL on failure. */
static tn_str render(tn_jinja *j, const tin_tokenizer *t, const tin_message *messages, int n_messages) {
  if (setjmp(j->failure)) return (tn_str){0};
  const tn_jinja_node *tree = tn_jinja_parse(j, tn_str_of(t->chat_template));
  return tn_jinja_render(j, tree, variables(j, t, messages, n_messages));
}

const int64_t *tin_tokenizer_encode_chat(const tin_tokenizer *t, const tin_message *messages, int n_messages,
                                         int *count) {
  if (!t || !messages || !count) return tn_failure("tokenizer_encode_chat"), NULL;
  if (!t->chat_template) return tn_fail(TIN_ERR_VALUE, "the model has no chat template");
  if (n_messages < 1) return tn_fail(TIN_ERR_VALUE, "a conversation needs a message");

  tn_jinja j = {0};
  tn_str text = render(&j, t, messages, n_messages);
  const int64_t *tokens =
      text.at ? tin_tokenizer_encode(t, text.at, text.length, TIN_ENCODE_BARE | TIN_ENCODE_ESCAPED, count) : NULL;
  tn_arena_free(&j.arena);
  return tokens;
}
