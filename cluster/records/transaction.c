#include "cluster/records/transaction.h"

#include "cluster/records/epoch.h"
#include "cluster/records/records.h"

#include <assert.h>

enum { MAX_STEPS = 8, REBUILD_POLL_MS = 50 };

static hx_status explain(hx_status status, const char *change)
{
    if (status != HX_UNAVAILABLE && status != HX_TIMEOUT)
        return status;
    return HX_FAIL(HX_UNAVAILABLE, "cannot %s while etcd is out of reach; reads go on, so try again later: %s", change,
                   hx_last_error());
}

/* A caller's steps, with those that a rebuild needs. */
typedef struct marked_change {
    const char *change;
    hx_epoch epoch;
    hx_etcd_condition conditions[MAX_STEPS + 2];
    hx_etcd_change changes[3 * MAX_STEPS];
    size_t condition_count, change_count;
    hx_etcd_key marks[2 * MAX_STEPS];
    uint64_t counts[2 * MAX_STEPS]; /* their values */
    size_t mark_count;
} marked_change;

/* `count` is NULL for a name. etcd refuses a transaction that has one key twice. */
static void add_mark(marked_change *all, const char *key, const uint64_t *count)
{
    hx_etcd_key mark = hx_epoch_mark_of(all->epoch, key);
    for (size_t i = 0; i < all->mark_count; i++)
        if (!strcmp(all->marks[i].text, mark.text))
            return;
    size_t place = all->mark_count++;
    all->marks[place] = mark;
    all->counts[place] = count ? *count : 0;
    hx_span value = {(const uint8_t *)&all->counts[place], count ? sizeof *count : 0};
    all->changes[all->change_count++] = (hx_etcd_change){all->marks[place].text, .value = value};
}

/* Only the epoch's first delete marks its count. */
static hx_status mark_count(const hx_node *node, marked_change *all, const char *key)
{
    hx_etcd_list found;
    HX_TRY(hx_keys_read(node, all->change, hx_epoch_mark_of(all->epoch, key).text, &found));
    bool is_marked = found.count > 0;
    hx_etcd_list_free(&found);
    if (is_marked)
        return HX_OK;
    HX_TRY(hx_keys_read(node, all->change, key, &found));
    add_mark(all, key, &(uint64_t){hx_record_count(hx_etcd_list_find(&found, key))});
    hx_etcd_list_free(&found);
    return HX_OK;
}

static hx_status add_marks(const hx_node *node, marked_change *all)
{
    for (size_t i = 0, count = all->change_count; i < count; i++) {
        if (hx_epoch_merges(all->changes[i].key))
            add_mark(all, all->changes[i].key, NULL);
        else if (hx_is_delete_count_key(all->changes[i].key))
            HX_TRY(mark_count(node, all, all->changes[i].key));
    }
    /* A key that the change relies on is marked too, such as the namespace of a new context. */
    for (size_t i = 0; i < all->condition_count; i++)
        if (hx_epoch_merges(all->conditions[i].key))
            add_mark(all, all->conditions[i].key, NULL);
    return HX_OK;
}

/* A change would go unmarked, and be undone, if it came after the listing that starts an epoch and before this node has
 * heard of that epoch. So it is refused while a member rebuilds, and if the mirror's epoch is out of date. */
static hx_status commit_marked(const hx_node *node, marked_change *all)
{
    hx_etcd_list found;
    HX_TRY(hx_etcd_read(node->etcd, &(hx_etcd_query){HX_EPOCH_KEY, .freshness = HX_MIRRORED}, &found));
    all->epoch = hx_epoch_of(&found);
    int64_t epoch_revision = found.count ? found.entries->revision : 0;
    hx_etcd_list_free(&found);
    if (all->epoch.is_open)
        HX_TRY(add_marks(node, all));
    all->conditions[all->condition_count++] = (hx_etcd_condition){HX_REBUILDER_KEY, 0};
    all->conditions[all->condition_count++] = (hx_etcd_condition){HX_EPOCH_KEY, epoch_revision};
    return explain(hx_etcd_commit(node->etcd, all->conditions, all->condition_count, all->changes, all->change_count),
                   all->change);
}

/* After a refusal: HX_EXISTS if one of the caller's conditions was its cause. The rebuild's cannot tell, as the lock
 * may have been released since. */
static hx_status check_conditions(const hx_node *node, const char *change, const hx_etcd_condition *conditions,
                                  size_t count)
{
    for (size_t i = 0; i < count; i++) {
        hx_etcd_list found;
        HX_TRY(hx_keys_read(node, change, conditions[i].key, &found));
        int64_t revision = found.count ? found.entries->revision : 0;
        bool holds = conditions[i].revision == HX_ETCD_PRESENT ? revision > 0 : conditions[i].revision == revision;
        hx_etcd_list_free(&found);
        if (!holds)
            return HX_FAIL(HX_EXISTS, "a key in etcd is not as it was expected to be");
    }
    return HX_OK;
}

hx_status hx_keys_commit(const hx_node *node, const char *change, const hx_etcd_condition *conditions,
                         size_t condition_count, const hx_etcd_change *changes, size_t change_count)
{
    assert(condition_count <= MAX_STEPS && change_count <= MAX_STEPS);
    /* A member that dies while it rebuilds keeps the lock for its lease. */
    int64_t deadline_ns = hx_deadline_in_ms(hx_node_lease_ms(node));
    do {
        marked_change all = {change, .condition_count = condition_count, .change_count = change_count};
        memcpy(all.conditions, conditions, condition_count * sizeof *conditions);
        memcpy(all.changes, changes, change_count * sizeof *changes);
        hx_status status = commit_marked(node, &all);
        if (status != HX_EXISTS)
            return status;
        HX_TRY(check_conditions(node, change, conditions, condition_count));
    } while (hx_now_ns() < deadline_ns && hx_canceller_pause(node->stopping, REBUILD_POLL_MS) == HX_OK);
    return HX_FAIL(HX_UNAVAILABLE, "cannot %s while a member rebuilds etcd's keys; try again", change);
}

hx_status hx_keys_remove_all(const hx_node *node, const hx_etcd_list *keys)
{
    for (size_t next = 0; next < keys->count;) {
        hx_etcd_change removals[HX_ETCD_MAX_STEPS];
        size_t count = 0;
        while (count < HX_COUNT(removals) && next < keys->count)
            removals[count++] = (hx_etcd_change){keys->entries[next++].key, .removes = true};
        HX_TRY(hx_node_check_running(node));
        HX_TRY(hx_etcd_commit(node->etcd, NULL, 0, removals, count));
    }
    return HX_OK;
}

hx_status hx_keys_read(const hx_node *node, const char *change, const char *key, hx_etcd_list *list_out)
{
    return explain(hx_etcd_read(node->etcd, &(hx_etcd_query){key, .freshness = HX_FRESH}, list_out), change);
}
