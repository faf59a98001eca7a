/* Those who wait for the writer. Each sleeps on a queue of its own, and is woken in order of arrival. */
#include "kvstore/index/lookup.h"
#include "kvstore/segment/drive_health.h"
#include "kvstore/segment/sync.h"
#include "kvstore/transfer/writer_state.h"

/* In one hold of the lock. Those that are woken see to the rest. */
enum { MAX_WAKES = 32 };

typedef struct waiting_put {
    hx_link link;
    hx_wait_queue turn;
    hx_dirty_claim claim;
    uint64_t batch_bytes; /* what it will queue in one go, once it can */
    bool woken;
} waiting_put;

typedef struct waiting_drain {
    hx_link link;
    hx_wait_queue turn;
    uint64_t ticket;
} waiting_drain;

/* Each put that is woken is left room for a batch. Waking one for each block would leave many batches half full. */
static void wake_puts(hx_writer *writer)
{
    const hx_transfers *transfers = writer->transfers;
    if (hx_list_empty(&writer->waiting_puts))
        return;
    const hx_tenant *first = HX_CONTAINER(writer->waiting_puts.next, waiting_put, link)->claim.tenant;
    bool drops_all = hx_disk_check_writable(transfers->disk) != HX_OK;
    uint64_t ahead_bytes = 0;
    size_t wakes = 0;
    HX_LIST_EACH (link, &writer->waiting_puts) {
        waiting_put *put = HX_CONTAINER(link, waiting_put, link);
        put->claim.ahead_bytes = ahead_bytes;
        put->claim.ahead_tenant = first;
        if (!put->woken && (drops_all || hx_writer_has_room(writer, &put->claim))) {
            put->woken = true;
            hx_wait_queue_wake_one(&put->turn);
            if (++wakes == MAX_WAKES)
                return;
        }
        if (!put->woken && transfers->options->quota_count <= 1)
            return; /* only another tenant's could pass it */
        ahead_bytes += put->woken ? put->batch_bytes : put->claim.bytes;
    }
}

bool hx_writer_holds_up_puts(const hx_writer *writer)
{
    return !hx_list_empty(&writer->waiting_puts) && !HX_CONTAINER(writer->waiting_puts.next, waiting_put, link)->woken;
}

static bool has_drained(const hx_writer *writer, uint64_t ticket)
{
    return hx_list_empty(&writer->unfinished) ||
           HX_CONTAINER(writer->unfinished.next, hx_write_batch, by_ticket)->ticket > ticket ||
           hx_disk_check_unblocked(writer->transfers->disk) != HX_OK;
}

static void wake_drains(hx_writer *writer)
{
    for (size_t wakes = 0; wakes < MAX_WAKES && !hx_list_empty(&writer->waiting_drains); wakes++) {
        waiting_drain *drain = HX_CONTAINER(writer->waiting_drains.next, waiting_drain, link);
        if (!has_drained(writer, drain->ticket))
            return;
        hx_list_remove(&drain->link);
        hx_wait_queue_wake_one(&drain->turn);
    }
}

void hx_writer_wake_waiters(hx_writer *writer)
{
    wake_puts(writer);
    wake_drains(writer);
}

/* It leaves room for the first that waits, or small blocks could keep a large one out for ever. */
static bool add_behind_waiters(const hx_chain *chain, size_t depth, bool durable, hx_dirty_claim *claim)
{
    const hx_writer *writer = transfers_of(chain)->writer;
    if (!writer)
        return true;
    if (!hx_list_empty(&writer->waiting_puts)) {
        const hx_dirty_claim *first = &HX_CONTAINER(writer->waiting_puts.next, waiting_put, link)->claim;
        claim->ahead_bytes = first->bytes;
        claim->ahead_tenant = first->tenant;
    }
    return hx_writer_try_add(chain, depth, durable, claim);
}

