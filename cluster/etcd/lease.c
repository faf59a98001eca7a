/* The thread that renews the lease, replaces a lost one, and keeps the announced key under it. */
#include "base/arith.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "cluster/etcd/client.h"

#include <stdlib.h>
#include <string.h>

/* A renewal that waits half of the lease for a silent endpoint still reaches the next one in time. */
enum { RENEWALS_A_LEASE = 4, REVOKE_MS = 1000, AGE_POLL_MS = 250 };

/* `*lease_out` is 0 if etcd knows no such lease. */
static hx_status ask_about_lease(hx_etcd *etcd, hx_etcd_exchange exchange, int64_t *lease_out)
{
    ProtobufCMessage *message;
    exchange.reply_type = &etcd__lease_reply__descriptor;
    HX_TRY(hx_endpoints_ask(etcd->endpoints, &exchange, &message));
    const Etcd__LeaseReply *reply = (Etcd__LeaseReply *)message;
    *lease_out = reply->ttl_s > 0 ? reply->id : 0;
    hx_message_free(message);
    return HX_OK;
}

hx_status hx_etcd_grant(hx_etcd *etcd)
{
    Etcd__Grant request = ETCD__GRANT__INIT;
    request.ttl_s = etcd->options.lease_s;
    int64_t lease;
    HX_TRY(ask_about_lease(etcd, (hx_etcd_exchange){HX_ETCD_METHOD("Lease/LeaseGrant"), .request = &request.base},
                           &lease));
    if (!lease)
        return HX_FAIL(HX_UNAVAILABLE, "etcd granted no lease");
    etcd->lease = lease;
    return HX_OK;
}

void hx_etcd_revoke(hx_etcd *etcd)
{
    Etcd__Lease request = ETCD__LEASE__INIT;
    request.id = etcd->lease;
    hx_etcd_exchange exchange = {HX_ETCD_METHOD("Lease/LeaseRevoke"), &request.base, .limit_ms = REVOKE_MS,
                                 .is_final = true};
    int64_t ignored;
    ask_about_lease(etcd, exchange, &ignored);
}

static hx_status renew(hx_etcd *etcd)
{
    Etcd__Lease request = ETCD__LEASE__INIT;
    request.id = etcd->lease;
    int64_t lease, start_ns = hx_now_ns();
    HX_TRY(ask_about_lease(etcd, (hx_etcd_exchange){HX_ETCD_METHOD("Lease/LeaseKeepAlive"), .request = &request.base},
                           &lease));
    pthread_mutex_lock(&etcd->mutex);
    if (lease && etcd->is_checked && !etcd->must_list)
        etcd->heard_ns = start_ns;
    pthread_mutex_unlock(&etcd->mutex);
    if (lease)
        return HX_OK;
    HX_TRY(hx_etcd_grant(etcd));
    etcd->dead_lease = request.id;
    hx_log(HX_LOG_WARNING, "this node's lease in etcd had expired; it has a new one");
    /* Or this is another etcd, whose revisions have overtaken the mirror's. */
    etcd->must_list = etcd->must_announce = true;
    hx_endpoints_reconnect(etcd->endpoints);
    return HX_OK;
}

/* ---- The lease of another process */

/* Whole seconds since its last renewal, rounded up. Both are 0 once it has gone. */
static hx_status ask_age(hx_etcd *etcd, int64_t lease, int64_t *age_s_out, int64_t *granted_s_out)
{
    Etcd__Lease request = ETCD__LEASE__INIT;
    request.id = lease;
    hx_etcd_exchange exchange = {HX_ETCD_METHOD("Lease/LeaseTimeToLive"), &request.base,
                                 .reply_type = &etcd__lease_age__descriptor};
    ProtobufCMessage *message;
    HX_TRY(hx_endpoints_ask(etcd->endpoints, &exchange, &message));
    const Etcd__LeaseAge *reply = (Etcd__LeaseAge *)message;
    *granted_s_out = reply->ttl_s < 0 ? 0 : reply->granted_ttl_s;
    *age_s_out = *granted_s_out ? *granted_s_out - reply->ttl_s : 0;
    hx_message_free(message);
    return HX_OK;
}

/* A lease that is renewed never gets much older than the time between renewals. */
static hx_status await_missed_renewal(hx_etcd *etcd, int64_t lease)
{
    for (int64_t start_ns = hx_now_ns();; hx_endpoints_pause(etcd->endpoints, AGE_POLL_MS)) {
        int64_t age_s, granted_s;
        double watched_ms = hx_ms_since(start_ns);
        HX_TRY(ask_age(etcd, lease, &age_s, &granted_s));
        int64_t overdue_s = granted_s / RENEWALS_A_LEASE + 3;
        if (!granted_s || age_s >= overdue_s)
            return HX_OK;
        if (watched_ms > 1000.0 * (double)(HX_MIN(overdue_s, granted_s) + 1))
            return HX_FAIL(HX_EXISTS, "its lease in etcd is being renewed");
    }
}

hx_status hx_etcd_take_over(hx_etcd *etcd, int64_t lease, bool is_known_dead)
{
    if (!is_known_dead)
        HX_TRY(await_missed_renewal(etcd, lease));
    etcd->dead_lease = lease;
    return HX_OK;
}

