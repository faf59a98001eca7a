/* A put, from a buffer or a callback, through shared memory or gRPC. */
#include "base/arith.h"
#include "base/error.h"
#include "client/buffer.h"
#include "client/job.h"
#include "client/layout.h"
#include "rpc/dataplane/client/send_buffer.h"

typedef struct upload {
    const hx_client_job *job;
    uint64_t total_bytes;
    hx_call *call;
    bool accepted; /* the server has answered */
    uint64_t taken_bytes;
    hx_client_result result;
    bool had_side_path;      /* the last try's bytes travelled beside its call */
    hx_error source_failure; /* when an embedded store read it */
} upload;

static hx_status read_source(const upload *out, uint64_t offset, void *bytes, size_t size)
{
    hx_error_set("the source's read callback failed"); /* unless the callback has more to say */
    return out->job->source.read(out->job->source.user, offset, bytes, size);
}

static bool read_for_store(void *context, uint64_t offset, void *to, size_t size)
{
    upload *out = context;
    hx_error_save(&out->source_failure, read_source(out, offset, to, size));
    return out->source_failure.status == HX_OK;
}

/* Reads the server's next response. The last one holds the result. */
static hx_status receive_response(upload *out, bool *ended_out)
{
    ProtobufCMessage *message;
    hx_cursor data;
    HX_TRY(hx_message_receive(out->call, &helixkv__v1__put_response__descriptor, &message, &data));
    *ended_out = !message;
    if (!message)
        return out->accepted ? HX_OK : HX_FAIL(HX_IO, "the server ended the call without a PutResponse");
    const Helixkv__V1__PutResponse *response = (const Helixkv__V1__PutResponse *)message;
    out->accepted = true;
    out->taken_bytes = response->moved_bytes;
    out->result.tokens = response->stored_tokens;
    out->result.new_tokens = response->new_tokens;
    hx_message_free(message);
    return HX_OK;
}

/* ---- gRPC */

static hx_status send_bytes(const upload *out, hx_span bytes, hx_refcount *refs)
{
    return hx_message_send_data(out->call, &bytes, 1, hx_spans_checksum(&bytes, 1), refs);
}

static hx_status send_chunk(const upload *out, uint64_t offset, size_t size)
{
    const hx_client_transfer *from = &out->job->transfer;
    if (from->buffer) {
        hx_span slice = {(const uint8_t *)hx_client_buffer_bytes(from->buffer) + from->offset + offset, size};
        return send_bytes(out, slice, hx_client_buffer_refs(from->buffer));
    }
    hx_send_buffer *next = hx_send_buffer_create(size);
    if (!next)
        return HX_OUT_OF_MEMORY();
    hx_status status = read_source(out, offset, next->bytes, size);
    if (status == HX_OK)
        status = send_bytes(out, (hx_span){next->bytes, size}, &next->refs);
    hx_refcount_drop(&next->refs);
    return status;
}

static hx_status send_data(const upload *out)
{
    for (uint64_t offset = 0; offset < out->total_bytes; offset += HX_CHUNK_BYTES)
        HX_TRY(send_chunk(out, offset, HX_MIN(out->total_bytes - offset, HX_CHUNK_BYTES)));
    return HX_OK;
}

/* ---- Shared memory */

static hx_status fill_ring(upload *out, const hx_shared_region *ring)
{
    uint64_t ring_bytes = ring->region.size;
    Helixkv__V1__PutRequest request = HELIXKV__V1__PUT_REQUEST__INIT;
    while (request.moved_bytes < out->total_bytes) {
        uint64_t offset = request.moved_bytes, size = HX_MIN(out->total_bytes - offset, ring_bytes / HX_RING_PIECES);
        for (bool ended = false; !out->accepted || offset + size > out->taken_bytes + ring_bytes;) {
            HX_TRY(receive_response(out, &ended));
            if (ended)
                return HX_FAIL(HX_IO, "the server ended a put before it had all the bytes");
        }
        HX_TRY(read_source(out, offset, (uint8_t *)hx_client_buffer_bytes(ring->buffer) + offset % ring_bytes, size));
        request.moved_bytes += size;
        HX_TRY(hx_message_send(out->call, &request.base));
    }
    return HX_OK;
}

