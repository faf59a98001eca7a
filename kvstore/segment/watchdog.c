#include "kvstore/segment/watchdog.h"
#include "base/thread.h"

#include "kvstore/segment/drive_health.h"
#include "kvstore/transfer/writer.h"

#include <stdlib.h>

/* A sync may have a drive's whole cache to write, so it gets longer. */
enum { LOOKS_A_STALL = 20, SYNC_ALLOWANCE = 3 };

struct hx_watchdog {
    pthread_t thread;
    pthread_cond_t wake;
    bool asleep, stopping;
};

static void judge(hx_store *store, hx_drive_fault *fault, bool stalled, const char *what)
{
    bool changed = fault->stalled != stalled;
    fault->stalled = stalled;
    if (changed && stalled)
        hx_quarantine_begin(
            store, fault,
            HX_FAIL(HX_IO, "%s has not answered for over %g s", what, (double)store->options.stall_ms / 1000));
    if (changed) {
        hx_writer_wake(store);
        hx_store_wake(store);
    }
}

/* False if no I/O is under way. */
static bool look(hx_store *store)
{
    hx_disk *disk = store->disk;
    int64_t limit_ns = store->options.stall_ms * 1000000;
    bool busy = store->counters.running_loads || store->counters.dirty_bytes || disk->copying || disk->catalog_busy_ns;
    for (hx_drive *drive = disk->drives; drive < disk->drives + disk->drive_count; drive++) {
        int64_t writes_ns = hx_arena_silence_ns(drive->arena, HX_WRITE);
        drive->reads_stalled = hx_arena_silence_ns(drive->arena, HX_READ) > limit_ns;
        judge(store, &drive->fault,
              drive->reads_stalled || writes_ns > limit_ns ||
                  hx_arena_silence_ns(drive->arena, HX_SYNC) > SYNC_ALLOWANCE * limit_ns,
              hx_arena_path(drive->arena));
        busy = busy || writes_ns || drive->syncing || drive->probing || drive->fault.stalled;
    }
    if (disk->catalog_busy_ns && hx_now_ns() - disk->catalog_busy_ns > SYNC_ALLOWANCE * limit_ns)
        judge(store, &disk->catalog_fault, true, "the drive that holds the catalog");
    if (hx_disk_check_unblocked(disk) != HX_OK)
        hx_writer_give_up(store);
    return busy;
}

static void *watch(void *argument)
{
    hx_store *store = argument;
    hx_watchdog *own = store->disk->watchdog;
    int64_t period_ms = HX_MAX(store->options.stall_ms / LOOKS_A_STALL, 1);
    hx_store_lock(store);
    while (!own->stopping) {
        int64_t slept_ns = hx_now_ns();
        hx_wait_until(&own->wake, &store->mutex, own->asleep ? INT64_MAX : hx_deadline_in_ms(period_ms));
        /* If this thread is late too, the whole process was stopped, and the drives deserve another moment. */
        if (2 * hx_ms_since(slept_ns) < (double)store->options.stall_ms)
            own->asleep = !look(store);
    }
    hx_store_unlock(store);
    return NULL;
}

void hx_watchdog_wake(hx_store *store)
{
    hx_watchdog *own = store->disk->watchdog;
    if (own && own->asleep) {
        own->asleep = false;
        pthread_cond_signal(&own->wake);
    }
}

hx_status hx_watchdog_start(hx_store *store)
{
    hx_watchdog *own = store->disk->watchdog = malloc(sizeof *own);
    if (!own)
        return HX_OUT_OF_MEMORY();
    *own = (hx_watchdog){.wake = PTHREAD_COND_INITIALIZER};
    hx_status started = hx_thread_start("disk watchdog", watch, store, &own->thread);
    if (started != HX_OK) {
        free(own);
        store->disk->watchdog = NULL;
    }
    return started;
}

void hx_watchdog_stop(hx_store *store)
{
    hx_watchdog *own = store->disk->watchdog;
    if (!own)
        return;
    hx_store_lock(store);
    own->stopping = true;
    pthread_cond_signal(&own->wake);
    hx_store_unlock(store);
    pthread_join(own->thread, NULL);
    free(own);
    store->disk->watchdog = NULL;
}
