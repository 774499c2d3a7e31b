/* A rendering's failures, and its bounded memory, time and stack. */
#include "models/text/jinja/jinja.h"

#include <stdarg.h>
#include <stdio.h>

void tn_jinja_fail(tn_jinja *j, const char *format, ...) {
  char reason[512];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(reason, sizeof reason, format, arguments);
  va_end(arguments);
  tin_fail(TIN_ERR_VALUE, "the chat template failed: %s", reason);
  longjmp(j->failure, 1);
}

void tn_jinja_refuse(tn_jinja *j, const char *what, tn_str name) {
  tin_fail(TIN_ERR_UNSUPPORTED,
           "the chat template uses %s%.*s, which is not supported in C; Python's tinsmith.llm has all of Jinja", what,
           TN_SHOWN(name));
  longjmp(j->failure, 1);
}

void *tn_jinja_alloc(tn_jinja *j, size_t count, size_t size) {
  if (count > TN_JINJA_MOST_BYTES || (j->bytes += count * size) > TN_JINJA_MOST_BYTES)
    tn_jinja_fail(j, "it needs over 1 GiB of memory");
  void *block = tn_arena_alloc(&j->arena, count, size);
  if (!block) longjmp(j->failure, 1);
  return block;
}

void tn_jinja_spend(tn_jinja *j, size_t work) {
  if ((j->work += (int64_t)work) > TN_JINJA_MOST_WORK) tn_jinja_fail(j, "it takes over %d steps", TN_JINJA_MOST_WORK);
}

void tn_jinja_descend(tn_jinja *j) {
  tn_jinja_spend(j, 1);
  if (++j->depth > TN_JINJA_MOST_DEPTH) tn_jinja_fail(j, "it nests over %d deep", TN_JINJA_MOST_DEPTH);
}

void tn_jinja_reserve(tn_jinja *j, void *at_pointer, int *capacity, size_t count, size_t size) {
  if (count <= (size_t)*capacity) return;
  size_t larger = TN_MAX(count, 2 * (size_t)*capacity);
  void *items, *moved = tn_jinja_alloc(j, larger, size);
  memcpy(&items, at_pointer, sizeof items);
  if (items) memcpy(moved, items, (size_t)*capacity * size);
  memcpy(at_pointer, &moved, sizeof moved);
  *capacity = (int)larger;
}

void tn_jinja_write(tn_jinja *j, tn_jinja_text *text, tn_str more) {
  if (!more.length) return;
  tn_jinja_reserve(j, &text->at, &text->capacity, (size_t)text->count + more.length, 1);
  memcpy(text->at + text->count, more.at, more.length);
  text->count += (int)more.length;
}
