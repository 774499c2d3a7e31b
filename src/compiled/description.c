/* The first section of the file: a series of 64-bit numbers and of texts that end in a zero byte. */
#include <string.h>

#include "compiled/model.h"
#include "ir/dtype_table.h"

typedef struct reader {
  tin_compiled *model;
  const char *at, *end;
  bool is_damaged, lacks_memory;
} reader;

static int64_t read_number(reader *r) {
  int64_t number = 0;
  r->is_damaged |= r->end - r->at < (ptrdiff_t)sizeof number;
  if (r->is_damaged) return 0;
  memcpy(&number, r->at, sizeof number);
  r->at += sizeof number;
  return number;
}

static int read_up_to(reader *r, int64_t most) {
  int64_t number = read_number(r);
  r->is_damaged |= number < 0 || number > most;
  return r->is_damaged ? 0 : (int)number;
}

static const char *read_text(reader *r) {
  const char *text = r->at, *end = memchr(text, 0, (size_t)(r->end - text));
  r->is_damaged |= !end;
  if (r->is_damaged) return "";
  r->at = end + 1;
  return text;
}

/* Makes room for `*count` items, or sets that to 0. */
static void *new_items(reader *r, int *count, size_t size) {
  void *items = tn_arena_alloc(&r->model->arena, (size_t)*count, size);
  r->lacks_memory |= !items;
  if (!items) *count = 0;
  return items;
}

static int read_count(reader *r) { return read_up_to(r, TN_MIN(r->end - r->at, INT32_MAX)); }

static tin_compiled_port read_port(reader *r) {
  tin_compiled_port port = {.name = read_text(r)};
  port.dtype = (tin_dtype)read_up_to(r, TIN_DTYPE_COUNT - 1);
  r->is_damaged |= !tn_is_storable(port.dtype) && !tn_is_complex(port.dtype);
  port.rank = read_up_to(r, TIN_MAX_RANK);
  int64_t *least = new_items(r, &port.rank, sizeof *least), *most = new_items(r, &port.rank, sizeof *most);
  const char **names = new_items(r, &port.rank, sizeof *names);
  for (int i = 0; i < port.rank; i++) {
    names[i] = read_text(r);
    least[i] = read_number(r);
    most[i] = read_number(r);
  }
  port.least = least, port.most = most, port.axis_names = names;
  return port;
}

static void read_ports(reader *r, tn_compiled_ports *ports) {
  ports->count = read_count(r);
  ports->at = new_items(r, &ports->count, sizeof *ports->at);
  for (int i = 0; i < ports->count; i++) ports->at[i] = read_port(r);
}

static void read_texts(reader *r, tn_compiled_texts *texts) {
  texts->count = read_count(r);
  texts->at = new_items(r, &texts->count, sizeof *texts->at);
  for (int i = 0; i < texts->count; i++) texts->at[i] = read_text(r);
}

tin_status tn_read_description(tin_compiled *model, size_t bytes) {
  reader r = {model, model->description, model->description + bytes};
  model->has_state = read_up_to(&r, 1);
  read_ports(&r, &model->inputs);
  read_ports(&r, &model->outputs);
  read_texts(&r, &model->metadata);
  read_texts(&r, &model->checks);
  model->check_numbers = new_items(&r, &model->checks.count, sizeof *model->check_numbers);
  for (int i = 0; i < model->checks.count; i++) model->check_numbers[i] = read_number(&r);
  model->architecture = (tn_architecture)read_up_to(&r, TN_ARM64);
  read_texts(&r, &model->sets);
  if (r.lacks_memory) return TIN_ERR_MEMORY;
  if (r.is_damaged || model->metadata.count % 2) return tin_fail(TIN_ERR_FORMAT, "its description is damaged");
  return TIN_OK;
}

int tin_compiled_input_count(const tin_compiled *model) { return model ? model->inputs.count : 0; }

int tin_compiled_output_count(const tin_compiled *model) { return model ? model->outputs.count : 0; }

static const tin_compiled_port *port_at(const tn_compiled_ports *ports, int position, const char *kind) {
  if (position >= 0 && position < ports->count) return &ports->at[position];
  return tn_fail(TIN_ERR_INDEX, "position %d is out of range for %d %s", position, ports->count, kind);
}

const tin_compiled_port *tin_compiled_input(const tin_compiled *model, int position) {
  return model ? port_at(&model->inputs, position, "inputs") : (tn_failure("compiled_input"), NULL);
}

const tin_compiled_port *tin_compiled_output(const tin_compiled *model, int position) {
  return model ? port_at(&model->outputs, position, "outputs") : (tn_failure("compiled_output"), NULL);
}

static int find_port(const tn_compiled_ports *ports, const char *name) {
  for (int i = 0; name && i < ports->count; i++)
    if (strcmp(ports->at[i].name, name) == 0) return i;
  return -1;
}

int tin_compiled_find_input(const tin_compiled *model, const char *name) {
  return model ? find_port(&model->inputs, name) : -1;
}

int tin_compiled_find_output(const tin_compiled *model, const char *name) {
  return model ? find_port(&model->outputs, name) : -1;
}

const char *tin_compiled_metadata(const tin_compiled *model, const char *key) {
  for (int i = 0; model && key && i < model->metadata.count; i += 2)
    if (strcmp(model->metadata.at[i], key) == 0) return model->metadata.at[i + 1];
  return NULL;
}

const char *tin_compiled_metadata_key(const tin_compiled *model, int position) {
  return model && position >= 0 && position < model->metadata.count / 2 ? model->metadata.at[2 * position] : NULL;
}

const char *tin_compiled_instruction_set(const tin_compiled *model, int position) {
  return model && position >= 0 && position < model->sets.count ? model->sets.at[position] : NULL;
}

const char *tin_compiled_chosen_set(const tin_compiled *model) {
  return model ? tin_compiled_instruction_set(model, model->chosen_set) : NULL;
}
