#include "cluster/deletes/delete_apply.h"

#include "base/log.h"
#include "cluster/deletes/delete_log.h"
#include "cluster/deletes/private.h"

/* The first purge after a crash reads the whole disk. It goes on where it stopped, so a server can stop meanwhile. */
enum { PURGE_MS = 60 * 60 * 1000, SLICE_MS = 10 * 1000 };
/* etcd tells of a delete a moment before its sender does, who wants to know which blocks there were. */
enum { SENDER_MS = 400 };

/* A NULL list is all of the tenant's blocks. */
static hx_status delete_in_slices(hx_pool_deletes *deletes, const char *tenant, const hx_key_list *list, bool purge,
                                  uint8_t *deleted_bits)
{
    int64_t end_ns = hx_deadline_in_ms(PURGE_MS);
    for (;;) {
        int64_t deadline_ns = hx_deadline_in_ms(SLICE_MS);
        hx_status status = list ? hx_store_delete_keys(deletes->node->store, list, purge, deadline_ns, deleted_bits)
                                : hx_store_delete_unpinned(deletes->node->store, tenant, purge, deadline_ns);
        if (status != HX_TIMEOUT)
            return status;
        if (!purge || hx_now_ns() >= end_ns)
            return HX_IO; /* the drive's, and no sign that this member is silent */
        HX_TRY(hx_node_check_running(deletes->node));
    }
}

static hx_key_list list_of(const Helixkv__Internal__ForgetRequest *request, bool of_shards)
{
    return (hx_key_list){request->tenant,
                         request->namespace_,
                         of_shards,
                         (const hx_key *)(of_shards ? request->run_keys : request->keys).data,
                         request->keys.len / sizeof(hx_key),
                         .step_blocks = HX_MAX(request->step_blocks, 1),
                         .first_step = request->first_step,
                         .resume_tokens = request->resume_tokens};
}

static hx_status delete_keys(hx_pool_deletes *deletes, const Helixkv__Internal__ForgetRequest *request, bool purge,
                             uint8_t *deleted_bits)
{
    hx_key_list own = list_of(request, false), shards = list_of(request, true);
    HX_TRY(delete_in_slices(deletes, NULL, &own, purge, deleted_bits));
    return delete_in_slices(deletes, NULL, &shards, purge, deleted_bits);
}

/* A failure to reach etcd is this member's own, so the sender takes it as that member's absence. */
static hx_status delete_now(hx_pool_deletes *deletes, const Helixkv__Internal__ForgetRequest *request,
                            uint8_t *deleted_bits)
{
    if (hx_delete_tracker_has_applied(deletes->tracker, request->tenant, request->deletion))
        return HX_OK;
    if (*request->context)
        HX_TRY(hx_manifest_gc_collect_deleted(deletes->gc, request->tenant, request->context, request->purge,
                                              !*request->namespace_));
    if (*request->namespace_)
        return delete_keys(deletes, request, false, deleted_bits);
    if (request->namespace_digest.len != HX_KEY_BYTES)
        return hx_namespaces_sync(deletes->namespaces);
    HX_TRY(hx_manifest_gc_collect_missed(deletes->gc, request->tenant, false));
    return hx_namespaces_empty(deletes->namespaces, request->tenant, (const hx_key *)request->namespace_digest.data);
}

static hx_status check_held(hx_pool_deletes *deletes, const Helixkv__Internal__ForgetRequest *request,
                            Helixkv__Internal__ForgetResponse *response)
{
    hx_key_list list = list_of(request, true);
    if (hx_store_has_pinned_keys(deletes->node->store, &list)) {
        (void)hx_manifest_gc_collect(deletes->gc, NULL, NULL); /* its context may just have been replaced */
        response->held = hx_store_has_pinned_keys(deletes->node->store, &list);
    }
    return HX_OK;
}

/* Reads wait for the delete, so the purge, which is slow, follows it. */
hx_status hx_delete_apply(hx_pool_deletes *deletes, const Helixkv__Internal__ForgetRequest *request,
                          Helixkv__Internal__ForgetResponse *response)
{
    if (request->keys.len != request->run_keys.len || request->keys.len % sizeof(hx_key))
        return HX_FAIL(HX_INVALID, "a delete has two lists of as many keys");
    if (request->dry_run)
        return check_held(deletes, request, response);
    hx_key_list list = list_of(request, true);
    response->deleted_bits.len = list.count * list.step_blocks / 8 + 1;
    if (!(response->deleted_bits.data = calloc(response->deleted_bits.len, 1)))
        return HX_OUT_OF_MEMORY();
    hx_delete_counter *delete_counter =
        hx_delete_tracker_begin(deletes->tracker, request->tenant, false, request->deletion);
    hx_delete_counter *purge_counter =
        hx_delete_tracker_begin(deletes->tracker, request->tenant, true, request->purging);
    hx_status status = hx_delete_tracker_end(deletes->tracker, delete_counter, request->deletion,
                                             delete_now(deletes, request, response->deleted_bits.data));
    /* From the log, a purge comes twice: under its number as a delete, and under its own. */
    if (status == HX_OK && request->purge && (request->purging || !request->deletion))
        status = delete_keys(deletes, request, true, NULL);
    return hx_delete_tracker_end(deletes->tracker, purge_counter, request->purging, status);
}

