#include "cluster/data/member_read.h"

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

static hx_range rest_of(const hx_member_read *read)
{
    return (hx_range){read->blocks.first + read->found, read->blocks.count - read->found};
}

static size_t row_bytes(const hx_member_read *read)
{
    return read->heads.count * read->head_bytes;
}

static uint32_t slot_of(const hx_member_read *read, size_t nth)
{
    return read->slots ? read->slots[nth] : (uint32_t)nth;
}

/* Until `found` blocks have arrived. */
static void announce(hx_member_read *read, size_t found)
{
    for (; read->found < found; read->found++)
        if (read->on_arrival)
            read->on_arrival(read->context, slot_of(read, read->found));
}

/* Where the bytes that follow the first `filled` of all rows go: as many of `most` as lie side by side. */
static struct iovec find_place(const hx_member_read *read, size_t filled, size_t most)
{
    size_t row = row_bytes(read), slice_bytes = row * read->layers.count;
    size_t block = filled / slice_bytes, layer = filled % slice_bytes / row;
    size_t size = read->layer_stride == row ? slice_bytes - filled % slice_bytes : row - filled % row;
    bool blocks_join = read->layer_stride == row && read->slot_stride == slice_bytes;
    for (size_t next = block + 1; blocks_join && size < most && slot_of(read, next) == slot_of(read, next - 1) + 1;
         next++)
        size += slice_bytes;
    char *start =
        read->first_row + slot_of(read, block) * read->slot_stride + layer * read->layer_stride + filled % row;
    return (struct iovec){start, HX_MIN(size, most)};
}

static void place(const hx_member_read *read, size_t filled, hx_span rows)
{
    for (size_t done = 0; done < rows.size;) {
        struct iovec range = find_place(read, filled + done, rows.size - done);
        hx_copy_streaming(range.iov_base, rows.bytes + done, range.iov_len);
        done += range.iov_len;
    }
}

static bool has_groups(const hx_member_read *read)
{
    return read->shard->run->group != NULL;
}

/* A lookup counts from the shard's first block, and a prefetch from the first that was asked for. */
static void count(hx_member_read *read, uint64_t blocks)
{
    hx_range rest = rest_of(read);
    blocks -= read->kind == HX_FETCH_LOOKUP ? HX_MIN(blocks, rest.first) : 0;
    announce(read, read->found + HX_MIN(blocks, rest.count));
}

/* ---- This node's share. Its bytes are copied, since a reader may hold them while it waits for room in DRAM. */

static hx_status copy_windows(hx_member_read *read, hx_read_cursor *cursor)
{
    for (;;) {
        int64_t deadline_ns = hx_deadline_in_ms(read->source->node->timeout_ms);
        hx_read_window window;
        size_t blocks = 0;
        HX_TRY(hx_canceller_pause(read->canceller, 0));
        HX_TRY(hx_read_cursor_next(cursor, read->layers.first, deadline_ns, &window));
        if (!window.lease)
            return HX_OK;
        hx_status status =
            hx_read_cursor_wait(cursor, &window, read->layers.first + read->layers.count - 1, deadline_ns, &blocks);
        for (size_t i = 0; i < blocks; i++, announce(read, read->found + 1)) {
            for (uint32_t nth = 0; nth < read->layers.count; nth++) {
                hx_scatter layer = hx_lease_layers(window.lease, i, (hx_range){read->layers.first + nth, 1});
                hx_scatter row = hx_scatter_part(layer, read->heads.first * read->head_bytes, row_bytes(read));
                size_t filled = ((size_t)read->found * read->layers.count + nth) * row_bytes(read);
                for (struct iovec range; hx_scatter_next(&row, &range); filled += range.iov_len)
                    place(read, filled, (hx_span){range.iov_base, range.iov_len});
            }
        }
        hx_lease_release(window.lease);
        HX_TRY(status);
    }
}

static hx_status copy_own(hx_member_read *read, const hx_chain *shard)
{
    hx_read_cursor cursor;
    hx_chain_begin_get(shard, read->blocks, &(hx_slice){read->layers, read->heads});
    hx_read_cursor_start(&cursor, &(hx_read_options){shard, rest_of(read), read->layers, .windows = 1});
    hx_status status = copy_windows(read, &cursor);
    hx_read_cursor_end(&cursor);
    return status;
}

static hx_status ask_own(hx_member_read *read)
{
    hx_store *store = read->source->node->store;
    hx_chain *shard;
    if (!*read->shard->context)
        HX_TRY(hx_store_await_deletes(store, read->shard->run->tenant, 0));
    HX_TRY(hx_chain_read(store, read->shard->run->tenant, read->shard, &shard));
    hx_match match = hx_chain_lookup(shard);
    hx_status status = HX_OK;
    if (read->kind == HX_FETCH_PREFETCH)
        status = hx_chain_prefetch(shard, rest_of(read), &match);
    if (read->kind != HX_FETCH_BYTES)
        count(read, match.blocks);
    else if (match.blocks > read->blocks.first || has_groups(read))
        status = copy_own(read, shard);
    hx_chain_free(shard);
    return status;
}

/* ---- Other members */

