#include "kvstore/transfer/deletion.h"

#include "kvstore/index/block.h"
#include "kvstore/index/block_copy.h"
#include "kvstore/index/block_table.h"
#include "kvstore/index/context_pins.h"
#include "kvstore/index/upkeep.h"
#include "kvstore/segment/catalog.h"
#include "kvstore/segment/loader.h"
#include "kvstore/segment/purge.h"
#include "kvstore/transfer/disk_blocks.h"
#include "kvstore/transfer/private.h"
#include "kvstore/transfer/writer.h"

/* One delete in progress. */
typedef struct removal {
    hx_transfers *transfers;
    const hx_delete_set *set;
    bool purges;
    hx_purge job;
    size_t deleted;
} removal;

static hx_status run_rounds(hx_transfers *transfers, hx_purge *job)
{
    HX_TRY(hx_writer_drain(transfers, job->deadline_ns));           /* a write that was on its way still carries them */
    if (!hx_upkeep_await_sweep(transfers->index, job->deadline_ns)) /* an earlier namespace may have had them */
        return HX_FAIL(HX_TIMEOUT, "a deleted namespace's blocks are still being removed; repeat the purge");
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

/* The lock has been let go since the caller saw that it had no pin. */
static hx_status remove_block(removal *own, hx_block *block)
{
    hx_index *index = own->transfers->index;
    hx_key key = hx_block_key(block);
    if (block->named && hx_pin_holders(index, &key) > own->set->own_pins)
        return HX_OK;
    if (own->purges && hx_block_segment(block))
        HX_TRY(hx_purge_hold(&own->job, hx_block_segment(block)));
    hx_index_delete(index, block);
    own->deleted++;
    return HX_OK;
}

/* Between two steps. */
static hx_status give_way(const removal *own)
{
    hx_transfers *transfers = own->transfers;
    if (hx_catalog_is_behind(transfers->disk))
        return hx_writer_sync(transfers, false, own->job.deadline_ns);
    hx_lock_yield(transfers->lock);
    return HX_OK;
}

/* From the end, so that what is left at any moment is a prefix. Once the namespace has gone, its keys may be another's.
 */
static hx_status remove_listed(removal *own)
{
    const hx_delete_set *set = own->set;
    for (size_t i = set->depths.count; i-- > 0 && set->space->names;) {
        hx_block *block = hx_index_find(own->transfers->index, &set->keys[i]);
        if (block)
            HX_TRY(remove_block(own, block));
        HX_TRY(give_way(own));
    }
    return HX_OK;
}

/* All at once, so that the catalog gets one record. */
static hx_status remove_from_segment(removal *own, hx_segment *segment)
{
    hx_status status = HX_OK;
    segment->pins++;
    for (uint32_t slot = segment->slots; slot-- > 0 && status == HX_OK;)
        if (segment->blocks[slot])
            status = remove_block(own, hx_block_in_slot(own->transfers, segment, slot));
    hx_segment_unpin(own->transfers->disk, segment);
    if (hx_lock_has_run_long(own->transfers->lock))
        hx_lock_pause(own->transfers->lock);
    return status;
}

static bool is_named(const hx_index *index, const hx_block *block)
{
    if (!block->named)
        return false;
    hx_key key = hx_block_key(block);
    return hx_pin_holders(index, &key) > 0;
}

static hx_status remove_unpinned(removal *own)
{
    hx_index *index = own->transfers->index;
    const hx_namespace *space = own->set->space;
    hx_block *block;
    for (uint32_t cursor = 0; space->blocks && space->names && hx_index_scan(index, &cursor, &block);) {
        if (block && !is_named(index, block) && hx_block_space(index, block) == space)
            HX_TRY(hx_block_segment(block) ? remove_from_segment(own, hx_block_segment(block))
                                           : remove_block(own, block));
        HX_TRY(give_way(own));
    }
    return HX_OK;
}

/* NULL unless the delete is for the bucket too. A pool's shards have other keys, and a member that has missed deletes
 * drops its own copies of much more than was deleted. */
static hx_bucket *bucket_of(const removal *own)
{
    const hx_delete_set *set = own->set;
    bool is_for_bucket = !set->spares_bucket && !set->silent && !set->space->holds_shards && set->depths.count;
    return is_for_bucket && own->transfers->object ? own->transfers->object->bucket : NULL;
}

/* The bucket comes second, so that what it is sent later is not read from here before the delete. */
static hx_status remove_here_and_in(removal *own, hx_bucket *bucket)
{
    hx_transfers *transfers = own->transfers;
    const hx_delete_set *set = own->set;
    hx_lock_release(transfers->lock);
    hx_bucket_begin_delete(bucket);
    size_t stored = hx_bucket_count_unpinned(bucket, set->keys, set->depths.count);
    hx_lock_acquire(transfers->lock);
    hx_status status = remove_listed(own);
    own->deleted = HX_MAX(own->deleted, stored);
    hx_lock_release(transfers->lock);
    if (status == HX_OK)
        status = hx_bucket_delete(bucket, &set->space->digest, set->keys, set->depths.count);
    hx_bucket_end_delete(bucket);
    hx_lock_acquire(transfers->lock);
    return status;
}

static hx_status purge_bucket(const removal *own, hx_bucket *bucket)
{
    hx_lock_release(own->transfers->lock);
    hx_status status = hx_bucket_purge(bucket, &own->set->space->digest, own->job.deadline_ns);
    hx_lock_acquire(own->transfers->lock);
    return status;
}

static hx_status carry_out(removal *own, bool purge_asked)
{
    hx_transfers *transfers = own->transfers;
    const hx_delete_set *set = own->set;
    int64_t deadline_ns = own->job.deadline_ns;
    HX_TRY(hx_loader_await(transfers->disk, deadline_ns));
    hx_bucket *bucket = bucket_of(own);
    HX_TRY(set->and_evicted ? remove_unpinned(own) : bucket ? remove_here_and_in(own, bucket) : remove_listed(own));
    /* At once, so that neither the blocks nor their copies have time to be made again from the others. */
    if (!set->silent)
        HX_TRY(hx_deletion_tell(
            transfers, &(hx_deletion){set->space->spec, set->keys, set->depths.count, set->and_evicted, purge_asked},
            deadline_ns));
    HX_TRY(hx_writer_sync(transfers, false, deadline_ns));
    if (own->purges)
        HX_TRY(run_rounds(transfers, &own->job));
    return purge_asked && bucket ? purge_bucket(own, bucket) : HX_OK;
}

hx_status hx_delete_blocks(hx_transfers *transfers, const hx_delete_set *set, bool purge_too, int64_t deadline_ns,
                           size_t *deleted_out)
{
    removal own = {transfers, set, purge_too && transfers->disk && (set->depths.count || set->and_evicted),
                   .job = {.set = set, .deadline_ns = deadline_ns}};
    hx_status status = carry_out(&own, purge_too);
    hx_purge_end(transfers->disk, &own.job);
    if (status == HX_OK)
        *deleted_out = own.deleted;
    return status;
}

hx_status hx_delete_unpinned(hx_transfers *transfers, const hx_namespace *space, bool purge_too, bool silent,
                             int64_t deadline_ns)
{
    hx_delete_set set = {space, .scattered = true, .and_evicted = true, .silent = silent};
    return hx_delete_blocks(transfers, &set, purge_too, deadline_ns, &(size_t){0});
}
