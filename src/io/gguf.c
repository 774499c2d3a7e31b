/* The GGUF parser. A file is a header, typed metadata, a table of tensors, padding, and the tensors' data. A large
 * model is split into several such files, of which the first has the metadata.
 *
 * Every count in the file is held against the bytes that are left before anything is allocated for it. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "io/archive.h"

enum value_type { U8, I8, U16, I16, U32, I32, F32, BOOL, STRING, ARRAY, U64, I64, F64, N_VALUE_TYPES };
static const uint8_t least_bytes[N_VALUE_TYPES] = {1, 1, 2, 2, 4, 4, 4, 1, 8, 12, 8, 8, 8};

/* After the first failure every read gives zero or NULL, so `status` need only be checked now and then. */
typedef struct reader {
  tin_archive *archive;
  tn_file *file;
  uint64_t position, values;
  const char *key; /* of the value that is being read, and its place in the key's array */
  int64_t index;
  tin_status status;
} reader;

/* Whether `count` items of at least `size` bytes can follow. */
static bool has_room(reader *r, uint64_t count, uint64_t size) {
  if (r->status != TIN_OK) return false;
  if (count > (r->file->size - r->position) / size)
    r->status =
        tn_file_refuse(r->file, "the header runs past the end of the file's %zu bytes; is it cut off?", r->file->size);
  else if (r->position + count * size > TN_MAX_HEADER_BYTES)
    r->status = tn_file_refuse(r->file, "the header is over %d bytes long", TN_MAX_HEADER_BYTES);
  else
    r->status = tn_file_fetch(r->file, r->position + count * size);
  return r->status == TIN_OK;
}

static uint64_t read_unsigned(reader *r, int bytes) {
  uint64_t value = 0;
  if (!has_room(r, 1, (uint64_t)bytes)) return 0;
  memcpy(&value, r->file->data + r->position, (size_t)bytes);
  r->position += (uint64_t)bytes;
  return value;
}

static json_t *read_string(reader *r) {
  uint64_t length = read_unsigned(r, 8);
  if (!has_room(r, length, 1)) return NULL;
  json_t *string = json_stringn((const char *)r->file->data + r->position, length);
  if (!string)
    r->status = tn_file_refuse(r->file, "the text at byte %llu is not UTF-8", (unsigned long long)r->position);
  r->position += length;
  return string;
}

static json_t *stand_in(reader *r, json_t *value, uint64_t bits) {
  if (r->status == TIN_OK) r->status = tn_archive_keep_bits(r->archive, r->key, r->index, bits);
  return value;
}

static json_t *real(reader *r, double value) {
  uint64_t bits;
  memcpy(&bits, &value, sizeof bits);
  return isfinite(value) ? json_real(value) : stand_in(r, json_null(), bits);
}

static json_t *read_number(reader *r, enum value_type type) {
  union {
    uint64_t bits;
    float narrow;
    double wide;
  } value = {read_unsigned(r, least_bytes[type])};
  switch (type) {
  case BOOL: return json_boolean(value.bits);
  case I8: return json_integer((int8_t)value.bits);
  case I16: return json_integer((int16_t)value.bits);
  case I32: return json_integer((int32_t)value.bits);
  case F32: return real(r, value.narrow);
  case F64: return real(r, value.wide);
  case U64:
    return value.bits > INT64_MAX ? stand_in(r, json_real((double)value.bits), value.bits)
                                  : json_integer((json_int_t)value.bits);
  default: return json_integer((json_int_t)value.bits);
  }
}

static enum value_type read_type(reader *r) {
  uint64_t type = read_unsigned(r, 4);
  if (type < N_VALUE_TYPES) return (enum value_type)type;
  r->status = tn_file_refuse(r->file, "a metadata value has the unknown type %llu", (unsigned long long)type);
  return U8;
}

/* Whether `count` more metadata values of at least `size` bytes can follow. */
static bool admit_values(reader *r, uint64_t count, uint64_t size) {
  if (!has_room(r, count, size)) return false;
  r->values += count;
  if (r->values > TN_MAX_HEADER_VALUES)
    r->status = tn_file_refuse(r->file, "the metadata has over %d values", TN_MAX_HEADER_VALUES);
  return r->status == TIN_OK;
}

