/* The one-shot digest calls of OpenSSL 3 look their algorithm up each time, which costs more than hashing a block's
 * tokens; the older calls do not, and cannot fail. */
#define OPENSSL_SUPPRESS_DEPRECATED
#include "kvstore/schema/spec.h"

#include "base/error.h"
#include "base/size.h"

#include <assert.h>
#include <openssl/sha.h>
#include <string.h>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "keys, blocks and disk records use the host's byte order");

enum { ENCODING_VERSION = 1, MAX_LAYERS = 1024, MAX_KV_HEADS = 1024, MAX_HEAD_DIM = 65536, MAX_BLOCK_TOKENS = 4096 };

typedef struct field {
    const void *bytes;
    size_t size;
} field;

/* The label, with its NUL, keeps the kinds of digest apart. */
static hx_key digest(const char *label, const field *fields, size_t count)
{
    SHA256_CTX context;
    SHA256_Init(&context);
    if (label)
        SHA256_Update(&context, label, strlen(label) + 1);
    for (size_t i = 0; i < count; i++)
        SHA256_Update(&context, fields[i].bytes, fields[i].size);
    hx_key key;
    SHA256_Final(key.bytes, &context);
    return key;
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
    const field fields[] = {{numbers, sizeof numbers},
                            {&spec->fingerprint, HX_KEY_BYTES},
                            {&tenant_bytes, sizeof tenant_bytes},
                            {spec->tenant, tenant_bytes}};
    return digest("helixkv namespace", fields, HX_COUNT(fields));
}

hx_key hx_fingerprint_of_name(const char *name)
{
    return digest("helixkv name", &(field){name, strlen(name)}, 1);
}

hx_key hx_fingerprint_of_shards(const hx_key *spec_digest)
{
    return digest("helixkv runs", &(field){spec_digest, HX_KEY_BYTES}, 1);
}

hx_key hx_context_digest(const char *tenant, const char *name)
{
    const field fields[] = {{tenant, strlen(tenant) + 1}, {name, strlen(name)}};
    return digest("helixkv context", fields, HX_COUNT(fields));
}

hx_key hx_key_root(const hx_key *spec_digest, const void *salt, size_t salt_bytes)
{
    const field fields[] = {{spec_digest, HX_KEY_BYTES}, {salt, salt_bytes}};
    return digest("helixkv root", fields, HX_COUNT(fields));
}

hx_key hx_key_child(const hx_key *parent, const uint32_t *tokens, size_t token_count, const void *extra,
                    size_t extra_bytes)
{
    const field fields[] = {{parent, HX_KEY_BYTES}, {tokens, token_count * sizeof *tokens}, {extra, extra_bytes}};
    return digest(NULL, fields, HX_COUNT(fields));
}

hx_key hx_key_opaque(const hx_key *root, const void *callers_key, size_t key_bytes)
{
    const field fields[] = {{root, HX_KEY_BYTES}, {callers_key, key_bytes}};
    return digest("helixkv opaque", fields, HX_COUNT(fields));
}
