#include "cluster/data/replicated_put.h"

#include "cluster/data/chain_state.h"
#include "cluster/data/put_batch.h"

/* A batch is concluded only once this much more has been sent, so that its owners answer, and sync, meanwhile. */
#define MAX_UNCONCLUDED_BYTES HX_SHARD_BYTES
enum { MAX_UNCONCLUDED = 32 };

struct hx_replicator {
    hx_fetcher *fetcher;
    hx_counter sent_bytes;
};

struct hx_replicated_put {
    hx_replicator *replicator;
    hx_put_route route;
    hx_view *taken_view;
    uint32_t next_block, end_block; /* the first after the present batch, and after them all */
    uint64_t skipped_bytes;         /* the next to come, which their owners have already */

    hx_put_batch *present;  /* or NULL */
    uint64_t missing_bytes; /* of that one */
    hx_send_buffer *chunk;  /* one message's data, which all the owners' calls share */
    int64_t sent_ns;        /* when the owners last heard of it */

    hx_put_batch *sent[MAX_UNCONCLUDED]; /* a queue, with counts that only grow */
    size_t first_sent, end_sent;
    size_t new_blocks;
    uint32_t first_weak_block; /* that is not known to be on all the owners it should be; UINT32_MAX if none is */
};

hx_status hx_replicator_open(hx_fetcher *fetcher, hx_replicator **replicator_out)
{
    hx_replicator *replicator = malloc(sizeof *replicator);
    if (!replicator)
        return HX_OUT_OF_MEMORY();
    *replicator = (hx_replicator){.fetcher = fetcher};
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

/* ---- Batches */

/* Of the blocks from the options' first on. Free it even if this fails. */
static hx_status open_put(hx_replicated_put *put, hx_replicator *replicator, const hx_chain *chain,
                          const hx_put_options *options)
{
    const hx_namespace_spec *spec = hx_chain_spec(chain);
    hx_slice slice = options->slice ? *options->slice : (hx_slice){{0, spec->layers}, {0, spec->kv_heads}};
    hx_view *taken = hx_view_take(hx_fetcher_source(replicator->fetcher)->members);
    *put = (hx_replicated_put){replicator,
                               {hx_fetcher_copier(replicator->fetcher), &replicator->sent_bytes, chain, *options,
                                hx_view_for(taken, hx_spec_has_groups(spec)),
                                .block_bytes = hx_spec_head_bytes(spec) * slice.layers.count * slice.heads.count},
                               taken,
                               .next_block = (uint32_t)HX_MIN(options->first_block, hx_chain_blocks(chain)),
                               .end_block = (uint32_t)hx_chain_blocks(chain),
                               .first_weak_block = UINT32_MAX};
    put->route.is_long = (put->end_block - put->next_block) * put->route.block_bytes > HX_CHUNK_BYTES;
    if (options->durable && !put->route.view->taking)
        return HX_FAIL(HX_UNAVAILABLE, "no member of the pool has a disk tier that takes blocks");
    return HX_OK;
}

static void close_put(hx_replicated_put *put)
{
    hx_put_batch_free(put->present);
    while (put->first_sent < put->end_sent)
        hx_put_batch_free(put->sent[put->first_sent++ % MAX_UNCONCLUDED]);
    free(put->chunk);
    hx_holders_release(put->route.plan);
    hx_view_release(put->taken_view);
}

static hx_status start_batch(hx_replicated_put *put)
{
    if (put->next_block == put->end_block)
        return HX_FAIL(HX_INVALID, "the data is longer than the %u whole blocks that the tokens make", put->next_block);
    HX_TRY(
        hx_put_batch_start(&put->route, (hx_range){put->next_block, put->end_block - put->next_block}, &put->present));
    uint32_t count = hx_put_batch_blocks(put->present).count;
    put->next_block += count;
    put->missing_bytes = count * put->route.block_bytes;
    put->sent_ns = hx_now_ns();
    return HX_OK;
}

/* Losing a batch of cache is no failure, but the caller must hear of bad input. */
static hx_status conclude_oldest(hx_replicated_put *put)
{
    const hx_put_route *route = &put->route;
    hx_put_batch *batch = put->sent[put->first_sent++ % MAX_UNCONCLUDED];
    hx_batch_result result = hx_put_batch_finish(batch);
    if (!result.fewest_copies || result.fewest_copies < HX_MIN(route->view->replicas, route->view->taking))
        put->first_weak_block = HX_MIN(put->first_weak_block, hx_put_batch_blocks(batch).first);
    hx_put_batch_free(batch);
    put->new_blocks += result.new_blocks;
    hx_status failure = route->failure.status;
    if (result.fewest_copies || (!route->options.durable && failure != HX_INVALID && failure != HX_TIMEOUT))
        return HX_OK;
    if (failure == HX_OK || failure == HX_CANCELLED)
        return HX_FAIL(HX_UNAVAILABLE, "no member of the pool could take the blocks; try again");
    return hx_error_restore(&route->failure);
}

static bool is_oldest_due(const hx_replicated_put *put)
{
    hx_range oldest = hx_put_batch_blocks(put->sent[put->first_sent % MAX_UNCONCLUDED]);
    return put->end_sent - put->first_sent == MAX_UNCONCLUDED ||
           (put->next_block - oldest.first - oldest.count) * put->route.block_bytes >= MAX_UNCONCLUDED_BYTES;
}

static hx_status end_batch(hx_replicated_put *put)
{
    put->sent[put->end_sent++ % MAX_UNCONCLUDED] = put->present;
    put->present = NULL;
    while (is_oldest_due(put))
        HX_TRY(conclude_oldest(put));
    return HX_OK;
}

static hx_status conclude_all(hx_replicated_put *put)
{
    while (put->first_sent < put->end_sent)
        HX_TRY(conclude_oldest(put));
    return HX_OK;
}

/* ---- What the owners have already */

/* Has the owners make these blocks durable, and sends none. Returns the first that they may lack, or the end. */
static uint32_t confirm_blocks(const hx_replicated_put *put, uint32_t first, uint32_t end)
{
    hx_put_options options = {.durable = true, .deadline_ns = put->route.options.deadline_ns, .first_block = first};
    hx_replicated_put own;
    hx_status status = open_put(&own, put->replicator, put->route.chain, &options);
    own.route.block_bytes = 0;
    own.end_block = end;
    while (status == HX_OK && own.next_block < end && own.first_weak_block == UINT32_MAX)
        if ((status = start_batch(&own)) == HX_OK)
            status = end_batch(&own);
    (void)conclude_all(&own);
    close_put(&own);
    return HX_MIN(own.first_weak_block, own.next_block);
}

/* For a durable put: its blocks before `next_block` must be durable too, and the later ones that are need not be sent.
 * Both are settled first, while the bytes that an owner turns out to lack are still to come. */
static void confirm_start(hx_replicated_put *put)
{
    const hx_put_route *route = &put->route;
    uint32_t needed = (uint32_t)hx_chain_first_needed(route->chain), given = put->next_block;
    uint32_t length = hx_shard_length(route->chain), step_blocks = length / hx_shard_steps(route->chain), end = given;
    if (route->plan && given >= needed)
        end +=
            hx_put_plan_count_owned(route->plan, route->view, route->chain, (hx_range){given, put->end_block - given});
    end -= end % step_blocks;
    /* The call that adds to a shard answers for all of it. */
    if (end <= given)
        end = given == put->end_block ? given : given - given % length;
    uint32_t first = route->options.context ? given : needed; /* a context's commit answers for the rest */
    uint32_t confirmed = first < end ? confirm_blocks(put, first, end) : end;
    if (confirmed < HX_MIN(end, given))
        put->first_weak_block = confirmed;
    put->next_block = HX_MAX(given, confirmed);
    put->skipped_bytes = (put->next_block - given) * route->block_bytes;
}

static void check_start(hx_replicated_put *put)
{
    const hx_put_route *route = &put->route;
    uint32_t needed = (uint32_t)hx_chain_first_needed(route->chain);
    hx_range before = {needed, put->next_block - HX_MIN(needed, put->next_block)};
    if (before.count &&
        (!route->plan || hx_holders_match(route->plan, hx_chain_spec(route->chain)->group, before) < before.count))
        put->first_weak_block = needed;
}

hx_status hx_replicated_put_start(hx_replicator *replicator, const hx_chain *chain, const hx_put_options *options,
                                  hx_replicated_put **put_out)
{
    hx_replicated_put *put = malloc(sizeof *put);
    if (!put)
        return HX_OUT_OF_MEMORY();
    hx_status status = open_put(put, replicator, chain, options);
    if (status != HX_OK) {
        hx_replicated_put_free(put);
        return status;
    }
    put->route.plan = hx_put_plan_take(chain);
    (options->durable ? confirm_start : check_start)(put);
    *put_out = put;
    return HX_OK;
}

/* ---- The bytes */

static hx_status send_chunk(hx_replicated_put *put)
{
    hx_put_batch_send(put->present, put->chunk);
    hx_refcount_drop(&put->chunk->refs);
    put->chunk = NULL;
    put->sent_ns = hx_now_ns();
    return put->missing_bytes ? HX_OK : end_batch(put);
}

hx_status hx_replicated_put_append(hx_replicated_put *put, const void *bytes, size_t size)
{
    size_t skipped = HX_MIN(size, put->skipped_bytes);
    put->skipped_bytes -= skipped;
    size -= skipped;
    for (const uint8_t *next = (const uint8_t *)bytes + skipped; size;) {
        if (!put->missing_bytes)
            HX_TRY(start_batch(put));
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
        if (put->chunk->size == put->chunk->capacity || hx_ms_since(put->sent_ns) >= HX_MAX_LINGER_MS)
            HX_TRY(send_chunk(put));
    }
    return HX_OK;
}

static hx_status append_block(void *put, const void *bytes, size_t size)
{
    return hx_replicated_put_append(put, bytes, size);
}

/* Reads the blocks back from the pool and sends them again, now that others stand in for the owners that failed. */
static hx_status rewrite_weak_blocks(hx_replicated_put *put)
{
    const hx_chain *chain = put->route.chain;
    uint32_t needed = (uint32_t)hx_chain_first_needed(chain), blocks = put->end_block, length = hx_shard_length(chain);
    uint32_t first = HX_MAX(put->first_weak_block - put->first_weak_block % length, needed);
    hx_put_options options = {.durable = true, .deadline_ns = put->route.options.deadline_ns, .first_block = first};
    hx_range steps = {0, (uint32_t)hx_prefix_blocks(hx_chain_steps(chain))};
    (void)hx_chain_search(hx_fetcher_source(put->replicator->fetcher), chain, steps, HX_SEARCH_TO_LOCATE);
    hx_replicated_put again;
    size_t copied = 0;
    hx_status status = open_put(&again, put->replicator, chain, &options);
    if (status == HX_OK)
        status = hx_chain_copy(chain, (hx_range){first, blocks - first}, (hx_block_sink){append_block, &again},
                               options.deadline_ns, &copied);
    if (status == HX_OK && first + copied < blocks)
        status = HX_FAIL(HX_NOT_FOUND, "only %zu of the %u blocks are cached; put the rest", first + copied - needed,
                         blocks - needed);
    if (status == HX_OK)
        status = conclude_all(&again);
    if (status == HX_OK && again.first_weak_block != UINT32_MAX)
        status = HX_FAIL(HX_UNAVAILABLE, "the blocks are durable on too few members; try again: %s",
                         (again.route.failure.status ? &again : put)->route.failure.text);
    close_put(&again);
    return status;
}

hx_status hx_replicated_put_finish(hx_replicated_put *put, hx_put_result *result_out)
{
    const hx_put_options *options = &put->route.options;
    const hx_chain *chain = put->route.chain;
    uint32_t blocks = put->end_block;
    uint64_t missing_bytes = put->missing_bytes + put->skipped_bytes;
    if (missing_bytes || put->next_block < blocks)
        return HX_FAIL(HX_INVALID, "the data ends in block %zu, but the tokens make %u whole blocks",
                       (size_t)(put->next_block - hx_div_up(missing_bytes, put->route.block_bytes) + 1), blocks);
    HX_TRY(conclude_all(put));
    bool whole = put->first_weak_block == UINT32_MAX;
    if (options->durable && !options->context && !whole)
        HX_TRY(rewrite_weak_blocks(put));
    const hx_namespace_spec *spec = hx_chain_spec(chain);
    bool known = options->durable || (whole && !options->slice);
    /* With layer groups the caller looks up the resume point, and only the hit rate wants this of a slice. */
    bool wanted = !hx_spec_has_groups(spec) || (options->slice && !spec->group);
    uint32_t first = (uint32_t)hx_chain_first_needed(chain);
    *result_out = (hx_put_result){blocks, put->new_blocks};
    if (wanted && !known)
        result_out->stored_blocks =
            first + hx_fetcher_match(put->replicator->fetcher, chain, (hx_range){first, blocks - first}, false);
    return HX_OK;
}

void hx_replicated_put_free(hx_replicated_put *put)
{
    close_put(put);
    free(put);
}
