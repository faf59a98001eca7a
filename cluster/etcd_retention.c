#include "cluster/etcd_retention.h"

#include "cluster/deletes/delete_log.h"
#include "cluster/membership/delete_tracker.h"
#include "cluster/membership/roster.h"
#include "cluster/records/epoch.h"
#include "cluster/records/records.h"

/* docs/pool.md states all but the last. Below the first, the log also keeps what every member has applied, for those
 * without a data directory. */
#define MIN_LOG_BYTES (4 * HX_MIB)
#define MAX_LOG_BYTES (256 * HX_MIB)
enum { MIN_ENTRY_BYTES = 1024, OWN_HISTORY_MS = 20 * 1000, SHARED_HISTORY_MS = 60 * 60 * 1000 };
/* All members hear of each one's writes, so a large pool makes them less often. */
enum { PERIOD_MS = 2000, PERIOD_MS_PER_MEMBER = 50 };

/* ---- The log */

static uint64_t cost_of(const hx_etcd_entry *entry)
{
    return HX_MAX(entry->value.size, MIN_ENTRY_BYTES);
}

static uint64_t add_up(const hx_etcd_list *log)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < log->count; i++)
        bytes += cost_of(&log->entries[i]);
    return bytes;
}

static hx_status publish_applied(hx_cluster *cluster)
{
    hx_etcd_key key = hx_etcd_key_of_member(HX_APPLIED_KEYS, cluster->id);
    hx_etcd_change change = {.key = key.text};
    hx_etcd_list found = {0};
    HX_TRY(hx_delete_tracker_pack(cluster, &change.value));
    hx_status status = hx_etcd_read(cluster->etcd, &(hx_etcd_query){key.text, .freshness = HX_MIRRORED}, &found);
    if (status == HX_OK && (!found.count || found.entries->value.size != change.value.size ||
                            memcmp(found.entries->value.bytes, change.value.bytes, change.value.size) != 0))
        status = hx_etcd_commit(cluster->etcd, NULL, 0, &change, 1);
    hx_etcd_list_free(&found);
    free((void *)change.value.bytes);
    return status;
}

static uint64_t applied_by(hx_cluster *cluster, uint64_t member, const char *log_key)
{
    hx_etcd_key key = hx_etcd_key_of_member(HX_APPLIED_KEYS, member);
    hx_etcd_list found = {0};
    (void)hx_etcd_read(cluster->etcd, &(hx_etcd_query){key.text, .freshness = HX_MIRRORED}, &found);
    Helixkv__Internal__NodeRecord *record =
        found.count ? hx_record_unpack(&helixkv__internal__node_record__descriptor, found.entries->value) : NULL;
    uint64_t applied = 0;
    for (size_t i = 0; record && i < record->n_applied; i++) {
        const Helixkv__Internal__Tally *tally = record->applied[i];
        hx_etcd_key count_key = hx_etcd_key_of(tally->purges ? HX_PURGE_KEYS : HX_DELETE_KEYS, tally->tenant, "");
        if (hx_etcd_key_is(hx_delete_log_key(count_key.text, 0).text, log_key))
            applied = tally->count;
    }
    hx_message_free((ProtobufCMessage *)record);
    hx_etcd_list_free(&found);
    return applied;
}

/* Of one count's entries. */
static hx_status trim_part(hx_cluster *cluster, const hx_etcd_list *part, uint64_t min_bytes, uint64_t max_bytes)
{
    hx_roster_entry *members;
    size_t count;
    uint64_t applied = UINT64_MAX, bytes = add_up(part);
    if (bytes <= min_bytes)
        return HX_OK;
    HX_TRY(hx_roster_list(cluster, NULL, &members, &count));
    for (size_t i = 0; i < count; i++) {
        uint64_t own = applied_by(cluster, members[i].id, part->entries->key);
        applied = HX_MIN(applied, own);
    }
    free(members);
    hx_etcd_list old = {.entries = part->entries};
    while (old.count + 1 < part->count &&
           bytes > (hx_delete_log_number(&part->entries[old.count]) <= applied ? min_bytes : max_bytes))
        bytes -= cost_of(&part->entries[old.count++]);
    return hx_record_remove_all(cluster, &old);
}

