/* The client's synchronous calls on a chain's blocks. */
#include "base/error.h"
#include "client/job.h"
#include "client/sized_struct.h"

/* Runs a job on this thread, if `theirs`, the struct that will take its result, has a size. */
static hx_status run(hx_client *client, hx_client_verb verb, const hx_client_chain *chain,
                     const hx_client_transfer *transfer, const void *theirs, hx_client_result *result_out)
{
    hx_client_job job;
    HX_TRY(hx_client_job_read(client, verb, chain, transfer, &job));
    HX_TRY(hx_sized_struct_check(theirs));
    hx_canceller canceller;
    hx_canceller_init(&canceller);
    job.task.canceller = &canceller;
    return hx_client_job_run(&job, result_out);
}

static hx_status run_match(hx_client *client, hx_client_verb verb, const hx_client_chain *chain,
                           const hx_client_transfer *transfer, hx_client_match *match_out)
{
    hx_client_result result;
    HX_TRY(run(client, verb, chain, transfer, match_out, &result));
    hx_client_match match = {.matched_tokens = result.tokens,
                             .device_tokens = result.device_tokens,
                             .dram_tokens = result.dram_tokens,
                             .disk_tokens = result.disk_tokens,
                             .pool_tokens = result.pool_tokens,
                             .full_tokens = result.full_tokens,
                             .object_tokens = result.object_tokens};
    if (match_out->struct_size <= offsetof(hx_client_match, pool_tokens)) /* its tiers must still add up */
        match.disk_tokens += match.pool_tokens;
    if (match_out->struct_size <= offsetof(hx_client_match, object_tokens))
        match.disk_tokens += match.object_tokens;
    hx_sized_struct_write(&match, sizeof match, match_out);
    return HX_OK;
}

hx_status hx_client_lookup(hx_client *client, const hx_client_chain *chain, hx_client_match *match_out)
{
    return run_match(client, HX_OP_LOOKUP, chain, NULL, match_out);
}

hx_status hx_client_prefetch(hx_client *client, const hx_client_chain *chain, uint64_t first_block, uint64_t blocks,
                             hx_client_match *match_out)
{
    hx_client_transfer transfer = {sizeof transfer, .first_block = first_block, .blocks = blocks};
    return run_match(client, HX_OP_PREFETCH, chain, &transfer, match_out);
}

static hx_status run_transfer(hx_client *client, hx_client_verb verb, const hx_client_chain *chain,
                              const hx_client_transfer *transfer, hx_client_result *result_out)
{
    hx_client_result result;
    HX_TRY(run(client, verb, chain, transfer, result_out, &result));
    hx_client_job_write_result(result, result_out);
    return HX_OK;
}

hx_status hx_client_put_from(hx_client *client, const hx_client_chain *chain, const hx_client_transfer *transfer,
                             hx_client_result *result_out)
{
    return run_transfer(client, HX_OP_PUT, chain, transfer, result_out);
}

hx_status hx_client_get_into(hx_client *client, const hx_client_chain *chain, const hx_client_transfer *transfer,
                             hx_client_result *result_out)
{
    return run_transfer(client, HX_OP_GET, chain, transfer, result_out);
}

hx_status hx_client_put(hx_client *client, const hx_client_chain *chain, const hx_client_source *source,
                        hx_client_stored *stored_out)
{
    hx_client_transfer transfer = {sizeof transfer, .source = source};
    hx_client_result result;
    HX_TRY(run(client, HX_OP_PUT, chain, &transfer, stored_out, &result));
    hx_client_stored stored = {.stored_tokens = result.tokens, .new_tokens = result.new_tokens};
    hx_sized_struct_write(&stored, sizeof stored, stored_out);
    return HX_OK;
}

hx_status hx_client_get(hx_client *client, const hx_client_chain *chain, const hx_client_sink *sink,
                        uint64_t *matched_tokens_out)
{
    hx_client_transfer transfer = {sizeof transfer, .sink = sink};
    hx_client_result result = {.struct_size = sizeof result};
    HX_TRY(hx_client_get_into(client, chain, &transfer, &result));
    *matched_tokens_out = result.tokens;
    return HX_OK;
}

static hx_status delete_blocks(hx_client *client, const hx_client_chain *chain, uint64_t first_block, bool purge,
                               uint64_t *deleted_blocks_out)
{
    Helixkv__V1__Chain named;
    HX_TRY(hx_chain_message(chain, &named));
    Helixkv__V1__DeleteRequest request = HELIXKV__V1__DELETE_REQUEST__INIT;
    request.chain = &named;
    request.first_block = first_block;
    request.purge = purge;
    ProtobufCMessage *message;
    HX_TRY(hx_client_call(client, HX_STORE_METHOD("Delete"), &request.base, &helixkv__v1__delete_response__descriptor,
                          &message));
    *deleted_blocks_out = ((const Helixkv__V1__DeleteResponse *)message)->deleted_blocks;
    hx_message_free(message);
    return HX_OK;
}

hx_status hx_client_delete(hx_client *client, const hx_client_chain *chain, uint64_t first_block,
                           uint64_t *deleted_blocks_out)
{
    return delete_blocks(client, chain, first_block, false, deleted_blocks_out);
}

hx_status hx_client_purge(hx_client *client, const hx_client_chain *chain, uint64_t first_block,
                          uint64_t *deleted_blocks_out)
{
    return delete_blocks(client, chain, first_block, true, deleted_blocks_out);
}
