/* The client's calls on named contexts. Their bytes move through the calls on chains. */
#include "base/arith.h"
#include "base/error.h"
#include "client/connection.h"
#include "client/namespaces.h"

#include <stdlib.h>
#include <string.h>

_Static_assert((int)HELIXKV__V1__TIER__TIER_DISK == HX_TIER_DISK && (int)HELIXKV__V1__TIER__TIER_DRAM == HX_TIER_DRAM &&
                   (int)HELIXKV__V1__TIER__TIER_DEVICE == HX_TIER_DEVICE &&
                   (int)HELIXKV__V1__TIER__TIER_OBJECT == HX_TIER_OBJECT,
               "tiers cross the wire as they are");

/* Bounds what a faulty server can make us allocate. No store takes more. */
enum { MAX_TOKENS = 1 << 24 };

/* What a caller's hx_client_context points into. */
typedef struct owned_context {
    hx_client_context context;
    hx_client_chain chain;
    hx_client_namespace space;
    hx_client_match match;
    Helixkv__V1__GetContextResponse *first; /* has the names and the salt */
    uint32_t *tokens;
} owned_context;

static hx_status incomplete(void)
{
    return HX_FAIL(HX_IO, "the server's description of the context is not whole");
}

/* The result borrows from `message`. */
static hx_client_context read_context(const Helixkv__V1__Context *message)
{
    return (hx_client_context){.struct_size = sizeof(hx_client_context),
                               .name = message->name,
                               .namespace_name = message->namespace_,
                               .tokens = message->tokens,
                               .bytes = message->size_bytes,
                               .pin = (hx_client_tier)message->pin,
                               .created_unix_ms = message->created_unix_ms,
                               .expires_unix_ms = message->expires_unix_ms};
}

static hx_status take_first(owned_context *own)
{
    const Helixkv__V1__GetContextResponse *first = own->first;
    if (!first || !first->context || !first->chain || !first->match || first->context->tokens > MAX_TOKENS)
        return incomplete();
    HX_TRY(hx_namespace_read(first->namespace_, &own->space));
    own->tokens = malloc((first->context->tokens + 1) * sizeof *own->tokens);
    own->chain = (hx_client_chain){.struct_size = sizeof own->chain,
                                   .namespace_name = first->chain->namespace_,
                                   .tokens = own->tokens,
                                   .salt = first->chain->salt.data,
                                   .salt_bytes = first->chain->salt.len,
                                   .context = first->context->name};
    own->match = (hx_client_match){.struct_size = sizeof own->match,
                                   .matched_tokens = first->match->matched_tokens,
                                   .device_tokens = first->match->device_tokens,
                                   .dram_tokens = first->match->dram_tokens,
                                   .disk_tokens = first->match->disk_tokens,
                                   .pool_tokens = first->match->pool_tokens,
                                   .object_tokens = first->match->object_tokens,
                                   .full_tokens = HX_MAX(first->match->full_tokens, first->match->matched_tokens)};
    own->context = read_context(first->context);
    own->context.chain = &own->chain;
    own->context.space = &own->space;
    own->context.match = &own->match;
    return own->tokens ? HX_OK : HX_OUT_OF_MEMORY();
}

static hx_status take_tokens(owned_context *own, const Helixkv__V1__Chain *piece)
{
    if (!piece || piece->n_token_ids > own->context.tokens - own->chain.token_count)
        return incomplete();
    if (piece->n_token_ids)
        memcpy(own->tokens + own->chain.token_count, piece->token_ids, piece->n_token_ids * sizeof *own->tokens);
    own->chain.token_count += piece->n_token_ids;
    return HX_OK;
}

static hx_status receive_context(hx_call *call, owned_context *own)
{
    ProtobufCMessage *message;
    hx_cursor data;
    HX_TRY(hx_message_receive(call, &helixkv__v1__get_context_response__descriptor, &message, &data));
    own->first = (Helixkv__V1__GetContextResponse *)message;
    HX_TRY(take_first(own));
    HX_TRY(take_tokens(own, own->first->chain));
    for (;;) {
        HX_TRY(hx_message_receive(call, &helixkv__v1__get_context_response__descriptor, &message, &data));
        if (!message)
            return own->chain.token_count == own->context.tokens ? HX_OK : incomplete();
        hx_status status = take_tokens(own, ((const Helixkv__V1__GetContextResponse *)message)->chain);
        hx_message_free(message);
        HX_TRY(status);
    }
}

