#include "cluster/rebuild/epoch_close.h"

#include "cluster/membership/roster.h"
#include "cluster/records/epoch.h"
#include "cluster/records/transaction.h"

/* The first copy may not know of every member, so an epoch stays open for a while in any case. docs/guides/pool.md
 * states both. */
enum { MIN_OPEN_MS = 24 * 60 * 60 * 1000, MAX_MARKS = 100 * 1000 };

static hx_status close_if_due(const hx_node *node, const hx_etcd_list *record, size_t mark_count)
{
    hx_epoch epoch = hx_epoch_of(record);
    bool is_complete = hx_unix_ms() - (int64_t)epoch.id >= MIN_OPEN_MS && !hx_roster_awaits_member(node);
    if (!epoch.is_open || !epoch.is_rebuilt || !(is_complete || mark_count > MAX_MARKS))
        return HX_OK;
    epoch.is_open = false;
    hx_etcd_condition unchanged[] = {{HX_EPOCH_KEY, record->entries->revision}, {HX_REBUILDER_KEY, 0}};
    hx_etcd_change change = {.key = HX_EPOCH_KEY};
    HX_TRY(hx_epoch_pack(epoch, &change.value));
    hx_status status = hx_etcd_commit(node->etcd, unchanged, HX_COUNT(unchanged), &change, 1);
    free((void *)change.value.bytes);
    return status == HX_EXISTS ? HX_OK : status;
}

/* Those of a later epoch belong to a rebuild that is just beginning. */
static hx_status remove_old_marks(const hx_node *node, hx_epoch epoch, const hx_etcd_list *marks)
{
    epoch.id += !epoch.is_open;
    hx_etcd_key first_kept = hx_epoch_mark_of(epoch, "");
    hx_etcd_list old = {.entries = marks->entries};
    while (old.count < marks->count && strcmp(marks->entries[old.count].key, first_kept.text) < 0)
        old.count++;
    return hx_keys_remove_all(node, &old);
}

hx_status hx_epoch_close_if_due(const hx_node *node)
{
    hx_etcd_list record, marks = {0};
    HX_TRY(hx_etcd_read(node->etcd, &(hx_etcd_query){HX_EPOCH_KEY, .freshness = HX_MIRRORED}, &record));
    hx_status status =
        hx_etcd_read(node->etcd, &(hx_etcd_query){HX_CHANGED_KEYS, HX_MIRRORED, .is_prefix = true}, &marks);
    if (status == HX_OK)
        status = close_if_due(node, &record, marks.count);
    if (status == HX_OK)
        status = remove_old_marks(node, hx_epoch_of(&record), &marks);
    hx_etcd_list_free(&marks);
    hx_etcd_list_free(&record);
    return status;
}
