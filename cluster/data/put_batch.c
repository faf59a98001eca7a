#include "cluster/data/put_batch.h"

#include "cluster/data/shard_placement.h"

/* A set of them is the bits of a word. */
enum { MAX_OWNERS = 32 };

typedef struct owner_call {
    hx_call *call; /* NULL once it has failed */
    uint32_t blocks;
    uint64_t missing_bytes;
    int64_t sent_ns;
} owner_call;

struct hx_put_batch {
    hx_put_route *route;
    hx_range blocks;
    uint64_t sent_bytes;
    uint32_t owner_count;
    hx_peer *peers[MAX_OWNERS];
    owner_call calls[MAX_OWNERS];
    bool is_opaque;
    uint32_t owners[]; /* a set for each opaque block, or else one for all */
};

/* Ends the owner's part if its call has failed. */
static void check(hx_put_batch *batch, uint32_t owner, hx_status status)
{
    hx_put_route *route = batch->route;
    if (status == HX_OK)
        return;
    hx_error_save(&route->failure, hx_peer_note_result(batch->peers[owner], status, route->options.deadline_ns));
    if (batch->calls[owner].call)
        hx_call_free(batch->calls[owner].call);
    batch->calls[owner].call = NULL;
}

/* ---- Starting */

static uint32_t add_owners(hx_put_batch *batch, hx_owners owners, uint32_t blocks)
{
    const hx_put_route *route = batch->route;
    uint32_t set = 0;
    for (uint32_t i = 0; i < owners.count; i++) {
        hx_peer *peer = route->view->members[owners.members[i]].peer;
        uint32_t owner = 0;
        while (owner < batch->owner_count && batch->peers[owner] != peer)
            owner++;
        batch->owner_count = HX_MAX(batch->owner_count, owner + 1);
        batch->peers[owner] = peer;
        batch->calls[owner].blocks += blocks;
        set |= 1U << owner;
    }
    return set;
}

/* `first_block` counts from the first that the chain's message has. */
static void start_call(hx_put_batch *batch, uint32_t owner, Helixkv__V1__Chain *chain, uint32_t first_block)
{
    const hx_put_route *route = batch->route;
    const hx_slice *slice = route->options.slice;
    owner_call *own = &batch->calls[owner];
    Helixkv__V1__Part part = HELIXKV__V1__PART__INIT;
    if (slice)
        part = (Helixkv__V1__Part){part.base, .first_layer = slice->layers.first, .layers = slice->layers.count,
                                   .first_head = slice->heads.first, .heads = slice->heads.count};
    part.first_block = route->block_bytes ? first_block : first_block + own->blocks;
    Helixkv__V1__PutRequest request = HELIXKV__V1__PUT_REQUEST__INIT;
    request.chain = chain;
    request.part = &part;
    request.total_bytes = own->missing_bytes = own->blocks * route->block_bytes;
    request.durable = route->options.durable;
    request.write_id = route->options.write_id;
    own->blocks += first_block;
    own->sent_ns = hx_now_ns();
    hx_status status = hx_call_start(batch->peers[owner]->put_channel, HX_STORE_METHOD("Put"),
                                     route->options.deadline_ns, route->copier->source->node->stopping, &own->call);
    if (status == HX_OK) {
        /* A connection to this node itself needs no stripes. */
        hx_data_plan plan = {.sends = true,
                             .bytes = request.total_bytes,
                             .is_pipelined = route->is_long,
                             .is_parallel = batch->peers[owner]->id == route->copier->source->node->id};
        hx_call_choose_transport(own->call, &plan);
        status = (own->missing_bytes ? hx_message_send : hx_message_send_last)(own->call, &request.base);
    }
    check(batch, owner, status);
}

static hx_status describe(const hx_put_route *route, hx_range steps, hx_shard_message **message_out)
{
    uint64_t deletions = hx_delete_tracker_known(route->copier->source->tracker, hx_chain_spec(route->chain)->tenant);
    return hx_shard_describe(route->chain, steps, false, deletions, message_out);
}

