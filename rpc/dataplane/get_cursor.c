#include "rpc/dataplane/get_cursor.h"

#include "base/clock.h"
#include "base/error.h"

#include <stdlib.h>

static void end_window(hx_refcount *refs)
{
    hx_get_window *ended = HX_CONTAINER(refs, hx_get_window, refs);
    hx_counter *leases = ended->leases;
    hx_lease_release(ended->read.lease);
    free(ended);
    --*leases;
}

void hx_get_cursor_start(hx_get_cursor *cursor, hx_call *call, const hx_chain *chain, hx_range blocks, hx_range layers,
                         uint32_t pass_layers, hx_counter *leases)
{
    cursor->call = call;
    hx_read_cursor_start(&cursor->read, &(hx_read_options){chain, blocks, layers, pass_layers, .waits_for_room = true,
                                                           .leases = leases});
}

void hx_get_cursor_end(hx_get_cursor *cursor)
{
    hx_read_cursor_end(&cursor->read);
}

hx_status hx_get_cursor_next(hx_get_cursor *cursor, uint32_t first_layer, int64_t deadline_ns,
                             hx_get_window **window_out)
{
    const hx_read_options *options = &cursor->read.options;
    hx_get_window *window = malloc(sizeof *window);
    if (!window)
        return HX_OUT_OF_MEMORY();
    *window = (hx_get_window){.refs = {1, end_window}, .leases = options->leases};
    hx_status status = hx_read_cursor_next(&cursor->read, first_layer, deadline_ns, &window->read);
    if (status == HX_OK) {
        size_t blocks = window->read.blocks.count + hx_read_cursor_blocks_ahead(&cursor->read);
        hx_call_note_dram(cursor->call, blocks * hx_spec_block_bytes(hx_chain_spec(options->chain)));
    }
    *window_out = window->read.lease ? window : NULL;
    if (!*window_out)
        free(window);
    if (status == HX_BUSY && hx_now_ns() >= deadline_ns)
        return HX_FAIL(HX_BUSY, "busy: other calls hold all of the server's DRAM; try again, or raise its --dram");
    return status;
}

hx_status hx_get_cursor_wait(hx_get_cursor *cursor, const hx_get_window *window, uint32_t layer, size_t *blocks_out)
{
    return hx_read_cursor_wait(&cursor->read, &window->read, layer, hx_call_step_deadline(cursor->call), blocks_out);
}

bool hx_get_window_has(const hx_get_window *window, uint32_t layer)
{
    size_t readable;
    return hx_lease_wait_layer(window->read.lease, layer, 0, &readable) == HX_OK;
}
