/* The Unix socket over which a client hands a buffer to a server on its host, since gRPC cannot pass descriptors.
 * docs/reference/protocols.md has the protocol. Any thread. */
#ifndef HX_RPC_TRANSPORT_LOCAL_SOCKET_H
#define HX_RPC_TRANSPORT_LOCAL_SOCKET_H

#include "helixkv/status.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/socket.h>
#include <sys/un.h>

#define HX_LOCAL_SOCKET_PREFIX "helixkv-"
/* Beside a Unix socket for gRPC, the file has that one's path and then this. */
#define HX_LOCAL_SOCKET_SUFFIX ".local"
enum { HX_SECRET_BYTES = 16 };

/* The first byte of a registration says what kind of memory it is, or that the connection is for local/calls.h. That
 * of the answer says whether it was taken. */
enum { HX_LOCAL_MEMFD = 1, HX_LOCAL_TENSORS = 2, HX_LOCAL_RING = 3, HX_LOCAL_CHALLENGE = 4, HX_LOCAL_CALLS = 5 };
enum { HX_LOCAL_ACCEPTED = 0, HX_LOCAL_REFUSED = 1 };

/* A registration with its ticket, an acceptance with its handle, or a signature of local/proof.h. */
typedef struct hx_local_packet {
    uint8_t kind;
    uint8_t secret[HX_SECRET_BYTES];
} hx_local_packet;

typedef struct hx_local_address {
    struct sockaddr_un place;
    socklen_t size;
} hx_local_address;

hx_status hx_local_address_of_name(const char *name, hx_local_address *address_out);
hx_status hx_local_address_of_path(const char *path, hx_local_address *address_out);
/* A socket that never blocks. */
hx_status hx_local_open(int *socket_out);
hx_status hx_local_connect(const hx_local_address *address, int *socket_out);
/* Who connected, or for a client who listens, as this process's namespaces see them. */
struct ucred hx_local_peer(int socket);
bool hx_local_is_same_user(int socket);

/* Sends one packet, with `fd` unless that is -1. Never waits. */
bool hx_local_send(int socket, const void *bytes, size_t size, int fd);
/* Whether a packet, or the end, came before the deadline. */
bool hx_local_wait(int socket, int64_t deadline_ns);
/* The next packet's whole size, 0 at the end, or -1 if there is none yet. `*fd_out` is the one descriptor that came
 * with it, or else -1. Without `fd_out`, a packet with descriptors counts as the end, because closing those may block.
 */
ssize_t hx_local_receive(int socket, void *bytes, size_t size, int *fd_out);

/* Sends a packet and waits for an acceptance. */
hx_status hx_local_ask(int socket, const hx_local_packet *packet, int fd, int64_t deadline_ns,
                       hx_local_packet *answer_out);
/* Sends this thread's error text as a refusal. */
void hx_local_refuse(int socket);

#endif
