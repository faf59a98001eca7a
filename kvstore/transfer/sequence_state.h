/* What a sequence's three files share. The functions need the store's lock. */
#ifndef HX_KVSTORE_TRANSFER_SEQUENCE_STATE_H
#define HX_KVSTORE_TRANSFER_SEQUENCE_STATE_H

#include "kvstore/index/block.h"
#include "kvstore/index/chain.h"
#include "kvstore/transfer/lease.h"
#include "kvstore/transfer/sequence.h"

struct hx_sequence {
    hx_chain *chain;
    hx_match match;
    hx_block_copy **copies; /* NULL for a block that is away */
    size_t count, capacity;
    uint64_t placement; /* 0 until it is asked for, and again once one of `copies` has changed or gone */
    size_t away;
    size_t loading;           /* leading blocks whose loads a step must follow */
    size_t keyed;             /* leading blocks that are full */
    size_t written[HX_TIERS]; /* leading blocks that have been handed to each lower tier */
    size_t known_tokens;
    size_t first_scattered;     /* of those in DRAM; SIZE_MAX for none */
    size_t first_lost;          /* of those away; SIZE_MAX for none */
    hx_block_copy *parked_tail; /* in DRAM: the block that `parked_tokens` end in */
    size_t parked_tokens;
    size_t room; /* the most blocks that it could have on the devices, were it the only sequence */
    bool at_quota, room_is_coming;
    struct {
        size_t first, queued, end; /* of its blocks; `end` is 0 while none are on their way down */
    } shedding;
    int64_t stall_due_ns; /* when the disk counts as stalled, unless it has written more than: */
    uint64_t disk_bytes;
    hx_lease *late; /* of away blocks that a step gave up waiting for, from: */
    size_t late_block;
    hx_remote_prefix *remote;
    struct hx_load *unstarted; /* from that, after the keyed blocks. It waits until the sequence is admitted. */
    bool used;                 /* to eviction */
    bool recomputes;           /* the pool may have deleted what the store has of it */
};

/* Lets go of the later blocks, and cancels the reads that only they wanted. */
void hx_sequence_keep_first(hx_sequence *sequence, size_t blocks);
/* Each lower tier takes blocks in order, until it has no room; the next call goes on from there. */
void hx_sequence_write_behind(hx_sequence *sequence);
/* Once the prefix is on its way: brings a parked tail back, if that is what follows. */
hx_status hx_sequence_unpark_tail(hx_sequence *sequence, int64_t deadline_ns);
void hx_sequence_drop_tail(hx_sequence *sequence);
/* For one that waits for the disk's writes: whether none has ended for HX_WRITE_STALL_MS. */
bool hx_sequence_finds_disk_stalled(hx_sequence *sequence);
/* Without the lock. */
void hx_sequence_drop_late(hx_sequence *sequence);

/* The most blocks of one sequence that the devices hold. */
size_t hx_sequence_device_blocks(const hx_namespace_spec *spec, const hx_store_options *budgets);

#endif
