/* Runs the transformer under the JIT. All that varies is a tensor's value or a symbolic size, so a few recordings serve
 * every step. The host's numbers go up as one table, with a row for each session. */
#include <string.h>

#include "models/llm/model.h"

enum { SESSIONS, LENGTH, KEYS, N_SIZES = KEYS + TN_N_REACHES };
enum { START, IS_LONG, TOKENS }; /* the columns of the table. The pages follow the tokens */

typedef struct request {
  const tin_llm *model;
  tin_dim sizes[N_SIZES];
  int64_t first_layer, end_layer;
} request;

/* The arguments are the table, what any earlier layers gave, and then those sizes that are symbolic. */
static tin_tuple *step_function(void *context, tin_tensor *const *arguments, int n_arguments) {
  request r = *(request *)context;
  for (int i = N_SIZES - 1; i >= 0; i--)
    if (tin_dim_is_symbolic(r.sizes[i])) r.sizes[i] = tin_as_dim(arguments[--n_arguments]);
  tin_tensor *table = tin_narrow(arguments[0], 0, 0, r.sizes[SESSIONS]);
  tin_dim first_page = TOKENS + tin_dim_hi(r.sizes[LENGTH]);
  tn_step step = {.tokens = tin_narrow(table, 1, TOKENS, r.sizes[LENGTH]),
                  .starts = tin_narrow(table, 1, START, 1),
                  .is_long = tin_narrow(table, 1, IS_LONG, 1),
                  .pages = tin_narrow(table, 1, first_page, tin_size(arguments[0], 1) - first_page),
                  .keys = {r.sizes[KEYS + TN_FULL], r.sizes[KEYS + TN_WINDOWED]}};
  if (!step.tokens) return NULL;
  tin_tensor *y = tn_transform(r.model, &step, r.first_layer ? arguments[1] : NULL, r.first_layer, r.end_layer);
  return tin_tuple_of(TIN_TENSORS(tin_contiguous(tin_detach(y))));
}

tin_jit *tn_step_jit(void) { return tin_jit_new(step_function, NULL); }

int64_t tn_longest_step(const tin_llm *model) { return model->on_gpu ? 2048 : 256; }

/* The first of `least`, `least` * `growth` and so on that holds `size`. Kernels are chosen for that bound. */
static int64_t bound_for(int64_t size, int64_t least, int64_t growth) {
  while (least < size) least *= growth;
  return least;
}

static tin_dim size_up_to(const char *name, int64_t size, int64_t bound) {
  return bound == 1 ? 1 : tin_bind(tin_variable(name, 1, bound), size);
}

static request request_for(const tin_llm *model, const tn_reading *readings, int n_readings, int64_t length) {
  int64_t n_keys = 0, window = model->settings.window;
  for (int i = 0; i < n_readings; i++) n_keys = TN_MAX(n_keys, readings[i].start + length);
  int64_t most_tokens = length == 1 ? 1 : bound_for(length, 32, 8), most_keys = bound_for(n_keys, 1024, 4);
  int64_t most_in_window = TN_MIN(most_keys, window + most_tokens - 1);
  request r = {model, {[SESSIONS] = size_up_to("sessions", n_readings, bound_for(n_readings, 1, 4))}};
  r.sizes[LENGTH] = length == tn_longest_step(model) ? length : size_up_to("length", length, most_tokens);
  /* Changing a launch of a GPU's recorded step costs more than skipping the keys that a padded list lacks. */
  bool is_padded = model->on_gpu && length == 1;
  r.sizes[KEYS + TN_FULL] = is_padded ? most_keys : size_up_to("keys", n_keys, most_keys);
  if (window)
    r.sizes[KEYS + TN_WINDOWED] =
        is_padded ? most_in_window : size_up_to("window_keys", TN_MIN(n_keys, window + length - 1), most_in_window);
  return r;
}

static tin_tensor *table_for(const request *r, const tn_reading *readings, int n_readings, int64_t length) {
  int64_t n_rows = tin_dim_hi(r->sizes[SESSIONS]), first_page = TOKENS + tin_dim_hi(r->sizes[LENGTH]);
  int64_t n_pages = tin_dim_hi(r->sizes[KEYS + TN_FULL]) / TN_PAGE_CELLS, n_columns = first_page + n_pages;
  int32_t *values = TN_NEW(int32_t, n_rows * n_columns);
  if (!values) return NULL;
  for (int i = 0; i < n_readings; i++) {
    const tn_reading *reading = &readings[i];
    int32_t *row = values + i * n_columns;
    row[START] = (int32_t)reading->start;
    row[IS_LONG] = reading->is_long;
    for (int64_t j = 0; j < length; j++) row[TOKENS + j] = (int32_t)reading->tokens[reading->start + j];
    memcpy(row + first_page, reading->pages->at, (size_t)TN_MIN(reading->pages->count, n_pages) * sizeof *row);
  }
  tin_tensor *table = tin_from_data(values, TIN_DIMS(n_rows, n_columns), TIN_INT32, r->model->device);
  tn_free(values);
  return table;
}

/* Runs the layers from the last that `r` has run, which gave `x`, up to `end`. */
static tin_tensor *run_layers(request *r, tin_tensor *table, tin_tensor *x, int64_t end) {
  r->first_layer = r->end_layer;
  r->end_layer = end;
  tin_tensor *arguments[2 + N_SIZES] = {table, x};
  int n_arguments = r->first_layer ? 2 : 1;
  tin_jit_request call = {.context = r, .key = end};
  for (int i = 0; i < N_SIZES; i++) {
    bool is_symbolic = tin_dim_is_symbolic(r->sizes[i]);
    if (is_symbolic) arguments[n_arguments++] = tin_from_dim(r->sizes[i]);
    call.key = (int64_t)tn_mix((uint64_t)call.key, is_symbolic ? 0 : (uint64_t)r->sizes[i]);
  }
  return tin_tuple_get(tin_jit_call_with(r->model->step, arguments, n_arguments, &call), 0);
}

tin_tensor *tn_run_step(tin_llm *model, const tn_reading *readings, int n_readings, int64_t length) {
  tin_scope scope = tin_scope_begin();
  request r = request_for(model, readings, n_readings, length);
  for (int i = 0; i < N_SIZES; i++)
    if (r.sizes[i] == TIN_DIM_INVALID) return tin_scope_return(scope, NULL);
  tin_tensor *table = table_for(&r, readings, n_readings, length), *x = NULL;
  /* Launching all layers takes an eighth of the time that a GPU needs to decode, so it is first given some to do. */
  int64_t head_start = model->on_gpu && length == 1 ? model->settings.layers / 6 : 0;
  if (head_start) x = run_layers(&r, table, NULL, head_start);
  x = run_layers(&r, table, x, model->settings.layers);
  return tin_scope_return(scope, tin_narrow(x, 0, 0, n_readings));
}
