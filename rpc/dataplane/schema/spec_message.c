#include "rpc/dataplane/schema/spec_message.h"

#include "base/error.h"

#include <string.h>

_Static_assert((int)HELIXKV__V1__DTYPE__DTYPE_FP16 == HX_FP16 && (int)HELIXKV__V1__DTYPE__DTYPE_BF16 == HX_BF16 &&
                   (int)HELIXKV__V1__DTYPE__DTYPE_FP32 == HX_FP32 && (int)HELIXKV__V1__DTYPE__DTYPE_FP8 == HX_FP8 &&
                   (int)HELIXKV__V1__DTYPE__DTYPE_BYTES == HX_RAW_BYTES,
               "dtypes cross the wire as they are");
_Static_assert((int)HELIXKV__V1__GROUP_KIND__GROUP_KIND_FULL == HX_GROUP_FULL &&
                   (int)HELIXKV__V1__GROUP_KIND__GROUP_KIND_WINDOW == HX_GROUP_WINDOW &&
                   (int)HELIXKV__V1__GROUP_KIND__GROUP_KIND_STATE == HX_GROUP_STATE,
               "and so do kinds of group");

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
