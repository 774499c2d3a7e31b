/* Writes NAME.c: the kernels that the CPU back end would compile, and one function that launches them in order. */
#include <inttypes.h>
#include <stdio.h>

#include "export/model.h"
#include "ir/index.h"
#include "runtime/fault.h"
#include "runtime/repeat.h"

/* Precedes the kernels. Only static functions pass vectors, so a CPU with narrower ones does no harm to any ABI. */
static const char quiet[] = "#pragma GCC diagnostic ignored \"-Wpsabi\"\n"
                            "#pragma GCC diagnostic ignored \"-Wunused-function\"\n"
                            "#pragma GCC diagnostic ignored \"-Wunused-parameter\"\n"
                            "#pragma GCC diagnostic ignored \"-Wunused-variable\"\n\n";

/* Follows the kernels. It comes with THREADS, and with the types `scalar` and `i64`. */
static const char launcher[] =
    "typedef void phase(void *const *buffers, const scalar *scalars, char *shared, char *local, i64 first, i64 last);\n"
    "\n"
    "typedef struct {\n"
    "  i64 shared_bytes, local_bytes;\n"
    "  int n_phases;\n"
    "  struct {\n"
    "    phase *run;\n"
    "    i64 n_tasks;\n"
    "  } phases[MAX_PHASES];\n"
    "} program;\n"
    "\n"
    "__attribute__((noinline)) static void launch(const program *p, void *const *buffers, const scalar *scalars,\n"
    "                                             char *scratch) {\n"
    "  for (int i = 0; i < p->n_phases; i++) {\n"
    "    i64 n_tasks = p->phases[i].n_tasks, parts = least(n_tasks, THREADS);\n"
    "#ifdef _OPENMP\n"
    "#pragma omp parallel for if (parts > 1)\n"
    "#endif\n"
    "    for (i64 part = 0; part < parts; part++) {\n"
    "      char *local = scratch + p->shared_bytes + part * p->local_bytes;\n"
    "      if (p->local_bytes) *(i64 *)local = 0;\n"
    "      p->phases[i].run(buffers, scalars, scratch, local, n_tasks * part / parts, n_tasks * (part + 1) / parts);\n"
    "    }\n"
    "  }\n"
    "}\n"
    "\n"
    "HELPER i64 greatest(i64 a, i64 b) { return a > b ? a : b; }\n"
    "HELPER i64 quotient(i64 a, i64 b) { return b == 0 ? 0 : a / b - (a % b != 0 && (a < 0) != (b < 0)); }\n"
    "HELPER i64 leftover(i64 a, i64 b) { return b == 0 ? 0 : a - quotient(a, b) * b; }\n";

typedef struct source_writer {
  tn_model *model;
  tn_unit kernels;
  tn_text programs, body;
  tn_map written;                   /* the programs that are in the text, each to its number plus one */
  size_t plan_bytes, scratch_bytes; /* the most that one plan and one kernel need */
  bool has_checks;
} source_writer;

/* `step` gives the meaning of the SCALARs; without one they are the function's variables. */
static tin_status write_index(tn_text *text, const tn_node *index, const tn_step_record *step) {
  static const char *const forms[TIN_OP_COUNT][2] = {
      [TIN_OP_ADD] = {"", " + "},        [TIN_OP_MUL] = {"", " * "},        [TIN_OP_FLOORDIV] = {"quotient", ", "},
      [TIN_OP_MOD] = {"leftover", ", "}, [TIN_OP_MAX] = {"greatest", ", "}, [TIN_OP_MIN] = {"least", ", "}};
  if (tn_is_fixed_scalar(index)) return tin_fail(TIN_ERR_UNSUPPORTED, "export: a tensor is split across ranks");
  if (index->op == TIN_OP_AXIS) {
    tn_text_add(text, "row");
    return TIN_OK;
  }
  if (index->op == TIN_OP_CONST || index->op == TIN_OP_SCALAR) {
    tn_scalar_record leaf = index->op == TIN_OP_CONST ? (tn_scalar_record){-1, tn_const_value(index)}
                            : step                    ? step->scalars[index->args[0]]
                                                      : (tn_scalar_record){(int)index->args[0]};
    if (leaf.variable >= 0) tn_text_add(text, "size%d", leaf.variable);
    if (leaf.variable < 0) tn_text_add(text, "(i64)%#" PRIx64 "ull", (uint64_t)leaf.value.i);
    return TIN_OK;
  }
  if (!forms[index->op][0]) return tin_fail(TIN_ERR_UNSUPPORTED, "export: a size uses %s", tin_op_name(index->op));
  tn_text_add(text, "%s(", forms[index->op][0]);
  TN_TRY(write_index(text, index->src[0], step));
  tn_text_add(text, "%s", forms[index->op][1]);
  TN_TRY(write_index(text, index->src[1], step));
  tn_text_add(text, ")");
  return TIN_OK;
}

