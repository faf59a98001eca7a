/* A namespace's layer groups as people and `namespace show --json` describe them; docs/reference/cli.md has the format.
 * Any thread. */
#ifndef HX_CLI_STORE_GROUP_FILE_H
#define HX_CLI_STORE_GROUP_FILE_H

#include "helixkv/client.h"
#include "kvstore/schema/spec.h"

#include <jansson.h>

/* The groups of a namespace that has some, as a description lists them. NULL when out of memory. */
json_t *hx_groups_json(const hx_client_namespace *space);

/* Reads a description in JSON or YAML, and checks it. Of a list of namespaces it takes the only one, or the one called
 * `name`. `block_tokens` is for groups to which the description gives none. */
hx_status hx_group_file_read(const char *path, const char *name, uint32_t block_tokens, hx_namespace_spec *spec_out);
/* The same for the text of what hx_groups_json gives. `label` stands for it in errors. */
hx_status hx_groups_text_read(const char *label, const char *text, hx_namespace_spec *spec_out);

#endif
