#include "rpc/dataplane/put_stream.h"

#include "base/clock.h"
#include "base/copy.h"
#include "base/error.h"
#include "kvstore/transfer/remote.h"
#include "rpc/dataplane/convert.h"
#include "rpc/dataplane/paged_put.h"

#include <inttypes.h>

typedef struct put_stream {
    hx_call *call;
    const hx_chain *chain;
    hx_kv_parts parts;
    hx_group_put *put;
    hx_context_options context; /* which the put borrows */
    const hx_region *region;    /* or NULL */
    uint64_t moved_bytes;       /* out of it */
    int64_t reported_ns;
    hx_block_run runs[HX_MAX_GROUPS]; /* which the call borrows */
} put_stream;

static hx_status report_progress(put_stream *in)
{
    Helixkv__V1__PutResponse response = HELIXKV__V1__PUT_RESPONSE__INIT;
    response.moved_bytes = in->moved_bytes;
    in->reported_ns = hx_now_ns();
    return hx_message_send(in->call, &response.base);
}

/* Takes the region's bytes until `ready_bytes` have moved in all. */
static hx_status append_region(put_stream *in, uint64_t ready_bytes)
{
    const hx_region *region = in->region;
    if (ready_bytes < in->moved_bytes || ready_bytes - in->moved_bytes > region->size)
        return HX_FAIL(HX_INVALID, "moved_bytes must not fall, nor lead the server's by more than the ring's size");
    while (in->moved_bytes < ready_bytes) {
        uint64_t place = in->moved_bytes % region->size;
        size_t size = HX_MIN(HX_MIN(ready_bytes - in->moved_bytes, region->size - place), HX_CHUNK_BYTES);
        HX_TRY(hx_region_check(region));
        HX_TRY(hx_region_read(region, place, size, in->put));
        in->moved_bytes += size;
        if ((region->ring && in->moved_bytes == ready_bytes) || hx_ms_since(in->reported_ns) >= HX_PROGRESS_MS)
            HX_TRY(report_progress(in));
    }
    return HX_OK;
}

static hx_status report_pages(void *context, uint64_t bytes)
{
    put_stream *in = context;
    in->moved_bytes += bytes;
    return hx_ms_since(in->reported_ns) >= HX_PROGRESS_MS ? report_progress(in) : HX_OK;
}

static hx_status append_pages(put_stream *in)
{
    uint32_t group = hx_parts_first_group(&in->parts);
    return hx_paged_put_run(&(hx_paged_put){in->call, hx_chain_group(in->chain, group), &in->parts.groups[group],
                                            hx_group_put_part(in->put, group), in->region, report_pages, in});
}

/* One message's data, while it is still at the sender. */
typedef struct unread_data {
    hx_call *call;
    hx_incoming *incoming;
    uint64_t checksum;
} unread_data;

/* A block is published only after this, so data that lies within one is read straight into it, and verified there. */
static hx_status fill_from_sender(void *context, void *to, size_t size)
{
    const unread_data *from = context;
    hx_incoming *incoming = from->incoming;
    if (incoming->unread_bytes) {
        void *place = size == incoming->unread_bytes ? to : NULL;
        HX_TRY(hx_message_read_data(from->call, incoming, place));
        HX_TRY(hx_cursor_verify(incoming->data, from->checksum));
        if (place)
            return HX_OK;
    }
    hx_span piece = hx_cursor_take(&incoming->data, size); /* it was read into one range */
    if (to)
        hx_copy_streaming(to, piece.bytes, size);
    return HX_OK;
}

static hx_status append_data(put_stream *in, hx_incoming *incoming, uint64_t checksum)
{
    if (incoming->unread_bytes && !hx_chain_uses_remote(in->chain))
        return hx_group_put_fill(in->put, incoming->unread_bytes, fill_from_sender,
                                 &(unread_data){in->call, incoming, checksum});
    HX_TRY(hx_message_read_data(in->call, incoming, NULL));
    HX_TRY(hx_cursor_verify(incoming->data, checksum));
    while (incoming->data.size) {
        hx_span piece = hx_cursor_take(&incoming->data, SIZE_MAX);
        HX_TRY(hx_group_put_append(in->put, piece.bytes, piece.size));
    }
    return HX_OK;
}

static hx_status append_message(put_stream *in, hx_incoming *incoming, uint64_t checksum, uint64_t ready_bytes)
{
    if (((incoming->data.size || incoming->unread_bytes) && in->region) ||
        (ready_bytes && !(in->region && in->region->ring)))
        return HX_FAIL(HX_INVALID, "only a Put may carry data, and only a PutLocal with a ring moved_bytes");
    HX_TRY(append_data(in, incoming, checksum));
    return ready_bytes ? append_region(in, ready_bytes) : HX_OK;
}

