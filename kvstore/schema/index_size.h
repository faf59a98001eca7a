/* How many blocks the index may hold, and what they cost in memory beside the budgets. Pure functions; any thread. */
#ifndef HX_KVSTORE_SCHEMA_INDEX_SIZE_H
#define HX_KVSTORE_SCHEMA_INDEX_SIZE_H

#include "kvstore/schema/store_options.h"

/* The most for a block that only the disk has, in segments of 40; and what a named context's pin adds. */
enum { HX_INDEX_BYTES_A_BLOCK = 80, HX_PIN_BYTES_A_BLOCK = 72 };
#define HX_MOST_INDEX_BLOCKS ((uint64_t)2000000000)

/* What a host has room for, of which `spare_bytes` are in no budget. */
uint64_t hx_index_blocks_of_host(uint64_t spare_bytes, uint64_t host_bytes);
/* Sets `max_blocks` by that and the budgets if it is 0, and otherwise checks it. */
hx_status hx_index_choose_size(hx_store_options *options, uint64_t spare_bytes, uint64_t host_bytes);

#endif
