/* One version of a named context: its tokens and settings. Members keep it, and etcd only its key. Any thread. */
#ifndef HX_CLUSTER_CONTEXTS_MANIFEST_H
#define HX_CLUSTER_CONTEXTS_MANIFEST_H

#include "cluster/records/records.h"
#include "kvstore/remote_source.h"

/* Zeroed is none. */
typedef struct hx_manifest {
    hx_key key;
    hx_span bytes;
    char tenant[HX_MAX_TENANT_BYTES + 1];
    hx_context_info info;
    Helixkv__Internal__Manifest *message;
} hx_manifest;

hx_status hx_manifest_make(const hx_chain *chain, hx_context_info info, hx_manifest *manifest_out);
/* Only what a list shows. The caller frees the bytes. */
hx_status hx_manifest_pack_brief(const char *tenant, hx_context_info info, hx_span *bytes_out);
/* Copies the bytes. HX_CORRUPT unless they have this key; with a NULL key they may be brief. */
hx_status hx_manifest_read(hx_span bytes, const hx_key *key, hx_manifest *manifest_out);
void hx_manifest_free(hx_manifest *manifest);

/* The chain reaches out to the pool, as a named one. */
hx_status hx_manifest_open(hx_store *store, const hx_manifest *manifest, hx_chain **chain_out);

#endif
