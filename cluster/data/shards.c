#include "cluster/data/shards.h"

#include "rpc/dataplane/convert.h"

#include <stdlib.h>

/* Without fixed depths a chain may start anywhere, so no cut of it would be the same for all who read it. */
uint32_t hx_shard_length(const hx_chain *chain)
{
    const hx_namespace_spec *spec = hx_chain_spec(chain);
    uint64_t fit = !hx_spec_has_fixed_depths(spec) ? 1 : HX_SHARD_BYTES / hx_spec_block_bytes(spec);
    return (uint32_t)HX_MIN(HX_MAX(fit, 1), HX_SHARD_BLOCKS);
}

uint32_t hx_shard_count(const hx_chain *chain)
{
    return (uint32_t)hx_div_up(hx_chain_blocks(chain), hx_shard_length(chain));
}

hx_range hx_shard_blocks(const hx_chain *chain, uint32_t index)
{
    uint32_t length = hx_shard_length(chain), first = index * length;
    return (hx_range){first, HX_MIN(length, (uint32_t)hx_chain_blocks(chain) - first)};
}

const hx_key *hx_shard_key(const hx_chain *chain, uint32_t index)
{
    return &hx_chain_keys(chain)[hx_shard_blocks(chain, index).first + 1];
}

/* A block's key stands for whatever extra bytes it had, which the chain has not kept. Whether it had any is told by its
 * key, so that the shard is named alike in every chain that has it. */
static void describe_tokens(hx_shard_message *message, const hx_chain *chain, hx_range blocks)
{
    size_t block_tokens = hx_chain_spec(chain)->block_tokens;
    const uint32_t *tokens = hx_chain_tokens(chain, &(size_t){0}) + blocks.first * block_tokens;
    message->chain.n_token_ids = blocks.count * block_tokens;
    message->chain.token_ids = memcpy(message->tokens, tokens, message->chain.n_token_ids * sizeof *tokens);
    message->chain.extras = message->extra_list;
    for (uint32_t i = 0; i < blocks.count; i++) {
        if (blocks.first + i < hx_chain_plain_blocks(chain))
            continue;
        hx_key plain = hx_key_child(&message->keys[i], tokens + i * block_tokens, block_tokens, NULL, 0);
        if (hx_key_equal(&plain, &message->keys[i + 1]))
            continue;
        Helixkv__V1__BlockExtra *extra = message->extra_list[message->chain.n_extras++] = &message->extras[i];
        helixkv__v1__block_extra__init(extra);
        extra->block = i;
        extra->value = (ProtobufCBinaryData){HX_KEY_BYTES, message->keys[i + 1].bytes};
    }
}

hx_status hx_shard_describe(const hx_chain *chain, uint32_t index, bool named, uint64_t deletions,
                            hx_shard_message **message_out)
{
    const hx_namespace_spec *spec = hx_chain_spec(chain);
    hx_range blocks = hx_shard_blocks(chain, index);
    hx_shard_message *message = malloc(sizeof *message + sizeof(uint32_t) * blocks.count * spec->block_tokens);
    if (!message)
        return HX_OUT_OF_MEMORY();
    helixkv__v1__chain__init(&message->chain);
    helixkv__v1__run__init(&message->run);
    memcpy(message->keys, hx_chain_keys(chain) + blocks.first, (blocks.count + 1) * sizeof(hx_key));
    message->chain.run = &message->run;
    message->chain.namespace_ = memcpy(message->namespace_name, hx_chain_namespace(chain), HX_MAX_NAME_BYTES + 1);
    message->run.tenant = memcpy(message->tenant, spec->tenant, sizeof message->tenant);
    message->run.parent = (ProtobufCBinaryData){HX_KEY_BYTES, message->keys[0].bytes};
    message->run.deletions = deletions;
    if (!hx_spec_has_tokens(spec)) {
        message->keys[0] = (hx_key){{0}};
        message->opaque_key = (ProtobufCBinaryData){HX_KEY_BYTES, message->keys[1].bytes};
        message->chain.keys = &message->opaque_key;
        message->chain.n_keys = 1;
    } else {
        describe_tokens(message, chain, blocks);
    }
    if (named && !message->chain.n_extras && !message->chain.n_keys)
        message->chain.context = "named"; /* a member asks only whether there is one */
    *message_out = message;
    return HX_OK;
}

hx_status hx_shard_open(hx_store *store, const hx_chain *chain, uint32_t index, hx_chain **shard_out)
{
    hx_shard_message *message;
    HX_TRY(hx_shard_describe(chain, index, false, 0, &message));
    hx_status status = hx_chain_read(store, message->tenant, &message->chain, shard_out);
    free(message);
    return status;
}

hx_status hx_shard_list_keys(hx_store *store, const hx_chain *chain, size_t first_block, hx_key **keys_out)
{
    hx_key *keys = malloc((hx_chain_blocks(chain) - first_block + 1) * sizeof *keys);
    if (!keys)
        return HX_OUT_OF_MEMORY();
    for (size_t block = first_block; block < hx_chain_blocks(chain);) {
        hx_chain *shard;
        hx_status status = hx_shard_open(store, chain, (uint32_t)(block / hx_shard_length(chain)), &shard);
        if (status != HX_OK) {
            free(keys);
            return status;
        }
        size_t skipped = block % hx_shard_length(chain), count = hx_chain_blocks(shard) - skipped;
        memcpy(keys + block - first_block, hx_chain_keys(shard) + 1 + skipped, count * sizeof *keys);
        block += count;
        hx_chain_free(shard);
    }
    *keys_out = keys;
    return HX_OK;
}
