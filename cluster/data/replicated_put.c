#include "cluster/data/replicated_put.h"

#include "cluster/data/shard_placement.h"
#include "rpc/dataplane/client/send_buffer.h"

/* Or the owners would give up on a slow client that this server still waits for. */
enum { MAX_LINGER_MS = 250 };

/* One shard on its way to its owners. */
typedef struct shard_put {
    uint32_t index;
    uint32_t count;
    hx_peer *peers[HX_MAX_REPLICAS];
    hx_call *calls[HX_MAX_REPLICAS]; /* NULL once it has failed */
    bool open;
} shard_put;

struct hx_replicator {
    const hx_node *node;
    hx_members *members;
    hx_delete_tracker *tracker;
    hx_fetcher *fetcher;
    hx_counter sent_bytes;
};

struct hx_replicated_put {
    hx_replicator *replicator;
    const hx_chain *chain;
    hx_put_options options;
    hx_view *taken_view;
    const hx_view *view;
    size_t block_bytes;     /* of the slice */
    uint32_t next_block;    /* after the present shard */
    uint64_t missing_bytes; /* of that shard */
    hx_send_buffer *chunk;  /* one message's data, which all the owners' calls share */
    int64_t sent_ns;        /* when the owners last heard of it */

    /* The shard before is concluded only after this one is sent, so that its owners sync meanwhile. */
    shard_put present, previous;
    size_t new_blocks;
    uint32_t first_weak_shard; /* that is not known to be on all the owners it should be; UINT32_MAX if none is */
    hx_error failure;          /* the latest of an owner */
};

hx_status hx_replicator_open(const hx_node *node, hx_members *members, hx_delete_tracker *tracker, hx_fetcher *fetcher,
                             hx_replicator **replicator_out)
{
    hx_replicator *replicator = malloc(sizeof *replicator);
    if (!replicator)
        return HX_OUT_OF_MEMORY();
    *replicator = (hx_replicator){.node = node, .members = members, .tracker = tracker, .fetcher = fetcher};
    *replicator_out = replicator;
    return HX_OK;
}

void hx_replicator_close(hx_replicator *replicator)
{
    free(replicator);
}

void hx_replicator_add_metrics(const hx_replicator *replicator, hx_metrics *metrics)
{
    hx_metrics_add(metrics, HX_POOL_METRICS, "sent_bytes", HX_COUNTER, &replicator->sent_bytes,
                   "Bytes that puts passed on, once for each owner.");
}

hx_status hx_replicated_put_start(hx_replicator *replicator, const hx_chain *chain, const hx_put_options *options,
                                  hx_replicated_put **put_out)
{
    const hx_namespace_spec *spec = hx_chain_spec(chain);
    hx_replicated_put *put = malloc(sizeof *put);
    if (!put)
        return HX_OUT_OF_MEMORY();
    hx_slice slice = options->slice ? *options->slice : (hx_slice){{0, spec->layers}, {0, spec->kv_heads}};
    *put = (hx_replicated_put){.replicator = replicator,
                               .chain = chain,
                               .options = *options,
                               .block_bytes = hx_spec_head_bytes(spec) * slice.layers.count * slice.heads.count,
                               .next_block = (uint32_t)HX_MIN(options->first_block, hx_chain_blocks(chain)),
                               .first_weak_shard = UINT32_MAX};
    if (put->next_block > hx_chain_first_needed(chain))
        put->first_weak_shard = 0;
    put->taken_view = hx_view_take(replicator->members);
    put->view = hx_view_for(put->taken_view, hx_spec_has_groups(spec));
    if (options->durable && !put->view->taking) {
        hx_replicated_put_free(put);
        return HX_FAIL(HX_UNAVAILABLE, "no member of the pool has a disk tier that takes blocks");
    }
    *put_out = put;
    return HX_OK;
}

/* Ends the owner's part if its call has failed. */
static void check(hx_replicated_put *put, shard_put *shard, uint32_t owner, hx_status status)
{
    if (status == HX_OK)
        return;
    hx_error_save(&put->failure, hx_peer_note_result(shard->peers[owner], status, put->options.deadline_ns));
    if (shard->calls[owner])
        hx_call_free(shard->calls[owner]);
    shard->calls[owner] = NULL;
}

