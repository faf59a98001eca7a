/* The part of a chain that a transfer chooses, and where its groups' blocks lie. Pure functions; any thread. */
#ifndef HX_CLIENT_LAYOUT_H
#define HX_CLIENT_LAYOUT_H

#include "helixkv/client.h"
#include "rpc/dataplane/schema/parts.h"

/* Reads a caller's transfer, of any size, and checks its list of groups. NULL gives zeros. */
hx_status hx_transfer_read(const hx_client_transfer *theirs, hx_client_transfer *transfer_out);
/* Of a transfer that has been read. The result borrows from `message`. */
Helixkv__V1__Part *hx_transfer_part(const hx_client_transfer *transfer, hx_part_message *message);
void hx_layout_describe(const hx_namespace_spec *spec, const hx_kv_parts *parts, hx_client_layout *layout_out);

#endif
