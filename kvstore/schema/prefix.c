#include "kvstore/schema/prefix.h"

#include <stdlib.h>
#include <string.h>

static hx_status reserve(hx_prefix *prefix, size_t token_count)
{
    if (prefix->keys && token_count <= prefix->token_capacity)
        return HX_OK;
    size_t capacity = HX_MAX(token_count, 2 * prefix->token_capacity);
    uint32_t *tokens = realloc(prefix->tokens, (capacity + 1) * sizeof *tokens);
    if (!tokens)
        return HX_OUT_OF_MEMORY();
    prefix->tokens = tokens;
    hx_key *keys = realloc(prefix->keys, (capacity / prefix->block_tokens + 1) * sizeof *keys);
    if (!keys)
        return HX_OUT_OF_MEMORY();
    prefix->keys = keys;
    prefix->token_capacity = capacity;
    return HX_OK;
}

static hx_status append(hx_prefix *prefix, const hx_chain_source *source)
{
    size_t count = source->token_count;
    if (count > HX_MAX_CONTEXT_TOKENS - prefix->token_count)
        return HX_FAIL(HX_INVALID, "a context has at most %zu tokens", HX_MAX_CONTEXT_TOKENS);
    HX_TRY(reserve(prefix, prefix->token_count + count));
    size_t block_tokens = prefix->block_tokens, depth = hx_prefix_blocks(prefix);
    if (count)
        memcpy(prefix->tokens + prefix->token_count, source->tokens, count * sizeof *source->tokens);
    prefix->token_count += count;
    prefix->blocks = prefix->token_count / block_tokens;
    for (size_t next = 0; depth < hx_prefix_blocks(prefix); depth++) {
        hx_block_bytes extra = {0};
        if (next < source->extra_count && source->extras[next].block == depth) {
            extra = source->extras[next++];
            prefix->plain_blocks = HX_MIN(prefix->plain_blocks, depth);
        }
        prefix->keys[depth + 1] = hx_key_child(&prefix->keys[depth], prefix->tokens + depth * block_tokens,
                                               block_tokens, extra.bytes, extra.size);
    }
    return HX_OK;
}

hx_status hx_prefix_append(hx_prefix *prefix, const uint32_t *tokens, size_t count)
{
    return append(prefix, &(hx_chain_source){.tokens = tokens, .token_count = count});
}

hx_status hx_prefix_append_marked(hx_prefix *prefix, uint32_t token, const hx_key *mark)
{
    size_t depth = hx_prefix_blocks(prefix);
    HX_TRY(hx_prefix_append(prefix, &token, 1));
    if (hx_prefix_blocks(prefix) > depth) {
        prefix->keys[depth + 1] = hx_key_of_mark(&prefix->space->digest, mark);
        prefix->plain_blocks = HX_MIN(prefix->plain_blocks, depth);
    }
    return HX_OK;
}

static hx_status key_by_tokens(hx_prefix *prefix, const char *namespace_name, const hx_chain_source *source)
{
    if (source->key_count || source->parent_key.size)
        return HX_FAIL(HX_INVALID, "the namespace '%s' takes tokens; keys are for an opaque one", namespace_name);
    for (size_t i = 0; i < source->extra_count; i++) {
        const hx_block_bytes *extra = &source->extras[i];
        if (extra->size < 1 || extra->size > HX_MAX_EXTRA_BYTES)
            return HX_FAIL(HX_INVALID, "a block has 1 to %d extra bytes, not %zu; pass a digest", HX_MAX_EXTRA_BYTES,
                           extra->size);
        if (i && extra->block <= extra[-1].block)
            return HX_FAIL(HX_INVALID, "a chain's extras must be in rising order of block, with one at most for each");
    }
    return append(prefix, source);
}

static hx_status key_by_callers_keys(hx_prefix *prefix, const char *namespace_name, const hx_chain_source *source)
{
    if (source->token_count || source->extra_count)
        return HX_FAIL(HX_INVALID, "the namespace '%s' is opaque: it takes keys, and no tokens or extras",
                       namespace_name);
    if (source->key_count > HX_MAX_OPAQUE_KEYS)
        return HX_FAIL(HX_INVALID, "a chain has at most %d keys, not %zu; split it", HX_MAX_OPAQUE_KEYS,
                       source->key_count);
    HX_TRY(reserve(prefix, source->key_count));
    const hx_key root = prefix->keys[0];
    for (size_t i = source->parent_key.size ? 0 : 1; i <= source->key_count; i++) {
        const hx_block_bytes *key = i ? &source->keys[i - 1] : &source->parent_key;
        if (key->size < 1 || key->size > HX_MAX_OPAQUE_KEY_BYTES)
            return HX_FAIL(HX_INVALID, "a key has 1 to %d bytes, not %zu", HX_MAX_OPAQUE_KEY_BYTES, key->size);
        prefix->keys[i] = hx_key_opaque(&root, key->bytes, key->size);
    }
    memset(prefix->tokens, 0, source->key_count * sizeof *prefix->tokens);
    prefix->blocks = prefix->token_count = source->key_count;
    prefix->plain_blocks = 0;
    return HX_OK;
}

