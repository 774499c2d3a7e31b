/* Archives: the parser for a file's kind checks its header and lists its tensors, which are read when asked for. */
#include "io/archive.h"

#include <stdlib.h>
#include <string.h>

#include "tensor/tensor.h"

#define MAX_TENSORS (1 << 20)

/* Filling an archive. */

static void destroy_archive(tn_object *object) {
  tin_archive *archive = (tin_archive *)object;
  for (int i = 0; i < archive->entries.count; i++) tin_release(archive->entries.at[i].file);
  tn_free(archive->entries.at);
  tn_arena_free(&archive->arena);
  json_decref(archive->positions);
  json_decref(archive->metadata);
  json_decref(archive->bits);
  free(archive->metadata_text); /* Jansson's */
  tn_free(archive);
}

const tn_archive_entry *tn_archive_find(const tin_archive *archive, const char *name) {
  const json_t *position = archive && name ? json_object_get(archive->positions, name) : NULL;
  return position ? &archive->entries.at[json_integer_value(position)] : NULL;
}

static tin_status measure(tn_archive_entry *entry) {
  const tn_stored_type *type = entry->type;
  int64_t row = entry->rank ? entry->shape[entry->rank - 1] : 1;
  if (row % type->block_length != 0)
    return tn_file_refuse(entry->file, "tensor '%s' has rows of %lld, but %s comes in blocks of %d", entry->name,
                          (long long)row, type->name, type->block_length);

  /* Sizes of 0 are left out of the product, so that they hide no absurd size beside them. */
  const int64_t max_elements = (int64_t)1 << 56;
  int64_t elements = 1;
  bool empty = false;
  for (int axis = 0; axis < entry->rank; axis++) {
    int64_t size = entry->shape[axis];
    if (size < 0 || size > max_elements / elements)
      return tn_file_refuse(entry->file, "tensor '%s' has the impossible size %lld on axis %d", entry->name,
                            (long long)size, axis);
    empty |= size == 0;
    elements *= TN_MAX(size, 1);
  }
  entry->bytes = empty ? 0 : (uint64_t)(elements / type->block_length * type->block_bytes);
  return TIN_OK;
}

static void *keep(tn_arena *arena, const void *bytes, size_t size) {
  void *copy = tn_arena_alloc(arena, size, 1);
  return copy ? memcpy(copy, bytes, size) : NULL;
}

tin_status tn_archive_add(tin_archive *archive, tn_archive_entry *entry) {
  if (archive->entries.count == MAX_TENSORS) return tn_file_refuse(entry->file, "over %d tensors", MAX_TENSORS);
  if (tn_archive_find(archive, entry->name)) return tn_file_refuse(entry->file, "tensor '%s' comes twice", entry->name);
  TN_TRY(measure(entry));

  tn_archive_entry copy = *entry;
  copy.name = keep(&archive->arena, entry->name, strlen(entry->name) + 1);
  copy.shape = keep(&archive->arena, entry->shape, (size_t)entry->rank * sizeof(tin_dim));
  if (entry->foreign_type &&
      !(copy.foreign_type = keep(&archive->arena, entry->foreign_type, strlen(entry->foreign_type) + 1)))
    return TIN_ERR_MEMORY;
  if (!copy.name || !copy.shape || !TN_PUSH(&archive->entries, copy)) return TIN_ERR_MEMORY;
  tin_retain(copy.file);
  if (json_object_set_new(archive->positions, copy.name, json_integer(archive->entries.count - 1)) != 0)
    return tn_json_no_memory();
  return TIN_OK;
}

