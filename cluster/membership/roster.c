#include "cluster/membership/roster.h"

#include "cluster/records/epoch.h"
#include "cluster/records/transaction.h"

static const char CHANGE[] = "change the list of members";

hx_roster_entry hx_roster_read(const hx_etcd_entry *entry)
{
    Helixkv__Internal__RosterRecord *record =
        entry ? hx_record_unpack(&helixkv__internal__roster_record__descriptor, entry->value) : NULL;
    if (!record)
        return (hx_roster_entry){.is_retired = true};
    hx_roster_entry member = {strtoull(entry->key + strlen(HX_ROSTER_KEYS), NULL, 16), record->weight,
                              record->generation, record->epoch, .is_retired = record->retired};
    snprintf(member.address.text, sizeof member.address.text, "%s", record->address);
    member.revisions[member.revision_count++] = entry->revision;
    for (size_t i = 0; i < record->n_earlier_revisions && member.revision_count < HX_ROSTER_WRITES; i++)
        member.revisions[member.revision_count++] = record->earlier_revisions[i];
    hx_message_free(&record->base);
    return member;
}

static bool has_member(const hx_view *view, uint64_t id)
{
    for (uint32_t i = 0; view && i < view->count; i++)
        if (view->targets[i].id == id)
            return true;
    return false;
}

hx_status hx_roster_list(const hx_node *node, const hx_view *except, hx_roster_entry **entries_out, size_t *count_out)
{
    hx_etcd_list found;
    HX_TRY(hx_etcd_read(node->etcd, &(hx_etcd_query){HX_ROSTER_KEYS, HX_MIRRORED, .is_prefix = true}, &found));
    hx_roster_entry *entries = calloc(found.count + 1, sizeof *entries);
    size_t count = 0;
    for (size_t i = 0; entries && i < found.count; i++) {
        entries[count] = hx_roster_read(&found.entries[i]);
        count += !entries[count].is_retired && !has_member(except, entries[count].id);
    }
    hx_etcd_list_free(&found);
    if (!entries)
        return HX_OUT_OF_MEMORY();
    *entries_out = entries;
    *count_out = count;
    return HX_OK;
}

bool hx_roster_awaits_member(const hx_node *node)
{
    hx_roster_entry *entries;
    size_t count, place = 0;
    uint64_t epoch = hx_epoch_now(node).id;
    if (hx_roster_list(node, NULL, &entries, &count) != HX_OK)
        return true;
    while (place < count && entries[place].epoch == epoch)
        place++;
    free(entries);
    return place < count;
}

static hx_status find(const hx_node *node, uint64_t id, hx_freshness freshness, hx_roster_entry *entry_out)
{
    hx_etcd_list found;
    hx_etcd_key key = hx_etcd_key_of_member(HX_ROSTER_KEYS, id);
    HX_TRY(freshness == HX_FRESH
               ? hx_keys_read(node, CHANGE, key.text, &found)
               : hx_etcd_read(node->etcd, &(hx_etcd_query){key.text, .freshness = freshness}, &found));
    *entry_out = hx_roster_read(hx_etcd_list_find(&found, key.text));
    entry_out->id = id;
    hx_etcd_list_free(&found);
    return HX_OK;
}

/* A retired member keeps its entry, so that a rebuild can tell it from one that is new. With `if_absent`, HX_EXISTS
 * for a member that runs. */
static hx_status save(const hx_node *node, hx_roster_entry entry, bool if_absent)
{
    Helixkv__Internal__RosterRecord record = HELIXKV__INTERNAL__ROSTER_RECORD__INIT;
    record.address = entry.address.text;
    record.weight = entry.weight;
    record.generation = entry.generation + 1;
    record.epoch = entry.epoch;
    record.retired = entry.is_retired;
    record.earlier_revisions = entry.revisions;
    record.n_earlier_revisions = entry.revision_count;
    hx_etcd_key key = hx_etcd_key_of_member(HX_ROSTER_KEYS, entry.id),
                applied = hx_etcd_key_of_member(HX_APPLIED_KEYS, entry.id),
                member = hx_etcd_key_of_member(HX_MEMBER_KEYS, entry.id);
    hx_etcd_change changes[] = {{.key = key.text}, {applied.text, .removes = true}};
    HX_TRY(hx_record_pack(&record.base, &changes->value));
    hx_status status = hx_keys_commit(node, CHANGE, &(hx_etcd_condition){member.text, 0}, if_absent, changes,
                                      entry.is_retired ? 2 : 1);
    free((void *)changes->value.bytes);
    return status;
}

hx_status hx_roster_enter(const hx_node *node, hx_address_text address, bool is_starting)
{
    hx_roster_entry own;
    uint64_t epoch = hx_epoch_now(node).id;
    if (!*node->dir.text || !*address.text)
        return HX_OK;
    HX_TRY(find(node, node->id, HX_MIRRORED, &own));
    if (!is_starting && !own.is_retired && own.epoch == epoch)
        return HX_OK;
    own.weight = node->disk_bytes;
    own.epoch = epoch;
    own.address = address;
    own.is_retired = false;
    return save(node, own, false);
}

void hx_roster_leave(const hx_node *node)
{
    hx_roster_entry own;
    if (!hx_etcd_is_up(node->etcd) || find(node, node->id, HX_MIRRORED, &own) != HX_OK || own.is_retired)
        return;
    own.is_retired = true;
    (void)save(node, own, false);
}

hx_status hx_roster_retire(const hx_node *node, const char *id)
{
    hx_roster_entry entry = {.is_retired = true};
    if (strlen(id) == 16 && strspn(id, "0123456789abcdef") == 16)
        HX_TRY(find(node, strtoull(id, NULL, 16), HX_FRESH, &entry));
    if (entry.is_retired)
        return HX_FAIL(HX_NOT_FOUND, "no dead member has the id '%.40s'; see `helixkv cluster status`", id);
    entry.is_retired = true;
    hx_status status = save(node, entry, true);
    if (status == HX_EXISTS)
        return HX_FAIL(HX_INVALID, "the member %s at %s still has its lease; drain and stop it, or wait if it has died",
                       id, entry.address.text);
    return status;
}
