#include "cluster/contexts/repair.h"

#include "cluster/contexts/context_lookup.h"
#include "cluster/contexts/private.h"
#include "cluster/contexts/replicate.h"
#include "cluster/data/shard_placement.h"

enum { DISK_MS = 60 * 1000, REVIEW_MS = 60 * 60 * 1000 };
/* A batch's manifests must fit one message, and it should soon be over, as a change of members ends it. One context may
 * be larger. */
enum { BATCH_CONTEXTS = HX_MAX_HOLDS, BATCH_TOKENS = 1 << 20, BATCH_MS = 4000 };
#define BATCH_BYTES (256 * HX_MIB)

typedef struct repair_job {
    const hx_replica_state *state;
    const hx_view *view;
    hx_manifest manifest;
    hx_chain *chain;
    bool *owned, *concerns; /* for each shard: this node owns it; it owns or holds it */
} repair_job;

typedef struct repair_batch {
    hx_pool_contexts *contexts;
    const hx_view *view;
    size_t count;
    uint64_t tokens, bytes;
    repair_job jobs[BATCH_CONTEXTS];
    hx_replication wanted[BATCH_CONTEXTS];
    hx_error errors[BATCH_CONTEXTS];
    hx_error failure; /* of any batch so far */
} repair_batch;

static bool owns(const hx_view *view, const hx_key *key)
{
    hx_owners owners = hx_view_owners(view, key, false);
    return hx_owners_include(&owners, view->self);
}

/* ---- Before the owners are asked */

/* Returns whether it holds a shard that it does not own. */
static bool find_owned_shards(repair_job *job, const hx_replica *replica)
{
    bool has_surplus = false;
    for (uint32_t shard = 0; shard < replica->shard_count; shard++) {
        hx_owners owners = hx_shard_owners(job->view, job->chain, shard, false);
        job->owned[shard] = hx_owners_include(&owners, job->view->self);
        job->concerns[shard] = job->owned[shard] || replica->holds[shard];
        has_surplus = has_surplus || (job->concerns[shard] && !job->owned[shard]);
    }
    return has_surplus;
}

static hx_status open_job(hx_pool_contexts *contexts, repair_job *job)
{
    HX_TRY(hx_pool_manifest_find(contexts, &job->state->key, false, &job->manifest));
    HX_TRY(hx_manifest_open(contexts->node->store, &job->manifest, &job->chain));
    job->view = hx_view_for(job->view, hx_spec_has_groups(hx_chain_spec(job->chain)));
    if (!(job->owned = calloc(2 * (size_t)hx_shard_count(job->chain) + 1, sizeof(bool))))
        return HX_OUT_OF_MEMORY();
    job->concerns = job->owned + hx_shard_count(job->chain);
    return HX_OK;
}

static void close_job(repair_job *job)
{
    free(job->owned);
    hx_chain_free(job->chain);
    hx_manifest_free(&job->manifest);
}

/* The replica is not locked during the calls, one of which may be to this node. */
static hx_status add_to_batch(repair_batch *batch, const hx_replica_state *state)
{
    hx_pool_contexts *contexts = batch->contexts;
    bool named;
    HX_TRY(hx_replica_is_named(contexts->node, state, HX_MIRRORED, &named));
    if (!named) /* yet, or any more */
        return HX_OK;
    repair_job *job = &batch->jobs[batch->count];
    *job = (repair_job){.state = state, .view = batch->view};
    hx_status status = open_job(contexts, job);
    hx_replica *replica = status == HX_OK ? hx_replica_lock(contexts->replicas, &state->key) : NULL;
    if (!replica) {
        close_job(job);
        return status;
    }
    bool has_surplus = find_owned_shards(job, replica);
    hx_replica_mark(contexts->replicas, replica, 0);
    hx_replica_unlock(contexts->replicas, replica);
    batch->wanted[batch->count++] = (hx_replication){&job->manifest, job->chain,
                                                     job->view,      job->concerns,
                                                     .fill = true,   .verify = has_surplus,
                                                     .repair = true, .deadline_ns = INT64_MAX};
    batch->tokens += state->info.tokens;
    batch->bytes += state->info.bytes;
    return HX_OK;
}

/* ---- After they have answered */

/* Where the cache cannot move. Blocks that another context holds stay, and so do earlier resume points, which have not
 * moved. */
static hx_status delete_shard(hx_store *store, const repair_job *job, uint32_t index)
{
    hx_chain *shard;
    HX_TRY(hx_shard_open(store, job->chain, index, &shard));
    const hx_prefix *own = hx_chain_steps(shard);
    hx_range steps = {index * hx_shard_steps(job->chain), (uint32_t)hx_prefix_blocks(own)};
    hx_key_list list = hx_shard_key_list(job->chain, steps, own->keys + 1);
    list.keeps_earlier = true;
    hx_status status = hx_store_delete_keys(store, &list, false, hx_deadline_in_ms(DISK_MS), NULL);
    hx_chain_free(shard);
    return status;
}

/* Unnamed blocks may rest on the shard, so it goes when they have moved. */
static hx_status release_shard(hx_pool_contexts *contexts, const repair_job *job, hx_replica *replica, uint32_t index)
{
    hx_shard_pin_release(replica->holds[index]);
    replica->holds[index] = NULL;
    replica->is_whole[index] = false;
    contexts->released_shards++;
    return hx_shard_is_placed_by_stored_key(job->view) ? HX_OK : delete_shard(contexts->node->store, job, index);
}

