#include "cluster/repair.h"

#include "cluster/contexts.h"
#include "cluster/garbage.h"
#include "cluster/replicate.h"
#include "cluster/runs.h"

enum { DISK_MS = 60 * 1000 };

typedef struct repair {
    hx_cluster *cluster;
    const hx_view *view;
    hx_manifest manifest;
    hx_chain *chain;
    bool *owned, *concerns; /* for each run: this node owns it; it owns or holds it */
} repair;

static bool owns(const hx_view *view, const hx_key *key)
{
    hx_owners owners = hx_view_owners(view, key, false);
    return hx_owners_include(&owners, view->self);
}

static bool is_current(hx_cluster *cluster, const hx_view *view)
{
    hx_view *now = hx_view_take(cluster);
    hx_view_release(now);
    return now == view;
}

/* Returns whether it holds a run that it does not own. */
static bool survey(repair *job, const hx_portion *portion)
{
    bool has_surplus = false;
    for (uint32_t run = 0; run < portion->run_count; run++) {
        job->owned[run] = owns(job->view, hx_run_key(job->chain, run));
        job->concerns[run] = job->owned[run] || portion->holds[run];
        has_surplus = has_surplus || (job->concerns[run] && !job->owned[run]);
    }
    return has_surplus;
}

/* Left as cache, the run would be held again at each restart. Blocks that another context holds stay. */
static hx_status let_go(repair *job, hx_portion *portion, uint32_t index)
{
    hx_chain *run;
    HX_TRY(hx_run_open(job->cluster, job->chain, index, &run));
    hx_hold_release(portion->holds[index]);
    portion->holds[index] = NULL;
    portion->is_whole[index] = false;
    hx_key_list list = {job->manifest.tenant, job->manifest.info.namespace_name, true, hx_chain_keys(run) + 1,
                        hx_chain_blocks(run)};
    hx_status status = hx_owned_delete(job->cluster->store, &list, false, hx_deadline_in_ms(DISK_MS), NULL);
    hx_chain_free(run);
    return status;
}

/* Ends the claim. With too few members for all replicas, even a draining one keeps what it has. */
static hx_status settle(repair *job, hx_portion *portion)
{
    const hx_view *view = job->view;
    bool hands_over = view->taking >= view->replicas, keeps = !hands_over || owns(view, &job->manifest.key);
    hx_status status = is_current(job->cluster, view) ? HX_OK : HX_FAIL(HX_BUSY, "the members have changed");
    for (uint32_t run = 0; status == HX_OK && hands_over && run < portion->run_count; run++) {
        if (portion->holds[run] && !job->owned[run] && job->concerns[run])
            status = let_go(job, portion, run);
        keeps = keeps || portion->holds[run];
    }
    if (status == HX_OK && !keeps)
        return hx_portion_remove(job->cluster, portion);
    hx_portion_mark(job->cluster, portion, status == HX_OK ? view->generation : 0);
    hx_portion_yield(job->cluster, portion);
    return status;
}

/* No claim is held during the calls, one of which may be to this node. */
static hx_status replicate_and_settle(repair *job)
{
    hx_portion *portion = hx_portion_claim(job->cluster, &job->manifest.key);
    if (!portion)
        return HX_OK;
    bool has_surplus = survey(job, portion);
    hx_portion_mark(job->cluster, portion, 0);
    hx_portion_yield(job->cluster, portion);
    HX_TRY(hx_replicate(&(hx_replication){&job->manifest, job->chain, job->view, job->concerns, .fill = true,
                                          .verify = has_surplus, .repair = true, .deadline_ns = INT64_MAX}));
    portion = hx_portion_claim(job->cluster, &job->manifest.key);
    return portion ? settle(job, portion) : HX_OK;
}

static hx_status repair_portion(hx_cluster *cluster, const hx_view *view, const hx_portion_state *state)
{
    bool named;
    HX_TRY(hx_garbage_is_named(cluster, state, HX_MIRRORED, &named));
    if (!named) /* yet, or any more */
        return HX_OK;
    repair job = {.cluster = cluster, .view = view};
    hx_status status = hx_pool_manifest_find(cluster, &state->key, false, &job.manifest);
    if (status == HX_OK)
        status = hx_manifest_open(cluster, &job.manifest, &job.chain);
    if (status == HX_OK) {
        job.owned = calloc(2 * (size_t)hx_run_count(job.chain) + 1, sizeof(bool));
        job.concerns = job.owned ? job.owned + hx_run_count(job.chain) : NULL;
        status = job.owned ? replicate_and_settle(&job) : HX_OUT_OF_MEMORY();
    }
    free(job.owned);
    hx_chain_free(job.chain);
    hx_manifest_free(&job.manifest);
    return status == HX_OK ? HX_OK
                           : HX_FAIL(status, "the context '%s' lacks replicas: %s", state->info.name, hx_last_error());
}

static bool is_unsettled(const hx_portion_state *state, const void *view)
{
    return !state->is_orphan && state->settled_generation != ((const hx_view *)view)->generation;
}

size_t hx_repair_count_unsettled(hx_cluster *cluster, const hx_view *view)
{
    return hx_portions_count(cluster, is_unsettled, view);
}

static hx_status repair_all(hx_cluster *cluster, const hx_view *view)
{
    hx_portion_state *states;
    size_t count;
    hx_error failure = {0};
    HX_TRY(hx_portions_list(cluster, is_unsettled, view, &states, &count));
    for (size_t i = 0; i < count && is_current(cluster, view) && hx_canceller_pause(&cluster->leaving, 0) == HX_OK;
         i++) {
        bool rested = hx_ms_since(states[i].tried_ns) >= (double)cluster->options.timeout_ms;
        hx_status status = rested ? repair_portion(cluster, view, &states[i]) : HX_OK;
        if (status != HX_OK && status != HX_BUSY)
            hx_error_save(&failure, status);
    }
    free(states);
    return hx_error_restore(&failure);
}

/* The wait lets a member restart without its share being moved. */
hx_status hx_repair_run(hx_cluster *cluster)
{
    hx_view *view = hx_view_take(cluster);
    bool due = hx_repair_count_unsettled(cluster, view) && view->self < view->count && hx_etcd_is_up(cluster->etcd) &&
               hx_ms_since(view->made_ns) >= (double)cluster->options.timeout_ms;
    hx_status status = due ? repair_all(cluster, view) : HX_OK;
    cluster->unsettled_contexts = hx_repair_count_unsettled(cluster, view);
    hx_view_release(view);
    return status;
}
