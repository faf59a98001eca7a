#include "cluster/data/fetch.h"

#include "base/copy.h"
#include "kvstore/read_cursor.h"
#include "rpc/dataplane/client/get_reader.h"
#include "rpc/dataplane/convert.h"

/* docs/guides/pool.md states these. Bytes may have to come from a disk. */
enum { LOOKUP_SHARES = 4, BYTES_SHARES = 2, MIN_PATIENCE_MS = 100 };

int64_t hx_fetch_patience_ms(const hx_node *node, const hx_chain *chain, hx_fetch_kind kind)
{
    int64_t timeout_ms = hx_chain_is_named(chain) ? 0 : hx_chain_timeout_ms(chain);
    int64_t patience_ms = HX_MAX(timeout_ms / (kind == HX_FETCH_BYTES ? BYTES_SHARES : LOOKUP_SHARES), MIN_PATIENCE_MS);
    return timeout_ms && patience_ms < node->timeout_ms ? patience_ms : 0;
}

static hx_range rest_of(const hx_fetch *fetch)
{
    return (hx_range){fetch->blocks.first + (uint32_t)fetch->found, fetch->blocks.count - (uint32_t)fetch->found};
}

static size_t row_bytes(const hx_fetch *fetch)
{
    return fetch->heads.count * fetch->head_bytes;
}

/* Takes the bytes that follow the first `filled` of all rows. */
static void place(const hx_fetch *fetch, size_t filled, hx_span rows)
{
    size_t row = row_bytes(fetch);
    while (rows.size) {
        size_t nth = filled / row, block = nth / fetch->layers.count, layer = nth % fetch->layers.count;
        size_t adjacent = fetch->layer_stride == row ? fetch->layers.count - layer : 1;
        size_t size = HX_MIN(rows.size, adjacent * row - filled % row);
        hx_copy_streaming(fetch->first_row + block * fetch->block_stride + layer * fetch->layer_stride + filled % row,
                          rows.bytes, size);
        rows = (hx_span){rows.bytes + size, rows.size - size};
        filled += size;
    }
}

static bool has_groups(const hx_fetch *fetch)
{
    return fetch->shard->run.group != NULL;
}

/* A lookup counts from the shard's first block, and a prefetch from the first that was asked for. */
static void count(hx_fetch *fetch, uint64_t blocks)
{
    hx_range rest = rest_of(fetch);
    blocks -= fetch->kind == HX_FETCH_LOOKUP ? HX_MIN(blocks, rest.first) : 0;
    fetch->found += HX_MIN(blocks, rest.count);
}

/* ---- This node's share. Its bytes are copied, since a reader may hold them while it waits for room in DRAM. */

static hx_status copy_windows(hx_fetch *fetch, hx_read_cursor *cursor)
{
    for (;;) {
        int64_t deadline_ns = hx_deadline_in_ms(fetch->source->node->timeout_ms);
        hx_read_window window;
        size_t blocks = 0;
        HX_TRY(hx_read_cursor_next(cursor, fetch->layers.first, deadline_ns, &window));
        if (!window.lease)
            return HX_OK;
        hx_status status =
            hx_read_cursor_wait(cursor, &window, fetch->layers.first + fetch->layers.count - 1, deadline_ns, &blocks);
        for (size_t i = 0; i < blocks; i++, fetch->found++) {
            for (uint32_t nth = 0; nth < fetch->layers.count; nth++) {
                hx_scatter layer = hx_lease_layers(window.lease, i, (hx_range){fetch->layers.first + nth, 1});
                hx_scatter row = hx_scatter_part(layer, fetch->heads.first * fetch->head_bytes, row_bytes(fetch));
                size_t filled = (fetch->found * fetch->layers.count + nth) * row_bytes(fetch);
                for (struct iovec range; hx_scatter_next(&row, &range); filled += range.iov_len)
                    place(fetch, filled, (hx_span){range.iov_base, range.iov_len});
            }
        }
        hx_lease_release(window.lease);
        HX_TRY(status);
    }
}

static hx_status copy_own(hx_fetch *fetch, const hx_chain *shard)
{
    hx_read_cursor cursor;
    hx_chain_begin_get(shard, fetch->blocks, &(hx_slice){fetch->layers, fetch->heads});
    hx_read_cursor_start(&cursor, &(hx_read_options){shard, rest_of(fetch), fetch->layers, .windows = 1});
    hx_status status = copy_windows(fetch, &cursor);
    hx_read_cursor_end(&cursor);
    return status;
}

static hx_status ask_own(hx_fetch *fetch)
{
    hx_store *store = fetch->source->node->store;
    hx_chain *shard;
    if (!*fetch->shard->chain.context)
        HX_TRY(hx_store_await_deletes(store, fetch->shard->tenant, 0));
    HX_TRY(hx_chain_read(store, fetch->shard->tenant, &fetch->shard->chain, &shard));
    hx_match match = hx_chain_lookup(shard);
    hx_status status = HX_OK;
    if (fetch->kind == HX_FETCH_PREFETCH)
        status = hx_chain_prefetch(shard, rest_of(fetch), &match);
    if (fetch->kind != HX_FETCH_BYTES)
        count(fetch, match.blocks);
    else if (match.blocks > fetch->blocks.first || has_groups(fetch))
        status = copy_own(fetch, shard);
    hx_chain_free(shard);
    return status;
}

/* ---- Other members */

