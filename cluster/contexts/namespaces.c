#include "cluster/contexts/namespaces.h"

#include "base/log.h"
#include "base/wait_queue.h"
#include "cluster/records/pool_record.h"
#include "cluster/records/transaction.h"
#include "rpc/dataplane/convert.h"

enum { DISK_MS = 30 * 1000 };

struct hx_pool_namespaces {
    const hx_node *node;
    hx_members *members;
    hx_local_replicas *replicas;
    hx_long_lock lock;        /* held while the store's list is changed to match etcd's */
    uint64_t followed_digest; /* of the mirror's list, when the background thread last copied it */
};

hx_status hx_namespaces_open(const hx_node *node, hx_members *members, hx_local_replicas *replicas,
                             hx_pool_namespaces **namespaces_out)
{
    hx_pool_namespaces *namespaces = malloc(sizeof *namespaces);
    if (!namespaces)
        return HX_OUT_OF_MEMORY();
    *namespaces =
        (hx_pool_namespaces){.node = node, .members = members, .replicas = replicas, .lock.lock = HX_LOCK_INIT};
    *namespaces_out = namespaces;
    return HX_OK;
}

void hx_namespaces_close(hx_pool_namespaces *namespaces)
{
    free(namespaces);
}

hx_status hx_namespace_entry_read(const hx_etcd_entry *entry, hx_namespace_spec *spec_out)
{
    Helixkv__V1__NamespaceSpec *message = hx_record_unpack(&helixkv__v1__namespace_spec__descriptor, entry->value);
    hx_status status = hx_spec_read(message, spec_out);
    hx_message_free((ProtobufCMessage *)message);
    HX_TRY(status);
    memcpy(spec_out->tenant, hx_etcd_tenant_of(HX_NAMESPACE_KEYS, entry->key).text, sizeof spec_out->tenant);
    return hx_spec_check(spec_out);
}

/* ---- With the lock */

/* Sets `known` for each entry that the store has. With `removes`, the store's other names go. */
static hx_status compare(hx_pool_namespaces *namespaces, const hx_etcd_list *listed, bool removes, bool *known)
{
    hx_namespace_info *infos;
    size_t count;
    HX_TRY(hx_store_list_own_namespaces(namespaces->node->store, NULL, &infos, &count));
    hx_status status = HX_OK;
    for (const hx_namespace_info *own = infos; status == HX_OK && own < infos + count; own++) {
        hx_etcd_key key = hx_etcd_key_of(HX_NAMESPACE_KEYS, own->spec.tenant, own->name);
        const hx_etcd_entry *entry = hx_etcd_list_find(listed, key.text);
        hx_namespace_spec spec;
        if (entry && hx_namespace_entry_read(entry, &spec) == HX_OK &&
            !memcmp(hx_spec_digest(&spec).bytes, own->digest.bytes, HX_KEY_BYTES))
            known[entry - listed->entries] = true;
        else if (removes && (status = hx_pool_record_check_present(namespaces->node)) == HX_OK)
            status = hx_store_delete_own_namespace(namespaces->node->store, own->spec.tenant, own->name,
                                                   hx_deadline_in_ms(DISK_MS));
    }
    free(infos);
    return status;
}

/* One that this store has no room for, or cannot read, costs only itself. */
static void add_unknown(hx_pool_namespaces *namespaces, const hx_etcd_list *listed, const bool *known)
{
    for (size_t i = 0; i < listed->count; i++) {
        const char *name = strchr(listed->entries[i].key, HX_NAME_SEPARATOR);
        hx_namespace_spec spec;
        if (known[i] || !name || hx_name_check("namespace", ++name) != HX_OK)
            continue;
        hx_status status = hx_namespace_entry_read(&listed->entries[i], &spec);
        if (status == HX_OK)
            status = hx_store_create_own_namespace(namespaces->node->store, name, &spec, hx_deadline_in_ms(DISK_MS));
        if (status != HX_OK && status != HX_EXISTS)
            hx_log(HX_LOG_WARNING, "cannot take up the pool's namespace '%s': %s", name, hx_last_error());
    }
}