static hx_status start_shard(hx_replicated_put *put)
{
    if (put->next_block == hx_chain_blocks(put->chain))
        return HX_FAIL(HX_INVALID, "the data is longer than the %u whole blocks that the tokens make", put->next_block);
    shard_put *shard = &put->present;
    uint32_t index = put->next_block / hx_shard_length(put->chain);
    hx_range blocks = hx_shard_blocks(put->chain, index);
    hx_shard_message *message;
    uint64_t deletions = hx_delete_tracker_known(put->replicator->tracker, hx_chain_spec(put->chain)->tenant);
    HX_TRY(hx_shard_describe(put->chain, index, false, deletions, &message));
    const hx_slice *slice = put->options.slice;
    Helixkv__V1__Part part = HELIXKV__V1__PART__INIT;
    if (slice)
        part = (Helixkv__V1__Part){part.base, .first_layer = slice->layers.first, .layers = slice->layers.count,
                                   .first_head = slice->heads.first, .heads = slice->heads.count};
    part.first_block = put->next_block - blocks.first;
    put->next_block = blocks.first + blocks.count;
    Helixkv__V1__PutRequest request = HELIXKV__V1__PUT_REQUEST__INIT;
    request.chain = &message->chain;
    request.part = &part;
    request.total_bytes = put->missing_bytes = (blocks.count - part.first_block) * put->block_bytes;
    request.durable = put->options.durable;
    request.write_id = put->options.write_id;
    hx_owners owners = hx_shard_owners(put->view, put->chain, index, true);
    *shard = (shard_put){.index = index, .count = owners.count, .open = true};
    for (uint32_t i = 0; i < shard->count; i++) {
        shard->peers[i] = put->view->members[owners.members[i]].peer;
        hx_status status = hx_call_start(shard->peers[i]->put_channel, HX_STORE_METHOD("Put"), put->options.deadline_ns,
                                         put->replicator->node->stopping, &shard->calls[i]);
        if (status == HX_OK)
            hx_call_choose_transport(shard->calls[i], &(hx_data_plan){.sends = true, .bytes = request.total_bytes});
        check(put, shard, i, status == HX_OK ? hx_message_send(shard->calls[i], &request.base) : status);
    }
    free(message);
    put->sent_ns = hx_now_ns();
    return HX_OK;
}

/* Returns how many owners have all of the shard. */
static uint32_t count_copies(hx_replicated_put *put, shard_put *shard)
{
    uint64_t block_tokens = hx_chain_spec(put->chain)->block_tokens, fewest_new = UINT64_MAX;
    uint32_t copies = 0;
    for (uint32_t i = 0; i < shard->count; i++) {
        Helixkv__V1__PutResponse *response = NULL;
        if (shard->calls[i] && shard->peers[i]->suspect) /* it has had its wait in a later shard */
            check(put, shard, i, HX_FAIL(HX_CANCELLED, "the member at %s is silent", shard->peers[i]->address.text));
        if (shard->calls[i])
            check(put, shard, i,
                  hx_peer_receive_result(shard->calls[i], &helixkv__v1__put_response__descriptor, (void *)&response));
        if (!response)
            continue;
        fewest_new = HX_MIN(fewest_new, response->new_tokens / block_tokens);
        copies += put->options.slice ||
                  response->stored_tokens / block_tokens == hx_shard_blocks(put->chain, shard->index).count;
        hx_message_free(&response->base);
        hx_call_free(shard->calls[i]);
        shard->calls[i] = NULL;
    }
    put->new_blocks += fewest_new == UINT64_MAX ? 0 : fewest_new;
    return copies;
}

/* Losing a shard of cache is no failure, but the caller must hear of bad input. */
static hx_status finish_shard(hx_replicated_put *put, shard_put *shard)
{
    if (!shard->open)
        return HX_OK;
    shard->open = false;
    uint32_t copies = count_copies(put, shard);
    if (copies < HX_MIN(put->view->replicas, put->view->taking))
        put->first_weak_shard = HX_MIN(put->first_weak_shard, shard->index);
    if (copies || (!put->options.durable && put->failure.status != HX_INVALID && put->failure.status != HX_TIMEOUT))
        return HX_OK;
    if (put->failure.status == HX_OK || put->failure.status == HX_CANCELLED)
        return HX_FAIL(HX_UNAVAILABLE, "no member of the pool could take the blocks; try again");
    return hx_error_restore(&put->failure);
}

static hx_status send_chunk(hx_replicated_put *put)
{
    shard_put *shard = &put->present;
    hx_span data = {put->chunk->bytes, put->chunk->size};
    uint64_t checksum = hx_spans_checksum(&data, 1);
    for (uint32_t i = 0; i < shard->count; i++) {
        if (!shard->calls[i])
            continue;
        if (!put->missing_bytes)
            hx_call_end_with_next_send(shard->calls[i]);
        check(put, shard, i, hx_message_send_data(shard->calls[i], &data, 1, checksum, &put->chunk->refs));
        put->replicator->sent_bytes += data.size;
    }
    hx_refcount_drop(&put->chunk->refs);
    put->chunk = NULL;
    put->sent_ns = hx_now_ns();
    if (put->missing_bytes)
        return HX_OK;
    HX_TRY(finish_shard(put, &put->previous));
    put->previous = *shard;
    *shard = (shard_put){0};
    return HX_OK;
}

