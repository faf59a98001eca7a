/* The thread that keeps the mirror current: one listing, and then a watch from where the mirror stands. */
#include "base/arith.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "cluster/etcd/client.h"

#include <string.h>

enum { MIRROR_WAIT_MS = 1000, CHECK_PAUSE_MS = 100 };

/* This thread is in `check_listing`. */
static _Thread_local bool is_checking;

static void mark_unchecked(hx_etcd *etcd)
{
    pthread_mutex_lock(&etcd->mutex);
    etcd->is_checked = false;
    pthread_mutex_unlock(&etcd->mutex);
}

static void save(hx_etcd *etcd, const Etcd__WatchReply *changes, bool is_needed)
{
    if (is_needed)
        hx_etcd_copy_save(&etcd->copy, &etcd->mirror, changes);
    pthread_mutex_lock(&etcd->mutex);
    etcd->saved_revision = etcd->mirror.list.revision;
    etcd->is_checked = true;
    pthread_cond_broadcast(&etcd->mirror_moved);
    pthread_mutex_unlock(&etcd->mutex);
}

static hx_status check(hx_etcd *etcd, const hx_mirror *fresh)
{
    if (!etcd->options.check_listing)
        return HX_OK;
    is_checking = true;
    hx_status status = etcd->options.check_listing(etcd->options.context, &etcd->mirror.list, &fresh->list);
    is_checking = false;
    etcd->is_refused = status != HX_OK;
    return status;
}

hx_status hx_etcd_list_all(hx_etcd *etcd)
{
    hx_mirror fresh;
    int64_t start_ns;
    mark_unchecked(etcd);
    for (;;) {
        start_ns = hx_now_ns();
        HX_TRY(hx_etcd_fetch(etcd, &(hx_etcd_query){.key = "", .is_prefix = true}, 0, &fresh));
        hx_status status = check(etcd, &fresh);
        if (status == HX_OK)
            break;
        hx_etcd_list_free(&fresh.list);
        if (status != HX_EXISTS || !hx_endpoints_pause(etcd->endpoints, CHECK_PAUSE_MS))
            return status;
    }
    pthread_mutex_lock(&etcd->mutex);
    hx_etcd_list old = etcd->mirror.list;
    etcd->mirror = fresh;
    pthread_mutex_unlock(&etcd->mutex);
    hx_etcd_list_free(&old);
    etcd->listings++;
    save(etcd, NULL, true);
    etcd->heard_ns = start_ns;
    return HX_OK;
}

hx_status hx_etcd_await_check(hx_etcd *etcd)
{
    if (is_checking || !etcd->options.check_listing)
        return HX_OK;
    int64_t deadline_ns = hx_deadline_in_ms(etcd->options.timeout_ms);
    pthread_mutex_lock(&etcd->mutex);
    while (!etcd->is_checked && !etcd->closing && hx_wait_until(&etcd->mirror_moved, &etcd->mutex, deadline_ns))
        continue;
    bool is_checked = etcd->is_checked;
    pthread_mutex_unlock(&etcd->mutex);
    return is_checked ? HX_OK : HX_FAIL(HX_UNAVAILABLE, "etcd's keys are being restored, or are another pool's");
}

void hx_etcd_await_mirror(hx_etcd *etcd, int64_t revision)
{
    int64_t deadline_ns = hx_deadline_in_ms(MIRROR_WAIT_MS);
    pthread_mutex_lock(&etcd->mutex);
    while (!is_checking && etcd->saved_revision < revision && !etcd->closing &&
           hx_wait_until(&etcd->mirror_moved, &etcd->mutex, deadline_ns))
        continue;
    pthread_mutex_unlock(&etcd->mutex);
}

/* A reply holds whole revisions, so readers never see half of a transaction. */
static hx_status apply_events(hx_etcd *etcd, const Etcd__WatchReply *reply)
{
    bool lasts = false, loses_own = false;
    for (size_t i = 0; i < reply->n_events; i++) {
        const Etcd__Event *event = reply->events[i];
        const hx_etcd_entry *old = hx_mirror_find(&etcd->mirror, etcd->root, event->pair);
        if (event->is_removal && old && etcd->options.vital_key && !strcmp(old->key, etcd->options.vital_key))
            return HX_FAIL(HX_NOT_FOUND, "etcd's keys were removed");
        loses_own = loses_own || (event->is_removal && old && old->lease == etcd->lease && old->value.size);
        lasts = lasts || (old && !old->lease) || (!event->is_removal && !event->pair->lease);
    }
    hx_status status = HX_OK;
    pthread_mutex_lock(&etcd->mutex);
    for (size_t i = 0; status == HX_OK && i < reply->n_events; i++) {
        const Etcd__Event *event = reply->events[i];
        status = hx_mirror_apply(&etcd->mirror, etcd->root, event->pair, event->is_removal);
        if (status == HX_OK)
            etcd->mirror.list.revision = event->pair->mod_revision;
    }
    pthread_mutex_unlock(&etcd->mutex);
    hx_etcd_notify(etcd);
    if (loses_own) /* perhaps the announcement */
        hx_etcd_check_soon(etcd);
    if (status == HX_OK)
        save(etcd, reply, lasts);
    return status;
}

