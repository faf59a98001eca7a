/* A get over one connection, into a buffer or a callback, through shared memory or gRPC. It resumes where it broke,
 * and where one of a run's owners left off. */
#include "base/arith.h"
#include "base/clock.h"
#include "base/error.h"
#include "client/buffer.h"
#include "client/job.h"
#include "client/owners.h"

#include <string.h>

/* How long a server may be away in the middle of a get, unless the client's timeout is shorter. */
enum { RESUME_MS = 10 * 1000, RESUME_PAUSE_MS = 50 };

/* Offsets are in the result. */
typedef struct download {
    const hx_job *job;
    const hx_route *route; /* or NULL */
    bool shaped;
    hx_get_shape shape;
    uint64_t delivered;      /* what lies before this is never delivered again */
    uint64_t layers_done;    /* by layer */
    uint64_t matched_blocks; /* the most that can still match */
    bool final;              /* it has ended, or failed in a way that a new call cannot mend */
    bool refused;            /* by a callback */
    hx_client_path path;

    /* The present call. */
    hx_contact *owner; /* NULL for the server */
    hx_call *call;
    hx_share *share;
    bool started;
    bool damaged; /* by the network, so that another call may do better */
    uint64_t first_offset, offset, moved_bytes;
} download;

static uint64_t block_bytes(const download *in)
{
    return in->shape.layers * in->shape.row_bytes;
}

static uint64_t layer_offset(const download *in, uint64_t nth)
{
    return nth * in->shape.blocks * in->shape.row_bytes;
}

static hx_status broken_promise(void)
{
    return HX_FAIL(HX_IO, "the server's answer does not fit the get; check that it is helixkv " HX_VERSION " or later");
}

/* ---- Responses */

static hx_status owner_lacks_blocks(void)
{
    return HX_FAIL(HX_NOT_FOUND, "it does not have all the blocks");
}

hx_status hx_get_shape_read(const Helixkv__V1__GetStart *start, hx_get_shape *shape_out)
{
    if (!start || !start->spec || protobuf_c_message_get_packed_size(&start->spec->base) > HX_MAX_SPEC_BYTES ||
        !start->layers || !start->row_bytes || !start->spec->block_tokens ||
        start->row_bytes > UINT64_MAX / start->layers / HX_MAX(start->blocks, 1))
        return broken_promise();
    *shape_out = (hx_get_shape){start->blocks, start->layers, start->row_bytes, start->spec->block_tokens, {0}};
    protobuf_c_message_pack(&start->spec->base, shape_out->spec);
    return HX_OK;
}

static void set_shape(download *in, const hx_get_shape *shape)
{
    in->shape = *shape;
    in->shaped = true;
    in->matched_blocks = shape->blocks;
}

static hx_status take_start(download *in, const Helixkv__V1__GetStart *start)
{
    hx_get_shape told;
    HX_TRY(hx_get_shape_read(start, &told));
    in->started = true;
    if (!in->shaped) {
        set_shape(in, &told);
        return hx_job_check_room(in->job, layer_offset(in, told.layers));
    }
    /* A run's parent key stands for the namespace that was located, whatever an owner calls it. */
    bool same = told.row_bytes == in->shape.row_bytes && told.block_tokens == in->shape.block_tokens &&
                (in->owner || memcmp(told.spec, in->shape.spec, sizeof told.spec) == 0);
    return same ? HX_OK : HX_FAIL(HX_NOT_FOUND, "the namespace was replaced during the get");
}

/* Bytes that the server put in place have a size and no address. */
static hx_status take_bytes(download *in, hx_span run)
{
    uint64_t end =
        layer_offset(in, in->job->transfer.by_layer ? HX_MIN(in->layers_done + 1, in->shape.layers) : in->shape.layers);
    if (run.size > end - in->offset)
        return broken_promise();
    uint64_t repeated = HX_MIN(in->delivered - in->offset, run.size);
    if (run.bytes && repeated < run.size) {
        hx_status status = hx_job_deliver(in->job, in->delivered, (hx_span){run.bytes + repeated, run.size - repeated});
        in->final = in->refused = status != HX_OK;
        HX_TRY(status);
    }
    in->offset += run.size;
    in->delivered = HX_MAX(in->delivered, in->offset);
    return HX_OK;
}

static hx_status take_shared(download *in, uint64_t moved_bytes)
{
    const Helixkv__V1__Region *region = &in->share->region;
    if (moved_bytes < in->moved_bytes || moved_bytes - in->moved_bytes > region->size)
        return broken_promise();
    if (moved_bytes == in->moved_bytes)
        return HX_OK;
    while (in->moved_bytes < moved_bytes) {
        uint64_t place = in->moved_bytes % region->size;
        hx_span run = {region->ring ? (const uint8_t *)hx_client_buffer_bytes(in->share->buffer) + place : NULL,
                       HX_MIN(moved_bytes - in->moved_bytes, region->size - place)};
        HX_TRY(take_bytes(in, run));
        in->moved_bytes += run.size;
    }
    Helixkv__V1__GetRequest taken = HELIXKV__V1__GET_REQUEST__INIT;
    taken.moved_bytes = moved_bytes;
    /* No message is needed for bytes whose room in the ring the server will never want. */
    bool wanted = region->ring && in->first_offset + region->size < layer_offset(in, in->shape.layers);
    return wanted ? hx_message_send(in->call, &taken.base) : HX_OK;
}

