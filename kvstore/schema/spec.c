#include "kvstore/schema/spec.h"

#include "base/error.h"
#include "base/size.h"

#include <assert.h>
#include <string.h>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "keys, blocks and disk records use the host's byte order");

static_assert(sizeof(hx_group) == 44, "a stored layout");

enum { ENCODING_VERSION = 1, MAX_HEAD_DIM = 65536, MAX_BLOCK_TOKENS = 4096 };

hx_group hx_spec_group(const hx_namespace_spec *spec, uint32_t number)
{
    if (hx_spec_has_groups(spec))
        return spec->groups.items[number];
    return (hx_group){.kind = HX_GROUP_FULL,
                      .layers = spec->layers,
                      .kv_heads = spec->kv_heads,
                      .head_dim = spec->head_dim,
                      .block_tokens = spec->block_tokens,
                      .dtype = hx_spec_is_opaque(spec) ? HX_RAW_BYTES : spec->dtype,
                      .value_dim = spec->latent_dim || hx_spec_is_opaque(spec) ? 0 : spec->head_dim,
                      .latent_dim = spec->latent_dim,
                      .compress_ratio = 1};
}

uint32_t hx_spec_step_tokens(const hx_namespace_spec *spec)
{
    return hx_spec_has_groups(spec) ? hx_groups_step_tokens(&spec->groups) : spec->block_tokens;
}

void hx_spec_select_group(hx_namespace_spec *spec, uint32_t number)
{
    if (!hx_spec_has_groups(spec))
        return;
    const hx_group *group = &spec->groups.items[number];
    spec->group = number;
    spec->layers = group->layers;
    spec->kv_heads = group->kv_heads;
    spec->head_dim = group->head_dim;
    spec->block_tokens = group->block_tokens;
    spec->dtype = group->dtype;
    spec->latent_dim = group->latent_dim;
}

hx_status hx_spec_set_groups(hx_namespace_spec *spec, const hx_group_list *groups)
{
    HX_TRY(hx_groups_check(groups));
    spec->groups = *groups;
    hx_spec_select_group(spec, 0);
    hx_namespace_spec plain = *spec;
    plain.groups = (hx_group_list){0};
    hx_group described = hx_spec_group(&plain, 0);
    if (groups->count == 1 && !memcmp(&described, groups->items, sizeof described) && hx_spec_check(&plain) == HX_OK)
        *spec = plain;
    return HX_OK;
}

hx_status hx_spec_opaque(uint64_t block_bytes, hx_namespace_spec *spec_out)
{
    if (block_bytes < 1 || block_bytes > HX_MAX_BLOCK_BYTES)
        return HX_FAIL(HX_INVALID, "an opaque namespace's block is 1 byte to %s, not %s",
                       hx_size_format(HX_MAX_BLOCK_BYTES).text, hx_size_format(block_bytes).text);
    *spec_out = (hx_namespace_spec){
        .layers = 1, .kv_heads = 1, .head_dim = (uint32_t)block_bytes, .block_tokens = 1, .dtype = HX_OPAQUE};
    return HX_OK;
}

hx_status hx_spec_check(const hx_namespace_spec *spec)
{
    if (hx_spec_has_groups(spec))
        return hx_groups_check(&spec->groups);
    if (hx_spec_is_opaque(spec) && spec->layers == 1 && spec->kv_heads == 1 && spec->block_tokens == 1 &&
        !spec->latent_dim)
        return hx_spec_opaque(spec->head_dim, &(hx_namespace_spec){0});
    const struct {
        const char *name;
        uint32_t value, limit;
    } sizes[] = {{"layers", spec->layers, HX_MAX_LAYERS},
                 {"KV heads", spec->kv_heads, HX_MAX_KV_HEADS},
                 {"values in a head", spec->head_dim, MAX_HEAD_DIM},
                 {"tokens in a block", spec->block_tokens, MAX_BLOCK_TOKENS}};
    for (size_t i = 0; i < HX_COUNT(sizes); i++)
        if (sizes[i].value < 1 || sizes[i].value > sizes[i].limit)
            return HX_FAIL(HX_INVALID, "a namespace has 1 to %u %s, not %u", sizes[i].limit, sizes[i].name,
                           sizes[i].value);
    if (!hx_dtype_bytes(spec->dtype))
        return HX_FAIL(HX_INVALID, "a namespace's dtype is fp16, bf16, fp32 or fp8");
    if (spec->latent_dim && (spec->kv_heads != 1 || spec->latent_dim >= spec->head_dim))
        return HX_FAIL(HX_INVALID,
                       "a latent of %u values needs 1 KV head, whose size counts the latent and the rotated key, "
                       "not %u of size %u",
                       spec->latent_dim, spec->kv_heads, spec->head_dim);
    if (hx_spec_block_bytes(spec) > HX_MAX_BLOCK_BYTES)
        return HX_FAIL(HX_INVALID, "a block of this geometry is %s, above the limit of %s; lower --block-tokens",
                       hx_size_format(hx_spec_block_bytes(spec)).text, hx_size_format(HX_MAX_BLOCK_BYTES).text);
    return HX_OK;
}

