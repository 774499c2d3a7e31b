/* Reads the messages of onnx.proto with nanopb's stream decoder. Each has a function that takes one field of it.
 *
 * The file streams past, so only one tensor at a time is ever held twice. No length is believed before it has been held
 * against what is left of the file. */
#include "models/onnx/file.h"

#include <pb_decode.h>
#include <string.h>

enum { MEMORY_CAP_MB = 256 };

typedef struct reader {
  tn_onnx_file *file;
  tn_onnx_source *source;
  tn_map names; /* by hash */
  int depth;
  bool in_tensor;     /* whose bytes are no part of the skeleton */
  const char *damage; /* why decoding stopped, if no failure has been recorded for it */
} reader;

typedef struct field {
  reader *r;
  pb_istream_t *stream;
  uint32_t number;
  pb_wire_type_t wire;
} field;
typedef bool field_reader(field *f, void *message);

bool tn_onnx_spend(tn_onnx_file *file, size_t bytes) {
  if ((file->spent += bytes) <= (size_t)MEMORY_CAP_MB << 20) return true;
  return tn_fail(TIN_ERR_FORMAT, "the model is too large: its nodes and names take over %d MB", MEMORY_CAP_MB);
}

void *tn_onnx_allocate(tn_onnx_file *file, size_t count, size_t size) {
  return tn_onnx_spend(file, count * size + 16) ? tn_arena_alloc(&file->arena, count, size) : NULL;
}

bool tn_onnx_grow(tn_onnx_file *file, void *at_pointer, int *capacity, size_t size) {
  void *old, *grown = tn_onnx_allocate(file, (size_t)TN_MAX(2 * *capacity, 1), size);
  if (!grown) return false;
  memcpy(&old, at_pointer, sizeof old);
  if (old) memcpy(grown, old, (size_t)*capacity * size);
  memcpy(at_pointer, &grown, sizeof grown);
  *capacity = TN_MAX(2 * *capacity, 1);
  return true;
}

/* Fields of each wire type. */

static bool read_bytes(pb_istream_t *stream, pb_byte_t *bytes, size_t count) {
  reader *r = stream->state;
  if (fread(bytes, 1, count, r->source->stream) != count) return false;
  if (!r->in_tensor) tn_text_add_bytes(&r->file->skeleton, bytes, count);
  return true;
}

static bool damaged(field *f, const char *cause) {
  f->r->damage = cause;
  return false;
}

/* Passes on whether a call of nanopb's worked. */
static bool decoded(field *f, bool worked) { return worked || damaged(f, PB_GET_ERROR(f->stream)); }

static bool has_wire(field *f, pb_wire_type_t wire) {
  return f->wire == wire || damaged(f, "a field has the wrong type");
}

static bool skip(field *f) { return decoded(f, pb_skip_field(f->stream, f->wire)); }

static bool read_int(field *f, int64_t *value) {
  return has_wire(f, PB_WT_VARINT) && decoded(f, pb_decode_varint(f->stream, (uint64_t *)value));
}

static bool read_length(field *f, size_t *length) {
  uint64_t declared;
  if (!has_wire(f, PB_WT_STRING) || !decoded(f, pb_decode_varint(f->stream, &declared))) return false;
  *length = declared;
  return declared <= f->stream->bytes_left || damaged(f, "a field runs past the end");
}

static bool read_text(field *f, const char **text) {
  size_t length;
  char *copy = read_length(f, &length) ? TN_ONNX_NEW(f->r->file, char, length + 1) : NULL;
  *text = copy;
  return copy && decoded(f, pb_read(f->stream, (pb_byte_t *)copy, length));
}

static bool read_name(field *f, tn_onnx_name **name) {
  const char *text;
  if (!read_text(f, &text)) return false;
  *name = NULL;
  if (!*text) return true;
  tn_digest digest = {0};
  tn_digest_bytes(&digest, text, strlen(text));
  const void *key = (const void *)(uintptr_t)(digest.word[0] | 1);
  tn_onnx_name *first = tn_map_get(&f->r->names, key);
  for (*name = first; *name; *name = (*name)->next)
    if (strcmp((*name)->text, text) == 0) return true;
  if (!tn_onnx_spend(f->r->file, 8 * sizeof key) || !(*name = TN_ONNX_NEW(f->r->file, tn_onnx_name, 1))) return false;
  **name = (tn_onnx_name){text, first};
  return tn_map_set(&f->r->names, key, *name);
}

static bool add_name(field *f, tn_onnx_names *names) {
  tn_onnx_name *name;
  return read_name(f, &name) && TN_ONNX_PUSH(f->r->file, names, name);
}