/* The mirror has the number, so it also lacks the names that those deletes removed. */
static hx_status drop_cache(hx_pool_deletes *deletes, const hx_missed_delete *missed)
{
    hx_delete_tracker_await_copies(deletes->tracker, missed->tenant);
    HX_TRY(hx_manifest_gc_collect_deleted(deletes->gc, missed->tenant, NULL, missed->purges, false));
    HX_TRY(hx_namespaces_sync(deletes->namespaces));
    const hx_metrics *metrics = hx_store_metrics(deletes->node->store);
    uint64_t before = hx_metrics_get(metrics, "blocks");
    HX_TRY(delete_in_slices(deletes, missed->tenant, NULL, missed->purges, NULL));
    if (hx_metrics_get(metrics, "blocks") < before) {
        deletes->missed_deletes++;
        hx_log(HX_LOG_WARNING, "this member missed deletes that are no longer in the log, so it has dropped its own "
                               "copies of that tenant's blocks that have no name");
    }
    return hx_delete_tracker_skip(deletes->tracker, missed);
}

static hx_status replay(hx_pool_deletes *deletes, Helixkv__Internal__ForgetRequest *request)
{
    Helixkv__Internal__ForgetResponse response = HELIXKV__INTERNAL__FORGET_RESPONSE__INIT;
    hx_status status = hx_delete_apply(deletes, request, &response);
    free(response.deleted_bits.data);
    hx_message_free(&request->base);
    return status;
}

/* HX_NOT_FOUND if it has to wait. */
static hx_status apply_one_missed(hx_pool_deletes *deletes, const hx_missed_delete *missed, bool at_once)
{
    hx_delete_id id = {missed->tenant, missed->purges, missed->next};
    Helixkv__Internal__ForgetRequest *request;
    bool is_counted = missed->counted >= missed->next, all_answered = false;
    if (at_once && is_counted && !hx_metrics_get(hx_store_metrics(deletes->node->store), "blocks"))
        return drop_cache(deletes, missed); /* a new member has nothing to lose */
    HX_TRY(hx_delete_log_read(deletes, id, HX_MIRRORED, &request));
    if (!request)
        request = hx_delete_log_recall(deletes, id, &all_answered);
    if (request)
        return replay(deletes, request);
    HX_TRY(hx_node_check_running(deletes->node)); /* a server that is stopping has asked nobody */
    if (!is_counted || !all_answered || !hx_etcd_is_up(deletes->node->etcd) ||
        (!at_once && hx_ms_since(missed->waiting_ns) < (double)deletes->node->timeout_ms))
        return HX_NOT_FOUND;
    HX_TRY(hx_delete_log_read(deletes, id, HX_FRESH, &request));
    return request ? replay(deletes, request) : drop_cache(deletes, missed);
}

/* The holds of contexts that have been replaced meanwhile would keep blocks from the deletes. */
static hx_status release_holds(hx_pool_deletes *deletes, const char *tenant)
{
    hx_missed_delete purge;
    bool purges = false;
    for (size_t place = 0; !purges && hx_delete_tracker_find_missed(deletes->tracker, true, &place, &purge); place++)
        purges = !strcmp(purge.tenant, tenant);
    return hx_etcd_is_up(deletes->node->etcd) ? hx_manifest_gc_collect_missed(deletes->gc, tenant, purges) : HX_OK;
}

/* One tenant's failure holds up no other. */
hx_status hx_delete_apply_missed(hx_pool_deletes *deletes, bool purges, bool at_once)
{
    hx_error failure = {0};
    size_t place = 0, replayed = SIZE_MAX;
    for (hx_missed_delete missed; hx_delete_tracker_find_missed(deletes->tracker, purges, &place, &missed);) {
        HX_TRY(hx_node_check_running(deletes->node));
        bool is_due = at_once || place == replayed || hx_ms_since(missed.waiting_ns) >= SENDER_MS;
        hx_status status = !is_due ? HX_NOT_FOUND : place == replayed ? HX_OK : release_holds(deletes, missed.tenant);
        if (status == HX_OK)
            status = apply_one_missed(deletes, &missed, at_once);
        if (status != HX_OK && status != HX_NOT_FOUND)
            hx_error_save(&failure, status);
        replayed = place;
        place += status != HX_OK;
    }
    return hx_error_restore(&failure);
}
