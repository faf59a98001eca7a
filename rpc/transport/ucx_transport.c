/* The transport for RDMA. The call says, in order, how large the next piece is and what its checksum is, and the
 * receiver reads it over a UCX link that the call has to itself.
 *
 * The client's header names the link, and says where it stands. The server's headers say that it has taken the link,
 * and list the sizes of a put's blocks, so that each piece can lie within one of them and be read straight into it. */
#include "base/arith.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/hex.h"
#include "rpc/transport/transports.h"
#include "rpc/transport/ucx_links.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* docs/guides/networks.md states these. Below them, a copy costs less than a link or a piece does. */
enum { MIN_TRANSFER_BYTES = 256 << 10, MIN_BLOCK_BYTES = 256 << 10 };
/* How long a call keeps its thread while nothing happens. */
enum { QUIET_MS = 2 };
enum { MAX_RUNS = 32, HEADER_BYTES = 44 * MAX_RUNS, MAX_SPANS = 256 };
static const char HEADER[] = "helixkv-ucx", BLOCKS_HEADER[] = "helixkv-blocks";

typedef struct ucx_transfer {
    hx_grpc_call *call;
    hx_shared_link *shared; /* NULL once it has been given back */
    hx_ucx_goal goal;
    hx_error result; /* of working towards that */
    bool has_sent, is_broken;
    size_t unread_bytes;
    uint8_t *staging; /* for data that has no place of its own; or NULL */
    hx_span received;

    /* A client's. */
    bool is_settled; /* the server's answer has been read */
    hx_block_run runs[MAX_RUNS], *run;
    size_t run_count;
    uint64_t run_offset;
} ucx_transfer;

static bool is_client(const ucx_transfer *own)
{
    return !own->call->listener;
}

static hx_transport_counters *counters_of(const ucx_transfer *own)
{
    static hx_transport_counters unread; /* a client has no metrics */
    return is_client(own) ? &unread : hx_listener_options_of(own->call->listener)->counters;
}

/* ---- Waiting */

static bool advance(void *context)
{
    ucx_transfer *own = context;
    hx_error_save(&own->result, hx_ucx_link_advance(own->shared->link, own->goal, QUIET_MS));
    return own->result.status != HX_TIMEOUT;
}

/* A server that ends a call breaks the link, and its status says why. */
static hx_status explain(ucx_transfer *own, hx_status status)
{
    enum { STATUS_MS = 100 };
    hx_error cause;
    hx_error_save(&cause, status);
    if (is_client(own) && status == HX_UNAVAILABLE && hx_grpc_is_done_by(&own->call->end, hx_deadline_in_ms(STATUS_MS)))
        HX_TRY(hx_grpc_final_status(own->call));
    return hx_error_restore(&cause);
}

/* After a failure the link is broken, so nothing touches the bytes any more. */
static hx_status await(ucx_transfer *own, hx_ucx_goal goal)
{
    own->goal = goal;
    hx_status status = hx_call_await_client(&own->call->base, advance, own);
    if (status == HX_OK && (status = hx_error_restore(&own->result)) == HX_OK)
        return HX_OK;
    own->is_broken = true;
    hx_ucx_link_break(own->shared->link);
    return explain(own, status);
}

/* ---- Opening */

static bool start(hx_call *call, hx_shared_link *shared)
{
    ucx_transfer *own = shared ? malloc(sizeof *own) : NULL;
    if (own)
        *own = (ucx_transfer){.call = hx_grpc_call_of(call), .shared = shared, .run = own->runs};
    else if (shared)
        hx_ucx_links_give_back(shared, true);
    call->transport_state = own;
    return own != NULL;
}

static bool offer(hx_call *call, const hx_data_plan *plan)
{
    hx_grpc_call *own = hx_grpc_call_of(call);
    /* UCX does not encrypt. */
    if (!hx_channel_settings(own->channel)->ucx || own->credentials->tls || plan->bytes < MIN_TRANSFER_BYTES)
        return false;
    hx_shared_link *shared = hx_ucx_links_take(own);
    if (!start(call, shared))
        return false;
    char id[2 * HX_UCX_ID_BYTES + 1], text[sizeof id + 44];
    hx_ucx_position position = hx_ucx_link_position(shared->link);
    hx_hex_format(shared->id, sizeof shared->id, id);
    snprintf(text, sizeof text, "%s %" PRIu64 " %" PRIu64, id, position.sent, position.received);
    hx_call_set_header(call, HEADER, text);
    own->reads_headers = true;
    return true;
}

