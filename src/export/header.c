/* Writes NAME.h. Its parameters have the model's own names, as far as C allows. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "export/model.h"
#include "ir/evaluate.h"
#include "ir/index.h"

enum { LONGEST_NAME = 100 };

/* Names. */

/* The keywords of C and C++, macros and types that a user's file may well have, and the first parameters. */
static const char reserved[] =
    " alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return co_yield"
    " compl complex concept const const_cast consteval constexpr constinit continue decltype default delete do double"
    " dynamic_cast else enum errno explicit export extern false float for friend goto i386 if imaginary inline int "
    "linux"
    " long mutable namespace new noexcept noreturn not not_eq nullptr operator or or_eq private protected public"
    " register reinterpret_cast requires restrict return short signed sizeof static static_assert static_cast stderr"
    " stdin stdout struct switch template this thread_local throw true try typedef typeid typename typeof union unix"
    " unsigned using virtual void volatile while xor xor_eq I weights weights_bytes workspace ";

typedef struct name_list {
  const char **at;
  int count;
} name_list;

static bool is_taken(const tn_model *model, const name_list *names, const char *name) {
  char word[LONGEST_NAME + 32];
  size_t length = strlen(name), prefix = strlen(model->name);
  snprintf(word, sizeof word, " %s ", name);
  bool taken = strstr(reserved, word) || (length > 2 && strcmp(name + length - 2, "_t") == 0 && strchr("ius", *name));
  /* Any long name in capitals may be a macro, and the header's own end in _bytes. */
  taken |= length > 2 && name[length - 1] != '_' && !strpbrk(name, "abcdefghijklmnopqrstuvwxyz");
  taken |= strncmp(name, model->name, prefix) == 0 && length > 6 && strcmp(name + length - 6, "_bytes") == 0;
  for (int i = 0; i < names->count; i++) taken |= strcmp(names->at[i], name) == 0;
  return taken;
}

/* Each run of other characters becomes one underscore, and a name that is taken gets a suffix. */
static bool add_name(const tn_model *model, name_list *names, const char *role, const char *given, const char *suffix) {
  char stem[LONGEST_NAME + 1], *name = given ? TN_SCRATCH(char, 2 * LONGEST_NAME) : NULL;
  if (!name) return false;
  size_t length = 0;
  for (const char *c = given; *c && length < LONGEST_NAME - 20; c++)
    if (tn_is_word_character(*c) && *c != '_')
      stem[length++] = *c;
    else if (length > 0 && stem[length - 1] != '_')
      stem[length++] = '_';
  stem[length - (length > 0 && stem[length - 1] == '_')] = '\0';
  int end = sprintf(name, "%s%s%s", tn_is_identifier(stem) ? "" : role, stem, suffix);
  for (int attempt = 1; is_taken(model, names, name); attempt++)
    sprintf(name + end, attempt == 1 ? "_" : "_%d_", attempt);
  names->at[names->count++] = name;
  return true;
}

/* In the order of the parameters. */
static const char **name_parameters(const tn_model *model, const tin_export_options *options) {
  int n_variables = model->trace.variables.count;
  name_list names = {TN_SCRATCH(const char *, n_variables + model->inputs.count + 2 * model->outputs.count)};
  bool ok = names.at != NULL;
  for (int i = 0; ok && i < n_variables; i++)
    ok = add_name(model, &names, "size", tn_variable_name(model->trace.variables.at[i]), "");
  for (int i = 0; ok && i < model->inputs.count; i++)
    ok = add_name(model, &names, "input", tn_input_name(options, model->inputs.at[i].argument, i), "");
  for (int i = 0; ok && i < model->outputs.count; i++)
    ok = add_name(model, &names, "output", tn_output_name(options, i), "");
  for (int i = 0; ok && i < model->outputs.count; i++)
    if (tn_reports_shape(model, &model->outputs.at[i]))
      ok = add_name(model, &names, "output", tn_output_name(options, i), "_shape");
  return ok ? names.at : NULL;
}

/* The signature. */

