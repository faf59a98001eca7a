#include "cluster/contexts/manifest_gc.h"

#include "base/hex.h"
#include "cluster/data/shards.h"
#include "cluster/membership/delete_tracker.h"
#include "cluster/membership/roster.h"
#include "cluster/records/epoch.h"
#include "cluster/records/pool_record.h"
#include "cluster/records/records.h"

enum { DISK_MS = 60 * 1000 };

hx_etcd_key hx_pending_key(const hx_key *manifest_key)
{
    hx_etcd_key key = {HX_PENDING_KEYS};
    hx_hex_format(manifest_key->bytes, HX_KEY_BYTES, key.text + strlen(HX_PENDING_KEYS));
    return key;
}

typedef struct hx_abandoned {
    struct hx_abandoned *next;
    hx_etcd_key key;
} abandoned_key;

void hx_manifest_gc_give_up(hx_cluster *cluster, const hx_etcd_key *pending)
{
    hx_etcd_change removal = {pending->text, .removes = true};
    if (hx_etcd_is_up(cluster->etcd) && hx_etcd_commit(cluster->etcd, NULL, 0, &removal, 1) == HX_OK)
        return;
    abandoned_key *entry = malloc(sizeof *entry);
    if (!entry)
        return;
    *entry = (abandoned_key){cluster->abandoned, *pending};
    while (!atomic_compare_exchange_weak(&cluster->abandoned, &entry->next, entry))
        continue;
}

void hx_manifest_gc_retry(hx_cluster *cluster, bool tries)
{
    for (abandoned_key *entry = atomic_exchange(&cluster->abandoned, NULL), *next; entry; entry = next) {
        next = entry->next;
        if (tries)
            hx_manifest_gc_give_up(cluster, &entry->key);
        free(entry);
    }
}

hx_status hx_manifest_gc_is_named(hx_cluster *cluster, const hx_replica_state *state, hx_freshness freshness,
                                  bool *named_out)
{
    hx_etcd_list found;
    hx_etcd_key name = hx_etcd_key_of(HX_CONTEXT_KEYS, state->tenant, state->info.name);
    HX_TRY(hx_etcd_read(cluster->etcd, &(hx_etcd_query){name.text, .freshness = freshness}, &found));
    *named_out = found.count && found.entries->value.size == HX_KEY_BYTES &&
                 !memcmp(found.entries->value.bytes, state->key.bytes, HX_KEY_BYTES);
    hx_etcd_list_free(&found);
    return HX_OK;
}

hx_status hx_manifest_gc_check_pool(hx_cluster *cluster)
{
    hx_etcd_list found;
    HX_TRY(hx_record_read(cluster, "check the pool", HX_POOL_KEY, &found));
    bool same = hx_pool_record_id(&found) == cluster->pool_id;
    hx_etcd_list_free(&found);
    return same ? HX_OK : HX_FAIL(HX_IO, HX_POOL_LOST);
}

typedef enum manifest_use { UNWANTED, PENDING, NAMED } manifest_use;

/* Pending first: one transaction turns that into a name. */
static hx_status find_use(hx_cluster *cluster, const hx_replica_state *state, hx_freshness freshness,
                          manifest_use *use_out)
{
    hx_etcd_list found;
    hx_etcd_key pending = hx_pending_key(&state->key);
    HX_TRY(hx_etcd_read(cluster->etcd, &(hx_etcd_query){pending.text, .freshness = freshness}, &found));
    bool is_pending = found.count > 0, named = false;
    hx_etcd_list_free(&found);
    if (!is_pending)
        HX_TRY(hx_manifest_gc_is_named(cluster, state, freshness, &named));
    *use_out = is_pending ? PENDING : named ? NAMED : UNWANTED;
    return HX_OK;
}

static hx_status drop_with_blocks(hx_cluster *cluster, const hx_replica_state *state, hx_deferred_delete deferred)
{
    hx_manifest manifest = {0};
    hx_chain *chain = NULL;
    hx_key *keys = NULL;
    bool listed = hx_replica_manifest(cluster, &state->key, false, &manifest) == HX_OK &&
                  hx_manifest_open(cluster, &manifest, &chain) == HX_OK &&
                  hx_shard_list_keys(cluster, chain, 0, &keys) == HX_OK;
    hx_status status = hx_replica_drop(cluster, &state->key);
    if (status == HX_OK && listed) {
        hx_key_list list = {state->tenant, state->info.namespace_name, true, keys, hx_chain_blocks(chain)};
        status = hx_store_delete_keys(cluster->store, &list, deferred == HX_DEFERRED_PURGE, hx_deadline_in_ms(DISK_MS),
                                      NULL);
    }
    free(keys);
    hx_chain_free(chain);
    hx_manifest_free(&manifest);
    return status;
}

