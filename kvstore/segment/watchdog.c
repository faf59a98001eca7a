#include "kvstore/segment/watchdog.h"

#include "base/thread.h"
#include "kvstore/segment/drive_health.h"
#include "kvstore/segment/private.h"
#include "tiers/file/file_arena.h"

#include <pthread.h>
#include <stdlib.h>

/* A sync may have a drive's whole cache to write, so it gets longer. */
enum { LOOKS_A_STALL = 20, SYNC_ALLOWANCE = 3 };

struct hx_watchdog {
    pthread_t thread;
    hx_wait_queue wake;
    bool asleep, stopping;
};

static void judge(hx_disk *disk, hx_drive_fault *fault, bool stalled, const char *what)
{
    bool changed = fault->stalled != stalled;
    fault->stalled = stalled;
    if (changed && stalled)
        hx_quarantine_begin(
            disk, fault,
            HX_FAIL(HX_IO, "%s has not answered for over %g s", what, (double)disk->options->stall_ms / 1000));
    if (changed) {
        disk->owner.wake_writer(disk->owner.context);
        hx_wait_queue_wake_all(&disk->probe_answers); /* who do not wait for a stall */
    }
}

/* False if no I/O is under way. */
static bool look(hx_disk *disk)
{
    int64_t limit_ns = disk->options->stall_ms * 1000000;
    bool busy =
        disk->owner.is_busy(disk->owner.context) || disk->exclusive || disk->clearing_bytes || disk->catalog_busy_ns;
    for (hx_drive *drive = disk->drives; drive < disk->drives + disk->drive_count; drive++) {
        int64_t writes_ns = hx_arena_silence_ns(drive->arena, HX_WRITE);
        drive->reads_stalled = hx_arena_silence_ns(drive->arena, HX_READ) > limit_ns;
        judge(disk, &drive->fault,
              drive->reads_stalled || writes_ns > limit_ns ||
                  hx_arena_silence_ns(drive->arena, HX_SYNC) > SYNC_ALLOWANCE * limit_ns,
              hx_arena_path(drive->arena));
        if (drive->fault.stalled)
            hx_drive_give_up_sync(drive);
        busy =
            busy || writes_ns || drive->syncs.in_flight || drive->compacting || drive->probing || drive->fault.stalled;
    }
    if (disk->catalog_busy_ns && hx_now_ns() - disk->catalog_busy_ns > SYNC_ALLOWANCE * limit_ns)
        judge(disk, &disk->catalog_fault, true, "the drive that holds the catalog");
    if (disk->catalog_fault.stalled)
        hx_commits_give_up(disk);
    if (hx_disk_check_unblocked(disk) != HX_OK)
        disk->owner.give_up_writes(disk->owner.context);
    return busy;
}

static void *watch(void *argument)
{
    hx_disk *disk = argument;
    hx_watchdog *own = disk->watchdog;
    int64_t period_ms = HX_MAX(disk->options->stall_ms / LOOKS_A_STALL, 1);
    hx_lock_acquire(disk->lock);
    while (!own->stopping) {
        int64_t slept_ns = hx_now_ns();
        hx_wait_queue_wait(&own->wake, disk->lock, own->asleep ? INT64_MAX : hx_deadline_in_ms(period_ms));
        /* If this thread is late too, the whole process was stopped, and the drives deserve another moment. */
        if (2 * hx_ms_since(slept_ns) < (double)disk->options->stall_ms)
            own->asleep = !look(disk);
    }
    hx_lock_release(disk->lock);
    return NULL;
}

void hx_watchdog_wake(hx_disk *disk)
{
    hx_watchdog *own = disk->watchdog;
    if (own && own->asleep) {
        own->asleep = false;
        hx_wait_queue_wake_one(&own->wake);
    }
}

hx_status hx_watchdog_start(hx_disk *disk)
{
    hx_watchdog *own = disk->watchdog = malloc(sizeof *own);
    if (!own)
        return HX_OUT_OF_MEMORY();
    *own = (hx_watchdog){0};
    hx_status started = hx_thread_start("disk watchdog", watch, disk, &own->thread);
    if (started != HX_OK) {
        free(own);
        disk->watchdog = NULL;
    }
    return started;
}

void hx_watchdog_stop(hx_disk *disk)
{
    hx_watchdog *own = disk->watchdog;
    if (!own)
        return;
    hx_lock_acquire(disk->lock);
    own->stopping = true;
    hx_wait_queue_wake_one(&own->wake);
    hx_lock_release(disk->lock);
    pthread_join(own->thread, NULL);
    free(own);
    disk->watchdog = NULL;
}
