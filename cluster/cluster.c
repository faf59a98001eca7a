#include "cluster/cluster.h"

#include "base/hex.h"
#include "cluster/background_tasks.h"
#include "cluster/contexts/contexts.h"
#include "cluster/contexts/manifest_gc.h"
#include "cluster/contexts/namespaces.h"
#include "cluster/data/fetcher.h"
#include "cluster/data/replicated_put.h"
#include "cluster/deletes/delete_apply.h"
#include "cluster/deletes/delete_broadcast.h"
#include "cluster/membership/delete_tracker.h"
#include "cluster/membership/members.h"
#include "cluster/membership/roster.h"
#include "cluster/rebuild/rebuild.h"
#include "cluster/records/pool_record.h"
#include "cluster/records/records.h"
#include "cluster/service.h"

static hx_pool_health report_health(hx_cluster *cluster)
{
    return (hx_pool_health){.on = true,
                            .draining = cluster->draining,
                            .drained = cluster->draining && !hx_local_replicas_count(cluster, NULL, NULL),
                            .has_etcd = hx_etcd_is_up(cluster->etcd),
                            .isolated = hx_delete_tracker_is_isolated(cluster)};
}

static const hx_remote_source SOURCE = {
    .blocks = {hx_fetcher_match, hx_fetcher_start, hx_fetcher_await, hx_fetcher_release, hx_replicated_put_start,
               hx_replicated_put_append, hx_replicated_put_finish, hx_replicated_put_free, hx_pool_blocks_delete,
               hx_delete_tracker_await},
    .names = {hx_namespaces_create, hx_namespaces_delete, hx_namespaces_learn, hx_pool_context_open,
              hx_pool_context_check, hx_pool_context_list, hx_pool_context_update, hx_pool_context_delete},
    .health = report_health};

static void add_metrics(hx_cluster *cluster, hx_metrics *metrics)
{
    const struct {
        const char *name;
        hx_metric_type type;
        const hx_counter *value;
        const char *help;
    } rows[] = {
        {"members", HX_GAUGE, &cluster->members, "Members of the pool, as last known."},
        {"dead_members", HX_GAUGE, &cluster->dead_members, "Members that are gone, and neither drained nor retired."},
        {"etcd_up", HX_GAUGE, &cluster->etcd_up, "1 while etcd answers."},
        {"hit_blocks", HX_COUNTER, &cluster->hit_blocks, "Blocks read from other members."},
        {"hit_bytes", HX_COUNTER, &cluster->hit_bytes, "Bytes read from other members."},
        {"sent_bytes", HX_COUNTER, &cluster->sent_bytes, "Bytes that puts passed on, once for each owner."},
        {"restored_bytes", HX_COUNTER, &cluster->restored_bytes, "Bytes fetched to restore or move replicas."},
        {"peer_failures", HX_COUNTER, &cluster->peer_failures, "Calls to members that broke or stalled."},
        {"checksum_failures", HX_COUNTER, &cluster->checksum_failures, "Messages from members that came damaged."},
        {"unsettled_contexts", HX_GAUGE, &cluster->unsettled_contexts, "Named contexts here that may lack replicas."},
        {"missed_deletes", HX_COUNTER, &cluster->missed_deletes,
         "Times that it dropped a tenant's cache for deletes that were no longer in the log."},
    };
    for (size_t i = 0; i < HX_COUNT(rows); i++)
        hx_metrics_add(metrics, (hx_metric_group){.name = "pool"}, rows[i].name, rows[i].type, rows[i].value,
                       rows[i].help);
}

static void take_change(void *context)
{
    hx_cluster *cluster = context;
    cluster->changes++;
    if (!cluster->chores) /* it is still opening */
        return;
    hx_delete_tracker_refresh(cluster);
    hx_background_tasks_wake(cluster);
}

/* ---- Start and stop */

static hx_status enter_pool(hx_cluster *cluster)
{
    const hx_cluster_options *options = &cluster->options;
    bool is_new = !cluster->pool_id;
    hx_etcd_options etcd = {options->etcd,
                            options->etcd_credentials,
                            "/helixkv/",
                            options->timeout_ms,
                            hx_cluster_lease_ms(cluster) / 1000,
                            take_change,
                            cluster,
                            options->etcd_user,
                            options->etcd_password,
                            options->data_dir ? cluster->copy_path.text : NULL,
                            hx_rebuild_check,
                            HX_POOL_KEY};
    HX_TRY(hx_etcd_open(&etcd, &cluster->etcd));
    HX_TRY(hx_pool_record_adopt(cluster));
    HX_TRY(hx_members_refresh(cluster, HX_FRESH));
    HX_TRY(hx_members_claim_id(cluster));
    if (is_new)
        HX_TRY(hx_namespaces_publish(cluster));
    hx_delete_tracker_refresh(cluster);
    return hx_delete_tracker_save(cluster);
}

