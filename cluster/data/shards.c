#include "cluster/data/shards.h"

#include "rpc/dataplane/convert.h"

#include <stdlib.h>

/* Snapshots are left out, since few steps have one. */
static uint64_t step_bytes(const hx_chain *chain)
{
    const hx_namespace_spec *spec = hx_chain_spec(chain);
    uint64_t bytes = 0;
    for (uint32_t number = 0; number < hx_spec_group_count(spec); number++) {
        hx_group group = hx_spec_group(spec, number);
        if (group.kind != HX_GROUP_STATE)
            bytes += hx_chain_steps(chain)->block_tokens / group.block_tokens * hx_group_block_bytes(&group);
    }
    return bytes;
}

/* Without fixed depths a chain may start anywhere, so no cut of it would be the same for all who read it. */
uint32_t hx_shard_steps(const hx_chain *chain)
{
    uint64_t bytes = step_bytes(chain),
             most = HX_MIN(HX_SHARD_STEPS, HX_SHARD_TOKENS / hx_chain_steps(chain)->block_tokens);
    uint64_t fit = !hx_spec_has_fixed_depths(hx_chain_spec(chain)) ? 1 : HX_SHARD_BYTES / HX_MAX(bytes, 1);
    return (uint32_t)HX_MIN(HX_MAX(fit, 1), most);
}

uint32_t hx_shard_length(const hx_chain *chain)
{
    return hx_shard_steps(chain) * (hx_chain_steps(chain)->block_tokens / hx_chain_spec(chain)->block_tokens);
}

uint32_t hx_shard_count(const hx_chain *chain)
{
    return (uint32_t)hx_div_up(hx_chain_blocks(chain), hx_shard_length(chain));
}

static hx_range cut(size_t total, uint32_t length, uint32_t index)
{
    return (hx_range){index * length, HX_MIN(length, (uint32_t)total - index * length)};
}

hx_range hx_shard_blocks(const hx_chain *chain, uint32_t index)
{
    return cut(hx_chain_blocks(chain), hx_shard_length(chain), index);
}

hx_range hx_shard_step_range(const hx_chain *chain, uint32_t index)
{
    return cut(hx_prefix_blocks(hx_chain_steps(chain)), hx_shard_steps(chain), index);
}

/* ---- The keys in a share, which are those that hx_shard_open gives */

/* A block's key stands for whatever extra bytes it had, which the chain has not kept. Whether it had any is told by its
 * key, so that the shard is named alike in every chain that has it. */
static bool has_extra(const hx_prefix *prefix, size_t step)
{
    if (step < prefix->plain_blocks)
        return false;
    hx_key plain =
        hx_key_child(&prefix->keys[step], prefix->tokens + step * prefix->block_tokens, prefix->block_tokens, NULL, 0);
    return !hx_key_equal(&plain, &prefix->keys[step + 1]);
}

static hx_key share_fingerprint(const hx_chain *chain)
{
    return hx_fingerprint_of_shards(&hx_chain_steps(chain)->space->digest);
}

void hx_shard_derive_keys(const hx_chain *chain, hx_range steps, hx_key *keys_out)
{
    const hx_prefix *prefix = hx_chain_steps(chain);
    hx_namespace_spec spec = prefix->space->spec;
    spec.fingerprint = share_fingerprint(chain);
    hx_key digest = hx_spec_digest(&spec), key = {{0}};
    if (!hx_spec_has_tokens(&spec)) {
        hx_key root = hx_key_root(&digest, &key, sizeof key);
        for (uint32_t i = 0; i < steps.count; i++)
            keys_out[i] = hx_key_opaque(&root, &prefix->keys[steps.first + i + 1], sizeof key);
        return;
    }
    size_t length = hx_shard_steps(chain);
    for (size_t step = hx_round_down(steps.first, length); step < steps.first + steps.count; step++) {
        if (step % length == 0)
            key = hx_key_root(&digest, &prefix->keys[step], sizeof key);
        key = hx_key_child(&key, prefix->tokens + step * prefix->block_tokens, prefix->block_tokens,
                           &prefix->keys[step + 1], has_extra(prefix, step) ? sizeof key : 0);
        if (step >= steps.first)
            keys_out[step - steps.first] = key;
    }
}

