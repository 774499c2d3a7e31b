/* Writes NAME.c: the kernels that the CPU back end would compile, in a *part* for each instruction set, and one
 * function that picks a part and launches its kernels in order. */
#include <inttypes.h>
#include <string.h>

#include "export/steps.h"

/* Precedes the kernels. Only static functions pass vectors, so a CPU with narrower ones does no harm to any ABI. */
static const char quiet[] = "#pragma GCC diagnostic ignored \"-Wpragmas\"\n"
                            "#ifdef __clang__\n#pragma clang diagnostic ignored \"-Wunknown-warning-option\"\n#endif\n"
                            "#pragma GCC diagnostic ignored \"-Wpsabi\"\n"
                            "#pragma GCC diagnostic ignored \"-Wsign-compare\"\n"
                            "#pragma GCC diagnostic ignored \"-Wunused-function\"\n"
                            "#pragma GCC diagnostic ignored \"-Wunused-parameter\"\n"
                            "#pragma GCC diagnostic ignored \"-Wunused-variable\"\n\n";

static const char launcher[] =
    "__attribute__((noinline)) static void launch(char *scratch, const program *p, void *const *buffers,\n"
    "                                             const scalar *scalars) {\n"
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
    "}\n";

typedef struct part {
  const tn_named_set *set;
  tn_cpu cpu;
} part;

typedef struct source_writer {
  tn_model *model;
  tn_step_writer steps;
  part parts[TN_N_NAMED_SETS]; /* the quickest first. The last is built wherever the others do not serve */
  int n_parts;
  size_t plan_bytes, scratch_bytes; /* the most that one plan and one kernel need */
} source_writer;

/* The function's body. */

static const char **spell_addresses(source_writer *s) {
  static const char *const bases[] = {[TN_SITE_INPUT] = "(char *)input",
                                      [TN_SITE_OUTPUT] = "(char *)output",
                                      [TN_SITE_WEIGHTS] = "(char *)weights + ",
                                      [TN_SITE_WORKSPACE] = "(char *)workspace + "};
  const tn_site *sites = s->model->sites.at;
  const char **addresses = TN_SCRATCH(const char *, s->model->sites.count);
  for (int i = 0; addresses && i < s->model->sites.count; i++)
    addresses[i] = tn_spell(&s->steps, "%s%zu", bases[sites[i].kind], sites[i].at);
  return addresses;
}

static tin_status write_body(source_writer *s) {
  const tn_model *model = s->model;
  tn_step_writer *w = &s->steps;
  const char **addresses = spell_addresses(s);
  if (!addresses) return TIN_ERR_MEMORY;
  tn_write_size_checks(w, "bad_size");
  tn_write_requirements(w);
  for (int i = 0; i < model->recording->steps.count; i++) {
    const tn_step_record *step = &model->recording->steps.at[i];
    const char **slots = TN_SCRATCH(const char *, step->n_slots);
    if (!slots) return TIN_ERR_MEMORY;
    for (int slot = 0; slot < step->n_slots; slot++) slots[slot] = addresses[step->slots[slot]];
    if (step->plan->workspaces.count)
      s->plan_bytes = TN_MAX(s->plan_bytes, tn_export_aligned(step->plan->workspaces.at[0].bytes));
    tn_write_plan(w, step, step->plan, slots, -1);
    tn_write_step_end(w, i, addresses);
  }
  for (const tn_port *port = model->outputs.at; port < model->outputs.at + model->outputs.count; port++)
    for (int axis = 0; tn_reports_shape(model, port) && axis < port->form->rank; axis++)
      tn_text_add(&w->body, "  shape%d[%d] = %s;\n", port->number, axis, tn_spell_dim(w, port->form->shape[axis]));
  tn_write_carries(w, addresses);
  return tn_step_writer_status(w);
}

/* Parts. */

