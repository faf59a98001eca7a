#include "tiers/object/s3.h"

#include "base/arith.h"
#include "base/clock.h"
#include "base/hex.h"
#include "base/log.h"
#include "tiers/object/aws_credentials.h"
#include "tiers/object/aws_profile.h"
#include "tiers/object/xml.h"

#include <inttypes.h>
#include <openssl/sha.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_ATTEMPTS = 3, FIRST_PAUSE_MS = 50, URL_BYTES = 2048, MAX_PREFIX_BYTES = 512, MAX_BUCKET_BYTES = 63 };
/* Credentials are sought again this often, for files that are rewritten, or after half the time that they have left. */
enum { RENEW_MS = 5 * 60 * 1000, SOONEST_RENEW_MS = 1000 };
#define LOWER "abcdefghijklmnopqrstuvwxyz0123456789"
#define PLAIN LOWER "ABCDEFGHIJKLMNOPQRSTUVWXYZ._-"

struct hx_s3 {
    hx_aws_profile *profile;
    hx_http_client *http;
    int64_t stall_ms;
    char bucket[MAX_BUCKET_BYTES + 1], prefix[MAX_PREFIX_BYTES + 2], url[URL_BYTES / 2];
    char root[URL_BYTES / 2]; /* of the bucket over HTTP, with a slash at its end */
    char signing_scope[128];

    pthread_mutex_t renewing; /* held across the network, and before: */
    pthread_mutex_t mutex;    /* which guards the rest */
    hx_aws_credentials credentials;
    int64_t renewed_ns, renew_ns;
};

/* ---- Settings */

static hx_status parse_url(hx_s3 *s3, const char *url)
{
    if (strncmp(url, "s3://", strlen("s3://")) != 0)
        return HX_FAIL(HX_INVALID, "write the bucket as s3://BUCKET or s3://BUCKET/PREFIX, and put the server's "
                                   "address in AWS_ENDPOINT_URL");
    const char *bucket = url + strlen("s3://");
    size_t length = strspn(bucket, PLAIN);
    const char *prefix = bucket + length;
    if (length < 3 || length > MAX_BUCKET_BYTES || (*prefix && *prefix++ != '/'))
        return HX_FAIL(HX_INVALID, "a bucket's name is 3 to %d of the characters a-z 0-9 . -", MAX_BUCKET_BYTES);
    snprintf(s3->bucket, sizeof s3->bucket, "%.*s", (int)length, bucket);
    length = strlen(prefix);
    snprintf(s3->prefix, sizeof s3->prefix, "%s%s", prefix, length && prefix[length - 1] != '/' ? "/" : "");
    snprintf(s3->url, sizeof s3->url, "s3://%s/%s", s3->bucket, s3->prefix);
    const char *path = s3->url + strlen("s3://");
    if (length > MAX_PREFIX_BYTES || strspn(prefix, PLAIN "/") < length || strstr(path, "//") || strstr(path, "/."))
        return HX_FAIL(HX_INVALID,
                       "a bucket's prefix is up to %d of the characters A-Z a-z 0-9 . _ - / and no part of it may be "
                       "empty or start with a dot",
                       MAX_PREFIX_BYTES);
    return HX_OK;
}

