#include "cluster/data/hot_copies.h"

#include "base/worker.h"
#include "kvstore/transfer/lease.h"

/* docs/guides/pool.md states the first two, and that a period's copies take at most half of the DRAM. */
enum { HOT_READS = 8, PERIOD_MS = 10 * 1000, IN_FLIGHT_SHARES = 4, COUNTERS = 1 << 16, MAX_QUEUED = 64 };

/* Of one block, until another takes its place. */
typedef struct read_counter {
    uint32_t tag;
    uint16_t period; /* of the last read; the count lasts while each period has one */
    uint16_t reads;
} read_counter;

struct hx_hot_copies {
    hx_shard_copier *copier;
    hx_worker *worker;
    atomic_size_t queued;
    hx_counter copies;

    pthread_mutex_t mutex; /* guards all below */
    uint16_t period;
    uint64_t period_bytes;
    read_counter counters[COUNTERS];
};

typedef struct copy_job {
    hx_job base;
    hx_hot_copies *hot;
    hx_shard_message *shard;
    hx_view *view; /* which keeps the peers */
    hx_shard_copy copy;
} copy_job;

hx_status hx_hot_copies_open(hx_shard_copier *copier, hx_hot_copies **hot_out)
{
    hx_hot_copies *hot = calloc(1, sizeof *hot);
    if (!hot)
        return HX_OUT_OF_MEMORY();
    hot->copier = copier;
    pthread_mutex_init(&hot->mutex, NULL);
    hx_status status = hx_worker_open(&hot->worker);
    if (status == HX_OK)
        *hot_out = hot;
    else
        free(hot);
    return status;
}

void hx_hot_copies_close(hx_hot_copies *hot)
{
    if (hot)
        hx_worker_close(hot->worker, INT64_MAX);
    free(hot);
}

void hx_hot_copies_add_metrics(const hx_hot_copies *hot, hx_metrics *metrics)
{
    hx_metrics_add(metrics, HX_POOL_METRICS, "hot_copies", HX_COUNTER, &hot->copies,
                   "Copies of popular shards that this member has had made.");
}

static void run_copy(hx_job *base)
{
    copy_job *job = (copy_job *)base;
    hx_hot_copies *hot = job->hot;
    if (hx_node_check_running(hot->copier->source->node) == HX_OK)
        hot->copies += hx_shard_copy_run(hot->copier, &job->copy) == HX_OK;
    hot->queued--;
    hx_view_release(job->view);
    free(job->shard);
    free(job);
}

/* Returns how many leading blocks have just become hot. Those are then counted afresh. */
static uint32_t count_reads(hx_hot_copies *hot, const hx_chain *chain, hx_range blocks)
{
    const hx_key *keys = hx_chain_keys(chain) + 1 + blocks.first;
    uint16_t period = (uint16_t)(hx_now_ns() / 1000000 / PERIOD_MS);
    uint32_t leading = 0;
    pthread_mutex_lock(&hot->mutex);
    hot->period_bytes = hot->period == period ? hot->period_bytes : 0;
    hot->period = period;
    for (uint32_t i = 0; i < blocks.count; i++) {
        uint64_t prefix = hx_key_prefix(&keys[i]);
        read_counter *own = &hot->counters[prefix % COUNTERS];
        bool goes_on = own->tag == prefix >> 32 && (uint16_t)(period - own->period) <= 1;
        *own = (read_counter){(uint32_t)(prefix >> 32), period, goes_on ? own->reads + 1 : 1};
        /* A block's parents are read at least as often as it is. */
        leading = own->reads == HOT_READS ? i + 1 : leading;
        own->reads %= HOT_READS;
    }
    pthread_mutex_unlock(&hot->mutex);
    return leading;
}

static bool spend(hx_hot_copies *hot, const hx_chain *chain, uint64_t bytes)
{
    pthread_mutex_lock(&hot->mutex);
    bool fits = hot->period_bytes + bytes <= IN_FLIGHT_SHARES * hx_chain_in_flight_bytes(chain);
    hot->period_bytes += fits ? bytes : 0;
    pthread_mutex_unlock(&hot->mutex);
    return fits;
}

/* The first member that lacks some of the blocks, and may be given them. */
static bool choose_target(const hx_holders *holders, uint32_t shard, uint32_t group, hx_range blocks, bool is_direct,
                          hx_held_run *had_out)
{
    const hx_view *view = holders->view;
    hx_holdings all = hx_holders_of(holders, shard);
    for (const hx_holding *own = all.first; own < (is_direct ? all.end : all.first + 1); own++) {
        *had_out = hx_holding_run(holders, own, group, blocks);
        if (had_out->blocks < blocks.count && own->member < view->count && !view->members[own->member].draining)
            return true;
    }
    return false;
}

static void queue_copy(hx_hot_copies *hot, const hx_chain *chain, const hx_holders *holders, uint32_t shard,
                       hx_shard_copy copy)
{
    copy_job *job = malloc(sizeof *job);
    if (!job)
        return;
    *job = (copy_job){.base.run = run_copy, .hot = hot, .view = holders->taken, .copy = copy};
    uint64_t deletions = hx_delete_tracker_known(hot->copier->source->tracker, hx_chain_spec(chain)->tenant);
    if (hx_shard_describe(chain, hx_shard_step_range(chain, shard), false, deletions, &job->shard) != HX_OK) {
        free(job);
        return;
    }
    job->copy.shard = &job->shard->chain;
    job->view->users++;
    hot->queued++;
    hx_worker_post(hot->worker, &job->base);
}

void hx_hot_copies_note_read(hx_hot_copies *hot, const hx_chain *chain, const hx_holders *holders, hx_range blocks,
                             bool is_direct)
{
    const hx_namespace_spec *spec = hx_chain_spec(chain);
    const hx_view *view = holders->view;
    /* An opaque prefix is spread over all members as it is. */
    uint32_t leading = hx_spec_has_tokens(spec) ? count_reads(hot, chain, blocks) : 0;
    if (!leading || hot->queued >= MAX_QUEUED)
        return;
    uint32_t shard = blocks.first / hx_shard_length(chain), start = hx_shard_blocks(chain, shard).first;
    uint32_t first = hx_spec_is_sparse(spec) ? blocks.first : start; /* a block is kept only behind its parent */
    hx_held_run source = hx_holders_longest(holders, spec->group, (hx_range){first, blocks.first + leading - first});
    hx_held_run had;
    if (source.member == view->count ||
        !choose_target(holders, shard, spec->group, (hx_range){first, source.blocks}, is_direct, &had))
        return;
    hx_shard_copy copy = {.blocks = {first + had.blocks - start, source.blocks - had.blocks},
                          .from = view->members[source.member].peer,
                          .to = view->members[had.member].peer};
    if (spend(hot, chain, copy.blocks.count * hx_spec_block_bytes(spec)))
        queue_copy(hot, chain, holders, shard, copy);
}
