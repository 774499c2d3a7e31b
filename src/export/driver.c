/* Writes the source of a compiled model: the kernels, a function for each variant that launches them, and one that
 * prepares the constants.
 *
 * Each plan is split as it would be at run time (runtime/constants.h). Its setup depends on the instruction set, since
 * weights are packed for the tiles, so the file holds the plain weights and the setup runs at load. */
#include "export/driver.h"

#include <inttypes.h>

#include "compiled/format.h"
#include "export/steps.h"
#include "runtime/constants.h"

/* As in compiled/format.h. */
static const char interface[] =
    "enum { model_ok, model_bad_memory, model_bad_weights, model_bad_size, model_bad_index, model_bad_value, "
    "model_not_compiled };\n"
    "typedef struct host host;\n"
    "struct host {\n"
    "  void (*launch)(host *, const program *, void *const *buffers, const scalar *scalars);\n"
    "  char *(*take)(host *, i64 block, i64 bytes);\n"
    "  char *(*hold)(host *, i64 constant, i64 bytes);\n"
    "  void (*drop)(host *, i64 constant);\n"
    "  char **constants;\n"
    "  const void **inputs;\n"
    "  const i64 **input_shapes;\n"
    "  i64 **output_shapes;\n"
    "  i64 fault[3];\n"
    "};\n"
    "typedef struct {\n"
    "  i64 n_constants, n_blocks, n_programs;\n"
    "  const program *programs;\n"
    "  int (*prepare)(host *), (*run)(host *);\n"
    "} model_code;\n"
    "#define launch(context, ...) context->launch(context, __VA_ARGS__)\n"
    /* Straight lines of calls, which would take long to optimize and gain nothing. */
    "#ifdef __clang__\n#define DRIVER __attribute__((optnone, noinline)) static int\n"
    "#else\n#define DRIVER __attribute__((optimize(\"O0\"))) static int\n#endif\n";

typedef struct driver {
  const tn_variants *variants;
  const tn_cpu *cpu;
  tn_step_writer steps; /* its body is that of the variants, */
  tn_text setup;        /* and at times this one */
  bool *is_resident;    /* for each weight: runs read it as it is */
  TN_LIST(tn_digest) kept;
  int n_blocks;

  /* For each allocation of the current variant. */
  const char **addresses;
  int *weights; /* its number, or -1 */
  bool *is_taken;
} driver;

static int workspace_block(const driver *d) { return d->variants->at[0].outputs.count; }

static const char *spell_constant(driver *d, int number) {
  return tn_spell(&d->steps, "context->constants[%d]", number);
}

static void swap_bodies(driver *d) {
  tn_text other = d->steps.body;
  d->steps.body = d->setup;
  d->setup = other;
}

/* The setup. */

typedef struct keeping {
  driver *d;
  tn_setup setup;
  int *constants; /* the number of each kept result among the model's constants */
  bool *is_new;   /* for each action: it computes one for the first time */
} keeping;

static bool keep(void *context, int a) {
  keeping *k = context;
  tn_setup_action *action = &k->setup.actions[a];
  int known = 0;
  while (known < k->d->kept.count && !tn_digest_equal(k->d->kept.at[known], action->key)) known++;
  k->constants[action->kept = k->setup.n_kept++] = k->d->variants->weights.count + known;
  return !(k->is_new[a] = known == k->d->kept.count) || TN_PUSH(&k->d->kept, action->key);
}

/* For each slot of `step`, the weight that `plan` uses there, or -1. */
static int *find_weights_in_use(const driver *d, const tn_step_record *step, const tn_plan *plan) {
  uint8_t *uses = TN_SCRATCH(uint8_t, plan->n_slots);
  int *weights = uses ? TN_SCRATCH(int, step->n_slots) : NULL;
  if (weights) tn_find_slot_uses(plan, uses);
  for (int slot = 0; weights && slot < step->n_slots; slot++)
    weights[slot] = uses[slot] ? d->weights[step->slots[slot]] : -1;
  return weights;
}

static void write_hold(tn_text *text, int constant, size_t bytes) {
  tn_text_add(text, "  if (!context->hold(context, %d, %zu)) return model_bad_memory;\n", constant, bytes);
}