static hx_status start_shard(hx_put_batch *batch, hx_range blocks)
{
    const hx_put_route *route = batch->route;
    uint32_t length = hx_shard_length(route->chain), shard = blocks.first / length, skipped = blocks.first % length;
    hx_range steps = hx_shard_step_range(route->chain, shard);
    batch->blocks = (hx_range){blocks.first, HX_MIN(blocks.count, length - skipped)};
    steps.count = (skipped + batch->blocks.count) / (length / hx_shard_steps(route->chain));
    hx_shard_message *message;
    HX_TRY(describe(route, steps, &message));
    *batch->owners = add_owners(batch, hx_shard_owners(route->view, route->chain, shard, true), batch->blocks.count);
    if (route->plan && route->block_bytes)
        hx_put_plan_copy_start(route->copier, route->plan, route->chain, blocks.first,
                               (hx_shard_copy){&message->chain, .deadline_ns = route->options.deadline_ns},
                               batch->peers, batch->owner_count);
    for (uint32_t owner = 0; owner < batch->owner_count; owner++)
        start_call(batch, owner, &message->chain, skipped);
    free(message);
    return HX_OK;
}

static hx_status start_opaque(hx_put_batch *batch, hx_range blocks)
{
    const hx_put_route *route = batch->route;
    hx_shard_message *message;
    HX_TRY(describe(route, (hx_range){blocks.first, 1}, &message));
    uint32_t count = 0;
    hx_key stored[HX_OPAQUE_BATCH_BLOCKS];
    hx_shard_derive_keys(route->chain, blocks, stored);
    for (; count < blocks.count && batch->owner_count + route->view->replicas <= MAX_OWNERS; count++) {
        hx_shard_place place = hx_shard_place_of(route->chain, blocks.first + count, &stored[count]);
        batch->owners[count] = add_owners(batch, hx_place_owners(route->view, &place, true), 1);
    }
    batch->blocks = (hx_range){blocks.first, count};
    const hx_key *keys = hx_chain_keys(route->chain) + 1 + blocks.first;
    ProtobufCBinaryData listed[HX_OPAQUE_BATCH_BLOCKS];
    for (uint32_t owner = 0; owner < batch->owner_count; owner++) {
        Helixkv__V1__Chain chain = message->chain;
        chain.keys = listed;
        chain.n_keys = 0;
        for (uint32_t i = 0; i < count; i++)
            if (batch->owners[i] >> owner & 1)
                listed[chain.n_keys++] = (ProtobufCBinaryData){HX_KEY_BYTES, (uint8_t *)keys[i].bytes};
        start_call(batch, owner, &chain, 0);
    }
    free(message);
    return HX_OK;
}

hx_status hx_put_batch_start(hx_put_route *route, hx_range blocks, hx_put_batch **batch_out)
{
    const hx_namespace_spec *spec = hx_chain_spec(route->chain);
    bool is_opaque = !hx_spec_has_tokens(spec);
    size_t fit = HX_MIN(HX_MAX(HX_SHARD_BYTES / hx_spec_block_bytes(spec), 1), HX_OPAQUE_BATCH_BLOCKS);
    blocks.count = is_opaque ? (uint32_t)HX_MIN(blocks.count, fit) : blocks.count;
    hx_put_batch *batch = calloc(1, sizeof *batch + (is_opaque ? blocks.count : 1) * sizeof *batch->owners);
    if (!batch)
        return HX_OUT_OF_MEMORY();
    batch->route = route;
    batch->is_opaque = is_opaque;
    hx_status status = (is_opaque ? start_opaque : start_shard)(batch, blocks);
    if (status == HX_OK)
        *batch_out = batch;
    else
        free(batch);
    return status;
}

hx_range hx_put_batch_blocks(const hx_put_batch *batch)
{
    return batch->blocks;
}

/* ---- Sending */

/* Lists the parts of the batch's next bytes that are the owner's. */
static size_t select_spans(const hx_put_batch *batch, uint32_t owner, hx_span data, hx_span *spans_out)
{
    size_t block_bytes = batch->route->block_bytes, count = 0;
    for (size_t done = 0, size; done < data.size; done += size) {
        uint64_t place = batch->sent_bytes + done;
        size = HX_MIN(data.size - done, block_bytes - place % block_bytes);
        if (!(batch->owners[place / block_bytes] >> owner & 1))
            continue;
        if (count && spans_out[count - 1].bytes + spans_out[count - 1].size == data.bytes + done)
            spans_out[count - 1].size += size;
        else
            spans_out[count++] = (hx_span){data.bytes + done, size};
    }
    return count;
}

