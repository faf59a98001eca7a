/* Layer groups, and where their blocks lie, in a command's output. Main thread only. */
#ifndef HX_CLI_STORE_GROUP_REPORT_H
#define HX_CLI_STORE_GROUP_REPORT_H

#include "engine/model/cache/model_groups.h"
#include "helixkv/client.h"

#include <jansson.h>

/* These give NULL when out of memory. */

/* What a namespace with groups has in place of a geometry. */
json_t *hx_groups_summary_json(const hx_client_namespace *space);
/* A list, with the groups that it has chosen. */
json_t *hx_layout_json(const hx_client_layout *layout);

/* Prints nothing for a namespace without groups. `origins` may be NULL. */
hx_status hx_groups_print_table(const hx_client_namespace *space, const hx_group_origin *origins);
void hx_groups_print_line(const char *name, const hx_client_namespace *space);

#endif