/* Computes the result of one action. What it packs does not depend on the sizes, so any will do. */
static tin_status write_setup(driver *d, const tn_step_record *step, const tn_setup *setup, int action, int constant,
                              const char *const *slots) {
  const tn_model *model = d->steps.model;
  tn_text *text = &d->steps.body;
  bool *wanted = TN_SCRATCH(bool, setup->plan->actions.count);
  if (wanted) wanted[action] = true;
  const tn_plan *plan = wanted ? tn_setup_plan(setup, wanted) : NULL;
  const int *weights = plan ? find_weights_in_use(d, step, plan) : NULL;
  if (!weights) return tn_failure("compile");

  tn_text_add(text, "  {\n  const i64 row = 0");
  int n_variables = model->trace.variables.count;
  for (int i = 0; i < n_variables + model->recording->found_sizes.count; i++)
    tn_text_add(text, ", size%d = %" PRId64, i,
                i < n_variables ? model->trace.variables.at[i]->args[1]
                                : model->recording->found_sizes.at[i - n_variables].most);
  tn_text_add(text, ";\n");
  for (int slot = 0; slot < step->n_slots; slot++)
    if (weights[slot] >= 0) write_hold(text, weights[slot], 0);
  write_hold(text, constant, setup->actions[action].bytes);
  tn_write_plan(&d->steps, step, plan, slots, workspace_block(d));
  for (int slot = 0; slot < step->n_slots; slot++)
    if (weights[slot] >= 0) tn_text_add(text, "  context->drop(context, %d);\n", weights[slot]);
  tn_text_add(text, "  }\n");
  return TIN_OK;
}

static bool find_setup(const driver *d, const tn_step_record *step, tn_setup *setup) {
  tn_plan *plan = step->plan;
  uint64_t *stamps = TN_SCRATCH(uint64_t, plan->n_slots);
  uint8_t *uses = TN_SCRATCH(uint8_t, plan->n_slots);
  tn_packed_launch **launches = TN_SCRATCH(tn_packed_launch *, plan->actions.count);
  if (!stamps || !uses || !launches) return false;
  tn_find_slot_uses(plan, uses);
  for (int slot = 0; slot < step->n_slots; slot++) {
    int weight = d->weights[step->slots[slot]];
    if (weight >= 0 && !d->variants->weights.at[weight].is_written && !(uses[slot] & TN_WRITTEN))
      stamps[slot] = (uint64_t)weight + 1;
  }
  *setup = (tn_setup){plan, stamps, .cpu = d->cpu};
  bool ok = tn_setup_find(setup, launches, false);
  for (int a = 0; a < plan->actions.count; a++) tn_unref(launches[a]);
  return ok;
}

/* A variant. */

static void write_take(driver *d, int allocation) {
  const tn_model *model = d->steps.model;
  const tn_site *site = &model->sites.at[allocation];
  const tn_allocation_record *record = &model->recording->allocations.at[allocation];
  if (d->is_taken[allocation] || (site->kind != TN_SITE_OUTPUT && site->kind != TN_SITE_WORKSPACE)) return;
  d->is_taken[allocation] = true;
  int block = site->kind == TN_SITE_OUTPUT ? (int)site->at : d->n_blocks++;
  const char *bytes = record->size ? tn_spell_size(&d->steps, record->size) : tn_spell(&d->steps, "%zu", record->bytes);
  tn_text_add(&d->steps.body,
              "  char *block%d = context->take(context, %d, %s);\n  if (!block%d) return model_bad_memory;\n",
              allocation, block, bytes, allocation);
}

