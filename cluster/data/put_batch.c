#include "cluster/data/put_batch.h"

#include "cluster/data/shard_placement.h"
#include "rpc/dataplane/convert.h"

/* A set of them is the bits of a word. */
enum { MAX_OWNERS = 32 };

/* All three are NULL once it has failed. */
typedef struct owner_call {
    hx_call *call;
    hx_chain *own_shard; /* these two in its place, if the owner is this node */
    hx_put *own_put;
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

static void end_call(owner_call *own)
{
    if (own->call)
        hx_call_free(own->call);
    hx_put_abort(own->own_put);
    hx_chain_free(own->own_shard);
    own->call = NULL;
    own->own_put = NULL;
    own->own_shard = NULL;
}

/* Ends the owner's part if its call has failed. */
static void check(hx_put_batch *batch, uint32_t owner, hx_status status)
{
    hx_put_route *route = batch->route;
    if (status == HX_OK)
        return;
    hx_error_save(&route->failure, hx_peer_note_result(batch->peers[owner], status, route->options.deadline_ns));
    end_call(&batch->calls[owner]);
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

static hx_status start_own_put(const hx_put_route *route, owner_call *own, const Helixkv__V1__Chain *chain,
                               uint32_t first_block)
{
    hx_store *store = route->copier->source->node->store;
    hx_put_options options = route->options;
    options.first_block = first_block;
    options.context = NULL;
    HX_TRY(hx_store_await_deletes(store, chain->run->tenant, chain->run->deletions));
    HX_TRY(hx_chain_read(store, chain->run->tenant, chain, &own->own_shard));
    return hx_put_start(own->own_shard, &options, &own->own_put);
}

static hx_status start_other_put(const hx_put_route *route, owner_call *own, hx_peer *peer, Helixkv__V1__Chain *chain,
                                 uint32_t first_block)
{
    const hx_slice *slice = route->options.slice;
    Helixkv__V1__Part part = HELIXKV__V1__PART__INIT;
    if (slice)
        part = (Helixkv__V1__Part){part.base, .first_layer = slice->layers.first, .layers = slice->layers.count,
                                   .first_head = slice->heads.first, .heads = slice->heads.count};
    part.first_block = first_block;
    Helixkv__V1__PutRequest request = HELIXKV__V1__PUT_REQUEST__INIT;
    request.chain = chain;
    request.part = &part;
    request.total_bytes = own->missing_bytes;
    request.durable = route->options.durable;
    request.write_id = route->options.write_id;
    HX_TRY(hx_call_start(peer->put_channel, HX_STORE_METHOD("Put"), route->options.deadline_ns,
                         route->copier->source->node->stopping, &own->call));
    hx_data_plan plan = {.sends = true, .bytes = request.total_bytes, .is_pipelined = route->is_long};
    hx_call_choose_transport(own->call, &plan);
    return (own->missing_bytes ? hx_message_send : hx_message_send_last)(own->call, &request.base);
}

/* `skipped` is how many blocks the chain's message has before the batch's first. */
static void start_call(hx_put_batch *batch, uint32_t owner, Helixkv__V1__Chain *chain, uint32_t skipped)
{
    const hx_put_route *route = batch->route;
    hx_peer *peer = batch->peers[owner];
    owner_call *own = &batch->calls[owner];
    own->missing_bytes = own->blocks * route->block_bytes;
    own->blocks += skipped;
    own->sent_ns = hx_now_ns();
    uint32_t first_block = route->block_bytes ? skipped : own->blocks;
    /* A durable put must be able to give up on this node's disk too, which a call lets it do. */
    bool stays_here = peer->id == route->copier->source->node->id && !route->options.durable;
    check(batch, owner,
          stays_here ? start_own_put(route, own, chain, first_block)
                     : start_other_put(route, own, peer, chain, first_block));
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

/* No spans only tell the owner that the put goes on. `checksum` is 0 if it is yet to be taken. */
static hx_status send_spans(owner_call *own, const hx_span *spans, size_t count, uint64_t *checksum, hx_refcount *refs)
{
    for (size_t i = 0; own->own_put && i < count; i++)
        HX_TRY(hx_put_append(own->own_put, spans[i].bytes, spans[i].size));
    if (!own->call)
        return HX_OK;
    if (!count)
        return hx_message_send(own->call, &((Helixkv__V1__PutRequest)HELIXKV__V1__PUT_REQUEST__INIT).base);
    if (!own->missing_bytes)
        hx_call_end_with_next_send(own->call);
    *checksum = *checksum ? *checksum : hx_spans_checksum(spans, count);
    return hx_message_send_data(own->call, spans, count, *checksum, refs);
}

void hx_put_batch_send(hx_put_batch *batch, hx_send_buffer *chunk)
{
    hx_span data = {chunk->bytes, chunk->size}, spans[HX_OPAQUE_BATCH_BLOCKS / 2 + 1] = {data};
    uint64_t checksum = 0;
    for (uint32_t owner = 0; owner < batch->owner_count; owner++) {
        owner_call *own = &batch->calls[owner];
        if ((!own->call && !own->own_put) || !own->missing_bytes)
            continue;
        size_t count = batch->is_opaque ? select_spans(batch, owner, data, spans) : 1;
        if (!count && hx_ms_since(own->sent_ns) < HX_MAX_LINGER_MS)
            continue;
        size_t size = hx_cursor_over(spans, count).size;
        *batch->route->sent_bytes += size;
        own->missing_bytes -= size;
        own->sent_ns = hx_now_ns();
        checksum = batch->is_opaque ? 0 : checksum;
        check(batch, owner, send_spans(own, spans, count, &checksum, &chunk->refs));
    }
    batch->sent_bytes += data.size;
}

/* ---- Ending */

static hx_status receive_result(const hx_put_route *route, owner_call *own, const hx_peer *peer,
                                hx_put_result *result_out)
{
    hx_put *put = own->own_put;
    own->own_put = NULL;
    if (put)
        return hx_put_finish(put, result_out);
    if (peer->suspect) /* it has had its wait in a later batch */
        return HX_FAIL(HX_CANCELLED, "the member at %s is silent", peer->address.text);
    Helixkv__V1__PutResponse *response;
    HX_TRY(hx_peer_receive_result(own->call, &helixkv__v1__put_response__descriptor, (void *)&response));
    uint64_t block_tokens = hx_chain_spec(route->chain)->block_tokens;
    *result_out = (hx_put_result){response->stored_tokens / block_tokens, response->new_tokens / block_tokens};
    hx_message_free(&response->base);
    return HX_OK;
}

hx_batch_result hx_put_batch_finish(hx_put_batch *batch)
{
    const hx_put_route *route = batch->route;
    uint64_t fewest_new = UINT64_MAX, all_new = 0, all_blocks = 0;
    uint32_t whole = 0; /* the owners that have all of their blocks */
    for (uint32_t owner = 0; owner < batch->owner_count; owner++) {
        owner_call *own = &batch->calls[owner];
        hx_put_result taken;
        if (!own->call && !own->own_put)
            continue;
        hx_status status = receive_result(route, own, batch->peers[owner], &taken);
        check(batch, owner, status);
        if (status != HX_OK)
            continue;
        fewest_new = HX_MIN(fewest_new, taken.new_blocks);
        all_new += taken.new_blocks;
        all_blocks += own->blocks;
        if (route->options.slice || taken.stored_blocks == own->blocks)
            whole |= 1U << owner;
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
        end_call(&batch->calls[owner]);
    free(batch);
}
