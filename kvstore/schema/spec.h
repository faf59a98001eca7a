/* What a block is and how it is named: namespace identity, geometry and chained keys. docs/formats.md gives the
 * bytes. Pure functions; any thread. */
#ifndef HX_KVSTORE_SCHEMA_SPEC_H
#define HX_KVSTORE_SCHEMA_SPEC_H

#include "base/arith.h"
#include "base/dtype.h"

#include <stdbool.h>
#include <string.h>

enum { HX_KEY_BYTES = 32, HX_DEFAULT_BLOCK_TOKENS = 16, HX_MAX_SALT_BYTES = 1024, HX_MAX_TENANT_BYTES = 63 };
enum { HX_MAX_EXTRA_BYTES = 4096, HX_MAX_OPAQUE_KEY_BYTES = 256, HX_MAX_OPAQUE_KEYS = 65536 };
#define HX_DEFAULT_TENANT "" /* whose data a server without authentication serves */
#define HX_MAX_BLOCK_BYTES (64 * HX_MIB)
#define HX_MAX_CONTEXT_TOKENS ((size_t)1 << 24)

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

/* One kind of KV. Equal specs of one tenant share their blocks, whatever names they go by. */
typedef struct hx_namespace_spec {
    hx_key fingerprint; /* of the model */
    uint32_t layers;
    uint32_t kv_heads;
    uint32_t head_dim;
    uint32_t block_tokens;
    hx_dtype dtype;
    char tenant[HX_MAX_TENANT_BYTES + 1];
    uint32_t latent_dim; /* 0 for planes of K and V; else one plane, of a latent this long and then a rotated key */
} hx_namespace_spec;

/* An opaque namespace takes its callers' keys and knows nothing of their bytes. Its block is one token of one head of
 * one layer, and `head_dim` is its size. Only what reads or prints a spec asks this; the rest asks for the properties
 * below. */
static inline bool hx_spec_is_opaque(const hx_namespace_spec *spec)
{
    return spec->dtype == HX_OPAQUE;
}

/* Whether keys are made from tokens and extras. If not, callers give the keys. */
static inline bool hx_spec_has_tokens(const hx_namespace_spec *spec)
{
    return !hx_spec_is_opaque(spec);
}

/* Whether every chain starts at its context's first block, so that a block has one depth and one parent in all of them.
 * If not, a block keeps those that it was first stored with. */
static inline bool hx_spec_has_fixed_depths(const hx_namespace_spec *spec)
{
    return !hx_spec_is_opaque(spec);
}

/* Whether a block is of no use without the one before it. */
static inline bool hx_spec_needs_parent(const hx_namespace_spec *spec)
{
    return !hx_spec_is_opaque(spec);
}

/* Whether its heads are a model's, so that several ranks may read the same one. */
static inline bool hx_spec_has_heads(const hx_namespace_spec *spec)
{
    return !hx_spec_is_opaque(spec);
}

hx_status hx_spec_opaque(uint64_t block_bytes, hx_namespace_spec *spec_out);
/* Refuses a geometry with a zero in it, or past the limits on a block. The sizes below need a checked spec. */
hx_status hx_spec_check(const hx_namespace_spec *spec);
uint32_t hx_spec_planes(const hx_namespace_spec *spec);
/* One head in one layer of one block: its planes, and in fp8 then their scales. */
size_t hx_spec_head_bytes(const hx_namespace_spec *spec);
size_t hx_spec_layer_bytes(const hx_namespace_spec *spec);
size_t hx_spec_block_bytes(const hx_namespace_spec *spec);
hx_key hx_spec_digest(const hx_namespace_spec *spec);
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

#endif