static hx_shared_link *find_offered(const hx_grpc_call *call, char *text, const void *owner)
{
    uint8_t id[HX_UCX_ID_BYTES];
    char *numbers = text;
    if (!hx_hex_parse(strsep(&numbers, " "), sizeof id, id) || !numbers)
        return NULL;
    uint64_t sent = strtoull(numbers, &numbers, 10), received = strtoull(numbers, NULL, 10);
    hx_shared_link *shared = hx_ucx_links_find(call, id, owner);
    if (!shared)
        return NULL;
    hx_ucx_position position = hx_ucx_link_position(shared->link);
    if (position.received == sent && position.sent == received)
        return shared;
    hx_ucx_links_give_back(shared, false);
    return NULL;
}

static bool accept_offer(hx_call *call, const void *owner)
{
    hx_grpc_call *own = hx_grpc_call_of(call);
    char text[HEADER_BYTES];
    if (!hx_grpc_header_text(own, HEADER, text, sizeof text))
        return false;
    if (start(call, find_offered(own, text, owner))) {
        hx_call_set_header(call, HEADER, "taken");
        return true;
    }
    (void)hx_grpc_send_headers_now(own); /* the call's first receive meets the same failure */
    return false;
}

/* A server's, before its second receive, when a put knows its blocks. */
static hx_status announce(ucx_transfer *own)
{
    hx_call *call = &own->call->base;
    if (own->call->sent_headers)
        return HX_OK;
    char text[HEADER_BYTES] = "";
    for (size_t i = 0, used = 0; i < HX_MIN(call->block_run_count, MAX_RUNS); i++)
        used += (size_t)snprintf(text + used, sizeof text - used, " %" PRIu64 " %" PRIu64,
                                 call->block_runs[i].block_bytes, call->block_runs[i].bytes);
    if (*text)
        hx_call_set_header(call, BLOCKS_HEADER, text + 1);
    return hx_grpc_send_headers_now(own->call);
}

/* A client's. If the server has declined, the link is of no more use, and this frees `own`. */
static hx_status settle(ucx_transfer *own)
{
    if (!is_client(own) || own->is_settled)
        return HX_OK;
    HX_TRY(hx_grpc_await(&own->call->headers_in, &own->call->headers_in));
    own->is_settled = true;
    char text[HEADER_BYTES], *next = text;
    if (!hx_grpc_header_text(own->call, HEADER, text, sizeof text)) {
        hx_call_drop_transport(&own->call->base);
        return HX_OK;
    }
    if (!hx_grpc_header_text(own->call, BLOCKS_HEADER, text, sizeof text))
        *text = '\0';
    for (hx_block_run *run = own->runs; run < own->runs + MAX_RUNS && *next; run++, own->run_count++) {
        run->block_bytes = strtoull(next, &next, 10);
        run->bytes = strtoull(next, &next, 10);
    }
    return HX_OK;
}

/* ---- Sending */

/* How many of the next `size` bytes make one message. */
static size_t cut(ucx_transfer *own, size_t size)
{
    for (; own->run < own->runs + own->run_count && own->run_offset >= own->run->bytes; own->run++)
        own->run_offset -= own->run->bytes;
    if (own->run < own->runs + own->run_count && own->run->block_bytes >= MIN_BLOCK_BYTES)
        size = HX_MIN(size, own->run->block_bytes - own->run_offset % own->run->block_bytes);
    own->run_offset += size;
    return size;
}

static hx_status send_piece(ucx_transfer *own, const hx_outgoing *data)
{
    HX_TRY(await(own, HX_UCX_ROOM_TO_SEND));
    hx_ucx_link_send(own->shared->link, data->spans, data->span_count, data->refs);
    own->has_sent = true;
    counters_of(own)->ucx_bytes += data->size;
    return hx_send_reference(&own->call->base, (hx_data_reference){HX_UCX_FIELD, data->size}, data->checksum);
}

/* Each part needs a checksum of its own, as it may complete a block. */
static hx_status send_cut(ucx_transfer *own, const hx_outgoing *data)
{
    hx_call *call = &own->call->base;
    bool is_last = call->next_send_is_last;
    hx_cursor rest = hx_cursor_over(data->spans, data->span_count);
    hx_span spans[MAX_SPANS];
    for (bool is_first = true; rest.size; is_first = false) {
        hx_outgoing part = {spans, 0, cut(own, rest.size), data->checksum, data->refs};
        for (size_t missing = part.size; missing; missing -= spans[part.span_count++].size)
            spans[part.span_count] = hx_cursor_take(&rest, missing);
        if (part.size < data->size && data->checksum) {
            if (is_first)
                HX_TRY(hx_cursor_verify(hx_cursor_over(data->spans, data->span_count), data->checksum));
            part.checksum = hx_spans_checksum(spans, part.span_count);
        }
        call->next_send_is_last = is_last && !rest.size;
        HX_TRY(send_piece(own, &part));
    }
    return HX_OK;
}

