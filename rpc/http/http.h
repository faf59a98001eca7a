/* An HTTP listener with one thread, which reads requests and writes replies. Any thread may make a reply, whole or as a
 * stream. It bounds requests, connections, buffers and waits. */
#ifndef HX_RPC_HTTP_HTTP_H
#define HX_RPC_HTTP_HTTP_H

#include "rpc/transport/address.h"
#include "rpc/transport/credentials.h"
#include "rpc/transport/span.h"

typedef struct hx_http hx_http;
typedef struct hx_http_request hx_http_request;

typedef struct hx_http_options {
    hx_address address;                /* a resolved HOST:PORT; whether it is safe is for the caller to judge */
    const hx_credentials *credentials; /* for opening only; may be NULL */
    size_t max_body_bytes;             /* past it, libevent answers 413 with a page of its own */
    int max_connections;
    int silence_s; /* closes a connection that is idle, or does not read its reply, for this long */
} hx_http_options;

typedef struct hx_http_route {
    const char *path; /* one that ends with a slash has all paths under it */
    /* Runs on the listener's thread, so it must not wait. It replies, or passes the request to a thread that will. */
    void (*take)(void *context, hx_http_request *request);
    void *context;
} hx_http_route;

bool hx_http_path_matches(const char *path, const char *route_path);

hx_status hx_http_open(const hx_http_options *options, hx_http **http_out);
/* With the real port. */
const hx_address *hx_http_address(const hx_http *http);
/* Before the start; the first that matches wins. The route is copied, and what it points to is borrowed until the
 * close. */
void hx_http_add(hx_http *http, hx_http_route route);
hx_status hx_http_start(hx_http *http);
/* From now on, hx_http_check_client fails, and so does a stream that would have to wait for its reader. */
void hx_http_cancel_requests(hx_http *http);
/* Once every request has ended. Gives the last replies a moment, and drops open connections. Takes NULL. */
void hx_http_close(hx_http *http);

/* ---- A request belongs to one thread at a time, until hx_http_reply or hx_http_end frees it. */

typedef enum hx_http_method { HX_HTTP_GET, HX_HTTP_POST, HX_HTTP_DELETE, HX_HTTP_OTHER } hx_http_method;

/* It lasts as long as the request, even if the client has gone. */
typedef struct hx_http_input {
    hx_http_method method; /* HEAD counts as GET, and its reply loses the body */
    char *path;            /* with its escapes undone */
    char *query;           /* as it came, or empty */
    char *authorization;   /* the same; without that header, an x-api-key counts as a bearer token */
    size_t body_bytes;
} hx_http_input;

const hx_http_input *hx_http_input_of(const hx_http_request *request);
/* Copies the body into one piece, which lasts as long as the request. */
hx_status hx_http_body(hx_http_request *request, hx_span *body_out);
/* Fails once the client has gone, whether or not the reply has begun. */
hx_status hx_http_check_client(hx_http_request *request);

/* The texts are literals. */
typedef struct hx_http_head {
    int code;
    const char *content_type;
    const char *header, *value; /* one more, or NULL */
} hx_http_head;

void hx_http_reply(hx_http_request *request, hx_http_head head, const void *body, size_t size);
/* Never with the client's own text. */
void hx_http_reply_text(hx_http_request *request, int code, const char *text);

/* Adds to a streamed reply, which the first call begins with its `head`. Waits while the client is far behind. */
hx_status hx_http_stream(hx_http_request *request, hx_http_head head, const void *bytes, size_t size);
void hx_http_end(hx_http_request *request);

#endif
