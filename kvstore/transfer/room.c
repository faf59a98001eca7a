#include "kvstore/transfer/room.h"

#include "kvstore/transfer/private.h"
#include "kvstore/transfer/writer.h"

enum { LEASE_PATIENCE_MS = 2000 };

bool hx_await_room(hx_transfers *transfers, hx_wait_budget *wait)
{
    hx_writer_hurry(transfers);
    if (transfers->counters->running_loads || transfers->counters->dirty_bytes) {
        wait->leases_until_ns = 0;
        return hx_lock_wait(transfers->lock, wait->deadline_ns);
    }
    if (!wait->leases_until_ns)
        wait->leases_until_ns = hx_deadline_in_ms(wait->for_leases ? LEASE_PATIENCE_MS : 0);
    int64_t until_ns = HX_MIN(wait->leases_until_ns, wait->deadline_ns);
    transfers->counters->room_waits += until_ns > hx_now_ns();
    return hx_lock_wait(transfers->lock, until_ns);
}

void hx_room_note_transfer_end(hx_transfers *transfers)
{
    hx_lock_wake(transfers->lock);
}
