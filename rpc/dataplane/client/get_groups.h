/* What a Get with layer groups sends for its match, and where. Offsets are in the whole result. Pure functions; any
 * thread. */
#ifndef HX_RPC_DATAPLANE_CLIENT_GET_GROUPS_H
#define HX_RPC_DATAPLANE_CLIENT_GET_GROUPS_H

#include "rpc/dataplane/schema/parts.h"

typedef struct hx_get_groups {
    hx_namespace_spec spec;
    hx_kv_parts parts; /* they end at the match */
} hx_get_groups;

/* Sets the parts from the spec, which must be there already. */
hx_status hx_get_groups_settle(hx_get_groups *groups, const Helixkv__V1__Part *asked, uint64_t matched_tokens);
uint64_t hx_get_groups_matched_tokens(const hx_get_groups *groups);
/* Layers are numbered through all of a namespace's groups in turn. This is the number of a group's first. */
uint32_t hx_groups_first_layer(const hx_namespace_spec *spec, uint32_t group);

/* One of the layers that are sent by layer. */
typedef struct hx_group_layer {
    uint32_t group; /* the count of groups, past the last layer */
    uint32_t layer; /* within the group */
    uint64_t start, end;
} hx_group_layer;

hx_group_layer hx_get_groups_layer(const hx_get_groups *groups, uint64_t nth);

/* What is left from a layer on, or from the block that has a byte. Both give the offset at which that starts. */
uint64_t hx_get_groups_from_layer(const hx_get_groups *groups, uint64_t nth, hx_kv_parts *rest_out);
uint64_t hx_get_groups_from_byte(const hx_get_groups *groups, uint64_t offset, hx_kv_parts *rest_out);

#endif
