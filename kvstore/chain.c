#include "kvstore/chain.h"

#include "kvstore/namespace.h"
#include "kvstore/prefix_index.h"
#include "kvstore/turn.h"
#include "kvstore/writer.h"

#include <stdlib.h>

static hx_status reserve(hx_chain *chain, size_t token_count)
{
    if (chain->keys && token_count <= chain->token_capacity)
        return HX_OK;
    size_t capacity = HX_MAX(token_count, 2 * chain->token_capacity);
    uint32_t *tokens = realloc(chain->tokens, (capacity + 1) * sizeof *tokens);
    if (!tokens)
        return HX_OUT_OF_MEMORY();
    chain->tokens = tokens;
    hx_key *keys = realloc(chain->keys, (capacity / chain->space->spec.block_tokens + 1) * sizeof *keys);
    if (!keys)
        return HX_OUT_OF_MEMORY();
    chain->keys = keys;
    chain->token_capacity = capacity;
    return HX_OK;
}

hx_status hx_chain_append(hx_chain *chain, const uint32_t *tokens, size_t count)
{
    if (count > HX_MAX_CONTEXT_TOKENS - chain->token_count)
        return HX_FAIL(HX_INVALID, "a context has at most %zu tokens", HX_MAX_CONTEXT_TOKENS);
    HX_TRY(reserve(chain, chain->token_count + count));
    size_t block_tokens = chain->space->spec.block_tokens, depth = hx_chain_blocks(chain);
    if (count)
        memcpy(chain->tokens + chain->token_count, tokens, count * sizeof *tokens);
    chain->token_count += count;
    for (; depth < hx_chain_blocks(chain); depth++)
        chain->keys[depth + 1] =
            hx_key_child(&chain->keys[depth], chain->tokens + depth * block_tokens, block_tokens, NULL, 0);
    return HX_OK;
}

hx_status hx_chain_create(hx_store *store, const char *namespace_name, const uint32_t *tokens, size_t token_count,
                          const void *salt, size_t salt_bytes, hx_chain **chain_out)
{
    if (salt_bytes > HX_MAX_SALT_BYTES)
        return HX_FAIL(HX_INVALID, "a salt has at most %d bytes, not %zu", HX_MAX_SALT_BYTES, salt_bytes);
    hx_chain *chain = calloc(1, sizeof *chain);
    if (!chain)
        return HX_OUT_OF_MEMORY();
    chain->store = store;
    hx_store_lock(store);
    hx_status status = hx_namespace_find(store, namespace_name, &chain->space);
    if (status == HX_OK)
        hx_namespace_hold(chain->space);
    hx_store_unlock(store);
    if (status == HX_OK)
        status = reserve(chain, 0);
    if (status == HX_OK) {
        chain->keys[0] = hx_key_root(&chain->space->digest, salt, salt_bytes);
        status = hx_chain_append(chain, tokens, token_count);
    }
    if (status != HX_OK) {
        hx_chain_free(chain);
        return status;
    }
    *chain_out = chain;
    return HX_OK;
}

void hx_chain_free(hx_chain *chain)
{
    if (!chain)
        return;
    hx_store_lock(chain->store);
    hx_turn_leave(chain);
    if (chain->space)
        hx_namespace_release(chain->space);
    hx_store_unlock(chain->store);
    free(chain->tokens);
    free(chain->keys);
    free(chain);
}

size_t hx_chain_blocks(const hx_chain *chain)
{
    return chain->token_count / chain->space->spec.block_tokens;
}

const hx_namespace_spec *hx_chain_spec(const hx_chain *chain)
{
    return &chain->space->spec;
}

hx_block *hx_chain_block(const hx_chain *chain, size_t depth)
{
    hx_index_expect(chain->store, &chain->keys[depth + 1], hx_chain_blocks(chain) - depth);
    /* A chain that outlived its namespace must not see the blocks of a new one with the same spec. */
    return chain->space->names ? hx_index_find(chain->store, &chain->keys[depth + 1]) : NULL;
}

hx_match hx_chain_lookup(const hx_chain *chain)
{
    hx_match match = {0};
    hx_store_lock(chain->store);
    for (; match.blocks < hx_chain_blocks(chain); match.blocks++) {
        const hx_block *block = hx_chain_block(chain, match.blocks);
        hx_level level = block ? hx_block_level(block) : HX_LEVELS;
        if (level == HX_LEVELS)
            break;
        match.blocks_at[level]++;
    }
    hx_store_unlock(chain->store);
    return match;
}

hx_status hx_chain_delete(const hx_chain *chain, size_t first_block, int64_t deadline_ns, size_t *deleted_blocks_out)
{
    size_t deleted = 0;
    hx_store_lock(chain->store);
    for (size_t depth = hx_chain_blocks(chain); depth-- > first_block;) {
        hx_block *block = hx_chain_block(chain, depth);
        if (block) {
            hx_index_delete(chain->store, block);
            deleted++;
        }
    }
    hx_status status = hx_writer_sync(chain->store, false, deadline_ns);
    hx_store_unlock(chain->store);
    if (status == HX_OK)
        *deleted_blocks_out = deleted;
    return status;
}