static hx_status receive_count(hx_member_read *read, hx_call *call)
{
    Helixkv__V1__LookupRequest lookup = HELIXKV__V1__LOOKUP_REQUEST__INIT;
    Helixkv__V1__PrefetchRequest prefetch = HELIXKV__V1__PREFETCH_REQUEST__INIT;
    lookup.chain = prefetch.chain = (Helixkv__V1__Chain *)read->shard;
    prefetch.first_block = rest_of(read).first;
    prefetch.blocks = rest_of(read).count;
    bool ahead = read->kind == HX_FETCH_PREFETCH;
    ProtobufCMessage *response;
    HX_TRY(hx_message_send_last(call, ahead ? &prefetch.base : &lookup.base));
    HX_TRY(hx_peer_receive_result(
        call, ahead ? &helixkv__v1__prefetch_response__descriptor : &helixkv__v1__lookup_response__descriptor,
        (void *)&response));
    const Helixkv__V1__LookupResponse *match =
        ahead ? ((Helixkv__V1__PrefetchResponse *)response)->match : (Helixkv__V1__LookupResponse *)response;
    count(read, match ? match->matched_tokens / read->block_tokens : 0);
    hx_message_free(response);
    return HX_OK;
}

typedef struct get_call {
    hx_member_read *read;
    size_t earlier_bytes; /* that other members gave */
} get_call;

static hx_status check_shape(void *context, const hx_get_shape *announced)
{
    const hx_member_read *read = ((get_call *)context)->read;
    bool same = announced->layers == read->layers.count && announced->row_bytes == row_bytes(read);
    return same ? HX_OK : HX_FAIL(HX_IO, "its blocks have another size");
}

static void note_delivery(void *context, uint64_t end)
{
    const get_call *own = context;
    hx_member_read *read = own->read;
    size_t slice_bytes = read->layers.count * row_bytes(read);
    size_t arrived = (own->earlier_bytes + end) / slice_bytes - read->found;
    if (!arrived)
        return;
    read->source->hit_blocks += arrived;
    read->source->hit_bytes += arrived * slice_bytes;
    announce(read, read->found + arrived);
}

static hx_status write_rows(void *context, uint64_t offset, hx_span rows)
{
    const get_call *own = context;
    place(own->read, own->earlier_bytes + offset, rows);
    note_delivery(context, offset + rows.size);
    return HX_OK;
}

static void *offer_place(void *context, uint64_t offset, size_t size)
{
    const get_call *own = context;
    struct iovec range = find_place(own->read, own->earlier_bytes + offset, size);
    return range.iov_len == size ? range.iov_base : NULL;
}

/* The whole blocks of a call that breaks are kept. */
static hx_status receive_bytes(hx_member_read *read, hx_call *call)
{
    Helixkv__V1__Part part = HELIXKV__V1__PART__INIT;
    part.first_block = rest_of(read).first;
    part.blocks = rest_of(read).count;
    part.first_layer = read->layers.first;
    part.layers = read->layers.count;
    part.first_head = read->heads.first;
    part.heads = read->heads.count;
    Helixkv__V1__GetRequest request = HELIXKV__V1__GET_REQUEST__INIT;
    request.chain = (Helixkv__V1__Chain *)read->shard;
    request.part = &part;
    request.checked = true;
    get_call own = {read, row_bytes(read) * read->layers.count * read->found};
    hx_get_reader reader = {
        .part = part,
        .target = {check_shape, write_rows, .context = &own, .place = offer_place, .placed = note_delivery}};
    hx_get_reader_set_shape(&reader,
                            &(hx_get_shape){part.blocks, part.layers, row_bytes(read), read->block_tokens, {0}});
    hx_call_choose_transport(call, &(hx_data_plan){.bytes = part.blocks * row_bytes(read) * part.layers});
    hx_status status = hx_message_send_last(call, &request.base);
    if (status == HX_OK)
        status = hx_get_reader_read(&reader, &(hx_get_source){.call = call});
    if (reader.damaged) {
        read->source->checksum_failures++;
        status = HX_FAIL(HX_UNAVAILABLE, "bytes were damaged on their way from there");
    }
    return status == HX_CORRUPT ? HX_OK : status; /* it lacks some of a named shard */
}

static hx_status ask_peer(hx_member_read *read, hx_peer *peer)
{
    static const char *const methods[] = {[HX_FETCH_BYTES] = HX_STORE_METHOD("Get"),
                                          [HX_FETCH_LOOKUP] = HX_STORE_METHOD("Lookup"),
                                          [HX_FETCH_PREFETCH] = HX_STORE_METHOD("Prefetch")};
    if (read->patience_ms && peer->late)
        return HX_FAIL(HX_TIMEOUT, "the member at %s is late", peer->address.text);
    hx_call *call;
    HX_TRY(hx_call_start(peer->channel, methods[read->kind], INT64_MAX, read->canceller, &call));
    if (read->patience_ms)
        hx_call_limit_stall(call, read->patience_ms);
    hx_status status = read->kind == HX_FETCH_BYTES ? receive_bytes(read, call) : receive_count(read, call);
    hx_call_free(call);
    if (read->patience_ms && hx_peer_note_lateness(peer, status))
        return status;
    return hx_peer_note_result(peer, status, INT64_MAX);
}

hx_status hx_member_read_from(hx_member_read *read, hx_peer *peer)
{
    return peer ? ask_peer(read, peer) : ask_own(read);
}
