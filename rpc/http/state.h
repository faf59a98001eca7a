/* What the files of the HTTP listener share. Only its own thread calls evhttp. */
#ifndef HX_RPC_HTTP_STATE_H
#define HX_RPC_HTTP_STATE_H

#include "base/list.h"
#include "rpc/http/http.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <event2/http.h>
#include <openssl/ssl.h>
#include <pthread.h>

enum { HX_HTTP_MAX_ROUTES = 8, HX_HTTP_MAX_HEADER_BYTES = 8192 };

struct hx_http {
    hx_http_options options;
    struct event_base *base;
    struct evhttp *server;
    struct evconnlistener *listener; /* the server's */
    SSL_CTX *tls;                    /* or NULL */
    struct event *wake, *resume;
    int wake_fd;
    pthread_t thread;
    bool started;
    hx_http_route routes[HX_HTTP_MAX_ROUTES];
    size_t route_count;
    hx_link connections; /* the one that has been silent for longest first */
    int connection_count;
    size_t held_bytes; /* that were received, of requests that have not ended */

    pthread_mutex_t mutex; /* guards all below, and each request's reply */
    pthread_cond_t drained;
    hx_link ready; /* requests with something to send */
    bool cancelling, closing;
};

typedef struct hx_http_connection {
    hx_link link;
    hx_http *http;
    struct evhttp_connection *core;
    struct bufferevent *socket;
    struct evbuffer_cb_entry *counter;
    int64_t ready_ns;         /* since when it may send its next request */
    size_t held_bytes;        /* that no request has taken over yet */
    hx_http_request *request; /* the one that is being answered, or NULL */
} hx_http_connection;

/* connection.c */
struct bufferevent *hx_http_connection_open(hx_http *http);
/* Whether one more may be accepted, if need be in place of one that is idle or slow to send its request. */
bool hx_http_connections_make_room(hx_http *http);
/* NULL if there was no memory for it. */
hx_http_connection *hx_http_connection_find(hx_http *http, const struct evhttp_connection *core);
/* Until the reply has been written, the client may be silent, and its leaving is noticed. */
void hx_http_connection_watch(hx_http_connection *connection, struct evhttp_request *core);
bool hx_http_connections_have_output(const hx_http *http);

/* request.c. evhttp's callback, whose argument is the listener. */
void hx_http_dispatch(struct evhttp_request *core, void *argument);
/* Sends what the requests have ready, and frees those that have ended. */
void hx_http_send_ready(hx_http *http);
/* Its connection is closing. */
void hx_http_request_orphan(hx_http_request *request);

/* tls.c */
hx_status hx_http_tls_open(const hx_credentials *credentials, SSL_CTX **tls_out);

#endif
