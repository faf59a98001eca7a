#include "kvstore/index/chain.h"

#include "kvstore/index/block_table.h"
#include "kvstore/index/pin.h"
#include "kvstore/index/request_tracker.h"
#include "kvstore/namespaces.h"
#include "kvstore/remote_source.h"
#include "kvstore/segment/drive_health.h"
#include "kvstore/transfer/deletion.h"

#include <stdio.h>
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

static hx_status append(hx_chain *chain, const hx_chain_source *source)
{
    size_t count = source->token_count;
    if (count > HX_MAX_CONTEXT_TOKENS - chain->token_count)
        return HX_FAIL(HX_INVALID, "a context has at most %zu tokens", HX_MAX_CONTEXT_TOKENS);
    HX_TRY(reserve(chain, chain->token_count + count));
    size_t block_tokens = chain->space->spec.block_tokens, depth = hx_chain_blocks(chain);
    if (count)
        memcpy(chain->tokens + chain->token_count, source->tokens, count * sizeof *source->tokens);
    chain->token_count += count;
    for (size_t next = 0; depth < hx_chain_blocks(chain); depth++) {
        hx_block_bytes extra = {0};
        if (next < source->extra_count && source->extras[next].block == depth) {
            extra = source->extras[next++];
            chain->plain_blocks = HX_MIN(chain->plain_blocks, depth);
        }
        chain->keys[depth + 1] = hx_key_child(&chain->keys[depth], chain->tokens + depth * block_tokens, block_tokens,
                                              extra.bytes, extra.size);
    }
    return HX_OK;
}

hx_status hx_chain_append(hx_chain *chain, const uint32_t *tokens, size_t count)
{
    return append(chain, &(hx_chain_source){.tokens = tokens, .token_count = count});
}

hx_key hx_key_of_mark(const hx_key *digest, const hx_key *mark)
{
    return hx_key_child(digest, NULL, 0, mark, sizeof *mark);
}

hx_status hx_chain_append_marked(hx_chain *chain, uint32_t token, const hx_key *mark)
{
    size_t depth = hx_chain_blocks(chain);
    HX_TRY(hx_chain_append(chain, &token, 1));
    if (hx_chain_blocks(chain) > depth) {
        chain->keys[depth + 1] = hx_key_of_mark(&chain->space->digest, mark);
        chain->plain_blocks = HX_MIN(chain->plain_blocks, depth);
    }
    return HX_OK;
}

static hx_status key_by_tokens(hx_chain *chain, const hx_chain_source *source)
{
    if (source->key_count || source->parent_key.size)
        return HX_FAIL(HX_INVALID, "the namespace '%s' takes tokens; keys are for an opaque one",
                       chain->namespace_name);
    for (size_t i = 0; i < source->extra_count; i++) {
        const hx_block_bytes *extra = &source->extras[i];
        if (extra->size < 1 || extra->size > HX_MAX_EXTRA_BYTES)
            return HX_FAIL(HX_INVALID, "a block has 1 to %d extra bytes, not %zu; pass a digest", HX_MAX_EXTRA_BYTES,
                           extra->size);
        if (i && extra->block <= extra[-1].block)
            return HX_FAIL(HX_INVALID, "a chain's extras must be in rising order of block, with one at most for each");
    }
    return append(chain, source);
}

static hx_status key_by_callers_keys(hx_chain *chain, const hx_chain_source *source)
{
    if (source->token_count || source->extra_count)
        return HX_FAIL(HX_INVALID, "the namespace '%s' is opaque: it takes keys, and no tokens or extras",
                       chain->namespace_name);
    if (source->key_count > HX_MAX_OPAQUE_KEYS)
        return HX_FAIL(HX_INVALID, "a chain has at most %d keys, not %zu; split it", HX_MAX_OPAQUE_KEYS,
                       source->key_count);
    HX_TRY(reserve(chain, source->key_count));
    const hx_key root = chain->keys[0];
    for (size_t i = source->parent_key.size ? 0 : 1; i <= source->key_count; i++) {
        const hx_block_bytes *key = i ? &source->keys[i - 1] : &source->parent_key;
        if (key->size < 1 || key->size > HX_MAX_OPAQUE_KEY_BYTES)
            return HX_FAIL(HX_INVALID, "a key has 1 to %d bytes, not %zu", HX_MAX_OPAQUE_KEY_BYTES, key->size);
        chain->keys[i] = hx_key_opaque(&root, key->bytes, key->size);
    }
    memset(chain->tokens, 0, source->key_count * sizeof *chain->tokens);
    chain->token_count = source->key_count;
    chain->plain_blocks = 0;
    return HX_OK;
}

