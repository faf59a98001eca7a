/* HTTP requests that block their thread, over connections that are kept for reuse. Any thread. */
#ifndef HX_TIERS_OBJECT_HTTP_CLIENT_H
#define HX_TIERS_OBJECT_HTTP_CLIENT_H

#include "base/buffer.h"
#include "base/error.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct hx_http_client hx_http_client;
typedef hx_status hx_body_sink(void *context, const char *bytes, size_t size);

enum { HX_MAX_REQUEST_HEADERS = 6 };

/* All is borrowed for the call. */
typedef struct hx_http_query {
    const char *method, *url;
    const char *headers[HX_MAX_REQUEST_HEADERS]; /* "Name: value", or NULL */
    const void *body;                            /* or NULL */
    size_t body_bytes;
    const char *signing_scope, *key_id, *secret; /* for SigV4, as libcurl takes them; or NULL */
    bool skips_proxy;
    int64_t stall_ms;             /* for which no byte may move */
    const atomic_bool *cancelled; /* or NULL */
    /* If set, it takes the body of a response with this code, and any other success fails. */
    hx_body_sink *sink;
    void *context;
    long sink_code;
} hx_http_query;

typedef struct hx_http_answer {
    long code;
    hx_buffer body; /* with a NUL after it */
} hx_http_answer;

/* `ca_file` may be NULL, and is borrowed. */
hx_status hx_http_client_open(const char *ca_file, hx_http_client **client_out);
/* Ends the requests in progress within a second or so, and fails all later ones. */
void hx_http_client_cancel(hx_http_client *client);
/* Takes NULL. */
void hx_http_client_close(hx_http_client *client);

/* Any response is a success, after which the caller frees `body.bytes`. HX_TIMEOUT if it stalled or was cancelled,
 * HX_DENIED if the server's certificate is not trusted, and HX_UNAVAILABLE for the network's other failures. */
hx_status hx_http_client_send(hx_http_client *client, const hx_http_query *query, hx_http_answer *answer_out);

/* Adds `plain`, and then `text` percent-encoded, to a string whose size does not count its NUL. */
hx_status hx_url_append(hx_buffer *url, const char *plain, const char *text);

#endif