static json_t *read_single(reader *r, enum value_type type) {
  return type == STRING ? read_string(r) : read_number(r, type);
}

/* Notes the outcome of adding to a JSON container, which fails for want of memory or after a failed read. */
static void check_added(reader *r, int outcome) {
  if (outcome != 0 && r->status == TIN_OK) r->status = tn_json_no_memory();
}

static json_t *read_array(reader *r) {
  enum value_type type = read_type(r);
  uint64_t count = read_unsigned(r, 8);
  if (type == ARRAY) r->status = tn_file_refuse(r->file, "arrays of arrays are not supported in the metadata");
  if (!admit_values(r, count, least_bytes[type])) return NULL;
  json_t *array = json_array();
  for (; (uint64_t)r->index < count && r->status == TIN_OK; r->index++)
    check_added(r, json_array_append_new(array, read_single(r, type)));
  return array;
}

static void read_metadata(reader *r, uint64_t count, json_t *metadata) {
  admit_values(r, count, 13);
  for (uint64_t i = 0; i < count && r->status == TIN_OK; i++) {
    json_t *key = read_string(r);
    if (json_object_get(metadata, json_string_value(key)))
      r->status = tn_file_refuse(r->file, "the metadata key '%s' comes twice", json_string_value(key));
    r->key = json_string_value(key);
    r->index = 0;
    enum value_type type = read_type(r);
    json_t *value = type == ARRAY ? read_array(r) : read_single(r, type);
    check_added(r, json_object_set_new(metadata, json_string_value(key), value));
    json_decref(key);
  }
}

/* The entry's offset counts from the start of the data, which is not known yet. */
static tin_status read_tensor(reader *r, const char *name, tin_archive *archive) {
  tin_dim shape[TIN_MAX_RANK];
  uint64_t rank = read_unsigned(r, 4);
  if (rank > TIN_MAX_RANK)
    return tn_file_refuse(r->file, "tensor '%s' has %llu axes; the limit is %d", name, (unsigned long long)rank,
                          TIN_MAX_RANK);
  for (int axis = (int)rank - 1; axis >= 0; axis--) shape[axis] = (tin_dim)read_unsigned(r, 8); /* fastest first */
  uint32_t id = (uint32_t)read_unsigned(r, 4);
  tn_archive_entry entry = {name, tn_stored_type_in_gguf(id), (int)rank, shape, r->file, read_unsigned(r, 8)};
  TN_TRY(r->status);
  static const tn_stored_type unknown = {.block_length = 1}; /* whose size is unknown too */
  char numbered[32];
  snprintf(numbered, sizeof numbered, "TYPE_%u", id);
  if (!entry.type) entry.type = &unknown;
  if (entry.type->dtype == TIN_AUTO) entry.foreign_type = entry.type->name ? entry.type->name : numbered;
  return tn_archive_add(archive, &entry);
}

static void read_tensors(reader *r, uint64_t count, tin_archive *archive) {
  has_room(r, count, 24);
  for (uint64_t i = 0; i < count && r->status == TIN_OK; i++) {
    json_t *name = read_string(r);
    if (name) r->status = read_tensor(r, json_string_value(name), archive);
    json_decref(name);
  }
}

/* Checks that the tensors lie apart inside the file, and makes their offsets count from its start. */
static tin_status place_tensors(tin_archive *archive, int first, const tn_file *file, const json_t *metadata,
                                uint64_t header_end) {
  const json_t *given = json_object_get(metadata, "general.alignment");
  uint64_t alignment = given ? (uint64_t)json_integer_value(given) : 32;
  if (alignment == 0 || alignment > UINT32_MAX || (alignment & (alignment - 1)) != 0)
    return tn_file_refuse(file, "general.alignment is not a power of two");
  uint64_t start = TN_MIN((header_end + alignment - 1) / alignment * alignment, file->size);
  uint64_t available = file->size - start;

  for (int i = first; i < archive->entries.count; i++) {
    tn_archive_entry *entry = &archive->entries.at[i];
    if (entry->offset % alignment != 0) return tn_file_refuse(file, "tensor '%s' is not aligned", entry->name);
    if (entry->offset > available || entry->bytes > available - entry->offset)
      return tn_file_refuse(file, "tensor '%s' runs past the end of the file's %zu bytes; is it cut off?", entry->name,
                            file->size);
    entry->offset += start;
  }
  return tn_archive_check_places(archive, first, file, start, true);
}

