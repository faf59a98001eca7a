/* Results on standard output. Main thread only. */
#ifndef HX_CLI_OUTPUT_H
#define HX_CLI_OUTPUT_H

#include "helixkv/status.h"

#include <jansson.h>

/* Prints `report` as one line and frees it. NULL, as a failed json_pack gives, is a failure. */
hx_status hx_output_json(json_t *report);
/* Fails if any write to standard output has. */
hx_status hx_output_flush(void);

#endif
