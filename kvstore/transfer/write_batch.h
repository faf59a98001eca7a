/* A segment that has yet to reach the disk: dirty blocks, each pinned in the memory tier that has it, and the steps
 * that write them. The writer decides when. With the store's lock, unless a function says otherwise. */
#ifndef HX_KVSTORE_TRANSFER_WRITE_BATCH_H
#define HX_KVSTORE_TRANSFER_WRITE_BATCH_H

#include "base/worker.h"
#include "kvstore/index/block.h"
#include "kvstore/index/chain.h"
#include "kvstore/segment/commit.h"
#include "kvstore/segment/metadata/format.h"
#include "kvstore/segment/segment.h"
#include "kvstore/transfer/chain.h"
#include "kvstore/transfer/placement.h"

typedef struct hx_write_batch {
    hx_link link, by_ticket, by_key; /* see kvstore/transfer/writer_state.h */
    hx_transfers *transfers;
    uint64_t ticket; /* batches are numbered as they start */
    int64_t due_ns;  /* until then it waits for more blocks; 0 once it is ready */
    hx_namespace *space;
    hx_key parent;
    uint32_t first_depth;
    uint32_t count, capacity;
    bool released;       /* its blocks are no longer pinned or dirty */
    bool in_place;       /* its blocks are in DRAM, aligned as the drive needs */
    bool other_keys;     /* see HX_SEGMENT_OTHER_KEYS */
    hx_segment *segment; /* once it has a place */
    /* The writer's, while it is on its way: */
    hx_commit commit;
    hx_job job;
    uint64_t staging_offset, staging_bytes;
    uint32_t failed_syncs; /* its drive's count when it started */
    unsigned attempts, clearings;
    bool reading_sources; /* without the lock, so they must stay pinned */
    bool stuck;           /* abandoned on a drive that has stalled */
    hx_error result;      /* of the last step */
    hx_key keys[HX_MAX_SEGMENT_SLOTS];
    hx_block_copy *sources[HX_MAX_SEGMENT_SLOTS];
    uint32_t tokens[];
} hx_write_batch;

/* How many of the chain's blocks a batch takes. */
uint32_t hx_write_batch_capacity(const hx_chain *chain);
/* An empty batch that starts at this block of the chain, which is cached. NULL when out of memory. */
hx_write_batch *hx_write_batch_create(const hx_chain *chain, size_t depth);
/* Whether it ends just before this block of the chain. */
bool hx_write_batch_leads_to(const hx_write_batch *batch, const hx_chain *chain, size_t depth);
void hx_write_batch_add(hx_write_batch *batch, const hx_chain *chain, size_t depth, hx_block_copy *source);

/* What hx_write_batch_encode needs: room for the header alone, where the drive can take the blocks from where they
 * are. */
size_t hx_write_batch_staging_bytes(const hx_write_batch *batch);
/* Whether its segment would be useless, as the block before it is not on disk or on its way there. */
bool hx_write_batch_lacks_parent(const hx_write_batch *batch);
/* Gives it a segment, as hx_place_segment does, and completes `placing` for that. Blocks that the segment has no slot
 * for go to a new batch with the same ticket. */
hx_status hx_write_batch_place(hx_write_batch *batch, hx_placing *placing, hx_write_batch **rest_out);
/* Without the lock. The first lays the segment out in `staging`, which is in a DRAM tier, and checksums it. The second
 * starts writing it: after success, `done` is called with the batch as hx_arena's submit does. */
hx_status hx_write_batch_encode(hx_write_batch *batch, char *staging);
hx_status hx_write_batch_write(hx_write_batch *batch, char *staging, hx_done *done);
/* Counts the write as dropped and lets go of its blocks, while the segment may still be on its way to the drive. */
void hx_write_batch_abandon(hx_transfers *transfers, hx_write_batch *batch);
/* The same, but the blocks go to a new batch, with the same ticket. NULL when out of memory. */
hx_write_batch *hx_write_batch_clone(hx_write_batch *batch);
/* Once its write is over: records its segment, if it has one. A batch whose write failed may then be placed again. */
void hx_write_batch_leave_segment(hx_transfers *transfers, hx_write_batch *batch);
/* Whether it has a block whose copy on disk could not be read. That copy may be durable, so this one must be synced,
 * and then take its place with hx_write_batch_replace. That lets go of the lock meanwhile. */
bool hx_write_batch_replaces(const hx_write_batch *batch);
void hx_write_batch_replace(hx_write_batch *batch);
/* Frees it. If its bytes are `written`, the segment joins the index; otherwise the write counts as dropped. */
void hx_write_batch_finish(hx_transfers *transfers, hx_write_batch *batch, bool written);

#endif
