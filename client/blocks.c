/* The client's calls on a chain's blocks. */
#include "base/arith.h"
#include "base/error.h"
#include "client/connection.h"
#include "client/sized_struct.h"

#include <stdlib.h>

/* The result borrows from `chain`. */
static hx_status read_chain(const hx_client_chain *chain, Helixkv__V1__Chain *message_out)
{
    hx_client_chain given;
    HX_TRY(hx_sized_struct_read(chain, &given, sizeof given));
    if (!given.namespace_name || (given.token_count && !given.tokens) || (given.salt_bytes && !given.salt))
        return HX_FAIL(HX_INVALID, "the chain's namespace_name, tokens or salt is NULL");
    helixkv__v1__chain__init(message_out);
    message_out->namespace_ = (char *)given.namespace_name;
    message_out->token_ids = (uint32_t *)given.tokens;
    message_out->n_token_ids = given.token_count;
    message_out->salt = (ProtobufCBinaryData){given.salt_bytes, (uint8_t *)given.salt};
    return HX_OK;
}

hx_status hx_client_lookup(hx_client *client, const hx_client_chain *chain, hx_client_match *match_out)
{
    Helixkv__V1__Chain named;
    HX_TRY(read_chain(chain, &named));
    HX_TRY(hx_sized_struct_check(match_out));
    Helixkv__V1__LookupRequest request = HELIXKV__V1__LOOKUP_REQUEST__INIT;
    request.chain = &named;
    ProtobufCMessage *message;
    HX_TRY(hx_client_ask(client, HX_STORE_METHOD("Lookup"), &request.base, &helixkv__v1__lookup_response__descriptor,
                         &message));
    const Helixkv__V1__LookupResponse *response = (const Helixkv__V1__LookupResponse *)message;
    hx_client_match match = {.matched_tokens = response->matched_tokens,
                             .device_tokens = response->device_tokens,
                             .dram_tokens = response->dram_tokens,
                             .disk_tokens = response->disk_tokens};
    hx_sized_struct_write(&match, sizeof match, match_out);
    hx_message_free(message);
    return HX_OK;
}

hx_status hx_client_delete(hx_client *client, const hx_client_chain *chain, uint64_t first_block,
                           uint64_t *deleted_blocks_out)
{
    Helixkv__V1__Chain named;
    HX_TRY(read_chain(chain, &named));
    Helixkv__V1__DeleteRequest request = HELIXKV__V1__DELETE_REQUEST__INIT;
    request.chain = &named;
    request.first_block = first_block;
    ProtobufCMessage *message;
    HX_TRY(hx_client_ask(client, HX_STORE_METHOD("Delete"), &request.base, &helixkv__v1__delete_response__descriptor,
                         &message));
    *deleted_blocks_out = ((const Helixkv__V1__DeleteResponse *)message)->deleted_blocks;
    hx_message_free(message);
    return HX_OK;
}

/* ---- Put */

/* One message's data, which the transport frees when it has sent it. */
typedef struct chunk {
    hx_loan loan;
    uint8_t bytes[];
} chunk;

static void free_chunk(hx_loan *loan)
{
    free(loan);
}

static hx_status send_data(hx_call *call, const hx_client_source *source)
{
    hx_status status = HX_OK;
    for (uint64_t offset = 0; status == HX_OK && offset < source->total_bytes; offset += HX_CHUNK_BYTES) {
        size_t size = HX_MIN(source->total_bytes - offset, HX_CHUNK_BYTES);
        chunk *next = malloc(sizeof *next + size);
        if (!next)
            return HX_OUT_OF_MEMORY();
        next->loan = (hx_loan){1, free_chunk};
        hx_error_set("the source's read callback failed"); /* unless the callback has more to say */
        status = source->read(source->user, offset, next->bytes, size);
        if (status == HX_OK)
            status = hx_message_send_data(call, &(hx_span){next->bytes, size}, 1, &next->loan);
        hx_loan_drop(&next->loan);
    }
    return status;
}

static hx_status receive_stored(hx_call *call, hx_client_stored *stored_out)
{
    ProtobufCMessage *message;
    HX_TRY(hx_client_conclude(call, &helixkv__v1__put_response__descriptor, &message));
    const Helixkv__V1__PutResponse *response = (const Helixkv__V1__PutResponse *)message;
    hx_client_stored stored = {.stored_tokens = response->stored_tokens, .new_tokens = response->new_tokens};
    hx_sized_struct_write(&stored, sizeof stored, stored_out);
    hx_message_free(message);
    return HX_OK;
}

hx_status hx_client_put(hx_client *client, const hx_client_chain *chain, const hx_client_source *source,
                        hx_client_stored *stored_out)
{
    Helixkv__V1__Chain named;
    hx_client_source from;
    HX_TRY(read_chain(chain, &named));
    HX_TRY(hx_sized_struct_read(source, &from, sizeof from));
    HX_TRY(hx_sized_struct_check(stored_out));
    if (!from.read)
        return HX_FAIL(HX_INVALID, "the source has no read callback");
    Helixkv__V1__PutRequest request = HELIXKV__V1__PUT_REQUEST__INIT;
    request.chain = &named;
    request.total_bytes = from.total_bytes;
    request.durable = from.durable;
    hx_call *call;
    HX_TRY(hx_client_begin(client, HX_STORE_METHOD("Put"), &request.base, &call));
    hx_status status = send_data(call, &from);
    if (status == HX_OK)
        status = receive_stored(call, stored_out);
    hx_call_free(call);
    return status;
}

/* ---- Get */

static hx_status receive_data(hx_call *call, const hx_client_sink *sink, uint64_t *matched_tokens_out)
{
    HX_TRY(hx_call_end_sending(call));
    uint64_t offset = 0, matched_tokens = 0;
    for (bool ended = false;;) {
        ProtobufCMessage *message;
        hx_cursor data;
        HX_TRY(hx_message_receive(call, &helixkv__v1__get_response__descriptor, &message, &data));
        if (!message && !ended)
            return HX_FAIL(HX_IO, "the server ended a Get without saying how many tokens matched");
        if (!message)
            break;
        const Helixkv__V1__GetEnd *end = ((const Helixkv__V1__GetResponse *)message)->end;
        ended = end != NULL;
        matched_tokens = end ? end->matched_tokens : 0;
        hx_message_free(message);
        hx_error_set("the sink's write callback failed"); /* unless the callback has more to say */
        while (data.size) {
            hx_span run = hx_cursor_take(&data, SIZE_MAX);
            HX_TRY(sink->write(sink->user, offset, run.bytes, run.size));
            offset += run.size;
        }
    }
    *matched_tokens_out = matched_tokens;
    return HX_OK;
}

hx_status hx_client_get(hx_client *client, const hx_client_chain *chain, const hx_client_sink *sink,
                        uint64_t *matched_tokens_out)
{
    Helixkv__V1__Chain named;
    hx_client_sink to;
    HX_TRY(read_chain(chain, &named));
    HX_TRY(hx_sized_struct_read(sink, &to, sizeof to));
    if (!to.write)
        return HX_FAIL(HX_INVALID, "the sink has no write callback");
    Helixkv__V1__GetRequest request = HELIXKV__V1__GET_REQUEST__INIT;
    request.chain = &named;
    hx_call *call;
    HX_TRY(hx_client_begin(client, HX_STORE_METHOD("Get"), &request.base, &call));
    hx_status status = receive_data(call, &to, matched_tokens_out);
    hx_call_free(call);
    return status;
}
