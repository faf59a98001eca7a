#include "engine/hub/hub_client.h"

#include "base/arith.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/hex.h"
#include "base/log.h"

#include <curl/curl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

enum { MAX_REDIRECTS = 8, MAX_ATTEMPTS = 4, FIRST_PAUSE_MS = 250, URL_BYTES = 8192 };
enum { MAX_RETRY_AFTER_S = 300 }; /* the hub counts requests in windows of five minutes */

/* Those before ETAG are the hub's own, and outlast a redirect to where the bytes are kept. */
typedef enum header { COMMIT, LINKED_ETAG, LINKED_SIZE, ETAG, LENGTH, RANGE, ERROR_CODE, HEADER_COUNT } header;
static const char *const header_names[HEADER_COUNT] = {"x-repo-commit:",  "x-linked-etag:", "x-linked-size:", "etag:",
                                                       "content-length:", "content-range:", "x-error-code:"};

struct hx_hub_client {
    const hx_hub_settings *settings;
    const char *model;
    CURL *curl;
    struct curl_slist *authorization;
    char cause[CURL_ERROR_SIZE];
};

typedef struct hub_download {
    int fd;
    const char *path;
    uint64_t held_bytes, size;
    hx_progress progress;
} hub_download;

/* One request, with its redirects. */
typedef struct http_call {
    hx_hub_client *client;
    const char *name;
    hub_download *body; /* NULL for metadata alone */
    int64_t timeout_ms, deadline_ns;
    long code;
    char headers[HEADER_COUNT][HX_ETAG_BYTES];
    bool body_started;
    hx_status body_status;
    bool worth_retrying;
    curl_off_t retry_after_s; /* that the hub asked for, or 0 */
} http_call;

static size_t on_header(char *line, size_t one, size_t size, void *context)
{
    http_call *request = context;
    for (header kind = 0; kind < HEADER_COUNT; kind++) {
        size_t begin = strlen(header_names[kind]), end = size;
        if (size < begin || strncasecmp(line, header_names[kind], begin) != 0)
            continue;
        while (begin < end && (unsigned char)line[begin] <= ' ')
            begin++;
        while (begin < end && (unsigned char)line[end - 1] <= ' ')
            end--;
        snprintf(request->headers[kind], sizeof request->headers[kind], "%.*s", (int)(end - begin), line + begin);
    }
    return one * size;
}

static hx_status store_body(http_call *request, const char *bytes, size_t size)
{
    hub_download *body = request->body;
    if (!request->body_started) {
        request->body_started = true;
        char expected[48];
        int length = snprintf(expected, sizeof expected, "bytes %" PRIu64 "-", body->held_bytes);
        if (request->code == 200) /* a server may ignore the range and send everything */
            body->held_bytes = 0;
        else if (strncmp(request->headers[RANGE], expected, (size_t)length) != 0)
            return HX_FAIL(HX_UNAVAILABLE, "the hub sent the wrong part of %s; try again later", request->name);
    }
    if (size > body->size - body->held_bytes)
        return HX_FAIL(HX_UNAVAILABLE, "the hub sent more of %s than it announced; try again later", request->name);
    HX_TRY(hx_file_write_at(body->fd, body->path, bytes, size, body->held_bytes));
    body->held_bytes += size;
    hx_progress_update(&body->progress, body->held_bytes / HX_MIB, hx_div_up(body->size, HX_MIB));
    request->deadline_ns = hx_deadline_in_ms(request->timeout_ms);
    return HX_OK;
}

static size_t on_body(char *bytes, size_t one, size_t size, void *context)
{
    http_call *request = context;
    curl_easy_getinfo(request->client->curl, CURLINFO_RESPONSE_CODE, &request->code);
    if (request->body && (request->code == 200 || request->code == 206))
        request->body_status = store_body(request, bytes, size);
    return request->body_status == HX_OK ? one * size : 0;
}

static int is_overdue(void *context, curl_off_t to_get, curl_off_t got, curl_off_t to_send, curl_off_t sent)
{
    (void)to_get, (void)got, (void)to_send, (void)sent;
    return hx_now_ns() > ((http_call *)context)->deadline_ns;
}

static hx_status transport_failure(http_call *request, CURLcode result)
{
    const hx_hub_client *client = request->client;
    bool silent = result == CURLE_ABORTED_BY_CALLBACK;
    bool untrusted = result == CURLE_PEER_FAILED_VERIFICATION || result == CURLE_SSL_CACERT_BADFILE;
    bool absent = silent || result == CURLE_COULDNT_RESOLVE_HOST || result == CURLE_COULDNT_CONNECT;
    /* Someone with no network should hear so at once; a download that has begun is worth more tries. */
    request->worth_retrying = !untrusted && (request->body || !absent);
    return HX_FAIL(silent ? HX_TIMEOUT : HX_UNAVAILABLE, "%s %s from %s: %s; %s",
                   request->body ? "cannot finish downloading" : "cannot get", request->name,
                   client->settings->endpoint.text,
                   silent             ? "it stopped answering"
                   : client->cause[0] ? client->cause
                                      : curl_easy_strerror(result),
                   untrusted       ? "set SSL_CERT_FILE to the right certificates"
                   : request->body ? "run again to resume"
                                   : "check the name, the network and HF_ENDPOINT");
}

