/* Creates, lists and deletes namespaces, here or through a pool, and makes chains in them. */
#include "kvstore/context/named_context.h"
#include "kvstore/events/block_tree.h"
#include "kvstore/index/chain.h"
#include "kvstore/index/upkeep.h"
#include "kvstore/private.h"
#include "kvstore/remote_source.h"
#include "kvstore/segment/catalog.h"
#include "kvstore/segment/data_dirs.h"
#include "kvstore/segment/disk.h"
#include "kvstore/segment/segment.h"
#include "kvstore/store.h"
#include "kvstore/transfer/chain.h"
#include "kvstore/transfer/deletion.h"
#include "kvstore/transfer/writer.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { GROUPS_A_NAME = 4 };
/* The room of a small namespace is free when its delete returns. */
enum { MOST_AWAITED_BLOCKS = 1 << 18 };

/* Asks a pool and a bucket before it gives up, and lets go of the lock meanwhile. */
static hx_status seek(hx_store *store, const char *tenant, const char *name, hx_namespace **space_out)
{
    HX_TRY(hx_name_check("namespace", name));
    hx_status status = hx_namespace_find(&store->names, tenant, name, space_out);
    if (status != HX_NOT_FOUND || !(store->remote || store->object))
        return status;
    hx_lock_release(&store->lock);
    if (store->remote)
        store->remote->names.learn_namespaces(store->remote->cluster);
    if (store->object)
        hx_object_adopt_namespaces(store->object, tenant, name);
    hx_lock_acquire(&store->lock);
    return hx_namespace_find(&store->names, tenant, name, space_out);
}

/* These two change memory and queue a record for the catalog, but do not wait for the disk. */
static hx_status add_name(hx_store *store, const char *name, const hx_namespace_spec *spec)
{
    hx_name *added;
    HX_TRY(hx_names_add(&store->names, name, spec, &added));
    if (added) {
        hx_catalog_name(store->disk, added, true);
        hx_event_logs_attach(store->event_logs, added);
    }
    return HX_OK;
}

static hx_status remove_name(hx_store *store, const char *tenant, const char *name)
{
    hx_name *entry;
    HX_TRY(hx_names_find(&store->names, tenant, name, &entry));
    hx_event_logs_detach(store->event_logs, entry);
    for (hx_namespace *group = entry->space; group && group->names == 1; group = hx_namespace_next_group(group))
        hx_upkeep_delete_namespace(store->index, group);
    hx_catalog_name(store->disk, entry, false);
    hx_names_remove(&store->names, entry);
    return HX_OK;
}

/* Against the limits a name counts once, and once more for every few of its layer groups, whose records are small. */
static size_t weight_of(const hx_namespace_spec *spec)
{
    return 1 + hx_div_up(spec->groups.count, GROUPS_A_NAME);
}

/* With a new name of this spec, less one. In a pool each counts twice, so that there is always room for its shard
 * namespace. */
static size_t names_taken(const hx_store *store, const hx_tenant *tenant, const hx_namespace_spec *spec)
{
    size_t count = weight_of(spec);
    HX_LIST_EACH (link, &store->names.list) {
        const hx_name *entry = HX_CONTAINER(link, hx_name, link);
        if (!hx_name_is_hidden(entry) && (!tenant || entry->space->tenant == tenant))
            count += weight_of(&entry->space->spec);
    }
    return (store->remote ? 2 * count : count) - 1;
}

static hx_status check_room(const hx_store *store, const hx_namespace_spec *spec)
{
    uint64_t most = hx_tenant_share(&store->options, HX_MIN(HX_MAX_NAMESPACES, hx_names_that_fit(store->disk)));
    if (store->options.quota_count && names_taken(store, hx_tenant_find(&store->tenants, spec->tenant), spec) >= most)
        return HX_FAIL(HX_NO_SPACE, "this tenant has its limit of %llu namespaces; delete one",
                       (unsigned long long)(store->remote ? most / 2 : most));
    if (store->remote && names_taken(store, NULL, spec) >= HX_MAX_NAMESPACES)
        return HX_FAIL(HX_NO_SPACE, "the pool has its limit of %d namespaces; delete one", HX_MAX_NAMESPACES / 2);
    if (names_taken(store, NULL, spec) >= hx_names_that_fit(store->disk))
        return HX_FAIL(HX_NO_SPACE, "--disk has no room for another namespace; raise it or delete one");
    return HX_OK;
}

