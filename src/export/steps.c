#include "export/steps.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "ir/index.h"
#include "runtime/repeat.h"

const char tn_step_declarations[] =
    "typedef struct {\n"
    "  void (*run)(void *const *buffers, const scalar *scalars, char *shared, char *local, i64 first, i64 last);\n"
    "  i64 n_tasks;\n"
    "} phase;\n"
    "\n"
    "typedef struct {\n"
    "  i64 shared_bytes, local_bytes, n_phases;\n"
    "  const phase *phases;\n"
    "} program;\n"
    "\n"
    "HELPER i64 greatest(i64 a, i64 b) { return a > b ? a : b; }\n"
    "HELPER i64 quotient(i64 a, i64 b) { return b == 0 ? 0 : a / b - (a % b != 0 && (a < 0) != (b < 0)); }\n"
    "HELPER i64 leftover(i64 a, i64 b) { return b == 0 ? 0 : a - quotient(a, b) * b; }\n"
    "HELPER i64 padded(i64 bytes) { return (greatest(bytes, 0) + 255) / 256 * 256; }\n";

static void note(tn_step_writer *w, tin_status status) {
  if (w->status == TIN_OK) w->status = status;
}

tin_status tn_step_writer_status(const tn_step_writer *w) {
  return w->status == TIN_OK && w->body.failed ? TIN_ERR_MEMORY : w->status;
}

void tn_step_writer_free(tn_step_writer *w) {
  tn_text_free(&w->body);
  tn_arena_free(&w->arena);
  tn_free(w->programs.at);
  tn_map_free(&w->program_numbers);
  tn_map_free(&w->sizes);
}

const char *tn_spell(tn_step_writer *w, const char *format, ...) {
  va_list arguments, again;
  va_start(arguments, format);
  va_copy(again, arguments);
  size_t bytes = (size_t)vsnprintf(NULL, 0, format, arguments) + 1;
  char *text = TN_ARENA_NEW(&w->arena, char, bytes);
  if (text) vsnprintf(text, bytes, format, again);
  if (!text) note(w, TIN_ERR_MEMORY);
  va_end(again);
  va_end(arguments);
  return text ? text : "";
}

/* Sizes. */

static const char *refuse_size(tn_step_writer *w, const char *cause) {
  if (w->status == TIN_OK) w->status = tin_fail(TIN_ERR_UNSUPPORTED, "export: a size uses %s", cause);
  return "0";
}

static const char *spell_number(tn_step_writer *w, int64_t value) {
  if (value >= 0 && value <= INT32_MAX) return tn_spell(w, "%" PRId64, value);
  return tn_spell(w, "(i64)%#" PRIx64 "ull", (uint64_t)value);
}

static const char *spell_leaf(tn_step_writer *w, const tn_node *leaf, const tn_step_record *step) {
  const tn_nodes *variables = &w->model->trace.variables;
  if (leaf->op == TIN_OP_AXIS) return "row";
  if (leaf->op == TIN_OP_CONST) return spell_number(w, tn_const_value(leaf).i);
  for (int i = 0; i < variables->count; i++)
    if (variables->at[i] == leaf) return tn_spell(w, "size%d", i);
  if (leaf->op != TIN_OP_SCALAR || tn_is_fixed_scalar(leaf))
    return refuse_size(w, "a rank's number, or an unknown variable");
  tn_scalar_record scalar = step ? step->scalars[leaf->args[0]] : (tn_scalar_record){(int)leaf->args[0]};
  return scalar.variable >= 0 ? tn_spell(w, "size%d", scalar.variable) : spell_number(w, scalar.value.i);
}

