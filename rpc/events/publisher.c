/* A subscriber never misses a batch while it stays connected, and each one that connects gets a snapshot. So a slow one
 * slows the event log down, and one that is stuck has all connections closed, after which each starts afresh. */
#include "rpc/events/publisher.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/thread.h"
#include "rpc/events/batch.h"
#include "rpc/events/history.h"

#include <stdio.h>
#include <stdlib.h>

enum { IDLE_MS = 20, BLOCKED_MS = 2, SNAPSHOT_GAP_MS = 1000, LINGER_MS = 200 };
enum { QUEUED_BATCHES = 256, MAX_INCOMING_BYTES = 4096 };

struct hx_publisher {
    hx_event_log *event_log;
    hx_publisher_options options;
    pthread_t thread;
    atomic_bool stopping;
    void *context, *router;
    void *live;          /* NULL until its port is free again */
    uint64_t unsent;     /* the first batch that `live` has not taken */
    int64_t give_up_ns;  /* on that one */
    uint64_t last_clear; /* the batch that began the latest snapshot */
    bool owes_snapshot;
    int64_t next_snapshot_ns;
    hx_event_history history;
    hx_changes changes;
    uint8_t encoded[HX_MAX_BATCH_BYTES];
};

/* ---- Sockets */

static void set(void *socket, int option, int value)
{
    zmq_setsockopt(socket, option, &value, sizeof value);
}

static hx_status attach(void *socket, hx_address *address, bool listens)
{
    static const char SCHEME[] = "tcp://";
    char endpoint[sizeof SCHEME + sizeof(hx_address_text)];
    snprintf(endpoint, sizeof endpoint, "%s%s", SCHEME, hx_address_format(address).text);
    set(socket, ZMQ_IPV6, strchr(address->host, ':') != NULL);
    if ((listens ? zmq_bind : zmq_connect)(socket, endpoint) != 0)
        return HX_FAIL(HX_IO, "cannot %s %s for events: %s; choose another --events-%s",
                       listens ? "listen on" : "connect to", hx_address_format(address).text, zmq_strerror(zmq_errno()),
                       listens ? "listen" : "connect");
    if (listens && zmq_getsockopt(socket, ZMQ_LAST_ENDPOINT, endpoint, &(size_t){sizeof endpoint}) == 0)
        address->port = (uint16_t)strtoul(strrchr(endpoint, ':') + 1, NULL, 10);
    return HX_OK;
}

static hx_status open_socket(hx_publisher *publisher, int type, void **socket_out)
{
    hx_publisher_options *options = &publisher->options;
    bool live = type == ZMQ_XPUB;
    void *socket = zmq_socket(publisher->context, type);
    if (!socket)
        return HX_FAIL(HX_IO, "cannot open a socket for events: %s", zmq_strerror(zmq_errno()));
    set(socket, ZMQ_LINGER, 0);
    set(socket, ZMQ_TCP_KEEPALIVE, 1);
    zmq_setsockopt(socket, ZMQ_MAXMSGSIZE, &(int64_t){MAX_INCOMING_BYTES}, sizeof(int64_t));
    set(socket, ZMQ_SNDHWM, live ? QUEUED_BATCHES : 2 * HX_HISTORY_BATCHES);
    if (live) {
        set(socket, ZMQ_XPUB_VERBOSE, 1); /* shows every subscription */
        set(socket, ZMQ_XPUB_NODROP, 1);
        set(socket, ZMQ_IMMEDIATE, 1); /* queues nothing for a router that is away */
    }
    hx_status status = attach(socket, live ? &options->listen : &options->replay, true);
    if (status == HX_OK && live && options->connect.port)
        status = attach(socket, &options->connect, false);
    if (status == HX_OK)
        *socket_out = socket;
    else
        zmq_close(socket);
    return status;
}

/* ---- The thread */

static void take_subscription(hx_publisher *publisher)
{
    char message[1 + HX_MAX_TOPIC_BYTES];
    int size = zmq_recv(publisher->live, message, sizeof message, ZMQ_DONTWAIT);
    if (size >= 1 && message[0] == 1 && (size_t)size - 1 <= strlen(publisher->options.topic))
        publisher->owes_snapshot |= !memcmp(message + 1, publisher->options.topic, (size_t)size - 1);
}

static hx_span topic_of(const hx_publisher *publisher)
{
    return (hx_span){(const uint8_t *)publisher->options.topic, strlen(publisher->options.topic)};
}

/* Valid until the next call. */
static hx_span encode_changes(hx_publisher *publisher)
{
    size_t size = hx_batch_encode(&publisher->changes, (double)hx_unix_ms() / 1000, publisher->encoded);
    return (hx_span){publisher->encoded, size};
}

static void set_changes_to_clear(hx_publisher *publisher)
{
    publisher->changes.cleared = true;
    publisher->changes.count = 0;
}