/* Makes it if need be. Its record reaches the disk before those of its blocks. */
static hx_status open_shard_space(hx_store *store, const hx_namespace *space, hx_namespace **shard_space_out)
{
    if ((*shard_space_out = hx_namespace_of_shards(&store->names, space)))
        return HX_OK;
    hx_namespace_spec spec = space->spec;
    hx_hidden_name name = hx_name_of_shards(space);
    spec.fingerprint = hx_fingerprint_of_shards(&space->digest);

    HX_TRY(add_name(store, name.text, &spec));
    return hx_namespace_find(&store->names, spec.tenant, name.text, shard_space_out);
}

/* A release that knows no layer groups must refuse the directory, rather than drop them. Lets go of the lock
 * meanwhile. */
static hx_status raise_format(hx_store *store, int64_t deadline_ns)
{
    HX_TRY(hx_contexts_begin_change(store->contexts, deadline_ns));
    hx_lock_release(&store->lock);
    hx_status status = hx_data_dir_raise_format(hx_disk_first_dir(store->disk));
    hx_lock_acquire(&store->lock);
    hx_contexts_end_change(store->contexts);
    return status;
}

hx_status hx_store_create_own_namespace(hx_store *store, const char *name, const hx_namespace_spec *spec,
                                        int64_t deadline_ns)
{
    hx_lock_acquire(&store->lock);
    hx_name *entry;
    hx_status status = HX_OK;
    if (store->disk && hx_spec_has_groups(spec) &&
        hx_names_find(&store->names, spec->tenant, name, &entry) == HX_NOT_FOUND)
        status = raise_format(store, deadline_ns);
    if (status == HX_OK && hx_names_find(&store->names, spec->tenant, name, &entry) == HX_NOT_FOUND)
        status = check_room(store, spec);
    if (status == HX_OK)
        status = add_name(store, name, spec);
    if (status == HX_OK)
        status = hx_writer_sync(store->transfers, false, deadline_ns);
    hx_lock_release(&store->lock);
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

/* Lets go of the lock meanwhile. */
static hx_status tell_of_deletion(hx_store *store, const hx_deletion *deletion, int64_t deadline_ns)
{
    if (store->object && deletion->everything)
        HX_TRY(hx_object_delete_namespace(store->object, &deletion->spec));
    return hx_deletion_tell(store->transfers, deletion, deadline_ns);
}

/* The bucket and a delete listener hear of it before, so that a failure leaves the name, and after, for the copies made
 * meanwhile. */
static hx_status remove_with_shard_space(hx_store *store, const char *tenant, const char *name, int64_t deadline_ns)
{
    hx_namespace *space;
    HX_TRY(hx_contexts_clear_namespace(store->contexts, tenant, name, deadline_ns));
    HX_TRY(hx_namespace_find(&store->names, tenant, name, &space));
    HX_TRY(tell_of_deletion(store, &(hx_deletion){space->spec, .everything = space->names == 1}, deadline_ns));
    HX_TRY(hx_namespace_find(&store->names, tenant, name, &space)); /* the lock was let go of */
    hx_deletion told = {space->spec, .everything = space->names == 1};
    if (space->names == 1 && hx_namespace_of_shards(&store->names, space))
        HX_TRY(remove_name(store, tenant, hx_name_of_shards(space).text));
    HX_TRY(remove_name(store, tenant, name));
    return tell_of_deletion(store, &told, deadline_ns);
}

hx_status hx_store_delete_own_namespace(hx_store *store, const char *tenant, const char *name, int64_t deadline_ns)
{
    hx_lock_acquire(&store->lock);
    hx_status status = hx_contexts_begin_change(store->contexts, deadline_ns);
    if (status == HX_OK) {
        status = remove_with_shard_space(store, tenant, name, deadline_ns);
        hx_contexts_end_change(store->contexts);
    }
    if (status == HX_OK)
        status = hx_writer_sync(store->transfers, false, deadline_ns);
    if (status == HX_OK && store->counters.index.deleted_blocks <= MOST_AWAITED_BLOCKS)
        hx_upkeep_await_sweep(store->index, deadline_ns);
    hx_lock_release(&store->lock);
    return status;
}

hx_status hx_store_delete_namespace(hx_store *store, const char *tenant, const char *name, int64_t deadline_ns)
{
    HX_TRY(hx_name_check("namespace", name));
    if (store->object)
        HX_TRY(hx_object_check_unused(store->object, tenant, name));
    return store->remote ? store->remote->names.delete_namespace(store->remote->cluster, tenant, name, deadline_ns)
                         : hx_store_delete_own_namespace(store, tenant, name, deadline_ns);
}

static hx_namespace_info describe(const hx_store *store, const hx_namespace *space, const char *name)
{
    const hx_namespace *shard_space = store->remote ? hx_namespace_of_shards(&store->names, space) : NULL;
    hx_namespace_info info = {.spec = space->spec, .digest = space->digest};
    for (; space; space = hx_namespace_next_group(space))
        info.blocks += space->blocks;
    for (; shard_space; shard_space = hx_namespace_next_group(shard_space))
        info.blocks += shard_space->blocks;
    snprintf(info.name, sizeof info.name, "%s", name);
    return info;
}

hx_status hx_store_get_namespace(hx_store *store, const char *tenant, const char *name, hx_namespace_info *info_out)
{
    hx_namespace *space;
    hx_lock_acquire(&store->lock);
    hx_status status = seek(store, tenant, name, &space);
    if (status == HX_OK)
        *info_out = describe(store, space, name);
    hx_lock_release(&store->lock);
    return status;
}

hx_status hx_store_list_own_namespaces(hx_store *store, const char *tenant, hx_namespace_info **infos_out,
                                       size_t *count_out)
{
    hx_lock_acquire(&store->lock);
    hx_namespace_info *infos = calloc(store->names.count + 1, sizeof *infos);
    if (infos) {
        size_t count = 0;
        HX_LIST_EACH (link, &store->names.list) {
            const hx_name *entry = HX_CONTAINER(link, hx_name, link);
            if (!hx_name_is_hidden(entry) && (!tenant || !strcmp(entry->space->spec.tenant, tenant)))
                infos[count++] = describe(store, entry->space, entry->text);
        }
        *infos_out = infos;
        *count_out = count;
    }
    hx_lock_release(&store->lock);
    return infos ? HX_OK : HX_OUT_OF_MEMORY();
}

hx_status hx_store_list_namespaces(hx_store *store, const char *tenant, hx_namespace_info **infos_out,
                                   size_t *count_out)
{
    if (store->remote)
        store->remote->names.learn_namespaces(store->remote->cluster);
    if (store->object && tenant) {
        (void)hx_bucket_refresh(store->object->bucket);
        hx_object_adopt_namespaces(store->object, tenant, NULL);
    }
    return hx_store_list_own_namespaces(store, tenant, infos_out, count_out);
}

hx_status hx_chain_create_from(hx_store *store, const char *tenant, const char *namespace_name,
                               const hx_chain_source *source, hx_chain **chain_out)
{
    hx_namespace *space;
    hx_lock_acquire(&store->lock);
    hx_status status = seek(store, tenant, namespace_name, &space);
    if (status == HX_OK && source->shard_parent)
        status = open_shard_space(store, space, &space);
    if (status == HX_OK)
        hx_namespace_hold(space);
    hx_lock_release(&store->lock);
    HX_TRY(status);
    return hx_chain_open(store->transfers, space, namespace_name, source, chain_out);
}

hx_status hx_chain_create(hx_store *store, const char *tenant, const char *namespace_name, const uint32_t *tokens,
                          size_t token_count, const void *salt, size_t salt_bytes, hx_chain **chain_out)
{
    hx_chain_source source = {.tokens = tokens, .token_count = token_count, .salt = salt, .salt_bytes = salt_bytes};
    return hx_chain_create_from(store, tenant, namespace_name, &source, chain_out);
}
