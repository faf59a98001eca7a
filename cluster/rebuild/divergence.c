#include "cluster/rebuild/divergence.h"

#include "cluster/membership/roster.h"
#include "cluster/records/epoch.h"
#include "cluster/records/secret.h"

/* The revision alone would not tell, as other writers or a restore's options may have raised it. */
static bool has_gone_back(const hx_etcd_list *copy, const hx_etcd_list *listing)
{
    bool differs = listing->revision < copy->revision;
    for (size_t i = 0; !differs && i < copy->count; i++) {
        const hx_etcd_entry *own = &copy->entries[i];
        differs = hx_is_progress_key(own->key) &&
                  hx_record_count(hx_etcd_list_find(listing, own->key)) < hx_record_count(own);
    }
    for (size_t i = 0; !differs && i < listing->count; i++) {
        const hx_etcd_entry *found = &listing->entries[i], *own = hx_etcd_list_find(copy, found->key);
        differs = !found->lease && found->revision <= copy->revision && !(own && own->revision == found->revision);
    }
    return differs;
}

/* Of two entries of the log. Each has a nonce of its own. */
static bool is_same_write(const hx_etcd_entry *a, const hx_etcd_entry *b)
{
    return a->value.size == b->value.size && !memcmp(a->value.bytes, b->value.bytes, a->value.size);
}

/* An entry of the log never changes once its count has reached it. */
static bool has_other_deletes(const hx_etcd_list *copy, const hx_etcd_list *listing, const hx_etcd_entry *own_count)
{
    hx_etcd_list log = hx_etcd_list_part(copy, hx_delete_log_key(own_count->key, 0).text);
    for (size_t i = 0; i < log.count; i++) {
        const hx_etcd_entry *own = &log.entries[i];
        const hx_etcd_entry *found = hx_etcd_list_find(listing, own->key);
        if (found && !is_same_write(own, found) && hx_delete_log_number(own) <= hx_record_count(own_count))
            return true;
    }
    return false;
}

/* The names that a tenant's deletes since the copy may have removed. */
typedef struct later_deletes {
    hx_etcd_key tenant;
    hx_etcd_list contexts; /* their keys */
    bool any_namespace;    /* an entry does not say which */
    bool any_name;         /* the log lacks an entry */
} later_deletes;

static hx_status read_later_deletes(const hx_node *node, const hx_etcd_list *copy, const hx_etcd_list *listing,
                                    later_deletes *later)
{
    hx_etcd_key count_key = hx_delete_count_key(later->tenant.text, false);
    uint64_t number = hx_record_count(hx_etcd_list_find(copy, count_key.text)),
             last = hx_record_count(hx_etcd_list_find(listing, count_key.text));
    hx_status status = HX_OK;
    while (status == HX_OK && ++number <= last) {
        const hx_etcd_entry *entry = hx_etcd_list_find(listing, hx_delete_log_key(count_key.text, number).text);
        Helixkv__Internal__ForgetRequest *request =
            entry ? hx_secret_decrypt(node, &helixkv__internal__forget_request__descriptor, entry->value) : NULL;
        if ((later->any_name = !request))
            break;
        if (*request->context)
            status = hx_etcd_list_put(&later->contexts,
                                      hx_etcd_key_of(HX_CONTEXT_KEYS, later->tenant.text, request->context).text,
                                      (hx_span){0});
        else if (!*request->namespace_)
            later->any_namespace = true;
        hx_message_free(&request->base);
    }
    return status;
}

/* Whether the listing lacks one of the copy's names of this kind, though no delete has removed it. */
static hx_status find_vanished_name(const hx_node *node, const hx_etcd_list *copy, const hx_etcd_list *listing,
                                    const char *kind, bool *found_out)
{
    hx_etcd_list names = hx_etcd_list_part(copy, kind);
    later_deletes later = {.tenant = {{HX_NAME_SEPARATOR}}}; /* which is no tenant */
    hx_status status = HX_OK;
    bool found = false;
    for (size_t i = 0; status == HX_OK && !found && i < names.count; i++) {
        const char *key = names.entries[i].key;
        if (hx_etcd_list_find(listing, key))
            continue;
        hx_etcd_key tenant = hx_etcd_tenant_of(kind, key);
        if (strcmp(tenant.text, later.tenant.text) != 0) { /* a tenant's keys are adjacent */
            hx_etcd_list_free(&later.contexts);
            later = (later_deletes){.tenant = tenant};
            status = read_later_deletes(node, copy, listing, &later);
        }
        found = !later.any_name && (hx_etcd_key_is(HX_NAMESPACE_KEYS, key) ? !later.any_namespace
                                                                           : !hx_etcd_list_find(&later.contexts, key));
    }
    hx_etcd_list_free(&later.contexts);
    HX_TRY(status);
    *found_out = found;
    return HX_OK;
}