static hx_status receive_count(hx_fetch *fetch, hx_call *call)
{
    Helixkv__V1__LookupRequest lookup = HELIXKV__V1__LOOKUP_REQUEST__INIT;
    Helixkv__V1__PrefetchRequest prefetch = HELIXKV__V1__PREFETCH_REQUEST__INIT;
    lookup.chain = prefetch.chain = &fetch->shard->chain;
    prefetch.first_block = rest_of(fetch).first;
    prefetch.blocks = rest_of(fetch).count;
    bool ahead = fetch->kind == HX_FETCH_PREFETCH;
    ProtobufCMessage *response;
    HX_TRY(hx_message_send_last(call, ahead ? &prefetch.base : &lookup.base));
    HX_TRY(hx_peer_receive_result(
        call, ahead ? &helixkv__v1__prefetch_response__descriptor : &helixkv__v1__lookup_response__descriptor,
        (void *)&response));
    const Helixkv__V1__LookupResponse *match =
        ahead ? ((Helixkv__V1__PrefetchResponse *)response)->match : (Helixkv__V1__LookupResponse *)response;
    count(fetch, match ? match->matched_tokens / fetch->block_tokens : 0);
    hx_message_free(response);
    return HX_OK;
}

static hx_status check_shape(void *context, const hx_get_shape *announced)
{
    const hx_fetch *fetch = context;
    bool same = announced->layers == fetch->layers.count && announced->row_bytes == row_bytes(fetch);
    return same ? HX_OK : HX_FAIL(HX_IO, "its blocks have another size");
}

/* `offset` counts from the blocks that earlier members gave. */
static hx_status write_rows(void *context, uint64_t offset, hx_span rows)
{
    const hx_fetch *fetch = context;
    place(fetch, fetch->found * fetch->layers.count * row_bytes(fetch) + offset, rows);
    return HX_OK;
}

/* The whole blocks of a call that breaks are kept. */
static hx_status receive_bytes(hx_fetch *fetch, hx_call *call)
{
    Helixkv__V1__Part part = HELIXKV__V1__PART__INIT;
    part.first_block = rest_of(fetch).first;
    part.blocks = rest_of(fetch).count;
    part.first_layer = fetch->layers.first;
    part.layers = fetch->layers.count;
    part.first_head = fetch->heads.first;
    part.heads = fetch->heads.count;
    Helixkv__V1__GetRequest request = HELIXKV__V1__GET_REQUEST__INIT;
    request.chain = &fetch->shard->chain;
    request.part = &part;
    request.checked = true;
    hx_get_reader reader = {.part = part, .target = {check_shape, write_rows, .context = fetch}};
    hx_get_reader_set_shape(&reader,
                            &(hx_get_shape){part.blocks, part.layers, row_bytes(fetch), fetch->block_tokens, {0}});
    hx_status status = hx_message_send_last(call, &request.base);
    if (status == HX_OK)
        status = hx_get_reader_read(&reader, &(hx_get_source){.call = call});
    if (reader.damaged) {
        fetch->source->checksum_failures++;
        status = HX_FAIL(HX_UNAVAILABLE, "bytes were damaged on their way from there");
    }
    size_t slice_bytes = row_bytes(fetch) * fetch->layers.count, blocks = reader.delivered / slice_bytes;
    fetch->found += blocks;
    fetch->source->hit_blocks += blocks;
    fetch->source->hit_bytes += blocks * slice_bytes;
    return status == HX_CORRUPT ? HX_OK : status; /* it lacks some of a named shard */
}

static hx_status ask_peer(hx_fetch *fetch, hx_peer *peer)
{
    static const char *const methods[] = {[HX_FETCH_BYTES] = HX_STORE_METHOD("Get"),
                                          [HX_FETCH_LOOKUP] = HX_STORE_METHOD("Lookup"),
                                          [HX_FETCH_PREFETCH] = HX_STORE_METHOD("Prefetch")};
    if (fetch->patience_ms && peer->late)
        return HX_OK;
    hx_call *call;
    HX_TRY(hx_call_start(peer->channel, methods[fetch->kind], INT64_MAX, &fetch->canceller, &call));
    if (fetch->kind == HX_FETCH_BYTES)
        hx_call_choose_transport(
            call, &(hx_data_plan){.bytes = row_bytes(fetch) * fetch->layers.count * rest_of(fetch).count});
    if (fetch->patience_ms)
        hx_call_limit_stall(call, fetch->patience_ms);
    hx_status status = fetch->kind == HX_FETCH_BYTES ? receive_bytes(fetch, call) : receive_count(fetch, call);
    hx_call_free(call);
    if (fetch->patience_ms && hx_peer_note_lateness(peer, status))
        return status;
    return hx_peer_note_result(peer, status, INT64_MAX);
}

static void note(hx_fetch *fetch, hx_status status)
{
    if (status != HX_OK)
        hx_error_save(&fetch->failure, status);
}

static bool wants_more(const hx_fetch *fetch)
{
    return rest_of(fetch).count && fetch->failure.status != HX_CANCELLED;
}

static void ask_each_member(hx_fetch *fetch)
{
    if (fetch->source->node->disk_bytes)
        note(fetch, ask_own(fetch));
    if (!wants_more(fetch))
        return;
    hx_view *taken = hx_view_take(fetch->source->members);
    const hx_view *view = hx_view_for(taken, has_groups(fetch));
    uint32_t candidates[HX_MAX_MEMBERS];
    size_t candidate_count = hx_shard_candidates(view, &fetch->place, *fetch->shard->chain.context, candidates);
    for (size_t i = 0; i < candidate_count && wants_more(fetch); i++)
        if (candidates[i] != view->self)
            note(fetch, ask_peer(fetch, view->members[candidates[i]].peer));
    hx_view_release(taken);
}

/* A member may lack any of a window's blocks and have the next, so one that was asked before may have more now. */
void hx_fetch_run(hx_fetch *fetch)
{
    size_t found_before;
    do {
        found_before = fetch->found;
        ask_each_member(fetch);
    } while (has_groups(fetch) && fetch->found > found_before && wants_more(fetch));
}
