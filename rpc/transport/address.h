/* Where a server listens: HOST:PORT, [IPv6]:PORT or unix:PATH. Any thread. */
#ifndef HX_RPC_TRANSPORT_ADDRESS_H
#define HX_RPC_TRANSPORT_ADDRESS_H

#include "helixkv/status.h"

#include <stdbool.h>
#include <stdint.h>
#include <sys/socket.h>

enum { HX_HOST_BYTES = 256 };

typedef struct hx_address {
    bool is_unix;
    char host[HX_HOST_BYTES]; /* without brackets, or the socket's path */
    uint16_t port;
} hx_address;

typedef struct hx_address_text {
    char text[HX_HOST_BYTES + 16];
} hx_address_text;

hx_status hx_address_parse(const char *text, hx_address *address_out);
/* Use as `hx_address_format(a).text` within one expression. */
hx_address_text hx_address_format(const hx_address *address);
/* False for a family other than IPv4, IPv6 and Unix. An unnamed Unix socket has an empty path. */
bool hx_address_of_socket(const struct sockaddr *socket_address, socklen_t size, hx_address *address_out);

/* Turns a host name into one numeric address, IPv4 if it has one, so that "listening" is all or nothing. */
hx_status hx_address_resolve(const hx_address *address, hx_address *numeric_out);
/* Whether only this host can reach it. No name but "localhost" counts, so resolve one first where that can be done. */
bool hx_address_is_local(const hx_address *address);
/* Fails, with the cause, if a server could not listen on a resolved address now. */
hx_status hx_address_check_free(const hx_address *numeric);

#endif
