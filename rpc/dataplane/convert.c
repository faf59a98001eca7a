#include "rpc/dataplane/convert.h"

#include "base/error.h"

#include <stdlib.h>

/* Leaves the chain of the group that a call on a run is about. Frees it after a failure. */
static hx_status select_run_group(hx_chain *chain, const Helixkv__V1__RunGroup *given, hx_chain **chain_out)
{
    uint32_t count = hx_chain_spec(chain)->groups.count;
    if (given ? given->group >= count : count > 0) {
        hx_chain_free(chain);
        return HX_FAIL(HX_INVALID, "the namespace has %u layer groups, so a run must name %s", count,
                       count ? "one of them" : "none");
    }
    *chain_out = (hx_chain *)hx_chain_group(chain, given ? given->group : 0);
    return HX_OK;
}

hx_status hx_chain_read(hx_store *store, const char *tenant, const Helixkv__V1__Chain *given, hx_chain **chain_out)
{
    size_t count = given->n_extras + given->n_keys;
    if (count && *given->context)
        return HX_FAIL(HX_INVALID, "a named context has no extras or keys; pass the chain that GetContext gives");
    if (given->run && (given->run->parent.len != HX_KEY_BYTES || given->salt.len))
        return HX_FAIL(HX_INVALID, "a run has the %d bytes of its parent's key, and no salt", HX_KEY_BYTES);
    hx_block_bytes *extras = malloc((count + 1) * sizeof *extras);
    if (!extras)
        return HX_OUT_OF_MEMORY();
    hx_block_bytes *keys = extras + given->n_extras;
    for (size_t i = 0; i < given->n_extras; i++)
        extras[i] =
            (hx_block_bytes){given->extras[i]->block, given->extras[i]->value.data, given->extras[i]->value.len};
    for (size_t i = 0; i < given->n_keys; i++)
        keys[i] = (hx_block_bytes){i, given->keys[i].data, given->keys[i].len};
    const Helixkv__V1__RunGroup *group = given->run ? given->run->group : NULL;
    hx_chain_source source = {.tokens = given->token_ids,
                              .token_count = given->n_token_ids,
                              .salt = given->salt.data,
                              .salt_bytes = given->salt.len,
                              .extras = extras,
                              .extra_count = given->n_extras,
                              .keys = keys,
                              .key_count = given->n_keys,
                              .parent_key = {.bytes = given->parent_key.data, .size = given->parent_key.len},
                              .shard_parent = given->run ? (const hx_key *)given->run->parent.data : NULL,
                              .tokens_before = group ? group->tokens_before : 0,
                              .tokens_after = group ? group->tokens_after : 0};
    hx_chain *chain;
    hx_status status = hx_chain_create_from(store, tenant, given->namespace_, &source, given->run ? &chain : chain_out);
    free(extras);
    return status == HX_OK && given->run ? select_run_group(chain, group, chain_out) : status;
}

Helixkv__V1__Namespace *hx_namespace_describe(hx_namespace_info *info, hx_namespace_message *message)
{
    helixkv__v1__namespace__init(&message->whole);
    message->whole.name = info->name;
    message->whole.spec = hx_spec_describe(&info->spec, &message->spec);
    for (uint32_t i = 0; i < hx_spec_group_count(&info->spec); i++) {
        hx_group group = hx_spec_group(&info->spec, i);
        message->group_block_bytes[i] = hx_group_block_bytes(&group);
        if (group.kind == HX_GROUP_FULL)
            message->whole.block_bytes +=
                message->whole.spec->block_tokens / group.block_tokens * hx_group_block_bytes(&group);
    }
    message->whole.group_block_bytes = message->group_block_bytes;
    message->whole.n_group_block_bytes = info->spec.groups.count;
    message->whole.blocks = info->blocks;
    message->whole.max_extra_bytes = hx_spec_has_tokens(&info->spec) ? HX_MAX_EXTRA_BYTES : 0;
    return &message->whole;
}

Helixkv__V1__LookupResponse hx_match_describe(const hx_chain *chain, hx_match match)
{
    uint64_t block_tokens = hx_chain_spec(chain)->block_tokens;
    Helixkv__V1__LookupResponse message = HELIXKV__V1__LOOKUP_RESPONSE__INIT;
    message.matched_tokens = match.blocks * block_tokens;
    message.device_tokens = match.blocks_at[HX_DEVICE] * block_tokens;
    message.dram_tokens = match.blocks_at[HX_DRAM] * block_tokens;
    message.pool_tokens = match.remote_blocks * block_tokens;
    message.object_tokens = match.object_blocks * block_tokens;
    message.disk_tokens = match.blocks_at[HX_DISK] * block_tokens;
    message.full_tokens = match.full_blocks * block_tokens;
    return message;
}

/* ---- Named contexts */

static const Helixkv__V1__Tier tiers[] = {[HX_DEVICE] = HELIXKV__V1__TIER__TIER_DEVICE,
                                          [HX_DRAM] = HELIXKV__V1__TIER__TIER_DRAM,
                                          [HX_DISK] = HELIXKV__V1__TIER__TIER_DISK,
                                          [HX_OBJECT] = HELIXKV__V1__TIER__TIER_OBJECT};

hx_status hx_pin_read(Helixkv__V1__Tier pin, hx_tier *tier_out)
{
    for (hx_tier tier = HX_DEVICE; tier <= HX_OBJECT; tier++) {
        if (tiers[tier] == (pin ? pin : tiers[HX_DISK])) {
            *tier_out = tier;
            return HX_OK;
        }
    }
    return HX_FAIL(HX_INVALID, "the pin is %d; set it to the disk, dram, device or object tier", (int)pin);
}

int64_t hx_ttl_read(uint64_t ttl_ms)
{
    return (int64_t)HX_MIN(ttl_ms, (uint64_t)INT64_MAX);
}

hx_status hx_context_options_read(const Helixkv__V1__ContextOptions *given, hx_context_options *options_out)
{
    *options_out = (hx_context_options){.name = given->name, .ttl_ms = hx_ttl_read(given->ttl_ms)};
    return hx_pin_read(given->pin, &options_out->pin);
}

Helixkv__V1__Context hx_context_message(hx_context_info *info)
{
    Helixkv__V1__Context message = HELIXKV__V1__CONTEXT__INIT;
    message.name = info->name;
    message.namespace_ = info->namespace_name;
    message.tokens = info->tokens;
    message.size_bytes = info->bytes;
    message.pin = tiers[info->pin];
    message.created_unix_ms = info->created_unix_ms;
    message.expires_unix_ms = info->expires_unix_ms;
    return message;
}