hx_status hx_replicated_put_append(hx_replicated_put *put, const void *bytes, size_t size)
{
    for (const uint8_t *next = bytes; size;) {
        if (!put->missing_bytes)
            HX_TRY(start_shard(put));
        if (!put->chunk) {
            size_t capacity = HX_MIN(put->missing_bytes, HX_CHUNK_BYTES);
            if (!(put->chunk = hx_send_buffer_create(capacity)))
                return HX_OUT_OF_MEMORY();
        }
        size_t count = HX_MIN(size, put->chunk->capacity - put->chunk->size);
        memcpy(put->chunk->bytes + put->chunk->size, next, count);
        put->chunk->size += count;
        put->missing_bytes -= count;
        next += count;
        size -= count;
        if (put->chunk->size == put->chunk->capacity || hx_ms_since(put->sent_ns) >= MAX_LINGER_MS)
            HX_TRY(send_chunk(put));
    }
    return HX_OK;
}

static hx_status append_block(void *put, const void *bytes, size_t size)
{
    return hx_replicated_put_append(put, bytes, size);
}

/* Reads the blocks back from the pool and sends them again, now that others stand in for the owners that failed. */
static hx_status rewrite_weak_shards(hx_replicated_put *put)
{
    uint32_t weak = put->first_weak_shard * hx_shard_length(put->chain),
             needed = (uint32_t)hx_chain_first_needed(put->chain);
    uint32_t first = HX_MAX(weak, needed), blocks = (uint32_t)hx_chain_blocks(put->chain);
    hx_put_options options = {.durable = true, .deadline_ns = put->options.deadline_ns, .first_block = first};
    hx_replicated_put *again;
    size_t copied;
    HX_TRY(hx_replicated_put_start(put->replicator, put->chain, &options, &again));
    again->first_weak_shard = UINT32_MAX;
    hx_status status = hx_chain_copy(put->chain, (hx_range){first, blocks - first},
                                     (hx_block_sink){append_block, again}, options.deadline_ns, &copied);
    if (status == HX_OK && first + copied < blocks)
        status = HX_FAIL(HX_NOT_FOUND, "only %zu of the %u blocks are cached; put the rest", first + copied - needed,
                         blocks - needed);
    if (status == HX_OK)
        status = finish_shard(again, &again->previous);
    if (status == HX_OK && again->first_weak_shard != UINT32_MAX)
        status = HX_FAIL(HX_UNAVAILABLE, "the blocks are durable on too few members; try again: %s",
                         (again->failure.status ? again : put)->failure.text);
    hx_replicated_put_free(again);
    return status;
}

hx_status hx_replicated_put_finish(hx_replicated_put *put, hx_put_result *result_out)
{
    uint32_t blocks = (uint32_t)hx_chain_blocks(put->chain);
    if (put->missing_bytes || put->next_block < blocks)
        return HX_FAIL(HX_INVALID, "the data ends in block %zu, but the tokens make %u whole blocks",
                       (size_t)(put->next_block - hx_div_up(put->missing_bytes, put->block_bytes) + 1), blocks);
    HX_TRY(finish_shard(put, &put->previous));
    bool whole = put->first_weak_shard == UINT32_MAX;
    if (put->options.durable && !put->options.context && !whole)
        HX_TRY(rewrite_weak_shards(put));
    const hx_namespace_spec *spec = hx_chain_spec(put->chain);
    bool known = put->options.durable || (whole && !put->options.slice);
    /* With layer groups the caller looks up the resume point, and only the hit rate wants this of a slice. */
    bool wanted = !hx_spec_has_groups(spec) || (put->options.slice && !spec->group);
    uint32_t first = (uint32_t)hx_chain_first_needed(put->chain);
    *result_out = (hx_put_result){blocks, put->new_blocks};
    if (wanted && !known)
        result_out->stored_blocks =
            first + hx_fetcher_match(put->replicator->fetcher, put->chain, (hx_range){first, blocks - first}, false);
    return HX_OK;
}

void hx_replicated_put_free(hx_replicated_put *put)
{
    for (uint32_t i = 0; i < HX_MAX_REPLICAS; i++) {
        if (put->present.calls[i])
            hx_call_free(put->present.calls[i]);
        if (put->previous.calls[i])
            hx_call_free(put->previous.calls[i]);
    }
    free(put->chunk);
    hx_view_release(put->taken_view);
    free(put);
}
