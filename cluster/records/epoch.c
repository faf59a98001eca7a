#include "cluster/records/epoch.h"

#include "cluster/records/records.h"

#include <inttypes.h>
#include <stdio.h>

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

hx_epoch hx_epoch_now(const hx_node *node)
{
    hx_etcd_list found = {0};
    (void)hx_etcd_read(node->etcd, &(hx_etcd_query){HX_EPOCH_KEY, .freshness = HX_MIRRORED}, &found);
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
