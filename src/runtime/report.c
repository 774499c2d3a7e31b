/* DEBUG=1 prints schedules and compiles, 2 adds every kernel that runs, and 3 the expressions of each new kernel. */
#include "runtime/report.h"

#include "runtime/profile.h"

#include <inttypes.h>

double tn_span_begin(void) {
  return tn_option(TN_OPTION_DEBUG) >= 1 || tn_option(TN_OPTION_PROFILE) ? tn_seconds() : 0;
}

void tn_span_end(double start, const tn_device *device, const char *activity, const char *unit, int64_t amount) {
  if (start == 0) return;
  double seconds = tn_seconds() - start;
  if (tn_option(TN_OPTION_PROFILE))
    tn_profile_record(&(tn_event){device, activity, .start = start, .seconds = seconds});
  if (tn_option(TN_OPTION_DEBUG) >= 1)
    tn_log("%-8s %10.1f us  %s %" PRId64 " %s", device ? device->name : "", seconds * 1e6, activity, amount, unit);
}

bool tn_report_wants_timings(void) { return tn_option(TN_OPTION_DEBUG) >= 2 || tn_option(TN_OPTION_PROFILE); }

/* The kernel's ops on data, each once, in the order in which they first come. */
static void add_ops(tn_text *text, const tin_kernel *kernel) {
  bool seen[TIN_OP_COUNT] = {false};
  const char *separator = " ";
  for (int i = 0; i < kernel->n_exprs; i++) {
    const tin_expr *expr = &kernel->exprs[i];
    tin_op op = expr->combine != TIN_OP_NONE ? expr->combine : expr->op;
    if (!tn_is_elementwise(op) || expr->dtype == TIN_INDEX || seen[op]) continue;
    if (expr->dtype == TIN_BOOL && (op == TIN_OP_AND || kernel->exprs[expr->src[0]].dtype == TIN_INDEX)) continue;
    seen[op] = true;
    tn_text_add(text, "%s%s", separator, tin_op_name(op));
    separator = ",";
  }
}

void tn_report_timing(const tn_timing *timing) {
  bool muted = tn_mute_errors(true);
  tn_text name = {0};
  tn_text_add(&name, "%s", timing->name);
  if (timing->kernel) add_ops(&name, timing->kernel);
  if (timing->interpreted) tn_text_add(&name, " (interpreted)");
  if (timing->origin) tn_text_add(&name, " at %s", timing->origin);
  double nanoseconds = TN_MAX(timing->seconds * 1e9, 1);
  if (!name.failed && tn_option(TN_OPTION_DEBUG) >= 2)
    tn_log("%-8s %10.1f us %9.1f GFLOP/s %8.1f GB/s  %s", timing->device->name, nanoseconds / 1e3,
           (double)timing->flops / nanoseconds, (double)timing->bytes / nanoseconds, name.at);
  if (!name.failed && tn_option(TN_OPTION_PROFILE))
    tn_profile_record(&(tn_event){timing->device, name.at, true, timing->flops, timing->bytes,
                                  timing->end - timing->seconds, timing->seconds});
  tn_text_free(&name);
  tn_mute_errors(muted);
}

/* "64x10 : 784", the kept axes and then the inner ones. */
static void add_axes(tn_text *text, const tin_kernel *kernel) {
  for (int i = 0; i < kernel->n_axes; i++) {
    const char *separator = i == kernel->n_kept ? " : " : i > 0 ? "x" : "";
    tn_text_add(text, "%s%s%" PRId64, separator, kernel->axes[i].extent >= 0 ? "<=" : "", kernel->axes[i].size);
  }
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
  tn_text_add(&text, "kernel %s, axes ", kernel->name);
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
