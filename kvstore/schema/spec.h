/* What a namespace's blocks are: their geometry, their sizes and what may be assumed of their keys. Pure functions; any
 * thread. */
#ifndef HX_KVSTORE_SCHEMA_SPEC_H
#define HX_KVSTORE_SCHEMA_SPEC_H

#include "kvstore/schema/group.h"
#include "kvstore/schema/key.h"

#include <stdbool.h>

enum { HX_DEFAULT_BLOCK_TOKENS = 16, HX_MAX_TENANT_BYTES = 63, HX_MAX_NAME_BYTES = 128 };
enum { HX_MAX_SALT_BYTES = 1024, HX_MAX_EXTRA_BYTES = 4096, HX_MAX_OPAQUE_KEY_BYTES = 256, HX_MAX_OPAQUE_KEYS = 65536 };
#define HX_DEFAULT_TENANT "" /* whose data a server without authentication serves */
#define HX_MAX_CONTEXT_TOKENS ((size_t)1 << 24)

/* One kind of KV. Equal specs of one tenant share their blocks, whatever names they go by.
 *
 * With layer groups there is one of these for each group, all with the same list, and the geometry is that group's. So
 * what stores and moves blocks sees only namespaces of one geometry. The first group's spec stands for the whole. */
typedef struct hx_namespace_spec {
    hx_key fingerprint; /* of the model */
    uint32_t layers;
    uint32_t kv_heads;
    uint32_t head_dim;
    uint32_t block_tokens;
    hx_dtype dtype;
    char tenant[HX_MAX_TENANT_BYTES + 1];
    uint32_t latent_dim;  /* 0 for planes of K and V; else one plane, of a latent this long and then a rotated key */
    uint32_t group;       /* its number in the list */
    hx_group_list groups; /* empty if the geometry above says it all */
} hx_namespace_spec;

static inline bool hx_spec_has_groups(const hx_namespace_spec *spec)
{
    return spec->groups.count > 0;
}

/* To these three, a spec without groups has one full group. */

static inline uint32_t hx_spec_group_count(const hx_namespace_spec *spec)
{
    return HX_MAX(spec->groups.count, 1);
}

hx_group hx_spec_group(const hx_namespace_spec *spec, uint32_t number);
/* See hx_groups_step_tokens. */
uint32_t hx_spec_step_tokens(const hx_namespace_spec *spec);

/* Checks the groups, and sets all but the fingerprint and the tenant. One full group that a geometry can describe
 * becomes that geometry, and so has the same keys. */
hx_status hx_spec_set_groups(hx_namespace_spec *spec, const hx_group_list *groups);
/* Turns it into the spec of another group of its namespace. */
void hx_spec_select_group(hx_namespace_spec *spec, uint32_t number);

/* Whether it is a window or state group, which has blocks only around the positions where a model may resume. */
static inline bool hx_spec_is_sparse(const hx_namespace_spec *spec)
{
    return hx_spec_has_groups(spec) && spec->groups.items[spec->group].kind != HX_GROUP_FULL;
}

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
    return !hx_spec_is_opaque(spec) && !hx_spec_is_sparse(spec);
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
/* Of all groups' blocks that it takes to resume after this many tokens, leftover ones aside. */
uint64_t hx_spec_context_bytes(const hx_namespace_spec *spec, size_t tokens);
hx_key hx_spec_digest(const hx_namespace_spec *spec);

/* Part of a block. Its bytes are the block's, less the other layers and heads. */
typedef struct hx_slice {
    hx_range layers;
    hx_range heads;
} hx_slice;

/* A slice's row is its heads in one of its layers. */
hx_status hx_slice_check(const hx_namespace_spec *spec, const hx_slice *slice);
size_t hx_slice_bytes(const hx_namespace_spec *spec, const hx_slice *slice);
size_t hx_slice_row_offset(const hx_namespace_spec *spec, const hx_slice *slice, size_t row);

#endif
