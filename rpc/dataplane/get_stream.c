#include "rpc/dataplane/get_stream.h"

#include "base/clock.h"
#include "base/copy.h"
#include "base/error.h"
#include "kvstore/remote_source.h"
#include "rpc/dataplane/convert.h"
#include "rpc/dataplane/get_cursor.h"
#include "rpc/dataplane/paged_get.h"
#include "rpc/transport/message.h"

#include <inttypes.h>

enum { MAX_MESSAGE_SPANS = 256, SHORT_COPY_BYTES = 16 << 20 };

typedef struct get_stream {
    hx_call *call;
    bool by_layer, checked;
    hx_counter *leases;
    Helixkv__V1__GetStart *start; /* until it has been sent */

    /* The layer group that is being read. */
    const hx_namespace_spec *spec;
    hx_kv_part part;
    uint64_t offset; /* of its bytes among all of the call's */
    hx_get_cursor cursor;
    const size_t *whole_tokens; /* if set, the group is of use only whole, and then stands for that many */
    size_t placed_blocks;       /* in paged tensors */

    /* The data of the next message. */
    hx_span spans[MAX_MESSAGE_SPANS];
    size_t span_count, span_bytes;

    const hx_region *region; /* or NULL */
    uint64_t moved_bytes;    /* into it, */
    uint64_t reported_bytes; /* as the client was last told, */
    uint64_t taken_bytes;    /* and out of it again, if it is a ring */
    int64_t reported_ns;
} get_stream;

static hx_status respond(get_stream *out, Helixkv__V1__GetResponse response)
{
    response.moved_bytes = out->reported_bytes = out->moved_bytes;
    out->reported_ns = hx_now_ns();
    response.start = out->start;
    out->start = NULL;
    return hx_message_send(out->call, &response.base);
}

static hx_status report_progress(get_stream *out)
{
    return respond(out, (Helixkv__V1__GetResponse)HELIXKV__V1__GET_RESPONSE__INIT);
}

static bool takes_acks(const get_stream *out)
{
    return out->region && out->region->ring && !out->region->socket_ring;
}

static bool is_paged(const get_stream *out)
{
    return out->region && out->region->pages;
}

static hx_status report_layer(get_stream *out, uint32_t layer, size_t blocks)
{
    Helixkv__V1__LayerEnd layer_end = HELIXKV__V1__LAYER_END__INIT;
    layer_end.group = out->spec->group;
    layer_end.layer = layer;
    layer_end.matched_tokens = !out->whole_tokens                 ? blocks * out->spec->block_tokens
                               : blocks == out->part.blocks.count ? *out->whole_tokens
                                                                  : 0;
    layer_end.placed_blocks = is_paged(out) ? blocks : 0;
    Helixkv__V1__GetResponse response = HELIXKV__V1__GET_RESPONSE__INIT;
    response.layer_end = &layer_end;
    return respond(out, response);
}

/* Rows of a block lie side by side, unless the part leaves heads out. */
static uint32_t adjacent_rows(const get_stream *out, uint32_t layers)
{
    return out->part.slice.heads.count == out->spec->kv_heads ? layers : 1;
}

/* Of adjacent rows. */
static hx_scatter rows_of(const get_stream *out, const hx_get_window *from, size_t index, hx_range layers)
{
    return hx_scatter_part(hx_lease_layers(from->read.lease, index, layers),
                           out->part.slice.heads.first * hx_spec_head_bytes(out->spec),
                           layers.count * out->part.row_bytes);
}

/* ---- In order: as messages, or through a ring */

static hx_status send_spans(get_stream *out, hx_get_window *from)
{
    size_t count = out->span_count;
    out->span_count = out->span_bytes = 0;
    if (!count)
        return HX_OK;
    uint64_t checksum = out->checked ? hx_spans_checksum(out->spans, count) : 0;
    return hx_message_send_data(out->call, out->spans, count, checksum, &from->refs);
}

