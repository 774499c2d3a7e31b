/* An archive's metadata, read by type. It is held as JSON, which has no NaN, no infinity and no integer from 2^63 on.
 * Null or a rounded number stands in for those, and their 64 bits are kept aside. */
#include <stdio.h>
#include <string.h>

#include "io/archive.h"

typedef struct place {
  char text[32];
} place;

/* What the bits of value number `index` under a key are filed under. */
static place place_of(int64_t index) {
  place result;
  snprintf(result.text, sizeof result.text, "%lld", (long long)index);
  return result;
}

tin_status tn_archive_keep_bits(tin_archive *archive, const char *key, int64_t index, uint64_t bits) {
  if (!json_object_get(archive->bits, key) && json_object_set_new(archive->bits, key, json_object()) != 0)
    return tn_json_no_memory();
  json_t *kept = json_object_get(archive->bits, key);
  return json_object_set_new(kept, place_of(index).text, json_integer((json_int_t)bits)) ? tn_json_no_memory() : TIN_OK;
}

static const json_t *bits_at(const tin_archive *archive, const char *key, int64_t index) {
  const json_t *kept = json_object_get(archive->bits, key);
  return kept ? json_object_get(kept, place_of(index).text) : NULL;
}

static const json_t *values_under(const tin_archive *archive, const char *key) {
  return archive && key ? json_object_get(archive->metadata, key) : NULL;
}

static const json_t *value_at(const tin_archive *archive, const char *key, int64_t index) {
  const json_t *values = values_under(archive, key);
  return json_is_array(values) ? json_array_get(values, (size_t)index) : index == 0 ? values : NULL;
}

static tin_metadata_type type_at(const tin_archive *archive, const char *key, int64_t index) {
  const json_t *value = value_at(archive, key, index);
  if (json_is_boolean(value)) return TIN_METADATA_BOOL;
  if (json_is_integer(value)) return TIN_METADATA_INT;
  if (json_is_string(value)) return TIN_METADATA_STRING;
  if (json_is_real(value)) return bits_at(archive, key, index) ? TIN_METADATA_INT : TIN_METADATA_FLOAT;
  return json_is_null(value) && bits_at(archive, key, index) ? TIN_METADATA_FLOAT : TIN_METADATA_NONE;
}

/* The value, if it has one of two types. */
static const json_t *expect(const tin_archive *archive, const char *key, int64_t index, tin_metadata_type wanted,
                            tin_metadata_type also) {
  static const char *const names[] = {"nothing", "a bool", "an integer", "a float", "a string"};
  if (!archive) return tn_failure("archive"), NULL;
  const json_t *value = value_at(archive, key, index);
  if (!values_under(archive, key)) return tn_fail(TIN_ERR_INDEX, "the metadata has no key '%s'", key ? key : "(NULL)");
  if (!value) return tn_fail(TIN_ERR_INDEX, "the metadata's '%s' has no value number %lld", key, (long long)index);
  tin_metadata_type type = type_at(archive, key, index);
  if (type == wanted || type == also) return value;
  return tn_fail(TIN_ERR_TYPE, "the metadata's '%s' holds %s, not %s", key, names[type], names[wanted]);
}

static tin_status read_integer(const tin_archive *archive, const char *key, int64_t index, bool is_signed,
                               int64_t *bits) {
  const json_t *value = expect(archive, key, index, TIN_METADATA_INT, TIN_METADATA_BOOL);
  if (!value) return tin_error_kind();
  if (!bits) return tin_fail(TIN_ERR_VALUE, "archive: the place for the value is NULL");
  bool is_huge = json_is_real(value);
  int64_t number = json_is_true(value) ? 1 : json_integer_value(is_huge ? bits_at(archive, key, index) : value);
  if (number < 0 && is_signed == is_huge)
    return tin_fail(TIN_ERR_VALUE, "the metadata's '%s' is %s", key, is_huge ? "2^63 or more" : "negative");
  *bits = number;
  return TIN_OK;
}

const char *tin_archive_next_key(const tin_archive *archive, const char *key) {
  if (!archive) return NULL;
  json_t *all = archive->metadata;
  return json_object_iter_key(key ? json_object_iter_next(all, json_object_iter_at(all, key)) : json_object_iter(all));
}

tin_metadata_type tin_archive_value_type(const tin_archive *archive, const char *key) {
  return type_at(archive, key, 0);
}

int64_t tin_archive_value_count(const tin_archive *archive, const char *key) {
  const json_t *values = values_under(archive, key);
  return json_is_array(values) ? (int64_t)json_array_size(values) : values != NULL;
}

tin_status tin_archive_int(const tin_archive *archive, const char *key, int64_t index, int64_t *value) {
  return read_integer(archive, key, index, true, value);
}

tin_status tin_archive_uint(const tin_archive *archive, const char *key, int64_t index, uint64_t *value) {
  return read_integer(archive, key, index, false, (int64_t *)value);
}

tin_status tin_archive_float(const tin_archive *archive, const char *key, int64_t index, double *value) {
  const json_t *number = expect(archive, key, index, TIN_METADATA_FLOAT, TIN_METADATA_INT);
  if (!number) return tin_error_kind();
  if (!value) return tin_fail(TIN_ERR_VALUE, "archive: the place for the value is NULL");
  json_int_t bits = json_integer_value(bits_at(archive, key, index));
  if (json_is_null(number))
    memcpy(value, &bits, sizeof *value);
  else
    *value = json_number_value(number);
  return TIN_OK;
}

const char *tin_archive_string(const tin_archive *archive, const char *key, int64_t index, size_t *length) {
  const json_t *value = expect(archive, key, index, TIN_METADATA_STRING, TIN_METADATA_STRING);
  if (length) *length = json_string_length(value);
  return json_string_value(value);
}

const char *tin_archive_text(const tin_archive *archive, const char *key) {
  return json_string_value(values_under(archive, key));
}

const char *tin_archive_metadata(tin_archive *archive) {
  if (!archive) return tn_failure("archive_metadata"), NULL;
  tn_entry entry = tn_enter();
  if (!archive->metadata_text) archive->metadata_text = json_dumps(archive->metadata, 0);
  const char *text = archive->metadata_text;
  tn_leave(entry);
  if (!text) tn_json_no_memory();
  return text;
}