static tin_status write_step(driver *d, int number) {
  const tn_step_record *step = &d->steps.model->recording->steps.at[number];
  int n_slots = step->plan->n_slots, n_actions = step->plan->actions.count;
  keeping k = {d, .constants = TN_SCRATCH(int, n_actions), .is_new = TN_SCRATCH(bool, n_actions)};
  const char **slots = TN_SCRATCH(const char *, n_slots + n_actions);
  bool ok = k.constants && k.is_new && slots && find_setup(d, step, &k.setup) && tn_setup_choose(&k.setup, keep, &k);
  const tn_plan *rest = ok ? tn_setup_plan(&k.setup, NULL) : NULL;
  const int *weights = rest ? find_weights_in_use(d, step, rest) : NULL;
  if (!weights) return tn_failure("compile");
  for (int slot = 0; slot < step->n_slots; slot++) {
    slots[slot] = d->addresses[step->slots[slot]];
    if (weights[slot] >= 0) d->is_resident[weights[slot]] = true;
    write_take(d, step->slots[slot]);
  }
  for (int i = 0; i < k.setup.n_kept; i++) slots[n_slots + i] = spell_constant(d, k.constants[i]);
  tn_write_plan(&d->steps, step, rest, slots, workspace_block(d));
  tn_write_step_end(&d->steps, number, d->addresses);

  swap_bodies(d);
  tin_status status = TIN_OK;
  for (int a = 0; a < n_actions && status == TIN_OK; a++)
    if (k.is_new[a]) status = write_setup(d, step, &k.setup, a, k.constants[k.setup.actions[a].kept], slots);
  swap_bodies(d);
  return status;
}

static bool spell_addresses(driver *d) {
  const tn_model *model = d->steps.model;
  int count = model->recording->allocations.count;
  d->addresses = TN_SCRATCH(const char *, count);
  d->weights = TN_SCRATCH(int, count);
  d->is_taken = TN_SCRATCH(bool, count);
  if (!d->addresses || !d->weights || !d->is_taken) return false;
  for (int i = 0; i < count; i++) {
    const tn_site *site = &model->sites.at[i];
    d->weights[i] = site->buffer ? (int)(intptr_t)tn_map_get(&d->variants->weight_numbers, site->buffer) - 1 : -1;
    d->addresses[i] = site->buffer ? spell_constant(d, d->weights[i])
                      : site->kind == TN_SITE_INPUT
                          ? tn_spell(&d->steps, "(char *)context->inputs[%d]", model->inputs.at[site->at].argument)
                          : tn_spell(&d->steps, "block%d", i);
    if (site->buffer && site->is_written) d->is_resident[d->weights[i]] = true;
  }
  return true;
}

/* An argument has its value as a size, or else those of its axes. */
static int count_sizes(const tin_tensor *x) { return tn_index_of(x) ? 1 : tin_rank(x); }

static const tn_node *size_of(const tin_tensor *x, int axis) {
  return tn_index_of(x) ? tn_index_of(x) : tn_index(tin_size(x, axis));
}

static const char *spell_given_size(driver *d, int argument, int axis) {
  if (tn_index_of(d->steps.model->arguments[argument]))
    return tn_spell(&d->steps, "*(const i64 *)context->inputs[%d]", argument);
  return tn_spell(&d->steps, "context->input_shapes[%d][%d]", argument, axis);
}

/* Whether `size` is `*factor` times the variable, plus `*offset`. */
static bool is_multiple(const tn_node *size, const tn_node *variable, int64_t *factor, int64_t *offset) {
  *factor = 1, *offset = 0;
  if (size && size->op == TIN_OP_ADD && size->src[1]->op == TIN_OP_CONST)
    *offset = size->src[1]->lo, size = size->src[0];
  if (size && size->op == TIN_OP_MUL && size->src[1]->op == TIN_OP_CONST)
    *factor = size->src[1]->lo, size = size->src[0];
  return size == variable && *factor > 0;
}

/* A size that the division does not give back is refused later, with any other that is not as recorded. */
static tin_status write_variable(driver *d, int number) {
  const tn_model *model = d->steps.model;
  const tn_node *variable = model->trace.variables.at[number];
  for (int i = 0; i < model->n_arguments; i++)
    for (int axis = 0; axis < count_sizes(model->arguments[i]); axis++) {
      int64_t factor, offset;
      if (!is_multiple(size_of(model->arguments[i], axis), variable, &factor, &offset)) continue;
      tn_text_add(&d->steps.body, "  const i64 size%d = (i64)((u64)%s - (%" PRId64 ")) / %" PRId64 ";\n", number,
                  spell_given_size(d, i, axis), offset, factor);
      return TIN_OK;
    }
  return tin_fail(TIN_ERR_UNSUPPORTED, "compile: the variable %s cannot be told from any one argument or axis",
                  tn_variable_name(variable));
}

