/* Lines, frames, and the order in which a kernel's expressions are printed. scalar_ops.c spells each op. */
#include "codegen/printer.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "codegen/scalar_ops.h"

void tn_printer_free(tn_printer *printer) {
  tn_text_free(&printer->text);
  tn_arena_free(&printer->arena);
}

static void *scratch(tn_printer *printer, size_t count, size_t size) {
  void *block = tn_arena_alloc(&printer->arena, count, size);
  if (!block) printer->text.failed = true;
  return block;
}

static const char *format_list(tn_printer *printer, const char *format, va_list arguments) {
  va_list again;
  va_copy(again, arguments);
  size_t size = (size_t)vsnprintf(NULL, 0, format, again) + 1;
  va_end(again);
  char *text = scratch(printer, size, 1);
  if (!text) return "";
  vsnprintf(text, size, format, arguments);
  return text;
}

const char *tn_format(tn_printer *printer, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  const char *text = format_list(printer, format, arguments);
  va_end(arguments);
  return text;
}

void tn_line(tn_printer *printer, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  const char *line = format_list(printer, format, arguments);
  va_end(arguments);
  if (line[0] == '}') printer->depth--;
  tn_text_add(&printer->text, "%*s%s\n", 2 * printer->depth, "", line);
  if (line[0] && line[strlen(line) - 1] == '{') printer->depth++;
}

const char *tn_let(tn_printer *printer, const char *type, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  const char *value = format_list(printer, format, arguments);
  va_end(arguments);
  const char *name = tn_format(printer, "v%d", printer->n_variables++);
  tn_line(printer, "const %s %s = %s;", type, name, value);
  return name;
}

tn_frame tn_frame_new(tn_printer *printer) {
  return (tn_frame){.names = scratch(printer, (size_t)printer->kernel->n_exprs, sizeof(char *))};
}

tn_frame tn_frame_copy(tn_printer *printer, const tn_frame *outer) {
  tn_frame frame = tn_frame_new(printer);
  memcpy(frame.axes, outer->axes, sizeof frame.axes);
  if (frame.names && outer->names) memcpy(frame.names, outer->names, (size_t)printer->kernel->n_exprs * sizeof(char *));
  return frame;
}

void tn_frame_set_axis(tn_printer *printer, tn_frame *frame, int axis, const char *counter) {
  frame->axes[axis] = counter;
  for (int i = 0; i < printer->kernel->n_exprs; i++)
    if (printer->kernel->exprs[i].axes >> axis & 1) tn_frame_name(frame, i, NULL);
}

void tn_frame_name(tn_frame *frame, int expr, const char *name) {
  if (frame->names) frame->names[expr] = name;
}

bool tn_frame_has(const tn_frame *frame, int expr) { return !frame->names || frame->names[expr]; }

static bool crosses_elements(tin_op op) { return op == TIN_OP_REDUCE || op == TIN_OP_SCAN || op == TIN_OP_ARGSORT; }

static const char *load_text(tn_printer *printer, const tn_frame *frame, const tin_expr *load) {
  const char *element = tn_format(printer, "b%d[%s]", load->slot, frame->names[load->src[0]]);
  return load->src[1] < 0 ? element : tn_format(printer, "%s ? %s : 0", frame->names[load->src[1]], element);
}

/* Prints one expression whose operands all have names. */
static const char *print_expr(tn_printer *printer, const tn_frame *frame, const tin_expr *expr) {
  const char *type = tn_expr_type(expr);
  switch (expr->op) {
  case TIN_OP_CONST: return tn_literal(printer, expr->dtype, expr->value);
  case TIN_OP_AXIS: return tn_let(printer, type, "%s", frame->axes[expr->slot]);
  case TIN_OP_SCALAR: return tn_let(printer, type, "(%s)s%d", type, expr->slot);
  case TIN_OP_LOAD: return tn_let(printer, type, "%s", load_text(printer, frame, expr));
  default: return tn_let(printer, type, "%s", tn_elementwise_text(printer, expr, frame->names));
  }
}

/* Marks `expr` and what it needs, down to the values that have names. NULL if memory has run out. */
static bool *find_unnamed(tn_printer *printer, const tn_frame *frame, int expr) {
  bool *needed = scratch(printer, (size_t)expr + 1, sizeof(bool));
  if (printer->text.failed) return NULL;
  needed[expr] = !frame->names[expr];
  for (int i = expr; i >= 0; i--)
    for (int s = 0; needed[i] && s < 3; s++) {
      int operand = printer->kernel->exprs[i].src[s];
      if (operand >= 0 && !frame->names[operand]) needed[operand] = true;
    }
  return needed;
}

