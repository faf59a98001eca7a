/* The one-shot digest calls of OpenSSL 3 look their algorithm up each time, which costs more than hashing a block's
 * tokens; the older calls do not, and cannot fail. */
#define OPENSSL_SUPPRESS_DEPRECATED
#include "kvstore/schema/key.h"

#include "base/arith.h"

#include <openssl/sha.h>
#include <string.h>

hx_key hx_digest_of(const char *label, const hx_digest_field *fields, size_t count)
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

hx_key hx_fingerprint_of_name(const char *name)
{
    return hx_digest_of("helixkv name", &(hx_digest_field){name, strlen(name)}, 1);
}

hx_key hx_fingerprint_of_shards(const hx_key *spec_digest)
{
    return hx_digest_of("helixkv runs", &(hx_digest_field){spec_digest, HX_KEY_BYTES}, 1);
}

hx_key hx_context_digest(const char *tenant, const char *name)
{
    const hx_digest_field fields[] = {{tenant, strlen(tenant) + 1}, {name, strlen(name)}};
    return hx_digest_of("helixkv context", fields, HX_COUNT(fields));
}

hx_key hx_key_root(const hx_key *spec_digest, const void *salt, size_t salt_bytes)
{
    const hx_digest_field fields[] = {{spec_digest, HX_KEY_BYTES}, {salt, salt_bytes}};
    return hx_digest_of("helixkv root", fields, HX_COUNT(fields));
}

hx_key hx_key_child(const hx_key *parent, const uint32_t *tokens, size_t token_count, const void *extra,
                    size_t extra_bytes)
{
    const hx_digest_field fields[] = {
        {parent, HX_KEY_BYTES}, {tokens, token_count * sizeof *tokens}, {extra, extra_bytes}};
    return hx_digest_of(NULL, fields, HX_COUNT(fields));
}

hx_key hx_key_opaque(const hx_key *root, const void *callers_key, size_t key_bytes)
{
    const hx_digest_field fields[] = {{root, HX_KEY_BYTES}, {callers_key, key_bytes}};
    return hx_digest_of("helixkv opaque", fields, HX_COUNT(fields));
}

hx_key hx_key_in_group(const hx_key *step_key, uint32_t group, uint32_t later_blocks)
{
    uint64_t prefix = hx_key_prefix(step_key) ^ hx_mix((uint64_t)group << 32 | later_blocks);
    hx_key key = *step_key;
    memcpy(&key, &prefix, sizeof prefix);
    return key;
}

hx_key hx_key_of_mark(const hx_key *spec_digest, const hx_key *mark)
{
    return hx_key_child(spec_digest, NULL, 0, mark, sizeof *mark);
}
