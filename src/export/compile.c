/* Makes the file of a compiled model, which compiled/format.h describes. */
#include <stdio.h>
#include <string.h>

#include "backend/cpu/compiler.h"
#include "base/system.h"
#include "compiled/format.h"
#include "export/driver.h"
#include "io/replace.h"
#include "ir/index.h"
#include "runtime/fault.h"

/* The object names no library: the loader gives it the few functions that it needs. */
#define LINKING "-nostdlib -fvisibility=hidden -U_FORTIFY_SOURCE -s -Wl,-e," TN_DRIVER_ENTRY

typedef struct compilation {
  const tin_export_options *options;
  tn_targets targets;
  tn_variants variants;
  tn_architecture architecture;

  /* For each instruction set that the file will have. */
  const tn_named_set *sets[TN_N_NAMED_SETS];
  tn_text sources[TN_N_NAMED_SETS], objects[TN_N_NAMED_SETS];
  tn_compiler compilers[TN_N_NAMED_SETS];
  int n_sets;

  tn_text description;
} compilation;

/* Recording. */

static tin_status add_weights(tn_variants *variants, const tn_model *model) {
  for (const tn_site *site = model->sites.at; site < model->sites.at + model->sites.count; site++) {
    if (site->kind == TN_SITE_INPUT && site->is_written)
      return tin_fail(TIN_ERR_UNSUPPORTED, "compile: the function writes an argument; return the new values instead");
    if (!site->buffer) continue;
    intptr_t number = (intptr_t)tn_map_get(&variants->weight_numbers, site->buffer) - 1;
    if (number < 0) {
      number = variants->weights.count;
      if (!TN_PUSH(&variants->weights, (tn_weight){site->buffer}) ||
          !tn_map_set(&variants->weight_numbers, site->buffer, (void *)(number + 1)))
        return TIN_ERR_MEMORY;
    }
    variants->weights.at[number].is_written |= site->is_written;
  }
  return TIN_OK;
}

static tin_status record(compilation *c, tin_function function, void *context, tin_tuple *const *examples, int count) {
  if (!(c->variants.at = TN_NEW(tn_model, count))) return TIN_ERR_MEMORY;
  for (int i = 0; i < count; i++) {
    tn_model *model = &c->variants.at[c->variants.count++];
    model->name = "model";
    TN_TRY(examples[i] ? tn_model_record(model, function, context, examples[i]->at, examples[i]->count)
                       : tn_failure("compile"));
  }
  for (int i = 0; i < count; i++) {
    TN_TRY(tn_model_place(&c->variants.at[i]));
    TN_TRY(add_weights(&c->variants, &c->variants.at[i]));
  }
  return TIN_OK;
}

/* Code. */

/* A set whose further instructions no kernel uses is replaced by the next of its family. */
static tin_status write_sources(compilation *c) {
  for (int i = 0; i < c->targets.count; i++) {
    const tn_named_set *set = c->sets[c->n_sets] = c->targets.sets[i];
    tn_text *source = &c->sources[c->n_sets++];
    tn_cpu cpu = tn_target_cpu(&c->targets, i);
    TN_TRY(tn_write_driver(&c->variants, &cpu, source));
    int previous = c->n_sets - 2;
    if (previous < 0 || strcmp(c->sets[previous]->family, set->family) != 0 || strcmp(source[-1].at, source->at) != 0)
      continue;
    c->sets[previous] = set;
    tn_text_free(source);
    c->n_sets--;
  }
  return TIN_OK;
}

static tin_status read_object(const char *path, tn_text *object) {
  FILE *file = fopen(path, "rbe");
  char chunk[1 << 14];
  for (size_t bytes; file && (bytes = fread(chunk, 1, sizeof chunk, file)) > 0;)
    tn_text_add_bytes(object, chunk, bytes);
  tin_status status = file && !ferror(file) ? TIN_OK : tin_fail(TIN_ERR_IO, "cannot read %s: %m", path);
  if (file) fclose(file);
  return object->failed ? TIN_ERR_MEMORY : status;
}

