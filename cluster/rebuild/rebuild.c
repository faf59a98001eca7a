#include "cluster/rebuild/rebuild.h"

#include "base/log.h"
#include "cluster/contexts/namespaces.h"
#include "cluster/rebuild/divergence.h"
#include "cluster/rebuild/merge.h"
#include "cluster/records/pool_record.h"

typedef enum rebuild_step { ACCEPT, BEGIN, MERGE, REFUSE } rebuild_step;

struct hx_rebuilder {
    const hx_node *node;
    hx_delete_tracker *tracker;
    hx_local_replicas *replicas;
    const char *copy_path;
    uint64_t merged_epoch; /* into which this node has merged its manifests */
};

hx_status hx_rebuilder_open(const hx_node *node, hx_delete_tracker *tracker, hx_local_replicas *replicas,
                            const char *copy_path, hx_rebuilder **rebuilder_out)
{
    hx_rebuilder *rebuilder = malloc(sizeof *rebuilder);
    if (!rebuilder)
        return HX_OUT_OF_MEMORY();
    *rebuilder = (hx_rebuilder){.node = node, .tracker = tracker, .replicas = replicas, .copy_path = copy_path};
    *rebuilder_out = rebuilder;
    return HX_OK;
}

void hx_rebuilder_close(hx_rebuilder *rebuilder)
{
    free(rebuilder);
}

/* ---- Which is ahead */

/* Within an epoch, it grows with every change of a name and every delete. Never 0. */
static uint64_t progress_of(const hx_etcd_list *keys)
{
    uint64_t progress = 1;
    for (size_t i = 0; i < keys->count; i++)
        progress += hx_is_progress_key(keys->entries[i].key) ? hx_record_count(&keys->entries[i]) : 0;
    return progress;
}

static rebuild_step choose_with_copy(const hx_etcd_list *copy, const hx_etcd_list *listing, bool has_lost_changes)
{
    hx_epoch own = hx_epoch_of(copy), found = hx_epoch_of(listing);
    if (found.id && !found.is_rebuilt)
        return MERGE;
    if (!hx_etcd_list_find(listing, HX_POOL_KEY))
        return BEGIN;
    if (found.id == own.id)
        return has_lost_changes ? BEGIN : ACCEPT;
    /* If this etcd has gone on past what the copy was rebuilt from, the other was a mistake in --etcd. */
    if (found.id < own.id)
        return own.source_progress && found.id == own.source_epoch && progress_of(listing) > own.source_progress
                   ? ACCEPT
                   : BEGIN;
    bool is_newer =
        own.id != found.source_epoch ? own.id > found.source_epoch : progress_of(copy) > found.source_progress;
    return !is_newer ? ACCEPT : found.is_open ? MERGE : REFUSE;
}

/* Manifests alone say nothing of what was deleted, so they count only where no copy has been found. */
static rebuild_step choose_without_copy(const hx_rebuilder *rebuilder, const hx_etcd_list *listing)
{
    hx_epoch found = hx_epoch_of(listing);
    if (found.id && !found.is_rebuilt)
        return MERGE;
    if (!hx_etcd_list_find(listing, HX_POOL_KEY))
        return BEGIN;
    return found.is_open && !found.source_progress && rebuilder->merged_epoch != found.id ? MERGE : ACCEPT;
}

/* ---- A member that has no copy makes one up from what it holds */

static int by_newest(const void *a, const void *b)
{
    int64_t first = ((const hx_replica_state *)a)->info.created_unix_ms,
            second = ((const hx_replica_state *)b)->info.created_unix_ms;
    return (first < second) - (first > second);
}

/* Of two manifests for one name the older stays, as the put of the newer may not have ended. */
static hx_status list_contexts(hx_rebuilder *rebuilder, hx_etcd_list *keys)
{
    hx_replica_state *states;
    size_t count;
    HX_TRY(hx_local_replicas_list(rebuilder->replicas, NULL, NULL, &states, &count));
    qsort(states, count, sizeof *states, by_newest);
    hx_status status = HX_OK;
    for (size_t i = 0; status == HX_OK && i < count; i++)
        status = hx_etcd_list_put(keys, hx_etcd_key_of(HX_CONTEXT_KEYS, states[i].tenant, states[i].info.name).text,
                                  (hx_span){states[i].key.bytes, HX_KEY_BYTES});
    free(states);
    return status;
}

static hx_status list_holdings(hx_rebuilder *rebuilder, hx_etcd_list *keys)
{
    hx_span pool;
    HX_TRY(hx_pool_record_pack(rebuilder->node, rebuilder->node->pool_id, &pool));
    hx_status status = hx_etcd_list_put(keys, HX_POOL_KEY, pool);
    free((void *)pool.bytes);
    HX_TRY(status);
    hx_tally_list applied;
    hx_delete_tracker_list(rebuilder->tracker, false, &applied);
    for (const Helixkv__Internal__Tally *tally = applied.tallies; tally < applied.tallies + applied.count; tally++) {
        hx_etcd_key key = hx_delete_count_key(tally->tenant, tally->purges);
        HX_TRY(hx_etcd_list_put(keys, key.text, (hx_span){(const uint8_t *)&tally->count, sizeof tally->count}));
    }
    HX_TRY(hx_namespaces_list_own(rebuilder->node->store, keys));
    return list_contexts(rebuilder, keys);
}

/* ---- The steps. After each, etcd is listed again. */

static bool holds_lock(const hx_rebuilder *rebuilder, const hx_etcd_list *listing)
{
    return hx_record_number(hx_etcd_list_find(listing, HX_REBUILDER_KEY)) == rebuilder->node->id;
}

