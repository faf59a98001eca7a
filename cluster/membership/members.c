#include "cluster/membership/members.h"

#include "base/log.h"
#include "cluster/records/secret.h"
#include "cluster/records/transaction.h"

#include <inttypes.h>

enum { MAX_CONTACTS = 4 };

struct hx_members {
    const hx_node *node;
    hx_peer_settings peers;
    hx_address_text planned_address;
    atomic_bool draining;
    hx_counter count;

    pthread_mutex_t mutex;      /* held while a view is made or this node's record written; guards the next */
    hx_address_text address;    /* empty until it has joined */
    pthread_mutex_t view_mutex; /* guards the pointer */
    hx_view *view;
};

hx_status hx_members_open(const hx_peer_settings *peers, const hx_address *address, hx_members **members_out)
{
    hx_members *members = malloc(sizeof *members);
    if (!members)
        return HX_OUT_OF_MEMORY();
    *members = (hx_members){.node = peers->node,
                            .peers = *peers,
                            .planned_address = hx_address_format(address),
                            .mutex = PTHREAD_MUTEX_INITIALIZER,
                            .view_mutex = PTHREAD_MUTEX_INITIALIZER};
    *members_out = members;
    return HX_OK;
}

void hx_members_close(hx_members *members)
{
    if (members)
        hx_view_release(members->view);
    free(members);
}

void hx_members_add_metrics(const hx_members *members, hx_metrics *metrics)
{
    hx_metrics_add(metrics, HX_POOL_METRICS, "members", HX_GAUGE, &members->count,
                   "Members of the pool, as last known.");
    hx_metrics_add(metrics, HX_POOL_METRICS, "peer_failures", HX_COUNTER, &members->peers.failures,
                   "Calls to members that broke or stalled.");
}

hx_address_text hx_members_own_address(hx_members *members)
{
    pthread_mutex_lock(&members->mutex);
    hx_address_text address = members->address;
    pthread_mutex_unlock(&members->mutex);
    return address;
}

bool hx_members_is_draining(const hx_members *members)
{
    return members->draining;
}

hx_view *hx_view_take(hx_members *members)
{
    pthread_mutex_lock(&members->view_mutex);
    hx_view *view = members->view;
    view->users++;
    pthread_mutex_unlock(&members->view_mutex);
    return view;
}

hx_status hx_view_check_current(hx_members *members, const hx_view *view)
{
    pthread_mutex_lock(&members->view_mutex);
    bool is_current = members->view->generation == view->generation;
    pthread_mutex_unlock(&members->view_mutex);
    if (is_current && hx_node_check_running(members->node) == HX_OK)
        return HX_OK;
    return HX_FAIL(HX_BUSY, "busy: the members have changed");
}

/* ---- Records. Each ends with a signature, so that only those who have the secret are ever dialled. */

hx_status hx_members_announce(hx_members *members, const hx_address *address, bool draining)
{
    hx_etcd_key own = hx_etcd_key_of_member(HX_MEMBER_KEYS, members->node->id);
    const char *key = own.text;
    pthread_mutex_lock(&members->mutex);
    if (address)
        members->address = hx_address_format(address);
    Helixkv__Internal__MemberRecord record = HELIXKV__INTERNAL__MEMBER_RECORD__INIT;
    record.address = members->address.text;
    record.weight = members->node->disk_bytes;
    record.draining = draining;
    record.knows_groups = true;
    members->draining = draining;
    hx_span bytes;
    hx_status status = hx_record_pack(&record.base, &bytes);
    if (status == HX_OK) {
        memcpy((uint8_t *)bytes.bytes + bytes.size, hx_secret_sign(members->node, key, bytes).bytes, HX_KEY_BYTES);
        status = hx_etcd_announce(members->node->etcd, key, (hx_span){bytes.bytes, bytes.size + HX_KEY_BYTES});
        free((void *)bytes.bytes);
    }
    pthread_mutex_unlock(&members->mutex);
    return status == HX_OK ? hx_members_refresh(members, HX_FRESH) : status;
}

hx_status hx_members_drain(hx_members *members)
{
    if (hx_members_refresh(members, HX_FRESH) != HX_OK)
        return HX_FAIL(HX_UNAVAILABLE, "cannot drain a member while etcd is out of reach: %s", hx_last_error());
    hx_view *view = hx_view_take(members);
    bool takes = view->self < view->count && view->targets[view->self].weight && !view->members[view->self].draining;
    uint32_t others = view->taking - takes, replicas = view->replicas;
    hx_view_release(view);
    if (takes && others < replicas)
        return HX_FAIL(HX_NO_SPACE, "%u members would be left for %u replicas; add one first", others, replicas);
    return hx_members_announce(members, NULL, true);
}