/* Calls `read` until the next `length` bytes are used up. */
static bool read_within(field *f, size_t length, field_reader *read, void *message) {
  size_t after = f->stream->bytes_left - length;
  for (f->stream->bytes_left = length; f->stream->bytes_left > 0;)
    if (!read(f, message)) return false;
  f->stream->bytes_left = after;
  return true;
}

/* A repeated number is a field for each, or all of them packed into one. */
static bool read_repeated(field *f, pb_wire_type_t wire, field_reader *read_one, void *message) {
  size_t length;
  if (f->wire != PB_WT_STRING) return has_wire(f, wire) && read_one(f, message);
  return read_length(f, &length) && read_within(&(field){f->r, f->stream, f->number, wire}, length, read_one, message);
}

typedef struct typed_message {
  field_reader *read;
  void *message;
} typed_message;

static bool read_field(field *outer, void *typed) {
  field f = {outer->r, outer->stream};
  bool is_at_end;
  if (!decoded(&f, pb_decode_tag(f.stream, &f.wire, &f.number, &is_at_end))) return false;
  const typed_message *t = typed;
  return f.number ? t->read(&f, t->message) : damaged(&f, "a field has the number 0");
}

static bool add_mark(tn_onnx_file *file, tn_onnx_mark mark) { return TN_ONNX_PUSH(file, &file->marks, mark); }

static bool read_message(field *f, field_reader *read, void *message) {
  tn_onnx_file *file = f->r->file;
  size_t start = file->skeleton.length, length;
  if (!message || !read_length(f, &length)) return false;
  if (!add_mark(file, (tn_onnx_mark){TN_ONNX_MESSAGE_START, start, file->skeleton.length - start})) return false;
  int n_marks = file->marks.count;
  if (!read_within(f, length, read_field, &(typed_message){read, message})) return false;
  if (file->marks.count > n_marks) return add_mark(file, (tn_onnx_mark){TN_ONNX_MESSAGE_END, file->skeleton.length});
  file->marks.count--;
  return true;
}

/* StringStringEntryProto and OperatorSetIdProto. */

static bool entry_field(field *f, void *message) {
  tn_onnx_entry *entry = message;
  if (f->number == 1) return read_text(f, &entry->key);
  if (f->number != 2) return skip(f);
  return f->wire == PB_WT_VARINT ? read_int(f, &entry->number) : read_text(f, &entry->text);
}

static bool add_entry(field *f, tn_onnx_entries *entries) {
  tn_onnx_entry entry = {"", ""};
  return read_message(f, entry_field, &entry) && TN_ONNX_PUSH(f->r->file, entries, entry);
}

/* TensorProto. */

typedef struct tensor_message {
  tn_onnx_stored *stored;
  tn_onnx_contents contents;
} tensor_message;

static bool add_size(field *f, void *shape) {
  int64_t size;
  if (!read_int(f, &size)) return false;
  tn_onnx_append(shape, size);
  return true;
}

static bool add_varint(field *f, void *varints) {
  int64_t number;
  if (!read_int(f, &number)) return false;
  tn_text_add_bytes(varints, &number, sizeof number);
  return !((tn_text *)varints)->failed;
}

/* Raw data, and floats whether packed or not, are little-endian bytes. */
static bool add_data(field *f, tn_text *bytes) {
  size_t length = f->wire == PB_WT_32BIT ? 4 : 8;
  if (f->wire != PB_WT_32BIT && f->wire != PB_WT_64BIT && !read_length(f, &length)) return false;
  if (bytes->length + length > bytes->capacity) {
    size_t capacity = 2 * bytes->length + length;
    char *grown = tn_realloc(bytes->at, capacity, 1);
    if (!grown) return false;
    *bytes = (tn_text){grown, bytes->length, capacity};
  }
  bytes->length += length;
  return length == 0 || decoded(f, pb_read(f->stream, (pb_byte_t *)bytes->at + bytes->length - length, length));
}

static bool tensor_field(field *f, void *message) {
  tensor_message *t = message;
  int64_t location = 0;
  switch (f->number) {
  case 1: return read_repeated(f, PB_WT_VARINT, add_size, &t->contents.shape);
  case 2: return read_int(f, &t->stored->type);
  case 4:
  case 9:
  case 10: return add_data(f, &t->contents.bytes);
  case 5:
  case 7:
  case 11: return read_repeated(f, PB_WT_VARINT, add_varint, &t->contents.varints);
  case 8: return read_name(f, &t->stored->name);
  case 13: return add_entry(f, &t->contents.external);
  case 14: return read_int(f, &location) && (t->contents.is_external = location == 1, true);
  default: return skip(f);
  }
}

