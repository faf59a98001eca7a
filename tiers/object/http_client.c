#include "tiers/object/http_client.h"

#include "base/arith.h"
#include "base/clock.h"

#include <curl/curl.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_IDLE_HANDLES = 64, SOCKET_BUFFER_BYTES = 256 << 10, MAX_BODY_BYTES = 8 << 20 };
/* A request that trickles ends too, once it has had the time to move its bytes at this rate. */
enum { SLOWEST_BYTES_PER_MS = 100, GRACE_STALLS = 4 };

struct hx_http_client {
    const char *ca_file;
    atomic_bool cancelled;
    pthread_mutex_t mutex;
    CURL *idle[MAX_IDLE_HANDLES]; /* each keeps its connection */
    size_t idle_count;
};

typedef struct http_exchange {
    const hx_http_client *client;
    const hx_http_query *query;
    CURL *curl;
    hx_http_answer answer;
    hx_status status;
    curl_off_t moved_bytes;
    int64_t started_ns, moved_ns;
    char cause[CURL_ERROR_SIZE];
} http_exchange;

hx_status hx_http_client_open(const char *ca_file, hx_http_client **client_out)
{
    hx_http_client *client = malloc(sizeof *client);
    if (!client || curl_global_init(CURL_GLOBAL_DEFAULT) != CURLE_OK) {
        free(client);
        return HX_OUT_OF_MEMORY();
    }
    *client = (hx_http_client){.ca_file = ca_file, .mutex = PTHREAD_MUTEX_INITIALIZER};
    *client_out = client;
    return HX_OK;
}

void hx_http_client_cancel(hx_http_client *client)
{
    client->cancelled = true;
}

void hx_http_client_close(hx_http_client *client)
{
    if (!client)
        return;
    while (client->idle_count)
        curl_easy_cleanup(client->idle[--client->idle_count]);
    curl_global_cleanup();
    free(client);
}

static CURL *take_handle(hx_http_client *client)
{
    pthread_mutex_lock(&client->mutex);
    CURL *curl = client->idle_count ? client->idle[--client->idle_count] : NULL;
    pthread_mutex_unlock(&client->mutex);
    return curl ? curl : curl_easy_init();
}

static void return_handle(hx_http_client *client, CURL *curl)
{
    curl_easy_reset(curl);
    pthread_mutex_lock(&client->mutex);
    bool kept = client->idle_count < MAX_IDLE_HANDLES;
    if (kept)
        client->idle[client->idle_count++] = curl;
    pthread_mutex_unlock(&client->mutex);
    if (!kept)
        curl_easy_cleanup(curl);
}

static hx_status take_body(http_exchange *own, const char *bytes, size_t size)
{
    const hx_http_query *query = own->query;
    if (!own->answer.code)
        curl_easy_getinfo(own->curl, CURLINFO_RESPONSE_CODE, &own->answer.code);
    if (query->sink && own->answer.code == query->sink_code)
        return query->sink(query->context, bytes, size);
    if ((query->sink && own->answer.code / 100 == 2) || own->answer.body.size > MAX_BODY_BYTES)
        return HX_FAIL(HX_IO, "it answered HTTP %ld with other bytes than were asked for", own->answer.code);
    return hx_buffer_append(&own->answer.body, bytes, size);
}

static size_t on_body(char *bytes, size_t one, size_t size, void *context)
{
    http_exchange *own = context;
    own->status = take_body(own, bytes, one * size);
    return own->status == HX_OK ? one * size : 0;
}

static bool is_cancelled(const http_exchange *own)
{
    return own->client->cancelled || (own->query->cancelled && *own->query->cancelled);
}

static int is_overdue(void *context, curl_off_t to_get, curl_off_t got, curl_off_t to_send, curl_off_t sent)
{
    (void)to_get, (void)to_send;
    http_exchange *own = context;
    int64_t now_ns = hx_now_ns(), stall_ms = own->query->stall_ms;
    if (got + sent != own->moved_bytes) {
        own->moved_bytes = got + sent;
        own->moved_ns = now_ns;
    }
    return is_cancelled(own) || (now_ns - own->moved_ns) / 1000000 > stall_ms ||
           (now_ns - own->started_ns) / 1000000 > GRACE_STALLS * stall_ms + own->moved_bytes / SLOWEST_BYTES_PER_MS;
}