hx_status hx_shard_list_keys(const hx_chain *chain, hx_range steps, hx_key **keys_out)
{
    hx_key *keys = malloc(((size_t)steps.count + 1) * sizeof *keys);
    if (!keys)
        return HX_OUT_OF_MEMORY();
    hx_shard_derive_keys(chain, steps, keys);
    *keys_out = keys;
    return HX_OK;
}

/* ---- Messages */

static void describe_tokens(hx_shard_message *message, const hx_prefix *prefix, hx_range blocks)
{
    size_t block_tokens = prefix->block_tokens;
    const uint32_t *tokens = prefix->tokens + blocks.first * block_tokens;
    message->chain.n_token_ids = blocks.count * block_tokens;
    message->chain.token_ids = memcpy(message->tokens, tokens, message->chain.n_token_ids * sizeof *tokens);
    message->chain.extras = message->extra_list;
    for (uint32_t i = 0; i < blocks.count; i++) {
        if (!has_extra(prefix, blocks.first + i))
            continue;
        Helixkv__V1__BlockExtra *extra = message->extra_list[message->chain.n_extras++] = &message->extras[i];
        helixkv__v1__block_extra__init(extra);
        extra->block = i;
        extra->value = (ProtobufCBinaryData){HX_KEY_BYTES, message->keys[i + 1].bytes};
    }
}

static void describe_group(hx_shard_message *message, const hx_chain *chain, hx_range steps)
{
    const hx_prefix *prefix = hx_chain_steps(chain);
    helixkv__v1__run_group__init(message->run.group = &message->group);
    message->group.group = hx_chain_spec(chain)->group;
    message->group.tokens_before = steps.first * prefix->block_tokens;
    message->group.tokens_after =
        ((uint32_t)hx_prefix_blocks(prefix) - steps.first - steps.count) * prefix->block_tokens;
}

hx_status hx_shard_describe(const hx_chain *chain, hx_range steps, bool named, uint64_t deletions,
                            hx_shard_message **message_out)
{
    const hx_namespace_spec *spec = hx_chain_spec(chain);
    const hx_prefix *prefix = hx_chain_steps(chain);
    hx_shard_message *message = malloc(sizeof *message + sizeof(uint32_t) * steps.count * prefix->block_tokens);
    if (!message)
        return HX_OUT_OF_MEMORY();
    helixkv__v1__chain__init(&message->chain);
    helixkv__v1__run__init(&message->run);
    memcpy(message->keys, prefix->keys + steps.first, (steps.count + 1) * sizeof(hx_key));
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
        describe_tokens(message, prefix, steps);
    }
    if (hx_spec_has_groups(spec))
        describe_group(message, chain, steps);
    if (named && !message->chain.n_extras && !message->chain.n_keys)
        message->chain.context = "named"; /* a member asks only whether there is one */
    *message_out = message;
    return HX_OK;
}

hx_status hx_shard_open(hx_store *store, const hx_chain *chain, uint32_t index, hx_chain **shard_out)
{
    hx_shard_message *message;
    hx_chain *shard;
    HX_TRY(hx_shard_describe(chain, hx_shard_step_range(chain, index), false, 0, &message));
    hx_status status = hx_chain_read(store, message->tenant, &message->chain, &shard);
    free(message);
    HX_TRY(status);
    hx_key fingerprint = share_fingerprint(chain);
    if (!hx_key_equal(&hx_chain_spec(shard)->fingerprint, &fingerprint)) {
        hx_chain_free(shard);
        return HX_FAIL(HX_NOT_FOUND, "the namespace '%s' was deleted during the call", hx_chain_namespace(chain));
    }
    *shard_out = shard;
    return HX_OK;
}

hx_key_list hx_shard_key_list(const hx_chain *chain, hx_range steps, const hx_key *keys)
{
    const hx_namespace_spec *spec = hx_chain_spec(chain);
    return (hx_key_list){spec->tenant,
                         hx_chain_namespace(chain),
                         .of_shards = true,
                         .keys = keys,
                         .count = steps.count,
                         .step_blocks = hx_step_layout_of(spec).blocks,
                         .first_step = steps.first,
                         .resume_tokens = hx_chain_whole_tokens(chain)};
}
