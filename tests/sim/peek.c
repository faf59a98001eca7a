#include "tests/sim/peek.h"

#include "kvstore/index/lookup.h"
#include "kvstore/index/partial.h"
#include "kvstore/private.h"
#include "kvstore/transfer/disk_blocks.h"

bool peek_is_kept_on_disk(hx_store *owner, const hx_chain *chain, size_t depth)
{
    hx_lock_acquire(&owner->lock);
    const hx_block *block = hx_chain_block(chain, depth);
    bool kept = block && (hx_block_is_durable(owner->transfers, block) || hx_block_is_unverified(block));
    hx_lock_release(&owner->lock);
    return kept;
}

void peek_drop_lone_slices(hx_store *owner)
{
    hx_lock_acquire(&owner->lock);
    hx_partials_expire(owner->index, INT64_MAX);
    hx_lock_release(&owner->lock);
}
