/* How the commands describe a named context. The JSON is NULL when out of memory. Main thread only. */
#ifndef HX_CLI_STORE_CONTEXT_REPORT_H
#define HX_CLI_STORE_CONTEXT_REPORT_H

#include "cli/common/remote.h"

#include <jansson.h>

/* With the fingerprint. */
json_t *hx_geometry_json(const hx_client_namespace *space);
/* Where it has a chain, with all that is needed to use its bytes. */
json_t *hx_context_json(const hx_client_context *context);
void hx_context_print_line(const hx_client_context *context);
/* Prints it as it is now, and warns if it has lost blocks. */
hx_status hx_context_show(const hx_remote *remote, const char *name);

#endif
