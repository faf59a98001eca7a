#include "cluster/rebuild/merge.h"

#include "cluster/rebuild/divergence.h"
#include "cluster/records/secret.h"

/* With one more entry of the log, it is still within etcd's default limit on a request. */
enum { FULL_BYTES = 512 << 10 };

/* Changes that are gathered into transactions. Their values are borrowed. */
typedef struct merge_batch {
    const hx_key_merge *merge;
    hx_etcd_condition conditions[HX_ETCD_MAX_STEPS];
    hx_etcd_change changes[HX_ETCD_MAX_STEPS];
    hx_etcd_key condition_keys[HX_ETCD_MAX_STEPS], change_keys[HX_ETCD_MAX_STEPS];
    size_t condition_count, change_count, bytes;
} merge_batch;

static hx_status flush(merge_batch *all)
{
    if (!all->change_count)
        return HX_OK;
    const hx_etcd_entry *lock = hx_etcd_list_find(all->merge->listing, HX_REBUILDER_KEY);
    all->conditions[all->condition_count] = (hx_etcd_condition){HX_REBUILDER_KEY, lock->revision};
    size_t condition_count = all->condition_count + 1, change_count = all->change_count;
    all->condition_count = all->change_count = all->bytes = 0;
    return hx_etcd_commit(all->merge->node->etcd, all->conditions, condition_count, all->changes, change_count);
}

/* A NULL value removes the key. Unless NULL, `guard` is a key that must be as the listing has it. */
static hx_status add(merge_batch *all, const char *key, const hx_span *value, const char *guard)
{
    if (strlen(key) >= sizeof(hx_etcd_key)) /* no member wrote it */
        return HX_OK;
    char *own = all->change_keys[all->change_count].text;
    snprintf(own, sizeof(hx_etcd_key), "%s", key);
    all->changes[all->change_count++] = (hx_etcd_change){own, value ? *value : (hx_span){0}, .removes = !value};
    all->bytes += value ? value->size : 0;
    if (guard) {
        const hx_etcd_entry *entry = hx_etcd_list_find(all->merge->listing, guard);
        own = all->condition_keys[all->condition_count].text;
        snprintf(own, sizeof(hx_etcd_key), "%s", guard);
        all->conditions[all->condition_count++] = (hx_etcd_condition){own, entry ? entry->revision : 0};
    }
    return all->change_count + 1 == HX_ETCD_MAX_STEPS || all->bytes >= FULL_BYTES ? flush(all) : HX_OK;
}

/* The number is not borrowed beyond the call. */
static hx_status add_number(merge_batch *all, const char *key, uint64_t number, const char *guard)
{
    HX_TRY(add(all, key, &(hx_span){(const uint8_t *)&number, sizeof number}, guard));
    return flush(all);
}

static hx_status finish(merge_batch *all)
{
    hx_span record;
    HX_TRY(hx_epoch_pack(all->merge->epoch, &record));
    hx_status status = add(all, HX_EPOCH_KEY, &record, NULL);
    if (status == HX_OK)
        status = flush(all);
    free((void *)record.bytes);
    return status;
}

static hx_status write_and_finish(const hx_key_merge *merge, hx_status (*write)(merge_batch *all))
{
    merge_batch *all = calloc(1, sizeof *all);
    if (!all)
        return HX_OUT_OF_MEMORY();
    all->merge = merge;
    hx_status status = write(all);
    if (status == HX_OK)
        status = finish(all);
    free(all);
    return status;
}

/* ---- The start of an epoch */

static uint64_t count_before(const hx_etcd_list *listing, const hx_etcd_entry *count, int64_t revision)
{
    hx_etcd_list log = hx_etcd_list_part(listing, hx_delete_log_key(count->key, 0).text);
    for (size_t i = 0; i < log.count; i++)
        if (log.entries[i].revision >= revision)
            return hx_delete_log_number(&log.entries[i]) - 1;
    return hx_record_count(count);
}

/* A name that was deleted has left only this entry of the log. */
static hx_status mark_deleted_context(merge_batch *all, const hx_etcd_entry *entry)
{
    Helixkv__Internal__ForgetRequest *request =
        hx_secret_decrypt(all->merge->node, &helixkv__internal__forget_request__descriptor, entry->value);
    if (!request)
        return HX_OK;
    hx_etcd_key name = hx_etcd_key_of(HX_CONTEXT_KEYS, request->tenant, request->context);
    bool is_named = *request->context;
    hx_message_free(&request->base);
    if (!is_named)
        return HX_OK;
    HX_TRY(flush(all)); /* etcd refuses a transaction that has one key twice */
    return add(all, hx_epoch_mark_of(all->merge->epoch, name.text).text, &(hx_span){0}, NULL);
}

/* A snapshot brings back leases too, and with them members and puts that ended long ago. */
static bool is_outdated_lease(const hx_key_merge *merge, const hx_etcd_entry *entry)
{
    const hx_etcd_entry *known = hx_etcd_list_find(merge->copy, entry->key);
    return entry->lease && strcmp(entry->key, HX_REBUILDER_KEY) != 0 && !(known && known->lease == entry->lease);
}

static bool has_contexts_since(const hx_etcd_list *listing, const char *tenant, int64_t revision)
{
    hx_etcd_list names = hx_etcd_list_part(listing, hx_etcd_key_of(HX_CONTEXT_KEYS, tenant, "").text);
    for (size_t i = 0; i < names.count; i++)
        if (names.entries[i].revision >= revision)
            return true;
    return false;
}