/* ---- The announced key. What fails here is tried again after the next renewal. */

static hx_status put_unless_taken(hx_etcd *etcd)
{
    hx_etcd_list found;
    HX_TRY(hx_etcd_read(etcd, &(hx_etcd_query){etcd->announcement.key, .freshness = HX_FRESH}, &found));
    hx_etcd_condition unchanged = {etcd->announcement.key, found.count ? found.entries->revision : 0};
    int64_t lease = found.count ? found.entries->lease : 0;
    hx_etcd_list_free(&found);
    bool is_taken = lease && lease != etcd->lease && lease != etcd->dead_lease;
    if (atomic_exchange(&etcd->is_displaced, is_taken) != is_taken && is_taken)
        hx_log(HX_LOG_WARNING, "another server has this one's id, so one has a copy of the other's data directory; "
                               "this one stays out of the pool until the other stops");
    if (is_taken)
        return HX_FAIL(HX_EXISTS, "another server has this one's id");
    hx_status status = hx_etcd_commit(etcd, &unchanged, 1, &etcd->announcement, 1);
    /* The key went, with its dead lease, since it was read. */
    unchanged.revision = 0;
    return status == HX_EXISTS ? hx_etcd_commit(etcd, &unchanged, 1, &etcd->announcement, 1) : status;
}

static hx_status put_announcement(hx_etcd *etcd)
{
    etcd->must_announce = false;
    hx_status status = put_unless_taken(etcd);
    if (status != HX_OK)
        etcd->must_announce = true;
    return status;
}

hx_status hx_etcd_announce(hx_etcd *etcd, const char *key, hx_span value)
{
    size_t key_size = strlen(key) + 1;
    char *copy = malloc(key_size + value.size);
    if (!copy)
        return HX_OUT_OF_MEMORY();
    memcpy(copy, key, key_size);
    if (value.size)
        memcpy(copy + key_size, value.bytes, value.size);
    pthread_mutex_lock(&etcd->announcing);
    free((void *)etcd->announcement.key);
    etcd->announcement = (hx_etcd_change){copy, {(uint8_t *)copy + key_size, value.size}, .leased = true};
    hx_status status = put_announcement(etcd);
    pthread_mutex_unlock(&etcd->announcing);
    return status;
}

static bool is_announced(hx_etcd *etcd)
{
    hx_span value = etcd->announcement.value;
    pthread_mutex_lock(&etcd->mutex);
    const hx_etcd_entry *entry = hx_etcd_list_find(&etcd->mirror.list, etcd->announcement.key);
    bool is_there = entry && entry->lease == etcd->lease && entry->value.size == value.size &&
                    !memcmp(entry->value.bytes, value.bytes, value.size);
    pthread_mutex_unlock(&etcd->mutex);
    return is_there;
}

static void announce_if_needed(hx_etcd *etcd)
{
    if (pthread_mutex_trylock(&etcd->announcing) != 0)
        return;
    if (etcd->announcement.key && (etcd->must_announce || !is_announced(etcd)) && put_announcement(etcd) != HX_OK)
        hx_log(HX_LOG_DEBUG, "cannot announce this node: %s", hx_last_error());
    pthread_mutex_unlock(&etcd->announcing);
}

/* ---- The thread */

void hx_etcd_check_soon(hx_etcd *etcd)
{
    pthread_mutex_lock(&etcd->mutex);
    etcd->renewal_is_due = true;
    pthread_cond_signal(&etcd->keeper_called);
    pthread_mutex_unlock(&etcd->mutex);
}

/* False once closing. */
static bool await_turn(hx_etcd *etcd, int64_t pause_ms)
{
    int64_t deadline_ns = hx_deadline_in_ms(pause_ms);
    pthread_mutex_lock(&etcd->mutex);
    while (!etcd->closing && !etcd->renewal_is_due && hx_wait_until(&etcd->keeper_called, &etcd->mutex, deadline_ns))
        continue;
    etcd->renewal_is_due = false;
    bool goes_on = !etcd->closing;
    pthread_mutex_unlock(&etcd->mutex);
    return goes_on;
}

static void set_up(hx_etcd *etcd, bool is_up)
{
    if (atomic_exchange(&etcd->is_up, is_up) == is_up)
        return;
    if (is_up) {
        hx_log(HX_LOG_INFO, "etcd is back");
        hx_etcd_notify(etcd);
    } else if (hx_endpoints_pause(etcd->endpoints, 0)) {
        hx_log(HX_LOG_WARNING, "%s", hx_last_error());
    }
}

void *hx_etcd_keep_lease(void *argument)
{
    hx_etcd *etcd = argument;
    int64_t period_ms = etcd->options.lease_s * 1000 / RENEWALS_A_LEASE, retry_ms = 0;
    while (await_turn(etcd, retry_ms ? retry_ms : period_ms)) {
        bool renewed = renew(etcd) == HX_OK;
        set_up(etcd, renewed);
        if (renewed)
            announce_if_needed(etcd);
        retry_ms = renewed ? 0 : HX_MIN(2 * retry_ms + HX_ETCD_FIRST_PAUSE_MS, HX_ETCD_LONGEST_PAUSE_MS);
    }
    return NULL;
}