/* Small rows share a message and large ones are cut, so that each message holds about a chunk. */
static hx_status add_to_message(get_stream *out, hx_get_window *from, hx_span rows)
{
    while (rows.size) {
        size_t size = HX_MIN(rows.size, HX_CHUNK_BYTES - out->span_bytes);
        hx_span *last = out->span_count ? &out->spans[out->span_count - 1] : NULL;
        if (last && last->bytes + last->size == rows.bytes)
            last->size += size;
        else
            out->spans[out->span_count++] = (hx_span){rows.bytes, size};
        out->span_bytes += size;
        rows = (hx_span){rows.bytes + size, rows.size - size};
        if (out->span_bytes == HX_CHUNK_BYTES || out->span_count == MAX_MESSAGE_SPANS)
            HX_TRY(send_spans(out, from));
    }
    return HX_OK;
}

/* Reads the client's next message, if it has one. */
static hx_status receive_ack(get_stream *out, bool *ended_out)
{
    ProtobufCMessage *message;
    hx_cursor data;
    HX_TRY(hx_message_receive(out->call, &helixkv__v1__get_request__descriptor, &message, &data));
    *ended_out = !message;
    if (!message)
        return HX_OK;
    const Helixkv__V1__GetRequest *next = (const Helixkv__V1__GetRequest *)message;
    bool valid = !next->chain && !next->part && !next->by_layer && !next->region &&
                 next->moved_bytes > out->taken_bytes && next->moved_bytes <= out->reported_bytes;
    out->taken_bytes = next->moved_bytes;
    hx_message_free(message);
    return valid ? HX_OK
                 : HX_FAIL(HX_INVALID, "a later message of a GetLocal may only raise moved_bytes, up to the server's");
}

static hx_status add_to_ring(get_stream *out, hx_span rows)
{
    const hx_region *ring = out->region;
    if (ring->socket_ring) {
        out->moved_bytes += rows.size;
        return hx_socket_ring_write(ring->socket_ring, out->call, rows);
    }
    uint64_t piece_bytes = hx_div_up(ring->size, HX_RING_PIECES);
    while (rows.size) {
        bool ended = false;
        if (out->moved_bytes - out->taken_bytes == ring->size)
            HX_TRY(receive_ack(out, &ended));
        if (ended)
            return HX_FAIL(HX_INVALID, "the ring is full, and the client has ended its requests");
        uint64_t place = out->moved_bytes % ring->size, room = ring->size - (out->moved_bytes - out->taken_bytes);
        uint64_t size = HX_MIN(HX_MIN(rows.size, piece_bytes), HX_MIN(room, ring->size - place));
        HX_TRY(hx_region_check(ring));
        memcpy(ring->bytes + place, rows.bytes, size); /* through the cache, where the client will look next */
        out->moved_bytes += size;
        rows = (hx_span){rows.bytes + size, rows.size - size};
        if (size == room || out->moved_bytes - out->reported_bytes >= piece_bytes)
            HX_TRY(report_progress(out));
    }
    return HX_OK;
}

static hx_status send_window(get_stream *out, hx_get_window *from, hx_range layers, size_t *blocks_out)
{
    uint32_t end = layers.first + layers.count, step = adjacent_rows(out, layers.count);
    HX_TRY(hx_get_cursor_wait(&out->cursor, from, end - 1, blocks_out));
    for (size_t index = 0; index < *blocks_out; index++) {
        for (uint32_t layer = layers.first; layer < end; layer += step) {
            hx_scatter rows = rows_of(out, from, index, (hx_range){layer, step});
            for (struct iovec range; hx_scatter_next(&rows, &range);) {
                hx_span span = {range.iov_base, range.iov_len};
                HX_TRY(out->region ? add_to_ring(out, span) : add_to_message(out, from, span));
            }
        }
    }
    return send_spans(out, from);
}

/* ---- In any order: to its place in a region that holds the whole part */