hx_status hx_members_check_groups(hx_members *members)
{
    (void)hx_members_refresh(members, HX_FRESH); /* one may just have joined, or been upgraded */
    hx_view *view = hx_view_take(members);
    hx_status status = HX_OK;
    for (uint32_t i = 0; status == HX_OK && i < view->count; i++)
        if (!view->members[i].knows_groups)
            status =
                HX_FAIL(HX_INVALID,
                        "the member at %s runs a release without layer groups; upgrade every member of the pool first",
                        view->members[i].peer->address.text);
    hx_view_release(view);
    return status;
}

static Helixkv__Internal__MemberRecord *read_record(const hx_members *members, const hx_etcd_entry *entry)
{
    hx_span body = {entry->value.bytes, entry->value.size - HX_MIN(entry->value.size, HX_KEY_BYTES)};
    if (!body.size ||
        !hx_secret_verify(members->node, entry->key, body, (hx_span){body.bytes + body.size, HX_KEY_BYTES}))
        return NULL;
    return hx_record_unpack(&helixkv__internal__member_record__descriptor, body);
}

/* Keeps the connections of the last view. */
static hx_status find_peer(hx_members *members, uint64_t id, const char *address, hx_peer **peer_out)
{
    const hx_view *old = members->view;
    for (uint32_t i = 0; old && i < old->count; i++) {
        if (old->targets[i].id == id && !strcmp(old->members[i].peer->address.text, address)) {
            (*peer_out = old->members[i].peer)->users++;
            return HX_OK;
        }
    }
    return hx_peer_open(&members->peers, id, address, peer_out);
}

static hx_status add_member(hx_members *members, hx_view *view, const hx_etcd_entry *entry)
{
    uint64_t id = strtoull(entry->key + strlen(HX_MEMBER_KEYS), NULL, 16);
    Helixkv__Internal__MemberRecord *record = read_record(members, entry);
    hx_pool_member *member = &view->members[view->count];
    hx_error failure;
    hx_error_save(&failure, record ? find_peer(members, id, record->address, &member->peer)
                                   : HX_FAIL(HX_UNAUTHENTICATED, "its record is not signed with this secret"));
    if (record && failure.status == HX_OK) {
        member->draining = record->draining;
        member->knows_groups = record->knows_groups;
        view->targets[view->count++] = (hx_placement_target){id, record->weight};
        view->taking += record->weight && !record->draining;
    }
    hx_message_free((ProtobufCMessage *)record);
    if (failure.status == HX_DENIED && !members->view &&
        id != members->node->id) /* at the start, the operator can be told */
        return hx_error_restore(&failure);
    if (failure.status != HX_OK)
        hx_log(HX_LOG_WARNING, "ignoring the member %016" PRIx64 ": %s", id, failure.text);
    return HX_OK;
}

/* The record of a process that was killed lasts as long as its lease, so the record alone proves nothing. */
static hx_status take_over_id(hx_members *members, int64_t lease, const char *address)
{
    hx_peer *peer;
    if (hx_peer_open(&members->peers, members->node->id, address, &peer) == HX_OK) {
        peer->suspect = true; /* its silence is no news */
        Helixkv__Internal__DescribeResponse *response = hx_peer_describe(peer);
        bool answers = response != NULL;
        hx_message_free((ProtobufCMessage *)response);
        hx_peer_release(peer);
        if (answers)
            return HX_EXISTS;
    }
    return hx_etcd_take_over(members->node->etcd, lease, !strcmp(address, members->planned_address.text));
}

hx_status hx_members_claim_id(hx_members *members)
{
    hx_etcd_list found;
    HX_TRY(hx_keys_read(members->node, "join the pool", hx_etcd_key_of_member(HX_MEMBER_KEYS, members->node->id).text,
                        &found));
    Helixkv__Internal__MemberRecord *record = found.count ? read_record(members, found.entries) : NULL;
    hx_status status = record ? take_over_id(members, found.entries->lease, record->address) : HX_OK;
    if (record && status == HX_EXISTS)
        hx_error_set("%s is a copy of the data directory of the member %016" PRIx64 ", which runs at %s; start this "
                     "server with an empty --data-dir, and the pool will give it its share",
                     members->node->data_dir, members->node->id, record->address);
    hx_message_free((ProtobufCMessage *)record);
    hx_etcd_list_free(&found);
    return status;
}