bool hx_writer_add(const hx_chain *chain, size_t depth, bool durable)
{
    return add_behind_waiters(chain, depth, durable, &(hx_dirty_claim){0});
}

hx_status hx_writer_add_waiting(const hx_chain *chain, size_t depth, bool durable, int64_t deadline_ns)
{
    hx_transfers *transfers = transfers_of(chain);
    hx_writer *writer = transfers->writer;
    waiting_put own = {0};
    if (add_behind_waiters(chain, depth, durable, &own.claim))
        return HX_OK;
    own.batch_bytes = own.claim.bytes * HX_MIN(hx_write_batch_capacity(chain), hx_chain_blocks(chain) - depth);
    hx_list_insert_before(&writer->waiting_puts, &own.link);
    bool added = false, queued = false;
    while (!added) {
        hx_writer_wake(transfers);
        if (!hx_wait_queue_wait(&own.turn, transfers->lock, deadline_ns))
            break;
        uint64_t dirty_bytes = transfers->counters->dirty_bytes;
        own.claim.ahead_bytes = 0;
        added = own.woken && hx_writer_try_add(chain, depth, durable, &own.claim);
        queued = transfers->counters->dirty_bytes > dirty_bytes;
        own.woken = false;
    }
    hx_list_remove(&own.link);
    if (!queued) /* or the end of its write will wake the next */
        wake_puts(writer);
    if (hx_writer_holds_up_puts(writer))
        hx_writer_wake(transfers);
    return added ? HX_OK : HX_FAIL(HX_TIMEOUT, "the disk did not catch up before the deadline");
}

static hx_status await_batches(hx_writer *writer, int64_t deadline_ns)
{
    waiting_drain own = {.ticket = writer->last_ticket};
    hx_writer_make_all_ready(writer);
    while (!has_drained(writer, own.ticket)) {
        hx_list_insert_before(&writer->waiting_drains, &own.link);
        bool waited = hx_wait_queue_wait(&own.turn, writer->transfers->lock, deadline_ns);
        hx_list_remove(&own.link);
        wake_drains(writer);
        if (!waited)
            return hx_disk_time_out();
    }
    return HX_OK;
}

hx_status hx_writer_drain(hx_transfers *transfers, int64_t deadline_ns)
{
    if (!transfers->writer)
        return HX_OK;
    HX_TRY(await_batches(transfers->writer, deadline_ns));
    hx_status status = hx_disk_commit_until(transfers->disk, false, deadline_ns);
    return status == HX_TIMEOUT ? status : HX_OK;
}

hx_status hx_writer_sync(hx_transfers *transfers, bool blocks_too, int64_t deadline_ns)
{
    if (!transfers->writer)
        return HX_OK;
    if (blocks_too) {
        HX_TRY(await_batches(transfers->writer, deadline_ns));
        HX_TRY(hx_disk_check_unblocked(transfers->disk));
        hx_status status = hx_drives_flush(transfers->disk, HX_ALL_DRIVES, deadline_ns);
        /* After a failure, what was at risk has been dropped, and the drives that are left owe an answer. */
        if (status == HX_TIMEOUT || (status != HX_OK && !hx_disk_healthy_drives(transfers->disk)))
            return status;
    }
    return hx_disk_commit_until(transfers->disk, true, deadline_ns);
}

hx_status hx_writer_call(hx_transfers *transfers, hx_task_function *run, void *argument, int64_t deadline_ns)
{
    hx_writer_task task = {.run = run, .argument = argument};
    hx_list_insert_before(&transfers->writer->tasks, &task.link);
    hx_writer_wake(transfers);
    while (!task.done && hx_wait_queue_wait(&task.caller, transfers->lock, task.started ? INT64_MAX : deadline_ns))
        continue;
    if (task.done)
        return hx_error_restore(&task.result);
    hx_list_remove(&task.link);
    hx_writer_wake(transfers); /* writes were held back for it */
    return hx_disk_time_out();
}