static hx_status place_rows(const get_stream *out, const hx_get_window *from, size_t index, hx_range layers)
{
    const hx_kv_part *part = &out->part;
    uint64_t block = from->read.blocks.first + index - part->blocks.first;
    uint32_t step = adjacent_rows(out, layers.count);
    HX_TRY(hx_region_check(out->region));
    for (uint32_t layer = layers.first; layer < layers.first + layers.count; layer += step) {
        uint64_t nth = layer - part->slice.layers.first;
        uint64_t row = out->by_layer ? nth * part->blocks.count + block : block * part->slice.layers.count + nth;
        hx_scatter rows = rows_of(out, from, index, (hx_range){layer, step});
        uint64_t offset = out->offset + row * part->row_bytes;
        for (struct iovec range; hx_scatter_next(&rows, &range); offset += range.iov_len)
            hx_copy_streaming(out->region->bytes + offset, range.iov_base, range.iov_len);
    }
    return HX_OK;
}

/* What comes from a pool goes to the same places. */
static hx_read_target destination_of(const get_stream *out)
{
    const hx_kv_part *part = &out->part;
    return (hx_read_target){.heads = part->slice.heads,
                            .bytes = out->region && out->region->bytes && !out->region->ring
                                         ? (char *)out->region->bytes + out->offset
                                         : NULL,
                            .first_block = part->blocks.first,
                            .first_layer = part->slice.layers.first,
                            .block_stride = out->by_layer ? part->row_bytes : part->block_bytes,
                            .layer_stride = part->row_bytes * (out->by_layer ? part->blocks.count : 1)};
}

/* Copies each layer as it arrives from disk, while the CPU's cache still has it. */
static hx_status place_window(get_stream *out, const hx_get_window *from, hx_range layers, size_t *blocks_out)
{
    uint32_t end = layers.first + layers.count;
    for (hx_range next = {layers.first, 0}; next.first < end; next.first += next.count) {
        next.count = hx_get_window_has(from, end - 1) ? end - next.first : 1;
        HX_TRY(hx_get_cursor_wait(&out->cursor, from, next.first + next.count - 1, blocks_out));
        for (size_t index = 0; index < *blocks_out && !hx_lease_is_in_target(from->read.lease); index++)
            HX_TRY(place_rows(out, from, index, next));
    }
    out->moved_bytes += (uint64_t)*blocks_out * layers.count * out->part.row_bytes;
    return hx_region_check(out->region);
}

/* ---- The call */

static hx_status run_pass(get_stream *out, hx_range layers, size_t *blocks_out)
{
    *blocks_out = 0;
    for (;;) {
        hx_get_window *window;
        HX_TRY(hx_get_cursor_next(&out->cursor, layers.first, hx_call_step_deadline(out->call), &window));
        if (!window)
            return HX_OK;
        size_t blocks = 0;
        hx_status status = out->region && !out->region->ring ? place_window(out, window, layers, &blocks)
                                                             : send_window(out, window, layers, &blocks);
        hx_refcount_drop(&window->refs);
        HX_TRY(status);
        *blocks_out += blocks;
        /* The next window may need the room of this one, and then the wait should count as one for the client. */
        if (!hx_read_cursor_blocks_ahead(&out->cursor.read))
            HX_TRY(hx_call_flush(out->call));
        if (out->region && !out->region->socket_ring && hx_ms_since(out->reported_ns) >= HX_PROGRESS_MS)
            HX_TRY(report_progress(out));
    }
}

static hx_status run_passes(get_stream *out, size_t *blocks_out)
{
    hx_range all = out->part.slice.layers;
    for (hx_range pass = {all.first, out->cursor.read.options.pass_layers}; pass.first < all.first + all.count;
         pass.first += pass.count) {
        HX_TRY(run_pass(out, pass, blocks_out));
        if (out->whole_tokens && *blocks_out < out->part.blocks.count)
            return HX_OK;
        if (out->by_layer)
            HX_TRY(report_layer(out, pass.first, *blocks_out));
    }
    return HX_OK;
}

