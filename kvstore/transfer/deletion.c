#include "kvstore/transfer/deletion.h"

#include "kvstore/index/block.h"
#include "kvstore/index/block_copy.h"
#include "kvstore/index/block_table.h"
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
    hx_lock_release(transfers->lock);
    hx_status status = transfers->on_delete(transfers->delete_context, deletion, deadline_ns);
    hx_lock_acquire(transfers->lock);
    return status;
}

hx_status hx_delete_blocks(hx_transfers *transfers, const hx_delete_set *set, bool purge_too, int64_t deadline_ns,
                           size_t *deleted_out)
{
    hx_purge job = {.set = set, .deadline_ns = deadline_ns};
    hx_deletion told = {set->space->spec, set->keys, set->and_evicted ? 0 : set->depths.count, set->and_evicted,
                        purge_too};
    purge_too = purge_too && transfers->disk && (set->depths.count || set->and_evicted);
    if (purge_too && !(job.held = malloc((set->depths.count + 1) * sizeof *job.held)))
        return HX_OUT_OF_MEMORY();
    size_t deleted = 0;
    for (size_t i = set->depths.count; i-- > 0;) {
        hx_block *block = hx_index_find(transfers->index, &set->keys[i]);
        if (!block)
            continue;
        if (purge_too && hx_block_segment(block))
            hx_purge_hold(&job, hx_block_segment(block));
        hx_index_delete(transfers->index, block);
        deleted++;
    }
    /* At once, so that neither the blocks nor their copies have time to be made again from the others. */
    hx_status status = set->silent ? HX_OK : hx_deletion_tell(transfers, &told, deadline_ns);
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
    hx_delete_set set = {space,
                         keys,
                         {0, (uint32_t)hx_index_list_unpinned(transfers->index, space, keys)},
                         .scattered = true,
                         .and_evicted = true,
                         .silent = silent};
    hx_status status = hx_delete_blocks(transfers, &set, purge_too, deadline_ns, &(size_t){0});
    free(keys);
    return status;
}
