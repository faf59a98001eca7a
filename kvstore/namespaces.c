#include "kvstore/namespaces.h"

#include "base/hex.h"
#include "kvstore/context/context_table.h"
#include "kvstore/events/block_tree.h"
#include "kvstore/index/block_table.h"
#include "kvstore/remote_source.h"
#include "kvstore/schema/tenant.h"
#include "kvstore/segment/catalog.h"
#include "kvstore/segment/segment.h"
#include "kvstore/transfer/deletion.h"
#include "kvstore/transfer/writer.h"

#include <stdio.h>
#include <stdlib.h>

static const char NAME_CHARACTERS[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789._-:/@";

hx_status hx_name_check(const char *kind, const char *name)
{
    size_t length = strspn(name, NAME_CHARACTERS);
    if (length < 1 || length > HX_MAX_NAME_BYTES || name[length])
        return HX_FAIL(HX_INVALID, "a %s's name is 1 to %d of the characters A-Z a-z 0-9 . _ - : / @", kind,
                       HX_MAX_NAME_BYTES);
    return HX_OK;
}

/* Starts the name of a shard namespace for shards, which no user's can. */
enum { SHARDS_MARK = '~' };

static hx_status check_stored_name(const char *name)
{
    return hx_name_check("namespace", name + (*name == SHARDS_MARK && strlen(name) <= HX_MAX_NAME_BYTES));
}

static int compare(hx_link *link, const char *tenant, const char *name)
{
    const hx_name *entry = HX_CONTAINER(link, hx_name, link);
    int order = strcmp(entry->space->spec.tenant, tenant);
    return order ? order : strcmp(entry->text, name);
}

/* The list is sorted; this is where `name` is, or would go. */
static hx_link *place_of(const hx_store *store, const char *tenant, const char *name)
{
    hx_link *link = store->names.next;
    while (link != &store->names && compare(link, tenant, name) < 0)
        link = link->next;
    return link;
}

static hx_status find_name(const hx_store *store, const char *tenant, const char *name, hx_name **entry_out)
{
    HX_TRY(check_stored_name(name));
    hx_link *link = place_of(store, tenant, name);
    if (link == &store->names || compare(link, tenant, name) != 0)
        return HX_FAIL(HX_NOT_FOUND, "there is no namespace '%s'; see `helixkv namespace list`", name);
    *entry_out = HX_CONTAINER(link, hx_name, link);
    return HX_OK;
}

hx_status hx_namespace_find(const hx_store *store, const char *tenant, const char *name, hx_namespace **space_out)
{
    hx_name *entry;
    HX_TRY(find_name(store, tenant, name, &entry));
    *space_out = entry->space;
    return HX_OK;
}

hx_status hx_namespace_seek(hx_store *store, const char *tenant, const char *name, hx_namespace **space_out)
{
    HX_TRY(hx_name_check("namespace", name));
    hx_status status = hx_namespace_find(store, tenant, name, space_out);
    if (status != HX_NOT_FOUND || !store->remote)
        return status;
    hx_store_unlock(store);
    store->remote->names.learn_namespaces(store->remote->cluster);
    hx_store_lock(store);
    return hx_namespace_find(store, tenant, name, space_out);
}

hx_namespace *hx_namespace_with_digest(const hx_store *store, const hx_key *digest)
{
    HX_LIST_EACH (link, &store->names) {
        hx_namespace *space = HX_CONTAINER(link, hx_name, link)->space;
        if (hx_key_equal(&space->digest, digest))
            return space;
    }
    return NULL;
}

hx_namespace *hx_namespace_hold(hx_namespace *space)
{
    space->holders++;
    return space;
}

void hx_namespace_release(hx_namespace *space)
{
    if (--space->holders == 0)
        free(space);
}

hx_status hx_name_add(hx_store *store, const char *name, const hx_namespace_spec *spec)
{
    const char *tenant = spec->tenant;
    HX_TRY(check_stored_name(name));
    HX_TRY(hx_spec_check(spec));
    hx_key digest = hx_spec_digest(spec);
    hx_namespace *space = hx_namespace_with_digest(store, &digest), *taken;
    if (hx_namespace_find(store, tenant, name, &taken) == HX_OK)
        return taken == space ? HX_OK
                              : HX_FAIL(HX_EXISTS,
                                        "namespace '%s' exists with another geometry or model; delete it "
                                        "or choose another name",
                                        name);
    if (store->name_count >= HX_MAX_NAMESPACES)
        return HX_FAIL(HX_NO_SPACE, "the store has its limit of %d namespaces; delete one", HX_MAX_NAMESPACES);
    hx_name *entry = calloc(1, sizeof *entry);
    if (entry && !space && (space = malloc(sizeof *space)))
        *space = (hx_namespace){.spec = *spec, .digest = digest, .tenant = hx_tenant_find(store, tenant)};
    if (!entry || !space) {
        free(entry);
        return HX_OUT_OF_MEMORY();
    }
    entry->space = hx_namespace_hold(space);
    snprintf(entry->text, sizeof entry->text, "%s", name);
    hx_list_insert_before(place_of(store, tenant, name), &entry->link);
    space->names++;

    store->name_count++;
    hx_catalog_name(store, entry, true);
    hx_event_logs_attach(store, entry);
    return HX_OK;
}

static void free_name(hx_name *entry)
{
    hx_namespace_release(entry->space);
    free(entry);
}

hx_status hx_name_remove(hx_store *store, const char *tenant, const char *name)
{
    hx_name *entry;
    HX_TRY(find_name(store, tenant, name, &entry));
    hx_event_logs_detach(store, entry);
    /* The blocks' records come first, so that a later namespace of this spec cannot inherit them after a crash. */
    if (--entry->space->names == 0)
        hx_index_delete_namespace(store, entry->space);
    hx_catalog_name(store, entry, false);
    hx_list_remove(&entry->link);

    store->name_count--;
    free_name(entry);
    return HX_OK;
}

void hx_names_destroy(hx_store *store)
{
    HX_LIST_EACH (link, &store->names)
        free_name(HX_CONTAINER(link, hx_name, link));
}

/* In a pool each name counts twice, the next one too, so that there is always room for its shard namespace. */
static size_t names_taken(const hx_store *store, const hx_tenant *tenant)
{
    size_t count = 0;
    HX_LIST_EACH (link, &store->names) {
        const hx_name *entry = HX_CONTAINER(link, hx_name, link);
        count += *entry->text != SHARDS_MARK && (!tenant || entry->space->tenant == tenant);
    }
    return store->remote ? 2 * count + 1 : count;
}

static hx_status check_room(const hx_store *store, const char *tenant)
{
    uint64_t most = hx_tenant_share(store, HX_MIN(HX_MAX_NAMESPACES, hx_names_that_fit(store)));
    if (store->options.quota_count && names_taken(store, hx_tenant_find(store, tenant)) >= most)
        return HX_FAIL(HX_NO_SPACE, "this tenant has its limit of %llu namespaces; delete one",
                       (unsigned long long)(store->remote ? most / 2 : most));
    if (store->remote && names_taken(store, NULL) >= HX_MAX_NAMESPACES)
        return HX_FAIL(HX_NO_SPACE, "the pool has its limit of %d namespaces; delete one", HX_MAX_NAMESPACES / 2);
    if (names_taken(store, NULL) >= hx_names_that_fit(store))
        return HX_FAIL(HX_NO_SPACE, "--disk has no room for another namespace; raise it or delete one");
    return HX_OK;
}

typedef struct shard_space_name {
    char text[2 * HX_KEY_BYTES + 2];
} shard_space_name;

static shard_space_name name_of_shards(const hx_key *digest)
{
    shard_space_name name = {{SHARDS_MARK}};
    hx_hex_format(digest->bytes, HX_KEY_BYTES, name.text + 1);
    return name;
}

hx_namespace *hx_namespace_of_shards(const hx_store *store, const hx_namespace *space)
{
    shard_space_name name = name_of_shards(&space->digest);
    hx_link *link = place_of(store, space->spec.tenant, name.text);
    bool found = link != &store->names && !compare(link, space->spec.tenant, name.text);
    return found ? HX_CONTAINER(link, hx_name, link)->space : NULL;
}

hx_status hx_namespace_open_shards(hx_store *store, const hx_namespace *space, hx_namespace **shard_space_out)
{
    if ((*shard_space_out = hx_namespace_of_shards(store, space)))
        return HX_OK;
    hx_namespace_spec spec = space->spec;
    shard_space_name name = name_of_shards(&space->digest);
    spec.fingerprint = hx_fingerprint_of_shards(&space->digest);

    HX_TRY(hx_name_add(store, name.text, &spec));
    return hx_namespace_find(store, spec.tenant, name.text, shard_space_out);
}

hx_status hx_store_create_own_namespace(hx_store *store, const char *name, const hx_namespace_spec *spec,
                                        int64_t deadline_ns)
{
    hx_store_lock(store);
    hx_name *entry;
    hx_status status =
        find_name(store, spec->tenant, name, &entry) == HX_NOT_FOUND ? check_room(store, spec->tenant) : HX_OK;
    if (status == HX_OK)
        status = hx_name_add(store, name, spec);
    if (status == HX_OK)
        status = hx_writer_sync(store, false, deadline_ns);
    hx_store_unlock(store);
    return status;
}

hx_status hx_store_create_namespace(hx_store *store, const char *name, const hx_namespace_spec *spec,
                                    int64_t deadline_ns)
{
    HX_TRY(hx_name_check("namespace", name));
    HX_TRY(hx_spec_check(spec));
    hx_namespace_spec full = *spec;
    if (hx_key_equal(&spec->fingerprint, &(hx_key){{0}}))
        full.fingerprint = hx_fingerprint_of_name(name);
    return store->remote ? store->remote->names.create_namespace(store->remote->cluster, name, &full, deadline_ns)
                         : hx_store_create_own_namespace(store, name, &full, deadline_ns);
}

/* A delete listener hears of it before, so that a failure leaves the name, and after, for the copies made meanwhile. */
static hx_status remove_with_shard_space(hx_store *store, const char *tenant, const char *name, int64_t deadline_ns)
{
    hx_namespace *space;
    HX_TRY(hx_contexts_clear_namespace(store, tenant, name, deadline_ns));
    HX_TRY(hx_namespace_find(store, tenant, name, &space));
    HX_TRY(hx_deletion_tell(store, &(hx_deletion){space->spec, .everything = space->names == 1}, deadline_ns));
    HX_TRY(hx_namespace_find(store, tenant, name, &space)); /* the lock was let go of */
    hx_deletion told = {space->spec, .everything = space->names == 1};
    if (space->names == 1 && hx_namespace_of_shards(store, space))
        HX_TRY(hx_name_remove(store, tenant, name_of_shards(&space->digest).text));
    HX_TRY(hx_name_remove(store, tenant, name));
    return hx_deletion_tell(store, &told, deadline_ns);
}

hx_status hx_store_delete_own_namespace(hx_store *store, const char *tenant, const char *name, int64_t deadline_ns)
{
    hx_store_lock(store);
    hx_status status = hx_contexts_begin_change(store, deadline_ns);
    if (status == HX_OK) {
        status = remove_with_shard_space(store, tenant, name, deadline_ns);
        hx_contexts_end_change(store);
    }
    if (status == HX_OK)
        status = hx_writer_sync(store, false, deadline_ns);
    hx_store_unlock(store);
    return status;
}

hx_status hx_store_delete_namespace(hx_store *store, const char *tenant, const char *name, int64_t deadline_ns)
{
    HX_TRY(hx_name_check("namespace", name));
    return store->remote ? store->remote->names.delete_namespace(store->remote->cluster, tenant, name, deadline_ns)
                         : hx_store_delete_own_namespace(store, tenant, name, deadline_ns);
}

static hx_namespace_info describe(const hx_store *store, const hx_namespace *space, const char *name)
{
    const hx_namespace *shard_space = store->remote ? hx_namespace_of_shards(store, space) : NULL;
    hx_namespace_info info = {.spec = space->spec,
                              .digest = space->digest,
                              .blocks = space->blocks + (shard_space ? shard_space->blocks : 0)};
    snprintf(info.name, sizeof info.name, "%s", name);
    return info;
}

hx_status hx_store_get_namespace(hx_store *store, const char *tenant, const char *name, hx_namespace_info *info_out)
{
    hx_namespace *space;
    hx_store_lock(store);
    hx_status status = hx_namespace_seek(store, tenant, name, &space);
    if (status == HX_OK)
        *info_out = describe(store, space, name);
    hx_store_unlock(store);
    return status;
}

hx_status hx_store_list_own_namespaces(hx_store *store, const char *tenant, hx_namespace_info **infos_out,
                                       size_t *count_out)
{
    hx_store_lock(store);
    hx_namespace_info *infos = calloc(store->name_count + 1, sizeof *infos);
    if (infos) {
        size_t count = 0;
        HX_LIST_EACH (link, &store->names) {
            const hx_name *entry = HX_CONTAINER(link, hx_name, link);
            if (*entry->text != SHARDS_MARK && (!tenant || !strcmp(entry->space->spec.tenant, tenant)))
                infos[count++] = describe(store, entry->space, entry->text);
        }
        *infos_out = infos;
        *count_out = count;
    }
    hx_store_unlock(store);
    return infos ? HX_OK : HX_OUT_OF_MEMORY();
}

hx_status hx_store_list_namespaces(hx_store *store, const char *tenant, hx_namespace_info **infos_out,
                                   size_t *count_out)
{
    if (store->remote)
        store->remote->names.learn_namespaces(store->remote->cluster);
    return hx_store_list_own_namespaces(store, tenant, infos_out, count_out);
}