static hx_status send_bytes(get_stream *out, const hx_chain *chain, size_t *blocks_out)
{
    hx_range layers = out->part.slice.layers;
    hx_get_cursor_start(&out->cursor, out->call, chain, out->part.blocks, layers, out->by_layer ? 1 : layers.count,
                        out->leases);
    hx_status status = run_passes(out, blocks_out);
    hx_get_cursor_end(&out->cursor);
    return status;
}

static hx_status report_pages(void *context, const hx_paged_progress *progress)
{
    get_stream *out = context;
    out->moved_bytes = progress->moved_bytes;
    if (progress->layers)
        return report_layer(out, out->part.slice.layers.first + progress->layers - 1, progress->blocks);
    return hx_ms_since(out->reported_ns) >= HX_PROGRESS_MS ? report_progress(out) : HX_OK;
}

static hx_status load_pages(get_stream *out, const hx_chain *chain, size_t *blocks_out)
{
    HX_TRY(hx_paged_get_run(
        &(hx_paged_get){out->call, chain, &out->part, out->region, out->by_layer, out->leases, report_pages, out},
        blocks_out));
    out->placed_blocks = *blocks_out;
    return HX_OK;
}

static hx_status send_group(get_stream *out, const hx_chain *chain, const hx_kv_part *part, const size_t *whole_tokens,
                            size_t *blocks_out)
{
    out->spec = hx_chain_spec(chain);
    out->part = *part;
    out->whole_tokens = whole_tokens;
    hx_read_target landing = destination_of(out);
    hx_chain_set_target(chain, &landing);
    hx_status status = is_paged(out) ? load_pages(out, chain, blocks_out) : send_bytes(out, chain, blocks_out);
    hx_chain_set_target(chain, NULL);
    out->offset += (uint64_t)part->blocks.count * part->block_bytes;
    return status;
}

static hx_status check_room(const hx_region *region, const hx_kv_parts *parts)
{
    if (region && !region->ring && !region->pages && region->size < parts->total_bytes)
        return HX_FAIL(HX_INVALID, "these blocks need %" PRIu64 " bytes of the buffer, but were given %" PRIu64,
                       parts->total_bytes, region->size);
    return HX_OK;
}

/* It lets a client resume, which a short copy does not need as much as it needs one message fewer. */
static hx_status announce(get_stream *out, Helixkv__V1__GetStart *start, const hx_kv_parts *parts)
{
    out->start = start;
    bool is_long = parts->total_bytes > SHORT_COPY_BYTES && !is_paged(out);
    return !out->region || out->region->socket_ring || is_long ? report_progress(out) : HX_OK;
}

static hx_status finish(get_stream *out, size_t matched_tokens, bool lost)
{
    Helixkv__V1__GetEnd end = HELIXKV__V1__GET_END__INIT;
    end.matched_tokens = matched_tokens;
    end.lost = lost;
    end.placed_blocks = out->placed_blocks;
    Helixkv__V1__GetResponse response = HELIXKV__V1__GET_RESPONSE__INIT;
    response.end = &end;
    if (!takes_acks(out))
        hx_call_end_with_next_send(out->call);
    return respond(out, response);
}

/* Without groups the match is wherever the blocks turn out to end. */
static hx_status send_prefix(get_stream *out, const hx_chain *chain, const Helixkv__V1__GetRequest *request,
                             const hx_kv_parts *parts, Helixkv__V1__GetStart *start)
{
    const hx_kv_part *part = &parts->groups[hx_chain_spec(chain)->group];
    size_t block_tokens = hx_chain_spec(chain)->block_tokens, all_tokens = part->blocks.count * block_tokens,
           blocks = 0;
    bool named = *request->chain->context;
    HX_TRY(check_room(out->region, parts));
    start->spec->n_groups = 0; /* one group of a pool's shard reads as if there were none */
    start->blocks = part->blocks.count;
    start->layers = part->slice.layers.count;
    start->row_bytes = part->row_bytes;
    if (request->part)
        HX_TRY(announce(out, start, parts));
    hx_chain_begin_get(chain, part->blocks, &part->slice);
    HX_TRY(send_group(out, chain, part, named ? &all_tokens : NULL, &blocks));
    if (named && blocks < part->blocks.count)
        return HX_FAIL(HX_CORRUPT, "block %zu is missing", part->blocks.first + blocks);
    hx_chain_end_get(chain, part->blocks, blocks);
    return finish(out, blocks * block_tokens, false);
}

