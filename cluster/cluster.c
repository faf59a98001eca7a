#include "cluster/cluster.h"

#include "base/hex.h"
#include "cluster/background_tasks.h"
#include "cluster/deletes/delete_apply.h"
#include "cluster/membership/roster.h"
#include "cluster/records/keys.h"
#include "cluster/records/secret.h"
#include "cluster/remote_source.h"
#include "cluster/service.h"

static void add_metrics(hx_cluster *cluster, hx_metrics *metrics)
{
    hx_members_add_metrics(cluster->members, metrics);
    hx_background_tasks_add_metrics(cluster->tasks, metrics);
    hx_fetcher_add_metrics(cluster->fetcher, metrics);
    hx_replicator_add_metrics(cluster->replicator, metrics);
    hx_pool_contexts_add_metrics(cluster->contexts, metrics);
    hx_pool_deletes_add_metrics(cluster->deletes, metrics);
    hx_mover_add_metrics(cluster->mover, metrics);
    hx_adopter_add_metrics(cluster->adopter, metrics);
}

/* ---- What the etcd client calls */

static void take_change(void *context)
{
    hx_cluster *cluster = context;
    if (!cluster->tasks)
        return;
    hx_delete_tracker_refresh(cluster->tracker);
    hx_background_tasks_wake(cluster->tasks);
}

static hx_status check_listing(void *context, const hx_etcd_list *copy, const hx_etcd_list *listing)
{
    return hx_rebuild_check(((hx_cluster *)context)->rebuilder, copy, listing);
}

/* ---- Start and stop */

bool hx_cluster_has_replicas(const char *data_dir)
{
    return hx_local_replicas_exist(data_dir);
}

static hx_status prepare_directory(hx_cluster *cluster)
{
    hx_node *node = &cluster->node;
    if (hx_metrics_get(hx_store_metrics(node->store), "contexts"))
        return HX_FAIL(
            HX_INVALID,
            "%s has named contexts of its own; export and delete them without --etcd, and import them into the pool",
            node->data_dir);
    if (!node->data_dir)
        return HX_OK;
    HX_TRY(hx_path_format(&node->dir, "%s/pool", node->data_dir));
    HX_TRY(hx_path_format(&cluster->copy_path, "%s/etcd", node->dir.text));
    return hx_dir_create(node->dir.text, 0700);
}

static hx_status open_members(hx_cluster *cluster, const hx_cluster_options *options)
{
    hx_key token = hx_secret_sign(&cluster->node, "peer", (hx_span){(const uint8_t *)"", 0});
    hx_hex_format(token.bytes, sizeof token, cluster->authorization + strlen(cluster->authorization));
    hx_peer_settings peers = {&cluster->node, cluster->tracker, *options->peer_credentials,
                              .stays_local = options->stays_local, .transports = options->transports};
    peers.credentials.authorization = cluster->authorization;
    return hx_members_open(&peers, &options->address, &cluster->members);
}

/* All come before etcd, whose first listing may already need a rebuild from what this node holds. */
static hx_status open_parts(hx_cluster *cluster, const hx_cluster_options *options)
{
    hx_node *node = &cluster->node;
    HX_TRY(hx_delete_tracker_open(node, &cluster->tracker));
    HX_TRY(open_members(cluster, options));
    hx_delete_tracker *tracker = cluster->tracker;
    hx_members *members = cluster->members;
    HX_TRY(hx_fetcher_open(node, members, tracker, &cluster->fetcher));
    HX_TRY(hx_replicator_open(cluster->fetcher, &cluster->replicator));
    HX_TRY(hx_local_replicas_open(node, options->tenant_count, &cluster->replicas));
    HX_TRY(hx_manifest_gc_open(node, members, tracker, cluster->replicas, &cluster->gc));
    HX_TRY(hx_pool_contexts_open(node, members, tracker, cluster->replicas, cluster->gc, &cluster->intake,
                                 &cluster->contexts));
    HX_TRY(hx_namespaces_open(node, members, cluster->replicas, &cluster->namespaces));
    HX_TRY(hx_pool_deletes_open(node, members, tracker, cluster->gc, cluster->contexts, cluster->namespaces,
                                &cluster->deletes));
    HX_TRY(hx_mover_open(node, members, tracker, cluster->contexts, options->repair_bytes_per_s, &cluster->mover));
    HX_TRY(hx_adopter_open(node, members, tracker, &cluster->intake, &cluster->adopter));
    return hx_rebuilder_open(node, tracker, cluster->replicas, cluster->copy_path.text, &cluster->rebuilder);
}

