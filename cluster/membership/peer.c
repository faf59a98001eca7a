#include "cluster/membership/peer.h"

#include "base/log.h"
#include "base/thread.h"

enum { PUT_TIMEOUTS = 3, MAX_THREADS = 32 };

hx_status hx_peer_open(hx_peer_settings *settings, uint64_t id, const char *address, hx_peer **peer_out)
{
    hx_address parsed;
    HX_TRY(hx_address_parse(address, &parsed));
    hx_address numeric;
    if (settings->stays_local && (hx_address_resolve(&parsed, &numeric) != HX_OK || !hx_address_is_local(&numeric)))
        return HX_FAIL(HX_DENIED,
                       "the pool's secret would go to the member at %s in the clear; add --tls-cert and --tls-key, or "
                       "--allow-plaintext",
                       address);
    hx_peer *peer = malloc(sizeof *peer);
    if (!peer)
        return HX_OUT_OF_MEMORY();
    *peer = (hx_peer){.users = 1, .settings = settings, .id = id, .address = hx_address_format(&parsed)};
    int64_t timeout_ms = settings->node->timeout_ms;
    hx_status status = hx_channel_open(&parsed, &settings->credentials, timeout_ms, &peer->channel);
    if (status == HX_OK)
        status = hx_channel_open(&parsed, &settings->credentials, PUT_TIMEOUTS * timeout_ms, &peer->put_channel);
    if (status != HX_OK) {
        hx_peer_release(peer);
        return status;
    }
    hx_channel_configure(peer->channel, &settings->transports);
    hx_channel_configure(peer->put_channel, &settings->transports);
    *peer_out = peer;
    return HX_OK;
}

void hx_peer_release(hx_peer *peer)
{
    if (--peer->users)
        return;
    if (peer->channel)
        hx_channel_close(peer->channel);
    if (peer->put_channel)
        hx_channel_close(peer->put_channel);
    free(peer);
}

hx_status hx_peer_note_result(hx_peer *peer, hx_status status, int64_t deadline_ns)
{
    if (status == HX_OK && peer->late)
        peer->late = false;
    if (status == HX_OK && atomic_exchange(&peer->suspect, false))
        hx_log(HX_LOG_INFO, "the member at %s answers again", peer->address.text);
    if (status == HX_OK || status == HX_CANCELLED || hx_now_ns() >= deadline_ns)
        return status;
    hx_error_set("the member at %s: %s", peer->address.text, hx_last_error());
    if (status != HX_UNAVAILABLE && status != HX_TIMEOUT && status != HX_UNAUTHENTICATED && status != HX_DENIED)
        return status;
    peer->settings->failures++;
    /* After a partition, TCP may take minutes to resend on an old connection, or to learn that it is gone. */
    hx_channel_reconnect(peer->channel);
    hx_channel_reconnect(peer->put_channel);
    if (!atomic_exchange(&peer->suspect, true))
        hx_log(HX_LOG_WARNING, "passing over %s", hx_last_error());
    return HX_UNAVAILABLE;
}

bool hx_peer_note_lateness(hx_peer *peer, hx_status status)
{
    if (status == HX_TIMEOUT)
        peer->late = true;
    return status == HX_TIMEOUT;
}

hx_status hx_peer_receive_result(hx_call *call, const ProtobufCMessageDescriptor *type, void *response_out)
{
    ProtobufCMessage *last = NULL, *next;
    hx_status status;
    while ((status = hx_message_receive(call, type, &next, &(hx_cursor){0})) == HX_OK && next) {
        hx_message_free(last);
        last = next;
    }
    if (status == HX_OK && last) {
        memcpy(response_out, (void *)&last, sizeof(void *));
        return HX_OK;
    }
    hx_message_free(last);
    return status == HX_OK ? HX_FAIL(HX_IO, "the call ended without a %s", type->short_name) : status;
}

hx_status hx_peer_ask(hx_peer *peer, const char *method, const ProtobufCMessage *request,
                      const ProtobufCMessageDescriptor *type, int64_t deadline_ns, void *response_out)
{
    hx_call *call;
    HX_TRY(hx_call_start(peer->channel, method, deadline_ns, peer->settings->node->stopping, &call));
    hx_status status = hx_message_send_last(call, request);
    if (status == HX_OK)
        status = hx_peer_receive_result(call, type, response_out);
    hx_call_free(call);
    status = hx_peer_note_result(peer, status, deadline_ns);
    return status == HX_CANCELLED ? HX_FAIL(HX_UNAVAILABLE, "the server is stopping") : status;
}

Helixkv__Internal__DescribeResponse *hx_peer_describe(hx_peer *peer)
{
    Helixkv__Internal__DescribeRequest request = HELIXKV__INTERNAL__DESCRIBE_REQUEST__INIT;
    request.member = peer->id;
    Helixkv__Internal__DescribeResponse *response = NULL;
    int64_t asked_ns = hx_now_ns();
    (void)hx_peer_ask(peer, HX_PEER_METHOD("Describe"), &request.base,
                      &helixkv__internal__describe_response__descriptor, INT64_MAX, (void *)&response);
    if (response && peer->id != peer->settings->node->id)
        hx_delete_tracker_learn(peer->settings->tracker, response, asked_ns);
    return response;
}

typedef struct fan_out {
    atomic_size_t next;
    size_t count;
    void (*step)(void *context, size_t index);
    void *context;
} fan_out;

static void *take_steps(void *argument)
{
    fan_out *all = argument;
    for (size_t index; (index = all->next++) < all->count;)
        all->step(all->context, index);
    return NULL;
}

void hx_for_each_peer(size_t count, void (*step)(void *context, size_t index), void *context)
{
    fan_out all = {0, count, step, context};
    pthread_t threads[MAX_THREADS];
    size_t started = 0;
    while (started + 1 < HX_MIN(count, MAX_THREADS) &&
           hx_thread_start("pool fan-out", take_steps, &all, &threads[started]) == HX_OK)
        started++;
    take_steps(&all);
    while (started)
        pthread_join(threads[--started], NULL);
}
