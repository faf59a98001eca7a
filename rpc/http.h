/* An HTTP listener with one thread, which runs its routes' handlers. It bounds requests, connections and waits. */
#ifndef HX_RPC_HTTP_H
#define HX_RPC_HTTP_H

#include "rpc/address.h"

#include <stdio.h>

typedef struct hx_http hx_http;

/* Answers GET and HEAD. */
typedef struct hx_http_route {
    const char *path;
    const char *content_type;
    hx_status (*write_body)(void *context, FILE *body); /* must not wait for I/O */
    void *context;
} hx_http_route;

/* Binds a resolved HOST:PORT. Whether it is safe to listen there is for the caller to judge. */
hx_status hx_http_open(const hx_address *address, hx_http **http_out);
/* With the real port. */
const hx_address *hx_http_address(const hx_http *http);
/* Before the start. The route is copied, and what it points to is borrowed until the close. */
void hx_http_add(hx_http *http, hx_http_route route);
hx_status hx_http_start(hx_http *http);
/* Drops open connections. Takes NULL. */
void hx_http_close(hx_http *http);

#endif