static hx_status choose_root(hx_s3 *s3)
{
    const char *region = hx_aws_region(s3->profile), *given = hx_aws_endpoint(s3->profile, "S3", "s3");
    const char *style = hx_aws_setting(s3->profile, "AWS_S3_ADDRESSING_STYLE", "s3.addressing_style");
    if (strspn(region, PLAIN) < strlen(region) || strlen(region) > MAX_BUCKET_BYTES)
        return HX_FAIL(HX_INVALID, "'%s' is not a region; check AWS_REGION", region);
    snprintf(s3->signing_scope, sizeof s3->signing_scope, "aws:amz:%s:s3", region);
    char usual[256];
    snprintf(usual, sizeof usual, "https://s3.%s.%s", region, hx_aws_domain(region));
    const char *endpoint = given ? given : usual;
    int scheme = !strncmp(endpoint, "https://", 8) ? 8 : !strncmp(endpoint, "http://", 7) ? 7 : 0;
    const char *host = endpoint + scheme;
    int length = (int)strlen(host) - (endpoint[strlen(endpoint) - 1] == '/');
    if (!scheme || length < 1 || length > MAX_PREFIX_BYTES || host[strspn(host, PLAIN ":[]/")])
        return HX_FAIL(HX_INVALID, "write S3's endpoint, such as AWS_ENDPOINT_URL, as https://HOST[:PORT] or http://");
    if (!style || !strcmp(style, "auto")) /* a dot in the name would not match the host's certificate */
        style = given || s3->bucket[strspn(s3->bucket, LOWER "-")] ? "path" : "virtual";
    if (!strcmp(style, "path"))
        snprintf(s3->root, sizeof s3->root, "%.*s/%s/", scheme + length, endpoint, s3->bucket);
    else if (!strcmp(style, "virtual"))
        snprintf(s3->root, sizeof s3->root, "%.*s%s.%.*s/", scheme, endpoint, s3->bucket, length, host);
    else
        return HX_FAIL(HX_INVALID, "S3's addressing style is '%s'; set it to auto, path or virtual", style);
    return HX_OK;
}

static hx_status configure(hx_s3 *s3, const char *url)
{
    HX_TRY(parse_url(s3, url));
    HX_TRY(hx_aws_profile_load(&s3->profile));
    HX_TRY(choose_root(s3));
    const char *ca_file = hx_aws_setting(s3->profile, "AWS_CA_BUNDLE", "ca_bundle");
    if (ca_file && access(ca_file, R_OK) != 0)
        return HX_FAIL(HX_INVALID, "cannot read %s; check AWS_CA_BUNDLE", ca_file);
    return hx_http_client_open(ca_file, &s3->http);
}

hx_status hx_s3_open(const char *url, int64_t stall_ms, hx_s3 **s3_out)
{
    hx_s3 *s3 = malloc(sizeof *s3);
    if (!s3)
        return HX_OUT_OF_MEMORY();
    *s3 = (hx_s3){.stall_ms = stall_ms, .renewing = PTHREAD_MUTEX_INITIALIZER, .mutex = PTHREAD_MUTEX_INITIALIZER};
    hx_status status = configure(s3, url);
    if (status == HX_OK)
        *s3_out = s3;
    else
        hx_s3_close(s3);
    return status;
}

void hx_s3_cancel(hx_s3 *s3)
{
    hx_http_client_cancel(s3->http);
}

void hx_s3_close(hx_s3 *s3)
{
    if (!s3)
        return;
    hx_http_client_close(s3->http);
    hx_aws_profile_free(s3->profile);
    free(s3);
}

const char *hx_s3_url(const hx_s3 *s3)
{
    return s3->url;
}

/* ---- Credentials */

/* Returns whether they are due for renewal. */
static bool copy_credentials(hx_s3 *s3, hx_aws_credentials *credentials_out)
{
    pthread_mutex_lock(&s3->mutex);
    *credentials_out = s3->credentials;
    bool is_due = hx_now_ns() >= s3->renew_ns || !*s3->credentials.key_id;
    pthread_mutex_unlock(&s3->mutex);
    return is_due;
}

static bool are_usable(const hx_aws_credentials *credentials)
{
    return *credentials->key_id && (!credentials->expires_unix_ms || credentials->expires_unix_ms > hx_unix_ms());
}

