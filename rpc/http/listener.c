/* The listening socket and the thread that runs libevent. */
#include "base/arith.h"
#include "base/error.h"
#include "base/log.h"
#include "base/thread.h"
#include "rpc/http/state.h"

#include <errno.h>
#include <event2/listener.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <unistd.h>

enum { ACCEPT_PAUSE_US = 10000, LAST_REPLIES_US = 100000, BACKLOG = 4096 };

/* ---- Connections. libevent 2.1 has no limit on them, and gRPC needs descriptors too. */

static _Thread_local hx_http *current; /* libevent keeps the listener's own argument for itself */

static void pause_accepting(struct evconnlistener *listener, void *unused)
{
    (void)unused;
    evconnlistener_disable(listener);
    evtimer_add(current->resume, &(struct timeval){.tv_usec = ACCEPT_PAUSE_US});
}

static void resume_accepting(evutil_socket_t fd, short what, void *argument)
{
    (void)fd, (void)what;
    hx_http *http = argument;
    if (!hx_http_connections_make_room(http))
        pause_accepting(http->listener, NULL);
    else
        evconnlistener_enable(http->listener);
}

static struct bufferevent *open_connection(struct event_base *base, void *argument)
{
    (void)base;
    hx_http *http = argument;
    struct bufferevent *socket = hx_http_connection_open(http);
    if (!hx_http_connections_make_room(http))
        pause_accepting(http->listener, NULL);
    return socket;
}

/* ---- Start and stop */

static void log_quietly(int severity, const char *text)
{
    (void)severity;
    hx_log(HX_LOG_DEBUG, "libevent: %s", text);
}

static void wake(evutil_socket_t fd, short what, void *argument)
{
    (void)what;
    hx_http *http = argument;
    eventfd_t count;
    eventfd_read(fd, &count);
    pthread_mutex_lock(&http->mutex);
    bool closing = http->closing;
    pthread_mutex_unlock(&http->mutex);
    hx_http_send_ready(http);
    if (closing)
        event_base_loopexit(http->base,
                            &(struct timeval){.tv_usec = hx_http_connections_have_output(http) ? LAST_REPLIES_US : 0});
}

static hx_status bind_address(hx_http *http)
{
    struct evhttp_bound_socket *bound =
        evhttp_bind_socket_with_handle(http->server, http->options.address.host, http->options.address.port);
    if (!bound)
        return HX_FAIL(HX_IO, "cannot listen on %s: %s; choose another --http",
                       hx_address_format(&http->options.address).text, strerror(errno));
    http->listener = evhttp_bound_socket_get_listener(bound);
    evconnlistener_set_error_cb(http->listener, pause_accepting);
    int fd = evhttp_bound_socket_get_fd(bound), on = 1;
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on); /* which connections inherit */
    listen(fd, BACKLOG); /* evhttp's own would make a burst of clients wait for a second try */
    struct sockaddr_storage own = {0};
    socklen_t size = sizeof own;
    if (getsockname(fd, (struct sockaddr *)&own, &size) != 0 ||
        !hx_address_of_socket((struct sockaddr *)&own, size, &http->options.address))
        return HX_FAIL(HX_IO, "cannot tell which port --http has");
    return HX_OK;
}

static hx_status set_up(hx_http *http)
{
    http->base = event_base_new();
    if (!http->base || http->wake_fd < 0)
        return HX_FAIL(HX_IO, "cannot start the HTTP listener: %s", strerror(errno));
    http->server = evhttp_new(http->base);
    http->wake = event_new(http->base, http->wake_fd, EV_READ | EV_PERSIST, wake, http);
    http->resume = evtimer_new(http->base, resume_accepting, http);
    if (!http->server || !http->wake || !http->resume || event_add(http->wake, NULL) != 0)
        return HX_OUT_OF_MEMORY();
    evhttp_set_max_headers_size(http->server, HX_HTTP_MAX_HEADER_BYTES);
    evhttp_set_max_body_size(http->server, (ev_ssize_t)http->options.max_body_bytes);
    evhttp_set_timeout(http->server, http->options.silence_s);
    evhttp_set_bevcb(http->server, open_connection, http);
    evhttp_set_gencb(http->server, hx_http_dispatch, http);
    if (http->options.credentials && http->options.credentials->tls)
        HX_TRY(hx_http_tls_open(http->options.credentials, &http->tls));
    return bind_address(http);
}

hx_status hx_http_open(const hx_http_options *options, hx_http **http_out)
{
    hx_http *http = malloc(sizeof *http);
    if (!http)
        return HX_OUT_OF_MEMORY();
    event_set_log_callback(log_quietly);
    *http = (hx_http){.options = *options,
                      .wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
                      .mutex = PTHREAD_MUTEX_INITIALIZER,
                      .drained = PTHREAD_COND_INITIALIZER};
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0)
        http->options.max_connections = (int)HX_MIN((rlim_t)options->max_connections, files.rlim_cur / 2);
    hx_list_init(&http->connections);
    hx_list_init(&http->ready);
    hx_status status = set_up(http);
    if (status == HX_OK)
        *http_out = http;
    else
        hx_http_close(http);
    return status;
}

const hx_address *hx_http_address(const hx_http *http)
{
    return &http->options.address;
}

void hx_http_add(hx_http *http, hx_http_route route)
{
    assert(!http->started && http->route_count < HX_HTTP_MAX_ROUTES);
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
    http->started = hx_thread_start("http", serve, http, &http->thread) == HX_OK;
    return http->started ? HX_OK : HX_FAIL(HX_NO_MEMORY, "cannot start the HTTP listener's thread");
}

void hx_http_cancel_requests(hx_http *http)
{
    pthread_mutex_lock(&http->mutex);
    http->cancelling = true;
    pthread_cond_broadcast(&http->drained);
    pthread_mutex_unlock(&http->mutex);
}

void hx_http_close(hx_http *http)
{
    if (!http)
        return;
    if (http->started) {
        pthread_mutex_lock(&http->mutex);
        http->closing = true;
        pthread_mutex_unlock(&http->mutex);
        eventfd_write(http->wake_fd, 1);
        pthread_join(http->thread, NULL);
    }
    if (http->server)
        evhttp_free(http->server);
    if (http->wake)
        event_free(http->wake);
    if (http->resume)
        event_free(http->resume);
    if (http->base)
        event_base_free(http->base);
    SSL_CTX_free(http->tls);
    if (http->wake_fd >= 0)
        close(http->wake_fd);
    free(http);
}
