#include "rpc/http.h"

#include "base/error.h"
#include "base/log.h"

#include <assert.h>
#include <errno.h>
#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <event2/http.h>
#include <event2/listener.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* docs/operations.md states these limits. */
enum { MAX_HEADER_BYTES = 8192, MAX_BODY_BYTES = 8192, SILENCE_S = 10, MAX_CONNECTIONS = 256 };
enum { MAX_ROUTES = 8, ACCEPT_PAUSE_US = 100000, EVENTS_A_CONNECTION = 2 /* its socket and its timeout */ };

struct hx_http {
    hx_address address;
    struct event_base *base;
    struct evhttp *server;
    struct evconnlistener *listener; /* the server's */
    struct event *stop, *resume;
    int stop_fd;
    pthread_t thread;
    bool started;
    hx_http_route routes[MAX_ROUTES];
    size_t route_count;
};

/* ---- Requests */

static void reply(struct evhttp_request *request, int code, const char *content_type, const char *body, size_t size)
{
    evhttp_add_header(evhttp_request_get_output_headers(request), "Content-Type", content_type);
    evhttp_add_header(evhttp_request_get_output_headers(request), "X-Content-Type-Options", "nosniff");
    if (evhttp_request_get_command(request) != EVHTTP_REQ_HEAD)
        evbuffer_add(evhttp_request_get_output_buffer(request), body, size);
    evhttp_send_reply(request, code, NULL, NULL);
}

/* Never with the client's own text. */
static void refuse(struct evhttp_request *request, int code, const char *text)
{
    reply(request, code, "text/plain", text, strlen(text));
}

static void run_route(struct evhttp_request *request, const hx_http_route *route)
{
    char *bytes = NULL;
    size_t size = 0;
    FILE *body = open_memstream(&bytes, &size);
    bool written = body && route->write_body(route->context, body) == HX_OK && !ferror(body);
    if (body && fclose(body) == 0 && written)
        reply(request, HTTP_OK, route->content_type, bytes, size);
    else
        refuse(request, HTTP_INTERNAL, "the server is out of memory\n");
    free(bytes);
}

static void dispatch(struct evhttp_request *request, void *argument)
{
    const hx_http *http = argument;
    const char *path = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(request));
    size_t i = 0;
    while (i < http->route_count && (!path || strcmp(path, http->routes[i].path) != 0))
        i++;
    if (i == http->route_count) {
        refuse(request, HTTP_NOTFOUND, "no such path; try /metrics or /health\n");
    } else if (evhttp_request_get_command(request) & (EVHTTP_REQ_GET | EVHTTP_REQ_HEAD)) {
        run_route(request, &http->routes[i]);
    } else {
        evhttp_add_header(evhttp_request_get_output_headers(request), "Allow", "GET, HEAD");
        refuse(request, HTTP_BADMETHOD, "this path takes only GET and HEAD\n");
    }
}

/* ---- Connections. libevent 2.1 has no limit on them, and gRPC needs descriptors too. */

static _Thread_local hx_http *current; /* libevent keeps the listener's own argument for itself */

static bool is_crowded(const hx_http *http)
{
    return event_base_get_num_events(http->base, EVENT_BASE_COUNT_ADDED) > MAX_CONNECTIONS * EVENTS_A_CONNECTION;
}

static void pause_accepting(struct evconnlistener *listener, void *unused)
{
    (void)unused;
    evconnlistener_disable(listener);
    evtimer_add(current->resume, &(struct timeval){.tv_usec = ACCEPT_PAUSE_US});
}

static void resume_accepting(evutil_socket_t fd, short what, void *argument)
{
    (void)fd, (void)what;
    const hx_http *http = argument;
    if (is_crowded(http))
        pause_accepting(http->listener, NULL);
    else
        evconnlistener_enable(http->listener);
}

static struct bufferevent *open_connection(struct event_base *base, void *argument)
{
    const hx_http *http = argument;
    if (is_crowded(http))
        pause_accepting(http->listener, NULL);
    struct bufferevent *connection = bufferevent_socket_new(base, -1, 0);
    if (connection) /* or a client that sends requests and reads no replies would be buffered without end */
        bufferevent_setwatermark(connection, EV_READ, 0, 2 * (size_t)(MAX_HEADER_BYTES + MAX_BODY_BYTES));
    return connection;
}