static hx_status replace_view(hx_members *members, const hx_etcd_list *records)
{
    hx_view *old = members->view,
            *view = malloc(sizeof *view + records->count * (sizeof(hx_pool_member) + sizeof(hx_placement_target)));
    if (!view)
        return HX_OUT_OF_MEMORY();
    *view = (hx_view){.users = 1,
                      .digest = hx_record_list_digest(records),
                      .generation = old ? old->generation + 1 : 1,
                      .made_ns = hx_now_ns(),
                      .had_blocks = hx_metrics_get(hx_store_metrics(members->node->store), "blocks") > 0,
                      .replicas = members->node->replicas,
                      .targets = (hx_placement_target *)(view->members + records->count)};
    hx_status status = HX_OK;
    for (size_t i = 0; status == HX_OK && i < records->count; i++)
        status = add_member(members, view, &records->entries[i]);
    while (view->self < view->count && view->targets[view->self].id != members->node->id)
        view->self++;
    if (status != HX_OK || (status = hx_view_derive(view)) != HX_OK) {
        hx_view_release(view);
        return status;
    }
    if (old && old->count != view->count)
        hx_log(HX_LOG_INFO, "the pool has %u member%s", view->count, view->count == 1 ? "" : "s");
    members->count = view->count;
    pthread_mutex_lock(&members->view_mutex);
    members->view = view;
    pthread_mutex_unlock(&members->view_mutex);
    hx_view_release(old);
    return HX_OK;
}

static hx_status read_members(hx_members *members, hx_freshness freshness, hx_etcd_list *records_out)
{
    if (members->view &&
        !hx_etcd_is_up(members->node->etcd)) /* or those who wait for the lock would each wait for etcd too */
        return HX_FAIL(HX_UNAVAILABLE, "etcd does not answer");
    hx_etcd_query query = {HX_MEMBER_KEYS, freshness, .is_prefix = true, .most = HX_MAX_MEMBERS};
    return hx_etcd_read(members->node->etcd, &query, records_out);
}

/* Takes a difference from the mirror only as a hint, since the view may have come from a later, fresh read. */
hx_status hx_members_refresh(hx_members *members, hx_freshness freshness)
{
    hx_etcd_list records = {0};
    pthread_mutex_lock(&members->mutex);
    hx_status status = read_members(members, freshness, &records);
    bool differs = status == HX_OK && (!members->view || members->view->digest != hx_record_list_digest(&records));
    if (differs && freshness != HX_FRESH) {
        hx_etcd_list_free(&records);
        records = (hx_etcd_list){0};
        status = read_members(members, HX_FRESH, &records);
        differs = status == HX_OK && (!members->view || members->view->digest != hx_record_list_digest(&records));
    }
    if (differs)
        status = replace_view(members, &records);
    pthread_mutex_unlock(&members->mutex);
    hx_etcd_list_free(&records);
    return status;
}

/* ---- Probes */

static void probe(void *context, size_t index)
{
    hx_message_free((ProtobufCMessage *)hx_peer_describe(((hx_peer **)context)[index]));
}

void hx_members_probe(hx_members *members)
{
    hx_view *view = hx_view_take(members);
    hx_peer *suspects[HX_MAX_MEMBERS];
    size_t count = 0;
    for (uint32_t i = 0; i < view->count; i++)
        if (view->members[i].peer->suspect || view->members[i].peer->late)
            suspects[count++] = view->members[i].peer;
    hx_for_each_peer(count, probe, (void *)suspects);
    hx_view_release(view);
}

/* The next few after this node that are no suspects. */
static size_t list_contacts(const hx_members *members, const hx_view *view, hx_peer *contacts[MAX_CONTACTS])
{
    size_t count = 0;
    for (uint32_t step = 1; step <= view->count && count < MAX_CONTACTS; step++) {
        hx_peer *peer = view->members[(view->self + step) % view->count].peer;
        if (peer->id != members->node->id && !peer->suspect)
            contacts[count++] = peer;
    }
    return count;
}

void hx_members_poll_deletes(hx_members *members)
{
    if (hx_etcd_is_up(members->node->etcd) &&
        hx_ms_since(hx_etcd_heard_ns(members->node->etcd)) < (double)members->node->timeout_ms)
        return;
    hx_view *view = hx_view_take(members);
    hx_peer *contacts[MAX_CONTACTS];
    hx_for_each_peer(list_contacts(members, view, contacts), probe, (void *)contacts);
    hx_view_release(view);
}

int64_t hx_members_agreed_unix_ms(hx_members *members)
{
    hx_view *view = hx_view_take(members);
    hx_peer *contacts[MAX_CONTACTS];
    int64_t own_ms = hx_unix_ms(), agreed_ms = view->count > 1 ? 0 : own_ms;
    for (size_t i = 0, count = list_contacts(members, view, contacts); i < count && !agreed_ms; i++) {
        Helixkv__Internal__DescribeResponse *response = hx_peer_describe(contacts[i]);
        if (response)
            agreed_ms = response->unix_ms ? HX_MIN(response->unix_ms, own_ms) : own_ms;
        hx_message_free((ProtobufCMessage *)response);
    }
    hx_view_release(view);
    return agreed_ms;
}
