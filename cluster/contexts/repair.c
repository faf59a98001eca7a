#include "cluster/contexts/repair.h"

#include "cluster/contexts/context_lookup.h"
#include "cluster/contexts/private.h"
#include "cluster/contexts/replicate.h"
#include "cluster/data/shard_placement.h"

enum { DISK_MS = 60 * 1000, REVIEW_MS = 60 * 60 * 1000 };

typedef struct repair_job {
    hx_pool_contexts *contexts;
    const hx_view *view;
    hx_manifest manifest;
    hx_chain *chain;
    bool *owned, *concerns; /* for each shard: this node owns it; it owns or holds it */
} repair_job;

static bool owns(const hx_view *view, const hx_key *key)
{
    hx_owners owners = hx_view_owners(view, key, false);
    return hx_owners_include(&owners, view->self);
}

static bool is_current(hx_pool_contexts *contexts, const hx_view *view)
{
    hx_view *now = hx_view_take(contexts->members);
    bool same = now->generation == view->generation;
    hx_view_release(now);
    return same;
}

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

/* Left as cache, the shard would be held again at each restart. Blocks that another context holds stay, and so do
 * earlier resume points, which have not moved. */
static hx_status release_shard(repair_job *job, hx_replica *replica, uint32_t index)
{
    hx_chain *shard;
    HX_TRY(hx_shard_open(job->contexts->node->store, job->chain, index, &shard));
    hx_shard_pin_release(replica->holds[index]);
    replica->holds[index] = NULL;
    replica->is_whole[index] = false;
    const hx_prefix *own = hx_chain_steps(shard);
    hx_range steps = {index * hx_shard_steps(job->chain), (uint32_t)hx_prefix_blocks(own)};
    hx_key_list list = hx_shard_key_list(job->chain, steps, own->keys + 1);
    list.keeps_earlier = true;
    hx_status status = hx_store_delete_keys(job->contexts->node->store, &list, false, hx_deadline_in_ms(DISK_MS), NULL);
    hx_chain_free(shard);
    return status;
}

/* Unlocks the replica. With too few members for all replicas, even a draining one keeps what it has. */
static hx_status settle(repair_job *job, hx_replica *replica)
{
    const hx_view *view = job->view;
    bool hands_over = view->taking >= view->replicas, keeps = !hands_over || owns(view, &job->manifest.key);
    hx_status status = is_current(job->contexts, view) ? HX_OK : HX_FAIL(HX_BUSY, "the members have changed");
    for (uint32_t shard = 0; status == HX_OK && hands_over && shard < replica->shard_count; shard++) {
        if (replica->holds[shard] && !job->owned[shard] && job->concerns[shard])
            status = release_shard(job, replica, shard);
        keeps = keeps || replica->holds[shard];
    }
    if (status == HX_OK && !keeps)
        return hx_replica_remove(job->contexts->replicas, replica);
    hx_replica_mark(job->contexts->replicas, replica, status == HX_OK ? view->generation : 0);
    hx_replica_unlock(job->contexts->replicas, replica);
    return status;
}

/* The replica is not locked during the calls, one of which may be to this node. */
static hx_status replicate_and_settle(repair_job *job)
{
    hx_replica *replica = hx_replica_lock(job->contexts->replicas, &job->manifest.key);
    if (!replica)
        return HX_OK;
    bool has_surplus = find_owned_shards(job, replica);
    hx_replica_mark(job->contexts->replicas, replica, 0);
    hx_replica_unlock(job->contexts->replicas, replica);
    HX_TRY(hx_replicate(job->contexts->tracker,
                        &(hx_replication){&job->manifest, job->chain, job->view, job->concerns, .fill = true,
                                          .verify = has_surplus, .repair = true, .deadline_ns = INT64_MAX}));
    replica = hx_replica_lock(job->contexts->replicas, &job->manifest.key);
    return replica ? settle(job, replica) : HX_OK;
}

static hx_status repair_replica(hx_pool_contexts *contexts, const hx_view *view, const hx_replica_state *state)
{
    bool named;
    HX_TRY(hx_replica_is_named(contexts->node, state, HX_MIRRORED, &named));
    if (!named) /* yet, or any more */
        return HX_OK;
    repair_job job = {.contexts = contexts, .view = view};
    hx_status status = hx_pool_manifest_find(contexts, &state->key, false, &job.manifest);
    if (status == HX_OK)
        status = hx_manifest_open(contexts->node->store, &job.manifest, &job.chain);
    if (status == HX_OK) {
        job.view = hx_view_for(view, hx_spec_has_groups(hx_chain_spec(job.chain)));
        job.owned = calloc(2 * (size_t)hx_shard_count(job.chain) + 1, sizeof(bool));
        job.concerns = job.owned ? job.owned + hx_shard_count(job.chain) : NULL;
        status = job.owned ? replicate_and_settle(&job) : HX_OUT_OF_MEMORY();
    }
    free(job.owned);
    hx_chain_free(job.chain);
    hx_manifest_free(&job.manifest);
    return status == HX_OK ? HX_OK
                           : HX_FAIL(status, "the context '%s' lacks replicas: %s", state->info.name, hx_last_error());
}

static bool is_unsettled(const hx_replica_state *state, const void *view)
{
    return !state->is_orphan && state->settled_generation != ((const hx_view *)view)->generation;
}

size_t hx_repair_count_unsettled(hx_pool_contexts *contexts, const hx_view *view)
{
    return hx_local_replicas_count(contexts->replicas, is_unsettled, view);
}

static hx_status repair_all(hx_pool_contexts *contexts, const hx_view *view)
{
    hx_replica_state *states;
    size_t count;
    hx_error failure = {0};
    HX_TRY(hx_local_replicas_list(contexts->replicas, is_unsettled, view, &states, &count));
    for (size_t i = 0; i < count && is_current(contexts, view) && hx_node_check_running(contexts->node) == HX_OK; i++) {
        bool rested = hx_ms_since(states[i].tried_ns) >= (double)contexts->node->timeout_ms;
        hx_status status = rested ? repair_replica(contexts, view, &states[i]) : HX_OK;
        if (status != HX_OK && status != HX_BUSY)
            hx_error_save(&failure, status);
    }
    free(states);
    return hx_error_restore(&failure);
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
    contexts->unsettled_contexts = hx_repair_count_unsettled(contexts, view);
    hx_view_release(view);
    return status;
}