static tin_status check_object(compilation *c, int number) {
  const tn_text *object = &c->objects[number];
  if (tn_image_check(object->at, object->length) != TIN_OK) {
    char cause[256];
    snprintf(cause, sizeof cause, "%s", tin_error_message());
    return tin_fail(TIN_ERR_COMPILE, "compile: %s made a model that would not load: %s", c->compilers[0].program.text,
                    cause);
  }
  c->architecture = tn_image_architecture(object->at, object->length);
  const tn_named_set *set = c->sets[number];
  if (set->architecture == TN_ANY_ARCHITECTURE || set->architecture == c->architecture) return TIN_OK;
  return tin_fail(TIN_ERR_COMPILE, "compile: %s makes no code for %s", c->compilers[0].program.text, set->family);
}

/* $CC is for this machine, where the function runs while it is recorded. */
static tin_status find_compiler(tn_compiler *compiler, tn_architecture architecture, const char *set_flags) {
  char flags[512];
  snprintf(flags, sizeof flags, "%s " LINKING, set_flags);
  if (architecture == TN_ANY_ARCHITECTURE || architecture == TN_HOST_ARCHITECTURE)
    return tn_compiler_find(compiler, flags);
  const char *command = tn_secure_getenv("CROSS_CC");
  if (command) command += strspn(command, " \t");
  if (!command || !*command) command = architecture == TN_ARM64 ? "aarch64-linux-gnu-gcc" : "x86_64-linux-gnu-gcc";
  tin_status status = tn_compiler_find_other(compiler, command, flags);
  if (status != TIN_ERR_UNSUPPORTED) return status;
  return tin_fail(TIN_ERR_COMPILE, "compile: there is no cross-compiler \"%s\"; install it, or set CROSS_CC", command);
}

static tin_status compile_sources(compilation *c) {
  for (int i = 0; i < c->n_sets; i++) {
    TN_TRY(find_compiler(&c->compilers[i], c->sets[0]->architecture, c->sets[i]->flags));
    c->compilers[i].library = "-lgcc";
  }
  tn_path folder;
  TN_TRY(tn_scratch_make(&folder));
  tin_status status = tn_compiler_run(c->compilers, &folder, c->sources, c->n_sets, tn_count_processors());
  for (int i = 0; i < c->n_sets && status == TIN_OK; i++) {
    status = read_object(tn_compiler_output(&folder, i).text, &c->objects[i]);
    if (status == TIN_OK) status = check_object(c, i);
  }
  tn_scratch_remove(&folder);
  return status;
}

/* The description. */

static void add_number(tn_text *to, int64_t number) { tn_text_add_bytes(to, &number, sizeof number); }

static void add_text(tn_text *to, const char *text) {
  if (text) tn_text_add_bytes(to, text, strlen(text) + 1);
  to->failed |= !text;
}

/* The form of an input or an output in one variant, or NULL for a variable. */
static const tn_node *form_of(const tn_model *model, bool is_output, int number) {
  if (is_output) return model->outputs.at[number].form;
  return tn_index_of(model->arguments[number]) ? NULL : model->arguments[number]->storage->node;
}

static const char *name_of_size(const tn_model *model, tin_dim dim) {
  const tn_node *size = tn_dim_is_symbolic(dim) ? tn_index(dim) : NULL;
  if (size && size->op == TIN_OP_SCALAR && size->args[0] < model->trace.variables.count)
    size = model->trace.variables.at[size->args[0]];
  return size && size->op == TIN_OP_VARIABLE ? tn_variable_name(size) : "";
}

