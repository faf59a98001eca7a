#include "kvstore/segment/commit.h"

#include "base/thread.h"
#include "kvstore/segment/catalog.h"
#include "kvstore/segment/drive_health.h"
#include "kvstore/segment/private.h"

#include <stdlib.h>

struct hx_committer {
    pthread_t thread;
    hx_wait_queue has_work;
    hx_link asked, taken; /* of commits: for a later round, and in this one */
    bool wanted, wanted_durably, stopping;
};

static hx_commit *commit_at(hx_link *link)
{
    return HX_CONTAINER(link, hx_commit, link);
}

/* A round moves one commit's blocks at most, which bounds its hold of the lock. True if it must be durable. */
static bool take_commits(hx_committer *own)
{
    bool durably = own->wanted_durably, has_moved = false;
    HX_LIST_EACH (link, &own->asked) {
        hx_commit *commit = commit_at(link);
        if (commit->before && has_moved)
            continue;
        hx_list_remove(link);
        hx_list_insert_before(&own->taken, link);
        durably = durably || commit->durably;
        if (commit->before) {
            commit->before(commit);
            has_moved = true;
        }
    }
    own->wanted = own->wanted_durably = false;
    return durably;
}

static void run_round(hx_disk *disk)
{
    hx_committer *own = disk->committer;
    bool durably = take_commits(own);
    uint64_t round = ++disk->rounds_begun, flushed[HX_MAX_DRIVES];
    uint32_t drives = durably ? disk->drive_count : 0;
    for (uint32_t i = 0; i < drives; i++)
        flushed[i] = disk->drives[i].syncs.flushed;
    hx_error result;
    hx_error_save(&result, hx_disk_note_write_error(disk, hx_catalog_flush(disk, durably)));
    for (uint32_t i = 0; i < drives && result.status == HX_OK; i++)
        disk->drives[i].syncs.durable = flushed[i];
    for (; !hx_list_empty(&own->taken); hx_lock_yield(disk->lock)) {
        hx_commit *commit = commit_at(own->taken.next);
        hx_list_remove(&commit->link);
        commit->done(commit->context, hx_error_restore(&result));
    }
    if (result.status == HX_OK)
        hx_disk_note_recorded(disk, round);
}

static void *serve(void *argument)
{
    hx_disk *disk = argument;
    hx_committer *own = disk->committer;
    hx_lock_acquire(disk->lock);
    while (!own->stopping || !hx_list_empty(&own->asked)) {
        if (own->wanted || !hx_list_empty(&own->asked))
            run_round(disk);
        else
            hx_wait_queue_wait(&own->has_work, disk->lock, INT64_MAX);
        hx_lock_yield(disk->lock);
    }
    hx_lock_release(disk->lock);
    return NULL;
}

hx_status hx_committer_start(hx_disk *disk)
{
    hx_committer *own = disk->committer = malloc(sizeof *own);
    if (!own)
        return HX_OUT_OF_MEMORY();
    *own = (hx_committer){0};
    hx_list_init(&own->asked);
    hx_list_init(&own->taken);
    hx_status status = hx_thread_start("catalog", serve, disk, &own->thread);
    if (status != HX_OK) {
        free(own);
        disk->committer = NULL;
    }
    return status;
}

void hx_committer_stop(hx_disk *disk)
{
    hx_committer *own = disk->committer;
    if (!own)
        return;
    hx_lock_acquire(disk->lock);
    own->stopping = true;
    hx_wait_queue_wake_one(&own->has_work);
    hx_lock_release(disk->lock);
    pthread_join(own->thread, NULL);
    hx_lock_acquire(disk->lock);
    disk->committer = NULL;
    hx_lock_release(disk->lock);
    free(own);
}

void hx_commit_soon(hx_disk *disk, bool durably)
{
    hx_committer *own = disk->committer;
    if (!own)
        return;
    own->wanted = true;
    own->wanted_durably = own->wanted_durably || durably;
    hx_wait_queue_wake_one(&own->has_work);
}

void hx_commit_post(hx_disk *disk, hx_commit *commit)
{
    if (disk->catalog_fault.stalled && !commit->outlasts_stalls) {
        commit->done(commit->context, hx_error_restore(&disk->catalog_fault.cause));
        return;
    }
    hx_list_insert_before(&disk->committer->asked, &commit->link);
    hx_wait_queue_wake_one(&disk->committer->has_work);
}

static void give_up(hx_disk *disk, hx_link *commits)
{
    HX_LIST_EACH (link, commits) {
        hx_commit *commit = commit_at(link);
        if (!commit->outlasts_stalls) {
            hx_list_remove(link);
            commit->done(commit->context, hx_error_restore(&disk->catalog_fault.cause));
        }
    }
}

void hx_commits_give_up(hx_disk *disk)
{
    if (!disk->committer)
        return;
    give_up(disk, &disk->committer->taken);
    give_up(disk, &disk->committer->asked);
}

/* ---- Waiting */

typedef struct awaited_commit {
    hx_commit commit;
    void (*before)(void *context);
    hx_done *after;
    void *context;
    hx_wait_queue waiter;
    bool ended;
    hx_error result;
} awaited_commit;

static void call_before(hx_commit *commit)
{
    const awaited_commit *own = commit->context;
    own->before(own->context);
}

static void end_wait(void *context, hx_status status)
{
    awaited_commit *own = context;
    hx_error_save(&own->result, status);
    if (own->after)
        own->after(own->context, status);
    own->ended = true;
    hx_wait_queue_wake_one(&own->waiter);
}

static hx_status await_commit(hx_disk *disk, awaited_commit *own, int64_t deadline_ns)
{
    own->commit.done = end_wait;
    own->commit.context = own;
    hx_commit_post(disk, &own->commit);
    while (!own->ended && hx_wait_queue_wait(&own->waiter, disk->lock, deadline_ns))
        continue;
    if (own->ended)
        return hx_error_restore(&own->result);
    hx_list_remove(&own->commit.link);
    hx_commit_soon(disk, own->commit.durably);
    return hx_disk_time_out();
}

hx_status hx_disk_commit_until(hx_disk *disk, bool durably, int64_t deadline_ns)
{
    return await_commit(disk, &(awaited_commit){.commit.durably = durably}, deadline_ns);
}

hx_status hx_disk_commit(hx_disk *disk, bool durably)
{
    return hx_disk_commit_until(disk, durably, INT64_MAX);
}

hx_status hx_disk_commit_between(hx_disk *disk, void (*before)(void *context), hx_done *after, void *context)
{
    awaited_commit own = {{.durably = true, .outlasts_stalls = true, .before = before ? call_before : NULL},
                          .before = before,
                          .after = after,
                          .context = context};
    return await_commit(disk, &own, INT64_MAX);
}
