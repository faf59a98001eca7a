#include "cluster/deletes/delete_log.h"

#include "cluster/deletes/private.h"
#include "cluster/records/epoch.h"
#include "cluster/records/secret.h"
#include "cluster/records/transaction.h"

#include <assert.h>

enum { MAX_ASKED = 8 };

/* ---- Appending */

/* A tenant's count of deletes, or of purges, as it stands before one more. */
typedef struct log_counter {
    hx_etcd_key key, entry_key;
    int64_t revision;
    uint64_t count, added;
} log_counter;

static hx_status read_counter(hx_pool_deletes *deletes, const char *change, log_counter *own)
{
    hx_etcd_list found;
    HX_TRY(hx_keys_read(deletes->node, change, own->key.text, &found));
    const hx_etcd_entry *entry = hx_etcd_list_find(&found, own->key.text);
    own->revision = entry ? entry->revision : 0;
    own->count = hx_record_count(entry);
    own->added = hx_record_number(entry);
    own->entry_key = hx_delete_log_key(own->key.text, own->count + 1);
    hx_etcd_list_free(&found);
    return HX_OK;
}

typedef struct log_append {
    const char *change;
    const hx_etcd_condition *conditions;
    size_t condition_count;
    hx_span entry;
    log_counter counters[2];
    size_t counter_count;
} log_append;

static hx_status commit(hx_pool_deletes *deletes, const log_append *job)
{
    hx_etcd_condition conditions[4];
    hx_etcd_change changes[5];
    size_t condition_count = 0, change_count = 0;
    for (; condition_count < job->condition_count; condition_count++)
        conditions[condition_count] = job->conditions[condition_count];
    if (condition_count)
        changes[change_count++] = (hx_etcd_change){conditions->key, .removes = true};
    for (const log_counter *own = job->counters; own < job->counters + job->counter_count; own++) {
        hx_span added = {(const uint8_t *)&own->added, own->added ? sizeof own->added : 0};
        conditions[condition_count++] = (hx_etcd_condition){own->key.text, own->revision};
        changes[change_count++] = (hx_etcd_change){own->key.text, .value = added};
        changes[change_count++] = (hx_etcd_change){own->entry_key.text, .value = job->entry};
    }
    return hx_keys_commit(deletes->node, job->change, conditions, condition_count, changes, change_count);
}

/* A refusal is for the caller's conditions unless another member has taken the number meanwhile. */
static hx_status commit_next(hx_pool_deletes *deletes, log_append *job, int64_t deadline_ns)
{
    for (bool was_refused = false;; was_refused = true) {
        bool has_moved = false;
        for (log_counter *own = job->counters; own < job->counters + job->counter_count; own++) {
            int64_t before = own->revision;
            HX_TRY(read_counter(deletes, job->change, own));
            has_moved = has_moved || own->revision != before;
        }
        if (was_refused && !has_moved)
            return HX_FAIL(HX_EXISTS, "a key in etcd is not as it was expected to be");
        if (was_refused && hx_now_ns() >= deadline_ns)
            return HX_FAIL(HX_BUSY, "busy: other members keep deleting; try again");
        hx_status status = commit(deletes, job);
        if (status != HX_EXISTS)
            return status;
    }
}

/* False if another is still appending at the deadline. */
static bool begin_append(hx_pool_deletes *deletes, int64_t deadline_ns)
{
    hx_monitor_lock(&deletes->delete_log_lock);
    while (deletes->is_appending && hx_monitor_wait(&deletes->delete_log_lock, deadline_ns))
        continue;
    bool began = !deletes->is_appending;
    deletes->is_appending = true;
    hx_monitor_unlock(&deletes->delete_log_lock);
    return began;
}

static void end_append(hx_pool_deletes *deletes)
{
    hx_monitor_lock(&deletes->delete_log_lock);
    deletes->is_appending = false;
    hx_monitor_wake(&deletes->delete_log_lock);
    hx_monitor_unlock(&deletes->delete_log_lock);
}

