#include "cluster/etcd/endpoints.h"

#include "base/arith.h"
#include "base/clock.h"
#include "base/error.h"
#include "etcd/etcd.pb-c.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_ENDPOINTS = 16, MAX_LOGINS = 2, STREAM_QUIET_MS = 3600 * 1000 };

typedef struct etcd_endpoint {
    hx_address address;
    bool says_http, says_https;
    hx_credentials credentials; /* its texts are borrowed */
} etcd_endpoint;

/* A new channel for each try knows nothing of gRPC's backoff, nor of a socket that has gone silent. */
struct hx_connection {
    atomic_size_t users;
    size_t index; /* of its endpoint */
    hx_channel *channel;
    hx_canceller streams;
};

struct hx_endpoints {
    etcd_endpoint list[MAX_ENDPOINTS];
    size_t count;
    char *text;
    int64_t timeout_ms;
    hx_canceller exchanges;
    const char *user, *password;
    atomic_bool has_logged_in; /* until then, etcd may take a certificate's name for the user */

    pthread_mutex_t mutex; /* guards all below */
    hx_connection *current;
    bool stopped;
    char *token; /* NULL before the first login */
};

/* ---- The list */

static bool skip(const char **text, const char *start)
{
    bool found = !strncmp(*text, start, strlen(start));
    *text += found ? strlen(start) : 0;
    return found;
}

static hx_status parse_endpoint(const char *text, size_t length, etcd_endpoint *endpoint_out)
{
    for (; length && *text == ' '; length--)
        text++;
    while (length && strchr(" /", text[length - 1]))
        length--;
    char whole[HX_HOST_BYTES + 16];
    snprintf(whole, sizeof whole, "%.*s", (int)HX_MIN(length, sizeof whole), text);
    const char *rest = whole;
    etcd_endpoint found = {.says_http = skip(&rest, "http://")};
    found.says_https = !found.says_http && skip(&rest, "https://");
    if (length >= sizeof whole || hx_address_parse(rest, &found.address) != HX_OK || !found.address.port)
        return HX_FAIL(HX_INVALID, "'%s' is not an endpoint of etcd; write it like 127.0.0.1:2379 or https://etcd:2379",
                       whole);
    *endpoint_out = found;
    return HX_OK;
}

static hx_status parse_list(const char *text, etcd_endpoint list[MAX_ENDPOINTS], size_t *count_out)
{
    for (size_t count = 0; count < MAX_ENDPOINTS; text++) {
        size_t length = strcspn(text, ",");
        HX_TRY(parse_endpoint(text, length, &list[count++]));
        text += length;
        if (!*text) {
            *count_out = count;
            return HX_OK;
        }
    }
    return HX_FAIL(HX_INVALID, "etcd may have at most %d endpoints", MAX_ENDPOINTS);
}

hx_status hx_etcd_check_endpoints(const char *endpoints)
{
    etcd_endpoint list[MAX_ENDPOINTS];
    size_t count;
    return parse_list(endpoints, list, &count);
}

bool hx_etcd_is_exposed(const char *endpoints)
{
    etcd_endpoint list[MAX_ENDPOINTS];
    size_t count = 0;
    (void)parse_list(endpoints, list, &count);
    for (size_t i = 0; i < count; i++) {
        hx_address numeric;
        if (!list[i].says_https &&
            (hx_address_resolve(&list[i].address, &numeric) != HX_OK || !hx_address_is_local(&numeric)))
            return true;
    }
    return false;
}

static hx_status set_credentials(etcd_endpoint *to, const hx_credentials *credentials)
{
    if (credentials)
        to->credentials = *credentials;
    if (to->says_http && to->credentials.tls)
        return HX_FAIL(HX_INVALID,
                       "etcd's endpoint http://%s has no TLS, but certificates were given for it; write https://",
                       hx_address_format(&to->address).text);
    to->credentials.tls |= to->says_https;
    return HX_OK;
}

/* ---- The connection */

static hx_status connect_to(hx_endpoints *endpoints, size_t index, hx_connection **connection_out)
{
    hx_connection *connection = malloc(sizeof *connection);
    if (!connection)
        return HX_OUT_OF_MEMORY();
    *connection = (hx_connection){.users = 1, .index = index};
    hx_canceller_init(&connection->streams);
    const etcd_endpoint *to = &endpoints->list[index];
    hx_status status = hx_channel_open(&to->address, &to->credentials, STREAM_QUIET_MS, &connection->channel);
    if (status == HX_OK)
        *connection_out = connection;
    else
        free(connection);
    return status;
}

static hx_connection *hold(hx_endpoints *endpoints)
{
    pthread_mutex_lock(&endpoints->mutex);
    hx_connection *connection = endpoints->current;
    atomic_fetch_add(&connection->users, 1);
    pthread_mutex_unlock(&endpoints->mutex);
    return connection;
}

