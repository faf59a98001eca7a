#include "cluster/deletes/delete_log_trim.h"

#include "cluster/deletes/private.h"
#include "cluster/membership/roster.h"
#include "cluster/records/transaction.h"

/* docs/guides/pool.md states the last two. Below the first, the log also keeps what every member has applied, for those
 * without a data directory. */
#define MIN_LOG_BYTES (4 * HX_MIB)
#define MAX_LOG_BYTES (256 * HX_MIB)
enum { MIN_ENTRY_BYTES = 1024 };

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

static hx_status publish_applied(hx_pool_deletes *deletes)
{
    hx_etcd_key key = hx_etcd_key_of_member(HX_APPLIED_KEYS, deletes->node->id);
    hx_etcd_change change = {.key = key.text};
    hx_etcd_list found = {0};
    HX_TRY(hx_delete_tracker_pack(deletes->tracker, &change.value));
    hx_status status = hx_etcd_read(deletes->node->etcd, &(hx_etcd_query){key.text, .freshness = HX_MIRRORED}, &found);
    if (status == HX_OK && (!found.count || found.entries->value.size != change.value.size ||
                            memcmp(found.entries->value.bytes, change.value.bytes, change.value.size) != 0))
        status = hx_etcd_commit(deletes->node->etcd, NULL, 0, &change, 1);
    hx_etcd_list_free(&found);
    free((void *)change.value.bytes);
    return status;
}

static uint64_t applied_by(hx_pool_deletes *deletes, uint64_t member, const char *log_key)
{
    hx_etcd_key key = hx_etcd_key_of_member(HX_APPLIED_KEYS, member);
    hx_etcd_list found = {0};
    (void)hx_etcd_read(deletes->node->etcd, &(hx_etcd_query){key.text, .freshness = HX_MIRRORED}, &found);
    Helixkv__Internal__NodeRecord *record =
        found.count ? hx_record_unpack(&helixkv__internal__node_record__descriptor, found.entries->value) : NULL;
    uint64_t applied = 0;
    for (size_t i = 0; record && i < record->n_applied; i++) {
        const Helixkv__Internal__Tally *tally = record->applied[i];
        hx_etcd_key count_key = hx_delete_count_key(tally->tenant, tally->purges);
        if (hx_etcd_key_is(hx_delete_log_key(count_key.text, 0).text, log_key))
            applied = tally->count;
    }
    hx_message_free((ProtobufCMessage *)record);
    hx_etcd_list_free(&found);
    return applied;
}

/* Of one count's entries. */
static hx_status trim_part(hx_pool_deletes *deletes, const hx_etcd_list *part, uint64_t min_bytes, uint64_t max_bytes)
{
    hx_roster_entry *members;
    size_t count;
    uint64_t applied = UINT64_MAX, bytes = add_up(part);
    if (bytes <= min_bytes)
        return HX_OK;
    HX_TRY(hx_roster_list(deletes->node, NULL, &members, &count));
    for (size_t i = 0; i < count; i++) {
        uint64_t own = applied_by(deletes, members[i].id, part->entries->key);
        applied = HX_MIN(applied, own);
    }
    free(members);
    hx_etcd_list old = {.entries = part->entries};
    while (old.count + 1 < part->count &&
           bytes > (hx_delete_log_number(&part->entries[old.count]) <= applied ? min_bytes : max_bytes))
        bytes -= cost_of(&part->entries[old.count++]);
    return hx_keys_remove_all(deletes->node, &old);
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

static hx_status trim(hx_pool_deletes *deletes, const hx_etcd_list *log)
{
    size_t part_count;
    uint64_t share = fair_share(log, &part_count);
    for (size_t first = 0; part_count && first < log->count;) {
        hx_etcd_list part = part_at(log, first);
        HX_TRY(trim_part(deletes, &part, MIN_LOG_BYTES / part_count, share));
        first += part.count;
    }
    return HX_OK;
}

hx_status hx_delete_log_trim(hx_pool_deletes *deletes, bool leads)
{
    hx_etcd_list log;
    hx_etcd_query query = {HX_LOG_KEYS, HX_MIRRORED, .is_prefix = true, .only_sizes = true};
    HX_TRY(hx_etcd_read(deletes->node->etcd, &query, &log));
    bool is_long = add_up(&log) > MIN_LOG_BYTES;
    hx_status status = is_long && *deletes->node->dir.text ? publish_applied(deletes) : HX_OK;
    if (status == HX_OK && is_long && leads)
        status = trim(deletes, &log);
    hx_etcd_list_free(&log);
    return status;
}
