/* Converts between a request's Part and the bytes that it selects. Pure functions; any thread. */
#ifndef HX_RPC_DATAPLANE_SCHEMA_PARTS_H
#define HX_RPC_DATAPLANE_SCHEMA_PARTS_H

#include "helixkv/v1/store.pb-c.h"
#include "kvstore/schema/selection.h"

/* What a call moves of one layer group, with every count filled in. */
typedef struct hx_kv_part {
    hx_range blocks;
    hx_slice slice;
    size_t row_bytes;   /* the slice's heads in one layer of one block */
    size_t block_bytes; /* the slice of one block */
} hx_kv_part;

/* What it moves of them all, to resume at one position. */
typedef struct hx_kv_parts {
    hx_selection selection;
    size_t end_tokens;
    uint32_t selected;                /* how many groups are */
    hx_kv_part groups[HX_MAX_GROUPS]; /* zeroed for one that is not */
    uint64_t total_bytes;
} hx_kv_parts;

/* Of a chain of `tokens`, all of which NULL selects. Leaves out blocks that the chain lacks, and refuses groups, layers
 * and heads that the namespace lacks. */
hx_status hx_parts_select(const hx_namespace_spec *spec, uint64_t tokens, const Helixkv__V1__Part *given,
                          hx_kv_parts *parts_out);
/* Makes them end at another multiple of the step. */
void hx_parts_end_at(const hx_namespace_spec *spec, size_t end_tokens, hx_kv_parts *parts);

static inline uint64_t hx_part_bytes(const hx_kv_part *part)
{
    return (uint64_t)part->blocks.count * part->block_bytes;
}

/* Of those that are selected. */
static inline uint32_t hx_parts_first_group(const hx_kv_parts *parts)
{
    uint32_t group = 0;
    while (!parts->selection.groups[group].on)
        group++;
    return group;
}

/* It points into itself, so it must not move. */
typedef struct hx_part_message {
    Helixkv__V1__Part whole;
    Helixkv__V1__GroupPart groups[HX_MAX_GROUPS], *list[HX_MAX_GROUPS];
} hx_part_message;

/* Appends a group to a message whose `whole` has been set. */
Helixkv__V1__GroupPart *hx_part_add_group(hx_part_message *message, uint32_t group);
/* The inverse of hx_parts_select, with groups. The result borrows from `message`. */
Helixkv__V1__Part *hx_parts_describe(const hx_namespace_spec *spec, const hx_kv_parts *parts, hx_part_message *message);

#endif
