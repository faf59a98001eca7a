/* The client's calls on namespaces, and what its other calls need of them. Any thread. */
#ifndef HX_CLIENT_NAMESPACES_H
#define HX_CLIENT_NAMESPACES_H

#include "client/connection.h"
#include "kvstore/schema/spec.h"

/* `message` may be NULL, which is the server's fault. */
hx_status hx_namespace_read(const Helixkv__V1__Namespace *message, hx_client_namespace *info_out);
/* As hx_client_get_namespace, as part of another call. */
hx_status hx_namespace_ask(const hx_client_task *task, const char *name, hx_client_namespace *info_out);

/* Refuses what a server would. `info` is a caller's, of any size. */
hx_status hx_namespace_to_spec(const hx_client_namespace *info, hx_namespace_spec *spec_out);
/* It has no `block_bytes`, unless it is opaque. */
void hx_namespace_from_spec(const hx_namespace_spec *spec, hx_client_namespace *info_out);

#endif