static tin_status describe_port(compilation *c, const char *name, bool is_output, int number) {
  const tn_node *first = form_of(c->variants.at, is_output, number);
  const tn_model *end = c->variants.at + c->variants.count;
  for (const tn_model *model = c->variants.at; name && model < end; model++) {
    const tn_node *form = form_of(model, is_output, number);
    if (!form != !first || (form && (form->dtype != first->dtype || form->rank != first->rank)))
      return tin_fail(TIN_ERR_VALUE, "compile: %s must have one dtype and one rank in all variants", name);
  }
  add_text(&c->description, name);
  add_number(&c->description, first ? tn_strong_dtype(first->dtype) : TIN_INT64);
  add_number(&c->description, first ? first->rank : 0);
  for (int axis = 0; first && axis < first->rank; axis++) {
    const char *axis_name = "";
    int64_t least = INT64_MAX, most = 0;
    for (const tn_model *model = c->variants.at; model < end; model++) {
      tin_dim dim = form_of(model, is_output, number)->shape[axis];
      least = TN_MIN(least, TN_MAX(tn_dim_lo(dim), 0));
      most = TN_MAX(most, tn_dim_hi(dim));
      if (!*axis_name) axis_name = name_of_size(model, dim);
    }
    add_text(&c->description, axis_name);
    add_number(&c->description, least);
    add_number(&c->description, most);
  }
  return TIN_OK;
}

typedef TN_LIST(int64_t) check_numbers;

/* The number of a check is a constant of the kernel that reports it. */
static bool find_checks(const tn_plan *plan, check_numbers *numbers) {
  for (int p = 0; plan->record_device >= 0 && p < plan->programs.count; p++) {
    const tin_kernel *kernel = plan->programs.at[p]->job.kernel;
    for (int i = 0; kernel && i < kernel->n_exprs; i++) {
      int64_t number = kernel->exprs[i].value.i;
      bool is_new = kernel->exprs[i].op == TIN_OP_CONST && tn_check_text(number);
      for (int j = 0; is_new && j < numbers->count; j++) is_new = numbers->at[j] != number;
      if (is_new && !TN_PUSH(numbers, number)) return false;
    }
  }
  return true;
}

static void describe_checks(compilation *c) {
  check_numbers numbers = {0};
  for (const tn_model *model = c->variants.at; model < c->variants.at + c->variants.count; model++)
    for (int i = 0; i < model->recording->steps.count; i++)
      c->description.failed |= !find_checks(model->recording->steps.at[i].plan, &numbers);
  add_number(&c->description, numbers.count);
  for (int i = 0; i < numbers.count; i++) add_text(&c->description, tn_check_text(numbers.at[i]));
  for (int i = 0; i < numbers.count; i++) add_number(&c->description, numbers.at[i]);
  tn_free(numbers.at);
}

static tin_status describe_interface(compilation *c) {
  const tin_export_options *options = c->options;
  const tn_model *first = c->variants.at;
  bool has_state = false;
  for (const tn_model *model = first; model < first + c->variants.count; model++) {
    if (model->n_arguments != first->n_arguments || model->outputs.count != first->outputs.count)
      return tin_fail(TIN_ERR_VALUE, "compile: all variants must have as many arguments, and as many results");
    has_state |= model->writes_weights;
  }
  add_number(&c->description, has_state);
  add_number(&c->description, first->n_arguments);
  for (int i = 0; i < first->n_arguments; i++) TN_TRY(describe_port(c, tn_input_name(options, i, i), false, i));
  add_number(&c->description, first->outputs.count);
  for (int i = 0; i < first->outputs.count; i++) TN_TRY(describe_port(c, tn_output_name(options, i), true, i));
  add_number(&c->description, options->n_metadata);
  for (int i = 0; i < options->n_metadata; i++)
    add_text(&c->description, options->metadata[i] ? options->metadata[i] : "");
  describe_checks(c);
  return TIN_OK;
}

static void describe_code(compilation *c) {
  add_number(&c->description, c->architecture);
  add_number(&c->description, c->n_sets);
  for (int i = 0; i < c->n_sets; i++) add_text(&c->description, c->sets[i]->name);
}

/* The file. */

