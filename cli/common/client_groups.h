/* A model's layer groups, as the client library takes them. Any thread. */
#ifndef HX_CLI_COMMON_CLIENT_GROUPS_H
#define HX_CLI_COMMON_CLIENT_GROUPS_H

#include "helixkv/client.h"
#include "kvstore/schema/group.h"

/* Sets the namespace's groups and dtype. */
void hx_set_client_groups(hx_client_namespace *space, const hx_group_list *groups);

#endif
