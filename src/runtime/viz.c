/* VIZ=1: each new schedule as a Graphviz picture. A box is one kernel, with the ops that were fused into it; arrows
 * between boxes pass through memory. Address arithmetic is left out. */
#include "base/system.h"
#include "runtime/report.h"
#include "tinsmith/hooks.h"

#include <errno.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define FOLDER "tinsmith-viz"

enum {
  MOST_PICTURES = 1000,
  MOST_BYTES_TO_DRAW = 200000, /* Graphviz takes minutes to lay out more */
};

typedef struct picture {
  tn_text text;
  const tn_schedule *schedule;
  int *versions; /* of each buffer: how many steps have written it so far */
} picture;

static void add_label(tn_text *text, const char *label) {
  tn_text_add(text, "label=\"");
  for (; *label; label++) {
    const char *escape = *label == '"' || *label == '\\' ? "\\" : "";
    if (*label == '&')
      tn_text_add(text, "&amp;");
    else
      tn_text_add(text, "%s%c", escape, *label);
  }
  tn_text_add(text, "\"");
}

static void add_memory(picture *p, int buffer, tin_dtype dtype) {
  const tn_schedule_buffer *memory = &p->schedule->buffers[buffer];
  tn_text_add(&p->text, "  m%d_%d [shape=cylinder fillcolor=%s label=\"", buffer, p->versions[buffer],
              memory->slot >= 0 ? "lightblue" : "gainsboro");
  if (dtype == TIN_AUTO)
    tn_text_add(&p->text, "%zu bytes", memory->bytes);
  else
    tn_text_add(&p->text, "%s[%zu]", tin_dtype_name(dtype), memory->bytes / (size_t)tin_dtype_size(dtype));
  tn_text_add(&p->text, "\\n%s\"]\n", tn_device_name(memory->device));
}

static void add_read(picture *p, int buffer, tin_dtype dtype, int step, int node) {
  if (p->versions[buffer] == 0) add_memory(p, buffer, dtype);
  tn_text_add(&p->text, "  m%d_%d -> s%d_%d\n", buffer, p->versions[buffer], step, node);
}

static void add_write(picture *p, int buffer, tin_dtype dtype, int step, int node) {
  p->versions[buffer]++;
  add_memory(p, buffer, dtype);
  tn_text_add(&p->text, "  s%d_%d -> m%d_%d\n", step, node, buffer, p->versions[buffer]);
}

static bool is_drawn(const tin_expr *expr) { return expr->dtype != TIN_INDEX && expr->op != TIN_OP_CONST; }

static void add_ops(picture *p, const tin_kernel *kernel, int step) {
  for (int i = 0; i < kernel->n_exprs; i++) {
    const tin_expr *expr = &kernel->exprs[i];
    if (!is_drawn(expr)) continue;
    tn_text_add(&p->text, "    s%d_%d [label=\"%s %s\"]\n", step, i, tin_op_name(expr->op),
                expr->combine == TIN_OP_NONE ? "" : tin_op_name(expr->combine));
    for (int j = 0; j < TN_COUNT(expr->src); j++)
      if (expr->src[j] >= 0 && is_drawn(&kernel->exprs[expr->src[j]]))
        tn_text_add(&p->text, "    s%d_%d -> s%d_%d\n", step, expr->src[j], step, i);
  }
}

static int count_choices(const tin_kernel *kernel, int slot) {
  return kernel->buffers[slot].is_picked ? kernel->n_siblings : 1;
}

static void add_kernel(picture *p, const tn_step *step, int number) {
  const tin_kernel *kernel = step->kernel;
  tn_text_add(&p->text, "  subgraph cluster%d {\n    style=filled fillcolor=cornsilk ", number);
  add_label(&p->text, kernel->name);
  tn_text_add(&p->text, "\n");
  add_ops(p, kernel, number);
  tn_text_add(&p->text, "  }\n");
  for (int i = 0; i < kernel->n_exprs; i++) {
    const tin_expr *expr = &kernel->exprs[i];
    for (int j = 0; expr->op == TIN_OP_LOAD && j < count_choices(kernel, expr->slot); j++)
      add_read(p, step->buffers[expr->slot + j], expr->dtype, number, i);
  }
  for (int i = 0; i < kernel->n_exprs; i++) {
    int slot = kernel->exprs[i].slot;
    for (int j = 0; kernel->exprs[i].op == TIN_OP_STORE && j < count_choices(kernel, slot); j++)
      add_write(p, step->buffers[slot + j], kernel->buffers[slot].dtype, number, i);
  }
}

static void add_opaque(picture *p, const tn_step *step, int number) {
  tn_text_add(&p->text, "  s%d_0 [fillcolor=cornsilk ", number);
  add_label(&p->text, step->call ? ((const tn_call *)step->call->payload)->name : "copy");
  tn_text_add(&p->text, "]\n");
  for (int i = 0; i < step->n_buffers; i++) {
    bool written = step->call ? step->operands[i].written : i == 0;
    (written ? add_write : add_read)(p, step->buffers[i], step->call ? step->operands[i].dtype : TIN_AUTO, number, 0);
  }
}

/* Where Graphviz is not installed, its input is all that is left. */
static void render(char *path) {
  pid_t child;
  char *arguments[] = {"dot", "-Tsvg", "-O", path, NULL};
  if (posix_spawnp(&child, arguments[0], NULL, NULL, arguments, tn_environment()) == 0) waitpid(child, NULL, 0);
}

static void save(const tn_text *text, int number) {
  char path[64];
  snprintf(path, sizeof(path), FOLDER "/%03d.dot", number);
  mkdir(FOLDER, 0777);
  FILE *file = fopen(path, "we");
  bool written = file && fputs(text->at, file) >= 0;
  if (file && fclose(file) != 0) written = false;
  if (!written) {
    tin_log_message(TIN_LOG_WARNING, "cannot write %s: %s", path, strerror(errno));
    return;
  }
  if (text->length <= MOST_BYTES_TO_DRAW) render(path);
  tn_log("tinsmith: wrote %s", path);
}

void tn_report_picture(const tn_schedule *schedule) {
  static int n_pictures;
  if (schedule->n_steps == 0 || n_pictures == MOST_PICTURES) return;
  bool muted = tn_mute_errors(true);
  picture p = {.schedule = schedule, .versions = TN_NEW(int, schedule->n_buffers)};
  tn_text_add(&p.text, "digraph {\n  fontname=sans\n  node [shape=box style=filled fillcolor=white fontname=sans]\n");
  for (int i = 0; p.versions && i < schedule->n_steps; i++)
    (schedule->steps[i].kernel ? add_kernel : add_opaque)(&p, &schedule->steps[i], i);
  tn_text_add(&p.text, "}\n");
  if (p.versions && !p.text.failed) save(&p.text, n_pictures++);
  tn_text_free(&p.text);
  tn_free(p.versions);
  tn_mute_errors(muted);
}