static void write_address(source_writer *w, int allocation) {
  static const char *const bases[] = {[TN_SITE_INPUT] = "(void *)input",
                                      [TN_SITE_OUTPUT] = "output",
                                      [TN_SITE_WEIGHTS] = "(char *)weights + ",
                                      [TN_SITE_WORKSPACE] = "(char *)workspace + "};
  tn_text_add(&w->body, "%s%zu", bases[w->model->sites.at[allocation].kind], w->model->sites.at[allocation].at);
}

static tin_status write_program(source_writer *w, const tn_program *program, int number) {
  const tn_model *model = w->model;
  char name[128];
  snprintf(name, sizeof name, "%s_kernel%d", model->name, number);
  tn_cpu_code code = {0};
  tin_status status = tn_cpu_generate(&model->cpu, &program->job, name, &code);
  if (status == TIN_OK) tn_unit_append(&w->kernels, &code.unit);
  tn_unit_free(&code.unit);

  size_t shared = tn_export_aligned(code.shared_bytes), local = tn_export_aligned(code.local_bytes);
  w->scratch_bytes = TN_MAX(w->scratch_bytes, shared + (size_t)model->cpu.threads * local);
  tn_text_add(&w->programs, "static const program program%d = {%zu, %zu, %d, {", number, shared, local, code.n_phases);
  for (int i = 0; i < code.n_phases; i++) tn_text_add(&w->programs, "{%s_%d, %" PRId64 "}, ", name, i, code.n_tasks[i]);
  tn_text_add(&w->programs, "}};\n");
  return status;
}

static tin_status check_action(const tn_action *action) {
  if (action->kind == TN_ACTION_COPY || !tn_device_target(action->step->device)->host_memory)
    return tin_fail(TIN_ERR_UNSUPPORTED, "export: the function must run on the CPU alone, but uses %s",
                    tn_device_name(action->step->device));
  if (action->kind == TN_ACTION_HOST_CALL || (action->program->job.call && action->program->job.call->source))
    return tin_fail(TIN_ERR_UNSUPPORTED, "export: the function uses a custom kernel given as source or as a callback");
  return TIN_OK;
}

static void write_location(source_writer *w, const tn_step_record *step, tn_location location) {
  if (location.slot >= step->plan->n_slots) {
    tn_text_add(&w->body, "fault + %d", location.slot - step->plan->n_slots);
    return;
  }
  if (location.slot >= 0 && location.offset > 0) tn_text_add(&w->body, "%zu + (char *)", location.offset);
  if (location.slot >= 0) write_address(w, step->slots[location.slot]);
  if (location.slot < 0) tn_text_add(&w->body, "between + %zu", location.offset);
}

/* The names of an inner loop hide those of the loops around it. */
static tin_status write_jump(source_writer *w, const tn_step_record *step, const tn_action *action) {
  const tn_repetition *repetition = tn_repetition_of(action);
  if (action->kind == TN_ACTION_REPEAT) {
    tn_text_add(&w->body, "  }\n");
    return TIN_OK;
  }
  tn_text_add(&w->body, "  for (i64 trips = ");
  TN_TRY(write_index(&w->body, step->plan->scalars.at[action->first_scalar], step));
  tn_text_add(&w->body, ", trip = 0; trip < trips");
  if (repetition->is_tested) {
    tn_text_add(&w->body, " && %s*(const char *)(", repetition->is_negated ? "!" : "");
    write_location(w, step, step->plan->locations.at[action->first_location]);
    tn_text_add(&w->body, ")");
  }
  tn_text_add(&w->body, "; trip++) {\n  const i64 row = %s;\n", repetition->is_reversed ? "trips - 1 - trip" : "trip");
  return TIN_OK;
}

