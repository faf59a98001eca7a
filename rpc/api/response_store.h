/* Keeps the records of OpenAI's Responses API in the store, as blocks of a namespace of their own. A record is a named
 * context, so it is durable, private to its tenant and replicated in a pool. Where it cannot be one, as without a disk
 * tier, its blocks are ordinary cache. docs/guides/serving.md states the limits. Any thread. */
#ifndef HX_RPC_API_RESPONSE_STORE_H
#define HX_RPC_API_RESPONSE_STORE_H

#include "base/text/json.h"
#include "rpc/access/tenants.h"

typedef struct hx_response_store hx_response_store;

/* "resp_", the time and random bits. Older ones sort first. */
typedef struct hx_response_id {
    char text[sizeof "resp_" + 12 + 32];
} hx_response_id;

hx_response_id hx_response_id_make(void);

/* Borrows the store, which has these budgets. */
hx_status hx_response_store_open(hx_store *store, const hx_store_options *budgets, hx_response_store **responses_out);
/* Takes NULL. */
void hx_response_store_close(hx_response_store *responses);

/* Deletes the tenant's oldest records to make room. Not on a fiber. */
hx_status hx_response_store_put(hx_response_store *responses, const hx_grant *grant, const hx_response_id *id,
                                const json_t *record);
/* `id` is any text. HX_NOT_FOUND unless the whole record is there. The caller releases it. */
hx_status hx_response_store_get(hx_response_store *responses, const hx_grant *grant, const char *id,
                                json_t **record_out);
/* `id` is one that a get has found. */
hx_status hx_response_store_delete(hx_response_store *responses, const hx_grant *grant, const char *id);

#endif
