#include "kvstore/transfer/deletion.h"

#include "kvstore/index/block_copy.h"
#include "kvstore/index/block_table.h"
#include "kvstore/index/lookup.h"
#include "kvstore/segment/purge.h"
#include "kvstore/transfer/private.h"
#include "kvstore/transfer/writer.h"

#include <stdlib.h>

static hx_status run_rounds(hx_transfers *transfers, hx_purge *job)
{

    HX_TRY(hx_purge_prepare(transfers->disk, job));
    for (;;) {
        hx_status status = hx_writer_call(transfers, hx_purge_round, job, job->deadline_ns);
        if (status == HX_BUSY)
            return HX_FAIL(status, "busy: the disk has no room to purge now; try again");
        if (status != HX_OK || job->scrubbed)
            return status;
        if (hx_now_ns() >= job->deadline_ns)
            return HX_FAIL(HX_TIMEOUT, "the first purge after a crash reads the whole disk; repeat it to go on");
    }
}

hx_status hx_deletion_tell(hx_transfers *transfers, const hx_deletion *deletion, int64_t deadline_ns)
{

    if (!transfers->on_delete || !(deletion->count || deletion->everything))
        return HX_OK;
    hx_monitor_unlock(transfers->lock);
    hx_status status = transfers->on_delete(transfers->delete_context, deletion, deadline_ns);
    hx_monitor_lock(transfers->lock);
    return status;
}

hx_status hx_delete_blocks(hx_transfers *transfers, const hx_delete_set *targets, bool purge_too, int64_t deadline_ns,
                           size_t *deleted_out)
{
    hx_purge job = {.targets = targets, .deadline_ns = deadline_ns};
    hx_deletion told = {targets->space->spec, targets->keys, targets->and_evicted ? 0 : targets->depths.count,
                        targets->and_evicted, purge_too};
    purge_too = purge_too && transfers->disk && (targets->depths.count || targets->and_evicted);
    if (purge_too && !(job.held = malloc((targets->depths.count + 1) * sizeof *job.held)))
        return HX_OUT_OF_MEMORY();
    size_t deleted = 0;
    for (size_t i = targets->depths.count; i-- > 0;) {
        hx_block *block = hx_index_find(transfers->index, &targets->keys[i]);
        if (!block)
            continue;
        if (purge_too && block->segment)
            hx_purge_hold(&job, block->segment);
        hx_index_delete(transfers->index, block);
        deleted++;
    }
    /* At once, so that neither the blocks nor their copies have time to be made again from the others. */
    hx_status status = targets->silent ? HX_OK : hx_deletion_tell(transfers, &told, deadline_ns);
    if (status == HX_OK)
        status = hx_writer_sync(transfers, false, deadline_ns);
    if (purge_too && status == HX_OK)
        status = hx_writer_drain(transfers, deadline_ns); /* a write that was on its way still carries them */
    if (purge_too && status == HX_OK)
        status = run_rounds(transfers, &job);
    hx_purge_release(transfers->disk, &job);
    free(job.held);
    free(job.sorted);
    if (status == HX_OK)
        *deleted_out = deleted;
    return status;
}

hx_status hx_delete_unpinned(hx_transfers *transfers, const hx_namespace *space, bool purge_too, bool silent,
                             int64_t deadline_ns)
{
    hx_key *keys = malloc((space->blocks + 1) * sizeof *keys);
    if (!keys)
        return HX_OUT_OF_MEMORY();
    hx_delete_set targets = {space,
                             keys,
                             {0, (uint32_t)hx_index_list_unpinned(transfers->index, space, keys)},
                             .scattered = true,
                             .and_evicted = true,
                             .silent = silent};
    hx_status status = hx_delete_blocks(transfers, &targets, purge_too, deadline_ns, &(size_t){0});
    free(keys);
    return status;
}

static hx_status delete_from(const hx_chain *chain, size_t first, bool purge, int64_t deadline_ns, size_t *deleted_out)
{
    size_t blocks = chain->space->names ? hx_chain_blocks(chain) : 0;
    first = HX_MIN(first, blocks);
    if (first < blocks && hx_pinned_tiers(chain->index, &chain->prefix.keys[first + 1]))
        return HX_FAIL(HX_INVALID, "block %zu belongs to a named context; delete that, or start at a later block",
                       first);
    hx_delete_set targets = {chain->space, chain->prefix.keys + first + 1,
                             .depths = {(uint32_t)first, (uint32_t)(blocks - first)}};
    return hx_delete_blocks(transfers_of(chain), &targets, purge, deadline_ns, deleted_out);
}

hx_status hx_chain_delete(const hx_chain *chain, size_t first_block, bool purge, int64_t deadline_ns,
                          size_t *deleted_blocks_out)
{
    if (chain->uses_remote)
        return transfers_of(chain)->remote->remove(transfers_of(chain)->cluster, chain, first_block, purge, deadline_ns,
                                                   deleted_blocks_out);
    hx_monitor_lock(transfers_of(chain)->lock);
    hx_status status = delete_from(chain, first_block, purge, deadline_ns, deleted_blocks_out);
    hx_monitor_unlock(transfers_of(chain)->lock);
    return status;
}
