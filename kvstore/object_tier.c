#include "kvstore/object_tier.h"

#include "base/thread.h"
#include "kvstore/object_state.h"
#include "kvstore/private.h"
#include "kvstore/segment/disk.h"
#include "kvstore/transfer/deletion.h"

#include <stdlib.h>

enum { PROMOTERS = 2, DELETE_MS = 30000, STOP_MS = 10000 };

/* ---- Deletes */

/* With the store's lock, which it lets go of meanwhile. */
static hx_status delete_in_group(hx_store *store, hx_namespace *group, const hx_key *keys, size_t count)
{
    hx_delete_set set = {hx_namespace_hold(group), keys, {0, (uint32_t)count}, .scattered = true, .and_evicted = !count,
                         .spares_bucket = true};
    hx_status status = hx_delete_blocks(store->transfers, &set, false, hx_deadline_in_ms(DELETE_MS), &(size_t){0});
    hx_namespace_release(group);
    return status;
}

/* Nothing is copied from the bucket into a pool's shards in the background, so those stay. */
static hx_status delete_all_copies(hx_store *store)
{
    hx_namespace *spaces[HX_MAX_NAMESPACES];
    size_t count = 0;
    HX_LIST_EACH (link, &store->names.list) {
        const hx_name *name = HX_CONTAINER(link, hx_name, link);
        if (!hx_name_is_hidden(name))
            spaces[count++] = hx_namespace_hold(name->space);
    }
    hx_status status = HX_OK;
    for (size_t i = 0; i < count; i++) {
        for (hx_namespace *group = spaces[i]; group && status == HX_OK; group = hx_namespace_next_group(group))
            status = delete_in_group(store, group, NULL, 0);
        hx_namespace_release(spaces[i]);
    }
    return status;
}

static hx_status delete_copies(void *context, const hx_key *digest, const hx_key *keys, size_t count)
{
    hx_store *store = context;
    hx_lock_acquire(&store->lock);
    hx_namespace *group = digest ? hx_namespace_with_digest(&store->names, digest) : NULL;
    hx_status status = !digest ? delete_all_copies(store) : group ? delete_in_group(store, group, keys, count) : HX_OK;
    hx_lock_release(&store->lock);
    return status;
}

hx_status hx_object_delete_namespace(hx_object_tier *tier, const hx_namespace_spec *spec)
{
    hx_namespace_spec group = *spec;
    hx_status status = HX_OK;
    hx_lock_release(&tier->store->lock);
    for (uint32_t number = 0; status == HX_OK && number < hx_spec_group_count(&group); number++) {
        if (hx_spec_has_groups(&group))
            hx_spec_select_group(&group, number);
        hx_key digest = hx_spec_digest(&group);
        status = hx_bucket_delete(tier->bucket, &digest, NULL, 0);
    }
    hx_lock_acquire(&tier->store->lock);
    return status;
}

/* ---- The start and the stop */

hx_status hx_object_tier_open(hx_store *store, hx_object_tier **tier_out)
{
    hx_object_tier *tier = malloc(sizeof *tier);
    if (!tier)
        return HX_OUT_OF_MEMORY();
    *tier = (hx_object_tier){.store = store,
                             .counters = &store->counters.object,
                             .gathering = PTHREAD_MUTEX_INITIALIZER,
                             .lock = HX_LOCK_INIT};
    hx_list_init(&tier->writes);
    for (size_t i = 0; i < HX_NAME_LOCKS; i++)
        tier->name_locks[i] = (hx_long_lock){.lock = HX_LOCK_INIT};
    hx_bucket_setup setup = {&store->options, store->disk ? hx_disk_first_dir(store->disk) : NULL, tier->counters,
                             delete_copies, store};
    hx_status status = hx_worker_open_pool("object promote", PROMOTERS, HX_SLICE_UNSET, &tier->promoters);
    if (status == HX_OK)
        status = hx_worker_open_pool("object put", HX_OBJECT_WRITERS, HX_SLICE_UNSET, &tier->putters);
    if (status == HX_OK)
        status = hx_bucket_open(&setup, &tier->bucket);
    if (status != HX_OK) {
        hx_object_tier_close(tier);
        return status;
    }
    tier->hooks = (hx_object_hooks){tier,
                                    tier->bucket,
                                    hx_object_promote,
                                    hx_object_prepare_put,
                                    hx_object_write_behind,
                                    hx_object_name_above,
                                    hx_object_put_start,
                                    hx_object_put_fill,
                                    hx_object_put_finish,
                                    hx_object_put_free};
    hx_lock_acquire(&store->lock);
    hx_transfers_set_object_hooks(store->transfers, &tier->hooks);
    hx_lock_release(&store->lock);
    *tier_out = tier;
    return HX_OK;
}

void hx_object_tier_close(hx_object_tier *tier)
{
    if (!tier)
        return;
    if (tier->bucket)
        hx_bucket_cancel(tier->bucket);
    hx_worker_close(tier->promoters, INT64_MAX);
    hx_worker_close(tier->putters, INT64_MAX);
    hx_bucket_close(tier->bucket);
    free(tier);
}

hx_status hx_store_start_object_tier(hx_store *store)
{
    hx_object_tier *tier = store->object;
    if (!tier)
        return HX_OK;
    hx_lock_acquire(&tier->lock);
    tier->is_running = true;
    hx_lock_release(&tier->lock);
    for (; tier->writer_count < HX_OBJECT_WRITERS; tier->writer_count++)
        HX_TRY(hx_thread_start("object write", hx_object_writer_serve, tier, &tier->writers[tier->writer_count]));
    HX_TRY(hx_thread_start("object expiry", hx_object_expirer_serve, tier, &tier->expirer));
    tier->has_expirer = true;
    return HX_OK;
}

void hx_store_stop_object_tier(hx_store *store)
{
    hx_object_tier *tier = store->object;
    if (!tier || tier->stop_ns)
        return;
    hx_lock_acquire(&tier->lock);
    tier->is_running = false;
    tier->stop_ns = hx_deadline_in_ms(STOP_MS);
    hx_wait_queue_wake_all(&tier->writer_wake);
    hx_wait_queue_wake_all(&tier->expirer_wake);
    /* Cancelling ends a request that hangs, and would otherwise hold up the stop for its whole timeout. */
    while (tier->counters->queued_blocks && hx_wait_queue_wait(&tier->put_progress, &tier->lock, tier->stop_ns))
        continue;
    hx_lock_release(&tier->lock);
    if (tier->counters->queued_blocks)
        hx_bucket_cancel(tier->bucket);
    while (tier->writer_count)
        pthread_join(tier->writers[--tier->writer_count], NULL);
    if (tier->has_expirer)
        pthread_join(tier->expirer, NULL);
    hx_worker_finish(tier->promoters, INT64_MAX);
}