static tin_status digest_kernels(const source_writer *s, const tn_cpu *cpu, tn_digest *digest) {
  tn_kernels kernels;
  tin_status status = tn_generate_kernels(&s->steps, cpu, "", &kernels);
  *digest = (tn_digest){0};
  tn_digest_bytes(digest, tn_text_of(&kernels.unit.text), kernels.unit.text.length);
  tn_kernels_free(&kernels);
  return status;
}

/* A set whose further instructions no kernel uses gets no part. */
static tin_status choose_parts(source_writer *s, const tn_targets *targets) {
  const tn_named_set *last = targets->sets[targets->count - 1], *portable = &tn_named_sets[TN_N_NAMED_SETS - 1];
  if (tn_find_sole_cpu(targets, &s->parts[0].cpu)) {
    s->parts[s->n_parts++].set = last;
    return TIN_OK;
  }
  tn_digest digest, previous = {0};
  for (int i = 0; i < targets->count; i++) {
    part next = {targets->sets[i], tn_target_cpu(targets, i)};
    if (!next.set->is_built) continue;
    TN_TRY(digest_kernels(s, &next.cpu, &digest));
    bool is_kin = s->n_parts > 0 && strcmp(s->parts[s->n_parts - 1].set->family, next.set->family) == 0;
    if (is_kin && tn_digest_equal(digest, previous)) s->n_parts--;
    s->parts[s->n_parts++] = next;
    previous = digest;
  }
  if (last != portable)
    s->parts[s->n_parts++] = (part){portable, tn_target_cpu(&(tn_targets){{portable}, 1, targets->threads}, 0)};
  return TIN_OK;
}

/* A part is built unless the compiler's flags already demand a quicker one. */
static void write_conditions(const source_writer *s, tn_text *source) {
  for (int i = 0; s->n_parts > 1 && i < s->n_parts; i++) {
    tn_text_add(source, "#if %s", s->parts[i].set->is_built);
    for (int j = 0; j < i; j++)
      tn_text_add(source, " && !(%s && %s)", s->parts[j].set->is_built, s->parts[j].set->is_given);
    tn_text_add(source, "\n#define BUILDS_%s\n#endif\n", s->parts[i].set->name);
  }
}

static void begin_target(const tn_named_set *set, tn_text *source) {
  tn_text_add(source,
              "#ifdef __clang__\n#pragma clang attribute push(__attribute__((target(\"%s\"))), apply_to = function)\n"
              "#else\n#pragma GCC push_options\n#pragma GCC target(\"%s\")\n#endif\n",
              set->target, set->target);
  for (const char *macro = set->macros; *macro; macro += *macro == ' ') {
    int length = (int)strcspn(macro, " ");
    tn_text_add(source, "#undef %.*s\n#define %.*s 1\n", length, macro, length, macro);
    macro += length;
  }
}

static tin_status write_part(source_writer *s, const part *p, tn_digest *identity, tn_text *source) {
  const char *name = p->set->name;
  bool is_alone = s->n_parts == 1;
  tn_kernels kernels;
  tin_status status =
      tn_generate_kernels(&s->steps, &p->cpu, tn_spell(&s->steps, "%s_%s_", s->model->name, name), &kernels);
  if (!is_alone) tn_text_add(source, "\n#ifdef BUILDS_%s\n", name);
  if (!is_alone && p->set->target) begin_target(p->set, source);
  if (status == TIN_OK) status = tn_write_part(source, &kernels.unit, is_alone ? NULL : name);
  if (!is_alone && p->set->target)
    tn_text_add(source, "#ifdef __clang__\n#pragma clang attribute pop\n#else\n#pragma GCC pop_options\n#endif\n");
  tn_text_add(source, "static const program %s_programs[] = %s;\n%s", name, tn_text_of(&kernels.table),
              is_alone ? "" : "#endif\n");
  s->scratch_bytes = TN_MAX(s->scratch_bytes, kernels.scratch_bytes);
  tn_digest_bytes(identity, tn_text_of(&kernels.unit.text), kernels.unit.text.length);
  tn_kernels_free(&kernels);
  return status;
}