static tin_status write_launch(source_writer *w, const tn_step_record *step, const tn_action *action) {
  TN_TRY(check_action(action));
  intptr_t number = (intptr_t)tn_map_get(&w->written, action->program) - 1;
  if (number < 0) {
    number = (intptr_t)w->written.count;
    if (!tn_map_set(&w->written, action->program, (void *)(number + 1))) return TIN_ERR_MEMORY;
    TN_TRY(write_program(w, action->program, (int)number));
  }

  tn_text_add(&w->body, "  launch(&program%d, (void *[]){", (int)number);
  for (int i = 0; i < action->step->n_buffers; i++) {
    if (i > 0) tn_text_add(&w->body, ", ");
    write_location(w, step, step->plan->locations.at[action->first_location + i]);
  }
  tn_text_add(&w->body, "}, %s", action->step->n_scalars ? "(scalar[]){" : "0");
  for (int i = 0; i < action->step->n_scalars; i++) {
    tn_text_add(&w->body, "{");
    TN_TRY(write_index(&w->body, step->plan->scalars.at[action->first_scalar + i], step));
    tn_text_add(&w->body, "}%s", i + 1 < action->step->n_scalars ? ", " : "}");
  }
  tn_text_add(&w->body, ", scratch);\n");
  return TIN_OK;
}

/* Checks those that are due once `n_found` sizes are found. */
static tin_status write_requirements(source_writer *w, int n_found) {
  const tn_recording *recording = w->model->recording;
  for (int i = tn_first_requirement(recording, n_found); i < tn_first_requirement(recording, n_found + 1); i++) {
    tn_text_add(&w->body, "  if (");
    TN_TRY(write_index(&w->body, recording->requirements.at[i], NULL));
    tn_text_add(&w->body, " < 0) return %s_bad_size;\n", w->model->name);
  }
  return TIN_OK;
}

static tin_status write_found_sizes(source_writer *w, int step) {
  const tn_model *model = w->model;
  for (int i = 0; i < model->recording->found_sizes.count; i++) {
    const tn_found_size *found = &model->recording->found_sizes.at[i];
    int number = model->trace.variables.count + i;
    if (found->step != step) continue;
    tn_text_add(&w->body, "  const i64 size%d = *(const i64 *)(", number);
    write_address(w, found->allocation);
    tn_text_add(&w->body, ");\n  if (size%d < 0 || size%d > %" PRId64 ") return %s_bad_size;\n", number, number,
                found->most, model->name);
    TN_TRY(write_requirements(w, i + 1));
  }
  return TIN_OK;
}

static tin_status write_shapes(source_writer *w) {
  for (int i = 0; i < w->model->outputs.count; i++) {
    const tn_port *port = &w->model->outputs.at[i];
    for (int axis = 0; tn_reports_shape(w->model, port) && axis < port->form->rank; axis++) {
      const tn_node *size = tn_index(port->form->shape[axis]);
      tn_text_add(&w->body, "  shape%d[%d] = ", port->number, axis);
      TN_TRY(size ? write_index(&w->body, size, NULL) : TIN_ERR_MEMORY);
      tn_text_add(&w->body, ";\n");
    }
  }
  return TIN_OK;
}

static tin_status write_size_checks(source_writer *w) {
  const tn_model *model = w->model;
  for (int i = 0; i < model->trace.variables.count; i++) {
    const int64_t *bounds = model->trace.variables.at[i]->args;
    tn_text_add(&w->body, "  if (size%d < %" PRId64 " || size%d > %" PRId64 ") return %s_bad_size;\n", i, bounds[0], i,
                bounds[1], model->name);
  }
  return write_requirements(w, 0);
}

