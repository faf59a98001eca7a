/* Lets a client make sure that a local socket leads to its server, before it sends a ticket or any memory there. Any
 * user can listen at a name that a server elsewhere gave out, and user ids mean nothing across containers.
 *
 * The client sends its own end of the connection. The server asks the kernel whose listener that end is connected to,
 * and signs the kernel's number for it with the ticket. One who passes packets between the two gains nothing, as the
 * signature then fits no connection but its own. Any thread. */
#ifndef HX_RPC_TRANSPORT_LOCAL_PROOF_H
#define HX_RPC_TRANSPORT_LOCAL_PROOF_H

#include "rpc/transport/local/socket.h"

/* No other socket has had it, on any host. */
typedef struct hx_socket_identity {
    uint64_t cookie; /* little-endian */
    char boot_id[36];
} hx_socket_identity;

/* The client's side. */
hx_status hx_local_challenge(int socket, const uint8_t *ticket, int64_t deadline_ns);

/* The server's side: fails unless the client's end is connected to this process. */
hx_status hx_local_identify_client(int client_end, hx_socket_identity *identity_out);
/* `kind` is HX_LOCAL_CHALLENGE for what the client sends, and HX_LOCAL_ACCEPTED for the answer. */
hx_status hx_local_sign(uint8_t kind, const uint8_t *ticket, const hx_socket_identity *identity,
                        hx_local_packet *packet_out);

#endif