/* Unlocks the replica. With too few members for all replicas, even a draining one keeps what it has. */
static hx_status settle(hx_pool_contexts *contexts, const repair_job *job, hx_replica *replica)
{
    const hx_view *view = job->view;
    bool hands_over = view->taking >= view->replicas, keeps = !hands_over || owns(view, &job->manifest.key);
    hx_status status = hx_view_check_current(contexts->members, view);
    for (uint32_t shard = 0; status == HX_OK && hands_over && shard < replica->shard_count; shard++) {
        if (replica->holds[shard] && !job->owned[shard] && job->concerns[shard])
            status = release_shard(contexts, job, replica, shard);
        keeps = keeps || replica->holds[shard];
    }
    if (status == HX_OK && !keeps)
        return hx_replica_remove(contexts->replicas, replica);
    hx_replica_mark(contexts->replicas, replica, status == HX_OK ? view->generation : 0);
    hx_replica_unlock(contexts->replicas, replica);
    return status;
}

/* Side by side, so that their syncs are shared. */
static void finish_job(void *context, size_t index)
{
    repair_batch *batch = context;
    repair_job *job = &batch->jobs[index];
    hx_error *error = &batch->errors[index];
    hx_replica *replica =
        error->status == HX_OK ? hx_replica_lock(batch->contexts->replicas, &job->manifest.key) : NULL;
    if (replica)
        hx_error_save(error, settle(batch->contexts, job, replica));
    close_job(job);
}

/* ---- Batches */

static void note(repair_batch *batch, const hx_replica_state *state, hx_status status)
{
    if (status != HX_OK && status != HX_BUSY)
        hx_error_save(&batch->failure,
                      HX_FAIL(status, "the context '%s' lacks replicas: %s", state->info.name, hx_last_error()));
}

static void run_batch(repair_batch *batch)
{
    hx_status status = hx_replicate_many(batch->contexts->tracker, batch->wanted, batch->count, batch->errors);
    for (size_t i = 0; status != HX_OK && i < batch->count; i++)
        hx_error_save(&batch->errors[i], status);
    hx_for_each_peer(batch->count, finish_job, batch);
    for (size_t i = 0; i < batch->count; i++)
        note(batch, batch->jobs[i].state, hx_error_restore(&batch->errors[i]));
    batch->count = batch->tokens = batch->bytes = 0;
    batch->contexts->unsettled_contexts = hx_repair_count_unsettled(batch->contexts, batch->view);
}

static bool has_room(const repair_batch *batch, const hx_replica_state *state)
{
    uint64_t most_bytes = hx_throttle_bytes_in(batch->contexts->intake, BATCH_MS, BATCH_BYTES);
    return !batch->count || (batch->count < BATCH_CONTEXTS && batch->tokens + state->info.tokens <= BATCH_TOKENS &&
                             batch->bytes + state->info.bytes <= most_bytes);
}

static void repair_listed(repair_batch *batch, const hx_replica_state *states, size_t count)
{
    hx_pool_contexts *contexts = batch->contexts;
    for (const hx_replica_state *state = states; state < states + count; state++) {
        if (!has_room(batch, state))
            run_batch(batch);
        if (hx_view_check_current(contexts->members, batch->view) != HX_OK)
            break;
        if (hx_ms_since(state->tried_ns) >= (double)contexts->node->timeout_ms)
            note(batch, state, add_to_batch(batch, state));
    }
    run_batch(batch);
}

static bool is_unsettled(const hx_replica_state *state, const void *view)
{
    return !state->is_orphan && state->settled_generation != ((const hx_view *)view)->generation;
}

size_t hx_repair_count_unsettled(hx_pool_contexts *contexts, const hx_view *view)
{
    return hx_local_replicas_count(contexts->replicas, is_unsettled, view);
}

bool hx_repair_has_tried(hx_pool_contexts *contexts, const hx_view *view)
{
    return contexts->tried_generation == view->generation || !hx_repair_count_unsettled(contexts, view);
}

uint64_t hx_repair_released_shards(const hx_pool_contexts *contexts)
{
    return contexts->released_shards;
}

static hx_status repair_all(hx_pool_contexts *contexts, const hx_view *view)
{
    repair_batch *batch = calloc(1, sizeof *batch);
    if (!batch)
        return HX_OUT_OF_MEMORY();
    batch->contexts = contexts;
    batch->view = view;
    hx_replica_state *states;
    size_t count;
    hx_status status = hx_local_replicas_list(contexts->replicas, is_unsettled, view, &states, &count);
    if (status == HX_OK) {
        repair_listed(batch, states, count);
        free(states);
        status = hx_error_restore(&batch->failure);
    }
    free(batch);
    return status;
}

static void review_if_due(hx_pool_contexts *contexts)
{
    const hx_metrics *metrics = hx_store_metrics(contexts->node->store);
    uint64_t damage = hx_metrics_get(metrics, "corrupt_blocks") + hx_metrics_get(metrics, "disk_errors");
    if (damage == contexts->reviewed_damage && hx_ms_since(contexts->reviewed_ns) < REVIEW_MS)
        return;
    hx_local_replicas_unsettle(contexts->replicas);
    contexts->reviewed_damage = damage;
    contexts->reviewed_ns = hx_now_ns();
}

/* The wait lets a member restart without its share being moved. */
hx_status hx_repair_run(hx_pool_contexts *contexts)
{
    review_if_due(contexts);
    hx_view *view = hx_view_take(contexts->members);
    bool due = hx_repair_count_unsettled(contexts, view) && view->self < view->count &&
               hx_etcd_is_up(contexts->node->etcd) && hx_ms_since(view->made_ns) >= (double)contexts->node->timeout_ms;
    hx_status status = due ? repair_all(contexts, view) : HX_OK;
    if (due)
        contexts->tried_generation = view->generation;
    contexts->unsettled_contexts = hx_repair_count_unsettled(contexts, view);
    hx_view_release(view);
    return status;
}