hx_status hx_delete_log_append(hx_pool_deletes *deletes, const char *change, const hx_etcd_condition *conditions,
                               size_t condition_count, int64_t deadline_ns, Helixkv__Internal__ForgetRequest *request)
{
    assert(condition_count <= 2);
    log_append job = {change, conditions, condition_count, .counter_count = request->purge ? 2 : 1};
    job.counters[0].key = hx_delete_count_key(request->tenant, false);
    job.counters[1].key = hx_delete_count_key(request->tenant, true);
    HX_TRY(hx_secret_encrypt(deletes->node, &request->base, &job.entry));
    int64_t lease_end_ns = hx_deadline_in_ms(hx_node_lease_ms(deletes->node)),
            end_ns = HX_MIN(deadline_ns, lease_end_ns);
    hx_status status;
    if (begin_append(deletes, end_ns)) {
        status = commit_next(deletes, &job, end_ns);
        end_append(deletes);
    } else {
        status = HX_FAIL(HX_UNAVAILABLE, "cannot %s while other deletes wait for etcd; try again", change);
    }
    free((void *)job.entry.bytes);
    HX_TRY(status);
    request->deletion = job.counters[0].count + 1;
    request->purging = request->purge ? job.counters[1].count + 1 : 0;
    return HX_OK;
}

/* ---- Reading */

hx_status hx_delete_log_read(hx_pool_deletes *deletes, hx_delete_id id, hx_freshness freshness,
                             Helixkv__Internal__ForgetRequest **request_out)
{
    hx_etcd_key count_key = hx_delete_count_key(id.tenant, id.purges),
                key = hx_delete_log_key(count_key.text, id.number);
    hx_etcd_list found;
    HX_TRY(hx_etcd_read(deletes->node->etcd, &(hx_etcd_query){key.text, .freshness = freshness}, &found));
    Helixkv__Internal__ForgetRequest *request =
        found.count
            ? hx_secret_decrypt(deletes->node, &helixkv__internal__forget_request__descriptor, found.entries->value)
            : NULL;
    hx_etcd_list_free(&found);
    if (request && strcmp(request->tenant, id.tenant) != 0) {
        hx_message_free(&request->base);
        request = NULL;
    }
    if (request) /* an entry does not hold its number, which a rebuild may change */
        *(id.purges ? &request->purging : &request->deletion) = id.number;
    *request_out = request;
    return HX_OK;
}

hx_status hx_delete_log_serve(hx_pool_deletes *deletes, hx_call *call, const Helixkv__Internal__RecallRequest *request)
{
    Helixkv__Internal__RecallResponse response = HELIXKV__INTERNAL__RECALL_RESPONSE__INIT;
    hx_delete_id id = {request->tenant, request->purges, request->number};
    if (request->epoch == hx_epoch_now(deletes->node).id)
        HX_TRY(hx_delete_log_read(deletes, id, HX_MIRRORED, &response.request));
    hx_status status = hx_message_send_last(call, &response.base);
    hx_message_free((ProtobufCMessage *)response.request);
    return status;
}

Helixkv__Internal__ForgetRequest *hx_delete_log_recall(hx_pool_deletes *deletes, hx_delete_id id,
                                                       bool *all_answered_out)
{
    Helixkv__Internal__RecallRequest request = HELIXKV__INTERNAL__RECALL_REQUEST__INIT;
    request.tenant = (char *)id.tenant;
    request.purges = id.purges;
    request.number = id.number;
    request.epoch = hx_epoch_now(deletes->node).id;
    Helixkv__Internal__ForgetRequest *found = NULL;
    hx_view *view = hx_view_take(deletes->members);
    *all_answered_out = true;
    for (uint32_t step = 1, asked = 0; step <= view->count && asked < MAX_ASKED && !found; step++) {
        hx_peer *peer = view->members[(view->self + step) % view->count].peer;
        Helixkv__Internal__RecallResponse *response;
        if (peer->id == deletes->node->id)
            continue;
        asked += !peer->suspect;
        if (peer->suspect ||
            hx_peer_ask(peer, HX_PEER_METHOD("Recall"), &request.base, &helixkv__internal__recall_response__descriptor,
                        INT64_MAX, (void *)&response) != HX_OK) {
            *all_answered_out = false;
            continue;
        }
        found = response->request;
        response->request = NULL;
        hx_message_free(&response->base);
    }
    hx_view_release(view);
    return found;
}