static hx_status send_data(hx_call *call, const hx_outgoing *data)
{
    HX_TRY(settle(call->transport_state));
    ucx_transfer *own = call->transport_state;
    if (!own)
        return hx_send_inline(call, data);
    if (data->size && data->size <= HX_CHUNK_BYTES && data->span_count <= MAX_SPANS)
        return is_client(own) ? send_cut(own, data) : send_piece(own, data);
    own->run_offset += data->size;
    return hx_send_inline(call, data);
}

static hx_status flush(hx_call *call)
{
    ucx_transfer *own = call->transport_state;
    return own->shared && !own->is_broken ? await(own, HX_UCX_ALL_SENT) : HX_OK;
}

/* ---- Receiving */

static hx_status receive(hx_call *call, const ProtobufCMessageDescriptor *type, hx_incoming *incoming_out)
{
    ucx_transfer *own = call->transport_state;
    if (own->unread_bytes)
        return HX_FAIL(HX_INVALID, "this call takes no data");
    if (call->memory.request_bytes && !is_client(own))
        HX_TRY(announce(own));
    if (is_client(own) && own->has_sent) /* this thread moves the last pieces sooner than UCX's own would */
        (void)hx_ucx_link_advance(own->shared->link, HX_UCX_ALL_SENT, QUIET_MS);
    HX_TRY(hx_receive_inline(call, type, incoming_out));
    HX_TRY(settle(own));
    if (!call->transport_state || incoming_out->reference.field != HX_UCX_FIELD)
        return HX_OK;
    if (incoming_out->reference.value > HX_CHUNK_BYTES)
        return HX_FAIL(HX_INVALID, "a %s refers to more than 1 MiB of data; cut it smaller", type->short_name);
    incoming_out->unread_bytes = own->unread_bytes = incoming_out->reference.value;
    incoming_out->reference = (hx_data_reference){0};
    return HX_OK;
}

static hx_status read_data(hx_call *call, size_t size, void *place, hx_cursor *data_out)
{
    ucx_transfer *own = call->transport_state;
    if (!place && !own->staging && !(own->staging = malloc(HX_CHUNK_BYTES)))
        return HX_OUT_OF_MEMORY();
    own->received = (hx_span){place ? place : own->staging, size};
    call->memory.message_bytes += own->staging ? HX_CHUNK_BYTES : 0;
    hx_ucx_link_receive(own->shared->link, (void *)own->received.bytes, size);
    HX_TRY(await(own, HX_UCX_RECEIVED));
    own->unread_bytes = 0;
    counters_of(own)->ucx_bytes += size;
    counters_of(own)->ucx_copied_bytes += place ? 0 : size;
    *data_out = hx_cursor_over(&own->received, 1);
    return HX_OK;
}

/* ---- Closing */

/* A server's, before its status, upon which the client may offer the link again. */
static void finish(hx_call *call)
{
    ucx_transfer *own = call->transport_state;
    if (own->shared)
        hx_ucx_links_give_back(own->shared, !own->is_broken && !own->unread_bytes && !own->call->end.done);
    own->shared = NULL;
}

/* Only a status that the server chose shows that it has let go of the link. */
static bool is_fit(const ucx_transfer *own)
{
    enum { LAST_ACKNOWLEDGEMENT_MS = 200 };
    const hx_grpc_call *call = own->call;
    if (!is_client(own) || own->is_broken || own->unread_bytes || !call->end.done ||
        (call->code != GRPC_STATUS_OK && call->code != GRPC_STATUS_NOT_FOUND))
        return false;
    return hx_ucx_link_advance(own->shared->link, HX_UCX_ALL_SENT,
                               call->code == GRPC_STATUS_OK ? LAST_ACKNOWLEDGEMENT_MS : 0) == HX_OK;
}

static void close_transfer(hx_call *call)
{
    ucx_transfer *own = call->transport_state;
    hx_error cause;
    hx_error_save(&cause, HX_UNAVAILABLE);
    if (own->shared)
        hx_ucx_links_give_back(own->shared, is_fit(own));
    hx_error_restore(&cause);
    free(own->staging);
    free(own);
}

const hx_transport hx_ucx_transport = {HX_TRANSPORT_UCX, offer, accept_offer, send_data,     receive,
                                       read_data,        flush, finish,       close_transfer};
