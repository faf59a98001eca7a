/* The client's connections to one server. */
#include "base/arith.h"
#include "base/error.h"
#include "rpc/transport/background_poller.h"
#include "rpc/transport/faults.h"
#include "rpc/transport/ucx_links.h"

#include <grpc/grpc_security.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { FIRST_BACKOFF_MS = 100, MAX_BACKOFF_MS = 1000 };
static const char OWN_METHODS[] = "/helixkv.";

typedef struct channel_connection {
    grpc_channel *core; /* NULL until its first call */
    atomic_bool wants_reconnect;
} channel_connection;

struct hx_channel {
    hx_address address;
    const hx_credentials *credentials;
    int64_t stall_ms;
    hx_transport_settings settings;
    hx_stripe_history stripe_history;
    hx_ucx_links ucx_links;
    pthread_mutex_t mutex;                              /* guards each `core` */
    channel_connection connections[1 + HX_MAX_STRIPES]; /* the calls', and then their stripes' */
};

static grpc_channel_credentials *core_credentials(const hx_credentials *own)
{
    grpc_ssl_pem_key_cert_pair identity = {own->key, own->certificate};
    return own->tls ? grpc_ssl_credentials_create_ex(own->authorities, own->key ? &identity : NULL, NULL, NULL)
                    : grpc_insecure_credentials_create();
}

static grpc_channel *create_core(const hx_address *address, const hx_credentials *own)
{
    grpc_arg list[] = {
        hx_core_argument(GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, HX_MAX_MESSAGE_BYTES),
        hx_core_argument(GRPC_ARG_ENABLE_HTTP_PROXY, 0),
        hx_core_argument(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, FIRST_BACKOFF_MS),
        hx_core_argument(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, MAX_BACKOFF_MS),
        /* Or channels would share one connection, and its failures. */
        hx_core_argument(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1),
        /* Retries would keep sent messages in memory. */
        hx_core_argument(GRPC_ARG_ENABLE_RETRIES, 0),
        hx_core_argument(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1),
    };
    grpc_channel_args arguments = {HX_COUNT(list), list};
    grpc_channel_credentials *credentials = core_credentials(own);
    grpc_channel *core = grpc_channel_create(hx_core_target_of(address, "dns:///").text, credentials, &arguments);
    grpc_channel_credentials_release(credentials);
    return core;
}

hx_status hx_channel_open(const hx_address *address, const hx_credentials *credentials, int64_t stall_ms,
                          hx_channel **channel_out)
{
    hx_channel *channel = malloc(sizeof *channel);
    if (!channel)
        return HX_OUT_OF_MEMORY();
    hx_core_init();
    hx_status status = hx_background_poller_hold();
    if (status != HX_OK) {
        free(channel);
        grpc_shutdown();
        return status;
    }
    *channel = (hx_channel){
        .address = *address, .credentials = credentials, .stall_ms = stall_ms, .mutex = PTHREAD_MUTEX_INITIALIZER};
    hx_ucx_links_init(&channel->ucx_links);
    *channel_out = channel;
    return HX_OK;
}

void hx_channel_configure(hx_channel *channel, const hx_transport_settings *settings)
{
    channel->settings = *settings;
}

const hx_transport_settings *hx_channel_settings(const hx_channel *channel)
{
    return &channel->settings;
}

hx_stripe_history *hx_channel_stripe_history(hx_channel *channel)
{
    return &channel->stripe_history;
}

hx_ucx_links *hx_channel_ucx_links(hx_channel *channel)
{
    return &channel->ucx_links;
}

void hx_channel_reconnect(hx_channel *channel)
{
    for (size_t i = 0; i < HX_COUNT(channel->connections); i++)
        channel->connections[i].wants_reconnect = true;
}

void hx_channel_close(hx_channel *channel)
{
    hx_ucx_links_close(&channel->ucx_links);
    hx_background_poller_release();
    for (size_t i = 0; i < HX_COUNT(channel->connections); i++)
        if (channel->connections[i].core)
            grpc_channel_destroy(channel->connections[i].core);
    pthread_mutex_destroy(&channel->mutex);
    free(channel);
    grpc_shutdown();
}

/* Under the mutex. */
static grpc_channel *renew(hx_channel *channel, channel_connection *own)
{
    grpc_connectivity_state state =
        own->core ? grpc_channel_check_connectivity_state(own->core, 0) : GRPC_CHANNEL_TRANSIENT_FAILURE;
    bool wants_reconnect = atomic_exchange(&own->wants_reconnect, false);
    if (state != GRPC_CHANNEL_READY || wants_reconnect)
        channel->stripe_history.generation++;
    /* A channel that is backing off fails calls unseen, even if the server is back. A new one tries at once. One
     * that is connecting is left to it, or the calls that wait there would fail. */
    if (state == GRPC_CHANNEL_TRANSIENT_FAILURE || (state == GRPC_CHANNEL_READY && wants_reconnect)) {
        if (own->core)
            grpc_channel_destroy(own->core);
        own->core = create_core(&channel->address, channel->credentials);
    }
    return own->core;
}

static void start(hx_grpc_call *call, hx_channel *channel, uint32_t connection, const char *method, int64_t deadline_ns)
{
    call->base.deadline_ns = deadline_ns;
    call->channel = channel;
    call->credentials = channel->credentials;
    call->base.checked = !strncmp(method, OWN_METHODS, strlen(OWN_METHODS));
    grpc_slice path = grpc_slice_from_copied_string(method);
    pthread_mutex_lock(&channel->mutex);
    call->core =
        grpc_channel_create_call(renew(channel, &channel->connections[connection]), NULL, GRPC_PROPAGATE_DEFAULTS,
                                 call->queue, path, NULL, hx_core_time(deadline_ns), NULL);
    pthread_mutex_unlock(&channel->mutex);
    grpc_slice_unref(path);
}

hx_status hx_call_start(hx_channel *channel, const char *method, int64_t deadline_ns, hx_canceller *canceller,
                        hx_call **call_out)
{
    hx_grpc_call *call = hx_grpc_call_create(&channel->address, NULL, NULL, channel->stall_ms);
    if (!call)
        return HX_OUT_OF_MEMORY();
    /* The connection may have closed since anybody last looked. */
    grpc_completion_queue_next(call->queue, hx_core_time(0), NULL);
    start(call, channel, 0, method, deadline_ns);
    hx_faults_wrap(&call->base);
    if (canceller)
        hx_canceller_add(canceller, &call->base);
    *call_out = &call->base;
    return HX_OK;
}

hx_grpc_call *hx_channel_start_stripe(const hx_grpc_call *call, const char *method, uint32_t number)
{
    hx_grpc_call *stripe = hx_grpc_call_create(call->server, NULL, call->queue, call->base.stall_ms);
    if (!stripe)
        return NULL;
    start(stripe, call->channel, number, method, call->base.deadline_ns);
    hx_grpc_call_watch(stripe);
    return stripe;
}
