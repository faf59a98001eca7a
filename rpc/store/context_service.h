/* The methods of helixkv.v1.Store on named contexts, and what other calls need of them. The call's thread. */
#ifndef HX_RPC_STORE_CONTEXT_SERVICE_H
#define HX_RPC_STORE_CONTEXT_SERVICE_H

#include "helixkv/v1/store.pb-c.h"
#include "kvstore/context.h"
#include "rpc/store/store_call.h"

hx_status hx_context_service_get(const hx_store_call *in);
hx_status hx_context_service_list(const hx_store_call *in);
hx_status hx_context_service_update(const hx_store_call *in);
hx_status hx_context_service_delete(const hx_store_call *in);

/* hx_context_open, except that to a token for some namespaces, a context in another does not exist. */
hx_status hx_context_open_granted(hx_store *store, const hx_grant *grant, const char *name, hx_context_info *info_out,
                                  hx_chain **chain_out);
/* The failure of a Get whose chain came from the context `name`, and which has just found a block missing. */
hx_status hx_context_service_explain_loss(const hx_store_call *in, const char *name);
/* A purge takes as long as rewriting the blocks, so it has the whole call. */
int64_t hx_delete_deadline(const hx_call *call, bool purge);

#endif
