#include "cli/bench/session.h"

#include "base/clock.h"
#include "cli/bench/pattern.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

static size_t tokens_in(const hx_bench_case *job, uint64_t bytes)
{
    return bytes / job->block_bytes * job->geometry.block_tokens;
}

static uint64_t bytes_of(const hx_bench_case *job, uint64_t tokens)
{
    return tokens / job->geometry.block_tokens * job->block_bytes;
}

static hx_status open_client(const hx_bench_session *session, hx_bench_client *client)
{
    const hx_bench_case *job = session->job;
    size_t count = tokens_in(job, job->context_bytes);
    *client = (hx_bench_client){.session = session, .tokens = calloc(count, sizeof *client->tokens)};
    if (!client->tokens)
        return HX_OUT_OF_MEMORY();
    for (size_t i = 0; i < count; i++)
        client->tokens[i] = (uint32_t)i;
    HX_TRY(hx_bench_connect(session->target, job->path == HX_BENCH_GRPC || job->path == HX_BENCH_UCX,
                            &client->connection));
    HX_TRY(hx_client_buffer_create(client->connection, hx_round_up(job->context_bytes, HX_BENCH_PAGE_BYTES),
                                   &client->buffer));
    client->bytes = hx_client_buffer_bytes(client->buffer);
    return HX_OK;
}

static void disconnect(hx_bench_session *session)
{
    for (uint32_t i = 0; session->clients && i < session->job->clients; i++) {
        hx_client_buffer_free(session->clients[i].buffer);
        hx_client_close(session->clients[i].connection);
        free(session->clients[i].tokens);
    }
    free(session->clients);
    hx_client_close(session->control);
    session->clients = NULL;
    session->control = NULL;
}

hx_status hx_bench_session_restart(hx_bench_session *session, const uint64_t budget_bytes[HX_TIERS])
{
    disconnect(session);
    HX_TRY(hx_bench_target_serve(session->target, budget_bytes));
    HX_TRY(hx_bench_connect(session->target, true, &session->control));
    session->clients = calloc(session->job->clients, sizeof *session->clients);
    if (!session->clients)
        return HX_OUT_OF_MEMORY();
    for (uint32_t i = 0; i < session->job->clients; i++)
        HX_TRY(open_client(session, &session->clients[i]));
    return HX_OK;
}

static hx_status create_namespace(hx_bench_session *session)
{
    HX_TRY(hx_client_create_namespace(session->control, session->name, &session->job->geometry));
    session->created = true;
    return HX_OK;
}

hx_status hx_bench_session_open(hx_bench_target *target, const hx_bench_case *job,
                                const uint64_t budget_bytes[HX_TIERS], hx_bench_session *session)
{
    *session = (hx_bench_session){.target = target, .job = job};
    snprintf(session->name, sizeof session->name, "helixkv-bench-%d-%" PRIx64, (int)getpid(), (uint64_t)hx_now_ns());
    HX_TRY(hx_bench_session_restart(session, budget_bytes));
    return create_namespace(session);
}

hx_status hx_bench_session_empty(hx_bench_session *session)
{
    HX_TRY(hx_client_delete_namespace(session->control, session->name));
    session->created = false;
    return create_namespace(session);
}

hx_status hx_bench_session_close(hx_bench_session *session)
{
    hx_status status = HX_OK;
    if (session->created && !session->target->own)
        status = hx_client_delete_namespace(session->control, session->name);
    if (status != HX_OK)
        hx_error_set("the namespace %s is left on the server: %s", session->name, hx_last_error());
    disconnect(session);
    HX_TRY(status);
    return hx_bench_target_reset(session->target);
}

/* Keys are chained, so contexts with different first tokens share no block. */
static hx_client_chain chain_of(hx_bench_client *client, uint64_t context, uint64_t size)
{
    client->tokens[0] = (uint32_t)context;
    return (hx_client_chain){.struct_size = sizeof(hx_client_chain),
                             .namespace_name = client->session->name,
                             .tokens = client->tokens,
                             .token_count = tokens_in(client->session->job, size)};
}

static hx_status check_path(const hx_bench_session *session, const hx_client_result *result)
{
    if (session->job->path == HX_BENCH_LOCAL && result->bytes && result->path != HX_PATH_LOCAL)
        return HX_FAIL(
            HX_UNSUPPORTED,
            "the server at %s shares no memory with this process; run on its host as its user, or use --path grpc",
            session->target->address.text);
    /* A small transfer takes gRPC anyway. */
    if (session->job->path == HX_BENCH_UCX && result->bytes >= HX_MIB && result->path == HX_PATH_GRPC)
        return HX_FAIL(HX_UNSUPPORTED,
                       "the blocks did not take UCX; start the server at %s with a --ucx that reaches this host",
                       session->target->address.text);
    return HX_OK;
}

hx_status hx_bench_put(hx_bench_client *client, uint64_t context, uint64_t from, uint64_t size, bool durable,
                       uint64_t *new_bytes_out)
{
    hx_client_chain chain = chain_of(client, context, size);
    hx_client_transfer transfer = {.struct_size = sizeof transfer,
                                   .buffer = client->buffer,
                                   .offset = from,
                                   .size = size - from,
                                   .first_block = from / client->session->job->block_bytes,
                                   .durable = durable};
    hx_client_result result = {.struct_size = sizeof result};
    HX_TRY(hx_client_put_from(client->connection, &chain, &transfer, &result));
    *new_bytes_out = bytes_of(client->session->job, result.new_tokens);
    return check_path(client->session, &result);
}

hx_status hx_bench_get(hx_bench_client *client, uint64_t context, uint64_t size, uint64_t *matched_bytes_out)
{
    hx_client_chain chain = chain_of(client, context, size);
    hx_client_transfer transfer = {.struct_size = sizeof transfer, .buffer = client->buffer, .size = size};
    hx_client_result result = {.struct_size = sizeof result};
    HX_TRY(hx_client_get_into(client->connection, &chain, &transfer, &result));
    if (result.tokens > chain.token_count)
        return HX_FAIL(HX_CORRUPT, "a get matched more tokens than it asked for");
    *matched_bytes_out = bytes_of(client->session->job, result.tokens);
    return check_path(client->session, &result);
}

hx_status hx_bench_lookup(hx_bench_client *client, uint64_t context, uint64_t size, uint64_t *matched_bytes_out)
{
    hx_client_chain chain = chain_of(client, context, size);
    hx_client_match match = {.struct_size = sizeof match};
    HX_TRY(hx_client_lookup(client->connection, &chain, &match));
    *matched_bytes_out = bytes_of(client->session->job, match.matched_tokens);
    return HX_OK;
}
