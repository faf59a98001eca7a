#include "cluster/data/fetcher.h"

#include "base/thread.h"
#include "base/wait_queue.h"
#include "cluster/data/chain_state.h"
#include "cluster/data/fetch_job.h"
#include "cluster/data/read_pace.h"
#include "kvstore/segment/metadata/format.h"

/* docs/guides/pool.md states the first two. */
#define MAX_HELD_BYTES (512 * HX_MIB)
enum { MAX_THREADS = 64, MAX_SPARE_BUFFERS = 8, MAX_LOOKUPS = 16, TENANT_BUCKETS = 1024 };
/* For the count of one batch: enough to pass over a silent owner, and to hear the next. */
enum { LOOKUP_TIMEOUTS = 3 };

/* The fetcher's lock guards all of these three, and the fetcher's own last fields. */

/* One chain's batches. They and the chain hold references. */
typedef struct chain_reader {
    hx_refcount refs;
    hx_read_pace pace;
    uint64_t asked_bytes;
    size_t batch_count;            /* that have windows */
    struct fetch_batch *unclaimed; /* the latest, while windows may still be taken of it */
    hx_link held_back;
} chain_reader;

typedef struct fetch_batch {
    hx_fetcher *fetcher;
    chain_reader *reader;
    const hx_chain *chain; /* only to compare */
    hx_range blocks, layers;
    bool is_named;
    uint64_t place;     /* in its reader's bytes, */
    size_t block_bytes; /* of which each block has this many */
    char *buffer;       /* NULL if the rows go to the reader's memory, or nowhere */
    size_t buffer_bytes;
    uint64_t *tenant_bytes;
    hx_canceller canceller;

    hx_link link, jobs; /* while it is held back */
    uint32_t windows, open_jobs, running_jobs;
    bool is_cancelled;
    /* Counted in its blocks: those that windows have, the leading ones that have arrived, the most that still can, and
     * what the reader waits for. */
    uint32_t claimed, ready, end, awaited;
    hx_wait_queue changed;
    hx_error failure;
    bool has_arrived[];
} fetch_batch;

struct hx_fetch {
    fetch_batch *whole;
    hx_range blocks; /* among the batch's */
};

struct hx_fetcher {
    hx_fetch_source source;
    hx_shard_copier copier;
    hx_hot_copies *hot;
    uint32_t cores;

    hx_lock lock;
    hx_wait_queue idle_threads;
    hx_link queue;
    size_t open_count; /* of the jobs that are queued or running */
    uint64_t held_bytes, tenant_bytes[TENANT_BUCKETS];
    /* Of a whole shard each. New memory would cost a page fault for every 4 KiB that arrives. */
    char *spare[MAX_SPARE_BUFFERS];
    size_t spare_count;
    pthread_t threads[MAX_THREADS];
    size_t thread_count;
    bool stopping;
};

/* ---- Batches and their jobs. With the lock, unless a function takes it. */

static hx_fetch_job *take_job(hx_link *jobs)
{
    hx_fetch_job *job = HX_CONTAINER(jobs->next, hx_fetch_job, link);
    hx_list_remove(&job->link);
    assert(jobs->next != &job->link); /* for the static analyzer */
    return job;
}

static void free_if_unused(fetch_batch *own)
{
    hx_fetcher *fetcher = own->fetcher;
    if (own->windows || own->open_jobs)
        return;
    while (!hx_list_empty(&own->jobs))
        hx_fetch_job_free(take_job(&own->jobs));
    fetcher->held_bytes -= own->buffer_bytes;
    *own->tenant_bytes -= own->buffer_bytes;
    if (own->buffer_bytes == HX_SHARD_BYTES && fetcher->spare_count < MAX_SPARE_BUFFERS)
        fetcher->spare[fetcher->spare_count++] = own->buffer;
    else
        free(own->buffer);
    hx_refcount_drop(&own->reader->refs);
    free(own);
}