static void release(hx_connection *connection)
{
    if (connection && atomic_fetch_sub(&connection->users, 1) == 1) {
        hx_channel_close(connection->channel);
        free(connection);
    }
}

/* Goes `step` endpoints on from a held connection, unless another thread has left it already. */
static void leave(hx_endpoints *endpoints, hx_connection *connection, size_t step)
{
    pthread_mutex_lock(&endpoints->mutex);
    if (endpoints->current == connection && !endpoints->stopped &&
        connect_to(endpoints, (connection->index + step) % endpoints->count, &endpoints->current) == HX_OK) {
        hx_canceller_fire(&connection->streams);
        atomic_fetch_sub(&connection->users, 1);
    }
    pthread_mutex_unlock(&endpoints->mutex);
}

void hx_endpoints_reconnect(hx_endpoints *endpoints)
{
    hx_connection *connection = hold(endpoints);
    leave(endpoints, connection, 0);
    release(connection);
}

hx_status hx_endpoints_open(const hx_etcd_options *options, hx_endpoints **endpoints_out)
{
    hx_endpoints *endpoints = malloc(sizeof *endpoints);
    if (!endpoints)
        return HX_OUT_OF_MEMORY();
    *endpoints = (hx_endpoints){.text = strdup(options->endpoints),
                                .timeout_ms = options->timeout_ms,
                                .user = options->user,
                                .password = options->password,
                                .mutex = PTHREAD_MUTEX_INITIALIZER};
    hx_canceller_init(&endpoints->exchanges);
    hx_status status =
        endpoints->text ? parse_list(endpoints->text, endpoints->list, &endpoints->count) : HX_OUT_OF_MEMORY();
    for (size_t i = 0; status == HX_OK && i < endpoints->count; i++)
        status = set_credentials(&endpoints->list[i], options->credentials);
    if (status == HX_OK)
        status = connect_to(endpoints, 0, &endpoints->current);
    if (status == HX_OK)
        *endpoints_out = endpoints;
    else
        hx_endpoints_close(endpoints);
    return status;
}

void hx_endpoints_stop(hx_endpoints *endpoints)
{
    pthread_mutex_lock(&endpoints->mutex);
    endpoints->stopped = true;
    hx_canceller_fire(&endpoints->current->streams);
    hx_canceller_fire(&endpoints->exchanges);
    pthread_mutex_unlock(&endpoints->mutex);
}

bool hx_endpoints_pause(hx_endpoints *endpoints, int64_t ms)
{
    return hx_canceller_pause(&endpoints->exchanges, ms) == HX_OK;
}

void hx_endpoints_close(hx_endpoints *endpoints)
{
    if (!endpoints)
        return;
    release(endpoints->current);
    free(endpoints->token);
    free(endpoints->text);
    free(endpoints);
}

/* ---- Calls */

static hx_status start_call(hx_connection *connection, const char *method, int64_t deadline_ns, hx_canceller *canceller,
                            hx_call **call_out)
{
    HX_TRY(hx_call_start(connection->channel, method, deadline_ns, canceller, call_out));
    /* A member that is cut off from its leader then fails the call, where it would wait or serve a stale watch. */
    hx_call_set_header(*call_out, "hasleader", "true");
    return HX_OK;
}

static hx_status send_and_receive(hx_call *call, const hx_etcd_exchange *exchange, ProtobufCMessage **reply_out)
{
    hx_cursor no_data;
    HX_TRY(hx_message_send_last(call, exchange->request));
    HX_TRY(hx_message_receive(call, exchange->reply_type, reply_out, &no_data));
    if (!*reply_out)
        return HX_FAIL(HX_IO, "it sent no reply");
    /* Only so that the call ends without a reset: the reply counts whatever follows it. */
    const hx_span *spans;
    size_t span_count;
    hx_call_receive(call, &spans, &span_count);
    return HX_OK;
}

void hx_endpoints_add_token(hx_endpoints *endpoints, hx_call *call)
{
    pthread_mutex_lock(&endpoints->mutex);
    if (endpoints->token)
        hx_call_set_header(call, "token", endpoints->token);
    pthread_mutex_unlock(&endpoints->mutex);
}

static hx_status call_once(hx_endpoints *endpoints, hx_connection *connection, const hx_etcd_exchange *exchange,
                           int64_t deadline_ns, ProtobufCMessage **reply_out)
{
    hx_call *call;
    HX_TRY(start_call(connection, exchange->method, deadline_ns, exchange->is_final ? NULL : &endpoints->exchanges,
                      &call));
    if (exchange->reply_type != &etcd__login_reply__descriptor) /* etcd refuses a login with an expired one */
        hx_endpoints_add_token(endpoints, call);
    hx_status status = send_and_receive(call, exchange, reply_out);
    hx_call_free(call);
    return status;
}

