/* A chain cut into shards, which are what the pool places. A shard is whole steps, with every layer group's
 * blocks in them, and a count of blocks is in those of the group whose chain is given. The protos call a shard a run.
 * Any thread. */
#ifndef HX_CLUSTER_DATA_SHARDS_H
#define HX_CLUSTER_DATA_SHARDS_H

#include "helixkv/v1/store.pb-c.h"
#include "kvstore/local_shard.h"
#include "kvstore/remote_source.h"

/* Stored data depends on all three. */
#define HX_SHARD_BYTES (16 * HX_MIB)
enum { HX_SHARD_STEPS = 64, HX_SHARD_TOKENS = 1 << 18 };
/* Each opaque block is a shard, so a member gets one call for all that it has of up to this many, or of HX_SHARD_BYTES.
 */
enum { HX_OPAQUE_BATCH_BLOCKS = 1024 };

/* Of a whole shard: in steps, and in blocks. */
uint32_t hx_shard_steps(const hx_chain *chain);
uint32_t hx_shard_length(const hx_chain *chain);
uint32_t hx_shard_count(const hx_chain *chain);
/* The blocks of shard `index`, and its steps. */
hx_range hx_shard_blocks(const hx_chain *chain, uint32_t index);
hx_range hx_shard_step_range(const hx_chain *chain, uint32_t index);

/* Names one group of a shard to a member. It borrows nothing, and points into itself. */
typedef struct hx_shard_message {
    Helixkv__V1__Chain chain;
    Helixkv__V1__Run run;
    Helixkv__V1__RunGroup group;
    char tenant[HX_MAX_TENANT_BYTES + 1], namespace_name[HX_MAX_NAME_BYTES + 1];
    hx_key keys[HX_SHARD_STEPS + 1]; /* the parent's first */
    ProtobufCBinaryData opaque_key;
    Helixkv__V1__BlockExtra extras[HX_SHARD_STEPS], *extra_list[HX_SHARD_STEPS];
    uint32_t tokens[];
} hx_shard_message;

/* Of a shard's leading steps. `deletions` is how many of the tenant's deletes the member must have applied. The caller
 * frees the message. In an opaque namespace it may list any blocks' keys in the chain, in place of the one there. */
hx_status hx_shard_describe(const hx_chain *chain, hx_range steps, bool named, uint64_t deletions,
                            hx_shard_message **message_out);
/* The shard as a chain in this node's own share. */
hx_status hx_shard_open(hx_store *store, const hx_chain *chain, uint32_t index, hx_chain **shard_out);
/* The keys that these steps have in a share. The caller frees those of the second. */
void hx_shard_derive_keys(const hx_chain *chain, hx_range steps, hx_key *keys_out);
hx_status hx_shard_list_keys(const hx_chain *chain, hx_range steps, hx_key **keys_out);
/* Such keys as a list, which borrows them and the chain. It is for deleting the chain as a named context. */
hx_key_list hx_shard_key_list(const hx_chain *chain, hx_range steps, const hx_key *keys);

#endif
