/* What evhttp lacks for one connection: a bound on all bodies together, and news of a client that leaves early. */
#include "base/arith.h"
#include "base/log.h"
#include "rpc/http/state.h"

#include <event2/bufferevent_ssl.h>
#include <stdlib.h>

/* docs/serving.md states this limit. Small requests pass all the same, so /health does. */
#define MAX_HELD_BYTES (512 * HX_MIB)
#define SMALL_BYTES (64 * HX_KIB)

static _Thread_local hx_http *current; /* a buffer's callback has one argument, which the socket needs */

static void on_close(struct evhttp_connection *core, void *argument)
{
    (void)core;
    hx_http_connection *connection = argument;
    if (connection->request)
        hx_http_request_orphan(connection->request);
    evbuffer_remove_cb_entry(bufferevent_get_input(connection->socket), connection->counter);
    connection->http->held_bytes -= connection->held_bytes;
    hx_list_remove(&connection->link);
    free(connection);
}

static void count_input(struct evbuffer *input, const struct evbuffer_cb_info *change, void *argument)
{
    (void)input;
    hx_http_connection *connection = argument;
    connection->held_bytes += change->n_added;
    connection->http->held_bytes += change->n_added;
    if (change->n_added && connection->held_bytes > SMALL_BYTES && connection->http->held_bytes > MAX_HELD_BYTES) {
        hx_log(HX_LOG_DEBUG, "dropping an HTTP connection, as requests fill their buffers");
        shutdown(bufferevent_getfd(connection->socket), SHUT_RDWR);
    }
}

/* libevent 2.1 shows a connection only with its first whole request, but it is the argument of the socket's callbacks
 * from the start. */
static void on_first_input(struct evbuffer *input, const struct evbuffer_cb_info *change, void *socket)
{
    void *core;
    bufferevent_getcb(socket, NULL, NULL, NULL, &core);
    hx_http_connection *connection = malloc(sizeof *connection);
    struct evbuffer_cb_entry *counter = connection ? evbuffer_add_cb(input, count_input, connection) : NULL;
    if (!counter) {
        free(connection);
        return;
    }
    evbuffer_remove_cb(input, on_first_input, socket);
    *connection = (hx_http_connection){.http = current, .core = core, .socket = socket, .counter = counter};
    hx_list_insert_before(&current->connections, &connection->link);
    evhttp_connection_set_closecb(core, on_close, connection);
    count_input(input, change, connection);
}

static struct bufferevent *open_tls(const hx_http *http)
{
    SSL *session = SSL_new(http->tls);
    struct bufferevent *socket =
        session
            ? bufferevent_openssl_socket_new(http->base, -1, session, BUFFEREVENT_SSL_ACCEPTING, BEV_OPT_CLOSE_ON_FREE)
            : NULL;
    if (socket)
        bufferevent_openssl_set_allow_dirty_shutdown(socket, 1);
    return socket;
}

struct bufferevent *hx_http_connection_open(hx_http *http)
{
    struct bufferevent *socket = http->tls ? open_tls(http) : bufferevent_socket_new(http->base, -1, 0);
    if (!socket) /* evhttp then makes a plain one, whose requests are refused */
        return NULL;
    current = http;
    /* Or a client that sends requests and reads no replies would be buffered without end. */
    bufferevent_setwatermark(socket, EV_READ, 0, http->options.max_body_bytes + 3 * (size_t)HX_HTTP_MAX_HEADER_BYTES);
    evbuffer_add_cb(bufferevent_get_input(socket), on_first_input, socket);
    return socket;
}

hx_http_connection *hx_http_connection_find(hx_http *http, const struct evhttp_connection *core)
{
    HX_LIST_EACH (link, &http->connections)
        if (HX_CONTAINER(link, hx_http_connection, link)->core == core)
            return HX_CONTAINER(link, hx_http_connection, link);
    return NULL;
}

bool hx_http_connections_have_output(const hx_http *http)
{
    HX_LIST_EACH (link, &http->connections)
        if (evbuffer_get_length(bufferevent_get_output(HX_CONTAINER(link, hx_http_connection, link)->socket)))
            return true;
    return false;
}

static void expect_next_request(struct evhttp_request *core, void *argument)
{
    (void)core;
    const hx_http_connection *connection = argument;
    struct timeval silence = {.tv_sec = connection->http->options.silence_s};
    bufferevent_set_timeouts(connection->socket, &silence, &silence);
}

/* evhttp stops reading until the reply begins, so it would not see the end of the stream. */
void hx_http_connection_watch(hx_http_connection *connection, struct evhttp_request *core)
{
    bufferevent_data_cb on_written;
    bufferevent_event_cb on_event;
    bufferevent_getcb(connection->socket, NULL, &on_written, &on_event, NULL);
    bufferevent_setcb(connection->socket, NULL, on_written, on_event, connection->core);
    bufferevent_enable(connection->socket, EV_READ); /* first, or the next byte would bring the old timeout back */
    bufferevent_set_timeouts(connection->socket, NULL,
                             &(struct timeval){.tv_sec = connection->http->options.silence_s});
    evhttp_request_set_on_complete_cb(core, expect_next_request, connection);
}