/* One thread renews them, and the others go on with the old ones while those last. */
static hx_status get_credentials(hx_s3 *s3, hx_aws_credentials *credentials)
{
    if (!copy_credentials(s3, credentials))
        return HX_OK;
    if (!are_usable(credentials))
        pthread_mutex_lock(&s3->renewing);
    else if (pthread_mutex_trylock(&s3->renewing) != 0)
        return HX_OK;
    hx_status status = HX_OK;
    if (copy_credentials(s3, credentials)) {
        status = hx_aws_credentials_find(s3->http, credentials);
        int64_t left_ms = credentials->expires_unix_ms ? credentials->expires_unix_ms - hx_unix_ms() : INT64_MAX;
        pthread_mutex_lock(&s3->mutex);
        s3->credentials = *credentials;
        s3->renewed_ns = hx_now_ns();
        s3->renew_ns = hx_deadline_in_ms(HX_MAX(HX_MIN(left_ms / 2, RENEW_MS), SOONEST_RENEW_MS));
        pthread_mutex_unlock(&s3->mutex);
    }
    pthread_mutex_unlock(&s3->renewing);
    return are_usable(credentials) ? HX_OK : status;
}

static void distrust_credentials(hx_s3 *s3)
{
    pthread_mutex_lock(&s3->mutex);
    s3->renew_ns = HX_MIN(s3->renew_ns, s3->renewed_ns + SOONEST_RENEW_MS * 1000000LL);
    pthread_mutex_unlock(&s3->mutex);
}

/* ---- Requests */

static hx_status explain(hx_s3 *s3, const hx_http_answer *answer)
{
    char code[64], message[256];
    long http = answer->code;
    hx_xml_find(&answer->body, "Code", code, sizeof code);
    hx_xml_find(&answer->body, "Message", message, sizeof message);
    bool is_misplaced = http / 100 == 3 || !strcmp(code, "AuthorizationHeaderMalformed");
    bool is_refused = http == 401 || http == 403 || strstr(code, "Token");
    if (is_refused)
        distrust_credentials(s3);
    hx_status status = http == 404 && !strcmp(code, "NoSuchKey")                       ? HX_NOT_FOUND
                       : http == 412 || http == 409                                    ? HX_EXISTS
                       : http == 416                                                   ? HX_CORRUPT
                       : http == 501                                                   ? HX_INVALID
                       : http >= 500 || http == 429 || !strcmp(code, "RequestTimeout") ? HX_UNAVAILABLE
                       : is_refused                                                    ? HX_DENIED
                                                                                       : HX_INVALID;
    const char *advice = is_misplaced                    ? "; check AWS_REGION and AWS_ENDPOINT_URL"
                         : is_refused                    ? "; check the AWS credentials and their rights"
                         : !strcmp(code, "NoSuchBucket") ? "; create the bucket, or check its name"
                         : status == HX_INVALID          ? "; check AWS_ENDPOINT_URL"
                                                         : "";
    return HX_FAIL(status, "HTTP %ld%s%s%s%s%s", http, *code ? " " : "", code, *message ? ": " : "", message, advice);
}

/* The query's last two headers are left for this. Unless `body_out` is NULL, the caller frees its bytes. */
static hx_status send_once(hx_s3 *s3, hx_http_query query, hx_buffer *body_out)
{
    hx_aws_credentials credentials;
    HX_TRY(get_credentials(s3, &credentials));
    uint8_t digest[SHA256_DIGEST_LENGTH];
    char hash[32 + 2 * sizeof digest] = "x-amz-content-sha256: ", token[32 + sizeof credentials.session_token];
    hx_hex_format(SHA256(query.body ? query.body : "", query.body_bytes, digest), sizeof digest, hash + strlen(hash));
    snprintf(token, sizeof token, "x-amz-security-token: %s", credentials.session_token);
    query.headers[HX_MAX_REQUEST_HEADERS - 2] = hash;
    query.headers[HX_MAX_REQUEST_HEADERS - 1] = *credentials.session_token ? token : NULL;
    query.signing_scope = s3->signing_scope;
    query.key_id = credentials.key_id;
    query.secret = credentials.secret;
    query.stall_ms = s3->stall_ms;
    hx_http_answer answer;
    HX_TRY(hx_http_client_send(s3->http, &query, &answer));
    hx_status status = answer.code / 100 == 2 ? HX_OK : explain(s3, &answer);
    if (status == HX_OK && body_out)
        *body_out = answer.body;
    else
        free(answer.body.bytes);
    return status;
}

