#include "kvstore/context/context_thread.h"

#include "base/log.h"
#include "base/thread.h"
#include "kvstore/context/context_file.h"
#include "kvstore/context/context_table.h"
#include "kvstore/segment/loader.h"
#include "kvstore/transfer/load_start.h"

#include <stdlib.h>

/* The wall clock may be set, so a long sleep looks at it again now and then. */
enum { MAX_SLEEP_MS = 60000, LOOK_AGAIN_MS = 100, RETRY_MS = 5000, PATIENCE_MS = 30000 };

static void warm(hx_contexts *contexts, hx_context *entry)
{
    hx_path path;
    hx_context_record *record;
    hx_chain *chain;
    hx_tier tier = entry->pins.tier;
    entry->cold = false;
    if (hx_context_file_path(contexts->dir.text, entry->pins.space->spec.tenant, entry->info.name, &path) != HX_OK ||
        hx_context_read(contexts, path.text, &record, &chain) != HX_OK)
        return;
    hx_chain_warm(chain, tier, hx_deadline_in_ms(PATIENCE_MS), &contexts->stopping);
    free_chain(contexts, chain);
    free(record);
}

typedef struct clocks {
    int64_t unix_ms, monotonic_ns;
} clocks;

static clocks read_clocks(void)
{
    return (clocks){hx_unix_ms(), hx_now_ns()};
}

static int64_t ms_until_deletion(const hx_context *entry, clocks now)
{
    return HX_MAX(entry->info.expires_unix_ms - now.unix_ms, (entry->kept_until_ns - now.monotonic_ns) / 1000000);
}

static void warm_all(hx_contexts *contexts)
{
    for (size_t next = 0; next < contexts->count && !contexts->stopping;) {
        uint64_t changes = contexts->table_changes;
        hx_context *entry = contexts->sorted[next++];
        if (entry->cold)
            warm(contexts, entry);
        hx_lock_yield(contexts->lock);
        next -= HX_MIN(next, contexts->table_changes - changes); /* each may have moved the others up */
    }
}

/* Until the next is to be deleted, or INT64_MAX. Lets go of the lock meanwhile, so it is exact, and the entry
 * lasts, only within a change. */
static int64_t next_due_ms(hx_contexts *contexts, hx_context **entry_out)
{
    clocks now = read_clocks();
    int64_t soonest_ms = INT64_MAX;
    for (size_t i = 0; i < contexts->count; i++) {
        hx_context *entry = contexts->sorted[i];
        if (entry->info.expires_unix_ms && ms_until_deletion(entry, now) < soonest_ms) {
            soonest_ms = ms_until_deletion(entry, now);
            *entry_out = entry;
        }
        hx_lock_yield(contexts->lock);
    }
    return soonest_ms;
}

static hx_status expire_one(hx_contexts *contexts)
{
    size_t deleted;
    int64_t deadline_ns = hx_deadline_in_ms(PATIENCE_MS);
    HX_TRY(hx_contexts_begin_change(contexts, deadline_ns));
    hx_context *entry = NULL;
    hx_status status =
        next_due_ms(contexts, &entry) <= 0 ? hx_context_destroy(contexts, entry, false, deadline_ns, &deleted) : HX_OK;
    hx_contexts_end_change(contexts);
    return status;
}

static void *serve(void *argument)
{
    hx_contexts *contexts = argument;
    hx_lock_acquire(contexts->lock);
    bool loaded = hx_loader_await(contexts->disk, INT64_MAX) == HX_OK; /* or the store is closing */
    if (loaded)
        warm_all(contexts);
    while (loaded && !contexts->stopping) {
        uint64_t changes = contexts->table_changes;
        int64_t sleep_ms = next_due_ms(contexts, &(hx_context *){NULL});
        if (changes != contexts->table_changes || contexts->stopping)
            sleep_ms = HX_MIN(sleep_ms, LOOK_AGAIN_MS);
        if (sleep_ms > 0) {
            hx_wait_queue_wait(&contexts->thread_wake, contexts->lock,
                               sleep_ms == INT64_MAX ? INT64_MAX : hx_deadline_in_ms(HX_MIN(sleep_ms, MAX_SLEEP_MS)));
        } else if (expire_one(contexts) != HX_OK && !contexts->stopping) {
            hx_log(HX_LOG_WARNING, "an expired context is still on disk: %s", hx_last_error());
            hx_wait_queue_wait(&contexts->thread_wake, contexts->lock, hx_deadline_in_ms(RETRY_MS));
        }
    }
    hx_lock_release(contexts->lock);
    return NULL;
}

hx_status hx_context_thread_start(hx_contexts *contexts)
{
    if (!contexts->disk || !is_served(contexts))
        return HX_OK;
    contexts->has_thread = hx_thread_start("contexts", serve, contexts, &contexts->thread) == HX_OK;
    return contexts->has_thread ? HX_OK : HX_FAIL(HX_NO_MEMORY, "cannot start the named contexts' thread");
}

void hx_context_thread_stop(hx_contexts *contexts)
{
    if (!contexts || !contexts->has_thread)
        return;
    hx_lock_acquire(contexts->lock);
    contexts->stopping = true;
    hx_wait_queue_wake_one(&contexts->thread_wake);
    hx_lock_release(contexts->lock);
    pthread_join(contexts->thread, NULL);
}