static void replay(hx_publisher *publisher)
{
    set_changes_to_clear(publisher);
    hx_event_replay_result result =
        hx_event_history_replay(&publisher->history, publisher->router, topic_of(publisher), encode_changes(publisher));
    if (result == HX_REPLAY_PADDED)
        publisher->owes_snapshot |= publisher->last_clear < publisher->history.first;
    if (result == HX_REPLAY_TOO_OLD) { /* routers take a number that falls for a restart, and begin afresh */
        hx_event_history_clear(&publisher->history);
        publisher->unsent = publisher->last_clear = 0;
        hx_event_log_restart(publisher->event_log);
    }
}

static void serve_peers(hx_publisher *publisher, long wait_ms)
{
    zmq_pollitem_t items[] = {{publisher->router, 0, ZMQ_POLLIN, 0}, {publisher->live, 0, ZMQ_POLLIN, 0}};
    if (zmq_poll(items, publisher->live ? 2 : 1, wait_ms) <= 0)
        return;
    if (items[0].revents)
        replay(publisher);
    if (items[1].revents)
        take_subscription(publisher);
}

static void add_batch(hx_publisher *publisher)
{
    if (!hx_event_history_add(&publisher->history, encode_changes(publisher)))
        publisher->owes_snapshot = true;
    else if (publisher->changes.cleared)
        publisher->last_clear = publisher->history.end - 1;
    publisher->give_up_ns = hx_deadline_in_ms(publisher->options.stall_ms);
}

/* False while a subscriber has no room. */
static bool send_batch(hx_publisher *publisher)
{
    hx_span topic = topic_of(publisher);
    if (publisher->live && publisher->unsent < publisher->history.end &&
        !hx_event_history_send(&publisher->history, publisher->live, &topic, 1, publisher->unsent)) {
        if (hx_now_ns() < publisher->give_up_ns)
            return false;
        hx_log(HX_LOG_WARNING, "a subscriber to %s has stopped reading; making all of them connect again",
               publisher->options.topic);
        zmq_close(publisher->live);
        publisher->live = NULL;
    }
    publisher->unsent = publisher->history.end;
    return true;
}

/* Returns how long to wait before the next. */
static long run_round(hx_publisher *publisher)
{
    if (!publisher->live)
        (void)open_socket(publisher, ZMQ_XPUB, &publisher->live);
    if (!send_batch(publisher))
        return BLOCKED_MS;
    if (publisher->owes_snapshot && hx_now_ns() >= publisher->next_snapshot_ns) {
        hx_event_log_restart(publisher->event_log);
        publisher->owes_snapshot = false;
        publisher->next_snapshot_ns = hx_deadline_in_ms(SNAPSHOT_GAP_MS);
    }
    /* A mutex is not fair, so the store's other users get their turn while this batch is encoded. */
    bool more = hx_event_log_take(publisher->event_log, &publisher->changes);
    if (publisher->changes.cleared || publisher->changes.count)
        add_batch(publisher);
    return !send_batch(publisher) ? BLOCKED_MS : more ? 0 : IDLE_MS;
}

static void *publish(void *argument)
{
    hx_publisher *publisher = argument;
    while (!publisher->stopping)
        serve_peers(publisher, run_round(publisher));
    set_changes_to_clear(publisher);
    if (send_batch(publisher)) {
        add_batch(publisher);
        send_batch(publisher);
    }
    if (publisher->live)
        set(publisher->live, ZMQ_LINGER, LINGER_MS);
    return NULL;
}

static void destroy(hx_publisher *publisher)
{
    if (publisher->live)
        zmq_close(publisher->live);
    if (publisher->router)
        zmq_close(publisher->router);
    if (publisher->context)
        zmq_ctx_term(publisher->context);
    hx_event_history_clear(&publisher->history);
    free(publisher);
}

static hx_status start(hx_publisher *publisher)
{
    if (!(publisher->context = zmq_ctx_new()))
        return HX_FAIL(HX_IO, "cannot start ZeroMQ: %s", zmq_strerror(zmq_errno()));
    HX_TRY(open_socket(publisher, ZMQ_XPUB, &publisher->live));
    return open_socket(publisher, ZMQ_ROUTER, &publisher->router);
}

hx_status hx_publisher_start(hx_event_log *event_log, hx_publisher_options *options, hx_publisher **publisher_out)
{
    hx_publisher *publisher = calloc(1, sizeof *publisher);
    if (!publisher)
        return HX_OUT_OF_MEMORY();
    publisher->event_log = event_log;
    publisher->options = *options;
    hx_status status = start(publisher);
    *options = publisher->options;
    if (status == HX_OK)
        status = hx_thread_start("events", publish, publisher, &publisher->thread);
    if (status == HX_OK)
        *publisher_out = publisher;
    else
        destroy(publisher);
    return status;
}

void hx_publisher_stop(hx_publisher *publisher)
{
    if (!publisher)
        return;
    publisher->stopping = true;
    pthread_join(publisher->thread, NULL);
    destroy(publisher);
}
