/* What a method of helixkv.v1.Store is given. All is borrowed until it returns. The call's thread. */
#ifndef HX_RPC_STORE_STORE_CALL_H
#define HX_RPC_STORE_STORE_CALL_H

#include "kvstore/store.h"
#include "rpc/access/tenants.h"
#include "rpc/transport/message.h"

/* A call whose first request has been read. */
typedef struct hx_store_call {
    struct hx_store_service *service;
    hx_store *store;
    hx_call *call;
    const char *tenant;
    const hx_grant *grant;
    const void *request;
    hx_cursor data;  /* of that request */
    hx_chain *chain; /* if the request has one */
} hx_store_call;

#endif
