#include "cluster/records/epoch.h"

#include "cluster/membership/roster.h"
#include "cluster/records/records.h"

/* The first copy may not know of every member, so an epoch stays open for a while in any case. docs/pool.md states
 * both. */
enum { MIN_OPEN_MS = 24 * 60 * 60 * 1000, MAX_MARKS = 100 * 1000 };

hx_epoch hx_epoch_of(const hx_etcd_list *keys)
{
    const hx_etcd_entry *entry = hx_etcd_list_find(keys, HX_EPOCH_KEY);
    Helixkv__Internal__EpochRecord *record =
        entry ? hx_record_unpack(&helixkv__internal__epoch_record__descriptor, entry->value) : NULL;
    if (!record)
        return (hx_epoch){0};
    hx_epoch epoch = {record->id, record->source_epoch, record->source_progress, record->rebuilt, !record->closed};
    hx_message_free(&record->base);
    return epoch;
}

hx_epoch hx_epoch_now(hx_cluster *cluster)
{
    hx_etcd_list found = {0};
    (void)hx_etcd_read(cluster->etcd, &(hx_etcd_query){HX_EPOCH_KEY, .freshness = HX_MIRRORED}, &found);
    hx_epoch epoch = hx_epoch_of(&found);
    hx_etcd_list_free(&found);
    return epoch;
}

hx_status hx_epoch_pack(hx_epoch epoch, hx_span *bytes_out)
{
    Helixkv__Internal__EpochRecord record = HELIXKV__INTERNAL__EPOCH_RECORD__INIT;
    record.id = epoch.id;
    record.source_epoch = epoch.source_epoch;
    record.source_progress = epoch.source_progress;
    record.rebuilt = epoch.is_rebuilt;
    record.closed = !epoch.is_open;
    return hx_record_pack(&record.base, bytes_out);
}

bool hx_epoch_merges(const char *key)
{
    return hx_etcd_key_is(HX_CONTEXT_KEYS, key) || hx_etcd_key_is(HX_NAMESPACE_KEYS, key) ||
           hx_etcd_key_is(HX_ROSTER_KEYS, key);
}

hx_etcd_key hx_epoch_mark_of(hx_epoch epoch, const char *key)
{
    hx_etcd_key mark;
    snprintf(mark.text, sizeof mark.text, HX_CHANGED_KEYS "%016" PRIx64 "/%.*s", epoch.id, (int)sizeof mark.text - 32,
             key);
    return mark;
}

static hx_status close_if_due(hx_cluster *cluster, const hx_etcd_list *record, size_t mark_count)
{
    hx_epoch epoch = hx_epoch_of(record);
    bool is_complete = hx_unix_ms() - (int64_t)epoch.id >= MIN_OPEN_MS && !hx_roster_awaits_member(cluster);
    if (!epoch.is_open || !epoch.is_rebuilt || !(is_complete || mark_count > MAX_MARKS))
        return HX_OK;
    epoch.is_open = false;
    hx_etcd_condition unchanged[] = {{HX_EPOCH_KEY, record->entries->revision}, {HX_REBUILDER_KEY, 0}};
    hx_etcd_change change = {.key = HX_EPOCH_KEY};
    HX_TRY(hx_epoch_pack(epoch, &change.value));
    hx_status status = hx_etcd_commit(cluster->etcd, unchanged, HX_COUNT(unchanged), &change, 1);
    free((void *)change.value.bytes);
    return status == HX_EXISTS ? HX_OK : status;
}

/* Those of a later epoch belong to a rebuild that is just beginning. */
static hx_status remove_old_marks(hx_cluster *cluster, hx_epoch epoch, const hx_etcd_list *marks)
{
    epoch.id += !epoch.is_open;
    hx_etcd_key first_kept = hx_epoch_mark_of(epoch, "");
    hx_etcd_list old = {.entries = marks->entries};
    while (old.count < marks->count && strcmp(marks->entries[old.count].key, first_kept.text) < 0)
        old.count++;
    return hx_record_remove_all(cluster, &old);
}

hx_status hx_epoch_tidy(hx_cluster *cluster)
{
    hx_etcd_list record, marks = {0};
    HX_TRY(hx_etcd_read(cluster->etcd, &(hx_etcd_query){HX_EPOCH_KEY, .freshness = HX_MIRRORED}, &record));
    hx_status status =
        hx_etcd_read(cluster->etcd, &(hx_etcd_query){HX_CHANGED_KEYS, HX_MIRRORED, .is_prefix = true}, &marks);
    if (status == HX_OK)
        status = close_if_due(cluster, &record, marks.count);
    if (status == HX_OK)
        status = remove_old_marks(cluster, hx_epoch_of(&record), &marks);
    hx_etcd_list_free(&marks);
    hx_etcd_list_free(&record);
    return status;
}
