/* Brings blocks from the tier that has them into another in memory. A load finishes layer by layer, pins its sources
 * and destinations until it ends, and belongs to nobody: whoever needs a block that is loading waits for that load.
 * With the store's lock, unless a function says otherwise. Those that go through a long load let others have it. */
#ifndef HX_KVSTORE_TRANSFER_LOAD_H
#define HX_KVSTORE_TRANSFER_LOAD_H

#include "base/wait_queue.h"
#include "kvstore/index/allocator.h"
#include "kvstore/index/block.h"
#include "kvstore/index/block_copy.h"
#include "kvstore/segment/segment.h"
#include "kvstore/transfer/chain.h"

#include <stdatomic.h>

typedef struct hx_load hx_load;

typedef struct hx_move {
    hx_block_copy *to;   /* NULL once cancelled, so for a move from disk read it under the lock */
    hx_block_copy *from; /* or else: */
    hx_segment *segment;
    uint32_t slot;
} hx_move;

typedef struct hx_load_layer {
    hx_wait_queue waiters;
    size_t queued; /* moves whose copy has been submitted */
    uint64_t mark; /* that the submitted copies to devices come before; 0 for none */
} hx_load_layer;

struct hx_load {
    hx_transfers *transfers;
    hx_tier tier;
    size_t layer_bytes;
    hx_move *moves; /* in order of depth; all from memory, or all from disk */
    size_t count, capacity;
    hx_range layers;
    hx_tier source;   /* of its first move */
    int64_t asked_ns; /* 0 unless it is for a hit */
    int64_t started_ns;
    size_t holders; /* the starter, and whoever is moving its bytes */
    hx_wait_queue ended;
    bool has_waiters;         /* in any of its queues, perhaps */
    atomic_bool prefetch;     /* nobody waits for it yet */
    hx_load_layer progress[]; /* by the layer's number */
};

/* Gives the block at `alloc->depth`, whose fastest tier is `source`, a new copy that `*load` will fill. The load is
 * created if NULL, and holds the only pin. Fails as hx_block_copy_alloc does, and with HX_EXISTS if the block's places
 * changed while that let go of the lock: look it up again. */
hx_status hx_load_add(hx_load **load, const hx_alloc_request *alloc, hx_tier source);
/* The same for a private copy of a copy in the other memory tier, or if `from` is NULL of a block in the pool. */
hx_status hx_load_add_private(hx_load **load, const hx_alloc_request *alloc, hx_block_copy *from);

/* The caller moves the bytes of such a load, and holds it meanwhile. */
static inline bool hx_load_is_remote(const hx_load *load)
{
    return load->count && !load->moves->from && !load->moves->segment;
}

/* Gives back the room of the blocks that it has yet to read from disk and that nobody else waits for. Reads for devices
 * land in a staging buffer, so a drive that hangs need not hold that room. */
void hx_load_cancel(hx_load *load);

/* For whoever moves the bytes: a block will not arrive, and is no longer offered in the destination tier. */
void hx_load_fail(hx_load *load, const hx_move *move);
/* Without the lock: these layers of that many moves may be waited on. They have been read from disk and verified, or
 * their copies have been submitted, or they never will be. */
void hx_load_layers_ready(hx_load *load, hx_range layers, size_t moves);
/* With this thread's error as the cause. */
void hx_load_fail_all(hx_load *load);
/* Takes the result of a copy to or from the devices. A failure is the whole load's. */
void hx_load_note_copy(hx_load *load, hx_status status);
/* Submits the copies of a load between memory tiers, letting go of the lock meanwhile. */
hx_status hx_load_copy_from_memory(hx_load *load);
/* A holder is done with it, well or not. The last one ends it. */
void hx_load_release(hx_load *load);

/* Waits for these copies' loads. Returns how many leading ones are whole; the next one failed, or is still loading at
 * the deadline. */
size_t hx_load_await(hx_transfers *transfers, hx_block_copy *const *copies, size_t count, int64_t deadline_ns);
/* The same for one layer of copies in DRAM. */
size_t hx_load_await_layer(hx_transfers *transfers, hx_block_copy *const *copies, size_t count, uint32_t layer,
                           int64_t deadline_ns);
/* Waits only until one layer of them all is verified and on its way. A device that waits for the mark, unless that is
 * 0, then sees it. HX_CORRUPT if one failed and HX_TIMEOUT if one is late, with no error text. */
hx_status hx_load_await_queued(hx_transfers *transfers, hx_block_copy *const *copies, size_t count, uint32_t layer,
                               int64_t deadline_ns, uint64_t *mark_out);

/* Reads or writes the copies' layers, with one batch for each device. Completes as hx_arena's submit does, so the lock
 * must not be held. */
void hx_copy_layers(hx_transfers *transfers, hx_operation operation, const hx_layer_copy *items, size_t count,
                    hx_done *done, void *context);

#endif
