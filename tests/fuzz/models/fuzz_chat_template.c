/* The interpreter of chat templates on any bytes. */
#include "models/text/jinja/jinja.h"

static void render(tn_jinja *j, tn_str source) {
  if (setjmp(j->failure)) return;
  tn_jinja_table *variables = tn_jinja_table_new(j, TN_JINJA_DICT).table;
  tn_jinja_value messages = {TN_JINJA_LIST, .items = {0}}, message = tn_jinja_table_new(j, TN_JINJA_DICT);
  tn_jinja_define(j, message.table, "role", tn_jinja_string(tn_str_of("user")));
  tn_jinja_define(j, message.table, "content", tn_jinja_string(tn_str_of(" a café <" TN_ESCAPE "s> ")));
  for (int i = 0; i < 2; i++) TN_JINJA_PUSH(j, &messages.items, message);
  tn_jinja_define(j, variables, "messages", messages);
  tn_jinja_render(j, tn_jinja_parse(j, source), variables);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  /* Most of its allowance is spent already, so that an input that would use it all ends soon. */
  tn_jinja j = {.bytes = TN_JINJA_MOST_BYTES - (1 << 20), .work = TN_JINJA_MOST_WORK - (1 << 16)};
  render(&j, (tn_str){(const char *)data, size});
  tn_arena_free(&j.arena);
  return 0;
}
