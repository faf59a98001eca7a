/* Waits for room in a memory tier. Each tenant has a queue for each tier, in order of arrival. When room comes free,
 * the first waiter that it is enough for is woken, and that one wakes the next once it has had its try. With the
 * store's lock. */
#ifndef HX_KVSTORE_TRANSFER_ROOM_H
#define HX_KVSTORE_TRANSFER_ROOM_H

#include "base/wait_queue.h"
#include "kvstore/index/allocator.h"
#include "kvstore/transfer/chain.h"

/* A caller waits for loads and disk writes until its deadline. This is how long it waits for others' leases, whose
 * holders may be waiting too. */
typedef enum hx_lease_wait_limit {
    HX_NO_WAIT_FOR_LEASES,
    HX_SHORT_WAIT_FOR_LEASES,
    HX_FULL_WAIT_FOR_LEASES /* for one that holds no lease itself */
} hx_lease_wait_limit;

/* One caller's. Set the first five, and zero the rest. */
typedef struct hx_room_wait {
    const hx_chain *chain;
    hx_tier tier;
    uint64_t bytes;
    int64_t deadline_ns;
    hx_lease_wait_limit limit;
    uint64_t ticket; /* its place; a caller may carry that over to its next wait */

    int64_t since_ns;
    bool has_turn, gave_way;
    hx_link link;
    hx_wait_queue sleep;
} hx_room_wait;

/* For one whole block of the chain. */
hx_room_wait hx_room_wait_for_block(const hx_chain *chain, hx_tier tier, int64_t deadline_ns,
                                    hx_lease_wait_limit limit);
/* Before an allocation: HX_BUSY if it would take DRAM that earlier waiters are about to get. */
hx_status hx_room_check_turn(hx_room_wait *wait);
/* After HX_BUSY: lets go of the lock until there may be room. False when it gives up. */
bool hx_await_room(hx_room_wait *wait);
/* After the last try, however that went. */
void hx_room_wait_end(hx_room_wait *wait);

/* After `running_loads` or `dirty_bytes` has dropped. */
void hx_room_note_transfer_end(hx_transfers *transfers);

/* Without the lock, when no other thread uses the store. */
hx_status hx_room_queues_open(hx_transfers *transfers);
void hx_room_queues_close(hx_transfers *transfers);

#endif
