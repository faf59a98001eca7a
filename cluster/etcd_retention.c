#include "cluster/etcd_retention.h"

#include "cluster/deletes/delete_log_trim.h"
#include "cluster/rebuild/epoch_close.h"
#include "cluster/records/keys.h"

/* docs/guides/pool.md states both. */
enum { OWN_HISTORY_MS = 20 * 1000, SHARED_HISTORY_MS = 60 * 60 * 1000 };
/* All members hear of each one's writes, so a large pool makes them less often. */
enum { PERIOD_MS = 2000, PERIOD_MS_PER_MEMBER = 50 };

/* A compaction is of all of etcd's keys, so where others have some, they keep an hour's. */

static hx_status compact(hx_cluster *cluster, hx_retention *state)
{
    if (hx_now_ns() < state->next_compaction_ns)
        return HX_OK;
    int64_t lease_ms = hx_node_lease_ms(&cluster->node);
    state->next_compaction_ns = hx_deadline_in_ms(HX_MIN(2 * lease_ms, OWN_HISTORY_MS));
    hx_etcd_list now;
    HX_TRY(hx_etcd_read(cluster->node.etcd, &(hx_etcd_query){HX_POOL_KEY, .freshness = HX_FRESH}, &now));
    int64_t revision = now.revision, old = state->noted_revision;
    hx_etcd_list_free(&now);
    bool is_due = old && old != state->compacted_revision && old <= revision;
    if (is_due && hx_ms_since(state->noted_ns) < SHARED_HISTORY_MS && hx_etcd_is_shared(cluster->node.etcd))
        return HX_OK;
    state->noted_revision = revision;
    state->noted_ns = hx_now_ns();
    if (!is_due)
        return HX_OK;
    if (hx_etcd_compact(cluster->node.etcd, old) != HX_OK)
        return HX_FAIL(HX_IO, "cannot compact etcd, so see that it has --auto-compaction-retention: %s",
                       hx_last_error());
    state->compacted_revision = old;
    return HX_OK;
}

hx_status hx_retention_run(hx_cluster *cluster, hx_retention *state)
{
    if (hx_now_ns() < state->next_ns || !hx_etcd_is_up(cluster->node.etcd))
        return HX_OK;
    hx_view *view = hx_view_take(cluster->members);
    bool leads = view->count && view->self == 0;
    state->next_ns = hx_deadline_in_ms(PERIOD_MS + (int64_t)view->count * PERIOD_MS_PER_MEMBER);
    hx_view_release(view);
    /* First, as an etcd that has reached its quota takes no writes. */
    hx_error failure;
    hx_error_save(&failure, leads ? compact(cluster, state) : HX_OK);
    HX_TRY(hx_delete_log_trim(cluster->deletes, leads));
    HX_TRY(leads ? hx_epoch_close_if_due(&cluster->node) : HX_OK);
    return hx_error_restore(&failure);
}