hx_status hx_client_get_context(hx_client *client, const char *name, hx_client_context **context_out)
{
    Helixkv__V1__GetContextRequest request = HELIXKV__V1__GET_CONTEXT_REQUEST__INIT;
    request.name = (char *)name;
    hx_client_task task = hx_client_task_start(client);
    hx_call *call;
    HX_TRY(hx_client_task_begin(&task, HX_STORE_METHOD("GetContext"), &request.base, true, &call));
    owned_context *own = calloc(1, sizeof *own);
    hx_status status = own ? receive_context(call, own) : HX_OUT_OF_MEMORY();
    hx_call_free(call);
    if (status == HX_OK)
        *context_out = &own->context;
    else
        hx_client_context_free((hx_client_context *)own);
    return status;
}

void hx_client_context_free(hx_client_context *context)
{
    owned_context *own = (owned_context *)context;
    if (!own)
        return;
    hx_message_free((ProtobufCMessage *)own->first);
    free(own->tokens);
    free(own);
}

static hx_status visit_page(const Helixkv__V1__ListContextsResponse *page, uint64_t *rest,
                            hx_client_context_visitor *visit, void *user)
{
    for (size_t i = 0; i < page->n_contexts && *rest; i++, --*rest) {
        hx_client_context context = read_context(page->contexts[i]);
        HX_TRY(visit(user, &context));
    }
    return HX_OK;
}

hx_status hx_client_list_contexts(hx_client *client, const char *after, uint64_t limit,
                                  hx_client_context_visitor *visit, void *user)
{
    Helixkv__V1__ListContextsRequest request = HELIXKV__V1__LIST_CONTEXTS_REQUEST__INIT;
    request.after = (char *)(after ? after : "");
    hx_client_task task = hx_client_task_start(client);
    ProtobufCMessage *previous = NULL; /* which has `after` */
    hx_status status = HX_OK;
    for (uint64_t rest = limit ? limit : UINT64_MAX; status == HX_OK && rest;) {
        ProtobufCMessage *message;
        request.page_size = (uint32_t)HX_MIN(rest, UINT32_MAX);
        status = hx_client_task_call(&task, HX_STORE_METHOD("ListContexts"), &request.base,
                                     &helixkv__v1__list_contexts_response__descriptor, &message);
        if (status != HX_OK)
            break;
        const Helixkv__V1__ListContextsResponse *page = (const Helixkv__V1__ListContextsResponse *)message;
        status = visit_page(page, &rest, visit, user);
        rest = strcmp(page->next_after, request.after) > 0 ? rest : 0;
        request.after = page->next_after;
        hx_message_free(previous);
        previous = message;
    }
    hx_message_free(previous);
    return status;
}

hx_status hx_client_update_context(hx_client *client, const char *name, const hx_client_tier *pin,
                                   const uint64_t *ttl_ms)
{
    Helixkv__V1__UpdateContextRequest request = HELIXKV__V1__UPDATE_CONTEXT_REQUEST__INIT;
    request.name = (char *)name;
    if (pin)
        request.pin = (Helixkv__V1__Tier)(*pin ? *pin : HX_TIER_DISK);
    if (ttl_ms) {
        request.ttl_case = HELIXKV__V1__UPDATE_CONTEXT_REQUEST__TTL_TTL_MS;
        request.ttl_ms = *ttl_ms;
    }
    return hx_client_call(client, HX_STORE_METHOD("UpdateContext"), &request.base,
                          &helixkv__v1__update_context_response__descriptor, NULL);
}

hx_status hx_client_delete_context(hx_client *client, const char *name, bool purge, uint64_t *deleted_blocks_out)
{
    Helixkv__V1__DeleteContextRequest request = HELIXKV__V1__DELETE_CONTEXT_REQUEST__INIT;
    request.name = (char *)name;
    request.purge = purge;
    ProtobufCMessage *message;
    HX_TRY(hx_client_call(client, HX_STORE_METHOD("DeleteContext"), &request.base,
                          &helixkv__v1__delete_context_response__descriptor, &message));
    *deleted_blocks_out = ((const Helixkv__V1__DeleteContextResponse *)message)->deleted_blocks;
    hx_message_free(message);
    return HX_OK;
}