static const void *section_bytes(const compilation *c, int number, uint64_t *bytes) {
  if (number > c->n_sets) {
    tn_buffer *buffer = c->variants.weights.at[number - 1 - c->n_sets].buffer;
    *bytes = buffer->bytes;
    return tn_weight_bytes(buffer);
  }
  const tn_text *text = number ? &c->objects[number - 1] : &c->description;
  *bytes = text->length;
  return text->failed ? NULL : text->at;
}

static tin_status write_file(FILE *file, const void *context) {
  const compilation *c = context;
  int count = 1 + c->n_sets + c->variants.weights.count;
  tn_section *table = TN_SCRATCH(tn_section, count);
  const void **contents = TN_SCRATCH(const void *, count);
  if (!table || !contents) return TIN_ERR_MEMORY;
  for (int i = 0; i < count; i++) {
    if (!(contents[i] = section_bytes(c, i, &table[i].bytes))) return tn_failure("compile");
    table[i].checksum = tn_checksum_of(contents[i], table[i].bytes);
  }
  tn_compiled_header header = {"", TN_COMPILED_VERSION, (uint64_t)count,
                               tn_checksum_of(table, (size_t)count * sizeof *table)};
  memcpy(header.magic, TN_COMPILED_MAGIC, sizeof header.magic);
  fwrite(&header, sizeof header, 1, file);
  fwrite(table, sizeof *table, (size_t)count, file);
  for (int i = 0; i < count; i++) fwrite(contents[i], 1, table[i].bytes, file);
  return TIN_OK;
}

static tin_status check_targets(const tn_targets *targets) {
  for (int i = 1; i < targets->count; i++) {
    const tn_named_set *first = targets->sets[0], *set = targets->sets[i];
    if (set->architecture != TN_ANY_ARCHITECTURE && set->architecture != first->architecture)
      return tin_fail(TIN_ERR_VALUE, "compile: %s and %s need a file each", first->family, set->family);
  }
  return TIN_OK;
}

static tin_status compile(compilation *c, const char *path) {
  TN_TRY(describe_interface(c));
  TN_TRY(write_sources(c));
  int depth = tn_unlock();
  tin_status status = compile_sources(c);
  tn_relock(depth);
  TN_TRY(status);
  describe_code(c);
  return tn_replace_file(path, write_file, c);
}

static void free_compilation(compilation *c) {
  for (int i = 0; i < c->variants.count; i++) tn_model_free(&c->variants.at[i]);
  tn_free(c->variants.at);
  tn_free(c->variants.weights.at);
  tn_map_free(&c->variants.weight_numbers);
  for (int i = 0; i < c->n_sets; i++) {
    tn_text_free(&c->sources[i]);
    tn_text_free(&c->objects[i]);
    tn_compiler_free(&c->compilers[i]);
  }
  tn_text_free(&c->description);
}

tin_status tin_compile(tin_function function, void *context, tin_tuple *const *examples, int n_examples,
                       const char *path, const tin_export_options *options) {
  if (!function || !path || !examples) return tn_failure("compile");
  if (n_examples < 1) return tin_fail(TIN_ERR_VALUE, "compile: there must be at least one example");
  if (options && (options->n_metadata < 0 || options->n_metadata % 2 || (options->n_metadata && !options->metadata)))
    return tin_fail(TIN_ERR_VALUE, "compile: the metadata must be pairs of a key and a value");
  tn_entry entry = tn_enter();
  tin_scope scope = tin_scope_begin();
  static const tin_export_options none;
  compilation *c = TN_SCRATCH(compilation, 1);
  if (!c) return tn_leave_status(entry, TIN_ERR_MEMORY);
  c->options = options ? options : &none;
  tin_status status = tn_choose_targets(&c->targets, c->options, TN_HOST_ARCHITECTURE);
  if (status == TIN_OK) status = check_targets(&c->targets);
  if (status == TIN_OK) status = record(c, function, context, examples, n_examples);
  if (status == TIN_OK) status = compile(c, path);
  free_compilation(c);
  tin_scope_end(scope);
  return tn_leave_status(entry, status);
}