/* Narrow floats are passed as their bits, and complex numbers as their parts. */
static void write_type(tn_text *text, tin_dtype dtype) {
  dtype = tn_part_dtype(tn_strong_dtype(dtype));
  if (dtype == TIN_FLOAT32 || dtype == TIN_FLOAT64) {
    tn_text_add(text, dtype == TIN_FLOAT32 ? "float" : "double");
    return;
  }
  bool is_signed = tin_dtype_is_int(dtype) && !tin_dtype_is_unsigned(dtype);
  tn_text_add(text, "%sint%d_t", is_signed ? "" : "u", 8 * tin_dtype_size(dtype));
}

static void write_name(tn_text *text, const char *const **names, const char *role, int number) {
  if (*names)
    tn_text_add(text, "%s", *(*names)++);
  else
    tn_text_add(text, "%s%d", role, number);
}

static void write_parameter(tn_text *text, const char *const **names, const char *role, const tn_port *port) {
  tn_text_add(text, ",\n    %s", port->written ? "" : "const ");
  write_type(text, port->form->dtype);
  tn_text_add(text, " *");
  write_name(text, names, role, port->number);
}

void tn_model_signature(const tn_model *model, const char *const *names, tn_text *text) {
  tn_text_add(text, "int %s_run(%svoid *weights, size_t weights_bytes, void *workspace", model->name,
              model->writes_weights ? "" : "const ");
  for (int i = 0; i < model->trace.variables.count; i++) {
    tn_text_add(text, ",\n    int64_t ");
    write_name(text, &names, "size", i);
  }
  for (int i = 0; i < model->inputs.count; i++) write_parameter(text, &names, "input", &model->inputs.at[i]);
  for (int i = 0; i < model->outputs.count; i++) write_parameter(text, &names, "output", &model->outputs.at[i]);
  for (int i = 0; i < model->outputs.count; i++) {
    if (!tn_reports_shape(model, &model->outputs.at[i])) continue;
    tn_text_add(text, ",\n    int64_t ");
    write_name(text, &names, "shape", i);
    tn_text_add(text, "[%d]", model->outputs.at[i].form->rank);
  }
  tn_text_add(text, ")");
}

/* Comments. */

/* Spells a size in the function's variables. False for one that depends on values, or that is too long to help. */
static bool describe_size(const tn_model *model, const char *const *names, const tn_node *size, int depth,
                          tn_text *text) {
  static const char *const forms[TIN_OP_COUNT][2] = {
      [TIN_OP_ADD] = {"", " + "}, [TIN_OP_MUL] = {"", " * "},   [TIN_OP_FLOORDIV] = {"", " / "},
      [TIN_OP_MOD] = {"", " % "}, [TIN_OP_MAX] = {"max", ", "}, [TIN_OP_MIN] = {"min", ", "}};
  if (!size || depth > 8) return false;
  for (int i = 0; i < model->trace.variables.count; i++)
    if (size == model->trace.variables.at[i] || (size->op == TIN_OP_SCALAR && size->args[0] == i))
      return tn_text_add(text, "%s", names[i]), true;
  if (size->op == TIN_OP_CONST) return tn_text_add(text, "%" PRId64, tn_const_value(size).i), true;
  const char *const *form = forms[size->op];
  if (!form[0]) return false;
  bool is_bracketed = depth > 0 || *form[0];
  tn_text_add(text, "%s%s", form[0], is_bracketed ? "(" : "");
  if (!describe_size(model, names, size->src[0], depth + 1, text)) return false;
  tn_text_add(text, "%s", form[1]);
  if (!describe_size(model, names, size->src[1], depth + 1, text)) return false;
  tn_text_add(text, "%s", is_bracketed ? ")" : "");
  return true;
}

static void describe_form(const tn_model *model, const char *const *names, const tn_node *form, tn_text *text) {
  tn_text_add(text, "%s", tin_dtype_name(tn_strong_dtype(form->dtype)));
  for (int i = 0; i < form->rank; i++) {
    tn_text size = {0};
    if (describe_size(model, names, tn_index(form->shape[i]), 0, &size) && size.at)
      tn_text_add(text, "[%s]", size.at);
    else
      tn_text_add(text, "[up to %" PRId64 "]", tn_dim_hi(form->shape[i]));
    tn_text_free(&size);
  }
  tn_text_add(text, "\n");
}

