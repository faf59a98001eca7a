#include "cluster/contexts/namespaces.h"

#include "base/log.h"
#include "cluster/contexts/contexts.h"
#include "cluster/contexts/manifest_gc.h"
#include "cluster/deletes/delete_broadcast.h"
#include "cluster/records/records.h"
#include "rpc/dataplane/convert.h"

enum { DISK_MS = 30 * 1000, PAGE = 64 };

static hx_status read_entry(const hx_etcd_entry *entry, hx_namespace_spec *spec_out)
{
    Helixkv__V1__NamespaceSpec *message = hx_record_unpack(&helixkv__v1__namespace_spec__descriptor, entry->value);
    hx_status status = hx_spec_read(message, spec_out);
    hx_message_free((ProtobufCMessage *)message);
    HX_TRY(status);
    memcpy(spec_out->tenant, hx_etcd_tenant_of(HX_NAMESPACE_KEYS, entry->key).text, sizeof spec_out->tenant);
    return hx_spec_check(spec_out);
}

/* ---- With the lock */

static int by_key(const void *key, const void *entry)
{
    return strcmp(key, ((const hx_etcd_entry *)entry)->key);
}

/* Sets `known` for each entry that the store has. With `removes`, the store's other names go. */
static hx_status compare(hx_cluster *cluster, const hx_etcd_list *listed, bool removes, bool *known)
{
    hx_namespace_info *infos;
    size_t count;
    HX_TRY(hx_store_list_own_namespaces(cluster->store, NULL, &infos, &count));
    hx_status status = HX_OK;
    for (const hx_namespace_info *own = infos; status == HX_OK && own < infos + count; own++) {
        hx_etcd_key key = hx_etcd_key_of(HX_NAMESPACE_KEYS, own->spec.tenant, own->name);
        const hx_etcd_entry *entry =
            listed->count ? bsearch(key.text, listed->entries, listed->count, sizeof *entry, by_key) : NULL;
        hx_namespace_spec spec;
        if (entry && read_entry(entry, &spec) == HX_OK &&
            !memcmp(hx_spec_digest(&spec).bytes, own->digest.bytes, HX_KEY_BYTES))
            known[entry - listed->entries] = true;
        else if (removes && (status = hx_manifest_gc_check_pool(cluster)) == HX_OK)
            status =
                hx_store_delete_own_namespace(cluster->store, own->spec.tenant, own->name, hx_deadline_in_ms(DISK_MS));
    }
    free(infos);
    return status;
}

/* One that this store has no room for, or cannot read, costs only itself. */
static void add_unknown(hx_cluster *cluster, const hx_etcd_list *listed, const bool *known)
{
    for (size_t i = 0; i < listed->count; i++) {
        const char *name = strchr(listed->entries[i].key, HX_NAME_SEPARATOR);
        hx_namespace_spec spec;
        if (known[i] || !name || hx_name_check("namespace", ++name) != HX_OK)
            continue;
        hx_status status = read_entry(&listed->entries[i], &spec);
        if (status == HX_OK)
            status = hx_store_create_own_namespace(cluster->store, name, &spec, hx_deadline_in_ms(DISK_MS));
        if (status != HX_OK && status != HX_EXISTS)
            hx_log(HX_LOG_WARNING, "cannot take up the pool's namespace '%s': %s", name, hx_last_error());
    }
}

/* Names are added first, since blocks go with the last name of their spec. Only a fresh list may remove any. */
static hx_status copy_list(hx_cluster *cluster, hx_freshness freshness)
{
    hx_etcd_list listed;
    HX_TRY(hx_etcd_read(cluster->etcd, &(hx_etcd_query){HX_NAMESPACE_KEYS, freshness, .is_prefix = true}, &listed));
    bool *known = calloc(listed.count + 1, sizeof *known);
    hx_status status = known ? HX_OK : HX_OUT_OF_MEMORY();
    for (int pass = 0; status == HX_OK && pass <= (freshness == HX_FRESH); pass++)
        if ((status = compare(cluster, &listed, pass, known)) == HX_OK)
            add_unknown(cluster, &listed, known);
    free(known);
    hx_etcd_list_free(&listed);
    return status;
}

