#include "tests/sim/peek.h"

#include "kvstore/index/chain.h"
#include "kvstore/index/partial.h"
#include "kvstore/segment/segment.h"

bool peek_is_kept_on_disk(const hx_chain *chain, size_t depth)
{
    hx_store_lock(chain->store);
    const hx_block *block = hx_chain_block(chain, depth);
    bool kept = block && (hx_block_is_durable(chain->store, block) || hx_block_is_unverified(block));
    hx_store_unlock(chain->store);
    return kept;
}

void peek_drop_lone_slices(hx_store *owner)
{
    hx_store_lock(owner);
    hx_partials_expire(owner, INT64_MAX);
    hx_store_unlock(owner);
}
