#include "rpc/store/context_service.h"

#include "base/error.h"
#include "rpc/dataplane/convert.h"
#include "rpc/transport/message.h"

#include <stdlib.h>

enum { MAX_PAGE = 100, MESSAGE_TOKENS = HX_CHUNK_BYTES / sizeof(uint32_t) };

hx_status hx_context_open_granted(hx_store *store, const hx_grant *grant, const char *name, hx_context_info *info_out,
                                  hx_chain **chain_out)
{
    hx_status status = hx_context_open(store, grant->tenant, name, info_out, chain_out);
    if (status == HX_OK && !hx_grant_covers(grant, info_out->namespace_name)) {
        hx_chain_free(*chain_out);
        status = HX_NOT_FOUND;
    }
    if (status == HX_NOT_FOUND && grant->namespace_count)
        return HX_FAIL(HX_NOT_FOUND, "there is no context '%s' in this token's namespaces", name);
    return status;
}

/* Sends `response`, whose chain lacks its tokens, and as many more as they need. */
static hx_status send_in_pieces(hx_call *call, Helixkv__V1__GetContextResponse response, const hx_chain *chain)
{
    size_t rest;
    const uint32_t *tokens = hx_chain_tokens(chain, &rest);
    for (Helixkv__V1__Chain *piece = response.chain;; tokens += MESSAGE_TOKENS, rest -= MESSAGE_TOKENS) {
        piece->token_ids = (uint32_t *)tokens;
        piece->n_token_ids = HX_MIN(rest, MESSAGE_TOKENS);
        response.chain = piece;
        if (rest <= MESSAGE_TOKENS)
            return hx_message_send_last(call, &response.base);
        HX_TRY(hx_message_send(call, &response.base));
        helixkv__v1__get_context_response__init(&response);
        helixkv__v1__chain__init(piece);
    }
}

static hx_status send_context(const hx_store_call *in, hx_context_info *info, const hx_chain *chain)
{
    hx_namespace_info space;
    hx_namespace_message space_message;
    HX_TRY(hx_store_get_namespace(in->store, in->tenant, info->namespace_name, &space));
    space.spec = *hx_chain_spec(chain); /* the name may have passed to another since */
    Helixkv__V1__Context context = hx_context_message(info);
    Helixkv__V1__LookupResponse match = hx_match_describe(chain, hx_chain_lookup(chain));
    Helixkv__V1__Chain head = HELIXKV__V1__CHAIN__INIT;
    head.namespace_ = info->namespace_name;
    head.salt.data = (uint8_t *)hx_chain_salt(chain, &head.salt.len);
    head.context = info->name;
    Helixkv__V1__GetContextResponse response = HELIXKV__V1__GET_CONTEXT_RESPONSE__INIT;
    response.context = &context;
    response.chain = &head;
    response.namespace_ = hx_namespace_describe(&space, &space_message);
    response.match = &match;
    return send_in_pieces(in->call, response, chain);
}

hx_status hx_context_service_get(const hx_store_call *in)
{
    const Helixkv__V1__GetContextRequest *request = in->request;
    hx_context_info info;
    hx_chain *chain;
    HX_TRY(hx_context_open_granted(in->store, in->grant, request->name, &info, &chain));
    hx_status status = send_context(in, &info, chain);
    hx_chain_free(chain);
    return status;
}

static bool same_tokens(const hx_chain *a, const hx_chain *b)
{
    size_t a_count, b_count, a_salt_bytes, b_salt_bytes;
    const uint32_t *a_tokens = hx_chain_tokens(a, &a_count), *b_tokens = hx_chain_tokens(b, &b_count);
    const void *a_salt = hx_chain_salt(a, &a_salt_bytes), *b_salt = hx_chain_salt(b, &b_salt_bytes);
    return hx_chain_spec(a) == hx_chain_spec(b) && a_count == b_count && a_salt_bytes == b_salt_bytes &&
           !memcmp(a_tokens, b_tokens, a_count * sizeof *a_tokens) && !memcmp(a_salt, b_salt, a_salt_bytes);
}

hx_status hx_context_service_explain_loss(const hx_store_call *in, const char *name)
{
    hx_error loss;
    hx_error_save(&loss, HX_CORRUPT);
    if (!*name)
        return loss.status;
    hx_context_info info;
    hx_chain *present;
    HX_TRY(hx_context_open_granted(in->store, in->grant, name, &info, &present));
    bool replaced = !same_tokens(present, in->chain);
    hx_chain_free(present);
    if (replaced)
        return HX_FAIL(HX_NOT_FOUND, "the context '%s' has been replaced, and its old blocks are gone; get it again",
                       name);
    return HX_FAIL(HX_CORRUPT, "the context '%s' is damaged, or partly deleted: %s; put it again, or delete it", name,
                   loss.text);
}

hx_status hx_context_service_list(const hx_store_call *in)
{
    const Helixkv__V1__ListContextsRequest *request = in->request;
    size_t most = request->page_size ? HX_MIN(request->page_size, MAX_PAGE) : MAX_PAGE;
    struct {
        hx_context_info infos[MAX_PAGE + 1]; /* one more tells whether a page follows */
        Helixkv__V1__Context messages[MAX_PAGE], *list[MAX_PAGE];
    } *page = malloc(sizeof *page);
    if (!page)
        return HX_OUT_OF_MEMORY();
    size_t found = hx_context_list(in->store, in->tenant, request->after, most + 1, page->infos);
    Helixkv__V1__ListContextsResponse response = HELIXKV__V1__LIST_CONTEXTS_RESPONSE__INIT;
    response.contexts = page->list;
    response.n_contexts = HX_MIN(found, most);
    for (size_t i = 0; i < response.n_contexts; i++) {
        page->messages[i] = hx_context_message(&page->infos[i]);
        page->list[i] = &page->messages[i];
    }
    if (found > most)
        response.next_after = page->infos[most - 1].name;
    hx_status status = hx_message_send_last(in->call, &response.base);
    free(page);
    return status;
}

hx_status hx_context_service_update(const hx_store_call *in)
{
    const Helixkv__V1__UpdateContextRequest *request = in->request;
    hx_tier pin;
    HX_TRY(hx_pin_read(request->pin, &pin));
    int64_t ttl_ms = hx_ttl_read(request->ttl_ms);
    /* A new pin loads the blocks, which may take more than one step's time. */
    int64_t deadline_ns = request->pin ? hx_call_deadline(in->call) : hx_call_step_deadline(in->call);
    HX_TRY(hx_context_update(in->store, in->tenant, request->name, request->pin ? &pin : NULL,
                             request->ttl_case ? &ttl_ms : NULL, deadline_ns));
    Helixkv__V1__UpdateContextResponse response = HELIXKV__V1__UPDATE_CONTEXT_RESPONSE__INIT;
    return hx_message_send_last(in->call, &response.base);
}

int64_t hx_delete_deadline(const hx_call *call, bool purge)
{
    return purge ? hx_call_deadline(call) : hx_call_step_deadline(call);
}

hx_status hx_context_service_delete(const hx_store_call *in)
{
    const Helixkv__V1__DeleteContextRequest *request = in->request;
    size_t deleted_blocks;
    HX_TRY(hx_context_delete(in->store, in->tenant, request->name, request->purge,
                             hx_delete_deadline(in->call, request->purge), &deleted_blocks));
    Helixkv__V1__DeleteContextResponse response = HELIXKV__V1__DELETE_CONTEXT_RESPONSE__INIT;
    response.deleted_blocks = deleted_blocks;
    return hx_message_send_last(in->call, &response.base);
}