static int by_place(const void *left, const void *right) {
  const tn_archive_entry *a = left, *b = right;
  if (a->offset != b->offset) return a->offset < b->offset ? -1 : 1;
  return (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

tin_status tn_archive_check_places(const tin_archive *archive, int first, const tn_file *file, uint64_t start,
                                   bool may_have_gaps) {
  int count = archive->entries.count - first;
  tn_archive_entry *sorted = TN_NEW(tn_archive_entry, count);
  if (!sorted) return TIN_ERR_MEMORY;
  for (int i = 0; i < count; i++) sorted[i] = archive->entries.at[first + i];
  qsort(sorted, (size_t)count, sizeof *sorted, by_place);

  tin_status status = TIN_OK;
  uint64_t end = start;
  for (int i = 0; i < count && status == TIN_OK; i++) {
    if (sorted[i].offset < end || (sorted[i].offset > end && !may_have_gaps))
      status = tn_file_refuse(file, "tensor '%s' %s", sorted[i].name,
                              sorted[i].offset < end ? "overlaps another" : "has unused bytes before it");
    end = sorted[i].offset + sorted[i].bytes;
  }
  tn_free(sorted);
  if (status == TIN_OK && end != file->size && !may_have_gaps)
    status = tn_file_refuse(file, "%llu bytes follow the last tensor", (unsigned long long)(file->size - end));
  return status;
}

static bool starts_with(const tn_file *file, const char *text) {
  return file->size >= strlen(text) && memcmp(file->data, text, strlen(text)) == 0;
}

static tin_status parse_by_kind(tin_archive *archive, tn_file *file) {
  enum { LONGEST_MARK = 32 };
  TN_TRY(tn_file_fetch(file, TN_MIN(file->size, LONGEST_MARK)));
  if (starts_with(file, "GGUF")) return tn_gguf_parse(archive, file);
  /* Safetensors starts with a 64-bit length, whose upper half is zero. Text has no zeros. */
  if (file->size >= 8 && memcmp(file->data + 4, "\0\0\0\0", 4) == 0) return tn_safetensors_parse(archive, file);
  if (starts_with(file, "version https://git-lfs"))
    return tn_file_refuse(file, "this is a Git LFS pointer, not the file itself; run `git lfs pull`");
  if (starts_with(file, "PK\3\4") || starts_with(file, "\x80\2"))
    return tn_file_refuse(file, "this is a zip or pickle file; in Python, torch_load reads PyTorch's checkpoints");
  if (file->kind != TN_FILE_IN_MEMORY && memchr(file->data, '{', TN_MIN(file->size, 8)))
    return tn_safetensors_parse_index(archive, file);
  return tn_file_refuse(file, "this is neither a safetensors nor a GGUF file");
}

static tin_archive *archive_of(tn_file *file) {
  static const tn_class archive_class = {"archive", destroy_archive};
  tn_entry entry = tn_enter();
  tin_archive *archive = file ? tn_to_scope(tn_object_new(&archive_class, sizeof(tin_archive))) : NULL;
  tn_leave(entry);
  if (!archive) return NULL;
  archive->positions = json_object();
  archive->metadata = json_object();
  archive->bits = json_object();
  if (!archive->positions || !archive->metadata || !archive->bits) return tn_json_no_memory(), NULL;
  return parse_by_kind(archive, file) == TIN_OK ? archive : NULL;
}

static tin_archive *open_archive(const char *op, const char *path, tn_file_kind kind) {
  if (!path) return tn_fail(TIN_ERR_VALUE, "%s: the path is NULL", op);
  tin_scope scope = tin_scope_begin();
  return tin_scope_return(scope, archive_of(tn_file_open(path, kind)));
}

tin_archive *tin_archive_load(const char *path) { return open_archive("archive_load", path, TN_FILE_READ); }

tin_archive *tin_archive_map(const char *path) { return open_archive("archive_map", path, TN_FILE_MAPPED); }

tin_archive *tin_archive_parse(tin_tensor *bytes) {
  tin_scope scope = tin_scope_begin();
  return tin_scope_return(scope, archive_of(tn_file_of_bytes("archive_parse", bytes)));
}

/* Reading an archive. */

int tin_archive_count(const tin_archive *archive) { return archive ? archive->entries.count : 0; }

const char *tin_archive_name(const tin_archive *archive, int position) {
  return position >= 0 && position < tin_archive_count(archive) ? archive->entries.at[position].name : NULL;
}

const char *tin_archive_type(const tin_archive *archive, const char *name) {
  const tn_archive_entry *entry = tn_archive_find(archive, name);
  return !entry ? NULL : entry->foreign_type ? entry->foreign_type : entry->type->name;
}

const tin_dim *tin_archive_shape(const tin_archive *archive, const char *name, int *rank) {
  const tn_archive_entry *entry = tn_archive_find(archive, name);
  if (rank) *rank = entry ? entry->rank : 0;
  return entry ? entry->shape : NULL;
}

static tin_tensor *refuse_type(const tn_archive_entry *entry) {
  return tn_fail(TIN_ERR_UNSUPPORTED, "%s: tensor '%s' has the unsupported dtype %s", entry->file->path, entry->name,
                 entry->foreign_type);
}

static tin_tensor *values_of(const tn_archive_entry *entry, const tin_dim *shape, tin_dtype dtype) {
  return tn_file_tensor(entry->file, entry->offset, shape, entry->rank, dtype);
}

tin_tensor *tin_archive_get_stored(tin_archive *archive, const char *name) {
  if (!archive) return tn_failure("archive_get"), NULL;
  const tn_archive_entry *entry = tn_archive_find(archive, name);
  if (!entry) return tn_fail(TIN_ERR_INDEX, "archive_get: there is no tensor '%s'", name ? name : "(NULL)");

  const tn_stored_type *type = entry->type;
  if (type->block_bytes == 0) return refuse_type(entry);
  if (entry->foreign_type)
    return tn_file_tensor(entry->file, entry->offset, TIN_DIMS((tin_dim)entry->bytes), TIN_UINT8);
  /* Kernels count on a bool being 0 or 1, and a file may hold any byte. */
  if (type->dtype == TIN_BOOL) return tin_cast(values_of(entry, entry->shape, TIN_UINT8), TIN_BOOL);
  if (!type->unpack) return values_of(entry, entry->shape, type->dtype);

  tin_dim shape[TIN_MAX_RANK];
  memcpy(shape, entry->shape, (size_t)entry->rank * sizeof(tin_dim));
  shape[entry->rank - 1] = shape[entry->rank - 1] / type->block_length * type->block_bytes;
  return values_of(entry, shape, TIN_UINT8);
}

tin_tensor *tin_archive_get(tin_archive *archive, const char *name) {
  const tn_archive_entry *entry = tn_archive_find(archive, name);
  if (entry && entry->foreign_type) return refuse_type(entry);
  tin_tensor *stored = tin_archive_get_stored(archive, name);
  return stored && entry && entry->type->unpack ? tin_dequantize(stored, entry->type->name) : stored;
}
