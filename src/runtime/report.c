/* DEBUG=1 prints schedules and compiles, 2 adds every kernel that runs, and 3 the expressions of each new kernel. */
#include "runtime/report.h"

#include <inttypes.h>

static const char *const kind_names[] = {"map", "reduce", "rows", "contraction", "scan", "sort", "scatter", "loops"};

double tn_span_begin(void) { return tn_option(TN_OPTION_DEBUG) >= 1 ? tn_seconds() : 0; }

void tn_span_end(double start, const tn_device *device, const char *activity, const char *unit, int64_t amount) {
  if (start == 0) return;
  double seconds = tn_seconds() - start;
  tn_log("%-8s %-8s %" PRId64 " %s in %.3f ms", device ? device->name : "", activity, amount, unit, seconds * 1e3);
}

bool tn_report_wants_timings(void) { return tn_option(TN_OPTION_DEBUG) >= 2; }

/* "64x10 : 784", the kept axes and then the inner ones. */
static void add_axes(tn_text *text, const tin_kernel *kernel) {
  for (int i = 0; i < kernel->n_axes; i++) {
    const char *separator = i == kernel->n_kept ? " : " : i > 0 ? "x" : "";
    tn_text_add(text, "%s%s%" PRId64, separator, kernel->axes[i].extent >= 0 ? "<=" : "", kernel->axes[i].size);
  }
}

void tn_report_timing(const tn_timing *timing) {
  bool muted = tn_mute_errors(true);
  tn_text axes = {0};
  if (timing->kernel) add_axes(&axes, timing->kernel);
  double nanoseconds = TN_MAX(timing->seconds * 1e9, 1);
  tn_log("%-8s %-40s %-28s %10.1f us %9.1f GFLOP/s %8.1f GB/s%s", timing->device->name, timing->name,
         axes.at ? axes.at : "", nanoseconds / 1e3, (double)timing->flops / nanoseconds,
         (double)timing->bytes / nanoseconds, timing->interpreted ? "  interpreted" : "");
  tn_text_free(&axes);
  tn_mute_errors(muted);
}

static void add_expression(tn_text *text, const tin_expr *expr, int number) {
  tn_text_add(text, "\n  %%%-3d = %-8s %s", number, tin_dtype_name(expr->dtype), tin_op_name(expr->op));
  if (expr->combine != TIN_OP_NONE) tn_text_add(text, ".%s", tin_op_name(expr->combine));
  if (expr->op == TIN_OP_LOAD || expr->op == TIN_OP_STORE) tn_text_add(text, " buffer%d", expr->slot);
  if (expr->op == TIN_OP_AXIS || expr->op == TIN_OP_SCALAR || expr->op == TIN_OP_END)
    tn_text_add(text, " %d", expr->slot);
  if (expr->op == TIN_OP_CONST && tin_dtype_is_float(expr->dtype)) tn_text_add(text, " %.9g", expr->value.f);
  if (expr->op == TIN_OP_CONST && !tin_dtype_is_float(expr->dtype)) tn_text_add(text, " %" PRId64, expr->value.i);
  for (int i = 0; i < TN_COUNT(expr->src); i++)
    if (expr->src[i] >= 0) tn_text_add(text, " %%%d", expr->src[i]);
}

void tn_report_kernel(const tin_kernel *kernel) {
  bool muted = tn_mute_errors(true);
  tn_text text = {0};
  tn_text_add(&text, "%s kernel %s, axes ", kind_names[kernel->kind], kernel->name);
  add_axes(&text, kernel);
  for (int i = 0; i < kernel->n_buffers; i++) {
    const tin_kernel_buffer *buffer = &kernel->buffers[i];
    tn_text_add(&text, "\n  buffer%d: %s[%" PRId64 "]%s%s", i, tin_dtype_name(buffer->dtype), buffer->size,
                buffer->read ? " read" : "", buffer->written ? " written" : "");
  }
  for (int i = 0; i < kernel->n_exprs; i++) add_expression(&text, &kernel->exprs[i], i);
  if (!text.failed) tn_log("%s", text.at);
  tn_text_free(&text);
  tn_mute_errors(muted);
}
