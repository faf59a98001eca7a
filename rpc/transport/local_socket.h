/* The Unix socket over which a client hands a buffer to a server on its host, since gRPC cannot pass descriptors.
 * docs/reference/protocols.md has the protocol. Any thread. */
#ifndef HX_RPC_TRANSPORT_LOCAL_SOCKET_H
#define HX_RPC_TRANSPORT_LOCAL_SOCKET_H

#include "helixkv/status.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#define HX_LOCAL_SOCKET_PREFIX "helixkv-"
enum { HX_SECRET_BYTES = 16 };

/* The first byte of a registration says what kind of memory it is, and that of the answer whether it was taken. */
enum { HX_LOCAL_MEMFD = 1, HX_LOCAL_TENSORS = 2, HX_LOCAL_RING = 3 };
enum { HX_LOCAL_ACCEPTED = 0, HX_LOCAL_REFUSED = 1 };

/* A registration with its ticket, or an acceptance with its handle. */
typedef struct hx_local_packet {
    uint8_t kind;
    uint8_t secret[HX_SECRET_BYTES];
} hx_local_packet;

hx_status hx_local_listen(const char *name, int *socket_out);
/* Fails unless the listener runs as this user. */
hx_status hx_local_connect(const char *name, int *socket_out);
bool hx_local_is_same_user(int socket);

/* Sends one packet, with `fd` unless that is -1. Never waits. */
bool hx_local_send(int socket, const void *bytes, size_t size, int fd);
/* Whether a packet, or the end, came before the deadline. */
bool hx_local_wait(int socket, int64_t deadline_ns);
/* The next packet's whole size, 0 at the end, or -1 if there is none yet. Descriptors that came with it are closed,
 * but for a single one if `fd_out` is set; that is otherwise -1. */
ssize_t hx_local_receive(int socket, void *bytes, size_t size, int *fd_out);

#endif
