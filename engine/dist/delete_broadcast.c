#include "engine/dist/delete_broadcast.h"

#include "base/clock.h"
#include "base/list.h"
#include "base/thread.h"
#include "engine/dist/sequence_shard.h"
#include "kvstore/remote_source.h"

#include <stdlib.h>

/* The deletion's keys follow it. */
typedef struct delete_message {
    hx_deletion deletion;
    int64_t timeout_ms;
    bool stops;
} delete_message;

/* A purge may have no deadline, but the leader waits only so long for an answer. */
enum { MAX_TIMEOUT_MS = 20 * 60 * 1000 };

/* In the shards of earlier layouts too, which a later job may use again. */
static hx_status delete_locally(hx_store *store, const hx_deletion *deletion, int64_t deadline_ns)
{
    hx_namespace_info *spaces;
    size_t count;
    HX_TRY(hx_store_list_own_namespaces(store, deletion->spec.tenant, &spaces, &count));
    hx_status status = HX_OK;
    for (size_t i = 0; i < count && status == HX_OK; i++)
        if (hx_is_shard_namespace(&spaces[i], &deletion->spec))
            status = hx_store_delete_marked(store, &spaces[i].digest, deletion, deadline_ns);
    free(spaces);
    return status;
}

/* ---- The leader */

static hx_status send_to_all(hx_world *world, const void *bytes, size_t size)
{
    hx_world_message messages[HX_MAX_PROCESSES];
    for (uint32_t process = 1; process < hx_world_count(world); process++)
        messages[process] = (hx_world_message){process, .from = bytes, .bytes = size};
    return hx_world_sendrecv(world, HX_DELETE_CHANNEL, messages + 1, hx_world_count(world) - 1);
}

static hx_status delete_everywhere(hx_world *world, hx_store *store, const hx_deletion *deletion, int64_t deadline_ns)
{
    delete_message message = {*deletion, .timeout_ms = HX_MIN((deadline_ns - hx_now_ns()) / 1000000, MAX_TIMEOUT_MS)};
    HX_TRY(send_to_all(world, &message, sizeof message));
    HX_TRY(send_to_all(world, deletion->keys, deletion->count * sizeof(hx_key)));
    hx_error result;
    hx_error_save(&result, delete_locally(store, deletion, deadline_ns));
    for (uint32_t process = 1; process < hx_world_count(world); process++) {
        hx_error theirs;
        HX_TRY(hx_world_sendrecv(world, HX_DELETE_CHANNEL,
                                 &(hx_world_message){process, .to = &theirs, .bytes = sizeof theirs}, 1));
        if (result.status == HX_OK && theirs.status != HX_OK)
            hx_error_save(&result, HX_FAIL(theirs.status, "%s (in process %u)", theirs.text, process));
    }
    return hx_error_restore(&result);
}

static hx_status take_channel(hx_delete_broadcast *broadcast, int64_t deadline_ns)
{
    pthread_mutex_lock(&broadcast->mutex);
    while (broadcast->is_taken && hx_wait_until(&broadcast->vacant, &broadcast->mutex, deadline_ns))
        continue;
    bool is_late = broadcast->is_taken;
    broadcast->is_taken = true;
    pthread_mutex_unlock(&broadcast->mutex);
    return is_late ? HX_FAIL(HX_TIMEOUT, "an earlier delete did not finish in all processes before the deadline")
                   : HX_OK;
}

static void leave_channel(hx_delete_broadcast *broadcast)
{
    pthread_mutex_lock(&broadcast->mutex);
    broadcast->is_taken = false;
    pthread_cond_broadcast(&broadcast->vacant);
    pthread_mutex_unlock(&broadcast->mutex);
}

static hx_status on_delete(hx_delete_listener *self, hx_store *store, const hx_deletion *deletion, int64_t deadline_ns)
{
    hx_delete_broadcast *broadcast = HX_CONTAINER(self, hx_delete_broadcast, listener);
    HX_TRY(take_channel(broadcast, deadline_ns));
    hx_status status = broadcast->stopped ? HX_FAIL(HX_UNAVAILABLE, "the other processes are stopping")
                                          : delete_everywhere(broadcast->world, store, deletion, deadline_ns);
    leave_channel(broadcast);
    return status;
}

/* ---- A follower */

static hx_status apply(const hx_delete_broadcast *broadcast, delete_message *message)
{
    size_t bytes = message->deletion.count * sizeof(hx_key);
    hx_key *keys = malloc(bytes + 1);
    if (!keys)
        return hx_world_fail(broadcast->world, HX_OUT_OF_MEMORY());
    message->deletion.keys = keys;
    hx_error result = {0};
    hx_status status = hx_world_await_leader(broadcast->world, HX_DELETE_CHANNEL, keys, bytes);
    if (status == HX_OK)
        hx_error_save(&result, delete_locally(broadcast->store, &message->deletion,
                                              hx_deadline_in_ms(HX_MAX(message->timeout_ms, 0))));
    free(keys);
    HX_TRY(status);
    return hx_world_sendrecv(broadcast->world, HX_DELETE_CHANNEL,
                             &(hx_world_message){.from = &result, .bytes = sizeof result}, 1);
}

/* Its only failure is the world's, which the main thread reports. */
static void *follow(void *argument)
{
    const hx_delete_broadcast *broadcast = argument;
    delete_message message;
    while (hx_world_await_leader(broadcast->world, HX_DELETE_CHANNEL, &message, sizeof message) == HX_OK &&
           !message.stops && apply(broadcast, &message) == HX_OK)
        continue;
    return NULL;
}

/* ---- Both */

hx_delete_listener *hx_delete_broadcast_open(hx_world *world, hx_delete_broadcast *broadcast)
{
    *broadcast = (hx_delete_broadcast){
        {on_delete}, world, .mutex = PTHREAD_MUTEX_INITIALIZER, .vacant = PTHREAD_COND_INITIALIZER};
    return world && hx_world_index(world) == 0 ? &broadcast->listener : NULL;
}

hx_status hx_delete_broadcast_start(hx_delete_broadcast *broadcast, hx_store *store)
{
    if (hx_world_index(broadcast->world) == 0)
        return HX_OK;
    broadcast->store = store;
    hx_status started = hx_thread_start("deletes", follow, broadcast, &broadcast->thread);
    if (started != HX_OK)
        broadcast->store = NULL;
    return started;
}

void hx_delete_broadcast_stop(hx_delete_broadcast *broadcast)
{
    if (broadcast->store)
        pthread_join(broadcast->thread, NULL);
    if (!broadcast->world || hx_world_index(broadcast->world))
        return;
    (void)take_channel(broadcast, INT64_MAX);
    broadcast->stopped = true;
    (void)send_to_all(broadcast->world, &(delete_message){.stops = true}, sizeof(delete_message));
    leave_channel(broadcast);
}