static hx_status start(hx_cluster *cluster)
{
    const hx_cluster_options *options = &cluster->options;
    if (hx_metrics_get(hx_store_metrics(cluster->store), "contexts"))
        return HX_FAIL(
            HX_INVALID,
            "%s has named contexts of its own; export and delete them without --etcd, and import them into the pool",
            options->data_dir);
    if (options->data_dir) {
        HX_TRY(hx_path_format(&cluster->dir, "%s/pool", options->data_dir));
        HX_TRY(hx_path_format(&cluster->copy_path, "%s/etcd", cluster->dir.text));
        HX_TRY(hx_dir_create(cluster->dir.text, 0700));
    }
    HX_TRY(hx_delete_tracker_open(cluster));
    HX_TRY(hx_fetcher_open(cluster));
    HX_TRY(hx_local_replicas_open(cluster));
    HX_TRY(enter_pool(cluster));
    HX_TRY(hx_namespaces_sync(cluster));
    HX_TRY(hx_delete_apply_missed(cluster, false, true));
    HX_TRY(hx_delete_apply_missed(cluster, true, true));
    hx_store_attach(cluster->store, &cluster->source);
    HX_TRY(hx_background_tasks_start(cluster));
    take_change(cluster);
    return HX_OK;
}

hx_status hx_cluster_open(hx_store *store, const hx_cluster_options *options, hx_cluster **cluster_out)
{
    hx_cluster *cluster = malloc(sizeof *cluster);
    if (!cluster)
        return HX_OUT_OF_MEMORY();
    *cluster = (hx_cluster){.store = store,
                            .options = *options,
                            .credentials = *options->peer_credentials,
                            .authorization = "Bearer ",
                            .source = SOURCE,
                            .service = {cluster, cluster->authorization, hx_service_run, add_metrics},
                            .delete_log_mutex = PTHREAD_MUTEX_INITIALIZER,
                            .namespaces_mutex = PTHREAD_MUTEX_INITIALIZER,
                            .members_mutex = PTHREAD_MUTEX_INITIALIZER,
                            .view_mutex = PTHREAD_MUTEX_INITIALIZER};
    cluster->source.cluster = cluster;
    hx_key token = hx_record_sign(cluster, "peer", (hx_span){(const uint8_t *)"", 0});
    hx_hex_format(token.bytes, sizeof token, cluster->authorization + strlen(cluster->authorization));
    cluster->credentials.authorization = cluster->authorization;
    hx_canceller_init(&cluster->leaving);
    hx_status status = start(cluster);
    if (status != HX_OK) {
        hx_error failure;
        hx_error_save(&failure, status);
        hx_cluster_close(cluster);
        return hx_error_restore(&failure);
    }
    *cluster_out = cluster;
    return HX_OK;
}

const hx_pool_service *hx_cluster_service(const hx_cluster *cluster)
{
    return &cluster->service;
}

hx_status hx_cluster_join(hx_cluster *cluster, const hx_address *address)
{
    HX_TRY(hx_members_announce(cluster, address, false));
    hx_view *view = hx_view_take(cluster);
    Helixkv__Internal__DescribeResponse *response =
        view->self < view->count ? hx_peer_describe(view->members[view->self].peer) : NULL;
    bool fails = view->self < view->count && !response;
    hx_message_free((ProtobufCMessage *)response);
    hx_view_release(view);
    return fails ? HX_FAIL(HX_INVALID, "members cannot reach this server; check --advertise and --tls-ca: %s",
                           hx_last_error())
                 : hx_roster_enter(cluster, true);
}

void hx_cluster_leave(hx_cluster *cluster)
{
    if (!cluster)
        return;
    hx_canceller_fire(&cluster->leaving);
    hx_background_tasks_stop(cluster);
}

void hx_cluster_close(hx_cluster *cluster)
{
    if (!cluster)
        return;
    hx_cluster_leave(cluster);
    hx_fetcher_close(cluster);
    hx_roster_leave(cluster);
    hx_etcd_close(cluster->etcd);
    hx_store_attach(cluster->store, NULL);
    hx_manifest_gc_retry(cluster, false);
    hx_local_replicas_close(cluster);
    hx_view_release(cluster->view);
    hx_delete_tracker_close(cluster);
    free(cluster->chores);
    free(cluster);
}
