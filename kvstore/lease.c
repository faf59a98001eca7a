/* Reading blocks through host memory. */
#include "kvstore/load.h"
#include "kvstore/partial.h"

#include <assert.h>
#include <stdlib.h>

struct hx_lease {
    hx_store *store;
    size_t count;
    size_t readable;
    hx_resident *residents[];
};

hx_status hx_lease_start(const hx_chain *chain, size_t first_block, size_t max_blocks, int64_t deadline_ns,
                         hx_lease **lease_out)
{
    first_block = HX_MIN(first_block, hx_chain_blocks(chain));
    hx_range blocks = {(uint32_t)first_block, (uint32_t)HX_MIN(max_blocks, hx_chain_blocks(chain) - first_block)};
    hx_lease *lease = calloc(1, sizeof *lease + blocks.count * sizeof(hx_resident *));
    if (!lease)
        return HX_OUT_OF_MEMORY();
    hx_match match;
    hx_store_lock(chain->store);
    hx_status status = hx_load_prefix(chain, HX_DRAM, blocks, deadline_ns, lease->residents, &match);
    hx_store_unlock(chain->store);
    if (status != HX_OK) {
        free(lease);
        return status;
    }
    lease->store = chain->store;
    lease->count = match.blocks;
    *lease_out = lease;
    return HX_OK;
}

hx_status hx_lease_start_window(const hx_chain *chain, hx_range blocks, hx_range layers, int64_t deadline_ns,
                                hx_lease **lease_out)
{
    (void)layers;
    size_t most = HX_MIN(HX_MAX(4 * HX_MIB / hx_spec_block_bytes(&chain->space->spec), 1), 1024);
    return hx_lease_start(chain, blocks.first, HX_MIN(blocks.count, most), deadline_ns, lease_out);
}

size_t hx_chain_windows(const hx_chain *chain)
{
    (void)chain;
    return 2;
}

hx_status hx_lease_wait_layer(hx_lease *lease, uint32_t layer, int64_t deadline_ns, size_t *blocks_out)
{
    (void)layer;
    return hx_lease_wait(lease, deadline_ns, blocks_out);
}

const void *hx_lease_layer(const hx_lease *lease, size_t index, uint32_t layer)
{
    return (const char *)hx_lease_block(lease, index) +
           layer * hx_spec_layer_bytes(&lease->residents[index]->space->spec);
}

hx_status hx_chain_prefetch(const hx_chain *chain, hx_range blocks, hx_match *match_out)
{
    hx_lease *lease;
    HX_TRY(hx_lease_start(chain, blocks.first, blocks.count, 0, &lease));
    *match_out = (hx_match){lease->count, {[HX_DISK] = lease->count}};
    hx_lease_release(lease);
    return HX_OK;
}

size_t hx_lease_blocks(const hx_lease *lease)
{
    return lease->count;
}

hx_status hx_lease_wait(hx_lease *lease, int64_t deadline_ns, size_t *blocks_out)
{
    hx_store_lock(lease->store);
    lease->readable = hx_load_await(lease->store, lease->residents, lease->count, deadline_ns);
    bool late = lease->readable < lease->count && !lease->residents[lease->readable]->failed;
    hx_store_unlock(lease->store);
    if (late)
        return HX_FAIL(HX_TIMEOUT, "the blocks did not load before the deadline");
    *blocks_out = lease->readable;
    return HX_OK;
}

const void *hx_lease_block(const hx_lease *lease, size_t index)
{
    assert(index < lease->readable);
    return hx_resident_address(lease->store, lease->residents[index], 0);
}

hx_status hx_lease_read_slice(const hx_lease *lease, size_t index, const hx_slice *slice, void *bytes_out)
{
    const char *block = hx_lease_block(lease, index);
    const hx_namespace_spec *spec = &lease->residents[index]->space->spec;
    HX_TRY(hx_slice_check(spec, slice));
    size_t row_bytes = slice->heads.count * hx_spec_head_bytes(spec);
    for (uint32_t row = 0; row < slice->layers.count; row++)
        memcpy((char *)bytes_out + row * row_bytes, block + hx_slice_row_offset(spec, slice, row), row_bytes);
    return HX_OK;
}

void hx_lease_release(hx_lease *lease)
{
    if (!lease)
        return;
    hx_store_lock(lease->store);
    for (size_t i = 0; i < lease->count; i++)
        hx_resident_unpin(lease->store, lease->residents[i]);
    hx_store_unlock(lease->store);
    free(lease);
}