/* Names are added first, since blocks go with the last name of their spec. Only a fresh list may remove any. */
static hx_status copy_list(hx_pool_namespaces *namespaces, hx_freshness freshness)
{
    hx_etcd_list listed;
    HX_TRY(hx_etcd_read(namespaces->node->etcd, &(hx_etcd_query){HX_NAMESPACE_KEYS, freshness, .is_prefix = true},
                        &listed));
    bool *known = calloc(listed.count + 1, sizeof *known);
    hx_status status = known ? HX_OK : HX_OUT_OF_MEMORY();
    for (int pass = 0; status == HX_OK && pass <= (freshness == HX_FRESH); pass++)
        if ((status = compare(namespaces, &listed, pass, known)) == HX_OK)
            add_unknown(namespaces, &listed, known);
    free(known);
    hx_etcd_list_free(&listed);
    return status;
}

/* HX_EXISTS if the pool has the name. */
static hx_status publish(hx_pool_namespaces *namespaces, const char *name, const hx_namespace_spec *spec)
{
    hx_etcd_key key = hx_etcd_key_of(HX_NAMESPACE_KEYS, spec->tenant, name);
    hx_etcd_key namings = hx_etcd_key_of(HX_NAMING_KEYS, spec->tenant, "");
    hx_spec_message message;
    hx_etcd_change changes[] = {{.key = key.text}, {.key = namings.text}};
    HX_TRY(hx_record_pack(&hx_spec_describe(spec, &message)->base, &changes->value));
    hx_status status = hx_keys_commit(namespaces->node, "create a namespace", &(hx_etcd_condition){key.text, 0}, 1,
                                      changes, HX_COUNT(changes));
    free((void *)changes->value.bytes);
    return status;
}

static bool is_in_namespace(const hx_replica_state *state, const void *context)
{
    const hx_namespace_info *info = context;
    return !state->is_orphan && !strcmp(state->tenant, info->spec.tenant) &&
           !strcmp(state->info.namespace_name, info->name);
}

/* One with named contexts stays: they came after the delete, which a rebuild has put in the log again. */
static hx_status remove_own(hx_pool_namespaces *namespaces, const char *tenant, const hx_key *digest)
{
    hx_namespace_info *infos;
    size_t count;
    HX_TRY(hx_store_list_own_namespaces(namespaces->node->store, tenant, &infos, &count));
    hx_status status = HX_OK;
    for (const hx_namespace_info *own = infos; status == HX_OK && own < infos + count; own++)
        if (hx_key_equal(&own->digest, digest) && !hx_local_replicas_count(namespaces->replicas, is_in_namespace, own))
            status =
                hx_store_delete_own_namespace(namespaces->node->store, tenant, own->name, hx_deadline_in_ms(DISK_MS));
    free(infos);
    return status;
}

static bool has_own(hx_pool_namespaces *namespaces, const char *tenant, const char *name)
{
    hx_namespace_info *infos;
    size_t count, place = 0;
    if (hx_store_list_own_namespaces(namespaces->node->store, tenant, &infos, &count) != HX_OK)
        return false;
    while (place < count && strcmp(infos[place].name, name) != 0)
        place++;
    free(infos);
    return place < count;
}

/* The store comes first, as it has the limits. */
static hx_status create(hx_pool_namespaces *namespaces, const char *name, const hx_namespace_spec *spec,
                        int64_t deadline_ns)
{
    if (hx_etcd_is_up(namespaces->node->etcd))
        (void)copy_list(namespaces, HX_FRESH);
    bool existed = has_own(namespaces, spec->tenant, name);
    if (!existed && !hx_etcd_is_up(namespaces->node->etcd))
        return HX_FAIL(HX_UNAVAILABLE, "cannot create a namespace while etcd is out of reach; try again later");
    if (!existed && hx_spec_has_groups(spec))
        HX_TRY(hx_members_check_groups(namespaces->members));
    HX_TRY(hx_store_create_own_namespace(namespaces->node->store, name, spec, deadline_ns));
    hx_error failure;
    hx_error_save(&failure, existed ? HX_OK : publish(namespaces, name, spec));
    if (failure.status == HX_EXISTS) {
        HX_TRY(copy_list(namespaces, HX_FRESH));
        return hx_store_create_own_namespace(namespaces->node->store, name, spec, deadline_ns);
    }
    if (failure.status != HX_OK)
        (void)hx_store_delete_own_namespace(namespaces->node->store, spec->tenant, name, deadline_ns);
    return hx_error_restore(&failure);
}