hx_status hx_chain_create_from(hx_store *store, const char *tenant, const char *namespace_name,
                               const hx_chain_source *source, hx_chain **chain_out)
{
    size_t salt_bytes = source->salt_bytes;
    if (salt_bytes > HX_MAX_SALT_BYTES)
        return HX_FAIL(HX_INVALID, "a salt has at most %d bytes, not %zu", HX_MAX_SALT_BYTES, salt_bytes);
    hx_chain *chain = calloc(1, sizeof *chain + salt_bytes);
    if (!chain)
        return HX_OUT_OF_MEMORY();
    chain->store = store;
    chain->plain_blocks = SIZE_MAX;
    chain->is_shard = source->shard_parent != NULL;
    chain->salt_bytes = salt_bytes;
    if (salt_bytes)
        memcpy(chain->salt, source->salt, salt_bytes);
    snprintf(chain->namespace_name, sizeof chain->namespace_name, "%s", namespace_name);
    hx_store_lock(store);
    hx_namespace *space;
    hx_status status = hx_namespace_seek(store, tenant, namespace_name, &space);
    if (status == HX_OK && source->shard_parent)
        status = hx_namespace_open_shards(store, space, &space);
    if (status == HX_OK)
        chain->space = hx_namespace_hold(space);
    hx_store_unlock(store);
    if (status == HX_OK)
        status = reserve(chain, 0);
    if (status == HX_OK) {
        chain->keys[0] = source->shard_parent ? hx_key_root(&chain->space->digest, source->shard_parent, HX_KEY_BYTES)
                                              : hx_key_root(&chain->space->digest, source->salt, salt_bytes);
        status = (hx_spec_is_opaque(&chain->space->spec) ? key_by_callers_keys : key_by_tokens)(chain, source);
    }
    if (status != HX_OK) {
        hx_chain_free(chain);
        return status;
    }
    *chain_out = chain;
    return HX_OK;
}

hx_status hx_chain_create(hx_store *store, const char *tenant, const char *namespace_name, const uint32_t *tokens,
                          size_t token_count, const void *salt, size_t salt_bytes, hx_chain **chain_out)
{
    hx_chain_source source = {.tokens = tokens, .token_count = token_count, .salt = salt, .salt_bytes = salt_bytes};
    return hx_chain_create_from(store, tenant, namespace_name, &source, chain_out);
}

void hx_chain_free(hx_chain *chain)
{
    if (!chain)
        return;
    hx_store_lock(chain->store);
    hx_tracker_leave(chain);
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

size_t hx_chain_common_blocks(const hx_chain *chain, const hx_chain *other)
{
    size_t same = 0, differ = HX_MIN(hx_chain_blocks(chain), hx_chain_blocks(other)) + 1;
    while (differ - same > 1) {
        size_t middle = (same + differ) / 2;
        *(hx_key_equal(&chain->keys[middle], &other->keys[middle]) ? &same : &differ) = middle;
    }
    return same;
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

hx_match hx_chain_match(const hx_chain *chain)
{
    hx_match match = {0};
    for (; !chain->remote_only && match.blocks < hx_chain_blocks(chain); match.blocks++) {
        const hx_block *block = hx_chain_block(chain, match.blocks);
        hx_tier tier = block ? hx_block_tier(block) : HX_TIERS;
        if (tier == HX_TIERS || (tier == HX_DISK && hx_block_is_offline(chain->store, block)))
            break;
        match.blocks_at[tier]++;
    }
    return match;
}

hx_match hx_chain_lookup(const hx_chain *chain)
{
    hx_store_lock(chain->store);
    hx_match match = hx_chain_match(chain);
    hx_store_unlock(chain->store);
    hx_chain_match_remote(chain, (hx_range){0, (uint32_t)hx_chain_blocks(chain)}, false, &match);
    return match;
}

void hx_chain_match_remote(const hx_chain *chain, hx_range blocks, bool prefetch, hx_match *match)
{
    hx_range rest = {blocks.first + (uint32_t)match->blocks, blocks.count - (uint32_t)match->blocks};
    match->remote_blocks =
        chain->remote ? chain->remote->blocks.match(chain->remote->cluster, chain, rest, prefetch) : 0;
    match->blocks += match->remote_blocks;
}

static hx_status delete_from(const hx_chain *chain, size_t first, bool purge, int64_t deadline_ns, size_t *deleted_out)
{
    size_t blocks = chain->space->names ? hx_chain_blocks(chain) : 0;
    first = HX_MIN(first, blocks);
    if (first < blocks && hx_pinned_tiers(chain->store, &chain->keys[first + 1]))
        return HX_FAIL(HX_INVALID, "block %zu belongs to a named context; delete that, or start at a later block",
                       first);
    hx_delete_set targets = {chain->space, chain->keys + first + 1,
                             .depths = {(uint32_t)first, (uint32_t)(blocks - first)}};
    return hx_delete_blocks(chain->store, &targets, purge, deadline_ns, deleted_out);
}

hx_status hx_chain_delete(const hx_chain *chain, size_t first_block, bool purge, int64_t deadline_ns,
                          size_t *deleted_blocks_out)
{
    if (chain->remote)
        return chain->remote->blocks.remove(chain->remote->cluster, chain, first_block, purge, deadline_ns,
                                            deleted_blocks_out);
    hx_store_lock(chain->store);
    hx_status status = delete_from(chain, first_block, purge, deadline_ns, deleted_blocks_out);
    hx_store_unlock(chain->store);
    return status;
}

const uint32_t *hx_chain_tokens(const hx_chain *chain, size_t *count_out)
{
    *count_out = chain->token_count;
    return chain->tokens;
}

const void *hx_chain_salt(const hx_chain *chain, size_t *size_out)
{
    *size_out = chain->salt_bytes;
    return chain->salt;
}