static void note_arrival(void *context, uint32_t slot)
{
    fetch_batch *own = context;
    hx_lock_acquire(&own->fetcher->lock);
    own->has_arrived[slot] = true;
    while (own->ready < own->blocks.count && own->has_arrived[own->ready])
        own->ready++;
    if (own->ready >= HX_MIN(own->awaited, own->end))
        hx_wait_queue_wake_all(&own->changed);
    hx_lock_release(&own->fetcher->lock);
}

static void run_job(hx_fetcher *fetcher, hx_fetch_job *job)
{
    fetch_batch *own = job->read.context;
    if (!own->is_cancelled) {
        own->running_jobs++;
        hx_lock_release(&fetcher->lock);
        hx_fetch_job_run(job);
        hx_lock_acquire(&fetcher->lock);
        own->running_jobs--;
        own->end = HX_MIN(own->end, job->missing_slot);
        if (job->failure.status != HX_OK)
            own->failure = job->failure;
    }
    hx_fetch_job_free(job);
    own->open_jobs--;
    fetcher->open_count--;
    hx_wait_queue_wake_all(&own->changed);
    free_if_unused(own);
}

static void *run_jobs(void *argument)
{
    hx_fetcher *fetcher = argument;
    hx_lock_acquire(&fetcher->lock);
    while (!fetcher->stopping || !hx_list_empty(&fetcher->queue)) {
        if (hx_list_empty(&fetcher->queue))
            hx_wait_queue_wait(&fetcher->idle_threads, &fetcher->lock, INT64_MAX);
        else
            run_job(fetcher, take_job(&fetcher->queue));
    }
    hx_lock_release(&fetcher->lock);
    return NULL;
}

static hx_status add_thread(hx_fetcher *fetcher)
{
    HX_TRY(hx_thread_start("pool fetch", run_jobs, fetcher, &fetcher->threads[fetcher->thread_count]));
    fetcher->thread_count++;
    return HX_OK;
}

static void queue_due_batches(hx_fetcher *fetcher, chain_reader *reader, uint64_t limit)
{
    HX_LIST_EACH (link, &reader->held_back) {
        fetch_batch *own = HX_CONTAINER(link, fetch_batch, link);
        if (own->place >= limit)
            return;
        hx_list_remove(link);
        for (; !hx_list_empty(&own->jobs); own->open_jobs++, fetcher->open_count++) {
            if (fetcher->open_count >= fetcher->thread_count && fetcher->thread_count < MAX_THREADS)
                (void)add_thread(fetcher);
            hx_list_insert_before(&fetcher->queue, &take_job(&own->jobs)->link);
            hx_wait_queue_wake_one(&fetcher->idle_threads);
        }
    }
}

/* ---- Open and close */

hx_status hx_fetcher_open(const hx_node *node, hx_members *members, hx_delete_tracker *tracker,
                          hx_fetcher **fetcher_out)
{
    hx_fetcher *fetcher = malloc(sizeof *fetcher);
    if (!fetcher)
        return HX_OUT_OF_MEMORY();
    *fetcher = (hx_fetcher){.source = {node, members, tracker},
                            .copier = {&fetcher->source, {HX_LOCK_INIT}, {HX_LOCK_INIT}},
                            .cores = hx_host_cores(),
                            .lock = HX_LOCK_INIT};
    hx_list_init(&fetcher->queue);
    hx_status status = hx_hot_copies_open(&fetcher->copier, &fetcher->hot);
    if (status == HX_OK)
        status = add_thread(fetcher);
    if (status == HX_OK)
        *fetcher_out = fetcher;
    else
        hx_fetcher_close(fetcher);
    return status;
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
    hx_metrics_add(metrics, HX_POOL_METRICS, "copied_bytes", HX_COUNTER, &fetcher->copier.copied_bytes,
                   "Bytes copied from other members, as hot copies or as the start of a fork.");
    hx_hot_copies_add_metrics(fetcher->hot, metrics);
}