static hx_status take_lock(hx_rebuilder *rebuilder)
{
    hx_etcd_change lock = {
        HX_REBUILDER_KEY, {(const uint8_t *)&rebuilder->node->id, sizeof rebuilder->node->id}, .leased = true};
    return hx_etcd_commit(rebuilder->node->etcd, &(hx_etcd_condition){HX_REBUILDER_KEY, 0}, 1, &lock, 1);
}

static hx_status begin(hx_rebuilder *rebuilder, const hx_etcd_list *copy, const hx_etcd_list *listing)
{
    uint64_t own = hx_epoch_of(copy).id, found = hx_epoch_of(listing).id, now = (uint64_t)hx_unix_ms();
    uint64_t last = HX_MAX(own, found);
    hx_log(HX_LOG_WARNING, "etcd at %s has lost some or all of the pool's keys; rebuilding them",
           rebuilder->node->etcd_endpoints);
    return hx_merge_begin(
        &(hx_key_merge){rebuilder->node, copy, listing, .epoch = {HX_MAX(now, last + 1), .is_open = true}});
}

/* `copy` is NULL if this member has none. */
static hx_status merge(hx_rebuilder *rebuilder, const hx_etcd_list *copy, const hx_etcd_list *listing)
{
    hx_etcd_list holdings = {0};
    hx_epoch epoch = {hx_epoch_of(listing).id, copy ? hx_epoch_of(copy).id : 0, copy ? progress_of(copy) : 0,
                      .is_rebuilt = true, .is_open = true};
    hx_status status = copy ? HX_OK : list_holdings(rebuilder, &holdings);
    if (status == HX_OK)
        status = hx_merge_keys(
            &(hx_key_merge){rebuilder->node, copy ? copy : &holdings, listing, epoch, .only_adds = !copy});
    hx_etcd_list_free(&holdings);
    HX_TRY(status);
    rebuilder->merged_epoch = epoch.id;
    hx_log(HX_LOG_INFO, "etcd now has the pool's keys as this member last knew them");
    return HX_OK;
}

typedef struct histories {
    const hx_etcd_list *copy, *listing;
} histories;

/* The last number that means the same in the copy's epoch and in etcd's. */
static uint64_t last_common_number(const void *context, const char *count_key)
{
    const histories *both = context;
    uint64_t count = hx_record_count(hx_etcd_list_find(both->listing, count_key));
    hx_epoch own = hx_epoch_of(both->copy), found = hx_epoch_of(both->listing), later = own.id > found.id ? own : found;
    if (own.id == found.id)
        return count;
    const hx_etcd_entry *mark =
        hx_etcd_list_find(own.id > found.id ? both->copy : both->listing, hx_epoch_mark_of(later, count_key).text);
    return !later.is_open ? 0 : mark ? HX_MIN(hx_record_number(mark), count) : count;
}

static hx_status accept_listing(hx_rebuilder *rebuilder, const hx_etcd_list *copy, const hx_etcd_list *listing)
{
    if (holds_lock(rebuilder, listing)) {
        hx_etcd_condition held = {HX_REBUILDER_KEY, hx_etcd_list_find(listing, HX_REBUILDER_KEY)->revision};
        hx_status status =
            hx_etcd_commit(rebuilder->node->etcd, &held, 1, &(hx_etcd_change){HX_REBUILDER_KEY, .removes = true}, 1);
        HX_TRY(status == HX_EXISTS ? HX_OK : status);
    }
    return hx_delete_tracker_rewind(rebuilder->tracker, last_common_number, &(histories){copy, listing});
}

/* A server that is new to the pool has nothing to add, and must not take a half-built etcd for the pool's state. */
static hx_status check_as_newcomer(const hx_etcd_list *listing)
{
    hx_epoch found = hx_epoch_of(listing);
    if (hx_etcd_list_find(listing, HX_REBUILDER_KEY))
        return HX_FAIL(HX_EXISTS, "a member is rebuilding etcd's keys");
    if (found.id && !found.is_rebuilt)
        return HX_FAIL(HX_INVALID, "the pool's keys in etcd are half rebuilt; start one of its former members first");
    return HX_OK;
}

hx_status hx_rebuild_check(hx_rebuilder *rebuilder, const hx_etcd_list *copy, const hx_etcd_list *listing)
{
    if (!rebuilder->node->pool_id)
        return check_as_newcomer(listing);
    if (hx_etcd_list_find(listing, HX_POOL_KEY))
        HX_TRY(hx_pool_record_check(rebuilder->node, listing));
    bool has_copy = hx_pool_record_id(copy) == rebuilder->node->pool_id;
    bool has_lost_changes = false;
    if (has_copy && hx_epoch_of(copy).id == hx_epoch_of(listing).id)
        HX_TRY(hx_divergence_detect(rebuilder->node, copy, listing, &has_lost_changes));
    rebuild_step next =
        has_copy ? choose_with_copy(copy, listing, has_lost_changes) : choose_without_copy(rebuilder, listing);
    if (next == ACCEPT)
        return accept_listing(rebuilder, copy, listing);
    if (next == REFUSE)
        return HX_FAIL(HX_INVALID,
                       "the pool was rebuilt without changes that only this member knows, and has gone on too long to "
                       "take them; remove %s to join without them",
                       rebuilder->copy_path);
    hx_status status = HX_OK;
    if (!hx_etcd_list_find(listing, HX_REBUILDER_KEY))
        status = take_lock(rebuilder);
    else if (holds_lock(rebuilder, listing))
        status = next == BEGIN ? begin(rebuilder, copy, listing) : merge(rebuilder, has_copy ? copy : NULL, listing);
    return status == HX_OK || status == HX_EXISTS ? HX_FAIL(HX_EXISTS, "etcd's keys are being rebuilt") : status;
}