/* ---- The call */

static hx_status send_and_finish(upload *out, const hx_shared_region *shared)
{
    if (!shared->is_shared)
        HX_TRY(send_data(out));
    else if (shared->region.ring)
        HX_TRY(fill_ring(out, shared));
    HX_TRY(hx_call_end_sending(out->call));
    for (bool ended = false; !ended;)
        HX_TRY(receive_response(out, &ended));
    return HX_OK;
}

static hx_status attempt(upload *out, hx_shared_region *shared)
{
    const hx_client_job *job = out->job;
    hx_part_message part;
    Helixkv__V1__PutRequest request = HELIXKV__V1__PUT_REQUEST__INIT;
    request.chain = (Helixkv__V1__Chain *)&job->chain;
    request.total_bytes = out->total_bytes;
    request.durable = job->transfer.durable || job->source.durable;
    request.part = hx_transfer_part(&job->transfer, &part);
    request.write_id = job->transfer.write_id;
    Helixkv__V1__ContextOptions context = HELIXKV__V1__CONTEXT_OPTIONS__INIT;
    context.name = (char *)job->transfer.context;
    context.pin = (Helixkv__V1__Tier)job->transfer.pin;
    context.ttl_ms = job->transfer.ttl_ms;
    request.context = context.name ? &context : NULL;
    request.region = shared->is_shared ? &shared->region : NULL;
    hx_client_task task = job->task;
    task.plan = &(hx_data_plan){.sends = true, .bytes = out->total_bytes, .has_region = shared->is_shared};
    HX_TRY(hx_client_task_begin(&task, shared->is_shared ? HX_STORE_METHOD("PutLocal") : HX_STORE_METHOD("Put"),
                                &request.base, shared->is_shared && !shared->region.ring, &out->call));
    hx_status status = send_and_finish(out, shared);
    out->result.path = hx_client_path_of(out->call);
    out->had_side_path = hx_call_transport(out->call) == HX_TRANSPORT_STRIPES || out->result.path == HX_PATH_UCX;
    hx_call_free(out->call);
    return status;
}

/* Slices with one write id must not overlap. */
static bool can_send_again(const upload *out)
{
    const hx_client_job *job = out->job;
    return (out->result.path == HX_PATH_GRPC || out->result.path == HX_PATH_UCX) && !job->transfer.write_id &&
           (job->transfer.buffer || job->source.rereadable);
}

hx_status hx_client_job_put(const hx_client_job *job, hx_client_result *result_out)
{
    upload out = {.job = job, .total_bytes = job->transfer.buffer ? job->transfer.size : job->source.total_bytes};
    out.result.bytes = out.total_bytes;
    hx_shared_region shared = {0};
    if (job->transfer.source && job->task.client->embedded)
        hx_shared_region_lend((hx_caller_memory){.read = read_for_store, .context = &out}, out.total_bytes, &shared);
    else if (job->transfer.buffer || job->transfer.source)
        HX_TRY(hx_shared_region_begin(&job->task, &job->transfer, &shared));
    hx_status status = attempt(&out, &shared);
    HX_TRY(hx_error_restore(&out.source_failure));
    /* The server that answered may not be the one that has the buffer. */
    if (hx_shared_region_end(&shared, status) && shared.buffer && status == HX_UNAVAILABLE && !out.accepted &&
        !job->task.client->embedded)
        status = attempt(&out, &(hx_shared_region){0});
    /* Only that path may have failed, and the next call tries it before it trusts it. */
    if (status == HX_UNAVAILABLE && out.had_side_path && can_send_again(&out))
        status = attempt(&out, &(hx_shared_region){0});
    for (int tries = 1; status == HX_CORRUPT && can_send_again(&out) && tries < HX_DAMAGE_TRIES; tries++)
        status = attempt(&out, &(hx_shared_region){0});
    if (status == HX_OK)
        *result_out = out.result;
    return status;
}