const char *tn_print_value(tn_printer *printer, tn_frame *frame, int expr) {
  if (frame->names && frame->names[expr]) return frame->names[expr];
  const bool *needed = find_unnamed(printer, frame, expr);
  if (!needed || !frame->names) return "";
  for (int i = 0; i <= expr; i++)
    if (needed[i]) frame->names[i] = print_expr(printer, frame, &printer->kernel->exprs[i]);
  return frame->names[expr];
}

static bool operands_have_names(const tn_frame *frame, const tin_expr *expr) {
  for (int s = 0; s < 3; s++)
    if (expr->src[s] >= 0 && !frame->names[expr->src[s]]) return false;
  return true;
}

void tn_print_invariants(tn_printer *printer, tn_frame *frame, int expr, uint32_t axes) {
  const bool *needed = find_unnamed(printer, frame, expr);
  for (int i = 0; needed && frame->names && i <= expr; i++) {
    const tin_expr *value = &printer->kernel->exprs[i];
    bool is_statement = value->op == TIN_OP_STORE || value->op == TIN_OP_END;
    if (!needed[i] || (value->axes & axes) || is_statement || crosses_elements(value->op)) continue;
    if (value->op == TIN_OP_AXIS && !frame->axes[value->slot]) continue;
    if (operands_have_names(frame, value)) frame->names[i] = print_expr(printer, frame, value);
  }
}

static void print_write(tn_printer *printer, tn_frame *frame, const tin_expr *store) {
  const char *element = tn_format(printer, "b%d[%s]", store->slot, tn_print_value(printer, frame, store->src[0]));
  const char *value = tn_print_value(printer, frame, store->src[1]);
  if (store->combine != TIN_OP_NONE)
    value = tn_combine_stored(printer, store->combine, printer->kernel->buffers[store->slot].dtype, element, value);
  if (store->src[2] < 0)
    tn_line(printer, "%s = %s;", element, value);
  else
    tn_line(printer, "if (%s) %s = %s;", tn_print_value(printer, frame, store->src[2]), element, value);
}

void tn_print_stores(tn_printer *printer, tn_frame *frame, const int *stores, int n_stores) {
  const tin_expr *exprs = printer->kernel->exprs;
  for (int i = 0; i < n_stores; i++)
    for (int s = 0; s < 3; s++)
      if (exprs[stores[i]].src[s] >= 0) tn_print_value(printer, frame, exprs[stores[i]].src[s]);
  for (int i = 0; i < n_stores; i++) print_write(printer, frame, &exprs[stores[i]]);
}

const char *tn_print_extent(tn_printer *printer, tn_frame *frame, int axis) {
  const tin_axis *about = &printer->kernel->axes[axis];
  if (about->extent >= 0) return tn_print_value(printer, frame, about->extent);
  return tn_literal(printer, TIN_INDEX, (tin_scalar){.i = about->size});
}

/* A statement may read what the one before it wrote, so each starts from a frame that has only the counters. */
static void print_statement(tn_printer *printer, int statement, const tn_frame *counters) {
  const tin_expr *expr = &printer->kernel->exprs[statement];
  tn_frame frame = tn_frame_copy(printer, counters);
  if (expr->op == TIN_OP_STORE) {
    tn_print_stores(printer, &frame, &statement, 1);
    return;
  }
  tn_line(printer, "for (i64 a%d = 0; a%d < %s; a%d++) {", expr->slot, expr->slot,
          tn_print_extent(printer, &frame, expr->slot), expr->slot);
}

enum { CLOSE_LOOP = -1 };

void tn_print_loops(tn_printer *printer) {
  const tin_kernel *kernel = printer->kernel;
  tn_frame counters = tn_frame_new(printer);
  for (int axis = 0; axis < kernel->n_axes; axis++) counters.axes[axis] = tn_format(printer, "a%d", axis);

  TN_LIST(int) pending = {0};
  bool ok = true;
  for (int i = kernel->n_stores - 1; ok && i >= 0; i--) ok = TN_PUSH(&pending, kernel->stores[i]);
  while (ok && pending.count > 0) {
    int statement = pending.at[--pending.count];
    if (statement == CLOSE_LOOP) {
      tn_line(printer, "}");
      continue;
    }
    const tin_expr *expr = &kernel->exprs[statement];
    bool is_loop = expr->op == TIN_OP_END && expr->slot >= 0;
    if (is_loop || expr->op == TIN_OP_STORE) print_statement(printer, statement, &counters);
    if (is_loop) ok = TN_PUSH(&pending, CLOSE_LOOP);
    for (int s = 1; ok && expr->op == TIN_OP_END && s >= 0; s--)
      if (expr->src[s] >= 0) ok = TN_PUSH(&pending, expr->src[s]);
  }
  if (!ok) printer->text.failed = true;
  tn_free(pending.at);
}
