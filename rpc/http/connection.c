/* What evhttp lacks for one connection: bounds on all of them together, and news of a client that leaves early. */
#include "base/arith.h"
#include "base/clock.h"
#include "base/log.h"
#include "rpc/http/state.h"

#include <event2/bufferevent_ssl.h>
#include <stdlib.h>

/* docs/guides/serving.md states this limit. Small requests pass all the same, so /health does. */
#define MAX_HELD_BYTES (512 * HX_MIB)
#define SMALL_BYTES (64 * HX_KIB)

/* A connection is not closed for another's sake before it has had this long to send its request. */
enum { GRACE_MS = 50 };

#define CONNECTION_OF(node) HX_CONTAINER(node, hx_http_connection, link)

static void free_connection(hx_http_connection *connection)
{
    connection->http->connection_count--;
    connection->http->held_bytes -= connection->held_bytes;
    hx_list_remove(&connection->link);
    free(connection);
}

static void on_close(struct evhttp_connection *core, void *argument)
{
    (void)core;
    hx_http_connection *connection = argument;
    if (connection->request)
        hx_http_request_orphan(connection->request);
    evbuffer_remove_cb_entry(bufferevent_get_input(connection->socket), connection->counter);
    free_connection(connection);
}

/* Closes the connection that has been silent for longest, of those that hold at least these bytes and have no request
 * being answered. False if there is none. */
static bool close_one(hx_http *http, size_t least_bytes, const hx_http_connection *spared)
{
    HX_LIST_EACH (link, &http->connections) {
        hx_http_connection *connection = CONNECTION_OF(link);
        if (connection != spared && connection->core && !connection->request && connection->held_bytes >= least_bytes &&
            hx_ms_since(connection->ready_ns) >= GRACE_MS) {
            hx_log(HX_LOG_DEBUG, "closing an idle or slow HTTP connection, as another needs its place");
            evhttp_connection_free(connection->core);
            return true;
        }
    }
    return false;
}

bool hx_http_connections_make_room(hx_http *http)
{
    return http->connection_count < http->options.max_connections || close_one(http, 0, NULL);
}

static void count_input(struct evbuffer *input, const struct evbuffer_cb_info *change, void *argument)
{
    (void)input;
    hx_http_connection *connection = argument;
    hx_http *http = connection->http;
    if (!change->n_added)
        return;
    connection->held_bytes += change->n_added;
    http->held_bytes += change->n_added;
    hx_list_remove(&connection->link);
    hx_list_insert_before(&http->connections, &connection->link);
    while (connection->held_bytes > SMALL_BYTES && http->held_bytes > MAX_HELD_BYTES) {
        if (close_one(http, SMALL_BYTES, connection))
            continue;
        hx_log(HX_LOG_DEBUG, "dropping an HTTP connection, as requests fill their buffers");
        shutdown(bufferevent_getfd(connection->socket), SHUT_RDWR);
        return;
    }
}

/* libevent 2.1 shows a connection only with its first whole request, but it is the argument of the socket's callbacks
 * as soon as it has been accepted. This runs after that, and before the socket is first polled. */
static void adopt(evutil_socket_t fd, short what, void *argument)
{
    (void)fd, (void)what;
    hx_http_connection *connection = argument;
    struct bufferevent *socket = connection->socket;
    void *core;
    bufferevent_getcb(socket, NULL, NULL, NULL, &core);
    connection->core = core;
    connection->counter = core ? evbuffer_add_cb(bufferevent_get_input(socket), count_input, connection) : NULL;
    if (connection->counter)
        evhttp_connection_set_closecb(core, on_close, connection);
    else
        free_connection(connection);
    bufferevent_decref(socket);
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
    /* Or a client that sends requests and reads no replies would be buffered without end. */
    bufferevent_setwatermark(socket, EV_READ, 0, http->options.max_body_bytes + 3 * (size_t)HX_HTTP_MAX_HEADER_BYTES);
    hx_http_connection *connection = malloc(sizeof *connection);
    if (!connection || event_base_once(http->base, -1, EV_TIMEOUT, adopt, connection, NULL) != 0) {
        free(connection);
        return socket;
    }
    *connection = (hx_http_connection){.http = http, .socket = socket, .ready_ns = hx_now_ns()};
    bufferevent_incref(socket);
    hx_list_insert_before(&http->connections, &connection->link);
    http->connection_count++;
    return socket;
}

hx_http_connection *hx_http_connection_find(hx_http *http, const struct evhttp_connection *core)
{
    HX_LIST_EACH (link, &http->connections)
        if (CONNECTION_OF(link)->core == core)
            return CONNECTION_OF(link);
    return NULL;
}

bool hx_http_connections_have_output(const hx_http *http)
{
    HX_LIST_EACH (link, &http->connections)
        if (evbuffer_get_length(bufferevent_get_output(CONNECTION_OF(link)->socket)))
            return true;
    return false;
}

static void expect_next_request(struct evhttp_request *core, void *argument)
{
    (void)core;
    hx_http_connection *connection = argument;
    connection->ready_ns = hx_now_ns();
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