/* The body of a function that returns the name of the part that runs, between `before` and `after`. */
static void write_choice(const source_writer *s, const char *before, const char *after, tn_text *source) {
  for (int i = 0; i < s->n_parts; i++) {
    const tn_named_set *set = s->parts[i].set;
    if (s->n_parts == 1) {
      tn_text_add(source, "  return %s%s%s;\n", before, set->name, after);
      return;
    }
    tn_text_add(source, "#ifdef BUILDS_%s\n", set->name);
    if (set->is_present) tn_text_add(source, "  __builtin_cpu_init();\n  if (%s)\n  ", set->is_present);
    tn_text_add(source, "  return %s%s%s;\n#endif\n", before, set->name, after);
  }
  tn_text_add(source, "  __builtin_trap(); /* the processor lacks what the compiler's flags demand */\n");
}

/* The whole. */

static void write_function(const source_writer *s, size_t between, tn_text *source) {
  const tn_model *model = s->model;
  tn_model_signature(model, NULL, source);
  tn_text_add(
      source,
      " {\n"
      "  if (!weights || !workspace || ((uintptr_t)weights | (uintptr_t)workspace) %% %d) return %s_bad_memory;\n"
      "  const uint64_t header[] = {%d, %#" PRIx64 "u};\n"
      "  if (weights_bytes != %s_weights_bytes || __builtin_memcmp(weights, \"" TN_WEIGHTS_MAGIC "\", 8) ||\n"
      "      __builtin_memcmp((const char *)weights + 8, header, sizeof header))\n"
      "    return %s_bad_weights;\n"
      "  const program *programs = choose_programs();\n"
      "  char *between = (char *)workspace + %zu, *context = (char *)workspace + %zu;\n"
      "  i64 fault[3] = {0};\n"
      "%s  return %s_ok;\n}\n",
      TN_EXPORT_ALIGNMENT, model->name, TN_WEIGHTS_VERSION, model->identity, model->name, model->name, between,
      between + s->plan_bytes, tn_text_of(&s->steps.body), model->name);
}

static tin_status write_source(source_writer *s, const tn_targets *targets, tn_text *source) {
  tn_model *model = s->model;
  TN_TRY(write_body(s));
  TN_TRY(choose_parts(s, targets));
  tn_text_add(source, "/* Generated by Tinsmith %s. See %s.h. */\n#include \"%s.h\"\n\n%s", TIN_VERSION, model->name,
              model->name, quiet);
  TN_TRY(tn_write_file(source, TN_DIALECT_C, &(tn_unit){0}, false));
  tn_text_add(source, "enum { THREADS = %d };\n\n%s\n%s\n", targets->threads, tn_step_declarations, launcher);
  write_conditions(s, source);

  /* From the slowest on, since a part turns on the macros of its instructions for good. */
  tn_digest identity = {0};
  for (int i = s->n_parts - 1; i >= 0; i--) TN_TRY(write_part(s, &s->parts[i], &identity, source));
  tn_digest_bytes(&identity, tn_text_of(&s->steps.body), s->steps.body.length);
  model->identity = identity.word[0];

  tn_text_add(source, "\nconst char *%s_instruction_set(void) {\n", model->name);
  write_choice(s, "\"", "\"", source);
  tn_text_add(source, "}\n\nstatic const program *choose_programs(void) {\n");
  write_choice(s, "", "_programs", source);
  tn_text_add(source, "}\n\n");
  size_t between = model->workspace_bytes;
  model->workspace_bytes = TN_MAX(between + s->plan_bytes + s->scratch_bytes, TN_EXPORT_ALIGNMENT);
  write_function(s, between, source);
  return source->failed ? TIN_ERR_MEMORY : tn_step_writer_status(&s->steps);
}

tin_status tn_model_source(tn_model *model, const tn_targets *targets, tn_text *source) {
  source_writer s = {model, {model}};
  tin_status status = write_source(&s, targets, source);
  tn_step_writer_free(&s.steps);
  return status;
}
