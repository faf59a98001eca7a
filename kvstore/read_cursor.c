#include "kvstore/read_cursor.h"

#include <assert.h>
#include <string.h>

void hx_read_cursor_start(hx_read_cursor *cursor, const hx_read_options *options)
{
    cursor->options = *options;
    cursor->options.pass_layers = options->pass_layers ? options->pass_layers : options->layers.count;
    cursor->options.windows = options->windows ? options->windows : hx_chain_windows(options->chain);
    cursor->options.max_window_blocks = options->max_window_blocks ? options->max_window_blocks : UINT32_MAX;
    assert(cursor->options.windows <= HX_MAX_READ_WINDOWS);
    cursor->next_block = options->blocks.first;
    cursor->next_layer = options->layers.first;
    cursor->cached_end = cursor->intact_end = options->blocks.first + options->blocks.count;
    cursor->ahead_count = 0;
}

/* Releases the windows that start at this block or later. */
static void drop_from(hx_read_cursor *cursor, uint32_t block)
{
    size_t kept = 0;
    for (size_t i = 0; i < cursor->ahead_count; i++) {
        if (cursor->ahead[i].blocks.first < block) {
            cursor->ahead[kept++] = cursor->ahead[i];
            continue;
        }
        hx_lease_release(cursor->ahead[i].lease);
        if (cursor->options.leases)
            --*cursor->options.leases;
    }
    cursor->ahead_count = kept;
}

void hx_read_cursor_end(hx_read_cursor *cursor)
{
    drop_from(cursor, 0);
}

static bool is_skipped(const hx_read_options *options, uint32_t block)
{
    return options->skips && options->skips(options->context, block);
}

/* Moves on to the next block to lease, which may be in the next pass. False once all are leased. */
static bool seek(hx_read_cursor *cursor)
{
    const hx_read_options *options = &cursor->options;
    while (cursor->next_layer < options->layers.first + options->layers.count) {
        while (cursor->next_block < cursor->cached_end && is_skipped(options, cursor->next_block))
            cursor->next_block++;
        if (cursor->next_block < cursor->cached_end)
            return true;
        cursor->next_block = options->blocks.first;
        cursor->next_layer += options->pass_layers;
    }
    return false;
}

static hx_status lease_window(hx_read_cursor *cursor, int64_t deadline_ns)
{
    const hx_read_options *options = &cursor->options;
    uint32_t most = HX_MIN(cursor->cached_end - cursor->next_block, options->max_window_blocks);
    hx_range blocks = {cursor->next_block, options->skips ? 1 : most};
    while (blocks.count < most && !is_skipped(options, blocks.first + blocks.count))
        blocks.count++;
    hx_lease *lease;
    uint32_t layers_left = options->layers.first + options->layers.count - cursor->next_layer;
    hx_range layers = {cursor->next_layer, HX_MIN(options->pass_layers, layers_left)};
    HX_TRY(options->waits_for_room && deadline_ns
               ? hx_lease_await_window(options->chain, blocks, layers, deadline_ns, &lease)
               : hx_lease_start_window(options->chain, blocks, layers, deadline_ns, &lease));
    blocks.count = (uint32_t)hx_lease_blocks(lease);
    if (!blocks.count) {
        hx_lease_release(lease);
        cursor->cached_end = blocks.first;
        return HX_OK;
    }
    if (options->leases)
        ++*options->leases;
    cursor->ahead[cursor->ahead_count++] = (hx_read_window){lease, blocks, cursor->next_layer};
    cursor->next_block += blocks.count;
    return HX_OK;
}

/* Only a cursor that holds no lease may wait for room, so cursors never wait for each other in a circle. */
static hx_status lease_first(hx_read_cursor *cursor, int64_t deadline_ns)
{
    while (!cursor->ahead_count && seek(cursor))
        HX_TRY(lease_window(cursor, deadline_ns));
    return HX_OK;
}

/* A failure that lasts is reported when its window is the first. */
static void lease_ahead(hx_read_cursor *cursor, size_t windows)
{
    size_t shares = 0, counted = 0;
    do {
        while (counted < cursor->ahead_count)
            shares += hx_lease_window_shares(cursor->ahead[counted++].lease);
    } while (shares < windows * HX_WINDOW_SHARES && cursor->ahead_count < HX_MAX_READ_WINDOWS && seek(cursor) &&
             lease_window(cursor, 0) == HX_OK);
}

hx_status hx_read_cursor_next(hx_read_cursor *cursor, uint32_t first_layer, int64_t deadline_ns,
                              hx_read_window *window_out)
{
    drop_from(cursor, cursor->intact_end);
    HX_TRY(lease_first(cursor, deadline_ns));
    lease_ahead(cursor, cursor->options.windows);
    *window_out = (hx_read_window){0};
    if (cursor->ahead_count && cursor->ahead[0].first_layer == first_layer) {
        *window_out = cursor->ahead[0];
        memmove(cursor->ahead, cursor->ahead + 1, --cursor->ahead_count * sizeof *cursor->ahead);
    }
    return HX_OK;
}

hx_status hx_read_cursor_wait(hx_read_cursor *cursor, const hx_read_window *window, uint32_t layer, int64_t deadline_ns,
                              size_t *blocks_out)
{
    size_t readable;
    HX_TRY(hx_lease_wait_layer(window->lease, layer, deadline_ns, &readable));
    if (readable < window->blocks.count) {
        cursor->intact_end = HX_MIN(cursor->intact_end, window->blocks.first + (uint32_t)readable);
        cursor->cached_end = HX_MIN(cursor->cached_end, cursor->intact_end);
    }
    *blocks_out = HX_MIN(readable, cursor->intact_end - window->blocks.first);
    return HX_OK;
}

void hx_read_cursor_refill(hx_read_cursor *cursor)
{
    lease_ahead(cursor, cursor->options.windows - 1);
}

size_t hx_read_cursor_blocks_ahead(const hx_read_cursor *cursor)
{
    size_t blocks = 0;
    for (size_t i = 0; i < cursor->ahead_count; i++)
        blocks += cursor->ahead[i].blocks.count;
    return blocks;
}
