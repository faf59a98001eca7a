/* What a reader's two halves share. reader.c decides what to read next, on the drive's owner thread, and disk_read.c
 * sees one read through, on workers. Both run without the store's lock. */
#ifndef HX_KVSTORE_TRANSFER_DISK_READ_H
#define HX_KVSTORE_TRANSFER_DISK_READ_H

#include "base/worker.h"
#include "kvstore/index/block.h"
#include "kvstore/segment/metadata/format.h"
#include "kvstore/transfer/chain.h"
#include "kvstore/transfer/load.h"
#include "kvstore/transfer/reader.h"

#include <pthread.h>

/* Moves from consecutive slots of one segment. */
typedef struct slot_range {
    const hx_move *moves;
    uint32_t count;
    uint32_t next_layer; /* to ask for */
    bool in_place;
    atomic_bool failed; /* so the rest need not be read */
    hx_segment_layout layout;
    /* The reader's mutex guards these until the first is set: */
    bool header_known; /* its read has ended; `header` is NULL if that failed */
    hx_segment_header *header;
    hx_link early; /* reads that ended before the header's */
} slot_range;

/* One load's reads from one drive: every header, and then layer after layer across its ranges. */
typedef struct read_job {
    hx_job job; /* whose link then keeps it in the reader's lists, until all has been asked for */
    hx_reader *reader;
    hx_load *load;     /* held, and so usable, while */
    size_t unfinished; /* some headers or ranges' layers are; guarded by the store's lock */
    uint32_t next_layer, end_layer;
    size_t layer_bytes;
    size_t count;
    size_t headers_asked;
    size_t next_range;
    size_t open_reads;
    bool all_asked;
    uint64_t turn_bytes;
    slot_range ranges[];
} read_job;

typedef struct disk_read {
    hx_job job;
    hx_reader *reader;
    read_job *owner;
    slot_range *part;
    hx_range layers; /* none for the header */
    bool staged;
    uint64_t buffer; /* in the staging tier */
    size_t start;    /* the buffer's offset in the segment */
    size_t bytes;
    atomic_int open_steps; /* of a staged read: its copies, and telling the load of them */
    /* Pinned while bytes move to them; NULL for a cancelled move. */
    hx_block_copy *targets[HX_MAX_SEGMENT_SLOTS];
    hx_error result;
} disk_read;

struct hx_reader {
    hx_transfers *transfers;
    hx_arena *staging;
    hx_worker *owner;
    hx_link jobs, prefetches; /* the owner's own, as is the next */
    uint64_t inflight_bytes;
    hx_job hurry;
    atomic_bool hurried;
    pthread_mutex_t mutex; /* taken alone */
};

static inline size_t offset_in_segment(const read_job *owner, const slot_range *part, uint32_t layer, uint32_t move)
{
    return part->layout.data + layer * part->layout.stripe_bytes + (part->moves->slot + move) * owner->layer_bytes;
}

/* On the owner: starts the read, which comes back there in hx_read_end. */
void hx_read_submit(disk_read *read);
void hx_read_end(hx_job *job);
/* On the owner: asks for no more of the range, nor for its header if `with_header`. With a `cause`, its moves fail. */
void hx_slot_range_give_up(read_job *owner, slot_range *part, bool with_header, hx_status cause);

#endif