static tin_status parse_file(tin_archive *archive, tn_file *file, json_t *metadata) {
  reader r = {.archive = archive, .file = file};
  uint32_t magic = (uint32_t)read_unsigned(&r, 4);
  if (r.status == TIN_OK && memcmp(&magic, "GGUF", 4) != 0) return tn_file_refuse(file, "this is not a GGUF file");
  uint32_t version = (uint32_t)read_unsigned(&r, 4);
  TN_TRY(r.status);
  if (version != 0 && (version & 0xffff) == 0) return tn_file_refuse(file, "big-endian GGUF is not supported");
  if (version != 2 && version != 3)
    return tn_file_refuse(file, "GGUF version %u is not supported; 2 and 3 are", version);

  uint64_t n_tensors = read_unsigned(&r, 8);
  uint64_t n_keys = read_unsigned(&r, 8);
  int first = archive->entries.count;
  read_metadata(&r, n_keys, metadata);
  read_tensors(&r, n_tensors, archive);
  TN_TRY(r.status);
  TN_TRY(place_tensors(archive, first, file, metadata, r.position));
  tn_file_settle(file);
  return TIN_OK;
}

/* Split models. Part 2 of 3 is called NAME-00002-of-00003.gguf, and has split.no = 1 and split.count = 3. */

#define PART_SUFFIX "-%05lld-of-%05lld.gguf"

static long long integer_under(const json_t *metadata, const char *key) {
  return json_integer_value(json_object_get(metadata, key));
}

static tin_status add_part(tin_archive *archive, tn_file *file, long long number, long long count) {
  if (!file) return tin_error_kind();
  json_t *metadata = json_object();
  tin_status status = metadata ? parse_file(archive, file, metadata) : tn_json_no_memory();
  if (status == TIN_OK &&
      (integer_under(metadata, "split.no") != number || integer_under(metadata, "split.count") != count))
    status = tn_file_refuse(file, "this is not part %lld of %lld", number + 1, count);
  if (status == TIN_OK && (number == 0 ? json_object_update : json_object_update_missing)(archive->metadata, metadata))
    status = tn_json_no_memory();
  json_decref(metadata);
  return status;
}

static tin_status add_other_parts(tin_archive *archive, const tn_file *file, long long count) {
  long long own = integer_under(archive->metadata, "split.no");
  const char *slash = strrchr(file->path, '/'), *name = slash ? slash + 1 : file->path;
  char suffix[64], other[FILENAME_MAX];
  int stem = (int)strlen(name) - snprintf(suffix, sizeof suffix, PART_SUFFIX, TN_MIN(own, count - 1) + 1, count);
  if (stem < 0 || strcmp(name + stem, suffix) != 0)
    return tn_file_refuse(file, "this is one of %lld parts; to find the others, load it by a path that ends in %s",
                          count, suffix);
  for (long long number = 0; number < count; number++) {
    snprintf(other, sizeof other, "%.*s" PART_SUFFIX, stem, name, number + 1, count);
    if (number != own) TN_TRY(add_part(archive, tn_file_open_beside(file, other), number, count));
  }
  long long due = integer_under(archive->metadata, "split.tensors.count");
  if (due == 0 || due == archive->entries.count) return TIN_OK;
  return tn_file_refuse(file, "the parts have %d tensors, where %lld are due", archive->entries.count, due);
}

tin_status tn_gguf_parse(tin_archive *archive, tn_file *file) {
  TN_TRY(parse_file(archive, file, archive->metadata));
  long long count = integer_under(archive->metadata, "split.count");
  return count > 1 ? add_other_parts(archive, file, count) : TIN_OK;
}
