/* The writer, and the statements that it adds to the tree. */
#include "codegen/tree.h"

#include <stdarg.h>
#include <stdio.h>

tin_status tn_write_unit(tn_writer *w, void (*build)(tn_writer *, const void *), const void *subject, tn_unit *unit) {
  w->unit = unit;
  if (setjmp(w->exit) == 0) {
    tn_statement *root = w->block = NEW(tn_statement, 1);
    build(w, subject);
    tn_print(w, root);
    if (unit->text.failed) w->status = TIN_ERR_MEMORY;
  }
  tn_arena_free(&w->arena);
  if (w->status != TIN_OK) tn_unit_free(unit);
  return w->status;
}

void tn_give_up(tn_writer *w, tin_status status) {
  w->status = status;
  longjmp(w->exit, 1);
}

void *tn_writer_alloc(tn_writer *w, int64_t count, size_t size) {
  void *block = tn_arena_alloc(&w->arena, (size_t)count, size);
  if (!block) tn_give_up(w, TIN_ERR_MEMORY);
  return block;
}

const char *tn_format(tn_writer *w, const char *format, ...) {
  char *text = NULL;
  /* The first attempt measures the text, and usually writes it too. */
  for (int room = 0, length = 31; length >= room;) {
    va_list arguments;
    va_start(arguments, format);
    text = NEW(char, room = length + 1);
    length = vsnprintf(text, (size_t)room, format, arguments);
    va_end(arguments);
  }
  return text;
}

tn_statement *tn_add_statement(tn_writer *w, tn_statement statement) {
  tn_statement *added = NEW(tn_statement, 1), *block = w->block;
  *added = statement;
  added->parent = block;
  *(block->last ? &block->last->next : &block->first) = added;
  return block->last = added;
}

tn_formula *tn_constant(tn_writer *w, const char *name, tn_type type, tn_formula *value) {
  if (!value) tn_give_up(w, tin_fail(TIN_ERR_COMPILE, "a kernel uses a value outside the loop that has it"));
  return ADD(TN_DECLARE, tn_new_variable(w, name, type), value, .is_constant = true)->variable;
}

tn_formula *tn_mutable(tn_writer *w, const char *name, tn_type type, tn_formula *value) {
  return ADD(TN_DECLARE, tn_new_variable(w, name, type), value)->variable;
}

tn_formula *tn_declare_array(tn_writer *w, const char *name, tn_type type, int64_t length, tn_formula *values) {
  return ADD(TN_DECLARE, tn_new_variable(w, name, type), values ? F("{$}", values) : NULL, .length = length)->variable;
}

void tn_close_function(tn_writer *w) {
  while (w->block->parent) w->block = w->block->parent;
}

void tn_open_function(tn_writer *w, const char *qualifiers, const char *name, tn_formula *parameters) {
  tn_close_function(w);
  w->block = ADD(TN_FUNCTION, tn_word(w, name), parameters, .text = qualifiers);
}

tn_formula *tn_open_for(tn_writer *w, const char *name, tn_type type, tn_formula *start, tn_formula *end,
                        tn_formula *step) {
  tn_formula *counter = tn_new_variable(w, name, type);
  w->block = ADD(TN_LOOP, counter, start, F("$ < $", counter, end), step);
  return counter;
}

void tn_open_if(tn_writer *w, tn_formula *condition) {
  if (condition) w->block = ADD(TN_BRANCH, .condition = condition);
}
