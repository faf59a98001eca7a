/* The client's connection to one server. */
#include "base/arith.h"
#include "base/error.h"
#include "rpc/transport/core.h"

#include <grpc/grpc_security.h>
#include <pthread.h>
#include <stdlib.h>

enum { FIRST_BACKOFF_MS = 100, MAX_BACKOFF_MS = 1000 };

struct hx_channel {
    hx_address address;
    int64_t stall_ms;
    pthread_mutex_t mutex; /* guards `core` */
    grpc_channel *core;
    grpc_completion_queue *idle_queue;
    pthread_t poller;
};

static grpc_channel *create_core(const hx_address *address)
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
    grpc_channel_credentials *credentials = grpc_insecure_credentials_create();
    grpc_channel *core = grpc_channel_create(hx_core_target_of(address, "dns:///").text, credentials, &arguments);
    grpc_channel_credentials_release(credentials);
    return core;
}

/* gRPC reads its sockets only while some thread waits on a queue. Without this one, a client between calls would miss
 * that the server has restarted, and would look frozen to a server that is still sending for a cancelled call. */
static void *poll_sockets(void *idle_queue)
{
    grpc_completion_queue_next(idle_queue, hx_core_time(INT64_MAX), NULL);
    return NULL;
}

static void destroy(hx_channel *channel)
{
    grpc_channel_destroy(channel->core);
    hx_core_destroy_queue(channel->idle_queue);
    pthread_mutex_destroy(&channel->mutex);
    free(channel);
    grpc_shutdown();
}

hx_status hx_channel_open(const hx_address *address, int64_t stall_ms, hx_channel **channel_out)
{
    hx_channel *channel = malloc(sizeof *channel);
    if (!channel)
        return HX_OUT_OF_MEMORY();
    grpc_init();
    *channel = (hx_channel){.address = *address,
                            .stall_ms = stall_ms,
                            .mutex = PTHREAD_MUTEX_INITIALIZER,
                            .core = create_core(address),
                            .idle_queue = grpc_completion_queue_create_for_next(NULL)};
    if (pthread_create(&channel->poller, NULL, poll_sockets, channel->idle_queue) != 0) {
        destroy(channel);
        return HX_FAIL(HX_NO_MEMORY, "cannot start the client's thread");
    }
    *channel_out = channel;
    return HX_OK;
}

void hx_channel_close(hx_channel *channel)
{
    grpc_completion_queue_shutdown(channel->idle_queue);
    pthread_join(channel->poller, NULL);
    destroy(channel);
}

hx_status hx_call_start(hx_channel *channel, const char *method, int64_t deadline_ns, hx_canceller *canceller,
                        hx_call **call_out)
{
    hx_call *call = hx_call_create(&channel->address, true, channel->stall_ms);
    if (!call)
        return HX_OUT_OF_MEMORY();
    call->deadline_ns = deadline_ns;
    grpc_slice path = grpc_slice_from_copied_string(method);
    pthread_mutex_lock(&channel->mutex);
    /* A channel that is backing off fails calls unseen, even if the server is back. A new one tries at once. */
    if (grpc_channel_check_connectivity_state(channel->core, 0) == GRPC_CHANNEL_TRANSIENT_FAILURE) {
        grpc_channel_destroy(channel->core);
        channel->core = create_core(&channel->address);
    }
    call->core = grpc_channel_create_call(channel->core, NULL, GRPC_PROPAGATE_DEFAULTS, call->queue, path, NULL,
                                          hx_core_time(deadline_ns), NULL);
    pthread_mutex_unlock(&channel->mutex);
    grpc_slice_unref(path);
    hx_call_watch(call);
    if (canceller)
        hx_canceller_add(canceller, call);
    *call_out = call;
    return HX_OK;
}