/* Whether the merge must leave this name as it is. etcd does not know a context's namespace, so a new context keeps
 * all of its tenant's that the copy would remove. */
static bool must_stay(const hx_key_merge *merge, const hx_etcd_entry *entry, int64_t restart)
{
    if (entry->revision >= restart)
        return hx_epoch_merges(entry->key);
    return hx_etcd_key_is(HX_NAMESPACE_KEYS, entry->key) && !hx_etcd_list_find(merge->copy, entry->key) &&
           has_contexts_since(merge->listing, hx_etcd_tenant_of(HX_NAMESPACE_KEYS, entry->key).text, restart);
}

static hx_status begin(merge_batch *all)
{
    const hx_key_merge *merge = all->merge;
    int64_t restart = hx_divergence_revision(merge->copy, merge->listing);
    for (size_t i = 0; i < merge->listing->count; i++) {
        const hx_etcd_entry *entry = &merge->listing->entries[i];
        hx_etcd_key mark = hx_epoch_mark_of(merge->epoch, entry->key);
        if (entry->revision < restart && is_outdated_lease(merge, entry))
            HX_TRY(add(all, entry->key, NULL, entry->key));
        else if (must_stay(merge, entry, restart))
            HX_TRY(add(all, mark.text, &(hx_span){0}, NULL));
        else if (entry->revision >= restart && hx_is_delete_count_key(entry->key))
            HX_TRY(add_number(all, mark.text, count_before(merge->listing, entry, restart), NULL));
        else if (entry->revision >= restart && hx_etcd_key_is(HX_LOG_KEYS, entry->key))
            HX_TRY(mark_deleted_context(all, entry));
    }
    return HX_OK;
}

hx_status hx_merge_begin(const hx_key_merge *merge)
{
    return write_and_finish(merge, begin);
}

/* ---- The keys */

static hx_status change_unless_marked(merge_batch *all, const char *key, const hx_span *value)
{
    hx_etcd_key mark = hx_epoch_mark_of(all->merge->epoch, key);
    return hx_etcd_list_find(all->merge->listing, mark.text) ? HX_OK : add(all, key, value, mark.text);
}

static hx_status put_missing(merge_batch *all, const char *kind)
{
    hx_etcd_list own = hx_etcd_list_part(all->merge->copy, kind);
    for (size_t i = 0; i < own.count; i++) {
        hx_span value = own.entries[i].value;
        const hx_etcd_entry *found = hx_etcd_list_find(all->merge->listing, own.entries[i].key);
        bool stays = found && (all->merge->only_adds || (found->value.size == value.size &&
                                                         !memcmp(found->value.bytes, value.bytes, value.size)));
        if (!stays)
            HX_TRY(change_unless_marked(all, own.entries[i].key, &value));
    }
    return HX_OK;
}

static hx_status remove_deleted(merge_batch *all, const char *kind)
{
    hx_etcd_list found = hx_etcd_list_part(all->merge->listing, kind);
    for (size_t i = 0; !all->merge->only_adds && i < found.count; i++)
        if (!hx_etcd_list_find(all->merge->copy, found.entries[i].key))
            HX_TRY(change_unless_marked(all, found.entries[i].key, NULL));
    return HX_OK;
}

/* The deletes that only the copy has follow any that were made in this epoch, under new numbers. */
static hx_status append_deletes(merge_batch *all, const hx_etcd_entry *own)
{
    const hx_etcd_list *listing = all->merge->listing;
    const hx_etcd_entry *found = hx_etcd_list_find(listing, own->key),
                        *mark = hx_etcd_list_find(listing, hx_epoch_mark_of(all->merge->epoch, own->key).text);
    uint64_t count = hx_record_count(found), common = mark ? HX_MIN(hx_record_number(mark), count) : count;
    if (hx_record_count(own) <= common)
        return HX_OK;
    hx_etcd_list log = hx_etcd_list_part(all->merge->copy, hx_delete_log_key(own->key, 0).text);
    for (size_t i = 0; i < log.count; i++) {
        uint64_t number = hx_delete_log_number(&log.entries[i]);
        if (number > common)
            HX_TRY(
                add(all, hx_delete_log_key(own->key, count + number - common).text, &log.entries[i].value, own->key));
    }
    uint64_t version = found ? (uint64_t)found->version + 1 : 1;
    return add_number(all, own->key, count + hx_record_count(own) - common - version, own->key);
}

/* In an order that members which run meanwhile can follow. */
static hx_status write_keys(merge_batch *all)
{
    const hx_etcd_list *copy = all->merge->copy;
    HX_TRY(put_missing(all, HX_ROSTER_KEYS));
    HX_TRY(put_missing(all, HX_NAMESPACE_KEYS));
    HX_TRY(put_missing(all, HX_CONTEXT_KEYS));
    HX_TRY(remove_deleted(all, HX_CONTEXT_KEYS));
    HX_TRY(remove_deleted(all, HX_NAMESPACE_KEYS));
    for (size_t i = 0; i < copy->count; i++)
        if (hx_is_delete_count_key(copy->entries[i].key))
            HX_TRY(append_deletes(all, &copy->entries[i]));
    if (hx_etcd_list_find(all->merge->listing, HX_POOL_KEY))
        return HX_OK;
    return add(all, HX_POOL_KEY, &hx_etcd_list_find(copy, HX_POOL_KEY)->value, HX_POOL_KEY);
}

hx_status hx_merge_keys(const hx_key_merge *merge)
{
    return write_and_finish(merge, write_keys);
}
