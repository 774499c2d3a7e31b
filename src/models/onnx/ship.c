/* A model as a function for tin_export and tin_compile: its dynamic axes become sizes, variables or sums of those. */
#include "models/onnx/operator.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_CHOICES = 16, MOST_VARIANTS = 64, USUAL_MOST = 1024, MOST_EXAMPLE_ELEMENTS = 1 << 28 };

typedef struct size_range {
  int64_t least, most;
} size_range;

typedef struct dynamic_axis {
  const char *name;
  bool is_batch; /* as far as can be told: it leads some input */
  bool is_set;
  const char *sum; /* such as "past + new", or NULL for the choices */
  size_range choices[MOST_CHOICES];
  int n_choices;
  tin_dim dim; /* in the current variant; TIN_DIM_INVALID until it is known */
} dynamic_axis;

/* One way to record the model. The sizes at which it runs meanwhile need only be valid, so several are tried. */
typedef struct trial {
  int64_t batch, other; /* those sizes, as far as the bounds allow */
  bool adds_single;     /* a first variant, in which each batch that is not set is a plain 1 */
} trial;

static const trial trials[] = {{1, 64, true}, {1, 1, true}, {64, 64}, {1, INT64_MAX}, {INT64_MAX, INT64_MAX}};

typedef struct shipment {
  tin_onnx *model;
  tn_arena arena;
  TN_LIST(dynamic_axis) axes;
  const tn_onnx_value **fixed; /* for each input, the value that it is fixed at, or NULL */
  TN_LIST(const char *) input_names, output_names, metadata;
  int n_variants;
  bool has_failed; /* in building the model's graph */
} shipment;

/* Axes. */

/* Converters write these for an axis that need not equal any other. */
static bool is_unnamed(const char *name) {
  return !*name || strcmp(name, "?") == 0 || strcmp(name, "None") == 0 || strcmp(name, "-1") == 0;
}

static void release_nothing(void *object) { (void)object; }

const char *tin_onnx_axis_name(const tin_onnx *model, int input, int axis) {
  const tin_onnx_port *port = tin_onnx_input(model, input);
  if (!port || axis < 0 || axis >= port->rank || port->shape[axis] >= 0) return NULL;
  if (!is_unnamed(port->axis_names[axis])) return port->axis_names[axis];
  size_t bytes = strlen(port->name) + 16;
  char *object = tin_object_new(sizeof(tin_object) + bytes, release_nothing);
  if (object) snprintf(object + sizeof(tin_object), bytes, "%s.%d", port->name, axis);
  return object ? object + sizeof(tin_object) : NULL;
}

static dynamic_axis *find_axis(const shipment *s, const char *name, size_t length) {
  for (int i = 0; i < s->axes.count; i++)
    if (strlen(s->axes.at[i].name) == length && strncmp(s->axes.at[i].name, name, length) == 0) return &s->axes.at[i];
  return NULL;
}

static tin_status list_axes(shipment *s, size_range usual) {
  for (int i = 0; i < s->model->n_required; i++) {
    const tin_onnx_port *port = &s->model->inputs.at[i];
    if (port->rank < 0 || port->rank > TIN_MAX_RANK || port->dtype == TIN_AUTO)
      return tin_fail(TIN_ERR_UNSUPPORTED, "the model does not declare the dtype and the axes of its input %s",
                      port->name);
    for (int axis = 0; axis < port->rank; axis++) {
      if (port->shape[axis] >= 0) continue;
      const char *name = tin_onnx_axis_name(s->model, i, axis);
      if (!name) return TIN_ERR_MEMORY;
      if (!find_axis(s, name, strlen(name)) &&
          !TN_ARENA_PUSH(&s->arena, &s->axes, (dynamic_axis){name, .choices = {usual}, .n_choices = 1}))
        return TIN_ERR_MEMORY;
      find_axis(s, name, strlen(name))->is_batch |= axis == 0 && (port->rank > 1 || strstr(name, "batch"));
    }
  }
  return TIN_OK;
}

/* Moves `*at` past a number from 0 up to TIN_UNBOUNDED. */
static bool parse_size(const char **at, int64_t *size) {
  char *end;
  if (**at < '0' || **at > '9') return false;
  *size = strtoll(*at, &end, 10);
  *at = end;
  return *size < TIN_UNBOUNDED;
}

static bool parse_choices(const char *at, dynamic_axis *axis) {
  for (axis->n_choices = 0; axis->n_choices < MOST_CHOICES; at++) {
    size_range *range = &axis->choices[axis->n_choices++];
    if (!parse_size(&at, &range->least)) return false;
    range->most = range->least;
    if (*at == ':' && (at++, !parse_size(&at, &range->most) || range->most < range->least)) return false;
    if (*at != ',') return !*at;
  }
  return false;
}

