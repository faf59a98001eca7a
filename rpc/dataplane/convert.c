#include "rpc/dataplane/convert.h"

#include "base/error.h"

#include <stdlib.h>

_Static_assert((int)HELIXKV__V1__DTYPE__DTYPE_FP16 == HX_FP16 && (int)HELIXKV__V1__DTYPE__DTYPE_BF16 == HX_BF16 &&
                   (int)HELIXKV__V1__DTYPE__DTYPE_FP32 == HX_FP32 && (int)HELIXKV__V1__DTYPE__DTYPE_FP8 == HX_FP8 &&
                   (int)HELIXKV__V1__DTYPE__DTYPE_BYTES == HX_RAW_BYTES,
               "dtypes cross the wire as they are");
_Static_assert((int)HELIXKV__V1__GROUP_KIND__GROUP_KIND_FULL == HX_GROUP_FULL &&
                   (int)HELIXKV__V1__GROUP_KIND__GROUP_KIND_WINDOW == HX_GROUP_WINDOW &&
                   (int)HELIXKV__V1__GROUP_KIND__GROUP_KIND_STATE == HX_GROUP_STATE,
               "and so do kinds of group");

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
    hx_chain_source source = {.tokens = given->token_ids,
                              .token_count = given->n_token_ids,
                              .salt = given->salt.data,
                              .salt_bytes = given->salt.len,
                              .extras = extras,
                              .extra_count = given->n_extras,
                              .keys = keys,
                              .key_count = given->n_keys,
                              .parent_key = {.bytes = given->parent_key.data, .size = given->parent_key.len},
                              .shard_parent = given->run ? (const hx_key *)given->run->parent.data : NULL};
    hx_status status = hx_chain_create_from(store, tenant, given->namespace_, &source, chain_out);
    free(extras);
    return status;
}

static hx_status read_groups(const Helixkv__V1__NamespaceSpec *given, hx_namespace_spec *spec_out)
{
    if (given->layers || given->kv_heads || given->head_dim || given->dtype || given->latent_dim ||
        given->opaque_block_bytes)
        return HX_FAIL(HX_INVALID, "a spec with groups has no layers, kv_heads, head_dim, dtype, latent_dim or "
                                   "opaque_block_bytes of its own; set them in each group");
    uint32_t block_tokens = given->block_tokens ? given->block_tokens : HX_DEFAULT_BLOCK_TOKENS;
    hx_group_list groups = {.count = (uint32_t)given->n_groups};
    for (size_t i = 0; i < HX_MIN(given->n_groups, HX_MAX_GROUPS); i++) {
        const Helixkv__V1__Group *group = given->groups[i];
        if (group->keys_only && group->value_dim)
            return HX_FAIL(HX_INVALID, "groups[%zu].value_dim is set, but so is keys_only; set one of them", i);
        bool one_plane = group->keys_only || group->latent_dim || (hx_group_kind)group->kind == HX_GROUP_STATE;
        groups.items[i] = (hx_group){.kind = (hx_group_kind)group->kind,
                                     .layers = group->layers,
                                     .kv_heads = group->kv_heads,
                                     .head_dim = group->head_dim,
                                     .block_tokens = group->block_tokens ? group->block_tokens : block_tokens,
                                     .dtype = (hx_dtype)group->dtype,
                                     .value_dim = group->value_dim || one_plane ? group->value_dim : group->head_dim,
                                     .latent_dim = group->latent_dim,
                                     .compress_ratio = HX_MAX(group->compress_ratio, 1),
                                     .window_tokens = group->window_tokens,
                                     .chunked = group->chunked != 0};
    }
    *spec_out = (hx_namespace_spec){0};
    return hx_spec_set_groups(spec_out, &groups);
}

static hx_status read_geometry(const Helixkv__V1__NamespaceSpec *given, hx_namespace_spec *spec_out)
{
    if (given->n_groups)
        return read_groups(given, spec_out);
    if (given->opaque_block_bytes) {
        /* The ones are what GetNamespace reports. */
        if (given->head_dim || given->dtype || given->latent_dim || given->layers > 1 || given->kv_heads > 1 ||
            given->block_tokens > 1)
            return HX_FAIL(HX_INVALID, "an opaque namespace has a block size and no geometry; set only one of them");
        return hx_spec_opaque(given->opaque_block_bytes, spec_out);
    }
    if (!hx_dtype_bytes((hx_dtype)given->dtype))
        return HX_FAIL(HX_INVALID, "the spec's dtype is %d; set it to fp16, bf16, fp32 or fp8", (int)given->dtype);
    *spec_out = (hx_namespace_spec){.layers = given->layers,
                                    .kv_heads = given->kv_heads,
                                    .head_dim = given->head_dim,
                                    .latent_dim = given->latent_dim,
                                    .block_tokens = given->block_tokens ? given->block_tokens : HX_DEFAULT_BLOCK_TOKENS,
                                    .dtype = (hx_dtype)given->dtype};
    return HX_OK;
}

