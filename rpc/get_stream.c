#include "rpc/get_stream.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/list.h"
#include "rpc/message.h"

#include <stdlib.h>

/* Long enough for large disk reads, and short enough that a stalled client pins little. */
#define WINDOW_BYTES (4 * HX_MIB)
enum { MAX_WINDOW_BLOCKS = 1024, MAX_MESSAGE_SPANS = 256 };
/* The store cannot see a client leave, so waits for room are cut into steps with a look at the call between them. */
enum { ROOM_STEP_MS = 100, ROOM_PAUSE_MS = 1 };

/* A lease that lasts until the transport, too, is done with its blocks. */
typedef struct window {
    hx_loan loan;
    hx_lease *lease;
    hx_counter *leases;
} window;

typedef struct stream {
    hx_call *call;
    const hx_chain *chain;
    hx_counter *leases;
    size_t block_bytes;
    size_t leased_blocks, sent_blocks;
    bool at_end; /* no more to lease: the chain is done, or its next block is a miss */
} stream;

static void end_window(hx_loan *loan)
{
    window *ended = HX_CONTAINER(loan, window, loan);
    hx_counter *leases = ended->leases;
    hx_lease_release(ended->lease);
    free(ended);
    --*leases;
}

static void drop_window(window *held)
{
    if (held)
        hx_loan_drop(&held->loan);
}

/* Leaves `*window_out` alone at the end of the prefix, and where the store has no room before the deadline. */
static hx_status try_window(stream *out, int64_t deadline_ns, window **window_out)
{
    out->at_end |= out->leased_blocks == hx_chain_blocks(out->chain);
    if (out->at_end)
        return HX_OK;
    size_t blocks = HX_MIN(HX_MAX(WINDOW_BYTES / out->block_bytes, 1), MAX_WINDOW_BLOCKS);
    hx_lease *lease;
    hx_status status = hx_lease_start(out->chain, out->leased_blocks, blocks, deadline_ns, &lease);
    if (status != HX_OK)
        return status == HX_BUSY || status == HX_TIMEOUT ? HX_OK : status;
    out->at_end = hx_lease_blocks(lease) == 0;
    window *next = out->at_end ? NULL : malloc(sizeof *next);
    if (!next) {
        hx_lease_release(lease);
        return out->at_end ? HX_OK : HX_OUT_OF_MEMORY();
    }
    *next = (window){.loan = {1, end_window}, .lease = lease, .leases = out->leases};
    ++*out->leases;
    out->leased_blocks += hx_lease_blocks(lease);
    *window_out = next;
    return HX_OK;
}

/* Only a stream that holds no lease may wait for room, so streams never wait for each other in a circle. */
static hx_status await_window(stream *out, window **window_out)
{
    for (int64_t deadline_ns = hx_call_step_deadline(out->call);;) {
        int64_t step_ns = hx_deadline_in_ms(ROOM_STEP_MS);
        HX_TRY(try_window(out, HX_MIN(step_ns, deadline_ns), window_out));
        if (*window_out || out->at_end)
            return HX_OK;
        if (hx_now_ns() >= deadline_ns)
            return HX_FAIL(HX_BUSY, "busy: other calls hold all of the server's DRAM; try again, or raise its --dram");
        HX_TRY(hx_call_pause(out->call, ROOM_PAUSE_MS));
    }
}

/* Small blocks share a message and large ones are cut, so that each message holds about a chunk. */
static hx_status send_blocks(const stream *out, window *from, size_t blocks)
{
    for (size_t offset = 0, total = blocks * out->block_bytes; offset < total;) {
        hx_span spans[MAX_MESSAGE_SPANS];
        size_t count = 0;
        for (size_t end = HX_MIN(offset + HX_CHUNK_BYTES, total); offset < end && count < HX_COUNT(spans); count++) {
            const uint8_t *block = hx_lease_block(from->lease, offset / out->block_bytes);
            size_t within = offset % out->block_bytes;
            spans[count] = (hx_span){block + within, HX_MIN(out->block_bytes - within, end - offset)};
            offset += spans[count].size;
        }
        HX_TRY(hx_message_send_data(out->call, spans, count, &from->loan));
    }
    return HX_OK;
}

/* Sends `current`, and leases `*next_out` first if there is room for both. */
static hx_status send_window(stream *out, window *current, window **next_out)
{
    size_t readable;
    HX_TRY(try_window(out, hx_now_ns(), next_out));
    HX_TRY(hx_lease_wait(current->lease, hx_call_step_deadline(out->call), &readable));
    if (readable < hx_lease_blocks(current->lease)) { /* a damaged block ends the prefix */
        drop_window(*next_out);
        *next_out = NULL;
        out->at_end = true;
    }
    out->sent_blocks += readable;
    return send_blocks(out, current, readable);
}

hx_status hx_get_stream_send(hx_call *call, const hx_chain *chain, hx_counter *leases, size_t *sent_blocks_out)
{
    stream out = {
        .call = call, .chain = chain, .leases = leases, .block_bytes = hx_spec_block_bytes(hx_chain_spec(chain))};
    window *current = NULL;
    HX_TRY(await_window(&out, &current));
    while (current) {
        window *next = NULL;
        hx_status status = send_window(&out, current, &next);
        drop_window(current);
        if (status != HX_OK) {
            drop_window(next);
            return status;
        }
        current = next;
        if (!current)
            HX_TRY(await_window(&out, &current));
    }
    *sent_blocks_out = out.sent_blocks;
    return HX_OK;
}