/* Adds up the numbers and the other axes in `sum`, which gives TIN_DIM_INVALID while one of those is unknown. False if
 * it is no such sum. */
static bool add_up(const shipment *s, const dynamic_axis *own, const char *sum, tin_dim *total) {
  *total = 0;
  for (const char *term = sum;; term += strcspn(term, "+") + 1) {
    term += strspn(term, " ");
    size_t length = strcspn(term, "+");
    while (length > 0 && term[length - 1] == ' ') length--;
    const dynamic_axis *other = find_axis(s, term, length);
    const char *end = term;
    tin_dim dim = other ? other->dim : 0;
    if (other ? other == own : !parse_size(&end, &dim) || end != term + length) return false;
    *total = dim == TIN_DIM_INVALID || *total == TIN_DIM_INVALID ? TIN_DIM_INVALID : tin_dim_add(*total, dim);
    if (!strchr(term, '+')) return true;
  }
}

static tin_status refuse_name(const shipment *s, const char *name, size_t length) {
  tn_text names = {0};
  for (int i = 0; i < s->axes.count; i++) tn_text_add(&names, "%s%s", i ? ", " : "", s->axes.at[i].name);
  tin_fail(TIN_ERR_VALUE, "the model has no dynamic axis %.*s; it has %s", (int)length, name,
           names.at ? names.at : "none");
  tn_text_free(&names);
  return TIN_ERR_VALUE;
}

/* An input of one integer, such as a sampling rate, may be given its value. The model's branches on it then vanish. */
static tin_status fix_input(shipment *s, const char *name, size_t length, const char *value) {
  for (int i = 0; i < s->model->n_required; i++) {
    const tin_onnx_port *port = &s->model->inputs.at[i];
    if (strlen(port->name) != length || strncmp(port->name, name, length) != 0) continue;
    char *end;
    errno = 0;
    int64_t number = strtoll(value, &end, 10);
    bool is_single = !tin_dtype_is_float(port->dtype) && !tin_dtype_is_complex(port->dtype);
    for (int axis = 0; axis < port->rank; axis++) is_single &= port->shape[axis] == 1;
    int64_t stored = 0;
    if (is_single) tin_scalar_store(port->dtype, &stored, 0, (tin_scalar){.i = number});
    if (!is_single || end == value || *end || errno || tin_scalar_load(port->dtype, &stored, 0).i != number)
      return tin_fail(TIN_ERR_VALUE, "the input %s cannot be fixed at %s: it must be one integer that holds that",
                      port->name, value);
    tin_scalar *numbers;
    if (!(s->fixed[i] = tn_onnx_new_host(&s->arena, port->dtype, port->shape, port->rank, &numbers)))
      return TIN_ERR_MEMORY;
    numbers->i = number;
    return TIN_OK;
  }
  return refuse_name(s, name, length);
}

static tin_status apply_setting(shipment *s, const char *setting) {
  const char *equals = setting ? strrchr(setting, '=') : NULL;
  if (!equals) return tin_fail(TIN_ERR_VALUE, "\"%s\" is not NAME=SIZE or NAME=LEAST:MOST", setting ? setting : "");
  dynamic_axis *axis = find_axis(s, setting, (size_t)(equals - setting));
  if (!axis) return fix_input(s, setting, (size_t)(equals - setting), equals + 1);
  if (axis->is_set) return tin_fail(TIN_ERR_VALUE, "the axis %s is set twice", axis->name);
  axis->is_set = true;
  if (parse_choices(equals + 1, axis)) return TIN_OK;
  axis->n_choices = 1;
  if (add_up(s, axis, axis->sum = equals + 1, &(tin_dim){0})) return TIN_OK;
  return tin_fail(TIN_ERR_VALUE,
                  "the axis %s cannot be \"%s\": give SIZE, LEAST:MOST, several with commas, or a sum of other axes",
                  axis->name, equals + 1);
}

static tin_status set_axes(shipment *s, const char *const *settings, int n_settings, size_range usual) {
  if (n_settings > 0 && !settings) return tn_failure("axes");
  if (!(s->fixed = TN_ARENA_NEW(&s->arena, const tn_onnx_value *, s->model->n_required))) return TIN_ERR_MEMORY;
  TN_TRY(list_axes(s, usual));
  for (int i = 0; i < n_settings; i++) TN_TRY(apply_setting(s, settings[i]));
  s->n_variants = 1;
  for (dynamic_axis *axis = s->axes.at; axis < s->axes.at + s->axes.count; axis++) {
    if (!axis->is_set && strchr(axis->name, '+') && add_up(s, axis, axis->name, &(tin_dim){0})) axis->sum = axis->name;
    if ((s->n_variants *= axis->n_choices) > MOST_VARIANTS)
      return tin_fail(TIN_ERR_VALUE, "the sizes of the axes make over %d variants", MOST_VARIANTS);
  }
  return TIN_OK;
}

