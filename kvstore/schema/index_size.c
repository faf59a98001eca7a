#include "kvstore/schema/index_size.h"

#include "base/size.h"

#include <inttypes.h>

/* The disk's metadata has room for no more blocks than this. Smaller ones in memory are covered by the least size. */
enum { DISK_BYTES_A_BLOCK = 3072, MEMORY_BYTES_A_BLOCK = 4096, LEAST_BLOCKS = 1 << 22 };
/* The index gets half of the spare memory, which leaves room for pins too. A sixteenth of the host counts as spare. */
enum { SPARE_SHARE = 2, LEAST_SPARE_SHARE = 16 };

uint64_t hx_index_blocks_of_host(uint64_t spare_bytes, uint64_t host_bytes)
{
    uint64_t bytes = HX_MAX(spare_bytes, host_bytes / LEAST_SPARE_SHARE) / SPARE_SHARE;
    return HX_MIN(bytes / HX_INDEX_BYTES_A_BLOCK, HX_MOST_INDEX_BLOCKS);
}

static uint64_t blocks_of_budgets(const hx_store_options *options)
{
    uint64_t blocks = options->disk_bytes / DISK_BYTES_A_BLOCK +
                      (options->dram_bytes + hx_tier_capacity(options, HX_DEVICE)) / MEMORY_BYTES_A_BLOCK;
    return HX_MIN(HX_MAX(blocks, LEAST_BLOCKS), HX_MOST_INDEX_BLOCKS);
}

hx_status hx_index_choose_size(hx_store_options *options, uint64_t spare_bytes, uint64_t host_bytes)
{
    if (options->max_blocks > HX_MOST_INDEX_BLOCKS)
        return HX_FAIL(HX_INVALID, "--max-blocks is at most %" PRIu64, HX_MOST_INDEX_BLOCKS);
    if (options->max_blocks > HX_MAX(spare_bytes / HX_INDEX_BYTES_A_BLOCK, hx_index_blocks_of_host(0, host_bytes)))
        return HX_FAIL(HX_INVALID,
                       "--max-blocks %" PRIu64 " needs %s, and the budgets leave %s of this host's memory; lower it "
                       "or --dram",
                       options->max_blocks, hx_size_format(options->max_blocks * HX_INDEX_BYTES_A_BLOCK).text,
                       hx_size_format(spare_bytes).text);
    if (options->max_blocks)
        return HX_OK;
    options->max_blocks = blocks_of_budgets(options);
    if (!options->inspector && !options->drops_missing) /* they must see every block, and have no budget to keep */
        options->max_blocks = HX_MIN(options->max_blocks, hx_index_blocks_of_host(spare_bytes, host_bytes));
    return HX_OK;
}
