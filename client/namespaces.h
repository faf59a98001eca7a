/* The client's calls on namespaces, and what its other calls need of them. Any thread. */
#ifndef HX_CLIENT_NAMESPACES_H
#define HX_CLIENT_NAMESPACES_H

#include "helixkv/client.h"
#include "helixkv/v1/store.pb-c.h"

/* `message` may be NULL, which is the server's fault. */
hx_status hx_namespace_read(const Helixkv__V1__Namespace *message, hx_client_namespace *info_out);

#endif