/* Examples. */

static bool is_usual_batch(const dynamic_axis *axis) { return axis->is_batch && !axis->is_set && !axis->sum; }

static tin_dim dim_for(const dynamic_axis *axis, size_range range, trial t) {
  if (t.adds_single && is_usual_batch(axis)) return 1;
  if (range.least == range.most) return range.least;
  int64_t wanted = axis->is_batch ? t.batch : t.other;
  return tin_bind(tin_variable(axis->name, range.least, range.most), TN_MIN(TN_MAX(wanted, range.least), range.most));
}

/* The last axis changes fastest from one variant to the next. */
static bool choose_dims(shipment *s, int variant, trial t) {
  for (int i = s->axes.count - 1; i >= 0; variant /= s->axes.at[i--].n_choices) {
    dynamic_axis *axis = &s->axes.at[i];
    axis->dim = axis->sum ? TIN_DIM_INVALID : dim_for(axis, axis->choices[variant % axis->n_choices], t);
    if (!axis->sum && axis->dim == TIN_DIM_INVALID) return false;
  }
  for (int round = 0; round <= s->axes.count; round++)
    for (dynamic_axis *axis = s->axes.at; axis < s->axes.at + s->axes.count; axis++) {
      if (axis->dim != TIN_DIM_INVALID) continue;
      if (round == s->axes.count)
        return tn_fail(TIN_ERR_VALUE, "the axis %s is a sum that depends on itself", axis->name);
      add_up(s, axis, axis->sum, &axis->dim);
    }
  return true;
}

/* Ones, since a model may divide by an input, and 1 is a valid token and a valid length. */
static tin_tensor *make_example(const shipment *s, int input) {
  const tin_onnx_port *port = &s->model->inputs.at[input];
  tin_dim shape[TIN_MAX_RANK];
  double elements = 1;
  for (int axis = 0; axis < port->rank; axis++) {
    const char *name = tin_onnx_axis_name(s->model, input, axis);
    int64_t size;
    shape[axis] = name ? find_axis(s, name, strlen(name))->dim : port->shape[axis];
    if (tin_dim_value(shape[axis], &size) != TIN_OK) return NULL;
    elements *= (double)size;
  }
  if (elements > MOST_EXAMPLE_ELEMENTS)
    return tn_fail(TIN_ERR_VALUE, "the input %s is too large to record", port->name);
  return tin_ones(shape, port->rank, port->dtype, "CPU");
}

static tin_tuple *make_examples(shipment *s, int variant, trial t) {
  tin_tensor **examples = TN_ARENA_NEW(&s->arena, tin_tensor *, s->model->n_required);
  if (!examples || !choose_dims(s, variant, t)) return NULL;
  int count = 0;
  for (int i = 0; i < s->model->n_required; i++)
    if (!s->fixed[i] && !(examples[count++] = make_example(s, i))) return NULL;
  return tin_tuple_of(examples, count);
}

/* Shipping. */

static tin_tuple *apply_model(void *context, tin_tensor *const *arguments, int n_arguments) {
  shipment *s = context;
  tin_onnx *model = s->model;
  tn_onnx_run run;
  bool ok = tn_onnx_begin_run(&run, model, true);
  for (int i = 0; ok && i < model->n_required; i++)
    if (s->fixed[i]) run.values[model->input_slots.at[i]] = s->fixed[i];
  ok = ok && tn_onnx_feed(&run, s->input_names.at, n_arguments, arguments, n_arguments) &&
       tn_onnx_run_graph(&run, &model->graph, NULL, 0);
  tin_tuple *outputs = ok ? tn_onnx_model_outputs(&run) : NULL;
  tn_onnx_end_run(&run);
  s->has_failed = !outputs;
  return outputs;
}

static bool describe(shipment *s, tin_export_options *options) {
  const tin_onnx *model = s->model;
  bool ok = true;
  for (int i = 0; ok && i < model->n_required; i++)
    ok = s->fixed[i] || TN_ARENA_PUSH(&s->arena, &s->input_names, model->inputs.at[i].name);
  for (int i = 0; ok && i < model->outputs.count; i++)
    ok = TN_ARENA_PUSH(&s->arena, &s->output_names, model->outputs.at[i].name);
  for (int i = 0; ok && i < model->file.metadata.count; i++)
    ok = TN_ARENA_PUSH(&s->arena, &s->metadata, model->file.metadata.at[i].key) &&
         TN_ARENA_PUSH(&s->arena, &s->metadata, model->file.metadata.at[i].text);
  options->input_names = s->input_names.at, options->n_input_names = s->input_names.count;
  options->output_names = s->output_names.at, options->n_output_names = s->output_names.count;
  options->weights = model->weights.at, options->weight_names = model->weight_names.at;
  options->n_weights = model->weights.count;
  options->metadata = s->metadata.at, options->n_metadata = s->metadata.count;
  return ok;
}

