#include "cluster/membership/members.h"

#include "base/log.h"
#include "cluster/records/records.h"

/* How far past its owners a key is sought, which covers that many joins or suspects. */
enum { SPARE_CANDIDATES = 2, MAX_CONTACTS = 4 };

hx_view *hx_view_take(hx_cluster *cluster)
{
    pthread_mutex_lock(&cluster->view_mutex);
    hx_view *view = cluster->view;
    view->users++;
    pthread_mutex_unlock(&cluster->view_mutex);
    return view;
}

void hx_view_release(hx_view *view)
{
    if (!view || --view->users)
        return;
    for (uint32_t i = 0; i < view->count; i++)
        hx_peer_release(view->members[i].peer);
    free(view);
}

/* ---- Records. Each ends with a signature, so that only those who have the secret are ever dialled. */

hx_status hx_members_announce(hx_cluster *cluster, const hx_address *address, bool draining)
{
    hx_etcd_key own = hx_etcd_key_of_member(HX_MEMBER_KEYS, cluster->id);
    const char *key = own.text;
    pthread_mutex_lock(&cluster->members_mutex);
    if (address)
        cluster->address = hx_address_format(address);
    Helixkv__Internal__MemberRecord record = HELIXKV__INTERNAL__MEMBER_RECORD__INIT;
    record.address = cluster->address.text;
    record.weight = cluster->options.disk_bytes;
    record.draining = draining;
    cluster->draining = draining;
    hx_span bytes;
    hx_status status = hx_record_pack(&record.base, &bytes);
    if (status == HX_OK) {
        memcpy((uint8_t *)bytes.bytes + bytes.size, hx_record_sign(cluster, key, bytes).bytes, HX_KEY_BYTES);
        status = hx_etcd_announce(cluster->etcd, key, (hx_span){bytes.bytes, bytes.size + HX_KEY_BYTES});
        free((void *)bytes.bytes);
    }
    pthread_mutex_unlock(&cluster->members_mutex);
    return status == HX_OK ? hx_members_refresh(cluster, HX_FRESH) : status;
}

hx_status hx_members_drain(hx_cluster *cluster)
{
    if (hx_members_refresh(cluster, HX_FRESH) != HX_OK)
        return HX_FAIL(HX_UNAVAILABLE, "cannot drain a member while etcd is out of reach: %s", hx_last_error());
    hx_view *view = hx_view_take(cluster);
    bool takes = view->self < view->count && view->targets[view->self].weight && !view->members[view->self].draining;
    uint32_t others = view->taking - takes, replicas = view->replicas;
    hx_view_release(view);
    if (takes && others < replicas)
        return HX_FAIL(HX_NO_SPACE, "%u members would be left for %u replicas; add one first", others, replicas);
    return hx_members_announce(cluster, NULL, true);
}

static Helixkv__Internal__MemberRecord *read_record(const hx_cluster *cluster, const hx_etcd_entry *entry)
{
    hx_span body = {entry->value.bytes, entry->value.size - HX_MIN(entry->value.size, HX_KEY_BYTES)};
    if (!body.size || !hx_record_is_signed(cluster, entry->key, body, (hx_span){body.bytes + body.size, HX_KEY_BYTES}))
        return NULL;
    return hx_record_unpack(&helixkv__internal__member_record__descriptor, body);
}

/* Keeps the connections of the last view. */
static hx_status find_peer(hx_cluster *cluster, uint64_t id, const char *address, hx_peer **peer_out)
{
    const hx_view *old = cluster->view;
    for (uint32_t i = 0; old && i < old->count; i++) {
        if (old->targets[i].id == id && !strcmp(old->members[i].peer->address.text, address)) {
            (*peer_out = old->members[i].peer)->users++;
            return HX_OK;
        }
    }
    return hx_peer_open(cluster, id, address, peer_out);
}

static hx_status add_member(hx_cluster *cluster, hx_view *view, const hx_etcd_entry *entry)
{
    uint64_t id = strtoull(entry->key + strlen(HX_MEMBER_KEYS), NULL, 16);
    Helixkv__Internal__MemberRecord *record = read_record(cluster, entry);
    hx_member *member = &view->members[view->count];
    hx_error failure;
    hx_error_save(&failure, record ? find_peer(cluster, id, record->address, &member->peer)
                                   : HX_FAIL(HX_UNAUTHENTICATED, "its record is not signed with this secret"));
    if (record && failure.status == HX_OK) {
        member->draining = record->draining;
        view->targets[view->count++] = (hx_placement_target){id, record->weight};
        view->taking += record->weight && !record->draining;
    }
    hx_message_free((ProtobufCMessage *)record);
    if (failure.status == HX_DENIED && !cluster->view && id != cluster->id) /* at the start, the operator can be told */
        return hx_error_restore(&failure);
    if (failure.status != HX_OK)
        hx_log(HX_LOG_WARNING, "ignoring the member %016" PRIx64 ": %s", id, failure.text);
    return HX_OK;
}