static hx_status take_layer_end(download *in, const Helixkv__V1__LayerEnd *end)
{
    const hx_client_transfer *transfer = &in->job->transfer;
    uint64_t blocks = end->matched_tokens / in->shape.block_tokens;
    if (!transfer->by_layer || in->layers_done == in->shape.layers ||
        end->layer != transfer->first_layer + in->layers_done ||
        in->offset != layer_offset(in, in->layers_done) + blocks * in->shape.row_bytes)
        return broken_promise();
    if (in->owner && blocks < in->shape.blocks)
        return owner_lacks_blocks();
    in->matched_blocks = HX_MIN(in->matched_blocks, blocks);
    in->delivered = in->offset = layer_offset(in, ++in->layers_done);
    if (!transfer->on_layer)
        return HX_OK;
    hx_error_set("the on_layer callback failed"); /* unless the callback has more to say */
    hx_status status = transfer->on_layer(transfer->user, end->layer, in->matched_blocks * in->shape.block_tokens);
    in->final = in->refused = status != HX_OK;
    return status;
}

static hx_status take_end(download *in, const Helixkv__V1__GetEnd *end)
{
    in->final = true;
    if (in->job->transfer.by_layer)
        return in->layers_done == in->shape.layers ? HX_OK : broken_promise();
    if (in->offset != in->first_offset + end->matched_tokens / in->shape.block_tokens * block_bytes(in))
        return broken_promise();
    if (in->owner && in->offset < layer_offset(in, in->shape.layers))
        return owner_lacks_blocks();
    in->matched_blocks = in->offset / block_bytes(in);
    if (in->job->transfer.sink && in->delivered > in->offset)
        return HX_FAIL(HX_UNAVAILABLE, "the connection broke within a block that the server no longer has; get again");
    return HX_OK;
}

static hx_status take_response(download *in, const Helixkv__V1__GetResponse *response, hx_cursor data)
{
    if (in->final)
        return broken_promise();
    if (!in->started)
        HX_TRY(take_start(in, response->start));
    in->damaged = (data.size && !response->checksum) || hx_cursor_verify(data, response->checksum) != HX_OK;
    if (in->damaged)
        return HX_FAIL(HX_CORRUPT, "the network damaged the blocks: they do not match their checksum");
    while (data.size)
        HX_TRY(take_bytes(in, hx_cursor_take(&data, SIZE_MAX)));
    if (in->share->buffer)
        HX_TRY(take_shared(in, response->moved_bytes));
    if (response->layer_end)
        HX_TRY(take_layer_end(in, response->layer_end));
    if (!response->end)
        return HX_OK;
    HX_TRY(take_end(in, response->end));
    return hx_call_end_sending(in->call);
}

static hx_status receive_all(download *in)
{
    for (;;) {
        ProtobufCMessage *message;
        hx_cursor data;
        hx_status status = hx_message_receive(in->call, &helixkv__v1__get_response__descriptor, &message, &data);
        if (status == HX_UNAVAILABLE && in->final) /* only the status was lost */
            return HX_OK;
        HX_TRY(status);
        if (!message)
            return in->final ? HX_OK : HX_FAIL(HX_IO, "the server ended a Get without saying how many tokens matched");
        status = take_response(in, (const Helixkv__V1__GetResponse *)message, data);
        hx_message_free(message);
        HX_TRY(status);
    }
}

/* ---- Calls */

/* Narrows the part to what is missing, from the start of a block or a layer. False if nothing is. */
static bool find_rest(download *in, Helixkv__V1__Part *part)
{
    if (!in->shaped)
        return true;
    if (in->job->transfer.by_layer) {
        part->first_layer += (uint32_t)in->layers_done;
        part->layers = (uint32_t)(in->shape.layers - in->layers_done);
        in->first_offset = layer_offset(in, in->layers_done);
        return part->layers > 0;
    }
    uint64_t blocks_done = in->delivered / block_bytes(in);
    part->first_block += blocks_done;
    part->blocks = in->shape.blocks - blocks_done;
    in->first_offset = blocks_done * block_bytes(in);
    return part->blocks > 0;
}

/* An owner knows a run as a chain of its own, so the part counts from there. */
static Helixkv__V1__Chain chain_of_run(const download *in, Helixkv__V1__Part *part)
{
    assert(in->route);
    Helixkv__V1__Chain chain = in->job->chain;
    hx_range blocks = in->route->run_blocks;
    uint64_t block_tokens = in->shape.block_tokens;
    chain.token_ids += blocks.first * block_tokens;
    chain.n_token_ids = HX_MIN(chain.n_token_ids / block_tokens - blocks.first, blocks.count) * block_tokens;
    chain.salt = (ProtobufCBinaryData){0};
    chain.run = (Helixkv__V1__Run *)&in->route->run;
    part->first_block -= blocks.first;
    return chain;
}