static hx_status enter_pool(hx_cluster *cluster, const hx_cluster_options *options)
{
    hx_node *node = &cluster->node;
    bool is_new = !node->pool_id;
    hx_etcd_options etcd = {.endpoints = options->etcd,
                            .credentials = options->etcd_credentials,
                            .root = "/helixkv/",
                            .timeout_ms = node->timeout_ms,
                            .lease_s = hx_node_lease_ms(node) / 1000,
                            .on_change = take_change,
                            .context = cluster,
                            .user = options->etcd_user,
                            .password = options->etcd_password,
                            .copy_path = node->data_dir ? cluster->copy_path.text : NULL,
                            .check_listing = check_listing,
                            .vital_key = HX_POOL_KEY};
    HX_TRY(hx_etcd_open(&etcd, &node->etcd));
    HX_TRY(hx_pool_record_adopt(node));
    HX_TRY(hx_members_refresh(cluster->members, HX_FRESH));
    HX_TRY(hx_members_claim_id(cluster->members));
    if (is_new)
        HX_TRY(hx_namespaces_publish(cluster->namespaces));
    hx_delete_tracker_refresh(cluster->tracker);
    return hx_delete_tracker_save(cluster->tracker);
}

static hx_status start(hx_cluster *cluster, const hx_cluster_options *options)
{
    /* A member tells others what it holds, and pins it, by what its index has. They serve its keys meanwhile. */
    HX_TRY(hx_store_await_loaded(cluster->node.store, INT64_MAX));
    HX_TRY(prepare_directory(cluster));
    HX_TRY(open_parts(cluster, options));
    HX_TRY(enter_pool(cluster, options));
    HX_TRY(hx_namespaces_sync(cluster->namespaces));
    HX_TRY(hx_delete_apply_missed(cluster->deletes, false, true));
    HX_TRY(hx_delete_apply_missed(cluster->deletes, true, true));
    hx_store_attach(cluster->node.store, &cluster->source);
    hx_background_tasks *tasks;
    HX_TRY(hx_background_tasks_start(cluster, &tasks));
    cluster->tasks = tasks;
    take_change(cluster); /* for those that came while it opened */
    return HX_OK;
}

hx_status hx_cluster_open(hx_store *store, const hx_cluster_options *options, hx_cluster **cluster_out)
{
    hx_cluster *cluster = malloc(sizeof *cluster);
    if (!cluster)
        return HX_OUT_OF_MEMORY();
    *cluster = (hx_cluster){.node = {.store = store,
                                     .stopping = &cluster->stopping,
                                     .secret = options->secret,
                                     .etcd_endpoints = options->etcd,
                                     .replicas = options->replicas,
                                     .insists_on_replicas = options->insists_on_replicas,
                                     .timeout_ms = options->timeout_ms,
                                     .data_dir = options->data_dir,
                                     .disk_bytes = options->disk_bytes},
                            .authorization = "Bearer ",
                            .intake.bytes_per_s = options->repair_bytes_per_s,
                            .source = hx_cluster_source(cluster),
                            .service = {cluster, cluster->authorization, hx_service_run, add_metrics}};
    hx_canceller_init(&cluster->stopping);
    hx_error failure;
    hx_error_save(&failure, start(cluster, options));
    if (failure.status == HX_OK)
        *cluster_out = cluster;
    else
        hx_cluster_close(cluster);
    return hx_error_restore(&failure);
}

const hx_pool_service *hx_cluster_service(const hx_cluster *cluster)
{
    return &cluster->service;
}

hx_status hx_cluster_join(hx_cluster *cluster, const hx_address *address)
{
    HX_TRY(hx_members_announce(cluster->members, address, false));
    hx_view *view = hx_view_take(cluster->members);
    Helixkv__Internal__DescribeResponse *response =
        view->self < view->count ? hx_peer_describe(view->members[view->self].peer) : NULL;
    bool fails = view->self < view->count && !response;
    hx_message_free((ProtobufCMessage *)response);
    hx_view_release(view);
    return fails ? HX_FAIL(HX_INVALID, "members cannot reach this server; check --advertise and --tls-ca: %s",
                           hx_last_error())
                 : hx_roster_enter(&cluster->node, hx_address_format(address), true);
}

void hx_cluster_leave(hx_cluster *cluster)
{
    if (!cluster)
        return;
    hx_canceller_fire(&cluster->stopping);
    hx_background_tasks_stop(cluster->tasks);
}

void hx_cluster_close(hx_cluster *cluster)
{
    if (!cluster)
        return;
    hx_cluster_leave(cluster);
    hx_fetcher_close(cluster->fetcher);
    if (cluster->tasks && hx_cluster_is_drained(cluster))
        hx_roster_leave(&cluster->node);
    hx_etcd_close(cluster->node.etcd); /* its threads call into the parts */
    hx_store_attach(cluster->node.store, NULL);
    hx_background_tasks_free(cluster->tasks);
    hx_rebuilder_close(cluster->rebuilder);
    hx_adopter_close(cluster->adopter);
    hx_mover_close(cluster->mover);
    hx_pool_deletes_close(cluster->deletes);
    hx_namespaces_close(cluster->namespaces);
    hx_pool_contexts_close(cluster->contexts);
    hx_manifest_gc_close(cluster->gc);
    hx_local_replicas_close(cluster->replicas);
    hx_replicator_close(cluster->replicator);
    hx_members_close(cluster->members);
    hx_delete_tracker_close(cluster->tracker);
    free(cluster);
}