/* Exports if there is a `name`, and else compiles. */
static tin_status attempt(shipment *s, trial t, const char *path, const char *name, const tin_export_options *options) {
  tin_tuple *examples[2 * MOST_VARIANTS];
  int n_single = 0;
  for (int i = 0; i < s->axes.count && t.adds_single && !name; i++)
    if (is_usual_batch(&s->axes.at[i])) n_single = s->n_variants;
  for (int i = 0; i < n_single + s->n_variants; i++) {
    t.adds_single = i < n_single;
    if (!(examples[i] = make_examples(s, i % s->n_variants, t))) return tn_failure("onnx");
  }
  if (!name) return tin_compile(apply_model, s, examples, n_single + s->n_variants, path, options);
  if (s->n_variants > 1) return tin_fail(TIN_ERR_VALUE, "exported C takes one size or one range for each axis");
  int count = tin_tuple_count(examples[0]);
  tin_tensor **arguments = TN_ARENA_NEW(&s->arena, tin_tensor *, count);
  for (int i = 0; arguments && i < count; i++) arguments[i] = tin_tuple_get(examples[0], i);
  return arguments ? tin_export_with(apply_model, s, arguments, count, path, name, options) : TIN_ERR_MEMORY;
}

static bool has_range(const shipment *s) {
  for (const dynamic_axis *axis = s->axes.at; axis < s->axes.at + s->axes.count; axis++)
    for (int i = 0; !axis->sum && i < axis->n_choices; i++)
      if (axis->choices[i].least < axis->choices[i].most) return true;
  return false;
}

static bool may_be_of_sizes(tin_status status) { return status == TIN_ERR_VALUE || status == TIN_ERR_INDEX; }

/* Only a failure of the model's own operators is worth another trial, or advice. */
static tin_status try_examples(shipment *s, const char *path, const char *name, const tin_export_options *options) {
  tin_status first = attempt(s, trials[0], path, name, options);
  if (first == TIN_OK || !s->has_failed) return first;
  char cause[1024];
  snprintf(cause, sizeof cause, "%s", tin_error_message());
  for (int i = 1; i < TN_COUNT(trials) && has_range(s) && may_be_of_sizes(first); i++) {
    tin_status status = attempt(s, trials[i], path, name, options);
    if (!may_be_of_sizes(status)) return status;
  }
  if (first == TIN_ERR_STATE)
    return tin_fail(
        TIN_ERR_UNSUPPORTED,
        "%.*s: a shape or a branch depends on values or on a dynamic axis here. Give that axis plain sizes, or "
        "fix the input that decides it, as in NAME=16000",
        (int)(strstr(cause, ": read: ") ? strstr(cause, ": read: ") - cause : INT32_MAX), cause);
  return tin_fail(
      first, "%s%s", cause,
      has_range(s) ? "\nIf a dynamic axis is the cause, give it other bounds or plain sizes, or equate it with another"
                   : "");
}

static tin_status ship(tin_onnx *model, const char *path, const char *name, const char *const *axes, int n_axes,
                       tin_export_options options) {
  if (!model || !path) return tn_failure("onnx");
  tin_scope scope = tin_scope_begin();
  shipment s = {model};
  tin_status status = set_axes(&s, axes, n_axes, (size_range){1, name ? 1 : USUAL_MOST});
  if (status == TIN_OK) status = describe(&s, &options) ? try_examples(&s, path, name, &options) : TIN_ERR_MEMORY;
  if (status != TIN_OK) tn_onnx_explain("ONNX");
  tn_arena_free(&s.arena);
  tin_scope_end(scope);
  return status;
}

tin_status tin_onnx_compile(tin_onnx *model, const char *path, const char *const *axes, int n_axes, const char *cpu,
                            int threads) {
  return ship(model, path, NULL, axes, n_axes, (tin_export_options){cpu, threads});
}

tin_status tin_onnx_export(tin_onnx *model, const char *folder, const char *name, const char *const *axes, int n_axes,
                           const char *cpu, int threads) {
  return name ? ship(model, folder, name, axes, n_axes, (tin_export_options){cpu, threads}) : tn_failure("onnx_export");
}
