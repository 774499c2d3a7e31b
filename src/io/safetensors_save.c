/* The safetensors writer. It replaces its target, so tensors that are mapped from the old file keep their values. */
#include <stdlib.h>
#include <string.h>

#include "io/archive.h"
#include "io/replace.h"
#include "tensor/tensor.h"

typedef struct item {
  tin_tensor *tensor;
  const tn_stored_type *type;
  int64_t offset, bytes;
} item;

/* Gives each tensor its place. Wider types come first, which keeps every tensor aligned with no padding. */
static tin_status lay_out(item *items, tin_tensor *const *tensors, int count) {
  for (int i = 0; i < count; i++) {
    if (!tn_check_tensor("safetensors_save", tensors[i])) return tin_error_kind();
    items[i] = (item){tensors[i], tn_stored_type_of(tn_strong_dtype(tin_dtype_of(tensors[i])))};
    if (!items[i].type)
      return tin_fail(TIN_ERR_TYPE, "safetensors_save: cannot store %s", tin_dtype_name(tin_dtype_of(tensors[i])));
    TN_TRY(tin_dim_value(tin_numel(tensors[i]), &items[i].bytes));
    items[i].bytes *= items[i].type->block_bytes;
  }
  int64_t end = 0;
  for (int width = 8; width > 0; width /= 2)
    for (int i = 0; i < count; i++) {
      if (items[i].type->block_bytes != width) continue;
      items[i].offset = end;
      end += items[i].bytes;
    }
  return TIN_OK;
}

/* Takes over `value`, which is NULL if it could not be made. */
static tin_status put(json_t *object, const char *key, json_t *value) {
  bool repeated = json_object_get(object, key) != NULL;
  if (json_object_set_new(object, key, value) != 0)
    return tin_fail(TIN_ERR_VALUE, "safetensors_save: the entry '%s' is not UTF-8 text", key ? key : "(NULL)");
  return repeated ? tin_fail(TIN_ERR_VALUE, "safetensors_save: the name '%s' comes twice", key) : TIN_OK;
}

static tin_status put_item(json_t *header, const char *name, const item *it) {
  json_t *fields = json_pack("{s:s, s:[], s:[I, I]}", "dtype", it->type->name, "shape", "data_offsets",
                             (json_int_t)it->offset, (json_int_t)(it->offset + it->bytes));
  if (!fields) return tn_json_no_memory();
  TN_TRY(put(header, name, fields));
  for (int axis = 0; axis < tin_rank(it->tensor); axis++) {
    int64_t size;
    TN_TRY(tin_dim_value(tin_size(it->tensor, axis), &size));
    if (json_array_append_new(json_object_get(fields, "shape"), json_integer(size)) != 0) return tn_json_no_memory();
  }
  return TIN_OK;
}

static tin_status fill_header(json_t *header, const char *const *names, const item *items, int count,
                              const char *const *metadata, int n_metadata) {
  if (n_metadata > 0) TN_TRY(put(header, "__metadata__", json_object()));
  for (int i = 0; i < n_metadata; i += 2)
    TN_TRY(put(json_object_get(header, "__metadata__"), metadata[i], json_string(metadata[i + 1])));
  for (int i = 0; i < count; i++) {
    if (names[i] && strcmp(names[i], "__metadata__") == 0)
      return tin_fail(TIN_ERR_VALUE, "safetensors_save: no tensor may be called __metadata__");
    TN_TRY(put_item(header, names[i], &items[i]));
  }
  return TIN_OK;
}

/* A file that no reader would take must not replace a good one. */
static tin_status check_limits(const char *header) {
  size_t length = strlen(header);
  if (length <= TN_MAX_HEADER_BYTES && tn_json_count_values((const uint8_t *)header, length) <= TN_MAX_HEADER_VALUES)
    return TIN_OK;
  return tin_fail(TIN_ERR_VALUE, "safetensors_save: a header of %zu bytes is too large; the limit is %d, and %d values",
                  length, TN_MAX_HEADER_BYTES, TN_MAX_HEADER_VALUES);
}

static tin_status write_tensor(FILE *stream, const char *path, int64_t start, const item *it) {
  size_t bytes = (size_t)it->bytes;
  void *values = tn_alloc_aligned(bytes);
  if (!values) return TIN_ERR_MEMORY;
  tin_status status = tin_read(it->tensor, values, bytes);
  if (status == TIN_OK && (fseeko(stream, start + it->offset, SEEK_SET) || fwrite(values, 1, bytes, stream) != bytes))
    status = tin_fail(TIN_ERR_IO, "cannot write %s: %m", path);
  tn_free(values);
  return status;
}

typedef struct contents {
  const char *path, *header;
  const item *items;
  int count;
} contents;

static tin_status write_contents(FILE *stream, const void *context) {
  const contents *file = context;
  int64_t length = ((int64_t)strlen(file->header) + 7) / 8 * 8; /* padded with spaces */
  fwrite(&length, sizeof length, 1, stream);
  fprintf(stream, "%-*s", (int)length, file->header);
  for (int i = 0; i < file->count; i++)
    TN_TRY(write_tensor(stream, file->path, (int64_t)sizeof length + length, &file->items[i]));
  return TIN_OK;
}

tin_status tin_safetensors_save(const char *path, const char *const *names, int n_names, tin_tensor *const *tensors,
                                int n_tensors, const char *const *metadata, int n_metadata) {
  if (!path || (n_tensors > 0 && (!names || !tensors)) || (n_metadata > 0 && !metadata))
    return tn_failure("safetensors_save");
  if (n_tensors < 0 || n_names != n_tensors)
    return tin_fail(TIN_ERR_VALUE, "safetensors_save: there are %d names for %d tensors", n_names, n_tensors);
  if (n_metadata > 0 && n_metadata % 2 != 0)
    return tin_fail(TIN_ERR_VALUE, "safetensors_save: the last metadata key has no value");

  item *items = TN_NEW(item, n_tensors);
  json_t *header = json_object();
  char *text = NULL;
  tin_status status = items && header ? lay_out(items, tensors, n_tensors) : tn_json_no_memory();
  if (status == TIN_OK) status = fill_header(header, names, items, n_tensors, metadata, n_metadata);
  if (status == TIN_OK && !(text = json_dumps(header, JSON_COMPACT))) status = tn_json_no_memory();
  if (status == TIN_OK) status = check_limits(text);
  if (status == TIN_OK) status = tn_replace_file(path, write_contents, &(contents){path, text, items, n_tensors});
  free(text); /* Jansson's */
  json_decref(header);
  tn_free(items);
  return status;
}
