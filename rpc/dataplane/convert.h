/* Converts between the schema's messages and the store's types. Any thread. */
#ifndef HX_RPC_DATAPLANE_CONVERT_H
#define HX_RPC_DATAPLANE_CONVERT_H

#include "kvstore/context.h"
#include "kvstore/store.h"
#include "rpc/dataplane/schema/spec_message.h"

/* Hashes the chain's blocks. */
hx_status hx_chain_read(hx_store *store, const char *tenant, const Helixkv__V1__Chain *given, hx_chain **chain_out);

typedef struct hx_namespace_message {
    Helixkv__V1__Namespace whole;
    hx_spec_message spec;
    uint64_t group_block_bytes[HX_MAX_GROUPS];
} hx_namespace_message;

/* The result borrows from `info` and `message`. */
Helixkv__V1__Namespace *hx_namespace_describe(hx_namespace_info *info, hx_namespace_message *message);
Helixkv__V1__LookupResponse hx_match_describe(const hx_chain *chain, hx_match match);

/* The result borrows from `info`. */
Helixkv__V1__Context hx_context_message(hx_context_info *info);
/* The result borrows the name. */
hx_status hx_context_options_read(const Helixkv__V1__ContextOptions *given, hx_context_options *options_out);
/* An unset pin is the disk. */
hx_status hx_pin_read(Helixkv__V1__Tier pin, hx_tier *tier_out);
/* In ms. The store refuses one that is too long. */
int64_t hx_ttl_read(uint64_t ttl_ms);

#endif