/* The entries of the same count as the one at `first`. */
static hx_etcd_list part_at(const hx_etcd_list *log, size_t first)
{
    const char *key = log->entries[first].key;
    size_t length = (size_t)(strchrnul(key, HX_NAME_SEPARATOR) - key) + 1, end = first + 1;
    while (end < log->count && !strncmp(log->entries[end].key, key, length))
        end++;
    return (hx_etcd_list){log->entries + first, .count = end - first};
}

/* The most that each count may keep for all to fit, so that only the longest lose what a member still needs. */
static uint64_t fair_share(const hx_etcd_list *log, size_t *part_count_out)
{
    for (uint64_t share = MAX_LOG_BYTES;; share -= share / 16) {
        uint64_t kept = 0;
        *part_count_out = 0;
        for (size_t first = 0; first < log->count; ++*part_count_out) {
            hx_etcd_list part = part_at(log, first);
            uint64_t bytes = add_up(&part);
            kept += HX_MIN(bytes, share);
            first += part.count;
        }
        if (kept <= MAX_LOG_BYTES || share < MIN_ENTRY_BYTES)
            return share;
    }
}

static hx_status trim(hx_cluster *cluster, const hx_etcd_list *log)
{
    size_t part_count;
    uint64_t share = fair_share(log, &part_count);
    for (size_t first = 0; part_count && first < log->count;) {
        hx_etcd_list part = part_at(log, first);
        HX_TRY(trim_part(cluster, &part, MIN_LOG_BYTES / part_count, share));
        first += part.count;
    }
    return HX_OK;
}

static hx_status tend_log(hx_cluster *cluster, bool leads)
{
    hx_etcd_list log;
    hx_etcd_query query = {HX_LOG_KEYS, HX_MIRRORED, .is_prefix = true, .only_sizes = true};
    HX_TRY(hx_etcd_read(cluster->etcd, &query, &log));
    bool is_long = add_up(&log) > MIN_LOG_BYTES;
    hx_status status = is_long && *cluster->dir.text ? publish_applied(cluster) : HX_OK;
    if (status == HX_OK && is_long && leads)
        status = trim(cluster, &log);
    hx_etcd_list_free(&log);
    return status;
}

/* ---- etcd's history. A compaction is of all of etcd's keys, so where others have some, they keep an hour's. */

static hx_status compact(hx_cluster *cluster, hx_retention *state)
{
    if (hx_now_ns() < state->next_compaction_ns)
        return HX_OK;
    int64_t lease_ms = hx_cluster_lease_ms(cluster);
    state->next_compaction_ns = hx_deadline_in_ms(HX_MIN(2 * lease_ms, OWN_HISTORY_MS));
    hx_etcd_list now;
    HX_TRY(hx_etcd_read(cluster->etcd, &(hx_etcd_query){HX_POOL_KEY, .freshness = HX_FRESH}, &now));
    int64_t revision = now.revision, old = state->noted_revision;
    hx_etcd_list_free(&now);
    bool is_due = old && old != state->compacted_revision && old <= revision;
    if (is_due && hx_ms_since(state->noted_ns) < SHARED_HISTORY_MS && hx_etcd_is_shared(cluster->etcd))
        return HX_OK;
    state->noted_revision = revision;
    state->noted_ns = hx_now_ns();
    if (!is_due)
        return HX_OK;
    if (hx_etcd_compact(cluster->etcd, old) != HX_OK)
        return HX_FAIL(HX_IO, "cannot compact etcd, so see that it has --auto-compaction-retention: %s",
                       hx_last_error());
    state->compacted_revision = old;
    return HX_OK;
}

hx_status hx_retention_run(hx_cluster *cluster, hx_retention *state)
{
    if (hx_now_ns() < state->next_ns || !hx_etcd_is_up(cluster->etcd))
        return HX_OK;
    hx_view *view = hx_view_take(cluster);
    bool leads = view->count && view->self == 0;
    state->next_ns = hx_deadline_in_ms(PERIOD_MS + (int64_t)view->count * PERIOD_MS_PER_MEMBER);
    hx_view_release(view);
    /* First, as an etcd that has reached its quota takes no writes. */
    hx_error failure;
    hx_error_save(&failure, leads ? compact(cluster, state) : HX_OK);
    HX_TRY(tend_log(cluster, leads));
    HX_TRY(leads ? hx_epoch_tidy(cluster) : HX_OK);
    return hx_error_restore(&failure);
}
