#include "rpc/dataplane/get_cursor.h"

#include "base/clock.h"
#include "base/error.h"

#include <stdlib.h>

/* The store cannot see a client leave, so waits are cut into steps with a look at the call between them. */
enum { STEP_MS = 100, ROOM_PAUSE_MS = 1 };

static void end_window(hx_refcount *refs)
{
    hx_window *ended = HX_CONTAINER(refs, hx_window, refs);
    hx_counter *leases = ended->leases;
    hx_lease_release(ended->lease);
    free(ended);
    --*leases;
}

void hx_get_cursor_start(hx_get_cursor *cursor, hx_call *call, const hx_chain *chain, hx_range blocks, hx_range layers,
                         uint32_t pass_layers, hx_counter *leases)
{
    *cursor = (hx_get_cursor){.call = call,
                              .chain = chain,
                              .leases = leases,
                              .first_block = blocks.first,
                              .pass_layers = pass_layers,
                              .end_layer = layers.first + layers.count,
                              .next_block = blocks.first,
                              .next_layer = layers.first,
                              .cached_end = blocks.first + blocks.count,
                              .sound_end = blocks.first + blocks.count};
    hx_list_init(&cursor->ahead);
}

void hx_get_cursor_end(hx_get_cursor *cursor)
{
    HX_LIST_EACH (link, &cursor->ahead)
        hx_refcount_drop(&HX_CONTAINER(link, hx_window, link)->refs);
}

/* Moves on to the next pass if this one is leased to its end. False once all are. */
static bool has_more(hx_get_cursor *cursor)
{
    while (cursor->next_block >= cursor->cached_end && cursor->next_layer < cursor->end_layer) {
        cursor->next_block = cursor->first_block;
        cursor->next_layer += cursor->pass_layers;
    }
    return cursor->next_layer < cursor->end_layer;
}

/* HX_BUSY: the store had no room before the deadline. */
static hx_status lease_window(hx_get_cursor *cursor, int64_t deadline_ns)
{
    hx_lease *lease;
    hx_status status =
        hx_lease_start_window(cursor->chain, (hx_range){cursor->next_block, cursor->cached_end - cursor->next_block},
                              (hx_range){cursor->next_layer, cursor->pass_layers}, deadline_ns, &lease);
    if (status != HX_OK)
        return status == HX_TIMEOUT ? HX_BUSY : status;
    size_t blocks = hx_lease_blocks(lease);
    hx_window *next = blocks ? malloc(sizeof *next) : NULL;
    if (!next) {
        hx_lease_release(lease);
        cursor->cached_end = cursor->next_block;
        return blocks ? HX_OUT_OF_MEMORY() : HX_OK;
    }
    *next = (hx_window){.refs = {1, end_window},
                        .lease = lease,
                        .leases = cursor->leases,
                        .first_block = cursor->next_block,
                        .first_layer = cursor->next_layer};
    ++*cursor->leases;
    hx_list_insert_before(&cursor->ahead, &next->link);
    cursor->ahead_count++;
    cursor->next_block += (uint32_t)blocks;
    return HX_OK;
}

static int64_t next_step(int64_t deadline_ns)
{
    int64_t step_ns = hx_deadline_in_ms(STEP_MS);
    return HX_MIN(step_ns, deadline_ns);
}

/* Only a walk that holds no lease may wait for room, so walks never wait for each other in a circle. */
static hx_status lease_ahead(hx_get_cursor *cursor)
{
    int64_t deadline_ns = hx_call_step_deadline(cursor->call);
    while (cursor->ahead_count < hx_chain_windows(cursor->chain) && has_more(cursor)) {
        hx_status status = lease_window(cursor, cursor->ahead_count ? hx_now_ns() : next_step(deadline_ns));
        if (status != HX_BUSY) {
            HX_TRY(status);
            continue;
        }
        if (cursor->ahead_count)
            break;
        if (hx_now_ns() >= deadline_ns)
            return HX_FAIL(HX_BUSY, "busy: other calls hold all of the server's DRAM; try again, or raise its --dram");
        HX_TRY(hx_call_pause(cursor->call, ROOM_PAUSE_MS));
    }
    return HX_OK;
}

hx_status hx_get_cursor_next(hx_get_cursor *cursor, uint32_t first_layer, hx_window **window_out)
{
    HX_LIST_EACH (link, &cursor->ahead) {
        hx_window *window = HX_CONTAINER(link, hx_window, link);
        if (window->first_block >= cursor->sound_end) {
            hx_list_remove(link);
            cursor->ahead_count--;
            hx_refcount_drop(&window->refs);
        }
    }
    HX_TRY(lease_ahead(cursor));
    size_t leased_blocks = 0;
    HX_LIST_EACH (link, &cursor->ahead)
        leased_blocks += hx_lease_blocks(HX_CONTAINER(link, hx_window, link)->lease);
    hx_call_note_dram(cursor->call, leased_blocks * hx_spec_block_bytes(hx_chain_spec(cursor->chain)));
    hx_window *first = cursor->ahead_count ? HX_CONTAINER(cursor->ahead.next, hx_window, link) : NULL;
    *window_out = first && first->first_layer == first_layer ? first : NULL;
    if (*window_out) {
        hx_list_remove(&first->link);
        cursor->ahead_count--;
    }
    return HX_OK;
}

hx_status hx_get_cursor_wait(hx_get_cursor *cursor, const hx_window *window, uint32_t layer, size_t *blocks_out)
{
    size_t readable = 0;
    int64_t deadline_ns = hx_call_step_deadline(cursor->call);
    hx_status status;
    while ((status = hx_lease_wait_layer(window->lease, layer, next_step(deadline_ns), &readable)) == HX_TIMEOUT &&
           hx_now_ns() < deadline_ns)
        HX_TRY(hx_call_pause(cursor->call, 0));
    HX_TRY(status);
    if (readable < hx_lease_blocks(window->lease)) {
        cursor->sound_end = HX_MIN(cursor->sound_end, window->first_block + (uint32_t)readable);
        cursor->cached_end = HX_MIN(cursor->cached_end, cursor->sound_end);
    }
    *blocks_out = HX_MIN(readable, cursor->sound_end - window->first_block);
    return HX_OK;
}

bool hx_window_has(const hx_window *window, uint32_t layer)
{
    size_t readable;
    return hx_lease_wait_layer(window->lease, layer, 0, &readable) == HX_OK;
}
