#include "client/pieces.h"

#include "base/clock.h"
#include "base/error.h"
#include "client/layout.h"
#include "client/owners.h"
#include "rpc/dataplane/schema/spec_message.h"

#include <stdlib.h>

/* No pool has larger shards. It bounds what a faulty server can make us allocate. */
#define MAX_SHARD_BYTES (64 * HX_MIB)

/* How many of `total` lie in a range whose count of 0 is all from the first on. */
static uint64_t count_within(uint64_t first, uint64_t count, uint64_t total)
{
    uint64_t rest = total - HX_MIN(first, total);
    return count ? HX_MIN(count, rest) : rest;
}

/* Leaves the shape without blocks if the figures make no sense. */
static hx_status take_shape(hx_get_pieces *all, Helixkv__V1__GetStart start)
{
    const hx_client_job *job = all->job;
    if (!start.spec || !start.spec->block_tokens)
        return HX_OK;
    if (start.spec->n_groups)
        return hx_spec_read(start.spec, &all->spec);
    uint64_t chain_blocks = job->chain.n_token_ids / start.spec->block_tokens;
    start.blocks = count_within(job->transfer.first_block, job->transfer.blocks, chain_blocks);
    if (start.layers > UINT16_MAX || hx_get_shape_read(&start, &all->shape) != HX_OK)
        return HX_OK;
    return hx_client_job_check_room(job, start.blocks * start.layers * start.row_bytes);
}

/* Shares the first `blocks` out among the connections to the server, and leaves room for `shards` after them. */
static hx_status start_with_server(hx_get_pieces *all, uint32_t blocks, size_t shards)
{
    all->items = calloc(HX_MAX_CONNECTIONS + shards, sizeof *all->items);
    if (!all->items)
        return HX_OUT_OF_MEMORY();
    uint64_t worthwhile =
        HX_MIN(all->job->transfer.connections, blocks * all->shape.layers * all->shape.row_bytes / HX_MIN_SHARE_BYTES);
    all->count = (uint32_t)HX_MIN(blocks, HX_MAX(worthwhile, 1));
    for (uint32_t i = 0; i < all->count; i++)
        all->items[i].blocks = hx_split(blocks, all->count, i);
    return HX_OK;
}

/* ---- One server */

/* A get of no tokens tells the size of a row, and checks the layers and heads. */
static hx_status ask_shape(hx_get_pieces *all)
{
    const hx_client_job *job = all->job;
    Helixkv__V1__Chain empty = HELIXKV__V1__CHAIN__INIT;
    empty.namespace_ = job->chain.namespace_;
    hx_part_message part;
    Helixkv__V1__GetRequest request = HELIXKV__V1__GET_REQUEST__INIT;
    request.chain = &empty;
    request.part = hx_transfer_part(&job->transfer, &part);
    hx_call *call;
    HX_TRY(hx_client_task_begin(&job->task, HX_STORE_METHOD("Get"), &request.base, true, &call));
    hx_status status = HX_OK;
    for (bool more = true; more && status == HX_OK;) {
        ProtobufCMessage *message = NULL;
        hx_cursor data;
        status = hx_message_receive(call, &helixkv__v1__get_response__descriptor, &message, &data);
        const Helixkv__V1__GetStart *start = message ? ((const Helixkv__V1__GetResponse *)message)->start : NULL;
        if (start)
            status = take_shape(all, *start);
        more = message != NULL;
        hx_message_free(message);
    }
    hx_call_free(call);
    return status;
}

/* Blocks after the cached prefix would leave connections idle. */
static hx_status cut_for_connections(hx_get_pieces *all)
{
    HX_TRY(ask_shape(all));
    uint64_t blocks = all->shape.blocks;
    if (blocks && !*all->job->chain.context) { /* a block that a named context lacks must fail the get */
        hx_client_job lookup = *all->job;
        lookup.verb = HX_OP_LOOKUP;
        hx_client_result match;
        HX_TRY(hx_client_job_match(&lookup, NULL, &match));
        blocks = count_within(lookup.transfer.first_block, blocks, match.tokens / all->shape.block_tokens);
    }
    HX_TRY(start_with_server(all, (uint32_t)blocks, 0));
    all->count = all->count > 1 ? all->count : 0;
    return HX_OK;
}

/* ---- A pool */