static bool pause_to_retry(hx_status status, int *failures)
{
    if (status != HX_UNAVAILABLE || ++*failures == MAX_ATTEMPTS)
        return false;
    hx_log(HX_LOG_DEBUG, "asking the bucket again: %s", hx_last_error());
    usleep((useconds_t)(*failures - 1) * FIRST_PAUSE_MS * 1000);
    return true;
}

static hx_status send_query(hx_s3 *s3, const hx_http_query *query, hx_buffer *body_out)
{
    hx_status status;
    int failures = 0;
    while (pause_to_retry(status = send_once(s3, *query, body_out), &failures))
        continue;
    return status;
}

static hx_status name_failure(const hx_s3 *s3, hx_status status, const char *verb, const char *name)
{
    return status == HX_OK ? HX_OK : HX_FAIL(status, "cannot %s %s%s: %s", verb, s3->url, name, hx_last_error());
}

typedef struct object_url {
    char text[URL_BYTES];
} object_url;

static object_url url_of(const hx_s3 *s3, const char *name)
{
    object_url url;
    snprintf(url.text, sizeof url.text, "%s%s%s", s3->root, s3->prefix, name);
    return url;
}

hx_status hx_s3_put(hx_s3 *s3, const char *name, const void *bytes, size_t size, bool only_if_new)
{
    object_url url = url_of(s3, name);
    hx_http_query query = {"PUT",
                           url.text,
                           {"Content-Type: application/octet-stream", only_if_new ? "If-None-Match: *" : NULL},
                           .body = bytes,
                           .body_bytes = size};
    return name_failure(s3, send_query(s3, &query, NULL), "write", name);
}

hx_status hx_s3_delete(hx_s3 *s3, const char *name)
{
    object_url url = url_of(s3, name);
    hx_status status = send_query(s3, &(hx_http_query){.method = "DELETE", .url = url.text}, NULL);
    return name_failure(s3, status == HX_NOT_FOUND ? HX_OK : status, "delete", name);
}

/* ---- Reads */

static hx_status pass_on(void *context, const char *bytes, size_t size)
{
    hx_s3_read *rest = context;
    if (size > rest->size)
        return HX_FAIL(HX_IO, "it sent more bytes than were asked for");
    rest->offset += size;
    rest->size -= size;
    return rest->sink(rest->context, bytes, size);
}

hx_status hx_s3_get(hx_s3 *s3, const hx_s3_read *read)
{
    hx_s3_read rest = *read;
    object_url url = url_of(s3, read->name);
    char range[64], match[16 + sizeof(hx_s3_object)];
    snprintf(match, sizeof match, "If-Match: %s", read->etag ? read->etag : "");
    hx_http_query query = {"GET",
                           url.text,
                           {range, read->etag ? match : NULL},
                           .sink = pass_on,
                           .context = &rest,
                           .sink_code = 206,
                           .cancelled = read->cancelled};
    hx_status status = HX_OK;
    for (int failures = 0; rest.size;) { /* a connection that breaks is taken up where it stopped */
        snprintf(range, sizeof range, "Range: bytes=%" PRIu64 "-%" PRIu64, rest.offset, rest.offset + rest.size - 1);
        if (!pause_to_retry(status = send_once(s3, query, NULL), &failures))
            break;
    }
    if (status == HX_OK && rest.size)
        status = HX_FAIL(HX_CORRUPT, "it is too short");
    return name_failure(s3, status == HX_EXISTS ? HX_NOT_FOUND : status, "read", read->name);
}

static hx_status append_bytes(void *buffer, const char *bytes, size_t size)
{
    return hx_buffer_append(buffer, bytes, size);
}

