#include "kvstore/transfer/chain.h"

#include "kvstore/index/block.h"
#include "kvstore/index/context_pins.h"
#include "kvstore/index/lookup.h"
#include "kvstore/index/request_tracker.h"
#include "kvstore/transfer/deletion.h"
#include "kvstore/transfer/disk_blocks.h"
#include "kvstore/transfer/private.h"
#include "kvstore/transfer/remote.h"

#include <stdio.h>
#include <stdlib.h>

hx_status hx_chain_open(hx_transfers *transfers, hx_namespace *space, const char *namespace_name,
                        const hx_chain_source *source, hx_chain **chain_out)
{
    hx_routed_chain *routed = malloc(sizeof *routed);
    if (!routed) {
        hx_lock_acquire(transfers->lock);
        hx_namespace_release(space);
        hx_lock_release(transfers->lock);
        return HX_OUT_OF_MEMORY();
    }
    *routed = (hx_routed_chain){{.index = transfers->index, .space = space, .is_shard = source->shard_parent != NULL},
                                .transfers = transfers};
    hx_chain *chain = &routed->chain;
    snprintf(chain->namespace_name, sizeof chain->namespace_name, "%s", namespace_name);
    hx_status status = hx_prefix_init(&chain->prefix, space, chain->namespace_name, source);
    if (status == HX_OK)
        *chain_out = chain;
    else
        hx_chain_free(chain);
    return status;
}

void hx_chain_free(hx_chain *chain)
{
    if (!chain)
        return;
    hx_transfers *transfers = transfers_of(chain);
    hx_lock_acquire(transfers->lock);
    hx_tracker_leave(chain);
    hx_namespace_release(chain->space);
    hx_lock_release(transfers->lock);
    hx_prefix_destroy(&chain->prefix);
    free(route_of(chain));
}

hx_match hx_chain_lookup(const hx_chain *chain)
{
    hx_transfers *transfers = transfers_of(chain);
    hx_lock_acquire(transfers->lock);
    hx_match match = hx_chain_match(chain);
    hx_lock_release(transfers->lock);
    hx_chain_match_remote(chain, (hx_range){0, (uint32_t)hx_chain_blocks(chain)}, false, &match);
    return match;
}

bool hx_chain_is_durable(const hx_chain *chain, bool trusted)
{
    hx_transfers *transfers = transfers_of(chain);
    bool durable = true;
    hx_lock_acquire(transfers->lock);
    for (size_t depth = 0; durable && depth < hx_chain_blocks(chain); depth++) {
        const hx_block *block = hx_chain_block(chain, depth);
        durable = block && hx_block_segment(block) && !hx_block_is_offline(transfers->index, block) &&
                  (hx_block_is_durable(transfers, block) || (trusted && hx_block_is_unverified(block)));
    }
    hx_lock_release(transfers->lock);
    return durable;
}

hx_lock *hx_chain_lock(const hx_chain *chain)
{
    return transfers_of(chain)->lock;
}

static hx_status delete_from(const hx_chain *chain, size_t first, bool purge, int64_t deadline_ns, size_t *deleted_out)
{
    size_t blocks = chain->space->names ? hx_chain_blocks(chain) : 0;
    first = HX_MIN(first, blocks);
    if (first < blocks && hx_pinned_tiers(chain->index, &chain->prefix.keys[first + 1]))
        return HX_FAIL(HX_INVALID, "block %zu belongs to a named context; delete that, or start at a later block",
                       first);
    hx_delete_set set = {chain->space, chain->prefix.keys + first + 1,
                         .depths = {(uint32_t)first, (uint32_t)(blocks - first)}};
    return hx_delete_blocks(transfers_of(chain), &set, purge, deadline_ns, deleted_out);
}

hx_status hx_chain_delete(const hx_chain *chain, size_t first_block, bool purge, int64_t deadline_ns,
                          size_t *deleted_blocks_out)
{
    hx_transfers *transfers = transfers_of(chain);
    if (chain->uses_remote)
        return transfers->remote->remove(transfers->cluster, chain, first_block, purge, deadline_ns,
                                         deleted_blocks_out);
    hx_lock_acquire(transfers->lock);
    hx_status status = delete_from(chain, first_block, purge, deadline_ns, deleted_blocks_out);
    hx_lock_release(transfers->lock);
    return status;
}
