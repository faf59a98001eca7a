#include "kvstore/remote_prefix.h"

#include "base/thread.h"
#include "kvstore/read_cursor.h"
#include "kvstore/transfer/load.h"
#include "kvstore/transfer/remote.h"
#include "tiers/common/completion.h"

#include <stdlib.h>

/* How often a wait looks whether the sequence still wants the blocks. */
enum { CHECK_MS = 10 };

typedef struct streamed_prefix {
    hx_remote_prefix base;
    hx_chain *chain;
    hx_read_target target;
    int64_t patience_ms;
    bool has_thread;
    pthread_t thread;

    /* The thread's */
    hx_load *load;
    hx_range blocks;
    uint32_t intact; /* the leading ones that have every layer so far */
    int64_t deadline_ns;
    hx_read_cursor cursor;
} streamed_prefix;

/* The load's own pin is the last once the sequence has let go. */
static bool is_wanted(const streamed_prefix *own)
{
    hx_lock_acquire(hx_chain_lock(own->chain));
    bool is_held = own->load->moves->to->pins > 1;
    hx_lock_release(hx_chain_lock(own->chain));
    return is_held && hx_now_ns() < own->deadline_ns;
}

static void keep_first(streamed_prefix *own, uint32_t blocks)
{
    hx_lock *lock = hx_chain_lock(own->chain);
    hx_lock_acquire(lock);
    for (; own->intact > blocks; hx_lock_yield(lock))
        hx_load_fail(own->load, &own->load->moves[--own->intact]);
    hx_lock_release(lock);
}

static hx_status copy_window(const streamed_prefix *own, const hx_read_window *window, size_t count)
{
    hx_layer_copy *copies = malloc(count * sizeof *copies + 1);
    if (!copies)
        return HX_OUT_OF_MEMORY();
    const hx_move *moves = own->load->moves + (window->blocks.first - own->blocks.first);
    for (size_t i = 0; i < count; i++)
        copies[i] = (hx_layer_copy){moves[i].to, window->first_layer, hx_lease_block(window->lease, i)};
    hx_waiter waiter = HX_WAITER_INIT;
    hx_copy_layers(own->load->transfers, HX_WRITE, copies, count, hx_waiter_done, hx_waiter_add(&waiter));
    free(copies);
    hx_status status = hx_waiter_wait(&waiter);
    hx_lock_acquire(hx_chain_lock(own->chain));
    hx_load_note_copy(own->load, status);
    hx_lock_release(hx_chain_lock(own->chain));
    return status;
}

/* `*count_out` is 0 at the end of the layer. */
static hx_status load_window(streamed_prefix *own, uint32_t layer, size_t *count_out)
{
    hx_read_window window = {0};
    hx_status status = HX_BUSY;
    while (status == HX_BUSY && is_wanted(own))
        status = hx_read_cursor_next(&own->cursor, layer, hx_deadline_in_ms(CHECK_MS), &window);
    *count_out = 0;
    if (status != HX_OK || !window.lease)
        return status;
    do
        status = hx_read_cursor_wait(&own->cursor, &window, layer, hx_deadline_in_ms(CHECK_MS), count_out);
    while (status == HX_TIMEOUT && is_wanted(own));
    if (status == HX_OK)
        status = copy_window(own, &window, *count_out);
    hx_lease_release(window.lease);
    return status;
}

static void *run_load(void *argument)
{
    streamed_prefix *own = argument;
    uint32_t layers = hx_chain_spec(own->chain)->layers;
    hx_read_cursor_start(
        &own->cursor,
        &(hx_read_options){own->chain, own->blocks, {0, layers}, .pass_layers = 1, .waits_for_room = true});
    for (uint32_t layer = 0; layer < layers && own->intact; layer++) {
        size_t arrived = 0, count = 0;
        hx_status status;
        while ((status = load_window(own, layer, &count)) == HX_OK && count)
            arrived += count;
        keep_first(own, status == HX_OK ? (uint32_t)arrived : 0);
        hx_load_layers_ready(own->load, (hx_range){layer, 1}, own->blocks.count);
    }
    hx_read_cursor_end(&own->cursor);
    hx_lock_acquire(hx_chain_lock(own->chain));
    hx_load_release(own->load);
    hx_lock_release(hx_chain_lock(own->chain));
    return NULL;
}

static void join_thread(streamed_prefix *own)
{
    if (own->has_thread)
        pthread_join(own->thread, NULL);
    own->has_thread = false;
}

static hx_status start(hx_remote_prefix *prefix, hx_load *load, size_t first_block)
{
    streamed_prefix *own = (streamed_prefix *)prefix;
    join_thread(own);
    own->load = load;
    own->blocks = (hx_range){(uint32_t)first_block, (uint32_t)load->count};
    own->intact = own->blocks.count;
    own->deadline_ns = hx_deadline_in_ms(own->patience_ms);
    HX_TRY(hx_thread_start("pool load", run_load, own, &own->thread));
    own->has_thread = true;
    return HX_OK;
}

static void release(hx_remote_prefix *prefix)
{
    streamed_prefix *own = (streamed_prefix *)prefix;
    join_thread(own);
    hx_chain_free(own->chain);
    free(own);
}

hx_status hx_remote_prefix_open(hx_chain *chain, size_t blocks, int64_t patience_ms, hx_remote_prefix **prefix_out)
{
    streamed_prefix *own = malloc(sizeof *own);
    if (!own)
        return HX_OUT_OF_MEMORY();
    *own = (streamed_prefix){{blocks, start, release}, chain, hx_chain_target(chain), .patience_ms = patience_ms};
    hx_chain_set_target(chain, &own->target); /* or they would be noted as blocks that this store now has */
    *prefix_out = &own->base;
    return HX_OK;
}