/* ---- Without it */

hx_status hx_namespaces_create(hx_pool_namespaces *namespaces, const char *name, const hx_namespace_spec *spec,
                               int64_t deadline_ns)
{
    hx_long_lock_acquire(&namespaces->lock, INT64_MAX);
    hx_status status = create(namespaces, name, spec, deadline_ns);
    hx_long_lock_release(&namespaces->lock);
    return status;
}

hx_status hx_namespaces_sync(hx_pool_namespaces *namespaces)
{
    hx_long_lock_acquire(&namespaces->lock, INT64_MAX);
    hx_status status = copy_list(namespaces, HX_FRESH);
    hx_long_lock_release(&namespaces->lock);
    return status;
}

hx_status hx_namespaces_empty(hx_pool_namespaces *namespaces, const char *tenant, const hx_key *digest)
{
    hx_long_lock_acquire(&namespaces->lock, INT64_MAX);
    hx_status status = hx_pool_record_check_present(namespaces->node);
    if (status == HX_OK)
        status = remove_own(namespaces, tenant, digest);
    if (status == HX_OK)
        status = copy_list(namespaces, HX_FRESH);
    hx_long_lock_release(&namespaces->lock);
    return status;
}

void hx_namespaces_learn(hx_pool_namespaces *namespaces)
{
    hx_long_lock_acquire(&namespaces->lock, INT64_MAX);
    if (!hx_etcd_is_up(namespaces->node->etcd) || copy_list(namespaces, HX_FRESH) != HX_OK)
        (void)copy_list(namespaces, HX_MIRRORED);
    hx_long_lock_release(&namespaces->lock);
}

hx_status hx_namespaces_follow(hx_pool_namespaces *namespaces)
{
    hx_etcd_list listed;
    HX_TRY(hx_etcd_read(namespaces->node->etcd, &(hx_etcd_query){HX_NAMESPACE_KEYS, HX_MIRRORED, .is_prefix = true},
                        &listed));
    uint64_t digest = hx_record_list_digest(&listed);
    hx_etcd_list_free(&listed);
    if (digest != namespaces->followed_digest)
        HX_TRY(hx_namespaces_sync(namespaces));
    namespaces->followed_digest = digest;
    return HX_OK;
}

hx_status hx_namespaces_publish(hx_pool_namespaces *namespaces)
{
    hx_namespace_info *infos;
    size_t count;
    HX_TRY(hx_store_list_own_namespaces(namespaces->node->store, NULL, &infos, &count));
    hx_status status = HX_OK;
    for (size_t i = 0; i < count && (status == HX_OK || status == HX_EXISTS); i++)
        status = publish(namespaces, infos[i].name, &infos[i].spec);
    free(infos);
    return status == HX_EXISTS ? HX_OK : status;
}

hx_status hx_namespaces_list_own(hx_store *store, hx_etcd_list *keys)
{
    hx_namespace_info *infos;
    size_t count;
    HX_TRY(hx_store_list_own_namespaces(store, NULL, &infos, &count));
    hx_status status = HX_OK;
    for (const hx_namespace_info *own = infos; status == HX_OK && own < infos + count; own++) {
        hx_spec_message message;
        hx_span value = {0};
        if ((status = hx_record_pack(&hx_spec_describe(&own->spec, &message)->base, &value)) == HX_OK)
            status = hx_etcd_list_put(keys, hx_etcd_key_of(HX_NAMESPACE_KEYS, own->spec.tenant, own->name).text, value);
        free((void *)value.bytes);
    }
    free(infos);
    return status;
}
