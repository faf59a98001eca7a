/* JSON files and their fields, through Jansson. A key that holds null counts as absent, as it does in Python. */
#ifndef HX_BASE_TEXT_JSON_H
#define HX_BASE_TEXT_JSON_H

#include "base/text/unicode.h"

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

/* Reads a file that holds one object. The caller releases it with json_decref. */
hx_status hx_json_read(const char *path, json_t **object_out);
/* Leaves `*object_out` alone if the directory has no such file. */
hx_status hx_json_read_optional(const char *directory, const char *name, json_t **object_out);

/* These take any `object`, NULL included, and return what it owns. */
json_t *hx_json_get(const json_t *object, const char *key);
/* `fallback` unless the key holds a string. */
const char *hx_json_text(const json_t *object, const char *key, const char *fallback);
/* `fallback` unless the key holds true or false. */
bool hx_json_flag(const json_t *object, const char *key, bool fallback);

/* Empty unless `value` is a string, which may hold NUL. */
hx_text hx_json_string(const json_t *value);
/* Takes over `value`, even if it fails. NULL is an allocation that failed. */
hx_status hx_json_put(json_t *object, const char *key, json_t *value);

/* Whether `value` is an integer from 0 to `most`. */
bool hx_json_unsigned(const json_t *value, uint64_t most, uint64_t *number_out);

#endif
