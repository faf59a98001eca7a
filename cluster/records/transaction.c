#include "cluster/records/transaction.h"

#include "cluster/records/epoch.h"

#include <assert.h>

enum { MAX_STEPS = 8 };

static hx_status explain(hx_status status, const char *change)
{
    if (status != HX_UNAVAILABLE && status != HX_TIMEOUT)
        return status;
    return HX_FAIL(HX_UNAVAILABLE, "cannot %s while etcd is out of reach; reads go on, so try again later: %s", change,
                   hx_last_error());
}

hx_status hx_keys_commit(const hx_node *node, const char *change, const hx_etcd_condition *conditions,
                         size_t condition_count, hx_etcd_change *changes, size_t change_count)
{
    assert(condition_count <= MAX_STEPS && change_count <= MAX_STEPS);
    hx_epoch epoch = hx_epoch_now(node);
    hx_etcd_change all[3 * MAX_STEPS];
    hx_etcd_key marks[2 * MAX_STEPS];
    size_t mark_count = 0;
    memcpy(all, changes, change_count * sizeof *changes);
    /* A key that the change relies on is marked too, such as the namespace of a new context. */
    for (size_t i = 0; epoch.is_open && i < change_count + condition_count; i++) {
        const hx_etcd_condition *condition = i < change_count ? NULL : &conditions[i - change_count];
        const char *key = condition ? condition->key : changes[i].key;
        bool is_new = hx_epoch_merges(key);
        for (size_t earlier = 0; condition && earlier < change_count; earlier++)
            is_new = is_new && strcmp(changes[earlier].key, key) != 0;
        if (!is_new)
            continue;
        marks[mark_count] = hx_epoch_mark_of(epoch, key);
        all[change_count + mark_count] = (hx_etcd_change){.key = marks[mark_count].text};
        mark_count++;
    }
    HX_TRY(explain(hx_etcd_commit(node->etcd, conditions, condition_count, all, change_count + mark_count), change));
    memcpy(changes, all, change_count * sizeof *changes);
    return HX_OK;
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
