/* Copies blocks from the bucket to the tiers above it: for a prefetch, for a context that is read again, for an engine,
 * and for a put that builds on them. */
#include "kvstore/index/hit_rate.h"
#include "kvstore/index/lookup.h"
#include "kvstore/object_state.h"
#include "kvstore/object_tier.h"
#include "kvstore/private.h"

#include <stdlib.h>

enum { READS_AHEAD = 4, MAX_PROMOTIONS = 64 };
/* What a copy gets for its bytes. A delete may have to wait for it. */
enum { COPY_MS = 10 * 1000, COPY_BYTES_PER_MS = 20 * 1000 };

typedef struct bucket_copy {
    hx_object_tier *tier;
    const hx_chain *to;
    hx_range rest; /* that has yet to be asked for */
    int64_t deadline_ns;
    hx_read_session session;
    hx_bucket_read *reads[READS_AHEAD];
    size_t counts[READS_AHEAD];
    size_t first, end; /* of those; they only grow */
} bucket_copy;

static void read_ahead(bucket_copy *copy)
{
    const hx_namespace *space = copy->to->space;
    while (copy->rest.count && copy->end - copy->first < READS_AHEAD) {
        size_t place = copy->end % READS_AHEAD;
        hx_read_request request = {hx_chain_keys(copy->to) + 1 + copy->rest.first,
                                   copy->rest.count,
                                   {0, space->spec.layers},
                                   (uint32_t)space->layer_bytes,
                                   .session = &copy->session,
                                   .tenant = space->tenant->number};
        if (hx_bucket_read_start(copy->tier->bucket, &request, &copy->reads[place], &copy->counts[place],
                                 &(bool){false}) != HX_OK)
            return;
        copy->rest.first += (uint32_t)copy->counts[place];
        copy->rest.count -= (uint32_t)copy->counts[place];
        copy->end++;
    }
}

static bool is_stopping(hx_object_tier *tier)
{
    hx_lock_acquire(&tier->lock);
    bool stopping = !tier->is_running;
    hx_lock_release(&tier->lock);
    return stopping;
}

static hx_status store_reads(bucket_copy *copy, hx_put *put)
{
    for (read_ahead(copy); copy->first < copy->end && !is_stopping(copy->tier); read_ahead(copy)) {
        hx_bucket_read *read = copy->reads[copy->first % READS_AHEAD];
        const char *bytes;
        size_t blocks;
        HX_TRY(hx_bucket_read_await(read, copy->deadline_ns, &bytes, &blocks));
        /* Only a client's put copies into a pool, and a delete that races with a put may come first. */
        if (!copy->to->uses_remote)
            HX_TRY(hx_bucket_read_begin_copy(read, copy->deadline_ns));
        hx_status status = hx_put_append(put, bytes, blocks * copy->to->space->block_bytes);
        if (!copy->to->uses_remote)
            hx_bucket_read_end_copy(read);
        HX_TRY(status);
        hx_bucket_read_release(read);
        if (blocks < copy->counts[copy->first++ % READS_AHEAD])
            return HX_NOT_FOUND;
    }
    return copy->rest.count || copy->first < copy->end ? HX_NOT_FOUND : HX_OK;
}

/* As far as it can: a failure costs only a miss. `to` does not use the bucket. */
static void copy_blocks(hx_object_tier *tier, const hx_chain *to, hx_range blocks, int64_t deadline_ns)
{
    int64_t limit_ns =
        hx_deadline_in_ms(COPY_MS + (int64_t)(blocks.count * to->space->block_bytes / COPY_BYTES_PER_MS));
    bucket_copy copy = {tier, to, blocks, .deadline_ns = HX_MIN(deadline_ns, limit_ns)};
    hx_put *put;
    if (hx_put_start(to, &(hx_put_options){.deadline_ns = copy.deadline_ns, .first_block = blocks.first}, &put) !=
        HX_OK)
        return;
    if (store_reads(&copy, put) == HX_OK && blocks.first + blocks.count == hx_chain_blocks(to))
        (void)hx_put_finish(put, &(hx_put_result){0});
    else
        hx_put_abort(put);
    while (copy.first < copy.end)
        hx_bucket_read_release(copy.reads[copy.first++ % READS_AHEAD]);
}

/* The needed blocks before `end_block` that `to` lacks and the bucket has, from the first of those on. */
static hx_range find_missing(hx_object_tier *tier, const hx_chain *to, size_t first_block, size_t end_block)
{
    hx_range blocks = {(uint32_t)first_block, (uint32_t)(end_block - HX_MIN(first_block, end_block))};
    uint32_t had = (uint32_t)hx_chain_count_above_bucket(to, blocks);
    blocks.first += had;
    blocks.count = (uint32_t)hx_bucket_count(tier->bucket, hx_chain_keys(to) + 1 + blocks.first, blocks.count - had,
                                             HX_READABLE, true);
    return blocks;
}

