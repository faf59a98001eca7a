#include "cluster/status.h"

#include "cluster/contexts/repair.h"
#include "cluster/contexts/replica_count.h"
#include "cluster/membership/roster.h"
#include "cluster/records/epoch.h"

#include <inttypes.h>

/* pool.proto states it. */
enum { MAX_LISTED = 1000 };

hx_status hx_status_describe(hx_cluster *cluster, hx_call *call)
{
    const hx_metrics *metrics = hx_store_metrics(cluster->node.store);
    Helixkv__V1__Member member = HELIXKV__V1__MEMBER__INIT;
    Helixkv__Internal__DescribeResponse response = HELIXKV__INTERNAL__DESCRIBE_RESPONSE__INIT;
    hx_view *view = hx_view_take(cluster->members);
    response.view = view->digest;
    member.unsettled_contexts = hx_repair_count_unsettled(cluster->contexts, view);
    /* Repair leaves shards as cache before it lets go of their context, so the order of these matters. */
    member.contexts = hx_local_replicas_count(cluster->replicas, NULL, NULL);
    hx_move_progress moves = hx_mover_progress(cluster->mover, view);
    hx_view_release(view);
    member.moving_cache = moves.is_moving;
    member.unmoved_shards = moves.waiting_paths;
    member.moved_bytes = moves.moved_bytes;
    member.used_bytes = hx_metrics_get(metrics, "disk_used_bytes");
    member.named_bytes = hx_metrics_get(metrics, "disk_pinned_bytes");
    member.restored_bytes = hx_pool_contexts_restored_bytes(cluster->contexts);
    response.member = &member;
    response.unix_ms = hx_unix_ms();
    hx_tally_list known;
    response.epoch = hx_epoch_now(&cluster->node).id;
    hx_delete_tracker_list(cluster->tracker, true, &known);
    response.known = known.pointers;
    response.n_known = known.count;
    return hx_message_send_last(call, &response.base);
}

typedef struct member_row {
    Helixkv__V1__Member member;
    char id[17];
    bool settled;
} member_row;

typedef struct context_list {
    Helixkv__V1__ContextCopies messages[MAX_LISTED], *pointers[MAX_LISTED];
    hx_etcd_key tenants[MAX_LISTED];
    size_t count; /* also of those that it had no room for */
} context_list;

/* All that a response borrows. */
typedef struct status_report {
    hx_view *view;
    hx_etcd_list names;
    hx_roster_entry *dead;
    size_t dead_count;
    member_row *rows; /* the view's members, and then the dead */
    Helixkv__V1__Member **pointers;
    context_list lost, short_of_copies;
} status_report;

static void fill_row(void *context, size_t index)
{
    const hx_view *view = ((status_report *)context)->view;
    member_row *own = &((status_report *)context)->rows[index];
    hx_peer *peer = view->members[index].peer;
    Helixkv__Internal__DescribeResponse *response = hx_peer_describe(peer);
    bool reachable = response && response->member;
    own->member = reachable ? *response->member : (Helixkv__V1__Member)HELIXKV__V1__MEMBER__INIT;
    own->member.base = (ProtobufCMessage)PROTOBUF_C_MESSAGE_INIT(&helixkv__v1__member__descriptor);
    own->settled =
        reachable && response->view == view->digest && !own->member.unsettled_contexts && !own->member.moving_cache;
    hx_message_free((ProtobufCMessage *)response);
    snprintf(own->id, sizeof own->id, "%016" PRIx64, view->targets[index].id);
    own->member.id = own->id;
    own->member.address = peer->address.text;
    own->member.draining = view->members[index].draining;
    own->member.capacity_bytes = view->targets[index].weight;
    own->member.reachable = reachable;
}

static void fill_dead_row(member_row *own, hx_roster_entry *dead)
{
    helixkv__v1__member__init(&own->member);
    snprintf(own->id, sizeof own->id, "%016" PRIx64, dead->id);
    own->member.id = own->id;
    own->member.address = dead->address.text;
    own->member.capacity_bytes = dead->weight;
}

static hx_status list_members(hx_cluster *cluster, status_report *all)
{
    HX_TRY(hx_roster_list(&cluster->node, all->view, &all->dead, &all->dead_count));
    size_t count = all->view->count + all->dead_count;
    all->rows = calloc(count + 1, sizeof *all->rows);
    all->pointers = (Helixkv__V1__Member **)calloc(count + 1, sizeof(void *));
    if (!all->rows || !all->pointers)
        return HX_OUT_OF_MEMORY();
    hx_for_each_peer(all->view->count, fill_row, all);
    for (size_t i = 0; i < all->dead_count; i++)
        fill_dead_row(&all->rows[all->view->count + i], &all->dead[i]);
    for (size_t i = 0; i < count; i++)
        all->pointers[i] = &all->rows[i].member;
    return HX_OK;
}

