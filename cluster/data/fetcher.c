#include "cluster/data/fetcher.h"

#include "base/thread.h"
#include "cluster/data/fetch.h"
#include "kvstore/segment/metadata/format.h"

/* docs/guides/pool.md states the first two. */
#define MAX_HELD_BYTES (512 * HX_MIB)
enum { MAX_THREADS = 64, MAX_SPARE_BUFFERS = 8, MAX_LOOKUPS = 16, TENANT_BUCKETS = 1024 };
/* For the count of one shard: enough to pass over a silent owner, and to hear the next. */
enum { LOOKUP_TIMEOUTS = 3 };

struct hx_fetcher {
    hx_fetch_source source;
    hx_delete_tracker *tracker;

    hx_lock lock; /* guards all below, and each fetch's last fields */
    hx_wait_queue idle_threads;
    hx_link queue;
    size_t open_count; /* queued or running */
    uint64_t held_bytes, tenant_bytes[TENANT_BUCKETS];
    /* Of a whole shard each. New memory would cost a page fault for every 4 KiB that arrives. */
    char *spare[MAX_SPARE_BUFFERS];
    size_t spare_count;
    pthread_t threads[MAX_THREADS];
    size_t thread_count;
    bool stopping;
};

static uint64_t *tenant_bytes(hx_fetcher *fetcher, const hx_fetch *fetch)
{
    return &fetcher->tenant_bytes[hx_checksum(fetch->shard->tenant, strlen(fetch->shard->tenant)) % TENANT_BUCKETS];
}

/* With the lock. */
static void drop(hx_fetcher *fetcher, hx_fetch *fetch)
{
    if (--fetch->users)
        return;
    fetcher->held_bytes -= fetch->buffer_bytes;
    *tenant_bytes(fetcher, fetch) -= fetch->buffer_bytes;
    if (fetch->buffer && fetch->buffer_bytes == HX_SHARD_BYTES && fetcher->spare_count < MAX_SPARE_BUFFERS)
        fetcher->spare[fetcher->spare_count++] = fetch->buffer;
    else
        free(fetch->buffer);
    free(fetch->shard);
    free(fetch);
}

static void *run_fetches(void *argument)
{
    hx_fetcher *fetcher = argument;
    hx_lock_acquire(&fetcher->lock);
    while (!fetcher->stopping || !hx_list_empty(&fetcher->queue)) {
        if (hx_list_empty(&fetcher->queue)) {
            hx_wait_queue_wait(&fetcher->idle_threads, &fetcher->lock, INT64_MAX);
            continue;
        }
        hx_fetch *fetch = HX_CONTAINER(fetcher->queue.next, hx_fetch, link);
        hx_list_remove(&fetch->link);
        assert(fetcher->queue.next != &fetch->link); /* for the static analyzer */
        fetch->running = fetch->users > 1;
        if (fetch->running) {
            hx_lock_release(&fetcher->lock);
            hx_fetch_run(fetch);
            hx_lock_acquire(&fetcher->lock);
        }
        fetch->running = false;
        fetch->done = true;
        fetcher->open_count--;
        hx_wait_queue_wake_all(&fetch->finished);
        drop(fetcher, fetch);
    }
    hx_lock_release(&fetcher->lock);
    return NULL;
}

hx_status hx_fetcher_open(const hx_node *node, hx_members *members, hx_delete_tracker *tracker,
                          hx_fetcher **fetcher_out)
{
    hx_fetcher *fetcher = malloc(sizeof *fetcher);
    if (!fetcher)
        return HX_OUT_OF_MEMORY();
    *fetcher = (hx_fetcher){.source = {node, members}, .tracker = tracker, .lock = HX_LOCK_INIT};
    hx_list_init(&fetcher->queue);
    *fetcher_out = fetcher;
    return HX_OK;
}

void hx_fetcher_add_metrics(const hx_fetcher *fetcher, hx_metrics *metrics)
{
    const hx_fetch_source *source = &fetcher->source;
    hx_metrics_add(metrics, HX_POOL_METRICS, "hit_blocks", HX_COUNTER, &source->hit_blocks,
                   "Blocks read from other members.");
    hx_metrics_add(metrics, HX_POOL_METRICS, "hit_bytes", HX_COUNTER, &source->hit_bytes,
                   "Bytes read from other members.");
    hx_metrics_add(metrics, HX_POOL_METRICS, "checksum_failures", HX_COUNTER, &source->checksum_failures,
                   "Messages from members that came damaged.");
}