/* With groups it is settled first, since the windows and snapshots to send depend on it. */
static hx_status send_resume_point(get_stream *out, const hx_chain *chain, const Helixkv__V1__GetRequest *request,
                                   hx_kv_parts *parts, hx_get_start_message *start)
{
    const hx_namespace_spec *spec = hx_chain_spec(chain);
    const hx_selection *selection = &parts->selection;
    size_t first_token = selection->first_token, limit_tokens = parts->end_tokens;
    bool named = *request->chain->context && limit_tokens == hx_chain_whole_tokens(chain);
    hx_range asked = {first_token / spec->block_tokens, (limit_tokens - first_token) / spec->block_tokens};
    /* The first group's slice tells which of a request's gets counts as its hit. */
    hx_slice counted = selection->groups->on ? selection->groups->slice : (hx_slice){.layers.first = 1};
    hx_chain_begin_get(chain, asked, &counted);
    hx_match match = hx_chain_resume(chain, selection, limit_tokens);
    if (named) /* only reading tells a lost block from an owner in a pool that is out of reach */
        match.blocks = asked.count;
    /* A device buffer has places for the blocks of only the position that was asked for. */
    if (is_paged(out) && match.blocks < asked.count)
        match = (hx_match){0};
    size_t matched_tokens = match.blocks * spec->block_tokens;
    hx_parts_end_at(spec, first_token + matched_tokens, parts);
    HX_TRY(check_room(out->region, parts));
    hx_get_start_list_groups(start, spec, parts);
    HX_TRY(announce(out, &start->whole, parts));
    bool lost = false;
    for (uint32_t group = 0; group < spec->groups.count && !lost; group++) {
        const hx_kv_part *part = &parts->groups[group];
        size_t blocks = 0;
        if (selection->groups[group].on)
            HX_TRY(send_group(out, hx_chain_group(chain, group), part, &matched_tokens, &blocks));
        if ((lost = blocks < part->blocks.count) && named)
            return HX_FAIL(HX_CORRUPT, "block %zu of group %u is missing", part->blocks.first + blocks, group);
    }
    if (!lost) { /* or else the client's next try counts */
        hx_chain_count_resume(chain, &match);
        hx_chain_end_get(chain, asked, match.blocks);
    }
    return finish(out, lost ? 0 : matched_tokens, lost);
}

hx_status hx_get_stream_send(hx_call *call, const hx_chain *chain, const Helixkv__V1__GetRequest *request,
                             const hx_region *region, hx_counter *leases)
{
    get_stream out = {.call = call,
                      .by_layer = request->by_layer,
                      .checked = request->checked,
                      .leases = leases,
                      .region = region,
                      .reported_ns = hx_now_ns()};
    hx_kv_parts parts;
    HX_TRY(hx_parts_read(chain, request->part, &parts));
    HX_TRY(hx_region_check_parts(region, &parts));
    hx_get_start_message start;
    hx_get_start_init(&start, hx_chain_spec(chain));
    hx_status status = hx_chain_spans_groups(chain) ? send_resume_point(&out, chain, request, &parts, &start)
                                                    : send_prefix(&out, chain, request, &parts, &start.whole);
    /* Ending first would fail the client's last messages about its ring. */
    for (bool ended = !takes_acks(&out); status == HX_OK && !ended;)
        status = receive_ack(&out, &ended);
    return status;
}