/* `step` gives the meaning of the SCALARs; without one they are the function's variables. */
static const char *spell_index(tn_step_writer *w, tn_map *known, const tn_node *index, const tn_step_record *step) {
  static const char *const forms[TIN_OP_COUNT][3] = {
      [TIN_OP_ADD] = {"", " + "},         [TIN_OP_MUL] = {"", " * "},        [TIN_OP_FLOORDIV] = {"quotient", ", "},
      [TIN_OP_MOD] = {"leftover", ", "},  [TIN_OP_MAX] = {"greatest", ", "}, [TIN_OP_MIN] = {"least", ", "},
      [TIN_OP_LT] = {"", " < "},          [TIN_OP_LE] = {"", " <= "},        [TIN_OP_EQ] = {"", " == "},
      [TIN_OP_NE] = {"", " != "},         [TIN_OP_AND] = {"", " & "},        [TIN_OP_OR] = {"", " | "},
      [TIN_OP_WHERE] = {"", " ? ", " : "}};
  if (!index) return note(w, TIN_ERR_MEMORY), "0";
  if (index->n_src == 0) return spell_leaf(w, index, step);
  const char *name = tn_map_get(known, index), *const *form = forms[index->op], *operands[3] = {"", "", ""};
  if (name) return name;
  if (!form[0] || tin_dtype_is_float(index->src[0]->dtype)) return refuse_size(w, tin_op_name(index->op));
  for (int i = 0; i < index->n_src; i++) operands[i] = spell_index(w, known, index->src[i], step);
  name = tn_spell(w, "n%d", w->n_sizes++);
  tn_text_add(&w->body, "  const i64 %s = %s((i64)%s%s%s%s%s);\n", name, form[0], operands[0], form[1], operands[1],
              form[2] ? form[2] : "", operands[2]);
  if (!tn_map_set(known, index, (void *)name)) note(w, TIN_ERR_MEMORY);
  return name;
}

const char *tn_spell_size(tn_step_writer *w, const tn_node *size) { return spell_index(w, &w->sizes, size, NULL); }

const char *tn_spell_dim(tn_step_writer *w, tin_dim dim) { return tn_spell_size(w, tn_index(dim)); }

void tn_forget_sizes(tn_step_writer *w) {
  tn_map_free(&w->sizes);
  w->sizes = (tn_map){0};
}

/* A plan. */

typedef struct plan_writer {
  tn_step_writer *w;
  const tn_step_record *step;
  const tn_plan *plan;
  const char *const *slots;
  bool is_fitted;
  tn_map sizes;
} plan_writer;

static const char *spell_scalar(plan_writer *p, int number) {
  return spell_index(p->w, &p->sizes, p->plan->scalars.at[number], p->step);
}

static const char *spell_location(const plan_writer *p, int number) {
  const tn_location *place = &p->plan->locations.at[number];
  if (place->slot >= p->plan->n_slots) return tn_spell(p->w, "fault + %d", place->slot - p->plan->n_slots);
  const char *base = place->slot >= 0 ? p->slots[place->slot] : "between";
  size_t offset = place->offset;
  if (place->slot < 0 && p->is_fitted) {
    if (place->bytes == 0) return base;
    base = tn_spell(p->w, "between + at%zu", place->start);
    offset -= place->start;
  }
  return offset ? tn_spell(p->w, "%s + %zu", base, offset) : base;
}

typedef struct boundary {
  size_t offset;
  bool is_start;
  const tn_location *place;
} boundary;

static int compare_boundaries(const void *first, const void *second) {
  const boundary *a = first, *b = second;
  if (a->offset != b->offset) return a->offset < b->offset ? -1 : 1;
  if (a->is_start != b->is_start) return a->is_start ? 1 : -1;
  if (a->place->temporary != b->place->temporary) return a->place->temporary - b->place->temporary;
  return (a->place > b->place) - (a->place < b->place);
}

/* As in runtime/temporaries.c: each temporary moves down as far as those that ended below it allow. */
static void write_workspace(plan_writer *p, int block) {
  tn_step_writer *w = p->w;
  boundary *all = TN_ARENA_NEW(&w->arena, boundary, 2 * p->plan->locations.count);
  int count = 0;
  if (!all) note(w, TIN_ERR_MEMORY);
  for (int i = 0; all && i < p->plan->locations.count; i++) {
    const tn_location *place = &p->plan->locations.at[i];
    if (place->slot >= 0 || place->bytes == 0) continue;
    all[count++] = (boundary){place->start, true, place};
    all[count++] = (boundary){place->start + place->bytes, false, place};
  }
  if (count > 0) qsort(all, (size_t)count, sizeof *all, compare_boundaries);
  tn_text_add(&w->body, "  i64 top = 0;\n");
  for (int i = 0; i < count; i++) {
    const tn_location *place = all[i].place;
    bool repeats = i > 0 && all[i - 1].offset == all[i].offset && all[i - 1].is_start == all[i].is_start &&
                   all[i - 1].place->start == place->start;
    if (all[i].is_start && !repeats) tn_text_add(&w->body, "  const i64 at%zu = top;\n", place->start);
    if (all[i].is_start || (repeats && all[i - 1].place->size == place->size)) continue;
    const char *bytes =
        place->size ? spell_index(w, &p->sizes, place->size, p->step) : tn_spell(w, "%zu", place->bytes);
    tn_text_add(&w->body, "  top = greatest(top, at%zu + padded(%s));\n", place->start, bytes);
  }
  tn_text_add(&w->body, "  char *between = context->take(context, %d, top);\n  if (!between) return %s_bad_memory;\n",
              block, w->model->name);
}