static tn_onnx_stored *read_tensor(field *f) {
  tn_onnx_file *file = f->r->file;
  tensor_message t = {TN_ONNX_NEW(file, tn_onnx_stored, 1)};
  if (!t.stored || !TN_ONNX_PUSH(file, &file->stored, t.stored)) return NULL;
  f->r->in_tensor = true;
  bool ok = read_message(f, tensor_field, &t) && tn_onnx_make_stored(file, f->r->source, &t.contents, t.stored);
  f->r->in_tensor = false;
  tn_free(t.contents.bytes.at);
  tn_text_free(&t.contents.varints);
  return ok && add_mark(file, (tn_onnx_mark){TN_ONNX_TENSOR, file->skeleton.length, 0, t.stored}) ? t.stored : NULL;
}

/* ValueInfoProto, and the types inside it. */

static bool dimension_field(field *f, void *message) {
  tn_onnx_entry *dimension = message;
  return f->number == 1 ? read_int(f, &dimension->number) : f->number == 2 ? read_text(f, &dimension->text) : skip(f);
}

static bool shape_field(field *f, void *message) {
  tn_onnx_file_port *port = message;
  tn_onnx_entry dimension = {.text = ""};
  if (f->number != 1) return skip(f);
  /* Converters write 0 or -1 for a dynamic axis. */
  return read_message(f, dimension_field, &dimension) &&
         TN_ONNX_PUSH(f->r->file, &port->shape, dimension.number > 0 ? dimension.number : -1) &&
         TN_ONNX_PUSH(f->r->file, &port->axis_names, dimension.text);
}

static bool tensor_type_field(field *f, void *message) {
  tn_onnx_file_port *port = message;
  port->has_shape |= f->number == 2;
  return f->number == 1 ? read_int(f, &port->type) : f->number == 2 ? read_message(f, shape_field, port) : skip(f);
}

static bool type_field(field *f, void *message) {
  tn_onnx_file_port *port = message;
  port->is_other |= f->number != 1 && f->number != 6;
  return f->number == 1 ? read_message(f, tensor_type_field, port) : skip(f);
}

static bool port_field(field *f, void *message) {
  tn_onnx_file_port *port = message;
  return f->number == 1 ? read_name(f, &port->name) : f->number == 2 ? read_message(f, type_field, port) : skip(f);
}

static bool add_port(field *f, tn_onnx_file_ports *ports) {
  tn_onnx_file_port port = {0};
  if (!read_message(f, port_field, &port)) return false;
  return port.name ? TN_ONNX_PUSH(f->r->file, ports, port) : damaged(f, "an input or output of a graph has no name");
}

/* AttributeProto. */

static field_reader graph_field;

static bool read_graph(field *f, tn_onnx_file_graph *graph) {
  if (++f->r->depth > TN_ONNX_MAX_DEPTH)
    return tn_fail(TIN_ERR_FORMAT, "its graphs are nested over %d deep", TN_ONNX_MAX_DEPTH);
  bool ok = read_message(f, graph_field, graph);
  f->r->depth--;
  return ok;
}

static bool add_int(field *f, void *message) {
  tn_onnx_attribute *attribute = message;
  int64_t number;
  return read_int(f, &number) && TN_ONNX_PUSH(f->r->file, &attribute->numbers, (tin_scalar){.i = number});
}

static bool add_float(field *f, void *message) {
  tn_onnx_attribute *attribute = message;
  float number;
  attribute->is_float = true;
  return decoded(f, pb_decode_fixed32(f->stream, &number)) &&
         TN_ONNX_PUSH(f->r->file, &attribute->numbers, (tin_scalar){.f = number});
}

typedef struct attribute_message {
  tn_onnx_attribute attribute;
  int64_t type;
} attribute_message;

static bool attribute_field(field *f, void *message) {
  attribute_message *m = message;
  tn_onnx_attribute *attribute = &m->attribute;
  const char *text;
  switch (f->number) {
  case 1: return read_text(f, &attribute->name);
  case 2:
  case 7: return read_repeated(f, PB_WT_32BIT, add_float, attribute);
  case 3:
  case 8: return read_repeated(f, PB_WT_VARINT, add_int, attribute);
  case 4:
  case 9: return read_text(f, &text) && TN_ONNX_PUSH(f->r->file, &attribute->strings, text);
  case 5: return (attribute->stored = read_tensor(f));
  case 6: return read_graph(f, attribute->file_graph = TN_ONNX_NEW(f->r->file, tn_onnx_file_graph, 1));
  case 20: return read_int(f, &m->type);
  case 21: return read_text(f, &attribute->reference);
  default: return skip(f);
  }
}

