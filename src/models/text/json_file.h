/* Reading the JSON files that Python and the `tokenizers` package write. */
#ifndef TN_TEXT_JSON_FILE_H
#define TN_TEXT_JSON_FILE_H

#include "models/text/unicode.h"

#include <jansson.h>

/* Appends the file, without any byte order mark. */
tin_status tn_read_text_file(const char *path, tn_text *text);
/* The object in the file; NULL on failure. All its numbers are reals, and NaN and the infinities are 0. */
json_t *tn_read_json_object(const char *path);

/* A copy in `arena` of a key, or a string value, of such an object. Its `at` is NULL if memory ran out. */
tn_str tn_json_key_text(tn_arena *arena, const char *key);
/* The same for a value. `fallback` stands for one that is no string. */
tn_str tn_json_text(tn_arena *arena, const json_t *value, const char *fallback);
/* The value if it is a whole number from 0 to INT32_MAX, and otherwise -1. */
int tn_json_index(const json_t *value);

#endif