/* The names of an inner loop hide those of the loops around it. */
static void write_jump(plan_writer *p, const tn_action *action) {
  tn_text *body = &p->w->body;
  const tn_repetition *repetition = tn_repetition_of(action);
  if (action->kind == TN_ACTION_REPEAT) {
    tn_text_add(body, "  }\n");
    return;
  }
  tn_text_add(body, "  for (i64 trips = %s, trip = 0; trip < trips", spell_scalar(p, action->first_scalar));
  if (repetition->is_tested)
    tn_text_add(body, " && %s*(const char *)(%s)", repetition->is_negated ? "!" : "",
                spell_location(p, action->first_location));
  tn_text_add(body, "; trip++) {\n  const i64 row = %s;\n", repetition->is_reversed ? "trips - 1 - trip" : "trip");
}

static tin_status check_action(const tn_action *action) {
  if (action->kind == TN_ACTION_COPY || !tn_device_target(action->step->device)->host_memory)
    return tin_fail(TIN_ERR_UNSUPPORTED, "export: the function must run on the CPU alone, but uses %s",
                    tn_device_name(action->step->device));
  if (action->kind == TN_ACTION_HOST_CALL || (action->program->job.call && action->program->job.call->source))
    return tin_fail(TIN_ERR_UNSUPPORTED, "export: the function uses a custom kernel given as source or as a callback");
  return TIN_OK;
}

/* The braces let the arrays of all launches share their room on the stack. */
static void write_launch(plan_writer *p, const tn_action *action) {
  tn_step_writer *w = p->w;
  if (w->status != TIN_OK || (w->status = check_action(action)) != TIN_OK) return;
  intptr_t number = (intptr_t)tn_map_get(&w->program_numbers, action->program) - 1;
  if (number < 0) {
    number = w->programs.count;
    if (!TN_PUSH(&w->programs, action->program) ||
        !tn_map_set(&w->program_numbers, action->program, (void *)(number + 1)))
      note(w, TIN_ERR_MEMORY);
  }
  tn_text_add(&w->body, "  { launch(context, programs + %d, (void *[]){", (int)number);
  for (int i = 0; i < action->step->n_buffers; i++)
    tn_text_add(&w->body, "%s%s", i ? ", " : "", spell_location(p, action->first_location + i));
  tn_text_add(&w->body, "}, %s", action->step->n_scalars ? "(scalar[]){" : "0");
  for (int i = 0; i < action->step->n_scalars; i++)
    tn_text_add(&w->body, "{%s}%s", spell_scalar(p, action->first_scalar + i),
                i + 1 < action->step->n_scalars ? ", " : "}");
  tn_text_add(&w->body, "); }\n");
}

void tn_write_plan(tn_step_writer *w, const tn_step_record *step, const tn_plan *plan, const char *const *slots,
                   int block) {
  plan_writer p = {w, step, plan, slots, block >= 0};
  if (plan->workspaces.count > 1 && w->status == TIN_OK)
    w->status = tin_fail(TIN_ERR_UNSUPPORTED, "export: the function uses several devices");
  tn_text_add(&w->body, "  {\n");
  for (int i = 0; i < plan->scalars.count; i++) spell_scalar(&p, i); /* declared outside of any loop */
  if (p.is_fitted) write_workspace(&p, block);
  for (const tn_action *action = plan->actions.at; action < plan->actions.at + plan->actions.count; action++)
    (tn_is_jump(action) ? write_jump : write_launch)(&p, action);
  tn_text_add(&w->body, "  }\n");
  tn_map_free(&p.sizes);
}

