/* Keys, and the digests that they are made from. docs/reference/formats.md gives the bytes. Pure functions; any thread.
 */
#ifndef HX_KVSTORE_SCHEMA_KEY_H
#define HX_KVSTORE_SCHEMA_KEY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum { HX_KEY_BYTES = 32 };
/* The index tells keys apart by this much of them. Two that agree so far take 2^96 hashes to find. */
enum { HX_INDEXED_KEY_BYTES = 24 };

typedef struct hx_key {
    uint8_t bytes[HX_KEY_BYTES];
} hx_key;

static inline bool hx_key_equal(const hx_key *a, const hx_key *b)
{
    return memcmp(a, b, sizeof *a) == 0;
}

/* A key is a digest, so its first bytes are a good hash. Two keys may share them: never serve bytes by a prefix. */
static inline uint64_t hx_key_prefix(const hx_key *key)
{
    uint64_t prefix;
    memcpy(&prefix, key, sizeof prefix);
    return prefix;
}

typedef struct hx_digest_field {
    const void *bytes;
    size_t size;
} hx_digest_field;

/* The label keeps the kinds of digest apart. */
hx_key hx_digest_of(const char *label, const hx_digest_field *fields, size_t count);

/* Stands in for the model's fingerprint where none is given, so that such namespaces stay apart. */
hx_key hx_fingerprint_of_name(const char *name);
/* Of the hidden namespace in which a member of a pool keeps its shards. */
hx_key hx_fingerprint_of_shards(const hx_key *spec_digest);
/* Names a named context's file. */
hx_key hx_context_digest(const char *tenant, const char *name);
/* The parent of a context's first block. */
hx_key hx_key_root(const hx_key *spec_digest, const void *salt, size_t salt_bytes);
hx_key hx_key_child(const hx_key *parent, const uint32_t *tokens, size_t token_count, const void *extra,
                    size_t extra_bytes);
hx_key hx_key_opaque(const hx_key *root, const void *callers_key, size_t key_bytes);
/* Of a layer group's block, from the key of the step that it lies in and the number of the group's later blocks there.
 * Applied to that result, it gives the step's key again. */
hx_key hx_key_in_group(const hx_key *step_key, uint32_t group, uint32_t later_blocks);
/* Of a block that `mark` alone names, in the namespace with this digest. No chain of tokens has it. */
hx_key hx_key_of_mark(const hx_key *spec_digest, const hx_key *mark);

#endif
