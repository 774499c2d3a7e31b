/* The GGUF parser. A file is a header, typed metadata, a table of tensors, padding, and the tensors' data.
 *
 * Every count in the file is held against the bytes that are left before anything is allocated for it. */
#include <math.h>
#include <string.h>

#include "io/archive.h"

enum value_type { U8, I8, U16, I16, U32, I32, F32, BOOL, STRING, ARRAY, U64, I64, F64, N_VALUE_TYPES };
static const uint8_t least_bytes[N_VALUE_TYPES] = {1, 1, 2, 2, 4, 4, 4, 1, 8, 12, 8, 8, 8};

/* After the first failure every read gives zero or NULL, so `status` need only be checked now and then. */
typedef struct reader {
  tn_file *file;
  uint64_t position, values;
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

/* JSON has no NaN and no infinity. */
static json_t *real_or_null(double value) { return isfinite(value) ? json_real(value) : json_null(); }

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
  case F32: return real_or_null(value.narrow);
  case F64: return real_or_null(value.wide);
  case U64: return value.bits > INT64_MAX ? json_real((double)value.bits) : json_integer((json_int_t)value.bits);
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
  for (uint64_t i = 0; i < count && r->status == TIN_OK; i++)
    check_added(r, json_array_append_new(array, read_single(r, type)));
  return array;
}

static void read_metadata(reader *r, uint64_t count, json_t *metadata) {
  admit_values(r, count, 13);
  for (uint64_t i = 0; i < count && r->status == TIN_OK; i++) {
    json_t *key = read_string(r);
    if (json_object_get(metadata, json_string_value(key)))
      r->status = tn_file_refuse(r->file, "the metadata key '%s' comes twice", json_string_value(key));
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
  if (!entry.type)
    return tn_file_refuse(r->file,
                          "tensor '%s' has GGUF type %u, which is not supported; the supported quantized types are "
                          "Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q4_K, Q5_K and Q6_K",
                          name, id);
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
static tin_status place_tensors(tin_archive *archive, const tn_file *file, uint64_t header_end) {
  const json_t *given = json_object_get(archive->metadata, "general.alignment");
  uint64_t alignment = given ? (uint64_t)json_integer_value(given) : 32;
  if (alignment == 0 || alignment > UINT32_MAX || (alignment & (alignment - 1)) != 0)
    return tn_file_refuse(file, "general.alignment is not a power of two");
  uint64_t start = TN_MIN((header_end + alignment - 1) / alignment * alignment, file->size);
  uint64_t available = file->size - start;

  for (int i = 0; i < archive->entries.count; i++) {
    tn_archive_entry *entry = &archive->entries.at[i];
    if (entry->offset % alignment != 0) return tn_file_refuse(file, "tensor '%s' is not aligned", entry->name);
    if (entry->offset > available || entry->bytes > available - entry->offset)
      return tn_file_refuse(file, "tensor '%s' runs past the end of the file's %zu bytes; is it cut off?", entry->name,
                            file->size);
    entry->offset += start;
  }
  return tn_archive_check_places(archive, 0, file, start, true);
}

tin_status tn_gguf_parse(tin_archive *archive, tn_file *file) {
  reader r = {.file = file, .position = strlen("GGUF")};
  uint32_t version = (uint32_t)read_unsigned(&r, 4);
  TN_TRY(r.status);
  if (version != 0 && (version & 0xffff) == 0) return tn_file_refuse(file, "big-endian GGUF is not supported");
  if (version != 2 && version != 3)
    return tn_file_refuse(file, "GGUF version %u is not supported; 2 and 3 are", version);

  uint64_t n_tensors = read_unsigned(&r, 8);
  uint64_t n_keys = read_unsigned(&r, 8);
  read_metadata(&r, n_keys, archive->metadata);
  read_tensors(&r, n_tensors, archive);
  TN_TRY(r.status);
  return place_tensors(archive, file, r.position);
}