static hx_status attempt(download *in, hx_share *share)
{
    const hx_job *job = in->job;
    Helixkv__V1__Part part = hx_job_part(job);
    if (!find_rest(in, &part))
        return HX_OK;
    in->share = share;
    if (!in->route)
        in->path = share->buffer ? HX_PATH_LOCAL : HX_PATH_GRPC;
    in->started = in->damaged = false;
    in->offset = in->first_offset;
    in->moved_bytes = 0;
    if (share->buffer && !share->region.ring) {
        share->region.offset += in->first_offset;
        share->region.size -= in->first_offset;
    }
    hx_errand errand = job->errand;
    Helixkv__V1__Chain chain = job->chain;
    if (in->owner) {
        errand.peer = in->owner;
        chain = chain_of_run(in, &part);
    }
    Helixkv__V1__GetRequest request = HELIXKV__V1__GET_REQUEST__INIT;
    request.chain = &chain;
    request.checked = true;
    request.part = &part;
    request.by_layer = job->transfer.by_layer;
    request.region = share->buffer ? &share->region : NULL;
    HX_TRY(hx_errand_begin(&errand, share->buffer ? HX_STORE_METHOD("GetLocal") : HX_STORE_METHOD("Get"), &request.base,
                           !share->region.ring, &in->call));
    hx_status status = receive_all(in);
    hx_call_free(in->call);
    return status;
}

static hx_status attempt_best_path(download *in)
{
    hx_share share = {0};
    if (!in->route)
        HX_TRY(hx_share_begin(&in->job->errand, &in->job->transfer, &share));
    hx_status status = attempt(in, &share);
    in->final |= !hx_share_end(&share, status);
    /* The server that answered may not be the one that has the buffer. */
    if (status == HX_UNAVAILABLE && share.buffer && !in->started && !in->final)
        return attempt(in, &(hx_share){0});
    return status;
}

/* Only damage in a row counts, as a long get over a poor link may meet any amount of it. */
static hx_status attempt_until_intact(download *in)
{
    for (int tries = 1;; tries++) {
        uint64_t before = in->delivered;
        hx_status status = attempt_best_path(in);
        tries = in->delivered > before ? 1 : tries;
        if (!in->damaged || in->final || tries == HX_DAMAGE_TRIES)
            return status;
    }
}

static hx_status ask_server(download *in)
{
    const hx_errand *errand = &in->job->errand;
    int64_t give_up_ns = 0;
    hx_status status;
    for (uint64_t before = 0; (status = attempt_until_intact(in)) == HX_UNAVAILABLE && in->shaped && !in->final;
         before = in->delivered) {
        if (!give_up_ns || in->delivered > before)
            give_up_ns = hx_errand_deadline_in(errand, RESUME_MS);
        if (hx_now_ns() >= give_up_ns)
            break;
        HX_TRY(hx_canceller_pause(errand->canceller, RESUME_PAUSE_MS));
    }
    return status;
}

static hx_status ask_owner(download *in, hx_contact *owner)
{
    uint64_t before = in->delivered;
    in->owner = owner;
    hx_status status = attempt(in, &(hx_share){0});
    in->owner = NULL;
    in->final = false;
    if (in->delivered > before)
        in->path = HX_PATH_DIRECT;
    return status;
}

/* The server has the last word. */
static hx_status follow_route(download *in)
{
    const hx_errand *errand = &in->job->errand;
    const hx_route *route = in->route;
    bool lacking = false, failed = false;
    for (size_t i = 0; i < route->owner_count; i++) {
        if (!hx_owner_usable(errand->client, route->owners[i]))
            continue;
        hx_status status = ask_owner(in, route->owners[i]);
        if (status == HX_OK || status == HX_CANCELLED || in->refused || hx_now_ns() >= errand->deadline_ns)
            return status;
        *(hx_owner_note_failure(route->owners[i], status) ? &failed : &lacking) = true;
    }
    if (lacking && route->before_miss)
        HX_TRY(route->before_miss(in->job->transfer.user));
    HX_TRY(ask_server(in));
    /* The server reaches owners that this client cannot. Finding that out for each would cost a wait for each. */
    if (failed && !lacking && in->matched_blocks == in->shape.blocks)
        hx_owners_suspend(errand->client);
    return HX_OK;
}

hx_status hx_job_get(const hx_job *job, const hx_route *route, hx_client_result *result_out)
{
    download in = {.job = job, .route = route, .path = HX_PATH_GRPC};
    if (route)
        set_shape(&in, &route->shape);
    HX_TRY(route ? follow_route(&in) : ask_server(&in));
    *result_out = (hx_client_result){.tokens = in.matched_blocks * in.shape.block_tokens,
                                     .bytes = in.matched_blocks * block_bytes(&in),
                                     .path = in.path};
    return HX_OK;
}