static tin_status write_body(source_writer *w) {
  const tn_model *model = w->model;
  TN_TRY(write_size_checks(w));
  for (int i = 0; i < model->recording->steps.count; i++) {
    const tn_step_record *step = &model->steps[i];
    const tn_plan *plan = step->plan;
    if (plan->workspaces.count > 1) return tin_fail(TIN_ERR_UNSUPPORTED, "export: the function uses several devices");
    if (plan->workspaces.count) w->plan_bytes = TN_MAX(w->plan_bytes, tn_export_aligned(plan->workspaces.at[0].bytes));
    for (const tn_action *action = plan->actions.at; action < plan->actions.at + plan->actions.count; action++)
      TN_TRY(tn_is_jump(action) ? write_jump(w, step, action) : write_launch(w, step, action));
    if (plan->record_device >= 0)
      tn_text_add(&w->body, "  if (fault[0]) return fault[0] %% %d == %d ? %s_bad_index : %s_bad_value;\n",
                  TN_CHECK_KINDS, TN_CHECK_POSITION, model->name, model->name);
    w->has_checks |= plan->record_device >= 0;
    TN_TRY(write_found_sizes(w, i));
  }
  TN_TRY(write_shapes(w));
  for (int i = 0; i < model->carries.count; i++) {
    tn_text_add(&w->body, "  __builtin_memcpy(");
    write_address(w, model->carries.at[i].to);
    tn_text_add(&w->body, ", ");
    write_address(w, model->carries.at[i].from);
    tn_text_add(&w->body, ", %zu);\n", model->carries.at[i].bytes);
  }
  return w->kernels.text.failed || w->programs.failed || w->body.failed ? TIN_ERR_MEMORY : TIN_OK;
}

static const char *text_of(const tn_text *text) { return text->at ? text->at : ""; }

static tin_status assemble(source_writer *w, tn_text *source) {
  tn_model *model = w->model;
  size_t between = model->workspace_bytes, scratch = between + w->plan_bytes;
  model->workspace_bytes = TN_MAX(scratch + w->scratch_bytes, TN_EXPORT_ALIGNMENT);

  tn_text_add(source, "/* Generated by Tinsmith %s. See %s.h. */\n#include \"%s.h\"\n\n", TIN_VERSION, model->name,
              model->name);
  tn_text_add(source, "%s", quiet);
  TN_TRY(tn_write_file(source, TN_DIALECT_C, &w->kernels, false));
  tn_text_add(source, "\nenum { THREADS = %d, MAX_PHASES = %d };\n%s\n%s\n", model->cpu.threads, TN_MAX_PHASES,
              launcher, text_of(&w->programs));

  tn_digest digest = {0};
  tn_digest_bytes(&digest, text_of(&w->kernels.text), w->kernels.text.length);
  tn_digest_bytes(&digest, text_of(&w->body), w->body.length);
  model->identity = digest.word[0];

  tn_model_signature(model, source);
  tn_text_add(
      source,
      " {\n"
      "  if (!weights || !workspace || ((uintptr_t)weights | (uintptr_t)workspace) %% %d) return %s_bad_memory;\n"
      "  const uint64_t header[] = {%d, %#" PRIx64 "u};\n"
      "  if (weights_bytes != %s_weights_bytes || __builtin_memcmp(weights, \"" TN_WEIGHTS_MAGIC "\", 8) ||\n"
      "      __builtin_memcmp((const char *)weights + 8, header, sizeof header))\n"
      "    return %s_bad_weights;\n"
      "  char *between = (char *)workspace + %zu, *scratch = (char *)workspace + %zu;\n"
      "%s%s  return %s_ok;\n}\n",
      TN_EXPORT_ALIGNMENT, model->name, TN_WEIGHTS_VERSION, model->identity, model->name, model->name, between, scratch,
      w->has_checks ? "  i64 fault[3] = {0};\n" : "", text_of(&w->body), model->name);
  return TIN_OK;
}

tin_status tn_model_source(tn_model *model, tn_text *source) {
  source_writer w = {.model = model};
  tin_status status = write_body(&w);
  if (status == TIN_OK) status = assemble(&w, source);
  tn_unit_free(&w.kernels);
  tn_text_free(&w.programs);
  tn_text_free(&w.body);
  tn_map_free(&w.written);
  return status == TIN_OK && source->failed ? TIN_ERR_MEMORY : status;
}
