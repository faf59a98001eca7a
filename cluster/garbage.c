#include "cluster/garbage.h"

#include "base/hex.h"
#include "cluster/epoch.h"
#include "cluster/ledger.h"
#include "cluster/pool_record.h"
#include "cluster/records.h"
#include "cluster/roster.h"
#include "cluster/runs.h"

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
} abandoned;

void hx_garbage_give_up(hx_cluster *cluster, const hx_etcd_key *pending)
{
    hx_etcd_change removal = {pending->text, .removes = true};
    if (hx_etcd_is_up(cluster->etcd) && hx_etcd_commit(cluster->etcd, NULL, 0, &removal, 1) == HX_OK)
        return;
    abandoned *entry = malloc(sizeof *entry);
    if (!entry)
        return;
    *entry = (abandoned){cluster->abandoned, *pending};
    while (!atomic_compare_exchange_weak(&cluster->abandoned, &entry->next, entry))
        continue;
}

void hx_garbage_retry(hx_cluster *cluster, bool tries)
{
    for (abandoned *entry = atomic_exchange(&cluster->abandoned, NULL), *next; entry; entry = next) {
        next = entry->next;
        if (tries)
            hx_garbage_give_up(cluster, &entry->key);
        free(entry);
    }
}

hx_status hx_garbage_is_named(hx_cluster *cluster, const hx_portion_state *state, hx_freshness freshness,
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

hx_status hx_garbage_check_pool(hx_cluster *cluster)
{
    hx_etcd_list found;
    HX_TRY(hx_record_read(cluster, "check the pool", HX_POOL_KEY, &found));
    bool same = hx_pool_record_id(&found) == cluster->pool_id;
    hx_etcd_list_free(&found);
    return same ? HX_OK : HX_FAIL(HX_IO, HX_POOL_LOST);
}

typedef enum verdict { UNWANTED, PENDING, NAMED } verdict;

/* Pending first: one transaction turns that into a name. */
static hx_status judge(hx_cluster *cluster, const hx_portion_state *state, hx_freshness freshness, verdict *verdict_out)
{
    hx_etcd_list found;
    hx_etcd_key pending = hx_pending_key(&state->key);
    HX_TRY(hx_etcd_read(cluster->etcd, &(hx_etcd_query){pending.text, .freshness = freshness}, &found));
    bool is_pending = found.count > 0, named = false;
    hx_etcd_list_free(&found);
    if (!is_pending)
        HX_TRY(hx_garbage_is_named(cluster, state, freshness, &named));
    *verdict_out = is_pending ? PENDING : named ? NAMED : UNWANTED;
    return HX_OK;
}

static hx_status drop_with_blocks(hx_cluster *cluster, const hx_portion_state *state, hx_debt debt)
{
    hx_manifest manifest = {0};
    hx_chain *chain = NULL;
    hx_key *keys = NULL;
    bool listed = hx_portion_manifest(cluster, &state->key, false, &manifest) == HX_OK &&
                  hx_manifest_open(cluster, &manifest, &chain) == HX_OK &&
                  hx_run_list_keys(cluster, chain, 0, &keys) == HX_OK;
    hx_status status = hx_portion_drop(cluster, &state->key);
    if (status == HX_OK && listed) {
        hx_key_list list = {state->tenant, state->info.namespace_name, true, keys, hx_chain_blocks(chain)};
        status = hx_owned_delete(cluster->store, &list, debt == HX_OWES_PURGE, hx_deadline_in_ms(DISK_MS), NULL);
    }
    free(keys);
    hx_chain_free(chain);
    hx_manifest_free(&manifest);
    return status;
}

typedef struct scope {
    const char *tenant, *name; /* may be NULL */
    hx_debt debt;
    bool with_blocks;
    hx_debt missed; /* what is due to the blocks of a context whose delete has not been applied */
} scope;

static bool is_doubted(const hx_portion_state *state, const scope *sweep)
{
    return sweep->name && !strcmp(state->info.name, sweep->name) && !strcmp(state->tenant, sweep->tenant);
}

static bool concerns(const hx_portion_state *state, const void *context)
{
    const scope *sweep = context;
    return !sweep->debt ||
           (!strcmp(state->tenant, sweep->tenant) && (!sweep->name || !state->seen_named || is_doubted(state, sweep)));
}

/* After a rebuild, a member that is still away may know that this put was committed. */
static bool may_yet_be_named(hx_cluster *cluster, const hx_portion_state *state)
{
    hx_epoch epoch = hx_epoch_now(cluster);
    return epoch.is_open && !state->seen_named && state->info.created_unix_ms < (int64_t)epoch.id &&
           !cluster->draining && hx_roster_awaits_member(cluster);
}

/* Whether its name has gone, by a delete that this member may have yet to apply. */
static bool awaits_delete(hx_cluster *cluster, const hx_portion_state *state)
{
    hx_etcd_list found = {0};
    hx_etcd_key name = hx_etcd_key_of(HX_CONTEXT_KEYS, state->tenant, state->info.name);
    (void)hx_etcd_read(cluster->etcd, &(hx_etcd_query){name.text, .freshness = HX_MIRRORED}, &found);
    bool is_gone = !found.count;
    hx_etcd_list_free(&found);
    hx_ledger_refresh(cluster);
    return is_gone && hx_ledger_await(cluster, state->tenant, 0, 0) != HX_OK;
}

static hx_status collect(hx_cluster *cluster, const hx_portion_state *state, const scope *sweep)
{
    verdict found = UNWANTED;
    if (!is_doubted(state, sweep))
        HX_TRY(judge(cluster, state, HX_MIRRORED, &found));
    if (found == UNWANTED)
        HX_TRY(judge(cluster, state, HX_FRESH, &found));
    if (found != UNWANTED) {
        hx_portion_note(cluster, &state->key, found == NAMED, found == PENDING ? sweep->debt : HX_OWES_NOTHING);
        return HX_OK;
    }
    HX_TRY(hx_garbage_check_pool(cluster));
    bool is_deleted = sweep->debt && is_doubted(state, sweep);
    if (is_deleted && sweep->with_blocks)
        return drop_with_blocks(cluster, state, sweep->debt);
    if (state->debt && !state->seen_named)
        return drop_with_blocks(cluster, state, state->debt);
    if (!is_deleted && may_yet_be_named(cluster, state)) {
        hx_portion_note_orphan(cluster, &state->key);
        return HX_OK;
    }
    if (sweep->debt || !awaits_delete(cluster, state))
        return hx_portion_drop(cluster, &state->key);
    if (sweep->missed && !strcmp(state->tenant, sweep->tenant))
        return drop_with_blocks(cluster, state, sweep->missed);
    cluster->changes++; /* the delete may need the manifest, so it is looked at again later */
    return HX_OK;
}

static hx_status collect_all(hx_cluster *cluster, scope sweep)
{
    hx_portion_state *states;
    size_t count;
    HX_TRY(hx_portions_list(cluster, concerns, &sweep, &states, &count));
    hx_status status = HX_OK;
    for (size_t i = 0; status == HX_OK && i < count; i++)
        status = collect(cluster, &states[i], &sweep);
    free(states);
    return status;
}

hx_status hx_garbage_collect(hx_cluster *cluster, const char *tenant, const char *name)
{
    return collect_all(cluster, (scope){tenant, name, .debt = HX_OWES_NOTHING});
}

hx_status hx_garbage_collect_missed(hx_cluster *cluster, const char *tenant, bool purge)
{
    return collect_all(cluster, (scope){tenant, .missed = purge ? HX_OWES_PURGE : HX_OWES_DELETE});
}

hx_status hx_garbage_collect_deleted(hx_cluster *cluster, const char *tenant, const char *name, bool purge,
                                     bool with_blocks)
{
    return collect_all(cluster,
                       (scope){tenant, name, purge ? HX_OWES_PURGE : HX_OWES_DELETE, .with_blocks = with_blocks});
}
