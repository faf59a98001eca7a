/* Converts between a namespace's spec and its message. Pure functions; any thread. */
#ifndef HX_RPC_DATAPLANE_SCHEMA_SPEC_MESSAGE_H
#define HX_RPC_DATAPLANE_SCHEMA_SPEC_MESSAGE_H

#include "helixkv/v1/store.pb-c.h"
#include "kvstore/schema/spec.h"

/* Leaves the tenant empty. `given` may be NULL, which is refused. */
hx_status hx_spec_read(const Helixkv__V1__NamespaceSpec *given, hx_namespace_spec *spec_out);

typedef struct hx_spec_message {
    Helixkv__V1__NamespaceSpec whole;
    Helixkv__V1__Group groups[HX_MAX_GROUPS], *list[HX_MAX_GROUPS];
} hx_spec_message;

/* The result borrows from `spec` and `message`. */
Helixkv__V1__NamespaceSpec *hx_spec_describe(const hx_namespace_spec *spec, hx_spec_message *message);

#endif
