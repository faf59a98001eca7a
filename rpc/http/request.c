/* One request: its way from the listener's thread to the thread that answers it, and its reply's way back. */
#include "base/arith.h"
#include "base/error.h"
#include "rpc/http/state.h"

#include <event2/http_struct.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

/* docs/guides/serving.md states this limit. */
#define MAX_UNSENT_BYTES (256 * HX_KIB)

struct hx_http_request {
    hx_http *http;
    hx_http_input input;
    struct evbuffer *body;

    /* The listener's thread's. */
    struct evhttp_request *core;
    hx_http_connection *connection; /* NULL once it has closed */
    struct evbuffer *sending;
    size_t held_bytes;
    bool begun;

    /* Under the mutex. */
    hx_link link;
    hx_http_head head;
    struct evbuffer *written;
    size_t unsent_bytes;
    bool streamed, ended, gone;
};

/* ---- The listener's thread */

static void free_request(hx_http_request *request)
{
    struct evbuffer *buffers[] = {request->body, request->sending, request->written};
    for (size_t i = 0; i < HX_COUNT(buffers); i++)
        if (buffers[i])
            evbuffer_free(buffers[i]);
    request->http->held_bytes -= request->held_bytes;
    free(request->input.path);
    free(request->input.query);
    free(request->input.authorization);
    free(request);
}

static hx_http_method method_of(const struct evhttp_request *core)
{
    enum evhttp_cmd_type command = evhttp_request_get_command(core);
    if (command & (EVHTTP_REQ_GET | EVHTTP_REQ_HEAD))
        return HX_HTTP_GET;
    return command == EVHTTP_REQ_POST ? HX_HTTP_POST : command == EVHTTP_REQ_DELETE ? HX_HTTP_DELETE : HX_HTTP_OTHER;
}

static char *read_authorization(struct evhttp_request *core)
{
    const char *header = evhttp_find_header(evhttp_request_get_input_headers(core), "Authorization");
    const char *key = evhttp_find_header(evhttp_request_get_input_headers(core), "X-Api-Key");
    char *bearer;
    if (header || !key)
        return strdup(header ? header : "");
    return asprintf(&bearer, "Bearer %s", key) < 0 ? NULL : bearer;
}

static bool read_input(struct evhttp_request *core, hx_http_input *input)
{
    const struct evhttp_uri *uri = evhttp_request_get_evhttp_uri(core);
    const char *path = evhttp_uri_get_path(uri), *query = evhttp_uri_get_query(uri);
    size_t path_bytes;
    *input = (hx_http_input){.method = method_of(core),
                             .path = evhttp_uridecode(path ? path : "", 0, &path_bytes),
                             .query = strdup(query ? query : ""),
                             .authorization = read_authorization(core),
                             .body_bytes = evbuffer_get_length(evhttp_request_get_input_buffer(core))};
    if (input->path && strlen(input->path) < path_bytes) /* a NUL would cut it down to another path */
        *input->path = '\0';
    return input->path && input->query && input->authorization;
}

/* It copies what it needs, as evhttp's request goes with the connection. */
static hx_http_request *open_request(hx_http_connection *connection, struct evhttp_request *core)
{
    hx_http_request *request = malloc(sizeof *request);
    if (!request)
        return NULL;
    *request = (hx_http_request){.http = connection->http,
                                 .body = evbuffer_new(),
                                 .core = core,
                                 .connection = connection,
                                 .sending = evbuffer_new(),
                                 .held_bytes = connection->held_bytes,
                                 .written = evbuffer_new()};
    connection->held_bytes = 0;
    hx_list_init(&request->link);
    if (read_input(core, &request->input) && request->body && request->sending && request->written &&
        evbuffer_add_buffer(request->body, evhttp_request_get_input_buffer(core)) == 0)
        return connection->request = request;
    free_request(request);
    return NULL;
}

bool hx_http_path_matches(const char *path, const char *route_path)
{
    size_t length = strlen(route_path);
    return !strncmp(path, route_path, length) && (!path[length] || route_path[length - 1] == '/');
}

static const hx_http_route *find_route(const hx_http *http, const char *path)
{
    for (const hx_http_route *route = http->routes; route < http->routes + http->route_count; route++)
        if (hx_http_path_matches(path, route->path))
            return route;
    return NULL;
}

void hx_http_dispatch(struct evhttp_request *core, void *argument)
{
    hx_http *http = argument;
    hx_http_connection *connection = hx_http_connection_find(http, evhttp_request_get_connection(core));
    hx_http_request *request = connection ? open_request(connection, core) : NULL;
    if (!request) {
        evhttp_send_error(core, HTTP_INTERNAL, NULL);
        return;
    }
    hx_http_connection_watch(connection, core);
    const hx_http_route *route = find_route(http, request->input.path);
    if (route)
        route->take(route->context, request);
    else
        hx_http_reply_text(request, HTTP_NOTFOUND, "no such path; try /metrics or /health\n");
    hx_http_send_ready(http);
}

void hx_http_request_orphan(hx_http_request *request)
{
    if (!evhttp_request_get_connection(request->core)) /* evhttp has left it to us */
        evhttp_request_free(request->core);
    request->connection = NULL;
    pthread_mutex_lock(&request->http->mutex);
    request->gone = true;
    pthread_cond_broadcast(&request->http->drained);
    pthread_mutex_unlock(&request->http->mutex);
}