const hx_fetch_source *hx_fetcher_source(const hx_fetcher *fetcher)
{
    return &fetcher->source;
}

hx_shard_copier *hx_fetcher_copier(hx_fetcher *fetcher)
{
    return &fetcher->copier;
}

hx_hot_copies *hx_fetcher_hot_copies(const hx_fetcher *fetcher)
{
    return fetcher->hot;
}

void hx_fetcher_close(hx_fetcher *fetcher)
{
    if (!fetcher)
        return;
    hx_hot_copies_close(fetcher->hot);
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

/* ---- Starting a batch, without the lock */

static void free_reader(hx_refcount *refs)
{
    free(HX_CONTAINER(refs, chain_reader, refs));
}

static hx_status reader_of(const hx_chain *chain, chain_reader **reader_out)
{
    hx_chain_state *state;
    HX_TRY(hx_chain_state_get(chain, &state));
    if (!state->reader) {
        chain_reader *reader = malloc(sizeof *reader);
        if (!reader)
            return HX_OUT_OF_MEMORY();
        *reader = (chain_reader){.refs = {1, free_reader}};
        hx_list_init(&reader->held_back);
        state->reader = &reader->refs;
    }
    *reader_out = HX_CONTAINER(state->reader, chain_reader, refs);
    return HX_OK;
}

static hx_range steps_of(const hx_chain *chain, hx_range blocks)
{
    uint32_t step_blocks = hx_shard_length(chain) / hx_shard_steps(chain), first = blocks.first / step_blocks;
    return (hx_range){first, (uint32_t)hx_div_up(blocks.first + blocks.count, step_blocks) - first};
}

/* May be NULL. An opaque block never forks, so its owners are usually asked for it straight away. */
static const hx_holders *holders_of(hx_fetcher *fetcher, const hx_chain *chain, hx_range blocks)
{
    const hx_namespace_spec *spec = hx_chain_spec(chain);
    const hx_holders *known = hx_chain_state_find(chain)->holders;
    if (known && hx_holders_cover(known, spec->group, blocks))
        return known;
    if (!hx_spec_has_tokens(spec) && hx_now_ns() >= fetcher->source.search_until_ns)
        return NULL;
    return hx_chain_search(&fetcher->source, chain, steps_of(chain, blocks), HX_SEARCH_TO_READ);
}

static uint32_t batch_length(const hx_chain *chain, hx_range blocks, hx_fetch_kind kind)
{
    const hx_namespace_spec *spec = hx_chain_spec(chain);
    uint32_t length = hx_shard_length(chain);
    uint32_t most = hx_spec_has_tokens(spec) ? length - blocks.first % length : HX_OPAQUE_BATCH_BLOCKS;
    if (kind == HX_FETCH_BYTES) /* one step may have more */
        most = (uint32_t)HX_MIN(most, HX_MAX(HX_SHARD_BYTES / hx_spec_block_bytes(spec), 1));
    return HX_MIN(blocks.count, most);
}

static hx_status take_buffer(fetch_batch *own, size_t bytes)
{
    hx_fetcher *fetcher = own->fetcher;
    bytes = bytes > HX_SHARD_BYTES / 2 ? HX_MAX(bytes, HX_SHARD_BYTES) : bytes;
    hx_lock_acquire(&fetcher->lock);
    /* One batch is always allowed, so that a tenant whose readers stall cannot stop the others. */
    bool has_room = !*own->tenant_bytes || fetcher->held_bytes + bytes <= MAX_HELD_BYTES;
    if (has_room)
        own->buffer =
            bytes == HX_SHARD_BYTES && fetcher->spare_count ? fetcher->spare[--fetcher->spare_count] : malloc(bytes);
    own->buffer_bytes = own->buffer ? bytes : 0;
    fetcher->held_bytes += own->buffer_bytes;
    *own->tenant_bytes += own->buffer_bytes;
    hx_lock_release(&fetcher->lock);
    if (!has_room)
        return HX_FAIL(HX_BUSY, "busy: too many bytes are on their way from other members; try again");
    return own->buffer ? HX_OK : HX_OUT_OF_MEMORY();
}

/* The rows go to the reader's memory, or else to a buffer. */
static hx_status set_destination(fetch_batch *own, const hx_chain *chain, hx_member_read *read)
{
    hx_read_target target = hx_chain_target(chain);
    read->heads = target.heads;
    read->layer_stride = target.bytes ? target.layer_stride : hx_spec_layer_bytes(hx_chain_spec(chain));
    read->slot_stride = target.bytes ? target.block_stride : own->block_bytes;
    if (target.bytes) {
        read->first_row = target.bytes + (own->blocks.first - target.first_block) * target.block_stride +
                          (own->layers.first - target.first_layer) * target.layer_stride;
        return HX_OK;
    }
    HX_TRY(take_buffer(own, own->end * own->block_bytes));
    read->first_row = own->buffer + read->heads.first * read->head_bytes;
    return HX_OK;
}

static hx_status make_jobs(fetch_batch *own, const hx_chain *chain, hx_fetch_kind kind, const hx_holders *holders)
{
    hx_fetcher *fetcher = own->fetcher;
    const hx_namespace_spec *spec = hx_chain_spec(chain);
    /* A member that did not answer may have the rest of a named context. */
    if (holders && !own->is_named)
        own->end = hx_holders_match(holders, spec->group, own->blocks);
    if (!own->end)
        return HX_OK;
    hx_member_read read = {.source = &fetcher->source,
                           .kind = kind,
                           .layers = own->layers,
                           .block_tokens = spec->block_tokens,
                           .head_bytes = hx_spec_head_bytes(spec),
                           .patience_ms = hx_fetch_patience_ms(fetcher->source.node, chain, kind),
                           .canceller = &own->canceller,
                           .on_arrival = note_arrival,
                           .context = own};
    hx_range blocks = {own->blocks.first, own->end};
    if (kind == HX_FETCH_BYTES)
        HX_TRY(set_destination(own, chain, &read));
    /* Only a client's call has a timeout. One of its slices stands for all. */
    if (kind == HX_FETCH_BYTES && holders && hx_chain_timeout_ms(chain) && !read.layers.first && !read.heads.first)
        hx_hot_copies_note_read(fetcher->hot, chain, holders, blocks, false);
    return hx_fetch_jobs_make(&read, chain, blocks, holders, &own->jobs);
}

/* Of the leading `blocks`. It is held back, and the caller must take a window of it. */
static hx_status start_batch(hx_fetcher *fetcher, const hx_chain *chain, hx_range blocks, hx_range layers,
                             hx_fetch_kind kind, fetch_batch **batch_out)
{
    const hx_namespace_spec *spec = hx_chain_spec(chain);
    chain_reader *reader;
    HX_TRY(reader_of(chain, &reader));
    const hx_holders *holders = holders_of(fetcher, chain, blocks);
    blocks.count = batch_length(chain, blocks, kind);
    fetch_batch *own = calloc(1, sizeof *own + blocks.count * sizeof(bool));
    if (!own)
        return HX_OUT_OF_MEMORY();
    *own = (fetch_batch){.fetcher = fetcher,
                         .reader = reader,
                         .chain = chain,
                         .blocks = blocks,
                         .layers = layers,
                         .is_named = hx_chain_is_named(chain),
                         .block_bytes = layers.count * hx_spec_layer_bytes(spec),
                         .tenant_bytes =
                             &fetcher->tenant_bytes[hx_checksum(spec->tenant, strlen(spec->tenant)) % TENANT_BUCKETS],
                         .end = blocks.count};
    reader->refs.users++;
    hx_canceller_init(&own->canceller);
    hx_list_init(&own->jobs);
    hx_status status = make_jobs(own, chain, kind, holders);
    hx_lock_acquire(&fetcher->lock);
    if (status == HX_OK) {
        if (!reader->batch_count++) {
            reader->pace = hx_read_pace_start(fetcher->cores);
            reader->asked_bytes = 0;
        }
        own->place = reader->asked_bytes;
        reader->asked_bytes += blocks.count * own->block_bytes;
        hx_list_insert_before(&reader->held_back, &own->link);
        *batch_out = own;
    } else {
        free_if_unused(own);
    }
    hx_lock_release(&fetcher->lock);
    return status;
}

/* ---- Windows */

/* With the lock. A batch that moves no bytes is one window. */
static void claim(fetch_batch *own, uint32_t most, hx_fetch *fetch_out)
{
    uint32_t count = HX_MIN(most, own->blocks.count - own->claimed);
    if (own->block_bytes)
        count = (uint32_t)HX_MIN(count, HX_MAX(HX_FETCH_WINDOW_BYTES / own->block_bytes, 1));
    *fetch_out = (hx_fetch){own, {own->claimed, count}};
    own->windows++;
    own->claimed += count;
    own->reader->unclaimed = own->claimed < own->blocks.count ? own : NULL;
    queue_due_batches(own->fetcher, own->reader, hx_read_pace_limit(&own->reader->pace));
}

static bool claim_next(hx_fetcher *fetcher, const hx_chain *chain, hx_range blocks, hx_range layers,
                       hx_fetch *fetch_out)
{
    chain_reader *reader;
    if (reader_of(chain, &reader) != HX_OK)
        return false;
    hx_lock_acquire(&fetcher->lock);
    fetch_batch *own = reader->unclaimed;
    bool follows = own && own->chain == chain && own->blocks.first + own->claimed == blocks.first &&
                   own->layers.first == layers.first && own->layers.count == layers.count;
    if (follows)
        claim(own, blocks.count, fetch_out);
    hx_lock_release(&fetcher->lock);
    return follows;
}

static hx_status start(hx_fetcher *fetcher, const hx_chain *chain, hx_range blocks, hx_range layers, hx_fetch_kind kind,
                       hx_fetch **fetch_out)
{
    hx_fetch *fetch = malloc(sizeof *fetch);
    if (!fetch)
        return HX_OUT_OF_MEMORY();
    if (!claim_next(fetcher, chain, blocks, layers, fetch)) {
        fetch_batch *own;
        hx_status status = start_batch(fetcher, chain, blocks, layers, kind, &own);
        if (status != HX_OK) {
            free(fetch);
            return status;
        }
        hx_lock_acquire(&fetcher->lock);
        claim(own, blocks.count, fetch);
        hx_lock_release(&fetcher->lock);
    }
    *fetch_out = fetch;
    return HX_OK;
}

hx_status hx_fetcher_start(hx_fetcher *fetcher, const hx_chain *chain, hx_range blocks, hx_range layers,
                           hx_fetch **fetch_out, size_t *taken_out)
{
    HX_TRY(start(fetcher, chain, blocks, layers, HX_FETCH_BYTES, fetch_out));
    *taken_out = (*fetch_out)->blocks.count;
    return HX_OK;
}

hx_status hx_fetcher_await(hx_fetch *fetch, int64_t deadline_ns, const char **bytes_out, size_t *blocks_out)
{
    fetch_batch *own = fetch->whole;
    hx_fetcher *fetcher = own->fetcher;
    chain_reader *reader = own->reader;
    uint32_t end = fetch->blocks.first + fetch->blocks.count;
    hx_lock_acquire(&fetcher->lock);
    queue_due_batches(fetcher, reader, own->place + 1);
    own->awaited = end;
    while (own->ready < HX_MIN(end, own->end) && hx_wait_queue_wait(&own->changed, &fetcher->lock, deadline_ns))
        continue;
    uint32_t ready = HX_MIN(own->ready, end);
    hx_status status = HX_OK;
    if (ready < HX_MIN(end, own->end))
        status = HX_FAIL(HX_TIMEOUT, "the blocks did not come from the pool before the deadline");
    else if (own->is_named && ready < end && own->failure.status != HX_OK) /* which is no loss */
        status =
            HX_FAIL(HX_UNAVAILABLE, "no member that answers has all of the context; try again: %s", own->failure.text);
    if (ready == end) {
        hx_read_pace_note(&reader->pace, own->place + end * own->block_bytes);
        queue_due_batches(fetcher, reader, hx_read_pace_limit(&reader->pace));
    }
    hx_lock_release(&fetcher->lock);
    HX_TRY(status);
    *bytes_out = own->buffer ? own->buffer + fetch->blocks.first * own->block_bytes : NULL;
    *blocks_out = ready - HX_MIN(fetch->blocks.first, ready);
    return HX_OK;
}

/* With the lock, which it lets go of meanwhile. Afterwards nothing more is written to the reader's memory. */
static void cancel(fetch_batch *own)
{
    hx_lock *lock = &own->fetcher->lock;
    own->is_cancelled = true;
    own->end = HX_MIN(own->end, own->ready);
    hx_list_remove(&own->link);
    if (own->reader->unclaimed == own)
        own->reader->unclaimed = NULL;
    if (own->ready == own->blocks.count) /* its calls are only ending */
        return;
    hx_lock_release(lock);
    hx_canceller_fire(&own->canceller);
    hx_lock_acquire(lock);
    while (own->running_jobs && own->block_bytes && !own->buffer)
        hx_wait_queue_wait(&own->changed, lock, INT64_MAX);
}

/* A reader that gives up on one window has no use for the later ones. */
void hx_fetcher_release(hx_fetch *fetch)
{
    fetch_batch *own = fetch->whole;
    hx_fetcher *fetcher = own->fetcher;
    hx_lock_acquire(&fetcher->lock);
    if (own->windows == 1 || own->ready < fetch->blocks.first + fetch->blocks.count)
        cancel(own);
    if (!--own->windows)
        own->reader->batch_count--;
    free_if_unused(own);
    hx_lock_release(&fetcher->lock);
    free(fetch);
}

/* ---- Counts */

/* Each hit lets two more batches be asked about, so a miss at the start costs little and a long hit few round trips. */
static size_t count_by_batch(hx_fetcher *fetcher, const hx_chain *chain, hx_range blocks, hx_fetch_kind kind,
                             bool are_known)
{
    hx_fetch *asked[MAX_LOOKUPS];
    size_t oldest = 0, next = 0, matched = 0;
    for (bool hit = true; hit;) {
        while (blocks.count && next - oldest < (are_known ? MAX_LOOKUPS : HX_MIN(oldest + 1, MAX_LOOKUPS)) &&
               start(fetcher, chain, blocks, (hx_range){0}, kind, &asked[next % MAX_LOOKUPS]) == HX_OK) {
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

size_t hx_fetcher_match(hx_fetcher *fetcher, const hx_chain *chain, hx_range blocks, bool prefetch)
{
    if (!blocks.count)
        return 0;
    uint32_t group = hx_chain_spec(chain)->group;
    hx_range steps = steps_of(chain, blocks);
    const hx_chain_state *state = hx_chain_state_find(chain);
    const hx_holders *holders = prefetch && state ? state->holders : NULL; /* from the match of all groups */
    if (!holders || !hx_holders_cover(holders, group, blocks))
        holders = hx_chain_search(&fetcher->source, chain, steps, HX_SEARCH_TO_READ);
    if (holders && hx_chain_is_named(chain) && hx_holders_match(holders, group, blocks) < blocks.count)
        holders = hx_chain_search(&fetcher->source, chain, steps, HX_SEARCH_EVERYWHERE);
    if (holders)
        blocks.count = hx_holders_match(holders, group, blocks);
    if (holders && !prefetch)
        return blocks.count;
    return count_by_batch(fetcher, chain, blocks, prefetch ? HX_FETCH_PREFETCH : HX_FETCH_LOOKUP, holders != NULL);
}
