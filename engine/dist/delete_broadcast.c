#include "engine/dist/delete_broadcast.h"

#include "base/clock.h"
#include "base/list.h"
#include "base/thread.h"
#include "engine/dist/sequence_shard.h"
#include "kvstore/remote_source.h"

#include <stdlib.h>

/* The deletion's keys follow it. */
typedef struct notice {
    hx_deletion deletion;
    int64_t timeout_ms;
    bool stops;
} notice;

/* A purge may have no deadline, but the leader waits only so long for an answer. */
enum { MAX_TIMEOUT_MS = 20 * 60 * 1000 };

/* In the stripes of earlier layouts too, which a later job may use again. */
static hx_status erase(hx_store *store, const hx_deletion *deletion, int64_t deadline_ns)
{
    hx_namespace_info *spaces;
    size_t count;
    HX_TRY(hx_store_list_own_namespaces(store, deletion->spec.tenant, &spaces, &count));
    hx_status status = HX_OK;
    for (size_t i = 0; i < count && status == HX_OK; i++)
        if (hx_portion_is_stripe_of(&spaces[i], &deletion->spec))
            status = hx_store_delete_marked(store, &spaces[i].digest, deletion, deadline_ns);
    free(spaces);
    return status;
}

/* ---- The leader */

static hx_status send_to_all(hx_world *world, const void *bytes, size_t size)
{
    hx_world_message parcels[HX_MAX_PROCESSES];
    for (uint32_t process = 1; process < hx_world_count(world); process++)
        parcels[process] = (hx_world_message){process, .from = bytes, .bytes = size};
    return hx_world_sendrecv(world, HX_DELETE_CHANNEL, parcels + 1, hx_world_count(world) - 1);
}

static hx_status erase_everywhere(hx_world *world, hx_store *store, const hx_deletion *deletion, int64_t deadline_ns)
{
    notice told = {*deletion, .timeout_ms = HX_MIN((deadline_ns - hx_now_ns()) / 1000000, MAX_TIMEOUT_MS)};
    HX_TRY(send_to_all(world, &told, sizeof told));
    HX_TRY(send_to_all(world, deletion->keys, deletion->count * sizeof(hx_key)));
    hx_error result;
    hx_error_save(&result, erase(store, deletion, deadline_ns));
    for (uint32_t process = 1; process < hx_world_count(world); process++) {
        hx_error theirs;
        HX_TRY(hx_world_sendrecv(world, HX_DELETE_CHANNEL,
                                 &(hx_world_message){process, .to = &theirs, .bytes = sizeof theirs}, 1));
        if (result.status == HX_OK && theirs.status != HX_OK)
            hx_error_save(&result, HX_FAIL(theirs.status, "%s (in process %u)", theirs.text, process));
    }
    return hx_error_restore(&result);
}

static hx_status take_channel(hx_delete_broadcast *eraser, int64_t deadline_ns)
{
    pthread_mutex_lock(&eraser->mutex);
    while (eraser->is_taken && hx_wait_until(&eraser->vacant, &eraser->mutex, deadline_ns))
        continue;
    bool is_late = eraser->is_taken;
    eraser->is_taken = true;
    pthread_mutex_unlock(&eraser->mutex);
    return is_late ? HX_FAIL(HX_TIMEOUT, "an earlier delete did not finish in all processes before the deadline")
                   : HX_OK;
}

static void leave_channel(hx_delete_broadcast *eraser)
{
    pthread_mutex_lock(&eraser->mutex);
    eraser->is_taken = false;
    pthread_cond_broadcast(&eraser->vacant);
    pthread_mutex_unlock(&eraser->mutex);
}

static hx_status tell(hx_delete_listener *self, hx_store *store, const hx_deletion *deletion, int64_t deadline_ns)
{
    hx_delete_broadcast *eraser = HX_CONTAINER(self, hx_delete_broadcast, witness);
    HX_TRY(take_channel(eraser, deadline_ns));
    hx_status status = eraser->stopped ? HX_FAIL(HX_UNAVAILABLE, "the other processes are stopping")
                                       : erase_everywhere(eraser->world, store, deletion, deadline_ns);
    leave_channel(eraser);
    return status;
}

/* ---- A follower */

static hx_status obey(const hx_delete_broadcast *eraser, notice *told)
{
    size_t bytes = told->deletion.count * sizeof(hx_key);
    hx_key *keys = malloc(bytes + 1);
    if (!keys)
        return hx_world_fail(eraser->world, HX_OUT_OF_MEMORY());
    told->deletion.keys = keys;
    hx_error result = {0};
    hx_status status = hx_world_await_leader(eraser->world, HX_DELETE_CHANNEL, keys, bytes);
    if (status == HX_OK)
        hx_error_save(&result, erase(eraser->store, &told->deletion, hx_deadline_in_ms(HX_MAX(told->timeout_ms, 0))));
    free(keys);
    HX_TRY(status);
    return hx_world_sendrecv(eraser->world, HX_DELETE_CHANNEL,
                             &(hx_world_message){.from = &result, .bytes = sizeof result}, 1);
}

/* Its only failure is the world's, which the main thread reports. */
static void *follow(void *argument)
{
    const hx_delete_broadcast *eraser = argument;
    notice told;
    while (hx_world_await_leader(eraser->world, HX_DELETE_CHANNEL, &told, sizeof told) == HX_OK && !told.stops &&
           obey(eraser, &told) == HX_OK)
        continue;
    return NULL;
}

/* ---- Both */

hx_delete_listener *hx_delete_broadcast_open(hx_world *world, hx_delete_broadcast *eraser)
{
    *eraser =
        (hx_delete_broadcast){{tell}, world, .mutex = PTHREAD_MUTEX_INITIALIZER, .vacant = PTHREAD_COND_INITIALIZER};
    return world && hx_world_index(world) == 0 ? &eraser->witness : NULL;
}

hx_status hx_delete_broadcast_start(hx_delete_broadcast *eraser, hx_store *store)
{
    if (hx_world_index(eraser->world) == 0)
        return HX_OK;
    eraser->store = store;
    hx_status started = hx_thread_start("deletes", follow, eraser, &eraser->thread);
    if (started != HX_OK)
        eraser->store = NULL;
    return started;
}

void hx_delete_broadcast_stop(hx_delete_broadcast *eraser)
{
    if (eraser->store)
        pthread_join(eraser->thread, NULL);
    if (!eraser->world || hx_world_index(eraser->world))
        return;
    (void)take_channel(eraser, INT64_MAX);
    eraser->stopped = true;
    (void)send_to_all(eraser->world, &(notice){.stops = true}, sizeof(notice));
    leave_channel(eraser);
}
