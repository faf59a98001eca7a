#include "cluster/contexts/manifest_gc.h"

#include "cluster/data/shards.h"
#include "cluster/membership/roster.h"
#include "cluster/records/epoch.h"

enum { DISK_MS = 60 * 1000 };

typedef struct abandoned_key {
    struct abandoned_key *next;
    hx_etcd_key key;
} abandoned_key;

struct hx_manifest_gc {
    const hx_node *node;
    hx_members *members;
    hx_delete_tracker *tracker;
    hx_local_replicas *replicas;
    _Atomic(abandoned_key *) abandoned; /* pending keys that could not be removed yet */
    hx_counter postponed;               /* times that a replica was left for a later pass */
    uint64_t seen_events;               /* the background thread's */
};

hx_status hx_manifest_gc_open(const hx_node *node, hx_members *members, hx_delete_tracker *tracker,
                              hx_local_replicas *replicas, hx_manifest_gc **gc_out)
{
    hx_manifest_gc *gc = malloc(sizeof *gc);
    if (!gc)
        return HX_OUT_OF_MEMORY();
    *gc = (hx_manifest_gc){.node = node, .members = members, .tracker = tracker, .replicas = replicas};
    *gc_out = gc;
    return HX_OK;
}

void hx_manifest_gc_close(hx_manifest_gc *gc)
{
    for (abandoned_key *entry = gc ? gc->abandoned : NULL, *next; entry; entry = next) {
        next = entry->next;
        free(entry);
    }
    free(gc);
}

void hx_manifest_gc_abandon(hx_manifest_gc *gc, const hx_etcd_key *pending)
{
    hx_etcd_change removal = {pending->text, .removes = true};
    if (hx_etcd_is_up(gc->node->etcd) && hx_etcd_commit(gc->node->etcd, NULL, 0, &removal, 1) == HX_OK)
        return;
    abandoned_key *entry = malloc(sizeof *entry);
    if (!entry)
        return;
    *entry = (abandoned_key){gc->abandoned, *pending};
    while (!atomic_compare_exchange_weak(&gc->abandoned, &entry->next, entry))
        continue;
}

static void retry_abandoned(hx_manifest_gc *gc)
{
    for (abandoned_key *entry = atomic_exchange(&gc->abandoned, NULL), *next; entry; entry = next) {
        next = entry->next;
        hx_manifest_gc_abandon(gc, &entry->key);
        free(entry);
    }
}

hx_status hx_replica_is_named(const hx_node *node, const hx_replica_state *state, hx_freshness freshness,
                              bool *named_out)
{
    hx_etcd_list found;
    hx_etcd_key name = hx_etcd_key_of(HX_CONTEXT_KEYS, state->tenant, state->info.name);
    HX_TRY(hx_etcd_read(node->etcd, &(hx_etcd_query){name.text, .freshness = freshness}, &found));
    *named_out = found.count && found.entries->value.size == HX_KEY_BYTES &&
                 !memcmp(found.entries->value.bytes, state->key.bytes, HX_KEY_BYTES);
    hx_etcd_list_free(&found);
    return HX_OK;
}

typedef enum manifest_use { UNWANTED, PENDING, NAMED } manifest_use;

/* Pending first: one transaction turns that into a name. */
static hx_status find_use(hx_manifest_gc *gc, const hx_replica_state *state, hx_freshness freshness,
                          manifest_use *use_out)
{
    hx_etcd_list found;
    hx_etcd_key pending = hx_pending_key(&state->key);
    HX_TRY(hx_etcd_read(gc->node->etcd, &(hx_etcd_query){pending.text, .freshness = freshness}, &found));
    bool is_pending = found.count > 0, named = false;
    hx_etcd_list_free(&found);
    if (!is_pending)
        HX_TRY(hx_replica_is_named(gc->node, state, freshness, &named));
    *use_out = is_pending ? PENDING : named ? NAMED : UNWANTED;
    return HX_OK;
}

