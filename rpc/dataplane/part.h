/* Reads a request's Part: which bytes of a chain a Get, a Put or a Prefetch is about. Any thread. */
#ifndef HX_RPC_DATAPLANE_PART_H
#define HX_RPC_DATAPLANE_PART_H

#include "rpc/dataplane/convert.h"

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

/* NULL is the whole chain. Leaves out blocks that the chain lacks, and refuses groups, layers and heads that the
 * namespace lacks. */
hx_status hx_parts_read(const hx_chain *chain, const Helixkv__V1__Part *given, hx_kv_parts *parts_out);
/* Makes them end at another multiple of the step. */
void hx_parts_end_at(const hx_chain *chain, size_t end_tokens, hx_kv_parts *parts);

/* How a Get tells its client of them. It borrows the spec, and must not move. */
typedef struct hx_get_start_message {
    Helixkv__V1__GetStart whole;
    hx_spec_message spec;
    Helixkv__V1__GroupBlocks groups[HX_MAX_GROUPS], *list[HX_MAX_GROUPS];
} hx_get_start_message;

void hx_get_start_init(hx_get_start_message *message, const hx_namespace_spec *spec);
void hx_get_start_list_groups(hx_get_start_message *message, const hx_namespace_spec *spec, const hx_kv_parts *parts);

#endif