static hx_status take_reply(hx_etcd *etcd, const Etcd__WatchReply *reply)
{
    if (reply->canceled)
        return HX_FAIL(HX_NOT_FOUND, "the changes since revision %lld were compacted",
                       (long long)etcd->mirror.list.revision);
    if (reply->created && (reply->header->revision < etcd->mirror.list.revision ||
                           reply->header->cluster_id != etcd->mirror.cluster_id)) {
        etcd->must_announce = true;
        return HX_FAIL(HX_NOT_FOUND, "etcd has lost revision %lld", (long long)etcd->mirror.list.revision);
    }
    return reply->n_events ? apply_events(etcd, reply) : HX_OK;
}

/* Returns only with a failure. */
static hx_status follow(hx_etcd *etcd, hx_call *call)
{
    hx_whole_key first, end;
    HX_TRY(hx_etcd_prefix_range(etcd, "", &first, &end));
    Etcd__WatchStart start = ETCD__WATCH_START__INIT;
    start.key = hx_whole_key_data(&first);
    start.range_end = hx_whole_key_data(&end);
    /* Not the next one: etcd takes a watch from the revision that it compacted, but has dropped that one's deletions.
     * Hearing of the mirror's last changes again does no harm. */
    start.revision = etcd->mirror.list.revision;
    Etcd__Watch request = ETCD__WATCH__INIT;
    request.start = &start;
    hx_endpoints_add_token(etcd->endpoints, call);
    HX_TRY(hx_message_send(call, &request.base));
    for (;;) {
        ProtobufCMessage *reply;
        hx_cursor no_data;
        HX_TRY(hx_message_receive(call, &etcd__watch_reply__descriptor, &reply, &no_data));
        if (!reply)
            return HX_FAIL(HX_UNAVAILABLE, "etcd ended it");
        hx_status status = take_reply(etcd, (Etcd__WatchReply *)reply);
        hx_message_free(reply);
        HX_TRY(status);
    }
}

static hx_status list_if_needed(hx_etcd *etcd)
{
    if (!atomic_exchange(&etcd->must_list, false))
        return HX_OK;
    bool was_refused = etcd->is_refused;
    hx_status status = hx_etcd_list_all(etcd);
    if (status == HX_OK)
        hx_etcd_notify(etcd);
    else
        etcd->must_list = true;
    if (status == HX_OK && etcd->options.check_listing)
        hx_etcd_check_soon(etcd); /* the announcement may have been lost */
    if (etcd->is_refused && !was_refused)
        hx_log(HX_LOG_WARNING, "%s", hx_last_error());
    return status;
}

static hx_status watch(hx_etcd *etcd)
{
    /* The stream comes first, so that whoever asks for a listing after this one ends it by reconnecting. */
    hx_etcd_stream stream;
    HX_TRY(hx_endpoints_start_stream(etcd->endpoints, HX_ETCD_METHOD("Watch/Watch"), &stream));
    hx_call_mark_long_wait(stream.call);
    hx_status status = list_if_needed(etcd);
    if (status == HX_OK)
        status = follow(etcd, stream.call);
    hx_etcd_stream_free(&stream);
    return status;
}

void *hx_etcd_keep_mirror(void *argument)
{
    hx_etcd *etcd = argument;
    int64_t pause_ms = 0;
    do {
        int64_t start_ns = hx_now_ns();
        hx_status status = watch(etcd);
        hx_log(HX_LOG_DEBUG, "the watch on etcd ended: %s", hx_last_error());
        mark_unchecked(etcd);
        /* Only a listing shows whether what answers next was restored from a snapshot. */
        if (etcd->options.check_listing || (status != HX_UNAVAILABLE && status != HX_TIMEOUT && status != HX_CANCELLED))
            etcd->must_list = true;
        if (status != HX_CANCELLED && etcd->is_up)
            hx_etcd_check_soon(etcd);
        bool lasted = hx_ms_since(start_ns) > HX_ETCD_LONGEST_PAUSE_MS;
        pause_ms = lasted ? 0 : HX_MIN(2 * pause_ms + HX_ETCD_FIRST_PAUSE_MS, HX_ETCD_LONGEST_PAUSE_MS);
    } while (hx_endpoints_pause(etcd->endpoints, pause_ms));
    return NULL;
}
