#include "cluster/data/shard_copy.h"

#include "rpc/dataplane/convert.h"

/* Each is lost only to a delete of the tenant's that comes during the read. */
enum { MAX_TRIES = 3 };

/* For one step of the copy. */
static int64_t step_deadline(const hx_node *node, const hx_shard_copy *copy)
{
    int64_t deadline_ns = hx_deadline_in_ms(node->timeout_ms);
    return copy->deadline_ns ? HX_MIN(deadline_ns, copy->deadline_ns) : deadline_ns;
}

static hx_status store_blocks(const hx_chain *shard, uint32_t first, hx_span bytes, int64_t deadline_ns)
{
    hx_put *put;
    HX_TRY(hx_put_start(shard, &(hx_put_options){.deadline_ns = deadline_ns, .first_block = first}, &put));
    hx_status status = hx_put_append(put, bytes.bytes, bytes.size);
    hx_put_abort(put); /* the shard may go on, and its whole blocks stay */
    return status;
}

static hx_status read_and_store(hx_shard_copier *copier, const hx_shard_copy *copy, const hx_chain *shard, char *buffer)
{
    hx_fetch_source *source = copier->source;
    const hx_namespace_spec *spec = hx_chain_spec(shard);
    Helixkv__V1__Chain chain = *copy->shard;
    Helixkv__V1__Run run = *chain.run;
    chain.run = &run;
    run.deletions = HX_MAX(run.deletions, hx_delete_tracker_known(source->tracker, run.tenant));
    int64_t left_ms = copy->deadline_ns ? (copy->deadline_ns - hx_now_ns()) / 1000000 : INT64_MAX;
    if (left_ms <= 0)
        return HX_FAIL(HX_TIMEOUT, "the put that wanted a copy has reached its deadline");
    hx_member_read read = {.source = source,
                           .shard = &chain,
                           .blocks = copy->blocks,
                           .layers = {0, spec->layers},
                           .heads = {0, spec->kv_heads},
                           .block_tokens = spec->block_tokens,
                           .head_bytes = hx_spec_head_bytes(spec),
                           .patience_ms = left_ms < source->node->timeout_ms ? left_ms : 0,
                           .canceller = source->node->stopping,
                           .first_row = buffer,
                           .slot_stride = hx_spec_block_bytes(spec),
                           .layer_stride = hx_spec_layer_bytes(spec)};
    HX_TRY(hx_store_await_deletes(source->node->store, run.tenant, run.deletions));
    HX_TRY(hx_member_read_from(&read, copy->from));
    if (read.found < copy->blocks.count)
        return HX_FAIL(HX_NOT_FOUND, "the member at %s no longer has the blocks", copy->from->address.text);
    hx_delete_counter *counter;
    HX_TRY(hx_delete_tracker_begin_copy(source->tracker, run.tenant, run.deletions, &counter));
    hx_span bytes = {(uint8_t *)buffer, read.found * read.slot_stride};
    hx_status status = store_blocks(shard, copy->blocks.first, bytes, step_deadline(source->node, copy));
    hx_delete_tracker_end_copy(source->tracker, counter);
    copier->copied_bytes += status == HX_OK ? bytes.size : 0;
    return status;
}

/* Of the blocks that this node lacks, in pieces of a shard's size. */
static hx_status copy_missing(hx_shard_copier *copier, hx_shard_copy piece, const hx_chain *shard)
{
    size_t block_bytes = hx_spec_block_bytes(hx_chain_spec(shard)), first = piece.blocks.first;
    size_t end = HX_MIN(first + piece.blocks.count, hx_chain_blocks(shard));
    if (first >= hx_chain_first_needed(shard))
        first = HX_MAX(first, hx_chain_lookup(shard).blocks);
    if (first >= end)
        return HX_OK;
    size_t most = HX_MIN(end - first, HX_MAX(HX_SHARD_BYTES / block_bytes, 1));
    char *buffer = malloc(most * block_bytes);
    hx_status status = buffer ? HX_OK : HX_OUT_OF_MEMORY();
    for (; status == HX_OK && first < end; first += most) {
        piece.blocks = (hx_range){(uint32_t)first, (uint32_t)HX_MIN(most, end - first)};
        status = HX_BUSY;
        for (int tries = 0; status == HX_BUSY && tries < MAX_TRIES; tries++)
            status = read_and_store(copier, &piece, shard, buffer);
    }
    free(buffer);
    return status;
}

static hx_status copy_here(hx_shard_copier *copier, const hx_shard_copy *copy)
{
    const hx_node *node = copier->source->node;
    hx_chain *shard;
    HX_TRY(hx_chain_read(node->store, copy->shard->run->tenant, copy->shard, &shard));
    hx_long_lock *turn = copy->deadline_ns ? &copier->put_turn : &copier->hot_turn;
    bool has_turn = hx_long_lock_acquire(turn, step_deadline(node, copy));
    hx_status status =
        has_turn ? copy_missing(copier, *copy, shard) : HX_FAIL(HX_BUSY, "busy: it is copying other blocks");
    if (has_turn)
        hx_long_lock_release(turn);
    hx_chain_free(shard);
    return status;
}

hx_status hx_shard_copy_run(hx_shard_copier *copier, const hx_shard_copy *copy)
{
    if (copy->to->id == copier->source->node->id)
        return copy_here(copier, copy);
    Helixkv__Internal__CopyRunRequest request = HELIXKV__INTERNAL__COPY_RUN_REQUEST__INIT;
    request.member = copy->to->id;
    request.source = copy->from->id;
    request.chain = (Helixkv__V1__Chain *)copy->shard;
    request.first_block = copy->blocks.first;
    request.blocks = copy->blocks.count;
    request.for_put = copy->deadline_ns != 0;
    Helixkv__Internal__CopyRunResponse *response;
    HX_TRY(hx_peer_ask(copy->to, HX_PEER_METHOD("CopyRun"), &request.base,
                       &helixkv__internal__copy_run_response__descriptor,
                       request.for_put ? copy->deadline_ns : INT64_MAX, (void *)&response));
    hx_message_free(&response->base);
    return HX_OK;
}

hx_status hx_shard_copy_serve(hx_shard_copier *copier, const Helixkv__Internal__CopyRunRequest *request,
                              int64_t deadline_ns)
{
    if (!request->chain || !request->chain->run || *request->chain->context)
        return HX_FAIL(HX_INVALID, "a copy is of a run, without a context's name");
    hx_view *view = hx_view_take(copier->source->members);
    hx_shard_copy copy = {request->chain, .blocks = {request->first_block, request->blocks},
                          .deadline_ns = request->for_put ? deadline_ns : 0};
    for (uint32_t i = 0; i < view->count; i++)
        copy.from = view->members[i].peer->id == request->source ? view->members[i].peer : copy.from;
    hx_status status = copy.from ? copy_here(copier, &copy) : HX_FAIL(HX_NOT_FOUND, "it knows of no such member");
    hx_view_release(view);
    /* The source's silence must not make the caller pass over this member. */
    return status == HX_UNAVAILABLE || status == HX_TIMEOUT ? HX_BUSY : status;
}
