/* Reads a request's Part: which bytes of a chain a Get, a Put or a Prefetch is about. Any thread. */
#ifndef HX_RPC_DATAPLANE_PART_H
#define HX_RPC_DATAPLANE_PART_H

#include "rpc/dataplane/convert.h"
#include "rpc/dataplane/schema/parts.h"

/* As hx_parts_select. */
hx_status hx_parts_read(const hx_chain *chain, const Helixkv__V1__Part *given, hx_kv_parts *parts_out);

/* How a Get tells its client of them. It borrows the spec, and must not move. */
typedef struct hx_get_start_message {
    Helixkv__V1__GetStart whole;
    hx_spec_message spec;
    Helixkv__V1__GroupBlocks groups[HX_MAX_GROUPS], *list[HX_MAX_GROUPS];
} hx_get_start_message;

void hx_get_start_init(hx_get_start_message *message, const hx_namespace_spec *spec);
void hx_get_start_list_groups(hx_get_start_message *message, const hx_namespace_spec *spec, const hx_kv_parts *parts);

#endif