/* The record of a process that was killed lasts as long as its lease, so the record alone proves nothing. */
static hx_status succeed(hx_cluster *cluster, int64_t lease, const char *address)
{
    hx_peer *peer;
    if (hx_peer_open(cluster, cluster->id, address, &peer) == HX_OK) {
        peer->suspect = true; /* its silence is no news */
        Helixkv__Internal__DescribeResponse *response = hx_peer_describe(peer);
        bool answers = response != NULL;
        hx_message_free((ProtobufCMessage *)response);
        hx_peer_release(peer);
        if (answers)
            return HX_EXISTS;
    }
    return hx_etcd_succeed(cluster->etcd, lease, !strcmp(address, hx_address_format(&cluster->options.address).text));
}

hx_status hx_members_claim_id(hx_cluster *cluster)
{
    hx_etcd_list found;
    HX_TRY(hx_record_read(cluster, "join the pool", hx_etcd_key_of_member(HX_MEMBER_KEYS, cluster->id).text, &found));
    Helixkv__Internal__MemberRecord *record = found.count ? read_record(cluster, found.entries) : NULL;
    hx_status status = record ? succeed(cluster, found.entries->lease, record->address) : HX_OK;
    if (record && status == HX_EXISTS)
        hx_error_set("%s is a copy of the data directory of the member %016" PRIx64 ", which runs at %s; start this "
                     "server with an empty --data-dir, and the pool will give it its share",
                     cluster->options.data_dir, cluster->id, record->address);
    hx_message_free((ProtobufCMessage *)record);
    hx_etcd_list_free(&found);
    return status;
}

static hx_status replace_view(hx_cluster *cluster, const hx_etcd_list *records)
{
    hx_view *old = cluster->view,
            *view = malloc(sizeof *view + records->count * (sizeof(hx_member) + sizeof(hx_placement_target)));
    if (!view)
        return HX_OUT_OF_MEMORY();
    *view = (hx_view){.users = 1,
                      .digest = hx_record_list_digest(records),
                      .generation = old ? old->generation + 1 : 1,
                      .made_ns = hx_now_ns(),
                      .replicas = cluster->options.replicas,
                      .targets = (hx_placement_target *)(view->members + records->count)};
    for (size_t i = 0; i < records->count; i++) {
        hx_status status = add_member(cluster, view, &records->entries[i]);
        if (status != HX_OK) {
            hx_view_release(view);
            return status;
        }
    }
    while (view->self < view->count && view->targets[view->self].id != cluster->id)
        view->self++;
    if (old && old->count != view->count)
        hx_log(HX_LOG_INFO, "the pool has %u member%s", view->count, view->count == 1 ? "" : "s");
    cluster->members = view->count;
    pthread_mutex_lock(&cluster->view_mutex);
    cluster->view = view;
    pthread_mutex_unlock(&cluster->view_mutex);
    hx_view_release(old);
    return HX_OK;
}

static hx_status read_members(hx_cluster *cluster, hx_freshness freshness, hx_etcd_list *records_out)
{
    if (cluster->view &&
        !hx_etcd_is_up(cluster->etcd)) /* or those who wait for the lock would each wait for etcd too */
        return HX_FAIL(HX_UNAVAILABLE, "etcd does not answer");
    hx_etcd_query query = {HX_MEMBER_KEYS, freshness, .is_prefix = true, .most = HX_MAX_MEMBERS};
    return hx_etcd_read(cluster->etcd, &query, records_out);
}

/* Takes a difference from the mirror only as a hint, since the view may have come from a later, fresh read. */
hx_status hx_members_refresh(hx_cluster *cluster, hx_freshness freshness)
{
    hx_etcd_list records = {0};
    pthread_mutex_lock(&cluster->members_mutex);
    hx_status status = read_members(cluster, freshness, &records);
    bool differs = status == HX_OK && (!cluster->view || cluster->view->digest != hx_record_list_digest(&records));
    if (differs && freshness != HX_FRESH) {
        hx_etcd_list_free(&records);
        records = (hx_etcd_list){0};
        status = read_members(cluster, HX_FRESH, &records);
        differs = status == HX_OK && (!cluster->view || cluster->view->digest != hx_record_list_digest(&records));
    }
    if (differs)
        status = replace_view(cluster, &records);
    pthread_mutex_unlock(&cluster->members_mutex);
    hx_etcd_list_free(&records);
    return status;
}