static void add_context(context_list *list, const hx_etcd_entry *name, uint32_t copies)
{
    size_t place = list->count++;
    if (place >= MAX_LISTED)
        return;
    const char *separator = strchr(name->key, HX_NAME_SEPARATOR);
    Helixkv__V1__ContextCopies *message = list->pointers[place] = &list->messages[place];
    helixkv__v1__context_copies__init(message);
    list->tenants[place] = hx_etcd_tenant_of(HX_CONTEXT_KEYS, name->key);
    message->tenant = list->tenants[place].text;
    message->name = separator ? (char *)separator + 1 : "";
    message->copies = copies;
}

/* The names are read twice, since one that changes while the members are asked would look lost. */
static hx_status list_contexts(hx_cluster *cluster, status_report *all)
{
    hx_etcd_query query = {HX_CONTEXT_KEYS, HX_FRESH_OR_MIRRORED, .is_prefix = true};
    hx_etcd_list later = {0};
    HX_TRY(hx_etcd_read(cluster->node.etcd, &query, &all->names));
    uint32_t *copies = calloc(all->names.count + 1, sizeof *copies);
    if (!copies)
        return HX_OUT_OF_MEMORY();
    hx_status status = hx_replica_count(all->view, &all->names, copies);
    if (status == HX_OK)
        status = hx_etcd_read(cluster->node.etcd, &query, &later);
    for (size_t i = 0; status == HX_OK && i < all->names.count; i++) {
        const hx_etcd_entry *name = &all->names.entries[i], *now = hx_etcd_list_find(&later, name->key);
        if (now && now->revision == name->revision && copies[i] < all->view->replicas)
            add_context(copies[i] ? &all->short_of_copies : &all->lost, name, copies[i]);
    }
    hx_etcd_list_free(&later);
    free(copies);
    return status == HX_UNSUPPORTED ? HX_OK : status; /* during a rolling upgrade */
}

static bool is_replicated(const status_report *all)
{
    const hx_view *view = all->view;
    uint64_t replicas = 0;
    for (uint32_t i = 0; i < view->count; i++) {
        if (!all->rows[i].settled)
            return false;
        replicas += all->rows[i].member.contexts;
    }
    return !all->lost.count && !all->short_of_copies.count && replicas >= all->names.count * view->replicas &&
           (!all->names.count || view->taking >= view->replicas);
}

static hx_status send_status(hx_cluster *cluster, hx_call *call, status_report *all)
{
    HX_TRY(list_members(cluster, all));
    HX_TRY(list_contexts(cluster, all));
    char self[17];
    snprintf(self, sizeof self, "%016" PRIx64, cluster->node.id);
    Helixkv__V1__GetStatusResponse response = HELIXKV__V1__GET_STATUS_RESPONSE__INIT;
    response.contexts = all->names.count;
    response.replicas = all->view->replicas;
    response.etcd_reachable = hx_etcd_is_up(cluster->node.etcd);
    response.self = self;
    response.replicated = is_replicated(all);
    response.members = all->pointers;
    response.n_members = all->view->count;
    response.dead_members = all->pointers + all->view->count;
    response.n_dead_members = all->dead_count;
    response.lost_contexts = all->lost.pointers;
    response.n_lost_contexts = HX_MIN(all->lost.count, MAX_LISTED);
    response.lost_context_count = all->lost.count;
    response.short_contexts = all->short_of_copies.pointers;
    response.n_short_contexts = HX_MIN(all->short_of_copies.count, MAX_LISTED);
    response.short_context_count = all->short_of_copies.count;
    return hx_message_send_last(call, &response.base);
}

hx_status hx_status_serve(hx_cluster *cluster, hx_call *call)
{
    (void)hx_members_refresh(cluster->members, HX_FRESH);
    status_report *all = calloc(1, sizeof *all);
    if (!all)
        return HX_OUT_OF_MEMORY();
    all->view = hx_view_take(cluster->members);
    hx_status status = send_status(cluster, call, all);
    free((void *)all->pointers);
    free(all->rows);
    free(all->dead);
    hx_etcd_list_free(&all->names);
    hx_view_release(all->view);
    free(all);
    return status;
}
