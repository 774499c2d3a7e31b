/* Jansson takes neither Python's NaN and Infinity nor a zero byte in a key, which a vocabulary may have as a token. So
 * the text is patched first, in place: the numbers become 0, and each \u0000 becomes a noncharacter. */
#include "models/text/json_file.h"

#include <errno.h>
#include <stdio.h>

#define STAND_IN_ESCAPE "\\uFDEF"
#define STAND_IN "\xef\xb7\xaf"

static const char *file_name(const char *path) { return strrchr(path, '/') ? strrchr(path, '/') + 1 : path; }

tin_status tn_read_text_file(const char *path, tn_text *text) {
  FILE *file = fopen(path, "rbe");
  if (!file) return tin_fail(TIN_ERR_IO, "%s: %s", file_name(path), strerror(errno));
  char block[1 << 14];
  for (size_t length; !text->failed && (length = fread(block, 1, sizeof block, file));)
    tn_text_add_bytes(text, block, length);
  tin_status status = ferror(file) ? tin_fail(TIN_ERR_IO, "%s: %s", file_name(path), strerror(errno)) : TIN_OK;
  fclose(file);
  if (tn_str_starts(tn_str_in(text), tn_str_of("\xef\xbb\xbf"))) tn_str_drop(text, 3);
  return text->failed ? TIN_ERR_MEMORY : status;
}

static void overwrite(char *at, const char *old, const char *replacement) {
  size_t length = strlen(old);
  if (strncmp(at, old, length) == 0) memcpy(at, replacement, length);
}

static void patch(tn_text *text) {
  bool is_in_string = false;
  for (size_t i = 0; i < text->length; i++) {
    char *at = text->at + i;
    if (*at == '"')
      is_in_string = !is_in_string;
    else if (*at == '\\')
      overwrite(at, "\\u0000", STAND_IN_ESCAPE), i++;
    else if (*at == 'N' && !is_in_string)
      overwrite(at, "NaN", "0  ");
    else if (*at == 'I' && !is_in_string)
      overwrite(at, "Infinity", "0       ");
  }
}

static json_t *parse(tn_text *text, const char *name) {
  if (tn_str_find(tn_str_in(text), 0, tn_str_of(STAND_IN)) != SIZE_MAX)
    return tn_fail(TIN_ERR_UNSUPPORTED, "%s: the noncharacter U+FDEF is not supported", name);
  patch(text);
  json_error_t error;
  json_t *root = json_loadb(tn_str_in(text).at, text->length, JSON_DECODE_INT_AS_REAL, &error);
  if (!root) return tn_fail(TIN_ERR_FORMAT, "%s, line %d: %s", name, error.line, error.text);
  if (json_is_object(root)) return root;
  json_decref(root);
  return tn_fail(TIN_ERR_FORMAT, "%s holds no JSON object", name);
}

json_t *tn_read_json_object(const char *path) {
  tn_text text = {0};
  json_t *root = tn_read_text_file(path, &text) == TIN_OK ? parse(&text, file_name(path)) : NULL;
  tn_text_free(&text);
  return root;
}

tn_str tn_json_key_text(tn_arena *arena, const char *key) {
  char *copy = tn_arena_alloc(arena, strlen(key) + 1, 1);
  size_t length = 0;
  for (; copy && *key; length++) {
    if (strncmp(key, STAND_IN, strlen(STAND_IN)) == 0)
      key += strlen(STAND_IN);
    else
      copy[length] = *key++;
  }
  return (tn_str){copy, length};
}

tn_str tn_json_text(tn_arena *arena, const json_t *value, const char *fallback) {
  return tn_json_key_text(arena, json_is_string(value) ? json_string_value(value) : fallback);
}

int tn_json_index(const json_t *value) {
  double number = json_is_number(value) ? json_number_value(value) : -1;
  return number >= 0 && number <= INT32_MAX && number == (int)number ? (int)number : -1;
}