void hx_put_batch_send(hx_put_batch *batch, hx_send_buffer *chunk)
{
    hx_span data = {chunk->bytes, chunk->size}, spans[HX_OPAQUE_BATCH_BLOCKS / 2 + 1] = {data};
    uint64_t checksum = batch->is_opaque ? 0 : hx_spans_checksum(&data, 1);
    for (uint32_t owner = 0; owner < batch->owner_count; owner++) {
        owner_call *own = &batch->calls[owner];
        if (!own->call || !own->missing_bytes)
            continue;
        size_t count = batch->is_opaque ? select_spans(batch, owner, data, spans) : 1;
        if (!count && hx_ms_since(own->sent_ns) < HX_MAX_LINGER_MS)
            continue;
        if (batch->is_opaque && count)
            checksum = hx_spans_checksum(spans, count);
        size_t size = hx_cursor_over(spans, count).size;
        *batch->route->sent_bytes += size;
        own->missing_bytes -= size;
        own->sent_ns = hx_now_ns();
        if (!own->missing_bytes)
            hx_call_end_with_next_send(own->call);
        Helixkv__V1__PutRequest nothing = HELIXKV__V1__PUT_REQUEST__INIT;
        check(batch, owner,
              count ? hx_message_send_data(own->call, spans, count, checksum, &chunk->refs)
                    : hx_message_send(own->call, &nothing.base));
    }
    batch->sent_bytes += data.size;
}

/* ---- Ending */

/* NULL if it has failed. */
static Helixkv__V1__PutResponse *receive_response(hx_put_batch *batch, uint32_t owner)
{
    Helixkv__V1__PutResponse *response = NULL;
    const hx_peer *peer = batch->peers[owner];
    if (batch->calls[owner].call && peer->suspect) /* it has had its wait in a later batch */
        check(batch, owner, HX_FAIL(HX_CANCELLED, "the member at %s is silent", peer->address.text));
    if (batch->calls[owner].call)
        check(batch, owner,
              hx_peer_receive_result(batch->calls[owner].call, &helixkv__v1__put_response__descriptor,
                                     (void *)&response));
    return response;
}

hx_batch_result hx_put_batch_finish(hx_put_batch *batch)
{
    const hx_put_route *route = batch->route;
    uint64_t block_tokens = hx_chain_spec(route->chain)->block_tokens;
    uint64_t fewest_new = UINT64_MAX, all_new = 0, all_blocks = 0;
    uint32_t whole = 0; /* the owners that have all of their blocks */
    for (uint32_t owner = 0; owner < batch->owner_count; owner++) {
        Helixkv__V1__PutResponse *response = receive_response(batch, owner);
        if (!response)
            continue;
        fewest_new = HX_MIN(fewest_new, response->new_tokens / block_tokens);
        all_new += response->new_tokens / block_tokens;
        all_blocks += batch->calls[owner].blocks;
        if (route->options.slice || response->stored_tokens / block_tokens == batch->calls[owner].blocks)
            whole |= 1U << owner;
        hx_message_free(&response->base);
    }
    hx_batch_result result = {.fewest_copies = UINT32_MAX};
    for (uint32_t i = 0; i < (batch->is_opaque ? batch->blocks.count : 1); i++)
        result.fewest_copies = HX_MIN(result.fewest_copies, (uint32_t)__builtin_popcount(batch->owners[i] & whole));
    /* An owner does not say which of its opaque blocks were new. The share of them is exact if the replicas agree. */
    if (all_blocks)
        result.new_blocks = batch->is_opaque ? all_new * batch->blocks.count / all_blocks : fewest_new;
    return result;
}

void hx_put_batch_free(hx_put_batch *batch)
{
    for (uint32_t owner = 0; batch && owner < batch->owner_count; owner++)
        if (batch->calls[owner].call)
            hx_call_free(batch->calls[owner].call);
    free(batch);
}