static void probe(void *context, size_t index)
{
    hx_message_free((ProtobufCMessage *)hx_peer_describe(((hx_peer **)context)[index]));
}

void hx_members_probe(hx_cluster *cluster)
{
    hx_view *view = hx_view_take(cluster);
    hx_peer *suspects[HX_MAX_MEMBERS];
    size_t count = 0;
    for (uint32_t i = 0; i < view->count; i++)
        if (view->members[i].peer->suspect)
            suspects[count++] = view->members[i].peer;
    hx_for_each_peer(count, probe, (void *)suspects);
    hx_view_release(view);
}

/* The next few after this node that are no suspects. */
static size_t list_contacts(const hx_cluster *cluster, const hx_view *view, hx_peer *contacts[MAX_CONTACTS])
{
    size_t count = 0;
    for (uint32_t step = 1; step <= view->count && count < MAX_CONTACTS; step++) {
        hx_peer *peer = view->members[(view->self + step) % view->count].peer;
        if (peer->id != cluster->id && !peer->suspect)
            contacts[count++] = peer;
    }
    return count;
}

void hx_members_keep_in_touch(hx_cluster *cluster)
{
    if (hx_etcd_is_up(cluster->etcd) &&
        hx_ms_since(hx_etcd_heard_ns(cluster->etcd)) < (double)cluster->options.timeout_ms)
        return;
    hx_view *view = hx_view_take(cluster);
    hx_peer *contacts[MAX_CONTACTS];
    hx_for_each_peer(list_contacts(cluster, view, contacts), probe, (void *)contacts);
    hx_view_release(view);
}

int64_t hx_members_agreed_unix_ms(hx_cluster *cluster)
{
    hx_view *view = hx_view_take(cluster);
    hx_peer *contacts[MAX_CONTACTS];
    int64_t own_ms = hx_unix_ms(), agreed_ms = view->count > 1 ? 0 : own_ms;
    for (size_t i = 0, count = list_contacts(cluster, view, contacts); i < count && !agreed_ms; i++) {
        Helixkv__Internal__DescribeResponse *response = hx_peer_describe(contacts[i]);
        if (response)
            agreed_ms = response->unix_ms ? HX_MIN(response->unix_ms, own_ms) : own_ms;
        hx_message_free((ProtobufCMessage *)response);
    }
    hx_view_release(view);
    return agreed_ms;
}

/* ---- Ranks */

hx_owners hx_view_owners(const hx_view *view, const hx_key *key, bool sound)
{
    uint32_t ranked[HX_MAX_MEMBERS], passed = view->count - view->taking;
    for (uint32_t i = 0; sound && i < view->count; i++)
        passed += view->members[i].peer->suspect;
    size_t count = hx_placement_rank(view->targets, view->count, key, view->replicas + passed, ranked);
    hx_owners owners = {0};
    for (size_t i = 0; i < count && owners.count < view->replicas; i++)
        if (!view->members[ranked[i]].draining && !(sound && view->members[ranked[i]].peer->suspect))
            owners.members[owners.count++] = ranked[i];
    return owners;
}

bool hx_owners_include(const hx_owners *owners, uint32_t member)
{
    for (uint32_t i = 0; i < owners->count; i++)
        if (owners->members[i] == member)
            return true;
    return false;
}

size_t hx_view_candidates(const hx_view *view, const hx_key *key, bool everywhere, uint32_t *members_out)
{
    uint32_t ranked[HX_MAX_MEMBERS], wanted = everywhere ? view->count : view->replicas + SPARE_CANDIDATES;
    size_t most = HX_MIN(wanted + view->count - view->taking, view->count);
    size_t count = hx_placement_rank(view->targets, view->count, key, most, ranked), listed = 0, suspects = 0;
    for (size_t i = 0, passed = 0; i < count && passed < wanted; i++) {
        const hx_member *member = &view->members[ranked[i]];
        if (!member->peer->suspect)
            members_out[listed++] = ranked[i];
        else if (passed < view->replicas + SPARE_CANDIDATES) /* each may cost a wait */
            ranked[suspects++] = ranked[i];
        passed += !member->draining;
    }
    for (size_t i = 0; everywhere && i < suspects; i++)
        members_out[listed++] = ranked[i];
    return listed;
}