/* A merge removes names and writes the log by other rules than a delete does. */
static bool was_merged_since(const hx_etcd_list *copy, const hx_etcd_list *listing)
{
    const hx_etcd_entry *own = hx_etcd_list_find(copy, HX_EPOCH_KEY), *found = hx_etcd_list_find(listing, HX_EPOCH_KEY);
    return found && (!own || own->revision != found->revision || hx_etcd_list_find(listing, HX_REBUILDER_KEY));
}

hx_status hx_divergence_detect(const hx_node *node, const hx_etcd_list *copy, const hx_etcd_list *listing,
                               bool *has_lost_out)
{
    *has_lost_out = has_gone_back(copy, listing);
    if (*has_lost_out || was_merged_since(copy, listing))
        return HX_OK;
    /* Changes since the restore may have raised the revision and every count beyond the copy's. */
    hx_etcd_list counts = hx_etcd_list_part(copy, HX_DELETE_KEYS);
    for (size_t i = 0; !*has_lost_out && i < counts.count; i++)
        *has_lost_out = has_other_deletes(copy, listing, &counts.entries[i]);
    if (!*has_lost_out)
        HX_TRY(find_vanished_name(node, copy, listing, HX_CONTEXT_KEYS, has_lost_out));
    return *has_lost_out ? HX_OK : find_vanished_name(node, copy, listing, HX_NAMESPACE_KEYS, has_lost_out);
}

/* ---- Where they parted: no later than any write that the copy knows nothing of */

static int64_t first_unknown_start(const hx_etcd_list *copy, const hx_etcd_list *listing)
{
    int64_t revision = INT64_MAX;
    hx_etcd_list roster = hx_etcd_list_part(listing, HX_ROSTER_KEYS);
    for (size_t i = 0; i < roster.count; i++) {
        hx_roster_entry found = hx_roster_read(&roster.entries[i]),
                        own = hx_roster_read(hx_etcd_list_find(copy, roster.entries[i].key));
        for (size_t write = 0; write < found.revision_count && found.generation > own.generation + write; write++)
            revision = HX_MIN(revision, found.revisions[write]);
    }
    return revision;
}

/* A server without a disk tier deletes too, and its start leaves no record. */
static int64_t first_unknown_delete(const hx_etcd_list *copy, const hx_etcd_list *listing, const char *count_key)
{
    uint64_t own_count = hx_record_count(hx_etcd_list_find(copy, count_key));
    hx_etcd_list log = hx_etcd_list_part(listing, hx_delete_log_key(count_key, 0).text);
    for (size_t i = 0; i < log.count; i++) {
        const hx_etcd_entry *found = &log.entries[i];
        const hx_etcd_entry *own = hx_etcd_list_find(copy, found->key);
        if (hx_delete_log_number(found) > own_count || (own && !is_same_write(own, found)))
            return found->revision;
    }
    return INT64_MAX;
}

int64_t hx_divergence_revision(const hx_etcd_list *copy, const hx_etcd_list *listing)
{
    int64_t revision = first_unknown_start(copy, listing);
    /* Revisions and the numbers of deletes can be compared only within an epoch. */
    if (!copy->revision || hx_epoch_of(copy).id != hx_epoch_of(listing).id)
        return revision;
    hx_etcd_list counts = hx_etcd_list_part(listing, HX_DELETE_KEYS);
    for (size_t i = 0; i < counts.count; i++) {
        int64_t deleted = first_unknown_delete(copy, listing, counts.entries[i].key);
        revision = HX_MIN(revision, deleted);
    }
    return HX_MIN(revision, copy->revision + 1);
}