static hx_status log_in(hx_endpoints *endpoints, hx_connection *connection, bool is_final, int64_t deadline_ns)
{
    if (!endpoints->user)
        return HX_FAIL(HX_UNAUTHENTICATED, "it needs a user; give --etcd-user and --etcd-password-file");
    Etcd__Login request = ETCD__LOGIN__INIT;
    request.user = (char *)endpoints->user;
    request.password = (char *)endpoints->password;
    hx_etcd_exchange exchange = {HX_ETCD_METHOD("Auth/Authenticate"), &request.base, &etcd__login_reply__descriptor,
                                 .is_final = is_final};
    ProtobufCMessage *reply;
    hx_status status = call_once(endpoints, connection, &exchange, deadline_ns, &reply);
    if (status == HX_INVALID)
        return HX_FAIL(HX_UNAUTHENTICATED, "check --etcd-user and --etcd-password-file: %s", hx_last_error());
    char *token = status == HX_OK ? strdup(((Etcd__LoginReply *)reply)->token) : NULL;
    if (status == HX_OK)
        hx_message_free(reply);
    else if (!strstr(hx_last_error(), "authentication is not enabled"))
        return status;
    pthread_mutex_lock(&endpoints->mutex);
    free(endpoints->token);
    endpoints->token = token;
    pthread_mutex_unlock(&endpoints->mutex);
    return HX_OK;
}

/* etcd's status codes for these differ from release to release, and its words do not. */
static bool wants_login(const hx_endpoints *endpoints, hx_status status)
{
    const char *error = hx_last_error();
    return status != HX_OK && (strstr(error, "invalid auth token") || strstr(error, "user name is empty") ||
                               (strstr(error, "revision") && strstr(error, "is old")) ||
                               (endpoints->user && status == HX_DENIED && !endpoints->has_logged_in));
}

/* A request that was refused for its token was not carried out, so even a transaction may be sent again. */
static hx_status ask_one(hx_endpoints *endpoints, hx_connection *connection, const hx_etcd_exchange *exchange,
                         int64_t deadline_ns, ProtobufCMessage **reply_out)
{
    hx_status status = call_once(endpoints, connection, exchange, deadline_ns, reply_out);
    for (int logins = 0; logins < MAX_LOGINS && wants_login(endpoints, status); logins++) {
        HX_TRY(log_in(endpoints, connection, exchange->is_final, deadline_ns));
        endpoints->has_logged_in = true;
        status = call_once(endpoints, connection, exchange, deadline_ns, reply_out);
    }
    return status;
}

/* Whether another endpoint would say the same. */
static bool is_answer(hx_status status)
{
    return status == HX_OK || status == HX_INVALID || status == HX_NOT_FOUND || status == HX_BUSY ||
           status == HX_DENIED || status == HX_UNAUTHENTICATED;
}

/* The transport's advice, after the cause, is about helixkv's own servers. */
static hx_status unreachable(const hx_endpoints *endpoints, const char *error)
{
    const char *advice = strstr(error, "; check that");
    return HX_FAIL(HX_UNAVAILABLE, "etcd at %.200s is unavailable (%.*s); check that it runs, and its TLS settings",
                   endpoints->text, (int)(advice ? (size_t)(advice - error) : strlen(error)), error);
}

hx_status hx_endpoints_ask(hx_endpoints *endpoints, const hx_etcd_exchange *exchange, ProtobufCMessage **reply_out)
{
    int64_t limit_ns = exchange->limit_ms ? hx_deadline_in_ms(exchange->limit_ms) : INT64_MAX;
    hx_error failure;
    size_t tries_left = exchange->only_once ? 1 : endpoints->count;
    do {
        int64_t deadline_ns = hx_deadline_in_ms(endpoints->timeout_ms);
        hx_connection *connection = hold(endpoints);
        hx_status status = ask_one(endpoints, connection, exchange, HX_MIN(deadline_ns, limit_ns), reply_out);
        hx_error_save(&failure, status);
        if (status != HX_OK && strstr(failure.text, "etcdserver: mvcc:")) /* a code that the transport does not know */
            status = strstr(failure.text, "space exceeded") ? HX_BUSY : HX_INVALID;
        if (!is_answer(status))
            leave(endpoints, connection, 1);
        release(connection);
        if (is_answer(status))
            return status == HX_OK ? HX_OK : HX_FAIL(status, "etcd refused a request: %s", failure.text);
    } while (--tries_left && hx_now_ns() < limit_ns);
    return unreachable(endpoints, failure.text);
}

hx_status hx_endpoints_start_stream(hx_endpoints *endpoints, const char *method, hx_etcd_stream *stream_out)
{
    hx_connection *connection = hold(endpoints);
    hx_status status = start_call(connection, method, INT64_MAX, &connection->streams, &stream_out->call);
    if (status == HX_OK)
        stream_out->connection = connection;
    else
        release(connection);
    return status;
}

void hx_etcd_stream_free(hx_etcd_stream *stream)
{
    hx_call_free(stream->call);
    release(stream->connection);
}