static void describe_parameters(const tn_model *model, const char *const *names, tn_text *text) {
  const char *const *name = names;
  for (int i = 0; i < model->trace.variables.count; i++) {
    const int64_t *bounds = model->trace.variables.at[i]->args;
    tn_text_add(text, " *   %s: from %" PRId64 " to %" PRId64 "\n", *name++, bounds[0], bounds[1]);
  }
  for (int i = 0; i < model->inputs.count + model->outputs.count; i++) {
    bool is_input = i < model->inputs.count;
    tn_text_add(text, " *   %s: %s ", *name++, is_input ? "in, " : "out,");
    describe_form(model, names, (is_input ? model->inputs.at[i] : model->outputs.at[i - model->inputs.count]).form,
                  text);
  }
}

/* The names are a user's, so only characters that cannot end the comment go into it. */
static void describe_weights(const tn_model *model, const tin_export_options *options, const char *const *names,
                             tn_text *text) {
  bool has_title = false;
  for (int i = 0; options->weights && options->weight_names && i < options->n_weights; i++) {
    tin_tensor *x = options->weights[i];
    int allocation = x && options->weight_names[i] ? tn_allocation_of(model, x) : -1;
    if (allocation < 0 || !model->sites.at[allocation].buffer || tn_peek(x) != x->storage->node) continue;
    if (!has_title) tn_text_add(text, "\n/* The offsets of the model's tensors in %s.weights:\n *\n", model->name);
    has_title = true;
    tn_text_add(text, " *   %10zu  ", model->sites.at[allocation].at);
    for (const char *c = options->weight_names[i]; *c; c++)
      tn_text_add(text, "%c", tn_is_word_character(*c) || strchr(".:-#", *c) ? *c : '_');
    tn_text_add(text, ": ");
    describe_form(model, names, x->storage->node, text);
  }
  if (has_title) tn_text_add(text, " */\n");
}

tin_status tn_model_header(const tn_model *model, const tin_export_options *options, int threads, tn_text *text) {
  const char *name = model->name, *const *names = name_parameters(model, options);
  if (!names) return TIN_ERR_MEMORY;
  tn_text_add(text,
              "/* Generated by Tinsmith " TIN_VERSION
              ". Build with `cc -O2 %s.c ... -lm`; add -fopenmp for up to %d threads. */\n"
              "#ifndef %s_H_INCLUDED\n#define %s_H_INCLUDED\n\n#include <stddef.h>\n#include <stdint.h>\n\n"
              "#define %s_weights_bytes ((size_t)%zu)\n#define %s_workspace_bytes ((size_t)%zu)\n\n"
              "enum { %s_ok, %s_bad_memory, %s_bad_weights, %s_bad_size, %s_bad_index, %s_bad_value };\n\n"
              "#ifdef __cplusplus\nextern \"C\" {\n#endif\n\n",
              name, threads, name, name, name, model->weights_bytes, name, model->workspace_bytes, name, name, name,
              name, name, name);
  tn_text_add(
      text,
      "/* `weights` holds the whole of %s.weights%s. It and the workspace are aligned to %d bytes.\n"
      " * Tensors do not overlap. They are dense and row-major, at the sizes of the call. Division rounds down.\n *\n",
      name, model->writes_weights ? ", and each call updates it" : "", TN_EXPORT_ALIGNMENT);
  describe_parameters(model, names, text);
  tn_text_add(text, " */\n");
  tn_model_signature(model, names, text);
  tn_text_add(text,
              ";\n\n/* The instruction set whose kernels run on this processor, such as \"avx2\". */\n"
              "const char *%s_instruction_set(void);\n\n#ifdef __cplusplus\n}\n#endif\n",
              name);
  describe_weights(model, options, names, text);
  tn_text_add(text, "\n#endif\n");
  return text->failed ? TIN_ERR_MEMORY : TIN_OK;
}