hx_status hx_s3_get_bytes(hx_s3 *s3, hx_s3_read read, void **bytes_out)
{
    hx_buffer buffer = {malloc(read.size + 1), 0, read.size + 1};
    read.sink = append_bytes;
    read.context = &buffer;
    hx_status status = buffer.bytes ? hx_s3_get(s3, &read) : HX_OUT_OF_MEMORY();
    if (status == HX_OK)
        *bytes_out = buffer.bytes;
    else
        free(buffer.bytes);
    return status;
}

/* ---- Lists */

typedef struct list_page {
    const char *prefix;
    hx_buffer *objects;
    hx_s3_object next;
    char token[URL_BYTES];
    bool is_truncated, is_list;
} list_page;

static hx_status add_element(void *context, const char *element, const char *text)
{
    list_page *page = context;
    size_t skipped = strlen(page->prefix);
    if (!strcmp(element, "Key") && !strncmp(text, page->prefix, skipped) &&
        strlen(text + skipped) < sizeof page->next.name) {
        snprintf(page->next.name, sizeof page->next.name, "%s", text + skipped);
    } else if (!strcmp(element, "ETag")) {
        snprintf(page->next.etag, sizeof page->next.etag, "%.*s", (int)strcspn(text, "\r\n"), text);
    } else if (!strcmp(element, "Size")) {
        page->next.size = strtoull(text, NULL, 10);
    } else if (!strcmp(element, "IsTruncated")) {
        page->is_truncated = !strcmp(text, "true");
    } else if (!strcmp(element, "NextContinuationToken")) {
        snprintf(page->token, sizeof page->token, "%s", text);
    } else if (!strcmp(element, "Contents")) {
        if (*page->next.name)
            HX_TRY(hx_buffer_append(page->objects, &page->next, sizeof page->next));
        page->next = (hx_s3_object){0};
    }
    page->is_list = !strcmp(element, "ListBucketResult");
    return HX_OK;
}

/* Before 8.3, libcurl signs a query as it is given, so its fields must be sorted and encoded here. */
static hx_status make_list_url(const hx_s3 *s3, const char *folder, const char *after, const char *token,
                               hx_buffer *url)
{
    HX_TRY(hx_url_append(url, s3->root, ""));
    HX_TRY(hx_url_append(url, *token ? "?continuation-token=" : "?", token));
    HX_TRY(hx_url_append(url, *token ? "&list-type=2&prefix=" : "list-type=2&prefix=", s3->prefix));
    HX_TRY(hx_url_append(url, "", folder));
    if (*after && !*token) {
        HX_TRY(hx_url_append(url, "&start-after=", s3->prefix));
        HX_TRY(hx_url_append(url, "", after));
    }
    return HX_OK;
}

static hx_status add_page(hx_s3 *s3, const char *folder, const char *after, list_page *page)
{
    hx_buffer url = {0}, body = {0};
    hx_status status = make_list_url(s3, folder, after, page->token, &url);
    *page = (list_page){.prefix = s3->prefix, .objects = page->objects};
    if (status == HX_OK)
        status = send_query(s3, &(hx_http_query){.method = "GET", .url = url.bytes}, &body);
    if (status == HX_OK &&
        (hx_xml_visit(&body, add_element, page) != HX_OK || !page->is_list || (page->is_truncated && !*page->token)))
        status = HX_FAIL(HX_INVALID, "the answer is not S3's; check AWS_ENDPOINT_URL");
    free(body.bytes);
    free(url.bytes);
    return status;
}

hx_status hx_s3_list(hx_s3 *s3, const char *folder, const char *after, size_t most, hx_buffer *objects)
{
    list_page page = {.objects = objects, .is_truncated = true};
    while (page.is_truncated && objects->size / sizeof(hx_s3_object) < most)
        HX_TRY(name_failure(s3, add_page(s3, folder, after, &page), "list", folder));
    return HX_OK;
}