void hx_fetcher_close(hx_fetcher *fetcher)
{
    if (!fetcher)
        return;
    hx_lock_acquire(&fetcher->lock);
    fetcher->stopping = true;
    hx_wait_queue_wake_all(&fetcher->idle_threads);
    hx_lock_release(&fetcher->lock);
    while (fetcher->thread_count)
        pthread_join(fetcher->threads[--fetcher->thread_count], NULL);
    while (fetcher->spare_count)
        free(fetcher->spare[--fetcher->spare_count]);
    free(fetcher);
}

/* With the lock. */
static hx_status queue(hx_fetcher *fetcher, hx_fetch *fetch)
{
    size_t bytes = fetch->buffer_bytes;
    /* One shard is always allowed, so that a tenant whose readers stall cannot stop the others. */
    if (bytes && *tenant_bytes(fetcher, fetch) && fetcher->held_bytes + bytes > MAX_HELD_BYTES)
        return HX_FAIL(HX_BUSY, "busy: too many bytes are on their way from other members; try again");
    if (fetcher->open_count >= fetcher->thread_count && fetcher->thread_count < MAX_THREADS &&
        hx_thread_start("pool fetch", run_fetches, fetcher, &fetcher->threads[fetcher->thread_count]) == HX_OK)
        fetcher->thread_count++;
    if (!fetcher->thread_count)
        return HX_FAIL(HX_NO_MEMORY, "cannot start a thread to fetch from the pool");
    if (bytes == HX_SHARD_BYTES && fetcher->spare_count)
        fetch->buffer = fetcher->spare[--fetcher->spare_count];
    else if (bytes && !(fetch->buffer = malloc(bytes)))
        return HX_OUT_OF_MEMORY();
    fetch->first_row = bytes ? fetch->buffer + fetch->heads.first * fetch->head_bytes : fetch->first_row;
    fetcher->held_bytes += bytes;
    *tenant_bytes(fetcher, fetch) += bytes;
    fetcher->open_count++;
    hx_list_insert_before(&fetcher->queue, &fetch->link);
    hx_wait_queue_wake_one(&fetcher->idle_threads);
    return HX_OK;
}

/* Says where the rows go, or how large a buffer they need. */
static void set_destination(hx_fetch *fetch, const hx_chain *chain, uint32_t first_block)
{
    hx_read_target target = hx_chain_target(chain);
    fetch->heads = target.heads;
    fetch->layer_stride = target.bytes ? target.layer_stride : hx_spec_layer_bytes(hx_chain_spec(chain));
    fetch->block_stride = target.bytes ? target.block_stride : fetch->layers.count * fetch->layer_stride;
    size_t bytes = fetch->blocks.count * fetch->block_stride;
    if (target.bytes)
        fetch->first_row = target.bytes + (first_block - target.first_block) * target.block_stride +
                           (fetch->layers.first - target.first_layer) * target.layer_stride;
    else
        fetch->buffer_bytes = bytes > HX_SHARD_BYTES / 2 ? HX_MAX(bytes, HX_SHARD_BYTES) : bytes;
}

/* Of those of `blocks` that are in the first one's shard. */
static hx_status start(hx_fetcher *fetcher, const hx_chain *chain, hx_range blocks, hx_range layers, hx_fetch_kind kind,
                       hx_fetch **fetch_out)
{
    uint32_t index = blocks.first / hx_shard_length(chain);
    hx_range shard = hx_shard_blocks(chain, index);
    hx_fetch *fetch = malloc(sizeof *fetch);
    if (!fetch)
        return HX_OUT_OF_MEMORY();
    *fetch = (hx_fetch){
        .source = &fetcher->source,
        .kind = kind,
        .place = hx_shard_place_of(chain, index),
        .blocks = {blocks.first - shard.first, HX_MIN(blocks.count, shard.first + shard.count - blocks.first)},
        .layers = layers,
        .head_bytes = hx_spec_head_bytes(hx_chain_spec(chain)),
        .block_tokens = hx_chain_spec(chain)->block_tokens,
        .patience_ms = hx_fetch_patience_ms(fetcher->source.node, chain, kind),
        .users = 2};
    if (kind == HX_FETCH_BYTES)
        set_destination(fetch, chain, blocks.first);
    hx_canceller_init(&fetch->canceller);
    uint64_t deletions = hx_delete_tracker_known(fetcher->tracker, hx_chain_spec(chain)->tenant);
    hx_status status = hx_shard_describe(chain, index, hx_chain_is_named(chain), deletions, &fetch->shard);
    if (status == HX_OK) {
        hx_lock_acquire(&fetcher->lock);
        status = queue(fetcher, fetch);
        hx_lock_release(&fetcher->lock);
    }
    if (status != HX_OK) {
        free(fetch->shard);
        free(fetch);
        return status;
    }
    *fetch_out = fetch;
    return HX_OK;
}

