/* The safetensors parser. A file is a 64-bit length, a JSON header of that length, and data that the tensors cover
 * exactly. A sharded model is several such files and a JSON index that says which holds each tensor. */
#include <errno.h>
#include <string.h>

#include "io/archive.h"

uint64_t tn_json_count_values(const uint8_t *text, uint64_t length) {
  uint64_t count = 0;
  bool quoted = false;
  for (uint64_t i = 0; i < length && count <= TN_MAX_HEADER_VALUES; i++) {
    if (text[i] == '\\')
      i++;
    else if (text[i] == '"')
      quoted = !quoted;
    else if (!quoted)
      count += text[i] == ',' || text[i] == '[' || text[i] == '{';
  }
  return count;
}

/* The JSON object in `length` bytes from `start`. The caller drops it. */
static json_t *parse_object(tn_file *file, size_t start, uint64_t length) {
  if (length > TN_MAX_HEADER_BYTES) {
    tn_file_refuse(file, "the header is %llu bytes long; the limit is %d", (unsigned long long)length,
                   TN_MAX_HEADER_BYTES);
    return NULL;
  }
  if (length > file->size - start) {
    tn_file_refuse(file, "the header runs past the end of the file's %zu bytes; is it cut off?", file->size);
    return NULL;
  }
  if (tn_file_fetch(file, start + length) != TIN_OK) return NULL;
  /* Jansson takes up to 100 times the text's size, so the values are counted first. */
  if (tn_json_count_values(file->data + start, length) > TN_MAX_HEADER_VALUES) {
    tn_file_refuse(file, "the header has over %d values", TN_MAX_HEADER_VALUES);
    return NULL;
  }
  json_error_t error;
  errno = 0;
  json_t *object =
      json_loadb((const char *)file->data + start, length, JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL, &error);
  if (json_is_object(object)) return object;
  if (!object && errno == ENOMEM) return tn_json_no_memory(), NULL;
  tn_file_refuse(file, "the header is not a JSON object: %s", object ? "it is an array" : error.text);
  json_decref(object);
  return NULL;
}

/* Reads an array of at most `capacity` integers, none negative. Gives their count, or -1. */
static int read_sizes(const json_t *array, int64_t *sizes, size_t capacity) {
  if (!json_is_array(array) || json_array_size(array) > capacity) return -1;
  for (size_t i = 0; i < json_array_size(array); i++) {
    const json_t *size = json_array_get(array, i);
    if (!json_is_integer(size) || json_integer_value(size) < 0) return -1;
    sizes[i] = json_integer_value(size);
  }
  return (int)json_array_size(array);
}

static tin_status add_tensor(tin_archive *archive, tn_file *file, uint64_t start, const char *name,
                             const json_t *fields) {
  const char *type_name = json_string_value(json_object_get(fields, "dtype"));
  const tn_stored_type *type = tn_stored_type_named(type_name);
  if (!type_name) return tn_file_refuse(file, "tensor '%s' needs a dtype", name);
  int64_t shape[TIN_MAX_RANK], range[2];
  int rank = read_sizes(json_object_get(fields, "shape"), shape, TIN_MAX_RANK);
  if (rank < 0) return tn_file_refuse(file, "tensor '%s' needs a shape of at most %d sizes", name, TIN_MAX_RANK);
  if (read_sizes(json_object_get(fields, "data_offsets"), range, 2) != 2)
    return tn_file_refuse(file, "tensor '%s' needs two data_offsets", name);

  tn_archive_entry entry = {name, type, rank, shape, file, start + (uint64_t)range[0]};
  if (!type || type->unpack) {
    entry.foreign_type = type_name;
    entry.type = tn_stored_type_of(TIN_UINT8);
    entry.rank = 1;
    shape[0] = range[1] - range[0];
  }
  TN_TRY(tn_archive_add(archive, &entry));
  if (range[1] - range[0] != (int64_t)entry.bytes)
    return tn_file_refuse(file, "tensor '%s' has %lld bytes, but its shape and dtype need %llu", name,
                          (long long)(range[1] - range[0]), (unsigned long long)entry.bytes);
  if ((uint64_t)range[1] > file->size - start)
    return tn_file_refuse(file, "tensor '%s' runs past the end of the file's %zu bytes; is it cut off?", name,
                          file->size);
  return TIN_OK;
}

static tin_status add_metadata(tin_archive *archive, const tn_file *file, json_t *metadata) {
  if (json_is_null(metadata)) return TIN_OK;
  if (!json_is_object(metadata)) return tn_file_refuse(file, "__metadata__ is not a JSON object");
  return json_object_update(archive->metadata, metadata) == 0 ? TIN_OK : tn_json_no_memory();
}

tin_status tn_safetensors_parse(tin_archive *archive, tn_file *file) {
  uint64_t length;
  if (file->size < sizeof length) return tn_file_refuse(file, "the file has only %zu bytes", file->size);
  TN_TRY(tn_file_fetch(file, sizeof length));
  memcpy(&length, file->data, sizeof length);
  json_t *header = parse_object(file, sizeof length, length);
  if (!header) return tin_error_kind();

  uint64_t start = sizeof length + length;
  int first = archive->entries.count;
  tin_status status = TIN_OK;
  const char *name;
  json_t *fields;
  json_object_foreach(header, name, fields) {
    bool is_metadata = strcmp(name, "__metadata__") == 0;
    status = is_metadata ? add_metadata(archive, file, fields) : add_tensor(archive, file, start, name, fields);
    if (status != TIN_OK) break;
  }
  json_decref(header);
  TN_TRY(status);
  TN_TRY(tn_archive_check_places(archive, first, file, start, false));
  tn_file_settle(file);
  return TIN_OK;
}

static tin_status add_shards(tin_archive *archive, const tn_file *index, json_t *shard_of, json_t *parsed) {
  const char *name;
  json_t *value;
  json_object_foreach(shard_of, name, value) {
    const char *shard = json_string_value(value);
    if (!shard || !*shard || strchr(shard, '/'))
      return tn_file_refuse(index, "the shard of tensor '%s' must be a file beside the index", name);
    if (!json_object_get(parsed, shard)) {
      if (json_object_set_new(parsed, shard, json_true()) != 0) return tn_json_no_memory();
      tn_file *file = tn_file_open_beside(index, shard);
      TN_TRY(file ? tn_safetensors_parse(archive, file) : tin_error_kind());
    }
    if (!tn_archive_find(archive, name)) return tn_file_refuse(index, "tensor '%s' is not in %s", name, shard);
  }
  return TIN_OK;
}

tin_status tn_safetensors_parse_index(tin_archive *archive, tn_file *file) {
  size_t start = file->size >= 3 && memcmp(file->data, "\xef\xbb\xbf", 3) == 0 ? 3 : 0; /* a byte order mark */
  json_t *index = parse_object(file, start, file->size - start);
  if (!index) return tin_error_kind();
  json_t *shard_of = json_object_get(index, "weight_map"), *parsed = json_object();
  tin_status status = json_is_object(shard_of) ? add_shards(archive, file, shard_of, parsed)
                                               : tn_file_refuse(file, "this JSON is no index: it has no weight_map");
  json_decref(parsed);
  json_decref(index);
  return status;
}