typedef struct gc_scope {
    const char *tenant, *name; /* may be NULL */
    hx_deferred_delete deferred;
    bool with_blocks;
    hx_deferred_delete missed; /* what is due to the blocks of a context whose delete has not been applied */
} gc_scope;

static bool is_named_in(const hx_replica_state *state, const gc_scope *scope)
{
    return scope->name && !strcmp(state->info.name, scope->name) && !strcmp(state->tenant, scope->tenant);
}

static bool concerns(const hx_replica_state *state, const void *context)
{
    const gc_scope *scope = context;
    return !scope->deferred ||
           (!strcmp(state->tenant, scope->tenant) && (!scope->name || !state->seen_named || is_named_in(state, scope)));
}

/* After a rebuild, a member that is still away may know that this put was committed. */
static bool may_yet_be_named(hx_cluster *cluster, const hx_replica_state *state)
{
    hx_epoch epoch = hx_epoch_now(cluster);
    return epoch.is_open && !state->seen_named && state->info.created_unix_ms < (int64_t)epoch.id &&
           !cluster->draining && hx_roster_awaits_member(cluster);
}

/* Whether its name has gone, by a delete that this member may have yet to apply. */
static bool awaits_delete(hx_cluster *cluster, const hx_replica_state *state)
{
    hx_etcd_list found = {0};
    hx_etcd_key name = hx_etcd_key_of(HX_CONTEXT_KEYS, state->tenant, state->info.name);
    (void)hx_etcd_read(cluster->etcd, &(hx_etcd_query){name.text, .freshness = HX_MIRRORED}, &found);
    bool is_gone = !found.count;
    hx_etcd_list_free(&found);
    hx_delete_tracker_refresh(cluster);
    return is_gone && hx_delete_tracker_await(cluster, state->tenant, 0, 0) != HX_OK;
}

static hx_status collect(hx_cluster *cluster, const hx_replica_state *state, const gc_scope *scope)
{
    manifest_use found = UNWANTED;
    if (!is_named_in(state, scope))
        HX_TRY(find_use(cluster, state, HX_MIRRORED, &found));
    if (found == UNWANTED)
        HX_TRY(find_use(cluster, state, HX_FRESH, &found));
    if (found != UNWANTED) {
        hx_replica_note(cluster, &state->key, found == NAMED, found == PENDING ? scope->deferred : HX_DEFERRED_NONE);
        return HX_OK;
    }
    HX_TRY(hx_manifest_gc_check_pool(cluster));
    bool is_deleted = scope->deferred && is_named_in(state, scope);
    if (is_deleted && scope->with_blocks)
        return drop_with_blocks(cluster, state, scope->deferred);
    if (state->deferred && !state->seen_named)
        return drop_with_blocks(cluster, state, state->deferred);
    if (!is_deleted && may_yet_be_named(cluster, state)) {
        hx_replica_note_orphan(cluster, &state->key);
        return HX_OK;
    }
    if (scope->deferred || !awaits_delete(cluster, state))
        return hx_replica_drop(cluster, &state->key);
    if (scope->missed && !strcmp(state->tenant, scope->tenant))
        return drop_with_blocks(cluster, state, scope->missed);
    cluster->changes++; /* the delete may need the manifest, so it is looked at again later */
    return HX_OK;
}

static hx_status collect_all(hx_cluster *cluster, gc_scope scope)
{
    hx_replica_state *states;
    size_t count;
    HX_TRY(hx_local_replicas_list(cluster, concerns, &scope, &states, &count));
    hx_status status = HX_OK;
    for (size_t i = 0; status == HX_OK && i < count; i++)
        status = collect(cluster, &states[i], &scope);
    free(states);
    return status;
}

hx_status hx_manifest_gc_collect(hx_cluster *cluster, const char *tenant, const char *name)
{
    return collect_all(cluster, (gc_scope){tenant, name, .deferred = HX_DEFERRED_NONE});
}

hx_status hx_manifest_gc_collect_missed(hx_cluster *cluster, const char *tenant, bool purge)
{
    return collect_all(cluster, (gc_scope){tenant, .missed = purge ? HX_DEFERRED_PURGE : HX_DEFERRED_DELETE});
}

hx_status hx_manifest_gc_collect_deleted(hx_cluster *cluster, const char *tenant, const char *name, bool purge,
                                         bool with_blocks)
{
    return collect_all(
        cluster, (gc_scope){tenant, name, purge ? HX_DEFERRED_PURGE : HX_DEFERRED_DELETE, .with_blocks = with_blocks});
}
