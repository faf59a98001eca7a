/* The methods of helixkv.v1.Store on named contexts, and what other calls need of them. The call's thread. */
#ifndef HX_RPC_STORE_CONTEXT_SERVICE_H
#define HX_RPC_STORE_CONTEXT_SERVICE_H

#include "helixkv/v1/store.pb-c.h"
#include "kvstore/context.h"
#include "rpc/store/store_service.h"

hx_status hx_context_service_get(const hx_exchange *in);
hx_status hx_context_service_list(const hx_exchange *in);
hx_status hx_context_service_update(const hx_exchange *in);
hx_status hx_context_service_delete(const hx_exchange *in);

/* hx_context_open, except that to a token for some namespaces, a context in another does not exist. */
hx_status hx_context_open_granted(hx_store *store, const hx_grant *grant, const char *name, hx_context_info *info_out,
                                  hx_chain **chain_out);
/* The result borrows from `info`. */
Helixkv__V1__Context hx_context_message(hx_context_info *info);
/* The result borrows the name. */
hx_status hx_context_options_read(const Helixkv__V1__ContextOptions *given, hx_context_options *options_out);
/* The failure of a Get whose chain came from the context `name`, and which has just found a block missing. */
hx_status hx_context_service_explain_loss(const hx_exchange *in, const char *name);
/* A purge takes as long as rewriting the blocks, so it has the whole call. */
int64_t hx_delete_deadline(const hx_call *call, bool purge);

#endif