uint32_t hx_spec_planes(const hx_namespace_spec *spec)
{
    return hx_spec_group(spec, spec->group).value_dim ? 2 : 1;
}

size_t hx_spec_head_bytes(const hx_namespace_spec *spec)
{
    hx_group own = hx_spec_group(spec, spec->group);
    return hx_group_head_bytes(&own);
}

size_t hx_spec_layer_bytes(const hx_namespace_spec *spec)
{
    return spec->kv_heads * hx_spec_head_bytes(spec);
}

size_t hx_spec_block_bytes(const hx_namespace_spec *spec)
{
    return spec->layers * hx_spec_layer_bytes(spec);
}

uint64_t hx_spec_context_bytes(const hx_namespace_spec *spec, size_t tokens)
{
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < hx_spec_group_count(spec); i++) {
        hx_group group = hx_spec_group(spec, i);
        bytes += hx_group_needs(&group, hx_round_down(tokens, hx_spec_step_tokens(spec))).count *
                 hx_group_block_bytes(&group);
    }
    return bytes;
}

static hx_key digest_of_group(const hx_namespace_spec *spec)
{
    const uint32_t numbers[] = {spec->group, spec->groups.count};
    const hx_digest_field fields[] = {{numbers, sizeof numbers},
                                      {spec->groups.items, spec->groups.count * sizeof(hx_group)},
                                      {&spec->fingerprint, HX_KEY_BYTES},
                                      {spec->tenant, strlen(spec->tenant)}};
    return hx_digest_of("helixkv groups", fields, HX_COUNT(fields));
}

hx_key hx_spec_digest(const hx_namespace_spec *spec)
{
    if (hx_spec_has_groups(spec))
        return digest_of_group(spec);
    const uint32_t tenant_bytes = (uint32_t)strlen(spec->tenant);
    const uint32_t numbers[] = {ENCODING_VERSION, spec->layers,       spec->kv_heads,
                                spec->head_dim,   spec->block_tokens, spec->dtype | spec->latent_dim << 16};
    const hx_digest_field fields[] = {{numbers, sizeof numbers},
                                      {&spec->fingerprint, HX_KEY_BYTES},
                                      {&tenant_bytes, sizeof tenant_bytes},
                                      {spec->tenant, tenant_bytes}};
    return hx_digest_of("helixkv namespace", fields, HX_COUNT(fields));
}

static bool within(hx_range range, uint32_t total)
{
    return range.count > 0 && range.count <= total && range.first <= total - range.count;
}

hx_status hx_slice_check(const hx_namespace_spec *spec, const hx_slice *slice)
{
    if (!within(slice->layers, spec->layers) || !within(slice->heads, spec->kv_heads))
        return HX_FAIL(HX_INVALID, "a slice must be some of the namespace's %u layers and %u KV heads", spec->layers,
                       spec->kv_heads);
    return HX_OK;
}

size_t hx_slice_bytes(const hx_namespace_spec *spec, const hx_slice *slice)
{
    return (size_t)slice->layers.count * slice->heads.count * hx_spec_head_bytes(spec);
}

size_t hx_slice_row_offset(const hx_namespace_spec *spec, const hx_slice *slice, size_t row)
{
    return ((slice->layers.first + row) * spec->kv_heads + slice->heads.first) * hx_spec_head_bytes(spec);
}
