#include "kvstore/schema/spec.h"

#include "base/error.h"
#include "base/size.h"

#include <assert.h>
#include <string.h>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "keys, blocks and disk records use the host's byte order");

enum { ENCODING_VERSION = 1, MAX_LAYERS = 1024, MAX_KV_HEADS = 1024, MAX_HEAD_DIM = 65536, MAX_BLOCK_TOKENS = 4096 };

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
    if (hx_spec_is_opaque(spec) && spec->layers == 1 && spec->kv_heads == 1 && spec->block_tokens == 1 &&
        !spec->latent_dim)
        return hx_spec_opaque(spec->head_dim, &(hx_namespace_spec){0});
    const struct {
        const char *name;
        uint32_t value, limit;
    } sizes[] = {{"layers", spec->layers, MAX_LAYERS},
                 {"KV heads", spec->kv_heads, MAX_KV_HEADS},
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
    return spec->latent_dim ? 1 : 2;
}

size_t hx_spec_head_bytes(const hx_namespace_spec *spec)
{
    if (hx_spec_is_opaque(spec))
        return spec->head_dim;
    size_t token_bytes = hx_dtype_bytes(spec->dtype) * spec->head_dim + (spec->dtype == HX_FP8 ? sizeof(float) : 0);
    return token_bytes * hx_spec_planes(spec) * spec->block_tokens;
}

size_t hx_spec_layer_bytes(const hx_namespace_spec *spec)
{
    return spec->kv_heads * hx_spec_head_bytes(spec);
}

size_t hx_spec_block_bytes(const hx_namespace_spec *spec)
{
    return spec->layers * hx_spec_layer_bytes(spec);
}

hx_key hx_spec_digest(const hx_namespace_spec *spec)
{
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

size_t hx_slice_row_offset(const hx_namespace_spec *spec, const hx_slice *slice, size_t row)
{
    return ((slice->layers.first + row) * spec->kv_heads + slice->heads.first) * hx_spec_head_bytes(spec);
}
