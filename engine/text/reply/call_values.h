/* Turns the value of one argument, as a model wrote it, into JSON. Any thread. */
#ifndef HX_ENGINE_TEXT_REPLY_CALL_VALUES_H
#define HX_ENGINE_TEXT_REPLY_CALL_VALUES_H

#include "base/text/json.h"
#include "engine/text/reply/syntax.h"

/* Jansson's flags for what a model wrote, in which an integer may have any length. */
enum { HX_MODEL_JSON = JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL };

/* A set of types has bit 1 << t for each json_type t. Numbers are JSON_REAL, and both booleans JSON_TRUE. */
enum { HX_ONLY_STRING = 1 << JSON_STRING, HX_NOT_STRING = 0xff & ~HX_ONLY_STRING };

/* The types that a tool's `parameters` allow for an argument, through unions and references. If they do not say, it
 * is HX_NOT_STRING. */
unsigned hx_argument_types(const json_t *parameters, hx_text key);

/* These append to `json`. */

hx_status hx_value_append_string(hx_text text, hx_buffer *json);
/* A value of HX_VALUES_RAW is a string, unless it is JSON or a Python literal of another of the `types`. */
hx_status hx_value_append_raw(hx_text text, unsigned types, hx_buffer *json);
/* For HX_VALUES_PYTHON and HX_VALUES_GEMMA. `valid_out` says whether it was a literal. */
hx_status hx_value_append_literal(hx_text text, hx_value_style style, hx_buffer *json, bool *valid_out);

#endif
