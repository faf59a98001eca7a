/* Converts between the schema's messages and the store's types. Any thread. */
#ifndef HX_RPC_DATAPLANE_CONVERT_H
#define HX_RPC_DATAPLANE_CONVERT_H

#include "helixkv/v1/store.pb-c.h"
#include "kvstore/context.h"
#include "kvstore/store.h"

/* What a Get or a Put moves, with every count filled in. */
typedef struct hx_kv_part {
    hx_range blocks;
    hx_slice slice;
    size_t row_bytes;   /* the slice's heads in one layer of one block */
    size_t block_bytes; /* the slice of one block */
} hx_kv_part;

/* Those of the blocks that the chain has. A count of 0 is all from the first on. */
hx_range hx_part_blocks(const hx_chain *chain, uint64_t first_block, uint64_t blocks);
/* NULL is the whole chain. Refuses layers and heads that the namespace lacks. */
hx_status hx_part_read(const hx_chain *chain, const Helixkv__V1__Part *given, hx_kv_part *part_out);

/* Hashes the chain's blocks. */
hx_status hx_chain_read(hx_store *store, const char *tenant, const Helixkv__V1__Chain *given, hx_chain **chain_out);

/* Leaves the tenant empty. `given` may be NULL, which is refused. */
hx_status hx_spec_read(const Helixkv__V1__NamespaceSpec *given, hx_namespace_spec *spec_out);
/* The result borrows from `spec`. */
Helixkv__V1__NamespaceSpec hx_spec_describe(const hx_namespace_spec *spec);

typedef struct hx_namespace_message {
    Helixkv__V1__Namespace whole;
    Helixkv__V1__NamespaceSpec spec;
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