static void configure(http_exchange *own, struct curl_slist *headers)
{
    const hx_http_query *query = own->query;
    CURL *curl = own->curl;
    curl_easy_setopt(curl, CURLOPT_URL, query->url);
    curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
    curl_easy_setopt(curl, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
    curl_easy_setopt(curl, CURLOPT_CUSTOMREQUEST, query->method);
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "helixkv/" HX_VERSION);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, (long)SOCKET_BUFFER_BYTES);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, own->cause);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, own);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, is_overdue);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, own);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    if (query->body) {
        curl_easy_setopt(curl, CURLOPT_POSTFIELDSIZE_LARGE, (curl_off_t)query->body_bytes);
        curl_easy_setopt(curl, CURLOPT_POSTFIELDS, query->body);
    }
    if (query->signing_scope) {
        curl_easy_setopt(curl, CURLOPT_AWS_SIGV4, query->signing_scope);
        curl_easy_setopt(curl, CURLOPT_USERNAME, query->key_id);
        curl_easy_setopt(curl, CURLOPT_PASSWORD, query->secret);
    }
    if (query->skips_proxy)
        curl_easy_setopt(curl, CURLOPT_NOPROXY, "*");
    if (own->client->ca_file)
        curl_easy_setopt(curl, CURLOPT_CAINFO, own->client->ca_file);
}

static hx_status perform(http_exchange *own, struct curl_slist **headers)
{
    for (size_t i = 0; i < HX_MAX_REQUEST_HEADERS; i++) {
        if (!own->query->headers[i])
            continue;
        struct curl_slist *longer = curl_slist_append(*headers, own->query->headers[i]);
        if (!longer)
            return HX_OUT_OF_MEMORY();
        *headers = longer;
    }
    configure(own, *headers);
    CURLcode result = is_cancelled(own) ? CURLE_ABORTED_BY_CALLBACK : curl_easy_perform(own->curl);
    HX_TRY(own->status);
    if (result == CURLE_ABORTED_BY_CALLBACK)
        return HX_FAIL(HX_TIMEOUT, "it did not answer in time");
    const char *cause = *own->cause ? own->cause : curl_easy_strerror(result);
    if (result == CURLE_PEER_FAILED_VERIFICATION || result == CURLE_SSL_CACERT_BADFILE)
        return HX_FAIL(HX_DENIED, "%s; set AWS_CA_BUNDLE to the right certificates", cause);
    if (result != CURLE_OK)
        return HX_FAIL(HX_UNAVAILABLE, "%s", cause);
    curl_easy_getinfo(own->curl, CURLINFO_RESPONSE_CODE, &own->answer.code);
    HX_TRY(hx_buffer_append(&own->answer.body, NULL, 1));
    own->answer.body.size--;
    return HX_OK;
}

hx_status hx_http_client_send(hx_http_client *client, const hx_http_query *query, hx_http_answer *answer_out)
{
    http_exchange own = {client, query, take_handle(client), .started_ns = hx_now_ns(), .moved_ns = hx_now_ns()};
    if (!own.curl)
        return HX_OUT_OF_MEMORY();
    struct curl_slist *headers = NULL;
    hx_status status = perform(&own, &headers);
    return_handle(client, own.curl);
    curl_slist_free_all(headers);
    if (status == HX_OK)
        *answer_out = own.answer;
    else
        free(own.answer.body.bytes);
    return status;
}

hx_status hx_url_append(hx_buffer *url, const char *plain, const char *text)
{
    HX_TRY(hx_buffer_append(url, plain, strlen(plain)));
    char *encoded = curl_easy_escape(NULL, text, 0);
    hx_status status = encoded ? hx_buffer_append(url, encoded, strlen(encoded) + 1) : HX_OUT_OF_MEMORY();
    curl_free(encoded);
    url->size -= status == HX_OK;
    return status;
}