static size_t steps_of(const hx_chain *chain, size_t blocks)
{
    return hx_div_up(blocks, hx_chain_step_blocks(chain));
}

/* ---- In the background */

typedef struct promotion {
    hx_job job;
    hx_object_tier *tier;
    hx_chain *chain;
    size_t end_block;
} promotion;

static void end_promotion(hx_object_tier *tier, promotion *own)
{
    hx_chain_free(own ? own->chain : NULL);
    free(own);
    hx_lock_acquire(&tier->lock);
    tier->promotions--;
    hx_lock_release(&tier->lock);
}

static void run_promotion(hx_job *job)
{
    promotion *own = HX_CONTAINER(job, promotion, job);
    hx_range blocks = find_missing(own->tier, own->chain, hx_chain_first_needed(own->chain), own->end_block);
    if (blocks.count)
        copy_blocks(own->tier, own->chain, blocks, INT64_MAX);
    end_promotion(own->tier, own);
}

void hx_object_promote(hx_object_tier *tier, const hx_chain *chain, size_t end_block)
{
    const hx_store_options *options = &tier->store->options;
    if (hx_spec_context_bytes(hx_chain_spec(chain), end_block * hx_chain_spec(chain)->block_tokens) >
        HX_MAX(options->dram_bytes, options->disk_bytes)) /* it would only flush the rest */
        return;
    hx_lock_acquire(&tier->lock);
    bool has_room = tier->is_running && tier->promotions < MAX_PROMOTIONS;
    tier->promotions += has_room;
    hx_lock_release(&tier->lock);
    if (!has_room)
        return;
    promotion *own = malloc(sizeof *own);
    if (own)
        *own = (promotion){.job.run = run_promotion, .tier = tier, .end_block = end_block};
    if (!own || hx_chain_clone_above_bucket(chain, steps_of(chain, end_block), &own->chain) != HX_OK) {
        end_promotion(tier, own);
        return;
    }
    own->chain->uses_remote = false;
    hx_worker_post(tier->promoters, &own->job);
}

/* ---- For those who wait */

void hx_object_prepare_put(hx_object_tier *tier, const hx_chain *chain, const hx_put_options *options)
{
    size_t first = hx_chain_first_needed(chain), end = HX_MIN(options->first_block, hx_chain_blocks(chain));
    bool is_durable = options->durable || options->context;
    if (first >= end || !(is_durable || hx_spec_needs_parent(hx_chain_spec(chain))) ||
        !hx_bucket_count(tier->bucket, hx_chain_keys(chain) + first + 1, 1, HX_READABLE, true) ||
        (!is_durable && !chain->uses_remote && hx_chain_count_above_bucket(chain, (hx_range){(uint32_t)end - 1, 1})))
        return;
    /* A slice is kept without its parent, and every rank would wait for the same blocks. */
    if (options->slice) {
        if (!options->slice->layers.first && !options->slice->heads.first && !chain->uses_remote)
            hx_object_promote(tier, chain, end);
        return;
    }
    hx_chain *to;
    if (hx_chain_clone_above_bucket(chain, steps_of(chain, end), &to) != HX_OK)
        return;
    to->remote_only = to->uses_remote;
    hx_range blocks = find_missing(tier, to, first, end);
    if (blocks.count)
        copy_blocks(tier, to, blocks, options->deadline_ns);
    hx_chain_free(to);
}

void hx_store_pull_objects(hx_store *store, const char *tenant, const char *namespace_name,
                           const hx_chain_source *tokens, int64_t deadline_ns)
{
    hx_chain *chain;
    if (!store->object || hx_chain_create_from(store, tenant, namespace_name, tokens, &chain) != HX_OK)
        return;
    hx_range blocks = find_missing(store->object, chain, 0, hx_chain_blocks(chain));
    chain->uses_remote = hx_store_has_source(store);
    bool is_wanted = blocks.count && hx_chain_count_above_bucket(chain, blocks) < blocks.count;
    chain->uses_remote = false;
    if (is_wanted) {
        copy_blocks(store->object, chain, blocks, deadline_ns);
        blocks.count = (uint32_t)hx_chain_count_above_bucket(chain, blocks);
        hx_note_pulled(chain, blocks);
        store->object->counters->hit_blocks += blocks.count;
    }
    hx_chain_free(chain);
}