/* Leaves `places` NULL where a Get may still work. */
static hx_status locate(hx_get_pieces *all)
{
    const hx_client_task *task = &all->job->task;
    Helixkv__V1__LocateRequest request = HELIXKV__V1__LOCATE_REQUEST__INIT;
    request.chain = (Helixkv__V1__Chain *)&all->job->chain;
    hx_part_message part;
    request.get = hx_transfer_part(&all->job->transfer, &part);
    ProtobufCMessage *message = NULL;
    int64_t asked_ns = hx_now_ns();
    hx_status status = hx_client_task_call(task, HX_POOL_METHOD("Locate"), &request.base,
                                           &helixkv__v1__locate_response__descriptor, &message);
    all->locate_ns = hx_now_ns() - asked_ns;
    all->places = (Helixkv__V1__LocateResponse *)message;
    if (status == HX_OK)
        task->client->in_pool = true;
    /* A server that does not know a method denies it to a token that only reads. */
    if (status == HX_UNSUPPORTED || (status == HX_DENIED && !task->client->in_pool))
        hx_owners_suspend(task->client);
    return status == HX_TIMEOUT || status == HX_CANCELLED ? status : HX_OK;
}

static hx_status take_pool_shape(hx_get_pieces *all)
{
    const Helixkv__V1__LocateResponse *places = all->places;
    const Helixkv__V1__NamespaceSpec *spec = places->spec;
    const hx_client_transfer *part = &all->job->transfer;
    if (spec && spec->n_groups)
        return hx_spec_read(spec, &all->spec);
    if (!spec || !spec->block_tokens || !places->run_blocks ||
        places->block_bytes > MAX_SHARD_BYTES / places->run_blocks ||
        places->n_runs < hx_div_up(all->job->chain.n_token_ids / spec->block_tokens, places->run_blocks))
        return HX_OK;
    uint64_t layers = count_within(part->first_layer, part->layers, spec->layers);
    uint64_t heads = count_within(part->first_head, part->heads, spec->kv_heads);
    if (layers < HX_MAX(part->layers, 1) || heads < HX_MAX(part->heads, 1))
        return HX_OK;
    return take_shape(
        all, (Helixkv__V1__GetStart){.spec = places->spec,
                                     .layers = (uint32_t)layers,
                                     .row_bytes = places->block_bytes / spec->layers / spec->kv_heads * heads});
}

static hx_status hold_owners(hx_get_pieces *all)
{
    all->owners = calloc(all->places->n_addresses + 1, sizeof(hx_endpoint *));
    if (!all->owners)
        return HX_OUT_OF_MEMORY();
    for (size_t i = 0; i < all->places->n_addresses; i++)
        all->owners[i] = hx_owner_hold(all->job->task.client, all->places->addresses[i]);
    return HX_OK;
}

static hx_status cut_at_shards(hx_get_pieces *all)
{
    HX_TRY(take_pool_shape(all));
    uint64_t first = all->job->transfer.first_block, shard_blocks = all->places->run_blocks;
    uint32_t blocks = (uint32_t)all->shape.blocks;
    if (!blocks)
        return HX_OK;
    uint32_t next = (uint32_t)count_within(first, blocks, all->places->local_blocks);
    HX_TRY(start_with_server(all, next, all->places->n_runs));
    if (next < blocks)
        HX_TRY(hold_owners(all));
    for (uint32_t count; next < blocks; next += count) {
        count = (uint32_t)HX_MIN(shard_blocks - (first + next) % shard_blocks, blocks - next);
        all->items[all->count++] = (hx_get_piece){{next, count}, true};
    }
    return HX_OK;
}

hx_status hx_get_pieces_cut(const hx_client_job *job, hx_get_pieces *pieces_out)
{
    *pieces_out = (hx_get_pieces){.job = job};
    if (hx_owners_wanted(job->task.client))
        HX_TRY(locate(pieces_out));
    if (pieces_out->places)
        return cut_at_shards(pieces_out);
    return job->transfer.connections > 1 ? cut_for_connections(pieces_out) : HX_OK;
}

void hx_get_pieces_free(hx_get_pieces *pieces)
{
    for (size_t i = 0; pieces->owners && i < pieces->places->n_addresses; i++)
        hx_owner_release(pieces->job->task.client, pieces->owners[i]);
    hx_message_free((ProtobufCMessage *)pieces->places);
    free(pieces->owners);
    free(pieces->items);
}

hx_get_route hx_get_piece_route(const hx_get_pieces *pieces, const hx_get_piece *piece)
{
    const Helixkv__V1__LocateResponse *places = pieces->places;
    hx_get_route route = {.shape = pieces->shape, .shard = HELIXKV__V1__RUN__INIT};
    if (!places || !piece->is_shard)
        return route;
    uint64_t index = (pieces->job->transfer.first_block + piece->blocks.first) / places->run_blocks;
    const Helixkv__V1__RunPlace *place = places->runs[index];
    route.shard.parent = place->parent;
    route.shard.deletions = places->deletions;
    route.shard_blocks = (hx_range){(uint32_t)index * places->run_blocks, places->run_blocks};
    for (size_t i = 0; i < place->n_owners && route.owner_count < HX_COUNT(route.owners); i++)
        if (place->owners[i] < places->n_addresses)
            route.owners[route.owner_count++] = pieces->owners[place->owners[i]];
    return route;
}
