/* What a reader's two halves share: reader.c decides what to read next, and disk_read.c sees one read through. All of
 * it runs on the reader's thread, without the store's lock. */
#ifndef HX_KVSTORE_TRANSFER_DISK_READ_H
#define HX_KVSTORE_TRANSFER_DISK_READ_H

#include "kvstore/index/block.h"
#include "kvstore/segment/format.h"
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
    bool header_known; /* its read has ended; `header` is NULL if that failed */
    hx_segment_layout layout;
    hx_segment_header *header;
    hx_link early; /* reads that ended before the header's */
} slot_range;

/* One load's reads: every header, and then layer after layer across its ranges. */
typedef struct read_job {
    hx_link link;
    hx_load *load;
    uint32_t next_layer, end_layer;
    size_t layer_bytes;
    size_t count;
    size_t headers_asked;
    size_t next_range;
    size_t open_reads;
    uint64_t turn_bytes;
    slot_range ranges[];
} read_job;

typedef struct disk_read {
    hx_link link;
    hx_reader *reader;
    read_job *owner;
    slot_range *part;
    hx_range layers; /* none for the header */
    bool staged;
    uint64_t buffer; /* in the staging tier */
    size_t start;    /* the buffer's offset in the segment */
    size_t bytes;
    bool copying; /* verified, and on its way out of the buffer */
    /* Pinned while bytes move to them; NULL for a cancelled move. */
    hx_block_copy *targets[HX_MAX_SEGMENT_SLOTS];
    hx_error result;
} disk_read;

struct hx_reader {
    hx_transfers *transfers;
    hx_arena *staging;
    pthread_t thread;
    hx_link jobs; /* the thread's own, as is the next */
    uint64_t inflight_bytes;
    pthread_mutex_t mutex; /* guards the rest; taken after the store's */
    pthread_cond_t arrived;
    hx_link new_jobs, completions;
    bool hurried, stopping;
};

static inline void post(hx_reader *reader, hx_link *list, hx_link *link)
{
    pthread_mutex_lock(&reader->mutex);
    hx_list_insert_before(list, link);
    pthread_cond_signal(&reader->arrived);
    pthread_mutex_unlock(&reader->mutex);
}

static inline size_t offset_in_segment(const read_job *owner, const slot_range *part, uint32_t layer, uint32_t move)
{
    return part->layout.data + layer * part->layout.stripe_bytes + (part->moves->slot + move) * owner->layer_bytes;
}

/* The read comes back through the reader's completions, twice if it is staged. */
void hx_read_submit(disk_read *read);
/* Verifies it and passes its bytes on. The last completion frees it. */
void hx_read_complete(hx_reader *reader, disk_read *read);
/* Fails all the range's moves, and asks for no more of it. */
void hx_slot_range_give_up(hx_transfers *transfers, const read_job *owner, slot_range *part, hx_status cause);

#endif