static bool add_attribute(field *f, tn_onnx_attributes *attributes) {
  enum { FLOAT = 1, INT = 2, FLOATS = 6, INTS = 7 };
  attribute_message m = {{.name = "", .reference = ""}};
  if (!read_message(f, attribute_field, &m)) return false;
  m.attribute.is_float |= m.type == FLOAT || m.type == FLOATS;
  m.attribute.is_list = m.type == FLOATS || m.type == INTS;
  bool is_zero = (m.type == FLOAT || m.type == INT) && m.attribute.numbers.count == 0; /* which proto3 leaves out */
  return (!is_zero || TN_ONNX_PUSH(f->r->file, &m.attribute.numbers, (tin_scalar){0})) &&
         TN_ONNX_PUSH(f->r->file, attributes, m.attribute);
}

/* NodeProto, GraphProto, FunctionProto and ModelProto. */

static bool node_field(field *f, void *message) {
  tn_onnx_file_node *node = message;
  switch (f->number) {
  case 1: return add_name(f, &node->inputs);
  case 2: return add_name(f, &node->outputs);
  case 3: return read_text(f, &node->name);
  case 4: return read_name(f, &node->op);
  case 5: return add_attribute(f, &node->attributes);
  case 7: return read_text(f, &node->domain);
  case 8: return read_text(f, &node->overload);
  default: return skip(f);
  }
}

static bool add_node(field *f, tn_onnx_file_nodes *nodes) {
  tn_onnx_file_node *node = TN_ONNX_NEW(f->r->file, tn_onnx_file_node, 1);
  if (node) node->name = node->domain = node->overload = "";
  if (!read_message(f, node_field, node)) return false;
  return node->op ? TN_ONNX_PUSH(f->r->file, nodes, node) : damaged(f, "a node has no operator");
}

static bool graph_field(field *f, void *message) {
  tn_onnx_file_graph *graph = message;
  tn_onnx_stored *stored;
  switch (f->number) {
  case 1: return add_node(f, &graph->nodes);
  case 5: return (stored = read_tensor(f)) && TN_ONNX_PUSH(f->r->file, &graph->initializers, stored);
  case 11: return add_port(f, &graph->inputs);
  case 12: return add_port(f, &graph->outputs);
  case 15: return graph->has_sparse_initializers = true, skip(f);
  default: return skip(f);
  }
}

static bool function_field(field *f, void *message) {
  tn_onnx_function *function = message;
  switch (f->number) {
  case 1: return read_name(f, &function->name);
  case 4: return add_name(f, &function->inputs);
  case 5: return add_name(f, &function->outputs);
  case 7: return add_node(f, &function->nodes);
  case 9: return add_entry(f, &function->opsets);
  case 10: return read_text(f, &function->domain);
  case 11: return add_attribute(f, &function->defaults);
  case 13: return read_text(f, &function->overload);
  default: return skip(f);
  }
}

static bool add_function(field *f) {
  tn_onnx_function *function = TN_ONNX_NEW(f->r->file, tn_onnx_function, 1);
  if (function) function->domain = function->overload = "";
  if (!read_message(f, function_field, function)) return false;
  if (!function->name) return damaged(f, "a function has no name");
  function->next = function->name->functions;
  function->name->functions = function;
  return true;
}

static bool model_field(field *f, void *message) {
  tn_onnx_file *file = message;
  switch (f->number) {
  case 7: return read_graph(f, &file->graph);
  case 8: return add_entry(f, &file->opsets);
  case 14: return add_entry(f, &file->metadata);
  case 25: return add_function(f);
  default: return skip(f);
  }
}

bool tn_onnx_read_file(tn_onnx_file *file, tn_onnx_source *source) {
  reader r = {file, source};
  pb_istream_t stream = {read_bytes, &r, source->size};
  bool ok = read_within(&(field){&r, &stream}, source->size, read_field, &(typed_message){model_field, file});
  tn_map_free(&r.names);
  if (r.damage) return tn_fail(TIN_ERR_FORMAT, "this is not a model, or it is cut short: %s", r.damage);
  if (ok && file->graph.outputs.count == 0) return tn_fail(TIN_ERR_FORMAT, "the model has no graph with outputs");
  return ok && !file->skeleton.failed;
}

void tn_onnx_free_file(tn_onnx_file *file) {
  for (int i = 0; i < file->stored.count; i++) tin_release(file->stored.at[i]->value.tensor);
  tn_text_free(&file->skeleton);
  tn_arena_free(&file->arena);
}