hx_status hx_fetcher_start(hx_fetcher *fetcher, const hx_chain *chain, hx_range blocks, hx_range layers,
                           hx_fetch **fetch_out, size_t *taken_out)
{
    uint32_t fit = (uint32_t)(HX_SHARD_BYTES / hx_spec_block_bytes(hx_chain_spec(chain))); /* one step may have more */
    blocks.count = HX_MIN(blocks.count, HX_MAX(fit, 1));
    HX_TRY(start(fetcher, chain, blocks, layers, HX_FETCH_BYTES, fetch_out));
    *taken_out = (*fetch_out)->blocks.count;
    return HX_OK;
}

hx_status hx_fetcher_await(hx_fetch *fetch, int64_t deadline_ns, const char **bytes_out, size_t *blocks_out)
{
    hx_fetcher *fetcher = HX_CONTAINER(fetch->source, hx_fetcher, source);
    hx_lock_acquire(&fetcher->lock);
    while (!fetch->done && hx_wait_queue_wait(&fetch->finished, &fetcher->lock, deadline_ns))
        continue;
    bool done = fetch->done;
    hx_lock_release(&fetcher->lock);
    if (!done)
        return HX_FAIL(HX_TIMEOUT, "the blocks did not come from the pool before the deadline");
    /* That is not the loss that a named context's short result would mean. */
    if (*fetch->shard->chain.context && fetch->found < fetch->blocks.count && fetch->failure.status != HX_OK)
        return HX_FAIL(HX_UNAVAILABLE, "no member that answers has all of the context; try again: %s",
                       fetch->failure.text);
    *bytes_out = fetch->buffer;
    *blocks_out = fetch->found;
    return HX_OK;
}

void hx_fetcher_release(hx_fetch *fetch)
{
    hx_fetcher *fetcher = HX_CONTAINER(fetch->source, hx_fetcher, source);
    hx_canceller_fire(&fetch->canceller);
    hx_lock_acquire(&fetcher->lock);
    while (fetch->running && fetch->first_row && !fetch->buffer)
        hx_wait_queue_wait(&fetch->finished, &fetcher->lock, INT64_MAX);
    drop(fetcher, fetch);
    hx_lock_release(&fetcher->lock);
}

/* Each hit lets two more shards be asked about, so a miss at the start costs little and a long hit few round trips. */
size_t hx_fetcher_match(hx_fetcher *fetcher, const hx_chain *chain, hx_range blocks, bool prefetch)
{
    hx_fetch *asked[MAX_LOOKUPS];
    size_t oldest = 0, next = 0, matched = 0;
    for (bool hit = true; hit;) {
        while (blocks.count && next - oldest < HX_MIN(oldest + 1, MAX_LOOKUPS) &&
               start(fetcher, chain, blocks, (hx_range){0}, prefetch ? HX_FETCH_PREFETCH : HX_FETCH_LOOKUP,
                     &asked[next % MAX_LOOKUPS]) == HX_OK) {
            uint32_t taken = asked[next++ % MAX_LOOKUPS]->blocks.count;
            blocks = (hx_range){blocks.first + taken, blocks.count - taken};
        }
        if (oldest == next)
            break;
        hx_fetch *first = asked[oldest++ % MAX_LOOKUPS];
        size_t found = 0;
        (void)hx_fetcher_await(first, hx_deadline_in_ms(LOOKUP_TIMEOUTS * fetcher->source.node->timeout_ms),
                               &(const char *){NULL}, &found);
        matched += found;
        hit = found == first->blocks.count;
        hx_fetcher_release(first);
    }
    while (oldest < next)
        hx_fetcher_release(asked[oldest++ % MAX_LOOKUPS]);
    return matched;
}