static hx_status append_all(put_stream *in, const Helixkv__V1__PutRequest *first, hx_cursor data)
{
    if (in->region && in->region->pages)
        HX_TRY(append_pages(in));
    else if (in->region) /* A ring's first response tells the client that it was taken, before it reads its source. */
        HX_TRY(in->region->ring ? report_progress(in) : append_region(in, first->total_bytes));
    if (in->region && in->region->socket_ring) {
        HX_TRY(hx_socket_ring_read(in->region->socket_ring, in->call, first->total_bytes, in->put));
        in->moved_bytes = first->total_bytes;
    }
    hx_incoming incoming = {.data = data};
    for (uint64_t ready_bytes = first->moved_bytes, checksum = first->checksum;;) {
        HX_TRY(append_message(in, &incoming, checksum, ready_bytes));
        HX_TRY(hx_message_receive_incoming(in->call, &helixkv__v1__put_request__descriptor, &incoming));
        ProtobufCMessage *message = incoming.message;
        if (!message)
            return HX_OK;
        const Helixkv__V1__PutRequest *next = (const Helixkv__V1__PutRequest *)message;
        bool only_data = !next->chain && !next->total_bytes && !next->durable && !next->part && !next->write_id &&
                         !next->region && !next->context;
        ready_bytes = next->moved_bytes;
        checksum = next->checksum;
        hx_message_free(message);
        if (!only_data)
            return HX_FAIL(HX_INVALID, "only the first message of a Put may set chain, total_bytes, durable, part, "
                                       "write_id, region or context");
    }
}

static hx_status check_size(const hx_chain *chain, const hx_kv_parts *parts, uint64_t total_bytes)
{
    if (total_bytes == parts->total_bytes)
        return HX_OK;
    if (hx_spec_has_groups(hx_chain_spec(chain)))
        return HX_FAIL(HX_INVALID,
                       "total_bytes is %" PRIu64 ", but the part's groups need %" PRIu64 " to resume after %zu tokens",
                       total_bytes, parts->total_bytes, parts->end_tokens);
    return HX_FAIL(HX_INVALID,
                   "total_bytes is %" PRIu64 ", but the tokens make %u blocks of %zu bytes, which is %" PRIu64,
                   total_bytes, parts->groups->blocks.count, parts->groups->block_bytes, parts->total_bytes);
}

static hx_status start_put(put_stream *in, const Helixkv__V1__PutRequest *first, int64_t join_ms)
{
    const hx_chain *chain = in->chain;
    hx_kv_parts *parts = &in->parts;
    HX_TRY(hx_parts_read(chain, first->part, parts));
    if (first->context)
        HX_TRY(hx_context_options_read(first->context, &in->context));
    if (first->context && !first->total_bytes) {
        parts->selection.first_token = (uint32_t)hx_chain_whole_tokens(chain);
        hx_parts_end_at(hx_chain_spec(chain), parts->selection.first_token, parts);
    }
    if (parts->end_tokens < hx_chain_whole_tokens(chain))
        return HX_FAIL(HX_INVALID, "a put's blocks must reach the end of its tokens; send fewer tokens");
    HX_TRY(check_size(chain, parts, first->total_bytes));
    HX_TRY(hx_region_check_parts(in->region, parts));
    if (in->region && !in->region->ring && !in->region->pages && in->region->size < parts->total_bytes)
        return HX_FAIL(HX_INVALID, "total_bytes is %" PRIu64 ", but the region has only %" PRIu64, parts->total_bytes,
                       in->region->size);
    size_t largest_block_bytes = 0, run_count = 0;
    for (uint32_t group = 0; group < hx_spec_group_count(hx_chain_spec(chain)); group++) {
        size_t block_bytes = hx_spec_block_bytes(hx_chain_spec(hx_chain_group(chain, group)));
        if (parts->selection.groups[group].on && parts->groups[group].block_bytes < block_bytes && !first->write_id)
            return HX_FAIL(HX_INVALID, "a put of some layers or heads needs a write id, which its other slices share");
        largest_block_bytes = HX_MAX(largest_block_bytes, block_bytes);
        if (parts->selection.groups[group].on)
            in->runs[run_count++] =
                (hx_block_run){parts->groups[group].block_bytes, hx_part_bytes(&parts->groups[group])};
    }
    hx_call_expect_blocks(in->call, in->runs, hx_chain_uses_remote(chain) ? 0 : run_count);
    hx_put_options options = {.durable = first->durable,
                              .deadline_ns = hx_call_deadline(in->call),
                              .write_id = first->write_id,
                              .join_ms = join_ms,
                              .context = first->context ? &in->context : NULL};
    hx_call_note_dram(in->call, largest_block_bytes); /* the block that it is filling */
    return hx_group_put_start(chain, &parts->selection, &options, &in->put);
}

hx_status hx_put_stream_receive(hx_call *call, const hx_chain *chain, const Helixkv__V1__PutRequest *first,
                                hx_cursor data, const hx_region *region, int64_t join_ms)
{
    put_stream in = {.call = call, .chain = chain, .region = region, .reported_ns = hx_now_ns()};
    HX_TRY(start_put(&in, first, join_ms));
    hx_status status = append_all(&in, first, data);
    if (status != HX_OK) {
        hx_group_put_abort(in.put);
        return status;
    }
    hx_group_put_result result;
    HX_TRY(hx_group_put_finish(in.put, &result));
    Helixkv__V1__PutResponse response = HELIXKV__V1__PUT_RESPONSE__INIT;
    response.stored_tokens = result.stored_tokens;
    response.new_tokens = result.new_tokens;
    response.moved_bytes = in.moved_bytes;
    return hx_message_send_last(call, &response.base);
}
