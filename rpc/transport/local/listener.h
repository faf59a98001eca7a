/* The server's end of local/socket.h. It listens at an abstract name, which its own network namespace reaches, and at a
 * file, which any container with that folder reaches. Every user may connect. One thread opens and closes it. */
#ifndef HX_RPC_TRANSPORT_LOCAL_LISTENER_H
#define HX_RPC_TRANSPORT_LOCAL_LISTENER_H

#include "helixkv/status.h"

#include <stdbool.h>

typedef struct hx_local_listener hx_local_listener;

/* On the listener's thread. After success the socket is the callee's, and after a failure the client is told why. */
typedef hx_status hx_local_admit(void *context, int socket);

/* Where clients in other network namespaces connect. A socket that a dead server left there is replaced. */
typedef struct hx_local_file {
    const char *path;   /* or NULL */
    bool is_advertised; /* or else clients derive it from the server's address, and the listener can do without it */
} hx_local_file;

hx_status hx_local_listener_open(const char *name, hx_local_file file, hx_local_admit *admit, void *context,
                                 hx_local_listener **listener_out);
/* Removes the file. Takes NULL. */
void hx_local_listener_close(hx_local_listener *listener);

#endif