hx_status hx_spec_read(const Helixkv__V1__NamespaceSpec *given, hx_namespace_spec *spec_out)
{
    if (!given)
        return HX_FAIL(HX_INVALID, "the request has no spec");
    if (given->fingerprint.len && given->fingerprint.len != HX_KEY_BYTES)
        return HX_FAIL(HX_INVALID, "a fingerprint has %d bytes or none, not %zu", HX_KEY_BYTES, given->fingerprint.len);
    HX_TRY(read_geometry(given, spec_out));
    if (given->fingerprint.len)
        memcpy(spec_out->fingerprint.bytes, given->fingerprint.data, HX_KEY_BYTES);
    return HX_OK;
}

static Helixkv__V1__Group describe_group(const hx_group *group)
{
    Helixkv__V1__Group message = HELIXKV__V1__GROUP__INIT;
    message.kind = (Helixkv__V1__GroupKind)group->kind;
    message.layers = group->layers;
    message.kv_heads = group->kv_heads;
    message.head_dim = group->head_dim;
    message.dtype = (Helixkv__V1__Dtype)group->dtype;
    message.block_tokens = group->block_tokens;
    message.value_dim = group->value_dim;
    message.latent_dim = group->latent_dim;
    message.keys_only = !group->value_dim && !group->latent_dim && group->kind != HX_GROUP_STATE;
    message.compress_ratio = group->compress_ratio;
    message.window_tokens = group->window_tokens;
    message.chunked = group->chunked != 0;
    return message;
}

Helixkv__V1__NamespaceSpec *hx_spec_describe(const hx_namespace_spec *spec, hx_spec_message *message)
{
    Helixkv__V1__NamespaceSpec *whole = &message->whole;
    helixkv__v1__namespace_spec__init(whole);
    whole->block_tokens = hx_spec_step_tokens(spec);
    whole->fingerprint = (ProtobufCBinaryData){HX_KEY_BYTES, (uint8_t *)spec->fingerprint.bytes};
    whole->groups = message->list;
    whole->n_groups = spec->groups.count;
    for (uint32_t i = 0; i < spec->groups.count; i++) {
        message->groups[i] = describe_group(&spec->groups.items[i]);
        message->list[i] = &message->groups[i];
    }
    if (hx_spec_has_groups(spec))
        return whole;
    whole->layers = spec->layers;
    whole->kv_heads = spec->kv_heads;
    if (hx_spec_is_opaque(spec)) {
        whole->opaque_block_bytes = hx_spec_block_bytes(spec);
    } else {
        whole->head_dim = spec->head_dim;
        whole->latent_dim = spec->latent_dim;
        whole->dtype = (Helixkv__V1__Dtype)spec->dtype;
    }
    return whole;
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
    message.disk_tokens = match.blocks_at[HX_DISK] * block_tokens;
    message.full_tokens = match.full_blocks * block_tokens;
    return message;
}

/* ---- Named contexts */

static const Helixkv__V1__Tier tiers[HX_TIERS] = {[HX_DEVICE] = HELIXKV__V1__TIER__TIER_DEVICE,
                                                  [HX_DRAM] = HELIXKV__V1__TIER__TIER_DRAM,
                                                  [HX_DISK] = HELIXKV__V1__TIER__TIER_DISK};

hx_status hx_pin_read(Helixkv__V1__Tier pin, hx_tier *tier_out)
{
    for (hx_tier tier = HX_DEVICE; tier < HX_TIERS; tier++) {
        if (tiers[tier] == (pin ? pin : tiers[HX_DISK])) {
            *tier_out = tier;
            return HX_OK;
        }
    }
    return HX_FAIL(HX_INVALID, "the pin is %d; set it to the disk, dram or device tier", (int)pin);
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