static hx_status send_once(http_call *request, const char *url)
{
    hx_hub_client *client = request->client;
    CURL *curl = client->curl;
    const char *endpoint = client->settings->endpoint.text;
    bool to_hub = !strncmp(url, endpoint, strlen(endpoint)) && url[strlen(endpoint)] == '/';
    uint64_t first_byte = request->body ? request->body->held_bytes : 0;
    char range[32];
    snprintf(range, sizeof range, "%" PRIu64 "-", first_byte);
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, to_hub ? client->authorization : NULL);
    curl_easy_setopt(curl, request->body ? CURLOPT_HTTPGET : CURLOPT_NOBODY, 1L);
    curl_easy_setopt(curl, CURLOPT_RANGE, first_byte ? range : NULL);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, request);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, request);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, request);
    for (header kind = ETAG; kind < HEADER_COUNT; kind++)
        request->headers[kind][0] = '\0';
    request->deadline_ns = hx_deadline_in_ms(request->timeout_ms);
    CURLcode result = curl_easy_perform(curl);
    HX_TRY(request->body_status);
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &request->code);
    return result == CURLE_OK ? HX_OK : transport_failure(request, result);
}

/* Redirects are followed here, not by libcurl, so that the token goes to the endpoint alone in every version. */
static hx_status send_following(http_call *request, const char *revision)
{
    hx_hub_client *client = request->client;
    char url[URL_BYTES], *name = curl_easy_escape(client->curl, request->name, 0);
    if (!name)
        return HX_OUT_OF_MEMORY();
    snprintf(url, sizeof url, "%s/%s/resolve/%s/%s", client->settings->endpoint.text, client->model, revision, name);
    curl_free(name);
    bool plain = !strncmp(url, "http:", strlen("http:"));
    for (int redirects = 0; redirects <= MAX_REDIRECTS; redirects++) {
        HX_TRY(send_once(request, url));
        const char *next = NULL;
        curl_easy_getinfo(client->curl, CURLINFO_REDIRECT_URL, &next);
        if (!next || (!request->body && request->headers[LINKED_SIZE][0]))
            return HX_OK;
        if (strncmp(next, "https:", strlen("https:")) != 0 && !(plain && !strncmp(next, "http:", strlen("http:"))))
            return HX_FAIL(HX_UNAVAILABLE, "the hub redirects %s away from HTTPS; check HF_ENDPOINT", request->name);
        snprintf(url, sizeof url, "%s", next);
    }
    return HX_FAIL(HX_UNAVAILABLE, "the hub redirects %s in a loop; check HF_ENDPOINT", request->name);
}

static hx_status refusal(http_call *request)
{
    const hx_hub_settings *settings = request->client->settings;
    const char *error = request->headers[ERROR_CODE];
    const char *token_advice = settings->token[0] ? "check that your token (HF_TOKEN) has access" : "set HF_TOKEN";
    if (!strcmp(error, "GatedRepo"))
        return HX_FAIL(HX_UNAVAILABLE, "the model is gated; accept its terms at %s/%s and %s", settings->endpoint.text,
                       request->client->model, token_advice);
    if (request->code == 401 || request->code == 403 || request->code == 404)
        return HX_FAIL(HX_NOT_FOUND, "%s offers no such model (HTTP %ld); check the name, or for a private model %s",
                       settings->endpoint.text, request->code, token_advice);
    request->worth_retrying = request->code == 408 || request->code == 429 || request->code >= 500;
    if (request->worth_retrying)
        curl_easy_getinfo(request->client->curl, CURLINFO_RETRY_AFTER, &request->retry_after_s);
    if (request->retry_after_s > 0) {
        request->worth_retrying = request->retry_after_s <= MAX_RETRY_AFTER_S;
        return HX_FAIL(HX_UNAVAILABLE, "%s answered HTTP %ld for %s; try again in %lld s", settings->endpoint.text,
                       request->code, request->name, (long long)request->retry_after_s);
    }
    return HX_FAIL(HX_UNAVAILABLE, "%s answered HTTP %ld for %s; try again later", settings->endpoint.text,
                   request->code, request->name);
}

/* Pauses before another attempt, or returns false if there should be none. */
static bool pause_to_retry(const http_call *failed, int failures)
{
    if (!failed->worth_retrying || failures >= MAX_ATTEMPTS)
        return false;
    if (failed->retry_after_s > 0) {
        hx_log(HX_LOG_INFO, "waiting %lld s, as %s asks with HTTP %ld", (long long)failed->retry_after_s,
               failed->client->settings->endpoint.text, failed->code);
        sleep((unsigned)failed->retry_after_s);
    }
    hx_log(HX_LOG_DEBUG, "retrying: %s", hx_last_error());
    usleep((useconds_t)FIRST_PAUSE_MS * 500 << failures);
    return true;
}