static void on_drained(struct evhttp_connection *core, void *connection)
{
    (void)core;
    hx_http_request *request = ((hx_http_connection *)connection)->request;
    if (!request)
        return;
    pthread_mutex_lock(&request->http->mutex);
    if (request->unsent_bytes > MAX_UNSENT_BYTES)
        pthread_cond_broadcast(&request->http->drained);
    request->unsent_bytes = evbuffer_get_length(request->written);
    pthread_mutex_unlock(&request->http->mutex);
}

static void add_headers(const hx_http_request *request)
{
    struct evkeyvalq *headers = evhttp_request_get_output_headers(request->core);
    evhttp_add_header(headers, "Content-Type", request->head.content_type);
    evhttp_add_header(headers, "X-Content-Type-Options", "nosniff");
    if (request->head.header)
        evhttp_add_header(headers, request->head.header, request->head.value);
}

static void send_some(hx_http_request *request, bool last)
{
    hx_http_connection *connection = request->connection;
    if (last) /* evhttp may close it at once */
        connection->request = NULL;
    if (!request->begun)
        add_headers(request);
    if (!request->streamed) {
        bool head_only = evhttp_request_get_command(request->core) == EVHTTP_REQ_HEAD;
        evhttp_send_reply(request->core, request->head.code, NULL, head_only ? NULL : request->sending);
        return;
    }
    if (!request->begun) {
        /* HTTP/1.0 has no chunks, so only a close can end the stream. */
        if (request->core->minor == 0)
            evhttp_remove_header(evhttp_request_get_input_headers(request->core), "Connection");
        evhttp_send_reply_start(request->core, request->head.code, NULL);
    }
    request->begun = true;
    evhttp_send_reply_chunk_with_cb(request->core, request->sending, on_drained, connection);
    if (last)
        evhttp_send_reply_end(request->core);
}

static hx_http_request *take_ready(hx_http *http, bool *last_out)
{
    pthread_mutex_lock(&http->mutex);
    hx_http_request *request =
        hx_list_empty(&http->ready) ? NULL : HX_CONTAINER(http->ready.next, hx_http_request, link);
    if (request) {
        hx_list_remove(&request->link);
        evbuffer_add_buffer(request->sending, request->written);
        *last_out = request->ended;
    }
    pthread_mutex_unlock(&http->mutex);
    return request;
}

void hx_http_send_ready(hx_http *http)
{
    bool last;
    for (hx_http_request *request; (request = take_ready(http, &last));) {
        if (request->connection)
            send_some(request, last);
        if (last)
            free_request(request);
    }
}

/* ---- The thread that answers */

const hx_http_input *hx_http_input_of(const hx_http_request *request)
{
    return &request->input;
}

hx_status hx_http_body(hx_http_request *request, hx_span *body_out)
{
    size_t size = request->input.body_bytes;
    *body_out = (hx_span){size ? evbuffer_pullup(request->body, -1) : (const uint8_t *)"", size};
    return body_out->bytes ? HX_OK : HX_OUT_OF_MEMORY();
}

static hx_status check_wanted(const hx_http_request *request)
{
    if (request->gone)
        return HX_FAIL(HX_CANCELLED, "the client has gone, or has stopped reading");
    return request->http->cancelling ? HX_FAIL(HX_UNAVAILABLE, "the server is stopping") : HX_OK;
}

hx_status hx_http_check_client(hx_http_request *request)
{
    pthread_mutex_lock(&request->http->mutex);
    hx_status status = check_wanted(request);
    pthread_mutex_unlock(&request->http->mutex);
    return status;
}

/* Unlocks, after which a request that has ended may be gone. */
static void post(hx_http_request *request)
{
    hx_http *http = request->http;
    bool idle = hx_list_empty(&http->ready);
    if (hx_list_empty(&request->link))
        hx_list_insert_before(&http->ready, &request->link);
    pthread_mutex_unlock(&http->mutex);
    if (idle)
        eventfd_write(http->wake_fd, 1);
}

void hx_http_reply(hx_http_request *request, hx_http_head head, const void *body, size_t size)
{
    bool copied = evbuffer_add(request->written, body, size) == 0; /* the listener has not seen the reply yet */
    pthread_mutex_lock(&request->http->mutex);
    request->head = copied ? head : (hx_http_head){.code = HTTP_INTERNAL, .content_type = "text/plain"};
    request->ended = true;
    post(request);
}

void hx_http_reply_text(hx_http_request *request, int code, const char *text)
{
    hx_http_reply(request, (hx_http_head){.code = code, .content_type = "text/plain"}, text, strlen(text));
}

/* The listener closes a connection that makes no progress, which ends the wait. */
static hx_status await_room(hx_http_request *request)
{
    while (request->unsent_bytes > MAX_UNSENT_BYTES) {
        HX_TRY(check_wanted(request));
        pthread_cond_wait(&request->http->drained, &request->http->mutex);
    }
    return request->gone ? check_wanted(request) : HX_OK;
}

hx_status hx_http_stream(hx_http_request *request, hx_http_head head, const void *bytes, size_t size)
{
    pthread_mutex_lock(&request->http->mutex);
    if (!request->streamed) {
        request->head = head;
        request->streamed = true;
    }
    hx_status status = await_room(request);
    if (status == HX_OK && evbuffer_add(request->written, bytes, size) != 0)
        status = HX_OUT_OF_MEMORY();
    request->unsent_bytes += status == HX_OK ? size : 0;
    post(request);
    return status;
}

void hx_http_end(hx_http_request *request)
{
    pthread_mutex_lock(&request->http->mutex);
    assert(request->streamed);
    request->ended = true;
    post(request);
}
