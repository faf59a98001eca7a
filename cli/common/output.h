/* Results on standard output. Main thread only. */
#ifndef HX_CLI_COMMON_OUTPUT_H
#define HX_CLI_COMMON_OUTPUT_H

#include "helixkv/status.h"

#include <jansson.h>

/* Prints `report` as one line and frees it. NULL, as a failed json_pack gives, is a failure. */
hx_status hx_output_json(json_t *report);
/* The same for people: a line for each string and number in it. */
hx_status hx_output_fields(json_t *report);
/* Moves the fields of `more` into `object`, which it returns. If either is NULL, it frees the other and returns NULL.
 */
json_t *hx_json_join(json_t *object, json_t *more);
/* Fails if any write to standard output has. */
hx_status hx_output_flush(void);

#endif