static hx_status take_stored_keys(hx_prefix *prefix, const hx_chain_source *source)
{
    HX_TRY(reserve(prefix, source->stored_count * prefix->block_tokens));
    memcpy(prefix->keys + 1, source->stored_keys, source->stored_count * sizeof *prefix->keys);
    prefix->blocks = source->stored_count;
    prefix->token_count = prefix->blocks * prefix->block_tokens;
    memset(prefix->tokens, 0, prefix->token_count * sizeof *prefix->tokens);
    prefix->plain_blocks = 0;
    prefix->is_copy = true;
    return HX_OK;
}

hx_status hx_prefix_init(hx_prefix *prefix, const hx_namespace *space, const char *namespace_name,
                         const hx_chain_source *source)
{
    *prefix = (hx_prefix){.space = space,
                          .block_tokens = hx_spec_step_tokens(&space->spec),
                          .plain_blocks = SIZE_MAX,
                          .salt_bytes = source->salt_bytes,
                          .tokens_before = source->tokens_before,
                          .tokens_after = source->tokens_after};
    if (source->salt_bytes > HX_MAX_SALT_BYTES)
        return HX_FAIL(HX_INVALID, "a salt has at most %d bytes, not %zu", HX_MAX_SALT_BYTES, source->salt_bytes);
    if (!(prefix->salt = malloc(source->salt_bytes + 1)))
        return HX_OUT_OF_MEMORY();
    if (source->salt_bytes)
        memcpy(prefix->salt, source->salt, source->salt_bytes);
    HX_TRY(reserve(prefix, 0));
    prefix->keys[0] = source->shard_parent ? hx_key_root(&space->digest, source->shard_parent, HX_KEY_BYTES)
                                           : hx_key_root(&space->digest, source->salt, source->salt_bytes);
    if (source->stored_keys)
        return take_stored_keys(prefix, source);
    return (hx_spec_has_tokens(&space->spec) ? key_by_tokens : key_by_callers_keys)(prefix, namespace_name, source);
}

hx_status hx_prefix_init_group(hx_prefix *prefix, const hx_namespace *group, const hx_prefix *steps)
{
    uint32_t step_blocks = steps->block_tokens / group->spec.block_tokens;
    *prefix = *steps;
    prefix->space = group;
    prefix->borrows = true;
    prefix->block_tokens = group->spec.block_tokens;
    prefix->blocks *= step_blocks;
    prefix->plain_blocks *= steps->plain_blocks == SIZE_MAX ? 1 : step_blocks;
    hx_key *next = prefix->keys = malloc((prefix->blocks + 1) * sizeof *prefix->keys);
    if (!next)
        return HX_OUT_OF_MEMORY();
    *next++ = hx_key_in_group(steps->keys, group->spec.group, 0);
    for (size_t step = 1; step <= steps->blocks; step++)
        for (uint32_t later = step_blocks; later-- > 0;)
            *next++ = hx_key_in_group(&steps->keys[step], group->spec.group, later);
    return HX_OK;
}

hx_status hx_prefix_init_copy(hx_prefix *prefix, const hx_prefix *from, size_t blocks)
{
    *prefix = *from;
    prefix->tokens = NULL;
    prefix->keys = NULL;
    prefix->token_capacity = 0;
    prefix->blocks = HX_MIN(blocks, from->blocks);
    prefix->token_count = blocks <= from->blocks ? blocks * from->block_tokens : from->token_count;
    if (!(prefix->salt = malloc(from->salt_bytes + 1)))
        return HX_OUT_OF_MEMORY();
    HX_TRY(reserve(prefix, prefix->token_count));
    memcpy(prefix->salt, from->salt, from->salt_bytes);
    memcpy(prefix->tokens, from->tokens, prefix->token_count * sizeof *prefix->tokens);
    memcpy(prefix->keys, from->keys, (prefix->blocks + 1) * sizeof *prefix->keys);
    return HX_OK;
}

void hx_prefix_destroy(hx_prefix *prefix)
{
    free(prefix->keys);
    if (prefix->borrows)
        return;
    free(prefix->tokens);
    free(prefix->salt);
}

const char *hx_prefix_other_inputs(const hx_prefix *prefix)
{
    if (prefix->plain_blocks == SIZE_MAX)
        return NULL;
    return hx_spec_has_tokens(&prefix->space->spec) ? "extras" : "an opaque namespace's keys";
}