static bool parse_etag(const char *text, char *etag_out)
{
    static const char safe[] = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ-_";
    text += strncmp(text, "W/", 2) == 0 ? 2 : 0;
    text += *text == '"';
    size_t length = strspn(text, safe);
    snprintf(etag_out, HX_ETAG_BYTES, "%.*s", (int)length, text);
    return length && (!text[length] || !strcmp(text + length, "\""));
}

static hx_status describe_once(http_call *request, const char *revision, hx_hub_file *file_out)
{
    HX_TRY(send_following(request, revision));
    hx_hub_file file = {.exists = request->code < 400};
    if (!file.exists && (request->code != 404 || !strcmp(request->headers[ERROR_CODE], "RepoNotFound")))
        return refusal(request);
    uint8_t commit[HX_COMMIT_DIGITS / 2];
    if (hx_hex_parse(request->headers[COMMIT], sizeof commit, commit))
        hx_hex_format(commit, sizeof commit, file.commit);
    const char *etag = request->headers[request->headers[LINKED_ETAG][0] ? LINKED_ETAG : ETAG];
    const char *size = request->headers[request->headers[LINKED_SIZE][0] ? LINKED_SIZE : LENGTH];
    char *size_end = NULL;
    file.size = strtoull(size, &size_end, 10);
    if (file.exists &&
        (!file.commit[0] || !parse_etag(etag, file.etag) || !*size || *size_end || file.size > INT64_MAX))
        return HX_FAIL(HX_UNAVAILABLE, "%s gave no valid commit, etag and size for %s; check HF_ENDPOINT and any proxy",
                       request->client->settings->endpoint.text, request->name);
    *file_out = file;
    return HX_OK;
}

hx_status hx_hub_client_describe(hx_hub_client *client, const char *revision, const char *name, hx_hub_file *file_out)
{
    for (int failures = 1;; failures++) {
        http_call request = {.client = client, .name = name, .timeout_ms = client->settings->answer_timeout_ms};
        hx_status status = describe_once(&request, revision, file_out);
        if (status == HX_OK || !pause_to_retry(&request, failures))
            return status;
    }
}

static hx_status download_once(http_call *request, const char *commit)
{
    HX_TRY(send_following(request, commit));
    if (request->code != 200 && request->code != 206)
        return refusal(request);
    request->worth_retrying = true;
    if (request->body->held_bytes < request->body->size)
        return HX_FAIL(HX_UNAVAILABLE, "the hub sent only part of %s; run again to resume", request->name);
    return HX_OK;
}

hx_status hx_hub_client_download(hx_hub_client *client, const char *name, const hx_hub_file *file, int fd,
                                 const char *path, uint64_t held_bytes)
{
    char what[NAME_MAX + sizeof "downloading "];
    snprintf(what, sizeof what, "downloading %s", name);
    hub_download body = {fd, path, held_bytes, file->size, hx_progress_start(what, "MiB")};
    hx_status status = HX_OK;
    for (int failures = 1; body.held_bytes < body.size; failures++) {
        http_call request = {client, name, &body, .timeout_ms = client->settings->stall_timeout_ms};
        status = download_once(&request, file->commit);
        if (body.held_bytes > held_bytes) { /* only attempts that get no further count against the limit */
            held_bytes = body.held_bytes;
            failures = 0;
        }
        if (status != HX_OK && !pause_to_retry(&request, failures))
            break;
        status = HX_OK;
    }
    hx_progress_end(&body.progress);
    return status;
}

static hx_status configure(hx_hub_client *client)
{
    const hx_hub_settings *settings = client->settings;
    CURL *curl = client->curl = curl_easy_init();
    if (!curl)
        return HX_OUT_OF_MEMORY();
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "helixkv/" HX_VERSION);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, client->cause);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, is_overdue);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    if (settings->ca_file)
        curl_easy_setopt(curl, CURLOPT_CAINFO, settings->ca_file);
    if (settings->ca_folder)
        curl_easy_setopt(curl, CURLOPT_CAPATH, settings->ca_folder);
    if (!settings->token[0])
        return HX_OK;
    char line[sizeof "Authorization: Bearer " + sizeof settings->token];
    snprintf(line, sizeof line, "Authorization: Bearer %s", settings->token);
    client->authorization = curl_slist_append(NULL, line);
    return client->authorization ? HX_OK : HX_OUT_OF_MEMORY();
}

hx_status hx_hub_client_open(const hx_hub_settings *settings, const char *model, hx_hub_client **client_out)
{
    hx_hub_client *client = calloc(1, sizeof *client);
    if (!client || curl_global_init(CURL_GLOBAL_DEFAULT) != CURLE_OK) {
        free(client);
        return HX_OUT_OF_MEMORY();
    }
    client->settings = settings;
    client->model = model;
    hx_status status = configure(client);
    if (status != HX_OK) {
        hx_hub_client_close(client);
        return status;
    }
    *client_out = client;
    return HX_OK;
}

void hx_hub_client_close(hx_hub_client *client)
{
    curl_easy_cleanup(client->curl);
    curl_slist_free_all(client->authorization);
    curl_global_cleanup();
    free(client);
}
