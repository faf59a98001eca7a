/* A get over one connection, into a buffer or a callback, through shared memory or gRPC. It resumes where it broke. */
#include "base/arith.h"
#include "base/clock.h"
#include "base/error.h"
#include "client/buffer.h"
#include "client/job.h"

#include <string.h>

/* How long a server may be away in the middle of a get, unless the client's timeout is shorter. */
enum { RESUME_MS = 10 * 1000, RESUME_PAUSE_MS = 50, MAX_SPEC_BYTES = 128 };

/* The result if all of it is cached. */
typedef struct shape {
    uint64_t blocks, layers, row_bytes, block_tokens;
    uint8_t spec[MAX_SPEC_BYTES]; /* packed */
} shape;

/* Offsets are in the result. */
typedef struct download {
    const hx_job *job;
    bool shaped;
    shape shape;
    uint64_t delivered;      /* what lies before this is never delivered again */
    uint64_t layers_done;    /* by layer */
    uint64_t matched_blocks; /* the most that can still match */
    bool final;              /* it has ended, or failed in a way that a new call cannot mend */
    hx_client_path path;

    /* The present call. */
    hx_call *call;
    hx_share *share;
    bool started;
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

static hx_status take_start(download *in, const Helixkv__V1__GetStart *start)
{
    if (!start || !start->spec || protobuf_c_message_get_packed_size(&start->spec->base) > MAX_SPEC_BYTES)
        return broken_promise();
    shape told = {start->blocks, start->layers, start->row_bytes, start->spec->block_tokens, {0}};
    protobuf_c_message_pack(&start->spec->base, told.spec);
    in->started = true;
    if (in->shaped)
        return memcmp(told.spec, in->shape.spec, sizeof told.spec) == 0
                   ? HX_OK
                   : HX_FAIL(HX_NOT_FOUND, "the namespace was replaced during the get");
    if (!told.layers || !told.row_bytes || !told.block_tokens ||
        told.row_bytes > UINT64_MAX / told.layers / HX_MAX(told.blocks, 1))
        return broken_promise();
    in->shape = told;
    in->shaped = true;
    in->matched_blocks = told.blocks;
    return hx_job_check_room(in->job, layer_offset(in, told.layers));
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
        in->final = status != HX_OK;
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
    in->matched_blocks = HX_MIN(in->matched_blocks, blocks);
    in->delivered = in->offset = layer_offset(in, ++in->layers_done);
    if (!transfer->on_layer)
        return HX_OK;
    hx_error_set("the on_layer callback failed"); /* unless the callback has more to say */
    hx_status status = transfer->on_layer(transfer->user, end->layer, in->matched_blocks * in->shape.block_tokens);
    in->final = status != HX_OK;
    return status;
}

static hx_status take_end(download *in, const Helixkv__V1__GetEnd *end)
{
    in->final = true;
    if (in->job->transfer.by_layer)
        return in->layers_done == in->shape.layers ? HX_OK : broken_promise();
    if (in->offset != in->first_offset + end->matched_tokens / in->shape.block_tokens * block_bytes(in))
        return broken_promise();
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

static hx_status attempt(download *in, hx_share *share)
{
    const hx_job *job = in->job;
    Helixkv__V1__Part part = hx_job_part(job);
    if (!find_rest(in, &part))
        return HX_OK;
    in->share = share;
    in->path = share->buffer ? HX_PATH_LOCAL : HX_PATH_GRPC;
    in->started = false;
    in->offset = in->first_offset;
    in->moved_bytes = 0;
    if (share->buffer && !share->region.ring) {
        share->region.offset += in->first_offset;
        share->region.size -= in->first_offset;
    }
    Helixkv__V1__GetRequest request = HELIXKV__V1__GET_REQUEST__INIT;
    request.chain = (Helixkv__V1__Chain *)&job->chain;
    request.part = &part;
    request.by_layer = job->transfer.by_layer;
    request.region = share->buffer ? &share->region : NULL;
    HX_TRY(hx_errand_begin(&job->errand, share->buffer ? HX_STORE_METHOD("GetLocal") : HX_STORE_METHOD("Get"),
                           &request.base, !share->region.ring, &in->call));
    hx_status status = receive_all(in);
    hx_call_free(in->call);
    return status;
}

static hx_status attempt_best_path(download *in)
{
    hx_share share = {0};
    if (in->job->transfer.connections <= 1)
        HX_TRY(hx_share_begin(&in->job->errand, &in->job->transfer, &share));
    hx_status status = attempt(in, &share);
    in->final |= !hx_share_end(&share, status);
    /* The server that answered may not be the one that has the buffer. */
    if (status == HX_UNAVAILABLE && share.buffer && !in->started && !in->final)
        return attempt(in, &(hx_share){0});
    return status;
}

hx_status hx_job_get(const hx_job *job, hx_client_result *result_out)
{
    download in = {.job = job};
    int64_t give_up_ns = 0;
    hx_status status;
    for (uint64_t before = 0; (status = attempt_best_path(&in)) == HX_UNAVAILABLE && in.shaped && !in.final;
         before = in.delivered) {
        if (!give_up_ns || in.delivered > before)
            give_up_ns = hx_errand_deadline_in(&job->errand, RESUME_MS);
        if (hx_now_ns() >= give_up_ns)
            break;
        HX_TRY(hx_canceller_pause(job->errand.canceller, RESUME_PAUSE_MS));
    }
    HX_TRY(status);
    *result_out = (hx_client_result){.tokens = in.matched_blocks * in.shape.block_tokens,
                                     .bytes = in.matched_blocks * block_bytes(&in),
                                     .path = in.path};
    return HX_OK;
}