/* ---- Start and stop */

static void log_quietly(int severity, const char *text)
{
    (void)severity;
    hx_log(HX_LOG_DEBUG, "libevent: %s", text);
}

static void stop_loop(evutil_socket_t fd, short what, void *base)
{
    (void)fd, (void)what;
    event_base_loopbreak(base);
}

static hx_status bind_address(hx_http *http)
{
    struct evhttp_bound_socket *bound =
        evhttp_bind_socket_with_handle(http->server, http->address.host, http->address.port);
    if (!bound)
        return HX_FAIL(HX_IO, "cannot listen on %s: %s; choose another --http", hx_address_format(&http->address).text,
                       strerror(errno));
    http->listener = evhttp_bound_socket_get_listener(bound);
    evconnlistener_set_error_cb(http->listener, pause_accepting);
    int fd = evhttp_bound_socket_get_fd(bound), on = 1;
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on); /* which connections inherit */
    struct sockaddr_storage own = {0};
    socklen_t size = sizeof own;
    if (getsockname(fd, (struct sockaddr *)&own, &size) != 0 ||
        !hx_address_of_socket((struct sockaddr *)&own, size, &http->address))
        return HX_FAIL(HX_IO, "cannot tell which port --http has");
    return HX_OK;
}

static hx_status set_up(hx_http *http)
{
    http->base = event_base_new();
    if (!http->base || http->stop_fd < 0)
        return HX_FAIL(HX_IO, "cannot start the HTTP listener: %s", strerror(errno));
    http->server = evhttp_new(http->base);
    http->stop = event_new(http->base, http->stop_fd, EV_READ, stop_loop, http->base);
    http->resume = evtimer_new(http->base, resume_accepting, http);
    if (!http->server || !http->stop || !http->resume || event_add(http->stop, NULL) != 0)
        return HX_OUT_OF_MEMORY();
    evhttp_set_max_headers_size(http->server, MAX_HEADER_BYTES);
    evhttp_set_max_body_size(http->server, MAX_BODY_BYTES);
    evhttp_set_timeout(http->server, SILENCE_S);
    evhttp_set_bevcb(http->server, open_connection, http);
    evhttp_set_gencb(http->server, dispatch, http);
    return bind_address(http);
}

hx_status hx_http_open(const hx_address *address, hx_http **http_out)
{
    hx_http *http = malloc(sizeof *http);
    if (!http)
        return HX_OUT_OF_MEMORY();
    event_set_log_callback(log_quietly);
    *http = (hx_http){.address = *address, .stop_fd = eventfd(0, EFD_CLOEXEC)};
    hx_status status = set_up(http);
    if (status == HX_OK)
        *http_out = http;
    else
        hx_http_close(http);
    return status;
}

const hx_address *hx_http_address(const hx_http *http)
{
    return &http->address;
}

void hx_http_add(hx_http *http, hx_http_route route)
{
    assert(!http->started && http->route_count < MAX_ROUTES);
    http->routes[http->route_count++] = route;
}

static void *serve(void *argument)
{
    current = argument;
    event_base_dispatch(current->base);
    return NULL;
}

hx_status hx_http_start(hx_http *http)
{
    http->started = pthread_create(&http->thread, NULL, serve, http) == 0;
    return http->started ? HX_OK : HX_FAIL(HX_NO_MEMORY, "cannot start the HTTP listener's thread");
}

void hx_http_close(hx_http *http)
{
    if (!http)
        return;
    if (http->started) {
        eventfd_write(http->stop_fd, 1);
        pthread_join(http->thread, NULL);
    }
    if (http->server)
        evhttp_free(http->server);
    if (http->stop)
        event_free(http->stop);
    if (http->resume)
        event_free(http->resume);
    if (http->base)
        event_base_free(http->base);
    if (http->stop_fd >= 0)
        close(http->stop_fd);
    free(http);
}
