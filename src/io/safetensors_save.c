/* The safetensors writer. It fills a new file beside the target and renames it over the target once it is on disk, so
 * a crash leaves the old file whole, and tensors that are mapped from the old file keep their values. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "io/archive.h"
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

static tin_status cannot_write(const char *path) { return tin_fail(TIN_ERR_IO, "cannot write %s: %m", path); }

static tin_status write_tensor(FILE *stream, const char *path, int64_t start, const item *it) {
  size_t bytes = (size_t)it->bytes;
  void *values = tn_alloc_aligned(bytes);
  if (!values) return TIN_ERR_MEMORY;
  tin_status status = tin_read(it->tensor, values, bytes);
  if (status == TIN_OK && (fseeko(stream, start + it->offset, SEEK_SET) || fwrite(values, 1, bytes, stream) != bytes))
    status = cannot_write(path);
  tn_free(values);
  return status;
}

static tin_status write_contents(FILE *stream, const char *path, const char *header, const item *items, int count) {
  int64_t length = ((int64_t)strlen(header) + 7) / 8 * 8; /* padded with spaces */
  if (fwrite(&length, sizeof length, 1, stream) != 1 || fprintf(stream, "%-*s", (int)length, header) < 0)
    return cannot_write(path);
  for (int i = 0; i < count; i++) TN_TRY(write_tensor(stream, path, (int64_t)sizeof length + length, &items[i]));
  return fflush(stream) == 0 && fsync(fileno(stream)) == 0 ? TIN_OK : cannot_write(path);
}

/* Creates a file of a new name in the folder of `target`. Unlike mkstemp, this lets the umask set its mode. */
static FILE *create_beside(const char *target, char *draft, size_t capacity) {
  const char *slash = strrchr(target, '/');
  for (int attempt = 0;; attempt++) {
    snprintf(draft, capacity, "%.*s.tinsmith-%d-%d.part", slash ? (int)(slash + 1 - target) : 0, target, (int)getpid(),
             attempt);
    FILE *stream = fopen(draft, "wxe");
    if (stream || errno != EEXIST) return stream;
  }
}

static tin_status replace_file(const char *path, const char *header, const item *items, int count) {
  /* A link stays a link, and the file that it names is replaced. */
  char resolved[PATH_MAX], draft[PATH_MAX + 64];
  const char *target = realpath(path, resolved) ? resolved : path;
  struct stat old;
  bool exists = stat(target, &old) == 0;
  if (exists && !S_ISREG(old.st_mode)) return tin_fail(TIN_ERR_IO, "cannot write %s: it is not a regular file", path);
  if (exists && access(target, W_OK) != 0) return cannot_write(path);

  FILE *stream = create_beside(target, draft, sizeof draft);
  if (!stream) return cannot_write(path);
  if (exists) fchmod(fileno(stream), old.st_mode & 0777);
  tin_status status = write_contents(stream, path, header, items, count);
  if (fclose(stream) != 0 && status == TIN_OK) status = cannot_write(path);
  if (status == TIN_OK && rename(draft, target) != 0) status = cannot_write(path);
  if (status != TIN_OK) unlink(draft);
  return status;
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
  if (status == TIN_OK) status = replace_file(path, text, items, n_tensors);
  free(text); /* Jansson's */
  json_decref(header);
  tn_free(items);
  return status;
}
