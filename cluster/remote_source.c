#include "cluster/remote_source.h"

#include "cluster/contexts/context_commit.h"
#include "cluster/contexts/context_lookup.h"
#include "cluster/data/chain_state.h"
#include "cluster/data/put_plan.h"
#include "cluster/deletes/delete_broadcast.h"
#include "cluster/deletes/delete_names.h"

/* ---- Gets */

static size_t match(hx_cluster *cluster, const hx_chain *chain, hx_range blocks, bool prefetch)
{
    return hx_fetcher_match(cluster->fetcher, chain, blocks, prefetch);
}

static hx_step_tiers *find_steps(hx_cluster *cluster, const hx_chain *chain, hx_range steps, bool everywhere)
{
    const hx_holders *holders = hx_chain_search(hx_fetcher_source(cluster->fetcher), chain, steps,
                                                everywhere ? HX_SEARCH_EVERYWHERE : HX_SEARCH_TO_READ);
    return holders ? hx_holders_merge(holders, steps) : NULL;
}

static hx_status fetch(hx_cluster *cluster, const hx_chain *chain, hx_range blocks, hx_range layers,
                       hx_fetch **fetch_out, size_t *taken_out)
{
    return hx_fetcher_start(cluster->fetcher, chain, blocks, layers, fetch_out, taken_out);
}

/* ---- Puts. That of a named context lies between the start and the finish of its commit. */

struct hx_remote_put {
    const hx_chain *chain;
    hx_pending_context *context; /* or NULL */
    hx_replicated_put *blocks;
    bool has_all_bytes; /* so none of its blocks had to be cached already */
};

static void put_free(hx_remote_put *put)
{
    if (put->blocks)
        hx_replicated_put_free(put->blocks);
    hx_context_commit_free(put->context);
    hx_put_plan_drop(put->chain);
    free(put);
}

static hx_status put_start(hx_cluster *cluster, const hx_chain *chain, const hx_put_options *options,
                           hx_remote_put **put_out)
{
    hx_remote_put *put = calloc(1, sizeof *put);
    if (!put)
        return HX_OUT_OF_MEMORY();
    put->chain = chain;
    put->has_all_bytes = options->first_block <= hx_chain_first_needed(chain) &&
                         !(options->context && hx_spec_has_groups(hx_chain_spec(chain)));
    hx_status status = hx_put_plan_make(hx_fetcher_source(cluster->fetcher), chain, options->durable);
    if (status == HX_OK && options->context && !hx_chain_spec(chain)->group)
        status =
            hx_context_commit_start(cluster->contexts, chain, options->context, options->deadline_ns, &put->context);
    if (status == HX_OK)
        status = hx_replicated_put_start(cluster->replicator, chain, options, &put->blocks);
    if (status == HX_OK)
        *put_out = put;
    else
        put_free(put);
    return status;
}

static hx_status put_append(hx_remote_put *put, const void *bytes, size_t size)
{
    return hx_replicated_put_append(put->blocks, bytes, size);
}

static hx_status put_finish(hx_remote_put *put, hx_put_result *result_out)
{
    hx_put_result result;
    hx_status status = hx_replicated_put_finish(put->blocks, &result);
    if (status == HX_OK && put->context)
        status = hx_context_commit_finish(put->context);
    if (status == HX_NOT_FOUND && put->has_all_bytes)
        return HX_FAIL(HX_UNAVAILABLE, "a member failed, or the blocks were deleted, during the put; try again");
    if (status == HX_OK)
        *result_out = result;
    return status;
}

/* ---- Deletes */

static hx_status delete_blocks(hx_cluster *cluster, const hx_chain *chain, size_t first_block, bool purge,
                               int64_t deadline_ns, size_t *deleted_out)
{
    return hx_pool_blocks_delete(cluster->deletes, chain, first_block, purge, deadline_ns, deleted_out);
}

static hx_status await_deletes(hx_cluster *cluster, const char *tenant, uint64_t number, int64_t deadline_ns)
{
    return hx_delete_tracker_await(cluster->tracker, tenant, number, deadline_ns);
}

/* ---- Names */

static hx_status create_namespace(hx_cluster *cluster, const char *name, const hx_namespace_spec *spec,
                                  int64_t deadline_ns)
{
    return hx_namespaces_create(cluster->namespaces, name, spec, deadline_ns);
}

static hx_status delete_namespace(hx_cluster *cluster, const char *tenant, const char *name, int64_t deadline_ns)
{
    return hx_pool_namespace_delete(cluster->deletes, tenant, name, deadline_ns);
}

static void learn_namespaces(hx_cluster *cluster)
{
    hx_namespaces_learn(cluster->namespaces);
}

static hx_status open_context(hx_cluster *cluster, const char *tenant, const char *name, hx_context_info *info_out,
                              hx_chain **chain_out)
{
    return hx_pool_context_open(cluster->contexts, tenant, name, info_out, chain_out);
}

static hx_status check_context(hx_cluster *cluster, const char *tenant, const char *name)
{
    return hx_pool_context_check(cluster->contexts, tenant, name);
}

static size_t list_contexts(hx_cluster *cluster, const char *tenant, const char *after, size_t most,
                            hx_context_info *infos_out)
{
    return hx_pool_context_list(cluster->contexts, tenant, after, most, infos_out);
}

static hx_status update_context(hx_cluster *cluster, const char *tenant, const char *name, const hx_tier *pin,
                                const int64_t *ttl_ms, int64_t deadline_ns)
{
    return hx_pool_context_update(cluster->contexts, tenant, name, pin, ttl_ms, deadline_ns);
}

static hx_status delete_context(hx_cluster *cluster, const char *tenant, const char *name, const hx_context_info *only,
                                bool purge, int64_t deadline_ns, size_t *deleted_out)
{
    return hx_pool_context_delete(cluster->deletes, tenant, name, only, purge, deadline_ns, deleted_out);
}

static hx_pool_health report_health(hx_cluster *cluster)
{
    return (hx_pool_health){.on = true,
                            .draining = hx_members_is_draining(cluster->members),
                            .drained = hx_cluster_is_drained(cluster),
                            .has_etcd = hx_etcd_is_up(cluster->node.etcd),
                            .isolated = hx_delete_tracker_is_isolated(cluster->tracker)};
}

hx_remote_source hx_cluster_source(hx_cluster *cluster)
{
    return (hx_remote_source){.cluster = cluster,
                              .blocks = {match, find_steps, fetch, hx_fetcher_await, hx_fetcher_release, put_start,
                                         put_append, put_finish, put_free, delete_blocks, await_deletes},
                              .names = {create_namespace, delete_namespace, learn_namespaces, open_context,
                                        check_context, list_contexts, update_context, delete_context},
                              .health = report_health};
}