static hx_status drop_with_blocks(hx_manifest_gc *gc, const hx_replica_state *state, hx_deferred_delete deferred)
{
    hx_manifest manifest = {0};
    hx_chain *chain = NULL;
    hx_key *keys = NULL;
    bool opened = hx_replica_manifest(gc->replicas, &state->key, false, &manifest) == HX_OK &&
                  hx_manifest_open(gc->node->store, &manifest, &chain) == HX_OK;
    hx_range steps = {0, opened ? (uint32_t)hx_prefix_blocks(hx_chain_steps(chain)) : 0};
    bool listed = opened && hx_shard_list_keys(chain, steps, &keys) == HX_OK;
    hx_status status = hx_replica_drop(gc->replicas, &state->key);
    if (status == HX_OK && listed) {
        hx_key_list list = hx_shard_key_list(chain, steps, keys);
        status = hx_store_delete_keys(gc->node->store, &list, deferred == HX_DEFERRED_PURGE, hx_deadline_in_ms(DISK_MS),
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

static bool has_scope_name(const hx_replica_state *state, const gc_scope *scope)
{
    return scope->name && !strcmp(state->info.name, scope->name) && !strcmp(state->tenant, scope->tenant);
}

static bool concerns(const hx_replica_state *state, const void *context)
{
    const gc_scope *scope = context;
    return !scope->deferred || (!strcmp(state->tenant, scope->tenant) &&
                                (!scope->name || !state->seen_named || has_scope_name(state, scope)));
}

/* After a rebuild, a member that is still away may know that this put was committed. */
static bool may_yet_be_named(hx_manifest_gc *gc, const hx_replica_state *state)
{
    hx_epoch epoch = hx_epoch_now(gc->node);
    return epoch.is_open && !state->seen_named && state->info.created_unix_ms < (int64_t)epoch.id &&
           !hx_members_is_draining(gc->members) && hx_roster_awaits_member(gc->node);
}

/* Whether its name has gone, by a delete that this member may have yet to apply. */
static bool awaits_delete(hx_manifest_gc *gc, const hx_replica_state *state)
{
    hx_etcd_list found = {0};
    hx_etcd_key name = hx_etcd_key_of(HX_CONTEXT_KEYS, state->tenant, state->info.name);
    (void)hx_etcd_read(gc->node->etcd, &(hx_etcd_query){name.text, .freshness = HX_MIRRORED}, &found);
    bool is_gone = !found.count;
    hx_etcd_list_free(&found);
    hx_delete_tracker_refresh(gc->tracker);
    return is_gone && hx_delete_tracker_await(gc->tracker, state->tenant, 0, 0) != HX_OK;
}

static hx_status collect(hx_manifest_gc *gc, const hx_replica_state *state, const gc_scope *scope)
{
    manifest_use found = UNWANTED;
    if (!has_scope_name(state, scope))
        HX_TRY(find_use(gc, state, HX_MIRRORED, &found));
    if (found == UNWANTED)
        HX_TRY(find_use(gc, state, HX_FRESH, &found));
    if (found != UNWANTED) {
        hx_replica_note(gc->replicas, &state->key, found == NAMED,
                        found == PENDING ? scope->deferred : HX_DEFERRED_NONE);
        return HX_OK;
    }
    HX_TRY(hx_pool_record_check_present(gc->node));
    bool is_deleted = scope->deferred && has_scope_name(state, scope);
    if (is_deleted && scope->with_blocks)
        return drop_with_blocks(gc, state, scope->deferred);
    if (state->deferred && !state->seen_named)
        return drop_with_blocks(gc, state, state->deferred);
    if (!is_deleted && may_yet_be_named(gc, state)) {
        hx_replica_note_orphan(gc->replicas, &state->key);
        return HX_OK;
    }
    if (scope->deferred || !awaits_delete(gc, state))
        return hx_replica_drop(gc->replicas, &state->key);
    if (scope->missed && !strcmp(state->tenant, scope->tenant))
        return drop_with_blocks(gc, state, scope->missed);
    gc->postponed++; /* the delete may need the manifest, so it is looked at again later */
    return HX_OK;
}

static hx_status collect_all(hx_manifest_gc *gc, gc_scope scope)
{
    hx_replica_state *states;
    size_t count;
    HX_TRY(hx_local_replicas_list(gc->replicas, concerns, &scope, &states, &count));
    hx_status status = HX_OK;
    for (size_t i = 0; status == HX_OK && i < count; i++)
        status = collect(gc, &states[i], &scope);
    free(states);
    return status;
}

hx_status hx_manifest_gc_collect(hx_manifest_gc *gc, const char *tenant, const char *name)
{
    return collect_all(gc, (gc_scope){tenant, name, .deferred = HX_DEFERRED_NONE});
}

hx_status hx_manifest_gc_collect_missed(hx_manifest_gc *gc, const char *tenant, bool purge)
{
    return collect_all(gc, (gc_scope){tenant, .missed = purge ? HX_DEFERRED_PURGE : HX_DEFERRED_DELETE});
}

hx_status hx_manifest_gc_collect_deleted(hx_manifest_gc *gc, const char *tenant, const char *name, bool purge,
                                         bool with_blocks)
{
    return collect_all(
        gc, (gc_scope){tenant, name, purge ? HX_DEFERRED_PURGE : HX_DEFERRED_DELETE, .with_blocks = with_blocks});
}

hx_status hx_manifest_gc_run(hx_manifest_gc *gc, uint64_t etcd_changes)
{
    uint64_t events = etcd_changes + hx_local_replicas_additions(gc->replicas) + gc->postponed;
    if (!hx_etcd_is_up(gc->node->etcd))
        return HX_OK;
    retry_abandoned(gc);
    if (events != gc->seen_events)
        HX_TRY(hx_manifest_gc_collect(gc, NULL, NULL));
    gc->seen_events = events;
    return HX_OK;
}
