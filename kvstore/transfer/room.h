/* Waits for room in a memory tier. With the store's lock. */
#ifndef HX_KVSTORE_TRANSFER_ROOM_H
#define HX_KVSTORE_TRANSFER_ROOM_H

#include "kvstore/transfer/chain.h"

/* A caller waits for loads and disk writes until its deadline, but for others' leases at most briefly, since their
 * holders may be waiting too. */
typedef struct hx_wait_budget {
    int64_t deadline_ns;
    bool for_leases;
    int64_t leases_until_ns; /* starts at 0 */
} hx_wait_budget;

/* After HX_BUSY: lets go of the lock until there may be room. False when it gives up. */
bool hx_await_room(hx_transfers *transfers, hx_wait_budget *wait);
/* After `running_loads` or `dirty_bytes` has dropped. */
void hx_room_note_transfer_end(hx_transfers *transfers);

#endif