/* HX_EXISTS if the pool has the name. */
static hx_status publish(hx_cluster *cluster, const char *name, const hx_namespace_spec *spec)
{
    hx_etcd_key key = hx_etcd_key_of(HX_NAMESPACE_KEYS, spec->tenant, name);
    hx_etcd_key namings = hx_etcd_key_of(HX_NAMING_KEYS, spec->tenant, "");
    Helixkv__V1__NamespaceSpec message = hx_spec_describe(spec);
    hx_etcd_change changes[] = {{.key = key.text}, {.key = namings.text}};
    HX_TRY(hx_record_pack(&message.base, &changes->value));
    hx_status status = hx_record_commit(cluster, "create a namespace", &(hx_etcd_condition){key.text, 0}, 1, changes,
                                        HX_COUNT(changes));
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
static hx_status remove_own(hx_cluster *cluster, const char *tenant, const hx_key *digest)
{
    hx_namespace_info *infos;
    size_t count;
    HX_TRY(hx_store_list_own_namespaces(cluster->store, tenant, &infos, &count));
    hx_status status = HX_OK;
    for (const hx_namespace_info *own = infos; status == HX_OK && own < infos + count; own++)
        if (hx_key_equal(&own->digest, digest) && !hx_local_replicas_count(cluster, is_in_namespace, own))
            status = hx_store_delete_own_namespace(cluster->store, tenant, own->name, hx_deadline_in_ms(DISK_MS));
    free(infos);
    return status;
}

static bool has_own(hx_cluster *cluster, const char *tenant, const char *name)
{
    hx_namespace_info *infos;
    size_t count, place = 0;
    if (hx_store_list_own_namespaces(cluster->store, tenant, &infos, &count) != HX_OK)
        return false;
    while (place < count && strcmp(infos[place].name, name) != 0)
        place++;
    free(infos);
    return place < count;
}

/* The store comes first, as it has the limits. */
static hx_status create(hx_cluster *cluster, const char *name, const hx_namespace_spec *spec, int64_t deadline_ns)
{
    if (hx_etcd_is_up(cluster->etcd))
        (void)copy_list(cluster, HX_FRESH);
    bool existed = has_own(cluster, spec->tenant, name);
    if (!existed && !hx_etcd_is_up(cluster->etcd))
        return HX_FAIL(HX_UNAVAILABLE, "cannot create a namespace while etcd is out of reach; try again later");
    HX_TRY(hx_store_create_own_namespace(cluster->store, name, spec, deadline_ns));
    hx_error failure;
    hx_error_save(&failure, existed ? HX_OK : publish(cluster, name, spec));
    if (failure.status == HX_EXISTS) {
        HX_TRY(copy_list(cluster, HX_FRESH));
        return hx_store_create_own_namespace(cluster->store, name, spec, deadline_ns);
    }
    if (failure.status != HX_OK)
        (void)hx_store_delete_own_namespace(cluster->store, spec->tenant, name, deadline_ns);
    return hx_error_restore(&failure);
}

/* ---- Without it */

hx_status hx_namespaces_create(hx_cluster *cluster, const char *name, const hx_namespace_spec *spec,
                               int64_t deadline_ns)
{
    pthread_mutex_lock(&cluster->namespaces_mutex);
    hx_status status = create(cluster, name, spec, deadline_ns);
    pthread_mutex_unlock(&cluster->namespaces_mutex);
    return status;
}

hx_status hx_namespaces_sync(hx_cluster *cluster)
{
    pthread_mutex_lock(&cluster->namespaces_mutex);
    hx_status status = copy_list(cluster, HX_FRESH);
    pthread_mutex_unlock(&cluster->namespaces_mutex);
    return status;
}

hx_status hx_namespaces_empty(hx_cluster *cluster, const char *tenant, const hx_key *digest)
{
    pthread_mutex_lock(&cluster->namespaces_mutex);
    hx_status status = hx_manifest_gc_check_pool(cluster);
    if (status == HX_OK)
        status = remove_own(cluster, tenant, digest);
    if (status == HX_OK)
        status = copy_list(cluster, HX_FRESH);
    pthread_mutex_unlock(&cluster->namespaces_mutex);
    return status;
}

void hx_namespaces_learn(hx_cluster *cluster)
{
    pthread_mutex_lock(&cluster->namespaces_mutex);
    if (!hx_etcd_is_up(cluster->etcd) || copy_list(cluster, HX_FRESH) != HX_OK)
        (void)copy_list(cluster, HX_MIRRORED);
    pthread_mutex_unlock(&cluster->namespaces_mutex);
}

hx_status hx_namespaces_follow(hx_cluster *cluster, uint64_t *seen)
{
    hx_etcd_list listed;
    HX_TRY(hx_etcd_read(cluster->etcd, &(hx_etcd_query){HX_NAMESPACE_KEYS, HX_MIRRORED, .is_prefix = true}, &listed));
    uint64_t digest = hx_record_list_digest(&listed);
    hx_etcd_list_free(&listed);
    if (digest != *seen)
        HX_TRY(hx_namespaces_sync(cluster));
    *seen = digest;
    return HX_OK;
}

hx_status hx_namespaces_publish(hx_cluster *cluster)
{
    hx_namespace_info *infos;
    size_t count;
    HX_TRY(hx_store_list_own_namespaces(cluster->store, NULL, &infos, &count));
    hx_status status = HX_OK;
    for (size_t i = 0; i < count && (status == HX_OK || status == HX_EXISTS); i++)
        status = publish(cluster, infos[i].name, &infos[i].spec);
    free(infos);
    return status == HX_EXISTS ? HX_OK : status;
}

hx_status hx_namespaces_list_own(hx_cluster *cluster, hx_etcd_list *keys)
{
    hx_namespace_info *infos;
    size_t count;
    HX_TRY(hx_store_list_own_namespaces(cluster->store, NULL, &infos, &count));
    hx_status status = HX_OK;
    for (const hx_namespace_info *own = infos; status == HX_OK && own < infos + count; own++) {
        Helixkv__V1__NamespaceSpec message = hx_spec_describe(&own->spec);
        hx_span value = {0};
        if ((status = hx_record_pack(&message.base, &value)) == HX_OK)
            status = hx_etcd_list_put(keys, hx_etcd_key_of(HX_NAMESPACE_KEYS, own->spec.tenant, own->name).text, value);
        free((void *)value.bytes);
    }
    free(infos);
    return status;
}

/* Blocks go with the last name of their spec. `*is_last_out` says whether this is that, and if so the digest is set. */
static hx_status find_digest(hx_cluster *cluster, const char *tenant, const char *key, bool *is_last_out,
                             hx_key *digest_out)
{
    hx_etcd_list names;
    hx_etcd_key all = hx_etcd_key_of(HX_NAMESPACE_KEYS, tenant, "");
    HX_TRY(hx_etcd_read(cluster->etcd, &(hx_etcd_query){all.text, HX_FRESH, .is_prefix = true}, &names));
    const hx_etcd_entry *own = hx_etcd_list_find(&names, key);
    hx_namespace_spec spec;
    if ((*is_last_out = own && read_entry(own, &spec) == HX_OK))
        *digest_out = hx_spec_digest(&spec);
    for (size_t i = 0; *is_last_out && i < names.count; i++)
        if (&names.entries[i] != own && read_entry(&names.entries[i], &spec) == HX_OK)
            *is_last_out = memcmp(hx_spec_digest(&spec).bytes, digest_out->bytes, HX_KEY_BYTES) != 0;
    hx_etcd_list_free(&names);
    return HX_OK;
}

static hx_status check_unused(hx_cluster *cluster, const char *tenant, const char *name)
{
    hx_context_info page[PAGE], last = {0};
    for (size_t count = PAGE; count == PAGE;) {
        HX_TRY(hx_pool_context_page(cluster, tenant, last.name, HX_FRESH, PAGE, page, &count));
        for (size_t i = 0; i < count; i++) {
            last = page[i];
            if (!*last.namespace_name)
                return HX_FAIL(HX_UNAVAILABLE, "the context '%s' is out of reach, and may be in this namespace",
                               last.name);
            if (!strcmp(last.namespace_name, name))
                return HX_FAIL(HX_INVALID, "namespace '%s' has named contexts, such as '%s'; delete them first", name,
                               last.name);
        }
    }
    return HX_OK;
}

hx_status hx_namespaces_delete(hx_cluster *cluster, const char *tenant, const char *name, int64_t deadline_ns)
{
    hx_etcd_key keys[] = {hx_etcd_key_of(HX_NAMESPACE_KEYS, tenant, name), hx_etcd_key_of(HX_NAMING_KEYS, tenant, "")};
    hx_etcd_condition conditions[HX_COUNT(keys)];
    hx_delete what = {"delete a namespace", tenant, .conditions = conditions, .condition_count = HX_COUNT(keys),
                      .deadline_ns = deadline_ns};
    for (size_t i = 0; i < HX_COUNT(keys); i++) {
        hx_etcd_list found;
        HX_TRY(hx_record_read(cluster, what.change, keys[i].text, &found));
        conditions[i] = (hx_etcd_condition){keys[i].text, found.count ? found.entries->revision : 0};
        hx_etcd_list_free(&found);
    }
    if (!conditions->revision)
        return HX_FAIL(HX_NOT_FOUND, "there is no namespace '%s'; see `helixkv namespace list`", name);
    HX_TRY(check_unused(cluster, tenant, name));
    hx_key digest;
    bool is_last;
    HX_TRY(find_digest(cluster, tenant, keys->text, &is_last, &digest));
    what.namespace_digest = is_last ? &digest : NULL;
    hx_status status = hx_delete_broadcast(cluster, &what, &(size_t){0});
    return status == HX_EXISTS ? HX_FAIL(HX_BUSY, "busy: a context or namespace was named meanwhile; try again")
                               : status;
}