/* Around the plans. */

/* Checks those that are due once `n_found` sizes are found. */
static void write_requirements(tn_step_writer *w, int n_found) {
  const tn_recording *recording = w->model->recording;
  for (int i = tn_first_requirement(recording, n_found); i < tn_first_requirement(recording, n_found + 1); i++)
    tn_text_add(&w->body, "  if (%s < 0) return %s_bad_size;\n", tn_spell_size(w, recording->requirements.at[i]),
                w->model->name);
}

void tn_write_size_checks(tn_step_writer *w, const char *failure) {
  const tn_nodes *variables = &w->model->trace.variables;
  for (int i = 0; i < variables->count; i++)
    tn_text_add(&w->body, "  if (size%d < %" PRId64 " || size%d > %" PRId64 ") return %s_%s;\n", i,
                variables->at[i]->args[0], i, variables->at[i]->args[1], w->model->name, failure);
}

void tn_write_requirements(tn_step_writer *w) { write_requirements(w, 0); }

void tn_write_step_end(tn_step_writer *w, int number, const char *const *addresses) {
  const tn_model *model = w->model;
  if (model->recording->steps.at[number].plan->record_device >= 0)
    tn_text_add(&w->body, "  if (fault[0]) return fault[0] %% %d == %d ? %s_bad_index : %s_bad_value;\n",
                TN_CHECK_KINDS, TN_CHECK_POSITION, model->name, model->name);
  for (int i = 0; i < model->recording->found_sizes.count; i++) {
    const tn_found_size *found = &model->recording->found_sizes.at[i];
    int size = model->trace.variables.count + i;
    if (found->step != number) continue;
    tn_text_add(&w->body, "  const i64 size%d = *(const i64 *)(%s);\n", size, addresses[found->allocation]);
    tn_text_add(&w->body, "  if (size%d < 0 || size%d > %" PRId64 ") return %s_bad_size;\n", size, size, found->most,
                model->name);
    write_requirements(w, i + 1);
  }
}

void tn_write_carries(tn_step_writer *w, const char *const *addresses) {
  for (int i = 0; i < w->model->carries.count; i++) {
    const tn_carry *carry = &w->model->carries.at[i];
    tn_text_add(&w->body, "  __builtin_memcpy(%s, %s, %zu);\n", addresses[carry->to], addresses[carry->from],
                carry->bytes);
  }
}

/* Kernels. */

tin_status tn_generate_kernels(const tn_step_writer *w, const tn_cpu *cpu, const char *prefix, tn_kernels *kernels) {
  *kernels = (tn_kernels){0};
  tn_text_add(&kernels->table, "{\n");
  for (int number = 0; number < w->programs.count; number++) {
    char name[128];
    snprintf(name, sizeof name, "%skernel%d", prefix, number);
    tn_cpu_code code = {0};
    tin_status status = tn_cpu_generate(cpu, &w->programs.at[number]->job, name, &code);
    if (status == TIN_OK) tn_unit_append(&kernels->unit, &code.unit);
    tn_unit_free(&code.unit);
    TN_TRY(status);

    size_t shared = tn_export_aligned(code.shared_bytes), local = tn_export_aligned(code.local_bytes);
    kernels->scratch_bytes = TN_MAX(kernels->scratch_bytes, shared + (size_t)cpu->threads * local);
    tn_text_add(&kernels->table, "    {%zu, %zu, %d, (const phase[]){", shared, local, code.n_phases);
    for (int i = 0; i < code.n_phases; i++)
      tn_text_add(&kernels->table, "{%s_%d, %" PRId64 "}, ", name, i, code.n_tasks[i]);
    tn_text_add(&kernels->table, "%s}},\n", code.n_phases ? "" : "{0, 0}");
  }
  tn_text_add(&kernels->table, "%s}", w->programs.count ? "" : "{0, 0, 0, 0}");
  return kernels->unit.text.failed || kernels->table.failed ? TIN_ERR_MEMORY : TIN_OK;
}

void tn_kernels_free(tn_kernels *kernels) {
  tn_unit_free(&kernels->unit);
  tn_text_free(&kernels->table);
}