static tin_status write_variant(driver *d, int number) {
  tn_step_writer *w = &d->steps;
  const tn_model *model = w->model = &d->variants->at[number];
  if (!spell_addresses(d)) return TIN_ERR_MEMORY;
  tn_forget_sizes(w);
  tn_text_add(&w->body, "DRIVER variant%d(host *context) {\n  i64 *fault = context->fault;\n", number);
  for (int i = 0; i < model->trace.variables.count; i++) TN_TRY(write_variable(d, i));
  tn_write_size_checks(w, "not_compiled");
  for (int i = 0; i < model->n_arguments; i++)
    for (int axis = 0; axis < count_sizes(model->arguments[i]); axis++)
      tn_text_add(&w->body, "  if (%s != %s) return model_not_compiled;\n", spell_given_size(d, i, axis),
                  tn_spell_size(w, size_of(model->arguments[i], axis)));
  tn_write_requirements(w);
  for (int i = 0; i < model->recording->steps.count; i++) TN_TRY(write_step(d, i));
  for (const tn_port *port = model->outputs.at; port < model->outputs.at + model->outputs.count; port++) {
    write_take(d, port->allocation);
    for (int axis = 0; axis < port->form->rank; axis++)
      tn_text_add(&w->body, "  context->output_shapes[%d][%d] = %s;\n", port->number, axis,
                  tn_spell_dim(w, port->form->shape[axis]));
  }
  tn_write_carries(w, d->addresses);
  tn_text_add(&w->body, "  return model_ok;\n}\n\n");
  return tn_step_writer_status(w);
}

/* The whole. */

static void write_entry(const driver *d, tn_text *source) {
  tn_text_add(source, "DRIVER prepare(host *context) {\n");
  for (int i = 0; i < d->variants->weights.count; i++)
    if (d->is_resident[i]) write_hold(source, i, 0);
  tn_text_add(source, "%s  return model_ok;\n}\n\n", tn_text_of(&d->setup));
  tn_text_add(source, "DRIVER run(host *context) {\n  int outcome = model_not_compiled;\n");
  for (int i = 0; i < d->variants->count; i++)
    tn_text_add(source, "  if (outcome == model_not_compiled) outcome = variant%d(context);\n", i);
  tn_text_add(source,
              "  return outcome;\n}\n\n"
              "const model_code *" TN_DRIVER_ENTRY "(void) {\n"
              "  static const model_code code = {%d, %d, %d, programs, prepare, run};\n"
              "  return &code;\n}\n",
              d->variants->weights.count + d->kept.count, d->n_blocks, d->steps.programs.count);
}

static tin_status write_source(driver *d, tn_text *source) {
  if (!(d->is_resident = TN_SCRATCH(bool, d->variants->weights.count))) return TIN_ERR_MEMORY;
  d->n_blocks = workspace_block(d) + 1;
  for (int i = 0; i < d->variants->count; i++) TN_TRY(write_variant(d, i));
  tn_kernels kernels;
  tin_status status = tn_generate_kernels(&d->steps, d->cpu, "", &kernels);
  if (status == TIN_OK) status = tn_write_file(source, TN_DIALECT_C, &kernels.unit, false);
  tn_text_add(source, "\n%s\n%s\nstatic const program programs[] = %s;\n\n%s", tn_step_declarations, interface,
              tn_text_of(&kernels.table), tn_text_of(&d->steps.body));
  tn_kernels_free(&kernels);
  write_entry(d, source);
  return status == TIN_OK && (source->failed || d->setup.failed) ? TIN_ERR_MEMORY : status;
}

tin_status tn_write_driver(const tn_variants *variants, const tn_cpu *cpu, tn_text *source) {
  tn_entry entry = tn_enter();
  driver d = {variants, cpu};
  tin_status status = write_source(&d, source);
  tn_step_writer_free(&d.steps);
  tn_text_free(&d.setup);
  tn_free(d.kept.at);
  return tn_leave_status(entry, status);
}
